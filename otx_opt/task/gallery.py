"""The validation images whose outputs changed most, as both models see them."""

import base64
import io

from PIL import Image

from otx_opt.data.images import open_picture
from otx_opt.deploy.deployed import DeployedModel
from otx_opt.entities.report import Report
from otx_opt.report.html import Comparison, Shown
from otx_opt.search.gate import BASELINE
from otx_opt.search.job import Job

_THUMBNAIL = (400, 300)


def comparisons(job: Job, report: Report) -> list[Comparison]:
    if not report.candidate:
        return []
    task = type(job.problem)
    models = [
        DeployedModel(job.gate.shipped(name), task, job.gate.runnable(name)) for name in (BASELINE, report.candidate)
    ]
    found = []
    for changed in report.inspection.changed:
        picture = open_picture(job.splits.validation[changed.index].media)
        if not isinstance(picture, Image.Image):
            continue
        sides: list[Shown] = []
        for model in models:
            prediction = model.predict(picture)
            drawn = task.draw(picture, prediction, model.description)
            # Where nothing is drawn, one copy of the image serves both sides.
            shown = drawn or (None if sides else picture)
            sides.append(Shown(task.caption(prediction), _as_address(shown) if shown else None))
        found.append(Comparison(changed.name, *sides))
    return found


def _as_address(image: Image.Image) -> str:
    small, file = image.copy(), io.BytesIO()
    small.thumbnail(_THUMBNAIL)
    small.save(file, "JPEG", quality=80, comment=b"")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
