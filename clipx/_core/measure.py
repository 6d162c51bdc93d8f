"""The one read of the gradient: a norm for each row, from which everything else follows."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from clipx._base import dtypes, mesh, platform
from clipx._base.types import Array, PyTree
from clipx._core.grouping import by_group
from clipx._core.norms import (
    PLAIN_ORDERS,
    Norms,
    from_power_sums,
    norms_along,
    power_sum,
    zero_norms,
)
from clipx._core.scope import Layout, Leaves, starts
from clipx._core.select import constant_unless

# On CPU, a leaf up to this size costs more in kernel launches than a copy of it does.
_SMALL_LEAF = 4096


class Offer(NamedTuple):
    """What a wrapper knows of the gradient. A skip hands on what it was `given` only if `ok`."""

    leaves: Leaves
    norms: Norms
    given: Sequence[Array] = ()
    ok: Any = True
    remake: Callable[[], PyTree] | None = None


_offered: contextvars.ContextVar[Offer] = contextvars.ContextVar("clipx_offered")


@contextlib.contextmanager
def offering(offer: Offer) -> Iterator[None]:
    """Lets whatever runs inside reuse the norms, if it measures the very same arrays."""
    token = _offered.set(offer)
    try:
        yield
    finally:
        _offered.reset(token)


def recipe_for(tree: PyTree) -> Callable[[], PyTree]:
    """A function that makes the values of `tree` again, from arrays that are in memory already.

    XLA stores whatever a conditional reads. So the trial of an inner skip must not read the
    gradient that an outer one has zeroed. `test_no_copy_of_the_gradient_is_stored` shows that.
    """
    if (offer := _offered.get(None)) is None or offer.remake is None:
        return lambda: tree
    flat = map(jax.tree.flatten, (tree, offer.leaves.tree))
    ours, theirs = ((list(map(id, leaves)), structure) for leaves, structure in flat)
    return offer.remake if ours == theirs else lambda: tree


def before_zeroing(values: list[Array]) -> list[Array]:
    """Arrays that equal `values` on every step that counts, and that are in memory already.

    To sum the zeroed ones, XLA on CPU would store them. The `methods` benchmark shows that.
    """
    if (offer := _offered.get(None)) is None:
        return values
    given = dict(zip(map(id, offer.leaves.values), offer.given, strict=False))
    if not (values and all(id(x) in given for x in values)):
        return values  # As under a `jit` of the user's, whose cached trace must not hold `ok`.
    return constant_unless(offer.ok, [given[id(x)] for x in values])


def measure(leaves: Leaves, ord: float = 2) -> Norms:
    """The norm of each row, the same on all devices."""
    if not leaves.picked:
        return zero_norms((1,), ord)
    if (offer := _offered.get(None)) and offer.norms.ord == ord:
        source, norms = offer.leaves, offer.norms
        table = dict(zip(_identities(source), starts(source.layouts), strict=True))
        if all(key in table for key in _identities(leaves)):
            rows = [table[key] + np.arange(key[1].rows) for key in _identities(leaves)]
            return norms.take(np.concatenate(rows))
    return row_norms(leaves.values, leaves.layouts, ord)


def _identities(leaves: Leaves) -> list[tuple[int, Layout]]:
    return list(zip(map(id, leaves.values), leaves.layouts, strict=True))


@functools.partial(jax.jit, static_argnums=(1, 2))
def row_norms(values: list[Array], layouts: tuple[Layout, ...], ord: float) -> Norms:
    return _with_finite_derivative(values, layouts, ord)


def _row_norms(values: list[Array], layouts: tuple[Layout, ...], ord: float) -> Norms:
    if not values:
        return zero_norms((1,), ord)
    dtype = dtypes.sum_dtype(values)
    axes = mesh.union(layout.axes for layout in layouts)
    # Dividing replicated sums by their number of copies lets one psum serve every layout.
    copies: Any = 1
    if axes:
        copies = [mesh.size(axes) // mesh.size(layout.axes) for layout in layouts]
        copies = np.repeat(copies, [layout.rows for layout in layouts]).astype(dtype)

    if ord not in PLAIN_ORDERS:
        parts = [
            jax.tree.map(
                layout.among_all_rows, norms_along(x, ord, layout.within_row(x.ndim), dtype)
            )
            for x, layout in zip(values, layouts, strict=True)
        ]
        return jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts).across(axes, copies)

    def sums(xs: list[Array], factors: Array | None) -> Array:
        return mesh.psum(_power_sums(xs, layouts, factors, ord, dtype) / copies, axes)

    def both_sums(xs: list[Array], shrink: Array) -> tuple[Array, ...]:
        def leaf_by_leaf() -> Array:
            pairs = zip(xs, layouts, strict=True)
            return jnp.concatenate([_batched_sums(x, shrink, layout, ord) for x, layout in pairs])

        def shared() -> Array:
            return jnp.stack(_shared_sums(xs, layouts, shrink, ord), axis=1)

        both = platform.choose(tpu=leaf_by_leaf, other=shared)
        both /= np.reshape(copies, (-1, 1)).astype(dtype)
        return jnp.unstack(mesh.psum(both, axes), axis=1)

    return from_power_sums(values, sums, both_sums, ord, dtype)


_with_finite_derivative = jax.custom_jvp(_row_norms, nondiff_argnums=(1, 2))


@_with_finite_derivative.defjvp
def _row_norms_jvp(
    layouts: tuple[Layout, ...], ord: float, primals: Any, tangents: Any
) -> tuple[Norms, Norms]:
    """The derivative is taken with zeros for NaN and Inf, or a skipped step would make it NaN."""
    finite = [jnp.where(jnp.isfinite(x), x, np.zeros((), x.dtype)) for x in primals[0]]
    _, tangent = jax.jvp(lambda xs: _row_norms(xs, layouts, ord), (finite,), tangents)
    return _with_finite_derivative(*primals, layouts, ord), tangent


def _power_sums(
    values: Sequence[Array],
    layouts: Sequence[Layout],
    factors: Array | None,
    ord: float,
    dtype: Any,
) -> Array:
    """This device's power sum for each row. Small leaves of a shape share a sum."""
    batched = mesh.on_one_device(values)
    first = starts(layouts)

    def reduce(group: list[int]) -> Array:
        x, layout, factor = values[group[0]], layouts[group[0]], factors
        if len(group) > 1:
            x = jnp.concatenate([values[i] if x.ndim else values[i][None] for i in group])
            x, layout = x.reshape(len(group), -1), Layout(layers=len(group))
            if factors is not None:
                factor = factors[np.array([first[i] for i in group])][:, None]
        elif factors is not None:
            factor = layout.local_entries(factors, first[group[0]], x)
        return _leaf_sums(x, factor, layout, ord, dtype)

    keys = [
        (x.shape, x.dtype) if batched and x.size <= _SMALL_LEAF and layout == Layout() else None
        for x, layout in zip(values, layouts, strict=True)
    ]
    return by_group(keys, [layout.rows for layout in layouts], reduce)


