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
