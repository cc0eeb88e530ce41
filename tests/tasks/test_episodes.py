import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from isotropy_icl.tasks.episodes import distinct_draws, draw_episodes


def test_every_ordered_draw_is_equally_likely():
    drawn = distinct_draws(np.full(12_000, 5), 3, np.random.default_rng(0))
    kinds, seen = np.unique(drawn, axis=0, return_counts=True)
    assert len(kinds) == 5 * 4 * 3
    assert chisquare(seen).pvalue > 1e-3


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
