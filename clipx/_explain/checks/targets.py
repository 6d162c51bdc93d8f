"""Targets that the loss cannot mean, or that teach nothing."""

from collections.abc import Iterator

import numpy as np

from clipx._explain.checks.head import Fit
from clipx._explain.checks.model import NOT_CHECKED, Remark
from clipx._explain.checks.subject import Subject

KIND = "Targets"
_ENOUGH, _ENOUGH_OF_TWO_CLASSES = 16, 512


def check(subject: Subject) -> Iterator[Remark]:
    if subject.optimizer is not None and not subject.fits:
        cause = "The targets: the loss is no plain cross-entropy or error."
        yield Remark(NOT_CHECKED, cause, certain=False)
    for head, fit in subject.supervised:
        labels, site = fit.labels[fit.counted], head.site_after(fit.prediction)
        low, high = (fit.targets.min(), fit.targets.max())
        if fit.kind != "error" and (low < -0.05 or high > 1.05):
            yield Remark(
                KIND,
                f"A {fit.kind} cross-entropy needs targets from 0 to 1, but these run from "
                f"{low:.3g} to {high:.3g}. It can then fall without end.",
                "Map the labels to 0 and 1. For more classes use a softmax, and for a quantity a "
                "squared error.",
                site,
            )
        elif fit.kind == "softmax" and _are_flat(fit):
            yield Remark(
                KIND,
                "In each row, all the classes have the same target, as when a column of class "
                "indices is broadcast.",
                "Pass one-hot labels, or use a cross-entropy that takes integer labels.",
                site,
                certain=len(subject.outputs) == 1,
            )
        elif len(labels) >= _ENOUGH and labels.min() == labels.max():
            # A rare class, or a rare reward, may be missing from a batch.
            many = fit.kind == "softmax" and fit.targets.shape[fit.axis] > 2
            yield Remark(
                KIND,
                f"All {len(labels):,} targets that count in this batch are {labels[0] + 0:.4g}.",
                "Shuffle the data, and check how the labels and their mask are made.",
                site,
                len(subject.outputs) == 1 and (many or len(labels) >= _ENOUGH_OF_TWO_CLASSES),
            )
        elif fit.kind == "softmax" and _has_several_labels(fit):
            yield Remark(
                KIND,
                "Some rows have several labels of 1, which a softmax makes compete.",
                "If an example can be in several classes, use a sigmoid cross-entropy.",
                site,
                certain=False,
            )


def _has_several_labels(fit: Fit) -> bool:
    given = fit.weights * fit.targets
    ones = given > 0.98 * given.max()
    return bool(ones.sum(fit.axis).max() > 1 and (ones | (given < 0.01 * given.max())).all())


def _are_flat(fit: Fit) -> bool:
    return bool(np.ptp(fit.targets, axis=fit.axis).max() < 0.01 * fit.targets.max())
