import numpy as np
import pytest
import torch
from scipy import stats

import isotropy_icl as icl

TASKS = icl.sample_tasks([4, 3, 2], [6, 2, 1], dim=5, n_tasks=400, query_class=None)


def test_accuracies_and_intervals_equal_scipys():
    models = {"linear": icl.linear_attention, "mean": icl.nearest_mean}
    table = icl.evaluate(models, TASKS)
    right = [(model(TASKS).argmax(dim=1) == TASKS.query_label).numpy() for model in models.values()]
    for row, hits in zip(table.itertuples(), right, strict=True):
        interval = stats.binomtest(hits.sum(), 400).proportion_ci()
        assert (row.accuracy, row.low, row.high) == pytest.approx((hits.mean(), *interval))
    paired = table[["difference", "difference_low", "difference_high"]].to_numpy()
    interval = stats.ttest_rel(1.0 * right[1], 1.0 * right[0]).confidence_interval()
    np.testing.assert_allclose(paired, [[0, 0, 0], [np.mean(interval), *interval]], atol=0.002)


@pytest.mark.parametrize(("only_first", "only_second"), [(0.01, 0.03), (0.2, 0.4)])
def test_the_paired_interval_covers_the_true_difference(only_first, only_second):
    tasks, random = icl.sample_tasks([1, 1], [1, 1], 2, 40), np.random.default_rng(0)

    def covers():
        case = random.choice(3, 40, p=[only_first, only_second, 1 - only_first - only_second])
        row = icl.evaluate({"a": lambda _: case == 1, "b": lambda _: case == 0}, tasks).iloc[1]
        return row.difference_low <= only_second - only_first <= row.difference_high

    assert np.mean([covers() for _ in range(200)]) > 0.92


def test_a_model_that_cannot_choose_gets_no_credit_for_class_0():
    tasks = icl.sample_tasks([4, 3, 2], [1, 1, 1], dim=3, query_class=0)
    table = icl.evaluate({"blank": lambda _: torch.zeros(1000, 3)}, tasks)
    assert table.accuracy[0] == pytest.approx(1 / 3, abs=0.05)


def test_logits_and_classes_of_any_array_type_score_alike():
    logits = icl.nearest_mean(TASKS)
    outputs = [logits, logits.tolist(), logits.clone().requires_grad_(), logits.numpy().argmax(1)]
    table = icl.evaluate({i: lambda _, out=out: out for i, out in enumerate(outputs)}, TASKS)
    assert table.accuracy.nunique() == 1


def test_a_module_is_scored_without_dropout_and_keeps_its_mode():
    class Forgetful(torch.nn.Dropout):
        def forward(self, tasks):
            return super().forward(icl.nearest_mean(tasks))

    model = Forgetful(0.9)
    assert not icl.evaluate({"mean": icl.nearest_mean, "own": model}, TASKS).difference.any()
    assert model.training


class Learner(torch.nn.Module):
    """Lazy, works in place, counts its calls, and takes a step on its own weights."""

    def __init__(self):
        super().__init__()
        self.lazy, self.layer = torch.nn.LazyLinear(5), torch.nn.Linear(5, 3)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, tasks):
        self.calls = self.calls + 1
        self.layer(self.lazy(tasks.inputs.relu_())).sum().backward()
        torch.optim.SGD(self.layer.parameters(), 1).step()
        return icl.nearest_mean(tasks)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_model_is_left_as_it_came_and_disturbs_no_other(mode):
    model, inputs = Learner(), TASKS.inputs.clone()
    weight = model.layer.weight.clone()
    models = {"a": icl.nearest_mean, "own": model, "zero": lambda t: t.query_label.zero_()}
    with mode():
        table = icl.evaluate(models | {"b": icl.nearest_mean}, TASKS)
    assert table.difference[3] == 0 > table.difference[1]
    assert torch.equal(TASKS.inputs, inputs) and TASKS.query_label.any()
    assert torch.equal(model.layer.weight, weight) and model.calls == 0
    assert all(parameter.grad is None for parameter in model.parameters())


def test_repeated_queries_are_not_new_evidence():
    fields = TASKS.inputs, TASKS.labels, TASKS.query, TASKS.query_label
    repeated = icl.Tasks(*(field.repeat_interleave(20, dim=0) for field in fields))
    models = {"linear": icl.linear_attention, "mean": icl.nearest_mean}
    once, often = (icl.evaluate(models, tasks).iloc[1] for tasks in (TASKS, repeated))
    assert list(often["low":"difference_high"]) == pytest.approx(
        list(once["low":"difference_high"]), abs=0.004
    )


@pytest.mark.parametrize(
    ("models", "message"),
    [
        (icl.nearest_mean, "must map names to models"),
        ({}, "must map names to models"),
        ({"m": 3}, "'m' is 3"),
        ({"m": torch.nn.Linear}, "cannot score tasks"),
        ({"m": lambda _: None}, "'m' returned None"),
        ({"m": lambda _: "yes"}, "'m' returned 'yes'"),
        ({"m": lambda _: np.zeros((400, 4))}, r"\(400, 4\), but must .* \(400, 3\)"),
        ({"m": lambda tasks: tasks.query_label + 1}, "a class from 0 to 2"),
        ({"m": lambda _: np.full((400, 3), -np.inf)}, "-inf as the largest logit"),
        ({"m": lambda _: np.tile([np.inf, np.inf, 0], (400, 1))}, " inf as the largest logit"),
        ({"m": lambda _: np.full((400, 3), np.nan)}, "NaN for task 0"),
    ],
)
def test_a_bad_model_is_named(models, message):
    with pytest.raises(icl.InputError, match=message):
        icl.evaluate(models, TASKS)
