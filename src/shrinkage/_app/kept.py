"""The columns that are copied through to a command's results."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from shrinkage._app.roles import expand
from shrinkage._app.source import Source
from shrinkage._io.tables import Table


@dataclass(frozen=True)
class Kept:
    """`names` are columns of the table, or of the `labels` that were matched to its rows."""

    names: list[str]
    labels: Table | None = None
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, source: Source, table: Table, keep: Sequence[str]) -> "Kept":
        """Samples that had a column each are always named, since they no longer line up."""
        labels = source.labels_of(table, *keep[-1:]) if keep else None
        with source.blamed(table):
            names = expand(keep, [*table.frame, *(labels.only(table) if labels else ())], "--keep")
        names = list(dict.fromkeys([*filter(None, [table.key]), *names]))
        if labels is None:
            unused = "--labels has no effect here without --keep."
            return cls(names, notes=[unused] * bool(source.labels))
        return cls(names, labels.table(source.hints), labels.notes)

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
