"""OpenVINO IR files, and the labels and preprocessing that they carry."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import openvino as ov
import openvino.opset13 as ops
from openvino.passes import ConstantFolding, Manager

from otx_opt.entities.labels import LabelEntity, LabelSchemaEntity
from otx_opt.entities.model import ModelEntity
from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.entities.report import InferencePrecision
from otx_opt.errors import InputError, first_line
from otx_opt.task.raw_outputs import one_or_all

IR_FILES = ("openvino.xml", "openvino.bin")
CORE = ov.Core()
_OWN_KEY = ["otx_opt", "description"]
_ONNX_KEY = ["framework", "otx_opt"]  # where OpenVINO puts an ONNX file's metadata
_DESCRIPTION_VERSION = 2
_AGAINST_FOLDING = ("decompression", "disabled_constant_folding", "keep_const_precision")
_RAW = "otx_opt_raw_outputs"


@dataclass(frozen=True)
class Description:
    """All that running an IR on raw images takes."""

    task: str
    label_schema: LabelSchemaEntity
    preprocessing: Preprocessing
    settings: dict[str, float] = field(default_factory=dict)
    """What `Problem.tune` chose for this model."""
    inference_precision: InferencePrecision = "f32"
    """How OpenVINO was set up for the model's reported score and speed."""
    takes_photos: bool = False
    """The file does its own preprocessing, on 8-bit RGB of any size."""

    def write(self, model: ov.Model, task_info: dict[str, str]) -> None:
        for key, value in self.model_info(task_info).items():
            model.set_rt_info(value, ["model_info", key])
        # Model API's keys cannot hold spaces in names, the crop share or the filter.
        model.set_rt_info(self.to_json(), _OWN_KEY)

    def model_info(self, task_info: dict[str, str]) -> dict[str, str]:
        """What OpenVINO Model API reads."""
        steps, (height, width) = self.preprocessing, self.preprocessing.input_size
        info = {"task_type": self.task} | model_api_labels(self.label_schema.names) | task_info
        if not steps.known:
            return info
        letterbox = "fit_to_window" if steps.pad_position == "corner" else "fit_to_window_letterbox"
        info["resize_type"] = {"crop": "crop", "stretch": "standard", "letterbox": letterbox}[steps.resize]
        if self.takes_photos:
            return info | {"embedded_processing": "True", "orig_height": str(height), "orig_width": str(width)}
        return info | {
            "mean_values": " ".join(f"{255 * value:g}" for value in steps.mean),
            "scale_values": " ".join(f"{255 * value:g}" for value in steps.std),
            "reverse_input_channels": str(steps.channel_order == "bgr"),
            "pad_value": str(round(sum(steps.pad_value) / len(steps.pad_value))),
        }

    def to_json(self) -> str:
        exact = {
            "format_version": _DESCRIPTION_VERSION,
            "task": self.task,
            "labels": [[label.name, label.description] for label in self.label_schema.labels],
            "multi_label": self.label_schema.multi_label,
            "preprocessing": self.preprocessing.model_dump(),
            "settings": self.settings,
            "inference_precision": self.inference_precision,
            "takes_photos": self.takes_photos,
        }
        return json.dumps(exact)

    @classmethod
    def is_in(cls, model: ov.Model) -> bool:
        return any(map(model.has_rt_info, (_OWN_KEY, _ONNX_KEY)))

    @classmethod
    def read(cls, model: ov.Model) -> Self:
        return cls.from_json(model.get_rt_info(_OWN_KEY if model.has_rt_info(_OWN_KEY) else _ONNX_KEY).astype(str))

    @classmethod
    def from_json(cls, text: str) -> Self:
        exact = json.loads(text)
        labels = LabelSchemaEntity([LabelEntity(*label) for label in exact["labels"]])
        labels.multi_label = exact["multi_label"]
        since_version_2 = {key: exact[key] for key in ("inference_precision", "takes_photos") if key in exact}
        return cls(
            exact["task"], labels, Preprocessing.parse(exact["preprocessing"]), exact["settings"], **since_version_2
        )


