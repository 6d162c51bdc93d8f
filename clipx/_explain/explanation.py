"""`explain`, and what it returns."""

import dataclasses
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from clipx._base import validate
from clipx._base.display import as_lines, as_table, quoted
from clipx._base.types import PyTree, is_traced
from clipx._core.soundness import is_mask
from clipx._explain.examples import are_coupled, failing_rows, heaviest_rows, telling_rows
from clipx._explain.problem import Problem
from clipx._explain.remedies import remedy
from clipx._explain.taint import Origin, Site, nonfinite, origins_of

_BLOWN_UP = 1e6
_QUIET_SECONDS = 5


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Why a step was bad. It prints as a few lines, and shows as a table in a notebook.

    Attributes:
      phase: `"input"` if the batch or the weights were bad already, `"forward"` if the loss is not
        finite, `"backward"` if only its gradient is not, and `None` if all is finite.
      operation: The operation that first made the NaN or Inf that reached the result. For a
        backward fault, the forward operation whose derivative did, where that is known.
      filename: The file of the innermost line outside JAX and its libraries.
      lineno: That line. For a backward fault, it is the forward line that the fault derives from.
      layer: The named scope there, such as a linen module's path. Without one, the module whose
        weights the operands passed through last. If all is finite, that with the largest gradient.
      iterations: The index in each enclosing loop, outermost first, as the forward pass counts.
      examples: The rows of the batch that cause it, or none if any row would. If all is finite,
        those with the largest gradients, largest first.
      facts: The pairs of a label and a text that it prints. Their wording may change.
    """

    phase: str | None = None
    operation: str | None = None
    filename: str | None = None
    lineno: int | None = None
    layer: str | None = None
    iterations: tuple[int, ...] = ()
    examples: tuple[int, ...] = ()
    facts: tuple[tuple[str, str], ...] = ()

    def __repr__(self) -> str:
        return "\n".join(as_lines(self.facts))

    def _repr_html_(self) -> str:
        return as_table(self.facts)


def explain(
    loss_fn: Callable[..., Any], params: PyTree, batch: PyTree, *args: Any, has_aux: bool = False
) -> Explanation:
    """Replays `loss_fn(params, batch, *args)` and its gradient, and says what went wrong where.

    It finds the operation whose NaN or Inf reached the result. One that was masked away, or lay in
    a branch not taken, is innocent. If all is finite, it names the examples and the layers that
    carry the gradient. It runs on the host's time, and reports its progress on stderr when it is
    slow.

    Args:
      loss_fn: Returns a scalar loss. It is traced once, so it must work under `jax.jit`.
      params: The weights, as any tree or module. Its float arrays are differentiated.
      batch: The data, with one row for each example, such as the result of `kept_batch`.
      *args: Further arguments of `loss_fn`.
      has_aux: Whether `loss_fn` returns `(loss, aux)`.

    Returns:
      An `Explanation`.

    Raises:
      TypeError: If `loss_fn` does not return a scalar, or `explain` is called inside `jit`.
      ValueError: If `params` holds no float array, or one that was donated.

    >>> def loss_fn(w, x):
    ...     return jnp.sqrt(w * x).sum()
    >>> found = clipx.explain(loss_fn, jnp.ones(()), jnp.array([4.0, 0.0, 9.0]))
    >>> print(found.phase, found.operation, found.examples)
    backward sqrt (1,)
    """
    validate.flag("has_aux", has_aux)
    if not callable(loss_fn):
        raise TypeError(f"`loss_fn` must be a function, got {loss_fn!r}.")
    if any(map(is_traced, jax.tree.leaves((params, batch, args)))):
        raise TypeError("`explain` runs on the host. Call it outside `jit`.")
    problem, progress = Problem(loss_fn, params, batch, args, has_aux), _Progress()
    with jax.debug_nans(False), jax.debug_infs(False):
        loss = float(problem.loss(*problem.arrays))
        if not math.isfinite(loss):
            return _fault(problem, "forward", progress)
        progress("computing the gradient")
        norms = np.asarray(problem.norms(*problem.arrays), np.float64)
        if np.isnan(norms).any():
            return _fault(problem, "backward", progress)
        return _finite(problem, loss, norms, progress)


class _Progress:
    """Says what is going on, but only once some seconds have passed since it last did."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def __call__(self, text: str) -> None:
        if time.monotonic() - self._last >= _QUIET_SECONDS:
            self._last = time.monotonic()
            print(f"clipx.explain: {text}", file=sys.stderr, flush=True)


