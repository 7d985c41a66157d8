"""What must be learned from all the parts of a table before any is parsed.

`survey` draws a sample that shows what every column can hold. `with_day_orders` finds whether the
day or the month comes first.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shrinkage._io.body import Body
from shrinkage._io.parts import TableParts
from shrinkage._io.reader import Table, TableReader, consensus, with_row_labels
from shrinkage._parsing.columns import parse_cells, parse_column
from shrinkage._parsing.dates import has_either_order, is_date
from shrinkage._parsing.formats import ColumnFormat, MergedNotes, ReadOptions
from shrinkage._parsing.text import MISSING_TEXTS, cell_text, tidy
from shrinkage._utils.errors import InputError

# Rules of thumb that trade the sample's accuracy against its memory: 32 MiB as float64.
_MIN_ROWS, MAX_ROWS, _MAX_CELLS = 1000, 50_000, 2**22
# Rule of thumb: a margin for chance, so that the parts' random shares fill the sample.
_OVERSAMPLING = 1.2
# Rules of thumb: a column with more distinct texts, or distinct numbers, is not categorical.
_MAX_TEXT_LEVELS, _MAX_NUMBER_LEVELS = 1000, 100
# With fewer examples, a level such as "3+" among 0, 1 and 2 would be taken for a typo.
_EXAMPLES = 3
# Rule of thumb: the parts whose rows wait to be joined, each with its own array for every column.
_MAX_PIECES = 32


@dataclass(frozen=True)
class TableSample:
    sample: Table
    counts: list[int]  # the rows of each part
    weights: NDArray  # how many rows each sampled one stands for

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def whole(self) -> bool:
        """Whether the sample is the whole table."""
        return len(self.sample.frame) == self.count


def draw_sample(
    parts: TableParts, reader: TableReader, targets: Collection[str] = ()
) -> TableSample:
    """Random rows, and those that first show each column's extremes, missing values and levels.

    Rows that have all the `targets` are preferred.
    """
    names = parts.first.names
    size = min(max(_MAX_CELLS // len(names), _MIN_ROWS), MAX_ROWS)
    wanted = [j for j in names if reader.wants(names[j])]
    # Where the number of rows is known, no part sends more than its share.
    rate = _sampling_rate(size, parts.max_rows or 0)
    sampler = _Sampler(size, rate, wanted, [j for j in names if names[j] in targets])
    drawn, counts = sampler.draw(parts, reader)
    if drawn.n_random < size and _sampling_rate(size, drawn.n_labelled) > 2 * rate:
        sampler = replace(sampler, rate=min(_sampling_rate(size, drawn.n_labelled), 1 + rate))
        drawn, counts = sampler.draw(parts, reader)
    body = drawn.body()
    sample = with_row_labels(reader.table(body))
    # In a part with no word in it, a code such as 250.00 has been parsed as a number.
    mixed = [j for j in wanted if body.separator and _is_mixed(body.columns[j])]
    if texts := {body.labels[j] for j in mixed if sample.formats[names[j]].kind == "text"}:
        drawn, counts = sampler.draw(parts, reader, texts)
        sample = with_row_labels(reader.table(drawn.body()))
    count, is_example = sum(counts), np.isin(sample.rows, drawn.examples.rows)
    weights = np.where(is_example, 1, (count - is_example.sum()) / max((~is_example).sum(), 1))
    if len(weights) < count:  # A note's count of further rows is only that of the sample.
        notes = tuple(re.sub(r"(?<=\) and )[\d,]+ (?=more)", "", note) for note in sample.notes)
        sample = replace(sample, notes=notes, sampling_factor=count / len(weights))
    return TableSample(sample, counts, weights)


def _sampling_rate(size: int, count: int) -> float:
    return np.inf if count <= size else _OVERSAMPLING * size / count


class _Drawn(NamedTuple):
    """The sample of some parts. `n_labelled` counts all their rows that have every target.

    `random` has rows with their keys. It may hold more than are wanted, until it is `trimmed`.
    """

    random: list[tuple[Body, NDArray]]
    examples: Body
    n_labelled: int

    @property
    def n_random(self) -> int:
        return sum(len(keys) for _, keys in self.random)

    def bound(self, size: int) -> float:
        """The key below which there are `size` rows."""
        keys = np.concatenate([keys for _, keys in self.random])
        return float(np.partition(keys, size)[size]) if len(keys) > size else np.inf

    def trimmed(self, size: int) -> "_Drawn":
        bodies, keys = zip(*_below(self.bound(size), self.random), strict=True)
        return self._replace(random=[(_concatenate(*bodies), np.concatenate(keys))])

    def body(self) -> Body:
        both = _concatenate(*(body for body, _ in self.random), self.examples)
        return _take(both, np.unique(both.rows, return_index=True)[1])


def _below(bound: float, random: list[tuple[Body, NDArray]]) -> list[tuple[Body, NDArray]]:
    def of(body: Body, keys: NDArray) -> tuple[Body, NDArray]:
        chosen = np.flatnonzero(keys < bound)
        if len(chosen) == len(keys):
            return replace(body, originals=None), keys
        return _take(body, chosen), keys[chosen]

    return [of(*own) for own in random]


@dataclass(frozen=True)
class _Sampler:
    """Gives each row a random key, and keeps the `size` lowest keys that are below `rate`.

    `wanted` and `targets` are columns, by position.
    """

    size: int
    rate: float
    wanted: Sequence[int]
    targets: Sequence[int]

    def draw(
        self, parts: TableParts, reader: TableReader, texts: Collection[str] = ()
    ) -> tuple[_Drawn, list[int]]:
        """One pass, which also counts each part's rows. The columns named `texts` stay text."""
        read = parts.read

        def of_part(raw: object) -> tuple[_Drawn | None, list[int]]:
            body = read(lambda label: label in texts or reader.keeps_text(label), raw)
            return (self._of(body), [len(body.rows)]) if body else (None, [0])

        def merge(*two: tuple[_Drawn | None, list[int]]) -> tuple[_Drawn | None, list[int]]:
            (one, counts), (other, more) = two
            return self._merge(one, other) if one and other else one or other, counts + more

        drawn, counts = parts.raw.reduce(of_part, merge)
        return drawn.trimmed(self.size), counts

    def _of(self, body: Body) -> _Drawn:
        unlabelled = np.zeros(len(body.rows), bool)
        for j in self.targets:
            unlabelled |= _is_missing(_hashable(body.columns[j]))
        # These do not depend on how the file was cut.
        keys = pd.util.hash_array(body.rows.astype(np.uint64)) / 2.0**64 + unlabelled
        labelled = _take(body, np.flatnonzero(~unlabelled)) if unlabelled.any() else body
        random = _below(self.rate, [(body, keys)])
        return _Drawn(random, self._examples(labelled), len(labelled.rows))

    def _merge(self, one: _Drawn, other: _Drawn) -> _Drawn:
        random = one.random + _below(one.bound(self.size), other.random)
        examples = self._examples(_concatenate(one.examples, other.examples))
        both = _Drawn(random, examples, one.n_labelled + other.n_labelled)
        # Trimming copies the whole sample, so it waits until there is much to drop.
        is_due = both.n_random > 2 * self.size or len(random) > _MAX_PIECES
        return both.trimmed(self.size) if is_due else both

    def _examples(self, body: Body) -> Body:
        options = ReadOptions(body.decimal, separator=body.separator)
        chosen = np.zeros(len(body.rows), bool)
        for j in self.wanted if len(chosen) else ():
            chosen[_example_rows(body.columns[j], options)] = True
        return _take(body, np.flatnonzero(chosen))


