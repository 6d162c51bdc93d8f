"""One step of `rewind` or `autopilot`. Every part sees every call, so all share one step count."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from clipx._base.paths import flatten_with_paths
from clipx._base.types import Array, PyTree, Transformation
from clipx._clips.base import limit_at
from clipx._core.gate import gate
from clipx._core.measure import measure
from clipx._core.norms import Norms
from clipx._core.scope import Leaves, Scope
from clipx._pilot import check_health, logbook, saved
from clipx._pilot.mechanism import snapshot
from clipx._pilot.mechanism.updates import finite_part
from clipx._pilot.observe.gradient import observe
from clipx._pilot.observe.look import look_at
from clipx._pilot.observe.scores import scorer
from clipx._pilot.policy import Memory, decide
from clipx._pilot.policy.messages import Action, Decision, Look
from clipx._pilot.policy.plan import Plan
from clipx._pilot.policy.settings import Policy
from clipx._record import Record, State, log
from clipx._record.codes import Happening, Phase, is_spike
from clipx._record.fields import Fields
from clipx._record.find import accumulates, holds
from clipx._record.streaks import new_streak_record, track_streaks
from clipx._record.write import Recorder, advance, increment
from clipx._wrappers.skip import given_loss, refuse_loss_scale_inside, run_if

_COUNTS = {"step": 0, "steps": 0}


@dataclasses.dataclass(frozen=True)
class Pilot:
    """The settings of one `rewind` or `autopilot`. Its state is a dict of the parts in use."""

    caller: str
    inner: Transformation
    prefix: str
    scope: Scope  # Every float leaf: all of them are checked and rewound.
    policy: Policy
    numbers: bool  # Whether a fresh log has room for the numbers behind each incident.
    rewinds: bool = True
    dry_run: bool = False
    offload: bool = False
    limit: Any = None  # The clip's limit, 0 if it has no fixed one, or None to skip no spikes.

    @property
    def _recorders(self) -> dict[str, Recorder]:
        kinds = {"finite": "finite_screen", "spike": "spike_screen", "health": "check_health"}
        kinds |= {"incidents": "incident_log", "rewind": "rewind", "pilot": "pilot"}
        if self.dry_run:
            kinds |= {"finite": "check_finite", "spike": "spike_check", "pilot": "dry_run"}
        unused = {"spike": self.limit is None, "rewind": not self.rewinds}
        return {k: Recorder(x, self.prefix + k) for k, x in kinds.items() if not unused.get(k)}

    def init(self, params: PyTree) -> dict[str, State]:
        if self.rewinds and isinstance(params, optax.LookaheadParams):
            raise TypeError(f"{self.caller} cannot rewind `optax.LookaheadParams`.")
        leaves, make = self.scope.of_params(params), self._recorders
        with self.scope.handed_down(params):
            inner_state = self.inner.init(params)
        self._refuse_misplaced(inner_state)
        own = {"would_skip": False} if self.dry_run else {"bad_updates": 0}
        pilot = make["pilot"].new(leaves, {"applied": True} | own, notes=_COUNTS)
        incidents = make["incidents"].new(
            leaves, {"total": 0}, notes=_COUNTS, stacked=self.scope.sets("stacked"), rows=True
        )
        state = {
            "finite": State(new_streak_record(make["finite"], self.scope, leaves)),
            "health": check_health.new_state(make["health"], self.scope, leaves),
            "incidents": State(incidents, log.empty_log(leaves.rows, numbers=self.numbers)),
            "pilot": State(pilot, (), inner_state),
        }
        if self.limit is not None:
            record = make["spike"].new(
                leaves, {"skipped": False, "skipped_steps": 0}, notes=_COUNTS
            )
            state["spike"] = State(record, saved.USUAL.new())
        if self.rewinds:
            weights = leaves.replace(leaves.values, others=lambda _: optax.MaskedNode())
            buffers = snapshot.first_snapshot(weights, inner_state, offload=self.offload)
            notes = _COUNTS | {"phase": 0, "saved_at": 0, "excused": False}
            record = make["rewind"].new(leaves, {"rewinds": 0, "rate_scale": 1.0}, notes=notes)
            state["rewind"] = State(record, {"plan": saved.PLAN.new(), "snapshot": buffers})
        return state

    def _refuse_misplaced(self, inner_state: PyTree) -> None:
        refuse_loss_scale_inside(self.caller, inner_state)
        if holds(inner_state, Fields.applied):
            raise ValueError(f"`{self.caller}` is around another `autopilot` or `rewind`. Use one.")
        if accumulates(inner_state):
            raise ValueError(
                f"An accumulation is inside `{self.caller}`, which would then judge single "
                f"micro-batches. Put it outside: `clipx.accumulate(clipx.{self.caller}(...), n)`."
            )

    def _open(self, state: Any, leaves: Leaves) -> dict[str, State]:
        starts = {"health": saved.track_slots(leaves.rows).new, "spike": saved.USUAL.new}
        recorders = self._recorders
        if not isinstance(state, dict) or state.keys() != recorders.keys():
            raise ValueError(
                f"{self.caller} was given the state of something else, or one made with another "
                "`rewind` or `dry_run`. Use its own `init`, or `clipx.wrap_state` for a run that "
                "is under way."
            )
        return {key: x.open(state[key], leaves, starts.get(key)) for key, x in recorders.items()}

    def update(
        self, counts: Any, updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, dict[str, State]]:
        """`counts` says whether an enclosing skip lets this call count."""
        leaves = self.scope.of_updates(updates)
        old = self._open(state, leaves)
        step, inner_state = old["pilot"].record.now.step, old["pilot"].inner_state
        norms, loss = measure(leaves), given_loss(self.caller, self.scope, updates, extra)
        limit = limit_at(0.0 if self.limit is None else self.limit, step, jnp.float32)
        seen, (memory, rows) = observe(step, norms, loss, limit), saved.read(old)

        if memory.plan is not None:
            weights = [jnp.asarray(x) for x in leaves.matching(params, self.caller)]
            buffers = snapshot.opened(old["rewind"].statistics["snapshot"], offload=self.offload)
            moments = [jnp.asarray(x) for x in jax.tree.leaves(snapshot.rewound_part(inner_state))]
            plan = memory.plan
            reader: Any = functools.partial(look_at, leaves)
            look = snapshot.read_if(
                counts & plan.looks, buffers, reader, Look(), leaves.values, weights, moments
            )
            seen = seen._replace(look=look, bad_update=logbook.made_bad_update(old["incidents"]))
            if extra.get("value_fn") is not None:
                reader = scorer(self.scope, updates, params, extra)
                wanted, nothing = counts & plan.in_phase(Phase.SCORING), (np.float32(0),) * 2
                scores = snapshot.read_if(wanted, buffers, reader, nothing, weights)
                seen = seen._replace(scores=scores)
        memory, decision = decide(self.policy, memory, seen)
        new = _reports(old, memory, decision, rows, norms, loss)
        if memory.plan is not None:
            action = jnp.where(counts, decision.action, int(Action.WAIT))
            move, inner_state = snapshot.obey(action, buffers, weights, inner_state)

        refused, record = decision.refusal.rule != 0, old["pilot"].record
        if self.dry_run:
            result, inner_state = self._run_bare(counts, updates, inner_state, params, extra)
            record, bad_rows = advance(record, would_skip=refused), jnp.zeros_like(norms.finite)
        else:
            applied = counts & decision.trains & ~refused
            result, inner_state = run_if(
                applied, self.inner, self.scope, updates, norms, inner_state, params, extra
            )
            rate = decision.rate if self.rewinds else None
            values, bad_rows = finite_part(self.caller, result, leaves, params, rate)
            if memory.plan is not None:
                values = move.instead_of(values, weights)
                stored = snapshot.closed(move.buffers, old["rewind"].statistics["snapshot"])
                new["rewind"].statistics["snapshot"] = stored
            result = dataclasses.replace(leaves, flat=flatten_with_paths(result)[1]).replace(values)
            bad_updates = increment(record.now.bad_updates, jnp.any(bad_rows))
            record = advance(record, applied=applied, bad_updates=bad_updates)
        new["pilot"] = State(record, (), inner_state)
        noted = logbook.note_step(old["incidents"], decision.refusal, norms, bad_rows)
        dead = new["health"].record.now.dead_rows
        new["incidents"] = logbook.note_run(noted, decision, memory.plan, dead)
        return result, new

    def _run_bare(
        self, counts: Any, updates: PyTree, state: PyTree, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, PyTree]:
        with self.scope.handed_down(updates):
            if counts is True:
                return self.inner.update(updates, state, params, **extra)
            return gate(counts, self.inner, updates, state, params, extra)


def _reports(
    old: dict[str, State],
    memory: Memory,
    decision: Decision,
    rows: Array,
    norms: Norms,
    loss: Array | None,
) -> dict[str, State]:
    """The parts of the state that hold the policy's memory, and show its decision."""
    rule = decision.refusal.rule
    spike = is_spike(rule)
    new = {
        "finite": State(track_streaks(old["finite"].record, ~norms.finite, (rule != 0) & ~spike)),
        "health": check_health.report(
            old["health"].record, memory.track, decision.status, rows, norms, loss
        ),
    }
    if memory.usual is not None:
        record = old["spike"].record
        skipped_steps = increment(record.now.skipped_steps, spike)
        record = advance(record, skipped=spike, skipped_steps=skipped_steps)
        new["spike"] = State(record, saved.USUAL.write(memory.usual._asdict()))
    if memory.plan is not None:
        new["rewind"] = _report_plan(old["rewind"].record, memory.plan, decision.outcome)
    return new


@jax.jit
def _report_plan(record: Record, plan: Plan, outcome: Array) -> State:
    rewinds = increment(record.now.rewinds, outcome == int(Happening.REWIND))
    record = advance(record, rewinds=rewinds, **saved.shown(plan))
    return State(record, {"plan": saved.write_plan(plan)})
