"""What was released keeps working. The fixtures were written by each release: never redo them."""

import functools
import json
import pickle
import shutil

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from catalog import build, parameters, stream
from flax import serialization
from support import ROOT, assert_close, assert_same_bits, run

import clipx

RELEASES = [ROOT / "tests" / "fixtures" / folder for folder in ("v1", "0.2", "0.3", "0.4", "0.5")]
V0_3, V0_4, V0_5 = RELEASES[2:]
NEW_METRICS = ["health/excess", "health/level"]


def entries(file):
    """Each release's folder, with each name and value in one of its files."""
    return [
        pytest.param(folder, name, value, id=f"{folder.name}-{name}")
        for folder in RELEASES
        for name, value in json.loads((folder / file).read_text()).items()
    ]


@functools.cache
def saved(folder):
    """The state of each transformation after its first three steps, from pickle and from Orbax."""
    pickled = pickle.loads((folder / "states.pickle").read_bytes())
    fresh = {name: build(name).init(parameters()) for name in pickled}
    with ocp.StandardCheckpointer() as checkpointer:
        # Without a target, Orbax would look for the very device that saved it.
        layout = checkpointer.metadata(folder / "orbax").item_metadata.tree
        target = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), layout)
        both = pickled, checkpointer.restore(folder / "orbax", target)
    return [clipx.upgrade(x, like=fresh) for x in both]


@pytest.mark.parametrize(("folder", "name", "keys"), entries("metric_keys.json"))
def test_a_released_state_opens_whole(folder, name, keys):
    tx, params, steps = build(name), parameters(), stream(name, parameters())
    data = (folder / f"{name}.msgpack").read_bytes()
    raw = serialization.msgpack_restore(data)
    restored = clipx.upgrade(raw, like=tx.init(params))
    added = [key for key in NEW_METRICS if "health/ok" in keys and key not in keys]
    if "health/ok" not in keys:  # Only the records of health and of the pilots have changed since.
        assert_same_bits(serialization.from_bytes(tx.init(params), data), restored)
    pickled, from_orbax = (states[name] for states in saved(folder))
    assert_same_bits(from_orbax, pickled)
    assert jax.eval_shape(lambda: pickled) == jax.eval_shape(tx.init, params)
    assert sorted(clipx.metrics(restored, params)) == sorted(keys + added)

    expected, unbroken = run(tx, steps, params)
    added = NEW_METRICS  # The running means start afresh.
    for state in jax.device_put(jax.device_get((restored, pickled))):
        updates, state = run(tx, steps[3:], params, state)
        assert_close(updates, expected[3:], 1e-4)
        readers = [clipx.metrics] + [clipx.history] * (
            name in ("record_history", "full_stack", "autopilot")
        )
        for reader in readers:
            ours, theirs = (
                {k: x for k, x in reader(y, params).items() if k not in added}
                for y in (state, unbroken)
            )
            assert_close(ours, theirs)


@pytest.mark.parametrize("folder", [V0_3, V0_4, V0_5], ids=lambda folder: folder.name)
def test_a_recovery_resumes_from_a_released_folder(folder, tmp_path):
    """It saved after three steps, and had been given one score."""
    tx, params = build("on_disk"), parameters()
    with ocp.CheckpointManager(shutil.copytree(folder / "recovery", tmp_path / "run")) as manager:
        recovery = clipx.Recovery(manager)
        restored = recovery.restore((params, tx.init(params)))
    assert (recovery.step, recovery.position, recovery.passed_over) == (3, 3, ())
    assert_same_bits(restored[1], saved(folder)[0]["on_disk"])


@pytest.mark.parametrize("folder", [V0_3, V0_4], ids=lambda folder: folder.name)
def test_a_recovery_resumes_from_a_released_folder_with_a_random_key(folder, tmp_path):
    tx, params = clipx.autopilot(optax.sgd(0.1), rewind="disk", history=0), jax.numpy.zeros(2)
    copy = shutil.copytree(folder / "recovery_with_key", tmp_path / "run")
    with ocp.CheckpointManager(copy) as manager:
        params, _, key = clipx.Recovery(manager).restore(
            (params, tx.init(params), jax.random.key(0))
        )
    assert key == jax.random.key(7) and params.tolist() == [1, 1]


def test_a_pickled_policy_opens():
    policy = pickle.loads((V0_3 / "policy.pickle").read_bytes())
    assert policy == clipx.Policy(back_off=0.5)
