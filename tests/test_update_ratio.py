"""`clip_update_ratio`, against a float64 oracle."""

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from support import INF, NAN, array, assert_close, assert_same_bits, once, run

import clipx

TX, WEIGHTS = clipx.clip_update_ratio(), array([30, 0, 40])


def scale_of(state):
    return clipx.metrics(state)["update/rate_scale"]


@pytest.mark.parametrize("seed", range(5))
def test_random_schedules(seed):
    rng = np.random.default_rng(seed)
    sizes = (
        np.sin(np.linspace(0.01, 3.1, 150)) * 10 ** rng.uniform(-1, 2) * rng.lognormal(0, 0.5, 150)
    )
    stream = (sizes[:, None] * rng.normal(size=(150, 3))).astype(np.float32)
    updates, state = run(TX, list(stream), WEIGHTS)
    expected, scales = zip(
        *oracle.clip_update_ratio(stream.astype(float), WEIGHTS, 0.01), strict=True
    )
    assert_close(updates, list(expected), 1e-4)
    assert_close(scale_of(state), scales[-1], 1e-4)
    assert np.linalg.norm(updates, axis=1).max() <= 0.5 * (1 + 1e-6)


def test_small_updates_keep_their_bits_and_one_outlier_leaves_no_trace():
    small = array([0.1, 1e-40, 0.2])
    updates, state = run(TX, [small] * 50 + [array([0, 3e38, 3e38])] + [small], WEIGHTS)
    assert_same_bits(updates[:50] + updates[51:], [small] * 51)
    assert_close(updates[50], [0, 0.5**1.5, 0.5**1.5])
    assert scale_of(state) == 1


def test_a_schedule_keeps_its_shape_and_growing_weights_do_not_loosen_the_limit():
    _, state = run(TX, [array([5, 0, 0])] * 300, WEIGHTS)
    assert_close(scale_of(state), 0.1, 1e-3)
    assert_close(run(TX, [array([0.5, 0, 0])], 100 * WEIGHTS, state)[0], [[0.05, 0, 0]], 1e-3)


@pytest.mark.parametrize("bad", [NAN, INF])
def test_a_bad_update_passes_through_and_teaches_nothing(bad):
    good = [array([5, 0, 0])] * 30
    updates, state = run(TX, [*good, array([bad, 0, 0]), *good], WEIGHTS)
    assert not np.isfinite(updates[30]).all()
    assert_same_bits(state.statistics, run(TX, good * 2, WEIGHTS)[1].statistics)


@pytest.mark.parametrize(
    ("params", "stacked", "norm"),
    [
        ({"w": jnp.full((100, 4), 1e-3), "b": jnp.zeros(4)}, None, 10),
        ({"w": jnp.zeros((4, 25, 25))}, True, 10),
        ({"b": jnp.zeros(4)}, None, 1),
        ({"w": array([3, 4]), "mask": array([-1e9, -INF])}, None, 5),
    ],
    ids=["small matrix", "stacked", "zeros", "mask"],
)
def test_the_first_norm_is_at_least_ordinary_and_leaves_constants_out(params, stacked, norm):
    updates = {key: jnp.ones_like(x) for key, x in params.items()}
    _, state = once(clipx.clip_update_ratio(stacked=stacked), updates, params)
    assert_close(clipx.metrics(state)["update/threshold"], 0.01 * norm)


def test_a_limit_that_starts_at_zero_does_not_stop_the_run():
    tx = clipx.clip_update_ratio(lambda step: 0.01 * step)
    assert_close(run(tx, [array([0.1, 0, 0])] * 2, WEIGHTS)[0], [[0, 0, 0], [0.1, 0, 0]])


def test_misuse():
    with pytest.raises(ValueError, match="`max_ratio` must be"):
        clipx.clip_update_ratio(0)
    with pytest.raises(ValueError, match="clip_update_ratio needs it"):
        TX.update(WEIGHTS, TX.init(WEIGHTS))
