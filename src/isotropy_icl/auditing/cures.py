"""The cures that add an offset to each label's log-probability, and so share one pass."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from isotropy_icl._checks import Array

Classes = NDArray[np.int64]

CONTENT_FREE = ("N/A", "[MASK]", "")  # the three of Zhao et al. (2021)
_FOLDS = 10


class Scored(NamedTuple):
    """One prompt's log-probabilities of the labels. Every class needs two queries or more."""

    scores: Array  # [text, label]: the queries, and then the content-free texts
    answers: Classes  # [query]
    counts: Classes  # [label]: the prompt's examples

    def offsets(self, mix: Array, fitted_on: NDArray[np.bool_] | bool = True) -> dict[str, Array]:
        """Each cure's offsets. ``batch`` takes the classes to come in the proportions ``mix``."""
        asked, free = np.split(self.scores, [len(self.answers)])
        means = [asked[fitted_on & (self.answers == k)].mean(axis=0) for k in range(len(mix))]
        return {
            "none": np.zeros(len(mix)),
            "log_count": -np.log(self.counts),
            "contextual": -np.log(softmax(free, axis=1).mean(axis=0)),
            "batch": -mix @ means,
        }

    def choices(self, mix: Array) -> dict[str, Classes]:
        """Each cure's answer to each query, from offsets that were fitted without that query."""
        # Every fold draws on the classes alike, or the rest would betray what was left out.
        members = self.answers[:, None] == np.arange(len(mix))
        folds, chosen = members.cumsum(axis=0)[members] % _FOLDS, dict[str, Classes]()
        for fold in np.unique(folds):
            (held,) = np.nonzero(folds == fold)
            for cure, offsets in self.offsets(mix, folds != fold).items():
                own = chosen.setdefault(cure, np.empty_like(self.answers))
                own[held] = (self.scores[held] + offsets).argmax(axis=1)
        return chosen
