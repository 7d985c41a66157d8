"""The reference is built from the docstrings, so they must name what is there."""

import inspect
import re

import pytest

from .catalogue import CASES

KINDS = list(dict.fromkeys(type(case.model) for case in CASES))
each = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)


def documented(kind, section):
    """Each unindented line of a section holds names, and has its description below."""
    text = inspect.getdoc(kind).partition(f"{section}\n{'-' * len(section)}\n")[2].split("\n\n")[0]
    entries = re.findall(r"^(\S.*)\n?( ?)", text, re.MULTILINE)
    assert all(described for _, described in entries), entries
    return [name for line, _ in entries for name in line.split(" : ")[0].split(", ")]


@each
def test_every_parameter_is_described(kind):
    assert sorted(documented(kind, "Parameters")) == sorted(kind().get_params())


@each
def test_every_public_method_is_described(kind):
    own = [vars(base) for base in kind.__mro__ if base.__module__.startswith("shrinkage")]
    names = {name for members in own for name in members if not name.startswith("_")}
    assert names
    assert not [name for name in names if not getattr(kind, name).__doc__]
