"""A module as a torch.fx graph that shares its layers."""

import inspect
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from otx_opt.errors import InputError, first_line
from otx_opt.network.edits import FusedNorm

# Libraries extend these, and they should stay one node each.
_WHOLE = nn.modules.conv._ConvNd | nn.modules.batchnorm._BatchNorm | nn.Linear | nn.LayerNorm | nn.GroupNorm | FusedNorm


def is_whole(layer: nn.Module) -> bool:
    return isinstance(layer, _WHOLE)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return is_whole(module) or super().is_leaf_module(module, name)


def trace(module: nn.Module, fixed_arguments: Mapping[str, Any]) -> fx.GraphModule:
    tracer, (_, *others) = _Tracer(), list(inspect.signature(type(module).forward).parameters.values())[1:]
    # fx would take these for tensors, and so follow the wrong side of `if mask is None`.
    defaults = {each.name: each.default for each in others if isinstance(each.default, bool | int | float | str | None)}
    fixed_arguments = defaults | dict(fixed_arguments)
    try:
        graph = tracer.trace(module.eval(), dict(fixed_arguments) or None)
    except Exception as error:  # whatever the user's forward() raises
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if not each.filename.startswith((*torch.__path__, __file__))] or frames
        place = f"{Path(own[-1].filename).name}, line {own[-1].lineno}: `{own[-1].line}`"
        raise InputError(
            f"torch.fx cannot trace {tracer.scope.module_path or type(module).__name__} ({place}): "
            f'{first_line(error).rstrip(".")}. Set style = "module", or fix the arguments of forward() with cf_args.'
        ) from error
    # Callers pass the images alone, so the other arguments become constants.
    for node in [node for node in graph.nodes if node.op == "placeholder"][1:]:
        name = str(node.target).removesuffix("_1")
        if name in fixed_arguments:
            node.args = (fixed_arguments[name],)
    return fx.GraphModule(module, graph)
