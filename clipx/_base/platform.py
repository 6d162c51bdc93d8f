"""The one place where the program differs between CPU and accelerators."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

T = TypeVar("T")


def choose(*args: Any, other: Callable[..., T], **by_platform: Callable[..., T]) -> T:
    """Picks a branch when the program is lowered, so that no conditional is left at run time."""
    return jax.lax.platform_dependent(*args, default=other, **by_platform)
