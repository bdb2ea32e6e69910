"""The validation images whose outputs changed most, as both models see them."""

from PIL import Image

from otx_opt.data.images import open_picture
from otx_opt.deploy.deployed import DeployedModel
from otx_opt.entities.report import Report
from otx_opt.report.html import Comparison
from otx_opt.report.pictures import side_by_side
from otx_opt.search.gate import BASELINE
from otx_opt.search.job import Job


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
        if isinstance(picture, Image.Image):
            found.append(Comparison(changed.name, *side_by_side(task, models, picture)))
    return found
