"""The long experiments. Each is a folder here, whose ``experiment.py`` exposes ``EXPERIMENT``."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotropy_icl.errors import unknown_name

if TYPE_CHECKING:
    from isotropy_icl.runs.experiment import Experiment
    from isotropy_icl.runs.plan import Results

NAMES = ("transformer", "linear", "llm", "planted", "training_mix", "initialisation")


def get_experiment(name: str) -> "Experiment[Any, Any]":
    if name not in NAMES:
        raise unknown_name("experiment", name, NAMES)
    return import_module(f"{__name__}.{name}.experiment").EXPERIMENT


def load_results(
    experiment: str,
    profile: str = "recorded",
    overrides: Mapping[str, Any] | None = None,
    device: str = "auto",
    results: str | Path | None = None,
) -> "Results[Any, Any]":
    """An experiment's ``settings``, ``records``, tidy ``table`` and ``missing`` units.

    The ``recorded`` profile computes nothing, so units may be missing. The other profiles first
    compute what is missing, and say so on standard error. ``overrides`` changes settings by
    name, as ``--set`` does, and an override of ``None`` leaves the profile's value. ``results`` is
    a folder to use alone.
    """
    from isotropy_icl.experiments.availability import without_absent_models
    from isotropy_icl.runs.plan import Plan
    from isotropy_icl.runs.runner import run
    from isotropy_icl.runs.store import Store

    given = {name: value for name, value in (overrides or {}).items() if value is not None}
    plan = Plan.of(get_experiment(experiment), profile, given, Store.at(results or None))
    if profile != "recorded":
        run(without_absent_models(plan)[0], device, log=True)
    return plan.results()
