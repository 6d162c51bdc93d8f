"""What `Recovery` promises, whatever the manager's options and the order of events."""

import contextlib
import json
import os
import pathlib
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from bowl import kinds
from disk_run import ASCENT, between, error_of, fresh, opened, train
from support import INF, NAN, assert_same_bits

import clipx

POLICIES = ocp.checkpoint_managers
BEST = {"best_fn": lambda x: x["loss"], "best_mode": "min", "max_to_keep": 1}
RETENTION = [
    BEST,
    {"max_to_keep": 1},
    {"preservation_policy": POLICIES.CustomSteps([10**6])},
    BEST | {"keep_checkpoints_without_metrics": False},
    {"preservation_policy": POLICIES.EveryNSteps(200)},
    {},
]


def manager_of(folder, **options):
    options = ocp.CheckpointManagerOptions(**{"save_interval_steps": 50} | options)
    return ocp.CheckpointManager(folder, options=options)


@pytest.mark.parametrize(
    "seed", [0, 1, 3, *(pytest.param(x, marks=pytest.mark.extended) for x in (2, *range(4, 8)))]
)
def test_random_events_against_a_model_in_memory(seed, tmp_path):
    """The model is the state at each position, and the position of the last `save`."""
    rng, states, saved, last = np.random.default_rng(seed), {}, 0, ()
    options = RETENTION[seed % 6] | {"should_save_fn": lambda step, _: step % 50 == 0}
    options |= {"enable_async_checkpointing": bool(rng.integers(2))}
    options |= {"step_prefix": "run"} if rng.integers(2) else {}
    events = ["train", "train", "fail", "edit", "score", "save", "save", "restart", "restart"]
    gains, stack = {}, contextlib.ExitStack()
    for event in ["restart", "train", *rng.permutation(events), "save", "restart"]:
        if event == "restart":
            stack.close()
            recovery = clipx.Recovery(stack.enter_context(manager_of(tmp_path, **options)))
            state = recovery.restore(fresh())
            if states:
                assert recovery.position >= saved
                assert recovery.position == saved or last != "save"
                assert_same_bits(jax.device_get(state), states[recovery.position][0])
                assert (recovery.step, recovery.passed_over) == states[recovery.position][1:]
        elif event in ("edit", "save"):
            state = state | {"count": state["count"] + 1000 * (event == "edit")}
            state, saved = recovery.save(state, {"loss": rng.random()}), recovery.position
        elif event == "score":
            for score in (1, 1 + 10 * rng.integers(2)):
                recovery.report(score)
        else:
            start = recovery.position
            gains |= between(start + 5, start + 15, -5) if event == "fail" else {}
            for _ in range(rng.choice([22, 50, 110])):
                at, before = recovery.position, recovery.passed_over
                state = train(recovery, state, at + 1, gains, metrics={"loss": rng.random()})
                states[at + 1] = jax.device_get(state), recovery.step, recovery.passed_over
                if recovery.passed_over != before:  # It went back to weights that it had, unharmed.
                    back = recovery.passed_over[-1].start
                    assert any(np.array_equal(state["w"], x[0]["w"]) for x in states.values())
                    assert error_of(state) < 0.3 or back < 100
                    saved = recovery.position
        if event in ("restart", "edit", "save"):
            states[recovery.position] = jax.device_get(state), recovery.step, recovery.passed_over
        last = "save" if event in ("edit", "save") else event
    stack.close()


def test_a_second_save_of_a_step_replaces_the_first_with_its_metrics(tmp_path):
    with manager_of(tmp_path, **BEST) as manager:
        recovery = clipx.Recovery(manager)
        state = train(recovery, recovery.restore(fresh()), 50)
        state = recovery.save(state | {"w": -state["w"]}, {"loss": 1.0})
        assert manager.best_step() == 50
    with manager_of(tmp_path, **BEST) as manager:
        assert_same_bits(manager.restore(50, args=ocp.args.StandardRestore(fresh())), state)


def test_a_second_save_that_fails_leaves_the_first(tmp_path, monkeypatch):
    with manager_of(tmp_path, max_to_keep=1) as manager:
        recovery = clipx.Recovery(manager)
        state = recovery.save(train(recovery, recovery.restore(fresh()), 70))
        monkeypatch.setattr(manager, "save", lambda *_, **__: os.stat(tmp_path / "no disk"))
        with pytest.raises(FileNotFoundError):
            recovery.save(state | {"w": 2 * state["w"]})
    with opened(tmp_path) as recovery:
        assert_same_bits(recovery.restore(fresh()), state)


