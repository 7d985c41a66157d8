"""`report`: the page on any fitted model."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.utils.validation import check_is_fitted

from shrinkage import plot
from shrinkage._base.estimator import may_be_training_targets, on_cpu
from shrinkage._base.losses import GLM_LOSSES
from shrinkage._base.validation import matching_rows
from shrinkage._decomposition.robust_pca import RobustPCA
from shrinkage._imaging.denoiser import Denoiser
from shrinkage._io.atomic import write_files
from shrinkage._linear.glm_estimator import response_of
from shrinkage._neural.autoencoders import ConvAutoencoder
from shrinkage._persistence.translation import is_model
from shrinkage._report.page import Figure, Page, Section, number, number_range, percent, write_page
from shrinkage._report.sections import (
    SHOWN_PICTURES,
    certificate_section,
    component_sections,
    denoiser_sections,
    flagged_cells_section,
    pictures_section,
    ranking_sections,
    regularisation_sections,
    training_sections,
)
from shrinkage._report.table import table_page
from shrinkage._tabular.model import TableModel
from shrinkage._utils.arrays import evenly_spaced, to_numpy
from shrinkage._utils.errors import InputError, counted
from shrinkage.plot._accuracy import are_training_targets, draw_against_truth
from shrinkage.plot._canvas import Sample, column_names, sample_rows
from shrinkage.plot._cleaning import scored_rows

# Chosen to fit the page.
_MOST_COEFFICIENTS = 30
_CHOSEN = {
    "alpha_": "regularisation strength (alpha)",
    "bandwidth_": "bandwidth",
    "degree_": "degree",
    "rank_": "rank",
    "code_": "code size",
}


@matching_rows
def report(model: Any, path: str | os.PathLike[str], X: Any = None, y: Any = None) -> None:
    """Write one self-contained HTML page on a fitted model.

    Parameters
    ----------
    model : estimator
        Any of this package's models, fitted or loaded.
    path : str or path
        The file to write.
    X : array or frame of shape (n_samples, n_features), optional
        Any rows. With them, the page also has the figures that show the data.
    y : array of shape (n_samples,) or (n_samples, n_targets), optional
        Their targets. If they are not the training rows, the page shows the errors on them.

    Returns
    -------
    None
        The page is in the file.
    """
    if not is_model(model):
        raise InputError(f"report takes one of shrinkage's models, not a {type(model).__name__}.")
    check_is_fitted(model)
    page = table_page(model, X, y) if isinstance(model, TableModel) else _page(model, X, y)
    write_files({Path(path).expanduser(): partial(write_page, page)})


def _page(model: Any, X: Any, y: Any) -> Page:
    model, sections = on_cpu(model), list[Section]()
    if is_classifier(model) or is_regressor(model):
        sample = None if X is None else Sample.of(X, y, model)
        sections += [*_accuracy(model, X, y), *_coefficients(model), *ranking_sections(sample)]
        sections += regularisation_sections(
            model, sample if may_be_training_targets(model, y) else None
        )
    elif isinstance(model, Denoiser):
        sections += denoiser_sections(model)
    else:
        if isinstance(model, RobustPCA) and _flags_cells(model, X):
            sections.append(flagged_cells_section(model, X))
        if hasattr(model, "inverse_transform"):
            sections += _compression(model, X)
        sections += regularisation_sections(model, None)
    sections += training_sections(model)
    if hasattr(model, "certificate_"):
        sections.append(certificate_section(model.certificate_))
    return Page(type(model).__name__, _verdict(model), getattr(model, "notes_", []), sections)


def _flags_cells(model: RobustPCA, X: Any) -> bool:
    return bool(np.any(model.outliers_ if X is None else scored_rows(model, X)[2].cell_flags))


def _compression(model: Any, X: Any) -> list[Section]:
    if X is None:
        return component_sections(model, None, None)
    if not isinstance(model, ConvAutoencoder):
        rows = sample_rows(X)[0]
        return component_sections(model, rows, np.asarray(model.transform(rows)))
    some = np.asarray(X)[evenly_spaced(len(X), SHOWN_PICTURES)]
    pair, text = (some, model.denoise(some)), "Some of the examples, and what the network rebuilds."
    if some.ndim > 2:
        return [pictures_section(text, *pair)]
    return [Section("Before and after", text, [Figure("", partial(plot.before_and_after, *pair))])]


def _in_folds(model: Any) -> bool:
    """Whether folds stood in for leave-one-out. They may not have held out every row."""
    return getattr(model, "solver_", None) == "iterative"


def _loo_residuals(model: Any) -> Any:
    if not is_regressor(model) or (residuals := getattr(model, "loo_residuals_", None)) is None:
        return None
    known = np.isfinite(residuals)
    return residuals if (known.any() if _in_folds(model) else known.all()) else None


def _verdict(model: Any) -> list[str]:
    width = getattr(model, "n_features_in_", None)
    lines = [
        f"{type(model).__name__}, fitted to {counted(width, 'column') if width else 'a clip'}."
    ]
    if (residuals := _loo_residuals(model)) is not None:
        error = number(float(np.sqrt(np.nanmean(np.square(residuals)))))
        method = "Cross-validation" if _in_folds(model) else "Leaving out one row at a time"
        lines.insert(0, f"{method} gives a typical error of {error} (RMSE).")
    if getattr(model, "loss", "squared") != "squared":
        lines.append(f"It learned by the {model.loss} loss.")
    chosen = {name: getattr(model, attribute, None) for attribute, name in _CHOSEN.items()}
    return lines + [
        f"Its {name} is {number_range(v)}." for name, v in chosen.items() if v is not None
    ]


def _accuracy(model: Any, X: Any, y: Any) -> list[Section]:
    heading = "Predictions against the truth"
    if _loo_residuals(model) is not None and are_training_targets(model, y):
        others = "the other folds" if _in_folds(model) else "all the others"
        text = f"A dot is a row, predicted from {others}. On the line it is exactly right."
        return [Section(heading, text, [Figure("", partial(plot.held_out, model, y))])]
    if X is None or y is None or may_be_training_targets(model, y):
        return []
    rows, positions = sample_rows(X)
    truth, predicted = to_numpy(y)[positions], to_numpy(model.predict(rows))
    these = f"On {counted(len(truth), 'row')} of those given"
    seen = "Any that the model learned from look better than new ones would."
    if is_classifier(model):
        wrong = percent(np.mean(truth.ravel() != predicted))
        return [Section(heading, f"{these}, {wrong} get the wrong class. {seen}")]
    truth, predicted = (side.reshape(len(side), -1).astype(float) for side in (truth, predicted))
    error = number(float(np.sqrt(np.mean((truth - predicted) ** 2))))
    dots = Figure("", partial(draw_against_truth, predicted[:, 0], truth[:, 0], "value"))
    return [Section(heading, f"{these}, the typical error is {error} (RMSE). {seen}", [dots])]


def _coefficients(model: Any) -> list[Section]:
    if np.size(getattr(model, "coef_", ())) != model.n_features_in_ or hasattr(model, "powers_"):
        return []
    coef, names = np.ravel(model.coef_), column_names(model)
    rows = [(names[j], number(coef[j])) for j in np.argsort(-np.abs(coef))[:_MOST_COEFFICIENTS]]
    response = response_of(model)
    what = (
        "the log of the prediction"
        if response and GLM_LOSSES[response.loss].log_link
        else "the prediction"
    )
    text = f"What one more unit of each column adds to {what}, the largest first."
    return [Section("Coefficients", text, table=[("Column", "Coefficient"), *rows])]
