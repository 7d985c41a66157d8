"""`refit`: an ensemble's members fitted to new rows, with all that was tuned left as it is.

A member is a tree of wrappers, such as a metric or a calibration, which are kept. Each leaf is
fitted again from its own entry of `Ensemble.settings`.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shrinkage._base.predictors import (
    Blend,
    Calibrated,
    ClippingRange,
    FeaturePipeline,
    LinearFunction,
    Predictor,
)
from shrinkage._data.dataset import Dataset
from shrinkage._parsing.columns import parse_column
from shrinkage._parsing.names import ColumnNames
from shrinkage._tabular import diagnostics, monotone
from shrinkage._tabular.background import background_of
from shrinkage._tabular.dependence import TimeRange, group_labels
from shrinkage._tabular.encoder import Encoder
from shrinkage._tabular.ensemble import NEW_GROUPS, Ensemble
from shrinkage._tabular.features import TargetEncoder, TargetEncoding, numeric
from shrinkage._tabular.glm_learners import on_target_scale
from shrinkage._tabular.kernel_learners import OnLogScale
from shrinkage._tabular.ngrams import NGramEncoding
from shrinkage._tabular.targets import NumericTargets, Targets
from shrinkage._tabular.task import FittedLearner, Settings, Task
from shrinkage._tabular.training_table import TrainingTable
from shrinkage._tabular.trend import Trend, time_series
from shrinkage._utils.arrays import CPU, TINY, evenly_spaced
from shrinkage._utils.errors import InputError, listed
from shrinkage._utils.linalg import require_finite
from shrinkage._utils.progress import progress_callback
from shrinkage._utils.resources import parallel_map

# Rule of thumb: past this many rows a member shares the cores by itself, and takes much memory.
_SIDE_BY_SIDE_ROWS = 50_000
# Rules of thumb: so many rows show an error that has grown by this factor.
_CHECKED_ROWS, _MISFIT = 300, 1.5


def require_settings(ensemble: Ensemble) -> None:
    if not (ensemble.settings and all(ensemble.settings)):
        raise InputError(
            "This model does not hold what refit needs: it is compact, a single model, fitted on a "
            "cluster, or from an earlier release. Use fit."
        )


def refitted(
    ensemble: Ensemble, frame: pd.DataFrame, table: TrainingTable, Y: NDArray, seed: int
) -> Ensemble:
    """The `frame` has the raw rows of the `table`, and Y their targets as the ensemble has them."""
    table = _in_time(table, ensemble.time_range, frame)
    encoder, X = _encoded(ensemble.encoder, frame, table, Y, seed)
    task = Task(
        rows=Dataset(X, Y, table.weights),
        folds=None,
        encoder=encoder,
        scale_groups=encoder.scale_groups(),
        stationary=ensemble.training_range.used,
        classes=hasattr(ensemble.targets, "classes"),
        effort="normal",
        seed=seed,
        announce=progress_callback(),
        device=CPU,
        response=ensemble.targets.response,
        monotone=ensemble.monotone,
    )
    blend, trend = ensemble.blend, None
    series = time_series(task, table, any(map(_has_trend, blend.members)))
    if series and series.detrend:
        trend = series.trend()
    left = series.less_trend(task, trend) if series and trend else task

    def member(k: int) -> Predictor:
        return _refitted(blend.members[k], left, iter(ensemble.settings[k]), trend)

    members = parallel_map(member, range(len(blend.members)), len(Y) <= _SIDE_BY_SIDE_ROWS)
    blend, duplicates = replace(blend, members=tuple(members)), None
    if ensemble.duplicates and table.counts is not None:
        duplicates = ensemble.duplicates.among(encoder.encode(frame).matrix, Y, table.counts)
    branches = []
    for branch in ensemble.branches:
        own = table
        if branch.rows == NEW_GROUPS:
            own = replace(table, groups=group_labels(table.columns[branch.column].values))
        branches.append(replace(branch, ensemble=refitted(branch.ensemble, frame, own, Y, seed)))
    return replace(
        ensemble,
        targets=ensemble.targets.allowing(table),
        encoder=encoder,
        blend=blend,
        training_range=diagnostics.training_range(task, blend, np.random.default_rng(seed)),
        time_range=table.time_range,
        error_growth=series.error_growth() if series else ensemble.error_growth,
        duplicates=duplicates,
        background=background_of(X, task.rows.all_weights, encoder),
        branches=tuple(branches),
    )


def misfit_notes(ensemble: Ensemble, X: NDArray, Y: NDArray, exposure: NDArray | None) -> list[str]:
    """Training rows should fit better than held-out ones did. If not, the tuning is out of date."""
    some, targets = evenly_spaced(len(Y), _CHECKED_ROWS), ensemble.targets
    expected, errors = ensemble.expected(X[some]), ensemble.validation.metrics.errors
    if not isinstance(targets, NumericTargets):
        chances = np.maximum(np.sum(expected * Y[some], axis=1), TINY)
        worse = -np.log(chances).mean() > _MISFIT * errors[0]["log_loss"]
    else:
        factor = 1.0 if exposure is None else exposure[some, None]
        rmse = np.sqrt(np.mean((factor * (expected - targets.restore(Y[some]))) ** 2, axis=0))
        worse = (rmse > _MISFIT * np.array([own["rmse"] for own in errors])).any()
    note = "These rows fit much worse than the reported error says. To tune again, use fit."
    return [note] * bool(worse)


def _in_time(table: TrainingTable, old: TimeRange | None, frame: pd.DataFrame) -> TrainingTable:
    """With the period that these rows cover, if the ensemble has a time."""
    if old is None:
        return replace(table, time_range=None)
    cells = frame[ColumnNames(frame.columns).find(old.name, "the model's time")]
    column = parse_column(old.name, cells, known=old.format)
    if not np.nanstd(np.r_[numeric(column.values), np.nan]) > 0:
        raise InputError(f"Column {old.name!r} is the model's time, and must have several values.")
    table = replace(table, columns=table.columns | {old.name: column})
    return table.for_later_rows(replace(TimeRange.of(old.name, column), in_order=old.in_order))


def _encoded(
    old: Encoder, frame: pd.DataFrame, table: TrainingTable, Y: NDArray, seed: int
) -> tuple[Encoder, NDArray]:
    """The same features. Those that come from the target are learned again, or they would leak."""
    X, headers, inputs = old.encode(frame).matrix, ColumnNames(frame.columns), list(old.inputs)
    by = TargetEncoder.of(Y, table.weights, None, table.time_steps, table.groups, seed)
    for k, (item, group) in enumerate(old.features_by_input()):
        new: Any
        if isinstance(encoding := item.encoding, TargetEncoding):
            new, features = TargetEncoding.of(item.read(frame, headers).values, by)
            new, count = replace(new, one_hot=encoding.one_hot), new.values.shape[1]
        elif isinstance(encoding, NGramEncoding):
            new, features = NGramEncoding.of(item.read(frame, headers).values, encoding.words, by)
            count = len(new.intercept)
        else:
            continue
        inputs[k], own = replace(item, encoding=new), group[-count:]
        if len(inputs[k].feature_names) != len(group):
            raise InputError("The targets vary in other ways than they did before. Use fit.")
        X[:, own] = (features[:, -count:] - old.centres[own]) / old.scales[own]
    return replace(old, inputs=tuple(inputs)), X


def _has_trend(member: Predictor) -> bool:
    return isinstance(member, Blend) and isinstance(member.members[-1], Trend)


def _refitted(
    old: Predictor, task: Task, settings: Iterator[Settings], trend: Trend | None
) -> Predictor:
    match old:
        case Trend():
            if trend is None:
                raise InputError("These rows are too few to show the model's trend. Use more.")
            return trend
        case Blend(members):
            return replace(old, members=tuple(_refitted(m, task, settings, trend) for m in members))
        case FeaturePipeline(mapping, inner):
            if isinstance(mapping, ClippingRange):
                mapping = ClippingRange.around(task.rows.X)
            return FeaturePipeline(mapping, _refitted(inner, task.mapped(mapping), settings, trend))
        case Calibrated(_, inner):
            return replace(old, inner=_refitted(inner, task, settings, trend))
        case OnLogScale(scale, inner):
            if task.response:  # The leaf has a log link of its own.
                inner = _refitted(inner, task, settings, trend)
                return on_target_scale(task.response, task.rows.Y, inner)
            scale = scale.covering(task.rows.Y)
            task = replace(task, rows=replace(task.rows, Y=scale.logs(task.rows.Y)))
            return OnLogScale(scale, _refitted(inner, task, settings, trend))
    own = next(settings)
    if not (task.monotone and isinstance(old, LinearFunction)):
        return own.fit(task)
    signed = monotone.with_right_signs(lambda left: FittedLearner("", own.fit(left), None), task)
    return signed.predictor


def known_targets(targets: Targets, values: pd.DataFrame) -> NDArray:
    """Encoded as they were for the fit."""
    if isinstance(targets, NumericTargets):
        require_finite(Y := targets.encode(values))
        return Y
    labels = values.iloc[:, 0].astype(object)
    Y = 1.0 * (labels.to_numpy()[:, None] == targets.classes.astype(object))
    if len(new := labels[~Y.any(axis=1)]):
        raise InputError(f"The model has no class {listed(new.unique().tolist())}. Use fit.")
    if len(absent := targets.classes[~Y.any(axis=0)]):
        raise InputError(f"No row is of the class {listed(absent.tolist())}. Add some, or use fit.")
    return Y
