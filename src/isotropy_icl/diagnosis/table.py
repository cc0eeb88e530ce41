"""`diagnose`: measured and predicted errors, side by side."""

from typing import Any, ClassVar

import numpy as np
import pandas as pd

from isotropy_icl._checks import Array, Numbers, as_counts, as_query_classes, whole_number
from isotropy_icl._devices import require_memory
from isotropy_icl.diagnosis.gaussian import GaussianClasses
from isotropy_icl.diagnosis.geometry import preprocessed
from isotropy_icl.diagnosis.inputs import Rows, as_embeddings, class_members, split_rows
from isotropy_icl.diagnosis.rules import RULES, measured_errors
from isotropy_icl.stats import Estimate
from isotropy_icl.tasks.batch import Tasks
from isotropy_icl.tasks.episodes import Episodes, draw_episodes
from isotropy_icl.tasks.spectra import stable_rank


class Diagnosis(pd.DataFrame):
    """The table that :func:`diagnose` returns. It also describes the preprocessed data."""

    _metadata: ClassVar[list[str]] = ["errors", "_x", "_episodes", "_model"]
    errors: Estimate
    """The ``measured`` column with its uncertainty, for the book's checks and plots."""
    _x: Rows
    _episodes: Episodes
    _model: GaussianClasses

    @property
    def spectrum(self) -> Array:
        """The singular values of all the class centres, less what noise adds to them.

        As in Definition 1, the unit is the noise's root mean square in one dimension.
        """
        return self._model.spectrum

    @property
    def stable_rank(self) -> float:
        """That of the spectrum, or 0 if the centres are lost in the noise."""
        spectrum = self.spectrum
        return stable_rank(spectrum) if spectrum.any() else 0.0

    @property
    def noise_dim(self) -> float:
        r"""The noise's effective dimension, :math:`(\mathrm{tr}\,\Sigma)^2/\mathrm{tr}\,\Sigma^2`.

        It is d for round noise, and 1 for noise along a line.
        """
        return self._model.noise_dim

    def tasks(self, n_tasks: int | None = None) -> Tasks:
        """The episodes that were measured, or the first ``n_tasks`` of them."""
        drawn = len(self._episodes.query)
        n_tasks = drawn if n_tasks is None else whole_number("n_tasks", n_tasks, 1, drawn)
        return self._episodes.tasks(self._x, n_tasks)

    def predicted_with(self, times: int, seed: int) -> Array:
        """Each rule's predicted error with ``times`` the examples, which the data may not have.

        :meta private:
        """
        counts, query_label = times * self._episodes.counts, self._episodes.query_label
        return self._model.errors(counts, query_label, np.random.default_rng(seed), paper=False)


def diagnose(
    x: Any,
    y: Any,
    counts: Numbers,
    query_class: Numbers | None = 0,
    n_tasks: int = 5000,
    seed: int = 0,
    *,
    preprocess: str = "centred",
) -> Diagnosis:
    """How often three in-context rules err on your embeddings, and what the theory predicts.

    Each class's rows are split in two at random. Episodes are drawn from one half, without
    replacement, with ``counts`` dealt to classes at random. The predictions see only the other.

    The table has a row for each ``rule``: ``linear_attention`` with W = I, ``count_normalized``,
    which averages where that sums, and ``nearest_mean``. The other columns are error rates:

    - ``measured`` on the episodes, with its 95% interval from ``low`` to ``high``;
    - ``predicted`` from the class centres and Gaussian noise with their pooled covariance;
    - ``isotropic``, by the paper's model, from the centres' spectrum and round noise.

    :param x: ``[row, dim]``, as lists, an array, a tensor or a DataFrame.
    :param y: each row's label, a number or text.
    :param counts: the examples of each class in an episode. The data may have more classes.
    :param query_class: a place in ``counts``, a list to draw from uniformly, or ``None`` for all.
    :param n_tasks: the episodes behind each number.
    :param preprocess: ``raw``, ``centred`` or ``whitened``. It uses every row, and no label.

    >>> from sklearn.datasets import load_digits
    >>> x, y = load_digits(return_X_y=True)
    >>> found = diagnose(x, y, counts=[12, 4, 2, 1], query_class=3)
    >>> list(found.columns)
    ['rule', 'measured', 'low', 'high', 'predicted', 'isotropic']
    >>> bool((found.predicted - found.measured).abs().mean() < 0.05)
    True
    >>> found.tasks(100)
    Tasks(n_tasks=100, n_examples=19, n_classes=4, dim=64)
    """
    sizes = as_counts(counts)
    queried = as_query_classes(query_class, len(sizes))
    n_tasks = whole_number("n_tasks", n_tasks)
    require_memory(100 * n_tasks, f"Drawing n_tasks={n_tasks}")
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    rows = as_embeddings(x)
    fitted, held_out = split_rows(class_members(y, len(rows)), sizes, queried, rng)
    rows = preprocessed(rows, preprocess)

    episodes = draw_episodes(held_out, sizes, rng.choice(queried, n_tasks), rng)
    measured = measured_errors(rows, episodes, rng)
    low, high = measured.interval()
    model = GaussianClasses.fit(rows, fitted)
    table = Diagnosis({"rule": RULES, "measured": measured.value, "low": low, "high": high})
    table["predicted"] = model.errors(sizes, episodes.query_label, rng, paper=False)
    table["isotropic"] = model.errors(sizes, episodes.query_label, rng, paper=True)
    table.errors, table._x, table._episodes, table._model = measured, rows, episodes, model
    return table
