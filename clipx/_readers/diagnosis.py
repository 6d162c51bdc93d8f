"""What the records show about a run, and the advice that follows from it."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from clipx._base.display import listing, quoted
from clipx._readers.advice import (
    at_floor,
    blown_up_advice,
    damage_advice,
    floor_advice,
    going_back,
    how_to_explain,
    marks_every_leaf,
    nonfinite_advice,
)
from clipx._readers.fetch import Run
from clipx._readers.health import health_advice, needs_help, with_rewinds
from clipx._readers.history import ADD_HISTORY, Timeline, timeline_of
from clipx._readers.incidents import BY_OPTIMIZER, Incident, incidents_of
from clipx._readers.layers import bad_layers
from clipx._readers.rows import Namer
from clipx._readers.verdict import Verdict, finite_norms, verdict_of
from clipx._record.codes import Trouble
from clipx._record.fields import Fields
from clipx._record.find import RecordView, clock_of, walk
from clipx._record.relearning import relearned_at
from clipx._record.streaks import still_going

_NEARLY_ALWAYS = 0.9
_ENOUGH_STEPS = 10  # Fewer say nothing about a rate, or about a leaf without gradient.
_PEAK = 10  # A norm this many times the median before it is trouble.
# A leaf has grown if it is this far above its early norms. It must also have doubled lately, since
# the norms of a healthy run drift a long way.
_GROWTH, _LATELY = 10, 50
_LEAVES_SHOWN, _INCIDENTS_SHOWN = 3, 8


@dataclasses.dataclass
class Findings:
    verdict: Verdict
    facts: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    advice: list[str] = dataclasses.field(default_factory=list)


def examine(run: Run, namer: Namer) -> Findings:
    """The facts of one run but for its verdict, and the advice that they support."""
    timeline, records = timeline_of(run.roots), list(walk(run.roots))
    incidents = incidents_of(run.roots, timeline, namer)
    out = Findings(verdict_of(run, timeline, incidents, namer))
    checks = [found for found in records if found.checks]
    names = next((namer(found) for found in checks if found.has(Fields.id_high)), [])
    _incidents(out, incidents, names, records)
    _steps(out, records, timeline)
    for found in records:
        _counts(out, found)

    # The details are about one incident: the longest streak, and of equal ones the first.
    streaks = [x for x in incidents if x.kind == "nonfinite"]
    focus = max(streaks, key=lambda incident: incident.length, default=None)
    dead: list[str] = []
    if timeline is None:
        _latest_norms(out, records, namer)
        onset = None
    else:
        onset = _place_in_history(focus, timeline, checks)
        _percentiles(out, timeline)
        dead = _leaves(out, timeline, namer, onset)

    lasting = any(found.streak > 1 for found in checks)
    ruined = _ruin(out, run, timeline, onset, suspicious=any(x.streak for x in checks))
    if focus is not None:
        _nonfinite(out, focus, names, dead, checks)
        if not ruined:
            by_optimizer = focus.detail == BY_OPTIMIZER
            out.advice.append(
                nonfinite_advice(
                    run.roots,
                    focus.step,
                    focus.leaves,
                    names,
                    by_optimizer=by_optimizer,
                    lasting=lasting,
                    dead=dead,
                    bad_loss=_bad_loss(timeline, focus.step),
                )
            )
        if not any(found.skips for found in records):
            out.advice.append("No clipx wrapper skipped those steps. Use `clipx.guard`.")
    elif spikes := [x for x in incidents if x.kind == "spike"]:
        explain = how_to_explain(run.roots).replace("names the line", "names the examples")
        out.advice.append(f"A spike was skipped at step {spikes[-1].step}. {explain}")
    _rewinds(out, records)
    if not (ruined or out.verdict.in_trouble or _climbs(timeline)):
        for found in records:
            if found.meaning.fixed_limit:
                _tight_limit(out, found, timeline)
    if timeline is None:
        out.advice.append(f"Percentiles and growth need a history. {ADD_HISTORY}")
    return out


def _incidents(
    out: Findings, incidents: list[Incident], names: list[str], records: list[RecordView]
) -> None:
    def line(incident: Incident) -> str:
        last = incident.step + incident.length - 1
        steps = f"step {last}" if incident.length == 1 else f"steps {incident.step} to {last}"
        parts = [_leaves_text(incident.leaves, names, most=1), incident.detail]
        return f"{steps}: " + "; ".join([incident.kind.replace("_", " "), *filter(None, parts)])

    total = max([len(incidents), *(int(x.total) for x in records if x.has(Fields.total))])
    shown = incidents
    if len(incidents) > _INCIDENTS_SHOWN:
        # The first and the last matter most, and then what was done to the run.
        order = sorted(
            range(1, len(incidents) - 1), key=lambda i: incidents[i].kind in ("nonfinite", "spike")
        )
        shown = [
            incidents[i] for i in sorted([0, *order[: _INCIDENTS_SHOWN - 2], len(incidents) - 1])
        ]
    lines = list(map(line, shown))
    if total > len(shown):
        lines.append(f"and {total - len(shown):,} more: see `clipx.incidents`")
    if lines:
        out.facts.append(("Incidents", "\n".join(lines)))


def _leaves_text(
    bad: Sequence[str], names: list[str], dead: Sequence[str] = (), most: int = _LEAVES_SHOWN
) -> str:
    if marks_every_leaf(bad, names, dead):
        return "every leaf" + " that has a gradient" * (len(bad) < len(names))
    layers = bad_layers(bad, names) if len(bad) > 1 else None
    return str(layers) if layers else listing(list(bad), most)


def _steps(out: Findings, records: list[RecordView], timeline: Timeline | None) -> None:
    if (clock := clock_of(records)) is None:
        return
    text = f"{clock:,}"
    if timeline is not None and len(timeline.steps):
        own = ", counting only the steps that reached it" * bool(timeline.steps[-1] + 1 != clock)
        text += f" (history: {timeline.steps[0]:,} to {timeline.steps[-1]:,}{own})"
    out.facts.append(("Steps", text))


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


def _place_in_history(
    focus: Incident | None, timeline: Timeline, checks: list[RecordView]
) -> int | None:
    """Where `focus` begins by the history's count, which lags that of a skip outside it."""
    if focus is None or not len(timeline.steps):
        return None
    inside = {found.name for found, _ in timeline.records()}
    owners = [x for x in checks if x.name not in inside and x.longest_start == focus.step]
    if owners and owners[0].skips:
        return int(timeline.steps[-1]) + 1 if still_going(owners[0]) else None
    return focus.step


