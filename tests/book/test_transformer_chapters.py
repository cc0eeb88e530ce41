"""The chapters on appendix J.1, with a reader's own runs."""

import ast
import re
import shlex
import shutil

import numpy as np
import pytest
from rehearsal import rehearse, source_of
from scipy.stats import norm

import isotropy_icl as icl
from isotropy_icl._project import shipped_root
from isotropy_icl._values import parse_assignments
from isotropy_icl.experiments import load_results
from isotropy_icl.experiments._trained_runs import load_runs


def test_missing_runs_come_with_the_command_that_computes_them(tmp_path):
    folder = tmp_path / "my results"
    found = load_results("transformer", overrides={"norm": "pre", "depth": "1,2"}, results=folder)
    words = shlex.split(re.search("```(.*)```", found.describe())[1])
    assert words[-2:] == ["--results", str(folder)]
    again = load_results(words[2], overrides=parse_assignments(words[6:-2:2]), results=folder)
    assert again.missing == found.missing != []


def test_the_rules_meet_the_very_tasks_that_the_records_were_tested_on():
    runs = load_runs("recorded", "cpu", None, None, n_classes=[5], depth=[1], seeds=2)
    point = "pattern == 5 and stable_rank == 2"
    tasks = runs.test_tasks(n_classes=5, seed=1, pattern=5, stable_rank=2)
    recorded = runs.linear_tests.query(f"seed == 1 and {point}").nearest_mean_accuracy
    found = icl.evaluate({"mean": icl.nearest_mean}, tasks).accuracy
    assert found.item() == pytest.approx(recorded.item(), abs=0.0015)

    (kept,) = runs.kept
    tasks = runs.test_tasks(n_classes=5, seed=0, pattern=5, stable_rank=2)
    recorded = runs.softmax_tests.query(f"seed == 0 and {point}").accuracy
    found = icl.evaluate({"kept": runs.model(kept)}, tasks).accuracy
    assert found.item() == pytest.approx(recorded.item(), abs=0.0025)


def test_each_experiment_gets_its_own_settings_and_a_misspelt_one_is_refused(tmp_path):
    settings = {"norm": "pre", "initial_std": 0.5, "steps": 7, "seeds": 3}
    runs = load_runs("recorded", "cpu", str(tmp_path), settings, seeds=1, depth=None)
    softmax, linear = runs.softmax.settings, runs.linear.settings
    assert (softmax.norm, softmax.steps, softmax.seeds, softmax.depth) == ("pre", 7, 1, (1, 3, 5))
    assert (linear.initial_std, linear.steps, linear.seeds) == (0.5, 7, 1)
    with pytest.raises(icl.InputError, match="stepz"):
        load_runs("recorded", "cpu", str(tmp_path), {"stepz": 7})


def function_of(chapter, name):
    """One function of a chapter, without running the chapter."""
    statements = ast.parse(source_of(chapter)).body
    (definition,) = (each for each in statements if getattr(each, "name", "") == name)
    names = {"np": np}
    exec(ast.unparse(definition), names)
    return names[name]


def test_the_bounds_exponent_is_the_least_of_the_papers_three_terms():
    """The constant is fitted, so a card would not notice every slip in the exponent."""
    t, ratio, n_classes = np.exp(np.random.default_rng(0).uniform(0, 4, size=(3, 200)))
    terms = np.array([(ratio * t / n_classes) ** 2, ratio * t / n_classes, t**2 / n_classes])
    assert set(terms.argmin(axis=0)) == {0, 1, 2}
    exponent = function_of("what_attention_learns", "exponent")
    np.testing.assert_allclose(exponent(t, ratio, n_classes), terms.min(axis=0))


def test_the_cheat_names_the_centre_under_which_the_query_is_most_likely():
    tasks = icl.sample_tasks([4, 2, 1], [1, 1, 1], dim=4, n_tasks=50, query_class=None)
    density = norm.logpdf(tasks.query[:, None].numpy(), tasks.centers.numpy()).sum(axis=2)
    logits = function_of("softmax_transformers", "told_the_centres")(tasks)
    assert logits.argmax(dim=1).tolist() == density.argmax(axis=1).tolist()


@pytest.mark.book
@pytest.mark.parametrize("name", ["softmax_transformers", "what_attention_learns"])
@pytest.mark.parametrize(
    ("experiment", "run"), [("transformer", "K5-depth1-seed1"), ("linear", "K5-seed1")]
)
def test_one_run_of_one_experiment_is_shown_and_decides_nothing(name, experiment, run, tmp_path):
    (tmp_path / experiment).mkdir()
    for path in (shipped_root() / "results" / experiment).glob(f"{run}.*"):
        shutil.copy(path, tmp_path / experiment)
    found = rehearse(source_of(name), results=str(tmp_path), n_classes=[5], depth=[1], seeds=2)
    assert any(f"`{experiment}` has 1 of 2" in text for text in found.texts)
    # One run can show a head in every layer. It has no spread, so it can show no mean.
    of_means = {verdict for card, verdict in found.verdicts.items() if card != "diagonal-head"}
    assert of_means <= {"inconclusive", "not tested"}
