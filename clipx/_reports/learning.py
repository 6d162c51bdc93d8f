"""Why a finite run is not learning, as far as only time shows it."""

import itertools
from typing import NamedTuple

import numpy as np

from clipx._base.display import listing, quoted
from clipx._base.dtypes import ADAM_EPS
from clipx._base.paths import endings
from clipx._pilot.policy.follow import FORGETTING
from clipx._pilot.policy.measures import NOISES, SHARE_OF_FALL
from clipx._pilot.policy.memory import Memory
from clipx._pilot.records import NEVER
from clipx._readers.fetch import Run
from clipx._readers.health import ENOUGH_STEPS
from clipx._readers.rows import Namer, row_ids
from clipx._record.fields import Check, Health, RecordView, Rewind
from clipx._record.find import clock_of, first, walk
from clipx._reports.advice import USE_EXPLAIN

_MANY_TIMES, _NEARLY_ALL, _SINCE_SNAPSHOT = 10, 0.9, 10


class Finding(NamedTuple):
    label: str
    text: str
    cure: str


def flat_loss(memories: list[Memory]) -> float | None:
    """The first loss, if the run has had its time and its level has never clearly left that."""
    for x in memories[:1]:
        # The first level is forgotten in the course of the run, and this undoes that.
        fall = (x.now.start - x.best) * (1 + x.values / FORGETTING)
        flat = fall <= max(NOISES * x.now.noise, SHARE_OF_FALL * abs(x.now.start))
        if x.by_loss and flat and x.values >= 2 * ENOUGH_STEPS:
            return float(x.now.start)
    return None


def findings(run: Run, idle: list[str], namer: Namer, memories: list[Memory]) -> list[Finding]:
    """`idle` holds the leaves with no gradient in the history. A pilot knows of the whole run."""
    judge, silent = first(Health, run.roots), []
    if judge and judge.statistics["gradients"] >= ENOUGH_STEPS:
        idle = list(itertools.compress(namer(judge), judge.statistics["rows"] == NEVER))
    if judge:
        silent = list(itertools.compress(namer(judge), judge.dead_rows))
    found = [
        _no_gradient(idle, silent, whole=bool(judge)),
        _not_updated(run, namer),
        _rounded_away(run, {*idle, *silent}),
        _swamped(run, flat=flat_loss(memories) is not None),
        _growing(run, float(memories[0].weights_norm) if memories else 0),
    ]
    return [x for x in found if x]


def _no_gradient(idle: list[str], silent: list[str], *, whole: bool) -> Finding | None:
    when = "never had one" if whole else "had none in the history"
    parts = [f"{listing(x, 3)} {text}" for x, text in ((idle, when), (silent, "lost it")) if x]
    cure = (
        f"If the leaves without a gradient are not frozen on purpose, {USE_EXPLAIN} names the "
        "line at which it dies. If it names none, they are unused or behind a `stop_gradient`."
    )
    return Finding("No gradient", "\n".join(parts), cure) if parts else None


def _not_updated(run: Run, namer: Namer) -> Finding | None:
    """Leaves with much of the latest gradient, for which alone the optimizer has no moments."""
    found = next((x for x in walk(run.roots) if x.has(RecordView.row_norms)), None)
    if found is None or not np.isfinite(found.row_norms).all() or not (names := namer(found)):
        return None
    kept, layered = endings(run.damage.moments), (row[2] >= 0 for row in row_ids(found))
    leaves = [x.rpartition("/")[0] if y else x for x, y in zip(names, layered, strict=True)]
    without, squares = ~np.isin(leaves, list(kept)), found.row_norms.astype(np.float64) ** 2
    if without.all() or not squares[without].sum() > squares.sum() / 4:
        return None
    shown = listing(list(dict.fromkeys(itertools.compress(leaves, without))), 3)
    text = (
        f"the optimizer keeps no moments for {shown}, as if they were frozen, but they carry "
        f"{squares[without].sum() / squares.sum():.0%} of the squared gradient"
    )
    cure = (
        "If the leaves without moments should train, check the optimizer's mask or labels. If they "
        "are frozen, leave them out with `mask=`, or their gradient tightens the clip on the rest."
    )
    return Finding("Not updated", text, cure)


def _rounded_away(run: Run, idle: set[str]) -> Finding | None:
    """A frozen leaf stands still too, but the optimizer keeps no moments for that one."""
    records = list(walk(run.roots))
    clock, samples = clock_of(records) or 0, run.damage.samples
    if clock < ENOUGH_STEPS or any(
        isinstance(x, Check) and 2 * x.bad_steps > clock for x in records
    ):
        return None
    rewind = first(Rewind, run.roots)
    compares = rewind and not rewind.phase and clock - rewind.saved_at >= _SINCE_SNAPSHOT
    moving = endings(name for name, x in run.damage.moments.items() if np.any(x))
    stuck = []
    for name, (now, *earlier) in samples.items():
        if name in idle or now.size < 2 or not now.any():
            continue
        trained, few = name in moving or name == "root", now.size < 8
        still = np.mean(now == np.median(now)) >= _NEARLY_ALL and np.median(now) != 0 and trained
        # A few values may move in step, but hardly onto a round number.
        still = still and not (few and np.frexp(now[0])[0] * 8 % 1)
        if compares and earlier and not (still or few):
            # Rounding spares the smallest values. Sparse gradients spare values of every size.
            moved, size = now != earlier[0], abs(now)
            still = moved.mean() <= 0.25 and (
                np.percentile(size[moved], 90) < np.median(size) if moved.any() else trained
            )
        stuck += [name] * bool(still)
    text = f"{len(stuck):,} of {len(samples):,} leaves of 16 bits or fewer have a gradient, and "
    cure = (
        "The updates are smaller than half the spacing of those weights' values. Keep the weights "
        "in float32, and cast them inside the model."
    )
    text += f"hardly move: {listing(stuck, 3)}"
    return Finding("Rounded away", text, cure) if stuck else None


def _swamped(run: Run, *, flat: bool) -> Finding | None:
    moments = {name: x[1] for name, x in run.damage.moments.items() if "nu" in name.split("/")}
    fed = any(np.any(x) for name, x in run.damage.moments.items() if "mu" in name.split("/"))
    root = float(np.sqrt(max(moments.values(), default=np.inf)))
    if not fed or not (root == 0 or (root < ADAM_EPS / 10 and flat)):
        return None
    cure = (
        "Adam no longer adapts its step: the second moment is lost in its dtype or beside `eps`. "
        "Keep the weights and the moments in float32, and scale the loss up or `eps` down."
    )
    return Finding("Second moment", f"its root is at most {root:.2g}, in every leaf", cure)


def _growing(run: Run, start: float) -> Finding | None:
    now = float(np.linalg.norm(list(run.damage.norms.values())))
    if not start or not np.inf > now >= _MANY_TIMES * max(start, run.damage.ordinary_norm):
        return None
    largest = sorted(run.damage.norms, key=lambda name: -run.damage.norms[name])[:3]
    shown = ", ".join(f"{quoted(x)} ({run.damage.norms[x]:.3g})" for x in largest)
    text = f"their norm went from at most {start:.3g} to {now:.3g}, most of it in {shown}"
    cure = "Check that the loss has a lower bound. If it has, weight decay would hold them back."
    return Finding("Growing weights", text, cure)
