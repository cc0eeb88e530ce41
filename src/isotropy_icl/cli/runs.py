"""The commands that compute experiments and read their results."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from isotropy_icl._project import PROFILES
from isotropy_icl.cli import options
from isotropy_icl.cli.options import Assignments, Device, Profile, Results
from isotropy_icl.errors import IclError, InputError
from isotropy_icl.experiments import NAMES, get_experiment

if TYPE_CHECKING:
    from isotropy_icl.runs.experiment import Record
    from isotropy_icl.runs.plan import Plan

app = typer.Typer()

ExperimentName = Annotated[
    str, typer.Argument(metavar="EXPERIMENT", help=f"One of: {', '.join(NAMES)}.")
]
AnyExperiment = Annotated[
    str | None,
    typer.Argument(metavar="[EXPERIMENT]", help=f"One of: {', '.join(NAMES)}. Default: all."),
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

# The chapter that shows each experiment. Each takes the experiment's settings as a dictionary.
CHAPTERS = {
    "transformer": "softmax_transformers",
    "linear": "softmax_transformers",
    "llm": "language_models",
    "planted": "planted",
    "training_mix": "what_attention_learns",
}


def _has_setting(experiment: str, setting: str) -> bool:
    return setting in type(get_experiment(experiment).settings("recorded")).model_fields


def _overrides(
    experiment: str | None,
    assignments: list[str] | None,
    model: list[str] | None,
    words: Path | None,
    encoding: str | None,
) -> dict[str, Any]:
    from isotropy_icl._values import parse_assignments

    overrides: dict[str, Any] = parse_assignments(assignments or [])
    if overrides and experiment is None:
        raise InputError(f"--set needs an experiment. Choose from: {', '.join(NAMES)}.")
    for flag, setting, value in [
        ("--model", "models", model),
        ("--words", "words", words),
        ("--encoding", "encoding", encoding),
    ]:
        if not value:
            continue
        if experiment is None or not _has_setting(experiment, setting):
            raise InputError(f"{flag} needs an experiment that has {setting}, such as llm.")
        overrides[setting] = value
    return overrides


def _plan(
    experiment: str, profile: str, overrides: dict[str, Any], results: Path | None
) -> "Plan[Any, Any]":
    from isotropy_icl.runs.plan import Plan
    from isotropy_icl.runs.store import Store

    return Plan.of(get_experiment(experiment), profile, overrides, Store.at(results))


def _chosen_records(
    experiment: str, profile: str | None, overrides: dict[str, Any], results: Path | None
) -> "list[Record[Any]]":
    """The records of the settings. A folder named without settings stands for all that it holds."""
    plan = _plan(experiment, profile or "recorded", overrides, results)
    found, others = plan.results(), []
    if results and not overrides:
        others = [r for r in plan.other_records() if profile in (None, r.provenance.get("profile"))]
    if not (found.records or others):
        place = results or f"the shipped results or {plan.store.folder}"
        n_others = len(plan.other_records())
        raise InputError(
            f"No {experiment} results for these settings in {place}. "
            + (
                f"There are {n_others} records of other settings: give the --profile and --set "
                f"options of their run, or only --results {plan.store.folder} for all."
                if n_others
                else f"Compute them with `isotropy-icl run {experiment}` and the same options."
            )
        )
    if others and found.records:
        options.note(
            f"Included {len(others)} records beyond the {plan.profile} profile's own settings."
        )
    elif found.records and found.missing:
        options.note(
            f"{len(found.missing)} of the {len(plan.units)} {plan.profile} units are missing."
        )
    return found.records + others


def _build_command(plan: "Plan[Any, Any]", changed: set[str], results: Path | None) -> str:
    """The command whose chapter shows exactly this plan."""
    own = []
    if plan.profile != "recorded":
        own += ["--profile", plan.profile]
    if results:
        own += ["--results", str(results)]
    if settings := plan.settings.model_dump(mode="json", include=changed):
        own += ["--set", f"settings={json.dumps(settings, ensure_ascii=False)}"]
    if own:  # then it must not replace the chapter of a finished book
        own += ["--out", "_build/mine"]
    return shlex.join(["isotropy-icl", "build", "--only", CHAPTERS[plan.experiment.name], *own])


@app.command()
def run(
    experiment: ExperimentName,
    profile: Profile = "recorded",
    results: Results = None,
    assignments: Assignments = None,
    device: Device = "auto",
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="Local processes. Default: one for each core or GPU."),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Compute on this Dask cluster instead.")
    ] = None,
    model: Model = None,
    words: Words = None,
    encoding: Encoding = None,
) -> None:
    """Compute an experiment's missing units. Run it again to resume."""
    options.stop_at_ctrl_c("Stopped. Run the same command again to resume.")
    from isotropy_icl.experiments.availability import without_absent_models
    from isotropy_icl.runs import runner

    overrides = _overrides(experiment, assignments, model, words, encoding)
    plan, absent = without_absent_models(_plan(experiment, profile, overrides, results))
    n_computed = runner.run(plan, device, workers, scheduler, log=True)
    found = plan.results()
    done = f"{'' if absent else 'all '}{len(found.records)} units"
    print(f"{experiment}: {done} are done, {n_computed} of them computed now.")
    if summary := found.summary():
        print(f"\n{summary}")
    if experiment in CHAPTERS:  # one that a reader has added may have none
        print(f"\nFor this run's chapter:\n{_build_command(plan, set(overrides), results)}")
    if absent:
        raise IclError(f"Not run, for the reasons given above: {', '.join(absent)}.")


