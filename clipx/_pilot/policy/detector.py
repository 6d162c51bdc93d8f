"""Telling a run that has diverged, stalled or collapsed from one that is only noisy."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from clipx._base.types import Array
from clipx._core.learning import observed
from clipx._core.norms import Norms
from clipx._core.packing import computed_once
from clipx._record.codes import Trouble
from clipx._record.write import increment

# The level of a run is the median of its signal over this many steps. The signal is the loss, or
# without one the logarithm of the norm.
WINDOW = 20
_LEAST_SEEN = 8
_NO_SIGNAL = float("inf")
# The level may rise above its best by the largest of these before the run has diverged.
_SHARE_OF_FALL, _DEVIATIONS, _SHARE_OF_BEST = 0.1, 3.0, 0.02
_NORM_SHARE_OF_FALL, _NORM_FACTOR = 0.5, 30.0
# Healthy norms drift up, so their best is forgotten at this rate a step.
_NORM_DRIFT = 0.005
# It has stalled after this many refused steps in a row, or this many in the window.
_STALL_STREAK, _STALL_COUNT = 10, 17
# A row is dead after this many steps without a gradient, if it nearly always had one before.
_SILENT_STEPS, _NEARLY_ALWAYS = 15, 0.95
# Dead rows are a collapse if they hold this share of the weights, or if they are this share of the
# rows and the loss has stopped falling. An unrouted expert is neither.
_DEAD_WEIGHTS, _DEAD_ROWS = 0.9, 0.4


class Memory(NamedTuple):
    """What the check has learned. The order of the fields is part of the saved format."""

    recent: Array  # The latest values of the signal, oldest first.
    seen: Array  # How many of them are filled.
    first: Array
    best: Array
    noise: Array  # The deviation of the signal while the run was healthy, or -1 if not known yet.
    slack: Array  # More margin, for a run whose level is known to move with its data.
    refused: Array  # Whether each step of the window was refused.
    high_steps: Array  # How many of the latest values in a row were far above the best.
    overshoot: Array  # For how many more steps the latest three such values are in the window.
    rise_start: Array
    stall_start: Array
    gradients: Array  # The number of steps that say which rows have a gradient.
    alive_share: Array  # How often each row had one, up to its present silence.
    silence: Array  # For how many steps each row has had none.
    level_before_silence: Array


class Assessment(NamedTuple):
    """The verdict on one step."""

    trouble: Array
    onset: Array
    fit: Array  # Nothing points to trouble, so the weights may be checkpointed.
    at_best: Array  # And the level is near its best, so they are worth going back to.
    overshot: Array  # Three steps in a row of the window were far above the best.
    signal: Array  # Inf if this step gave none.
    level: Array
    latest_level: Array  # The median of the last few steps alone.
    best: Array
    dead: Array
    silent_share: Array


def all_finite(norms: Norms, loss: Array | None) -> Array:
    return jnp.all(norms.finite) & (True if loss is None else jnp.isfinite(loss))


def new_memory(rows: int) -> Memory:
    def number(value: float, *shape: int) -> Any:
        return np.full(shape, value, np.float32)

    def count(*shape: int) -> Any:
        return np.zeros(shape, np.int32)

    return Memory(
        recent=number(0, WINDOW),
        seen=count(),
        first=number(0),
        best=number(0),
        noise=number(-1),
        slack=number(0),
        refused=count(WINDOW).astype(bool),
        high_steps=count(),
        overshoot=count(),
        rise_start=count(),
        stall_start=count(),
        gradients=count(),
        alive_share=number(0, rows),
        silence=count(rows),
        level_before_silence=number(0),
    )


@jax.jit
def assess(
    old: Memory,
    step: Array,
    norms: Norms,
    sizes: Array,
    loss: Array | None,
    refused: Array,
    limit: Any = 0.0,
) -> tuple[Memory, Assessment]:
    """Learns from one step, and judges the run. In a healthy run, `onset` is where one might be."""
    signal = _signal(norms, loss, limit)
    new, level, margin = computed_once(_follow_level(old, step, signal, by_loss=loss is not None))
    excess = jnp.where(_filled(new), new.recent - new.best, 0)
    stays = jnp.sum(excess[-_LEAST_SEEN:] > margin / 3) >= _LEAST_SEEN - 1
    diverged = (level - new.best > margin) & stays

    refusals = jnp.append(old.refused[1:], refused)
    stall_start = jnp.where(
        jnp.any(refusals[-4:]) & (old.stall_start < step) | refused,
        old.stall_start,
        increment(step),
    )
    new = new._replace(refused=refusals, stall_start=stall_start)
    stalled = jnp.all(refusals[-_STALL_STREAK:]) | (jnp.sum(refusals) >= _STALL_COUNT)

    new, dead, collapsed, silent_share = _follow_rows(new, norms, sizes, loss, level)
    silence = jnp.max(jnp.where(new.alive_share >= _NEARLY_ALWAYS, new.silence, 0))
    fading = silent_share >= _DEAD_ROWS

    troubles = [diverged, stalled, collapsed]
    onsets = [new.rise_start, stall_start, increment(step) - silence]
    trouble = jnp.select(troubles, [np.int32(x) for x in list(Trouble)[1:]], np.int32(0))
    earliest = jnp.minimum(
        jnp.minimum(onsets[0], onsets[1]), jnp.where(fading, onsets[2], increment(step))
    )
    suspect = (new.high_steps >= 3) | jnp.all(refusals[-3:]) | (fading & (silence >= 3))
    fit = (trouble == 0) & ~suspect
    close = jnp.minimum(jnp.maximum(margin / 4, 1.5 * jnp.abs(new.noise)), margin / 2)
    near = (level - new.best <= close) & (median(excess[-3:]) <= close) & (new.high_steps == 0)
    now = Assessment(
        trouble=trouble,
        onset=jnp.select(troubles, onsets, earliest),
        fit=fit,
        at_best=fit & near & ~refused & ~fading,
        overshot=new.overshoot > 0,
        signal=signal,
        level=level,
        latest_level=median(new.recent[-_LEAST_SEEN:], _filled(new)[-_LEAST_SEEN:]),
        best=new.best,
        dead=dead,
        silent_share=silent_share,
    )
    return new, computed_once(now)


def _signal(norms: Norms, loss: Array | None, limit: Any) -> Array:
    if loss is not None:
        # Kept within range, so that differences of two signals are finite.
        bounded = jnp.clip(jax.lax.stop_gradient(loss), -1e37, 1e37)
        no_reward = (loss == 0) & jnp.all(norms.total == 0)
        return jnp.where(jnp.isfinite(loss) & ~no_reward, bounded, _NO_SIGNAL)
    norm = observed(norms.joint())
    # However far a norm has risen, it has not diverged while it is within the clip's limit.
    floor = jnp.where(limit < jnp.inf, limit, 0).astype(jnp.float32) / _NORM_FACTOR
    return jnp.where(
        norm > 0, jnp.log(jnp.where(norm > 0, jnp.maximum(norm, floor), 1)), _NO_SIGNAL
    )


def _follow_level(
    old: Memory, step: Array, signal: Array, *, by_loss: bool
) -> tuple[Memory, Array, Array]:
    """The memory with one more value, the level, and how far that may be above its best."""
    given = signal < _NO_SIGNAL
    starts = given & (old.seen == 0)
    new = old._replace(
        recent=jnp.where(given, jnp.append(old.recent[1:], signal), old.recent),
        seen=jnp.minimum(increment(old.seen, given), WINDOW),
        first=jnp.where(starts, signal, old.first),
        best=jnp.where(starts, signal, old.best),
    )
    level = median(new.recent, _filled(new))
    # Differences of neighbours measure the noise whatever the trend.
    # Their upper quartile is 1.63 deviations of normal noise, and sees a reward on one step in six.
    spread = quantile(jnp.abs(jnp.diff(new.recent)), _filled(new)[:-1], 0.75) / 1.63
    # Before any healthy window, an explosion must not pass for noise.
    noise = jnp.where(old.noise < 0, jnp.minimum(spread, jnp.abs(new.first)), old.noise)
    fall = new.first - new.best
    if by_loss:
        least = jnp.maximum(_SHARE_OF_FALL * fall, _SHARE_OF_BEST * jnp.abs(new.best))
    else:
        least = jnp.maximum(_NORM_SHARE_OF_FALL * fall, math.log(_NORM_FACTOR))
    margin = jnp.maximum(jnp.maximum(least, _DEVIATIONS * noise), old.slack)

    learns = given & (new.seen >= _LEAST_SEEN) & (level - new.best <= margin)
    best = new.best if by_loss else new.best + _NORM_DRIFT
    settled = learns & (new.seen == WINDOW)
    # The first value may have been low by luck, so the first full window replaces it.
    best = jnp.where(settled & (old.noise < 0), level, best)
    noise = jnp.where(old.noise < 0, spread, old.noise + 0.02 * (spread - old.noise))
    within = (signal - new.best <= margin) & (level - new.best <= margin)
    risen = jnp.where(given, ~within, old.rise_start < step)
    high = jnp.where(signal - new.best > margin, increment(old.high_steps), 0)
    high = jnp.where(given, high, old.high_steps)
    new = new._replace(
        high_steps=high,
        overshoot=jnp.where(high >= 3, WINDOW, jnp.maximum(old.overshoot - 1, 0)),
        best=jnp.where(learns, jnp.minimum(best, level), new.best),
        noise=jnp.where(settled, noise, old.noise),
        slack=old.slack * (1 - 1e-4),
        rise_start=jnp.where(risen & ~starts, old.rise_start, increment(step)),
    )
    return new, level, margin


def _follow_rows(
    old: Memory, norms: Norms, sizes: Array, loss: Array | None, level: Array
) -> tuple[Memory, Array, Array, Array]:
    """The new memory, the dead rows, whether they are a collapse, and the share of silent rows."""
    alive = norms.total > 0
    # No gradient at all and no loss is a batch with no reward, or a task that has been solved.
    telling = jnp.all(norms.finite) & (jnp.any(alive) | (False if loss is None else loss != 0))
    gradients = increment(old.gradients, telling)
    silence = jnp.where(telling, jnp.where(alive, 0, increment(old.silence)), old.silence)
    # A silence counts against a row's share only when it ends, or is excused.
    rate = jnp.maximum(1 / jnp.maximum(gradients, 1).astype(jnp.float32), 0.003)
    kept = old.alive_share * (1 - rate) ** old.silence.astype(jnp.float32)
    share = jnp.where(telling & alive, kept + rate * (1 - kept), old.alive_share)

    watched = share >= _NEARLY_ALWAYS
    silent, dead = watched & (silence > 0), watched & (silence >= _SILENT_STEPS)

    def share_of(rows: Array, weights: Any) -> Array:
        known = jnp.sum(jnp.where(share > 0, weights, 0), dtype=jnp.float32)
        return jnp.sum(jnp.where(rows, weights, 0), dtype=jnp.float32) / jnp.maximum(known, 1)

    silent_share = jnp.where(share_of(silent, sizes) >= _DEAD_WEIGHTS, 1, share_of(silent, 1))
    before = jnp.where(silent_share < _DEAD_ROWS, level, old.level_before_silence)
    falling = (loss is not None) & (before - level > jnp.maximum(old.noise, 0))
    many = share_of(dead, 1) >= _DEAD_ROWS
    collapsed = (share_of(dead, sizes) >= _DEAD_WEIGHTS) | (many & ~falling)
    excused = dead & ~collapsed & (many | (silence >= 10 * _SILENT_STEPS))
    new = old._replace(
        gradients=gradients,
        alive_share=jnp.where(excused, 0.5, share),
        silence=silence,
        level_before_silence=before,
    )
    return new, dead & collapsed, collapsed, silent_share


def _filled(memory: Memory) -> Array:
    return jnp.arange(WINDOW, dtype=jnp.int32) >= WINDOW - memory.seen


def median(values: Array, valid: Array | bool = True) -> Array:
    return quantile(values, valid, 0.5)


def quantile(values: Array, valid: Array | bool, share: float) -> Array:
    """The least valid value that `share` of them do not exceed, or 0 if none is valid.

    For so few values, counting takes fewer kernels than a sort.
    """
    valid = jnp.broadcast_to(valid, values.shape)
    at_most = jnp.sum(valid[None] & (values[None] <= values[:, None]), axis=1, dtype=jnp.float32)
    enough = valid & (at_most >= share * jnp.sum(valid, dtype=jnp.float32))
    return jnp.where(jnp.any(valid), jnp.min(jnp.where(enough, values, jnp.inf)), 0)


def after_rewind(memory: Memory, step: Array, level: Array) -> Memory:
    """What the check knows of a run that is back at a snapshot, which was taken at `level`."""
    best = jnp.maximum(memory.best, level)
    return _fresh_start(memory._replace(best=best), step, best)


def after_data_change(memory: Memory, step: Array, level: Array) -> Memory:
    """What it knows once `level`, and any dead rows, have turned out to come from the data."""
    rise = jnp.maximum(level - memory.best, 0)
    memory = memory._replace(
        best=memory.best + rise,
        # The fall stays what it was, and a level that keeps moving, as a GAN's does, says little.
        first=memory.first + rise,
        slack=2.5 * memory.slack + rise / 2 + jnp.where(memory.slack > 0, jnp.abs(level), 0),
        noise=jnp.full_like(memory.noise, -1),
        alive_share=jnp.where(
            memory.silence > 0, jnp.minimum(memory.alive_share, 0.5), memory.alive_share
        ),
    )
    return _fresh_start(memory, step, memory.best)


def _fresh_start(memory: Memory, step: Array, level: Array) -> Memory:
    return memory._replace(
        recent=jnp.full_like(memory.recent, level),
        seen=jnp.minimum(memory.seen, 1),
        refused=jnp.zeros_like(memory.refused),
        high_steps=jnp.zeros_like(memory.high_steps),
        overshoot=jnp.zeros_like(memory.overshoot),
        rise_start=increment(step),
        stall_start=increment(step),
        silence=jnp.zeros_like(memory.silence),
        level_before_silence=level,
    )
