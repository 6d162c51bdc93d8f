"""Brax's own PPO trainer on `inverted_pendulum`, under `autopilot`. It needs the `brax` extra.

Brax builds its optimizer itself, and passes it neither the weights nor the loss. So some names in
its module are replaced while it runs. The loss is left out on purpose: a critic's targets move with
its weights, so that loss rises in a healthy run, and `autopilot` would rewind it.
"""

import types
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax
from brax import envs
from brax.training import gradients, pmap
from brax.training.agents.ppo import train as ppo

import clipx

SETTINGS = {
    **{"num_timesteps": 100_000, "episode_length": 200, "num_envs": 64, "num_eval_envs": 64},
    **{"unroll_length": 5, "batch_size": 64, "num_minibatches": 8, "num_updates_per_batch": 4},
    **{"learning_rate": 1e-3, "discounting": 0.97, "entropy_cost": 1e-2},
    **{"normalize_observations": True, "num_evals": 1},
}


def train(protect: Any, seed: int, *, with_loss: bool = False) -> tuple[float, Any]:
    """The mean return after training, and the optimizer's last state."""
    step, states = {}, []

    def noting(*args: Any, **options: Any) -> Any:
        loss_and_grad = gradients.loss_and_pgrad(*args, **options)

        def noted(params: Any, *rest: Any) -> Any:
            (loss, metrics), grads = loss_and_grad(params, *rest)
            value = jax.lax.pmean(loss, options["pmap_axis_name"]) if with_loss else None
            step.update(params=params, value=value)
            return (loss, metrics), grads

        return noted

    def adam(learning_rate: float) -> Any:
        tx = protect(optax.adam(learning_rate))
        return tx._replace(update=lambda grads, state: tx.update(grads, state, **step))

    def watched(tree: Any) -> Any:
        states.append(tree[0].optimizer_state)
        return strip_weak_type(tree)

    def replicated(tree: Any, devices: Any) -> Any:
        split = jax.NamedSharding(jax.sharding.Mesh(devices, ("i",)), jax.P("i"))
        return jax.tree.map(lambda x: jax.device_put(np.stack([x] * len(devices)), split), tree)

    def assert_is_replicated(tree: Any) -> None:
        # After a skipped step the recorded norm is NaN, which equals no other replica's.
        pmap.assert_is_replicated(jax.tree.map(jax.numpy.nan_to_num, tree))

    strip_weak_type = ppo._strip_weak_type
    with mock.patch.multiple(
        ppo,
        optax=types.SimpleNamespace(**vars(optax) | {"adam": adam}),
        # Brax 0.14 still calls this function, which jax 0.10 removed.
        jax=types.SimpleNamespace(**vars(jax) | {"device_put_replicated": replicated}),
        gradients=types.SimpleNamespace(loss_and_pgrad=noting),
        pmap=types.SimpleNamespace(**vars(pmap) | {"assert_is_replicated": assert_is_replicated}),
        _strip_weak_type=watched,
    ):
        environment = envs.get_environment("inverted_pendulum", backend="spring")
        *_, metrics = ppo.train(environment, seed=seed, **SETTINGS)
    return float(metrics["eval/episode_reward"]), states[-1]


def main() -> None:
    mean_return, state = train(clipx.autopilot, seed=0)
    print(f"Mean return: {mean_return:.1f}")
    print(clipx.summary(state))


if __name__ == "__main__":
    main()
