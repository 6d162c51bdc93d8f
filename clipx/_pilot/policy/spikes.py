"""The two tests that a step must pass under `autopilot`: it is finite, and it is no outlier.

`skip_spikes` refuses anything past six deviations. A run that nobody watches needs more caution:
what is merely unusual is left to the clip, and a size that keeps coming back is part of the data.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from clipx._base.types import Array, PyTree
from clipx._core.learning import observed
from clipx._core.norms import Norms
from clipx._core.packing import computed_once, pack, unpack
from clipx._core.scope import Leaves
from clipx._record import State
from clipx._record.write import Recorder, advance, increment

# A spike is this many times the running mean, or far more while that mean is young.
_SPIKE, _EARLY_SPIKE = 25.0, 1000.0
_WARM_UP, _MEAN_RATE = 10, 0.05
# A spike is accepted once this many at least half as large began within the span, as rewards do.
_REPEATS, _SPAN = 5, 2000
# Or once it has lasted this many steps.
_LONGEST = 32


def new_spike_state(recorder: Recorder, leaves: Leaves) -> State:
    scalars = {"skipped": False, "skipped_steps": 0}
    return State(recorder.new(leaves, scalars, notes={"step": 0, "steps": 0}), new_statistics())


class Usual(NamedTuple):
    """What the screen has learned. The order of the fields is part of the saved format."""

    means: Any  # Of the norm, the loss and the loss's size.
    seen: Any
    length: Any  # Of the spike that is under way.
    earlier_norms: Any
    earlier_steps: Any


_NOTHING = Usual(
    np.zeros(3, np.float32),
    np.int32(0),
    np.int32(0),
    np.zeros(_REPEATS, np.float32),
    np.zeros(_REPEATS, np.int32),
)


def new_statistics() -> PyTree:
    return pack(_NOTHING)


@jax.jit
def screen_spike(
    state: State, norms: Norms, loss: Array | None, limit: Any, finite: Array, learns: Array
) -> tuple[Array, State]:
    """Whether a finite step is a spike. It is counted and learned from only if `learns`."""
    old, step = unpack(state.statistics, _NOTHING), state.record.now.step
    norm = observed(norms.joint())
    loss = (
        jnp.zeros_like(norm) if loss is None else jnp.where(finite, jax.lax.stop_gradient(loss), 0)
    )
    usual_norm, usual_loss, usual_size = old.means
    factor = jnp.where(old.seen < _WARM_UP, _EARLY_SPIKE, _SPIKE)
    large = (norm / factor > usual_norm) | (
        (usual_size > 0) & ((loss - usual_loss) / factor > usual_size)
    )
    # A norm that rises, but stays within the user's limit, is what a rare reward looks like.
    large &= (norm > limit) | (norm / 3 < usual_norm)
    large &= finite & (old.seen > 0) & (norm > 0)
    recent = (step - old.earlier_steps <= _SPAN) & (old.earlier_norms >= norm / 2)
    large, spike = computed_once((large, large & ~jnp.all(recent) & (old.length < _LONGEST)))

    # A zero gradient says nothing about the others, and a rare reward must not move the means.
    stores = finite & (norm > 0) & (~large | (old.length >= _LONGEST))
    seen = jnp.where(large, 1, increment(old.seen))
    rate = jnp.maximum(1 / seen.astype(jnp.float32), _MEAN_RATE)
    means = (1 - rate) * old.means + rate * jnp.stack([norm, loss, jnp.abs(loss)])
    begins = large & (old.length == 0)
    new = Usual(
        means=jnp.where(stores, means, old.means),
        seen=jnp.where(stores, seen, old.seen),
        length=jnp.where(stores, 0, increment(old.length, large)),
        earlier_norms=jnp.where(begins, jnp.append(old.earlier_norms[1:], norm), old.earlier_norms),
        earlier_steps=jnp.where(begins, jnp.append(old.earlier_steps[1:], step), old.earlier_steps),
    )
    counts = state.record.now
    record = advance(
        state.record,
        skipped=spike & learns,
        skipped_steps=increment(counts.skipped_steps, spike & learns),
    )
    return spike, State(record, pack(optax.tree.where(learns, new, old)))


@jax.jit
def forget_level(statistics: PyTree, when: Array) -> PyTree:
    """Makes the screen learn its means again, after the weights or the data have changed."""
    old = unpack(statistics, _NOTHING)
    return pack(
        old._replace(seen=jnp.where(when, 0, old.seen), length=jnp.where(when, 0, old.length))
    )
