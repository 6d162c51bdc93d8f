"""The policy on scalars. One program serves every case, with a switch for each of its parts."""

import functools
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import NAN

import clipx
from benchmarks.runs.ablation import PARTS, switched
from clipx._pilot import records
from clipx._pilot.policy import act, measures
from clipx._pilot.policy.memory import Action, Memory, Seen
from clipx._record.codes import Happening, Rule

STEPS = np.arange(3000)
NOISE = np.random.default_rng(0).normal(size=3000)
# The shape of a language model's curve.
FALLING = 2.5 + 8.5 * np.exp(-STEPS / 150) + 0.03 * NOISE
ORDINARY = {
    "loss": FALLING,  # That of the data, whatever the weights.
    "harm": 0.0,  # What a step at the full rate adds to the loss of the weights.
    "size": 0.002,  # Of such a step. The weights' norm is 1.
    "slope": 1.0,
    "dying": 0.0,  # The share of the units that such a step kills.
    "spoiled": False,
    "edit": 0.0,  # What the user's change of the weights, before this step, adds to their loss.
    "slack": 0.0,  # By how much the bound that is blame overstates the harm.
}


class Weights(NamedTuple):
    harm: Any = np.float32(0)
    units: Any = np.float32(1)


class Played(NamedTuple):
    found: Any
    memory: Any
    scale: Any
    harm: Any


def during(first, last, value, usual=1.0):
    return np.where((first <= STEPS) & (last > STEPS), value, usual)


def one_step(settings, carry, now):
    """A model in two numbers, and a mechanism for it."""
    (memory, scale, live, saved), where = carry, optax.tree.where
    live, finite = live._replace(harm=live.harm + now["edit"]), jnp.isfinite(now["loss"])
    rate = (measures.trains(memory) & finite) * act.probed(settings, memory, scale)
    seen = Seen(
        step=now["step"],
        loss=now["loss"] + live.harm,
        norm=jnp.float32(1),
        refused=~finite,
        alive=live.units,
        size=rate * now["size"],
        scale=act.probed(settings, memory, scale),
        slope=now["slope"],
        weights_norm=jnp.float32(1),
        blame=live.harm - saved.harm + now["slack"],
        spoiled=now["spoiled"] & measures.does(memory, Action.SAVE),
        edited=now["edit"] != 0,
    )
    saved = where(measures.saves(memory, seen), live, saved)
    live = where(measures.jumps(memory), saved, live)
    live = Weights(live.harm + rate * now["harm"], live.units * (1 - rate * now["dying"]))
    memory, found = act.step(settings, memory, seen, on_disk=False)
    scale = act.factor(settings, memory)
    return (memory, scale, live, saved), Played(found, memory, scale, live.harm)


@functools.partial(jax.jit, static_argnums=0)
def _play(settings, switches, stream):
    start = Memory(cut=np.float32(1)), np.float32(1), Weights(), Weights()
    with switched(switches):
        return jax.lax.scan(functools.partial(one_step, settings), start, stream)[1]


def play(without=None, settings=clipx.Policy(), steps=3000, **given):  # noqa: B008
    """What happens to a healthy run but for what is `given`."""
    stream = {key: np.broadcast_to(x, steps) for key, x in (ORDINARY | given).items()}
    stream = {key: x if x.dtype == bool else x.astype(np.float32) for key, x in stream.items()}
    stream["step"] = np.arange(steps, dtype=np.int32)
    return jax.device_get(_play(settings, {name: name != without for name in PARTS}, stream))


def story(without=None, **given):
    """How the first two troubles ended, and what became of the learning rate."""
    found, _, scale, _ = play(without, **given)
    ends = np.flatnonzero(found.outcome)[:2]
    told = [f"{Rule(found.rule[i]).name} {Happening(found.outcome[i]).name}" for i in ends]
    return ", ".join(told + ["slowed"] * int(scale[-1] < 1)).lower()


JOLT = during(1500, 1501, 0.3, 0)
FLAT = 0.7 + 0.05 * NOISE
WARMING = {"size": 0.1 * np.minimum(STEPS / 2000, 1), "harm": during(1000, 1010, 0.03, 0)}
CASES = {
    "blame": ({"loss": FALLING + during(1500, 3000, 1, 0)}, "loss_rise data_change"),
    "the faded gradient": (
        {"size": 0.03, "dying": during(300, 400, 0.01, 0)},
        "dying_units rewind, slowed",
    ),
    "the second noise after large steps": (
        {"loss": 0.7 + 0.05 * (-1) ** STEPS + during(900, 950, 0.15, 0), "size": 0.1, "slack": 1.0},
        "",
    ),
    "the promise in the margin": (
        {"loss": FALLING + during(1500, 1560, 0.15, 0), "slope": 200.0, "slack": 1.0},
        "",
    ),
    "the level's catching up": (
        {"loss": FALLING + during(1500, 3000, 30, 0), "slack": 3.0},
        "loss_rise data_change",
    ),
    "the bound on the noise": (
        {
            "loss": FALLING + during(1500, 1538, 1e12 * (2 + NOISE), 0),
            "slack": during(1500, 1538, 1e13, 0),
        },
        "loss_rise rewind",
    ),
    "the bound on the largest size": (
        {"size": during(2700, 2701, 1e6, 0.002), "harm": during(2700, 2701, 9, 0)},
        "fast_weights rewind",
    ),
    "the lifting of a hold": (
        {"size": 0.1, "loss": FLAT, "harm": during(300, 301, 9, 0)},
        "fast_weights rewind",
    ),
}


