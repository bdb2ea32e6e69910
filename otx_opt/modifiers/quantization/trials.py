"""Tries settings of post-training quantization, and remembers the best for the models that are made later."""

from collections.abc import Mapping, Sequence

from otx_opt.entities.quantization import QuantizationSettings
from otx_opt.entities.report import Candidate, Details
from otx_opt.files import short_hash
from otx_opt.gate.gate import Origin, Proposal
from otx_opt.job.job import Job
from otx_opt.job.machine import sums_in_32_bits
from otx_opt.modifiers.quantization.channel_ranges import gains_from_channel_ranges
from otx_opt.modifiers.quantization.post_training import quantize, quantizes_attention

# Accurate bias correction cannot be interrupted, and takes up to this many times as long as the fast kind.
_ACCURATE_BIAS_COST = 4


def settings_behind(lineage: Sequence[Candidate]) -> QuantizationSettings | None:
    """Those that a candidate was quantized with after training, float layers included."""
    settings = None
    for step in lineage:
        settings = step.details.quantization or settings
        if settings and step.details.float_layers:
            settings = settings.model_copy(update={"float_layers": step.details.float_layers})
    return settings


def best_trial(job: Job) -> Candidate | None:
    """The candidate nearest the original among those that differ only in settings."""
    tried = [each for each in job.gate.standings if each.details.quantization]
    # A training stage has weights of its own, and goes by the trials before it.
    tried = [each for each in tried if each.weights == job.network.revision] or tried
    return min(tried, key=lambda each: each.distance, default=None)


def best_int8(job: Job) -> tuple[Candidate | None, QuantizationSettings]:
    """The post-training candidate nearest the original, and its settings. Pruned and trained models inherit those."""
    standings, best = job.gate.standings, best_trial(job)
    if best is None:
        return None, QuantizationSettings()
    partly_float = [
        each
        for each in standings
        if each.details.float_layers and each.weights == best.weights and standings.goal.fast_enough(each)
    ]
    best = min([best, *partly_float], key=lambda each: each.distance)
    return best, settings_behind(standings.lineage(best)) or QuantizationSettings()


def judge_first(job: Job, settings: QuantizationSettings) -> None:
    if job.options.pot_parameters.preset == "Mixed":
        settings = settings.model_copy(update={"asymmetric_activations": True})
    smoothed = " with SmoothQuant" if quantizes_attention(job) else ""
    _judge(job, "int8", None, settings, f"post-training INT8{smoothed}")


def tune(job: Job, trials: Mapping[str, QuantizationSettings]) -> None:
    idle = _idle_settings(job, trials)
    for position, (name, trial) in enumerate(trials.items()):
        # A resumed job has later candidates too, and must build on the same one as before.
        parent = job.workspace.remember(f"trial-{short_hash([job.stage, name])}", lambda: _name_of(best_trial(job)))
        best = job.gate.standings[parent] if parent else None
        settings = (best and best.details.quantization) or QuantizationSettings()
        given = trial.model_dump(exclude_unset=True, exclude=idle)
        if not (changes := {key: value for key, value in given.items() if value != getattr(settings, key)}):
            continue
        cost = (best.making_seconds if best else 0) * (
            _ACCURATE_BIAS_COST if changes.get("bias_correction") == "accurate" else 1
        )
        if cost + job.control.judging_seconds > job.control.remaining:
            job.control.note(f"There was no time to try the quantization setting '{name}'.")
            continue
        technique = ", ".join(
            key.replace("_", " ") + ("" if value is True else f": {value}") for key, value in changes.items()
        )
        _judge(job, f"int8-{name}", parent or None, settings.model_copy(update=changes), technique)
        job.control.stage_progress((position + 1) / len(trials))
        if not job.gate.standings.needs_accuracy():
            return


def _name_of(candidate: Candidate | None) -> str:
    return candidate.name if candidate else ""


def _judge(job: Job, name: str, parent: str | None, settings: QuantizationSettings, technique: str) -> None:
    origin = Origin(name, parent, Details(quantization=settings))
    job.gate.judge(origin, lambda: Proposal(quantize(job, job.network, settings), job.network, technique))


def _idle_settings(job: Job, trials: Mapping[str, QuantizationSettings]) -> set[str]:
    """Those that change nothing for the runtime or the kind of model at hand."""
    if not job.runtime.runs_ir:
        idle = {"asymmetric_activations", "channel_ranges", "bias_correction"}
        return idle if quantizes_attention(job) else idle | {"smooth_quant_alpha"}
    idle = {"asymmetric_activations"} if quantizes_attention(job) else {"smooth_quant_alpha"}
    if sums_in_32_bits():
        idle.add("overflow_fix")
    best, is_asked = best_trial(job), any(trial.channel_ranges for trial in trials.values())
    if best and is_asked and not gains_from_channel_ranges(job.gate.store.unfinished(best.name)):
        idle.add("channel_ranges")
    return idle
