"""Short runs on real models and images. They download from PyPI and the Hugging Face hub."""

import json
import os
import subprocess
from collections import Counter
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import otx_opt
from benchmarks import agreement
from benchmarks.harness import write_list
from otx_opt.plugins import TASKS
from otx_opt_tasks.classification import ClassificationTask
from otx_opt_tasks.detection import DetectionTask
from otx_opt_tasks.detection.metrics import MAP
from tests.support import shapes, tasks, tiny
from tests.support.service import Server
from tests.support.tiny import cli

pytestmark = pytest.mark.real_data
DATA = Path(os.environ.get("OTX_OPT_DATA", "data")).resolve()
SAMPLES = DATA / "format-samples/datumaro"


@pytest.fixture(scope="module")
def flowers(tmp_path_factory):
    out = tmp_path_factory.mktemp("flowers") / "model"
    model = ["--model", "timm:resnet18.a1_in1k", "--weights", DATA / "flowers-resnet18.safetensors"]
    done = cli("optimize", *model, "--data", DATA / "flowers", "--max-drop", 1, "--out", out, REAL_TIMER="1")
    assert done.returncode == 0, done.stderr
    return otx_opt.ModelEntity.load(out)


def test_flowers_run_in_int8_within_the_budget(flowers):
    report = flowers.report
    assert report.baseline.score == pytest.approx(90.6, abs=0.3)
    assert report.drop <= 1
    assert {layer.precision for layer in report.inspection.layers} == {"INT8"}


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    python = agreement.peer_python(tmp_path_factory.mktemp("peer") / "venv")
    assert subprocess.run([python, "-c", "import torch"], capture_output=True).returncode
    return python


def test_model_api_classifies_raw_images_without_torch(flowers, peer):
    images = sorted(DATA.glob("flowers/val/*/*.jpg"))
    theirs = [each["labels"][0]["label"] for each in agreement.by_model_api(peer, flowers.folder, images)]
    ours = [prediction["label"] for prediction in otx_opt.predict(flowers, images)]
    same = sum(a == b for a, b in zip(ours, theirs, strict=True)) / len(images)
    accuracy = 100 * sum(label == image.parent.name for label, image in zip(theirs, images, strict=True)) / len(images)
    print(f"agreement {same:.3f}, accuracy {accuracy:.2f}")
    assert same > 0.94
    assert accuracy > flowers.report.optimized.score - 2


def test_model_api_agrees_on_a_file_that_takes_the_photo(flowers, peer, tmp_path):
    otx_opt.export(flowers, tmp_path / "photo", embed_preprocessing=True)
    images = sorted(DATA.glob("flowers/val/*/*.jpg"))
    theirs = [each["labels"][0]["label"] for each in agreement.by_model_api(peer, tmp_path / "photo", images)]
    same = np.mean(
        [each["label"] == label for each, label in zip(otx_opt.predict(flowers, images), theirs, strict=True)]
    )
    print(f"agreement {same:.3f}")
    assert same >= 0.99


def test_model_api_takes_a_grey_model(peer, data, tmp_path):
    model = tiny.convnet()
    model[0][0] = torch.nn.Conv2d(1, 64, 3, 2, 1, bias=False)
    trained = otx_opt.train(model, data, epochs=4, options=tiny.OPTIONS | {"learning_parameters.learning_rate": 3e-3})
    otx_opt.export(model, tmp_path / "photo", data, weights=trained, embed_preprocessing=True, max_drop=5)
    images = sorted(data.glob("val/*/*"))
    theirs = [
        otx_opt.label_key(each["labels"][0]["label"])
        for each in agreement.by_model_api(peer, tmp_path / "photo", images)
    ]
    assert theirs == [otx_opt.label_key(each["label"]) for each in otx_opt.predict(trained, images)]


