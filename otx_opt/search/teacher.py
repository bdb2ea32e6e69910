"""The original model's outputs on training views."""

from collections.abc import Sequence

import numpy as np
import openvino as ov

from otx_opt.data.loader import View
from otx_opt.deploy.runtime import CompiledModel
from otx_opt.entities.preprocessing import Preprocessing

_CACHE_BYTES = 100 * 2**20


class Teacher:
    """Runs in OpenVINO and remembers its answers, because it costs more than training a small student."""

    def __init__(self, graph: ov.Model, preprocessing: Preprocessing) -> None:
        self._model = CompiledModel(graph)
        self._preprocessing = preprocessing
        self._answers: dict[tuple[object, ...], np.ndarray] = {}

    def outputs(self, views: Sequence[View]) -> np.ndarray:
        return np.concatenate([self._output(view) for view in views])

    def _output(self, view: View) -> np.ndarray:
        key = (view.seed, view.smallest_area, view.flip)
        if key in self._answers:
            return self._answers[key]
        output = self._model(view.render(self._preprocessing)[None])
        # A ready tensor may come out of its dataset differently each time.
        repeatable = not isinstance(view.picture, np.ndarray)
        if repeatable and len(self._answers) * (output.nbytes + 500) < _CACHE_BYTES:
            self._answers[key] = output
        return output
