"""The two-layer linear autoencoder with weight decay, solved exactly."""

from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from shrinkage._core.base.arrays import Host
from shrinkage._core.base.resources import require_memory
from shrinkage._core.data.rows import Rows
from shrinkage._core.pca.subspace import codes_of, squared_misses
from shrinkage._core.penalised.linear_autoencoder import fit_autoencoder
from shrinkage._estimators import settings
from shrinkage._estimators.fitting import forget
from shrinkage._estimators.matching import matching_rows
from shrinkage._estimators.reducer import Reducer
from shrinkage._estimators.strengths import rank_cap, strength
from shrinkage._estimators.validation_folds import search_folds
from shrinkage._estimators.weighted import counted, counted_positions, every_row


class LinearAutoencoder(Reducer):
    """`LowRankRegression` of X on itself: principal components, each shrunk by 1 − α/σ².

    `alphas`, `rank`, `cv`, `fit_intercept` and `random_state` are as in `LowRankRegression`.

    Parameters
    ----------
    alpha : "auto" or a number
        "auto" predicts each cell of held-out rows from their other cells. 0 with `rank` is PCA.
    scale : bool
        Standardise the columns inside. The layers stay in the original units.

    Attributes
    ----------
    mean_, encoder_, decoder_ : array
        A row x is rebuilt as `mean_ + (x − mean_) @ encoder_ @ decoder_`.
    rank_ : int
        The length of a code. If it is 0, `transform` gives one column of zeros.
    intercept_, dual_, alpha_, path_, certificate_
        As in `LowRankRegression`.
    """

    def __init__(
        self,
        alpha: Any = "auto",
        *,
        alphas: Any = None,
        rank: int | None = None,
        cv: Any = None,
        fit_intercept: bool = True,
        scale: bool = False,
        random_state: Any = 0,
    ) -> None:
        self.alpha = alpha
        self.alphas = alphas
        self.rank = rank
        self.cv = cv
        self.fit_intercept = fit_intercept
        self.scale = scale
        self.random_state = random_state

    @matching_rows
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """A search holds out `cv`'s folds, else whole `groups`, else five random folds."""
        forget(self)
        X, request = self._read(X, reset=True), strength(self.alpha, self.alphas)
        count, scale = X.shape[0], settings.flag("scale", self.scale)
        weights = settings.row_weights(sample_weight, count)
        intercept = settings.flag("fit_intercept", self.fit_intercept)
        rows = counted(Rows(X, np.empty((count, 0)), weights, intercept))
        kept, folds = counted_positions(weights, count), []
        if request.alpha is None:
            folds = search_folds(rows, self.cv, groups, kept, np.zeros(count), self.random_state)
        fit = fit_autoencoder(rows, request, rank_cap(self.rank), folds, scale)
        rank, nothing = len(fit.decoder), np.zeros((1, X.shape[1]))
        self._mean, self._n_features_out = fit.mean, max(rank, 1)
        self._encoder: Host = fit.encoder if rank else nothing.T
        self._decoder: Host = fit.decoder if rank else nothing
        self.mean_, self.encoder_, self.decoder_ = (
            part.astype(X.dtype, copy=False) for part in (fit.mean, fit.encoder, fit.decoder)
        )
        self.intercept_ = (fit.mean - fit.mean @ fit.encoder @ fit.decoder).astype(X.dtype)
        self.dual_ = every_row(fit.dual, kept, count, X.dtype)
        if fit.path is not None:
            self.path_ = fit.path
        self.alpha_, self.certificate_, self.rank_ = fit.alpha, fit.certificate, rank
        return self

    @property
    def coef_(self) -> Host:
        """The map from a row to its reconstruction: columns × columns, so formed on request."""
        check_is_fitted(self)
        width = self.n_features_in_
        require_memory(width**2, f"A matrix of {width:,} × {width:,}", "Use the two layers.")
        return (self.encoder_ @ self.decoder_).T

    def transform(self, X: Any) -> Host:
        """Each row's code: its offset from `mean_`, times `encoder_`."""
        X = self._read(X, reset=False)
        return codes_of(X, self._mean, self._encoder).astype(X.dtype, copy=False)

    def inverse_transform(self, X: Any) -> Host:
        """The rows that these codes stand for, in the original units."""
        codes = self._read_codes(X)
        return (codes @ self._decoder + self._mean).astype(codes.dtype, copy=False)

    def reconstruction_error(self, X: Any) -> Host:
        """Each row's squared distance from its reconstruction, in the units of X."""
        X = self._read(X, reset=False)
        misses = squared_misses(X, self._mean, np.ones(X.shape[1]), self._encoder, self._decoder)
        return misses.astype(X.dtype, copy=False)
