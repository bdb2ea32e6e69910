import numpy as np
import pytest

from otx_opt import InputError
from otx_opt.entities.report import Details, SearchStep
from otx_opt.gate.goal import Goal
from otx_opt.gate.standings import Standings
from otx_opt_tasks.classification.accuracy import Accuracy, softmax
from tests.support.candidates import candidate

METRIC = Accuracy()


def population(random, images, classes=5):
    """A calibrated classifier: labels are drawn from its own probabilities."""
    logits = random.normal(0, 7, (images, classes))
    return logits, (softmax(logits).cumsum(1) < random.random((images, 1))).sum(1).clip(max=classes - 1)


def test_choice_keeps_the_budget_on_unseen_images_where_labels_alone_overshoot():
    random = np.random.default_rng(0)
    noises = np.linspace(0.2, 2.0, 13)  # faster candidates are noisier
    logits, labels = population(random, 200_000)
    true_drops = [
        METRIC.score(logits, labels) - METRIC.score(logits + random.normal(0, noise, logits.shape), labels)
        for noise in noises
    ]
    ours, by_labels = [], []
    for _ in range(30):
        logits, labels = population(random, 500)
        standings = Standings(Goal(budget=1))
        for index, noise in enumerate(noises):
            outputs = logits + random.normal(0, noise, logits.shape)
            deviation = METRIC.deviation(logits, outputs, labels)
            drop = METRIC.score(logits, labels) - METRIC.score(outputs, labels)
            error = METRIC.drop_error(logits, outputs, labels)
            figures = (deviation.distance, drop, deviation.implied_drop, error, deviation.distance_error)
            standings.add(candidate(str(index), 2 + index, *figures))
        ours += [true_drops[int(each.name)] for each in standings.qualifying()[:1]]
        by_labels += [true_drops[int(each.name)] for each in standings if each.drop <= 1][-1:]
    assert len(ours) > 25
    assert 0.5 < np.mean(ours) <= 1
    assert np.mean(by_labels) > 1


def test_a_distance_from_few_images_must_keep_a_margin():
    steady, shaky = (candidate("a", 2, distance=0.9, drop=0.9, distance_error=error) for error in (0.03, 0.2))
    assert Standings(Goal(1), [steady]).qualifying()
    assert not Standings(Goal(1), [shaky]).qualifying()


def test_distance_error_is_the_spread_between_samples():
    random, found = np.random.default_rng(3), []
    for _ in range(60):
        logits, labels = population(random, 250)
        found.append(METRIC.deviation(logits, logits + random.normal(0, 1, logits.shape), labels))
    spread = np.std([each.distance for each in found])
    assert 0.5 * spread < np.mean([each.distance_error for each in found]) < 1.2 * spread


def test_distance_ignores_what_changes_no_answer():
    logits, labels = population(np.random.default_rng(1), 300)
    for same in (logits, 0.6 * logits + 5, softmax(logits)):
        assert METRIC.deviation(logits, same, labels).distance < 0.01


def test_interval_is_not_empty_when_nothing_changed():
    logits, labels = population(np.random.default_rng(2), 20)
    assert METRIC.drop_error(logits, logits, labels) > 4


def test_labels_veto_and_promote_only_on_clear_evidence():
    lucky, unlucky = candidate("lucky", 4, distance=3, drop=-0.5, error=1), candidate("unlucky", 3, drop=1.2)
    standings = Standings(Goal(1), [candidate("plain", 2), lucky, unlucky])
    assert [each.name for each in standings.qualifying()] == ["plain"]
    standings.add(candidate("learned", 5, distance=6, drop=-2.7, error=0.8))
    assert standings.best().name == "learned"
    assert not Standings(Goal(1), [candidate("unchanged on few", 5, distance=6, error=0)], images=50).best()


def test_within_budget_but_not_faster_does_not_qualify():
    standings = Standings(Goal(1), [candidate("slow", 1.01)])
    assert not standings.qualifying()
    assert not standings.needs_accuracy()


def test_a_lead_within_the_timings_error_does_not_cost_accuracy():
    plain, hardly_faster = candidate("plain", 2, distance=0.2), candidate("hardly faster", 2.03, distance=0.8)
    assert Standings(Goal(1), [hardly_faster, plain]).best().name == "plain"
    assert Standings(Goal(1), [plain, hardly_faster, candidate("faster", 2.1, distance=0.9)]).best().name == "faster"


@pytest.mark.parametrize(("distances", "is_little"), [([], False), ([0.8], True), ([0.8, 0.2], False)])
def test_room_is_judged_by_the_nearest_candidate(distances, is_little):
    candidates = [candidate(str(each), 2, distance=each, drop=each) for each in distances]
    assert Standings(Goal(1), candidates).has_little_room() == is_little


def test_latency_target_takes_the_most_accurate_that_meets_it():
    candidates = [candidate("a", 2, 0.1), candidate("b", 3, 2), candidate("worse", 2.8, 3), candidate("c", 5, 4)]
    standings = Standings(Goal(100, latency_target_ms=4), candidates)
    assert standings.qualifying()[0].name == "b"
    assert [each.name for each in standings.front()] == ["c", "b", "a"]


def test_two_swapped_classes_are_named():
    labels = np.arange(100) % 5
    outputs = np.eye(5)[np.array([1, 0, 2, 3, 4])[labels]] * 9 - 1
    with pytest.raises(InputError, match="a as b, b as a"):
        METRIC.check_baseline(outputs, labels, "abcde")


def test_always_answering_the_commonest_class_is_chance():
    labels = np.array([0] * 90 + [1] * 10)
    with pytest.raises(InputError, match="no better than chance"):
        METRIC.check_baseline(np.tile([2.0, -1.0], (100, 1)), labels, "ab")


def test_a_candidate_does_not_stay_within_the_budget_on_an_early_estimate():
    standings = Standings(Goal(1), [candidate("first", 2, distance=0.9, drop=0.9, error=0.3)])
    assert standings["first"].within_budget
    for index in range(4):
        standings.add(candidate(str(index), 3, distance=1, drop=3, implied=3, error=0.3))
    assert standings["first"].expected_drop > 1
    assert not standings.qualifying()


def test_few_images_without_a_close_call_do_not_pass_a_bold_change():
    random = np.random.default_rng(4)
    labels = np.arange(10) % 5
    logits = 12 * np.eye(5)[labels] + random.normal(0, 1, (10, 5))

    def expected_drop(noise):
        found = METRIC.deviation(logits, logits + random.normal(0, noise, logits.shape), labels)
        one = candidate("one", 2, found.distance, 0, found.implied_drop, 8, found.distance_error)
        return Standings(Goal(1), [one], images=10)["one"].expected_drop

    assert expected_drop(0.1) < 1 < expected_drop(2)


def test_a_ruined_cut_does_not_take_back_the_int8_model():
    int8, ruined = candidate("int8", 1.4, distance=2.1, error=0.6), candidate("pruned", 1.8, 11, drop=39, error=3)
    int8.doubt, ruined.doubt, ruined.details = 2, 2, Details(search=SearchStep(level=12))
    standings = Standings(Goal(1), [int8], images=130)
    alone = int8.expected_drop
    standings.add(ruined)
    assert (standings.best(), int8.expected_drop) == (int8, alone)
