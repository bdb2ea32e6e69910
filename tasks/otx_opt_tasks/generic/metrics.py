"""How close a model's outputs are to the original's. Of several outputs, the worst counts."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from otx_opt import Deviation, Metric, Outputs

# A prime, so that one channel of all tokens does not pile up in a few places.
_SKETCH_SIZE = 4093


@lru_cache(16)
def _signs(count: int) -> np.ndarray:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), count)


def sketch(outputs: Outputs) -> np.ndarray:
    """A row of one size for each output. A larger one is folded with random signs, which keeps lengths and angles."""
    rows = np.zeros((len(outputs), _SKETCH_SIZE), np.float32)
    for row, output in zip(rows, outputs, strict=True):
        values = np.nan_to_num(output.ravel().astype(np.float32)) * _signs(output.size)
        row[:] = np.pad(values, (0, -len(values) % _SKETCH_SIZE)).reshape(-1, _SKETCH_SIZE).sum(0)
    return rows


class Closeness(Metric):
    """A target is the original's sketch."""

    def errors(self, outputs: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """In points, for each image and output."""
        raise NotImplementedError

    def score(self, outputs: np.ndarray, targets: Sequence[np.ndarray]) -> float:
        error = float(self._worst(outputs, np.stack(targets)).mean())
        return 100 - error if self.higher_is_better else error

    def drop_error(self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[np.ndarray]) -> float:
        return float(self._worst(outputs, original).std()) / math.sqrt(len(outputs))

    def deviation(self, original: np.ndarray, outputs: np.ndarray, targets: Sequence[np.ndarray]) -> Deviation:
        return Deviation(self._worst(outputs, original), doubt=0.01)  # it is the drop itself

    def _worst(self, outputs: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        errors = self.errors(outputs.astype(float), wanted.astype(float)).clip(0, 100)
        return errors[:, errors.mean(0).argmax()]


class CosineSimilarity(Closeness):
    """An output of a few numbers has no direction to speak of, so there its length counts too."""

    name = "cosine_similarity"

    def errors(self, outputs: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        lengths = [np.linalg.norm(each, axis=2) + 1e-30 for each in (outputs, wanted)]
        cosines = (outputs * wanted).sum(2) / (lengths[0] * lengths[1])
        angles = np.where(np.maximum(*lengths) < 1e-20, 0, 100 * (1 - cosines))
        is_small = np.count_nonzero(wanted.any(0), axis=1) < 8
        return np.where(is_small, RelativeError().errors(outputs, wanted), angles)


class RelativeError(Closeness):
    """The length of an image's error, in percent of the output's typical length."""

    name = "relative_error"
    higher_is_better = False

    def errors(self, outputs: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        return 100 * np.linalg.norm(outputs - wanted, axis=2) / (np.linalg.norm(wanted, axis=2).mean(0) + 1e-30)
