"""A modifier is a technique with typed options. Its work is imported only when it runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from otx_opt.entities.schema import Options

if TYPE_CHECKING:
    from otx_opt.runner.runner import Hook
    from otx_opt.search.job import Job


class Modifier(Options):
    needs_torch_model: ClassVar[bool] = False

    def apply(self, job: Job) -> None:
        """One-shot work at the start of its stage: change `job.network`, or hand `job.gate` candidates."""

    def hooks(self) -> list[Hook]:
        """Work that is scheduled over its stage's epochs."""
        return []
