"""The build, through the command line, on a book of two tiny chapters."""

import json
import os
import shutil
import subprocess
import sys
from zipfile import ZipFile

import nbformat
import pytest
from bs4 import BeautifulSoup

import isotropy_icl as icl
from isotropy_icl._project import shipped_root
from isotropy_icl.runs.provenance import code_provenance
from isotropy_icl.site.build import _kept_run, _publish, build_book
from isotropy_icl.site.download import save_figures, standalone
from isotropy_icl.site.sources import copy_sources, read_notebooks, select

CHAPTER = """\
# %% [markdown]
# # First chapter

# %% tags=["parameters"]
profile: str = "recorded"
device: str = "auto"
counts: list[int] = [111, 222]  # kept comment
word: str = "plain"
size: int = None

# %%
import os, warnings
import pandas as pd
from isotropy_icl.chapter import plots
from isotropy_icl.chapter import Chapter
from isotropy_icl.chapter import literal
from isotropy_icl.stats import at_most

chapter = Chapter(globals(), size={"smoke": 31, "recorded": 3100})
warnings.warn("stray" + "warning")
figure, axes = plots.panels(2)
chapter.figure(figure, "plot", caption="A $x$.", alt='a "plot"', data=pd.DataFrame({"w": ["=1+1"]}))
chapter.claim("small", "Lemma 7", "Few.", check=at_most(counts, 9), evidence=f"Sum {sum(counts)}.")

# %%
chapter.say(f"The word is {literal(word)}, on {os.environ['OMP_NUM_THREADS']} thread.")

# %% [markdown]
# See [the next one](second.ipynb) and [the claims](../claims.md).

# %% tags=["solution"]
chapter.solution(f"It is {6 * 7}.")
"""


