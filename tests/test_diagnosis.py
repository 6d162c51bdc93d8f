"""Every reader renders one diagnosis, which says only what it has checked."""

import functools
import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from bowl import PILOT, START, STEPS, WATCHER, during, plan, resume, train
from flax import nnx
from support import NAN, array, run

import clipx

UNFIT = ("unsettled", "stalled", "collapsed", "diverged")


def words(x):
    return " ".join(str(x).split())


def raised(reader, *args):
    try:
        reader(*args)
    except (clipx.UnhealthyRunError, clipx.NonFiniteGradientError) as error:
        return error
    return None


def random_plan(rng):
    """Up to two faults, of which the last is often still under way at the end."""
    given = {"gain": 1.0, "target": 1.0, "factor": 1.0}
    faults = [("gain", 80), ("gain", -1), ("gain", 1e9), ("target", 4), ("factor", NAN)]
    for last in (rng.integers(60, 300), STEPS - rng.choice([1, 2, 4, 12, 25, 35, 80])):
        key, value = faults[rng.integers(len(faults))]
        if rng.random() < 0.8:
            given[key] = during(last, last + rng.choice([1, 15, 400]), value, given[key])
    return plan(**given)


@pytest.mark.parametrize("tx", [PILOT, WATCHER], ids=["rewinding", "watching"])
def test_no_reader_disagrees_with_another(tx):
    verdicts, quiet = set(), logging.Logger("quiet", logging.ERROR)
    for seed in range(40):
        (params, state), _ = resume(
            tx, (START, tx.init(START)), random_plan(np.random.default_rng(seed))
        )
        report, written = clipx.summary(state, params), []
        text, now, listed = words(report), clipx.metrics(state), clipx.incidents(state, params)
        verdicts.add(report.verdict)
        assert report.facts[0][1].startswith(report.verdict)
        assert bool(clipx.is_healthy(state)) == (report.verdict not in UNFIT), text

        error = raised(clipx.raise_if_unhealthy, state, params)
        reporter = clipx.Reporter(tolerate=10**6, logger=quiet, write=written.append)
        assert bool(raised(reporter.flush, state, params)) == bool(error), text
        if error:
            assert error.reason == report.verdict and report.advice[0] in str(error)
            assert error.step == int((re.findall(r"since step (\d+)", text) or [-1])[0])
        elif tx is WATCHER:
            assert report.verdict not in UNFIT[1:], text

        values, *events = written
        assert values == pytest.approx(
            {"step": STEPS - 1} | {k: float(x) for k, x in now.items()}, nan_ok=True
        )
        assert [(x["incident/step"], x["incident/kind"]) for x in events] == [
            (x.step, x.kind) for x in listed
        ]
        skipped = re.findall(rf"Skipped \[finite\] (\d+) of {STEPS}", text)
        assert skipped == [str(now["finite/bad_steps"])] * bool(now["finite/bad_steps"])
        assert "data change" not in text
        if tx is PILOT:
            rewinds = sum(x.kind == "rewind" for x in listed)
            said = re.findall(r"Rewinds \[rewind\] (\d+);.*? multiplied by (\S+)", text)
            assert said == [(str(rewinds), f"{now['rewind/rate_scale']:.2g}")] * bool(rewinds)
    assert len(verdicts) >= 5


@functools.cache
def walker(**settings):
    """Every update has the norm `rate`, against weights of norm 1, and the loss falls steadily."""

    def update(grads, state, params=None, *, rate, **_):
        return -rate * grads / jnp.linalg.norm(grads), state

    tx = clipx.autopilot(optax.GradientTransformationExtraArgs(lambda _: (), update), **settings)

    def step(carry, now):
        grads = 1e-3 * jax.random.normal(now[0], (100,))
        updates, state = tx.update(grads, carry[1], carry[0], value=now[1], rate=now[2])
        return (carry[0] + updates, state), None

    @jax.jit
    def walk(losses, rates):
        start, keys = jnp.full(100, 0.1), jax.random.split(jax.random.key(0), STEPS)
        return jax.lax.scan(step, (start, tx.init(start)), (keys, losses, rates))[0]

    return lambda *given: walk(*(array(np.broadcast_to(x, STEPS)) for x in given))


