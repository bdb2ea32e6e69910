"""The choices that post-training quantization leaves open."""

from typing import Annotated, Literal

from pydantic import Field

from otx_opt.entities.schema import Options
from otx_opt.entities.selectors import Params


class Scope(Options):
    """An entry is a submodule's name, a class's name, or `re:` and a pattern. docs/recipes.md has the details."""

    only: Params = Field(default_factory=list)
    ignore: Params = Field(default_factory=list)
    strict: bool = True
    """An entry that matches nothing is an error."""


class QuantizationSettings(Scope):
    """The defaults are NNCF's."""

    asymmetric_activations: bool = False
    """Always so for transformers."""
    asymmetric_weights: bool = False
    """NNCF has no `overflow_fix` for these."""
    channel_weights: bool = True
    """One range per filter."""
    channel_ranges: bool = False
    """One range per channel for activations that only channel-wise operations read."""
    range_estimator: Literal["default", "minmax", "mean_minmax", "mean_quantile"] = "default"
    percentiles: tuple[Annotated[float, Field(ge=0, lt=50)], Annotated[float, Field(gt=50, le=100)]] = (0.01, 99.99)
    """For mean_quantile."""
    calibration_images: int | None = Field(None, ge=1)
    """In place of pot_parameters.stat_subset_size."""
    bias_correction: Literal["none", "fast", "accurate"] = "fast"
    overflow_fix: Literal["enable", "first_layer_only", "disable"] = "first_layer_only"
    """7-bit weights. Without VNNI instructions, sums of 8-bit products can saturate."""
    smooth_quant_alpha: float = Field(0.95, ge=0, le=1)
    """For transformers: how much of the activations' spread SmoothQuant moves into the weights."""

    float_layers: list[str] = Field(default_factory=list, max_length=5000)
    """Layers to leave in float, as a report names them. Unlike in `ignore`, what lies inside one does not count."""

    def settings(self) -> "QuantizationSettings":
        """Without the other fields of a modifier that extends this."""
        return QuantizationSettings(**self.model_dump(include=set(QuantizationSettings.model_fields)))
