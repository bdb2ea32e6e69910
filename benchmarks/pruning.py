"""The pruning presets beside plain NNCF: python -m benchmarks.pruning DATA CASE..."""

from benchmarks.harness import TIMING_SECONDS, Bench, arguments, flowers_model, run_job, write_row
from otx_opt import Description
from otx_opt.deploy.timing import time_interleaved

CASES = {
    "pruning-1": ("nncf_quantization_pruning", 1, "15m"),
    "fastest-1": ("fastest", 1, "15m"),
    "fastest-3": ("fastest", 3, "10m"),
}


def main() -> None:
    given = arguments(CASES)
    folder = given.data / "flowers"
    for case in given.cases:
        preset, budget, limit = CASES[case]
        flags = ["--data", folder, "--preset", preset, "--max-drop", budget, "--time-limit", limit]
        run = run_job([*flowers_model(given.data), *flags], given.out / case)
        peer = Bench(folder).plain_int8(run.baseline, Description.read(run.baseline).preprocessing)
        _, ours, theirs = time_interleaved([run.baseline, run.model, peer], TIMING_SECONDS)
        report = run.report
        cells = [f"`{preset}`, budget {budget}, {limit}", f"{report.drop:.1f}", f"{report.expected_drop:.1f}"]
        cells += [f"{ours.speedup:.2f}x", f"{ours.speedup / theirs.speedup:.2f}x", f"`{report.candidate}`"]
        write_row("pruning", [*cells, f"{run.seconds:.0f} s, {run.peak_gb:.1f} GB"])


if __name__ == "__main__":
    main()
