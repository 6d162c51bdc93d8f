"""`review` and the dry run, which judge a run and leave it alone."""

import dataclasses
import pickle

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from bowl import MOMENTUM, PILOT, START, STEPS, at, during, plan, resume, train
from support import NAN, array, assert_close, assert_same_bits, outline, scan

import clipx

NOISE = np.random.default_rng(0).normal(size=STEPS)
TROUBLED = (1 + 0.01 * NOISE) * during(50, 53, NAN) * during(100, 101, 90) * during(300, STEPS, 3)
DRY = clipx.autopilot(MOMENTUM, dry_run=True)


@pytest.mark.parametrize("given", [np.array, list, lambda x: pd.Series(x).fillna(np.inf), array])
def test_review_finds_each_kind_and_gives_its_numbers(given):
    bad, rise = clipx.review(given(TROUBLED))
    assert [(*outline(x), x.rule) for x in (bad, rise)] == [
        (50, 3, "nonfinite", "nonfinite_loss"),
        (300, 100, "diverged", "loss_rise"),
    ]
    assert_close([rise.level, rise.best], [3, 1], 0.05)
    assert rise.best < rise.threshold < rise.level and rise.snapshot_level is bad.level is None


@pytest.mark.parametrize(("last", "found"), [(1.05, []), (2.0, ["diverged"])])
def test_the_last_few_values_count_only_if_they_are_far_out(last, found):
    assert [x.kind for x in clipx.review(np.r_[1 + 0.01 * NOISE, [last] * 3])] == found


def test_review_agrees_with_a_dry_run():
    norms = during(20, 21, np.inf) * during(150, 152, 1e3) * during(200, 230, NAN)
    _, _, state = scan(clipx.autopilot(optax.identity(), dry_run=True), norms, value=TROUBLED)
    logged, reviewed = clipx.incidents(state), clipx.review(TROUBLED, norms)
    for ours, theirs in zip(logged, reviewed, strict=True):
        assert vars(ours) | {"leaves": ""} == pytest.approx(vars(theirs) | {"leaves": ""})
    assert len({x.rule for x in reviewed}) == 4


@pytest.mark.extended
def test_a_long_log_is_one_run():
    loss = np.ones(100_000)
    loss[2040:2100], loss[5000::500] = 5, np.inf
    found = clipx.review(loss)
    assert found[0].step == 2040 and [x.step for x in found[1:]] == list(range(5000, 100_000, 500))


def test_a_reward_is_judged_the_other_way_up():
    reward, policy = np.linspace(0, 10, STEPS) + 0.1 * NOISE, clipx.Policy(maximize=True)
    assert not clipx.review(reward, policy=policy)
    (drop,) = clipx.review(reward * during(300, STEPS, 0), policy=policy)
    assert drop.step == 300 and drop.level < drop.threshold < drop.best


@pytest.mark.parametrize(
    ("logs", "message"),
    [
        ([[]], "`loss` is empty"),
        ([1.0], r"one value for each step, got shape \(\)"),
        ([np.ones((4, 2))], r"got shape \(4, 2\)"),
        ([[[1], [1, 2]]], "`loss` must be one row of real numbers"),
        (["loss.csv"], "`loss` must be one row of real numbers"),
        ([{"loss": [1]}], "`loss` must be one row of real numbers"),
        ([np.ones(2, complex)], "complex"),
        ([[1, 2], [1]], "`loss` has 2 entries and `norm` 1"),
        ([[1, 2], [1, -1]], "`norm` cannot be negative"),
        ([np.broadcast_to(1.0, 10**7 + 1)], "10,000,001 entries"),
    ],
)
def test_a_bad_log_is_refused(logs, message):
    with pytest.raises(ValueError, match=message):
        clipx.review(*logs)


def test_odd_entries():
    assert [outline(x) for x in clipx.review([1, None, 1])] == [(1, 1, "nonfinite")]
    assert [x.kind for x in clipx.review([1.0] * 30 + [1e300] * 3)] == ["diverged"]


