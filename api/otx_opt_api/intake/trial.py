"""The process that runs an entity's two models on the image that is its standard input."""

import json
import math
import shutil
import sys
import tempfile
import warnings
from dataclasses import asdict
from pathlib import Path

from PIL import Image

from otx_opt.entities.model import BASELINE_FOLDER, ModelEntity
from otx_opt.errors import InputError
from otx_opt.plugins import TASKS
from otx_opt.report.pictures import side_by_side
from otx_opt.runtimes.deployed import DeployedModel
from otx_opt_api.processes import give_way


def main() -> None:
    give_way()
    warnings.simplefilter("ignore")
    entity = ModelEntity.load(sys.argv[1])
    Image.MAX_IMAGE_PIXELS = math.ceil(int(sys.argv[2]) / 2)  # Pillow refuses at twice this
    with tempfile.NamedTemporaryFile() as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
        file.flush()
        try:
            task = TASKS.load(entity.task)
            models = [DeployedModel.of(entity, task, folder) for folder in (BASELINE_FOLDER, "")]
            picture = models[-1].open(Path(file.name))
            assert isinstance(picture, Image.Image)
            found = dict(zip(("original", "optimized"), map(asdict, side_by_side(task, models, picture)), strict=True))
        except InputError as error:
            found = {"status": 422, "refusal": str(error).replace(f" {file.name}", "").replace(f" '{file.name}'", "")}  # type: ignore[dict-item]
    print(json.dumps(found))


if __name__ == "__main__":
    main()
