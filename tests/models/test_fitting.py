import copy
import re
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import isotropy_icl as icl
from isotropy_icl._project import shipped_root

TASKS = icl.sample_tasks([5, 4, 3], [3, 2, 1], dim=4, n_tasks=30, query_class=None)


class Attention(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(4, 4, dtype=torch.float32, device="cpu"))
        self.drop = torch.nn.Dropout(dropout)

    def forward(self, tasks):
        probe = F.linear(self.drop(tasks.query), self.weight)
        return (tasks.signal_vectors() * probe[:, None]).sum(dim=2)


def draw(seed):
    return icl.sample_tasks([5, 4, 3], [3, 2, 1], 4, 30, None, seed)


def test_training_equals_a_plain_loop(capsys):
    model, plain = Attention().double(), Attention()
    history = icl.train(model, TASKS, steps=5, learning_rate=0.1, weight_decay=0.5)
    optimiser = torch.optim.AdamW(plain.parameters(), 0.1, weight_decay=0.5)
    for step in range(5):
        optimiser.zero_grad()
        loss = F.cross_entropy(icl.linear_attention(TASKS, plain.weight), TASKS.query_label)
        assert (history.step[step], history.loss[step]) == pytest.approx(
            (step + 1, loss.item()), 1e-4
        )
        loss.backward()
        optimiser.step()
    torch.testing.assert_close(model.weight.float(), plain.weight)
    assert re.search(r"5/5.*loss=\d", capsys.readouterr().err)


@pytest.mark.parametrize("tasks", [TASKS, draw], ids=["fixed", "fresh"])
def test_the_seed_alone_decides_the_run(tasks):
    def losses(seed):
        model = Attention(dropout=0.5).eval()
        history = icl.train(model, tasks, 4, batch_size=8, seed=seed, progress=False)
        assert not model.drop.training
        return history.loss.tolist()

    first = losses(0)
    torch.rand(1)
    state = torch.get_rng_state()
    assert first == losses(0) != losses(1)
    assert torch.equal(state, torch.get_rng_state())


def test_a_diverged_model_gets_its_weights_back():
    model = Attention()
    with pytest.raises(icl.InputError, match=r"left as it was.*learning_rate"):
        icl.train(model, draw, 20, learning_rate=1e15, progress=False)
    assert not model.weight.any()


class Encoded(nn.Sequential):
    def forward(self, tasks):
        return (tasks.signal_vectors() * super().forward(tasks.query)[:, None]).sum(dim=2)


@pytest.mark.parametrize(
    ("prepare", "frozen"),
    [
        (lambda model: model, False),
        (lambda model: model.eval(), False),
        (lambda model: model[0][0].eval(), True),
        (lambda model: model[0].requires_grad_(False), True),
        (lambda model: model.eval()[0].requires_grad_(False), True),
    ],
)
def test_only_a_frozen_batch_norm_keeps_its_statistics(prepare, frozen):
    body = nn.Sequential(nn.BatchNorm1d(4, affine=False), nn.Linear(4, 4))
    prepare(model := Encoded(body, nn.Linear(4, 4)))
    modes = [part.training for part in model.modules()]
    icl.train(model, draw, 2, progress=False)
    assert body[0].num_batches_tracked == (0 if frozen else 2)
    assert [part.training for part in model.modules()] == modes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_end_within_a_rounding_of_float32_ones(dtype):
    short, wide = Encoded(nn.LayerNorm(4)).to(dtype), Encoded(nn.LayerNorm(4))
    for model in (short, wide):
        icl.train(model, TASKS, 40, progress=False)
    assert short[0].weight.dtype == dtype and (wide[0].weight - 1).abs().min() > 0.02
    torch.testing.assert_close(short[0].weight.float(), wide[0].weight, atol=2**-7, rtol=0)


def test_lazy_layers_start_from_the_seed_and_learn():
    def run():
        model = Encoded(nn.LazyBatchNorm1d(), nn.LazyLinear(4))
        return icl.train(model, TASKS, 10, learning_rate=0.1, progress=False).loss.tolist()

    losses = run()
    assert losses == run() and losses[-1] < 0.6 * losses[0]


