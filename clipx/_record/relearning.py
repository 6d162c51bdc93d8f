"""Where `skip_spikes` notes the step on which it last emptied its window.

Its saved layout has no entry for that, so the note shares `position` with the slot to write next:
`position = slot + window * mark`. A mark of 0, as in states from release 0.1, means never.
"""

from typing import Any


def relearning_mark(step: Any, window: int) -> Any:
    """The position of the first slot, marked with `step`."""
    return window * (1 + step % _period(window))


def relearned_at(position: int, window: int, steps: int) -> int | None:
    """The latest of `steps` steps that gives the mark in `position`."""
    if position < window:
        return None
    return steps - 1 - (steps - position // window) % _period(window)


def _period(window: int) -> int:
    """How many marks fit in an int32: 16 million for the default window."""
    return 2**31 // window - 1
