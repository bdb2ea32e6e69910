"""What the stages of a recipe work on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from otx_opt.data.loader import ImageLoader, View
from otx_opt.data.splits import Splits
from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.entities.labels import LabelSchemaEntity
from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.entities.report import Candidate
from otx_opt.entities.run_config import RunConfig
from otx_opt.errors import InputError, JobFailed
from otx_opt.gate.gate import Gate
from otx_opt.job.control import Control
from otx_opt.job.teacher import Teacher
from otx_opt.job.workspace import Workspace
from otx_opt.network.network import Network
from otx_opt.network.storage import load_into, structural
from otx_opt.task.problem import Problem


@dataclass
class Repeatable:
    """NNCF reads its data several times. This streams it anew each time."""

    stream: Callable[[], Iterator[Any]]
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return self.stream()


@dataclass
class Job:
    problem: Problem
    options: Hyperparameters
    network: Network
    start: Network
    """The network before any stage."""
    label_schema: LabelSchemaEntity
    splits: Splits
    loader: ImageLoader
    control: Control
    workspace: Workspace
    gate: Gate
    may_train: bool
    teacher: Teacher
    run_config: RunConfig
    confined: bool
    """The recipe may read no file outside `outputs`."""
    recipe_text: str
    history_text: str
    """The recipe, after all that the model had been through before."""
    baseline_epoch: float
    """How far into a timeline the original comes to be. Later than 0 if a new head must learn first."""
    stage: str = ""
    """The name of the recipe's stage that is running."""
    evaluations: list[dict[str, float]] = field(default_factory=list)
    """Each round of `train_and_eval`."""

    @property
    def outputs(self) -> Path:
        """Its files become part of the result."""
        return self.workspace.folder / "outputs"

    @property
    def best_folder(self) -> Path:
        return self.run_config.model_dir or self.outputs / "checkpoints"

    def score_trained_baseline(self) -> None:
        try:
            self.gate.set_original(self.network)
        except InputError as error:
            raise JobFailed(
                f"The new head did not learn the data in {self.baseline_epoch:g} epochs. Give the recipe more epochs "
                f"before it compresses, or a higher rate. {error}"
            ) from error

    def with_weights_of(self, candidate: Candidate, network: Network) -> Network:
        """Gives a clone of an ancestor the structure and the float weights that a candidate was made from."""
        state = torch.load(self.workspace.weights_file(candidate.weights), weights_only=True)
        load_into(network, {key: value for key, value in state.items() if key != "nncf_config"})
        network.methods = structural(candidate.methods)
        return network

    def calibration(
        self, network: Network, count: int, convert: Callable[[np.ndarray], Any] = np.asarray
    ) -> Repeatable:
        count = min(count, len(self.splits.train))
        return Repeatable(
            lambda: map(convert, self.training_inputs(count, network.preprocessing, "Calibrating")), count
        )

    def view(self, index: int, round_: int, smallest_area: float, *, flip: bool) -> View:
        """A training image's crop for one round. The same arguments give the same crop, and so a known answer."""
        smallest_area = max(smallest_area, self.problem.smallest_crop)
        seed = (self.options.job.seed, round_, index)
        return View(self.splits.train[index], seed, smallest_area, flip, self.network.preprocessing.bit_depth)

    def training_inputs(self, count: int, preprocessing: Preprocessing, step: str) -> Iterator[np.ndarray]:
        """The first `count` training images, unaugmented and one at a time, shown as a step of progress."""
        items = self.splits.train[:count]
        return self.control.track(step, self.loader.inputs(items, preprocessing), len(items))
