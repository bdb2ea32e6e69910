"""The built-in tasks keep the contract that plugins are held to. Each class adds what is particular to its task."""

import io
import json

import numpy as np
import openvino as ov
import pytest
import torch
from PIL import Image

import otx_opt
from otx_opt import BudgetNotMet, InputError
from otx_opt.runtimes.ir import entity_model
from otx_opt.testing import TaskContract
from tests.support import shapes, tasks, tiny, yolo
from tests.support.tiny import by_its_own_script


def first_scene_with_two(data, folder):
    name, mask, boxes = next(
        (name, mask, boxes) for split, name, _, mask, boxes in shapes.scenes() if split == "val" and len(boxes) == 2
    )
    return data / folder / f"{name}.png", mask, boxes


def model_info(entity, key):
    return entity_model(entity).get_rt_info(["model_info", key]).astype(str)


class TestClassification(tasks.Classification, TaskContract):
    pass


class TestMultiLabel(tasks.MultiLabel, TaskContract):
    def test_an_image_gets_all_of_its_classes(self, quantized, data):
        assert (quantized.report.metric, model_info(quantized, "multilabel")) == ("mAP", "True")
        assert otx_opt.ModelEntity.load(quantized.folder).configuration.label_schema.multi_label
        assert otx_opt.evaluate(quantized, data, metric="F1")["score"] > 80
        found = otx_opt.predict(quantized, [image for split, _, image, *_ in shapes.scenes() if split == "val"])
        assert max(len(each["labels"]) for each in found) == 2


class TestDetection(tasks.Detection, TaskContract):
    def test_decoding_stays_in_float_and_the_threshold_is_stored(self, quantized):
        graph = entity_model(quantized)
        assert {each.any_name: list(each.shape) for each in graph.outputs} == {"boxes": [1, 100, 5], "labels": [1, 100]}
        quantizers = [node for node in graph.get_ops() if node.get_type_name() == "FakeQuantize"]
        readers = [each.get_node() for node in quantizers for each in node.output(0).get_target_inputs()]
        assert readers
        assert not [node for node in readers if node.get_friendly_name().startswith("decoding")]
        threshold = quantized.report.lineage()[-1].settings["confidence_threshold"]
        assert float(model_info(quantized, "confidence_threshold")) == threshold
        assert torch.load(io.BytesIO(quantized.get_data("weights.pth")))["confidence_threshold"] == threshold
        assert quantized.configuration.label_schema.domain == "DETECTION"

    def test_predict_gives_boxes_in_the_images_pixels_and_draws_them(self, quantized, data, tmp_path):
        image, _, boxes = first_scene_with_two(data, "val2017")
        Image.open(image).resize((3 * shapes.WIDTH, 2 * shapes.HEIGHT)).save(tmp_path / "large.png")
        done = tiny.cli("predict", quantized.folder, tmp_path / "large.png", "--json", "--draw", tmp_path / "drawn")
        found = sorted(json.loads(done.stdout)["objects"][:2], key=lambda each: each["box"])
        assert [each["label"] for each in found] == [tiny.CLASSES[box[4]] for box in boxes]
        np.testing.assert_allclose(
            [np.divide(each["box"], (3, 2, 3, 2)) for each in found], np.array(boxes)[:, :4], atol=8
        )
        assert not np.array_equal(Image.open(tmp_path / "drawn/large.png"), Image.open(tmp_path / "large.png"))

    def test_a_letterboxed_export_finds_the_same_boxes_by_its_own_script(self, trained, data, tmp_path):
        image, _, boxes = first_scene_with_two(data, "val2017")
        options = {"preprocessing": {"resize": "letterbox", "input_size": "80x96", "pad_value": 120}}
        options |= {"job.check_preprocessing": False}
        otx_opt.export(
            self.model, tmp_path / "out", weights=trained, options=options, embed_preprocessing=True, max_drop=100
        )
        (found,) = by_its_own_script(tmp_path / "out", [image])
        corners = sorted(each["box"] for each in found["objects"][:2]), np.array(boxes)[:, :4]
        np.testing.assert_allclose(*(np.reshape(each, (2, 2, 2)).mean(1) for each in corners), atol=4)

    @pytest.mark.parametrize(("format", "batch"), [("openvino", "dynamic"), ("onnx", 2)])
    def test_an_export_takes_a_batch(self, trained, format, batch, tmp_path):
        record = otx_opt.export(self.model, tmp_path / "out", weights=trained, format=format, batch=batch)
        assert record.drop == pytest.approx(0, abs=0.2)
        (file,) = (tmp_path / "out").glob("*.[xo][mn][ln]*")
        run = ov.compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        steps = otx_opt.Description.read(entity_model(trained)).preprocessing
        first, second = (otx_opt.to_input(image, steps) for _, _, image, *_ in shapes.scenes({"val": 2}))
        both, swapped = (run(np.concatenate(each))["boxes"] for each in ((first, second), (second, first)))
        np.testing.assert_allclose(both[:, :2], swapped[::-1, :2], atol=1e-3)
        assert not np.allclose(both[0, :2], both[1, :2], atol=1)

    def test_an_exported_detector_keeps_its_own_decoding_in_float(self, trained, data):
        options = {"job.metric": "map50"}
        entity = otx_opt.optimize(trained.folder / "openvino.xml", data, task=self.task, max_drop=20, options=options)
        assert entity.report.metric == otx_opt.evaluate(entity, data)["metric"] == "mAP50"
        assert entity.report.baseline.score == pytest.approx(otx_opt.evaluate(trained, data, metric="mAP50")["score"])
        assert entity.report.optimized.score > 80
        assert otx_opt.optimize(entity, data, max_drop=20).precision == [otx_opt.ModelPrecision.INT8]

    def test_classes_in_the_wrong_order_stop_the_job(self, trained, data, tmp_path):
        shapes.write(tmp_path / "labels.txt", "\n".join(tiny.CLASSES[::-1]))
        with pytest.raises(InputError, match="consistently takes"):
            otx_opt.optimize(self.model, data, weights=trained, labels=tmp_path / "labels.txt")


