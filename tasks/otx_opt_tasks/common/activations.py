"""A model's last step, which is undone to reach its logits, and the way back."""

import re

from torch import Tensor, nn

from otx_opt import Network

_LEAST_CHANCE = 1e-30
_ONLY_MOVING = re.compile("Upsample|View|Reshape|Squeeze|Unsqueeze|Permute|Clone|Slice|Select|ToCopy")


def last_activation(outputs: Tensor) -> str | None:
    """Sigmoid or Softmax, if autograd's record shows that these outputs come from one."""
    step = outputs.grad_fn
    while step and _ONLY_MOVING.match(step.name()):
        step = step.next_functions[0][0]
    return found[0] if step and (found := re.match("Sigmoid|Softmax", step.name())) else None


def with_activation(network: Network, logits: Tensor) -> Tensor:
    match network.architecture.get("last_step"):
        case "softmax":
            return logits.softmax(1)
        case "sigmoid":
            return logits.sigmoid()
        case "argmax":
            return logits.argmax(1)
    return logits


def without_activation(network: Network, given: Tensor) -> Tensor:
    match network.architecture.get("last_step"):
        case "softmax":
            return given.float().clamp_min(_LEAST_CHANCE).log()
        case "sigmoid":
            return given.float().logit(1e-7)
        case "argmax":
            assert network.label_schema
            winners = given.long()[:, 0] if given.ndim in (2, 4) else given.long()
            return nn.functional.one_hot(winners, len(network.label_schema.labels)).movedim(-1, 1).float()
    return given.float()
