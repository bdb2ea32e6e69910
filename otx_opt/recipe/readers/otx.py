"""OTX's compression_config.json, which wraps a config of NNCF 2."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.entities.schema import Options
from otx_opt.errors import InputError, some_of, unknown_name
from otx_opt.recipe.presets import choose_preset

_DEFAULT_RATE = 1e-5
_DEFAULT_EPOCHS = 10
_ESTIMATORS = {"mixed_min_max": "default", "min_max": "minmax", "mean_min_max": "mean_minmax"}
# A physical cut is made at once and repaired by least squares, so nothing here has a counterpart.
_UNUSED = ("pruning_init", "params.schedule", "params.num_init_steps", "params.pruning_steps")


class _Scoped(Options):
    algorithm: str
    ignored_scopes: list[str] | str = Field(default_factory=list)
    target_scopes: list[str] | str = Field(default_factory=list)

    def scopes(self) -> dict[str, list[str]]:
        return {"ignore": _selectors(self.ignored_scopes), "only": _selectors(self.target_scopes)}


class _Percentiles(Options):
    min_percentile: float = Field(0.1, ge=0, lt=50)
    max_percentile: float = Field(99.9, gt=50, le=100)


class _Range(Options):
    num_init_samples: PositiveInt = 256
    type: Literal["mixed_min_max", "min_max", "mean_min_max", "percentile", "mean_percentile"] = "mixed_min_max"
    params: _Percentiles = _Percentiles()


class _Adaptation(Options):
    num_bn_adaptation_samples: NonNegativeInt = 2000


class _Initializer(Options):
    range: _Range = _Range()
    batchnorm_adaptation: _Adaptation = _Adaptation()


class _Quantization(_Scoped):
    preset: Literal["performance", "mixed"] = "performance"
    initializer: _Initializer = _Initializer()
    overflow_fix: Literal["enable", "disable", "first_layer_only"] = "enable"
    quantize_inputs: Literal[True] = True
    quantize_outputs: Literal[False] = False


class _PruningParams(Options):
    pruning_target: float = Field(0.5, gt=0, lt=1)
    pruning_flops_target: float | None = Field(None, gt=0, lt=1)
    schedule: Literal["exponential", "exponential_with_bias", "baseline"] = "exponential"
    num_init_steps: NonNegativeInt = 0
    pruning_steps: NonNegativeInt = 100
    filter_importance: Literal["L2", "L1", "geometric_median"] = "L2"
    all_weights: Literal[False] = False
    prune_first_conv: bool = False
    prune_downsample_convs: bool = False
    prune_batch_norms: Literal[True] = True
    interlayer_ranking_type: Literal["unweighted_ranking"] = "unweighted_ranking"


class _Pruning(_Scoped):
    pruning_init: float = Field(0, ge=0, lt=1)
    params: _PruningParams = _PruningParams()


class _TrainingParams(Options):
    maximal_absolute_accuracy_degradation: float | None = None
    maximal_relative_accuracy_degradation: float | None = None
    maximal_total_epochs: PositiveInt = 10_000
    initial_training_phase_epochs: NonNegativeInt = 5
    patience_epochs: PositiveInt = 3
    initial_compression_rate_step: float = 0.1
    minimal_compression_rate_step: float = 0.025
    compression_rate_step_reduction_factor: float = 0.5
    lr_reduction_factor: float = 0.5


class _Training(Options):
    mode: Literal["early_exit", "adaptive_compression_level"]
    params: _TrainingParams


class _Config(Options):
    compression: list[dict[str, Any]] | dict[str, Any]
    accuracy_aware_training: _Training | None = None
    target_metric_name: str | None = None
    input_info: dict[str, Any] | list[Any] | None = None
    log_dir: str | None = None


def composed(content: dict[str, Any], parts: Sequence[str]) -> dict[str, Any]:
    """`base` with these parts merged in, in the file's own order."""
    order = content.get("order_of_parts")
    if not isinstance(content.get("base"), dict) or not isinstance(order, list):
        raise InputError("A compression config needs the object `base` and the list `order_of_parts`.")
    for part in parts:
        if part not in order or not isinstance(content.get(part), dict):
            available = some_of(name for name in order if isinstance(name, str) and name in content) or "none"
            raise InputError(
                f"The hyperparameters choose the part '{part}', which this compression config lacks. It has: "
                f"{available}. nncf_optimization.enable_quantization and enable_pruning choose."
            )
    result = content["base"]
    for part in sorted(parts, key=order.index):
        result = _merged(result, content[part], part, "")
    return result


def read(content: dict[str, Any], hyperparameters: Hyperparameters) -> dict[str, Any]:
    part = choose_preset(hyperparameters)
    whole = composed(content, [part])
    config = _Config.parse(whole.get("nncf_config", {}), "nncf_config.")
    quantization, pruning = _algorithms(config)
    training = config.accuracy_aware_training
    adaptive = training is not None and training.mode == "adaptive_compression_level"
    if adaptive and not pruning:
        raise InputError("adaptive_compression_level needs filter_pruning: quantization has no level to adapt.")
    params = training.params if training else _TrainingParams(maximal_total_epochs=_DEFAULT_EPOCHS)
    rate = whole["optimizer"].get("lr") if isinstance(whole.get("optimizer"), dict) else None
    peak = {"learning_rate": {"peak": rate}} if rate else {}

    stages: dict[str, Any] = _quantization_stages(quantization) if quantization else {}
    if pruning:
        options = _pruning_options(pruning, params, adaptive) | peak | {"quantize": quantization is not None}
        stages["pruning"] = {"weight": 10, "modifiers": {"filter_pruning": options}}
    elif quantization:
        images = quantization.initializer.batchnorm_adaptation.num_bn_adaptation_samples
        modifiers = {"distil": {}, "quantization_aware_training": {"batch_norm_images": images}}
        stages["qat"] = {
            "when": "over_budget",
            "epochs": params.maximal_total_epochs,
            "weight": 3,
            "modifiers": modifiers | {"learning_rate": {"peak": _DEFAULT_RATE}} | peak,
        }
    return {
        "metric": config.target_metric_name,
        "metadata": {"otx_part": part},
        "notes": list(_notes(whole, config, pruning)),
        "stages": stages,
    }


