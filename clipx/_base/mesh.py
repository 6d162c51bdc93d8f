"""What a leaf's layout over devices means for sums: manual axes, and explicit shardings."""

import math
import traceback
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from clipx._base.types import Array, is_traced

Axes: TypeAlias = tuple[Any, ...]


def is_spec(node: Any) -> bool:
    return node is None or isinstance(node, PartitionSpec | NamedSharding)


def varying(x: Any) -> Axes:
    """The manual axes over which JAX knows that `x` differs from device to device."""
    if not is_traced(x):
        return ()
    kind: Any = jax.typeof(x)
    axes = kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma
    return union([tuple(axes)])


def untracked_axes() -> Axes:
    """The axes of an enclosing `shard_map(check_vma=False)`, where any array may be split."""
    devices = jax.sharding.get_abstract_mesh()
    axes = [x for x in devices.manual_axes if devices.shape[x] > 1]
    axes = [x for x in axes if not varying(jax.lax.axis_index(x))]
    # `pmap` is built on such a `shard_map`, and only the call stack tells them apart (seen on jax
    # 0.10 to 0.12). Its devices hold replicas or separate runs, and the readers compare those.
    frames = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return () if not axes or "jax._src.pmap" in frames else tuple(axes)


def union(groups: Iterable[Axes]) -> Axes:
    return tuple(sorted({axis for axes in groups for axis in axes}, key=str))


def size(axes: Axes) -> int:
    return math.prod(jax.lax.axis_size(axis) for axis in axes)


def psum(x: Any, axes: Axes) -> Any:
    return jax.lax.psum(x, axes) if axes else x


def pmean_if_varying(x: Array, named: Axes | None) -> Array:
    """The mean of `x` over the manual axes where it varies, so that all devices decide alike.

    Under `pmap` or `check_vma=False`, JAX does not track that. Devices there may be separate runs,
    so they are averaged only if `specs` was given. `named` then holds its axes, which the `pmap`
    of older releases puts in no mesh.
    """
    axes = varying(x)
    if named is not None:
        manual = union([jax.sharding.get_abstract_mesh().manual_axes, named])
        axes = union([axes, tuple(a for a in manual if not varying(jax.lax.axis_index(a)))])
    return jax.lax.pmean(x, axes) if axes else x


def split(name: str, spec: Any, *, strict: bool) -> tuple[Axes, ...]:
    """For each entry of `spec`, the manual axes that it names.

    Axes that the compiler manages need no collective. Unknown ones are an error if `strict`:
    `init` may run outside the `shard_map` that `update` runs in.
    """
    if not is_spec(spec):
        raise TypeError(f"`specs` must hold PartitionSpecs, got {spec!r} for the leaf {name!r}.")
    spec = spec.spec if isinstance(spec, NamedSharding) else spec or ()
    entries = [entry if isinstance(entry, tuple) else (entry,) for entry in spec]
    named = [axis for entry in entries for axis in entry if axis is not None]
    manual = [axis for axis in named if _is_manual(axis)]
    for axis in named:
        if strict and axis not in manual and axis not in jax.sharding.get_abstract_mesh().shape:
            raise ValueError(
                f"`specs` splits the leaf {name!r} over {axis!r}, which is no axis of an "
                "enclosing `shard_map` or `pmap`. Under plain `jit`, leave `specs` out."
            )
    return tuple(tuple(axis for axis in entry if axis in manual) for entry in entries)


def is_split(x: Array) -> bool:
    """Whether the type of `x` says that it is split, even if over a single device."""
    return any(entry is not None for entry in jax.typeof(x).sharding.spec)


def replicate(x: Array) -> Array:
    """`x` whole on every device, if its type says that it is split."""
    return _respecified(x, x, PartitionSpec()) if is_split(x) else x


def split_like(x: Array, like: Array) -> Array:
    """`x` with the explicit sharding of `like`, if that has one."""
    ours, theirs = jax.typeof(x).sharding, jax.typeof(like).sharding
    if ours == theirs or not theirs.mesh.explicit_axes:
        return x
    return jax.sharding.reshard(x, theirs)


def typed_like(x: Array, like: Array) -> Array:
    """`x` with the dtype and the explicit sharding of `like`."""
    return split_like(x if x.dtype == like.dtype else x.astype(like.dtype), like)


