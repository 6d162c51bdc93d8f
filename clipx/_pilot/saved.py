"""Where the policy's memory lies in the optimizer's state. This is part of the saved format.

The lengths are those of release 0.2, and a slot with no `since` means what it meant there.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from clipx._base.types import Array
from clipx._pilot.observe.gradient import NEVER
from clipx._pilot.policy import Memory
from clipx._pilot.policy.detector import Track
from clipx._pilot.policy.rewinds import Plan
from clipx._pilot.policy.spikes import Usual
from clipx._record import State
from clipx._record.fields import Fields
from clipx._record.slots import FLOATS, INTEGERS, Slot, Slots

USUAL = Slots(
    version=0,
    lengths={FLOATS: 8, INTEGERS: 7},
    tag=1,
    places={
        "norm": Slot(FLOATS, 0),
        "loss": Slot(FLOATS, 1),
        "loss_size": Slot(FLOATS, 2),
        "earlier_norms": Slot(FLOATS, 3),
        "seen": Slot(INTEGERS, 0),
        "length": Slot(INTEGERS, 1),
        "earlier_steps": Slot(INTEGERS, 2),
    },
    fresh=Usual()._asdict(),
)

# These fields of the plan lie in the record, where readers see them and `wrap_state` sets the rate.
_SHOWN = {"rate": "rate_scale", "phase": "phase", "saved_at": "saved_at", "excused": "excused"}
PLAN = Slots(
    version=1,
    lengths={FLOATS: 15, INTEGERS: 15},
    tag=0,
    places={
        "saved_norm": Slot(FLOATS, 1),
        "saved_level": Slot(FLOATS, 2),
        "saved_live": Slot(FLOATS, 3),
        "latest_norm": Slot(FLOATS, 4),
        "latest_level": Slot(FLOATS, 5),
        "most_live": Slot(FLOATS, 6),
        "pace": Slot(FLOATS, 7),
        "usual": Slot(FLOATS, 8),
        "level": Slot(FLOATS, 9),
        "probes": Slot(FLOATS, 10),
        "looks": Slot(INTEGERS, 0, since=1),
        "age": Slot(INTEGERS, 1),
        "must_save": Slot(INTEGERS, 2),
        "in_a_row": Slot(INTEGERS, 3, since=1),
        "was_fast": Slot(INTEGERS, 4),
        "dying_steps": Slot(INTEGERS, 5),
        "starts_small": Slot(INTEGERS, 6),
        "calm": Slot(INTEGERS, 7),
        "waits": Slot(INTEGERS, 8, since=1),
        "raised": Slot(INTEGERS, 9),
        "rule": Slot(INTEGERS, 11),
        "onset": Slot(INTEGERS, 12),
        "passed": Slot(INTEGERS, 13),
        "probed": Slot(INTEGERS, 14),
    },
    fresh={name: x for name, x in Plan()._asdict().items() if name not in _SHOWN},
)


@functools.cache
def track_slots(rows: int) -> Slots:
    return Slots(
        version=1,
        lengths={FLOATS: 25 + rows, INTEGERS: 26 + rows},
        tag=0,
        places={
            "recent": Slot(FLOATS, 0),
            "first": Slot(FLOATS, 20),
            "best": Slot(FLOATS, 21),
            "noise": Slot(FLOATS, 22),
            "slack": Slot(FLOATS, 23),
            "level_before_silence": Slot(FLOATS, 24, since=1),
            "seen": Slot(INTEGERS, 0),
            "refused": Slot(INTEGERS, 1, since=1),
            "live_rows": Slot(INTEGERS, 2, since=1),
            "silence": Slot(INTEGERS, 3, since=1),
            "high_steps": Slot(INTEGERS, 21),
            "overshoot": Slot(INTEGERS, 22),
            "rise_start": Slot(INTEGERS, 23),
            "stall_start": Slot(INTEGERS, 24),
            "gradients": Slot(INTEGERS, 25, since=1),
            "rows": Slot(INTEGERS, 26, since=1),
        },
        fresh=Track()._asdict() | {"rows": np.full(rows, NEVER)},
    )


def read(state: Mapping[str, State]) -> tuple[Memory, Array]:
    """The policy's memory in the parts of a pilot's state, and which rows have a gradient."""
    plan = None
    if "rewind" in state:
        plan = state["rewind"].record, state["rewind"].statistics["plan"]
    return _read(state["health"], state.get("spike"), plan)


@jax.jit
def _read(health: State, spike: State | None, plan: Any) -> tuple[Memory, Array]:
    track = track_slots(len(health.record.now.dead_rows)).read(health.statistics)
    rows = track.pop("rows")
    usual = None if spike is None else Usual(**USUAL.read(spike.statistics))
    return Memory(Track(**track), usual, plan and read_plan(plan[0].now, plan[1])), rows


def read_plan(record: Fields, vectors: Mapping[str, Array]) -> Plan:
    return Plan(**PLAN.read(vectors), **{name: getattr(record, x) for name, x in _SHOWN.items()})


def shown(plan: Plan) -> dict[str, Any]:
    """The entries of the record that hold fields of `plan`."""
    return {key: getattr(plan, name) for name, key in _SHOWN.items()}
