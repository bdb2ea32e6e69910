"""The user's own datasets: torch's, Hugging Face's, and the loaders around them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from otx_opt import DatasetItemEntity, InputError, first_line, some_of, subset_named

_IMAGE_KEYS = ("pixel_values", "image", "img", "images", "input", "inputs", "x", "data")
LABEL_KEYS = ("label", "labels", "target", "targets", "class", "y", "fine_label")


class _Pairs:
    """Gives a dataset's samples as (image, target), whether they are tuples or mappings."""

    def __init__(self, name: str, source: Any, target_keys: Sequence[str]) -> None:
        # A loader's sampler may hold its part of a dataset that it shares with the other splits.
        is_loader = hasattr(source, "batch_sampler")
        self._dataset, self._target_keys = source.dataset if is_loader else source, target_keys
        if not (hasattr(self._dataset, "__getitem__") and hasattr(self._dataset, "__len__")):
            raise InputError(
                f"The {name} data is a {type(self._dataset).__name__}. Valid: a folder, or a dataset with len() and "
                "indexing, by itself or in a DataLoader. Of a stream, make a list."
            )
        sampler = getattr(source.batch_sampler, "sampler", source.sampler) if is_loader else None
        chosen = getattr(sampler, "indices", sampler if isinstance(sampler, list | range) else None)
        self._indices = range(len(self._dataset)) if chosen is None else sorted({*map(int, chosen)})

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        sample = self._dataset[self._indices[index]]
        if not isinstance(sample, Mapping):
            return tuple(sample[:2]) if isinstance(sample, tuple | list) else (sample,)
        image, target = (
            next((key for key in keys if key in sample), None) for keys in (_IMAGE_KEYS, self._target_keys)
        )
        if image is None or (target is None and self._target_keys):
            wanted = _IMAGE_KEYS if image is None else self._target_keys
            raise InputError(f"The dataset's samples have the keys {some_of(sample)}, and none of {some_of(wanted)}.")
        # A detector's target is the several keys of its sample.
        return sample[image], sample if target in (None, "boxes") else sample[target]

    @property
    def classes(self) -> list[str]:
        features = getattr(self._dataset, "features", None)
        described = (features[key] for key in self._target_keys if isinstance(features, Mapping) and key in features)
        return list(map(str, getattr(self._dataset, "classes", getattr(next(described, None), "names", ()))))


def read_pairs(
    source: Any, target_of: Callable[[Any, int], Any], pair: str, target_keys: Sequence[str] = LABEL_KEYS
) -> tuple[list[DatasetItemEntity], list[str] | None]:
    """The items of one dataset, or of a mapping of them by split, and the class names that they give."""
    by_name = source if isinstance(source, Mapping) else {"train": source}
    items, names = [], None
    for name, given in by_name.items():
        subset = subset_named(name)
        if subset is None:
            raise InputError(f"Unknown split '{name}'. Valid: train, val, test.")
        if not len(dataset := _Pairs(name, given, target_keys)):
            raise InputError(f"The {name} dataset is empty.")
        if names and dataset.classes and dataset.classes != names:
            raise InputError(f"The {name} dataset has other classes than the one before it, so its indices differ.")
        names = dataset.classes or names
        for index in range(len(dataset)):
            try:
                target = target_of(dataset, index)
            except (IndexError, KeyError, TypeError, ValueError, RuntimeError) as error:
                raise InputError(f"Item {index} of the dataset is not an {pair} pair: {first_line(error)}.") from error
            items.append(DatasetItemEntity(partial(_image_at, dataset, index), target, subset))
    return items, names


def _image_at(dataset: _Pairs, index: int) -> Any:
    return dataset[index][0]
