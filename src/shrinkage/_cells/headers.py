"""Finding a column by the name that a user or an earlier file gave it."""

import difflib
import re
from collections.abc import Callable, Iterable, Sequence

from shrinkage._cells.text import fold
from shrinkage._errors import InputError

_KEYS: tuple[Callable[[str], str], ...] = (str, fold, lambda name: re.sub("[ _]", "", fold(name)))


class Headers:
    """Names match exactly if they can, or else whatever their case, spaces and underscores."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._tiers: list[dict[str, list[str]]] = [{} for _ in _KEYS]
        for name in self.names:
            for key, tier in zip(_KEYS, self._tiers, strict=True):
                tier.setdefault(key(name), []).append(name)

    def matches(self, name: str) -> list[str]:
        for key, tier in zip(_KEYS, self._tiers, strict=True):
            if found := tier.get(key(name)):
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


def listed(items: Sequence[object], most: int = 8) -> str:
    shown = ", ".join(map(repr, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
