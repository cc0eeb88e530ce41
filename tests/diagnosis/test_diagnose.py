import pickle
import re
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.covariance import ledoit_wolf
from sklearn.datasets import load_digits

import isotropy_icl as icl
from isotropy_icl.diagnosis import WORD_VECTORS, read_embeddings
from isotropy_icl.diagnosis.advice import advise
from isotropy_icl.diagnosis.dataset import as_dataset
from isotropy_icl.diagnosis.preprocessing import Preprocessing
from isotropy_icl.diagnosis.trial import Trial

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def classes(centres, n_each, spread=1.0, seed=0):
    y = np.tile(np.arange(len(centres)), n_each)
    noise = np.random.default_rng(seed).normal(size=(len(y), centres.shape[1]))
    return centres[y] + spread * noise, y


X, Y = classes(2 * np.eye(4, 6), 30)


@pytest.mark.parametrize("how", ["centred", "whitened"])
def test_evaluate_gives_the_same_errors_and_intervals_on_the_episodes(how):
    found = icl.diagnose(X, Y, [5, 2, 1], None, 500, preprocess=how)
    rules = {
        "linear_attention": icl.linear_attention,
        "count_normalized": lambda tasks: icl.linear_attention(tasks) / torch.tensor([5, 2, 1]),
        "nearest_mean": icl.nearest_mean,
    }
    table = icl.evaluate(rules, found.tasks())
    assert list(found.rule) == list(rules)
    expected = 1 - table[["accuracy", "high", "low"]].to_numpy()
    assert found[["measured", "low", "high"]].to_numpy() == pytest.approx(expected)


def plain_errors(tasks):
    rules = [icl.linear_attention, icl.class_mean, icl.nearest_mean]
    return [(rule(tasks).argmax(1) != tasks.query_label).double().mean().item() for rule in rules]


@pytest.mark.parametrize(
    ("spectrum", "counts", "dim"),
    [
        ([6, 3, 2, 1], [6, 3, 2, 1], 4),
        ([6, 3, 2, 1], [6, 3, 2, 1], 5),
        ([8, 5, 4, 3], [6, 3, 2, 1], 40),
        (np.linspace(8, 1, 21), [2, 1, 2] * 7, 24),  # enough classes for rotations to be shared
    ],
)
def test_isotropic_is_the_error_on_the_papers_tasks(spectrum, counts, dim):
    centres = np.eye(len(counts), dim) * np.array(spectrum)[:, None]
    x, y = classes(7 * centres, 3000, spread=7)
    found = icl.diagnose(x, y, counts, 2, 10_000, preprocess="raw")
    assert found.spectrum == pytest.approx(spectrum, abs=0.15)
    assert found.noise_dim == pytest.approx(dim, rel=0.01)

    expected = plain_errors(icl.sample_tasks(spectrum, counts, dim, 10_000, query_class=2))
    assert list(found.isotropic) == pytest.approx(expected, abs=0.025)


def test_the_prediction_is_right_where_many_classes_share_their_draws():
    rng = np.random.default_rng(0)
    x, y = classes(0.5 * rng.normal(size=(30, 8)), 1000, spread=1 / np.arange(1, 9))
    found = icl.diagnose(x, y, [3, 1] * 10, None, 10_000)
    assert list(found.predicted) == pytest.approx(list(found.measured), abs=0.025)


def test_the_prediction_is_right_for_gaussian_classes_each_with_its_own_covariance():
    rng = np.random.default_rng(0)
    noise, y = classes(np.zeros((3, 12)), 3000, spread=1 / np.arange(1, 13))
    shapes = rng.normal(size=(3, 12, 12)) * np.array([0.3, 1, 3])[:, None, None]
    x = rng.normal(size=(3, 12))[y] + np.einsum("ni,nij->nj", noise, shapes[y])
    found = icl.diagnose(x, y, {2: 4, 0: 2, 1: 1}, n_tasks=15_000)
    assert list(found.label) == [2] * 3 + [0] * 3 + [1] * 3
    assert list(found["count"]) == [4] * 3 + [2] * 3 + [1] * 3
    assert list(found.predicted) == pytest.approx(list(found.measured), abs=0.04)
    assert (found.isotropic - found.measured).abs().max() > 0.1


def test_named_counts_use_only_their_classes_and_report_each():
    x = X + 100 * (Y == 0)[:, None]
    found = icl.diagnose(x, Y, {"3": 5, 1: 1}, n_tasks=400)
    tasks = found.tasks()
    assert tasks.inputs.abs().max() < 10
    assert tasks.inputs[:, :5].mean((0, 1)).argmax() == 3
    wrong = (icl.nearest_mean(tasks).argmax(1) != tasks.query_label).double()
    expected = [wrong[tasks.query_label == place].mean().item() for place in (0, 1)]
    assert list(found.measured[found.rule == "nearest_mean"]) == pytest.approx(expected)


