"""Where PyTorch classifiers come from, each with the preprocessing that its own config gives."""

import copy
import importlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor, nn

from otx_opt import (
    InputError,
    LabelEntity,
    LabelSchemaEntity,
    Network,
    Preprocessing,
    first_line,
    unknown_name,
)

State = dict[str, Tensor]


class Source:
    def names(self) -> list[str]:
        """All models that the library defines, where it has such a list."""
        return []

    def build(self, name: str, *, pretrained: bool, training: bool = False) -> Network:
        """Without `pretrained`, the caller loads every tensor."""
        raise NotImplementedError

    def rebuild(self, architecture: Mapping[str, Any]) -> nn.Module:
        return self.build(architecture["name"], pretrained=False).torch_module

    def translate(self, state: State, module: nn.Module) -> State:
        """A checkpoint's tensors under the names that `module` has for them."""
        return state


class Timm(Source):
    def names(self) -> list[str]:
        import timm

        return [*timm.list_models(), *timm.list_pretrained()]

    def build(self, name: str, *, pretrained: bool, training: bool = False) -> Network:
        import timm

        # This also keeps out `hf-hub:` and `local-dir:`, whose configs a stored entity must not reach.
        architecture, _, tag = name.partition(".")
        if not timm.is_model(architecture):
            raise InputError(unknown_name("timm model", architecture, timm.list_models()))
        if tag and name not in (tagged := timm.list_pretrained(f"{architecture}.*")):
            raise InputError(unknown_name("timm model", name, tagged))
        with _fetching(f"timm:{name}"):
            module = timm.create_model(name, pretrained=pretrained)
        labels = _imagenet_labels(module) if pretrained else None
        return Network(module, _timm_preprocessing(module), {"source": "timm", "name": name}, labels)


class Torchvision(Source):
    _WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")

    def names(self) -> list[str]:
        from torchvision import models

        return models.list_models(models)

    def build(self, name: str, *, pretrained: bool, training: bool = False) -> Network:
        from torchvision import models

        if name not in (valid := self.names()):
            raise InputError(unknown_name("torchvision classifier", name, valid))
        weights = models.get_model_weights(name).DEFAULT
        # Their published weights, and so anything fine-tuned from them, rescale the input inside the model.
        special = name in self._WITH_AUXILIARY_HEADS
        module = models.get_model(
            name, **({"aux_logits": False, "transform_input": True, "init_weights": False} if special else {})
        )
        if pretrained:
            with _fetching(f"torchvision:{name}"):
                published = models.get_model(name, weights=weights, progress=False)
            module.load_state_dict(self.translate(published.state_dict(), module))
        steps = weights.transforms()
        preprocessing = Preprocessing(
            input_size=(steps.crop_size[0], steps.crop_size[0]),
            mean=steps.mean,
            std=steps.std,
            crop_pct=steps.crop_size[0] / steps.resize_size[0],
            interpolation=steps.interpolation.value,
        )
        labels = LabelSchemaEntity.from_labels(weights.meta["categories"]) if pretrained else None
        return Network(module, preprocessing, {"source": "torchvision", "name": name}, labels)

    def translate(self, state: State, module: nn.Module) -> State:
        return {key: tensor for key, tensor in state.items() if not {"aux1", "aux2", "AuxLogits"} & {*key.split(".")}}


class HuggingFace(Source):
    def build(self, name: str, *, pretrained: bool, training: bool = False) -> Network:
        transformers = _transformers()
        builder = transformers.AutoModelForImageClassification
        with _fetching(f"hf:{name}"):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            if pretrained:
                module, loading = builder.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
                # A bare backbone is a fine start for training, whose head is new anyway.
                if missing := [key for key in loading["missing_keys"] if not (training and "classifier" in key)]:
                    raise InputError(
                        f"hf:{name} has no weights for {min(missing)}, so it is not a trained classifier. "
                        "Give --weights, or train it with `otx-opt run --mode train`."
                    )
            else:
                module = builder.from_config(config, trust_remote_code=False)
        names = [config.id2label[index] for index in range(config.num_labels)]
        labels = None if names[0] == "LABEL_0" else LabelSchemaEntity.from_labels(names)
        architecture = {"source": "hf", "name": name, "config": config.to_json_string()}
        return Network(module, _hf_preprocessing(processor), architecture, labels)

    def rebuild(self, architecture: Mapping[str, Any]) -> nn.Module:
        import json

        transformers = _transformers()
        # An `..._implementation` may name a kernel on the hub, which is code.
        stored = json.loads(
            architecture["config"],
            object_hook=lambda values: {key: values[key] for key in values if "_implementation" not in key},
        )
        config = transformers.AutoConfig.for_model(**stored)
        return transformers.AutoModelForImageClassification.from_config(config, trust_remote_code=False)

    def translate(self, state: State, module: Any) -> State:
        """transformers saves some layers under older names, and only its own loader knows the new ones."""
        if module.state_dict().keys() <= {key.split(".", depth)[-1] for key in state for depth in range(3)}:
            return state
        config = copy.deepcopy(module.config)
        heads = [tensor for key, tensor in state.items() if "classifier" in key and key.endswith("weight")]
        config.num_labels = len(heads[-1]) if heads else config.num_labels
        loaded, loading = type(module).from_pretrained(
            None, config=config, state_dict=state, output_loading_info=True, ignore_mismatched_sizes=True
        )
        invented = {*loading["missing_keys"], *(mismatch[0] for mismatch in loading["mismatched_keys"])}
        unused = {key: state[key] for key in loading["unexpected_keys"] if key in state}
        return {key: tensor for key, tensor in loaded.state_dict().items() if key not in invented} | unused


