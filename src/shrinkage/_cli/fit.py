"""`shrinkage fit`: learn to predict one or more columns of a table."""

import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from shrinkage._base.losses import GLM_LOSSES, LOSSES
from shrinkage._base.validation import one_of
from shrinkage._cli.console import Outcome
from shrinkage._cli.outputs import MODEL, REPORT, report_writer
from shrinkage._cli.parts import LargeTable, parts_of, read_or_survey
from shrinkage._cli.predict import result_columns
from shrinkage._cli.source import (
    SAMPLES_IN_COLUMNS,
    TARGETS_ELSEWHERE,
    Roles,
    Source,
    expand,
    orientation_notes,
    transpose_advice,
    weights_in,
    with_labels,
)
from shrinkage._io.csv_output import write_csv
from shrinkage._io.labels import Labels
from shrinkage._io.reader import Table, with_row_labels
from shrinkage._kernel.kernels import KERNELS
from shrinkage._linear.ranking import MOST_NUMBERED_CLASSES, looks_like_class_codes
from shrinkage._neural.networks import REGRESSION_LOSSES, torch_device
from shrinkage._parsing.names import ColumnNames
from shrinkage._parsing.text import cell_text, match_key
from shrinkage._persistence.files import write_model
from shrinkage._report.table import (
    importances_by_column,
    leading_branch,
    selected_columns,
    summary_sentences,
    table_page,
)
from shrinkage._tabular.costs import decide
from shrinkage._tabular.encoder import MissingValues
from shrinkage._tabular.estimators import TableClassifier, TableRegressor
from shrinkage._tabular.model import TableModel, fit_to_file
from shrinkage._tabular.partitioned import PartitionedTable
from shrinkage._tabular.prediction import costs_of, ensemble_of
from shrinkage._tabular.single_model import (
    CLASSIFIERS,
    ESTIMATORS,
    MODELS,
    PORTABLE,
    SingleModel,
    SingleModelClassifier,
    SingleModelRegressor,
)
from shrinkage._utils.errors import InputError, listed
from shrinkage._utils.progress import progress_callback

_CLASS_NAME = re.compile(
    r"(?<![a-z])(class(es)?|label|category|type|species|digit|cluster)(?![a-z])"
)

_ENDINGS = {"classifier": "classification", "regressor": "regression", "regression": "regression"}
# The models that run on a cluster or a GPU.
_PORTABLE_MODELS = ("auto", *PORTABLE)

FILES = (MODEL, REPORT, "columns.csv")
_HELD_OUT = "held_out.csv"
# Rule of thumb: the consecutive rows of a large table that are enough to show their order.
_HEAD_ROWS = 20_000
# Rule of thumb: whole numbers may be classes if they have this many rows each, on average.
_ROWS_PER_CLASS = 3