def test_a_series_of_counts_keeps_its_labels():
    for counts in ({3: 5, 1: 1}, {0: 1, 1: 5}):
        expected = icl.diagnose(X, Y, counts, n_tasks=100)
        assert icl.diagnose(X, Y, pd.Series(counts), n_tasks=100).equals(expected)


def test_rows_of_classes_that_are_not_named_stop_nothing():
    x = np.vstack([X, np.full((9, 6), np.nan), np.zeros((9, 6))])
    y = [*Y, *[None] * 5, *[7] * 13]
    found = icl.diagnose(x, y, {3: 5, 1: 1}, n_tasks=100)
    assert found.equals(icl.diagnose(X, Y, {3: 5, 1: 1}, n_tasks=100))
    assert (found.n_rows, found.n_copies) == (60, 0)


@pytest.mark.filterwarnings("ignore:There is no prediction")
@pytest.mark.parametrize("how", ["centred", "whitened"])
def test_neither_preprocessing_nor_dropped_copies_make_signal_of_noise(how):
    x, y = classes(np.zeros((2, 500)), 12)
    found = icl.diagnose(x, y, [3, 3], None, 500, preprocess=how)
    assert found.measured.min() > 0.3

    x, y = x.repeat(5, axis=0), y.repeat(5)
    copied = icl.diagnose(x, y, [3, 3], None, 500, preprocess=how, copies="drop")
    assert copied.equals(found)
    assert (copied.n_rows, copied.n_copies) == (24, 96)


def test_a_few_copies_are_left_out_and_reported():
    with pytest.warns(UserWarning, match="copies of another row: 3"):
        found = icl.diagnose(np.vstack([X, X[:3]]), [*Y, *Y[:3]], [3, 1], n_tasks=100)
    assert found.equals(icl.diagnose(X, Y, [3, 1], n_tasks=100))
    assert (found.n_rows, found.n_copies) == (120, 3)


def test_rows_that_repeat_by_nature_are_refused_until_they_are_kept():
    rng = np.random.default_rng(0)

    def yes_or_no(*shape, chance):
        return 1.0 * (rng.random((*shape, 5)) < chance)

    x = np.vstack([yes_or_no(2000, chance=0.1), yes_or_no(2000, chance=0.9)])
    y = np.repeat([0, 1], 2000)
    with pytest.raises(icl.InputError, match=r"1,9\d\d of 2,000 rows are copies.*keep.*drop"):
        icl.diagnose(x, y, [2, 2])

    query = yes_or_no(50_000, chance=0.1)
    own, other = (
        np.square(yes_or_no(2, 50_000, chance=chance).mean(0) - query).sum(1)
        for chance in (0.1, 0.9)
    )
    truth = np.mean(own > other) + np.mean(own == other) / 2
    nearest = icl.diagnose(x, y, [2, 2], copies="keep").iloc[2]
    assert nearest.low <= truth <= nearest.high < 0.04


@pytest.mark.parametrize(
    ("n_classes", "n_each", "dim", "decay"),
    [(2, 6, 768, 0), (2, 6, 300, 0.5), (4, 20, 768, 0), (4, 20, 300, 1), (4, 60, 50, 0.5)],
)
def test_pure_noise_gets_a_prediction_near_chance_or_none(n_classes, n_each, dim, decay):
    spread = np.arange(1, dim + 1) ** -float(decay)
    found = []
    for seed in range(15):
        x, y = classes(np.zeros((n_classes, dim)), n_each, spread, seed)
        with warnings.catch_warnings(record=True, action="always") as said:
            found.append(icl.diagnose(x, y, [3, 3], None, 300, seed))
        assert bool(said) == found[-1].predicted.isna().all() == found[-1].isotropic.isna().all()

    given = pd.concat(found).predicted.dropna()
    assert (abs(given - 0.5) < 0.15).all()
    assert sum(each.stable_rank > 0 for each in found) <= 2
    assert len(given) == 45 or n_each < 60


def test_few_rows_are_enough_for_classes_that_are_far_apart():
    x, y = classes(8 * np.eye(4, 768), 20)
    found = icl.diagnose(x, y, [12, 4, 2, 1], None, 1000)
    assert list(found.predicted) == pytest.approx(list(found.measured), abs=0.1)
    assert found.stable_rank > 2


