"""Which dtype arithmetic happens in."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from clipx._base.types import Array

# Adam's usual `eps`. A root of the second moment that is far below it no longer scales the update.
ADAM_EPS = 1e-8


def dtype_of(x: Any) -> Any:
    """The dtype that `x` has once JAX holds it."""
    dtype = x.dtype if hasattr(x, "dtype") else np.asarray(x).dtype
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(dtype_of(x), jnp.inexact)


def is_complex(x: Any) -> bool:
    return jnp.issubdtype(dtype_of(x), jnp.complexfloating)


def wide(x: Any) -> np.dtype:
    """The dtype of `x`, or float32 if that is wider."""
    dtype = dtype_of(x)
    return dtype if is_inexact(x) and dtype.itemsize >= 4 else np.dtype(np.float32)


def widen(x: Any) -> Array:
    return jnp.asarray(x).astype(wide(x))


def sum_dtype(values: Iterable[Any]) -> np.dtype:
    """The real dtype, float32 or float64, that holds sums over all of `values`."""
    double = any(jnp.finfo(wide(x)).bits == 64 for x in values)
    return np.dtype(np.float64 if double else np.float32)


def scalar(value: Any, dtype: Any) -> Array:
    """`value` as `dtype`. A number past its range becomes inf."""
    if isinstance(value, jax.Array):
        return value.astype(dtype)
    with np.errstate(over="ignore"):
        return jnp.asarray(np.asarray(value).astype(dtype))
