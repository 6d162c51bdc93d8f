"""One training loop for every model, schedule and protection."""

import functools
import itertools
import json
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib

import clipx
from benchmarks.models.small import Task
from clipx._recovery.store import Folder

# The host sees the run after this many steps.
CHUNK = 50
CHECK_EVERY, SAVE_EVERY = 20, 100


class Schedule(NamedTuple):
    """A linear warm-up, and then `cycles` cosines. With no warm-up and no cycle it is constant.

    From `fails_at`, the rate grows to `late` times itself in the course of `ramp` steps.
    """

    steps: int
    warmup: int
    cycles: int = 1
    late: float = 1.0
    fails_at: int = 0
    ramp: int = 1

    def __call__(self, count: jax.Array) -> jax.Array:
        turns = self.cycles * (count - self.warmup) / (self.steps - self.warmup) % 1
        warming = count / jnp.maximum(self.warmup, 1)
        shape = jnp.where(count < self.warmup, warming, (1 + jnp.cos(jnp.pi * turns)) / 2)
        return shape * self.late ** jnp.clip((count - self.fails_at) / self.ramp, 0, 1)


def with_optax(inner: Any) -> Any:
    return optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), inner), 10**6)


def with_cap(inner: Any) -> Any:
    """The update is at most a hundredth of the present weights. It takes no state."""

    def cap(updates: Any, params: Any) -> Any:
        factor = 0.01 * optax.tree.norm(params) / optax.tree.norm(updates)
        return optax.tree.scale(jnp.fmin(1, factor), updates)

    return with_optax(optax.chain(inner, optax.stateless(cap)))


PROTECTIONS: dict[str, Callable[[Any], Any]] = {
    "optax": with_optax,
    "cap": with_cap,
    "host loop": with_optax,
    "Mechanic": lambda inner: with_optax(optax.contrib.mechanize(inner)),
    "Prodigy": with_optax,
    "MoMo": with_optax,
    "guard": clipx.guard,
    "clip_update_ratio": lambda inner: clipx.guard(optax.chain(inner, clipx.clip_update_ratio())),
    "autopilot": clipx.autopilot,
    "limit_updates": functools.partial(clipx.autopilot, policy=clipx.Policy(limit_updates=True)),
    "autopilot, value_fn": clipx.autopilot,
    "from disk": functools.partial(clipx.autopilot, rewind="disk"),
}


class Outcome(NamedTuple):
    """The score before and after, where lower is better. The loss of each step. The last state."""

    before: float
    after: float
    losses: np.ndarray
    state: Any


class HostLoop:
    """What a user would write around optax: keep the best checkpoint, and restore it on a rise."""

    def __init__(self, start: Any) -> None:
        self.checkpoint, self.first, self.best, self.scale = start, None, np.inf, 1.0

    def __call__(self, before: Any, after: Any, losses: np.ndarray) -> Any:
        level = np.median(losses[-20:])
        self.first = losses[0] if self.first is None else self.first
        best = min(self.best, self.first)
        with np.errstate(invalid="ignore"):
            noise = np.median(np.abs(np.diff(losses)))
        if not level - best <= max(
            0.1 * (self.first - best), 0.02 * abs(best), min(3 * noise, abs(self.first))
        ):
            self.scale *= 0.3
            return self.checkpoint
        if level < self.best:
            # The weights at the end of these steps may already be past the onset of a trouble.
            self.checkpoint, self.best = before, level
        return after


class InMemory:
    """Stands for Orbax under `Recovery`, with `max_to_keep=2`.

    With Orbax the decisions are the same, but these small runs spend most of their time saving.
    """

    directory = kept_folder = pathlib.Path("memory")
    read_only = False

    def __init__(self) -> None:
        self.saved: list[tuple[Folder, Any]] = []
        self.kept: set[int] = set()
        self.times = itertools.count()

    def folders(self) -> list[Folder]:
        return [folder for folder, _ in self.saved]

    def numbers(self) -> list[int]:
        return [x.number for x in self.folders()[-2:]]

    def is_due(self, number: int) -> bool:
        return number % SAVE_EVERY == 0

    def is_preempted(self, number: int) -> bool:
        return False

    def is_saving(self) -> bool:
        return False

    def claim(self) -> None:
        """No other run can reach it."""

    def keep(self, folders: Any, needed: list[Folder], spared: list[Folder]) -> None:
        self.kept = {x.began for x in needed} | self.kept & {x.began for x in spared}

    def save(self, number: int, state: Any, ledger: Any, metrics: Any, replace: bool) -> None:
        folder = Folder(self.directory, number, next(self.times), json.loads(json.dumps(ledger)))
        older = [x for x in self.saved[:-1] if x[0].began in self.kept]
        self.saved = [*older, *self.saved[-1:], (folder, state)]

    def load(self, folder: Folder, like: Any) -> Any:
        return next(state for x, state in self.saved if x is folder)

    def load_data(self, folder: Folder) -> None:
        """The batches follow from the position."""