@dataclass(frozen=True)
class ModelOptions:
    """The model that the flags ask for. `parameters` are those that only some models take.

    `costs` are by the classes' names, and `monotone` by the columns', as they were typed.
    """

    model: str
    task: str
    effort: str
    parameters: dict[str, Any]
    costs: dict[str, float] = field(default_factory=dict)
    monotone: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        name: str,
        task: str,
        effort: str,
        flags: dict[str, str | None],
        costs: Sequence[str] = (),
        monotone: Sequence[str] = (),
    ) -> "ModelOptions":
        model, task = _model_and_task(name, task)
        given: dict[str, Any] = {key: value for key, value in flags.items() if value is not None}
        kernels = [kernel for kernel in (*KERNELS, "rbf") if kernel != "precomputed"]
        choices = {"loss": [*LOSSES, *REGRESSION_LOSSES, *GLM_LOSSES], "kernel": kernels}
        for key, value in given.items():
            if key in choices:
                one_of(f"--{key}", value, dict.fromkeys(choices[key]))
            _require_parameter(model, key, value)
        if (count := given.get("max_features", "auto")) != "auto":
            if not (count.isdecimal() and int(count)):
                raise InputError(
                    f"--max-features takes auto or a whole number, 1 or more, not {count}."
                )
            given["max_features"] = int(count)
        if (
            (loss := LOSSES.get(given.get("loss", "")))
            and loss.is_rule_only
            and "max_features" in given
        ):
            raise InputError(f"--max-features needs a loss other than {loss.name}.")
        if monotone and model != "auto":
            raise InputError(f"--monotone goes with --model auto, not {model}.")
        by_class, signs = dict(map(_class_and_cost, costs)), dict(map(_column_and_sign, monotone))
        return cls(model, task, effort, given, by_class, signs)

    @property
    def streams(self) -> bool:
        """Whether the model can learn from a table in parts without a cluster."""
        on_cpu = self.parameters.get("device", "cpu") == "cpu"
        return self.model in PORTABLE and self.model != "kernel-ridge" and on_cpu

    def check(self, source: Source) -> None:
        """Refuse a cluster or a device that cannot be used, before anything is read."""
        if source.scheduler is not None and self.model not in _PORTABLE_MODELS:
            raise InputError(f"--scheduler goes with --model {', '.join(_PORTABLE_MODELS)}.")
        if self.model in _PORTABLE_MODELS:
            source.check_device(self.parameters.get("device", "cpu"))
        elif "device" in _parameters(self.model):
            torch_device(self.parameters.get("device", "auto"))

    def build(self, task: str) -> TableModel:
        classes, options = task == "classification", dict(self.parameters)
        if "loss" in options and (options["loss"] not in LOSSES) == classes:
            raise InputError(
                f"--loss {options['loss']} is not for {task}. Choose another, or give --task."
            )
        if self.costs and not classes:
            raise InputError(
                "--cost is for classes, and the target is taken as a quantity. Leave it out, or "
                "give --task classification."
            )
        device = options.pop("device", "cpu") if self.model in _PORTABLE_MODELS else "cpu"
        if self.model == "auto":
            ensemble: Any = TableClassifier if classes else TableRegressor
            return ensemble(self.effort, monotone=self.monotone or None, device=device, **options)
        kind = SingleModelClassifier if classes else SingleModelRegressor
        return kind(self.model, self.effort, options=options, device=device)


def fit_file(
    source: Source,
    roles: Roles,
    options: ModelOptions,
    out: Path | None,
    held_out: bool = False,
    compact: bool = False,
) -> Outcome:
    options.check(source)
    if roles.exposure is not None and options.model != "auto":
        raise InputError(f"--exposure goes with --model auto, not {options.model}.")
    whole = {"--weight": roles.weight, "--exposure": roles.exposure, "--held-out": held_out}
    by_row = next((flag for flag, given in whole.items() if given), None)
    if by_row and source.scheduler is not None:
        raise InputError(f"{by_row} needs a table that is read whole. Leave out --scheduler.")
    folder = source.folder(out, "fit", [*FILES, *[_HELD_OUT] * held_out])
    takes_parts = not by_row and (options.streams or source.scheduler is not None)
    with parts_of(source, possible=takes_parts or source.path.is_dir()) as parts:
        table, ignored, large = read_or_survey(source, parts, roles)
        if large and large.survey.whole:
            large = None
        elif large and not takes_parts:
            raise InputError(
                f"{source.path}: A folder of so many rows needs --model ridge or --scheduler"
                f"{f', and cannot take {by_row}' if by_row else ''}."
            )
        columns = _Columns.of(source, table, replace(roles, ignored=ignored))
        with source.named_in_errors(table := columns.table):
            model, X, y = _fit(columns, options, large)
    full, model = model, _compacted(model, table) if compact else model
    progress_callback()("Writing the report")
    report = report_writer(table_page(model, X, y, source.path.name), table)
    notes, model.notes_ = model.notes_, list(map(table.worded, model.notes_))
    tables = [_columns(model), *([_held_out(full)] if held_out else [])]
    writers = (partial(write_csv, own) for own in tables)
    files = folder.write(partial(write_model, model), report, *writers)
    return Outcome(summary_sentences(model), _facts(model), notes, files, about=table)


