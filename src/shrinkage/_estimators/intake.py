"""What a command remembers of its input, so that `predict` treats a new file alike."""

from dataclasses import dataclass, field

import numpy as np

from shrinkage._cells.spelling import Spelling
from shrinkage._core.base.arrays import EPS, Host
from shrinkage._core.data.missing_codes import MissingCodes
from shrinkage._core.gaps.factors import Factors

# Digits past this many below a column's deviation say nothing in a predicted value.
_USEFUL_DIGITS = 5


@dataclass(frozen=True)
class Measure:
    """A column of numbers: its usual count of `decimals`, and whether it is ever below zero."""

    name: str
    spelling: Spelling
    decimals: int
    signed: bool

    @classmethod
    def of(cls, name: str, spelling: Spelling, values: Host) -> "Measure":
        values = values[~np.isnan(values)]
        if len(values) == 0:
            return cls(name, spelling, _USEFUL_DIGITS, True)
        median = np.median(values)
        offsets = np.abs(values - median)
        spread = np.median(offsets[offsets > 0]) if offsets.any() else abs(median) or 1.0
        most = int(np.clip(_USEFUL_DIGITS - np.floor(np.log10(spread)), 0, 300))

        def suffices(decimals: int) -> bool:
            exact = np.abs(np.round(values, decimals) - values) <= 4 * EPS * np.abs(values)
            return bool(exact.mean() >= 0.95)

        decimals = next(filter(suffices, range(most)), most)
        return cls(name, spelling, decimals, bool(values.min() < 0))

    def plausible(self, values: Host) -> Host:
        """Predicted values as the column could hold them."""
        return np.round(values if self.signed else np.maximum(values, 0), self.decimals) + 0.0


@dataclass(frozen=True)
class Intake:
    """`job` is the command. The input was a table's `measures`, or pictures of a `shape`.

    `filler` predicts the gaps of a row that is to be reduced. `pixels` names the pictures' kind.
    `codes` are the values of the `measures` that are no readings.
    """

    job: str
    measures: tuple[Measure, ...] = ()
    shape: tuple[int, ...] | None = None
    filler: Factors | None = None
    pixels: str = ""
    codes: MissingCodes = field(default_factory=MissingCodes)


def intake_of(model: object) -> Intake | None:
    """Only a command's model has one."""
    return getattr(model, "_intake", None)


def pictures_like(shape: tuple[int, ...]) -> str:
    colour = "grey" if shape[2:] in ((), (1,)) else "colour"
    return f"{shape[1]} × {shape[0]} {colour} pictures"
