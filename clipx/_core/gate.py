"""Running an inner optimizer as if a refused step had never happened.

Selecting between the new and the old state after the update makes XLA on CPU keep both copies of
every moment. So the update is traced, then replayed with each new state leaf selected where it is
produced. The rest of the update reads the selected value, and all of it fuses in place. An
accepted step computes the same values either way, and all that a refused one computes is dropped.
"""

import contextlib
import dataclasses
import importlib
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from clipx._base import dtypes
from clipx._base.types import Array, PyTree, Transformation, is_traced
from clipx._core.select import select, zero_unless

# Loading `jax.extend` changes the key of `jit`'s cache (seen on jax 0.12). Left to the first trace,
# that would compile the user's step twice. If it fails, `select_early` warns.
with contextlib.suppress(AttributeError, ImportError):
    importlib.import_module("clipx._core.replay")

Step: TypeAlias = Callable[[], tuple[PyTree, PyTree]]
_WRITES_TO_REF = (
    "The inner optimizer keeps state in a `jax.Ref`, which a skipped step cannot hold back. "
    "Return the new value in its state instead."
)


@dataclasses.dataclass(frozen=True, eq=False)
class GatedUpdate:
    """An `update` that can refuse a step more cheaply than by selecting its whole state.

    Attributes:
      update_if: Takes whether the call counts, then the updates, state, parameters and keywords.
      sees_bad_steps: Whether it refuses non-finite steps by itself, and needs them to judge a run.
    """

    update_if: Callable[[Any, PyTree, PyTree, PyTree, dict[str, Any]], tuple[PyTree, PyTree]]
    sees_bad_steps: bool

    def __call__(
        self, updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        return self.update_if(True, updates, state, params, extra)


def sees_bad_steps(inner: Transformation) -> bool:
    return isinstance(inner.update, GatedUpdate) and inner.update.sees_bad_steps


def gate(
    ok: Array, inner: Transformation, updates: PyTree, state: PyTree, params: PyTree, extra: Any
) -> tuple[PyTree, PyTree]:
    """`inner.update` if `ok`. Otherwise zeros, and `state` bit for bit."""
    if isinstance(inner.update, GatedUpdate):
        return inner.update.update_if(ok, updates, state, params, extra)
    if any(isinstance(x, jax.Ref) for x in jax.tree.leaves(state)):
        raise ValueError(_WRITES_TO_REF)

    def step() -> tuple[PyTree, PyTree]:
        new_updates, new_state = inner.update(updates, state, params, **extra)
        return new_updates, cast_like(new_state, state)

    if any(map(is_traced, [ok, *jax.tree.leaves(updates)])):
        try:
            return select_early(ok, step, state)
        except (_CannotReplay, jax.errors.ConcretizationTypeError):
            pass
    return select_late(ok, *step(), state)


def cast_like(new: PyTree, old: PyTree) -> PyTree:
    """`new` in the dtypes of `old`. Adam's moments would otherwise follow the gradient's dtype."""
    before: Any = jax.tree.structure(old)
    if before != jax.tree.structure(new):
        raise ValueError(
            "The inner optimizer changed the structure of its state, so a step cannot be skipped: "
            f"from {before} to {jax.tree.structure(new)}."
        )

    def cast(path: Any, x: Any, like: Any) -> Any:
        if x is like:
            return x
        if np.shape(x) != np.shape(like):
            raise ValueError(
                f"The inner state {jax.tree_util.keystr(path)} went from shape {np.shape(like)} to "
                f"{np.shape(x)}. Is the gradient unlike the tree given to `init`?"
            )
        dtype = dtypes.dtype_of(like)
        if dtypes.is_inexact(x) > dtypes.is_inexact(like):
            raise ValueError(
                f"The inner state {jax.tree_util.keystr(path)} went from {dtype} to "
                f"{dtypes.dtype_of(x)}, and would be truncated to be held back. Make it a float in "
                "`init`, as in `0.0` instead of `0`."
            )
        return x if dtypes.dtype_of(x) == dtype else jnp.asarray(x).astype(dtype)

    return jax.tree.map_with_path(cast, new, old)


def select_late(
    ok: Array, updates: PyTree, new_state: PyTree, state: PyTree
) -> tuple[PyTree, PyTree]:
    new, structure = jax.tree.flatten(new_state)
    old = jax.tree.leaves(state)
    changed = [i for i in range(len(old)) if new[i] is not old[i]]
    chosen = _select(ok, [new[i] for i in changed], [old[i] for i in changed])
    for i, x in zip(changed, chosen, strict=True):
        new[i] = x
    return zero_unless(ok, updates), jax.tree.unflatten(structure, new)


def select_early(ok: Array, step: Step, state: PyTree) -> tuple[PyTree, PyTree]:
    old, structure = jax.tree.flatten(state)
    changed: list[int] = []

    def changes() -> tuple[list[Array], PyTree]:
        updates, new_state = step()
        new = jax.tree.leaves(new_state)
        changed.extend(i for i in range(len(old)) if new[i] is not old[i])
        return [new[i] for i in changed], updates

    traced, (_, shapes) = jax.make_jaxpr(changes, return_shape=True)()
    try:
        from clipx._core import replay

        if replay.writes_to_ref(traced):
            raise ValueError(_WRITES_TO_REF)
        outputs = replay.replay_selecting(traced, ok, [old[i] for i in changed])
    except (AttributeError, ImportError, TypeError) as error:
        warnings.warn(
            f"clipx could not fuse the skip into this optimizer on jax {jax.__version__} "
            f"({error!r}). Results are the same, but steps may be slower.",
            stacklevel=2,
        )
        raise _CannotReplay from error
    new = dict(zip(changed, outputs, strict=False))
    updates = jax.tree.unflatten(jax.tree.structure(shapes), outputs[len(changed) :])
    new_state = jax.tree.unflatten(structure, [new.get(i, x) for i, x in enumerate(old)])
    return zero_unless(ok, updates), new_state


class _CannotReplay(Exception):
    pass


@jax.jit
def _select(ok: Array, new: list[Array], old: list[Array]) -> list[Array]:
    return [select(ok, x, y) for x, y in zip(new, old, strict=True)]
