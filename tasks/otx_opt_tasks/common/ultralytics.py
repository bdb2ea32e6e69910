"""The metadata of Ultralytics' exports. Reading it needs neither torch nor Ultralytics."""

import ast
from pathlib import Path
from typing import Any

from otx_opt import InputError, LabelSchemaEntity, Preprocessing, read_yaml

METADATA_FILE = "metadata.yaml"
TASKS = {
    "classify": "classification",
    "detect": "detection",
    "obb": "detection",  # which refuses it by name
    "segment": "instance_segmentation",
    "pose": "keypoints",
    "semantic": "segmentation",
    "depth": "generic",
}
_LITERALS = ("names", "imgsz", "stride", "batch", "channels", "end2end", "args", "kpt_shape", "kpt_names")
_LONGEST_LITERAL = 2_000_000
_PAD_LEVEL = 114


def onnx_properties(path: Path) -> dict[str, str]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return {each.key: each.value for each in onnx.load(path, "protobuf", load_external_data=False).metadata_props}
    except (OSError, DecodeError):  # reading its graph says what is wrong
        return {}


def metadata_of(path: Path) -> dict[str, Any]:
    """Empty for any other file."""
    found: dict[str, Any] = {}
    if path.suffix.lower() == ".onnx":
        found = {key: _literal(text) if key in _LITERALS else text for key, text in onnx_properties(path).items()}
    elif (beside := path.with_name(METADATA_FILE)).is_file():
        found = read_yaml(beside)
    return found if isinstance(found.get("names"), dict | list) and "stride" in found else {}


def task_of(metadata: dict[str, Any]) -> str | None:
    """YOLOv5's files name none."""
    return TASKS.get(str(metadata.get("task", "detect")), "generic") if metadata else None


def check_task(metadata: dict[str, Any], path: Path, task: str) -> None:
    if task == "generic":
        return
    if metadata.get("task") == "obb":
        raise InputError(
            f"{path} finds oriented boxes (OBB), which otx-opt cannot score. With --task generic, its raw outputs "
            "are held close to the original's."
        )
    if "task" in metadata and (own := task_of(metadata)) != task:
        raise InputError(f"{path} is a model for the task '{own}', not '{task}'. Leave --task out.")


def labels_in(metadata: dict[str, Any]) -> LabelSchemaEntity:
    names = metadata["names"]
    return LabelSchemaEntity.from_labels(map(str, names.values() if isinstance(names, dict) else names))


def preprocessing_for(metadata: dict[str, Any], size: tuple[int, int], channels: int) -> Preprocessing:
    steps = Preprocessing(input_size=size, mean=(0,) * channels, std=(1,) * channels, crop_pct=1)
    if metadata.get("task") == "classify":
        return steps
    if is_rt_detr(metadata):
        return steps.changed(resize="stretch", antialias=False)
    return steps.changed(resize="letterbox", antialias=False, pad_value=_PAD_LEVEL)


def is_rt_detr(metadata: dict[str, Any]) -> bool:
    """Older files name no head."""
    said = metadata.get("head") or str(metadata.get("description", "")).replace("-", "")
    return "rtdetr" in str(said).lower()


def _literal(text: str) -> Any:
    """Parsed, and never run."""
    try:
        return ast.literal_eval(text[:_LONGEST_LITERAL])
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
