"""Many small values as one vector.

Each array in a state costs time to dispatch and a kernel to write. And XLA copies scalar logic into
every kernel that reads its result, unless that result lies in an array that it cannot see through.
"""

import itertools
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from clipx._base.types import Array

T = TypeVar("T")


def placed(parts: Mapping[int, Array], length: int, dtype: Any) -> Array:
    """A vector with each scalar or vector of `parts` at its index, and zeros elsewhere.

    To concatenate them, XLA on CPU would compile one kernel for each, with its own copy of the
    logic that they share (seen on jax 0.12). The `autopilot` benchmark shows that as compile time.
    """
    result, index = jnp.zeros(length, dtype), jax.lax.iota(jnp.int32, length)
    for start, x in parts.items():
        here = (index >= start) & (index < start + x.size) if x.ndim else index == start
        spread = jnp.pad(x, (start, length - start - x.size)) if x.ndim else x
        result = jnp.where(here, spread, result)
    return result


def as_words(x: Any) -> Array:
    """A float as the bits of a float32, and anything else as an int32."""
    x = jnp.asarray(x)
    floating = jnp.issubdtype(x.dtype, jnp.floating)
    return x.astype(jnp.float32).view(jnp.int32) if floating else x.astype(jnp.int32)


@jax.jit
def computed_once(tree: T) -> T:
    """The scalars and vectors of `tree`, stored instead of being computed again by each reader.

    Seen to matter on CPU with jax 0.12. Without it, the `autopilot` benchmark compiles for longer.
    No derivative passes through it.
    """
    flat, structure = jax.tree.flatten(tree)
    *starts, length = itertools.accumulate((x.size for x in flat), initial=0)
    parts = dict(zip(starts, map(as_words, flat), strict=True))
    # XLA on CPU fuses through a barrier (seen on jax 0.10), but it does not copy a reduction.
    twice = jnp.stack([placed(parts, length, jnp.int32), jnp.zeros(length, jnp.int32)])
    words = jax.lax.optimization_barrier(jax.lax.reduce_or(twice, (0,)))

    def take(start: int, like: Array) -> Array:
        x = words[start : start + like.size].reshape(like.shape)
        floating = jnp.issubdtype(like.dtype, jnp.floating)
        return (x.view(np.float32) if floating else x).astype(like.dtype)

    return jax.tree.unflatten(structure, map(take, starts, flat))
