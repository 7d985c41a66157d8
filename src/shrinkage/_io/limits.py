"""How large an input may be. Each limit is checked before the memory is spent."""

from shrinkage._errors import InputError

MAX_BYTES = 2 * 2**30
MAX_COLUMNS = 1_000_000
MAX_WORKBOOK_CELLS = 100_000_000
MAX_PIXELS = 150_000_000


def check_size(n_bytes: int) -> None:
    if n_bytes > MAX_BYTES:
        raise InputError(
            f"The table is over the limit of {MAX_BYTES / 2**30:g} GiB, uncompressed, for reading "
            "it whole. Split it. Larger CSV and Parquet files are taken by predict, reduce, and "
            "fit with --model ridge or --scheduler."
        )


def check_width(count: int, noun: str = "columns") -> None:
    if count > MAX_COLUMNS:
        raise InputError(
            f"The table has {count:,} {noun}, over the limit of {MAX_COLUMNS:,}. Use fewer."
        )


def check_cells(rows: int, columns: int) -> None:
    """A sheet is held as a full rectangle, from A1 to its last cell."""
    if rows * columns > MAX_WORKBOOK_CELLS:
        raise too_many_cells()


def too_many_cells() -> InputError:
    return InputError(
        f"A sheet spans more than the limit of {MAX_WORKBOOK_CELLS:,} cells. Delete any stray cell "
        "far from the table, or save it as CSV."
    )


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise too_many_pixels()


def too_many_pixels() -> InputError:
    return InputError(
        f"The picture is over the limit of {MAX_PIXELS:,} pixels. Scale it down, or cut it up."
    )
