"""What a saved model does, and what it expects of a new file."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from shrinkage._app.orientation import crosswise_advice
from shrinkage._app.source import Source, require_present
from shrinkage._cells.headers import Headers
from shrinkage._cells.spelling import Spelling
from shrinkage._errors import InputError
from shrinkage._estimators.background import BackgroundModel
from shrinkage._estimators.imputer import LowRankImputer
from shrinkage._estimators.intake import intake_of
from shrinkage._estimators.robust_pca import RobustPCA
from shrinkage._estimators.table import TableModel
from shrinkage._io.clips import is_clip
from shrinkage._io.table_reader import Table


def job_of(model: Any) -> str:
    if intake := intake_of(model):
        return intake.job
    if isinstance(model, BackgroundModel):
        return "separate"
    if isinstance(model, RobustPCA | LowRankImputer):
        return "clean"
    if getattr(model, "input_noise", 0):
        return "denoise"
    return "reduce" if hasattr(model, "inverse_transform") else "predict"


def check_kind_of_data(model: Any, model_path: Path, source: Source) -> None:
    require_present(source.path)
    intake, kinds = intake_of(model), ("a table", "a video or a folder of images")
    wants_clip = isinstance(model, BackgroundModel) or bool(intake and intake.shape)
    if wants_clip != is_clip(source.path):
        raise InputError(f"{model_path} takes {kinds[wants_clip]}, and {source.path} is not one.")


def spellings_of(model: Any) -> Mapping[str, Spelling]:
    if isinstance(model, TableModel):
        return model._spellings() if hasattr(model, "feature_names_in_") else {}
    if intake := intake_of(model):
        return {measure.name: measure.spelling for measure in intake.measures}
    return dict.fromkeys(getattr(model, "feature_names_in_", []), Spelling("number"))


def required_by(model: Any) -> list[str]:
    """A table model can do without a column that only tells which kind of row it has."""
    if isinstance(model, TableModel) and hasattr(model, "feature_names_in_"):
        return [item.name for item in model._encoder.inputs]
    return list(spellings_of(model))


def wanted_by(known: Mapping[str, Spelling]) -> Callable[[str], bool]:
    inputs = Headers(known)
    return lambda name: not known or bool(inputs.matches(name))


def check_orientation(source: Source, table: Table, known: Mapping[str, Spelling]) -> None:
    headers = Headers(table.frame.columns)
    missing = [name for name in known if not headers.matches(name)]
    if 2 * len(missing) > len(known) and (advice := crosswise_advice(table, missing)):
        raise InputError(f"{source.path}: The model's inputs were not found. {advice}")
