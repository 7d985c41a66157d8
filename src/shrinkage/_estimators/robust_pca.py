"""Robust PCA: the convex split, and the cleaning of cells and rows that starts from it."""

import warnings
from functools import cache, partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from shrinkage._core.arrays import Host
from shrinkage._core.cleaning import Verdict
from shrinkage._core.cleaning_fit import fit_cleaning
from shrinkage._core.pursuit import pursue
from shrinkage._core.robust_subspace import exact_directions, orthonormal_rows, with_origin
from shrinkage._core.tails import Margins
from shrinkage._errors import DataWarning, InputError
from shrinkage._estimators import settings
from shrinkage._estimators.cell_scoring import DeferredScoring, Scoring, cleaned
from shrinkage._estimators.fitting import forget, warn_if_short
from shrinkage._estimators.gaps import WITH_GAPS, empty_columns_note
from shrinkage._progress import announcer


class RobustPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Splits a matrix into low rank, sparse errors and noise, and flags bad cells and rows.

    NaN is a gap. The convex problem is solved for (X − center_) / scale_.

    Parameters
    ----------
    noise : "auto", 0 or a number
        The deviation of the small noise in every cell: unknown, none, or this, after scaling.
    sparsity : number, optional
        λ, the weight of ‖S‖₁. By default 1/√max(rows, columns).
    center, scale : bool
        Subtract each column's median; divide by its robust deviation.
    tol, max_iter : number
        The duality gap at which to stop, and the most iterations.
    random_state : int
        Picks the rows that a tall table's cleaning model learns from.

    Attributes
    ----------
    low_rank_, sparse_ : rows × columns
        The convex solution in X's units, with the centre restored to `low_rank_`.
    dual_, certificate_, center_, scale_, n_iter_, notes_
    rank_, components_
        The directions that stand above the noise, as orthonormal rows.
    cell_scores_, outliers_, cleaned_ : rows × columns
        Each cell's error in deviations, whether that is above 4, and X with such cells and gaps
        replaced by their predictions from the rest of the row. With `noise=0` these are worked
        out on first use.
    """

    def __init__(
        self,
        noise: Any = "auto",
        *,
        sparsity: float | None = None,
        center: bool = True,
        scale: bool = False,
        tol: float = 1e-3,
        max_iter: int = 1000,
        random_state: Any = 0,
    ) -> None:
        self.noise = noise
        self.sparsity = sparsity
        self.center = center
        self.scale = scale
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "components_")

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _solver_options(self) -> dict[str, Any]:
        noise, sparsity = self.noise, self.sparsity
        return {
            "noise": None if settings.is_auto(noise) else settings.number("noise", noise, True),
            "sparsity": None if sparsity is None else settings.number("sparsity", sparsity),
            "tol": settings.number("tol", self.tol),
            "max_iter": settings.whole_number("max_iter", self.max_iter),
        }

    def fit(self, X: Any, y: Any = None) -> Self:
        forget(self)
        options, seed, announce = (
            self._solver_options(),
            settings.seed(self.random_state),
            announcer(),
        )
        center, scale = settings.flag("center", self.center), settings.flag("scale", self.scale)
        X = validate_data(self, X, order="C", **WITH_GAPS)
        gaps, exact, width = np.isnan(X), options["noise"] == 0, X.shape[1]
        self._gap_notes = empty_columns_note(self, gaps.all(axis=0))
        for note in self._gap_notes:
            warnings.warn(note, DataWarning, stacklevel=2)
        margins = cache(partial(Margins.of, X))
        self.center_ = (margins().median if center else np.zeros(width)).astype(X.dtype)
        self.scale_ = (margins().deviation if scale else np.ones(width)).astype(X.dtype)
        self._centred = center

        announce("Splitting the structure from the errors")
        solved = (X - self.center_) / self.scale_ if center or scale else X
        if gaps.any():
            split = pursue(np.where(gaps, 0, solved), ~gaps, **options)
        else:
            split = pursue(solved, **options)
        self.low_rank_, self.sparse_, self.dual_ = split.low_rank, split.sparse, split.dual
        if center or scale:
            self.low_rank_ = self.low_rank_ * self.scale_ + self.center_
            self.sparse_ *= self.scale_
        self.certificate_, self.n_iter_ = split.certificate, split.certificate.iterations
        warn_if_short(self.certificate_, "Raise max_iter or tol.")

        self._scoring: Scoring | DeferredScoring
        if exact:
            self._scoring = DeferredScoring(X.copy(), self.low_rank_, seed)
            directions = exact_directions(split, center)
        else:
            announce("Scoring cells and rows")
            cleaning = fit_cleaning(X, self.low_rank_, margins(), seed)
            self._scoring = Scoring.of(X, cleaning)
            directions = cleaning.directions if center else with_origin(cleaning, len(X))
            directions = directions / self.scale_[:, None]
        self.rank_ = directions.shape[1]
        self.components_ = orthonormal_rows(directions, split.components, exact).astype(X.dtype)
        return self

    @property
    def _scored(self) -> Scoring:
        check_is_fitted(self)
        return self._scoring if isinstance(self._scoring, Scoring) else self._scoring.done

    @property
    def cell_scores_(self) -> Host:
        return self._scored.cell_scores

    @property
    def outliers_(self) -> Host:
        return self._scored.outliers

    @property
    def cleaned_(self) -> Host:
        return self._scored.cleaned

    @property
    def notes_(self) -> list[str]:
        return self._scored.notes + self._gap_notes

    @property
    def _origin(self) -> Host | float:
        return self._scored.origin if self._centred else 0.0

    def _new_rows(self, X: Any) -> Host:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, order="C", **WITH_GAPS)

    def _verdict(self, X: Any) -> Verdict:
        """Every cell's expected value, score and flag, and every row's score and flag."""
        return self._scored.cleaner.judge(self._new_rows(X))

    def clean(self, X: Any) -> Host:
        """A copy of any rows with their flagged cells and gaps replaced, and the rest untouched."""
        X = self._new_rows(X)
        return cleaned(X, self._scored.cleaner.judge(X))

    def outlier_score(self, X: Any) -> Host:
        """Each row's distance from the usual rows, bad cells included. Above 4 is an outlier."""
        return self._verdict(X).row_scores

    def transform(self, X: Any) -> Host:
        """The cleaned rows' coordinates along `components_`."""
        rows = self.clean(X)
        codes = ((rows - self._origin) / self.scale_) @ self.components_.T
        return codes.astype(rows.dtype, copy=False)

    def inverse_transform(self, X: Any) -> Host:
        check_is_fitted(self)
        codes = check_array(X, dtype=[np.float64, np.float32])
        if codes.shape[1] != len(self.components_):
            raise InputError(
                f"X has {codes.shape[1]} columns, but transform gives {len(self.components_)}."
            )
        rows = (codes @ self.components_) * self.scale_ + self._origin
        return rows.astype(codes.dtype, copy=False)
