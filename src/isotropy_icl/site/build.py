"""``isotropy-icl build``: execute the notebooks, stage a copy of the book, and render it."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nbformat
import yaml
from filelock import FileLock, Timeout
from pydantic_core import to_jsonable_python

from isotropy_icl._checks import whole_number
from isotropy_icl._devices import describe_hardware
from isotropy_icl._project import check_profile
from isotropy_icl._values import parse_assignments, read_value
from isotropy_icl.errors import IclError, InputError, unknown_name
from isotropy_icl.site import sources
from isotropy_icl.site.execute import default_workers, execute_all
from isotropy_icl.site.ledger import ledger_files
from isotropy_icl.site.pages import DOWNLOADS, chapter_files

_WORK = "isotropy-icl-work"
_REPOSITORY_VARIABLE = "ISOTROPY_ICL_REPOSITORY"


def build_book(
    profile: str,
    only: Sequence[str],
    out: Path,
    assignments: Sequence[str],
    device: str,
    results: Path | None,
    workers: int | None = None,
    keep_going: bool = False,
    commit: str | None = None,
) -> None:
    """Build the site in ``out/html``. Until the last step, the site already there is untouched."""
    check_profile(profile)
    today, hardware = f"{datetime.now(UTC):%Y-%m-%d}", describe_hardware(device)
    workers = default_workers(profile, device) if workers is None else workers
    whole_number("--workers", workers)
    root, site, work = sources.find_sources(), out / "html", out.resolve() / _WORK
    book = {notebook.name: notebook for notebook in sources.read_notebooks(root)}
    chosen = sources.read_notebooks(root, only)
    if results is None and profile == "smoke":
        results = work / "results"  # a smoke run starts from nothing
    options = {"profile": profile, "device": device, "results": results and str(results)}
    parameters = _parameters(chosen, options, assignments)
    config = _configuration(root)
    if any(work.is_relative_to(root.resolve() / part) for part in ("book", "notebooks", "src")):
        raise InputError(f"--out {out} is inside the book's sources. Choose a folder outside them.")
    if site.exists() and any(site.iterdir()) and not (site / "claims.json").exists():
        raise InputError(f"{site} was not made by this command. Move it, or use another --out.")

    (work / "kept").mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work / "lock").acquire(timeout=0)
    except Timeout:
        raise IclError(f"Another build is writing to {out}. Wait, or use another --out.") from None
    # Jupyter Book reads the name of its folder as a pattern, so it works in a plain one.
    with lock, TemporaryDirectory() as stage:
        for name in book.keys() - parameters.keys():
            if (site / "downloads" / f"{name}.ipynb").exists():
                book[name] = _kept_run(work / "kept" / f"{name}.ipynb")
        for scratch in ("executed", "results"):
            shutil.rmtree(work / scratch, ignore_errors=True)
        finished = execute_all(chosen, parameters, work / "executed", workers, keep_going)
        for run in finished:
            changed = bool(parameters[run.name].keys() - options.keys())
            how = {"profile": profile, "commit": commit, "changed": changed, "kept": ""}
            run.content.metadata.build = how
            book[run.name] = run
        runs = [notebook for notebook in book.values() if "build" in notebook.content.metadata]
        origin = f"on {today}, at the `{profile}` profile, on {hardware}."
        files = sources.read_files(root / "book", ["**/*"])
        files |= sources.read_files(root, ["_toc.yml"]) | ledger_files(runs, root, profile, origin)
        files["_config.yml"] = yaml.safe_dump(_announced(config, runs)).encode()
        for notebook in book.values():
            files |= chapter_files(notebook, config["repository"]["url"])
        sources.write_files(Path(stage), files)
        sources.write_archive(root, Path(stage, DOWNLOADS, sources.ARCHIVE))
        _publish(_render(Path(stage)), site)
        for run in finished:
            run.content.metadata.build.kept = f"Kept from a build {origin}"
            nbformat.write(run.content, work / "kept" / f"{run.name}.ipynb")


def _kept_run(path: Path) -> sources.Notebook:
    try:
        return sources.Notebook(path.stem, nbformat.read(path, 4))
    except (OSError, ValueError):
        raise InputError(
            f"The site has a finished chapter {path.stem} that --only would lose, since its run is "
            f"not in {path.parent}. Build the whole book, or use another --out."
        ) from None


def _parameters(
    notebooks: list[sources.Notebook], options: dict[str, Any], assignments: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Each notebook's values. Checked now, since papermill only warns about an unknown name."""
    declared = {notebook.name: notebook.parameters for notebook in notebooks}
    known = {name for own in declared.values() for name in own} - set(options)
    texts = parse_assignments(assignments)
    for name, text in texts.items():
        if name in options:
            raise InputError(f"Use --{name} in place of --set {name}={text}.")
        if name not in known:
            raise unknown_name("parameter", name, sorted(known))
    return {
        notebook: {name: value for name, value in options.items() if name in own}
        | {
            # As JSON has them, since papermill writes a tuple or a set as text.
            name: to_jsonable_python(read_value(name, text, own[name]))
            for name, text in texts.items()
            if name in own
        }
        for notebook, own in declared.items()
    }


