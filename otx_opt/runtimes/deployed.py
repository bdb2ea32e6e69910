"""An IR, run on raw images with nothing but what it carries itself."""

from typing import Any, Self

import numpy as np
import openvino as ov

from otx_opt.data.images import Picture, open_picture, size_of
from otx_opt.data.transform import to_input
from otx_opt.entities.model import ModelEntity
from otx_opt.runtimes.ir import ONNX_FILE, Description, entity_model
from otx_opt.runtimes.openvino import Deployment, Runnable
from otx_opt.task.problem import Outputs, Problem


class DeployedModel:
    def __init__(self, graph: ov.Model, problem: type[Problem], runnable: Runnable | None = None) -> None:
        """`runnable` runs in the graph's place, for a model that was judged in another runtime."""
        self.description, self._problem = Description.read(graph), problem
        self._model = Deployment(graph if runnable is None else runnable, self.description.inference_precision).load()

    @classmethod
    def of(cls, entity: ModelEntity, problem: type[Problem], folder: str = "") -> Self:
        onnx = entity.get_data(folder + ONNX_FILE) if folder + ONNX_FILE in entity.data_keys else None
        return cls(entity_model(entity, folder), problem, onnx)

    def open(self, media: Any) -> Picture:
        return open_picture(media, bit_depth=self.description.preprocessing.bit_depth)

    def outputs(self, picture: Picture) -> Outputs:
        description = self.description
        batch = np.array(picture)[None] if description.takes_photos else to_input(picture, description.preprocessing)
        return self._problem.of_whole_image(self._model.outputs(batch), description, size_of(picture))

    def predict(self, picture: Picture) -> dict[str, Any]:
        return self._problem.decode(self.outputs(picture), self.description, size_of(picture))
