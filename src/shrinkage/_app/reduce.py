"""`shrinkage reduce`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shrinkage._app import reduce_report
from shrinkage._app.codes import Reconstruction, codes_of, gap_filler
from shrinkage._app.console import Outcome
from shrinkage._app.measurements import choose_measurements, measures_of, stem
from shrinkage._app.page import write_page
from shrinkage._app.roles import expand, read_ignoring, with_kept
from shrinkage._app.source import Source
from shrinkage._cells.headers import counted
from shrinkage._errors import InputError
from shrinkage._estimators.autoencoder import Autoencoder
from shrinkage._estimators.imputer import LowRankImputer
from shrinkage._estimators.intake import Intake
from shrinkage._estimators.linear_autoencoder import LinearAutoencoder
from shrinkage._estimators.pca import PCA
from shrinkage._estimators.robust_pca import RobustPCA
from shrinkage._estimators.trained import device_named
from shrinkage._io.atomic import write_folder
from shrinkage._io.clips import is_clip, read_pixels
from shrinkage._io.csv_output import write_csv
from shrinkage._io.model_file import write_model
from shrinkage._progress import announcer

_FILES = ("codes.csv", "model.npz", "report.html")
_ALIKE_DEVIATIONS = 10


@dataclass(frozen=True)
class Method:
    """`components` is a count or a share of the variance. None leaves a setting to the data."""

    model: str
    components: float | None = None
    scale: bool | None = None
    device: str | None = None

    def check(self) -> None:
        if self.model == "autoencoder":
            device_named(self.device or "auto")
        elif self.device:
            raise InputError(f"--device goes with --model autoencoder, not {self.model}.")
        if (wish := self.components) is None:
            return
        if not (0 < wish < 1 or (wish >= 1 and wish.is_integer())):
            raise InputError(
                f"--components must be a count, or a share of the variance below 1, not {wish:g}."
            )
        if self.model == "robust":
            raise InputError("--model robust finds its own rank. Leave out --components.")
        if self.model != "pca" and wish < 1:
            raise InputError("A share of the variance is for --model pca. Give a count.")

    def build(self, shape: tuple[int, ...], scale_by_default: bool) -> Any:
        scale = scale_by_default if self.scale is None else self.scale
        wish = self.components
        count = int(wish) if wish and wish >= 1 else None
        if count and count > min(shape):
            raise InputError(
                f"--components {count} is more than the {min(shape):,} that {shape[0]:,} rows of "
                f"{shape[1]:,} numbers can have."
            )
        if self.model == "robust":
            return RobustPCA(scale=scale)
        if self.model == "autoencoder":
            return Autoencoder(count or "auto", scale=scale, device=self.device or "auto")
        if self.model == "linear-autoencoder":
            return LinearAutoencoder(rank=count, scale=scale)
        return PCA(count or wish or "auto", scale=scale)


def reduce_file(
    source: Source, method: Method, ignored: Sequence[str], keep: Sequence[str], out: Path | None
) -> Outcome:
    started = time.perf_counter()
    method.check()
    folder = source.folder(out, "reduce", _FILES)
    if is_clip(source.path):
        source.refuse_table_flags(ignore=ignored, keep=keep)
        model, codes, rebuilt, notes = _reduce_pictures(source, method)
    else:
        model, codes, rebuilt, notes = _reduce_table(source, method, ignored, keep)
    notes += reduce_report.notes(model)
    announcer()("Writing the report")
    page = reduce_report.page(model, rebuilt, source.name, notes)
    writers = partial(write_csv, codes), partial(write_model, model), partial(write_page, page)
    files = write_folder(folder, dict(zip(_FILES, writers, strict=True)))
    seconds = {"seconds": round(time.perf_counter() - started, 2)}
    facts = reduce_report.facts(model, rebuilt) | seconds
    return Outcome(reduce_report.sentences(model, rebuilt), facts, notes, files)


def _reduce_pictures(
    source: Source, method: Method
) -> tuple[Any, pd.DataFrame, Reconstruction, list[str]]:
    pixels = read_pixels(source.path)
    with source.blamed():
        if len(pixels.matrix) < 3:
            raise InputError("Finding structure takes at least 3 pictures.")
        announcer()("Finding the components")
        model = method.build(pixels.matrix.shape, False).fit(pixels.matrix)
    model._intake = Intake("reduce", shape=pixels.shape)
    codes = codes_of(model, pixels.matrix)
    rebuilt = Reconstruction.of(model, pixels.matrix, codes.to_numpy())
    codes.insert(0, "image", pixels.names)
    return model, codes, rebuilt, pixels.notes


def _reduce_table(
    source: Source, method: Method, ignored: Sequence[str], keep: Sequence[str]
) -> tuple[Any, pd.DataFrame, Reconstruction, list[str]]:
    table, ignored = read_ignoring(source, ignored)
    with source.blamed():
        kept = expand(keep, table.frame.columns, "--keep")
        inputs, notes = choose_measurements(table, ignored, "Left out")
        model = method.build(inputs.shape, not _share_a_unit(inputs))
        X, gaps = inputs.to_numpy(), int(inputs.isna().to_numpy().sum())
        filled = inputs
        if gaps and not isinstance(model, RobustPCA):
            announcer()("Filling the gaps")
            filled = LowRankImputer().set_output(transform="pandas").fit_transform(inputs)
        announcer()("Finding the components")
        model.fit(filled)
    filler = None if isinstance(model, RobustPCA) else gap_filler(model, filled.to_numpy())
    model._intake = Intake("reduce", measures_of(inputs, table.spellings), filler=filler)
    codes = codes_of(model, X)
    if gaps:
        notes.append(f"Predicted {counted(gaps, 'gap')} from the rest of the row.")
    rebuilt = Reconstruction.of(model, X, codes.to_numpy())
    return model, with_kept(codes, table, kept), rebuilt, [*table.notes, *notes]


def _share_a_unit(inputs: pd.DataFrame) -> bool:
    """Channels of one instrument, such as wavelengths or pixels, are numbered and vary alike."""
    stems = set(map(stem, inputs.columns))
    deviations = np.nanstd(inputs.to_numpy(), axis=0)
    return len(stems) == 1 and deviations.max() <= _ALIKE_DEVIATIONS * np.median(deviations)
