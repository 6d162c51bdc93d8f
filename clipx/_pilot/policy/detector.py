"""Telling a run that has diverged, stalled or collapsed from one that is only noisy."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from clipx._base.types import Array
from clipx._core.packing import computed_once
from clipx._pilot.policy.messages import Observation, Status
from clipx._pilot.policy.scalars import first_of, median, quantile
from clipx._pilot.policy.settings import Policy
from clipx._record.codes import Rule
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
STALL_STREAK, _STALL_COUNT = 10, 17
# It has collapsed if the share of rows with a gradient stays this far down for this many steps.
_SURVIVING_ROWS, _SILENT_STEPS = 0.6, 15


class Track(NamedTuple):
    """What the detector has learned."""

    recent: Any = np.zeros(WINDOW, np.float32)  # The latest values of the signal, oldest first.
    seen: Any = np.int32(0)  # How many of them are filled.
    first: Any = np.float32(0)
    best: Any = np.float32(0)
    noise: Any = np.float32(-1)  # The signal's deviation while the run was healthy, once known.
    slack: Any = np.float32(0)  # More margin, for a run whose level is known to move with its data.
    refused: Any = np.int32(0)  # One bit for each step of the window, the latest lowest.
    high_steps: Any = np.int32(0)  # How many of the latest values in a row were far above the best.
    overshoot: Any = np.int32(0)  # For how many more steps three such values are in the window.
    rise_start: Any = np.int32(0)
    stall_start: Any = np.int32(0)
    gradients: Any = np.int32(0)  # The number of steps behind `live_rows`.
    live_rows: Any = np.float32(0)  # The share of the rows that usually have a gradient.
    silence: Any = np.int32(0)  # For how many steps far fewer have had one.
    level_before_silence: Any = np.float32(0)


class Assessment(NamedTuple):
    """The status of the run, and what else a rewind needs to know of this step."""

    status: Status
    at_best: Array  # The level is near its best, so the weights are worth going back to.
    overshot: Array  # Three steps in a row of the window were far above the best.
    signal: Array  # Inf if this step gave none.
    latest_level: Array  # The median of the last few steps alone.
    silent: Array


def rise(track: Track, level: Array, margin: Array) -> Array:
    """The level is far above its best, and the latest steps have not come back."""
    stays = jnp.sum(_excess(track)[-_LEAST_SEEN:] > margin / 3) >= _LEAST_SEEN - 1
    return (level - track.best > margin) & stays


def stall(track: Track) -> Array:
    """Nearly every recent step was refused."""
    most = jax.lax.population_count(track.refused) >= _STALL_COUNT
    return _refused_last(track, STALL_STREAK) | most


def dead_layers(track: Track) -> Array:
    """Many rows have lost their gradient."""
    return track.silence >= _SILENT_STEPS


def resting(track: Track, level: Array) -> Array:
    """The loss still falls without the silent rows, as it does without an unrouted expert."""
    return track.level_before_silence - level > jnp.maximum(track.noise, 0)


def assess(
    policy: Policy, old: Track, seen: Observation, refused: Array
) -> tuple[Track, Assessment]:
    """Learns from one step, and judges the run."""
    signal, by_loss, after = _signal(seen), seen.loss is not None, increment(seen.step)
    new, level, margin = computed_once(_follow_level(policy, old, seen.step, signal, by_loss))
    refusals = ((old.refused << 1) | refused.astype(jnp.int32)) & (2**WINDOW - 1)
    goes_on = ((refusals & 0b1111) != 0) & (old.stall_start < seen.step) | refused
    new = new._replace(refused=refusals, stall_start=jnp.where(goes_on, old.stall_start, after))
    new = _follow_rows(new, seen, level)

    troubles = {
        Rule.LOSS_RISE if by_loss else Rule.NORM_RISE: rise(new, level, margin),
        Rule.STALL: stall(new),
        Rule.DEAD_LAYERS: dead_layers(new),
    }
    onsets = [new.rise_start, new.stall_start, after - new.silence]
    rule = first_of(troubles)
    onset = jnp.select(list(troubles.values()), onsets, jnp.min(jnp.stack(onsets)))
    fit = (rule == 0) & (new.high_steps < 3) & ~_refused_last(new, 3) & (new.silence < 3)
    close = jnp.minimum(jnp.maximum(margin / 4, 1.5 * jnp.abs(new.noise)), margin / 2)
    near = (level - new.best <= close) & (median(_excess(new)[-3:]) <= close)
    found = Assessment(
        status=Status(rule, onset, fit, level, new.best, new.best + margin),
        at_best=fit & near & (new.high_steps == 0) & ~refused & (new.silence == 0),
        overshot=new.overshoot > 0,
        signal=signal,
        latest_level=median(new.recent[-_LEAST_SEEN:], _filled(new)[-_LEAST_SEEN:]),
        silent=seen.live_rows <= _SURVIVING_ROWS * new.live_rows,
    )
    return new, computed_once(found)


def _signal(seen: Observation) -> Array:
    if seen.loss is not None:
        no_reward = (seen.loss == 0) & seen.finite & (seen.norm == 0)
        # Kept within range, so that differences of two signals are finite.
        bounded = jnp.clip(seen.loss, -1e37, 1e37)
        return jnp.where(jnp.isfinite(seen.loss) & ~no_reward, bounded, _NO_SIGNAL)
    # However far a norm has risen, it has not diverged while it is within the clip's limit.
    floor, given = seen.limit / _NORM_FACTOR, seen.norm > 0
    floor = jnp.where(floor < jnp.inf, floor, 0)
    return jnp.where(given, jnp.log(jnp.where(given, jnp.maximum(seen.norm, floor), 1)), _NO_SIGNAL)


def _follow_level(
    policy: Policy, old: Track, step: Array, signal: Array, by_loss: bool
) -> tuple[Track, Array, Array]:
    """The track with one more value, the level, and how far that may be above its best."""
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
    margin = jnp.maximum(jnp.maximum(least, _DEVIATIONS * noise) / policy.sensitivity, old.slack)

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


def _follow_rows(old: Track, seen: Observation, level: Array) -> Track:
    # No gradient at all and no loss is a batch with no reward, or a task that has been solved.
    telling = seen.finite & (
        (seen.live_rows > 0) | (False if seen.loss is None else seen.loss != 0)
    )
    silent = (seen.live_rows <= _SURVIVING_ROWS * old.live_rows) & (old.live_rows > 0)
    silence = jnp.where(telling, jnp.where(silent, increment(old.silence), 0), old.silence)
    gradients = increment(old.gradients, telling & ~silent)
    rate = jnp.maximum(1 / jnp.maximum(gradients, 1).astype(jnp.float32), 0.003)
    usual = old.live_rows + jnp.where(telling & ~silent, rate, 0) * (seen.live_rows - old.live_rows)
    before = jnp.where((silence == 0) | (old.seen == 0), level, old.level_before_silence)
    excused = (silence >= _SILENT_STEPS) & (seen.loss is not None) & resting(old, level)
    excused &= seen.live_rows > 0
    return old._replace(
        gradients=jnp.where(excused, 0, gradients),
        live_rows=jnp.where(excused, 0, usual),
        silence=jnp.where(excused, 0, silence),
        level_before_silence=before,
    )


def _refused_last(track: Track, steps: int) -> Array:
    return (~track.refused & (2**steps - 1)) == 0


def _filled(track: Track) -> Array:
    return jnp.arange(WINDOW, dtype=jnp.int32) >= WINDOW - track.seen


def _excess(track: Track) -> Array:
    return jnp.where(_filled(track), track.recent - track.best, 0)


def after_rewind(track: Track, step: Array, level: Array) -> Track:
    """What the check knows of a run that is back at a snapshot, which was taken at `level`."""
    best = jnp.maximum(track.best, level)
    return _fresh_start(track._replace(best=best), step, best)


def after_data_change(track: Track, step: Array, level: Array) -> Track:
    """What it knows once `level`, and any dead rows, have turned out to come from the data."""
    rise = jnp.maximum(level - track.best, 0)
    track = track._replace(
        best=track.best + rise,
        # The fall stays what it was, and a level that keeps moving, as a GAN's does, says little.
        first=track.first + rise,
        slack=2.5 * track.slack + rise / 2 + jnp.where(track.slack > 0, jnp.abs(level), 0),
        noise=jnp.full_like(track.noise, -1),
        gradients=jnp.zeros_like(track.gradients),
        live_rows=jnp.zeros_like(track.live_rows),
    )
    return _fresh_start(track, step, track.best)


def _fresh_start(track: Track, step: Array, level: Array) -> Track:
    return track._replace(
        recent=jnp.full_like(track.recent, level),
        seen=jnp.minimum(track.seen, 1),
        refused=jnp.zeros_like(track.refused),
        high_steps=jnp.zeros_like(track.high_steps),
        overshoot=jnp.zeros_like(track.overshoot),
        rise_start=increment(step),
        stall_start=increment(step),
        silence=jnp.zeros_like(track.silence),
        level_before_silence=level,
    )
