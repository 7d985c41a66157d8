"""Whether a target is a quantity or a class."""

import re

import numpy as np
import pandas as pd

from shrinkage._cells.text import cell_text, fold
from shrinkage._errors import InputError
from shrinkage._estimators.missing_values import MissingValues
from shrinkage._estimators.ranking import MOST_NUMBERED_CLASSES, counts_up

_CLASS_NAME = re.compile(
    r"(?<![a-z])(class(es)?|label|category|type|species|digit|cluster)(?![a-z])"
)


def guess_task(targets: pd.DataFrame) -> tuple[str, list[str]]:
    """The task, and a note if the other one is plausible too."""
    name, values = str(targets.columns[0]), targets.iloc[:, 0].dropna()
    if targets.shape[1] > 1 or values.dtype.kind == "M":
        return "regression", []
    if values.dtype.kind not in "iuf":
        return "classification", []
    blanked = MissingValues.of({name: values}).blanked({name: values})[0]
    values = blanked.get(name, values).dropna()
    distinct = np.unique(values)
    if len(distinct) == 2:
        return "classification", []
    if len(distinct) < 2 or len(values) < 3 * len(distinct) or (distinct % 1).any():
        return "regression", []
    few = len(distinct) <= MOST_NUMBERED_CLASSES
    seen = f"The target {name!r} holds {len(distinct)} different whole numbers, taken as"
    if _CLASS_NAME.search(fold(name)) or counts_up(distinct):
        return "classification", [f"{seen} classes. For a quantity, use --task regression."]
    return "regression", [f"{seen} a quantity. For classes, use --task classification."] * few


def class_labels(targets: pd.DataFrame) -> pd.Series:
    """Whole numbers stay numbers, even beside gaps. Other labels become text."""
    if targets.shape[1] > 1:
        raise InputError("Classes are predicted one target at a time. Give a single --target.")
    values = targets.iloc[:, 0]
    if (
        values.dtype.kind in "iuf"
        and not (values.dropna() % 1).any()
        and values.abs().max() < 2**63
    ):
        return values.astype("Int64")
    return values.astype(object).map(cell_text, na_action="ignore")
