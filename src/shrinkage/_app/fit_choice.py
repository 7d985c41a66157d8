"""The model that the flags of `shrinkage fit` ask for."""

import re
from dataclasses import dataclass
from typing import Any

from shrinkage._app.source import Source
from shrinkage._errors import InputError
from shrinkage._estimators.refitted import CLASSIFIERS, MACHINES
from shrinkage._estimators.single_model import (
    MODELS,
    PORTABLE,
    SingleModelClassifier,
    SingleModelRegressor,
)
from shrinkage._estimators.table import TableModel
from shrinkage._estimators.table_classifier import TableClassifier
from shrinkage._estimators.table_regressor import TableRegressor
from shrinkage._estimators.trained import ERRORS, device_named

_ENDINGS = {"classifier": "classification", "regressor": "regression", "regression": "regression"}
_PORTABLE = ("auto", *PORTABLE)


@dataclass(frozen=True)
class Choice:
    """`options` are the flags that only some models take, by their parameters' names."""

    model: str
    task: str
    effort: str
    options: dict[str, Any]

    @classmethod
    def of(cls, name: str, task: str, effort: str, flags: dict[str, str | None]) -> "Choice":
        model, task = _model_and_task(name, task)
        options: dict[str, Any] = {key: value for key, value in flags.items() if value is not None}
        for key, value in options.items():
            _require_taker(model, key, value)
        if options.get("max_features", "auto") != "auto":
            options["max_features"] = _feature_count(options["max_features"])
        if options.get("loss") == "perceptron" and "max_features" in options:
            raise InputError("--max-features needs a loss other than perceptron.")
        return cls(model, task, effort, options)

    @property
    def streams(self) -> bool:
        """Whether the model can learn from a table in parts without a cluster."""
        on_cpu = self.options.get("device", "cpu") == "cpu"
        return self.model in PORTABLE and self.model != "kernel-ridge" and on_cpu

    def check_place(self, source: Source) -> None:
        """Refuse a cluster or a device that cannot be used, before anything is read."""
        if source.scheduler is not None and self.model not in _PORTABLE:
            raise InputError(f"--scheduler goes with --model {', '.join(_PORTABLE)}.")
        if self.model in _PORTABLE:
            source.check_device(self.options.get("device", "cpu"))
        elif "device" in _parameters(self.model):
            device_named(self.options.get("device", "auto"))

    def build(self, task: str) -> TableModel:
        classes, options = task == "classification", dict(self.options)
        if "loss" in options and (options["loss"] in ERRORS) == classes:
            raise InputError(
                f"--loss {options['loss']} is not for {task}. Choose another, or give --task."
            )
        device = options.pop("device", "cpu") if self.model in _PORTABLE else "cpu"
        if self.model == "auto":
            return (TableClassifier if classes else TableRegressor)(self.effort, device=device)
        kind = SingleModelClassifier if classes else SingleModelRegressor
        return kind(self.model, self.effort, options=options, device=device)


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


def _parameters(model: str) -> set[str]:
    if model in MACHINES:
        return set(MACHINES[model]().get_params())
    return {"device"} if model in _PORTABLE else set()


def _require_taker(model: str, parameter: str, value: str) -> None:
    flag = "--" + parameter.replace("_", "-")
    takers = [name for name in ("auto", *MODELS) if parameter in _parameters(name)]
    if parameter == "loss" and value in ERRORS:
        flag, takers = f"{flag} {value}", [name for name in takers if name not in CLASSIFIERS]
    if model not in takers:
        models = " or ".join(filter(None, (", ".join(takers[:-1]), takers[-1])))
        raise InputError(f"{flag} goes with --model {models}, not {model}.")


def _feature_count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise InputError(f"--max-features takes auto or a whole number, 1 or more, not {text}.")
    return int(text)
