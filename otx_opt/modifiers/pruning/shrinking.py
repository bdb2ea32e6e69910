"""Makes smaller networks from the job's own: ranks, plans, cuts, and repairs the damage without training."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from otx_opt.data.loader import View
from otx_opt.errors import InputError, first_line
from otx_opt.files import atomic_path, short_hash
from otx_opt.job.job import Job
from otx_opt.modifiers.pruning.blocks import find_blocks, remove_blocks
from otx_opt.modifiers.pruning.factoring import RankStudy, factor_layers, find_factorable
from otx_opt.modifiers.pruning.groups import find_groups, remove_channels
from otx_opt.modifiers.pruning.importance import ChannelStudy
from otx_opt.modifiers.pruning.least_squares import LayerFit, can_refit
from otx_opt.modifiers.pruning.planning import LatencyModel, Plan, make_plans
from otx_opt.modifiers.pruning.refit import Refit
from otx_opt.modifiers.pruning.sensitivity import Seen, observe
from otx_opt.modifiers.pruning.walk import Walk
from otx_opt.network.head import Head, watching_head
from otx_opt.network.network import Network
from otx_opt.network.resizing import closer_crop
from otx_opt.runtimes import timing
from otx_opt.runtimes.base import Deployment
from otx_opt.runtimes.openvino import layer_name

if TYPE_CHECKING:
    from otx_opt.modifiers.pruning import Pruning

_BATCH = 8
_FEWEST_IMAGES = 48
_PROFILES = 5
_STUDY_BYTES = 0.2e9
# Of the time limit, what one pass of the original over the least-squares images may take.
_PASS_SHARE = 0.01


class Shrinker:
    def __init__(self, job: Job, options: Pruning) -> None:
        self._job, self._options = job, options
        self._start, self._revision = job.network.cloned("start"), job.network.revision
        self._start.use_fast_layout()
        self.groups, self.skipped = find_groups(self._start)
        self.plans = [Plan()]
        """Ever smaller networks. A level is an index into these."""

    def smaller_sizes(self) -> list[tuple[int, int]]:
        """In multiples of 32 pixels, a backbone's total stride, or in steps of an eighth for small inputs."""
        height, width = self._start.working_size
        step = 32 if height > 128 else max(height // 8, 1)
        # The resize itself takes what a step of less than a tenth would save.
        stride = step * max(height // (10 * step), 1)
        sides = range((height - 1) // stride * stride, height // 4, -stride)
        sizes = [(side, step * max(round(side * width / height / step), 1)) for side in sides]
        try:
            for size in sizes[:1]:
                self.resized("trial", size)
        except InputError:
            self._job.control.note("The input size stays, because this model takes no other.")
            return []
        return sizes

    def plan(self, model: Deployment, *, factor_layers: bool, remove_blocks: bool) -> bool:
        """Fills `plans` from the time that each layer takes in `model`. Says whether there are any."""
        factorable = find_factorable(self._start) if factor_layers and self._can_walk else []
        if not self.groups and not factorable:
            return False
        study, times = self.rank(factorable), self._job.workspace.remember("layer-times", lambda: steady_profile(model))
        harms = [{name: harm.numpy() for name, harm in study[kind].items()} for kind in ("channel_harms", "rank_harms")]
        blocks = find_blocks(self._start, self.groups) if remove_blocks else {}
        latency = LatencyModel(self._start.module, self.groups, factorable, times)
        self.plans = make_plans(harms[0], harms[1], blocks, latency, self._options.alignment)
        return len(self.plans) > 1

    def rank(self, factorable: list[str]) -> dict[str, Any]:
        """Orders the channels, which `shrink` needs."""
        subject = [self._revision, self._options.model_dump_json(), [each.name for each in self.groups], factorable]
        file = self._job.workspace.folder / f"pruning-study-{short_hash(subject)}.pth"
        if not file.exists():
            with atomic_path(file) as staging:
                torch.save(self._study(factorable), staging)
        study = torch.load(file, weights_only=True)
        self._orders, self._moments = study["orders"], study["moments"]
        return study

    def describe(self, level: int) -> str:
        plan, sizes = self.plans[level], {group.name: group.size for group in self.groups}
        removed = sum(sizes[name] - width for name, width in plan.widths.items())
        parts = [f"{removed} of {sum(sizes.values())} channels pruned"] if removed else []
        parts += [f"{len(plan.ranks)} of the convolutions factored"] if plan.ranks else []
        parts += [f"block {block} removed" for block in plan.removed_blocks]
        return ", ".join(parts)

    def resized(self, name: str, size: tuple[int, int], *, zoomed: bool = False) -> Network:
        start, network = self._start, self._start.cloned(name)
        if size != start.working_size:
            zoom = closer_crop(size[0], start.working_size[0]) if zoomed else 1
            network.resize_inside(size, start.crop_share * zoom)
        return network

    def shrink(self, name: str, size: tuple[int, int], level: int, *, zoomed: bool = False) -> Network:
        network, plan = self.resized(name, size, zoomed=zoomed), self.plans[level]
        if level:
            original = (self._start if size == self._start.working_size else network.cloned("unpruned")).module
            removed = {group: self._orders[group][width:] for group, width in plan.widths.items()}
            kept = remove_channels(network, self.groups, removed)
            remove_blocks(network, plan.removed_blocks)
            if (features := kept.get((Head(network).name, True))) is not None:
                network.features = features.tolist()
            verticals = factor_layers(network, original, plan.ranks, self._moments, kept)
            network.use_fast_layout()
            if self._can_walk:
                batches = (network.render(batch) for batch in self._views(0, self._images))
                step = partial(self._job.control.step, "Refitting layers")
                Refit(network.module, original, kept, verticals).run(batches, step)
        self._fit_head(network)
        return network

    @cached_property
    def _images(self) -> int:
        seconds_each = self._job.gate.baseline.fp32_latency_ms / 1000
        fit_in_time = _PASS_SHARE * self._job.control.time_limit / seconds_each
        return int(min(self._options.most_images, max(fit_in_time, _FEWEST_IMAGES)) // _BATCH) * _BATCH

    @cached_property
    def _can_walk(self) -> bool:
        try:
            Walk(self._start.module, self._start.example_input(_BATCH))
        except Exception as error:  # torch.export raises many kinds
            self._job.control.note(f"Only the last layer is refitted, because torch.export fails: {first_line(error)}")
            return False
        return True

    def _views(self, start: int, count: int) -> Iterator[list[View]]:
        """Batches of random crops. They are those that distillation begins with, so the teacher sees each once."""
        job, smallest = self._job, self._options.distil.smallest_crop
        for first in range(start, start + count, _BATCH):
            places = (divmod(number, len(job.data.splits.train)) for number in range(first, first + _BATCH))
            yield [
                job.data.view(index, round_, smallest, self._start.preprocessing.bit_depth, flip=True)
                for round_, index in places
            ]

    def _study(self, factorable: list[str]) -> dict[str, Any]:
        """The order is chosen on one half of the images and its harm measured on the other, to avoid overfitting."""
        module, count = self._start.module, max(self._images // (2 * _BATCH), 3)
        layers = {reader.layer for group in self.groups for reader in group.readers} | {*factorable}
        at_once = max(int(_STUDY_BYTES / self._start.activation_bytes()), 1)

        def loss(raw: Any, noise: Any) -> torch.Tensor:
            with torch.no_grad():
                wrong = self._job.problem.perturbed(self._start, raw, noise)
            return self._job.problem.distillation_loss(self._start, raw, wrong, self._options.distil.temperature)

        def seen_in(part: int) -> Iterator[dict[str, Seen]]:
            views = self._job.control.track(
                "Ranking channels", self._views(part * count * _BATCH, count * _BATCH), count
            )
            batches = (few for batch in views for few in self._start.render(batch).split(at_once))
            return observe(module, sorted(layers), loss, batches)

        channels, ranks = ChannelStudy(module, self.groups, self._options.importance), RankStudy(module, factorable)
        for seen in seen_in(0):
            channels.learn(seen)
            ranks.learn(seen)
        channels.decide()
        ranks.decide()
        for seen in seen_in(1):
            channels.measure(seen)
            ranks.measure(seen)
        return {
            "orders": channels.orders,
            "channel_harms": channels.harms(),
            "moments": ranks.moments,
            "rank_harms": ranks.harms(),
        }

    @torch.no_grad()
    def _fit_head(self, network: Network) -> None:
        """Fits the last layer to the original's outputs. An image gives it one row, and a new size needs many."""
        with watching_head(network) as head:
            if not head.gives_outputs or not can_refit(head.layer):
                return
            fit, count = LayerFit(head.layer), self._images * (3 if "INPUT_RESOLUTION" in network.methods else 1)
            # The layers before it do too well on the images that they were fitted to.
            views = self._views(self._images, count)
            for batch in self._job.control.track("Refitting the head", views, count // _BATCH):
                wanted = torch.from_numpy(self._job.teacher.answers(batch).outputs[0])
                network.module(network.render(batch))
                fit.add(head.inputs, wanted.view(head.outputs.shape), most_rows=wanted.numel())
            fit.apply()


def steady_profile(model: Deployment) -> dict[str, float]:
    """OpenVINO reports mean times, which a single stall of the machine can swamp."""
    times: dict[str, list[float]] = defaultdict(lambda: [0.0] * _PROFILES)
    for turn in range(_PROFILES):
        # Profiles differ in the very short kernels that they list, and in the names that compiling makes up.
        for nodes, time in timing.timer.profile([model], 2 / _PROFILES)[0]:
            times[layer_name(nodes)][turn] += time
    return {layer: float(np.median(each)) for layer, each in times.items()}
