import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import isotropy_icl as icl
from isotropy_icl.tasks.episodes import distinct_draws, draw_episodes


@given(
    st.lists(st.tuples(st.floats(0, 50), st.integers(0, 4)), min_size=2, max_size=6).filter(
        lambda classes: any(count for _, count in classes)
    ),
    st.integers(0, 5),
    st.integers(0, 2**40),
)
def test_tasks_have_the_spectrum_and_counts_asked_for(classes, extra_dim, seed):
    spectrum, counts = zip(*classes, strict=True)
    dim = len(classes) + extra_dim
    tasks = icl.sample_tasks(spectrum, counts, dim, 3, seed=seed, dtype=torch.float64)
    assert tasks.inputs.shape == (3, sum(counts), dim)
    for centers, labels in zip(tasks.centers, tasks.labels, strict=True):
        found = np.linalg.svd(centers, compute_uv=False)
        np.testing.assert_allclose(found, sorted(spectrum, reverse=True), atol=1e-10)
        assert tuple(np.bincount(labels, minlength=len(classes))) == counts


@pytest.mark.parametrize("shuffle", [False, True])
def test_inputs_are_centres_plus_standard_noise(shuffle):
    tasks = icl.sample_tasks([30, 20, 10], [3, 1, 2], 4, 2000, None, shuffle_classes=shuffle)
    task = torch.arange(len(tasks))
    in_context = tasks.inputs - tasks.centers[task[:, None], tasks.labels]
    in_query = tasks.query - tasks.centers[task, tasks.query_label]
    for noise in (in_context, in_query):
        assert stats.kstest(noise.flatten(), "norm").pvalue > 1e-3


def test_shuffling_moves_the_query_with_its_count():
    tasks = icl.sample_tasks([3, 2, 1], [5, 2, 1], 3, 900, query_class=[1, 2], shuffle_classes=True)
    own_count = (tasks.labels == tasks.query_label[:, None]).sum(dim=1)
    assert set(own_count.tolist()) == {1, 2}
    assert stats.chisquare(tasks.query_label.bincount()).pvalue > 1e-3


def test_seed_alone_decides_the_tasks():
    def draw(seed):
        return icl.sample_tasks([2, 1], [1, 1], 3, 4, seed=seed).inputs

    state = torch.get_rng_state()
    assert torch.equal(draw(1), draw(1))
    assert not torch.equal(draw(1), draw(1 + 2**32))
    assert torch.equal(state, torch.get_rng_state())


def test_signal_vectors_divide_by_the_prompt_length():
    tasks = icl.sample_tasks([3, 2, 1], [3, 0, 1], 4, 5)
    signals = tasks.signal_vectors()
    torch.testing.assert_close(signals[:, 0], tasks.inputs[:, :3].sum(dim=1) / 4)
    assert not signals[:, 1].any()


@pytest.mark.parametrize("function", [icl.sample_tasks, icl.error_rate])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dim": 2}, "dim is 2 but there are 3 classes"),
        ({"spectrum": [3, -2, 1]}, r"spectrum\[1\] is -2.*non-negative"),
        ({"spectrum": [3, 2, float("nan")]}, r"spectrum\[2\] is nan.*finite"),
        ({"spectrum": "3,2,1"}, "spectrum is '3,2,1'"),
        ({"spectrum": [[3, 2], [1]]}, "real numbers"),
        ({"counts": [1, 1]}, "each of the 3 classes, but has 2"),
        ({"counts": [1, 1.5, 1]}, r"counts\[1\] is 1.5.*whole"),
        ({"counts": [1, -1, 1]}, r"counts\[1\] is -1"),
        ({"counts": [0, 0, 0]}, "at least one example"),
        ({"query_class": 3}, "query_class.*from 0 to 2, not 3"),
        ({"n_tasks": 0}, "n_tasks.*not 0"),
        ({"seed": -1}, "seed.*not -1"),
        ({"device": "tpu"}, "'tpu'.*auto, cpu, cuda"),
        ({"device": "cuda:99"}, "'cuda:99' was asked for"),
    ],
)
def test_bad_input_is_named(function, change, message):
    with pytest.raises(icl.InputError, match=message):
        function(**{"spectrum": [3, 2, 1], "counts": [1, 1, 1], "dim": 4, **change})


@pytest.mark.parametrize("change", [{"n_tasks": 10**13}, {"counts": [10**13, 1]}, {"dim": 10**13}])
def test_a_request_beyond_memory_is_refused(change):
    with pytest.raises(icl.InputError, match="GB is free"):
        icl.sample_tasks(**{"spectrum": [2, 1], "counts": [1, 1], "dim": 4, **change})


@pytest.mark.cuda
def test_tasks_on_cuda():
    tasks = icl.sample_tasks([3, 2, 1], [2, 1, 1], 5, 10, shuffle_classes=True, device="cuda")
    assert all(field.is_cuda for field in vars(tasks).values())
    found = torch.linalg.svdvals(tasks.centers.cpu())
    torch.testing.assert_close(found, torch.tensor([3.0, 2, 1]).expand(10, 3), atol=1e-4, rtol=0)


def test_every_ordered_draw_is_equally_likely():
    drawn = distinct_draws(np.full(12_000, 5), 3, np.random.default_rng(0))
    kinds, seen = np.unique(drawn, axis=0, return_counts=True)
    assert len(kinds) == 5 * 4 * 3
    assert stats.chisquare(seen).pvalue > 1e-3


@given(
    st.lists(st.sampled_from([0, 1, 4, 120]), min_size=2, max_size=4).filter(any),
    st.integers(0, 99),
)
def test_an_episode_has_its_counts_and_repeats_no_row(counts, seed):
    rng = np.random.default_rng(seed)
    sizes = max(counts) + rng.integers(1, 4, size=5)
    y, asked = np.repeat(np.arange(5), sizes), rng.integers(len(counts), size=20)
    dealt = distinct_draws(np.full(20, 5), len(counts), rng)
    episodes = draw_episodes(sizes, np.array(counts), dealt, asked, rng)
    places = np.repeat(np.arange(len(counts)), counts)
    for rows, query, own in zip(
        episodes.examples, episodes.query, episodes.query_label, strict=True
    ):
        assert len({*rows, query}) == sum(counts) + 1
        dealt = {*zip(places, y[rows], strict=True), (own, y[query])}
        assert len(dealt) == len(dict(dealt)) == len({label for _, label in dealt})
