"""`explain`, and what it says of a step that is finite."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from clipx._base import validate
from clipx._base.display import quoted
from clipx._base.types import PyTree, is_traced
from clipx._explain.examples import are_coupled, heaviest_rows, telling_rows
from clipx._explain.problem import Problem, module_of
from clipx._explain.progress import Progress
from clipx._explain.result import Explanation

_MOVED_ON = (
    "If this batch gave a NaN in training, the weights have most likely moved since. With "
    "`clipx.keep_batch(..., halt=True)` they stay as they were. The step may also have used other "
    "randomness or a loss scale."
)


def explain(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batch: PyTree,
    *args: Any,
    has_aux: bool = False,
    optimizer: optax.GradientTransformation | None = None,
    seconds: float = 60.0,
) -> Explanation:
    """Checks `loss_fn(params, batch, *args)` before a run, or explains a step that went wrong.

    If the loss or its gradient is not finite, it finds the operation whose NaN or Inf reached the
    result. One that was masked away, or lay in a branch not taken, is innocent. It also finds
    faults that leave no NaN: a wrong formula, a wrongly wired batch, data far out of scale, an
    overflow, and the place where a gradient dies. It reports its progress on stderr when it is
    slow.

    Args:
      loss_fn: Returns a scalar loss. It is traced once, so it must work under `jax.jit`.
      params: The weights, as any tree or module. Its float arrays are differentiated, but for
        NNX variables that are no `Param`, and linen's `batch_stats`.
      batch: The data, with one row for each example, such as the result of `kept_batch`.
      *args: Further arguments of `loss_fn`.
      has_aux: Whether `loss_fn` returns `(loss, aux)`.
      optimizer: An optax optimizer to try, from a fresh state, on a copy of the weights. Without
        it, `explain` instead names the examples that carry a finite gradient.
      seconds: After this time it starts no further check, and names those that it left out. The
        optimizer's test run is as long as fits in a fifth of it. The search for a NaN always ends.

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
    validate.number("seconds", seconds, "positive", lambda x: x > 0)
    if not callable(loss_fn):
        raise TypeError(f"`loss_fn` must be a function, got {loss_fn!r}.")
    if not (optimizer is None or (hasattr(optimizer, "init") and hasattr(optimizer, "update"))):
        raise TypeError(
            "`optimizer` must be an optax transformation, such as `optax.adam(1e-3)` or the `tx` "
            f"of an `nnx.Optimizer`, got {type(optimizer).__name__}."
        )
    if any(map(is_traced, jax.tree.leaves((params, batch, args)))):
        raise TypeError("`explain` runs on the host. Call it outside `jit`.")
    # These need `jax.extend`, and `import clipx` must work without it.
    from clipx._explain.checks.model import NOT_CHECKED
    from clipx._explain.checks.run import findings_and_notes
    from clipx._explain.checks.subject import Subject
    from clipx._explain.nonfinite import explain_nonfinite

    problem, progress = Problem(loss_fn, params, batch, args, has_aux), Progress(seconds)
    with jax.debug_nans(False), jax.debug_infs(False):
        loss, norms = float(problem.loss(*problem.arrays)), None
        if math.isfinite(loss):
            progress("computing the gradient")
            norms = np.asarray(problem.norms(*problem.arrays), np.float64)
        if norms is None or np.isnan(norms).any():
            found = explain_nonfinite(problem, "forward" if norms is None else "backward", progress)
            norms = None
        else:
            found = _finite(problem, loss, norms, progress, with_rows=optimizer is None)
        findings, notes = findings_and_notes(Subject(problem, loss, norms, optimizer, progress))
    shown = tuple(map(_as_one_fact, findings))
    gaps = tuple(x.facts[0] for x in notes if x.kind == NOT_CHECKED)
    remarks = tuple(("Note", _as_one_fact(x)[1]) for x in notes if x.kind != NOT_CHECKED)
    if found.phase:
        facts = (*found.facts, *shown, *gaps, *remarks)
    elif optimizer is None:
        facts = (*shown, *gaps, *found.facts, *remarks, ("Note", _MOVED_ON))
    else:
        nothing = ("Findings", "none in the checks that ran" if gaps else "none")
        facts = (*(shown or [nothing]), *gaps, *found.facts, *remarks)
    return dataclasses.replace(found, facts=facts, findings=findings, notes=notes)


def _as_one_fact(finding: Explanation) -> tuple[str, str]:
    (kind, cause), *rest = finding.facts
    lines = (text if label == "Line" else f"{label}: {text}" for label, text in rest)
    return kind, "\n".join([cause, *lines])


def _finite(
    problem: Problem, loss: float, norms: np.ndarray, progress: Progress, *, with_rows: bool
) -> Explanation:
    total, modules = math.hypot(*norms), dict[str, float]()
    for (_, name), x in zip(problem.names, norms, strict=False):
        modules[module_of(name)] = modules.get(module_of(name), 0) + (x / (total or 1)) ** 2
    top = [name for name in sorted(modules, key=lambda k: -modules[k])[:3] if modules[name] >= 0.01]
    rows, examples = _carrying_rows(problem, total, progress) if total and with_rows else ({}, "")
    facts = [
        ("Replay", f"All is finite: the loss is {loss:.4g}, and the gradient's norm {total:.4g}."),
        (
            "Layers",
            "\n".join(f"{modules[name]:.1%} of the squared norm: {quoted(name)}" for name in top),
        ),
        ("Examples", examples),
    ]
    kept = tuple(fact for fact in facts if fact[1])
    return Explanation(layer=top[0] if top else None, examples=tuple(rows), facts=kept)


def _carrying_rows(
    problem: Problem, total: float, progress: Progress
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
