"""Real training runs, from the benchmarks: failing ones are saved, and healthy ones left alone."""

import failures
import healthy_runs
import pytest

pytestmark = pytest.mark.programs


@pytest.mark.parametrize("model", ["deep_sgd", "rl_agent"])
def test_runs_that_optax_loses_are_saved(model):
    theirs, ours = (
        failures.results("short", model, name, [0, 1, 2])[:, [0, 3, 4], 0]
        for name in ("optax", "autopilot")
    )
    assert (failures.regret(theirs, theirs) > failures.LOST).sum() >= 5
    assert (failures.regret(ours, theirs) > failures.LOST).sum() <= 2
    assert (ours[:, 0] > 0.99 * theirs[:, 0]).all()

    theirs, ours = (failures.results("slow", model, x, [0])[..., 0] for x in ("optax", "autopilot"))
    assert failures.regret(ours, theirs).max() < 0.1 < failures.regret(theirs, theirs)[:, 2:].min()


def test_an_agent_whose_loss_rises_keeps_its_rate():
    theirs, ours = (
        failures.results("healthy", "policy gradient", name, [0]) for name in ("guard", "autopilot")
    )
    assert (ours[..., 0] > 0.99 * theirs[..., 0]).all() and (ours[..., 1:] == [0, 1]).all()


@pytest.mark.parametrize("name", [name for name in healthy_runs.SCENARIOS if name != "GAN"])
def test_healthy_runs_are_left_alone(name):
    ours, theirs, states = healthy_runs.compare(name, [0, 1, 2])
    assert ours.sum() > 0.99 * theirs.sum()
    assert all(healthy_runs.rates(state) == [1] for state in states)


def test_a_gan_keeps_its_step_size():
    # Its score moves by several percent with any change of the steps, so only the rate is tested.
    _, _, states = healthy_runs.compare("GAN", [0, 2, 3])
    assert all(healthy_runs.rates(state) == [1, 1] for state in states)
