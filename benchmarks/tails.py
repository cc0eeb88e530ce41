"""`pairwise_error` against counting mistakes with `error_rate`, at equal accuracy."""

import numpy as np
from timing import median_seconds, print_table

import isotropy_icl as icl

COUNT = 3


def row(name, spectrum, dim, weight=None, n_timed=20_000):
    """Counting is timed on ``n_timed`` tasks, and scaled to the number that it would need."""
    counts = [COUNT] * len(spectrum)
    error = icl.pairwise_error(spectrum, COUNT, COUNT, dim, weight)
    tilted, counting = median_seconds(
        lambda: icl.pairwise_error(spectrum, COUNT, COUNT, dim, weight),
        lambda: icl.error_rate(spectrum, counts, dim, weight=weight, n_tasks=n_timed),
        repeats=3,
    )
    half_width = np.log(error.high / error.value)
    # Each task has K − 1 rivals. Counting gets the credit for all, as if they were independent.
    needed = (1.96 / half_width) ** 2 * (1 - error.value) / error.value / (len(spectrum) - 1)
    counting *= needed / n_timed
    found = f"{error.value:.1e} ± {half_width:.0%}"
    return [name, found, f"{tilted:.2g} s", f"{counting:.2g} s", f"{counting / tilted:.2g}×"]


if __name__ == "__main__":
    turned = np.eye(300) + np.random.default_rng(0).normal(size=(300, 300)) / 300**0.5
    print_table(
        ["case", "error", "`pairwise_error`", "counting, extrapolated", "ratio"],
        [
            row("spiked, K = 10, d = 20", icl.spiked_spectrum(10, 3, 480), 20, n_timed=500_000),
            row("spiked, K = 10, d = 20", icl.spiked_spectrum(10, 6, 750), 20, n_timed=500_000),
            row("spiked, K = 10, d = 20", icl.spiked_spectrum(10, 10, 1400), 20, n_timed=500_000),
            row("flat, K = d = 300", icl.flat_spectrum(300, 64, 1e6), 300),
            row("power law, K = d = 300", icl.power_law_spectrum(300, 0.38, 1e6), 300),
            row(
                "power law, any W, K = d = 300", icl.power_law_spectrum(300, 0.35, 1e6), 300, turned
            ),
        ],
    )
