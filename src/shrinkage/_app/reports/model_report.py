"""What the report says of a fitted model."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from shrinkage import plot
from shrinkage._app.reports.denoise_report import model_sections
from shrinkage._app.reports.page import Page, Section, write_page
from shrinkage._app.reports.verdict import facts, figure, percent, sentences, span
from shrinkage._cells.headers import counted
from shrinkage._core.certificate import Certificate
from shrinkage._errors import InputError
from shrinkage._estimators.denoiser import Denoiser
from shrinkage._estimators.placement import at_home
from shrinkage._estimators.table import TableModel
from shrinkage._estimators.trained import NetworkModel
from shrinkage._io.atomic import write_files
from shrinkage._io.model_types import is_storable

_MOST_PLOTTED_TARGETS = 4
_MOST_ROWS = 30
_NEGLIGIBLE_GAP = 1e-3
_PATH_TEXT = (
    "A weak penalty follows the noise and a strong one misses the signal. "
    "The marked strength had the least error, or came close with a simpler model."
)


def report(model: Any, path: str | os.PathLike[str]) -> None:
    """Write one self-contained HTML page on a fitted model."""
    if not is_storable(type(model)):
        raise InputError(f"report takes one of shrinkage's models, not a {type(model).__name__}.")
    check_is_fitted(model)
    write_files({Path(path).expanduser(): partial(write_page, describe(model))})


def describe(model: Any, X: Any = None, y: Any = None, data_name: str | None = None) -> Page:
    if isinstance(model, TableModel):
        return _table_page(model, data_name)
    return _estimator_page(at_home(model))


def proof(certificate: Certificate, subject: str = "The fit") -> Section:
    if certificate.problem and not certificate.converged:
        text = f"The relative gap to the dual bound is {certificate.gap:.0e}, short of the aim. "
        return Section("Proof of the fit", f"{text}The problem: {certificate.problem}.")
    text = (
        f"{subject} solves a convex problem, whose dual bounds the best possible value. The "
        f"relative gap to that bound is at most {max(certificate.gap, 1e-16):.0e}"
    )
    reached = "the optimum was reached" if certificate.gap <= _NEGLIGIBLE_GAP else "within the aim"
    verdict = f": {reached}." if certificate.converged else ", short of the aim."
    limit = f" The problem solved: {certificate.problem}." * (": " in certificate.problem)
    return Section("Proof of the fit", text + verdict + limit)


def training_section(model: Any) -> Section:
    text = (
        "The loss as the network went over its rows again and again. The weights that did best on "
        "the rows held out were kept."
    )
    if model.history_.best == 0:
        text += " Training did not improve on its start, the best linear map."
    return Section("How the network learned", text, partial(plot.history, model))


def component_sections(model: Any) -> list[Section]:
    sections = []
    if hasattr(model, "explained_variance_ratio_"):
        text = "Each component's share of the variance, and all of them up to it."
        sections.append(Section("How much is kept", text, partial(plot.spectrum, model)))
    text = "The first directions in which the data vary. A code is the distance along one of them."
    return [*sections, Section("The components", text, partial(plot.components, model))]


def _table_page(model: TableModel, data_name: str | None) -> Page:
    known, targets = facts(model), model._target_names
    title = f"Predicting {targets[0] if len(targets) == 1 else counted(len(targets), 'target')}"
    members = [(m.name, percent(m.weight), figure(m.loss**0.5)) for m in model.members_]
    bars = min(int(np.count_nonzero(model.feature_importances_)), plot._MOST_BARS)
    sections = [
        *_held_out_sections(model, known["errors"]),
        Section(
            "Which columns matter",
            "Each column's share of the change in predictions when its values are shuffled. "
            "Columns that carry the same information split their share.",
            partial(plot.importances, model),
            size=(6.0, 0.8 + 0.25 * bars),
        ),
        Section(
            "What the model is made of",
            "The prediction is a weighted mean of these, with the weights that did best on rows "
            "held out."
            if len(members) > 1
            else "One model, as asked.",
            table=[("Model", "Weight", "Held-out RMSE"), *members],
        ),
    ]
    if model._path is not None:
        whose = "the linear model" if len(members) > 1 else "the penalty"
        sections.append(Section(f"Strength of {whose}", _PATH_TEXT, partial(plot.path, model)))
    if machine := getattr(model, "_machine", None):
        sections += _machine_sections(machine)
    if model.certificate_:
        subject = "each of these models" if len(members) > 1 else "the model"
        sections.append(proof(model.certificate_, f"At its chosen settings, {subject}"))
    title += f" in {data_name}" if data_name else ""
    return Page(title, sentences(model), model.notes_, sections)


def _machine_sections(model: Any) -> list[Section]:
    """For a margin classifier, a learning rule or a network."""
    if isinstance(model, NetworkModel):
        return [training_section(model)]
    sections, said = [], []
    if hasattr(model, "support_") and getattr(model, "loss", "hinge") in ("hinge", "perceptron"):
        said.append(f"The boundary rests on {counted(len(model.support_), 'training row')}.")
    if hasattr(model, "margin_"):
        least = float(np.min(model.margin_))
        said.append(
            f"It separates the classes, and the nearest row lies {figure(least)} from it."
            if least > 0
            else "It leaves some training rows on the wrong side."
        )
    if said:
        sections.append(Section("The boundary between the classes", " ".join(said)))
    if hasattr(model, "history_"):
        text = "The loss on the training rows as the rule went over them again and again."
        sections.append(Section("How the rule learned", text, partial(plot.history, model)))
    return sections


def _held_out_sections(model: TableModel, errors: list[dict[str, Any]]) -> list[Section]:
    if is_classifier(model):
        text = "Rows that the model had not seen. Those on the diagonal got the right class."
        return [Section("Predictions against the truth", text, partial(plot.confusion, model))]
    sections = [
        Section(
            f"Predictions of {name} against the truth",
            "Each dot is a row that the model had not seen. On the line, it was exactly right.",
            partial(plot.held_out, model, target=position),
        )
        for position, name in enumerate(model._target_names[:_MOST_PLOTTED_TARGETS])
    ]
    if len(errors) == 1:
        return sections
    header = ("Target", "RMSE", "RMSE of the mean", "R²")
    rows = [
        (e["target"], figure(e["rmse"]), figure(e["constant_rmse"]), f"{e['r2']:.2f}")
        for e in errors
    ]
    return [
        Section("Each target", "Expected errors on new rows.", table=[header, *rows]),
        *sections,
    ]


def _estimator_page(model: Any) -> Page:
    """For an estimator fitted in Python, which keeps its residuals but not its targets."""
    name = type(model).__name__
    verdict = [f"A {name} fitted on {counted(model.n_features_in_, 'column')}."]
    if hasattr(model, "loss"):
        verdict.append(f"It learned by the {model.loss} loss.")
    for label, attribute in (
        ("strength", "alpha_"),
        ("bandwidth", "bandwidth_"),
        ("degree", "degree_"),
        ("rank", "rank_"),
        ("code's length", "code_"),
    ):
        if (value := getattr(model, attribute, None)) is not None:
            verdict.append(f"Its {label} is {span(value)}.")
    residuals = getattr(model, "loo_residuals_", np.nan)
    if not is_classifier(model) and np.isfinite(residuals).all():
        error = figure(float(np.sqrt(np.mean(np.square(residuals)))))
        verdict.append(f"Leaving out one row at a time gives an error of {error} (RMSE).")
    sections = []
    if hasattr(model, "path_"):
        sections.append(Section("The choice of strength", _PATH_TEXT, partial(plot.path, model)))
    if np.size(getattr(model, "coef_", ())) == model.n_features_in_ and not hasattr(
        model, "powers_"
    ):
        coef = np.ravel(model.coef_)
        names = getattr(model, "feature_names_in_", [f"x{j}" for j in range(len(coef))])
        rows = [(names[j], figure(coef[j])) for j in np.argsort(-np.abs(coef))[:_MOST_ROWS]]
        text = "The largest first, each in its column's own units."
        sections.append(Section("Coefficients", text, table=[("Column", "Coefficient"), *rows]))
    sections += _machine_sections(model)
    if isinstance(model, Denoiser):
        sections += model_sections(model)
    if hasattr(model, "inverse_transform") and not isinstance(model, NetworkModel):
        sections += component_sections(model)
    if np.any(getattr(model, "outliers_", False)):
        text = f"{counted(int(model.outliers_.sum()), 'cell')} did not fit the rest of the row."
        sections.append(Section("Bad cells", text, partial(plot.flagged_cells, model)))
    if hasattr(model, "certificate_"):
        sections.append(proof(model.certificate_))
    return Page(name, verdict, getattr(model, "notes_", []), sections)
