import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.covariance import ledoit_wolf
from sklearn.datasets import load_digits

import isotropy_icl as icl
from isotropy_icl.diagnosis import WORD_VECTORS, read_embeddings
from isotropy_icl.diagnosis.advice import advise
from isotropy_icl.diagnosis.geometry import preprocessed

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def classes(centres, n_each, spread=1.0, seed=0):
    y = np.tile(np.arange(len(centres)), n_each)
    noise = np.random.default_rng(seed).normal(size=(len(y), centres.shape[1]))
    return centres[y] + spread * noise, y


X, Y = classes(2 * np.eye(4, 6), 30)


def test_the_measured_errors_are_those_of_the_librarys_rules_on_the_episodes():
    found = icl.diagnose(X, Y, [5, 2, 1], None, 500)
    tasks = found.tasks()
    summed = icl.linear_attention(tasks)
    logits = [summed, summed / torch.tensor([5, 2, 1]), icl.nearest_mean(tasks)]
    errors = [(each.argmax(1) != tasks.query_label).double().mean().item() for each in logits]
    assert list(found.rule) == ["linear_attention", "count_normalized", "nearest_mean"]
    assert list(found.measured) == pytest.approx(errors)
    assert ((found.low < found.measured) & (found.measured < found.high)).all()


def test_isotropic_is_the_papers_error_rate():
    spectrum, counts = np.array([6.0, 3, 2, 1]), [6, 3, 2, 1]
    x, y = classes(7 * np.eye(4, 10) * spectrum[:, None], 4000, spread=7)
    found = icl.diagnose(x, y, counts, 2, 20_000, preprocess="raw")
    assert found.spectrum == pytest.approx(spectrum, abs=0.08)
    assert found.noise_dim == pytest.approx(10, abs=0.05)
    for row, averaged in enumerate([False, True]):
        exact = icl.error_rate(spectrum, counts, 10, 2, normalize_counts=averaged)
        assert found.isotropic[row] == pytest.approx(exact.value, abs=0.015)


def test_the_prediction_is_right_for_gaussian_classes_with_any_covariance():
    rng = np.random.default_rng(0)
    x, y = classes(rng.normal(size=(6, 12)) / 2, 3000, spread=2 / np.arange(1, 13))
    found = icl.diagnose(x @ rng.normal(size=(12, 12)), y, [4, 2, 1], None, 10_000)
    assert list(found.predicted) == pytest.approx(list(found.measured), abs=0.025)
    assert (found.isotropic - found.measured).abs().max() > 0.05


def test_noise_is_not_taken_for_signal():
    """With 10 rows a class in 300 dimensions, the plain class means have a stable rank near 5."""
    line = np.outer(np.linspace(-4, 4, 10), np.eye(300)[0])
    found = icl.diagnose(*classes(line, 20), [3, 3], n_tasks=10)
    assert (found.spectrum**2).sum() == pytest.approx((line**2).sum(), rel=0.4)
    assert found.stable_rank < 2
    assert found.noise_dim > 270
    blind = icl.diagnose(*classes(np.zeros((40, 300)), 20), [3, 3], n_tasks=2000)
    assert list(blind.predicted) == pytest.approx([0.5] * 3, abs=0.06)


@pytest.mark.parametrize("name", ["digits", "words"])
def test_real_errors_are_predicted_from_other_rows(name):
    x, y = load_digits(return_X_y=True) if name == "digits" else read_embeddings(WORD_VECTORS)
    cases = itertools.product([[3] * 5, [12, 4, 2, 1]], ["raw", "centred", "whitened"])
    found = pd.concat(
        icl.diagnose(x, y, counts, None, 1500, seed, preprocess=how)
        for seed, (counts, how) in enumerate(cases)
    )
    miss = (found.predicted - found.measured).abs().mean()
    print(f"Mean absolute error on {name}: {miss:.3f}")
    assert miss < 0.05
    assert miss < (found.isotropic - found.measured).abs().mean()


def test_the_prediction_never_sees_the_rows_of_the_episodes():
    first = icl.diagnose(X, Y, [3, 3], n_tasks=500, preprocess="raw")
    used = np.isin(X[:, 0], first.tasks().inputs[..., 0])
    second = icl.diagnose(X * ~used[:, None], Y, [3, 3], n_tasks=500, preprocess="raw")
    assert used.mean() == 0.5
    assert list(second.predicted) == list(first.predicted)
    assert list(second.measured) == pytest.approx([0.5] * 3, abs=0.08)  # nothing but ties


def test_the_interval_does_not_shrink_below_what_the_rows_can_tell():
    found = icl.diagnose(X, Y, [3, 3, 3], n_tasks=30_000)
    assert (found.high - found.low).min() > 0.08