def test_imagenet_folders_are_numbered_as_its_lists_are():
    root = DATA / "imagenet-1k"
    listed = ClassificationTask.read_dataset(root).get_subset(otx_opt.Subset.VALIDATION)
    expected = {item.media: item.target for item in listed}
    by_file = ClassificationTask.read_dataset(root / "val", root / "LOC_synset_mapping.txt")
    assert {item.media: item.target for item in by_file} == expected
    assert by_file.label_schema.labels[0].description == "tench, Tinca tinca"

    network = ClassificationTask(otx_opt.TaskEnvironment()).load_network(otx_opt.ModelTemplate("timm:resnet18.a1_in1k"))
    by_model = ClassificationTask.match_labels(
        ClassificationTask.read_dataset(root / "val"), network.label_schema, 1000
    )
    assert {item.media: item.target for item in by_model} == expected


@pytest.mark.parametrize("case", [tasks.Detection, tasks.Segmentation, tasks.MultiLabel])
def test_model_api_agrees_on_boxes_masks_and_several_labels(peer, tmp_path, case):
    case.write_data(data := tmp_path / "data")
    trained = otx_opt.train(case.model, data, task=case.task, epochs=case.epochs, options=case.options)
    entity = otx_opt.optimize(case.model, data, weights=trained, max_drop=100, out=tmp_path / "out")
    images = [item.media for item in TASKS.load(case.task).read_dataset(data)]
    otx_opt.export(case.model, tmp_path / "photo", weights=entity, embed_preprocessing=True)
    ours, theirs = list(otx_opt.predict(entity, images)), agreement.by_model_api(peer, tmp_path / "photo", images)
    if case is tasks.MultiLabel:
        names = [
            [{otx_opt.label_key(one["label"]) for one in each["labels"]} for each in side] for side in (ours, theirs)
        ]
        assert np.mean([a == b for a, b in zip(*names, strict=True)]) >= 0.99
    else:
        share = agreement.share_of_same_objects if case.task == "detection" else agreement.share_of_same_pixels
        assert share(ours, theirs) >= 0.99


def test_map_is_that_of_pycocotools_on_cocos_crowds_and_gaps(peer, tmp_path):
    dataset = DetectionTask.match_labels(DetectionTask.read_dataset(DATA / "coco"), None, 91)
    items, random = dataset.get_subset(otx_opt.Subset.VALIDATION).items, np.random.default_rng(0)
    rows = np.zeros((len(items), 100, 6), np.float32)
    for row, item in zip(rows, items, strict=True):
        for place, box in enumerate((2 * item.target)[:100]):
            sides = np.tile(np.subtract(box[2:4], box[:2]), 2)
            row[place] = [*(box[:4] + sides * random.uniform(-0.15, 0.15, 4)), random.random(), box.label]
    annotations, images = DATA / "coco/annotations/instances_val2017.json", [item.media for item in items]
    theirs = agreement.by_pycocotools(peer, annotations, images, rows, tmp_path / "found.json")
    assert 20 < theirs == pytest.approx(MAP.score(rows, [item.target for item in items]), abs=0.1)


def test_mmpretrains_resnet_scores_as_in_its_own_inference(tmp_path):
    from mmpretrain import ImageClassificationInferencer

    shipped = files("mmpretrain") / ".mim/configs/resnet/resnet18_8xb32_in1k.py"
    config, weights = tmp_path / "flowers.py", tmp_path / "flowers.pth"
    config.write_text(f"_base_ = {str(shipped)!r}\nmodel = dict(head=dict(num_classes=5))")
    tensors = safetensors.torch.load_file(DATA / "flowers-resnet18.safetensors")
    torch.save({("head." if key[:2] == "fc" else "backbone.") + key: each for key, each in tensors.items()}, weights)
    entity = otx_opt.optimize(f"mm:{config}", DATA / "flowers", weights=weights)

    items = ClassificationTask.read_dataset(DATA / "flowers").get_subset(otx_opt.Subset.VALIDATION).items
    answers = ImageClassificationInferencer(str(config), str(weights), "cpu")([str(item.media) for item in items])
    theirs = 100 * np.mean([each["pred_label"] == item.target for each, item in zip(answers, items, strict=True)])
    print(f"mmpretrain {theirs:.2f}, ours {entity.report.baseline.score:.2f}, INT8 {entity.report.optimized.score:.2f}")
    assert entity.report.baseline.score == pytest.approx(theirs, abs=0.2)


