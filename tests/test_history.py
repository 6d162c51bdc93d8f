import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas
import pytest
from catalog import parameters, stream
from support import NAN, array, assert_close, run, scan

import clipx

PLAIN = optax.identity()


@pytest.mark.parametrize("size", [1, 4, 6, 10])
def test_holds_the_last_steps_of_every_metric(size):
    params = parameters()
    tx = clipx.guard(optax.adam(0.1), clipx.clip_by_leaf_norm(1.0), history=size)
    state, update, seen = tx.init(params), jax.jit(tx.update), []
    assert len(clipx.history(state, params)["step"]) == 0
    for step, grads in enumerate(stream("guard", params)):
        _, state = update(grads, state, params)
        seen.append(clipx.metrics(state, params) | {"step": step})
    expected = {key: np.array([row[key] for row in seen[-size:]]) for key in seen[0]}
    found = clipx.history(state, params)
    assert_close(found, expected, 0)
    assert all(found[key].dtype == x.dtype for key, x in expected.items())
    assert pandas.DataFrame(found).shape == (min(size, 6), len(expected))


def test_skipped_steps_are_included():
    _, _, state = scan(clipx.record_history(clipx.skip_spikes(PLAIN, window=4), 9), [1, 2, 99, NAN])
    found = clipx.history(state)
    assert_close(found["spike/norm"], [1, 2, 99, NAN])
    assert found["spike/skipped"].tolist() == [False, False, True, True]


def test_large_counts_stay_exact():
    tx = clipx.guard(PLAIN, history=2)
    state = clipx.wrap_state((), tx.init(array(0)), step=2**24 + 1)
    found = clipx.history(run(tx, [array(NAN)], state=state)[1])
    assert found["step"].tolist() == found["finite/streak_start"].tolist() == [2**24 + 1]


def test_buffer_is_updated_in_place():
    tx, grads = clipx.guard(PLAIN, history=100_000), jnp.ones(3)
    state = tx.init(grads)
    memory = jax.jit(tx.update, donate_argnums=1).lower(grads, state).compile().memory_analysis()
    size = state.statistics["rows"].nbytes
    assert memory.alias_size_in_bytes >= size
    assert memory.temp_size_in_bytes < size / 100


@pytest.mark.parametrize("reader", [clipx.history, clipx.plot.norms, clipx.plot.heatmap])
def test_errors_say_what_to_add(reader):
    with pytest.raises(ValueError, match=r"no clipx records.*clipx\.guard"):
        reader(optax.adam(0.1).init(array(0)))
    with pytest.raises(ValueError, match=r"no history.*history=1000"):
        reader(clipx.guard(PLAIN).init(array(0)))


def test_nothing_to_record():
    with pytest.raises(ValueError, match="records no metrics"):
        clipx.record_history(PLAIN, 5).init(array(0))


def test_a_streak_that_a_reset_has_cleared_is_no_incident():
    tx, params = clipx.guard(optax.sgd(0.1)), jnp.ones(())
    _, state = tx.update(params * jnp.nan, tx.init(params))
    assert [x.length for x in clipx.incidents(state)] == [1]
    assert not clipx.incidents(clipx.reset_metrics(state))
