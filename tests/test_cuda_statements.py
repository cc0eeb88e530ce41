"""The stand-in for CUDA catches each kind of fault, and allows what a GPU allows."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from cuda_rules import CudaRuleError, cuda_rules

import isotropy_icl as icl
from isotropy_icl.experiments import load_results

FORBIDDEN = [
    "gpu + cpu",
    "gpu[1:] * 2 + cpu[1:]",
    "torch.cat([gpu, cpu])",
    "torch.stack([gpu.sum(), cpu.sum()])",
    "torch.where(cpu > 0, gpu, 0)",
    "torch.zeros(()).add_(gpu.sum())",
    "gpu @ torch.eye(3)",
    "gpu + torch.from_numpy(np.ones(3))",
    "gpu.cpu() + gpu",
    "torch.nn.Linear(3, 1)(gpu)",
    "torch.nn.Linear(3, 1).to('cuda')(cpu)",
    "cpu[gpu > 0]",
    "gpu[gpu > 0] = cpu",
    "gpu.numpy()",
    "gpu.sort().values.numpy()",
    "np.asarray(gpu)",
    "np.array([gpu.sum(), gpu.sum()])",
    "torch.zeros_like(gpu).numpy()",
    "gpu.requires_grad_().sum().backward(); gpu.grad.numpy()",
    "torch.randn(3, device='cuda', generator=torch.Generator())",
    "torch.randn(3, generator=torch.Generator('cuda').manual_seed(0))",
    "gpu.normal_(generator=torch.Generator())",
    "gpu.long()[None] @ gpu.long()[:, None]",
    "icl.sample_tasks([2, 1], [1, 1], 3, 9, device='cuda').query.numpy()",
]
ALLOWED = [
    "assert gpu.is_cuda and gpu.device.type == 'cuda' and not cpu.is_cuda",
    "assert (gpu * cpu.sum()).is_cuda",
    "assert gpu[cpu > 0].is_cuda and gpu[[0, 2]].is_cuda",
    "gpu[:2] = cpu[:2]; cpu.copy_(gpu); cpu.numpy()",
    "cpu.to(gpu).add_(gpu); assert cpu.numpy().sum() == 3",
    "torch.as_tensor(cpu, device='cuda') + gpu; cpu.numpy()",
    "gpu.to('cpu', torch.float64).numpy(); assert gpu.is_cuda",
    "assert gpu.to(torch.float64).is_cuda and gpu.new_tensor([1.0]).is_cuda",
    "assert gpu.tolist() == [1, 1, 1] and float(gpu.sum()) == 3",
    "torch.nn.Linear(3, 1).to('cuda')(gpu).sum().backward()",
    "gpu.normal_(generator=torch.Generator(gpu.device))",
]
# With a GPU, the same statements show that the rules are CUDA's own.
JUDGES = [
    pytest.param(cuda_rules, CudaRuleError, id="rules"),
    pytest.param(nullcontext, (RuntimeError, TypeError), id="gpu", marks=pytest.mark.cuda),
]


def execute(statement):
    tensors = {"cpu": torch.ones(3), "gpu": torch.ones(3, device="cuda")}
    exec(statement, {"torch": torch, "np": np, "icl": icl, **tensors})


@pytest.mark.parametrize(("judge", "error"), JUDGES)
@pytest.mark.parametrize("statement", FORBIDDEN)
def test_what_cuda_forbids(statement, judge, error):
    with judge(), pytest.raises(error):
        execute(statement)


@pytest.mark.parametrize(("judge", "error"), JUDGES)
@pytest.mark.parametrize("statement", ALLOWED)
def test_what_cuda_allows(statement, judge, error):
    with judge():
        execute(statement)


@pytest.mark.parametrize("name", ["transformer", "linear"])
def test_training_keeps_the_rules(name, tmp_path):
    tiny = {"n_classes": 5, "seeds": 1, "steps": 2, "test_tasks": 4, "stable_ranks": 2}
    with cuda_rules():
        found = load_results(name, "smoke", tiny, "cuda", tmp_path)
    assert {record.provenance["device"] for record in found.records} == {"cuda"}


class Guesser(torch.nn.Linear):
    def forward(self, tasks):
        return super().forward(tasks.query)


def test_a_users_model_trains_under_the_rules():
    with cuda_rules():
        model = Guesser(3, 2).to("cuda")
        before = model.weight.tolist()
        icl.train(model, icl.sample_tasks([2, 1], [2, 2], 3, 16, None), steps=2)
        assert model.weight.is_cuda and model.weight.tolist() != before
