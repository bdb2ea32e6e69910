"""The layers that give one output per class."""

from collections.abc import Mapping

from torch import Tensor, nn


def _layers(module: nn.Module) -> dict[str, nn.Linear | nn.Conv2d]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}


def last_head(module: nn.Module) -> dict[str, int]:
    """The head's name and size. timm names its heads, though not always both of a distilled model."""
    layers = _layers(module)
    named = getattr(module, "pretrained_cfg", {}).get("classifier") or ()
    names = [name for name in ([named] if isinstance(named, str) else named) if name in layers]
    both = module.get_classifier() if names and hasattr(module, "get_classifier") else None  # type: ignore[operator]
    if isinstance(both, tuple):
        lasts = [layer for each in both for layer in [*_layers(each).values()][-1:]]
        names = [name for name, layer in layers.items() if layer in lasts]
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


def with_head_in_place(state: dict[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
    """People replace a head by Sequential(Dropout, Linear), or the reverse, and its tensors then have other names."""
    own, (name, *others) = module.state_dict(), list(last_head(module)) or [""]
    strays = {key.rpartition(".")[0] for key in state if key not in own}
    if not name or others or f"{name}.weight" in state or len(strays) != 1:
        return state
    stray, shape = strays.pop(), own[f"{name}.weight"].shape
    is_related = stray.startswith(name.partition(".")[0]) and f"{stray}.weight" in state
    if not is_related or state[f"{stray}.weight"].shape[1:] != shape[1:]:
        return state
    return {key if key in own else name + key.removeprefix(stray): tensor for key, tensor in state.items()}
