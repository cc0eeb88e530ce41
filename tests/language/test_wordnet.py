import pytest

from isotropy_icl.language import wordnet
from isotropy_icl.language.words import read_words

WORDS = read_words(wordnet.TABLE)
EVERY = {word for own in WORDS.values() for word in own}


def test_the_shipped_table_is_what_the_database_gives(missing, capsys):
    if not wordnet.DEBIAN_DATABASE.is_dir():
        missing("needs Debian's wordnet-base")
    wordnet.main([])
    assert capsys.readouterr().out == wordnet.TABLE.read_text(encoding="utf-8")


def test_the_classes_have_the_intended_senses_and_depth():
    assert list(WORDS) == sorted(wordnet.SENSES)
    assert min(map(len, WORDS.values())) > 12
    known = {"plant": "herb", "state": "happiness", "property": "length", "process": "evolution"}
    assert all(word in WORDS[label] for label, word in known.items())
    assert "vertebrate" in WORDS["animal"]  # two steps down
    assert not EVERY & {"mammal", "lion", *wordnet.SENSES}


def test_offensive_words_are_gone():
    # WordNet marks a sense of each, within two steps of "person".
    assert not EVERY & {"queen", "spade", "tool"}
    last = wordnet.TABLE.with_name("left_out.txt").read_text().splitlines()[-1].split()
    assert last and EVERY.isdisjoint(last)


def test_the_licence_ships_with_the_table():
    notice = wordnet.TABLE.with_name("LICENSE.WordNet").read_text()
    assert "WordNet 3.0 Copyright 2006 by Princeton University" in notice


def test_a_wrong_database_is_named(tmp_path):
    with pytest.raises(SystemExit, match="wordnet-base"):
        wordnet.main([str(tmp_path)])
    (tmp_path / "data.noun").write_text("  1 WordNet 3.1 Copyright\n")
    with pytest.raises(SystemExit, match=r"not from WordNet 3\.0"):
        wordnet.main([str(tmp_path)])


def test_check_fails_on_another_table(monkeypatch):
    monkeypatch.setattr(wordnet, "build_table", lambda database: "text,label\n")
    with pytest.raises(SystemExit, match="differs"):
        wordnet.main(["--check"])
