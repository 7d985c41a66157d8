"""Robust PCA: the convex split, and the cleaning of cells and rows that starts from it."""

import math
import operator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted

from shrinkage._base import validation
from shrinkage._base.distributed import floats_on_cluster
from shrinkage._base.estimator import Transformer, clear_fitted, codewise, fit_method, rowwise
from shrinkage._base.validation import ALLOW_NAN, empty_columns_note, warn_if_not_converged
from shrinkage._data.cluster import map_chunks, partitions_of, require_whole_array_api
from shrinkage._data.dataset import QRFactor, unlabelled
from shrinkage._data.folds import uniform_from
from shrinkage._data.partitions import add_each
from shrinkage._decomposition.cleaner_fit import CleanerFit, fit_cleaner
from shrinkage._decomposition.cleaning import Cleaner, OutlierScores
from shrinkage._decomposition.pursuit import PursuitFit, pursue
from shrinkage._decomposition.robust_statistics import (
    OUTLIER_Z,
    Marginals,
    column_counts,
    marginals_of,
    medians_on_device,
)
from shrinkage._utils.arrays import (
    Array,
    arrays_to_numpy,
    as_float64,
    cast,
    copy_of,
    from_numpy,
    namespace,
    on_cluster,
    on_device,
    to_device,
    to_numpy,
)
from shrinkage._utils.errors import warn
from shrinkage._utils.linalg import signs, svd
from shrinkage._utils.progress import progress_callback

# Rules of thumb for the cleaner's training subset: the rows and cells that are enough for a narrow
# table, the least rows for each column, and the observed cells wanted in every column.
_SUBSET_ROWS, _SUBSET_CELLS, _ROWS_PER_COLUMN, _CELLS_PER_COLUMN = 20_000, 2**20, 20, 200
# Rules of thumb: fetch at most 256 MiB of float64 from a cluster, but enough rows for a model.
_MAX_FETCHED_CELLS, _MIN_FETCHED_ROWS = 2**25, 50
# Rule of thumb: warn if the cleaner finds a smaller share of planted errors.
_MIN_RECALL = 2 / 3
# Rule of thumb: where the dual nearly admits a direction, L can err by this many duality gaps.
_FLATNESS = 5


@dataclass(frozen=True)
class Scoring:
    """A cleaner, and what it finds in the training rows. `origin` is the clean rows' centre."""

    cleaner: Cleaner
    origin: NDArray
    cell_scores: Array
    outliers: Array
    cleaned: Array
    notes: list[str]

    @classmethod
    def of(cls, X: Array, fit: CleanerFit) -> Self:
        """The results are where X is. On a cluster they are lazy."""
        notes = []
        if fit.recall < _MIN_RECALL:
            notes.append(
                "The columns are too weakly related for cleaning to work well: in a test, only "
                f"{fit.recall:.0%} of the cells shifted by two standard deviations were found. "
                "Expect only gross errors to be flagged, and replacements to be rough."
            )
            warn(notes[0])
        cleaner = fit.cleaner
        if on_cluster(X):
            example = np.zeros((1, X.shape[1]), X.dtype)
            scores = map_chunks(lambda rows: cleaner.score_cells(rows).cell_scores, X, example)
            filled = map_chunks(lambda rows: cleaner.score_cells(rows).cleaned(rows), X, example)
        else:
            result = cleaner.score_cells(rows := arrays_to_numpy(X))
            scores, filled = to_device(result.cell_scores, X), to_device(result.cleaned(rows), X)
        return cls(cleaner, fit.origin, scores, scores > OUTLIER_Z, filled, notes)


@dataclass(frozen=True)
class DeferredScoring:
    """`Scoring` on first use: it would double the cost of an exact split, and is often unwanted."""

    X: Array
    low_rank: Array
    seed: int

    @cached_property
    def done(self) -> Scoring:
        fit = _fit_cleaner(self.X, self.low_rank, marginals_of(self.X), self.seed)
        return Scoring.of(self.X, fit)


