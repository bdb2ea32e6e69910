"""The search's choices, on candidates with stated figures."""

from types import SimpleNamespace

import pytest

from otx_opt.entities.report import Candidate, Details
from otx_opt.gate.goal import Goal
from otx_opt.gate.standings import Standings
from otx_opt.modifiers.pruning.planning import Plan
from otx_opt.modifiers.quantization.trials import best_int8
from otx_opt.search.forecast import Point
from otx_opt.search.strategy import Strategy

FULL, SMALL = (224, 224), (160, 160)
BASELINE_MS = 20
PLANS = [Plan(speedup=1.05**level, harm=level**2) for level in range(40)]


def candidate(name, speedup, distance, *, drop=None, size=FULL, parent=None, **attempt):
    drop, margin = distance if drop is None else drop, 1.2 * distance**0.5  # as on 500 images
    return Candidate(
        name=name,
        parent=parent,
        technique="",
        weights=name,
        input_size=size,
        size_bytes=1,
        distance=distance,
        implied_drop=distance,
        drop=drop,
        drop_interval=(drop - margin, drop + margin),
        speedup=speedup,
        speedup_interval=(speedup, speedup),
        latency_ms=BASELINE_MS / speedup,
        score=90 - drop,
        details={"search": attempt},
    )


def cut(level, distance, **more):
    return candidate(f"pruned{level}", PLANS[level].speedup, distance, level=level, **more)


def strategy(*candidates, budget=1, target=None):
    standings = Standings(Goal(budget, latency_target_ms=target), candidates)
    return Strategy(standings, Point(FULL, 0, 1, 0), BASELINE_MS)


def move(*candidates, distil=False, cuts_left=6, **goal):
    return strategy(*candidates, **goal).next_move(PLANS, may_distil=distil, cuts_left=cuts_left)


def test_the_level_rises_with_room_and_falls_without():
    assert move(cut(7, 0.25)).level == 13
    assert move(cut(7, 2)).level == 4
    assert move(cut(7, 0.9), cut(8, 1.2)) is None


def test_the_search_does_not_end_on_a_cut_that_passed():
    assert move(cut(7, 0.9)).level == 10


def test_a_cut_that_measures_nearer_than_no_cut_leaves_room_for_a_deeper_one():
    noisy = Strategy(Standings(Goal(1), [cut(7, 0.6)]), Point(FULL, 0, 1, 0.95), BASELINE_MS)
    assert noisy.next_move(PLANS, may_distil=False, cuts_left=6).level > 15


def test_a_smaller_input_that_loses_much_does_not_count_against_a_cut():
    resized = candidate("size160", 1.9, 2, drop=8, size=SMALL)
    alone, beside = (Standings(Goal(1), [cut(7, 0.9), *others]) for others in ([], [resized]))
    assert beside["pruned7"].expected_drop == alone["pruned7"].expected_drop
    assert beside.expected_drop(SMALL, 0.9) > 1 > beside.expected_drop(FULL, 0.9)


def test_one_slow_timing_does_not_hide_the_levels_just_past_the_best():
    mistimed = candidate("pruned12", PLANS[6].speedup, 1.3, level=12)
    assert move(cut(7, 0.45), mistimed).level in (8, 9, 10)


def test_one_slow_timing_does_not_hide_a_near_miss_from_distillation():
    mistimed = candidate("pruned12", PLANS[6].speedup, 1.1, level=12)
    tried = [*(cut(level, 0.9 if level < 8 else 3) for level in range(1, 12)), mistimed]
    assert move(*tried, distil=True, cuts_left=10).name == "pruned12"


def test_labels_that_keep_measuring_high_lower_the_aim():
    assert move(cut(20, 0.9, drop=3), cut(21, 1, drop=3)).level < move(cut(20, 0.9, drop=1.1)).level - 3


def test_the_first_cut_goes_to_the_fastest_size_that_has_room():
    small = candidate("size160", 1.9, 0.8, size=SMALL)
    assert move(small, budget=1).size == FULL
    assert move(small, budget=3).size == SMALL


def test_a_closer_crop_is_kept_unless_it_does_harm():
    plain = candidate("size160", 1.9, 1, size=SMALL)
    for distance, chosen in ((1.01, "zoomed"), (1.2, "size160")):
        zoomed = candidate("zoomed", 1.9, distance, size=SMALL, zoomed=True)
        assert strategy(plain, zoomed).unpruned_at(SMALL)[0].name == chosen


