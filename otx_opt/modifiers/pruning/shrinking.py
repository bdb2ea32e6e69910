"""Makes smaller networks from the job's own: ranks, plans, cuts, and repairs the damage without training."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import openvino as ov
import torch
from torch import Tensor, nn

from otx_opt.data.images import open_picture
from otx_opt.data.loader import View
from otx_opt.deploy.timing import profile_interleaved
from otx_opt.errors import InputError, first_line
from otx_opt.modifiers.pruning.blocks import find_blocks, remove_blocks
from otx_opt.modifiers.pruning.groups import find_groups, remove_channels
from otx_opt.modifiers.pruning.importance import Ranking, rank_channels
from otx_opt.modifiers.pruning.planning import LatencyModel, Plan, make_plans
from otx_opt.modifiers.pruning.refit import LeastSquares, can_refit, refit
from otx_opt.modifiers.pruning.walk import Walk
from otx_opt.network.head import Head, watching_head
from otx_opt.network.network import Network
from otx_opt.search.job import Job

if TYPE_CHECKING:
    from otx_opt.modifiers.pruning import PruningSearch

_BATCH = 8
_FEWEST_IMAGES = 48
_ACTIVATION_BYTES = 1.2e9
# Of the time limit, what one pass of the original over the least-squares images may take.
_PASS_SHARE = 0.012


class Shrinker:
    def __init__(self, job: Job, options: PruningSearch) -> None:
        self._job, self._options = job, options
        self._start = job.network.cloned("start")
        self._start.torch_module.to(memory_format=torch.channels_last)
        self._groups, self.skipped = find_groups(self._start)
        self.plans = [Plan({})]
        """Ever smaller networks. A level is an index into these."""

    def smaller_sizes(self) -> list[tuple[int, int]]:
        """Steps of 32 pixels, a backbone's total stride, or of an eighth for small inputs."""
        height, width = self._start.preprocessing.input_size
        if isinstance(open_picture(self._job.splits.train[0].media), np.ndarray):
            self._job.control.note("The input size stays, because the images came as ready tensors.")
            return []
        step = 32 if height > 128 else max(height // 8, 1)
        sides = range((height - 1) // step * step, height // 4, -step)
        sizes = [(side, max(round(side * width / height), 1)) for side in sides]
        try:
            for size in sizes[:1]:
                self.resized("trial", size).output_shape()
        except InputError:
            self._job.control.note("The input size stays, because this model takes no other.")
            return []
        return sizes

    def plan(self, graph: ov.Model) -> bool:
        """Fills `plans` from the time that each layer takes in `graph`. Says whether there are any."""
        if not self._groups:
            return False
        module, remember = self._start.torch_module, self._job.workspace.remember
        kernel_times = remember("kernel-times", lambda: profile_interleaved([graph], 2)[0])
        stored = remember("channel-ranking", self._rank)
        self._rankings = {name: Ranking(torch.tensor(order), np.array(harm)) for name, (order, harm) in stored.items()}
        blocks = find_blocks(self._start, self._groups) if self._options.remove_blocks else {}
        latency = LatencyModel(module, self._groups, kernel_times)
        self.plans = make_plans(self._groups, self._rankings, blocks, latency, self._options.alignment)
        return len(self.plans) > 1

    def describe(self, level: int) -> str:
        plan, sizes = self.plans[level], {group.name: group.size for group in self._groups}
        removed = sum(sizes[name] - width for name, width in plan.widths.items())
        parts = [f"{removed} of {sum(sizes.values())} channels pruned"] if removed else []
        parts += [f"block {block} removed" for block in plan.removed_blocks]
        return ", ".join(parts)

    def resized(self, name: str, size: tuple[int, int]) -> Network:
        network = self._start.cloned(
            name, preprocessing=self._start.preprocessing.model_copy(update={"input_size": size})
        )
        if size != self._start.preprocessing.input_size:
            network.add_method("INPUT_RESOLUTION")
        return network

    def shrink(self, name: str, size: tuple[int, int], level: int) -> Network:
        network, plan = self.resized(name, size), self.plans[level]
        if level:
            removed = {group: self._rankings[group].order[width:] for group, width in plan.widths.items()}
            kept = remove_channels(network, self._groups, removed)
            remove_blocks(network, plan.removed_blocks)
            if (features := kept.get((Head(network).name, True))) is not None:
                network.features = features.tolist()
            if self._can_walk:
                batches = [_render(batch, network).bfloat16() for batch in self._views(0, self._images)]
                step = partial(self._job.control.step, "Refitting layers")
                refit(network.torch_module, self._start.torch_module, kept, batches, step)
        self._fit_head(network)
        return network

    @cached_property
    def _images(self) -> int:
        sizes = [self._start.example_input().numel()]
        watchers = [
            layer.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
            for layer in self._start.torch_module.modules()
            if isinstance(layer, nn.Conv2d | nn.Linear)
        ]
        self._start.output_shape()
        for watcher in watchers:
            watcher.remove()
        # Two models, each with a layer's input and a shortcut, at two bytes a value.
        fit_in_memory = _ACTIVATION_BYTES / (8 * max(sizes))
        fit_in_time = _PASS_SHARE * self._job.control.time_limit / (self._job.gate.baseline.latency_ms / 1000)
        images = min(self._options.most_images, max(min(fit_in_memory, fit_in_time), _FEWEST_IMAGES))
        return int(images // _BATCH) * _BATCH

    @cached_property
    def _can_walk(self) -> bool:
        try:
            Walk(self._start.torch_module, [self._start.example_input(_BATCH)])
        except Exception as error:  # torch.export raises many kinds
            self._job.control.note(f"Only the last layer is refitted, because torch.export fails: {first_line(error)}")
            return False
        return True

    def _views(self, start: int, count: int) -> Iterator[list[View]]:
        """Batches of random crops. They are those that distillation begins with, so the teacher sees each once."""
        items, seed, smallest = self._job.splits.train, self._job.options.job.seed, self._options.distil.smallest_crop
        for first in range(start, start + count, _BATCH):
            places = (divmod(number, len(items)) for number in range(first, first + _BATCH))
            yield [View(items[index], (seed, crops, index), smallest, flip=True) for crops, index in places]

    def _rank(self) -> dict[str, tuple[list[int], list[float]]]:
        count = max(self._images // (3 * _BATCH), 3)

        def batches(part: int) -> Iterator[Tensor]:
            views = self._views(part * count * _BATCH, count * _BATCH)
            return (_render(batch, self._start) for batch in self._job.control.track("Ranking channels", views, count))

        loss = partial(self._job.problem.distillation_loss, temperature=self._options.distil.temperature)
        rankings = rank_channels(self._start.torch_module, self._groups, self._options.importance, loss, batches)
        return {name: (ranking.order.tolist(), ranking.harm.tolist()) for name, ranking in rankings.items()}

    @torch.no_grad()
    def _fit_head(self, network: Network) -> None:
        """Fits the last layer to the original's outputs. It has one row per image, so it gets more images."""
        with watching_head(network) as head:
            if not head.gives_outputs or not can_refit(head.layer):
                return
            fit, count = LeastSquares(head.layer), 2 * self._images
            for batch in self._job.control.track("Refitting the head", self._views(0, count), count // _BATCH):
                wanted = torch.from_numpy(self._job.teacher.answers(batch).outputs)
                errors = wanted - network.torch_module(_render(batch, network))
                fit.add(head.inputs, errors.view(head.outputs.shape), most_rows=errors.numel())
            fit.apply()


def _render(batch: list[View], network: Network) -> Tensor:
    images = torch.from_numpy(np.stack([view.render(network.preprocessing) for view in batch]))
    return images.contiguous(memory_format=torch.channels_last)