def _compacted(model: TableModel, table: Table) -> TableModel:
    """Its size is measured with the notes as they will be saved."""
    progress_callback()("Making the model compact")
    notes, model.notes_ = model.notes_, list(map(table.worded, model.notes_))
    small = model.compact()
    small.notes_ = [*notes, small.notes_[-1]]
    return small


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


def _class_and_cost(text: str) -> tuple[str, float]:
    """A class may have colons of its own."""
    name, _, digits = text.rpartition(":")
    try:
        cost = float(digits)
    except ValueError:
        cost = math.nan
    if not (name and 0 < cost < math.inf):
        raise InputError(f"--cost takes a class and a number above 0, as in yes:5, not {text!r}.")
    return name, cost


def _column_and_sign(text: str) -> tuple[str, int]:
    name, _, direction = text.rpartition(":")
    if not (name and (sign := {"up": 1, "down": -1}.get(direction.strip().lower()))):
        raise InputError(
            f"--monotone takes a column and a direction, as in area:up or age:down, not {text!r}."
        )
    return name, sign


def _costs_by_class(costs: dict[str, float], y: pd.Series) -> dict[Any, float]:
    """A class is named as a column is: whatever its case and spacing."""
    classes = {cell_text(label): label for label in sorted(y.dropna().unique().tolist())}
    names, found = ColumnNames(classes), {}
    for name, cost in costs.items():
        if len(matches := names.matches(name)) != 1:
            raise InputError(
                f"--cost names {name!r}, which is not a class of {y.name!r}. The classes are "
                f"{listed(list(classes))}."
            )
        found[classes[matches[0]]] = cost
    return found


def _parameters(model: str) -> set[str]:
    if model in ESTIMATORS:
        return set(ESTIMATORS[model]().get_params())
    return {"device"} if model in _PORTABLE_MODELS else set()


def _require_parameter(model: str, parameter: str, value: str) -> None:
    flag = "--" + parameter.replace("_", "-")
    accepting = [name for name in ("auto", *MODELS) if parameter in _parameters(name)]
    if parameter == "loss" and value in REGRESSION_LOSSES:
        flag, accepting = f"{flag} {value}", [name for name in accepting if name not in CLASSIFIERS]
    if parameter == "loss" and value in GLM_LOSSES:
        flag, accepting = f"{flag} {value}", ["auto"]
    if model not in accepting:
        models = " or ".join(filter(None, (", ".join(accepting[:-1]), accepting[-1])))
        raise InputError(f"{flag} goes with --model {models}, not {model}.")


def _guess_task(targets: pd.DataFrame) -> tuple[str, list[str]]:
    """The task, and a note if the other one is plausible too.

    The note is saved with the model, so it is worded for Python. `with_flags` makes it name --task.
    """
    name, values = str(targets.columns[0]), targets.iloc[:, 0].dropna()
    if targets.shape[1] > 1 or values.dtype.kind == "M":
        return "regression", []
    if values.dtype.kind not in "iuf":
        return "classification", []
    blanked = MissingValues.of({name: values}).blanked({name: values})[0]
    values = blanked.get(name, values).dropna()
    distinct = np.unique(values)
    if len(distinct) == 2:
        return "classification", []
    if len(distinct) < 2 or len(values) < _ROWS_PER_CLASS * len(distinct) or (distinct % 1).any():
        return "regression", []
    few = len(distinct) <= MOST_NUMBERED_CLASSES
    seen = f"The target {name!r} holds {len(distinct)} different whole numbers, taken as"
    if _CLASS_NAME.search(match_key(name)) or looks_like_class_codes(distinct):
        return "classification", [f"{seen} classes. For a quantity, use TableRegressor."]
    return "regression", [f"{seen} a quantity. For classes, use TableClassifier."] * few


