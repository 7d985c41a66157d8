"""How good a table model is and why, in plain words: `summary_sentences`, and `table_page`."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from shrinkage import plot
from shrinkage._parsing.names import ColumnNames
from shrinkage._parsing.text import cell_text
from shrinkage._report.classes import class_error_sentences, decision_sentences, threshold_sections
from shrinkage._report.drift import drift_section
from shrinkage._report.explanations import date_sections, row_section
from shrinkage._report.page import (
    HALF,
    THIRD,
    Figure,
    Page,
    Section,
    number,
    number_within,
    percent,
)
from shrinkage._report.sections import (
    certificate_section,
    ranking_sections,
    regularisation_sections,
    training_sections,
)
from shrinkage._tabular.compaction import loss_sentence
from shrinkage._tabular.ensemble import (
    KNOWN_GROUPS,
    LATER,
    MAIN_KINDS,
    NEW_GROUPS,
    Branch,
    Ensemble,
)
from shrinkage._tabular.metrics import Metrics, Predictions, ValidationResults, wilson_interval
from shrinkage._tabular.model import TableModel
from shrinkage._tabular.prediction import ensemble_of, frame_for
from shrinkage._utils.errors import InputError, counted, listed
from shrinkage.plot._accuracy import draw_calibration, draw_confusion, draw_record
from shrinkage.plot._canvas import MOST_BARS, Sample, channels

# Chosen to keep the summary short: the targets that get a sentence each, and the columns named.
_MOST_TARGETS, _MOST_COLUMNS = 5, 5
# Chosen to fit the page: figures of targets and of effects, and columns beside the worst rows.
_MOST_PLOTTED_TARGETS, _MOST_EFFECTS, _CONTEXT_COLUMNS = 4, 6, 3
# Rule of thumb: a smaller gain over the constant guess is of no use, even if it is real.
_USEFUL_GAIN = 0.02
# Rule of thumb: the error rate says little if a smaller share lies outside the commonest class.
_RARE = 0.1
# Rule of thumb: below this share of the leading column's importance, an effect is not worth naming.
_MINOR = 0.01

_VALIDATION = {
    "rows": "Each row was predicted by a model fitted to the others.",
    "folds": "Each fold of rows was predicted by a model fitted without it.",
    "groups": "Each group was predicted by a model fitted to the other groups.",
    "time": "Later rows were predicted by models fitted to earlier ones.",
}
_KINDS_OF_ROW = {
    KNOWN_GROUPS: "rows whose {} is known",
    NEW_GROUPS: "rows whose {} is new",
    LATER: "rows whose {} is later than any here",
    MAIN_KINDS[LATER]: "rows whose {} is within the range here",
}


def leading_branch(ensemble: Ensemble) -> Branch:
    """The kind of row whose error comes first: in a time series, new rows are later ones."""
    main, *branches = ensemble.kinds_of_row()
    for branch in branches:
        time_range, encoder = branch.ensemble.time_range, branch.ensemble.encoder
        is_series = (
            time_range and time_range.in_order and encoder.feature_of(time_range.name) is not None
        )
        if branch.rows == LATER and is_series:
            return branch
    return main


def importances_by_column(model: TableModel) -> dict[str, float]:
    """The most important first."""
    shares, names = model.feature_importances_, ensemble_of(model).columns
    return {names[j]: float(shares[j]) for j in np.argsort(-shares, kind="stable")}


def selected_columns(ensemble: Ensemble) -> list[str]:
    """Those that `max_features` kept, if the model has that parameter."""
    if (kept := getattr(ensemble.estimator, "selected_", None)) is None:
        return []
    pairs = zip(ensemble.encoder.inputs, ensemble.encoder.groups(), strict=True)
    return [item.name for item, group in pairs if np.isin(group, kept).any()]


def summary_sentences(model: TableModel) -> list[str]:
    ensemble = ensemble_of(model)
    targets, width = ensemble.targets.names, len(ensemble.encoder.inputs)
    branches, leading = ensemble.kinds_of_row(), leading_branch(ensemble).ensemble
    what = listed(targets) if len(targets) <= 3 else counted(len(targets), "target")
    lines = [
        f"Learned to predict {what} from {counted(width, 'column')} and "
        f"{counted(ensemble.validation.rows, 'row')}."
    ]
    if ensemble.weighted_by:
        lines.append(f"Rows count in proportion to {ensemble.weighted_by!r}, in the errors too.")
    lines += [*_constraint_sentences(ensemble), *decision_sentences(model)]
    for branch in sorted(branches, key=lambda branch: branch.ensemble is not leading):
        validation = branch.ensemble.validation
        lines += error_sentences(model, validation.metrics, "Expected error", rows_of(branch))
        lines.append(_VALIDATION[validation.method])
        if validation.metrics.n_rows < validation.rows:
            lines[-1] += f" The error is that of {counted(validation.metrics.n_rows, 'row')}."
    if any(branch.ensemble.error_growth for branch in branches):
        lines.append("Intervals widen further ahead, as far as the target has drifted so far.")
    if len(branches) > 1:
        uncertainty = "probabilities" if is_classifier(model) else "interval"
        lines.append(f"Each new row gets the prediction and the {uncertainty} for its kind.")
    if ensemble.compaction:
        lines.append(loss_sentence(ensemble))
    if 0 < (chosen := len(selected_columns(ensemble))) < width:
        lines.append(f"It uses {counted(chosen, 'top-ranked column')}, ranked afresh in each fold.")
    if not _is_useful(ensemble.validation.metrics):
        return [*lines, "That is no real gain: these columns say little or nothing of the target."]
    most = list(importances_by_column(model).items())[:_MOST_COLUMNS]
    shares = [f"{name} ({percent(share)})" for name, share in most if share >= _MINOR * most[0][1]]
    return [*lines, f"Columns that matter most: {', '.join(shares)}."]


def _constraint_sentences(ensemble: Ensemble) -> list[str]:
    """On the loss, the exposure and the monotone columns."""
    lines, targets = [], ensemble.targets
    if targets.response:
        loss = targets.response.loss
        power = f" with the power {loss.parameter:.2f}" if loss.name == "tweedie" else ""
        lines.append(f"It learned by the {loss.name} loss{power}.")
    if exposure := targets.exposure:
        name = "the exposure" if exposure is True else repr(exposure)
        lines.append(f"Predictions are in proportion to {name}.")
    for item, features in ensemble.encoder.features_by_input():
        if sign := ensemble.monotone.get(int(features[0])):
            lines.append(
                f"Predictions never {'fall' if sign > 0 else 'rise'} as {item.name!r} rises."
            )
    return lines


def rows_of(branch: Branch) -> str:
    return _KINDS_OF_ROW[branch.rows].format(repr(branch.column)) if branch.column else "new rows"


def _is_useful(metrics: Metrics) -> bool:
    if "deviance" in (first := metrics.errors[0]):  # Rare counts leave most of it to chance.
        return metrics.skill and first["deviance"] < first["constant_deviance"]
    if "r2" in first:
        return metrics.skill and max(error["r2"] for error in metrics.errors) > _USEFUL_GAIN
    surer = first["log_loss"] < (1 - _USEFUL_GAIN) * first["constant_log_loss"]
    return metrics.skill and (surer or first["error_rate"] < first["constant_error_rate"] / 2)


def error_sentences(model: TableModel, metrics: Metrics, opening: str, rows: str) -> list[str]:
    if is_classifier(model):
        return class_error_sentences(model, metrics, f"{opening} on {rows}")
    pairs = list(zip(ensemble_of(model).targets.names, metrics.errors, strict=True))
    return _regression_sentences(pairs, opening, rows)


def _regression_sentences(
    errors: list[tuple[str, dict[str, Any]]], opening: str, rows: str
) -> list[str]:
    def beside_constant(error: dict[str, Any]) -> str:
        return (
            f"{number(error['rmse'])} (RMSE), against {number(error['constant_rmse'])} for always "
            f"guessing the mean. R² is {error['r2']:.{2 if error['r2'] < 0.99 else 4}f}."
        )

    if "deviance" in (first := errors[0][1]):
        own, plain = number(first["deviance"]), number(first["constant_deviance"])
        deviance = f"The mean deviance is {own}, against {plain}."
        return [f"{opening} on {rows}: {beside_constant(first)} {deviance}"]
    if len(errors) == 1:
        return [f"{opening} on {rows}: {beside_constant(errors[0][1])}"]
    if len(errors) <= _MOST_TARGETS:
        return [f"{opening} of {name} on {rows}: {beside_constant(e)}" for name, e in errors]
    worst, *_, best = sorted(errors, key=lambda pair: pair[1]["r2"])
    return [
        f"{opening} on {rows}, for the {which} target, {name}: {beside_constant(error)}"
        for which, (name, error) in (("easiest", best), ("hardest", worst))
    ]


def _headline(ensemble: Ensemble, classifies: bool) -> str:
    """The answer in one sentence, with no term of statistics."""
    leading, targets = leading_branch(ensemble), ensemble.targets.names
    metrics = leading.ensemble.validation.metrics
    name = targets[0] if len(targets) == 1 else "the targets"
    among = f", for {rows_of(leading)}" if leading.column else ""
    if not _is_useful(metrics):
        return (
            f"These columns cannot predict {name}{among}: the model does no better than a fixed "
            "guess."
        )
    if classifies:
        errors = metrics.errors[0]
        if "cost" in errors:
            return (
                f"The model's mistakes in {name} cost {number(errors['cost'])} for each row held "
                f"out, against {number(errors['constant_cost'])} for the best fixed guess{among}."
            )
        if errors["constant_error_rate"] < _RARE and "auc" in errors:
            return (
                f"Shown a held-out row with a rare {name} and one without, the model told which "
                f"was which {percent(errors['auc'])} of the time{among}."
            )
        right = 1 - errors["error_rate"]
        low, high = (percent(round(e, 9)) for e in wilson_interval(right, metrics.effective_rows))
        return (
            f"The model named the right {name} for {percent(right)} of the rows held out. On new "
            f"rows like them, expect {' to '.join(dict.fromkeys((low, high)))}{among}."
        )
    if len(targets) > 1:
        shares = sorted(max(1 - error["r2"], 0) ** 0.5 for error in metrics.errors)
        share = " to ".join(dict.fromkeys(map(percent, (shares[0], shares[-1]))))
        return f"The model's errors are {share} of those of always guessing the mean{among}."
    if "deviance" in (errors := metrics.errors[0]):
        share = percent(1 - errors["deviance"] / errors["constant_deviance"])
        return f"The model explains {share} of the deviance of {name} from its mean{among}."
    own, constant = metrics.nine_in_ten
    return (
        f"Nine predictions of {name} in ten are within {number(own)} of the truth, against "
        f"{number(constant)} for always guessing the mean{among}."
    )


def table_page(model: TableModel, X: Any, y: Any, data_name: str | None = None) -> Page:
    """If X and y are not the training rows, the page is about the model's errors on them."""
    ensemble, classifies, blended = (
        ensemble_of(model),
        is_classifier(model),
        len(model.members_) > 1,
    )
    sample, training = None, True
    if X is not None:
        sample = Sample.of(X, y, model)
        training = ensemble.was_trained_on(frame_for(model, X), y)
    # An exposure that came as values is not in X, so these rows' errors cannot be known.
    if training or not (sample and sample.targets) or ensemble.targets.exposure is True:
        validation, opening = (
            leading_branch(ensemble).ensemble.validation,
            [_headline(ensemble, classifies)],
        )
        text = "Each row was predicted without being seen, as a new row would be."
        text += " The charts are of the full model." * bool(ensemble.compaction)
        worst = _worst_training_rows(model, X if training else None, sample)
    else:
        predictions, count = _predictions_for(model, sample), len(sample.rows)
        metrics, these = Metrics.of(predictions, classifies), f"these {counted(count, 'row')}"
        validation = ValidationResults("", count, metrics, held_out=predictions)
        opening = error_sentences(model, metrics, "Error", these)
        text = (
            f"These are the model's answers for {these}. Any that it learned from look better than "
            "new ones would."
        )
        worst = worst_among(model, predictions, sample.rows, f"The largest errors on {these}.")
    drift = []
    if sample and not training:
        drift = [drift_section(ensemble.drift(sample.rows), importances_by_column(model))]
    sections = [
        accuracy_section(model, validation, text),
        *threshold_sections(model, validation.metrics),
        *drift,
        *_column_sections(model, sample),
        *worst,
        *ranking_sections(sample),
        _members(model),
        *_regularisation(model, sample if training else None),
    ]
    if ensemble.estimator:
        sections += training_sections(ensemble.estimator)
    if certificate := model.certificate_:
        sections.append(certificate_section(certificate, "Each model" if blended else "The fit"))
    title = f"Predicting {subject_of(model)}" + (f" in {data_name}" if data_name else "")
    return Page(title, [*opening, *summary_sentences(model)], model.notes_, sections)


