"""A text file's bytes as UTF-8, and as lines."""

import re

from charset_normalizer import from_bytes

from shrinkage._errors import InputError
from shrinkage._io.table_bytes import Content

_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_DOCUMENT = re.compile(rb'\s*(<[?!]|<(html|table)|\[\s*[\[{]|\{\s*"|%PDF)', re.IGNORECASE)
# Nearly any bytes decode as Windows-1252, but no Western word is all accents, or has a sign in it.
_GARBLED = re.compile(
    r"(?<![a-zA-Z\x80-\uffff])(?=[^\x00-\x7f]*[À-ÖØ-öø-ÿŒ-ž])[^\x00-\x7f\xa0«»“”„‘’…]{2,}(?![a-zA-Z])"
    r"|([^\x00-\x7f\xa0])(?!\1{3})[^\x00-\x7f\xa0]{3}"
    r"|[ƒˆðþýÐÞÝ]|[a-zA-ZÀ-ÿ][¹³¿¼¾¥¯±¶‹›][a-zà-ÿ]|[£¥¯]\w*[a-zà-ÿ]{2}|ì[a-z]|ø[íáé]|Ã[¡-¿]"
)
_HEAD_BYTES = 4096


def as_utf8(data: bytes, encoding: str | None, start: bool = True) -> bytes:
    """Without a byte-order mark. The `start` of a file shows its format."""
    text = data
    if not data.isascii() or b"\x00" in data[:_HEAD_BYTES]:
        # Tables are not prose, so the scores are ignored: Unicode wins wherever it decodes.
        tried = ["utf_8", "utf_16", encoding or "cp1252"]
        matches = from_bytes(data, cp_isolation=tried, threshold=100, enable_fallback=False)
        match = min(matches, key=lambda match: "utf" not in match.encoding, default=None)
        guessed = match is not None and not encoding and match.encoding == "cp1252"
        if match is None or (guessed and _GARBLED.search(str(match))):
            raise InputError(
                f"This is not a table in {encoding or 'UTF-8 or in a Western language'}. Name its "
                "encoding, as with --encoding cp1251, cp1250, cp1252, shift_jis or gbk."
            )
        text = str(match).encode()
    head = text[:_HEAD_BYTES] * start
    if len(_CONTROL.findall(head)) > 2 + len(head) / 20:
        raise InputError("This is not a table in a known format. Save it as CSV, xlsx or Parquet.")
    if _DOCUMENT.match(head):
        raise InputError("This is HTML, XML, JSON or PDF, not a table. Save it as CSV or xlsx.")
    return text


def with_line_feeds(data: Content, encoding: str | None) -> Content:
    """In a form that can be cut at the byte of a line feed, and each piece decoded by itself."""
    if b"\x00" in data[:_HEAD_BYTES]:
        data = as_utf8(data[:], encoding)
    return data if data.find(b"\n") >= 0 else data[:].replace(b"\r", b"\n")


def as_lines(data: bytes, encoding: str | None, start: bool = True) -> str:
    """The text, with every line ended by a line feed."""
    content = as_utf8(data, encoding, start).decode().replace("\r\n", "\n").replace("\r", "\n")
    return content.rstrip("\n\x1a") + "\n" if re.search(r"[^\s,;|]", content) else "\n"
