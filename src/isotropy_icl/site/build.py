"""``isotropy-icl build``: execute the notebooks, stage a copy of the book, and render it."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from isotropy_icl._devices import resolve_device
from isotropy_icl._project import check_profile
from isotropy_icl._values import parse_assignments, read_value
from isotropy_icl.errors import IclError, InputError, unknown_name
from isotropy_icl.site import sources
from isotropy_icl.site.execute import Executed, execute, own_kernel
from isotropy_icl.site.ledger import write_ledger
from isotropy_icl.site.pages import write_chapter, write_placeholder
from isotropy_icl.site.parameters import declared_type
from isotropy_icl.site.publish import foreign_files, replace_site

_WORK = "isotropy-icl-work"
_REPOSITORY_VARIABLE = "ISOTROPY_ICL_REPOSITORY"


def build_book(
    profile: str,
    only: Sequence[str],
    out: Path,
    assignments: Sequence[str],
    device: str,
    results: Path | None,
) -> Path:
    """Build the site in ``out/html``. Until the last step, the site already there is untouched."""
    check_profile(profile)
    resolve_device(device)
    root, site, work = sources.find_sources(), out / "html", out.resolve() / _WORK
    notebooks = sources.read_notebooks(root)
    chosen = sources.select(notebooks, only)
    if results is None and profile == "smoke":
        results = work / "results"  # a smoke run starts from nothing
    parameters = {"profile": profile, "device": device, "results": results and str(results)}
    parameters |= _read_assignments(assignments, chosen, reserved=list(parameters))
    config = _configuration(root, profile, assignments)
    if any(work.is_relative_to(root.resolve() / part) for part in (*sources.SOURCE_FOLDERS, "src")):
        raise InputError(f"--out {out} is inside the book's sources. Choose a folder outside them.")
    foreign_files(site)

    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / f".{_WORK}.lock", timeout=0):
            shutil.rmtree(work, ignore_errors=True)
            runs = _execute_all(chosen, parameters, work)
            stage = work / "stage"
            _stage(root, config, notebooks, runs, stage)
            write_ledger(runs, stage, profile, device)
            replace_site(_render(stage), site)
            shutil.rmtree(stage)
    except Timeout:
        raise IclError(f"Another build is writing to {out}. Wait, or use another --out.") from None
    return site


def _read_assignments(
    assignments: Sequence[str], notebooks: list[sources.Notebook], reserved: list[str]
) -> dict[str, Any]:
    """Check each ``NAME=VALUE`` now, since papermill only warns about a name it does not know."""
    known = {name for notebook in notebooks for name in notebook.parameters} - set(reserved)
    values = {}
    for name, text in parse_assignments(assignments).items():
        if name in reserved:
            raise InputError(f"Use --{name} in place of --set {name}={text}.")
        if name not in known:
            raise unknown_name("parameter", name, sorted(known))
        for notebook in notebooks:
            if name in notebook.parameters:
                read_value(name, text, declared_type(notebook.parameters[name].annotation))
        values[name] = str(text)
    return values


def _configuration(root: Path, profile: str, assignments: Sequence[str]) -> dict[str, Any]:
    config = sources.read_yaml(root / "_config.yml")
    url = os.environ.get(_REPOSITORY_VARIABLE) or config.get("repository", {}).get("url") or ""
    if url and not re.fullmatch(r"https://[\w.:-]+(/[\w.~-]+)+/?", url):
        raise InputError(f"The repository must look like https://HOST/OWNER/NAME, not {url!r}.")
    config["repository"] = {"url": url.rstrip("/").removesuffix(".git")}
    if profile == "smoke":
        notice = "This is a smoke run: tiny sizes that test the code. Do not quote its results."
    else:
        notice = "This build changes some of the book's parameters." if assignments else ""
    if notice:
        sphinx = config.setdefault("sphinx", {}).setdefault("config", {})
        sphinx.setdefault("html_theme_options", {})["announcement"] = notice
    return config


def _execute_all(
    notebooks: list[sources.Notebook], parameters: dict[str, Any], work: Path
) -> list[Executed]:
    folder = work / "executed"
    folder.mkdir(parents=True)
    runs = []
    with own_kernel(work):
        for number, notebook in enumerate(notebooks, 1):
            label = f"[{number}/{len(notebooks)}] {notebook.name}"
            own = {name: value for name, value in parameters.items() if name in notebook.parameters}
            run = execute(notebook, own, folder, label)
            print(f"{label}: {run.seconds:.0f} s", file=sys.stderr)
            # Pages leave warnings out, so this is where someone sees them.
            for cell in run.content.cells:
                for output in cell.get("outputs", []):
                    if output.get("name") == "stderr":
                        print(output.text.rstrip(), file=sys.stderr)
            runs.append(run)
    return runs


def _stage(
    root: Path,
    config: dict[str, Any],
    notebooks: list[sources.Notebook],
    runs: list[Executed],
    stage: Path,
) -> None:
    for path in sources.source_files(root):
        if path.is_relative_to(root / "book"):
            sources.copy_file(path, stage / path.relative_to(root / "book"))
    sources.copy_file(root / "_toc.yml", stage / "_toc.yml")
    (stage / "_config.yml").write_text(yaml.safe_dump(config))
    executed = {run.name: run for run in runs}
    for notebook in notebooks:
        if notebook.name in executed:
            write_chapter(executed[notebook.name], stage, config["repository"]["url"] or None)
        else:
            write_placeholder(notebook, stage)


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
