"""How long a model trains, which of its parameters, and which epoch's weights it keeps."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

from pydantic import Field

from otx_opt.entities.selectors import Params
from otx_opt.modifiers.base import Epoch, Modifier, ScheduledModifier
from otx_opt.modifiers.parameters import select_parameters
from otx_opt.runner.hook import Hook

if TYPE_CHECKING:
    from otx_opt.runner.loop import Loop
    from otx_opt.runner.runner import Runner


class EpochRange(ScheduledModifier):
    """Makes the recipe last at least this long."""

    start_epoch: Epoch = Field()
    end_epoch: Epoch = Field()


class TrainableParams(ScheduledModifier):
    """Freezes or thaws parameters, and puts them back as they were at its end."""

    params: Params
    trainable: bool
    params_strict: bool = True

    def prepare(self, loop: Loop) -> None:
        for name, parameter in select_parameters(loop.module, self.params, strict=self.params_strict).items():
            loop.memory.setdefault("trainable_at_first", {}).setdefault(name, parameter.requires_grad)

    def advance(self, loop: Loop) -> None:
        active = loop.memory.setdefault("trainable", {})
        if not self.start <= loop.now < self.end:
            active.pop(self.identifier, None)
        elif self.identifier not in active:
            names = list(select_parameters(loop.module, self.params, strict=False))
            active[self.identifier] = [self.start, self.trainable, names]
        # Where several name a parameter, the latest start wins, and then a thaw.
        flags = dict(loop.memory.get("trainable_at_first", {}))
        for _, trainable, names in sorted(active.values()):
            flags |= dict.fromkeys(names, trainable)
        loop.set_trainable(flags)


class KeepBest(Modifier, Hook):
    """Ends the stage with the weights of the epoch that scored best on validation images."""

    def hooks(self) -> list[Hook]:
        return [self]

    def on_epoch_end(self, runner: Runner) -> None:
        from otx_opt.runner.validation import merit, record_epoch

        if record_epoch(runner, merit(runner)):
            runner.memory["best_weights"] = copy.deepcopy(runner.module.state_dict())

    def on_end(self, runner: Runner) -> None:
        if "best_weights" in runner.memory:
            runner.module.load_state_dict(runner.memory["best_weights"])
