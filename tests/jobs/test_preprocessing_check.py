"""Preprocessing that was assumed, stated or given is tested on the data. The demo's digits need theirs to be right."""

import numpy as np
import openvino as ov
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

import otx_opt
from otx_opt import InputError, ModelTemplate, Preprocessing, TaskEnvironment
from otx_opt_tasks.classification import ClassificationTask
from otx_opt_tasks.segmentation import SegmentationTask
from tests.support import tiny

DIGITS = load_digits()
GREY = np.kron(DIGITS.images / 16, np.ones((2, 2), int))[:900].astype(np.float32)


def write_digits(folder, encode=lambda grey: (255 * grey).astype(np.uint8)):
    for index in range(600, 900):
        path = folder / ("val" if index % 3 else "train") / str(DIGITS.target[index]) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(encode(GREY[index])).save(path)
    return folder


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("digits"))


@pytest.fixture(scope="module")
def reader():
    """It takes 16 pixels from -1 to 1, uncropped, and no other size."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.Hardtanh(), nn.Flatten(), nn.Linear(1024, 10)
    model, images = nn.Sequential(*layers), torch.from_numpy(2 * GREY[:600, None] - 1).expand(-1, 3, -1, -1)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), torch.from_numpy(DIGITS.target[:600])).backward()
        optimizer.step()
    return model.eval()


RIGHT = {"preprocessing": {"input_size": 16, "crop_pct": 1, "mean": 0.5, "std": 0.5}}


@pytest.fixture(scope="module")
def true_score(reader, digits):
    score = otx_opt.evaluate(reader, digits, options=RIGHT)["score"]
    assert score > 80
    return score


def test_a_wrong_assumption_is_mended_and_said(reader, digits, true_score, tmp_path):
    class From0To255(nn.Module):
        def forward(self, images):
            return images / 127.5 - 1

    model = nn.Sequential(From0To255(), reader).eval()
    torch.onnx.export(model, (torch.zeros(1, 3, 16, 16),), tmp_path / "m.onnx", dynamo=False)
    assert otx_opt.evaluate(tmp_path / "m.onnx", digits, options={"job.check_preprocessing": False})["score"] < 50
    entity = otx_opt.optimize(tmp_path / "m.onnx", digits, max_drop=10)
    assert entity.report.baseline.score == pytest.approx(true_score, abs=1)
    assert "preprocessing.std=0.003922" in entity.report.key_notes[0]
    assert otx_opt.evaluate(entity, digits)["score"] == entity.report.optimized.score


def test_a_value_that_is_clearly_beaten_stops_the_job(reader, digits):
    wrong = {"preprocessing": RIGHT["preprocessing"] | {"mean": 0, "std": 1 / 255}}
    with pytest.raises(InputError, match=r"With preprocessing.mean=0, .* and with preprocessing.mean=0\.\d+"):
        otx_opt.optimize(reader, digits, options=wrong)


def test_what_the_user_left_out_is_still_tested(reader, digits, true_score):
    partly = {"preprocessing": {"input_size": 16, "mean": 0.5}}
    assert otx_opt.evaluate(reader, digits, options=partly)["score"] > true_score - 3


def test_the_bits_that_16_bit_files_use_are_found(reader, true_score, tmp_path, caplog):
    deep = write_digits(tmp_path, lambda grey: (grey * (2**14 - 1)).astype(np.uint16))
    assert otx_opt.evaluate(reader, deep, options=RIGHT)["score"] == pytest.approx(true_score, abs=1)
    assert "preprocessing.bit_depth=14" in caplog.text


def test_an_entitys_original_reads_16_bit_files_as_its_candidates_do(reader, digits, tmp_path):
    first = otx_opt.optimize(reader, digits, max_drop=10, options=RIGHT)
    deep = write_digits(tmp_path, lambda grey: (grey * (2**12 - 1)).astype(np.uint16))
    again = otx_opt.optimize(reader, deep, weights=first, max_drop=10).report
    assert again.baseline.score == pytest.approx(first.report.baseline.score, abs=1)


def test_the_size_of_a_module_without_a_config_is_found(reader, digits):
    pooled = nn.Sequential(*reader[:3], nn.AdaptiveMaxPool2d(8), *reader[3:]).eval()
    options = {"preprocessing": {"mean": 0.5, "std": 0.5}}
    assert otx_opt.evaluate(pooled, digits, options=options)["score"] > 80


def with_info(graph, file, **info):
    for key, value in info.items():
        graph.set_rt_info(value, ["model_info", key])
    ov.save_model(graph, file, compress_to_fp16=False)
    return file


@pytest.mark.parametrize("stated", ["True", "False"])
def test_the_channel_order_is_right_whatever_a_file_says(model, data, tmp_path, stated):
    model[0][0].weight.data = model[0][0].weight.data.flip(1)
    info = {"mean_values": "127.5 127.5 127.5", "scale_values": "63.75", "reverse_input_channels": stated}
    file = with_info(otx_opt.Network(model, tiny.PREPROCESSING).export(), tmp_path / "m.xml", **info)
    assert otx_opt.evaluate(file, data)["score"] > 95


@pytest.mark.parametrize(
    ("info", "expected"),
    [
        ({"scale_values": "255"}, {"mean": (0,) * 3, "std": (1,) * 3, "resize": "stretch"}),
        (
            {"intensity_mode": "scale_to_unit", "mean_values": "0.5 0.5 0.5", "scale_values": "0.25"},
            {"mean": (0.5,) * 3, "std": (0.25,) * 3},
        ),
        (
            {"intensity_mode": "scale_to_unit", "input_dtype": "u16", "intensity_max_value": "4095"},
            {"std": (1,) * 3, "bit_depth": 12},
        ),
        ({"embedded_processing": "True", "mean_values": "9 9 9"}, {"mean": (0,) * 3, "std": (1 / 255,) * 3}),
        ({"resize_type": "fit_to_window"}, {"resize": "letterbox", "pad_position": "corner"}),
        (
            {"resize_type": "fit_to_window_letterbox", "pad_value": "114"},
            {"pad_position": "centre", "pad_value": (114,)},
        ),
        ({"reverse_input_channels": "YES"}, {"channel_order": "bgr"}),
    ],
)
def test_model_api_keys_are_followed(tmp_path, info, expected):
    image = ov.opset13.parameter([1, 3, 8, 8], np.float32)
    file = with_info(ov.Model([ov.opset13.reduce_mean(image, [2, 3])], [image]), tmp_path / "m.xml", **info)
    steps = ClassificationTask(TaskEnvironment()).load_network(ModelTemplate(file)).preprocessing
    assert steps == steps.changed(**expected)


def test_an_intensity_that_depends_on_the_image_is_refused(tmp_path):
    graph = otx_opt.Network(nn.Conv2d(3, 2, 8), Preprocessing(input_size=8)).export()
    with pytest.raises(InputError, match="'percentile' is not a fixed scaling"):
        otx_opt.evaluate(
            with_info(graph, tmp_path / "m.xml", intensity_mode="percentile"), tiny.write_dataset(tmp_path, {"val": 1})
        )


def test_model_apis_segmentation_labels_leave_out_the_background(tmp_path):
    graph = otx_opt.Network(nn.Conv2d(3, 3, 1), Preprocessing(input_size=8)).export()
    network = SegmentationTask(TaskEnvironment()).load_network(
        ModelTemplate(with_info(graph, tmp_path / "m.xml", labels="cat dog"))
    )
    assert network.label_schema.names == ["background", "cat", "dog"]
    described = otx_opt.Description("segmentation", network.label_schema, network.preprocessing)
    assert described.model_info(SegmentationTask.model_info(described))["labels"] == "cat dog"
