"""From whatever a classifier's forward() returns to a logit for each class."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from otx_opt import InputError, Network, some_of
from otx_opt_tasks.classification.models.heads import last_head
from otx_opt_tasks.common.activations import last_activation

_NAMES = ("logits", "logit", "out", "output", "scores", "pred", "preds", "predictions", "probs", "probabilities")


def giving_logits(module: nn.Module, architecture: dict[str, Any]) -> nn.Module:
    """By a hook, so that its tensors keep their names. The hook reads what `notice_single_output` finds later."""
    module.register_forward_hook(partial(_as_logits, architecture))
    return module


def notice_single_output(network: Network) -> None:
    """One call shows whether the model has a single output, and whether that is a chance."""
    if [*last_head(network.module).values()][-1:] != [1]:
        return
    given: list[Any] = []
    with network.module.register_forward_hook(lambda *call: given.append(call[2]), prepend=True), torch.enable_grad():
        network.module(network.example_input().requires_grad_())
    if (scores := _scores_in(network.module, given[0])).numel() == 1:
        network.architecture |= {"is_single": True, "gives_chance": last_activation(scores) == "Sigmoid"}


def with_first_class(logits: Tensor) -> Tensor:
    """A single logit is that of the second class, against 0 for the first."""
    return nn.functional.pad(logits, (1, 0)) if logits.ndim == 2 and int(logits.shape[1]) == 1 else logits


def _as_logits(architecture: dict[str, Any], module: nn.Module, _inputs: object, outputs: Any) -> Any:
    if isinstance(outputs, torch.fx.Proxy):  # it is being traced as a part of another model, and has no shape
        return outputs
    scores = _scores_in(module, outputs)
    if scores.ndim < 2:  # squeezed
        scores = scores.reshape(-1, [*last_head(module).values()][-1])
    elif scores.ndim == 4 and int(scores.shape[2]) == int(scores.shape[3]) == 1:
        scores = scores.flatten(1)
    if architecture.get("gives_chance"):
        chances = scores.float().clamp(1e-7, 1 - 1e-7)
        scores = chances.log() - (1 - chances).log()
    return with_first_class(scores)


def _scores_in(module: nn.Module, outputs: Any) -> Tensor:
    if isinstance(outputs, Tensor):
        return outputs
    named = outputs._asdict() if hasattr(outputs, "_asdict") else getattr(outputs, "__dict__", {})
    parts = outputs if isinstance(outputs, Mapping) else named or dict(enumerate(outputs or ()))
    if known := [name for name in _NAMES if isinstance(parts.get(name), Tensor)]:
        return parts[known[0]]
    rows = {key: each for key, each in parts.items() if isinstance(each, Tensor) and each.ndim == 2}
    widths = {int(each.shape[1]) for each in rows.values()}
    # Features are what a linear layer makes another of the outputs from.
    layers = [each for each in module.modules() if isinstance(each, nn.Linear)]
    features = {each.in_features for each in layers if each.out_features in widths - {each.in_features}}
    found = [each for each in rows.values() if int(each.shape[1]) not in features]
    if len(parts) == 1 or (not found and 0 in parts):
        return _scores_in(module, next(iter(parts.values())))
    if not found or (len(found) > 1 and isinstance(outputs, Mapping)):
        raise InputError(
            f"The model returns {some_of(parts) or 'nothing'}, and it is unclear which of that is the classes' scores. "
            "Return those alone, or under the key `logits`."
        )
    return found[0]