def test_memory_grows_with_the_rows_and_not_with_the_square_of_the_classes():
    x, y = classes(np.random.default_rng(1).normal(size=(3000, 4)), 6)
    tracemalloc.start()
    icl.diagnose(x, y, [2, 1], n_tasks=100)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20e6  # one matrix of classes by classes takes 72 MB


@pytest.mark.parametrize("scale", [2.0**-80, 2.0**80])
def test_the_scale_of_float32_rows_changes_nothing(scale):
    x = X.astype(np.float32)
    expected = icl.diagnose(x, Y, [3, 1], n_tasks=200)
    assert icl.diagnose(scale * x, Y, [3, 1], n_tasks=200).equals(expected)


@pytest.mark.parametrize("how", ["raw", "centred"])
@pytest.mark.parametrize("noisy", [[30], [1e4, 50, 50]])
def test_noisy_columns_leave_the_stable_rank(noisy, how):
    centres = 4 * np.eye(6, 40)
    x, y = classes(centres, 60, spread=np.append(np.ones(40 - len(noisy)), noisy))
    expected = icl.stable_rank(centres - centres.mean(0) * (how != "raw"))
    found = icl.diagnose(x, y, [3, 1], n_tasks=10, preprocess=how)
    assert found.stable_rank == pytest.approx(expected, rel=0.3)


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
    found = pd.concat(
        icl.diagnose(x, y, [12, 4, 2, 1], None, 1000, seed, preprocess=how)
        for seed, how in enumerate(["raw", "centred", "whitened"])
    )
    miss = (found.predicted - found.measured).abs().mean()
    assert miss < 0.05 < (found.isotropic - found.measured).abs().mean()


def test_the_prediction_never_sees_the_rows_of_the_episodes():
    first = icl.diagnose(X, Y, [3, 3], n_tasks=500, preprocess="raw")
    used = np.isin(X[:, 0], first.tasks().inputs[..., 0])
    second = icl.diagnose(X + 9 * used[:, None], Y, [3, 3], n_tasks=500, preprocess="raw")
    assert used.mean() == 0.5
    assert list(second.predicted) == list(first.predicted)
    assert second.measured[0] > first.measured[0] + 0.1


@pytest.mark.parametrize("n_each", [20, 200])
def test_the_interval_covers_the_error_on_new_rows_without_being_vacuous(n_each):
    rng, counts = np.random.default_rng(0), np.array([12, 1])
    centres = 0.4 * rng.normal(size=(2, 16))
    dealt = np.tile([centres, centres[::-1]], (20_000, 1, 1))
    query = dealt[:, 1:] + rng.normal(size=(len(dealt), 1, 16))
    means = dealt + rng.normal(size=dealt.shape) / np.sqrt(counts)[:, None]
    products = (means * query).sum(2)
    logits = np.array([counts * products, products, -((means - query) ** 2).sum(2)])
    truth = (logits.argmax(2) != 1).mean(1)
    found = [
        Trial(as_dataset(*classes(centres, n_each, seed=seed), counts), 1, 1000, seed, "raw")
        for seed in range(80)
    ]
    found = [trial.errors(1) for trial in found]
    low, high = np.array([each.interval() for each in found]).swapaxes(0, 1)
    assert ((low <= truth) & (truth <= high)).mean(0).min() >= 0.9
    assert ((high - low).mean(0) < 10 * np.std([each.value for each in found], axis=0)).all()


@pytest.mark.parametrize("shape", [(60, 8), (12, 20)])
def test_whitening_is_fitted_to_other_rows_as_scikit_learn_would(shape):
    x = np.random.default_rng(0).normal(size=shape) / np.arange(1, shape[1] + 1) + 5
    new, seen = np.split(np.arange(len(x)), [4])
    values, vectors = np.linalg.eigh(ledoit_wolf(x[seen])[0])
    expected = (x[new] - x[seen].mean(0)) @ (vectors / np.sqrt(values)) @ vectors.T
    assert Preprocessing(x, seen, "whitened").apply(new) == pytest.approx(expected, abs=1e-8)


def test_every_container_gives_the_same_table_and_is_left_alone():
    before, names = X.copy(), np.array(["d", "NA", "b", "a"])[Y]
    expected = icl.diagnose(X, Y, [3, 1], n_tasks=200)
    for x, y in [
        (X.tolist(), names.tolist()),
        (torch.tensor(X, requires_grad=True), torch.tensor(Y)),
        (list(torch.tensor(X, requires_grad=True)), list(torch.tensor(Y))),
        (pd.DataFrame(X).convert_dtypes(), pd.Series(names, dtype="category")),
        (pd.Series(list(X)), pd.DataFrame(names)),
        (1e-9 * (X + 100), Y + 1.0),
    ]:
        assert icl.diagnose(x, y, [3, 1], n_tasks=200).equals(expected)
    assert (before == X).all()
    assert pickle.loads(pickle.dumps(expected)).stable_rank == expected.stable_rank


