"""YOLO beside Ultralytics' own INT8 export: ULTRALYTICS_PYTHON=... python -m benchmarks.yolo DATA CASE..."""

import json
import os
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import yaml

import otx_opt
from benchmarks.harness import TIMING_SECONDS, Run, arguments, remembered, run_job, write_row
from otx_opt.data.loader import ImageLoader
from otx_opt.plugins import TASKS
from otx_opt.runtimes.base import Deployment
from otx_opt.runtimes.ir import unfinished
from otx_opt.runtimes.openvino import OPENVINO
from otx_opt.runtimes.timing import Timer, Workload

# Title, model, dataset, preset and time limit.
CASES = {
    "detect": ("YOLO11n, COCO", "yolo11n", "coco", "nncf_quantization", "3m"),
    "segment": ("YOLO11n-seg, COCO", "yolo11n-seg", "coco", "nncf_quantization", "3m"),
    "pose": ("YOLOv8n-pose, COCO without labels", "yolov8n-pose", "coco", "nncf_quantization", "3m"),
    "detect-fastest": ("YOLO11n, COCO", "yolo11n", "coco", "fastest", "15m"),
    "bccd-fastest": ("YOLO11n, BCCD", "bccd", "bccd", "fastest", "15m"),
}


def peer(out: Path, name: str, *given: object) -> Any:
    """Runs ultralytics_peer.py, once for each name."""

    def run() -> Any:
        command = [os.environ["ULTRALYTICS_PYTHON"], Path(__file__).with_name("ultralytics_peer.py"), *map(str, given)]
        quiet = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
        done = subprocess.run(command, env=os.environ | quiet, cwd=out, stdout=subprocess.PIPE, check=True)
        return json.loads(done.stdout.splitlines()[-1])

    return remembered(out / f"peer-{name}.json", run)


def for_ultralytics(source: Path, folder: Path, metadata: dict[str, Any]) -> Path:
    """The same images and labels in its layout. Its converter leaves crowds out, and so does this."""
    if (described := folder / "data.yaml").exists():
        return described
    dataset, names = TASKS.load("detection").read_dataset(source), list(metadata["names"].values())
    polygons = {}
    for file in source.glob("annotations/*.json") if metadata["task"] == "segment" else ():
        content = json.loads(file.read_text())
        images = {each["id"]: each for each in content["images"]}
        for each in (each for each in content["annotations"] if not each["iscrowd"]):
            image, parts = images[each["image_id"]], [np.reshape(part, (-1, 2)) for part in each["segmentation"]]
            # One polygon goes round all parts, and back by the way that it came.
            corners = np.concatenate([*(np.vstack([part, part[:1]]) for part in parts), *(p[:1] for p in parts[::-1])])
            polygons.setdefault(image["file_name"], []).append((corners / (image["width"], image["height"])).ravel())
    for item in (item for item in dataset if item.subset != otx_opt.Subset.TESTING):
        split, lines = "val" if item.subset == otx_opt.Subset.VALIDATION else "train", []
        for place, box in enumerate(box for box in item.target if not box.crowd and metadata["task"] != "pose"):
            sides = box.right - box.left, box.bottom - box.top
            values = (
                polygons[item.media.name][place]
                if polygons
                else (box.left + sides[0] / 2, box.top + sides[1] / 2, *sides)
            )
            lines.append(" ".join(map(str, [names.index(dataset.label_schema.names[box.label]), *values])))
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True, exist_ok=True)
        (folder / "images" / split / item.media.name).write_bytes(item.media.read_bytes())
        (folder / "labels" / split / f"{item.media.stem}.txt").write_text("\n".join(lines))
    own = {key: metadata[key] for key in ("names", "kpt_shape") if key in metadata}
    described.write_text(yaml.safe_dump({"path": str(folder), "train": "images/train", "val": "images/val"} | own))
    return described


