"""Haar frames. Those that a GPU draws, by reflection, are tested on the CPU too."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from isotropy_icl.tasks.sampling import frames_by_reflection, haar_frames


def gaussian(*shape, seed=0, dtype=torch.float64):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def distance_from_orthonormal(frames):
    frames = frames.cpu().double()
    return (frames.mT @ frames - torch.eye(frames.shape[2])).abs().max().item()


def least_p_value(frames):
    """Against SciPy's Haar matrices: each entry, the trace, and two products of entries."""
    n, rows, columns = frames.shape
    theirs = stats.ortho_group.rvs(rows, n, random_state=1)[:, :, :columns]

    def statistics(q):
        square = q[:, :columns]
        products = [q[:, 0, 0] * q[:, -1, -1], np.einsum("nij,nji->n", square, square)]
        return np.array([*q.reshape(n, -1).T, np.einsum("nii->n", square), *products])

    ours = statistics(frames.cpu().numpy())
    return stats.ks_2samp(ours, statistics(theirs), axis=1, method="asymp").pvalue.min()


@pytest.mark.parametrize("shape", [(4, 4), (6, 3), (3, 1)])
def test_the_law_is_haar_and_that_of_plain_qr_is_not(shape):
    draws = gaussian(4000, *shape)
    assert least_p_value(frames_by_reflection(draws)) > 1e-4
    assert least_p_value(haar_frames(4000, *shape, torch.Generator().manual_seed(0))) > 1e-4
    assert least_p_value(torch.linalg.qr(draws).Q) < 1e-20


@pytest.mark.parametrize("size", [1, 2, 5])
def test_both_determinants_are_equally_likely(size):
    by_qr = haar_frames(4000, size, size, torch.Generator().manual_seed(0))
    for frames in (by_qr, frames_by_reflection(gaussian(4000, size, size))):
        assert stats.binomtest(int((frames.det() > 0).sum()), 4000).pvalue > 1e-3


def test_an_entry_keeps_its_beta_law_under_a_fixed_turn_on_either_side():
    """A closed form, since SciPy's sampler uses the same recipe as ours."""
    draws = haar_frames(4000, 6, 6, torch.Generator().manual_seed(0)).numpy()
    fixed, law = stats.ortho_group.rvs(6, random_state=1), stats.beta(2.5, 2.5, loc=-1, scale=2)
    for turned in (draws, fixed @ draws, draws @ fixed):
        assert stats.kstest(turned[:, 0, 0], law.cdf).pvalue > 1e-3


@given(st.integers(1, 24), st.integers(0, 8), st.integers(0, 1000))
def test_single_precision_is_as_accurate_as_qr(columns, more_rows, seed):
    draws = gaussian(50, columns + more_rows, columns, seed=seed, dtype=torch.float32)
    allowed = 3 * distance_from_orthonormal(torch.linalg.qr(draws).Q) + 5e-7
    assert distance_from_orthonormal(frames_by_reflection(draws)) < allowed


@pytest.mark.parametrize("entry", [0.0, -0.0, 1e-15, 1.0])
def test_a_singular_draw_still_gives_a_frame(entry):
    assert distance_from_orthonormal(frames_by_reflection(torch.full((1, 4, 4), entry))) < 1e-6


def test_the_cpu_keeps_its_draws():
    q, r = torch.linalg.qr(gaussian(100, 5, 3))
    frames = haar_frames(100, 5, 3, torch.Generator().manual_seed(0))
    assert torch.equal(frames, q * r.diagonal(dim1=1, dim2=2).sign()[:, None])


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(4, 4), (6, 3)])
def test_frames_on_cuda(shape):
    frames = haar_frames(4000, *shape, torch.Generator("cuda").manual_seed(0), torch.float32)
    assert frames.is_cuda
    assert distance_from_orthonormal(frames) < 1e-5
    assert least_p_value(frames) > 1e-5
