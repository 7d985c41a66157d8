"""Checks of the settings and arguments that the estimators share."""

import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np
from sklearn.utils import check_array, check_random_state

from shrinkage._core.base.arrays import Host, on_device, to_host
from shrinkage._errors import InputError

Value = TypeVar("Value")


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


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


def numbers(name: str, values: Any, zero: bool = False) -> Host:
    """One number or a flat, non-empty sequence of them."""
    entries = np.atleast_1d(np.asarray(values, dtype=object))
    if entries.ndim != 1 or entries.size == 0:
        raise InputError(f"{name} must be a number or a flat, non-empty sequence of numbers.")
    return np.array([number(name, entry, zero) for entry in entries])


def one_or_each(name: str, values: Any, count: int, unit: str, zero: bool = False) -> Host:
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
    return int(check_random_state(random_state).randint(2**31 - 1))


def row_weights(sample_weight: Any, count: int) -> Host | None:
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Real):
        sample_weight = np.full(count, sample_weight)
    if on_device(sample_weight):
        sample_weight = to_host(sample_weight)
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (count,):
        raise InputError(f"sample_weight has shape {weights.shape}, but there are {count} rows.")
    if weights.min() < 0:
        raise InputError(f"sample_weight is negative at position {int(weights.argmin())}.")
    return weights


def weighted_positions(weights: Host) -> Host:
    """The rows that count: a weight of 0 deletes a row."""
    if not weights.any():
        raise InputError("Every sample weight is zero, so there is nothing to learn from.")
    return np.flatnonzero(weights)


def check_coverage(coverage: Any) -> float:
    if not (isinstance(coverage, Real) and 0 < float(coverage) < 1):
        raise InputError(f"coverage must lie between 0 and 1, such as 0.9, not {coverage!r}.")
    return float(coverage)
