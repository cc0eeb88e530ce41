from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from isotropy_icl.language import pretrained, prompts
from isotropy_icl.language.prompts import Encoder

WORDS = {label: [label * (i + 1) + "z" for i in range(13)] for label in "abcdefg"}
COUNTS = (12, 9, 6, 4, 2, 1, 1)


def sample(rng, n_queries=10):
    return prompts.sample_context(WORDS, COUNTS, 5, n_queries, "->", rng)


@given(st.integers(0, 10_000))
def test_a_context_follows_the_pattern_and_hides_its_queries(seed):
    context, labels = sample(np.random.default_rng(seed)), list(WORDS)
    pairs = [line.split(" -> ") for line in context.text.splitlines()]
    shown = dict(pairs)
    assert len(shown) == sum(COUNTS)
    assert all(word in WORDS[label] for word, label in pairs)
    assert tuple(Counter(shown.values())[labels[k]] for k in context.order) == COUNTS
    for query, answer in zip(context.queries, context.answers, strict=True):
        word = query.removesuffix(" ->")
        assert word in WORDS[labels[answer]]
        assert word not in shown
        assert answer in context.order[2:]


def test_counts_positions_and_queries_are_uniformly_random():
    rng = np.random.default_rng(0)
    contexts = [sample(rng, n_queries=1) for _ in range(1500)]
    largest = np.bincount([each.order[0] for each in contexts])
    asked = np.bincount([each.order.index(each.answers[0]) for each in contexts])[2:]
    last = np.bincount([each.order.index("abcdefg".index(each.text[-2])) for each in contexts])
    assert stats.chisquare(largest).pvalue > 1e-3
    assert stats.chisquare(asked).pvalue > 1e-3
    assert stats.chisquare(last, 1500 * np.array(COUNTS) / sum(COUNTS)).pvalue > 1e-3


def test_the_longest_prompt_bounds_sampled_ones_closely(tiny):
    tokenizer, rng = pretrained.load_tokenizer(tiny()), np.random.default_rng(0)
    (bound,) = prompts.longest_prompts(WORDS, [COUNTS], "->", Encoder(tokenizer, False))
    contexts = [sample(rng) for _ in range(200)]
    longest = max(len(tokenizer.encode(each.text + each.queries[0])) for each in contexts)
    assert longest <= bound < 1.3 * longest


@given(st.text(), st.text(), st.sampled_from(["", " ", "\n", ": "]))
def test_a_template_keeps_a_users_text_as_it_is(word, label, gap):
    layout = f"<{{text}}>{gap}{{label}}!"
    assert prompts.demonstration(word, label, layout) == f"<{word}>{gap}{label}!\n"
    assert not prompts.query_text(word, layout).endswith(" ")


def test_the_longest_prompt_counts_the_instruction(tiny):
    tokenizer = pretrained.load_tokenizer(tiny())
    arguments, instruction = (WORDS, [COUNTS], "->", Encoder(tokenizer, False)), "Sort these. " * 9
    added = np.subtract(
        prompts.longest_prompts(*arguments, instruction), prompts.longest_prompts(*arguments)
    )
    assert added == pytest.approx(len(tokenizer.encode(instruction)), abs=3)
