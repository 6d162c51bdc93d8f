"""One copy of the weights and of the inner optimizer's state, and the ways to and from it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from clipx._base import dtypes, mesh, platform
from clipx._base.types import Array, PyTree
from clipx._core.scope import Leaves
from clipx._core.select import seldom
from clipx._pilot.observe.look import is_spoiled, look_at
from clipx._pilot.policy.rewinds import Look, Orders
from clipx._record import State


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
            copies = list(map(_like, copies, weights))
            found = look_at(gradient, values, weights, copies, is_spoiled(live, moments))
            # XLA for a GPU takes a branch of plain sums for cheap, and would run it on every step
            # (seen on jax 0.12). `make bench-gpu-compile` shows that as passes.
            return lax.optimization_barrier(found)

        def skip(*_: Any) -> Look:
            return Look(*jnp.zeros(4, jnp.float32), *jnp.zeros(2, bool))

        buffers = self._weights, self._moments
        return seldom(wanted, read, skip, gradient.values, weights, self._live_part, buffers)

    def obey(self, orders: Orders, weights: list[Array]) -> None:
        """Changes the buffers and the inner state. `jump` then gives the change of the weights."""

        restores = orders.adopts | orders.jumps

        def keep_weights(buffers: list[Array]) -> list[Array]:
            pairs = zip(self._loaded(buffers), weights, strict=True)
            new = [jnp.where(orders.swaps, _gap(x, _like(w, x)), _like(w, x)) for x, w in pairs]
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
        moves, jnp.where(jumps, _gap(buffer, weight), jnp.where(back, -buffer, buffer)), update
    )


@jax.jit
def _gap(x: Array, y: Array) -> Array:
    """`x - y`, which is zero for two equal infinities too. A mask may hold those."""
    return jnp.where(x == y, np.zeros((), x.dtype), x - y)


def _take_rows(x: Array, rows: Array) -> Array:
    return x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _like(x: Array, like: Array) -> Array:
    return mesh.split_like(x if x.dtype == like.dtype else x.astype(like.dtype), like)


def _stored(x: Array, offload: bool) -> Array:
    return jax.device_put(x, jax.memory.Space.Host) if offload else x


def _same(values: Any) -> Any:
    return values
