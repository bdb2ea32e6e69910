"""The contract that every task keeps, as pytest tests. docs/plugins.md shows how to run them on a plugin."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import openvino as ov
import pytest
import torch

import otx_opt
from otx_opt import ModelEntity, OptimizationMethod, Subset
from otx_opt.entrypoints.modes import RunResult
from otx_opt.network.network import as_tensors
from otx_opt.network.storage import restore_network
from otx_opt.plugins import TASKS
from otx_opt.runtimes import timing
from otx_opt.runtimes.counting_timer import CountingTimer
from otx_opt.runtimes.deployed import DeployedModel
from otx_opt.runtimes.ir import entity_model
from otx_opt.task.raw_outputs import all_of

_SEARCH = "recipe.stages.search.modifiers.pruning_search"
_ANY_DROP = 100
_SPARSE_RECIPE = """\
- !EpochRangeModifier {start_epoch: 0, end_epoch: 1}
- !GMPruningModifier
  {params: __ALL_PRUNABLE__, init_sparsity: 0, final_sparsity: 0.2, start_epoch: 0, end_epoch: 1, update_frequency: -1}
"""


def _ports(graph: ov.Model) -> list[str]:
    return [str(port.partial_shape) for port in (*graph.inputs, *graph.outputs)]


class TaskContract:
    """Subclass it under a name that starts with `Test`, and give it `task`, `model` and `write_data`."""

    task: ClassVar[str]
    """The name of its entry point."""
    model: ClassVar[str]
    """The spec of a model that learns the data in seconds."""
    options: ClassVar[dict[str, Any]] = {}
    epochs: ClassVar[int] = 5
    other_layouts: ClassVar[dict[str, Callable[[Path], object]]] = {}
    """For each of the task's `dataset_layouts` after the first, a function that writes a dataset in it."""

    @staticmethod
    def write_data(folder: Path) -> None:
        """Writes a small dataset with a training and a validation split, in the task's first layout."""
        raise NotImplementedError

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def counted_time(cls) -> Iterator[None]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(timing, "timer", CountingTimer())
            yield

    @pytest.fixture(scope="class")
    @classmethod
    def data(cls, tmp_path_factory: pytest.TempPathFactory) -> Path:
        cls.write_data(folder := tmp_path_factory.mktemp("data"))
        return folder

    @pytest.fixture(scope="class")
    @classmethod
    def trained(cls, data: Path, tmp_path_factory: pytest.TempPathFactory) -> ModelEntity:
        out = tmp_path_factory.mktemp("trained") / "model"
        return otx_opt.train(cls.model, data, task=cls.task, epochs=cls.epochs, options=cls.options, out=out)

    @pytest.fixture(scope="class")
    @classmethod
    def quantized(cls, trained: ModelEntity, data: Path, tmp_path_factory: pytest.TempPathFactory) -> ModelEntity:
        return cls.optimize(trained, data, {}, out=tmp_path_factory.mktemp("quantized") / "model")

    @classmethod
    def optimize(cls, start: ModelEntity, data: Path, options: dict[str, Any], out: Path | None = None) -> ModelEntity:
        """Also checks that the report's score is that of the result's own file."""
        own = {key: value for key, value in cls.options.items() if key.startswith("task_options")}
        entity = otx_opt.optimize(cls.model, data, weights=start, max_drop=_ANY_DROP, options=own | options, out=out)
        assert entity.report.optimized is not None
        assert otx_opt.evaluate(entity, data)["score"] == pytest.approx(entity.report.optimized.score)
        return entity

    def test_it_is_registered_and_imports_without_torch(self) -> None:
        task = TASKS.load(self.task)
        assert issubclass(task, otx_opt.BaseTask)
        assert task.name == self.task
        assert task.__doc__, "`otx-opt tasks` shows the first line of its docstring"
        code = f"import sys, otx_opt.plugins as p; p.TASKS.load({self.task!r}); sys.exit('torch' in sys.modules)"
        assert not subprocess.run([sys.executable, "-c", code]).returncode, "the service must stay light"

    def test_a_folder_without_data_is_refused(self, tmp_path: Path) -> None:
        for folder in (tmp_path, tmp_path / "absent"):
            with pytest.raises(otx_opt.InputError):
                TASKS.load(self.task).read_dataset(folder)

    def test_targets_are_read_alike_each_time(self, data: Path) -> None:
        """A stopped job goes on only if their `repr` is the same."""
        first, second = (TASKS.load(self.task).read_dataset(data) for _ in range(2))
        assert [repr(item.target) for item in first] == [repr(item.target) for item in second]

    def test_metrics_see_no_change_where_there_is_none(self, trained: ModelEntity, data: Path) -> None:
        task = TASKS.load(self.task)
        deployed = DeployedModel(entity_model(trained), task)
        known, options = deployed.description.label_schema, trained.configuration.configurable_parameters
        dataset = task.configure(task.read_dataset(data), task.options.parse(options.task_options))
        items = task.match_labels(dataset, known, len(known.labels)).get_subset(otx_opt.Subset.VALIDATION).items
        targets = [item.target for item in items]
        outputs = [deployed.outputs(deployed.open(item.media)) for item in items]
        right, shuffled = (task.summarize(each, targets, deployed.description) for each in (outputs, outputs[::-1]))
        for metric in task.metrics(known):
            assert 0 <= metric.score(right, targets) <= 100
            assert metric.drop(metric.score(right, targets), metric.score(shuffled, targets)) > 0
            assert metric.drop_error(right, shuffled, targets) > 0
            same, other = (metric.deviation(right, each, targets) for each in (right, shuffled))
            assert len(other.by_image) == len(items)
            assert abs(same.distance) < 0.01 < other.distance

    def test_distillation_pulls_towards_the_teacher(self, trained: ModelEntity) -> None:
        task = TASKS.load(self.task)(otx_opt.TaskEnvironment())
        network = restore_network(trained, task, self.model)
        teacher = as_tensors(network.outputs(network.example_input(2).numpy()))
        student = as_tensors(network.outputs(network.example_input(2).flip(0, 3).numpy() / 2))
        learning = [each.requires_grad_() for each in all_of(student)]
        loss = task.distillation_loss(network, student, teacher, 2)
        assert loss > task.distillation_loss(network, teacher, teacher, 2)
        assert all(each.isfinite().all() for each in torch.autograd.grad(loss, learning))

    def test_int8_result_predicts_on_raw_images(self, quantized: ModelEntity, data: Path) -> None:
        assert quantized.precision == [otx_opt.ModelPrecision.INT8]
        assert quantized.folder is not None
        task = TASKS.load(self.task)
        (prediction,) = otx_opt.predict(quantized.folder, [task.read_dataset(data)[0].media])
        assert json.dumps({key: value for key, value in prediction.items() if not isinstance(value, np.ndarray)})
        assert task.caption(prediction)
        assert b"data:image/jpeg" in quantized.get_data("report.html")

    def test_quantization_aware_training(self, trained: ModelEntity, data: Path) -> None:
        stages = {"recipe.stages.post_training.when": "never", "recipe.stages.qat.when": "always"}
        options = stages | {"recipe.stages.qat.modifiers.quantization_aware_training.batch_norm_images": 16}
        entity = self.optimize(trained, data, options)
        assert entity.report.candidate == "qat-epoch1"
        assert entity.precision == [otx_opt.ModelPrecision.INT8]

    def test_a_smaller_model_is_distilled_reloaded_and_quantized(self, trained: ModelEntity, data: Path) -> None:
        # A target that any model meets makes the search try one of each thing, however slow the machine.
        search = {"lower_resolution": True, "remove_blocks": True, "most_images": 48, "distillation_epochs": 1}
        entity = self.optimize(
            trained, data, {"job.preset": "nncf_pruning", "job.latency_target_ms": 1e4, _SEARCH: search}
        )
        report = entity.report
        assert not [note for note in report.notes if "ended early" in note], report.notes
        assert any("-distilled" in each.name for each in report.candidates)
        # Whatever size a candidate works at inside, it is a drop-in replacement.
        folders = [f"candidates/{each.name}/" for each in report.candidates if each.kept]
        for graph in (entity_model(entity, folder) for folder in ["", *folders]):
            assert _ports(graph) == _ports(entity_model(trained))
        assert any(each.size_bytes < 0.95 * report.baseline.size_bytes for each in report.candidates)

        again = self.optimize(entity, data, {})
        assert again.report.baseline.score == report.baseline.score
        assert set(again.optimization_methods) == {*entity.optimization_methods, OptimizationMethod.QUANTIZATION}

    def test_it_does_without_labels_if_it_has_an_own_target(
        self, trained: ModelEntity, data: Path, tmp_path: Path
    ) -> None:
        if not (task := TASKS.load(self.task)).takes_unlabelled():
            pytest.skip("The task needs labels.")
        for number, item in enumerate(task.read_dataset(data)):
            shutil.copyfile(item.media, tmp_path / f"{number}{item.media.suffix}")
        report = otx_opt.optimize(self.model, unlabelled=tmp_path, weights=trained, max_drop=_ANY_DROP).report
        assert not report.data.has_labels
        assert report.baseline.score == pytest.approx(100 if report.higher_is_better else 0, abs=1)

    def test_each_declared_layout_is_read(self, tmp_path: Path) -> None:
        task = TASKS.load(self.task)
        for layout in task.dataset_layouts[1:]:
            (folder := tmp_path / layout).mkdir()
            self.other_layouts[layout](folder)
            assert {item.subset for item in task.read_dataset(folder)} >= {Subset.TRAINING, Subset.VALIDATION}

    def test_each_declared_format_scores_as_the_model_does(self, trained: ModelEntity, tmp_path: Path) -> None:
        for name in TASKS.load(self.task).export_formats:
            record = otx_opt.export(self.model, tmp_path / name, weights=trained, format=name)
            assert record.drop == pytest.approx(0, abs=0.2), name
            assert (tmp_path / name / "predict.py").exists()

    def test_declared_features_work_in_one_sparse_run(self, trained: ModelEntity, data: Path, tmp_path: Path) -> None:
        features = TASKS.load(self.task).features
        if not features:
            pytest.skip("The task declares no features.")
        model = {"name": self.model, "weights": str(trained.folder), "task": self.task}
        params = {"model": model, "train_input": {"data_dir": str(data)}}
        params |= {"recipe": _SPARSE_RECIPE} if "sparsification" in features else {}  # type: ignore[dict-item]
        own = {key: value for key, value in self.options.items() if key.startswith("task_options")}

        def run(mode: str, **config: object) -> RunResult:
            runconfig = {"mode": mode, "model_dir": tmp_path} | config
            return otx_opt.run(None, None, None, params | {"runconfig": runconfig}, options=own)

        if "checkpoints" in features:
            run("train", num_steps=1)
        loggers = ["tensorboard"] * ("logging" in features)
        result = run("train_and_eval", loggers=loggers, num_epochs=None if "recipe" in params else 1)
        assert result.model is not None
        assert (OptimizationMethod.SPARSITY in result.model.optimization_methods) == ("sparsification" in features)
        assert len(list(tmp_path.glob("train_and_eval/*/events.*"))) == len(loggers)
        if "checkpoints" in features:
            assert run("eval").scores[0]["score"] == pytest.approx(otx_opt.evaluate(result.model, data)["score"])
