"""Minimise ½‖ZW − Z‖² + α‖W‖_*, whose solution is W = V diag(max(0, 1 − α/σ²))Vᵀ."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import (
    Array,
    Host,
    column_squares,
    inner,
    like,
    namespace,
    reciprocal,
    row_squares,
    to_host,
)
from shrinkage._core.base.certificate import Certificate, certify, under_cap
from shrinkage._core.base.linalg import signs
from shrinkage._core.base.resources import require_memory
from shrinkage._core.data.folds import Fold
from shrinkage._core.data.rows import Rows, centre_on
from shrinkage._core.pca.axes import Axes, exact_axes
from shrinkage._core.penalised.search import Settings, SizedPath, simplest_good, strengths

# Of each fold, enough rows to score: every one of their cells is a held-out prediction.
_SCORED_CELLS = 2**19
_FEWEST_SCORED = 256
# 1 − Wⱼⱼ has no digits left at strengths below this share of the greatest σ².
_WEAKEST = 1e-12


@dataclass(frozen=True)
class AutoencoderFit:
    """x ≈ mean + (x − mean) encoder decoder, in the units of X. dual: V (n × d)."""

    mean: Array
    encoder: Array
    decoder: Array
    alpha: float
    dual: Array
    certificate: Certificate
    path: SizedPath | None


def fit_autoencoder(
    rows: Rows, settings: Settings, cap: int | None, folds: Sequence[Fold], scale: bool = False
) -> AutoencoderFit:
    count, width = rows.X.shape
    job = f"The dual solution for {count:,} rows × {width:,} columns"
    require_memory(3 * count * width, job, "Use PCA, which needs none.")
    axes, alpha, path = exact_axes(rows, scale), settings.alpha, None
    if alpha is None and not folds:  # A single row: nothing can be held out.
        alpha = float(axes.values.max(initial=0))
    elif alpha is None:
        alpha, path = _search(rows, axes, settings.alphas, cap, folds)
    shares = _shares(axes.values, alpha, None)
    vectors, rank = axes.leading(len(shares)), len(shares[:cap])
    decoder = vectors[:rank, :] * like(np.sqrt(shares[:rank, None]), vectors)
    decoder = decoder * signs(decoder)[:, None] if rank else decoder
    dual, certificate = _prove(rows, axes, vectors, shares, rank, alpha)
    encoder = (decoder * axes.multipliers).T
    decoder = decoder * reciprocal(axes.multipliers, axes.multipliers > 0)
    return AutoencoderFit(axes.totals.x_mean, encoder, decoder, alpha, dual, certificate, path)


def _shares(values: Host, alpha: float, cap: int | None) -> Host:
    """The positive singular values of W."""
    return 1 - alpha / values[values > alpha][:cap]


def _prove(
    rows: Rows, axes: Axes, vectors: Array, shares: Host, rank: int, alpha: float
) -> tuple[Array, Certificate]:
    """The dual point is the residual without the cap: ZᵀV has the eigenvalues min(σ², α)."""
    Z = axes.totals.inputs(rows).scaled(axes.multipliers).dense()
    codes = (Z @ vectors.T) * like(shares, Z)
    dual = Z - codes[:, :rank] @ vectors[:rank, :]
    objective = inner(dual, dual) / 2 + alpha * float(shares[:rank].sum())
    # Along the kept axes the residual is a small difference, so that part is rebuilt outright.
    wanted = codes * like(alpha / (axes.values[: len(shares)] - alpha), Z)
    dual += (wanted - dual @ vectors.T) @ vectors
    if alpha == 0:
        dual *= 0.0
    bound = inner(dual, Z) - inner(dual, dual) / 2
    certificate = certify(objective, bound, float(namespace(Z).sum(column_squares(Z))) / 2)
    dual *= rows.root_weights[:, None]
    return dual, under_cap(certificate, rank) if rank < len(shares) else certificate


def _search(
    rows: Rows, axes: Axes, given: Host | None, cap: int | None, folds: Sequence[Fold]
) -> tuple[float, SizedPath]:
    values = axes.values if len(axes.values) else np.ones(1)
    alphas = strengths(float(values[0]), 10) if given is None else np.sort(given)[::-1]
    if given is None:
        exact = len(values) < min(rows.X.shape[1], len(rows) - rows.intercept)
        alphas = alphas[alphas >= (0 if exact else 1e-2 * values[:cap][-1])]
    most = max(_SCORED_CELLS // rows.X.shape[1], _FEWEST_SCORED)
    losses, weights = [], []
    for fold in folds:
        test = rows[fold.test[:: -(-len(fold.test) // most)]]
        part = exact_axes(rows[fold.training_rows(len(rows))], False, axes.multipliers)
        # σ² grows with the number of rows, so the same cut needs a strength in proportion.
        share = part.totals.weight / axes.totals.weight
        losses.append(_cell_losses(test, part, axes.multipliers, alphas * share, cap))
        weights.append(to_host(test.all_weights))
    each, row_weights = np.hstack(losses), np.concatenate(weights)
    shares = [_shares(axes.values, alpha, cap) for alpha in alphas]
    norms, sizes = np.array([s.sum() for s in shares]), np.array([len(s) for s in shares])
    path = SizedPath(alphas, each @ row_weights / row_weights.sum(), norms, sizes)
    return float(alphas[simplest_good(each, row_weights, sizes)]), path


def _cell_losses(test: Rows, part: Axes, units: Array, alphas: Host, cap: int | None) -> Host:
    """Each row's mean squared error (k × m) when every cell is predicted from its other cells.

    A whole row is best reconstructed by copying it, so only a cell can be held out. Feeding a
    cell's reconstruction back until it settles leaves the residual (z − zW)ⱼ/(1 − Wⱼⱼ).
    """
    Z = centre_on(test.X, part.totals.x_mean, None).scaled(units).dense()
    values = part.values[:cap]
    xp, vectors = namespace(Z), part.leading(len(values))
    codes, squares = Z @ vectors.T, vectors**2
    beyond, slack = Z - codes @ vectors, xp.clip(1 - xp.sum(squares, axis=0), min=0.0)
    losses = []
    for alpha in np.maximum(alphas, _WEAKEST * values.max(initial=0)):
        removed = like(np.minimum(alpha / values, 1), Z)
        residuals = (beyond + (codes * removed) @ vectors) / (slack + removed @ squares)
        losses.append(to_host(row_squares(residuals)) / Z.shape[1])
    return np.array(losses)
