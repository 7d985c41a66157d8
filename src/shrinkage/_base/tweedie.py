"""The Tweedie density, and the power at which it makes some targets likeliest."""

import math

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy.special import gammaln, logsumexp

from shrinkage._utils.arrays import evenly_spaced

# Rule of thumb: nearer to 1 the density has a spike at each whole number of amounts, and nearer to
# 2 it leaves no room for a zero.
_POWERS = (1.05, 1.95)
# Terms of the series on each side of the largest. They span at least 8 of its standard deviations.
_TERMS = 16
# Rule of thumb: this many positive targets, and as many zeros, give the power to about 0.01.
_MOST_ROWS = 2000
# Rule of thumb: the dispersion of targets with a mean of 1 is sought between e^−20 and e^20.
_LOG_DISPERSIONS = (-20.0, 20.0)


def log_density(y: NDArray, mean: NDArray, power: float, dispersion: float) -> NDArray:
    """Of a sum of N gamma amounts, with N Poisson. At y = 0, the log probability that N = 0."""
    rate = mean ** (2 - power) / (dispersion * (2 - power))
    result, some = -rate, y > 0
    y, shape = y[some], (2 - power) / (power - 1)
    scaled = y / (dispersion * (power - 1) * mean[some] ** (power - 1))
    # The terms in N form a bell, which a stride of one standard deviation sums to nine digits.
    peak = y ** (2 - power) / (dispersion * (2 - power))
    stride = np.maximum(np.floor(np.sqrt(peak * (power - 1))), 1)
    first = np.maximum(np.round(peak) - _TERMS * stride, 1)
    counts = first[:, None] + stride[:, None] * np.arange(2 * _TERMS + 1)
    each = np.log(rate[some]) + shape * np.log(scaled)
    terms = counts * each[:, None] - gammaln(counts + 1) - gammaln(counts * shape)
    result[some] += logsumexp(terms, axis=1) + np.log(stride / y) - scaled
    return result


def likeliest_power(y: NDArray, mean: NDArray, weights: NDArray) -> float:
    """Maximum likelihood over the power and the dispersion, for known means, to two decimals."""
    unit, shares = float(np.average(mean, weights=weights)), weights / weights.sum()
    kept, kept_shares = [], []
    for kind in (np.flatnonzero(y > 0), np.flatnonzero(y == 0)):
        if kind.size:
            kept.append(some := kind[evenly_spaced(kind.size, _MOST_ROWS)])
            kept_shares.append(shares[some] * shares[kind].sum() / shares[some].sum())
    sample, shares = np.concatenate(kept), np.concatenate(kept_shares)
    y, mean = y[sample] / unit, mean[sample] / unit

    def cost(variables: NDArray) -> float:
        return -float(shares @ log_density(y, mean, variables[0], math.exp(variables[1])))

    # The search starts at the mean deviance for the power 1.5, which is near the dispersion.
    deviance = float(shares @ (4 * (np.sqrt(y) - np.sqrt(mean)) ** 2 / np.sqrt(mean)))
    low, high = _LOG_DISPERSIONS
    start = min(math.log(max(deviance, math.exp(low))), high - 1)
    simplex = [[1.5, start], [1.7, start], [1.5, start + 1]]
    options = {"initial_simplex": simplex, "xatol": 2e-3, "fatol": math.inf}
    bounds = [_POWERS, _LOG_DISPERSIONS]
    best = scipy.optimize.minimize(
        cost, simplex[0], method="Nelder-Mead", bounds=bounds, options=options
    )
    return round(float(best.x[0]), 2)
