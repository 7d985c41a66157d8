"""Gaussian models of a matrix with gaps, fitted by expectation-maximisation.

The nuclear norm shrinks strong and weak directions by the same amount. Conditional means under a
fitted covariance shrink each by what its noise deserves.
"""

from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import Host, spans
from shrinkage._core.base.linalg import eigh, gram
from shrinkage._core.base.resources import parallel_map
from shrinkage._core.gaps.completion import LowRank
from shrinkage._core.gaps.conditional import LEAST_SHRINKAGE, Covariance
from shrinkage._core.gaps.factors import Factors, Model
from shrinkage._core.gaps.observed import (
    Cells,
    column_sums,
    gram_blocks,
    product_at,
    row_grams,
    spread_out,
    with_values,
)

# A step must lower the held-out loss by this share to earn another.
_PROGRESS = 0.003
_MOST_STEPS = 30


def row_scores(model: Model, cells: Cells) -> Host:
    """The expected rows, less their noise, are mean + scores loadingsᵀ."""
    if isinstance(model, Factors):
        return model.posterior(cells)[0]
    return model.pulls(*spread_out(cells))


def score_blocks(model: Model, rows: int) -> list[slice]:
    return spans(rows, 2**21 // max(model.loadings.shape[1], 1))


@dataclass(frozen=True)
class Trial:
    """Cells to learn from, and others of the same rows to judge by."""

    shown: Cells
    hidden: Cells

    def errors(self, model: Model, scores: Host | None = None) -> Host:
        scores = row_scores(model, self.shown) if scores is None else scores
        fitted = product_at(self.hidden, scores, model.loadings) + model.mean[self.hidden.indices]
        return self.hidden.data - fitted

    def loss(self, model: Model, scores: Host | None = None) -> float:
        return float(np.mean(self.errors(model, scores) ** 2))


@dataclass(frozen=True)
class Start:
    """A first fit to a trial: `mean` + the centred `matrix`, and its held-out `loss`."""

    matrix: LowRank
    mean: Host
    loss: float


def _best_shrinkage(trial: Trial, mean: Host, scatter: Host, guess: float) -> Covariance:
    """Walk downhill on the held-out loss, by factors of 3."""
    best = Covariance.of(mean, scatter, guess)
    least = trial.loss(best)
    for factor in (1 / 3, 3):
        while LEAST_SHRINKAGE <= best.shrinkage * factor <= 100:
            model = Covariance.of(mean, scatter, best.shrinkage * factor)
            if (loss := trial.loss(model)) >= 0.9995 * least:
                break
            best, least = model, loss
        if best.shrinkage != guess:
            break
    return best


def _shrunk_step(model: Covariance, Z: Host, known: Host) -> tuple[Host, Host]:
    """The gaps' own variance has the shrinkage in it already, and must not gain it twice."""
    mean, scatter = model.expected_moments(Z, known)
    values, vectors = eigh(scatter - np.diag(model.shrinkage * (1 - known.mean(axis=0))))
    return mean, (vectors * np.maximum(values, 0)) @ vectors.T


def refine_covariance(trial: Trial, cells: Cells, start: Start) -> tuple[Covariance, float]:
    """The model of all the `cells`, and its held-out loss. `start` fills the trial's gaps."""
    Z, known = spread_out(trial.shown)
    matrix = start.matrix
    filled = np.where(known, Z, start.mean + matrix.left @ (matrix.right * matrix.values).T)
    mean = filled.mean(axis=0)
    few = slice(0, None, -(-trial.hidden.nnz // 12_000))
    quick = Trial(trial.shown[few], trial.hidden[few])
    quick = quick if quick.hidden.nnz else trial
    guess = max(start.loss / 3, LEAST_SHRINKAGE)
    model = _best_shrinkage(quick, mean, gram(filled - mean) / len(Z), guess)
    least = quick.loss(model)
    for _ in range(_MOST_STEPS):
        better = _best_shrinkage(quick, *_shrunk_step(model, Z, known), model.shrinkage)
        gain = 1 - (loss := quick.loss(better)) / max(least, 1e-12)
        if gain > 0:
            model, least = better, loss
        if gain < _PROGRESS:
            break
    final = Covariance.of(*_shrunk_step(model, *spread_out(cells)), model.shrinkage)
    return final, trial.loss(model)


def _factor_step(model: Factors, columns: Cells, scores: Host, doubt: Host) -> Factors:
    """Regress each column on the rows' factors, under a prior learnt from all the columns."""
    width, rank = model.loadings.shape
    counts = np.diff(columns.indptr)
    weights = column_sums(columns) / max(columns.nnz, 1)
    scores = scores - weights @ scores
    # Restoring unit variance at every step makes convergence far quicker.
    root = np.linalg.cholesky((scores.T * weights) @ scores + doubt)
    unmix = np.linalg.inv(root)
    design = np.column_stack([scores @ unmix.T, np.ones(len(scores))])
    doubt = np.pad(unmix @ doubt @ unmix.T, (0, 1))
    earlier = np.column_stack([model.loadings @ root, model.mean])
    spread = gram(earlier) / width + np.mean(model.noise / (counts + 1)) * np.eye(rank + 1)
    prior, right = np.linalg.inv(spread), columns @ design

    def work(block: slice) -> tuple[Host, Host]:
        grams = row_grams(columns, block, design) + counts[block, None, None] * doubt
        inverse = np.linalg.inv(grams + model.noise[block, None, None] * prior)
        return (inverse @ right[block, :, None])[..., 0], np.einsum("jkl,jkl->j", inverse, grams)

    parts = zip(*parallel_map(work, gram_blocks(width, rank + 1)), strict=True)
    solved, freedom = (np.concatenate(part) for part in parts)
    misses = with_values(columns, (columns.data - product_at(columns, solved, design)) ** 2)
    squares = misses.sum(axis=1) + counts * np.einsum("jk,jk->j", solved @ doubt, solved)
    squares += freedom * model.noise
    # Five imagined cells of the usual noise steady the columns that have few.
    noise = (squares + 5 * squares.sum() / max(columns.nnz, 1)) / (counts + 5)
    return Factors(solved[:, rank], solved[:, :rank], np.maximum(noise, LEAST_SHRINKAGE))


def fit_factors(trial: Trial, start: Start, rank: int) -> tuple[Factors, float]:
    """A model of the shown cells from the start's leading directions, and its held-out loss."""
    matrix, noise = start.matrix, max(start.loss, LEAST_SHRINKAGE)
    loadings = matrix.right[:, :rank] * matrix.values[:rank] / np.sqrt(len(matrix.left))
    model = Factors(start.mean, loadings, np.full(len(start.mean), noise))
    columns, best, least = Cells(trial.shown.T), model, np.inf
    for step in range(_MOST_STEPS):
        posterior = model.posterior(trial.shown)
        gain = 1 - (loss := trial.loss(model, posterior[0])) / max(least, 1e-12)
        if gain > 0:
            best, least = model, loss
        if gain < _PROGRESS and step >= 3:
            break
        model = _factor_step(model, columns, *posterior)
    return best, least


def refine_factors(trial: Trial, cells: Cells, start: Start, rank: int) -> tuple[Factors, float]:
    """As `refine_covariance`, with at most `rank` factors."""
    (best, least), columns = fit_factors(trial, start, rank), Cells(cells.T)
    for _ in range(2):
        best = _factor_step(best, columns, *best.posterior(cells))
    return best, least
