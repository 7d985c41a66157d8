"""What the reports say and show."""

import html
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier

import shrinkage
from shrinkage._base.certificate import Certificate
from shrinkage._report.page import _attempt
from shrinkage._report.sections import certificate_section
from shrinkage._tabular.metrics import Member
from shrinkage._tabular.prediction import ensemble_of

pytestmark = pytest.mark.usefixtures("rendering")


def read(path="run/report.html"):
    return Path(path).read_text(encoding="utf-8")


def section_table(page, heading):
    rows = re.findall("<tr>(.*?)</tr>", page.split(f"<h2>{heading}</h2>")[1].split("</section>")[0])
    return [list(map(html.unescape, re.findall("<t[hd]>(.*?)</t[hd]>", row))) for row in rows]


@pytest.mark.parametrize(
    ("model", "figures"),
    [
        (shrinkage.Ridge(alphas=[0, 1, 10]), 6),
        (shrinkage.RidgeClassifier(0.0), 4),
        (shrinkage.PolynomialRegression(), 4),
        (shrinkage.KernelRidge(bandwidth="per_feature"), 4),
        (shrinkage.LowRankRegression(), 4),
        (shrinkage.PrincipalComponentRegression(), 4),
        (shrinkage.LinearAutoencoder(), 4),
        (shrinkage.RobustPCA(), 3),
    ],
    ids=lambda value: value if isinstance(value, int) else type(value).__name__,
)
def test_a_model_gets_a_page_and_its_rows_add_figures(model, figures, rng, tmp_path):
    X = rng.standard_normal((50, 3))
    y = X[:, 1] + 0.3 * rng.standard_normal(50)
    model = clone(model).fit(X, y := y > 0 if is_classifier(model) else y)
    shrinkage.report(model, tmp_path / "bare.html")
    shrinkage.report(model, tmp_path / "full.html", X, y)
    bare, full = read(tmp_path / "bare.html"), read(tmp_path / "full.html")
    assert "the optimum was reached" in bare
    assert bare.count("<img") < full.count("<img") == full.count('src="data:') == figures


@pytest.mark.parametrize("shape", [(8,), (4, 4), (4, 4, 2)])
def test_a_convolutional_autoencoders_page_shows_what_it_rebuilds(shape, rng, tmp_path):
    X = rng.random((8, *shape))
    model = shrinkage.ConvAutoencoder(None, hidden=(2,), alpha=1, epochs=1).fit(X)
    shrinkage.report(model, tmp_path / "page.html", X)
    assert "Before and after" in read(tmp_path / "page.html")


def test_the_worst_rows_are_the_planted_mistakes_by_their_lines(cli, rng):
    table = pd.DataFrame({"x": rng.uniform(0, 10, 80).round(3), "other": rng.random(80)})
    table["y"] = (3 * table["x"] + 0.1 * rng.standard_normal(80)).round(2)
    table.loc[[5, 9], "y"] = np.nan
    table.loc[40, "y"] += 25
    table.assign(y=np.where(table["x"] > 5, "high", "low")).to_csv("classes.csv", index=False)
    table.to_csv("data.csv", index=False)
    cli("fit data.csv --target y --model ridge --out run")
    header, first, *_ = section_table(read(), "The worst rows")
    assert header[:4] == ["Row", "True", "Predicted", "x"]
    expected = [42, table.loc[40, "y"], 3 * table.loc[40, "x"], table.loc[40, "x"]]
    np.testing.assert_allclose(np.array(first[:4], float), expected, atol=0.2)
    shrinkage.report(shrinkage.load("run/model.npz"), "again.html")
    assert "The worst rows" not in read("again.html")

    classes, top = pd.read_csv("classes.csv"), table["x"].idxmax()
    classes.loc[top, "y"] = "low"
    classes.to_csv("classes.csv", index=False)
    cli("fit classes.csv --target y --model ridge --out run")
    assert section_table(read(), "The worst rows")[1][:3] == [str(top + 2), "low", "high"]


