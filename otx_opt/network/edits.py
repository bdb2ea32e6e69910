"""Changes to a module's structure, kept as data so that no module is ever pickled."""

from collections.abc import Mapping

import torch
from pydantic import BaseModel
from torch import nn

from otx_opt.errors import InputError

SIZE_ATTRIBUTES = (
    "in_channels",
    "out_channels",
    "groups",
    "in_features",
    "out_features",
    "num_features",
    "num_channels",
    "num_parameters",
    "normalized_shape",
)


class RemovedBlock(nn.Module):
    """Stands where a residual block was. Its callers may pass more than the one input."""

    def forward(self, inputs: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return inputs


class Edits(BaseModel):
    removed_blocks: list[str] = []
    resized: dict[str, dict[str, int | tuple[int, ...]]] = {}
    """For each module whose tensors shrank, its size attributes afterwards."""

    def replay(self, module: nn.Module, state: Mapping[str, torch.Tensor]) -> None:
        """Gives a freshly built module the structure that `state` fits."""
        try:
            for name in self.removed_blocks:
                module.set_submodule(name, RemovedBlock(), strict=True)
            for name, sizes in self.resized.items():
                layer = module.get_submodule(name)
                for attribute in sizes.keys() & SIZE_ATTRIBUTES:
                    setattr(layer, attribute, sizes[attribute])
                for key, tensor in [
                    *layer.named_parameters(recurse=False),
                    *layer.named_buffers(recurse=False),
                ]:
                    stored = state.get(f"{name}.{key}".removeprefix("."), tensor)
                    tensor.data = tensor.new_zeros(stored.shape)
        except AttributeError as error:
            raise InputError(f"The stored structure does not fit this model: {error}.") from error
