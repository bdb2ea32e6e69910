"""Changes to a module's structure, kept as data so that no module is ever pickled."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import BaseModel
from torch import nn

from otx_opt.errors import InputError
from otx_opt.network.positions import resample_positions
from otx_opt.network.resizing import InnerResize, set_resize

_SIZE_ATTRIBUTES = (
    "in_channels",
    "out_channels",
    "groups",
    "in_features",
    "out_features",
    "num_features",
    "num_channels",
    "num_parameters",
    "normalized_shape",
    "num_heads",
    "num_attention_heads",
    "attn_dim",
)


class RemovedBlock(nn.Module):
    """Stands where a residual block was. Its callers may pass more than the one input."""

    def forward(self, inputs: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return inputs

    def set_input_size(self, *_: object, **__: object) -> None:
        """timm's windowed transformers tell each of their blocks."""


class FactoredConvolution(nn.Module):
    """Stands where a convolution was: its columns, then its rows, with `rank` channels between them."""

    def __init__(self, layer: Any, rank: int) -> None:
        super().__init__()
        geometry = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
        neutral = (1, 1, 0, 1)
        down: list[Any] = [(int(pair[0]), other) for pair, other in zip(geometry, neutral, strict=True)]
        across: list[Any] = [(other, int(pair[1])) for pair, other in zip(geometry, neutral, strict=True)]
        self.vertical = nn.Conv2d(layer.in_channels, rank, *down, bias=False)  # type: ignore[misc]
        self.horizontal = nn.Conv2d(rank, layer.out_channels, *across, bias=False)  # type: ignore[misc]
        self.horizontal.bias = layer.bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.horizontal(self.vertical(inputs))


class FusedNorm(nn.Sequential):
    """Stands where a batch norm was, and keeps the activation that timm puts inside some."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__(*norm.children())


class Edits(BaseModel):
    input_size: tuple[int, int] | None = None
    """What a transformer's position embeddings were resampled to."""
    resize: InnerResize | None = None
    removed_blocks: list[str] = []
    factored: list[str] = []
    fused_norms: list[str] = []
    resized: dict[str, dict[str, int | tuple[int, ...]]] = {}
    """For each module whose tensors shrank, its size attributes afterwards."""

    def record_sizes(self, module: nn.Module, name: str) -> None:
        layer = module.get_submodule(name)
        self.resized[name] = {key: getattr(layer, key) for key in _SIZE_ATTRIBUTES if hasattr(layer, key)}

    def record_factoring(self, module: nn.Module, name: str) -> None:
        self.factored.append(name)
        self.resized.pop(name, None)
        for half in ("vertical", "horizontal"):
            self.record_sizes(module, f"{name}.{half}")

    def record_fusion(self, module: nn.Module, convolution: str, norm: str) -> None:
        self.fused_norms.append(norm)
        self.resized.pop(norm, None)
        self.record_sizes(module, convolution)

    def record_removal(self, block: str) -> None:
        self.removed_blocks = [*(name for name in self.removed_blocks if not is_inside(name, block)), block]
        self.factored = [name for name in self.factored if not is_inside(name, block)]
        self.fused_norms = [name for name in self.fused_norms if not is_inside(name, block)]
        self.resized = {name: sizes for name, sizes in self.resized.items() if not is_inside(name, block)}

    def replay(self, module: nn.Module, state: Mapping[str, torch.Tensor]) -> None:
        """Gives a freshly built module the structure that `state` fits."""
        set_resize(module, self.resize)
        if self.input_size:
            resample_positions(module, self.input_size)
        try:
            for name in self.removed_blocks:
                module.set_submodule(name, RemovedBlock(), strict=True)
            for name in self.factored:
                if isinstance(layer := module.get_submodule(name), nn.Conv2d):
                    module.set_submodule(name, FactoredConvolution(layer, 1))
            for name in self.fused_norms:
                module.set_submodule(name, FusedNorm(module.get_submodule(name)), strict=True)
            for name, sizes in self.resized.items():
                layer = module.get_submodule(name)
                if f"{name}.bias" in state and getattr(layer, "bias", ...) is None:  # it came from a fused norm
                    layer.bias = nn.Parameter(torch.zeros(0))
                for attribute in sizes.keys() & _SIZE_ATTRIBUTES:
                    setattr(layer, attribute, sizes[attribute])
                for key, tensor in [
                    *layer.named_parameters(recurse=False),
                    *layer.named_buffers(recurse=False),
                ]:
                    stored = state.get(f"{name}.{key}".removeprefix("."), tensor)
                    tensor.data = tensor.new_zeros(stored.shape)
        except AttributeError as error:
            raise InputError(f"The stored structure does not fit this model: {error}.") from error


def is_inside(layer: str, block: str) -> bool:
    return layer.startswith(f"{block}.")
