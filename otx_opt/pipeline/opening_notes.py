"""What a job tells its user about the model and the data before the work begins."""

from otx_opt.data.splits import Splits
from otx_opt.entities.dataset import DatasetEntity
from otx_opt.entities.environment import TaskEnvironment
from otx_opt.job.control import Control
from otx_opt.network.network import Network
from otx_opt.task.problem import Problem

_MOSTLY_INDEPENDENT = 0.9


def say_what_was_found(control: Control, network: Network, dataset: DatasetEntity, splits: Splits) -> None:
    for note in network.notes + dataset.notes:
        control.note(note)
    for note in network.key_notes:
        control.note(note, key=True)
    if not network.preprocessing.known:
        control.note("The images came as ready tensors, so the result takes such tensors and not raw images.")
    if splits.duplicates_left_out:
        control.note(
            f"{splits.duplicates_left_out} training images also stand in another split, or nearly, and were left out."
        )
    if splits.validation_left_out:
        control.note(
            f"Most training images nearly repeat a validation image. So {splits.validation_left_out} validation "
            "images were left out, and their scenes serve for training."
        )
    if len(splits.independent) < _MOSTLY_INDEPENDENT * len(splits.validation):
        control.note(
            f"The {len(splits.validation)} validation images are near-duplicates of {len(splits.independent)}, and "
            "count as that many.",
            key=True,
        )
    if splits.test_left_out:
        rest = "and were left out of it" if splits.test else "so there is no test"
        control.note(
            f"{splits.test_left_out} images of the test split repeat images of another split, {rest}.", key=True
        )
    if splits.evidence or splits.unlabelled:
        control.note(
            f"Of the unlabelled images, {splits.unlabelled} serve for fitting, and {len(splits.evidence)} for "
            "measuring how far each candidate lies from the original."
        )
    if splits.validation_set_aside and splits.validation[0].target is not None:
        control.note(
            f"There is no validation split, so {len(splits.validation)} training images were set aside. "
            "A model that was trained on this data has probably seen them, and may lose more on new images.",
            key=True,
        )


def say_what_no_labels_mean(
    control: Control, problem: Problem, network: Network, environment: TaskEnvironment, *, scores_itself: bool
) -> None:
    if problem.uses_labels and not scores_itself:
        control.note(
            "The images have no labels, so the original's answers stand in for them. The scores measure agreement "
            "with the original, and the budget bounds the disagreement. How accurate either model is stays unknown.",
            key=True,
        )
    steps, given = network.preprocessing, environment.hyper_parameters.preprocessing
    is_assumed = not network.has_own_preprocessing or environment.model_template.weights is not None
    if is_assumed and steps.known and not given.mean and not environment.model:
        control.note(
            f"Without labels, the assumed preprocessing cannot be tested: {steps.resize} to {steps.input_size[0]}x"
            f"{steps.input_size[1]}, {steps.channel_order.upper()}, mean {steps.mean} and std {steps.std}. If the "
            "model gets another in use, set that with --set preprocessing.KEY=VALUE.",
            key=True,
        )
