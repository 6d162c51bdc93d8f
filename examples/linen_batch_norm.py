"""A linen TrainState whose BatchNorm statistics are held back on the steps that clipx skips."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training import train_state

import clipx


class Net(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Dense(32)(x))
        return nn.Dense(1)(nn.relu(x))[:, 0]


class TrainState(train_state.TrainState):
    batch_stats: Any


@jax.jit
def train_step(state: TrainState, x: jax.Array, y: jax.Array) -> TrainState:
    def loss(params: Any) -> tuple[jax.Array, Any]:
        variables = {"params": params, "batch_stats": state.batch_stats}
        predicted, changed = state.apply_fn(variables, x, train=True, mutable="batch_stats")
        return jnp.mean((predicted - y) ** 2), changed["batch_stats"]

    grads, statistics = jax.grad(loss, has_aux=True)(state.params)
    state = state.apply_gradients(grads=grads)
    # The optimizer never sees the statistics, so a NaN batch would stay in them for good.
    kept = optax.tree.where(clipx.was_skipped(state), state.batch_stats, statistics)
    return state.replace(batch_stats=kept)


def main() -> None:
    inputs = jax.random.normal(jax.random.key(0), (201, 64, 4))
    targets = inputs[..., 0] * inputs[..., 1]
    inputs = inputs.at[50, 0, 0].set(jnp.nan)

    variables = Net().init(jax.random.key(1), inputs[0], train=False)
    state = TrainState.create(apply_fn=Net().apply, tx=clipx.guard(optax.adam(1e-2)), **variables)
    for x, y in zip(inputs[:-1], targets[:-1], strict=True):
        state = train_step(state, x, y)

    variables = {"params": state.params, "batch_stats": state.batch_stats}
    error = jnp.mean((Net().apply(variables, inputs[-1], train=False) - targets[-1]) ** 2)
    print(f"Skipped steps: {clipx.metrics(state)['finite/bad_steps']} (one NaN was injected)")
    print(f"Held-out loss: {error:.3f}")


if __name__ == "__main__":
    main()
