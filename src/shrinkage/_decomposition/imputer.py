"""Imputation: choose alpha on validation cells, complete the matrix, and refine the result."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from shrinkage._base.estimator import Estimator, clear_fitted
from shrinkage._base.path import RegularisationPath
from shrinkage._base.predictors import Standardiser
from shrinkage._base.validation import (
    ALLOW_NAN,
    checked_alphas,
    empty_columns_note,
    flag,
    is_auto,
    number,
    seed,
    unmasked,
    warn_if_not_converged,
    whole_number,
)
from shrinkage._data.partitions import add_each
from shrinkage._decomposition.completion import (
    Cells,
    Completion,
    DenseSolver,
    SparseSolver,
    ThinSVD,
    column_sums,
    jittered_cholesky,
    observed_cells,
    ridge_rows,
    rows_of,
    select,
)
from shrinkage._decomposition.filling import (
    BLOCK_CELLS,
    ImputationModel,
    calibrated,
    standardised,
    with_time,
)
from shrinkage._decomposition.gaussian import (
    CellSplit,
    FactorModel,
    InitialFit,
    fit_factors,
    fit_gaussian,
)
from shrinkage._utils.arrays import TINY, row_blocks
from shrinkage._utils.errors import InputError, warn
from shrinkage._utils.linalg import gram, require_finite
from shrinkage._utils.progress import progress_callback
from shrinkage._utils.resources import parallel_reduce, require_memory

# Rules of thumb: enough validation cells to rank the alphas, at little cost to the training cells.
_VALIDATION_ONE_IN, _MAX_VALIDATION = 10, 200_000
# The search falls by this ratio. A rule of thumb, which spans four decades in so many values.
_ALPHA_RATIO, _MAX_ALPHAS = 0.6, 19
# Rules of thumb: ranking the alphas needs far less accuracy than the final fit.
_SEARCH_TOLERANCE, _SEARCH_STEPS = 0.03, 200
# Rule of thumb: a change of this share in the validation loss does not matter.
_NEGLIGIBLE = 0.01
# What a direction must gain, in twice the log-likelihood: χ²₁ passes it about once in 600 draws.
_EVIDENCE = 10
# Rules of thumb: refining needs so many validation cells, and may raise their loss by this factor.
_MIN_VALIDATION, _MAX_LOSS_RATIO = 5, 1.05
# Rules of thumb for the subset of a tall matrix: its least rows, in all and for each column, and
# the least cells that it must leave in every column.
_SUBSET_ROWS, _ROWS_PER_COLUMN, _CELLS_PER_COLUMN = 20_000, 50, 1000
# Rules of thumb: the dense solver is faster up to this shorter side, or with one cell in so many.
_DENSE_SIDE, _DENSE_ONE_IN = 200, 5
# A sparse step costs cells × rank² operations. These rules of thumb limit the rank by that.
_STEP_WORK, _MIN_RANK_LIMIT = 4e9, 48


class LowRankImputer(OneToOneFeatureMixin, TransformerMixin, Estimator):
    """Fills missing values by minimising ½‖X − L‖² over the observed cells + α‖L‖_*.

    A missing value is NaN or, in a sparse matrix, a cell that is not stored.

    Parameters
    ----------
    alpha : "auto" or a number
        The regularisation strength, for the matrix (X − center_) / scale_.
    alphas : sequence of numbers, optional
        The values of alpha to search, instead of a range taken from the data's spectrum.
    refine : bool
        Fill with Gaussian conditional means, under a covariance that starts from L, or under a
        mixture of Gaussians if that predicts the validation cells better.
    use_order : bool
        With `refine`, also fill from the rows before and after, if that predicts the validation
        cells better. With False, a row's filling never depends on the rows beside it.
    scale : "auto", True or False
        Standardise the columns inside. "auto" does so if their standard deviations differ more than
        tenfold, or a mean lies more than two standard deviations from zero.
    tol : number
        The relative duality gap at which to stop.
    max_iter : int
        The most iterations of one solve.
    random_state : int
        Picks the validation cells.

    Attributes
    ----------
    rank_ : int
        The fewest directions that predict validation cells about as well as any number.
    center_, scale_ : array
        What is taken from each column, and what it is then divided by.
    notes_ : list of str
        Names any columns that are entirely missing. Each note is also a warning.
    alpha_ : number
        The regularisation strength that was used.
    n_iter_ : int
        The iterations of the final fit.
    path_
        After a search: the `alphas` tried, and the validation `loss` of each.
    certificate_
        `objective`, `lower_bound`, `gap`, `iterations`, `converged` and `problem`.

    References
    ----------
    Mazumder, Hastie and Tibshirani (2010). Spectral regularization algorithms for learning large
    incomplete matrices. Journal of Machine Learning Research 11, 2287–2322.

    Examples
    --------
    >>> import numpy as np
    >>> from shrinkage import LowRankImputer
    >>> X = np.outer(np.arange(1.0, 31), [1, 2, 3, 4])
    >>> X[9, 2] = np.nan
    >>> LowRankImputer().fit_transform(X)[9].round()
    array([10., 20., 30., 40.])
    """

    def __init__(
        self,
        alpha: Any = "auto",
        *,
        alphas: Any = None,
        refine: bool = True,
        use_order: bool = True,
        scale: Any = "auto",
        tol: float = 1e-3,
        max_iter: int = 1000,
        random_state: Any = 0,
    ) -> None:
        self.alpha = alpha
        self.alphas = alphas
        self.refine = refine
        self.use_order = use_order
        self.scale = scale
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _rows(self, X: Any, reset: bool) -> Any:
        if sparse.issparse(X) and X.format not in ("csr", "csc", "coo"):
            X = X.tocsr()  # Other formats cannot be checked for infinities.
        return self._read(unmasked(X), reset, accept_sparse=True, **ALLOW_NAN)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn from the observed cells, and choose alpha if it is "auto".

        Parameters
        ----------
        X : array, frame or sparse matrix of shape (n_samples, n_features)
            The training rows, with their missing values. They are not changed.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted estimator.
        """
        clear_fitted(self)
        alpha = None if is_auto(self.alpha) else number("alpha", self.alpha)
        alphas = checked_alphas(self.alpha, self.alphas, zero=False)
        scale = None if is_auto(self.scale) else flag("scale", self.scale)
        refine, random_seed = flag("refine", self.refine), seed(self.random_state)
        use_order = flag("use_order", self.use_order)
        tol, max_iter = number("tol", self.tol), whole_number("max_iter", self.max_iter)
        X = self._rows(X, reset=True)
        raw, (rows, width), announce = observed_cells(X), X.shape, progress_callback()
        self.notes_ = empty_columns_note(self, column_sums(raw) == 0)
        for note in self.notes_:
            warn(note)

        # The Gaussian models always work on standardised cells, and the convex problem may.
        standard, identity = _standardiser_of(raw), Standardiser.identity(width)
        scale = _needs_scaling(standard) if scale is None else scale
        applied, remaining = (standard, identity) if scale else (identity, standard)
        cells = standardised(standard, raw) if scale else raw
        dense = not sparse.issparse(X) and (
            min(rows, width) <= _DENSE_SIDE or raw.nnz > rows * width / _DENSE_ONE_IN
        )
        tuning = _tune(cells, remaining, alpha, alphas, dense, refine, random_seed)
        self.alpha_ = alpha or float(tuning.path.alphas[tuning.path.loss.argmin()])

        announce(f"Completing with alpha {self.alpha_:.3g}")
        start = tuning.warm_start(cells, self.alpha_)
        solver = _solver(cells, dense, random_seed, final=True)
        fit = solver.solve(self.alpha_, start, tol, max_iter)
        del solver  # It holds a copy of the cells.
        rank = _supported_rank(tuning.split, tuning.start, tuning.useful)
        convex = FactorModel(np.zeros(width), fit.matrix.factors, np.full(width, self.alpha_))
        model, rng = None, np.random.default_rng(random_seed)
        if refine and tuning.split.validation.nnz >= _MIN_VALIDATION:
            announce("Refining")
            subset = standardised(remaining, tuning.subset)
            gaussian, trained, loss = fit_gaussian(
                tuning.split, subset, tuning.start, tuning.useful
            )
            if loss <= _MAX_LOSS_RATIO * tuning.start.loss:
                # Mixtures and time work on dense rows, and a sparse matrix must stay sparse.
                whole = not sparse.issparse(X)
                model = ImputationModel(standard, trained)
                model = calibrated(model, tuning.split, rng if whole else None)
                if use_order and whole:
                    model = with_time(model, _last_rows(tuning, cells, remaining, rng), rng)
                model = replace(model, model=gaussian)
        if model is None:
            trained = tuning.convex_model(remaining, self.alpha_)
            model = calibrated(ImputationModel(standard, trained), tuning.split, None)
            model = replace(model, standardiser=applied, model=convex)

        self._model, self._cells, self._dtype = model, raw, X.dtype.name
        self.center_, self.scale_ = applied.center, applied.scale
        self.rank_ = min(rank, fit.matrix.rank)
        if alpha is None:
            self.path_ = tuning.path
        self.certificate_, self.n_iter_ = fit.certificate, fit.certificate.iterations
        warn_if_not_converged(self.certificate_, "Raise max_iter, tol or alpha.")
        return self

    @property
    def uses_order_(self) -> bool:
        """Whether the rows before and after were found to help."""
        return self._model.temporal is not None

    @property
    def n_gaussians_(self) -> int:
        """The Gaussians of the finest mixture that was found to help, or else 1."""
        return max((len(mixture.components) for mixture in self._model.mixtures), default=1)

    def _wants_std(self, return_std: bool) -> bool:
        if flag("return_std", return_std) and self._model.variance_factors is None:
            raise InputError("This model was saved without what return_std needs. Fit it again.")
        return return_std

    def transform(self, X: Any, return_std: bool = False) -> Any:
        """Fill the missing values of any rows.

        A model that `uses_order_` also fills from the rows before and after in X, unless the
        observed cells of X show that these rows are in no order.

        Parameters
        ----------
        X : array, frame or sparse matrix of shape (n_samples, n_features)
            The rows to fill.
        return_std : bool
            Whether to give each cell's standard deviation too.

        Returns
        -------
        filled : array of shape (n_samples, n_features)
            A dense copy, with the observed cells untouched.
        std : array of shape (n_samples, n_features)
            With `return_std`: the size of each filled cell's error, and 0 for an observed cell.
        """
        X = self._rows(X, reset=False)
        (rows, width), with_std = X.shape, self._wants_std(return_std)
        require_memory(
            (1 + with_std) * rows * width * X.dtype.itemsize / 8,
            f"A filled matrix of {rows:,} × {width:,} cells",
            "Transform fewer rows at a time, or use predict_cells.",
        )
        X = X.tocsr() if sparse.issparse(X) else X
        filled, std = self._model.fill(X, with_std)
        return (filled, std) if with_std else filled

    def predict_cells(
        self, rows: Any, columns: Any, X: Any = None, return_std: bool = False
    ) -> Any:
        """Predict single cells, without forming the dense matrix.

        Parameters
        ----------
        rows : int or array of int
            The cells' row positions.
        columns : int or array of int
            Their column positions, which broadcast with `rows`.
        X : array, frame or sparse matrix of shape (n_samples, n_features), optional
            The matrix that the positions refer to, by default the fitted one. A loaded model needs
            it, since a model file holds no rows.
        return_std : bool
            Whether to give each cell's standard deviation too.

        Returns
        -------
        values : array, of the broadcast shape
            For a missing cell, what `transform` fills in. For an observed one, its smoothed value.
        std : array, of the broadcast shape
            With `return_std`: as `transform` gives it.
        """
        check_is_fitted(self)
        if X is None and not hasattr(self, "_cells"):
            raise InputError(
                "A loaded model holds no rows, so pass the matrix: predict_cells(rows, columns, X)."
            )
        cells = self._cells if X is None else observed_cells(self._rows(X, reset=False))
        rows = _positions("rows", rows, cells.shape[0])
        columns = _positions("columns", columns, cells.shape[1])
        try:
            rows, columns = np.broadcast_arrays(rows, columns)
        except ValueError:
            raise InputError(
                f"rows has shape {rows.shape} and columns {columns.shape}: give one of each for "
                "every cell."
            ) from None
        found = self._model.at(cells, rows.ravel(), columns.ravel(), self._wants_std(return_std))
        values, std = (each.astype(self._dtype, copy=False).reshape(rows.shape) for each in found)
        return (values, std) if return_std else values


