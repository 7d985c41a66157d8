"""The weights with which a mean of models does best on held-out rows."""

import numpy as np
from scipy.optimize import nnls

from shrinkage._core.base.arrays import Host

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
