"""What every estimator does before a fit and after it."""

import warnings
import zlib
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning

from shrinkage._core.base.arrays import to_host
from shrinkage._core.base.certificate import Certificate


def forget(model: BaseEstimator) -> None:
    """A fit must not leave results of an earlier one behind, even if it fails."""
    for name in list(vars(model)):
        if name in ("_intake", "_place", "_column_labels", "_target_fingerprint") or (
            name.endswith("_") and name[0] != "_"
        ):
            delattr(model, name)


def warn_if_short(certificate: Certificate, remedy: str, stacklevel: int = 3) -> None:
    if not certificate.converged:
        warnings.warn(
            f"The solver stopped after {certificate.iterations:,} iterations at a duality gap of "
            f"{certificate.gap:.1e}, so this fit may be short of the optimum. {remedy}",
            ConvergenceWarning,
            stacklevel=stacklevel,
        )


def warn_if_unproved(certificate: Certificate) -> None:
    if not certificate.converged:
        warnings.warn(
            f"Rounding left a duality gap of {certificate.gap:.1e}, so this fit may be short of "
            "the optimum. Use a larger alpha, or bring the columns to similar scales.",
            ConvergenceWarning,
            stacklevel=5,
        )


def fingerprint(values: Any) -> int:
    """Recognises the same numbers in the same order, to single precision, and holds none."""
    with np.errstate(over="ignore"):
        rounded = np.ascontiguousarray(values, np.float64).astype(np.float32) + np.float32(0)
    return zlib.crc32(np.nan_to_num(rounded, copy=False).ravel().view(np.uint8).data)


def target_fingerprint(y: Any) -> int:
    """Of numbers, or of the order in which labels come."""
    y = to_host(y).ravel()
    return fingerprint(y if y.dtype.kind in "biuf" else np.unique(y, return_inverse=True)[1])