@pytest.mark.parametrize(
    ("task", "path", "expected"),
    [
        ("detection", "../../bccd", "train 205, validation 87; Platelets RBC WBC"),
        ("detection", "coco_dataset/coco", "train 1, validation 1; a b c"),
        ("detection", "coco_dataset/coco_roboflow", "train 1, validation 1; a b c"),
        ("detection", "coco_dataset/mmdet_coco", "train 1, validation 1; a b c"),
        ("detection", "coco_dataset/coco_captions", "No boxes were found"),
        ("detection", "kaggle_dataset/relaxed_coco", "none 2; label_0 label_1"),
        ("detection", "kaggle_dataset/relaxed_voc2", "none 1; cat person"),
        ("detection", "kaggle_dataset/image_csv_det", "several files that label the same split"),
        ("detection", "kaggle_dataset/image_csv_det/ann2.csv", "none 3; cat dog"),
        ("detection", "kaggle_dataset/image_csv_det/ann3.csv", "do not say how a box is given"),
        ("detection", "voc_dataset/voc_dataset1", "train 1; cat person"),
        ("detection", "voc_dataset/voc_dataset2", "5 XML files have no image"),
        ("detection", "voc_dataset/voc_dataset3", "train 1; "),
        ("detection", "yolo_dataset/annotations", "none 1; label_0"),
        ("detection", "yolo_dataset/labels", "train 1, validation 1; label_0"),
        ("detection", "yolo_dataset/strict", "train 1; label_0"),
        ("segmentation", "../../camvid", "train 184, validation 51; sky building"),
        ("segmentation", "camvid_dataset", "nothing says which class that is"),
        ("segmentation", "cityscapes_dataset/train_dataset", "testing 2, train 1, validation 1"),
        ("segmentation", "common_semantic_segmentation_dataset/non_standard_dataset", "none 2; Void Animal"),
        ("segmentation", "kaggle_dataset/image_mask_with_labelmap", "none 3; background cat dog"),
        ("segmentation", "voc_dataset/voc_dataset1", "train 1; background aeroplane"),
        ("classification", "kaggle_dataset/image_csv/ann_wo_ext.csv", "none 5; cat dog"),
        ("classification", "kaggle_dataset/image_csv_multi_label/ann.csv", "none 6; dog cat person"),
        ("classification", "roboflow_dataset/multiclass", "train 2, validation 1; label_0 label_1"),
    ],
)
def test_exported_layouts(task, path, expected):
    try:
        dataset = TASKS.load(task).read_dataset((SAMPLES / path).resolve())
        counts = Counter(item.subset.name.lower().replace("training", "train") for item in dataset)
        found = (
            ", ".join(f"{name} {counts[name]}" for name in sorted(counts)) + "; " + " ".join(dataset.label_schema.names)
        )
    except otx_opt.InputError as error:
        found = str(error)
    assert expected in found


def test_roboflows_three_exports_hold_the_same_boxes():
    def boxes(layout):
        dataset = DetectionTask.read_dataset(SAMPLES / "roboflow_dataset" / layout)
        return {
            (item.subset, item.media.name): np.round([box[:5] for box in item.target], 6).tolist() for item in dataset
        }

    assert boxes("coco") == boxes("voc") == boxes("yolo")


PEERS = DATA / "peer-configs"
REFUSED = {
    "e2e_recipe.yaml": "untagged dialect",
    "mobilenet-pruned_quant.md": "undefined alias 'pruning_recovery_end_lr'",
    "staged_with_variables.yaml": r"GMPruningModifier\.params is required",
}


def test_every_peer_file_loads_or_is_refused_with_its_cause():
    files = [
        *PEERS.glob("sparseml/*.yaml"),
        *PEERS.glob("sparseml/*_*.md"),
        *PEERS.glob("*/*.json"),
        *PEERS.glob("*/*.toml"),
    ]
    assert len(files) == 27
    for file in files:
        if file.name in REFUSED:
            with pytest.raises(otx_opt.InputError, match=REFUSED[file.name]):
                otx_opt.Recipe.load(file)
            continue
        parts = json.loads(file.read_text())["order_of_parts"] if file.suffix == ".json" else [None]
        for part in parts:
            recipe = otx_opt.Recipe.load(file, None, otx_opt.Hyperparameters.parse({"job": {"preset": part}}))
            assert otx_opt.Recipe.load(recipe.to_yaml()) == recipe