class RobustPCA(Transformer):
    """Splits a matrix into low rank, sparse errors and noise, and flags outlying cells and rows.

    NaN is a missing value. The convex problem is solved for (X − center_) / scale_.

    Parameters
    ----------
    noise : "auto", 0 or a number
        The standard deviation of the dense noise in each scaled cell. "auto" estimates it, and 0
        asks for an exact split.
    sparsity : number, optional
        λ, the weight of the ℓ₁ penalty on the sparse part. By default 1/√max(rows, columns).
    center : bool
        Subtract each column's median.
    scale : bool
        Divide each column by its robust standard deviation.
    tol : number
        The relative duality gap at which to stop.
    max_iter : int
        The most iterations of one solve.
    random_state : int
        Picks the rows that a tall table's cleaning model learns from.

    Attributes
    ----------
    low_rank_, sparse_ : rows × columns
        The convex solution in X's units, with the centre restored to `low_rank_`.
    dual_ : rows × columns
        The feasible dual point behind the certificate's bound.
    center_, scale_ : array
        Each column's median and robust standard deviation, or 0 and 1 if they are not used.
    rank_, components_
        The directions that stand above the noise: how many, and their orthonormal rows.
    noise_ : float
        `noise` as given or, for "auto", the standard deviation of what the split leaves over.
    n_iter_ : int
        The iterations of the final fit.
    certificate_
        `objective`, `lower_bound`, `gap`, `iterations`, `converged` and `problem`.

    References
    ----------
    Zhang, Yan and Wright (2021). Square root principal component pursuit: tuning-free noisy robust
    matrix recovery. arXiv:2106.09211.

    Examples
    --------
    >>> import numpy as np
    >>> from shrinkage import RobustPCA
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(100, 2)) @ rng.normal(size=(2, 10)) + rng.normal(0, 0.1, (100, 10))
    >>> X[7, 3] += 10
    >>> model = RobustPCA().fit(X)
    >>> model.rank_, np.argwhere(model.cleaned_ != X).tolist()
    (2, [[7, 3]])
    """

    _portable = True
    _sparse_format = False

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
        return tags

    def _solver_options(self) -> dict[str, Any]:
        noise, sparsity = self.noise, self.sparsity
        return {
            "noise": None if validation.is_auto(noise) else validation.number("noise", noise, True),
            "sparsity": None if sparsity is None else validation.number("sparsity", sparsity),
            "tol": validation.number("tol", self.tol),
            "max_iter": validation.whole_number("max_iter", self.max_iter),
        }

    def _training_cells(self, X: Any) -> Array:
        if not self._stays_on_cluster(X):
            return self._read(X, True, order="C", **ALLOW_NAN)
        require_whole_array_api("RobustPCA")
        X, check = floats_on_cluster(self, X, reset=True), partial(check_array, **ALLOW_NAN)
        return map_chunks(check, X, np.zeros((1, X.shape[1]), X.dtype)).persist()

    @fit_method
    def fit(self, X: Any, y: Any = None) -> Self:
        """Split X, and learn a model of its clean rows.

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features)
            The training rows, with NaN for missing values. They are not changed.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted estimator.
        """
        clear_fitted(self)
        options, seed = self._solver_options(), validation.seed(self.random_state)
        center, scale = validation.flag("center", self.center), validation.flag("scale", self.scale)
        X, exact = self._training_cells(X), options["noise"] == 0
        xp, (count, width) = namespace(X), X.shape
        missing = xp.isnan(X)
        n_missing = to_numpy(xp.sum(xp.astype(missing, xp.int8, copy=False), axis=0))
        self._missing_notes = empty_columns_note(self, n_missing == count)
        for note in self._missing_notes:
            warn(note)
        marginals, medians = cache(partial(marginals_of, X)), np.zeros(width)
        if center:
            medians = medians_on_device(X) if on_device(X) else marginals().median
        self.center_ = cast(from_numpy(medians, X), X.dtype)
        self.scale_ = cast(from_numpy(marginals().std if scale else np.ones(width), X), X.dtype)
        self._centred = center

        progress_callback()("Splitting the structure from the errors")
        solved = (X - self.center_) / self.scale_ if center or scale else X
        if n_missing.any():
            split = pursue(xp.where(missing, 0.0, solved), ~missing, **options)
        else:
            split = pursue(solved, **options)
        self.low_rank_, self.sparse_, self.dual_ = split.low_rank, split.sparse, split.dual
        self.noise_ = options["noise"]
        if self.noise_ is None:
            left = xp.where(missing, 0.0, solved - split.low_rank - split.sparse)
            self.noise_ = _root_mean_square(left, count * width - n_missing.sum())
        if center or scale:
            self.low_rank_ = self.low_rank_ * self.scale_ + self.center_
            self.sparse_ *= self.scale_
        self.certificate_, self.n_iter_ = split.certificate, split.certificate.iterations
        warn_if_not_converged(self.certificate_, "Raise max_iter or tol.")

        self._scoring: Scoring | DeferredScoring
        if exact:
            self._scoring = DeferredScoring(copy_of(X), self.low_rank_, seed)
            if on_cluster(X):  # Later, the cluster may be gone.
                self._scoring = self._scoring.done
            directions = _exact_directions(split, center)
        else:
            progress_callback()("Scoring cells and rows")
            fit = _fit_cleaner(X, self.low_rank_, marginals(), seed)
            self._scoring = Scoring.of(X, fit)
            directions = fit.directions if center else _uncentred_directions(fit, count)
            directions = directions / to_numpy(self.scale_)[:, None]
        self.rank_ = directions.shape[1]
        components = _orthonormal_rows(directions, split.components, exact)
        self._n_features_out = len(components)
        self.components_ = cast(from_numpy(components, X), X.dtype)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if on_cluster(vars(self).get("low_rank_")):
            state["_scoring"] = replace(self._scored, cell_scores=None, outliers=None, cleaned=None)
        return state

    @property
    def _scored(self) -> Scoring:
        check_is_fitted(self)
        return self._scoring if isinstance(self._scoring, Scoring) else self._scoring.done

    @property
    def cell_scores_(self) -> Array:
        """Each fitted cell's error in standard deviations. With `noise=0`, found on first use."""
        return self._scored.cell_scores

    @property
    def outliers_(self) -> Array:
        """Whether each of `cell_scores_` is above 4."""
        return self._scored.outliers

    @property
    def cleaned_(self) -> Array:
        """The fitted X, with missing and wrong cells predicted from the rest of the row."""
        return self._scored.cleaned

    @property
    def notes_(self) -> list[str]:
        """Any reasons to doubt the result. Each is also a warning."""
        return self._scored.notes + self._missing_notes

    @property
    def _origin(self) -> NDArray | float:
        return self._scored.origin if self._centred else 0.0

    def _new_rows(self, X: Any) -> NDArray:
        """Cells are scored in NumPy, wherever they are."""
        return to_numpy(self._read(X, False, order="C", **ALLOW_NAN))

    @rowwise
    def clean(self, X: Any) -> Array:
        """Replace missing values and wrong cells by their predictions from the rest of the row.

        A column that is off in over a quarter of these rows, or in several consecutive ones, may
        really have changed. Only the errors that are gross beside that change are replaced.

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features)
            The rows to clean, with NaN for missing values.

        Returns
        -------
        array of shape (n_samples, n_features)
            A cleaned copy. A cell that is only rare is kept.
        """
        X = self._new_rows(X)
        return self._scored.cleaner.score_together(X).cleaned(X)

    @rowwise
    def outlier_score(self, X: Any) -> Array:
        """Measure each row's distance from the usual rows, wrong cells included.

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features)
            The rows to score, with NaN for missing values.

        Returns
        -------
        array of shape (n_samples,)
            The scores. Above 4 is an outlier.
        """
        return self._scored.cleaner.score_rows(self._new_rows(X))

    @rowwise
    def transform(self, X: Any) -> Array:
        """Clean each row by itself, and project it on the components.

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features)
            The rows to project, with NaN for missing values.

        Returns
        -------
        array of shape (n_samples, n_components)
            Each row's code: its coordinates along `components_`.
        """
        X = self._new_rows(X)
        rows = self._scored.cleaner.score_cells(X).cleaned(X)
        codes = ((rows - self._origin) / to_numpy(self.scale_)) @ to_numpy(self.components_).T
        return codes.astype(rows.dtype, copy=False)

    @codewise
    def inverse_transform(self, X: Any) -> Array:
        """Map codes back to rows.

        Parameters
        ----------
        X : array of shape (n_samples, n_components)
            Codes, as `transform` gives them.

        Returns
        -------
        array of shape (n_samples, n_features)
            The reconstructed rows, in the original units.
        """
        codes = to_numpy(self._read_codes(X))
        rows = (codes @ to_numpy(self.components_)) * to_numpy(self.scale_) + self._origin
        return rows.astype(codes.dtype, copy=False)


