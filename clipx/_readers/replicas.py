"""Replicas of one run under `pmap` that were each given a loss of their own."""

from typing import Any

from clipx._readers.fetch import Run
from clipx._record.fields import Field, Fields
from clipx._record.find import walk

ONE_LOSS = (
    "They share a gradient, but each was given its own `value=`. Pass `jax.lax.pmean` of the loss."
)
_DECISIONS = (Fields.skipped_steps, Fields.bad_steps, Fields.rewinds, Fields.applied)


def judge_apart(runs: list[Run]) -> bool:
    """Whether runs with the very same gradient norm have different losses."""
    norms = _values(runs, Fields.norm)
    same = len({x[:1] for x in norms}) == 1 and any(0 < x[0] < float("inf") for x in norms if x)
    return same and len(_values(runs, Fields.loss)) > 1


def have_drifted(runs: list[Run]) -> bool:
    """Whether such replicas have taken different steps."""
    acted = _values(runs, Fields.phase) != {()}
    fields = (*_DECISIONS, *[Fields.unhealthy_steps] * acted)
    return judge_apart(runs) and any(len(_values(runs, field)) > 1 for field in fields)


def _values(runs: list[Run], field: Field) -> set[tuple[Any, ...]]:
    return {tuple(x.get(field).item() for x in walk(run.roots) if x.has(field)) for run in runs}
