"""Least squares on the leading principal components: ridge's spectrum, cut instead of shrunk."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from shrinkage._core.base.arrays import Array, Host, namespace, row_squares, take, to_host
from shrinkage._core.base.certificate import Certificate, certify
from shrinkage._core.data.folds import Fold, HeldOut, held_out_positions
from shrinkage._core.data.rows import Rows
from shrinkage._core.linear.factorisation import Factorisation, factorise
from shrinkage._core.penalised.search import SizedPath, simplest_good


@dataclass(frozen=True)
class ComponentFit:
    """coef (d × t) and intercept (t) are in the units of X."""

    coef: Array
    intercept: Array
    multipliers: Array
    count: int
    certificate: Certificate
    path: SizedPath | None

    @property
    def alpha(self) -> float | None:
        """Where on the path the components were cut."""
        return None if self.path is None else float(self.path.alphas[self.count])


def fit_components(
    rows: Rows, count: int | None, folds: Sequence[Fold], scale: bool = False
) -> ComponentFit:
    """Without a `count`, the folds choose one. No more are kept than the data have."""
    whole, path = factorise(rows, scale), None
    if count is None and folds:
        count, path = _search(rows, whole, folds)
    count, kept = min(count or 0, whole.spectrum.rank), np.zeros(whole.spectrum.rank)
    kept[_order(whole)[:count]] = 1
    weights = whole.least_squares(kept)
    certificate = _prove(whole, weights, kept)
    return ComponentFit(*whole.in_data_units(weights), whole.multipliers, count, certificate, path)


def held_out(rows: Rows, fit: ComponentFit, folds: Sequence[Fold]) -> HeldOut:
    """The residuals of each fold under the fit's count and scaling."""
    parts = []
    for fold in folds:
        scores, slopes, targets = _refit(rows, fold, fit.multipliers)
        count = min(fit.count, slopes.shape[0])
        parts.append(targets - scores[:, :count] @ slopes[:count, :])
    return HeldOut(held_out_positions(folds), namespace(rows.Y).concat(parts))


def _order(whole: Factorisation) -> Host:
    return np.argsort(-to_host(whole.spectrum.values), kind="stable")


def _slopes(whole: Factorisation) -> Array:
    """Σ⁻¹UᵀY, the strongest component first."""
    spectrum = whole.spectrum
    return take(spectrum.projected / spectrum.values[:, None] ** 0.5, _order(whole))


def _refit(rows: Rows, fold: Fold, multipliers: Array) -> tuple[Array, Array, Array]:
    """The held-out rows' scores, the slopes and their centred targets, from the other rows."""
    part = factorise(rows[fold.training_rows(len(rows))], multipliers=multipliers)
    points, targets = part.new_rows(rows[fold.test])
    scores = take(part.directions.coordinates(points), _order(part), axis=1)
    return scores, _slopes(part), targets


def _row_losses(scores: Array, slopes: Array, targets: Array, most: int) -> Host:
    """Each row's mean squared error with 0 to `most` components, (most + 1) × m."""
    residuals = namespace(targets).asarray(targets, copy=True)
    losses = [to_host(row_squares(residuals))]
    for k in range(min(most, slopes.shape[0])):
        residuals -= scores[:, k : k + 1] * slopes[k : k + 1, :]
        losses.append(to_host(row_squares(residuals)))
    return np.array(losses + losses[-1:] * (most + 1 - len(losses))) / targets.shape[1]


def _search(rows: Rows, whole: Factorisation, folds: Sequence[Fold]) -> tuple[int, SizedPath]:
    """In the path, `alphas` is the σ² at and below which components are dropped."""
    rank = whole.spectrum.rank
    losses = np.hstack([_row_losses(*_refit(rows, f, whole.multipliers), rank) for f in folds])
    weights = to_host(take(rows.all_weights, held_out_positions(folds)))
    cuts, sizes = np.r_[to_host(whole.spectrum.values)[_order(whole)], 0], np.arange(rank + 1)
    norms = np.sqrt(np.r_[0, np.cumsum(to_host(row_squares(_slopes(whole))))])
    path = SizedPath(cuts, losses @ weights / weights.sum(), norms, sizes, sizes.astype(float))
    return simplest_good(losses, weights, sizes), path


def _prove(whole: Factorisation, weights: Array, kept: Host) -> Certificate:
    """The dual point is the residual less its part in the kept components' span."""
    squares, gradient = whole.descent(weights)
    along = to_host(row_squares(whole.directions.along(gradient)))
    objective, gap = to_host(squares).sum(), along @ (kept / to_host(whole.spectrum.values))
    baseline = float(to_host(whole.totals.y_squares).sum())
    certificate = certify(float(objective), float(objective - gap), baseline)
    return replace(certificate, problem=f"least squares on {int(kept.sum())} principal components")
