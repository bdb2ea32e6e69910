"""Makes an entity of a candidate that a finished job kept."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.entities.labels import LabelSchemaEntity
from otx_opt.entities.model import BASELINE_FOLDER, MANIFEST, ModelConfiguration, ModelEntity, ModelOptimizationType
from otx_opt.entities.report import Candidate, Inspection, Report, figures_of
from otx_opt.entities.schema import merged
from otx_opt.errors import InputError
from otx_opt.files import parse_yaml
from otx_opt.gate.goal import Goal
from otx_opt.network.compact import CANDIDATE_WEIGHTS, compact_weights
from otx_opt.network.storage import has_module
from otx_opt.network.stored_weights import StoredWeights
from otx_opt.pipeline.loading import RECIPE_FILE
from otx_opt.pipeline.packaging import Result, config_text, modelinfo, read_unmet, report_files
from otx_opt.report.choices import check_choice
from otx_opt.report.outcome import outcome_of
from otx_opt.runtimes.choice import RUNTIMES, kept_files


def pick_candidate(source: ModelEntity | Path, name: str, max_drop: float | None) -> ModelEntity:
    parent, read = _open(source)
    report = Report.model_validate_json(read("report.json"))
    config = parse_yaml(read("config.yaml").decode(), "config.yaml")
    changes = {} if max_drop is None else {"nncf_optimization.maximal_accuracy_degradation": max_drop}
    options = Hyperparameters.parse(merged({key: config.pop(key, {}) for key in Hyperparameters.model_fields}, changes))
    goal, chosen = check_choice(report, name, max_drop), report.lineage(name)[-1]

    weights = StoredWeights(report, read, is_entity=parent is not None)
    own = weights.file("weights.pth") if parent else {}
    stages = [report.lineage(each.candidate)[-1] for each in chosen.details.stages]
    plain = _best_plain(report, goal, stages[-1]) if stages else chosen
    state = weights.state(plain.weights)
    for each in report.candidates:
        each.within_budget, each.kept = goal.within_budget(each) and not each.details.borrowed, False
    verdict = {"verdict": "accepted", "budget": goal.budget}
    inspection = Inspection.model_validate_json(read(f"candidates/{name}/inspection.json"))
    report = Report.model_validate(
        dict(report)
        | verdict
        | figures_of(chosen)
        | {"inspection": inspection, "test": None, "exports": [], "latency_target_ms": None}
        | {"plain_candidate": plain.name if stages else None}
    )
    report.reason = outcome_of(report).reason
    report.notes = [*report.notes, f"{name} was picked from a finished search."]

    own_files = kept_files(runtime := RUNTIMES[report.runtime])
    files = {
        key: read(key) for key in ("label_schema.json", RECIPE_FILE, *(BASELINE_FOLDER + key for key in own_files))
    }
    files |= {key: read(f"candidates/{name}/{key}") for key in own_files}
    if others := {each.weights for each in stages} - {plain.weights}:
        files[CANDIDATE_WEIGHTS] = compact_weights((key, weights.state(key)) for key in sorted(others))
    for folder, figures in (("", chosen), (BASELINE_FOLDER, report.baseline)):
        if sum(len(files[folder + key]) for key in runtime.files) != figures.size_bytes:
            raise InputError(f"The files of {folder or name} in {source} are not of the size that the report gives.")
    configuration = ModelConfiguration(options, LabelSchemaEntity.from_json(files["label_schema.json"]))
    trains = has_module(state) and not config["post_training_only"]
    result = Result(
        task=config["task"],
        configuration=configuration,
        files=files | report_files(report) | {"config.yaml": config_text(config, options)},
        modelinfo=own | modelinfo(state, configuration, chosen.input_size) | chosen.settings,
        optimization_type=ModelOptimizationType.NNCF if trains else ModelOptimizationType.POT,
        methods=chosen.methods,
        parent=parent.id if parent else None,
        scored_test_sets=parent.scored_test_sets if parent else [],
    )
    entity = ModelEntity()
    result.fill(entity, result.modelinfo)
    return entity


def _best_plain(report: Report, goal: Goal, last_stage: Candidate) -> Candidate:
    """Of those whose weights the job has kept."""
    stored = [each for each in report.candidates if each.kept or each.name == report.candidate]
    plain = [each for each in stored if each.is_plain and goal.within_budget(each)]
    return max(plain, key=lambda each: each.speedup, default=last_stage)


def _open(source: ModelEntity | Path) -> tuple[ModelEntity | None, Callable[[str], bytes]]:
    """A job that missed its budget left files, but no entity."""
    if isinstance(source, Path) and (source / "report.json").exists() and not (source / MANIFEST).exists():
        return None, partial(read_unmet, source)
    entity = source if isinstance(source, ModelEntity) else ModelEntity.load(source)
    if not entity.is_optimized():
        raise InputError("This model was trained, not optimized, so it has no candidates.")
    return entity, entity.get_data
