"""The last step that was cut from a file to reach its logits, and the way back."""

from torch import Tensor, nn

from otx_opt import Network

_LEAST_CHANCE = 1e-30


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
