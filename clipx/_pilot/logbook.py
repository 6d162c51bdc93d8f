"""What a pilot writes in the incident log."""

import jax
import jax.numpy as jnp

from clipx._base.types import Array
from clipx._core.norms import Norms
from clipx._pilot.policy.detector import Assessment
from clipx._pilot.policy.rewinds import Orders, Plan
from clipx._record import State, log
from clipx._record.codes import Happening
from clipx._record.write import advance, increment, revise


@jax.jit
def note_step(state: State, norms: Norms, finite: Array, spike: Array, bad_updates: Array) -> State:
    """Notes a non-finite step or a spike."""
    now, old = state.record.now, log.open_entry(state.statistics, log.STEPS)
    nonfinite = ~finite | jnp.any(bad_updates)
    kind = jnp.where(nonfinite, int(Happening.NONFINITE), int(Happening.SPIKE))
    lasts = nonfinite | spike
    begins = lasts & (old.kind != kind)
    start = jnp.where(begins, now.step, old.start)
    maker = jnp.where(begins, jnp.where(finite & nonfinite, log.BY_OPTIMIZER, 0), old.trouble)
    # A spike is put down to the rows that carry a tenth of its squared norm.
    carriers = norms.value >= 0.1**0.5 * norms.joint().value
    rows = jnp.where(nonfinite, ~norms.finite | bad_updates, carriers)
    entry = log.Entry(kind, start, increment(now.step - start), maker, 0)
    entries, total = log.note(state.statistics, now.total, log.STEPS, lasts, begins, entry, rows)
    return State(revise(state.record, total=total), entries)


@jax.jit
def note_run(state: State, health: Assessment, plan: Plan | None, orders: Orders | None) -> State:
    """Notes a trouble, and what a rewind made of it. This ends the log's step."""
    now, old = state.record.now, log.open_entry(state.statistics, log.RUN)
    if plan is None or orders is None:
        lasts = health.trouble != 0
        begins = lasts & (old.kind == 0)
    else:
        lasts, begins = ~orders.trains, orders.alarm
    start = jnp.where(begins, health.onset, old.start)
    trouble, kind = (jnp.where(begins, health.trouble, x) for x in (old.trouble, old.kind))
    entry, rate = log.Entry(kind, start, increment(now.step - start), trouble, 0), jnp.float32(1)
    if plan is not None and orders is not None:
        kind = jnp.where(orders.outcome != 0, orders.outcome, kind)
        entry, rate = entry._replace(kind=kind, target=plan.saved_at), plan.rate
    entries, total = log.note(
        state.statistics, now.total, log.RUN, lasts, begins, entry, health.dead, rate
    )
    return State(advance(state.record, total=total), entries)
