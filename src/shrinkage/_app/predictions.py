"""The columns that `shrinkage predict` writes for a supervised model."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from shrinkage._app.measurements import as_fitted, model_inputs, require_complete, require_width
from shrinkage._cells.headers import counted
from shrinkage._core.base.arrays import Host
from shrinkage._estimators.table import TableModel


def predictions(model: Any, frame: pd.DataFrame, coverage: float) -> tuple[pd.DataFrame, list[str]]:
    """Also the notes on the rows."""
    if isinstance(model, TableModel):
        require_width(model, frame)
        encoded = model._encoder.encode(frame := model._as_fitted(frame))
        answers = model._answers(model._routed(frame, encoded, coverage))
        return pd.DataFrame(
            _named(model, *answers) | {"unusual": model._flags(encoded)}
        ), encoded.notes
    inputs = model_inputs(model, frame)
    require_complete(model, inputs, "fit")
    X = as_fitted(model, inputs.to_numpy())
    doubt = model.predict_proba(X) if hasattr(model, "predict_proba") else ()
    if hasattr(model, "predict_interval"):
        doubt = model.predict_interval(X, coverage)
    predicted = model.predict(X)
    if np.any(floored := getattr(model, "_non_negative", False)):
        predicted = np.where(floored, np.maximum(predicted, 0), predicted)
    return pd.DataFrame(_named(model, predicted, doubt)), []


def summary(model: Any, facts: dict[str, Any], coverage: float) -> list[str]:
    sentences = [f"Predicted {counted(facts['rows'], 'row')}."]
    if hasattr(model, "predict_interval"):
        sentences[0] += f" About {100 * coverage:g}% of true values lie between lower and upper."
    if count := facts.get("unusual"):
        sentences.append(
            f"Marked {counted(count, 'row')} as unusual: far outside the training data, where "
            "predictions are less sure."
        )
    return sentences


def _named(model: Any, predicted: Host, doubt: Any) -> dict[str, Host]:
    """`doubt` is the class probabilities or the lower and upper bounds, if there are any."""
    if is_classifier(model):
        names = [f"probability_{label}" for label in model.classes_] if len(doubt) else []
        return {"prediction": predicted} | dict(zip(names, np.transpose(doubt), strict=True))
    arrays = [array.reshape(len(array), -1) for array in (predicted, *doubt)]
    targets = getattr(model, "_target_names", range(1, arrays[0].shape[1] + 1))
    return {
        kind if len(targets) == 1 else f"{kind}_{target}": array[:, position]
        for position, target in enumerate(targets)
        for kind, array in zip(("prediction", "lower", "upper"), arrays, strict=False)
    }
