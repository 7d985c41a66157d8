"""Gap filling from start to finish: units, the strength, the convex fit and its refinement."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.base.linalg import require_finite
from shrinkage._core.gaps.completion import Completion, DenseSolver, LowRank
from shrinkage._core.gaps.completion_path import CompletionPath, hold_out, search
from shrinkage._core.gaps.completion_rank import helpful_directions, supported_rank
from shrinkage._core.gaps.completion_sparse import SparseSolver
from shrinkage._core.gaps.conditional import MOST_COLUMNS
from shrinkage._core.gaps.factors import Factors, Model
from shrinkage._core.gaps.observed import Cells, column_sums, product_at, ridge_rows, with_values
from shrinkage._core.gaps.refinement import (
    Start,
    Trial,
    refine_covariance,
    refine_factors,
    row_scores,
    score_blocks,
)
from shrinkage._progress import announcer

_FEWEST_HIDDEN = 5


@dataclass(frozen=True)
class Units:
    center: Host
    scale: Host

    @classmethod
    def none(cls, width: int) -> Self:
        return cls(np.zeros(width), np.ones(width))

    @classmethod
    def of(cls, cells: Cells) -> Self:
        """Means and deviations. A column with too little to go on takes the usual deviation."""
        counts = column_sums(cells)
        origin = np.zeros(len(counts))
        origin[cells.indices] = cells.data  # So that a constant column has no rounding error.
        shifted = cells.data - origin[cells.indices]
        offset = column_sums(cells, shifted) / np.maximum(counts, 1)
        shifted -= offset[cells.indices]
        with np.errstate(over="ignore"):
            scale = np.sqrt(column_sums(cells, shifted**2) / np.maximum(counts, 1))
        require_finite(scale)
        usual = np.median(scale[scale > 0]) if scale.any() else 1.0
        unsure = (scale == 0) | (counts < min(5, np.median(counts) / 2))
        return cls(origin + offset, np.where(unsure, np.maximum(scale, usual), scale))

    def differ(self) -> bool:
        """Whether the raw columns are far from zero, or far apart in size."""
        offset = bool((np.abs(self.center) > 2 * self.scale).any())
        return offset or bool(self.scale.max() > 10 * self.scale.min())

    def standard(self, cells: Cells) -> Cells:
        values = cells.data - self.center[cells.indices]
        return with_values(cells, np.divide(values, self.scale[cells.indices], out=values))


@dataclass(frozen=True)
class Filler:
    """A Gaussian model of rows that have been brought to its units."""

    units: Units
    model: Model

    def rows(self, cells: Cells) -> Host:
        """Every cell's expected value."""
        scores = row_scores(self.model, self.units.standard(cells))
        standard = scores @ self.model.loadings.T + self.model.mean
        return self.units.center + self.units.scale * standard

    def at(self, cells: Cells, rows: Host, columns: Host) -> Host:
        """The expected values of the listed cells only."""
        order = np.argsort(rows, kind="stable")
        needed, starts = np.unique(rows[order], return_index=True)
        starts, standard = np.append(starts, len(rows)), np.empty(len(rows))
        for block in score_blocks(self.model, len(needed)) if len(rows) else []:
            scores = row_scores(self.model, self.units.standard(cells[needed[block]]))
            ends = starts[block.start : block.stop + 1]
            picked = order[ends[0] : ends[-1]]
            parts = standard[picked], columns[picked], ends - ends[0]
            wanted = Cells(parts, shape=(len(scores), cells.shape[1]))
            standard[picked] = product_at(wanted, scores, self.model.loadings)
        standard += self.model.mean[columns]
        return self.units.center[columns] + self.units.scale[columns] * standard


@dataclass(frozen=True)
class Options:
    """`alpha` None searches `alphas`, or a range from the data. `scale` None decides by itself."""

    alpha: float | None
    alphas: Host | None
    scale: bool | None
    refine: bool
    tol: float
    max_iter: int
    seed: int


@dataclass(frozen=True)
class Imputation:
    """`completion` solves the convex problem for the cells in `units`."""

    filler: Filler
    completion: Completion
    units: Units
    alpha: float
    path: CompletionPath
    rank: int


def _solver(cells: Cells, dense: bool, seed: int, final: bool) -> DenseSolver | SparseSolver:
    """A search keeps to ranks that leave the `final` fit room to spare."""
    if dense:
        return DenseSolver(cells)
    affordable = int(max(48, math.sqrt(4e9 / max(cells.nnz, 20 * sum(cells.shape)))))
    if final:
        return SparseSolver(cells, min(2 * affordable, *cells.shape), seed)
    return SparseSolver(cells, min(affordable, *cells.shape), seed, patience=0)


