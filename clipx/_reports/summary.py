"""The one-screen report, as text and as HTML."""

import collections
import dataclasses
import textwrap
from collections.abc import Sequence

from clipx._base.display import as_lines, as_table, listing, quoted
from clipx._base.types import PyTree
from clipx._readers.history import require_records
from clipx._readers.incident import Incident, describe
from clipx._record.fields import Check, Clip
from clipx._record.find import walk
from clipx._record.relearning import relearned_at
from clipx._record.streaks import still_going
from clipx._reports.advice import (
    edit_advice,
    floor_advice,
    going_back,
    how_to_explain,
    how_to_skip,
    marks_every_leaf,
    nonfinite_advice,
)
from clipx._reports.diagnosis import Diagnosis, diagnose
from clipx._reports.layers import bad_layers
from clipx._reports.onset import moved_first
from clipx._reports.trends import limit_to_try, norm_facts
from clipx._reports.troubles import halted
from clipx._reports.verdict import Status, Verdict

_INCIDENTS_SHOWN = 8


@dataclasses.dataclass
class Notes:
    facts: list[tuple[str, str]]
    advice: list[str]


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A report that prints as text and shows as a table in a notebook. Its wording may change.

    Attributes:
      facts: Pairs of a label and what the records show.
      advice: What follows from them, the most important first.
      verdict: A `StrEnum` for programs, such as `"healthy"` or `"diverged"`. Of several runs, the
        worst. The page on debugging lists them all.
    """

    facts: tuple[tuple[str, str], ...]
    advice: tuple[str, ...]
    verdict: Verdict

    def __repr__(self) -> str:
        lines = as_lines(self.facts)
        wrapper = textwrap.TextWrapper(
            96, "- ", "  ", break_long_words=False, break_on_hyphens=False
        )
        advice = ["", "Advice", *map(wrapper.fill, self.advice)] if self.advice else []
        return "\n".join(lines + advice)

    def _repr_html_(self) -> str:
        return as_table([*self.facts, *(("Advice", text) for text in self.advice)])


def summary(state: PyTree, params: PyTree = None) -> Summary:
    """How the run is, what happened to it, and what to do. One transfer.

    It opens with a verdict, such as healthy, rate too high or diverged, and what that verdict has
    not seen. The incidents follow in order, and then what keeps a finite run from learning. With a
    history, it says which value and which leaf moved first before an incident. For different runs
    under `vmap`, it gives each one's verdict and the details of the worst.

    Args:
      state: An optimizer state, or anything that holds one.
      params: The current parameters, to have them checked and the leaves named.

    Returns:
      A `Summary`, which prints as text and shows as a table in a notebook.

    Raises:
      ValueError: If `state` holds no clipx records, or `params` is another tree.

    >>> tx = clipx.guard(optax.sgd(0.1), history=100)
    >>> params = {"w": jnp.zeros(2)}
    >>> _, state = tx.update({"w": jnp.array([3.0, 4.0])}, tx.init(params))
    >>> print(clipx.summary(state, params))
    Verdict           healthy
    Not checked       the loss, the size of the updates: use `autopilot` and `value=`
    Steps             1 (history: 0 to 0)
    Clipped [clip]    1 of 1 steps (100.0%)
    Norm              p10 5, median 5, p90 5, p99 5, max 5 at step 0
    Largest gradient  'w', 100% of the squared norm
    """
    require_records(state)
    runs = diagnose(state, params, "summary", history=True)
    worst = max(runs, key=lambda x: x.status.verdict.severity)
    out = Notes([("Verdict", str(worst.status))], worst.cures(worst.status))
    if len(runs) > 1 and worst.status != worst.replicas:
        details = f"run {runs.index(worst)} of {len(runs)}"
        out.facts = [("Verdict", _verdicts([x.status for x in runs])), ("Details of", details)]
    if worst.unseen and worst.clock and not worst.trouble:
        out.facts.append(("Not checked", "\n".join(worst.unseen)))
    if worst.large_updates:
        out.facts.append(("Updates", worst.large_updates))
    _details(out, worst)
    advice = out.advice[:1] if halted(worst.run) else dict.fromkeys(filter(None, out.advice))
    return Summary(tuple(out.facts), tuple(advice), worst.status.verdict)


def _verdicts(found: list[Status]) -> str:
    """A line for each run in trouble, as far as a screen allows, and one for each other verdict."""
    troubled = [i for i, x in enumerate(found) if x.verdict.in_trouble][:8]
    lines, others = [f"run {i}: {found[i]}" for i in troubled], collections.defaultdict(list)
    for i, x in enumerate(found):
        if i not in troubled:
            others[x.verdict].append(str(i))
    lines += [f"run{'s' * (len(x) > 1)} {', '.join(x)}: {word}" for word, x in others.items()]
    return "\n".join(lines)


def _details(out: Notes, found: Diagnosis) -> None:
    timeline, records = found.timeline, list(walk(found.roots))
    names = next((found.namer(x) for x in found.checks if x.has(Check.id_high)), [])
    latest = {x.kind: x for x in found.incidents}
    _incidents(out, found, names)
    _counts(out, found)
    # The details are about one incident: the longest streak, and of equal ones the first.
    streaks = [x for x in found.incidents if x.kind == "nonfinite"]
    focus, grew = max(streaks, key=lambda x: x.length, default=None), False
    out.facts += norm_facts(records, timeline, found.namer).items()
    for onset, end in _troubled_steps(found, focus):
        if timeline and (moved := moved_first(timeline, found.namer, onset, end)):
            out.facts.append((f"Moved first, by step {onset}", "\n".join(map(str, moved))))
            grew = any(x.of_gradient for x in moved)
            break
    out.facts += [(x.label, x.text) for x in found.findings]
    out.facts += [("Damage", "\n".join(found.damage))] if found.damage else []

    skips = any(x.skips for x in records)
    if focus is not None:
        _streak(out, found, focus, names, grew=grew)
        if not skips:
            out.advice.append(f"No clipx wrapper skipped those steps: {how_to_skip(found.roots)}.")
    elif "spike" in latest:
        explain = how_to_explain(found.roots, "the examples")
        done = "was" if skips else "would have been"
        out.advice.append(f"A spike {done} skipped at step {latest['spike'].step}. {explain}")
    out.advice += [x.cure for x in found.findings]
    if "edit" in latest:
        out.advice.append(edit_advice(latest["edit"]))


def _troubled_steps(found: Diagnosis, streak: Incident | None) -> list[tuple[int, int]]:
    """Where each trouble begins and ends by the history's count, the earliest of the run first."""
    if found.timeline is None or not len(found.timeline.steps):
        return []
    refused = ("nonfinite", "spike", "edit")
    troubles = [x for x in found.incidents if x.kind not in refused]
    # The last two steps of a rewind are the way back.
    spans = [(x.step, x.step + x.length - 2 * (x.kind == "rewind")) for x in troubles]
    if not spans and found.trouble and found.trouble.since and not found.streak:
        spans.append((found.trouble.since, found.clock))
    if streak is None:
        return spans
    # The history's count lags that of a skip outside it.
    inside = {x.name for x, _ in found.timeline.records()}
    outer = [x for x in found.checks if x.skips and x.name not in inside and x.bad_steps]
    onset = int(found.timeline.steps[-1]) + 1 if outer else streak.step
    return spans + [(onset, onset)] * (not outer or bool(still_going(outer[0])))


