"""Decide from all of a column's cells whether it holds numbers, dates or text."""

import re
from contextlib import suppress
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd

from shrinkage._cells.dates import DATE_TYPE, date_from_number, is_date, parse_dates
from shrinkage._cells.distinct import Distinct
from shrinkage._cells.numbers import parse_bare, parse_numbers
from shrinkage._cells.spelling import Hints, Parsed, Spelling
from shrinkage._cells.text import (
    GAPS,
    case_matters,
    commonest_spellings,
    is_placeholder,
    na_is_a_code,
    plain,
)
from shrinkage._errors import InputError

_STRAY_SHARE = 0.1
_MIXTURE_SHARE = 0.2
_FEW_LEVELS = 10
_TRUTHS = {"true": 1, "false": 0}
_LARGEST_EXACT = 2.0**53
_LEADING_ZERO = re.compile(r"(?m)^0[0-9]+$")
# Hours, minutes, days and months.
_PADDED = re.compile(r"[0-5]?[0-9]")


class Reading(NamedTuple):
    """A column's values, how they were written, and remarks that do not name the column."""

    values: np.ndarray | pd.api.extensions.ExtensionArray
    spelling: Spelling
    remarks: list[str]


def infer(cells: Distinct, hints: Hints) -> Reading:
    """Read the column as the kind it is known to be, else as the kind that fits its cells."""
    known = hints.known.kind if hints.known else None
    filled = np.array([not is_placeholder(text) for text in cells.texts])
    if known == "text" or (not known and _holds_labels(cells.texts, filled)):
        return as_text(cells, hints)
    mixture = []
    for kind in [known] if known else ["number", "date"]:
        parsed = (_parse_numbers if kind == "number" else _parse_dates)(cells, filled, hints)
        strays = filled & pd.isna(parsed.values)
        if known or _are_gaps(strays, parsed.values, cells):
            return _by_row(parsed, filled, cells, hints)
        if cells.counts[filled & ~strays].sum() >= _MIXTURE_SHARE * cells.counts[filled].sum():
            mixture = [f"read as text, since not every cell is a {kind}: {cells.quote(strays)}."]
    text = as_text(cells, hints)
    return text._replace(remarks=mixture + text.remarks)


def as_bare_numbers(cells: np.ndarray, decimal: str | None) -> Reading | None:
    """A short cut for text cells that are all plain numbers or gaps, and need no remark."""
    if pd.api.types.infer_dtype(cells, skipna=False) != "string":
        return None
    texts = cells.tolist()
    filled = None if GAPS.isdisjoint(texts) else np.array([text not in GAPS for text in texts])
    texts = texts if filled is None else cells[filled].tolist()
    parsed = parse_bare(texts, decimal)
    if not parsed or lost_digits(parsed.values):
        return None
    if not parsed.spelling.decimal and _LEADING_ZERO.search("\n".join(texts)):
        return None
    values = parsed.values
    if filled is not None:
        values = np.full(len(cells), np.nan)
        values[filled] = parsed.values
    return Reading(whole_as_integers(values), parsed.spelling, [])


def as_text(cells: Distinct, hints: Hints) -> Reading:
    """Read the column as categories."""
    remarks = []
    if hints.known:
        keeps_na = hints.known.keeps_na
    elif keeps_na := "NA" in cells.texts and na_is_a_code(cells.texts):
        remarks.append("NA was kept as a code like the others. If it means a gap, empty its cells.")
    filled = np.array([text not in GAPS or (keeps_na and text == "NA") for text in cells.texts])
    written = np.array(cells.texts, dtype=object)
    categories = np.full(len(written), np.nan, dtype=object)
    cased = hints.known.cased if hints.known else case_matters(written[filled].tolist())
    categories[filled] = commonest_spellings(written[filled].tolist(), cells.counts[filled], cased)
    merged = filled & (categories != written)
    if merged.any() and len(set(categories[filled])) < len(set(written[filled])):
        remarks.append(f"merged with a commoner spelling of the same text: {cells.quote(merged)}.")
    values = pd.array(categories, dtype="str").take(cells.codes)
    return Reading(values, Spelling("text", keeps_na=keeps_na, cased=cased), remarks)


def whole_as_integers(values: np.ndarray) -> np.ndarray:
    """int64 if that loses nothing, so that 12 and 12.0 give the same column."""
    if values.dtype.kind != "f" or not len(values) or not values[0].is_integer():
        return values
    exact = (np.abs(values) < _LARGEST_EXACT).all() and (values == np.rint(values)).all()
    return values.astype(np.int64) if exact else values


