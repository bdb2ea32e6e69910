"""`otx-opt run` and `otx_opt.run`, and what the runner offers them."""

import json
import os
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import otx_opt
from otx_opt import InputError, ModelEntity
from otx_opt.entities.schema import merged
from otx_opt.network.checkpoint import write_checkpoint
from tests.support import tiny

SPARSE = """\
modifiers:
  - !EpochRangeModifier {start_epoch: 0, end_epoch: 4}
  - !GMPruningModifier
    {params: __ALL_PRUNABLE__, init_sparsity: 0, final_sparsity: 0.5,
     start_epoch: 0, end_epoch: 3, update_frequency: 0.5}
"""


def params(data, folder, **changes):
    plain = {
        "train_input": {"data_dir": str(data), "batch_size": 16, "image_size": 32, "mean": 0.5, "std": 0.25},
        "model": {"name": tiny.SPEC},
        "optimizer": {"optimizer_type": "SGD", "learning_rate": 0.01},
        "runconfig": {"mode": "train", "model_dir": str(folder), "seed": 1},
    }
    return merged(plain, changes)


def run(data, folder, **changes):
    return otx_opt.run(None, None, None, params(data, folder, **changes))


def flags(file, given):
    file.write_text(yaml.safe_dump(given))
    return ["run", "--params", file, "--model", given["model"]["name"]]


def steps_in(folder):
    return list(otx_opt.RunConfig(model_dir=folder).checkpoints())


def assert_same_weights(first, second, tolerance=0.0):
    first, second = tiny.stored_weights(first), tiny.stored_weights(second)
    for key in first:
        torch.testing.assert_close(first[key], second[key], atol=tolerance, rtol=0, msg=key)


