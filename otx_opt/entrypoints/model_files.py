"""Finds the ONNX or IR file behind what a caller names, and the task that the file is for."""

import hashlib
import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from otx_opt.entities.model import MANIFEST
from otx_opt.errors import InputError
from otx_opt.files import atomic_path, is_ultralytics_checkpoint
from otx_opt.plugins import TASKS

logger = logging.getLogger("otx_opt")
_EXPORT_SECONDS = 600


def model_file(model: Any) -> Any:
    """An IR's folder gives its XML, Ultralytics' checkpoint its export, and a spec gets the prefix that it lacks."""
    if not isinstance(model, str | Path):
        return model
    if (path := Path(model)).is_dir() and not (path / MANIFEST).exists() and not (path / "report.json").exists():
        found = [each for each in path.glob("*.xml") if each.with_suffix(".bin").exists()]
        return found[0] if len(found) == 1 else f"hf:{path}" if (path / "config.json").exists() else model
    if re.fullmatch(r"(?!python:).+\.py:\w+", str(model), re.IGNORECASE):
        return f"python:{model}"
    return _exported_by_ultralytics(path) if path.suffix.lower() == ".pt" and is_ultralytics_checkpoint(path) else model


def names_code(model: object) -> bool:
    return bool(
        re.fullmatch(r"(python|mm):.*|.*\.py:\w+|.*\.(pth?|ts|torchscript)", str(model), re.IGNORECASE | re.DOTALL)
    )


def task_of_file(model: Any) -> str | None:
    if not isinstance(model, str | Path) or Path(model).suffix.lower() not in (".onnx", ".xml"):
        return None
    if found := next((name for name, task in TASKS.loadable().items() if task.recognizes(Path(model))), None):
        return found
    from otx_opt.runtimes.ir import Description, read_model

    return Description.read(graph).task if Description.is_in(graph := read_model(model)) else None


def _exported_by_ultralytics(checkpoint: Path) -> Path:
    """Kept by content, so that a job can be resumed and nothing is written beside the user's file."""
    with checkpoint.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "otx-opt", "ultralytics", digest)
    if not cache.exists():
        by_hand = f"Run `yolo export model={checkpoint} format=onnx` where it is installed, and give that file."
        if not (program := shutil.which("yolo") or shutil.which("yolo", path=Path(sys.executable).parent)):
            raise InputError(f"Only Ultralytics can open {checkpoint}, and its `yolo` is not on the PATH. {by_hand}")
        logger.info("Exporting %s with %s", checkpoint, program)
        with atomic_path(cache) as staging:
            staging.mkdir()
            # Ultralytics tells a model's family from its name too.
            name = "rtdetr.pt" if "rtdetr" in checkpoint.stem.lower() else "model.pt"
            copy = Path(shutil.copyfile(checkpoint, staging / name))
            command = [program, "export", f"model={name}", "format=onnx", "simplify=False", "device=cpu"]
            quiet = {"YOLO_AUTOINSTALL": "false", "YOLO_OFFLINE": "true"}
            try:
                done = subprocess.run(
                    command, cwd=staging, env=quiet | os.environ, capture_output=True, timeout=_EXPORT_SECONDS
                )
            except (OSError, subprocess.TimeoutExpired) as error:
                raise InputError(f"{program} could not export {checkpoint}: {error}. {by_hand}") from error
            if done.returncode or not copy.with_suffix(".onnx").exists():
                last = (done.stderr or done.stdout).decode(errors="replace").strip().rpartition("\n")[2][:300]
                raise InputError(f"{program} could not export {checkpoint}: {last}")
            copy.with_suffix(".onnx").rename(staging / f"{checkpoint.stem}.onnx")
            copy.unlink()
    return next(cache.glob("*.onnx"))
