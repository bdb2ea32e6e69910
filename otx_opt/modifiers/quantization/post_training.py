"""NNCF's post-training quantization of the exported model."""

import copy
import math
from collections.abc import Collection
from typing import Any

import nncf
import numpy as np
import openvino as ov
from nncf.quantization.range_estimator import RangeEstimatorParameters, RangeEstimatorParametersSet

from otx_opt.entities.quantization import QuantizationSettings
from otx_opt.files import short_hash
from otx_opt.job.job import Job
from otx_opt.modifiers.quantization.channel_ranges import with_channel_ranges
from otx_opt.modifiers.quantization.linear_layers import LinearForm, as_convolutions, best_linear_form
from otx_opt.modifiers.quantization.onnx_qdq import quantize_onnx
from otx_opt.modifiers.quantization.scopes import unquantized_nodes
from otx_opt.network.finishing import to_onnx
from otx_opt.network.network import Network
from otx_opt.network.programs.translation import WEIGHTED, feeding_layers
from otx_opt.quiet import errors_only
from otx_opt.runtimes.onnxruntime import OnnxFile

_FEW_IMAGES, _FEWEST_IMAGES = 100, 32


def is_transformer(graph: ov.Model, left_out: Collection[str] = ()) -> bool:
    """Whether there is attention: a fused operation, or a softmax that weighs a matrix product."""
    return any(
        node.get_type_name() == "ScaledDotProductAttention"
        or (node.get_type_name() == "MatMul" and node.input_value(0).node.get_type_name() == "Softmax")
        for node in graph.get_ops()
        if node.get_friendly_name() not in left_out
    )


def left_in_float(graph: ov.Model, form: LinearForm) -> set[str]:
    """The nodes that feed no INT8 layer, such as box decoding. INT8 saves nothing there, and can ruin scores."""
    kinds = {*WEIGHTED} - ({"MatMul"} if form == LinearForm.FLOAT else set())
    feeding = feeding_layers(graph, kinds)
    return {
        node.get_friendly_name()
        for node in graph.get_ops()
        # A bias belongs to its layer.
        if node not in feeding
        and not (
            node.get_type_name() == "Add"
            and (layer := node.input_value(0).node) in feeding
            and layer.get_type_name() in kinds
        )
    }


def nncf_arguments(
    settings: QuantizationSettings, transformer: bool, *, smooth_convolutions: bool = False
) -> dict[str, Any]:
    alpha = settings.smooth_quant_alpha
    estimator = getattr(RangeEstimatorParametersSet, settings.range_estimator.upper(), RangeEstimatorParameters())
    if settings.range_estimator == "mean_quantile":
        estimator, (low, high) = copy.deepcopy(estimator), settings.percentiles
        estimator.min.quantile_outlier_prob, estimator.max.quantile_outlier_prob = low / 100, 1 - high / 100
    weights = nncf.quantization.advanced_parameters.QuantizationParameters(
        mode="asymmetric" if settings.asymmetric_weights else None, per_channel=settings.channel_weights and None
    )
    return {
        "preset": nncf.QuantizationPreset.MIXED if settings.asymmetric_activations else None,
        "model_type": nncf.ModelType.TRANSFORMER if transformer else None,
        "fast_bias_correction": settings.bias_correction != "accurate",
        "advanced_parameters": nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix("disable" if settings.asymmetric_weights else settings.overflow_fix),
            disable_bias_correction=settings.bias_correction == "none",
            activations_range_estimator_params=estimator,
            weights_quantization_params=weights,
            smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(
                matmul=alpha, convolution=alpha if smooth_convolutions else -1
            ),
        ),
    }


def linear_form(job: Job) -> LinearForm:
    with errors_only("nncf"):
        key = f"linear-form-{short_hash(job.network.architecture.get('name'))}"  # a cascade borrows other models
        return LinearForm(job.workspace.remember(key, lambda: best_linear_form(job.network.export())))


def float_graph(job: Job, network: Network) -> ov.Model:
    """The graph to quantize."""
    return as_convolutions(network.export()) if linear_form(job) == LinearForm.CONVOLUTIONS else network.export()


def quantizes_attention(job: Job) -> bool:
    graph = job.network.export()
    return is_transformer(graph, left_in_float(graph, linear_form(job)))


def quantize(
    job: Job, network: Network, settings: QuantizationSettings, images: int | None = None
) -> ov.Model | OnnxFile:
    """For the job's runtime."""
    if job.runtime.runs_ir:
        return quantize_graph(job, network, float_graph(job, network), settings, images)
    calibration = job.data.calibration(network.preprocessing, calibration_images(job, settings, images))
    return OnnxFile(quantize_onnx(to_onnx(job.problem, network), network, calibration, settings).SerializeToString())


def few_images(network: Network) -> int:
    """Enough to calibrate one of many candidates on. A large image gives as many values as several small ones."""
    return int(
        np.clip(_FEW_IMAGES * 320 * 320 / math.prod(network.preprocessing.input_size), _FEWEST_IMAGES, _FEW_IMAGES)
    )


def calibration_images(job: Job, settings: QuantizationSettings, most: int | None = None) -> int:
    count = settings.calibration_images or job.options.pot_parameters.stat_subset_size
    return min(count, most or count)


def quantize_graph(
    job: Job, network: Network, graph: ov.Model, settings: QuantizationSettings, images: int | None = None
) -> ov.Model:
    form, calibration = (
        linear_form(job),
        job.data.calibration(network.preprocessing, calibration_images(job, settings, images)),
    )
    outside = unquantized_nodes(settings, network, [node.get_friendly_name() for node in graph.get_ops()])
    with errors_only("nncf"):
        quantized = nncf.quantize(
            graph,
            nncf.Dataset(calibration),
            subset_size=len(calibration),
            ignored_scope=nncf.IgnoredScope(names=sorted(left_in_float(graph, form) | outside), validate=False),
            **nncf_arguments(settings, quantizes_attention(job), smooth_convolutions=form == LinearForm.CONVOLUTIONS),
        )
    return with_channel_ranges(quantized, graph, calibration) if settings.channel_ranges else quantized
