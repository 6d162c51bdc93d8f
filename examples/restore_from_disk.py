"""Recovery without a snapshot in memory: checkpoint healthy states, and restore one after trouble.

A stretch of the data has its labels in the wrong unit, and training on it wrecks the model.
"""

import pathlib
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp

import clipx

STEPS, EVERY, BAD_DATA = 600, 50, range(320, 380)
tx = clipx.autopilot(optax.adam(0.05), rewind=False)


def batch_at(position: int) -> tuple[jax.Array, jax.Array]:
    x = jax.random.normal(jax.random.key(position), (32, 4))
    return x, x @ jnp.arange(4.0) * (-3 if position in BAD_DATA else 1)


def loss(params: jax.Array, batch: Any) -> jax.Array:
    return jnp.mean((batch[0] @ params - batch[1]) ** 2)


@jax.jit
def train_step(params: jax.Array, state: Any, batch: Any) -> tuple[jax.Array, Any]:
    value, grads = jax.value_and_grad(loss)(params, batch)
    updates, state = tx.update(grads, state, params, value=value)
    return optax.apply_updates(params, updates), state


def train(manager: ocp.CheckpointManager) -> jax.Array:
    params = jnp.zeros(4)
    # The position in the data runs ahead of the step once some data has been passed over.
    state, step, position = tx.init(params), 0, 0
    while step < STEPS:
        if step % EVERY == 0 and step not in manager.all_steps() and clipx.is_healthy(state):
            manager.save(step, args=ocp.args.StandardSave((params, state)))
        params, state = train_step(params, state, batch_at(position))
        step, position = step + 1, position + 1
        try:
            if step % 10 == 0:
                clipx.raise_if_unhealthy(state, params)
        except clipx.UnhealthyRunError as error:
            # A checkpoint numbered n holds the state before step n.
            step = max(n for n in manager.all_steps() if n <= error.last_healthy_step + 1)
            for later in [n for n in manager.all_steps() if n > step]:
                manager.delete(later)
            params, state = manager.restore(step, args=ocp.args.StandardRestore((params, state)))
            position += 100
            print(f"{error.reason} at step {error.step}: restored step {step}, skipped 100 batches")
    return params


def main() -> None:
    options = ocp.CheckpointManagerOptions(enable_async_checkpointing=False)
    with (
        tempfile.TemporaryDirectory() as folder,
        ocp.CheckpointManager(pathlib.Path(folder), options=options) as manager,
    ):
        params = train(manager)
    print(f"Held-out loss: {loss(params, batch_at(10**6)):.6f}")


if __name__ == "__main__":
    main()
