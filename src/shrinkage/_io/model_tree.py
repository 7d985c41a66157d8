"""A model as a JSON tree that refers to plain arrays, and back: see docs/model-files.md."""

import dataclasses
import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator

from shrinkage._errors import InputError
from shrinkage._estimators.cell_scoring import DeferredScoring
from shrinkage._estimators.placement import at_home
from shrinkage._io.model_types import is_storable, stored_class


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, tuple):
        return value._asdict()  # type: ignore[attr-defined]
    if not isinstance(value, BaseEstimator):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    fields = {
        name: item for name, item in vars(at_home(value)).items() if name != "_metadata_request"
    }
    # Splitters and generators are foreign objects, and matter only to another fit.
    for name, default in (("cv", None), ("random_state", 0)):
        if not isinstance(fields.get(name), Integral | None):
            fields[name] = default
    if "device" in fields:  # It may have been given as a torch.device.
        fields["device"] = str(fields["device"])
    return fields


class Packer:
    """Collects `arrays` as it packs. One that the model holds twice is stored once."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._names: dict[int, str] = {}

    def pack(self, value: Any) -> Any:
        if isinstance(value, DeferredScoring):
            value = value.done
        if is_storable(type(value)):
            fields = {name: self.pack(item) for name, item in _fields(value).items()}
            return {"object": [type(value).__name__, fields]}
        if isinstance(value, np.generic):
            return {"scalar": self._store(np.asarray(value))}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | range):
            return [self.pack(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": self.pack(list(value))}
        if isinstance(value, dict):
            return {"dict": self.pack([list(pair) for pair in value.items()])}
        if sparse.issparse(value):
            matrix = sparse.csr_array(value)
            return {"sparse": self.pack([matrix.data, matrix.indices, matrix.indptr, matrix.shape])}
        if hasattr(value, "__array__"):
            array = np.asarray(value)
            if array.dtype.hasobject:
                return {"objects": self.pack([array.ravel().tolist(), array.shape])}
            return {"array": self._store(array)}
        if callable(value):
            return {"kernel": getattr(value, "__name__", type(value).__name__)}
        raise InputError(f"A model file cannot hold the {type(value).__name__} in this model.")

    def _store(self, array: np.ndarray) -> str:
        name = self._names.setdefault(id(array), f"array{len(self.arrays)}")
        self.arrays[name] = array
        return name


def unpack(node: Any, array: Callable[[str], np.ndarray], kernel: Callable[[str], Any]) -> Any:
    """`array` and `kernel` fetch by name what the tree only refers to."""

    def of(node: Any) -> Any:
        if isinstance(node, list):
            return [of(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, content),) = node.items()
        # The patterns keep a forged file from passing a size where there should be contents.
        match tag, content:
            case "object", [name, fields]:
                return _build(name, {field: of(item) for field, item in fields.items()})
            case "array", name:
                return array(name)
            case "scalar", name:
                return array(name)[()]
            case "float", text:
                return float(text)
            case "tuple", list(items):
                return tuple(of(items))
            case "dict", list(pairs):
                return {of(key): of(item) for key, item in pairs}
            case "objects", [list(items), shape]:
                return np.fromiter(of(items), object, len(items)).reshape(of(shape))
            case "sparse", [data, indices, starts, shape]:
                matrix = sparse.csr_array((of(data), of(indices), of(starts)), shape=of(shape))
                matrix.check_format()  # SciPy's compiled loops trust the indices.
                return matrix
            case "kernel", name:
                return kernel(name)
        raise KeyError(tag)

    return of(node)


def _build(name: str, fields: dict[str, Any]) -> Any:
    kind = stored_class(name)
    if not issubclass(kind, BaseEstimator):
        return kind(**fields)
    model = kind()
    if hidden := [field for field in fields if callable(getattr(kind, field, None))]:
        raise KeyError(hidden[0])
    model.__dict__.update(fields)
    return model
