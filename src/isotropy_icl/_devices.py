"""Choosing a device, and refusing work that does not fit on it."""

import os
import platform
import re
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import joblib
import psutil
import torch
from filelock import BaseFileLock, FileLock, Timeout

from isotropy_icl.errors import InputError

Device = str | torch.device

# On an idle machine a second thread gains a tenth. On a busy one, threads wait for each other and
# the work crawls. And with a fixed number, results do not depend on the machine's cores.
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def usable_gpus() -> list[int]:
    """The visible GPUs for which this PyTorch has both a driver and kernels."""
    n_visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [index for index in range(n_visible) if _has_kernels(index)]


def _has_kernels(index: int) -> bool:
    """Machine code (sm) runs on later GPUs of its own generation, and PTX (compute) on all."""
    major, minor = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(  # a build for AMD lists neither
        (int(x), int(y)) <= (major, minor) and (kind == "compute" or int(x) == major)
        for kind, x, y in built
    )


def resolve_device(device: Device) -> torch.device:
    """``auto`` is CUDA where that would work. Asking for CUDA never falls back to the CPU."""
    name = str(device)
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", name):
        raise InputError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    usable = [] if name == "cpu" else usable_gpus()
    if name in ("auto", "cuda") and usable:
        return torch.device("cuda" if 0 in usable else f"cuda:{usable[0]}")
    resolved = torch.device("cpu" if name == "auto" else name)
    if resolved.type == "cuda" and resolved.index not in usable:
        raise InputError(
            f"Device {name!r} was asked for, but PyTorch {torch.__version__} can use "
            f"{len(usable)} CUDA devices. {_why_not(resolved.index or 0)}Use 'cpu' or 'auto', or "
            "a CUDA build of PyTorch that suits the GPU and its driver."
        )
    return resolved


def _why_not(index: int) -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return f"It says: {str(error).strip().rstrip('.')}. "
    if index >= torch.cuda.device_count():
        return ""
    major, minor = torch.cuda.get_device_capability(index)
    return (
        f"It has no kernels for the {torch.cuda.get_device_name(index)} (sm_{major}{minor}), "
        f"only for {', '.join(torch.cuda.get_arch_list())}. "
    )


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies in it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        # Plain AVX-512 only emulates it. An older PyTorch does not list the CPU's instructions.
        has: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
        native = torch.backends.mkldnn.is_available() and has.get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32


def claim_device(device: Device) -> str:
    """A worker's device. Plain ``cuda`` is the GPU in its sight that the fewest workers hold."""
    name = str(resolve_device(device))
    return f"cuda:{_claim_gpu()[0]}" if name == "cuda" and len(usable_gpus()) > 1 else name


@cache  # the lock is held, and a loaded model stays where it is, until the process ends
def _claim_gpu() -> tuple[int, BaseFileLock]:
    turn = 0
    while True:
        for index in usable_gpus():
            # By UUID, since each Slurm job on a node numbers its own GPUs from 0.
            name = f"isotropy-icl-{os.getuid()}-{torch.cuda.get_device_properties(index).uuid}"
            lock = FileLock(Path(tempfile.gettempdir(), f"{name}-{turn}.lock"), thread_local=False)
            with suppress(Timeout):
                lock.acquire(blocking=False)
                return index, lock
        turn += 1


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    # A container or Slurm may limit this process's control group, or any of its ancestors.
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controller, path = line.split(":", 2)
        own, name = Path(path.lstrip("/")), "memory.limit_in_bytes" if controller else "memory.max"
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                free = min(free, int((_CGROUP_ROOT / controller / group / name).read_text()))
    return free


def require_memory(n_bytes: float, request: str, device: Device = "cpu") -> None:
    """Raise before allocating, since the alternative is the kernel killing the process."""
    if n_bytes > 2**24 and n_bytes > (free := free_memory(torch.device(device))):
        raise InputError(
            f"{request} needs about {n_bytes / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB is free on "
            f"{device}. Ask for less at a time."
        )


def usable_cores() -> int:
    """The cores that this process may use, which a container or Slurm may limit."""
    return joblib.cpu_count()


def describe_hardware(device: Device = "cpu") -> str:
    """The maker's name for the GPU or CPU. It holds nothing that identifies the machine."""
    resolved = resolve_device(device)
    if resolved.type == "cuda":
        return torch.cuda.get_device_name(resolved)
    listing = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*:(.*)", listing.read_text() if listing.exists() else "")
    return " ".join(found[1].split()) if found else f"{platform.machine()} CPU"