def test_a_healthy_stream_only_trains_and_saves():
    found, memory, scale, _ = play()
    assert set(memory.action) == {Action.TRAIN, Action.SAVE} and (scale == 1).all()
    assert found.fit.all() and not story()


@pytest.mark.parametrize("name", PARTS)
def test_a_part_decides_its_case_and_is_missed_without_it(name):
    given, expected = CASES[name]
    assert story(**given) == expected != story(name, **given)


@pytest.mark.parametrize("size", [0.1, 1e3])
@pytest.mark.parametrize("loss", [FALLING, FLAT, 0.001 * NOISE - 0.02])
def test_the_size_of_a_step_alone_causes_nothing(size, loss):
    assert not story(size=size, loss=loss, slope=200.0)


def test_after_a_rewind_the_steps_are_held_to_their_limit_as_the_warm_up_goes_on():
    assert story(**WARMING) == "fast_weights rewind, slowed"
    assert np.allclose(play(**WARMING).scale[2100:] * 0.1, 0.7 * 0.01)


def test_a_first_rewind_at_ordinary_steps_cuts_nothing_and_a_second_does():
    assert (play(harm=JOLT).scale == 1).all()
    found, _, scale, _ = play(harm=JOLT + np.roll(JOLT, 200))
    assert np.allclose(scale[found.outcome == Happening.REWIND], [1, 0.3]) and scale[-1] == 1


def test_limit_updates_holds_every_step_to_the_limit():
    scale = play(settings=clipx.Policy(limit_updates=True), size=0.5).scale
    assert np.allclose(scale * 0.5, 0.01)


def test_an_edit_is_kept_unless_it_wrecks_the_run():
    assert story(edit=during(1505, 1506, 0.9, 0)) == "loss_rise data_change"
    assert story(edit=during(1505, 1506, 40, 0)) == "loss_rise data_change"
    for step in range(1500, 1522):  # Wherever it falls between two snapshots.
        found, _, scale, harm = play(edit=during(step, step + 1, 900, 0))
        assert found.rule[found.outcome != 0].tolist() == [Rule.WEIGHTS_EDITED]
        assert harm[-1] == 0 and (scale == 1).all()


@pytest.mark.parametrize("over", [1, 100, 600])
def test_a_small_lasting_rise_is_taken_back(over):
    found, _, scale, harm = play(harm=during(1800, 1800 + over, 0.3 / over, 0))
    (rewinds,) = np.nonzero(found.outcome == Happening.REWIND)
    assert len(rewinds) and rewinds.min() > 1800
    assert harm[rewinds[0] + 1] < 0.075 and scale[-1] == 1 and harm[-1] < 0.15


def test_most_of_a_slow_drift_is_taken_back():
    assert play(harm=during(1400, 2900, 1.5 / 1500, 0)).harm[-1] < 0.3


def test_a_huge_first_loss_hides_no_later_rise():
    loss = 0.07 + 400 * np.exp(-STEPS / 20) + 0.003 * NOISE
    assert story(loss=loss, harm=during(1500, 1501, 4, 0)) == "loss_rise rewind"


def test_a_late_rise_of_three_percent_counts():
    steps, noise = np.arange(20_000), np.random.default_rng(1).normal(size=20_000)
    loss = 1.96 + 10 * np.exp(-steps / 300) + 0.01 * noise
    assert play(steps=20_000, loss=loss, harm=0.06 * (steps == 19_000)).harm[-1] == 0


@pytest.mark.parametrize("bad", [NAN, 4.0, 1e4])
def test_a_burst_of_bad_data_is_not_put_on_the_weights(bad):
    for length in range(8, 20):
        burst = (STEPS % 503 >= 300) & (300 + length > STEPS % 503)
        found, _, scale, _ = play(loss=np.where(burst, bad + FALLING, FALLING))
        assert Happening.REWIND not in found.outcome and (scale == 1).all()


def test_long_bursts_of_nan_batches_never_lower_the_rate():
    found, _, scale, _ = play(loss=np.where(STEPS % 200 >= 140, NAN, FALLING))
    assert (scale == 1).all() and Happening.GAVE_UP not in found.outcome