@pytest.mark.parametrize(
    "inputs",
    [plan(), plan(gain=during(150, STEPS, 80)), plan(factor=during(150, 151, NAN))],
    ids=["healthy", "diverging", "NaN"],
)
def test_a_dry_run_is_the_bare_optimizers(inputs):
    @jax.jit
    def bare(inputs):
        def step(carry, now):
            grads = jax.tree.map(lambda x: now[2] * (x - now[1]), carry[0])
            updates, state = MOMENTUM.update(grads, carry[1], gain=now[0])
            return (optax.apply_updates(carry[0], updates), state), carry[0]

        return jax.lax.scan(step, (START, MOMENTUM.init(START)), inputs)[1]

    (params, state), log = resume(DRY, (START, DRY.init(START)), inputs)
    assert_close(at(log["params"], slice(170)), at(bare(inputs), slice(1, 171)), 1e-4)
    assert log["pilot/applied"].all() and not clipx.was_skipped(state)
    assert bool(clipx.incidents(state)) == (not np.isfinite(params["a"]).all())
    if clipx.incidents(state):
        assert 150 <= clipx.incidents(state)[0].step <= 155 and not clipx.is_healthy(state)
        assert "turn `dry_run` off" in " ".join(clipx.summary(state, params).advice)
        with pytest.raises(clipx.NonFiniteGradientError, match="not protected"):
            clipx.raise_if_nonfinite(state, params)


def test_a_dry_run_changes_no_bit_keeps_no_snapshot_and_keeps_the_batch():
    adam, grads = optax.adam(0.1), array([1e4, NAN])
    tx = clipx.autopilot(adam, dry_run=True, keep=array(0))
    updates, state = jax.jit(tx.update)(grads, tx.init(grads), batch=array(7))
    expected = jax.jit(adam.update)(grads, adam.init(grads))
    assert_same_bits((updates, clipx.unwrap_state(state, expected[1])), expected)
    assert clipx.kept_batch(state) == 7 and "snapshot" not in str(jax.tree.structure(state))


def test_a_rewind_keeps_its_numbers():
    found = clipx.incidents(train(PILOT, plan(gain=during(150, 250, -0.5)))[1])[0]
    assert found.best < found.threshold < found.level and found.snapshot_level < found.level / 2
    assert f"{found.rule} (level {found.level:.4g}" in found.detail


def test_every_policy_gives_the_same_state():
    txs = (
        clipx.autopilot(MOMENTUM, policy=x)
        for x in (None, clipx.Policy(), clipx.Policy(patience=7))
    )
    first, *others = (jax.eval_shape(tx.init, START) for tx in txs)
    assert others == [first] * 2


def test_an_incident_shows_and_compares_all_its_fields():
    (incident,) = clipx.review([1, NAN])
    assert incident != dataclasses.replace(incident, rule="nonfinite_gradient")
    assert "rule='nonfinite_loss'" in repr(incident)
    assert pd.DataFrame([incident]).loc[0, "rule"] == "nonfinite_loss"
    assert {pickle.loads(pickle.dumps(incident))} == {incident}
    with pytest.raises(dataclasses.FrozenInstanceError):
        incident.rule = ""


def test_wrappers_without_a_log_name_their_rule_too():
    tx = clipx.record_history(clipx.skip_spikes(optax.identity(), window=4), 8)
    found = clipx.incidents(scan(tx, [1, 1, 1, 1, 1e9, 1, NAN])[2])
    assert [x.rule for x in found] == ["skip_spikes", "nonfinite_gradient"]


def test_the_reporter_tells_of_every_rewind(caplog):
    reporter, carry = clipx.Reporter(every=1), (START, PILOT.init(START))
    for _ in range(2):
        carry, _ = resume(PILOT, carry, plan(gain=during(110, 111, 1e9) * during(300, 301, 1e9)))
        reporter(carry[1])
    rewinds = [x for x in clipx.incidents(carry[1]) if x.kind == "rewind"]
    assert len(rewinds) == 4 and [x for x in caplog.messages if ": rewind;" in x] == [
        f"steps {x.step} to {x.step + x.length - 1}: rewind; {x.detail}" for x in rewinds
    ]


def test_the_verdict_counts_incidents_that_the_log_no_longer_holds():
    _, state, _ = train(PILOT, plan(factor=np.where(np.arange(STEPS) % 4 == 2, NAN, 1)))
    assert "after 100 incidents" in clipx.summary(state).facts[0][1]


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("dry_run", [False, True])
def test_every_option_keeps_its_types_under_strict_promotion(dry_run, wide, request):
    if wide:
        request.getfixturevalue("x64")
    policy = clipx.Policy(maximize=True, back_off=1.0 if wide else 0.5)
    tx = clipx.autopilot(optax.sgd(0.1), policy=policy, dry_run=dry_run)

    def update(state):
        return tx.update(START, state, START, value=1.0, value_fn=lambda p: p["a"].sum())[1]

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        state = jax.eval_shape(tx.init, START)
        assert jax.eval_shape(update, state) == state


def test_a_lucky_second_value_in_a_noisy_loss_is_no_best():
    assert not clipx.review(np.r_[2, 1e-3, NOISE**2])
