"""What a scheduled modifier works on: our runner, or the user's own training loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from otx_opt.data.loader import View
from otx_opt.job.teacher import Answers


@dataclass
class Batch:
    images: Tensor
    views: list[View]
    answers: Answers | None = None
    """The teacher's, once a hook has asked for them."""


class Loop(ABC):
    optimizer: torch.optim.Optimizer

    def __init__(self, steps_per_epoch: int) -> None:
        self.steps_per_epoch = steps_per_epoch
        self.step = 0
        """Optimizer steps done."""
        self.length = math.inf
        """The timeline's, in epochs."""
        self.frozen_batch_norm = False
        self.memory: dict[str, Any] = {}
        """Where hooks and modifiers keep what must survive a resume: tensors and plain data."""
        self._masked: tuple[list[Tensor], list[Tensor]] | None = None

    @property
    @abstractmethod
    def module(self) -> nn.Module: ...

    @abstractmethod
    def calibration(self, steps: int) -> Iterable[Tensor]:
        """That many batches of images, which can be gone through more than once."""

    @abstractmethod
    def require_teacher(self, epoch: float) -> None:
        """Raises unless there is a teacher by that epoch."""

    @abstractmethod
    def teacher_loss(self, batch: Batch, outputs: Any, temperature: float) -> Tensor: ...

    def restructured(self) -> None:
        """Called when the module has gained quantizers, or other parameters have become trainable."""
        self._masked = None

    @property
    def now(self) -> float:
        """In epochs."""
        return self.step / self.steps_per_epoch

    @property
    def advanced_to(self) -> float:
        """The latest epoch that the modifiers have acted on."""
        return self.memory.get("advanced_to", -1)

    def is_due(self, start: float, end: float) -> bool:
        """Whether some of that range has passed since the modifiers last acted."""
        return start <= self.now and self.advanced_to < end

    def set_trainable(self, flags: Mapping[str, bool]) -> None:
        for name, parameter in self.module.named_parameters():
            if flags.get(name, parameter.requires_grad) != parameter.requires_grad:
                parameter.requires_grad_(flags[name]).grad = None
                self.restructured()

    def freeze_batch_norm(self) -> None:
        self.frozen_batch_norm = True
        for layer in self.module.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.eval()

    @property
    def sparse(self) -> list[str]:
        """The parameters that have had a mask."""
        return self.memory.get("sparse", [])

    def set_masks(self, owner: str, masks: Mapping[str, Tensor]) -> None:
        """Replaces an owner's masks, which are True for the weights that stay, and applies them."""
        self.memory.setdefault("masks", {})[owner] = {name: mask.cpu().clone() for name, mask in masks.items()}
        self.memory["sparse"] = list(dict.fromkeys([*self.sparse, *masks]))
        self._masked = None
        self.apply_masks()

    @torch.no_grad()
    def apply_masks(self) -> None:
        if self._masked is None:
            pairs = [pair for masks in self.memory.get("masks", {}).values() for pair in masks.items()]
            weights: list[Tensor] = [self.module.get_parameter(name) for name, _ in pairs]
            # In the weights' own type and layout, a mask takes a fraction of the time.
            self._masked = (
                weights,
                [torch.empty_like(w).copy_(mask) for w, (_, mask) in zip(weights, pairs, strict=True)],
            )
        for weight, mask in zip(*self._masked, strict=True):
            weight.mul_(mask)
