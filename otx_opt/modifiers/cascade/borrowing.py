"""Makes first stages from small pretrained backbones: a new last layer by ridge regression, and then training."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from otx_opt.data.loader import View
from otx_opt.entities.environment import ModelTemplate
from otx_opt.entities.quantization import QuantizationSettings
from otx_opt.entities.report import Candidate
from otx_opt.gate.gate import Proposal
from otx_opt.job.job import Job
from otx_opt.job.memory import return_free_memory
from otx_opt.modifiers.distillation import Distil
from otx_opt.modifiers.learning_rate import LearningRate
from otx_opt.modifiers.pruning.least_squares import Regression
from otx_opt.modifiers.quantization.linear_layers import multiply_adds
from otx_opt.modifiers.quantization.post_training import quantize
from otx_opt.modifiers.student_training import student_runner
from otx_opt.network.head import Head
from otx_opt.network.network import Network
from otx_opt.network.programs.translation import WEIGHTED
from otx_opt.network.resizing import closer_crop
from otx_opt.runner.hook import Hook
from otx_opt.runner.runner import Runner
from otx_opt.runtimes.openvino import CompiledModel
from otx_opt.task.cascading import Backbone, Cascading

INT8_SETTINGS = QuantizationSettings(asymmetric_activations=True, calibration_images=48)
_DISTIL = Distil(hardness=0.5, smallest_crop=0.6)
_MOST_VIEWS, _FEWEST_VIEWS, _VIEW_BYTES = 2000, 200, 0.3e9
_MOST_CROPS = 8
# Of the time that there is, what the teacher may take.
_TEACHER_SHARE_OF_JOB, _TEACHER_SHARE_OF_TRAINING = 0.08, 0.3
_FEWEST_TAUGHT_CROPS = 3
_BATCHES = 48
# A resize takes a quarter of a small backbone's time, so a small step down is made by cropping alone.
_CLOSEST_PLAIN_CROP = 0.85
_HELD_OUT_EVERY = 6
# Small models run less efficiently, so a backbone must need this many times fewer multiply-adds than the job's model.
_LEAST_SAVING = 2.5


def small_backbones(job: Job, cascading: Cascading) -> list[Backbone]:
    work = sum(multiply_adds(node) for node in job.network.export().get_ops() if node.get_type_name() in WEIGHTED)
    return [each for each in cascading.backbones if _LEAST_SAVING * each.multiply_adds < work]


class Borrower:
    def __init__(self, job: Job, cascading: Cascading) -> None:
        self._job, self._cascading = job, cascading
        self._published: dict[str, Network] = {}

    def fetch(self, backbone: Backbone) -> Network:
        """With the job's number of classes. Raises `InputError` if the hub does not have it."""
        if backbone.spec not in self._published:
            self._job.control.step(f"Loading {backbone.spec}")
            classes = self._job.gate.baseline.validation.outputs.shape[1]
            self._published[backbone.spec] = self._job.problem.load_network(ModelTemplate(backbone.spec), classes)
        return self._published[backbone.spec]

    def fitted(self, backbone: Backbone, name: str, side: int) -> Proposal:
        network = self._at_size(self.fetch(backbone).cloned(name), backbone, side)
        self._fit_head(network)
        rows, columns = network.working_size
        return self.proposal(backbone, network, f"pretrained {backbone.spec} at {rows}x{columns}")

    def runner(
        self, backbone: Backbone, parent: Candidate, name: str, side: int, epochs: int, seconds: float, hook: Hook
    ) -> Runner:
        """One that trains a copy of the parent, perhaps at another size, for at most that long."""
        job, rate = self._job, LearningRate(peak=backbone.learning_rate or 0)
        network = self._at_size(
            job.gate.store.with_weights_of(parent, self.fetch(backbone).cloned(name)), backbone, side
        )
        # A slow teacher could answer for so few crops that they would be learned by heart. Labels then teach alone.
        crops = int(_TEACHER_SHARE_OF_TRAINING * seconds / (job.teacher.seconds_per_image * len(job.data.splits.train)))
        distil = _DISTIL.model_copy(update={"crops_per_image": crops}).hooks() if crops >= _FEWEST_TAUGHT_CROPS else []
        runner = student_runner(job, network, epochs, [*distil, rate, hook])
        runner.seconds_kept_back = job.control.remaining - seconds
        return runner

    def proposal(self, backbone: Backbone, network: Network, technique: str) -> Proposal:
        return_free_memory()
        self._job.control.step("Exporting to OpenVINO")
        graph = quantize(replace(self._job, network=network), network, INT8_SETTINGS) if backbone.quantize else None
        return Proposal(graph, network, technique)

    def _at_size(self, network: Network, backbone: Backbone, side: int) -> Network:
        given, step = self._job.network.preprocessing, math.gcd(*backbone.sides)
        height, width = given.input_size
        size = side, step * max(round(side * width / height / step), 1)
        share = side / height if _CLOSEST_PLAIN_CROP <= side / height <= 1 else closer_crop(side, height)
        network.borrow_for(given, size, share)
        network.label_schema = self._job.network.label_schema
        return network

    @cached_property
    def _views(self) -> list[View]:
        """Those that training begins with. The crops of one image stand together, and so are held out together."""
        job, steps, images = self._job, self._job.network.preprocessing, len(self._job.data.splits.train)
        in_time = _TEACHER_SHARE_OF_JOB * job.control.time_limit / job.teacher.seconds_per_image
        count = int(max(min(_MOST_VIEWS, _VIEW_BYTES / math.prod(steps.input_shape), in_time), _FEWEST_VIEWS))
        return [
            job.data.view(index, crop, _DISTIL.smallest_crop, steps.bit_depth, flip=False)
            for index in range(min(images, count))
            for crop in range(min(max(count // images, 1), _MOST_CROPS))
        ]

    @cached_property
    def _targets(self) -> Tensor:
        job, views = self._job, self._views
        answers = [
            job.teacher.answers([view]).outputs[0]
            for view in job.control.track("Asking the original", views, len(views))
        ]
        return self._cascading.head_targets(
            torch.from_numpy(np.concatenate(answers)), [job.data.target_of(each.item) for each in views]
        )

    def _features(self, network: Network, head: str) -> Tensor:
        job, headless = self._job, network.cloned("features")
        headless.module.set_submodule(head, nn.Identity())
        model = CompiledModel(headless.export(), "default")
        views = job.control.track(f"Fitting {network.revision}", self._views, len(self._views))
        return torch.from_numpy(model.run(view.render(network.preprocessing)[None] for view in views))

    @torch.no_grad()
    def _fit_head(self, network: Network) -> None:
        """A head that was published for these very classes has seen far more images. It stays if it does better."""
        head, targets = Head(network), self._targets
        features, batches = self._features(network, head.name), torch.arange(len(targets)).tensor_split(_BATCHES)

        def fit(on: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
            regression = Regression(features.shape[1], targets.shape[1], constant=True)
            for rows in filter(len, on):
                regression.add(features[rows], targets[rows])
            return regression.solve(torch.zeros(features.shape[1], targets.shape[1]))

        held_out = torch.cat(batches[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY])
        weights, bias = fit([rows for place, rows in enumerate(batches, 1) if place % _HELD_OUT_EVERY])
        if len(held_out):
            labels = [self._job.data.target_of(self._views[row].item) for row in held_out.tolist()]
            rows = features[held_out]
            published, fitted = (
                self._job.metric.score(each.numpy(), labels) for each in (head.layer(rows), rows @ weights + bias)
            )
            if self._job.metric.drop(published, fitted) > 0:
                return
        weights, bias = fit(batches)
        head.layer.get_parameter("weight").copy_(weights.T)
        head.layer.get_parameter("bias").copy_(bias)
