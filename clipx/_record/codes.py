"""The numbers by which records name a verdict or an incident. They are part of the format."""

import enum


class Trouble(enum.IntEnum):
    """What is wrong with a run."""

    NONE = 0
    DIVERGED = 1
    STALLED = 2
    COLLAPSED = 3


class Happening(enum.IntEnum):
    """The kinds of incident. The first three are troubles that nothing has acted on yet."""

    DIVERGED = 1
    STALLED = 2
    COLLAPSED = 3
    NONFINITE = 4
    SPIKE = 5
    REWIND = 6
    DATA_CHANGE = 7
    GAVE_UP = 8


class Phase(enum.IntEnum):
    """What a rewind is doing."""

    TRAINING = 0
    COMPARING = 1  # The snapshot's weights are being tried on the current batches.
    LANDING = 2  # A second update removes the rounding error of the jump back.
    HOLDING = 3  # It has given up, and keeps the last good weights.
