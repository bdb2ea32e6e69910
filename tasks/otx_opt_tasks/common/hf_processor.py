"""A Hugging Face image processor's preprocessing, found by running it: its settings mean other things by class."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from otx_opt import Network, Preprocessing, to_input

_MOST_ERROR = 2
"""In grey levels, on average. Libraries' resampling filters differ by less."""
_SMALLEST_CROP = 0.6
_FILTERS = [
    {"interpolation": name, "antialias": smooth}
    for name in ("bilinear", "bicubic", "nearest", "lanczos")
    for smooth in (True, False)
]


def follow_processor(network: Network, processor: Any) -> Network:
    """Gives the network the processor's preprocessing, checked on a photo in several shapes."""
    from sklearn.datasets import load_sample_image

    def process(image: Image.Image) -> np.ndarray:
        return np.asarray(processor(image, return_tensors="pt")["pixel_values"][0], np.float32)

    wide = Image.fromarray(load_sample_image("china.jpg"))
    # Several shapes, so that some show how it rounds.
    photos = [(photo, process(photo)) for photo in (wide, *(wide.resize((width, 444)) for width in (301, 330, 367)))]
    steps = _values(process).changed(input_size=photos[0][1].shape[1:], resize="stretch", crop_pct=1)
    if photos[0][1].shape != photos[1][1].shape:  # it keeps the aspect ratio, and so the images set the size
        square, long, high = (process(wide.resize(size)).shape[1:] for size in ((400, 400), (1600, 400), (400, 1600)))
        network.shorter_side, network.largest_size, photos = (min(square), min(square)), (high[0], long[1]), photos[:1]
    else:
        steps = _framing(steps, photos)
    network.preprocessing = _closest(steps, _FILTERS, photos)
    if (error := _error(network.preprocessing, photos)) > _MOST_ERROR:
        network.has_own_preprocessing = False
        network.key_notes.append(
            f"No preprocessing of otx-opt's matches {type(processor).__name__}: the nearest is off by {error:.0f} of "
            "255 levels on a photo. The figures hold for that one, which the result describes."
        )
    return network


def _values(process: Any) -> Preprocessing:
    """From what it makes of black, white and red."""

    def centre(colour: str) -> np.ndarray:
        values = process(Image.new("RGB", (256, 256), colour))
        return values[:, values.shape[1] // 2, values.shape[2] // 2].astype(float)

    black, white, red = map(centre, ("black", "white", "red"))
    mean, std = (
        [float(f"{value:.6g}") + 0 for value in each] for each in (-black / (white - black), 1 / (white - black))
    )
    return Preprocessing.parse(
        {"mean": mean, "std": std, "channel_order": "bgr" if np.abs(red - black).argmax() == 2 else "rgb"}
    )


def _framing(steps: Preprocessing, photos: list[tuple[Image.Image, np.ndarray]]) -> Preprocessing:
    height, levels = steps.input_size[0], 255 * (photos[0][1][:, -1, -1] * steps.std + steps.mean)
    padding = levels.round().clip(0, 255).astype(int).tolist()[:: -1 if steps.channel_order == "bgr" else 1]
    boxed = [{"resize": "letterbox", "pad_value": padding, "pad_position": each} for each in ("centre", "corner")]
    stride = max(height // 32, 1)
    sides = range(height, int(height / _SMALLEST_CROP), stride)
    crops = [{"resize": resize, "crop_pct": height / side} for side in sides for resize in ("stretch", "crop")]
    rough = _closest(steps, [*crops, *boxed], photos[:1])
    near = round(height / rough.crop_pct)
    sides = (
        range(max(near - stride, height), near + stride + 1)
        if rough.resize != "letterbox"
        else range(height, height + 1)
    )
    finer = ({"crop_pct": height / side, "crop_offset": offset} for side in sides for offset in ("floor", "round"))
    return _closest(rough, finer, photos)


def _closest(
    steps: Preprocessing, options: Iterable[dict[str, Any]], photos: list[tuple[Image.Image, np.ndarray]]
) -> Preprocessing:
    return min((steps.changed(**each) for each in options), key=lambda each: _error(each, photos))


def _error(steps: Preprocessing, photos: list[tuple[Image.Image, np.ndarray]]) -> float:
    errors = [np.abs(to_input(photo, steps)[0] - theirs).mean((1, 2)) * steps.std for photo, theirs in photos]
    return 255 * float(np.mean(errors))
