"""A claim's card: its rows, its record for ``claims.json``, and its words."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from html import escape
from typing import NamedTuple, TypedDict

from isotropy_icl.chapter.claims import ITEM_NAME, Verdict, badge, judge, overall
from isotropy_icl.chapter.markup import boxed, plain
from isotropy_icl.errors import InputError
from isotropy_icl.stats import Check

# One check for the whole card, or one for each named row.
Checks = Check | Mapping[str, Check]

_CONTROL_OUTCOMES = {
    False: "That fails the test, as a control should.",
    None: "That is too close to call, so it does not show that the test can fail.",
    True: "That passes too, so the test cannot tell right from wrong.",
}
# A card with rows says once, above them, that a control should fail.
_ROW_CONTROL_OUTCOMES = _CONTROL_OUTCOMES | {False: "That fails."}


class Finding(TypedDict):
    """What ``claims.json`` says of a row, and of a whole card."""

    name: str
    verdict: str
    decided_by: str | None
    control_passed: bool | None
    control_found: str | None


class Claim(Finding):
    """An entry of ``claims.json``."""

    reference: str
    item: str | None
    statement: str
    evidence: str
    correction: str | None
    control: str | None
    slip: bool
    rows: list[Finding]


class Row(NamedTuple):
    """The checks that bear on one model, or on one part of a claim."""

    name: str
    stated: Check | None
    corrected: Check | None
    control: Check | None

    @property
    def verdict(self) -> Verdict:
        return judge(self.stated, self.corrected, self.control)

    def finding(self) -> Finding:
        control = self.control
        return {
            "name": self.name,
            "verdict": self.verdict.value,
            "decided_by": _reasons(self.stated, self.corrected) or None,
            "control_passed": None if control is None else control.passed,
            "control_found": None if control is None else control.found,
        }


@dataclass(frozen=True)
class Card:
    """A statement, and all that bears on it. Its texts are Markdown."""

    name: str
    reference: str
    statement: str
    evidence: str
    stated: Checks | None
    correction: str | None
    corrected: Checks | None
    wrong: str | None
    control: Checks | None
    slip: bool

    @property
    def rows(self) -> list[Row]:
        """A card of single checks has one row, with no name."""
        checks = (self.stated, self.corrected, self.control)
        by_row = [each for each in checks if isinstance(each, Mapping)]
        names = list(by_row[0]) if by_row else []
        strays = [name for each in by_row for name in each if name not in names]
        if strays:
            raise InputError(f"The card {self.name} has no row {strays[0]!r}. It has {names}.")
        return [Row(str(name), *(_of(name, each) for each in checks)) for name in names or [""]]

    @property
    def verdict(self) -> Verdict:
        return overall(row.verdict for row in self.rows)

    def record(self) -> Claim:
        """Beside the rows, it repeats the first that has the card's verdict, and names that row."""
        findings = [row.finding() for row in self.rows]
        like_the_card = (finding for finding in findings if finding["verdict"] == self.verdict)
        deciding = next(like_the_card, findings[0])  # none is, if an untested row leaves it open
        decided_by = deciding["decided_by"]
        if decided_by and deciding["name"]:
            decided_by = f"{deciding['name']}: {decided_by}"

        item = re.match(ITEM_NAME, self.reference)  # Theorem 21, in Theorem 21(3)
        return {
            "name": self.name,
            "reference": self.reference,
            "item": item[0] if item else None,
            "statement": self.statement,
            "evidence": self.evidence,
            "verdict": self.verdict.value,
            "correction": self._correction_used,
            "decided_by": decided_by,
            "control": self.wrong,
            "control_passed": deciding["control_passed"],
            "control_found": deciding["control_found"],
            "slip": self.slip,
            "rows": [finding for finding in findings if finding["name"]],
        }

    def for_page(self) -> str:
        heading = f"<strong>{escape(self.reference)}</strong> {badge(self.verdict)}"
        body = self._body(lambda row: f"**{plain(row.name)}** {badge(row.verdict)}")
        classes = f"claim {self.verdict.name.lower()}"
        return boxed(classes, f"{heading} {body}", f"claim-{self.name}")

    def for_notebook(self) -> str:
        body = self._body(lambda row: f"**{plain(row.name)}: {row.verdict}.**")
        quote = f"> **{self.reference}: {self.verdict}.** {body}"
        return quote.replace("\n", "\n> ")

    @property
    def _correction_used(self) -> str | None:
        is_used = any(row.verdict == Verdict.CORRECTED for row in self.rows)
        return self.correction if is_used else None

    def _body(self, heading_of: Callable[[Row], str]) -> str:
        """A check that all rows share is told once, and never inside a row."""
        paragraphs = [self.statement]
        if self._correction_used:
            paragraphs.append(f"*Correction.* {self._correction_used}")

        shared = _reasons(_shared(self.stated), _shared(self.corrected))
        paragraphs.append(f"{shared} {self.evidence}".strip())
        if isinstance(self.control, Mapping):
            paragraphs.append(f"Each row's *control* should fail. It uses {self.wrong}.")

        items = [f"- {heading_of(row)} {self._row_text(row)}" for row in self.rows if row.name]
        paragraphs.append("\n".join(items))
        if isinstance(self.control, Check):
            outcome = _control_text(self.control, _CONTROL_OUTCOMES)
            paragraphs.append(f"*Control.* With {self.wrong}, {outcome}")
        return "\n\n".join(filter(None, paragraphs))

    def _row_text(self, row: Row) -> str:
        sentences = []
        if isinstance(self.stated, Mapping):
            sentences.append(_reasons(row.stated, row.corrected))
        elif isinstance(self.corrected, Mapping) and row.corrected is not None:
            is_needed = row.stated is not None and row.stated.passed is False
            sentences.append(_test_of_correction(row.corrected) if is_needed else "")
        if isinstance(self.control, Mapping) and row.control is not None:
            text = _control_text(row.control, _ROW_CONTROL_OUTCOMES)
            quantity = row.control.quantity
            if row.stated is not None and quantity and quantity == row.stated.quantity:
                text = "that number" + text.removeprefix(quantity)
            sentences.append(f"*In the control,* {text}")
        return "<br>".join(filter(None, sentences))


def _of(name: str, checks: Checks | None) -> Check | None:
    return checks.get(name) if isinstance(checks, Mapping) else checks


def _shared(checks: Checks | None) -> Check | None:
    return checks if isinstance(checks, Check) else None


def _reasons(stated: Check | None, corrected: Check | None) -> str:
    if stated is None:
        return ""
    if stated.passed is not False or corrected is None:
        return _why(stated)
    refutation = f"The original claim fails: {_found(stated)}." if stated.found else stated.why
    return f"{refutation} {_test_of_correction(corrected)}"


def _test_of_correction(corrected: Check) -> str:
    return f"So we test the correction. {_why(corrected)}"


def _why(check: Check) -> str:
    return check.why.replace(check.case, plain(check.case))


def _found(check: Check) -> str:
    return check.reading + plain(check.case)


def _control_text(control: Check, outcomes: Mapping[bool | None, str]) -> str:
    reading = _found(control) or "the test is the same"
    return f"{reading}. {outcomes[control.passed]}"
