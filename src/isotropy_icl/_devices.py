"""Choosing a device, and refusing work that does not fit on it."""

import math
import os
import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from isotropy_icl.errors import InputError

Device = str | torch.device

# On an idle machine a second thread gains a tenth. On a busy one, threads wait for each other and
# the work crawls. And with a fixed number, results do not depend on the machine's cores.
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_CONTAINER_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_gpus() -> int:
    """``device_count`` alone also counts a GPU whose driver is too old for this PyTorch."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def resolve_device(device: Device) -> torch.device:
    """``auto`` is CUDA where there is one. Asking for CUDA never falls back to the CPU."""
    name = str(device)
    if name == "auto":
        name = "cuda" if usable_gpus() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise InputError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    resolved = torch.device(name)
    if resolved.type == "cuda" and (resolved.index or 0) >= usable_gpus():
        raise InputError(
            f"Device {name!r} was asked for, but PyTorch {torch.__version__} can use "
            f"{usable_gpus()} CUDA devices. {_why_no_cuda()}Use 'cpu' or 'auto', or a GPU with a "
            "CUDA build of PyTorch that suits its driver."
        )
    return resolved


def _why_no_cuda() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return f"It says: {str(error).strip().rstrip('.')}. "
    return ""


def nth_device(device: Device, n: int) -> str:
    """The device of a machine's n-th worker. Plain ``cuda`` deals out the GPUs in turn."""
    resolved = resolve_device(device)
    return f"cuda:{n % usable_gpus()}" if str(resolved) == "cuda" else str(resolved)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        free = min(free, int(_CONTAINER_LIMIT.read_text()))
    return free


def _address_space_left() -> float:
    """What ``ulimit -v`` leaves this process. Every other process has an allowance of its own."""
    if not psutil.LINUX:
        return math.inf
    process = psutil.Process()
    limit, _ = process.rlimit(psutil.RLIMIT_AS)
    return math.inf if limit == psutil.RLIM_INFINITY else max(0, limit - process.memory_info().vms)


def require_memory(n_bytes: float, request: str, device: Device = "cpu") -> None:
    """Raise before allocating, since the alternative is the kernel killing the process."""
    if n_bytes < 2**24:
        return
    resolved = torch.device(device)
    free = min(free_memory(resolved), _address_space_left() if resolved.type == "cpu" else math.inf)
    if n_bytes > free:
        raise InputError(
            f"{request} needs about {n_bytes / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB is free on "
            f"{device}. Ask for less at a time."
        )


def usable_cores() -> int:
    """The cores that this process may use, which a container or Slurm may limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):
        quota, period = map(int, _CONTAINER_QUOTA.read_text().split())
        return min(cores or 1, math.ceil(quota / period))
    return cores or 1


def describe_hardware(device: Device = "cpu") -> str:
    """The maker's name for the GPU or CPU. It holds nothing that identifies the machine."""
    resolved = resolve_device(device)
    if resolved.type == "cuda":
        return torch.cuda.get_device_name(resolved)
    name = ""
    with suppress(OSError, subprocess.SubprocessError):
        if platform.system() == "Darwin":
            name = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)
        elif found := re.search(r"model name\s*:(.*)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    return " ".join(name.split()) or f"{platform.machine()} CPU"
