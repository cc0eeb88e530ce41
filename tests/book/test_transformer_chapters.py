"""The chapters on appendix J.1, with a reader's own runs."""

import re
import shlex
import shutil

import pytest
from rehearsal import rehearse, source_of

from isotropy_icl._project import shipped_root
from isotropy_icl._values import parse_assignments
from isotropy_icl.experiments import load_results


def test_missing_runs_come_with_the_command_that_computes_them(tmp_path):
    folder = tmp_path / "my results"
    found = load_results("transformer", overrides={"norm": "pre", "depth": "1,2"}, results=folder)
    words = shlex.split(re.search("```(.*)```", found.describe())[1])
    assert words[-2:] == ["--results", str(folder)]
    again = load_results(words[2], overrides=parse_assignments(words[6:-2:2]), results=folder)
    assert again.missing == found.missing != []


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
    assert any(f"`{experiment}` on record: 1 of 2" in text for text in found.texts)
    # One run can show a head in every layer. It has no spread, so it can show no mean.
    of_means = {verdict for card, verdict in found.verdicts.items() if card != "diagonal-head"}
    assert of_means <= {"inconclusive", "not tested"}
