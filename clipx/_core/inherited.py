"""What a wrapper hands down to whatever runs inside it: `specs`, `stacked`, the weights' dtypes.

optax passes nothing from a wrapper to an inner `init`, so they travel in a context. That context
is part of the key of `jit`'s cache, so a function traced under one setting is not reused under
another. A setting describes one leaf of one shape, and is never applied to anything else.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from clipx._base import mesh
from clipx._base.paths import flatten_with_paths, leaf_names, trained_part
from clipx._base.types import PyTree


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    varies: bool
    setting: Any


class _Settings(dict[str, dict[str, _Entry]]):
    """The entries by argument, and then by leaf name. Never changed once it is in the context."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple((argument, len(table)) for argument, table in sorted(self.items())))


_context = jax.make_user_context(None)


@contextlib.contextmanager
def handing_down(
    settings: Mapping[str, tuple[Sequence[str], Sequence[Any], Sequence[Any]]],
) -> Iterator[None]:
    """Hands down each argument's setting for each leaf, given as names, values and settings."""
    tables = _Settings(_context.value or {})
    for argument, columns in settings.items():
        tables[argument] = {
            name: _Entry(np.shape(x), bool(mesh.varying(x)), setting)
            for name, x, setting in zip(*columns, strict=True)
        }
    with _context(tables or None):
        yield


def noting_dtypes(params: PyTree) -> contextlib.AbstractContextManager[None]:
    """For a wrapper that widens `params`, so that checks inside it know when a weight overflows."""
    paths, flat, _ = flatten_with_paths(trained_part(params))
    kinds = [getattr(x, "dtype", None) for x in flat]
    return handing_down({"dtype": (leaf_names(paths), flat, kinds)})


def in_own_dtypes(params: PyTree) -> PyTree:
    """The trained part of `params`, in the dtypes that it had before a wrapper widened it."""
    if not is_set("dtype"):
        return trained_part(params)
    table = _context.value["dtype"]
    paths, flat, structure = flatten_with_paths(trained_part(params))

    def narrowed(name: str, x: Any) -> Any:
        entry = table.get(name)
        if entry is None or not isinstance(x, jax.Array) or entry.shape != x.shape:
            return x
        return x.astype(x.dtype if entry.setting is None else entry.setting)

    return jax.tree.unflatten(structure, map(narrowed, leaf_names(paths), flat))


def is_set(argument: str) -> bool:
    return argument in (_context.value or {})


def look_up(argument: str, name: str, x: Any) -> Any:
    """The inherited setting for the leaf `x`, or None if it is whole and not stacked."""
    table = (_context.value or {}).get(argument, {})
    entry = table.get(name)
    if entry is not None and entry.shape != np.shape(x):
        entry = None
    if argument == "stacked":
        return entry and entry.setting

    tracked = any(known.varies for known in table.values()) if entry is None else entry.varies
    if tracked and not mesh.varying(x):
        return None
    if entry is not None:
        return entry.setting
    # Where JAX does not track which arrays are split, only a scalar is sure to be whole.
    if mesh.varying(x) or (np.ndim(x) and _splits_any(table)):
        raise ValueError(
            f"The `specs` of an enclosing wrapper do not describe the leaf {name!r} of shape "
            f"{np.shape(x)}, so each device might use its own norm. Pass `specs=` to this call too."
        )
    return None


def _splits_any(table: Mapping[str, _Entry]) -> bool:
    return any(any(mesh.split(name, known.setting, strict=False)) for name, known in table.items())
