"""Passes that save and load a model or its metadata, as data."""

from __future__ import annotations

import copy
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import tomli_w

from otx_opt.entities.selectors import refuse_unmatched
from otx_opt.errors import InputError, first_line
from otx_opt.files import read_text
from otx_opt.modifiers.base import Pass
from otx_opt.modifiers.passes.files import OutputPath, input_file, output_file, write_text
from otx_opt.modifiers.passes.reports import graph_text, node_metadata

if TYPE_CHECKING:
    from otx_opt.job.job import Job

METADATA_FILE, _STATE_FILE = "node_meta_param.toml", "state_dict.pt"
_FORMAT_VERSION = 1


def write_metadata(job: Job, options: Pass, file: Path) -> None:
    write_text(file, tomli_w.dumps({"format_version": _FORMAT_VERSION, "nodes": node_metadata(job, options)}))


def _read_metadata(job: Job, options: Pass, file: Path) -> None:
    """What the graph shows is always worked out afresh, so only the statistics count."""
    try:
        content = tomllib.loads(read_text(file))
        if content["format_version"] != _FORMAT_VERSION:
            raise InputError(f"{file} has format version {content['format_version']}. Upgrade otx-opt.")
        statistics = {name: dict(each["software"]) for name, each in content["nodes"].items() if each["software"]}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file} is not node metadata that otx-opt saved: {first_line(error)}.") from error
    names = [node.name for node in options.nodes(job)]
    refuse_unmatched(f"node in {file.name}", [name for name in statistics if name not in names], names)
    job.network.statistics = copy.deepcopy(job.network.statistics) | statistics


class SaveNodeMetaParam(Pass):
    save_path: OutputPath = f"save_node_meta_param/{METADATA_FILE}"

    def apply(self, job: Job) -> None:
        write_metadata(job, self, output_file(job, self.save_path))


class LoadNodeMetaParam(Pass):
    load_path: str

    def paths_read(self) -> list[str]:
        return [self.load_path]

    def apply(self, job: Job) -> None:
        _read_metadata(job, self, input_file(job, self.load_path))


class SaveMaseGraph(Pass):
    save_dir: OutputPath = "saved_mase_graph"

    def apply(self, job: Job) -> None:
        from otx_opt.network.checkpoint import checkpoint_of, write_checkpoint

        checkpoint = checkpoint_of(job.network, job.problem.name) | {"history": job.terms.history_text}
        write_checkpoint(checkpoint, output_file(job, Path(self.save_dir, _STATE_FILE)))
        write_metadata(job, self, output_file(job, Path(self.save_dir, METADATA_FILE)))
        write_text(output_file(job, Path(self.save_dir, "graph.txt")), graph_text(job, self))


class LoadMaseGraph(Pass):
    """Gives the job's model the weights, the structure and the simulation that were saved of it."""

    changes_structure: ClassVar[bool] = True

    load_dir: str
    """What save_mase_graph wrote, or a transformed_ckpt."""

    def paths_read(self) -> list[str]:
        return [self.load_dir]

    def apply(self, job: Job) -> None:
        from otx_opt.entities.model import MANIFEST, ModelEntity
        from otx_opt.modifiers.passes.nodes import changing
        from otx_opt.network.checkpoint import read_checkpoint
        from otx_opt.network.storage import load_into, stored_state, structural

        if ((folder := input_file(job, self.load_dir)) / MANIFEST).exists():
            entity = ModelEntity.load(folder)
            state, methods = stored_state(entity), [each.name for each in entity.optimization_methods]
        else:
            checkpoint = read_checkpoint(folder / _STATE_FILE)
            state, methods = checkpoint["model"], checkpoint["methods"]
        with changing(job) as network:
            network.module = copy.deepcopy(job.start.module)
            load_into(network, state)
            network.simulation, network.methods, network.statistics = state["simulation"], structural(methods), {}
        if (folder / METADATA_FILE).exists():
            _read_metadata(job, self, folder / METADATA_FILE)