def test_a_copy_needs_no_link(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("not supported")

    monkeypatch.setattr(os, "link", refuse)
    with opened(tmp_path, keep=1) as recovery:
        state = train(recovery, recovery.restore(fresh()), 430)
        recovery.save(state)
    assert (copy := pathlib.Path(tmp_path, "clipx_kept", "400", "_CHECKPOINT_METADATA")).exists()
    assert copy.stat().st_nlink == 1


def test_of_two_runs_in_one_folder_the_second_to_save_is_stopped(tmp_path):
    with opened(tmp_path) as first, opened(tmp_path) as other:
        state = first.save(train(first, first.restore(fresh()), 10))
    with opened(tmp_path) as first, opened(tmp_path) as second:
        states = [train(x, x.restore(fresh()), n) for x, n in ((first, 20), (second, 30))]
        first.save(states[0])
        with pytest.raises(RuntimeError, match="Another run is saving"):
            second.save(states[1])
        state = first.save(train(first, states[0], 40))
    with opened(tmp_path) as other:
        assert_same_bits(other.restore(fresh()), state)


def test_a_weight_of_minus_infinity_is_neither_saved_nor_resumed(tmp_path):
    bad = fresh() | {"w": fresh()["w"].at[0].set(-INF)}
    with manager_of(tmp_path) as manager:
        recovery = clipx.Recovery(manager)
        recovery.restore(fresh())
        with pytest.raises(clipx.UnhealthyRunError, match="-Inf"):
            recovery.save(bad)
        manager.save(5, args=ocp.args.StandardSave(bad), force=True)
    with opened(tmp_path) as recovery:
        assert_same_bits(recovery.restore(fresh()), fresh())


def test_shapes_are_enough_to_resume(tmp_path):
    shapes = jax.eval_shape(fresh)
    with opened(tmp_path) as recovery:
        with pytest.raises(ValueError, match="has no checkpoint"):
            recovery.restore(shapes)
        state = recovery.save(train(recovery, recovery.restore(fresh()), 10))
    with opened(tmp_path) as recovery:
        assert_same_bits(recovery.restore(shapes), state)


@pytest.mark.parametrize("fault", ["rise", "trial", "won", "NaN"])
def test_a_preempted_run_keeps_its_position_and_gets_back_to_good_weights(
    fault, tmp_path, monkeypatch
):
    at = {"rise": 445, "trial": 462, "won": 465, "NaN": 425}[fault]
    monkeypatch.setattr(ocp.multihost, "reached_preemption", at.__eq__)
    with opened(tmp_path, keep=1) as recovery:
        state = train(recovery, recovery.restore(fresh()), at - 1, ASCENT)
        train(recovery, state | {"w": state["w"] * (NAN if fault == "NaN" else 1)}, at, ASCENT)
    with opened(tmp_path, keep=1) as recovery:
        state = recovery.restore(fresh())
        assert recovery.position == at
        state = train(recovery, state, at + 30)
    assert recovery.passed_over[0].start == 400 and "rewind" in kinds(state)
    assert error_of(state) < 0.2


def test_two_rewinds_far_apart_pass_over_no_batch_between_them(tmp_path):
    with opened(tmp_path) as recovery:
        train(recovery, recovery.restore(fresh()), 1000, ASCENT | between(830, 860, -5))
    first, second = recovery.passed_over
    assert first.start == 400 and first.stop < 500 and second.start == 800


def test_an_alarm_and_its_rewind_are_one_incident(tmp_path):
    with opened(tmp_path) as recovery:
        assert kinds(train(recovery, recovery.restore(fresh()), 500, ASCENT)) == ["rewind"]


def test_a_read_only_manager_does_not_warn_on_every_step(tmp_path, caplog):
    with opened(tmp_path) as recovery:
        recovery.restore(fresh())
    with manager_of(tmp_path, read_only=True) as manager:
        recovery = clipx.Recovery(manager)
        state = recovery.restore(fresh())
        caplog.clear()
        train(recovery, state, 30)
    assert not caplog.messages


@pytest.mark.parametrize(
    "options",
    [
        {"enable_background_delete": True},
        {"todelete_subdir": "trash", "max_to_keep": 1},
        {"step_prefix": "gpt2.small"},
        {"step_prefix": "run", "preservation_policy": POLICIES.CustomSteps([2])},
    ],
    ids=lambda x: list(x)[-1],
)
def test_saving_a_step_twice_under_unusual_options(options, tmp_path):
    state = fresh()
    for until in (2, 4, 4):
        with manager_of(tmp_path, save_interval_steps=2, **options) as manager:
            recovery = clipx.Recovery(manager)
            assert_same_bits(recovery.restore(fresh()), state)
            state = train(recovery, state, until)
            state = recovery.save(state | {"count": state["count"] + 1000})


def test_what_the_user_has_put_there_is_neither_used_nor_deleted(tmp_path):
    with manager_of(tmp_path, step_prefix="step", max_to_keep=1) as manager:
        recovery = clipx.Recovery(manager)
        state = recovery.save(train(recovery, recovery.restore(fresh()), 30))
    copies = [tmp_path / "best_30", tmp_path / "clipx_kept" / "step_30.bak"]
    for copy in copies:
        shutil.copytree(tmp_path / "step_30", copy)
    for until in (60, 60):
        with manager_of(tmp_path, step_prefix="step", max_to_keep=1) as manager:
            recovery = clipx.Recovery(manager)
            assert_same_bits(recovery.restore(fresh()), state)
            state = recovery.save(train(recovery, state, until))
    assert all(x.exists() for x in copies)


def test_the_users_own_saves_lose_no_item_and_evict_no_way_back(tmp_path):
    def save(number, state):
        items = {"state": ocp.args.StandardSave(state), "config": ocp.args.JsonSave({})}
        manager.save(number, args=ocp.args.Composite(**items), force=True)

    with manager_of(tmp_path, save_interval_steps=1000, max_to_keep=1) as manager:
        recovery = clipx.Recovery(manager, item="state")
        state = train(recovery, recovery.restore(fresh()), 400)
        save(400, state)
        recovery.save(state)
        assert (tmp_path / "400" / "config").exists()
        state = train(recovery, state, 425)
        save(425, state)
        assert "rewind" in kinds(train(recovery, state, 480, ASCENT))


def test_the_newest_save_counts_even_if_its_hosts_clock_is_behind(tmp_path):
    with opened(tmp_path) as recovery:
        state = recovery.save(train(recovery, recovery.restore(fresh()), 30))
    file = tmp_path / "30" / "_CHECKPOINT_METADATA"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"init_timestamp_nsecs": 1}))
    with opened(tmp_path) as recovery:
        assert_same_bits(recovery.restore(fresh()), state)
