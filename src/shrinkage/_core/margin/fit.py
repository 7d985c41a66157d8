"""A whole margin fit: the columns, the strength, the model, and its decisions on held-out rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.base.certificate import Certificate, summed
from shrinkage._core.data.folds import Fold, held_out_positions, stratified_folds
from shrinkage._core.data.rows import Rows
from shrinkage._core.kernel.kernel_ridge import fit_kernel_ridge
from shrinkage._core.kernel.kernels import Kernel
from shrinkage._core.kernel.problem import KernelProblem
from shrinkage._core.linear import ranking
from shrinkage._core.linear.calibration import indicators
from shrinkage._core.linear.predictors import LinearMember
from shrinkage._core.linear.ridge import fit_ridge
from shrinkage._core.linear.selection import Path, Request
from shrinkage._core.margin import embeddings, gradient_rules, rules
from shrinkage._core.margin.embeddings import Embedding, Machine, Standardiser
from shrinkage._core.margin.losses import LOGISTIC, Loss
from shrinkage._core.margin.problem import Solution
from shrinkage._core.margin.rules import Run, Schedule
from shrinkage._core.margin.solver import MOST_STEPS, Contest, decisions, solve_all, stacked
from shrinkage._core.margin.tuning import (
    ENOUGH_HELD_OUT,
    MarginPath,
    Step,
    Trials,
    choose_strength,
    suits_leave_one_out,
)
from shrinkage._progress import announcer

RULES = ("gradient", "sgd")


@dataclass(frozen=True)
class MarginRequest:
    """`kernel` chooses one for some rows; without it the model is linear.

    `counts` are the numbers of top-ranked columns to try. `kept` says which column of a
    precomputed kernel belongs to each row.
    """

    loss: Loss
    strength: Request
    solver: str
    schedule: Schedule
    seed: int
    scale: bool = False
    kernel: Callable[[Rows], Kernel] | None = None
    counts: Sequence[int] = ()
    kept: Host | None = None

    def embed(
        self, rows: Rows, choose_on: Host | slice = slice(None)
    ) -> tuple[Embedding, Kernel | None]:
        centre = self.loss.conjugate is not None and rows.intercept
        if self.kernel is None:
            return embeddings.linear(rows, Standardiser.of(rows, self.scale, centre)), None
        kernel = self.kernel(rows[choose_on])
        problem = KernelProblem.of(rows, kernel, self.kept)
        return embeddings.kernel(problem, centre and self.solver in RULES), kernel

    def folds(self, rows: Rows) -> Sequence[Fold]:
        if self.strength.folds:
            return self.strength.folds
        folds = stratified_folds(indicators(rows.Y).argmax(axis=1), self.seed)
        return folds[: -(-ENOUGH_HELD_OUT // len(folds[0].test))]


@dataclass(frozen=True)
class MarginFit:
    """The `machine` takes the `selected` columns, if any were. `support` lists rows.

    `held_out` has the positions of some rows, and their decisions by models that did not see them.
    """

    machine: Machine
    alpha: Host
    support: Host
    certificate: Certificate | None
    held_out: tuple[Host, Host] | None
    kernel: Kernel | None = None
    path: Path | MarginPath | None = None
    selected: Host | None = None
    runs: Sequence[Run] = ()


def fit_margin(rows: Rows, request: MarginRequest) -> MarginFit:
    selected, tuning, starts = None, None, None
    if request.counts:
        announcer()("Choosing the columns")
        selected, tuning = _choose_columns(rows, request)
        rows = replace(rows, X=rows.X[:, selected])
    embedding, kernel = request.embed(rows)
    contest, alpha = Contest.of(embedding.space, request.loss, rows), request.strength.alpha
    approximate = not request.strength.folds and suits_leave_one_out(contest)
    trials = Trials.of(contest, None if approximate else request.folds(rows))
    if tuning is None and alpha is None:
        announcer()("Choosing the strength")
        tuning = choose_strength(trials, request.strength.alphas)
        starts = tuning.solutions[:1]
    alpha = contest.strengths(tuning.alpha if tuning else np.asarray(alpha))

    announcer()(f"Fitting the {request.loss.name} loss")
    plain, schedule = request.solver in RULES, request.schedule
    # A plain rule is measured against the dual bound of a far better solution.
    tolerance = schedule.tolerance / 100 if plain else schedule.tolerance
    most_steps = MOST_STEPS if plain else schedule.most_steps or MOST_STEPS
    solutions = solve_all([contest], alpha, starts, tolerance, most_steps)[0]
    if tuning is None and not (request.loss is LOGISTIC and contest.columns == 1):
        tuning = trials.at(alpha, [solutions] * len(trials.contests))
    runs = gradient_rules.descend_all(contest, solutions, schedule, request.solver) if plain else []
    results: Sequence[Run | Solution] = runs or solutions
    machine = embedding.machine(*stacked([result.point for result in results]))
    forces = np.column_stack([s.pulls for s in solutions]) if machine.dual is None else machine.dual
    certificate = summed([result.certificate for result in results if result.certificate])
    held_out, path = ((tuning.positions, tuning.decisions), tuning.path) if tuning else (None, None)
    support = np.flatnonzero(forces.any(axis=1))
    return MarginFit(machine, alpha, support, certificate, held_out, kernel, path, selected, runs)


def _ranked(rows: Rows) -> Host:
    return ranking.best_first(ranking.correlations(replace(rows, Y=indicators(rows.Y)), True))


def _choose_columns(rows: Rows, request: MarginRequest) -> tuple[Host, Step]:
    """Each fold ranks the columns afresh, so that its held-out rows have no say in them."""
    folds, alpha = request.folds(rows), request.strength.alpha
    trains = [fold.training_rows(len(rows)) for fold in folds]
    orders = [_ranked(rows[train]) for train in trains]

    def attempt(count: int) -> tuple[Step, int]:
        contests = []
        for fold, train, order in zip(folds, trains, orders, strict=True):
            space = request.embed(replace(rows, X=rows.X[:, order[:count]]), train)[0].space
            contests.append(Contest.of(space, request.loss, rows).trained_on(fold))
        trials = Trials(contests, rows.all_weights, folds)
        if alpha is None:
            return choose_strength(trials, request.strength.alphas), count
        return trials.at(contests[0].strengths(alpha)), count

    step, count = min(map(attempt, request.counts), key=lambda result: result[0].loss)
    return np.sort(_ranked(rows)[:count]), step


def fit_square(rows: Rows, request: MarginRequest) -> MarginFit:
    """(1 − yf)² is (y − f)², so ridge has the whole path, with exact held-out residuals."""
    kernel = request.kernel and request.kernel(rows)
    if kernel is None:
        fit = fit_ridge(rows, request.strength, request.scale)
        choice, certificate = fit.choice, fit.certificate
        machine = Machine(LinearMember(fit.coef, fit.intercept), fit.intercept)
    else:
        dual = fit_kernel_ridge(KernelProblem.of(rows, kernel, request.kept), request.strength)
        choice, certificate = dual.choice, dual.certificate
        machine = Machine(dual.expansion, dual.intercept, dual.dual)
    held = choice.held_out
    held_out = (held.positions, rows.Y[held.positions] - held.residuals) if held else None
    return MarginFit(
        machine, choice.alpha, np.arange(len(rows)), certificate, held_out, kernel, choice.path
    )


def fit_perceptron_loss(rows: Rows, request: MarginRequest) -> MarginFit:
    """Its minimiser is w = 0, so there is only the rule: no strength to choose, and no proof."""
    embedding, kernel = request.embed(rows)
    contest, folds = Contest.of(embedding.space, request.loss, rows), request.folds(rows)
    alpha = np.zeros(contest.columns) if request.strength.alpha is None else request.strength.alpha
    longest = float(np.max(contest.weights * contest.space.diagonal))
    rate = request.schedule.rate or 1 / (longest or 1.0)
    schedule, at_once = replace(request.schedule, rate=rate), request.solver == "gradient"

    def learn(some: Contest) -> list[Run]:
        problems = [some.problem(k, alpha[k]) for k in range(some.columns)]
        return some.each(lambda k: rules.perceptron(problems[k], schedule, at_once), some.columns)

    runs = learn(contest)
    fitted, pieces = decisions([run.point for run in runs]), []
    for fold in folds:
        own = decisions([run.point for run in learn(contest.trained_on(fold))])
        pieces.append(own[fold.test] * (np.abs(fitted).mean() / (np.abs(own).mean() or 1.0)))
    machine = embedding.machine(*stacked([run.point for run in runs]))
    support = rules.used_rows(runs)
    held_out = held_out_positions(folds), np.vstack(pieces)
    return MarginFit(machine, alpha, support, None, held_out, kernel, runs=runs)
