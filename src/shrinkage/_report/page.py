"""A self-contained HTML page, in which users' text is only ever text, and its number formats."""

import base64
import io
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from shrinkage import __version__
from shrinkage._utils.errors import counted

# Text stays text in the SVG, so the browser's fonts cover every script. 10 is Matplotlib's size.
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "shrinkage", "font.size": 10}
# In inches. Two or three share the page's 60 rem, and one is still legible on a phone.
HALF, THIRD = (4.5, 3.3), (2.9, 2.4)


@dataclass(frozen=True)
class Figure:
    """`draw` takes Matplotlib axes of `size` inches. Without a `name`, it has that function's."""

    caption: str
    draw: Callable[..., Any]
    size: tuple[float, float] = HALF
    name: str = ""


@dataclass(frozen=True)
class Section:
    """The first row of `table` is its header."""

    heading: str
    text: str = ""
    figures: Sequence[Figure] = ()
    table: Sequence[Sequence[str]] = ()


@dataclass(frozen=True)
class Page:
    """The first sentence of the `verdict` is the answer, and stands out."""

    title: str
    verdict: Sequence[str]
    notes: Sequence[str]
    sections: Sequence[Section]


def _picture(shown: Figure) -> bytes:
    from matplotlib import figure, style

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of glyphs that Matplotlib's own font lacks.
        canvas = figure.Figure(figsize=shown.size, layout="constrained")
        shown.draw(ax=canvas.subplots())
        nothing = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        canvas.savefig(svg := io.BytesIO(), format="svg", dpi=150, metadata=nothing)
    return svg.getvalue()


def _attempt(shown: Figure) -> tuple[bytes, str]:
    """The picture, or why there is none: a long fit must not be lost for the sake of a figure."""
    try:
        return _picture(shown), ""
    except Exception as error:
        return b"", f"A figure could not be drawn here ({type(error).__name__}: {error})."


def write_page(page: Page, stream: BinaryIO) -> dict[str, bytes]:
    """Returns the figures that it holds, as the names and the contents of SVG files."""
    from jinja2 import Environment, PackageLoader

    pictures, uses = dict[str, bytes](), Counter[str]()

    def attempt(shown: Figure) -> tuple[str, str]:
        svg, failure = _attempt(shown)
        function = getattr(getattr(shown.draw, "func", shown.draw), "__name__", "")
        name = shown.name or function.strip("_<>").removeprefix("draw_") or "figure"
        uses[name] += 1
        if svg:
            pictures[f"{name}_{uses[name]}.svg" if uses[name] > 1 else f"{name}.svg"] = svg
        return "data:image/svg+xml;base64," + base64.b64encode(svg).decode(), failure

    templates = Environment(loader=PackageLoader("shrinkage._report", "."), autoescape=True)
    text = templates.get_template("page.html").render(
        page=page, attempt=attempt, version=__version__
    )
    stream.write(text.encode(errors="replace"))
    return pictures


def number(value: float) -> str:
    """Three significant digits, without an exponent where that is readable."""
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value:.3g}"


def number_within(value: float, error: float) -> str:
    """With just the digits that tell it from values an `error` away."""
    size = max(abs(value), error)
    if not (error > 1e-12 * size and 1e-4 < size < 1e12):
        return f"{value:.6g}"
    return f"{value:z,.{max(1 - int(np.floor(np.log10(error))), 0)}f}"


def number_range(values: Any) -> str:
    """The least to the greatest, or one number if they look the same."""
    return " to ".join(dict.fromkeys(number(end) for end in (np.min(values), np.max(values))))


def data_size(count: int, shape: tuple[int, ...]) -> str:
    """So many rows or pictures, each of this shape."""
    if len(shape) > 1:
        return f"{counted(count, 'picture')} of {shape[1]} × {shape[0]} pixels"
    return f"{counted(count, 'row')} of {counted(shape[0], 'column')}"


def percent(share: float) -> str:
    """Never rounded to all or nothing."""
    if 0.9995 <= share < 1 or 0 < share < 0.0005:
        return "over 99.9%" if share > 0.5 else "under 0.1%"
    return f"{share:.0%}" if 0.1 <= share < 0.99 or share in (0, 1) else f"{share:.1%}"
