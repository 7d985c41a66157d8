"""`shrinkage fit`."""

import re
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shrinkage._app.console import Outcome
from shrinkage._app.parts import Surveyed
from shrinkage._app.reports.model_report import describe
from shrinkage._app.reports.page import write_page
from shrinkage._app.reports.verdict import facts, sentences
from shrinkage._app.roles import Roles, class_labels, expand, guess_task, read_ignoring
from shrinkage._app.source import Source
from shrinkage._cells.headers import Headers
from shrinkage._errors import InputError
from shrinkage._estimators.refitted import CLASSIFIERS, MACHINES
from shrinkage._estimators.single_model import (
    MODELS,
    PORTABLE,
    SingleModel,
    SingleModelClassifier,
    SingleModelRegressor,
)
from shrinkage._estimators.table import TableModel
from shrinkage._estimators.table_classifier import TableClassifier
from shrinkage._estimators.table_pieces import TablePieces
from shrinkage._estimators.table_regressor import TableRegressor
from shrinkage._estimators.trained import ERRORS, device_named
from shrinkage._io.atomic import write_folder
from shrinkage._io.csv_output import write_csv
from shrinkage._io.model_file import write_model
from shrinkage._io.tables import Table, numbered
from shrinkage._progress import announcer

_FILES = ("model.npz", "report.html", "columns.csv")
_HEAD_ROWS = 20_000
_ENDINGS = {"classifier": "classification", "regressor": "regression", "regression": "regression"}


@dataclass(frozen=True)
class _Wishes:
    model: str
    task: str
    effort: str
    device: str
    options: dict[str, Any]


def fit_file(
    source: Source,
    roles: Roles,
    out: Path | None,
    model_name: str,
    task: str,
    effort: str,
    flags: dict[str, str | None],
) -> Outcome:
    """`flags` are those that only some models take, by their parameters' names."""
    started = time.perf_counter()
    model_name, task = _model_and_task(model_name, task)
    device = _device(model_name, flags, source)
    options = _options(model_name, flags)
    folder = source.folder(out, "fit", _FILES)
    wishes = _Wishes(model_name, task, effort, device, options)
    linear = model_name in PORTABLE and model_name != "kernel-ridge" and device == "cpu"
    with source.parts(can=linear or source.scheduler is not None or source.path.is_dir()) as parts:
        if parts is None:
            data, (table, ignored) = None, read_ignoring(source, roles.ignored, roles.needed)
        with source.blamed():
            if parts is not None:
                data = Surveyed.of(parts, roles)
                table, ignored = data.survey.sample, data.ignored
                if data.survey.whole:
                    data = None
                elif not linear and source.scheduler is None:
                    raise InputError("A folder of so many rows needs --model ridge or --scheduler.")
            model, X, y = _fit_table(table, replace(roles, ignored=ignored), wishes, data)
    announcer()("Writing the report")
    writers = (
        partial(write_model, model),
        partial(write_page, describe(model, X, y, source.path.name)),
        partial(write_csv, _columns(model)),
    )
    files = write_folder(folder, dict(zip(_FILES, writers, strict=True)))
    seconds = {"seconds": round(time.perf_counter() - started, 2)}
    return Outcome(sentences(model), facts(model) | seconds, model.notes_, files)


def _model_and_task(name: str, task: str) -> tuple[str, str]:
    """A class's name, such as KernelRidgeClassifier, gives both."""

    def squeezed(text: str) -> str:
        return re.sub(r"[-_ ]", "", text.lower())

    known = {squeezed(model): model for model in MODELS} | {"auto": "auto", "table": "auto"}
    for ending, implied in {"": task, **_ENDINGS}.items():
        key = squeezed(name)
        if key.endswith(ending) and (model := known.get(key.removesuffix(ending))):
            if model in CLASSIFIERS:
                implied = "classification"
            if task not in ("auto", implied):
                raise InputError(f"--model {name} is for {implied}, but --task is {task}.")
            return model, implied
    raise InputError(f"There is no --model {name}. Choose from: auto, {', '.join(MODELS)}.")


def _device(model_name: str, flags: dict[str, str | None], source: Source) -> str:
    """Of the table model. A network's stays among the flags."""
    portable = model_name in ("auto", *PORTABLE)
    if source.scheduler is not None and not portable:
        raise InputError(f"--scheduler goes with --model auto, {', '.join(PORTABLE)}.")
    if model_name == "network" or (device := flags.pop("device", None)) is None:
        return "cpu"
    if not portable:
        raise InputError(
            f"--device goes with --model auto, {', '.join(PORTABLE)} or network, not {model_name}."
        )
    source.check_device(device)
    return device


