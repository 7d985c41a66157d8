"""Gaussian models of rows with missing values: conditional means, and fitting by EM.

With O a row's known cells and M the rest, let Q = (Σ_OO)⁻¹. Then g = Q(x − μ)_O is the gradient of
the negative log density, and the expected row is μ + gΣ. Predicting known cell j from the others
errs by gⱼ/Qⱼⱼ, with variance 1/Qⱼⱼ.
"""

import operator
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shrinkage._decomposition.completion import (
    Cells,
    ThinSVD,
    cells_where,
    column_sums,
    gram_blocks,
    product_at,
    row_grams,
    to_dense,
    with_values,
)
from shrinkage._utils.arrays import spans
from shrinkage._utils.linalg import eigh, gram
from shrinkage._utils.resources import parallel_map, parallel_reduce

# Rule of thumb: past this, a d × d system for each row is too slow, and factor models take over.
MAX_FULL_COLUMNS = 300
# Rule of thumb: a full covariance is fitted to a dense copy of the cells, here at most 64 MiB.
_MAX_DENSE_CELLS = 2**23
# The least noise variance of a standardised column: a rule of thumb that keeps Σ invertible.
_MIN_VARIANCE = 1e-7
# Rules of thumb: EM goes on while a step lowers the validation loss by this share, up to a limit.
_MIN_GAIN, _MAX_STEPS = 0.003, 30
# Rules of thumb: the most shrinkage, and the ratio to which a change in it must lower the loss.
_MAX_SHRINKAGE, _LOSS_RATIO = 100, 0.9995
# Rule of thumb: this many validation cells are enough to compare two amounts of shrinkage.
_TUNING_CELLS = 12_000
# Rule of thumb: a prior of so many cells of the mean noise steadies the columns that have few.
_PRIOR_CELLS = 5
# Rule of thumb: so many columns of the loadings, and of a block of rows, fit in cache together.
_TILE_COLUMNS = 512


@dataclass(frozen=True)
class _RowBatch:
    """Rows that pick equally many `cells`: their known ones if `of_known`, else the others."""

    rows: NDArray
    cells: NDArray
    of_known: bool

    @property
    def index(self) -> tuple[NDArray, NDArray]:
        return self.rows[:, None], self.cells

    def pairs(self, width: int) -> NDArray:
        """Each row's block, as positions in a flattened width × width matrix."""
        return self.cells[:, :, None] * width + self.cells[:, None, :]


