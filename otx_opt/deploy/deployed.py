"""An entity's IR, run on raw images with nothing but what the IR itself carries."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from otx_opt.data.images import normalize, open_picture, to_pixels
from otx_opt.deploy.ir import Description, entity_model
from otx_opt.deploy.runtime import CompiledModel
from otx_opt.entities.model import ModelEntity


class DeployedModel:
    def __init__(self, entity: ModelEntity) -> None:
        graph = entity_model(entity)
        self.description = Description.read(graph)
        self.output_shape = tuple(graph.output(0).shape)
        self._model = CompiledModel(graph)

    def run(self, media: Iterable[Any]) -> np.ndarray:
        preprocessing = self.description.preprocessing
        pixels = (to_pixels(open_picture(each), preprocessing) for each in media)
        return self._model.run(normalize(each, preprocessing)[None] for each in pixels)
