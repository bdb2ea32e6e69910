"""A smaller input or a closer crop, made inside the model so that it still takes the original's input."""

from typing import Any, Self

import numpy as np
from pydantic import BaseModel
from torch import Tensor, nn

from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.task.raw_outputs import all_of, one_or_all

_ATTRIBUTE = "_otx_opt_resize"
_ZOOM_POWER = 0.25


def closer_crop(side: int, former_side: int) -> float:
    """The share of the image to keep at a smaller size. It gives objects back some of the size that they had."""
    return min(side / former_side, 1) ** _ZOOM_POWER


class Recolouring(BaseModel, frozen=True):
    """From the values that one model takes to those that another does. A grey input is repeated."""

    reverses_channels: bool
    gain: tuple[float, ...]
    offset: tuple[float, ...]

    @classmethod
    def between(cls, given: Preprocessing, wanted: Preprocessing) -> Self | None:
        """None if nothing is to be done. Ready tensors are taken to be normalized in the usual way."""
        reverses = given.channel_order != wanted.channel_order
        mean, std = (np.array(each[::-1] if reverses else each) for each in (given.mean, given.std))
        gain, offset = std / wanted.std, (mean - wanted.mean) / wanted.std
        if not given.known:
            gain, offset = np.ones_like(gain), np.zeros_like(gain)
        if not reverses and len(mean) == len(gain) and np.allclose([gain - 1, offset], 0, atol=0.01):
            return None
        return cls(reverses_channels=reverses, gain=gain.tolist(), offset=offset.tolist())

    def apply(self, images: Tensor) -> Tensor:
        gain, offset = (images.new_tensor(each).view(1, -1, 1, 1) for each in (self.gain, self.offset))
        return (images.flip(1) if self.reverses_channels else images) * gain + offset


class InnerResize(BaseModel, frozen=True):
    size: tuple[int, int]
    """What the first layer reads."""
    margins: tuple[int, int] = (0, 0)
    """The rows and the columns that are cut from each side first."""
    trim: tuple[int, int] = (0, 0)
    """The rows and the columns of padding that are cut from each side afterwards."""
    outer_size: tuple[int, int] | None = None
    output_shapes: tuple[tuple[int, ...], ...] = ()
    """Of each raw output for one image, without this."""
    output_sizes: tuple[tuple[int, ...] | None, ...] = ()
    """For each raw output that is a map: the size that it had without this."""
    colours: Recolouring | None = None

    def shrink(self, images: Tensor) -> Tensor:
        """Without smoothing, which would take several times as long. The model is fitted on this same resize."""
        cropped = _without(images, self.margins)
        if cropped.shape[2:] != self.size:
            cropped = nn.functional.interpolate(cropped, self.size, mode="bilinear")
        cropped = _without(cropped, self.trim)
        return self.colours.apply(cropped) if self.colours else cropped

    def enlarge(self, maps: Tensor, size: tuple[int, ...]) -> Tensor:
        if any(self.trim):
            sides = zip(self.trim, maps.shape[2:], self.size, strict=True)
            rows, columns = (cut * int(side) // (whole - 2 * cut) for cut, side, whole in sides)
            maps = nn.functional.pad(maps, (columns, columns, rows, rows))
        return maps if maps.shape[2:] == size else nn.functional.interpolate(maps, size, mode="bilinear")


class Placing(nn.Module):
    """A module whose outputs say where things are in pixels, so that they depend on the size that it works at."""

    def placed_outside(self, outputs: tuple[Tensor, ...], resize: InnerResize) -> tuple[Tensor, ...]:
        """As if it had worked on the whole input. Maps are enlarged afterwards."""
        raise NotImplementedError


def _without(images: Tensor, margins: tuple[int, int]) -> Tensor:
    rows, columns = (slice(margin, -margin or None) for margin in margins)
    return images[:, :, rows, columns] if any(margins) else images


def set_resize(module: nn.Module, resize: InnerResize | None) -> None:
    """By hooks, so that the module keeps its class and its tensors their names."""
    if resize and not hasattr(module, _ATTRIBUTE):
        module.register_forward_pre_hook(_shrink_inputs)
        module.register_forward_hook(_enlarge_outputs)
    if resize or hasattr(module, _ATTRIBUTE):
        setattr(module, _ATTRIBUTE, resize)


def inner_input(module: nn.Module, images: Tensor) -> Tensor:
    """What `forward` gets when the module is called. Tools that call `forward` themselves need this."""
    resize: InnerResize | None = getattr(module, _ATTRIBUTE, None)
    return resize.shrink(images) if resize else images


def _shrink_inputs(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return inner_input(module, inputs[0]), *inputs[1:]


def _enlarge_outputs(module: nn.Module, _inputs: object, outputs: Any) -> Any:
    resize: InnerResize | None = getattr(module, _ATTRIBUTE)
    if resize and isinstance(module, Placing):
        outputs = one_or_all(module.placed_outside(all_of(outputs), resize))
    if not resize or not any(resize.output_sizes):
        return outputs
    pairs = zip(all_of(outputs), resize.output_sizes, strict=True)
    return one_or_all([resize.enlarge(each, size) if size else each for each, size in pairs])
