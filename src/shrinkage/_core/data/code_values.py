"""Which values of a column are missing-value codes.

A code looks like one, or recurs, and stands apart from the readings. A cap recurs too, but the
readings run up to it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shrinkage._core.base.arrays import Host

_NINES = [
    float("9" * whole + "." + "9" * decimals) for whole in range(2, 13) for decimals in range(5)
]
# The limits of integer types, bare and scaled, and the habits of loggers, surveys and well logs.
_LIMITS = [32767, 65535, 2**31 - 1, 2**32 - 1, 327.67, 3276.7, 655.35, 6553.5]
_HABITS = [6999, 7999, 7777, 8888, 9998, 99998]
_NEGATIVE = [200, 777, 888, 998, 999.25, 32768, 327.68, 3276.8, 2**31]
_SIGNED = np.array([*_NINES, *_LIMITS, *_HABITS])
_EXACT = np.concatenate([_SIGNED, -_SIGNED, -np.array(_NEGATIVE)])
# Above 2²⁴, float32 would round them to ordinary numbers.
_STANDARD = np.union1d(_EXACT, _EXACT[np.abs(_EXACT) < 2**24].astype(np.float32))
# Fill values such as 1e20 and netCDF's 9.97e36 count if they dwarf the readings.
_HUGE, _DWARFS = 9.9e19, 1e6
# These are codes only where no reading is negative.
_SMALL = (-1.0, -9.0, -9.9, -9.99, -100.0, -1000.0)

_MOST_CODES = 6
# With fewer distinct values, a column has levels, and no tail.
_FEWEST_DISTINCT = 8
_NEIGHBOURS = 20
# A value piles up if it is this many times as common as any of its neighbours.
_PILE = 3
# Minus the logarithm of the chance that a reading has the value: about 1e-4, and 1 in 400 for a
# value that is suspect already.
_SURE, _LIKELY = 9.0, 6.0


def is_standard(values: Host, sizes: Host | float = 0.0) -> Host:
    """Whether each is a code in common use. `sizes` are those of the readings."""
    found = np.abs(values) >= 99
    large = values[found]
    nearest = _STANDARD[np.minimum(np.searchsorted(_STANDARD, large), len(_STANDARD) - 1)]
    sizes = np.broadcast_to(sizes, values.shape)[found]
    found[found] = (nearest == large) | (np.abs(large) > _HUGE) & (np.abs(large) / _DWARFS > sizes)
    return found


@dataclass(frozen=True)
class _Readings:
    """The distinct `values` of sign × a column, rising, against which a larger one is judged."""

    values: Host
    counts: Host
    sign: int

    @cached_property
    def span(self) -> float:
        return float(self.values[-1] - self.values[0])

    @cached_property
    def size(self) -> float:
        return float(np.abs(self.values).max(initial=0))

    @cached_property
    def step(self) -> float:
        """The last decimal place that most of the nearest values need."""
        nearest = self.values[-_NEIGHBOURS:, None] * 10.0 ** np.arange(5)
        whole = (np.abs(nearest - nearest.round()) < 1e-3).mean(axis=0) >= 0.5
        return 10.0 ** -float(whole.argmax() if whole.any() else 5)

    @property
    def are_prices(self) -> bool:
        """Prices end in 9 by choice."""
        cents = np.round(100 * np.abs(self.values[-_NEIGHBOURS:]), 2)
        return bool(np.mean((cents % 100 == 99) | (cents % 1000 == 900)) >= 0.4)

    def pile(self, count: int) -> float:
        others = self.counts[-_NEIGHBOURS:][self.values[-_NEIGHBOURS:] != 0]
        return max(count / others.max(initial=1), 1.0)

    def surprise(self, value: float, count: int) -> tuple[float, float]:
        """Minus the log chance that the tail leaves such a gap, and that it then hits the value."""
        origin = self.values[len(self.values) // 10]
        size = min(max(len(self.values) // 3, 4), 2 * _NEIGHBOURS)
        logs = np.log(self.values[-size - 1 :] - origin)
        index = max(float(logs[1:].mean() - logs[0]), 1e-12)
        gap = np.log(value - origin) - logs[-1]
        hit = np.log(max(index * (value - origin) / self.step, 1))
        return self.pile(count) * gap / index, hit

    def exclude(self, value: float, count: int) -> bool:
        """Whether the value, in `count` cells, is a code."""
        code = self.sign * value
        standard = bool(is_standard(np.array([code]), self.size)[0])
        if len(self.values) < 2:
            unmistakable = code <= -999 or code > _HUGE or (code >= 9999 and code in _NINES)
            return standard and unmistakable and abs(code) > 10 * self.size
        gap = value - self.values[-1]
        negative = code < 0 and self.sign < 0 and self.values[-1] <= 0
        if code > 0 and self.are_prices and gap < 30 * self.span:
            return False
        if len(self.values) < _FEWEST_DISTINCT:
            return self._not_a_level(code, gap, standard, negative)
        apart, hit = self.surprise(value, count)
        piled, whole = self.pile(count) >= _PILE, self.step == 1
        if negative and (standard or code in _SMALL):
            return apart + hit > _LIKELY and (piled or not whole or gap > 1)
        if standard:
            # A lone 99 may be an age or a percentage.
            room = (0.25 if whole else 0.05) if piled else 1.0
            return apart > _SURE / 2 and apart + hit > _SURE and gap > room * self.span
        far = gap > self.span if negative else abs(code) > 20 * self.size
        return piled and far and apart > _SURE

    def _not_a_level(self, code: float, gap: float, standard: bool, negative: bool) -> bool:
        established = np.mean(self.counts > 1) > 0.5
        if standard and (established or abs(code) >= 999 or negative):
            return gap > (1 if negative else 8) * self.span
        if not (negative and established and code in _SMALL):
            return False
        steps = np.diff(self.values)
        return gap > 5 * self.span or (len(steps) >= 3 and gap > 1.5 * steps.max())


def find_codes(columns: Host, ordered: Host) -> Host:
    """Columns × codes, padded with NaN. `ordered` holds the `columns` sorted, with NaN last."""
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        suspects = np.flatnonzero(_suspect(ordered)).tolist()
        found = {j: _codes_of(*_distinct(ordered[j])) for j in suspects}
        found = _shared(columns, ordered, {j: codes for j, codes in found.items() if codes})
    codes = np.full((len(columns), max(map(len, found.values()), default=0)), np.nan)
    for j, values in found.items():
        codes[j, : len(values)] = sorted(values)
    return codes


def _ends(ordered: Host) -> tuple[Host, Host]:
    last = np.maximum((~np.isnan(ordered)).sum(axis=1) - 1, 0)
    return ordered[:, 0], ordered[np.arange(len(ordered)), last]


def _suspect(ordered: Host) -> Host:
    """The columns that end in a standard code, or in a pile beyond a gap."""
    low, high = _ends(ordered)
    inner = (ordered > low[:, None]) & (ordered < high[:, None])
    floor = np.min(ordered, axis=1, where=inner, initial=np.inf)
    ceiling = np.max(ordered, axis=1, where=inner, initial=-np.inf)
    varied = (ordered[:, 1:] > ordered[:, :-1]).sum(axis=1) >= _FEWEST_DISTINCT
    suspect = is_standard(low) | is_standard(high)
    suspect |= np.isin(low, _SMALL) & ((floor >= 0) | (floor == np.round(floor))) & (floor < np.inf)
    for end in (low, high):
        piled = varied & (end != 0) & ((ordered == end[:, None]).sum(axis=1) >= _PILE)
        suspect |= piled & (np.abs(end) > np.abs(np.clip(0, floor, ceiling)))
    return suspect


def _distinct(ordered: Host) -> tuple[Host, Host]:
    values = ordered[: np.searchsorted(ordered, np.nan)]
    starts = np.flatnonzero(np.concatenate([[True], values[1:] > values[:-1], [True]]))
    return values[starts[:-1]], starts[1:] - starts[:-1]


def _codes_of(values: Host, counts: Host) -> list[float]:
    codes: list[float] = []
    # The low side comes again, since codes on the high side blur it.
    for sign in (-1, 1, -1):
        if taken := _outer_codes(sign * values[::sign], counts[::sign], sign):
            codes += values[::sign][-taken:].tolist()
            values, counts = (part[::sign][:-taken][::sign] for part in (values, counts))
        elif sign > 0:
            break
    return codes


def _outer_codes(values: Host, counts: Host, sign: int) -> int:
    """How many of the largest values are codes."""
    outer, inner = sign * values[: -_MOST_CODES - 1 : -1], sign * values[:_MOST_CODES]
    possible = is_standard(outer) | (counts[: -_MOST_CODES - 1 : -1] >= _PILE)
    possible = (possible | (outer[:, None] == _SMALL).any(axis=1)) & (outer != 0)
    start = int(np.cumprod(is_standard(inner)).sum())
    for taken in range(int(np.cumprod(possible).sum()), 0, -1):
        readings = slice(start if start < len(values) - taken else 0, -taken)
        if _Readings(values[readings], counts[readings], sign).exclude(
            values[-taken], counts[-taken]
        ):
            return taken
    return 0


def _shared(columns: Host, ordered: Host, found: dict[int, list[float]]) -> dict[int, list[float]]:
    """A code that is plain in some columns needs less evidence in the others."""
    owners: dict[float, list[int]] = {}
    for j, codes in found.items():
        for code in codes:
            owners.setdefault(code, []).append(j)
    for code in sorted(owners, key=lambda code: -len(owners[code]))[: 2 * _MOST_CODES]:
        cells = columns == code
        outages = cells[owners[code]].any(axis=0)
        for j in np.setdiff1d(np.flatnonzero(cells.any(axis=1)), owners[code]):
            count = int(cells[j].sum())
            together = outages[cells[j]].mean() > 0.95 and outages.mean() ** count < 0.01
            values, counts = _distinct(ordered[j])
            others = ~np.isin(values, [code, *found.get(j, [])])
            if together or _stands_out(code, count, values[others], counts[others]):
                found.setdefault(j, []).append(code)
    return found


def _stands_out(code: float, count: int, values: Host, counts: Host) -> bool:
    if len(values) < _FEWEST_DISTINCT:
        return abs(code) >= 99 and abs(code) > 3 * np.abs(values).max(initial=0)
    if values[0] < code < values[-1]:
        at = int(np.searchsorted(values, code))
        nearby = counts[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]
        return count > _PILE * nearby.max() + 1
    sign = 1 if code > values[-1] else -1
    readings = _Readings(sign * values[::sign], counts[::sign], sign)
    apart, hit = readings.surprise(sign * code, count)
    if apart < _LIKELY / 2 and count > 1:  # The readings run up to it, as to a cap.
        return False
    return apart + hit > _LIKELY and sign * code - readings.values[-1] > 1.5 * readings.step


def usual_range(columns: Host, ordered: Host) -> Host:
    """Columns × 2: so far from the `ordered` readings that a standard code is no coincidence."""
    low, high = _ends(ordered)
    whole = ~(np.abs(ordered - np.round(ordered)) > 0).any(axis=1)
    with np.errstate(over="ignore", invalid="ignore"):
        steps = np.diff(columns)
        monotone = ~(steps < 0).any(axis=1) | ~(steps > 0).any(axis=1)
        # Whole numbers hit a code by chance, and a counter passes through every one.
        spans = np.where(whole, np.where(monotone & (high > low), 1000, 10), 3)
        room = spans * np.where(high > low, high - low, np.abs(high))
        floor = np.where((low >= 0) & (spans <= 10), 0, low - room)
        bounds = np.column_stack([floor, high + room])
    return np.where(np.isnan(bounds), 0, bounds)
