"""Three cures for a model's leaning towards some labels.

Each gives one finite offset for each label. Add the offsets to the labels' log-probabilities, and
answer with the label that then scores highest.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax, logsumexp

from isotropy_icl._checks import Array

#: The logarithm of the smallest float64, roughly. It stands in for that of a probability of zero.
LOWEST_SCORE = -745.0


def log_count_offsets(counts: ArrayLike) -> Array:
    """Divide each label's probability by its number of examples.

    :param counts: ``[label]``. A label without an example is treated as if it had one.
    :returns: ``[label]`` offsets, to add to the log-probabilities.
    """
    return -np.log(np.maximum(counts, 1.0))


def contextual_offsets(content_free_scores: ArrayLike) -> Array:
    """Divide each label's probability by the one that it gets for texts that say nothing.

    As in the code of Zhao et al. (2021), the probabilities are averaged over the texts first, and
    only then made to sum to one over the labels.

    :param content_free_scores: ``[text, label]`` log-probabilities, for texts such as "N/A".
    :returns: ``[label]`` offsets, to add to the log-probabilities.
    """
    log_totals = logsumexp(_finite(content_free_scores), axis=0)
    return -log_softmax(log_totals)


def batch_offsets(scores: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """Subtract each label's mean score over unlabelled queries, after Zhou et al. (2023).

    :param scores: ``[query, label]`` log-probabilities.
    :param weights: ``[query]``, each query's weight in the mean. By default they are equal.
    :returns: ``[label]`` offsets, to add to the log-probabilities.
    """
    finite = _finite(scores)
    shares = np.ones(len(finite)) if weights is None else np.asarray(weights)
    return -(shares / shares.sum()) @ finite


def _finite(scores: ArrayLike) -> Array:
    values = np.asarray(scores, dtype=float)
    is_impossible = values == -np.inf
    return np.where(is_impossible, LOWEST_SCORE, values) if is_impossible.any() else values
