"""Keeping the last steps of every metric on the device."""

from typing import Any

import jax.numpy as jnp

from clipx._base import validate
from clipx._base.types import Optimizer, PyTree, Transformation
from clipx._core.scope import Scope
from clipx._record import State
from clipx._record.ring import row_values, write_row
from clipx._record.write import Recorder, increment, revise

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
        width = sum(x.size for x in row_values(inner_state))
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
        position, rows = record.now.position, statistics["rows"]
        record = revise(
            record,
            step=increment(record.now.step),
            filled=jnp.minimum(record.now.filled + 1, len(rows)),
            position=(position + 1) % len(rows),
        )
        rows = write_row(rows, position, row_values(inner_state))
        return updates, State(record, {"rows": rows}, inner_state)

    return Transformation(init, update)