def _merged(base: Any, change: Any, part: str, key: str) -> Any:
    if isinstance(base, dict) and isinstance(change, dict):
        return base | {
            name: _merged(base[name], value, part, f"{key}.{name}") if name in base else value
            for name, value in change.items()
        }
    if isinstance(base, list) and isinstance(change, list):
        return base + change
    if isinstance(base, dict | list) or isinstance(change, dict | list):
        raise InputError(
            f"The part '{part}' cannot be merged at '{key[1:]}': objects merge only with objects, and lists with lists."
        )
    return change


def _algorithms(config: _Config) -> tuple[_Quantization | None, _Pruning | None]:
    kinds: dict[str, type[Options]] = {"quantization": _Quantization, "filter_pruning": _Pruning}
    found: dict[str, Any] = {}
    for entry in config.compression if isinstance(config.compression, list) else [config.compression]:
        if (name := str(entry.get("algorithm")).strip().lower()) not in kinds:
            raise InputError(f"nncf_config.compression: {unknown_name('algorithm', name, kinds)}")
        if name in found:
            raise InputError(f"nncf_config.compression has '{name}' twice, once the part is merged into base.")
        found[name] = kinds[name].parse(entry, f"nncf_config.compression.{name}.")
    if not found:
        raise InputError("nncf_config.compression is empty.")
    return found.get("quantization"), found.get("filter_pruning")


def _quantization_stages(quantization: _Quantization) -> dict[str, Any]:
    ranges, mixed = quantization.initializer.range, quantization.preset == "mixed"
    percentiles = [ranges.params.min_percentile, ranges.params.max_percentile]
    if ranges.type in _ESTIMATORS:
        estimate: dict[str, Any] = {"range_estimator": _ESTIMATORS[ranges.type]}
    elif ranges.type == "percentile" and percentiles == [0, 100]:
        estimate = {"range_estimator": "minmax"}
    else:
        estimate = {"range_estimator": "mean_quantile", "percentiles": percentiles}
    settings = {
        "asymmetric_activations": mixed,
        "channel_ranges": mixed,  # NNCF 2 gave depthwise convolutions these by itself
        "overflow_fix": quantization.overflow_fix,
        "calibration_images": ranges.num_init_samples,
    }
    return {"post_training": {"weight": 3, "modifiers": {"quantize": settings | estimate | quantization.scopes()}}}


def _pruning_options(pruning: _Pruning, training: _TrainingParams, adaptive: bool) -> dict[str, Any]:
    params = pruning.params
    options = pruning.scopes() | {
        "rate": params.pruning_flops_target or params.pruning_target,
        "rate_of": "flops" if params.pruning_flops_target else "filters",
        "importance": params.filter_importance.lower(),
        "first_convolution": params.prune_first_conv,
        "downsampling_convolutions": params.prune_downsample_convs,
        "epochs": training.maximal_total_epochs,
    }
    steps = {
        "initial_epochs": training.initial_training_phase_epochs,
        "patience_epochs": training.patience_epochs,
        "step": training.initial_compression_rate_step,
        "smallest_step": training.minimal_compression_rate_step,
        "step_factor": training.compression_rate_step_reduction_factor,
        "learning_rate_factor": training.lr_reduction_factor,
    }
    return options | ({"adaptive": steps} if adaptive else {})


def _selectors(scopes: list[str] | str) -> list[str]:
    return [
        "re:" + scope.removeprefix("{re}") if scope.startswith("{re}") else scope
        for scope in ([scopes] if isinstance(scopes, str) else scopes)
    ]


def _notes(whole: dict[str, Any], config: _Config, pruning: _Pruning | None) -> Iterator[str]:
    keys = [key for key in whole if key not in ("nncf_config", "optimizer")]
    if isinstance(whole.get("optimizer"), dict):
        keys += [f"optimizer.{key}" for key in whole["optimizer"] if key != "lr"]
    keys += [f"nncf_config.{key}" for key in ("input_info", "log_dir") if key in config.model_fields_set]
    if keys:
        yield f"These keys are for OTX's trainer, and were passed over: {', '.join(keys)}."
    if pruning:
        given = {*pruning.model_fields_set, *(f"params.{key}" for key in pruning.params.model_fields_set)}
        if unused := [key for key in _UNUSED if key in given]:
            yield f"Filters are cut at once and repaired by least squares, so these are passed over: {some_of(unused)}."
    training = config.accuracy_aware_training
    if training and any("degradation" in key for key in training.params.model_fields_set):
        yield "As in OTX, the budget is the job's (--max-drop) and not the compression config's."
