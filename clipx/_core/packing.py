"""Many small values as two vectors.

Each array in a state costs time to dispatch and a kernel to write. And XLA copies scalar logic into
every kernel that reads its result, unless that result lies in an array that it cannot see through.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from clipx._base.types import Array

T = TypeVar("T")


def _group(x: Any) -> str:
    return "floats" if jnp.issubdtype(x.dtype, jnp.floating) else "integers"


def pack(tree: Any) -> dict[str, Array]:
    """The scalars and vectors of `tree`, joined in their order as float32 and as int32."""
    leaves = [jnp.asarray(x) for x in jax.tree.leaves(tree)]
    return {
        group: jnp.concatenate([x.astype(dtype).ravel() for x in leaves if _group(x) == group])
        for group, dtype in (("floats", jnp.float32), ("integers", jnp.int32))
        if any(_group(x) == group for x in leaves)
    }


def unpack(packed: dict[str, Array], like: T) -> T:
    """The tree that `pack` was given, which had the shapes and dtypes of `like`."""
    used = dict.fromkeys(packed, 0)

    def take(x: Any) -> Array:
        start = used[_group(x)]
        used[_group(x)] += int(np.prod(x.shape))
        return packed[_group(x)][start : used[_group(x)]].reshape(x.shape).astype(x.dtype)

    return jax.tree.map(take, like)


@jax.jit
def computed_once(tree: T) -> T:
    """`tree`, whose values are then stored instead of being computed again by each reader.

    Seen to matter on CPU with jax 0.12. Without it, the `autopilot` benchmark compiles for longer.
    """
    return unpack(jax.lax.optimization_barrier(pack(tree)), tree)