@pytest.mark.parametrize("file", sorted(PEERS.glob("mase/*.toml")), ids=lambda file: file.stem)
def test_mases_files_run_on_the_flowers(file, tmp_path):
    for split, every in (("train", 40), ("val", 16)):
        items = ClassificationTask.read_dataset(DATA / "flowers").get_subset(otx_opt.subset_named(split)).items
        write_list(tmp_path / f"{split}.txt", items[::every])
    job = {"weights": DATA / "flowers-resnet18.safetensors", "options": {"preprocessing.input_size": 128}}
    if file.stem == "toy_integer_by_name":
        with pytest.raises(otx_opt.InputError, match="Unknown node 'seq_blocks_0'"):
            otx_opt.transform("timm:resnet18.a1_in1k", tmp_path, file, **job)
        return
    report = otx_opt.transform("timm:resnet18.a1_in1k", tmp_path, file, **job).report
    print(f"{report.baseline.score:.1f} to {report.optimized.score:.1f}")
    assert (report.speedup is None) == (file.stem != "stat")
    # An unchanged model has a little distance too, where it runs in 16 bits by default.
    assert (report.lineage()[-1].distance > 0.01) == (file.stem != "stat")


def test_weights_come_from_the_hub(tmp_path):
    items = ClassificationTask.read_dataset(DATA / "imagenet-1k").items
    write_list(tmp_path / "train.txt", items[1::100])
    write_list(tmp_path / "val.txt", items[::50])
    record = otx_opt.export(
        "torchvision:resnet18", tmp_path / "out", tmp_path, weights="hf:timm/resnet18.a1_in1k", format="onnx"
    )
    assert record.score > 50


@pytest.mark.parametrize(("name", "score"), [("yolo11n", 44.2), ("yolo11n-seg", 36.4)])
def test_ultralytics_exports_score_as_in_its_own_validator(name, score):
    found = otx_opt.evaluate(DATA / f"yolo/{name}_openvino_model", DATA / "coco")
    assert found["score"] == pytest.approx(score, abs=0.5)


@pytest.mark.parametrize("kind", ["hf", "yolo"])
def test_a_job_over_http_from_upload_to_its_own_script(kind, tmp_path):
    with Server(tmp_path / "service") as server:
        if kind == "hf":
            photos = sorted(DATA.glob("flowers/val/*/*.jpg"))[::8]
            request = {"model": "hf:microsoft/resnet-50", "hyperparameters": {"pot_parameters.stat_subset_size": 32}}
            for photo in photos:
                shapes.save(Image.open(photo), tmp_path / "photos" / photo.name)
            request["dataset"] = server.client.upload_dataset(tmp_path / "photos").id
        else:
            photos = sorted(DATA.glob("coco/val2017/*.jpg"))
            (model,) = DATA.glob("yolo/yolo11n_openvino_model/*.xml")
            request = {
                "weights": server.client.upload_weights(model).id,
                "dataset": server.client.upload_dataset(DATA / "coco").id,
            }
            request["hyperparameters"] = {"recipe.stages.padding.when": "never", "job.original_interface": False}
        request["hyperparameters"]["nncf_optimization.maximal_accuracy_degradation"] = 50
        job = server.client.wait(server.client.submit(**request).id)
        assert job.state == "succeeded", job.error
        server.client.download(job.id, tmp_path / "model", model_only=True)
    answers = tiny.by_its_own_script(tmp_path / "model", photos[:8])
    if kind == "hf":
        assert Counter(each["label"] for each in answers).most_common(1)[0][0] == "daisy"
    else:
        assert (job.task, job.report.baseline.score) == ("detection", pytest.approx(44.2, abs=0.5))
        assert answers[0]["objects"]
