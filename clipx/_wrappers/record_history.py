"""Keeping the last steps of every metric on the device."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from clipx._base import validate
from clipx._base.types import Array, Optimizer, PyTree, Transformation
from clipx._core.scope import Scope
from clipx._record import Recorder, State, increment, revise
from clipx._record.find import RecordView, find_records

_NO_LEAVES = Scope().of_params(())


def record_history(inner: Optimizer, steps: int) -> Transformation:
    """Keeps the last `steps` values of every metric inside it, per leaf and skipped steps included.

    It takes 4 bytes per step for each scalar and each per-leaf value. Read it with `history`,
    `summary` or `clipx.plot`.

    >>> tx = clipx.record_history(clipx.report_norms(), 2)
    >>> state = tx.init(jnp.zeros(()))
    >>> for value in (1.0, 2.0, 3.0):
    ...     _, state = tx.update(jnp.float32(value), state)
    >>> clipx.history(state)
    {'step': array([1, 2]), 'grad/norm': array([2., 3.], dtype=float32)}
    """
    wrapped = validate.optimizer("inner", inner)
    steps = validate.size("steps", steps, 1)
    recorder = Recorder("record_history", "history")

    def init(params: PyTree) -> State:
        inner_state = wrapped.init(params)
        width = sum(x.size for x in _values(inner_state))
        if not width:
            raise ValueError(
                "`inner` records no metrics. Put `clipx.guard` or `clipx.report_norms` inside it."
            )
        record = recorder.new(_NO_LEAVES, {}, notes={"step": 0, "filled": 0, "position": 0})
        return State(record, {"rows": jnp.zeros((steps, width), jnp.int32)}, inner_state)

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, State]:
        record, statistics, inner_state = recorder.open(state, _NO_LEAVES)
        updates, inner_state = wrapped.update(updates, inner_state, params, **extra)
        position, rows = record.notes["position"], statistics["rows"]
        record = revise(
            record,
            step=increment(record.notes["step"]),
            filled=jnp.minimum(record.notes["filled"] + 1, len(rows)),
            position=(position + 1) % len(rows),
        )
        rows = _write(rows, position, _values(inner_state))
        return updates, State(record, {"rows": rows}, inner_state)

    return Transformation(init, update)


def columns(roots: list[RecordView]) -> Iterator[tuple[dict[str, Any], str]]:
    """Each metric as `(fields, key)`, in the order in which a row of the history holds them."""
    # By place, which unlike the order of a named tuple's fields survives an untyped restore.
    for found in sorted(roots, key=lambda found: found.place):
        for fields in (found.scalars, found.per_leaf):
            yield from ((fields, key) for key in sorted(fields))
        yield from columns(found.inside)


def _values(state: PyTree) -> list[Array]:
    return [fields[key] for fields, key in columns(find_records(state))]


@jax.jit
def _write(rows: Array, position: Array, values: list[Array]) -> Array:
    # One int32 row holds counts exactly and floats as their bits, so a step is a single write.
    words = [
        lax.bitcast_convert_type(x, jnp.int32) if x.dtype == jnp.float32 else x.astype(jnp.int32)
        for x in values
    ]
    return lax.dynamic_update_index_in_dim(rows, jnp.hstack(words), position, axis=0)
