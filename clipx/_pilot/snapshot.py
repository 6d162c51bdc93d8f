"""One copy of the weights and of the inner optimizer's state, and the ways to and from it."""

import collections
import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from clipx._base import dtypes, mesh, platform
from clipx._base.paths import Path, flatten_with_paths
from clipx._base.types import Array, PyTree, is_traced
from clipx._core.select import seldom
from clipx._record import State

_HOST = jax.memory.Space.Host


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


class Buffers(NamedTuple):
    """The snapshot's arrays, flat, and whether they lie in host memory."""

    weights: list[Array]
    moments: list[Array]
    offload: bool

    def loaded_weights(self) -> list[Array]:
        return _loaded(self.weights, self.offload)

    def instead_of(self, updates: list[Array], jumps: Array, weights: list[Array]) -> list[Array]:
        """`updates`, or on a step that `jumps`, the way from `weights` to the snapshot."""

        def move(updates: list[Array]) -> list[Array]:
            return list(
                map(functools.partial(_move, jumps), updates, self.loaded_weights(), weights)
            )

        # On the device, reading the buffer on every step is cheaper than storing the updates.
        return seldom(jumps, move, _same, updates) if self.offload else move(updates)


def first_snapshot(weights: PyTree, inner_state: PyTree, *, offload: bool) -> PyTree:
    saved = {"weights": weights, "moments": rewound_part(inner_state)}
    return jax.tree.map(lambda x: _stored(jnp.array(x, dtypes.dtype_of(x)), offload), saved)


def is_snapshot(path: Path) -> bool:
    """Whether a path that `rewrite` gave leads to one of the snapshot's arrays."""
    return path[:2] == ("statistics", "snapshot")


def opened(snapshot: PyTree, live: list[Array], *, offload: bool) -> Buffers:
    weights, moments = (jax.tree.leaves(snapshot[key]) for key in ("weights", "moments"))
    if any(x.ndim and not np.ndim(copy) for x, copy in zip(live, weights, strict=False)):
        raise ValueError(
            "This state was saved without its snapshot. Pass it through `clipx.with_snapshot`."
        )
    if offload and any(is_traced(x) and jax.typeof(x).memory_space != _HOST for x in weights):
        warnings.warn(
            "`offload=True`, but this step is given its snapshot in device memory. Give its "
            'shardings `memory_kind="pinned_host"`, in `out_shardings` and on restoring.',
            stacklevel=2,
        )
    weights, moments = ([_stored(x, offload) for x in part] for part in (weights, moments))
    return Buffers(weights, moments, offload)


@jax.custom_batching.custom_vmap
def _unless_vmapped(step: Array) -> Array:
    return step


@_unless_vmapped.def_vmap
def _refuse_vmap(*_: Any) -> Any:
    raise ValueError(
        "`offload=True` cannot work under `vmap`, where each run takes its own branch and so every "
        "step would load the snapshot. Leave it on the device."
    )


def closed(buffers: Buffers, like: PyTree) -> PyTree:
    parts = {"weights": buffers.weights, "moments": buffers.moments}
    return {key: jax.tree.unflatten(jax.tree.structure(like[key]), x) for key, x in parts.items()}


def obey(
    saves: Array, jumps: Array, buffers: Buffers, weights: list[Array], inner_state: PyTree
) -> tuple[Buffers, PyTree]:
    """The buffers and the inner state, after a step that `saves` a snapshot or `jumps` to it."""
    offload = buffers.offload
    saves = _unless_vmapped(saves) if offload else saves
    flat, structure = jax.tree.flatten(inner_state)
    places = jax.tree.leaves(rewound_part(jax.tree.unflatten(structure, range(len(flat)))))
    live = [jnp.asarray(flat[place]) for place in places]

    def keep(saved: list[Array]) -> list[Array]:
        pairs = zip(weights + live, saved, strict=True)
        return [_stored(mesh.typed_like(x, y), offload) for x, y in pairs]

    saved = seldom(saves, keep, _same, buffers.weights + buffers.moments)
    buffers = Buffers(saved[: len(weights)], saved[len(weights) :], offload)

    def restore(live: list[Array]) -> list[Array]:
        return list(map(mesh.typed_like, _loaded(buffers.moments, offload), live))

    stays = clocks(inner_state)
    for place, x in zip(places, seldom(jumps, restore, _same, live), strict=True):
        flat[place] = flat[place] if stays[place] else x
    return buffers, jax.tree.unflatten(structure, flat)


def clocks(state: PyTree) -> list[bool]:
    """Which leaves are the counts of schedules: those that have nothing else beside them.

    A rewind leaves them alone, or a run of fixed length would end before its rate has decayed.
    """
    paths = flatten_with_paths(state, is_leaf=lambda _: False)[0]
    below = collections.Counter(path[:n] for path in paths for n in range(len(path)))
    return [path[-1:] == ("count",) and below[path[:-1]] == 1 for path in paths]


def _loaded(buffers: Any, offload: bool) -> Any:
    return jax.device_put(buffers, jax.memory.Space.Device) if offload else buffers


@jax.jit
def _move(jumps: Array, update: Array, buffer: Array, weight: Array) -> Array:
    if buffer.ndim > 1 and mesh.on_one_device([buffer]) and not mesh.is_split(buffer):
        # On an ordinary step this reads the first row again and again, which stays in the cache.
        rows = jnp.arange(len(buffer), dtype=jnp.int32) * jumps.astype(jnp.int32)
        buffer = platform.choose(buffer, rows, cpu=_rows_of, cuda=_rows_of, other=lambda x, _: x)
    buffer, weight = mesh.typed_like(buffer, update), mesh.typed_like(weight, update)
    # The difference of two equal infinities, as a mask may hold, must be zero too.
    return jnp.where(jumps & (buffer != weight), buffer - weight, update)


def _rows_of(x: Array, rows: Array) -> Array:
    return x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _stored(x: Array, offload: bool) -> Array:
    return jax.device_put(x, _HOST) if offload else x


def _same(values: Any) -> Any:
    return values
