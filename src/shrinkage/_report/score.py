"""A table model's errors on rows whose target is known, beside those expected at training."""

from dataclasses import dataclass, replace

import pandas as pd
from numpy.typing import NDArray
from sklearn.base import is_classifier

from shrinkage._report.classes import decision_sentences, threshold_sections
from shrinkage._report.drift import drift_section, drift_sentences
from shrinkage._report.page import Page, Section, number, percent
from shrinkage._report.table import (
    accuracy_section,
    error_sentences,
    importances_by_column,
    rows_of,
    subject_of,
    worst_among,
)
from shrinkage._tabular.drift import Change
from shrinkage._tabular.ensemble import Branch
from shrinkage._tabular.metrics import Metrics, Predictions, ValidationResults
from shrinkage._tabular.model import TableModel
from shrinkage._tabular.prediction import ensemble_of
from shrinkage._utils.errors import counted

# Each measure's name and its format.
_MEASURES = {
    "rmse": ("RMSE", number),
    "r2": ("R²", "{:.3f}".format),
    "deviance": ("deviance", number),
    "error_rate": ("error rate", percent),
    "cost": ("cost", number),
    "auc": ("AUC", "{:.3f}".format),
    "average_precision": ("average precision", number),
    "log_loss": ("log loss", number),
}
# Chosen to keep the summary short: the targets whose expected errors it gives.
_MOST_TARGETS = 5


@dataclass(frozen=True)
class Score:
    """How the `model` does on these `rows`. Most are of the `kind` whose error was expected."""

    model: TableModel
    rows: pd.DataFrame
    predictions: Predictions
    metrics: Metrics
    kind: Branch
    changes: list[Change] | None

    @classmethod
    def of(
        cls, model: TableModel, rows: pd.DataFrame, Y: NDArray, weights: NDArray | None
    ) -> "Score":
        """Y holds the targets, or an indicator for each class."""
        ensemble = ensemble_of(model)
        predictions = ensemble.against(rows, Y)
        if weights is not None:
            predictions = replace(predictions, weights=weights)
        metrics = Metrics.of(predictions, is_classifier(model))
        kind, changes = ensemble.usual_kind(rows), ensemble.drift(rows)
        return cls(model, rows, predictions, metrics, kind, changes)

    @property
    def these(self) -> str:
        return f"these {len(self.rows):,} rows" if len(self.rows) > 1 else "this row"

    def sentences(self) -> list[str]:
        lines = error_sentences(self.model, self.metrics, "Error", self.these)
        several = len(expected := self.kind.ensemble.errors()) > 1
        for errors in expected[:_MOST_TARGETS]:
            figures = [
                f"{n} {show(errors[k])}" for k, (n, show) in _MEASURES.items() if k in errors
            ]
            which = f" of {errors['target']}" * several
            lines.append(
                f"Expected{which} at training, on {rows_of(self.kind)}: {', '.join(figures)}."
            )
        return [*lines, *decision_sentences(self.model), *drift_sentences(self.changes)]

    def page(self, data_name: str, notes: list[str]) -> Page:
        model, count = self.model, len(self.rows)
        results = ValidationResults("", count, self.metrics, held_out=self.predictions)
        sections = [
            self._comparison(),
            drift_section(self.changes, importances_by_column(model)),
            accuracy_section(model, results, f"These are the model's answers for {self.these}."),
            *threshold_sections(model, self.metrics),
            *worst_among(
                model, self.predictions, self.rows, f"The largest errors on {self.these}."
            ),
        ]
        title = f"Scoring the predictions of {subject_of(model)} in {data_name}"
        return Page(title, self.sentences(), notes, sections)

    def _comparison(self) -> Section:
        expected = self.kind.ensemble.errors()
        rows = [
            (
                name[0].upper() + name[1:] + f" of {then['target']}" * (len(expected) > 1),
                show(now[key]),
                show(then[key]),
            )
            for now, then in zip(self.metrics.errors, expected, strict=True)
            for key, (name, show) in _MEASURES.items()
            if key in now and key in then
        ]
        held = counted(self.kind.ensemble.validation.metrics.n_rows, "row")
        text = (
            f"What was expected is the error on {held} held out in training, for "
            f"{rows_of(self.kind)}. Both are of samples, so they differ by chance too."
        )
        return Section("Now and at training", text, table=[("Measure", "Now", "Expected"), *rows])
