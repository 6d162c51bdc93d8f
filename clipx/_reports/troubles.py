"""The troubles that a run can be in. Each function returns its `Status`, or None."""

import itertools

import numpy as np

from clipx._base.display import listing
from clipx._pilot.policy.act import stalled_at_snapshot
from clipx._pilot.policy.detect import STALL
from clipx._pilot.policy.memory import Memory
from clipx._pilot.policy.settings import Policy
from clipx._readers.fetch import Run
from clipx._readers.health import ENOUGH_STEPS, LONGEST_WAIT
from clipx._readers.history import Timeline
from clipx._readers.open_loop import judge_log
from clipx._readers.replicas import Replicas, agree, differ
from clipx._readers.rows import Namer, covered
from clipx._record.codes import Phase, Rule, Trouble, trouble_name, trouble_of
from clipx._record.fields import Check, Gate, Halt, Health, LossScale, RecordView, Rewind
from clipx._record.find import every, walk
from clipx._reports.advice import (
    CHECK_OPTIMIZER,
    USE_EXPLAIN,
    going_back,
    how_to_explain,
    how_to_skip,
)
from clipx._reports.verdict import Status, Verdict

# A gradient of an ordinary norm falls below the second of these, if it is divided by the first.
_LARGE_SCALE, _TINY_NORM = 1024, 0.01
_EVIDENCE = {
    **dict.fromkeys((Rule.STALL, Rule.STALLED), "nearly every step was refused"),
    Rule.FROZEN: "the optimizer makes NaN or Inf, and the weights have stopped moving",
    Rule.NONFINITE_STATE: "the optimizer's state held NaN or Inf",
    Rule.DYING_UNITS: "most of the gradient's values became zero while the weights moved fast",
    Rule.NO_GAIN: "very large updates did not lower the loss",
    Rule.WAY_BACK_MISSED: "the weights did not come back to the snapshot",
    Rule.WORSE_SCORE: "the score given to `Recovery` got worse",
}


def halted(run: Run) -> Status | None:
    if (halt := next((x for x in every(Halt, run.roots) if x.halted), None)) is None:
        return None
    cure = (
        "The weights are the very ones that failed, so `clipx.explain(loss_fn, params, "
        "clipx.kept_batch(state))` replays that step. `clipx.reset_metrics` lets the run go on."
    )
    evidence = "`keep_batch` halted the run at its first incident"
    return Status(Verdict.STALLED, int(halt.kept_at), evidence, cure, halts=True)


def out_of_sync(copies: Replicas) -> Status | None:
    """Separate runs share neither a loss nor a gradient, and seldom their first weights."""
    apart = copies.one_per_device and not differ(copies.starts)
    if differ(copies.norms, 1e-3) and (copies.declared or apart):
        evidence, certain = (
            "each has a gradient of its own",
            copies.declared or agree(copies.losses),
        )
        cure = (
            "Average the gradient with `jax.lax.pmean` before `update`, or pass `specs=` if each "
            "device holds a part of it. Then restore a checkpoint."
        )
        if not certain:
            cure += " If these are separate runs on purpose, pass the state of one at a time."
    elif differ(copies.losses, 1e-5) and (copies.declared or agree(copies.norms)):
        evidence = "they share a gradient, but each was given its own `value=`"
        cure, certain = "Pass `jax.lax.pmean` of the loss.", differ(copies.decisions)
    else:
        return None
    if certain:
        evidence = f"the replicas have drifted apart: {evidence}"
        return Status(Verdict.DIVERGED, None, evidence, cure, halts=True)
    return Status(Verdict.OUT_OF_SYNC, None, f"the replicas disagree: {evidence}", cure)


def needs_help(judge: Health, rewind: Rewind | None, memory: Memory) -> bool:
    if rewind is None:
        return not judge.ok
    if rewind.has(Rewind.waited) and rewind.waited > LONGEST_WAIT:
        return True
    return bool(rewind.phase == Phase.STOPPED or stalled_at_snapshot(memory))