def imputation_model_of(imputer: LowRankImputer) -> ImputationModel:
    return imputer._model


def _positions(name: str, values: Any, count: int) -> NDArray:
    positions = np.asarray(values)
    if positions.size and positions.dtype.kind not in "iu":
        raise InputError(f"{name} must be whole-number positions, not {positions.dtype} values.")
    if (outside := (positions < -count) | (positions >= count)).any():
        raise InputError(
            f"{name} has the position {positions[outside].flat[0]}, but the fitted matrix has "
            f"{count:,} {name}. For new rows, use transform."
        )
    return positions.astype(np.intp) % count


@dataclass(frozen=True)
class _Tuning:
    """What the search for alpha found on a `subset` of the rows.

    `best` is the fit of least validation loss. `split` and `start` are the subset's cells and that
    fit once standardised, and `useful` of its directions help to predict the validation cells.
    `factors` are those of the fit nearest to the alpha that is used, scaled to suit that alpha.
    """

    subset: Cells
    path: RegularisationPath
    best: ThinSVD
    split: CellSplit
    start: InitialFit
    useful: int
    factors: NDArray

    def convex_model(self, standardiser: Standardiser, alpha: float) -> FactorModel:
        """What the convex fit makes of the standardised training cells alone."""
        center, scale = standardiser.center, standardiser.scale
        return FactorModel(-center / scale, self.factors / scale[:, None], alpha / scale**2)

    def warm_start(self, cells: Cells, alpha: float) -> ThinSVD:
        """`best`, extended to all the rows."""
        if self.subset is cells:
            return self.best
        if not self.best.rank:
            return ThinSVD.zero(cells.shape)
        growth = math.sqrt(cells.shape[0] / self.subset.shape[0])
        factors = self.best.factors * math.sqrt(growth)
        return ThinSVD.of_product(ridge_rows(cells, factors, alpha), factors)


