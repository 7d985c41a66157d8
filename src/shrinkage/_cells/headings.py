"""What a heading says of the names beneath it: whether they are of variables or of samples."""

import re

from shrinkage._cells.text import fold

# Headings of a column that lists what was measured.
_VARIABLE_WORDS = frozenset(
    {"gene", "geneid", "symbol", "probe", "probeset", "transcript", "ensembl", "entrez", "otu"}
    | {"protein", "peptide", "metabolite", "taxon", "feature", "variable", "analyte", "channel"}
    | {"wavelength", "wavenumber", "wl", "lambda", "nm", "cm", "raman", "shift", "ppm", "mz"}
)
_SAMPLE_WORDS = frozenset({"sample", "specimen", "patient", "subject"})
_NAME_WORDS = frozenset({"id", "name", "ref", "no", "number"})


def lists_variables(heading: str) -> bool:
    """Whether a heading is like "Gene ID" or "Wavelength (nm)"."""
    words = _words(heading)
    return bool(words & _VARIABLE_WORDS) and words <= _VARIABLE_WORDS | _NAME_WORDS


def is_identifier(heading: str) -> bool:
    """Whether a heading is like "Sample", "ID" or "Lab no"."""
    words, numbered = _words(heading), bool(re.search(r"(?i)[ _.](id|no\.?)$", heading))
    return numbered or (bool(words) and words <= _SAMPLE_WORDS | _NAME_WORDS)


def mentions_samples(heading: str) -> bool:
    return bool(_words(heading) & _SAMPLE_WORDS)


def _words(heading: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[(\[].*", " ", heading.replace("/", ""))
    return {word.removesuffix("s") for word in re.findall(r"[^\W\d_]+", fold(spaced))}
