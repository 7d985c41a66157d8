"""A file with a sample in each column, turned so that each is a row, and turned back."""

import re
from dataclasses import replace

import numpy as np

from shrinkage._cells.headers import listed, stem
from shrinkage._cells.headings import is_identifier, lists_variables, mentions_samples
from shrinkage._cells.text import cell_text, fold, tidy
from shrinkage._errors import InputError
from shrinkage._io.limits import check_width
from shrinkage._io.table_body import Body, Grid, Turn, body_below, whole_body
from shrinkage._io.table_header import find_first_row, name_columns
from shrinkage._io.table_rows import cell_kind, number_in

# Columns of numbers that describe the variables, and are not samples.
_ANNOTATIONS = frozenset({"chr", "start", "end", "strand", "length", "total", "sum", "mean"})
_ROWS_COMPARED, _COLUMNS_COMPARED = 100, 15


def turned_body(grid: Grid) -> Body:
    """The first column names the variables. The first row may name the samples."""
    check_width(len(grid.records), "rows to turn into columns")
    header = find_first_row(grid.records)
    first, below = grid.records[header.data_start - 1], grid.records[header.data_start :]
    lying = whole_body(header, body_below(header, below, last=True))
    top = ["", *first.cells] if len(header.labels) > len(first.cells) else first.cells
    cells = np.empty((1 + len(lying.rows), len(lying.labels)), dtype=object)
    cells[0] = [top[j] for j in lying.labels]
    cells[1:] = np.column_stack(list(lying.columns.values()))
    lines = np.append(first.row, lying.rows)
    if _names_follow_groups(cells):
        cells[[0, 1]], lines[[0, 1]] = cells[[1, 0]], lines[[1, 0]]
    headings = _texts(cells[0])

    described, notes = _annotations(cells, headings), lying.notes
    naming = _naming_column(cells, headings, described)
    first_sample = int(naming == 0 or not headings[0])
    samples = np.setdiff1d(np.arange(first_sample, len(headings)), described)
    first_row = [headings[j] for j in samples]
    if naming is None:
        labels, named = [""] * len(cells), _are_names(first_row)
        notes = [*notes, "The first column holds values, not names, so it is a sample too."]
    else:
        labels = _texts(cells[:, naming])
        named = _names_samples(labels, first_row)
    if not len(samples):
        raise InputError("There is one column, and so no sample. Leave out --transpose.")
    positions = np.array(list(lying.labels))[samples]
    if named:
        labels[0] = labels[0] if mentions_samples(labels[0]) else "sample"
        rows = np.array(name_columns(dict(zip(positions, first_row, strict=True)))[0], object)
    else:
        rows = positions + 1
    if others := [headings[j] for j in described if j != naming]:
        notes = [*notes, f"Not taken for samples, as they describe the rows: {listed(others)}."]
    return replace(
        lying,
        labels={line - 1: name or f"row {line}" for line, name in zip(lines, labels, strict=True)},
        columns=dict(zip(lines - 1, cells[:, samples], strict=True)),
        rows=rows,
        notes=notes,
        separator=grid.separator,
        decimal=grid.decimal,
        turn=Turn(cells, lines, samples, named),
    )


def _texts(cells: np.ndarray) -> list[str]:
    return [tidy(cell_text(cell)) for cell in cells]


def _names_follow_groups(cells: np.ndarray) -> bool:
    """Whether the samples are named in the second row, below their classes or the like."""
    (_, *groups), (corner, *names) = map(_texts, cells[:2])
    distinct = len(set(groups)) < len(set(names)) == len(names)
    return distinct and _are_names(names) and (lists_variables(corner) or is_identifier(corner))


def _names_samples(labels: list[str], first_row: list[str]) -> bool:
    """Otherwise the first row is a variable like the others."""
    corner = labels[0]
    if not corner or (len(set(first_row)) == len(first_row) and _are_names(first_row)):
        return True
    one_of_a_series = stem(corner) == stem(labels[1])  # As in gene_1, gene_2.
    return (lists_variables(corner) or is_identifier(corner)) and not one_of_a_series


def _are_names(texts: list[str]) -> bool:
    return 2 * sum(cell_kind(text) == "word" for text in texts) > len(texts)


def _annotations(cells: np.ndarray, headings: list[str]) -> list[int]:
    """The columns near either edge that hold words in rows of numbers, or are named as notes."""
    others = range(1, len(headings))
    edges = sorted({*others[:_COLUMNS_COMPARED], *others[-_COLUMNS_COMPARED:]})
    compared = cells[1 :: len(cells) // _ROWS_COMPARED + 1, edges]
    kinds = np.array([list(map(cell_kind, row)) for row in compared]).reshape(compared.shape)
    numeric = kinds[3 * (kinds == "number").sum(axis=1) >= len(edges)]
    words, numbers = (numeric == "word").sum(axis=0), (numeric == "number").sum(axis=0)
    found = [
        j
        for j, wordy in zip(edges, words > np.maximum(numbers, 1), strict=True)
        if wordy or fold(headings[j]) in _ANNOTATIONS or _is_lone_heading(headings[j])
    ]
    return found if len(found) < len(others) else []


def _is_lone_heading(heading: str) -> bool:
    """A sample may be called "protein 3"."""
    return lists_variables(heading) and not re.search(r"(?<!-)\d$", heading) and len(heading) > 2


def _naming_column(cells: np.ndarray, headings: list[str], described: list[int]) -> int | None:
    """The first, unless it holds a sample's values or only counts the rows."""
    heading, numbers = headings[0], np.array([number_in(cell) for cell in cells[1:, 0][:1000]])
    if 2 * np.isnan(numbers).sum() > len(numbers) or _is_lone_heading(heading):
        return 0
    steps = np.diff(numbers[~np.isnan(numbers)])
    if not heading:
        return 1 if 1 in described and (steps == 1).all() else 0
    in_order = (steps >= 0).all() or (steps <= 0).all()
    if in_order or (is_identifier(heading) and stem(heading) == heading.casefold()):
        return 0
    return next((j for j in described if _is_lone_heading(headings[j])), None)