def test_rounds_resuming_and_evaluating_every_checkpoint(data, tmp_path):
    config = {"mode": "train_and_eval", "num_steps": 10, "eval_frequency": 4, "save_initial_checkpoint": True}
    first = run(data, tmp_path, runconfig=config)
    assert ([each["step"] for each in first.scores], steps_in(tmp_path)) == ([4, 8, 10], [0, 4, 8, 10])
    assert first.model.folder == tmp_path / "model_10"
    resolved = yaml.safe_load((tmp_path / "train_and_eval/params_train_and_eval.yaml").read_text())
    assert resolved["hyperparameters"]["learning_parameters"]["optimizer"] == "sgd"

    second = run(data, tmp_path, runconfig={"num_epochs": 2, "max_steps": 14, "keep_checkpoint_max": 3})
    assert steps_in(tmp_path) == [8, 10, 14]
    assert_same_weights(second.model, run(data, tmp_path / "whole", runconfig={"num_steps": 14}).model)
    with pytest.raises(InputError, match="reaches max_steps"):
        run(data, tmp_path, runconfig={"max_steps": 14})
    with pytest.raises(InputError, match="would write over"):
        run(data, tmp_path, runconfig={"num_steps": 1, "autoload_last_checkpoint": False})

    every = run(data, tmp_path, runconfig={"mode": "eval_all"}).scores
    assert [each["step"] for each in every] == [8, 10, 14]
    assert [each["score"] for each in every[:2]] == [each["score"] for each in first.scores[1:]]
    done = tiny.cli(*flags(tmp_path / "params.yaml", params(data, tmp_path)), "--mode", "eval")
    assert f"{otx_opt.evaluate(second.model, data)['score']:.2f}" in done.stdout
    assert "checkpoint_14.mdl" in done.stdout


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"runconfig.target_device": "CSX"}, "cannot run on a Cerebras system"),
        ({"runconfig.num_csx": 1}, "Unknown key 'runconfig.num_csx'"),
        ({"runconfig": {"num_epochs": 1, "num_steps": 1}}, "not both"),
        ({}, "needs one of num_epochs"),
        ({"runconfig.mode": "eval_all"}, "finds no checkpoint"),
        ({"runconfig": {"num_steps": 1, "steps_per_epoch": 7}}, "makes only 6"),
        ({"runconfig": {"mode": "eval", "eval_steps": 5}}, "makes only 4"),
        ({"runconfig": {"num_steps": 1, "checkpoint_path": "zoo:cv/x"}}, "SparseZoo has closed"),
        ({"optimizer.learning_rate": [{"scheduler": "Linear"}]}, "optimizer.learning_rate"),
    ],
)
def test_bad_params(data, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        run(data, tmp_path, **changes)


def test_saved_params_repeat_a_run_and_unsplit_data_keeps_its_fifth_apart(data, tmp_path, monkeypatch):
    monkeypatch.chdir(data)
    config = {"mode": "train_and_eval", "num_steps": 2}
    trained = run("train", tmp_path, runconfig=config, **{"optimizer.learning_rate": 1e-6})
    monkeypatch.chdir(tmp_path)
    saved = otx_opt.read_yaml(tmp_path / "train_and_eval/params_train_and_eval.yaml")
    assert (
        otx_opt.run(None, None, None, merged(saved, {"runconfig.mode": "eval"})).scores[0]["score"]
        == trained.scores[0]["score"]
    )
    assert [each["step"] for each in otx_opt.run(None, None, None, saved).scores] == [4]


def test_a_time_limit_ends_a_run_with_a_checkpoint_and_a_model(data, tmp_path, slow_training):
    config = {"mode": "train_and_eval", "num_steps": 10**6, "eval_frequency": 10**6}
    result = run(data, tmp_path, runconfig=config, **{"hyperparameters.job.time_limit": 600})
    assert [each["step"] for each in result.scores] == steps_in(tmp_path)
    assert result.model.folder.name == f"model_{steps_in(tmp_path)[0]}"


def test_functions_bring_the_model_and_the_data(tmp_path):
    def loader(section):
        labels = torch.arange(section["count"]) % 2
        images = torch.randn(len(labels), 3, 8, 8) + 2 * labels.view(-1, 1, 1, 1)
        return DataLoader(TensorDataset(images, labels), batch_size=section["batch_size"], shuffle=True)

    def model_fn(given):
        return nn.Sequential(
            tiny.unit(3, given["model"]["width"]), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
        )

    def defaults(given):
        given["eval_input"] = {"count": 20, "batch_size": 5}

    given = {"train_input": {"count": 32, "batch_size": 8}, "model": {"width": 8}, "optimizer": {"lr": 0.01}}
    given["runconfig"] = {"mode": "train_and_eval", "num_epochs": 3, "model_dir": tmp_path, "seed": 0}
    functions = (model_fn, lambda each: loader(each["train_input"]), lambda each: loader(each["eval_input"]))
    result = otx_opt.run(*functions, given, defaults)
    assert ([each["step"] for each in result.scores], result.scores[-1]["score"]) == ([4, 8, 12], 100)
    assert otx_opt.run(*functions, merged(given, {"runconfig.mode": "eval"}), defaults).scores[0]["score"] == 100
    with pytest.raises(InputError, match="sampler of its own"):
        part = DataLoader(loader(given["train_input"]).dataset, sampler=SubsetRandomSampler([0, 1]))
        otx_opt.run(model_fn, lambda _: part, functions[2], given, defaults)


def test_a_killed_run_goes_on_to_the_same_weights(data, tmp_path):
    changes = {"recipe": SPARSE, "optimizer": {"optimizer_type": "AdamW", "learning_rate": 1e-3, "ema_decay": 0.9}}
    changes["runconfig.num_epochs"] = 4
    given = params(data, tmp_path / "broken", **changes, **{"runconfig.checkpoint_steps": 7})
    with subprocess.Popen(tiny.command(*flags(tmp_path / "params.yaml", given)), cwd=tiny.ROOT) as process:
        while not steps_in(tmp_path / "broken") and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    assert steps_in(tmp_path / "broken")[-1] in (7, 14)
    del given["recipe"]  # the checkpoint holds it
    resumed = otx_opt.run(None, None, None, given).model
    assert_same_weights(resumed, run(data, tmp_path / "whole", **changes).model)
    assert json.loads(resumed.get_data("training.json"))["sparsity"] == pytest.approx(0.5, abs=1e-3)
    assert (tmp_path / "broken/train/losses.csv").read_text() == (tmp_path / "whole/train/losses.csv").read_text()


def test_a_run_stopped_the_moment_a_checkpoint_is_written_loses_no_loss(data, tmp_path, monkeypatch):
    def write_and_stop(*arguments):
        write_checkpoint(*arguments)
        raise KeyboardInterrupt

    changes = {"runconfig.num_steps": 4, "runconfig.checkpoint_steps": 2}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("otx_opt.runner.checkpoints.write_checkpoint", write_and_stop)
        run(data, tmp_path, **changes)
    assert steps_in(tmp_path) == [2]
    run(data, tmp_path, **changes)
    rows = (tmp_path / "train/losses.csv").read_text().splitlines()
    assert [row.partition(",")[0] for row in rows] == ["step", "1", "2", "3", "4"]


def test_a_run_clears_away_the_checkpoint_that_a_killed_one_was_writing(data, tmp_path):
    code = """
import os, pathlib, sys
from otx_opt.files import atomic_path
with atomic_path(pathlib.Path(sys.argv[1], "checkpoint_2.mdl")) as staging:
    staging.write_bytes(b"half")
    os._exit(0)
"""
    tiny.python(code, tmp_path)
    (own := tmp_path / ".notes.1.tmp").mkdir()
    assert len(list(tmp_path.glob(".*.tmp"))) == 2
    run(data, tmp_path, **{"runconfig.num_steps": 1})
    assert list(tmp_path.glob(".*.tmp")) == [own]


@pytest.mark.parametrize("length", ["num_steps", "max_steps"])
def test_a_run_stopped_after_its_last_checkpoint_only_saves_its_model(data, tmp_path, monkeypatch, length):
    changes = {"runconfig": {"mode": "train_and_eval", length: 4, "eval_frequency": 2}, "optimizer.ema_decay": 0.9}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ModelEntity, "save", Mock(side_effect=KeyboardInterrupt))
        run(data, tmp_path / "broken", **changes)
    assert (tmp_path / "broken/train_and_eval/scores.json").exists()
    finished, whole = run(data, tmp_path / "broken", **changes), run(data, tmp_path / "whole", **changes)
    assert (steps_in(tmp_path / "broken"), finished.model.folder.name) == ([2, 4], "model_4")
    assert finished.scores == whole.scores
    assert_same_weights(finished.model, whole.model)
    assert (tmp_path / "broken/train_and_eval/losses.csv").read_text().count("\n") == 5


