"""What several models see in one image."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from otx_opt.runtimes.deployed import DeployedModel
from otx_opt.task.problem import Problem

_THUMBNAIL = (400, 300)


@dataclass
class Shown:
    caption: str
    picture: str | None
    """As a `data:` address. Where nothing is drawn, only the first model's has one."""


def side_by_side(task: type[Problem], models: Sequence[DeployedModel], picture: Image.Image) -> list[Shown]:
    sides: list[Shown] = []
    for model in models:
        prediction = model.predict(picture)
        shown = task.draw(picture, prediction, model.description) or (None if sides else picture)
        sides.append(Shown(task.caption(prediction), _as_address(shown) if shown else None))
    return sides


def _as_address(image: Image.Image) -> str:
    small, file = image.copy(), io.BytesIO()
    small.thumbnail(_THUMBNAIL)
    small.save(file, "JPEG", quality=80, comment=b"")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
