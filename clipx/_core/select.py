"""Choosing between arrays by one flag. Multiplying by the flag would not do: 0 * NaN is NaN."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from clipx._base import dtypes, mesh, platform
from clipx._base.types import Array, PyTree, is_traced

T = TypeVar("T")


@jax.jit
def select(ok: Array, new: Array, old: Array) -> Array:
    """`new` if `ok` and otherwise `old`, split over devices as `new` is."""
    return _either(ok, new, mesh.split_like(old, new))


def _either(ok: Any, x: Array, other: Any) -> Array:
    """`jnp.where`, which is one traced operation instead of four if nothing is to be converted."""
    plain = np.ndim(ok) == 0 and isinstance(other, jax.Array) and jax.typeof(x) == jax.typeof(other)
    return jax.lax.select(ok, x, other) if plain else jnp.where(ok, x, other)


def zero_unless(ok: Array, updates: PyTree) -> PyTree:
    return _zero_some(ok, updates, lambda x: dtypes.dtype_of(x) != jax.dtypes.float0)


def withheld(ok: Array, tree: PyTree) -> PyTree:
    """`tree`, with its float arrays zero unless `ok`, so that a refused value reaches no optimizer.

    Some would hang or crash on NaN or Inf. Other leaves, such as functions and ordinary Python
    numbers, stay as they are.
    """

    def is_value(x: Any) -> bool:
        if isinstance(x, jax.Array | np.ndarray | np.generic):
            return dtypes.is_inexact(x)
        return isinstance(x, float) and not math.isfinite(x)

    return _zero_some(ok, tree, is_value)


def constant_unless(ok: Array, values: list[Any]) -> list[Any]:
    """`values`, with no derivative unless `ok`. Without derivatives, XLA sees none of this.

    What a refused step computes is thrown away, but its cotangent of zero can still meet an
    infinite derivative there and come back as NaN.
    """
    axes = set(mesh.varying(ok))

    def fits(x: Any) -> bool:
        floats = is_traced(x) and not isinstance(x, jax.Ref) and dtypes.is_inexact(x)
        return floats and axes <= set(mesh.varying(x))

    chosen = {i: x for i, x in enumerate(values) if fits(x)}
    chosen = dict(zip(chosen, _shielded(ok, list(chosen.values())), strict=True))
    return [chosen.get(i, x) for i, x in enumerate(values)]


@jax.custom_jvp
def _shielded(_: Array, values: list[Array]) -> list[Array]:
    return values


def _shielded_jvp(primals: Any, tangents: Any) -> tuple[list[Array], list[Any]]:
    def masked(x: Any) -> Any:
        unchanged = isinstance(x, jax.custom_derivatives.SymbolicZero)
        return x if unchanged else jnp.where(primals[0], x, np.zeros((), x.dtype))

    return _shielded(*primals), list(map(masked, tangents[1]))


_shielded.defjvp(_shielded_jvp, symbolic_zeros=True)


@jax.jit
def shield(ok: Array, x: Array) -> Array:
    """`constant_unless` for one array, traced once for each type."""
    return constant_unless(ok, [x])[0]


def _zero_some(ok: Array, tree: PyTree, wanted: Any) -> PyTree:
    flat, structure = jax.tree.flatten(tree)
    chosen = [i for i, x in enumerate(flat) if wanted(x)]
    if not chosen:
        return tree
    for i, x in zip(chosen, _zero_all(ok, [flat[i] for i in chosen]), strict=True):
        flat[i] = x
    return jax.tree.unflatten(structure, flat)


@jax.jit
def _zero_all(ok: Array, values: list[Array]) -> list[Array]:
    return [where(ok, x, jax.lax.full_like(x, 0)) for x in values]


def where(ok: Array, x: Array, other: Any) -> Array:
    return _where_bfloat16(ok, x, other) if x.dtype == jnp.bfloat16 else _either(ok, x, other)


@jax.jit
def _where_bfloat16(ok: Array, x: Array, other: Array) -> Array:
    return platform.choose(
        cpu=lambda: where_by_bits(ok, x, other), other=lambda: jnp.where(ok, x, other)
    )


@jax.custom_jvp
def where_by_bits(ok: Array, x: Array, other: Array) -> Array:
    """XLA on CPU stores the result of some selects between floats, and not between their bits (seen
    on jax 0.10 to 0.12). The `bfloat16` and `adafactor` benchmarks show that as scratch memory.
    """
    a, b = (jax.lax.bitcast_convert_type(y, f"uint{8 * x.dtype.itemsize}") for y in (x, other))
    return jax.lax.bitcast_convert_type(_either(ok, a, b), x.dtype)


@where_by_bits.defjvp
def _where_by_bits_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    return where_by_bits(*primals), jnp.where(primals[0], tangents[1], tangents[2])


def count_either(first: Array, second: Array) -> Array:
    """How many flags on this device are set in two masks. One set in both counts twice."""
    if first.ndim and first.shape[-1] < 2**30:
        return sum_both(first.astype(jnp.int32), second.astype(jnp.int32))
    return sum_both(first.astype(jnp.float32), second.astype(jnp.float32))


def sum_both(first: Array, second: Array) -> Array:
    """The float32 sum of two arrays on this device, without storing either."""

    def plain(first: Array, second: Array) -> Array:
        return jnp.sum(first + second, dtype=jnp.float32)

    def in_pairs(first: Array, second: Array) -> Array:
        return plain(*_in_pairs(first, second))

    if first.ndim and mesh.on_one_device([first]):
        return platform.choose(first, second, cpu=in_pairs, other=plain)
    return plain(first, second)


def _in_pairs(first: Array, second: Array) -> tuple[Array, Array]:
    """XLA on CPU stores the whole input of a plain sum, but fuses that of a sum of pairs (seen on
    jax 0.10 to 0.12). Without that, the `methods` and `check_updates` benchmarks show scratch.
    """
    zero, last = np.zeros((), first.dtype), (first.ndim - 1,)
    return jax.lax.reduce(
        (first, second), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), last
    )


def seldom(flag: Array, taken: Callable[..., T], other: Callable[..., T], *args: Any) -> T:
    """`lax.cond`, for a branch `taken` that may rewrite arrays which `other` passes on unchanged.

    XLA updates such arrays in place for one order of the branches only, and that order is not the
    same on a GPU as on a CPU (seen on jax 0.12). With the other, it copies them on every step,
    which `make bench-gpu-compile` and the `accumulation` benchmark show as scratch memory.
    """
    if not is_traced(flag):
        # Outside `jit`, `lax.cond` would compile its branches again on every call.
        return taken(*args) if flag else other(*args)
    traced_once = jax.jit(taken)
    return platform.choose(
        flag,
        *args,
        cuda=lambda flag, *args: jax.lax.cond(~flag, other, traced_once, *args),
        other=lambda flag, *args: jax.lax.cond(flag, traced_once, other, *args),
    )


def compute_if(wanted: Any, function: Callable[[], T], otherwise: T) -> T:
    """`function()` on the steps on which it is `wanted`. It only reads, and has no derivative."""
    if not is_traced(wanted):
        return function() if wanted else otherwise
    # XLA for a GPU takes a branch of plain sums for cheap, and would run it on every step (seen on
    # jax 0.12). `make bench-gpu-compile` shows that as passes.
    found = jax.lax.cond(
        _in_any_run(wanted),
        lambda: jax.lax.optimization_barrier(jax.lax.stop_gradient(function())),
        lambda: otherwise,
    )
    return jax.tree.map(lambda x, y: jnp.where(wanted, x, y), found, otherwise)


@jax.custom_batching.custom_vmap
def _in_any_run(flag: Array) -> Array:
    """Under `vmap`, a conditional on a flag for each run would run its branch on every step."""
    return flag


_in_any_run.def_vmap(lambda _, __, flags: (_in_any_run(jnp.any(flags)), False))


def after(reading: Array) -> Array:
    """True, but only once `reading` is known.

    XLA copies an array that is overwritten, unless the new value depends on all that reads the old
    one (seen on jax 0.10 to 0.12, in the tests of scratch memory).
    """
    return ~((reading == 1) & (reading == 2))
