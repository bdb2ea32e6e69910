"""Loads detectors and segmenters, whose libraries build them for a given number of classes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from otx_opt import InputError, ModelTemplate, Network, load_weights, read_weights, without_prefix
from otx_opt_tasks.common.sources import exported_file, never_run, own_copy, run_builder, split_spec

State = dict[str, Tensor]
Architecture = dict[str, Any]
# A model without a size of its own runs at the images' size, within these bounds for the shorter side.
ANY_SIZE = (32, 512)


class Family:
    """The models of one library. An architecture is plain data, with at least `name` and `classes`."""

    def names(self) -> list[str]:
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


@dataclass
class Loader:
    families: Mapping[str, Family]
    own_network: Callable[[nn.Module], Network]
    """For the user's own module, with what can be told of its preprocessing."""
    wrap: Callable[[nn.Module], nn.Module]
    """Makes a library's model give the task's raw outputs. The wrapper holds it as `model`."""
    load_exported: Callable[[Path], Network]

    def specs(self) -> list[str]:
        return [f"{kind}:{name}" for kind, family in self.families.items() for name in family.names()]

    def load(self, template: ModelTemplate, new_head: int | None) -> Network:
        if path := exported_file(template):
            return self.load_exported(path)
        model, weights = template.model, template.weights
        notes: list[str] = []
        state = read_weights(Path(weights), notes) if weights else None
        kind, name = ("python", type(model).__name__) if isinstance(model, nn.Module) else self._split(model)
        if kind == "python":
            network = self.own_network(own_copy(model) if isinstance(model, nn.Module) else run_builder(name))
            network.architecture = {"name": name}
            if state:
                load_fitting(network.torch_module, state, weights)
        else:
            family = self.families[kind]
            network = family.fitting(name, state, weights) if state else family.published(name, new_head)
            if new_head:
                _give_classes(network, family, family.outputs_for(name, new_head))
        if new_head:
            network.label_schema = None
        network.architecture["source"] = kind
        network.key_notes += notes
        network.module = self._wrapped(network.torch_module)
        network.untrained = [f"model.{name}" for name in network.untrained]
        return network

    def rebuild(self, architecture: Architecture, own_model: str | nn.Module | None) -> nn.Module:
        if isinstance(own_model, nn.Module):
            return self._wrapped(own_copy(own_model))
        kind, name = self._split(own_model) if own_model else (architecture["source"], architecture["name"])
        if kind != "python":
            return self._wrapped(self.families[kind].build(architecture | {"name": name}))
        if not own_model:
            raise never_run(name)
        return self._wrapped(run_builder(name))

    def _split(self, spec: object) -> tuple[str, str]:
        return split_spec(spec, [*self.families, "python"])

    def _wrapped(self, module: nn.Module) -> nn.Module:
        for name, layer in list(module.named_modules()):
            if "FrozenBatchNorm" in type(layer).__name__:
                module.set_submodule(name, _FrozenNorm(layer))
        return self.wrap(module).float().cpu().eval()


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
        raise InputError(
            f"The weights in {source} do not fit the model: they have no {ending}. "
            "Name the architecture that they were trained with."
        )
    return found


def needs_training(spec: str) -> InputError:
    return InputError(
        f"Only the backbone of {spec} is pretrained. Give --weights, or train it with `otx-opt run --mode train`."
    )


def _give_classes(network: Network, family: Family, classes: int) -> None:
    """Keeps every tensor that still fits."""
    if network.architecture["classes"] == classes:
        return
    network.architecture["classes"] = classes
    trained, network.module = network.torch_module.state_dict(), family.build(network.architecture)
    fresh = network.module.state_dict()
    fitting = {key: tensor for key, tensor in trained.items() if key in fresh and fresh[key].shape == tensor.shape}
    network.module.load_state_dict(fitting, strict=False)
    changed = trained.keys() & fresh.keys() - fitting.keys()
    network.untrained = sorted({key.rpartition(".")[0] for key in changed})
