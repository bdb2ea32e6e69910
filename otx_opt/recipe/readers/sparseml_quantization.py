"""The two sets of fields of SparseML's QuantizationModifier, as far as NNCF and OpenVINO can honour them."""

from typing import Annotated, Any, Literal

from pydantic import Field

from otx_opt.entities.schema import Options
from otx_opt.recipe.variables import Variables

_SCHEDULE = {
    "start_epoch": "start_epoch",
    "end_epoch": "end_epoch",
    "disable_quantization_observer_epoch": "freeze_ranges_epoch",
    "freeze_bn_stats_epoch": "freeze_batch_norm_epoch",
    "num_calibration_steps": "calibration_steps",
}
_Empty = Annotated[dict[str, Any] | list[Any] | None, Field(max_length=0)]


class _Activations(Options):
    num_bits: Literal[8] = 8
    symmetric: bool = False
    strategy: Literal["tensor"] = "tensor"
    kwargs: _Empty = None


class _Weights(Options):
    num_bits: Literal[8] = 8
    symmetric: bool = False
    strategy: Literal["tensor", "channel"] = "tensor"
    kwargs: _Empty = None


class _Scheme(Options):
    input_activations: _Activations = _Activations()
    weights: _Weights = _Weights(symmetric=True, strategy="channel")
    output_activations: None = None
    target_hardware: Literal["deepsparse", "tensorrt"] | None = None


class _Fields(Options):
    scheme: _Scheme = _Scheme()
    scheme_overrides: _Empty = None
    ignore: list[str] = Field(default_factory=list)
    strict: bool = True
    model_fuse_fn_name: Literal["conv_bn_relus", "no_fuse"] | None = None
    model_fuse_fn_kwargs: _Empty = None
    update_frequency: Literal[-1] = -1

    submodules: list[str] = Field(default_factory=list)
    weight_bits: Literal[8] = 8
    activation_bits: Literal[8] = 8
    reduce_range: bool = False
    tensorrt: bool = False
    exclude_batchnorm: Literal[True] = True
    exclude_module_types: list[str] = Field(default_factory=list)
    custom_quantizable_module_types: _Empty = None
    activation_qconfig_kwargs: _Empty = None
    weight_qconfig_kwargs: _Empty = None
    quantize_embeddings: bool = True
    # Either way, a layer's output is quantized exactly where an INT8 layer reads it.
    quantize_linear_activations: bool = True
    quantize_conv_activations: bool = True
    quantize_embedding_activations: bool = True


def quantization_options(given: dict[str, Any], variables: dict[str, Any]) -> dict[str, Any]:
    values = Variables(variables).resolved({key: value for key, value in given.items() if key not in _SCHEDULE})
    if (named := values.get("scheme")) in ("default", "deepsparse", "tensorrt"):
        values["scheme"] = {"input_activations": {"symmetric": named == "tensorrt"}}
    fields = _Fields.parse(values, "QuantizationModifier.")
    excluded = fields.exclude_module_types + ([] if fields.quantize_embeddings else ["Embedding"])
    return {_SCHEDULE[key]: value for key, value in given.items() if key in _SCHEDULE} | {
        "asymmetric_activations": not (fields.tensorrt or fields.scheme.input_activations.symmetric),
        "asymmetric_weights": not fields.scheme.weights.symmetric,
        "channel_weights": fields.scheme.weights.strategy == "channel",
        "overflow_fix": "enable" if fields.reduce_range else "first_layer_only",
        "only": fields.submodules,
        "ignore": fields.ignore + excluded,
        "strict": fields.strict,
    }
