"""Makes one export: writes it, loads it again in its own runtime, and scores that against the original."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import yaml

from otx_opt.deploy.ir import Description
from otx_opt.entities.hyperparameters import EXPORT_PRECISIONS, ExportOptions
from otx_opt.entities.report import ExportRecord
from otx_opt.errors import InputError, first_line, require_extra
from otx_opt.exports.formats import FORMATS, Format, Run, Source
from otx_opt.network.shipping import Shipped
from otx_opt.search.job import Job

_OTHER_SIZE_STEP = 32
_FLOAT_TOLERANCE = 0.02


def check_export_options(job: Job, options: ExportOptions) -> None:
    problem = job.problem
    has_other_shape = options.batch != 1 or options.dynamic_size
    if options.format not in problem.export_formats:
        raise InputError(f"The task '{problem.name}' exports only to {', '.join(problem.export_formats)}.")
    if has_other_shape and not problem.takes_any_shape:
        raise InputError(f"A {problem.name} model is exported for one image of one size: its last steps need that.")
    if job.network.module is None and (has_other_shape or options.image_size or options.format != "openvino"):
        raise InputError("A model that came as an ONNX or IR file exports only to OpenVINO, in the shape that it has.")
    if options.format == "onnx":
        require_extra("onnx", "onnxscript", "onnxruntime")


def make_export(job: Job, source: Source, options: ExportOptions, folder: Path) -> ExportRecord:
    """Fills `folder` only if the budget holds."""
    own = "int8" if source.is_quantized and "int8" in EXPORT_PRECISIONS[options.format] else "fp32"
    options = options.model_copy(update={"precision": options.precision or own})
    if options.image_size and options.image_size != source.network.preprocessing.input_size:
        resized = source.network.preprocessing.model_copy(update={"input_size": options.image_size})
        source = replace(source, network=source.network.cloned("resized", preprocessing=resized), int8=None)
        source.network.adapt_to_input_size()
    kind, name = FORMATS[options.format](job, source, options), f"{options.format}-{options.precision}"
    description = Description(job.problem.name, job.label_schema, source.network.preprocessing)
    gate, targets, records = job.gate, [item.target for item in job.splits.validation], []

    job.control.step(f"Exporting {name}")
    for save in kind.versions():
        folder.mkdir(parents=True)
        save(folder, description)
        run = kind.load(folder)
        _check_other_shapes(kind, run)
        outputs = gate.outputs_of(_one_at_a_time(run, kind.batch), description, f"Scoring {name}")
        _, score, drop, interval = gate.scoring.compare(gate.baseline_outputs, outputs, targets)
        further, goal = gate.scoring.further_drops(gate.baseline_outputs, outputs, targets), gate.standings.goal
        record = ExportRecord(
            name=name,
            runtime=kind.runtime,
            within_budget=drop <= goal.budget and all(further[key] <= goal.further_budgets[key] for key in further),
            score=score,
            drop=drop,
            drop_interval=interval,
            size_bytes=sum(path.stat().st_size for path in folder.iterdir()),
        )
        if record.within_budget:
            if settings := job.problem.tune(outputs, targets):
                save(folder, description := replace(description, settings=settings))
            _write_companions(kind, description, record, folder)
            return record
        records.append(record)
        shutil.rmtree(folder)
    return min(records, key=lambda each: each.drop)


def _one_at_a_time(run: Run, batch: int) -> Run:
    return run if batch == 1 else lambda one: [each[:1] for each in run(one.repeat(batch, 0))]


def _check_other_shapes(kind: Format, run: Run) -> None:
    """Tracing can turn a side into a constant without a word."""
    network, options = kind.source.network, kind.options
    if options.dynamic_size:
        size = tuple(side + _OTHER_SIZE_STEP for side in network.preprocessing.input_size)
        network = network.revised("larger", preprocessing=network.preprocessing.model_copy(update={"input_size": size}))
    if not kind.dynamic_axes:
        return
    images = network.example_input(3 if options.batch == "dynamic" else kind.batch)
    try:
        with torch.no_grad():
            expected = Shipped(kind.job.problem, network)(images)
        expected, found = (expected[0] if isinstance(expected, tuple) else expected).numpy(), run(images.numpy())[0]
    except Exception as error:  # each runtime has its own
        raise InputError(f"This model takes no dynamic shape: {first_line(error)}") from error
    # Random images are far outside the ranges that INT8 was calibrated for.
    tolerance = np.inf if options.precision == "int8" else _FLOAT_TOLERANCE * np.abs(expected).max()
    if found.shape != expected.shape or not np.abs(found - expected).max() <= tolerance:
        raise InputError(
            f"This model takes no dynamic shape: its export is wrong for an input of {list(images.shape)}."
        )


def _write_companions(kind: Format, description: Description, record: ExportRecord, folder: Path) -> None:
    job = kind.job
    content = json.loads(description.to_json()) | {
        "file": kind.file,
        "format": kind.options.format,
        "precision": kind.options.precision,
        "input_shape": kind.shape,
        "outputs": job.problem.output_names,
        "metric": job.gate.scoring.metric.name,
        "baseline_score": job.gate.baseline.score,
        "budget": job.gate.standings.goal.budget,
        "validation_images": len(job.splits.validation),
        **record.model_dump(include={"runtime", "score", "drop", "drop_interval"}),
    }
    (folder / "export.json").write_text(json.dumps(content, indent=2, ensure_ascii=False), encoding="utf-8")
    (folder / "labels.txt").write_text("".join(f"{name}\n" for name in job.label_schema.names), encoding="utf-8")
    if kind.options.layout == "hub":
        (folder / "README.md").write_text(_model_card(content, kind), encoding="utf-8")
        if (module := kind.source.network.module) is not None:
            weights = {name: tensor.contiguous().clone() for name, tensor in module.state_dict().items()}
            safetensors.torch.save_file(weights, folder / "model.safetensors")


def _model_card(content: dict, kind: Format) -> str:
    """It holds no text of the user's: the classes are in labels.txt."""
    methods = [method.lower() for method in kind.source.network.applied_methods]
    header = {"library_name": kind.package, "tags": ["otx-opt", content["task"], content["precision"], *methods]}
    steps, (low, high) = content["preprocessing"], content["drop_interval"]
    made = (
        f"\n- Images are resized ({steps['resize']}, {steps['interpolation']}), scaled to 0-1, and given in "
        f"{steps['channel_order'].upper()} order, less the mean {steps['mean']} and divided by {steps['std']}."
    )
    hint = ", with `INFERENCE_PRECISION_HINT` set to `f32`" if kind.package == "openvino" else ""
    verdict = f"{content['drop']:.2f} points (95% interval: {low:.2f} to {high:.2f})"
    return f"""---
{yaml.safe_dump(header)}---

# A {content["task"]} model in {content["precision"].upper()}

`{content["file"]}` runs in {content["runtime"]}{hint}.
`labels.txt` has its classes, and `export.json` its preprocessing.

- Input: float32 of shape {content["input_shape"]}, where -1 may vary.{made if steps["known"] else ""}
- Outputs: {", ".join(f"`{name}`" for name in content["outputs"])}.

| On {content["validation_images"]} validation images | {content["metric"]} |
|---|---|
| The original | {content["baseline_score"]:.2f} |
| This file | {content["score"]:.2f} |

The drop is {verdict}, within a budget of {content["budget"]:g}.
"""
