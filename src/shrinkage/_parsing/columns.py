"""Parse a column of cells of any type as numbers, dates or categories.

Typed columns, plain numbers and long regular text take fast paths. In any other column, each
distinct cell is parsed once, and the results are spread over the rows.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from shrinkage._parsing.dates import DATE_TYPE, date_from_number, is_date, parse_dates
from shrinkage._parsing.formats import ColumnFormat, Parsed, ReadOptions
from shrinkage._parsing.numbers import parse_numbers, parse_plain_numbers, split_amount
from shrinkage._parsing.text import (
    MISSING_TEXTS,
    DistinctCells,
    case_matters,
    commonest_spellings,
    is_placeholder,
    na_is_a_code,
    plain,
    tidy,
)
from shrinkage._utils.errors import InputError

# Rules of thumb for cells that do not parse. Up to this share of a column, or this many in a short
# one, are typos. A column in which the last share does parse draws a note if it is read as text.
_MAX_INVALID_SHARE, _MAX_INVALID_COUNT, _MIXED_SHARE = 0.1, 3, 0.2
# Rule of thumb: so few distinct numbers may be the levels of a category.
_FEW_LEVELS = 10
# float64 holds every integer below this.
LARGEST_EXACT = 2.0**53
# Rule of thumb: a share of 1 may overshoot a little, and anything larger may be a percentage.
LARGEST_FRACTION = 1.5
# A spreadsheet's day counts for 1954 and 2064, between which most recorded dates lie.
_DAY_COUNTS = 20_000, 60_000
# Rules of thumb: from this length, a sample of 100 runs of 10 rows costs little beside the column.
LONG_COLUMN, _SAMPLED_RUNS, _RUN_LENGTH = 20_000, 100, 10
# Rule of thumb: if this share of that sample is distinct, the column holds identifiers.
_IDENTIFIER_SHARE = 0.95

_LEADING_ZERO = re.compile(r"(?m)^0[0-9]+$")
_PADDED_TIME_PART = re.compile(r"[0-5]?[0-9]")  # Hours, minutes, days and months.
_DATE_NAME = re.compile(r"(?<![a-z])date(?![a-z])|Date|DATE")
_NUMBER, _TEXT = ColumnFormat("number"), ColumnFormat("text")


@dataclass(frozen=True)
class Column:
    """Typed values, how they were written, and notes for the user."""

    values: Any  # a Series from `parse_column`, and otherwise an array
    format: ColumnFormat
    notes: tuple[str, ...] = ()


def parse_column(name: str, cells: pd.Series, **options: Any) -> Column:
    """Parse a Series, with any `ReadOptions`. Messages quote its index as row numbers."""
    column = parse_cells(name, cells, cells.index, ReadOptions(**options))
    series = pd.Series(column.values, index=cells.index, name=cells.name, copy=False)
    return replace(column, values=series)


def parse_cells(
    name: str, cells: pd.Series | np.ndarray, rows: np.ndarray | pd.Index, options: ReadOptions
) -> Column:
    """`parse_column` without the cost of a Series, which counts over thousands of columns."""
    known = options.known
    if missing := options.missing or (known.missing if known else ()):
        cells = _mask_missing(pd.Series(cells), missing)
    try:
        column = _parse(cells, rows, options)
        if column.format.kind == "date":
            column = _in_fitted_zone(column, known)
        elif column.format.kind == "number":
            column = _in_fitted_unit(column, known)
    except InputError as error:
        raise InputError(f"Column {name!r}: {error}") from None
    notes = column.notes
    if column.format.kind == "number" and not known and _may_be_day_counts(name, column.values):
        notes += ("read as numbers. If they are dates, format them as dates and save again.",)
    written = replace(column.format, missing=missing) if missing else column.format
    return Column(column.values, written, tuple(f"Column {name!r}: {note}" for note in notes))


def whole_as_integers(values: np.ndarray) -> np.ndarray:
    """int64 if that loses nothing, so that 12 and 12.0 give the same column."""
    if values.dtype.kind != "f" or not len(values) or not values[0].is_integer():
        return values
    exact = (np.abs(values) < LARGEST_EXACT).all() and (values == np.rint(values)).all()
    return values.astype(np.int64) if exact else values


def lost_digits(values: np.ndarray) -> bool:
    """Whether any is too large for a float to hold all its digits. It allocates nothing."""
    low, high = np.fmin.reduce(values, initial=0), np.fmax.reduce(values, initial=0)
    return max(float(high), -float(low)) >= LARGEST_EXACT


def _mask_missing(cells: pd.Series, missing: tuple[str, ...]) -> pd.Series:
    """A number is missing however it is written: −9 as well as −9.00."""
    numbers = pd.to_numeric(pd.Series(missing), errors="coerce").dropna()
    if cells.dtype.kind in "iuf":
        return cells.mask(cells.isin(numbers))
    texts = cells.astype("str").str.strip()
    values = pd.to_numeric(texts.str.replace(",", "."), errors="coerce")
    return cells.mask(texts.isin(missing) | values.isin(numbers))


def _parse(
    cells: pd.Series | np.ndarray, rows: np.ndarray | pd.Index, options: ReadOptions
) -> Column:
    """Take the first fast path that applies, or else parse each distinct cell."""
    known, kind = options.known_kind, cells.dtype.kind
    if isinstance(cells.dtype, pd.CategoricalDtype) and not known:
        return _as_text(DistinctCells.of(cells, rows), options)
    if kind == "m":
        return _parse(pd.Series(cells).dt.total_seconds(), rows, options)
    if kind in "iuf" and known in (None, "number"):
        values = _as_64_bits(cells)
        if not (np.isinf(values).any() if kind == "f" else lost_digits(values)):
            return Column(values, _NUMBER)
    if kind == "M" and known in (None, "date"):
        times = pd.DatetimeIndex(cells)
        naive = times.tz_convert(None) if times.tz else times
        zone = getattr(times.tz, "key", "UTC") if times.tz else ""
        return Column(naive.to_numpy().astype(DATE_TYPE), ColumnFormat("date", zone=zone))
    may_be_plain = isinstance(cells, np.ndarray) and kind == "O" and known in (None, "number")
    if may_be_plain and (column := _as_plain_numbers(cells, options.decimal)):
        return column
    if isinstance(cells.dtype, pd.StringDtype) and (column := parse_long_text(cells, options)):
        return column
    return _infer(DistinctCells.of(cells, rows), options)


def _infer(cells: DistinctCells, options: ReadOptions) -> Column:
    """Parse the column as the kind it is known to be, else as the kind that fits its cells."""
    known = options.known_kind
    filled = np.array([not is_placeholder(text) for text in cells.texts])
    if known == "text" or (not known and _holds_labels(cells.texts, filled)):
        return _as_text(cells, options)
    mixed: tuple[str, ...] = ()
    for kind in [known] if known else ["number", "date"]:
        parsed = (_as_numbers if kind == "number" else _as_dates)(cells, filled, options)
        invalid = filled & pd.isna(parsed.values)
        if known or _count_as_missing(invalid, parsed.values, cells):
            return _by_row(parsed, filled, cells, options)
        if cells.counts[filled & ~invalid].sum() >= _MIXED_SHARE * cells.counts[filled].sum():
            mixed = (f"read as text, since not every cell is a {kind}: {cells.quote(invalid)}.",)
    column = _as_text(cells, options)
    return replace(column, notes=mixed + column.notes)


def _holds_labels(texts: list[str], filled: np.ndarray) -> bool:
    """Whether the cells are codes such as 007, or nothing but words such as "None"."""
    if not filled.any():
        return any(text.isalpha() and text not in MISSING_TEXTS for text in texts)
    if all(text.startswith("1:") and len(text) < 6 for text in compress(texts, filled)):
        return True  # Dilutions, and no times of day.
    joined, numbers = "\n".join(texts), (text for text in texts if text.isdigit())
    return (
        not all(map(_PADDED_TIME_PART.fullmatch, numbers))
        and bool(_LEADING_ZERO.search(joined))
        and not re.search(r"[0-9][.,][0-9]", joined)
    )


def _as_text(cells: DistinctCells, options: ReadOptions) -> Column:
    known, notes = options.known, []
    if known:
        keeps_na = known.keeps_na
    elif keeps_na := "NA" in cells.texts and na_is_a_code(cells.texts):
        notes.append("NA was kept as a category. If it means a missing value, empty its cells.")
    filled = np.array([t not in MISSING_TEXTS or (keeps_na and t == "NA") for t in cells.texts])
    written = np.array(cells.texts, dtype=object)
    categories = np.full(len(written), np.nan, dtype=object)
    cased = known.cased if known else case_matters(written[filled].tolist())
    categories[filled] = commonest_spellings(written[filled].tolist(), cells.counts[filled], cased)
    merged = filled & (categories != written)
    if merged.any() and len(set(categories[filled])) < len(set(written[filled])):
        notes.append(f"merged with a commoner spelling of the same text: {cells.quote(merged)}.")
    values = pd.array(categories, dtype="str").take(cells.codes)
    return Column(values, ColumnFormat("text", keeps_na=keeps_na, cased=cased), tuple(notes))


def _as_numbers(cells: DistinctCells, filled: np.ndarray, options: ReadOptions) -> Parsed:
    values = cells.numbers.copy()
    if options.known:
        booleans = [{"true": 1, "false": 0}.get(text.lower(), np.nan) for text in cells.texts]
        values = np.fmin(values, booleans)
    written = filled & np.isnan(values)
    parsed = parse_numbers(list(compress(cells.texts, written)), cells.counts[written], options)
    values[written] = parsed.values
    return parsed._replace(values=values)


def _as_dates(cells: DistinctCells, filled: np.ndarray, options: ReadOptions) -> Parsed:
    texts = [date_from_number(text) for text in cells.texts] if options.known else cells.texts
    if not any(map(is_date, texts)):
        return Parsed(np.full(len(texts), "NaT", DATE_TYPE), ColumnFormat("date"))
    parsed = parse_dates(pd.Series(list(map(plain, texts)), dtype="str"), options)
    if texts != cells.texts:
        return parsed._replace(note="its numbers were read as dates.")
    return parsed


def _count_as_missing(invalid: np.ndarray, values: np.ndarray, cells: DistinctCells) -> bool:
    """Whether the cells that did not parse are few, or are one or two words for no reading."""
    valid, counts = ~pd.isna(values), cells.counts
    n_invalid, n_valid = counts[invalid].sum(), counts[valid].sum()
    words, few_levels = list(compress(cells.texts, invalid)), valid.sum() <= _FEW_LEVELS
    measured = values.dtype.kind == "f" and valid.sum() > 4 and (values > np.floor(values)).any()
    if len(words) <= 2 and not re.search(r"\d", "".join(words)) and (measured or not few_levels):
        return True
    # A word that recurs among a few levels is one of them, as in 0, 1, 2, 3+.
    if few_levels and (counts[invalid] > 2).any():
        return False
    if n_invalid <= _MAX_INVALID_SHARE * (n_invalid + n_valid):
        return True
    return n_invalid <= min(_MAX_INVALID_COUNT, n_valid / 2)


def _by_row(
    parsed: Parsed, filled: np.ndarray, cells: DistinctCells, options: ReadOptions
) -> Column:
    """Spread the parsed cells over their rows, with missing values for those that did not parse."""
    if parsed.ambiguity:
        text, message = parsed.ambiguity
        row = cells.rows[np.argmax(cells.codes == list(map(plain, cells.texts)).index(plain(text)))]
        raise InputError(f"{text!r} in row {row} {message}")
    notes, kind = [parsed.note] if parsed.note else [], parsed.format.kind
    if (invalid := filled & ~np.isfinite(parsed.values)).any():
        notes.append(f"not a {kind}, so read as a missing value: {cells.quote(invalid)}.")
    values = parsed.values[cells.codes]
    if kind == "number":
        values[np.isinf(values)] = np.nan
        written = set(compress(cells.texts, filled)) if lost_digits(values) else set()
        if written and all(text.removeprefix("-").isdigit() for text in written):
            if not options.known and len(set(parsed.values[filled])) < len(written):
                return _as_text(cells, options)  # Codes that a float cannot tell apart.
            with suppress(ValueError, OverflowError):
                values = np.array([int(cells.texts[code]) for code in cells.codes], np.int64)
    return Column(whole_as_integers(values), parsed.format, tuple(notes))


def _as_64_bits(cells: pd.Series | np.ndarray) -> np.ndarray:
    if isinstance(cells, pd.Series):
        nullable = not isinstance(cells.dtype, np.dtype) and cells.hasnans
        cells = cells.to_numpy(np.float64, na_value=np.nan) if nullable else cells.to_numpy()
    fits = cells.dtype.kind == "i" or (cells.dtype.kind == "u" and cells.max(initial=0) < 2**63)
    return cells.astype(np.int64 if fits else np.float64, copy=False)


def _as_plain_numbers(cells: np.ndarray, decimal: str | None) -> Column | None:
    """The fast path for text cells that are all plain numbers or missing, and need no note."""
    if pd.api.types.infer_dtype(cells, skipna=False) != "string":
        return None
    texts, filled = cells.tolist(), None
    if not MISSING_TEXTS.isdisjoint(texts):
        filled = np.array([text not in MISSING_TEXTS for text in texts])
        texts = cells[filled].tolist()
    parsed = parse_plain_numbers(texts, decimal)
    if not parsed or lost_digits(parsed.values):
        return None
    if not parsed.format.decimal and _LEADING_ZERO.search("\n".join(texts)):
        return None
    values = parsed.values
    if filled is not None:
        values = np.full(len(cells), np.nan)
        values[filled] = parsed.values
    return Column(whole_as_integers(values), parsed.format)


def parse_long_text(cells: pd.Series, options: ReadOptions) -> Column | None:
    """The fast path for many dates or words. None if any cell needs a closer look."""
    if len(cells) < LONG_COLUMN:
        return None
    starts = range(0, len(cells), len(cells) // _SAMPLED_RUNS)
    runs = np.add.outer(starts, range(_RUN_LENGTH)).ravel()
    drawn = cells.array.take(runs[runs < len(cells)]).dropna().tolist()
    if not (sample := [text for text in map(tidy, drawn) if text not in MISSING_TEXTS]):
        return None
    distinct = set(sample)
    if options.known_kind in (None, "date") and all(map(is_date, distinct)):
        return _long_dates(cells, options)
    all_words = not any(split_amount(t) or is_date(t) or is_placeholder(t) for t in distinct)
    if options.known != _TEXT and (options.known or not all_words):
        return None
    if len(distinct) >= _IDENTIFIER_SHARE * len(sample):  # No spellings to merge.
        spaced = any(text != text.strip() for text in drawn)
        return Column(_with_nan(cells.str.strip() if spaced else cells).array, _TEXT)
    # Categories stay as they are if parsing the distinct cells changes none of them.
    levels = pd.Series(cells.unique()).dropna()
    column = _as_text(DistinctCells.of(levels, levels.index), options)
    unchanged = not column.notes and column.values.tolist() == levels.tolist()
    return replace(column, values=cells.array) if unchanged else None


def _long_dates(cells: pd.Series, options: ReadOptions) -> Column | None:
    if cells.dtype.storage == "pyarrow":
        with suppress(ValueError):  # Arrow is six times quicker, but takes only ISO and no zones.
            times = cells.astype("timestamp[us][pyarrow]").astype(DATE_TYPE).to_numpy()
            return Column(times, ColumnFormat("date", zone=""))
    parsed = parse_dates((cells := _with_nan(cells)).fillna(""), options)
    valid = not parsed.ambiguity and np.isnat(parsed.values).sum() == cells.isna().sum()
    return Column(parsed.values, parsed.format) if valid else None


def _with_nan(cells: pd.Series) -> pd.Series:
    missing = cells.isin(MISSING_TEXTS)
    return cells.mask(missing) if missing.any() else cells


def _in_fitted_zone(column: Column, known: ColumnFormat | None) -> Column:
    """Dates with a zone come as UTC, and go to the zone of the fit, or else to their own."""
    times, own = column.values, column.format.zone
    zone = own if known is None or known.zone is None else known.zone
    if bool(zone) != bool(own) and not np.isnat(times).all():
        now, then = ("a", "none") if own else ("no", "one")
        raise InputError(
            f"its times have {now} time zone, and those of the fit had {then}. Write both one way."
        )
    zoned = pd.DatetimeIndex(times, tz="UTC").tz_convert(zone).array if zone else times
    return Column(zoned, replace(column.format, zone=zone), column.notes)


def _in_fitted_unit(column: Column, known: ColumnFormat | None) -> Column:
    """Refuse a unit that could not be converted, and scale percentages that lack their sign."""
    values, own, notes = column.values, column.format, column.notes
    fractions = not (np.abs(values[:1000]) > LARGEST_FRACTION).any()
    if own.unit and known and known.unit not in (None, own.unit):
        raise InputError(f"its numbers are in {own.unit!r}, but were in {known.unit!r} in the fit.")
    if own.unit and own.unit.isalpha() and not (known and known.unit):
        change = ", but had no unit in the fit" if known else ""
        notes += (f"its numbers are in {own.unit!r}{change}.",)
    if known and known.scale < 1 and known.fractions and not (own.unit or fractions):
        notes += (f"read in {known.unit}, as in the fit.",)
        return Column(values * known.scale, replace(own, scale=known.scale), notes)
    return Column(values, replace(own, fractions=fractions), notes)


def _may_be_day_counts(name: str, values: np.ndarray) -> bool:
    """Whether a column that is named as a date holds a spreadsheet's day counts."""
    if not (len(values) and _DATE_NAME.search(str(name))):
        return False
    return bool(np.fmin.reduce(values) > _DAY_COUNTS[0] and np.fmax.reduce(values) < _DAY_COUNTS[1])
