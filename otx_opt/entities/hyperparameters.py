"""The options of a job. The CLI and the Python interface share this one schema."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from otx_opt.entities.preprocessing import PreprocessingOverrides, Size
from otx_opt.entities.schema import Options, merged

_SHORTCUTS = {
    "max_drop": "nncf_optimization.maximal_accuracy_degradation",
    "preset": "job.preset",
    "time_limit": "job.time_limit",
    "epochs": "learning_parameters.num_iters",
    "runtime": "job.runtime",
}
_USUAL_BATCH_SIZE = 16
_SECONDS = {"h": 3600, "m": 60, "s": 1}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*(h(?:ours?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


def _parse_duration(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        raise ValueError("Input should be a duration such as 90s, 15m or 1h30m")
    return sum(float(amount) * _SECONDS[unit[0]] for amount, unit in re.findall(_DURATION_PART, text))


Duration = Annotated[float, BeforeValidator(_parse_duration, json_schema_input_type=float | str), Field(gt=0)]


class NNCFOptimization(Options):
    enable_quantization: bool = True
    """Quantize to INT8."""
    enable_pruning: bool = False
    """Remove filters."""
    maximal_accuracy_degradation: float = Field(1.0, ge=0, le=100)
    """The accuracy budget, in points on a 0-100 scale."""


class PotParameters(Options):
    preset: Literal["Performance", "Mixed"] = "Performance"
    """The first activation scheme to try: symmetric (Performance) or asymmetric (Mixed)."""
    stat_subset_size: int = Field(100, ge=1, le=1000)
    """Training images to calibrate on."""


class LearningParameters(Options):
    batch_size: int | None = Field(None, ge=2, le=2048)
    """Images per forward pass, over all processes. By default 16, or fewer where pruning must save memory."""
    gradient_accumulation: int = Field(1, ge=1, le=1024)
    """Batches per optimizer step."""
    optimizer: Literal["adamw", "adam", "sgd"] | None = None
    """AdamW by default, or SGD for a scheduled recipe whose rates are too high for it."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """SGD's."""
    weight_decay: float = Field(0, ge=0)
    """Until the recipe sets another."""
    learning_rate: float | None = Field(None, ge=1e-7, le=1)
    """Replaces the recipe's peak rate. For a scheduled recipe, it is the rate until that sets one."""
    num_iters: int | None = Field(None, ge=1, le=1000)
    """Epochs of each training stage. Replaces the recipe's."""
    enable_early_stopping: bool = True
    """End a training stage once it stops improving."""
    early_stop_patience: int = Field(3, ge=0, le=50)
    """Epochs without improvement before that."""
    horizontal_flip: bool = False
    """Mirror images when training on labels. Wrong for text, digits and the like."""
    mixed_precision: bool | None = None
    """Train in 16 bits, except with quantizers. By default only pruning does, on a CPU that has bfloat16."""
    ema_decay: float = Field(0, ge=0, lt=1)
    """Above 0, a moving average of the weights is validated and returned."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train. auto takes CUDA if it is there. Models are always judged on the CPU."""

    @property
    def images_per_batch(self) -> int:
        return self.batch_size or _USUAL_BATCH_SIZE


EXPORT_PRECISIONS = {
    "openvino": ("fp32", "fp16", "int8"),
    "onnx": ("fp32", "int8"),
    "torchscript": ("fp32",),
    "torch_export": ("fp32",),
}


