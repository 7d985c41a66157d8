"""Checks of what a caller passes to an estimator, and of whether its fit converged.

In order: parameters, X and its labels, sample weights, `cv` and `groups`, and the certificate.
scikit-learn is imported on first use, since `shrinkage predict` can do without it.
"""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import wraps
from inspect import signature
from itertools import chain, repeat
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from array_api_compat import is_torch_array
from numpy.typing import NDArray
from scipy import sparse

from shrinkage._base.certificate import Certificate
from shrinkage._base.path import PathOptions
from shrinkage._data.dataset import Dataset
from shrinkage._data.folds import (
    Fold,
    group_folds,
    merge_folds,
    random_folds,
    ready_to_merge,
    restrict_folds,
    with_duplicates_together,
)
from shrinkage._parsing.text import cell_text
from shrinkage._utils.arrays import (
    Array,
    cast,
    from_numpy,
    namespace,
    on_device,
    on_supported_device,
    spans,
    to_numpy,
)
from shrinkage._utils.errors import InputError, listed, warn
from shrinkage._utils.resources import parallel_map, require_memory

Value = TypeVar("Value")
Method = TypeVar("Method", bound=Callable[..., Any])

FLOATS = [np.float64, np.float32]
ALLOW_NAN: dict[str, Any] = {"dtype": FLOATS, "ensure_all_finite": "allow-nan"}
# Rule of thumb: reading this many numbers takes longer than starting a thread.
_LARGE = 2**22


def is_named(value: Any, name: str) -> bool:
    """Whether a parameter, which may be an array or a function, is this word."""
    return isinstance(value, str) and value == name


