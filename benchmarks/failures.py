"""How many runs each protection loses, at 1 to 100 times a good learning rate.

A run is lost if it gives up more than a quarter of the fall in loss that optax reaches at its best
rate. Nothing is injected.
"""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
from failure_models import FINAL_SEEDS, HELD_OUT, TASKS, Task
from workloads import header, row

import clipx

MULTIPLES = (1, 3, 10, 30, 100)


def with_optax(inner: Any) -> Any:
    return optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), inner), 10**6)


def with_plateau(inner: Any) -> Any:
    plateau = optax.contrib.reduce_on_plateau(factor=0.3, patience=3, accumulation_size=20)
    return with_optax(optax.chain(inner, plateau))


PIPELINES: dict[str, Callable[[Any], Any]] = {
    "optax": with_optax,
    "optax + plateau": with_plateau,
    "guard": clipx.guard,
    "autopilot": lambda inner: clipx.autopilot(inner),
}


def train(task: Task, protect: Any, steps: int, seed: jax.Array, rate: jax.Array) -> Any:
    """The score before and after, and the optimizer's last state."""
    shape = optax.warmup_cosine_decay_schedule(0, 1, steps // 20, steps)
    tx = protect(task.optimizer(lambda step: rate * (shape(step) if task.warmup else 1)))
    first, data = jax.random.split(jax.random.key(seed))

    def score(params: Any) -> jax.Array:
        keys = jax.random.split(jax.random.key(2**20), 32)
        return jax.lax.map(lambda key: (task.score or task.loss)(params, key), keys).mean()

    def step(carry: Any, key: jax.Array) -> Any:
        params, state = carry
        loss, grads = jax.value_and_grad(task.loss)(params, key)
        updates, state = tx.update(grads, state, params, value=loss)
        return (optax.apply_updates(params, updates), state), None

    start = task.init(first)
    (end, state), _ = jax.lax.scan(step, (start, tx.init(start)), jax.random.split(data, steps))
    return *jax.lax.map(score, jax.tree.map(lambda *xs: jnp.stack(xs), start, end)), state


def sweep(
    task: Task,
    protect: Any,
    steps: int,
    seeds: Sequence[int],
    multiples: Sequence[float] = MULTIPLES,
) -> np.ndarray:
    """The fall in each run's score, by rate and seed."""
    run = jax.jit(lambda seed, rate: train(task, protect, steps, seed, rate)[:2])
    scores = np.array([[run(seed, m * task.good_rate) for seed in seeds] for m in multiples])
    return np.nan_to_num(scores[..., 0] - scores[..., 1], nan=-np.inf)


def lost(falls: np.ndarray, by_optax: np.ndarray) -> np.ndarray:
    return falls < 0.75 * by_optax.max(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=FINAL_SEEDS)
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    print(f"jax {jax.__version__}, {args.steps} steps, seeds {list(args.seeds)}.")
    print(f"\n### Runs lost, and at each of {MULTIPLES} times the good rate\n")
    header("Model", *PIPELINES, "autopilot's fall over guard's, at the good rate")
    totals = np.zeros(len(PIPELINES), int)
    for name in args.models:
        task = TASKS[name]()
        falls = {key: sweep(task, tx, args.steps, args.seeds) for key, tx in PIPELINES.items()}
        counts = [lost(x, falls["optax"]).sum(1) for x in falls.values()]
        totals += [x.sum() for x in counts]
        ratios = falls["autopilot"][0] / falls["guard"][0]
        row(
            name + " (held out)" * (name in HELD_OUT),
            *(f"{x.sum()} ({', '.join(map(str, x))})" for x in counts),
            f"{ratios.mean():.3f} ({ratios.min():.3f} to {ratios.max():.3f})",
        )
    row(f"all {len(args.models) * len(args.seeds) * len(MULTIPLES)} runs", *totals, "")


if __name__ == "__main__":
    main()