def alarm(
    judge: Health, rewind: Rewind | None, memory: Memory, namer: Namer, finite: bool
) -> Status | None:
    """What the pilot itself has found. `finite` says whether the latest gradient was."""
    rule, halts = Rule(judge.trouble), needs_help(judge, rewind, memory)
    if not halts and judge.ok:
        return None
    if rule in _EVIDENCE:
        evidence = _EVIDENCE[rule]
    elif trouble_of(rule) == Trouble.COLLAPSED:
        evidence = _died(list(itertools.compress(namer(judge), judge.dead_rows)))
    elif rule == Rule.DIVERGED and not judge.level > judge.best_level:
        evidence = "the weights or the optimizer's state blew up"
    else:
        by_loss = judge.has_loss and rule != Rule.NORM_RISE
        evidence = _rise(judge.best_level, judge.level, by_loss=by_loss)
        evidence += " while the updates were large" if rule == Rule.FAST_WEIGHTS else ""
    verdict, onset = Verdict(trouble_name(rule)), int(judge.onset)
    if halts:
        return Status(verdict, onset, evidence, _cure(judge, rewind, finite), halts=True)
    return Status(verdict, onset, f"{evidence}, and `autopilot` is acting on it")


def _cure(judge: Health, rewind: Rewind | None, finite: bool) -> str:
    if rewind is None:
        cure = f"Restore a checkpoint from step {judge.last_healthy} or earlier."
        if judge.trouble in (Rule.LOSS_RISE, Rule.NORM_RISE):
            cure += " If the data or the target has changed and the new level is right, call "
            cure += "`clipx.reset_health` instead."
        return cure
    if judge.trouble == Rule.WAY_BACK_MISSED:
        return (
            "Something outside `autopilot` scales its updates or writes to the weights, so they "
            "are not being held, and it now emits zeros. Put the whole optimizer inside it, "
            "learning rate included, and restore a checkpoint."
        )
    if rewind.has(Rewind.waited) and rewind.waited:
        return (
            'With `rewind="disk"`, the updates are zero until a checkpoint is restored. Pass '
            "the state through a `clipx.Recovery` after each step."
        )
    if rewind.phase == Phase.STOPPED:
        return (
            f"Rewinding did not help, down to {rewind.rate_scale:.2g} of the learning rate, so the "
            f"weights of step {rewind.saved_at} are being held. Check the loss, the data and "
            "the learning-rate schedule. `clipx.reset_health` lets the run go on."
        )
    suspect = "the data, with `clipx.explain`"
    if finite:
        suspect = "the learning-rate schedule and the optimizer's `eps`"
    return (
        f"The weights of step {rewind.saved_at} fail on these batches too, so look at {suspect}. "
        "Training goes on by itself once a step is finite."
    )


def in_history(run: Run, timeline: Timeline, namer: Namer) -> Status | None:
    """What `check_health` would say of the norms. Streaks of bad steps are on record already."""
    if (source := timeline.with_norms(per_leaf=False)) is None or not source[1].any():
        return None
    rows, used = timeline.rows(namer), source[1]
    norms, steps = source[0].norm[used].astype(np.float64), timeline.steps[used]
    if not norms.any() and not timeline.steps[0]:
        return never_learned(len(norms) * (len(norms) >= ENOUGH_STEPS), halts=False)
    alive = norms[:, None] > 0 if rows is None else rows.norms[used] > 0
    info = judge_log(Policy(), np.arange(len(norms)), None, norms, alive.mean(1), 0.0)[1]
    rule = info.rule[-1]
    start = np.flatnonzero(np.r_[True, info.rule != rule])[-1]
    start = min(start, len(steps) - 1)
    onset, cure = int(steps[start + 1 - max(info.lasted[start], 1)]), going_back(run.roots)
    if rule == Rule.NORM_RISE:
        evidence = _rise(info.best[-1], info.level[-1], by_loss=False)
        return Status(Verdict.DIVERGED, onset, evidence, cure)
    if rule == Rule.DEAD_LAYERS and rows is not None:
        alive = alive[np.isfinite(norms) & (norms > 0)]
        evidence = _died(list(itertools.compress(rows.names, alive.any(0) & ~alive[-1])))
        cure = f"Unless those leaves are meant to rest, their units have died. {cure}"
        return Status(Verdict.COLLAPSED, onset, evidence, cure)
    return None


