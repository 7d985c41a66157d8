"""A text file's bytes as UTF-8, and as lines."""

import re

from charset_normalizer import from_bytes

from shrinkage._errors import InputError
from shrinkage._io.table_bytes import Content

_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_DOCUMENT = re.compile(rb'\s*(<[?!]|<(html|table)|\[\s*[\[{]|\{\s*"|%PDF)', re.IGNORECASE)
_HEAD_BYTES = 4096


def as_utf8(data: bytes, start: bool = True) -> bytes:
    """Without a byte-order mark. The `start` of a file shows its format."""
    text: bytes | None = data
    if not data.isascii() or b"\x00" in data[:_HEAD_BYTES]:
        # Tables are not prose, so the scores are ignored: Unicode wins wherever it decodes.
        matches = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=100)
        match = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
        text = None if match is None else str(match).encode()
    head = (text or b"")[:_HEAD_BYTES] * start
    if text is None or len(_CONTROL.findall(head)) > 2 + len(head) / 20:
        raise InputError(
            "This is not a table in a format or encoding that can be read. "
            "Save it as CSV in UTF-8, as xlsx or as Parquet."
        )
    if _DOCUMENT.match(head):
        raise InputError("This is HTML, XML, JSON or PDF, not a table. Save it as CSV or xlsx.")
    return text


def with_line_feeds(data: Content) -> Content:
    """In a form that can be cut at the byte of a line feed, and each piece decoded by itself."""
    if b"\x00" in data[:_HEAD_BYTES]:
        data = as_utf8(data[:])
    return data if data.find(b"\n") >= 0 else data[:].replace(b"\r", b"\n")


def as_lines(data: bytes, start: bool = True) -> str:
    """The text, with every line ended by a line feed."""
    content = as_utf8(data, start).decode()
    if not re.search(r"[^\s,;|]", content):
        return "\n"
    if "\r" in content:
        content = content.replace("\r\n", "\n").replace("\r", "\n")
    return content.rstrip("\n\x1a") + "\n"
