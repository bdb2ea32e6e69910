"""The work behind `report_sensitivity`."""

import logging
from collections import defaultdict
from dataclasses import replace

from jinja2 import Environment

from otx_opt.entities.quantization import QuantizationSettings
from otx_opt.job.job import Job
from otx_opt.modifiers.passes.files import as_csv, as_table, output_file, write_text
from otx_opt.modifiers.pruning.shrinking import steady_profile
from otx_opt.modifiers.quantization.float_layers import Rewiring, layer_harms
from otx_opt.modifiers.quantization.post_training import float_graph, quantize_graph
from otx_opt.network.simulation import keep_rounded_weights
from otx_opt.runtimes.base import Deployment
from otx_opt.runtimes.openvino import OPENVINO, layer_name

logger = logging.getLogger("otx_opt")
_CALIBRATION_IMAGES = 100
_HEADER = ("Layer", "INT8 error", "Share of error (%)", "Share of latency (%)")
_PLOT = """<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 {{ 44 + 18 * rows|length }}" font-size="12"
 font-family="sans-serif" role="img"><title>Each layer's share of INT8 error and of latency</title>
<rect width="100%" height="100%" fill="white"/>
<text x="280" y="20" font-weight="bold">Share of INT8 error</text>
<text x="570" y="20" font-weight="bold">Share of FP32 latency</text>
{% for row in rows %}{% set y = 30 + 18 * loop.index0 %}
<text x="270" y="{{ y + 11 }}" text-anchor="end">{{ row[0][-42:] }}</text>
{% for column, left, color in [(2, 280, "#b3261e"), (3, 570, "#1a5fb4")] %}
{% set width = 230 * row[column] / (rows|map(attribute=column)|max or 1) %}
<rect x="{{ left }}" y="{{ y }}" width="{{ width|round(1) }}" height="13" fill="{{ color }}"/>
<text x="{{ (left + width + 4)|round(1) }}" y="{{ y + 11 }}">{{ row[column] }}%</text>
{% endfor %}{% endfor %}</svg>
"""


def report_sensitivity(job: Job, images: int, path: str) -> None:
    job = replace(job, network=job.network.cloned("float", simulation=[]))
    keep_rounded_weights(job.network.module)
    graph = float_graph(job, job.network)
    quantized = quantize_graph(job, job.network, graph, QuantizationSettings(), _CALIBRATION_IMAGES)
    errors: dict[str, float] = defaultdict(float)
    for node, harm in layer_harms(job, Rewiring(quantized, graph), images).items():
        errors[layer_name([node])] += harm
    times = steady_profile(Deployment(OPENVINO, graph))
    error, time = sum(errors.values()) or 1, sum(times.values())
    rows = [
        (
            layer,
            f"{errors[layer]:.3g}",
            round(100 * errors[layer] / error, 1),
            round(100 * times.get(layer, 0) / time, 1),
        )
        for layer in sorted(errors, key=lambda layer: -errors[layer])
    ]
    write_text(output_file(job, f"{path}.csv"), as_csv(_HEADER, rows))
    write_text(output_file(job, f"{path}.svg"), Environment(autoescape=True).from_string(_PLOT).render(rows=rows))
    logger.info("The layers that INT8 harms most:\n%s", as_table(_HEADER, rows[:10]).rstrip())
