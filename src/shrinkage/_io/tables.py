"""Read a table file into typed columns."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from shrinkage._cells.columns import read_cells
from shrinkage._cells.inference import Reading, whole_as_integers
from shrinkage._cells.spelling import Hints, Spelling
from shrinkage._cells.text import cell_text, fold
from shrinkage._errors import DataWarning, InputError
from shrinkage._io.table_binary import PARQUET_START, WORKBOOK_STARTS, read_parquet, read_workbook
from shrinkage._io.table_body import Body
from shrinkage._io.table_bytes import read_bytes
from shrinkage._io.table_delimited import read_delimited
from shrinkage._io.table_header import name_columns


@dataclass(frozen=True)
class Table:
    """A file's typed columns, with what is needed to speak of its cells and to copy them."""

    frame: pd.DataFrame
    rows: np.ndarray  # each row's line or sheet row number, from 1
    spellings: dict[str, Spelling]
    notes: tuple[str, ...]
    _body: Body = field(repr=False)
    stands_for: float = 1.0  # in a sample, the file's rows for each of these

    @property
    def labels(self) -> list[str]:
        """The header as it is in the file, where a name may be blank or repeated."""
        return list(self._body.labels.values())

    @cached_property
    def text(self) -> pd.DataFrame:
        """Each cell as it is in the file, with "" for an empty one."""
        columns = self._body.originals() if self._body.originals else self._body.columns
        texts = np.column_stack([_original_text(cells) for cells in columns.values()])
        return pd.DataFrame(texts, columns=name_columns(self._body.labels)[0], dtype=object)

    def text_of(self, names: list[str]) -> pd.DataFrame:
        """`text` for some columns, which is quicker if they were never parsed."""
        cells = dict(
            zip(name_columns(self._body.labels)[0], self._body.columns.values(), strict=True)
        )
        if self._body.originals and any(cells[name].dtype != object for name in names):
            return self.text[names]
        return pd.DataFrame({name: _original_text(cells[name]) for name in names}, dtype=object)


