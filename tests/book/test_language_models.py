"""What no build shows: the paper's cards once its models have run, and the control's algebra."""

import numpy as np
import pytest
from rehearsal import rehearse, source_of

from isotropy_icl.experiments.llm import PROFILES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def page():
    """The chapter's first half, with a recorded model in the place of the paper's."""
    source = source_of("language_models").partition("# %% [markdown]\n# The paper's test asks")[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(PROFILES, "paper", PROFILES["paper"].model_copy(update={"models": (MODEL,)}))
        return rehearse(source, device="cpu", model=MODEL, n_subsets=150)


def test_the_papers_tables_are_judged_when_its_models_have_records(page):
    assert page.verdicts == {"table-2": "holds", "table-3": "inconclusive"}


def test_the_controls_centres_have_the_recorded_stable_ranks(page):
    centres = page.names["centres_of"](MODEL)
    ranks = (centres**2).sum(axis=(1, 2)) / np.linalg.norm(centres, 2, axis=(1, 2)) ** 2
    recorded = page.names["run"].table.query("pattern == 1")["stable_rank"]
    np.testing.assert_allclose(ranks, recorded, atol=1e-5)


def test_the_control_is_linear_attention_on_explicit_examples(page):
    n, noise, rng = 20_000, 0.3, np.random.default_rng(1)
    centres, counts = page.names["centres_of"](MODEL)[0], PROFILES["paper"].patterns[2]
    order = rng.random((n, 7)).argsort(axis=1)
    labels, answers = order.repeat(counts, axis=1), order[np.arange(n), rng.integers(2, 7, n)]
    examples = centres[labels] + noise * rng.normal(size=(n, 35, 7))
    queries = centres[answers] + noise * rng.normal(size=(n, 7))
    logits = np.einsum("pek,pe->pk", np.eye(7)[labels], np.einsum("ped,pd->pe", examples, queries))
    (found,) = page.names["attention"](centres[None], 3, noise, n, seed=0)
    assert 0.2 < found < 0.9
    assert found == pytest.approx(np.mean(logits.argmax(axis=1) == answers), abs=0.018)
