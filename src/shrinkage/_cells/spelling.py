"""How a column is written, and what is known about that before its cells are read."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shrinkage._errors import InputError


@dataclass(frozen=True)
class Spelling:
    """How a column was written. Model files store it."""

    kind: str  # "number", "date" or "text"
    decimal: str | None = None  # "." or ",", where the cells had either
    dates: str | None = None  # "dmy" or "mdy", where the cells had either
    unit: str | None = None  # the sign or word beside the numbers: "%", "$", "kg"
    keeps_na: bool = False  # NA is a category, not a gap
    scale: float = 1.0  # what a number in that unit is multiplied by: 0.01 for a percentage
    fractions: bool = False  # the numbers are small enough to be shares of 1
    zone: str | None = None  # the dates' time zone, "" if they have none, None if that is unknown
    cased: bool = False  # categories that differ in case are distinct
    missing: tuple[str, ...] = ()  # what the user said stands for a gap


@dataclass(frozen=True)
class Hints:
    """What settles a column whose own cells are ambiguous, strongest first."""

    decimal: str | None = None
    dates: str | None = None
    known: Spelling | None = None
    separator: str | None = None  # between the cells of the file that the column came from
    encoding: str | None = None
    missing: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal must be '.' or ',', not {self.decimal!r}.")
        if self.dates not in (None, "dmy", "mdy"):
            raise InputError(f"--dates must be 'dmy' or 'mdy', not {self.dates!r}.")
        try:
            "".encode(self.encoding or "ascii")
        except LookupError:
            raise InputError(f"--encoding {self.encoding!r} is unknown. Try cp1252.") from None


class Question(NamedTuple):
    """A cell with two readings, and the rest of a sentence that starts with that cell."""

    text: str
    readings: str


class Parsed(NamedTuple):
    """Distinct cells as numbers or dates. With a `question`, the values are provisional.

    The question is put to the user only if the column turns out to be of this kind.
    """

    values: np.ndarray
    spelling: Spelling
    remark: str | None = None
    question: Question | None = None