def _class_labels(targets: pd.DataFrame) -> pd.Series:
    """Whole numbers stay numbers, even beside missing values. Other labels become text."""
    if targets.shape[1] > 1:
        raise InputError("Classes are predicted one target at a time. Give a single --target.")
    values = targets.iloc[:, 0]
    if (
        values.dtype.kind in "iuf"
        and not (values.dropna() % 1).any()
        and values.abs().max() < 2**63
    ):
        return values.astype("Int64")
    return values.astype(object).map(cell_text, na_action="ignore")


@dataclass(frozen=True)
class _Columns:
    """Each column's role. The `table` has gained the columns of --labels that a flag names.

    Those are never inputs, so that a new file needs no labels.
    """

    table: Table
    inputs: list[str]
    targets: list[str]
    group: str | None
    time: str | None
    weight: str | None
    exposure: str | None

    @classmethod
    def of(cls, source: Source, table: Table, roles: Roles) -> "_Columns":
        labels, own = source.labels_of(table, *roles.targets[:1]), list(table.frame.columns)
        headers = ColumnNames([*labels.only(table), *own] if labels else own)
        with source.named_in_errors(table):
            group = None if roles.group is None else headers.find(roles.group, "--group")
            time = None if roles.time is None else headers.find(roles.time, "--time")
            weight = None if roles.weight is None else headers.find(roles.weight, "--weight")
            exposure = roles.exposure and ColumnNames(own).find(roles.exposure, "--exposure")
            if labels and labels.replicates and group is None:
                group = labels.key
            flagged = {"--group": group, "--time": time, "--weight": weight, "--exposure": exposure}
            offered = labels.names if labels else ()
            others = [name for name in offered if name not in flagged.values()]
            targets = _targets(roles, headers, others, table, labels)
            for flag, name in flagged.items():
                if name in targets:
                    raise InputError(f"Column {name!r} cannot be both the --target and the {flag}.")
            taken = {*targets, *roles.ignored, weight, labels and labels.key}
            taken.discard(exposure or None)
            if labels and group in labels.names:
                taken.add(group)
            if (inputs := [name for name in own if name not in taken]) in ([], [group], [exposure]):
                raise InputError("No column is left to learn from, besides the target.")
        if labels:
            used = [name for name in labels.names if name in (*targets, *flagged.values())]
            table = with_labels(table, labels, source.hints, used)
        return cls(table, inputs, targets, group, time, weight, exposure)


def _targets(
    roles: Roles, headers: ColumnNames, offered: list[str], table: Table, labels: Labels | None
) -> list[str]:
    """With no --target, the one column that the labels have `offered`."""
    if not roles.targets and len(offered) == 1:
        return offered
    if labels:
        advice = f"{labels.path} has {listed(labels.names)}."
    else:
        advice = TARGETS_ELSEWHERE + f" {SAMPLES_IN_COLUMNS}" * len(orientation_notes(table))
    if not roles.targets:
        raise InputError(f"Name the column to predict with --target. {advice}")
    try:
        return expand(roles.targets, headers.names, "--target")
    except InputError as error:
        raise InputError(f"{error} {transpose_advice(table, roles.targets) or advice}") from None


def _fit(
    columns: _Columns, options: ModelOptions, large: LargeTable | None
) -> tuple[TableModel, pd.DataFrame, Any]:
    """The model, its inputs and its targets. Of a `large` table, `columns` has the sample."""
    table, targets, group, time = columns.table, columns.targets, columns.group, columns.time
    frame = table.frame
    if large and len(labelled := frame.dropna(subset=targets)):
        frame = labelled
    task, notes = options.task, list[str]()
    if task == "auto":
        is_quantity = columns.exposure or options.parameters.get("loss") in GLM_LOSSES
        task, notes = ("regression", []) if is_quantity else _guess_task(frame[targets])
    model = options.build(task)
    y = (
        _class_labels(frame[targets])
        if task == "classification"
        else frame[targets].squeeze(axis=1)
    )
    if options.costs:
        model.set_params(cost=_costs_by_class(options.costs, y))
    weights = None if columns.weight is None else weights_in(frame, columns.weight, targets)
    partitions = None
    if large:
        names = list(dict.fromkeys([*columns.inputs, *targets, *filter(None, (group, time))]))
        head = with_row_labels(large.reader(names).table(large.parts.first)).frame[:_HEAD_ROWS]
        about = large.survey.count, table.notes, targets, group, time
        partitions = PartitionedTable(large.frames(names), head, frame, *about)
    # As categories, what the reader found to be text is not read afresh.
    texts = [name for name in columns.inputs if table.formats[name].kind == "text"]
    inputs = frame[columns.inputs]
    for name in texts:
        inputs[name] = inputs[name].astype("category")
    groups = group if group in columns.inputs else frame.get(group)
    roles = weights, groups, frame.get(time), columns.exposure
    fit_to_file(model, inputs, y, *roles, partitions, table.formats)
    model.notes_ = list(dict.fromkeys([*(() if large else table.notes), *notes, *model.notes_]))
    return model, inputs, y


