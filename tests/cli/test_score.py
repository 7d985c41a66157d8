"""`shrinkage score`, and standard input."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from typer.testing import CliRunner

import shrinkage
from shrinkage._cli.main import app
from shrinkage._tabular.single_model import SingleModelClassifier, SingleModelRegressor

from ..persistence.model_files.records import KEPT

pytestmark = pytest.mark.filterwarnings("ignore::shrinkage.DataWarning")


def sample(rng, count, shift=0.0):
    x, site = rng.normal(shift, 1, count).round(3), rng.choice(["<i>north", "south"], count)
    y = (50 + 3 * x + 2 * (site == "south") + rng.standard_normal(count)).round(2)
    return pd.DataFrame({"x": x, "site": site, "y": y})


def score(cli, line):
    return json.loads(cli(f"score {line} --out scored --json").stdout)


def piped(line, content):
    return CliRunner().invoke(app, line, input=content, catch_exceptions=False)


@pytest.fixture
def saved(cli, rng):
    """A regressor in model.npz, and rows that have drifted in new.csv."""
    table, new = sample(rng, 200), sample(rng, 150, 1.5)
    shrinkage.save(
        model := SingleModelRegressor().fit(table[["x", "site"]], table["y"]), "model.npz"
    )
    new.to_csv("new.csv", index=False)
    return model, new


def test_the_error_stands_beside_the_expected_one_and_drift_is_named(cli, saved):
    model, new = saved
    new.loc[3, "y"] = np.nan
    new.rename(columns=str.upper).iloc[:, ::-1].to_csv("new.csv", index=False)
    facts, known = score(cli, "model.npz new.csv"), new.dropna()
    error = metrics.root_mean_squared_error(known["y"], model.predict(known))
    assert (facts["rows"], facts["errors"][0]["rmse"]) == (149, pytest.approx(error))
    assert facts["expected"] == model.errors_["new rows"]
    assert facts["drifted"] == ["x"]
    assert facts["notes"] == ["Left out 1 row without a target."]
    page = Path("scored/report.html").read_text(encoding="utf-8")
    assert f"<td>RMSE</td><td>{error:.3g}</td><td>{facts['expected'][0]['rmse']:.3g}</td>" in page
    assert "<td>x</td><td>yes</td>" in page
    assert "<i>" not in page
    shrinkage.report(model, "page.html", new, new["y"])
    assert "<td>x</td><td>yes</td>" in Path("page.html").read_text(encoding="utf-8")


def test_classes_are_scored_by_the_models_decisions_and_weights(cli, rng):
    def labelled(table):
        high = np.where(table.pop("y") > 53, "High", "Low")
        return table.assign(level=high, spend=rng.integers(5, size=len(table)))

    labelled(sample(rng, 200)).to_csv("old.csv", index=False)
    cli("fit old.csv --target level --model ridge --cost high:4 --weight spend --out run")
    # The class that was rare is now the common one, and is still the one that is ranked.
    new, model = labelled(sample(rng, 150, 1.5)), shrinkage.load("run/model.npz")
    typed = new.assign(level=new["level"].str.lower().mask(new.index == 0, "middling"))
    typed.to_csv("new.csv", index=False)
    facts, new = score(cli, "run/model.npz new.csv"), new[1:].query("spend > 0")
    decided, chances = model.predict(new), model.predict_proba(new)
    assert (decided != model.classes_[chances.argmax(axis=1)]).any()
    assert facts["confusion"] == metrics.confusion_matrix(new["level"], decided).tolist()
    high, weights = new["level"] == "High", {"sample_weight": new["spend"]}
    expected = {
        "error_rate": metrics.zero_one_loss(new["level"], decided, **weights),
        "average_precision": metrics.average_precision_score(high, chances[:, 0], **weights),
        "log_loss": metrics.log_loss(high, chances[:, 0], **weights),
    }
    assert {name: facts["errors"][0][name] for name in expected} == pytest.approx(expected)
    assert "never saw, and cannot predict: 'middling'" in facts["notes"][0]


def test_the_expected_error_is_that_of_the_kind_of_row_and_the_target_keeps_its_unit(cli, rng):
    patients = np.repeat(np.arange(40), 6)
    table = pd.DataFrame({"patient": [f"p{n}" for n in patients], "x": rng.random(240)})
    mass = (9 + table["x"] + rng.standard_normal(40)[patients] + 0.1 * rng.random(240)).round(3)
    table.assign(mass=mass.map("{} kg".format))[:180].to_csv("old.csv", index=False)
    cli("fit old.csv --target mass --model ridge --out run")
    table.assign(mass=(1000 * mass).map("{:.0f} g".format))[180:].to_csv("new.csv", index=False)
    facts, model = score(cli, "run/model.npz new.csv"), shrinkage.load("run/model.npz")
    assert (facts["expected_for"], facts["expected"]) == ("new groups", model.errors_["new groups"])
    error = metrics.root_mean_squared_error(mass[180:], model.predict(table[180:]))
    assert (facts["errors"][0]["rmse"], facts["drifted"]) == (pytest.approx(error), [])
    assert "These are the training rows" in cli("score run/model.npz old.csv").stdout


def test_one_row_of_unnamed_columns_has_its_target_named_or_in_a_second_file(cli, rng):
    X = rng.standard_normal((60, 2))
    shrinkage.save(SingleModelClassifier().fit(X, X[:, 0] > 0), "model.npz")
    Path("one.csv").write_text("a,truth,b\n3,1,0\n")
    assert score(cli, "model.npz one.csv --target truth")["confusion"] == [[0, 0], [0, 1]]
    Path("two.csv").write_text("a,b\n3,0\n2,0\n")
    Path("labels.csv").write_text("target\nTRUE\nFALSE\n")
    assert score(cli, "model.npz two.csv --labels labels.csv")["confusion"] == [[0, 1], [0, 1]]


def test_a_format_1_model_is_scored_without_drift(cli):
    path = KEPT / "command-fit.npz"
    with np.load(KEPT / "command-fit.record.npz") as record:
        Path("given.csv").write_text(str(record["given"]), encoding="utf-8")
        truth = record["answer.prediction"] + 2
    model, table = shrinkage.load(path), shrinkage.read_table("given.csv")
    table.assign(truth=truth).to_csv("new.csv", index=False)
    facts = score(cli, f"'{path}' new.csv --target truth")
    assert (facts["errors"][0]["rmse"], facts["drifted"]) == (pytest.approx(2, rel=1e-4), None)
    assert "Drift cannot be checked" in Path("scored/report.html").read_text(encoding="utf-8")
    with pytest.raises(shrinkage.InputError, match="Drift cannot be checked"):
        model.drift(table)


def test_what_cannot_be_scored_says_why(cli, saved):
    new = saved[1]
    shrinkage.save(shrinkage.PCA(1).fit(new[["x", "y"]]), "pca.npz")
    shrinkage.save(shrinkage.Ridge().fit(new[["x"]], new["y"]), "ridge.npz")
    new.drop(columns="y").to_csv("bare.csv", index=False)
    new.assign(y=np.nan).to_csv("blank.csv", index=False)
    for line, message in {
        "pca.npz new.csv": "pca.npz has no target",
        "ridge.npz new.csv": "holds a Ridge",
        "model.npz bare.csv": "bare.csv: There is no column 'y' (the model's target)",
        "model.npz blank.csv": "No row is left to score. Left out 150 rows without a target.",
        "model.npz new.csv --target site": "column 'site' holds values such as",
        "model.npz new.csv --target x --target y": "Give one --target for each",
    }.items():
        assert message in cli(f"score {line}", 2).stderr


def test_standard_input_is_read_as_a_file_is(cli, saved):
    content, expected = Path("new.csv").read_bytes(), cli("predict model.npz new.csv").stdout
    for form in (content, gzip.compress(content), saved[1].to_parquet()):
        assert piped("predict model.npz -", form).stdout == expected
    facts = json.loads(piped("score model.npz - --json", content).stdout)
    assert facts["errors"] == score(cli, "model.npz new.csv")["errors"]
    refused = piped("predict model.npz -", b"x,y\n1,2\n")
    assert refused.exit_code == 2
    assert refused.stderr.startswith("Error: standard input: There is no column 'site'")


@pytest.mark.usefixtures("no_figures")
def test_a_list_names_the_targets_in_the_models_order(cli, rng):
    x = rng.normal(size=40)
    frame = pd.DataFrame({"x": x, "a": x + rng.normal(0, 0.1, 40), "b": rng.normal(size=40) - x})
    frame.to_csv("old.csv", index=False)
    frame.rename(columns={"a": "q", "b": "p"})[["p", "q", "x"]].to_csv("new.csv", index=False)
    cli("fit old.csv --target a,b --model ridge --out run")
    old, new = (score(cli, f"run/model.npz {end}") for end in ("old.csv", "new.csv --target q,p"))
    assert [own["rmse"] for own in new["errors"]] == [own["rmse"] for own in old["errors"]]
