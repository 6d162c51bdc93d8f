"""Gradient clipping, skipping and diagnostics for JAX, as optax transformations."""

from clipx import plot
from clipx._accumulate import accumulate, reset_accumulation
from clipx._adagc import adagc
from clipx._adaptive import clip_by_threshold
from clipx._agc import adaptive_grad_clip
from clipx._autoclip import autoclip
from clipx._elementwise import clamp, clip_by_value
from clipx._finite import check_finite, skip_nonfinite
from clipx._fixed import (
    clip_by_block_rms,
    clip_by_global_norm,
    clip_by_group_norm,
    clip_by_leaf_norm,
)
from clipx._functions import all_finite, clip_grad_norm, global_norm, leaf_norms
from clipx._guard import guard
from clipx._history import record_history
from clipx._loss_scale import dynamic_loss_scale, scale_loss
from clipx._metrics import metrics, reset_metrics, was_skipped
from clipx._migrate import unwrap_state, wrap_state
from clipx._per_example import clip_per_example
from clipx._raise import NonFiniteGradientError, raise_if_nonfinite
from clipx._report import report_norms
from clipx._reporter import Reporter
from clipx._spikes import skip_spikes
from clipx._summary import Summary, summary
from clipx._threshold import Threshold
from clipx._timeline import history
from clipx._zclip import zclip

__version__ = "0.1.0"

__all__ = [
    "NonFiniteGradientError",
    "Reporter",
    "Summary",
    "Threshold",
    "accumulate",
    "adagc",
    "adaptive_grad_clip",
    "all_finite",
    "autoclip",
    "check_finite",
    "clamp",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "clip_by_group_norm",
    "clip_by_leaf_norm",
    "clip_by_threshold",
    "clip_by_value",
    "clip_grad_norm",
    "clip_per_example",
    "dynamic_loss_scale",
    "global_norm",
    "guard",
    "history",
    "leaf_norms",
    "metrics",
    "plot",
    "raise_if_nonfinite",
    "record_history",
    "report_norms",
    "reset_accumulation",
    "reset_metrics",
    "scale_loss",
    "skip_nonfinite",
    "skip_spikes",
    "summary",
    "unwrap_state",
    "was_skipped",
    "wrap_state",
    "zclip",
]
