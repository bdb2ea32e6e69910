"""Judges candidates on their exported files, in the job's runtime, against the original model."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from otx_opt.entities.model import ModelEntity
from otx_opt.entities.report import (
    Candidate,
    CascadePath,
    ChangedImage,
    Details,
    InferencePrecision,
    Inspection,
    StandingsSoFar,
)
from otx_opt.files import atomic_path, short_hash
from otx_opt.gate.baseline import Baseline, measure_baseline
from otx_opt.gate.evaluator import Evaluator
from otx_opt.gate.goal import Goal
from otx_opt.gate.model_store import INSPECTION_FILE, OUTPUTS_FILE, PATHS_FILE, ModelStore
from otx_opt.gate.standings import Standings
from otx_opt.gate.stopwatch import Timed, time_together
from otx_opt.job.job import Job
from otx_opt.job.own_score import task_rows
from otx_opt.job.workspace import BASELINE
from otx_opt.network.finishing import finished_for
from otx_opt.network.network import Network
from otx_opt.runtimes.base import Deployment
from otx_opt.runtimes.ir import Description
from otx_opt.runtimes.onnxruntime import OnnxFile
from otx_opt.runtimes.timing import Timing
from otx_opt.task.metric import Deviation

logger = logging.getLogger("otx_opt")
CHANGED_IMAGES = 6
_TIMING_SECONDS = 0.6


@dataclass(frozen=True)
class Origin:
    """What a candidate is made from, and how. Equal origins are one candidate, which a resumed job finds again."""

    name: str
    """A label. It gets a number if another origin has it too."""
    parent: str | None = None
    details: Details = field(default_factory=Details)
    same_structure: bool = False
    """As its parent, whose timing then holds. Two short timings of one structure can differ by a tenth."""
    options: str = ""
    """Any further settings that shape it, as text."""

    def key(self, weights: str) -> str:
        return short_hash([self.name, self.parent, self.details.model_dump(), self.options, weights])


@dataclass
class Proposal:
    graph: ov.Model | OnnxFile | None
    """The compressed model: an IR up to the raw outputs, or a whole ONNX file. None for the network as it is."""
    network: Network
    """The float model that the graph was made from."""
    technique: str
    """What was done to the parent, in words."""
    paths: np.ndarray | None = None
    """If it branches: the way that each validation image takes. A cascade's graph is whole in either format."""


