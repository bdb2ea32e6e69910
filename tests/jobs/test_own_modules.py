"""Modules and datasets as a training script leaves them."""

import copy
from collections import namedtuple

import accelerate
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.data import DataLoader, SubsetRandomSampler

import otx_opt
from otx_opt import InputError, Recipe, Subset
from otx_opt.cli.settings import job_arguments
from otx_opt.entrypoints.inputs import task_for
from otx_opt.modifiers.pruning.groups import find_groups
from otx_opt.runtimes.openvino import CompiledModel
from otx_opt_tasks.classification import ClassificationTask
from otx_opt_tasks.detection import DetectionTask
from otx_opt_tasks.segmentation import SegmentationTask
from tests.support import layouts, shapes, tiny

IMAGE = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
QUICK = {"options": tiny.OPTIONS | {"job.check_preprocessing": False}, "max_drop": 20, "post_training_only": True}
Named = namedtuple("Named", "embedding logits")


class Returning(nn.Module):
    def __init__(self, model, pack):
        super().__init__()
        self.body, self.head, self.pack = model[:-1], model[-1], pack

    def forward(self, images):
        return self.pack(features := self.body(images), self.head(features))


def changed(change):
    def apply(model):
        change(model[3][0])
        return model

    return apply


def partly_compiled(model):
    model[1] = torch.compile(model[1], backend="eager")
    return nn.DataParallel(model)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="eager"),
        partly_compiled,
        changed(nn.utils.weight_norm),
        changed(parametrizations.weight_norm),
        changed(nn.utils.spectral_norm),
        changed(lambda layer: prune.l1_unstructured(layer, "weight", 0.5)),
    ],
)
def test_a_wrapped_module_is_exported_and_left_as_it_was(model, wrap):
    before = list((live := wrap(model).eval()).state_dict())
    network = tiny.load(live)
    network.preprocessing = tiny.PREPROCESSING
    found = CompiledModel(network.cloned("copy").export())(IMAGE.numpy())
    with torch.compiler.set_stance("force_eager"):
        np.testing.assert_allclose(found, live(IMAGE).detach(), atol=1e-3)
    assert list(live.state_dict()) == before
    assert network.sparse == ["3.0.weight"] * ("3.0.weight_mask" in before)


@pytest.mark.parametrize(
    "pack",
    [
        lambda features, logits: {"class_scores": logits},
        lambda features, logits: {"embedding": features, "answer": logits, "loss": None},
        lambda features, logits: (features, logits),
        lambda features, logits: [logits, logits.softmax(1)],
        Named,
        lambda features, logits: logits.squeeze(),
    ],
)
def test_the_scores_are_found_among_the_outputs(model, pack):
    torch.testing.assert_close(tiny.load(Returning(model, pack)).module(IMAGE), model(IMAGE))


def test_outputs_that_could_each_be_the_scores_are_named(model, data):
    with pytest.raises(InputError, match=r"returns colour, shape, .* `logits`\.$"):
        otx_opt.evaluate(Returning(model, lambda _, logits: {"colour": logits, "shape": -logits}), data)


def test_a_lightning_module_is_optimized_and_rebuilt(model, data, tmp_path):
    import lightning

    class Lit(lightning.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def forward(self, images):
            return self.net(images)

        def training_step(self, batch):
            return self(batch).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    (trainer := lightning.Trainer(max_steps=1, accelerator="cpu", **quiet)).fit(
        live := Lit(model), DataLoader([*IMAGE] * 2, 2)
    )
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    entity = otx_opt.optimize(live, data, **QUICK)
    assert entity.report.optimized.score > 80
    torch.testing.assert_close(otx_opt.load_module(entity, Lit(tiny.convnet()))(IMAGE), live.eval()(IMAGE))
    torch.testing.assert_close(tiny.load(tiny.SPEC, tmp_path / "last.ckpt").module(IMAGE), live(IMAGE))


def test_torchscript_becomes_a_module_of_ours(model, optimized, data, tmp_path):
    torch.jit.trace(model, IMAGE).save(tmp_path / "model.pt")
    entity = otx_opt.optimize(tmp_path / "model.pt", data, **QUICK)
    assert entity.report.baseline.score == optimized.report.baseline.score
    for module in (otx_opt.load_module(entity), tiny.load(torch.jit.script(nn.Sequential(*model))).module):
        torch.testing.assert_close(module(IMAGE), model(IMAGE), atol=1e-3, rtol=1e-3)
    with pytest.raises(InputError, match="is TorchScript"):
        tiny.load(tiny.SPEC, tmp_path / "model.pt")


@pytest.mark.parametrize("form", ["logit", "chance", "file"])
def test_one_output_stands_for_two_classes(model, data, tmp_path, form):
    for split, name in ((split, name) for split in ("train", "val") for name in tiny.CLASSES[:2]):
        (tmp_path / "data" / split).mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / split / name).symlink_to(data / split / name)
    head = nn.Linear(96, 1)
    head.load_state_dict({key: each[1:2] - each[:1] for key, each in model[-1].state_dict().items()})
    given = single = nn.Sequential(*model[:-1], head, *[nn.Sigmoid()] * (form != "logit")).eval()
    if form == "file":
        torch.onnx.export(single, (IMAGE,), given := tmp_path / "keras.onnx", dynamo=False)
    entity = otx_opt.optimize(given, tmp_path / "data", **QUICK, out=tmp_path / "out")
    assert entity.report.optimized.score > 90
    assert any("one output" in note for note in entity.report.key_notes)
    logits = otx_opt.load_module(entity, None if form == "file" else copy.deepcopy(single))(IMAGE)
    torch.testing.assert_close(logits.softmax(1), model(IMAGE)[:, :2].softmax(1), atol=1e-3, rtol=0)
    if form == "file":
        graph = otx_opt.read_model(tmp_path / "out/exports/onnx-int8-original/model.onnx")
        np.testing.assert_allclose(CompiledModel(graph)(IMAGE.numpy()), single(IMAGE).detach(), atol=0.2)