def _tune(
    cells: Cells,
    standardiser: Standardiser,
    alpha: float | None,
    alphas: NDArray | None,
    dense: bool,
    refine: bool,
    seed: int,
) -> _Tuning:
    """Search `alphas`, or else a range from the data. `standardiser` is yet to be applied."""
    rng = np.random.default_rng(seed)
    subset = _training_subset(cells, rng)
    split = hold_out(subset, rng)
    # Singular values of noise, which α must match, grow as the root of the number of cells.
    ratio = math.sqrt(cells.nnz / split.training.nnz)
    solver = _solver(split.training, dense, seed, final=False)
    path, fits = _search_alpha(solver, split, alphas, ratio)
    split, start = _initial_fit(split, fits[path.loss.argmin()], standardiser)
    useful = _useful_directions(split, start)
    limited = isinstance(solver, SparseSolver) and solver.max_rank < min(subset.shape)
    steps = _steps_before_noise(fits, useful) if refine and alphas is None and limited else None
    growth = math.sqrt(cells.shape[0] / subset.shape[0])
    path = RegularisationPath(path.alphas[:steps], path.loss[:steps], growth * path.norm[:steps])
    best = path.loss.argmin()
    factors = fits[np.abs(np.log(path.alphas / alpha)).argmin() if alpha else best].factors
    return _Tuning(subset, path, fits[best], split, start, useful, factors * math.sqrt(ratio))


