"""Turning a run of non-finite steps into an error that says what to do."""

import itertools
from collections.abc import Sequence

from clipx._base import validate
from clipx._base.types import PyTree
from clipx._readers.advice import floor_advice, nonfinite_advice
from clipx._readers.fetch import fetch
from clipx._readers.rows import Namer, listing, nonfinite_rows, row_ids
from clipx._record.fields import Fields
from clipx._record.find import RecordView, walk
from clipx._record.streaks import LATER, still_going


class NonFiniteGradientError(FloatingPointError):
    """A run of non-finite steps was longer than tolerated.

    Attributes:
      step: The first step of the run, from 0.
      length: The number of steps in it.
      leaves: The names of all leaves that were non-finite during it.
      protected: Whether clipx skipped those steps.
    """

    def __init__(
        self,
        message: str,
        step: int = -1,
        length: int = 0,
        leaves: Sequence[str] = (),
        protected: bool = False,
    ) -> None:
        super().__init__(message)
        self.step = step
        self.length = length
        self.leaves = tuple(leaves)
        self.protected = protected


def raise_if_nonfinite(state: PyTree, params: PyTree = None, *, tolerate: int = 0) -> None:
    """Raises `NonFiniteGradientError` if any run of bad steps was longer than `tolerate`.

    It makes one transfer, so call it as seldom as you like: a run that ended since the last call
    still counts, until `reset_metrics`. With `params`, the error names the leaves. An overflow
    under `dynamic_loss_scale` counts only at `min_scale`. Raises `ValueError` if nothing in
    `state` checks finiteness.

    >>> tx = clipx.guard(optax.sgd(0.1))
    >>> params = {"w": jnp.zeros(1), "b": jnp.zeros(1)}
    >>> _, state = tx.update({"w": jnp.array([jnp.nan]), "b": jnp.ones(1)}, tx.init(params))
    >>> clipx.raise_if_nonfinite(state, params, tolerate=1)
    >>> try:
    ...     clipx.raise_if_nonfinite(state, params)
    ... except clipx.NonFiniteGradientError as error:
    ...     print(error.step, error.length, error.leaves, error.protected)
    0 1 ('w',) True
    """
    tolerate = validate.size("tolerate", tolerate, 0)
    runs = fetch(state, "raise_if_nonfinite")
    for i, roots in enumerate(runs):
        check(roots, params, tolerate, f" in run {i} of {len(runs)}" if len(runs) > 1 else "")


def check(roots: list[RecordView], params: PyTree, tolerate: int, where: str = "") -> None:
    checks = [found for found in walk(roots) if found.checks]
    if not checks:
        raise ValueError(
            "Nothing in `state` checks finiteness. Add `clipx.guard`, `clipx.skip_nonfinite` or "
            "`clipx.check_finite` to the optimizer, and pass its state."
        )
    namer = Namer(params)
    named = [(found, namer(found)) for found in checks]
    failed = [pair for pair in named if pair[0].longest_streak > tolerate]
    if not failed:
        return
    # Damage matters most, then length.
    found, names = min(failed, key=lambda p: (_protected(p[0], checks), -p[0].longest_streak))
    step, length = int(found.longest_start), int(found.longest_streak)
    first, later = nonfinite_rows(found, names), nonfinite_rows(found, names, LATER)
    protected, going = _protected(found, checks), still_going(found)
    what = "gradients" if first else "loss"
    lines = [
        f"Non-finite {what}{where} for {length} step{'s' * (length != 1)} in a row, from step "
        f"{step} ({'still going' if going else 'since ended'}; tolerate={tolerate}; "
        f"recorded by {found.name!r})."
    ]
    if first:
        hint = " (pass `params` for their names)" if params is None else ""
        lines.append(
            f"At step {step}, {len(first)} of {len(names)} leaves{hint}: {listing(first)}."
        )
    if later:
        lines.append(f"Later also: {listing(later)}.")
    lines.append(
        "The weights were protected: those steps were skipped, and the optimizer state is intact."
        if protected
        else "The weights were not protected: check_finite only observes. Unless something else "
        "skipped those steps, restore a checkpoint and wrap the optimizer in `clipx.guard`."
    )
    scaled = found.has(Fields.min_scale)  # It counts only the overflows at its floor.
    lines.append(f"Try: {floor_advice(found) if scaled else nonfinite_advice(step, first, names)}")
    raise NonFiniteGradientError("\n".join(lines), step, length, first + later, protected)


def _protected(found: RecordView, checks: list[RecordView]) -> bool:
    """Whether `found` skips, or a check that does saw the same run in the same leaves."""

    def run(record: RecordView) -> tuple[int, int, set[tuple[int, int]]]:
        rows = itertools.compress(row_ids(record), record.longest_rows)
        start, length = record.longest_start, record.longest_streak
        return int(start), int(length), {row[:2] for row in rows}

    # A check inside a skip saw what the skip let through, or what the optimizer made of it.
    peers = [c for c in checks if c.skips and not any(f is found for f in walk(c.inside))]
    return found.skips or any(run(peer) == run(found) for peer in peers)
