"""Type aliases shared across the package."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import optax
from jax.typing import ArrayLike

Array: TypeAlias = jax.Array
PyTree: TypeAlias = Any
Limit: TypeAlias = ArrayLike | Callable[[Any], ArrayLike]
Optimizer: TypeAlias = optax.GradientTransformation
Transformation: TypeAlias = optax.GradientTransformationExtraArgs


def is_traced(x: Any) -> bool:
    """Whether `x` stands for a value that is not known yet, as inside `jit` or `vmap`."""
    return isinstance(x, jax.core.Tracer)
