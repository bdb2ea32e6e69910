"""Quantization-aware training: NNCF's quantizers in the PyTorch model, trained by the runner."""

import copy
import itertools
import math
import re
from collections.abc import Iterable

import nncf
import torch
from torch import Tensor, nn

from otx_opt.entities.quantization import QuantizationSettings
from otx_opt.gate.gate import Origin, Proposal
from otx_opt.job.job import Job
from otx_opt.modifiers.quantization.post_training import nncf_arguments, quantize
from otx_opt.modifiers.quantization.scopes import operations, operations_outside
from otx_opt.modifiers.quantization.trials import best_int8
from otx_opt.network.network import Network, as_tensors
from otx_opt.network.quantizers import (
    QUANTIZERS,
    quantizer_config,
    ready_for_quantizers,
    with_quantizers,
    without_quantizers,
)
from otx_opt.network.resizing import inner_input, set_resize
from otx_opt.quiet import errors_only, quiet_libraries
from otx_opt.runner.hook import Hook
from otx_opt.runner.loop import Batch
from otx_opt.runner.runner import Runner
from otx_opt.runner.validation import record_epoch

_PROBE_BATCHES = 4


def calibrate_quantizers(module: nn.Module, batches: Iterable[Tensor], settings: QuantizationSettings) -> None:
    """Gives the module itself quantizers, or those that it has new ranges."""
    plain, device = without_quantizers(module).eval(), next(module.parameters()).device
    set_resize(plain, None)  # NNCF sees only what `forward` does
    example = inner_input(module, next(iter(batches)))
    outside = [(each.path, f"_*i?{each.name}_*") for each in operations_outside(settings, plain, example)]
    outside += [(name, "[^/]+") for name in settings.float_layers]
    patterns = [rf"^{re.escape(path.replace('.', '/'))}/{operation}/\d+$" for path, operation in outside]
    names = {each.name for each in operations(plain, example)}
    transformer = "scaled_dot_product_attention" in names or {"softmax", "matmul"} <= names
    # NNCF has accurate bias correction for OpenVINO models only.
    correction = "fast" if settings.bias_correction == "accurate" else settings.bias_correction
    arguments = nncf_arguments(settings.model_copy(update={"bias_correction": correction}), transformer)
    # SmoothQuant rescales the weights, which would then be wrong without the quantizers.
    arguments["advanced_parameters"].smooth_quant_alphas.matmul = -1
    with errors_only("nncf"), quiet_libraries():
        quantized = nncf.quantize(
            ready_for_quantizers(plain),
            nncf.Dataset(batches, lambda batch: inner_input(module, batch.to(device))),
            subset_size=len(batches),  # type: ignore[arg-type]
            ignored_scope=nncf.IgnoredScope(patterns=patterns, validate=False),
            **arguments,
        )
    with_quantizers(module, quantizer_config(quantized), quantized.state_dict())


def propose_as_it_is(job: Job, network: Network, technique: str, settings: QuantizationSettings) -> Proposal:
    """`settings` are those of any quantizers that it has."""
    if not job.runtime.runs_ir and hasattr(network.module, QUANTIZERS):
        # ONNX Runtime needs quantizers in other places, so the trained weights are calibrated again.
        plain = network.revised(network.revision, module=without_quantizers(network.module))
        return Proposal(quantize(job, plain, settings), network, technique)
    job.control.step("Exporting to OpenVINO")
    return Proposal(None, network, technique)


class AwareTrainingHook(Hook):
    def __init__(self, batch_norm_images: int) -> None:
        self._batch_norm_images = batch_norm_images

    def on_start(self, runner: Runner) -> None:
        job, (start, settings) = runner.job, best_int8(runner.job)
        self._parent, self._settings = start.name if start else None, settings
        count = settings.calibration_images or job.options.pot_parameters.stat_subset_size
        calibrate_quantizers(
            runner.module, job.data.calibration(job.network.preprocessing, count, torch.from_numpy), settings
        )
        runner.learns_ranges = True
        # Statistics that follow small batches of a small dataset would drift from the original's.
        runner.frozen_batch_norm = True
        self._adapt_batch_norm(runner)

    def on_epoch_end(self, runner: Runner) -> None:
        job, name = runner.job, f"{runner.name}-epoch{runner.epoch}"
        technique = f"quantization-aware training, epoch {runner.epoch}"
        candidate = job.gate.judge(
            Origin(name, self._parent),
            lambda: propose_as_it_is(job, job.network.revised(name), technique, self._settings),
        )
        record_epoch(runner, -candidate.distance)
        if job.gate.standings.qualifying():
            runner.should_stop = True

    def _adapt_batch_norm(self, runner: Runner) -> None:
        """Re-estimates the statistics under quantization, and keeps them only if they help."""
        module, job = runner.module, runner.job
        norms = [layer for layer in module.modules() if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)]
        steps = min(math.ceil(self._batch_norm_images / runner.batch_size), runner.steps_per_epoch)
        if not norms or not steps:
            return
        probe = list(map(runner.batch_of, itertools.islice(runner.views(0), _PROBE_BATCHES)))
        before, original = self._error(runner, probe), copy.deepcopy(module.state_dict())
        for layer in norms:
            layer.train()
        with torch.no_grad():
            for views in job.control.track("Adapting batch norm", itertools.islice(runner.views(1), steps), steps):
                module(runner.batch_of(views).images)
        if self._error(runner, probe) > before:
            module.load_state_dict(original)

    @staticmethod
    def _error(runner: Runner, batches: list[Batch]) -> float:
        job, error = runner.job, 0.0
        for batch in job.control.track("Adapting batch norm", batches, len(batches)):
            outputs = as_tensors(job.network.outputs(batch.images.numpy()))
            teacher = as_tensors(runner.teacher_answers(batch).outputs)
            error += float(job.problem.distillation_loss(job.network, outputs, teacher, 1))
        return error
