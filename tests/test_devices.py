"""Starts the tests that need eight devices, or two processes."""

import concurrent.futures
import json
import socket

import pytest
from support import ROOT, python

pytestmark = pytest.mark.devices
FOLDER = ROOT / "tests" / "devices"


@pytest.mark.parametrize("file", sorted(path.name for path in FOLDER.glob("test_*.py")))
def test_on_eight_devices(file):
    done = python("-m", "pytest", "-q", FOLDER / file, JAX_NUM_CPU_DEVICES="8", JAX_PLATFORMS="cpu")
    assert " passed" in done.stdout


def test_a_nan_in_one_process_makes_both_skip():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def worker(index):
        # With a warm compilation cache, the two processes were seen to hang on jax 0.12.
        settings = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
        done = python(FOLDER / "worker.py", address, index, **settings)
        return json.loads(done.stdout.splitlines()[-1])

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, second = pool.map(worker, range(2))
    for mode in ("jit", "shard_map"):
        assert first[mode].pop("updates") == [[-1.5], [0]]
        assert second[mode].pop("updates") == [[-2], [0]]
        assert first[mode] == second[mode]
        assert first[mode]["norms"] == ["5.0", "nan"]
        assert first[mode]["metrics"]["finite/bad/w"] == "True"
        assert "from step 1" in first[mode]["error"] and "'w'" in first[mode]["error"]
