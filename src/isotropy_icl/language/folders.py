"""A model that is a folder: where it is, and whether it has changed. This needs no torch."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from isotropy_icl.errors import InputError

# These decide the scores. A training log or a README beside them does not.
_FILES = (
    ".safetensors",
    ".bin",
    ".json",
    ".jinja",
    ".model",
    ".tiktoken",
    "merges.txt",
    "vocab.txt",
)

# How a saved classifier begins. One that is kept beside its model does not change that model.
_CLASSIFIER = re.compile(rb'\{\s*"format":\s*\d+,\s*"model":')

# Pathlib would raise for ``~old`` and for a very long name, and take "" for this folder.
locate = os.path.expanduser


class Planned(Protocol):
    """A unit of an experiment that names its model."""

    @property
    def model(self) -> str: ...

    @property
    def fingerprint(self) -> str | None: ...


def is_folder(name: str) -> bool:
    return os.path.isdir(locate(name))  # noqa: PTH112


def absolute(name: str) -> str:
    """A name for the same model that does not depend on the current folder."""
    return str(Path(locate(name)).resolve()) if is_folder(name) else name


def files(name: str) -> list[Path]:
    """The files that make the model, if it is a folder."""
    if not is_folder(name):
        return []
    with _reading(name):
        return sorted(filter(_is_part_of_a_model, Path(locate(name)).iterdir()))


def _is_part_of_a_model(path: Path) -> bool:
    if not (path.is_file() and path.name.endswith(_FILES)):
        return False
    with path.open("rb") as file:
        return not _CLASSIFIER.match(file.read(64))


def fingerprint(name: str) -> str | None:
    """A digest of a model folder, so that retraining in place is not taken for the same model."""
    if not is_folder(name):
        return None

    digest = hashlib.sha256()
    for path in files(name):
        with _reading(name), path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()[:16]


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read the model folder {name!r}: {error}.") from None
