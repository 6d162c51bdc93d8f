"""One incident, and the words for it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from clipx._base.display import listing
from clipx._record import log
from clipx._record.codes import Happening, Rule, trouble_name

BY_OPTIMIZER = "made by the optimizer, and kept from the weights"
# Release 0.2 logged these troubles without the rule that found them.
_UNNAMED = (Rule.NONE, Rule.DIVERGED, Rule.STALLED, Rule.COLLAPSED)


@dataclasses.dataclass(frozen=True)
class Incident:
    """One thing that went wrong, or that was done about it.

    The numbers are values of the loss, or of the gradient's norm for `norm_spike` and `norm_rise`.
    One that the rule does not have is `None`.

    Attributes:
      step: Where it began. For a rewind, that is the onset of the trouble behind it.
      length: For how many steps it lasted.
      kind: `"nonfinite"` or `"spike"` for refused steps. `"rewind"`, `"data_change"` or `"gave_up"`
        for a trouble that was acted on, and otherwise `"diverged"`, `"stalled"` or `"collapsed"`.
        `"data_change"` says only that the run went on, since going back was no cure.
        `"edit"` if the weights were changed outside the optimizer. `review` also has `"rise"`.
      leaves: Those that were non-finite, carried the spike, had died or were edited, on its first
        step.
      detail: A sentence about it, or "". Its wording may change.
      run: Under `vmap`, the index of the run.
      rule: The name of the rule that fired, or "" if release 0.2 logged it.
      level: The value that the rule judged.
      best: The best level until then. For a spike, the running mean.
      threshold: The level past which the rule fires.
      snapshot_level: The level when the snapshot was taken.
    """

    step: int
    length: int
    kind: str
    leaves: tuple[str, ...]
    detail: str = ""
    run: int = 0
    rule: str = ""
    level: float | None = None
    best: float | None = None
    threshold: float | None = None
    snapshot_level: float | None = None


def describe(incident: Incident, leaves: str = "") -> str:
    last = incident.step + incident.length - 1
    steps = f"step {last}" if incident.length == 1 else f"steps {incident.step} to {last}"
    # That the snapshot did no better does not show that the data has changed.
    kind = "not rewound" if incident.kind == "data_change" else incident.kind.replace("_", " ")
    parts = [kind, leaves or listing(list(incident.leaves), 3), incident.detail]
    return f"{steps}: {'; '.join(filter(None, parts))}"


def logged_incident(
    entry: log.Entry, leaves: tuple[str, ...], rate: float, numbers: Mapping[str, Any]
) -> Incident:
    kind, rule = Happening(entry.kind), Rule(entry.rule)
    if kind == Happening.NONFINITE and rule == Rule.NONE:
        rule = Rule.NONFINITE_GRADIENT if leaves else Rule.NONFINITE_LOSS
    known = {key: float(x) for key, x in numbers.items() if math.isfinite(x)}
    if rule == Rule.NORM_RISE:
        known = {key: math.exp(min(x, 700)) for key, x in known.items()}
    name = "" if rule in _UNNAMED else rule.name.lower()
    shown = ", ".join(f"{key.replace('_', ' ')} {x:.4g}" for key, x in known.items())
    cause = name or trouble_name(rule)
    cause += f" ({shown})" * bool(shown)
    detail = {
        Happening.NONFINITE: {
            Rule.NONFINITE_UPDATE: BY_OPTIMIZER,
            Rule.NONFINITE_LOSS: "only the loss",
        }.get(rule, ""),
        Happening.REWIND: (
            f"{cause}; back to step {entry.target}, then {rate:.2g} of the learning rate"
        ),
        Happening.DATA_CHANGE: f"{cause}, but nothing pointed to the weights",
        Happening.GAVE_UP: f"{cause}; holding the weights of step {entry.target}",
    }.get(kind, cause * bool(name))
    detail = {
        Rule.SCHEDULE_RESTART: f"{cause}; put down to a restart of the schedule",
        Rule.NOT_PROGRESS: f"{cause}; this loss need not fall, so the run goes on",
        Rule.WEIGHTS_EDITED: {
            Happening.EDIT: "changed outside the optimizer",
            Happening.DATA_CHANGE: f"{cause}; your change of the weights was kept",
            Happening.REWIND: f"{cause}; your change was undone, back to step {entry.target}",
        }.get(kind, detail),
        Rule.WAY_BACK_MISSED: f"{cause}; the weights did not come back to step {entry.target}",
    }.get(rule, detail)
    return Incident(entry.start, entry.length, kind.name.lower(), leaves, detail, 0, name, **known)
