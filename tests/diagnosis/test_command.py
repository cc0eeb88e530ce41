import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from manual import MANUAL, blocks, commands
from typer.testing import CliRunner

import isotropy_icl as icl
from isotropy_icl.cli import app, main
from isotropy_icl.cli.own_data import read_counts
from isotropy_icl.diagnosis import WORD_VECTORS

pytestmark = pytest.mark.filterwarnings("ignore:There is no prediction")

PAGE = MANUAL / "own-embeddings.md"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*words):
    command = ["diagnose", *words, "--n-tasks", "300"]
    return CliRunner().invoke(app, command, catch_exceptions=False).output


def test_a_named_count_may_have_spaces_and_commas_in_its_label():
    assert read_counts(" billing=12, lost, or stolen = 4,") == {"billing": 12, "lost, or stolen": 4}


def test_the_manuals_examples_work_from_nothing(capsys):
    names = {}
    exec(blocks(PAGE, "python")[0], names)
    assert "nearest_mean" in capsys.readouterr().out

    make, command = commands(PAGE)[:2]
    exec(make[2], {})
    output = CliRunner().invoke(app, command[1:], catch_exceptions=False).output
    shown = blocks(PAGE, "text")[0]
    assert without_numbers(output) == without_numbers(shown)
    assert numbers(output) == pytest.approx(numbers(shown), abs=0.025)

    pd.testing.assert_frame_equal(pd.read_csv("errors.csv"), pd.DataFrame(names["found"]))
    assert Path("errors.png").read_bytes().startswith(b"\x89PNG")


def numbers(text):
    return [float(number) for number in re.findall(r"\d+\.\d+", text)]


def without_numbers(text):
    return re.sub(r"\d+\.\d+", "", text).split()


def test_copies_are_asked_about_and_the_rows_used_are_reported():
    x = np.random.default_rng(0).normal(size=(40, 3))
    np.savez("x.npz", x=x.repeat(3, axis=0), y=np.repeat([0, 1], 60))
    with pytest.raises(icl.InputError, match="40 of 60 rows are copies"):
        run("x.npz", "--counts=2,2")
    assert "Used 120 rows" in run("x.npz", "--counts=2,2", "--copies=keep")
    assert re.search("Used 40 rows.* 80 as copies", run("x.npz", "--counts=2,2", "--copies=drop"))


def test_running_out_of_memory_is_a_message(monkeypatch):
    def too_large(*_, **__):
        raise MemoryError("Unable to allocate 8 GiB")

    monkeypatch.setattr("isotropy_icl.tables.read_embeddings", too_large)
    monkeypatch.setattr("sys.argv", ["isotropy-icl", "diagnose", "x.npz", "--counts=2,2"])
    with pytest.raises(SystemExit, match=r"Out of memory.*8 GiB"):
        main()


def test_named_counts_report_each_class_from_the_chosen_columns():
    x, y = np.random.default_rng(0).normal(size=(60, 3)), ["$x^$", "b, c", "d"] * 20
    pd.DataFrame(x, columns=list("uvw")).assign(label=y).to_csv("t.csv", index=False)
    options = ["--counts", "b, c=3,$x^$=1", "--columns", "u,w", "--csv=o.csv", "--figure=o.svg"]
    assert "on the majority" in run("t.csv", *options)
    expected = icl.diagnose(x[:, ::2], y, {"b, c": 3, "$x^$": 1}, n_tasks=300)
    pd.testing.assert_frame_equal(pd.read_csv("o.csv"), pd.DataFrame(expected), check_dtype=False)


def test_text_is_embedded_as_the_shipped_vectors_were(missing):
    with np.load(WORD_VECTORS) as shipped:
        rows = np.concatenate([np.flatnonzero(shipped["y"] == c)[:12] for c in ("plant", "animal")])
        x, y, text = (shipped[name][rows] for name in ("x", "y", "text"))
    pd.DataFrame({"sentence": text, "kind": y}).to_csv("words.csv")
    model = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        run("words.csv", "--counts=3,1", "--label=kind", "--csv=out.csv", "--model", model)
    except icl.InputError as error:
        if "Cannot load" not in str(error):
            raise
        missing(str(error))
    expected = icl.diagnose(x, y, [3, 1], n_tasks=300).measured
    assert list(pd.read_csv("out.csv").measured) == pytest.approx(list(expected), abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--counts ,", "--counts takes whole numbers"),
        ("--counts 3,x", "--counts .*'3,x'"),
        ("--counts a=3,b", "a whole number a label"),
        ("--counts a=3,a=1", "names 'a' twice"),
        ("--counts a=3,b=1 --query-class 1 --model never-loaded", "leave out the query"),
        ("--counts a=3,c=1 --model never-loaded", "Unknown label 'c'"),
        ("--counts 3,1 --csv mine.csv", "would destroy"),
        ("--counts 3,1 --csv absent/out.csv", "folder that exists"),
        ("--counts 3,1 --figure out.doc", "figure type"),
        ("--counts 3,1 --model never-loaded", "Class 'a' has too few distinct rows"),
    ],
)
def test_a_mistake_is_refused_before_the_work(options, message):
    Path("mine.csv").write_text("text,label\nhen,a\noak,b\n")
    with pytest.raises(icl.InputError, match=message):
        run("mine.csv", *options.split())
