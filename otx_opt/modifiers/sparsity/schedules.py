"""Zeros among the weights, held there by masks. Tensors keep their size."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from otx_opt.entities.schema import Options
from otx_opt.entities.selectors import ALL_PRUNABLE, Params
from otx_opt.errors import InputError
from otx_opt.modifiers.base import Epoch, ScheduledModifier
from otx_opt.modifiers.parameters import select_parameters

if TYPE_CHECKING:
    from torch import Tensor, nn

    from otx_opt.runner.loop import Loop

Share = Annotated[float, Field(ge=0, le=1)]
_CURVES = {
    "linear": lambda share: share,
    "cubic": lambda share: 1 - (1 - share) ** 3,
    "inverse_cubic": lambda share: 1 - (1 - share) ** (1 / 3),
}


class ConstantSparsity(ScheduledModifier):
    """Holds the zeros that these parameters have at its start."""

    kind: ClassVar[str] = "pruning"

    params: Params
    update_frequency: float = -1

    def prepare(self, loop: Loop) -> None:
        select_parameters(loop.module, self.params)

    def advance(self, loop: Loop) -> None:
        if loop.is_due(self.start, self.start):
            chosen = select_parameters(loop.module, self.params)
            loop.set_masks(self.identifier, {name: each != 0 for name, each in chosen.items() if not each.all()})
        if loop.is_due(self.end, self.end):
            loop.set_masks(self.identifier, {})


class Target(Options):
    sparsity: Share
    params: Params


class _Gradual(ScheduledModifier):
    kind: ClassVar[str] = "pruning"
    changes_structure: ClassVar[bool] = True

    params: Params
    init_sparsity: Share
    final_sparsity: Share | list[Target]
    """One for `params`, or several with their own. A parameter then takes the first that names it."""
    start_epoch: Epoch = Field()
    end_epoch: float = Field(ge=0, le=1e6)
    update_frequency: float
    """In epochs. -1 is every step."""
    inter_func: Literal["linear", "cubic", "inverse_cubic"] = "cubic"
    leave_enabled: bool = True
    """Go on holding the zeros after the end."""

    @model_validator(mode="after")
    def _check_targets(self) -> Self:
        if isinstance(self.final_sparsity, list) == bool(self.params):
            raise ValueError("params should be [] if final_sparsity names its own, and not empty otherwise")
        return self

    @property
    def targets(self) -> list[Target]:
        final = self.final_sparsity
        return final if isinstance(final, list) else [Target(sparsity=final, params=self.params)]

    @property
    def target_epoch(self) -> float:
        return self.end

    def sparsity_at(self, epoch: float, final: float) -> float:
        """As of the latest update."""
        if epoch < self.end and self.update_frequency > 0:
            epoch = self.start + self.update_frequency * math.floor((epoch - self.start) / self.update_frequency + 1e-6)
        return self.init_sparsity + (final - self.init_sparsity) * _CURVES[self.inter_func](self.share_elapsed(epoch))

    def prepare(self, loop: Loop) -> None:
        self._chosen(loop.module)

    def advance(self, loop: Loop) -> None:
        if loop.is_due(self.start, self.end):
            levels = [self.sparsity_at(loop.now, target.sparsity) for target in self.targets]
            if loop.memory.get(self.identifier) != levels:
                loop.memory[self.identifier] = levels
                masks: dict[str, Tensor] = {}
                for tensors, level in zip(self._chosen(loop.module), levels, strict=True):
                    masks |= self._masks(loop.module, tensors, level) if tensors else {}
                loop.set_masks(self.identifier, masks)
            if loop.now >= self.end and not self.leave_enabled:
                loop.set_masks(self.identifier, {})

    def _chosen(self, module: nn.Module) -> list[dict[str, Tensor]]:
        chosen: list[dict[str, Tensor]] = []
        for target in self.targets:
            found = select_parameters(module, target.params)
            chosen.append({name: each.detach() for name, each in found.items() if all(name not in c for c in chosen)})
        return chosen

    def _masks(self, module: nn.Module, tensors: dict[str, Tensor], sparsity: float) -> dict[str, Tensor]:
        raise NotImplementedError


def _parse_mask_type(value: object) -> object:
    if isinstance(value, list | tuple) and len(value) == 2:
        value = f"{value[0]}x{value[1]}"
    text = str(value).replace(" ", "").lower()
    text = {"block4": "1x4", "block": "1x4", "tensorrt": "2:4"}.get(text, text)
    if text != "unstructured" and not re.fullmatch(r"[1-9]\d{0,2}[x:][1-9]\d{0,2}", text):
        raise ValueError("Input should be unstructured, block4, a block such as [1, 4], N:M or tensorrt")
    return text


class GradualSparsity(_Gradual):
    """Zeroes the smallest weights, more at each update."""

    mask_type: Annotated[str, BeforeValidator(_parse_mask_type)] = "unstructured"
    """Or blocks of outputs by inputs, or N:M, which keeps N of every M inputs."""
    global_sparsity: bool = False
    """Rank all tensors together."""
    phased: Literal[False] = False
    score_type: Literal["magnitude"] = "magnitude"

    @model_validator(mode="after")
    def _check_pattern(self) -> Self:
        if ":" in self.mask_type:
            kept, size = map(int, self.mask_type.split(":"))
            if any(abs(target.sparsity - (1 - kept / size)) > 0.005 for target in self.targets):
                raise ValueError(f"with the mask_type {self.mask_type}, final_sparsity should be {1 - kept / size:.3g}")
        return self

    def _masks(self, module: nn.Module, tensors: dict[str, Tensor], sparsity: float) -> dict[str, Tensor]:
        from otx_opt.modifiers.sparsity.masks import magnitude_masks

        return magnitude_masks(tensors, sparsity, self.mask_type, together=self.global_sparsity)


class StructuredSparsity(_Gradual):
    """Zeroes whole filters or input channels by their L2 norm. `filter_pruning` takes them out for real."""

    params: Params = Field(default_factory=lambda: [ALL_PRUNABLE])
    mask_type: Literal["filter", "channel"] = "filter"
    param_groups: list[Params] = Field(default_factory=list)
    """Parameters that lose the same filters or channels."""

    def prepare(self, loop: Loop) -> None:
        for tensors in self._chosen(loop.module):
            self._masks(loop.module, tensors, 0)

    def _masks(self, module: nn.Module, tensors: dict[str, Tensor], sparsity: float) -> dict[str, Tensor]:
        from otx_opt.modifiers.sparsity.masks import structured_masks

        groups = [[name for name in select_parameters(module, group) if name in tensors] for group in self.param_groups]
        groups += [[name] for name in tensors if not any(name in group for group in groups)]
        masks: dict[str, Tensor] = {}
        for group in filter(None, groups):
            try:
                masks |= structured_masks({name: tensors[name] for name in group}, sparsity, self.mask_type)
            except ValueError as error:
                raise InputError(
                    f"param_groups: {', '.join(group)} differ in their number of {self.mask_type}s."
                ) from error
        return masks
