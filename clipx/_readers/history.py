"""Reading the recorded history on the host."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from clipx._base.types import PyTree
from clipx._readers.fetch import fetch_one
from clipx._readers.rows import Namer, row_ids
from clipx._record.fields import Fields
from clipx._record.find import RecordView, find_records, refused, walk, with_reached
from clipx._record.ring import read_rows

ADD_HISTORY = (
    "Pass `history=1000` to `clipx.guard`, or wrap the optimizer in `clipx.record_history`."
)


@dataclasses.dataclass(frozen=True)
class Timeline:
    """Records whose metrics have a leading axis of steps, oldest first."""

    steps: np.ndarray
    roots: list[RecordView]

    def records(self) -> Iterator[tuple[RecordView, np.ndarray]]:
        """Each record, and the steps that reached it. On the others it repeats an old value."""
        return with_reached(self.roots, np.ones(len(self.steps), bool))

    def with_norms(self, *, per_leaf: bool) -> tuple[RecordView, np.ndarray] | None:
        """The outermost record of the global norm, or of each leaf's."""
        for found, reached in self.records():
            if found.has(Fields.row_norms if per_leaf else Fields.norm):
                return found, reached
        return None

    def rows(self, namer: Namer) -> tuple[list[str], np.ndarray, np.ndarray] | None:
        """The names of all rows, their norms by step, and the steps on which all were measured.

        Guards side by side, as in `optax.partition`, each see some of the rows. A row's norms come
        from the outermost record that has them.
        """
        columns: dict[tuple[int, int, int], tuple[str, np.ndarray]] = {}
        measured = np.ones(len(self.steps), bool)
        for found, reached in self.records():
            if found.has(Fields.row_norms):
                seen = {key[:2] for key in columns}
                rows = zip(row_ids(found), namer(found), found.row_norms.T, strict=False)
                if new := {key: (name, x) for key, name, x in rows if key[:2] not in seen}:
                    columns |= new
                    measured &= reached
        if not columns:
            return None
        names, norms = zip(*columns.values(), strict=True)
        return namer.unique(list(names)), np.stack(norms, 1).astype(np.float64), measured

    @property
    def skipped(self) -> np.ndarray:
        return np.zeros(len(self.steps), bool) | refused(self.roots)


def history(state: PyTree, params: PyTree = None) -> dict[str, np.ndarray]:
    """The recorded steps of every metric as NumPy arrays, oldest first, in one transfer.

    The keys are those of `metrics`, and `"step"`, which counts from 0. `pandas.DataFrame` takes
    the result as it is. On a skipped step, records inside the skip repeat their last values.
    """
    timeline = fetch_timeline(state, "history")
    result, namer = {"step": timeline.steps}, Namer(params)
    for found in walk(timeline.roots):
        if found.name:
            result |= {found.key(field): x for field, x in found.scalars.items()}
        if params is not None and found.per_leaf:
            names = namer(found)
            for field, x in found.per_leaf.items():
                result |= {f"{found.key(field)}/{name}": x[:, i] for i, name in enumerate(names)}
    return result


def require_records(state: PyTree) -> None:
    if not find_records(state):
        raise ValueError(
            "`state` holds no clipx records. Wrap the optimizer in "
            "`clipx.guard(..., history=1000)`, and pass its state."
        )


def fetch_timeline(state: PyTree, caller: str) -> Timeline:
    require_records(state)
    timeline = timeline_of(fetch_one(state, caller, history=True).roots)
    if timeline is None:
        raise ValueError(f"`state` keeps no history. {ADD_HISTORY}")
    return timeline


def timeline_of(roots: list[RecordView]) -> Timeline | None:
    """The history in fetched records. Of several side by side, the steps that all of them hold."""
    keepers = list(_outermost_keepers(roots))
    if not keepers:
        return None
    spans = [np.arange(k.step - k.filled, k.step) for k in keepers]
    steps = functools.reduce(np.intersect1d, spans).astype(np.int64)
    return Timeline(steps, [found for keeper in keepers for found in read_rows(keeper, steps)])


def _outermost_keepers(roots: list[RecordView]) -> Iterator[RecordView]:
    for found in roots:
        if found.has(Fields.filled):
            yield found
        else:
            yield from _outermost_keepers(found.inside)
