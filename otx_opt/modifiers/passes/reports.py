"""Passes that describe the model."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field

from otx_opt.modifiers.base import Pass
from otx_opt.modifiers.passes.files import OutputPath, as_table, output_file, write_text

if TYPE_CHECKING:
    from otx_opt.job.job import Job

logger = logging.getLogger("otx_opt")


def node_metadata(job: Job, options: Pass) -> dict[str, dict[str, Any]]:
    """By node: `common` is what the graph shows, and `software` what was profiled."""
    return {
        node.name: {
            "common": {key: value for key, value in asdict(node).items() if key != "name" and value is not None},
            "software": job.network.statistics.get(node.name, {}),
        }
        for node in options.nodes(job)
    }


def graph_text(job: Job, options: Pass) -> str:
    from otx_opt.network.simulation import graph_of

    nodes, module = options.nodes(job), job.network.module
    rows = [(each.name, each.operation, each.output_shape, f"{each.macs:,}") for each in nodes]
    parts = [
        as_table(("Node", "Operation", "Output", "MACs"), rows),
        f"Parameters: {sum(each.numel() for each in module.parameters()):,}\n"
        f"MACs: {sum(each.macs for each in nodes):,}\n",
        as_table(("Operation", "Nodes"), Counter(each.operation for each in nodes).most_common()),
        f"{graph_of(module, options.cf_args).graph}\n" if options.style == "graph" else "",
        f"{module}\n",
    ]
    return "\n".join(filter(None, parts))


class ReportGraph(Pass):
    file_name: OutputPath = "report_graph.txt"

    def apply(self, job: Job) -> None:
        write_text(output_file(job, self.file_name), graph_text(job, self))


class ReportNodeType(Pass):
    def apply(self, job: Job) -> None:
        rows = [(each.name, each.fx_op, each.mase_type, each.operation, each.dtype) for each in self.nodes(job)]
        _log(job, "report_node_type.txt", as_table(("Node", "Fx op", "Mase type", "Mase op", "Value type"), rows))


class ReportNodeShape(Pass):
    def apply(self, job: Job) -> None:
        rows = [(each.name, " ".join(map(str, each.input_shapes)), each.output_shape) for each in self.nodes(job)]
        _log(job, "report_node_shape.txt", as_table(("Node", "Inputs", "Output"), rows))


class ReportNodeMetaParam(Pass):
    which: list[Literal["all", "common", "software"]] = Field(default=["all"], min_length=1)
    save_path: OutputPath = "report"
    """A file or, without a suffix, a folder."""

    def apply(self, job: Job) -> None:
        rows = [
            (node, key, value)
            for node, groups in node_metadata(job, self).items()
            for key, value in _flat({name: each for name, each in groups.items() if {name, "all"} & {*self.which}})
        ]
        path = PurePosixPath(self.save_path)
        file = output_file(job, str(path if path.suffix else path / "node_meta_param.txt"))
        write_text(file, as_table(("Node", "Key", "Value"), rows))


class ReportSensitivity(Pass):
    """Each layer's error when it alone is in INT8, and its measured share of the FP32 latency."""

    needs_openvino: ClassVar[bool] = True

    num_samples: int = Field(16, ge=1, le=256)
    save_path: OutputPath = "sensitivity"
    """Without the suffixes .csv and .svg."""

    def apply(self, job: Job) -> None:
        from otx_opt.modifiers.passes.sensitivity import report_sensitivity

        report_sensitivity(job, self.num_samples, self.save_path)


def _log(job: Job, name: str, table: str) -> None:
    logger.info("\n%s", table.rstrip())
    write_text(output_file(job, name), table)


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(prefix + key, value)]
