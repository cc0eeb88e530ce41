"""Unlike runs in one table."""

import pytest

from isotropy_icl._csv import to_csv
from isotropy_icl._project import shipped_root
from isotropy_icl.experiments import get_experiment, load_results
from isotropy_icl.runs.export import export_table
from isotropy_icl.runs.plan import Plan
from isotropy_icl.runs.runner import run
from isotropy_icl.runs.store import Store

pytestmark = pytest.mark.usefixtures("inline")

SHIPPED = shipped_root() / "results"


def whole_folder(plan):
    return export_table(plan.experiment, plan.results().records + plan.other_records())


def test_a_setting_that_differs_gets_a_column(plan):
    run(plan(seeds=0))
    assert list(whole_folder(plan())) == ["seed", "steps", "word", "end"]
    run(plan(seeds=1, scale=2))
    run(plan(seeds=0, steps=2))
    table = whole_folder(plan())
    assert list(table) == ["seed", "steps", "word", "end", "scale"]
    rows = sorted(table[["seed", "steps", "scale"]].itertuples(index=False))
    assert rows == [(0, 2, 1), (0, 6, 1), (1, 6, 2)]


def test_word_lists_that_differ_get_a_column_that_names_their_files(plan, tmp_path):
    run(plan(seeds=0, words=["cat", "dog"]))
    run(plan(seeds=0, words=["cat", "hen"]))
    table = whole_folder(plan())
    assert not table.duplicated(["word", "inputs"]).any()
    for word, start in zip(table["word"], table["inputs"], strict=True):
        (file,) = (tmp_path / "out/toy").glob(f"{start}*")
        assert word in file.read_text()


def test_two_learning_rates_of_linear_attention():
    tiny = {"n_classes": 5, "seeds": 1, "steps": 2, "test_tasks": 4, "stable_ranks": 2}
    other = {"learning_rate": 0.1, "distinct_batches": 2, "energies": [50, 60]}
    for settings in (other, {"learning_rate": 1e-5}):
        plan = Plan.of(get_experiment("linear"), "smoke", tiny | settings, Store.at("out"))
        run(plan)
    header, first, *_, last = to_csv(whole_folder(plan)).splitlines()
    assert header.endswith(",nearest_mean_accuracy,learning_rate,distinct_batches,energies")
    assert first.endswith(',1e-05,,"[120.0,240.0]"')
    assert last.endswith(',0.1,2,"[50.0,60.0]"')


@pytest.mark.parametrize("name", sorted(path.name for path in SHIPPED.glob("[!.]*/")))
def test_the_shipped_results_need_no_further_column(name):
    found = load_results(name, results=SHIPPED)
    assert export_table(found.experiment, found.records).equals(found.table)
