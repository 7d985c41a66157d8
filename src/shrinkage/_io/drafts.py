"""Replacing results that are written bit by bit, folders among them, all at once."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from shrinkage._errors import InputError
from shrinkage._io.images import is_image


def require_replaceable(target: Path, inputs: Iterable[Path], witness: str) -> None:
    """Refuse to replace an input, or a folder that is not an earlier result.

    An earlier result holds only images, and has the file `witness` beside it.
    """
    if not target.exists():
        return
    place = target.stat()
    sources = {form for path in inputs for form in (path.absolute(), path.resolve())}
    for path in sources | {parent for source in sources for parent in source.parents}:
        if os.path.samestat(place, path.stat()):
            raise InputError(f"Writing {target} would replace the input. Choose another --out.")
    for entry in target.iterdir() if target.is_dir() else ():
        ours = is_image(entry) and target.with_name(witness).exists()
        if not (ours or entry.name in (".DS_Store", "Thumbs.db")):
            raise InputError(
                f"{target} would be replaced, but it holds {entry.name}, which is not an earlier "
                "result. Move it, or choose another --out."
            )


@contextmanager
def drafts_for(folder: Path) -> Iterator[Path]:
    """An empty folder whose files and folders move into `folder` together, or not at all."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(".part", ".", folder))
    drafts, earlier = work / "new", work / "earlier"
    try:
        drafts.mkdir()
        earlier.mkdir()
        yield drafts
        _swap(drafts, folder, earlier)
    except BaseException as error:
        shutil.rmtree(drafts, ignore_errors=True)
        # Only empty folders go: should putting an earlier result back have failed, it survives.
        for path in (earlier, work, *[folder] * is_new):
            if path.exists() and not any(path.iterdir()):
                path.rmdir()
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, os.fspath(folder)) from error
        raise
    shutil.rmtree(work, ignore_errors=True)


def _swap(drafts: Path, folder: Path, earlier: Path) -> None:
    names = sorted(path.name for path in drafts.iterdir())
    try:
        for name in names:
            if os.path.lexists(folder / name):
                (folder / name).rename(earlier / name)
            (drafts / name).rename(folder / name)
    except BaseException:
        for name in names:
            if not (drafts / name).exists():
                (folder / name).rename(drafts / name)
            if os.path.lexists(earlier / name):
                (earlier / name).rename(folder / name)
        raise
