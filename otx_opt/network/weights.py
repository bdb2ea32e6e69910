"""Fitting stored tensors to a module."""

import re
from collections import OrderedDict
from typing import Any

from torch import nn

from otx_opt.errors import InputError, some_of
from otx_opt.network.weight_files import State

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_forward_module|_(checkpoint|fsdp)_wrapped_module)\.")
# What profilers, averagers and losses leave among a model's tensors.
_BYSTANDERS = re.compile(r"(^|\.)(total_ops|total_params|n_averaged|__\w+__)$|^(criterion|loss)\w*\.")
_FEW_MISFITS = 6
_PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\.original([01])$")


def without_prefix(state: State, module: nn.Module, source: object) -> State:
    """The tensors under the names that `module` has for them, whatever wrapped either as they were saved."""
    wanted = {_WRAPPERS.sub("", key): key for key in module.state_dict()}
    if len(wanted) < len(module.state_dict()):  # it has a part that is really called `module`
        return state
    state = {_WRAPPERS.sub("", key): tensor for key, tensor in state.items()}
    prefixes = {".".join(key.split(".")[:depth]) + "." for key in state for depth in (1, 2, 3)} | {""}
    matches = {prefix: sum(prefix + key in state for key in wanted) for prefix in prefixes}
    most = max(matches.values())
    best = sorted(prefix for prefix, count in matches.items() if count == most)
    if best[0] and len(best) > 1:
        raise InputError(f"{source} holds this model more than once, under {some_of(best)} Save just one.")
    if not most:  # the module is the wrapper
        owner = min(wanted, default="").partition(".")[0]
        inner = {key.removeprefix(f"{owner}."): name for key, name in wanted.items()}
        wanted = inner if inner.keys() & state.keys() else wanted
    state = {key.removeprefix(best[0]): tensor for key, tensor in state.items() if key.startswith(best[0])}
    state = _multiplied_out(state, set(wanted))
    return {wanted.get(key, key): each for key, each in state.items() if key in wanted or not _BYSTANDERS.search(key)}


def _multiplied_out(state: State, wanted: set[str]) -> State:
    """Pruning masks and weight norms store a weight as two tensors."""
    state = {
        key if key in wanted else _PARAMETRIZED.sub(lambda found: f"{found[1]}_{'gv'[int(found[2])]}", key): tensor
        for key, tensor in state.items()
    }
    for key in wanted - state.keys():
        if {f"{key}_orig", f"{key}_mask"} <= state.keys():
            state[key] = state.pop(f"{key}_orig") * state.pop(f"{key}_mask")
        elif {f"{key}_g", f"{key}_v"} <= state.keys():
            length, direction = state.pop(f"{key}_g"), state.pop(f"{key}_v")
            state[key] = length * direction / direction.square().sum_to_size(length.shape).sqrt()
    return state


class Misfit(InputError):
    """`likeness` is the share of tensors whose names the weights and the model have in common."""

    about = "weights"

    def __init__(self, source: object, how: str, likeness: float = 0) -> None:
        super().__init__(f"The weights in {source} do not fit the model. {how}")
        self.likeness = likeness


def load_weights(module: nn.Module, state: State, source: object) -> None:
    """Loads every tensor, or names those that do not fit. No layer is ever left random."""
    own = module.state_dict(keep_vars=True)
    # safetensors stores a shared tensor under one of its names.
    supplied = {id(tensor) for key, tensor in own.items() if key in state}
    missing = [key for key, tensor in own.items() if id(tensor) not in supplied and "num_batches_tracked" not in key]
    unused = [key for key in state if key not in own and key not in dict(module.named_buffers())]
    misshapen = [
        f"{key} is {list(state[key].shape)} and must be {list(tensor.shape)}"
        for key, tensor in own.items()
        if key in state and state[key].shape != tensor.shape
    ]
    problems = [
        f"{len(names)} {what} ({some_of(names, 3)})"
        for what, names in (
            ("missing", missing),
            ("not in the model", unused),
            ("of another shape", misshapen),
        )
        if names
    ]
    if problems:
        advice = (
            "Most others fit, so a layer was probably replaced. Give the model's own code as "
            "python:package.module:function, or export it to ONNX."
            if missing and unused and len(missing + misshapen) <= _FEW_MISFITS < len(own) / 2
            else "Name the architecture that they were trained with."
        )
        raise Misfit(
            source, f"Tensors: {'; '.join(problems)}. {advice}", len(own.keys() & state) / len(own.keys() | state)
        )
    # Some modules read their version from this, and take tensors without it for those of an old one.
    versioned: Any = OrderedDict(state)
    versioned._metadata = getattr(own, "_metadata", None)
    module.load_state_dict(versioned, strict=False)
