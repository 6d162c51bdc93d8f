"""What every rule that learns from the norms needs, whether it clips or skips."""

from typing import Any

import jax
import jax.numpy as jnp

from clipx._base import dtypes
from clipx._base.types import Array, PyTree
from clipx._core.norms import Norms


def as_statistics(tree: PyTree) -> PyTree:
    """Copies of the arrays, since a state that holds one array twice cannot be donated."""
    return jax.tree.map(lambda x: jnp.array(x, dtypes.dtype_of(x)), tree)


@jax.jit
def observed(norms: Norms) -> Array:
    """What statistics may learn from: finite float32 norms, and 0 for non-finite input."""
    value = jnp.minimum(jax.lax.stop_gradient(norms.value), float(jnp.finfo(jnp.float32).max))
    return jnp.where(norms.finite, value, 0).astype(jnp.float32)


def learn_if(finite: Array, new: PyTree, old: PyTree) -> PyTree:
    shapes = [jax.tree.map(jnp.shape, tree) for tree in (old, new)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"The statistics must keep their structure and shapes, {shapes[0]}, got {shapes[1]}."
        )

    def choose(x: Any, before: Array) -> Array:
        return jnp.where(finite, dtypes.scalar(x, before.dtype), before)

    return jax.tree.map(choose, new, old)
