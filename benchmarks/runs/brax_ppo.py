"""Brax's own PPO trainer on `inverted_pendulum`, judged by its return."""

import argparse
from typing import Any

import jax
import numpy as np

import clipx
from benchmarks.tables import header, row
from examples.brax_trainer import train

PROTECTIONS = ["guard", "autopilot", "autopilot, value"]


def trained(protection: str, seed: int) -> tuple[float, Any]:
    # Brax compiles afresh for each seed, and thirty such programs use up the memory maps.
    jax.clear_caches()
    name, _, value = protection.partition(", ")
    return train(getattr(clipx, name), seed, with_loss=bool(value))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(100, 132))
    parser.add_argument("--protections", nargs="+", choices=PROTECTIONS, default=PROTECTIONS)
    args = parser.parse_args()
    print(f"jax {jax.__version__}, seeds {list(args.seeds)}.\n")
    header(
        "Protection",
        "Mean return",
        "Its standard error",
        "Rewinds",
        "Least final rate",
        "Returns",
        "Verdicts",
    )
    for name in args.protections:
        returns, states = zip(*(trained(name, x) for x in args.seeds), strict=True)
        now = [jax.device_get(clipx.metrics(state)) for state in states]
        row(
            name,
            f"{np.mean(returns):.1f}",
            f"{np.std(returns, ddof=1) / len(returns) ** 0.5:.1f}",
            sum(np.sum(x.get("rewind/rewinds", 0)) for x in now),
            f"{min(np.min(x.get('rewind/rate_scale', 1)) for x in now):.2g}",
            " ".join(f"{x:.0f}" for x in returns),
            ", ".join(clipx.summary(state).verdict for state in states),
        )


if __name__ == "__main__":
    main()
