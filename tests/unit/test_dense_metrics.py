"""Detection's and segmentation's scores, against values worked out by hand."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, jaccard_score

from otx_opt import Region
from otx_opt_tasks.classification.accuracy import BalancedAccuracy
from otx_opt_tasks.classification.multi_label import AveragePrecision
from otx_opt_tasks.detection.boxes import Box, seen_in
from otx_opt_tasks.detection.metrics import MAP, MAP50, best_threshold
from otx_opt_tasks.segmentation.masks import Mask
from otx_opt_tasks.segmentation.metrics import MeanDice, MeanIoU, summarize

LEFT, RIGHT = (0, 0, 0.4, 0.4), (0.6, 0.6, 1, 1)


def detections(*images):
    return np.array([[*rows, *[[0] * 6] * (4 - len(rows))] for rows in images], np.float32)


def mask_of(values):
    return Mask.of(lambda: values, values)


def test_map_counts_the_thresholds_that_a_box_passes():
    found = detections([(0, 0, 0.4, 0.29, 0.9, 0)], [])  # an IoU of 0.725 passes five of ten
    targets = [(Box(*LEFT, 0),), ()]
    assert (MAP.score(found, targets), MAP50.score(found, targets)) == pytest.approx((50, 100))


def test_a_false_alarm_counts_unless_it_lies_in_a_crowd():
    found = detections([(0.7, 0.7, 0.8, 0.8, 0.9, 0), (*LEFT, 0.8, 0)])
    assert MAP.score(found, [(Box(*LEFT, 0),)]) == pytest.approx(50)
    assert MAP.score(found, [(Box(*LEFT, 0), Box(*RIGHT, 0, crowd=True))]) == pytest.approx(100)


def test_a_model_that_finds_nothing_scores_zero():
    assert MAP.class_scores(detections([]), [(Box(*LEFT, 2),)]) == {2: (1, 0)}


def test_the_threshold_has_the_best_f_measure():
    found = detections([(*LEFT, 0.9, 0), (*LEFT, 0.7, 0), (*RIGHT, 0.6, 1), (*RIGHT, 0.2, 0)])
    assert best_threshold(found, [(Box(*LEFT, 0), Box(*RIGHT, 1))]) == pytest.approx(0.4)


@pytest.mark.parametrize("noise", [0.006, 0.015])
def test_box_distance_is_about_half_the_drop_from_independent_noise(noise):
    random = np.random.default_rng(0)
    truth = np.array([LEFT, RIGHT])
    original = np.zeros((400, 2, 6))
    original[..., :4], original[..., 4] = truth + random.normal(0, 0.025, (400, 2, 4)), [0.9, 0.8]
    moved, targets = original.copy(), [(Box(*LEFT, 0), Box(*RIGHT, 0))] * 400
    moved[..., :4] += random.normal(0, noise, (400, 2, 4))
    drop = MAP.score(original, targets) - MAP.score(moved, targets)
    assert drop / 2 < 2 * MAP.deviation(original, moved, targets).distance < 2 * drop


@given(st.floats(0, 0.2), st.floats(0, 0.2), st.floats(0.8, 1), st.floats(0.8, 1), st.booleans())
def test_boxes_and_masks_follow_a_crop_alike(left, top, right, bottom, mirrored):
    region, values = Region(left, top, right, bottom, mirrored), np.zeros((100, 100), np.int16)
    values[30:60, 10:50] = 1
    (box,) = seen_in((Box(0.1, 0.3, 0.5, 0.6, 0),), region)
    cropped = Mask(lambda: values, (0, 1), (0, 1), "", region).load((100, 100))
    rows, columns = np.nonzero(cropped)
    seen = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / 100
    np.testing.assert_allclose(box[:4], seen, atol=0.011)


def test_miou_and_dice_leave_ignored_pixels_out():
    random = np.random.default_rng(0)
    truth, logits = random.integers(0, 4, (3, 8, 8)), random.normal(size=(3, 3, 4, 4))
    masks = [Mask(lambda each=each: each, (0, 1, 2, 3), (0, 1, 2, -1), "") for each in truth]
    rows, answers = summarize(logits, masks, 3), logits.argmax(1).repeat(2, 1).repeat(2, 2)
    iou = jaccard_score(truth[truth < 3], answers[truth < 3], average=None)
    assert MeanIoU().score(rows, masks) == pytest.approx(100 * iou.mean())
    assert MeanDice().score(rows, masks) == pytest.approx(100 * (2 * iou / (1 + iou)).mean())


def test_mask_distance_is_about_the_drop():
    random = np.random.default_rng(0)
    logits = random.normal((2, 0, -3), 4, (20, 64, 64, 3))
    masks = [mask_of(each) for each in (logits + random.gumbel(size=logits.shape)).argmax(-1)]
    before, after = (summarize(np.moveaxis(each, -1, 1), masks, 3) for each in (logits, random.normal(logits, 0.8)))
    drop, deviation = (
        MeanIoU().score(before, masks) - MeanIoU().score(after, masks),
        MeanIoU().deviation(before, after, masks),
    )
    assert deviation.distance == pytest.approx(drop, rel=0.3)
    assert deviation.implied_drop == pytest.approx(drop, rel=0.3)


def test_more_masks_do_not_take_more_memory():
    def peak(count):
        masks = [mask_of(np.zeros((64, 64), np.int16))] * count
        tracemalloc.start()
        summarize((np.zeros((40, 64, 64), np.float32) for _ in masks), masks, 40)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(400) < 1.1 * peak(40)


def test_multi_label_precision_agrees_with_scikit_learn():
    random = np.random.default_rng(0)
    truth = random.random((60, 4)) < 0.3
    logits, targets = (truth + random.normal(size=truth.shape)).round(1), [tuple(np.flatnonzero(row)) for row in truth]
    assert AveragePrecision().score(logits, targets) == pytest.approx(100 * average_precision_score(truth, logits))


def test_balanced_accuracy_counts_a_rare_class_in_full():
    assert BalancedAccuracy().score(np.tile([2.0, -1.0], (10, 1)), [0] * 9 + [1]) == pytest.approx(50)


def test_map_counts_100_detections_of_a_class_in_an_image_as_coco_does():
    def with_the_right_one_at(place):
        rows = np.array([[0.8, 0.8, 0.9, 0.9, 1 - index / 400, 0] for index in range(300)])
        rows[place, :4] = 0.1, 0.1, 0.3, 0.3
        return MAP.score(rows[None], [(Box(0.1, 0.1, 0.3, 0.3, 0),)])

    assert (with_the_right_one_at(99), with_the_right_one_at(100)) == (pytest.approx(1), 0)
