"""Numbers as the summaries and reports write them."""

from typing import Any

import numpy as np

from shrinkage._cells.headers import counted


def figure(value: float) -> str:
    """Three significant digits, without an exponent where that is readable."""
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value:.3g}"


def to_within(value: float, error: float) -> str:
    """With the digits that tell it from values an `error` away."""
    size = max(abs(value), error)
    if not (error > 1e-12 * size and 1e-4 < size < 1e12):
        return f"{value:.6g}"
    return f"{value:z,.{max(1 - int(np.floor(np.log10(error))), 0)}f}"


def span(values: Any) -> str:
    """The least to the greatest, or one figure if they look the same."""
    return " to ".join(dict.fromkeys(figure(end) for end in (np.min(values), np.max(values))))


def amount(count: int, shape: tuple[int, ...]) -> str:
    """So many rows or pictures, each of this shape."""
    if len(shape) > 1:
        return f"{counted(count, 'picture')} of {shape[1]} × {shape[0]} pixels"
    return f"{counted(count, 'row')} of {counted(shape[0], 'column')}"


def percent(share: float) -> str:
    """Never rounded to all or nothing."""
    if 0.9995 <= share < 1 or 0 < share < 0.0005:
        return "over 99.9%" if share > 0.5 else "under 0.1%"
    return f"{share:.0%}" if 0.1 <= share < 0.99 or share in (0, 1) else f"{share:.1%}"