def test_two_processes_match_one(data, tmp_path):
    changes = {"train_input.batch_size": 11, "optimizer.grad_accum_steps": 2, "runconfig.num_steps": 6}
    changes["model.name"] = "python:tests.support.tiny:smooth_convnet"
    arguments = flags(tmp_path / "params.yaml", params(data, tmp_path / "two", **changes))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    torchrun += ["--master-port", str(tiny.free_port()), "-m", "otx_opt.cli"]
    done = subprocess.run([*torchrun, *arguments], cwd=tiny.ROOT, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Trained to") == 1
    assert_same_weights(ModelEntity.load(tmp_path / "two/model_6"), run(data, tmp_path / "one", **changes).model, 1e-5)


def test_accumulated_batches_match_one_large_one(data, tmp_path):
    def model_fn(_):
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))

    def trained(batch_size, batches):
        changes = {
            "train_input.batch_size": batch_size,
            "optimizer.grad_accum_steps": batches,
            "runconfig.num_epochs": 1,
        }
        return otx_opt.run(model_fn, None, None, params(data, tmp_path / str(batches), **changes)).model

    assert_same_weights(trained(21, 1), trained(7, 3), 1e-6)


def test_half_precision_ends_where_quantization_begins(model, data):
    seen = []
    model[0][0].register_forward_hook(lambda layer, _, outputs: seen.append(outputs.dtype) if layer.training else None)
    recipe = "- !EpochRangeModifier {start_epoch: 0, end_epoch: 1}\n- !QuantizationModifier {start_epoch: 0.5}\n"
    options = tiny.OPTIONS | {"learning_parameters.mixed_precision": True}
    assert otx_opt.train(model, data, recipe=recipe, options=options).precision == [otx_opt.ModelPrecision.INT8]
    assert seen == [torch.bfloat16] * 3 + [torch.float32] * 3


def test_the_average_lags_behind_the_weights(data, tmp_path):
    def bias(decay, steps):
        changes = {"optimizer.ema_decay": decay, "runconfig.num_steps": steps}
        return tiny.stored_weights(run(data, tmp_path / str(decay), **changes).model)["6.bias"]

    averaged, plain = [bias(0.1, 1) for _ in range(2)], [bias(0, 1) for _ in range(2)]
    torch.testing.assert_close(averaged[1], 0.1 * averaged[0] + 0.9 * plain[1])


def test_trackers_count_optimizer_steps(data, tmp_path):
    config = {"mode": "train_and_eval", "num_steps": 4, "log_steps": 2}
    given = params(data, tmp_path, runconfig=config, **{"optimizer.grad_accum_steps": 2})
    home = {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"} | home
    done = tiny.cli(*flags(tmp_path / "p.yaml", given), "--logger", "tensorboard", "--logger", "wandb", **offline)
    assert "step 2: loss" in done.stderr
    events = EventAccumulator(str(tmp_path / "train_and_eval/main")).Reload()
    assert [[each.step for each in events.Scalars(name)] for name in ("loss", "accuracy")] == [[2, 4], [3, 4]]
    (record,) = tmp_path.glob("train_and_eval/wandb/offline-run-*/*.wandb")
    assert b"learning_rate" in record.read_bytes()


def test_torchvision_datasets_by_name(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "OTX_OPT_DATASETS", str(tmp_path))
    options = {"preprocessing.input_size": 16, "learning_parameters.learning_rate": 3e-3}
    with pytest.raises(InputError, match="--download fetches it"):
        otx_opt.train(tiny.SPEC, "torchvision:mnist", options=options)
    (folder := tmp_path / "MNIST/raw").mkdir(parents=True)
    for split, count in (("train", 150), ("t10k", 20)):
        labels = np.arange(count) % 2
        images = np.random.default_rng(count).integers(100, size=(count, 28, 28)) + 150 * labels[:, None, None]
        for name, values in (("images-idx3", images), ("labels-idx1", labels)):
            header = np.array([0x800 + values.ndim, *values.shape], ">i4").tobytes()
            (folder / f"{split}-{name}-ubyte").write_bytes(header + values.astype(np.uint8).tobytes())
    entity = otx_opt.train(tiny.SPEC, otx_opt.Download("torchvision:MNIST"), epochs=2, options=options)
    assert otx_opt.evaluate(entity, "torchvision:MNIST", split="test")["score"] == 100
