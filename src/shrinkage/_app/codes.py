"""Rows as short codes under any of the reducers, and how well the codes rebuild them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from shrinkage._app.measurements import as_fitted
from shrinkage._core.arrays import TINY, Host, row_blocks
from shrinkage._core.factors import FactorRows, Factors
from shrinkage._core.frames import evenly
from shrinkage._estimators.pca import PCA
from shrinkage._estimators.trained import NetworkModel

_SAMPLES = 6
# A column that the codes rebuild exactly still needs some noise, to be conditioned on.
_LEAST_NOISE = 1e-6


def gap_filler(model: Any, X: Host) -> Factors:
    """Rows as the model's own directions, or for a network PCA's, plus noise in each column."""
    if isinstance(model, NetworkModel):
        model = PCA(scale=model.scale).fit(X)
    codes = model.transform(as_fitted(model, X))
    mean = model.inverse_transform(codes.mean(axis=0, keepdims=True))
    loadings = model.inverse_transform(codes.mean(axis=0) + np.diag(codes.std(axis=0))) - mean
    noise = (X - model.inverse_transform(codes)).var(axis=0)
    return Factors(mean[0], loadings.T, noise + _LEAST_NOISE * X.var(axis=0) + TINY)


def codes_of(model: Any, X: Host) -> pd.DataFrame:
    filler = getattr(getattr(model, "_intake", None), "filler", None)
    if filler is not None and (gaps := np.isnan(X)).any():
        expected = FactorRows(filler).leave_cells_out(np.where(gaps, 0, X), ~gaps)[0]
        X = np.where(gaps, expected, X)
    codes = np.asarray(model.transform(as_fitted(model, X)))
    return pd.DataFrame(codes, columns=[f"code_{k + 1}" for k in range(codes.shape[1])])


@dataclass(frozen=True)
class Reconstruction:
    """`share` is the part of the variance that the codes keep. A few rows are kept as samples."""

    codes: Host
    share: float
    originals: Host
    rebuilt: Host

    @classmethod
    def of(cls, model: Any, X: Host, codes: Host) -> "Reconstruction":
        mean, lost, total = np.nanmean(X, axis=0, dtype=np.float64), 0.0, 0.0
        units = np.nanstd(X, axis=0, dtype=np.float64) if model.scale else np.ones(X.shape[1])
        units[units == 0] = 1
        for block in row_blocks(len(X), X.shape[1], fewest=64):
            lost += np.nansum(((X[block] - model.inverse_transform(codes[block])) / units) ** 2)
            total += np.nansum(((X[block] - mean) / units) ** 2)
        shown = evenly(len(X), _SAMPLES)
        share = max(1 - float(lost / total), 0.0) if total else 1.0
        return cls(codes, share, X[shown], model.inverse_transform(codes[shown]))
