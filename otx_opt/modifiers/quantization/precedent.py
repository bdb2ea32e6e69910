"""What was learned by quantizing the job's model, for quantizing the models that are made from it."""

from dataclasses import dataclass
from typing import Self

from otx_opt.entities.quantization import QuantizationSettings
from otx_opt.entities.report import Candidate
from otx_opt.job.job import Job
from otx_opt.modifiers.quantization.float_layers import Rewiring
from otx_opt.modifiers.quantization.post_training import best_settings, float_graph, quantize
from otx_opt.network.network import Network
from otx_opt.runtimes.openvino import Runnable, layer_name


@dataclass(frozen=True)
class Precedent:
    candidate: Candidate | None
    """The post-training candidate nearest the original."""
    settings: QuantizationSettings
    float_layers: list[str]

    @classmethod
    def of(cls, job: Job) -> Self:
        standings, (start, settings) = job.gate.standings, best_settings(job)
        if start is None:
            return cls(None, settings, [])
        partly_float = [
            each
            for each in standings
            if "float_layers" in each.details and each.weights == start.weights and standings.goal.fast_enough(each)
        ]
        if (nearest := min([start, *partly_float], key=lambda each: each.distance)) is start:
            return cls(start, settings, [])
        # Float layers are chosen for their parent's settings, which may since have been bettered.
        settings = QuantizationSettings(**standings[str(nearest.parent)].details["quantization"])
        return cls(nearest, settings, nearest.details["float_layers"])

    def quantize(self, job: Job, network: Network, images: int) -> Runnable:
        quantized = quantize(job, network, self.settings, images)
        if not self.float_layers:  # as always in another runtime than OpenVINO
            return quantized
        factored = {f"{name}.{half}": name for name in network.edits.factored for half in ("vertical", "horizontal")}
        rewiring, nodes = Rewiring(quantized, float_graph(job, network)), set()
        for layer, own in rewiring.layers.items():
            if {name := layer_name([layer]), factored.get(name)} & {*self.float_layers}:
                nodes |= own
        return rewiring.in_float(nodes)
