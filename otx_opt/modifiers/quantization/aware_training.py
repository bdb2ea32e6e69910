"""Quantization-aware training: NNCF's quantizers in the PyTorch model, trained by the runner."""

import copy
import itertools
import math
import re

import nncf
import torch
from openvino._offline_transformations import compress_quantize_weights_transformation

from otx_opt.modifiers.quantization.post_training import (
    Calibration,
    best_settings,
    is_transformer,
    nncf_arguments,
)
from otx_opt.network.quantizers import ready_for_quantizers
from otx_opt.quiet import errors_only
from otx_opt.runner.hooks import record_epoch
from otx_opt.runner.runner import Batch, Hook, Runner
from otx_opt.search.gate import Proposal

_PROBE_BATCHES = 4


class AwareTrainingHook(Hook):
    def __init__(self, batch_norm_images: int) -> None:
        self._batch_norm_images = batch_norm_images

    def on_start(self, runner: Runner) -> None:
        job = runner.job
        start, settings = best_settings(job)
        standings = job.gate.standings
        partly_float = [
            each for each in standings if "float_layers" in each.details and standings.goal.fast_enough(each)
        ]
        start = min(partly_float, key=lambda each: each.distance, default=start)
        float_layers = start.details.get("float_layers", []) if start else []
        patterns = [rf"^{re.escape(name.replace('.', '/'))}/[^/]+/\d+$" for name in float_layers]
        self._parent = start.name if start else None
        if settings.bias_correction == "accurate":  # NNCF has it for OpenVINO models only
            settings.bias_correction = "fast"
        calibration = Calibration(job, job.network, job.options.pot_parameters.stat_subset_size)
        with errors_only("nncf"):
            module = nncf.quantize(
                ready_for_quantizers(job.network.torch_module).eval(),
                nncf.Dataset(calibration, torch.from_numpy),
                subset_size=len(calibration),
                ignored_scope=nncf.IgnoredScope(patterns=patterns, validate=False),
                **nncf_arguments(settings, is_transformer(job.network.export())),
            )
        job.network = job.network.revised(runner.name, module=module)
        # Statistics that follow small batches of a small dataset would drift from the original's.
        runner.frozen_batch_norm = True
        self._adapt_batch_norm(runner)

    def on_epoch_end(self, runner: Runner) -> None:
        job, name = runner.job, f"{runner.name}-epoch{runner.epoch}"

        def propose() -> Proposal:
            network = job.network.revised(name)
            graph = network.export()
            compress_quantize_weights_transformation(graph)
            return Proposal(graph, network, f"quantization-aware training, epoch {runner.epoch}", self._parent)

        record_epoch(runner, -job.gate.judge(name, propose).distance)
        if job.gate.standings.qualifying():
            runner.should_stop = True

    def _adapt_batch_norm(self, runner: Runner) -> None:
        """Re-estimates the statistics under quantization, and keeps them only if they help."""
        module, job = runner.module, runner.job
        norms = [layer for layer in module.modules() if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)]
        steps = math.ceil(self._batch_norm_images / runner.batch_size)
        if not norms or not steps:
            return
        probe = list(itertools.islice(runner.batches(0), _PROBE_BATCHES))
        before, original = self._error(runner, probe), copy.deepcopy(module.state_dict())
        for layer in norms:
            layer.train()
        with torch.no_grad():
            for batch in job.control.track("Adapting batch norm", itertools.islice(runner.batches(1), steps), steps):
                module(batch.images)
        if self._error(runner, probe) > before:
            module.load_state_dict(original)

    @staticmethod
    def _error(runner: Runner, batches: list[Batch]) -> float:
        job, error = runner.job, 0.0
        for batch in job.control.track("Adapting batch norm", batches, len(batches)):
            outputs = torch.from_numpy(job.network.run(batch.images.numpy()))
            teacher = torch.from_numpy(job.teacher.answers(batch.views).outputs)
            error += float(job.problem.distillation_loss(job.network, outputs, teacher, 1))
        return error
