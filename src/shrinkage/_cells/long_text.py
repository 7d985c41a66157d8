"""Short cuts for a long column of text: times, identifiers, and categories that need no mending.

Elsewhere each distinct cell is read by itself, and the column is then built anew.
"""

from contextlib import suppress

import numpy as np
import pandas as pd

from shrinkage._cells.dates import DATE_TYPE, is_date, parse_dates
from shrinkage._cells.distinct import Distinct
from shrinkage._cells.inference import Reading, as_text
from shrinkage._cells.numbers import split_amount
from shrinkage._cells.spelling import Hints, Spelling
from shrinkage._cells.text import GAPS, is_placeholder, tidy

FEWEST_ROWS = 20_000
_RUNS, _RUN_ROWS = 100, 10
_TEXT = Spelling("text")


def read_long_text(cells: pd.Series, hints: Hints) -> Reading | None:
    """None if the column is short, or has a cell that needs a closer look."""
    if len(cells) < FEWEST_ROWS:
        return None
    starts = range(0, len(cells), len(cells) // _RUNS)
    drawn = pd.concat([cells.iloc[start : start + _RUN_ROWS] for start in starts]).dropna().tolist()
    if not (sample := [text for text in map(tidy, drawn) if text not in GAPS]):
        return None
    known, repeats = hints.known and hints.known.kind, len(set(sample)) < 0.95 * len(sample)
    if known in (None, "date") and all(map(is_date, sample)):
        return _times(cells, hints)
    wordy = not any(split_amount(t) or is_date(t) or is_placeholder(t) for t in sample)
    if hints.known != _TEXT and (known or not wordy):
        return None
    if repeats:
        return _categories(cells, hints)
    spaced = any(text != text.strip() for text in drawn)
    return Reading(_with_gaps(cells.str.strip() if spaced else cells).array, _TEXT, [])


def _with_gaps(cells: pd.Series) -> pd.Series:
    gaps = cells.isin(GAPS)
    return cells.mask(gaps) if gaps.any() else cells


def _categories(cells: pd.Series, hints: Hints) -> Reading | None:
    """The column as it is, if reading its distinct cells changes none of them."""
    levels = pd.Series(cells.unique()).dropna()
    read = as_text(Distinct.of(levels, levels.index), hints)
    untouched = not read.remarks and read.values.tolist() == levels.tolist()
    return read._replace(values=cells.array) if untouched else None


def _times(cells: pd.Series, hints: Hints) -> Reading | None:
    if cells.dtype.storage == "pyarrow":
        with suppress(ValueError):  # Arrow is six times quicker, but takes only ISO and no zones.
            times = cells.astype("timestamp[us][pyarrow]").astype(DATE_TYPE).to_numpy()
            return Reading(times, Spelling("date", zone=""), [])
    parsed = parse_dates((cells := _with_gaps(cells)).fillna(""), hints)
    sound = not parsed.question and np.isnat(parsed.values).sum() == cells.isna().sum()
    return Reading(parsed.values, parsed.spelling, []) if sound else None
