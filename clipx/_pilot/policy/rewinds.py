"""When to take a snapshot, when to go back to it, and what to do with the step size.

A rise of the loss may come from the weights or from the data. To tell which, the weights are
swapped with the snapshot's for a few steps. If those do no better on today's batches, they are
swapped back.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from clipx._base.types import Array
from clipx._core.packing import computed_once
from clipx._pilot.policy.detector import Assessment, median
from clipx._record.codes import Happening, Phase, Trouble
from clipx._record.write import increment

# The weights are looked at, and saved if they are good, after this many steps. A run that is past
# its first steps and moves slowly is looked at less often, since each look reads the whole state.
_INTERVAL, _SLOW_INTERVAL, _FIRST_STEPS = 20, 50, 100
_PROBES = 5
# A rewind multiplies the step size by at most this, and by as little as a third of it if the
# weights moved far. Once it is below the least, rewinding has not helped.
_BACK_OFF, _LEAST_RATE = 0.3, 3e-4
# The step size doubles after this many healthy steps. Each rewind that follows such a
# rise makes the wait four times as long.
_CALM_STEPS = 100
# The pace of a run is how far its weights move in 20 steps, relative to their norm. At a
# good step size it is about 0.1, and the step size rises only well below that. A fast run is
# rewound if its units die, and a wild one if its loss overshoots. Weights that start at zero have
# no pace.
_CALM_PACE, _SLOW_PACE, _FAST_PACE, _WILD_PACE = 0.06, 0.15, 0.25, 0.8
# A layer starts with a norm of about 1 for each output. Weights that start far smaller, as a table
# or a linear model may, move many times their norm in any healthy run, so they have no pace.
_LEAST_NORM = 1.0
# A wild run is also rewound if its weights grow this much between two looks, to no avail.
_DRIFT, _STILL_GROWING = 1.3, 1.05
# Growth is no sign of harm until the weights are this many times the least that is ordinary.
_ORDINARY_GROWTH = 2.0
# Units are dying if the share of non-zero gradient values is this far down on several steps.
_SURVIVORS, _CONFIRMATIONS = 0.45, 3
# Past this many times the snapshot's norm, a swap would lose the snapshot to rounding.
_SWAPPABLE_GROWTH = 4.0
# No change of data explains a loss of this many times the first level.
_WILDEST_DATA = 1e6


class Plan(NamedTuple):
    """What the policy remembers. The order of the fields is part of the saved format."""

    phase: Array
    rate: Array
    age: Array  # Steps since the weights were last looked at.
    must_save: Array  # The buffer holds no snapshot.
    saved_at: Array
    saved_norm: Array
    saved_level: Array
    saved_live: Array
    latest_norm: Array  # At the last look.
    latest_level: Array
    hasty: Array  # It was rewound for its pace, and has not slowed down since.
    most_live: Array
    doubts: Array  # For how many steps in a row units have seemed to be dying.
    pace: Array
    starts_small: Array
    calm: Array
    patience: Array
    raised: Array  # The rate has risen since the last rewind.
    excused: Array  # The stall that is under way has been blamed on the data.
    usual: Array  # The size of the first level that was not zero.
    # What the latest alarm was for, and what the snapshot's weights gave on the steps after it.
    trouble: Array
    onset: Array
    level: Array
    probes: Array
    passed: Array
    probed: Array


class Look(NamedTuple):
    """What a look at the weights and the inner state found. All zero if there was none."""

    norm: Array
    ordinary: Array  # The least norm that usual initializers give weights of these shapes.
    distance: Array  # Between the weights and the snapshot.
    live: Array  # The share of the gradient's values that are not zero.
    swappable: Array  # No row has grown so much that a swap would lose it.
    spoiled: Array


class Orders(NamedTuple):
    """What to do on this step. On all but `trains`, the optimizer does not run."""

    trains: Array
    saves: Array  # The weights and the inner state become the snapshot.
    swaps: Array  # The weights become the snapshot's, and the buffer keeps the difference.
    swaps_back: Array
    adopts: Array  # The swapped weights stay. The buffer gets them, and the inner state goes back.
    jumps: Array  # The weights and the inner state become the snapshot's.
    alarm: Array
    outcome: Array  # A `Happening` on the step that settles an alarm, and otherwise 0.


def new_plan() -> Plan:
    def of(dtype: Any, value: float = 0, shape: Any = ()) -> Any:
        return np.full(shape, value, dtype)

    return Plan(
        phase=of(jnp.int32),
        rate=of(jnp.float32, 1),
        age=of(jnp.int32),
        must_save=of(bool, True),
        saved_at=of(jnp.int32),
        saved_norm=of(jnp.float32),
        saved_level=of(jnp.float32),
        saved_live=of(jnp.float32),
        latest_norm=of(jnp.float32),
        latest_level=of(jnp.float32),
        hasty=of(bool),
        most_live=of(jnp.float32),
        doubts=of(jnp.int32),
        pace=of(jnp.float32),
        starts_small=of(bool),
        calm=of(jnp.int32),
        patience=of(jnp.int32, _CALM_STEPS),
        raised=of(bool),
        excused=of(bool),
        usual=of(jnp.float32),
        trouble=of(jnp.int32),
        onset=of(jnp.int32),
        level=of(jnp.float32),
        probes=of(jnp.float32, 0, _PROBES),
        passed=of(jnp.int32),
        probed=of(jnp.int32),
    )


def in_phase(plan: Plan, phase: Phase) -> Array:
    return plan.phase == int(phase)


@jax.jit
def wants_look(plan: Plan, health: Assessment) -> Array:
    """Looking reads the weights and the inner state, so it is done only when it may matter."""
    slow = (plan.pace < _SLOW_PACE) & (plan.saved_at >= _FIRST_STEPS)
    due = plan.age + 1 >= jnp.where(slow, _SLOW_INTERVAL, _INTERVAL)
    due |= plan.must_save | (plan.doubts > 0) | _troubled(plan, health)
    return in_phase(plan, Phase.TRAINING) & due


def _troubled(plan: Plan, health: Assessment) -> Array:
    return (health.trouble != 0) & ~plan.excused


@jax.jit
def decide(
    plan: Plan, health: Assessment, look: Look, finite: Array, spike: Array, step: Array
) -> tuple[Plan, Orders]:
    refused = ~finite | spike
    training, looked = in_phase(plan, Phase.TRAINING), wants_look(plan, health)
    can_act = looked & ~plan.must_save

    # Rule 1: a run that moves so fast that it does itself harm goes back at once.
    plan, dying = _follow_pace(plan, look, can_act, refused, step)
    wild_pace = plan.pace > _WILD_PACE
    outgrown = look.norm > _ORDINARY_GROWTH * look.ordinary
    reckless = wild_pace & (health.overshot | (outgrown & _adrift(plan, health, look)))
    # A run that was rewound for its pace needs no second proof that a fast one harms it.
    growing = outgrown & (look.norm > _STILL_GROWING * plan.latest_norm)
    reckless |= plan.hasty & (plan.pace > _FAST_PACE) & growing
    broken = can_act & (look.spoiled | dying | reckless)
    troubled = can_act & _troubled(plan, health)
    floor = jnp.where(plan.starts_small, 10 * _LEAST_NORM, 0)
    far = (look.norm > _SWAPPABLE_GROWTH * jnp.maximum(plan.saved_norm, floor)) | ~look.swappable
    jumps = broken | (troubled & far)
    # Rule 2: any other trouble is put to the test.
    swaps = troubled & ~jumps
    alarm = jumps | swaps
    harm = jnp.where(dying, int(Trouble.COLLAPSED), int(Trouble.DIVERGED))
    plan = plan._replace(
        trouble=jnp.where(alarm, jnp.where(troubled, health.trouble, harm), plan.trouble),
        onset=jnp.where(alarm, jnp.where(troubled, health.onset, step - plan.age), plan.onset),
        level=jnp.where(alarm, health.latest_level, plan.level),
        usual=jnp.where((plan.usual == 0) & health.fit, jnp.abs(health.level), plan.usual),
    )

    # Rule 3: the weights are to blame if the snapshot's do better on the same kind of batch.
    plan, tested, better = _compare(plan, health, finite, refused, swaps)
    wild = tested & ~better & (plan.level > _WILDEST_DATA * plan.usual) & (plan.usual > 0)
    adopts, swaps_back = tested & (better | wild), tested & ~better & ~wild

    # Rule 4: each rewind lowers the step size, until that has clearly not helped.
    rewinds = jumps | adopts
    gives_up = wild | (rewinds & (plan.rate < _LEAST_RATE))
    plan = _steer_rate(plan, rewinds & ~gives_up, calm=training & health.fit)

    # Rule 5: a snapshot is taken only of weights that were just seen to be near the best.
    saves = looked & ~alarm & (plan.must_save | (health.at_best & (plan.doubts == 0) & ~wild_pace))
    stays = jnp.where(in_phase(plan, Phase.LANDING) | tested, int(Phase.TRAINING), plan.phase)
    phases = [Phase.HOLDING, Phase.LANDING, Phase.COMPARING]
    outcomes = [Happening.GAVE_UP, Happening.REWIND, Happening.DATA_CHANGE]
    orders = Orders(
        trains=training & ~alarm,
        saves=saves,
        swaps=swaps,
        swaps_back=swaps_back,
        adopts=adopts,
        jumps=jumps | in_phase(plan, Phase.LANDING) | in_phase(plan, Phase.HOLDING),
        alarm=alarm,
        outcome=jnp.select([gives_up, rewinds, swaps_back], list(map(np.int32, outcomes)), 0),
    )
    regular = looked & (plan.doubts == 0)
    live = jnp.where(saves & ~refused, look.live, plan.saved_live)
    plan = plan._replace(
        phase=jnp.select([gives_up, jumps, swaps], list(map(np.int32, phases)), stays),
        age=jnp.where(regular | ~training, 0, plan.age + 1),
        must_save=swaps_back | (plan.must_save & ~saves),
        saved_at=jnp.where(saves, step, plan.saved_at),
        saved_norm=jnp.where(saves, look.norm, plan.saved_norm),
        saved_level=jnp.where(saves, health.level, plan.saved_level),
        saved_live=live,
        hasty=jnp.where(can_act, reckless | (plan.hasty & (plan.pace > _CALM_PACE)), plan.hasty),
        latest_norm=jnp.where(
            rewinds, plan.saved_norm, jnp.where(regular, look.norm, plan.latest_norm)
        ),
        latest_level=jnp.where(
            rewinds, plan.saved_level, jnp.where(regular, health.latest_level, plan.latest_level)
        ),
        most_live=jnp.where(alarm, live, jnp.maximum(plan.most_live, live)),
        doubts=jnp.where(alarm, 0, plan.doubts),
        starts_small=plan.starts_small | (saves & (look.norm < _LEAST_NORM)),
        # While no step is finite there is nothing more to learn, so the test is not repeated.
        excused=jnp.where(
            tested,
            swaps_back & (plan.trouble == int(Trouble.STALLED)) & ~jnp.any(plan.probes < jnp.inf),
            plan.excused & (health.trouble != 0),
        ),
    )
    return computed_once((plan, orders))


def _follow_pace(
    plan: Plan, look: Look, can_act: Array, refused: Array, step: Array
) -> tuple[Plan, Array]:
    """Notes the pace, and returns whether it is killing units."""
    # An old snapshot is further away, as at the end of a longer random walk.
    intervals = jnp.maximum((step - plan.saved_at).astype(jnp.float32) / _INTERVAL, 1)
    # Weights that start small grow to an ordinary size in any healthy run, often on a plateau.
    size = jnp.maximum(plan.saved_norm, look.ordinary)
    pace = look.distance / jnp.where(size > 0, size, 1) / jnp.sqrt(intervals)
    pace = jnp.where(plan.starts_small, 0, jnp.where(jnp.isnan(pace), jnp.inf, pace))
    pace = jnp.where(can_act, pace, plan.pace)
    fewer = ~refused & (look.live > 0) & (look.live < _SURVIVORS * plan.most_live)
    doubts = jnp.where(can_act & fewer & (pace > _FAST_PACE), plan.doubts + 1, 0)
    return plan._replace(pace=pace, doubts=doubts), doubts >= _CONFIRMATIONS


def _adrift(plan: Plan, health: Assessment, look: Look) -> Array:
    """Whether the weights have gone on growing since the last look, for no fall in the loss."""
    fall = plan.latest_level - health.latest_level
    enough = jnp.minimum(
        0.1 * (plan.saved_level - health.latest_level), 0.2 * jnp.abs(plan.latest_level)
    )
    return (look.norm > _DRIFT * plan.latest_norm) & (fall <= jnp.maximum(enough, 0))


def _compare(
    plan: Plan, health: Assessment, finite: Array, refused: Array, begins: Array
) -> tuple[Plan, Array, Array]:
    """Notes one probe. Returns whether that was the last, and whether the snapshot did better."""
    comparing = in_phase(plan, Phase.COMPARING)
    slot = comparing & (jnp.arange(_PROBES, dtype=jnp.int32) == plan.probed)
    probes = jnp.where(slot, jnp.where(finite, health.signal, jnp.inf), plan.probes)
    cured = jnp.where(plan.trouble == int(Trouble.COLLAPSED), health.silent_share < 0.2, ~refused)
    passed, probed = increment(plan.passed, comparing & cured), increment(plan.probed, comparing)

    valid = probes < jnp.inf
    level = median(probes, valid)
    spread = median(jnp.abs(jnp.where(valid, probes, 0) - level), valid) * 1.48
    # They must take back half of the rise, and by more than their own noise.
    lower = plan.level - level > jnp.maximum((plan.level - plan.saved_level) / 2, 1.5 * spread)
    mostly = 2 * passed > _PROBES
    better = jnp.where(plan.trouble == int(Trouble.DIVERGED), jnp.any(valid) & lower, mostly)
    plan = plan._replace(
        probes=probes, passed=jnp.where(begins, 0, passed), probed=jnp.where(begins, 0, probed)
    )
    return plan, comparing & (probed == _PROBES), better


def _steer_rate(plan: Plan, rewinds: Array, calm: Array) -> Plan:
    steps = increment(plan.calm, calm & (plan.rate < 1) & (plan.pace < _CALM_PACE))
    rises = steps >= plan.patience
    rate = jnp.where(rises, jnp.minimum(2 * plan.rate, 1), plan.rate)
    longer = jnp.minimum(plan.patience, 2**28) * 4
    return plan._replace(
        rate=jnp.where(rewinds, _BACK_OFF / jnp.clip(plan.pace, 1, 3) * plan.rate, rate),
        calm=jnp.where(rewinds | rises, 0, steps),
        patience=jnp.where(rewinds & plan.raised, longer, plan.patience),
        raised=~rewinds & (plan.raised | rises),
    )


def released(plan: Plan) -> Plan:
    """The plan once the user has accepted the run. A comparison under way is left to finish."""
    held = in_phase(plan, Phase.HOLDING)
    return plan._replace(
        phase=jnp.where(held, int(Phase.TRAINING), plan.phase),
        rate=jnp.where(held, 1, plan.rate),
        must_save=plan.must_save | held | in_phase(plan, Phase.TRAINING),
        excused=jnp.zeros_like(plan.excused),
        usual=jnp.zeros_like(plan.usual),
    )