def _options(model_name: str, flags: dict[str, str | None]) -> dict[str, Any]:
    options: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    for name in options:
        takers = [model for model, kind in MACHINES.items() if name in kind().get_params()]
        if model_name not in takers:
            flag = "--" + name.replace("_", "-")
            models = " or ".join(filter(None, (", ".join(takers[:-1]), takers[-1])))
            raise InputError(f"{flag} goes with --model {models}, not {model_name}.")
    if (count := options.get("max_features", "auto")) != "auto":
        if not (count.isdecimal() and int(count)):
            raise InputError(
                f"--max-features takes auto or a whole number, 1 or more, not {count}."
            )
        options["max_features"] = int(count)
    if model_name == "network":
        device_named(options.get("device", "auto"))
    elif options.get("loss") in ERRORS:
        raise InputError(f"--loss {options['loss']} goes with --model network.")
    if options.get("loss") == "perceptron" and "max_features" in options:
        raise InputError("--max-features needs a loss other than perceptron.")
    return options


def _fit_table(
    table: Table, roles: Roles, wishes: _Wishes, data: Surveyed | None
) -> tuple[TableModel, pd.DataFrame, Any]:
    """The model, its inputs and its targets. With `data`, the table is its sample."""
    task, options = wishes.task, wishes.options
    frame, headers = table.frame, Headers(table.frame.columns)
    targets = expand(roles.targets, frame.columns, "--target")
    group = None if roles.group is None else headers.find(roles.group, "--group")
    moment = None if roles.time is None else headers.find(roles.time, "--time")
    for flag, name in (("--group", group), ("--time", moment)):
        if name in targets:
            raise InputError(f"Column {name!r} cannot be both the --target and the {flag}.")
    if data and len(labelled := frame.dropna(subset=targets)):
        frame = labelled
    task, notes = guess_task(frame[targets]) if task == "auto" else (task, [])
    classes = task == "classification"
    if "loss" in options and (options["loss"] in ERRORS) == classes:
        raise InputError(
            f"--loss {options['loss']} is not for {task}. Choose another, or give --task."
        )
    y = class_labels(frame[targets]) if classes else frame[targets].squeeze(axis=1)
    inputs = frame.drop(columns=[*targets, *roles.ignored, *filter(None, [group])])
    if inputs.shape[1] == 0:
        raise InputError("No column is left to learn from, besides the target.")

    model: TableModel
    if wishes.model == "auto":
        model = (TableClassifier if classes else TableRegressor)(
            wishes.effort, device=wishes.device
        )
    else:
        kind = SingleModelClassifier if classes else SingleModelRegressor
        model = kind(wishes.model, wishes.effort, options=options, device=wishes.device)
    # As categories, what the reader found to be text is not read afresh.
    texts = {name: "category" for name in inputs if table.spellings[name].kind == "text"}
    pieces = None
    if data:
        names = list(dict.fromkeys([*inputs, *targets, *filter(None, (group, moment))]))
        head = numbered(data.reader(names).table(data.parts.first)).frame[:_HEAD_ROWS]
        about = data.survey.count, table.notes, targets, group, moment
        pieces = TablePieces(data.frames(names), head, frame, *about)
    inputs = inputs.astype(texts)
    model._fit(inputs, y, None, frame.get(group), frame.get(moment), pieces)
    model._encoder = model._encoder.respelt(table.spellings)
    model.notes_ = list(dict.fromkeys([*(() if data else table.notes), *notes, *model.notes_]))
    return model, inputs, y


def _columns(model: TableModel) -> pd.DataFrame:
    """Each column's importance and, for a linear model, the coefficient of each of its terms."""
    columns = pd.DataFrame({"column": model._names, "importance": model.feature_importances_})
    columns = columns.sort_values("importance", ascending=False, kind="stable")
    if not isinstance(model, SingleModel) or (linear := model._coefficients()) is None:
        return columns
    labels = getattr(model, "classes_", model._target_names)
    # One decision between two classes speaks for the second.
    names = (
        ["coefficient"]
        if len(labels) == 1
        else [f"coefficient_{label}" for label in labels[-len(linear[1]) :]]
    )
    terms = [(item.name, term) for item in model._encoder.inputs for term in item.feature_names]
    coefficients = pd.DataFrame([*terms, ("", "(intercept)")], columns=["column", "term"])
    coefficients[names] = np.vstack(linear)
    return pd.concat([columns.merge(coefficients[:-1], how="left", on="column"), coefficients[-1:]])
