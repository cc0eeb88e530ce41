"""Every chapter keeps CUDA's rules, as far as a CPU can tell."""

import pytest
from cuda_rules import cuda_rules
from rehearsal import rehearse, source_of

from isotropy_icl._project import shipped_root
from isotropy_icl.site.sources import read_notebooks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One for all chapters, so that each experiment's smoke units are computed once."""
    return tmp_path_factory.mktemp("smoke")


@pytest.mark.book
@pytest.mark.parametrize("name", [notebook.name for notebook in read_notebooks(shipped_root())])
def test_a_chapter_keeps_the_rules_offers_what_it_draws_and_repeats_itself(
    name, folder, monkeypatch
):
    monkeypatch.chdir(folder)
    with cuda_rules():
        found = rehearse(source_of(name), again=True, profile="smoke", device="cuda")
    assert found.figures
    assert found.figure_faults + found.unsteady == []
