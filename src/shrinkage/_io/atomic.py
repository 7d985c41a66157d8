"""Writing files so that an interruption or a full disk leaves the earlier ones whole."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

Writer = Callable[[BinaryIO], object]


@contextmanager
def drafting(paths: Iterable[Path]) -> Iterator[dict[Path, BinaryIO]]:
    """Streams to files beside their destinations, which are moved into place if all goes well."""
    drafts: dict[Path, Path] = {}
    try:
        with ExitStack() as stack:
            yield {path: stack.enter_context(_draft(path, drafts)) for path in paths}
        for draft, destination in drafts.items():
            draft.replace(destination)
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)


def write_files(writers: Mapping[Path, Writer]) -> None:
    with drafting(writers) as streams:
        for path, write in writers.items():
            with _named(path):
                write(streams[path])
                streams[path].flush()


def write_folder(folder: Path, writers: Mapping[str, Writer]) -> list[Path]:
    """`write_files` by name into a folder, which is made if need be."""
    folder.mkdir(parents=True, exist_ok=True)
    write_files({folder / name: write for name, write in writers.items()})
    return [folder / name for name in writers]


@contextmanager
def _named(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


@contextmanager
def _draft(path: Path, drafts: dict[Path, Path]) -> Iterator[BinaryIO]:
    special = path.exists() and not path.is_file()  # A pipe or a device must not be replaced.
    destination = path.resolve()
    draft = destination.with_name(f".{uuid.uuid4().hex}.part")
    with _named(path):
        stream = path.open("wb") if special else draft.open("xb")
    try:
        if not special:
            drafts[draft] = destination
            if destination.exists():
                shutil.copymode(destination, draft)
        yield stream
        with _named(path):
            stream.flush()
            if not special:
                os.fsync(stream.fileno())
    finally:
        with suppress(OSError):  # A failure to write has been raised already.
            stream.close()
