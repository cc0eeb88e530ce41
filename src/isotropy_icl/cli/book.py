"""The commands that make the book."""

from pathlib import Path
from typing import Annotated

import typer

from isotropy_icl.cli.options import Assignments, Device, Profile, Results

app = typer.Typer()


@app.command()
def build(
    profile: Profile = "recorded",
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NOTEBOOK", help="Execute just this notebook. May be repeated."),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The site lands in DIR/html.")] = Path(
        "_build"
    ),
    assignments: Assignments = None,
    device: Device = "auto",
    results: Results = None,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="Chapters at a time. Default: one for each core."),
    ] = None,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="Run every chapter, and report all that fail.")
    ] = False,
) -> None:
    """Execute the notebooks and build the website."""
    from isotropy_icl.runs.provenance import code_provenance
    from isotropy_icl.site.build import build_book

    site = build_book(
        profile,
        only or [],
        out,
        assignments or [],
        device,
        results,
        workers=workers,
        keep_going=keep_going,
        commit=code_provenance()["commit"],
    )
    print(f"The book is at {site / 'index.html'}")


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Copy the book's sources to DIR. `build`, run there, uses the copy."""
    from isotropy_icl.site.sources import copy_sources

    copy_sources(folder)
    print(f"The notebooks are in {folder / 'notebooks'}. Run `isotropy-icl build` in {folder}.")


@app.command()
def figures(
    notebook: Annotated[Path, typer.Argument(metavar="NOTEBOOK.ipynb")],
    to: Annotated[Path, typer.Option(metavar="DIR", help="Where the files go.")] = Path("figures"),
) -> None:
    """Save an executed notebook's figures as PDF and PNG, and their data as CSV."""
    from isotropy_icl.site.download import save_figures

    print(f"Saved {', '.join(save_figures(notebook, to))} in {to}")
