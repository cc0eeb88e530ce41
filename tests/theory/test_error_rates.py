import numpy as np
import pytest
import torch
from scipy import stats

import isotropy_icl as icl

N = 60_000


def assert_same_rate(rate, outcomes):
    pooled = (rate.value + outcomes.mean()) / 2
    spread = np.sqrt(pooled * (1 - pooled) * (1 / rate.n_tasks + 1 / len(outcomes)))
    assert abs(rate.value - outcomes.mean()) <= 4.5 * spread


def assert_near(rate, exact):
    assert abs(rate.value - exact) <= 4.5 * np.sqrt(exact * (1 - exact) / rate.n_tasks)


def make_weight(kind, dim):
    random = np.random.default_rng(1).normal(size=(dim, dim))
    return {
        "identity": None,
        "general": np.eye(dim) + 0.4 * random,
        "skew": np.eye(dim) + 0.5 * (random - random.T),
        "rank one": np.diag(np.eye(dim)[0]),
    }[kind]


@pytest.mark.parametrize("kind", ["identity", "general", "skew", "rank one"])
@pytest.mark.parametrize(
    ("spectrum", "counts", "dim", "query_class", "normalize"),
    [
        ([6, 3, 2, 1], [5, 2, 1, 3], 12, 1, False),
        ([5, 2, 0], [1, 0, 4], 3, 0, False),
        ([4, 4, 1], [0, 2, 3], 4, 0, False),
        ([3, 1], [2, 1], 2, None, False),
        ([6, 3, 2, 1], [6, 2, 1, 0], 7, [1, 2], True),
    ],
)
def test_agrees_with_literal_definition_1(kind, spectrum, counts, dim, query_class, normalize):
    weight = make_weight(kind, dim)
    error = icl.error_rate(
        spectrum, counts, dim, query_class, weight, 4 * N, normalize_counts=normalize
    )
    tasks = icl.sample_tasks(spectrum, counts, dim, N, query_class, seed=1)
    logits = icl.linear_attention(tasks, weight).numpy()
    logits /= np.maximum(counts, 1) if normalize else 1
    truth, answer = tasks.query_label.numpy(), logits.argmax(axis=1)
    assert_same_rate(error, answer != truth)
    for k in range(len(counts)):
        assert_same_rate(error.pairwise[k], logits[:, k] > logits[np.arange(N), truth])
        assert_same_rate(error.mistaken_for[k], (answer == k) & (truth != k))


def test_rank_one_without_noise_has_closed_forms():
    spectrum = icl.flat_spectrum(6, 1, 10.0)
    assert_near(icl.error_rate(spectrum, [1] * 6, 9, noise=0), 1 - 2 / 6 * (1 - 2.0**-6))
    skewed = icl.error_rate(spectrum, [2, 7, 1, 1, 1, 1], 9, noise=0)
    assert_near(skewed.pairwise[1], np.arccos(2 / np.hypot(2, 7)) / np.pi)


def test_isotropic_limit_of_long_prompts():
    error = icl.error_rate([2, 2, 2], [10**9, 3 * 10**9, 10**9], 10**4)
    assert_near(error.pairwise[1], stats.norm.cdf(-2 / np.sqrt(10)))


@pytest.mark.parametrize(
    "change",
    [{"weight": np.zeros((5, 5))}, {"spectrum": [0] * 4}, {"spectrum": [0] * 4, "noise": 0}],
)
def test_no_information_means_chance(change):
    arguments = {"spectrum": [3, 2, 2, 1], "counts": [2] * 4, "dim": 5, **change}
    assert_near(icl.error_rate(**arguments), 0.75)


def test_extreme_scales_change_nothing():
    spectrum, weight = np.array([6.0, 2, 1]), make_weight("general", 5)
    plain = icl.error_rate(spectrum, [2, 3, 1], 5, weight=weight)
    scaled = icl.error_rate(
        spectrum * 2.0**45, [2, 3, 1], 5, weight=weight / 2.0**200, noise=2.0**45
    )
    assert scaled == plain


def test_no_errors_seen_still_gives_an_interval():
    error = icl.error_rate([100, 100], [5, 5], 2, n_tasks=1000)
    assert (error.value, error.low) == (0, 0)
    assert error.high == pytest.approx(1 - 0.025 ** (1 / 1000))


def test_the_interval_matches_scipy():
    error = icl.error_rate([2, 1], [1, 1], 3, n_tasks=50)
    expected = stats.binomtest(round(50 * error.value), 50).proportion_ci()
    assert (error.low, error.high) == pytest.approx(expected)


def test_seeded():
    first, again, other = (icl.error_rate([2, 1], [1, 1], 3, seed=seed) for seed in (4, 4, 5))
    assert first == again != other


def test_memory_does_not_grow_with_the_number_of_tasks():
    def peak(n_tasks):
        with torch.profiler.profile(profile_memory=True) as profile:
            icl.error_rate([3, 2, 1], [1, 1, 1], 4, n_tasks=n_tasks)
        return np.cumsum([event.self_cpu_memory_usage for event in profile.events()]).max()

    assert 0 < peak(10**6) < peak(10**5) + 2e6  # one float a task would add 3.6e6 bytes


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["identity", "general"])
def test_cuda_agrees_with_definition_1(kind):
    weight = make_weight(kind, 6)
    error = icl.error_rate([4, 2, 1], [1, 3, 2], 6, weight=weight, device="cuda")
    tasks = icl.sample_tasks([4, 2, 1], [1, 3, 2], 6, N)
    assert_same_rate(error, icl.linear_attention(tasks, weight).argmax(dim=1).numpy() != 0)


@pytest.mark.parametrize("weight", [None, 0.3 * np.eye(6)], ids=["no weight", "scaled identity"])
@pytest.mark.parametrize(
    ("length", "noise", "rival"), [(4, 0, 10**7), (4, 0, 10**15), (1e8, 1, 10**7)]
)
def test_orthogonal_centres_beat_any_number_of_rivals(length, noise, rival, weight):
    error = icl.error_rate([length] * 3, [1, rival, 1], 6, weight=weight, noise=noise, n_tasks=9000)
    assert error.value == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({"normalize_counts": bad}, "must be True or False") for bad in ("false", None, 2)),
        ({"weight": torch.eye(3)}, r"\(3, 3\), but must be \(4, 4\)"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(icl.InputError, match=message):
        icl.error_rate([2, 1], [1, 1], 4, **change)
