"""Few-shot episodes from a labelled data set, as row numbers."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from isotropy_icl._checks import Array, Indices
from isotropy_icl._devices import require_memory
from isotropy_icl.tasks.batch import Tasks


@dataclass(frozen=True, eq=False)
class Episodes:
    """Rows are numbered class by class. An episode's labels are places in ``counts``."""

    sizes: Indices  # [class]: its rows
    counts: Indices  # [place]
    dealt: Indices  # [task, place]: the class there
    examples: Indices  # [task, example], grouped by place
    query: Indices  # [task]
    query_label: Indices  # [task]
    allowance: float = 1.0  # a factor on the rows' variance, for other rows that they depend on

    @classmethod
    def behind(cls, tasks: Tasks) -> "Episodes | None":
        """The rows that tasks share, if any. Of the reader's own, only equal queries show."""
        if "episodes" in vars(tasks):
            return vars(tasks)["episodes"]
        queries = tasks.query.detach().cpu().double().numpy()
        distinct, query = np.unique(queries, axis=0, return_inverse=True)
        if len(distinct) in (1, len(tasks)):  # a single query is fixed, and not sampled
            return None
        zeros, query = np.zeros((len(tasks), 1), np.int64), query.ravel()
        return cls(np.array([len(distinct)]), zeros[0], zeros, zeros[:, :0], query, zeros[:, 0])

    def __getitem__(self, which: Any) -> Self:
        names = "dealt", "examples", "query", "query_label"
        return replace(self, **{name: getattr(self, name)[which] for name in names})

    @property
    def n_queries(self) -> int:
        """The different rows that are asked about."""
        return len(np.unique(self.query))

    def tasks(self, x: NDArray[np.floating]) -> Tasks:
        """The episodes, filled in with the rows of ``x``."""
        n_tasks, n_classes = self.dealt.shape
        require_memory(2.5 * self.examples.size * x[0].nbytes, f"Making {n_tasks=} episodes")
        labels = np.tile(np.repeat(np.arange(n_classes), self.counts), (n_tasks, 1))
        tasks = Tasks(x[self.examples], labels, x[self.query], self.query_label, None, n_classes)
        vars(tasks)["episodes"] = self
        return tasks

    def shared_variance(self, outcomes: NDArray[Any]) -> Array:
        """What shared rows add to the variance of each column's mean, in ``[task, column]``.

        This is the jackknife over each class's rows, in their roles as query and as example. It
        needs no new episodes: those that lack a row show what leaving it out would do (Wager,
        Hastie and Efron, 2014). An episode's covariance with itself is left to the caller.
        """
        n_tasks, pool = len(self.query), self.sizes[self.dealt]
        asked = np.arange(len(self.counts)) == self.query_label[:, None]
        # These weights make a row's sum its effect, less the mean effect in its class.
        others = np.maximum(pool - asked, 1)
        as_example = others / np.maximum(others - self.counts, 1)
        as_query = ((as_example * self.counts + pool) / others)[asked]
        weights = np.column_stack([as_example.repeat(self.counts, axis=1), as_query])
        rows = np.column_stack([self.examples, self.query])
        starts = np.arange(n_tasks + 1) * rows.shape[1]
        uses = csr_array((weights.ravel(), rows.ravel(), starts), (n_tasks, self.sizes.sum()))

        residuals = outcomes - outcomes.mean(axis=0)
        effects = np.split(uses.T @ residuals, self.sizes.cumsum()[:-1])
        jackknife = sum(len(each) * each.var(axis=0) for each in effects)
        totals = as_example * self.counts + asked * as_query[:, None]
        alone = np.einsum("ij,ij->i", weights, weights) - (totals**2 / pool).sum(axis=1)
        chance = alone @ residuals**2  # what independent episodes would give
        # With long prompts the difference is noisy. It then gives way to a generous guess: three
        # times the variance of one answer for each row that can be asked about.
        noise = chance * np.sqrt(2 / self.sizes.sum()) / n_tasks**2
        guess = 3 * outcomes.var(axis=0) / self.sizes[np.unique(self.dealt[asked])].sum()
        shared = np.maximum(jackknife - chance, 0) / n_tasks**2 + noise
        shared *= self.allowance * guess / (guess + noise + 1e-300)
        # Rare hard rows may all be missing from a sample, so allow for one more.
        return shared + (1 / self.n_queries - 1 / n_tasks) / self.n_queries


def draw_episodes(
    sizes: Indices, counts: Indices, dealt: Indices, query_label: Indices, rng: np.random.Generator
) -> Episodes:
    """Draw each episode's rows without replacement, from the classes ``dealt`` to it."""
    starts = sizes.cumsum() - sizes
    examples, query = [], np.empty(len(dealt), np.int64)
    for place, (count, classes) in enumerate(zip(counts, dealt.T, strict=True)):
        asked = query_label == place
        rows = starts[classes, None] + distinct_draws(sizes[classes], count + asked.any(), rng)
        examples.append(rows[:, :count])
        query[asked] = rows[asked, count:].ravel()
    return Episodes(sizes, counts, dealt, np.concatenate(examples, axis=1), query, query_label)


def distinct_draws(sizes: Indices, count: int, rng: np.random.Generator) -> Indices:
    """``[len(sizes), count]``: different numbers below each size, in a random order."""
    if count > 100:
        return np.stack([rng.choice(size, count, replace=False) for size in sizes])
    # Floyd's algorithm on all sizes at once is quicker, but quadratic in the count.
    drawn = np.empty((count, len(sizes)), np.int64)
    for step in range(count):
        top = sizes - count + step
        pick = rng.integers(top + 1)
        drawn[step] = np.where((drawn[:step] == pick).any(axis=0), top, pick)
    return rng.permuted(drawn.T, axis=1)
