import numpy as np
import pytest

from isotropy_icl.language import control, geometry

CENTRES = np.random.default_rng(0).normal(size=(6, 4)) * [3, 1, 1, 0.5]
GRAM = geometry.gram_matrix(CENTRES)


@pytest.mark.parametrize(("counts", "noise"), [([3, 3, 3, 3], 0.6), ([6, 3, 2, 1], 0.3)])
def test_it_is_linear_attention_on_explicit_examples(counts, noise):
    subset, n, rng = [0, 2, 3, 5], 20_000, np.random.default_rng(1)
    centres = (CENTRES[subset] - CENTRES[subset].mean(axis=0)) / np.sqrt(np.diag(GRAM).mean())
    order = rng.random((n, 4)).argsort(axis=1)
    labels, answers = order.repeat(counts, axis=1), order[np.arange(n), rng.integers(2, 4, n)]
    examples = centres[labels] + noise * rng.normal(size=(n, 12, 4))
    queries = centres[answers] + noise * rng.normal(size=(n, 4))
    logits = np.einsum("pek,ped,pd->pk", np.eye(4)[labels], examples, queries)
    (found,) = control.attention_accuracy(GRAM, np.array([subset]), counts, 2, noise, n, seed=0)
    assert 0.3 < found < 0.9
    assert found == pytest.approx(np.mean(logits.argmax(axis=1) == answers), abs=0.018)
