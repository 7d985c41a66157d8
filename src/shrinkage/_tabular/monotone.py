"""`monotone`: a model whose predictions never move the other way along some columns.

Its members are boosted trees and ridge that each keep to that. Every later step, from the blend to
the calibration, is an increasing function of them.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from shrinkage._base.predictors import LinearFunction
from shrinkage._parsing.names import ColumnNames
from shrinkage._tabular.task import BaseLearner, FittedLearner, Task
from shrinkage._tabular.training_table import TrainingTable
from shrinkage._utils.errors import InputError


def directions(monotone: Any, frame: pd.DataFrame) -> dict[str, int]:
    """By the frame's own names, from a dict by name or by position."""
    if monotone is None:
        return {}
    if not isinstance(monotone, Mapping):
        raise InputError('monotone takes a dict such as {"area": 1, "age": -1}.')
    headers, found = ColumnNames(frame.columns), dict[str, int]()
    for key, sign in monotone.items():
        if sign not in (-1, 0, 1):
            raise InputError(
                f"monotone takes 1 (rising) or -1 (falling), not {sign!r} for {key!r}."
            )
        is_position = isinstance(key, int | np.integer) and 0 <= key < frame.shape[1]
        name = frame.columns[key] if is_position else headers.find(str(key), "named in monotone")
        found |= {name: int(sign)} if sign else {}
    return found


def constrained(table: TrainingTable, signs: Mapping[str, int], outputs: int) -> TrainingTable:
    """The table, with those columns as plain numbers: never groups, and never too large to be true.

    `outputs` counts the classes, or is 1 for numbers.
    """
    if not signs:
        return table
    if table.partitions:
        raise InputError("A monotone model needs a table that is read whole.")
    if outputs > 2:
        raise InputError(
            f"A monotone model predicts numbers or two classes, not {outputs} classes."
        )
    for name in signs:
        if name not in table.columns or table.columns[name].format.kind != "number":
            raise InputError(f"A monotone column must be an input of numbers, and {name!r} is not.")
    valid = table.missing.codes.valid_range.copy()
    valid[[name in signs for name in table.missing.names][: len(valid)]] = -np.inf, np.inf
    return replace(
        table,
        identifiers=tuple(name for name in table.identifiers if name not in signs),
        missing=replace(table.missing, codes=replace(table.missing.codes, valid_range=valid)),
    )


def _violations(predictor: Any, task: Task) -> list[int]:
    """The features whose coefficient has the wrong sign: of two classes, for the second."""
    linear = getattr(predictor, "inner", predictor)
    assert isinstance(linear, LinearFunction)
    coef = linear.coef[:, -1:] if task.classes else linear.coef
    return [j for j, sign in task.monotone.items() if (sign * coef[j] < 0).any()]


def _without_features(task: Task, features: list[int]) -> Task:
    X = task.rows.X.copy()
    X[:, features] = 0
    return replace(task, rows=replace(task.rows, X=X))


def _zeroed(predictor: Any, features: list[int]) -> Any:
    """With exactly 0 for coefficients that rounding may have left just beside it."""
    if not isinstance(predictor, LinearFunction):
        return replace(predictor, inner=_zeroed(predictor.inner, features))
    coef = predictor.coef.copy()
    coef[features] = 0
    return replace(predictor, coef=coef)


def with_right_signs(fit: Callable[[Task], FittedLearner], task: Task) -> FittedLearner:
    """A linear member, fitted again without any feature that went the wrong way."""
    dropped: list[int] = []
    while True:
        member = fit(_without_features(task, dropped))
        predictor = _zeroed(member.predictor, dropped)
        if not (wrong := _violations(predictor, task)):
            return replace(member, predictor=predictor, path=None, alpha=None)
        dropped += wrong


def signed(learner: BaseLearner) -> BaseLearner:
    """For a learner of one linear member."""
    return replace(
        learner, fit=lambda task: [with_right_signs(lambda own: learner.fit(own)[0], task)]
    )
