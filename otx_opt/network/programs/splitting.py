"""Gives each part of a split its own convolution. That is the same function, and its parts can be pruned apart."""

from collections import defaultdict

from otx_opt.network.programs.builder import Builder
from otx_opt.network.programs.operations import ACTIVATIONS
from otx_opt.network.programs.program import Step


def separate_splits(builder: Builder, outputs: list[str]) -> list[str]:
    """Changes the builder's steps, and returns what the outputs are called afterwards."""
    steps, readers = {step.name: step for step in builder.steps}, defaultdict[str, int](int)
    for name in [*outputs, *(name for step in builder.steps for name in step.inputs)]:
        readers[name] += 1
    renamed: dict[str, str] = {}
    replaced: dict[str, list[Step]] = {}
    for split in (step for step in builder.steps if step.operation == "split" and step.settings["dim"] == 1):
        chain = [steps.get(split.inputs[0])]
        if chain[0] and chain[0].operation in ACTIVATIONS:
            chain.insert(0, steps.get(chain[0].inputs[0]))
        if not (layer := chain[0]) or layer.operation != "convolution" or layer.settings["groups"] > 1:
            continue
        if any(each and readers[each.name] > 1 for each in chain):
            continue
        sizes, parts = split.settings["sizes"], list[Step]()
        tensors = {key: builder.tensors.pop(f"{layer.name}.{key}").split(sizes) for key in ("weight", "bias")}
        for place, size in enumerate(sizes):
            for step in filter(None, chain):
                changes = {"settings": step.settings | {"out_channels": size}} if step is layer else {}
                changes |= {} if step is layer else {"inputs": [parts[-1].name]}  # type: ignore[dict-item]
                parts.append(step.model_copy(update=changes | {"name": builder.name_for(f"{step.name}_part{place}")}))
                if step is layer:
                    builder.tensors |= {f"{parts[-1].name}.{key}": each[place] for key, each in tensors.items()}
            renamed[f"{split.name}:{place}"] = renamed[layer.name] = parts[-1].name
        replaced |= {each.name: [] for each in (*chain, split) if each} | {layer.name: parts}
    builder.steps = [part for step in builder.steps for part in replaced.get(step.name, [step])]
    for step in builder.steps:
        step.inputs, step.like = ([renamed.get(name, name) for name in names] for names in (step.inputs, step.like))
    return [renamed.get(name, name) for name in outputs]
