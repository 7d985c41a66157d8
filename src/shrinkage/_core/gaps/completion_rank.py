"""The rank of a matrix with gaps. The best α lets in noise, so L's own rank says little."""

from bisect import bisect_left

import numpy as np

from shrinkage._core.base.arrays import TINY
from shrinkage._core.base.linalg import gram
from shrinkage._core.gaps.observed import rows_of
from shrinkage._core.gaps.refinement import Start, Trial, fit_factors

_NEGLIGIBLE = 0.01
# In twice the log likelihood, what a direction must gain on the hidden cells.
_EVIDENCE = 10


def helpful_directions(trial: Trial, start: Start) -> int:
    """How many of the leading directions, each at its best size, predict the hidden cells."""
    matrix, rows, columns = start.matrix, rows_of(trial.hidden), trial.hidden.indices
    target = trial.hidden.data - start.mean[columns]
    if not (count := min(matrix.rank, len(target) // 2)):
        return 0
    terms = matrix.left[rows, :count] * matrix.right[columns, :count]
    products = gram(terms)
    products += (1e-12 * np.trace(products) + TINY) * np.eye(count)
    gains = np.linalg.solve(np.linalg.cholesky(products), target @ terms)
    total = float(target @ target)
    left = np.maximum(total - np.cumsum([0.0, *gains**2]), 1e-12 * total + TINY)
    # A direction that helps only with its sign reversed is undoing an earlier one's error.
    evidence = -len(target) * np.diff(np.log(left)) * (gains > 0)
    return int(np.argmax(np.cumsum([0.0, *(evidence - _EVIDENCE)])))


def supported_rank(trial: Trial, start: Start, helpful: int) -> int:
    """The fewest factors that predict the hidden cells about as well as all the `helpful` ones.

    Some directions help only by mending the others' shrinkage, or by soaking up a noisy column.
    A factor model, with its own noise in each column, needs neither.
    """
    if helpful < 2:
        return helpful

    full = fit_factors(trial, start, helpful)[0]
    weights = 1 / (full.noise + np.median(full.noise))[trial.hidden.indices]
    least = weights * trial.errors(full) ** 2

    def suffices(rank: int) -> bool:
        excess = weights * trial.errors(fit_factors(trial, start, rank)[0]) ** 2 - least
        chance = 2 * excess.std() / np.sqrt(len(excess))
        return bool(excess.mean() <= _NEGLIGIBLE * least.mean() + chance)

    if not suffices(helpful - 1):
        return helpful
    return bisect_left(range(helpful - 1), True, lo=1, key=suffices)
