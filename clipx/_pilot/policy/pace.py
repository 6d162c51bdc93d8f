"""How fast the weights move and whether units die, from the looks alone.

The pace estimates the ratio of one update to the weights' norm at the start. Their present norm
would not do, since a rate that is too high makes it grow.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from clipx._base.types import Array
from clipx._pilot.policy.messages import Look
from clipx._record.write import increment

# Under momentum, `n` updates move the weights about `_REACH * sqrt(n)` times as far as one.
_REACH = 3.2
# A run is fast above this many times its limit, or above the second if it is losing units.
FAST, _FAST_IF_LOSING = 1.5, 0.85
# It is losing units if this share of the gradient's values is left, and they are dying at the next.
_LOSING, _DYING = 0.8, 0.45
_PROBATION = 1000
# A schedule has restarted if the pace is this many times the snapshot's.
_RESTART = 3.0


class Pace(NamedTuple):
    """What the looks have shown."""

    first_norm: Any = np.float32(0)
    distance: Any = np.float32(0)  # To the snapshot at the last look, over `first_norm`.
    now: Any = np.float32(0)
    saved: Any = np.float32(0)  # Just before the snapshot.
    borne: Any = np.float32(0)  # The highest at which a snapshot was taken.
    fast_steps: Any = np.int32(0)  # For how long the run has been above that pace.
    units: Any = np.float32(0)  # The share of the gradient's values that should not be zero.
    # Since the snapshot: the highest pace, and the looks that were fast or far above `saved`.
    peak: Any = np.float32(0)
    fast_looks: Any = np.int32(0)
    quick_looks: Any = np.int32(0)


def limit(pace: Pace, max_ratio: float) -> Any:
    return jnp.maximum(pace.borne / FAST, max_ratio)


def _units_below(pace: Pace, look: Look, share: Any) -> Array:
    """A gradient that is zero throughout says nothing about the units."""
    return (look.units > 0) & (look.units < share * pace.units)


def losing_units(pace: Pace, look: Look) -> Array:
    return _units_below(pace, look, _LOSING)


def is_fast(pace: Pace, look: Look, max_ratio: float) -> Array:
    """No snapshot is taken at this pace: the harm may be done long before the loss shows it."""
    most = limit(pace, max_ratio)
    return (pace.now > FAST * most) | losing_units(pace, look) & (
        pace.peak > _FAST_IF_LOSING * most
    )


def moves_fast(pace: Pace) -> Array:
    """It was no single jolt. A smaller rise is then an alarm, and a rewind slows the run down."""
    return pace.fast_looks >= 2


def dying_units(pace: Pace, look: Look, risen: Any) -> Array:
    """While the run was fast, most of the gradient became zero, or some did and the loss rose."""
    share = jnp.where(risen, np.float32(_LOSING), _DYING)
    return (pace.fast_looks > 0) & _units_below(pace, look, share)


def lacks_units(pace: Pace, look: Look) -> Any:
    """For a trial, in which neither side should lie close to the threshold."""
    return _units_below(pace, look, (_LOSING + _DYING) / 2)


def has_borne_it(pace: Pace) -> Array:
    """A run that is still at its best after being fast for so long may be that fast."""
    return pace.fast_steps >= _PROBATION


def schedule_restarted(pace: Pace) -> Array:
    """The pace is back up, but no higher than the run has borne. Its loss will come down again."""
    had_decayed = _RESTART * pace.saved < pace.borne
    return had_decayed & (pace.quick_looks >= 2) & (pace.peak <= FAST * pace.borne)


def followed(old: Pace, look: Look, steps: Array, max_ratio: float) -> Pace:
    """Notes a look that comes `steps` after the last."""
    distance = jnp.minimum(look.distance / jnp.maximum(old.first_norm, look.ordinary), 1e9)
    # The snapshot may be older than the last look. The weights have then moved by the change of the
    # distance if they go straight, and by that of its square if they wander. This lies between.
    change = jnp.abs(distance - old.distance)
    moved = jnp.sqrt(change * jnp.sqrt(change * (distance + old.distance)))
    now = moved / (_REACH * jnp.sqrt(steps.astype(jnp.float32)))
    new = old._replace(distance=distance, now=now, peak=jnp.maximum(old.peak, now))
    fast_looks = increment(old.fast_looks, is_fast(new, look, max_ratio))
    return new._replace(
        fast_looks=fast_looks,
        fast_steps=jnp.minimum(old.fast_steps + jnp.where(fast_looks > 0, steps, 0), _PROBATION),
        quick_looks=increment(old.quick_looks, now > _RESTART * old.saved),
    )


def on_saving(pace: Pace, look: Look, max_ratio: float) -> Pace:
    passed = has_borne_it(pace) & (pace.fast_looks > 0)
    # Units that go while the run is slow, or that it has borne losing, were not needed.
    spare = (passed | (pace.peak < _FAST_IF_LOSING * max_ratio)) & (look.units > 0)
    return Pace(
        jnp.where(pace.first_norm > 0, pace.first_norm, look.norm),
        now=pace.now,
        saved=pace.now,
        borne=jnp.maximum(pace.borne, jnp.where(passed, FAST * pace.peak, pace.now)),
        fast_steps=jnp.where(passed | (pace.fast_looks == 0), 0, pace.fast_steps),
        units=jnp.where(spare, look.units, jnp.maximum(pace.units, look.units)),
    )


def on_rewinding(pace: Pace) -> Pace:
    return Pace(
        pace.first_norm, now=pace.saved, saved=pace.saved, borne=pace.borne, units=pace.units
    )
