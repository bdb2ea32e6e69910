"""report.html: one page that loads nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from otx_opt.entities.report import Report
from otx_opt.report.choices import held_drop
from otx_opt.report.outcome import outcome_of
from otx_opt.report.pictures import Shown

_TEMPLATES = Environment(
    loader=PackageLoader("otx_opt.report", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass
class Axis:
    """Maps values to places on the page, with round ticks."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[float]:
        rough = (self.high - self.low) / 6
        step = min(step for step in 10 ** np.floor(np.log10(rough)) * np.array([1, 2, 5, 10]) if step >= rough)
        return [round(float(tick), 6) for tick in np.arange(math.ceil(self.low / step) * step, self.high, step)]


@dataclass
class Comparison:
    name: str
    before: Shown
    after: Shown


def render_html(report: Report, changed: Sequence[Comparison] = ()) -> str:
    better = 1 if report.higher_is_better else -1
    # A borrowed backbone is no result by itself. Far-off candidates stand at the edge, to leave room for the others.
    results = [each for each in report.candidates if not each.details.borrowed]
    drops = [0, *map(held_drop, results), *[report.budget] * (report.budget < 100)]
    highest = min(max(drops), max(4 * report.budget, *(held_drop(each) for each in report.lineage()[-1:]), 1))
    margin = max(0.12 * (highest - min(drops)), 0.1)
    return _TEMPLATES.get_template("report.html").render(
        report=report,
        outcome=outcome_of(report),
        better=better,
        changed=changed,
        points=[(each, min(held_drop(each), highest)) for each in results],
        x=Axis(0, 1.12 * max([1, *(each.speedup for each in results)]), 11, 98),
        y=Axis(min(drops) - margin, highest + margin, 256, 20),
        classes=sorted(report.inspection.classes, key=lambda each: better * (each.optimized - each.baseline)),
    )
