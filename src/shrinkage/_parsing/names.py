"""Column names: matching one as a user typed it, and guessing from it what a column holds."""

import difflib
import re
from collections.abc import Callable, Iterable, Sequence

from shrinkage._parsing.text import match_key
from shrinkage._utils.errors import InputError, listed

_NUMBER = re.compile(r"-?\d+([.,]\d*)?(e[-+]?\d+)?")

# Headings of a column that lists what was measured.
_VARIABLE_WORDS = frozenset(
    {"gene", "geneid", "symbol", "probe", "probeset", "transcript", "ensembl", "entrez", "otu"}
    | {"protein", "peptide", "metabolite", "taxon", "feature", "variable", "analyte", "channel"}
    | {"wavelength", "wavenumber", "wl", "lambda", "nm", "cm", "raman", "shift", "ppm", "mz"}
)
_SAMPLE_WORDS = frozenset({"sample", "specimen", "patient", "subject"})
_NAME_WORDS = frozenset({"id", "name", "ref", "no", "number"})


def _loose_key(name: str) -> str:
    """A wavelength is the same whether it is written 900.5, 900.50 or 900,5."""
    key = match_key(name).replace(" ", "").replace("_", "").removeprefix("#") or "#"
    return repr(float(key.replace(",", "."))) if _NUMBER.fullmatch(match_key(name)) else key


class ColumnNames:
    """Names match exactly if they can, or else whatever their case, spaces and underscores."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._indexes: dict[Callable[[str], str], dict[str, list[str]]] = {}

    def matches(self, name: str) -> list[str]:
        for key in (str, match_key, _loose_key) if self.names else ():
            if key not in self._indexes:  # Only when needed: there may be 60,000 names.
                index = dict[str, list[str]]()
                for header in self.names:
                    index.setdefault(key(header), []).append(header)
                self._indexes[key] = index
            if found := self._indexes[key].get(key(name)):
                return found
        return []

    def find(self, name: str, asked_by: str) -> str:
        found = self.matches(name)
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(f"{name!r} ({asked_by}) could be any of the columns {listed(found)}.")
        folded = {match_key(header): header for header in self.names}
        nearest = [
            folded[key] for key in difflib.get_close_matches(match_key(name), folded, cutoff=0.5)
        ]
        hint = (
            f"Nearest names: {listed(nearest)}." if nearest else f"There are: {listed(self.names)}."
        )
        raise InputError(f"There is no column {name!r} ({asked_by}). {hint}")

    def find_inputs(self, names: Sequence[str]) -> list[str]:
        """Those of a model, all of which must be there."""
        if len(missing := [name for name in names if not self.matches(name)]) > 1:
            raise InputError(f"The model needs the columns {listed(missing)}, which are missing.")
        return [self.find(name, "an input of the model") for name in names]


def name_stem(name: str) -> str:
    """What the numbered channels of one instrument, such as wavelengths, have in common."""
    return re.sub(r"[\d.,]+", "", name).casefold()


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
    return {word.removesuffix("s") for word in re.findall(r"[^\W\d_]+", match_key(spaced))}
