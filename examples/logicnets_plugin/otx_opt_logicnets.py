"""A pass plugin: a low-bit linear layer of small fan-in becomes one truth table per neuron, for an FPGA."""

from pydantic import Field

import otx_opt


class LogicnetsFusion(otx_opt.Pass):
    """The first of the fused nodes must have an integer format for its input, from an earlier quantize pass."""

    layer: str
    """The linear node."""
    additional_layers_inputs: list[str] = Field(default_factory=list)
    additional_layers_outputs: list[str] = Field(default_factory=list)
    """Nodes straight before and after it that treat each value by itself, in order."""
    max_table_entries: int = Field(65_536, ge=2, le=2**20)
    """For one neuron."""

    def check(self, job):
        names = [node.name for node in self.nodes(job)]
        for name in self._chain():
            if name not in names:
                raise otx_opt.InputError(otx_opt.unknown_name("node", name, names))

    def apply(self, job):
        nodes = {node.name: node for node in self.nodes(job)}
        if nodes[self.layer].operation != "linear" or len(nodes[self.layer].output_shape) != 2:
            raise otx_opt.InputError(f"{self.layer} is not a linear layer over one vector per image.")
        with otx_opt.changing(job) as network:
            network.simulation.append({"type": "logicnets_fusion", "data": self.model_dump()})

    @classmethod
    def simulate(cls, model, data):
        from otx_opt_truth_tables import replace_by_tables

        options = cls.parse(data)
        replace_by_tables(model, options.cf_args, options._chain(), options.layer, options.max_table_entries)

    def _chain(self):
        return [*self.additional_layers_inputs, self.layer, *self.additional_layers_outputs]
