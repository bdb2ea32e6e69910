"""How a raw image becomes a model's input."""

import math
import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from otx_opt.entities.schema import Options
from otx_opt.errors import InputError, concerning


def _parse_size(value: object) -> object:
    if isinstance(value, int | str):
        sides = re.split(r"\s*[xX,]\s*", str(value).strip())
        return sides * 2 if len(sides) == 1 else sides
    return value


def _parse_channels(value: object) -> object:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [value] if isinstance(value, int | float) else value


_MOST_INPUT_PIXELS = 2048 * 2048
Side = Annotated[int, Field(ge=1, le=4096)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_parse_size)]
Means = Annotated[tuple[float, ...], BeforeValidator(_parse_channels)]
Scales = Annotated[tuple[Annotated[float, Field(gt=0)], ...], BeforeValidator(_parse_channels)]
CropShare = Annotated[float, Field(ge=0.1, le=1)]
Resize = Literal["crop", "stretch", "letterbox"]
PadLevels = Annotated[tuple[Annotated[int, Field(ge=0, le=255)], ...], BeforeValidator(_parse_channels)]
PadPosition = Literal["centre", "corner"]
BitDepth = Annotated[int, Field(ge=8, le=16)]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]


class PreprocessingOverrides(Options):
    """Each value that is set replaces the one in the model's own config."""

    input_size: Size | None = None
    """224, or height x width."""
    mean: Means | None = None
    """Subtracted from RGB values on a 0-1 scale."""
    std: Scales | None = None
    """Divides them afterwards."""
    resize: Resize | None = None
    """To keep the aspect ratio, crop cuts off the rest and letterbox pads. stretch does not keep it."""
    crop_pct: CropShare | None = None
    """The share of the resized image that the centre crop keeps."""
    interpolation: Interpolation | None = None
    """The resampling filter."""
    antialias: bool | None = None
    """Smooth when shrinking, as Pillow does. OpenCV does not."""
    channel_order: Literal["rgb", "bgr"] | None = None
    """The order that the model reads."""
    pad_value: PadLevels | None = None
    """A letterbox's padding, as RGB levels from 0 to 255."""
    pad_position: PadPosition | None = None
    """Where a letterbox puts the image: in the centre, or in the top left corner."""
    bit_depth: BitDepth | None = None
    """How many bits the values of 16-bit files use. The largest such value is white."""

    def require_workable(self) -> None:
        for key, most in (("mean", 1), ("std", 2)):
            if (values := getattr(self, key)) and max(map(abs, values)) > most:
                scaled = ", ".join(f"{each / 255:.3g}" for each in values)
                with concerning(f"preprocessing.{key}"):
                    raise InputError(
                        f"preprocessing.{key}: this is on a scale of 0 to 1. Divided by 255, yours is {scaled}."
                    )
        if self.input_size:
            Preprocessing(input_size=self.input_size).require_workable()


class Preprocessing(Options):
    """The defaults are the usual ones of ImageNet models."""

    input_size: Size = (224, 224)
    mean: Means = (0.485, 0.456, 0.406)
    std: Scales = (0.229, 0.224, 0.225)
    resize: Resize = "crop"
    crop_pct: CropShare = 0.875
    interpolation: Interpolation = "bilinear"
    antialias: bool = True
    crop_offset: Literal["round", "floor"] = "round"
    """Where a centre crop or a letterbox's edge falls between pixels. torchvision rounds, and mmcv does not."""
    channel_order: Literal["rgb", "bgr"] = "rgb"
    pad_value: PadLevels = (0,)
    pad_position: PadPosition = "centre"
    bit_depth: BitDepth = 16
    known: bool = True
    """False for a model that was only ever given ready tensors: nobody told us how they were made."""

    @model_validator(mode="after")
    def _check_channels(self) -> Self:
        if len(self.mean) != len(self.std) or len(self.mean) not in (1, 3):
            raise ValueError("mean and std should both have 3 values, or both 1 for a grey-scale model")
        if len(self.pad_value) not in (1, 3):
            raise ValueError("pad_value should have 1 or 3 values")
        return self

    @property
    def input_shape(self) -> tuple[int, int, int, int]:
        return (1, len(self.mean), *self.input_size)

    def require_known(self) -> None:
        if not self.known:
            raise InputError(
                "This model was optimized on ready tensors, so it cannot prepare raw images. Give it such "
                "tensors, or optimize it with preprocessing.mean and preprocessing.std set."
            )

    def require_workable(self) -> None:
        """Past this, a job would take hours and many gigabytes before it could look at its clock."""
        if math.prod(self.input_size) > _MOST_INPUT_PIXELS:
            with concerning("preprocessing.input_size"):
                raise InputError(
                    f"preprocessing.input_size: {self.input_size[0]}x{self.input_size[1]} is past the limit of "
                    f"{_MOST_INPUT_PIXELS:,} pixels, as in 2048x2048. Run the model on smaller tiles."
                )

    def changed(self, **changes: object) -> Self:
        return self.parse(self.model_dump() | changes, "preprocessing.")

    def overridden(self, overrides: PreprocessingOverrides) -> Self:
        changes = overrides.model_dump(exclude_none=True)
        for key in ("mean", "std"):
            if len(changes.get(key, ())) == 1:
                changes[key] *= len(self.mean)
        if "mean" in changes:
            changes["known"] = True
        return self.changed(**changes)