def subject_of(model: TableModel) -> str:
    targets = ensemble_of(model).targets.names
    return targets[0] if len(targets) == 1 else counted(len(targets), "target")


def _predictions_for(model: TableModel, sample: Sample) -> Predictions:
    if is_classifier(model) and not (known := sample.Y.any(axis=1)).all():
        raise InputError(
            f"Row {sample.rows.index[known.argmin()]} has a class that the model never saw. Leave "
            "such rows out, or fit the model with them."
        )
    return ensemble_of(model).against(sample.rows, sample.Y)


def accuracy_section(model: TableModel, validation: ValidationResults, text: str) -> Section:
    heading = "Predictions against the truth"
    if is_classifier(model):
        counts = "The count of rows for each pair of classes. Those on the diagonal are right."
        trust = (
            "Rows grouped by the probability of their most probable class. Near the line, that "
            "probability can be taken at its word. The bars show the room for chance."
        )
        figures = [
            Figure(counts, partial(draw_confusion, model.classes_, validation.metrics)),
            Figure(trust, partial(draw_calibration, validation.metrics)),
        ]
        return Section(heading, text, figures)
    dot, targets = "a row" if validation.held_out else "a group of rows", ensemble_of(model).targets
    text += f" A dot is {dot}, and on the line it is exactly right."
    text += " RMSE is the size of a typical error."
    shown = enumerate(targets.names[:_MOST_PLOTTED_TARGETS])
    figures = [
        Figure("", partial(draw_record, validation, at, name), name="held_out")
        for at, name in shown
    ]
    header = ("Target", "RMSE", "RMSE of the mean", "R²")
    rows = [
        (name, number(e["rmse"]), number(e["constant_rmse"]), f"{e['r2']:.2f}")
        for name, e in zip(targets.names, validation.metrics.errors, strict=True)
    ]
    return Section(heading, text, figures, [header, *rows] if len(rows) > 1 else ())


