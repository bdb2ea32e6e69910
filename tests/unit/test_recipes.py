"""Reading, saving and composing recipes, and their schedules. Nothing here trains."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otx_opt import Hyperparameters, InputError, Recipe, compose_staged
from otx_opt.recipe.readers.otx import composed
from otx_opt.recipe.variables import Variables
from tests.support import tiny
from tests.support.recipes import TAGGED


def one(tag, **fields):
    (modifier,) = Recipe.load(f"- !{tag}Modifier {json.dumps(fields)}\n").timeline
    return modifier


def flat(start=0, end=4, name="flat"):
    modifiers = {"epoch_range": {"start_epoch": start, "end_epoch": end}, "set_learning_rate": {"learning_rate": 0.1}}
    return Recipe.parse({"name": name, "modifiers": modifiers})


def staged(*names):
    stages = {name: {"modifiers": flat(4 * place, 4 * place + 4).options.modifiers} for place, name in enumerate(names)}
    return Recipe.parse({"name": "staged", "stages": stages})


def test_a_tagged_recipe_becomes_a_timeline():
    recipe = Recipe.load(TAGGED)
    assert (recipe.min_epochs, recipe.max_epochs, recipe.dense_epochs) == (0, 12, 2)
    assert [recipe.qat_active(epoch) for epoch in (9, 10, 11)] == [False, True, True]
    (pruning,) = recipe.modifiers("pruning")
    assert (pruning.start, pruning.end, pruning.params) == (2, 9, [r"re:1\..*0.weight"])
    assert recipe.modifiers("learning_rate")[0].learning_rate == 1e-4


def test_markdown_windows_line_ends_and_file_order_change_nothing(tmp_path):
    head, training, pruning = TAGGED.replace("training_", "\0training_").replace("pruning_", "\0pruning_").split("\0")
    card = f"<!--\nA licence.\n-->\n\n---\n{head}{pruning}{training}---\n# Prose\n\n---\nMore: [of it\n"
    (tmp_path / "card.MD").write_bytes(card.replace("\n", "\r\n").encode("utf-8-sig"))
    assert Recipe.load(tmp_path / "card.MD").timeline == Recipe.load(card).timeline == Recipe.load(TAGGED).timeline


@pytest.mark.parametrize(
    "args", [{"total": 4, "dense": 1}, '{"total": 4, "dense": 1}', "total=4, dense=1,", "total:4,dense:1"]
)
def test_arguments_replace_variables_before_they_are_used(args):
    (pruning,) = Recipe.load(TAGGED, args).modifiers("pruning")
    assert (pruning.start, pruning.end) == (1, 3)


def test_a_stage_hides_a_variable_and_an_argument_reaches_both():
    stage = "  modifiers:\n    - !EpochRangeModifier {start_epoch: 0, end_epoch: eval(n)}\n"
    text = f"n: 5\nlate:\n  n: 9\n  __metadata__: {{a.b: 1}}\n{stage}early:\n{stage}"
    recipe = Recipe.load(text)
    assert [(each.name, each.modifiers[0].end) for each in recipe.stages] == [("early", 5), ("late", 9)]
    assert recipe.stages[1].options.metadata == {"a.b": 1}
    assert [each.end for each in Recipe.load(text, "n=2").timeline] == [2, 2]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("__import__('os').getcwd()", "may hold only numbers"),
        ("a.real", "may hold only numbers"),
        ("9 ** 9 ** 9 ** 9", "Cannot work out"),
        ("text * 1000", "not a number"),
        ("round(5, -100000000000000)", None),
        ("1 / 0", "division by zero"),
        ("b", "b -> c -> b"),
        ("aa + 1", "Did you mean 'a'"),
        ("1" + " + 1" * 200, "limit of 500"),
    ],
)
def test_eval_does_only_bounded_arithmetic(expression, message):
    variables = Variables({"a": 2, "b": "eval(c)", "c": "eval(b + 1)", "text": "x"})
    if message is None:
        assert variables.resolved(f"eval({expression})") == 0
        return
    with pytest.raises(InputError, match=message):
        variables.resolved(f"eval({expression})")


@given(st.integers(-50, 50), st.integers(1, 50), st.sampled_from(["+", "-", "*", "/", "//", "%"]))
def test_eval_agrees_with_python(a, b, sign):
    expression = f"max(-a {sign} b, -3) + abs(round(a / b)) ** 2"
    assert Variables({"a": a, "b": "eval(c)", "c": b}).resolved(f"eval({expression})") == eval(expression)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("zoo:cv/classification/resnet", "SparseZoo has closed"),
        ("a: 1\n", "recipe"),
        ("steps:\n  - !EpochRangeModifier {start_epoch: 0, end_epoch: 1}\n", "'steps' holds a modifier"),
        ("modifiers:\n  - !GMPrunningModifier {}\n", "Did you mean 'GMPruningModifier'"),
        ("s:\n  a_modifiers:\n    GMPruningModifier: {start: 0}\n", "untagged dialect"),
        ("modifiers:\n  - !SetLearningRateModifier {learning_rate: *gone}\n", "line 2.*undefined alias 'gone'"),
        (TAGGED.replace("update_frequency", "phased: true\n      update_frequency"), r"GMPruningModifier\.phased"),
        (TAGGED.replace("update_frequency", "mask_type: '2:4'\n      update_frequency"), "should be 0.5"),
        (TAGGED.replace("dense: 2", "dense: 10"), "comes before start_epoch"),
        (TAGGED + "    weight_bits: 4\n", r"QuantizationModifier\.weight_bits"),
        (TAGGED + "    scheme_overrides: {Linear: tensorrt}\n", r"QuantizationModifier\.scheme_overrides"),
        (TAGGED + "    end_epoch: 12\n", r"QuantizationModifier\.end_epoch"),
        (
            TAGGED + "later:\n  modifiers:\n    - !SetWeightDecayModifier {weight_decay: 0}\n",
            "beside its stage 'later'",
        ),
        (
            "a: &a [1, 1]\n"
            + "".join(f"{'a' * n}: &{'a' * n} [*{'a' * (n - 1)}, *{'a' * (n - 1)}]\n" for n in range(2, 30)),
            "more than",
        ),
    ],
)
def test_what_cannot_be_honoured_is_named(text, message):
    with pytest.raises(InputError, match=message):
        Recipe.load(text)


def test_arguments_reach_quantizations_fields():
    recipe = Recipe.load("skip: [a]\nmodifiers:\n  - !QuantizationModifier {ignore: eval(skip)}\n", "skip=[b, c]")
    assert recipe.quantization.ignore == ["b", "c"]


@pytest.mark.parametrize("pattern", ["(?x)a{1 000 000}", "(a{99}){99}", "a("])
def test_costly_or_broken_patterns_are_refused(pattern):
    with pytest.raises(InputError, match="params"):
        one("ConstantPruning", params=[f"re:{pattern}"])


def test_an_undeclared_argument_is_an_error():
    with pytest.raises(InputError, match="Did you mean 'total'"):
        Recipe.load(TAGGED, "totl=3")


@pytest.mark.parametrize(
    ("curve", "halfway"), [("linear", 0.5), ("cubic", 0.875), ("inverse_cubic", 1 - 0.5 ** (1 / 3))]
)
def test_sparsity_follows_its_curve_at_each_update(curve, halfway):
    fields = {"params": "__ALL__", "init_sparsity": 0.1, "final_sparsity": 0.9, "update_frequency": 0.5}
    pruning = one("MagnitudePruning", **fields, start_epoch=2, end_epoch=6, inter_func=curve)
    found = [pruning.sparsity_at(epoch, 0.9) for epoch in (2, 2.4, 4, 4.4, 6, 7)]
    assert found == pytest.approx([0.1, 0.1, 0.1 + 0.8 * halfway, 0.1 + 0.8 * halfway, 0.9, 0.9])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"lr_func": "linear"}, {2: 0.8, 3: 0.65, 6: 0.2}),
        ({"lr_func": "cosine"}, {2: 0.8, 3: 0.2 + 0.3 * (1 + math.cos(math.pi / 4)), 4: 0.5, 6: 0.2}),
        ({"lr_func": "cyclic_linear", "cycle_epochs": 2}, {3: 0.5, 4: 0.8, 5.5: 0.35, 6: 0.2}),
        ({"lr_class": "StepLR", "lr_kwargs": {"step_size": 1.5, "gamma": 0.5}}, {3.4: 0.8, 3.5: 0.4, 5: 0.2}),
        ({"lr_class": "MultiStepLR", "lr_kwargs": {"milestones": [3, 5], "gamma": 0.1}}, {2.9: 0.8, 3: 0.08, 5: 0.008}),
        ({"lr_class": "ExponentialLR", "lr_kwargs": {"gamma": 0.5}}, {2.5: 0.8, 3: 0.4, 4: 0.2}),
        (
            {"lr_class": "CosineAnnealingWarmRestarts", "lr_kwargs": {"lr_min": 0.2, "cycle_epochs": 2}},
            {3: 0.5, 4: 0.8, 6: 0.2},
        ),
    ],
)
def test_learning_rates_follow_their_formulas(fields, expected):
    tag, more = ("LearningRateFunction", {"final_lr": 0.2}) if "lr_func" in fields else ("LearningRate", {})
    rate = one(tag, **fields, **more, init_lr=0.8, start_epoch=2, end_epoch=6)
    assert {epoch: rate.value_at(epoch) for epoch in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("base", "additional", "names"),
    [
        (flat(), flat(), ["stage_0", "stage_1"]),
        (staged("stage_0", "stage_1"), flat(), ["stage_0", "stage_1", "stage_3"]),
        (flat(), staged("prune", "tune"), ["pre_prune", "prune", "tune"]),
        (staged("a"), staged("b"), ["a", "b"]),
    ],
)
def test_stage_names_of_the_four_pairings(base, additional, names):
    assert [stage.name for stage in compose_staged(base, additional).stages] == names


def test_composing_moves_open_ends_and_freezes(tmp_path):
    both = compose_staged(flat(), TAGGED, save_path=tmp_path / "both.yaml")
    assert [(each.start_epoch, each.end_epoch) for each in both.modifiers("learning_rate")] == [(-1, 4), (4, -1)]
    (quantization,) = Recipe.load(tmp_path / "both.yaml").modifiers("quantization")
    assert (quantization.start, quantization.freeze_batch_norm_epoch, quantization.freeze_ranges_epoch) == (
        14.5,
        15,
        -1,
    )
    assert compose_staged(flat(), TAGGED, keep_original_epochs=True).max_epochs == 12
    with pytest.raises(InputError, match="a stage named a"):
        compose_staged(staged("a"), staged("a"))


EPOCHS = st.integers(0, 40).map(lambda quarters: quarters / 4)
PLAIN = st.recursive(st.sampled_from(["1e-4", "010", "no", "2:4", "é: x", None, True, 1e-7, 3]), st.lists, max_leaves=4)


@st.composite
def recipes(draw, prefix):
    def stage():
        start, length = draw(EPOCHS), draw(EPOCHS)
        modifiers = {
            "epoch_range": {"start_epoch": start, "end_epoch": f"eval({start} + length)"},
            "decay": {"type": "set_weight_decay", "weight_decay": 1e-5, "start_epoch": draw(st.just(-1) | EPOCHS)},
        }
        metadata = draw(st.dictionaries(st.sampled_from(["a", "b.c"]), PLAIN))
        return {"variables": {"length": length}, "metadata": metadata, "modifiers": modifiers}

    count = draw(st.integers(0, 3))
    shape = {"stages": {f"{prefix}{number}": stage() for number in range(count)}} if count else stage()
    return Recipe.parse({"name": prefix} | shape)


@given(recipes("a"))
def test_saving_loses_nothing(recipe):
    assert Recipe.load(recipe.to_yaml()) == recipe


@given(recipes("a"), recipes("b"))
def test_a_composed_recipe_runs_one_after_the_other(base, additional):
    both, length = compose_staged(base, additional), base.max_epochs
    assert both.max_epochs == length + additional.max_epochs
    assert len(both.stages) == len(base.stages) + len(additional.stages)
    spans = [(each.start, min(each.end, length)) for each in base.timeline]
    spans += [(each.start + length, each.end + length) for each in additional.timeline]
    assert sorted((each.start, each.end) for each in both.timeline) == sorted(spans)
    assert Recipe.load(both.to_yaml()) == both


def test_the_structure_alone_can_be_saved(tmp_path):
    Recipe.load(TAGGED).save(tmp_path / "structure.yaml", structure_only=True)
    assert [each.kind for each in Recipe.load(tmp_path / "structure.yaml").timeline] == ["pruning", "quantization"]


def test_otx_parts_merge_in_the_files_order():
    content = {
        "base": {"a": [1], "b": {"x": 1}},
        "late": {"a": [3], "b": {"x": None}},
        "early": {"a": [2], "b": {"x": 5, "y": 6}},
        "bad": {"b": {"x": []}},
        "order_of_parts": ["early", "late", "bad"],
    }
    assert composed(content, ["late", "early"]) == {"a": [1, 2, 3], "b": {"x": None, "y": 6}}
    with pytest.raises(InputError, match=r"'bad' cannot be merged at 'b\.x'"):
        composed(content, ["bad"])


def test_hyperparameters_choose_the_otx_part():
    text = json.dumps(tiny.compression_config(), indent=1)
    recipe = Recipe.load(text)
    assert [(stage.name, stage.options.epochs) for stage in recipe.stages] == [("post_training", 0), ("qat", 2)]
    assert recipe.modifiers("learning_rate")[0].peak == 2e-5
    assert "find_unused_parameters, nncf_config.log_dir" in recipe.options.notes[0]
    pruning = Recipe.load(text, None, Hyperparameters.parse({"nncf_optimization": {"enable_pruning": True}}))
    assert pruning.modifiers("pruning")[0].adaptive.step == 0.2
    with pytest.raises(InputError, match="choose the part 'nncf_pruning'"):
        Recipe.load(text, None, Hyperparameters.parse({"job": {"preset": "nncf_pruning"}}))
    with pytest.raises(InputError, match=r"quantization\.quantize_outputs"):
        Recipe.load(text.replace('"preset"', '"quantize_outputs": true, "preset"'))


def test_recipe_show(tmp_path):
    (tmp_path / "recipe.yml").write_text(TAGGED)
    done = tiny.cli("recipe", "show", tmp_path / "recipe.yml", "--recipe-args", "total=16")
    assert "lasts 16 epochs" in done.stdout
    assert "2 to 12    ..##########...." in done.stdout
    assert tiny.cli("recipe", "show", tmp_path / "absent.yaml").returncode == 2