class Python(Source):
    def build(self, name: str, *, pretrained: bool, training: bool = False) -> Network:
        module_name, _, function = name.rpartition(":")
        if not module_name:
            raise InputError(f"python:{name} names no function. Valid: python:package.module:function.")
        sys.path.insert(0, str(Path.cwd()))
        try:
            module = getattr(importlib.import_module(module_name), function)()
        except Exception as error:
            raise InputError(f"python:{name} failed with {type(error).__name__}: {first_line(error)}") from error
        finally:
            sys.path.remove(str(Path.cwd()))
        if not isinstance(module, nn.Module):
            raise InputError(f"python:{name} returned a {type(module).__name__}. It must return a torch.nn.Module.")
        return own_network(module, f"python:{name}")

    def rebuild(self, architecture: Mapping[str, Any]) -> nn.Module:
        raise InputError(
            f"This entity's model is your own code ({architecture['name']}), which an entity never runs by itself. "
            "Pass it in: --model python:module:function --weights ENTITY, or load_module(entity, model)."
        )


SOURCES: dict[str, Source] = {
    "timm": Timm(),
    "torchvision": Torchvision(),
    "hf": HuggingFace(),
    "python": Python(),
}


def own_network(module: nn.Module, name: str | None = None) -> Network:
    """Works on a copy, so that the caller's module stays as it is."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    module = copy.deepcopy(module)
    architecture = {"source": "python", "name": name or type(module).__name__}
    if hasattr(module, "pretrained_cfg"):
        return Network(module, _timm_preprocessing(module), architecture)
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    grey = Preprocessing(mean=(0.449,), std=(0.226,)) if first and first.in_channels == 1 else None
    return Network(module, grey or Preprocessing(), architecture, has_own_preprocessing=False)


@contextmanager
def _fetching(spec: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot load {spec}: {first_line(error)} Check the name and the connection, or give --weights."
        ) from error


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise InputError("hf: models need transformers. Install otx-opt with its [hf] extra.") from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _timm_preprocessing(module: nn.Module) -> Preprocessing:
    from timm.data import resolve_model_data_config

    config = resolve_model_data_config(module)
    return Preprocessing(
        input_size=config["input_size"][1:],
        mean=config["mean"],
        std=config["std"],
        resize="stretch" if config["crop_mode"] == "squash" else "crop",
        crop_pct=min(config["crop_pct"], 1),
        interpolation=config["interpolation"],
    )


def _imagenet_labels(module: nn.Module) -> LabelSchemaEntity | None:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if not (subset := infer_imagenet_subset(module)):
        return None
    info = ImageNetInfo(subset)
    return LabelSchemaEntity([LabelEntity(name, info.label_name_to_description(name)) for name in info.label_names()])


def _hf_preprocessing(processor: Any) -> Preprocessing:
    size = dict(processor.size)
    edge = size.get("shortest_edge")
    resized = (edge, edge) if edge else (size["height"], size["width"])
    final, crop_pct, stretch = resized, 1.0, not edge
    if getattr(processor, "do_center_crop", False):
        crop = dict(processor.crop_size)
        final = (crop["height"], crop["width"])
        crop_pct = min(final[0] / resized[0], 1)
    if getattr(processor, "crop_pct", None):
        # ConvNeXt's processor, which ResNets use too, crops only below 384 pixels.
        stretch = bool(edge and edge >= 384)
        crop_pct = 1 if stretch else processor.crop_pct
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    normalizes = getattr(processor, "do_normalize", False)
    mean, std = (processor.image_mean, processor.image_std) if normalizes else ((0,) * 3, (1,) * 3)
    return Preprocessing.parse(
        {
            "input_size": final,
            "mean": [value / scale for value in mean],
            "std": [value / scale for value in std],
            "resize": "stretch" if stretch else "crop",
            "crop_pct": crop_pct,
            "interpolation": Image.Resampling(int(processor.resample)).name.lower(),
            "channel_order": "bgr" if getattr(processor, "do_flip_channel_order", False) else "rgb",
        }
    )
