"""Turns a model's confidence into probabilities, and measures how far two of those lie apart."""

import math
from collections.abc import Callable

import numpy as np


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logits / 2)) / 2


def logit(probabilities: np.ndarray) -> np.ndarray:
    bounded = np.clip(probabilities.astype(float), 1e-7, 1 - 1e-7)
    return np.log(bounded / (1 - bounded))


def le_cam(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    """The terms of Le Cam's distance, which add up over the classes.

    It equals the expected loss of accuracy both for slight noise and for a confident answer that changes.
    """
    return (p - q) ** 2 / (p + q + 1e-12) / 2


def rank_cost(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    """About what it costs in average precision, counted in positives, if a chance of `p` is ranked as `q`."""
    return (le_cam(p, q) + le_cam(1 - p, 1 - q)) / 2


def sharpness(logits: np.ndarray, targets: np.ndarray) -> float:
    """The factor on the logits that makes their confidence match how often they are right."""
    step = math.ceil(logits.size / 2e6)
    logits, targets = logits[::step], targets[::step]
    rows = np.arange(len(logits))
    runners_up = np.argpartition(logits, -2, axis=1)[:, -2]
    # One imagined mistake, spread over all images, keeps a flawless model from seeming infinitely sure.
    doubt = 1 / (len(logits) + 2)

    def surprise(factor: float) -> float:
        logs = np.log(softmax(factor * logits) + 1e-7)
        return -float((1 - doubt) * logs[rows, targets].sum() + doubt * logs[rows, runners_up].sum())

    spread = max(float(logits.std(axis=1).mean()), 1e-6)
    return minimize(surprise, 0.1 / spread, 20 / spread)


def platt_scaling(logits: np.ndarray, right: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From the logit of a yes-or-no answer to the chance that the truth is yes."""
    from sklearn.linear_model import LogisticRegression

    if right.all() or not right.any():
        return sigmoid
    fit = LogisticRegression().fit(logits.reshape(-1, 1), right.ravel())
    return lambda others: sigmoid(fit.coef_[0, 0] * others + fit.intercept_[0])


def minimize(function: Callable[[float], float], low: float, high: float) -> float:
    from scipy.optimize import minimize_scalar

    bounds = (math.log(low), math.log(high))
    return math.exp(minimize_scalar(lambda x: function(math.exp(x)), bounds=bounds, options={"xatol": 0.01}).x)


def relative_change(original: np.ndarray, outputs: np.ndarray) -> float:
    """The squared change of some logits, as a share of their variance. A common factor does not count."""
    original, outputs = (each.astype(float).ravel() - each.mean() for each in (original, outputs))
    agreement = max(original @ outputs, 0) ** 2 / ((original @ original) * (outputs @ outputs) + 1e-30)
    return max(1 - float(agreement), 0)
