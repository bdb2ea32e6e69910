"""report.html: one page that loads nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from otx_opt.entities.report import Report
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
    """Maps values to pixels, with round ticks."""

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
        return [round(float(tick), 6) for tick in np.arange(np.ceil(self.low / step) * step, self.high, step)]


@dataclass
class Comparison:
    name: str
    before: Shown
    after: Shown


def render_html(report: Report, changed: Sequence[Comparison] = ()) -> str:
    better = 1 if report.higher_is_better else -1
    points = [report.baseline, *report.candidates]
    floor = report.baseline.score - better * report.budget
    scores = [point.score for point in points] + ([floor] if 0 < floor < 100 else [])
    margin = max(0.1 * (max(scores) - min(scores)), 0.3)
    return _TEMPLATES.get_template("report.html").render(
        report=report,
        floor=floor,
        better=better,
        changed=changed,
        x=Axis(0, 1.12 * max(point.latency_ms for point in points), 56, 744),
        y=Axis(min(scores) - margin, max(scores) + margin, 296, 12),
        front=sorted((each for each in report.candidates if each.on_front), key=lambda each: each.latency_ms),
        classes=sorted(report.inspection.classes, key=lambda each: better * (each.optimized - each.baseline)),
    )
