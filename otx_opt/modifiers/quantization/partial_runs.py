"""Runs a graph from some layer on, with the float model's tensors up to there kept from the run before."""

from collections.abc import Collection, Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from otx_opt.runtimes.openvino import CompiledModel

Key = tuple[str, int]


class PartialRuns:
    """For changes that are tried in the order of the layers, this runs each layer before a change about once."""

    def __init__(self, original: ov.Model, images: Sequence[np.ndarray]) -> None:
        self._original = original
        self._images = {_key(original.get_parameters()[0].output(0)): list(images)}
        self._known: dict[Key, list[np.ndarray]] = {}

    def outputs(self, variant: ov.Model, changed: Collection[str]) -> list[np.ndarray]:
        """Over all images, of a copy of the original in which only these nodes differ. The copy is cut up."""
        needed = self._boundary(changed)
        if missing := [key for key in needed if key not in self._known | self._images]:
            nodes = {node.get_friendly_name(): node for node in self._original.clone().get_ops()}
            found = self._run([nodes[name].output(index) for name, index in missing])
            self._known |= dict(zip(missing, found, strict=True))
        self._known = {key: values for key, values in self._known.items() if key in needed}
        return [np.concatenate(each) for each in self._run([each.node.input_value(0) for each in variant.outputs])]

    def _boundary(self, changed: Collection[str]) -> list[Key]:
        """The tensors that the change leaves as they are, and that a node after it reads."""
        live, affected, boundary = set[str](), set[str](), dict[Key, None]()
        for node in self._original.get_ordered_ops():
            name, sources = node.get_friendly_name(), list(map(_key, node.input_values()))
            if node.get_type_name() == "Parameter" or any(source in live for source, _ in sources):
                live.add(name)
            if name in changed or any(source in affected for source, _ in sources):
                affected.add(name)
                boundary |= dict.fromkeys(key for key in sources if key[0] in live and key[0] not in affected)
        return list(boundary)

    def _run(self, wanted: Sequence[ov.Output]) -> list[list[np.ndarray]]:
        known, inputs = self._known | self._images, dict[Key, ov.Node]()
        waiting, seen = [each.node for each in wanted], set[ov.Node]()
        while waiting:
            if (node := waiting.pop()) in seen:
                continue
            seen.add(node)
            for port in node.inputs():
                if (key := _key(source := port.get_source_output())) not in known:
                    waiting.append(source.node)
                    continue
                if key not in inputs:
                    inputs[key] = ops.parameter(source.partial_shape, source.element_type)
                port.replace_source_output(inputs[key].output(0))
        request = CompiledModel(ov.Model(list(wanted), list(inputs.values()))).request
        batches = zip(*(known[key] for key in inputs), strict=True)
        by_image = [request.infer(list(each), share_inputs=True) for each in batches]
        return [[each[place] for each in by_image] for place in range(len(wanted))]


def _key(tensor: ov.Output) -> Key:
    return tensor.node.get_friendly_name(), tensor.index
