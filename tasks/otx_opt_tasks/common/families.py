"""Loads a model from its spec, whichever library it comes from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from otx_opt import (
    ExportedNetwork,
    InputError,
    Misfit,
    ModelTemplate,
    Network,
    load_weights,
    module_of,
    read_weights,
    unknown_name,
    with_module,
    without_prefix,
)
from otx_opt_tasks.common.own_modules import fold_reparametrizations, is_script, own_copy, run_builder, script_as_ir
from otx_opt_tasks.common.sources import exported_file, fetching, never_run, split_spec

State = dict[str, Tensor]
Architecture = dict[str, Any]
# A model without a size of its own runs at the images' size, within these bounds for the shorter side.
ANY_SIZE = (32, 512)


class Family:
    """The models of one library. An architecture is plain data, with at least a `name`."""

    is_code = False
    """Building one runs the user's code, so an entity never does that by itself."""

    def names(self) -> list[str]:
        """All models that the library defines, where it has such a list."""
        return []

    def usual_names(self) -> list[str]:
        """Those that are worth trying on weights of an unknown architecture."""
        return []

    def relatives(self, name: str) -> list[str]:
        """The other sizes and variants of a model."""
        return []

    def published(self, name: str, new_head: int | None) -> Network:
        """With the library's own weights. If those cover only the backbone, it needs `new_head`."""
        raise NotImplementedError

    def fitting(self, name: str, state: State, source: object) -> Network:
        """With these weights, in the variant that they are for."""
        raise NotImplementedError

    def build(self, architecture: Architecture) -> nn.Module:
        """With random weights, and without any download."""
        raise NotImplementedError

    def outputs_for(self, name: str, classes: int) -> int:
        """Some models also count the background."""
        return classes

    def give_classes(self, network: Network, classes: int) -> None:
        """Builds it again for that many, and keeps every tensor that still fits."""
        architecture, classes = network.architecture, self.outputs_for(network.architecture["name"], classes)
        if architecture["classes"] == classes:
            return
        architecture["classes"] = classes
        trained, network.module = network.module.state_dict(), self.build(architecture)
        fresh = network.module.state_dict()
        fitting = {key: tensor for key, tensor in trained.items() if key in fresh and fresh[key].shape == tensor.shape}
        network.module.load_state_dict(fitting, strict=False)
        network.untrained = sorted({key.rpartition(".")[0] for key in trained.keys() & fresh.keys() - fitting.keys()})


class TorchvisionFamily(Family):
    """Detectors or segmenters, whose published weights load as a user's do."""

    kind: str

    def usual_names(self) -> list[str]:
        return self.names()

    def published(self, name: str, new_head: int | None) -> Network:
        from torchvision import models

        with fetching(f"torchvision:{self._checked(name)}"):
            state = models.get_model(name, weights="DEFAULT", progress=False).state_dict()
        return self.fitting(name, state, f"torchvision:{name}")

    def _checked(self, name: str) -> str:
        if name not in self.names():
            raise InputError(unknown_name(f"torchvision {self.kind}", name, self.names()))
        return name


@dataclass
class OwnCode(Family):
    """A `python:` spec or a live module, either of which stands where a name would. It keeps its own classes."""

    network_of: Callable[[nn.Module], Network]
    """With what can be told of its preprocessing."""
    is_code = True

    def published(self, name: Any, new_head: int | None) -> Network:
        is_live = isinstance(name, nn.Module)
        network = self.network_of(own_copy(name if is_live else run_builder(name)))
        network.architecture = {"name": type(name).__name__ if is_live else f"python:{name}"}
        return network

    def fitting(self, name: Any, state: State, source: object) -> Network:
        load_fitting((network := self.published(name, None)).module, state, source)
        return network

    def build(self, architecture: Architecture) -> nn.Module:
        return self.published(architecture["name"], None).module

    def give_classes(self, network: Network, classes: int) -> None:
        pass


@dataclass
class Loader:
    families: Mapping[str, Family]
    """By the prefix of a spec. `python` also takes live modules."""
    wrap: Callable[[nn.Module, Architecture], nn.Module]
    """Makes a library's model give the task's raw outputs. A wrapper holds it as `model`."""
    load_exported: Callable[[Path, tuple[int, int] | None], ExportedNetwork]

    def specs(self) -> list[str]:
        return [f"{kind}:{name}" for kind, family in self.families.items() for name in family.names()]

    def load(self, template: ModelTemplate, new_head: int | None) -> Network:
        if is_script(template.model):
            with script_as_ir(template.model, template.input_size) as file:
                network = self.load(replace(template, model=file), new_head)
            network.architecture.pop("interface")
            return network
        if path := exported_file(template):
            exported = self.load_exported(path, template.input_size)
            exported.example_outputs()  # refuses what OpenVINO cannot compile
            return with_module(exported, lambda module: self._wrapped(module, exported.architecture))
        (kind, name), weights, notes = self._split(template.model), template.weights, list[str]()
        family, state = self.families[kind], read_weights(Path(weights), notes) if weights else None
        network = family.fitting(name, state, weights) if state else family.published(name, new_head)
        if new_head:
            family.give_classes(network, new_head)
            network.label_schema = None
        network.architecture["source"] = kind
        network.key_notes += notes
        masked = {*map(id, fold_reparametrizations(network.module) if family.is_code else ())}
        network.module = self._wrapped(network.module, network.architecture)
        network.record_sparse(name for name, each in network.module.named_parameters() if id(each) in masked)
        network.untrained = [f"model.{name}" for name in network.untrained]
        return network

    def rebuild(self, architecture: Architecture, own_model: str | nn.Module | None) -> nn.Module:
        if architecture.get("source") == "file":
            return self._wrapped(module_of(architecture), architecture)
        kind, name = (architecture["source"], architecture["name"]) if own_model is None else self._split(own_model)
        if own_model is None and self.families[kind].is_code:
            raise never_run(name)
        module = self.families[kind].build(architecture | {"name": name})
        if self.families[kind].is_code:
            fold_reparametrizations(module)
        return self._wrapped(module, architecture)

    def _split(self, model: object) -> tuple[str, Any]:
        return ("python", model) if isinstance(model, nn.Module) else split_spec(model, self.families)

    def _wrapped(self, module: nn.Module, architecture: Architecture) -> nn.Module:
        for name, layer in list(module.named_modules()):
            if "FrozenBatchNorm" in type(layer).__name__:
                module.set_submodule(name, _FrozenNorm(layer))
        return self.wrap(module, architecture).float().cpu().eval()


class _FrozenNorm(nn.BatchNorm2d):
    """The libraries' frozen norms are classes of their own, which pruning would not know how to cut."""

    def __init__(self, frozen: Any) -> None:
        super().__init__(len(frozen.weight), eps=max(getattr(frozen, "eps", 1e-5), 1e-12))
        self.load_state_dict(frozen.state_dict(), strict=False)
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Any:
        return super().train(False)


def load_fitting(module: nn.Module, state: State, source: object) -> None:
    load_weights(module, without_prefix(state, module, source), source)


def tensor_ending(state: State, ending: str, source: object) -> Tensor:
    """The one that tells a model's variant, under whatever prefix a training framework gave it."""
    found = next((tensor for key, tensor in state.items() if f".{key}".endswith(f".{ending}")), None)
    if found is None:
        raise Misfit(source, f"They have no {ending}. Name the architecture that they were trained with.")
    return found


def needs_training(spec: str) -> InputError:
    return InputError(
        f"Only the backbone of {spec} is pretrained. Give --weights, or train it with `otx-opt run --mode train`."
    )
