"""A vision transformer is tied to one input size by its position embeddings, until those are resampled."""

from typing import Any

from torch import Tensor, nn

from otx_opt.entities.preprocessing import Size
from otx_opt.errors import InputError, first_line


def resample_positions(module: nn.Module, size: Size) -> None:
    """Changes the module to take that size, if it is built like a transformer of timm, transformers or torchvision."""
    try:
        for layer in module.modules():
            if _resample(layer, size):
                return
    except Exception as error:  # each architecture has its own limits
        raise InputError(f"The model's position embeddings cannot be resampled: {first_line(error)}") from error


def _resample(layer: Any, size: Size) -> bool:
    if hasattr(layer, "set_input_size"):  # timm
        layer.set_input_size(img_size=size)
    elif not (hasattr(layer, "image_size") and hasattr(layer, "patch_size")):
        return False
    elif hasattr(layer, "position_embeddings"):  # transformers
        layer.position_embeddings = _resampled(layer.position_embeddings, layer.image_size, size, layer.patch_size)
        layer.image_size = size
    elif hasattr(getattr(layer, "encoder", None), "pos_embedding"):  # torchvision, which is square
        encoder = layer.encoder
        encoder.pos_embedding = _resampled(encoder.pos_embedding, (layer.image_size,) * 2, size, layer.patch_size)
        layer.image_size = size[0]
    else:
        return False
    return True


def _resampled(positions: Tensor, old: Size, new: Size, patch: int) -> nn.Parameter:
    from timm.layers import resample_abs_pos_embed

    old_grid, new_grid = ([side // patch for side in size] for size in (old, new))
    class_tokens = positions.shape[1] - old_grid[0] * old_grid[1]
    return nn.Parameter(resample_abs_pos_embed(positions.detach(), new_grid, old_grid, class_tokens))
