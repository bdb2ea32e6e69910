"""Saves the work that a model spends on a letterbox's padding."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import PositiveInt

from otx_opt.modifiers.base import Modifier

if TYPE_CHECKING:
    from otx_opt.job.job import Job


class SkipPadding(Modifier):
    """Gives the best candidate a branch for each usual shape of the images, which leaves out the padding.

    The file looks at each input to see how much of it is padding, so an image of any shape is still seen whole.
    """

    kind: ClassVar[str] = "padding"
    changes_structure: ClassVar[bool] = True
    proposes: ClassVar[bool] = True

    most_shapes: PositiveInt = 4

    def seconds_needed(self, job: Job) -> float:
        from otx_opt.modifiers.padding.skipping import seconds_to_skip

        return seconds_to_skip(job, self.most_shapes)

    def apply(self, job: Job) -> None:
        from otx_opt.modifiers.padding.skipping import skip_padding

        skip_padding(job, self.most_shapes)
