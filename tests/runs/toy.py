"""A random walk that fails, dies or waits on request. As a script, it is the command line."""

import os
import signal
import time
from pathlib import Path

import pandas as pd
import torch

from isotropy_icl import experiments
from isotropy_icl.errors import IclError, InputError
from isotropy_icl.runs.experiment import Comparison, Experiment, Result, Settings, State

REVISION = 1


class ToySettings(Settings):
    seeds: tuple[int, ...] = (0, 1, 2)
    steps: int = 6
    scale: float = 1.0
    words: tuple[str, ...] = ("cat",)
    faults: dict[int, str] = {}  # noqa: RUF012


PROFILES = {"recorded": ToySettings(), "smoke": ToySettings(), "paper": ToySettings(seeds=range(4))}


class Unit(Settings):
    seed: int
    steps: int
    scale: float
    fault: str | None = None


def inputs(settings):
    return settings.words


def units(settings, words):
    shared = settings.model_dump(include={"steps", "scale"})
    return [Unit(seed=s, fault=settings.faults.get(s), **shared) for s in settings.seeds]


def label(unit):
    return f"seed{unit.seed}"


def compute(unit, words, device, saved):
    print("chatter on standard output")
    match unit.fault:
        case "diverge":
            raise IclError(f"The loss diverged on {device}.")
        case "bug":
            raise ZeroDivisionError("division by zero")
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case "nan":
            yield Result({"end": [float("nan")]}, "float32")
        case "nan weights":
            yield Result({}, "float32", {"position": torch.tensor([torch.inf])})
    generator, end = torch.Generator().manual_seed(unit.seed), torch.zeros(4)
    if saved:
        generator.set_state(saved.tensors["generator"])
        end += saved.tensors["position"]
    for step in range(saved.data if saved else 0, unit.steps):
        if desk := os.environ.get("TOY_DESK"):
            with Path(desk, "steps").open("a") as log:
                print(unit.seed, step, os.getpid(), file=log)
            while step == unit.steps // 2 and Path(desk, "hold").exists():
                time.sleep(0.02)
        end += unit.scale * torch.randn(4, generator=generator)
        tensors = {"position": end, "generator": generator.get_state()}
        yield State((step + 1) / unit.steps, step + 1, tensors)
    data = {"end": end, "words": words, "threads": torch.get_num_threads()}
    yield Result(data, "float32", {"position": end} if unit.seed == 0 else None)


def table(records):
    rows = [(r.unit.seed, r.unit.steps, w, r.data["end"][0]) for r in records for w in r.inputs]
    return pd.DataFrame(rows, columns=["seed", "steps", "word", "end"])


def verify(record, device):
    if record.unit.fault == "offline":
        raise InputError("The model cannot be fetched.")
    *_, again = compute(record.unit, record.inputs, device, None)
    yield Comparison("end", record.data["end"], again.data["end"], 1e-6)


def summary(records):
    return f"{len(records)} walks"


def install(setattr):
    from isotropy_icl import cli

    load = Experiment.load
    setattr(Experiment, "load", lambda module: load("toy"))
    for module in (experiments, cli.runs):
        setattr(module, "NAMES", ("toy",))
    return cli.main


if __name__ == "__main__":
    install(setattr)()
