"""The drop on validation images that the job never saw: python -m benchmarks.promise DATA BUDGET-SEED..."""

import numpy as np

import otx_opt
from benchmarks.harness import Bench, arguments, flowers_model, run_job, write_list, write_row

TIME_LIMIT = "7m"


def main() -> None:
    given = arguments(f"{budget}-{seed}" for budget in (1, 3) for seed in range(1, 10))
    bench = Bench(given.data / "flowers")
    splits = bench.splits
    for case in given.cases:
        budget, seed = map(int, case.split("-"))
        order = np.random.default_rng(seed).permutation(len(splits.validation))
        shown, hidden = ([splits.validation[index] for index in half] for half in np.array_split(order, 2))
        folder = given.out / case
        write_list(folder / "shown/train.txt", splits.train)
        write_list(folder / "shown/val.txt", shown)
        write_list(folder / "hidden/val.txt", hidden)
        flags = ["--data", folder / "shown", "--preset", "fastest", "--max-drop", budget, "--time-limit", TIME_LIMIT]
        run = run_job([*flowers_model(given.data), *flags, "--set", f"job.seed={seed}"], folder / "model")

        report = run.report
        before, after = (
            bench.score(graph, otx_opt.Description.read(graph).preprocessing, hidden)
            for graph in (run.baseline, run.model)
        )
        drops = [f"{drop:.1f}" for drop in (report.drop, report.expected_drop, before - after)]
        write_row("promise", [f"Budget {budget}, seed {seed}", *drops, f"`{report.candidate}`", f"{run.seconds:.0f} s"])


if __name__ == "__main__":
    main()
