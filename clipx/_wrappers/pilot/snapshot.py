"""One copy of the weights and of the inner optimizer's state, and the ways to and from it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from clipx._base import dtypes, mesh, platform
from clipx._base.types import Array, PyTree
from clipx._core.measure import row_norms
from clipx._core.scope import Leaves
from clipx._core.select import count_either, seldom, sum_both
from clipx._core.soundness import any_of, spoils_state
from clipx._record import State
from clipx._wrappers.pilot.policy import Look, Orders


def rewound_part(state: PyTree) -> PyTree:
    """The part of an optimizer's state that a rewind restores.

    It leaves out clipx's records and injected hyperparameters. Named tuples become plain ones, so
    that `optax.tree.get(state, "count")` still finds one entry. The trees of parameters inside keep
    their keys and boxes, so whatever shards the moments shards their copies too.
    """

    def named(node: Any) -> bool:
        return isinstance(node, tuple) and hasattr(node, "_fields")

    def plain(node: Any) -> Any:
        if isinstance(node, State):
            return rewound_part(node.inner_state)
        if not named(node):
            return node
        return tuple(rewound_part(x) for key, x in node._asdict().items() if key != "hyperparams")

    return jax.tree.map(plain, state, is_leaf=named)


class Snapshot:
    """The buffers for one step. Each method reads or writes them only if its flag is set."""

    def __init__(self, saved: PyTree, inner_state: PyTree, *, offload: bool) -> None:
        # A checkpoint restores the buffers wherever it likes.
        saved = jax.tree.map(lambda x: _stored(x, offload), saved)
        self._weights, self._weights_tree = jax.tree.flatten(saved["weights"])
        self._moments, self._moments_tree = jax.tree.flatten(saved["moments"])
        self._live, self._live_tree = jax.tree.flatten(inner_state)
        numbered = jax.tree.unflatten(self._live_tree, range(len(self._live)))
        self._places = jax.tree.leaves(rewound_part(numbered))
        self._offload = offload

    @staticmethod
    def first(weights: PyTree, inner_state: PyTree, *, offload: bool) -> PyTree:
        saved = {"weights": weights, "moments": rewound_part(inner_state)}
        return jax.tree.map(lambda x: _stored(jnp.array(x, dtypes.dtype_of(x)), offload), saved)

    @property
    def saved(self) -> PyTree:
        return {
            "weights": jax.tree.unflatten(self._weights_tree, self._weights),
            "moments": jax.tree.unflatten(self._moments_tree, self._moments),
        }

    @property
    def inner_state(self) -> PyTree:
        return jax.tree.unflatten(self._live_tree, self._live)

    def look(self, wanted: Array, gradient: Leaves, weights: list[Array]) -> Look:
        def read(
            values: list[Array], weights: list[Array], live: list[Array], buffers: Any
        ) -> Look:
            values, weights, live = lax.stop_gradient((values, weights, live))
            copies, moments = lax.stop_gradient(self._loaded(buffers))
            return _look(gradient, values, weights, copies, _spoiled(live, moments))

        def skip(*_: Any) -> Look:
            return Look(*jnp.zeros(3, jnp.float32), *jnp.zeros(2, bool))

        buffers = self._weights, self._moments
        return seldom(wanted, read, skip, gradient.values, weights, self._live_part, buffers)

    def obey(self, orders: Orders, weights: list[Array]) -> None:
        """Changes the buffers and the inner state. `jump` then gives the change of the weights."""

        restores = orders.adopts | orders.jumps

        def keep_weights(buffers: list[Array]) -> list[Array]:
            pairs = zip(self._loaded(buffers), weights, strict=True)
            new = [jnp.where(orders.swaps, x - _like(w, x), _like(w, x)) for x, w in pairs]
            return [_stored(x, self._offload) for x in new]

        def keep_moments(buffers: list[Array]) -> list[Array]:
            pairs = zip(self._live_part, buffers, strict=True)
            return [_stored(_like(x, buffer), self._offload) for x, buffer in pairs]

        def restore(live: list[Array]) -> list[Array]:
            pairs = zip(live, self._loaded(self._moments), strict=True)
            return [_like(copy, x) for x, copy in pairs]

        # Each conditional writes one set of arrays, which lets XLA update them in place.
        written = orders.saves | orders.swaps | orders.adopts
        self._weights = seldom(written, keep_weights, _same, self._weights)
        self._moments = seldom(orders.saves, keep_moments, _same, self._moments)
        restored = seldom(restores, restore, _same, self._live_part)
        for place, x in zip(self._places, restored, strict=True):
            self._live[place] = x

    def jump(self, orders: Orders, updates: list[Array], weights: list[Array]) -> list[Array]:
        """`updates`, or on a step that moves the weights to or from the snapshot, that move."""
        moves = orders.jumps | orders.swaps | orders.swaps_back

        def move(updates: list[Array]) -> list[Array]:
            flags = moves, orders.jumps, orders.swaps_back
            return list(
                map(functools.partial(_move, *flags), updates, self._loaded(self._weights), weights)
            )

        # On the device, reading the buffer on every step is cheaper than storing the updates.
        return seldom(moves, move, _same, updates) if self._offload else move(updates)

    @property
    def _live_part(self) -> list[Array]:
        return [jnp.asarray(self._live[place]) for place in self._places]

    def _loaded(self, buffers: Any) -> Any:
        return jax.device_put(buffers, jax.memory.Space.Device) if self._offload else buffers


@jax.jit
def _move(
    moves: Array, jumps: Array, back: Array, update: Array, buffer: Array, weight: Array
) -> Array:
    if buffer.ndim > 1 and jax.device_count() == 1 and not mesh.is_split(buffer):
        # On an ordinary step this reads the first row again and again, which stays in the cache.
        rows = jnp.where(moves, jnp.arange(len(buffer), dtype=jnp.int32), 0)
        buffer = platform.choose(buffer, rows, cpu=_take_rows, other=lambda whole, _: whole)
    buffer, weight = _like(buffer, update), _like(weight, update)
    return jnp.where(
        moves, jnp.where(jumps, buffer - weight, jnp.where(back, -buffer, buffer)), update
    )


def _look(
    leaves: Leaves, gradient: list[Array], weights: list[Array], copies: list[Array], spoiled: Array
) -> Look:
    def total(parts: list[Array]) -> Array:
        pairs = zip(parts, leaves.layouts, strict=True)
        return sum((mesh.psum(x, layout.axes) for x, layout in pairs), jnp.zeros((), jnp.float32))

    norms = row_norms(weights, leaves.layouts, 2)
    swappable = jnp.ones((), bool)
    if any(x.dtype.itemsize < 4 for x in weights):
        swappable = _swappable(norms.value, row_norms(copies, leaves.layouts, 2).value, leaves)
    distance = jnp.sqrt(total(list(map(_squared_distance, weights, copies))))
    return Look(
        norm=norms.joint().value.astype(jnp.float32),
        distance=jnp.where(jnp.isnan(distance), jnp.inf, distance),
        live=total(list(map(_count_nonzero, gradient))) / np.float32(leaves.sizes.sum()),
        swappable=swappable,
        spoiled=mesh.pmean_if_varying(spoiled.astype(jnp.float32), leaves.named_axes) > 0,
    )


@jax.jit
def _squared_distance(x: Array, y: Array) -> Array:
    difference = dtypes.widen(x) - dtypes.widen(_like(y, x))
    squares = (difference * jnp.conj(difference)).real.astype(jnp.float32)
    # Two unequal parts, since XLA would make a plain sum again of anything simpler.
    return sum_both(0.25 * squares, 0.75 * squares)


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
    typical = jnp.linalg.norm(saved).astype(jnp.float32) / np.linalg.norm(roots)
    return jnp.all(norms <= 8 * jnp.maximum(saved, typical * roots))


def _take_rows(x: Array, rows: Array) -> Array:
    return x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _like(x: Array, like: Array) -> Array:
    return mesh.split_like(x if x.dtype == like.dtype else x.astype(like.dtype), like)


def _stored(x: Array, offload: bool) -> Array:
    return jax.device_put(x, jax.memory.Space.Host) if offload else x


def _same(values: Any) -> Any:
    return values
