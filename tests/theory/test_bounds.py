from math import exp, log, sqrt

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import isotropy_icl as icl

ranks, energies, penalties = st.floats(1, 8), st.floats(1, 1e4), st.floats(0.1, 50)
counts, dims = st.integers(1, 200), st.integers(8, 3000)


@given(ranks, energies, counts, dims, penalties)
def test_theorem_5_as_printed(rank, energy, count, d, xi):
    first = min(d * rank / (xi**2 * 8), sqrt(d) / xi, rank) * rank / 8
    second = min(sqrt(energy / rank) * rank / (xi * 8), sqrt(count * energy**2 / (d * xi**2 * 64)))
    found = icl.theorem5_bound(icl.spiked_spectrum(8, rank, energy), count, d, xi, c=0.3, c_prime=2)
    assert found == pytest.approx(2 * exp(-0.3 * first) + 6 * exp(-0.3 * second))


@given(ranks, energies, counts, counts, dims, penalties)
def test_theorem_6_as_in_appendix_i(rank, energy, own, rival, d, xi):
    psi = own / sqrt(own**2 + rival**2)
    first = min(d * psi * rank / (xi**2 * 8), sqrt(d) / xi, psi * rank) * psi * rank / 8
    second = min(
        sqrt(energy / rank) * psi * rank / (xi * 8),
        own / sqrt(own + rival) * energy / (sqrt(d) * xi * 8),
    )
    spectrum = icl.spiked_spectrum(8, rank, energy)
    found = icl.theorem6_bound(spectrum, own, rival, d, xi, c=0.3, c_prime=2)
    assert found == pytest.approx(2 * exp(-0.3 * first) + 6 * exp(-0.3 * second))


@given(ranks, energies, counts, dims, penalties)
def test_balanced_theorem_6_is_theorem_5_up_to_the_constant(rank, energy, count, d, xi):
    spectrum = icl.spiked_spectrum(8, rank, energy)
    sixth = icl.theorem6_bound(spectrum, count, count, d, xi, c=1, c_prime=1)
    low, high = (icl.theorem5_bound(spectrum, count, d, xi, c=c, c_prime=1) for c in (0.708, 0.499))
    assert low <= sixth <= high


def test_xi_takes_the_larger_branch():
    found = icl.xi(10**4, [1, 10**4], 10, 0.1, constant=2)
    np.testing.assert_allclose(found, [2e4, 2 * log(1e11) ** 2])


def test_empty_classes_are_valid():
    assert icl.psi(0, 0) == 0
    assert icl.theorem6_bound([2, 1], 0, 0, 4, 1, c=1, c_prime=1) == 7


def test_assumptions_flip_at_their_largest_constants():
    def holds(**constants):
        checks = icl.check_assumptions(icl.training_spectrum(10), 20, 100, 0.1, **constants)
        return [checks[number].holds for number in (2, 3, 4)]

    limit = 10 / log(1e7) ** 2
    assert holds(c_s=0.6, c_sigma=4, c_log=limit) == [True] * 3
    assert holds(c_s=0.61, c_sigma=4.1, c_log=1.01 * limit) == [False] * 3


def test_two_classes_never_meet_assumption_4():
    assert icl.check_assumptions([1, 1], 2, 1, 0.1, c_s=1, c_sigma=1, c_log=1e-9)[4] == (False, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: icl.xi(20, 10, 5, 0.5, constant=1), "1/6, not 0.5"),
        (lambda: icl.margin_moments([2, 1], [1, 1], 2, query_class=1), "both are 1"),
        (lambda: icl.psi(-1, 2), "query_count is -1"),
        (lambda: icl.theorem5_bound([1] * 5, 3, 4, 1, c=1, c_prime=1), "dim is 4.*at least 5"),
        (lambda: icl.theorem5_bound([1] * 5, 3, 9, 0, c=1, c_prime=1), "xi is 0"),
        (lambda: icl.theorem5_bound([1] * 5, 3, 9, 1, c=-1, c_prime=1), "c must.*-1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(icl.InputError, match=message):
        call()


@pytest.mark.parametrize("tilt", [None, 0.5, 3.0])
@pytest.mark.parametrize(
    ("spectrum", "counts", "dim"),
    [([9, 3, 1, 0], [2, 5, 1, 1], 6), ([5, 1], [3, 1], 2), ([1, 1, 1], [1, 0, 4], 8)],
)
def test_moments_match_literal_definition_1(spectrum, counts, dim, tilt):
    weight = tilt and np.eye(dim) + tilt * np.random.default_rng(0).normal(size=(dim, dim))
    logits = icl.linear_attention(icl.sample_tasks(spectrum, counts, dim, 40_000), weight)
    margins = (logits[:, 0] - logits[:, 1]).double().numpy()
    exact = icl.margin_moments(spectrum, counts, dim, weight=weight)
    for sample, expected in [(margins, exact.mean), ((margins - exact.mean) ** 2, exact.variance)]:
        assert abs(sample.mean() - expected) < 4.5 * sample.std() / np.sqrt(len(sample))


@given(st.floats(1, 5), st.floats(1, 1e4), st.integers(0, 20), st.integers(1, 20))
def test_cantelli_bounds_the_pairwise_error(rank, energy, own, rival):
    spectrum, counts = icl.spiked_spectrum(5, rank, energy), [own, rival, 1, 1, 1]
    error = icl.error_rate(spectrum, counts, 8, n_tasks=5000).pairwise[1]
    assert error.low <= icl.margin_moments(spectrum, counts, 8).error_bound <= 1


def test_a_negative_trace_guarantees_nothing():
    assert icl.margin_moments([5, 5], [1, 1], 2, weight=-np.eye(2)).error_bound == 1
