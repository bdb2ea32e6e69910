"""What a report says is what the deployer gets."""

import json
import shutil
from pathlib import Path

import numpy as np
import openvino as ov
import pytest
import torch
from PIL import Image
from rich.console import Console
from torch import nn

import otx_opt
from otx_opt import BudgetNotMet, InputError, JobCancelled, OptimizationParameters
from otx_opt.job import machine
from otx_opt.report.outcome import outcome_of
from otx_opt.report.terminal import summary
from otx_opt.runtimes import timing
from otx_opt.runtimes.base import Deployment
from otx_opt.runtimes.counting_timer import CountingTimer
from otx_opt.runtimes.openvino import OPENVINO, default_float_type
from tests.support import tiny

QUANTIZE = {"name": "int8", "stages": {"first": {"modifiers": {"quantize": {}}}}}


def shown(report):
    console = Console(record=True, width=500)
    console.print(summary(report))
    return console.export_text()


def test_speed_counts_from_the_original_at_its_best(optimized):
    report = optimized.report
    assert report.baseline_precision == default_float_type()
    assert report.speedup == pytest.approx(report.baseline.latency_ms / report.optimized.latency_ms)
    assert report.speedup_over_fp32 == pytest.approx(report.fp32_latency_ms / report.optimized.latency_ms)
    assert (report.speedup < report.speedup_over_fp32) == (default_float_type() != "FP32")
    assert int(report.environment["cpu_cores"]) >= 1
    assert "instruction_sets" in report.environment


def test_the_real_timer_tells_a_model_from_one_with_far_more_work(real_timer):
    def convolution(channels):
        return Deployment(
            OPENVINO, otx_opt.Network(nn.Conv2d(3, channels, 7), otx_opt.Preprocessing(input_size=96)).export()
        )

    large, small = timing.timer.compare([convolution(512), convolution(8)], 0.2)
    assert small.speedup == pytest.approx(large.latency_ms / small.latency_ms)
    assert small.speedup > 2


def test_the_budget_holds_with_and_without_the_hint(model, data):
    """This model adds a large number and takes it off again, which 16-bit floats do not survive."""

    class Offset(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)
            for layer, shift in ((self.up, 4096), (self.down, -4096)):
                layer.weight.data, layer.bias.data = torch.eye(3)[..., None, None], torch.full([3], float(shift))

        def forward(self, images):
            return self.down(self.up(images).relu())

    if default_float_type() == "FP32":
        pytest.skip("This CPU runs float layers in FP32 with or without the hint.")
    recipe = {"name": "int8", "stages": {"first": {"modifiers": {"quantize": {"ignore": ["0.up", "0.down"]}}}}}
    with pytest.raises(BudgetNotMet) as missed:
        otx_opt.optimize(nn.Sequential(Offset(), model), data, max_drop=5, options=tiny.OPTIONS | {"recipe": recipe})
    (candidate,) = missed.value.report.candidates
    assert min(candidate.drop, candidate.other_precision_drop) < 5 < candidate.worst_drop


@pytest.fixture(scope="module")
def as_fast(tmp_path_factory, data, weights):
    class AllAlike(CountingTimer):
        def compare(self, models, *_):
            return [timing.Timing(1.0, 1.0, (0.99, 1.01))] * len(models)

    out = tmp_path_factory.mktemp("as-fast") / "model"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(BudgetNotMet) as missed:
        patch.setattr(timing, "timer", AllAlike())
        otx_opt.optimize(tiny.SPEC, data, weights=weights, max_drop=5, options=tiny.OPTIONS, out=out)
    return out, missed.value.report


def test_an_original_that_is_as_fast_is_said_to_be_and_the_smaller_file_can_be_picked(as_fast):
    folder, report = as_fast
    assert report.reason.startswith("The original is already as fast on this CPU")
    assert outcome_of(report).next_steps[-1].command("out") == "otx-opt pick out int8 --out NEW"
    picked = otx_opt.pick(folder, "int8").report
    assert "runs at 1.00x the original's speed" in picked.reason
    assert picked.optimized.size_bytes < picked.baseline.size_bytes / 2


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["candidates/int8/openvino.bin", "candidates/weights.pth", "baseline/openvino.bin"])
def test_a_truncated_file_is_not_picked(as_fast, tmp_path, name, version):
    folder = Path(shutil.copytree(as_fast[0], tmp_path / "model"))
    if version == 1:
        state = torch.load(folder / "candidates/weights.pth")["start"]
        torch.save(state, folder / "candidates/start.pth")
        name = name.replace("weights.pth", "start.pth")
        (folder / "checksums.json").unlink()
        report = json.loads((folder / "report.json").read_bytes())
        (folder / "report.json").write_text(json.dumps(report | {"format_version": 1}))
    (folder / name).write_bytes((folder / name).read_bytes()[:-1000])
    with pytest.raises(InputError, match=r"damaged|not of the size"):
        otx_opt.pick(folder, "int8")


