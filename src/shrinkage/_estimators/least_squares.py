"""What every penalised least-squares estimator shares, whether linear or kernel."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier

from shrinkage._core.base.arrays import Array, Host, like, take, to_host
from shrinkage._core.base.devices import brought_home
from shrinkage._core.data.folds import HeldOut
from shrinkage._core.data.rows import Rows
from shrinkage._core.linear.scattered_folds import Outcome, judged_rows
from shrinkage._core.linear.selection import Choice, Request
from shrinkage._estimators import settings
from shrinkage._estimators.cluster_rows import ClusterRows
from shrinkage._estimators.fitting import warn_if_unproved
from shrinkage._estimators.matching import matching_rows
from shrinkage._estimators.placement import at_home, placed_fit
from shrinkage._estimators.strengths import strengths
from shrinkage._estimators.supervised import Supervised
from shrinkage._estimators.validation_folds import folds_for, make_folds


class LeastSquares(Supervised):
    """Validates, leaves the solving to a subclass, and keeps the results.

    A model class gives `_solve` and `_scores`. An output mixin gives `_learn_from`, which sees
    the held-out residuals.
    """

    alpha: Any
    alphas: Any
    cv: Any

    @placed_fit
    @matching_rows
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit, holding out `cv`'s folds, else whole `groups`, else one row at a time."""
        if self._stays_on_cluster(X):
            return self._fit_on_cluster(X, y, sample_weight, groups)
        everything, rows, y, kept = self._training_rows(X, y, sample_weight)
        X = everything.X
        asked = self.cv, y, groups, kept, is_classifier(self)
        folds = folds_for(rows, *asked) if self._minds_copies(rows) else make_folds(*asked)
        choice = self._solve(rows, self._request(rows.Y.shape[1], folds), kept, len(y))
        self._keep(choice)
        assert choice.loo_residuals is not None
        left_out = choice.loo_residuals
        if folds and choice.held_out and self.cv is None and groups is None:  # With its copies.
            left_out = take(choice.held_out.residuals, np.argsort(choice.held_out.positions))
        residuals = left_out
        if rows is not everything:  # A row of weight 0 is already left out.
            residuals = np.array(to_host(self._residuals(everything)))
            residuals[kept] = to_host(left_out)
            residuals = like(residuals, X)
        self.loo_residuals_ = self._shaped(residuals, X.dtype)
        self._learn_from(*brought_home((replace(rows, X=None), choice.held_out)))
        return self

    def _fit_on_cluster(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> Self:
        data, y = self._cluster_rows(X, y, sample_weight)
        folds = None
        if self.cv is not None or groups is not None:
            folds = make_folds(self.cv, to_host(y), groups, data.kept(), is_classifier(self))
        outcome = self._solve_scattered(data, self._request(data.targets, folds))
        self._keep(outcome.choice)
        sample = outcome.judged or judged_rows(outcome.rows, outcome.held_out)
        self._learn_from(sample, HeldOut(np.arange(len(sample)), sample.X))
        residuals = outcome.rows.pieces.map(outcome.left_out)
        residuals = data.each_row(residuals, at_home(self)._residuals)
        self.loo_residuals_ = self._shaped(residuals, data.dtype)
        return self

    def _minds_copies(self, rows: Rows) -> bool:
        """Whether the model could learn a held-out row by heart from its copy."""
        return True

    def _residuals(self, rows: Rows) -> Array:
        return rows.Y - self._scores(rows.X)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "certificate_")

    def _request(self, targets: int, folds: Any) -> Request:
        alpha, alphas = strengths(self.alpha, self.alphas, targets)
        return Request(alpha, alphas, per_target=self._per_target, folds=folds)

    @property
    def _per_target(self) -> bool:
        return settings.flag("per_target", getattr(self, "per_target", False))

    def _keep(self, choice: Choice) -> None:
        several = not self._flat and (self._per_target or np.size(self.alpha) > 1)
        self.alpha_ = choice.alpha if several else float(choice.alpha[0])
        if choice.path is not None:
            self.path_ = choice.path
        warn_if_unproved(self.certificate_)

    def _learn_from(self, rows: Rows, held_out: HeldOut | None) -> None:
        raise NotImplementedError

    def _solve(self, rows: Rows, request: Request, kept: Host, count: int) -> Choice:
        """Fit the `rows`, which are those at `kept` among `count`, and set `certificate_`."""
        raise NotImplementedError

    def _solve_scattered(self, data: ClusterRows, request: Request) -> Outcome:
        raise NotImplementedError

    def _deviations(self, X: Any) -> Host:
        raise NotImplementedError
