"""What the estimators that accept gaps share."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from shrinkage._core.base.arrays import Host
from shrinkage._errors import InputError

WITH_GAPS: dict[str, Any] = {"dtype": [np.float64, np.float32], "ensure_all_finite": "allow-nan"}


def name_columns(model: BaseEstimator, mask: Host) -> str:
    names = getattr(model, "feature_names_in_", np.arange(len(mask)))[mask].tolist()
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return ", ".join(map(repr, names[:5])) + more


def empty_columns_note(model: BaseEstimator, empty: Host) -> list[str]:
    if empty.all():
        raise InputError("Every cell is a gap, so there is nothing to learn from.")
    if not empty.any():
        return []
    return [f"These columns are all gaps, and are filled with 0: {name_columns(model, empty)}."]
