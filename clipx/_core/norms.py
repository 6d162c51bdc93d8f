"""Norms that cannot overflow.

A norm is kept as `scale * total ** (1 / ord)`. For finite input both parts are finite even where
their product is not, so `total` alone says whether the input held NaN or Inf. (A maximum cannot
say so: on CPU, `max` and `pmax` drop NaN.)
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from clipx._base import dtypes, mesh, platform
from clipx._base.types import Array

# Orders whose sums fit one fixed rescaling. Any other is scaled by its largest element.
PLAIN_ORDERS = (1, 2)
# Dividing by this first keeps a complex modulus, and the reciprocal of any float, in range.
_HEADROOM = 4
_SMALLEST_SCALE = 2.0**-100


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Norms:
    """An array of norms of one order."""

    total: Array
    scale: Array
    ord: float = dataclasses.field(metadata={"static": True})

    @property
    def finite(self) -> Array:
        """Whether the input was finite, even if `value` is not."""
        return jnp.isfinite(self.total)

    @property
    def root(self) -> Array:
        if self.ord == 1:
            return self.total
        if self.ord == math.inf:
            return _HEADROOM * jnp.where(self.finite, jnp.minimum(self.total, 1), self.total)
        zero = self.total == 0  # The root's derivative is infinite there.
        total = jnp.where(zero, 1, self.total)
        root = jnp.sqrt(total) if self.ord == 2 else _HEADROOM * total ** (1 / self.ord)
        return jnp.where(zero, 0, root)

    @property
    @jax.jit
    def value(self) -> Array:
        return self.root * self.scale

    def times(self, factor: Any) -> "Norms":
        return Norms(self.total, self.scale * factor, self.ord)

    def zero_unless(self, ok: Array) -> "Norms":
        return Norms(jnp.where(ok, self.total, 0), jnp.where(ok, self.scale, 1), self.ord)

    def take(self, rows: np.ndarray) -> "Norms":
        if np.array_equal(rows, np.arange(len(self.total))):
            return self
        return Norms(self.total[rows], self.scale[rows], self.ord)

    @jax.jit
    def joint(self) -> "Norms":
        """The norm of everything along the first axis."""
        scale = jnp.max(self.scale, axis=0)
        return Norms(jnp.sum(self._total_at(scale[None]), axis=0), scale, self.ord)

    def across(self, axes: mesh.Axes, copies: Any = 1) -> "Norms":
        """The norms over the devices of `axes`, `copies` of which hold each element."""
        if not axes:
            return self
        scale = lax.pmax(lax.stop_gradient(self.scale), axes)
        if self.ord == math.inf:  # This norm's derivative is in its scale, and pmax has none.
            mine = self.scale == scale
            nudge = jnp.where(mine, self.scale - lax.stop_gradient(self.scale), 0)
            scale += lax.psum(nudge, axes) / lax.psum(mine.astype(scale.dtype), axes)
            copies = 1
        return Norms(lax.psum(self._total_at(scale) / copies, axes), scale, self.ord)

    def _total_at(self, scale: Array) -> Array:
        ratio = lax.stop_gradient(self.scale) / lax.stop_gradient(scale)
        if self.ord == 2:
            total = self.total * ratio * ratio  # The squared ratio alone can underflow.
        else:
            total = self.total * _power(ratio, self.ord)
        return jnp.where(self.finite, total, self.total)


def stack_norms(norms: Sequence[Norms]) -> Norms:
    return jax.tree.map(lambda *parts: jnp.stack(parts), *norms)


def zero_norms(shape: tuple[int, ...], ord: float, dtype: Any = jnp.float32) -> Norms:
    return Norms(jnp.zeros(shape, dtype), jnp.ones(shape, dtype), ord)


def _shrink_factor(dtype: Any) -> float:
    """The power of two under which 2**40 squares of the largest float still have a finite sum."""
    return 2.0 ** -(jnp.finfo(dtype).maxexp // 2 + 20)


def _too_large(total: Array) -> Array:
    """Whether a plain sum overflowed, or could once it is added to those of other leaves."""
    return ~(total <= 2.0 ** (jnp.finfo(total.dtype).maxexp - 24))


def _opaque_shrink(dtype: Any) -> Array:
    # Left as a constant, XLA may square it first, which gives zero.
    return lax.optimization_barrier(jnp.asarray(_shrink_factor(dtype), dtype))


def _choose_sum(plain: Array, shrunk: Array, ord: float) -> Norms:
    """Norms from the power sums of `x` and of `x * shrink`."""
    large = _too_large(plain)
    scale = jnp.where(large, 1 / _shrink_factor(plain.dtype), jnp.ones_like(plain))
    return Norms(jnp.where(large, shrunk, plain), scale, ord)


def power_sum(
    x: Array, factor: Array | None, ord: float, axis: tuple[int, ...], dtype: Any
) -> Array:
    """The sum of `|x * factor| ** ord` in `dtype`, for the plain orders."""
    if ord == 1:
        return jnp.sum(_magnitude(x, factor, dtype), axis)
    parts = _parts(x, factor, dtype)
    return jnp.sum(functools.reduce(jnp.add, [part * part for part in parts]), axis)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def norms_along(x: Array, ord: float, axis: tuple[int, ...], dtype: Any) -> Norms:
    """The norms of one array over `axis`, on this device."""
    if ord in PLAIN_ORDERS:
        return _plain_along(x, ord, axis, dtype)
    size = _magnitude(x, jnp.asarray(1 / _HEADROOM, dtype), dtype)
    largest = jnp.max(size, axis, keepdims=True)
    scale = jnp.where(jnp.isfinite(largest), jnp.maximum(largest, _SMALLEST_SCALE), 1)
    total = jnp.sum(_power(size / lax.stop_gradient(scale), ord), axis)
    scale = jnp.squeeze(scale, axis)
    if ord == math.inf:  # Here `scale` holds the norm, and `total` only marks zero, NaN and Inf.
        return Norms(lax.stop_gradient(total), scale, ord)
    return Norms(total, lax.stop_gradient(scale), ord)


def from_power_sums(
    values: Any,
    sums: Callable[[Any, Array | None], Array],
    both_sums: Callable[[Any, Array], tuple[Array, ...]],
    ord: float,
    dtype: Any,
) -> Norms:
    """Norms of a plain order, whether or not their sums overflow.

    `sums(values, factors)` gives the power sums after multiplying by one factor for each sum, or
    by none. `both_sums(values, factor)` gives them without and with one factor, in a single pass.
    """

    def again_if_needed(values: Any) -> Norms:
        # Without the barrier, XLA on CPU shares casts and squares with the optimizer and stores
        # them (seen on jax 0.10 to 0.12). `test_no_copy_of_the_gradient_is_stored` shows that.
        values = lax.optimization_barrier(values)
        plain = sums(values, None)
        large = _too_large(plain)

        def again() -> Array:
            # XLA would store a factor that several leaves share, broadcast to their size.
            return sums(values, jnp.where(large, _shrink_factor(dtype), jnp.ones_like(plain)))

        return _choose_sum(plain, lax.cond(jnp.any(large), again, lambda: plain), ord)

    def both_at_once(values: Any) -> Norms:
        # A conditional can make a GPU wait for the host, and the second sum reads no more memory.
        plain, shrunk = both_sums(values, _opaque_shrink(dtype))
        return _choose_sum(plain, shrunk, ord)

    return platform.choose(values, cpu=again_if_needed, other=both_at_once)


def _plain_along(x: Array, ord: float, axis: tuple[int, ...], dtype: Any) -> Norms:
    def sums(x: Array, factors: Array | None) -> Array:
        spread = None if factors is None else jnp.expand_dims(factors, axis)
        return power_sum(x, spread, ord, axis, dtype)

    def both_sums(x: Array, factor: Array) -> tuple[Array, Array]:
        return sums(x, None), power_sum(x, factor, ord, axis, dtype)

    if not axis:
        return _choose_sum(*both_sums(x, _opaque_shrink(dtype)), ord)
    return from_power_sums(x, sums, both_sums, ord, dtype)


def _power(x: Array, ord: float) -> Array:
    return x if ord in (1, math.inf) else x ** (int(ord) if ord % 1 == 0 and ord < 64 else ord)


def _parts(x: Array, factor: Array | None, dtype: Any) -> list[Array]:
    parts = [part.astype(dtype) for part in ([x.real, x.imag] if dtypes.is_complex(x) else [x])]
    return parts if factor is None else [part * factor for part in parts]


def _magnitude(x: Array, factor: Array | None, dtype: Any) -> Array:
    parts = _parts(x, factor, dtype)
    return jnp.abs(lax.complex(*parts) if len(parts) == 2 else parts[0])
