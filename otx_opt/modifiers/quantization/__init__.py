"""INT8 quantization, from the quickest step to the slowest."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field, PositiveInt

from otx_opt.entities.quantization import QuantizationSettings
from otx_opt.modifiers.base import Modifier

if TYPE_CHECKING:
    from otx_opt.job.job import Job
    from otx_opt.runner.hook import Hook


class _Quantizing(Modifier):
    kind: ClassVar[str] = "quantization"
    changes_structure: ClassVar[bool] = True
    proposes: ClassVar[bool] = True


class Quantize(_Quantizing, QuantizationSettings):
    """NNCF's post-training quantization."""

    def check(self, job: Job) -> None:
        from otx_opt.modifiers.quantization.scopes import nodes_outside

        if self.only or self.ignore:
            nodes_outside(self, job.network, [node.get_friendly_name() for node in job.network.export().get_ops()])

    def apply(self, job: Job) -> None:
        from otx_opt.modifiers.quantization.trials import judge_first

        judge_first(job, self.settings())


class TuneQuantization(_Quantizing):
    """Tries changes of settings in turn, keeps those that help, and stops once the budget holds."""

    trials: dict[Annotated[str, Field(pattern=r"^\w{1,64}$")], QuantizationSettings] = Field(default_factory=dict)
    """Each is laid over the best settings so far. Its name goes into file names."""

    def apply(self, job: Job) -> None:
        from otx_opt.modifiers.quantization.trials import tune

        tune(job, self.trials)


class KeepFloatLayers(_Quantizing):
    """Puts back in float the layers that do the most harm for the time they save, until the budget holds."""

    tries: PositiveInt = 4
    ranking_images: PositiveInt = 64
    """At most. A slow model is ranked on fewer."""

    def apply(self, job: Job) -> None:
        from otx_opt.modifiers.quantization.float_layers import keep_float_layers

        keep_float_layers(job, self.tries, self.ranking_images)


class QuantizationAwareTraining(_Quantizing):
    """Trains with NNCF's quantizers in place, judges each epoch, and exits once the budget holds."""

    needs_torch_model: ClassVar[bool] = True

    batch_norm_images: int = Field(256, ge=0)
    """Training images to adapt batch-norm statistics on."""

    def hooks(self) -> list[Hook]:
        from otx_opt.modifiers.quantization.aware_training import AwareTrainingHook

        return [AwareTrainingHook(self.batch_norm_images)]