def _is_mixed(cells: NDArray | pd.Series) -> bool:
    return cells.dtype == object and pd.api.types.infer_dtype(cells, skipna=False) != "string"


def _hashable(cells: NDArray | pd.Series) -> pd.Series:
    series = pd.Series(cells, dtype=cells.dtype, copy=False)
    return series.map(cell_text, na_action="ignore") if _is_mixed(cells) else series


def _is_missing(cells: pd.Series) -> NDArray:
    if cells.dtype.kind != "O":
        return cells.isna().to_numpy()
    codes, distinct = pd.factorize(cells)
    missing = [text in MISSING_TEXTS for text in map(str.strip, map(cell_text, distinct))]
    return np.array([*missing, True])[codes]


def _example_rows(cells: NDArray | pd.Series, options: ReadOptions) -> NDArray:
    """The first few rows of each level, the two extremes, and the first missing value."""
    limit = _MAX_TEXT_LEVELS if cells.dtype.kind == "O" else _MAX_NUMBER_LEVELS
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "iuf":
        # Most columns are complete measurements, on which pandas takes five times as long.
        extremes = np.array([cells.argmin(), cells.argmax()])
        if not np.isnan(cells[extremes[0]]) and len(pd.unique(cells[: 2 * limit])) > limit:
            return extremes
    cells, rows = _hashable(cells), list[NDArray]()
    if cells[: 2 * limit].nunique() <= limit:
        codes = pd.Series(pd.factorize(cells)[0])
        if codes.max() < limit:
            rows.append(np.flatnonzero(codes.groupby(codes).cumcount() < _EXAMPLES))
    if cells.dtype.kind == "O":
        cells = _as_numbers(cells, options)
    missing = _is_missing(cells)
    if cells.dtype.kind in "iufM" and not missing.all():
        rows.append(np.array([cells.argmin(), cells.argmax()]))
    return np.concatenate([*rows, np.flatnonzero(missing)[:1]])


