import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from inline_workers import inline_workers

from isotropy_icl.experiments import make_plan
from isotropy_icl.runs import store


@pytest.fixture(autouse=True)
def toy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(store, "shipped_root", lambda: tmp_path / "shipped")
    monkeypatch.setenv("ISOTROPY_ICL_SAVE_SECONDS", "0")
    monkeypatch.syspath_prepend(Path(__file__).parent)
    import toy

    toy.install(monkeypatch.setattr)
    return toy


@pytest.fixture
def inline(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)  # slow, and no test cuts the power
    with inline_workers():
        yield


@pytest.fixture
def plan():
    return lambda folder="out", profile="smoke", **own: make_plan("toy", profile, own, folder)


@pytest.fixture
def finished():
    """The seeds on record, once their walks are checked without the machinery under test."""

    def check(plan):
        for record in (records := plan.results().records):
            generator = torch.Generator().manual_seed(record.unit.seed)
            steps = [torch.randn(4, generator=generator) for _ in range(record.unit.steps)]
            assert record.data["end"] == sum(steps).tolist()
        return [record.unit.seed for record in records]

    return check


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """Watches the toy's walks, and holds them halfway until ``release``."""
    monkeypatch.setenv("TOY_DESK", str(tmp_path))
    for name in ("hold", "steps"):
        (tmp_path / name).touch()

    def steps():
        """The seed, step and process of every step begun."""
        lines = (tmp_path / "steps").read_text().split("\n")[:-1]
        return [tuple(map(int, line.split())) for line in lines]

    def wait_for(condition):
        deadline = time.monotonic() + 180
        while not condition():
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.03)

    def arrival(n):
        """Waits for the n-th walk to get halfway, and returns its process."""
        wait_for(lambda: sum(step == 3 for _, step, _ in steps()) >= n)
        return [pid for _, step, pid in steps() if step == 3][n - 1]

    release = (tmp_path / "hold").unlink
    return SimpleNamespace(steps=steps, wait_for=wait_for, arrival=arrival, release=release)