@app.command()
def status(
    experiment: AnyExperiment = None,
    profile: Profile = "recorded",
    results: Results = None,
    assignments: Assignments = None,
    device: Device = "auto",
    model: Model = None,
    words: Words = None,
    encoding: Encoding = None,
) -> None:
    """Show the units done and missing, and estimate the time left."""
    options.stop_at_ctrl_c()
    from isotropy_icl.runs.status import status_table

    overrides = _overrides(experiment, assignments, model, words, encoding)
    names = NAMES if experiment is None else [experiment]
    print(status_table([_plan(name, profile, overrides, results) for name in names], device))


@app.command()
def export(
    experiment: ExperimentName,
    profile: AnyProfile = None,
    results: Results = None,
    assignments: Assignments = None,
    model: Model = None,
    words: Words = None,
    encoding: Encoding = None,
) -> None:
    """Print an experiment's results as tidy CSV."""
    options.stop_at_ctrl_c()
    from isotropy_icl._csv import to_csv
    from isotropy_icl.runs.export import export_table

    overrides = _overrides(experiment, assignments, model, words, encoding)
    records = _chosen_records(experiment, profile, overrides, results)
    # As bytes, so that the table is UTF-8 whatever the locale.
    table = to_csv(export_table(get_experiment(experiment), records)).encode()
    try:
        sys.stdout.buffer.write(table)
        sys.stdout.buffer.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try again as it exits
        if not isinstance(error, BrokenPipeError):  # the reader, such as `head`, has enough
            raise IclError(f"Cannot write the table: {error.strerror}.") from None


@app.command()
def verify(
    experiment: AnyExperiment = None,
    results: Results = None,
    device: Device = "auto",
    everything: Annotated[
        bool, typer.Option("--all", help="Recompute every record, not a sample.")
    ] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if a record cannot be recomputed here.")
    ] = False,
) -> None:
    """Check every record's checksum, recompute a sample and compare."""
    options.stop_at_ctrl_c()
    from isotropy_icl.runs.plan import list_problems
    from isotropy_icl.runs.store import Store
    from isotropy_icl.runs.verify import Report, verify

    store, report = Store.at(results), Report()
    names = [name for name in NAMES if store.files(name)] if experiment is None else [experiment]
    for name in names:
        verify(get_experiment(name), store, report, typer.echo, device, everything=everything)
    if report.problems:
        raise IclError(f"Verification failed.\n{list_problems(report.problems)}")
    if not report.n_checked:
        raise InputError(f"No records to verify in {' or '.join(map(str, store.folders))}.")
    if report.n_skipped and strict:
        raise IclError(f"{report.n_skipped} records could not be recomputed here.")
    print(
        f"{report.n_checked} records are intact. {report.n_recomputed} were recomputed and agree."
        + (f" {report.n_skipped} could not be recomputed here." if report.n_skipped else "")
    )


@app.command()
def copy(
    experiment: ExperimentName,
    to: Annotated[Path, typer.Option(metavar="DIR", help="The results folder to add them to.")],
    profile: AnyProfile = None,
    results: Results = None,
    assignments: Assignments = None,
    model: Model = None,
    words: Words = None,
    encoding: Encoding = None,
) -> None:
    """Copy finished units into another results folder. Nothing is overwritten."""
    options.stop_at_ctrl_c()
    from isotropy_icl.runs.export import copy_records
    from isotropy_icl.runs.store import Store

    overrides = _overrides(experiment, assignments, model, words, encoding)
    records = _chosen_records(experiment, profile, overrides, results)
    n_copied = copy_records(experiment, records, Store.at(to))
    print(f"Copied {n_copied} records to {to}. It had the other {len(records) - n_copied}.")
