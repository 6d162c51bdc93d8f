"""`metrics`, `reset_metrics`, `was_skipped` and `raise_if_nonfinite`."""

import pickle

import jax
import jax.numpy as jnp
import optax
import pytest
from support import NAN, array, assert_close, assert_same_bits, once, run

import clipx

PLAIN = optax.identity()
PARAMS = {"a": array([0]), "b": array([0]), "c": array([0])}


def steps(*rows):
    return [{key: array([x]) for key, x in zip("abc", row, strict=True)} for row in rows]


def test_keys_of_guard():
    state = clipx.guard(PLAIN).init({"enc": [{"kernel": array(0)}]})
    assert set(clipx.metrics(state, {"enc": [{"kernel": 0.0}]})) == {
        *("grad/norm", "grad/norm/enc/0/kernel"),
        *("finite/ok", "finite/bad_steps", "finite/streak", "finite/longest_streak"),
        *("finite/streak_start", "finite/bad/enc/0/kernel"),
        *("clip/clipped", "clip/clipped_steps", "clip/clip_rate"),
        *("clip/norm", "clip/clipped_norm", "clip/threshold"),
    }
    assert clipx.metrics(optax.adam(0.1).init(PARAMS)) == {}


def test_repeated_names_are_numbered_in_pipeline_order():
    parts = [part for _ in range(6) for part in (clipx.report_norms(), optax.scale(2.0))]
    found = clipx.metrics(once(optax.chain(*parts), array(1))[1])
    assert_close(found, {"grad/norm": 1} | {f"grad_{i + 1}/norm": 2**i for i in range(1, 6)})


def test_leaves_that_would_share_a_name_stay_apart():
    grads = {"a": {"b": array(1)}, "a/b": array(2)}
    found = clipx.metrics(once(clipx.report_norms(), grads)[1], grads)
    assert (found["grad/norm/a/b"], found["grad/norm/a/b_2"]) == (1, 2)


def test_metrics_outlive_a_donated_state():
    tx = clipx.report_norms()
    _, state = once(tx, array(3))
    found = clipx.metrics(state, array(0))
    jax.jit(tx.update, donate_argnums=1)(array(5), state)
    assert_close(found, {"grad/norm": 3, "grad/norm/root": 3})


def test_reset_clears_counters_and_keeps_what_was_learned():
    tx = clipx.guard(optax.adam(0.1), clipx.zclip(warmup=2))
    _, state = run(tx, [array(x) for x in (1, 1.1, 50, NAN)])
    reset = jax.jit(clipx.reset_metrics)(state)
    clipx.raise_if_nonfinite(reset)
    found = clipx.metrics(reset)
    assert [found[k] for k in ("clip/clipped_steps", "finite/bad_steps")] == [0, 0]
    updates, after = run(tx, [array(50)], state=reset)
    assert_same_bits(updates, run(tx, [array(50)], state=state)[0])
    assert clipx.metrics(after)["clip/clip_rate"] == 1


def test_was_skipped_inside_jit():
    tx = clipx.guard(PLAIN)
    skipped = jax.jit(lambda g: clipx.was_skipped(tx.update(g, tx.init(g))[1]))
    assert [skipped(array(x)) for x in (1, NAN)] == [False, True]
    with pytest.raises(ValueError, match="Nothing in `state` skips"):
        clipx.was_skipped(clipx.check_finite().init(PARAMS))


def test_a_burst_between_two_polls_is_found():
    rows = [(1, 1, 1), (1, NAN, 1), *[(NAN, NAN, 1)] * 3, (1, 1, 1), (1, 1, NAN), (1, 1, 1)]
    _, state = run(clipx.guard(PLAIN), steps(*rows))
    clipx.raise_if_nonfinite(state, PARAMS, tolerate=4)
    with pytest.raises(clipx.NonFiniteGradientError) as caught:
        clipx.raise_if_nonfinite(state, PARAMS, tolerate=3)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.step, error.length, error.leaves, error.protected) == (1, 4, ("b", "a"), True)
    for part in ("4 steps in a row", "from step 1", "since ended", "leaves: 'b'", "Try:"):
        assert part in str(error)


@pytest.mark.parametrize(
    ("tx", "protected"),
    [
        (clipx.check_finite(), False),
        (optax.chain(clipx.check_finite(), clipx.guard(PLAIN)), True),
        (clipx.skip_spikes(clipx.guard(PLAIN)), True),
    ],
)
def test_says_whether_the_weights_were_protected(tx, protected):
    with pytest.raises(clipx.NonFiniteGradientError) as caught:
        clipx.raise_if_nonfinite(run(tx, steps((NAN, 1, 1)))[1], PARAMS)
    assert caught.value.protected is protected
    assert ("were not protected" in str(caught.value)) is not protected


