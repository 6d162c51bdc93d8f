"""What the policy needs to know about the weights, from comparing them with the snapshot."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from clipx._base import dtypes, mesh
from clipx._base.types import Array
from clipx._core.measure import row_norms
from clipx._core.scope import Layout, Leaves
from clipx._core.select import count_either, sum_both
from clipx._core.soundness import any_of, spoils_state
from clipx._pilot.policy.messages import Look

# A value this large in a snapshot is a constant, such as an attention mask, and no trained weight.
_CONSTANT = 1e3


def look_at(
    leaves: Leaves,
    copies: list[Array],
    saved_moments: list[Array],
    gradient: list[Array],
    weights: list[Array],
    moments: list[Array],
) -> Look:
    copies, spoiled = list(map(mesh.typed_like, copies, weights)), _spoiled(moments, saved_moments)

    def total(parts: list[Array]) -> Array:
        pairs = zip(parts, leaves.layouts, strict=True)
        return sum((mesh.psum(x, layout.axes) for x, layout in pairs), jnp.zeros((), jnp.float32))

    swappable = jnp.ones((), bool)
    if any(x.dtype.itemsize < 4 for x in weights):
        now, saved = (row_norms(x, leaves.layouts, 2).value for x in (weights, copies))
        swappable = _swappable(now, saved, leaves)
    sums = list(map(_squared_norm_and_distance, weights, copies))
    norm, distance = (jnp.sqrt(total([pair[i] for pair in sums])) for i in range(2))
    return Look(
        norm=jnp.where(jnp.isnan(norm), jnp.inf, norm),
        ordinary=jnp.float32(math.sqrt(sum(map(_least_square, weights, leaves.layouts)))),
        distance=jnp.where(jnp.isnan(distance), jnp.inf, distance),
        live=total(list(map(_count_nonzero, gradient))) / np.float32(leaves.sizes.sum()),
        swappable=swappable,
        spoiled=mesh.pmean_if_varying(spoiled.astype(jnp.float32), leaves.named_axes) > 0,
    )


def _least_square(weight: Array, layout: Layout) -> float:
    """The least squared norm that the usual initializers give a leaf of this shape.

    They give a matrix about 1 for each output, or for each row of a table. A layer may have four
    times as many inputs as outputs, so this takes a quarter of the longer side.
    """
    shape = list(weight.shape)
    for i, axes in enumerate(layout.split):
        shape[i] *= mesh.size(axes)
    return max(math.prod(shape[:-1]), shape[-1]) / 4 if weight.ndim > 1 else 0


@jax.jit
def _squared_norm_and_distance(weight: Array, copy: Array) -> tuple[Array, Array]:
    """Both leave out constants, which would dwarf everything else."""
    x, y = dtypes.widen(weight), dtypes.widen(copy)
    constant = (abs(y) >= _CONSTANT) & (abs(x) <= 2 * abs(y))

    def sum_of_squares(values: Array) -> Array:
        squares = jnp.where(constant, 0, (values * jnp.conj(values)).real.astype(jnp.float32))
        # Two unequal parts, since XLA would make a plain sum again of anything simpler.
        return sum_both(0.25 * squares, 0.75 * squares)

    return sum_of_squares(x), sum_of_squares(x - y)


@jax.jit
def _count_nonzero(x: Array) -> Array:
    return count_either(x.real < 0, x.real > 0)


def _spoiled(live: list[Array], saved: list[Array]) -> Array:
    """Whether the inner state holds NaN or Inf. Only a scalar may have been infinite all along."""
    pairs = [(x, y) for x, y in zip(live, saved, strict=True) if dtypes.is_inexact(x)]
    sums = [dtypes.widen(x).sum() for x, _ in pairs if x.ndim]
    scalars = [x for x, _ in pairs if not x.ndim], [y for x, y in pairs if not x.ndim]
    return any_of([~jnp.isfinite(x) for x in sums]) | spoils_state(*scalars)


def _swappable(norms: Array, saved: Array, leaves: Leaves) -> Array:
    """Whether no row of narrow weights has outgrown both its copy and the typical weight."""
    roots = np.sqrt(leaves.sizes).astype(np.float32)
    norms, saved = (jnp.where(saved < _CONSTANT * roots, x, 0) for x in (norms, saved))
    typical = jnp.linalg.norm(saved).astype(jnp.float32) / np.linalg.norm(roots)
    return jnp.all(norms <= 8 * jnp.maximum(saved, typical * roots))
