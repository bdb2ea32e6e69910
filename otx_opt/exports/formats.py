"""How each format is written, and how its own runtime loads it."""

import io
import itertools
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import openvino as ov
import torch

from otx_opt.entities.hyperparameters import ExportOptions
from otx_opt.entities.report import InferencePrecision
from otx_opt.errors import InputError, first_line
from otx_opt.exports.original_interface import OriginalInterface
from otx_opt.exports.photo_input import PHOTO_SHAPE, ir_taking_photos, onnx_taking_photos
from otx_opt.exports.source import CascadeSource, Source
from otx_opt.job.job import Job
from otx_opt.modifiers.cascade.joining import joined_irs, joined_onnx
from otx_opt.modifiers.quantization.onnx_qdq import quantize_onnx
from otx_opt.modifiers.quantization.post_training import calibration_images, float_graph, quantize_graph
from otx_opt.network.conversion import convert
from otx_opt.network.finishing import FinishedModule, to_onnx, to_openvino, to_program
from otx_opt.runtimes.base import Run
from otx_opt.runtimes.ir import IR_FILES, Description, save_model, unfinished
from otx_opt.runtimes.onnxruntime import ONNX_FILE, ONNX_RUNTIME
from otx_opt.runtimes.openvino import OPENVINO
from otx_opt.task.cascading import Cascading
from otx_opt.task.problem import Outputs
from otx_opt.task.raw_outputs import all_of

Save = Callable[[Path, Description], None]
Runs = Mapping[InferencePrecision, Run]


@dataclass
class Format:
    job: Job
    source: Source
    options: ExportOptions

    file = ""
    package = "torch"
    can_branch = False

    def versions(self) -> Iterator[Save]:
        """Ways to write it. A later one is tried only if the budget is missed."""
        raise NotImplementedError

    def load(self, folder: Path) -> Runs:
        raise NotImplementedError

    def _of_stages(self, cascade: CascadeSource) -> list[Self]:
        """A stage that was judged in float stays so."""
        in_float = self.options.model_copy(update={"precision": "fp32"})
        return [
            replace(self, source=each, options=self.options if each.is_quantized else in_float)
            for each in cascade.parts()
        ]

    @cached_property
    def original(self) -> OriginalInterface | None:
        """If the export is to be called as the model's own file is."""
        network = self.source.network
        if self.options.interface != "original" or not (interface := network.interface):
            return None
        return OriginalInterface(self.job.problem, network, interface, self.shape[0])

    @property
    def _cascading(self) -> Cascading:
        cascading = self.job.problem.cascading(self.job.data.label_schema)
        assert cascading, "only a task with cascades has made one"
        return cascading

    @property
    def runtime(self) -> str:
        return f"{self.package} {version(self.package)}"

    @property
    def batch(self) -> int:
        return self.options.batch if isinstance(self.options.batch, int) else 1

    @property
    def dynamic_axes(self) -> list[int]:
        return [0] * (self.options.batch == "dynamic") + [2, 3] * self.options.dynamic_size

    @property
    def shape(self) -> list[int]:
        """Of the network's input. -1 is a side that may vary."""
        sides = (self.batch, *self.source.network.preprocessing.input_shape[1:])
        return [-1 if axis in self.dynamic_axes else side for axis, side in enumerate(sides)]

    @property
    def input_shape(self) -> list[int]:
        """Of the file's."""
        return list(PHOTO_SHAPE) if self.options.embed_preprocessing else self.shape

    def needs_torchvision(self, folder: Path) -> bool:
        if self.package != "torch":
            return False
        with zipfile.ZipFile(folder / self.file) as archive:
            code = (archive.read(name) for name in archive.namelist() if name.endswith((".py", ".json")))
            return any(b"ops.torchvision." in each for each in code)


class OpenVino(Format):
    file, package, can_branch = IR_FILES[0], "openvino", True

    def versions(self) -> Iterator[Save]:
        if not (cascade := self.source.cascade):
            yield from map(self._saving, self._models())
        elif cascade.whole is not None and self.options.precision == "int8":
            yield self._saving(cascade.whole)
        else:
            parts = [next(each._models()) for each in self._of_stages(cascade)]
            yield self._saving(joined_irs(parts, cascade.stages, self._cascading))

    def _models(self) -> Iterator[ov.Model]:
        job, network, settings = self.job, self.source.network, self.source.settings
        is_plain = self.shape == list(network.preprocessing.input_shape)
        if self.options.precision != "int8":
            yield to_openvino(job.problem, network, None if is_plain else self._graph())
        elif is_plain and self.source.int8 is not None:
            yield self.source.int8
        else:
            job = replace(job, network=network) if network.is_borrowed else job
            graph = float_graph(job, network) if is_plain else self._graph()
            finer = settings.model_copy(update={"asymmetric_activations": True, "channel_ranges": True})
            for each in [settings] if settings == finer else [settings, finer]:
                yield to_openvino(job.problem, network, quantize_graph(job, network, graph, each))

    def load(self, folder: Path) -> Runs:
        return OPENVINO.runs_of(OPENVINO.read(folder))

    def _graph(self) -> ov.Model:
        """Any batch fits it, so that it can be calibrated one image at a time."""
        network = self.source.network
        return convert(network.module.eval(), network.example_input(2), [-1, *self.shape[1:]])

    def _saving(self, graph: ov.Model) -> Save:
        if graph.input(0).partial_shape != ov.PartialShape(self.shape):
            graph.reshape(self.shape)
        if self.options.embed_preprocessing:
            graph = ir_taking_photos(graph, self.source.network.preprocessing)
        if self.original:
            graph = self.original.around_ir(unfinished(graph))

        def save(folder: Path, description: Description) -> None:
            if not self.original:
                description.write(graph, self.job.problem.model_info(description))
            save_model(graph, folder, fp16=self.options.precision == "fp16")
            if self.original:
                self.original.write_metadata(folder)

        return save


