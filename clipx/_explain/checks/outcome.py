"""A test run that makes NaN, raises the loss or does not move it, whatever the cause."""

from collections.abc import Iterator

import numpy as np

from clipx._explain.checks.model import Remark
from clipx._explain.checks.subject import Subject
from clipx._explain.checks.trial import ENOUGH_STEPS, Run

KIND = "Test run"
# The loss has risen by the first share of itself. It has not moved within the second.
_RISE, _STILL = 0.1, 1e-4
_SMALLER = 0.001
# Wrecked weights may still learn one batch by heart, so a loss so many times the first counts too.
_BLOWN_UP = 1000


def check(subject: Subject) -> Iterator[Remark]:
    trial = subject.trial
    run, size = trial.run(1.0), abs(subject.loss)
    if (bad := np.flatnonzero(~np.isfinite(run.losses + run.sizes))).size:
        yield _not_finite(subject, run, int(bad[0]))
    elif -run.fall > _RISE * size + 1e-6 and run.slopes[0].max() <= 0:  # A game's player ascends.
        cause, cure, slow = run.course, "Try a lower learning rate.", trial.run(_SMALLER)
        certain = trial.steps >= ENOUGH_STEPS  # A short run may overshoot and come back.
        if slow.fall < 0 > (promised := _SMALLER * slow.slopes.sum()):
            cause += (
                f" With {1 / _SMALLER:g} times smaller updates it rises too, where the gradient "
                f"predicts a fall of {-promised:.3g}."
            )
            cure = "That may not be this loss's gradient. Check your own derivatives."
            certain &= subject.has_own_derivative  # A surrogate loss, as in RL, need not fall.
        yield Remark(KIND, cause, cure, certain=certain)
    elif run.losses.max() > _BLOWN_UP * max(size, 1) and run.slopes[0].max() <= 0:
        cause = f"{run.course} On step {run.losses.argmax() + 1} it is {run.losses.max():.3g}."
        yield Remark(KIND, cause, "Try a lower learning rate, or warm it up.")
    elif trial.steps >= ENOUGH_STEPS and run.sizes.any() and np.ptp(run.losses) < _STILL * size:
        share = run.sizes.max() / max(np.linalg.norm(run.weights[0]), 1e-30)
        cause = f"{run.course} The largest update is {share:.2g} of the weights' norm."
        if run.swamped > 0.5:
            cause += f" {run.swamped:.0%} of the second moments are below the usual `eps`."
        cure = "Check the learning rate, the length of its warm-up and the optimizer's `eps`."
        yield Remark(KIND, cause, cure, certain=subject.is_untrained)


def _not_finite(subject: Subject, run: Run, step: int) -> Remark:
    if np.isfinite(run.losses[step] + run.gradients[step]):
        part = f"Its part `{run.spoiled}` holds one too." if run.spoiled else "Its state is finite."
        cause = f"On step {step + 1}, the optimizer makes NaN or Inf of a finite gradient. {part}"
        cure = (
            "Check that part's settings, such as `eps`." if run.spoiled else "Check its schedule."
        )
        return Remark(KIND, cause, cure)
    cause = (
        f"On this one batch, the loss goes from {subject.loss:.3g} to {run.losses[step - 1]:.3g}, "
        f"and then it or its gradient is not finite on step {step + 1}."
    )
    # A loss with no lower bound, or one batch that is learned by heart, may well end so.
    certain = step < ENOUGH_STEPS or run.losses[step - 1] > subject.loss
    return Remark(
        KIND, cause, "Train with `keep_batch(halt=True)`, and explain that step.", None, certain
    )
