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

from timing import print_table

# A chapter of many small products, in which threads wait for one another most.
CHAPTER = "theorem_5"


def build(*options: str, **environment: str) -> tuple[float, str]:
    """The seconds of one whole build, and its log."""
    own = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "isotropy_icl", "build", "--out", folder, *options]
        start = time.perf_counter()
        finished = subprocess.run(command, env=own | environment, stderr=subprocess.PIPE, text=True)
    if finished.returncode:
        sys.exit(finished.stderr)
    return time.perf_counter() - start, finished.stderr


def whole_book(options: list[str]) -> list[object]:
    in_turn, side_by_side = build(*options, "--workers", "1")[0], build(*options)[0]
    return ["the book, side by side against one after another", in_turn, side_by_side, 0.65]


def busy_machine(options: list[str]) -> list[object]:
    """Both run beside two busy processes. The baseline's user has asked for one thread."""

    def chapter_seconds(**environment: str) -> float:
        log = build(*options, "--only", CHAPTER, **environment)[1]
        return float(re.findall(rf"{CHAPTER}: (\d+) s", log)[0])

    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        one_thread, default = chapter_seconds(OMP_NUM_THREADS="1"), chapter_seconds()
    finally:
        for process in busy:
            process.kill()
    return [f"{CHAPTER} beside two busy processes, against one thread", one_thread, default, 1.4]


def main() -> None:
    parts = {"book": whole_book, "busy": busy_machine}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--profile", default="recorded")
    parser.add_argument("--part", action="append", choices=parts)
    arguments = parser.parse_args()
    options = ["--profile", arguments.profile, "--device", "cpu"]
    rows = [
        [work, f"{baseline:.0f} s", f"{default:.0f} s", f"{default / baseline:.2f}", target]
        for work, baseline, default, target in (parts[p](options) for p in arguments.part or parts)
    ]
    print_table(["work", "baseline", "default build", "ratio", "target"], rows)


if __name__ == "__main__":
    main()