def split_as_axis_of(vector: Array, like: Array, axis: int) -> Array:
    """`vector`, split as that axis of `like` is, if that is split explicitly."""
    axes = _partitions(_spec(like))[axis : axis + 1]
    return _respecified(vector, like, PartitionSpec(*axes)) if any(axes) else vector


def _spec(x: Any) -> PartitionSpec:
    return jax.typeof(x).sharding.spec if isinstance(x, jax.Array) else PartitionSpec()


def _partitions(spec: PartitionSpec) -> tuple[Any, ...]:
    return tuple(getattr(spec, "partitions", spec))


def unreduced_axes(x: Any) -> frozenset[Any]:
    """The explicit axes over which each device holds only its share of the sum that is `x`."""
    return frozenset(_spec(x).unreduced)


def _respecified(x: Array, like: Any, spec: PartitionSpec) -> Array:
    return jax.sharding.reshard(x, NamedSharding(jax.typeof(like).sharding.mesh, spec))


def summed(x: Any) -> Any:
    """`x` as an ordinary array, if it is typed as `unreduced` or as `reduced`."""
    spec = _spec(x)
    if not (spec.unreduced or spec.reduced):
        return x
    return _respecified(x, x, PartitionSpec(*_partitions(spec)))


def factor_for(x: Array, scalar: Array) -> Array:
    """`scalar`, typed so that the unreduced `x` can be multiplied by it."""
    return _respecified(scalar, x, PartitionSpec(reduced=unreduced_axes(x)))


def zero_gradient(weight: Any, dtype: Any) -> Array:
    """Zeros like the gradient of `weight`, which is unreduced if `weight` is typed as reduced."""
    zeros, spec = jnp.zeros_like(summed(weight), dtype), _spec(weight)
    if not spec.reduced:
        return zeros
    return _respecified(zeros, weight, PartitionSpec(*_partitions(spec), unreduced=spec.reduced))


def is_local(values: Iterable[Any]) -> bool:
    """Whether arrays can be joined or cut up without moving data between devices."""
    meshes = [jax.typeof(x).sharding.mesh for x in values]
    if meshes and all(mesh.are_all_axes_manual for mesh in meshes):
        return True
    return jax.device_count() == 1 and all(mesh.size <= 1 for mesh in meshes)


def on_one_device(values: Iterable[Any]) -> bool:
    """A host with one device may still compile ahead for a mesh of several."""
    return jax.device_count() == 1 and is_local(values)


def can_join(x: Any) -> bool:
    """Whether sums along the last axis of `x` stack with others of its type, with no collective.

    On an explicit mesh the type says how `x` is split. On an auto mesh it does not.
    """
    sharding = jax.typeof(x).sharding
    if is_local([x]):
        return True
    typed = bool(sharding.mesh.explicit_axes) and not sharding.mesh.auto_axes
    return typed and (x.ndim < 2 or _partitions(sharding.spec)[-1] is None)


def maybe_split(x: Any) -> list[bool]:
    """For each axis of `x`, whether cutting it might move data between devices."""
    sharding = jax.typeof(x).sharding
    typed = bool(sharding.mesh.explicit_axes) and not sharding.mesh.auto_axes
    unknown = not (typed or is_local([x]))
    axes = (*_partitions(sharding.spec), *[None] * x.ndim)[: x.ndim]
    return [unknown or axis is not None for axis in axes]


def _is_manual(axis: Any) -> bool:
    try:
        jax.lax.axis_size(axis)
    except NameError:
        return False
    return True


def local_copy(x: Any) -> Any:
    """This process's copy of a replicated array, which it can use without the other processes."""
    if is_traced(x) or not isinstance(x, jax.Array) or x.is_fully_addressable:
        return x
    return x.addressable_data(0) if x.is_fully_replicated else x


def gathered(x: Array, places: tuple[Any, ...]) -> Array:
    """The values of `x` at `places`, on every device. Each adds in those that it holds."""
    whole = NamedSharding(jax.typeof(x).sharding.mesh, PartitionSpec()) if is_split(x) else None
    settings: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    return x.at[places].get(out_sharding=whole, **settings)


def host_device() -> Any:
    """A CPU if jax was allowed one. Accelerators are slow at long chains of scalars and float64."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]