def test_channels_are_followed_through_a_prelu_with_one_slope():
    class Skipping(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (tiny.unit(width, 16, activation=nn.PReLU) for width in (3, 16))
            self.last = nn.Conv2d(32, 2, 1)

        def forward(self, images):
            return self.last(torch.cat([skip := self.first(images), self.second(skip)], 1))

    groups, _ = find_groups(otx_opt.Network(Skipping(), tiny.PREPROCESSING))
    assert [each.name for each in groups] == ["first.0", "second.0"]


def test_accelerates_optimizer_counts_a_step_for_each_accumulation(model):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    attached = Recipe.load("- !SetLearningRateModifier {learning_rate: 0.01, start_epoch: 1}\n").attach(
        model, optimizer, 2
    )
    for _ in range(4):
        with accelerator.accumulate(model):
            accelerator.backward(model(IMAGE).mean())
            optimizer.step()
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()
    assert (attached.step, optimizer.param_groups[0]["lr"]) == (2, 0.01)


def test_a_class_in_a_file_is_code_that_no_config_runs(optimized, weights, data, tmp_path):
    shapes.write(tmp_path / "my nets/parts.py", "from tests.support.tiny import convnet")
    shapes.write(tmp_path / "my nets/net.py", "from parts import convnet as Net")
    spec = f"{tmp_path}/my nets/net.py:Net"
    found = otx_opt.evaluate(spec, data, weights=weights, options=QUICK["options"])
    assert found["score"] == optimized.report.baseline.score
    shapes.write(tmp_path / "config.yaml", f"model: {spec}")
    with pytest.raises(InputError, match="names code to run"):
        job_arguments({"model": None}, tmp_path / "config.yaml", [])


def test_a_save_pretrained_folder_needs_no_prefix_and_no_processor(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    source = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes)).eval()
    source.save_pretrained(tmp_path)
    task = otx_opt.entrypoints.inputs.make_task(tmp_path, None, None, None, {})
    network = task.load_network(task.task_environment.model_template)
    assert (network.preprocessing.input_size, network.has_own_preprocessing) == ((32, 32), False)
    torch.testing.assert_close(network.module(IMAGE), source(IMAGE).logits)


def test_loaders_that_share_a_dataset_keep_their_parts():
    samples = [
        {"image": Image.new("L", (4, 4), number), "label": torch.tensor(number % 2), "id": 7} for number in range(6)
    ]
    parts = {"train": [0, 1, 2, 5], "val": [4, 3]}
    dataset = ClassificationTask.read_dataset(
        {key: DataLoader(samples, 2, sampler=SubsetRandomSampler(own)) for key, own in parts.items()}
    )
    validation = dataset.get_subset(Subset.VALIDATION)
    assert [(item.media().getpixel((0, 0)), item.target) for item in validation] == [(3, 1), (4, 0)]
    with pytest.raises(InputError, match="have the keys photo, and none of"):
        ClassificationTask.read_dataset([{"photo": 0}])


def test_a_hugging_face_dataset_brings_its_names():
    import datasets

    features = datasets.Features({"image": datasets.Image(), "labels": datasets.ClassLabel(names=["oak", "elm"])})
    splits = {"train": [0, 1], "validation": [1], "test": [-1]}
    columns = {key: {"image": [Image.new("RGB", (4, 4))] * len(own), "labels": own} for key, own in splits.items()}
    dataset = ClassificationTask.read_dataset(
        datasets.DatasetDict({key: datasets.Dataset.from_dict(own, features) for key, own in columns.items()})
    )
    assert [dataset.label_schema.names[item.target] for item in dataset] == ["oak", "elm", "elm"]
    assert otx_opt.open_picture(dataset[0].media).size == (4, 4)


def test_samples_with_boxes_and_masks_by_key():
    _, _, image, mask, boxes = layouts.SCENES[0]
    sample = {"image": image, "mask": mask, "boxes": [box[:4] for box in boxes], "labels": [box[4] for box in boxes]}
    assert [box.label for box in DetectionTask.read_dataset([sample])[0].target] == sample["labels"]
    np.testing.assert_array_equal(SegmentationTask.read_dataset([sample])[0].target.load(), mask)


@pytest.mark.parametrize(
    ("model", "writers", "task"),
    [
        ("timm:resnet18", [layouts.coco], "detection"),
        ("timm:resnet18", [layouts.box_table], "detection"),
        ("timm:resnet18", [layouts.write_colour_masks], "segmentation"),
        ("timm:resnet18", [layouts.write_lists], "classification"),
        ("smp:Unet:resnet18", [layouts.coco, layouts.write_colour_masks], "segmentation"),
        (shapes.detector(), [], "detection"),
    ],
)
def test_the_task_is_told_from_the_data_and_the_model(tmp_path, model, writers, task):
    for write in writers:
        write(tmp_path)
    assert task_for(model, tmp_path) == task
    if len(writers) > 1:
        with pytest.raises(InputError, match=r"detection and segmentation.*--task"):
            task_for(tiny.SPEC, tmp_path)
