from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.optimize import linprog, nnls

import isotropy_icl as icl


def explicit_features(tasks):
    """``[task, class, dim²]`` from the raw prompts, and which of them are constraints."""
    inputs, query = tasks.inputs.double().numpy(), tasks.query.double().numpy()
    one_hot = np.eye(tasks.n_classes)[tasks.labels.numpy()]
    signals = np.einsum("tnk,tnd->tkd", one_hot, inputs) / inputs.shape[1]
    differences = signals[np.arange(len(tasks)), tasks.query_label.numpy()][:, None] - signals
    features = np.einsum("tki,tj->tkij", differences, query).reshape(*signals.shape[:2], -1)
    return features, np.arange(tasks.n_classes) != tasks.query_label.numpy()[:, None]


def assert_optimal(tasks, solution):
    features, rival = explicit_features(tasks)
    weight = solution.weight.ravel()
    margins = features @ weight
    assert margins[rival].min() == pytest.approx(1, abs=1e-9)
    assert solution.dual.min() >= 0
    assert not solution.dual[~rival].any()
    np.testing.assert_allclose(margins[solution.dual > 0], 1, atol=1e-6)
    rebuilt = np.einsum("tk,tkf->f", solution.dual, features)
    assert np.linalg.norm(rebuilt - weight) <= 1e-6 * np.linalg.norm(weight)
    gap = weight @ weight / 2 - solution.dual.sum() + rebuilt @ rebuilt / 2
    assert solution.gap == pytest.approx(gap, abs=1e-9 * (weight @ weight))
    assert solution.gap <= 1e-7 * (weight @ weight)


def test_matches_least_distance_programming():
    tasks = icl.sample_tasks([9, 7, 6, 5], [3, 2, 4, 3], 8, 40, query_class=None)
    features, rival = explicit_features(tasks)
    system = np.vstack([features[rival].T, np.ones(rival.sum())])
    target = np.eye(len(system))[-1]
    residual = system @ nnls(system, target)[0] - target
    expected = -residual[:-1] / residual[-1]
    np.testing.assert_allclose(icl.max_margin(tasks).weight.ravel(), expected, atol=1e-7)


@given(
    st.lists(st.integers(0, 3), min_size=2, max_size=4).filter(any),
    st.integers(0, 2),
    st.integers(1, 40),
    st.floats(1, 300),
    st.integers(0, 10**6),
)
def test_solves_exactly_when_a_linear_programme_is_feasible(counts, extra, n_tasks, energy, seed):
    spectrum = icl.power_law_spectrum(len(counts), 0.5, energy)
    tasks = icl.sample_tasks(spectrum, counts, len(counts) + extra, n_tasks, None, seed)
    features, rival = explicit_features(tasks)
    rows = features[rival]
    if linprog(np.zeros(rows.shape[1]), -rows, -np.ones(len(rows)), bounds=(None, None)).success:
        assert_optimal(tasks, icl.max_margin(tasks))
    else:
        with pytest.raises(icl.NotSeparableError, match="Assumption 9"):
            icl.max_margin(tasks)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_problem_large_enough_for_conjugate_gradients(device):
    tasks = icl.sample_tasks(icl.spiked_spectrum(12, 8, 1200), [2] * 12, 32, 400, None)
    moved = icl.Tasks(*(field.to(device) for field in vars(tasks).values()))
    assert_optimal(tasks, icl.max_margin(moved))


def test_one_contradiction_among_many_tasks_is_found():
    tasks = icl.sample_tasks([30, 28, 26, 24], [2] * 4, 10, 3000)
    assert_optimal(tasks, icl.max_margin(tasks))
    tasks.inputs[1], tasks.query[1] = tasks.inputs[0], -tasks.query[0]
    with pytest.raises(icl.NotSeparableError):
        icl.max_margin(tasks)


@pytest.mark.parametrize("scale", [2.0**-30, 2.0**30])
def test_scaling_the_inputs_scales_the_solution(scale):
    tasks = icl.sample_tasks([9, 7, 6], [2] * 3, 6, 20)
    scaled = replace(tasks, inputs=tasks.inputs * scale, query=tasks.query * scale)
    expected = icl.max_margin(tasks).weight
    np.testing.assert_allclose(icl.max_margin(scaled).weight * scale**2, expected, atol=1e-8)


def test_the_tasks_are_left_untouched():
    tasks = icl.sample_tasks([9, 7], [1, 1], 4, 5, dtype=torch.float64)
    before = {name: field.clone() for name, field in vars(tasks).items()}
    icl.max_margin(tasks)
    assert all(torch.equal(field, before[name]) for name, field in vars(tasks).items())


def test_running_out_of_steps_and_a_wrong_argument_are_other_errors():
    tasks = icl.sample_tasks([9, 7, 6], [2] * 3, 6, 20)
    with pytest.raises(icl.NotConvergedError, match="max_iterations=2"):
        icl.max_margin(tasks, max_iterations=2)
    with pytest.raises(icl.InputError, match="not Tensor"):
        icl.max_margin(tasks.inputs)


def test_no_tolerance_makes_inseparable_tasks_separable():
    with pytest.raises(icl.NotSeparableError):
        icl.max_margin(icl.sample_tasks([1, 1, 1], [2, 2, 2], 4, 300), tolerance=2.5)


def test_descent_ends_with_the_duals_as_its_weights():
    """Assumption 10 with η/B for η: t exp(-margin) / B tends to each dual, at η = 1."""
    tasks = icl.sample_tasks([5, 4, 3], [4] * 3, 4, 6, dtype=torch.float64)
    features = explicit_features(tasks)[0][:, 1:]

    def weights(log_t, w):
        margins = features @ w
        return np.exp(log_t - margins) / (1 + np.exp(-margins).sum(1, keepdims=True)) / 6

    def velocity(log_t, w):
        return np.tensordot(weights(log_t, w), features)

    end = solve_ivp(velocity, [0, 2000], np.zeros(16), "LSODA", rtol=1e-10, atol=1e-10).y[:, -1]
    duals = icl.max_margin(tasks, tolerance=1e-10).dual[:, 1:]
    np.testing.assert_allclose(weights(2000, end), duals, rtol=1e-3, atol=1e-8)


@pytest.mark.parametrize("n_tasks", [1, 6, 40])
def test_the_three_steps_of_the_trace_ratio_bound(n_tasks):
    tasks = icl.sample_tasks(icl.spiked_spectrum(8, 6, 600), [5] * 8, 12, n_tasks)
    features = explicit_features(tasks)[0][:, 1:].reshape(-1, 144)
    worst_margin = (features @ np.eye(12).ravel()).min()
    solution = icl.max_margin(tasks)
    total, norm = solution.dual.sum(), np.linalg.norm(solution.weight)
    assert worst_margin > 0
    assert total * np.abs(features @ features.T).mean(axis=1).max() >= 1
    assert np.trace(solution.weight) >= worst_margin * total
    assert norm <= 12**0.5 / worst_margin
    assert norm**2 == pytest.approx(total, rel=1e-6)


def test_a_signal_difference_carries_the_noise_of_both_classes():
    """Theorem 21(3): with one class's noise in the offset, the mean would be 0.98."""
    tasks = icl.sample_tasks(icl.training_spectrum(10), [10] * 10, 20, 4000)
    signals = tasks.signal_vectors().double().numpy()
    lengths = np.sum((signals[:, :1] - signals[:, 1:]) ** 2, axis=2)
    assert lengths.mean() == pytest.approx(1, abs=0.008)
