import copy
import dataclasses

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestCentroid
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import isotropy_icl as icl
from isotropy_icl.models import recipe, training
from isotropy_icl.models.linear_model import LinearAttention
from isotropy_icl.models.training import Recipe, Trainer, as_tokens
from isotropy_icl.models.transformer import Architecture, Transformer

RECIPE = Recipe((6.0, 5.0, 4.0), dim=4, examples_per_class=2, batch_size=10, learning_rate=1e-2)
SMALL = Architecture(3, dim=4, depth=3, width=8, feedforward=16)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """A few steps then cross draws of tasks, and a batch splits unevenly."""
    monkeypatch.setattr(recipe, "TASKS_A_DRAW", 30)
    monkeypatch.setattr(training, "_CPU_MICRO_BATCH_TOKENS", 28)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("embedding", ["linear", "padding"])
def test_training_equals_a_plain_loop_on_the_plain_definition(embedding, device):
    model = Transformer(dataclasses.replace(SMALL, dropout=0.0, embedding=embedding))
    model = model.to(device, torch.float64)
    stock = copy.deepcopy(model)
    trainer = Trainer(model, RECIPE, torch.float64)
    optimizer = torch.optim.AdamW(stock.parameters(), lr=1e-2, weight_decay=0.01)
    for index in range(7):
        tokens, labels = trainer.batch(index)
        logits = stock.plain_forward(tokens)
        loss = F.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        accuracy = (logits.argmax(dim=1) == labels).double().mean()
        assert trainer.step(index).tolist() == pytest.approx([loss.item(), accuracy.item()])
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resuming_is_bit_exact(dtype, device):
    whole, first, second = (Trainer(Transformer(SMALL).to(device), RECIPE, dtype) for _ in range(3))
    expected = [whole.step(index) for index in range(8)]
    losses = [first.step(index) for index in range(4)]
    second.load_state({name: tensor.cpu() for name, tensor in first.state().items()})
    losses += [second.step(index) for index in range(4, 8)]
    torch.testing.assert_close(losses, expected, atol=0, rtol=0)
    torch.testing.assert_close(second.state(), whole.state(), atol=0, rtol=0)


def test_the_variable_for_training_threads_is_accepted_and_changes_nothing(monkeypatch):
    expected = Trainer(Transformer(SMALL), RECIPE, torch.float32).step(0)
    monkeypatch.setenv("ISOTROPY_ICL_TRAINING_THREADS", "2")
    assert torch.equal(Trainer(Transformer(SMALL), RECIPE, torch.float32).step(0), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_each_step_draws_new_masks(device):
    frozen = dataclasses.replace(RECIPE, learning_rate=0.0, distinct_batches=1)
    trainer = Trainer(Transformer(SMALL).to(device), frozen, torch.float32)
    first, second, first_again = (trainer.step(index)[0].item() for index in (0, 1, 0))
    assert first == first_again != second


@pytest.mark.parametrize(("distinct_batches", "expected"), [(None, 9), (4, 4)])
def test_batches_are_fresh_unless_told_to_repeat(distinct_batches, expected):
    cycle = dataclasses.replace(RECIPE, distinct_batches=distinct_batches)
    trainer = Trainer(LinearAttention(4, 0.0), cycle, torch.float32)
    assert len({trainer.batch(index)[0].numpy().tobytes() for index in range(9)}) == expected


@pytest.mark.cuda
def test_the_cuda_graph_changes_no_number(monkeypatch):
    losses = []
    for graphed in "01":
        monkeypatch.setenv("ISOTROPY_ICL_CUDA_GRAPH", graphed)
        trainer = Trainer(Transformer(SMALL).cuda(), RECIPE, torch.float32)
        losses.append([trainer.step(index) for index in range(5)])
    torch.testing.assert_close(*losses)


class OnlyOnMeta(TorchDispatchMode):
    """Meta kernels forgive some mixing of devices. They do refuse to hand a value to the host."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [t for t in tree_leaves([args, kwargs]) if isinstance(t, torch.Tensor)]
        assert all(t.is_meta for t in tensors), f"{operation} got a tensor on the CPU"
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("norm", ["post", "pre", None])
def test_a_step_off_the_cpu_uses_no_cpu_tensor_and_never_waits(norm):
    model = Transformer(dataclasses.replace(SMALL, norm=norm)) if norm else LinearAttention(4, 0.1)
    dtype = torch.bfloat16 if norm else torch.float32
    trainer = Trainer(model.to("meta"), RECIPE, dtype)
    tasks = RECIPE.sample(10, seed=0)
    tasks = icl.Tasks(*(tensor.to("meta") for tensor in dataclasses.astuple(tasks)))
    with OnlyOnMeta():
        scores = trainer.gradients(as_tokens(tasks).to(dtype), tasks.query_label)
    assert scores.is_meta and scores.dtype == torch.float32
    assert all(p.grad.is_meta and p.grad.dtype == torch.float32 for p in model.parameters())
    assert all(tensor.is_meta for tensor in trainer.state().values())


def test_the_linear_model_is_the_literal_attention_layer():
    tasks = icl.sample_tasks([3, 2, 1], [4, 0, 2], dim=4, n_tasks=6)
    model = LinearAttention(4, initial_std=1.0)
    expected = icl.linear_attention(tasks, model.weight, literal=True)
    torch.testing.assert_close(model(as_tokens(tasks)), expected)


@pytest.mark.filterwarnings("ignore")
def test_nearest_mean_agrees_with_scikit_learn():
    tasks = icl.sample_tasks([3, 2, 1, 1], [5, 0, 2, 1], 4, 40, None, shuffle_classes=True)
    expected = [
        NearestCentroid().fit(x.numpy(), y.numpy()).predict(query[None].numpy())[0]
        for x, y, query in zip(tasks.inputs, tasks.labels, tasks.query, strict=True)
    ]
    np.testing.assert_array_equal(icl.nearest_mean(tasks).argmax(dim=1), expected)
