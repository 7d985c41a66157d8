"""Turn a column of cells of any type into numbers, dates or categories."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from shrinkage._cells.dates import DATE_TYPE
from shrinkage._cells.distinct import Distinct
from shrinkage._cells.inference import Reading, as_bare_numbers, as_text, infer, lost_digits
from shrinkage._cells.long_text import read_long_text
from shrinkage._cells.spelling import Hints, Spelling
from shrinkage._cells.text import fold
from shrinkage._errors import InputError

__all__ = ["Column", "Spelling", "fold", "interpret", "read_cells"]

_NUMBER = Spelling("number")
# Anything above this is no share of 1, but may be one of 100.
_LARGEST_FRACTION = 1.5
_DATE_NAME = re.compile(r"(?<![a-z])date(?![a-z])|Date|DATE")


@dataclass(frozen=True)
class Column:
    """Typed values, how they were written, and sentences for the user."""

    values: pd.Series
    spelling: Spelling
    notes: tuple[str, ...]


def interpret(
    name: str,
    cells: pd.Series,
    *,
    decimal: str | None = None,
    dates: str | None = None,
    known: Spelling | None = None,
) -> Column:
    """Read cells as numbers, dates or text. Messages quote the index labels as row numbers.

    `decimal` and `dates` settle cells such as 1,234 and 01/02/2024 where the column itself does
    not. `known`, the spelling from a fit, forces the kind and settles what is still ambiguous.
    """
    values, spelling, notes = read_cells(name, cells, cells.index, Hints(decimal, dates, known))
    series = pd.Series(values, index=cells.index, name=cells.name, copy=False)
    return Column(series, spelling, tuple(notes))


def read_cells(
    name: str, cells: pd.Series | np.ndarray, rows: np.ndarray | pd.Index, hints: Hints
) -> Reading:
    """`interpret` without the cost of a Series, which counts over thousands of columns."""
    known = hints.known
    if missing := hints.missing or (known.missing if known else ()):
        cells = _without(missing, pd.Series(cells))
    try:
        values, spelling, remarks = _read(cells, rows, hints)
        spelling = replace(spelling, missing=missing) if missing else spelling
        if spelling.kind == "date":
            values, spelling = _on_one_clock(values, spelling, known)
        elif spelling.kind == "number":
            values, spelling = _on_one_scale(values, spelling, known, remarks)
    except InputError as error:
        raise InputError(f"Column {name!r}: {error}") from None
    if spelling.kind == "number" and not known and _may_be_day_counts(name, values):
        remarks.append("read as numbers. If they are dates, format them as dates and save again.")
    return Reading(values, spelling, [f"Column {name!r}: {remark}" for remark in remarks])


def _without(missing: tuple[str, ...], cells: pd.Series) -> pd.Series:
    """A number is missing however it is spelt: −9 as well as −9.00."""
    numbers = pd.to_numeric(pd.Series(missing), errors="coerce").dropna()
    if cells.dtype.kind in "iuf":
        return cells.mask(cells.isin(numbers))
    texts = cells.astype("str").str.strip()
    pointed = pd.to_numeric(texts.str.replace(",", "."), errors="coerce")
    return cells.mask(texts.isin(missing) | pointed.isin(numbers))


def _on_one_clock(instants: Any, own: Spelling, known: Spelling | None) -> tuple[Any, Spelling]:
    """Dates with a zone come as UTC, and go in the zone of the fit, or else in their own."""
    zone = own.zone if known is None or known.zone is None else known.zone
    if bool(zone) != bool(own.zone) and not np.isnat(instants).all():
        now, then = ("a", "none") if own.zone else ("no", "one")
        raise InputError(
            f"its times have {now} time zone, and those of the fit had {then}. Write both one way."
        )
    zoned = pd.DatetimeIndex(instants, tz="UTC").tz_convert(zone).array if zone else instants
    return zoned, replace(own, zone=zone)


def _read(cells: pd.Series | np.ndarray, rows: np.ndarray | pd.Index, hints: Hints) -> Reading:
    known = hints.known.kind if hints.known else None
    kind = cells.dtype.kind
    if isinstance(cells.dtype, pd.CategoricalDtype) and not known:
        return as_text(Distinct.of(cells, rows), hints)
    if kind == "m":
        return _read(pd.Series(cells).dt.total_seconds(), rows, hints)
    if kind in "iuf" and known in (None, "number"):
        values = _plain_numbers(cells)
        if not (np.isinf(values).any() if kind == "f" else lost_digits(values)):
            return Reading(values, _NUMBER, [])
    if kind == "M" and known in (None, "date"):
        moments = pd.DatetimeIndex(cells)
        naive = moments.tz_convert(None) if moments.tz else moments
        zone = getattr(moments.tz, "key", "UTC") if moments.tz else ""
        return Reading(naive.to_numpy().astype(DATE_TYPE), Spelling("date", zone=zone), [])
    may_be_bare = isinstance(cells, np.ndarray) and kind == "O" and known in (None, "number")
    if may_be_bare and (bare := as_bare_numbers(cells, hints.decimal)):
        return bare
    if isinstance(cells.dtype, pd.StringDtype) and (long := read_long_text(cells, hints)):
        return long
    return infer(Distinct.of(cells, rows), hints)


def _plain_numbers(cells: pd.Series | np.ndarray) -> np.ndarray:
    if isinstance(cells, pd.Series):
        nullable = not isinstance(cells.dtype, np.dtype) and cells.hasnans
        cells = cells.to_numpy(np.float64, na_value=np.nan) if nullable else cells.to_numpy()
    fits = cells.dtype.kind == "i" or (cells.dtype.kind == "u" and cells.max(initial=0) < 2**63)
    return cells.astype(np.int64 if fits else np.float64, copy=False)


def _may_be_day_counts(name: str, values: np.ndarray) -> bool:
    """Whether a column named as a date holds a spreadsheet's day counts from 1954 to 2064."""
    if not (len(values) and _DATE_NAME.search(str(name))):
        return False
    return bool(np.fmin.reduce(values) > 20_000 and np.fmax.reduce(values) < 60_000)


def _on_one_scale(
    values: Any, own: Spelling, known: Spelling | None, remarks: list[str]
) -> tuple[Any, Spelling]:
    """The cells' own units have been converted, where they could be."""
    fractions = not (np.abs(values[:1000]) > _LARGEST_FRACTION).any()
    if own.unit and known and known.unit not in (None, own.unit):
        raise InputError(f"its numbers are in {own.unit!r}, but were in {known.unit!r} in the fit.")
    if own.unit and own.unit.isalpha() and not (known and known.unit):
        remarks.append(
            f"its numbers are in {own.unit!r}{', but had no unit in the fit' * bool(known)}."
        )
    if known and known.scale < 1 and known.fractions and not (own.unit or fractions):
        remarks.append(f"read in {known.unit}, as in the fit.")
        return values * known.scale, replace(own, scale=known.scale)
    return values, replace(own, fractions=fractions)
