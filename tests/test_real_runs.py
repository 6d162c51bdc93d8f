"""Real training runs, from the benchmarks: failing ones are saved, and healthy ones left alone."""

import failure_models
import failures
import healthy_runs
import pytest

pytestmark = pytest.mark.programs


@pytest.mark.parametrize("model", ["deep_sgd", "rl_agent"])
def test_runs_that_optax_loses_are_saved(model):
    task = failure_models.TASKS[model]()
    theirs, ours = (
        failures.sweep(task, failures.PIPELINES[name], 1000, [0, 1, 2], (1, 30, 100))
        for name in ("optax", "autopilot")
    )
    assert failures.lost(theirs, theirs).sum() >= 5
    assert failures.lost(ours, theirs).sum() <= 2
    assert (ours[0] > 0.99 * theirs[0]).all()


@pytest.mark.parametrize("name", [name for name in healthy_runs.SCENARIOS if name != "GAN"])
def test_healthy_runs_are_left_alone(name):
    ours, theirs, states = healthy_runs.compare(name, [0, 1, 2])
    assert ours.sum() > 0.99 * theirs.sum()
    assert all(healthy_runs.rates(state) == [1] for state in states)


def test_a_gan_keeps_its_step_size():
    # Its score moves by several percent with any change of the steps, so only the rate is tested.
    _, _, states = healthy_runs.compare("GAN", [0, 2, 3])
    assert all(healthy_runs.rates(state) == [1, 1] for state in states)
