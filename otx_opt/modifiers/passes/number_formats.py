"""The number formats that can be simulated. `round` gives a tensor's nearest values in one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from otx_opt.entities.schema import Options
from otx_opt.errors import InputError, unknown_name

if TYPE_CHECKING:
    from torch import Tensor

OPERANDS = ("data_in", "weight", "bias")
_SMALLEST_EXPONENT = -126  # of float32, in which all this is worked out


class NumberFormat(Options):
    def round(self, values: Tensor, *, training: bool = False) -> Tensor:
        raise NotImplementedError


class FixedPoint(NumberFormat):
    width: int = Field(ge=2, le=32)
    frac_width: int | None = Field(None, ge=-64, le=64)

    @property
    def step(self) -> float:
        return 2.0 ** -(self.width // 2 if self.frac_width is None else self.frac_width)

    def round(self, values: Tensor, *, training: bool = False) -> Tensor:
        top = 2.0 ** (self.width - 1)
        return (values / self.step).round().clamp(-top, top - 1) * self.step


class _WithExponent(NumberFormat):
    width: int = Field(ge=2, le=32)
    exponent_bias: int | None = Field(None, ge=-126, le=1024)

    def exponents(self, bits: int) -> tuple[int, int]:
        bias = 2 ** (bits - 1) - 1 if self.exponent_bias is None else self.exponent_bias
        return -bias, min(2**bits - 1 - bias, 127)


class Minifloat(_WithExponent):
    """With an implicit leading 1, and subnormal numbers under the lowest exponent. It saturates."""

    exponent_width: int = Field(ge=1, le=11)

    @property
    def mantissa_bits(self) -> int:
        return self.width - 1 - self.exponent_width

    @model_validator(mode="after")
    def _check_widths(self) -> Self:
        if self.mantissa_bits < 1:
            raise ValueError("width should leave a bit for the mantissa, beside the sign and the exponent")
        return self

    def round(self, values: Tensor, *, training: bool = False) -> Tensor:
        (least, most), bits = self.exponents(self.exponent_width), self.mantissa_bits
        exponent = _floor_log2(values.abs()).clamp(least + 1, most)
        return _to_steps(values, exponent - bits, 2.0**most * (2 - 2.0 ** -min(bits, 23)))


class DenormalMinifloat(Minifloat):
    """Without an implicit leading 1."""

    def round(self, values: Tensor, *, training: bool = False) -> Tensor:
        (least, most), bits = self.exponents(self.exponent_width), self.mantissa_bits
        exponent = (_floor_log2(values.abs()) + 1).clamp(least, most)
        return _to_steps(values, exponent - bits, 2.0**most * (1 - 2.0**-bits))


class Logarithmic(_WithExponent):
    """Plus or minus a power of two. There is no zero."""

    def round(self, values: Tensor, *, training: bool = False) -> Tensor:
        least, most = self.exponents(self.width - 1)
        below = _floor_log2(values.abs())
        exponent = (below + (values.abs() >= 1.5 * 2.0**below).float()).clamp(max(least, _SMALLEST_EXPONENT), most)
        return (1 - 2 * (values < 0).float()) * 2.0**exponent


class BlockFloat(_WithExponent):
    """One exponent for each block, which lies over the last axes."""

    exponent_width: int = Field(ge=1, le=11)
    block_size: list[Annotated[int, Field(ge=1, le=65536)] | Literal[-1]] = Field(min_length=1)
    """-1 is a whole axis."""

    def round(self, values: Tensor, *, training: bool = False) -> Tensor:
        from torch.nn.functional import pad

        largest = values.abs()
        for axis, size in zip(range(-1, -values.ndim - 1, -1), reversed(self.block_size), strict=False):
            length = int(values.shape[axis])
            if (size := length if size == -1 else min(size, length)) > 1:
                blocks = pad(largest.transpose(axis, -1), (0, -length % size)).unflatten(-1, (-1, size))
                largest = blocks.amax(-1, keepdim=True).expand_as(blocks).flatten(-2)[..., :length].transpose(axis, -1)
        below = _floor_log2(largest)
        exponent = (below + (largest > 2.0**below).float()).clamp(*self.exponents(self.exponent_width))
        step, top = _step(exponent - (self.width - 1)), 2.0 ** (self.width - 1) - 1
        return (values / step).round().clamp(-top, top) * step


class Binary(NumberFormat):
    width: Literal[1] = 1
    frac_width: Literal[0] = 0
    stochastic: bool = False
    """While training. An exported model gives the same answer each time."""
    bipolar: bool = True

    def round(self, values: Tensor, *, training: bool = False) -> Tensor:
        threshold = values.new_empty(values.shape).uniform_(-1, 1) if self.stochastic and training else 0
        ones = (values > threshold).float()
        return 2 * ones - 1 if self.bipolar else ones


class Ternary(NumberFormat):
    """-1, 0 and 1. Without `mean`, `max` and `median`, the tensor's own mean magnitude sets the threshold."""

    width: Literal[2] = 2
    scaling_factor: bool = False
    """Multiply by the mean magnitude."""
    mean: float | None = Field(None, ge=0)
    median: float | None = Field(None, ge=0)
    max: float | None = Field(None, ge=0)

    def round(self, values: Tensor, *, training: bool = False) -> Tensor:
        mean = values.abs().mean() if self.mean is None else self.mean
        given = ((0.75, self.mean), (0.05, self.max), (0.75, self.median))
        threshold = next((share * value for share, value in given if value is not None), 0.75 * mean)
        signs = (values > threshold).float() - (values < -threshold).float()
        return signs * mean if self.scaling_factor else signs


