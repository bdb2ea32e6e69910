import threading

import numpy as np
import openvino as ov
import pytest
import torch

import otx_opt
from otx_opt import (
    BudgetNotMet,
    InputError,
    JobCancelled,
    JobFailed,
    ModelEntity,
    OptimizationParameters,
    OptimizationType,
)
from otx_opt_tasks.classification import ClassificationTask
from tests.support import tiny
from tests.support.tiny import make_task


@pytest.fixture
def dataset(data):
    return ClassificationTask.read_dataset(data)


def test_hooks_and_progress_come_in_order(model, dataset):
    calls, progress = [], []

    class Extended(ClassificationTask):
        def _optimize(self, job):
            calls.append("optimize")
            super()._optimize(job)

        def _optimize_post_hook(self, dataset, output_model):
            calls.append("post")

        def _save_model_post_hook(self, modelinfo):
            calls.append("save")
            modelinfo["threshold"] = 0.25

    task, entity = make_task(model, kind=Extended), ModelEntity()
    parameters = OptimizationParameters(update_progress=progress.append, save_model=lambda: calls.append("saved"))
    task.optimize(OptimizationType.POT, dataset, entity, parameters)

    assert calls == ["optimize", "post", "save", "saved"]
    assert progress == sorted(progress)
    assert (progress[:2], progress[-1]) == ([5, 10], 100)
    assert entity.optimization_type == otx_opt.ModelOptimizationType.POT
    assert entity.model_format == otx_opt.ModelFormat.OPENVINO
    assert b"threshold" in entity.get_data("weights.pth")
    second = ModelEntity()
    task.save_model(second)
    assert second.get_data("openvino.bin") == entity.get_data("openvino.bin")


def test_cancel_raises_and_resume_skips_finished_work(model, dataset, tmp_path):
    task, entity, steps = make_task(model, tmp_path), ModelEntity(), []

    def cancel_at_the_end(name, done, total):
        if name == "Timing all candidates together":
            thread = threading.Thread(target=task.cancel_training)
            thread.start()
            thread.join()

    with pytest.raises(JobCancelled):
        task.optimize(OptimizationType.NNCF, dataset, entity, OptimizationParameters(update_step=cancel_at_the_end))
    assert entity.data_keys == []
    with pytest.raises(InputError, match="no model to save"):
        task.save_model(entity)

    parameters = OptimizationParameters(resume=True, update_step=lambda name, *_: steps.append(name))
    task.optimize(OptimizationType.NNCF, dataset, entity, parameters)
    assert entity.report.verdict == "accepted"
    assert not {"Calibrating", "Scoring the original"} & set(steps)


def test_two_jobs_cannot_share_a_folder(model, dataset, tmp_path):
    def start_another(percent):
        if percent == 10:
            make_task(model, tmp_path).optimize(OptimizationType.POT, dataset, ModelEntity())

    with pytest.raises(InputError, match="Another job"):
        parameters = OptimizationParameters(update_progress=start_another)
        make_task(model, tmp_path).optimize(OptimizationType.POT, dataset, ModelEntity(), parameters)


def test_time_limit_returns_the_best_so_far(model, dataset):
    class Endless(ClassificationTask):
        def _optimize(self, job):
            super()._optimize(job)
            job.control.elapsed = job.control.time_limit
            job.control.step("More")
            raise AssertionError("the limit did not stop the job")

    entity = ModelEntity()
    make_task(model, kind=Endless).optimize(OptimizationType.NNCF, dataset, entity)
    assert entity.report.verdict == "accepted"
    assert "The time limit ended the search." in entity.report.notes


def test_no_time_at_all_is_not_met(model, data):
    with pytest.raises(BudgetNotMet, match="Allow more time"):
        otx_opt.optimize(model, data, options=tiny.OPTIONS, time_limit=0.001)


def test_baseline_stays_the_first_ancestor(optimized, data):
    again = otx_opt.optimize(tiny.SPEC, data, weights=optimized.folder)
    assert again.parent == optimized.id
    assert again.get_data("baseline/openvino.bin") == optimized.get_data("baseline/openvino.bin")
    assert again.report.baseline.size_bytes > 2 * again.report.optimized.size_bytes
    assert again.report.test.repeat


def test_wrong_class_order_stops_the_job(model, data, tmp_path):
    (tmp_path / "labels.txt").write_text("\n".join(tiny.CLASSES[1:] + tiny.CLASSES[:1]), encoding="utf-8")
    with pytest.raises(InputError, match=r"no better than chance.*--labels"):
        otx_opt.optimize(model, data, labels=tmp_path / "labels.txt", options=tiny.OPTIONS)


def test_export_that_differs_from_torch_stops_the_job(model, data):
    class Branching(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, images):
            return self.inner(images) * (1 if images[:, 0].mean() > images[:, 2].mean() else -1)

    with pytest.raises(JobFailed, match="does not match PyTorch"):
        otx_opt.optimize(Branching(), data, options=tiny.OPTIONS)


def test_test_split_far_past_the_budget_is_not_met(model, data):
    class Overfitted(ClassificationTask):
        def _optimize(self, job):
            super()._optimize(job)
            # The stored file turns bad after validation has judged it, as if only test images showed the fault.
            weights = job.workspace.candidate_folder("int8") / "openvino.bin"
            ruined = otx_opt.read_model(weights.with_suffix(".xml"))
            negated = ov.Model([ov.opset13.negative(ruined.output(0).node.input_value(0))], ruined.get_parameters())
            otx_opt.Description.read(ruined).write(negated, {})
            ov.save_model(negated, weights.with_name("ruined.xml"), compress_to_fp16=False)
            for suffix in (".xml", ".bin"):
                weights.with_name("ruined" + suffix).replace(weights.with_suffix(suffix))

    with pytest.raises(BudgetNotMet, match="On the test split"):
        make_task(model, kind=Overfitted).optimize(
            OptimizationType.POT, ClassificationTask.read_dataset(data), ModelEntity()
        )


def test_own_datasets_of_tensors(model):
    random = np.random.default_rng(1)

    def tensors(count):
        pictures = np.stack([np.asarray(tiny.picture(index % 3, random))[:32, :32] for index in range(count)])
        images = (torch.from_numpy(pictures).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
        return torch.utils.data.TensorDataset(images, torch.arange(count) % 3)

    before = {key: value.clone() for key, value in model.train().state_dict().items()}
    validation = tensors(45)
    entity = otx_opt.optimize(model, {"train": tensors(30), "valid": validation}, max_drop=3)
    assert otx_opt.evaluate(entity, {"val": validation})["score"] == entity.report.optimized.score > 90
    assert model.training
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    with pytest.raises(InputError, match="ready tensors"):
        next(otx_opt.predict(entity, [tiny.picture(0, random)]))


def test_own_dataset_of_images_without_a_validation_split(model):
    random = np.random.default_rng(2)
    pairs = [(tiny.picture(index % 3, random), index % 3) for index in range(90)]
    entity = otx_opt.optimize(model, pairs, max_drop=6, options=tiny.OPTIONS)
    assert (entity.report.data.train, entity.report.data.validation) == (72, 18)
    assert any("probably seen" in note for note in entity.report.key_notes)
    assert next(otx_opt.predict(entity, [tiny.picture(1, random, spread=0)]))["label"] == "1"