def test_the_page_is_about_the_members_that_have_weight(rng, tmp_path):
    X = rng.standard_normal((40, 2))
    model = shrinkage.TableRegressor("quick").fit(X, X[:, 0] + rng.standard_normal(40))
    linear, path = ensemble_of(model).path_member, tmp_path / "page.html"
    assert linear in [member.name for member in model.members_]
    for weight in (0.25, 0.0):
        model.members_ = [Member(linear, weight, 4.0), Member("<new> kind", 1 - weight, 1.0)]
        shrinkage.report(model, path)
        listed = [["<new> kind", f"{1 - weight:.0%}", "1"], *[[linear, "25%", "2"]] * bool(weight)]
        assert section_table(read(path), "What the model is made of")[1:] == listed
        assert ("<h2>Regularisation</h2>" in read(path)) == bool(weight)
        assert (f"given no weight: {linear}." in read(path)) != bool(weight)


def test_a_figure_that_fails_says_so_and_the_model_is_kept(cli, rng, monkeypatch):
    monkeypatch.setattr("shrinkage._report.page._attempt", _attempt)
    monkeypatch.setattr("shrinkage.plot.components", lambda *_, **__: 1 / 0)
    pd.DataFrame(rng.random((20, 3)), columns=list("abc")).to_csv("data.csv", index=False)
    cli("reduce data.csv --out run")
    assert "could not be drawn here (ZeroDivisionError" in read()
    assert shrinkage.load("run/model.npz").n_features_in_ == 3


def test_the_verdict_comes_first_and_owns_up_to_noise(cli, rng):
    pd.DataFrame(rng.random((200, 3)), columns=list("aby")).to_csv("data.csv", index=False)
    cli("fit data.csv --target y --model ridge --out run")
    assert re.search("<p>(.*?)</p>", read())[1].startswith("These columns cannot predict y")


@pytest.mark.parametrize(
    "columns",
    [
        {"x": [1, 2, 4], "y": [2.5, 4.1, 8.2]},
        {"x": [1, 5, 2, 8, 3, 9], "z": [3, 1, 4, 1, 5, 9], "y": [7.5] * 6},
        {"x": [1, 5, 2, 8, 3, 9], "z": [3, 1, 4, 1, 5, 9], "y": ["usual"] * 5 + ["rare"]},
        {"x": [1e150, 5e150, 2e150, 8e150], "z": [1e-150, 3e-150, 0, 0], "y": [1.5, 5.1, 2.2, 8]},
        {"x": ["$a$", "$\\b{", "_c", "日本"] * 5, "y": ["$x^$", "_y", "<z>", "\x07"] * 5},
    ],
    ids=["three rows", "constant target", "a class of one row", "extreme scales", "markup"],
)
def test_every_figure_of_an_odd_table_is_drawn(cli, columns):
    pd.DataFrame(columns).to_csv("data.csv", index=False)
    cli("fit data.csv --target y --effort quick --out run")
    pages = [read()]
    if "<h2>Regularisation</h2>" not in read():  # Ridge has no weight, so it is drawn by itself.
        cli("fit data.csv --target y --model ridge --out run")
        pages.append(read())
    assert "<img" in pages[0]
    assert pages[-1].count("<img") >= 3
    assert not re.search(r"\b(nan|inf)\b", re.sub('src=".*?"', "", "".join(pages)))


@pytest.mark.parametrize(
    ("gap", "converged", "said"),
    [
        (0.0, True, "one part in a trillion .* the optimum was reached"),
        (3e-5, True, "one part in 10,000 .* the optimum was reached"),
        (0.02, True, "within 2% .* within the tolerance"),
        (0.3, False, "within 30% .* outside the tolerance"),
    ],
)
def test_the_proof_claims_no_more_than_the_gap(gap, converged, said):
    assert re.search(said, certificate_section(Certificate(1.0, 1 - gap, gap, 1, converged)).text)
    assert (
        "50 landmarks"
        in certificate_section(Certificate(1.0, 1.0, gap, 1, converged, "50 landmarks")).text
    )
