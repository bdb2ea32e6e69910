"""Where PyTorch classifiers come from, each with the preprocessing that its own config gives."""

import copy
import difflib
import math
from statistics import fmean
from typing import Any

from torch import nn

from otx_opt import (
    InputError,
    LabelEntity,
    LabelSchemaEntity,
    Network,
    Preprocessing,
    load_weights,
    unknown_name,
    without_prefix,
)
from otx_opt_tasks.classification.models.heads import head_sizes_in, last_head, resize_heads, with_head_in_place
from otx_opt_tasks.classification.models.open_mmlab import build_from_config
from otx_opt_tasks.common import sources
from otx_opt_tasks.common.families import Architecture, Family, OwnCode, State, needs_training, tensor_ending
from otx_opt_tasks.common.hugging_face import Pretrained, import_transformers, stored_config
from otx_opt_tasks.common.sources import fetching

_USUAL_IN_TIMM = """
    resnet18 resnet34 resnet50 efficientnet_b0 mobilenetv2_100 mobilenetv3_large_100 mobilenetv4_conv_small
    convnext_tiny densenet121 regnety_008 vit_small_patch16_224 vit_base_patch16_224 swin_tiny_patch4_window7_224
"""
_USUAL_IN_TORCHVISION = """
    resnet18 resnet34 resnet50 efficientnet_b0 mobilenet_v2 mobilenet_v3_large convnext_tiny densenet121 vgg16
    alexnet squeezenet1_1 shufflenet_v2_x1_0 mnasnet1_0 googlenet inception_v3 vit_b_16 swin_t
"""
_MOST_RELATIVES = 80


class Classifiers(Family):
    """A library builds a classifier with its own head, which is then given the size that is needed."""

    def network(self, name: Any, *, pretrained: bool, training: bool = False) -> Network:
        """Without `pretrained`, the caller loads every tensor."""
        raise NotImplementedError

    def untrained(self, architecture: Architecture) -> nn.Module:
        return self.network(architecture["name"], pretrained=False).module

    def variant_for(self, name: str, state: State, source: object) -> Network:
        return self.network(name, pretrained=False)

    def translate(self, state: State, module: nn.Module) -> State:
        """A checkpoint's tensors under the names that `module` has for them."""
        return state

    def published(self, name: str, new_head: int | None) -> Network:
        return _with_heads(self.network(name, pretrained=True, training=new_head is not None), {})

    def fitting(self, name: str, state: State, source: object) -> Network:
        module = (network := self.variant_for(name, state, source)).module
        state = with_head_in_place(without_prefix(self.translate(state, module), module, source), module)
        load_weights(_with_heads(network, head_sizes_in(state, module)).module, state, source)
        return network

    def build(self, architecture: Architecture) -> nn.Module:
        resize_heads(module := self.untrained(architecture), architecture["heads"])
        return module

    def give_classes(self, network: Network, classes: int) -> None:
        _with_heads(network, {name: classes for name, size in last_head(network.module).items() if size != classes})


def _with_heads(network: Network, sizes: dict[str, int]) -> Network:
    resize_heads(network.module, sizes)
    network.architecture["heads"] = network.architecture.get("heads", {}) | sizes
    network.label_schema = None if sizes else network.label_schema
    return network


class Timm(Classifiers):
    def names(self) -> list[str]:
        return sources.timm_names()

    def usual_names(self) -> list[str]:
        return _USUAL_IN_TIMM.split()

    def relatives(self, name: str) -> list[str]:
        import timm

        home = timm.models.model_entrypoint(name).__module__.rpartition(".")[2]
        return difflib.get_close_matches(name, timm.list_models(module=home), _MOST_RELATIVES, cutoff=0)

    def network(self, name: str, *, pretrained: bool, training: bool = False) -> Network:
        import timm

        sources.check_timm_name(name)
        with fetching(f"timm:{name}"):
            module = timm.create_model(name, pretrained=pretrained)
        labels = _imagenet_labels(module) if pretrained and module.num_classes else None
        if not module.num_classes:  # a bare backbone, such as DINOv2
            if not hasattr(module, "reset_classifier"):
                raise InputError(f"timm:{name} is an encoder that takes no classes. The task `generic` takes it.")
            if pretrained and not training:
                raise needs_training(f"timm:{name}")
            module.reset_classifier(1)
        return Network(module, timm_preprocessing(module), {"name": name}, labels)