def _leading_columns(model: TableModel, most: int) -> list[str]:
    shares = list(importances_by_column(model).items())[:most]
    return [name for name, share in shares if share > _MINOR * shares[0][1]]


def _column_sections(model: TableModel, sample: Sample | None) -> list[Section]:
    if not (bars := min(int(np.count_nonzero(model.feature_importances_)), MOST_BARS)):
        return []
    ensemble = ensemble_of(model)
    text = (
        "Each column's share of the change in predictions when its values are shuffled. Columns "
        "that carry the same information split their share."
    )
    charts = [Figure("", partial(plot.importances, model), (HALF[0], 0.8 + 0.22 * bars))]
    if len(channels([item.name for item in ensemble.encoder.inputs])):
        along = partial(plot.importances, model, in_order=True)
        charts.insert(0, Figure("", along, name="importances_in_order"))
    sections = [Section("Which columns matter", text, charts), *date_sections(model)]
    if sample:
        first, *others = ensemble.targets.names
        text = (
            f"The average prediction{f' of {first}' if others else ''} as one column changes and "
            "the others stay as they are. Each figure has its own scale. This is what the model "
            "does, and no proof of cause: in the data, related columns seldom change alone."
        )
        names = _leading_columns(model, _MOST_EFFECTS)
        figures = [Figure("", partial(plot.effect, model, sample, name), THIRD) for name in names]
        sections.append(Section("What the important columns do", text, figures))
        sections.append(row_section(model, sample))
    return sections