def _last_rows(
    tuning: _Tuning, cells: Cells, standardiser: Standardiser, rng: np.random.Generator
) -> CellSplit:
    """A standardised split of consecutive rows, which the subset of a tall matrix is not."""
    last = slice(-max(min(BLOCK_CELLS // 2 // cells.shape[1], _SUBSET_ROWS), 1), None)
    if tuning.subset is cells:
        return CellSplit(tuning.split.training[last], tuning.split.validation[last])
    return hold_out(standardised(standardiser, cells[last]), rng)


def hold_out(cells: Cells, rng: np.random.Generator) -> CellSplit:
    """Set some cells aside for validation, but never all of a column."""
    held, count = np.zeros(cells.nnz, bool), min(cells.nnz // _VALIDATION_ONE_IN, _MAX_VALIDATION)
    held[rng.choice(cells.nnz, count, replace=False)] = True
    emptied = column_sums(cells, ~held) == 0
    held &= ~emptied[cells.indices]
    return CellSplit(select(cells, ~held), select(cells, held))


def _levelled_off(losses: list[float], widened: bool) -> bool:
    """Whether the search can stop.

    A small gain from a step that `widened` L means that it met only noise. Without new directions,
    weaker ones may still lie ahead.
    """
    if losses[-1] > (1 + _NEGLIGIBLE) * min(losses):
        return True
    if len(losses) < 3:
        return False
    oldest, older, last = losses[-3:]
    slowing = older - last < min(_NEGLIGIBLE * older, oldest - older)
    return last >= (1 - _NEGLIGIBLE) * oldest or (widened and slowing)


def _search_alpha(
    solver: DenseSolver | SparseSolver, split: CellSplit, alphas: NDArray | None, ratio: float
) -> tuple[RegularisationPath, list[ThinSVD]]:
    """A warm-started path and its fits. Alpha for all the cells is `ratio` times the split's."""
    announce = progress_callback()
    matrix = ThinSVD.zero(split.training.shape)
    fits: list[ThinSVD] = []
    tried: list[float] = []
    losses: list[float] = []
    automatic = alphas is None
    if alphas is None:
        alphas = ratio * (solver.largest_alpha() or 1.0) * _ALPHA_RATIO ** np.arange(_MAX_ALPHAS)
    for alpha in np.unique(alphas)[::-1]:
        announce(f"Trying alpha {alpha:.3g}")
        result = solver.solve(alpha / ratio, matrix, _SEARCH_TOLERANCE, _SEARCH_STEPS)
        at_limit = _hit_rank_limit(result)
        for _ in range(2 if tried and automatic else 0):
            if _hit_rank_limit(result):  # A shorter step may still fit.
                alpha = np.sqrt(alpha * tried[-1])
                result = solver.solve(alpha / ratio, matrix, _SEARCH_TOLERANCE, _SEARCH_STEPS)
        if tried and _hit_rank_limit(result):
            break
        widened, matrix = result.matrix.rank > matrix.rank, result.matrix
        errors = matrix.residual(split.validation).data
        fits.append(matrix)
        tried.append(alpha)
        losses.append(float(np.sum(errors**2) / max(len(errors), 1)))
        if at_limit or (automatic and _levelled_off(losses, widened)):
            break
    norms = np.array([fit.values.sum() for fit in fits])
    return RegularisationPath(np.array(tried), np.array(losses), norms), fits


def _hit_rank_limit(result: Completion) -> bool:
    """Whether the solver gave up early, because α needs more directions than it may hold."""
    return not result.certificate.converged and result.certificate.iterations < _SEARCH_STEPS


def _useful_directions(split: CellSplit, start: InitialFit) -> int:
    """How many of the leading directions, each at its best size, predict the validation cells."""
    matrix, rows, columns = start.matrix, rows_of(split.validation), split.validation.indices
    target = split.validation.data - start.mean[columns]
    if not (count := min(matrix.rank, len(target) // 2)):
        return 0
    left, right = (np.ascontiguousarray(part[:, :count]) for part in (matrix.left, matrix.right))

    def products(block: slice) -> tuple[NDArray, NDArray]:
        terms = left[rows[block]] * right[columns[block]]
        return gram(terms), target[block] @ terms

    overlaps, fits = parallel_reduce(products, add_each, row_blocks(len(target), count, 4 * count))
    gains = np.linalg.solve(jittered_cholesky(overlaps), fits)
    total = float(target @ target)
    rest = np.maximum(total - np.cumsum([0.0, *gains**2]), 1e-12 * total + TINY)
    # A direction that helps only with its sign reversed is undoing an earlier one's error.
    evidence = -len(target) * np.diff(np.log(rest)) * (gains > 0)
    return int(np.argmax(np.cumsum([0.0, *(evidence - _EVIDENCE)])))


def _supported_rank(split: CellSplit, start: InitialFit, useful: int) -> int:
    """The fewest factors that predict the validation cells about as well as the `useful` ones.

    Some directions help only by undoing the others' shrinkage, or by fitting a noisy column.
    A factor model, with its own noise in each column, needs neither.
    """
    if useful < 2:
        return useful

    full = fit_factors(split, start, useful)[0]
    weights = 1 / (full.noise + np.median(full.noise))[split.validation.indices]
    least = weights * split.errors(full) ** 2

    def suffices(rank: int) -> bool:
        excess = weights * split.errors(fit_factors(split, start, rank)[0]) ** 2 - least
        chance = 2 * excess.std() / np.sqrt(len(excess))
        return bool(excess.mean() <= _NEGLIGIBLE * least.mean() + chance)

    if not suffices(useful - 1):
        return useful
    return bisect_left(range(useful - 1), True, lo=1, key=suffices)


def _standardiser_of(cells: Cells) -> Standardiser:
    """A constant or nearly empty column takes at least the median standard deviation."""
    counts = column_sums(cells)
    origin = np.zeros(len(counts))
    origin[cells.indices] = cells.data  # So that a constant column has no rounding error.
    shifted = cells.data - origin[cells.indices]
    offset = column_sums(cells, shifted) / np.maximum(counts, 1)
    shifted -= offset[cells.indices]
    with np.errstate(over="ignore"):
        scale = np.sqrt(column_sums(cells, shifted**2) / np.maximum(counts, 1))
    require_finite(scale)
    typical = np.median(scale[scale > 0]) if scale.any() else 1.0
    unreliable = (scale == 0) | (counts < min(5, np.median(counts) / 2))
    return Standardiser(origin + offset, np.where(unreliable, np.maximum(scale, typical), scale))


def _needs_scaling(standardiser: Standardiser) -> bool:
    """Whether the raw columns are far from zero, or far apart in size."""
    offset = bool((np.abs(standardiser.center) > 2 * standardiser.scale).any())
    return offset or bool(standardiser.scale.max() > 10 * standardiser.scale.min())


def _solver(cells: Cells, dense: bool, seed: int, final: bool) -> DenseSolver | SparseSolver:
    """A search keeps to ranks that leave the `final` fit room to spare."""
    if dense:
        return DenseSolver(cells, seed)
    size = max(cells.nnz, 20 * sum(cells.shape))
    affordable = int(max(_MIN_RANK_LIMIT, math.sqrt(_STEP_WORK / size)))
    if final:
        return SparseSolver(cells, min(2 * affordable, *cells.shape), seed)
    return SparseSolver(cells, min(affordable, *cells.shape), seed, patience=0)


def _steps_before_noise(fits: list[ThinSVD], useful: int) -> int:
    """How much of the path adds only `useful` directions.

    Past it lie many noise directions. They are very slow to converge in a large matrix, and the
    refinement would discard them.
    """
    enough = min(fit.rank for fit in fits if fit.rank >= useful)
    return next((step for step, fit in enumerate(fits) if step and fit.rank > enough), len(fits))


def _initial_fit(
    split: CellSplit, fit: ThinSVD, standardiser: Standardiser
) -> tuple[CellSplit, InitialFit]:
    """The split and its convex fit, both standardised."""
    errors = fit.residual(split.validation).data / standardiser.scale[split.validation.indices]
    split = CellSplit(
        standardised(standardiser, split.training), standardised(standardiser, split.validation)
    )
    right, middle = fit.right * fit.values / standardiser.scale[:, None], fit.left.mean(axis=0)
    mean = right @ middle - standardiser.center / standardiser.scale
    constant = column_sums(split.training, np.abs(split.training.data)) == 0
    right[constant], mean[constant] = 0, 0
    centred = ThinSVD.of_product(fit.left - middle, right) if fit.rank else fit
    return split, InitialFit(centred, mean, float(errors @ errors) / max(len(errors), 1))


def _training_subset(cells: Cells, rng: np.random.Generator) -> Cells:
    """The rows to tune on. A sample of a tall, well-filled matrix does as well as all of it."""
    count = max(_SUBSET_ROWS, _ROWS_PER_COLUMN * cells.shape[1])
    if cells.shape[0] <= count:
        return cells
    sample = cells[np.sort(rng.choice(cells.shape[0], count, replace=False))]
    return sample if (column_sums(sample) >= _CELLS_PER_COLUMN).all() else cells
