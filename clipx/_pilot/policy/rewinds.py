"""When to take a snapshot, when to go back to it, and what to do with the step size.

A rise of the loss may come from the weights or from the data. To tell which, the weights are
swapped with the snapshot's for a few steps. If those do no better on today's batches, they are
swapped back.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

from clipx._base.types import Array
from clipx._pilot.policy import detector
from clipx._pilot.policy.detector import Assessment, Track
from clipx._pilot.policy.messages import Action, Decision, Look, Observation
from clipx._pilot.policy.scalars import first_of, median
from clipx._pilot.policy.settings import Policy
from clipx._record.codes import Happening, Phase, Rule, Trouble, trouble_of
from clipx._record.write import increment

# A run that is past its first steps and moves slowly is looked at this many times less often,
# since each look reads the whole state.
_SLOWER, _FIRST_STEPS = 2.5, 100
_PROBES = 5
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
    """What a rewind remembers."""

    phase: Any = np.int32(Phase.TRAINING)
    rate: Any = np.float32(1)
    looks: Any = np.True_  # Whether the next step is to bring a look at the weights.
    age: Any = np.int32(0)  # Steps since the weights were last looked at.
    must_save: Any = np.True_  # The buffer holds no snapshot.
    saved_at: Any = np.int32(0)
    saved_norm: Any = np.float32(0)
    saved_level: Any = np.float32(0)
    saved_live: Any = np.float32(0)
    latest_norm: Any = np.float32(0)  # At the last look.
    latest_level: Any = np.float32(0)
    was_fast: Any = np.False_  # It was rewound for its pace, and has not slowed down since.
    most_live: Any = np.float32(0)
    dying_steps: Any = np.int32(0)
    pace: Any = np.float32(0)
    starts_small: Any = np.False_
    calm: Any = np.int32(0)
    waits: Any = np.int32(1)  # How many times `patience` the step size waits before it rises.
    raised: Any = np.False_  # The rate has risen since the last rewind.
    in_a_row: Any = np.int32(0)  # Rewinds since the run was last calm.
    excused: Any = np.False_  # The stall that is under way has been blamed on the data.
    usual: Any = np.float32(0)  # The size of the first level that was not zero.
    # What the latest alarm was for, and what the snapshot's weights gave on the steps after it.
    rule: Any = np.int32(0)
    onset: Any = np.int32(0)
    level: Any = np.float32(0)
    probes: Any = np.zeros(_PROBES, np.float32)
    passed: Any = np.int32(0)
    probed: Any = np.int32(0)


def _in_phase(plan: Plan, phase: Phase) -> Array:
    return plan.phase == int(phase)


def wants_look(plan: Plan) -> Array:
    return plan.looks & _in_phase(plan, Phase.TRAINING)


def nonfinite_state(look: Look) -> Array:
    return look.spoiled


def dying_units(plan: Plan) -> Array:
    return plan.dying_steps >= _CONFIRMATIONS


def fast_weights(plan: Plan, health: Assessment, look: Look) -> Array:
    """The weights move so fast that they do themselves harm."""
    outgrown = look.norm > _ORDINARY_GROWTH * look.ordinary
    harm = health.overshot | (outgrown & _adrift(plan, health, look))
    # A run that was rewound for its pace needs no second proof that a fast one harms it.
    growing = outgrown & (look.norm > _STILL_GROWING * plan.latest_norm)
    return (plan.pace > _WILD_PACE) & harm | plan.was_fast & (plan.pace > _FAST_PACE) & growing


def too_far_to_swap(plan: Plan, look: Look) -> Array:
    floor = jnp.where(plan.starts_small, 10 * _LEAST_NORM, 0)
    return (look.norm > _SWAPPABLE_GROWTH * jnp.maximum(plan.saved_norm, floor)) | ~look.swappable


def act(
    policy: Policy, plan: Plan, seen: Observation, health: Assessment, decision: Decision
) -> tuple[Plan, Decision]:
    look, step, status = seen.look, seen.step, health.status
    refused = decision.refusal.rule != 0
    training, looked = _in_phase(plan, Phase.TRAINING), wants_look(plan)
    can_act = looked & ~plan.must_save

    plan = _follow_pace(plan, look, can_act, refused, step)
    reckless = fast_weights(plan, health, look)
    harm = first_of(
        {
            Rule.DYING_UNITS: dying_units(plan),
            Rule.NONFINITE_STATE: nonfinite_state(look),
            Rule.FAST_WEIGHTS: reckless,
        }
    )
    in_trouble = (status.rule != 0) & ~plan.excused
    troubled = can_act & in_trouble
    jumps = can_act & (harm != 0) | troubled & too_far_to_swap(plan, look)
    swaps = troubled & ~jumps
    alarm = jumps | swaps
    plan = plan._replace(
        rule=jnp.where(alarm, jnp.where(troubled, status.rule, harm), plan.rule),
        onset=jnp.where(alarm, jnp.where(troubled, status.onset, step - plan.age), plan.onset),
        level=jnp.where(alarm, health.latest_level, plan.level),
        usual=jnp.where((plan.usual == 0) & status.fit, jnp.abs(status.level), plan.usual),
    )

    plan, tested, better, scored = _compare(plan, health, seen.finite, refused, swaps)
    wild = tested & ~better & (plan.level > _WILDEST_DATA * plan.usual) & (plan.usual > 0)
    adopts, swaps_back = tested & (better | wild), tested & ~better & ~wild
    rewinds = jumps | adopts
    spent = (plan.rate <= policy.min_rate_scale) & (policy.back_off < 1)
    gives_up = wild | rewinds & (spent | (plan.in_a_row >= policy.max_rewinds))
    plan = _steer_rate(policy, plan, rewinds & ~gives_up, calm=training & status.fit)

    good = health.at_best & (plan.dying_steps == 0) & (plan.pace <= _WILD_PACE)
    saves = looked & ~alarm & (plan.must_save | good)
    action = first_of(
        {
            Action.JUMP: jumps | _in_phase(plan, Phase.LANDING) | _in_phase(plan, Phase.HOLDING),
            Action.SWAP: swaps,
            Action.SWAP_BACK: swaps_back,
            Action.ADOPT: adopts,
            Action.WAIT: ~training,
            Action.SAVE: saves,
        }
    )
    busy = ~training | alarm
    decision = decision._replace(
        status=status._replace(
            rule=jnp.where(busy, plan.rule, status.rule),
            onset=jnp.where(busy, plan.onset, status.onset),
            fit=status.fit & ~busy,
            level=jnp.where(busy, plan.level, status.level),
        ),
        action=action,
        rate=plan.rate,
        alarm=alarm,
        outcome=first_of(
            {
                Happening.GAVE_UP: gives_up,
                Happening.REWIND: rewinds,
                Happening.DATA_CHANGE: swaps_back,
            }
        ),
        snapshot_level=jnp.where(tested, scored, jnp.inf),
    )
    regular = looked & (plan.dying_steps == 0)
    live = jnp.where(saves & ~refused, look.live, plan.saved_live)
    stays = jnp.where(_in_phase(plan, Phase.LANDING) | tested, int(Phase.TRAINING), plan.phase)
    plan = plan._replace(
        phase=first_of(
            {Phase.HOLDING: gives_up, Phase.LANDING: jumps, Phase.COMPARING: swaps}, stays
        ),
        age=jnp.where(regular | ~training, 0, plan.age + 1),
        must_save=swaps_back | (plan.must_save & ~saves),
        saved_at=jnp.where(saves, step, plan.saved_at),
        saved_norm=jnp.where(saves, look.norm, plan.saved_norm),
        saved_level=jnp.where(saves, status.level, plan.saved_level),
        saved_live=live,
        was_fast=jnp.where(
            can_act, reckless | (plan.was_fast & (plan.pace > _CALM_PACE)), plan.was_fast
        ),
        latest_norm=jnp.where(
            rewinds, plan.saved_norm, jnp.where(regular, look.norm, plan.latest_norm)
        ),
        latest_level=jnp.where(
            rewinds, plan.saved_level, jnp.where(regular, health.latest_level, plan.latest_level)
        ),
        most_live=jnp.where(alarm, live, jnp.maximum(plan.most_live, live)),
        dying_steps=jnp.where(alarm, 0, plan.dying_steps),
        starts_small=plan.starts_small | (saves & (look.norm < _LEAST_NORM)),
        # While no step is finite there is nothing more to learn, so the test is not repeated.
        excused=jnp.where(
            tested,
            swaps_back & _is(plan, Trouble.STALLED) & ~jnp.any(plan.probes < jnp.inf),
            plan.excused & (status.rule != 0),
        ),
    )
    slow = (plan.pace < _SLOW_PACE) & (plan.saved_at >= _FIRST_STEPS)
    every = policy.snapshot_every
    due = plan.age + 1 >= jnp.where(slow, min(int(_SLOWER * every), 2**31 - 1), every)
    looks = due | plan.must_save | (plan.dying_steps > 0) | (in_trouble & ~busy)
    return plan._replace(looks=looks), decision


def settled(track: Track, plan: Plan, outcome: Array, step: Array) -> Track:
    """The detector starts afresh from the outcome of an alarm."""
    accepted = (outcome == int(Happening.DATA_CHANGE)) & ~plan.excused
    track = optax.tree.where(accepted, detector.after_data_change(track, step, plan.level), track)
    rewound = outcome == int(Happening.REWIND)
    return optax.tree.where(rewound, detector.after_rewind(track, step, plan.saved_level), track)


def _is(plan: Plan, trouble: Trouble) -> Array:
    return trouble_of(plan.rule) == int(trouble)


def _follow_pace(plan: Plan, look: Look, can_act: Array, refused: Array, step: Array) -> Plan:
    """Notes the pace, and whether it is killing units."""
    # An old snapshot is further away, as at the end of a longer random walk.
    intervals = jnp.maximum((step - plan.saved_at).astype(jnp.float32) / 20, 1)
    # Weights that start small grow to an ordinary size in any healthy run, often on a plateau.
    size = jnp.maximum(plan.saved_norm, look.ordinary)
    pace = look.distance / jnp.where(size > 0, size, 1) / jnp.sqrt(intervals)
    pace = jnp.where(plan.starts_small, 0, jnp.where(jnp.isnan(pace), jnp.inf, pace))
    pace = jnp.where(can_act, pace, plan.pace)
    fewer = ~refused & (look.live > 0) & (look.live < _SURVIVORS * plan.most_live)
    doubts = jnp.where(can_act & fewer & (pace > _FAST_PACE), plan.dying_steps + 1, 0)
    return plan._replace(pace=pace, dying_steps=doubts)


def _adrift(plan: Plan, health: Assessment, look: Look) -> Array:
    """Whether the weights have gone on growing since the last look, for no fall in the loss."""
    fall = plan.latest_level - health.latest_level
    enough = jnp.minimum(
        0.1 * (plan.saved_level - health.latest_level), 0.2 * jnp.abs(plan.latest_level)
    )
    return (look.norm > _DRIFT * plan.latest_norm) & (fall <= jnp.maximum(enough, 0))


def _compare(
    plan: Plan, health: Assessment, finite: Array, refused: Array, begins: Array
) -> tuple[Plan, Array, Array, Array]:
    """Notes one probe. Returns whether it was the last, and how the snapshot did."""
    comparing = _in_phase(plan, Phase.COMPARING)
    slot = comparing & (jnp.arange(_PROBES, dtype=jnp.int32) == plan.probed)
    probes = jnp.where(slot, jnp.where(finite, health.signal, jnp.inf), plan.probes)
    cured = jnp.where(_is(plan, Trouble.COLLAPSED), ~health.silent, ~refused)
    passed, probed = increment(plan.passed, comparing & cured), increment(plan.probed, comparing)

    valid = probes < jnp.inf
    level = median(probes, valid)
    spread = median(jnp.abs(jnp.where(valid, probes, 0) - level), valid) * 1.48
    # They must take back half of the rise, and by more than their own noise.
    lower = plan.level - level > jnp.maximum((plan.level - plan.saved_level) / 2, 1.5 * spread)
    mostly = 2 * passed > _PROBES
    better = jnp.where(_is(plan, Trouble.DIVERGED), jnp.any(valid) & lower, mostly)
    plan = plan._replace(
        probes=probes, passed=jnp.where(begins, 0, passed), probed=jnp.where(begins, 0, probed)
    )
    return plan, comparing & (probed == _PROBES), better, jnp.where(jnp.any(valid), level, jnp.inf)


def _steer_rate(policy: Policy, plan: Plan, rewinds: Array, calm: Array) -> Plan:
    owing = (plan.rate < 1) | (plan.in_a_row > 0)
    steps = increment(plan.calm, calm & owing & (plan.pace < _CALM_PACE))
    rises = steps // plan.waits >= policy.patience
    rate = jnp.where(rises, jnp.minimum(2 * plan.rate, 1), plan.rate)
    cut = policy.back_off / jnp.clip(plan.pace, 1, 3) if policy.back_off < 1 else 1
    return plan._replace(
        rate=jnp.where(rewinds, jnp.maximum(cut * plan.rate, policy.min_rate_scale), rate),
        calm=jnp.where(rewinds | rises, 0, steps),
        waits=jnp.where(rewinds & plan.raised, jnp.minimum(plan.waits, 2**20) * 4, plan.waits),
        raised=~rewinds & (plan.raised | rises),
        in_a_row=jnp.where(rises, 0, increment(plan.in_a_row, rewinds)),
    )


def released(plan: Plan) -> Plan:
    """The plan once the user has accepted the run. A comparison under way is left to finish."""
    held = _in_phase(plan, Phase.HOLDING)
    return plan._replace(
        phase=jnp.where(held, int(Phase.TRAINING), plan.phase),
        rate=jnp.where(held, 1, plan.rate),
        must_save=plan.must_save | held | _in_phase(plan, Phase.TRAINING),
        looks=jnp.ones_like(plan.looks),
        in_a_row=jnp.zeros_like(plan.in_a_row),
        excused=jnp.zeros_like(plan.excused),
        usual=jnp.zeros_like(plan.usual),
    )
