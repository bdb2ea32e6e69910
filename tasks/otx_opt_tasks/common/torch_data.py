"""The user's own torch datasets."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from otx_opt import DatasetItemEntity, InputError, first_line, subset_named


def read_pairs(
    source: Any, target_of: Callable[[Any, int], Any], pair: str
) -> tuple[list[DatasetItemEntity], list[str] | None]:
    """The items of one dataset, or of a mapping of them by split, and the class names that they give."""
    by_name = source if isinstance(source, Mapping) else {"train": source}
    items, names = [], None
    for name, dataset in by_name.items():
        subset = subset_named(name)
        if subset is None:
            raise InputError(f"Unknown split '{name}'. Valid: train, val, test.")
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise InputError(
                f"The {name} data is a {type(dataset).__name__}. Valid: a folder, or a dataset with len() "
                "and indexing. Of a DataLoader, pass its .dataset."
            )
        if not len(dataset):
            raise InputError(f"The {name} dataset is empty.")
        classes = [str(each) for each in getattr(dataset, "classes", ())]
        if names and classes and classes != names:
            raise InputError(f"The {name} dataset has other classes than the one before it, so its indices differ.")
        names = classes or names
        for index in range(len(dataset)):
            try:
                target = target_of(dataset, index)
            except (IndexError, KeyError, TypeError, ValueError, RuntimeError) as error:
                raise InputError(f"Item {index} of the dataset is not an {pair} pair: {first_line(error)}.") from error
            items.append(DatasetItemEntity(partial(_image_at, dataset, index), target, subset))
    return items, names


def _image_at(dataset: Any, index: int) -> Any:
    return item[0] if isinstance(item := dataset[index], tuple | list) else item
