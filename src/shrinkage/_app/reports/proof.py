"""A certificate in plain words."""

import math

from shrinkage._app.reports.page import Section
from shrinkage._core.base.certificate import Certificate

_NEGLIGIBLE_GAP = 1e-3
_SHARES = {1e-12: "a trillion", 1e-9: "a billion", 1e-6: "a million"}


def _share(gap: float) -> str:
    named = next((name for size, name in _SHARES.items() if gap <= size), None)
    if named:
        return f"one part in {named}"
    return f"one part in {10 ** int(-math.log10(gap)):,}" if gap < 1e-3 else f"{100 * gap:.2g}%"


def proof(certificate: Certificate, subject: str = "The fit") -> Section:
    gap = certificate.gap
    if not certificate.converged:
        verdict = "That is short of the aim, so a better answer may exist."
    elif gap <= _NEGLIGIBLE_GAP:
        verdict = "For any practical purpose, the optimum was reached."
    else:
        verdict = "That is within the aim."
    text = (
        f"{subject} looks for the least total of error and penalty. A second calculation finds a "
        f"floor that no answer of this kind can go below, and this answer is within {_share(gap)} "
        f"of it (a duality gap of {gap:.0e}). {verdict}"
    )
    if certificate.problem != "exact":
        text += f" The problem solved: {certificate.problem}."
    text += " This proves the arithmetic. It does not prove that the method suits the data."
    return Section("Proof of the fit", text)
