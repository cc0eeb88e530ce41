"""Which code and machine made a record. No path, user name or host name is kept."""

import hashlib
import json
import os
import platform
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from isotropy_icl import __version__

_PACKAGE = Path(__file__).resolve().parents[1]
_LIBRARIES = ("numpy", "scipy", "torch", "transformers", "tokenizers")


def _git(package: Path, *arguments: str) -> str:
    # GIT_DIR and its kin, as set inside a hook, would point at another repository.
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    command = ["git", "--no-optional-locks", *arguments]
    return subprocess.check_output(
        command, cwd=package, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ).decode(errors="replace")


def _commit(package: Path) -> tuple[str | None, bool | None]:
    # An installed wheel may lie inside somebody else's repository, so ask only our own checkout.
    if package.parent.name == "src" and (package.parents[1] / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            changes = _git(package, "status", "--porcelain", "--", ".")
            return _git(package, "rev-parse", "HEAD").strip(), bool(changes)
    with suppress(metadata.PackageNotFoundError, KeyError):
        origin = metadata.distribution("isotropy-icl").read_text("direct_url.json")
        return json.loads(origin or "{}")["vcs_info"]["commit_id"], False
    return None, None


@cache
def code_provenance(package: Path = _PACKAGE) -> dict[str, Any]:
    """The commit, and a digest that tells sources apart where there is no clean commit."""
    commit, dirty = _commit(package)
    sources = hashlib.sha256()
    for name in sorted(path.relative_to(package).as_posix() for path in package.rglob("*.py")):
        if not name.startswith("_bundled/"):
            with suppress(OSError):  # an editor's lock file may be a dangling link
                sources.update(name.encode() + (package / name).read_bytes().replace(b"\r", b""))
    return {"commit": commit, "dirty": dirty, "source": sources.hexdigest()[:12]}


def machine_provenance(device: Any) -> dict[str, Any]:
    from isotropy_icl._devices import describe_hardware  # slow, and a build asks only for the code

    loaded = {name: sys.modules[name].__version__ for name in _LIBRARIES if name in sys.modules}
    return {
        "versions": {"isotropy-icl": __version__, "python": platform.python_version(), **loaded},
        "device": device.type,
        "hardware": describe_hardware(device),
        "system": platform.system(),
        "threads": sys.modules["torch"].get_num_threads(),
        "finished": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
    }
