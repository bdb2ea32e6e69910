"""The flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Model = Annotated[
    str | None,
    Option(
        metavar="SPEC",
        help="timm:NAME, torchvision:NAME, hf:ID, smp:DECODER:ENCODER, mm:CONFIG, python:module:function, "
        "an .onnx or .xml file, an IR's folder, Ultralytics' .pt, TorchScript, or an entity.",
    ),
]
Weights = Annotated[
    Path | None, Option(help="safetensors, a PyTorch or Lightning checkpoint, an entity, or hf:OWNER/NAME.")
]
DATA_HELP = "Class folders, a CSV list, COCO, Pascal VOC, YOLO, images with masks, plain images, or torchvision:NAME."
Data = Annotated[Path | None, Option(help=DATA_HELP)]
Unlabelled = Annotated[
    Path | None, Option(metavar="DIR", help="Images without labels: beside --data, or in its place.")
]
Out = Annotated[Path, Option(help="A new folder for the result.")]
Task = Annotated[str | None, Option(help="See `otx-opt tasks`.", show_default="told from the model and the data")]
Labels = Annotated[Path | None, Option(help="The classes in the model's order, a line each.")]
TimeLimit = Annotated[str | None, Option(metavar="15m", help="For the whole job.")]
JobTimeLimit = Annotated[str | None, Option(metavar="15m", help="For the whole job.", show_default="30m")]
Preset = Annotated[str | None, Option(help="See `otx-opt presets`.", show_default="nncf_quantization")]
MaxDrop = Annotated[float | None, Option(metavar="POINTS", help="The accuracy budget.", show_default="1")]
PostTrainingOnly = Annotated[bool | None, Option("--post-training-only", help="Never train.")]
RecipeFile = Annotated[Path | None, Option(help="In place of a preset: ours, SparseML's, OTX's or MASE's.")]
Config = Annotated[Path | None, Option(help="Settings in YAML, such as an entity's config.yaml.")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="GROUP.KEY=VALUE", help="Any hyperparameter.")]
Resume = Annotated[bool, Option("--resume/--restart", help="Go on from where the same job was stopped.")]
RecipeArgs = Annotated[str | None, Option(metavar="a=1,b=2", help="Values for the recipe's variables.")]
Teacher = Annotated[Path | None, Option(help="An entity to distil from.", show_default="the original")]
Download = Annotated[bool, Option("--download", help="Fetch a torchvision:NAME dataset if it is not there yet.")]
Loggers = Annotated[
    list[str] | None, Option("--logger", help="mlflow for the whole job; tensorboard or wandb for its training.")
]
Runtime = Annotated[str | None, Option(help="Judge in openvino or onnxruntime.", show_default="openvino")]
Exports = Annotated[
    list[str] | None,
    Option("--export", metavar="FORMAT[:PRECISION]", help="Also make this of the result, such as onnx:int8."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON, one object a line.")]