class ExportOptions(Options):
    format: Literal["openvino", "onnx", "torchscript", "torch_export"] = "openvino"
    precision: Literal["fp32", "fp16", "int8"] | None = None
    """By default the model's own, where the format has it."""
    batch: Annotated[int, Field(ge=1, le=256)] | Literal["dynamic"] = 1
    image_size: Size | None = None
    """In place of the model's."""
    dynamic_size: bool = False
    embed_preprocessing: bool = False
    """The file takes 8-bit RGB images of any size, and prepares them itself."""
    layout: Literal["plain", "hub"] = "plain"
    """hub adds a model card and the float weights."""
    interface: Literal["otx_opt", "original"] = "otx_opt"
    """original has the names, layouts, batch and metadata of the ONNX or IR file that the model came as."""

    @model_validator(mode="after")
    def _check_precision(self) -> Self:
        if self.precision not in (None, *EXPORT_PRECISIONS[self.format]):
            raise ValueError(
                f"{self.format} has no {self.precision}. Valid: {', '.join(EXPORT_PRECISIONS[self.format])}"
            )
        if self.embed_preprocessing and (
            self.format not in ("openvino", "onnx") or self.batch != 1 or self.dynamic_size
        ):
            raise ValueError("embed_preprocessing is for openvino and onnx, with a batch of 1 and no dynamic_size")
        is_plain = not (self.embed_preprocessing or self.image_size or self.dynamic_size or self.layout == "hub")
        if self.interface == "original" and not (is_plain and self.format in ("openvino", "onnx")):
            raise ValueError("the original interface is for openvino and onnx, and takes only a precision and a batch")
        return self


class JobParameters(Options):
    preset: str | None = None
    """A preset by name, in place of the one that nncf_optimization selects."""
    time_limit: Duration | None = None
    """Seconds, or text such as 15m. Optimizing stops after 30 minutes by default; training has no limit."""
    metric: str | None = None
    """The metric that the budget is for. The default is the task's own."""
    budgets: dict[str, Annotated[float, Field(ge=0, le=100, strict=True)]] = Field(default_factory=dict)
    """Further budgets in points, by metric. `worst_class` bounds the drop of every single class."""
    objective: Literal["latency", "throughput"] = "latency"
    """Time one image at a time, or a stream of them on all cores."""
    runtime: Literal["openvino", "onnxruntime"] = "openvino"
    """The runtime that candidates are scored and timed in."""
    exports: list[ExportOptions] = Field(default_factory=list, max_length=8)
    """Further files to make of the result. Each is scored in its own runtime and held to the budget."""
    original_interface: bool = True
    """Also export the result of an ONNX or IR file so that it is called as that file is."""
    latency_target_ms: float | None = Field(None, gt=0)
    """Return the most accurate model that is this fast. The budget then holds only if it is set too."""
    cascade: bool = True
    """Let `fastest` put a small model in front of a classifier, to answer the images that it is sure of."""
    check_preprocessing: bool = True
    """Try the usual alternatives on a sample. Take one that clearly beats an assumption; stop if one beats yours."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds the choice of images, augmentation and new weights."""

    @model_validator(mode="after")
    def _check_objective(self) -> Self:
        if self.runtime != "openvino" and self.objective != "latency":
            raise ValueError("throughput can be measured in OpenVINO only")
        return self


class Hyperparameters(Options):
    nncf_optimization: NNCFOptimization = Field(default_factory=NNCFOptimization)
    pot_parameters: PotParameters = Field(default_factory=PotParameters)
    learning_parameters: LearningParameters = Field(default_factory=LearningParameters)
    preprocessing: PreprocessingOverrides = Field(default_factory=PreprocessingOverrides)
    job: JobParameters = Field(default_factory=JobParameters)
    task_options: dict[str, Any] = Field(default_factory=dict)
    """Options that only this task has."""
    recipe: dict[str, Any] = Field(default_factory=dict)
    """Changes to the preset's stages or, if it has a `name`, a whole recipe to run in its place."""

    @property
    def budget(self) -> float:
        group = self.nncf_optimization
        if self.job.latency_target_ms and "maximal_accuracy_degradation" not in group.model_fields_set:
            return 100.0
        return group.maximal_accuracy_degradation


def job_options(options: Mapping[str, Any] | None, **shortcuts: object) -> dict[str, Any]:
    """Nested plain data, with the shortcuts that are not None laid over it."""
    given = {_SHORTCUTS[name]: value for name, value in shortcuts.items() if value is not None}
    return merged(merged({}, options or {}), given)
