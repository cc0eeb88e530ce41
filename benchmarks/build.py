"""Chapters side by side against one after another, and a chapter on a busy machine.

python benchmarks/build.py [--profile smoke] [--part book] [--part busy]
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from timing import print_table

# A chapter of many small products, in which threads wait for one another most.
CHAPTER = "theorem_5"


class Build(NamedTuple):
    seconds: float
    log: str


class Comparison(NamedTuple):
    work: str
    baseline: float
    default: float

    def row(self) -> list[object]:
        ratio = f"{self.baseline / self.default:.1f}×"
        return [self.work, f"{self.baseline:.0f} s", f"{self.default:.0f} s", ratio]


def build(*options: str, **environment: str) -> Build:
    own = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "isotropy_icl", "build", "--out", folder, *options]
        start = time.perf_counter()
        finished = subprocess.run(command, env=own | environment, stderr=subprocess.PIPE, text=True)
    if finished.returncode:
        sys.exit(finished.stderr)
    return Build(time.perf_counter() - start, finished.stderr)


def whole_book(options: list[str]) -> Comparison:
    in_turn = build(*options, "--workers", "1")
    side_by_side = build(*options)
    work = "the book, side by side against one after another"
    return Comparison(work, in_turn.seconds, side_by_side.seconds)


def busy_machine(options: list[str]) -> Comparison:
    """Both run beside two busy processes. The baseline's user has asked for one thread."""

    def chapter_seconds(**environment: str) -> float:
        log = build(*options, "--only", CHAPTER, **environment).log
        (seconds,) = re.findall(rf"{CHAPTER}: (\d+) s", log)
        return float(seconds)

    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        one_thread = chapter_seconds(OMP_NUM_THREADS="1")
        default = chapter_seconds()
    finally:
        for process in busy:
            process.kill()
    work = f"{CHAPTER} beside two busy processes, against one thread"
    return Comparison(work, one_thread, default)


def main() -> None:
    parts = {"book": whole_book, "busy": busy_machine}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--profile", default="recorded")
    parser.add_argument("--part", action="append", choices=parts)
    arguments = parser.parse_args()
    options = ["--profile", arguments.profile, "--device", "cpu"]
    rows = [parts[name](options).row() for name in arguments.part or parts]
    print_table(["work", "baseline", "default build", "ratio"], rows)


if __name__ == "__main__":
    main()
