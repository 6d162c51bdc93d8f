"""A diagnosis every so many steps: as throttled warnings, and as values for a tracker."""

import collections
import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from clipx._base import validate
from clipx._base.display import listing, quoted
from clipx._base.types import PyTree
from clipx._readers.history import require_records
from clipx._readers.incident import Incident, describe
from clipx._readers.rows import nonfinite_rows
from clipx._record.fields import Check, Event, IncidentLog, RecordView
from clipx._record.find import holds, walk
from clipx._record.kinds import NONFINITE
from clipx._record.streaks import UPDATE, was_cut
from clipx._reports.advice import edit_advice
from clipx._reports.diagnosis import Diagnosis, diagnose
from clipx._reports.errors import nonfinite_error, raise_first, unhealthy_error
from clipx._reports.trackers import Report, writer_for
from clipx._reports.troubles import halted

_BACKOFF = 10


@dataclasses.dataclass
class _Tally:
    """One kind of event, counted across calls of `reset_metrics`."""

    counter: int = 0
    since: int = 0
    total: int = 0
    logged: int = 0

    def read(self, counter: int, since: int) -> None:
        """`counter` counts from the step `since`. A restored checkpoint can set it back."""
        self.total += max(counter - self.counter, 0) if since == self.since else counter
        self.counter, self.since = counter, since

    def is_news(self, growth: int) -> bool:
        """Whether the total has grown enough since it was logged. If so, marks it as logged."""
        news = self.total > self.logged and self.total >= growth * self.logged
        self.logged = self.total if news else self.logged
        return news


class Reporter:
    """Warns of the first event of each kind, then whenever its total has grown tenfold.

    Each rewind changes the run, so each gets a warning of its own, with its rule. So does each
    change of the weights outside the optimizer. It also warns once large updates have done harm.

    Call it after each step, outside `jit`. Only every `every`-th call touches the device. Events
    in between are counted on the device, so none is missed. Call `flush` before `reset_metrics`.

    Args:
      every: The number of calls between two transfers.
      tolerate: Halt with `NonFiniteGradientError` after a longer run of bad steps than this, or
        once the weights or the optimizer's state hold NaN or Inf. It also halts with
        `UnhealthyRunError` where `raise_if_unhealthy` would.
      logger: Where to warn. By default, the logger named `clipx`.
      write: Where to send the scalar metrics and the incidents: `wandb.log`, `mlflow.log_metrics`,
        or any function of one dict. Such a function is called with the metrics as Python floats
        and the latest `"step"`, and again for each incident. If its second parameter is `step`, it
        gets numbers only. The page on logging has the keys. Under `vmap`, those of each run start
        with `run<index>/`.

    >>> tx, reporter = clipx.guard(optax.sgd(0.1)), clipx.Reporter(every=50, tolerate=10)
    >>> params = jnp.zeros(2)
    >>> _, state = tx.update(jnp.ones(2), tx.init(params))
    >>> reporter(state, params)
    """

    def __init__(
        self,
        every: int = 100,
        *,
        tolerate: int | None = None,
        logger: logging.Logger | None = None,
        write: Callable[..., object] | None = None,
    ) -> None:
        self._every = validate.size("every", every, 1)
        self._tolerate = None if tolerate is None else validate.size("tolerate", tolerate, 0)
        if logger is not None and not callable(getattr(logger, "warning", None)):
            raise TypeError(f"`logger` must be a logging.Logger, got {logger!r}.")
        self._logger = logger or logging.getLogger("clipx")
        self._write = None if write is None else writer_for(write)
        self._told: dict[int, set[tuple[int, str]]] = collections.defaultdict(set)
        self._calls = 0
        self._tallies: dict[tuple[int, str, str], _Tally] = collections.defaultdict(_Tally)

    def __call__(self, state: PyTree, params: PyTree = None) -> None:
        if not self._calls:
            require_records(state)
        self._calls += 1
        if self._calls % self._every == 0:
            self._report(state, params, growth=_BACKOFF)

    def flush(self, state: PyTree, params: PyTree = None) -> None:
        """Reports now, with every total that changed since it was last logged."""
        require_records(state)
        self._report(state, params, growth=1)

    def _report(self, state: PyTree, params: PyTree, growth: int) -> None:
        # Without a pilot's log, only the history knows of single incidents.
        history = self._write is not None and not holds(state, IncidentLog)
        runs = diagnose(state, params, "Reporter", log=True, history=history)
        report: Report = {}
        for index, found in enumerate(runs):
            for check in found.checks:
                if check.meaning.counters and was_cut(check):
                    _restore_streak(check)
            news = [x for x in found.incidents if (x.step, x.kind) not in self._told[index]]
            self._told[index] = {(x.step, x.kind) for x in found.incidents}
            self._warn(index, found, news, growth)
            report[f"run{index}/" * (len(runs) > 1)] = _metrics(found), news
        if self._write is not None:
            self._write(runs[0].clock - 1, report)
        if self._tolerate is not None:
            raise_first([_error(found, self._tolerate) for found in runs])

    def _warn(self, index: int, found: Diagnosis, news: list[Incident], growth: int) -> None:
        lines, where = [], found.run.where
        for record in walk(found.roots):
            for event in record.meaning.events:
                tally = self._tallies[index, record.name, event.counter.key]
                tally.read(int(record.get(event.counter)), record.step - record.steps_since_reset)
                if tally.is_news(growth):
                    count = f"{event.label}: {tally.total} by step {found.clock - 1}"
                    lines.append(
                        f"{quoted(record.name)}{where}: {count}{_details(record, event, found)}."
                    )
        lines += [edit_advice(x) + where for x in news if x.kind == "edit"]
        lines += [describe(x) + where for x in news if x.kind == "rewind"]
        lasting = {
            # Bad weights make bad gradients, which are warned of. Bad moments can stay silent.
            "damage": (1, found.damage[-1]) if found.run.damage.bad_state else (0, ""),
            "rate": (1, found.too_fast.cure) if found.too_fast else (0, ""),
            "replicas": (1, f"{x}. {x.cure}") if not index and (x := found.replicas) else (0, ""),
        }
        for key, (size, text) in lasting.items():
            tally = self._tallies[index, "", key]
            tally.read(size, 0)
            if tally.is_news(growth):
                lines.append(text + where * (key != "replicas"))
        for line in lines:
            self._logger.warning("%s", line)


