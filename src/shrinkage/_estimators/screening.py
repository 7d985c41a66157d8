"""Which columns of a raw table to learn from, and what to tell the user about them."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from shrinkage._core.arrays import Host
from shrinkage._estimators.features import Categories, Encoding, Quantity, Words, numeric

_IDENTIFIER_ENDINGS = {"id", "idx", "uid", "uuid", "key", "rownames", "rowid", "serial"}
_IDENTIFIER_NAMES = {
    "index",
    "row",
    "no",
    "nr",
    "num",
    "number",
    "#",
    "sample",
    "record",
    "unnamed",
}
# A count that rises by one each row is a real input if it has a name like these.
_AXIS_WORDS = {"time", "t", "x", "year", "month", "week", "day", "hour", "minute", "second"}
_AXIS_WORDS |= {"step", "cycle", "age", "period", "date", "timestamp", "wavelength", "dose"}
_CLOCK_WORDS = _AXIS_WORDS - {"x", "age", "dose"} | {"epoch", "elapsed", "frame", "unix"}
_CODE_WORDS = {"zip", "zipcode", "postcode", "code", "phone"}


def _name_words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+|#", spaced.lower())


def _named_as_identifier(name: str) -> bool:
    words = _name_words(name)
    return bool(words) and (words[-1] in _IDENTIFIER_ENDINGS or set(words) <= _IDENTIFIER_NAMES)


def _numbers_the_rows(name: str, values: pd.Series, width: int, stands_for: float) -> bool:
    if values.dtype.kind == "M" or width == 1:
        return False
    numbers = numeric(values)
    if not (numbers == np.round(numbers)).all() or len(np.unique(numbers)) < len(numbers):
        return False
    if _named_as_identifier(name):
        return True
    words = {word.removesuffix("s") for word in _name_words(name)}
    # Allow for rows that were dropped or shuffled after they were numbered.
    dense = np.ptp(numbers) < 1.05 * len(numbers) * stands_for
    return len(numbers) >= 20 and dense and not words & _AXIS_WORDS


def choose_encoding(
    name: str, values: pd.Series, is_text: bool, width: int, stands_for: float = 1.0
) -> Encoding | str:
    """The column's encoding, or the reason for leaving it out. The table has `width` columns."""
    cells = values.to_numpy()
    present = cells[~pd.isna(cells)]
    if len(present) == 0:
        return "is empty"
    if len(present) == len(cells) and (present == present[0]).all():
        return "never changes"
    if not is_text:
        if _numbers_the_rows(name, values, width, stands_for):
            return "numbers the rows"
        return Quantity.of(values)
    distinct = pd.unique(present)
    if len(distinct) <= max(0.5 * len(present), min(10, len(present) - 1), 1):
        return Categories.of(values)
    if np.mean([" " in text for text in distinct]) > 0.5 and (words := Words.of(values)).words:
        return words
    return "identifies the rows" if len(distinct) > 0.9 * len(present) else Categories.of(values)


def not_a_measurement(
    name: str, values: pd.Series, kind: str, stands_for: float = 1.0
) -> str | None:
    """Why a column has no place in a model of the measurements, if it has none.

    A clock or a counter is new in every file, so a cleaner would take all its values for errors.
    A sample, in which each row `stands_for` several, is labelled by row number.
    """
    present = values.to_numpy()[values.notna().to_numpy()]
    if len(present) == 0:
        return "is empty"
    if kind != "number":
        return "holds text" if kind == "text" else "holds dates"
    if (present == present[0]).all():
        return "never changes"
    words = {word.removesuffix("s") for word in _name_words(name)}
    numbered_channel = any(map(str.isdigit, name))  # As in sample_1, sample_2.
    whole = not (present % 1).any()
    if whole and ((_named_as_identifier(name) and not numbered_channel) or words & _CODE_WORDS):
        return "is an identifier"
    steps = np.diff(present.astype(np.float64))
    if stands_for > 1:
        steps /= np.diff(values.dropna().index)
    in_order = (steps >= 0).all() or (steps <= 0).all()
    even = len(steps) >= 4 and np.mean(np.isclose(steps, np.median(steps), 1e-3, 0)) > 0.9
    is_clock = in_order and (bool(words & _CLOCK_WORDS) or (even and np.median(steps) != 0))
    if is_clock or (whole and _numbers_the_rows(name, pd.Series(present), 2, stands_for)):
        return "counts rows or time"
    return None


def suggests_groups(name: str, values: pd.Series) -> bool:
    words = _name_words(name)
    return bool(words) and words[-1] == "id" and 4 < values.nunique() <= len(values) / 2


def copies_target(features: Host, Y: Host, classes: bool) -> bool:
    """Whether a column's features give a target away exactly: up to units, or by renaming."""
    if len(Y) < 10:
        return False
    if classes:
        keys = features @ np.arange(1.0, features.shape[1] + 1)
        levels = len(np.unique(keys))
        return levels == Y.shape[1] and len(np.unique(keys + 1j * Y.argmax(axis=1))) == levels
    x, targets = features[:, 0] - features[:, 0].mean(), Y - Y.mean(axis=0)
    return bool(((x @ targets) ** 2 > (1 - 1e-6) * (x @ x) * (targets**2).sum(axis=0)).any())


def serial_correlation(positions: Host, residuals: Host, Y: Host) -> float:
    """The correlation of each row's residuals with the next row's, if beyond chance; else 0.

    The residuals and targets are those of the rows at the ascending `positions`.
    """
    pairs = np.flatnonzero(np.diff(positions) == 1)
    centred, targets = residuals - residuals.mean(axis=0), Y - Y.mean(axis=0)
    # Residuals rise with the target, which proves nothing in a table that is merely sorted by it.
    centred -= targets @ np.linalg.lstsq(targets, centred)[0]
    total = np.sum(centred**2)
    if total <= 1e-12 * np.sum(targets**2) or not len(pairs):
        return 0.0
    correlation = (
        float(np.sum(centred[pairs] * centred[pairs + 1]) / total) * len(Y) / (len(pairs) + 1)
    )
    return correlation if abs(correlation) > max(0.15, 3.5 / np.sqrt(len(pairs))) else 0.0


def _drifts(columns: Host) -> bool:
    """Whether any column wanders in small steps, rather than being shuffled or sorted."""
    steps = np.diff(columns, axis=0)
    small = np.mean(steps**2, axis=0) < 0.5 * columns.var(axis=0)
    both_ways = np.minimum((steps > 0).mean(axis=0), (steps < 0).mean(axis=0)) > 0.1
    return len(columns) >= 30 and bool((small & both_ways).any())


def dependence_notes(
    columns: Mapping[str, pd.Series], judged: Host, residuals: Host, X: Host, Y: Host
) -> list[str]:
    """Reasons to think that leaving out one row at a time flatters the model."""
    notes = [
        f"Column {name!r} looks like an identifier shared by several rows. If new rows will come "
        "with new values of it, name it with --group (groups= in Python) for an honest error."
        for name, values in columns.items()
        if suggests_groups(name, values)
    ]
    remedy = (
        "If the rows are ordered in time or come in groups, the expected error is too low: name "
        "the column with --time or --group (time= or groups= in Python)."
    )
    if correlation := serial_correlation(judged, residuals, Y[judged]):
        sign = f"Errors of neighbouring rows are correlated (autocorrelation {correlation:.2f})."
        notes.append(f"{sign} {remedy}")
    elif _drifts(Y) and _drifts(X):  # Copying its neighbours can leave a row's error uncorrelated.
        notes.append(f"The target and some inputs drift slowly from row to row. {remedy}")
    return notes
