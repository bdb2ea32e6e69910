"""Finds how much padding the images have, and joins a model for each amount into one file."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from otx_opt.data.transform import gain_and_offset, placement
from otx_opt.entities.preprocessing import Preprocessing
from otx_opt.entities.report import Candidate, Details
from otx_opt.gate.gate import Origin, Proposal
from otx_opt.job.job import Job
from otx_opt.modifiers.quantization.post_training import few_images, quantize
from otx_opt.modifiers.quantization.trials import best_int8, settings_behind
from otx_opt.network.resizing import Placing

Trim = tuple[int, int]
# Cutting whole cells of the coarsest map keeps every grid in its place, and so the outputs nearly as they were.
_STRIDE = 32
_LEAST_SAVING = 0.02
_TRIES = 2
_LEVELS_OF_SLACK = 1.5


def seconds_to_skip(job: Job, most: int) -> float:
    if not job.opened_gate or not _can_skip(job) or not (int8 := best_int8(job)[0]):
        return 0
    if not (trims := _worthwhile(_padding(job), job.network.working_size, most)):
        return 0
    return min(
        _TRIES * (len(trims) * int8.making_seconds + 1.5 * job.control.judging_seconds), job.control.remaining / 4
    )


def skip_padding(job: Job, most: int) -> None:
    """Tries the next candidate too, if the best had no room left in its budget."""
    if not _can_skip(job):
        return
    standings, padding = job.gate.standings, _padding(job)
    ranked = [each.name for each in standings.qualifying() if each.is_plain and not each.details.trims]
    for parent in map(standings.__getitem__, job.workspace.remember(f"padding-{job.stage}", lambda: ranked[:_TRIES])):
        in_time = job.workspace.remember(f"branches-{parent.name}", lambda: _branches_in_time(job, most))
        if trims := _worthwhile(padding, parent.working_size, in_time):
            origin = Origin(f"{parent.name}-unpadded", parent.name, Details(trims=trims))
            if job.gate.judge(origin, partial(_proposal, job, parent, trims, padding)).within_budget:
                return


def _branches_in_time(job: Job, most: int) -> int:
    seconds = min((each.making_seconds for each in job.gate.standings if each.details.quantization), default=0)
    return int(min((job.control.remaining - 1.5 * job.control.judging_seconds) / (seconds + 1e-3), most))


def _can_skip(job: Job) -> bool:
    """A latency target holds for the slowest image, which has no padding."""
    network, steps = job.network, job.network.preprocessing
    is_letterboxed = steps.known and steps.resize == "letterbox" and steps.pad_position == "centre"
    can_branch = job.runtime.runs_ir and not job.gate.standings.goal.latency_target_ms
    return is_letterboxed and can_branch and network.is_editable and isinstance(network.module, Placing)


def _padding(job: Job) -> np.ndarray:
    """For each validation image: that above it and that to its left, as shares of the input."""
    steps, loader = job.network.preprocessing, job.data.loader
    for _ in loader.inputs([item for item in job.data.splits.validation if item not in loader.sizes], steps):
        pass
    places = [placement(loader.sizes[item], steps) for item in job.data.splits.validation]
    return -np.array([(each.top, each.left) for each in places]) / steps.input_size


def _fits(padding: np.ndarray, size: tuple[int, int], trim: Trim) -> np.ndarray:
    return (padding * size + 1e-6 >= trim).all(1)


def _share_saved(size: tuple[int, int], trim: Trim) -> float:
    return 2 * (trim[0] / size[0] + trim[1] / size[1])


def _worthwhile(padding: np.ndarray, size: tuple[int, int], most: int) -> list[Trim]:
    """Chosen by what each adds to the mean saving, and listed by their own."""
    whole_cells = (padding * size + 1e-6) // _STRIDE * _STRIDE
    options: list[Trim] = [
        (int(rows), int(columns)) for rows, columns in np.unique(whole_cells, axis=0) if rows or columns
    ]
    saved, chosen = np.zeros(len(padding)), list[Trim]()
    while options and len(chosen) < most:
        after = [np.maximum(saved, _fits(padding, size, each) * _share_saved(size, each)) for each in options]
        if (after[best := int(np.mean(after, 1).argmax())] - saved).mean() < _LEAST_SAVING:
            break
        saved, chosen = after[best], [*chosen, options.pop(best)]
    return sorted(chosen, key=lambda each: -_share_saved(size, each))


def _proposal(job: Job, parent: Candidate, trims: Sequence[Trim], padding: np.ndarray) -> Proposal:
    store, size, settings = job.gate.store, parent.working_size, best_int8(job)[1]
    whole = store.with_weights_of(parent, job.network.cloned(parent.weights))
    settings = settings_behind(job.gate.standings.lineage(parent)) or settings
    graph = store.unfinished(parent.name)
    for trim in reversed(trims):
        job.control.step("Exporting to OpenVINO")
        (network := whole.cloned("unpadded")).resize_inside(size, 1, trim)
        own = quantize(job, network, settings, few_images(network)) if parent.precision == "INT8" else network.export()
        graph = _branching(own, graph, np.divide(trim, size), whole.preprocessing)
    paths = np.stack([*(_fits(padding, size, trim) for trim in trims), np.ones(len(padding), bool)]).argmax(0)
    shares = (
        f"{size[0] - 2 * rows}x{size[1] - 2 * columns} for {(paths == place).mean():.0%}"
        for place, (rows, columns) in enumerate(trims)
    )
    return Proposal(graph, whole, f"padding left out, at {', '.join(shares)} of the images", paths)


def _branching(trimmed: ov.Model, other: ov.Model, trim: np.ndarray, steps: Preprocessing) -> ov.Model:
    """Takes the first model if this share of the input's height and width is padding, on both sides."""
    image, axis = ops.parameter(steps.input_shape, np.float32), 2 + int(trim.argmax())
    side, (gain, offset) = steps.input_shape[axis], gain_and_offset(steps)
    levels = np.array(steps.pad_value * 3, np.float32)[:3, None, None][:: -1 if steps.channel_order == "bgr" else 1]
    levels = levels if len(gain) == 3 else levels.mean(0, keepdims=True)
    margin = int(trim.max() * side + 1e-6)
    edges = ops.concat([ops.slice(image, [start], [start + margin], [1], [axis]) for start in (0, side - margin)], axis)
    errors = ops.abs(ops.subtract(edges, (levels * gain + offset)[None]))
    is_padding = ops.less(ops.reduce_max(errors, [0, 1, 2, 3]), np.float32(_LEVELS_OF_SLACK * gain.max()))

    bodies = [each.clone() for each in (trimmed, other)]
    for value in (each for body in bodies for node in body.get_ops() for each in node.outputs()):
        value.tensor.set_names(set())
    branch = ops.if_op(is_padding.output(0))
    branch.set_then_body(bodies[0])
    branch.set_else_body(bodies[1])
    branch.set_input(image.output(0), *(each.get_parameters()[0] for each in bodies))
    model = ov.Model(list(map(branch.set_output, *(each.results for each in bodies))), [image], "unpadded")
    model.input(0).tensor.set_names({"image"})
    return model
