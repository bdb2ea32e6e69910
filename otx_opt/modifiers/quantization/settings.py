"""The choices that post-training quantization leaves open."""

from typing import Literal

from pydantic import Field

from otx_opt.entities.schema import Options


class QuantizationSettings(Options):
    """The defaults are NNCF's."""

    asymmetric_activations: bool = False
    """Always so for transformers."""
    channel_ranges: bool = False
    """One range per channel for activations that only channel-wise operations read."""
    range_estimator: Literal["default", "minmax", "mean_minmax", "mean_quantile"] = "default"
    bias_correction: Literal["none", "fast", "accurate"] = "fast"
    overflow_fix: Literal["enable", "first_layer_only", "disable"] = "first_layer_only"
    """7-bit weights. Without VNNI instructions, sums of 8-bit products can saturate."""
    smooth_quant_alpha: float = Field(0.95, ge=0, le=1)
    """For transformers: how much of the activations' spread SmoothQuant moves into the weights."""