class Trainer:
    """Compiles a task under one protection once, for any schedule, rate and seed."""

    def __init__(self, task: Task, protection: str, protect: Any = None) -> None:
        self.task, self.protection = task, protection
        self.protect = protect or PROTECTIONS[protection]
        self.start, self.chunk, self.score = map(jax.jit, (self._start, self._chunk, self._score))

    def __call__(self, schedule: Schedule, multiple: float, seed: int) -> Outcome:
        first, data = jax.random.split(jax.random.key(seed))
        keys = jax.random.key_data(jax.random.split(data, schedule.steps))
        carry, losses = self.start(first), []
        before, loop = self.score(carry[0]), HostLoop(carry)
        if self.protection == "from disk":
            carry, values = self._from_disk(carry, keys, schedule, multiple * self.task.good_rate)
            return Outcome(float(before), float(self.score(carry[0])), values, carry[1])
        for i, chunk in enumerate(np.reshape(keys, (-1, CHUNK, 2))):
            rate = multiple * self.task.good_rate * loop.scale
            new, values = self.chunk(carry, chunk, i * CHUNK, schedule, rate)
            carry = loop(carry, new, np.asarray(values)) if self.protection == "host loop" else new
            losses.append(values)
        return Outcome(float(before), float(self.score(carry[0])), np.concatenate(losses), carry[1])

    def _from_disk(self, carry: Any, keys: Any, schedule: Schedule, rate: float) -> Any:
        """It gets as many batches as the others. If it gives up, its last good state counts."""
        keys, losses, manager = np.asarray(keys), [], InMemory()
        with mock.patch("clipx._recovery.store.Store", lambda store, *_: store):
            recovery = clipx.Recovery(manager, check_every=CHECK_EVERY)
            carry = recovery.restore(carry)
            try:
                while (i := recovery.position) < len(keys):
                    # Between two checks it only counts, so those steps can run as one program.
                    alone = recovery.trying or i % CHECK_EVERY or i + CHECK_EVERY > len(keys)
                    n = 1 if alone else CHECK_EVERY
                    carry, values = self.chunk(carry, keys[i : i + n], i, schedule, rate)
                    losses.append(values)
                    for _ in values.tolist():
                        carry = recovery(carry)
                carry = recovery.save(carry)
            except clipx.UnhealthyRunError:
                carry = clipx.Recovery(manager).restore(carry)
        return carry, np.concatenate(losses)

    def _optimizer(self, rate: Any, schedule: Any) -> Any:
        """Prodigy and MoMo take the optimizer's place. Prodigy gets only the schedule's shape."""
        if self.protection == "Prodigy":
            return self.protect(optax.contrib.prodigy(schedule, safeguard_warmup=True))
        make = optax.contrib.momo_adam if self.protection == "MoMo" else self.task.optimizer
        return self.protect(make(lambda count: rate * schedule(count)))

    def _start(self, key: jax.Array) -> Any:
        params = self.task.init(key)
        return params, self._optimizer(1.0, lambda _: 1.0).init(params)

    def _score(self, params: Any) -> jax.Array:
        score = functools.partial(self.task.score or self.task.loss, params)
        return jax.lax.map(score, jax.random.split(jax.random.key(2**20), 32)).mean()

    def _chunk(self, carry: Any, keys: Any, first: Any, schedule: Schedule, rate: Any) -> Any:
        tx = self._optimizer(rate, schedule)

        def step(carry: Any, inputs: Any) -> Any:
            def loss(params: Any) -> jax.Array:
                at_step = self.task.at_step
                return at_step(params, *inputs) if at_step else self.task.loss(params, inputs[0])

            params, state = carry
            value, grads = jax.value_and_grad(loss)(params)
            exact = {"value_fn": loss} if self.protection.endswith("value_fn") else {}
            updates, state = tx.update(grads, state, params, value=value, **exact)
            return (optax.apply_updates(params, updates), state), value

        steps = first + jnp.arange(len(keys))
        return jax.lax.scan(step, carry, (jax.random.wrap_key_data(keys), steps))
