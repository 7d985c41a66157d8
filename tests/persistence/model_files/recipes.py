"""How each kept model file is made, from synthetic data. A recipe gives its model's test input."""

import contextlib
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.signal import lfilter
from sklearn.base import clone, is_classifier

import shrinkage as sh

from ...catalogue import CASES
from .records import quadratic, run, written


def _rows(count=24, width=3):
    rng = np.random.default_rng(1)
    X = rng.standard_normal((count, 2)) @ rng.standard_normal((2, width))
    return X + rng.normal(0, 0.1, X.shape), np.sin(X[:, 0]) + X[:, 1] + rng.normal(0, 0.1, count)


def _from_catalogue(case, path):
    sh.save(case.fitted, path)
    return case.data[0][[0, 1, 2, 3, 20]] + 0.1


def _fitted(model, path, width=3, form=np.asarray, method="fit"):
    X, y = _rows(width=width)
    X = quadratic(X, X) if getattr(model, "kernel", None) == "precomputed" else X
    sh.save(getattr(clone(model), method)(form(X), y > 0 if is_classifier(model) else y), path)
    return 0.9 * X[:4]


def _with_missing(model, path, form):
    X = _rows(12, 40)[0]
    X[np.random.default_rng(2).random(X.shape) < 0.1] = np.nan
    sh.save(clone(model).fit(form(X)), path)
    return X[:3]


def _on_pictures(model, path):
    pictures = _pictures(12, 6) / 255
    sh.save(clone(model).fit(pictures), path)
    return pictures[:2]


def _measurements(count=60, missing=True):
    X = _rows(count, 6)[0]
    if missing:
        X[[1, 30], [2, 4]], X[2, 0] = np.nan, 25
    return pd.DataFrame(X.round(3)).add_prefix("sensor_")


def _sales(count=40):
    rng, (X, y) = np.random.default_rng(3), _rows(count, 2)
    shop = rng.integers(3, size=count)
    table = pd.DataFrame({"size": X[:, 0].round(2), "price": X[:, 1].round(2)})
    table["shop"], table["sales"] = np.array(["north", "south", "web"])[shop], (y + shop).round(2)
    return table.assign(grade=np.where(table["sales"] > 1, "high", "low"))


def _raw_table(count=100):
    """Dates, missing values, a currency, many categories and free text."""
    rng, table = np.random.default_rng(4), _sales(count)
    town, urgent = rng.integers(25, size=count), rng.random(count) < 0.4
    days = pd.Timestamp(2024, 1, 1) + pd.to_timedelta(rng.integers(600, size=count), "D")
    table["day"] = days.strftime("%d/%m/%Y")
    table["town"] = [f"town {chr(97 + number)}" for number in town]
    table["note"] = [f"{'urgent' if u else 'plain'} order {n}" for n, u in enumerate(urgent)]
    table["price"] = (table["price"] + 10).map("${:.2f}".format)
    table["sales"] = (table["sales"] + np.sin(town) + urgent).round(2)
    table.loc[[1, 50], "size"] = np.nan
    return table


def _claims(count=400):
    """With an exposure, a step that trees find, and enough rows for intervals that fit each."""
    rng = np.random.default_rng(10)
    age, power, years = rng.uniform([18, 40, 0.5], [80, 200, 3], (count, 3)).T
    rate = np.where((age < 35) & (power > 100), 9, 1)
    table = pd.DataFrame({"age": age, "power": power, "years": years}).round(1)
    table["visits"] = np.random.default_rng(1).poisson(np.exp(age / 40 + power / 200))
    table["cost"] = (rate + rng.normal(0, power / 200)).round(2)
    return table.assign(claims=rng.poisson(rate * years))


def _reviews(count=160):
    rng = np.random.default_rng(11)
    words, happy = (
        np.array(["the", "box", "came", "on", "a", "day", "with", "it"]),
        np.arange(count),
    )
    texts = [
        " ".join([*rng.choice(words, 6), f"{'lovely' if n % 2 else 'broken'}{n}"]) for n in happy
    ]
    return pd.DataFrame({"size": rng.random(count).round(2), "review": texts, "stars": happy % 2})


def _daily(count=200):
    """A trend that the inputs do not explain."""
    rng, (X, y) = np.random.default_rng(12), _rows(count, 2)
    table = pd.DataFrame(X.round(2), columns=["size", "price"])
    table["day"] = pd.date_range("2024-01-01", periods=count).strftime("%Y-%m-%d")
    return table.assign(sales=(y + np.cumsum(rng.normal(0.1, 0.1, count))).round(2))


def _visits(people=30):
    """Several of each person, and rows that were entered twice."""
    rng, (X, y) = np.random.default_rng(13), _rows(4 * people, 2)
    person = np.repeat(np.arange(people), 4)
    table = pd.DataFrame(X.round(2), columns=["size", "price"])
    table["person"] = [f"p{number}" for number in person]
    table["sales"] = (y + rng.normal(0, 3, people)[person] + rng.normal(size=len(y))).round(2)
    return pd.concat([table, table[::2]]).sample(frac=1, random_state=0)


