"""What every step tells, from the one read of its gradient."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from clipx._base.types import Array
from clipx._core.learning import observed
from clipx._core.norms import Norms
from clipx._pilot.policy.messages import Observation

# Whether a row has had a gradient, and whether it had one on the latest finite step.
NEVER, ALIVE, SILENT = map(np.int32, range(3))


@jax.jit
def observe(step: Array, norms: Norms, loss: Array | None, limit: Any = 0.0) -> Observation:
    return Observation(
        step=step,
        loss=jax.lax.stop_gradient(loss),
        norm=observed(norms.joint()),
        finite=jnp.all(norms.finite),
        live_rows=jnp.mean(norms.total > 0, dtype=jnp.float32),
        limit=jax.lax.stop_gradient(jnp.asarray(limit, jnp.float32)),
    )


def follow_rows(rows: Array, norms: Norms) -> Array:
    """Which rows have lost their gradient. That only names them: the policy judges their share."""
    new = jnp.where(norms.total > 0, ALIVE, jnp.where(rows == NEVER, NEVER, SILENT))
    return jnp.where(jnp.all(norms.finite), new, rows)
