"""A margin classifier, a learning rule or a network as a table model's one member."""

import math
import warnings
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning

from shrinkage._core.base.arrays import Host
from shrinkage._core.data.folds import (
    Fold,
    few_folds,
    held_out_positions,
    random_folds,
    restrict,
    stratified_folds,
)
from shrinkage._core.kernel.large_kernel import Corrected
from shrinkage._core.linear.calibration import indicators
from shrinkage._core.linear.predictors import Indicators
from shrinkage._core.table.recipe import Candidate, Task
from shrinkage._estimators.convex_network import ConvexNetworkRegressor
from shrinkage._estimators.margin import MarginClassifier
from shrinkage._estimators.network import NetworkClassifier, NetworkRegressor
from shrinkage._estimators.rules import LMS, Minover, Perceptron
from shrinkage._estimators.trained import NetworkModel, interruption
from shrinkage._progress import listening

CLASSIFIERS = {"margin": MarginClassifier, "perceptron": Perceptron, "minover": Minover}
MACHINES = {
    **CLASSIFIERS,
    "lms": LMS,
    "network": NetworkRegressor,
    "convex-network": ConvexNetworkRegressor,
}


def machine_kind(name: str, classes: bool) -> Any:
    """A regressor learns classes from their indicators."""
    return NetworkClassifier if classes and name == "network" else MACHINES[name]


def refitted(task: Task, template: Any) -> tuple[Candidate, Any]:
    """Also gives the fitted estimator.

    Each fold repeats the whole fit, so that neither tuning nor the choice of columns can flatter.
    """
    rows, count, name = task.rows, len(task.rows), _name(template)
    template, folds, pieces = clone(template), _judging_folds(task), []
    with _stage(task, f"Fitting the {name}"):
        model = _fit(task, template, np.arange(count))
    for number, fold in enumerate(folds, 1):
        with _stage(task, f"Measuring the error: fold {number} of {len(folds)}"):
            pieces.append(rows.Y[fold.test] - _held_out_scores(task, template, fold, model))
    residuals = np.full((len(task.positions), rows.Y.shape[1]), np.nan)
    residuals[task.judged if task.folds else held_out_positions(folds)] = np.vstack(pieces)
    inner = model._model
    return Candidate(
        name,
        Indicators(inner) if is_classifier(model) else inner,
        residuals,
        getattr(model, "certificate_", None),
        getattr(model, "path_", None),
        sketch=inner.trend if isinstance(inner, Corrected) else inner,
        notes=_notes(model, template),
    ), model


def _stage(task: Task, stage: str) -> AbstractContextManager[None]:
    task.announce(stage)
    return listening(lambda step: task.announce(f"{stage}. {step}"))


def _name(model: Any) -> str:
    if isinstance(model, NetworkModel | ConvexNetworkRegressor):
        return "network" if isinstance(model, NetworkModel) else "convex network"
    name = (
        f"{model.loss} loss"
        if isinstance(model, MarginClassifier)
        else f"{type(model).__name__} rule"
    )
    return name if model.kernel == "linear" else f"{name} with the {model.kernel} kernel"


def _judging_folds(task: Task) -> list[Fold]:
    (part,) = task.rounds
    if task.folds:
        return few_folds(part.inside or task.folds)
    if task.parts:
        return [Fold(np.flatnonzero(part.judged))]
    if task.classes:
        return stratified_folds(task.rows.Y.argmax(axis=1), task.seed)
    return random_folds(len(task.rows), task.seed)


def _fit(task: Task, template: Any, positions: Host) -> Any:
    """After Ctrl-C, `template` is changed so that no later fit takes longer than this one did."""
    rows, model = task.rows[positions], clone(template).set_params(random_state=task.seed)
    if "cv" in model.get_params() and task.folds:
        folds = few_folds(restrict(task.folds, positions, len(task.rows)))
        model.cv = [(fold.training_rows(len(rows)), fold.test) for fold in folds] or None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # `_notes` says it in a table's terms.
        model.fit(rows.X, rows.Y.argmax(axis=1) if is_classifier(model) else rows.Y, rows.weights)
    if isinstance(model, NetworkModel) and model.history_.interrupted:
        template.set_params(alphas=[model.alpha_], epochs=max(math.ceil(model.epochs_), 1))
    return model


def _held_out_scores(task: Task, template: Any, fold: Fold, whole: Any) -> Host:
    rows, train = task.rows, fold.training_rows(len(task.rows))
    if not is_classifier(template):
        return _fit(task, template, train)._scores(rows.X[fold.test])
    seen = rows.Y[train].any(axis=0)
    scores = np.tile(1.0 * seen, (len(fold.test), 1))
    if seen.sum() > 1:
        model = _fit(task, template, train)
        decisions = model._scores(rows.X[fold.test])
        if model._separates:
            some = rows.X[train[:: len(train) // 500 + 1]]  # A rule's scale is arbitrary.
            decisions *= np.abs(whole._scores(some)).mean() / (
                np.abs(model._scores(some)).mean() or 1
            )
        scores[:, seen] = indicators(decisions)
        scores[:, ~seen] = scores.min() - 1
    return scores


def _notes(model: Any, template: Any) -> tuple[str, ...]:
    if isinstance(model, NetworkModel) and model.history_.interrupted:
        return (interruption(model.history_),)
    if isinstance(model, NetworkModel) and model.epochs != template.epochs:
        return ("Measuring the error was interrupted, so the model may be better than it says.",)
    if model._separates and model.history_.loss.min() > 0:
        return (
            "The rule did not separate the classes, so its best attempt was kept. Where classes "
            "overlap, --model margin with the hinge or logistic loss does better.",
        )
    if hasattr(model, "certificate_") and not model.certificate_.converged:
        advice = " Learning rules are slow on related columns; --model auto is not."
        return (
            f"The fit stopped at a duality gap of {model.certificate_.gap:.1e}, so it may be short "
            "of the optimum." + advice * (not isinstance(model, ConvexNetworkRegressor)),
        )
    return ()