def read_table(
    path: str | os.PathLike[str],
    *,
    sheet: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, workbook or Parquet file into the frame that the commands see.

    Parameters
    ----------
    path : str or path
        The file, which may be gzipped. Its format is recognised from its content.
    sheet : str, optional
        The sheet to read, if a workbook has several that hold a table.
    decimal : {".", ","}, optional
        The decimal mark, for columns in which every number is like 1,234.
    dates : {"dmy", "mdy"}, optional
        The order of day and month, for columns in which every date is like 01/02/2024.

    Returns
    -------
    DataFrame
        Columns of numbers, dates and text. Whatever was skipped or repaired on the way is
        reported as a `DataWarning`; a file that cannot be read raises `InputError`.
    """
    table = load_table(path, sheet=sheet, decimal=decimal, dates=dates)
    for note in table.notes:
        warnings.warn(note, DataWarning, stacklevel=2)
    return table.frame


def load_table(
    path: str | os.PathLike[str],
    *,
    sheet: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    known: Mapping[str, Spelling] | None = None,
    wanted: Callable[[str], bool] | None = None,
) -> Table:
    """Read a table file. `known` holds the spellings from a fit; columns not `wanted` stay text."""
    reader = Reader(Hints(decimal, dates), known or {}, wanted)
    try:
        return reader.table(_read_body(Path(path).expanduser(), sheet, decimal, reader.keeps_text))
    except InputError as error:
        raise InputError(f"{os.fspath(path)}: {error}") from None


@dataclass(frozen=True)
class Reader:
    """Of the columns that are not `wanted`, the frame has the `copied` ones, or all, as text."""

    flags: Hints
    known: Mapping[str, Spelling]
    wanted: Callable[[str], bool] | None = None
    copied: Collection[str] | None = None

    @cached_property
    def _folded(self) -> dict[str, Spelling]:
        return {fold(name): spelling for name, spelling in self.known.items()}

    def known_as(self, name: str) -> Spelling | None:
        """An exact name wins, for tables that have both "t" and "T"."""
        return self.known.get(name) or self._folded.get(fold(name))

    def wants(self, name: str) -> bool:
        return self.wanted is None or self.wanted(name)

    def copies(self, name: str) -> bool:
        return self.copied is None or name in self.copied

    def keeps_text(self, name: str) -> bool:
        if not self.wants(name):
            return self.copies(name)
        return (spelling := self.known_as(name)) is not None and spelling.kind != "number"

    def table(self, body: Body) -> Table:
        decimal = body.decimal or self.flags.decimal
        return _interpret(
            body, replace(self.flags, decimal=decimal, separator=body.separator), self
        )


def numbered(table: Table) -> Table:
    """With the file's row numbers for the frame's labels, which messages quote."""
    table.frame.index = table.rows
    return table


def _read_body(
    path: Path, sheet: str | None, decimal: str | None, keeps_text: Callable[[str], bool]
) -> Body:
    data = read_bytes(path)
    if data.startswith(WORKBOOK_STARTS):
        return read_workbook(data, sheet)
    if sheet is not None:
        raise InputError("This is not a workbook, so it has no sheets. Leave out --sheet.")
    if data.startswith(PARQUET_START) and b"\x00" in data:
        return read_parquet(data)
    return read_delimited(data, decimal, keeps_text)


def _interpret(body: Body, hints: Hints, reader: Reader) -> Table:
    names, renamings = name_columns(body.labels)
    cells = dict(zip(names, body.columns.values(), strict=True))
    wanted, known_as = reader.wants, reader.known_as
    names = [name for name in names if wanted(name) or reader.copies(name)]
    readings: dict[str, Reading] = {}

    def read(name: str, hints: Hints, known: Spelling | None) -> Reading:
        if not wanted(name):
            texts = _original_text(cells[name])
            values = pd.array(np.where(texts == "", np.nan, texts), dtype="str")
            return Reading(values, Spelling("text"), [])
        return read_cells(name, cells[name], body.rows, replace(hints, known=known))

    for name in names:
        known = known_as(name)
        with suppress(InputError):  # The fit's day order waits until this file has had its say.
            readings[name] = read(name, hints, known and replace(known, dates=None))
    if len(readings) < len(names):  # The other columns may settle the ambiguous ones.
        spellings = [reading.spelling for reading in readings.values()]
        hints = replace(
            hints,
            decimal=hints.decimal or _agreed({spelling.decimal for spelling in spellings}),
            dates=hints.dates or _agreed({spelling.dates for spelling in spellings}),
        )
        readings = {name: readings.get(name) or read(name, hints, known_as(name)) for name in names}

    frame = pd.DataFrame({name: whole_as_integers(r.values) for name, r in readings.items()})
    notes = body.notes + [note for name, note in renamings.items() if wanted(name)]
    notes += [note for reading in readings.values() for note in reading.remarks]
    marked = {name: _with_mark(r.spelling, hints.decimal) for name, r in readings.items()}
    return Table(frame, body.rows, marked, tuple(notes), body)


def _agreed(choices: set[str | None]) -> str | None:
    choices.discard(None)
    return choices.pop() if len(choices) == 1 else None


def _with_mark(spelling: Spelling, decimal: str | None) -> Spelling:
    """Record the table's decimal mark for numbers that showed none, since later ones may."""
    unmarked = spelling.kind == "number" and spelling.decimal is None
    return replace(spelling, decimal=decimal) if unmarked else spelling


def _original_text(cells: np.ndarray | pd.Series) -> np.ndarray:
    pairs = zip(cells.tolist(), np.asarray(pd.isna(cells)).tolist(), strict=True)
    return np.array(["" if gap else cell_text(cell) for cell, gap in pairs], dtype=object)
