"""The arrays of a whole state: their checksum, their places, and their copies on the host."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from clipx._base import dtypes, mesh
from clipx._base.paths import endings, flatten_with_paths
from clipx._base.types import Array, PyTree
from clipx._readers.health import is_healthy
from clipx._readers.rows import covered
from clipx._record.find import find_records, rewrite

# So many values of an array on the host go to a device at a time.
_PIECE = 2**22


class Survey(NamedTuple):
    """A sum over every bit of a state, its `is_healthy`, and its arrays with NaN or Inf."""

    checksum: int
    healthy: bool
    spoiled: frozenset[str]


def survey(state: PyTree) -> Survey:
    """-Inf counts only in a weight, since any other array may hold log-probabilities."""
    found = jax.tree.map(mesh.local_copy, _survey(_as_arrays(state)))
    checksum, healthy, high, low = jax.device_get(found)
    spoiled = {name for name, x in high.items() if x}
    if infinite := [name for name, x in low.items() if x]:
        weights = covered(find_records(state), {"root", *endings(infinite)})
        spoiled |= {f"{x} (-Inf)" for x in infinite if weights & {"root", *endings([x])}}
    return Survey(int(checksum), bool(healthy), frozenset(spoiled))


def host_checksum(state: PyTree) -> int:
    def pieces(x: Any) -> list[Any]:
        return np.split(x.ravel(), range(_PIECE, x.size, _PIECE)) if np.size(x) > _PIECE else [x]

    return (
        sum(int(_bit_sum(y)) for x in jax.tree.leaves(_as_arrays(state)) for y in pieces(x)) % 2**32
    )


def _as_arrays(state: PyTree) -> PyTree:
    """`jit` refuses a Python int past 32 bits."""
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, int | np.generic) else x, state)


@jax.jit
def _survey(state: PyTree) -> tuple[Array, Array, dict[str, Array], dict[str, Array]]:
    high, low = {}, {}
    paths, flat, _ = flatten_with_paths(rewrite(state, lambda *_: None))
    for name, x in zip(map("/".join, paths), flat, strict=True):
        # A scalar may be a logged loss, or a placeholder.
        if isinstance(x, jax.Array) and x.ndim and dtypes.is_inexact(x):
            x = dtypes.widen(x).real
            high[name], low[name] = ~jnp.all(x < jnp.inf), jnp.any(x == -jnp.inf)
    return sum(map(_bit_sum, jax.tree.leaves(state)), jnp.uint32(0)), is_healthy(state), high, low


@jax.jit
def _bit_sum(x: Array) -> Array:
    """It wraps around, so it is the same in any order and on any devices."""
    x = jax.device_put(x, jax.memory.Space.Device)
    if _is_key(x):
        x = jax.random.key_data(x)
    if dtypes.is_complex(x):
        return _bit_sum(x.real) + _bit_sum(x.imag)
    if dtypes.is_inexact(x):
        x = x.astype(jnp.float32) if jnp.finfo(x.dtype).bits < 8 else x
        x = jax.lax.bitcast_convert_type(x, np.dtype(f"uint{min(8 * x.dtype.itemsize, 32)}"))
    return jnp.sum(x.astype(jnp.uint32), dtype=jnp.uint32)


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def shapes_of(state: PyTree) -> PyTree:
    """What has no place yet is replicated on the mesh. A restore would commit it to one device."""
    places = [getattr(x, "sharding", None) for x in jax.tree.leaves(state)]
    meshes = [x.mesh for x in places if isinstance(x, jax.NamedSharding) and x.mesh.size > 1]
    whole = jax.NamedSharding(meshes[0], jax.P()) if meshes else None

    def shape(x: Any) -> Any:
        if not isinstance(x, jax.Array | jax.ShapeDtypeStruct):
            return x
        loose = isinstance(x, jax.Array) and not x.committed and len(x.devices()) == 1
        place = (whole or x.sharding) if loose else (x.sharding or whole)
        place = place or jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place)

    return jax.tree.map(shape, state)


def moved_to(state: PyTree, like: PyTree) -> PyTree:
    def move(x: Any, y: Any) -> Any:
        moves = isinstance(x, jax.Array) and x.sharding != y.sharding
        return jax.device_put(x, y.sharding) if moves else x

    return jax.tree.map(move, state, like)


def target(like: PyTree) -> PyTree:
    """Orbax refuses a NumPy scalar."""
    return jax.tree.map(lambda x: x.item() if isinstance(x, np.generic) else x, like)


def typed_like(state: PyTree, like: PyTree) -> PyTree:
    """Orbax gives a NumPy scalar back as a Python one."""
    return jax.tree.map(lambda x, y: type(y)(x) if isinstance(y, np.generic) else x, state, like)


class Parked:
    """This process's shards of one array in ordinary memory, since XLA caps pinned memory."""

    def __init__(self, x: jax.Array) -> None:
        self.shape, self.sharding = x.shape, x.sharding
        unique = {str(shard.index): shard.data for shard in x.addressable_shards}
        self.parts = {index: np.array(data) for index, data in unique.items()}

    def placed(self) -> jax.Array:
        return jax.make_array_from_callback(self.shape, self.sharding, lambda i: self.parts[str(i)])


def parked(leaves: list[Any]) -> list[Any]:
    def park(x: Any) -> Any:
        return (jnp.copy if _is_key(x) else Parked)(x) if isinstance(x, jax.Array) else x

    return list(map(park, leaves))


def placed(leaves: list[Any]) -> list[Any]:
    return [x.placed() if isinstance(x, Parked) else x for x in leaves]


def delete(leaves: list[Any]) -> None:
    for x in leaves:
        if isinstance(x, jax.Array):
            x.delete()
