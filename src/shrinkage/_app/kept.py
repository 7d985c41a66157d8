"""The columns that are copied through to a command's results."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from shrinkage._app.roles import expand
from shrinkage._app.source import Source
from shrinkage._io.table_reader import Table

_MOST_CLASSES = 8


@dataclass(frozen=True)
class Kept:
    """`names` are columns of the table, or of the `labels` that were matched to its rows."""

    names: list[str]
    labels: Table | None = None
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, source: Source, table: Table, keep: Sequence[str]) -> "Kept":
        """Samples that had a column each are always named, since they no longer line up."""
        labels = source.labels_of(table, *keep[-1:])
        with source.blamed(table):
            names = expand(keep, [*table.frame, *(labels.only(table) if labels else ())], "--keep")
        names = list(dict.fromkeys([*filter(None, [table.key]), *names]))
        if labels is None:
            return cls(names)
        unused = [f"Nothing was copied from {labels.path.name}: --keep does that."] * (not keep)
        return cls(names, labels.table(source.hints), [*labels.notes, *unused])

    def classes(self, table: Table) -> pd.Series | None:
        """The first column of text with a few categories that recur. Kept ones come first."""
        tables = [*filter(None, [self.labels]), table]
        texts = [t.frame[n] for t in tables for n, s in t.spellings.items() if s.kind == "text"]
        for cells in sorted(texts, key=lambda cells: cells.name not in self.names):
            if 2 <= cells.nunique() <= min(_MOST_CLASSES, cells.count() / 2):
                return cells.set_axis(table.frame.index)
        return None

    def before(self, results: pd.DataFrame, table: Table) -> pd.DataFrame:
        """The results after the kept columns, whose cells are as they were in the file."""
        if not self.names:
            return results
        cells = table.text_of([name for name in self.names if name in table.frame])
        if self.labels:
            others = self.labels.text_of([name for name in self.names if name not in cells])
            cells = pd.concat([cells, others], axis=1)[self.names]
        clashes = {name: f"{name} (kept)" for name in self.names if name in results}
        return pd.concat([cells.rename(columns=clashes), results], axis=1)
