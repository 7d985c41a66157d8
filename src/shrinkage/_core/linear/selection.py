"""Choosing the strength from one factorisation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import Array, Host, like, namespace, take, to_host
from shrinkage._core.data.folds import Fold, HeldOut, held_out_positions
from shrinkage._core.data.rows import Rows
from shrinkage._core.linear import leave_one_out
from shrinkage._core.linear.bases import Basis
from shrinkage._core.linear.fold_scores import FoldScorer, Refit
from shrinkage._core.linear.spectrum import Spectrum


@dataclass(frozen=True)
class Request:
    """What decides the strength: `alpha` (one for each target), a constraint, or else a search."""

    alpha: Host | None = None
    alphas: Host | None = None
    criterion: str = "loo"
    per_target: bool = False
    folds: Sequence[Fold] | None = None
    max_norm: float | None = None
    degrees_of_freedom: float | None = None

    @property
    def is_search(self) -> bool:
        return self.alpha is None and self.max_norm is None and self.degrees_of_freedom is None


@dataclass(frozen=True)
class Path:
    """What a search saw at each strength. With `per_target`, `loss` and `norm` are k × t."""

    alphas: Host
    loss: Host
    degrees_of_freedom: Host
    norm: Host

    @classmethod
    def of(
        cls, alphas: Host, loss: Host, freedom: Host, squared_norms: Host, per_target: bool
    ) -> "Path":
        """From each target's loss and squared norm (k × t)."""
        if not per_target:
            loss, squared_norms = loss.mean(axis=1), squared_norms.sum(axis=1)
        return cls(alphas, loss, freedom, np.sqrt(squared_norms))


@dataclass(frozen=True)
class Choice:
    """`held_out` comes from the folds if there are any, and otherwise repeats `loo_residuals`."""

    alpha: Host
    path: Path | None = None
    loo_residuals: Array | None = None
    held_out: HeldOut | None = None


def _decided(spectrum: Spectrum, request: Request) -> Host | None:
    """The strengths, if they need no search."""
    targets = spectrum.targets
    if request.degrees_of_freedom is not None:
        return np.full(targets, spectrum.alpha_for_freedom(request.degrees_of_freedom))
    if request.max_norm is None:
        return request.alpha
    parts = [slice(t, t + 1) for t in range(targets)] if request.per_target else [slice(None)]
    return np.resize([spectrum.alpha_for_norm(request.max_norm, part) for part in parts], targets)


def grid_for(spectrum: Spectrum, request: Request, per_decade: int = 5) -> Host:
    return spectrum.grid(per_decade) if request.alphas is None else request.alphas


def best_positions(loss: Host, per_target: bool) -> Host:
    """Each target's position among the strengths, from the loss of each at each (k × t)."""
    return np.resize(np.argmin(loss if per_target else loss.mean(axis=1), axis=0), loss.shape[1])


def best_of(spectrum: Spectrum, alphas: Host, loss: Host, per_target: bool) -> tuple[Host, Choice]:
    """Each target's position among the strengths, and the choice of those."""
    freedom, norms = spectrum.degrees_of_freedom(alphas), spectrum.squared_norms(alphas)
    best = best_positions(loss, per_target)
    return best, Choice(alphas[best], Path.of(alphas, loss, freedom, norms, per_target))


def choose_from_spectrum(spectrum: Spectrum, request: Request, count: int, weight: float) -> Choice:
    """Without the rows, leave-one-out gives way to GCV."""
    if (alpha := _decided(spectrum, request)) is not None:
        return Choice(alpha)
    alphas = grid_for(spectrum, request, per_decade=50)
    if request.criterion == "evidence":
        loss = spectrum.negative_log_evidence(alphas)
    else:
        loss = spectrum.gcv(alphas, count, weight)
    return best_of(spectrum, alphas, loss, request.per_target)[1]


def pick(kept: Array, best: Host) -> Array:
    """From residuals at every strength (m × k × t), each target's at its own."""
    count, _, targets = kept.shape
    flat = namespace(kept).reshape(kept, (count, -1))
    return take(flat, best * targets + np.arange(targets), axis=1)


def choose(
    rows: Rows, spectrum: Spectrum, basis: Basis, request: Request, refit: Refit, refit_cost: float
) -> Choice:
    """`refit` fits a fold from scratch, at a cost of about `refit_cost` operations."""
    count, folds = len(rows), request.folds
    if spectrum.dimension == 0:  # A single row: nothing can be held out.
        alpha = choose_from_spectrum(spectrum, request, count, rows.total_weight).alpha
        return Choice(alpha, loo_residuals=rows.Y * like(np.nan, rows.Y))
    scorer = folds and FoldScorer(rows, spectrum, basis, refit, refit_cost, folds)
    positions = held_out_positions(folds) if folds else np.arange(count)
    residuals = None
    if (folds or request.criterion == "loo") and request.is_search:
        alphas = grid_for(spectrum, request)
        # Keeping every strength's residuals saves a second pass, if they are small beside X.
        cells = len(positions) * len(alphas) * spectrum.targets
        keep = cells <= max(2**20, count * spectrum.rank // 3)
        if scorer:
            loss, kept = scorer.path(alphas, keep)
        else:
            loss, kept = leave_one_out.path(rows, spectrum, basis, alphas, keep)
        loss = loss / to_host(rows.all_weights)[positions].sum()
        best, choice = best_of(spectrum, alphas, loss, request.per_target)
        residuals = None if kept is None else pick(kept, best)
    else:
        choice = choose_from_spectrum(spectrum, request, count, rows.total_weight)
    loo = residuals
    if scorer or loo is None:
        loo = leave_one_out.residuals(rows, spectrum, basis, choice.alpha)
    if residuals is None:
        residuals = scorer.residuals(choice.alpha) if scorer else loo
    return Choice(choice.alpha, choice.path, loo, HeldOut(positions, residuals))