def _holds_labels(texts: list[str], filled: np.ndarray) -> bool:
    """Whether the cells are codes such as 007, or nothing but words such as "None"."""
    if not filled.any():
        return any(text.isalpha() and text not in GAPS for text in texts)
    if all(text.startswith("1:") and len(text) < 6 for text in compress(texts, filled)):
        return True  # Dilutions, and no times of day.
    joined, numbers = "\n".join(texts), (text for text in texts if text.isdigit())
    return (
        not all(map(_PADDED.fullmatch, numbers))
        and bool(_LEADING_ZERO.search(joined))
        and not re.search(r"[0-9][.,][0-9]", joined)
    )


def _parse_numbers(cells: Distinct, filled: np.ndarray, hints: Hints) -> Parsed:
    values = cells.numbers.copy()
    if hints.known:
        truths = np.array([_TRUTHS.get(text.lower(), np.nan) for text in cells.texts])
        values = np.fmin(values, truths)
    written = filled & np.isnan(values)
    parsed = parse_numbers(list(compress(cells.texts, written)), cells.counts[written], hints)
    values[written] = parsed.values
    return parsed._replace(values=values)


def _parse_dates(cells: Distinct, filled: np.ndarray, hints: Hints) -> Parsed:
    texts = [date_from_number(text) for text in cells.texts] if hints.known else cells.texts
    if not any(map(is_date, texts)):
        return Parsed(np.full(len(texts), "NaT", DATE_TYPE), Spelling("date"))
    parsed = parse_dates(pd.Series(list(map(plain, texts)), dtype="str"), hints)
    if hints.known and texts != cells.texts:
        return parsed._replace(remark="its numbers were read as dates.")
    return parsed


def _are_gaps(strays: np.ndarray, values: np.ndarray, cells: Distinct) -> bool:
    """Whether the cells that did not parse are few, or are one or two words for no reading."""
    parsed, counts = ~pd.isna(values), cells.counts
    n_stray, n_parsed = counts[strays].sum(), counts[parsed].sum()
    words = list(compress(cells.texts, strays))
    measured = values.dtype.kind == "f" and parsed.sum() > 4 and (values[parsed] % 1).any()
    if (
        len(words) <= 2
        and not re.search(r"\d", "".join(words))
        and (measured or parsed.sum() > _FEW_LEVELS)
    ):
        return True
    # A word that recurs among a few levels is one of them, as in 0, 1, 2, 3+.
    if parsed.sum() <= _FEW_LEVELS and (counts[strays] > 2).any():
        return False
    return n_stray <= max(_STRAY_SHARE * (n_stray + n_parsed), min(3, n_parsed / 2))


def _by_row(parsed: Parsed, filled: np.ndarray, cells: Distinct, hints: Hints) -> Reading:
    """Spread the parsed cells over their rows, with gaps for those that did not parse."""
    if parsed.question:
        text, readings = parsed.question
        row = cells.rows[np.argmax(cells.codes == list(map(plain, cells.texts)).index(plain(text)))]
        raise InputError(f"{text!r} in row {row} {readings}")
    remarks = [parsed.remark] if parsed.remark else []
    strays = filled & ~np.isfinite(parsed.values)
    if strays.any():
        remarks.append(f"not a {parsed.spelling.kind}, so read as a gap: {cells.quote(strays)}.")
    values = parsed.values[cells.codes]
    if parsed.spelling.kind == "number":
        values[np.isinf(values)] = np.nan
        written = set(compress(cells.texts, filled)) if lost_digits(values) else set()
        if written and all(text.removeprefix("-").isdigit() for text in written):
            if not hints.known and len(set(parsed.values[filled])) < len(written):
                return as_text(cells, hints)  # Codes that a float cannot tell apart.
            with suppress(ValueError, OverflowError):
                values = np.array([int(cells.texts[code]) for code in cells.codes], np.int64)
    return Reading(whole_as_integers(values), parsed.spelling, remarks)


def lost_digits(values: np.ndarray) -> bool:
    """Whether any is too large for a float to hold all its digits. It allocates nothing."""
    low, high = np.fmin.reduce(values, initial=0), np.fmax.reduce(values, initial=0)
    return max(float(high), -float(low)) >= _LARGEST_EXACT
