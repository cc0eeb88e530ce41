"""Noticing that units keep failing alike, so that a run does not try a thousand more."""

from collections.abc import Mapping
from typing import Any

Fields = Mapping[str, Any]

MOST_ALIKE = 3


def _text(unit: Fields) -> dict[str, str]:
    return {name: value for name, value in unit.items() if isinstance(value, str)}


def _resembles(unit: Fields, failed: list[Fields]) -> bool:
    """Whether the unit has every setting that the failed ones have in common."""
    names = {name for each in (unit, *failed) for name in each}
    common = (n for n in names if all(each.get(n) == failed[0].get(n) for each in failed))
    return all(unit.get(name) == failed[0].get(name) for name in common)


class Streaks:
    """Units that failed with one message, while none that resembles them succeeded.

    Units that differ in a setting of text, such as the model, are never in one streak.
    """

    def __init__(self) -> None:
        self._streaks: dict[tuple[Any, ...], list[Fields]] = {}
        self._hopeless: list[list[Fields]] = []

    def failed(self, unit: Fields, message: str) -> None:
        if self.is_hopeless(unit):  # it was already running
            return
        # The first sentence, since CUDA goes on to say how much memory was free.
        kind = (message.partition(". ")[0], *_text(unit).items())
        self._streaks.setdefault(kind, []).append(unit)
        if len(self._streaks[kind]) == MOST_ALIKE:
            self._hopeless.append(self._streaks.pop(kind))

    def succeeded(self, unit: Fields) -> None:
        self._streaks = {k: each for k, each in self._streaks.items() if not _resembles(unit, each)}

    def is_hopeless(self, unit: Fields) -> bool:
        return any(_resembles(unit, streak) for streak in self._hopeless)
