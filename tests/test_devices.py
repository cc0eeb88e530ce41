import tempfile
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from isotropy_icl import _devices
from isotropy_icl._devices import resolve_device
from isotropy_icl.errors import InputError


@pytest.fixture
def install(monkeypatch):
    """Makes these GPUs visible, as {name: capability}, to a PyTorch built for CUDA 13."""

    def make(gpus, built="sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"):
        names = list(gpus)
        answers = {
            "init": lambda: None,
            "is_available": lambda: True,
            "device_count": lambda: len(gpus),
            "get_arch_list": built.split,
            "get_device_name": names.__getitem__,
            "get_device_capability": lambda index: gpus[names[index]],
            "get_device_properties": lambda index: SimpleNamespace(uuid=names[index]),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)

    return make


def test_a_gpu_whose_driver_is_too_old_is_refused_with_the_cause(install, monkeypatch):
    install({})
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError("Driver too old.")))
    assert resolve_device("auto").type == "cpu"
    with pytest.raises(InputError, match=r"'cuda' was asked for.*0 CUDA devices.*too old"):
        resolve_device("cuda")


def test_a_gpu_without_kernels_is_passed_over_or_refused_with_the_cause(install):
    install({"V100": (7, 0)})
    assert resolve_device("auto").type == "cpu"
    with pytest.raises(InputError, match=r"no kernels for the V100 \(sm_70\), only for sm_75"):
        resolve_device("cuda")
    gpus = {"GTX 1080": (6, 1), "T4": (7, 5), "L4": (8, 9), "B300": (10, 3), "future": (13, 0)}
    install(gpus)
    assert _devices.usable_gpus() == [1, 2, 3] and str(resolve_device("auto")) == "cuda:1"
    with pytest.raises(InputError, match="GTX 1080"):
        resolve_device("cuda:0")
    install(gpus, built="sm_60 sm_90 compute_90")
    assert _devices.usable_gpus() == [0, 3, 4]


def test_the_workers_of_two_jobs_on_one_node_each_get_a_gpu(install, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def start_worker(job):
        install({f"{job}{n}": (8, 0) for n in range(4)})
        return _devices._claim_gpu.__wrapped__()

    workers = [start_worker(job) for job in "abababab" + "aa"]
    assert [index for index, _ in workers] == [0, 0, 1, 1, 2, 2, 3, 3, 0, 1]
    workers[5][1].release()  # as when that worker dies
    assert start_worker("b")[0] == 2
    assert [_devices.claim_device(name) for name in ("cuda:3", "cpu")] == ["cuda:3", "cpu"]


V2 = {"job/memory.max": "4096", "job/step/memory.max": "max"}
V1 = {"memory/job/memory.limit_in_bytes": "4096", "memory/memory.limit_in_bytes": str(2**63)}


@pytest.mark.parametrize(
    ("own", "files"),
    [("0::/job/step", V2), ("4:memory:/job/step\n2:cpu,cpuacct:/job\n0::/", V1)],
    ids=["v2", "v1"],
)
def test_the_limit_of_an_enclosing_cgroup_counts(monkeypatch, tmp_path, own, files):
    for name, text in (files | {"own": own, "other/memory.max": "1"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(_devices, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(_devices, "_OWN_CGROUPS", tmp_path / "own")
    assert _devices.free_memory(torch.device("cpu")) == 4096
