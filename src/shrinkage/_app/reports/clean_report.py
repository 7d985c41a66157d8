"""What the summary and the report say of a table that was cleaned."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from shrinkage import plot
from shrinkage._app.repairs import Repairs
from shrinkage._app.reports.model_report import proof
from shrinkage._app.reports.page import Page, Section
from shrinkage._app.reports.verdict import figure, percent
from shrinkage._cells.headers import counted, listed
from shrinkage._estimators.robust_pca import RobustPCA

_MOST_ROWS = 15


def facts(repairs: Repairs) -> dict[str, Any]:
    return {
        "rows": len(repairs.inputs),
        "columns": repairs.inputs.shape[1],
        "bad_cells": int(repairs.bad.sum()),
        "gaps_filled": int(repairs.gaps.sum()),
        "unusual_rows": int(repairs.unusual.sum()),
    }


def sentences(repairs: Repairs) -> list[str]:
    known, counts = facts(repairs), repairs.bad.sum(axis=0)
    lines = [f"Checked {counted(known['rows'], 'row')} of {counted(known['columns'], 'column')}."]
    if counts.any():
        worst = repairs.inputs.columns[counts.argmax()]
        lines.append(
            f"Replaced {counted(known['bad_cells'], 'cell')} ({percent(repairs.bad.mean())}) that "
            f"did not fit the rest of the row, most often in {worst}."
        )
    elif repairs.scores.any():
        lines.append("Found no bad cell.")
    lines.append(f"Filled {counted(known['gaps_filled'], 'gap')}.")
    if repairs.unusual.any():
        order = np.argsort(-repairs.row_scores, kind="stable")
        oddest = repairs.table.rows[order[repairs.unusual[order]]].tolist()
        lines.append(f"Rows that are unusual as a whole, the oddest first: {listed(oddest)}.")
    return lines


def totals(known: dict[str, Any]) -> list[str]:
    """`sentences` from the `facts` alone."""
    return [
        f"Checked {counted(known['rows'], 'row')} of {counted(known['columns'], 'column')}.",
        f"Replaced {counted(known['bad_cells'], 'cell')} that did not fit the rest of the row.",
        f"Filled {counted(known['gaps_filled'], 'gap')}.",
        f"Found {counted(known['unusual_rows'], 'row')} unusual as a whole.",
    ]


def notes(repairs: Repairs) -> list[str]:
    if not repairs.empty_rows.any():
        return []
    rows = listed(repairs.table.rows[repairs.empty_rows].tolist())
    return [f"These rows have no measurement to predict from, and are left as they were: {rows}."]


def page(
    model: RobustPCA, repairs: Repairs, flags: pd.DataFrame, name: str, notes: list[str]
) -> Page:
    sections = []
    if repairs.bad.any():
        worst = flags.nlargest(_MOST_ROWS, "score").itertuples(index=False)
        cases = [(f"{r}", c, value, f"{e:.12g}", figure(s)) for r, c, value, e, s in worst]
        sections += [
            Section(
                "Where the bad cells are",
                "A run down one column suggests a failing sensor, and a line across a bad record.",
                partial(plot.flagged_cells, model),
            ),
            Section(
                "The worst cells",
                "The expected value is predicted from the rest of the row. The score is the "
                "distance from it in deviations, and above 4 is flagged. flags.csv lists them all.",
                table=[("Row", "Column", "Value", "Expected", "Score"), *cases],
            ),
        ]
    bad, gaps = repairs.bad.sum(axis=0), repairs.gaps.sum(axis=0)
    if (changes := bad + gaps).any():
        order = np.argsort(-changes, kind="stable")[: min(_MOST_ROWS, np.count_nonzero(changes))]
        counts = [(repairs.inputs.columns[j], f"{bad[j]:,}", f"{gaps[j]:,}") for j in order]
        header = ("Column", "Bad cells", "Gaps filled")
        text = "Every other cell of cleaned.csv is as it was in the file."
        sections.append(Section("The columns changed most", text, table=[header, *counts]))
    sections.append(proof(model.certificate_, "The first stage, which splits off gross errors,"))
    return Page(f"Cleaning {name}", sentences(repairs), notes, sections)