def outlier_scores_of(model: RobustPCA, X: Any, fitted: bool = False) -> OutlierScores:
    """Every cell's expected value, score and flag, and every row's score and flag.

    Rows that were `fitted` have set the thresholds, so they cannot have shifted away from them.
    """
    cleaner, X = model._scored.cleaner, model._new_rows(X)
    cells = cleaner.score_cells(X) if fitted else cleaner.score_together(X)
    return OutlierScores(**vars(cells), row_scores=cleaner.score_rows(X))


def _fit_cleaner(X: Array, low_rank: Array, marginals: Marginals, seed: int) -> CleanerFit:
    """On a sample of a tall table, with extra rows for the columns that are mostly missing."""
    partitions, width = partitions_of(*arrays_to_numpy((X, low_rank))), X.shape[1]
    count, observed = partitions.reduce(_observed_counts, add_each)
    wanted = max(_ROWS_PER_COLUMN * width, min(_SUBSET_ROWS, _SUBSET_CELLS // width))
    if on_cluster(X):
        wanted = min(wanted, max(_MAX_FETCHED_CELLS // width, _MIN_FETCHED_ROWS))
    chances = min(_CELLS_PER_COLUMN, wanted) / np.maximum(observed, 1)
    parts = partitions.reduce(partial(_drawn, wanted / count, chances, seed), operator.add)
    rows, fitted = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
    return fit_cleaner(rows, fitted, marginals, seed)


def _observed_counts(partition: tuple[int, NDArray, NDArray]) -> tuple[int, NDArray]:
    """The rows that have any observed cell, and the observed cells of each column."""
    observed = ~np.isnan(partition[1])
    return int(np.count_nonzero(observed.any(axis=1))), column_counts(observed)


def _drawn(
    share: float, chances: NDArray, seed: int, partition: tuple[int, NDArray, NDArray]
) -> list[tuple[NDArray, NDArray]]:
    """A `share` of the rows, or more where a column that they observe has higher `chances`."""
    start, X, low_rank = partition
    observed, draws = ~np.isnan(X), uniform_from(start, len(X), seed)
    chosen = observed.any(axis=1) & (draws < share)
    for column in np.flatnonzero(chances > share) if share < 1 else ():
        chosen |= observed[:, column] & (draws < chances[column])
    return [(X, low_rank) if chosen.all() else (X[chosen], low_rank[chosen])]


def _root_mean_square(cells: Array, count: int) -> float:
    xp = namespace(cells)
    unit = float(xp.max(xp.abs(cells))) or 1.0  # So that no square overflows.
    return unit * math.sqrt(float(xp.sum((cells / unit) ** 2)) / max(count, 1))


def _exact_directions(split: PursuitFit, centred: bool) -> NDArray:
    """L's directions (d × rank), less the weakest, which the duality gap cannot tell from zero.

    Medians lie off the rows' subspace, so after centring by them L's mean is not a direction.
    """
    values, right = (as_float64(to_numpy(part)) for part in (split.values, split.components.T))
    if centred and len(values):
        axes = to_numpy(split.components.T) if on_cluster(split.components) else split.components.T

        def summary(partition: tuple[int, Array]) -> QRFactor:
            return QRFactor.of(unlabelled(as_float64(partition[1] @ axes), None))

        root = partitions_of(split.low_rank).reduce(summary, QRFactor.merge).root
        _, values, rotation = svd(to_numpy(root))
        right = right @ rotation
    uncertainty = _FLATNESS * max(split.certificate.gap, 1e-6) * split.certificate.objective
    kept = np.cumsum(values[::-1])[::-1] > uncertainty
    return right[:, kept]


def _uncentred_directions(fit: CleanerFit, rows: int) -> NDArray:
    """The directions of uncentred rows: their mean is one more, unless noise explains it."""
    model, std = fit.cleaner.cell_model, fit.cleaner.marginals.std
    whiten = 1 / (np.sqrt(model.noise) * std)
    both = np.column_stack([fit.directions, fit.origin])
    _, values, rotation = svd(both * whiten[:, None])
    edge = 1 + math.sqrt(len(whiten) / rows)
    rank = max(fit.directions.shape[1], int(np.count_nonzero(values > edge)))
    return both @ rotation[:, :rank]


def _orthonormal_rows(directions: NDArray, spare: Array, orthonormal: bool) -> NDArray:
    """The directions as signed, orthonormal rows. If there are none, one comes from `spare`."""
    if not directions.shape[1]:
        directions = to_numpy(spare[:1, :]).T if spare.shape[0] else np.eye(len(directions), 1)
    directions = as_float64(directions)
    rows = (directions if orthonormal else svd(directions)[0]).T
    return rows * signs(rows)[:, None]
