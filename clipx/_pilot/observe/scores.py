"""The exact comparison: the user's loss of this batch, for the live weights and the snapshot's."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax

from clipx._base import mesh
from clipx._base.paths import flatten_with_paths, leaf_names
from clipx._base.types import Array, PyTree
from clipx._core.scope import Scope


def scorer(
    scope: Scope, updates: PyTree, params: PyTree, extra: Mapping[str, Any]
) -> Callable[..., tuple[Array, Array]]:
    """Scores the snapshot's weights and the live ones, given the leaves that `scope` picks."""
    value_fn = extra["value_fn"]
    if not callable(value_fn):
        raise TypeError(f"`value_fn` must be a function of the parameters, got {value_fn!r}.")
    # As optax's line searches do, it gets those keywords of `update` that it names.
    named = list(inspect.signature(value_fn).parameters)[1:]
    keywords = {key: extra[key] for key in named if key in extra}
    names = scope.of_updates(updates).names
    paths, flat, structure = flatten_with_paths(params)

    def score(weights: list[Array]) -> Array:
        table = dict(zip(names, weights, strict=True))
        value = value_fn(structure.unflatten(map(table.get, leaf_names(paths), flat)), **keywords)
        if not hasattr(value, "shape"):
            raise TypeError(f"`value_fn` must return the loss alone, got a {type(value).__name__}.")
        return jax.lax.stop_gradient(scope.shared_scalar("value_fn(params)", value, updates))

    def both(copies: list[Array], _: Any, weights: list[Array]) -> tuple[Array, Array]:
        # `value=` will not do for the live weights: it may be the mean of a window of batches.
        return score(weights), score(list(map(mesh.typed_like, copies, weights)))

    return both
