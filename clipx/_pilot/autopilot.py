"""The two ways to build a pilot: `rewind` around any optimizer, and `autopilot` with everything."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from clipx._base import validate
from clipx._base.paths import Path
from clipx._base.types import Limit, Optimizer, PyTree, Transformation
from clipx._base.validate import static
from clipx._core.gate import GatedUpdate
from clipx._core.select import select
from clipx._pilot.keepers import InMemory, Sampled
from clipx._pilot.policy.settings import Policy, checked_policy
from clipx._pilot.snapshot import is_snapshot
from clipx._pilot.step import Pilot
from clipx._record.fields import RecordView
from clipx._record.find import rewrite
from clipx._wrappers.guard import checked_scope, clipped, measured_once, name_prefix
from clipx._wrappers.keep_batch import keep_batch
from clipx._wrappers.observers import report_norms
from clipx._wrappers.record_history import record_history


def autopilot(
    inner: Optimizer,
    clip: Limit | Optimizer | None = 1.0,
    *,
    history: int = static(1000),
    rewind: bool | Literal["disk"] = True,
    dry_run: bool = False,
    keep: PyTree = None,
    offload: bool = False,
    policy: Policy | None = None,
    name: str | None = None,
    mask: PyTree = None,
    stacked: PyTree = None,
    specs: PyTree = None,
) -> Transformation:
    """Everything for a run that nobody watches: it clips, skips NaN steps, and rewinds a failure.

    Non-finite steps are skipped, and no NaN or Inf reaches the weights, whoever made it. If the run
    stalls, its loss rises and the weights are to blame, or large updates kill its gradient, it
    restores good weights and moments and carries on, at a lower learning rate if need be. If that
    does not help, it holds the last good weights, and `raise_if_unhealthy` says why. All of this
    happens inside the compiled step.

    Pass `params` and `value=loss` to `update`, and add the updates to the weights unchanged:
    nothing may rescale them afterwards. With `value_fn=` too, a function from the parameters to
    this batch's loss, a wrong gradient is caught as well. Leave out the loss of an actor-critic,
    which rises in a healthy run. Only `accumulate`, `dynamic_loss_scale` and `keep_batch` wrap it.

    Args:
      inner: The whole optimizer, learning rate included.
      clip: A limit or a schedule for the global norm, any clip, or `None`.
      history: How many steps of metrics to keep on the device, for `history` and `summary`.
      rewind: Whether to keep a snapshot, which takes one copy of the weights and of `inner`'s
        state. With `"disk"`, a `Recovery` goes back to a checkpoint instead. With `False`, problems
        are only reported.
      dry_run: Whether to only log what would be done. The updates are then `inner`'s own, with no
        clip, skip or snapshot.
      keep: An example batch. `update` then needs `batch=`, and stores it as `keep_batch` does.
      offload: Whether to keep the snapshot in host memory.
      policy: The settings.
      name: Put before every metric key, as in `<name>/grad/norm`.
      mask: The leaves to report and clip. Every leaf is checked and rewound regardless.
      stacked: For each leaf, the axis that counts layers. True is the first, and False none.
      specs: Inside `shard_map` or `pmap`, the PartitionSpecs of the gradient.

    Returns:
      A transformation to read with `summary`, `incidents`, `is_healthy` and `raise_if_unhealthy`.

    Raises:
      ValueError: From `init`, if `inner` holds an accumulation, a loss scale, another rewind or
        a schedule-free optimizer.

    >>> tx, params = clipx.autopilot(optax.sgd(0.1)), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([jnp.nan, 1.0]), tx.init(params), params, value=2.0)
    >>> print(updates, clipx.incidents(state)[0].kind)
    [0. 0.] nonfinite
    """
    history = validate.slots("history", history, 0, 4)
    on_disk = isinstance(rewind, str) and rewind == "disk"
    if not (on_disk or isinstance(rewind, bool | np.bool_)):
        raise TypeError(f"`rewind` must be True, False or 'disk', got {rewind!r}.")
    validate.flag("offload", offload)
    validate.flag("dry_run", dry_run)
    if offload and (on_disk or not rewind):
        raise ValueError(f"`offload=True` moves the snapshot, but `rewind={rewind!r}` keeps none.")
    prefix, scope = name_prefix(name), checked_scope(mask, stacked, specs)
    optimizer = clipped(inner, clip, prefix, mask)
    limit = 0.0 if clip is None or isinstance(clip, optax.GradientTransformation) else clip
    in_memory = rewind and not (on_disk or dry_run)
    pilot = Pilot(
        "autopilot",
        validate.optimizer("inner", inner) if dry_run else optimizer,
        prefix,
        scope,
        checked_policy(policy),
        keeper=InMemory(offload) if in_memory else Sampled(on_disk and not dry_run),
        dry_run=dry_run,
        clip=limit,
    )

    def around(core: Transformation) -> Transformation:
        stack = optax.chain(report_norms(name=f"{prefix}grad", mask=mask), core)
        if keep is not None:
            stack = keep_batch(stack, keep)
        return measured_once(record_history(stack, history) if history else stack, scope)

    return _gated(pilot, around)


def rewind(
    inner: Optimizer,
    *,
    offload: bool = False,
    policy: Policy | None = None,
    name: str | None = None,
    stacked: PyTree = None,
    specs: PyTree = None,
) -> Transformation:
    """`autopilot` without its clip, its norms and its history.

    It skips non-finite steps, judges the run as `check_health` does, keeps a snapshot of the
    weights and of `inner`'s state, and goes back to it. clipx's own records inside are not rewound.

    Args:
      inner: The whole optimizer, learning rate included.
      offload: Whether to keep the snapshot in host memory.
      policy: The settings.
      name: Put before every metric key, as in `<name>/rewind/rewinds`.
      stacked: For each leaf, the axis that counts layers. True is the first, and False none.
      specs: Inside `shard_map` or `pmap`, the PartitionSpecs of the gradient.

    Returns:
      A transformation whose `update` needs `params`, and takes the loss as `value=`.

    Raises:
      ValueError: From `init`, if `inner` holds an accumulation, a loss scale, another rewind or
        a schedule-free optimizer.

    >>> tx, weight = clipx.rewind(optax.sgd(3.0)), jnp.ones(())  # Any rate above 2 diverges.
    >>> state, update = tx.init(weight), jax.jit(tx.update)
    >>> for _ in range(1000):
    ...     step, state = update(weight, state, weight, value=weight**2 / 2)
    ...     weight += step
    >>> print(clipx.metrics(state)["rewind/rewinds"], abs(weight) < 0.01)
    1 True
    """
    validate.flag("offload", offload)
    optimizer, scope = validate.optimizer("inner", inner), checked_scope(None, stacked, specs)
    prefix, settings = name_prefix(name), checked_policy(policy)
    pilot = Pilot("rewind", optimizer, prefix, scope, settings, InMemory(offload))
    return _gated(pilot, lambda core: core)


def _gated(pilot: Pilot, around: Callable[[Transformation], Transformation]) -> Transformation:
    """Lets a loss scale outside refuse a step without selecting the snapshot, which is large."""

    def stack(counts: Any) -> Transformation:
        return around(Transformation(pilot.init, functools.partial(pilot.update, counts)))

    def update_if(ok: Any, updates: PyTree, state: Any, params: PyTree, extra: Any) -> Any:
        updates, new = stack(ok).update(updates, state, params, **extra)
        if ok is True:
            return updates, new

        def is_small(_: RecordView, path: Path, x: Any) -> bool:
            return not is_snapshot(path)

        def choose(small: Any, x: Any, old: Any) -> Any:
            return select(ok, x, jnp.asarray(old)) if small is True else x

        return updates, jax.tree.map(choose, rewrite(new, is_small), new, state)

    return Transformation(stack(True).init, GatedUpdate(update_if, sees_bad_steps=True))
