"""Norms that cannot overflow.

A norm is kept as `scale * total ** (1 / ord)`. For finite input both parts are finite even where
their product is not, so `total` alone says whether the input held NaN or Inf. (A maximum cannot
say so: on CPU, `max` and `pmax` drop NaN.)
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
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


def shrink_factor(dtype: Any) -> float:
    """The power of two under which 2**40 squares of the largest float still have a finite sum."""
    return 2.0 ** -(jnp.finfo(dtype).maxexp // 2 + 20)


def too_large(total: Array) -> Array:
    """Whether a plain sum overflowed, or could once it is added to those of other leaves."""
    return ~(total <= 2.0 ** (jnp.finfo(total.dtype).maxexp - 24))


def opaque_shrink(dtype: Any) -> Array:
    # Left as a constant, XLA may square it first, which gives zero.
    return lax.optimization_barrier(jnp.asarray(shrink_factor(dtype), dtype))


def from_sums(plain: Array, shrunk: Array, ord: float) -> Norms:
    """Norms from the power sums of `x` and of `x * shrink`."""
    large = too_large(plain)
    scale = jnp.where(large, 1 / shrink_factor(plain.dtype), jnp.ones_like(plain))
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
    if ord == math.inf:  # The scale is the norm. The total only marks zero, NaN and Inf.
        return Norms(lax.stop_gradient(total), scale, ord)
    return Norms(total, lax.stop_gradient(scale), ord)


def _plain_along(x: Array, ord: float, axis: tuple[int, ...], dtype: Any) -> Norms:
    def shrunk(x: Array) -> Array:
        return power_sum(x, opaque_shrink(dtype), ord, axis, dtype)

    def with_rescue(x: Array) -> Norms:
        x = lax.optimization_barrier(x)
        plain = power_sum(x, None, ord, axis, dtype)
        again = lax.cond(jnp.any(too_large(plain)), shrunk, lambda _: plain, x)
        return from_sums(plain, again, ord)

    def branch_free(x: Array) -> Norms:
        return from_sums(power_sum(x, None, ord, axis, dtype), shrunk(x), ord)

    return platform.choose(x, cpu=with_rescue, other=branch_free) if axis else branch_free(x)


def _power(x: Array, ord: float) -> Array:
    return x if ord in (1, math.inf) else x ** (int(ord) if ord % 1 == 0 and ord < 64 else ord)


def _parts(x: Array, factor: Array | None, dtype: Any) -> list[Array]:
    parts = [part.astype(dtype) for part in ([x.real, x.imag] if dtypes.is_complex(x) else [x])]
    return parts if factor is None else [part * factor for part in parts]


def _magnitude(x: Array, factor: Array | None, dtype: Any) -> Array:
    parts = _parts(x, factor, dtype)
    return jnp.abs(lax.complex(*parts) if len(parts) == 2 else parts[0])
