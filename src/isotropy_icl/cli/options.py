"""What several commands share."""

import os
import re
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from isotropy_icl._project import PROFILES
from isotropy_icl.errors import InputError, unknown_name
from isotropy_icl.experiments import NAMES

Profile = Annotated[str, typer.Option(metavar="P", help=f"One of: {', '.join(PROFILES)}.")]
Device = Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda or cuda:N.")]
Results = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Read and write this results folder alone.")
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="Change a setting. May be repeated."),
]

_EXPERIMENTS = f"One of: {', '.join(NAMES)}."
Experiment = Annotated[str, typer.Argument(metavar="EXPERIMENT", help=_EXPERIMENTS)]
AnyExperiment = Annotated[
    str | None, typer.Argument(metavar="[EXPERIMENT]", help=f"{_EXPERIMENTS} Default: all.")
]
AnyProfile = Annotated[
    str | None,
    typer.Option(metavar="P", help=f"One of: {', '.join(PROFILES)}.  [default: recorded]"),
]
Model = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME_OR_FOLDER", help="A Hugging Face model. May be repeated."),
]
Words = Annotated[
    Path | None, typer.Option(metavar="FILE", help="For llm: a table of text and label.")
]
Encoding = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Of a --words file that is not Unicode, such as cp1251."),
]

_FIGURE_TYPES = (".png", ".pdf", ".svg")


def option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def read_counts(text: str) -> list[int] | dict[str, int]:
    """``--counts``: plain, or by label. A label may hold spaces and commas.

    >>> read_counts("12,4"), read_counts("billing=12, lost, or stolen = 4")
    ([12, 4], {'billing': 12, 'lost, or stolen': 4})
    """
    if "=" not in text:
        return whole_numbers("--counts", text)
    *parts, rest = re.split(r"=\s*([0-9]{1,15})\s*(?:,|$)", text)
    names = [name.strip() for name in parts[::2]]
    if rest.strip() or not all(names):
        raise InputError(f"--counts takes a whole number a label, as in a=3,b=1, not {text!r}.")
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"--counts names {twice[0]!r} twice.")
    return dict(zip(names, map(int, parts[1::2]), strict=True))


def check_outputs(sources: list[Path | None], figure: Path | None, *others: Path | None) -> None:
    if figure and figure.suffix.lower() not in _FIGURE_TYPES:
        raise unknown_name("figure type", figure.suffix, _FIGURE_TYPES)
    taken = list(filter(None, sources))
    for path in filter(None, [figure, *others]):
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"Cannot write {path}: give a file in a folder that exists.")
        there = [each for each in taken if each.exists() and path.exists()]
        if path.resolve() in map(Path.resolve, taken) or any(map(path.samefile, there)):
            raise InputError(f"Writing {path} would destroy it. Choose another name.")
        taken.append(path)


def whole_numbers(name: str, text: str) -> list[int]:
    from isotropy_icl._values import read_value

    if not (numbers := read_value(name, text, list[int])):
        raise InputError(f"{name} takes whole numbers, such as 3,1, not {text!r}.")
    return numbers


def stop_at_ctrl_c(message: str = "Stopped.") -> None:
    """Exit at once. The store survives any kill, and workers end when their parent does."""

    def stop(*_: object) -> None:
        try:
            os.write(2, f"\n{message}\n".encode())
        finally:
            os._exit(130)

    signal.signal(signal.SIGINT, stop)


def note(message: str) -> None:
    print(message, file=sys.stderr)