def _fault(problem: Problem, phase: str, progress: _Progress) -> Explanation:
    origin = _origin(problem, phase, progress)
    if origin is None:
        what = "loss" if phase == "forward" else "gradient"
        cause = (
            f"The compiled {what} is not finite, but it is when run one operation at a time, so no "
            "line can be named. The compiler rounds and orders operations differently: look for a "
            "value at the edge of its dtype's range, or of a function's domain."
        )
        found = Explanation(phase, facts=(("Cause", cause),))
    elif origin.argument is not None:
        found = _bad_input(problem, origin.argument)
        if problem.names[origin.argument][0] != "batch":
            return found
    else:
        found = _bad_operation(problem, origin, phase)

    def fails(rows: np.ndarray) -> bool:
        progress("looking for the examples")
        run = problem.loss if phase == "forward" else problem.norms
        return bool(nonfinite(run(*problem.with_rows(rows))).any())

    rows, remark = failing_rows(problem.examples, fails)
    shown = ", ".join(map(str, rows[:12])) + f" and {len(rows) - 12} more" * (len(rows) > 12)
    text = ", ".join(filter(None, [f"{shown} of {problem.examples}" * bool(rows), remark]))
    facts = sorted([*found.facts, ("Examples", text)], key=lambda fact: fact[0] == "Try")
    return dataclasses.replace(found, examples=rows, facts=tuple(x for x in facts if x[1]))


def _origin(problem: Problem, phase: str, progress: _Progress) -> Origin | None:
    from clipx._explain.interpreter import Interpreter

    interpreter = Interpreter(progress)
    inputs = [interpreter.given(x, i) for i, x in enumerate(problem.arrays)]
    for i, (value, (_, name)) in enumerate(zip(inputs, problem.names, strict=True)):
        value.weight, value.passed = (name, None) if i < problem.weights else (None, (0, ""))
    program = problem.forward if phase == "forward" else problem.backward
    return next(iter(origins_of(interpreter.run(program, inputs, Site((), ())))), None)


def _module(leaf: str) -> str:
    return leaf.rpartition("/")[0] or leaf


def _bad_input(problem: Problem, index: int) -> Explanation:
    (label, name), bad = problem.names[index], nonfinite(problem.arrays[index])
    where = f"`{label}`" if name == "root" else f"{quoted(name)} of `{label}`"
    first = f", first at {np.argwhere(bad)[0].tolist()}" * bool(bad.ndim)
    cause = f"{where} holds NaN or Inf already: {bad.sum():,} of {bad.size:,} values{first}."
    cure = "Mend or drop this data, or replace such values before the model sees them."
    if label == "params":
        cure = (
            "These weights were spoilt by an earlier step. Restore a checkpoint, and see `summary`."
        )
    layer = _module(name) if label == "params" else None
    return Explanation("input", layer=layer, facts=(("Cause", cause), ("Try", cure)))


