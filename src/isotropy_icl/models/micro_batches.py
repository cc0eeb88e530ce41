"""A step's micro-batches side by side, with the numbers that they give one after another."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from isotropy_icl.errors import InputError
from isotropy_icl.models.dropout import Dropout

T = TypeVar("T")

_VARIABLE = "ISOTROPY_ICL_TRAINING_THREADS"


class MicroBatches:
    """Torch's own threads split every product, which can change rounding."""

    def __init__(self) -> None:
        threads = _training_threads()
        self._pool: ThreadPoolExecutor | None = None
        if threads > 1:
            self._pool = ThreadPoolExecutor(
                threads, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),)
            )
        self._first_words: list[int] = []  # where in a step's random bits each micro-batch starts

    def map(self, work: Callable[[int, Dropout], T], count: int, drop: Dropout) -> Iterator[T]:
        """``work(index, drop)`` for each index, in order. The first step measures the masks."""
        if self._pool is not None and 1 < count == len(self._first_words):
            words = self._first_words
            yield from self._pool.map(lambda i: work(i, drop.after(words[i])), range(count))
            return
        start, self._first_words = drop.words_drawn, []
        for index in range(count):
            self._first_words.append(drop.words_drawn - start)
            yield work(index, drop)


def _training_threads() -> int:
    text = os.environ.get(_VARIABLE, "").strip() or "1"
    if not text.isdecimal() or int(text) < 1:
        raise InputError(f"{_VARIABLE} must be a whole number of at least 1, not {text!r}.")
    return int(text)
