"""Whether the day or the month comes first, in a table whose first parts may not show it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pandas as pd

from shrinkage._cells.columns import read_cells
from shrinkage._cells.dates import has_either_order, is_date
from shrinkage._cells.spelling import Hints, Spelling
from shrinkage._cells.text import tidy
from shrinkage._errors import InputError
from shrinkage._io.table_body import Body
from shrinkage._io.table_parts import TableParts
from shrinkage._io.table_reader import Reader


def with_day_orders(parts: TableParts, reader: Reader) -> Reader:
    """Reads on until every column of dates has shown its order, which outranks the fit's."""
    if parts.flags.dates:
        return reader
    names = dict(zip(parts.first.labels, parts.names, strict=True))
    dates = {j: s for j, name in names.items() if (s := reader.known_as(name)) and s.kind == "date"}
    found = _orders(dates, parts.first)
    if len(found) < len(dates):
        bodies = parts.raw.map(partial(parts.read, reader.keeps_text))
        for shown in bodies.map(partial(_orders, dates)):
            if len(found := (shown or {}) | found) == len(dates):
                break
    orders = set(found.values()) - {None}
    agreed = orders.pop() if len(orders) == 1 else None
    settled = {
        names[j]: replace(s, dates=found.get(j) or agreed or s.dates) for j, s in dates.items()
    }
    return replace(reader, known={**reader.known, **settled})


def _orders(dates: Mapping[int, Spelling], body: Body) -> dict[int, str | None]:
    """Of the columns that this part settles. None is for dates with only one reading."""
    found: dict[int, str | None] = {}
    for j in dates:
        cells = pd.Series(body.columns[j]).dropna()
        first = next(filter(is_date, (tidy(str(cell)) for cell in cells)), None)
        if first and not has_either_order(first):
            found[j] = None
        elif first:
            with suppress(InputError):
                hints = Hints(known=Spelling("date"))
                if order := read_cells("", cells, cells.index, hints).spelling.dates:
                    found[j] = order
    return found
