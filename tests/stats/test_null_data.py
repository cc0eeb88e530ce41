"""Data with no effect, from every public estimator through every check."""

import numpy as np
import pytest
from scipy import stats

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter
from isotropy_icl.stats import Estimate, agrees, at_least, at_most, falls, rises

REPEATS = 60
PARAMETERS = {
    "profile": "smoke",
    "device": "cpu",
    "__annotations__": {"profile": str, "device": str},
}
# Rank one without noise: the pairwise error is arccos(ψ)/π.
LINE, ERROR = [1, 0], 0.25


def rate(random, n=3):
    return Estimate.frequency(random.binomial(n, 0.5), n)


def scored(random):
    tasks = icl.sample_tasks([0, 0], [1, 1], 2, 30, None, int(random.integers(2**32)))
    guess = random.integers(2, size=30)
    return icl.evaluate({"linear": icl.linear_attention, "guess": lambda _: guess}, tasks)[1:]


def diagnosed(random):
    return icl.diagnose(random.normal(size=(60, 8)), [0, 1] * 30, [2, 2], None, n_tasks=100)[:1]


def student(random):
    samples = random.normal(size=12)
    return Estimate.between(samples.mean(), *stats.ttest_1samp(samples, 0).confidence_interval())


# Each estimator's column, its true value, and a draw of it.
NULL = {
    "frequency": ("y", 0.5, rate),
    "difference": ("y", 0, lambda r: rate(r) - rate(r)),
    "complement": ("y", 1, lambda r: (rate(r) - rate(r, 20)).complement()),
    "share": ("y", 0.5, lambda r: Estimate.share(r.binomial(9, r.beta(2, 2, size=4)), 9)),
    "mean": ("y", 1.5, lambda r: Estimate.mean(r.binomial(3, 0.5, size=3))),
    "mean of truths": ("y", 0.5, lambda r: Estimate.mean(r.random(3) < 0.5)),
    "slope": ("y", 0, lambda r: Estimate.slope(range(5), r.normal(size=5))),
    "between": ("y", 0, student),
    "error_rate": (
        "y",
        ERROR,
        lambda r: icl.error_rate(LINE, [1, 1], 2, 0, None, 20, r.integers(2**32), noise=0),
    ),
    "pairwise_error": (
        "y",
        ERROR,
        lambda r: icl.pairwise_error(LINE, 1, 1, 2, noise=0, seed=r.integers(2**32)),
    ),
    "evaluate": ("accuracy", 0.5, scored),
    "evaluate, difference": ("difference", 0, scored),
    "diagnose": ("measured", 0.5, diagnosed),
}


@pytest.mark.parametrize("estimator", NULL)
def test_null_data_gives_almost_no_verdict(estimator):
    column, truth, draw = NULL[estimator]
    random, drawn = np.random.default_rng(0), []

    def y(repeat, nothing):
        drawn.append(draw(random))
        return drawn[-1]

    table = Chapter(dict(PARAMETERS)).sweep(y, repeat=range(REPEATS), nothing=[0, 1])
    pairs = list(map(Estimate.read(table, column, "repeat", "nothing").__getitem__, range(REPEATS)))
    if column == "y":  # also without a table in between
        pairs += [drawn[at : at + 2] for at in range(0, len(drawn), 2)]
    checks = [
        lambda pair: at_most(pair, truth),
        lambda pair: at_least(pair, truth),
        lambda pair: agrees(pair, truth, within=0),
        falls,
        rises,
    ]
    assert max(sum(check(pair).passed is not None for pair in pairs) for check in checks) <= 2
    # And an effect that is there is found.
    assert at_most(pairs[0], truth + 1000).passed or estimator == "mean"
