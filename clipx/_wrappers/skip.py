"""The skeleton of every wrapper that can refuse a step. A new skip only supplies its judge."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from clipx._base import validate
from clipx._base.types import Array, Optimizer, PyTree, Transformation
from clipx._core.gate import gate
from clipx._core.measure import measure, offering
from clipx._core.norms import Norms
from clipx._core.scope import Leaves, Scope
from clipx._record import Record, State
from clipx._record.streaks import new_streak_record
from clipx._record.write import Recorder


class Evidence(NamedTuple):
    """What a judge sees. `loss` is None unless the skip reads it and `update` was given one."""

    leaves: Leaves
    norms: Norms
    loss: Array | None
    record: Record
    statistics: PyTree


class Verdict(NamedTuple):
    """What a judge decides. One that changes the gradient returns it with its norms."""

    accepted: Array
    record: Record
    statistics: PyTree = ()
    changed: tuple[PyTree, Norms] | None = None


def skip_transformation(
    inner: Optimizer,
    recorder: Recorder,
    scope: Scope,
    judge: Callable[[Evidence], Verdict],
    *,
    scalars: Mapping[str, Any] | None = None,
    notes: Mapping[str, Any] | None = None,
    start: Callable[[], PyTree] = tuple,
    reads_loss: bool = False,
    inner_params: Callable[[PyTree], PyTree] = lambda params: params,
) -> Transformation:
    """Runs `inner` on the steps that `judge` accepts.

    Args:
      inner: The optimizer to protect.
      recorder: The kind and the name of the record. The kind needs a row in `KINDS`.
      scope: The leaves that the judge sees.
      judge: Decides on each step, and must call `track_streaks` on the record.
      scalars: The first values of the skip's own metrics.
      notes: The first values of what else it keeps in its record.
      start: Returns its first statistics.
      reads_loss: Whether the judge gets the `value=` of `update`.
      inner_params: Makes the parameters that `inner` gets from the user's.
    """
    wrapped = validate.optimizer("inner", inner)

    def init(params: PyTree) -> State:
        record = new_streak_record(recorder, scope, scope.of_params(params), scalars, notes)
        with scope.handed_down(params):
            return State(record, start(), wrapped.init(inner_params(params)))

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, State]:
        leaves = scope.of_updates(updates)
        record, statistics, inner_state = recorder.open(state, leaves)
        loss = extra.get("value") if reads_loss else None
        if loss is not None:
            loss = scope.shared_scalar("value", loss, updates)
        norms = measure(leaves)
        verdict = judge(Evidence(leaves, norms, loss, record, statistics))
        if verdict.changed:
            updates, norms = verdict.changed
            leaves = scope.of_updates(updates)
        with scope.handed_down(updates), offering(leaves, norms):
            updates, inner_state = gate(
                verdict.accepted, wrapped, updates, inner_state, params, extra
            )
        return updates, State(verdict.record, verdict.statistics, inner_state)

    return Transformation(init, update)
