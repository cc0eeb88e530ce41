"""A random walk that fails, dies or waits on request. As a script, it is the command line."""

import os
import signal
import sys
import time
from pathlib import Path

import pandas as pd
import torch
from pydantic import Field

from isotropy_icl.errors import IclError, InputError
from isotropy_icl.runs.experiment import Comparison, Experiment, Result, Settings, State


class ToySettings(Settings):
    seeds: tuple[int, ...] = Field((0, 1, 2), min_length=1)
    steps: int = Field(6, ge=1)
    scale: float = 1.0
    words: tuple[str, ...] = ("cat",)
    faults: dict[int, str] = {}  # noqa: RUF012
    # A folder in which each step is logged, and whose file "hold" pauses a walk halfway.
    desk: str | None = None


class ToyUnit(Settings):
    seed: int
    steps: int
    scale: float
    fault: str | None = None
    desk: str | None = Field(None, exclude=True)


def walk(unit, context):
    generator, position, start = torch.Generator().manual_seed(unit.seed), torch.zeros(4), 0
    if state := context.restore():
        generator.set_state(state.tensors["generator"])
        position, start = state.tensors["position"], state.data["step"]
    for step in range(start, unit.steps):
        if unit.desk:
            with Path(unit.desk, "steps").open("a") as log:
                print(unit.seed, step, os.getpid(), file=log)
            while step == unit.steps // 2 and Path(unit.desk, "hold").exists():
                time.sleep(0.02)
        position += unit.scale * torch.randn(4, generator=generator)
        context.progress((step + 1) / unit.steps)
        if context.save_due():
            tensors = {"position": position, "generator": generator.get_state()}
            context.save(State(tensors, {"step": step + 1}))
    return position


class Toy(Experiment):
    name, revision, unit_type = "toy", 1, ToyUnit

    def settings(self, profile):
        return ToySettings(seeds=(0, 1, 2, 3) if profile == "paper" else (0, 1, 2))

    def units(self, settings):
        shared = settings.model_dump(include={"steps", "scale", "desk"})
        return [ToyUnit(seed=s, fault=settings.faults.get(s), **shared) for s in settings.seeds]

    def inputs(self, settings):
        return settings.words

    def label(self, unit):
        return f"seed{unit.seed}"

    def check(self, settings, units):
        if settings.steps > 1000:
            raise InputError("That is too far to walk.")

    def compute(self, unit, context):
        print("chatter on standard output")
        match unit.fault:
            case "diverge":
                raise IclError("The loss diverged.")
            case "bug":
                raise ZeroDivisionError("division by zero")
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "nan":
                return Result({"end": [float("nan")]}, "float32")
            case "nan weights":
                return Result({}, "float32", {"position": torch.tensor([torch.inf])})
        end = walk(unit, context)
        data = {"end": end, "words": context.inputs, "threads": torch.get_num_threads()}
        return Result(data, "float32", {"position": end} if unit.seed == 0 else None)

    def table(self, records):
        rows = [
            (record.unit.seed, record.unit.steps, word, record.data["end"][0])
            for record in records
            for word in record.data["words"]
        ]
        return pd.DataFrame(rows, columns=["seed", "steps", "word", "end"])

    def verify(self, record, context):
        if record.unit.fault == "offline":
            raise InputError("The model cannot be fetched.")
        yield Comparison("end", record.data["end"], walk(record.unit, context), 1e-6)

    def summary(self, records):
        return f"{len(records)} walks"


EXPERIMENT = Toy()

if __name__ == "__main__":
    import toy_experiment

    from isotropy_icl import experiments

    experiments.NAMES = ("toy",)
    sys.modules["isotropy_icl.experiments.toy.experiment"] = toy_experiment
    from isotropy_icl.cli import main

    main()
