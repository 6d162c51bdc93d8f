"""What each kind of record means. The readers consult this table, and keep no lists of their own.

A new transformation adds one row to `KINDS`.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from clipx._record.fields import Field, Fields


@dataclasses.dataclass(frozen=True)
class Event:
    """Something that `Reporter` warns of: its counter, its name, and a remark on the latest."""

    counter: Field
    label: str
    remark: Callable[[Fields], str] = lambda _: ""


@dataclasses.dataclass(frozen=True)
class Kind:
    """One row of the table.

    Attributes:
      reached_inner: Whether the latest step reached what the transformation wraps.
      skips: Whether a step that did not reach it was refused, as opposed to stored for later.
      checks: Whether the record keeps streaks of non-finite steps.
      counters: The entries that `reset_metrics` clears, and the value that each gets.
      events: What `Reporter` warns of.
      tally: The label and the text of this record's line in `summary`.
      counts_calls: Whether `step` counts the calls that reach the transformation.
      fixed_limit: Whether it clips at a limit of the user's, which may be too low.
      fetched: The keys of its statistics that a history's readers need on the host.
    """

    reached_inner: Callable[[Fields], Any] = lambda _: True
    skips: bool = False
    checks: bool = False
    counters: Mapping[Field, int] = dataclasses.field(default_factory=dict)
    events: tuple[Event, ...] = ()
    tally: Callable[[Fields], tuple[str, str]] | None = None
    counts_calls: bool = True
    fixed_limit: bool = False
    fetched: tuple[str, ...] = ()


def _share(count: Any, total: Any) -> str:
    return f"{count:,} of {total:,} steps ({count / max(total, 1):.1%})"


def _extended(kind: Kind, event: Event, **changes: Any) -> Kind:
    """`kind` with one more event, whose counter `reset_metrics` clears."""
    counters, events = {**kind.counters, event.counter: 0}, (*kind.events, event)
    return dataclasses.replace(kind, counters=counters, events=events, **changes)


def _clipped(now: Fields) -> str:
    return _share(now.clipped_steps, now.finite_steps)


def _clipped_and_dropped(now: Fields) -> tuple[str, str]:
    dropped = f"; {now.dropped_examples:,} non-finite examples dropped"
    return "Clipped", _clipped(now) + (dropped if now.dropped_examples else "")


_CLIP = Kind(
    counters=dict.fromkeys(
        (Fields.steps_since_reset, Fields.finite_steps, Fields.clipped_steps, Fields.clip_rate), 0
    ),
    events=(
        Event(Fields.clipped_steps, "clipped steps", lambda now: f"clip rate {now.clip_rate:.1%}"),
    ),
    tally=lambda now: ("Clipped", _clipped(now)),
)
_FIXED_CLIP = dataclasses.replace(_CLIP, fixed_limit=True)

NONFINITE = Event(Fields.bad_steps, "non-finite steps")
_CHECK = Kind(
    checks=True,
    counters={
        **dict.fromkeys((Fields.steps_since_reset, Fields.bad_steps, Fields.bad_counts), 0),
        **dict.fromkeys((Fields.streak, Fields.streak_rows), 0),
        **dict.fromkeys((Fields.longest_streak, Fields.longest_rows), 0),
        **dict.fromkeys((Fields.streak_start, Fields.longest_start), -1),
    },
    events=(NONFINITE,),
    tally=lambda now: ("Non-finite", _share(now.bad_steps, now.steps_since_reset)),
)
_SKIP_NONFINITE = dataclasses.replace(
    _CHECK,
    reached_inner=lambda now: now.ok,
    skips=True,
    tally=lambda now: ("Skipped", _share(now.bad_steps, now.steps_since_reset)),
)
_SKIP_BY_RULE = _extended(
    _SKIP_NONFINITE,
    Event(Fields.skipped_steps, "skipped steps"),
    reached_inner=lambda now: ~now.skipped,
    tally=lambda now: (
        "Skipped",
        f"{_share(now.skipped_steps, now.steps_since_reset)}; {now.bad_steps:,} non-finite",
    ),
)

KINDS: dict[str, Kind] = {
    "clip_by_global_norm": _FIXED_CLIP,
    "clip_by_leaf_norm": _FIXED_CLIP,
    "clip_by_group_norm": _FIXED_CLIP,
    "clip_by_block_rms": _FIXED_CLIP,
    "clip_by_value": _CLIP,
    "clamp": _CLIP,
    "adaptive_grad_clip": _CLIP,
    "clip_by_threshold": _CLIP,
    "autoclip": _CLIP,
    "zclip": _CLIP,
    "adagc": _CLIP,
    "clip_per_example": _extended(
        _CLIP, Event(Fields.dropped_examples, "dropped examples"), tally=_clipped_and_dropped
    ),
    "report_norms": Kind(counts_calls=False),
    "check_finite": _CHECK,
    "skip_nonfinite": _SKIP_NONFINITE,
    "skip_if": _SKIP_BY_RULE,
    "skip_spikes": _SKIP_BY_RULE,
    "dynamic_loss_scale": _extended(
        _SKIP_NONFINITE,
        Event(
            Fields.overflow_steps,
            "overflows",
            lambda now: f"routine above the floor; the scale is {now.scale:g}",
        ),
        reached_inner=lambda now: ~now.overflow,
        tally=lambda now: (
            "Overflowed",
            f"{_share(now.overflow_steps, now.steps_since_reset)}; scale {now.scale:g}",
        ),
    ),
    "accumulate": Kind(
        reached_inner=lambda now: now.emitted,
        tally=lambda now: ("Windows", f"{now.step:,}, and {now.micro_step} micro-steps more"),
        counts_calls=False,
    ),
    "record_history": Kind(fetched=("rows",)),
    # optax's wrapper writes no record. `find` makes one up, since it too holds steps back.
    "MultiSteps": Kind(reached_inner=lambda now: now.emitted, counts_calls=False),
}


def kind_named(name: str) -> Kind:
    if name not in KINDS:
        raise ValueError(
            f"`state` holds a record of the kind {name!r}, which this release of clipx does not "
            "know. Read it with the release that saved it, or a later one."
        )
    return KINDS[name]
