import jax.numpy as jnp
import optax
import pytest
from support import INF, NAN, assert_close, scan

import clipx

PLAIN = optax.identity()


def test_the_rule_sees_only_finite_norms_and_losses_and_learns_from_its_skips():
    def update(norm, loss, sums):
        return loss > 5, sums + jnp.stack([norm, loss])

    tx = clipx.skip_if(PLAIN, clipx.SkipRule(lambda zero: jnp.stack([zero, zero]), update))
    updates, metrics, state = scan(tx, [1, -2, NAN, 4, 8], value=[1, 9, 1, INF, 2])
    assert_close((updates, state.statistics), ([1, 0, 0, 0, 8], [11, 12]))
    assert (metrics["skip/skipped_steps"][-1], metrics["skip/bad_steps"][-1]) == (3, 2)


def test_without_a_loss_the_rule_gets_none():
    rule = clipx.SkipRule(lambda _: (), lambda norm, loss, same: (loss is None, same))
    assert not scan(clipx.skip_if(PLAIN, rule), [1, 2])[0].any()


def test_bad_rules():
    with pytest.raises(TypeError, match="`rule` must be a"):
        clipx.skip_if(PLAIN, lambda norm: norm > 1)
    with pytest.raises(TypeError, match="must return one bool"):
        scan(clipx.skip_if(PLAIN, clipx.SkipRule(lambda _: (), lambda n, _, s: (n, s))), [1])
