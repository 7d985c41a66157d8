"""Models for the rows that a table model's own folds do not speak for.

A row of a new group, or one later than all the training rows, is harder to predict than a row held
out from among them. Each such kind of row gets a model that was tuned and validated on its kind.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from shrinkage._cells.columns import Column
from shrinkage._core.base.arrays import Host
from shrinkage._estimators import dependence, flattery, screening
from shrinkage._estimators.features import numeric
from shrinkage._estimators.training_table import TrainingTable

if TYPE_CHECKING:
    from shrinkage._estimators.table import TableModel

NEW_GROUPS, KNOWN_GROUPS, LATER = "new groups", "known groups", "later rows"
# What the parent model is left with.
OTHERS = {NEW_GROUPS: KNOWN_GROUPS, KNOWN_GROUPS: NEW_GROUPS, LATER: "rows within the period"}
_LEAST_IMPORTANCE = 0.01


@dataclass(frozen=True)
class Branch:
    """The `model` for one kind of `rows`, which the `column` tells from the others."""

    rows: str
    column: str
    model: "TableModel"

    def takes(self, frame: pd.DataFrame, parent: "TableModel") -> Host:
        if self.rows == LATER:
            assert self.model._clock is not None
            return self.model._clock.horizons(frame) > 0
        if self.rows == KNOWN_GROUPS:
            return self.model._encoder.knows(self.column, frame)
        return ~parent._encoder.knows(self.column, frame)


def group_branches(
    table: TrainingTable, named: dict[str, Column], Y: Host
) -> Iterator[tuple[str, str, TrainingTable]]:
    """`named` has the column that the user gave as the groups, which is not among the table's."""
    if table.groups is None:
        for name in table.identifiers[:1]:
            yield NEW_GROUPS, name, table.for_new_groups(name)
    for name, column in named.items():
        if dependence.group_share(table.columns, dependence.group_labels(column.values), Y, True):
            yield KNOWN_GROUPS, name, table.for_known_groups(name, column)


def time_branches(
    table: TrainingTable, model: "TableModel", Y: Host, judged: Host, residuals: Host
) -> Iterator[tuple[str, str, TrainingTable]]:
    """One if the targets depend on a clock. The `model` has these `residuals` at `judged` rows."""
    if table.moments is not None:
        return
    if (clock := dependence.find_clock(table.columns, table.stands_for)) is None:
        return
    times = numeric(table.columns[clock.name].values)
    order = np.random.default_rng(0).permutation(len(Y))
    order = order[np.argsort(times[order], kind="stable")]
    is_time = clock.spelling.kind == "date" or screening.is_axis(clock.name)
    if not is_time and flattery.is_sorted(Y[order]):
        return
    ranks = np.argsort(np.argsort(order)[judged])
    steps = np.arange(len(Y))
    if (
        model.feature_importances_[model._names.index(clock.name)] > _LEAST_IMPORTANCE
        or flattery.serial_correlation(steps, Y[order])
        or flattery.serial_correlation(steps[: len(ranks)], residuals[ranks])
    ):
        yield LATER, clock.name, table.for_later_rows(clock)
