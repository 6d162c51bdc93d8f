"""How much of a tuned run's progress each protection gives up, when runs fail and when they do not.

A run's regret is the share of the tuned run's fall in loss that it gives up, from 0 to 1. The tuned
run is optax's best of that model and seed. A run misses above 5%, and is lost above 25%.
"""

import argparse
import functools
import json
import logging
import pathlib
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import clipx
from benchmarks.models import plain
from benchmarks.models.small import FINAL_SEEDS, HELD_OUT
from benchmarks.runs.suites import SUITES
from benchmarks.runs.training import PROTECTIONS, Trainer
from benchmarks.tables import header, row

MISSES, LOST = 0.05, 0.25
COMPARED = ["optax", "cap", "host loop", "clip_update_ratio", "autopilot", "from disk"]
ADVISED = ("short", "slow", "pretrained", "large")
# For each suite, the number of seeds and the protections.
PLANS = {
    "short": (5, COMPARED),
    "slow": (2, COMPARED),
    "late": (1, [*COMPARED, "autopilot, value_fn"]),
    "ramp": (5, ["optax", "clip_update_ratio", "autopilot"]),
    "pretrained": (1, ["optax", "Mechanic", "Prodigy", "MoMo", "autopilot", "limit_updates"]),
    "large": (1, ["optax", "autopilot"]),
    "plain": (3, ["guard", "autopilot"]),
    "healthy": (2, ["guard", "autopilot", "from disk"]),
}


@functools.lru_cache(2)
def trainer(make: Any, protection: str) -> Trainer:
    return Trainer(make(), protection)


def sweep(suite: str, model: str, protection: str, seed: int) -> list[list[float]]:
    """For each run: the fall in its score, its rewinds, its last factor on the step size, whether
    it ends as healthy, by how much the summary first advises to divide the rate or 0, its last
    score, the fall of a run that follows that advice, and the summary's number of lines. The scores
    are those of the weights that train.
    """
    case, results = SUITES[suite][model], []
    for schedule, multiple in case.runs:
        if protection == "Prodigy" and results and schedule == case.runs[0][0]:
            results.append(results[0])  # It takes no rate.
            continue
        train = trainer(case.task, protection)
        outcome = followed = train(schedule, multiple, seed)
        now = clipx.metrics(outcome.state)
        rate = now.get("rewind/rate_scale", now.get("update/rate_scale", 1))
        healthy = "health/ok" in now and bool(clipx.is_healthy(outcome.state))
        report = str(clipx.summary(outcome.state)) if "health/ok" in now else ""
        lower = re.search(r"Advice - [^-]* up to (\S+) times less", " ".join(report.split()))
        if (divisor := float(lower[1]) if lower else 0.0) and protection == "autopilot":
            followed = train(schedule, multiple / divisor, seed)
        rewinds = int(now.get("rewind/rewinds", 0))
        fall, advised = (x.before - x.after for x in (outcome, followed))
        lines = len(report.splitlines())
        results.append(
            [fall, rewinds, float(rate), healthy, divisor, outcome.after, advised, lines]
        )
    return results


def results(
    suite: str, model: str, protection: str, seeds: Sequence[int], keep: pathlib.Path | None = None
) -> np.ndarray:
    """What `sweep` gives, by seed, run and kind of value. It is read from `keep` if it is there."""
    found = []
    for seed in seeds:
        file = keep and keep / f"{suite} {model} {protection} {seed}.json"
        if file and file.exists():
            found.append(json.loads(file.read_text()))
            continue
        found.append(sweep(suite, model, protection, seed))
        if file:
            file.write_text(json.dumps(found[-1]))
    return np.nan_to_num(np.array(found), nan=-np.inf, neginf=-np.inf)


def regret(falls: np.ndarray, by_optax: np.ndarray) -> np.ndarray:
    return np.clip(1 - falls / by_optax.max(1, keepdims=True), 0, 1)


def failing_table(suite: str, found: dict[str, dict[str, np.ndarray]], protections: Any) -> None:
    limit, word = (LOST, "lost") if suite == "short" else (MISSES, "missed")
    print(f"Runs {word}, then the mean and the worst regret.\n")
    header("Model", *protections)
    regrets = {
        model: {p: regret(runs[p][..., 0], runs["optax"][..., 0]) for p in protections}
        for model, runs in found.items()
    }
    groups = {f"{model}{' (held out)' * (model in HELD_OUT)}": [model] for model in found}
    for label, models in (groups | ({"all": list(found)} if len(found) > 1 else {})).items():
        columns = [np.concatenate([regrets[x][p].ravel() for x in models]) for p in protections]
        cells = [f"{(x > limit).sum()}, {x.mean():.3f}, {x.max():.2f}" for x in columns]
        row(f"{label}: {len(columns[0])} runs", *cells)
    for p in protections:
        lost = [(regrets[x][p] > LOST) & (runs[p][..., 3] > 0) for x, runs in found.items()]
        if any(runs[p][..., 3].any() for runs in found.values()):
            print(f"\nLost under {p}, and called healthy: {sum(x.sum() for x in lost)}.")


