"""Each rule of the policy, on scalars. One program serves every case, with a switch for each."""

import functools
import inspect
from unittest import mock

import jax
import numpy as np
import pytest
from support import NAN

import clipx
from clipx._pilot import policy
from clipx._pilot.policy import detector, rewinds, spikes
from clipx._pilot.policy.messages import Action, Look, Observation
from clipx._record.codes import Happening, Rule

STEPS = np.arange(600)
FALLING = 1 + 4 * np.exp(-STEPS / 40) + 0.02 * np.random.default_rng(0).normal(size=600)
RULES = {
    name: module
    for module in (spikes, detector, rewinds)
    for name, f in vars(module).items()
    if inspect.isfunction(f) and f.__module__ == module.__name__ and name[0] != "_"
    if inspect.signature(f).return_annotation is jax.Array and name != "wants_look"
}


def during(first, last, value, usual=1.0):
    return np.where((first <= STEPS) & (last > STEPS), value, usual)


@functools.partial(jax.jit, static_argnums=0)
def _play(settings, switches, stream):
    def switched(name):
        rule = getattr(RULES[name], name)
        return mock.patch.object(RULES[name], name, lambda *xs: rule(*xs) & switches[name])

    def step(memory, seen):
        return policy.decide.__wrapped__(settings, memory, seen)

    patches = [switched(name) for name in RULES]
    for patch in patches:
        patch.start()
    try:
        start = policy.Memory(detector.Track(), spikes.Usual(), rewinds.Plan())
        return jax.lax.scan(step, start, stream)[1]
    finally:
        mock.patch.stopall()


def play(without=None, settings=clipx.Policy(), **given):  # noqa: B008
    """The decisions on a healthy stream, but for the fields that are `given`."""
    look = Look()._asdict() | {"norm": 10, "ordinary": 1, "live": 1, "swappable": True}
    seen = {"loss": FALLING, "norm": 1, "finite": True, "live_rows": 1, "limit": 0}
    look |= {key[5:]: given.pop(key) for key in list(given) if key.startswith("look_")}

    def columns(values):
        arrays = {key: np.broadcast_to(x, STEPS.shape) for key, x in values.items()}
        return {k: x if x.dtype == bool else x.astype(np.float32) for k, x in arrays.items()}

    stream = Observation(
        STEPS.astype(np.int32), look=Look(**columns(look)), **columns(seen | given)
    )
    return jax.device_get(_play(settings, {name: name != without for name in RULES}, stream))


def story(decided):
    """The rules that refused steps, with their counts, and each alarm's rule and outcome."""
    codes, counts = np.unique(decided.refusal.rule[decided.refusal.rule != 0], return_counts=True)
    told = [f"{n} {Rule(code).name}" for code, n in zip(codes, counts, strict=True)]
    for i in np.flatnonzero(decided.outcome)[:1]:
        how = Action(decided.action[i]).name
        told.append(
            f"{Rule(decided.status.rule[i]).name} {how} {Happening(decided.outcome[i]).name}"
        )
    return ", ".join(told).lower()


RISEN = FALLING + during(300, 311, 1, 0)
HALF_DEAD = during(30, 600, 0.5)
CASES = {
    "norm_spike": ({"norm": during(300, 301, 30)}, "1 norm_spike"),
    "loss_spike": ({"loss": FALLING * during(300, 301, 30)}, "1 loss_spike"),
    "within_the_clip": ({"norm": during(300, 301, 30), "limit": 50}, ""),
    "recurs": ({"norm": np.where(STEPS % 50 == 25, 30, 1)}, "5 norm_spike"),
    "has_lasted": ({"norm": during(300, 600, 30 * (STEPS % 2))}, "32 norm_spike"),
    "rise": ({"loss": RISEN}, "loss_rise adopt rewind"),
    "stall": (
        {"loss": during(300, 350, NAN, FALLING)},
        "50 nonfinite_loss, stall swap_back data_change",
    ),
    "dead_layers": ({"live_rows": during(300, 316, 0.5)}, "dead_layers adopt rewind"),
    "resting": ({"live_rows": HALF_DEAD}, ""),
    "nonfinite_state": ({"look_spoiled": STEPS >= 300}, "nonfinite_state jump rewind"),
    "dying_units": (
        {"look_distance": 4, "look_live": during(300, 600, 0.3)},
        "dying_units jump rewind",
    ),
    "fast_weights": (
        {"look_distance": during(300, 600, 30, 0), "look_norm": during(300, 600, 30, 10)},
        "fast_weights jump rewind",
    ),
    "too_far_to_swap": ({"loss": RISEN, "look_swappable": False}, "loss_rise jump rewind"),
}


def test_a_healthy_stream_only_trains_and_saves():
    decided = play()
    assert set(decided.action) == {Action.TRAIN, Action.SAVE} and (decided.rate == 1).all()
    assert decided.status.fit.all() and not story(decided)


@pytest.mark.parametrize("name", RULES)
def test_a_rule_decides_its_case_and_is_missed_without_it(name):
    given, expected = CASES[name]
    assert story(play(**given)) == expected
    assert story(play(name, **given)) != expected


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("back_off", [0, 1.5, NAN, "half", None]),
        ("min_rate_scale", [0, 2, True]),
        ("max_rewinds", [-1, 2.5, None]),
        ("patience", [0, 1.5, 2**31]),
        ("sensitivity", [0, np.inf, [1, 2]]),
        ("spike_factor", [1, np.inf, False]),
        ("snapshot_every", [0, "20"]),
        ("maximize", [1, None]),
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


def test_the_settings_of_the_rate():
    settings = clipx.Policy(back_off=0.5, min_rate_scale=0.2, patience=30, snapshot_every=7)
    decided = play(settings=settings, look_spoiled=STEPS >= 300)
    assert np.allclose(decided.rate[decided.outcome != 0], [0.5, 0.25, 0.2, 0.2])
    assert decided.outcome[decided.outcome != 0][-1] == Happening.GAVE_UP
    assert np.flatnonzero(decided.action == Action.SAVE)[-1] < 300
    decided = play(settings=settings, loss=RISEN)
    assert 30 <= (decided.rate == 0.5).sum() <= 32 and decided.rate[-1] == 1
    assert np.diff(np.flatnonzero(decided.action == Action.SAVE)).min() == 7


def test_the_other_settings():
    settings = clipx.Policy(
        back_off=1.0, max_rewinds=2, sensitivity=0.2, spike_factor=None, maximize=True
    )
    assert not story(play(settings=settings, loss=-RISEN, norm=during(200, 201, 1e6)))
    decided = play(settings=settings, loss=-FALLING - during(300, 311, 9, 0))
    assert story(decided) == "loss_rise adopt rewind"
    assert np.allclose(decided.status.level[decided.alarm], -10, atol=0.1)
    decided = play(settings=settings, loss=-FALLING, look_spoiled=STEPS >= 300)
    assert decided.outcome[decided.outcome != 0].tolist() == [6, 6, 8] and (decided.rate == 1).all()
