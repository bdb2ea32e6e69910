"""The validation images whose outputs changed most, as both models see them."""

from PIL import Image

from otx_opt.entities.report import Report
from otx_opt.job.job import Job
from otx_opt.job.workspace import BASELINE
from otx_opt.report.html import Comparison
from otx_opt.report.pictures import side_by_side
from otx_opt.runtimes.deployed import DeployedModel


def comparisons(job: Job, report: Report) -> list[Comparison]:
    if not report.candidate:
        return []
    task, store = type(job.problem), job.gate.store
    models = [
        DeployedModel(store.finished(name), task, job.runtime, store.deployment(name).model)
        for name in (BASELINE, report.candidate)
    ]
    found = []
    for changed in report.inspection.changed:
        picture = models[-1].open(job.data.splits.validation[changed.index].media)
        if isinstance(picture, Image.Image):
            found.append(Comparison(changed.name, *side_by_side(task, models, picture)))
    return found
