"""What all clips share: their counters, and the step of a clip by norm."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from clipx._base import dtypes
from clipx._base.types import Array, Limit, PyTree, Transformation
from clipx._core.measure import measure
from clipx._core.norms import Norms, norms_along
from clipx._core.rescale import clip_factor, rescale_rows, usable_limit
from clipx._core.scope import Leaves, Scope
from clipx._record import Record, State
from clipx._record.write import Recorder, advance, increment, revise


class Outcome(NamedTuple):
    """What a clip did in one step."""

    values: list[Array]
    clipped: Array
    finite: Array
    scalars: Mapping[str, Array]
    per_leaf: Mapping[str, Array] | None = None
    statistics: PyTree = ()


def new_record(
    recorder: Recorder,
    leaves: Leaves,
    scalars: Mapping[str, Any],
    per_leaf: Mapping[str, Any] | None = None,
    *,
    stacked: bool = False,
) -> Record:
    scalars = {"clipped": False, "clipped_steps": 0, "clip_rate": 0.0, **scalars}
    notes = {"step": 0, "steps": 0, "finite_steps": 0}
    return recorder.new(leaves, scalars, per_leaf, notes, stacked=stacked)


@jax.jit
def count_step(record: Record, clipped: Array, finite: Array) -> Record:
    clipped_steps = increment(record.now.clipped_steps, clipped & finite)
    finite_steps = increment(record.now.finite_steps, finite)
    rate = clipped_steps.astype(jnp.float32) / jnp.maximum(finite_steps, 1).astype(jnp.float32)
    return advance(
        record,
        clipped=clipped,
        clipped_steps=clipped_steps,
        clip_rate=rate,
        finite_steps=finite_steps,
    )


def clip_transformation(
    recorder: Recorder,
    scope: Scope,
    act: Callable[[Leaves, State, PyTree], Outcome],
    scalars: Mapping[str, Any],
    *,
    per_leaf: bool = False,
    start: Callable[[Leaves], PyTree] = lambda _: (),
) -> Transformation:
    """A clip from `act(leaves, state, params)`, its own metrics, and its first statistics."""

    def init(params: PyTree) -> State:
        leaves = scope.of_params(params)
        vectors = {"norm": 0.0, "clipped": False} if per_leaf else None
        record = new_record(recorder, leaves, scalars, vectors, stacked=scope.sets("stacked"))
        return State(record, start(leaves))

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, State]:
        leaves = scope.of_updates(updates)
        state = recorder.open(state, leaves, lambda: start(leaves))
        outcome = act(leaves, state, params)
        record = count_step(state.record, outcome.clipped, outcome.finite)
        record = revise(record, outcome.per_leaf, **outcome.scalars)
        return leaves.replace(outcome.values), State(record, outcome.statistics)

    return Transformation(init, update)


def limit_at(limit: Limit, step: Array, dtype: Any) -> Array:
    """The value of a number or a schedule at `step`."""
    value = dtypes.scalar(limit(step) if callable(limit) else limit, dtype)
    if jnp.ndim(value):
        raise ValueError(f"A schedule must return a scalar, got shape {value.shape}.")
    return value


NORM_METRICS = {"norm": 0.0, "clipped_norm": 0.0}


def clip_whole(leaves: Leaves, norm: Norms, limit: Array) -> Outcome:
    """Clips all rows by their joint norm."""
    factor, over = clip_factor(norm, limit)
    limit = usable_limit(limit)
    return Outcome(
        rescale_rows(leaves.values, leaves.layouts, factor),
        over,
        norm.finite,
        {
            "norm": norm.value,
            "clipped_norm": jnp.where(over, limit, norm.value),
            "threshold": limit,
        },
    )


def clip_rows(leaves: Leaves, norms: Norms, limit: Array, unit: Any = 1) -> Outcome:
    """Clips each row so that its norm, in multiples of `unit`, is within `limit`."""
    factor, over = clip_factor(norms.times(1 / unit), limit)
    return Outcome(
        rescale_rows(leaves.values, leaves.layouts, factor),
        jnp.any(over),
        jnp.all(norms.finite),
        before_and_after(norms, over, usable_limit(limit) * unit),
        {"norm": norms.value, "clipped": over},
    )


@jax.jit
def before_and_after(norms: Norms, over: Array, limit: Array) -> dict[str, Array]:
    """The global norm, before and after the parts that were `over` were brought to `limit`."""
    limited = norms_along(jnp.where(over, limit, 0), norms.ord, (), norms.total.dtype)
    after = jax.tree.map(lambda new, old: jnp.where(over, new, old), limited, norms)
    return {"norm": norms.joint().value, "clipped_norm": after.joint().value}


def is_finite(leaves: Leaves) -> Array:
    return jnp.all(measure(leaves).finite)
