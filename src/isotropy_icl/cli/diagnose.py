"""The command `diagnose`, for a reader's own embeddings."""

import textwrap
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from isotropy_icl.cli.options import Device, Encoding, option
from isotropy_icl.cli.own_data import check_outputs, read_counts, whole_numbers
from isotropy_icl.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    from numpy.typing import NDArray

    from isotropy_icl.diagnosis import Diagnosis

app = typer.Typer()

Counts = list[int] | dict[str, int]


@app.command()
def diagnose(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="An .npz or .pt file, or a table.")],
    counts: Annotated[str, option("N,N,...", "Each class's examples, or LABEL=N,LABEL=N,...")],
    query_class: Annotated[
        str | None, option("K", "The query's place in the counts: 0 (default), a list, or all.")
    ] = None,
    preprocess: Annotated[str, option("HOW", "raw, centred or whitened.")] = "centred",
    copies: Annotated[str | None, option("WHAT", "keep or drop rows that repeat.")] = None,
    n_tasks: Annotated[int, option("N", "The episodes behind each number.")] = 5000,
    seed: Annotated[int, option("N", "Of the split and the episodes.")] = 0,
    label: Annotated[str | None, option("NAME", "The column or array of labels.")] = None,
    columns: Annotated[str | None, option("A,B,...", "The columns that make the vector.")] = None,
    encoding: Encoding = None,
    model: Annotated[str | None, option("NAME", "Embed the table's text with this.")] = None,
    text: Annotated[str | None, option("NAME", "The column that --model embeds.")] = None,
    device: Device = "auto",
    csv: Annotated[Path | None, option("FILE", "Save the table.")] = None,
    figure: Annotated[Path | None, option("FILE", "Save a figure: PNG, PDF or SVG.")] = None,
) -> None:
    """Measure and predict in-context errors on your own embeddings, and say what would help."""
    check_outputs([file], figure, csv)
    if text and not model:
        raise InputError("--text names the column to embed, so it needs --model.")
    if columns and model:
        raise InputError("--columns names columns of numbers, but --model embeds a text.")

    given = read_counts(counts)
    queried = _queried(given, query_class)
    only = list(given) if isinstance(given, dict) else None

    from isotropy_icl import tables
    from isotropy_icl.diagnosis.advice import advise
    from isotropy_icl.diagnosis.dataset import as_dataset
    from isotropy_icl.diagnosis.table import diagnose_dataset

    if model:
        rows = tables.read_examples(file, text, label, encoding, only=only)
        if only is None:
            tables.check_spelling(rows["label"], file, strict=False)

        def rehearse(x: "NDArray") -> None:
            data = as_dataset(x, rows["label"], given, copies)
            diagnose_dataset(data, queried, min(n_tasks, len(given)), seed, preprocess)

        x = _embed(rows["text"], model, device, rehearse)
        y = rows["label"].to_numpy()
    else:
        chosen = columns.split(",") if columns else None
        x, y = tables.read_embeddings(file, label, encoding, chosen, only=only)

    data = as_dataset(x, y, given, copies)
    found = diagnose_dataset(data, queried, n_tasks, seed, preprocess)
    title = (
        f"Errors in {n_tasks:,} episodes of the {preprocess} data, with counts {counts} and "
        f"{_queries(given, queried)}"
    )
    _report(found, x.shape[1], title)
    _save(found, title, csv, figure)
    del found  # it holds a copy of the data

    # Advice for the first class alone would hide what the imbalance costs the others.
    advised = queried if query_class else None
    _say(f"Measured errors after each cure, with {_queries(given, advised)}:")
    for sentence in advise(data, advised or list(range(len(given))), n_tasks, seed):
        _say(sentence, bullet="- ")


def _queried(counts: Counts, query_class: str | None) -> list[int] | None:
    """The places in the counts that queries come from, or ``None`` for all."""
    if not query_class:
        return None if isinstance(counts, dict) else [0]
    if query_class == "all":
        return None
    return whole_numbers("--query-class", query_class)


def _embed(
    texts: "pd.Series", model: str, device: str, rehearse: "Callable[[NDArray], None]"
) -> "NDArray":
    """Each different text is embedded once, so that its copies get the very same vector."""
    numbers, different = texts.factorize()

    # A rehearsal with each text's number as its vector refuses any mistake before the slow part.
    with warnings.catch_warnings(action="ignore"):
        rehearse(numbers[:, None])

    from isotropy_icl.language.pretrained import embed  # importing it takes seconds

    return embed(different.tolist(), model, device)[numbers]


def _report(found: "Diagnosis", dim: int, title: str) -> None:
    used = f"Used {found.n_rows:,} rows of {len(found.spectrum):,} classes, in {dim:,} dimensions"
    if found.n_copies:
        used += f", after leaving out {found.n_copies:,} as copies"

    centres = f"The class centres have stable rank {found.stable_rank:.2f}"
    if not found.stable_rank:
        centres = "The class centres cannot be told from noise"

    _say(f"{used}. {centres}, and the noise has effective dimension {found.noise_dim:.1f}.")
    print()
    _say(f"{title}. The 95% interval of the measured error runs from low to high.")
    table = found.to_string(index=False, float_format="{:.3f}".format, na_rep="-")
    print(f"\n{table}\n", flush=True)


def _save(found: "Diagnosis", title: str, csv: Path | None, figure: Path | None) -> None:
    from isotropy_icl.tables import to_csv

    if csv:
        csv.write_text(to_csv(found), encoding="utf-8")
    if figure:
        from isotropy_icl.diagnosis.figure import draw  # importing matplotlib takes a second

        draw(found, title).savefig(figure)


def _queries(counts: Counts, queried: list[int] | None) -> str:
    sizes = list(counts.values()) if isinstance(counts, dict) else counts
    if queried is None or sorted(queried) == list(range(len(sizes))):
        return "queries from every class"

    asked = " or ".join(str(sizes[place]) for place in queried)
    return f"queries from a class whose count is {asked}"


def _say(text: str, bullet: str = "") -> None:
    print(textwrap.fill(text, 88, initial_indent=bullet, subsequent_indent=" " * len(bullet)))
