"""Where a command may write: never over its input, a user's file or another command's results."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from shrinkage._app import provenance
from shrinkage._app.console import text_on_terminal
from shrinkage._errors import InputError
from shrinkage._io import atomic


@dataclass(frozen=True)
class OutputFolder:
    """`names` are the files and folders that the `command` writes there, report.html among them."""

    path: Path
    command: str
    names: Sequence[str]
    inputs: Sequence[Path] = ()

    @property
    def files(self) -> list[Path]:
        return [self.path / name for name in self.names]

    def check(self) -> None:
        """Refuse, before the work starts, what could not be written at the end of it."""
        _require_writable(self.path, "--out")
        if self.path.exists():
            with atomic.naming(self.path), atomic.exclusively(self.path):
                self._replaced()

    def write(self, writers: Mapping[str, atomic.Writer]) -> list[Path]:
        with self.drafts() as drafts:
            fill(drafts, writers)
        return [self.path / name for name in writers]

    @contextmanager
    def drafts(self) -> Iterator[Path]:
        """An empty folder, whose contents replace the earlier results together or not at all."""
        with _writing_in([self.path]), atomic.drafts_for(self.path) as drafts:
            with atomic.naming(self.path):
                yield drafts
                provenance.add_record(drafts, self.command)
            atomic.flush(drafts, self.path)
            # Other programs may be reading the model, so it is the one that is never absent.
            names = sorted(os.listdir(drafts), key=lambda name: (name != provenance.MODEL, name))
            with atomic.exclusively(self.path):
                # The folder may have changed while the work was done.
                atomic.swap(drafts, self.path, names, self._replaced(names) - set(names))

    def _replaced(self, written: Iterable[str] = ()) -> set[str]:
        """The earlier results, once it is sure that nothing else would be lost with them."""
        names = list(dict.fromkeys([*self.names, *written]))
        record = provenance.read_record(self.path, self.command, names)
        taken = [name for name in names if _is_taken(self.path / name)]
        own = record if record and record.command == self.command else None
        for name in sorted({*taken, *(own.intact if own else ())}):
            spare_inputs(self.path / name, self.inputs, "--out")
        if record and not own:
            raise InputError(
                f"{self.path / provenance.REPORT} and the results beside it are from `shrinkage "
                f"{record.command}`. Move or delete them, or choose another --out."
            )
        if own and own.changed:
            self._refuse(sorted(own.changed), f"changed since `shrinkage {self.command}` last ran")
        if others := [name for name in taken if not (own and name in own.intact)]:
            self._refuse(others, f"not known as a result of `shrinkage {self.command}`")
        return set(own.intact if own else ())

    def _refuse(self, names: Sequence[str], reason: str) -> None:
        paths, them = ", ".join(str(self.path / n) for n in names), "them" if names[1:] else "it"
        raise InputError(
            f"{paths} would be lost ({reason}). Move or delete {them}, or choose another --out."
        )


def fill(drafts: Path, writers: Mapping[str, atomic.Writer]) -> None:
    for name, write in writers.items():
        with (drafts / name).open("xb") as stream:
            write(stream)


def check_file(path: Path, kind: str, flag: str = "--out") -> None:
    """Refuse a file that `predict` cannot or must not write. `kind` is its job, or "flags"."""
    if path.is_dir():
        raise InputError(f"{path} is a folder, and a file must go there. Choose another {flag}.")
    if atomic.is_stream(path):
        return
    _require_writable(path.absolute().parent, flag)
    atomic.recover((target := path.resolve()).parent)
    if not target.exists() or target.stat().st_size == 0 or provenance.is_signed(target, "predict"):
        return
    if command := provenance.recorded_command(target):
        reason = f"a result of `shrinkage {command}`"
    elif provenance.has_header(target, kind):
        return
    else:
        reason = "not known as a result of `shrinkage predict`"
    raise InputError(
        f"{path} would be lost ({reason}). Move or delete it, or choose another {flag}."
    )


@contextmanager
def streams_to(paths: Sequence[Path | None]) -> Iterator[list[BinaryIO]]:
    """For the files of `predict`, with None for standard output."""
    files = list(filter(None, paths))
    with _writing_in([path.parent for path in files]), atomic.drafting(files) as drafts:
        yield [text_on_terminal(drafts[path] if path else sys.stdout.buffer) for path in paths]
        for path, stream in drafts.items():
            if isinstance(stream.name, str) and not atomic.is_stream(path):
                with atomic.naming(path):
                    stream.close()
                provenance.sign(Path(stream.name), "predict")


def write_results(writers: Mapping[Path, atomic.Writer]) -> None:
    with streams_to(list(writers)) as streams:
        for (path, write), stream in zip(writers.items(), streams, strict=True):
            with atomic.naming(path):
                write(stream)


@contextmanager
def _writing_in(folders: Sequence[Path]) -> Iterator[None]:
    """Make the folders. Meanwhile `kill` clears up as Ctrl-C does, and so does a failure."""
    new = {path for folder in folders for path in (folder, *folder.parents) if not path.exists()}
    catches = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    try:
        if catches:
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for folder in sorted(new, reverse=True):
            with suppress(OSError):
                folder.rmdir()
        raise
    finally:
        if catches:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _is_taken(path: Path) -> bool:
    """An empty folder holds nothing to lose."""
    return path.is_symlink() or (any(path.iterdir()) if path.is_dir() else path.exists())


def spare_inputs(target: Path, inputs: Iterable[Path], flag: str) -> None:
    given = (path.expanduser() for path in inputs)
    sources = {form for path in given for form in (Path(os.path.abspath(path)), path.resolve())}
    for path in sources | {parent for source in sources for parent in source.parents}:
        with suppress(OSError):
            if target.samefile(path):
                raise InputError(
                    f"Writing {target} would replace the input, which is never overwritten. "
                    f"Choose another {flag}."
                )


def _require_writable(folder: Path, flag: str) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, and a folder must go there. Choose another {flag}.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest}: {os.strerror(errno.EACCES)}. Choose another {flag}.")