FALLING = 1 + 9 * np.exp(-np.arange(STEPS) / 100)


def test_large_updates_that_do_no_harm_get_a_remark_and_no_verdict():
    walk = walker(dry_run=True)
    report = clipx.summary(*walk(FALLING, 0.08)[::-1])
    assert report.verdict == "healthy" and not report.advice
    assert dict(report.facts)["Updates"].startswith("8 times their limit")
    assert "Updates" not in dict(clipx.summary(*walk(FALLING, 0.005)[::-1]).facts)


@pytest.mark.parametrize("tx", [PILOT, WATCHER], ids=["rewinding", "watching"])
def test_large_updates_that_do_harm_are_named_first(tx, caplog):
    (params, state), log = resume(tx, (START, tx.init(START)), plan(gain=during(150, STEPS, 62)))
    advice = clipx.summary(state, params).advice[0]
    assert "large updates harmed the run" in advice
    if tx is PILOT:
        divisor = float(re.search(r"trained well at up to (\S+) times less", advice)[1])
        assert 62 / divisor < 60 and 1 / divisor >= 0.95 * log["rewind/rate_scale"][250:].min()
    reporter = clipx.Reporter(every=1)
    reporter(state), reporter(state)
    assert caplog.messages.count(advice) == 1


@pytest.mark.parametrize(("end", "too_high"), [(170, False), (STEPS, True)])
def test_a_run_that_is_back_at_its_full_rate_is_not_told_that_it_is_too_high(end, too_high):
    (params, state), log = resume(
        PILOT, (START, PILOT.init(START)), plan(gain=during(150, end, 62))
    )
    assert log["rewind/rewinds"][-1] and (log["rewind/rate_scale"][-1] < 1) == too_high
    advice = clipx.summary(state, params).advice[0]
    assert advice.startswith("The learning rate is too high" if too_high else "For a while")


def test_updates_of_the_wrong_sign_are_not_put_on_the_rate_alone():
    (params, state), _ = resume(WATCHER, (START, WATCHER.init(START)), plan(gain=-0.3))
    report = clipx.summary(state, params)
    assert "check their sign" in report.advice[0] and "times less" not in words(report)


def test_a_shift_is_not_called_a_change_of_data_and_ends_with_the_rise():
    def scaled(first, last):
        """The loss is 300 times larger, and the steps are not. The momentum takes time to fade."""
        inputs = plan(factor=during(first, last, 300), gain=during(first, last + 15, 1 / 300))
        return clipx.summary(train(PILOT, inputs)[1])

    report = scaled(300, STEPS)
    assert "not rewound" in words(report) and "data change" not in words(report)
    assert report.verdict == "shifted"
    assert scaled(200, 260).verdict == "healthy"


def test_batch_statistics_that_were_not_passed_are_said_to_be_unseen():
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.BatchNorm(2, rngs=nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, clipx.autopilot(optax.sgd(1e-3), rewind=False), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean(m(x) ** 2))(model)
        optimizer.update(model, grads, value=loss)

    step(model, optimizer, jnp.eye(2))
    assert clipx.is_healthy(nnx.state((model, optimizer)))
    for x in (NAN, 1.0):
        step(model, optimizer, x * jnp.eye(2))
    report = clipx.summary(optimizer, nnx.state(model, nnx.Param))
    assert report.verdict == "recovered" and "BatchNorm" in dict(report.facts)["Not checked"]
    both = nnx.state((model, optimizer))
    assert not clipx.is_healthy(both)
    for report in (clipx.summary(both), clipx.summary(optimizer, nnx.state(model))):
        assert report.verdict == "diverged" and "clipx.carry" in report.advice[0]


