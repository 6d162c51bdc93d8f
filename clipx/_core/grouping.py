"""Reducing leaves that are alike together, which saves a kernel for each."""

import collections
from collections.abc import Callable, Hashable, Sequence

import jax.numpy as jnp
import numpy as np

from clipx._base.types import Array


def by_group(
    keys: Sequence[Hashable | None], rows: Sequence[int], reduce: Callable[[list[int]], Array]
) -> Array:
    """The results of `reduce` for all leaves, in the order of the leaves.

    Leaves with equal keys form a group, and one whose key is None stands alone. `reduce` gets the
    indices of a group, and returns `rows[i]` entries along the first axis for each `i` in turn.
    """
    groups = collections.defaultdict(list)
    for i, key in enumerate(keys):
        groups[(key, i if key is None else None)].append(i)
    owners = [i for group in groups.values() for i in group for _ in range(rows[i])]
    joined = jnp.concatenate([reduce(group) for group in groups.values()])
    return joined if owners == sorted(owners) else joined[np.argsort(owners, kind="stable")]
