"""Showing how far a run has come: a bar for a person, lines for a log, nothing for a page."""

import sys
import time
from collections.abc import Mapping
from contextlib import suppress

from tqdm import tqdm

_LOG_SECONDS = 30.0


def duration(seconds: float) -> str:
    """
    >>> duration(42), duration(600), duration(9000)
    ('42 s', '10 min', '2.5 h')
    """
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def _in_live_notebook() -> bool:
    # A front end with a person at it accepts input. Papermill does not.
    with suppress(KeyError, AttributeError):
        return sys.modules["IPython"].get_ipython().kernel.get_parent()["content"]["allow_stdin"]
    return False


class Progress:
    """Units are weighted by their cost, so that the time left holds for a mix of sizes."""

    def __init__(
        self, name: str, costs: Mapping[str, float], started: Mapping[str, float], *, log: bool
    ) -> None:
        self._name, self._costs = name, costs
        self._shares = {key: started.get(key, 0.0) for key in costs}
        self._n_done = 0
        self._log = log
        self._last_line = time.monotonic()
        self._first: tuple[float, float] | None = None
        self._bar = None
        if sys.stderr.isatty() or _in_live_notebook():
            self._bar = tqdm(
                total=1.0, bar_format=name + " {percentage:3.0f}%|{bar}| {desc}", dynamic_ncols=True
            )

    def say(self, message: str) -> None:
        if self._bar is not None or self._log:
            with suppress(OSError):  # a closed log must not end hours of work
                tqdm.write(message, file=sys.stderr)

    def advance(self, key: str, fraction: float) -> None:
        self._shares[key] = fraction
        self._show()

    def end(self, key: str, *, done: bool) -> None:
        self._n_done += done
        self.advance(key, 1.0)

    def _show(self) -> None:
        now, total = time.monotonic(), sum(self._costs.values())
        share = sum(self._costs[key] * part for key, part in self._shares.items()) / total
        # Timed from the first sign of work, which leaves out the workers' start.
        self._first = since, share_then = self._first or (now, share)
        text = f"{self._n_done}/{len(self._costs)} units"
        if share_then < share < 1 and now - since > 1:
            text += f", about {duration((1 - share) * (now - since) / (share - share_then))} left"
        if self._bar is not None:
            self._bar.n = min(share, 1.0)
            self._bar.set_description_str(text)
        elif now - self._last_line >= _LOG_SECONDS:
            self._last_line = now
            self.say(f"{self._name}: {share:.0%}, {text}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
