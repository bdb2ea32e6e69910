"""A network as the `model` entry of weights.pth: tensors and plain data only."""

import io
from typing import Any

import torch
from torch import nn

from otx_opt.entities.model import BASELINE_FOLDER, ModelEntity
from otx_opt.errors import InputError
from otx_opt.network.edits import Edits
from otx_opt.network.network import ExportedNetwork, Network
from otx_opt.network.quantizers import QUANTIZERS, quantizer_config, with_quantizers
from otx_opt.network.simulation import apply_simulation, keep_rounded_weights
from otx_opt.network.weights import load_weights
from otx_opt.runtimes.ir import Description, entity_model, unfinished
from otx_opt.task.problem import Problem


def network_state(network: Network) -> dict[str, Any]:
    if not network.is_editable:
        return {"architecture": network.architecture}
    tensors = {key: tensor.contiguous() for key, tensor in network.module.state_dict().items()}
    state: dict[str, Any] = {
        "architecture": network.architecture,
        "edits": network.edits.model_dump(mode="json"),
        "features": network.features,
        "sparse": network.sparse,
        "simulation": network.simulation,
        "state_dict": {key: tensor for key, tensor in tensors.items() if not key.startswith(QUANTIZERS)},
    }
    if hasattr(network.module, QUANTIZERS):
        state["nncf_config"] = quantizer_config(network.module)
        state["quantizers"] = {key: tensor for key, tensor in tensors.items() if key.startswith(QUANTIZERS)}
    return state


def has_module(state: dict[str, Any]) -> bool:
    return "state_dict" in state


def stored_state(entity: ModelEntity) -> dict[str, Any]:
    return torch.load(io.BytesIO(entity.get_data("weights.pth")), weights_only=True)["model"]


def load_state(module: nn.Module, state: dict[str, Any]) -> Edits:
    """Gives a module, as it was built or as an ancestor left it, the stored structure and float weights."""
    edits = Edits(**state["edits"])
    edits.replay(module, state["state_dict"])
    load_weights(module, state["state_dict"], "weights.pth")
    return edits


def load_into(network: Network, state: dict[str, Any]) -> None:
    """As `load_state`, for a network that is to go on training as it was stored."""
    if "nncf_config" in state:
        if not hasattr(network.module, QUANTIZERS):
            network.edits = load_state(network.module, state)
        with_quantizers(network.module, state["nncf_config"], state["state_dict"] | state["quantizers"])
    else:
        network.edits = load_state(network.module, state)
    network.features, network.sparse, network.graph = state["features"], state["sparse"], None


def restore_module(
    state: dict[str, Any], problem: Problem, own_model: str | nn.Module | None, *, quantizers: bool
) -> nn.Module:
    """Without `quantizers`, real or simulated, it is a plain float model."""
    if not has_module(state):
        raise InputError("This entity was made from an ONNX or IR file, and holds no PyTorch model.")
    architecture = state["architecture"]
    module = problem.rebuild_module(architecture, None if architecture.get("borrowed") else own_model).eval()
    load_state(module, state)
    apply_simulation(module, state["simulation"])
    if not quantizers:
        keep_rounded_weights(module)
    elif "nncf_config" in state:
        with_quantizers(module, state["nncf_config"], state["state_dict"] | state["quantizers"])
    return module.eval()


def structural(methods: list[str]) -> list[str]:
    """Those that belong in `Network.methods`."""
    return [method for method in methods if method not in ("QUANTIZATION", "SPARSITY", "SIMULATION", "CASCADE")]


def restored(
    state: dict[str, Any],
    description: Description,
    methods: list[str],
    problem: Problem,
    own_model: str | nn.Module | None,
    *,
    quantizers: bool = False,
) -> Network:
    module = restore_module(state, problem, own_model, quantizers=quantizers)
    network = Network(module, description.preprocessing, state["architecture"], description.label_schema)
    network.methods, network.edits = structural(methods), Edits(**state["edits"])
    network.sparse, network.simulation = state["sparse"], state["simulation"] if quantizers else []
    if state["simulation"] and not quantizers:
        network.notes.append("The model's weights keep their simulated formats. Its activations are float again.")
    return network


def restore_network(
    entity: ModelEntity, problem: Problem, own_model: str | nn.Module | None, *, quantizers: bool = False
) -> Network:
    """The model behind an entity, to optimize or train further."""
    description, methods = Description.read(entity_model(entity)), [each.name for each in entity.optimization_methods]
    if entity.is_optimized() and (plain := entity.report.plain_candidate):
        methods = entity.report.lineage(plain)[-1].methods
    network: Network
    if has_module(state := stored_state(entity)):
        network = restored(state, description, methods, problem, own_model, quantizers=quantizers)
    else:
        network = ExportedNetwork.of(unfinished(entity_model(entity, BASELINE_FOLDER)), description.preprocessing)
        if architecture := state.get("architecture"):
            network.architecture, network.module = architecture, problem.rebuild_module(architecture, None)
    network.label_schema = entity.configuration.label_schema
    return network
