import re
from pathlib import Path

import shrinkage

DOCS = Path(__file__).parents[1] / "docs"


def test_the_reference_lists_each_public_name_once():
    page = (DOCS / "api.md").read_text(encoding="utf-8")
    listed = re.findall(r"^::: shrinkage\.(\S+)$", page, re.MULTILINE)
    assert sorted(listed) == sorted([*shrinkage.__all__, "plot"])
