"""Moving an optimizer's state into and out of clipx's wrappers."""

import collections
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from clipx._base import dtypes, validate
from clipx._base.paths import Path, flatten_with_paths
from clipx._base.types import PyTree
from clipx._record.fields import Fields
from clipx._record.find import RecordView, is_entry, rewrite

# The fields in which the wrappers of clipx and optax keep the state of what they wrap.
_INNER = frozenset({"inner_state", "inner_opt_state", "base_optimizer_state", "fast_state"})


def wrap_state(state: PyTree, into: PyTree, *, step: int = 0) -> PyTree:
    """Adds clipx to a run under way: `into`, with the moments and counts of `state`.

    Args:
      state: The optimizer state of the run, restored with or without its types. Any clipx records
        in it are left behind.
      into: A fresh state of the new optimizer, from its `init`.
      step: The number of steps so far, which clipx's own schedules and messages count from.

    >>> params, adam = jnp.zeros(2), optax.adam(0.1)
    >>> _, plain = adam.update(jnp.ones(2), adam.init(params))
    >>> state = clipx.wrap_state(plain, clipx.guard(adam).init(params), step=1)
    >>> print(optax.tree.get(state, "count"))
    1
    """
    step = validate.size("step", step, 0)

    def change(_: RecordView, path: Path, x: Any) -> Any:
        return jnp.full_like(x, step) if is_entry(path, Fields.step) else x

    return rewrite(_transplant(state, into, "into"), change)


def unwrap_state(state: PyTree, like: PyTree) -> PyTree:
    """Takes clipx off a run: the moments and counts of `state`, in the structure of `like`.

    `like` is a fresh state of the plain optimizer. An open accumulation window is left behind.

    >>> params, adam = jnp.zeros(2), optax.adam(0.1)
    >>> tx = clipx.guard(adam)
    >>> _, state = tx.update(jnp.ones(2), tx.init(params))
    >>> print(clipx.unwrap_state(state, adam.init(params))[0].count)
    1
    """
    return _transplant(state, like, "like")


def _transplant(state: PyTree, target: PyTree, argument: str) -> PyTree:
    """Every array outside clipx's own must find its place, so that nothing is lost in silence."""
    given = collections.defaultdict(list)
    for place, x in zip(_places(state), jax.tree.leaves(state), strict=True):
        if place is not None:
            given[place].append(x)

    flat, structure = jax.tree.flatten(target)
    for i, place in enumerate(_places(target)):
        if place is None:
            continue
        if not given[place]:
            raise ValueError(
                f"`state` has no {place!r}, which `{argument}` needs. Pass the optimizer state "
                "alone, of the same optimizer and parameters."
            )
        x = given[place].pop(0)
        if np.shape(x) != np.shape(flat[i]):
            raise ValueError(
                f"{place!r} has shape {np.shape(x)} in `state`, but {np.shape(flat[i])} in "
                f"`{argument}`."
            )
        flat[i] = _like(x, flat[i])
    if left := [place for place, rest in given.items() if rest]:
        raise ValueError(f"`{argument}` has no place for {left[0]!r} of `state`.")
    return jax.tree.unflatten(structure, flat)


def _places(state: PyTree) -> list[str | None]:
    """A name for each array that chains and wrappers do not change, or None for clipx's own."""
    own = object()
    marked = jax.tree.leaves(rewrite(state, lambda *_: own))
    paths, _, _ = flatten_with_paths(state, is_leaf=lambda _: False)
    return [None if x is own else _place(path) for path, x in zip(paths, marked, strict=True)]


def _place(path: Path) -> str:
    kept: list[str] = []
    runs = itertools.groupby(path, lambda key: key.isdigit() or key in _INNER)
    for i, (nesting, run) in enumerate(runs):
        keys = list(run)
        # Other numbers, as in `mu/layers/0`, belong to the parameter's name.
        if not (nesting and (i == 0 or _INNER.intersection(keys))):
            kept += keys
    return "/".join(kept)


def _like(x: Any, template: Any) -> Any:
    """`x` on the device, widened to the template's dtype but never narrowed."""
    if not isinstance(x, jax.Array):
        placed = isinstance(template, jax.Array) and template.committed
        x = jax.device_put(x, template.sharding) if placed else jnp.asarray(x)
    dtype = dtypes.dtype_of(template)
    return x.astype(dtype) if dtype.itemsize > x.dtype.itemsize else x
