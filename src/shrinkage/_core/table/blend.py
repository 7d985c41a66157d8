"""The weights with which a mean of models does best on held-out rows."""

import numpy as np
from scipy.optimize import nnls
from scipy.special import softmax

from shrinkage._core.base.arrays import TINY, Host
from shrinkage._core.linear.calibration import calibrate

# As many imagined rows on which the models err independently.
_DOUBT_ROWS = 20


def blend_weights(residuals: Host, row_weights: Host) -> Host:
    """The non-negative weights, summing to 1, of least Σ wᵢ‖Σⱼ weightⱼ residualⱼᵢ‖².

    A penalty on the squared weights spreads them when rows are too few to tell the models apart.
    Non-negative least squares that only asks for a sum near 1 finds a multiple of them.
    """
    design = np.column_stack([(np.sqrt(row_weights)[:, None] * r).ravel() for r in residuals])
    best = np.linalg.norm(design, axis=0).min()
    if best == 0:
        return np.eye(len(residuals))[np.argmin(np.linalg.norm(design, axis=0))]
    root = np.linalg.qr(design / best, mode="r")
    spread = np.diag(np.linalg.norm(root, axis=0)) * (_DOUBT_ROWS / len(row_weights)) ** 0.5
    system = np.vstack([root, spread, np.ones(len(residuals))])
    weights = nnls(system, np.r_[np.zeros(len(system) - 1), 1.0])[0]
    return weights / weights.sum()


def likelihood_weights(residuals: Host, row_weights: Host, truth: Host) -> Host:
    """For a rare class, whose ranking the squared error hardly sees: weights in proportion to the
    likelihood of each model's calibrated probabilities."""
    labels, logs = truth.argmax(axis=1), []
    for scores in truth - residuals:
        chances = calibrate(scores, labels, row_weights).probabilities(scores)
        logs.append(row_weights @ np.log(np.sum(chances * truth, axis=1) + TINY))
    weights = softmax(logs)
    weights[weights < 0.01] = 0
    return weights / weights.sum()
