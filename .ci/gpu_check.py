"""Prove the CUDA paths on this machine: `make gpu-check`. The manual's runs.md describes it.

Only the standard library is imported here, so that a missing package is named and not tripped over.
"""

import argparse
import importlib.metadata
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tomllib
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
OUT = ROOT / "_build/gpu-check"
PARTS = ("benchmark", "tests", "notebooks", "verify")
# The experiments that run a pretrained model.
LANGUAGE_EXPERIMENTS = ("llm", "planted", "real_prompts")
MODELS = (
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
)


@dataclass
class Row:
    name: str
    outcome: str  # passed, skipped or FAILED
    detail: str


class Step:
    """A Python command, started at once, whose output goes to a log."""

    def __init__(self, name, *arguments):
        self.log = OUT / f"{name}.log"
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", *map(str, arguments)],
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        STARTED.append(self)

    def finish(self, deadline):
        """Whether it succeeded in time, and what it printed."""
        try:
            passed, remark = self._process.wait(max(0, deadline - time.monotonic())) == 0, ""
        except subprocess.TimeoutExpired:
            self.stop()
            passed, remark = False, "\nOut of time."
        return passed, (self.log.read_text(errors="replace") + remark).strip()

    def stop(self):
        # Ctrl-C first, so that a build ends its kernels.
        for sent in (signal.SIGINT, signal.SIGKILL):
            if self._process.poll() is None:
                os.killpg(self._process.pid, sent)
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(3)


STARTED: list[Step] = []


def last_line(output):
    return output.rpartition("\n")[2]


def prepare(wheels):
    """Put the checkout, and any wheels that were carried here, before the installed packages."""
    shutil.rmtree(OUT, ignore_errors=True)
    (packages := OUT / "packages").mkdir(parents=True)
    for wheel in sorted(wheels.glob("*.whl")):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(packages)
    sys.path.insert(0, str(packages))
    paths = [ROOT / "src", packages, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    os.environ.pop("CI", None)  # under which an absent model would fail its tests


def unmet(requirements):
    """Those that are not installed, or whose version is out of range."""
    for requirement in requirements:
        name, versions = re.fullmatch(r"([\w.-]+)(.*)", requirement).groups()
        try:
            installed = importlib.metadata.version(name)
            from packaging.specifiers import SpecifierSet
        except importlib.metadata.PackageNotFoundError:
            yield requirement
        except ImportError:  # packaging is itself on the list
            continue
        else:
            if not SpecifierSet(versions).contains(installed, prereleases=True):
                yield requirement


def check_packages(wheels):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], "hypothesis>=6.100", "packaging", "pytest>=8"]
    if lacking := list(unmet(needed)):
        python = f"python{sys.version_info.major}.{sys.version_info.minor}"
        sys.exit(
            f"{sys.executable} lacks: {', '.join(lacking)}.\n"
            "Name another interpreter with PYTHON=..., or run this on a machine of the same kind "
            f"that has a network, and bring the folder {wheels} here:\n"
            f"    {python} -m pip download --only-binary :all: --dest {wheels.name} "
            f"{shlex.join(lacking)}"
        )


_DESCRIBE = """
import platform, sys, torch
from isotropy_icl._devices import describe_hardware
from isotropy_icl.errors import IclError
from isotropy_icl.runs.provenance import code_provenance
try:
    hardware = describe_hardware(sys.argv[1])
except IclError as error:
    sys.exit(str(error))
torch.ones(2, device=sys.argv[1]).sum().item()  # a wheel may have no kernels for this GPU
code = code_provenance()
print(f"{hardware}, PyTorch {torch.__version__}, Python {platform.python_version()}, "
      f"commit {code['commit'] or 'unknown'}, source {code['source']}.")
"""
_LOAD = """
import sys
from isotropy_icl import InputError, LabelScorer
from isotropy_icl.language.pretrained import embed
for name in sys.argv[1:]:
    try:
        embed(["a"], name, "cpu") if "sentence" in name else LabelScorer(name, device="cpu")
    except InputError:
        print(f"absent: {name}")
"""


def start_tests(device):
    # Only files with CUDA tests are imported, since the others need a browser driver or Dask.
    files = [path for path in ROOT.glob("tests/**/test_*.py") if "mark.cuda" in path.read_text()]
    only_import = ["--collect-only"] if device == "cpu" else []
    options = ["-m", "cuda", "-q", "-p", "no:cacheprovider", f"--junitxml={OUT / 'tests.xml'}"]
    return Step("tests", "-m", "pytest", *options, *only_import, *sorted(files))


def judge_tests(passed, output, report):
    """Pytest succeeds when it skips every test, so count those that ran."""
    rows, n_passed = [], 0
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else []:
        marks = [mark for mark in case if mark.tag in ("failure", "error", "skipped")]
        n_passed += not marks
        for mark in marks[:1]:
            outcome = "skipped" if mark.tag == "skipped" else "FAILED"
            rows.append(Row(case.get("name"), outcome, mark.get("message", "")))
    detail = last_line(output) if n_passed else f"No CUDA test passed. {last_line(output)}"
    return [Row("CUDA tests", "passed" if passed and n_passed else "FAILED", detail), *rows]