def _leaves(out: Findings, timeline: Timeline, namer: Namer, onset: int | None) -> list[str]:
    """Reports on single leaves, and returns those that never had a gradient."""
    if (rows := timeline.rows(namer)) is None:
        return []
    usable = rows.measured & np.isfinite(rows.norms).all(1)
    norms, names = rows.norms[usable], rows.names
    _shares(out, norms, names)
    _growth(out, norms, timeline.steps[usable], names, onset)
    if onset is not None and onset <= timeline.steps[0] > 0 and out.verdict.in_trouble:
        out.advice.append(
            "The history holds no step from before the trouble. Keep a longer one, or halt "
            "sooner with `clipx.Reporter(tolerate=...)`."
        )
    dead = list(itertools.compress(names, ~norms.any(0))) if len(norms) >= _ENOUGH_STEPS else []
    if dead:
        out.advice.append(
            f"{len(dead):,} of {len(names):,} leaves had a zero gradient in all {len(norms):,} "
            f"finite steps of the history: {listing(dead, _LEAVES_SHOWN)}. If they are frozen, "
            "leave them out with `mask=`. If not, look for dead units, a `stop_gradient` or an "
            "unused layer."
        )
    return dead


def _shares(out: Findings, norms: np.ndarray, names: list[str]) -> None:
    squares = norms[np.isfinite(norms).all(1) & norms.any(1)] ** 2
    if len(squares) and names:
        share = (squares / squares.sum(1, keepdims=True)).mean(0)
        top = [i for i in np.argsort(-share, kind="stable")[:_LEAVES_SHOWN] if share[i] >= 0.001]
        lines = [f"{share[i]:.1%} {quoted(names[i])}" for i in top]
        out.facts.append(("Share of squared norm", "\n".join(lines) or "no leaf has 0.1%"))


