"""What the estimators that accept gaps share."""

import warnings
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning

from shrinkage._core.arrays import Host
from shrinkage._core.certificate import Certificate
from shrinkage._errors import InputError

WITH_GAPS: dict[str, Any] = {"dtype": [np.float64, np.float32], "ensure_all_finite": "allow-nan"}


def forget(model: BaseEstimator) -> None:
    """A fit must not leave results of an earlier one behind, even if it fails."""
    for name in [name for name in vars(model) if name.endswith("_") and name[0] != "_"]:
        delattr(model, name)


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


def warn_if_short(certificate: Certificate, remedy: str) -> None:
    if not certificate.converged:
        warnings.warn(
            f"The solver stopped after {certificate.iterations:,} iterations at a duality gap of "
            f"{certificate.gap:.1e}, so this fit may be short of the optimum. {remedy}",
            ConvergenceWarning,
            stacklevel=3,
        )
