"""From a photo to a model's input and back: in Python, inside a file, and in a Hugging Face processor."""

import numpy as np
import onnx
import openvino as ov
import openvino.opset13 as ops
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_sample_image
from torch import nn

from otx_opt import Description, LabelSchemaEntity, Network, Preprocessing, Region, to_input
from otx_opt.data.transform import window
from otx_opt.exports.photo_input import ir_taking_photos, onnx_taking_photos
from otx_opt.runtimes.onnxruntime import OnnxFile, OnnxSession
from otx_opt.runtimes.openvino import OPENVINO
from otx_opt_tasks.common.hf_processor import follow_processor
from otx_opt_tasks.detection import DetectionTask
from otx_opt_tasks.segmentation import SegmentationTask
from otx_opt_tasks.segmentation.masks import IGNORED, Mask

PHOTO = Image.fromarray(load_sample_image("flower.jpg"))
IN_LEVELS = {"mean": (0,) * 3, "std": (1 / 255,) * 3}
BOXED = Preprocessing(input_size=(40, 40), resize="letterbox", crop_pct=1, pad_value=114, **IN_LEVELS)


def test_a_letterbox_keeps_the_shape_and_pads():
    white = Image.new("RGB", (200, 100), "white")
    np.testing.assert_allclose(to_input(white, BOXED)[0, 0, :, 0], [114] * 10 + [255] * 20 + [114] * 10, atol=1e-3)
    assert window(white.size, BOXED) == Region(0, -0.5, 1, 1.5)
    assert window(white.size, BOXED.changed(pad_position="corner")) == Region(0, 0, 1, 2)


def test_boxes_and_masks_come_back_from_a_letterbox():
    described = Description("", LabelSchemaEntity.from_labels("ab"), BOXED, {"confidence_threshold": 0})
    outputs = DetectionTask.of_whole_image(
        [np.float32([[[10, 10, 30, 20, 1]]]), np.array([[0]])], described, (200, 100)
    )
    assert DetectionTask.decode(outputs, described, (200, 100))["objects"][0]["box"] == [50, 0, 150, 50]

    logits = np.zeros((1, 2, 40, 40), np.float32)
    logits[0, 1, :20] = 1
    mask = SegmentationTask.decode(
        SegmentationTask.of_whole_image([logits], described, (200, 100)), described, (200, 100)
    )["mask"]
    assert mask.mean(1).tolist() == [1] * 50 + [0] * 50


def test_training_ignores_the_padding_of_a_mask():
    stored = np.ones((10, 20), np.int16)
    mask = Mask(lambda: stored, (1,), (1,), "", window((20, 10), BOXED))
    assert mask.load((4, 4))[:, 0].tolist() == [IGNORED, 1, 1, IGNORED]


@settings(max_examples=25)
@given(
    st.tuples(st.integers(9, 300), st.integers(9, 300)),
    st.fixed_dictionaries(
        {
            "input_size": st.sampled_from([(32, 32), (25, 48)]),
            "resize": st.sampled_from(["crop", "stretch", "letterbox"]),
            "crop_pct": st.sampled_from([1, 0.875]),
            "interpolation": st.sampled_from(["bilinear", "bicubic", "lanczos"]),
            "antialias": st.booleans(),
            "crop_offset": st.sampled_from(["round", "floor"]),
            "channel_order": st.sampled_from(["rgb", "bgr"]),
            "pad_position": st.sampled_from(["centre", "corner"]),
        }
    ),
    st.sampled_from([1, 3]),
)
def test_a_file_that_takes_the_photo_prepares_it_as_python_does(size, options, channels):
    steps = Preprocessing(mean=(0,) * channels, std=(1 / 255,) * channels, pad_value=(10, 20, 30), **options)
    photo, image = PHOTO.resize(size), ops.parameter(steps.input_shape, np.float32)
    ports = [[onnx.helper.make_tensor_value_info(name, 1, steps.input_shape)] for name in ("image", "same")]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["image"], ["same"])], "same", *ports)
    plain = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=9)
    runs = [*OPENVINO.runs_of(ir_taking_photos(ov.Model([ops.relu(image)], [image]), steps)).values()]
    for run in [*runs, OnnxSession(OnnxFile(onnx_taking_photos(plain, steps).SerializeToString())).outputs]:
        error = np.abs(run(np.array(photo)[None])[0] - to_input(photo, steps))
        assert np.quantile(error, 0.99) < 2.1
        assert error.mean() < 0.3


def test_the_nearest_pixel_is_taken_inside_a_file_too():
    steps, image = Preprocessing(input_size=32, interpolation="nearest"), ops.parameter([1, 3, 32, 32], np.float32)
    run = OPENVINO.runs_of(ir_taking_photos(ov.Model([ops.negative(image)], [image]), steps))["f32"]
    assert np.isclose(-run(np.array(PHOTO)[None])[0], to_input(PHOTO, steps), atol=1e-4).mean() > 0.95


SQUARE = {"height": 64, "width": 64}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("EfficientNet", {"size": SQUARE, "include_top": True, "resample": 2}),
        ("Levit", {"size": {"shortest_edge": 64}, "crop_size": SQUARE}),
        ("ConvNext", {"size": {"shortest_edge": 64}, "crop_pct": 0.9}),
        ("MobileViT", {"size": {"shortest_edge": 73}, "crop_size": SQUARE}),
        ("DeiT", {"size": {"height": 80, "width": 80}, "crop_size": SQUARE}),
        ("Detr", {"size": {"max_height": 64, "max_width": 64}, "pad_size": SQUARE}),
    ],
)
def test_our_tensor_is_the_processors_own(name, options):
    processor = getattr(transformers, f"{name}ImageProcessor")(**options)
    network = follow_processor(Network(nn.Identity(), Preprocessing()), processor)
    for photo in (PHOTO, PHOTO.resize((301, 444))):
        error = to_input(photo, network.preprocessing) - processor(photo, return_tensors="pt")["pixel_values"].numpy()
        assert np.abs(error).mean() * 255 * network.preprocessing.std[0] < 1
    assert (network.has_own_preprocessing, network.key_notes) == (True, [])


def test_a_processor_that_keeps_the_aspect_ratio_bounds_the_size():
    processor = transformers.DetrImageProcessor(size={"max_height": 64, "max_width": 96}, do_pad=False)
    network = follow_processor(Network(nn.Identity(), Preprocessing()), processor)
    assert (network.shorter_side, network.largest_size) == ((64, 64), (64, 96))


def test_a_processor_that_cannot_be_matched_is_named():
    class Mirroring(transformers.ViTImageProcessor):
        def __call__(self, image, **options):
            return super().__call__(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), **options)

    network = follow_processor(Network(nn.Identity(), Preprocessing()), Mirroring(size=SQUARE))
    assert not network.has_own_preprocessing
    assert "Mirroring" in network.key_notes[0]