def models_for(name: str, data: Path, out: Path) -> tuple[Path, Path, Path]:
    """What otx-opt is given, the checkpoint that Ultralytics is given, and the data in Ultralytics' layout."""
    folder = data / "yolo" / f"{'yolo11n' if name == 'bccd' else name}_openvino_model"
    metadata, stem = yaml.safe_load((folder / "metadata.yaml").read_text()), folder.name.removesuffix("_openvino_model")
    checkpoint = Path(peer(out, stem, "checkpoint", folder, data / "coco/train2017", out / f"{stem}.pt"))
    if name != "bccd":
        return folder, checkpoint, for_ultralytics(data / "coco", out / f"data-{name}", metadata)
    metadata["names"] = dict(enumerate(["Platelets", "RBC", "WBC"]))
    described = for_ultralytics(data / "bccd", out / "data-bccd", metadata)
    trained = Path(peer(out, "bccd", "train", checkpoint, described, out / "bccd.pt"))
    return trained, trained, described


def speeds(run: Run, graphs: list[ov.Model], images: Path) -> list[float]:
    """Over the first, each at its faster precision. All give YOLO's own outputs, and run on the same photos."""
    items = otx_opt.read_unlabelled(images).items[::5]
    inputs = list(ImageLoader().inputs(items, otx_opt.Description.read(run.baseline).preprocessing))
    for graph in graphs:
        graph.reshape(inputs[0].shape)
    ways = [Deployment(OPENVINO, graph, each) for graph in graphs for each in OPENVINO.precisions()]
    timings = Timer().compare(ways, 2 * TIMING_SECONDS, work=[Workload(inputs, [0] * len(inputs))] * len(ways))
    best = np.reshape([each.speedup for each in timings], (len(graphs), -1)).max(1)
    return (best / best[0]).tolist()


def main() -> None:
    given = arguments(CASES)
    (out := given.out.resolve()).mkdir(parents=True, exist_ok=True)
    os.environ["PATH"] += os.pathsep + str(Path(os.environ["ULTRALYTICS_PYTHON"]).parent)
    for case in given.cases:
        title, name, dataset, preset, limit = CASES[case]
        model, checkpoint, described = models_for(name, given.data, out)
        flags = ["--model", model, "--data", given.data / dataset, "--preset", preset, "--time-limit", limit]
        report = (run := run_job(flags, out / case)).report
        original = Path(yaml.safe_load((run.folder / "config.yaml").read_text())["model"])
        theirs = peer(out, f"int8-{name}", "int8", checkpoint, described)
        (their_file,), ours = (
            Path(out, theirs["folder"]).glob("*.xml"),
            list(run.folder.glob("exports/*_openvino_model")),
        )
        our_graph = otx_opt.read_model(ours[0] / "openvino.xml") if ours else unfinished(run.model)
        graphs = [otx_opt.read_model(original), otx_opt.read_model(their_file), our_graph]
        _, their_speed, our_speed = speeds(run, graphs, described.parent / "images/val")

        their_drop, validated = "", ""
        if report.data.has_labels:
            score = partial(otx_opt.evaluate, their_file, given.data / dataset)
            their_drop = f"{report.baseline.score - remembered(out / f'score-{name}.json', score)['score']:.1f}, "
            files = {f"original-{name}": original if original.suffix == ".onnx" else model} | dict(
                zip([case], ours, strict=False)
            )
            validated = " to ".join(
                f"{peer(out, f'score-{key}', 'score', file, described):.1f}" for key, file in files.items()
            )
        chosen = f"`{report.candidate}`" + ("" if report.verdict == "accepted" else " (not met)")
        cells = [
            f"{report.baseline.score:.1f}",
            f"{their_drop}{their_speed:.2f}x",
            f"{report.drop:.1f}, {our_speed:.2f}x",
        ]
        cells += [f"{report.expected_drop:.1f}", f"**{our_speed / their_speed:.2f}x**", validated, chosen]
        write_row("yolo", [f"{title}, `{preset}`, {limit}", *cells, f"{run.seconds:.0f} s, {run.peak_gb:.1f} GB"])


if __name__ == "__main__":
    main()
