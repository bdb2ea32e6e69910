"""The model that an export is made of: a job's network, one of its candidates, or an entity's result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import openvino as ov

from otx_opt.entities.model import ModelEntity, ModelPrecision, OptimizationMethod
from otx_opt.entities.quantization import QuantizationSettings
from otx_opt.entities.report import Candidate, CascadeStage, InferencePrecision
from otx_opt.job.job import Job
from otx_opt.modifiers.cascade.borrowing import INT8_SETTINGS
from otx_opt.modifiers.quantization.trials import settings_behind
from otx_opt.network.finishing import to_openvino
from otx_opt.network.network import Network
from otx_opt.network.quantizers import QUANTIZERS, without_quantizers
from otx_opt.network.simulation import apply_simulation
from otx_opt.network.storage import has_module, restored
from otx_opt.network.stored_weights import StoredWeights
from otx_opt.recipe.recipe import Recipe
from otx_opt.runtimes.choice import runtime_of
from otx_opt.runtimes.ir import IR_FILES, Description, entity_model, stages_of


@dataclass
class CascadeSource:
    stages: Sequence[CascadeStage]
    parts: Callable[[], list["Source"]]
    """Builds the source of each stage."""
    whole: ov.Model | None
    """Its finished graph as it was judged, if that was in OpenVINO."""
    inference_precision: InferencePrecision
    plain_name: str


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
    cascade: "CascadeSource | None" = None
    """If the model is a cascade. The other fields are then those of the best plain candidate."""

    @property
    def branches(self) -> bool:
        """Whether images take different ways through it."""
        return bool(self.cascade) or (self.int8 is not None and len(stages_of(self.int8)) > 1)

    @classmethod
    def of_network(cls, job: Job) -> Self:
        """The job's own, which may hold quantizers."""
        network, settings = job.network, _settings(job, [])
        if not hasattr(network.module, QUANTIZERS):
            return cls(network, False, None, settings)
        plain = network.revised(network.revision, module=without_quantizers(network.module))
        return cls(plain, True, to_openvino(job.problem, network), settings)

    @classmethod
    def of_entity(cls, job: Job, entity: ModelEntity | None, own_model: Any = None) -> "Source":
        if not entity or (
            ModelPrecision.INT8 not in entity.precision
            and OptimizationMethod.CASCADE not in entity.optimization_methods
        ):
            return cls.of_network(job)
        graph, lineage = entity_model(entity), entity.report.lineage() if entity.is_optimized() else []
        described = Description.read(graph)
        whole = graph if runtime_of(entity).runs_ir and described.preprocessing == job.network.preprocessing else None
        if not lineage or not (plain := entity.report.plain_candidate):
            return cls(job.network, True, whole, _settings(job, lineage), described.inference_precision)
        report, stages = entity.report, lineage[-1].details.stages
        weights = StoredWeights(report, entity.get_data, is_entity=True)

        def part(name: str) -> "Source":
            steps, folder = report.lineage(name), f"candidates/{name}/"
            network = (
                job.network if name == plain else _stored_network(job, weights.state(steps[-1].weights), own_model)
            )
            int8 = entity_model(entity, folder) if whole and folder + IR_FILES[0] in entity.data_keys else None
            return cls._of_lineage(job, network, steps, int8)

        parts = lambda: [part(each.candidate) for each in stages]  # noqa: E731
        return replace(part(plain), cascade=CascadeSource(stages, parts, whole, described.inference_precision, plain))

    @classmethod
    def of_candidate(cls, job: Job, chosen: Candidate) -> "Source":
        standings, store, network = job.gate.standings, job.gate.store, job.start
        graph = store.finished(chosen.name) if job.runtime.runs_ir else None
        if stages := chosen.details.stages:
            plain = standings.plain_beside(chosen)
            parts = lambda: [cls.of_candidate(job, standings[each.candidate]) for each in stages]  # noqa: E731
            cascade = CascadeSource(stages, parts, graph, chosen.inference_precision, plain.name)
            return replace(cls.of_candidate(job, plain), cascade=cascade)
        if chosen.details.borrowed:
            network = _stored_network(job, store.weights(chosen), None)
        elif network.is_editable:
            network = store.with_weights_of(chosen, network.cloned(chosen.weights, simulation=job.network.simulation))
            apply_simulation(network.module, network.simulation)
        return cls._of_lineage(job, network, standings.lineage(chosen), graph)

    @classmethod
    def _of_lineage(cls, job: Job, network: Network, lineage: Sequence[Candidate], graph: ov.Model | None) -> Self:
        is_quantized = lineage[-1].precision == "INT8"
        settings = INT8_SETTINGS if network.is_borrowed else _settings(job, lineage)
        return cls(network, is_quantized, graph if is_quantized else None, settings, lineage[-1].inference_precision)

    def at_size(self, size: tuple[int, int] | None, *, varies: bool) -> Self:
        """A model that resizes inside takes a size that is asked for directly."""
        if size in (None, self.network.preprocessing.input_size) and not (varies and self.network.edits.resize):
            return self
        network = self.network.cloned("resized")
        network.resize_outside()
        network.preprocessing = network.preprocessing.changed(input_size=size or network.working_size)
        network.adapt_to_input_size()
        return replace(self, network=network, int8=None)


def _stored_network(job: Job, state: dict[str, Any], own_model: Any) -> Network:
    """A file without a PyTorch form has no weights of its own, and is the job's network."""
    description = Description(job.problem.name, job.data.label_schema, job.network.preprocessing)
    return restored(state, description, [], job.problem, own_model) if has_module(state) else job.network


def _settings(job: Job, lineage: Sequence[Candidate]) -> QuantizationSettings:
    return settings_behind(lineage) or Recipe.load(job.terms.history_text).quantization or QuantizationSettings()
