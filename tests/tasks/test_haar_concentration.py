"""Definition 15, against a closed form. SciPy's sampler uses the same recipe as ours."""

import torch
from scipy import stats

import isotropy_icl as icl


def test_an_entry_keeps_its_beta_law_under_a_fixed_turn_on_either_side():
    draws = icl.haar_frames(4000, 6, 6, torch.Generator().manual_seed(0)).numpy()
    fixed, law = stats.ortho_group.rvs(6, random_state=1), stats.beta(2.5, 2.5, loc=-1, scale=2)
    for turned in (draws, fixed @ draws, draws @ fixed):
        assert stats.kstest(turned[:, 0, 0], law.cdf).pvalue > 1e-3