def test_distillation_goes_to_a_near_miss_and_learns_what_it_gains():
    tried = [cut(10, 0.9), candidate("size160", 1.9, 1.2, size=SMALL)]
    assert move(*tried, distil=True).name == "size160"

    def after(distance):
        return move(*tried, candidate("taught", 1.9, distance, size=SMALL, parent="size160", rounds=1), distil=True)

    assert after(0.6).size == SMALL
    assert after(1.2).size == FULL


def test_the_search_goes_on_past_a_candidate_that_labels_have_promoted():
    assert move(cut(7, 2, drop=-2.7)).level > 7


def test_a_model_far_past_the_budget_is_made_if_it_promises_a_faster_cascade():
    tried = [candidate("size160", 3, 3, size=SMALL), candidate("cut", 3 * PLANS[7].speedup, 4, size=SMALL, level=7)]
    cascades = SimpleNamespace(passed_on_ms=lambda first: first.distance)
    with_cascades = Strategy(Standings(Goal(1), tried), Point(FULL, 0, 1, 0), BASELINE_MS, cascades=cascades)
    assert with_cascades.next_move(PLANS, may_distil=False, cuts_left=6).size == SMALL
    assert move(*tried).size == FULL


def test_a_latency_target_takes_the_mildest_cut_that_meets_it():
    assert move(cut(7, 0.5), budget=100, target=10).level == 16
    assert move(cut(7, 0.5), cut(16, 2.5), budget=100, target=10, distil=True).name == "pruned16"


def test_a_target_out_of_sight_is_approached_as_far_as_the_forecast_reaches():
    assert move(cut(7, 0.5), budget=100, target=0.1).level == 25


def test_a_vetoed_candidate_that_is_already_close_is_not_distilled_while_other_cuts_remain():
    tried = [candidate("size192", 1.35, 0.45, drop=1, size=(192, 192)), cut(8, 0.6, drop=1.2)]
    vetoed = candidate("cut", 1.35 * PLANS[4].speedup, 0.65, drop=1.4, size=(192, 192), level=4)
    assert isinstance(move(*tried, vetoed, distil=True, cuts_left=11), Point)


def test_of_two_candidates_of_one_structure_the_closer_wins():
    taught = candidate("taught", 0.99 * PLANS[8].speedup, 0.4, parent="pruned8", level=8, rounds=1)
    taught.same_structure = True
    assert [each.name for each in Standings(Goal(1), [cut(8, 0.6), taught]).qualifying()] == ["taught"]


def test_time_that_is_left_goes_to_a_student_that_distillation_only_just_might_save():
    def with_student_at(distance):
        return move(cut(3, 0.9), cut(4, 3), candidate("size160", 2.2, distance, size=SMALL), distil=True, cuts_left=20)

    assert with_student_at(1.4).name == "size160"
    assert with_student_at(2.5) is None


def test_a_search_with_time_to_spare_ends_only_after_one_round_of_distillation():
    tried = [*(cut(level, 0.9, drop=0.9) for level in range(1, 8)), cut(8, 1.3, drop=2.5)]
    assert move(*tried, distil=True, cuts_left=20).name == "pruned8"
    assert move(*tried, distil=True, cuts_left=3) is None
    taught = candidate("taught", PLANS[8].speedup, 1.25, drop=2.4, parent="pruned8", level=8, rounds=1)
    assert move(*tried, taught, distil=True, cuts_left=20) is None


@pytest.mark.parametrize(
    ("distance", "expected"), [(1, ("float1", "enable", ["stem"])), (3, ("retuned", "disable", []))]
)
def test_float_layers_are_inherited_with_their_own_settings_or_not_at_all(distance, expected):
    def int8(name, distance, parent=None, **details):
        changes = {"weights": "own", "details": Details(**details)}
        return candidate(name, 2, distance, parent=parent).model_copy(update=changes)

    tried = [
        int8("first", 4, quantization={"overflow_fix": "enable"}),
        int8("float1", distance, "first", float_layers=["stem"]),
        int8("retuned", 2, "first", quantization={"overflow_fix": "disable"}),
    ]
    gate = SimpleNamespace(standings=Standings(Goal(budget=1), tried))
    best, settings = best_int8(SimpleNamespace(gate=gate, network=SimpleNamespace(revision="own")))
    assert (best.name, settings.overflow_fix, settings.float_layers) == expected
