"""An input file's bytes: opened, unzipped and decoded, within the limits on size.

Each limit is checked before the memory is spent.
"""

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

from charset_normalizer import from_bytes

from shrinkage._utils.errors import InputError

# Rules of thumb for an ordinary computer. Read whole, a table takes several times its size.
MAX_BYTES, MAX_COLUMNS = 2 * 2**30, 1_000_000
# Rules of thumb: a copy of a larger file costs more than mapping it. Others are read in blocks.
MAPPED_BYTES, _BLOCK_BYTES = 2**26, 2**24
# Rule of thumb for how far gzip compresses a table of text, since the file does not say.
_GZIP_RATIO = 4
# Rule of thumb: enough of a file's start to tell text from other formats.
_HEAD_BYTES = 4096

Content = bytes | mmap.mmap

_GZIP_START = b"\x1f\x8b"
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_DOCUMENT = re.compile(rb'\s*(<[?!]|<(html|table)|\[\s*[\[{]|\{\s*"|%PDF)', re.IGNORECASE)
# Nearly any bytes decode as Windows-1252, but no Western word is all accents, or has a sign in it.
_GARBLED = re.compile(
    r"(?<![a-zA-Z\x80-\uffff])(?=[^\x00-\x7f]*[À-ÖØ-öø-ÿŒ-ž])[^\x00-\x7f\xa0«»“”„‘’…]{2,}(?![a-zA-Z])"
    r"|([^\x00-\x7f\xa0])(?!\1{3})[^\x00-\x7f\xa0]{3}"
    r"|[ƒˆðþýÐÞÝ]|[a-zA-ZÀ-ÿ][¹³¿¼¾¥¯±¶‹›][a-zà-ÿ]|[£¥¯]\w*[a-zà-ÿ]{2}|ì[a-z]|ø[íáé]|Ã[¡-¿]"
)


def check_size(n_bytes: int) -> None:
    if n_bytes > MAX_BYTES:
        raise InputError(
            f"The table is over the limit of {MAX_BYTES / 2**30:g} GiB, uncompressed, for reading "
            "it whole. Split it, or use a command that reads CSV and Parquet files in parts: "
            "predict, clean, reduce, denoise, or fit with a ridge model or on a cluster."
        )


def check_width(count: int, noun: str = "columns") -> None:
    if count > MAX_COLUMNS:
        raise InputError(
            f"The table has {count:,} {noun}, over the limit of {MAX_COLUMNS:,}. Use fewer."
        )


@contextmanager
def naming_file(path: str | os.PathLike[str], worded: Callable[[str], str] = str) -> Iterator[None]:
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
            zipped = file.peek(2).startswith(_GZIP_START)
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


def is_gzipped(path: Path) -> bool:
    with opened(path) as stream:
        return isinstance(stream, gzip.GzipFile)


def unzipped_size(path: Path) -> float:
    return path.stat().st_size * (_GZIP_RATIO if is_gzipped(path) else 1)


def read_bytes(path: Path) -> Content:
    """A large file is mapped, not copied. The size of a pipe or gzip file shows as it is read."""
    content = io.BytesIO()
    with opened(path) as stream:
        check_size(size := path.stat().st_size)
        if size > MAPPED_BYTES and not isinstance(stream, gzip.GzipFile):
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        while chunk := stream.read(_BLOCK_BYTES):
            content.write(chunk)
            check_size(content.tell())
    return content.getvalue()


def as_utf8(data: bytes, encoding: str | None, start: bool = True) -> bytes:
    """In UTF-8, without a byte-order mark. The `start` of a file must look like a table."""
    text = data
    if not data.isascii() or b"\x00" in data[:_HEAD_BYTES]:
        # Tables are not prose, so the scores are ignored: Unicode wins wherever it decodes.
        tried = ["utf_8", "utf_16", encoding or "cp1252"]
        matches = from_bytes(data, cp_isolation=tried, threshold=100, enable_fallback=False)
        match = min(matches, key=lambda match: "utf" not in match.encoding, default=None)
        guessed = match is not None and not encoding and match.encoding == "cp1252"
        if match is None or (guessed and _GARBLED.search(str(match))):
            raise InputError(
                f"This is not a table in {encoding or 'UTF-8 or in a Western language'}. Pass its "
                "encoding, as in encoding='cp1251'. Others are cp1250, cp1252, shift_jis and gbk."
            )
        text = str(match).encode()
    head = text[:_HEAD_BYTES] * start
    if len(_CONTROL.findall(head)) > 2 + len(head) / 20:
        raise InputError("This is not a table in a known format. Save it as CSV, xlsx or Parquet.")
    if _DOCUMENT.match(head):
        raise InputError("This is HTML, XML, JSON or PDF, not a table. Save it as CSV or xlsx.")
    return text


def with_line_feeds(data: Content, encoding: str | None) -> Content:
    """In a form that can be cut at the byte of a line feed, and each part decoded by itself."""
    if b"\x00" in data[:_HEAD_BYTES]:
        data = as_utf8(data[:], encoding)
    return data if data.find(b"\n") >= 0 else data[:].replace(b"\r", b"\n")


def as_lines(data: bytes, encoding: str | None, start: bool = True) -> str:
    """The text, with every line ended by a line feed."""
    content = as_utf8(data, encoding, start).decode().replace("\r\n", "\n").replace("\r", "\n")
    return content.rstrip("\n\x1a") + "\n" if re.search(r"[^\s,;|]", content) else "\n"
