"""Noticing NaN and Inf, and refusing the steps that hold them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from clipx._base import validate
from clipx._base.types import Array, Optimizer, PyTree, Transformation
from clipx._core.gate import gate
from clipx._core.measure import measure, offering
from clipx._core.scope import Leaves, Scope
from clipx._record import Record, Recorder, State, increment, revise

# Marks in `streak_rows` and `longest_rows`: when in a run of bad steps a row first went bad.
LATER, FIRST = 1, 2


def check_finite(
    *, name: str = "finite", mask: PyTree = None, stacked: PyTree = None, specs: PyTree = None
) -> Transformation:
    """Records which steps and leaves held NaN or Inf. Updates pass through untouched.

    It protects nothing: `skip_nonfinite` does. Read it with `metrics` or `raise_if_nonfinite`.

    >>> tx = clipx.check_finite()
    >>> _, state = tx.update(jnp.array([jnp.nan]), tx.init(jnp.zeros(1)))
    >>> print(clipx.metrics(state)["finite/bad_steps"])
    1
    """
    recorder, scope = Recorder("check_finite", name), Scope(mask, stacked, specs)

    def init(params: PyTree) -> State:
        return State(new_record(recorder, scope, scope.of_params(params)))

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, State]:
        leaves = scope.of_updates(updates)
        record = recorder.open(state, leaves).record
        bad = ~measure(leaves).finite
        return updates, State(track(record, bad, jnp.any(bad)))

    return Transformation(init, update)


def skip_nonfinite(
    inner: Optimizer,
    *,
    name: str = "finite",
    mask: PyTree = None,
    stacked: PyTree = None,
    specs: PyTree = None,
) -> Transformation:
    """Skips every step whose gradient holds NaN or Inf, and records it as `check_finite` does.

    A skip emits zeros for all leaves and leaves the state of `inner` bit for bit as it was, so
    moments, weight decay and schedules do not move. It never gives up: to stop a run that does not
    recover, call `raise_if_nonfinite`. The inner state keeps the dtypes that `init` gave it.

    >>> tx = clipx.skip_nonfinite(optax.adam(0.1))
    >>> updates, state = tx.update(jnp.array([jnp.nan, 1.0]), tx.init(jnp.zeros(2)))
    >>> print(updates, optax.tree.get(state, "count"))
    [0. 0.] 0
    """
    wrapped = validate.optimizer("inner", inner)
    recorder, scope = Recorder("skip_nonfinite", name), Scope(mask, stacked, specs)

    def init(params: PyTree) -> State:
        with scope.handed_down(params):
            inner_state = wrapped.init(params)
        return State(new_record(recorder, scope, scope.of_params(params)), (), inner_state)

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, State]:
        leaves = scope.of_updates(updates)
        state = recorder.open(state, leaves)
        norms = measure(leaves)
        ok = jnp.all(norms.finite)
        with scope.handed_down(updates), offering(leaves, norms):
            updates, inner_state = gate(ok, wrapped, updates, state.inner_state, params, extra)
        return updates, State(track(state.record, ~norms.finite, ~ok), (), inner_state)

    return Transformation(init, update)


def new_record(
    recorder: Recorder,
    scope: Scope,
    leaves: Leaves,
    scalars: Mapping[str, Any] | None = None,
    notes: Mapping[str, Any] | None = None,
) -> Record:
    """A record that `track` can write to, with further fields of the caller's."""
    counts = {"ok": True, "bad_steps": 0, "streak": 0, "longest_streak": 0, "streak_start": -1}
    runs = {
        "step": 0,
        "steps": 0,
        "longest_start": -1,
        "streak_rows": np.zeros(leaves.rows, np.uint8),
        "longest_rows": np.zeros(leaves.rows, np.uint8),
        "bad_counts": np.zeros(leaves.rows, np.int32),
    }
    return recorder.new(
        leaves,
        {**counts, **(scalars or {})},
        {"bad": False},
        {**runs, **(notes or {})},
        stacked=scope.sets("stacked"),
    )


@jax.jit
def track(record: Record, bad_rows: Array, bad: Array) -> Record:
    """Counts one step. The longest run is kept whole, so that a late poll still finds it."""
    old = record.scalars | record.notes
    bad_rows &= bad
    first = bad & (old["streak"] == 0)
    streak = jnp.where(bad, increment(old["streak"]), 0)
    start = jnp.where(first, old["step"], old["streak_start"])
    marks = bad_rows.astype(jnp.uint8)
    rows = jnp.where(first, FIRST * marks, jnp.maximum(old["streak_rows"], LATER * marks))
    longest = bad & (streak >= old["longest_streak"])
    return revise(
        record,
        {"bad": bad_rows},
        ok=~bad,
        step=increment(old["step"]),
        steps=increment(old["steps"]),
        bad_steps=increment(old["bad_steps"], bad),
        bad_counts=increment(old["bad_counts"], bad_rows),
        streak=streak,
        streak_start=start,
        streak_rows=rows,
        longest_streak=jnp.where(longest, streak, old["longest_streak"]),
        longest_start=jnp.where(longest, start, old["longest_start"]),
        longest_rows=jnp.where(longest, rows, old["longest_rows"]),
    )
