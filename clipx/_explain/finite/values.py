"""Replaying the loss, and if need be its gradient, under the eyes of the rules."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from clipx._explain.checks.model import Remark
from clipx._explain.checks.subject import Subject
from clipx._explain.finite import gradient, normalization, ranges, saturation, scale
from clipx._explain.finite.step import Inquiry, Step, Suspect, on_host
from clipx._explain.graph import RESHAPING
from clipx._explain.interpreter import Interpreter
from clipx._explain.marks import Descent, Marks, union
from clipx._explain.problem import Problem
from clipx._explain.programs import all_equations
from clipx._explain.taint import Site, Value

_ROLES_PASS = RESHAPING | {"stop_gradient"}
_IN_THE_LOSS = (
    *(ranges.follow, saturation.watch, normalization.watch, scale.watch),
    gradient.follow_derivative,
)
_MOST_TESTED, _MOST_SHOWN = 6, 3


def check(subject: Subject) -> Iterator[Remark]:
    for x in _search(subject.problem, subject.loss, subject.norms, subject.progress):
        yield Remark(x.kind, x.cause, x.cure, x.site)


def _search(
    problem: Problem, loss: float, norms: np.ndarray | None, progress: Callable[[str], None]
) -> list[Suspect]:
    """The finite faults, without those that follow from another. `norms` are the gradient's."""
    inquiry = Inquiry(problem, loss, norms)

    def replay(rules: Sequence[Callable[[Step], None]], *, backward: bool) -> list[Value]:
        interpreter = Interpreter(progress, functools.partial(_watch, inquiry, rules))
        inputs = interpreter.arguments(problem, backward=backward)
        for i, value in enumerate(inputs):
            value.marks = Marks(1 << i, 1 << i & inquiry.weights)
        if backward:
            inputs[-1].marks.descent = Descent(1.0, {})
        program = problem.shown_backward if backward else problem.shown_forward
        with np.errstate(all="ignore"):
            return interpreter.run(program, inputs, Site((), ()))

    inquiry.norm_with = lambda mend: math.hypot(*map(_norm, replay([mend], backward=True)))
    (result,) = replay(_IN_THE_LOSS, backward=False)
    shadow = result.marks.shadow
    if shadow and not abs(shadow.array - loss) < 1e-3:
        result.marks.sources |= shadow.cause.bit
    found = _first_causes(inquiry, result.marks.sources)
    if found or norms is None:
        return found

    dead = gradient.without_gradient(inquiry) * (loss != 0)
    if found := gradient.cut_off(inquiry, result.marks, dead):
        return found[:_MOST_SHOWN]
    dead &= result.marks.flows | ~result.marks.sources * (dead == inquiry.weights)
    types = {v.aval.dtype for x in all_equations(problem.shown_forward) for v in x.outvars}
    if not (dead or any(map(ranges.has_little_range, types))):
        return []
    gradients = replay([ranges.follow, gradient.follow_cotangent], backward=True)
    reached = union(x.marks.sources for x in gradients) | _underflows(gradients)
    return (
        _first_causes(inquiry, reached)
        or gradient.died(inquiry, [x.marks for x in gradients], dead)[:_MOST_SHOWN]
    )


def _watch(
    inquiry: Inquiry,
    rules: Sequence[Callable[[Step], None]],
    site: Site,
    inputs: list[Value],
    result: Value,
) -> None:
    step = Step(inquiry, site, inputs, result)
    if jnp.issubdtype(site.equations[-1].outvars[0].aval.dtype, jnp.complexfloating):
        return
    if step.name in _ROLES_PASS:
        result.marks.roles = dict(inputs[0].marks.roles)
    for rule in rules:
        rule(step)


def _norm(value: Value) -> float:
    return float(np.linalg.norm(abs(on_host(value)).astype(np.float64).ravel()))


def _underflows(gradients: list[Value]) -> int:
    """The suspects through which a leaf lost much of its gradient."""
    shadows = [(x.marks.shadow, _norm(x)) for x in gradients]
    true = [float(np.linalg.norm(x.array.ravel())) if x else norm for x, norm in shadows]
    return union(
        x.cause.bit
        for (x, norm), wide in zip(shadows, true, strict=True)
        if x and gradient.FAINT * max(true) <= wide and norm <= 0.7 * wide
    )


def _first_causes(inquiry: Inquiry, reached: int) -> list[Suspect]:
    """An overflow is wrong whatever led to it, so only that is shown after another fault."""
    found: dict[object, Suspect] = {}
    tested = 0
    for suspect in list(inquiry.suspects.values()):
        key = suspect.kind, inquiry.place(suspect.site)[0]
        follows = suspect.upstream & union(x.bit for x in found.values())
        if suspect.kind == gradient.CUT or not suspect.bit & reached or key in found:
            continue
        tested += suspect.kind == normalization.NORMALIZATION
        if suspect.kind == normalization.NORMALIZATION and tested > _MOST_TESTED:
            continue
        if (suspect.kind == ranges.OVERFLOW or not follows) and suspect.holds():
            found[key] = suspect
    return list(found.values())[:_MOST_SHOWN]
