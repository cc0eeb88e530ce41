"""The three rules that are compared. Each needs only the class means of a prompt."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from isotropy_icl._checks import Array
from isotropy_icl.diagnosis.geometry import blocks
from isotropy_icl.diagnosis.inputs import Rows
from isotropy_icl.stats import Estimate
from isotropy_icl.tasks.episodes import Episodes, Indices

RULES = ("linear_attention", "count_normalized", "nearest_mean")

# A block of episodes holds about this many numbers.
IN_CACHE = 2**17


def mistakes(
    means: Array, counts: Indices, query: Rows, query_label: Indices, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """``[task, rule]``, from ``means`` of shape ``[task, class, dim]``. Ties fall at random."""
    products = np.where(counts > 0, np.einsum("tkd,td->tk", means, query), 0)
    offsets = means - query[:, None]
    distances = np.where(counts > 0, np.einsum("tkd,tkd->tk", offsets, offsets), np.inf)
    logits = np.stack([counts * products, products, -distances], axis=1)
    tickets = np.where(logits == logits.max(axis=2, keepdims=True), rng.random(logits.shape), -1)
    return tickets.argmax(axis=2) != query_label[:, None]


def measured_errors(x: Rows, episodes: Episodes, rng: np.random.Generator) -> Estimate:
    """Each rule's error. Episodes that ask about the same row are not counted as independent."""
    counts, wrong = episodes.counts, []
    for part in blocks(len(episodes.query), len(counts) * x.shape[1] + counts.sum(), IN_CACHE):
        examples = episodes.examples[part]
        # A sparse product adds up each class without gathering its examples first.
        ends = np.append(0, np.tile(counts, len(examples)).cumsum())
        ones = np.ones(examples.size, x.dtype)
        sums = csr_array((ones, examples.ravel(), ends), shape=(len(ends) - 1, len(x))) @ x
        means = sums.reshape(len(examples), len(counts), -1) / np.maximum(counts, 1)[:, None]
        query = x[episodes.query[part]]
        wrong.append(mistakes(means, counts, query, episodes.query_label[part], rng))
    _, group, sizes = np.unique(episodes.query, return_inverse=True, return_counts=True)
    hits = [np.bincount(group, column) for column in np.concatenate(wrong).T]
    return Estimate.share(np.stack(hits, axis=1), sizes[:, None])
