"""Which steps to refuse: those that are not finite, and rare outliers.

`skip_spikes` refuses anything past six deviations. A run that nobody watches needs more caution:
what is merely unusual is left to the clip, and a size that keeps coming back is part of the data.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from clipx._base.types import Array
from clipx._core.packing import computed_once
from clipx._pilot.policy.messages import Observation, Refusal
from clipx._pilot.policy.scalars import first_of
from clipx._record.codes import Rule
from clipx._record.write import increment

# While the running means are young, a spike must be this many times larger still.
_WARM_UP, _EARLY_CAUTION, _MEAN_RATE = 10, 40.0, 0.05
_REPEATS, _SPAN, _LONGEST = 5, 2000, 32


class Usual(NamedTuple):
    """What an ordinary step looks like, and when the latest spikes began."""

    norm: Any = np.float32(0)
    loss: Any = np.float32(0)
    loss_size: Any = np.float32(0)
    seen: Any = np.int32(0)
    length: Any = np.int32(0)  # Of the spike that is under way.
    earlier_norms: Any = np.zeros(_REPEATS, np.float32)
    earlier_steps: Any = np.zeros(_REPEATS, np.int32)


def nonfinite(seen: Observation) -> Refusal:
    bad_loss = False if seen.loss is None else ~jnp.isfinite(seen.loss)
    return Refusal(first_of({Rule.NONFINITE_GRADIENT: ~seen.finite, Rule.NONFINITE_LOSS: bad_loss}))


def norm_spike(usual: Usual, norm: Array, factor: Array) -> Array:
    return norm / factor > usual.norm


def loss_spike(usual: Usual, loss: Array, factor: Array) -> Array:
    return (usual.loss_size > 0) & ((loss - usual.loss) / factor > usual.loss_size)


def within_the_clip(usual: Usual, seen: Observation) -> Array:
    """A norm that rises, but stays within the user's limit, is what a rare reward looks like."""
    return (seen.norm <= seen.limit) & (seen.norm / 3 >= usual.norm)


def recurs(usual: Usual, seen: Observation) -> Array:
    """The last few spikes were recent and at least half as large, as rewards are."""
    recent = seen.step - usual.earlier_steps <= _SPAN
    return jnp.all(recent & (usual.earlier_norms >= seen.norm / 2))


def has_lasted(usual: Usual) -> Array:
    """A spike that goes on is the new level."""
    return usual.length >= _LONGEST


def screen(old: Usual, seen: Observation, spike_factor: float) -> tuple[Usual, Refusal]:
    """Learns from one step, and says whether to refuse it."""
    bad, norm = nonfinite(seen).rule, seen.norm
    # A zero gradient says nothing about the others.
    usable = (bad == 0) & (norm > 0)
    loss = old.loss if seen.loss is None else jnp.where(usable, seen.loss, 0)
    factor = spike_factor * jnp.where(old.seen < _WARM_UP, np.float32(_EARLY_CAUTION), 1)
    by_norm = norm_spike(old, norm, factor)
    large = (by_norm | loss_spike(old, loss, factor)) & ~within_the_clip(old, seen)
    large &= usable & (old.seen > 0)
    large, spike = computed_once((large, large & ~recurs(old, seen) & ~has_lasted(old)))

    # A rare reward must not move the means.
    stores = usable & (~large | has_lasted(old))
    count = jnp.where(large, 1, increment(old.seen))
    rate = jnp.maximum(1 / count.astype(jnp.float32), _MEAN_RATE)
    begins = large & (old.length == 0)

    def mean(before: Array, x: Array) -> Array:
        return jnp.where(stores, (1 - rate) * before + rate * x, before)

    def noted(earlier: Array, x: Array) -> Array:
        return jnp.where(begins, jnp.append(earlier[1:], x), earlier)

    new = Usual(
        norm=mean(old.norm, norm),
        loss=old.loss if seen.loss is None else mean(old.loss, loss),
        loss_size=old.loss_size if seen.loss is None else mean(old.loss_size, jnp.abs(loss)),
        seen=jnp.where(stores, count, old.seen),
        length=jnp.where(stores, 0, increment(old.length, large)),
        earlier_norms=noted(old.earlier_norms, norm),
        earlier_steps=noted(old.earlier_steps, seen.step),
    )
    return new, Refusal(
        first_of({Rule.NORM_SPIKE: spike & by_norm, Rule.LOSS_SPIKE: spike}, bad),
        level=jnp.where(by_norm, norm, loss),
        best=jnp.where(by_norm, old.norm, old.loss),
        threshold=jnp.where(by_norm, factor * old.norm, old.loss + factor * old.loss_size),
    )


def relearning(usual: Usual, when: Array) -> Usual:
    """Makes the screen learn its means again, after the weights or the data have changed."""
    return usual._replace(
        seen=jnp.where(when, 0, usual.seen), length=jnp.where(when, 0, usual.length)
    )
