"""Which columns the flags name, and whether the target is a quantity or a class."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from shrinkage._app.source import Source
from shrinkage._cells.headers import Headers
from shrinkage._cells.text import cell_text, fold
from shrinkage._errors import InputError
from shrinkage._estimators.ranking import MOST_NUMBERED_CLASSES, counts_up
from shrinkage._io.tables import Table

_CLASS_NAME = re.compile(
    r"(?<![a-z])(class(es)?|label|category|type|species|digit|cluster)(?![a-z])"
)


@dataclass(frozen=True)
class Roles:
    targets: Sequence[str]
    ignored: Sequence[str] = ()
    group: str | None = None
    time: str | None = None

    @property
    def needed(self) -> list[str]:
        return [*self.targets, *filter(None, (self.group, self.time))]


def _matching(headers: Headers, pattern: str) -> list[str]:
    return [name for name in headers.names if fnmatchcase(fold(name), fold(pattern))]


def expand(patterns: Iterable[str], names: Iterable[str], flag: str) -> list[str]:
    """The columns that a flag names. A value is a name if it can be, else a list or a pattern."""
    headers, found = Headers(names), list[str]()
    for pattern in patterns:
        parts = [part for part in pattern.split(",") if part.strip()]
        for part in [pattern] if headers.matches(pattern) or not parts else parts:
            wild = [] if headers.matches(part) else _matching(headers, part)
            found += wild or [headers.find(part, flag)]
    return list(dict.fromkeys(found))


def read_ignoring(
    source: Source, ignored: Sequence[str], needed: Sequence[str] = ()
) -> tuple[Table, list[str]]:
    """The table and the ignored columns, which stay text so that they cannot stop the reading."""
    skipped: set[str] = set()

    def wanted(name: str) -> bool:
        alone = Headers([name])
        parts = [*ignored, *(part for pattern in ignored for part in pattern.split(","))]
        named = any(alone.matches(part) or _matching(alone, part) for part in parts)
        if named and not any(map(alone.matches, needed)):
            skipped.add(name)
        return name not in skipped

    table = source.read(wanted=wanted)
    with source.blamed():
        names = expand(ignored, table.frame.columns, "--ignore")
    if skipped - set(names):  # With columns "t" and "T", the flag meant only one.
        table = source.read(wanted=lambda name: name not in skipped or name not in names)
    return table, names


def with_kept(results: pd.DataFrame, table: Table, kept: Sequence[str]) -> pd.DataFrame:
    """The results after the kept columns, whose cells are as they were in the file."""
    if not kept:
        return results
    clashes = {name: f"{name} (kept)" for name in kept if name in results}
    return pd.concat([table.text_of(list(kept)).rename(columns=clashes), results], axis=1)


def guess_task(targets: pd.DataFrame) -> tuple[str, list[str]]:
    """The task, and a note if the other one is plausible too."""
    name, values = str(targets.columns[0]), targets.iloc[:, 0].dropna()
    if targets.shape[1] > 1 or values.dtype.kind == "M":
        return "regression", []
    if values.dtype.kind not in "iuf":
        return "classification", []
    distinct = np.unique(values)
    if len(distinct) == 2:
        return "classification", []
    if len(distinct) < 2 or len(values) < 3 * len(distinct) or (distinct % 1).any():
        return "regression", []
    few = len(distinct) <= MOST_NUMBERED_CLASSES
    seen = f"The target {name!r} holds {len(distinct)} different whole numbers, taken as"
    if _CLASS_NAME.search(fold(name)) or counts_up(distinct):
        return "classification", [f"{seen} classes. For a quantity, use --task regression."]
    return "regression", [f"{seen} a quantity. For classes, use --task classification."] * few


def class_labels(targets: pd.DataFrame) -> pd.Series:
    """Whole numbers stay numbers, even beside gaps. Other labels become text."""
    if targets.shape[1] > 1:
        raise InputError("Classes are predicted one target at a time. Give a single --target.")
    values = targets.iloc[:, 0]
    if (
        values.dtype.kind in "iuf"
        and not (values.dropna() % 1).any()
        and values.abs().max() < 2**63
    ):
        return values.astype("Int64")
    return values.astype(object).map(cell_text, na_action="ignore")
