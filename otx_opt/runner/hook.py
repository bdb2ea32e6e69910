"""The one way to attach to training. It imports without torch, so that a modifier can be a hook itself."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from otx_opt.runner.loop import Batch, Loop
    from otx_opt.runner.runner import Runner


class Hook:
    """The runner calls these in the order that they stand here. What must survive a resume goes in its `memory`."""

    def on_start(self, runner: Runner) -> None:
        """Called before the optimizer exists."""

    def on_ready(self, runner: Runner) -> None:
        """Called before the first step, also of a resumed run."""

    def before_step(self, runner: Runner) -> None: ...

    def loss(self, runner: Runner, batch: Batch, outputs: Any, loss: Tensor) -> Tensor:
        return loss

    def after_step(self, runner: Runner) -> None: ...

    def on_epoch_end(self, runner: Runner) -> None:
        """Also called when the run ends within an epoch. The runner is `paused`, and only the main process calls it."""

    def on_end(self, runner: Runner) -> None:
        """Called in the main process, unless the run failed."""

    def close(self) -> None:
        """Called however the run ends."""


class ScheduledHook(Hook):
    """A hook with a range of epochs. It asks only for a `Loop`, so it works in the user's own training loop too."""

    @property
    @abstractmethod
    def start(self) -> float: ...

    @property
    def target_epoch(self) -> float | None:
        """If it compresses the model: when that is complete."""
        return None

    @property
    def adds_quantizers(self) -> bool:
        return self.batches_to_calibrate > 0

    @property
    def batches_to_calibrate(self) -> int:
        return 0

    @property
    def highest_rate(self) -> float:
        """Of the learning rates that it sets."""
        return 0

    def prepare(self, loop: Loop) -> None:
        """Refuses a loop that it cannot work in, before the first step."""

    def advance(self, loop: Loop) -> None:
        """Brings the loop to `loop.now`. Called before each step, and once more where the recipe ends."""

    def loss(self, loop: Loop, batch: Batch, outputs: Any, loss: Tensor) -> Tensor:
        return loss

    def on_ready(self, runner: Runner) -> None:
        self.prepare(runner)

    def before_step(self, runner: Runner) -> None:
        self.advance(runner)
