"""Makes one export: writes it, loads it again in its own runtime, and scores that against the original."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import yaml

from otx_opt.entities.hyperparameters import EXPORT_PRECISIONS, ExportOptions
from otx_opt.entities.report import ExportRecord
from otx_opt.errors import InputError, first_line, require_extra
from otx_opt.exports.companions import companions
from otx_opt.exports.formats import FORMATS, Format
from otx_opt.exports.source import Source
from otx_opt.gate.evaluator import Evaluator, targets_of
from otx_opt.job.job import Job
from otx_opt.job.own_score import task_rows
from otx_opt.network.finishing import FinishedModule
from otx_opt.runtimes.base import Run
from otx_opt.runtimes.ir import Description
from otx_opt.task.raw_outputs import all_of

_OTHER_SIZE_STEP = 32
_FLOAT_TOLERANCE = 0.02


def check_export_options(job: Job, options: ExportOptions) -> None:
    problem = job.problem
    has_other_shape = options.batch != 1 or options.dynamic_size
    if options.format not in problem.export_formats:
        raise InputError(f"The task '{problem.name}' exports only to {', '.join(problem.export_formats)}.")
    if not problem.takes_any_shape and (options.dynamic_size or (has_other_shape and not problem.takes_batches)):
        what = "images" if problem.takes_batches else "one image"
        raise InputError(f"A {problem.name} model is exported for {what} of one size: its last steps need that.")
    if not job.network.is_editable and (has_other_shape or options.image_size or options.format != "openvino"):
        raise InputError("A file that has no PyTorch form exports only to OpenVINO, for one image of its own size.")
    if options.interface == "original" and not job.network.interface:
        raise InputError("Only a model that came as another tool's ONNX or IR file has an original interface.")
    if options.embed_preprocessing:
        job.network.preprocessing.require_known()
    if options.format == "onnx":
        require_extra("onnx", "onnxscript", "onnxruntime")


def wanted_exports(job: Job) -> list[ExportOptions]:
    """Those that the user asks for and, for a model that came as a file, those that take its place."""
    asked, interface = job.options.job.exports, job.network.interface
    if not interface or not job.options.job.original_interface:
        return asked
    is_onnx = interface.format == "onnx" and job.network.is_editable and "onnx" in job.problem.export_formats
    formats = ["onnx"] * is_onnx + ["openvino"] * (not is_onnx or bool(interface.folder and job.runtime.runs_ir))
    taken = {each.format for each in asked if each.interface == "original"}
    return asked + [
        ExportOptions.parse({"format": each, "interface": "original"}) for each in formats if each not in taken
    ]


def make_export(job: Job, source: Source, options: ExportOptions, folder: Path) -> ExportRecord:
    """Fills `folder` only if the budget holds. Where a cascade cannot be exported, its best plain candidate is."""
    if options.interface == "original" and "batch" not in options.model_fields_set:
        options = options.model_copy(update={"batch": _original_batch(job, options)})
    if not (cascade := source.cascade):
        return _make(job, source, options, folder)
    own_size = options.image_size in (None, source.network.preprocessing.input_size) and not options.dynamic_size
    if not FORMATS[options.format].can_branch:
        obstacle = f"A {options.format} file cannot branch"
    elif options.batch != 1 or not own_size:
        obstacle = "A cascade takes one image at a time, of one size"
    elif (
        record := _make(job, replace(source, inference_precision=cascade.inference_precision), options, folder)
    ).within_budget:
        return record
    else:
        obstacle = f"In {record.runtime}, the cascade loses {record.drop:.2f} points"
    job.control.note(f"{obstacle}, so the export holds the best plain candidate, {cascade.plain_name}.", key=True)
    return _make(job, replace(source, cascade=None), options, folder, cascade.plain_name)


def _original_batch(job: Job, options: ExportOptions) -> int | str:
    """Ultralytics gives a file of one size one image at a time."""
    interface, problem = job.network.interface, job.problem
    if not interface or not job.network.is_editable or not (problem.takes_any_shape or problem.takes_batches):
        return 1
    return 1 if interface.folder and options.format == "openvino" and interface.batch == "dynamic" else interface.batch


def _make(job: Job, source: Source, options: ExportOptions, folder: Path, plain: str | None = None) -> ExportRecord:
    own = "int8" if source.is_quantized and "int8" in EXPORT_PRECISIONS[options.format] else "fp32"
    options = options.model_copy(update={"precision": options.precision or own})
    source = source.at_size(options.image_size, varies=options.dynamic_size)
    kind, name = FORMATS[options.format](job, source, options), f"{options.format}-{options.precision}"
    if (interface := source.network.interface) and kind.original:
        name = interface.folder if interface.folder and options.format == "openvino" else f"{name}-original"
    precision = source.inference_precision if options.format == "openvino" else "f32"
    steps = source.network.preprocessing
    description = Description(
        job.problem.name, job.data.label_schema, steps, {}, precision, options.embed_preprocessing
    )
    gate, goal, items, records = job.gate, job.gate.standings.goal, job.data.splits.validation, []
    reference = gate.baseline.validation

    job.control.step(f"Exporting {name}")
    for save in kind.versions():
        folder.mkdir(parents=True)
        save(folder, description)
        runs = {each: kind.original.reading(run) if kind.original else run for each, run in kind.load(folder).items()}
        _check_other_shapes(kind, runs["f32"])
        runs = {each: _one_at_a_time(run, kind.batch) for each, run in runs.items()}
        deployed = Evaluator.of(job).as_deployed(runs, description, items, f"Scoring {name}", branches=source.branches)
        outputs, further = deployed.get(precision, deployed["f32"]), reference.further_drops(deployed.values())
        worst = max(deployed.values(), key=reference.plain_drop)
        holds = goal.allows(reference.plain_drop(worst), further)
        score, drop, interval = reference.drop(outputs if holds else worst)
        record = ExportRecord(
            name=name,
            runtime=kind.runtime,
            interface=options.interface,
            plain_candidate=plain,
            within_budget=holds,
            score=score,
            drop=drop,
            drop_interval=interval,
            size_bytes=sum(path.stat().st_size for path in folder.iterdir()),
        )
        if record.within_budget:
            if settings := job.problem.tune(task_rows(outputs), targets_of(items)):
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
    if kind.original:  # it may take whole numbers only
        images = images.abs().round()
    try:
        with torch.no_grad():
            expected = FinishedModule(kind.job.problem, network)(images)
        expected, found = all_of(expected)[0].numpy(), run(images.numpy())[0]
    except Exception as error:  # each runtime has its own
        raise InputError(f"This model takes no dynamic shape: {first_line(error)}") from error
    # Random images are far outside the ranges that INT8 was calibrated for.
    tolerance = np.inf if options.precision == "int8" else _FLOAT_TOLERANCE * np.abs(expected).max()
    if found.shape == expected.shape and not kind.job.problem.takes_any_shape:
        # Of boxes that score alike, another runtime may choose others. Their scores must agree.
        found, expected = found[..., -1], expected[..., -1]
        tolerance = np.inf if options.precision == "int8" else _FLOAT_TOLERANCE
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
        "input_shape": kind.input_shape,
        "is_cascade": kind.source.cascade is not None,
        "outputs": job.problem.output_names_of(kind.source.network),
        "metric": job.metric_title,
        "baseline_score": job.gate.baseline.validation.score,
        "budget": job.gate.standings.goal.budget,
        "validation_images": len(job.data.splits.validation),
        **record.model_dump(include={"runtime", "plain_candidate", "score", "drop", "drop_interval"}),
    }
    if (interface := kind.source.network.interface) and kind.original:
        content |= {"interface": "original", "outputs": [each.name for each in interface.outputs]}
        if interface.channels_last:
            content["input_shape"] = [kind.input_shape[axis] for axis in (0, 2, 3, 1)]
    files = companions(job.problem, description, content, needs_torchvision=kind.needs_torchvision(folder))
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    if kind.options.layout == "hub":
        (folder / "README.md").write_text(_model_card(content, kind), encoding="utf-8")
        if (network := kind.source.network).is_editable and not kind.source.cascade:
            weights = {name: tensor.contiguous().clone() for name, tensor in network.module.state_dict().items()}
            safetensors.torch.save_file(weights, folder / "model.safetensors")


def _model_card(content: dict, kind: Format) -> str:
    """It holds no text of the user's: the classes are in labels.txt."""
    methods = ["cascade"] if kind.source.cascade else [each.lower() for each in kind.source.network.applied_methods]
    header = {"library_name": kind.package, "tags": ["otx-opt", content["task"], content["precision"], *methods]}
    steps, (low, high) = content["preprocessing"], content["drop_interval"]
    made = (
        f"\n- Images are resized ({steps['resize']}, {steps['interpolation']}), scaled to 0-1, and given in "
        f"{steps['channel_order'].upper()} order, less the mean {steps['mean']} and divided by {steps['std']}."
    )
    takes = f"float32 of shape {content['input_shape']}, where -1 may vary.{made if steps['known'] else ''}"
    if content["takes_photos"]:
        takes = "one 8-bit RGB image of any size, as (1, height, width, 3)."
    is_pinned = kind.package == "openvino" and content["inference_precision"] == "f32"
    hint = ", with `INFERENCE_PRECISION_HINT` set to `f32`" if is_pinned else ""
    verdict = f"{content['drop']:.2f} points (95% interval: {low:.2f} to {high:.2f})"
    return f"""---
{yaml.safe_dump(header)}---

# A {content["task"]} model in {content["precision"].upper()}

`{content["file"]}` runs in {content["runtime"]}{hint}.
`labels.txt` has its classes, `export.json` its preprocessing, and `predict.py` shows how to run it.

- Input: {takes}
- Outputs: {", ".join(f"`{name}`" for name in content["outputs"])}.

| On {content["validation_images"]} validation images | {content["metric"]} |
|---|---|
| The original | {content["baseline_score"]:.2f} |
| This file | {content["score"]:.2f} |

The drop is {verdict}, within a budget of {content["budget"]:g}.
"""
