"""An IR, run on raw images with nothing but what it carries itself."""

from typing import Any, Self

import numpy as np
import openvino as ov

from otx_opt.data.images import Picture, normalize, to_pixels
from otx_opt.deploy.ir import ONNX_FILE, Description, entity_model
from otx_opt.deploy.runtime import Runnable, load_runnable
from otx_opt.entities.model import ModelEntity
from otx_opt.problem import Outputs, Problem


class DeployedModel:
    def __init__(self, graph: ov.Model, problem: type[Problem], runnable: Runnable | None = None) -> None:
        """`runnable` runs in the graph's place, for a model that was judged in another runtime."""
        self.description = Description.read(graph)
        self._model, self._problem = load_runnable(graph if runnable is None else runnable), problem

    @classmethod
    def of(cls, entity: ModelEntity, problem: type[Problem], folder: str = "") -> Self:
        onnx = entity.get_data(folder + ONNX_FILE) if folder + ONNX_FILE in entity.data_keys else None
        return cls(entity_model(entity, folder), problem, onnx)

    def outputs(self, picture: Picture) -> Outputs:
        preprocessing = self.description.preprocessing
        return self._model.outputs(normalize(to_pixels(picture, preprocessing), preprocessing)[None])

    def predict(self, picture: Picture) -> dict[str, Any]:
        size = (picture.shape[2], picture.shape[1]) if isinstance(picture, np.ndarray) else picture.size
        return self._problem.decode(self.outputs(picture), self.description, size)
