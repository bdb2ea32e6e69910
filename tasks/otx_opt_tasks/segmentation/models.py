"""Builds segmenters from model specs."""

import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import openvino.opset13 as ops
import torch
from torch import Tensor, nn
from torchvision import models

from otx_opt import ExportedNetwork, InputError, LabelSchemaEntity, Network, Preprocessing, some_of, unknown_name
from otx_opt_tasks.common import sources
from otx_opt_tasks.common.activations import last_activation
from otx_opt_tasks.common.exported import ModelFile, Reading, before_activation, load_exported, only_output
from otx_opt_tasks.common.families import (
    ANY_SIZE,
    Architecture,
    Family,
    Loader,
    OwnCode,
    State,
    TorchvisionFamily,
    load_fitting,
    needs_training,
    tensor_ending,
)
from otx_opt_tasks.common.hugging_face import Pretrained, import_transformers, stored_config

# smp's encoders that are normalized in another way. The library itself would ask the hub.
_NOT_IMAGENETS = {
    ("inception", "xception"): {"mean": (0.5,) * 3, "std": (0.5,) * 3},
    ("dpn",): {"mean": (124 / 255, 117 / 255, 104 / 255), "std": (1 / (0.0167 * 255),) * 3},
}


class Segmenter(nn.Module):
    """Gives (images, classes, height, width) logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: nn.Module = model.model if isinstance(model, Segmenter) else model
        self.activation: str | None = None
        """The model's own last step, if that is to be undone: Sigmoid or Softmax."""

    def forward(self, images: Tensor) -> Tensor:
        return _as_logits(self.model(images), self.activation)


def _scores_in(outputs: Any) -> Tensor:
    if isinstance(outputs, Mapping):
        maps = [key for key, each in outputs.items() if isinstance(each, Tensor) and each.ndim == 4]
        if len(keys := [key for key in ("out", "logits") if key in outputs][:1] or maps) != 1:
            raise InputError(
                f"The model returns {some_of(outputs)}, and it is unclear which of that is the map of classes. "
                "Return that alone, or under the key `out`."
            )
        outputs = outputs[keys[0]]
    return outputs[0] if isinstance(outputs, tuple | list) else outputs


@torch.fx.wrap  # so that passes can trace the model
def _as_logits(outputs: Any, activation: str | None) -> Tensor:
    logits = _scores_in(outputs)
    if activation:
        chances = logits.float().clamp(1e-6, 1 - 1e-6)
        logits = chances.log() - (1 - chances).log() if activation == "Sigmoid" else chances.log()
    # A single channel is the logit of the foreground.
    return torch.cat([torch.zeros_like(logits), logits], 1) if int(logits.shape[1]) == 1 else logits


def undo_own_activation(network: Network) -> None:
    """Autograd's record of one call shows whether the user's module ends in a sigmoid or a softmax."""
    if not isinstance(network.module, Segmenter) or network.architecture["source"] != "python" or network.edits.resize:
        return
    with torch.enable_grad():
        found = last_activation(_scores_in(network.module.model(network.example_input().requires_grad_())))
    if found:
        network.architecture["activation"] = network.module.activation = found
        network.key_notes.append(f"The model ends in a {found.lower()}. The result gives logits.")


class Torchvision(TorchvisionFamily):
    kind = "segmenter"

    def names(self) -> list[str]:
        return models.list_models(models.segmentation)

    def fitting(self, name: str, state: State, source: object) -> Network:
        head = "classifier.low_classifier.weight" if self._checked(name).startswith("lraspp") else "classifier.4.weight"
        architecture = {"name": name, "classes": len(tensor_ending(state, head, source))}
        module, weights = self.build(architecture), models.get_model_weights(name).DEFAULT
        load_fitting(module, {key: tensor for key, tensor in state.items() if "aux_classifier" not in key}, source)
        steps, names = weights.transforms(), weights.meta["categories"]
        labels = LabelSchemaEntity.from_labels(names) if len(names) == architecture["classes"] else None
        preprocessing = Preprocessing(mean=steps.mean, std=steps.std)
        return Network(module, preprocessing, architecture, labels, shorter_side=(steps.resize_size[0],) * 2)

    def build(self, architecture: Architecture) -> nn.Module:
        name = self._checked(architecture["name"])
        return models.get_model(name, weights=None, weights_backbone=None, num_classes=architecture["classes"])