def _error(found: Diagnosis, tolerate: int) -> Exception | None:
    """NaN that a pilot is about to remove halts nothing."""
    judged = found.pilots or found.replicas or halted(found.run)
    unhealthy = unhealthy_error(found) if judged else None
    if unhealthy and not (
        found.damage and found.checks and not (found.alarm and found.alarm.halts)
    ):
        return unhealthy
    if found.pilots and (not found.checks or (found.damage and not unhealthy)):
        return None
    return nonfinite_error(found, tolerate)


def _metrics(found: Diagnosis) -> dict[str, Any]:
    named = [x for x in walk(found.roots) if x.name]
    return {x.key(key): float(value) for x in named for key, value in x.scalars.items()}


def _restore_streak(found: Check) -> None:
    """Undoes, in the fetched copy, a reset that came right after the latest bad step."""
    length = found.step - found.longest_start
    found.scalars |= {
        "streak": length,
        "longest_streak": length,
        "streak_start": found.longest_start,
    }
    found.notes["longest_rows"] = found.streak_rows


def _details(record: RecordView, event: Event, found: Diagnosis) -> str:
    if remark := event.remark(record):
        return f" ({remark})"
    if not (event is NONFINITE and isinstance(record, Check) and record.longest_streak):
        return ""
    # A record inside a skip counts only the steps that reached it.
    start = f" from step {record.longest_start}" if record.step == found.clock else ""
    names = found.namer(record)
    leaves = listing(nonfinite_rows(record, names), 3)
    if not leaves and (made := nonfinite_rows(record, names, UPDATE)):
        leaves = f"the updates of {listing(made, 3)}"
    return (
        f" ({'skipped' if record.skips else 'only observed'}; longest run {record.longest_streak}"
        f"{start}, in {leaves or 'the ' + record.meaning.unmarked})"
    )
