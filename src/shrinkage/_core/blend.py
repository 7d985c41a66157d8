"""A weighted mean of models, with the weights that do best on held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from shrinkage._core.arrays import TINY, Host, spans
from shrinkage._core.members import Predictor, Shuffle
from shrinkage._core.resources import parallel_map

_SHUFFLED_ROWS = 256


def blend_weights(residuals: Host, row_weights: Host) -> Host:
    """The non-negative weights, summing to 1, of least Σ wᵢ‖Σⱼ weightⱼ residualⱼᵢ‖².

    Non-negative least squares that only asks for a sum near 1 finds a multiple of them.
    """
    design = np.column_stack([(np.sqrt(row_weights)[:, None] * r).ravel() for r in residuals])
    best = np.linalg.norm(design, axis=0).min()
    if best == 0:
        return np.eye(len(residuals))[np.argmin(np.linalg.norm(design, axis=0))]
    root = np.linalg.qr(design / best, mode="r")
    weights = nnls(np.vstack([root, np.ones(len(residuals))]), np.r_[np.zeros(len(root)), 1.0])[0]
    return weights / weights.sum()


@dataclass(frozen=True)
class Blend:
    members: tuple[Predictor, ...]
    weights: tuple[float, ...]

    def predict(self, X: Host) -> Host:
        return np.sum(
            [w * m.predict(X) for w, m in zip(self.weights, self.members, strict=True)], 0
        )

    def importances(self, X: Host, groups: Sequence[Host], rng: np.random.Generator) -> Host:
        """Each group of features' share of the mean squared change that shuffling it causes.

        X is the training matrix.
        """
        positions = np.resize(rng.permutation(len(X)), min(_SHUFFLED_ROWS, 4 * len(X)))
        donors = rng.integers(len(X), size=(2, len(positions)))

        def squares(part: slice) -> Host:
            shuffle = Shuffle(X[positions[part]], *X[donors[:, part]])
            pairs = zip(self.weights, self.members, strict=True)
            changes = np.sum([w * member.changes(shuffle, groups) for w, member in pairs], axis=0)
            return (changes**2).sum(axis=(1, 2))

        total = np.sum(parallel_map(squares, spans(len(positions), 2**17 // len(X) + 16)), axis=0)
        return total / max(total.sum(), TINY)
