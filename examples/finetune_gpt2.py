"""Fine-tunes GPT-2 in float16, with loss scaling, accumulation, the guard and Orbax resume."""

import argparse
import pathlib
from typing import Any

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from language_model import read_text

import clipx


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", metavar="FILE", help="UTF-8 text (default: Python's manual)")
    parser.add_argument("--steps", type=positive, default=160, help="micro-batches in all")
    parser.add_argument("--accumulate", type=positive, default=4)
    parser.add_argument("--batch", type=positive, default=2)
    parser.add_argument("--context", type=positive, default=64)
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument(
        "--every", type=positive, default=20, help="steps between reports and saves"
    )
    parser.add_argument("--checkpoints", metavar="DIR", help="saves here, and resumes from here")
    return parser.parse_args()


def windows(tokens: list[int], width: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows to train on, and a tenth of them, at most 16, to hold out."""
    rows = np.array(tokens[: len(tokens) // width * width], np.int32).reshape(-1, width)
    if len(rows) < 10:
        raise SystemExit(f"error: the text has {len(tokens)} tokens; at least {10 * width} needed")
    rows = np.random.default_rng(0).permutation(rows)
    held_out = min(len(rows) // 10, 16)
    return rows[held_out:], rows[:held_out]


def main() -> None:
    args = arguments()
    try:
        text = read_text(args.text).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SystemExit(f"error: {args.text!r} is not UTF-8 at byte {error.start}") from None
    model, tokenizer = gpt2.load(args.model, jnp.float16)
    if args.context > model.context:
        raise SystemExit(f"error: --context is {args.context}, over the model's {model.context}")
    train, held_out = windows(tokenizer.encode(text).ids, args.context + 1)
    graph, params = nnx.split(model)

    guarded = clipx.guard(optax.adamw(args.rate), clip=1.0, history=1000)
    tx = clipx.dynamic_loss_scale(clipx.accumulate(guarded, args.accumulate))

    @jax.jit
    def loss(params: nnx.State, batch: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, params)(batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    @jax.jit(donate_argnums=(0, 1))
    def train_step(params: nnx.State, state: Any, batch: jax.Array) -> tuple[nnx.State, Any]:
        def scaled(params: nnx.State) -> tuple[jax.Array, jax.Array]:
            value = loss(params, batch)
            return clipx.scale_loss(value, state), value

        grads, value = jax.grad(scaled, has_aux=True)(params)
        updates, state = tx.update(grads, state, params, value=value)
        return optax.apply_updates(params, updates), state

    def report(step: int) -> None:
        now = jax.device_get(clipx.metrics(state))
        print(
            f"step {step:4d}  held-out loss {loss(params, held_out):.4f}  "
            f"norm {now['grad/norm']:.3f}  scale {now['loss_scale/scale']:g}  "
            f"overflows {now['loss_scale/overflow_steps']}  "
            f"in window {now['accumulate/micro_step']}",
            flush=True,
        )

    state, start, manager = tx.init(params), 0, None
    if args.checkpoints:
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(2), enable_async_checkpointing=False
        )
        manager = ocp.CheckpointManager(pathlib.Path(args.checkpoints).resolve(), options=options)
        if start := manager.latest_step() or 0:
            params, state = manager.restore(start, args=ocp.args.StandardRestore((params, state)))
            print(f"Resumed from step {start}.")

    report(start)
    for step in range(start + 1, args.steps + 1):
        # The batch depends on the step alone, so a resumed run sees the same data.
        batch = np.random.default_rng(step).choice(train, args.batch)
        params, state = train_step(params, state, batch)
        if step % args.every == 0 or step == args.steps:
            report(step)
            clipx.raise_if_nonfinite(state, params, tolerate=10)
            if manager:
                manager.save(step, args=ocp.args.StandardSave((params, state)))
    print(f"\n{clipx.summary(state, params)}")


if __name__ == "__main__":
    main()
