"""NNCF's quantizers inside a PyTorch module."""

import copy
import json
from collections.abc import Mapping
from types import MethodType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

QUANTIZERS = "__nncf_hooks"
"""The submodule that holds them."""


def _run_layers(sequence: nn.Sequential, inputs: Tensor) -> Tensor:
    """A Sequential would call the submodule that NNCF adds to it as if that were a layer."""
    for name, layer in sequence._modules.items():
        inputs = layer(inputs) if name != QUANTIZERS else inputs
    return inputs


def ready_for_quantizers(module: nn.Module) -> nn.Module:
    _use_torch_kernels()
    if getattr(module.forward, "__func__", None) is nn.Sequential.forward:
        module.forward = MethodType(_run_layers, module)
    return module


def _use_torch_kernels() -> None:
    """Gives NNCF its quantizers in plain torch operations, for which it has no switch.

    Left alone it builds a C++ extension, or else calls torch.compile. Either takes a minute that cannot be
    cancelled, and after a kill the first leaves a lock that hangs every later run.
    """
    from nncf.torch.quantization.extensions import QuantizedFunctionsCPU, QuantizedFunctionsCUDA
    from nncf.torch.quantization.reference import torch_executor

    QuantizedFunctionsCPU._loaded_namespace = QuantizedFunctionsCUDA._loaded_namespace = SimpleNamespace(
        Quantize_forward=torch_executor.forward, Quantize_backward=torch_executor.backward
    )


def quantizer_config(module: nn.Module) -> str:
    """As text, because NNCF's config holds enums that `weights_only=True` refuses."""
    import nncf.torch

    return json.dumps(nncf.torch.get_config(module))


def with_quantizers(module: nn.Module, config: str, state: Mapping[str, Any]) -> nn.Module:
    """Changes the module itself, so that an optimizer goes on working. Quantizers that it has stay."""
    import nncf.torch

    if not hasattr(module, QUANTIZERS):
        nncf.torch.load_from_config(ready_for_quantizers(module), json.loads(config))
    module.load_state_dict(state)
    return module


def without_quantizers(module: nn.Module) -> nn.Module:
    """A copy."""
    module = copy.deepcopy(module)
    if hasattr(module, QUANTIZERS):
        module.forward = vars(module)["forward"].orig_forward
        del vars(module)["_replicate_for_data_parallel"], module._modules[QUANTIZERS]
    return module