def _as_numbers(cells: pd.Series, options: ReadOptions) -> pd.Series:
    """If its first cells are mostly numbers, with missing values for the stray words."""
    first = pd.unique(cells.to_numpy(object))[:_MAX_NUMBER_LEVELS]
    with suppress(InputError):
        if parse_cells("", first, np.arange(len(first)), options).format.kind == "number":
            options = replace(options, known=ColumnFormat("number"))
            return pd.Series(parse_cells("", cells.to_numpy(object), cells.index, options).values)
    return cells


def _take(body: Body, positions: NDArray) -> Body:
    columns = {j: cells.take(positions) for j, cells in body.columns.items()}
    return replace(body, columns=columns, rows=body.rows[positions], originals=None)


def _concatenate(*bodies: Body) -> Body:
    def column(j: int) -> NDArray | pd.Series:
        first, *_ = each = [body.columns[j] for body in bodies]
        if all(isinstance(own, np.ndarray) and own.dtype == first.dtype for own in each):
            return np.concatenate(each)
        cells = pd.concat([pd.Series(own, dtype=own.dtype) for own in each], ignore_index=True)
        if isinstance(first.dtype, pd.CategoricalDtype):  # Parts may have different categories.
            return cells.astype("category")
        return cells.to_numpy() if isinstance(first, np.ndarray) else cells

    rows = np.concatenate([body.rows for body in bodies])
    notes = MergedNotes.of([note for body in bodies for note in body.notes], {}).firsts.values()
    columns = {j: column(j) for j in bodies[0].columns}
    return replace(bodies[0], columns=columns, rows=rows, notes=list(notes))


def with_day_orders(parts: TableParts, reader: TableReader) -> TableReader:
    """Reads on until every column of dates has shown its order, which outranks the fit's."""
    if parts.options.dates:
        return reader
    names = parts.first.names
    dates = {j: f for j in names if (f := reader.known_format(names[j])) and f.kind == "date"}
    found = _day_orders(dates, parts.first)
    if len(found) < len(dates):
        for shown in parts.bodies(reader).map(partial(_day_orders, dates)):
            if len(found := (shown or {}) | found) == len(dates):
                break
    agreed = consensus(found.values())
    known = {
        names[j]: replace(f, dates=found.get(j) or agreed or f.dates) for j, f in dates.items()
    }
    return replace(reader, known={**reader.known, **known})


def _day_orders(columns: Collection[int], body: Body) -> dict[int, str | None]:
    """For the columns that this part settles. None is for dates that can be read only one way."""
    found: dict[int, str | None] = {}
    for j in columns:
        cells = pd.Series(body.columns[j]).dropna()
        first = next(filter(is_date, (tidy(str(cell)) for cell in cells)), None)
        if first and not has_either_order(first):
            found[j] = None
        elif first:
            with suppress(InputError):
                if order := parse_column("", cells, known=ColumnFormat("date")).format.dates:
                    found[j] = order
    return found
