"""Statistics of weights and activations, streamed over training images."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import Field

from otx_opt.entities.schema import Options
from otx_opt.entities.selectors import refuse_unmatched
from otx_opt.errors import InputError
from otx_opt.modifiers.base import Pass

if TYPE_CHECKING:
    from torch import Tensor

    from otx_opt.job.job import Job
    from otx_opt.modifiers.passes.nodes import Node

Kind = Literal[
    "record", "variance_online", "variance_precise", "range_n_sigma", "range_min_max", "range_quantile", "abs_mean"
]
_SAMPLED_VALUES = 2**16
_FEWEST_ROWS, _WIDEST_SAMPLE = 512, 4096
_RECORDED_VALUES = 256


class Statistic(Options):
    dims: Literal["all"] | list[int] = "all"
    """The axes to reduce. An activation's batch always is."""
    abs: bool = False
    quantile: float = Field(0.975, ge=0, le=1)
    num_sigma: float = Field(3, gt=0)


class Stream:
    """One statistic of one tensor, in fixed memory. Quantiles of activations come from an even sample."""

    def __init__(self, kind: Kind, options: Statistic, batches: int | None) -> None:
        """Without `batches`, it gets one tensor, and keeps it whole."""
        self._kind, self._options, self._batches = kind, options, batches
        self._random, self._sample = np.random.default_rng(0), list[np.ndarray]()
        self._count = self._seen = 0
        self._mean: Any = 0.0
        self._squares: Any = 0.0
        self._least: Any = np.inf
        self._most: Any = -np.inf

    def add(self, values: np.ndarray) -> None:
        rows = self._rows(np.abs(values) if self._options.abs or self._kind == "abs_mean" else values)
        if self._kind in ("range_quantile", "record"):
            self._keep_some(rows)
        elif self._kind == "range_min_max":
            self._least, self._most = np.minimum(self._least, rows.min(0)), np.maximum(self._most, rows.max(0))
        else:
            # Chan's formula, which loses no precision to a large mean.
            shift, share = rows.mean(0, np.float64) - self._mean, len(rows) / (self._count + len(rows))
            self._squares += len(rows) * rows.var(0, np.float64) + shift**2 * self._count * share
            self._mean += shift * share
        self._count += len(rows)

    def result(self) -> dict[str, Any]:
        variance = self._squares / max(self._count - 1, 1)
        if self._kind == "record":
            values = np.concatenate(self._sample).flatten()
            found = {"sample": values[:: math.ceil(len(values) / _RECORDED_VALUES)]}
        elif self._kind == "abs_mean":
            found = {"abs_mean": self._mean}
        elif self._kind.startswith("variance"):
            found = {"mean": self._mean, "variance": variance}
        else:
            least, most = self._least, self._most
            if self._kind == "range_quantile":
                shares = sorted((self._options.quantile, 1 - self._options.quantile))
                least, most = np.quantile(np.concatenate(self._sample), shares, axis=0)
            elif self._kind == "range_n_sigma":
                least, most = (self._mean + sign * self._options.num_sigma * variance**0.5 for sign in (-1, 1))
            found = {"min": least, "max": most, "range": most - least}
        return {key: np.asarray(value).tolist() for key, value in found.items()} | {"count": self._count}

    def _keep_some(self, rows: np.ndarray) -> None:
        if not self._batches:
            self._sample.append(rows)
            return
        if rows[0].size > _WIDEST_SAMPLE:
            raise InputError(
                f"{self._kind}: dims leaves {rows[0].size:,} values apart, and the limit is {_WIDEST_SAMPLE:,}."
            )
        # Each batch gets its share of a fixed number of rows, which may be none.
        total, self._seen = max(_SAMPLED_VALUES // rows[0].size, _FEWEST_ROWS), self._seen + 1
        wanted = math.ceil(total * self._seen / self._batches) - math.ceil(total * (self._seen - 1) / self._batches)
        self._sample.append(rows if wanted >= len(rows) else rows[self._random.integers(len(rows), size=wanted)])

    def _rows(self, values: np.ndarray) -> np.ndarray:
        dims = self._options.dims
        if dims != "all" and not all(-values.ndim <= axis < values.ndim for axis in dims):
            raise InputError(f"{self._kind}: dims is {dims}, and a tensor here has the shape {list(values.shape)}.")
        axes = (
            range(values.ndim)
            if dims == "all"
            else {axis % values.ndim for axis in [*dims, *[0] * bool(self._batches)]}
        )
        moved = np.moveaxis(values, sorted(axes), range(len(axes)))
        return moved.reshape(-1, *moved.shape[len(axes) :])


class ProfileStatistics(Pass):
    """Its results become the nodes' `software` metadata."""

    by: Literal["type", "name"] = "type"
    target_weight_nodes: list[str] = Field(default_factory=list)
    target_activation_nodes: list[str] = Field(default_factory=list)
    weight_statistics: dict[Kind, Statistic] = Field(default_factory=dict)
    activation_statistics: dict[Kind, Statistic] = Field(default_factory=dict)
    num_samples: int = Field(32, ge=1, le=_SAMPLED_VALUES)
    profile_output_activation: bool = False

    def check(self, job: Job) -> None:
        super().check(job)
        nodes = self.nodes(job)
        for targets, pool in (
            (self.target_weight_nodes, [node for node in nodes if node.parameters]),
            (self.target_activation_nodes, nodes),
        ):
            unmatched = [target for target in targets if not any(self._is_among(node, [target]) for node in pool)]
            valid = dict.fromkeys(node.operation if self.by == "type" else node.name for node in pool)
            refuse_unmatched(f"node {self.by}", unmatched, valid)

    def apply(self, job: Job) -> None:
        import torch

        from otx_opt.modifiers.passes.nodes import watch_nodes

        network, count = job.network, min(self.num_samples, len(job.data.splits.train))
        streams: dict[tuple[str, str, Kind], Stream] = {}
        shapes: dict[tuple[str, str], object] = {}

        def add(node: Node, operand: str, values: Tensor, batches: int | None) -> None:
            if (
                shapes.setdefault((node.name, operand), values.shape) != values.shape
            ):  # one layer, called in several places
                operand += "_" + "x".join(map(str, values.shape))
            for kind, options in (self.activation_statistics if batches else self.weight_statistics).items():
                if (node.name, operand, kind) not in streams:
                    streams[node.name, operand, kind] = Stream(kind, options, batches)
                streams[node.name, operand, kind].add(values.detach().float().numpy())

        def watch(node: Node, inputs: list[Tensor], output: Tensor) -> None:
            if self._is_among(node, self.target_activation_nodes):
                for number, values in enumerate(inputs):
                    add(node, f"data_in_{number}", values, count)
                if self.profile_output_activation:
                    add(node, "data_out_0", output, count)

        for node in self.nodes(job):
            for name in node.parameters if self._is_among(node, self.target_weight_nodes) else ():
                add(node, name, network.module.get_parameter(f"{node.layer}.{name}"), None)
        if self.activation_statistics:
            images = job.data.training_inputs(count, network.preprocessing, "Profiling statistics")
            watch_nodes(network, self, map(torch.from_numpy, images), watch)
        for (name, operand, kind), stream in streams.items():
            network.statistics.setdefault(name, {}).setdefault(operand, {})[kind] = stream.result()

    def _is_among(self, node: Node, targets: list[str]) -> bool:
        return node.operation in targets if self.by == "type" else any(map(node.is_named, targets))
