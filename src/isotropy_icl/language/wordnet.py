"""Builds the shipped word table from a WordNet 3.0 database, and prints it as CSV."""

import argparse
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

TABLE = Path(__file__).parent / "data" / "wordnet_words.csv"
DEBIAN_DATABASE = Path("/usr/share/wordnet")

# The paper's 13 classes, each with the noun sense that we take it to mean. Sense 1 of "plant" is a
# factory, of "state" a province, of "property" a possession and of "process" a procedure.
SENSES = {"plant": 2, "process": 6, "property": 2, "state": 2} | dict.fromkeys(
    ["action", "animal", "food", "group", "location", "object", "person", "relation", "substance"],
    1,
)
_OFFENSIVE_USAGES = ("disparagement", "ethnic_slur", "obscenity")
_HYPONYM, _USAGE = "~", ";u"


def build_table(database: Path) -> str:
    """Single lower-case words that lie one or two steps below exactly one class."""
    nouns, *others = (_synsets(database, part) for part in ("noun", "verb", "adj", "adv"))
    senses = {fields[0]: fields[-int(fields[2]) :] for fields in _entries(database / "index.noun")}
    rows = set()
    for name, sense in SENSES.items():
        children = nouns[senses[name][sense - 1]][_HYPONYM]
        below = children + [offset for child in children for offset in nouns[child][_HYPONYM]]
        rows |= {(name, word) for offset in below for word in nouns[offset]["words"]}
    dropped = {word for word, n in Counter(word for _, word in rows).items() if n > 1}
    dropped.update(SENSES)  # a class's name would give its own answer away, or another's
    # Any offensive sense counts, since a prompt shows a word without its sense.
    for synset in (synset for part in (nouns, *others) for synset in part.values()):
        if any(nouns[usage]["words"][0] in _OFFENSIVE_USAGES for usage in synset[_USAGE]):
            dropped.update(map(str.lower, synset["words"]))
    unmarked = TABLE.with_name("left_out.txt").read_text(encoding="utf-8")
    dropped.update(re.sub("#.*", "", unmarked).split())
    kept = (row for row in sorted(rows) if re.fullmatch("[a-z]+", row[1]) and row[1] not in dropped)
    return "text,label\n" + "".join(f"{word},{name}\n" for name, word in kept)


def _entries(path: Path) -> list[list[str]]:
    text = path.read_text(encoding="latin-1") if path.is_file() else ""
    if "WordNet 3.0" not in text[:2000]:  # other versions number the senses otherwise
        sys.exit(f"{path} is missing, or not from WordNet 3.0, as Debian's wordnet-base is.")
    # The licence is indented, and a gloss follows the bar.
    return [line.partition("|")[0].split() for line in text.splitlines() if line[:1].strip()]


def _synsets(database: Path, part: str) -> dict[str, dict[str, list[str]]]:
    """By offset: each synset's ``words``, and the offsets that it points to with each symbol."""
    synsets: dict[str, dict[str, list[str]]] = {}
    for fields in _entries(database / f"data.{part}"):
        end = 4 + 2 * int(fields[3], 16)
        # Adjectives carry their position in brackets, as in "galore(ip)".
        words = [word.partition("(")[0] for word in fields[4:end:2]]
        synset = synsets[fields[0]] = defaultdict(list, words=words)
        for start in range(end + 1, end + 1 + 4 * int(fields[end]), 4):
            synset[fields[start]].append(fields[start + 1])
    return synsets


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m isotropy_icl.language.wordnet", description=__doc__)
    parser.add_argument("database", nargs="?", type=Path, default=DEBIAN_DATABASE)
    parser.add_argument("--check", action="store_true", help="compare with the shipped table")
    options = parser.parse_args(arguments)
    table = build_table(options.database)
    if options.check and table != TABLE.read_text(encoding="utf-8"):
        sys.exit(f"The table built from {options.database} differs from {TABLE}.")
    sys.stdout.write("The shipped table is the same.\n" if options.check else table)


if __name__ == "__main__":
    main()
