"""The layers that give one output per class."""

from collections.abc import Mapping

from torch import Tensor, nn


def _layers(module: nn.Module) -> dict[str, nn.Linear | nn.Conv2d]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}


def last_head(module: nn.Module) -> dict[str, int]:
    """The head's name and size. timm names its heads, of which a distilled model has two."""
    layers = _layers(module)
    named = getattr(module, "pretrained_cfg", {}).get("classifier") or ()
    names = [name for name in ([named] if isinstance(named, str) else named) if name in layers]
    return {name: len(layers[name].weight) for name in names or list(layers)[-1:]}


def head_sizes_in(state: Mapping[str, Tensor], module: nn.Module) -> dict[str, int]:
    """The heads that `state` has in another size."""
    stored = {name: state.get(f"{name}.weight") for name in last_head(module)}
    return {
        name: len(weight)
        for name, weight in stored.items()
        if weight is not None and len(weight) != last_head(module)[name]
    }


def resize_heads(module: nn.Module, sizes: Mapping[str, int]) -> None:
    """The layers start afresh."""
    for name, size in sizes.items():
        layer = _layers(module)[name]
        setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", size)
        for parameter in layer.parameters():
            parameter.data = parameter.new_empty(size, *parameter.shape[1:])
        layer.reset_parameters()
        if hasattr(module, "num_classes"):
            module.num_classes = size  # type: ignore[assignment]
