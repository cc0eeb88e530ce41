"""The first run of the manual's page on `audit`, as written."""

import re

import pytest
from manual import MANUAL, blocks, commands
from typer.testing import CliRunner

from isotropy_icl import cli
from isotropy_icl._project import shipped_root

PAGE = MANUAL / "audit.md"
NUMBER = re.compile(r"[-+]?\d+(?:\.\d+)?")


def test_the_page_shows_the_first_lines_of_its_file():
    tickets = (shipped_root() / "book/examples/tickets.csv").read_text()
    assert tickets.startswith(blocks(PAGE, "text")[0])


@pytest.mark.book
def test_the_first_run_prints_what_the_page_shows(real, tmp_path, monkeypatch, capsys):
    real("HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book").symlink_to(shipped_root() / "book")
    _, *words = commands(PAGE)[0]
    printed = CliRunner().invoke(cli.app, words, catch_exceptions=False).stdout

    shown = blocks(PAGE, "text")[1]
    assert NUMBER.sub("", printed).split() == NUMBER.sub("", shown).split()
    # Another processor's rounding can change an answer.
    expected = pytest.approx(list(map(float, NUMBER.findall(shown))), abs=0.04)
    assert list(map(float, NUMBER.findall(printed))) == expected

    exec(blocks(PAGE, "python")[0], {})
    assert capsys.readouterr().out.strip() in blocks(PAGE, "python")[0]
