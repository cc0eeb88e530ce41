"""The profiles, and where the book's sources, the recorded results and a user's files lie."""

import os
from pathlib import Path

from isotropy_icl.errors import unknown_name

PROFILES = ("recorded", "smoke", "paper")


def check_profile(profile: str) -> str:
    if not isinstance(profile, str) or profile not in PROFILES:
        raise unknown_name("profile", profile, PROFILES)
    return profile


def user_path(path: str | os.PathLike[str]) -> Path:
    """With ~ expanded. Path.expanduser would refuse a name such as ~old, which is nobody's home."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def shipped_root() -> Path:
    """The folder with ``book/``, ``notebooks/`` and ``results/``, in a wheel or a checkout."""
    package = Path(__file__).resolve().parent
    bundled = package / "_bundled"
    return bundled if bundled.is_dir() else package.parents[1]
