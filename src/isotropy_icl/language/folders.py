"""Recognising a model folder without importing transformers, which takes seconds."""

import hashlib
import os
from pathlib import Path

from isotropy_icl.errors import InputError

WEIGHT_SUFFIXES = (".safetensors", ".bin")
# With the weights, these decide the scores. A training log or a README beside them does not.
_SETTINGS = (".json", ".jinja", ".model", ".tiktoken", "merges.txt", "vocab.txt")


def locate(name: str) -> str:
    """The name with ``~`` expanded. Pathlib would raise for ``~old``, a legal name for a folder."""
    return os.path.expanduser(name)  # noqa: PTH111


def is_folder(name: str) -> bool:
    """False for the empty name too, and for one that no file could have."""
    return os.path.isdir(locate(name))  # noqa: PTH112


def fingerprint(name: str) -> str | None:
    """A digest of a model folder, so that retraining in place is not taken for the same model."""
    if not is_folder(name):
        return None
    digest = hashlib.sha256()
    try:
        for path in sorted(Path(locate(name)).iterdir()):
            if path.is_file() and path.name.endswith(WEIGHT_SUFFIXES + _SETTINGS):
                with path.open("rb") as file:
                    while block := file.read(2**20):
                        digest.update(block)
    except OSError as error:
        raise InputError(f"Cannot read the model folder {name!r}: {error}.") from None
    return digest.hexdigest()[:16]


def require_unchanged(name: str, planned: str | None) -> None:
    if fingerprint(name) != planned:
        raise InputError(
            f"The model folder {name!r} is missing here, or its fingerprint has changed."
        )
