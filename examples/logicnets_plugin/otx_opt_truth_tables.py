"""The work behind the pass, which needs torch."""

import torch
from torch import fx, nn

from otx_opt import InputError


class TruthTables(nn.Module):
    def __init__(self, rounding, levels, wiring, tables):
        super().__init__()
        self.rounding, self.levels, self.wiring, self.tables = rounding, levels, wiring, tables

    def forward(self, values):
        codes = ((self.rounding(values) - self.levels[0]) / (self.levels[1] - self.levels[0])).round()
        rows = codes @ self.wiring + torch.arange(self.tables.shape[0]) * self.tables.shape[1]
        return self.tables.flatten()[rows.long()]


@torch.no_grad()
def replace_by_tables(model, cf_args, names, layer_name, most_entries):
    graph = model.graph(cf_args)
    by_name = {node.name: node for node in graph.graph.nodes}
    first, linear, last = (by_name[name] for name in (names[0], layer_name, names[-1]))
    rounding, source = _input_format(model, graph, first)
    chain = _chain(source, last, names)
    step, count = rounding.number_format.step, 2**rounding.number_format.width

    stand_in = model.layer(linear.target)
    weight = stand_in.changed_parameters().get("weight", stand_in.layer.weight)
    fan_in = int((weight != 0).sum(1).max())
    # Row numbers are worked out in float32, which counts exactly up to 2**24.
    if count**fan_in > most_entries or count**fan_in * len(weight) > 2**24:
        raise InputError(
            f"A neuron of {layer_name} reads {fan_in} inputs of {count} levels, so its table would pass the limit of "
            f"{most_entries:,} entries (or of {2**24:,} for the layer). Prune the layer, or use fewer bits."
        )

    levels = (torch.arange(count) - count // 2) * step
    places = count ** torch.arange(fan_in)
    rows = levels[torch.arange(count**fan_in)[:, None] // places % count]
    wiring, tables = torch.zeros(weight.T.shape), []
    for neuron, own in enumerate(weight):
        columns = own.nonzero()[:, 0]
        wiring[columns, neuron] = places[: len(columns)].float()
        values = torch.zeros(len(rows), len(own))
        values[:, columns] = rows[:, : len(columns)]
        tables.append(_run(graph, source, chain, values)[:, neuron])
    lookup = TruthTables(rounding, levels, wiring, torch.stack(tables))

    probe = levels[torch.randint(count, (64, weight.shape[1]), generator=torch.Generator().manual_seed(0))]
    if not torch.equal(lookup(probe), _run(graph, source, chain, probe)):
        raise InputError(
            f"Tables cannot give the outputs of {', '.join(names)}: a node mixes values, or is not rounded."
        )
    last.replace_all_uses_with(model.call_before(last, lookup, source))
    for node in reversed(chain):
        graph.graph.erase_node(node)


def _input_format(model, graph, first):
    """The rounding before the first node, and what that reads."""
    before = first.args[0]
    if str(before.target).startswith("simulation."):
        roundings, source = [graph.get_submodule(before.target)], before.args[0]
    else:
        roundings, source = model.layer(first.target).inputs if first.op == "call_module" else [], before
    if len(roundings) != 1 or not hasattr(getattr(roundings[0], "number_format", None), "step"):
        raise InputError(f"The input of {first.name} needs an integer format first, from a quantize pass.")
    return roundings[0], source


def _chain(source, last, names):
    chain = [last]
    while len(inputs := chain[0].all_input_nodes) == 1 and inputs[0] is not source and len(inputs[0].users) == 1:
        chain.insert(0, inputs[0])
    if inputs != [source] or [node.name for node in chain if not str(node.target).startswith("simulation.")] != names:
        raise InputError(f"The nodes {', '.join(names)} do not follow each other, or something else reads one.")
    return chain


def _run(graph, source, chain, values):
    interpreter = fx.Interpreter(graph)
    interpreter.env = {source: values.clone()}
    for node in chain:
        interpreter.env[node] = interpreter.run_node(node)
    return interpreter.env[chain[-1]]
