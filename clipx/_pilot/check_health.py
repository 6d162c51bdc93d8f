"""`check_health`, and the record in which it and a pilot report the health of a run."""

from typing import Any

import jax
import jax.numpy as jnp

from clipx._base.types import Array, PyTree, Transformation
from clipx._core.measure import measure
from clipx._core.packing import pack, unpack
from clipx._core.scope import Leaves, Scope
from clipx._pilot.policy.detector import Assessment, all_finite, assess, new_memory
from clipx._record import Record, State
from clipx._record.write import Recorder, advance, increment
from clipx._wrappers.skip import given_loss


def check_health(
    *, name: str = "health", mask: PyTree = None, stacked: PyTree = None, specs: PyTree = None
) -> Transformation:
    """Watches whether the run has diverged, stalled or collapsed. Updates pass through untouched.

    A run has **diverged** if its loss has climbed far past its best and stays there. Pass the loss
    to `update` as `value=`; without it, the gradient's norm is judged. It has **stalled** if nearly
    all recent steps were not finite, and **collapsed** if layers that had a gradient now have none.

    Put it before any skip, so that it sees every step. It cannot tell a bad run from harder data:
    call `reset_health` to accept a new level of loss, or use `autopilot`, which can.

    Args:
      name: The prefix of the metric keys.
      mask: The leaves to watch.
      stacked: A mask of the leaves whose first axis counts layers.
      specs: Inside `shard_map` or `pmap`, the PartitionSpecs of the gradient.

    Returns:
      A transformation to read with `is_healthy`, `raise_if_unhealthy` or `summary`.

    Raises:
      ValueError: If `update` is given another tree than `init` was.

    >>> tx = clipx.check_health()
    >>> state, update = tx.init(jnp.zeros(1)), jax.jit(tx.update)
    >>> for loss in [1.0] * 30 + [50.0] * 15:
    ...     _, state = update(jnp.ones(1), state, value=loss)
    >>> print(clipx.metrics(state)["health/ok"])
    False
    """
    recorder, scope = Recorder("check_health", name), Scope(mask, stacked, specs)

    def init(params: PyTree) -> State:
        return new_state(recorder, scope, scope.of_params(params))

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, State]:
        leaves = scope.of_updates(updates)
        record, saved, _ = recorder.open(state, leaves, lambda: pack(new_memory(leaves.rows)))
        norms, loss = measure(leaves), given_loss(recorder.kind, scope, updates, extra)
        refused = ~all_finite(norms, loss)
        memory, now = assess(
            unpack(saved, new_memory(leaves.rows)),
            record.now.step,
            norms,
            leaves.sizes,
            loss,
            refused,
        )
        return updates, State(report(record, now, loss), pack(memory))

    return Transformation(init, update)


def new_state(recorder: Recorder, scope: Scope, leaves: Leaves) -> State:
    scalars = {"ok": True, "loss": 0.0, "unhealthy_steps": 0}
    notes: dict[str, Any] = {
        "step": 0,
        "steps": 0,
        "fit": True,
        "has_loss": False,
        "last_healthy": -1,
    }
    notes |= {"trouble": 0, "onset": -1, "level": 0.0, "best_level": 0.0}
    record = recorder.new(leaves, scalars, {"dead": False}, notes, stacked=scope.sets("stacked"))
    return State(record, pack(new_memory(leaves.rows)))


@jax.jit
def report(record: Record, now: Assessment, loss: Array | None) -> Record:
    """Writes one step. The latest trouble and its onset stay on record after it is over."""
    old, ok = record.now, now.trouble == 0
    continues = ~old.ok & (now.trouble == old.trouble)
    return advance(
        record,
        {"dead": now.dead},
        ok=ok,
        loss=0 if loss is None else jax.lax.stop_gradient(loss),
        has_loss=loss is not None,
        unhealthy_steps=increment(old.unhealthy_steps, ~ok),
        fit=now.fit,
        last_healthy=jnp.where(
            ok,
            jnp.maximum(now.onset - 1, old.last_healthy),
            jnp.minimum(now.onset - 1, old.last_healthy),
        ),
        trouble=jnp.where(ok, old.trouble, now.trouble),
        onset=jnp.where(ok | continues, old.onset, now.onset),
        level=now.level,
        best_level=now.best,
    )
