"""Putting names to the rows of a record."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np

from clipx._base.paths import flatten_with_paths, is_hole, leaf_names, trained_part
from clipx._base.types import PyTree
from clipx._core.scope import Scope
from clipx._record.fields import Fields
from clipx._record.find import RecordView
from clipx._record.streaks import FIRST
from clipx._record.write import leaf_ids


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
            names.append(_row_name(name, layer))
        return names


def rows_by_hash(found: RecordView, params: PyTree, stacked: PyTree) -> tuple[list[str], Any]:
    """Every row that `params` could have, with values looked up by hash on the device.

    This stands in for `Namer` inside `jit`, where the identities of the rows cannot be read.
    """
    layered = found.has(Fields.layer)
    if layered and stacked is None:
        raise ValueError(
            f"{found.name!r} records stacked layers. Inside `jit`, pass the same `stacked=` to "
            "`metrics`, or call it outside."
        )
    leaves = Scope(stacked=stacked if layered else None).of_params(params)
    rows = [
        (name, layer)
        for name, layout in zip(leaves.names, leaves.layouts, strict=True)
        for layer in (range(layout.layers) if layout.layers else [-1])
    ]
    if found.id_high.shape[-1] > max(len(rows), 1):
        raise ValueError(f"`params` has fewer leaves than the tree that {found.name!r} recorded.")
    ids = leaf_ids([name for name, _ in rows])
    wanted = {"id_high": ids[:, 0], "id_low": ids[:, 1]}
    if layered:
        wanted["layer"] = np.array([layer for _, layer in rows], np.int32)
    match: Any = True
    for key, column in wanted.items():
        stored = found.notes[key].reshape(-1, found.notes[key].shape[-1])[:1]
        match = match & (stored == column[:, None])
    index, covered = jnp.argmax(match, axis=1), jnp.any(match, axis=1)
    vectors = {}
    for field, x in found.per_leaf.items():
        taken = x[..., index]
        missing = False if x.dtype == bool else jnp.nan
        vectors[field] = jnp.where(jnp.broadcast_to(covered, taken.shape), taken, missing)
    return [_row_name(name, layer) for name, layer in rows], vectors


def _row_name(name: str, layer: int) -> str:
    return name if layer < 0 else f"{name}/{layer}"


def row_ids(found: RecordView) -> list[tuple[int, int, int]]:
    """The two halves of each row's hash, and its layer (-1 for a whole leaf)."""

    def column(x: Any) -> list[int]:
        return np.reshape(x, (-1, np.shape(x)[-1]))[0].tolist()  # `vmap` adds leading axes.

    high, low = column(found.id_high), column(found.id_low)
    layers = column(found.layer) if found.has(Fields.layer) else [-1] * len(high)
    return list(zip(high, low, layers, strict=True))


def nonfinite_rows(found: RecordView, names: list[str], when: int = FIRST) -> list[str]:
    """The rows that went non-finite on the first step of the longest run, or `LATER` in it."""
    return list(itertools.compress(names, found.longest_rows == when))


def quoted(name: str, width: int = 120) -> str:
    """A name of readable length. Quoting keeps a newline in it from starting a line."""
    return repr(name if len(name) <= width else f"{name[: width // 3]}...{name[-width // 2 :]}")


def listing(names: list[str], most: int = 5) -> str:
    """A readable number of names."""
    shown = ", ".join(map(quoted, names[:most]))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