def _worst_training_rows(model: TableModel, X: Any, sample: Sample | None) -> list[Section]:
    """X is given only if it is the training table."""
    validation = ensemble_of(model).validation
    if not (validation.held_out and validation.worst_labels):
        if (
            X is None
            or not (sample and sample.targets)
            or ensemble_of(model).targets.exposure is True
        ):
            return []
        text = f"The largest errors in a sample of {counted(len(sample.Y), 'training row')}."
        return worst_among(model, _predictions_for(model, sample), sample.rows, text)
    text = "The largest errors on rows held out. Check these rows for mistakes in the data."
    labels, context = list(validation.worst_labels), None
    if isinstance(X, pd.DataFrame):
        rows = frame_for(model, X).set_axis(X.index.astype(str))
        if rows.index.is_unique and set(labels) <= set(rows.index):
            context = rows.loc[labels]
    return _worst_rows(model, validation.held_out, labels, context, text)


def worst_among(
    model: TableModel, predictions: Predictions, rows: pd.DataFrame, text: str
) -> list[Section]:
    context = rows.iloc[predictions.worst(is_classifier(model))]
    return _worst_rows(model, predictions, list(map(str, context.index)), context, text)


def _worst_rows(
    model: TableModel, predictions: Predictions, labels: list[str], context: Any, text: str
) -> list[Section]:
    """`labels` name the worst rows, and `context` holds their inputs if those are known."""
    if is_classifier(model):
        header, *rows = _wrong_classes(model.classes_, predictions)
    else:
        header, *rows = _largest_errors(ensemble_of(model), predictions)
    shown = [] if context is None else _leading_columns(model, _CONTEXT_COLUMNS)
    table = [["Row", *header, *shown]]
    shown = [ColumnNames(context.columns).find(name, "an input of the model") for name in shown]
    for k, cells in enumerate(rows):
        if cells:
            inputs = [] if context is None else context[shown].astype(object).iloc[k]
            table.append([labels[k], *cells, *map(_cell, inputs)])
    if len(table) == 1:
        return [Section("The worst rows", "No row got the wrong class.")]
    return [Section("The worst rows", text, table=table)]


