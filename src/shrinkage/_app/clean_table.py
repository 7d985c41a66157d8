"""`shrinkage clean` for a table."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from shrinkage._app.console import Outcome
from shrinkage._app.measurements import blanked, choose_measurements, measures_of, missing_codes_of
from shrinkage._app.repairs import Repairs
from shrinkage._app.reports import clean_report
from shrinkage._app.reports.page import write_page
from shrinkage._app.roles import read_ignoring
from shrinkage._app.source import Source
from shrinkage._estimators.intake import Intake
from shrinkage._estimators.placement import fitted_on
from shrinkage._estimators.robust_pca import RobustPCA
from shrinkage._io.csv_output import write_csv
from shrinkage._persistence.files import write_model
from shrinkage._progress import announcer

_FILES = ("cleaned.csv", "flags.csv", "rows.csv", "model.npz", "report.html")


def clean_table(source: Source, ignored: Sequence[str], out: Path | None, device: str) -> Outcome:
    folder = source.folder(out, "clean", _FILES)
    table, ignored = read_ignoring(source, ignored)
    with source.blamed(table):
        given, passed = choose_measurements(table, ignored, "Copied without checking")
        inputs = blanked(given, codes := missing_codes_of(given, table))
        model = RobustPCA(scale=True)
        model = model.fit(inputs) if device == "cpu" else fitted_on(device, model, inputs)
    measures = measures_of(inputs.where(inputs == model.cleaned_), table.spellings)
    model._intake = Intake("clean", measures, codes=codes)
    repairs = Repairs.of(model, table, given)
    notes = [*model.notes_, *table.notes, *passed, *clean_report.notes(repairs)]
    announcer()("Writing the results")
    flags, shown = repairs.flags(), list(map(table.worded, notes))
    writers = (
        partial(write_csv, repairs.cleaned(), copy_of=table),
        partial(write_csv, repairs.located(flags)),
        partial(write_csv, repairs.rows()),
        partial(write_model, model),
        partial(
            write_page,
            clean_report.page(model, repairs, flags, source.path.name, shown).about(table),
        ),
    )
    files = folder.write(dict(zip(_FILES, writers, strict=True)))
    facts = clean_report.facts(repairs) | {"rank": model.rank_, "gap": model.certificate_.gap}
    return Outcome(clean_report.sentences(repairs), facts, notes, files, about=table)
