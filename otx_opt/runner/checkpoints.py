"""Saving a run, and going on from where it was saved. These go last among its hooks, but for logs."""

import time
from pathlib import Path
from typing import Any

from otx_opt.errors import InputError, first_line
from otx_opt.network.checkpoint import checkpoint_of, read_checkpoint, write_checkpoint
from otx_opt.network.storage import load_into
from otx_opt.runner.hook import Hook
from otx_opt.runner.runner import Runner
from otx_opt.runner.validation import validate

_CHECKPOINT_SECONDS = 30


def save_model(runner: Runner, file: Path, **extra: Any) -> None:
    job = runner.job
    with runner.paused():
        recipes = {"recipe": job.terms.recipe_text, "history": job.terms.history_text}
        write_checkpoint(checkpoint_of(job.network, job.problem.name) | recipes | extra, file)


class Checkpoints(Hook):
    """One file in the job's workspace, for a job that is stopped."""

    def on_start(self, runner: Runner) -> None:
        self._saved_at = time.monotonic()
        self._saved = runner.devices.from_main(lambda: (file := self._last(runner)) and read_checkpoint(file))
        if self._saved:
            load_into(runner.job.network, self._saved["model"])

    def on_ready(self, runner: Runner) -> None:
        if self._saved:
            self._restore(runner, self._saved["training"])
            self._saved = None

    def after_step(self, runner: Runner) -> None:
        # An epoch's last step waits for `on_epoch_end`, or a resumed run would skip that.
        if runner.is_main and not runner.ends_epoch and self._is_stale():
            self._save(runner, self._own_file(runner))

    def on_epoch_end(self, runner: Runner) -> None:
        self._save(runner, self._own_file(runner))

    def _is_stale(self) -> bool:
        return time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS

    def _own_file(self, runner: Runner) -> Path:
        return runner.job.workspace.folder / "checkpoints" / f"{runner.name}.pth"

    def _last(self, runner: Runner) -> Path | None:
        return file if (file := self._own_file(runner)).exists() else None

    def _restore(self, runner: Runner, state: dict[str, Any]) -> None:
        runner.step, runner.seconds_used = state["step"], state["seconds_used"]
        runner.should_stop, runner.memory = state["should_stop"], state["memory"]
        runner.restructured()
        runner.swap_average()  # it was saved while paused
        runner.module.to(runner.devices.device)  # the optimizer's state goes where the parameters are
        runner.optimizer.load_state_dict(state["optimizer"])
        runner.module.cpu()
        runner.devices.scaler.load_state_dict(state["scaler"])

    def _save(self, runner: Runner, file: Path) -> None:
        training = {
            "optimizer": runner.optimizer.state_dict(),
            "optimizer_name": runner.optimizer_name,
            "scaler": runner.devices.scaler.state_dict(),
            "step": runner.step,
            "steps_per_epoch": runner.steps_per_epoch,
            "seconds_used": runner.seconds_used,
            "should_stop": runner.should_stop,
            "memory": runner.memory,
        }
        save_model(runner, file, training=training)
        runner.job.workspace.write("elapsed", runner.job.control.elapsed)
        self._saved_at = time.monotonic()


class NumberedCheckpoints(Checkpoints):
    """A run under a `runconfig`: its length, its rounds of evaluation, and `checkpoint_STEP.mdl` in its folder."""

    def on_ready(self, runner: Runner) -> None:
        super().on_ready(runner)
        config = runner.job.terms.run_config
        lengths = [config.num_steps, config.num_epochs and config.num_epochs * runner.steps_per_epoch, config.max_steps]
        # A run that was stopped is finished as it was planned. Any other counts its length from here.
        plan = runner.memory.get("plan", {})
        in_place = Path(str(config.checkpoint_path)).resolve().parent == Path(str(config.model_dir)).resolve()
        was_stopped = runner.step < plan.get("end", 0) or config.missing_entity_marker.exists()
        if not (in_place and was_stopped and plan.get("lengths") == lengths):
            plan = self._new_plan(runner, lengths)
        runner.job.evaluations[:] = plan["evaluations"]
        runner.memory["plan"] = plan | {"evaluations": runner.job.evaluations}
        runner.total_steps, self._first = plan["end"], plan["first"]
        runner.memory["scores"] = {}
        if config.save_initial_checkpoint and runner.is_main and runner.step not in config.checkpoints():
            self._save(runner, self._own_file(runner))

    def after_step(self, runner: Runner) -> None:
        if runner.is_main and not runner.ends_epoch:
            self._do_what_is_due(runner, ends_run=False)

    def on_epoch_end(self, runner: Runner) -> None:
        self._do_what_is_due(runner, ends_run=runner.position >= 1 or runner.should_stop)

    def _new_plan(self, runner: Runner, lengths: list[int | None]) -> dict[str, Any]:
        config = runner.job.terms.run_config
        ends = [*(runner.step + length for length in lengths[:2] if length), config.max_steps]
        if (end := min(filter(None, ends), default=runner.total_steps)) <= runner.step:
            limit = "max_steps" if config.max_steps else "the recipe's end"
            raise InputError(f"The checkpoint is at step {runner.step}, which reaches {limit} ({end}).")
        return {"lengths": lengths, "first": runner.step, "end": end, "evaluations": []}

    def _do_what_is_due(self, runner: Runner, *, ends_run: bool) -> None:
        config = runner.job.terms.run_config
        if ends_run:
            config.missing_entity_marker.touch()
        if config.eval_frequency:
            ends_round = (runner.step - self._first) % config.eval_frequency == 0
        else:
            ends_round = runner.step % runner.steps_per_epoch == 0
        evaluates = config.mode == "train_and_eval" and (ends_round or ends_run)
        if evaluates:
            runner.job.evaluations.append({"step": runner.step, "score": validate(runner)})
        if ends_run or evaluates or (config.checkpoint_steps and runner.step % config.checkpoint_steps == 0):
            self._save(runner, self._own_file(runner))
            for old in list(config.checkpoints().values())[: -config.max_checkpoints] if config.max_checkpoints else ():
                old.unlink()
            config.unfinished_checkpoint.unlink(missing_ok=True)
        elif self._is_stale():
            self._save(runner, config.unfinished_checkpoint)

    def _own_file(self, runner: Runner) -> Path:
        return Path(runner.job.terms.run_config.model_dir or "", f"checkpoint_{runner.step}.mdl")

    def _last(self, runner: Runner) -> Path | None:
        path = runner.job.terms.run_config.checkpoint_path
        return Path(path) if path else None

    def _restore(self, runner: Runner, state: dict[str, Any]) -> None:
        given = runner.job.options.learning_parameters
        for what, before, now in (
            ("optimizer", state["optimizer_name"], runner.optimizer_name),
            ("number of steps per epoch", state["steps_per_epoch"], runner.steps_per_epoch),
        ):
            if before != now:
                raise InputError(
                    f"The checkpoint's {what} is {before}, and this run's is {now}. To start from its weights alone, "
                    "set runconfig.is_pretrained_checkpoint and name another model_dir."
                )
        try:
            super()._restore(runner, state | {"seconds_used": 0, "should_stop": False})
        except ValueError as error:
            raise InputError(f"The checkpoint's optimizer does not fit this model: {first_line(error)}.") from error
        if not given.ema_decay:
            runner.memory.pop("average", None)
        # A params file that was edited between two runs counts, unless the recipe has set the value since.
        for key, value in (("lr", given.learning_rate), ("weight_decay", given.weight_decay)):
            if value is not None and key not in runner.memory.get("scheduled_settings", ()):
                for group in runner.optimizer.param_groups:
                    group[key] = value