def needs_a_model(chapter):
    source = (ROOT / f"notebooks/{chapter}.py").read_text(encoding="utf-8")
    code = re.sub(r"(?m)^#.*", "", source)
    experiments = "|".join(LANGUAGE_EXPERIMENTS)
    return bool(re.search(rf'load_results\(\s*"({experiments})"|LabelScorer|LanguageModel', code))


def start_notebooks(device, chapters):
    options = ["--profile", "smoke", "--device", device, "--keep-going", "--out", OUT / "book"]
    only = [f"--only={name}" for name in chapters]
    return Step("notebooks", "-m", "isotropy_icl", "build", *options, *only)


def judge_notebooks(passed, output, chapters):
    seconds = dict(re.findall(r"^\[\d+/\d+\] (\w+): (\d+ s)$", output, flags=re.MULTILINE))
    failures = dict(re.findall(r"notebooks/(\w+)\.py failed in (cell .*\n.*)", output))
    rows = [
        Row(f"notebook {name}", "passed", seconds[name])
        if name in seconds
        else Row(f"notebook {name}", "FAILED", failures.get(name, "It did not finish."))
        for name in chapters
    ]
    detail = "rendered" if passed else last_line(output)
    return [*rows, Row("site", "passed" if passed else "FAILED", detail)]


def start_verification(device):
    folders = sorted(ROOT.glob("results/[!.]*/"))
    options = ["--results", "results", "--device", device, "--strict"]
    return {
        name: Step(f"verify-{name}", "-m", "isotropy_icl", "verify", name, *options)
        for name in (folder.name for folder in folders)
        if name not in LANGUAGE_EXPERIMENTS
    }


def run_parts(device, parts, deadline):
    """The report's rows, and the benchmark's table."""
    rows, table = [], ""

    def add(name, passed, output):
        rows.append(Row(name, "passed" if passed else "FAILED", last_line(output)))

    if "benchmark" in parts:  # alone, so that nothing disturbs its timings
        step = Step("benchmark", "benchmarks/devices.py", "--device", device)
        passed, output = step.finish(time.monotonic() + (deadline - time.monotonic()) / 4)
        table = "\n".join(line for line in output.splitlines() if line.startswith("|"))
        add("benchmark", passed, "see below" if passed else output)
    tests = start_tests(device) if "tests" in parts else None
    verifying = start_verification(device) if "verify" in parts else {}
    if "notebooks" in parts:
        chapters = re.findall(r"file: notebooks/(\w+)", (ROOT / "_toc.yml").read_text())
        _, output = Step("models", "-c", _LOAD, *MODELS).finish(deadline)
        if absent := re.findall(r"^absent: (.+)", output, flags=re.MULTILINE):
            for name in list(filter(needs_a_model, chapters)):
                chapters.remove(name)
                rows.append(Row(f"notebook {name}", "skipped", f"needs {' and '.join(absent)}"))
        rows += judge_notebooks(*start_notebooks(device, chapters).finish(deadline), chapters)
    if tests:
        passed, output = tests.finish(deadline)
        if device == "cpu" and passed:
            rows.append(Row("CUDA tests", "skipped", f"need a GPU; {last_line(output)}"))
        else:
            rows += judge_tests(passed, output, OUT / "tests.xml")
    for name, step in verifying.items():
        add(f"verify {name}", *step.finish(deadline))
    return rows, table


def verdict(rows, device, parts):
    n_failed, n_skipped = (sum(row.outcome == o for row in rows) for o in ("FAILED", "skipped"))
    outcome = f"{n_failed} FAILED" if n_failed else "passed"
    outcome += f", {n_skipped} skipped" if n_skipped else ""
    outcome += "" if set(parts) == set(PARTS) else f" (only {', '.join(parts)})"
    if device == "cpu":
        return f"Rehearsal on the CPU, which says nothing about a GPU: {outcome}"
    return f"GPU check: {outcome}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--minutes", type=float, default=9, help="end whatever runs longer")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels")
    options = parser.parse_args()
    start = time.monotonic()
    deadline = start + 60 * options.minutes
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    prepare(options.wheels)
    check_packages(options.wheels)
    try:
        passed, machine = Step("device", "-c", _DESCRIBE, options.device).finish(deadline)
        if not passed:
            sys.exit(f"{machine}\nTo rehearse the check without a GPU: make gpu-check DEVICE=cpu")
        print(f"{last_line(machine)}\nThe logs grow in {OUT}", flush=True)
        rows, table = run_parts(options.device, options.parts, deadline)
    except KeyboardInterrupt:
        sys.exit("Stopped.")
    finally:
        for step in STARTED:
            step.stop()
    lines = [
        f"# {verdict(rows, options.device, options.parts)}\n",
        f"{last_line(machine)} {datetime.now(UTC):%Y-%m-%d}, {time.monotonic() - start:.0f} s.\n",
        *(f"- **{row.outcome}** {row.name}: {' '.join(row.detail.split())[:300]}" for row in rows),
        f"\n{table}\n",
    ]
    (OUT / "report.md").write_text("\n".join(lines), encoding="utf-8")
    print(*lines, f"This report is {OUT / 'report.md'}", sep="\n")
    sys.exit(any(row.outcome == "FAILED" for row in rows))


if __name__ == "__main__":
    main()
