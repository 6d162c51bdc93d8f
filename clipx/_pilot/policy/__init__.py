"""The policy: a pure function from a memory and an observation to a new memory and a decision.

It reads scalars alone. `spikes` judges the step, `detector` the run, and `rewinds` acts on that.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from clipx._core.packing import computed_once
from clipx._pilot.policy import detector, rewinds, spikes
from clipx._pilot.policy.messages import Decision, Observation
from clipx._pilot.policy.settings import Policy
from clipx._record.codes import Phase, Rule


class Memory(NamedTuple):
    """Without `usual` no spike is refused, and without a `plan` trouble is only reported."""

    track: detector.Track
    usual: spikes.Usual | None = None
    plan: rewinds.Plan | None = None


@functools.partial(jax.jit, static_argnums=0)
def decide(policy: Policy, old: Memory, seen: Observation) -> tuple[Memory, Decision]:
    flips = policy.maximize and seen.loss is not None
    if flips:
        seen = seen._replace(loss=-seen.loss)
    usual, refusal = old.usual, spikes.nonfinite(seen)
    if usual is not None and policy.spike_factor is not None:
        usual, refusal = spikes.screen(usual, seen, policy.spike_factor)
    track, found = detector.assess(policy, old.track, seen, refusal.rule != 0)
    new, decision = Memory(track, usual), Decision(refusal, found.status)

    if old.plan is not None:
        # Nothing is learned from the steps of a rewind, and their spikes are no incidents.
        training = old.plan.phase == int(Phase.TRAINING)
        new = optax.tree.where(training, new, old._replace(plan=None))
        plan, decision = rewinds.act(policy, old.plan, seen, found, decision)
        track = rewinds.settled(new.track, plan, decision.outcome, seen.step)
        if new.usual is not None:
            usual = spikes.relearning(new.usual, decision.outcome != 0)
        rule = jnp.where(training, refusal.rule, spikes.nonfinite(seen).rule)
        new, decision = (
            Memory(track, usual, plan),
            decision._replace(refusal=refusal._replace(rule=rule)),
        )
    return computed_once((new, _flipped(decision) if flips else decision))


def _flipped(decision: Decision) -> Decision:
    """`decision`, with its levels of the loss in the sign that the user gave."""
    status, refusal = decision.status, decision.refusal
    sign = jnp.where(refusal.rule == int(Rule.LOSS_SPIKE), -1.0, 1.0)
    levels = ("level", "best", "threshold")
    return decision._replace(
        status=status._replace(**{key: -getattr(status, key) for key in levels}),
        refusal=refusal._replace(**{key: sign * getattr(refusal, key) for key in levels}),
        snapshot_level=-decision.snapshot_level,
    )
