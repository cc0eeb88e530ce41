"""The tables behind the chapters on transformers, and their seed-level statistics."""

import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from isotropy_icl._project import shipped_root
from isotropy_icl._values import apply_overrides, parse_assignments
from isotropy_icl.errors import InputError
from isotropy_icl.experiments import get_experiment, load_results
from isotropy_icl.experiments.transformer.runs import LINEAR, RUN, Runs, over_seeds, trend
from isotropy_icl.runs import encoding
from isotropy_icl.runs.experiment import Result
from isotropy_icl.runs.plan import Plan
from isotropy_icl.runs.store import Store
from isotropy_icl.stats import at_least, at_most

SHIPPED = shipped_root() / "results"


def plant(folder, name, **settings):
    """Store a shipped record's numbers under each unit of these settings."""
    chosen = {"n_classes": 5, "checkpoint_seeds": 0} if name == "transformer" else {"n_classes": 5}
    source = load_results(name, overrides={"n_classes": 5, "seeds": 1}, results=SHIPPED).records[0]
    plan = Plan.of(get_experiment(name), "recorded", chosen | settings, Store.at(folder))
    plan.store.prepare(name)
    for key in plan.units:
        result = Result(source.data, "float32")
        encoded = encoding.encode_record(plan.identities[key], result, source.provenance)
        plan.store.write_record(plan.record_path(key), *encoded)


def curves(values, depth=1):
    """From `[seed, x]`."""
    rows = [(5, depth, seed, x, y) for (seed, x), y in np.ndenumerate(values)]
    return pd.DataFrame(rows, columns=["n_classes", "depth", "seed", "x", "y"])


def test_the_tables_hold_the_records_numbers():
    runs = Runs.load("recorded", "cpu", SHIPPED, None, n_classes=5, depth=3, seeds=2)
    grid, ratios = runs.table("grid"), runs.trace_ratios()
    assert list(grid[grid.depth == LINEAR].accuracy) == list(runs.linear.table.accuracy)
    assert list(grid[grid.depth == 3].accuracy) == list(runs.transformer.table.accuracy)
    for run, W in runs.matrices().items():
        last = ratios.groupby(RUN).get_group(run)
        expected = np.trace(W, axis1=2, axis2=3) / np.linalg.norm(W, axis=(2, 3))
        np.testing.assert_allclose(
            last[last.step == 10_000].trace_ratio, expected.ravel(), atol=0.01
        )
    assert list(runs.trained(5)) == ["3 layers"]
    assert runs.shipped_grid().empty


def test_deep_seeds_beyond_the_profile_are_shown_and_never_missed(tmp_path):
    plant(tmp_path, "transformer", depth=3, seeds=5, max_deep_seeds=5)
    for path in (SHIPPED / "transformer").glob("K5-depth3-seed0.*"):
        shutil.copy(path, tmp_path / "transformer")
    runs = Runs.load("recorded", "cpu", tmp_path, None, n_classes=5, depth=3)
    assert "5 seeds (0 to 4) of K = 5 with 3 layers" in runs.provenance()
    assert not runs.transformer.missing
    exact = Runs.load("recorded", "cpu", tmp_path, {"n_classes": 5, "depth": 3})
    assert exact.title(5, 3) == "K = 5, 3 layers (3 seeds)"


def test_missing_runs_come_with_the_command_that_computes_them(tmp_path):
    folder = tmp_path / "my results"
    settings = {"norm": "pre", "depth": "1,2", "max_deep_seeds": None, "starts": "clones"}
    runs = Runs.load("recorded", "cpu", str(folder), settings, n_classes=[5])
    assert runs.commands["transformer"] in runs.provenance()
    assert "10 seeds (0 to 9) of K = 5 with 2 layers" in runs.provenance()
    words = shlex.split(runs.commands["transformer"])
    assert words[-2:] == ["--results", str(folder)]
    usual = get_experiment("transformer").settings("recorded")
    assert apply_overrides(usual, parse_assignments(words[6:-2:2])) == runs.transformer.settings
    with pytest.raises(InputError, match="Did you mean 'steps'"):
        Runs.load("recorded", "cpu", tmp_path, {"step": 5})


@pytest.mark.parametrize(("change", "depths"), [({}, {LINEAR, 1}), ({"query": "any"}, set())])
def test_shipped_runs_stand_beside_a_readers_only_on_the_same_test(tmp_path, change, depths):
    own = {"n_classes": 5, "depth": 1, "seeds": 1, "steps": 50, "checkpoint_seeds": 0} | change
    plant(tmp_path, "transformer", **own)
    beside = Runs.load("recorded", "cpu", tmp_path, own).shipped_grid()
    assert set(beside.depth) == depths
    assert set(beside.n_classes) <= {5}


def test_a_seed_counts_once_however_many_rows_it_has():
    values = np.random.default_rng(0).normal(size=(6, 4))
    table = pd.concat([curves(values), curves(values, depth=3)])
    (found,) = over_seeds(table, "y").itertuples()
    assert found.n_seeds == 6
    expected = stats.ttest_1samp(values.mean(axis=1), 0).confidence_interval()
    np.testing.assert_allclose([found.y_low, found.y_high], expected)


def test_a_trend_is_judged_within_seeds():
    random = np.random.default_rng(0)
    levels = random.normal(size=(8, 1)) + random.normal(scale=0.002, size=(8, 3))
    rising = curves(levels + np.array([0, 0.05, 0.1]))
    assert trend(at_least, rising, "y", "x").passed is True
    assert trend(at_most, rising, "y", "x").passed is False
    assert trend(at_least, curves(levels + np.array([0, 0.2, 0.1])), "y", "x").passed is False
    for undecided in (curves(levels), rising[rising.seed == 0], rising[rising.x == 0], rising[:0]):
        assert trend(at_least, undecided, "y", "x").passed is None