@pytest.mark.extended
def test_rare_incidents_do_not_add_up():
    steps, noise = np.arange(10**5), np.random.default_rng(1).normal(size=10**5)
    loss, blows_up = 2.5 + 8.5 * np.exp(-steps / 150) + 0.03 * noise, steps % 10_000 // 6 == 900
    found, _, scale, harm = play(steps=10**5, loss=loss, harm=10.0 * blows_up)
    assert (found.outcome == Happening.REWIND).sum() == (found.outcome != 0).sum() == 10
    assert harm[-1] == 0 and (scale == 1).all()


def test_an_explosion_is_not_learned_as_noise():
    wild = np.exp(np.clip(STEPS - 1500, 0, 300) / 6 * np.abs(NOISE).clip(0, 1.5))
    assert 1500 < np.flatnonzero(play(loss=FALLING * wild).found.rule)[0] <= 1540


@pytest.mark.parametrize("seed", range(8))
def test_a_run_is_never_fit_from_its_rise_to_the_end_of_its_rewind(seed):
    rng = np.random.default_rng(seed)
    trouble = during(start := rng.integers(900, 1500), start + (over := rng.integers(1, 200)), 1, 0)
    harm, size = trouble * rng.uniform(1, 9) / over, 0.002 + trouble * (seed % 2) / 20
    found = play(harm=harm, size=size).found
    ends = np.flatnonzero(found.outcome == Happening.REWIND)
    assert len(ends) and not any(found.fit[i - 4 : i + 3].any() for i in ends)


def test_the_memory_is_saved_at_fixed_places_and_a_fresh_one_is_all_zeros():
    numbered = jax.tree.unflatten(jax.tree.structure(Memory()), np.arange(1, 37, dtype=np.float32))
    vector = np.asarray(records.packed(numbered))
    assert vector.tolist() == [*range(1, 37), *[0] * 28]
    assert records.unpacked(0 * vector) == Memory() and records.unpacked(vector).cut == 34


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("back_off", [0, 1.5, NAN, "half", None]),
        ("min_rate_scale", [0, 2, True]),
        ("max_rewinds", [-1, 2.5, None]),
        ("patience", [0, 1.5, 2**31]),
        ("max_update_ratio", [0, None]),
        ("sensitivity", [0, np.inf, [1, 2]]),
        ("snapshot_every", [0, "20"]),
        ("maximize", [1, None]),
        ("limit_updates", [1, None]),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, bad):
    for value in bad:
        with pytest.raises((TypeError, ValueError), match=f"`{name}` must"):
            clipx.Policy(**{name: value})


def test_a_policy_is_small_frozen_and_passed_as_one():
    assert len(inspect.signature(clipx.Policy).parameters) <= 10
    assert {clipx.Policy(back_off=jax.numpy.float32(0.5))} == {clipx.Policy(back_off=0.5)}
    with pytest.raises(AttributeError):
        clipx.Policy().back_off = 1.0
    with pytest.raises(TypeError, match="`policy` must be"):
        clipx.check_health(policy={"back_off": 0.5})


@pytest.mark.extended
def test_the_settings_of_the_rate():
    settings = clipx.Policy(back_off=0.5, min_rate_scale=0.2, patience=30, snapshot_every=30)
    found, _, scale, _ = play(settings=settings, spoiled=STEPS >= 300)
    assert np.allclose(scale[found.outcome != 0], [1, 0.5, 0.25, 0.2, 0.2])
    assert found.outcome[found.outcome != 0][-1] == Happening.GAVE_UP
    _, memory, scale, _ = play(settings=settings, harm=JOLT + np.roll(JOLT, 100))
    assert 4 * 30 <= (scale == 0.5).sum() <= 4 * 30 + 5 and scale[-1] == 1
    assert np.diff(np.flatnonzero(memory.action[:1500] == Action.SAVE)).min() == 30


@pytest.mark.extended
def test_the_other_settings():
    settings = {"back_off": 1.0, "max_rewinds": 2, "max_update_ratio": 1.0, "sensitivity": 0.15}
    given = {"settings": clipx.Policy(**settings, maximize=True), "loss": -FALLING, "size": 0.1}
    assert not story(**given, harm=-JOLT, slack=9.0)
    assert story(**given, harm=-10 * JOLT, slack=9.0) == "loss_rise rewind"
    found, _, scale, _ = play(**given, spoiled=STEPS >= 300)
    assert found.outcome[found.outcome != 0].tolist() == [6, 6, 8] and (scale == 1).all()


def test_one_huge_step_is_unfit_before_any_loss_shows_it():
    found = play(size=during(500, 501, 1.0, 0.002)).found
    assert found.fit[499] and not found.fit[500] and found.fit[501:].all() and not found.rule.any()
