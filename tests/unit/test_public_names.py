"""The names that released programs use."""

import inspect
from functools import reduce

import pytest

import otx_opt

NAMES = """
BaseTask BudgetNotMet changing compose_staged DataFolder DatasetEntity DatasetItemEntity Description Deviation
Download evaluate export files_under first_line Hook Hyperparameters image_size IMAGE_SUFFIXES InputError
IOptimizationTask is_litter Job JobCancelled JobFailed label_key LabelEntity LabelSchemaEntity load_module
load_weights Metric ModelConfiguration ModelEntity ModelFormat ModelOptimizationType ModelPrecision ModelTemplate
Modifier name_key Network open_image open_picture OptimizationMethod OptimizationParameters OptimizationType optimize
Options OtxOptError Outputs Pass pick predict Preprocessing Proposal read_model read_text read_weights read_yaml
Recipe Region Report Row run RunConfig ScheduledModifier Simulated some_of Subset subset_named Table TaskEnvironment
train transform unknown_name without_prefix
"""
MEMBERS = {
    "BaseTask": """
        optimize cancel_training save_model _optimize _optimize_post_hook _save_model_post_hook read_dataset
        load_network rebuild_module loss metrics decode options configure known_models match_labels count_classes
        needs_whole_image smallest_crop target_in finish output_names model_info finish_tensors takes_any_shape
        features dataset_layouts export_formats named_dataset summarize tune distillation_loss caption draw
    """,
    "Job": "gate",
    "Metric": "score deviation higher_is_better check_baseline",
    "ModelEntity": "get_data report save load",
    "Modifier": "check apply hooks",
    "OptimizationType": "NNCF POT",
    "Pass": "check apply nodes simulate",
    "Recipe": "load save attach min_epochs max_epochs qat_active modifiers",
    "ScheduledModifier": "prepare advance loss",
}
KEYWORDS = {
    "optimize": """
        max_drop weights out task labels preset recipe recipe_args teacher runtime time_limit options post_training_only
    """,
    "train": "epochs weights out",
    "evaluate": "split labels metric",
    "predict": "draw",
    "pick": "max_drop out",
    "compose_staged": "keep_original_epochs save_path",
    "Recipe.attach": "steps_per_epoch calibration teacher state",
    "Recipe.save": "structure_only",
    "OptimizationParameters": "resume update_progress",
    "TaskEnvironment": "model",
    "BaseTask": "output_path",
}


def test_every_released_name_is_there():
    assert set(NAMES.split()) <= set(otx_opt.__all__)
    assert all(getattr(otx_opt, name) is not None for name in otx_opt.__all__)


@pytest.mark.parametrize("owner", MEMBERS)
def test_documented_members_are_there(owner):
    assert not [name for name in MEMBERS[owner].split() if not hasattr(getattr(otx_opt, owner), name)]


@pytest.mark.parametrize("call", KEYWORDS)
def test_documented_keywords_are_there(call):
    assert set(KEYWORDS[call].split()) <= inspect.signature(reduce(getattr, call.split("."), otx_opt)).parameters.keys()


def test_enums_keep_otxs_values():
    assert [each.value for each in (*otx_opt.OptimizationType, otx_opt.Subset.TESTING)] == [1, 2, 3]
