"""A recipe in a loop that is not our runner: the user's own, or none at all."""

import copy
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from otx_opt.entities.environment import TaskEnvironment
from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.errors import InputError
from otx_opt.job.job import Job
from otx_opt.network.network import Network
from otx_opt.network.quantizers import QUANTIZERS, quantizer_config, with_quantizers
from otx_opt.plugins import TASKS
from otx_opt.runner.hook import ScheduledHook
from otx_opt.runner.loop import Batch, Loop
from otx_opt.runner.timeline import advance


class AttachedRecipe(Loop):
    def __init__(
        self,
        timeline: Sequence[ScheduledHook],
        length: int,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        steps_per_epoch: int,
        calibration: Iterable[Any] | None,
        teacher: nn.Module | None,
        state: Mapping[str, Any] | None,
        task: str,
    ) -> None:
        if steps_per_epoch < 1:
            raise InputError(f"steps_per_epoch is {steps_per_epoch}. It counts the optimizer's steps in an epoch.")
        super().__init__(steps_per_epoch)
        self._module = module.module if isinstance(module, nn.parallel.DistributedDataParallel) else module
        # accelerate and Lightning wrap the optimizer, and step the inner one once they have gathered enough batches.
        self.optimizer, self.length = getattr(optimizer, "optimizer", optimizer), length
        self._timeline, self._teacher, self._problem = timeline, teacher, TASKS.load(task)(TaskEnvironment())
        # Read now: going through a loader again may restart the epoch that the user's loop is in.
        steps = max((each.batches_to_calibrate for each in timeline), default=0)
        batches = itertools.islice(calibration if steps and calibration is not None else (), steps)
        self._calibration = [batch[0] if isinstance(batch, tuple | list) else batch for batch in batches]
        if state:
            self._restore(state)
        for modifier in self._timeline:
            modifier.prepare(self)
        advance(self._timeline, self)
        self._hook = self.optimizer.register_step_post_hook(self._after_step)

    @property
    def module(self) -> nn.Module:
        return self._module

    @property
    def qat_active(self) -> bool:
        """Keep autocast off while this holds."""
        return hasattr(self._module, QUANTIZERS)

    def loss(self, loss: Tensor, images: Tensor, outputs: Tensor) -> Tensor:
        """Your loss, with the recipe's distillation mixed in."""
        for modifier in self._timeline:
            loss = modifier.loss(self, Batch(images, []), outputs, loss)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The weights, the optimizer and the recipe's own state. `attach(..., state=)` goes on from it."""
        structure = {"nncf_config": quantizer_config(self._module)} if self.qat_active else {}
        parts = {"module": self._module.state_dict(), "optimizer": self.optimizer.state_dict(), "memory": self.memory}
        return copy.deepcopy({"format_version": 1, "step": self.step} | structure | parts)

    def detach(self) -> None:
        """The model keeps its zeros and quantizers."""
        self._hook.remove()

    def calibration(self, steps: int) -> Iterable[Tensor]:
        if not self._calibration:
            raise InputError("The recipe quantizes, so attach needs `calibration`: your training loader, for example.")
        return self._calibration[:steps]

    def require_teacher(self, epoch: float) -> None:
        if self._teacher is None:
            raise InputError("The recipe distils, so attach needs a `teacher`, and your loop must call `loss`.")

    def teacher_loss(self, batch: Batch, outputs: Tensor, temperature: float) -> Tensor:
        assert self._teacher is not None
        with torch.no_grad():
            wanted = self._teacher.eval()(batch.images)
        return self._problem.distillation_loss(Network(self._module, Preprocessing()), outputs, wanted, temperature)

    def restructured(self) -> None:
        super().restructured()
        if self.qat_active:
            self._module.get_submodule(QUANTIZERS).requires_grad_(False)

    def freeze_batch_norm(self) -> None:
        """The user's `model.train()` would undo it, so it is done again before each forward pass."""
        for layer in self._module.modules() if not self.frozen_batch_norm else ():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.register_forward_pre_hook(_keep_statistics)
        self.frozen_batch_norm = True

    def _restore(self, state: Mapping[str, Any]) -> None:
        if "nncf_config" in state:
            with_quantizers(self._module, state["nncf_config"], state["module"])
        self._module.load_state_dict(state["module"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.step, self.memory = state["step"], copy.deepcopy(state["memory"])
        self.restructured()

    def _after_step(self, *_: object) -> None:
        self.apply_masks()
        self.step += 1
        advance(self._timeline, self)


def _keep_statistics(layer: nn.Module, _inputs: object) -> None:
    layer.training = False


class OneShot(Loop):
    """Gives a job's model the structure that a recipe ends with, without any training."""

    def __init__(self, job: Job) -> None:
        super().__init__(steps_per_epoch=1)
        self._job = job

    @property
    def module(self) -> nn.Module:
        return self._job.network.module

    def apply(self, timeline: Sequence[ScheduledHook], length: int, *, check_only: bool = False) -> None:
        self.step = self.length = length
        # Ranges must be measured on the weights that stay.
        steps = sorted(
            (each for each in timeline if each.target_epoch is not None), key=lambda each: each.adds_quantizers
        )
        for modifier in steps:
            modifier.prepare(self)
        if not check_only:
            advance(steps, self)
            self._job.network.record_sparse(self.sparse)

    def calibration(self, steps: int) -> Iterable[Tensor]:
        count = steps * self._job.options.learning_parameters.images_per_batch
        return self._job.data.calibration(self._job.network.preprocessing, count, torch.from_numpy)

    def require_teacher(self, epoch: float) -> None:
        raise InputError("Distillation needs training.")

    def teacher_loss(self, batch: Batch, outputs: Tensor, temperature: float) -> Tensor:
        raise InputError("Distillation needs training.")
