"""Per-example clipping (Abadi et al. 2016, arXiv:1607.00133)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from clipx._base import dtypes, mesh, validate
from clipx._base.types import Array, Limit, PyTree, Transformation
from clipx._clips import base
from clipx._clips.base import limit_at
from clipx._clips.by_value import count_true
from clipx._core.norms import norms_along, stack_norms, zero_norms
from clipx._core.rescale import Factor, clip_factor, rescale
from clipx._core.scope import Leaves, Scope
from clipx._record import State
from clipx._record.write import Recorder, revise


def clip_per_example(
    max_norm: Limit, *, name: str = "clip", mask: PyTree = None, specs: PyTree = None
) -> Transformation:
    """Clips each example's whole gradient to `max_norm`, and emits their mean.

    Gradients have a leading batch axis, and the parameters given to `init` have none. `specs`
    describes the gradients, batch axis included. Leaves that `mask` leaves out are only averaged.
    A non-finite example is dropped and counted. If all are, the result is NaN, so a guard sees it.

    Clipping alone is not differential privacy, and the metrics are not private: see jax_privacy.

    Args:
      max_norm: A positive number, a traced value or a schedule. `inf` turns the clip off.
      name: The prefix of the metric keys.
      mask: The leaves to measure and clip.
      specs: Inside `shard_map` or `pmap`, the PartitionSpecs of the per-example gradient.

    Returns:
      A transformation to chain before `guard(optimizer, clip=None)`.

    Raises:
      ValueError: If the gradients do not all have one more leading axis than the parameters.

    >>> tx = clipx.clip_per_example(2.5)
    >>> grads = jnp.array([[3.0, 4.0], [jnp.nan, 1e6]])
    >>> mean, state = tx.update(grads, tx.init(jnp.zeros(2)))
    >>> print(mean, clipx.metrics(state)["clip/dropped"])
    [1.5 2. ] 1
    """
    validate.limit("max_norm", max_norm)
    recorder, scope = Recorder("clip_per_example", name), Scope(mask, False, specs)

    def init(params: PyTree) -> State:
        leaves = scope.of_params(params)
        scalars = {"clipped_fraction": 0.0, "dropped": 0, "dropped_examples": 0}
        # The length of `ranks` is the parameters' total number of axes, plus one. Shapes are known
        # while tracing, so `update` can tell from it that the batch axis is missing.
        ranks = jnp.zeros(1 + sum(map(np.ndim, leaves.values)), jnp.uint8)
        return State(base.new_record(recorder, leaves, scalars), {"ranks": ranks})

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, State]:
        leaves = scope.of_updates(updates)
        record, statistics, _ = recorder.open(state, leaves)
        size, batch_axes = _batch(leaves, len(statistics["ranks"]) - 1)
        dtype = dtypes.sum_dtype(leaves.values)
        parts = [
            norms_along(x, 2, tuple(range(1, x.ndim)), dtype).across(mesh.union(layout.split[1:]))
            for x, layout in zip(leaves.values, leaves.layouts, strict=True)
        ]
        norms = stack_norms(parts).joint() if parts else zero_norms((size,), 2)
        factor, over = clip_factor(norms, limit_at(max_norm, record.now.step, dtype))
        kept, clipped, dropped = (
            count_true(x, batch_axes) for x in (norms.finite, over, ~norms.finite)
        )

        def unclipped(x: Any) -> Any:
            if dtypes.dtype_of(x) == jax.dtypes.float0:
                return np.zeros(x.shape[1:], x.dtype)
            return _mean(x, None, norms.finite, kept, batch_axes)

        means = [_mean(x, factor, norms.finite, kept, batch_axes) for x in leaves.values]
        dropped, before = dropped.astype(jnp.int32), record.now.dropped_examples
        record = revise(
            base.count_step(record, clipped > 0, kept > 0),
            clipped_fraction=clipped / jnp.maximum(kept, 1),
            dropped=dropped,
            dropped_examples=before + jnp.minimum(dropped, np.iinfo(np.int32).max - before),
        )
        return leaves.replace(means, others=unclipped), State(record, statistics)

    return Transformation(init, update)


def _batch(leaves: Leaves, ranks: int) -> tuple[int, mesh.Axes]:
    """The number of examples on this device, and the manual axes that the batch is split over."""
    shapes = [np.shape(x) for x in jax.tree.leaves(leaves.tree)]
    sizes = {shape[:1] for shape in shapes} or {(1,)}
    splits = {layout.split[0] if layout.split else () for layout in leaves.layouts} or {()}
    if len(sizes) > 1 or () in sizes or sum(np.ndim(x) - 1 for x in leaves.values) != ranks:
        raise ValueError(
            "clip_per_example needs one leading batch axis on every gradient, and none on the "
            f"parameters given to `init`. Got the shapes {shapes[:5]}. Use `jax.vmap(jax.grad(f))`."
        )
    if len(splits) > 1:
        raise ValueError(f"`specs` must split every leaf's batch axis alike, got {splits}.")
    return sizes.pop()[0], splits.pop()


@functools.partial(jax.jit, static_argnums=4)
def _mean(
    x: Array, factor: Factor | None, finite: Array, kept: Array, batch_axes: mesh.Axes
) -> Array:
    def column(y: Array) -> Array:
        return jnp.expand_dims(y, tuple(range(1, x.ndim)))

    wide = dtypes.widen(x)
    if factor is not None:
        wide = rescale(wide, jax.tree.map(column, factor))
    # Each example is divided before the sum, which could otherwise overflow.
    shares = jnp.where(column(finite), wide, 0) / jnp.maximum(kept, 1).astype(wide.dtype)
    return jnp.where(kept > 0, mesh.psum(jnp.sum(shares, 0), batch_axes), jnp.nan).astype(x.dtype)
