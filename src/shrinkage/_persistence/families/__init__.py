"""The schema of format 2, a module for each family of models. A file can build nothing else."""

from shrinkage._persistence.families import (
    common,
    decomposition,
    imaging,
    kernel,
    linear,
    margin,
    neural,
    robust,
    tabular,
)
from shrinkage._persistence.schema import Schema

_FAMILIES = common, linear, kernel, margin, decomposition, robust, neural, imaging, tabular
SCHEMAS: list[Schema] = [schema for family in _FAMILIES for schema in family.SCHEMAS]
