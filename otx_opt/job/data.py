"""A job's images, and the ways that its steps read them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from otx_opt.data.loader import ImageLoader, View
from otx_opt.data.splits import Splits
from otx_opt.entities.dataset import DatasetItemEntity
from otx_opt.entities.labels import LabelSchemaEntity
from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.job.control import Control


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
class JobData:
    splits: Splits
    label_schema: LabelSchemaEntity
    control: Control
    seed: int
    smallest_crop: float
    """The task's lower bound for a training crop."""
    loader: ImageLoader = field(default_factory=ImageLoader)
    has_labels: bool = True
    """If not, the original's answers stand in for them."""
    answer: Callable[[DatasetItemEntity], Any] | None = None
    """Gives the original's answer as a target, in a job that has unlabelled images."""
    given_targets: dict[DatasetItemEntity, Any] = field(default_factory=dict)
    """What the data itself has for the validation and test images that got such an answer."""
    answered_rows: dict[DatasetItemEntity, np.ndarray] = field(default_factory=dict)
    """What the metrics read of the original's outputs for those images, so that it runs only once on each."""
    answering_seconds: float = 0

    def target_of(self, item: DatasetItemEntity) -> Any:
        """An unlabelled training image is answered only if it is trained on."""
        return self.answer(item) if self.answer and item.target is None else item.target

    def training_inputs(self, count: int, preprocessing: Preprocessing, step: str) -> Iterator[np.ndarray]:
        """The first `count` training images, unaugmented and one at a time, shown as a step of progress."""
        items = self.splits.train[:count]
        return self.control.track(step, self.loader.inputs(items, preprocessing), len(items))

    def calibration(
        self, preprocessing: Preprocessing, count: int, convert: Callable[[np.ndarray], Any] = np.asarray
    ) -> Repeatable:
        count = min(count, len(self.splits.train))
        return Repeatable(lambda: map(convert, self.training_inputs(count, preprocessing, "Calibrating")), count)

    def view(self, index: int, round_: int, smallest_area: float, bit_depth: int, *, flip: bool) -> View:
        """A training image's crop for one round. The same arguments give the same crop."""
        smallest_area = max(smallest_area, self.smallest_crop)
        return View(self.splits.train[index], (self.seed, round_, index), smallest_area, flip, bit_depth)
