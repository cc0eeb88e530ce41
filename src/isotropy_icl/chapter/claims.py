"""A claim: what the paper says, what was measured, and the verdict that follows."""

import re
from dataclasses import dataclass
from enum import StrEnum

from isotropy_icl.stats import Check

ITEM_NAME = r"(?:Definition|Assumption|Theorem|Lemma|Proposition|Remark|Table|Figure) \d+"

# The reference of a claim that is the book's own.
OURS = "This book"


class Verdict(StrEnum):
    HOLDS = "holds"
    CORRECTED = "holds with a correction"
    FAILS = "does not hold"
    INCONCLUSIVE = "inconclusive"
    NOT_TESTED = "not tested"


def judge(
    as_stated: Check | None, as_corrected: Check | None = None, control: Check | None = None
) -> Verdict:
    """A correction counts only once the statement itself has been refuted.

    A pass counts only if the same check does not also pass the ``control``, which is wrong.
    """
    if as_stated is None:
        return Verdict.NOT_TESTED
    if as_stated.passed is False and as_corrected is not None:
        passed, success = as_corrected.passed, Verdict.CORRECTED
    else:
        passed, success = as_stated.passed, Verdict.HOLDS
    if passed is None or (passed and control is not None and control.passed):
        return Verdict.INCONCLUSIVE
    return success if passed else Verdict.FAILS


@dataclass(frozen=True)
class Claim:
    name: str
    reference: str
    statement: str
    evidence: str
    verdict: str
    correction: str | None = None
    decided_by: str | None = None
    control: str | None = None
    control_passed: bool | None = None
    slip: bool = False
    control_found: str | None = None

    @property
    def item(self) -> str | None:
        """The numbered item that the reference starts with: ``Theorem 21`` in ``Theorem 21(3)``."""
        start = re.match(ITEM_NAME, self.reference)
        return start[0] if start else None

    @property
    def is_ours(self) -> bool:
        """The book letters its own theorems, where the paper numbers them."""
        return bool(re.match(rf"{OURS}|Theorem [A-Z]\b", self.reference))

    def details(self) -> str:
        """All that bears on the statement, as paragraphs of Markdown."""
        outcome = {False: "fails", None: "does not pass", True: "passes too, so the test is void"}
        found = self.control_found or "the test is the same"
        paragraphs = [
            self.correction and f"*Correction.* {self.correction}",
            f"{self.decided_by or ''} {self.evidence}".strip(),
            self.control
            and f"*Control.* With {self.control}, {found}, which {outcome[self.control_passed]}.",
        ]
        return "\n\n".join(filter(None, paragraphs))
