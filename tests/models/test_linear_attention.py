import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import isotropy_icl as icl
from isotropy_icl.models.linear_attention import prompt_matrix, self_attention


def draw(counts=(2, 0, 3), seed=0):
    spectrum = np.arange(1, len(counts) + 1)
    return icl.sample_tasks(spectrum, counts, 5, 4, seed=seed, dtype=torch.float64)


@given(st.lists(st.integers(0, 4), min_size=2, max_size=5).filter(any), st.integers(0, 1000))
def test_literal_and_reduced_forms_equal_the_plain_sum(counts, seed):
    tasks = draw(counts, seed)
    weight = np.random.default_rng(seed).normal(size=(5, 5))
    expected = np.zeros((len(tasks), len(counts)))
    for t in range(len(tasks)):
        for x, label in zip(tasks.inputs[t].numpy(), tasks.labels[t].tolist(), strict=True):
            expected[t, label] += x @ weight @ tasks.query[t].numpy() / sum(counts)
    for literal in (False, True):
        found = icl.linear_attention(tasks, weight, literal=literal)
        np.testing.assert_allclose(found, expected, atol=1e-12)


def test_the_starred_blocks_do_not_reach_the_prediction():
    tasks = draw()
    value, key_query = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0)).double()
    value[5:], key_query[5:, :5] = torch.eye(8)[5:], 0
    found = self_attention(prompt_matrix(tasks), value, key_query)[:, 5:, -1]
    torch.testing.assert_close(found, icl.linear_attention(tasks, key_query[:5, :5]))


def test_gradients_reach_the_weight():
    tasks, weight = draw(), torch.eye(5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda w: icl.linear_attention(tasks, w), weight)


def test_a_weight_of_the_wrong_shape_is_named():
    with pytest.raises(icl.InputError, match=r"\(4, 5\), but must be \(5, 5\)"):
        icl.linear_attention(draw(), np.ones((4, 5)))


@pytest.mark.parametrize("literal", [False, True])
@pytest.mark.parametrize("scale", [1e40, 1e38, 1e-60])
def test_a_weight_beyond_float32_is_refused_there_and_right_in_float64(scale, literal):
    weight = scale * np.eye(5)
    with pytest.raises(icl.InputError, match="float32"):
        icl.linear_attention(icl.sample_tasks([30, 20], [1, 1], 5), weight, literal=literal)
    found = icl.linear_attention(draw(), weight, literal=literal)
    torch.testing.assert_close(found / scale, icl.linear_attention(draw()))


def test_the_identity_is_never_built():
    tasks = icl.sample_tasks([3, 2], [1, 1], dim=300_000, n_tasks=1, dtype=torch.float64)
    torch.testing.assert_close(icl.linear_attention(tasks)[0], tasks.inputs[0] @ tasks.query[0] / 2)


def test_bad_arguments_are_named():
    for model in (icl.linear_attention, icl.nearest_mean):
        with pytest.raises(icl.InputError, match="not NoneType"):
            model(None)
    with pytest.raises(icl.InputError, match="literal must be True or False, not 'false'"):
        icl.linear_attention(draw(), literal="false")
    with pytest.raises(icl.InputError, match="shuffle_classes must be True or False"):
        icl.sample_tasks([3, 2], [1, 1], 4, shuffle_classes="false")