class Torchvision(Classifiers):
    _WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")

    def names(self) -> list[str]:
        from torchvision import models

        return models.list_models(models)

    def usual_names(self) -> list[str]:
        return _USUAL_IN_TORCHVISION.split()

    def relatives(self, name: str) -> list[str]:
        return [each for each in self.names() if each[:3] == name[:3]]

    def variant_for(self, name: str, state: State, source: object) -> Network:
        """A vision transformer's weights are for one input size."""
        if not name.startswith("vit_") or name not in self.names():
            return self.network(name, pretrained=False)
        patches = math.isqrt(tensor_ending(state, "pos_embedding", source).shape[1] - 1)
        return self.network(name, pretrained=False, side=patches * int(name.rpartition("_")[2]))

    def untrained(self, architecture: Architecture) -> nn.Module:
        return self.network(architecture["name"], pretrained=False, side=architecture.get("side", 224)).module

    def network(self, name: str, *, pretrained: bool, training: bool = False, side: int | None = None) -> Network:
        from torchvision import models

        if name not in (valid := self.names()):
            raise InputError(unknown_name("torchvision classifier", name, valid))
        choices, architecture, options = models.get_model_weights(name), dict[str, Any](name=name), dict[str, Any]()
        weights = choices.DEFAULT
        if name.startswith("vit_"):
            side = options["image_size"] = architecture["side"] = side or weights.transforms().crop_size[0]
            weights = next((each for each in (weights, *choices) if each.transforms().crop_size[0] == side), weights)
        elif name in self._WITH_AUXILIARY_HEADS:
            # Their published weights, and so anything fine-tuned from them, rescale the input inside the model.
            options = {"aux_logits": False, "transform_input": True, "init_weights": False}
        module, steps = models.get_model(name, **options), weights.transforms()
        if pretrained:
            with fetching(f"torchvision:{name}"):
                published = models.get_model(name, weights=weights, progress=False)
            load_weights(module, self.translate(published.state_dict(), module), f"torchvision:{name}")
        preprocessing = Preprocessing(
            input_size=(architecture.get("side", steps.crop_size[0]),) * 2,
            mean=steps.mean,
            std=steps.std,
            crop_pct=steps.crop_size[0] / steps.resize_size[0],
            interpolation=steps.interpolation.value,
        )
        labels = LabelSchemaEntity.from_labels(weights.meta["categories"]) if pretrained else None
        return Network(module, preprocessing, architecture, labels)

    def translate(self, state: State, module: nn.Module) -> State:
        return {key: tensor for key, tensor in state.items() if not {"aux1", "aux2", "AuxLogits"} & {*key.split(".")}}


class HuggingFace(Classifiers):
    def network(self, name: str, *, pretrained: bool, training: bool = False) -> Network:
        found, builder = Pretrained(name), import_transformers().AutoModelForImageClassification
        if not pretrained:
            with fetching(f"hf:{name}"):
                return found.network(builder.from_config(found.config, trust_remote_code=False))
        module, missing = found.load(builder)
        # A bare backbone is a fine start for training, whose head is new anyway.
        if missing := [key for key in missing if not (training and "classifier" in key)]:
            raise InputError(
                f"hf:{name} has no weights for {missing[0]}, so it is not a trained classifier. "
                "Give --weights, or train it with `otx-opt run --mode train`."
            )
        return found.network(module)

    def untrained(self, architecture: Architecture) -> nn.Module:
        if "config" not in architecture:  # the entity's model was a live module
            return super().untrained(architecture)
        config = stored_config(architecture["config"])
        return import_transformers().AutoModelForImageClassification.from_config(config, trust_remote_code=False)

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


class Python(Classifiers):
    is_code = True

    def network(self, name: Any, *, pretrained: bool, training: bool = False) -> Network:
        return OwnCode(own_network).published(name, None)


class OpenMMLab(Classifiers):
    is_code = True  # a config is Python

    def network(self, name: str, *, pretrained: bool, training: bool = False) -> Network:
        if pretrained and not training:
            raise InputError(f"mm:{name} is only an architecture. Give its checkpoint as --weights.")
        return build_from_config(name)


def own_network(module: nn.Module) -> Network:
    if hasattr(module, "pretrained_cfg"):
        return Network(module, timm_preprocessing(module), takes_unknown_size=True)
    steps = Preprocessing(mean=(0.449,), std=(0.226,)) if _is_grey(module) else Preprocessing()
    return Network(module, steps, has_own_preprocessing=False, takes_unknown_size=True)


def _is_grey(module: nn.Module) -> bool:
    return next((layer.in_channels == 1 for layer in module.modules() if isinstance(layer, nn.Conv2d)), False)


def timm_preprocessing(module: nn.Module) -> Preprocessing:
    from timm.data import resolve_model_data_config

    # That config is of the published weights, and knows nothing of `img_size` and `in_chans`.
    config = resolve_model_data_config(module)
    built_for = getattr(getattr(module, "patch_embed", None), "img_size", None)
    mean, std = ((round(fmean(config[key]), 3),) if _is_grey(module) else config[key] for key in ("mean", "std"))
    return Preprocessing(
        input_size=built_for or config["input_size"][1:],
        mean=mean,
        std=std,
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
