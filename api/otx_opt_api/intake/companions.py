"""The process that writes a result's predict.py, with the files that it reads. Reading the model needs OpenVINO."""

import json
import sys
from pathlib import Path

from otx_opt.entities.model import ModelEntity
from otx_opt.errors import InputError
from otx_opt.exports.companions import companions_of
from otx_opt.files import atomic_path, write_with_parents


def main() -> None:
    result, folder = map(Path, sys.argv[1:])
    try:
        if not folder.exists():
            with atomic_path(folder) as staging:
                for name, text in companions_of(ModelEntity.load(result)).items():
                    write_with_parents(staging / name, text.encode())
    except InputError as error:
        print(json.dumps({"status": 409, "refusal": str(error).replace(f"{result}/", "")}))
    else:
        print("{}")


if __name__ == "__main__":
    main()
