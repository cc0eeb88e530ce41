"""`diagnose`: measured and predicted errors, side by side."""

import warnings
from typing import ClassVar

import numpy as np
import pandas as pd

from isotropy_icl._checks import Array, Indices, Numbers, whole_number
from isotropy_icl.diagnosis.dataset import Counts, Dataset, as_dataset
from isotropy_icl.diagnosis.denoising import effective_dim
from isotropy_icl.diagnosis.fitting import Fit, fit_classes
from isotropy_icl.diagnosis.gaussian import GaussianClasses
from isotropy_icl.diagnosis.isotropic import IsotropicClasses
from isotropy_icl.diagnosis.preprocessing import Preprocessing
from isotropy_icl.diagnosis.scores import RULES, Wrong
from isotropy_icl.diagnosis.trial import Trial
from isotropy_icl.errors import InputError
from isotropy_icl.stats import Estimate
from isotropy_icl.tasks.batch import Tasks
from isotropy_icl.tasks.spectra import stable_rank

# Centres must stand three standard errors out of the noise to be seen. At this standard error,
# unseen ones could move a margin by 0.3 of its noise, and so an error rate by about 0.1.
_MOST_BLUR = 0.1


class Diagnosis(pd.DataFrame):
    """The table that :func:`diagnose` returns. It also describes the preprocessed data.

    >>> import isotropy_icl as icl
    >>> from sklearn.datasets import load_digits
    >>> found = icl.diagnose(*load_digits(return_X_y=True), counts=[12, 4], n_tasks=100)
    >>> found.n_rows, len(found.spectrum), found["rule"].tolist()
    (1797, 10, ['linear_attention', 'count_normalized', 'nearest_mean'])
    """

    _metadata: ClassVar[list[str]] = [
        *("errors", "spectrum", "stable_rank", "noise_dim"),
        *("n_rows", "n_copies", "_trial"),
    ]
    errors: Estimate
    """The ``measured`` column with its uncertainty, for the book's checks and plots."""
    spectrum: Array
    """The singular values of all the class centres, less what noise adds to them. As in
    Definition 1, the unit is the noise's root mean square in one dimension."""
    stable_rank: float
    """That of the spectrum, or 0 if the centres are lost in the noise."""
    noise_dim: float
    """The pooled noise's effective dimension, (tr Σ)² / tr Σ²: d if it is round, 1 on a line."""
    n_rows: int
    """The rows that were used: those of the classes in the counts, less ``n_copies``."""
    n_copies: int
    """The rows that were left out as copies of another row of their class."""
    _trial: Trial

    def tasks(self, n_tasks: int | None = None) -> Tasks:
        """The episodes that were measured, so that you can score other models on them.

        :param n_tasks: take only the first so many.
        :returns: tasks of the preprocessed rows, for :func:`~isotropy_icl.evaluate`.

        >>> import isotropy_icl as icl
        >>> from sklearn.datasets import load_digits
        >>> icl.diagnose(*load_digits(return_X_y=True), counts=[12, 4, 2, 1]).tasks(100)
        Tasks(n_tasks=100, n_examples=19, n_classes=4, dim=64)
        """
        if n_tasks is not None:
            n_tasks = whole_number("n_tasks", n_tasks, 1, len(self._trial.wrong))
        return self._trial.episodes[:n_tasks].tasks(self._trial.rows)


def diagnose(
    x: Numbers | pd.DataFrame,
    y: Numbers | pd.Series,
    counts: Counts,
    query_class: Numbers | None = 0,
    n_tasks: int = 5000,
    seed: int = 0,
    *,
    preprocess: str = "centred",
    copies: str | None = None,
) -> Diagnosis:
    """How often three in-context rules err on your embeddings, and what theory predicts.

    Each class's rows are split in two at random. Episodes, each a prompt and one query, are drawn
    from one half. The preprocessing and the predictions are fitted to the other half.

    :param x: ``[row, dim]``, as lists, an array, a tensor or a DataFrame.
    :param y: each row's label, a number or text.
    :param counts: how many examples of each class a prompt holds. With a list such as
        ``[12, 4]``, each episode picks two classes at random, and takes 12 examples of the first
        and 4 of the second. With a dictionary or a pandas Series, such as ``{"cat": 12, "dog":
        4}``, it uses those classes, and the table reports each under ``label`` and ``count``.
    :param query_class: with a list of counts, which of them the query's class has: 0 is the
        first. Give several to take them in turn, or ``None`` for all.
    :param n_tasks: the number of episodes. Named classes share them evenly.
    :param seed: decides the split and the episodes.
    :param preprocess: ``raw``, ``centred`` or ``whitened``. It uses no label.
    :param copies: what to do with rows that repeat. ``"keep"`` them if new data would repeat too,
        and ``"drop"`` them if they are an accident. By default a few are dropped with a warning,
        and many are refused.
    :returns: a table with a row for each ``rule``: ``linear_attention`` with W = I,
        ``count_normalized``, which averages where that sums, and ``nearest_mean``. Its other
        columns are error rates. ``measured`` is the error on the episodes, with a 95% interval
        from ``low`` to ``high``. ``predicted`` is the error if each class were Gaussian, with
        its own centre and covariance. ``isotropic`` is the error on the paper's tasks, with the
        centres' spectrum and round noise. These two are NaN if the rows are too few to show
        where the centres are.

    >>> import isotropy_icl as icl
    >>> from sklearn.datasets import load_digits
    >>> x, y = load_digits(return_X_y=True)
    >>> found = icl.diagnose(x, y, counts=[12, 4, 2, 1], query_class=3)
    >>> print(found[["rule", "measured", "low", "high"]].to_string(float_format="%.2f"))
                   rule  measured  low  high
    0  linear_attention      0.54 0.51  0.57
    1  count_normalized      0.18 0.16  0.20
    2      nearest_mean      0.39 0.36  0.42
    """
    return diagnose_dataset(
        as_dataset(x, y, counts, copies), query_class, n_tasks, seed, preprocess
    )


