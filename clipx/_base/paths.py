"""Names for leaves, and per-leaf settings (masks, labels, specs) looked up by name."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import optax

from clipx._base.types import PyTree

Path: TypeAlias = tuple[str, ...]
# Flax keeps fp8 scales under this key, beside "params". Their "gradient" is their next value.
FP8_COLLECTION = "_overwrite_with_gradient"


def is_hole(node: Any) -> bool:
    """Whether `node` stands where a leaf was left out."""
    return node is None or isinstance(node, optax.MaskedNode)


def trained_part(params: PyTree) -> PyTree:
    """The part of `params` that gradients are shaped like."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def flatten_with_paths(
    tree: PyTree, is_leaf: Callable[[Any], bool] = is_hole
) -> tuple[list[Path], list[Any], Any]:
    """Paths, values and structure. Holes count as values."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=is_leaf)
    paths = [tuple(map(key_text, keys)) for keys, _ in pairs]
    siblings = collections.Counter(path[:-1] for path in paths)
    for i, (keys, _) in enumerate(pairs):
        # Flax boxes parameters for `init` but not for `update`. Both must give the same names.
        attribute = keys and isinstance(keys[-1], jax.tree_util.GetAttrKey)
        if attribute and paths[i][-1] in ("value", "raw_value") and siblings[paths[i][:-1]] == 1:
            paths[i] = paths[i][:-1]
    return paths, [value for _, value in pairs], structure


def key_text(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True)


def leaf_names(paths: Sequence[Path]) -> list[str]:
    return distinct(["/".join(path) or "root" for path in paths])


def endings(names: Iterable[str]) -> set[str]:
    """The names of all leaves that these arrays of a larger tree could belong to."""
    return {x.split("/", n)[-1] for x in names for n in range(x.count("/") + 1)}


def distinct(texts: Sequence[str]) -> list[str]:
    """`texts`, with `_2`, `_3` and so on after repeats."""
    taken, seen, result = set(texts), set(), []
    for text in texts:
        unique, n = text, 1
        while unique in seen or (n > 1 and unique in taken):
            n += 1
            unique = f"{text}_{n}"
        seen.add(unique)
        result.append(unique)
    return result


def look_up(
    argument: str,
    setting: PyTree,
    tree: PyTree,
    paths: Sequence[Path],
    wanted: Sequence[Path],
    is_leaf: Callable[[Any], bool] = lambda _: False,
) -> list[Any]:
    """The entry of `setting` (a tree, a prefix, or a function of `tree`) for each wanted path.

    Matching by path, not by structure, lets one setting serve boxed and bare parameters, and the
    parts of a tree that `optax.partition` hands out.
    """
    if not wanted:
        return []
    # An Equinox module of booleans is callable too, but is not a function of the tree.
    if callable(setting) and all(map(callable, jax.tree.leaves(setting))):
        setting = setting(tree)
    keys, values, _ = flatten_with_paths(setting, lambda node: is_hole(node) or is_leaf(node))
    table = {k: v for k, v in zip(keys, values, strict=True) if is_leaf(v) or not is_hole(v)}
    known = {path[:n] for path in paths for n in range(len(path) + 1)}
    holes = set(paths) - set(wanted)
    for key in table:
        if key not in known and not any(key[:n] in holes for n in range(len(key))):
            raise ValueError(f"`{argument}` has an entry {'/'.join(key)!r} that the tree lacks.")
    found = []
    for path in wanted:
        match = next((path[:n] for n in range(len(path) + 1) if path[:n] in table), None)
        if match is None:
            raise ValueError(f"`{argument}` has no entry for the leaf {'/'.join(path)!r}.")
        found.append(table[match])
    return found