class Onnx(Format):
    file, package, can_branch = ONNX_FILE, "onnxruntime", True

    def versions(self) -> Iterator[Save]:
        if not (cascade := self.source.cascade):
            yield from map(self._saving, self._models())
            return
        # A stage in float has one version, which goes with each version of the others.
        parts: list[onnx.ModelProto] = []
        for latest in itertools.zip_longest(*(each._models() for each in self._of_stages(cascade))):
            parts = [each or parts[place] for place, each in enumerate(latest)]
            yield self._saving(joined_onnx(parts, cascade.stages, self._cascading))

    def _models(self) -> Iterator[onnx.ModelProto]:
        job, network, settings = self.job, self.source.network, self.source.settings
        problem = None if self.options.interface == "original" else job.problem
        model = to_onnx(problem, network, self.batch, self.dynamic_axes)
        if self.options.precision != "int8":
            yield model
            return
        calibration = job.data.calibration(
            network.preprocessing, calibration_images(job, settings), lambda one: one.repeat(self.batch, 0)
        )
        for changes in ({}, {"overflow_fix": "enable"}, {"overflow_fix": "enable", "range_estimator": "minmax"}):
            yield quantize_onnx(model, network, calibration, settings.model_copy(update=changes))

    def load(self, folder: Path) -> Runs:
        return ONNX_RUNTIME.runs_of(ONNX_RUNTIME.read(folder))

    def _saving(self, model: onnx.ModelProto) -> Save:
        if self.original:
            model = self.original.around_onnx(model)
            return lambda folder, _: onnx.save(model, folder / self.file)
        if self.options.embed_preprocessing:
            model = onnx_taking_photos(model, self.source.network.preprocessing)

        def save(folder: Path, description: Description) -> None:
            for_model_api = description.model_info(self.job.problem.model_info(description))
            properties = {f"model_info {key}": value for key, value in for_model_api.items()}
            onnx.helper.set_model_props(model, {"otx_opt": description.to_json()} | properties)
            onnx.save(model, folder / self.file)

        return save


class TorchScript(Format):
    file = "model.pt"

    def versions(self) -> Iterator[Save]:
        network = self.source.network
        try:
            with torch.no_grad():
                example = network.example_input(2 if 0 in self.dynamic_axes else self.batch)
                traced = torch.jit.trace(FinishedModule(self.job.problem, network), example, check_trace=False)
        except Exception as error:
            raise InputError(f"The model cannot be exported to TorchScript: {first_line(error)}") from error

        def save(folder: Path, _: Description) -> None:
            torch.jit.save(traced, whole := io.BytesIO())
            with zipfile.ZipFile(whole) as source, zipfile.ZipFile(folder / self.file, "w") as target:
                # The debugging records hold stack traces, with this machine's paths.
                for name in (name for name in source.namelist() if not name.endswith(".debug_pkl")):
                    target.writestr(name, source.read(name))

        yield save

    def load(self, folder: Path) -> Runs:
        return _running(torch.jit.load(folder / self.file))


class TorchExport(Format):
    file = "model.pt2"

    def versions(self) -> Iterator[Save]:
        program = to_program(self.job.problem, self.source.network, self.batch, self.dynamic_axes)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # with this machine's paths
        yield lambda folder, _: torch.export.save(program, folder / self.file)

    def load(self, folder: Path) -> Runs:
        return _running(torch.export.load(folder / self.file).module())


def _running(module: Any) -> Runs:
    def run(batch: np.ndarray) -> Outputs:
        with torch.no_grad():
            outputs = module(torch.from_numpy(batch))
        return [each.numpy() for each in all_of(outputs)]

    return {"f32": run}


FORMATS = {"openvino": OpenVino, "onnx": Onnx, "torchscript": TorchScript, "torch_export": TorchExport}