def _is_limited(solver: DenseSolver | SparseSolver) -> bool:
    return isinstance(solver, SparseSolver) and solver.most < min(solver.cells.shape)


def _steps_before_noise(fits: list[LowRank], helpful: int) -> int:
    """How much of the path adds only `helpful` directions.

    Past it lies a crowd of noise directions. They are very slow to settle in a large matrix, and
    the refinement would discard them.
    """
    enough = min(fit.rank for fit in fits if fit.rank >= helpful)
    return next((step for step, fit in enumerate(fits) if step and fit.rank > enough), len(fits))


def _standard_start(trial: Trial, fit: LowRank, units: Units) -> tuple[Trial, Start]:
    """The trial and its convex fit, both in `units`."""
    errors = fit.residual(trial.hidden).data / units.scale[trial.hidden.indices]
    trial = Trial(units.standard(trial.shown), units.standard(trial.hidden))
    right, middle = fit.right * fit.values / units.scale[:, None], fit.left.mean(axis=0)
    mean = right @ middle - units.center / units.scale
    constant = column_sums(trial.shown, np.abs(trial.shown.data)) == 0
    right[constant], mean[constant] = 0, 0
    centred = LowRank.of_product(fit.left - middle, right) if fit.rank else fit
    return trial, Start(centred, mean, float(errors @ errors) / max(len(errors), 1))


def _refined(trial: Trial, cells: Cells, start: Start, helpful: int) -> tuple[Model, float]:
    rows, width = cells.shape
    if width <= MOST_COLUMNS and rows * width <= 2**23:
        return refine_covariance(trial, cells, start)
    return refine_factors(trial, cells, start, helpful + min(helpful // 2 + 4, 16))


def _enough_rows(cells: Cells, rng: np.random.Generator) -> Cells:
    """A sample of a tall, well-filled matrix shows the columns' relations as well as all of it."""
    count = max(20_000, 50 * cells.shape[1])
    if cells.shape[0] <= count:
        return cells
    sample = cells[np.sort(rng.choice(cells.shape[0], count, replace=False))]
    return sample if (column_sums(sample) >= 1000).all() else cells


def fit_imputation(raw: Cells, dense: bool, options: Options) -> Imputation:
    """`dense` says that the caller holds the whole matrix anyway."""
    announce, rng = announcer(), np.random.default_rng(options.seed)
    (rows, width), own, plain = raw.shape, Units.of(raw), Units.none(raw.shape[1])
    scaled = own.differ() if options.scale is None else options.scale
    units, cells = (own, own.standard(raw)) if scaled else (plain, raw)
    dense = dense and (min(rows, width) <= 200 or raw.nnz > rows * width / 5)

    sample = _enough_rows(cells, rng)
    trial = hold_out(sample, rng)
    # Singular values of noise, which α must match, grow as the root of the number of cells.
    ratio = math.sqrt(cells.nnz / trial.shown.nnz)
    alphas = options.alphas
    solver = _solver(trial.shown, dense, options.seed, False)
    path, fits = search(solver, trial, alphas, ratio)
    remaining = plain if scaled else own
    trial, first = _standard_start(trial, fits[path.loss.argmin()], remaining)
    helpful = helpful_directions(trial, first)
    if options.refine and alphas is None and _is_limited(solver):
        path = path.first(_steps_before_noise(fits, helpful))
    best = fits[path.loss.argmin()]
    del fits, solver
    growth = math.sqrt(rows / sample.shape[0])
    path = replace(path, norm=growth * path.norm)
    alpha = options.alpha or float(path.alphas[path.loss.argmin()])

    announce(f"Completing with alpha {alpha:.3g}")
    start = best if sample is cells else LowRank.zero(cells.shape)
    if start.rank < best.rank:
        factors = best.factors * math.sqrt(growth)
        start = LowRank.of_product(ridge_rows(cells, factors, alpha), factors)
    solver = _solver(cells, dense, options.seed, True)
    completion = solver.solve(alpha, start, options.tol, options.max_iter)
    del solver
    rank = supported_rank(trial, first, helpful)
    convex = Factors(np.zeros(width), completion.matrix.factors, np.full(width, alpha))
    filler = Filler(units, convex)
    if options.refine and trial.hidden.nnz >= _FEWEST_HIDDEN:
        announce("Refining")
        model, loss = _refined(trial, remaining.standard(sample), first, helpful)
        if loss <= 1.05 * first.loss:
            filler = Filler(own, model)
    return Imputation(filler, completion, units, alpha, path, min(rank, completion.matrix.rank))
