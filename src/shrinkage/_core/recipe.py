"""The table model's recipe: which models are fitted to a standardised table, and how."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shrinkage._core import bandwidths
from shrinkage._core.arrays import Host
from shrinkage._core.certificate import Certificate
from shrinkage._core.evidence import Hyperparameters
from shrinkage._core.folds import Fold
from shrinkage._core.kernel_ridge import KernelFit, KernelProblem, fit_kernel_ridge
from shrinkage._core.kernels import Kernel
from shrinkage._core.members import KernelMember, LinearMember, PolynomialMember, Predictor
from shrinkage._core.polynomial import fit_polynomial
from shrinkage._core.resources import parallel_map
from shrinkage._core.ridge import RidgeFit, fit_ridge
from shrinkage._core.rows import Rows
from shrinkage._core.selection import Path, Request

# With fewer rows than this for each bandwidth, bandwidths overfit enough to flatter the error.
_ROWS_PER_BANDWIDTH = 50
_CROSS_FITS = 3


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
    path: Path | None = None


def _residuals(fit: RidgeFit | KernelFit) -> Host:
    assert fit.choice.held_out is not None
    return fit.choice.held_out.residuals


def constant(task: Task) -> Candidate:
    rows = task.rows
    fit = fit_ridge(replace(rows, X=np.zeros((len(rows), 1))), Request(folds=task.folds))
    coef = np.zeros((rows.X.shape[1], rows.Y.shape[1]))
    return Candidate("constant", LinearMember(coef, fit.intercept), _residuals(fit))


def linear(task: Task) -> Candidate:
    task.announce("Fitting ridge regression")
    fit = fit_ridge(task.rows, Request(folds=task.folds, per_target=False))
    member = LinearMember(fit.coef, fit.intercept)
    return Candidate("ridge", member, _residuals(fit), fit.certificate, fit.choice.path)


def polynomial(task: Task) -> Candidate:
    task.announce("Fitting polynomials")
    basis, fit = fit_polynomial(task.rows, Request(folds=task.folds), None)
    member = PolynomialMember(basis, LinearMember(fit.coef, fit.intercept))
    name = f"polynomial of degree {basis.powers.max()}"
    return Candidate(name, member, _residuals(fit), fit.certificate, fit.choice.path)


def kernels(task: Task, effort: Effort) -> list[Candidate]:
    rows, rng = task.rows, np.random.default_rng(task.seed)
    samples = bandwidths.sample_blocks(len(rows), effort.blocks, effort.block_rows, rng)
    # Each lesson is a set of samples to learn bandwidths from. The first is for the model itself.
    # Each of the others avoids some rows, so as to judge them with bandwidths that never saw them.
    lessons, judged = [samples], _cross_fit_parts(task, rng) if len(samples) == 1 else []
    lessons += [[np.flatnonzero(~part)] for part in judged]

    def learn(job: tuple[str, list[Host]]) -> Hyperparameters:
        task.announce(f"Learning the bandwidths of the {job[0]} kernel")
        return _learn(task, *job, effort.evaluations)

    jobs = [(name, lesson) for lesson in lessons for name in effort.kernels]
    # Several samples keep the cores busy within one job; a single sample cannot.
    learned = parallel_map(learn, jobs) if len(samples) == 1 else [learn(job) for job in jobs]
    return [
        _kernel_candidate(task, name, learned[position :: len(effort.kernels)], judged)
        for position, name in enumerate(effort.kernels)
    ]


def _cross_fit_parts(task: Task, rng: np.random.Generator) -> list[Host]:
    """Masks that split the rows, keeping folds whole; none if there are rows enough."""
    count = len(task.rows)
    if count >= _ROWS_PER_BANDWIDTH * (task.ties.max() + 1) or count < 3 * _CROSS_FITS:
        return []
    part = rng.permutation(count) % _CROSS_FITS
    for position, fold in enumerate(task.folds or []):
        part[fold.test] = position % _CROSS_FITS
    masks = [part == number for number in np.unique(part)]
    return masks if all((~mask).sum() > 2 for mask in masks) else []


def _learn(task: Task, name: str, samples: list[Host], evaluations: int) -> Hyperparameters:
    rows = task.rows
    # One-hot columns of one category count as a single column, and are not stretched when rare.
    deviations = bandwidths.spreads(rows) * task.local
    start = np.where(task.local, bandwidths.natural_bandwidth(deviations, name), np.inf)
    return bandwidths.per_feature(rows, name, samples, start, task.ties, evaluations)


def _kernel_candidate(
    task: Task, name: str, learned: list[Hyperparameters], judged: list[Host]
) -> Candidate:
    task.announce(f"Fitting the {name} kernel")
    rows, stretch, alpha = task.rows, 1.0, None
    if task.folds:
        # The marginal likelihood takes rows as independent, so the folds have the last word.
        rng = np.random.default_rng(task.seed)
        sample = bandwidths.sample_blocks(len(rows), 1, 600, rng)[0]
        kernel, request = Kernel(name, learned[0].bandwidth), Request(folds=task.folds)
        stretch, alpha = bandwidths.stretch_by_held_out_loss(rows, kernel, request, sample, 1)

    def fit(chosen: Hyperparameters) -> KernelFit:
        strengths = np.full(rows.Y.shape[1], alpha or chosen.alpha)
        problem = KernelProblem.of(rows, Kernel(name, chosen.bandwidth * stretch))
        return fit_kernel_ridge(problem, Request(strengths, folds=task.folds))

    model = fit(learned[0])
    assert model.choice.held_out is not None
    residuals, positions = _residuals(model), model.choice.held_out.positions
    for part, chosen in zip(judged, learned[1:], strict=True):
        residuals = np.where(part[positions, None], _residuals(fit(chosen)), residuals)
    member = KernelMember(model.posterior.problem.anchors, model.dual, model.intercept)
    return Candidate(f"{name} kernel", member, residuals, model.certificate)