def stall(streak: Check | None) -> Status | None:
    if streak is None or streak.streak < STALL:
        return None
    hidden = streak.kind == "optax.apply_if_finite"
    cure = "Remove `optax.apply_if_finite`, which hides these steps from clipx." if hidden else ""
    evidence = f"the last {streak.streak:,} steps were not finite"
    return Status(Verdict.STALLED, int(streak.streak_start), evidence, cure, hidden)


def never_learned(steps: int, *, halts: bool) -> Status | None:
    evidence = f"the gradient was zero on all of {steps:,} steps"
    cure = f"{USE_EXPLAIN} names the line at which it dies."
    return Status(Verdict.STALLED, 0, evidence, cure, halts) if steps else None


def unscaled(run: Run) -> Status | None:
    """Without `scale_loss`, the gradient is only divided by the scale, and nothing overflows."""
    for scaler in every(LossScale, run.roots):
        norms = [x.norm for x in walk(scaler.inside) if x.has(RecordView.norm)]
        # A bad batch overflows at any scale.
        never = scaler.step > scaler.bad_steps == scaler.overflow_steps
        if never and scaler.scale >= _LARGE_SCALE and (not norms or norms[0] < _TINY_NORM):
            size = f", and the gradient's norm is {norms[0]:.2g} after it" if norms else ""
            evidence = f"no good batch has overflowed at a loss scale of {scaler.scale:g}{size}"
            cure = "Make sure that you differentiate `clipx.scale_loss(loss, state)`."
            return Status(Verdict.NOT_CHECKED, None, evidence, cure)
    return None


def damaged(run: Run, since: int | None, *, suspicious: bool) -> Status | None:
    """NaN or Inf in the weights, in the model's statistics or in the optimizer's state."""
    roots, damage = run.roots, run.damage
    if not damage.describe(suspicious=suspicious):
        return None
    bad, where = damage.bad_weights(suspicious=suspicious), "the weights or the optimizer"
    known = covered(roots, damage.weights)
    if not damage.bad_state and (not bad or (known and known.isdisjoint(bad))):
        where = "leaves that clipx does not protect"
        cure = (
            "clipx checks no gradient for those leaves, and the others are finite. If they are "
            "statistics such as BatchNorm's, a bad forward pass wrote them, which no skip can hold "
            f"back. Restore them, and keep them in a `clipx.carry`. {how_to_explain(roots)}"
        )
    elif not any(found.skips for found in walk(roots)):
        cure = f"Restore a checkpoint, and {how_to_skip(roots)}."
    elif not bad and all(name.startswith("acc_grads") for name in damage.bad_state):
        where = "the sums of `optax.MultiSteps`"
        cure = (
            "`optax.MultiSteps` never clears a NaN from its sums, so every later step is skipped. "
            "Use `clipx.accumulate` in its place."
        )
    else:
        refuse = (
            "" if every(Gate, roots) else ", and pass `check_updates=True` to refuse such steps"
        )
        cure = (
            "The skip let only finite gradients through, so the optimizer made these values, "
            "unless they were there from the start or came in through a leaf that it does not "
            f"check. {CHECK_OPTIMIZER} Restore a checkpoint{refuse}."
        )
    return Status(Verdict.DIVERGED, since, f"NaN or Inf got into {where}", cure, halts=True)


def _died(names: list[str]) -> str:
    return f"{listing(names, 3) or 'most leaves'} had a gradient, and now have none"


def _rise(best: float, level: float, *, by_loss: bool) -> str:
    if by_loss:
        return f"the {'loss' if level > best else 'value'} went from {best:.3g} to {level:.3g}"
    low, high = np.exp(np.array([best, level], float))
    return f"the gradient's norm went from {low:.3g} to {high:.3g}"
