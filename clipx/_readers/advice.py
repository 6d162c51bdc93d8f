"""What to try after non-finite steps. The error and the summary give the same advice."""

from collections.abc import Sequence

from clipx._record.fields import Fields
from clipx._record.find import RecordView

_OPTIMIZER = (
    "Check its learning-rate schedule, its `eps` and any `value=` that it reads, and clip the "
    "gradient so that its square stays in range."
)


def at_floor(record: RecordView) -> bool:
    """Whether `record` is that of a loss scale that can go no lower."""
    return record.has(Fields.min_scale) and bool(record.scale <= record.min_scale)


def floor_advice(record: RecordView) -> str:
    return (
        f"The loss scale was at `min_scale`, its floor of {record.min_scale:g}, and "
        f"{record.bad_steps:,} steps overflowed there. Scaling cannot cure those: look for an "
        "overflow in the forward pass, and compute the loss and softmax in float32."
    )


def damage_advice(*, protected: bool) -> str:
    """What to do about non-finite weights or moments, in a run with or without a skip."""
    if not protected:
        return "Restore a checkpoint, and wrap the optimizer in `clipx.guard`."
    return (
        "The skip let only finite gradients through, so the optimizer made these values, unless "
        "they were there from the start or came in through a leaf that it does not check. "
        f"{_OPTIMIZER} Restore a checkpoint, and pass `check_updates=True` to refuse such steps."
    )


def marks_every_leaf(bad: Sequence[str], names: Sequence[str], dead: Sequence[str] = ()) -> bool:
    """Whether `bad` holds every leaf that has a gradient. `dead` holds those that have none."""
    return len(bad) > 1 and set(names) <= {*bad, *dead}


def nonfinite_advice(
    record: RecordView, bad: Sequence[str], names: Sequence[str], dead: Sequence[str] = ()
) -> str:
    """Where to look, given the leaves that were non-finite when the longest streak began."""
    step = f"at step {record.longest_start}" if record.longest_start >= 0 else "where it happened"
    if not bad and record.meaning.unmarked == "updates":
        return (
            f"The gradient was finite {step}, so the optimizer made the NaN or Inf. {_OPTIMIZER} "
            "A refused step does not advance its schedule, so a bad value there is met again."
        )
    if not bad or len(names) == 1:
        where = "Check the loss and the batch"
    elif marks_every_leaf(bad, names, dead):
        where = (
            "A NaN in the forward pass marks every leaf, so the records cannot say where it "
            "began. Check the loss and the batch"
        )
    else:
        where = (
            "Backpropagation carries a NaN to earlier layers, so start with the non-finite leaf "
            "nearest the loss. Look just after it for an infinite derivative (sqrt, log, a norm or "
            "a division at zero)"
        )
    return f"{where} {step}, or replay that step with `jax_debug_nans`."
