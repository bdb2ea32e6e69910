"""What the built-in tasks share."""

from __future__ import annotations

from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otx_opt import BaseTask, ModelTemplate
from otx_opt_tasks.common.ultralytics import metadata_of, task_of

if TYPE_CHECKING:
    from torch import nn

    from otx_opt import Network
    from otx_opt_tasks.common.families import Loader


class BuiltInTask(BaseTask):
    @classmethod
    @abstractmethod
    def loader(cls) -> Loader:
        """Imported only now, since it needs torch."""

    @classmethod
    def recognizes(cls, file: Path) -> bool:
        return task_of(metadata_of(file)) == cls.name

    @classmethod
    def known_models(cls) -> list[str]:
        return cls.loader().specs()

    def load_network(self, template: ModelTemplate, new_head: int | None = None) -> Network:
        return self.loader().load(template, new_head)

    def rebuild_module(self, architecture: dict[str, Any], own_model: str | nn.Module | None) -> nn.Module:
        return self.loader().rebuild(architecture, own_model)
