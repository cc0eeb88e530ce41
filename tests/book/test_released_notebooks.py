"""Notebooks that people copied from a release keep running."""

import subprocess
from importlib import import_module

import pytest
from rehearsal import rehearse

from isotropy_icl._moved import MOVED
from isotropy_icl._project import shipped_root

RELEASE = "ad30b87102396db04e85c6f04598d21514312300"
THEORY = (
    "setting",
    "theorem_5",
    "theorem_6",
    "implicit_bias",
    "haar_concentration",
    "inside_max_margin",
    "sample_complexity",
)
# These read the shipped records, which is quicker than a smoke run and covers more.
EXPERIMENTS = ("softmax_transformers", "what_attention_learns", "language_models")


@pytest.fixture
def released(missing):
    def read(path):
        command = ["git", "show", f"{RELEASE}:{path}"]
        shown = subprocess.run(command, cwd=shipped_root(), capture_output=True, encoding="utf-8")
        return missing("needs the git history") if shown.returncode else shown.stdout

    return read


@pytest.mark.book
@pytest.mark.parametrize("name", [*THEORY, *EXPERIMENTS, "beyond_the_paper"])
def test_a_copied_notebook_runs(released, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"profile": "smoke"} if name in THEORY else {"n_tasks": 2000}
    source = released(f"notebooks/{name}.py")
    assert len(rehearse(source, device="cpu", **sizes).claims) >= 6


@pytest.mark.parametrize("old", MOVED)
def test_a_moved_module_lacks_what_it_never_had(old):
    for home in MOVED[old]:
        import_module(f"isotropy_icl.{home}")
    with pytest.raises(AttributeError, match=f"{old}.*no_such_name"):
        _ = import_module(f"isotropy_icl.{old}").no_such_name


def test_a_star_import_from_a_moved_module_brings_its_names():
    exec("from isotropy_icl.theory.evidence import *", names := {})
    assert names["at_most"](1, 2).passed
