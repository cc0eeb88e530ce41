"""Recognising a model folder without importing transformers, which takes seconds."""

import hashlib
import os
from pathlib import Path

from isotropy_icl.errors import InputError

WEIGHT_SUFFIXES = (".safetensors", ".bin")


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
            if path.is_file() and path.suffix in (*WEIGHT_SUFFIXES, ".json", ".model", ".jinja"):
                # Weights run to gigabytes, so read a thousand blocks spread over each file.
                size, block = path.stat().st_size, 4096
                with path.open("rb") as file:
                    for start in range(0, size, max(block, size // 1000)):
                        file.seek(start)
                        digest.update(file.read(block))
    except OSError as error:
        raise InputError(f"Cannot read the model folder {name!r}: {error}.") from None
    return digest.hexdigest()[:16]


def require_unchanged(name: str, planned: str | None) -> None:
    if fingerprint(name) != planned:
        raise InputError(f"The model folder {name!r} is missing here, or has changed.")
