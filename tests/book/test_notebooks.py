import json

import jupytext
import papermill
import pytest
from shape import shape_faults

from isotropy_icl._project import shipped_root
from isotropy_icl.chapter.claims import PAPER_ITEMS
from isotropy_icl.site.sources import read_notebooks

NOTEBOOKS = read_notebooks(shipped_root())


def test_every_notebook_is_in_the_book():
    on_disk = {path.stem for path in (shipped_root() / "notebooks").glob("*.py")}
    assert on_disk == {notebook.name for notebook in NOTEBOOKS}


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.name)
def test_plain_papermill_sees_the_kernel_and_every_parameter(notebook, tmp_path):
    assert set(notebook.content.metadata.kernelspec) == {"name", "display_name", "language"}
    jupytext.write(notebook.content, tmp_path / "plain.ipynb")
    seen = papermill.inspect_notebook(tmp_path / "plain.ipynb")
    assert set(seen) == set(notebook.parameters) >= {"profile", "device"}


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.name)
def test_the_experiments_are_visible_and_every_exercise_is_solved(notebook):
    assert shape_faults(notebook.content.cells) == []


@pytest.mark.book
def test_every_notebook_runs_from_nothing_at_smoke(build, tmp_path):
    site = build("--profile", "smoke")
    for notebook in NOTEBOOKS:
        assert "smoke run" in (site / "notebooks" / f"{notebook.name}.html").read_text()
    claims = json.loads((site / "claims.json").read_text())["claims"]
    assert set(PAPER_ITEMS) <= {claim["item"] for claim in claims}

    downloaded = papermill.execute_notebook(site / "downloads/setting.ipynb", None, cwd=tmp_path)
    assert "Definition 1: " in json.dumps(downloaded)
