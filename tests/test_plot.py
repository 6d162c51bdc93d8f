import numpy as np
import optax
import pytest
from matplotlib import pyplot
from support import INF, NAN, array, assert_close, scan

import clipx

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
PLOTS = [clipx.plot.norms, clipx.plot.heatmap, clipx.plot.distribution]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def recorded(grads, steps=50):
    return scan(clipx.guard(optax.identity(), history=steps), grads)[2]


def test_norms_marks_each_kind_of_step():
    ax = clipx.plot.norms(recorded([0.5, 4, NAN, 0, INF, 0.25]))
    lines = {line.get_label(): line for line in ax.lines}
    assert_close(lines["norm"].get_ydata(), [0.5, 4, NAN, NAN, NAN, 0.25])
    marked = {key: list(lines[key].get_xdata()) for key in ("clipped", "NaN or Inf", "zero")}
    assert marked == {"clipped": [1], "NaN or Inf": [2, 4], "zero": [3]}
    assert set(lines["clip threshold"].get_ydata()) == {1}
    assert [segment[0, 0] for segment in ax.collections[0].get_segments()] == [2, 4]
    assert ax.get_yscale() == "log"


def test_heatmap_orders_and_joins_layers():
    grads = {f"layer{i}": {"b": [3 * i], "w": [4 * i]} for i in (10, 2, 1)}
    params = {key: {"b": 0.0, "w": 0.0} for key in grads}
    ax = clipx.plot.heatmap(recorded(grads), params, depth=1)
    assert [text.get_text() for text in ax.get_yticklabels()] == ["layer1", "layer2", "layer10"]
    assert_close(np.ravel(ax.collections[0].get_array()), [5, 10, 50])


def test_heatmap_of_a_long_run_keeps_single_steps_visible():
    norms = np.ones(5000)
    norms[1234], norms[4321] = 1e3, NAN
    ax = clipx.plot.heatmap(recorded(norms, 5000))
    cells, bad = (mesh.get_array() for mesh in ax.collections)
    assert cells.size <= 300 and cells.max() == 1e3 and bad.count() == 1
    assert 10 < ax.collections[0].norm.vmax < 1e3


def test_distribution_counts_every_step():
    ax = clipx.plot.distribution(recorded([0.5, 4, NAN, 0, INF, 0.25]))
    assert ax.patches[0].get_data().values.sum() == 3
    assert "1 zero, 2 NaN or Inf" in ax.patches[0].get_label()


@pytest.mark.parametrize("plot", PLOTS)
@pytest.mark.parametrize("norms", [[NAN, NAN], [0, 0], [1], [1e-15, INF, 3e38]])
def test_draws_on_the_given_axes_whatever_the_norms(plot, norms):
    figure, ax = pyplot.subplots()
    assert plot(recorded(norms), ax=ax) is ax
    figure.canvas.draw()
    assert np.isfinite([ax.get_xlim(), ax.get_ylim()]).all()


def test_leaf_names_stay_text():
    name = "$\\bad{$\n<b>"
    ax = clipx.plot.heatmap(recorded({name: [1]}), {name: 0.0})
    ax.figure.canvas.draw()  # As mathtext, this name would not parse.
    assert ax.get_yticklabels()[0].get_text() == r"\$\\bad{\$\n<b>"


@pytest.mark.parametrize("plot", PLOTS)
def test_empty_history(plot):
    with pytest.raises(ValueError, match="no step with a norm yet"):
        plot(clipx.guard(optax.identity(), history=5).init(array(0)))
