"""A task whose model gives a tuple of raw outputs goes through every technique."""

import copy

import openvino.opset13 as ops
import pytest
from torch import nn

from otx_opt import ModelEntity, Network, OptimizationType
from otx_opt_tasks.classification import ClassificationTask
from tests.support import tiny


class TwoHeads(nn.Module):
    """Half of each logit comes as a map."""

    def __init__(self, model):
        super().__init__()
        self.body, self.head, self.map = model[:4], model[4:], nn.Conv2d(96, 3, 1)
        self.map.weight.data, self.map.bias.data = (
            model[6].weight.data[..., None, None].clone(),
            model[6].bias.data.clone(),
        )

    def forward(self, images):
        features = self.body(images)
        return self.head(features) / 2, self.map(features) / 2


def joined(raw):
    return raw[0] + raw[1].mean((2, 3))


class TwoHeadsTask(ClassificationTask):
    def load_network(self, template, new_head=None):
        return Network(copy.deepcopy(template.model).eval(), tiny.PREPROCESSING)

    def finish(self, network, raw):
        return [ops.add(raw[0], ops.reduce_mean(raw[1], [2, 3])).output(0)]

    def finish_tensors(self, network, raw):
        return (joined(raw),)

    def loss(self, network, outputs, targets):
        return super().loss(network, joined(outputs), targets)

    def distillation_loss(self, network, outputs, teacher, temperature):
        assert [each.shape for each in outputs] == [each.shape for each in teacher]
        return super().distillation_loss(network, joined(outputs), joined(teacher), temperature)


SEARCH = {"lower_resolution": True, "most_images": 48, "distillation_epochs": 1}
ALWAYS = {"when": "always"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {
                "job": {"preset": "nncf_pruning", "latency_target_ms": 1e4},
                "recipe.stages.search.modifiers.pruning_search": SEARCH,
            },
            ["size28", "pruned", "distilled"],
        ),
        ({"recipe.stages": {"float_layers": ALWAYS, "qat": ALWAYS | {"epochs": 1}}}, ["int8-float", "qat-epoch1"]),
    ],
)
def test_every_technique_takes_a_tuple(model, data, options, expected):
    options = options | {
        "nncf_optimization.maximal_accuracy_degradation": 10,
        "job.exports": [{"format": "torchscript"}],
    }
    task, entity = tiny.make_task(TwoHeads(model), kind=TwoHeadsTask, **options), ModelEntity()
    task.optimize(OptimizationType.NNCF, task.read_dataset(data), entity)
    report = entity.report
    assert [part for part in expected if any(part in each.name for each in report.candidates)] == expected, report.notes
    assert min(report.baseline.score, report.optimized.score, report.exports[0].score) > 90
