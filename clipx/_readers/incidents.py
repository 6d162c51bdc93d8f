"""The incidents of a run, in order."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from clipx._base.types import PyTree
from clipx._readers.fetch import fetch
from clipx._readers.history import Timeline, require_records, timeline_of
from clipx._readers.rows import Namer, nonfinite_rows
from clipx._record import log
from clipx._record.codes import Happening, Trouble
from clipx._record.fields import Fields
from clipx._record.find import RecordView, walk
from clipx._record.streaks import FIRST

BY_OPTIMIZER = "made by the optimizer, and kept from the weights"


class Incident(NamedTuple):
    """One thing that went wrong, or that was done about it.

    Attributes:
      step: Where it began. For a rewind, that is the onset of the trouble behind it.
      length: For how many steps it lasted.
      kind: `"nonfinite"` or `"spike"` for refused steps. `"rewind"`, `"data_change"` or `"gave_up"`
        for a trouble that was acted on, and otherwise `"diverged"`, `"stalled"` or `"collapsed"`.
      leaves: The leaves that were non-finite, carried the spike or had died on its first step.
      detail: A sentence about it, or "". Its wording may change.
      run: Under `vmap`, the index of the run.
    """

    step: int
    length: int
    kind: str
    leaves: tuple[str, ...]
    detail: str = ""
    run: int = 0


def incidents(state: PyTree, params: PyTree = None) -> list[Incident]:
    """What went wrong in a run, oldest first, in one transfer. A streak counts as one incident.

    `autopilot` and `rewind` log their first 16 incidents and their latest 48. For other wrappers
    the list holds the refused steps within the history, and the longest non-finite streak.

    Args:
      state: An optimizer state, or anything that holds one.
      params: The tree given to `init`, for the names of the leaves.

    Returns:
      A list of `Incident`, which `pandas.DataFrame` takes as it is. For seeds under `vmap`, it
      holds the incidents of one run after another.

    Raises:
      ValueError: If `state` holds no clipx records.

    >>> tx, params = clipx.guard(optax.sgd(0.1), history=10), {"w": jnp.ones(())}
    >>> state = tx.init(params)
    >>> for value in (1.0, jnp.nan, jnp.nan, 1.0):
    ...     _, state = tx.update({"w": jnp.float32(value)}, state)
    >>> print(clipx.incidents(state, params)[0][:4])
    (1, 2, 'nonfinite', ('w',))
    """
    require_records(state)
    namer = Namer(params)
    return [
        incident._replace(run=i)
        for i, run in enumerate(fetch(state, "incidents", history=True))
        for incident in incidents_of(run.roots, timeline_of(run.roots), namer)
    ]


def incidents_of(
    roots: list[RecordView], timeline: Timeline | None, namer: Namer
) -> list[Incident]:
    records = list(walk(roots))
    if logs := [found for found in records if found.has(Fields.total)]:
        found = [incident for record in logs for incident in _logged(record, namer)]
    else:
        found = list(_from_history(timeline, namer)) if timeline else []
        for record in records:
            if record.checks and record.longest_streak and record.longest_start >= 0:
                found = _with_longest_streak(found, record, namer)
    return sorted(found, key=lambda incident: incident.step)


def _logged(record: RecordView, namer: Namer) -> Iterator[Incident]:
    names = namer(record)
    for slot in map(log.slot_of, log.kept_entries(int(record.total))):
        table, rates, rows = (record.statistics[key][slot] for key in log.FETCHED)
        entry, leaves = log.Entry(*table.tolist()), tuple(itertools.compress(names, rows))
        kind = Happening(entry.kind)
        detail = _detail(kind, entry.trouble, entry.target, rates, leaves)
        yield Incident(entry.start, entry.length, kind.name.lower(), leaves, detail)


def _detail(
    kind: Happening, trouble: int, target: int, rate: float, leaves: tuple[str, ...]
) -> str:
    if trouble == log.BY_OPTIMIZER:
        return BY_OPTIMIZER
    if kind == Happening.NONFINITE and not leaves:
        return "only the loss"
    cause = Trouble(trouble).name.lower()
    return {
        Happening.REWIND: f"{cause}; back to step {target}, step size times {rate:.2g}",
        Happening.DATA_CHANGE: f"looked {cause}, but the weights of step {target} did no better",
        Happening.GAVE_UP: f"{cause}; holding the weights of step {target}",
    }.get(kind, "")


def _from_history(timeline: Timeline, namer: Namer) -> Iterator[Incident]:
    """Each step counts once, for the outermost record that objected to it."""
    claimed = np.zeros(len(timeline.steps), bool)
    for record, reached in timeline.records():
        if not record.checks:
            continue
        bad = reached & ~record.ok
        spikes = reached & record.ok & (record.skipped if record.has(Fields.skipped) else False)
        for kind, steps in (("nonfinite", bad), ("spike", spikes)):
            for first, length in _streaks(steps & ~claimed, reached):
                leaves = tuple(itertools.compress(namer(record), record.bad_rows[first]))
                yield Incident(
                    int(timeline.steps[first]),
                    length,
                    kind,
                    leaves,
                    _unmarked(record, kind, leaves),
                )
            claimed |= steps


def _streaks(marked: np.ndarray, reached: np.ndarray) -> Iterator[tuple[int, int]]:
    """The first index and the length of each streak, among the steps that reached a record."""
    for bad, group in itertools.groupby(np.flatnonzero(reached), lambda i: marked[i]):
        if bad:
            indices = list(group)
            yield int(indices[0]), len(indices)


def _with_longest_streak(found: list[Incident], record: RecordView, namer: Namer) -> list[Incident]:
    """Adds a streak that the history lacks, or holds only the end of."""
    start, length = int(record.longest_start), int(record.longest_streak)
    if any(x.kind == "nonfinite" and x.length >= length for x in found):
        return found
    leaves = tuple(nonfinite_rows(record, namer(record), FIRST))
    others = [x for x in found if not (x.kind == "nonfinite" and start <= x.step < start + length)]
    return [
        *others,
        Incident(start, length, "nonfinite", leaves, _unmarked(record, "nonfinite", leaves)),
    ]


def _unmarked(record: RecordView, kind: str, leaves: tuple[str, ...]) -> str:
    unmarked = kind == "nonfinite" and not leaves and record.has(Fields.id_high)
    if unmarked and record.meaning.unmarked == "updates":
        return BY_OPTIMIZER
    return f"only the {record.meaning.unmarked}" if unmarked else ""
