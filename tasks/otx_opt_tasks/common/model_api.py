"""The preprocessing that an IR or ONNX file states for OpenVINO Model API."""

import math
from pathlib import Path
from typing import Any

import openvino as ov

from otx_opt import InputError, Preprocessing, first_line

_TYPE_LEVELS = {"u8": 255, "u16": 65535, "i16": 32767, "f32": 1}
_FILTERS = {"LINEAR": "bilinear", "CUBIC": "bicubic", "NEAREST": "nearest"}
_FRAMINGS: dict[str, dict[str, str]] = {
    "standard": {"resize": "stretch"},
    "crop": {"resize": "crop"},
    "fit_to_window": {"resize": "letterbox", "pad_position": "corner"},
    "fit_to_window_letterbox": {"resize": "letterbox"},
}


def model_info(graph: ov.Model) -> dict[str, str]:
    """The keys that have a value."""

    def group(name: str) -> dict[str, Any]:
        return graph.get_rt_info([name]).astype(dict) if graph.has_rt_info([name]) else {}

    from_onnx = {
        key.removeprefix("model_info "): value
        for key, value in group("framework").items()
        if key.startswith("model_info ")
    }
    found = {key: value.astype(str).strip() for key, value in (from_onnx | group("model_info")).items()}
    return {key: value for key, value in found.items() if value not in ("", "None")}


def stated_preprocessing(info: dict[str, str], size: tuple[int, int], channels: int, path: Path) -> Preprocessing:
    """Where a key is missing, Model API's default holds: raw pixel values, stretched to size."""
    try:
        framing = _FRAMINGS[info.get("resize_type", "standard")]
        values: dict[str, Any] = {"input_size": size, "crop_pct": 1, "antialias": False, **framing}
        values["interpolation"] = _FILTERS[info.get("interpolation_mode", "LINEAR").upper()]
        if info.get("resize_type") == "fit_to_window_letterbox":
            values["pad_value"] = int(info.get("pad_value", 0))
        if _is_true(info, "embedded_processing"):  # the graph itself does all that the other keys say
            return Preprocessing.parse(values | {"mean": [0] * channels, "std": [1 / 255] * channels})
        depth, gain, offset = _intensity(info)
        mean, scale = (
            [float(each) for each in info.get(key, default).strip("[]").replace(",", " ").split()]
            for key, default in (("mean_values", "0"), ("scale_values", "1"))
        )
    except (KeyError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"The model_info of {path} cannot be followed: {first_line(error)}.") from error
    mean, scale = (each * channels if len(each) == 1 else each for each in (mean, scale))
    values |= {"mean": [(each - offset) / gain for each in mean], "std": [each / gain for each in scale]}
    values |= {"bit_depth": depth, "channel_order": "bgr" if _is_true(info, "reverse_input_channels") else "rgb"}
    return Preprocessing.parse(values, f"{path}: ")


def _is_true(info: dict[str, str], key: str) -> bool:
    return info.get(key) in ("True", "YES")


def _intensity(info: dict[str, str]) -> tuple[int, float, float]:
    """A bit depth, and the gain and offset from a pixel on a 0-1 scale to the value that the mean is taken from."""
    mode, levels = info.get("intensity_mode", "none"), _TYPE_LEVELS[info.get("input_dtype", "u8")]
    if mode == "none":
        return 16, max(levels, 255), 0
    factor, low, high = 1.0, 0.0, float(info.get("intensity_max_value", levels))
    if mode == "window":
        centre, width = float(info["intensity_window_center"]), float(info["intensity_window_width"])
        low, high = centre - width / 2, centre + width / 2
    elif mode == "range_scale":
        factor, low = float(info.get("intensity_scale_factor", 1)), float(info.get("intensity_min_value", 0))
    elif mode != "scale_to_unit":
        raise ValueError(f"the intensity_mode '{mode}' is not a fixed scaling. Valid: none, scale_to_unit")
    depth = min(max(math.ceil(math.log2(high / factor)), 8), 16) if levels > 255 else 16
    white = 2**depth - 1 if levels > 255 else levels
    if mode != "scale_to_unit" and (low > 0 or high < factor * white):
        raise ValueError(f"the intensity_mode '{mode}' clips the pixels' range. Valid: none, scale_to_unit")
    return depth, factor * white / (high - low), -low / (high - low)
