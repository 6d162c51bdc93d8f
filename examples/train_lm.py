"""Trains a small transformer twice on the same faulty batches: plain, and through clipx.guard."""

import argparse
import math

import jax
import numpy as np
import optax
from language_model import Corpus, Trainer, read_text

import clipx

SPIKE = 1000.0


def faults(steps: int) -> dict[int, float]:
    """What the loss is multiplied by, on the steps where it is not 1."""
    spikes = {int(steps * at): SPIKE for at in (0.12, 0.27, 0.43, 0.55, 0.88)}
    return spikes | {int(steps * 0.72) + i: math.nan for i in range(3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", metavar="FILE", help="any file (default: Python's manual)")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--plot", metavar="PNG", help="save a figure of the gradient norms")
    args = parser.parse_args()
    if args.steps < 20:
        parser.error(f"--steps must be at least 20, got {args.steps}")
    data, injected = Corpus(read_text(args.text)), faults(args.steps)

    adamw = optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-2, args.steps // 20, args.steps))
    plain, guarded = Trainer(adamw), Trainer(clipx.guard(adamw, clip=1.0, history=args.steps))
    plain_params, plain_state = plain.init(seed=0)
    params, state = guarded.init(seed=0)

    spikes = [step for step, fault in injected.items() if fault == SPIKE]
    print(f"Training on {len(data.train):,} bytes. These faults are injected on purpose:")
    print(f"  garbage batches with {SPIKE:g} times the loss at steps {spikes}")
    print(f"  NaN batches at steps {sorted(injected.keys() - set(spikes))}\n")
    print(" step   held-out loss: plain  guarded   norm  clipped  skipped")
    rng = np.random.default_rng(0)
    for step in range(args.steps):
        batch = data.garbage(rng) if step in spikes else data.batch(rng)
        fault = injected.get(step, 1.0)
        plain_params, plain_state, _ = plain.step(plain_params, plain_state, batch, fault)
        params, state, _ = guarded.step(params, state, batch, fault)
        if (step + 1) % (args.steps // 10) == 0 or step + 1 == args.steps:
            losses = [float(plain.evaluate(p, data.held_out)) for p in (plain_params, params)]
            now = jax.device_get(clipx.metrics(state))
            print(
                f"{step + 1:5d} {losses[0]:22.3f} {losses[1]:8.3f} {now['grad/norm']:6.2f} "
                f"{now['clip/clipped_steps']:8d} {now['finite/bad_steps']:8d}",
                flush=True,
            )
            clipx.raise_if_nonfinite(state, params, tolerate=10)

    print(f"\nHeld-out loss without clipx: {losses[0]:.3f}")
    print(f"Held-out loss with clipx:    {losses[1]:.3f}")
    print(f"\nWhat the guard recorded:\n{clipx.summary(state, params)}")
    if args.plot:
        from matplotlib import pyplot

        figure, (top, bottom) = pyplot.subplots(
            2, sharex=True, figsize=(9, 6), layout="constrained"
        )
        clipx.plot.norms(state, ax=top)
        clipx.plot.heatmap(state, params, ax=bottom)
        figure.savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