def test_a_stall_that_apply_if_finite_hides_from_the_pilot_halts_the_run():
    tx = optax.apply_if_finite(clipx.autopilot(optax.sgd(0.1), rewind=False), 1000)
    _, state = run(tx, [array(1)] * 3 + [array(NAN)] * 12, array(1))
    error = raised(clipx.raise_if_unhealthy, state)
    assert (error.reason, error.step) == (clipx.summary(state).verdict, 3) == ("stalled", 3)
    assert not clipx.is_healthy(state) and "Remove `optax.apply_if_finite`" in str(error)


def test_a_nan_that_multi_steps_keeps_is_not_blamed_on_the_batch():
    tx = optax.MultiSteps(clipx.guard(optax.sgd(0.1)), 2)
    params, state = array([1, 1]), run(tx, [array([x, 1]) for x in (1, NAN, 1, 1, 1, 1)])[1]
    for text in (clipx.summary(state, params).advice[0], raised(clipx.raise_if_nonfinite, state)):
        assert "Use `clipx.accumulate`" in str(text) and "the batch" not in str(text)


def test_a_tiny_bfloat16_leaf_that_never_moves_and_frozen_layers_are_named():
    start = {"net": jnp.ones(4), "gain": jnp.full(3, 4, jnp.bfloat16), "frozen": jnp.ones(4)}
    grads = jax.tree.map(jnp.ones_like, start) | {"frozen": jnp.full(4, 2.5)}
    inner = optax.selective_transform(
        optax.adam(1e-3), freeze_mask={k: k == "frozen" for k in start}
    )

    def facts(**settings):
        tx = clipx.guard(inner, **settings)

        def step(carry, _):
            updates, state = tx.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        return dict(
            clipx.summary(*jax.lax.scan(step, (start, tx.init(start)), length=120)[0][::-1]).facts
        )

    told = facts()
    assert "'gain'" in told["Rounded away"]
    assert "'frozen'" in told["Not updated"] and f"{25 / 32:.0%}" in told["Not updated"]
    assert "Not updated" not in facts(mask={k: k != "frozen" for k in start})


@pytest.mark.parametrize(("skipped", "told"), [(10, True), (100, False)])
def test_weights_that_stand_still_since_most_steps_were_skipped_are_not_rounded_away(skipped, told):
    tx, start = clipx.guard(optax.adam(1e-3)), jnp.full(16, 4, jnp.bfloat16)

    def step(state, i):
        return tx.update(start * jnp.where(i < skipped, NAN, 1), state, start)[1], None

    state = jax.lax.scan(step, tx.init(start), jnp.arange(120))[0]
    assert ("Rounded away" in dict(clipx.summary(state, start).facts)) == told


def test_a_tracker_gets_each_incident_once_and_an_alarm_again_when_it_is_settled():
    written, inputs = [], plan(gain=during(STEPS - 5, STEPS, 1e3))
    reporter, carry = clipx.Reporter(every=1, write=written.append), (START, PILOT.init(START))
    for given in (plan(factor=during(50, 52, NAN)), inputs, plan(), plan()):
        carry, _ = resume(PILOT, carry, given)
        reporter(carry[1])
    kinds = [x["incident/kind"] for x in written if "incident/kind" in x]
    assert [x for x in kinds if x != "diverged"] == ["nonfinite", "rewind"]
    assert [x["step"] for x in written if "grad/norm" in x] == [399, 799, 1199, 1599]
    assert {type(x) for x in written[0].values()} == {int, float}
    with pytest.raises(TypeError, match="`write` must"):
        clipx.Reporter(write="wandb")


def test_a_tracker_gets_the_incidents_of_a_guard_from_its_history():
    written, grads = [], [array(x) for x in (1, NAN, 1, NAN, NAN, 1)]
    clipx.Reporter(write=written.append).flush(run(clipx.guard(optax.sgd(1), history=9), grads)[1])
    assert [x.get("incident/step") for x in written] == [None, 1, 3]
