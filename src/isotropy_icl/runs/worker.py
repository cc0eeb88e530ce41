"""Computing on a worker, which touches no results folder: it is sent bytes, and sends bytes back.

A unit runs as a chain of slices. Each ends with a saved state, and the next begins from it. So a
killed worker costs one slice, and a cluster whose client is gone soon falls idle.
"""

import json
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import safetensors.torch
import torch

from isotropy_icl._devices import claim_device
from isotropy_icl._torch import torch_defaults, with_gradients
from isotropy_icl.errors import IclError
from isotropy_icl.runs.experiment import Experiment, Result, State
from isotropy_icl.runs.provenance import code_provenance, machine_provenance
from isotropy_icl.runs.store import FORMAT, digest, seal, to_json

# Torch's thread count and default generator belong to the whole process.
_ONE_AT_A_TIME = threading.Lock()


class Job(NamedTuple):
    module: str  # the experiment's
    identity: dict[str, Any]
    inputs: Any
    profile: str
    device: str
    save_seconds: float


class Saved(NamedTuple):
    state: bytes
    share_done: float


class Finished(NamedTuple):
    record: bytes
    checkpoint: bytes | None
    wall_seconds: float


class Failure(NamedTuple):
    message: str
    traceback: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, IclError):
            return cls(str(error))
        return cls(f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))


@contextmanager
def alone() -> Iterator[None]:
    """Torch's own defaults and one thread, since the number of threads can change rounding."""
    with _ONE_AT_A_TIME, torch_defaults(), with_gradients():
        before = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(before)


def read_saved(saved: bytes) -> tuple[dict[str, Any], bytes] | None:
    """A saved state is a checksum, a line of JSON and then tensors. ``None`` if it is damaged."""
    checksum, _, body = saved.partition(b"\n")
    header, _, tensors = body.partition(b"\n")
    return (json.loads(header), tensors) if checksum == digest(body).encode() else None


def compute_slice(job: Job, saved: bytes) -> Saved | Finished | Failure:
    """Go on from ``saved``, which may be empty, until the unit ends or it is time to save again."""
    try:
        with alone():
            return _compute(job, saved)
    except Exception as error:
        return Failure.of(error)


def _compute(job: Job, saved: bytes) -> Saved | Finished:
    code = code_provenance()  # now, in case the checkout changes during a long unit
    experiment, device = Experiment.load(job.module), torch.device(claim_device(job.device))
    if job.identity["revision"] != experiment.REVISION:
        raise IclError("A worker has another revision. Install one version everywhere.")
    unit = experiment.read_unit(job.identity["unit"])
    state, wall, cpu, deadline = None, time.monotonic(), time.process_time(), 0.0
    if before := read_saved(saved):
        header, tensors = before
        state = State(header["share_done"], header["data"], safetensors.torch.load(tensors))
        wall, cpu = wall - header["wall_seconds"], cpu - header["cpu_seconds"]
    for found in experiment.compute(unit, job.inputs, device, state):
        # Counted from the first state, so that a slow start is not all that a slice holds.
        deadline = deadline or time.monotonic() + job.save_seconds
        if isinstance(found, Result) or time.monotonic() >= deadline:
            break
    wall, cpu = round(time.monotonic() - wall, 3), round(time.process_time() - cpu, 3)
    seconds = {"wall_seconds": wall, "cpu_seconds": cpu}
    if isinstance(found, State):
        header = {"device": device.type, "share_done": found.share_done, "data": found.data}
        body = f"{to_json(header | seconds, allow_nan=True)}\n".encode() + _as_bytes(found.tensors)
        return Saved(f"{digest(body)}\n".encode() + body, found.share_done)

    checkpoint = _as_bytes(found.tensors) if found.tensors else None
    provenance = code | machine_provenance(device) | seconds | {"profile": job.profile}
    provenance |= {"precision": found.precision, "model_revision": found.model_revision}
    fields = {"format": FORMAT, **job.identity, "checkpoint": checkpoint and digest(checkpoint)}
    fields |= {"provenance": provenance, "data": _finite_data(found)}
    return Finished(seal(fields), checkpoint, wall)


def _as_bytes(tensors: Mapping[str, torch.Tensor]) -> bytes:
    # Cloned, because safetensors refuses tensors that share memory.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return safetensors.torch.save(copies)


def _finite_data(result: Result) -> dict[str, Any]:
    """The data as it will be read back: lists for tuples and arrays, text for keys."""
    if not all(tensor.isfinite().all() for tensor in (result.tensors or {}).values()):
        raise IclError("The weights hold NaN or infinity.")
    try:
        return json.loads(to_json(result.data))
    except ValueError:
        raise IclError("The result holds NaN or infinity.") from None
