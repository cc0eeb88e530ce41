"""The profiles, and where the book's sources and the recorded results lie."""

from pathlib import Path

from isotropy_icl.errors import unknown_name

PROFILES = ("recorded", "smoke", "paper")


def check_profile(profile: str) -> str:
    if not isinstance(profile, str) or profile not in PROFILES:
        raise unknown_name("profile", profile, PROFILES)
    return profile


def shipped_root() -> Path:
    """The folder with ``book/``, ``notebooks/`` and ``results/``, in a wheel or a checkout."""
    package = Path(__file__).resolve().parent
    bundled = package / "_bundled"
    return bundled if bundled.is_dir() else package.parents[1]