def is_auto(value: Any) -> bool:
    return is_named(value, "auto")


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def whole_number(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise InputError(f"{name} must be a whole number, 1 or more, not {value!r}.")
    return int(value)


def number(name: str, value: Any, zero: bool = False) -> float:
    """A finite number above 0, or 0 itself if `zero`."""
    real = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (0 < real < math.inf or (zero and real == 0)):
        raise InputError(f"{name} must be a number {'≥' if zero else '>'} 0, not {value!r}.")
    return real


def numbers(name: str, values: Any, zero: bool = False) -> NDArray:
    """One number or a flat, non-empty sequence of them."""
    entries = np.atleast_1d(np.asarray(values, dtype=object))
    if entries.ndim != 1 or entries.size == 0:
        raise InputError(f"{name} must be a number or a flat, non-empty sequence of numbers.")
    return np.array([number(name, entry, zero) for entry in entries])


def one_or_each(name: str, values: Any, count: int, unit: str, zero: bool = False) -> NDArray:
    if isinstance(values, str):
        raise InputError(f'{name} must be "auto", a number or one for each {unit}, not {values!r}.')
    entries = numbers(name, values, zero)
    if len(entries) not in (1, count):
        raise InputError(
            f"{name} has {len(entries)} values, but needs 1 or one per {unit}: {count}."
        )
    return np.resize(entries, count)


def unless_auto(name: str, value: Any, check: Callable[[str, Any], Value]) -> Value | None:
    return None if is_auto(value) else check(f'{name}, unless it is "auto",', value)


def seed(random_state: Any) -> int:
    from sklearn.utils import check_random_state

    return int(check_random_state(random_state).randint(2**31 - 1))


def check_coverage(coverage: Any) -> float:
    if not (isinstance(coverage, Real) and 0 < float(coverage) < 1):
        raise InputError(f"coverage must lie between 0 and 1, such as 0.9, not {coverage!r}.")
    return float(coverage)


def checked_alphas(alpha: Any, alphas: Any, zero: bool = True) -> NDArray | None:
    """The alphas to search, if any are given. `zero` allows 0 among them."""
    if alphas is None:
        return None
    if not is_auto(alpha):
        raise InputError(
            "alpha fixes the regularisation strength, and alphas searches for it: give one."
        )
    return numbers("alphas", alphas, zero)


def alpha_per_target(
    alpha: Any, alphas: Any, targets: int
) -> tuple[NDArray | None, NDArray | None]:
    """The fixed alpha of each target, and the alphas to search. At least one is None."""
    if is_auto(alpha):
        return None, checked_alphas(alpha, alphas)
    return one_or_each("alpha", alpha, targets, "target", zero=True), checked_alphas(alpha, alphas)


def shared_alpha(alpha: Any, alphas: Any) -> PathOptions:
    """The options for a penalty that has one alpha for all the targets."""
    given = checked_alphas(alpha, alphas)
    if is_auto(alpha):
        return PathOptions(alphas=given)
    if np.ndim(alpha) > 0:
        raise InputError("This penalty ties the targets together, so alpha must be one number.")
    return PathOptions(number("alpha", alpha, zero=True))


def path_options(alpha: Any, alphas: Any, tol: Any, max_iter: Any) -> PathOptions:
    return replace(
        shared_alpha(alpha, alphas),
        tol=number("tol", tol),
        max_iter=whole_number("max_iter", max_iter),
    )


def rank_cap(rank: Any) -> int | None:
    return None if rank is None else whole_number("rank", rank)


def validated(model: Any, X: Any, *y: Any, reset: bool, **rules: Any) -> Any:
    """scikit-learn's `validate_data`, for columns with any labels."""
    X = align_columns(model, X, reset)
    if rules.get("dtype") == FLOATS and "ensure_all_finite" not in rules:
        rules["ensure_all_finite"] = not _is_large_and_finite(X)
    from sklearn.utils.validation import validate_data

    return validate_data(model, X, *y, reset=reset, **rules)


def _is_large_and_finite(X: Any) -> bool:
    """scikit-learn's check of a large array, on every core and at the speed of BLAS."""
    if not (type(X) is np.ndarray and X.dtype in FLOATS and X.flags.forc and X.size > _LARGE):
        return False
    values = X.ravel(order="K")

    @np.errstate(over="ignore", invalid="ignore")
    def is_finite(part: slice) -> bool:
        return bool(np.isfinite(values[part] @ values[part]))

    return all(parallel_map(is_finite, spans(X.size, _LARGE)))


def align_columns(model: Any, X: Any, reset: bool) -> Any:
    """X with its columns in the order of the fit, if they were labelled by numbers.

    scikit-learn keeps and checks only labels that are text.
    """
    X = unmasked(X)
    if reset:
        vars(model).pop("_column_labels", None)
    if not isinstance(X, pd.DataFrame):
        return X
    known = column_labels(model)
    if not known and all(isinstance(label, str) for label in X.columns):
        return X
    labels = list(map(cell_text, X.columns))
    if len(set(labels)) < len(labels):
        return X
    if reset:
        model._column_labels = tuple(labels)
        return X
    if not known:
        # Such as "0", "1" and "2", from a file that pandas wrote.
        names = list(getattr(model, "feature_names_in_", ()))
        return X.set_axis(labels, axis=1)[names] if sorted(names) == sorted(labels) else X
    # The labels that pandas gives to a bare array mean nothing.
    if labels == list(map(str, range(len(labels)))) and sorted(labels) != sorted(known):
        return X
    if not (missing := pd.Index(known).difference(labels, sort=False).tolist()):
        return X.set_axis(labels, axis=1)[known].set_axis(range(len(known)), axis=1)
    if len(missing) < len(known):
        raise InputError(f"The model needs the columns {listed(missing)}, which are missing.")
    return X


def column_labels(model: Any) -> list[str]:
    """The training frame's column labels, if they were numbers."""
    return list(getattr(model, "_column_labels", ()))


def unmasked(values: Any) -> Any:
    """Off any device, and with NaN for a masked value, whatever lies under the mask."""
    if on_device(values):
        return to_numpy(values)
    if not isinstance(values, np.ma.MaskedArray):
        return values
    if not np.ma.is_masked(values):
        return values.data
    dtype = {"f": values.dtype, **dict.fromkeys("biu", float)}.get(values.dtype.kind, object)
    return np.ma.filled(values.astype(dtype), np.nan)


def matching_rows(method: Method) -> Method:
    """Decorates a function whose arguments each have an entry for every row.

    Their order is checked, masks become NaN, and only X stays on a device.
    """
    names = list(signature(method).parameters)

    def read(name: str, value: Any) -> Any:
        return value if name == "X" and on_device(value) else unmasked(value)

    @wraps(method)
    def checked(*args: Any, **options: Any) -> Any:
        _require_same_order(**dict(zip(names, args, strict=False)) | options)
        given = map(read, chain(names, repeat("")), args)
        return method(*given, **{name: read(name, value) for name, value in options.items()})

    return checked  # type: ignore[return-value]


def _require_same_order(**arguments: Any) -> None:
    """Refuse pandas arguments with the same index in another order. Unrelated indexes pass."""
    labelled = {n: a.index for n, a in arguments.items() if isinstance(a, pd.DataFrame | pd.Series)}
    for name, index in list(labelled.items())[1:]:
        first, rows = next(iter(labelled.items()))
        comparable = len(rows) == len(index) and rows.nlevels == index.nlevels
        if (
            comparable
            and not rows.equals(index)
            and index.isin(rows).all()
            and rows.isin(index).all()
        ):
            raise InputError(
                f"The index of {name} has the labels of {first} in another order. To pair rows by "
                f"label, pass {name}.loc[{first}.index]. To pair them by position, pass "
                f"{name}.to_numpy()."
            )


def floats_on_device(X: Array, allow_nan: bool = False) -> Array:
    """The checks of scikit-learn's `check_array`, without leaving the device."""
    xp = namespace(X)
    require_matrix(X)
    if xp.isdtype(X.dtype, "complex floating"):
        raise InputError("Complex data is not supported.")
    X = on_supported_device(X.detach().to_dense() if is_torch_array(X) else X)
    X = X if X.dtype == xp.float32 else cast(X, xp.float64)
    if bool(xp.any(xp.isinf(X))) or (not allow_nan and bool(xp.any(xp.isnan(X)))):
        raise InputError(f"X contains {'infinity' if allow_nan else 'NaN or infinity'}.")
    return X


def require_matrix(X: Array) -> None:
    if X.ndim != 2 or 0 in X.shape:
        raise InputError(
            f"X must be a matrix with rows and columns, not of shape {tuple(X.shape)}."
        )


def dense(X: Any) -> NDArray:
    """X as a kernel needs it, if memory allows."""
    if not sparse.issparse(X):
        return X
    job = f"A kernel on sparse input of {X.shape[0]:,} × {X.shape[1]:,}, made dense,"
    require_memory(3 * X.shape[0] * X.shape[1], job, "Use a linear model, which keeps it sparse.")
    return X.toarray()


def empty_columns_note(model: Any, empty: NDArray) -> list[str]:
    """A note that names the columns marked `empty`, if there are any."""
    if empty.all():
        raise InputError("Every value is missing, so there is nothing to learn from.")
    if not empty.any():
        return []
    names = getattr(model, "feature_names_in_", np.arange(len(empty)))[empty].tolist()
    return [f"These columns have only missing values, and are filled with 0: {listed(names, 5)}."]


def row_weights(sample_weight: Any, count: int) -> NDArray | None:
    if sample_weight is None:
        return None
    from sklearn.utils import check_array

    if isinstance(sample_weight, Real):
        sample_weight = np.full(count, sample_weight)
    if on_device(sample_weight):
        sample_weight = to_numpy(sample_weight)
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (count,):
        raise InputError(f"sample_weight has shape {weights.shape}, but there are {count} rows.")
    if weights.min() < 0:
        raise InputError(f"sample_weight is negative at position {int(weights.argmin())}.")
    return weights


def weighted_positions(weights: NDArray) -> NDArray:
    """The positions of the positive weights: a weight of 0 deletes a row."""
    if not weights.any():
        raise InputError("Every sample weight is zero, so there is nothing to learn from.")
    return np.flatnonzero(weights)


def counted_positions(weights: NDArray | None, count: int) -> NDArray:
    return np.arange(count) if weights is None else weighted_positions(weights)


def without_zero_weights(rows: Dataset) -> Dataset:
    kept = counted_positions(None if rows.weights is None else to_numpy(rows.weights), len(rows))
    return rows if len(kept) == len(rows) else rows[kept]


def expand_to_all_rows(values: Array, kept: NDArray, count: int, dtype: Any) -> Array:
    """From values for the `kept` rows to values for all `count`, with zeros for the others."""
    if len(kept) == count:
        return cast(values, dtype)
    result = np.zeros((count, values.shape[1]))
    result[kept] = to_numpy(values)
    return cast(from_numpy(result, values), dtype)


def codes_per_row(name: str, values: Any, count: int) -> NDArray:
    """One value for each row, coded as whole numbers from 0 in sorted order."""
    array = to_numpy(values)
    if array.shape != (count,):
        raise InputError(f"{name} needs one value per row ({count}), but has shape {array.shape}.")
    codes = pd.factorize(array, sort=True)[0]
    if (missing := int((codes < 0).sum())) > 0:
        raise InputError(f"{name} is missing for {missing} of the rows. Fill it in or drop them.")
    return codes


def make_folds(
    cv: Any, y: Any, groups: Any, kept: NDArray, classifier: bool, rows: Dataset | None = None
) -> list[Fold] | None:
    """Folds over the rows at positions `kept`, or None for leave-one-out.

    A splitter sees all the rows, so that explicit positions mean what the caller meant. Given the
    kept `rows`, duplicates share a fold, unless the caller gave groups or listed the splits.
    """
    folds = None if cv is None and groups is None else _split(cv, y, groups, kept, classifier)
    if rows is None or groups is not None or isinstance(cv, Iterable):
        return folds
    return with_duplicates_together(folds, rows)


def search_folds(
    rows: Dataset | None, cv: Any, groups: Any, kept: NDArray, y: NDArray, random_state: Any
) -> list[Fold]:
    """For a search that refits on each: `cv`'s folds, else a few of whole groups, else random.

    The `rows` are given if they are in memory.
    """
    if isinstance(cv, Integral) and not 2 <= int(cv) <= len(y):
        raise InputError(f"cv must be from 2 to n_samples={len(y)} folds, not {cv}.")
    if (folds := make_folds(cv, y, groups, kept, False, rows)) is None:
        return random_folds(len(kept), seed(random_state))
    return merge_folds(folds) if cv is None else folds


def _split(cv: Any, y: Any, groups: Any, kept: NDArray, classifier: bool) -> list[Fold]:
    from sklearn.model_selection import GroupKFold, check_cv

    count = len(y)
    codes = None if groups is None else codes_per_row("groups", groups, count)
    if codes is not None and len(np.unique(codes[kept])) < 2:
        raise InputError("groups has a single value. Holding groups out needs at least two.")
    if cv is None:
        assert codes is not None
        folds = group_folds(codes)
    else:
        grouped = codes is not None and isinstance(cv, Integral)
        splitter = GroupKFold(cv) if grouped else check_cv(cv, y, classifier=classifier)
        splits = splitter.split(np.empty((count, 1)), y, codes)
        folds = ready_to_merge([_fold(train, test, count) for train, test in splits])
    if not (folds := restrict_folds(folds, kept, count)):
        raise InputError("cv gives no split with rows on both sides.")
    return folds


def _fold(train: Any, test: Any, count: int) -> Fold:
    try:
        train, test = np.arange(count)[train], np.arange(count)[test]
    except IndexError as error:
        raise InputError(f"cv must give positions among the {count} rows: {error}") from None
    is_complement = (np.bincount(np.r_[train, test], minlength=count) == 1).all()
    return Fold(test, None if is_complement else train)


def warn_if_not_converged(certificate: Certificate, remedy: str) -> None:
    """For an iterative solver."""
    if not certificate.converged:
        from sklearn.exceptions import ConvergenceWarning

        warn(
            f"The solver stopped after {certificate.iterations:,} iterations at a duality gap of "
            f"{certificate.gap:.1e}, so this fit may be short of the optimum. {remedy}",
            ConvergenceWarning,
        )


def warn_if_inaccurate(certificate: Certificate) -> None:
    """For a direct solver."""
    if not certificate.converged:
        from sklearn.exceptions import ConvergenceWarning

        warn(
            f"Rounding left a duality gap of {certificate.gap:.1e}, so this fit may be short of "
            "the optimum. Use a larger alpha, or bring the columns to similar scales.",
            ConvergenceWarning,
        )
