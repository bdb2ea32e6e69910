"""NNCF's quantizers inside a PyTorch module."""

import json
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

QUANTIZERS = "__nncf_hooks"
"""The submodule that holds them."""


class _FixedSequence(nn.Module):
    """A Sequential would call the submodule that NNCF adds to it as if that were a layer."""

    def __init__(self, sequence: nn.Sequential) -> None:
        super().__init__()
        self._order = list(sequence._modules)
        for name, layer in sequence._modules.items():
            self.add_module(name, layer)

    def forward(self, inputs: Tensor) -> Tensor:
        for name in self._order:
            inputs = self.get_submodule(name)(inputs)
        return inputs


def ready_for_quantizers(module: nn.Module) -> nn.Module:
    _use_torch_kernels()
    return _FixedSequence(module) if isinstance(module, nn.Sequential) else module


def _use_torch_kernels() -> None:
    """Gives NNCF its quantizers in plain torch operations, for which it has no switch.

    Left alone it builds a C++ extension, or else calls torch.compile. Either takes a minute that cannot be
    cancelled, and after a kill the first leaves a lock that hangs every later run.
    """
    from nncf.torch.quantization.extensions import QuantizedFunctionsCPU
    from nncf.torch.quantization.reference import torch_executor

    QuantizedFunctionsCPU._loaded_namespace = SimpleNamespace(
        Quantize_forward=torch_executor.forward, Quantize_backward=torch_executor.backward
    )


def quantizer_config(module: nn.Module) -> str:
    """As text, because NNCF's config holds enums that `weights_only=True` refuses."""
    import nncf.torch

    return json.dumps(nncf.torch.get_config(module))


def with_quantizers(module: nn.Module, config: str, state: dict[str, Any]) -> nn.Module:
    import nncf.torch

    module = nncf.torch.load_from_config(ready_for_quantizers(module), json.loads(config))
    module.load_state_dict(state)
    return module
