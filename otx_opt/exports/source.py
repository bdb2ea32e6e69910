"""The model that an export is made of: a job's network, one of its candidates, or an entity's result."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import openvino as ov

from otx_opt.entities.model import ModelEntity, ModelPrecision
from otx_opt.entities.quantization import QuantizationSettings
from otx_opt.entities.report import Candidate, InferencePrecision
from otx_opt.job.job import Job
from otx_opt.modifiers.quantization.trials import settings_behind
from otx_opt.network.finishing import to_openvino
from otx_opt.network.network import Network
from otx_opt.network.quantizers import QUANTIZERS, without_quantizers
from otx_opt.network.simulation import apply_simulation
from otx_opt.recipe.recipe import Recipe
from otx_opt.runtimes.choice import runtime_of
from otx_opt.runtimes.ir import Description, entity_model


@dataclass
class Source:
    network: Network
    """In float."""
    is_quantized: bool = False
    int8: ov.Model | None = None
    """Its finished INT8 graph, if there is one."""
    settings: QuantizationSettings = field(default_factory=QuantizationSettings)
    inference_precision: InferencePrecision = "f32"
    """The one that it was timed at."""

    @classmethod
    def of_network(cls, job: Job) -> Self:
        """The job's own, which may hold quantizers."""
        network, settings = job.network, _settings(job, [])
        if not hasattr(network.module, QUANTIZERS):
            return cls(network, False, None, settings)
        plain = network.revised(network.revision, module=without_quantizers(network.module))
        return cls(plain, True, to_openvino(job.problem, network), settings)

    @classmethod
    def of_entity(cls, job: Job, entity: ModelEntity | None) -> Self:
        if not entity or ModelPrecision.INT8 not in entity.precision:
            return cls.of_network(job)
        graph, lineage = entity_model(entity), entity.report.lineage() if entity.is_optimized() else []
        described = Description.read(graph)
        fits = runtime_of(entity).runs_ir and described.preprocessing == job.network.preprocessing
        return cls(job.network, True, graph if fits else None, _settings(job, lineage), described.inference_precision)

    @classmethod
    def of_candidate(cls, job: Job, chosen: Candidate) -> Self:
        network, store, is_quantized = job.start, job.gate.store, chosen.precision == "INT8"
        if network.is_editable:
            network = store.with_weights_of(chosen, network.cloned(chosen.weights, simulation=job.network.simulation))
            apply_simulation(network.module, network.simulation)
        int8 = store.finished(chosen.name) if is_quantized and job.runtime.runs_ir else None
        settings = _settings(job, job.gate.standings.lineage(chosen))
        return cls(network, is_quantized, int8, settings, chosen.inference_precision)

    def at_size(self, size: tuple[int, int] | None, *, varies: bool) -> Self:
        """A model that resizes inside takes a size that is asked for directly."""
        if size in (None, self.network.preprocessing.input_size) and not (varies and self.network.edits.resize):
            return self
        network = self.network.cloned("resized")
        network.resize_outside()
        network.preprocessing = network.preprocessing.changed(input_size=size or network.working_size)
        network.adapt_to_input_size()
        return replace(self, network=network, int8=None)


def _settings(job: Job, lineage: Sequence[Candidate]) -> QuantizationSettings:
    return settings_behind(lineage) or Recipe.load(job.terms.history_text).quantization or QuantizationSettings()
