"""Figures of a recorded history. They need matplotlib, which is imported on first use."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import numpy as np

from clipx._base import validate
from clipx._base.types import PyTree
from clipx._readers.history import Timeline, fetch_timeline
from clipx._readers.rows import Namer, quoted
from clipx._record.fields import Fields
from clipx._record.find import RecordView

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["distribution", "heatmap", "norms"]

_NORM, _LIMIT, _CLIPPED, _BAD, _ZERO = "#2166ac", "#444444", "#e08214", "#d7191c", "#d9d9d9"
_MOST_LABELS = 32
_MOST_COLUMNS = 300  # A column narrower than a pixel may not be drawn at all.


def norms(state: PyTree, *, ax: Axes | None = None) -> Axes:
    """The global norm and each threshold over time, with clipped and skipped steps marked.

    A log scale has no place for NaN, Inf or zero, so they are marked on its top and bottom edges.
    """
    timeline = fetch_timeline(state, "plot.norms")
    found, measured = _source(timeline, per_leaf=False)
    ax, steps, values = _axes(ax), timeline.steps, found.norm.astype(np.float64)
    shown = measured & _loggable(values)
    line = np.where(shown, values, np.nan)
    ax.plot(steps[measured], line[measured], ".-", color=_NORM, lw=1, ms=2, label="norm")
    clipped = np.zeros(len(steps), bool)
    for record, reached in timeline.records():
        if record.has(Fields.clipped):
            clipped |= reached & record.clipped
        if (limit := _global_threshold(record, reached)) is not None:
            style = ":" if record.skips else "--"
            label = f"{_label(record.name)} threshold"
            ax.plot(steps[reached], limit, style, color=_LIMIT, lw=1, label=label)
    if (clipped & shown).any():
        ax.plot(steps[clipped], line[clipped], ".", color=_CLIPPED, ms=4, label="clipped")

    edge: dict[str, Any] = {"transform": ax.get_xaxis_transform()}
    if (skipped := timeline.skipped).any():
        ax.vlines(steps[skipped], 0, 1, color=_BAD, alpha=0.25, lw=1, label="skipped", **edge)
    for marked, height, marker, color, label in (
        (measured & ~np.isfinite(values), 0.98, "x", _BAD, "NaN or Inf"),
        (measured & (values == 0), 0.02, "v", _LIMIT, "zero"),
    ):
        if marked.any():
            heights = np.full(marked.sum(), height)
            ax.plot(steps[marked], heights, marker, color=color, ms=5, label=label, **edge)
    if not shown.any():
        ax.set_ylim(0.1, 10)
    ax.set(yscale="log", xlabel="step", ylabel="gradient norm")
    _legend(ax)
    return ax


def heatmap(
    state: PyTree, params: PyTree = None, *, depth: int | None = None, ax: Axes | None = None
) -> Axes:
    """Each leaf's norm by step, layers in natural order. NaN and Inf are red, and zero is grey.

    With `depth`, leaves that share the first `depth` parts of their names are joined in one row.
    In a long history, a column covers several steps and shows the worst of them.
    """
    timeline = fetch_timeline(state, "plot.heatmap")
    _source(timeline, per_leaf=True)
    if (rows := timeline.rows(Namer(params))) is None:
        raise ValueError("The recorded tree has no leaves to plot.")
    row_names, row_norms, measured = rows
    depth = None if depth is None else validate.size("depth", depth, 1)
    groups: dict[str, list[int]] = {}
    for i, name in enumerate(row_names):
        groups.setdefault("/".join(name.split("/")[:depth]), []).append(i)
    names, steps = sorted(groups, key=_natural), timeline.steps[measured]
    squares = row_norms[measured] ** 2
    grid = np.sqrt([squares[:, groups[name]].sum(1) for name in names])
    firsts = np.arange(0, len(steps), -(-len(steps) // _MOST_COLUMNS))
    grid = np.maximum.reduceat(grid, firsts, axis=1)

    ax = _axes(ax, height=2 + 0.14 * min(len(names), _MOST_LABELS))
    from matplotlib import colormaps, colors

    usable = grid[_loggable(grid)]
    # Capped, so that one huge spike does not flatten everything else into one colour.
    low, usual, high = np.percentile(usable, [1, 90, 100]) if usable.size else (1, 1, 1)
    scale = colors.LogNorm(low / 1.1, min(high, 100 * usual) * 1.1)
    palette = colormaps["viridis"].with_extremes(bad=_ZERO)
    edges = np.append(steps[firsts], steps[-1] + 1) - 0.5, np.arange(len(names) + 1) - 0.5
    cells = np.ma.masked_where(~_loggable(grid), grid)
    mesh = ax.pcolormesh(*edges, cells, norm=scale, cmap=palette, rasterized=True)
    bad = np.ma.masked_where(np.isfinite(grid), np.ones(grid.shape))
    ax.pcolormesh(*edges, bad, cmap=colors.ListedColormap([_BAD]), rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, extend="both", label="norm (red: NaN or Inf)")
    ticks = range(0, len(names), -(-len(names) // _MOST_LABELS))
    ax.set_yticks(ticks, [_label(names[i]) for i in ticks], fontsize="x-small")
    ax.set(xlabel="step", ylim=(len(names) - 0.5, -0.5))
    return ax


def distribution(state: PyTree, *, bins: int = 50, ax: Axes | None = None) -> Axes:
    """A histogram of the global norm, with its median and the latest threshold."""
    timeline = fetch_timeline(state, "plot.distribution")
    found, measured = _source(timeline, per_leaf=False)
    bins = validate.size("bins", bins, 1)
    ax, values = _axes(ax), found.norm[measured].astype(np.float64)
    usable = values[_loggable(values)]
    low, high = (usable.min(), usable.max()) if usable.size else (1, 1)
    label = f"{usable.size:,} steps"
    if usable.size < values.size:
        label += (
            f"\n(and {(values == 0).sum():,} zero, {(~np.isfinite(values)).sum():,} NaN or Inf)"
        )
    edges = np.geomspace(low / 1.1, high * 1.1, bins + 1)
    ax.stairs(np.histogram(usable, edges)[0], edges, fill=True, color=_NORM, label=label)
    if usable.size:
        ax.axvline(float(np.median(usable)), color=_CLIPPED, lw=1, label="median")
    for record, reached in timeline.records():
        limit = _global_threshold(record, reached)
        if limit is not None and np.isfinite(limit[-1]):
            style, label = ":" if record.skips else "--", f"{_label(record.name)} threshold"
            ax.axvline(limit[-1], color=_LIMIT, ls=style, lw=1, label=label)
    ax.set(xscale="log", xlabel="gradient norm", ylabel="steps")
    _legend(ax)
    return ax


def _axes(ax: Axes | None, height: float = 3.2) -> Axes:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("clipx.plot needs matplotlib: `pip install matplotlib`.") from error
    return pyplot.subplots(figsize=(8, height), layout="constrained")[1]


def _source(timeline: Timeline, *, per_leaf: bool) -> tuple[RecordView, np.ndarray]:
    source = timeline.with_norms(per_leaf=per_leaf)
    if source is None:
        raise ValueError("The history holds no such norms. Add `clipx.report_norms()` inside it.")
    if not source[1].any():
        raise ValueError("The history holds no step with a norm yet. Pass the state after one.")
    return source


def _global_threshold(record: RecordView, reached: np.ndarray) -> np.ndarray | None:
    """A record's limit on the global norm where it was reached, with NaN where there was none."""
    if not record.has(Fields.threshold) or record.has(Fields.row_norms):
        return None
    limit = record.threshold[reached].astype(np.float64)
    return np.where(_loggable(limit), limit, np.nan) if _loggable(limit).any() else None


def _legend(ax: Axes) -> None:
    ax.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _loggable(x: np.ndarray) -> np.ndarray:
    return np.isfinite(x) & (x > 0)


def _label(name: str) -> str:
    return quoted(name, 48)[1:-1].replace("$", r"\$")


def _natural(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]
