from pathlib import Path

import pytest
import torch

from isotropy_icl.errors import IclError, InputError
from isotropy_icl.experiments import load_results
from isotropy_icl.runs import encoding, local
from isotropy_icl.runs.experiment import State
from isotropy_icl.runs.runner import run
from isotropy_icl.runs.status import seconds_left

pytestmark = pytest.mark.usefixtures("inline")


def ends(plan):
    return [record.data["end"] for record in plan.results().records]


def test_units_run_in_order_and_only_once(plan, desk, expected_ends):
    desk.hold.unlink()
    walks = plan(seeds=[2, 0, 1, 0], desk=desk.path)
    assert (run(walks), run(walks)) == (3, 0)
    assert [seed for seed, step, _ in desk.steps() if step == 0] == [2, 0, 1]
    assert ends(walks) == expected_ends((2, 0, 1))
    assert {path.name for path in Path("out/.work").iterdir()} <= {".gitignore", "folder.lock"}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("diverge", "seed1: The loss diverged"),
        ("nan", "seed1: The result 'end' holds NaN"),
        ("nan weights", "seed1: The weights 'position' hold NaN"),
        ("bug", r"seed1: ZeroDivisionError: division by zero \(traceback in out.*log"),
    ],
)
def test_a_failed_unit_is_not_recorded_and_the_others_are(plan, expected_ends, fault, message):
    walks = plan(faults={1: fault})
    with pytest.raises(IclError, match=f"(?s)1 of 3 units failed.*{message}"):
        run(walks)
    assert ends(walks) == expected_ends((0, 2))
    assert not list(Path("out/toy").glob("seed1*"))


def test_the_callers_thread_count_is_neither_used_nor_changed(plan):
    torch.set_num_threads(2)
    try:
        run(plan())
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert {record.data["threads"] for record in plan().results().records} == {1}


def plant_state(walks, device):
    """A state of the last step that no real walk would reach."""
    (key,) = walks.units
    tensors = {"position": torch.full((4,), 99.0), "generator": torch.Generator().get_state()}
    header = {"device": device, "fraction": 0.75, "wall_seconds": 100.0}
    walks.store.prepare("toy")
    walks.store.write_state(key, encoding.encode_state(State(tensors, {"step": 6}), header))
    return walks.store.state_path(key)


def test_a_saved_state_is_resumed_and_its_time_counted(plan):
    walks = plan(seeds=0)
    plant_state(walks, "cpu")
    run(walks)
    assert ends(walks) == [[99.0] * 4]
    assert walks.results().records[0].provenance["wall_seconds"] >= 100


@pytest.mark.parametrize("trouble", ["truncated", "begun on cuda"])
def test_an_unusable_state_starts_the_unit_again(plan, expected_ends, capsys, trouble):
    walks = plan(seeds=0)
    path = plant_state(walks, "cpu" if trouble == "truncated" else "cuda")
    if trouble == "truncated":
        path.write_bytes(path.read_bytes()[:-1])
    run(walks, log=True)
    assert ends(walks) == expected_ends([0])
    assert trouble in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({"steps": 1001}, {}, "too far"),
        ({}, {"workers": 0}, "--workers must be"),
        ({}, {"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "not both"),
        ({}, {"device": "gpu"}, "Unknown device 'gpu'"),
    ],
)
def test_refusals_come_before_any_work(plan, overrides, options, message):
    with pytest.raises(InputError, match=message):
        run(plan(**overrides), **options)
    assert not Path("out").exists()


def test_default_workers_fill_the_cores_within_the_memory(plan, toy, monkeypatch):
    units = list(plan(seeds=range(20)).units.values())
    monkeypatch.setattr(local, "usable_cores", lambda: 8)
    for free, n_units, workers in [(64e9, 20, 8), (3.5e9, 20, 3), (1e8, 20, 1), (64e9, 2, 2)]:
        monkeypatch.setattr(local, "free_memory", lambda _, free=free: free)
        assert local.default_workers(toy, units[:n_units], "cpu") == workers


def test_time_left_uses_recorded_times_and_saved_progress(plan, monkeypatch):
    monkeypatch.setattr(local, "usable_cores", lambda: 1)
    assert seconds_left(plan(), "cpu") == (3.0, "a rough guess for a CPU, 1 worker")
    plant_state(plan(seeds=0), "cpu")
    run(plan(seeds=0))
    plant_state(plan(seeds=1), "cpu")
    seconds, basis = seconds_left(plan(), "cpu")
    wall = plan().results().records[0].provenance["wall_seconds"]
    assert seconds == pytest.approx(wall * 1.25)
    assert "this hardware" in basis


def test_the_recorded_profile_computes_nothing_and_tells_what_is_missing(plan):
    run(plan("shipped/results", seeds=1))
    found = load_results("toy", overrides={"steps": None})
    assert list(found.table["seed"]) == [1]
    assert [unit.seed for unit in found.missing] == [0, 2]
    assert not Path("isotropy-results").exists()
    assert list(load_results("toy", results="empty").table.columns) == list(found.table.columns)


def test_other_profiles_compute_and_say_so_off_the_page(toy, capsys):
    found = load_results("toy", "smoke", {"seeds": "[4, 5]"}, results="out")
    assert list(found.table["seed"]) == [4, 5]
    assert found.missing == []
    assert "toy: computing 2 of 2 units" in capsys.readouterr().err  # which pages leave out


def test_unknown_names_get_a_hint(toy):
    with pytest.raises(InputError, match="Did you mean 'toy'"):
        load_results("toys")
    with pytest.raises(InputError, match="Did you mean 'smoke'"):
        load_results("toy", "smok")
