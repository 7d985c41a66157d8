"""Choosing the strength of a completion from held-out cells."""

from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.gaps.completion import Completion, DenseSolver, LowRank
from shrinkage._core.gaps.completion_sparse import SparseSolver
from shrinkage._core.gaps.observed import Cells, column_sums, subset
from shrinkage._core.gaps.refinement import Trial
from shrinkage._progress import announcer

_STEP = 0.6
# Ranking strengths needs far less accuracy than the final fit.
_SEARCH_TOLERANCE = 0.03
_SEARCH_STEPS = 200


@dataclass(frozen=True)
class CompletionPath:
    """The strengths tried, descending, with the held-out mean squared error and ‖L‖_*."""

    alphas: Host
    loss: Host
    norm: Host

    def first(self, count: int) -> "CompletionPath":
        return CompletionPath(self.alphas[:count], self.loss[:count], self.norm[:count])


def hold_out(cells: Cells, rng: np.random.Generator) -> Trial:
    """Hide a tenth of the cells, or 200,000 of them, but never all of a column."""
    hidden = np.zeros(cells.nnz, bool)
    hidden[rng.choice(cells.nnz, min(cells.nnz // 10, 200_000), replace=False)] = True
    emptied = column_sums(cells, ~hidden) == 0
    hidden &= ~emptied[cells.indices]
    return Trial(subset(cells, ~hidden), subset(cells, hidden))


def _levelled_off(losses: list[float], widened: bool) -> bool:
    """A slow step that `widened` L met only noise. Otherwise weaker directions may lie ahead."""
    if losses[-1] > 1.01 * min(losses):
        return True
    if len(losses) < 3:
        return False
    oldest, older, last = losses[-3:]
    return last >= 0.99 * oldest or (widened and older - last < min(0.01 * older, oldest - older))


def search(
    solver: DenseSolver | SparseSolver, trial: Trial, alphas: Host | None, ratio: float
) -> tuple[CompletionPath, list[LowRank]]:
    """The path and its fits. A strength for all the cells is `ratio` times the trial's."""
    announce = announcer()
    matrix = LowRank.zero(trial.shown.shape)
    fits: list[LowRank] = []
    tried: list[float] = []
    losses: list[float] = []
    norms: list[float] = []
    automatic = alphas is None
    if alphas is None:
        alphas = ratio * (solver.largest_alpha() or 1.0) * _STEP ** np.arange(19)
    for alpha in np.unique(alphas)[::-1]:
        announce(f"Trying alpha {alpha:.3g}")
        result = solver.solve(alpha / ratio, matrix, _SEARCH_TOLERANCE, _SEARCH_STEPS)
        crowded = _crowded(result)
        for _ in range(2 if tried and automatic else 0):
            if _crowded(result):  # A shorter step may still fit.
                alpha = np.sqrt(alpha * tried[-1])
                result = solver.solve(alpha / ratio, matrix, _SEARCH_TOLERANCE, _SEARCH_STEPS)
        if tried and _crowded(result):
            break
        widened, matrix = result.matrix.rank > matrix.rank, result.matrix
        loss = float(np.sum(matrix.residual(trial.hidden).data ** 2) / max(trial.hidden.nnz, 1))
        fits.append(matrix)
        tried.append(alpha)
        losses.append(loss)
        norms.append(float(matrix.values.sum()))
        if crowded or (automatic and _levelled_off(losses, widened)):
            break
    return CompletionPath(np.array(tried), np.array(losses), np.array(norms)), fits


def _crowded(result: Completion) -> bool:
    """Whether the solver gave up early, because α needs more directions than it may hold."""
    return not result.certificate.converged and result.certificate.iterations < _SEARCH_STEPS
