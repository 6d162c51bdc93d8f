"""What the records show about a run, and the advice that follows from it."""

import dataclasses
import itertools

import numpy as np

from clipx._readers.advice import (
    at_floor,
    damage_advice,
    floor_advice,
    marks_every_leaf,
    nonfinite_advice,
)
from clipx._readers.fetch import Run
from clipx._readers.history import ADD_HISTORY, Timeline, timeline_of
from clipx._readers.rows import Namer, listing, nonfinite_rows, quoted
from clipx._record.fields import Fields
from clipx._record.find import RecordView, walk
from clipx._record.relearning import relearned_at
from clipx._record.streaks import still_going

_NEARLY_ALWAYS = 0.9
_ENOUGH_STEPS = 10  # Fewer say nothing about a rate, or about a leaf without gradient.
_PEAK = 10  # A norm this many times the median before it is trouble.
_GROWTH = 2
_LEAVES_SHOWN = 3


@dataclasses.dataclass
class Findings:
    facts: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    advice: list[str] = dataclasses.field(default_factory=list)
    exploded: bool = False


def examine(run: Run, namer: Namer) -> Findings:
    roots = run.roots
    out, timeline = Findings(), timeline_of(roots)
    records = list(walk(roots))
    counted = [f for f in records if f.meaning.counts_calls]
    if counted:
        text = f"{int(counted[0].step):,}"
        if timeline is not None and len(timeline.steps):
            behind = timeline.steps[-1] + 1 != counted[0].step
            own = ", counting only the steps that reached it" * bool(behind)
            text += f" (history: {timeline.steps[0]:,} to {timeline.steps[-1]:,}{own})"
        out.facts.append(("Steps", text))

    checks = [found for found in records if found.checks]
    for found in records:
        _counts(out, found)
    worst = max(checks, key=lambda found: found.longest_streak, default=None)
    if worst is not None and not worst.longest_streak:
        worst = None

    if timeline is None:
        _latest_norms(out, records, namer)
        dead = []
    else:
        _percentiles(out, timeline)
        dead = _leaves(out, timeline, namer, worst)
    protected = any(found.skips for found in checks)
    damage = run.damage.describe(suspicious=any(found.streak for found in checks))
    if damage:
        out.facts.append(("Damage", "\n".join(damage)))
        out.advice.append(damage_advice(protected=protected))
    if worst is not None:
        _nonfinite(out, worst, namer(worst), dead, protected=protected, damaged=bool(damage))
    for found in records:
        if found.meaning.fixed_limit and not out.exploded:
            _tight_limit(out, found, timeline)
    if timeline is None:
        out.advice.append(f"Percentiles and growth need a history. {ADD_HISTORY}")
    return out


def _counts(out: Findings, found: RecordView) -> None:
    if found.meaning.tally:
        label, text = found.meaning.tally(found)
        named = found.meaning.counts_calls
        out.facts.append((f"{label} [{quoted(found.name)[1:-1]}]" if named else label, text))
    if "stored" in found.meaning.fetched:
        window = found.statistics["stored"].shape[-1]
        step = relearned_at(int(found.statistics["position"]), window, int(found.step))
        if step is not None:
            out.facts.append((f"Gave up [{quoted(found.name)[1:-1]}]", f"at step {step}"))
            out.advice.append(
                f"At step {step}, {quoted(found.name)} gave up skipping: spikes had become so "
                "frequent that it took them for the new normal, and it trained on what came next. "
                "If that data was bad, go back to a checkpoint from before it."
            )
    if at_floor(found) and found.overflow_steps:
        out.advice.append(floor_advice(found))


def _latest_norms(out: Findings, records: list[RecordView], namer: Namer) -> None:
    if whole := [found for found in records if found.has(Fields.norm)]:
        out.facts.append(("Latest norm", f"{whole[0].norm:.3g}"))
    if each := [found for found in records if found.has(Fields.row_norms)]:
        _shares(out, each[0].row_norms[None].astype(np.float64), namer(each[0]))


