"""What holds for every command: its help, and the files that it reads and writes."""

import csv
import errno
import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
from numpy.testing import assert_allclose

from shrinkage import read_table

pytestmark = pytest.mark.filterwarnings("ignore::shrinkage.DataWarning")

# Each command's flags, and the table that it writes.
LEARNERS = {
    "fit": ("--target price --model ridge", "columns.csv"),
    "clean": ("", "cleaned.csv"),
    "reduce": ("--keep id", "codes.csv"),
    "denoise": ("--effort quick --along columns", "denoised.csv"),
}


@pytest.fixture
def table(cli, rng):
    level = np.sin(np.arange(30) / 4)
    frame = pd.DataFrame(
        {
            "id": [f"{n:03}" for n in range(30)],
            "town": ["Málaga", "Zürich", "Malmö"] * 10,
            "day": pd.date_range("2024-01-01", periods=30),
            "price": (2000 + 500 * level + rng.normal(0, 20, 30)).round(2),
            "share": (0.4 + 0.1 * level + rng.normal(0, 0.005, 30)).round(3),
            "mass": (7 - 2 * level + rng.normal(0, 0.1, 30)).round(2),
        }
    )
    frame.loc[4, "mass"] = np.nan
    frame.to_csv("plain.csv", index=False)
    return frame


@pytest.fixture(params=LEARNERS)
def learn(request, cli):
    if request.param == "denoise":
        pytest.importorskip("torch")
    flags, output = LEARNERS[request.param]

    def learn(name, status=0):
        result = cli(f"{request.param} {name} {flags} --out run --json", status)
        return result.stderr if status else " ".join(json.loads(result.stdout)["notes"])

    learn.output = Path("run", output)
    return learn


def exports(frame):
    """The same table, as other programs and people save it."""
    typed = frame.assign(
        town=frame["town"].mask(frame.index == 3, " MÁLAGA. "),
        day=frame["day"].dt.strftime("%d/%m/%Y"),
        price=frame["price"].map("${:,.2f}".format),
        share=frame["share"].map("{:.1%}".format),
    ).rename(columns=lambda name: f"{name.upper()} ")
    text = typed.to_csv(index=False, sep="\t", na_rep="#N/A").replace("\n", "\t\t\r\n")
    Path("typed.tsv.gz").write_bytes(gzip.compress(f"Sales\r\n\r\n{text}\r\n".encode("utf-16")))
    options = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y", "na_rep": "n/a"}
    frame.to_csv("german.csv", index=False, encoding="cp1252", **options)
    frame.to_csv("marked.csv", index=False, encoding="utf-8-sig", na_rep="NA")
    frame.to_excel("book.xlsx", index=False)
    frame.to_parquet("table.parquet")
    return ["typed.tsv.gz", "german.csv", "marked.csv", "book.xlsx", "table.parquet"]


def numbers(path):
    return read_table(path).select_dtypes("number").to_numpy(float)


def test_every_export_gives_the_same_results(cli, table, learn, no_figures):
    def results(name):
        learn(name)
        cli(f"predict run/model.npz {name} --out applied.csv")
        return numbers(learn.output), numbers("applied.csv")

    expected = results("plain.csv")
    for name in exports(table):
        for found, wanted in zip(results(name), expected, strict=True):
            assert_allclose(found, wanted, rtol=1e-6, atol=1e-9, err_msg=name)


def test_stray_words_and_ambiguous_dates_are_named(cli, table, learn, no_figures):
    table.assign(share=table["share"].astype(object).mask(table.index == 7, "oops")).to_csv(
        "slip.csv", index=False
    )
    notes, stray = (
        learn("slip.csv"),
        "Column 'share': not a number, so read as a missing value: row 9",
    )
    assert stray in notes
    assert "'id'" in notes
    assert stray in cli("predict run/model.npz slip.csv").stderr
    table.assign(day=[f"0{n % 9 + 1}/10/2024" for n in range(30)]).to_csv("days.csv", index=False)
    assert "Column 'day'" in (refusal := learn("days.csv", 2))
    assert "--dates" in refusal


def test_a_saved_model_finds_its_columns_by_name(cli, table, learn, no_figures):
    learn("plain.csv")
    cli("predict run/model.npz plain.csv --out first.csv")
    shuffled = table.iloc[:, ::-1].assign(remark="new")
    shuffled.to_csv("shuffled.csv", index=False)
    cli("predict run/model.npz shuffled.csv --out second.csv")
    first = read_table("first.csv")
    pd.testing.assert_frame_equal(read_table("second.csv")[list(first)], first)
    shuffled.assign(town="Oslo").to_csv("unseen.csv", index=False)
    assert len(cli("predict run/model.npz unseen.csv").stdout.splitlines()) == 31
    table.drop(columns="share").to_csv("short.csv", index=False)
    assert "no column 'share'" in cli("predict run/model.npz short.csv", 2).stderr
    Path("cut.npz").write_bytes(Path("run/model.npz").read_bytes()[:-200])
    for name in ("cut.npz", "plain.csv"):
        assert name in cli(f"predict {name} plain.csv", 2).stderr


def test_text_stays_text(cli, table, learn):
    name = r"=1+1<b>$\oops{$"
    table.loc[9, "share"] = 900
    table = table.assign(id="@" + table["id"]).rename(columns={"share": name})
    table.to_csv("odd.csv", index=False)
    learn("odd.csv")
    cli("predict run/model.npz odd.csv --keep id --out run/applied.csv")
    assert "<b>$" not in Path("run/report.html").read_text()
    for path in Path("run").glob("*.csv"):
        rows = list(csv.reader(path.read_text().splitlines()))
        if rows[0] == list(table):
            assert [row[:2] for row in rows[1:]] == table[["id", "town"]].to_numpy().tolist()
        else:
            assert not [cell for row in rows for cell in row if cell.startswith(("=", "@"))]


@pytest.mark.parametrize("mishap", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_earlier_output_survives_a_mishap(cli, table, learn, no_figures, monkeypatch, mishap):
    def contents():
        return {path: path.read_bytes() for path in Path("run").iterdir()}

    def fail(descriptor):
        raise mishap

    learn("plain.csv")
    cli("predict run/model.npz plain.csv --out run/applied.csv")
    before, status = contents(), 2 if isinstance(mishap, OSError) else 130
    table[5:].to_csv("other.csv", index=False)
    monkeypatch.setattr(os, "fsync", fail)
    learn("other.csv", status)
    cli("predict run/model.npz other.csv --out run/applied.csv", status)
    assert contents() == before


def test_a_job_beyond_memory_is_refused_with_its_size(table, learn, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100))
    monkeypatch.setattr("shrinkage._utils.resources._SMALL_JOB", 0)
    assert "GB of memory" in learn("plain.csv", 2)


@pytest.mark.parametrize(("command", "shown"), [([], "predict"), (["fit"], "--encoding")])
def test_help_imports_nothing_heavy(command, shown):
    line = [sys.executable, "-X", "importtime", "-m", "shrinkage", *command, "--help"]
    run = subprocess.run(line, capture_output=True, text=True, check=True)
    assert shown in run.stdout
    assert not [name for name in ("numpy", "pandas", "sklearn") if name in run.stderr]


@pytest.mark.parametrize("command", [*LEARNERS, "predict", "score"])
def test_every_command_has_the_reading_flags(cli, command):
    flags = re.findall(r"^  (--[a-z]+)", cli(f"{command} --help").stdout, re.MULTILINE)
    assert (
        " ".join(flags[-7:]) == "--transpose --sheet --decimal --dates --encoding --missing --json"
    )
