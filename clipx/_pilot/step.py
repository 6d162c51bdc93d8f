"""One step of `rewind` or `autopilot`. Every part sees every call, so all share one step count."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from clipx._base.paths import flatten_with_paths
from clipx._base.types import Array, PyTree, Transformation
from clipx._clips.base import limit_at
from clipx._core.measure import measure
from clipx._core.packing import computed_once, pack, unpack
from clipx._core.scope import Leaves, Scope
from clipx._pilot import check_health, logbook
from clipx._pilot.mechanism.snapshot import Snapshot
from clipx._pilot.mechanism.updates import finite_part
from clipx._pilot.policy import detector as health
from clipx._pilot.policy import rewinds as policy
from clipx._pilot.policy import spikes as screens
from clipx._record import State, log
from clipx._record.codes import Happening, Phase
from clipx._record.fields import Fields
from clipx._record.find import accumulates, holds
from clipx._record.streaks import new_streak_record, track_streaks
from clipx._record.write import Recorder, advance, increment
from clipx._wrappers.skip import given_loss, refuse_loss_scale_inside, run_if


@dataclasses.dataclass(frozen=True)
class Pilot:
    """The settings of one `rewind` or `autopilot`. Its state is a dict of the parts in use."""

    caller: str
    inner: Transformation
    prefix: str
    scope: Scope  # Every float leaf: all of them are checked and rewound.
    rewinds: bool
    offload: bool
    limit: Any = None  # The clip's limit, 0 if it has no fixed one, or None to skip no spikes.

    @property
    def _recorders(self) -> dict[str, Recorder]:
        kinds = {"finite": "finite_screen", "spike": "spike_screen", "health": "check_health"}
        kinds |= {"incidents": "incident_log", "rewind": "rewind", "pilot": "pilot"}
        return {name: Recorder(kind, self.prefix + name) for name, kind in kinds.items()}

    def init(self, params: PyTree) -> dict[str, State]:
        if self.rewinds and isinstance(params, optax.LookaheadParams):
            raise TypeError(f"{self.caller} cannot rewind `optax.LookaheadParams`.")
        leaves, make = self.scope.of_params(params), self._recorders
        with self.scope.handed_down(params):
            inner_state = self.inner.init(params)
        self._refuse_misplaced(inner_state)
        stacked, counts = self.scope.sets("stacked"), {"step": 0, "steps": 0}
        pilot = make["pilot"].new(leaves, {"applied": True, "bad_updates": 0}, notes=counts)
        incidents = make["incidents"].new(
            leaves, {"total": 0}, notes=counts, stacked=stacked, rows=True
        )
        state = {
            "finite": State(new_streak_record(make["finite"], self.scope, leaves)),
            "health": check_health.new_state(make["health"], self.scope, leaves),
            "incidents": State(incidents, log.empty_log(leaves.rows)),
            "pilot": State(pilot, (), inner_state),
        }
        if self.limit is not None:
            state["spike"] = screens.new_spike_state(make["spike"], leaves)
        if self.rewinds:
            weights = leaves.replace(leaves.values, others=lambda _: optax.MaskedNode())
            snapshot = Snapshot.first(weights, inner_state, offload=self.offload)
            scalars = {"rewinds": 0, "rate_scale": 1.0}
            record = make["rewind"].new(
                leaves, scalars, notes=counts | {"phase": 0, "saved_at": 0, "excused": False}
            )
            state["rewind"] = State(record, {"plan": pack(policy.new_plan()), "snapshot": snapshot})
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
        starts = {
            "health": lambda: pack(health.new_memory(leaves.rows)),
            "spike": screens.new_statistics,
        }
        unused = {"spike": self.limit is None, "rewind": not self.rewinds}
        recorders = {key: x for key, x in self._recorders.items() if not unused.get(key)}
        if not isinstance(state, dict) or state.keys() != recorders.keys():
            raise ValueError(
                f"{self.caller} was given the state of something else, or one made with another "
                "`rewind`. Use its own `init`, or `clipx.wrap_state` for a run that is under way."
            )
        return {key: x.open(state[key], leaves, starts.get(key)) for key, x in recorders.items()}

    def update(
        self, present: Any, updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, dict[str, State]]:
        """`present` says whether an enclosing skip lets this call count."""
        leaves = self.scope.of_updates(updates)
        old = self._open(state, leaves)
        new, step = dict(old), old["pilot"].record.now.step
        norms, loss = measure(leaves), given_loss(self.caller, self.scope, updates, extra)
        plan = unpack(old["rewind"].statistics["plan"], policy.new_plan()) if self.rewinds else None
        training = jnp.ones((), bool) if plan is None else policy.in_phase(plan, Phase.TRAINING)

        # Judge the step, and then the run.
        finite, spike = health.all_finite(norms, loss), jnp.zeros((), bool)
        new["finite"] = State(track_streaks(old["finite"].record, ~norms.finite, ~finite))
        limit = limit_at(0.0 if self.limit is None else self.limit, step, jnp.float32)
        if self.limit is not None:
            spike, new["spike"] = screens.screen_spike(
                old["spike"], norms, loss, limit, finite, training
            )
        refused = ~finite | spike
        before = unpack(old["health"].statistics, health.new_memory(leaves.rows))
        memory, now = health.assess(before, step, norms, leaves.sizes, loss, refused, limit)

        inner_state, trains, orders = old["pilot"].inner_state, jnp.asarray(present), None
        if plan is not None:
            weights = [jnp.asarray(x) for x in leaves.matching(params, self.caller)]
            snapshot = Snapshot(
                old["rewind"].statistics["snapshot"], inner_state, offload=self.offload
            )
            look = snapshot.look(present & policy.wants_look(plan, now), leaves, weights)
            plan, orders = policy.decide(plan, now, look, finite, spike, step)
            orders = jax.tree.map(lambda x: jnp.where(present, x, jnp.zeros_like(x)), orders)
            snapshot.obey(orders, weights)
            inner_state, trains = snapshot.inner_state, orders.trains
            memory, now = _follow_plan(before, memory, now, plan, orders, training, step)
            if "spike" in new:
                learned = screens.forget_level(new["spike"].statistics, orders.outcome != 0)
                new["spike"] = new["spike"]._replace(statistics=learned)
        new["health"] = State(check_health.report(old["health"].record, now, loss), pack(memory))

        # Run the optimizer, and let nothing but finite values out.
        applied, _ = computed_once((trains & ~refused, step))
        result, inner_state = run_if(
            applied, self.inner, self.scope, updates, norms, inner_state, params, extra
        )
        rate = None if plan is None else plan.rate
        values, bad_rows = finite_part(self.caller, result, leaves, params, rate)
        if plan is not None and orders is not None:
            values = snapshot.jump(orders, values, weights)
            new["rewind"] = State(
                _report_plan(old["rewind"].record, plan, orders),
                {"plan": pack(plan), "snapshot": snapshot.saved},
            )
        result = dataclasses.replace(leaves, flat=flatten_with_paths(result)[1]).replace(values)

        counts, bad_update = old["pilot"].record.now, jnp.any(bad_rows)
        record = advance(
            old["pilot"].record,
            applied=applied,
            bad_updates=increment(counts.bad_updates, bad_update),
        )
        new["pilot"] = State(record, (), inner_state)
        noted = logbook.note_step(old["incidents"], norms, finite, spike & training, bad_rows)
        new["incidents"] = logbook.note_run(noted, now, plan, orders)
        return result, new


@jax.jit
def _follow_plan(
    before: health.Memory,
    memory: health.Memory,
    now: health.Assessment,
    plan: policy.Plan,
    orders: policy.Orders,
    training: Array,
    step: Array,
) -> tuple[health.Memory, health.Assessment]:
    """The health check learns nothing during a rewind, and starts afresh from its outcome."""
    accepted = (orders.outcome == int(Happening.DATA_CHANGE)) & ~plan.excused
    memory = optax.tree.where(training, memory, before)
    memory = optax.tree.where(accepted, health.after_data_change(memory, step, plan.level), memory)
    rewound = orders.outcome == int(Happening.REWIND)
    memory = optax.tree.where(rewound, health.after_rewind(memory, step, plan.saved_level), memory)
    busy = ~orders.trains
    return memory, now._replace(
        trouble=jnp.where(busy, plan.trouble, now.trouble),
        onset=jnp.where(busy, plan.onset, now.onset),
        fit=now.fit & ~busy,
        level=jnp.where(busy, plan.level, now.level),
        best=memory.best,
    )


@jax.jit
def _report_plan(record: Any, plan: policy.Plan, orders: policy.Orders) -> Any:
    return advance(
        record,
        rewinds=increment(record.now.rewinds, orders.outcome == int(Happening.REWIND)),
        rate_scale=plan.rate,
        phase=plan.phase,
        saved_at=plan.saved_at,
        excused=plan.excused,
    )