def _shared_sums(
    values: Sequence[Array], layouts: Sequence[Layout], shrink: Array, ord: float
) -> tuple[Array, ...]:
    """The power sums of each row, and those of the row times `shrink`, in few kernels.

    A GPU sums a large array in two stages, and each kernel takes time to launch. So large leaves
    are summed along their last axis, and those of a type share the second stage. Small leaves of a
    type share both. XLA fuses the joins, so nothing is copied: `make bench-gpu-compile` shows it.
    """

    vector = jax.lax.optimization_barrier(jnp.full(len(values), shrink))

    def reduce(group: list[int]) -> tuple[Array, ...]:
        x, layout = values[group[0]], layouts[group[0]]
        if len(group) > 1 and x.ndim > 1 and x.size > _SMALL_LEAF:
            stages = zip(*(_first_stage(values[i], shrink, ord) for i in group), strict=True)
            return tuple(jnp.stack(parts).sum(tuple(range(1, x.ndim))) for parts in stages)
        if len(group) > 1:
            x, layout = jnp.stack([values[i] for i in group]), Layout(layers=len(group))
        # XLA for a GPU fuses the reductions of one array, and those that read the same vector.
        factor = vector[group[0]] if x.size <= _SMALL_LEAF else shrink
        return tuple(_leaf_sums(x, each, layout, ord, shrink.dtype) for each in (None, factor))

    keys = [
        (jax.typeof(x), layout) if layout.layers is None and mesh.can_join(x) else None
        for x, layout in zip(values, layouts, strict=True)
    ]
    return by_group(keys, [layout.rows for layout in layouts], reduce)


@functools.partial(jax.jit, static_argnums=2)
def _first_stage(x: Array, shrink: Array, ord: float) -> tuple[Array, ...]:
    last = (x.ndim - 1,)
    return tuple(power_sum(x, factor, ord, last, shrink.dtype) for factor in (None, shrink))


# Jitted so that leaves of one shape are traced and lowered once.
@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _leaf_sums(x: Array, factor: Array | None, layout: Layout, ord: float, dtype: Any) -> Array:
    return layout.among_all_rows(power_sum(x, factor, ord, layout.within_row(x.ndim), dtype))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _batched_sums(x: Array, shrink: Array, layout: Layout, ord: float) -> Array:
    """The power sums of `x` and of `x * shrink`, as two columns.

    On a TPU, one reduction with a batch axis takes fewer cycles and less scratch memory than two,
    by the compiler's count.
    """

    def sums(factor: Array) -> Array:
        return _leaf_sums(x, factor, layout, ord, shrink.dtype)

    return jax.vmap(sums, out_axes=1)(jnp.stack([jnp.ones_like(shrink), shrink]))
