"""When a run gives up on units that it has not tried."""

import pytest

from isotropy_icl.errors import IclError
from isotropy_icl.runs.failures import Streaks
from isotropy_icl.runs.runner import run


def test_a_run_stops_after_three_alike_and_goes_on_with_other_units(plan, inline, expected_ends):
    walks = plan(seeds=range(42), faults=dict.fromkeys(range(40), "bug"))
    with pytest.raises(IclError, match=r"3 of 42 units failed.*37 more were not tried"):
        run(walks)
    assert [record.data["end"] for record in walks.results().records] == expected_ends([40, 41])


def test_models_that_fail_in_turn_do_not_stop_another():
    streaks = Streaks()
    for subset in range(3):
        for model in "ab":
            streaks.failed({"model": model, "subset": subset}, f"Out of memory. {subset} GB free.")
    assert [streaks.is_hopeless({"model": model, "subset": 9}) for model in "abc"] == [1, 1, 0]


def test_a_depth_that_fails_does_not_stop_another():
    streaks = Streaks()
    for seed in range(3):
        streaks.failed({"depth": 5, "seed": seed}, "Out of memory.")
        streaks.succeeded({"depth": 3, "seed": seed})
    assert [streaks.is_hopeless({"depth": depth, "seed": 9}) for depth in (3, 5)] == [0, 1]


def test_scattered_or_unlike_failures_stop_nothing():
    scattered, unlike = Streaks(), Streaks()
    for seed in range(0, 20, 2):
        scattered.failed({"seed": seed}, "The result holds NaN.")
        scattered.succeeded({"seed": seed + 1})
        unlike.failed({"seed": seed}, f"The loss rose to {seed}.")
    assert not scattered.is_hopeless({"seed": 99})
    assert not unlike.is_hopeless({"seed": 99})


def test_units_that_failed_before_do_not_block_a_resumed_run(plan, inline):
    walks = plan(seeds=range(6), faults=dict.fromkeys(range(6), "bug"))
    for _ in range(2):
        with pytest.raises(IclError, match="3 of 6 units failed"):
            run(walks)
    assert all(map(walks.store.has_log, walks.units))
