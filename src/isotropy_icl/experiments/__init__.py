"""The long experiments. Each is a module here, with the names that ``runs.experiment`` lists.

A module whose name begins with an underscore holds shared code, and is no experiment.
"""

from collections.abc import Mapping
from pathlib import Path
from pkgutil import iter_modules
from typing import TYPE_CHECKING

from isotropy_icl._project import check_profile
from isotropy_icl.errors import unknown_name

if TYPE_CHECKING:  # help lists the names, and must import nothing heavy
    from isotropy_icl.runs.experiment import Experiment
    from isotropy_icl.runs.plan import Plan, Results

# Read from the file names alone, so that no module is imported.
NAMES = tuple(module.name for module in iter_modules(__path__) if not module.name.startswith("_"))


def __getattr__(name: str) -> object:
    """`load_runs` needs torch, so it is imported on first use."""
    if name != "load_runs":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from isotropy_icl.experiments._trained_runs import load_runs

    return load_runs


def get_experiment(name: str) -> "Experiment":
    from isotropy_icl.runs.experiment import Experiment

    if name not in NAMES:
        raise unknown_name("experiment", name, NAMES)
    return Experiment.load(f"{__name__}.{name}")


def chapters() -> dict[str, str]:
    """The notebook that shows each experiment's records, for those that have one."""
    declared = {name: get_experiment(name).CHAPTER for name in NAMES}
    return {name: chapter for name, chapter in declared.items() if chapter}


def make_plan(
    experiment: str,
    profile: str,
    overrides: Mapping[str, object],
    results: str | Path | None = None,
) -> "Plan":
    from isotropy_icl.runs.plan import Plan
    from isotropy_icl.runs.store import Store

    return Plan(get_experiment(experiment), profile, overrides, Store.at(results))


def load_results(
    experiment: str,
    profile: str = "recorded",
    overrides: Mapping[str, object] | None = None,
    device: str = "auto",
    results: str | Path | None = None,
) -> "Results":
    """An experiment's ``settings``, ``records``, tidy ``table`` and ``missing`` units.

    :param experiment: its name, as ``isotropy-icl run`` takes it.
    :param profile: ``recorded`` computes nothing, so units may be missing. ``smoke`` and ``paper``
        first compute what is missing, and say so on standard error.
    :param overrides: settings to change, by name, as ``--set`` does. ``None`` as a value leaves
        the profile's own.
    :param device: where missing units are computed.
    :param results: a results folder to use alone.
    :returns: what is on record. Its ``describe()`` says so in a sentence.

    >>> from isotropy_icl.experiments import load_results
    >>> load_results("linear", overrides={"n_classes": 5})
    <linear: 10 records, 0 missing>
    """
    overrides = overrides or {}
    given = {name: value for name, value in overrides.items() if value is not None}
    plan = make_plan(experiment, profile, given, results)

    if profile != "recorded":
        from isotropy_icl.runs.runner import run

        run(plan, device)
    return plan.results()


def load_study(
    experiment: str,
    profile: str,
    changes: Mapping[str, object],
    seed: int = 0,
    device: str = "auto",
    results: str | Path | None = None,
) -> "Results":
    """What a chapter shows: the profile's results or, if settings are changed, a study of your own.

    Unlike `load_results`, it computes a changed study at the ``recorded`` profile too.

    :param experiment: its name, as ``isotropy-icl run`` takes it.
    :param profile: whose settings the study begins from.
    :param changes: settings by name. One that is ``None`` is no change.
    :param seed: if not 0, the study's seed. If no setting is changed, the seed is ignored unless
        results with that seed are on record.
    :param device: where missing units are computed.
    :param results: a results folder to use alone.
    :returns: the same as `load_results`.

    >>> from isotropy_icl.experiments import load_study
    >>> load_study("planted", "recorded", {"models": None})
    <planted: 122 records, 0 missing>
    """
    changed = {name: value for name, value in changes.items() if value is not None}
    usual = dict(get_experiment(experiment).PROFILES[check_profile(profile)])
    seeded = usual | {"seed": seed} if seed else usual

    if changed:
        # `recorded` computes nothing. Since every setting is given, `paper` changes only that.
        computing = "paper" if profile == "recorded" else profile
        return load_results(experiment, computing, seeded | changed, device, results)
    if seed and load_results(experiment, "recorded", seeded, device, results).records:
        return load_results(experiment, profile, seeded, device, results)
    return load_results(experiment, profile, {}, device, results)