def _incidents(out: Notes, found: Diagnosis, names: list[str]) -> None:
    """The first and the last matter most, and then what was done to the run."""
    listed = found.incidents
    ends = (0, len(listed) - 1)
    order = sorted(
        range(len(listed)), key=lambda i: (i not in ends, listed[i].kind in ("nonfinite", "spike"))
    )
    shown = [listed[i] for i in sorted(order[:_INCIDENTS_SHOWN])]
    lines = [describe(x, _leaves(x.leaves, names, most=1)) for x in shown]
    if found.total > len(shown):
        lines.append(f"and {found.total - len(shown):,} more: see `clipx.incidents`")
    if lines:
        out.facts.append(("Incidents", "\n".join(lines)))


def _leaves(bad: Sequence[str], names: list[str], dead: Sequence[str] = (), most: int = 3) -> str:
    if marks_every_leaf(bad, names, dead):
        return "every leaf" + " that has a gradient" * (len(bad) < len(names))
    layers = bad_layers(bad, names) if len(bad) > 1 else None
    return str(layers) if layers else listing(list(bad), most)


def _counts(out: Notes, found: Diagnosis) -> None:
    text = f"{found.clock:,}"
    if found.timeline is not None and len(steps := found.timeline.steps):
        own = "" if steps[-1] + 1 == found.clock else ", counting only the steps that reached it"
        text += f" (history: {steps[0]:,} to {steps[-1]:,}{own})"
    if any(x.meaning.counts_calls for x in walk(found.roots)):
        out.facts.append(("Steps", text))
    for record in walk(found.roots):
        name = quoted(record.name)
        events = record.meaning.events
        if record.meaning.tally and (not events or any(record.get(x.counter) for x in events)):
            label, text = record.meaning.tally(record)
            if isinstance(record, Clip) and not (found.trouble or found.too_fast):
                text += limit_to_try(record, found.timeline)
            out.facts.append(
                (f"{label} [{name[1:-1]}]" if record.meaning.counts_calls else label, text)
            )
        out.advice.append(floor_advice(record))
        if "stored" not in record.meaning.fetched:
            continue
        window, position = record.statistics["stored"].shape[-1], int(record.statistics["position"])
        if (step := relearned_at(position, window, int(record.step))) is not None:
            out.facts.append((f"Gave up [{name[1:-1]}]", f"at step {step}"))
            out.advice.append(
                f"At step {step}, {name} gave up skipping: spikes had become so frequent that it "
                "took them for the new normal, and it trained on what came next. If that data was "
                "bad, go back to a checkpoint from before it."
            )


def _streak(out: Notes, found: Diagnosis, focus: Incident, names: list[str], *, grew: bool) -> None:
    """`grew` says whether a gradient grew before it."""
    going = any(x.streak and x.streak_start == focus.step for x in found.checks)
    text = f"{focus.length:,} from step {focus.step}" + ", still going" * going
    leaves = _leaves(focus.leaves, names, dead := found.never_fed)
    if not focus.leaves:
        leaves = f"none: {focus.detail}" if focus.detail else "not recorded"
    elif not marks_every_leaf(focus.leaves, names, dead):
        leaves = f"{len(focus.leaves):,} of {len(names):,}: {leaves}"
    out.facts += [("Longest non-finite run", text), (f"Non-finite at step {focus.step}", leaves)]
    if found.status.verdict == Verdict.DIVERGED and found.status.cure:
        return  # The weights are then to blame, and neither the batch nor a derivative.
    if grew and found.streak and not found.pilots:
        out.advice.append(
            f"The gradient grew before step {focus.step}, so the weights may have blown up first. "
            f"{going_back(found.roots)} {how_to_explain(found.roots, lasting=True)}"
        )
    else:
        advice = nonfinite_advice(
            found.roots,
            focus.step,
            focus.leaves,
            names,
            by_optimizer=focus.rule == "nonfinite_update",
            lasting=any(x.streak > 1 for x in found.checks),
            dead=dead,
            bad_loss=found.timeline.bad_loss(focus.step) if found.timeline else None,
        )
        out.advice.append(advice)
