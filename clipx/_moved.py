"""The module names that pickles written by release 0.1 use. `clipx._record` is still in place."""

import sys

from clipx._clips import by_threshold
from clipx._readers import errors, reporter, summary

sys.modules.update(
    {
        "clipx._raise": errors,
        "clipx._reporter": reporter,
        "clipx._summary": summary,
        "clipx._threshold": by_threshold,
    }
)
