"""The runs behind the published site, so that a partial build keeps its other chapters."""

import json
from pathlib import Path

import nbformat

from isotropy_icl.errors import InputError
from isotropy_icl.site.execute import Executed


def keep(run: Executed, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    (folder / f"{run.name}.json").write_text(json.dumps(vars(run) | {"kept": True}))


def kept_run(name: str, site: Path, folder: Path) -> Executed | None:
    """The run that the site shows, or ``None`` if it has no such chapter."""
    if not (site / "downloads" / f"{name}.ipynb").exists():
        return None
    try:
        fields = json.loads((folder / f"{name}.json").read_text())
        return Executed(**fields | {"content": nbformat.from_dict(fields["content"])})
    except (OSError, ValueError, TypeError, KeyError):
        raise InputError(
            f"{site} has a finished chapter {name} that --only would lose, since its run is not in "
            f"{folder}. Build the whole book, or use another --out."
        ) from None