def _percentiles(out: Findings, timeline: Timeline) -> None:
    if (source := timeline.with_norms(per_leaf=False)) is None:
        return
    norms = source[0].norm.astype(np.float64)
    usable = source[1] & np.isfinite(norms)
    if usable.any():
        norms, steps = norms[usable], timeline.steps[usable]
        low, median, high, top = np.percentile(norms, [10, 50, 90, 99])
        text = f"p10 {low:.3g}, median {median:.3g}, p90 {high:.3g}, p99 {top:.3g}"
        out.facts.append(("Norm", f"{text}, max {norms.max():.3g} at step {steps[norms.argmax()]}"))


def _leaves(out: Findings, timeline: Timeline, namer: Namer, worst: RecordView | None) -> list[str]:
    """Reports on single leaves, and returns those that never had a gradient."""
    if (rows := timeline.rows(namer)) is None:
        return []
    names, norms, measured = rows
    usable = measured & np.isfinite(norms).all(1)
    norms, steps = norms[usable], timeline.steps[usable]
    _shares(out, norms, names)
    onset = _onset(out, timeline, worst)
    _growth(out, norms, steps, names, onset)
    if onset is not None:
        clips = any(found.has(Fields.clipped) for found, _ in timeline.records())
        _explosion(out, np.linalg.norm(norms[steps < onset], axis=1), onset, clips=clips)
    dead = list(itertools.compress(names, ~norms.any(0))) if len(norms) >= _ENOUGH_STEPS else []
    if dead:
        out.advice.append(
            f"{len(dead):,} of {len(names):,} leaves had a zero gradient in all {len(norms):,} "
            f"finite steps of the history: {listing(dead, _LEAVES_SHOWN)}. If they are frozen, "
            "leave them out with `mask=`. If not, look for a `stop_gradient` or an unused layer."
        )
    return dead


def _shares(out: Findings, norms: np.ndarray, names: list[str]) -> None:
    squares = norms[np.isfinite(norms).all(1) & norms.any(1)] ** 2
    if len(squares) and names:
        share = (squares / squares.sum(1, keepdims=True)).mean(0)
        top = [i for i in np.argsort(-share, kind="stable")[:_LEAVES_SHOWN] if share[i] >= 0.001]
        lines = [f"{share[i]:.1%} {quoted(names[i])}" for i in top]
        out.facts.append(("Share of squared norm", "\n".join(lines) or "no leaf has 0.1%"))


def _onset(out: Findings, timeline: Timeline, worst: RecordView | None) -> int | None:
    """The step of the history at which its longest run of non-finite steps begins."""
    best, length = None, 0
    for found, reached in timeline.records():
        if found.checks and reached.any():
            streak, steps = found.streak[reached], timeline.steps[reached]
            end = int(streak.argmax())
            if streak[end] > length:
                length, best = streak[end], int(steps[max(end - streak[end] + 1, 0)])
    if worst is None or not len(timeline.steps):
        return best
    outside = all(found.name != worst.name for found, _ in timeline.records())
    if outside and worst.skips and worst.streak > length:
        return int(timeline.steps[-1]) + 1  # That skip has held back every step since.
    if best == timeline.steps[0] > 0:
        out.advice.append(
            "The history holds no step from before the trouble. Keep a longer one, or halt "
            "sooner with `clipx.Reporter(tolerate=...)`."
        )
    return best


