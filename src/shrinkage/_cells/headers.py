"""Finding a column by the name that a user or an earlier file gave it."""

import difflib
import re
from collections.abc import Callable, Iterable, Sequence

from shrinkage._cells.text import fold
from shrinkage._errors import InputError

_NUMBER = re.compile(r"-?\d+([.,]\d*)?(e[-+]?\d+)?")


def _squeezed(name: str) -> str:
    """A wavelength is the same whether it is written 900.5, 900.50 or 900,5."""
    key = fold(name).replace(" ", "").replace("_", "").removeprefix("#") or "#"
    return repr(float(key.replace(",", "."))) if _NUMBER.fullmatch(fold(name)) else key


class Headers:
    """Names match exactly if they can, or else whatever their case, spaces and underscores."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._tiers: dict[Callable[[str], str], dict[str, list[str]]] = {}

    def matches(self, name: str) -> list[str]:
        for key in (str, fold, _squeezed) if self.names else ():
            if key not in self._tiers:  # Only when needed: there may be 60,000 names.
                tier = dict[str, list[str]]()
                for header in self.names:
                    tier.setdefault(key(header), []).append(header)
                self._tiers[key] = tier
            if found := self._tiers[key].get(key(name)):
                return found
        return []

    def find(self, name: str, asked_by: str) -> str:
        found = self.matches(name)
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(f"{name!r} ({asked_by}) could be any of the columns {listed(found)}.")
        folded = {fold(header): header for header in self.names}
        nearest = [folded[key] for key in difflib.get_close_matches(fold(name), folded, cutoff=0.5)]
        hint = (
            f"Nearest names: {listed(nearest)}." if nearest else f"There are: {listed(self.names)}."
        )
        raise InputError(f"There is no column {name!r} ({asked_by}). {hint}")


def stem(name: str) -> str:
    """What the numbered channels of one instrument, such as wavelengths, have in common."""
    return re.sub(r"[\d.,]+", "", name).casefold()


def listed(items: Sequence[object], most: int = 8) -> str:
    shown = ", ".join(map(repr, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