@pytest.mark.parametrize("shape", [(60, 8), (8, 20)])
def test_whitening_matches_scikit_learn(shape):
    x = np.random.default_rng(0).normal(size=shape) / np.arange(1, shape[1] + 1) + 5
    values, vectors = np.linalg.eigh(ledoit_wolf(x)[0])
    expected = (x - x.mean(0)) @ (vectors / np.sqrt(values)) @ vectors.T
    assert preprocessed(x, "whitened") == pytest.approx(expected, abs=1e-8)


def test_every_container_gives_the_same_table_and_is_left_alone():
    before, names = X.copy(), np.array(["d", "NA", "b", "a"])[Y]
    expected = icl.diagnose(X, Y, [3, 1], n_tasks=200)
    for x, y in [
        (X.tolist(), names.tolist()),
        (torch.tensor(X, requires_grad=True), torch.tensor(Y)),
        (list(torch.tensor(X)), list(torch.tensor(Y))),
        (pd.DataFrame(X).convert_dtypes(), pd.Series(names, dtype="category")),
        (pd.Series(list(X)), pd.DataFrame(names)),
        (1e-9 * (X + 100), Y + 1.0),
    ]:
        assert icl.diagnose(x, y, [3, 1], n_tasks=200).equals(expected)
    assert (before == X).all()
    assert pickle.loads(pickle.dumps(expected)).stable_rank == expected.stable_rank


@pytest.mark.parametrize("how", ["raw", "centred", "whitened"])
def test_data_without_noise_or_without_signal(how):
    clean = icl.diagnose(np.eye(4)[Y], Y, [2, 2], n_tasks=500, preprocess=how)
    assert list(clean.measured) == list(clean.predicted) == [0, 0, 0]
    blank = icl.diagnose(0 * X, Y, [2, 2], n_tasks=500, preprocess=how)
    assert [*blank.measured, *blank.predicted] == pytest.approx([0.5] * 6, abs=0.08)
    assert blank.stable_rank == 0


def changed(values, index, value):
    return [value if at == index else each for at, each in enumerate(values.tolist())]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": changed(X, 7, [0, np.nan, 0, 0, 0, 0])}, r"x\[7, 1\] is nan"),
        ({"x": changed(X, 7, [0, 1])}, "Row 7 of x has 2 numbers, but row 0 has 6"),
        ({"x": changed(X, 7, ["a"] * 6)}, r"x\[7\] must be"),
        ({"x": None}, "x must be numbers"),
        ({"x": X[:, 0]}, "x must be numbers"),
        ({"y": changed(Y, 9, None)}, "Row 9 has no label"),
        ({"y": Y[1:]}, "one label for each of the 120 rows"),
        ({"y": [{}] * 120}, "y must be numbers or text"),
        ({"y": ["cat"] * 120}, r"only 1: \['cat'\]"),
        ({"y": changed(Y, 9, "rare")}, "Class 'rare' has too few rows: 1, where 6"),
        ({"counts": [3]}, "at least 2 classes"),
        ({"query_class": 2}, "query_class must be"),
        ({"n_tasks": 10**15}, "needs about"),
        ({"preprocess": "white"}, "Did you mean 'whitened'"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(icl.InputError, match=message):
        icl.diagnose(**{"x": X, "y": Y, "counts": [3, 1]} | change)


def test_the_fewest_rows_that_the_message_asks_for_are_enough():
    assert icl.diagnose(X[:24], Y[:24], [3, 1], n_tasks=10).notna().all(axis=None)


@pytest.mark.parametrize(
    ("remedy", "offset", "spread", "counts"),
    [
        ("averaging", 0, 0.3, [20, 1]),
        ("centring", 30, 1, [3, 3]),
        ("whitening", 0, [0.5, 0.5, 30], [3, 3]),
        ("twice the examples", 0, [1] * 50, [1, 1]),
    ],
)
def test_the_advice_finds_a_planted_fault(remedy, offset, spread, counts):
    dim = max(np.size(spread), 3)
    centres = 3 * np.eye(2, dim)
    centres -= 0 if remedy == "averaging" else centres.mean(0)
    x, y = classes(centres + offset * np.eye(dim)[0], 2000, np.array(spread))
    (verdict,) = [line for line in advise(x, y, counts, None, 4000, 0) if "help" in line]
    assert remedy in verdict
    assert verdict.count(" or ") <= (remedy in ("averaging", "centring")) * 2


def test_no_advice_is_given_where_nothing_helps():
    x, y = classes(np.zeros((2, 3)), 500)
    assert "None of these clearly helps." in advise(x, y, [2, 2], None, 500, 0)
