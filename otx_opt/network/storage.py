"""A network as the `model` entry of weights.pth: tensors and plain data only."""

import io
from typing import Any

import torch
from torch import nn

from otx_opt.deploy.ir import Description, entity_model, unfinished
from otx_opt.entities.model import ModelEntity, OptimizationMethod
from otx_opt.errors import InputError
from otx_opt.network.edits import Edits
from otx_opt.network.network import Network
from otx_opt.network.quantizers import QUANTIZERS, quantizer_config, with_quantizers
from otx_opt.network.weights import load_weights
from otx_opt.problem import Problem

BASELINE_FOLDER = "baseline/"


def network_state(network: Network) -> dict[str, Any]:
    if network.module is None:
        return {}
    tensors = {key: tensor.contiguous() for key, tensor in network.module.state_dict().items()}
    state: dict[str, Any] = {
        "architecture": network.architecture,
        "edits": network.edits.model_dump(mode="json"),
        "features": network.features,
        "state_dict": {key: tensor for key, tensor in tensors.items() if not key.startswith(QUANTIZERS)},
    }
    if hasattr(network.module, QUANTIZERS):
        state["nncf_config"] = quantizer_config(network.module)
        state["quantizers"] = {key: tensor for key, tensor in tensors.items() if key.startswith(QUANTIZERS)}
    return state


def stored_state(entity: ModelEntity) -> dict[str, Any]:
    return torch.load(io.BytesIO(entity.get_data("weights.pth")), weights_only=True)["model"]


def load_state(module: nn.Module, state: dict[str, Any]) -> Edits:
    """Gives a module, as it was built or as an ancestor left it, the stored structure and float weights."""
    edits = Edits(**state["edits"])
    edits.replay(module, state["state_dict"])
    load_weights(module, state["state_dict"], "weights.pth")
    return edits


def restore_module(
    state: dict[str, Any], problem: Problem, own_model: str | nn.Module | None, *, quantizers: bool
) -> nn.Module:
    if not state:
        raise InputError("This entity was made from an ONNX or IR file, so it holds no PyTorch model.")
    module = problem.rebuild_module(state["architecture"], own_model)
    load_state(module, state)
    if quantizers and "nncf_config" in state:
        module = with_quantizers(module, state["nncf_config"], state["state_dict"] | state["quantizers"])
    return module.eval()


def restore_network(entity: ModelEntity, problem: Problem, own_model: str | nn.Module | None) -> Network:
    """The float model behind an entity, to optimize or train further."""
    description = Description.read(entity_model(entity))
    network = Network(None, description.preprocessing, label_schema=entity.configuration.label_schema)
    network.methods = [
        method.name for method in entity.optimization_methods if method != OptimizationMethod.QUANTIZATION
    ]
    if state := stored_state(entity):
        network.module = restore_module(state, problem, own_model, quantizers=False)
        network.architecture, network.edits = state["architecture"], Edits(**state["edits"])
    else:
        network.graph = unfinished(entity_model(entity, BASELINE_FOLDER))
    return network
