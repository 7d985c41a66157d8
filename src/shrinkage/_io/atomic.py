"""Writing files so that an interruption or a full disk leaves the earlier ones whole."""

import os
import shutil
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

Writer = Callable[[BinaryIO], object]


def write_files(writers: Mapping[Path, Writer]) -> None:
    """Write every file beside its destination, and only then move them all into place."""
    drafts: dict[Path, Path] = {}
    try:
        for path, write in writers.items():
            try:
                _draft(path, write, drafts)
            except OSError as error:
                raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        for draft, destination in drafts.items():
            draft.replace(destination)
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)


def write_folder(folder: Path, writers: Mapping[str, Writer]) -> list[Path]:
    """`write_files` by name into a folder, which is made if need be."""
    folder.mkdir(parents=True, exist_ok=True)
    write_files({folder / name: write for name, write in writers.items()})
    return [folder / name for name in writers]


def _draft(path: Path, write: Writer, drafts: dict[Path, Path]) -> None:
    if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
        with path.open("wb") as stream:
            write(stream)
        return
    destination = path.resolve()
    draft = destination.with_name(f".{uuid.uuid4().hex}.part")
    with draft.open("xb") as stream:
        drafts[draft] = destination
        if destination.exists():
            shutil.copymode(destination, draft)
        write(stream)
        stream.flush()
        os.fsync(stream.fileno())