def _hourly(count=480):
    """Sensors with a daily cycle, a slow change of their own, missing values and a stuck run."""
    rng, turns = np.random.default_rng(14), 2 * np.pi * np.arange(count)[:, None] / 24
    own = lfilter([1], [1, -0.9], rng.normal(0, 0.05, (count, 5)), axis=0)
    X = np.sin(turns + rng.random(5)) + own + rng.normal(0, 0.02, (count, 5))
    X[rng.random(X.shape) < 0.03], X[-30:, 2] = np.nan, 0.5
    table = pd.DataFrame(X.round(3)).add_prefix("sensor_")
    return table.assign(time=pd.date_range("2024-01-01", periods=count, freq="h"))


def _in_order(path):
    X = _hourly().drop(columns="time").to_numpy()
    sh.save(sh.LowRankImputer().fit(X), path)
    return X[:30]


def _on_a_curve(path):
    rng = np.random.default_rng(15)
    X = np.sin(np.outer(rng.uniform(0, 6, 600), [0.5, 1, 1.5, 2, 2.5, 3]))
    X = np.where(rng.random(X.shape) < 0.1, np.nan, X + rng.normal(0, 0.02, X.shape))
    sh.save(sh.LowRankImputer().fit(X), path)
    return X[:8]


def _on_amounts(model, path):
    X, y = _rows(60)
    sh.save(clone(model).fit(X, np.round(np.exp(y))), path)
    return 0.9 * X[:4]


def _skewed():
    X = np.random.default_rng(9).standard_normal((100, 3))
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "sales": np.exp(X @ [0.9, 0.7, 0.1])})
    return table.round(4)


def _spectra():
    rng = np.random.default_rng(5)
    amounts, axis = rng.uniform(0.2, 1, (40, 2)), np.linspace(0, 1, 30)
    pure = np.exp(-(((axis - np.array([[0.35], [0.6]])) / 0.15) ** 2))
    curves = rng.uniform(0.5, 2, (40, 1)) * (amounts @ pure) + rng.normal(0, 1, (40, 1))
    table = pd.DataFrame(curves + rng.normal(0, 0.002, curves.shape)).add_prefix("nm")
    return table.assign(sales=amounts[:, 0] / amounts.sum(axis=1)).round(5)


def _bumps(count, length=24):
    rng = np.random.default_rng(6)
    clean = np.exp(-(((np.linspace(0, 1, length) - rng.random((count, 1))) / 0.12) ** 2))
    return pd.DataFrame(clean + rng.normal(0, 0.15, clean.shape)).add_prefix("t").round(3)


def _series():
    rng, time = np.random.default_rng(7), np.arange(300)[:, None]
    waves = np.sin(time / [9, 14]) + rng.normal(0, 0.2, (300, 2))
    return pd.DataFrame(waves.round(3), columns=["left", "right"])


