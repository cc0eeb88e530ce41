"""A real Dask cluster on the loopback interface."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
from distributed import LocalCluster

from isotropy_icl import _devices
from isotropy_icl.errors import IclError, InputError
from isotropy_icl.runs import job
from isotropy_icl.runs.runner import run


def cluster(**options):
    return LocalCluster(
        host="127.0.0.1", protocol="tcp", dashboard_address=None, threads_per_worker=1, **options
    )


def test_a_killed_worker_loses_nothing(plan, desk, wait_for, expected_ends, tmp_path, monkeypatch):
    walks = plan(desk=desk.path, words=["naïve"], faults={2: "diverge"})
    # The workers start elsewhere, so the relative results folder means nothing to them.
    (remote := tmp_path / "remote").mkdir()
    monkeypatch.chdir(remote)
    with cluster(n_workers=2) as workers, ThreadPoolExecutor(1) as pool:
        monkeypatch.chdir(tmp_path)
        running = pool.submit(run, walks, scheduler=workers.scheduler_address)
        try:
            wait_for(lambda: running.done() or len(desk.holding()) == 2)
            assert list(walks.store.started().values()) == [0.5, 0.5]
            os.kill(desk.holding()[0], signal.SIGKILL)
        finally:
            desk.hold.unlink()
        with pytest.raises(IclError, match=r"(?s)1 of 3 units failed.*seed2: The loss diverged"):
            running.result()
    records = walks.results().records
    assert [record.data["end"] for record in records] == expected_ends([0, 1])
    assert records[0].data["words"] == ["naïve"] and records[0].checkpoint
    assert sorted(step for _, step, _ in desk.steps()) == [0, 0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 5]
    assert not list(remote.iterdir())


def test_a_lost_scheduler_is_reported_and_the_state_kept(plan, desk, wait_for):
    walks = plan(seeds=0, desk=desk.path)
    with ThreadPoolExecutor(1) as pool, cluster(n_workers=1, processes=False) as workers:
        with pytest.raises(IclError, match=r"On the cluster.*cuda:99"):
            run(walks, "cuda:99", scheduler=workers.scheduler_address)
        running = pool.submit(run, walks, scheduler=workers.scheduler_address)
        try:
            wait_for(lambda: running.done() or desk.holding())
            workers.loop.add_callback(workers.scheduler.close)
            with pytest.raises(IclError, match="Lost the Dask scheduler"):
                running.result(timeout=120)
        finally:
            desk.hold.unlink()
        with dask.config.set({"distributed.comm.timeouts.connect": "0.1s"}):
            workers.close()
    assert list(walks.store.started().values()) == [0.5]


def test_a_worker_that_would_pause_is_refused_before_any_work(plan, toy, monkeypatch):
    monkeypatch.setattr(type(toy), "memory", lambda *_: 3.6e9)
    with cluster(n_workers=1, processes=False, memory_limit=4e9) as workers:
        with pytest.raises(InputError, match=r"3.6 GB.*80% of its 4.0 GB.*limit of 4.5 GB"):
            run(plan(), scheduler=workers.scheduler_address)
        assert len(plan().missing()) == 3
        monkeypatch.setattr(type(toy), "memory", lambda *_: 3.1e9)
        assert run(plan(steps=1), scheduler=workers.scheduler_address) == 3


@pytest.mark.parametrize("when", ["before the run", "in a unit"])
def test_paused_workers_are_reported_and_end_the_run(
    plan, desk, wait_for, monkeypatch, capsys, when
):
    monkeypatch.setattr("isotropy_icl.runs.cluster._STALL_SECONDS", 0.5)
    walks = plan(seeds=0, desk=desk.path)
    with ThreadPoolExecutor(1) as pool, cluster(n_workers=1, processes=False) as workers:
        worker = workers.workers[0]

        def fill_memory():
            worker.memory_manager.memory_pause_fraction = 1e-9
            wait_for(lambda: worker.status.name == "paused")

        if when == "before the run":
            fill_memory()
        running = pool.submit(run, walks, scheduler=workers.scheduler_address, log=True)
        try:
            wait_for(lambda: running.done() or desk.holding())
            fill_memory()
        finally:
            desk.hold.unlink()
        with pytest.raises(IclError, match=r"1 of 1 workers have paused.*--memory-limit"):
            running.result(timeout=120)
    assert capsys.readouterr().err.count("has paused, near its memory limit") == 1
    assert bool(walks.store.started()) == (when == "in a unit")


def test_a_worker_computes_on_the_gpu_that_it_claims(plan, monkeypatch):
    monkeypatch.setattr(_devices, "usable_gpus", lambda: [0, 1])
    monkeypatch.setattr(_devices, "_claim_gpu", lambda: (1, None))
    monkeypatch.setattr(job, "compute_job", lambda given, send: job.Failure(f"On {given.device}"))
    with (
        cluster(n_workers=1, processes=False) as workers,
        pytest.raises(IclError, match="On cuda:1"),
    ):
        run(plan(seeds=0), "cuda", scheduler=workers.scheduler_address)


def test_no_scheduler_at_the_address(plan):
    with socket.socket() as unused, dask.config.set({"distributed.comm.timeouts.connect": "0.3s"}):
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(IclError, match=f"Cannot reach a Dask scheduler at '{address}'"):
            run(plan(), scheduler=address)


@pytest.mark.parametrize(
    "address", ["", "pigeon://127.0.0.1:1", "127.0.0.1:port", "tls://127.0.0.1:1"]
)
def test_a_malformed_address(plan, address):
    with pytest.raises(IclError, match="such as tcp://HOST:8786"):
        run(plan(), scheduler=address)
