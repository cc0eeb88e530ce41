"""Theorems A and D on random problems, where the chapters show a few chosen ones."""

import numpy as np
import pytest

import isotropy_icl as icl


def random_spectrum(random):
    """Its last value is 0, so it has a floor."""
    return np.append(random.lognormal(size=random.integers(2, 6)), 0)


@pytest.mark.parametrize("seed", range(5))
def test_no_weight_or_prompt_beats_a_quarter_of_the_floor(seed):
    random = np.random.default_rng(seed)
    spectrum = 100 * random_spectrum(random)
    counts = 1000 * random.integers(1, 4, len(spectrum))
    weight = np.eye(8) + random.uniform(0, 0.5) * random.normal(size=(8, 8))
    floor = icl.error_rate(spectrum, counts, 8, n_tasks=20_000, noise=0).pairwise[1]
    error = icl.error_rate(spectrum, counts, 8, 0, weight, 20_000, seed=1).pairwise[1]
    assert error.low > floor.high / 4 and floor.low > 0


@pytest.mark.parametrize("seed", range(5))
def test_the_floor_falls_exponentially_in_the_stable_rank(seed):
    spectrum = np.random.default_rng(seed).uniform(size=30) ** (seed + 1)
    floor = icl.pairwise_error(spectrum, 1, 1, 30, noise=0, tolerance=0.3)
    assert 0 < floor.high < (2 - 1 / 30) ** (-icl.stable_rank(spectrum) / 2)
