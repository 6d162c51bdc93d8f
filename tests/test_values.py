"""The user's own values, and what moved first."""

import jax
import numpy as np
import optax
import pytest
from matplotlib import pyplot
from support import NAN, array, once, scan

import clipx
from clipx._readers.history import fetch_timelines
from clipx._readers.rows import Namer
from clipx._reports.onset import moved_first

STEPS = np.arange(200)
ODD = ["count", "norm", "a/b:c", "<b>$x$"]


def recorded(norms, **values):
    tx = clipx.guard(optax.chain(clipx.report_values(*values), optax.adam(0.1)), history=200)
    return scan(tx, norms, values=values)[2]


def test_they_reach_every_reader_under_any_name():
    values, written = {name: (i + 1.0) * STEPS for i, name in enumerate(ODD)}, []
    state = recorded(np.ones(200), **values)
    clipx.Reporter(write=written.append).flush(state)
    for name, x in values.items():
        assert np.array_equal(clipx.history(state)[f"values/{name}"], x)
        assert clipx.metrics(state)[f"values/{name}"] == written[0][f"values/{name}"] == x[-1]
    ax = clipx.plot.values(state)
    assert sorted(line.get_ydata()[-1] for line in ax.lines) == [199, 398, 597, 796]
    ax.figure.canvas.draw()
    pyplot.close("all")
    assert optax.tree.get(state, "count") == 200
    assert dict(clipx.summary(state).facts)["Norm"].startswith("p10 1,")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (None, "got `values=None`.* with 'kl'"),
        ({}, "lacks 'kl'"),
        ({"kl": 1, "KL": 1}, "not told of 'KL'"),
        ({"kl": array([1, 2])}, r"values\['kl'\]"),
    ],
)
def test_a_missing_or_unknown_name_is_refused(values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        once(clipx.report_values("kl"), array(1), values=values)


@pytest.mark.parametrize("names", [(), ("",), ("kl", "kl"), (["kl"],)])
def test_bad_names_are_refused(names):
    with pytest.raises((TypeError, ValueError), match="name"):
        clipx.report_values(*names)


def test_a_plot_needs_them_inside_the_history():
    tx = optax.chain(clipx.report_values("kl"), clipx.guard(optax.identity(), history=4))
    with pytest.raises(ValueError, match="inside the `guard`"):
        clipx.plot.values(once(tx, array(1), values={"kl": 1.0})[1])


@pytest.mark.parametrize("seed", range(5))
def test_the_summary_says_what_moved_first_and_passes_over_noise_and_trends(seed):
    rng = np.random.default_rng(seed)
    first, second, third = np.sort(rng.choice(np.arange(100, 180, 5), 3, replace=False))
    norms = {x: rng.lognormal(0, 0.2, 200) for x in ("calm", "wild")}
    norms["wild"] *= np.where(second <= STEPS, 50, 1)
    norms["calm"][190:] = NAN
    noise = rng.normal(size=(4, 200))
    state = recorded(
        norms,
        kl=noise[0] + 30 * (third <= STEPS),
        entropy=noise[1] - 30 * (first <= STEPS),
        flat=noise[2],
        trend=noise[3] + STEPS,
    )
    facts = dict(clipx.summary(state, jax.tree.map(lambda x: x[0], norms)).facts)
    assert [x.split(",")[0] for x in facts["Moved first, by step 190"].splitlines()] == [
        f"step {first}: 'values/entropy'",
        f"step {second}: the gradient of 'wild'",
        f"step {third}: 'values/kl'",
    ]


@pytest.mark.parametrize(("onset", "moved"), [(50, []), (60, [60])])
def test_what_moved_after_the_onset_did_not_move_first(onset, moved):
    state = scan(clipx.guard(optax.sgd(0.1), history=100), np.repeat([1.0, 99.0], [60, 20]))[2]
    ((_, timeline),) = fetch_timelines(state, "summary")
    assert [x.step for x in moved_first(timeline, Namer(None), onset, 80)] == moved
