"""A task plugin: one number from 0 to 100 for each image, from a CSV file with the columns image and value."""

from pathlib import Path

import numpy as np

import otx_opt


class MeanAbsoluteError(otx_opt.Metric):
    name = "MAE"
    higher_is_better = False

    def score(self, outputs, targets):
        return float(np.abs(100 * outputs[:, 0] - targets).clip(max=100).mean())

    def deviation(self, original, outputs, targets):
        # A change that has nothing to do with the original's own error adds to it as a square.
        error = self.score(original, targets)
        return otx_opt.Deviation(np.hypot(error, 100 * (outputs - original)[:, 0]) - error)

    def check_baseline(self, outputs, targets, labels):
        if self.score(outputs, targets) >= np.abs(targets - np.median(targets)).mean():
            raise otx_opt.InputError("The model is no better than a constant. Check its weights and preprocessing.")


class RegressionTask(otx_opt.BaseTask):
    """Image regression, scored by mean absolute error."""

    name = "regression"
    features, dataset_layouts = ("training", "sparsification", "checkpoints"), ("CSV",)
    export_formats = ("openvino", "torchscript")

    @classmethod
    def read_dataset(cls, source, labels=None):
        folder, items = otx_opt.DataFolder(Path(source)), []
        for subset, path in folder.by_subset(folder.with_suffix(".csv")).items():
            table = otx_opt.Table(path)
            if (column := table.column("value")) is None:
                raise table.first.error("it has no column `value`")
            for row, image, split in table.images(folder, subset):
                if not 0 <= row.number(column) <= 100:
                    raise row.error("the value is not between 0 and 100")
                items.append(otx_opt.DatasetItemEntity(image, row.number(column), split))
        if not items:
            raise otx_opt.InputError(f"{folder.contents()} Valid: a CSV file with the columns image and value.")
        return otx_opt.DatasetEntity(items, folder=folder.source)

    @classmethod
    def known_models(cls):
        import timm

        return [f"timm:{name}" for name in [*timm.list_models(), *timm.list_pretrained()]]

    def load_network(self, template, new_head=None):
        if new_head is None and not template.weights:
            raise otx_opt.InputError("Give --weights, or train the model with `otx-opt run --mode train`.")
        module = self._build(template.model, download=not template.weights)
        if template.weights:
            otx_opt.load_weights(module, otx_opt.read_weights(Path(template.weights)), template.weights)
        config = module.pretrained_cfg
        steps = otx_opt.Preprocessing(input_size=config["input_size"][1:], mean=config["mean"], std=config["std"])
        return otx_opt.Network(module, steps, {"spec": template.model})

    def rebuild_module(self, architecture, own_model):
        return self._build(architecture["spec"], download=False)

    def loss(self, network, outputs, targets):
        return (outputs[:, 0] - outputs.new_tensor(targets) / 100).square().mean()

    @classmethod
    def metrics(cls, label_schema):
        return [MeanAbsoluteError()]

    @classmethod
    def decode(cls, outputs, description, size):
        return {"value": 100 * float(outputs[0][0, 0])}

    def _build(self, spec, download):
        import timm

        if spec not in self.known_models():
            raise otx_opt.InputError(otx_opt.unknown_name("model", str(spec), self.known_models()))
        name = spec.removeprefix("timm:")
        pretrained = download and timm.is_model_pretrained(name)
        return timm.create_model(name, pretrained=pretrained, num_classes=1).eval()
