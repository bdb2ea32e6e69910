"""Builds any image model as its library publishes it, with all the tensors that it gives."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from otx_opt import InputError, Network, one_or_all
from otx_opt_tasks.classification.models import families as classifiers
from otx_opt_tasks.common import sources
from otx_opt_tasks.common.exported import ModelFile, Reading, load_exported
from otx_opt_tasks.common.families import Architecture, Family, Loader, OwnCode, State, load_fitting
from otx_opt_tasks.common.hugging_face import Pretrained, import_transformers, stored_config


class Timm(Family):
    def names(self) -> list[str]:
        return sources.timm_names()

    def published(self, name: str, new_head: int | None) -> Network:
        return self._network({"name": name}, pretrained=True)

    def fitting(self, name: str, state: State, source: object) -> Network:
        """Weights without the last layer are those of a backbone."""
        last = self.build({"name": name}).pretrained_cfg["classifier"] or ""  # type: ignore[index]
        ending = f".{last if isinstance(last, str) else last[0]}.weight"
        classes = next((len(tensor) for key, tensor in state.items() if f".{key}".endswith(ending)), 0)
        load_fitting((network := self._network({"name": name, "classes": classes})).module, state, source)
        return network

    def build(self, architecture: Architecture) -> nn.Module:
        return self._network(architecture).module

    def _network(self, architecture: Architecture, *, pretrained: bool = False) -> Network:
        import timm

        sources.check_timm_name(name := architecture["name"])
        with sources.fetching(f"timm:{name}"):
            module = timm.create_model(name, pretrained=pretrained, num_classes=architecture.get("classes"))
        return Network(module, classifiers.timm_preprocessing(module), architecture)


class HuggingFace(Family):
    def published(self, name: str, new_head: int | None) -> Network:
        return self._network(name, None, f"hf:{name}")

    def fitting(self, name: str, state: State, source: object) -> Network:
        return self._network(name, state, source)

    def build(self, architecture: Architecture) -> nn.Module:
        config = stored_config(architecture["config"])
        return _own_class(config)._from_config(config)

    def _network(self, name: str, state: State | None, source: object) -> Network:
        found = Pretrained(name)
        module, missing = found.load(_own_class(found.config), state)
        if missing:
            raise InputError(f"{source} has no weights for {missing[0]}, which a {type(module).__name__} needs.")
        return found.network(module)


def _own_class(config: Any) -> Any:
    """The library's class that the model was saved from, or else its bare backbone."""
    transformers = import_transformers()
    found = getattr(transformers, str((config.architectures or [""])[0]), None)
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model else transformers.MODEL_MAPPING[type(config)]


def _giving_tensors(module: nn.Module, _architecture: object) -> nn.Module:
    """By a hook, so that its tensors keep their names."""
    module.register_forward_hook(_tensors_only)
    return module


def _tensors_only(_module: nn.Module, _inputs: object, outputs: Any) -> Any:
    if not (tensors := _tensors_in(outputs)):
        raise InputError(f"The model gives a {type(outputs).__name__} without any tensor.")
    return one_or_all(tensors)


def _tensors_in(outputs: Any) -> list[Tensor]:
    if isinstance(outputs, Mapping | tuple | list):
        parts = outputs.values() if isinstance(outputs, Mapping) else outputs
        return [tensor for part in parts for tensor in _tensors_in(part)]
    return [outputs.float()] if isinstance(outputs, Tensor) else []


def _all_outputs(file: ModelFile) -> Reading:
    if any(each.partial_shape.is_dynamic for each in file.graph.outputs):
        raise InputError(
            f"The shapes of {file.path}'s outputs depend on the image, so they cannot be compared with another "
            "model's. Export it without its last steps, such as NMS."
        )
    return Reading([each.node.input_value(0) for each in file.graph.outputs], file.graph.outputs)


LOADER = Loader(
    {
        "timm": Timm(),
        "torchvision": classifiers.Torchvision(),
        "hf": HuggingFace(),
        "python": OwnCode(classifiers.own_network),
    },
    _giving_tensors,
    partial(load_exported, task="generic", read=_all_outputs),
)
