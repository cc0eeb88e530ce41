"""The examples in the README and the manual."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from inline_workers import inline_workers
from manual import MANUAL, blocks, commands
from rehearsal import cells_of, rehearse
from shape import shape_faults

import isotropy_icl as icl
from isotropy_icl import cli
from isotropy_icl._project import shipped_root
from isotropy_icl.experiments import get_experiment
from isotropy_icl.experiments._language import SMALL_MODELS
from isotropy_icl.language import wordnet

ROOT = shipped_root()
README = ROOT / "README.md"

TINY_TRAINING = {"steps": 2, "batch_size": 4, "test_tasks": 4, "seeds": 1}
TINY_STUDY = {"n_prompts": 2, "patterns": ((2, 2, 2), (3, 2, 1))}
NEEDS_A_CLUSTER_GPU_OR_PLACEHOLDER = {"--scheduler", "cuda", "DIR"}


@pytest.mark.parametrize("page", [README, *sorted(MANUAL.glob("*.md"))], ids=lambda page: page.stem)
def test_every_command_parses(page):
    parsers = typer.main.get_command(cli.app).commands
    for words in commands(page):
        if words[0] == "isotropy-icl":
            parsers[words[1]].make_context(words[1], words[2:])
        elif words[0] == "make":
            subprocess.run(["make", "--dry-run", *words[1:]], cwd=ROOT, check=True)


@pytest.mark.parametrize("page", [README, MANUAL / "experiments.md"], ids=lambda page: page.stem)
def test_the_first_python_example_prints_a_result(page, capsys):
    exec(blocks(page, "python")[0], {})
    assert re.search(r"0\.\d", capsys.readouterr().out)


def test_the_readme_links_to_files_that_exist():
    targets = re.findall(r"\]\(([^)#]+)", README.read_text())
    assert [target for target in targets if not (ROOT / target).is_file()] == []


@pytest.mark.book
def test_the_notebook_manual_runs_as_written(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = "".join(blocks(MANUAL / "notebooks.md", "bash"))
    finished = subprocess.run(
        ["bash", "-ec", script],
        cwd=tmp_path,
        env={**os.environ, "PATH": path},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    assert "unknown parameter" not in finished.stderr
    for result in ["_build/mine/html/notebooks/theorem_6.html", "my-book/result.ipynb"]:
        assert "A prompt with [8, 4, 2, 1] examples" in (tmp_path / result).read_text()


@pytest.fixture
def follow(tmp_path, monkeypatch, real, capfd):
    """Runs a page's commands as written, on profiles so small that hours become seconds."""
    for model in SMALL_MODELS:
        real(model)
    sizes = dict.fromkeys(["transformer", "linear", "training_mix"], TINY_TRAINING)
    sizes["planted"] = {"patterns": ((1,) * 5,), "stable_ranks": (2.0,), "other_scales": ()}
    sizes["paired"] = {"patterns": {1: (1, 1, 1), 3: (2, 1, 1)}, "n_queries": 1}
    for name, size in (sizes | {"llm": TINY_STUDY | {"n_subsets": 4}}).items():
        profiles = get_experiment(name).PROFILES
        for profile, full in profiles.items():
            monkeypatch.setitem(profiles, profile, full.model_copy(update=size))
    monkeypatch.setattr(cli.options, "stop_at_ctrl_c", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    shutil.copy(wordnet.TABLE, "words.csv")
    Path("my-words.csv").write_text(blocks(MANUAL / "own-model-and-words.md", "text")[0])

    def run(page):
        for program, *words in commands(MANUAL / page):
            if program == "isotropy-icl" and not NEEDS_A_CLUSTER_GPU_OR_PLACEHOLDER & set(words):
                if words[0] == "build":  # its kernel is another process, with the full profiles
                    words += [f"--set=n_prompts={TINY_STUDY['n_prompts']}"]
                assert not cli.app(words, standalone_mode=False), words
        return capfd.readouterr().out

    with inline_workers():
        yield run


def run_python(page, index, **names):
    exec(blocks(MANUAL / page, "python")[index], names)
    return names


@pytest.mark.book
def test_the_manual_of_runs_and_records(follow):
    printed = follow("runs.md")  # its `verify` also recomputes a sample of the shipped results
    assert "recomputed and agree" in printed
    assert set(re.findall(r"^skipped +(\w+)", printed, re.M)) <= {"real_prompts"}  # needs its file
    assert "Copied 6 records" in printed
    found = run_python("runs.md", 1, profile="recorded", device="cpu", results=None)["found"]
    assert (len(found.records), found.missing) == (2, [])
    assert run_python("runs.md", -1)["record"]["experiment"] == "transformer"


@pytest.mark.book
def test_the_manual_of_the_experiments(follow):
    assert "linear: all 2 units are done" in follow("experiments.md")
    assert run_python("experiments.md", 1, icl=icl)["model"].key_query().shape == (1, 2, 20, 20)


@pytest.mark.book
def test_the_manual_of_the_command_line(follow):
    assert re.search(r"(?s)transformer: all 2 units.*llm: all .*gpt2", follow("index.md"))


@pytest.mark.book
def test_the_manual_of_ones_own_model_and_words(follow):
    assert "SmolLM2" in follow("own-model-and-words.md")
    page = Path("_build/mine/html/notebooks/language_models.html").read_text()
    assert "Send each ticket to one of these teams" in page
    records = [json.loads(path.read_text()) for path in Path("isotropy-results/llm").glob("*.json")]
    assert {record["provenance"]["profile"] for record in records} == {"recorded"}  # all by `run`
    names = run_python("own-model-and-words.md", 0)
    assert names["scorer"].score(names["context"], ["hen ->"], names["labels"]).shape == (1, 2)


def test_the_example_section_runs_and_keeps_the_rules():
    (source,) = blocks(MANUAL / "add-a-chapter.md", "python")
    found = rehearse(source, device="cpu")
    assert found.verdicts == {"rank-helps": "holds"}
    assert shape_faults(cells_of(source)) + found.figure_faults == []
