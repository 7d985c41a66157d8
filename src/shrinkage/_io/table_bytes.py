"""A table file's bytes, unzipped, within the size limit."""

import gzip
import io
import zlib
from pathlib import Path

from shrinkage._errors import InputError

MAX_BYTES = 2 * 2**30
_CHUNK = 2**24


def read_bytes(path: Path) -> bytes:
    """The file's content. Gzip is recognised by its first bytes, whatever the file is called."""
    if path.is_dir():
        raise InputError("This is a folder. Name a table file inside it.")
    try:
        check_size(path.stat().st_size)
        data = path.read_bytes()
    except FileNotFoundError:
        raise InputError("There is no such file. Check its name and folder.") from None
    except OSError as error:
        raise InputError(
            f"The file cannot be opened ({error.strerror}). "
            "Check its permissions, and close it in other programs."
        ) from None
    return _gunzip(data) if data.startswith(b"\x1f\x8b") else data


def check_size(n_bytes: int) -> None:
    if n_bytes > MAX_BYTES:
        raise InputError(
            f"The table is over the limit of {MAX_BYTES / 2**30:g} GiB, uncompressed. "
            "Split it, or load it in Python and pass the frame to an estimator."
        )


def _gunzip(data: bytes) -> bytes:
    unzipped = io.BytesIO()
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
            while chunk := stream.read(_CHUNK):
                unzipped.write(chunk)
                check_size(unzipped.tell())
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise InputError("The gzip file is cut short or damaged. Copy it again.") from None
    return unzipped.getvalue()