def _cell(value: Any) -> str:
    if pd.isna(value):
        return ""
    return f"{value:.6g}" if isinstance(value, float) else cell_text(value)[:60]


def _largest_errors(ensemble: Ensemble, predictions: Predictions) -> list[list[str]]:
    """Of several targets, each row shows the one with the largest error."""
    targets, pair = ensemble.targets, (predictions.truth, predictions.predicted)
    residuals, several = pair[0] - pair[1], len(targets.names) > 1
    rmse = np.sqrt(np.mean(residuals**2, axis=0))
    table = [["Target"] * several + ["True", "Predicted"]]
    for row in predictions.worst(False):
        at = int(np.argmax(np.abs(residuals[row]) / targets.scales))
        values = [number_within(side[row, at], rmse[at]) for side in pair]
        table.append([targets.names[at]] * several + values)
    return table


def _wrong_classes(classes: np.ndarray, predictions: Predictions) -> list[list[str]]:
    """A row that got the right class has no cells."""
    table, worst = [["True", "Predicted", "Probability"]], predictions.worst(True)
    for row, decision in zip(worst, predictions.decisions[worst], strict=True):
        truth, chance = predictions.truth[row].argmax(), predictions.predicted[row, decision]
        cells = [str(classes[truth]), str(classes[decision]), percent(chance)]
        table.append(cells if truth != decision else [])
    return table


def _regularisation(model: TableModel, sample: Sample | None) -> list[Section]:
    """The figures on alpha are of one member, and say nothing of a blend that does not use it."""
    if len(model.members_) == 1:
        return regularisation_sections(model, sample)
    name = ensemble_of(model).path_member
    if not (weight := sum(member.weight for member in model.members_ if member.name == name)):
        return []
    remark = f"The figures show this for one member, {name}, whose weight is {percent(weight)}."
    return regularisation_sections(model, sample, remark)


def _members(model: TableModel) -> Section:
    heading = "What the model is made of"
    if len(model.members_) == 1:
        return Section(heading, f"One model: {model.members_[0].name}.")
    members = sorted(model.members_, key=lambda member: (-member.weight, member.loss))
    rows = [(m.name, percent(m.weight), number(m.loss**0.5)) for m in members if m.weight]
    text = "The prediction blends these members, with the weights that did best on rows held out."
    if unused := [member.name for member in members if not member.weight]:
        text += f" Also tried, and given no weight: {'; '.join(unused)}."
    main, *branches = ensemble_of(model).kinds_of_row()
    if branches:
        text += f" This is the blend for {rows_of(main)}. Each other kind of row has its own."
    return Section(heading, text, table=[("Member", "Weight", "Error alone"), *rows])
