"""The commands for a reader's own data: `diagnose` for embeddings, and `audit` for a prompt."""

import re
import textwrap
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from isotropy_icl._project import user_path
from isotropy_icl.cli.options import Device, Encoding, option
from isotropy_icl.errors import InputError, unknown_name

app = typer.Typer()

_FIGURE_TYPES = (".png", ".pdf", ".svg")


@app.command()
def diagnose(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="An .npz or .pt file, or a table.")],
    counts: Annotated[str, option("N,N,...", "Each class's examples, or LABEL=N,LABEL=N,...")],
    query_class: Annotated[
        str | None, option("K", "The query's place in the counts: 0 (default), a list, or all.")
    ] = None,
    preprocess: Annotated[str, option("HOW", "raw, centred or whitened.")] = "centred",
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
    from isotropy_icl import diagnosis
    from isotropy_icl._csv import to_csv
    from isotropy_icl.diagnosis.report import advise, draw
    from isotropy_icl.language.words import check_spelling, read_examples

    check_outputs([file], figure, csv)
    if text and not model:
        raise InputError("--text names the column to embed, so it needs --model.")
    if columns and model:
        raise InputError("--columns names columns of numbers, but --model embeds a text.")
    given = read_counts(counts)
    named, everyone = isinstance(given, dict), list(range(len(given)))
    places = query_class or ("all" if named else "0")
    queried = None if places == "all" else whole_numbers("--query-class", places)
    measure = partial(
        diagnosis.diagnose, counts=given, query_class=queried, seed=seed, preprocess=preprocess
    )
    if model:
        rows = read_examples(file, text, label, encoding).drop_duplicates()
        check_spelling(rows.label, file, strict=False)
        # A rehearsal on the rows' numbers refuses any mistake before the slow part.
        tried = measure(rows.index.to_frame(), rows.label, n_tasks=min(n_tasks, len(given)))
        rows = rows[rows.label.isin(tried.label)] if named else rows

        from isotropy_icl.language.pretrained import embed  # importing it takes seconds

        x, y = embed(rows.text.tolist(), model, device), rows.label.to_numpy()
    else:
        chosen = columns.split(",") if columns else None
        x, y = diagnosis.read_embeddings(file, label, encoding, chosen)
    found = measure(x, y, n_tasks=n_tasks)

    title = f"Errors in {n_tasks:,} episodes of the {preprocess} data, with counts {counts} and "
    title += _queries(given, queried)
    _say(
        f"{len(x):,} rows, {x.shape[1]:,} dimensions, {len(found.spectrum):,} classes used. Their "
        f"centres have stable rank {found.stable_rank:.2f}, and the noise has effective dimension "
        f"{found.noise_dim:.1f}. {title}; the 95% intervals are for these classes:"
    )
    print(f"\n{found.to_string(index=False, float_format='{:.3f}'.format)}\n", flush=True)
    if csv:
        csv.write_text(to_csv(found), encoding="utf-8")
    if figure:
        draw(found, title).savefig(figure)
    del found  # it holds a copy of the data
    # Advice for the first class alone would hide what the imbalance costs the others.
    advised = queried if query_class else None
    _say(f"Measured errors, with {_queries(given, advised)}:")
    for sentence in advise(x, y, given, advised or everyone, n_tasks, seed):
        _say(sentence, bullet="- ")


@app.command()
def audit(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A table of text and label.")],
    model: Annotated[str, option("NAME", "A name on Hugging Face, or a folder.")],
    examples: Annotated[Path | None, option("FILE", "Your prompt's examples, in order.")] = None,
    counts: Annotated[str | None, option("LABEL=N,...", "Or draw prompts from FILE.")] = None,
    template: Annotated[str, option("TEXT", "One example.")] = "{text} -> {label}",
    instruction: Annotated[str, option("TEXT", "Stands before the examples.")] = "",
    chat_template: Annotated[bool, typer.Option(help="Use the model's chat template.")] = False,
    n_queries: Annotated[int, option("N", "About how many rows to ask.")] = 200,
    encoding: Encoding = None,
    device: Device = "auto",
    seed: Annotated[int, option("N", "Of the prompts and queries.")] = 0,
    csv: Annotated[Path | None, option("FILE", "Save each cure's recalls.")] = None,
    figure: Annotated[Path | None, option("FILE", "Save a figure: PNG, PDF or SVG.")] = None,
    save_prompt: Annotated[Path | None, option("FILE", "Save the cure's prompt.")] = None,
) -> None:
    """Test whether a prompt favours its majority label, which classes pay, and what cures it."""
    from isotropy_icl import auditing
    from isotropy_icl._csv import to_csv

    check_outputs([file, examples], figure, csv, save_prompt)
    named: Any = read_counts(counts) if counts else None  # audit refuses plain counts
    found = auditing.audit(
        file,
        model,
        named,
        examples,
        template=template.replace("\\n", "\n"),  # a shell makes it hard to type a line break
        instruction=instruction.replace("\\n", "\n"),
        chat_template=chat_template,
        n_queries=n_queries,
        encoding=encoding,
        device=device,
        seed=seed,
    )
    print(found, flush=True)
    for path, content in [(csv, to_csv(found.recalls)), (save_prompt, found.prompt)]:
        if path:
            path.write_text(content, encoding="utf-8")
    if figure:
        found.figure().savefig(figure)


def read_counts(text: str) -> list[int] | dict[str, int]:
    """``--counts``: plain, or by label. A label may hold spaces and commas."""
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
    taken = [user_path(source) for source in sources if source]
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


def _queries(counts: Any, queried: list[int] | None) -> str:
    if queried is None or sorted(queried) == list(range(len(counts))):
        return "queries from every class"
    return (
        f"queries from a class with {' or '.join(str(counts[k]) for k in queried)} of the examples"
    )


def _say(text: str, bullet: str = "") -> None:
    print(textwrap.fill(text, 88, initial_indent=bullet, subsequent_indent=" " * len(bullet)))
