import numpy as np
import pytest

import isotropy_icl as icl
from isotropy_icl.chapter.claims import Claim, judge
from isotropy_icl.stats import Check, falls


@pytest.mark.parametrize(
    ("stated", "corrected", "verdict"),
    [
        (Check(True), None, "holds"),
        (Check(True), Check(False), "holds"),
        (Check(False), None, "does not hold"),
        (Check(False), Check(True), "holds with a correction"),
        (Check(np.False_), Check(np.True_), "holds with a correction"),
        (Check(False), Check(False), "does not hold"),
        (Check(False), Check(None), "inconclusive"),
        (Check(None), Check(True), "inconclusive"),
        (None, None, "not tested"),
    ],
)
def test_verdicts(stated, corrected, verdict):
    assert judge(stated, corrected) == verdict


def test_a_verdict_flips_with_its_evidence():
    def verdict(**options):
        spectra = [icl.spiked_spectrum(5, rank, 120) for rank in options.pop("ranks", (1, 2, 5))]
        return judge(falls([icl.error_rate(s, [3] * 5, 20, **options) for s in spectra]))

    assert verdict() == "holds"
    assert verdict(ranks=(5, 2, 1)) == "does not hold"
    assert verdict(n_tasks=5) == "inconclusive"


@pytest.mark.parametrize(
    ("reference", "item"),
    [("Theorem 21(3)", "Theorem 21"), ("Table 1, row 2", "Table 1"), ("Section 2.1", None)],
)
def test_a_reference_names_its_item(reference, item):
    assert Claim("name", reference, "", "", "holds").item == item
