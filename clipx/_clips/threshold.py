"""Thresholds: how large is too large."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from clipx._base import dtypes
from clipx._base.types import Array, Limit, PyTree


class Threshold(NamedTuple):
    """A rule that sets a limit from the norms that it has seen. See `clip_by_threshold`.

    Attributes:
      init: `init(zeros) -> statistics`, where `zeros` is shaped like the norms to come.
      update: `update(norm, statistics) -> (limit, statistics)`, called once a step.
    """

    init: Callable[[Array], PyTree]
    update: Callable[[Array, PyTree], tuple[Any, PyTree]]


def limit_at(limit: Limit, step: Array, dtype: Any) -> Array:
    """The value of a number or a schedule at `step`."""
    value = dtypes.scalar(limit(step) if callable(limit) else limit, dtype)
    if jnp.ndim(value):
        raise ValueError(f"A schedule must return a scalar, got shape {value.shape}.")
    return value
