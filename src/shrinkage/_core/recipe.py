"""The table model's recipe: which models are fitted to a standardised table, and how."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shrinkage._core import bandwidths
from shrinkage._core.arrays import Host
from shrinkage._core.certificate import Certificate
from shrinkage._core.cross_fit import Part
from shrinkage._core.evidence import Hyperparameters
from shrinkage._core.folds import Fold
from shrinkage._core.kernel_ridge import (
    KernelFit,
    KernelProblem,
    fit_kernel_ridge,
    weakest_quick_strength,
)
from shrinkage._core.kernels import Kernel
from shrinkage._core.members import KernelMember, LinearMember, PolynomialMember, Predictor
from shrinkage._core.polynomial import fit_polynomial
from shrinkage._core.resources import parallel_map
from shrinkage._core.ridge import RidgeFit, fit_ridge
from shrinkage._core.rows import Rows
from shrinkage._core.search import SizedPath
from shrinkage._core.selection import Path, Request

_STRETCH_ROWS = 600


@dataclass(frozen=True)
class Effort:
    """Bandwidths are learned on `blocks` samples of `block_rows`, in `evaluations` steps."""

    kernels: tuple[str, ...]
    blocks: int
    block_rows: int
    evaluations: int


EFFORTS = {
    "quick": Effort(("laplacian", "gaussian"), 2, 500, 15),
    "normal": Effort(("laplacian", "exponential", "gaussian"), 2, 1000, 30),
    "thorough": Effort(("laplacian", "exponential", "matern", "gaussian"), 4, 1500, 50),
}


@dataclass(frozen=True)
class Task:
    """Standardised rows, and what is known about their features.

    Features with the same number in `ties` share a bandwidth. Kernels ignore those not `local`.
    """

    rows: Rows
    folds: Sequence[Fold] | None
    parts: Sequence[Part]
    ties: Host
    local: Host
    seed: int
    announce: Callable[[str], None]


@dataclass(frozen=True)
class Candidate:
    """A fitted model and its held-out residuals, in the order of the task's folds."""

    name: str
    predictor: Predictor
    residuals: Host
    certificate: Certificate | None = None
    path: Path | SizedPath | None = None


def _residuals(fit: RidgeFit | KernelFit) -> Host:
    assert fit.choice.held_out is not None
    return fit.choice.held_out.residuals


def constant(task: Task) -> Candidate:
    rows = task.rows
    fit = fit_ridge(replace(rows, X=np.zeros((len(rows), 1))), Request(folds=task.folds))
    coef = np.zeros((rows.X.shape[1], rows.Y.shape[1]))
    return Candidate("constant", LinearMember(coef, fit.intercept), _residuals(fit))


def judged(task: Task, residuals: Host, of_part: Callable[[Part], Host]) -> Host:
    """`of_part` tunes outside a part and gives the residuals of its folds, or else of all rows."""
    residuals = residuals.copy()
    for part in task.parts:
        residuals[part.judged] = of_part(part) if part.inside else of_part(part)[part.judged]
    return residuals


def linear(task: Task) -> Candidate:
    task.announce("Fitting ridge regression")
    fit = fit_ridge(task.rows, Request(folds=task.folds))

    def of_part(part: Part) -> Host:
        if not part.outside:  # One strength cannot overfit the leave-one-out error of many rows.
            return _residuals(fit)
        alpha = fit_ridge(task.rows, Request(folds=part.outside)).choice.alpha
        return _residuals(fit_ridge(task.rows, Request(alpha, folds=part.inside)))

    member, residuals = (
        LinearMember(fit.coef, fit.intercept),
        judged(task, _residuals(fit), of_part),
    )
    return Candidate("ridge", member, residuals, fit.certificate, fit.choice.path)


def polynomial(task: Task) -> Candidate:
    task.announce("Fitting polynomials")
    basis, fit = fit_polynomial(task.rows, Request(folds=task.folds), None)

    def of_part(part: Part) -> Host:
        if not part.outside:
            return _residuals(fit)
        terms, tuned = fit_polynomial(task.rows, Request(folds=part.outside), None)
        request = Request(tuned.choice.alpha, folds=part.inside)
        return _residuals(fit_polynomial(task.rows, request, int(terms.powers.max()))[1])

    member = PolynomialMember(basis, LinearMember(fit.coef, fit.intercept))
    name, residuals = (
        f"polynomial of degree {basis.powers.max()}",
        judged(task, _residuals(fit), of_part),
    )
    return Candidate(name, member, residuals, fit.certificate, fit.choice.path)


def kernels(task: Task, effort: Effort) -> list[Candidate]:
    rng = np.random.default_rng(task.seed)
    samples = bandwidths.sample_blocks(len(task.rows), effort.blocks, effort.block_rows, rng)

    def candidate(name: str) -> Candidate:
        return _kernel_candidate(task, name, samples, effort.evaluations)

    # Several samples keep the cores busy within one kernel's work; a single sample cannot.
    if len(samples) > 1:
        return [candidate(name) for name in effort.kernels]
    return parallel_map(candidate, effort.kernels)


def _learn(task: Task, name: str, samples: list[Host], evaluations: int) -> Hyperparameters:
    task.announce(f"Learning the bandwidths of the {name} kernel")
    rows = task.rows
    # One-hot columns of one category count as a single column, and are not stretched when rare.
    deviations = bandwidths.spreads(rows) * task.local
    start = np.where(task.local, bandwidths.natural_bandwidth(deviations, name), np.inf)
    return bandwidths.per_feature(rows, name, samples, start, task.ties, evaluations)


def _kernel_candidate(task: Task, name: str, samples: list[Host], evaluations: int) -> Candidate:
    rows, learned = task.rows, _learn(task, name, samples, evaluations)

    def tuned(
        chosen: Hyperparameters, tuning: Sequence[Fold] | None
    ) -> tuple[KernelProblem, float]:
        task.announce(f"Fitting the {name} kernel")
        stretch, alpha = 1.0, chosen.alpha
        if tuning:
            # The marginal likelihood takes rows as independent, so the folds have the last word.
            rng = np.random.default_rng(task.seed)
            sample = bandwidths.sample_blocks(len(rows), 1, _STRETCH_ROWS, rng)[0]
            kernel, request = Kernel(name, chosen.bandwidth), Request(folds=tuning)
            stretch, alpha = bandwidths.stretch_by_held_out_loss(rows, kernel, request, sample, 1)
        alpha = max(alpha, weakest_quick_strength(rows))
        return KernelProblem.of(rows, Kernel(name, chosen.bandwidth * stretch)), alpha

    def fit(problem: KernelProblem, alpha: float, folds: Sequence[Fold] | None) -> KernelFit:
        return fit_kernel_ridge(problem, Request(np.full(rows.Y.shape[1], alpha), folds=folds))

    def of_part(part: Part) -> Host:
        # Bandwidths from samples of a larger table have not seen most of its rows.
        chosen = learned if len(samples) > 1 else _learn(task, name, [part.rows], evaluations)
        if chosen is learned and not part.outside:
            return _residuals(model)
        problem, alpha = tuned(chosen, part.outside)
        if part.inside and (len(part.inside) <= 2 or part.inside[0].train is not None):
            return np.vstack([problem.refit_residuals(fold, alpha) for fold in part.inside])
        return _residuals(fit(problem, alpha, part.inside))

    model = fit(*tuned(learned, task.folds), task.folds)
    member = KernelMember(model.posterior.problem.anchors, model.dual, model.intercept)
    residuals = judged(task, _residuals(model), of_part)
    return Candidate(f"{name} kernel", member, residuals, model.certificate)
