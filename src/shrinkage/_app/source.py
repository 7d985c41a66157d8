"""The file that a command reads, and the guards that keep its output off that file."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shrinkage._errors import InputError
from shrinkage._progress import announcer

if TYPE_CHECKING:
    from shrinkage._io.table_parts import TableParts
    from shrinkage._io.tables import Table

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

    @property
    def name(self) -> str:
        """Even if the path is "."."""
        return Path(os.path.abspath(self.path.expanduser())).name

    def refuse_table_flags(self, **others: object) -> None:
        flags: dict[str, object] = {
            "sheet": self.sheet,
            "decimal": self.decimal,
            "dates": self.dates,
        }
        flags |= {"scheduler": self.scheduler} | others
        if given := [flag for flag, value in flags.items() if value]:
            raise InputError(f"--{given[0]} is for tables, and {self.path} holds pictures.")

    def check_device(self, name: str) -> None:
        from shrinkage._core import devices

        if name != "cpu" and self.scheduler is not None:
            raise InputError("A cluster's workers use their CPUs. Give --device or --scheduler.")
        devices.place_named(name)

    def read(self, **options: Any) -> "Table":
        """`options` are those of `load_table`. The frame's labels are the file's row numbers."""
        from shrinkage._io.tables import load_table, numbered

        announcer()(f"Reading {self.path.name}")
        flags: dict[str, Any] = {"sheet": self.sheet, "decimal": self.decimal, "dates": self.dates}
        return numbered(load_table(self.path, **flags, **options))

    @contextmanager
    def parts(self, streams: bool = True, can: bool = True) -> Iterator["TableParts | None"]:
        """The table in parts, on the cluster if there is one, or None if it is best read whole.

        A job that `can` take parts but that `streams` poorly gets them only if it must.
        """
        from shrinkage._app.scheduler import connected
        from shrinkage._cells.spelling import Hints
        from shrinkage._io import table_bytes
        from shrinkage._io.table_parts import open_parts, whole_size

        path, remote = self.path.expanduser(), self.scheduler is not None
        if remote:
            require_present(self.path)
        with self.blamed():
            size = whole_size(path) if self.sheet is None else None
            if remote and size is None:
                raise InputError("--scheduler takes CSV and Parquet files. Save it as either.")
        must = remote or (size or 0) > table_bytes.MAX_BYTES
        if not (can and (must or (streams and (size or 0) > STREAMED_BYTES))):
            yield None
            return
        with connected(self.scheduler, path):
            with self.blamed():
                parts = open_parts(path, Hints(self.decimal, self.dates), remote)
            yield parts if must or len(parts.names) <= _MOST_STREAMED_COLUMNS else None

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Name the file in any message about its contents."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None

    def folder(self, out: Path | None, command: str, names: Iterable[str]) -> Path:
        """The folder in which the files `names` can be written."""
        stem = Path(self.name.removesuffix(".gz")).stem
        folder = out.expanduser() if out else Path(f"{stem}_{command}")
        for name in names:
            check_destination(folder / name, [self.path])
        return folder


def require_present(path: Path) -> None:
    if not path.expanduser().exists():
        raise InputError(f"There is no file or folder {path}. Only local files are read.")


def check_destination(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse, before the work starts, an output that cannot or must not be written."""
    for source in (source.expanduser() for source in inputs):
        if path.is_file() and source.exists() and path.samefile(source):
            raise InputError(f"{path} is an input, and is never overwritten. Choose another --out.")
    if path.is_dir():
        raise InputError(f"{path} is a folder, and a file must go there. Choose another --out.")
    if path.exists() and not path.is_file():
        return  # A pipe or a device.
    nearest = next(parent for parent in path.absolute().parents if parent.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, and a folder must go there. Choose another --out.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest}: {os.strerror(errno.EACCES)}. Choose another --out.")
