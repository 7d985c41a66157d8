"""Signs that --transpose or --labels was forgotten, or given by mistake."""

from collections.abc import Sequence

from shrinkage._cells.headers import Headers
from shrinkage._cells.headings import lists_variables
from shrinkage._cells.text import tidy
from shrinkage._io.table_reader import Table

TARGETS_ELSEWHERE = "If the targets are in a second file, name it with --labels."
SAMPLES_IN_COLUMNS = "If each column is a sample, add --transpose."


def crosswise_advice(table: Table, missing: Sequence[str]) -> str | None:
    """For columns that are missing, if the table has their names running the other way."""
    crossing = Headers(map(tidy, table.text_of(list(table.frame.columns[:1])).iloc[:, 0]))
    if (found := next((name for name in missing if crossing.matches(name)), None)) is None:
        return None
    if table.turn:
        return f"{found!r} is in the file's header, so leave out --transpose."
    return f"{found!r} names a row. {SAMPLES_IN_COLUMNS}"


def orientation_notes(table: Table) -> list[str]:
    """One, if the first column is headed like a list of genes or wavelengths, and reads as one."""
    name, cells = next(table.frame.items())
    if table.turn or table.frame.shape[1] < 3 or not lists_variables(name):
        return []
    if table.spellings[name].kind == "text":
        listing = 2 * cells.nunique() > len(cells)
    else:
        listing = cells.is_unique and (
            cells.is_monotonic_increasing or cells.is_monotonic_decreasing
        )
    return [
        f"Each row, one for each {name!r}, was taken as a sample. {SAMPLES_IN_COLUMNS}"
    ] * listing
