from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from isotropy_icl._devices import fastest_dtype
from isotropy_icl.models.trainer import TaskStream, Trainer
from isotropy_icl.models.transformer import Architecture, Transformer

STREAM = TaskStream((6.0, 5.0, 4.0), dim=4, examples_per_class=2, batch_size=10)
SMALL = Architecture(3, dim=4, depth=3, width=8, feedforward=16)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """A few steps then cross draws of tasks, and a batch splits unevenly."""
    monkeypatch.setattr("isotropy_icl.models.trainer.TASKS_A_DRAW", 30)
    monkeypatch.setattr("isotropy_icl.models.trainer._CPU_MICRO_BATCH_TOKENS", 28)


def trainer_on(device, dtype=torch.float32, stream=STREAM, lr=0.01):
    return Trainer(Transformer(SMALL).to(device), stream, dtype, lr, 0.01)


@pytest.mark.parametrize("device", DEVICES)
def test_training_equals_a_plain_loop_on_the_plain_definition(device):
    shape = replace(SMALL, dropout=0.0, embedding="padding")
    model, plain = (Transformer(shape).to(device, torch.float64) for _ in range(2))
    trainer = Trainer(model, STREAM, torch.float64, 0.01, 0.1)
    optimiser = torch.optim.AdamW(plain.parameters(), 0.01, weight_decay=0.1)
    for index in range(4):
        tokens, labels = trainer.batch(index)
        loss = F.cross_entropy(logits := plain.plain_forward(tokens), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        accuracy = (logits.argmax(dim=1) == labels).double().mean()
        assert trainer.step(index).tolist() == pytest.approx([loss.item(), accuracy.item()])
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_resuming_is_bit_exact(device):
    whole, first, second = (trainer_on(device, torch.bfloat16) for _ in range(3))
    losses = [first.step(index) for index in range(2)]
    second.load_state({name: tensor.cpu() for name, tensor in first.state().items()})
    losses += [second.step(index) for index in range(2, 4)]
    expected = [whole.step(index) for index in range(4)], whole.state()
    torch.testing.assert_close((losses, second.state()), expected, atol=0, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_masks_are_fresh_at_each_step_and_batches_are_unless_told_to_repeat(device):
    cycling = trainer_on(device, stream=replace(STREAM, distinct_batches=4), lr=0.0)
    first, second, first_again = (cycling.step(index)[0].item() for index in (0, 4, 0))
    assert first == first_again != second
    for trainer, expected in [(cycling, 4), (trainer_on(device), 9)]:
        assert len({trainer.batch(index)[0].sum().item() for index in range(9)}) == expected


@pytest.mark.cuda
def test_the_cuda_graph_changes_no_number(monkeypatch):
    losses = []
    for graphed in "01":
        monkeypatch.setenv("ISOTROPY_ICL_CUDA_GRAPH", graphed)
        trainer = trainer_on("cuda")
        losses.append([trainer.step(index) for index in range(5)])
    torch.testing.assert_close(*losses)


def test_a_step_off_the_cpu_never_waits():
    """A meta tensor refuses to hand a value to the host, as a CUDA graph does."""
    tokens, labels = (part.to("meta") for part in trainer_on("cpu", torch.bfloat16).batch(0))
    assert trainer_on("meta").gradients(tokens, labels).is_meta


@pytest.mark.parametrize("native", [True, False])
def test_a_cpu_that_only_emulates_bfloat16_uses_float32(native, monkeypatch):
    has = {"avx512_f": True, "avx512_bw": True, "avx512_bf16": native}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: has, raising=False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert fastest_dtype(torch.device("cpu")) == (torch.bfloat16 if native else torch.float32)
