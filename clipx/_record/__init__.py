"""The state of every transformation. This is the checkpoint format.

Pickles name `Record` and `State` by this module's path, so they must stay defined here.
"""

from typing import NamedTuple

from clipx._base.types import Array, PyTree
from clipx._record.fields import Fields


class Record(NamedTuple):
    """What one transformation reports.

    Attributes:
      clipx_v1: One entry, keyed `<kind>:<name>`. The field's name marks the format, and lets
        readers find records in a checkpoint restored without its types. The array's length is a
        checksum of the leaf names: shapes are known while tracing, and values are not.
      scalars: Metrics.
      per_leaf: Metrics with one entry per row.
      notes: What readers need besides: the identity of each row, and counts behind the metrics.
    """

    clipx_v1: dict[str, Array]
    scalars: dict[str, Array]
    per_leaf: dict[str, Array]
    notes: dict[str, Array]

    @property
    def now(self) -> Fields:
        """The same values, by name."""
        return Fields(self.scalars, self.per_leaf, self.notes)


class State(NamedTuple):
    """A record, what the transformation has learned, and the state of what it wraps."""

    record: Record
    statistics: PyTree = ()
    inner_state: PyTree = ()
