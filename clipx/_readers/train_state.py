"""Stepping a Flax `TrainState`, whose own method cannot pass the loss to the optimizer."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from clipx._base import validate
from clipx._base.paths import FP8_COLLECTION
from clipx._base.types import PyTree
from clipx._core.soundness import any_of
from clipx._record.find import find_records, refused, walk

TrainState = TypeVar("TrainState")


def apply_gradients(train_state: TrainState, grads: PyTree, **extra: Any) -> TrainState:
    """Does what `train_state.apply_gradients(grads=grads)` does, and passes `extra` to `update`.

    Flax keeps fp8 scales beside the parameters, and overwrites them with their "gradients". Here
    they are held back on a skipped step and whenever they are not finite. Inside a window of
    `accumulate` or `optax.MultiSteps`, they become the maximum over its micro-batches.

    Args:
      train_state: A Flax `TrainState`, or anything with `step`, `params`, `tx`, `opt_state` and
        `replace`.
      grads: The gradient of `train_state.params`.
      **extra: Keywords for the optimizer's `update`, such as `value=loss` and `batch=batch`. To
        replace other fields, such as `batch_stats`, call `replace` on the result.

    Returns:
      The new state. Its `step` counts skipped steps too.

    Raises:
      TypeError: If `train_state` lacks one of those attributes.

    >>> from flax.training.train_state import TrainState
    >>> tx = clipx.skip_spikes(optax.sgd(0.5))
    >>> state = TrainState.create(apply_fn=None, params={"w": jnp.ones(1)}, tx=tx)
    >>> print(clipx.apply_gradients(state, {"w": jnp.ones(1)}, value=2.0).params["w"])
    [0.5]
    """
    old: Any = train_state
    for name in ("step", "params", "tx", "opt_state", "replace"):
        if not hasattr(old, name):
            raise TypeError(
                f"`train_state` must be a Flax TrainState: {type(old).__name__} has no {name!r}."
            )
    fp8 = isinstance(grads, Mapping) and FP8_COLLECTION in grads
    params, gradient = (old.params["params"], grads["params"]) if fp8 else (old.params, grads)
    tx = validate.optimizer("train_state.tx", old.tx)
    updates, opt_state = tx.update(gradient, old.opt_state, params, **extra)
    params = optax.apply_updates(params, updates)
    if fp8:
        scales = old.params[FP8_COLLECTION], grads[FP8_COLLECTION]
        params = {"params": params, FP8_COLLECTION: _next_scales(*scales, old.opt_state, opt_state)}
    return old.replace(step=old.step + 1, params=params, opt_state=opt_state)


def _next_scales(old: PyTree, new: PyTree, before: PyTree, after: PyTree) -> PyTree:
    nonfinite = any_of([~jnp.all(jnp.isfinite(x)) for x in jax.tree.leaves(new)])
    held = nonfinite | refused(find_records(after))
    inside_window = any_of(
        [found.meaning.window_open(found) for found in walk(find_records(before))]
    )

    def choose(x: Any, y: Any) -> Any:
        return jnp.where(held, x, jnp.where(inside_window, jnp.maximum(x, y), y))

    return jax.tree.map(choose, old, new)
