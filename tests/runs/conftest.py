import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from inline_workers import InlineWorkers

from isotropy_icl import experiments
from isotropy_icl.runs import runner
from isotropy_icl.runs import store as store_module
from isotropy_icl.runs.plan import Plan
from isotropy_icl.runs.store import Store

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(store_module, "shipped_root", lambda: tmp_path / "shipped")
    monkeypatch.setenv("ISOTROPY_ICL_SAVE_SECONDS", "0")


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    import toy_experiment

    monkeypatch.setattr(experiments, "NAMES", ("toy",))
    monkeypatch.setitem(sys.modules, "isotropy_icl.experiments.toy.experiment", toy_experiment)
    return toy_experiment.EXPERIMENT


@pytest.fixture
def inline(monkeypatch):
    monkeypatch.setattr(runner, "LocalWorkers", InlineWorkers)


@pytest.fixture
def plan(toy):
    def make(folder="out", profile="smoke", **overrides):
        return Plan.of(toy, profile, overrides, Store.at(folder))

    return make


@pytest.fixture
def expected_ends():
    """Where the toy's walks end, computed without the machinery under test."""

    def end(seed, steps):
        generator = torch.Generator().manual_seed(seed)
        return sum(torch.randn(4, generator=generator) for _ in range(steps)).tolist()

    return lambda seeds=(0, 1, 2), steps=6: [end(seed, steps) for seed in seeds]


@pytest.fixture
def wait_for():
    def wait(condition, seconds=180):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.03)
        return value

    return wait


class Desk:
    """The folder through which a test watches the toy's walks, and pauses them halfway."""

    def __init__(self, folder):
        self.path = str(folder)
        self.hold = folder / "hold"
        self.log = folder / "steps"
        folder.mkdir()
        self.hold.touch()
        self.log.touch()

    def steps(self):
        """The seed, step and process id of every step begun."""
        lines = self.log.read_text().split("\n")[:-1]
        return [tuple(map(int, line.split())) for line in lines]

    def holding(self):
        """The process of each arrival at the halfway point."""
        return [pid for _, step, pid in self.steps() if step == 3]


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path / "desk")


@pytest.fixture
def command():
    """Start the command line in a process group of its own, as a shell would."""
    started = []

    def start(*arguments, program=(str(HERE / "toy_experiment.py"),)):
        process = subprocess.Popen(
            [sys.executable, *program, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        process.stdout.close()
        process.stderr.close()
