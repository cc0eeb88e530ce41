"""The ``isotropy-icl`` command. Commands import what they need, so that help is instant."""

import sys
from typing import Annotated

import typer

from isotropy_icl import __version__
from isotropy_icl.cli import audit, book, diagnose, runs
from isotropy_icl.errors import IclError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(book.app)
app.add_typer(runs.app)
app.add_typer(diagnose.app)
app.add_typer(audit.app)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"isotropy-icl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Build the isotropy-icl book, and run its experiments."""


def main() -> None:
    try:
        app(prog_name="isotropy-icl")
    except (IclError, OSError) as error:
        sys.exit(f"Error: {error}")
