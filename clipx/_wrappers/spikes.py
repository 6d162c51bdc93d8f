"""Skipping steps whose norm or loss is an outlier."""

import functools

import jax
import jax.numpy as jnp

from clipx._base import validate
from clipx._base.types import Array, Optimizer, PyTree, Transformation
from clipx._base.validate import static
from clipx._core.scope import Scope
from clipx._record.relearning import relearning_mark
from clipx._record.write import Recorder, increment
from clipx._wrappers.by_rule import Decision, skip_by_rule

# The least deviation, relative to the mean, so that rounding noise on a flat stream is no spike.
_DEVIATION_FLOOR = 1e-3
# A loss near zero is often a difference of terms near one, and carries their rounding error.
_LOSS_ROUNDING = 2.0**-23
# One skip is forgiven for this many stored steps. A level that is more frequent lies within six
# deviations of a window that holds it, so it is part of the stream.
_SPIKES_RARER_THAN = 32


def skip_spikes(
    inner: Optimizer,
    *,
    window: int = static(128),
    sigma: float = 6.0,
    name: str = "spike",
    mask: PyTree = None,
    stacked: PyTree = None,
    specs: PyTree = None,
) -> Transformation:
    """Skips a step whose norm is more than `sigma` deviations above the mean of the last `window`.

    Pass `value=loss` to `update` to test the loss too. Testing starts once half the window is
    stored. Non-finite steps are always skipped, and recorded as `check_finite` does. A skipped
    value is never stored, so one spike cannot hide the next, and nor is a zero gradient.

    Each finite skip is counted, and one is forgiven for every 32 steps stored. When the count
    reaches `max(3, window // 4)`, the spikes are taken for the new normal: the window is emptied
    and fills again, and `summary` says when.

    Args:
      inner: The optimizer to protect.
      window: How many steps the mean and the deviation are taken over.
      sigma: How many deviations above the mean a spike lies.
      name: The prefix of the metric keys.
      mask: The leaves to measure. A skip zeroes the updates of all leaves.
      stacked: A mask of the leaves whose first axis counts layers. Each layer then counts as a
        leaf.
      specs: Inside `shard_map` or `pmap`, the PartitionSpecs of the gradient.

    Returns:
      An optimizer to use in place of `inner`.

    Raises:
      ValueError: If a setting is out of range, or `update` is given another tree than `init` was.

    >>> tx = clipx.skip_spikes(optax.identity(), window=4)
    >>> state = tx.init(jnp.zeros(()))
    >>> for norm in (1.0, 1.5, 50.0):
    ...     update, state = tx.update(jnp.float32(norm), state)
    >>> print(update, clipx.metrics(state)["spike/threshold"])
    0.0 2.75
    """
    window = validate.slots("window", window, 2, 10)
    validate.finite_positive("sigma", sigma)

    def start() -> PyTree:
        return {
            "values": jnp.zeros((2, window), jnp.float32),  # Norms, then losses.
            "stored": jnp.zeros((2, window), bool),
            "position": jnp.int32(0),
            "skips": jnp.int32(0),
        }

    recorder, scope = Recorder("skip_spikes", name), Scope(mask, stacked, specs)
    scalars = {"threshold": jnp.inf, "loss_threshold": jnp.inf}
    return skip_by_rule(inner, recorder, scope, functools.partial(_decide, sigma), start, scalars)


@jax.jit
def _decide(sigma: Array, norm: Array, loss: Array | None, old: PyTree, step: Array) -> Decision:
    window = old["values"].shape[1]
    given = jnp.array([True, loss is not None])
    now = jnp.stack([norm, jnp.float32(0) if loss is None else loss])
    thresholds = _thresholds(old["values"], old["stored"], sigma.astype(jnp.float32))
    spike = jnp.any(given & (now > thresholds))

    # A zero gradient, as from a batch with no reward, says nothing about the level of the others.
    stores = ~spike & (norm > 0)
    slot = old["position"] % window
    forgiven = stores & ((slot + 1) % min(_SPIKES_RARER_THAN, window) == 0)
    skips = jnp.maximum(increment(old["skips"], spike) - forgiven.astype(jnp.int32), 0)
    gives_up = skips >= max(3, window // 4)
    position = jnp.where(stores, old["position"] - slot + (slot + 1) % window, old["position"])
    written = stores & (jnp.arange(window, dtype=jnp.int32) == slot)[None]
    statistics = {
        "values": jnp.where(written, now[:, None], old["values"]),
        "stored": jnp.where(written, given[:, None], old["stored"]) & ~gives_up,
        "position": jnp.where(gives_up, relearning_mark(step, window), position),
        "skips": jnp.where(gives_up, 0, skips),
    }
    scalars = {"threshold": thresholds[0], "loss_threshold": thresholds[1]}
    return Decision(spike, statistics, scalars)


def _thresholds(values: Array, stored: Array, sigma: Array) -> Array:
    count = jnp.sum(stored, 1, jnp.float32)
    values = jnp.where(stored, values, 0)
    # In units of the largest value, so that no square overflows.
    unit = jnp.clip(jnp.max(jnp.abs(values), 1), 2.0**-100, 2.0**100)
    values /= unit[:, None]
    mean = jnp.sum(values, 1) / jnp.maximum(count, 1)
    squares = jnp.where(stored, values - mean[:, None], 0) ** 2
    deviation = jnp.sqrt(jnp.sum(squares, 1) / jnp.maximum(count, 1))
    floor = jnp.maximum(
        _DEVIATION_FLOOR * jnp.abs(mean), jnp.array([0, _LOSS_ROUNDING], jnp.float32) / unit
    )
    threshold = mean + sigma * jnp.maximum(deviation, floor)
    return jnp.where(count >= max(2, values.shape[1] // 2), threshold * unit, jnp.inf)
