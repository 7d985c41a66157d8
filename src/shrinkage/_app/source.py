"""The file that a command reads, and the folder for its results."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shrinkage._errors import InputError
from shrinkage._io.table_bytes import blaming
from shrinkage._progress import announcer

if TYPE_CHECKING:
    from shrinkage._app.outputs import OutputFolder
    from shrinkage._cells.spelling import Hints
    from shrinkage._io.table_labels import Labels
    from shrinkage._io.table_parts import TableParts
    from shrinkage._io.table_reader import Table

# Read whole, a table takes about ten times its size in memory.
STREAMED_BYTES = 2**26
# A wider table's summary is no smaller than its rows.
_MOST_STREAMED_COLUMNS = 2000


@dataclass(frozen=True)
class Source:
    path: Path
    sheet: str | None = None
    decimal: str | None = None
    dates: str | None = None
    scheduler: str | None = None
    transpose: bool = False
    labels: Path | None = None
    encoding: str | None = None
    missing: Sequence[str] | None = None

    @property
    def name(self) -> str:
        """Even if the path is "."."""
        return Path(os.path.abspath(self.path.expanduser())).name

    @property
    def files(self) -> list[Path]:
        return [self.path, *filter(None, [self.labels])]

    @property
    def hints(self) -> "Hints":
        from shrinkage._cells.spelling import Hints

        return Hints(
            self.decimal, self.dates, encoding=self.encoding, missing=tuple(self.missing or ())
        )

    def refuse_table_flags(self, **others: object) -> None:
        if given := [flag for flag, on in (vars(self) | others).items() if on and flag != "path"]:
            raise InputError(f"--{given[0]} is for tables, and {self.path} holds pictures.")

    def check_device(self, name: str) -> None:
        from shrinkage._core.base import devices

        if name != "cpu" and self.scheduler is not None:
            raise InputError("A cluster's workers use their CPUs. Give --device or --scheduler.")
        devices.place_named(name)

    def read(self, **options: Any) -> "Table":
        """`options` are those of `load_table`. The frame's labels are the file's row numbers."""
        from shrinkage._io.table_reader import numbered
        from shrinkage._io.tables import load_table

        announcer()(f"Reading {self.path.name}")
        options |= {"sheet": self.sheet, "transpose": self.transpose}
        return numbered(load_table(self.path, self.hints, **options))

    def labels_of(self, table: "Table", name: str = "label") -> "Labels | None":
        """The second file, if there is one. It may be another sheet of the same workbook.

        Labels without a heading get this `name`.
        """
        from shrinkage._io.table_labels import match_labels
        from shrinkage._io.tables import read_grid

        if self.labels is None:
            return None
        path = self.labels.expanduser()
        same = path.exists() and path.samefile(self.path.expanduser())
        if same and not self.sheet:
            raise InputError(f"--labels names {self.path} itself. Give the file of the targets.")
        with blaming(self.labels):
            grid = read_grid(path, None, self.hints, besides=self.sheet if same else "")
            return match_labels(self.labels, grid, table, name)

    @contextmanager
    def parts(self, streams: bool = True, can: bool = True) -> Iterator["TableParts | None"]:
        """The table in parts, on the cluster if there is one, or None if it is best read whole.

        A job that `can` take parts but that `streams` poorly gets them only if it must.
        """
        from shrinkage._app.scheduler import connected
        from shrinkage._io import limits
        from shrinkage._io.table_parts import open_parts, whole_size

        path, remote = self.path.expanduser(), self.scheduler is not None
        if self.transpose or self.labels:
            if remote:
                raise InputError("--scheduler takes one table, with a sample in each row.")
            yield None
            return
        if remote:
            require_present(self.path)
        with self.blamed():
            size = whole_size(path) if self.sheet is None else None
            if remote and size is None:
                raise InputError("--scheduler takes CSV and Parquet files. Save it as either.")
        must = remote or (size or 0) > limits.MAX_BYTES
        if not (can and (must or (streams and (size or 0) > STREAMED_BYTES))):
            yield None
            return
        with connected(self.scheduler, path):
            with self.blamed():
                parts = open_parts(path, self.hints, remote)
            yield parts if must or len(parts.names) <= _MOST_STREAMED_COLUMNS else None

    @contextmanager
    def blamed(self, table: "Table | None" = None) -> Iterator[None]:
        """Name the file in any message about its contents, in words that suit the `table`."""
        with blaming(self.path, table.worded if table else str):
            yield

    def folder(
        self, out: Path | None, command: str, names: Iterable[str], inputs: Iterable[Path] = ()
    ) -> "OutputFolder":
        """The folder in which `names` can be written, with no harm to this or other `inputs`."""
        from shrinkage._app.outputs import OutputFolder
        from shrinkage._app.provenance import command_for

        stem = Path(self.name.removesuffix(".gz")).stem
        path = out.expanduser() if out else Path(f"{stem}_{command}")
        command = command_for(command, path, self.path.expanduser())
        folder = OutputFolder(path, command, list(names), [*self.files, *inputs])
        folder.check()
        return folder


def require_present(path: Path) -> None:
    if not path.expanduser().exists():
        raise InputError(f"There is no file or folder {path}. Only local files are read.")
