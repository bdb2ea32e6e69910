"""torchvision's standard datasets, by name."""

from pathlib import Path
from typing import Any

from otx_opt import InputError, first_line, unknown_name

_BY_FLAG = {"train": {"train": True}, "test": {"train": False}}
_TWO_SPLITS = {"train": {"split": "train"}, "test": {"split": "test"}}
_THREE_SPLITS = _TWO_SPLITS | {"val": {"split": "val"}}
_DATASETS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("CIFAR10", "CIFAR100", "FashionMNIST", "KMNIST", "MNIST"), _BY_FLAG),
    **dict.fromkeys(("Food101", "GTSRB", "STL10", "SVHN"), _TWO_SPLITS),
    **dict.fromkeys(("DTD", "Flowers102"), _THREE_SPLITS),
    "Imagenette": {"train": {"split": "train"}, "val": {"split": "val"}},
    "OxfordIIITPet": {"train": {"split": "trainval"}, "test": {"split": "test"}},
}


def named_dataset(name: str, root: Path, download: bool) -> dict[str, Any]:
    """By split. A published test split stays one, so it never steers a job."""
    import torchvision

    known = next((each for each in _DATASETS if each.lower() == name.lower()), None)
    if known is None:
        raise InputError(unknown_name("torchvision dataset", name, _DATASETS))
    try:
        kind = getattr(torchvision.datasets, known)
        return {split: kind(str(root), download=download, **options) for split, options in _DATASETS[known].items()}
    except (OSError, RuntimeError) as error:
        advice = f"Downloading failed: {first_line(error)}" if download else "--download fetches it."
        raise InputError(f"{root} does not hold {known}. {advice}") from error
