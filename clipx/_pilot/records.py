"""Where the policy's memory lies in the optimizer's state, and what the records show of it."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from clipx._base.types import Array, PyTree
from clipx._core.learning import as_statistics, observed
from clipx._core.norms import Norms
from clipx._core.packing import placed, stored
from clipx._core.scalars import first_of, pick
from clipx._core.scope import Leaves, Scope
from clipx._pilot.policy.measures import does, jumps, trains
from clipx._pilot.policy.memory import Action, Finding, Memory, Seen
from clipx._pilot.policy.settings import Policy
from clipx._record import State
from clipx._record.codes import Phase, Rule, Trouble, trouble_of
from clipx._record.fields import RecordView
from clipx._record.find import without_boxes
from clipx._record.write import Recorder, advance, increment

# Whether a row has had a gradient, and whether it had one on the latest finite step.
NEVER, ALIVE, SILENT = map(np.int32, range(3))
COUNTS = {"step": 0, "steps": 0}
# The memory is saved as one vector, with each field at its place here. A new field takes the next
# place, where older states hold zero. One that goes leaves its name, so no place is used again.
SLOTS = (
    *("now.level", "now.start", "now.noise", "now.slope", "now.alive", "now.even"),
    *("saved.level", "saved.start", "saved.noise", "saved.slope", "saved.alive", "saved.even"),
    *("by_loss", "values", "last", "best", "blame", "wander", "risen", "refused"),
    *("weights_norm", "proven", "top", "unsaved", "large", "edited", "rule", "doubted"),
    *("action", "jumped", "rewinds", "calm", "abandoned", "cut", "hold", "lowest"),
)
_ROOM = 64
Settled = tuple[Array, Memory, Finding]
_NAMED = jax.tree.map_with_path(lambda path, _: jax.tree_util.keystr(path)[1:], Memory())


def packed(memory: Memory, *extra: Any) -> Array:
    """Any `extra` scalars come after the room for the memory."""
    fields = {SLOTS.index(x): operator.attrgetter(x)(memory) for x in jax.tree.leaves(_NAMED)}
    return placed(fields | dict(enumerate(extra, _ROOM)), _ROOM + len(extra), np.float32)


def settled(memory: Memory, found: Finding) -> Settled:
    """The packed memory, its fields and the finding, computed once for all that reads them."""
    vector = stored(packed(memory, *found))
    pairs = zip(jnp.unstack(vector[_ROOM:]), found, strict=True)
    return vector[:_ROOM], unpacked(vector), Finding(*(x.astype(like.dtype) for x, like in pairs))


def unpacked(vector: Any) -> Memory:
    """On the device or on the host, wherever `vector` is."""
    arrays: Any = jnp if isinstance(vector, jax.Array) else np
    slots = dict(zip(SLOTS, arrays.unstack(vector, axis=-1), strict=False))
    return jax.tree.map(lambda name, like: slots[name].astype(like.dtype), _NAMED, Memory())


def memory_in(health: State | RecordView) -> Memory:
    require_current(health)
    return unpacked(without_boxes(health.statistics["memory"]))


def require_current(health: State | RecordView) -> None:
    if "memory" not in health.statistics:
        raise ValueError("An earlier release saved this state. Pass it through `clipx.upgrade`.")


def refusal(finite: Array, loss: Array | None) -> Array:
    """The `Rule` by which a step is skipped, or 0."""
    bad_loss = loss is not None and ~jnp.isfinite(loss)
    return first_of({Rule.NONFINITE_GRADIENT: ~finite, Rule.NONFINITE_LOSS: bad_loss})


def observe(step: Array, norms: Norms, loss: Array | None) -> Seen:
    """What the one read of the gradient tells."""
    finite = jnp.all(norms.finite) & (loss is None or jnp.isfinite(loss))
    alive = jnp.mean(norms.total > 0, dtype=jnp.float32)
    return Seen(step, jax.lax.stop_gradient(loss), observed(norms.joint()), ~finite, alive)


def health_statistics(rows: int) -> PyTree:
    """`gradients` counts the steps that could have shown a row's gradient."""
    memory = np.zeros(_ROOM, np.float32)
    return {"memory": memory, "rows": np.full(rows, NEVER), "gradients": np.int32(0)}


def new_health(recorder: Recorder, scope: Scope, leaves: Leaves) -> State:
    scalars = {"ok": True, "loss": 0.0, "level": 0.0, "excess": 0.0, "unhealthy_steps": 0}
    notes: dict[str, Any] = COUNTS | {"fit": True, "has_loss": False, "last_healthy": -1}
    notes |= {"trouble": 0, "onset": -1, "best_level": 0.0}
    record = recorder.new(leaves, scalars, {"dead": False}, notes, stacked=scope.sets("stacked"))
    return State(record, as_statistics(health_statistics(leaves.rows)))


def as_given(policy: Policy, memory: Memory, level: Array) -> Array:
    """`level`, in the sign that the user gave."""
    return pick(memory.by_loss, -level, level) if policy.maximize else level


def report_health(policy: Policy, state: State, judged: Settled, seen: Seen, norms: Norms) -> State:
    """The latest trouble stays on record after it is over."""
    vector, memory, found = judged
    old, rows, trouble = state.record.now, state.statistics["rows"], trouble_of(found.rule)
    # A rise that is accepted is an incident, but no alarm.
    ok = (found.rule == 0) | (found.outcome != 0) & found.fit
    now = jnp.where(norms.total > 0, ALIVE, SILENT * jnp.minimum(rows, ALIVE))
    rows = jax.lax.select(seen.refused, rows, now)
    rewarded = (seen.norm > 0) | (seen.loss is not None and seen.loss != 0)
    gradients = increment(state.statistics["gradients"], ~seen.refused & rewarded)
    onset = jnp.minimum(old.last_healthy + 1, old.step + 1 - found.lasted.astype(np.int32))
    begins = (found.rule != 0) & (old.ok | (trouble != trouble_of(old.trouble)))
    record = advance(
        state.record,
        {"dead": (rows == SILENT) & (trouble == Trouble.COLLAPSED.value)},
        ok=ok,
        loss=0 if seen.loss is None else seen.loss,
        level=as_given(policy, memory, memory.now.level),
        excess=found.excess,
        has_loss=old.has_loss | memory.by_loss,
        unhealthy_steps=increment(old.unhealthy_steps, ~ok),
        fit=found.fit,
        last_healthy=pick(
            found.fit & (memory.refused == 0), old.step, pick(begins, onset - 1, old.last_healthy)
        ),
        trouble=pick(ok, old.trouble, found.rule),
        onset=pick(begins, onset, old.onset),
        best_level=as_given(policy, memory, found.best),
    )
    return State(record, {"memory": vector, "rows": rows, "gradients": gradients})


def phase_of(memory: Memory) -> Array:
    phases = {
        Phase.TRAINING: trains(memory),
        Phase.LANDING: jumps(memory),
        Phase.STOPPED: does(memory, Action.STOP),
    }
    return first_of(phases, Phase.WAITING)
