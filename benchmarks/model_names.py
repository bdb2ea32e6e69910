"""Loads every listed model from random weights, and runs it once: python -m benchmarks.model_names DATA CASE...

timm's models are built without storage, on PyTorch's meta device, which checks every name and shape.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import segmentation_models_pytorch as smp
import timm
import torch
from torchvision import models

from benchmarks.harness import arguments, write_row
from otx_opt import InputError, Network, first_line
from otx_opt_tasks.classification.models import families as classifiers
from otx_opt_tasks.common.families import Family
from otx_opt_tasks.detection import models as detectors
from otx_opt_tasks.segmentation import models as segmenters

CLASSES = 7
Trials = Iterator[tuple[str, Callable[[], None]]]


def run_once(family: Family, name: str, build: Callable[[], torch.nn.Module], *, has_storage: bool = True) -> None:
    with nullcontext() if has_storage else torch.device("meta"), torch.no_grad():
        network: Network = family.fitting(name, dict(build().state_dict()), name)
        outputs = network.module.eval()(torch.zeros(network.preprocessing.input_shape))
    scores = outputs["out"] if isinstance(outputs, dict) else outputs
    assert isinstance(scores, list) or scores.shape[1] == CLASSES, f"it gives {list(scores.shape)}"


def timm_models() -> Trials:
    """Tags of one architecture that differ only in their weights count once."""
    configs = {name: timm.models.get_pretrained_cfg(name) for name in classifiers.Timm().names()}
    distinct = {
        (name.partition(".")[0], each and (each.input_size, not each.num_classes)): name
        for name, each in configs.items()
    }

    def trial(name: str) -> None:
        build = partial(timm.create_model, name, num_classes=CLASSES)
        try:
            run_once(classifiers.Timm(), name, build, has_storage=False)
        except Exception:  # some need real values
            run_once(classifiers.Timm(), name, build)

    return ((name, partial(trial, name)) for name in distinct.values())


def torchvision_models() -> Trials:
    for family in (classifiers.Torchvision(), detectors.Torchvision(), segmenters.Torchvision()):
        backbone = {} if isinstance(family, classifiers.Torchvision) else {"weights_backbone": None}
        for name in family.names():
            yield (
                name,
                partial(run_once, family, name, partial(models.get_model, name, num_classes=CLASSES, **backbone)),
            )


def smp_models() -> Trials:
    """Each decoder on one encoder, and each of the library's own encoders under one decoder."""
    pairs = [(decoder, "resnet18") for decoder in smp.MODEL_ARCHITECTURES_MAPPING if decoder != "dpt"]
    for decoder, encoder in pairs + [("fpn", encoder) for encoder in smp.encoders.get_encoder_names()]:
        build, name = partial(smp.create_model, decoder, encoder, None, classes=CLASSES), f"{decoder}:{encoder}"
        yield name, partial(run_once, segmenters.Smp(), name, build)


def main() -> None:
    cases = {"timm": timm_models, "torchvision": torchvision_models, "smp": smp_models}
    warnings.simplefilter("ignore")
    for case in arguments(cases).cases:
        count, refused, failed = 0, [], []
        for name, trial in cases[case]():
            count += 1
            try:
                trial()
            except Exception as error:
                print(f"{name}: {type(error).__name__}: {first_line(error)}", flush=True)
                (refused if type(error) is InputError else failed).append(f"`{name}`")
        write_row("names", [case, str(count), *(", ".join(each) or "none" for each in (refused, failed))])


if __name__ == "__main__":
    main()
