"""Dates as people write them: 2024-01-31, 31/01/2024, 1/31/24 5:30 PM, 31 Jan 2024."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from shrinkage._cells.spelling import Hints, Parsed, Question, Spelling
from shrinkage._cells.text import plain

DATE_TYPE = "datetime64[us]"

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), start=1)
    for length in (3, 4, None)
}
ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?(?:Z|[-+]\d\d:\d\d)?)?")
_TIME = (
    r"(?:(?:t|,? )(?P<hour>\d\d?):(?P<minute>\d\d)(?P<second>:\d\d(?:\.\d{1,6})?)?\d{0,3}"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?(?P<offset>[-+]\d\d(?::?\d\d)?)?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_NAMED_MONTH = r"(?P<month>[a-z]{3,9})\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
# In the forms that have a `mark`, day and month may be the other way round.
_FORMS = [
    re.compile(_WEEKDAY + form + _TIME)
    for form in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<day>\d\d?)(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<year>\d{4})",
        r"(?P<day>\d\d?)(?P<mark>/)(?P<month>\d\d?)/(?P<year>\d\d)",
        # Two digits each, or version numbers such as 1.2.10 would be dates.
        r"(?P<day>\d\d)(?P<mark>[-.])(?P<month>\d\d)(?P=mark)(?P<year>\d\d)",
        rf"{_DAY}[-/ ]?{_NAMED_MONTH},?[-/ ]?{_YEAR}",
        rf"{_NAMED_MONTH}[- ]{_DAY},?[- ]{_YEAR}",
        rf"{_NAMED_MONTH}[- ](?P<year>\d{{4}})",
        r"(?P<year>(?:19|20)\d\d)-(?P<month>0[1-9]|1[0-2])",
    )
]


class Moment(NamedTuple):
    """A date taken apart. If it has a `mark`, its day and month may need swapping."""

    year: int
    month: int
    day: int
    time: str
    mark: str | None

    def iso(self, order: str | None) -> str:
        swap = self.mark and order == "mdy"
        month, day = (self.day, self.month) if swap else (self.month, self.day)
        return f"{self.year:04}-{month:02}-{day:02}{self.time}"


def split_moment(text: str) -> Moment | None:
    """Take tidy text apart as a date, or return None if it is not one."""
    if len(text) < 6 or not re.search(r"\d\d", text):
        return None
    text = plain(text).lower()
    match = next(filter(None, (form.fullmatch(text) for form in _FORMS)), None)
    if match is None:
        return None
    parts = match.groupdict("")
    month = int(parts["month"]) if parts["month"].isdigit() else _MONTHS.get(parts["month"])
    if month is None:
        return None
    year = int(parts["year"])
    if len(parts["year"]) == 2:
        year += 2000 if year < 69 else 1900  # the POSIX pivot
    return Moment(year, month, int(parts.get("day", 1)), _iso_time(parts), parts.get("mark"))


def parse_dates(texts: Sequence[str], hints: Hints) -> Parsed:
    """Distinct tidy texts as dates, in UTC if they have a zone, with NaT for the rest."""
    iso = [text if ISO.fullmatch(text) else None for text in texts]
    moments = {
        i: moment for i, text in enumerate(texts) if not iso[i] and (moment := split_moment(text))
    }
    order, question = _day_order({texts[i]: m for i, m in moments.items() if m.mark}, hints)
    for i, moment in moments.items():
        iso[i] = moment.iso(("mdy" if moment.month > 12 else "dmy") if question else order)
    spelling = Spelling("date", dates=order)
    if not any(iso):
        return Parsed(np.full(len(texts), "NaT", dtype=DATE_TYPE), spelling)
    parsed = pd.to_datetime(iso, format="ISO8601", errors="coerce", utc=True)
    return Parsed(parsed.tz_localize(None).to_numpy().astype(DATE_TYPE), spelling, None, question)


def date_from_number(text: str) -> str:
    """Spell out a date that became a number: 20240131, or a spreadsheet's day count 45322."""
    if re.fullmatch(r"(19|20)\d{6}", text):
        return f"{text[:4]}-{text[4:6]}-{text[6:]}"
    if re.fullmatch(r"[1-7]\d{4}(\.\d+)?", text):
        return str(np.datetime64("1899-12-30") + np.timedelta64(round(float(text) * 86_400), "s"))
    return text


def _iso_time(parts: dict[str, str]) -> str:
    if not parts["hour"]:
        return ""
    hour = int(parts["hour"])
    if parts["half"]:
        hour = hour % 12 + (12 if parts["half"] == "pm" else 0)
    return f"T{hour:02}:{parts['minute']}{parts['second']}{parts['offset']}"


def _day_order(moments: dict[str, Moment], hints: Hints) -> tuple[str | None, Question | None]:
    day_first = [text for text, m in moments.items() if m.month <= 12 < m.day <= 31]
    month_first = [text for text, m in moments.items() if m.day <= 12 < m.month <= 31]
    if day_first and month_first:
        readings = (
            "has its day and month the other way round from other rows. Write the dates one "
            "way, or pass --dates dmy or --dates mdy to leave those that do not fit as gaps."
        )
        odd_one = min(day_first, month_first, key=len)[0]
        return hints.dates, None if hints.dates else Question(odd_one, readings)
    if day_first or month_first:
        return "dmy" if day_first else "mdy", None
    either = next((text for text, m in moments.items() if m.month != m.day <= 12), None)
    if either is None:
        return None, None
    if order := hints.dates or (hints.known and hints.known.dates):
        return order, None
    if moments[either].mark == ".":  # no country writes month.day.year
        return "dmy", None
    readings = "could have the day or the month first. Pass --dates dmy or --dates mdy."
    return None, Question(either, readings)