def _batches(known: NDArray) -> list[_RowBatch]:
    """The incomplete rows, grouped by their number of known cells."""
    width = known.shape[1]
    counts = np.count_nonzero(known, axis=1)
    batches = []
    for count in np.flatnonzero(np.bincount(counts)[:width]):
        rows, of_known = np.flatnonzero(counts == count), bool(2 * count < width)
        size = count if of_known else width - count
        cells = np.nonzero(known[rows] == of_known)[1].reshape(len(rows), size)
        blocks = spans(len(rows), 2**18 // (max(size, 1) * width))
        batches += [_RowBatch(rows[block], cells[block], of_known) for block in blocks]
    return batches[::2] + batches[1::2]  # Each half of the list costs about the same.


@dataclass(frozen=True)
class CovarianceModel:
    """Σ = loadings + shrinkage·I, for columns of about unit standard deviation.

    `loadings` is the d × d scatter matrix, and plays the part of a factor model's loadings in
    `factor_scores`. Each row inverts the smaller of Σ_OO and the precision's block P_MM.
    """

    mean: NDArray
    loadings: NDArray
    shrinkage: float
    precision: NDArray

    @classmethod
    def of(cls, mean: NDArray, scatter: NDArray, shrinkage: float) -> Self:
        values, vectors = eigh(scatter)
        shrinkage = max(shrinkage, 1e-13 * float(values[-1]))
        precision = (vectors / (np.maximum(values, 0) + shrinkage)) @ vectors.T
        return cls(mean, scatter, shrinkage, precision)

    @property
    def matrix(self) -> NDArray:
        return self.loadings + self.shrinkage * np.eye(len(self.mean))

    @property
    def noise(self) -> NDArray:
        """Each column's variance given all the others."""
        return 1 / np.diag(self.precision)

    def gradients(self, Z: NDArray, known: NDArray) -> NDArray:
        """The gradient g for each row, with 0 in the cells that are not known."""
        conditioning = _Conditioning(self, Z, known)
        parallel_map(conditioning.solve, _batches(known))
        return conditioning.gradients()

    def squared_distances(self, Z: NDArray, known: NDArray) -> NDArray:
        """Mahalanobis distances over the known cells."""
        centred = np.where(known, Z - self.mean, 0.0)
        return np.maximum(np.einsum("ij,ij->i", self.gradients(Z, known), centred), 0)

    def log_densities(self, Z: NDArray, known: NDArray) -> NDArray:
        """Of each row's known cells, but for the powers of 2π.

        |Σ_OO| is |Σ| |P_MM|, and with r = (Pz)_M the squared distance is zᵀPz − rᵀ(P_MM)⁻¹r.
        """
        conditioning = _Conditioning(self, Z, known)
        costs = np.einsum("ij,ij->i", conditioning.first, conditioning.centred)
        costs -= np.linalg.slogdet(self.precision)[1]

        def work(batch: _RowBatch) -> None:
            log_determinant, form = conditioning.measure(batch)
            rest = form if batch.of_known else costs[batch.rows] - form
            costs[batch.rows] = log_determinant + rest

        parallel_map(work, _batches(known))
        return -costs / 2

    def leave_cells_out(self, Z: NDArray, known: NDArray) -> tuple[NDArray, NDArray]:
        """Every cell's mean and variance, given the row's other known cells."""
        conditioning, matrix = _Conditioning(self, Z, known), self.matrix
        variances = np.tile(self.noise, (len(Z), 1))

        def work(batch: _RowBatch) -> None:
            inverse = conditioning.invert(batch)
            source = matrix if batch.of_known else self.precision
            cross, own = source[batch.cells], np.einsum("ijj->ij", inverse)
            rest = np.diag(source) - np.einsum("ijk,ijk->ik", inverse @ cross, cross)
            rest = np.maximum(rest, 1e-14 * np.diag(source))
            variances[batch.rows] = rest if batch.of_known else 1 / rest
            variances[batch.index] = 1 / own if batch.of_known else own

        parallel_map(work, _batches(known))
        gradients = conditioning.gradients()
        return np.where(known, Z - gradients * variances, self.mean + gradients @ matrix), variances

    def expected_moments(self, Z: NDArray, known: NDArray) -> tuple[NDArray, NDArray]:
        """One step of expectation-maximisation: the mean and scatter, with the rest unknown."""
        conditioning, matrix, width = _Conditioning(self, Z, known), self.matrix, Z.shape[1]

        def work(batch: _RowBatch) -> NDArray:
            blocks = np.zeros((2, width * width))
            positions, inverse = batch.pairs(width).ravel(), conditioning.invert(batch).ravel()
            blocks[int(batch.of_known)] = np.bincount(positions, inverse, width * width)
            return blocks.reshape(2, width, width)

        uncertainty = np.zeros((width, width))
        if batches := _batches(known):
            uncertainty, explained = parallel_reduce(work, operator.add, batches)
            mostly_unknown = sum(len(batch.rows) for batch in batches if batch.of_known)
            uncertainty += mostly_unknown * matrix - matrix @ explained @ matrix
        filled = np.where(known, conditioning.centred, conditioning.gradients() @ matrix)
        shift = filled.mean(axis=0)
        filled -= shift
        return self.mean + shift, (filled.T @ filled + uncertainty) / len(Z)


class _Conditioning:
    """Collects each batch's solution, from which two products give all the gradients."""

    def __init__(self, model: CovarianceModel, Z: NDArray, known: NDArray) -> None:
        self.precision, self.matrix, self.known = model.precision, model.matrix, known
        self.centred = np.where(known, Z - model.mean, 0.0)
        self.first = self.centred @ self.precision
        self.fills = np.zeros_like(self.centred)

    def _system(self, batch: _RowBatch) -> tuple[NDArray, NDArray]:
        matrix, right = (
            (self.matrix, self.centred) if batch.of_known else (self.precision, self.first)
        )
        return matrix.take(batch.pairs(len(matrix))), right[batch.index][..., None]

    def _keep(self, batch: _RowBatch, solution: NDArray) -> None:
        (self.first if batch.of_known else self.fills)[batch.index] = solution[..., 0]

    def solve(self, batch: _RowBatch) -> None:
        self._keep(batch, np.linalg.solve(*self._system(batch)))

    def measure(self, batch: _RowBatch) -> tuple[NDArray, NDArray]:
        """log|B| and rᵀB⁻¹r of each system. The Cholesky factor of B, bordered by r, has both."""
        blocks, right = self._system(batch)
        bordered = np.empty((len(blocks), *np.add(blocks.shape[1:], 1)))
        bordered[:, :-1, :-1], bordered[:, -1, -1] = blocks, np.finfo(float).max
        bordered[:, -1, :-1] = bordered[:, :-1, -1] = right[..., 0]
        root = np.linalg.cholesky(bordered)
        diagonal = np.einsum("ijj->ij", root)[:, :-1]
        return 2 * np.log(diagonal).sum(axis=1), np.sum(root[:, -1, :-1] ** 2, axis=1)

    def invert(self, batch: _RowBatch) -> NDArray:
        blocks, right = self._system(batch)
        inverse = 1 / blocks if blocks.shape[1] == 1 else np.linalg.inv(blocks)
        self._keep(batch, inverse @ right)
        return inverse

    def gradients(self) -> NDArray:
        return (self.first - self.fills @ self.precision) * self.known


@dataclass(frozen=True)
class FactorModel:
    """Σ = loadings loadingsᵀ + diag(noise), for columns so many that Σ is never formed."""

    mean: NDArray
    loadings: NDArray
    noise: NDArray

    def posterior(self, cells: Cells) -> tuple[NDArray, NDArray]:
        """Each row's expected factors, and their covariance averaged over the cells."""
        rank, counts = self.loadings.shape[1], np.diff(cells.indptr)
        whitened = self.loadings / np.sqrt(self.noise)[:, None]
        centred = with_values(cells, cells.data - self.mean[cells.indices])
        right = centred @ (self.loadings / self.noise[:, None])

        def work(rows: slice) -> tuple[NDArray, NDArray]:
            covariances = np.linalg.inv(row_grams(cells, rows, whitened) + np.eye(rank))
            means = (covariances @ right[rows, :, None])[..., 0]
            return means, np.tensordot(counts[rows], covariances, 1)

        scores, covariances = zip(*parallel_map(work, gram_blocks(len(counts), rank)), strict=True)
        return np.concatenate(scores), np.sum(covariances, axis=0) / max(cells.nnz, 1)

    def _covariances(self, cells: Cells, rows: slice) -> NDArray:
        """Of these rows' factors, given their stored cells."""
        whitened = self.loadings / np.sqrt(self.noise)[:, None]
        return np.linalg.inv(row_grams(cells, rows, whitened) + np.eye(whitened.shape[1]))

    def variances_at(self, cells: Cells, rows: NDArray, columns: NDArray) -> NDArray:
        """Of the listed cells, if they are missing, given the stored `cells` of their rows."""
        variances, order = self.noise[columns], np.argsort(rows, kind="stable")
        for block in gram_blocks(len(rows), self.loadings.shape[1]):
            needed, places = np.unique(rows[picked := order[block]], return_inverse=True)
            covariances = self._covariances(cells[needed], slice(0, len(needed)))[places]
            loadings = self.loadings[columns[picked]]
            variances[picked] += np.einsum("ik,ikl,il->i", loadings, covariances, loadings)
        return variances

    def leave_cells_out(self, Z: NDArray, known: NDArray) -> tuple[NDArray, NDArray]:
        """Every cell's mean and variance, given the row's other known cells."""
        cells, unsure = cells_where(known, Z), np.empty(Z.shape)
        fitted = self.posterior(cells)[0] @ self.loadings.T + self.mean
        for rows in spans(len(Z), 2**21 // max(self.loadings.size, 1)):
            spread = self.loadings @ self._covariances(cells, rows)
            unsure[rows] = np.einsum("ijk,jk->ij", spread, self.loadings)
        kept = np.maximum(1 - unsure / self.noise, 1e-9)  # One less a known cell's leverage.
        means = np.where(known, Z - (Z - fitted) / kept, fitted)
        return means, np.where(known, self.noise / kept, self.noise + unsure)

    def as_covariance(self) -> CovarianceModel:
        lowest = float(self.noise.min())
        scatter = gram(self.loadings.T) + np.diag(self.noise - lowest)
        return CovarianceModel.of(self.mean, scatter, lowest)


class FactorConditionals:
    """A factor model's conditionals for dense, mostly known rows, prepared for many calls.

    The columns are padded into equal tiles. For a few long rows, products by tiles stay in cache,
    and take half the time.
    """

    def __init__(self, model: FactorModel) -> None:
        self.model, self.weights = model, 1 / np.sqrt(model.noise)
        width, rank = model.loadings.shape
        count = -(-width // _TILE_COLUMNS)
        size = -(-width // count)
        self.whitened, self.transposed = (
            np.zeros((count, size, rank)),
            np.zeros((count, rank, size)),
        )

        def prepare(tile: int) -> NDArray:
            columns = slice(tile * size, (tile + 1) * size)
            loadings = model.loadings[columns]
            self.transposed[tile, :, : len(loadings)] = loadings.T
            self.whitened[tile, : len(loadings)] = loadings * self.weights[columns, None]
            return gram(self.whitened[tile])

        def leverages(tiles: slice) -> NDArray:
            return np.vecdot(self.whitened[tiles] @ inverse, self.whitened[tiles])

        self.information = parallel_reduce(prepare, operator.add, range(count)) + np.eye(rank)
        inverse = np.linalg.inv(self.information)
        # One cell among hundreds has little leverage, so a complete row's serves for all rows.
        leverage = np.concatenate(parallel_map(leverages, spans(count, 8)), axis=None)
        self.leverage = np.minimum(leverage[:width], 1 - 1e-9)

    def _tiles(self, padded: NDArray) -> NDArray:
        return padded.reshape(len(padded), *self.whitened.shape[:2]).swapaxes(0, 1)

    def _fit(self, Z: NDArray, known: NDArray) -> tuple[NDArray, NDArray, NDArray]:
        """The factors, the right side of their normal equations, and the padded, whitened rows."""
        from shrinkage._decomposition import loops

        count, size, rank = self.whitened.shape
        padded = loops.whitened_rows(Z, known, self.model.mean, self.weights, count * size)
        right = (self._tiles(padded) @ self.whitened).sum(axis=0)
        if known.all():
            return np.linalg.solve(self.information, right.T).T, right, padded
        unknown, width, scores = np.flatnonzero(~known), Z.shape[1], np.empty_like(right)
        starts = np.searchsorted(unknown, width * np.arange(len(Z) + 1))
        cells = Cells((np.ones(len(unknown)), unknown % width, starts), shape=Z.shape)
        for rows in gram_blocks(*right.shape):
            lost = row_grams(cells, rows, self.whitened.reshape(count * size, rank))
            scores[rows] = np.linalg.solve(self.information - lost, right[rows, :, None])[..., 0]
        return scores, right, padded

    def squared_distances(self, Z: NDArray, known: NDArray) -> NDArray:
        """By Woodbury's identity."""
        scores, right, padded = self._fit(*map(np.ascontiguousarray, (Z, known)))
        return np.maximum(np.vecdot(padded, padded) - np.vecdot(scores, right), 0)

    def leave_cells_out(self, Z: NDArray, known: NDArray) -> tuple[NDArray, NDArray]:
        """Every cell's mean given the row's other known cells, and each column's variance."""
        from shrinkage._decomposition import loops

        Z, known, kept = np.ascontiguousarray(Z), np.ascontiguousarray(known), 1 - self.leverage
        scores, _, padded = self._fit(Z, known)
        np.matmul(scores, self.transposed, out=self._tiles(padded))
        loops.leave_out(padded, Z, known, self.model.mean, self.leverage / kept)
        return padded[:, : Z.shape[1]], self.model.noise / kept


GaussianModel: TypeAlias = CovarianceModel | FactorModel


def conditionals(model: GaussianModel) -> CovarianceModel | FactorConditionals:
    """The model in a form that has `leave_cells_out` and `squared_distances`."""
    return FactorConditionals(model) if isinstance(model, FactorModel) else model


def factor_scores(model: GaussianModel, cells: Cells) -> NDArray:
    """The expected rows, less their noise, are mean + scores loadingsᵀ."""
    if isinstance(model, FactorModel):
        return model.posterior(cells)[0]
    return model.gradients(*to_dense(cells))


@dataclass(frozen=True)
class CellSplit:
    """Training cells, and validation cells of the same rows."""

    training: Cells
    validation: Cells

    def thinned(self, count: int) -> "CellSplit":
        """Evenly spaced rows, with about `count` validation cells."""
        few = slice(0, None, max(-(-self.validation.nnz // count), 1))
        subset = CellSplit(self.training[few], self.validation[few])
        return subset if subset.validation.nnz else self

    def errors(self, model: GaussianModel, scores: NDArray | None = None) -> NDArray:
        scores = factor_scores(model, self.training) if scores is None else scores
        cells = self.validation
        return cells.data - (product_at(cells, scores, model.loadings) + model.mean[cells.indices])

    def loss(self, model: GaussianModel, scores: NDArray | None = None) -> float:
        return float(np.mean(self.errors(model, scores) ** 2))


@dataclass(frozen=True)
class InitialFit:
    """The convex fit to the training cells, `mean` + `matrix`, and its validation `loss`."""

    matrix: ThinSVD
    mean: NDArray
    loss: float


def fit_gaussian(
    split: CellSplit, cells: Cells, start: InitialFit, rank: int
) -> tuple[GaussianModel, GaussianModel, float]:
    """By EM from `start`: a model of all the `cells`, one of the training cells, and its loss.

    The nuclear norm shrinks strong and weak directions by the same amount. Conditional means shrink
    each according to its noise. A factor model gets a few more factors than `rank`.
    """
    rows, width = cells.shape
    if width <= MAX_FULL_COLUMNS and rows * width <= _MAX_DENSE_CELLS:
        return _fit_covariance_model(split, cells, start)
    trained, loss = fit_factors(split, start, rank + min(rank // 2 + 4, 16))
    model, columns = trained, Cells(cells.T)
    for _ in range(2):
        model = _factor_step(model, columns, *model.posterior(cells))
    return model, trained, loss


def sample_moments(filled: NDArray) -> tuple[NDArray, NDArray]:
    """The mean and the covariance of complete rows."""
    mean = filled.mean(axis=0)
    return mean, gram(filled - mean) / len(filled)


def _best_shrinkage(
    split: CellSplit, mean: NDArray, scatter: NDArray, guess: float
) -> CovarianceModel:
    """Search from `guess`, by factors of 3, while the validation loss falls."""
    best = CovarianceModel.of(mean, scatter, guess)
    lowest = split.loss(best)
    for factor in (1 / 3, 3):
        while _MIN_VARIANCE <= best.shrinkage * factor <= _MAX_SHRINKAGE:
            model = CovarianceModel.of(mean, scatter, best.shrinkage * factor)
            if (loss := split.loss(model)) >= _LOSS_RATIO * lowest:
                break
            best, lowest = model, loss
        if best.shrinkage != guess:
            break
    return best


def _shrunk_step(model: CovarianceModel, Z: NDArray, known: NDArray) -> tuple[NDArray, NDArray]:
    """An EM step. The missing cells' variance includes the shrinkage, which is taken out again."""
    mean, scatter = model.expected_moments(Z, known)
    values, vectors = eigh(scatter - np.diag(model.shrinkage * (1 - known.mean(axis=0))))
    return mean, (vectors * np.maximum(values, 0)) @ vectors.T


def _fit_covariance_model(
    split: CellSplit, cells: Cells, start: InitialFit
) -> tuple[CovarianceModel, CovarianceModel, float]:
    """`fit_gaussian` with a full covariance, whose shrinkage is tuned again after each step."""
    Z, known = to_dense(split.training)
    filled = np.where(known, Z, start.mean + start.matrix.dense())
    subset = split.thinned(_TUNING_CELLS)
    guess = max(start.loss / 3, _MIN_VARIANCE)
    model = _best_shrinkage(subset, *sample_moments(filled), guess)
    lowest = subset.loss(model)
    for _ in range(_MAX_STEPS):
        better = _best_shrinkage(subset, *_shrunk_step(model, Z, known), model.shrinkage)
        gain = 1 - (loss := subset.loss(better)) / max(lowest, 1e-12)
        if gain > 0:
            model, lowest = better, loss
        if gain < _MIN_GAIN:
            break
    final = CovarianceModel.of(*_shrunk_step(model, *to_dense(cells)), model.shrinkage)
    return final, model, split.loss(model)


def _factor_step(
    model: FactorModel, columns: Cells, scores: NDArray, uncertainty: NDArray
) -> FactorModel:
    """Regress each column on the rows' factors, under a prior learned from all the columns."""
    width, rank = model.loadings.shape
    counts = np.diff(columns.indptr)
    weights = column_sums(columns) / max(columns.nnz, 1)
    scores = scores - weights @ scores
    # Restoring unit variance at every step makes convergence far quicker.
    root = np.linalg.cholesky((scores.T * weights) @ scores + uncertainty)
    unmix = np.linalg.inv(root)
    design = np.column_stack([scores @ unmix.T, np.ones(len(scores))])
    uncertainty = np.pad(unmix @ uncertainty @ unmix.T, (0, 1))
    earlier = np.column_stack([model.loadings @ root, model.mean])
    covariance = gram(earlier) / width + np.mean(model.noise / (counts + 1)) * np.eye(rank + 1)
    prior, right = np.linalg.inv(covariance), columns @ design

    def work(block: slice) -> tuple[NDArray, NDArray]:
        grams = row_grams(columns, block, design) + counts[block, None, None] * uncertainty
        inverse = np.linalg.inv(grams + model.noise[block, None, None] * prior)
        return (inverse @ right[block, :, None])[..., 0], np.einsum("jkl,jkl->j", inverse, grams)

    parts = zip(*parallel_map(work, gram_blocks(width, rank + 1)), strict=True)
    solved, degrees = (np.concatenate(part) for part in parts)
    errors = with_values(columns, (columns.data - product_at(columns, solved, design)) ** 2)
    squares = errors.sum(axis=1) + counts * np.einsum("jk,jk->j", solved @ uncertainty, solved)
    squares += degrees * model.noise
    noise = (squares + _PRIOR_CELLS * squares.sum() / max(columns.nnz, 1)) / (counts + _PRIOR_CELLS)
    return FactorModel(solved[:, rank], solved[:, :rank], np.maximum(noise, _MIN_VARIANCE))


def fit_factors(split: CellSplit, start: InitialFit, rank: int) -> tuple[FactorModel, float]:
    """A model of the training cells from `start`'s leading directions, and its validation loss."""
    matrix, noise = start.matrix, max(start.loss, _MIN_VARIANCE)
    loadings = matrix.right[:, :rank] * matrix.values[:rank] / np.sqrt(len(matrix.left))
    model = FactorModel(start.mean, loadings, np.full(len(start.mean), noise))
    columns, best, lowest = Cells(split.training.T), model, np.inf
    for step in range(_MAX_STEPS):
        posterior = model.posterior(split.training)
        gain = 1 - (loss := split.loss(model, posterior[0])) / max(lowest, 1e-12)
        if gain > 0:
            best, lowest = model, loss
        if gain < _MIN_GAIN and step >= 3:
            break
        model = _factor_step(model, columns, *posterior)
    return best, lowest
