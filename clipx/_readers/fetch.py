"""Bringing records to the host: one transfer, and nothing but clipx's own arrays."""

import dataclasses
from typing import Any

import jax
import numpy as np

from clipx._base import mesh
from clipx._base.types import PyTree, is_traced
from clipx._record.find import RecordView, find_records, unbox, walk


def fetch(state: PyTree, caller: str, *, history: bool = False) -> list[list[RecordView]]:
    """The records in `state` as NumPy values: one list for each run that `vmap` or `pmap` holds."""
    roots = find_records(state)
    records = list(walk(roots))
    for found in records:
        keys = found.meaning.fetched if history else ()
        found.statistics = {key: unbox(found.statistics[key]) for key in keys}
    parts = [(f.scalars, f.per_leaf, f.notes, f.statistics) for f in records]
    if any(is_traced(x) for x in jax.tree.leaves(parts)):
        raise TypeError(f"`{caller}` reads on the host. Call it outside `jit`, on the new state.")
    parts = jax.device_get(jax.tree.map(_addressable, parts))
    for found, part in zip(records, jax.tree.map(np.asarray, parts), strict=True):
        found.scalars, found.per_leaf, found.notes, found.statistics = part

    shapes = {np.shape(x) for found in records for x in found.scalars.values()}
    if len(shapes) > 1:
        raise ValueError(f"`state` mixes runs of the batch shapes {sorted(shapes)}. Pass one.")
    return [_member(roots, index) for index in np.ndindex(shapes.pop() if shapes else ())]


def fetch_one(state: PyTree, caller: str, *, history: bool = False) -> list[RecordView]:
    """The records of a single run. The replicas of a `pmap` count as one."""
    first, *others = fetch(state, caller, history=history)
    for other in others:
        for ours, theirs in zip(walk(first), walk(other), strict=True):
            pairs = zip(ours.scalars.values(), theirs.scalars.values(), strict=True)
            if not all(np.array_equal(x, y, equal_nan=True) for x, y in pairs):
                raise ValueError(
                    f"`state` holds {len(others) + 1} different runs, and `{caller}` reads one. "
                    "Pick it with `jax.tree.map(lambda x: x[i], state)`."
                )
    return first


def _addressable(x: Any) -> Any:
    x = mesh.local_copy(x)
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return x.addressable_data(0)  # A `pmap` over several processes: this one's replica.
    return x


def _member(roots: list[RecordView], index: tuple[int, ...]) -> list[RecordView]:
    def pick(fields: dict[str, Any]) -> dict[str, Any]:
        return {key: x[index] for key, x in fields.items()}

    return [
        dataclasses.replace(
            found,
            scalars=pick(found.scalars),
            per_leaf=pick(found.per_leaf),
            notes=pick(found.notes),
            statistics=pick(found.statistics),
            inside=_member(found.inside, index),
        )
        for found in roots
    ]