def command(folder, *arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "isotropy_icl", *arguments],
        cwd=folder,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def make_book(folder):
    for name, text in {
        "_toc.yml": "format: jb-book\nroot: index\nchapters:\n"
        "- file: notebooks/first\n- file: notebooks/second\n- file: claims\n",
        "book/index.md": "# Front\n",
        "book/references.bib": "",
        "book/private.csv": "",
        "notebooks/private.py": "",
        "book/claims.md": "# Claims\n\n```{include} _generated/claims.md\n```\n",
        "notebooks/first.py": CHAPTER,
        "notebooks/second.py": "# %% [markdown]\n# # Second chapter\n\n# %%\nanswer = 42\n",
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    shutil.copy(shipped_root() / "_config.yml", folder)
    return folder


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = make_book(tmp_path_factory.mktemp("build") / "mon livre é {x} [2026]*")
    # Another environment's python3 kernel, which the build must not use.
    kernel = folder.parent / "kernels" / "python3" / "kernel.json"
    kernel.parent.mkdir(parents=True)
    kernel.write_text(json.dumps({"argv": ["false"], "display_name": "x", "language": "python"}))
    before = contents(folder)
    finished = command(
        folder,
        *("build", "--profile", "smoke", "--only", "first"),
        *("--set", "counts=[5,4]", "--set", "word=<u>*x*</u>"),
        JUPYTER_PATH=str(folder.parent),
        OMP_NUM_THREADS="7",
        ISOTROPY_ICL_REPOSITORY="https://github.com/OWNER/NAME",
    )
    assert finished.returncode == 0, finished.stderr
    return folder, before, finished


def test_the_sources_are_untouched(built):
    folder, before, _ = built
    after = {path: data for path, data in contents(folder).items() if "_build" not in path.parts}
    assert after == before


def test_the_page_shows_this_run(built):
    folder, _, finished = built
    page = (folder / "_build/html/notebooks/first.html").read_text()
    assert "Sum 9." in page
    assert "smoke run" in page
    assert page.count("kept comment") == 1
    assert ">222<" not in page
    assert "<u>" not in page
    assert "on 1 thread" in page
    assert "It is 42." in BeautifulSoup(page, "html.parser").select_one("details.solution").text
    assert "colab.research.google.com/github/OWNER/NAME/blob/notebooks/first.ipynb" in page
    assert "straywarning" not in page
    assert "straywarning" in finished.stderr
    assert "[1/1] first" in finished.stderr
    assert "left the chapter out" in (folder / "_build/html/notebooks/second.html").read_text()


def test_claims_and_downloads(built):
    site = built[0] / "_build/html"
    (claim,) = json.loads((site / "claims.json").read_text())["claims"]
    assert (claim["item"], claim["verdict"]) == ("Lemma 7", "holds")
    assert claim["link"] in (site / "claims.html").read_text()
    assert (site / "downloads/first/plot.csv").read_text() == "w\n'=1+1\n"
    notebook = nbformat.read(site / "downloads/first.ipynb", as_version=4)
    nbformat.validate(notebook)
    assert notebook.metadata.kernelspec.name == "python3"
    text = "\n".join(cell.source for cell in notebook.cells)
    assert "counts: list[int] = [5, 4]" in text
    assert "size: int = None" in text  # so that another profile brings its own
    commit = code_provenance()["commit"]
    assert "git+https://github.com/OWNER/NAME" + (f"@{commit}" if commit else "") in text
    assert f"NAME/blob/{commit or 'HEAD'}/book/claims.md)" in text
    assert notebook.cells[-1].metadata.jupyter.source_hidden
    assert notebook.cells[-1].metadata.cellView == "form"
    assert b"/FontFile2" in (site / "downloads/first/plot.pdf").read_bytes()  # TrueType


def test_a_download_without_a_repository_links_only_to_the_web():
    text = "[a](b.ipynb), [c](../d.md#e), [f](https://example.org/g.md), `[h](i.md)`"
    _, cell = standalone([nbformat.v4.new_markdown_cell(text)], "", None)
    assert cell.source == "a, c, [f](https://example.org/g.md), `[h](i.md)`"


def test_figures_come_out_of_an_executed_notebook(built, tmp_path):
    executed = built[0] / "_build/isotropy-icl-work/executed/first.ipynb"
    assert save_figures(executed, tmp_path) == ["plot.png", "plot.pdf", "plot.csv"]
    assert (tmp_path / "plot.csv").read_text() == "w\n'=1+1\n"
    (tmp_path / "plot.csv").write_text("mine")
    with pytest.raises(icl.InputError, match=r"plot\.csv already exists"):
        save_figures(executed, tmp_path)
    with pytest.raises(icl.InputError, match=r"is not an \.ipynb"):
        save_figures(built[0] / "notebooks/first.py", tmp_path)


def test_a_partial_build_keeps_the_finished_chapters(built, tmp_path):
    folder = shutil.copytree(built[0], tmp_path / "copy")
    assert command(folder, "build", "--only", "second").returncode == 0
    site = folder / "_build/html"
    page = (site / "notebooks/first.html").read_text()
    assert all(text in page for text in ("Sum 9.", "Kept from a build", "Some chapters are from"))
    assert (site / "downloads/first/plot.csv").exists()
    ledger = json.loads((site / "claims.json").read_text())
    assert (ledger["profile"], len(ledger["claims"])) == ("mixed", 1)

    shutil.rmtree(folder / "_build/isotropy-icl-work")
    with pytest.raises(icl.InputError, match="finished chapter first"):
        _kept_run("first", site, folder / "_build/isotropy-icl-work")


def test_chapters_run_side_by_side_and_every_failure_is_reported(tmp_path):
    make_book(tmp_path)
    for own, other in [("first", "second"), ("second", "first")]:
        (tmp_path / f"notebooks/{own}.py").write_text(
            f"# %%\nimport pathlib, time\npathlib.Path('{own}').touch()\nfor _ in range(1200):\n"
            f"    assert not pathlib.Path('{other}').exists(), 'met {other}'\n    time.sleep(0.1)\n"
        )
    finished = command(tmp_path, "build", "--workers", "2", "--keep-going")
    assert finished.returncode == 1
    assert all(f"met {name}" in finished.stderr for name in ("first", "second"))


def test_one_failure_stops_the_other_chapters(tmp_path):
    make_book(tmp_path)
    (tmp_path / "notebooks/first.py").write_text(
        "# %%\nimport time\ntime.sleep(300)\nopen('late', 'w')"
    )
    (tmp_path / "notebooks/second.py").write_text("# %%\n1 / 0\n")
    finished = command(tmp_path, "build", "--workers", "2")
    assert "second.py failed" in finished.stderr
    assert "Traceback" not in finished.stderr
    assert not (tmp_path / "late").exists()


@pytest.mark.parametrize(
    ("addition", "expected"),
    [
        ("# %%\nanswer / 0\n", ["second.py failed in cell 3", "`answer / 0`", "ZeroDivisionError"]),
        ("# %%\nimport os\nos._exit(1)\n", ["second.py failed in cell 3", "kernel died"]),
        ("# %%\nimport sys\nsys.exit()\n\n# %%\n1\n", ["second.py failed in cell 3"]),
        ("# %% [markdown]\n# [dead](nowhere.md)\n", ["Jupyter Book failed", "nowhere.md"]),
    ],
)
def test_a_failure_is_named_and_keeps_the_last_good_site(built, tmp_path, addition, expected):
    folder = shutil.copytree(built[0], tmp_path / "copy")
    with (folder / "notebooks/second.py").open("a") as notebook:
        notebook.write("\n" + addition)
    before = contents(folder / "_build/html")
    finished = command(folder, "build", "--only", "second")
    assert finished.returncode == 1
    assert all(text in finished.stderr for text in expected), finished.stderr
    assert "Traceback" not in finished.stderr
    assert contents(folder / "_build/html") == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"profile": "quick"}, "'quick'.*recorded, smoke, paper"),
        ({"only": ["frist"]}, "'frist'. Did you mean 'first'"),
        ({"assignments": ["count=3"]}, "'count'. Did you mean 'counts'"),
        ({"assignments": ["counts=many"]}, "counts.*'many'"),
        ({"assignments": ["counts"]}, "NAME=VALUE.*not 'counts'"),
        ({"assignments": ["profile=smoke"]}, "Use --profile"),
        ({"assignments": ["counts=[true,true]"]}, "counts.*true"),
        ({"workers": 0}, "--workers must be"),
        ({"device": "cuda:99"}, "'cuda:99' was asked for"),
        ({"out": "book/out"}, "inside the book's sources"),
    ],
)
def test_bad_options_are_refused_before_any_work(tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(make_book(tmp_path))
    options = {"profile": "smoke", "only": [], "assignments": [], "device": "cpu", **change}
    out = tmp_path / options.pop("out", "out")
    with pytest.raises(icl.InputError, match=message):
        build_book(**options, out=out, results=None)
    assert not out.exists()


def test_publishing_keeps_users_files_and_drops_stale_pages(tmp_path):
    def publish(name):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.html").write_text('<script src="_static/statements.js">')
        _publish(tmp_path / name, tmp_path / "html")

    publish("old")
    for mine in ("CNAME", "mine.html"):
        (tmp_path / "html" / mine).write_text("mine")
    publish("new")
    assert {path.name for path in (tmp_path / "html").iterdir()} == {
        "CNAME",
        "mine.html",
        "new.html",
    }


def test_a_name_may_hold_dots(tmp_path):
    make_book(tmp_path)
    (tmp_path / "notebooks/second.py").rename(tmp_path / "notebooks/first.v2.py")
    (tmp_path / "_toc.yml").write_text(
        (tmp_path / "_toc.yml").read_text().replace("second", "first.v2")
    )
    (chosen,) = select(read_notebooks(tmp_path), ["first.v2"])
    assert (chosen.name, chosen.title) == ("first.v2", "Second chapter")


def test_the_archive_holds_the_book_and_nothing_else_of_the_readers(built):
    names = ZipFile(built[0] / "_build/html/downloads/isotropy-icl.zip").namelist()
    assert {"isotropy-icl/notebooks/first.py", "isotropy-icl/src/isotropy_icl/errors.py"} < set(
        names
    )
    assert [name for name in names if "private" in name or "pycache" in name] == []


def test_someone_elses_folder_is_never_replaced(tmp_path):
    (tmp_path / "html").mkdir()
    (tmp_path / "html/index.html").write_text("mine")
    with pytest.raises(icl.InputError, match="not made by this command"):
        build_book("smoke", [], tmp_path, [], "cpu", None)


def test_init_copies_everything_or_nothing(tmp_path):
    copy_sources(tmp_path)
    copy_sources(tmp_path)
    (tmp_path / "notebooks/setting.py").write_text("edited")
    (tmp_path / "_toc.yml").unlink()
    before = contents(tmp_path)
    with pytest.raises(icl.InputError, match=r"setting\.py already exists"):
        copy_sources(tmp_path)
    assert contents(tmp_path) == before
