"""The one judgement of a run on the host. It says no more than the records show."""

import functools
import math

import numpy as np

from clipx._base.display import quoted
from clipx._base.types import PyTree
from clipx._pilot.policy.measures import LARGE, NOISES
from clipx._pilot.records import memory_in
from clipx._readers.fetch import Run, fetch
from clipx._readers.health import (
    ENOUGH_STEPS,
    shows_no_trouble,
    steps_without_gradient,
    with_rewinds,
)
from clipx._readers.history import timeline_of
from clipx._readers.incident import Incident
from clipx._readers.incidents import incidents_of
from clipx._readers.rows import Namer, covered
from clipx._record.codes import Phase, Rule, trouble_name
from clipx._record.fields import Carry, Check, IncidentLog
from clipx._record.find import clock_of, every, walk
from clipx._reports import troubles
from clipx._reports.advice import USE_EXPLAIN, going_back, rate_advice, rough
from clipx._reports.learning import Finding, findings, flat_loss
from clipx._reports.trends import never_fed
from clipx._reports.verdict import Status, Verdict

_SETTLED = 20
_NOT_BLAMED = "the loss rose, and nothing pointed to the weights"
_WHY_NOT_BLAMED = (
    "The data may have changed, or the target may move as an agent's does. A gradient that is not "
    "that of `value=`, or the harm of one huge update, may also go unseen: pass `value_fn=` to "
    "`update` to catch those. If the value is a reward, pass `policy=clipx.Policy(maximize=True)`."
)
_LOST_STEPS = (
    "If it has trained, the step's changes are lost, as those of NNX objects are under plain "
    "`jax.jit`. Use `nnx.jit`, or return the new state."
)
_SHIFTS = ("loss_rise", "norm_rise", "fast_weights", "schedule_restart", "weights_edited")


def diagnose(state: PyTree, params: PyTree, caller: str, **parts: bool) -> list["Diagnosis"]:
    """Of each run in `state`, in one transfer. `parts` asks `fetch` for the history or the log."""
    namer = Namer(params)
    return [Diagnosis(x, namer) for x in fetch(state, caller, inspect=True, params=params, **parts)]


