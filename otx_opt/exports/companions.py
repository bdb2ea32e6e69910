"""The files that let a model be run without otx-opt: predict.py, export.json and labels.txt. This needs no torch."""

import inspect
import json
from importlib import resources
from typing import Any

from jinja2 import StrictUndefined, Template

from otx_opt.entities.model import ModelEntity
from otx_opt.errors import InputError
from otx_opt.plugins import TASKS
from otx_opt.runtimes.choice import runtime_of
from otx_opt.runtimes.ir import Description, entity_model
from otx_opt.task.problem import Problem

_PACKAGES = {"openvino": "openvino", "onnx": "onnxruntime"}


def companions(
    problem: Problem | type[Problem],
    description: Description,
    facts: dict[str, Any],
    *,
    needs_torchvision: bool = False,
) -> dict[str, str]:
    """`facts` go into export.json. The script holds no text of the user's: it reads the classes from there."""
    files = {
        "export.json": json.dumps(json.loads(description.to_json()) | facts, indent=2, ensure_ascii=False),
        "labels.txt": "".join(f"{name}\n" for name in description.label_schema.names),
    }
    if facts.get("interface") == "original":  # the user's own code runs that
        return files
    text = resources.files("otx_opt.exports").joinpath("predict.py.jinja").read_text(encoding="utf-8")
    files["predict.py"] = Template(
        text, trim_blocks=True, keep_trailing_newline=True, undefined=StrictUndefined
    ).render(
        format=facts["format"],
        package=_PACKAGES.get(facts["format"], "torch"),
        needs_torchvision=needs_torchvision,
        batch=max(facts["input_shape"][0], 1),
        steps=description.preprocessing,
        takes_photos=description.takes_photos,
        is_pinned=description.inference_precision == "f32",
        decoding=inspect.cleandoc(problem.script_decoding(description)).strip(),
    )
    return files


def companions_of(entity: ModelEntity) -> dict[str, str]:
    """For the very file that its job judged."""
    report, runtime, graph = entity.report, runtime_of(entity), entity_model(entity)
    if report.optimized is None or report.speedup is None:
        raise InputError("This model is a simulation of other number formats, which no runtime has.")
    description = Description.read(graph)
    facts = {
        "file": runtime.files[0],
        "format": "openvino" if runtime.runs_ir else "onnx",
        "precision": entity.precision[0].name.lower(),
        "input_shape": description.preprocessing.input_shape,
        "is_cascade": bool(report.paths),
        "outputs": [min(each.names, key=len) for each in graph.outputs],
        "baseline_score": report.baseline.score,
        "validation_images": report.data.validation,
        "score": report.optimized.score,
        "plain_candidate": None,
        **report.model_dump(include={"metric", "budget", "runtime", "drop", "drop_interval"}),
    }
    return companions(TASKS.load(entity.task), description, facts)
