"""The words that a study asks for, checked against its patterns."""

import sys
from functools import lru_cache
from pathlib import Path

from isotropy_icl._project import user_path
from isotropy_icl.errors import InputError
from isotropy_icl.experiments.llm.settings import LlmSettings
from isotropy_icl.language import wordnet
from isotropy_icl.language.words import Words, read_words

_SLOW_BYTES = 2_000_000


def study_words(settings: LlmSettings) -> Words:
    words = _read_once(settings.words or wordnet.TABLE, settings.encoding)
    _check_words(settings, words)
    return words


def _read_once(path: str | Path, encoding: str | None) -> Words:
    """Planning and checking all need the words, but a file should be read, and warn, once."""
    try:
        file = user_path(path).stat()
    except OSError:
        return read_words(path, encoding)  # which says what is wrong
    return _read_version(path, encoding, file.st_size, (file.st_ino, file.st_mtime_ns))


@lru_cache(maxsize=1)
def _read_version(path: str | Path, encoding: str | None, size: int, version: object) -> Words:
    if size > _SLOW_BYTES:
        print(f"Reading and checking {path} ({size / 1e6:.0f} MB).", file=sys.stderr)
    return read_words(path, encoding)


def _check_words(settings: LlmSettings, words: Words) -> None:
    source = settings.words or "The WordNet table"
    if len(words) < settings.n_classes:
        raise InputError(
            f"{source} has {len(words)} classes, but the patterns have {settings.n_classes}. "
            + _remedy(settings, words)
        )
    # Any class may get any count, and a queried class must have a word left over.
    needed = max(max(each[0], each[-settings.n_queried] + 1) for each in settings.patterns)
    if short := [f"{label!r} has {len(own)}" for label, own in words.items() if len(own) < needed]:
        more = f" and {len(short) - 5} more" if len(short) > 5 else ""
        raise InputError(
            f"{source} has too few words: the patterns need {needed} in every class, but "
            f"{', '.join(short[:5])}{more}. {_remedy(settings, words)}"
        )


def _remedy(settings: LlmSettings, words: Words) -> str:
    """Patterns that the words can fill, with two classes to spare so that subsets differ."""
    fewest = min(map(len, words.values()))
    if fewest < 2:
        return "Whatever the patterns, a class needs at least 2 words. Add words or drop classes."
    size, even = max(2, min(settings.n_classes, len(words) - 2)), min((fewest + 1) // 2, 5)
    patterns = [[even] * size, [max(2 * even - 1, 2), *[even] * (size - 2), 1]]
    minority = f" --set n_minority={size - 1}" if (settings.n_minority or 0) >= size else ""
    return f"Add to it, or give patterns that fit: --set patterns='{patterns}'{minority}"
