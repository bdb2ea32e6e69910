"""A run's loss, rate, sparsity and scores, by optimizer step."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TextIO

from otx_opt.files import atomic_path
from otx_opt.runner.hook import Hook
from otx_opt.runner.runner import Runner

logger = logging.getLogger("otx_opt")


class LossFile(Hook):
    """Goes before the checkpoints, so that every step in a checkpoint has its row."""

    def __init__(self) -> None:
        self._file: TextIO | None = None

    def after_step(self, runner: Runner) -> None:
        config = runner.job.terms.run_config
        if runner.is_main and config.model_dir and config.save_losses:
            self._file = self._file or self._open(config.model_dir / str(config.mode) / "losses.csv", runner.step)
            print(f"{runner.step},{runner.last_loss:.6g}", file=self._file)

    def close(self) -> None:
        if self._file:
            self._file.close()

    @staticmethod
    def _open(file: Path, first_step: int) -> TextIO:
        rows = file.read_text().splitlines()[1:] if file.exists() else []
        # A killed run logged steps past its last checkpoint, which are now made again.
        rows = [row for row in rows if "," in row and int(row.partition(",")[0]) < first_step]
        with atomic_path(file) as staging:
            staging.write_text("".join(f"{row}\n" for row in ["step,loss", *rows]))
        return file.open("a", buffering=1)


class Logs(Hook):
    """The terminal gets a line each `log_steps`, or else each epoch. Trackers then get every step."""

    def __init__(self) -> None:
        self._open = ExitStack()
        self._trackers: list[Any] = []
        self._losses: list[float] = []

    def on_ready(self, runner: Runner) -> None:
        config = runner.job.terms.run_config
        self._scored = runner.step
        if not runner.is_main:
            return
        folder = config.model_dir / str(config.mode) if config.model_dir else Path("runs")
        for name in sorted({*config.loggers} - {"mlflow"}):
            folder.mkdir(parents=True, exist_ok=True)
            self._trackers.append(tracker := _tracker(name, runner.name, folder))
            tracker.start()
            self._open.callback(tracker.finish)

    def after_step(self, runner: Runner) -> None:
        if not runner.is_main:
            return
        every, rate = runner.job.terms.run_config.log_steps, runner.optimizer.param_groups[0]["lr"]
        self._losses.append(runner.last_loss)
        if not every or runner.step % every == 0:
            self._track(runner, {"loss": runner.last_loss, "learning_rate": rate, "epoch": runner.now})
        if runner.step % every == 0 if every else runner.ends_epoch:
            loss, self._losses = sum(self._losses) / len(self._losses), []
            runner.job.network.record_sparse(runner.sparse)
            sparsity = runner.job.network.sparsity()
            said = f", sparsity {sparsity:.1%}" if sparsity else ""
            logger.info("Epoch %.4g, step %d: loss %.4g, rate %.3g%s", runner.now, runner.step, loss, rate, said)
            self._track(runner, {"sparsity": sparsity})
        self._track_score(runner)

    def on_epoch_end(self, runner: Runner) -> None:
        self._track_score(runner)

    def close(self) -> None:
        self._open.close()

    def _track_score(self, runner: Runner) -> None:
        if runner.step > self._scored and (score := runner.memory.get("scores", {}).get(runner.step)) is not None:
            self._track(runner, {runner.job.metric.name: score})
            self._scored = runner.step

    def _track(self, runner: Runner, values: dict[str, float]) -> None:
        runner.job.control.log_step({f"{runner.name}.{key}": value for key, value in values.items()}, runner.step)
        for tracker in self._trackers:
            tracker.log(values, step=runner.step)


def _tracker(name: str, run: str, folder: Path) -> Any:
    from accelerate.tracking import TensorBoardTracker, WandBTracker

    return TensorBoardTracker(run, folder) if name == "tensorboard" else WandBTracker("otx-opt", name=run, dir=folder)
