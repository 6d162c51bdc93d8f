"""The layout of a history: one row of int32 words a step, in a ring."""

import copy
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from clipx._base.types import Array, PyTree
from clipx._record.find import RecordView, find_records


def _columns(roots: list[RecordView]) -> Iterator[tuple[dict[str, Any], str]]:
    """Each metric as `(fields, key)`, in the order in which a row of the history holds them."""
    # A restore without types reorders the fields of a named tuple, so records are sorted by path.
    for found in sorted(roots, key=lambda found: found.place):
        for fields in (found.scalars, found.per_leaf):
            yield from ((fields, key) for key in sorted(fields))
        yield from _columns(found.inside)


def row_values(state: PyTree) -> list[Array]:
    """The metrics in `state`, in the order of a row."""
    return [fields[key] for fields, key in _columns(find_records(state))]


@jax.jit
def write_row(rows: Array, position: Array, values: list[Array]) -> Array:
    # One int32 row holds counts exactly and floats as their bits, so a step is a single write.
    words = [
        lax.bitcast_convert_type(x, jnp.int32) if x.dtype == jnp.float32 else x.astype(jnp.int32)
        for x in values
    ]
    return lax.dynamic_update_index_in_dim(rows, jnp.hstack(words), position, axis=0)


def read_rows(keeper: RecordView, steps: np.ndarray) -> list[RecordView]:
    """The records inside `keeper`, on the host, with a leading axis of `steps`."""
    ring = keeper.statistics["rows"]
    rows = ring[(steps - keeper.step + keeper.position) % len(ring)]
    roots, start = copy.deepcopy(keeper.inside), 0
    if sum(fields[key].size for fields, key in _columns(roots)) != ring.shape[1]:
        raise ValueError("The history does not fit its records. Restore the state with a target.")
    for fields, key in _columns(roots):
        like = fields[key]
        words = rows[:, start : start + like.size].reshape(len(steps), *like.shape).copy()
        fields[key] = words.view(np.float32) if like.dtype.kind == "f" else words.astype(like.dtype)
        start += like.size
    return roots
