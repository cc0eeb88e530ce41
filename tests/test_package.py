"""The package as installed outside the checkout."""

import os
import subprocess
import sys

import pytest

import isotropy_icl as icl
from isotropy_icl._project import shipped_root
from isotropy_icl.site.sources import source_files

ROOT = shipped_root()


def python(*arguments, **options):
    finished = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, **options
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def install(source, folder):
    python("-m", "pip", "install", "--no-deps", "--target", folder, source)
    return folder / "isotropy_icl"


def test_a_wheel_builds_the_book_from_any_folder(tmp_path):
    python("-m", "build", "--outdir", tmp_path, ROOT)  # through the source distribution
    package = install(next(tmp_path.glob("*.whl")), tmp_path / "où installé")
    for path in [*source_files(ROOT), *(ROOT / "results").glob("[!.]*/**/*.*")]:
        assert (package / "_bundled" / path.relative_to(ROOT)).read_bytes() == path.read_bytes()
    assert not (package / "_bundled/results/.work").exists()  # left by `copy --to results`

    elsewhere = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(package.parent)}}
    found = python(
        "-c", "from isotropy_icl import _project as p; print(p.shipped_root())", **elsewhere
    )
    assert found.strip() == str(package / "_bundled")
    options = ["--only", "setting", "--profile", "smoke", "--out", "mon été"]
    python("-m", "isotropy_icl", "build", *options, **elsewhere)
    assert "Definition 1" in (tmp_path / "mon été/html/notebooks/setting.html").read_text()


def test_a_git_url_carries_the_data(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    package = install(f"git+{ROOT.as_uri()}", tmp_path)
    for pattern in ["_bundled/notebooks/*.py", "_bundled/results/*/*", "language/**/*.csv"]:
        assert list(package.glob(pattern)), pattern


@pytest.mark.parametrize("option", ["--help", "--version"])
def test_help_imports_nothing_heavy(option):
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules));"
        "from isotropy_icl.cli import main; main()"
    )
    assert not {"torch", "numpy", "pandas", "IPython"} & set(python("-c", script, option).split())


def test_every_export_loads_and_is_in_the_reference():
    reference = (ROOT / "book/manual/library.md").read_text()
    for name in icl.__all__:
        assert getattr(icl, name).__doc__
        assert f"isotropy_icl.{name}\n" in reference
