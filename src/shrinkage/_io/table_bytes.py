"""A table file's bytes, unzipped, within the size limit."""

import gzip
import io
import mmap
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from shrinkage._errors import InputError
from shrinkage._io.limits import check_size

GZIP_START = b"\x1f\x8b"
_CHUNK = 2**24
MAPPED_BYTES = 2**26

Content = bytes | mmap.mmap


@contextmanager
def blaming(path: str | os.PathLike[str], worded: Callable[[str], str] = str) -> Iterator[None]:
    """Name the file in any message about its contents."""
    try:
        yield
    except ImportError:  # A missing extra is no fault of the file.
        raise
    except InputError as error:
        raise InputError(f"{os.fspath(path)}: {worded(str(error))}") from None


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Gzip is recognised by its first bytes, whatever the file is called."""
    if path.is_dir():
        raise InputError("This is a folder. Name a table file inside it.")
    try:
        with path.open("rb") as file:
            zipped = file.peek(2).startswith(GZIP_START)
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if zipped else file
    except FileNotFoundError:
        raise InputError("There is no such file. Check its name and folder.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise InputError("The gzip file is cut short or damaged. Copy it again.") from None
    except OSError as error:
        raise InputError(
            f"The file cannot be opened ({error.strerror}). "
            "Check its permissions, and close it in other programs."
        ) from None


def parquet_parts(folder: Path) -> list[Path]:
    """The files of a table that was saved in parts, with part.2 before part.10."""
    parts = [
        part
        for part in folder.rglob("*")
        if part.suffix.lower() in (".parquet", ".parq", ".pq")
        and part.is_file()
        and not any(name.startswith((".", "_")) for name in part.relative_to(folder).parts)
    ]
    return sorted(parts, key=lambda part: re.sub(r"\d+", lambda n: n[0].zfill(20), str(part)))


def read_bytes(path: Path) -> Content:
    """A large file is mapped, not copied. The size of a pipe or gzip file shows as it is read."""
    content = io.BytesIO()
    with opened(path) as stream:
        check_size(size := path.stat().st_size)
        if size > MAPPED_BYTES and not isinstance(stream, gzip.GzipFile):
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        while chunk := stream.read(_CHUNK):
            content.write(chunk)
            check_size(content.tell())
    return content.getvalue()
