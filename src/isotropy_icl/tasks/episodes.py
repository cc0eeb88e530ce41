"""Few-shot episodes from a labelled data set, as row numbers."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from isotropy_icl._devices import require_memory
from isotropy_icl.tasks.batch import Tasks

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Episodes:
    """Examples are grouped by class, and a class is named by its place in ``counts``."""

    counts: Indices
    examples: Indices  # [task, example]
    query: Indices  # [task]
    query_label: Indices  # [task]

    def tasks(self, x: NDArray[np.floating], n_tasks: int) -> Tasks:
        """The first episodes, filled in with the rows of ``x``."""
        examples = self.examples[:n_tasks]
        require_memory(2.5 * examples.size * x[0].nbytes, f"Making n_tasks={n_tasks} episodes")
        labels = np.tile(np.repeat(np.arange(len(self.counts)), self.counts), (n_tasks, 1))
        query, query_label = x[self.query[:n_tasks]], self.query_label[:n_tasks]
        return Tasks(x[examples], labels, query, query_label, n_classes=len(self.counts))


def draw_episodes(
    members: list[Indices], counts: Indices, query_label: Indices, rng: np.random.Generator
) -> Episodes:
    """Deal ``counts`` to classes at random, and draw their rows without replacement.

    ``members`` lists each class's rows, and ``query_label`` has an entry for each episode.
    """
    n_tasks = len(query_label)
    require_memory(24 * n_tasks * int(counts.sum() + len(counts)), f"Drawing n_tasks={n_tasks}")
    sizes = np.array([len(rows) for rows in members])
    pool, starts = np.concatenate(members), sizes.cumsum() - sizes
    dealt = distinct_draws(np.full(n_tasks, len(members)), len(counts), rng)
    examples, query = [], np.empty(n_tasks, np.int64)
    for place, (count, classes) in enumerate(zip(counts, dealt.T, strict=True)):
        asked = query_label == place
        draws = distinct_draws(sizes[classes], count + asked.any(), rng)
        rows = pool[starts[classes, None] + draws]
        examples.append(rows[:, :count])
        query[asked] = rows[asked, count:].ravel()
    return Episodes(counts, np.concatenate(examples, axis=1), query, query_label)


def distinct_draws(sizes: Indices, count: int, rng: np.random.Generator) -> Indices:
    """``[len(sizes), count]``: different numbers below each size, in a random order.

    This is Floyd's algorithm, whose cost does not depend on the sizes.
    """
    drawn = np.empty((count, len(sizes)), np.int64)
    for step in range(count):
        top = sizes - count + step
        pick = rng.integers(top + 1)
        drawn[step] = np.where((drawn[:step] == pick).any(axis=0), top, pick)
    return rng.permuted(drawn.T, axis=1)