def test_rare_classes_and_a_repeated_test_split_are_in_the_summary(model, data, tmp_path):
    folder = Path(shutil.copytree(data, tmp_path / "data", ignore=lambda *_: ["test"]))
    for file in sorted(folder.glob("val/green/*"))[3:]:
        file.unlink()
    shutil.copytree(folder / "val", folder / "test")
    entity = otx_opt.optimize(model, folder, max_drop=10, options=tiny.OPTIONS)
    assert entity.report.test is None
    for text in (shown(entity.report), entity.get_data("report.html").decode()):
        assert "green (3)" in text
        assert "so there is no test" in text


def test_training_images_show_two_rare_classes_to_be_swapped(model, data, tmp_path):
    folder = Path(shutil.copytree(data, tmp_path / "data"))
    for file in [file for name in tiny.CLASSES[1:] for file in sorted((folder / "val" / name).iterdir())[3:]]:
        file.unlink()
    (tmp_path / "labels.txt").write_text("\n".join(tiny.CLASSES[index] for index in (0, 2, 1)), encoding="utf-8")
    options = tiny.OPTIONS | {"job.check_preprocessing": False}
    with pytest.raises(InputError, match="consistently takes красный as green"):
        otx_opt.optimize(model, folder, labels=tmp_path / "labels.txt", options=options)


class Scaled(nn.Module):
    def __init__(self, model, factor):
        super().__init__()
        self.model, self.factor = model, factor

    def forward(self, images):
        return self.model(images * self.factor)


def test_work_is_resumed_only_for_the_same_computation_on_the_same_machine(model, data, tmp_path, monkeypatch):
    def is_resumed(module):
        steps = []

        def stop_at_calibration(name, *_):
            steps.append(name)
            if name == "Calibrating":
                raise JobCancelled

        parameters = OptimizationParameters(resume=True, update_step=stop_at_calibration)
        with pytest.raises(JobCancelled):
            otx_opt.optimize(module, data, options=tiny.OPTIONS, out=tmp_path / "out", parameters=parameters)
        return "Scoring the original" not in steps

    assert [is_resumed(Scaled(model, factor)) for factor in (0.9, 0.9, 1.1)] == [False, True, False]
    model[0][0].padding = (0, 0)
    assert not is_resumed(Scaled(model, 1.1))
    model[-1].bias.data += 0.01
    assert not is_resumed(Scaled(model, 1.1))
    monkeypatch.setattr(machine, "cpu_threads", lambda: 99)
    assert not is_resumed(Scaled(model, 1.1))


def test_a_second_quantize_stage_runs(model, data):
    stages = QUANTIZE["stages"] | {"second": {"modifiers": {"quantize": {"ignore": ["6"]}}}}
    options = tiny.OPTIONS | {"recipe": QUANTIZE | {"stages": stages}}
    candidates = otx_opt.optimize(model, data, max_drop=5, options=options).report.candidates
    assert [(each.name, each.details.quantization.ignore) for each in candidates] == [
        ("int8", []),
        ("int8-2", ["6"]),
    ]


def test_two_learning_rates_for_one_timeline_are_refused(model, data):
    modifiers = {
        "epoch_range": {"start_epoch": 0, "end_epoch": 1},
        "learning_rate": {},
        "set_learning_rate": {"learning_rate": 0.01},
    }
    with pytest.raises(InputError, match="would overwrite"):
        otx_opt.train(model, data, options=tiny.OPTIONS | {"recipe": {"name": "two", "modifiers": modifiers}})


def test_a_model_that_gives_probabilities_comes_back_giving_logits(model, data, tmp_path):
    entity = otx_opt.optimize(nn.Sequential(model, nn.Softmax(1)), data, max_drop=5, options=tiny.OPTIONS)
    entity.save(tmp_path / "model")
    image = otx_opt.to_input(Image.open(next(data.glob("val/green/*"))), tiny.PREPROCESSING)
    logits = ov.compile_model(tmp_path / "model/openvino.xml", "CPU")(image)["logits"]
    np.testing.assert_allclose(np.exp(logits), model(torch.from_numpy(image)).softmax(1).detach(), atol=0.05)
    assert any("probabilities" in note for note in entity.report.key_notes)
