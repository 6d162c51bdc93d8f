"""Running every check, and telling the causes from their symptoms."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from clipx._explain import source
from clipx._explain.checks import (
    activation,
    broadcast,
    decay,
    direction,
    floor,
    indices,
    inputs,
    leak,
    linear,
    mask,
    mixing,
    outcome,
    precision,
    probabilities,
    randomness,
    rate,
    reshape,
    softmax_axis,
    start,
    targets,
    terms,
    unread,
)
from clipx._explain.checks.model import NOT_CHECKED, Remark
from clipx._explain.checks.subject import Subject
from clipx._explain.finite import values
from clipx._explain.result import Explanation

_OF_THE_PROGRAM = (unread, broadcast, reshape, indices, randomness, terms, linear, mixing)
_OF_THE_LOSS = (softmax_axis, activation, probabilities, floor, targets, mask, leak, inputs, start)
_OF_THE_OPTIMIZER = (direction, decay, rate, outcome)
# Other faults bring these about, and so do the earlier ones the later. A symptom is only a note.
_SYMPTOMS = ["Precision", "Normalization", "Saturation", "Initialization", "No gradient"]
_SYMPTOMS += ["Learning rate", "Test run"]


def findings_and_notes(subject: Subject) -> tuple[tuple[Explanation, ...], tuple[Explanation, ...]]:
    remarks = list(_remarks(subject))
    replayed = [x for module, x in remarks if module is values]
    checked = [x for module, x in remarks if module is not values]
    checked.sort(key=lambda x: x.site is None)
    # The replay names the very column or division, where a check sees only the large loss.
    if any(x.kind in ("Scale", "Normalization") for x in replayed):
        checked = [x for x in checked if x.kind != "Scale"]
    first = min((_rank(x.kind) for x in (*replayed, *checked) if x.certain), default=0)
    # The replay has already dropped those of its findings that follow from one another.
    cause = any(x.certain and _rank(x.kind) == first for x in replayed)
    findings: dict[object, Explanation] = {}
    notes: dict[object, Explanation] = {}
    for i, remark in enumerate([*replayed, *checked]):
        stands = _rank(remark.kind) == first or (cause and i < len(replayed))
        shown = _explained(remark)
        key = remark.kind, (shown.filename, shown.lineno) if shown.lineno else remark.cause
        (findings if remark.certain and stands else notes).setdefault(key, shown)
    return tuple(findings.values()), tuple(notes.values())


def _rank(kind: str) -> int:
    return _SYMPTOMS.index(kind) if kind in _SYMPTOMS else -1


def _remarks(subject: Subject) -> Iterator[tuple[Any, Remark]]:
    """The optimizer comes first, so that it has its share of the time, and the slowest last."""
    optimizer = _OF_THE_OPTIMIZER * (subject.optimizer is not None)
    others = (*optimizer, *_OF_THE_PROGRAM, *_OF_THE_LOSS, precision) * (subject.norms is not None)
    failed: dict[str, list[str]] = {}
    for module in (*others, values):
        name = module.__name__.split(".")[-1].replace("_", " ")
        subject.progress(f"running the check {name!r}")
        try:
            if subject.progress.is_over:
                raise TimeoutError(f"{subject.progress.seconds:g} s had passed. Raise `seconds=`.")
            with np.errstate(all="ignore"):
                yield from [(module, x) for x in module.check(subject)]
        except Exception as error:  # It runs the user's program in ways that it was not made for.
            reason = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
            failed.setdefault(reason, []).append(name)
    for reason, names in failed.items():
        cause = f"These checks could not run: {', '.join(names)}. {reason}"
        yield None, Remark(NOT_CHECKED, cause, certain=False)


def _explained(remark: Remark) -> Explanation:
    place = Explanation(layer=remark.layer)
    if isinstance(remark.site, source.Line):
        line = remark.site
        place = Explanation(None, None, line.filename, line.lineno, facts=(("Line", str(line)),))
    elif remark.site:
        place = source.located(remark.site)
    cure = [("Try", remark.cure)] * bool(remark.cure)
    facts = ((remark.kind, remark.cause), *place.facts, *cure)
    return dataclasses.replace(place, facts=facts, kind=remark.kind)
