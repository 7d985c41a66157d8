"""Least squares with a penalty that removes whole directions or groups: path, search and proof."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from shrinkage._core.base.arrays import (
    Array,
    Host,
    inner,
    moved,
    namespace,
    row_squares,
    take,
    to_host,
)
from shrinkage._core.base.certificate import Certificate
from shrinkage._core.base.resources import require_memory
from shrinkage._core.data.folds import Fold, HeldOut, held_out_positions
from shrinkage._core.data.rows import Rows
from shrinkage._core.data.scattered import AnyRows, Piece, Scattered, in_pieces
from shrinkage._core.linear.factorisation import Factorisation, factorise
from shrinkage._core.linear.scattered_folds import FoldFits, LinearFolds
from shrinkage._core.penalised.proof import prove
from shrinkage._core.penalised.reduced import Problem, Solution
from shrinkage._core.penalised.search import (
    Follower,
    Settings,
    SizedPath,
    follow_path,
    search_path,
    simplest_within,
    spread_of,
    strengths,
)

Penalty = Callable[[Factorisation], Problem]

_RISES = 4


@dataclass(frozen=True)
class PenalisedFit:
    """coef (d × t) = diag(multipliers) solution.weights. dual: V (n × t), for unweighted rows.

    For scattered rows, `dual` is in their pieces.
    """

    coef: Array
    intercept: Array
    multipliers: Array
    alpha: float
    solution: Solution
    dual: Array
    certificate: Certificate
    path: SizedPath | None


class _Trials:
    """The fits that hold out each fold. They advance together, so that a search can stop early."""

    def __init__(
        self,
        rows: Rows,
        folds: Sequence[Fold],
        multipliers: Array,
        penalty: Penalty,
        settings: Settings,
    ) -> None:
        count, width = rows.X.shape
        job = f"Fitting {len(folds):,} folds side by side"
        require_memory(3 * len(folds) * min(count, width) * width, job, "Use fewer folds.")
        self.fits = []
        for fold in folds:
            part = factorise(rows[fold.training_rows(count)], multipliers=multipliers)
            follower = Follower(penalty(part.without_rows()), settings)
            self.fits.append((follower, *part.new_rows(rows[fold.test])))

    def residuals(self, alpha: float) -> Array:
        parts = [Y - Z.times(fit.at(alpha, search=True).weights) for fit, Z, Y in self.fits]
        return namespace(parts[0]).concat(parts)


def fit_penalised(
    rows: AnyRows,
    penalty: Penalty,
    settings: Settings,
    folds: Sequence[Fold] = (),
    scale: bool | Host = False,
) -> PenalisedFit:
    """Scattered rows bring their own folds."""
    if isinstance(rows, Scattered) and rows.folding:
        rows = rows.with_summaries()
    whole = factorise(rows, scale)
    follower, alpha, path = Follower(penalty(whole), settings), settings.alpha, None
    if alpha is None and isinstance(rows, Rows) and not folds:  # A single row.
        alpha = follower.top if settings.alphas is None else float(settings.alphas.max())
    elif alpha is None:
        if isinstance(rows, Rows):
            alpha, path = _search(rows, folds, whole, follower, penalty)
        else:
            alpha, path = _search_summaries(rows, whole, follower, penalty)
        follower = Follower(penalty(whole), settings)
    solution = follower.at(alpha)
    coef, intercept = whole.in_data_units(solution.weights)
    duals, certificate = prove(in_pieces(rows), whole, follower, alpha, solution)
    dual = next(iter(duals)) if isinstance(rows, Rows) else duals
    return PenalisedFit(
        coef, intercept, whole.multipliers, alpha, solution, dual, certificate, path
    )


def held_out(rows: Rows, penalty: Penalty, fit: PenalisedFit, folds: Sequence[Fold]) -> HeldOut:
    """The residuals of each fold under the fit's strength and scaling."""
    trials = _Trials(rows, folds, moved(fit.multipliers, rows.Y), penalty, Settings())
    return HeldOut(held_out_positions(folds), trials.residuals(fit.alpha))


def fold_fits(rows: Scattered, penalty: Penalty, fit: PenalisedFit) -> FoldFits:
    """`held_out` for scattered rows."""
    folds = LinearFolds.of(rows, fit.multipliers)
    followers = [Follower(penalty(part), Settings()) for part in folds.parts]
    return folds.fits([follower.at(fit.alpha, search=True).weights for follower in followers])


def _enough(whole: Factorisation, loss: list[float], solution: Solution) -> bool:
    spectrum, totals = whole.spectrum, whole.totals
    # What a weaker penalty could still fit, in units of one row's held-out error.
    one_row = min(loss) * spectrum.targets * totals.weight / totals.repeats
    left = inner(solution.dual, solution.dual)
    rising = len(loss) > _RISES and np.all(np.diff(loss[-_RISES - 1 :]) > 0)
    return left <= one_row * (spectrum.rank / 2 if rising else 1e-2)


def _search(
    rows: Rows, folds: Sequence[Fold], whole: Factorisation, follower: Follower, penalty: Penalty
) -> tuple[float, SizedPath]:
    trials = _Trials(rows, folds, whole.multipliers, penalty, follower.settings)
    weights = to_host(take(rows.all_weights, held_out_positions(folds)))

    def losses(alpha: float) -> Host:
        return to_host(row_squares(trials.residuals(alpha))) / whole.spectrum.targets

    return search_path(follower, strengths(follower.top), losses, weights, partial(_enough, whole))


def _search_summaries(
    rows: Scattered, whole: Factorisation, follower: Follower, penalty: Penalty
) -> tuple[float, SizedPath]:
    """Summaries give every mean loss. Only the best one's standard error takes a pass."""
    folds = LinearFolds.of(rows, whole.multipliers)
    followers = [Follower(penalty(part), follower.settings) for part in folds.parts]
    least, best = np.inf, []

    def mean_loss(alpha: float) -> float:
        nonlocal least, best
        weights = [own.at(alpha, search=True).weights for own in followers]
        if (loss := float(folds.loss(weights).mean())) < least:
            least, best = loss, weights
        return loss

    path = follow_path(follower, strengths(follower.top), mean_loss, partial(_enough, whole))
    spread = rows.pieces.reduce(partial(_spread, folds.fits(best), least), np.add)
    return float(path.alphas[simplest_within(path.loss, spread, path.size)]), path


def _spread(fits: FoldFits, mean: float, piece: Piece) -> Host:
    held, fold = np.nonzero(fits.folding.tests[piece.cells])
    losses = (fits.each(piece.rows)[held, fold] ** 2).mean(axis=1)
    return spread_of(losses, piece.rows.all_weights[held], mean)
