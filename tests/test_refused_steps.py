"""The inner optimizer never sees the values of a refused step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest
from support import INF, NAN, array, assert_close, assert_same_bits, once, python, run

import clipx

WRAPPERS = {
    "guard": lambda inner: clipx.guard(inner, 10.0),
    "check_updates": lambda inner: clipx.guard(inner, 10.0, check_updates=True),
    "skip_nonfinite": clipx.skip_nonfinite,
    "skip_spikes(guard)": lambda inner: clipx.skip_spikes(clipx.guard(inner, 10.0)),
    "loss scale": lambda inner: clipx.dynamic_loss_scale(inner, initial=1.0),
    "skip(accumulate)": lambda inner: clipx.skip_nonfinite(clipx.accumulate(inner, 1)),
    "accumulate(guard)": lambda inner: clipx.accumulate(clipx.guard(inner, 10.0), 1),
}
wrappers = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


@pytest.mark.extended
def test_an_infinite_gradient_does_not_hang_an_svd():
    code = """
import faulthandler, jax, jax.numpy as jnp, optax.contrib, clipx
faulthandler.dump_traceback_later(120, exit=True)
tx, params = clipx.guard(optax.contrib.galore(1e-2, rank=1)), jnp.ones((3, 3))
for update in (tx.update, jax.jit(tx.update)):
    print(update(params.at[0, 0].set(jnp.inf), tx.init(params), params)[0].any())
"""
    assert python("-c", code).stdout.split() == ["False", "False"]


@wrappers
@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_the_optimizer_gets_neither_a_bad_gradient_nor_its_loss(wrap, jit):
    seen = []

    def spy(grads, value):
        seen.append([*np.asarray(grads), float(value)])
        return grads

    inner = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda g, s, p=None, *, value: (jax.pure_callback(spy, g, g, value), s)
    )
    tx = wrap(inner)
    for grads, loss, expected in (([NAN, 5], NAN, [0, 0]), ([3, 4], 2.0, [3, 4])):
        updates, _ = jit(tx.update)(array(grads), tx.init(array(grads)), value=loss)
        assert_close(updates, expected)
    assert {tuple(values) for values in seen} - {(0, 0, 0)} == {(3, 4, 2)}


def test_a_refused_spike_is_withheld_too():
    seen = []

    def update(grads, state, params=None):
        jax.debug.callback(lambda x: seen.append(float(x)), grads, ordered=True)
        return grads, state

    tx = clipx.skip_spikes(optax.GradientTransformation(lambda _: (), update), window=4)
    run(tx, [array(x) for x in (1, 1, 1e30)])
    jax.effects_barrier()
    assert seen == [1, 1, 0]


@wrappers
@pytest.mark.parametrize(
    "optimizer", [pytest.param(optax.sgd, marks=pytest.mark.extended), optax.adam]
)
def test_a_skipped_step_leaves_meta_gradients_alone(wrap, optimizer):
    def last_weight(build, targets, weight, rate):
        tx = build(optimizer(rate))

        def step(carry, target):
            updates, state = tx.update(carry[0] - target, carry[1], carry[0])
            return (carry[0] + updates, state), None

        return jax.lax.scan(step, (weight, tx.init(weight)), array(targets))[0][0]

    start = array(1), array(0.5)
    expected = jax.grad(last_weight, (2, 3))(lambda tx: tx, [2, 3], *start)
    if optimizer is optax.sgd:
        assert expected[0] == 0.25
    assert_close(
        jax.grad(last_weight, (2, 3))(wrap, [INF, 2, NAN, 3], *start), expected, 1e-3, 1e-6
    )


@pytest.mark.extended
def test_meta_gradients_outside_jit():
    def last_weight(weight, rate, targets):
        tx = clipx.guard(optax.adam(rate), 10.0)
        state = tx.init(weight)
        for target in targets:
            updates, state = tx.update(weight - target, state)
            weight += updates
        return weight

    for mode in (jax.grad, jax.jacfwd):
        slopes = [mode(last_weight, (0, 1))(1.0, 0.5, t) for t in ([NAN, 2, 3], [2, 3])]
        assert_close(*slopes, 1e-4)


@pytest.mark.parametrize("closed_over", [False, True])
def test_state_in_a_ref_is_refused(closed_over):
    ref = jax.new_ref(array(0))

    def update(grads, state, params=None):
        (ref if closed_over else state)[...] += grads
        return grads, state

    inner = optax.GradientTransformation(lambda _: () if closed_over else ref, update)
    with pytest.raises(ValueError, match=r"jax\.Ref"):
        tx = clipx.skip_nonfinite(inner)
        state = tx.init(array(0))
        jax.jit(lambda grads: tx.update(grads, state)[0])(array(NAN))
    assert ref[...] == 0


def test_a_replaced_update_of_accumulate_is_the_one_that_runs():
    inner = clipx.accumulate(optax.identity(), 2)

    def doubled(grads, *args, **extra):
        return inner.update(2 * grads, *args, **extra)

    tx = clipx.skip_nonfinite(inner._replace(update=jax.jit(doubled)))
    assert_close(run(tx, [array(x) for x in (1, NAN, 3)])[0], [0, 0, 4])


def test_an_integer_state_that_becomes_a_float_is_refused():
    inner = optax.GradientTransformation(lambda _: 0, lambda g, total, p=None: (g, total + g))
    with pytest.raises(ValueError, match="would be truncated"):
        once(clipx.guard(inner), array(0.5))


def test_mechanize_in_bfloat16_under_the_loss_scale():
    params, inner = array([1, 2], jnp.bfloat16), optax.contrib.mechanize(optax.sgd(0.1))
    updates, _ = run(clipx.dynamic_loss_scale(inner, initial=1.0), [params] * 3, params)
    assert_same_bits(updates, run(inner, [array([1, 2])] * 3, array([1, 2]))[0])


@pytest.mark.parametrize(("factor", "expected"), [(2.0, -2.0), (NAN, 0.0), (INF, 0.0)])
def test_a_bfloat16_step_has_the_derivative_of_plain_sgd_or_none(factor, expected):
    tx = clipx.skip_nonfinite(optax.sgd(2.0))

    def update(offset):
        grads = (offset + array([factor])).astype(jnp.bfloat16)
        return tx.update(grads, tx.init(grads))[0].astype(jnp.float32)[0]

    value, slope = jax.jit(jax.value_and_grad(update))(0.0)
    assert (value, slope) == (2 * expected, expected)


def test_an_optimizer_may_read_its_rate_from_a_ref():
    @jax.jit
    def update(gradient):
        rate = jax.new_ref(jnp.float32(0.5))
        tx = clipx.guard(optax.scale_by_schedule(lambda _: -rate[...]), clip=None)
        return tx.update(gradient, tx.init(gradient))[0]

    assert (update(3.0), update(NAN)) == (-1.5, 0)
    assert (jax.grad(update)(3.0), jax.grad(update)(NAN)) == (-0.5, 0)
