"""The `runconfig` section of a params file: how long one run trains, and what it keeps."""

from pathlib import Path
from typing import Literal, Self

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from otx_opt.entities.schema import Options

Mode = Literal["train", "eval", "train_and_eval", "eval_all"]


class RunConfig(Options):
    mode: Mode | None = None
    target_device: Literal["cpu", "gpu"] | None = None
    model_dir: Path | None = None
    """Holds checkpoints, logs, and each mode's resolved parameters."""
    seed: int | None = Field(None, ge=0, lt=2**32)
    logging: Literal["debug", "info", "warning", "error"] | None = None
    loggers: list[Literal["tensorboard", "wandb", "mlflow"]] = Field(default_factory=list)
    num_epochs: PositiveInt | None = None
    num_steps: PositiveInt | None = None
    max_steps: PositiveInt | None = None
    """Counts resumed steps too."""
    steps_per_epoch: PositiveInt | None = None
    eval_steps: PositiveInt | None = None
    eval_frequency: PositiveInt | None = None
    log_steps: NonNegativeInt = 0
    checkpoint_steps: NonNegativeInt = 0
    checkpoint_path: str | None = None
    autoload_last_checkpoint: bool = True
    is_pretrained_checkpoint: bool = False
    save_initial_checkpoint: bool = False
    save_losses: bool = True
    check_loss_values: bool = True
    max_checkpoints: PositiveInt | None = Field(
        None, validation_alias=AliasChoices("max_checkpoints", "keep_checkpoint_max")
    )

    @field_validator("target_device", mode="before")
    @classmethod
    def _refuse_cerebras_systems(cls, value: object) -> object:
        if str(value).strip().upper() == "CSX":
            raise ValueError("otx-opt cannot run on a Cerebras system. Input should be CPU or GPU")
        return value

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.num_epochs and self.num_steps:
            raise ValueError("give num_epochs or num_steps, not both")
        if self.is_pretrained_checkpoint and self.trains and not self.checkpoint_path:
            raise ValueError("is_pretrained_checkpoint needs a checkpoint_path")
        return self

    @property
    def trains(self) -> bool:
        return self.mode in ("train", "train_and_eval")

    @property
    def sets_length(self) -> bool:
        return bool(self.num_epochs or self.num_steps or self.max_steps)

    @property
    def unfinished_checkpoint(self) -> Path:
        """Kept between the numbered ones, for a run that is stopped."""
        return Path(self.model_dir or "", "unfinished.mdl")

    @property
    def last_entity(self) -> Path:
        """Where the model of the last checkpoint goes by default."""
        return Path(self.model_dir or "", f"model_{max(self.checkpoints(), default=0)}")

    @property
    def missing_entity_marker(self) -> Path:
        """Exists from just before a run's last checkpoint until its entity is saved."""
        return Path(self.model_dir or "", ".entity_missing")

    def checkpoints(self) -> dict[int, Path]:
        """Those in `model_dir`, by step and in order."""
        files = self.model_dir.glob("checkpoint_*.mdl") if self.model_dir else ()
        steps = {path.stem.removeprefix("checkpoint_"): path for path in files}
        return dict(sorted((int(step), path) for step, path in steps.items() if step.isdecimal()))
