"""Clips that bound each element."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from clipx._base import dtypes, mesh, validate
from clipx._base.types import Array, Limit, PyTree, Transformation, is_traced
from clipx._clips import base
from clipx._clips.base import Outcome, limit_at
from clipx._core.norms import norms_along
from clipx._core.rescale import clip_factor, rescale, usable_limit
from clipx._core.scope import Leaves, Scope
from clipx._core.select import count_either
from clipx._record import State
from clipx._record.write import Recorder


def clip_by_value(
    max_abs: Limit, *, name: str = "clip", mask: PyTree = None, specs: PyTree = None
) -> Transformation:
    """Bounds each element's absolute value. A complex element keeps its phase.

    NaN stays NaN, and a real Inf becomes the limit, so check for finiteness before this clip, as
    `guard` does.

    Args:
      max_abs: A positive number, a traced value or a schedule. `inf` turns the clip off.
      name: The prefix of the metric keys.
      mask: As in `optax.masked`. Leaves left out are neither measured nor changed.
      specs: Inside `shard_map` or `pmap`, the PartitionSpecs of the gradient.

    Returns:
      A transformation to chain before an optimizer, or to pass to `guard` as `clip`.

    Raises:
      ValueError: If a setting is out of range, or `update` is given another tree than `init` was.

    >>> tx = clipx.clip_by_value(5.0)
    >>> grads = jnp.array([10.0, -15.0, 2.0, -3.0])
    >>> updates, state = tx.update(grads, tx.init(grads))
    >>> print(updates, clipx.metrics(state)["clip/clipped_fraction"])
    [ 5. -5.  2. -3.] 0.5
    """
    validate.limit("max_abs", max_abs)

    def bounds(leaves: Leaves, step: Array) -> tuple[Array, Array]:
        limit = usable_limit(limit_at(max_abs, step, dtypes.sum_dtype(leaves.values)))
        return -limit, limit

    return _bounded(Recorder("clip_by_value", name), Scope(mask, None, specs), bounds)


def clamp(
    lower: Limit, upper: Limit, *, name: str = "clip", mask: PyTree = None, specs: PyTree = None
) -> Transformation:
    """Bounds each real element to `[lower, upper]`. Either may be infinite, or a schedule.

    Traced bounds that are NaN or out of order give zeros. NaN and Inf are treated as in
    `clip_by_value`.

    Args:
      lower: The least value.
      upper: The greatest value.
      name: The prefix of the metric keys.
      mask: As in `optax.masked`. Leaves left out are neither measured nor changed.
      specs: Inside `shard_map` or `pmap`, the PartitionSpecs of the gradient.

    Returns:
      A transformation to chain before an optimizer, or to pass to `guard` as `clip`.

    Raises:
      ValueError: If `lower` is above `upper`.
      TypeError: If a leaf is complex.

    >>> tx = clipx.clamp(0.0, 1.0)
    >>> grads = jnp.array([-2.0, 0.5, 3.0])
    >>> print(tx.update(grads, tx.init(grads))[0])
    [0.  0.5 1. ]
    """
    if not callable(lower):
        validate.number("lower", lower, "a number below inf", lambda x: x < math.inf)
    if not callable(upper):
        validate.number("upper", upper, "a number above -inf", lambda x: x > -math.inf)
    if not any(callable(x) or is_traced(x) for x in (lower, upper)):
        most = float(jax.device_get(upper))
        validate.number("lower", lower, f"at most `upper` ({upper})", lambda x: x <= most)

    def bounds(leaves: Leaves, step: Array) -> tuple[Array, Array]:
        for leaf, x in zip(leaves.names, leaves.values, strict=True):
            if dtypes.is_complex(x):
                raise TypeError(f"clamp cannot order the complex leaf {leaf!r}: use clip_by_value.")
        low, high = (limit_at(x, step, dtypes.sum_dtype(leaves.values)) for x in (lower, upper))
        return jnp.where(low <= high, low, 0), jnp.where(low <= high, high, 0)

    return _bounded(Recorder("clamp", name), Scope(mask, None, specs), bounds)


def count_true(flags: Array, axes: mesh.Axes) -> Array:
    """How many of `flags` are set, over all devices. A float, since int32 wraps at 2**31."""
    return mesh.psum(jnp.sum(flags, dtype=jnp.float32), axes)


def by_fraction(
    leaves: Leaves, values: list[Array], tallies: Sequence[Array], total: float
) -> Outcome:
    """The outcome of a clip that changed `tallies` of its `total` elements or units."""
    changed = jnp.sum(jnp.stack(tallies)) if tallies else jnp.zeros((), jnp.float32)
    fraction = {"clipped_fraction": changed / float(max(total, 1))}
    return Outcome(values, changed > 0, base.is_finite(leaves), fraction)


def _bounded(
    recorder: Recorder, scope: Scope, bounds: Callable[[Leaves, Array], tuple[Array, Array]]
) -> Transformation:
    def act(leaves: Leaves, state: State, _: PyTree) -> Outcome:
        lower, upper = bounds(leaves, state.record.now.step)
        values, tallies = [], []
        for x, layout in zip(leaves.values, leaves.layouts, strict=True):
            value, changed = _bound(x, lower, upper)
            values.append(value)
            tallies.append(mesh.psum(changed, layout.axes))
        return by_fraction(leaves, values, tallies, leaves.sizes.sum())

    return base.clip_transformation(recorder, scope, act, {"clipped_fraction": 0.0})


@jax.jit
def _bound(x: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """`x` within the bounds, and how many of this device's elements that changed."""
    if dtypes.is_complex(x):
        factor, over = clip_factor(norms_along(x, 2, (), upper.dtype), upper)
        return rescale(x, factor), count_true(over, ())
    wide = x.astype(upper.dtype)
    bounded = jnp.clip(wide, lower, upper)
    # A minimum flushes subnormals, and so does any select that the compiler can turn into one.
    result = jnp.where((bounded < wide) | (bounded > wide), bounded.astype(x.dtype), x)
    return result, count_either(wide < lower, wide > upper)