def _pictures(count=10, side=16, noise=2, colour=False):
    """A bright square crosses a ramp that starts at black."""
    rng, ramp = np.random.default_rng(8), np.add.outer(*[np.linspace(0, 80, side)] * 2)
    frames = np.tile(ramp[..., None] * [1, 0.8, 0.5], (count, 1, 1, 1))
    for frame in frames:
        top, left = rng.integers(side - side // 3, size=2)
        frame[top : top + side // 3, left : left + side // 3] = 240
    frames = np.clip(frames + rng.normal(0, noise, frames.shape), 0, 255).astype(np.uint8)
    return frames if colour else frames[..., 0]


def _command(line, data, path, rows=4):
    """The model that the command line writes, where DATA stands for the file."""
    given = data()
    is_table = isinstance(given, pd.DataFrame)
    with contextlib.chdir(path.parent):
        name = written(given.to_csv(index=False) if is_table else given, Path("training"))
        run(f"{line.replace('DATA', str(name))} --out made")
        Path("made/model.npz").replace(path)
    return given[:rows].to_csv(index=False) if is_table else given[:2]


_VARIANTS = {
    "ridge-bounded": sh.Ridge(max_norm=0.5, fit_intercept=False),
    "ridge-two-classes": sh.RidgeClassifier(class_weight={True: 2.0}, cv=3),
    "kernel-linear": sh.KernelRidge(kernel="linear"),
    "kernel-polynomial": sh.KernelRidge(kernel="polynomial", degree=2),
    "kernel-exponential": sh.KernelRidge(kernel="exponential"),
    "kernel-laplacian": sh.KernelRidge(kernel="laplacian"),
    "kernel-precomputed": sh.KernelRidge(kernel="precomputed"),
    "kernel-callable": sh.KernelRidge(kernel=quadratic),
    "margin-square": sh.MarginClassifier("square", scale=True),
    "margin-gradient": sh.MarginClassifier("logistic", alpha=1.0, solver="gradient"),
    "margin-selected": sh.MarginClassifier(kernel="gaussian", max_features=2, scale=True),
    "margin-landmarks": sh.MarginClassifier(kernel="matern", solver="landmarks", n_landmarks=6),
    "margin-neighbourhoods": sh.MarginClassifier(
        "exponential", kernel="gaussian", solver="neighbourhoods", n_landmarks=1
    ),
    "minover-kernel": sh.Minover(kernel="gaussian", bandwidth=1.0),
    "lms-dual": sh.LMS(5.0, form="dual", tol=1e-3),
    "network-gelu": sh.NetworkRegressor((6, 4), activation="gelu", alphas=[0.1, 1], epochs=3),
    "autoencoder-linear": sh.Autoencoder(2, activation="linear"),
}
_IN_BATCHES = {
    "ridge": sh.Ridge(),
    "pca": sh.PCA(2),
    "perceptron": sh.Perceptron(),
    "lms-kernel": sh.LMS(kernel="gaussian", scale=True),
}
_CONV_DENOISER = sh.ConvAutoencoder(hidden=3, input_noise=0.1, alpha=0.1, epochs=3)
LIBRARY = {
    **{case.name: partial(_from_catalogue, case) for case in CASES},
    **{name: partial(_fitted, model) for name, model in _VARIANTS.items()},
    **{f"{n}-batches": partial(_fitted, m, method="partial_fit") for n, m in _IN_BATCHES.items()},
    "ridge-float32": partial(_fitted, sh.Ridge(), form=np.float32),
    "ridge-wide": partial(_fitted, sh.Ridge(), width=30),
    "ridge-sparse": partial(_fitted, sh.Ridge(), width=30, form=sparse.csr_array),
    "pca-wide": partial(_fitted, sh.PCA(), width=30),
    "robust-pca-wide": partial(_with_missing, sh.RobustPCA(center=False), form=np.asarray),
    "imputer-sparse": partial(_with_missing, sh.LowRankImputer(), form=sparse.csr_array),
    "ridge-poisson": partial(_on_amounts, sh.Ridge(loss="poisson")),
    "ridge-huber": partial(_on_amounts, sh.Ridge(loss="huber")),
    "kernel-tweedie": partial(_on_amounts, sh.KernelRidge(loss="tweedie")),
    "imputer-ordered": _in_order,
    "imputer-curved": _on_a_curve,
    "conv-denoiser": partial(_on_pictures, _CONV_DENOISER),
}

_SALES = "fit DATA --target sales --ignore grade --effort quick"
_GRADE = "fit DATA --target grade --ignore sales --effort quick"
_COST = "fit DATA --target cost --ignore claims,visits --effort quick"
_REGRESSORS = ["ridge", "kernel-ridge", "polynomial", "principal-component", "low-rank"]
_REGRESSORS += ["group-lasso", "lms", "network", "convex-network"]
_LINES = {
    "fit": (_SALES, _raw_table),
    "fit-classes": (_GRADE, _sales),
    "fit-skewed": ("fit DATA --target sales --effort quick", _skewed),
    "fit-spectra": ("fit DATA --target sales --effort quick", _spectra),
    "fit-two-targets": ("fit DATA --target sales,price --ignore grade --effort quick", _sales),
    "fit-exposure": ("fit DATA --target claims --exposure years --ignore cost,visits", _claims),
    "fit-counts": ("fit DATA --target visits --loss poisson --ignore cost,claims", _claims),
    "fit-steps": (_COST, _claims),
    "fit-monotone": (f"{_COST} --monotone power:up", _claims),
    "fit-compact": (f"{_COST} --compact", _claims),
    "fit-costs": (f"{_GRADE} --cost high:5", partial(_sales, 200)),
    "fit-text": ("fit DATA --target stars --effort quick", _reviews),
    "fit-trend": ("fit DATA --target sales --effort quick", _daily),
    "fit-groups": ("fit DATA --target sales --effort quick", _visits),
    **{f"fit-{name}": (f"{_SALES} --model {name}", _sales) for name in _REGRESSORS},
    **{
        f"fit-{name}-classes": (f"{_GRADE} --model {name}", _sales)
        for name in ("ridge", "margin", "perceptron", "minover", "network")
    },
    "clean": ("clean DATA", _measurements),
    "clean-log": ("clean DATA", _hourly),
    "clean-frames": ("clean DATA", partial(_pictures, colour=True)),
    **{
        f"reduce-{name}": (f"reduce DATA --model {name}", _measurements)
        for name in ("pca", "robust", "linear-autoencoder", "autoencoder")
    },
    "reduce-pictures": ("reduce DATA --components 3", partial(_pictures, side=8)),
    "denoise-rows": ("denoise DATA --along rows --effort quick", partial(_bumps, 16)),
    "denoise-networks": ("denoise DATA --along rows --effort quick", partial(_bumps, 400)),
    "denoise-cells": ("denoise DATA --effort quick", partial(_measurements, 100, missing=False)),
    "denoise-pictures": ("denoise DATA --effort quick", partial(_pictures, 4, 24, noise=25)),
}
COMMANDS = {f"command-{name}": partial(_command, *job) for name, job in _LINES.items()}
COMMANDS["command-denoise-columns"] = partial(
    _command, "denoise DATA --along columns --effort quick", _series, rows=60
)
RECIPES = LIBRARY | COMMANDS