def _facts(model: TableModel) -> dict[str, Any]:
    ensemble, classes = ensemble_of(model), is_classifier(model)
    leading = leading_branch(ensemble).ensemble
    return {
        "task": "classification" if classes else "regression",
        "targets": ensemble.targets.names,
        **(_class_facts(model) if classes else {}),
        **({"loss": model.loss_} if type(model) is TableRegressor else {}),
        "rows": ensemble.validation.rows,
        "columns": len(ensemble.encoder.inputs),
        "held_out": leading.validation.method,
        "errors": leading.errors(),
        "errors_by_rows": [
            {
                "rows": branch.rows,
                "column": branch.column,
                "held_out": branch.ensemble.validation.method,
                "errors": branch.ensemble.errors(),
            }
            for branch in ensemble.kinds_of_row()
        ],
        "importances": importances_by_column(model),
        **({"selected": selected} if (selected := selected_columns(ensemble)) else {}),
        **({"compaction_loss": lost} if (lost := model.compaction_loss_) else {}),
        "members": [member._asdict() for member in model.members_],
        "certificate": asdict(model.certificate_) if model.certificate_ else None,
    }


def _class_facts(model: TableModel) -> dict[str, Any]:
    facts = {"classes": model.classes_.tolist(), "threshold": model.threshold_}
    return facts if (costs := costs_of(model)) is None else facts | {"costs": costs.tolist()}


def _held_out(model: TableModel) -> pd.DataFrame:
    """The out-of-fold predictions, under the names that `predict` gives its columns."""
    held = pd.DataFrame(model.held_out_predictions_)
    if is_classifier(model):
        decisions = model.classes_[decide(held.to_numpy(), costs_of(model))]
        columns = result_columns(model, decisions, held.to_numpy())
    else:
        columns = result_columns(model, held.to_numpy(), (), list(held))
    return pd.DataFrame({"row": held.index} | columns)


def _columns(model: TableModel) -> pd.DataFrame:
    """Each column's importance and, for a linear model, the coefficient of each of its terms."""
    ensemble = ensemble_of(model)
    columns = pd.DataFrame(importances_by_column(model).items(), columns=["column", "importance"])
    if dates := model.date_importances_:
        columns = columns.join(pd.DataFrame(dates).T.add_prefix("importance_"), on="column")
    if not isinstance(model, SingleModel) or (linear := ensemble.coefficients()) is None:
        return columns
    labels, names = getattr(model, "classes_", ensemble.targets.names), ["coefficient"]
    if len(labels) > 1:  # Two classes share one set of coefficients, which is the second's.
        names = [f"coefficient_{label}" for label in labels[-len(linear.intercept) :]]
    terms = [(item.name, term) for item in ensemble.encoder.inputs for term in item.feature_names]
    coefficients = pd.DataFrame([*terms, ("", "(intercept)")], columns=["column", "term"])
    coefficients[names] = np.vstack([linear.coef, linear.intercept])
    return pd.concat([columns.merge(coefficients[:-1], how="left", on="column"), coefficients[-1:]])
