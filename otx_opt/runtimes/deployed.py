"""An IR, run on raw images with nothing but what it carries itself."""

from typing import Any, Self

import numpy as np
import openvino as ov

from otx_opt.data.images import Picture, open_picture, size_of
from otx_opt.data.transform import to_input
from otx_opt.entities.model import ModelEntity
from otx_opt.runtimes.base import Runtime
from otx_opt.runtimes.choice import runtime_of
from otx_opt.runtimes.ir import Description, entity_model
from otx_opt.runtimes.openvino import OPENVINO
from otx_opt.task.problem import Outputs, Problem


class DeployedModel:
    def __init__(self, graph: ov.Model, problem: type[Problem], runtime: Runtime = OPENVINO, model: Any = None) -> None:
        """The graph gives the description. Another runtime runs its own `model`."""
        self.description, self._problem = Description.read(graph), problem
        self._model = runtime.load(graph if runtime.runs_ir else model, self.description.inference_precision)

    @classmethod
    def of(cls, entity: ModelEntity, problem: type[Problem], folder: str = "") -> Self:
        runtime = runtime_of(entity)
        return cls(
            entity_model(entity, folder),
            problem,
            runtime,
            None if runtime.runs_ir else runtime.stored_in(entity, folder),
        )

    def open(self, media: Any) -> Picture:
        return open_picture(media, bit_depth=self.description.preprocessing.bit_depth)

    def outputs(self, picture: Picture) -> Outputs:
        description = self.description
        batch = np.array(picture)[None] if description.takes_photos else to_input(picture, description.preprocessing)
        return self._problem.of_whole_image(self._model.outputs(batch), description, size_of(picture))

    def predict(self, picture: Picture) -> dict[str, Any]:
        return self._problem.decode(self.outputs(picture), self.description, size_of(picture))
