"""From a model in memory to its document and back, by the schema."""

import inspect
from collections.abc import Callable
from functools import cache
from numbers import Integral
from typing import Any

from shrinkage._persistence.document import Document, Fields, Function, Part, each_item
from shrinkage._persistence.schemas import SCHEMAS, ModelSchema, PartSchema, Schema, named
from shrinkage._utils.errors import warn

_BY_HOME = {f"shrinkage.{schema.home}": schema for schema in SCHEMAS}
_PARTS = {schema.kind: schema for schema in SCHEMAS if isinstance(schema, PartSchema)}
_MODELS = {schema.kind: schema for schema in SCHEMAS if isinstance(schema, ModelSchema)}
# What any estimator may have.
_ATTRIBUTES = "n_features_in_ feature_names_in_"
_STATE = "set_output=_sklearn_output_config target_checksum=_target_fingerprint"
_STATE += " column_labels=_column_labels"
_INPUT_SCHEMA = "_input_schema"
_ROUTING = "_metadata_request"


def _schema_of(cls: type) -> Schema | None:
    return _BY_HOME.get(f"{cls.__module__}.{cls.__qualname__}")


def is_model(value: Any) -> bool:
    """Whether it is one of this package's estimators."""
    return isinstance(_schema_of(type(value)), ModelSchema)


def _sections(schema: ModelSchema) -> list[dict[str, str]]:
    fields = schema.parameters, f"{_ATTRIBUTES} {schema.attributes}", f"{schema.state} {_STATE}"
    return [named(each) for each in fields]


def to_document(value: Any) -> Any:
    """A `Document` for an estimator, a `Part` for its components, and plain values unchanged."""
    schema = _schema_of(type(value))
    if isinstance(schema, ModelSchema):
        return _document(schema, value)
    if isinstance(schema, PartSchema):
        return _part(schema, value)
    if callable(value):
        return Function(getattr(value, "__name__", type(value).__name__))
    if type(value).__module__.startswith("shrinkage."):
        raise TypeError(f"{type(value).__name__} has no schema in _persistence/schemas.py.")
    return each_item(value, to_document)


def _part(schema: PartSchema, value: Any) -> Part:
    names = named(schema.fields)
    cls: Any = type(value)
    if unknown := _defaults(cls).keys() - _in_memory(names, named(schema.unsaved)):
        raise TypeError(f"The schema of {schema.kind} lacks {sorted(unknown)}.")
    fields = {name: getattr(value, attribute) for name, attribute in names.items()}
    if schema.before_saving:
        schema.before_saving(fields)
    return Part(schema.kind, to_document(fields))


def _document(schema: ModelSchema, model: Any) -> Document:
    from shrinkage._base.estimator import on_cpu

    held, sections = vars(on_cpu(model)), _sections(schema)
    known = _in_memory(*sections, named(schema.unsaved)) | {_INPUT_SCHEMA, _ROUTING}
    if unknown := held.keys() - known:
        report_unknown(schema.kind, sorted(unknown))
    parameters, attributes, state = (
        {name: held[attribute] for name, attribute in names.items() if attribute in held}
        for names in sections
    )
    # Splitters and generators are foreign objects, and matter only to another fit.
    for name, default in (("cv", None), ("random_state", 0)):
        if not isinstance(parameters.get(name), Integral | None):
            parameters[name] = default
    if "device" in parameters:  # It may have been given as a torch.device.
        parameters["device"] = str(parameters["device"])
    fitted = attributes | state
    if schema.before_saving:
        schema.before_saving(fitted)
    attributes, state = ({n: fitted[n] for n in names if n in fitted} for names in sections[1:])
    parts = parameters, attributes, state, held.get(_INPUT_SCHEMA)
    return Document(schema.kind, *to_document(parts))


def report_unknown(kind: str, attributes: list[str]) -> None:
    """A user or another library may set attributes on a model. In the tests this is an error."""
    warn(f"A {kind} file does not hold {', '.join(attributes)}.", UserWarning)


def from_document(document: Document, kernel: Callable[[str], Any], cls: type | None = None) -> Any:
    """The estimator, or a KeyError for a name outside the schema. `kernel` looks up a function.

    A `cls` is given the estimator's attributes in its place.
    """

    def of(value: Any) -> Any:
        if isinstance(value, Document):
            return model(_MODELS[value.kind], value)
        if isinstance(value, Part):
            return part(_PARTS[value.kind], value.fields)
        return kernel(value.name) if isinstance(value, Function) else each_item(value, of)

    def part(schema: PartSchema, fields: Fields) -> Any:
        names, unsaved = named(schema.fields), named(schema.unsaved)
        if missing := names.keys() - fields.keys():
            raise KeyError(f"{schema.kind} lacks {sorted(missing)}")
        names, defaults = names | unsaved, _defaults(cls := schema.cls)
        absent = {attribute: None for attribute in unsaved.values() if not defaults[attribute]}
        return cls(**absent | {names[name]: of(value) for name, value in fields.items()})

    def model(schema: ModelSchema, document: Document, cls: type | None = None) -> Any:
        built, unsaved = (cls or schema.cls)(), named(schema.unsaved)
        given = document.parameters, document.attributes, document.state
        for names, fields in zip(_sections(schema), given, strict=True):
            vars(built).update({(names | unsaved)[n]: of(value) for n, value in fields.items()})
        if document.input_schema is not None:
            vars(built)[_INPUT_SCHEMA] = of(document.input_schema)
        return built

    return model(_MODELS[document.kind], document, cls)


def _in_memory(*sections: dict[str, str]) -> set[str]:
    return {attribute for names in sections for attribute in names.values()}


@cache
def _defaults(cls: Any) -> dict[str, bool]:
    """Each field of a dataclass or a named tuple, and whether it has a default."""
    parameters = inspect.signature(cls).parameters.values()
    return {each.name: each.default is not each.empty for each in parameters}
