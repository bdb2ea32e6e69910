"""Finds the architecture that some weights are for. Models are built without storage, which takes a moment each."""

import time
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch

from otx_opt import Misfit, read_weights
from otx_opt_tasks.common.families import Family, State

_SECONDS_FOR_RELATIVES = 15


def fitting_specs(families: Mapping[str, Family], weights: Path) -> list[str]:
    """Of the usual models, or else of the relatives of the one that shares most tensors' names."""
    state = {key: tensor.to("meta") for key, tensor in read_weights(weights).items()}
    usual = [(kind, name) for kind, family in families.items() for name in family.usual_names()]
    likeness = {(kind, name): _likeness(families[kind], name, state) for kind, name in usual}
    if found := [f"{kind}:{name}" for (kind, name), share in likeness.items() if share > 1]:
        return found
    deadline = time.monotonic() + _SECONDS_FOR_RELATIVES
    for kind in families:
        nearest = max((each for each in usual if each[0] == kind), key=likeness.__getitem__, default=None)
        for name in families[kind].relatives(nearest[1]) if nearest and likeness[nearest] > 0.3 else ():
            if time.monotonic() < deadline and _likeness(families[kind], name, state) > 1:
                return [f"{kind}:{name}"]
    return []


def _likeness(family: Family, name: str, state: State) -> float:
    """2 if the weights fit, and at most 1 if they do not."""
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        try:
            family.fitting(name, state, name)
        except Misfit as misfit:
            return misfit.likeness
        except Exception:  # some models cannot be built without values
            return 0
    return 2
