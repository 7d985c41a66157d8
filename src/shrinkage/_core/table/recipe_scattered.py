"""A table model's candidates, fitted to scattered rows of which the task holds only a sample."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.data.rows import Rows
from shrinkage._core.data.scattered import Piece, Scattered
from shrinkage._core.kernel import large_kernel
from shrinkage._core.linear import scattered_ridge
from shrinkage._core.linear.predictors import LinearMember, Mapped
from shrinkage._core.linear.scattered_folds import FoldFits, LinearFolds, Residuals, judged_rows
from shrinkage._core.linear.selection import Request
from shrinkage._core.penalised import fit as penalised
from shrinkage._core.penalised.search import Settings
from shrinkage._core.table.cross_fit import every_third
from shrinkage._core.table.metric import Metric
from shrinkage._core.table.recipe import Candidate, Scoreboard, Task, of_ridge
from shrinkage._core.table.recipe_kernels import Effort, kernel_for, learn_metrics
from shrinkage._core.table.recipe_refits import penalty_named

_NOT_YET = np.empty(0)

Entry = tuple[Candidate, Residuals]


def scoreboard(
    task: Task, rows: Scattered, linear: str | None, effort: Effort | None, scale: Host
) -> Scoreboard:
    """`rows` are summarised. `linear` names a linear model, and an `effort` asks for kernels.

    `scale` marks the features to standardise, since the sample gave only their rough deviations.
    """
    entries = _kernels(task, rows, effort) if effort else []
    sample: Rows | None = None
    if linear == "ridge":
        task.announce("Fitting ridge regression")
        fit, outcome = scattered_ridge.fit_scattered(rows, Request(), scale)
        member, sample = LinearMember(fit.coef, fit.intercept), outcome.judged
        entries.append((of_ridge("ridge", member, _NOT_YET, fit), outcome.held_out))
    elif linear:
        entries.append(_penalised(task, rows, linear, scale))
    candidates, functions = zip(*entries, strict=True)
    task.announce("Judging held-out rows")
    if rows.folding:
        sample = judged_rows(rows, partial(_side_by_side, [*functions, _constant(rows)]))
        *each, constant = np.split(sample.X, len(functions) + 1, axis=1)
    else:
        sample, summary = sample or judged_rows(rows, functions[0]), rows.summary
        assert summary is not None
        each, constant = [sample.X], (sample.Y - summary.totals.y_mean) / (1 - 1 / len(rows))
    weights, shares = sample.all_weights, every_third(np.arange(len(sample)))
    return Scoreboard(candidates, np.array(each), constant, sample.Y, weights, shares, len(rows))


def _side_by_side(functions: Sequence[Residuals], piece: Piece) -> Host:
    return np.hstack([function(piece) for function in functions])


def _constant(rows: Scattered) -> Residuals:
    folds = LinearFolds.of(rows, np.ones(rows.width))
    return folds.fits([np.zeros((rows.width, part.spectrum.targets)) for part in folds.parts])


def _penalised(task: Task, rows: Scattered, name: str, scale: Host) -> Entry:
    name, penalty = penalty_named(task, name)
    task.announce(f"Fitting {name}")
    fit = penalised.fit_penalised(rows, penalty, Settings(), scale=scale)
    member = LinearMember(fit.coef, fit.intercept)
    candidate = Candidate(name, member, _NOT_YET, fit.certificate, fit.path, alpha=fit.alpha)
    return candidate, penalised.fold_fits(rows, penalty, fit)


def _mapped(metric: Metric, piece: Piece) -> Piece:
    return replace(piece, rows=replace(piece.rows, X=metric.apply(piece.rows.X)))


def _kernels(task: Task, rows: Scattered, effort: Effort) -> list[Entry]:
    """Each learns its metric from the sample, and is then fitted to all rows on landmarks."""
    machines = list(dict.fromkeys(replace(machine, logs=False) for machine in effort.machines))
    folding, entries = rows.fold_summaries()[0], list[Entry]()
    learned = learn_metrics(task, effort, machines)
    for seed, (machine, (metric, alpha)) in enumerate(
        zip(machines, learned, strict=True), task.seed
    ):
        task.announce(f"Fitting the {machine.kernel} kernel")
        points, pieces = metric.apply(task.rows.X), rows.pieces.map(partial(_mapped, metric)).keep()
        mapped = replace(
            rows, pieces=pieces, width=points.shape[1], folding=folding, summaries=None
        )
        kernel, alphas = kernel_for(machine.kernel, points), np.full(task.rows.Y.shape[1], alpha)
        fit, outcome = large_kernel.fit_scattered(
            mapped, kernel, Request(alphas), effort.plan.landmarks, seed
        )
        assert isinstance(outcome.held_out, FoldFits)
        model, name = Mapped(metric, fit.model), f"{machine.kernel} kernel"
        residuals = FoldFits(Mapped(metric, outcome.held_out.models), folding)
        entries.append((Candidate(name, model, _NOT_YET, fit.certificate), residuals))
    return entries