def _configuration(root: Path) -> dict[str, Any]:
    config = sources.read_yaml(root / "_config.yml")
    url = os.environ.get(_REPOSITORY_VARIABLE) or (config.get("repository") or {}).get("url") or ""
    if url and not re.fullmatch(r"https://[\w.:-]+(/[\w.~-]+)+/?", url):
        raise InputError(f"The repository must look like https://HOST/OWNER/NAME, not {url!r}.")
    config["repository"] = {"url": url.rstrip("/").removesuffix(".git")}
    sphinx = config.setdefault("sphinx", {})
    own_list = sphinx.setdefault("config", {}).get("extensions")
    (own_list or sphinx.setdefault("extra_extensions", [])).append("isotropy_icl.site.extension")
    return config


def _announced(config: dict[str, Any], runs: list[sources.Notebook]) -> dict[str, Any]:
    """With a banner on every page, if the results are not the book's own."""
    smoke = [run.content.metadata.build.profile == "smoke" for run in runs]
    theme = config["sphinx"]["config"].setdefault("html_theme_options", {})
    if any(smoke):
        subject = "This is" if all(smoke) else "Some chapters are from"
        notice = f"{subject} a smoke run: tiny sizes that test the code. Do not quote its results."
        theme["announcement"] = notice
    elif any(run.content.metadata.build.changed for run in runs):
        theme["announcement"] = "This build changes some of the book's parameters."
    return config


def _render(stage: Path) -> Path:
    print("Rendering the site", file=sys.stderr)
    jupyter_book = [sys.executable, "-c", "from jupyter_book.cli.main import main; main()"]
    options = ["build", ".", "--warningiserror", "--keep-going", "--quiet"]
    finished = subprocess.run(
        jupyter_book + options, cwd=stage, capture_output=True, text=True, errors="replace"
    )
    if finished.returncode:
        report = re.sub(r"\x1b\[[\d;]*m", "", finished.stderr).replace(f"{stage}{os.sep}", "")
        before, _, traceback = report.partition("Traceback (most recent call last)")
        causes = re.findall(r"^[\w.]+(?:Error|Exception): .+", traceback, flags=re.MULTILINE)
        details = before.strip() or "\n".join(causes) or finished.stdout
        raise IclError(f"Jupyter Book failed, so the site was not changed.\n{details}")
    return stage / "_build" / "html"


def _publish(new: Path, site: Path) -> None:
    """Copy over the old site. Only pages that a build made are deleted, so a user's files stay."""
    for folder in {page.parent.relative_to(new) for page in new.rglob("*.html")}:
        for page in (site / folder).glob("*.html"):
            if b"_static/statements.js" in page.read_bytes():
                page.unlink()
    shutil.copytree(new, site, dirs_exist_ok=True)