def changed(values, index, value):
    return [value if at == index else each for at, each in enumerate(values.tolist())]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": changed(X, 7, [0, np.nan, 0, 0, 0, 0])}, r"x\[7, 1\] is nan"),
        ({"x": changed(X, 7, [0, 1])}, "Row 7 has 2 numbers, but row 0 has 6"),
        ({"x": changed(X, 7, ["a"] * 6)}, r"x\[7, 0\] is 'a'"),
        ({"x": changed(X, 7, None)}, "Row 7 has 0 numbers"),
        ({"x": X[:, 0]}, "x must be numbers"),
        ({"y": changed(Y, 9, None)}, "Row 9 has no label"),
        ({"y": Y[1:]}, "a label a row: 120"),
        ({"y": pd.Series([[0, 1]] * 120)}, r"Row 0 has no label: y holds \[0, 1\]"),
        ({"y": ["cat"] * 120}, r"data have 1: \['cat'\]"),
        ({"y": changed(Y, 9, "rare")}, "Class 'rare' has too few distinct rows: 1, where 6"),
        ({"x": 0 * X}, "In class 0, 29 of 30 rows are copies"),
        ({"x": 0 * X, "copies": "drop"}, "Class 0 has too few distinct rows: 1"),
        ({"copies": "kept"}, "Did you mean 'keep'"),
        ({"counts": pd.Series({"a": 3, "b": 1})}, "Unknown class 'a'"),
        ({"counts": {0: 3, 7: 1}}, "Unknown class 7"),
        ({"counts": {0: 3, 1: 1}, "query_class": 1}, "report every class"),
        ({"counts": [3]}, "at least 2 classes"),
        ({"query_class": 2}, "query_class must be"),
        ({"n_tasks": 10**15}, "needs about"),
        ({"preprocess": "white"}, "Did you mean 'whitened'"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(icl.InputError, match=message):
        icl.diagnose(**{"x": X, "y": Y, "counts": [3, 1]} | change)


@pytest.mark.filterwarnings("ignore:There is no prediction")
@pytest.mark.parametrize("how", ["raw", "centred", "whitened"])
@pytest.mark.parametrize(("counts", "rows"), [([3, 1], 24), ([1, 3], 20), ({0: 1, 1: 0}, 16)])
def test_the_fewest_rows_that_the_message_asks_for_are_enough(counts, rows, how):
    found = icl.diagnose(X[:rows], Y[:rows], counts, n_tasks=10, preprocess=how)
    assert found[["measured", "low", "high"]].notna().all(axis=None)


@pytest.mark.parametrize("how", ["raw", "centred", "whitened"])
def test_classes_without_noise_are_never_confused(how):
    x, y = classes(np.eye(3), 10, spread=0)
    found = icl.diagnose(x, y, [2, 2, 2], n_tasks=50, preprocess=how, copies="keep")
    assert list(found.measured) == list(found.predicted) == [0, 0, 0]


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
    data = as_dataset(x, y, counts)
    (verdict,) = [line for line in advise(data, [0, 1], 4000, 0) if "help" in line]
    assert remedy in verdict
    assert verdict.count(" or ") <= (remedy in ("averaging", "centring")) * 2


def test_no_advice_is_given_where_nothing_helps():
    x, y = classes(np.zeros((2, 3)), 500)
    assert "None of these clearly helps." in advise(as_dataset(x, y, [2, 2]), [0, 1], 500, 0)


def test_the_advice_says_what_a_cure_costs_the_majority():
    start, averaged, *rest = advise(as_dataset(X + 3, Y, [20, 1]), [1], 500, 0)
    assert re.search(r"raw data: 1\.000 .*, and 0\.000 .* on the majority", start)
    assert re.search(r"averaging: 0\.[2-6].*, and 0\.[2-6].* on the majority", averaged)
    assert "There are too few rows to try twice the examples." in rest


def test_the_advice_and_the_table_give_one_error_one_number():
    measured = icl.diagnose(X, Y, [5, 1], 1, 500).errors[0]
    assert f"With centring: {measured:.3f}," in " ".join(
        advise(as_dataset(X, Y, [5, 1]), [1], 500, 0)
    )
