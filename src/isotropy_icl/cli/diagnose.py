"""The command that says what the theory means for a file of embeddings or of text."""

import textwrap
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from isotropy_icl.cli.options import Device, note
from isotropy_icl.errors import InputError, unknown_name

app = typer.Typer()

_FIGURE_TYPES = (".png", ".pdf", ".svg")


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


@app.command()
def diagnose(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="An .npz file, or a table.")],
    counts: Annotated[str, _option("N,N,...", "The examples of each class in an episode.")],
    query_class: Annotated[
        str | None, _option("K", "The query's place in the counts: 0 (default), a list, or all.")
    ] = None,
    preprocess: Annotated[str, _option("HOW", "raw, centred or whitened.")] = "centred",
    n_tasks: Annotated[int, _option("N", "The episodes behind each number.")] = 5000,
    seed: Annotated[int, _option("N", "Of the split and the episodes.")] = 0,
    label: Annotated[str | None, _option("NAME", "The column or array of labels.")] = None,
    encoding: Annotated[str | None, _option("NAME", "Of a table that is not Unicode.")] = None,
    model: Annotated[str | None, _option("NAME", "Embed the table's text with this.")] = None,
    text: Annotated[str | None, _option("NAME", "The column that --model embeds.")] = None,
    device: Device = "auto",
    csv: Annotated[Path | None, _option("FILE", "Save the table.")] = None,
    figure: Annotated[Path | None, _option("FILE", "Save a figure: PNG, PDF or SVG.")] = None,
) -> None:
    """Measure and predict in-context errors on your own embeddings, and say what would help."""
    from isotropy_icl import diagnosis
    from isotropy_icl._csv import to_csv
    from isotropy_icl.diagnosis.advice import advise
    from isotropy_icl.diagnosis.figure import draw
    from isotropy_icl.diagnosis.texts import embed_table

    _check_outputs(file, csv, figure)
    if text and not model:
        raise InputError("--text names the column to embed, so it needs --model.")
    sizes = _whole_numbers("--counts", counts)
    everyone = list(range(len(sizes)))
    queried = (
        everyone if query_class == "all" else _whole_numbers("--query-class", query_class or "0")
    )
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
        if model:
            x, y = embed_table(file, model, sizes, queried, text, label, encoding, device)
        else:
            x, y = diagnosis.read_embeddings(file, label, encoding)
    found = diagnosis.diagnose(x, y, sizes, queried, n_tasks, seed, preprocess=preprocess)

    title = f"Errors in {n_tasks:,} episodes of the {preprocess} data, with counts {sizes} and "
    title += f"{_queries(sizes, queried)}"
    _say(
        f"{len(x):,} rows, {x.shape[1]:,} dimensions, {len(found.spectrum):,} classes. The centres "
        f"have stable rank {found.stable_rank:.2f}, and the noise has effective dimension "
        f"{found.noise_dim:.1f}. {title}:"
    )
    print(f"\n{found.to_string(index=False, float_format='{:.3f}'.format)}\n", flush=True)
    if csv:
        csv.write_text(to_csv(found), encoding="utf-8")
    if figure:
        draw(found, title).savefig(figure)
    del found  # it holds a copy of the data
    # Advice for the first class alone would hide what the imbalance costs the others.
    advised = queried if query_class else everyone
    _say(f"With {_queries(sizes, advised)}:")
    for sentence in advise(x, y, sizes, advised, n_tasks, seed):
        _say(sentence, bullet="- ")


def _check_outputs(source: Path, csv: Path | None, figure: Path | None) -> None:
    if figure and figure.suffix.lower() not in _FIGURE_TYPES:
        raise unknown_name("figure type", figure.suffix, _FIGURE_TYPES)
    for path in filter(None, [csv, figure]):
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"Cannot write {path}: give a file in a folder that exists.")
        if (path.exists() and source.exists() and path.samefile(source)) or csv == figure:
            raise InputError(f"Writing {path} would destroy it. Choose another name.")


def _whole_numbers(option: str, text: str) -> list[int]:
    from isotropy_icl._values import read_value

    if not (numbers := read_value(option, text, list[int])):
        raise InputError(f"{option} takes whole numbers, such as 3,1, not {text!r}.")
    return numbers


def _queries(counts: list[int], queried: list[int]) -> str:
    if sorted(queried) == list(range(len(counts))):
        return "queries from every class"
    return (
        f"queries from a class with {' or '.join(str(counts[k]) for k in queried)} of the examples"
    )


def _say(text: str, bullet: str = "") -> None:
    print(textwrap.fill(text, 88, initial_indent=bullet, subsequent_indent=" " * len(bullet)))
