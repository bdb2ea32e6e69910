import pytest
from hypothesis import given
from hypothesis import strategies as st

from otx_opt import Hyperparameters, InputError
from otx_opt.cli.settings import job_arguments
from otx_opt.entities.schema import merged
from otx_opt.files import parse_yaml
from otx_opt.recipe.choosing import resolve_recipe
from otx_opt.recipe.presets import choose_preset, preset_names, read_preset
from otx_opt.recipe.recipe import Recipe


def options(**dotted):
    return Hyperparameters.parse(merged({}, dotted))


@pytest.mark.parametrize(
    ("quantization", "pruning", "preset"),
    [
        (True, False, "nncf_quantization"),
        (True, True, "nncf_quantization_pruning"),
        (False, True, "nncf_pruning"),
        (False, False, "nncf_quantization"),
    ],
)
def test_switches_choose_the_preset(caplog, quantization, pruning, preset):
    switches = {"enable_quantization": quantization, "enable_pruning": pruning}
    assert choose_preset(options(nncf_optimization=switches)) == preset
    assert ("Neither" in caplog.text) == (not quantization and not pruning)


@pytest.mark.parametrize("name", preset_names())
def test_presets_are_valid(name):
    recipe = Recipe.parse(read_preset(name))
    assert recipe.options.description
    assert all(stage.modifiers for stage in recipe.stages)


def test_dotted_override_changes_one_value_of_a_preset():
    recipe = resolve_recipe(options(**{"recipe.stages.qat.modifiers.learning_rate.peak": 0.5}), "optimize")
    assert (recipe.stages[0].name, recipe.stages[-2].name) == ("post_training", "qat")
    assert recipe.stages[-2].modifiers[-1].peak == 0.5
    assert recipe.stages[-2].options.epochs == 10


def test_users_text_is_not_expanded():
    recipe = resolve_recipe(options(**{"recipe.description": "{{$HOME:x}}"}), "optimize")
    assert recipe.options.description == "{{$HOME:x}}"


def test_every_problem_is_reported_at_once():
    with pytest.raises(InputError) as raised:
        options(
            **{"nncf_optimization.enable_prunning": 1, "job.time_limit": "soon", "learning_parameters.input_size": 9}
        )
    assert "Did you mean 'nncf_optimization.enable_pruning'" in str(raised.value)
    assert "Did you mean 'preprocessing.input_size'" in str(raised.value)
    assert "job.time_limit: it should be a duration such as 90s" in str(raised.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"job.preset": "nncf_quantisation"}, "Did you mean 'nncf_quantization'"),
        ({"job.preset": "dense_training"}, "run --mode train"),
        ({"recipe.stages.qat.modifiers.distill": {}}, "Did you mean 'distil'"),
        ({"recipe.stages.qat.modifiers.distil.temperatur": 1}, r"modifiers\.distil\.temperature'"),
        ({"recipe.stages.qat.epoch": 1}, r"Did you mean 'recipe\.stages\.qat\.epochs'"),
    ],
)
def test_bad_recipes(changes, message):
    with pytest.raises(InputError, match=message):
        resolve_recipe(options(**changes), "optimize")


@pytest.mark.parametrize("budget", [-1, 101, float("nan"), True, "1%"])
def test_bad_budgets(budget):
    with pytest.raises(InputError, match="maximal_accuracy_degradation"):
        options(**{"nncf_optimization.maximal_accuracy_degradation": budget})


@given(st.integers(0, 9), st.integers(0, 99), st.integers(1, 99), st.sampled_from(["{}h{}m{}s", "{} H {} min {} sec"]))
def test_durations(hours, minutes, seconds, form):
    limit = options(**{"job.time_limit": form.format(hours, minutes, seconds)}).job.time_limit
    assert limit == 3600 * hours + 60 * minutes + seconds


def test_latency_target_lifts_only_a_budget_that_was_not_given():
    target = {"job.latency_target_ms": 5}
    assert options(**target).budget == 100
    assert options(**target, **{"nncf_optimization.maximal_accuracy_degradation": 1}).budget == 1


def test_choices_may_be_in_any_letter_case():
    chosen = options(
        **{"job.objective": " Throughput", "pot_parameters.preset": "MIXED", "preprocessing.resize": "Crop"}
    )
    assert (chosen.job.objective, chosen.pot_parameters.preset, chosen.preprocessing.resize) == (
        "throughput",
        "Mixed",
        "crop",
    )


def test_yaml_as_people_type_it():
    assert parse_yaml("a: 1e-4\nb: TRUE\nc: 1:30\nd: 010", "x") == {"a": 1e-4, "b": True, "c": "1:30", "d": 10}
    with pytest.raises(InputError, match="line 2.*'a' is given twice"):  # noqa: RUF043
        parse_yaml("a: 1\na: 2", "x")
    with pytest.raises(InputError, match="not valid YAML"):
        parse_yaml("a: !!python/object/apply:os.getcwd []", "x")


def test_flags_beat_assignments_which_beat_the_config(tmp_path):
    (tmp_path / "job.yaml").write_text("model: timm:x\ndata: images\njob: {seed: 1, objective: throughput}")
    arguments = job_arguments({"model": "timm:y"}, tmp_path / "job.yaml", ["job.seed=2"])
    assert arguments == {
        "model": "timm:y",
        "data": tmp_path / "images",
        "options": {"job": {"seed": 2, "objective": "throughput"}},
    }


def test_config_file_cannot_run_code(tmp_path):
    (tmp_path / "job.yaml").write_text("model: python:os:getcwd\ndata: images")
    with pytest.raises(InputError, match="names code to run"):
        job_arguments({"model": None}, tmp_path / "job.yaml", [])
