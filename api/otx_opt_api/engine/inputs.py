"""Opens what an order names, within its bounds."""

from pathlib import Path
from typing import Any

from otx_opt.errors import concerning
from otx_opt.plugins import TASKS
from otx_opt_api.engine.order import Order
from otx_opt_api.intake.confinement import (
    EXPORTED_SUFFIXES,
    check_images_inside,
    check_no_links_out,
    check_self_contained,
)


def names_in(order: Order, root: Path, own_folder: Path) -> dict[Path, str]:
    """What messages call each path."""
    names = {root: "the service's data", own_folder: "the job's folder", own_folder / "labels.txt": "Labels"}
    return names | {root / path: name for path, name in order.names.items()}


def open_data(order: Order, root: Path, own_folder: Path) -> dict[str, Any]:
    """The arguments `data`, `unlabelled` and `labels` of `optimize`."""
    labels = None
    if order.labels:
        (labels := own_folder / "labels.txt").write_text("\n".join(order.labels), encoding="utf-8")
    with concerning("data"):
        check_no_links_out(root / order.data, root / order.data_bounds)
        if unlabelled := root / order.unlabelled if order.unlabelled else None:
            check_no_links_out(unlabelled, root / str(order.unlabelled_bounds))
        if order.unlabelled == order.data:
            return {"data": None, "unlabelled": unlabelled, "labels": labels}
        check_images_inside(
            dataset := TASKS.load(order.task).read_dataset(root / order.data, labels), root / order.data_bounds
        )
    return {"data": dataset, "unlabelled": unlabelled, "labels": None}


def model_in(order: Order, root: Path) -> dict[str, Any]:
    """The arguments `model` and `weights`."""
    model = order.model_spec or root / str(order.model_path)
    if isinstance(model, Path) and model.suffix.lower() in EXPORTED_SUFFIXES:
        with concerning("model"):
            check_self_contained(model)
    return {"model": model, "weights": root / order.weights if order.weights else None}
