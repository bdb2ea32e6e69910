"""mmpretrain's classifiers, built from a config by its own registry."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from otx_opt import InputError, LabelSchemaEntity, Network, Preprocessing, first_line

_CLASSIFIERS = ("ImageClassifier", "TimmClassifier", "HuggingFaceClassifier")


def build_from_config(file: str) -> Network:
    from mmengine import Config, DefaultScope

    if not Path(file).is_file():
        raise InputError(f"The config {file} does not exist. Valid: mm:PATH, to an mmpretrain config file.")
    try:
        with _finding_packages():
            config = Config.fromfile(file)
        model = config.model
    except Exception as error:
        raise InputError(f"Cannot read a model from the config {file}: {first_line(error)}") from error
    if _type_of(model) not in _CLASSIFIERS:
        raise InputError(
            f"{file} builds a {_type_of(model)}. Valid: mmpretrain's {', '.join(_CLASSIFIERS)}. "
            "mmdetection and mmsegmentation need mmcv's compiled operators, and so are not supported."
        )
    registry = _registry()
    model.setdefault("data_preprocessor", config.get("data_preprocessor"))
    preprocessor = {**(config.get("data_preprocessor") or {}), **(model["data_preprocessor"] or {})}
    try:
        with DefaultScope.overwrite_default_scope("mmpretrain"):
            module = registry.build(model)
    except Exception as error:
        raise InputError(f"mmpretrain cannot build the model of {file}: {first_line(error)}") from error

    dataset = (config.get("test_dataloader") or config.get("val_dataloader") or {}).get("dataset", {})
    pipeline = dataset.get("pipeline") or config.get("test_pipeline")
    if not pipeline:
        raise InputError(f"{file} has no test pipeline, which says how images are prepared. Add a `test_pipeline`.")
    names = dataset.get("classes") or (dataset.get("metainfo") or {}).get("classes")
    labels = LabelSchemaEntity.from_labels(names) if isinstance(names, list | tuple) else None
    return Network(module, _preprocessing(pipeline, preprocessor, file), {"name": f"mm:{file}"}, labels)


@contextmanager
def _finding_packages() -> Iterator[None]:
    """mmengine looks for a base such as `mmpretrain::resnet/...` with pkg_resources, which setuptools has dropped."""
    from mmengine.config import config

    def folder_of(package: str) -> str | None:
        return str(Path(spec.origin).parent) if (spec := find_spec(package)) and spec.origin else None

    before = config.is_installed, config.get_installed_path
    config.is_installed = config.get_installed_path = folder_of
    try:
        yield
    finally:
        config.is_installed, config.get_installed_path = before


def _registry() -> Any:
    if not (find_spec("mmpretrain") and find_spec("mmcv")):
        raise InputError("mm: models need mmpretrain. Install otx-opt with its [mm] extra.")
    try:
        import mmpretrain.models
    except Exception as error:
        if "libGL" in str(error) or "libglib" in str(error):
            cause = "Its OpenCV needs system libraries. On Debian: apt-get install libgl1 libglib2.0-0."
        elif find_spec("pycocotools") and find_spec("transformers"):
            cause = (
                "With both pycocotools and transformers installed it loads its multimodal models, which do not work "
                "with transformers 5. Uninstall pycocotools: otx-opt does not use it."
            )
        else:
            cause = "Install otx-opt with its [mm] extra, in an environment without the full mmcv."
        raise InputError(f"mmpretrain fails to import: {first_line(error)} {cause}") from error
    return mmpretrain.registry.MODELS


def _preprocessing(pipeline: Sequence[Mapping[str, Any]], preprocessor: Mapping[str, Any], file: str) -> Preprocessing:
    steps = [step for step in pipeline if _type_of(step) not in ("LoadImageFromFile", "PackInputs")]
    # Files are read as BGR. Datasets that bring their own pixels, as CIFAR does, give RGB.
    reads_files = any(_type_of(step) == "LoadImageFromFile" for step in pipeline)
    swaps = bool(preprocessor.get("to_rgb") or preprocessor.get("bgr_to_rgb"))
    mean = preprocessor.get("mean") or (0, 0, 0)
    values: dict[str, Any] = {
        "mean": [value / 255 for value in mean],
        "std": [value / 255 for value in preprocessor.get("std") or (1,) * len(mean)],
        "channel_order": "rgb" if swaps == reads_files else "bgr",
        "crop_offset": "floor",
    }
    if steps:
        default = "bicubic" if _type_of(steps[0]) == "EfficientNetCenterCrop" else "bilinear"
        values["interpolation"] = steps[0].get("interpolation", default)
        values["antialias"] = steps[0].get("backend") == "pillow"
    return Preprocessing.parse(values | _geometry(steps, file), f"{file}: ")


def _geometry(steps: Sequence[Mapping[str, Any]], file: str) -> dict[str, Any]:
    kinds = [_type_of(step) for step in steps]
    if not steps:  # as CIFAR's configs have it
        return {"input_size": 32, "resize": "stretch", "crop_pct": 1}
    first, last = steps[0], _height_and_width(steps[-1].get("crop_size") or steps[-1].get("scale") or 0)
    if kinds == ["EfficientNetCenterCrop"]:
        return {"input_size": last, "crop_pct": last[0] / (last[0] + first.get("crop_padding", 32))}
    if kinds == ["ResizeEdge", "CenterCrop"] and first.get("edge", "short") == "short" and last[0] == last[1]:
        return {"input_size": last, "crop_pct": last[0] / first["scale"]}
    if kinds in (["Resize"], ["Resize", "CenterCrop"]) and first.get("scale") and not first.get("keep_ratio"):
        height, width = _height_and_width(first["scale"])
        if math.isclose(last[0] / height, last[1] / width):
            return {"input_size": last, "resize": "stretch", "crop_pct": last[0] / height}
    raise InputError(
        f"The test pipeline of {file} cannot be reproduced: {', '.join(kinds)}. Valid: ResizeEdge of the short "
        "edge with a square CenterCrop; Resize to a fixed size, with or without CenterCrop; EfficientNetCenterCrop."
    )


def _height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    """mmcv gives the width first."""
    return (size, size) if isinstance(size, int) else (size[1], size[0])


def _type_of(part: Mapping[str, Any]) -> str:
    """Newer configs hold the class itself, and any may put a scope before its name."""
    kind = part.get("type", "")
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]
