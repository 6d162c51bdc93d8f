"""Argument checks. Each error gives the argument's name and value."""

import math
import numbers
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from clipx._base.types import Transformation, is_traced

MOST_SLOTS = 10_000_000


def static(value: int) -> int:
    """A default that `optax.inject_hyperparams` leaves alone: it traces every Python int."""
    return cast(int, np.int64(value))


def number(name: str, value: Any, wanted: str, accepts: Callable[[float], bool]) -> None:
    """Checks a real scalar. Of a traced one, only the type and shape can be checked."""
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        real = any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer))
    else:
        real = isinstance(value, int | float) and not isinstance(value, bool)
    if not real:
        raise TypeError(f"`{name}` must be {wanted}, got {value!r}.")
    if np.ndim(value):
        raise ValueError(f"`{name}` must be a scalar, got shape {np.shape(value)}.")
    if not is_traced(value) and not accepts(float(jax.device_get(value))):
        raise ValueError(f"`{name}` must be {wanted}, got {value}.")


def positive(name: str, value: Any) -> None:
    number(name, value, "a positive number", lambda x: x > 0)


def finite_positive(name: str, value: Any) -> None:
    number(name, value, "a finite positive number", lambda x: 0 < x < math.inf)


def decay(value: Any) -> None:
    number("decay", value, "at least 0 and below 1", lambda x: 0 <= x < 1)


def limit(name: str, value: Any) -> None:
    if not callable(value):
        number(name, value, "a positive number or a schedule", lambda x: x > 0)


def integer(name: str, value: Any, least: int) -> None:
    """Checks a whole number that may be traced."""
    wanted = f"an integer of at least {least}"
    number(name, value, wanted, lambda x: least <= x < 2**31)
    if not (isinstance(value, numbers.Integral) or _is_integer_array(value)):
        raise TypeError(f"`{name}` must be {wanted}, got {value!r}.")


def size(name: str, value: Any, least: int) -> int:
    """Checks a whole number that fixes the shape of the program."""
    untraced(name, value)
    integer(name, value, least)
    return int(jax.device_get(value))


def slots(name: str, value: Any, least: int, bytes_each: int) -> int:
    """Checks the length of a buffer in the state, which takes at least `bytes_each` for a slot."""
    untraced(name, value)
    number(name, value, f"an integer of at least {least}", lambda x: x >= least)
    if (count := float(jax.device_get(value))) > MOST_SLOTS:
        raise ValueError(
            f"`{name}` must be at most {MOST_SLOTS:,}, got {value}, which would take at least "
            f"{count * bytes_each:,.0f} bytes on each device."
        )
    return size(name, value, least)


def flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True or False, got {value!r}.")


def order(value: Any) -> float:
    untraced("ord", value)
    number("ord", value, "a number of at least 1, or inf", lambda x: x >= 1)
    return float(jax.device_get(value))


def step_value(name: str, value: Any) -> None:
    """Checks a real scalar passed to `update`, without waiting for the device."""
    if isinstance(value, jax.Array) and value.ndim == 0 and not jnp.iscomplexobj(value):
        return
    number(name, value, "a real number", lambda _: True)


def prefix(value: Any) -> None:
    if not isinstance(value, str):
        raise TypeError(f"`name` must be a string, got {value!r}.")
    if not value:
        raise ValueError("`name` must not be empty, got ''.")


def optimizer(name: str, value: Any) -> Transformation:
    if not (callable(getattr(value, "init", None)) and callable(getattr(value, "update", None))):
        hint = " Call it first, as in `optax.adam(1e-3)`." if callable(value) else ""
        raise TypeError(f"`{name}` must be an optax transformation, got {value!r}.{hint}")
    if isinstance(value, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(value.init, value.update)
    return optax.with_extra_args_support(value)


def untraced(name: str, value: Any) -> None:
    if is_traced(value):
        raise TypeError(
            f"`{name}` must be known before tracing, got {value!r}. "
            f"With `optax.inject_hyperparams`, pass `static_args=({name!r},)`."
        )


def _is_integer_array(value: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(value), jnp.integer)
