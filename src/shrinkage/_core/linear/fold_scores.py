"""Residuals of rows held out together, for a whole path of strengths at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from shrinkage._core.base.arrays import (
    EPS,
    Array,
    Host,
    full,
    like,
    namespace,
    spans,
    take,
    to_host,
)
from shrinkage._core.data.folds import Fold
from shrinkage._core.data.rows import Rows
from shrinkage._core.linear.bases import Basis
from shrinkage._core.linear.spectrum import Spectrum

# Strengths (k) to the residuals of one fold's held-out rows (k × m × t).
FoldPath: TypeAlias = Callable[[Host], Array]
# Training and held-out positions to the path of a fit on those training rows alone.
Refit: TypeAlias = Callable[[Host, Host], FoldPath]


def refit_path(spectrum: Spectrum, products: Array, centred_targets: Array) -> FoldPath:
    """The path of new rows, from their centred inner products with the training rows times U."""

    def at(alphas: Host) -> Array:
        inverse = spectrum.inverse(alphas).T[:, :, None]
        return centred_targets - products @ (inverse * spectrum.projected)

    return at


def _closed_form(
    rows: Rows, spectrum: Spectrum, basis: Basis, test: Host, weakest: Host
) -> FoldPath | None:
    """(I − H_gg)⁻¹ r_g, or None if that system is singular to rounding at the weakest strength."""
    xp, group = namespace(rows.Y), basis.group(test)
    frame, roots = group.frame, rows[test].root_weights[:, None]
    outside = group.outside if frame is None else frame.T @ group.outside
    unreached = 0.0 if frame is None else group.outside - frame @ outside

    def system(alphas: Host) -> tuple[Array, Array]:
        shrunk = group.vectors * spectrum.removed(alphas).T[:, None, :]
        return group.projector + shrunk @ group.vectors.T, outside + shrunk @ spectrum.projected

    values = to_host(xp.linalg.eigvalsh(system(weakest)[0]))
    if values.min() < 1e6 * max(group.rounding, EPS * values.max()):
        return None

    def at(alphas: Host) -> Array:
        solved = xp.linalg.solve(*system(alphas))
        return (solved if frame is None else unreached + frame @ solved) / roots

    return at


@dataclass(frozen=True)
class FoldScorer:
    """Scores folds from the one factorisation of all rows where that is cheaper than refitting."""

    rows: Rows
    spectrum: Spectrum
    basis: Basis
    refit: Refit
    refit_cost: float
    folds: Sequence[Fold]

    def _fold_path(self, fold: Fold, alphas: Host) -> tuple[FoldPath, list[slice]]:
        """The fold's path, and batches of strengths small enough to evaluate at once."""
        size, rank = len(fold.test), self.spectrum.rank
        order = size if self.spectrum.dimension < 2 * rank else min(size, rank + 1)
        at = None
        if fold.train is None and len(alphas) * order**2 * (2 * rank + order) < self.refit_cost:
            weakest = alphas.min(keepdims=True)
            at = _closed_form(self.rows, self.spectrum, self.basis, fold.test, weakest)
        at = at or self.refit(fold.training_rows(len(self.rows)), fold.test)
        cells = max(size, rank) * max(min(size, rank), self.spectrum.targets)
        return at, spans(len(alphas), 2**22 // cells)

    def path(self, alphas: Host, keep: bool) -> tuple[Host, Array | None]:
        """Σ wᵢ residualᵢ² (k × t) and, if `keep`, the residuals themselves (m × k × t)."""
        xp, weights = namespace(self.rows.Y), self.rows.all_weights
        loss, kept = np.zeros((len(alphas), self.spectrum.targets)), []
        for fold in self.folds:
            at, batches = self._fold_path(fold, alphas)
            pieces = []
            for batch in batches:
                residuals = at(alphas[batch])
                loss[batch] += to_host(take(weights, fold.test) @ residuals**2)
                pieces += [residuals] if keep else []
            kept += [xp.permute_dims(xp.concat(pieces), (1, 0, 2))] if keep else []
        return loss, xp.concat(kept) if keep else None

    def residuals(self, alpha: Host) -> Array:
        """The residuals (m × t) with one strength for each target."""
        xp, distinct = namespace(self.rows.Y), np.unique(alpha)
        pieces = []
        for fold in self.folds:
            at, _ = self._fold_path(fold, distinct)
            piece = full((len(fold.test), len(alpha)), 0, self.rows.Y)
            for value in distinct:
                piece = xp.where(like(alpha == value, piece), at(value[None])[0, ...], piece)
            pieces.append(piece)
        return xp.concat(pieces)
