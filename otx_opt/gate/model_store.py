"""The files of the baseline and of each candidate, in a job's workspace."""

from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import torch

from otx_opt.entities.report import Candidate, InferencePrecision, Inspection
from otx_opt.files import atomic_path
from otx_opt.gate.stopwatch import Timed
from otx_opt.job.job import Job
from otx_opt.network.network import Network
from otx_opt.network.storage import load_into, network_state, structural
from otx_opt.runtimes.base import Deployment
from otx_opt.runtimes.ir import IR_FILES, Description, read_model, save_model, unfinished

INSPECTION_FILE, OUTPUTS_FILE, PATHS_FILE = "inspection.json", "outputs.npz", "paths.npy"


class ModelStore:
    def __init__(self, job: Job) -> None:
        self._workspace, self._problem, self.runtime = job.workspace, job.problem, job.runtime

    def save(self, model: Any, description: Description, folder: Path, ir: ov.Model | None = None) -> None:
        """`model` is the runtime's. `ir` stands in for the IR that would be made from it."""
        ir = self.runtime.as_ir(model) if ir is None else ir
        description.write(ir, self._problem.model_info(description))
        save_model(ir, folder)
        self.runtime.save_beside_ir(model, folder)

    def save_weights(self, network: Network) -> None:
        file = self._workspace.weights_file(network.revision)
        if not file.exists():
            with atomic_path(file) as staging:
                torch.save(network_state(network), staging)

    def weights(self, candidate: Candidate) -> dict[str, Any]:
        return torch.load(self._workspace.weights_file(candidate.weights), weights_only=True)

    def with_weights_of(self, candidate: Candidate, network: Network) -> Network:
        """Gives a clone of an ancestor the structure and the float weights that a candidate was made from."""
        load_into(network, {key: value for key, value in self.weights(candidate).items() if key != "nncf_config"})
        network.methods = structural(candidate.methods)
        return network

    def finished(self, name: str) -> ov.Model:
        return read_model(self._workspace.candidate_folder(name) / IR_FILES[0])

    def unfinished(self, name: str) -> ov.Model:
        """A model as it was proposed, without the task's last steps."""
        return unfinished(self.finished(name))

    def description(self, name: str) -> Description:
        return Description.read(self.finished(name))

    def deployment(self, name: str) -> Deployment:
        """A model as its score is reported."""
        model = self.runtime.read(self._workspace.candidate_folder(name))
        return Deployment(self.runtime, model, self.description(name).inference_precision)

    def timed(self, name: str) -> Timed:
        paths = self._workspace.candidate_folder(name) / PATHS_FILE
        preprocessing = self.description(name).preprocessing
        return Timed(self.deployment(name), preprocessing, np.load(paths) if paths.exists() else None)

    def outputs(self, name: str) -> dict[InferencePrecision, np.ndarray]:
        """On the validation images, for each precision that changes them. Kept only if the task has cascades."""
        with np.load(self._workspace.candidate_folder(name) / OUTPUTS_FILE) as stored:
            return dict(stored)

    def inspection(self, name: str) -> Inspection:
        return Inspection.model_validate_json((self._workspace.candidate_folder(name) / INSPECTION_FILE).read_bytes())

    def size_in(self, folder: Path) -> int:
        return sum((folder / name).stat().st_size for name in self.runtime.files)
