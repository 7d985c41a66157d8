"""Cells as text: matching keys, spellings of a gap, and categories."""

import datetime
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd

# Matched with their case, since "Na" is sodium and "Nan" is a name.
GAPS = frozenset(
    {"", "NA", "N/A", "n/a", "NaN", "nan", "NaT", "<NA>", "NULL", "null", "\\N", "#N/A", "#NV"}
    | {"#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}
)
# Among numbers or dates these cannot be categories, so they are gaps too.
_PLACEHOLDERS = frozenset(
    {
        "none",
        "nil",
        "missing",
        "unknown",
        "na",
        "n.a.",
        "n.a",
        "nd",
        "n.d.",
        "n.d",
        "-",
        "--",
        "?",
        ".",
    }
    | {gap.casefold() for gap in GAPS}
)
_INVISIBLE = re.compile("[\x00\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_PLAIN_PUNCTUATION = str.maketrans("‘’“”‐‑–—−", "''\"\"-----")
_REGIONS = frozenset({"EU", "EMEA", "APAC", "LATAM"})


def tidy(text: str) -> str:
    """Drop stray spaces and invisible characters, and compose accents."""
    if not text.isascii() or "\x00" in text:
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    return " ".join(text.split())


def plain(text: str) -> str:
    """Replace full-width forms and typographic punctuation with what a keyboard types."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFKC", text).translate(_PLAIN_PUNCTUATION)


def fold(text: str) -> str:
    """The key under which headers and categories match.

    Case, spaces, Unicode form and a full stop after the last word make no difference.
    """
    key = tidy(plain(text)).casefold()
    return key[:-1] if key.endswith(".") and key[-2:-1].isalpha() else key


def is_placeholder(text: str) -> bool:
    """Whether tidy text stands for a gap in a column of numbers or dates."""
    return plain(text).casefold() in _PLACEHOLDERS


def cell_text(cell: object) -> str:
    """A cell of any type as a CSV file would hold it: 1.0 is "1", and midnight has no time."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, float | np.floating):
        return str(cell).removesuffix(".0")
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return str(cell)


def original_text(cells: np.ndarray | pd.Series) -> np.ndarray:
    """`cell_text` of a column, with "" for a gap."""
    if cells.dtype == object and pd.api.types.infer_dtype(cells, skipna=False) == "string":
        return np.asarray(cells)
    pairs = zip(cells.tolist(), np.asarray(pd.isna(cells)).tolist(), strict=True)
    return np.array(["" if gap else cell_text(cell) for cell, gap in pairs], dtype=object)


def na_is_a_code(texts: Sequence[str]) -> bool:
    """Whether NA sits among regions or two-letter codes, as North America or Namibia would."""
    others = set(texts) - GAPS
    codes = len(others) > 1 and all(re.fullmatch("[A-Z]{2}", text) for text in others)
    return codes or not others.isdisjoint(_REGIONS)


def commonest_spellings(texts: Sequence[str], counts: np.ndarray) -> list[str]:
    """Replace each text with the most frequent one that shares its key."""
    keys = [fold(text) for text in texts]
    if set(keys) - _PLACEHOLDERS <= {"true", "false"}:
        chosen = {"true": "True", "false": "False"}
    else:
        chosen = {}
    totals: dict[tuple[str, str], int] = {}
    for pair, count in zip(zip(keys, texts, strict=True), counts.tolist(), strict=True):
        totals[pair] = totals.get(pair, 0) + count
    # Ties go by the alphabet, so that the order of the rows does not matter.
    for key, text in sorted(totals, key=lambda pair: (-totals[pair], pair[1])):
        chosen.setdefault(key, text)
    return [chosen[key] for key in keys]
