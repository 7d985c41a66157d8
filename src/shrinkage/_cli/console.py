"""Running a command: its progress, its summary, and its one message if it fails."""

import gc
import io
import json
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn, TextIO, cast

from shrinkage._cli.arguments import with_flags
from shrinkage._utils.errors import InputError, printable
from shrinkage._utils.progress import reporting_progress

if TYPE_CHECKING:
    import pandas as pd

    from shrinkage._io.reader import Table


_BETWEEN_SEPARATORS = re.compile(r"(?:(?!\r\n)[^\t\n])+")


@dataclass(frozen=True)
class Outcome:
    """What a command has to say: `sentences` for people, `facts` for --json, and `notes` for both.

    `table` goes to standard output, and `copy_of` is the input if `table` repeats its cells.
    `printed` says that a table has gone there already.
    `about` is the input table, whose orientation decides the words for its rows and columns.
    """

    sentences: list[str]
    facts: dict[str, Any]
    notes: list[str]
    files: list[Path] = field(default_factory=list)
    table: "pd.DataFrame | None" = None
    copy_of: "Table | None" = None
    printed: bool = False
    about: "Table | None" = None


class _Terminal(io.BufferedIOBase):
    """Takes whole characters of UTF-8. Only tabs and the ends of lines pass as they are."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        text = bytes(data).decode(errors="backslashreplace")
        self._stream.write(_BETWEEN_SEPARATORS.sub(lambda run: printable(run[0]), text).encode())
        return len(data)


def text_on_terminal(stream: BinaryIO) -> BinaryIO:
    """A cell must not be able to steer a terminal. A pipe or a file gets its text exactly."""
    return cast(BinaryIO, _Terminal(stream)) if stream.isatty() else stream


@contextmanager
def _progress() -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (
        SpinnerColumn("line"),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        line = progress.add_task("Starting")
        with reporting_progress(lambda step: progress.update(line, description=printable(step))):
            yield


@contextmanager
def warnings_as_notes(notes: list[str]) -> Iterator[None]:
    """Add the warnings to `notes`, for a report that is written before the command ends."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", UserWarning)
        yield
    notes += dict.fromkeys(str(warning.message) for warning in caught)


def _fail(message: str) -> NoReturn:
    print(f"Error: {printable(with_flags(message))}", file=sys.stderr)
    sys.exit(2)


def run(job: Callable[[], Outcome], as_json: bool) -> None:
    """Do a command's work and print its outcome, or else one message and exit with status 2."""
    if not gc.isenabled():
        gc.freeze()  # No later collection, nor the one at exit, has to visit what was imported.
        gc.enable()
    try:
        started, warned = time.perf_counter(), list[str]()
        with _progress(), warnings_as_notes(warned):
            outcome = job()
        outcome.facts["seconds"] = round(time.perf_counter() - started, 2)
        worded = outcome.about.worded if outcome.about else str
        notes = dict.fromkeys(map(printable, [*outcome.notes, *warned]))
        outcome = replace(
            outcome,
            sentences=[with_flags(worded(sentence)) for sentence in outcome.sentences],
            notes=[with_flags(worded(note)) for note in notes],
        )
        (_print_json if as_json else _print_words)(outcome)
        sys.stdout.flush()
    except InputError as error:
        _fail(str(error))
    except MemoryError:
        _fail("Memory ran out. Use fewer rows or columns, or close other programs.")
    except BrokenPipeError:  # The reader, such as `head`, has all it wants.
        raise
    except OSError as error:
        _fail(f"{error.filename or 'The output'}: {error.strerror}.")


def _print_json(outcome: Outcome) -> None:
    document = outcome.facts | {"notes": outcome.notes, "files": list(map(str, outcome.files))}
    if outcome.table is not None:
        cells = outcome.table.astype(object).where(outcome.table.notna(), None)
        document["table"] = cells.to_dict("records")
    print(json.dumps(document, indent=2, allow_nan=False, default=str))


def _print_words(outcome: Outcome) -> None:
    sys.stdout.flush()
    stream: TextIO = sys.stderr if outcome.printed else sys.stdout
    if outcome.table is not None:
        from shrinkage._io.csv_output import write_csv

        write_csv(outcome.table, text_on_terminal(sys.stdout.buffer), outcome.copy_of)
        sys.stdout.flush()
        stream = sys.stderr
    lines = [*outcome.sentences, *(f"Note: {note}" for note in outcome.notes)]
    if outcome.files:
        lines.append(f"Wrote {', '.join(map(str, outcome.files))}")
    print("\n".join(map(printable, lines)), file=stream)
