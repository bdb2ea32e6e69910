"""Hooks that any training run may use: checkpoints, progress and early stopping."""

import time

import torch

from otx_opt.files import atomic_path
from otx_opt.runner.runner import Hook, Runner

_CHECKPOINT_SECONDS = 30


class Checkpoints(Hook):
    """Goes last among a run's hooks, so that it saves what the others have just decided."""

    def on_ready(self, runner: Runner) -> None:
        self._file = runner.job.workspace.folder / "checkpoints" / f"{runner.name}.pth"
        self._saved_at = time.monotonic()
        if self._file.exists():
            saved = torch.load(self._file, weights_only=True)
            runner.module.load_state_dict(saved["module"])
            runner.optimizer.load_state_dict(saved["optimizer"])
            runner.step, runner.seconds_used = saved["step"], saved["seconds_used"]
            runner.should_stop, runner.memory = saved["should_stop"], saved["memory"]

    def after_step(self, runner: Runner) -> None:
        # An epoch's last step waits for `on_epoch_end`, or a resumed run would skip that.
        ends_epoch = runner.step % runner.steps_per_epoch == 0 or runner.position >= 1
        if not ends_epoch and time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS:
            self._save(runner)

    def on_epoch_end(self, runner: Runner) -> None:
        self._save(runner)

    def _save(self, runner: Runner) -> None:
        state = {
            "module": runner.module.state_dict(),
            "optimizer": runner.optimizer.state_dict(),
            "step": runner.step,
            "seconds_used": runner.seconds_used,
            "should_stop": runner.should_stop,
            "memory": runner.memory,
        }
        with atomic_path(self._file) as staging:
            torch.save(state, staging)
        runner.job.workspace.write("elapsed", runner.job.control.elapsed)
        self._saved_at = time.monotonic()


class StageProgress(Hook):
    def after_step(self, runner: Runner) -> None:
        runner.job.control.stage_progress(runner.position)


def record_epoch(runner: Runner, merit: float) -> bool:
    """Says whether this epoch is the best so far, and stops a run that has ceased to improve."""
    improved = merit > runner.memory.get("best_merit", -float("inf"))
    if improved:
        runner.memory |= {"best_merit": merit, "best_epoch": runner.epoch}
    options = runner.job.options.learning_parameters
    stale_epochs = runner.epoch - runner.memory.get("best_epoch", 0)
    if options.enable_early_stopping and stale_epochs >= max(options.early_stop_patience, 1):
        runner.should_stop = True
    return improved
