"""The commands and their flags.

A command imports the file that does its work only when it runs, so that --help is instant.
"""

import gc
import inspect
import io
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from shrinkage import __version__
from shrinkage._cli.console import run

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Data = Annotated[Path, Argument(metavar="DATA", help="A CSV, TSV, Excel or Parquet file.")]
AnyData = Annotated[
    Path, Argument(metavar="DATA", help="A table file, a video or a folder of images.")
]
Model = Annotated[Path, Argument(metavar="MODEL", help="A model.npz file.")]
Labels = Annotated[
    Path | None, Option(metavar="FILE", help="A second table on the same samples, for --keep.")
]
Ignore = Annotated[list[str] | None, Option(metavar="COL", help="A column to leave out.")]
Keep = Annotated[list[str] | None, Option(metavar="COL", help="A column to copy to the output.")]
Folder = Annotated[
    Path | None, Option(metavar="DIR", help="Where to write. [default: named after DATA]")
]
Effort = Annotated[Literal["quick", "normal", "thorough"], Option(help="Trades time for accuracy.")]
Device = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Where to fit: cpu, cuda or cuda:N. [default: cpu, but for a network a GPU if any]",
    ),
]
Scheduler = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="A Dask scheduler, whose workers read a CSV or Parquet file."),
]
Json = Annotated[bool, Option("--json", help="Print the summary as JSON.")]


def _reading_flags(
    *,
    transpose: Annotated[
        bool, Option("--transpose", help="Each column is a sample, and each row a variable.")
    ] = False,
    sheet: Annotated[
        str | None, Option(metavar="NAME", help="The sheet of a workbook to read.")
    ] = None,
    decimal: Annotated[
        str | None,
        Option(metavar="MARK", help="The decimal mark, '.' or ',', if 1,234 is ambiguous."),
    ] = None,
    dates: Annotated[
        Literal["dmy", "mdy"] | None, Option(help="Day or month first, if 01/02/2024 is ambiguous.")
    ] = None,
    encoding: Annotated[
        str | None,
        Option(metavar="NAME", help="Of text that is not Unicode or Western, as cp1251."),
    ] = None,
    missing: Annotated[
        list[str] | None, Option(metavar="VALUE", help="A cell that stands for a missing value.")
    ] = None,
) -> None:
    """Only its signature is used. Each flag is a field of `Source`."""


def reads_tables(command: Callable[..., None]) -> Callable[..., None]:
    """Give the reading flags to a command whose parameters end with `json` and `**reading`."""
    *own, json, _ = inspect.signature(command).parameters.values()
    reading = inspect.signature(_reading_flags).parameters.values()
    flags = [*own, *reading, json.replace(kind=json.KEYWORD_ONLY)]
    command.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    return command


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"shrinkage {__version__}")
        raise typer.Exit


