"""The files of the baseline and of each candidate, in a job's workspace."""

from pathlib import Path

import openvino as ov
import torch

from otx_opt.files import atomic_path
from otx_opt.job.workspace import Workspace
from otx_opt.network.network import Network
from otx_opt.network.storage import network_state
from otx_opt.runtimes.ir import IR_FILES, ONNX_FILE, Description, read_model, save_model, unfinished
from otx_opt.runtimes.openvino import Runnable
from otx_opt.task.problem import Problem

BASELINE = "baseline"


class ModelStore:
    """Each model has an IR. Under another runtime than OpenVINO it also has an ONNX file, which is what runs."""

    def __init__(self, workspace: Workspace, problem: Problem, runtime: str) -> None:
        self._workspace, self._problem, self._runs_ir = workspace, problem, runtime == "openvino"

    def save(self, graph: ov.Model, onnx: bytes | None, description: Description, folder: Path) -> None:
        description.write(graph, self._problem.model_info(description))
        save_model(graph, folder)
        if onnx:
            (folder / ONNX_FILE).write_bytes(onnx)

    def save_weights(self, network: Network) -> None:
        file = self._workspace.weights_file(network.revision)
        if not file.exists():
            with atomic_path(file) as staging:
                torch.save(network_state(network), staging)

    def finished(self, name: str) -> ov.Model:
        return read_model(self._workspace.candidate_folder(name) / IR_FILES[0])

    def unfinished(self, name: str) -> ov.Model:
        """A model as it was proposed, without the task's last steps."""
        return unfinished(self.finished(name))

    def description(self, name: str) -> Description:
        return Description.read(self.finished(name))

    def runnable(self, name: str) -> Runnable:
        return self.runnable_in(self._workspace.candidate_folder(name))

    def runnable_in(self, folder: Path) -> Runnable:
        return read_model(folder / IR_FILES[0]) if self._runs_ir else (folder / ONNX_FILE).read_bytes()

    def size_in(self, folder: Path) -> int:
        return sum((folder / name).stat().st_size for name in (IR_FILES if self._runs_ir else [ONNX_FILE]))