FORMATS: dict[str, type[NumberFormat]] = {
    "integer": FixedPoint,
    "fixed": FixedPoint,
    "minifloat_ieee": Minifloat,
    "minifloat_denorm": DenormalMinifloat,
    "log": Logarithmic,
    "block_fp": BlockFloat,
    "binary": Binary,
    "ternary": Ternary,
}


def formats_in(config: dict[str, Any], place: str = "") -> dict[str, NumberFormat]:
    """By operand, from a flat table such as `name`, `weight_width`, `data_in_width`. Empty leaves a node alone."""
    name = str(config.get("name", "")).strip().lower()
    if not config or name in ("na", "none") or config.get("bypass") in (True, 1):
        return {}
    if not name:
        raise InputError(f"{place}name is required. Valid: NA, {', '.join(FORMATS)}.")
    if name not in FORMATS:
        raise InputError(f"{place}name: otx-opt does not simulate '{name}'. Valid: {', '.join(FORMATS)}.")
    fields = {f"{operand}_{key}": (operand, key) for operand in OPERANDS for key in FORMATS[name].model_fields}
    by_operand: dict[str, dict[str, Any]] = {}
    for key, value in config.items():
        if key in fields:
            by_operand.setdefault(fields[key][0], {})[fields[key][1]] = None if value == "NA" else value
        elif key not in ("name", "bypass", "binary_training"):  # gradients always pass straight through
            raise InputError(f"{place}{key}: {unknown_name(f'field of {name}', key, fields)}")
    if not by_operand:
        raise InputError(f"{place}name is {name}, but no field such as weight_width says for what.")
    return {operand: FORMATS[name].parse(given, f"{place}{operand}_") for operand, given in by_operand.items()}


def _floor_log2(magnitudes: Tensor) -> Tensor:
    """Exact also beside a power of two, where the logarithm itself may round either way."""
    magnitudes = magnitudes.clamp(min=2.0**_SMALLEST_EXPONENT)
    nearest = magnitudes.log2().round().clamp(max=127)
    return nearest - (magnitudes < 2.0**nearest).float()


def _step(exponent: Tensor) -> Tensor:
    return 2.0 ** exponent.clamp(min=_SMALLEST_EXPONENT)


def _to_steps(values: Tensor, step_exponent: Tensor, largest: float) -> Tensor:
    step = _step(step_exponent)
    return ((values / step).round() * step).clamp(-largest, largest)