def diagnose_dataset(
    data: Dataset, query_class: Numbers | None, n_tasks: int, seed: int, preprocess: str
) -> Diagnosis:
    trial = Trial(data, queried_places(data, query_class), n_tasks, seed, preprocess)
    places = np.arange(len(data.counts))
    # The queries that are reported together: those of each named class, or else all.
    groups = list(places[:, None]) if data.named else [places]
    table = _measured(data, trial, groups)

    fit = _fit(data, trial, preprocess)
    # The Gaussian classes lie at `centres`, and the paper's tasks take the spectrum of `signal`.
    if preprocess == "raw":
        centres = signal = fit.common + fit.spread
    else:
        centres = fit.spread + _centring_error(fit, trial)
        signal = fit.spread

    noise = float(np.sqrt(fit.variances.mean()))
    gaussian = GaussianClasses(centres.astype(data.x.dtype), fit, trial.rng)
    isotropic = IsotropicClasses(signal, noise, trial.rng)

    if fit.spread.any() or _blur(data, trial) <= _MOST_BLUR:
        table["predicted"] = _rates(gaussian.mistakes(trial.episodes), trial, groups)
        table["isotropic"] = _rates(isotropic.mistakes(trial.episodes), trial, groups)
    else:
        table["predicted"] = table["isotropic"] = np.nan
        warnings.warn(
            "There is no prediction, because the rows are too few to tell the class centres from "
            "noise. The measured errors stand. Add rows, or lower the counts.",
            stacklevel=1,
        )

    table.spectrum = np.pad(isotropic.spectrum, (0, len(signal) - len(isotropic.spectrum)))
    table.stable_rank = stable_rank(table.spectrum) if table.spectrum.any() else 0.0
    table.noise_dim = effective_dim(fit.variances)
    return table


def queried_places(data: Dataset, query_class: Numbers | None) -> Numbers | None:
    if not data.named:
        return query_class
    if query_class is not None and not np.array_equal(query_class, 0):
        raise InputError("Named counts report every class, so leave out the query's class.")
    return None


def _measured(data: Dataset, trial: Trial, groups: list[Indices]) -> Diagnosis:
    errors = Estimate.of([trial.errors(places) for places in groups])  # [group, rule]
    group, rule = np.indices(errors.value.shape).reshape(2, -1)

    table = Diagnosis({"rule": np.array(RULES)[rule]})
    if data.named:
        labels = list(data.members)
        table["label"] = [labels[place] for place in group]
        table["count"] = data.counts[group]

    table.errors = errors[group, rule]
    table["measured"] = table.errors.value
    table["low"], table["high"] = table.errors.interval()

    table.n_rows = data.n_rows
    table.n_copies = data.n_copies
    table._trial = trial
    return table


def _fit(data: Dataset, trial: Trial, preprocess: str) -> Fit:
    """The fitted rows too must be new to their preprocessing, so the halves swap roles."""
    for_fit, for_episodes = trial.halves
    preprocessing = Preprocessing(data.x, np.concatenate(for_episodes), preprocess)

    classes = (preprocessing.apply(rows) for rows in for_fit)
    sizes = np.array([len(rows) for rows in for_fit])
    return fit_classes(classes, sizes, data.x.shape[1], data.x.dtype)


def _centring_error(fit: Fit, trial: Trial) -> Array:
    """The episodes were centred by the mean of some rows, whose noise shifts every centre alike."""
    n_rows = sum(len(rows) for rows in trial.halves.for_fit)
    signs = trial.rng.choice([-1, 1], len(fit.variances))
    return signs * np.sqrt(fit.variances / n_rows)


def _blur(data: Dataset, trial: Trial) -> float:
    """The standard error of a centre's squared length, over the noise in its overlap with a query.

    For K classes with n rows each, and prompts with S examples a class, these are
    √(2 tr Σ² / (K − 1)) / n and √(tr Σ² / S). The noise's covariance Σ cancels.
    """
    rows_a_class = np.mean([len(rows) for rows in trial.halves.for_fit])
    n_classes = len(data.members)
    return float(np.sqrt(2 * data.counts.mean() / (n_classes - 1)) / rows_a_class)


def _rates(wrong: Wrong, trial: Trial, groups: list[Indices]) -> Array:
    """Each group's error under each rule, in the order of the table's rows."""
    asked = trial.episodes.query_label
    return np.ravel([wrong[np.isin(asked, places)].mean(axis=0) for places in groups])
