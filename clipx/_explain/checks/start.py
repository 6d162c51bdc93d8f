"""Weights that start all alike, or so large that the first loss is far from that of chance."""

from collections.abc import Iterator

import numpy as np

from clipx._explain.checks.head import Fit, Head
from clipx._explain.checks.model import PRODUCTS, Remark
from clipx._explain.checks.subject import Subject

KIND = "Initialization"
_SMALLER = (
    "Start the weights smaller, above all in the last layer of each residual block, or add "
    "normalization. If they grew in training, lower the learning rate."
)


def check(subject: Subject) -> Iterator[Remark]:
    weights = subject.problem.trained
    matrices = [x for x in weights if x.ndim > 1 and x.shape[-1] > 1 and x.size]
    layered = any(x.name in PRODUCTS and x in subject.hidden for x in subject.layers)
    alike = layered and all(np.ptp(np.asarray(x)) == 0 for x in matrices)
    # Where they are all zero and block each other, the replay names the line.
    if alike and any(x.any() for x in matrices):
        yield Remark(
            KIND,
            "Every weight matrix holds one value, so the units of a layer all learn the same.",
            "Start the weights at random.",
            certain=subject.is_untrained,
        )
    for head, fit in subject.supervised:
        if cause := _far_from_chance(head, fit):
            inputs = {x: abs(y).max(initial=0) for x, y in subject.inputs.items() if x.is_float}
            if large := [x for x in inputs if inputs[x] > 20]:
                cause += f" The inputs reach {inputs[large[0]]:.3g}."
                # If several arrays make that input, it is not known which of them is out of scale.
                alone = large[0].sources.bit_count() == 1
                site = large[0].site or subject.layers[0].site
                yield Remark("Scale", cause, "Standardize the inputs.", site, alone)
            else:
                yield Remark(KIND, cause, _SMALLER, head.output.site)


def _far_from_chance(head: Head, fit: Fit) -> str | None:
    z, y = head.value(fit.prediction), fit.targets
    if fit.kind == "error":
        ours, theirs = (np.sqrt(np.mean(np.square(x, dtype=float))) for x in (z, y))
        far = ours > 30 * max(theirs, 1)
        return f"The outputs are of size {ours:.3g}, and the targets of {theirs:.3g}." * bool(far)
    if fit.kind == "sigmoid":
        each, chance = np.logaddexp(0, z) - z * y, np.log(2)
    else:
        z = z - z.max(fit.axis, keepdims=True)
        each = np.log(np.exp(z).sum(fit.axis)) - (z * y).sum(fit.axis)
        chance = np.log(z.shape[fit.axis])
    loss = each[fit.counted].mean()
    if y.min() < -0.05 or y.max() > 1.05 or loss <= 10 * chance:
        return None
    return f"The cross-entropy is {loss:.3g}, where a guess would give {chance:.3g}."
