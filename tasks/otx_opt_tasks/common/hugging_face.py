"""Models of Hugging Face's transformers, from the hub or from a `save_pretrained` folder."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from otx_opt import InputError, LabelSchemaEntity, Network, Preprocessing
from otx_opt_tasks.common.hf_processor import follow_processor
from otx_opt_tasks.common.sources import fetching

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class Pretrained:
    """A model's config and image processor. No code of its own is ever run."""

    def __init__(self, name: str) -> None:
        self._name, transformers = name, import_transformers()
        has_processor = not Path(name).is_dir() or any(Path(name, file).exists() for file in _PROCESSOR_FILES)
        with fetching(f"hf:{name}"):
            self.config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self._processor = (
                transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
                if has_processor
                else None
            )

    def load(self, kind: Any, state: dict[str, Tensor] | None = None) -> tuple[nn.Module, list[str]]:
        """The module, and the weights that it lacks. Only this loader knows the older names of some layers."""
        with fetching(f"hf:{self._name}"):
            module, loading = kind.from_pretrained(
                None if state else self._name, config=self.config, state_dict=state, output_loading_info=True
            )
        return module, sorted(key for key in loading["missing_keys"] if "num_batches_tracked" not in key)

    def network(self, module: nn.Module, **architecture: Any) -> Network:
        config = self.config
        names = [config.id2label[index] for index in range(config.num_labels)]
        labels = LabelSchemaEntity.from_labels(names) if names and names[0] != "LABEL_0" else None
        architecture |= {"name": self._name, "config": config.to_json_string(use_diff=False)}
        network = Network(module, Preprocessing(), architecture, labels)
        if self._processor:
            return follow_processor(network, self._processor)
        network.has_own_preprocessing = False
        if size := getattr(config, "image_size", None):
            network.preprocessing = Preprocessing.parse({"input_size": size})
        network.key_notes.append(f"{self._name} has no {_PROCESSOR_FILES[0]}, so its preprocessing is assumed.")
        return network


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise InputError("hf: models need transformers. Install otx-opt with its [hf] extra.") from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def stored_config(text: str) -> Any:
    # An `..._implementation` may name a kernel on the hub, which is code.
    stored = json.loads(
        text, object_hook=lambda values: {key: values[key] for key in values if "_implementation" not in key}
    )
    return import_transformers().AutoConfig.for_model(**stored)
