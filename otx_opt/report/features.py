"""What each task declares that it supports."""

from collections.abc import Mapping
from typing import get_args

from otx_opt.task.problem import Feature, Problem


def feature_table(tasks: Mapping[str, type[Problem]]) -> str:
    """In Markdown, which also reads well in a terminal."""
    rows = [["Task", *(each.capitalize() for each in get_args(Feature)), "Datasets", "Export"]]
    for name, task in tasks.items():
        features = ["yes" if each in task.features else "no" for each in get_args(Feature)]
        rows.append([name, *features, ", ".join(task.dataset_layouts), ", ".join(task.export_formats)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in rows)
