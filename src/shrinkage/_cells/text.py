"""Cells as text: matching keys, spellings of a gap, and categories."""

import datetime
import re
import unicodedata
from collections import Counter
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
    {"none", "nil", "missing", "unknown", "na", "n.a.", "n.a", "nd", "n.d.", "n.d"}
    | {"-", "--", "?", ".", *(gap.casefold() for gap in GAPS)}
)
_INVISIBLE = re.compile("[\x00\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_PLAIN_PUNCTUATION = str.maketrans("‘’“”‐‑–—−", "''\"\"-----")
_GENOTYPE = re.compile(r"(?i)(?:([a-z])[/|]?\1 ?)+")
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


def fold(text: str, cased: bool = False) -> str:
    """The key under which headers and categories match.

    Case, spaces, Unicode form and a full stop after the last word make no difference.
    """
    key = tidy(plain(text)) if cased else tidy(plain(text)).casefold()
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


def case_matters(texts: Sequence[str]) -> bool:
    """It does among genotypes such as Aa, and where it is no style, as in mW beside MW."""
    odd = [t for t in texts if t not in (t.lower(), t.upper(), t.title(), t.capitalize())]
    keys, odd_keys = (Counter(map(str.lower, set(some))) for some in (texts, odd))
    if any(keys[key] > 1 and (count > 1 or len(key) < 3) for key, count in odd_keys.items()):
        return True
    return len(keys) < len(set(texts)) and all(map(_GENOTYPE.fullmatch, texts))


def commonest_spellings(texts: Sequence[str], counts: np.ndarray, cased: bool) -> list[str]:
    """Replace each text with the most frequent one that shares its key."""
    keys = [fold(text, cased) for text in texts]
    boolean = set(keys) - _PLACEHOLDERS <= {"true", "false"}
    chosen, totals = {"true": "True", "false": "False"} if boolean else {}, Counter[str]()
    for text, count in zip(texts, counts.tolist(), strict=True):
        totals[text] += count
    # Ties go by the alphabet, so that the order of the rows does not matter.
    for key, text in sorted(zip(keys, texts, strict=True), key=lambda p: (-totals[p[1]], p[1])):
        chosen.setdefault(key, text)
    return [chosen[key] for key in keys]
