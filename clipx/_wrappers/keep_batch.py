"""Keeping the batch that began the latest incident."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from clipx._base import dtypes, mesh, validate
from clipx._base.paths import flatten_with_paths, leaf_names
from clipx._base.types import Array, Optimizer, PyTree, Transformation
from clipx._core.gate import gate
from clipx._core.measure import measure
from clipx._core.scope import Scope
from clipx._core.soundness import any_of
from clipx._record import State
from clipx._record.batches import with_key_bits
from clipx._record.fields import Check, DryRun, Gate
from clipx._record.find import accumulates, every, find_records, refused, walk, with_reached
from clipx._record.write import Recorder, advance

_NO_LEAVES = Scope().of_params(())


def keep_batch(
    inner: Optimizer, like: PyTree, *, halt: bool = False, specs: PyTree = None
) -> Transformation:
    """Stores the `batch=` given to `update` when `inner` refuses that step, for `explain`.

    Of a streak of refused steps, it keeps the first. Put it outermost, outside any `accumulate` or
    loss scale. Around an accumulation it keeps the first micro-batch whose gradient is not finite.

    Args:
      inner: An optimizer that can refuse a step, such as `guard` or `autopilot`.
      like: An example batch, or its shapes as `jax.ShapeDtypeStruct`. It may hold a PRNG key.
        Stored arrays are split over devices as these are.
      halt: Whether to stop at the first such step. From then on the updates are zero and `inner`
        rests, so that the weights stay the ones that failed. The functions that raise, and a
        `Reporter`, then say so. `reset_metrics` lets the run go on.
      specs: Around an accumulation inside `shard_map` or `pmap`, the gradient's PartitionSpecs.

    Returns:
      A transformation whose `update` needs `batch=`. Read it with `kept_batch`.

    Raises:
      ValueError: From `init`, if `inner` never refuses a step. From `update`, if `batch` is missing
        or unlike `like`.

    >>> tx = clipx.keep_batch(clipx.guard(optax.sgd(0.1)), like=jnp.zeros(2))
    >>> batch = jnp.array([7.0, 8.0])
    >>> _, state = tx.update(jnp.array([jnp.nan]), tx.init(jnp.zeros(1)), batch=batch)
    >>> print(clipx.kept_batch(state))
    [7. 8.]
    """
    validate.flag("halt", halt)
    wrapped = validate.optimizer("inner", inner)
    recorder = Recorder("halt" if halt else "keep_batch", "kept")
    if isinstance(like, bool) or not jax.tree.leaves(like):
        raise ValueError(f"Pass an example batch, with at least one array. Got {like!r}.")
    _require_arrays("The example batch", like)

    def init(params: PyTree) -> State:
        inner_state = wrapped.init(params)
        if not any(x.skips if halt else x.gates for x in walk(find_records(inner_state))):
            raise ValueError(
                "`inner` never refuses a step, so there is no batch to keep. Put `clipx.guard` or "
                "`clipx.autopilot` inside `keep_batch`."
            )
        notes = {"step": 0, "steps": 0, "kept_at": -1, "keeping": False}
        empty = with_key_bits(jax.tree.map(_zeros, like))
        record = recorder.new(
            _NO_LEAVES,
            {"halted": False} if halt else {},
            notes=notes | ({"held": False} if halt else {}),
        )
        return State(record, {"batch": empty}, inner_state)

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, State]:
        record, statistics, inner_state = recorder.open(state, _NO_LEAVES)
        batch = _checked(extra.get("batch"), statistics["batch"])
        if halt:
            result, inner_state = _unless(
                record.now.halted, wrapped, updates, inner_state, params, extra
            )
        else:
            result, inner_state = wrapped.update(updates, inner_state, params, **extra)
        roots = find_records(inner_state)
        routine = any_of([found.meaning.routine(found) for found in walk(roots)])
        dry = [
            x.would_skip & reached for x, reached in with_reached(roots) if isinstance(x, DryRun)
        ]
        bad = any_of([refused(roots), *dry])
        # A bad micro-batch is refused only when its window closes, so the incident lasts till then.
        waits = any_of([found.meaning.window_open(found) for found in walk(roots)])
        if accumulates(inner_state):
            norms = measure(
                Scope(jax.tree.map(dtypes.is_inexact, updates), False, specs).of_updates(updates)
            )
            bad |= ~jnp.all(norms.finite)
        bad &= ~routine
        old = record.now
        begins = bad & ~(old.halted if halt else old.keeping)
        if not halt and (pilots := every(Gate, roots)):
            # The batch on which a rewind falls is innocent, so it replaces no other.
            guilty = any_of([~x.ok for x in every(Check, roots)] + [x.applied for x in pilots])
            begins &= guilty | waits | (old.kept_at < 0)
        kept = jax.tree.map(
            lambda x, y: jnp.where(begins, mesh.split_like(x, y), y), batch, statistics["batch"]
        )
        record = advance(
            record,
            kept_at=jnp.where(begins, old.step, old.kept_at),
            keeping=bad | (old.keeping & (waits | routine)),
            **({"halted": old.halted | bad, "held": old.halted} if halt else {}),
        )
        return result, State(record, {"batch": kept}, inner_state)

    return Transformation(init, update)


def _unless(
    halted: Array, inner: Transformation, updates: PyTree, state: Any, params: PyTree, extra: Any
) -> tuple[PyTree, PyTree]:
    """Hides that `inner` can hold a step itself, or a pilot would count these as refused."""
    plain = Transformation(inner.init, functools.partial(inner.update))
    return gate(~halted, plain, updates, state, params, extra)


def _zeros(x: Any) -> Any:
    if isinstance(x, jax.Array):
        return jnp.zeros_like(x)
    return jnp.zeros(jnp.shape(x), dtypes.dtype_of(x), device=getattr(x, "sharding", None))


def _checked(batch: PyTree, stored: PyTree) -> PyTree:
    if batch is None:
        raise ValueError("A batch is to be kept, but `update` was given no `batch=`.")
    _require_arrays("`batch`", batch)
    batch = jax.lax.stop_gradient(with_key_bits(batch))
    found, wanted = (
        jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", t) for t in (batch, stored)
    )
    if found != wanted:
        kinds = [jax.tree.map(lambda x: (x.dtype, x.shape[1:]), t) for t in (batch, stored)]
        hint = " Pad or drop a short batch." * (kinds[0] == kinds[1])
        raise ValueError(f"`batch` must be like the example, {wanted}, got {found}.{hint}")
    return batch


def _require_arrays(what: str, batch: PyTree) -> None:
    paths, flat, _ = flatten_with_paths(batch, is_leaf=lambda _: False)
    for name, x in zip(leaf_names(paths), flat, strict=True):
        numeric = hasattr(x, "shape") and not x.dtype.name.startswith(("str", "bytes", "object"))
        if not (numeric or isinstance(x, int | float)):
            raise TypeError(f"{what} must hold arrays of numbers, but {name!r} is {x!r}.")
