"""Time and peak memory of `diagnose` at 100,000 rows (or the argument, from 15,000) and a tenth."""

import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from timing import print_table

import isotropy_icl as icl

DIM, N_CLASSES = 768, 100
CASES = [([12, 4, 2, 1], "centred"), ([12, 4, 2, 1], "whitened"), ([3] * N_CLASSES, "centred")]


def measure(n_rows):
    """In a process of its own. The memory includes the data, and is the peak so far."""
    rng = np.random.default_rng(0)
    y = np.arange(n_rows) % N_CLASSES
    x = rng.standard_normal((n_rows, DIM), np.float32)
    for label in range(N_CLASSES):
        x[label::N_CLASSES] += 0.3 * rng.standard_normal(DIM)
    x /= np.sqrt(np.arange(1, DIM + 1))
    diagnose = icl.diagnose  # imported before the clock starts
    for counts, preprocess in CASES:
        start = time.perf_counter()
        diagnose(x, y, counts, preprocess=preprocess)
        seconds = time.perf_counter() - start
        peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])
        print(seconds, peak * 1024 / 1e9)


def in_new_process(n_rows):
    output = subprocess.check_output([sys.executable, __file__, "measure", str(n_rows)], text=True)
    return [tuple(map(float, line.split())) for line in output.splitlines()]


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(int(sys.argv[2]))
        sys.exit()
    n_rows = int(sys.argv[1]) if sys.argv[1:] else 100_000
    results = zip(CASES, in_new_process(n_rows // 10), in_new_process(n_rows), strict=True)
    print_table(
        [
            f"`diagnose`, d = {DIM}, {N_CLASSES} classes",
            f"{n_rows // 10:,} rows",
            f"{n_rows:,} rows",
            "time grows",
        ],
        [
            [
                f"{len(counts)} classes an episode, {preprocess}",
                *("{:.1f} s, {:.2f} GB".format(*size) for size in (small, large)),
                f"{large[0] / small[0]:.1f}×",
            ]
            for (counts, preprocess), small, large in results
        ],
    )
