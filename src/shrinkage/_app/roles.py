"""Which columns the flags name."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from shrinkage._app.orientation import orientation_notes
from shrinkage._app.source import Source
from shrinkage._cells.headers import Headers
from shrinkage._cells.text import fold
from shrinkage._io.table_reader import Table


@dataclass(frozen=True)
class Roles:
    targets: Sequence[str]
    ignored: Sequence[str] = ()
    group: str | None = None
    time: str | None = None

    @property
    def needed(self) -> list[str]:
        return [*self.targets, *filter(None, (self.group, self.time))]


def _fits(name: str, pattern: str) -> bool:
    return fnmatchcase(fold(name), fold(pattern))


def expand(patterns: Iterable[str], names: Iterable[str], flag: str) -> list[str]:
    """The columns that a flag names. A value is a name if it can be, else a list or a pattern."""
    headers, found = Headers(names), list[str]()
    for pattern in patterns:
        parts = [part for part in pattern.split(",") if part.strip()]
        for part in [pattern] if headers.matches(pattern) or not parts else parts:
            wild = [] if headers.matches(part) else [n for n in headers.names if _fits(n, part)]
            found += wild or [headers.find(part, flag)]
    return list(dict.fromkeys(found))


def read_ignoring(
    source: Source, ignored: Sequence[str], needed: Sequence[str] = ()
) -> tuple[Table, list[str]]:
    """The table and the ignored columns, which stay text so that they cannot stop the reading.

    The samples' names, in a table that was turned, are among them.
    """
    skipped: set[str] = set()
    parts = [*ignored, *(part for pattern in ignored for part in pattern.split(","))]
    named, spared = Headers(parts), Headers(needed)

    def wanted(name: str) -> bool:
        if (named.matches(name) or any(_fits(name, p) for p in parts)) and not spared.matches(name):
            skipped.add(name)
        return name not in skipped

    table = source.read(wanted=wanted)
    labels = source.labels_of(table) if ignored else None
    with source.blamed(table):
        names = expand(ignored, [*table.frame, *(labels.names if labels else ())], "--ignore")
    names = [name for name in names if name in table.frame]
    if skipped - set(names):  # With columns "t" and "T", the flag meant only one.
        table = source.read(wanted=lambda name: name not in skipped or name not in names)
    return table.noting(orientation_notes(table)), [*names, *filter(None, [table.key])]