@app.callback()
def _shrinkage(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Predict, clean and compress, with nothing to tune. To see it work, run: shrinkage demo"""


@app.command()
@reads_tables
def fit(
    data: Data,
    target: Annotated[
        list[str] | None,
        Option(metavar="COL", help="The column to predict. [default: the only one of --labels]"),
    ] = None,
    labels: Annotated[
        Path | None,
        Option(metavar="FILE", help="A second table, for --target, --group, --time and --weight."),
    ] = None,
    out: Folder = None,
    model: Annotated[
        str,
        Option(
            metavar="NAME",
            help="An ensemble (auto), or ridge, kernel-ridge, polynomial, principal-component, "
            "low-rank, group-lasso, margin, perceptron, minover, lms, network or convex-network.",
        ),
    ] = "auto",
    loss: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="For the ensemble: squared, poisson, gamma, tweedie or huber (default: auto). "
            "For margin: hinge (the default, a support vector machine), logistic, "
            "exponential, square or perceptron. For network: those for classes (default: "
            "logistic), and l2 (the default) or l1 for numbers.",
        ),
    ] = None,
    kernel: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="For margin, perceptron, minover and lms: linear (the default), polynomial, "
            "gaussian, exponential, laplacian, matern or potential.",
        ),
    ] = None,
    max_features: Annotated[
        str | None,
        Option(
            metavar="N", help="For --model margin: use only the N top-ranked features, or auto."
        ),
    ] = None,
    task: Annotated[
        Literal["auto", "regression", "classification"],
        Option(help="Whether the target is a quantity or a class."),
    ] = "auto",
    ignore: Ignore = None,
    group: Annotated[
        str | None, Option(metavar="COL", help="Rows that share its value are held out together.")
    ] = None,
    time: Annotated[
        str | None, Option(metavar="COL", help="Later rows are predicted from earlier ones.")
    ] = None,
    weight: Annotated[
        str | None, Option(metavar="COL", help="How much each row counts. It is not an input.")
    ] = None,
    exposure: Annotated[
        str | None,
        Option(
            metavar="COL", help="The expected target is in proportion to it, as to years insured."
        ),
    ] = None,
    monotone: Annotated[
        list[str] | None,
        Option(metavar="COL:up", help="Predictions never fall as it rises. Or COL:down."),
    ] = None,
    cost: Annotated[
        list[str] | None,
        Option(metavar="CLASS:N", help="The cost of missing a class, as yes:5. [default: 1]"),
    ] = None,
    held_out: Annotated[
        bool, Option("--held-out", help="Also write the out-of-fold predictions, held_out.csv.")
    ] = False,
    compact: Annotated[
        bool, Option("--compact", help="Save a model of at most 1 MB that holds no training row.")
    ] = False,
    effort: Effort = "normal",
    device: Device = None,
    scheduler: Scheduler = None,
    json: Json = False,
    **reading: Any,
) -> None:
    """Learn to predict one or more columns of a table.

    Writes model.npz, report.html and columns.csv. --target and --ignore may be repeated, and take
    lists (a,b) and patterns ('y_*').
    """
    from shrinkage._cli.fit import ModelOptions, fit_file
    from shrinkage._cli.source import Roles, Source

    source = Source(data, scheduler=scheduler, labels=labels, **reading)
    roles = Roles(target or [], ignore or [], group, time, weight, exposure)
    flags = {"loss": loss, "kernel": kernel, "max_features": max_features, "device": device}
    options = partial(ModelOptions.of, model, task, effort, flags, cost or [], monotone or [])
    run(lambda: fit_file(source, roles, options(), out, held_out, compact), json)


@app.command()
@reads_tables
def predict(
    model: Model,
    data: Annotated[
        Path,
        Argument(
            metavar="DATA",
            help="A table file (- for standard input), a video or a folder of images.",
        ),
    ],
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="A folder, for pictures. [default: standard output]"),
    ] = None,
    keep: Keep = None,
    labels: Labels = None,
    coverage: Annotated[
        float, Option(metavar="SHARE", help="The share of true values between lower and upper.")
    ] = 0.9,
    quantile: Annotated[
        list[float] | None,
        Option(metavar="Q", help="Also give the quantile at this level, such as 0.95."),
    ] = None,
    explain: Annotated[
        bool, Option("--explain", help="Add what each column contributes to the prediction.")
    ] = False,
    flags: Annotated[
        Path | None, Option(metavar="FILE", help="Where a cleaner lists the cells it flagged.")
    ] = None,
    scheduler: Scheduler = None,
    json: Json = False,
    **reading: Any,
) -> None:
    """Apply a saved model to new data."""
    from shrinkage._cli.predict import predict_file
    from shrinkage._cli.source import Source
    from shrinkage._cli.standard_input import with_standard_input

    source = Source(data, scheduler=scheduler, labels=labels, **reading)
    job = partial(
        predict_file,
        model,
        out=out,
        keep=keep or [],
        coverage=coverage,
        flags=flags,
        as_json=json,
        explain=explain,
        quantiles=quantile or [],
    )
    run(lambda: with_standard_input(source, job), json)


@app.command()
@reads_tables
def score(
    model: Model,
    data: Annotated[
        Path, Argument(metavar="DATA", help="A table with the target, or - for standard input.")
    ],
    out: Folder = None,
    target: Annotated[
        list[str] | None,
        Option(metavar="COL", help="The true values. [default: the column named as in training]"),
    ] = None,
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="A second table, which has the target.")
    ] = None,
    json: Json = False,
    **reading: Any,
) -> None:
    """Measure a saved model's error on new rows, and find the columns that drifted.

    Writes report.html.
    """
    from shrinkage._cli.score import score_file
    from shrinkage._cli.source import Source
    from shrinkage._cli.standard_input import with_standard_input

    job = partial(score_file, model, targets=target or [], out=out)
    run(lambda: with_standard_input(Source(data, labels=labels, **reading), job), json)


@app.command()
@reads_tables
def clean(
    data: AnyData,
    out: Folder = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="COL", help="A column to copy without checking.")
    ] = None,
    time: Annotated[
        str | None,
        Option(
            metavar="COL", help="The clock, for faults that last. [default: found, if in order]"
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        Option(metavar="SCORE", help="Flag the cells and events that score higher. [default: 4]"),
    ] = None,
    flag_only: Annotated[
        bool, Option("--flag-only", help="List what is wrong, and change no cell.")
    ] = False,
    device: Device = None,
    json: Json = False,
    **reading: Any,
) -> None:
    """Clean a table, or split a video into background and foreground.

    For a table, finds bad cells and rows, fills missing values, and writes cleaned.csv, flags.csv,
    rows.csv and filled.csv. If the rows follow a clock, events.csv lists stuck runs, shifts, drifts
    and dropouts. For a video or a folder of images, writes background, foreground and mask. Both
    come with model.npz and report.html.
    """
    from shrinkage._cli.clean import clean_file
    from shrinkage._cli.clean_table import CleanOptions
    from shrinkage._cli.source import Source

    options = CleanOptions(ignore or [], time, threshold, flag_only, device or "cpu")
    run(lambda: clean_file(Source(data, **reading), options, out), json)


@app.command()
@reads_tables
def reduce(
    data: AnyData,
    out: Folder = None,
    model: Annotated[
        Literal["pca", "robust", "linear-autoencoder", "autoencoder"],
        Option(help="robust sets bad cells aside first. autoencoder trains a network."),
    ] = "pca",
    components: Annotated[
        float | None,
        Option(metavar="N", help="A count, or a share of the variance. [default: automatic]"),
    ] = None,
    scale: Annotated[
        bool | None,
        Option(help="Give columns the same spread. [default: unless they share a unit]"),
    ] = None,
    ignore: Ignore = None,
    keep: Keep = None,
    labels: Labels = None,
    device: Device = None,
    scheduler: Scheduler = None,
    json: Json = False,
    **reading: Any,
) -> None:
    """Compress each row or picture to a few numbers.

    Writes codes.csv, loadings.csv, model.npz and report.html.
    """
    from shrinkage._cli.reduce import ReduceOptions, reduce_file
    from shrinkage._cli.source import Source

    source = Source(data, scheduler=scheduler, labels=labels, **reading)
    options = ReduceOptions(model, components, scale, device)
    run(lambda: reduce_file(source, options, ignore or [], keep or [], out), json)


@app.command()
@reads_tables
def denoise(
    data: Annotated[
        Path, Argument(metavar="DATA", help="A table of signals, a video, an image or a folder.")
    ],
    out: Folder = None,
    train: Annotated[
        Path | None, Option(metavar="CLEAN", help="Clean examples of the same kind to learn from.")
    ] = None,
    noise: Annotated[
        float | None,
        Option(
            metavar="SD",
            help="The noise's standard deviation, in DATA's units. [default: estimated]",
        ),
    ] = None,
    along: Annotated[
        Literal["rows", "columns"] | None,
        Option(help="Whether each row or each column is a signal. [default: automatic]"),
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="COL", help="A column to copy unchanged.")
    ] = None,
    effort: Effort = "normal",
    device: Device = None,
    json: Json = False,
    **reading: Any,
) -> None:
    """Remove noise from signals or pictures.

    Writes denoised, in the form of DATA, with model.npz and report.html.
    """
    from shrinkage._cli.denoise import DenoiseOptions, denoise_file
    from shrinkage._cli.source import Source

    options = DenoiseOptions(train, noise, along, effort, device or "auto")
    run(lambda: denoise_file(Source(data, **reading), options, ignore or [], out), json)


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where to write.")] = Path("shrinkage-demo"),
    json: Json = False,
) -> None:
    """Run fit and predict on an example table."""
    from shrinkage._cli.demo import run_demo

    run(lambda: run_demo(out), json)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A column's name must not crash an ASCII console.
            stream.reconfigure(errors="backslashreplace")
    gc.disable()  # Until `run`: imports make many objects, and no garbage.
    try:
        # On Windows, a pattern for columns would otherwise be matched against files.
        app(prog_name="shrinkage", windows_expand_args=False)
    finally:
        gc.enable()