def _growth(
    out: Findings, norms: np.ndarray, steps: np.ndarray, names: list[str], onset: int | None
) -> None:
    """Compares the last finite step before the trouble with the typical ones before that."""
    if onset is not None:
        end = int(np.searchsorted(steps, onset)) - 1
    else:
        end = int(np.linalg.norm(norms, axis=1).argmax()) if len(norms) else -1
    if end < 3:
        return
    early, lately = norms[: (end + 1) // 2], norms[max(end - _LATELY, 0) : end]
    usual = np.median(early, axis=0)
    if onset is None and not np.linalg.norm(norms[end]) > _PEAK * np.linalg.norm(usual):
        return
    growth = np.divide(norms[end], usual, out=np.zeros_like(usual), where=usual > 0)
    sudden = (norms[end] > 2 * np.median(lately, axis=0)) & (
        norms[end] > 3 * np.percentile(early, 90, axis=0)
    )
    growth = np.where(sudden | (growth > _GROWTH**3), growth, 0)
    top = [i for i in np.argsort(-growth, kind="stable")[:_LEAVES_SHOWN] if growth[i] >= _GROWTH]
    lines = [
        f"{growth[i]:.3g}x {quoted(names[i])} ({usual[i]:.3g} to {norms[end, i]:.3g})" for i in top
    ]
    if lines:
        label = (
            f"Growth to the peak at step {steps[end]}"
            if onset is None
            else f"Growth before step {onset}"
        )
        out.facts.append((label, "\n".join(lines)))


def _ruin(
    out: Findings, run: Run, timeline: Timeline | None, onset: int | None, *, suspicious: bool
) -> bool:
    """Advises on a run whose weights are, or may be, past saving. Returns whether they are."""
    if damage := run.damage.describe(suspicious=suspicious):
        out.facts.append(("Damage", "\n".join(damage)))
        out.advice.append(damage_advice(run.roots))
        return True
    if blown := run.damage.blown_up(suspicious=suspicious or out.verdict.in_trouble):
        out.advice.append(blown_up_advice(run.roots, *blown))
        return True
    judges = with_rewinds(run.roots)
    if needy := [pair for pair in judges if needs_help(*pair)]:
        out.advice.append(health_advice(*needy[0]))
        return needy[0][0].trouble != Trouble.STALLED
    if any(rewind is not None for _, rewind in judges):
        return False
    if timeline is not None and onset is not None and (suspicious or out.verdict.in_trouble):
        steps, norms = finite_norms(timeline)
        before = norms[steps < onset]
        if len(before) >= 4 and before[-1] > _PEAK * np.median(before):
            clips = any(found.has(Fields.clipped) for found, _ in timeline.records())
            clip = f" Also clip at about {np.percentile(before, 90):.3g} (the 90th percentile)."
            out.advice.append(
                f"The norm was {before[-1] / np.median(before):.3g} times its median just before "
                f"step {onset}, so the weights may have blown up first. {going_back(run.roots)}"
                + clip * (not clips)
                + f" {how_to_explain(run.roots, lasting=True)}"
            )
            return True
    if out.verdict.word == "diverged":
        out.advice.append(f"The run has climbed far above its best. {going_back(run.roots)}")
    elif out.verdict.word == "collapsed":
        out.advice.append(
            f"Unless those leaves are meant to rest, their units have died. {going_back(run.roots)}"
        )
    return out.verdict.word == "diverged"


def _nonfinite(
    out: Findings, focus: Incident, names: list[str], dead: list[str], checks: list[RecordView]
) -> None:
    going = any(found.streak and found.streak_start == focus.step for found in checks)
    text = f"{focus.length:,} from step {focus.step}" + ", still going" * going
    out.facts.append(("Longest non-finite run", text))
    leaves = _leaves_text(focus.leaves, names, dead)
    if not focus.leaves:
        leaves = f"none: {focus.detail}" if focus.detail else "not recorded"
    elif not marks_every_leaf(focus.leaves, names, dead):
        leaves = f"{len(focus.leaves):,} of {len(names):,}: {leaves}"
    out.facts.append((f"Non-finite at step {focus.step}", leaves))


def _bad_loss(timeline: Timeline | None, step: int) -> bool | None:
    """Whether the loss was NaN or Inf at `step`, or None if the history does not say."""
    for found, reached in timeline.records() if timeline else ():
        if timeline and found.has(Fields.fit) and found.has_loss:
            for loss in found.loss[reached & (timeline.steps == step)]:
                return not np.isfinite(loss)
    return None


def _rewinds(out: Findings, records: list[RecordView]) -> None:
    for found in records:
        if found.has(Fields.phase) and found.rate_scale < 1 and not out.verdict.in_trouble:
            out.advice.append(
                f"The run goes on at {found.rate_scale:.2g} times its step size. If it stays "
                "there, start the next run with a learning rate that much lower."
            )


def _climbs(timeline: Timeline | None) -> bool:
    """Whether the norm or the loss is on its way up, so that a looser clip would be dangerous."""
    if timeline is None:
        return False
    norms = finite_norms(timeline)[1]
    part = len(norms) // 4
    if part and np.median(norms[-part:]) > 2 * np.median(norms[:part]):
        return True
    losses = [x.loss[reached] for x, reached in timeline.records() if x.has(Fields.fit)]
    return any(
        (n := len(x) // 4) and np.median(x[-n:]) > np.median(x[-2 * n : -n]) + np.std(x[-n:])
        for x in losses
    )


def _tight_limit(out: Findings, found: RecordView, timeline: Timeline | None) -> None:
    rate, steps, cure = found.clip_rate, found.finite_steps, "keep a history to see its trend first"
    for series, reached in timeline.records() if timeline else ():
        if series.name == found.name:
            usable = reached & np.isfinite(series.norm)
            if steps := int(usable.sum()):
                rate = series.clipped[usable].mean()
                cure = f"raise the limit{_better_limit(series, usable)}"
    # A norm this far over the limit may have climbed before the history begins.
    if found.has(Fields.threshold) and found.norm / 1e3 > found.threshold:
        cure = "look at the scale of the loss and of the weights"
    if steps >= _ENOUGH_STEPS and rate >= _NEARLY_ALWAYS:
        out.advice.append(
            f"{quoted(found.name)} clipped {rate:.0%} of the last {steps:,} finite steps, so it "
            f"normalizes the gradient instead of catching outliers. If that is not meant, {cure}."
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
