"""Times all of a job's models once more and together, so that the report's figures can be compared."""

from collections.abc import Iterator
from dataclasses import replace

from otx_opt.entities.report import Candidate
from otx_opt.gate.stopwatch import Timed, time_together
from otx_opt.job.job import Job
from otx_opt.job.workspace import BASELINE

_MOST_BYTES_AT_ONCE = 300e6


def time_again(job: Job, seconds: float) -> None:
    """The best of many short timings is too high, and a fresh one is not. Models of one structure share a timing."""
    gate, standings, store = job.gate, job.gate.standings, job.gate.store
    path_factors = {}
    for number, group in enumerate(_groups(standings.structures())):
        job.control.step("Timing all candidates together")
        # The group with the fastest candidates also settles how the original runs best.
        precisions = sorted(gate.baseline.latencies, key=gate.baseline.latencies.__getitem__)[: 1 if number else None]
        original = store.deployment(BASELINE)
        models = [Timed(original._replace(precision=each), gate.baseline.preprocessing) for each in precisions]
        models += [store.timed(each.name) for each in group]
        timings = time_together(job, models, seconds)
        own, timings = timings[: len(precisions)], timings[len(precisions) :]
        if not number:
            latencies = {each: timing.latency_ms for each, timing in zip(precisions, own, strict=True)}
            gate.baseline = replace(gate.baseline, latencies=latencies)
        best = max(timing.speedup for timing in own)
        for each, timing in zip(group, timings, strict=True):
            low, high = timing.speedup_interval
            each.speedup, each.speedup_interval = timing.speedup / best, (low / best, high / best)
            path_factors[each.name] = timing.path_factors
    for each in standings:
        structure = standings.structure_of(each)
        each.speedup, each.speedup_interval = structure.speedup, structure.speedup_interval
        each.set_latency(gate.baseline.latency_ms / each.speedup, path_factors[structure.name])


def _groups(candidates: list[Candidate]) -> Iterator[list[Candidate]]:
    group: list[Candidate] = []
    for each in candidates:
        if group and sum(other.size_bytes for other in [*group, each]) > _MOST_BYTES_AT_ONCE:
            yield group
            group = []
        group.append(each)
    if group:
        yield group
