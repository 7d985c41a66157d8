"""How good a table model is: as facts for scripts, and in plain words."""

from dataclasses import asdict
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from shrinkage._app.reports.words import figure, percent
from shrinkage._cells.headers import counted, listed
from shrinkage._core.base.arrays import TINY
from shrinkage._estimators.record import Record, plausible_shares
from shrinkage._estimators.table import TableModel

_METHODS = {
    "rows": "Each row was predicted by a model fitted to the others.",
    "folds": "Each fold of rows was predicted by a model fitted without it.",
    "groups": "Each group was predicted by a model fitted to the other groups.",
    "time": "Later rows were predicted by models fitted to earlier ones.",
}
_MOST_TARGETS = 5
_MOST_COLUMNS = 5
# A smaller gain over the constant guess may be the luck of tuning.
_REAL_GAIN = 0.02


def _regression_errors(record: Record, targets: list[str]) -> list[dict[str, Any]]:
    model, constant = (
        np.sqrt(np.average((guess - record.truth) ** 2, axis=0, weights=record.weights)).tolist()
        for guess in (record.predicted, record.constant)
    )
    return [
        {
            "target": name,
            "rmse": rmse,
            "constant_rmse": base,
            "r2": 1 - (rmse / base) ** 2 if base else 0.0,
        }
        for name, rmse, base in zip(targets, model, constant, strict=True)
    ]


def _classification_errors(record: Record, targets: list[str]) -> list[dict[str, Any]]:
    labels, errors = record.truth.argmax(axis=1), dict[str, Any](target=targets[0])
    for prefix, guess in (("", record.predicted), ("constant_", record.constant)):
        surprise = -np.log(np.maximum(guess[np.arange(len(labels)), labels], TINY))
        for name, losses in (
            ("error_rate", guess.argmax(axis=1) != labels),
            ("log_loss", surprise),
        ):
            errors[prefix + name] = float(np.average(losses, weights=record.weights))
    return [errors]


def _selected(model: TableModel) -> list[str]:
    """The columns that --max-features kept."""
    kept = getattr(getattr(model, "_machine", None), "selected_", None)
    if kept is None:
        return []
    pairs = zip(model._encoder.inputs, model._encoder.groups(), strict=True)
    return [item.name for item, group in pairs if np.isin(group, kept).any()]


def facts(model: TableModel) -> dict[str, Any]:
    classes = is_classifier(model)
    errors = _classification_errors if classes else _regression_errors
    order = np.argsort(-model.feature_importances_, kind="stable")
    return {
        "task": "classification" if classes else "regression",
        "targets": model._target_names,
        **({"classes": model.classes_.tolist()} if classes else {}),
        "rows": model._record.rows,
        "columns": len(model._encoder.inputs),
        "held_out": model._record.method,
        "errors": errors(model._record, model._target_names),
        "importances": {model._names[j]: float(model.feature_importances_[j]) for j in order},
        **({"selected": chosen} if (chosen := _selected(model)) else {}),
        "members": [member._asdict() for member in model.members_],
        "certificate": asdict(model.certificate_) if model.certificate_ else None,
    }


def _regression_words(errors: list[dict[str, Any]]) -> list[str]:
    def beside_constant(error: dict[str, Any]) -> str:
        return (
            f"{figure(error['rmse'])} (RMSE), against {figure(error['constant_rmse'])} for always "
            f"guessing the mean. R² is {error['r2']:.{2 if error['r2'] < 0.99 else 4}f}."
        )

    if len(errors) == 1:
        return [f"Expected error on new rows: {beside_constant(errors[0])}"]
    if len(errors) <= _MOST_TARGETS:
        return [
            f"Expected error of {e['target']} on new rows: {beside_constant(e)}" for e in errors
        ]
    worst, *_, best = sorted(errors, key=lambda error: error["r2"])
    return [
        f"Expected error on new rows, for the {which} target, {e['target']}: {beside_constant(e)}"
        for which, e in (("easiest", best), ("hardest", worst))
    ]


def _is_useful(errors: list[dict[str, Any]]) -> bool:
    if "r2" in (first := errors[0]):
        return bool(max(error["r2"] for error in errors) > _REAL_GAIN)
    surer = first["log_loss"] < (1 - _REAL_GAIN) * first["constant_log_loss"]
    return bool(surer or first["error_rate"] < first["constant_error_rate"] / 2)


def headline(model: TableModel) -> str:
    """The answer in one breath, with no term of statistics."""
    errors, record = facts(model)["errors"], model._record
    first, name = errors[0], errors[0]["target"] if len(errors) == 1 else "the targets"
    if not _is_useful(errors):
        return f"These columns cannot predict {name}: the model does no better than a fixed guess."
    if is_classifier(model):
        right, count = 1 - first["error_rate"], record.weights.sum() ** 2 / sum(record.weights**2)
        low, high = (percent(round(end, 9)) for end in plausible_shares(right, count))
        return (
            f"The model named the right {name} for {percent(right)} of the rows held out. On new "
            f"rows like them, expect {' to '.join(dict.fromkeys((low, high)))}."
        )
    if len(errors) > 1:
        shares = sorted(max(1 - error["r2"], 0) ** 0.5 for error in errors)
        share = " to ".join(dict.fromkeys(map(percent, (shares[0], shares[-1]))))
        return f"The model's errors are {share} of those of always guessing the mean."
    misses = np.abs(record.truth - np.hstack([record.predicted, record.constant]))
    own, base = np.quantile(misses, 0.9, axis=0, weights=record.weights, method="inverted_cdf")
    return (
        f"Nine predictions of {name} in ten are within {figure(own)} of the truth, against "
        f"{figure(base)} for always guessing the mean."
    )


def sentences(model: TableModel) -> list[str]:
    known = facts(model)
    errors, first = known["errors"], known["errors"][0]
    what = listed(known["targets"]) if len(errors) <= 3 else counted(len(errors), "target")
    lines = [
        f"Learned to predict {what} from {counted(known['columns'], 'column')} and "
        f"{counted(known['rows'], 'row')}."
    ]
    if is_classifier(model):
        lines.append(
            f"Expected error on new rows: {percent(first['error_rate'])} get the wrong class, "
            f"against {percent(first['constant_error_rate'])} for always guessing the commonest."
        )
    else:
        lines += _regression_words(errors)
    lines.append(_METHODS[known["held_out"]])
    if (judged := len(model._record.truth)) < known["rows"]:
        lines[-1] += f" The error is that of {counted(judged, 'row')}."
    if 0 < (chosen := len(known.get("selected", ()))) < known["columns"]:
        lines.append(f"It uses {counted(chosen, 'top-ranked column')}, ranked afresh in each fold.")
    if not _is_useful(errors):
        return [*lines, "That is no real gain: these columns say little or nothing of the target."]
    leading = list(known["importances"].items())[:_MOST_COLUMNS]
    shares = [
        f"{name} ({percent(share)})" for name, share in leading if share >= leading[0][1] / 100
    ]
    return [*lines, f"Columns that matter most: {', '.join(shares)}."]
