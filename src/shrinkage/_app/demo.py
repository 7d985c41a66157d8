"""`shrinkage demo`: the real commands on a table that comes with scikit-learn."""

import io
import shlex
from pathlib import Path

import pandas as pd
from sklearn.datasets import load_wine

from shrinkage._app.console import Outcome
from shrinkage._app.fit import fit_file
from shrinkage._app.fit_choice import Choice
from shrinkage._app.predict import predict_file
from shrinkage._app.roles import Roles
from shrinkage._app.source import Source, check_destination
from shrinkage._errors import InputError
from shrinkage._io.atomic import write_folder
from shrinkage._io.csv_output import write_csv

_TARGET = "cultivar"


def _write_example(path: Path, table: pd.DataFrame) -> None:
    check_destination(path, [])
    write_csv(table, content := io.BytesIO())
    if path.exists() and path.read_bytes() != content.getvalue():
        raise InputError(f"{path} is not the demo's own file. Choose another --out.")
    write_folder(path.parent, {path.name: lambda stream: stream.write(content.getvalue())})


def run_demo(out: Path) -> Outcome:
    wine, out = load_wine(as_frame=True), out.expanduser()
    table = wine.data.assign(**{_TARGET: wine.target.map(dict(enumerate("ABC")))})
    known, new, answers = out / "wines.csv", out / "new_wines.csv", out / "predictions.csv"
    _write_example(known, table[table.index % 4 > 0])
    _write_example(new, table[table.index % 4 == 0])

    fitted = fit_file(Source(known), Roles([_TARGET]), Choice("auto", "auto", "normal", {}), out)
    model = out / "model.npz"
    predicted = predict_file(model, Source(new), answers, [_TARGET], 0.9)
    results = pd.read_csv(answers)
    right = int((results["prediction"] == results[_TARGET]).sum())

    def command(*words: object) -> str:
        return f"$ shrinkage {shlex.join(map(str, words))}"

    sentences = [
        "Which of three cultivars is a wine from? The table holds 13 chemical measurements.",
        "",
        command("fit", known, "--target", _TARGET, "--out", out),
        *fitted.sentences,
        "",
        command("predict", model, new, "--keep", _TARGET, "--out", answers),
        *predicted.sentences,
        f"Right for {right} of these {len(results)} wines, which the model had never seen.",
        "",
        f"Open {out / 'report.html'} in a browser.",
    ]
    facts = {"fit": fitted.facts, "predict": predicted.facts | {"right": right}}
    files = [known, new, *fitted.files, *predicted.files]
    return Outcome(sentences, facts, fitted.notes + predicted.notes, files)
