"""How far a plan has come and how long the rest will take, for ``run`` and for ``status``."""

import sys
from collections import defaultdict
from contextlib import suppress
from statistics import fmean

import torch
from tqdm import tqdm

from isotropy_icl._devices import describe_hardware, resolve_device, usable_gpus
from isotropy_icl.runs.executors import default_workers
from isotropy_icl.runs.experiment import Settings
from isotropy_icl.runs.plan import Plan
from isotropy_icl.runs.worker import read_saved


def say(message: str) -> None:
    with suppress(OSError):  # a closed log must not end hours of work
        tqdm.write(message, file=sys.stderr)


def someone_watches() -> bool:
    """A notebook's front end accepts input if there is a person at it. Papermill does not."""
    with suppress(KeyError, AttributeError):
        return sys.modules["IPython"].get_ipython().kernel.get_parent()["content"]["allow_stdin"]
    return sys.stderr.isatty()


def _kind(unit: Settings) -> str:
    """Twins differ only in their seed or subset, and in whether that one keeps its weights."""
    repeats = ("seed", "subset", "checkpoint")
    return str([value is None if name in repeats else value for name, value in unit])


class Backlog:
    """Units that have no record yet: how far each has come, and how long its twins took."""

    def __init__(self, plan: Plan, keys: list[str], device: torch.device) -> None:
        self.kinds = {key: _kind(plan.units[key]) for key in keys}
        self.shares = dict.fromkeys(keys, 0.0)
        for key in keys:
            with suppress(FileNotFoundError):
                if saved := read_saved((plan.store.work / f"{key}.saved").read_bytes()):
                    self.shares[key] = saved[0]["share_done"]
        records = [r for r in plan.results().records if r.provenance["device"] == device.type]
        hardware = describe_hardware(device) if device.type == "cpu" or usable_gpus() else None
        here = [record for record in records if record.provenance["hardware"] == hardware]
        self.basis = f"times on {'this' if here else 'other'} hardware"
        self.seconds: dict[str, list[float]] = defaultdict(list)
        for record in here or records:
            self.seconds[_kind(record.unit)].append(record.provenance["wall_seconds"])

    def time_left(self, n_workers: int) -> str | None:
        """``None`` if no missing unit has a finished twin, and a lower bound if only some have."""
        usual = {kind: fmean(times) for kind, times in self.seconds.items()}
        shares = [(self.kinds[key], share) for key, share in self.shares.items()]
        if not (left := [usual[kind] * (1 - share) for kind, share in shares if kind in usual]):
            return None
        seconds = max(sum(left) / n_workers, *left, 1)
        size, name = (1, "s") if seconds < 90 else (60, "min") if seconds < 5400 else (3600, "h")
        bound = "about" if len(left) == len(shares) else "at least"
        return f"{bound} {seconds / size:,.{int(name == 'h')}f} {name}"


def status_table(plans: list[Plan], device: str) -> str:
    lines = [["experiment", "profile", "done", "missing", "begun", "other", "time left"]]
    for plan in plans:
        keys, resolved = list(plan.missing()), resolve_device(device)
        backlog, left = Backlog(plan, keys, resolved), "none"
        if n_workers := min(default_workers(plan.experiment, resolved), len(keys)):
            basis = f" ({backlog.basis}, {n_workers} worker{'s' * (n_workers > 1)})"
            estimate = backlog.time_left(n_workers)
            left = estimate + basis if estimate else "unknown: no unit like these has finished"
        n_begun = sum(share > 0 for share in backlog.shares.values())
        counts = len(plan.units) - len(keys), len(keys), n_begun, len(plan.other_records())
        lines.append([plan.experiment.name, plan.profile, *map(str, counts), left])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
