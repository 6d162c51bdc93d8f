"""Trying the optimizer on a copy of the weights, with the one batch again and again."""

import functools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from clipx._base.dtypes import ADAM_EPS
from clipx._base.paths import flatten_with_paths
from clipx._explain.problem import Problem
from clipx._explain.progress import Progress

_FEWEST_STEPS, MOST_STEPS = 3, 300
# With fewer steps than this, nothing is said of where the loss went.
ENOUGH_STEPS = 30
# The run is repeated with other factors on its updates, so each gets this share of the time.
_SHARE_OF_TIME = 0.2


class Run(NamedTuple):
    """The arrays have a row for each step. The last three have a column for each leaf."""

    losses: np.ndarray
    gradients: np.ndarray  # Their norms.
    slopes: np.ndarray  # The gradient times the update, which is negative downhill.
    updates: np.ndarray  # Their norms.
    weights: np.ndarray  # Their norms before the step.
    spoiled: str  # The first part of the optimizer's state to hold a NaN, by its type.
    swamped: float  # The share of Adam's second moments whose root is below its usual `eps`.

    @property
    def fall(self) -> float:
        """From the first loss to the usual one of the last quarter."""
        last = np.nan_to_num(self.losses[-max(len(self.losses) // 4, 1) :], nan=np.inf)
        return float(self.losses[0] - np.median(last)) if np.isfinite(self.sizes[-1]) else -np.inf

    @property
    def sizes(self) -> np.ndarray:
        return np.linalg.norm(self.updates, axis=1)

    @property
    def ending(self) -> str:
        return f"ends at {self.losses[0] - self.fall:.3g}"

    @property
    def course(self) -> str:
        steps, first = len(self.losses), self.losses[0]
        return (
            f"In {steps} steps on this one batch, the loss starts at {first:.3g} and {self.ending}."
        )


class Trial:
    def __init__(self, problem: Problem, optimizer: Any, progress: Progress) -> None:
        self._problem, self._progress = problem, progress
        self._tx = optax.with_extra_args_support(optimizer)
        self._weights, self._steps = problem.trained, MOST_STEPS
        self._step = jax.jit(self._one_step, donate_argnums=(0, 1))
        self.run = functools.cache(self._run)

    @property
    def steps(self) -> int:
        """As many as the time allowed."""
        self.run(1.0)
        return self._steps

    def _start(self, weights: list[Any]) -> Any:
        state = self._tx.init(self._problem.trained_tree(weights))
        if any("loss_scale" in str(path) for path, _ in jax.tree.leaves_with_path(state)):
            raise ValueError("It expects a scaled loss. Pass the optimizer inside the loss scale.")
        # The step donates each array, so none may be the user's, or appear twice.
        return jax.tree.map(jnp.copy, (weights, state))

    def _update(self, grads: Any, state: Any, weights: Any, loss: Any) -> tuple[list[Any], Any]:
        tree, batch = self._problem.trained_tree, self._problem.batch
        updates, state = self._tx.update(tree(grads), state, tree(weights), value=loss, batch=batch)
        return jax.tree.leaves(updates), state

    def _one_step(self, weights: Any, state: Any, others: Any, factor: Any) -> Any:
        loss, grads = jax.value_and_grad(lambda w: self._problem.loss(*w, *others))(weights)
        grads = [jnp.conj(x) for x in grads]
        updates, state = self._update(grads, state, weights, loss)

        def dots(xs: Any, ys: Any) -> Any:
            pairs = zip(xs, ys, strict=True)
            return jnp.stack([jnp.sum((jnp.conj(x) * y).real, dtype=jnp.float32) for x, y in pairs])

        sizes = (jnp.sqrt(dots(x, x)) for x in (updates, weights))
        new = optax.apply_updates(weights, [factor * x for x in updates])
        return new, state, (loss, jnp.sqrt(dots(grads, grads).sum()), dots(grads, updates), *sizes)

    def _run(self, factor: float) -> Run:
        """With each update multiplied by `factor`."""
        weights, state = jax.jit(self._start)(self._weights)
        others, rows = self._problem.arrays[len(weights) :], []
        for i in range(self._steps):
            self._progress(f"trying the optimizer, step {i + 1}")
            weights, state, row = self._step(weights, state, others, factor)
            rows.append(jax.device_get(row))
            if not i:  # That step has compiled.
                end = time.monotonic() + _SHARE_OF_TIME * self._progress.seconds
            if not np.isfinite(rows[-1][0] + rows[-1][3].sum()):
                break
            if factor == 1 and i + 1 >= _FEWEST_STEPS and time.monotonic() > end:
                self._steps = i + 1
                break
        columns = [np.array(x, np.float64) for x in zip(*rows, strict=True)]
        state = state if factor == 1 else ()  # Only the user's own settings are reported on.
        return Run._make([*columns, _spoiled_part(state), _swamped_share(state)])

    def decays(self) -> bool:
        """Whether the optimizer moves weights that have no gradient."""

        def updates(weights: Any) -> Any:
            zeros, state = optax.tree.zeros_like(weights), self._start(weights)[1]
            for _ in range(2):  # A warm-up starts at zero.
                found, state = self._update(zeros, state, weights, jnp.zeros(()))
            return optax.tree.norm(found)

        return bool(jax.jit(updates)(self._weights) > 0)


def _swamped_share(state: Any) -> float:
    paths, flat, _ = flatten_with_paths(state)
    moments = [x for y, x in zip(paths, flat, strict=True) if "nu" in y and hasattr(x, "size")]
    return sum(int((x < ADAM_EPS**2).sum()) for x in moments) / (optax.tree.size(moments) or 1)


def _spoiled_part(state: Any) -> str:
    """The innermost named tuple of the chain with a NaN, or else ""."""
    for part in jax.tree.leaves(state, lambda x: x is not state and hasattr(x, "_fields")):
        if hasattr(part, "_fields") and (name := _spoiled_part(part)):
            return name
        if hasattr(state, "_fields") and isinstance(part, jax.Array) and (part != part).any():
            return type(state).__name__
    return ""
