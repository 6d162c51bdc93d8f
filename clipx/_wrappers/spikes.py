"""Skipping steps whose norm or loss is an outlier."""

from typing import Any

import jax
import jax.numpy as jnp

from clipx._base import validate
from clipx._base.types import Array, Optimizer, PyTree, Transformation
from clipx._base.validate import static
from clipx._core.gate import gate
from clipx._core.learning import observed
from clipx._core.measure import measure, offering
from clipx._core.norms import Norms
from clipx._core.scope import Scope
from clipx._record import Record, Recorder, State, increment, revise
from clipx._wrappers.skip import new_record, track

# The least deviation, relative to the mean, so that rounding noise on a flat stream is no spike.
_DEVIATION_FLOOR = 1e-3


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
    value is never stored, so one spike cannot hide the next. After `max(3, window // 4)` finite
    skips in a row, the window is emptied and fills again at the new level.

    >>> tx = clipx.skip_spikes(optax.identity(), window=4)
    >>> state = tx.init(jnp.zeros(()))
    >>> for norm in (1.0, 1.5, 50.0):
    ...     update, state = tx.update(jnp.float32(norm), state)
    >>> print(update, clipx.metrics(state)["spike/threshold"])
    0.0 2.75
    """
    wrapped = validate.optimizer("inner", inner)
    window = validate.size("window", window, 2)
    validate.finite_positive("sigma", sigma)
    recorder, scope = Recorder("skip_spikes", name), Scope(mask, stacked, specs)

    def init(params: PyTree) -> State:
        scalars = {"skipped": False, "skipped_steps": 0, "norm": 0.0}
        scalars |= {"threshold": jnp.inf, "loss_threshold": jnp.inf}
        record = new_record(recorder, scope, scope.of_params(params), scalars)
        statistics = {
            "values": jnp.zeros((2, window), jnp.float32),  # Norms, then losses.
            "stored": jnp.zeros((2, window), bool),
            "position": jnp.int32(0),
            "skips": jnp.int32(0),
        }
        with scope.handed_down(params):
            return State(record, statistics, wrapped.init(params))

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, State]:
        leaves = scope.of_updates(updates)
        record, statistics, inner_state = recorder.open(state, leaves)
        loss = extra.get("value")
        if loss is not None:
            loss = scope.shared_scalar("value", loss, updates)
        norms = measure(leaves)
        ok, record, statistics = _judge(record, statistics, norms, loss, sigma)
        with scope.handed_down(updates), offering(leaves, norms):
            updates, inner_state = gate(ok, wrapped, updates, inner_state, params, extra)
        return updates, State(record, statistics, inner_state)

    return Transformation(init, update)


@jax.jit
def _judge(
    record: Record, old: PyTree, norms: Norms, loss: Array | None, sigma: Array
) -> tuple[Array, Record, PyTree]:
    window, joint = old["values"].shape[1], norms.joint()
    given = jnp.array([True, loss is not None])
    now = jnp.stack([observed(joint), jnp.float32(0) if loss is None else loss])
    now = jax.lax.stop_gradient(now)
    thresholds = _thresholds(old["values"], old["stored"], sigma.astype(jnp.float32))
    finite = joint.finite & jnp.isfinite(now[1])
    spike = finite & jnp.any(given & (now > thresholds))
    ok = finite & ~spike

    skips = jnp.where(ok, 0, increment(old["skips"], spike))
    shifted = skips >= max(3, window // 4)
    slot = ok & (jnp.arange(window, dtype=jnp.int32) == old["position"])[None]
    statistics = {
        "values": jnp.where(slot, now[:, None], old["values"]),
        "stored": jnp.where(slot, given[:, None], old["stored"]) & ~shifted,
        "position": jnp.where(ok, (old["position"] + 1) % window, old["position"]),
        "skips": jnp.where(shifted, 0, skips),
    }
    record = revise(
        track(record, ~norms.finite, ~finite),
        skipped=~ok,
        skipped_steps=increment(record.scalars["skipped_steps"], ~ok),
        norm=joint.value,
        threshold=thresholds[0],
        loss_threshold=thresholds[1],
    )
    return ok, record, statistics


def _thresholds(values: Array, stored: Array, sigma: Array) -> Array:
    count = jnp.sum(stored, 1, jnp.float32)
    values = jnp.where(stored, values, 0)
    # In units of the largest value, so that no square overflows.
    unit = jnp.clip(jnp.max(jnp.abs(values), 1), 2.0**-100, 2.0**100)
    values /= unit[:, None]
    mean = jnp.sum(values, 1) / jnp.maximum(count, 1)
    squares = jnp.where(stored, values - mean[:, None], 0) ** 2
    deviation = jnp.sqrt(jnp.sum(squares, 1) / jnp.maximum(count, 1))
    threshold = mean + sigma * jnp.maximum(deviation, _DEVIATION_FLOOR * jnp.abs(mean))
    return jnp.where(count >= max(2, values.shape[1] // 2), threshold * unit, jnp.inf)
