"""What the built-in tasks share."""

from __future__ import annotations

import re
from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from otx_opt import BaseTask, ModelTemplate
from otx_opt_tasks.common.ultralytics import metadata_of, task_of

if TYPE_CHECKING:
    from torch import nn

    from otx_opt import Network
    from otx_opt_tasks.common.families import Loader


class BuiltInTask(BaseTask):
    own_models: ClassVar[str | None] = None
    """A pattern in the specs and class names that are this task's alone."""

    @classmethod
    @abstractmethod
    def loader(cls) -> Loader:
        """Imported only now, since it needs torch."""

    @classmethod
    def recognizes(cls, file: Path) -> bool:
        return task_of(metadata_of(file)) == cls.name

    @classmethod
    def recognizes_model(cls, kind: str) -> bool:
        return bool(cls.own_models and re.search(cls.own_models, kind, re.IGNORECASE))

    @classmethod
    def known_models(cls) -> list[str]:
        return cls.loader().specs()

    @classmethod
    def models_for(cls, weights: Path) -> list[str]:
        from otx_opt_tasks.common.suggestions import fitting_specs

        return fitting_specs(cls.loader().families, weights)

    def load_network(self, template: ModelTemplate, new_head: int | None = None) -> Network:
        return self.loader().load(template, new_head)

    def rebuild_module(self, architecture: dict[str, Any], own_model: str | nn.Module | None) -> nn.Module:
        return self.loader().rebuild(architecture, own_model)