def _bad_operation(problem: Problem, origin: Origin, phase: str) -> Explanation:
    from clipx._explain import source

    site = origin.site or Site((), ())
    if not site.equations:
        return Explanation(phase, facts=(("Cause", f"The loss is the constant {origin.value}."),))
    eqn, line = site.equations[-1], source.line_of(site)
    name = eqn.params.get("name", eqn.primitive.name) if origin.meant else eqn.primitive.name
    name, what = str(name).lstrip("_"), "NaN" if math.isnan(origin.value) else str(origin.value)
    operation = source.forward_operation(site, problem.forward) if phase == "backward" else None
    operation = name if operation is None or origin.meant else operation
    subject = f"`{name}`" if operation == name else f"the derivative of `{operation}`"
    if line is not None and line.called not in ("", operation):
        subject += f", in `{line.called}`,"
    cause = f"In the {phase} pass, {subject} {'brought in' if origin.meant else 'made'} {what}."
    cause += " The loss itself is finite." * (phase == "backward")

    scope = source.scope_of(site)
    layer = scope or (_module(site.near) if site.near and site.near != "root" else None)
    # A negative power divides, and a positive one can only overflow.
    divides = name == "integer_pow" and eqn.params["y"] < 0
    cure = remedy(
        origin,
        "div" if divides else operation,
        str(eqn.outvars[0].aval.dtype),
        backward=phase == "backward",
    )
    sizes = [_largest(x) for x in problem.arrays[: problem.weights]]
    if max(sizes) >= _BLOWN_UP and not origin.meant:
        leaf = quoted(problem.names[int(np.argmax(sizes))][1])
        cure = (
            f"The weights have blown up: {leaf} holds {max(sizes):.3g}. This line is only where "
            "that shows. Go back to a checkpoint, and lower the learning rate."
        )
    later = source.line_of(origin.turned_nan) if origin.turned_nan else None
    facts = [
        ("Cause", cause),
        ("Line", str(line) if line else "none outside JAX"),
        ("Operands", site.operands and f"{site.operands}{f' of `{name}`' * (operation != name)}"),
        (
            "Became NaN",
            str(later) if later and (not line or later[:2] != line[:2]) else "",
        ),
        ("Layer", f"{'in or after ' * (not scope)}{quoted(layer)}" if layer else ""),
        ("Iteration", ", ".join(map(str, site.iterations))),
        ("Try", cure),
    ]
    filename, lineno = line[:2] if line else (None, None)
    return Explanation(phase, operation, filename, lineno, layer, site.iterations, (), tuple(facts))


def _largest(x: Any) -> float:
    sizes = np.abs(np.asarray(x))
    if is_mask(np.asarray(x).real.max(initial=-np.inf)):
        return 0.0
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))


def _finite(problem: Problem, loss: float, norms: np.ndarray, progress: _Progress) -> Explanation:
    total, modules = math.hypot(*norms), dict[str, float]()
    for (_, name), x in zip(problem.names, norms, strict=False):
        modules[_module(name)] = modules.get(_module(name), 0) + (x / (total or 1)) ** 2
    top = [name for name in sorted(modules, key=lambda k: -modules[k])[:3] if modules[name] >= 0.01]
    rows, examples = _carrying_rows(problem, total, progress) if total else ({}, "")
    facts = [
        ("Replay", f"All is finite: the loss is {loss:.4g}, and the gradient's norm {total:.4g}."),
        (
            "Layers",
            "\n".join(f"{modules[name]:.1%} of the squared norm: {quoted(name)}" for name in top),
        ),
        ("Examples", examples),
        (
            "Note",
            "If the step itself was not finite, no line can be named from this replay. The weights "
            "may have moved since, the step may have used other randomness or a loss scale, or the "
            "hardware may have erred.",
        ),
    ]
    kept = tuple(fact for fact in facts if fact[1])
    return Explanation(layer=top[0] if top else None, examples=tuple(rows), facts=kept)


def _carrying_rows(
    problem: Problem, total: float, progress: _Progress
) -> tuple[dict[int, float], str]:
    """The examples that carry a finite gradient, and a text about them."""

    def loss(rows: np.ndarray) -> float:
        return float(problem.loss(*problem.with_rows(rows)))

    def norm(rows: np.ndarray) -> float:
        progress("measuring the gradient of each example")
        return math.hypot(*np.asarray(problem.norms(*problem.with_rows(rows)), np.float64))

    rounding = float(jnp.finfo(problem.forward.out_avals[0].dtype).eps)
    if problem.examples < 2 or not are_coupled(problem.examples, loss, max(4 * rounding, 1e-4)):
        rows = heaviest_rows(problem.examples, norm)
        # A mean of gradients cannot be longer than the longest, unless the rows are coupled too.
        if max(rows.values(), default=total) >= 0.9 * total:
            return rows, ", ".join(f"{row} (norm {x:.3g})" for row, x in rows.items())
    rows = telling_rows(problem.examples, norm)
    text = ", ".join(f"{row} (replacing it leaves a norm of {x:.3g})" for row, x in rows.items())
    return rows, text or "none stands out: replacing any that was tried leaves most of the norm"
