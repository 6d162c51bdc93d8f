"""The advice that several troubles share, and where to look after non-finite steps."""

from collections.abc import Sequence
from typing import Any

from clipx._base.display import listing
from clipx._pilot.policy.detect import GRACE
from clipx._pilot.policy.memory import Memory
from clipx._readers.incident import Incident
from clipx._record.fields import (
    DryRun,
    Gate,
    KeptBatch,
    LossScale,
    RecordView,
    Rewind,
)
from clipx._record.find import every
from clipx._reports.layers import bad_layers

CHECK_OPTIMIZER = (
    "Check its learning-rate schedule, its `eps` and any `value=` that it reads, and clip the "
    "gradient so that its square stays in range."
)
USE_EXPLAIN = "`clipx.explain(loss_fn, params, batch)` on any batch"


def floor_advice(record: RecordView) -> str:
    """For a loss scale that can go no lower, or else ""."""
    if not (
        isinstance(record, LossScale) and record.overflow_steps and record.scale <= record.min_scale
    ):
        return ""
    return (
        f"The loss scale was at `min_scale`, its floor of {record.min_scale:g}, and "
        f"{record.bad_steps:,} steps overflowed there. Scaling cannot cure those: look for an "
        "overflow in the forward pass, and compute the loss and softmax in float32."
    )


def rate_advice(rewind: Rewind | None, memory: Memory) -> str:
    """After large updates have done harm. A run that outgrew it does not show too high a rate."""
    too_high = "The learning rate is too high: large updates harmed the run."
    if rewind is None:
        return f"{too_high} If a lower one does not help, check their sign."
    if memory.calm <= GRACE:
        return too_high
    held = f" It then trained well at up to {rough(1 / memory.lowest)} times less."
    held *= bool(memory.lowest < 1)
    if rewind.rate_scale < 1:
        return too_high + held
    return (
        f"For a while, large updates harmed the run.{held} It is back at its full learning rate. "
        "If a schedule has lowered that since, its peak may be too high."
    )


def rough(x: Any) -> str:
    return f"{float(f'{x:.2g}'):g}"


def edit_advice(edit: Incident) -> str:
    return (
        f"Before step {edit.step}, {listing(list(edit.leaves), 3)} changed outside the optimizer. "
        "If you meant that, declare it with `state = clipx.reset_health(state)` before the next "
        "step. If it came with a restore, that restore may have missed those leaves."
    )


def how_to_skip(roots: list[RecordView]) -> str:
    """For a run in which nothing skips."""
    dry = every(DryRun, roots)
    return "turn `dry_run` off" if dry else "wrap the optimizer in `clipx.guard`"


def going_back(roots: list[RecordView]) -> str:
    """What to do once a run has ruined its weights."""
    cure = "Skipping cannot undo that: go back to an earlier checkpoint."
    who = "With a snapshot, `autopilot`" if every(Gate, roots) else "`clipx.autopilot`"
    does = "does so by itself, and measures whether the learning rate is the cause."
    return cure if every(Rewind, roots) else f"{cure} {who} {does}"


def how_to_explain(
    roots: list[RecordView], what: str = "the line", *, lasting: bool = False
) -> str:
    """The way from these records to a source line."""
    if kept := [x.kept_at for x in every(KeptBatch, roots) if x.kept_at >= 0]:
        return f"`clipx.explain(loss_fn, params, clipx.kept_batch(state))` replays batch {kept[0]}."
    if lasting:
        return "`clipx.explain(loss_fn, params, batch)` on any recent batch names the line."
    keep = "Pass `keep=` to `autopilot`" if every(Gate, roots) else "Add `clipx.keep_batch`"
    return (
        f"{keep} to store such a batch, and `clipx.explain(loss_fn, params, batch)` names {what}."
    )


def marks_every_leaf(bad: Sequence[str], names: Sequence[str], dead: Sequence[str] = ()) -> bool:
    """Whether `bad` holds every leaf that has a gradient. `dead` holds those that have none."""
    return len(bad) > 1 and set(names) <= {*bad, *dead}


def nonfinite_advice(
    roots: list[RecordView],
    step: int,
    bad: Sequence[str],
    names: Sequence[str],
    *,
    by_optimizer: bool,
    lasting: bool,
    dead: Sequence[str] = (),
    bad_loss: bool | None = None,
) -> str:
    """Where to look, given the leaves that were non-finite at `step`, and the loss if known."""
    when = f"at step {step}" if step >= 0 else "where it happened"
    if by_optimizer:
        again = " Under `check_updates=True` a refused step does not advance its schedule."
        made = f"The gradient was finite {when}, so the optimizer made the NaN or Inf."
        return f"{made} {CHECK_OPTIMIZER}{again if lasting and not every(Gate, roots) else ''}"
    if bad_loss:
        where = "The loss was not finite, so it began in the forward pass. Check the batch"
    elif not bad or len(names) == 1:
        where = "Check the loss and the batch"
    elif marks_every_leaf(bad, names, dead) and bad_loss is False:
        where = "The loss was finite, so look for an infinite derivative just before it"
    elif marks_every_leaf(bad, names, dead):
        where = (
            "A NaN in the forward pass marks every leaf, so the records cannot say where it "
            "began. Check the loss and the batch"
        )
    else:
        layers = bad_layers(bad, names)
        start = "the non-finite leaf nearest the loss"
        if layers is not None:
            start = f"layer {layers.indices[-1]} ({listing(layers.nearest, 2)})"
        where = (
            f"Backpropagation carries a NaN to earlier layers, so start with {start}. Look there "
            "and just after it for an infinite derivative or an overflow"
        )
        if bad_loss is None and layers is None and 2 * len(bad) > len(names):
            # A ReLU passes no gradient where its input is NaN, so such a NaN may spare some leaves.
            where += ". With so many leaves marked, check the loss and the batch too"
    advice = f"{where} {when}. {how_to_explain(roots, lasting=lasting)}"
    if lasting and not bad_loss and 0 < 2 * len(bad) <= len(names):
        advice += (
            f" If the optimizer freezes {listing(list(bad), 3)}, put that behind "
            "`jax.lax.stop_gradient`: the finite check covers leaves outside `mask=` too."
        )
    return advice
