"""Commands on tables in parts, streamed or on a cluster, against the same table read whole."""

import gzip
import io
import json
import socket
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import shrinkage as sh
from shrinkage._cli import parts as command_parts
from shrinkage._cli.source import Source
from shrinkage._data.partitions import Streamed
from shrinkage._io import delimited
from shrinkage._io import files as limits
from shrinkage._io import parts as table_parts
from shrinkage._io import sample as table_sample
from shrinkage._io.parts import open_parts
from shrinkage._io.reader import TableReader
from shrinkage._io.tables import load_table
from shrinkage._kernel.large import SolverPlan
from shrinkage._parsing.formats import ReadOptions
from shrinkage._tabular import linear_learners, partitioned
from shrinkage._tabular.kernel_learners import EFFORTS, LAPLACIAN, Effort

from ..devices import GPUS, putter

COUNT = 1500


@pytest.fixture
def in_parts(monkeypatch):
    """From its call on, a small file is over the limit and is read as a large one would be."""

    def begin(part_bytes=2**14):
        monkeypatch.setattr(limits, "MAX_BYTES", 100)
        monkeypatch.setattr(table_parts, "PART_BYTES", part_bytes)
        monkeypatch.setattr(table_sample, "MAX_ROWS", 300)

    return begin


@pytest.fixture
def frame(rng):
    """Sorted by site, with a rare category and an outlier far from the start."""
    factors = rng.standard_normal((COUNT, 2))
    numbers = factors @ rng.standard_normal((2, 5)) + 0.05 * rng.standard_normal((COUNT, 5))
    table = pd.DataFrame((numbers * [1, 10, 100, 1, 1]).round(4), columns=list("abcde"))
    table.insert(0, "id", np.arange(COUNT) + 1)
    table["site"] = np.sort(rng.choice(["east", "north", "west"], COUNT))
    table.loc[[1200, 1400], "site"] = "rare"
    table.loc[1300, "e"] = 40.0
    signal = table.a + np.sin(2 * factors[:, 1]) + (table.site == "north")
    table["y"] = (signal + 0.2 * rng.standard_normal(COUNT)).round(4)
    return table


def facts(cli, line):
    return json.loads(cli(f"{line} --json").stdout)


def coefficients(folder):
    return pd.read_csv(f"{folder}/columns.csv").set_index("term")["coefficient"].sort_index()


def saved_as(frame, kind):
    frame = frame[:400].assign(note=['say "hi",\nthen go', '5" pipe', "é", ""] * 100)
    text = frame.to_csv(index=False).replace('"5"" pipe"', '5" pipe')
    header, lines = text.split("\n", 1)
    return {
        "plain": text.encode(),
        "gzip": gzip.compress(text.encode()),
        "utf-16": text.encode("utf-16"),
        "windows": text.replace("\n", "\r\n").encode("cp1252"),
        "old mac": text.replace("\n", "\r").encode(),
        "european": frame.to_csv(index=False, sep=";", decimal=",").encode("utf-8-sig"),
        "title and total": f"Survey\n\n{text}Total,1,2,3,4,5,,6,\n\n# by the lab\n".encode(),
        "joined": f"{text}{header}\n{lines}\n\n".encode(),
        "trailing commas": frame.drop(columns="note").to_csv().replace("\n", ",\n").encode(),
    }[kind]


def read_in_parts(path, on_cluster=False):
    whole = load_table(path)
    parts = open_parts(path, ReadOptions(), on_cluster)
    tables = list(filter(None, parts.tables(TableReader(ReadOptions(), whole.formats))))
    assert len(tables) > 5
    assert_frame_equal(pd.concat(t.frame for t in tables), whole.frame.set_axis(whole.rows))
    assert_frame_equal(pd.concat((t.text for t in tables), ignore_index=True), whole.text)


SHAREABLE = ["plain", "windows", "european", "title and total", "joined", "trailing commas"]