class Diagnosis:
    """Whether a run must halt never depends on its history or its log, so errors need neither."""

    def __init__(self, run: Run, namer: Namer) -> None:
        self.run, self.namer, self.roots = run, namer, run.roots
        self.pilots, self.checks = with_rewinds(run.roots), every(Check, run.roots)
        self.timeline = timeline_of(run.roots)
        self.clock = clock_of(list(walk(run.roots))) or 0
        self.streak = max(
            (x for x in self.checks if x.streak), key=lambda x: x.streak, default=None
        )
        self.damage = run.damage.describe(suspicious=self.streak is not None)
        self.replicas = troubles.out_of_sync(run.replicas)
        self.memories = [memory_in(judge) for judge, _ in self.pilots]
        pilots, finite = zip(self.pilots, self.memories, strict=True), self.streak is None
        alarms = filter(None, (troubles.alarm(*x, memory, namer, finite) for x, memory in pilots))
        self.alarm = max(alarms, key=lambda x: x.halts, default=None)

    @functools.cached_property
    def incidents(self) -> list[Incident]:
        return incidents_of(self.roots, self.timeline, self.namer)

    @property
    def total(self) -> int:
        """The number of incidents, with those that the logs no longer hold."""
        return max(len(self.incidents), sum(int(x.total) for x in every(IncidentLog, self.roots)))

    @functools.cached_property
    def findings(self) -> list[Finding]:
        long = self.timeline and len(self.timeline.steps) >= ENOUGH_STEPS and not self.pilots
        return findings(self.run, self.never_fed if long else [], self.namer, self.memories)

    @functools.cached_property
    def never_fed(self) -> list[str]:
        return never_fed(self.timeline, self.namer)

    @functools.cached_property
    def trouble(self) -> Status | None:
        if status := troubles.halted(self.run):
            return status
        if self.replicas and self.replicas.halts:
            return self.replicas
        status = self.alarm
        if not self.pilots and self.timeline is not None:
            status = troubles.in_history(self.run, self.timeline, self.namer)
        since = status.since if status else int(self.streak.streak_start) if self.streak else None
        if damaged := troubles.damaged(self.run, since, suspicious=self.streak is not None):
            # A pilot that can rewind finds bad moments by itself, within 60 steps.
            rewinds = any(x for _, x in self.pilots) and not (status and status.halts)
            mends = rewinds and not self.run.damage.bad_model(suspicious=False)
            return damaged._replace(halts=False) if mends else damaged
        status = status or troubles.stall(self.streak)
        if blown := self.blown_up(suspicious=bool(status or self.streak)):
            halts = status.halts if status else any(x is None for _, x in self.pilots)
            cure = f"The weights have blown up: {quoted(blown[0])} holds {blown[1]:.3g}. "
            cure += status.cure if status and self.pilots else going_back(self.roots)
            evidence = f"the weights blew up, to {blown[1]:.3g}"
            return Status(Verdict.DIVERGED, since, evidence, cure, halts)
        steps = max((int(steps_without_gradient(x)) for x, _ in self.pilots), default=0)
        return status or troubles.never_learned(steps, halts=True)

    def blown_up(self, *, suspicious: bool) -> tuple[str, float] | None:
        """Where a pilot sees no trouble, a huge weight is a constant."""
        if self.pilots and (shows_no_trouble(self.roots) or not (self.alarm or self.streak)):
            return None
        return self.run.damage.blown_up(suspicious=suspicious)

    @functools.cached_property
    def too_fast(self) -> Status | None:
        """Whether large updates have done harm, whatever a pilot has done about it."""
        for (judge, rewind), memory in zip(self.pilots, self.memories, strict=True):
            harmed = judge.trouble in (Rule.FAST_WEIGHTS, Rule.DYING_UNITS)
            if rewind and rewind.phase == Phase.STOPPED:
                return None  # No lower rate has helped.
            if memory.hold if rewind else harmed:
                evidence = "large updates harmed the run"
                return Status(Verdict.RATE_TOO_HIGH, None, evidence, rate_advice(rewind, memory))
        return None

    @functools.cached_property
    def status(self) -> Status:
        if self.trouble:
            return self.trouble
        if not shows_no_trouble(self.roots):
            return Status(Verdict.UNSETTLED, None, "the last few steps point to trouble")
        if self.replicas:
            return self.replicas
        rewound = any(x.kind == "rewind" for x in self.incidents)
        if self.too_fast and not rewound:
            return self.too_fast
        # Many a healthy loss is flat, as in RL. So is one beside frozen leaves. It takes more.
        causes = [x.label for x in self.findings if x.label not in ("No gradient", "Not updated")]
        if causes and (first := flat_loss(self.memories)) is not None:
            evidence = f"the loss has stayed near {abs(first):.3g} in size; see {causes[0]!r}"
            return Status(Verdict.NOT_LEARNING, 0, evidence)
        return self._not_back() or self._well()

    def _not_back(self) -> Status | None:
        if self.streak:
            evidence = "the last step was not finite"
            return Status(Verdict.RECOVERING, int(self.streak.streak_start), evidence)
        for x in reversed(self.incidents):
            if x.kind == "data_change" and x.rule in _SHIFTS:
                shifted = Status(Verdict.SHIFTED, x.step, _NOT_BLAMED, _WHY_NOT_BLAMED)
                return shifted if self._lasts(x) else None
            if x.kind == "rewind":
                behind = any(
                    x.now.level > x.abandoned + NOISES * x.now.noise for x in self.memories
                )
                evidence = "it was rewound, and is not yet seen back at its best"
                if x.rule and (behind or self.clock < x.step + x.length + _SETTLED):
                    return Status(Verdict.RECOVERING, x.step + x.length, evidence)
                return None
        return None

    def _lasts(self, rise: Incident) -> bool:
        """Whether the level is still past the threshold that `rise` crossed."""
        judge = self.pilots[0][0]
        if rise.threshold is None or rise.best is None:
            return False
        level = math.exp(judge.level) if rise.rule == "norm_rise" else float(judge.level)
        return (
            bool(self.memories[0].wander)
            and (level - rise.threshold) * (rise.threshold - rise.best) > 0
        )

    def _well(self) -> Status:
        if status := troubles.unscaled(self.run):
            return status
        harmless = ("edit", "data_change")
        if ended := [x.step + x.length for x in self.incidents if x.kind not in harmless]:
            after = f"after {self.total:,} incident{'s' if self.total > 1 else ''}"
            return Status(Verdict.RECOVERED, max(ended), after)
        if judge := next((x for x, _ in self.pilots if x.trouble), None):
            evidence = f"it had {trouble_name(judge.trouble)} at step {judge.onset}"
            return Status(Verdict.RECOVERED, None, evidence)
        if any(x.bad_steps for x in self.checks):
            return Status(Verdict.RECOVERED, None, "after non-finite steps")
        if not self.clock and any(x.meaning.counts_calls for x in walk(self.roots)):
            return Status(Verdict.NOT_CHECKED, None, "it has taken no step", _LOST_STEPS)
        if flat_loss(self.memories) is None or self.findings:
            return Status(Verdict.HEALTHY)
        cure = (
            f"If the loss should have fallen, {USE_EXPLAIN} looks for data out of scale, "
            "saturation and gradients that die."
        )
        return Status(
            Verdict.HEALTHY, None, "no incident, but the loss has not clearly moved", cure
        )

    @property
    def large_updates(self) -> str:
        """A remark on updates that are large, and have done no harm that was measured."""
        pairs = zip(self.pilots, self.memories, strict=True)
        sizes = [x.excess * np.exp(y.proven) for (x, _), y in pairs if y.large or y.proven]
        if self.trouble or self.too_fast or (size := max(sizes, default=0)) <= LARGE:
            return ""
        return (
            f"{rough(size)} times their limit, with no harm seen. If the learning rate is "
            "untuned, a lower one or `limit_updates=True` is worth one try"
        )

    @property
    def unseen(self) -> list[str]:
        """What could make the verdict wrong."""
        measured = any(x.weights_norm for x in self.memories)
        missing = {
            "the loss": not any(x.has_loss for x, _ in self.pilots),
            "the size of the updates": not measured,
            "earlier steps": not self.pilots and self.timeline is None,
        }
        unseen = [text for text, holds in missing.items() if holds]
        lines = [f"{', '.join(unseen)}: use `autopilot` and `value=`"] if unseen else []
        return [*lines, *self.unseen_damage]

    @property
    def unseen_damage(self) -> list[str]:
        seen = self.run.damage
        missing = [] if seen.weights else ["the weights: pass the current `params`"]
        given = seen.statistics or every(Carry, self.roots)
        if any(x.bad_steps for x in self.checks) and not (
            given or seen.weights.keys() - covered(self.roots, seen.weights)
        ):
            missing.append(
                "any statistics such as BatchNorm's, which a NaN in the forward pass spoils even "
                "if its step is skipped: if the model has some, pass them with `params`"
            )
        return missing

    def cures(self, status: Status) -> list[str]:
        """What to do about `status` and the rate, the most important first."""
        cures = [status.cure, self.too_fast and self.too_fast.cure]
        if status.verdict != Verdict.STALLED and status != self.replicas:
            cures.reverse()
        return list(dict.fromkeys(x for x in cures if isinstance(x, str) and x))
