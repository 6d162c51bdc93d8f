"""An FSDP-style Flax step: weights, moments and the batch are split over all devices.

With no accelerator, it simulates eight devices on the CPU. clipx needs no settings for any of it.
"""

import argparse
import math
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from language_model import Corpus, Trainer, python_manual

import clipx


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    mesh = Mesh(jax.devices(), "fsdp")
    split, whole = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["fsdp"], []))

    def layout(x: Any) -> NamedSharding:
        """Matrices and their moments are split. Vectors, clipx's records among them, are not."""
        return split if x.ndim == 2 and x.shape[0] % mesh.size == 0 else whole

    tx = clipx.guard(optax.adamw(3e-3))
    trainer = Trainer(tx)
    carry = trainer.init(seed=0)
    shardings = jax.tree.map(layout, carry)

    @jax.jit(donate_argnums=(0, 1), out_shardings=(shardings, whole))
    def train_step(params: nnx.State, state: Any, batch: jax.Array, fault: float) -> Any:
        loss, grads = jax.value_and_grad(lambda p: fault * trainer.loss(p, batch))(params)
        grads = jax.lax.with_sharding_constraint(grads, shardings[0])
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), loss

    params, state = jax.device_put(carry, shardings)
    data, rng = Corpus(python_manual(), batch_size=2 * mesh.size), np.random.default_rng(0)
    kernel = jax.tree.leaves(params["head"]["kernel"])[0]
    part = kernel.addressable_data(0).shape
    print(f"{mesh.size} devices; each holds {part} of the head's {kernel.shape} weights.")
    print("Step 5 is made NaN on purpose.")
    for step in range(args.steps):
        batch, fault = jax.device_put(data.batch(rng), split), math.nan if step == 5 else 1.0
        (params, state), loss = train_step(params, state, batch, fault)
        if jax.default_backend() == "cpu":
            loss.block_until_ready()  # Simulated devices share a few threads; do not queue steps.
        if step % 10 == 0 or step + 1 == args.steps:
            now = jax.device_get(clipx.metrics(state))
            print(
                f"step {step:3d}  loss {loss:.3f}  norm {now['grad/norm']:.3f}  "
                f"skipped {now['finite/bad_steps']}"
            )


if __name__ == "__main__":
    main()