@pytest.mark.parametrize("kind", [*SHAREABLE, "gzip", "utf-16", "old mac"])
def test_parts_add_up_to_the_table(frame, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(table_parts, "PART_BYTES", 3001)
    (path := tmp_path / "table.csv").write_bytes(saved_as(frame, kind))
    read_in_parts(path)
    if kind in SHAREABLE:
        read_in_parts(path, on_cluster=True)
    else:
        with pytest.raises(ValueError, match="Workers cannot share"):
            read_in_parts(path, on_cluster=True)


@pytest.mark.parametrize("where", ["streamed", "cluster"])
@pytest.mark.parametrize("name", ["table.csv", "table.parquet", "parts"])
@pytest.mark.usefixtures("no_figures")
def test_ridge_is_that_of_the_whole_table(cli, frame, in_parts, request, where, name):
    frame.loc[[3, 900], "y"] = np.nan
    frame.loc[1300, "e"] = 2 * frame.e[:1300].max()
    frame.to_csv("table.csv", index=False)
    frame.to_parquet("table.parquet", row_group_size=200)
    Path("parts").mkdir()
    for k in range(12):
        frame[125 * k : 125 * (k + 1)].to_parquet(f"parts/part.{k}.parquet", index=False)
    expected = facts(cli, "fit table.csv --target y --model ridge --out whole")
    cli("predict whole/model.npz table.csv --keep id --out whole.csv")
    in_parts()
    flag = ""
    if where == "cluster":
        flag = f"--scheduler {request.getfixturevalue('cluster').scheduler_address}"
    found = facts(cli, f"fit {name} --target y --model ridge --out large {flag}")
    assert (found["rows"], found["held_out"]) == (COUNT - 2, "rows")
    assert sorted(found["notes"]) == sorted(expected["notes"])
    assert found["errors"] == [pytest.approx(expected["errors"][0])]
    assert_allclose(coefficients("large"), coefficients("whole"), rtol=1e-6)
    printed = cli(f"predict whole/model.npz {name} --keep id {flag}")
    assert_frame_equal(pd.read_csv(io.StringIO(printed.stdout)), pd.read_csv("whole.csv"))
    assert "Predicted 1,500 rows" in printed.stderr


@pytest.mark.parametrize("flags", ["", "--group batch"])
@pytest.mark.usefixtures("no_figures")
def test_ridge_reads_a_tall_table_twice(cli, frame, in_parts, monkeypatch, rng, flags):
    frame["batch"] = np.char.add("b", rng.integers(8, size=COUNT).astype(str))
    frame.drop(index=1300, columns=["id", "site"]).to_csv("table.csv", index=False)
    expected = facts(cli, f"fit table.csv --target y --model ridge --out whole {flags}")
    in_parts()
    monkeypatch.setattr(partitioned, "MOST_VALIDATION_ROWS", 700)
    monkeypatch.setattr(linear_learners, "_ROWS_PER_FEATURE", 50)
    passes, visit = [], Streamed.__iter__
    monkeypatch.setattr(Streamed, "__iter__", lambda self: passes.append(1) or visit(self))
    found = facts(cli, f"fit table.csv --target y --model ridge --out large {flags}")
    assert (len(passes), found["rows"]) == (2, COUNT - 1)
    assert found["certificate"]["converged"]
    assert found["errors"][0]["rmse"] == pytest.approx(expected["errors"][0]["rmse"], rel=0.05)
    whole, large = (sh.load(f"{out}/model.npz").predict(frame[:1300]) for out in ("whole", "large"))
    assert np.std(whole - large) < 0.02 * expected["errors"][0]["rmse"]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 40])
def test_line_ends_of_any_kind_survive_any_cut(size):
    blocks = delimited._blocks(io.BytesIO(b"a,b\r\n\r\n1,2\r3,4\r\r\n\n5,6\r" * 9), size)
    assert b"".join(blocks) == b"a,b\n\n1,2\n3,4\n\n\n5,6\n" * 9