class InnerStep(Attention):
    def forward(self, tasks):
        fit = (tasks.inputs @ self.weight - tasks.inputs).square().mean()
        (slope,) = torch.autograd.grad(fit, self.weight, create_graph=True)
        fit.backward(retain_graph=True)  # leaves a gradient that is not the outer loss's
        return (tasks.signal_vectors() @ (self.weight - slope) @ tasks.query[..., None])[..., 0]


def test_a_model_learns_through_its_inner_gradient_step():
    model, plain = InnerStep(), InnerStep()
    icl.train(model, TASKS, 1, progress=False)
    loss = F.cross_entropy(plain(TASKS), TASKS.query_label)
    torch.testing.assert_close(model.weight.grad, torch.autograd.grad(loss, plain.weight)[0])


@pytest.mark.parametrize("source", [lambda tasks: tasks, lambda tasks: lambda seed: tasks])
def test_a_model_that_works_in_place_leaves_the_tasks_alone(source):
    tasks = copy.deepcopy(TASKS)
    icl.train(Encoded(nn.ReLU(inplace=True), nn.Linear(4, 4)), source(tasks), 1, progress=False)
    assert torch.equal(tasks.query, TASKS.query)


class Wrong(Attention):
    def forward(self, tasks):
        return super().forward(tasks)[:, :2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": icl.nearest_mean}, "must be a torch.nn.Module"),
        ({"model": Attention().requires_grad_(False)}, "no parameter to train"),
        ({"model": Wrong()}, r"shape \(30, 3\).*returned shape \(30, 2\)"),
        ({"tasks": None}, "not NoneType"),
        ({"tasks": lambda seed: [1]}, "not list"),
        ({"steps": 0}, "steps must"),
        ({"learning_rate": "fast"}, "learning_rate must"),
        ({"progress": "false"}, "progress must"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(icl.InputError, match=message):
        icl.train(**{"model": Attention(), "tasks": TASKS, "steps": 1, **change})


@contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def everything():
    tasks = icl.sample_tasks([9] * 5, [3, 2, 1, 1, 1], 20, 16, None, shuffle_classes=True)
    own = icl.Tasks(*(part.tolist() for part in vars(tasks).values()))
    model = icl.load_transformer(5)
    found = [tasks.inputs, own.signal_vectors(), model(tasks), model.key_query()]
    found += [icl.nearest_mean(tasks), icl.linear_attention(tasks, literal=True)]
    found += [icl.train(model, tasks, 2, progress=False).to_numpy(), model(tasks)]
    return [*found, icl.evaluate({"tuned": model}, tasks).accuracy[0]]


SETTINGS = {
    "float64": in_float64,
    "device": lambda: torch.device("meta"),
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_callers_torch_settings_change_nothing(setting):
    with SETTINGS[setting]():
        found = everything()
    torch.testing.assert_close(found, everything(), atol=0, rtol=0)


@pytest.mark.parametrize("setting", SETTINGS)
def test_ones_own_module_learns_under_any_setting(setting):
    model = Attention()
    with SETTINGS[setting]():
        history = icl.train(model, draw, 15, learning_rate=0.1, progress=False)
    assert history.loss.iloc[-1] < 0.6 * history.loss.iloc[0]


def test_a_fine_tuned_transformer_can_be_saved_and_leaves_the_shipped_one_alone():
    tasks = icl.sample_tasks([6] * 5, [7, 3, 2, 2, 1], 20, 64, query_class=4)
    tuned, other = icl.load_transformer(5), copy.deepcopy(icl.load_transformer(5))
    before = tuned(tasks)
    icl.train(tuned, tasks, 10, progress=False)
    assert (
        F.cross_entropy(tuned(tasks), tasks.query_label)
        < F.cross_entropy(before, tasks.query_label) / 2
    )
    assert torch.equal(icl.load_transformer(5)(tasks), before)
    other.load_state_dict(tuned.state_dict())
    assert torch.equal(other(tasks), tuned(tasks))


def test_the_manuals_examples_run_and_fit_in_ten_lines(monkeypatch, tmp_path, capsys):
    page = (shipped_root() / "book/manual/own-models.md").read_text()
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"^```python\n(.*?)^```", page, flags=re.M | re.S):
        assert len(list(filter(None, example.splitlines()))) <= 10
        exec(re.sub(r"steps=\d+", "steps=20", example), names)
    assert capsys.readouterr().out.count("difference") >= 3