class Gate:
    """Saves each proposed model, scores and times the saved file, and enters it in the `standings`.

        candidate = job.gate.judge(Origin("int8"), lambda: Proposal(quantized, job.network, "post-training INT8"))

    On a CPU with 16-bit floats, a model must keep the budget both with the FP32 hint and without it.
    """

    def __init__(self, job: Job, baseline: Baseline) -> None:
        self._job, self.baseline, self.store, options = job, baseline, ModelStore(job), job.options.job
        goal = Goal(
            job.options.budget, options.objective, options.latency_target_ms, options.budgets, job.terms.budget_only
        )
        stored = job.workspace.folder.glob("candidates/[!.]*/candidate.json")
        candidates = [Candidate.model_validate_json(path.read_bytes()) for path in stored]
        self.standings = Standings(goal, candidates, len(job.data.splits.independent))
        job.control.judging_seconds = job.workspace.read("judging-seconds") or 0
        self._publish()

    def judge(self, origin: Origin | str, propose: Callable[[], Proposal]) -> Candidate:
        """`propose` is not called if an earlier run of this job judged the candidate."""
        job, origin = self._job, Origin(origin) if isinstance(origin, str) else origin
        name = job.workspace.name_for(origin.name, origin.key(job.network.revision))
        if name not in self.standings:
            started, proposal, made = time.monotonic(), propose(), time.monotonic()
            with atomic_path(job.workspace.candidate_folder(name)) as staging:
                candidate = self._measure(replace(origin, name=name), proposal, staging)
                candidate.making_seconds = made - started
                self.store.save_weights(proposal.network)
                (staging / "candidate.json").write_bytes(candidate.model_dump_json().encode())
            job.control.judging_seconds = time.monotonic() - made
            job.workspace.write("judging-seconds", job.control.judging_seconds)
            job.workspace.write("elapsed", job.control.elapsed)
            self.standings.add(candidate)
            self._publish()
            figures = candidate.speedup, candidate.drop, candidate.expected_drop
            logger.info("%s: %.2fx, drop %.2f measured and %.2f expected", name, *figures)
        return self.standings[name]

    def _publish(self) -> None:
        control, metric = self._job.control, self._job.metric
        control.timing_reserve = sum(each.timing_seconds for each in self.standings.structures())
        so_far = StandingsSoFar(
            metric=self._job.metric_title,
            higher_is_better=metric.higher_is_better,
            budget=self.standings.goal.budget,
            baseline=self.baseline.figures,
            candidates=list(self.standings),
        )
        control.update_standings(so_far)

    def _measure(self, origin: Origin, proposal: Proposal, folder: Path) -> Candidate:
        job, runtime, network, reference = self._job, self._job.runtime, proposal.network, self.baseline.validation
        stages = [self.standings[each.candidate] for each in origin.details.stages]
        model = proposal.graph if stages else finished_for(runtime, job.problem, network, proposal.graph)
        description = Description(job.problem.name, job.data.label_schema, network.preprocessing)
        self.store.save(model, description, folder)
        saved, items, step = runtime.read(folder), job.data.splits.validation, f"Scoring {origin.name}"
        sessions = {each: runtime.load(saved, each) for each in runtime.precisions()}
        runs = {each: session.outputs for each, session in sessions.items()}
        branches, evidence = proposal.paths is not None, job.data.splits.evidence
        with_evidence = Evaluator.of(job).as_deployed(runs, description, items + evidence, step, branches=branches)
        deployed = {each: outputs[: len(items)] for each, outputs in with_evidence.items()}

        job.control.step(f"Timing {origin.name}")
        started = time.monotonic()
        precision, speed = self._fastest_way(origin, saved, list(deployed), proposal)
        timing_seconds = time.monotonic() - started
        outputs = deployed.get(precision, deployed["f32"])
        figures, deviation = reference.figures(with_evidence, precision)
        layers, settings = sessions[precision].layers(), job.problem.tune(task_rows(outputs), reference.targets)
        del saved, sessions, runs  # they map the file that is written next
        self.store.save(model, replace(description, settings=settings, inference_precision=precision), folder)
        if proposal.paths is None:
            makeup = _makeup_of(network, is_quantized=runtime.is_quantized(model, layers))
            if job.problem.cascading(job.data.label_schema):
                np.savez(folder / OUTPUTS_FILE, allow_pickle=False, **deployed)
        elif not stages:  # it skips padding, and each branch is like its parent
            layers = self.store.inspection(str(origin.parent)).layers
            makeup = _makeup_of(network, is_quantized=runtime.is_quantized(model, layers))
            makeup["methods"] = list(dict.fromkeys([*makeup["methods"], "INPUT_RESOLUTION"]))
        else:
            makeup = _makeup_of_cascade(stages, proposal.paths)
            figures["added_drop_interval"] = reference.added_drop(self.store.outputs(stages[-1].name), deployed)
            layers = [layer for each in stages for layer in self.store.inspection(each.name).layers]
        if proposal.paths is not None:
            np.save(folder / PATHS_FILE, proposal.paths)
        inspection = Inspection(classes=reference.classes(outputs), layers=layers, changed=self._changed(deviation))
        (folder / INSPECTION_FILE).write_bytes(inspection.model_dump_json().encode())
        candidate = Candidate(
            name=origin.name,
            parent=origin.parent,
            same_structure=origin.same_structure,
            details=origin.details,
            technique=proposal.technique,
            input_size=network.preprocessing.input_size,
            **makeup,
            **figures,
            settings=settings,
            latency_ms=0,
            timing_seconds=timing_seconds,
            speedup=speed.speedup,
            speedup_interval=speed.speedup_interval,
            size_bytes=self.store.size_in(folder),
            seconds=job.control.elapsed,
        )
        candidate.set_latency(self.baseline.latency_ms / speed.speedup, speed.path_factors)
        return candidate

    def _fastest_way(
        self, origin: Origin, model: Any, precisions: Sequence[InferencePrecision], proposal: Proposal
    ) -> tuple[InferencePrecision, Timing]:
        if origin.same_structure and origin.parent:
            twin = self.standings[origin.parent]
            return twin.inference_precision, Timing(twin.latency_ms, twin.speedup, twin.speedup_interval)
        original = self.store.deployment(BASELINE)._replace(precision=self.baseline.precision)
        runtime, preprocessing = self._job.runtime, proposal.network.preprocessing
        ways = [Timed(Deployment(runtime, model, each), preprocessing, proposal.paths) for each in precisions]
        _, *timings = time_together(self._job, [Timed(original, self.baseline.preprocessing), *ways], _TIMING_SECONDS)
        return max(zip(precisions, timings, strict=True), key=lambda way: way[1].speedup)

    def _changed(self, deviation: Deviation) -> list[ChangedImage]:
        splits = self._job.data.splits

        def changed(place: int) -> ChangedImage:
            media = splits.validation[index := splits.independent[place]].media
            name = f"{media.parent.name}/{media.name}" if isinstance(media, Path) else f"image {index}"
            return ChangedImage(index=index, name=name, distance=deviation.by_image[place])

        return list(map(changed, np.argsort(-deviation.by_image[: len(splits.independent)])[:CHANGED_IMAGES].tolist()))


def _makeup_of(network: Network, *, is_quantized: bool) -> dict[str, Any]:
    """The fields of a `Candidate` that say what it consists of."""
    return {
        "methods": ["QUANTIZATION"] * is_quantized + network.applied_methods,
        "precision": "INT8" if is_quantized else "FP32",
        "inner_size": network.edits.resize.size if network.edits.resize else None,
        "weights": network.revision,
        "sparsity": network.sparsity(),
    }


def _makeup_of_cascade(stages: Sequence[Candidate], paths: np.ndarray) -> dict[str, Any]:
    shares = np.bincount(paths) / len(paths)
    return {
        "methods": [*dict.fromkeys(method for each in reversed(stages) for method in each.methods), "CASCADE"],
        "precision": "INT8" if any(each.precision == "INT8" for each in stages) else "FP32",
        "weights": stages[-1].weights,
        "paths": [
            CascadePath(stage=each.name, share=share, latency_ms=0) for each, share in zip(stages, shares, strict=True)
        ],
    }


def open_gate(job: Job, parent: ModelEntity | None = None) -> None:
    job.opened_gate = Gate(job, measure_baseline(job, parent))