def test_classes_missing_values_and_stray_words(cli, frame, in_parts):
    frame["y"] = np.where(frame.y > 0, "High", "low")
    frame.loc[1000:, "y"] = frame.y.str.upper()
    frame = frame.astype({"b": object})
    frame.loc[1111, "a"], frame.loc[[700, 1450], "b"] = np.nan, "broken"
    frame.to_csv("table.csv", index=False)
    expected = facts(cli, "fit table.csv --target y --model ridge --out whole")
    in_parts()
    found = facts(cli, "fit table.csv --target y --model ridge --out large")
    assert found["errors"] == [pytest.approx(expected["errors"][0], abs=0.005)]
    assert "a (missing)" in Path("large/columns.csv").read_text()
    assert any("row 702 ('broken'). There is more" in note for note in found["notes"])


def with_hard_column(frame, rng, kind):
    """A column that a sample could misjudge, and that the target follows."""
    rows = np.arange(COUNT)
    if kind == "codes like numbers":
        cells = np.array(["250.00", "401.10", "530.81", "V10.3"])[4 * rows // COUNT]
    elif kind == "rare top level":
        cells = np.where(rows % 300 == 299, "3+", (rows % 3).astype(str))
    elif kind == "first examples unlabelled":
        cells = ((rows >= 700) & (rows < 707)).astype(int)
        frame.loc[700:703, "y"] = np.nan
    elif kind == "few labelled":
        cells = np.char.add("k", rng.integers(20, size=COUNT).astype(str))
        frame.loc[rows % 9 > 0, "y"] = np.nan
    else:
        cells = rng.standard_normal(COUNT).round(3).astype(object)
        cells[1234] = kind
        return frame.assign(hard=cells)
    return frame.assign(hard=cells, y=frame.y + 3 * (pd.factorize(cells)[0] % 2))


@pytest.mark.parametrize(
    "kind",
    ["codes like numbers", "rare top level", "first examples unlabelled", "few labelled", "inf"],
)
@pytest.mark.usefixtures("no_figures")
def test_the_sample_settles_columns_as_all_the_rows_would(cli, frame, in_parts, rng, kind):
    frame = with_hard_column(frame, rng, kind)
    frame.to_csv("table.csv", index=False)
    expected = facts(cli, "fit table.csv --target y --model ridge --out whole")
    in_parts()
    names = ["table.csv"]
    if kind == "few labelled":  # Here the parts' shares of the sample are set beforehand.
        frame.to_parquet("table.parquet", row_group_size=200)
        names.append("table.parquet")
    for name in names:
        found = facts(cli, f"fit {name} --target y --model ridge --out large")
        assert list(coefficients("large").index) == list(coefficients("whole").index)
        assert found["errors"][0]["rmse"] == pytest.approx(expected["errors"][0]["rmse"], rel=1e-3)


def test_a_target_with_no_value_is_named(cli, frame, in_parts):
    frame.assign(y=np.nan).to_parquet("table.parquet", row_group_size=200)
    line = "fit table.parquet --target y --model ridge"
    expected = cli(line, 2).stderr
    in_parts()
    assert cli(line, 2).stderr == expected


def test_groups_dates_and_codes_are_found_in_parts(cli, in_parts, rng):
    batch, x = rng.integers(30, size=COUNT), rng.standard_normal(COUNT)
    y = x + 2 * rng.standard_normal(30)[batch] + np.arange(COUNT) / 300 + rng.normal(0, 0.2, COUNT)
    days = pd.date_range("2020-01-01", periods=COUNT)
    table = pd.DataFrame({"date": days, "batch": batch, "x": x, "y": y})
    table.loc[[7, 1400], "y"] = table.loc[[800], "x"] = -9999
    table.to_csv("table.csv", index=False)
    expected = facts(cli, "fit table.csv --target y --model ridge")
    in_parts()
    found = facts(cli, "fit table.csv --target y --model ridge")
    assert found["rows"] == COUNT - 2
    assert "-9999 (row 802)" in " ".join(found["notes"])
    errors = [
        {k["rows"]: k["errors"][0]["rmse"] for k in f["errors_by_rows"]} for f in (found, expected)
    ]
    assert errors[0] == pytest.approx(errors[1], rel=0.15)
    assert errors[0] == pytest.approx(
        {"known groups": 0.2, "new groups": 2, "later rows": 0.2}, rel=0.3
    )


def test_one_outlier_or_stray_word_counts_once(cli, rng, in_parts):
    channels = pd.DataFrame(rng.standard_normal((COUNT, 1)) + rng.standard_normal((COUNT, 5)) / 9)
    channels = channels.round(3).add_prefix("ch").astype(object)
    channels.loc[900, "ch1"], channels.loc[1234, "ch2"] = -300, "ERR"
    channels.to_csv("table.csv", index=False)
    expected = facts(cli, "reduce table.csv --components 2 --out whole")
    in_parts()
    found = facts(cli, "reduce table.csv --components 2 --out large")
    assert sh.load("large/model.npz").scale == sh.load("whole/model.npz").scale is False
    assert found["variance_kept"] == pytest.approx(expected["variance_kept"], abs=1e-4)
    assert sorted(found["notes"]) == sorted(expected["notes"])


def test_a_late_row_settles_the_order_of_day_and_month(cli, frame, in_parts):
    days = pd.date_range("2024-03-01", periods=COUNT, freq="15min")
    frame.assign(day=days.strftime("%m/%d/%Y")).to_csv("american.csv", index=False)
    frame.assign(day=days.strftime("%d/%m/%Y")).to_csv("british.csv", index=False)
    cli("fit american.csv --target y --model ridge")
    expected = pd.read_csv(io.StringIO(cli("predict american_fit/model.npz american.csv").stdout))
    in_parts()
    found = pd.read_csv(io.StringIO(cli("predict american_fit/model.npz british.csv").stdout))
    assert_frame_equal(found, expected)


@pytest.mark.parametrize("on_cluster", [False, True])
def test_parquet_as_programs_write_it(frame, tmp_path, monkeypatch, on_cluster):
    monkeypatch.setattr(table_parts, "PART_BYTES", 2**12)
    frame = frame.drop(columns="id").rename_axis("id")
    frame["grade"], frame["tags"] = (frame.index // 400).astype(str), [[1, 2], [3]] * 750
    for k, (site, rows) in enumerate(frame.groupby("site")):
        (tmp_path / f"folder/site={site}").mkdir(parents=True)
        rows = rows.drop(columns="site").astype({"grade": "category"})
        rows.iloc[:, :: (-1) ** k].to_parquet(tmp_path / f"folder/site={site}/0.PARQUET")
    frame.astype({"grade": "category"}).to_parquet(tmp_path / "table.parquet", row_group_size=700)
    whole = load_table(tmp_path / "table.parquet")
    for name in ("folder", "table.parquet"):
        parts = open_parts(tmp_path / name, ReadOptions(), on_cluster)
        sample = table_sample.draw_sample(parts, TableReader(ReadOptions(), {})).sample
        assert sample.formats == whole.formats
        found = sample.frame.sort_values("id", ignore_index=True)
        assert_frame_equal(found, whole.frame, check_like=True)


def test_parts_are_cut_finer_for_many_features(frame, tmp_path, monkeypatch):
    monkeypatch.setattr(table_parts, "_MAX_FEATURE_CELLS", 20_000)
    monkeypatch.setattr(table_parts, "PART_BYTES", 2**15)
    frame.to_csv(tmp_path / "table.csv", index=False)
    parts = open_parts(tmp_path / "table.csv", ReadOptions(), False).for_features(200)
    sizes = [len(table.frame) for table in parts.tables(TableReader(ReadOptions(), {}))]
    assert sum(sizes) == COUNT
    assert max(sizes) < 160


@pytest.mark.parametrize(
    ("flags", "held_out"),
    [
        ("--model low-rank", "folds"),
        ("--model group-lasso --group batch", "groups"),
        ("--model ridge --time day", "time"),
        ("--model ridge --time day --group batch", "time"),
    ],
)
def test_folds(cli, frame, in_parts, rng, flags, held_out):
    frame["batch"] = np.char.add("b", rng.integers(8, size=COUNT).astype(str))
    frame["day"] = pd.date_range("2024-01-01", periods=COUNT, freq="h")
    frame.drop(index=1300).to_csv("table.csv", index=False)
    expected = facts(cli, f"fit table.csv --target y {flags}")
    in_parts()
    found = facts(cli, f"fit table.csv --target y {flags}")
    assert found["held_out"] == held_out
    assert found["certificate"]["converged"]
    assert found["errors"][0]["rmse"] == pytest.approx(expected["errors"][0]["rmse"], rel=0.1)


def test_a_drifting_log_is_still_warned_of(cli, in_parts, rng):
    walks = rng.standard_normal((COUNT, 2)).cumsum(axis=0)
    pd.DataFrame(walks, columns=["x", "y"]).to_csv("log.csv", index=False)
    in_parts()
    assert "No column says when" in cli("fit log.csv --target y --model ridge").stdout


def test_the_ensemble_on_a_cluster_learns_what_ridge_cannot(
    cli, frame, in_parts, cluster, monkeypatch
):
    monkeypatch.setitem(
        EFFORTS, "quick", Effort((LAPLACIAN,), 15, 15, 150, 0, 0, SolverPlan(120, 0))
    )
    frame[:1000].to_csv("table.csv", index=False)
    frame[300:1000].to_csv("seen.csv", index=False)
    in_parts(2**15)
    line = f"fit table.csv --target y --effort quick --scheduler {cluster.scheduler_address}"
    found = facts(cli, line)
    losses = {member["name"]: member["loss"] for member in found["members"]}
    assert losses["laplacian kernel"] < losses["ridge"] / 2
    errors = sh.load("table_fit/model.npz").predict(frame[:1000]) - frame.y[:1000]
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(found["errors"][0]["rmse"], rel=0.25)


@pytest.mark.parametrize(("model", "remote"), [("pca", False), ("pca", True), ("robust", True)])
def test_reduce(cli, frame, in_parts, request, model, remote):
    frame.to_csv("table.csv", index=False)
    line = f"reduce table.csv --model {model} --ignore y --keep id,a"
    line += " --components 2" * (model == "pca")
    expected = facts(cli, f"{line} --out whole")
    in_parts(2**15)
    if remote:
        line += f" --scheduler {request.getfixturevalue('cluster').scheduler_address}"
    found = facts(cli, f"{line} --out large")
    for name in ("rows", "columns", "components", "variance_kept"):
        assert found[name] == pytest.approx(expected[name], rel=1e-4)
    assert found["notes"] == expected["notes"]
    whole, large = (pd.read_csv(f"{folder}/codes.csv") for folder in ("whole", "large"))
    assert_frame_equal(large, whole, atol=1e-3)
    cli("predict large/model.npz table.csv --keep id,a --out again.csv")
    assert_frame_equal(pd.read_csv("again.csv"), large)


def test_reduce_fills_missing_values_and_says_when_it_learns_from_a_sample(cli, frame, in_parts):
    frame.loc[[5, 1234], "c"] = np.nan
    frame.to_csv("table.csv", index=False)
    expected = facts(cli, "reduce table.csv --components 2")
    in_parts()
    found = facts(cli, "reduce table.csv --components 2")
    # The third is the outlier.
    assert "Predicted 3 missing values from the rest of the row." in found["notes"]
    assert found["variance_kept"] == pytest.approx(expected["variance_kept"], abs=1e-3)
    assert "learned from a sample" in cli("reduce table.csv --model linear-autoencoder").stdout
    assert len(pd.read_csv("table_reduce/codes.csv")) == COUNT


def test_a_cleaner_takes_parts(cli, frame, in_parts):
    frame.to_csv("table.csv", index=False, sep=";", decimal=",")
    cli("clean table.csv")
    line = "predict table_clean/model.npz table.csv"
    expected = facts(cli, f"{line} --out whole.csv --flags whole_flags.csv")
    in_parts()
    found = facts(cli, f"{line} --out large.csv --flags large_flags.csv")
    assert found | {"files": 0, "seconds": 0} == expected | {"files": 0, "seconds": 0}
    for ending in (".csv", "_flags.csv"):
        assert Path(f"large{ending}").read_bytes() == Path(f"whole{ending}").read_bytes()


def test_faults_far_into_a_file_are_named_and_spare_the_output(cli, frame, in_parts):
    frame["day"] = ["13/01/2024", "14/02/2024"] * 750
    frame.to_csv("table.csv", index=False)
    cli("fit table.csv --target y --model ridge")
    lines = Path("table.csv").read_text().splitlines(keepends=True)
    Path("short.csv").write_text("".join([*lines[:1234], "1,2\n", *lines[1234:]]))
    Path("quote.csv").write_text("".join([*lines[:200], '"', *lines[200:]]))
    frame.loc[700:, "day"] = np.nan
    frame.loc[1200:, "day"] = "01/13/2024"
    frame.to_csv("days.csv", index=False)
    Path("out.csv").write_text(earlier := "prediction\n1\n")
    in_parts()
    for name, message in [
        ("short", "short.csv: Row 1235 ('1', ...) has 2 cells"),
        ("quote", "quote.csv: Row 201 opens a quote"),
        ("days", "different orders of day and month"),
    ]:
        assert message in cli(f"predict table_fit/model.npz {name}.csv --out out.csv", 2).stderr
    assert Path("out.csv").read_text() == earlier
    assert not list(Path().glob(".*.part"))
    assert "--model ridge or --scheduler" in cli("fit table.csv --target y", 2).stderr


def test_only_large_narrow_tables_are_streamed(tmp_path, monkeypatch):
    pd.DataFrame(np.ones((3, 2001))).add_prefix("c").to_csv(tmp_path / "wide.csv")
    pd.DataFrame(np.ones((999, 3))).add_prefix("c").to_csv(tmp_path / "tall.csv")

    def streamed(name):
        with command_parts.parts_of(Source(tmp_path / name)) as parts:
            return parts is not None

    assert not streamed("tall.csv")
    monkeypatch.setattr(command_parts, "STREAMED_BYTES", 1000)
    assert streamed("tall.csv")
    assert not streamed("wide.csv")


def test_mistakes_about_where_to_run_are_named(cli, frame, monkeypatch):
    monkeypatch.setattr("shrinkage._data.cluster._PATIENCE_SECONDS", 0.2)
    frame.to_csv("table.csv", index=False)
    frame[:9].to_excel("book.xlsx")
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unanswered.getsockname()[1]}"
        for line, message in [
            (f"fit table.csv --target y --scheduler {address}", "No Dask scheduler answers"),
            ("fit table.csv --target y --scheduler ''", "needs an address"),
            (f"fit book.xlsx --target y --scheduler {address}", "takes CSV and Parquet"),
            (f"fit table.csv --target y --model lms --scheduler {address}", "goes with --model"),
            (f"reduce table.csv --device cuda --scheduler {address}", "--device or --scheduler"),
            ("fit table.csv --target y --device cuda:99", "cuda:99 was asked for"),
            ("reduce table.csv --device cuda:99", "cuda:99 was asked for"),
            ("clean table.csv --device cuda:99", "cuda:99 was asked for"),
        ]:
            assert message in cli(line, 2).stderr


@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("fit table.csv --target y --model ridge", "columns.csv"),
        ("reduce table.csv", "codes.csv"),
        ("clean table.csv", "rows.csv"),
    ],
)
@pytest.mark.parametrize("device", ["torch", *GPUS])
def test_commands_on_a_device(cli, frame, monkeypatch, device, line, output):
    empty = putter(device)(np.empty(0))
    frame[:300].to_csv("table.csv", index=False)
    cli(f"{line} --out cpu")
    for name, module in list(sys.modules.items()):  # Each has imported the function by name.
        if name.startswith("shrinkage.") and hasattr(module, "device_named"):
            monkeypatch.setattr(module, "device_named", lambda name: empty)
    cli(f"{line} --device cuda --out device")
    assert_frame_equal(*(pd.read_csv(f"{side}/{output}") for side in ("cpu", "device")), atol=0.02)
    cli("predict device/model.npz table.csv")
