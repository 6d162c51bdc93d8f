"""The one line that says how a run is: healthy, recovered, diverged, stalled or collapsed."""

import itertools
from typing import NamedTuple

import numpy as np

from clipx._base.display import listing
from clipx._readers.advice import only_outside
from clipx._readers.fetch import Run
from clipx._readers.health import describe_trouble, needs_help, with_rewinds
from clipx._readers.history import Timeline
from clipx._readers.incidents import Incident
from clipx._readers.rows import Namer
from clipx._record.codes import Trouble
from clipx._record.find import walk

# For a run with no health check, judged from its norms on the host.
_WINDOW, _RISE, _STALL, _SILENCE = 20, 30, 10, 15
_SEVERITY = ("healthy", "recovered", "stalled", "collapsed", "diverged")


class Verdict(NamedTuple):
    word: str
    since: int | None = None
    evidence: str = ""

    @property
    def in_trouble(self) -> bool:
        return self.word not in ("healthy", "recovered")

    @property
    def severity(self) -> int:
        return _SEVERITY.index(self.word)

    def __str__(self) -> str:
        since = "" if self.since is None else f" since step {self.since}"
        return f"{self.word}{since}{f': {self.evidence}' * bool(self.evidence)}"


def verdict_of(run: Run, timeline: Timeline | None, found: list[Incident], namer: Namer) -> Verdict:
    checks = [record for record in walk(run.roots) if record.checks]
    streak = max(checks, key=lambda record: record.streak, default=None)
    streak = streak if streak is not None and streak.streak else None
    judges = with_rewinds(run.roots)
    verdict = None
    for judge, rewind in judges:
        if not judge.ok:
            mending = ", and a rewind is under way" * (not needs_help(judge, rewind))
            word = Trouble(judge.trouble).name.lower()
            verdict = Verdict(word, int(judge.onset), describe_trouble(judge, namer) + mending)
    if not judges and timeline is not None:
        verdict = _climbed(timeline) or _died(timeline, namer)

    since = verdict.since if verdict else None if streak is None else int(streak.streak_start)
    if only_outside(run, suspicious=streak is not None):
        return Verdict("diverged", since, "NaN or Inf got into leaves that clipx does not protect")
    if run.damage.describe(suspicious=streak is not None):
        return Verdict("diverged", since, "NaN or Inf got into the weights or the optimizer")
    if blown := run.damage.blown_up(suspicious=bool(verdict or streak)):
        return Verdict("diverged", since, f"the weights blew up, to {blown[1]:.3g}")
    if verdict is not None:
        return verdict
    if streak is not None and streak.streak >= _STALL:
        return Verdict("stalled", since, f"the last {streak.streak:,} steps were not finite")
    if streak is not None:
        last = f"{streak.streak} steps were" if streak.streak > 1 else "step was"
        return Verdict("healthy", None, f"but the last {last} not finite, from step {since}")
    if ended := [x.step + x.length for x in found if x.kind != "data_change"]:
        return Verdict(
            "recovered", max(ended), f"after {len(ended):,} incident{'s' * (len(ended) > 1)}"
        )
    for judge, _ in judges:
        if judge.trouble and not found:
            trouble = Trouble(judge.trouble).name.lower()
            return Verdict("recovered", None, f"it had {trouble} at step {judge.onset}")
    if any(record.bad_steps for record in checks):
        return Verdict("recovered", None, "after non-finite steps")
    if not judges:
        return Verdict("healthy", None, "as far as the gradient shows; the loss is not recorded")
    return Verdict("healthy")


def finite_norms(timeline: Timeline) -> tuple[np.ndarray, np.ndarray]:
    """The steps that have a global norm that is not zero, NaN or Inf, and those norms."""
    if (source := timeline.with_norms(per_leaf=False)) is None:
        return np.zeros(0, int), np.zeros(0)
    norms = source[0].norm.astype(np.float64)
    usable = source[1] & np.isfinite(norms) & (norms > 0)
    return timeline.steps[usable], norms[usable]


def _climbed(timeline: Timeline) -> Verdict | None:
    """Whether the norm is far above both its lowest level and its first, and has stayed there."""
    steps, norms = finite_norms(timeline)
    if len(norms) < 8:
        return None
    width = min(_WINDOW, len(norms) // 2)
    levels = np.median(np.lib.stride_tricks.sliding_window_view(norms, width), axis=1)
    recent = norms[-min(8, width) :]
    best, now = levels.min(), np.median(recent)
    # A level that was common in the first half, as that of rewarded steps may be, is no climb.
    usual = np.percentile(norms[: len(norms) // 2], 90)
    if not (now > _RISE * best and now > 3 * max(levels[0], min(usual, _RISE**2 * best))):
        return None
    calm = np.flatnonzero(norms <= 10 * best)
    onset = int(steps[min(calm[-1] + 1, len(steps) - 1)])
    return Verdict("diverged", onset, f"the gradient's norm went from {best:.3g} to {now:.3g}")


def _died(timeline: Timeline, namer: Namer) -> Verdict | None:
    """Whether half of the rows that nearly always had a gradient have lost it."""
    if (rows := timeline.rows(namer)) is None:
        return None
    telling = rows.measured & np.isfinite(rows.norms).all(1) & rows.norms.any(1)
    alive, steps = rows.norms[telling] > 0, timeline.steps[telling]
    if len(alive) <= _SILENCE:
        return None
    # A row's life ends with its last window that was mostly alive.
    lively = np.lib.stride_tricks.sliding_window_view(alive, _SILENCE, axis=0).mean(-1) > 0.5
    ends = np.where(
        lively.any(0), len(lively) - lively[::-1].argmax(0) + _SILENCE // 2, alive.sum(0)
    )
    known = alive.any(0)
    # Units flicker as they die, so only the first half of a row's life says how busy it was.
    busy = alive.cumsum(0)[ends // 2 - 1, np.arange(len(ends))] >= 0.95 * (ends // 2)
    dead = known & ~alive[-_SILENCE:].any(0) & (ends >= 2) & busy
    if 2 * dead.sum() < known.sum():
        return None
    names = listing(list(itertools.compress(rows.names, dead)), 3)
    return Verdict(
        "collapsed",
        int(steps[min(ends[dead].min(), len(steps) - 1)]),
        f"{names} had a gradient, and now have none",
    )
