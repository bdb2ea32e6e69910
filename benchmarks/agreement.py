"""Other tools on the results of benchmarks.dense_tasks: python -m benchmarks.agreement DATA CASE... --out ITS_OUT"""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import arguments, write_row

# isort: split
import numpy as np

import otx_opt
from otx_opt.runtimes.deployed import DeployedModel
from otx_opt_tasks.detection import DetectionTask
from otx_opt_tasks.detection.boxes import overlaps

EXAMPLE = Path(__file__).parent.parent / "examples/model_api_predict.py"
PACKAGES = ["openvino-model-api==0.4.7", "openvino==2026.5.1", "pycocotools==2.0.11"]
PYCOCOTOOLS = """
import sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
truth = COCO(sys.argv[1])
evaluation = COCOeval(truth, truth.loadRes(sys.argv[2]), "bbox")
evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
print(100 * evaluation.stats[0])
"""


def peer_python(folder: Path) -> Path:
    """In an environment without torch or otx-opt."""
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", *PACKAGES], check=True)
    return folder / "bin/python"


def by_model_api(python: Path, folder: Path, images: Sequence[Path]) -> list[dict]:
    done = subprocess.run([python, EXAMPLE, folder / "openvino.xml", *images], check=True, capture_output=True)
    return [json.loads(line) for line in done.stdout.splitlines()[-len(images) :]]


def share_of_same_objects(ours: Sequence[dict], theirs: Sequence[dict]) -> float:
    """Of both sides' objects, those that the other has too, with the same class and an IoU above 0.8."""
    matched = total = 0
    for sides in zip(ours, theirs, strict=True):
        boxes = [np.reshape([each["box"] for each in side["objects"]], (-1, 4)) for side in sides]
        names = [np.array([otx_opt.label_key(each["label"]) for each in side["objects"]], str) for side in sides]
        same = (overlaps(*boxes) > 0.8) & (names[0][:, None] == names[1])
        matched, total = matched + same.any(0).sum() + same.any(1).sum(), total + sum(same.shape)
    return matched / total


def share_of_same_pixels(ours: Sequence[dict], theirs: Sequence[dict]) -> float:
    return float(np.mean([np.mean(a["mask"] == b["mask"]) for a, b in zip(ours, theirs, strict=True)]))


def by_pycocotools(python: Path, annotations: Path, images: Sequence[Path], rows: np.ndarray, file: Path) -> float:
    """`rows` are detections with COCO's own category ids as their labels."""
    known = {each["file_name"]: each for each in json.loads(annotations.read_text())["images"]}
    found = []
    for image, detections in zip(images, rows, strict=True):
        record = known[image.name]
        for left, top, right, bottom, score, label in detections[detections[:, 4] > 0].tolist():
            box = np.multiply([left, top, right - left, bottom - top], (record["width"], record["height"]) * 2)
            found.append({"image_id": record["id"], "category_id": int(label), "bbox": box.tolist(), "score": score})
    file.write_text(json.dumps(found))
    done = subprocess.run([python, "-c", PYCOCOTOOLS, annotations, file], check=True, capture_output=True)
    return float(done.stdout.splitlines()[-1])


def main() -> None:
    given = arguments(["pycocotools", "bccd", "camvid"])
    python = peer_python(given.out / "peer-environment")
    for case in given.cases:
        name = "coco" if case == "pycocotools" else case
        entity = otx_opt.ModelEntity.load(given.out / f"{name}-int8")
        dataset = otx_opt.plugins.TASKS.load(entity.task).read_dataset(given.data / name)
        images = [item.media for item in dataset.get_subset(otx_opt.Subset.VALIDATION)]
        if case == "pycocotools":
            model = DeployedModel(otx_opt.read_model(entity.folder / "baseline/openvino.xml"), DetectionTask)
            rows = DetectionTask.summarize(map(model.outputs, map(otx_opt.open_picture, images)), [], model.description)
            annotations = given.data / "coco/annotations/instances_val2017.json"
            score = by_pycocotools(python, annotations, images, rows, given.out / "detections.json")
            cells = ["DETR's FP32 mAP: ours, pycocotools'", f"{entity.report.baseline.score:.2f}, {score:.2f}"]
        else:
            if not (folder := given.out / f"{name}-photo").exists():
                otx_opt.export(entity, folder, embed_preprocessing=True)
            ours, theirs = list(otx_opt.predict(entity, images)), by_model_api(python, folder, images)
            share, what = (share_of_same_objects, "objects") if case == "bccd" else (share_of_same_pixels, "pixels")
            cells = [f"Model API on {case}: {what} that agree with `predict`", f"{share(ours, theirs):.1%}"]
        write_row("agreement", cells)


if __name__ == "__main__":
    main()
