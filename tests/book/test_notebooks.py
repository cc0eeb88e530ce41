import json

import jupytext
import papermill
import pytest
from shape import shape_faults

from isotropy_icl._project import shipped_root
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
def test_a_smoke_build_says_so_and_its_download_runs(build, tmp_path):
    """`test_cuda_rules.py` runs every chapter at this profile, without the cost of a kernel."""
    site = build("--profile", "smoke", "--only", "setting", "--only", "nearest_mean")
    for name in ("setting", "nearest_mean"):
        assert "smoke run" in (site / "notebooks" / f"{name}.html").read_text()

    downloaded = papermill.execute_notebook(site / "downloads/setting.ipynb", None, cwd=tmp_path)
    assert "Definition 1: " in json.dumps(downloaded)
