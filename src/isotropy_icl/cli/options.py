"""What several commands share."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from isotropy_icl._project import PROFILES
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
    typer.Option(metavar="NAME", help="Of the --words file, such as cp1251. Default: detected."),
]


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
