"""`apply_gradients`, and the fp8 scales that Flax keeps beside the parameters."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen
from flax.training.train_state import TrainState
from support import NAN, array, assert_close, assert_same_bits

import clipx

FP8, SGD = "_overwrite_with_gradient", optax.sgd(0.1, 0.9)
DENSE = linen.Dense(2, dot_general_cls=linen.Fp8DotGeneralOp)


def fp8_state(tx):
    return TrainState.create(
        apply_fn=None, params=DENSE.init(jax.random.key(0), jnp.ones((1, 2))), tx=tx
    )


def gradient(state, x):
    return jax.grad(lambda params: DENSE.apply(params, jnp.full((1, 2), x)).sum())(state.params)


@jax.jit
def step(state, x):
    return clipx.apply_gradients(state, gradient(state, x))


def amax(state):
    (scales,) = state.params[FP8].values()
    return scales["input_amax_history"]


def test_the_loss_reaches_the_optimizer():
    state = TrainState.create(
        apply_fn=None, params={"w": array(0)}, tx=clipx.skip_spikes(SGD, window=4)
    )
    for loss in (1.0, 1.0, 99.0):
        before, state = state, jax.jit(clipx.apply_gradients)(state, {"w": array(1)}, value=loss)
    assert clipx.was_skipped(state) and state.step == 3
    assert_same_bits(state.params, before.params)


@pytest.mark.parametrize("tx", [SGD, clipx.guard(SGD)])
def test_a_good_step_is_that_of_flax(tx):
    state = fp8_state(tx)
    assert_close(step(state, 3.0), state.apply_gradients(grads=gradient(state, 3.0)))


def test_a_skipped_step_holds_back_the_fp8_scales():
    state = step(fp8_state(clipx.guard(SGD)), 3.0)
    assert_same_bits(step(state, NAN).params, state.params)
    everything = clipx.SkipRule(lambda _: (), lambda norm, loss, same: (norm >= 0, same))
    state = fp8_state(clipx.skip_if(SGD, everything))
    assert_same_bits(step(state, 3.0).params, state.params)


@pytest.mark.parametrize("accumulate", [clipx.accumulate, optax.MultiSteps])
def test_a_window_keeps_its_largest_amax(accumulate):
    state = step(step(fp8_state(accumulate(clipx.guard(SGD), 2)), 400.0), 20.0)
    assert amax(state)[0] == 400
    assert amax(step(state, 5.0))[0] == 5


def test_readers_take_parameters_with_fp8_scales():
    state = step(fp8_state(clipx.guard(SGD)), 3.0)
    for read in (clipx.metrics, jax.jit(clipx.metrics)):
        assert_close(read(state, state.params), clipx.metrics(state, state.params["params"]))


def test_something_else_is_refused():
    with pytest.raises(TypeError, match="must be a Flax TrainState"):
        clipx.apply_gradients({}, {})
