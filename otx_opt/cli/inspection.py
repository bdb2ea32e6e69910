"""The commands that use a model, or list what is installed."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from otx_opt.cli.jobs import Labels

ModelDir = Annotated[Path, Argument(metavar="MODEL_DIR", help="A model entity's folder.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, one object a line.")]


def evaluate(
    model: ModelDir,
    data: Annotated[Path, Option(help="Class folders, or `path index` lists.")],
    split: Annotated[str | None, Option(help="train, val or test.", show_default="val")] = None,
    labels: Labels = None,
    as_json: AsJson = False,
) -> None:
    """Score a model's OpenVINO file."""
    from otx_opt import verbs

    result = verbs.evaluate(model, data, split=split, labels=labels)
    repeat = " (a repeat: these test images were scored before)" if result.get("repeat") else ""
    print(
        json.dumps(result)
        if as_json
        else f"{result['metric']} {result['score']:.2f} on {result['images']} images{repeat}"
    )


def predict(
    model: ModelDir, images: Annotated[list[Path], Argument(metavar="IMAGE...")], as_json: AsJson = False
) -> None:
    """Run a model's OpenVINO file on images."""
    from otx_opt import verbs

    for image, prediction in zip(images, verbs.predict(model, images), strict=True):
        line = {"image": str(image), **prediction}
        cells = (f"{value:.3f}" if isinstance(value, float) else str(value) for value in line.values())
        print(json.dumps(line, ensure_ascii=False) if as_json else "\t".join(cells), flush=True)


def presets(
    name: Annotated[str | None, Argument(help="Print this one, as a file for --recipe.")] = None,
) -> None:
    """List the presets."""
    import yaml

    from otx_opt.recipe.presets import preset_names, read_preset

    if name:
        print(yaml.safe_dump(read_preset(name), sort_keys=False), end="")
    else:
        _print_pairs({each: read_preset(each)["description"] for each in preset_names()})


def tasks() -> None:
    """List the installed tasks."""
    from otx_opt.plugins import task_descriptions

    _print_pairs(task_descriptions())


def _print_pairs(pairs: dict[str, str]) -> None:
    width = max(map(len, pairs), default=0)
    for name, text in pairs.items():
        print(f"{name:{width}}  {text}")
