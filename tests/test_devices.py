import psutil
import pytest
import torch

from isotropy_icl import _devices
from isotropy_icl._devices import nth_device, require_memory, resolve_device
from isotropy_icl.errors import InputError


def test_a_gpu_whose_driver_is_too_old_is_refused_with_the_cause(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    assert resolve_device("auto").type == "cpu"
    with pytest.raises(InputError, match=r"'cuda' was asked for.*0 CUDA devices.*too old"):
        resolve_device("cuda")


def test_workers_take_the_gpus_in_turn_unless_one_is_named(monkeypatch):
    monkeypatch.setattr(_devices, "usable_gpus", lambda: 2)
    assert [nth_device("auto", n) for n in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    assert [nth_device(name, 2) for name in ("cuda:1", "cpu")] == ["cuda:1", "cpu"]


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces ulimit -v")
def test_the_memory_guard_respects_ulimit(monkeypatch):
    monkeypatch.setattr(_devices, "free_memory", lambda _: 10**12)
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 10**9, before[1]))
    try:
        require_memory(5e8, "Less")
        with pytest.raises(InputError, match=r"More needs about 2.0 GB, but 1.0 GB is free"):
            require_memory(2e9, "More")
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)
