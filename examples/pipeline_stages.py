"""Two pipeline stages on separate devices, clipped and skipped by one norm.

No program sees both gradients. Each stage measures its own, and only that scalar crosses over.
"""

import jax
import jax.numpy as jnp
import optax

import clipx

if jax.config.jax_num_cpu_devices < 2:
    jax.config.update("jax_num_cpu_devices", 2)
LIMIT = 1.0
# The joint norm does the clipping, so the guard only skips.
tx = clipx.guard(optax.sgd(1.0), clip=None)


@jax.jit
def stage_step(
    params: jax.Array, state: optax.OptState, grads: jax.Array, norms: list[jax.Array]
) -> tuple[jax.Array, optax.OptState]:
    joint = clipx.global_norm(norms)
    grads, _ = clipx.clip_grad_norm(grads, LIMIT, norm=joint)
    # If any stage is not finite, every stage must skip, so each is shown a NaN.
    grads = jax.tree.map(lambda x: jnp.where(jnp.isfinite(joint), x, jnp.nan), grads)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def main() -> None:
    devices = jax.devices()[:2] if jax.device_count() > 1 else jax.devices("cpu")[:2]
    stages = [jax.device_put((jnp.zeros(1), tx.init(jnp.zeros(1))), d) for d in devices]
    for values in ([3.0, 4.0], [3.0, jnp.nan]):
        grads = [jax.device_put(jnp.array([x]), d) for x, d in zip(values, devices, strict=True)]
        norms = list(map(jax.jit(clipx.global_norm), grads))
        stages = [
            stage_step(*stage, g, jax.device_put(norms, d))
            for stage, g, d in zip(stages, grads, devices, strict=True)
        ]
        skipped = [bool(clipx.was_skipped(state)) for _, state in stages]
        weights = [round(float(params[0]), 4) for params, _ in stages]
        print(f"gradients {values}: weights {weights}, skipped {skipped}")


if __name__ == "__main__":
    main()
