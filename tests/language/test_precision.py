"""The precision that a device computes in. The GPUs here are stand-ins."""

from contextlib import nullcontext

import pytest
import torch

from isotropy_icl.language import kernels, pretrained


@pytest.mark.parametrize(("one_dnn", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_a_cpu_without_the_kernels_uses_float32(monkeypatch, one_dnn, expected):
    monkeypatch.setattr(kernels, "available", lambda: one_dnn)
    assert pretrained.fast_dtype("bfloat16", "cpu") == expected
    assert pretrained.fast_dtype("float32", "cpu") == "float32"


@pytest.mark.parametrize(
    ("types", "bytes_a_weight"),
    [((torch.float32, torch.bfloat16), 4), ((torch.float32,), 6), ((), 8)],
    ids=["bfloat16 products", "widened products", "no kernels"],
)
def test_the_memory_of_a_worker_counts_widened_weights(monkeypatch, types, bytes_a_weight):
    monkeypatch.setattr(kernels, "_one_dnn_has", types.__contains__)
    monkeypatch.setattr(pretrained, "_rough_weights", lambda name: 10**9)
    assert pretrained.peak_bytes("any", "bfloat16") == (1 + bytes_a_weight) * 1e9


@pytest.mark.parametrize(("native", "expected"), [(True, "bfloat16"), (False, "float16")])
def test_a_gpu_that_emulates_bfloat16_uses_float16(monkeypatch, native, expected):
    monkeypatch.setattr(pretrained, "resolve_device", torch.device)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation: native or including_emulation
    )
    assert pretrained.fast_dtype("bfloat16", "cuda") == expected
    assert pretrained.fast_dtype("float32", "cuda") == "float32"
