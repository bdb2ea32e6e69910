"""MASE's `quantize`: number formats, simulated in float."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from otx_opt.entities.schema import Options
from otx_opt.entities.selectors import check_pattern, finds, refuse_unmatched
from otx_opt.errors import InputError, some_of
from otx_opt.modifiers.base import Pass
from otx_opt.modifiers.passes.files import as_csv, output_file, write_text
from otx_opt.modifiers.passes.number_formats import formats_in

if TYPE_CHECKING:
    from otx_opt.job.job import Job
    from otx_opt.modifiers.passes.nodes import Node
    from otx_opt.network.simulation import Simulated

OPERATIONS = (
    *("linear", "conv1d", "conv2d", "convtranspose2d", "matmul", "bmm", "add", "sub", "mul"),
    *("relu", "selu", "gelu", "tanh", "softsign", "softplus"),
    *("batch_norm2d", "layer_norm", "group_norm", "instance_norm2d", "rms_norm"),
)
_TABLE = ("Ori name", "New name", "MASE_TYPE", "Mase_OP", "Original type", "Quantized type", "Changed")


class Selection(Options):
    select: str = Field(max_length=500)
    config: dict[str, Any]


class SimulateFormats(Pass):
    changes_structure: ClassVar[bool] = True

    by: Literal["type", "name", "regex_name"] = "type"
    selectors: list[Selection] = Field(default_factory=list)
    """A node takes the first that matches it."""
    default: dict[str, Any] = Field(default_factory=dict)
    """For the other nodes."""

    @model_validator(mode="after")
    def _check_configs(self) -> Self:
        for title, config in [("default", self.default), *((each.select, each.config) for each in self.selectors)]:
            try:
                formats_in(config, f"{title}.config.")
            except InputError as error:
                raise ValueError(str(error).rstrip(".")) from error
        for each in self.selectors if self.by == "regex_name" else ():
            check_pattern(each.select)
        return self

    def check(self, job: Job) -> None:
        super().check(job)
        nodes = [node for node in self.nodes(job) if node.operation in OPERATIONS]
        unmatched = [each.select for each in self.selectors if not any(self._matches(each, node) for node in nodes)]
        valid = dict.fromkeys(node.operation if self.by == "type" else node.name for node in nodes)
        refuse_unmatched("node type" if self.by == "type" else "node", unmatched, valid)
        if not any(map(self._config_of, nodes)):
            raise InputError(f"The quantize pass gives no node a format. Nodes that can take one: {some_of(valid)}.")

    def apply(self, job: Job) -> None:
        from otx_opt.modifiers.passes.nodes import changing

        nodes, entries = self.nodes(job), {}
        for node in nodes:
            if config := self._config_of(node):
                # A layer without parameters may be called in several places, which the graph tells apart.
                key, name = ("layer", node.layer) if node.parameters or self.style == "module" else ("node", node.name)
                entries[key, name] = {key: name, "operation": node.operation, "config": config}
        with changing(job) as network:
            data = {"cf_args": self.cf_args, "nodes": list(entries.values())}
            network.simulation.append({"type": "simulate_formats", "data": data})
        self._write_tables(job, nodes)

    @classmethod
    def simulate(cls, model: Simulated, data: dict[str, Any]) -> None:
        from otx_opt.modifiers.passes.rounding import simulate_formats

        simulate_formats(model, data)

    def _matches(self, selection: Selection, node: Node) -> bool:
        if self.by == "regex_name":
            return finds(f"^(?:{selection.select})$", node.name)
        return node.operation == selection.select if self.by == "type" else node.is_named(selection.select)

    def _config_of(self, node: Node) -> dict[str, Any] | None:
        config = next((each.config for each in self.selectors if self._matches(each, node)), self.default)
        formats = formats_in(config) if node.operation in OPERATIONS else {}
        has_operand = "data_in" in formats or formats.keys() & node.parameters or (node.macs and "weight" in formats)
        return config if has_operand else None

    def _write_tables(self, job: Job, nodes: list[Node]) -> None:
        rows, totals, changed = [], Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        for node in nodes:
            config = self._config_of(node)
            quantized = f"{node.target} ({config['name']})" if config else node.target
            rows.append((node.name, node.name, node.mase_type, node.operation, node.target, quantized, bool(config)))
            totals[node.target, node.operation] += 1
            changed[node.target, node.operation] += bool(config)
        counts = [(*key, total, changed[key], total - changed[key]) for key, total in totals.items()]
        write_text(output_file(job, "quantize/quantize_table.csv"), as_csv(_TABLE, rows))
        histogram = as_csv(("Original type", "OP", "Total", "Changed", "Unchanged"), counts)
        write_text(output_file(job, "quantize/quantize_histogram.csv"), histogram)
