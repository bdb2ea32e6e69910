"""The float weights of several candidates in one small file."""

import hashlib
import io
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from otx_opt.network.storage import has_module

State = dict[str, Any]
CANDIDATE_WEIGHTS = "candidates/weights.pth"


def compact_weights(states: Iterable[tuple[str, State]]) -> bytes:
    """Filters and matrices go in 16 bits, far finer than INT8. A tensor that candidates share is stored once."""
    known: dict[tuple[object, ...], Tensor] = {}

    def compact(tensor: Tensor) -> Tensor:
        if tensor.dtype == torch.float32 and tensor.ndim > 1 and _survives(tensor, half := tensor.half()):
            tensor = half
        return known.setdefault((tensor.dtype, tensor.shape, hashlib.sha256(tensor.numpy().tobytes()).digest()), tensor)

    torch.save({name: _with_tensors(state, compact) for name, state in states}, file := io.BytesIO())
    return file.getvalue()


def expanded(state: State) -> State:
    return _with_tensors(state, lambda tensor: tensor.float() if tensor.dtype == torch.float16 else tensor)


def _survives(tensor: Tensor, half: Tensor) -> bool:
    """A filter of tiny or huge values would not, and the norm after it may scale those back to any size."""
    return bool(((half - tensor).flatten(1).norm(dim=1) <= 1e-3 * tensor.flatten(1).norm(dim=1)).all())


def _with_tensors(state: State, change: Any) -> State:
    if not has_module(state):
        return state
    return state | {"state_dict": {key: change(tensor) for key, tensor in state["state_dict"].items()}}
