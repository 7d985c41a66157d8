"""Which stretches of a spectrum matter: a smooth prior variance for a linear model's weights."""

import numpy as np
from scipy.optimize import minimize

from shrinkage._core.base.arrays import TINY, Host
from shrinkage._core.data.rows import Rows
from shrinkage._core.kernel.inverse import KernelInverse

_BANDS = 10
# The prior deviation of a band's log variance, and the reach of the search.
_DEVIATION, _REACH = 2.0, 9.0
_FIRST_ALPHA = 0.01


def band_scales(rows: Rows, channels: Host) -> Host:
    """A multiplier for each standardised feature, by marginal likelihood.

    The prior variance is linear between the centres of the bands, which cover the `channels` in
    order. The other features make one more band.
    """
    width, places = rows.X.shape[1], np.linspace(0, _BANDS - 1, len(channels))
    shares = np.zeros((_BANDS + 1, width))
    shares[-1] = 1
    shares[:, channels] = np.maximum(0, 1 - np.abs(places - np.arange(_BANDS + 1)[:, None]))
    roots = (rows.all_weights * len(rows) / rows.total_weight) ** 0.5
    X, Y = roots[:, None] * rows.X, roots[:, None] * (rows.Y - rows.Y.mean(axis=0))
    terms = np.array(
        [*((X * share) @ X.T / width for share in shares), _FIRST_ALPHA * np.eye(len(X))]
    )
    precisions = np.r_[np.full(_BANDS + 1, _DEVIATION**-2), 0]

    def objective(logs: Host) -> tuple[float, Host]:
        inverse = KernelInverse.of(np.tensordot(np.exp(logs), terms, 1), 0.0, roots)
        dual, freedom = inverse.times(Y), len(X) - 1
        fit = max(float(np.sum(Y * dual)), TINY**0.5)
        value = inverse.log_determinant() + freedom * np.log(fit) + precisions @ logs**2
        sensitivity = inverse.dense() - freedom / fit * dual @ dual.T
        return value / 2, np.exp(logs) * np.tensordot(terms, sensitivity) / 2 + precisions * logs

    bounds = [(-_REACH, _REACH)] * len(terms)
    logs = minimize(objective, 0 * precisions, jac=True, bounds=bounds, options={"maxfun": 50}).x
    return np.sqrt(np.exp(logs[:-1]) @ shares)
