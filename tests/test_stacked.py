"""With `stacked=`, a scanned model gives the results and the keys of the unrolled one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from catalog import CLIPS, make, stream, taking
from support import NAN, array, assert_close, once, random_like, run

import clipx

STACKED = {"head": False, "layers": True}
SHAPES = {"bias": jnp.ones((3, 2)), "gain": jnp.ones(3), "kernel": jnp.ones((3, 4, 2))}
PARAMS = random_like({"head": jnp.ones((2, 2)), "layers": SHAPES}, 7)


def unrolled(tree):
    return tree | {"layers": {key: list(x) for key, x in tree["layers"].items()}}


@pytest.mark.parametrize(
    "name", taking("stacked", [*CLIPS, "report_norms", "skip_spikes", "autopilot"])
)
@pytest.mark.extended
def test_equals_the_unstacked_model(name):
    steps = stream(name, PARAMS, bad=False)
    steps[-1]["layers"]["gain"] = steps[-1]["layers"]["gain"].at[1].set(jnp.nan)
    updates, state = run(make(name, stacked=STACKED), steps, PARAMS)
    expected, plain = run(make(name), list(map(unrolled, steps)), unrolled(PARAMS))
    assert_close(list(map(unrolled, updates)), expected, 1e-4)
    found = clipx.metrics(plain, unrolled(PARAMS))
    assert_close(clipx.metrics(state, PARAMS), found)
    assert_close(jax.jit(lambda s: clipx.metrics(s, PARAMS, stacked=STACKED))(state), found)


@pytest.mark.usefixtures("all_paths")
def test_leaf_norms_give_a_vector():
    found = clipx.leaf_norms(PARAMS, stacked=STACKED)
    assert_close(unrolled(found), jax.tree.map(jnp.linalg.norm, unrolled(PARAMS)))


def test_a_clip_inside_guard_inherits_it():
    tx = clipx.guard(optax.identity(), clipx.clip_by_leaf_norm(0.1), stacked=STACKED)
    expected, _ = run(clipx.clip_by_leaf_norm(0.1), [unrolled(PARAMS)])
    assert_close(unrolled(run(tx, [PARAMS])[0][0]), expected[0])


def test_traced_metrics_ask_for_it():
    with pytest.raises(ValueError, match="pass the same `stacked=`"):
        jax.jit(clipx.metrics)(clipx.report_norms(stacked=STACKED).init(PARAMS), PARAMS)


def test_a_jitted_clip_is_traced_again_for_other_inherited_settings():
    clip = clipx.adaptive_grad_clip(0.5)
    clip = clip._replace(update=jax.jit(clip.update))
    weights, grads = array([[3, 4], [0, 1]]), array([[30, 40], [0, 20]])
    for stacked, axis in ((None, 0), (True, 1), (None, 0)):
        updates, _ = once(clipx.guard(optax.identity(), clip, stacked=stacked), grads, weights)
        assert_close(updates, oracle.unit_clip(np.asarray(grads), np.asarray(weights), axis, 0.5))


def test_a_masked_out_scalar_need_not_be_stacked():
    tx = clipx.guard(optax.identity(), stacked=True, mask={"layers": True, "gain": False})
    steps = [{"layers": array([[3], [4]]), "gain": array(x)} for x in (NAN, 7)]
    updates, state = run(tx, steps)
    assert_close(
        updates, [{"layers": [[0], [0]], "gain": 0}, {"layers": [[0.6], [0.8]], "gain": 7}]
    )
    assert clipx.metrics(state, steps[0])["grad/norm/layers/1"] == 4


@pytest.mark.usefixtures("all_paths")
@pytest.mark.parametrize("name", ["clip_by_leaf_norm", "adaptive_grad_clip", "autopilot"])
def test_layers_on_the_second_axis_give_what_those_on_the_first_give(name):
    def swapped(tree):
        return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)

    params = random_like({"bias": jnp.ones((3, 2)), "kernel": jnp.ones((3, 40, 20))}, 7)
    steps = stream(name, params, bad=False)
    expected, plain = run(make(name, stacked=True), steps, params)
    updates, state = run(make(name, stacked=1), swapped(steps), swapped(params))
    # A GPU sums in another order, and momentum cancels terms of 0.1, whose spacing is 7e-9.
    assert_close(swapped(updates), expected, 1e-4, 1e-8)
    assert_close(clipx.metrics(state, params), clipx.metrics(plain, params), 1e-4)


@pytest.mark.parametrize("axis", [-1, 2])
def test_an_axis_that_a_leaf_lacks_is_refused(axis):
    with pytest.raises(ValueError, match=f"'w', which has no axis {axis}"):
        clipx.report_norms(stacked=axis).init({"w": jnp.ones((2, 2))})