class TestSegmentation(tasks.Segmentation, TaskContract):
    def test_predict_gives_a_mask_of_the_images_size(self, quantized, data, tmp_path):
        image, mask, _ = first_scene_with_two(data, "images/val")
        done = tiny.cli("predict", quantized.folder, image, "--json", "--draw", tmp_path / "drawn")
        assert next(iter(json.loads(done.stdout)["classes"])) == "background"
        assert (np.asarray(Image.open(tmp_path / f"drawn/{image.stem}.mask.png")) == mask).mean() > 0.85
        assert model_info(quantized, "model_type") == "Segmentation"

    def test_an_exports_script_gives_the_same_shares(self, quantized, data, tmp_path):
        image, *_ = first_scene_with_two(data, "images/val")
        otx_opt.export(self.model, tmp_path / "out", weights=quantized)
        (theirs,), (ours,) = by_its_own_script(tmp_path / "out", [image]), otx_opt.predict(quantized, [image])
        assert theirs["classes"] == pytest.approx(ours["classes"], abs=0.002)

    def test_a_further_budget_can_veto_what_the_main_one_allows(self, trained, data):
        class Blind(otx_opt.plugins.TASKS.load(self.task)):
            def _optimize(self, job):
                job.network = job.network.cloned("blind")
                job.network.module.model[1].bias.data[3] = -100
                super()._optimize(job)

        def run(**budgets):
            stages = {"once": {"modifiers": {"quantize": {}}}}
            options = {"nncf_optimization": {"maximal_accuracy_degradation": 100}, "job": {"budgets": budgets}}
            parsed = otx_opt.Hyperparameters.parse(options | {"recipe": {"name": "int8", "stages": stages}})
            task, entity = (
                Blind(otx_opt.TaskEnvironment(otx_opt.ModelTemplate(self.model), trained, parsed)),
                otx_opt.ModelEntity(),
            )
            task.optimize(otx_opt.OptimizationType.POT, task.read_dataset(data), entity)
            return entity.report

        drops = run(mDice=50, worst_class=100).lineage()[-1].further_drops
        assert 15 < drops["mDice"] < 40 < drops["worst_class"]
        with pytest.raises(BudgetNotMet, match=r"worst_class drop is \d+.*budget of 40"):
            run(worst_class=40)
        with pytest.raises(InputError, match="Did you mean 'mDice'"):
            run(dice=1)


class TestInstanceSegmentation(tasks.InstanceSegmentation, TaskContract):
    def test_predict_numbers_the_pixels_of_each_object_and_draws_them(self, quantized, data, tmp_path):
        image, mask, boxes = first_scene_with_two(data, "val2017")
        done = tiny.cli("predict", quantized.folder, image, "--json", "--draw", tmp_path)
        found, numbers = json.loads(done.stdout)["objects"], np.asarray(Image.open(tmp_path / f"{image.stem}.mask.png"))
        classes = np.array([0, *(tiny.CLASSES.index(each["label"]) + 1 for each in found)])
        assert quantized.report.metric == "mask_mAP"
        assert (classes[numbers] == mask).mean() > 0.85
        left, top, right, bottom, _ = boxes[0]
        drawn, plain = (np.asarray(Image.open(each)) for each in (tmp_path / image.name, image))
        assert (drawn != plain).any(2)[top:bottom, left:right].mean() > 0.6

    def test_an_exports_script_gives_the_same_masks(self, quantized, data, tmp_path):
        image, *_ = first_scene_with_two(data, "val2017")
        otx_opt.export(self.model, tmp_path / "out", weights=quantized)
        (theirs,), (ours,) = by_its_own_script(tmp_path / "out", [image]), otx_opt.predict(quantized, [image])
        assert len(ours["objects"]) >= 2
        np.testing.assert_allclose(*([each["area"] for each in one["objects"]] for one in (theirs, ours)), rtol=0.05)


class TestKeypoints(tasks.Keypoints, TaskContract):
    def test_predict_and_an_exports_script_give_keypoints_in_the_images_pixels(self, quantized, data, tmp_path):
        image, _, boxes = first_scene_with_two(data, "val2017")
        otx_opt.export(self.model, tmp_path / "out", weights=quantized)
        (theirs,), (ours,) = (
            by_its_own_script(tmp_path / "out", [image]),
            otx_opt.predict(quantized, [image], draw=True),
        )
        points = [sorted(each["keypoints"] for each in one["objects"][:2]) for one in (theirs, ours)]
        np.testing.assert_allclose(*points, atol=0.5)
        expected = np.reshape([yolo.keypoints(*box[:4]) for box in boxes], (2, 3, 3))
        np.testing.assert_allclose(np.array(points[1])[..., :2], expected[..., :2], atol=10)
        assert ours["picture"].getpixel(
            np.round(points[1][0][1][:2]).astype(int).tolist()
        ) == otx_opt.LabelSchemaEntity.hue(1)