def _growth(
    out: Findings, norms: np.ndarray, steps: np.ndarray, names: list[str], onset: int | None
) -> None:
    """Compares the last finite step before the trouble with the typical one before that."""
    if onset is not None:
        end = int(np.searchsorted(steps, onset)) - 1
    else:
        end = int(np.linalg.norm(norms, axis=1).argmax()) if len(norms) else -1
    if end < 3:
        return
    usual = np.median(norms[: (end + 1) // 2], axis=0)
    if onset is None and not np.linalg.norm(norms[end]) > _PEAK * np.linalg.norm(usual):
        return
    growth = np.divide(norms[end], usual, out=np.zeros_like(usual), where=usual > 0)
    top = [i for i in np.argsort(-growth, kind="stable")[:_LEAVES_SHOWN] if growth[i] >= _GROWTH]
    lines = [
        f"{growth[i]:.3g}x {quoted(names[i])} ({usual[i]:.3g} to {norms[end, i]:.3g})" for i in top
    ]
    label = f"Growth to the peak at step {steps[end]}"
    if onset is not None:
        label = f"Growth before step {onset}"
    out.facts.append((label, "\n".join(lines) or f"no leaf grew {_GROWTH} times"))


def _explosion(out: Findings, before: np.ndarray, onset: int, *, clips: bool) -> None:
    """Tells a run that blew up from one that met a bad batch."""
    if len(before) < 4 or not before[-1] > _PEAK * np.median(before) > 0:
        return
    out.exploded, cure = True, "lower the learning rate"
    if not clips:
        cure = f"clip at about {np.percentile(before, 90):.3g} (the 90th percentile), or {cure}"
    out.advice.append(
        f"The norm was {before[-1] / np.median(before):.3g} times its median just before step "
        f"{onset}, so the weights may have blown up first. Skipping cannot undo that: go back to "
        f"an earlier checkpoint, and {cure}."
    )


def _nonfinite(
    out: Findings,
    found: RecordView,
    names: list[str],
    dead: list[str],
    *,
    protected: bool,
    damaged: bool,
) -> None:
    start, length = int(found.longest_start), int(found.longest_streak)
    text = f"{length:,} from step {start}" + ", still going" * bool(still_going(found))
    out.facts.append(("Longest non-finite run", text))
    first = nonfinite_rows(found, names)
    if not names:
        leaves = "not recorded"
    elif not first:
        leaves = f"none: only the {found.meaning.unmarked}"
    elif marks_every_leaf(first, names, dead):
        leaves = "every leaf" + " that has a gradient" * (len(first) < len(names))
    else:
        leaves = f"{len(first):,} of {len(names):,}: {listing(first, _LEAVES_SHOWN)}"
    out.facts.append((f"Non-finite at step {start}", leaves))
    if not damaged:
        out.advice.append(nonfinite_advice(found, first, names, dead))
    if not protected:
        out.advice.append("No clipx wrapper skipped those steps. Use `clipx.guard`.")


def _tight_limit(out: Findings, found: RecordView, timeline: Timeline | None) -> None:
    rate, steps, better = found.clip_rate, found.finite_steps, ""
    for series, reached in timeline.records() if timeline else ():
        if series.name == found.name:
            usable = reached & np.isfinite(series.norm)
            if steps := int(usable.sum()):
                rate = series.clipped[usable].mean()
                better = _better_limit(series, usable)
    if steps >= _ENOUGH_STEPS and rate >= _NEARLY_ALWAYS:
        out.advice.append(
            f"{quoted(found.name)} clipped {rate:.0%} of the last {steps:,} finite steps, so it "
            f"normalizes the gradient instead of catching outliers. If that is not meant, raise "
            f"the limit{better}."
        )


def _better_limit(series: RecordView, usable: np.ndarray) -> str:
    if series.kind == "clip_by_group_norm":
        groups = {k: x for k, x in series.scalars.items() if k.startswith("group_norm:")}
        limits = [
            f"{np.percentile(x[usable], 90):.3g} for {quoted(series.key(k))}"
            for k, x in groups.items()
        ]
        return f" to about {', '.join(limits[:_LEAVES_SHOWN])} (the 90th percentile)"
    if series.kind == "clip_by_block_rms":
        return ""  # The records hold norms, not sizes.
    norms = series.row_norms.max(1) if series.per_leaf else series.norm
    return f" to about {np.percentile(norms[usable], 90):.3g} (the 90th percentile)"
