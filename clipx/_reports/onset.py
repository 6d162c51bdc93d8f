"""What moved first before an incident: one of the user's values, or the gradient of a leaf."""

from typing import NamedTuple

import numpy as np

from clipx._base.display import quoted
from clipx._readers.history import Timeline
from clipx._readers.rows import Namer

# A series has moved once it is so many times its usual range from its median. A steady trend never
# gets there. The range is that between the 10th and the 90th percentile.
_RANGES = 2.5
# A norm must have grown, at least threefold. Fewer steps than these give no range.
_LEAST_FACTOR, _LEAST_STEPS = 3.0, 4
_SHOWN = 2


class Move(NamedTuple):
    step: int
    nearness: float  # Of those that move on one step, the one that went furthest comes first.
    text: str
    of_gradient: bool

    def __str__(self) -> str:
        return f"step {self.step}: {self.text}"


def moved_first(timeline: Timeline, namer: Namer, onset: int, end: int) -> list[Move]:
    """The first to leave their range by `onset`, of those outside it from then to `end`.

    The usual values are those of the first half of the history before `onset`.
    """
    values = [
        _move(quoted(key), timeline.steps[reached], x[reached], onset, end, norm=False)
        for key, x, reached in timeline.values()
    ]
    leaves = []
    if rows := timeline.rows(namer):
        usable = rows.measured & np.isfinite(rows.norms).all(1) & rows.norms.any(1)
        leaves = [
            _move(f"the gradient of {quoted(name)}", timeline.steps[usable], x, onset, end, True)
            for name, x in zip(rows.names, rows.norms[usable].T, strict=True)
        ]
    first = [x for moves in (values, leaves) for x in sorted(filter(None, moves))[:_SHOWN]]
    return sorted((x for x in first if x.step <= onset), key=lambda x: x.step)


def _move(
    name: str, steps: np.ndarray, given: np.ndarray, onset: int, end: int, norm: bool
) -> Move | None:
    before, until = np.searchsorted(steps, [onset, end])
    x = np.log(np.maximum(given, 1e-30)) if norm else given.astype(np.float64)
    early = x[: before // 2][np.isfinite(x[: before // 2])]
    if len(early) < _LEAST_STEPS or (norm and not given[: before // 2].all()):
        return None
    low, usual, high = np.percentile(early, [10, 50, 90])
    reach = max(_RANGES * (high - low), np.log(_LEAST_FACTOR) * norm, 1e-30)
    change = x[:until] - usual
    away = np.nan_to_num(change if norm else abs(change), nan=np.inf, posinf=np.inf) / reach
    if not (outside := np.flatnonzero(away[before - 1 :] > 1) + before - 1).size:
        return None
    start, peak = np.flatnonzero(away[: outside[0]] <= 1)[-1] + 1, outside[away[outside].argmax()]
    text = f"{name}, from {np.exp(usual) if norm else usual:.3g} to {given[peak]:.3g}"
    return Move(int(steps[start]), -away[start], text, norm)