def model_api_labels(names: Sequence[str]) -> dict[str, str]:
    return {
        "labels": " ".join(re.sub(r"\s", "_", name) for name in names),
        "label_ids": " ".join(str(index) for index in range(len(names))),
    }


def finished(graph: ov.Model, finish: Callable[[Any], list[ov.Output]], names: Sequence[str]) -> ov.Model:
    """A copy of a graph of raw outputs, with the task's last steps appended."""
    graph = graph.clone()
    raw = [output.node.input_value(0) for output in graph.outputs]
    # An IR that we wrote may come back as an input, with the marks of its own raw outputs further in.
    forget_raw_outputs(graph)
    outputs = finish(one_or_all(raw))
    if len(raw) > 1:  # each needs a mark, which it would lose to the name of an output
        outputs = [ops.convert(each, each.element_type).output(0) if each in raw else each for each in outputs]
    for place, output in enumerate(raw):
        output.tensor.set_names({f"{_RAW}{place or ''}"})
    for output, name in zip(outputs, names, strict=True):
        output.tensor.set_names({name})
    graph.get_parameters()[0].set_layout(ov.Layout("NCHW"))
    model = ov.Model(outputs, graph.get_parameters(), graph.friendly_name)
    for output, name in zip(model.outputs, names, strict=True):
        output.tensor.set_names({name})
    return model


def unfinished(graph: ov.Model) -> ov.Model:
    """The part of a finished graph that gives the raw outputs."""
    raw = _marked_raw(graph)
    return ov.Model(raw, graph.get_parameters(), graph.friendly_name).clone() if raw else graph


def forget_raw_outputs(graph: ov.Model) -> None:
    for output in _marked_raw(graph):
        output.tensor.set_names(set())


def stages_of(graph: ov.Model) -> list[ov.Model]:
    """The graph itself and, if it is a cascade, the inner graph of each later stage."""
    branch = next((node for node in graph.get_ops() if node.get_type_name() == "If"), None)
    return [graph, *(stages_of(branch.get_else_body()) if branch else [])]


def _marked_raw(graph: ov.Model) -> list[ov.Output]:
    marks = {
        name: each
        for node in graph.get_ops()
        for each in node.outputs()
        for name in each.names
        if name.startswith(_RAW)
    }
    return [marks[name] for name in sorted(marks, key=lambda name: int(name.removeprefix(_RAW) or 0))]


def read_model(path: str | Path) -> ov.Model:
    """Reads an IR or ONNX file."""
    path = Path(path)
    for needed in (path, path.with_suffix(".bin")) if path.suffix.lower() == ".xml" else (path,):
        if not needed.is_file():
            raise InputError(f"The model file {needed} does not exist.")
    try:
        return CORE.read_model(path)
    except RuntimeError as error:
        if unknown := re.search(r"No conversion rule found for operations: (.+)|Cannot create (\w+) layer", str(error)):
            raise InputError(
                f"{path} has an operation that OpenVINO does not know: {unknown[1] or unknown[2]}. "
                "Export the model without it."
            ) from error
        raise InputError(f"{path} is not a valid ONNX or OpenVINO IR file: {first_line(error)}") from error


def fold_constants(graph: ov.Model) -> None:
    """Also weights that are stored in 16 bits, which OpenVINO marks as to be left alone."""
    for node in graph.get_ops():
        for mark in [key for key in node.get_rt_info() if key.startswith(_AGAINST_FOLDING)]:
            del node.get_rt_info()[mark]
    passes = Manager()
    passes.register_pass(ConstantFolding())
    passes.run_passes(graph)


def entity_model(entity: ModelEntity, folder: str = "") -> ov.Model:
    xml, weights = (entity.get_data(folder + name) for name in IR_FILES)
    return CORE.read_model(xml, weights)


def save_model(model: ov.Model, folder: Path, *, fp16: bool = False) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    ov.save_model(model, folder / IR_FILES[0], compress_to_fp16=fp16)
