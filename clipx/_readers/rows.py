"""Putting names to the rows of a record."""

import itertools
from typing import Any

import numpy as np

from clipx._base.paths import flatten_with_paths, is_hole, leaf_names, trained_part
from clipx._base.types import PyTree
from clipx._record import leaf_ids
from clipx._record.find import RecordView
from clipx._wrappers.skip import FIRST


class Namer:
    """Names rows after the leaves of `params`, or by their position if there are none."""

    def __init__(self, params: PyTree) -> None:
        self._table: dict[tuple[int, ...], str] | None = None
        if params is not None:
            paths, flat, _ = flatten_with_paths(trained_part(params))
            names = leaf_names(paths)
            self._table = {
                tuple(key): name
                for key, name, x in zip(leaf_ids(names).tolist(), names, flat, strict=True)
                if not is_hole(x)
            }

    def __call__(self, found: RecordView) -> list[str]:
        """The names of the rows of a record whose identities are on the host."""
        ids = row_ids(found)
        if ids == [(0, 0, -1)]:  # The placeholder row of an empty tree.
            return []
        if self._table is None:
            return [f"leaf {i}" for i in range(len(ids))]
        names = []
        for high, low, layer in ids:
            name = self._table.get((high, low))
            if name is None:
                raise ValueError(
                    f"`params` is not the tree that {found.name!r} recorded: leaves are missing or "
                    "have other names. Pass the same tree that was given to `init`."
                )
            names.append(name if layer < 0 else f"{name}/{layer}")
        return names


def row_ids(found: RecordView) -> list[tuple[int, int, int]]:
    """The two halves of each row's hash, and its layer (-1 for a whole leaf)."""

    def column(x: Any) -> list[int]:
        return np.reshape(x, (-1, np.shape(x)[-1]))[0].tolist()  # `vmap` adds leading axes.

    high, low = column(found.notes["id_high"]), column(found.notes["id_low"])
    layers = column(found.notes["layer"]) if "layer" in found.notes else [-1] * len(high)
    return list(zip(high, low, layers, strict=True))


def nonfinite_rows(found: RecordView, names: list[str], when: int = FIRST) -> list[str]:
    """The rows that went non-finite on the first step of the longest run, or `LATER` in it."""
    return list(itertools.compress(names, found.notes["longest_rows"] == when))


def quoted(name: str, width: int = 120) -> str:
    """A name of readable length. Quoting keeps a newline in it from starting a line."""
    return repr(name if len(name) <= width else f"{name[: width // 3]}...{name[-width // 2 :]}")


def listing(names: list[str], most: int = 5) -> str:
    """A readable number of names."""
    shown = ", ".join(map(quoted, names[:most]))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