def advice_table(suite: str, found: dict[str, dict[str, np.ndarray]]) -> None:
    """Each run that is told to lower its rate trains again as advised, under `autopilot`.

    The noise is 0.05 of regret, or the range of that run's regret over the seeds if that is more.
    """
    changes, noises, told, good = [], [], [], []
    for model, runs in found.items():
        ours = runs["autopilot"]
        before, after = (regret(ours[..., i], runs["optax"][..., 0]) for i in (0, 6))
        multiples = np.array([multiple for _, multiple in SUITES[suite][model].runs])
        changes.append(after - before)
        noises.append(np.broadcast_to(np.maximum(np.ptp(before, axis=0), MISSES), before.shape))
        told.append(ours[..., 4] > 0)
        good.append(np.broadcast_to(multiples == 1, before.shape))
    change, noise, advised, tuned = (np.hstack(x) for x in (changes, noises, told, good))
    columns = "Advised", "Better by 0.05", "Worse by 0.05", "Worse than the noise"
    header("Following the advice on the rate", *columns, "Mean change of regret", "Worst")
    for label, chosen in (("at the good rate", tuned), ("above it", ~tuned)):
        x = change[chosen & advised]
        counts = (x < -MISSES).sum(), (x > MISSES).sum(), (x > noise[chosen & advised]).sum()
        sizes = (f"{x.mean():+.3f}", f"{x.max():+.3f}") if x.size else ("", "")
        row(f"{label}: {chosen.sum()} runs", x.size, *counts, *sizes)


def harmed(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Whether each last loss is worse than `guard`'s by over 5%, and by over its range of seeds."""
    return ~(ours - theirs <= np.maximum(MISSES * abs(theirs), np.ptp(theirs, axis=0)))


def healthy_table(found: dict[str, dict[str, np.ndarray]], protection: str) -> None:
    columns: tuple[str, ...] = (
        "Worst last loss over guard's",
        "Harmed",
        "Rewound",
        "Least final rate",
    )
    columns += "Given a factor", "Most lines in a summary"
    header(f"Under {protection}", *columns)
    for model, runs in found.items():
        ours, theirs = runs[protection], runs["guard"]
        worse = (ours[..., 5] - theirs[..., 5]) / abs(theirs[..., 5])
        row(
            f"{model}{' (held out)' * (model in plain.HELD_OUT)}: {worse.size} runs",
            f"{worse.max():+.1%}",
            harmed(ours[..., 5], theirs[..., 5]).sum(),
            np.count_nonzero(ours[..., 1]),
            f"{ours[..., 2].min():.2g}",
            np.count_nonzero(ours[..., 4]),
            int(ours[..., 7].max()),
        )
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--models", nargs="+", help="of those suites (default: all)")
    parser.add_argument("--protections", nargs="+", choices=PROTECTIONS)
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--steps", type=int, help="of a short run, in multiples of 50")
    parser.add_argument("--keep", type=pathlib.Path, help="a folder of results, to resume from")
    args = parser.parse_args()
    logging.getLogger("clipx").setLevel(logging.ERROR)
    if unknown := set(args.models or ()) - {x for suite in args.suites for x in SUITES[suite]}:
        parser.error(f"those suites have no model {min(unknown)!r}")
    if args.steps:
        for model, case in SUITES["short"].items():
            SUITES["short"][model] = case.lasting(args.steps)
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
    for suite in args.suites:
        seeds = args.seeds or FINAL_SEEDS[: PLANS[suite][0]]
        baseline, *protections = PLANS[suite][1]
        protections = list(dict.fromkeys([baseline, *(args.protections or protections)]))
        found = {
            model: {p: results(suite, model, p, seeds, args.keep) for p in protections}
            for model in SUITES[suite]
            if model in (args.models or [model])
        }
        if not found:
            continue
        print(f"\n## {suite.capitalize()}\n\njax {jax.__version__}, seeds {list(seeds)}.\n")
        if baseline == "guard":
            for protection in protections[1:]:
                healthy_table(found, protection)
        else:
            failing_table(suite, found, protections)
            if suite in ADVISED and "autopilot" in protections:
                print()
                advice_table(suite, found)


if __name__ == "__main__":
    main()
