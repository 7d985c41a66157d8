"""Short cuts for a long column of text that hardly repeats, such as times or identifiers.

Elsewhere each distinct cell is read by itself, which for these columns means every cell.
"""

from contextlib import suppress

import numpy as np
import pandas as pd

from shrinkage._cells.dates import DATE_TYPE, ISO, split_moment
from shrinkage._cells.distinct import Distinct
from shrinkage._cells.inference import Reading, infer
from shrinkage._cells.numbers import split_amount
from shrinkage._cells.spelling import Hints, Spelling
from shrinkage._cells.text import GAPS, tidy
from shrinkage._errors import InputError

FEWEST_ROWS = 20_000
_SAMPLED = 1000
_DAY_AND_CLOCK = r"\S+ (?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d{1,6})?)?"


def read_long_text(cells: pd.Series, rows: np.ndarray | pd.Index, hints: Hints) -> Reading | None:
    """None if the column is short, repeats itself, or has a cell that needs a closer look."""
    if len(cells) < FEWEST_ROWS:
        return None
    drawn = np.random.default_rng(0).choice(len(cells), _SAMPLED, replace=False)
    sample = [text for text in map(tidy, cells.take(drawn).dropna()) if text not in GAPS]
    if len(set(sample)) <= 0.95 * len(sample):
        return None
    known = hints.known.kind if hints.known else None
    if known in (None, "date") and all(map(split_moment, sample)):
        return _iso_times(_with_gaps(cells)) or _days_and_clocks(_with_gaps(cells), rows, hints)
    wordy = not any(split_amount(text) or split_moment(text) for text in sample)
    if hints.known == Spelling("text") or (wordy and not known):
        return Reading(_with_gaps(cells.str.strip()).array, Spelling("text"), [])
    return None


def _with_gaps(cells: pd.Series) -> pd.Series:
    if cells.str.len().min() > max(map(len, GAPS)):
        return cells
    gaps = cells.isin(GAPS)
    return cells.mask(gaps) if gaps.any() else cells


def _iso_times(cells: pd.Series) -> Reading | None:
    if cells.dtype.storage == "pyarrow":
        with suppress(ValueError):  # Arrow is six times quicker, but takes no zones.
            times = cells.astype("timestamp[us][pyarrow]").astype(DATE_TYPE).to_numpy()
            return Reading(times, Spelling("date"), [])
    if cells.dropna().str.fullmatch(ISO.pattern).all():
        with suppress(ValueError):
            zoned = pd.to_datetime(cells, format="ISO8601", utc=True)
            return Reading(zoned.dt.tz_localize(None).to_numpy(DATE_TYPE), Spelling("date"), [])
    return None


def _days_and_clocks(cells: pd.Series, rows: np.ndarray | pd.Index, hints: Hints) -> Reading | None:
    """Taken apart, the days repeat, and so do the times of day."""
    if not cells.dropna().str.fullmatch(_DAY_AND_CLOCK).all():
        return None
    try:
        days = infer(Distinct.of(cells.str.replace(" .*", "", regex=True), rows), hints)
    except InputError:
        return None  # The question should quote a whole cell.
    if days.spelling.kind != "date" or days.remarks:
        return None
    codes, clocks = pd.factorize(cells.str.replace(".* ", "", regex=True).fillna("0:00"))
    spans = pd.to_timedelta([clock + ":00" * (clock.count(":") == 1) for clock in clocks])
    return days._replace(values=days.values + spans.to_numpy("timedelta64[us]")[codes])
