"""Small tools for rules on scalars."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from clipx._base.types import Array


def first_of(conditions: Mapping[Any, Any], otherwise: Any = 0) -> Array:
    """The first code whose condition holds."""
    result = jnp.asarray(otherwise, jnp.int32)
    for code, holds in reversed(list(conditions.items())):
        result = jnp.where(holds, np.int32(code), result)
    return result


def median(values: Array, valid: Array | bool = True) -> Array:
    return quantile(values, valid, 0.5)


def quantile(values: Array, valid: Array | bool, share: float) -> Array:
    """The least valid value that `share` of them do not exceed, or 0 if none is valid.

    For so few values, counting takes fewer kernels than a sort.
    """
    valid = jnp.broadcast_to(valid, values.shape)
    at_most = jnp.sum(valid[None] & (values[None] <= values[:, None]), axis=1, dtype=jnp.float32)
    enough = valid & (at_most >= share * jnp.sum(valid, dtype=jnp.float32))
    return jnp.where(jnp.any(valid), jnp.min(jnp.where(enough, values, jnp.inf)), 0)