class Smp(Family):
    """segmentation-models-pytorch. A name is DECODER:ENCODER, where `tu-NAME` is any of timm's backbones."""

    _CLASS_LAYER = "segmentation_head.0.weight"

    def names(self) -> list[str]:
        if not find_spec("segmentation_models_pytorch"):
            return []
        library = _import_smp()
        encoders = [*library.encoders.get_encoder_names(), *(f"tu-{name}" for name in sources.timm_names())]
        decoders = [decoder.__name__ for decoder in library.MODEL_ARCHITECTURES_MAPPING.values()]
        return [f"{decoder}:{encoder}" for decoder in decoders for encoder in encoders]

    def published(self, name: str, new_head: int | None) -> Network:
        if not new_head:
            raise needs_training(f"smp:{name}")
        network = self._network({"name": name, "classes": new_head}, pretrained=True)
        network.untrained = ["decoder", "segmentation_head"]
        return network

    def fitting(self, name: str, state: State, source: object) -> Network:
        network = self._network({"name": name, "classes": len(tensor_ending(state, self._CLASS_LAYER, source))})
        load_fitting(network.module, state, source)
        return network

    def build(self, architecture: Architecture) -> nn.Module:
        return self._network(architecture).module

    def _network(self, architecture: Architecture, *, pretrained: bool = False) -> Network:
        library, (decoder, _, encoder) = _import_smp(), architecture["name"].partition(":")
        if decoder.lower() not in library.MODEL_ARCHITECTURES_MAPPING or not encoder:
            valid = ", ".join(each.__name__ for each in library.MODEL_ARCHITECTURES_MAPPING.values())
            raise InputError(f"smp:{architecture['name']} is not smp:DECODER:ENCODER. The decoders: {valid}.")
        if encoder.startswith("tu-"):
            sources.check_timm_name(encoder.removeprefix("tu-"))
        elif encoder not in library.encoders.get_encoder_names():
            raise InputError(unknown_name("smp encoder", encoder, library.encoders.get_encoder_names()))
        weights = (True if encoder.startswith("tu-") else "imagenet") if pretrained else None
        with sources.fetching(f"smp:{architecture['name']}"):
            module = library.create_model(decoder, encoder, weights, classes=architecture["classes"])
        own = (values for prefix, values in _NOT_IMAGENETS.items() if encoder.startswith(prefix))
        config = next(own, getattr(getattr(module.encoder, "model", None), "pretrained_cfg", {}))
        preprocessing = Preprocessing.parse({key: config[key] for key in ("mean", "std") if key in config})
        preprocessing.antialias = False  # it is mostly trained with albumentations, which resizes by OpenCV
        return Network(module, preprocessing, architecture, shorter_side=ANY_SIZE)


class HuggingFace(Family):
    """SegFormer, UPerNet, DPT and the others that give a map of logits."""

    def published(self, name: str, new_head: int | None) -> Network:
        return self._network(name, None, f"hf:{name}", is_trained=not new_head)

    def fitting(self, name: str, state: State, source: object) -> Network:
        return self._network(name, state, source, is_trained=True)

    def build(self, architecture: Architecture) -> nn.Module:
        config = stored_config(architecture["config"])
        config.num_labels = architecture["classes"]
        builder = import_transformers().AutoModelForSemanticSegmentation
        return builder.from_config(config, trust_remote_code=False)

    def _network(self, name: str, state: State | None, source: object, *, is_trained: bool) -> Network:
        config = (found := Pretrained(name)).config
        if not (kind := import_transformers().MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING.get(type(config), None)):
            raise InputError(f"hf:{name} is a {config.model_type} model, not a semantic segmenter like SegFormer.")
        if state and (heads := [key for key in state if re.search(r"(classifier|head)\S*weight$", key)]):
            config.num_labels = len(state[next((key for key in heads if "head.classifier." in key), heads[-1])])
        module, missing = found.load(kind, state)
        if missing and is_trained:
            if not state:
                raise needs_training(f"hf:{name}")
            raise InputError(f"{source} has no weights for {missing[0]}, so it is not this segmenter, trained.")
        network = found.network(module, classes=config.num_labels)
        network.untrained = sorted({key.partition(".")[0] for key in missing})
        return network


def _import_smp() -> Any:
    try:
        import segmentation_models_pytorch
    except ImportError as error:
        raise InputError(
            "smp: models need segmentation-models-pytorch. Install otx-opt with its [smp] extra."
        ) from error
    return segmentation_models_pytorch


def _own_network(module: nn.Module) -> Network:
    return Network(module, Preprocessing(), has_own_preprocessing=False, shorter_side=ANY_SIZE)


def _exported_logits(file: ModelFile) -> Reading:
    logits, last_step = before_activation(given := only_output(file, "output"))
    if logits.partial_shape.rank != 4 or not logits.element_type.is_real():
        raise file.misfit("A segmenter gives (1, classes, H, W), or the argmax of that.")
    if is_single := logits.partial_shape[1] == 1:
        logits = ops.pad(logits, [0, 1, 0, 0], [0] * 4, "constant").output(0)
    return Reading([logits], [given], {"last_step": last_step, "is_single": is_single})


def _load_exported(path: Path, size: tuple[int, int] | None) -> ExportedNetwork:
    network = load_exported(path, size, "segmentation", _exported_logits)
    if (known := network.label_schema) and len(known.labels) == network.output_shape()[1] - 1:
        network.label_schema = LabelSchemaEntity.from_labels(["background", *known.names])  # Model API leaves it out
    return network


LOADER = Loader(
    {"torchvision": Torchvision(), "smp": Smp(), "hf": HuggingFace(), "python": OwnCode(_own_network)},
    lambda module, _: Segmenter(module),
    _load_exported,
)
