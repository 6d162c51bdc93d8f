"""One gradient through each kind of clip, and two models clipped by their joint norm."""

import jax.numpy as jnp
import numpy as np

import clipx

params = {"body": jnp.array([6.0, 8.0]), "head": jnp.array([1.0, 0.0])}
grads = {"body": jnp.array([3.0, -4.0]), "head": jnp.array([12.0, 0.0])}


def show(label: str, tree: dict) -> None:
    values = np.concatenate([tree["body"], tree["head"]])
    print(f"{label:16}", *(f"{x:7.3f}" for x in values))


show("gradient", grads)
for label, clip in {
    "global norm": clipx.clip_by_global_norm(6.5),
    "largest element": clipx.clip_by_global_norm(3.0, ord=jnp.inf),
    "leaf norm": clipx.clip_by_leaf_norm(6.0),
    "group norm": clipx.clip_by_group_norm({"a": 1.0, "b": 2.0}, {"body": "a", "head": "b"}),
    "body only": clipx.clip_by_global_norm(1.0, mask={"body": True, "head": False}),
    "value": clipx.clip_by_value(3.5),
    "clamp": clipx.clamp(-1.0, 5.0),
    "block RMS": clipx.clip_by_block_rms(4.0),
    "by weight": clipx.adaptive_grad_clip(0.25),
}.items():
    show(label, clip.update(grads, clip.init(params), params)[0])

# Clips that learn need a past: here, 200 steps a tenth the size.
calm = {key: x / 10 for key, x in grads.items()}
for clip_name in ("autoclip", "zclip", "adagc"):
    clip = getattr(clipx, clip_name)()
    state = clip.init(params)
    for _ in range(200):
        _, state = clip.update(calm, state)
    show(clip_name, clip.update(grads, state)[0])

examples = {key: jnp.stack([calm[key], grads[key]]) for key in grads}
clip = clipx.clip_per_example(2.6)
show("per example", clip.update(examples, clip.init(params))[0])

# Two models with optimizers of their own, and one limit for both.
joint = clipx.global_norm((grads["body"], grads["head"]))
body, _ = clipx.clip_grad_norm(grads["body"], 1.3, norm=joint)
head, _ = clipx.clip_grad_norm(grads["head"], 1.3, norm=joint)
show("joint norm", {"body": body, "head": head})
