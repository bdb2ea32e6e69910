import io

import pytest
import torch

import otx_opt
from otx_opt import Hook, JobCancelled, JobFailed, ModelEntity, OptimizationParameters, OptimizationType
from otx_opt.runner.runner import Runner
from otx_opt_tasks.classification import ClassificationTask
from tests.support import tiny
from tests.support.tiny import make_task


def test_last_batch_of_one_is_dropped_and_half_precision_is_off(model, data):
    seen = []

    class Watch(Hook):
        def loss(self, runner, batch, outputs, loss):
            seen.append((len(outputs), outputs.dtype))
            return loss

    class Training(ClassificationTask):
        def _optimize(self, job):
            with torch.autocast("cpu"):
                Runner(job, "watched", [Watch()], epochs=1).run()
            raise JobCancelled

    task = make_task(model, kind=Training, **{"learning_parameters.batch_size": 19})
    with pytest.raises(JobCancelled):
        task.optimize(OptimizationType.NNCF, ClassificationTask.read_dataset(data), ModelEntity())
    assert seen == [(19, torch.float32)] * 5  # of 96 images


def test_resumed_training_gives_the_same_weights(data, tmp_path):
    torch.manual_seed(0)
    model, dataset = tiny.convnet(), ClassificationTask.read_dataset(data)
    options = {"learning_parameters.num_iters": 3, "learning_parameters.learning_rate": 3e-3}

    def train(folder, stop_at=None):
        task, entity, steps = make_task(model, folder, **options), ModelEntity(), []

        def watch(name, done, total):
            steps.append(name)
            if (name, done) == stop_at:
                task.cancel_training()

        task.train(dataset, entity, OptimizationParameters(resume=True, update_step=watch))
        return torch.load(io.BytesIO(entity.get_data("weights.pth")))["model"]["state_dict"], steps

    unbroken, _ = train(tmp_path / "unbroken")
    with pytest.raises(JobCancelled):
        train(tmp_path / "broken", ("Training fine_tune, epoch 2", 3))
    resumed, steps = train(tmp_path / "broken")
    assert "Training fine_tune, epoch 1" not in steps
    assert all(torch.equal(unbroken[key], resumed[key]) for key in unbroken)


def test_loss_that_is_not_finite_stops_the_run(data):
    class Exploding(ClassificationTask):
        def loss(self, network, outputs, targets):
            return outputs.sum() * float("nan")

    with pytest.raises(JobFailed, match="loss became nan"):
        make_task(tiny.convnet(), kind=Exploding).train(ClassificationTask.read_dataset(data), ModelEntity())


def test_training_gives_the_head_the_size_of_the_data(data):
    options = tiny.OPTIONS | {"learning_parameters.learning_rate": 3e-3}
    entity = otx_opt.train(tiny.convnet(classes=10), data, epochs=4, options=options)
    assert otx_opt.load_module(entity, tiny.convnet(classes=10))(torch.zeros(1, 3, 32, 32)).shape == (1, 3)