def test_message_stays_short_and_names_stay_text():
    grads = {f"layer\n{i}": array(NAN) for i in range(300)}
    with pytest.raises(clipx.NonFiniteGradientError, match="and 295 more") as caught:
        clipx.raise_if_nonfinite(once(clipx.check_finite(), grads)[1], grads)
    assert len(caught.value.leaves) == 300
    assert len(str(caught.value).splitlines()) == 4
    assert "forward pass" in str(caught.value)


def test_names_the_run_of_an_ensemble():
    tx = clipx.guard(PLAIN)
    state = jax.vmap(lambda g: tx.update(g, tx.init(g))[1])(array([1, NAN, 1]))
    with pytest.raises(clipx.NonFiniteGradientError, match="in run 1 of 3"):
        clipx.raise_if_nonfinite(state)


def test_misuse():
    with pytest.raises(ValueError, match="Nothing in `state` checks finiteness"):
        clipx.raise_if_nonfinite(clipx.clip_by_global_norm(1.0).init(PARAMS))
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(clipx.raise_if_nonfinite)(clipx.guard(PLAIN).init(PARAMS))


@pytest.mark.parametrize("reader", [clipx.raise_if_nonfinite, clipx.history, clipx.summary])
def test_host_readers_make_one_transfer_of_the_records_alone(reader, monkeypatch):
    params, fetched, get = jnp.ones(10_000), [], jax.device_get
    _, state = once(clipx.accumulate(clipx.guard(optax.adam(0.1), history=4), 1), params)

    def spy(tree):
        if sizes := [x.size for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]:
            fetched.append(sum(sizes))
        return get(tree)

    monkeypatch.setattr(jax, "device_get", spy)
    reader(state, params)
    assert len(fetched) == 1 and fetched[0] < 200


def test_steps_that_apply_if_finite_hides_are_seen():
    tx = optax.apply_if_finite(clipx.guard(optax.adam(0.1), history=4), 100)
    _, state = run(tx, [array(x) for x in (1, 1, NAN, NAN)])
    assert clipx.was_skipped(state) and "2 of 4 steps" in str(clipx.summary(state))
    with pytest.raises(clipx.NonFiniteGradientError, match="apply_if_finite") as caught:
        clipx.raise_if_nonfinite(state, array(0), tolerate=1)
    assert (caught.value.step, caught.value.length) == (2, 2)
    _, state = run(tx, [array(1)], state=state)
    assert not clipx.was_skipped(state)
    clipx.raise_if_nonfinite(state, tolerate=2)
    with pytest.raises(clipx.NonFiniteGradientError, match="since ended"):
        clipx.raise_if_nonfinite(state)


def test_a_history_around_apply_if_finite_keeps_its_columns():
    inner = optax.apply_if_finite(clipx.guard(PLAIN), 100)
    _, state = run(clipx.record_history(inner, 4), [array(x) for x in (1, 2, NAN)])
    assert (
        state.statistics["rows"].shape
        == clipx.guard(PLAIN, history=4).init(array(0)).statistics["rows"].shape
    )
    assert_close(clipx.history(state)["grad/norm"], [1, 2, 2])


def test_many_leaves_need_no_program_with_an_output_for_each(monkeypatch):
    params = {f"leaf{i}": array(i) for i in range(1000)}
    state = clipx.report_norms().init(params)
    monkeypatch.setattr(jnp, "unstack", None)
    found = clipx.metrics(state, params)
    assert len(found) == 1001 and isinstance(found["grad/norm/leaf999"], jax.Array)


def test_runs_that_all_end_in_nan_are_told_apart():
    tx = clipx.record_history(clipx.report_norms(), 4)

    def two_steps(first):
        return tx.update(array(NAN), tx.update(first, tx.init(first))[1])[1]

    found = clipx.history(jax.vmap(two_steps)(array([1, 2])))
    assert_close(found, {"step": [0, 1], "grad/norm": [[1, NAN], [2, NAN]]})


def test_fields_that_share_a_name_with_optax_can_be_fetched():
    def theirs(path, _):
        return not any(getattr(key, "name", "") in ("record", "statistics") for key in path)

    plateau = clipx.dynamic_loss_scale(optax.contrib.reduce_on_plateau()).init(array(0))
    assert optax.tree.get(plateau, "scale", filtering=theirs) == 1
    lbfgs = clipx.accumulate(optax.lbfgs(), 2).init(array([0]))
    assert optax.tree.get(lbfgs, "value", filtering=theirs) == jnp.inf
