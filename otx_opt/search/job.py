"""What the stages of a recipe work on."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from otx_opt.data.loader import ImageLoader, View
from otx_opt.data.splits import Splits
from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.entities.labels import LabelSchemaEntity
from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.network.network import Network
from otx_opt.problem import Problem
from otx_opt.search.control import Control
from otx_opt.search.gate import Gate
from otx_opt.search.teacher import Teacher
from otx_opt.search.workspace import Workspace


@dataclass
class Job:
    problem: Problem
    options: Hyperparameters
    network: Network
    label_schema: LabelSchemaEntity
    splits: Splits
    loader: ImageLoader
    control: Control
    workspace: Workspace
    gate: Gate
    may_train: bool
    teacher: Teacher

    def view(self, index: int, round_: int, smallest_area: float, *, flip: bool) -> View:
        """A training image's crop for one round. The same arguments give the same crop, and so a known answer."""
        smallest_area = max(smallest_area, self.problem.smallest_crop)
        return View(self.splits.train[index], (self.options.job.seed, round_, index), smallest_area, flip)

    def training_inputs(self, count: int, preprocessing: Preprocessing, step: str) -> Iterator[np.ndarray]:
        """The first `count` training images, unaugmented and one at a time, shown as a step of progress."""
        items = self.splits.train[:count]
        return self.control.track(step, self.loader.inputs(items, preprocessing), len(items))
