"""A positive control for appendix J.2: linear attention on a language model's own class centres."""

from collections.abc import Sequence

import numpy as np

from isotropy_icl._checks import Array
from isotropy_icl.language.geometry import Subsets

# Drawing costs more than classifying, so this many neighbouring subsets overlap in their draws.
_SHARING = 25


def attention_accuracy(
    gram: Array,
    subsets: Subsets,
    counts: Sequence[int],
    n_minority: int,
    noise: float,
    n_prompts: int,
    seed: int,
) -> Array:
    """Each subset's accuracy with W = I, on prompts dealt and queried as in appendix J.2.

    A word is its class's centre, less the subset's mean, plus Gaussian noise in as many dimensions
    as there are classes. ``noise`` is in units of a centre's typical length.
    """
    rng, size = np.random.default_rng(seed), len(counts)
    starts = np.arange(len(subsets)) * n_prompts // _SHARING
    n_draws = starts[-1] + n_prompts
    order = rng.permuted(np.tile(np.arange(size), (n_draws, 1)), axis=1)
    examples = np.take(counts, order.argsort(axis=1)).astype(np.float64)  # [prompt, class]
    answers = order[np.arange(n_draws), rng.integers(size - n_minority, size, n_draws)]
    query_noise, sum_noise = noise * rng.normal(size=(2, n_draws, size))
    sum_noise *= np.sqrt(examples)

    centring = np.eye(size) - 1 / size
    blocks = gram[subsets[:, :, None], subsets[:, None, :]] / np.diag(gram).mean()
    squares, axes = np.linalg.eigh(centring @ blocks @ centring)
    roots = axes * np.sqrt(squares.clip(min=0))[:, None] @ axes.transpose(0, 2, 1)
    accuracies = []
    for centres, start in zip(roots, starts, strict=True):
        own = slice(start, start + n_prompts)
        query = centres.take(answers[own], axis=0) + query_noise[own]
        length = np.sqrt(np.einsum("pd,pd->p", query, query))[:, None]
        # Of the noise in a class's summed examples, only the part along the query matters.
        logits = examples[own] * (query @ centres.T) + sum_noise[own] * length
        accuracies.append(np.mean(logits.argmax(axis=1) == answers[own]))
    return np.array(accuracies)
