"""Choosing ridge's strength for scattered rows.

A row's leave-one-out residual needs only that row and the factorisation, so each piece scores its
own rows at every strength, and sends back the sums.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shrinkage._core.base.arrays import Array, Host
from shrinkage._core.data.pieces import add_each
from shrinkage._core.data.rows import Rows
from shrinkage._core.data.scattered import Piece, Scattered, joined
from shrinkage._core.linear import leave_one_out
from shrinkage._core.linear.bases import TallBasis
from shrinkage._core.linear.factorisation import Factorisation, factorise
from shrinkage._core.linear.ridge import RidgeFit, shrunk_weights, solve
from shrinkage._core.linear.scattered_folds import MOST_JUDGED, LinearFolds, Outcome, sample_of
from shrinkage._core.linear.selection import Request, best_of, choose_from_spectrum, grid_for, pick
from shrinkage._core.linear.spectrum import Spectrum

_MOST_KEPT_CELLS = 2**23


@dataclass(frozen=True)
class _LeftOut:
    """All that a piece needs to know of the fit. `basis` is that of no rows."""

    spectrum: Spectrum
    basis: TallBasis

    def _path(self, alphas: Host, rows: Rows, keep: bool) -> tuple[Host, Array]:
        return leave_one_out.path(rows, self.spectrum, replace(self.basis, rows=rows), alphas, keep)

    def path(self, alphas: Host, keep: bool, piece: Piece) -> tuple[Host, list[Rows]]:
        def at_every_strength(some: Piece) -> Host:
            return np.reshape(self._path(alphas, some.rows, True)[1], (len(some.rows), -1))

        sample = sample_of(at_every_strength, self.basis.totals.count, piece) if keep else []
        return self._path(alphas, piece.rows, False)[0], sample

    def residuals(self, alpha: Host, piece: Piece) -> Host:
        basis = replace(self.basis, rows=piece.rows)
        return leave_one_out.residuals(piece.rows, self.spectrum, basis, alpha)


def fit_scattered(
    rows: Scattered, request: Request, scale: bool | Host = False
) -> tuple[RidgeFit, Outcome]:
    """The folds are the rows' own."""
    rows = rows.with_summaries() if rows.folding else rows
    whole = factorise(rows, scale)
    assert isinstance(whole.basis, TallBasis)
    spectrum, left_out = whole.spectrum, _LeftOut(whole.spectrum, whole.basis)
    folds = LinearFolds.of(rows, whole.multipliers) if rows.folding else None
    judged = None
    if not (request.is_search and (folds or request.criterion == "loo")):
        choice = choose_from_spectrum(spectrum, request, len(rows), rows.total_weight)
    else:
        alphas, sample = grid_for(spectrum, request), []
        if folds:
            loss = np.array([folds.loss(_weights(folds.parts, a[None])) for a in alphas])
        else:
            cells = min(len(rows), MOST_JUDGED) * len(alphas) * spectrum.targets
            visit = partial(left_out.path, alphas, cells <= _MOST_KEPT_CELLS)
            loss, sample = rows.pieces.reduce(visit, add_each)
            loss = loss / rows.total_weight
        best, choice = best_of(spectrum, alphas, loss, request.per_target)
        if sample:
            judged = joined(sample)
            kept = judged.X.reshape(len(judged), len(alphas), -1)
            judged = replace(judged, X=pick(kept, best))
    alone = partial(left_out.residuals, choice.alpha)
    held_out = folds.fits(_weights(folds.parts, choice.alpha)) if folds else alone
    return solve(whole, choice), Outcome(choice, rows, alone, held_out, judged)


def _weights(parts: list[Factorisation], alpha: Host) -> list[Host]:
    return [shrunk_weights(part, alpha) for part in parts]
