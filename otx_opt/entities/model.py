"""The model entity: a job's result, in memory and as one folder."""

import hashlib
import json
import uuid
from dataclasses import KW_ONLY, dataclass, field
from enum import IntEnum
from pathlib import Path, PurePosixPath
from typing import Self

from otx_opt.entities.dataset import DatasetEntity
from otx_opt.entities.hyperparameters import Hyperparameters
from otx_opt.entities.labels import LabelSchemaEntity
from otx_opt.entities.report import Report
from otx_opt.errors import InputError, first_line
from otx_opt.files import atomic_path, check_new_folder, parse_yaml, read_text, write_with_parents

FORMAT_VERSION = 2
MANIFEST = "model.json"
BASELINE_FOLDER = "baseline/"


class ModelFormat(IntEnum):
    OPENVINO = 1
    BASE_FRAMEWORK = 2
    ONNX = 3


class ModelOptimizationType(IntEnum):
    NONE = 1
    MO = 2
    NNCF = 3
    POT = 4
    ONNX = 5


class ModelPrecision(IntEnum):
    INT4 = 1
    INT8 = 2
    FP16 = 3
    FP32 = 4


class OptimizationMethod(IntEnum):
    FILTER_PRUNING = 1
    QUANTIZATION = 2
    BLOCK_REMOVAL = 3
    INPUT_RESOLUTION = 4
    LOW_RANK_FACTORIZATION = 5
    SPARSITY = 6
    LAYER_FUSION = 7
    SIMULATION = 8
    CASCADE = 9


@dataclass
class ModelConfiguration:
    configurable_parameters: Hyperparameters = field(default_factory=Hyperparameters)
    label_schema: LabelSchemaEntity | None = None

    def get_label_schema(self) -> LabelSchemaEntity | None:
        return self.label_schema


@dataclass(frozen=True)
class _StoredFile:
    path: Path
    sha256: str

    def read(self) -> bytes:
        if not self.path.is_file():
            raise InputError(f"{self.path} is missing, though {MANIFEST} lists it. Restore it from a copy.")
        data = self.path.read_bytes()
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise InputError(f"{self.path} differs from its hash in {MANIFEST}: it was changed or damaged.")
        return data


@dataclass(eq=False)
class ModelEntity:
    train_dataset: DatasetEntity | None = field(default=None, repr=False)
    configuration: ModelConfiguration = field(default_factory=ModelConfiguration, repr=False)
    _: KW_ONLY
    task: str = ""
    model_format: ModelFormat = ModelFormat.OPENVINO
    optimization_type: ModelOptimizationType = ModelOptimizationType.NONE
    optimization_methods: list[OptimizationMethod] = field(default_factory=list)
    precision: list[ModelPrecision] = field(default_factory=lambda: [ModelPrecision.FP32])
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    parent: str | None = None
    """The id of the entity that this one was made from."""
    scored_test_sets: list[str] = field(default_factory=list)
    """Content hashes of the test splits that it or an ancestor was scored on."""
    folder: Path | None = None
    """Where it was loaded from or last saved."""
    _files: dict[str, bytes | _StoredFile] = field(default_factory=dict, init=False, repr=False)

    def set_data(self, key: str, data: bytes | str) -> None:
        """Stores one file. The key is its path inside the entity's folder."""
        self._files[_checked_key(key)] = data.encode() if isinstance(data, str) else bytes(data)

    def get_data(self, key: str) -> bytes:
        content = self._files[key]
        return content.read() if isinstance(content, _StoredFile) else content

    def delete_data(self, key: str) -> None:
        del self._files[key]

    @property
    def data_keys(self) -> list[str]:
        return sorted(self._files)

    def is_optimized(self) -> bool:
        return self.optimization_type != ModelOptimizationType.NONE

    @property
    def report(self) -> Report:
        return Report.model_validate_json(self.get_data("report.json"))

    def save(self, folder: str | Path) -> None:
        """Writes a new folder in one step: it is either whole or absent."""
        check_new_folder(Path(folder))
        with atomic_path(Path(folder).resolve()) as staging:
            hashes = {}
            for key in self.data_keys:
                data = self.get_data(key)
                hashes[key] = hashlib.sha256(data).hexdigest()
                write_with_parents(staging / key, data)
            manifest = {
                "format_version": FORMAT_VERSION,
                "id": self.id,
                "parent": self.parent,
                "task": self.task,
                "model_format": self.model_format.name,
                "optimization_type": self.optimization_type.name,
                "optimization_methods": [method.name for method in self.optimization_methods],
                "precision": [precision.name for precision in self.precision],
                "scored_test_sets": self.scored_test_sets,
                "files": hashes,
            }
            write_with_parents(staging / MANIFEST, json.dumps(manifest, indent=2).encode())
        self.folder = Path(folder).resolve()

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Opens a saved entity. Each file is checked against its hash when it is read."""
        path = Path(folder).resolve() / MANIFEST
        if not path.is_file():
            raise InputError(f"{folder} is not a model entity: it has no {MANIFEST}.")
        try:
            manifest = json.loads(read_text(path))
            if manifest["format_version"] not in range(1, FORMAT_VERSION + 1):
                raise InputError(
                    f"{path} has format version {manifest['format_version']}, and this release reads "
                    f"versions up to {FORMAT_VERSION}. Upgrade otx-opt."
                )
            entity = cls(
                task=manifest["task"],
                model_format=ModelFormat[manifest["model_format"]],
                optimization_type=ModelOptimizationType[manifest["optimization_type"]],
                optimization_methods=[OptimizationMethod[name] for name in manifest["optimization_methods"]],
                precision=[ModelPrecision[name] for name in manifest["precision"]],
                id=manifest["id"],
                parent=manifest["parent"],
                scored_test_sets=manifest["scored_test_sets"],
                folder=path.parent,
            )
            for key, sha256 in manifest["files"].items():
                entity._files[_checked_key(key)] = _StoredFile(path.parent / key, sha256)
            config = parse_yaml(entity.get_data("config.yaml").decode(), "config.yaml")
            entity.configuration = ModelConfiguration(
                Hyperparameters.parse({key: config[key] for key in Hyperparameters.model_fields.keys() & config}),
                LabelSchemaEntity.from_json(entity.get_data("label_schema.json")),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {first_line(error)}.") from error
        return entity


def _checked_key(key: str) -> str:
    path = PurePosixPath(key)
    if not path.parts or path.is_absolute() or ".." in path.parts or "\\" in key or key == MANIFEST:
        raise InputError(f"'{key}' cannot name an entity's file: use a relative path other than {MANIFEST}.")
    return key
