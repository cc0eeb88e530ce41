"""Appendix J.2 in a paired design: the same classes, grouped for a high and for a low stable rank.

A *block* of 14 classes is split into two sets of 7, once for the highest mean stable rank (the arm
``high``) and once for the lowest (``low``), at matched Frobenius norm. Both arms show and ask the
same words of the same classes, so only the grouping differs. Every fifth block is also split twice
at random (``random``), where nothing should differ.

The tests were fixed before anything was recorded. The block is the unit of analysis, and each model
is judged alone, at 99.9%, on two slopes from `slope`: that of the accuracy under the last
pattern, and that of the gap.

- The paper's trend *holds* if the slope's interval lies wholly on the paper's side of zero.
- If not, it *does not hold* if the interval also excludes the mean of the paper's three slopes.
- Otherwise it is *inconclusive*.

The control puts the difference of the two random splits, over all models, through the same test.

The number of blocks was fixed then too, to bring the standard error of the change in the gap under
0.006. It rests on a pilot of 9 blocks with seed 0, which the recorded results do not include.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import Field, model_validator

from isotropy_icl._checks import Array, Indices
from isotropy_icl.errors import InputError
from isotropy_icl.experiments import _language
from isotropy_icl.experiments._language import Count, Name, Names, Pattern, Precision, Seed
from isotropy_icl.language import geometry, prompts, wordnet
from isotropy_icl.runs import experiment
from isotropy_icl.runs.experiment import Comparison, Record, Result, State
from isotropy_icl.stats import Estimate, ratio_terms
from isotropy_icl.tables import Words, read_words

if TYPE_CHECKING:  # reading records must not wait for torch
    import torch

    from isotropy_icl.language.model import Decoded, LanguageModel
    from isotropy_icl.language.pretrained import Tokenizer

REVISION = 1
CHAPTER = "language_models"
PARAMETER = "paired_settings"  # the chapter's `settings` are those of the experiment llm
CPU_WORKERS = 1  # each holds a whole model

# The paper's own slopes under pattern 3, from its Tables 2 and 3.
PAPER_SLOPES = pd.DataFrame(
    {"imbalanced": [0.0285, 0.0651, 0.0409], "gap": [-0.0405, -0.0431, -0.0489]},
    index=["Llama-3.2-1B", "Qwen2.5-3B", "Phi-3-mini-4k"],
)

_ARROW = "->"
_MOST_CLASSES = 10  # in a set: all 92,378 splits of a block of 20 are compared
_BLOCK, _SPLITS, _SEATING, _WORDS, _LINES = range(5)  # random streams

Arm = Literal["high", "low", "random"]


class _Design(experiment.Settings):
    """What the settings and a unit share."""

    # Each pattern's counts, under its number in the paper.
    patterns: dict[Count, Pattern] = Field(
        default={1: _language.PAPER_PATTERNS[0], 3: _language.PAPER_PATTERNS[2]}
    )
    n_minority: Count | None = None  # the smallest classes, which are queried; None is all but 2
    n_queries: Count = 8  # of each such class, behind each context
    dtype: Precision = "bfloat16"
    seed: Seed = 1

    @property
    def n_classes(self) -> int:
        """In a set, which is half a block."""
        return len(next(iter(self.patterns.values())))

    @property
    def queried_places(self) -> range:
        n_queried = _language.count_queried(self.n_classes, self.n_minority)
        return range(self.n_classes - n_queried, self.n_classes)

    def __hash__(self) -> int:  # pydantic's own cannot take the dictionary
        return hash(self.model_dump_json())


class Settings(_Design):
    models: Names = _language.SMALL_MODELS + _language.LARGE_MODELS
    words: Name | None = None  # a file of text and label; None is the wide WordNet table
    encoding: Name | None = None  # of that file, if it is not Unicode
    n_blocks: Count = 65
    control_every: Count = 5  # blocks
    float32_models: tuple[Name, ...] = (_language.GPT2,)  # bfloat16 changes many of its answers
    # These take so long that they get at most the next two numbers.
    slow_models: tuple[Name, ...] = (_language.SMOL_1700M,)
    n_slow_blocks: Count = 40
    n_slow_queries: Count = 4

    @model_validator(mode="after")
    def _is_one_design(self) -> Self:
        if len(self.patterns) < 2:
            raise ValueError("patterns needs two or more, as in {1: [3, 3, 3], 2: [7, 1, 1]}")
        n_classes = _language.check_patterns(list(self.patterns.values()), self.n_minority)
        if not 3 <= n_classes <= _MOST_CLASSES:
            raise ValueError(f"patterns have {n_classes} classes, but need 3 to {_MOST_CLASSES}")
        return self


PROFILES = {
    "recorded": Settings(),
    "paper": Settings(models=_language.PAPER_MODELS, n_blocks=200),
    "smoke": Settings(
        models=(_language.GPT2,),
        patterns={1: (2, 2, 2), 3: (4, 1, 1)},
        n_minority=2,
        n_queries=2,
        n_blocks=3,
        control_every=2,
    ),
}


class Unit(_Design):
    """One model on one split of one block."""

    model: str
    fingerprint: str | None = None  # of a model folder
    block: int
    arm: Arm
    split: Annotated[int, Field(ge=0, le=1)] = 0  # tells the two random splits apart


def inputs(settings: Settings) -> Words:
    """The words that a study asks for, checked against its patterns."""
    words = read_words(settings.words or wordnet.WIDE_TABLE, settings.encoding)
    source = settings.words or "The WordNet table"
    if len(words) <= 2 * settings.n_classes:
        raise InputError(
            f"{source} has {len(words)} classes. A block takes {2 * settings.n_classes}, and "
            "blocks must differ. Add classes, or give patterns with fewer."
        )

    # Every class takes every count, and a class's queries are none of its examples.
    largest = max(counts[0] for counts in settings.patterns.values())
    first_queried = settings.queried_places[0]
    largest_queried = max(counts[first_queried] for counts in settings.patterns.values())
    needed = max(largest, largest_queried + settings.n_queries)
    for name, own in words.items():
        if len(own) < needed:
            raise InputError(
                f"{source} has too few words: every class needs {needed}, but {name!r} has "
                f"{len(own)}. Add words, or give smaller patterns or a smaller n_queries."
            )
    return words


def units(settings: Settings, words: Words) -> Iterator[Unit]:
    for model in dict.fromkeys(settings.models):
        shared = _language.unit_fields(settings, _Design, model)
        n_blocks = settings.n_blocks
        if model in settings.float32_models:
            shared["dtype"] = "float32"
        if model in settings.slow_models:
            shared["n_queries"] = min(settings.n_queries, settings.n_slow_queries)
            n_blocks = min(n_blocks, settings.n_slow_blocks)

        for block in range(n_blocks):
            yield Unit(**shared, block=block, arm="high")
            yield Unit(**shared, block=block, arm="low")
            if block % settings.control_every == 0:
                yield Unit(**shared, block=block, arm="random", split=0)
                yield Unit(**shared, block=block, arm="random", split=1)


def label(unit: Unit) -> str:
    arm = f"random{unit.split}" if unit.arm == "random" else unit.arm
    return f"{_language.short_name(unit.model)} block{unit.block:03} {arm}"


def check(missing: Sequence[Unit], words: Words) -> dict[Unit, str]:
    patterns = list(missing[0].patterns.values())

    def longest_prompt(tokenizer: Tokenizer) -> int:
        encoder = prompts.Encoder(tokenizer, chat_template=False)
        return max(prompts.longest_prompts(words, patterns, _ARROW, encoder))

    return _language.check_models(missing, longest_prompt)


def _stream(unit: Unit, purpose: int, *details: int) -> np.random.Generator:
    """The same for every model and arm of a block."""
    return np.random.default_rng([unit.seed, unit.block, purpose, *details])


def draw_block(unit: Unit, words: Words) -> Words:
    """The block's classes with their words."""
    names = _stream(unit, _BLOCK).choice(sorted(words), 2 * unit.n_classes, replace=False)
    return {name: words[name] for name in sorted(names.tolist())}


def choose_split(unit: Unit, gram: Array) -> Indices:
    """The unit's two sets, as ``[side, seat]`` indices into the block, in a random seating."""
    splits = geometry.matched_halvings(gram)
    if unit.arm == "random":
        both = _stream(unit, _SPLITS).choice(len(splits), 2, replace=False)
        chosen = splits[both[unit.split]]
    else:
        chosen = splits[-1] if unit.arm == "high" else splits[0]
    return _stream(unit, _SEATING).permuted(chosen, axis=1)


def contexts_of(unit: Unit, block: Words, seats: Indices, pattern: int) -> list[prompts.Context]:
    """One set's contexts. The counts rotate, so that each class takes each place once.

    A class's words depend only on its place. So each arm and pattern asks the very same queries.
    """
    names = list(block)
    contexts = []
    for turn in range(unit.n_classes):
        order = np.roll(np.arange(unit.n_classes), turn).tolist()  # the seat at each place
        lines = []
        queries = []
        answers = []
        for place, seat in enumerate(order):
            name = names[seats[seat]]
            shuffled = _stream(unit, _WORDS, seats[seat], place).permutation(block[name])
            examples = shuffled[: unit.patterns[pattern][place]]
            lines += [prompts.demonstration(word, name, _ARROW) for word in examples]
            if place in unit.queried_places:
                asked = shuffled[::-1][: unit.n_queries]
                queries += [prompts.query_text(word, _ARROW) for word in asked]
                answers += [seat] * unit.n_queries

        _stream(unit, _LINES, pattern, turn, *seats).shuffle(lines)
        contexts.append(prompts.Context("".join(lines), order, queries, answers))
    return contexts


class _Split(NamedTuple):
    """A unit's model, and the sets that its geometry chose."""

    model: LanguageModel
    block: Words
    gram: Array  # [class, class]
    sets: Indices  # [side, seat]

    def decode(self, unit: Unit, side: int, pattern: int) -> list[Decoded]:
        names = list(self.block)
        labels = [prompts.label_text(names[k], _ARROW) for k in self.sets[side]]
        contexts = contexts_of(unit, self.block, self.sets[side], pattern)
        return self.model.decode([(each.text, each.queries) for each in contexts], labels)


def _prepare(unit: Unit, words: Words, device: torch.device) -> _Split:
    block = draw_block(unit, words)
    gram = geometry.gram_matrix(_language.class_centres(unit, block, device))
    model = _language.load_model(unit, device)
    return _Split(model, block, gram, choose_split(unit, gram))


def _cells(unit: Unit) -> list[tuple[int, int]]:
    """Each side with each pattern, in the order of a record's ``predicted``."""
    return [(side, pattern) for side in (0, 1) for pattern in sorted(unit.patterns)]


def compute(
    unit: Unit, words: Words, device: torch.device, saved: State | None
) -> Iterator[State | Result]:
    """A record has the block's ``classes``, their centres' ``gram`` matrix and the two ``sets``.

    For each side and pattern, ``predicted`` holds the seat that was chosen, as ``[turn, query]``.
    """
    split = _prepare(unit, words, device)
    cells = _cells(unit)
    predicted = saved.data if saved else []
    for side, pattern in cells[len(predicted) :]:
        decoded = split.decode(unit, side, pattern)
        predicted.append([turn.predicted.tolist() for turn in decoded])
        yield State(len(predicted) / len(cells), predicted)

    data = {
        "classes": list(split.block),
        "gram": [[float(f"{entry:.5g}") for entry in row] for row in split.gram],
        "sets": split.sets,
        "predicted": predicted,
    }
    yield _language.result(data, unit, split.model)


def verify(record: Record[Unit, Words], device: torch.device) -> Iterator[Comparison]:
    unit = record.unit
    split = _prepare(unit, record.inputs, device)
    tolerance = 1e-4 * split.gram.max()
    yield Comparison("centres' inner products", record.data["gram"], split.gram, tolerance)
    yield Comparison("choice of sets", record.data["sets"], split.sets, 0)

    side, pattern = _cells(unit)[-1]
    decoded = split.decode(unit, side, pattern)
    scores = np.concatenate([turn.log_probs for turn in decoded])
    chosen_now = np.concatenate([turn.predicted for turn in decoded])
    recorded = np.ravel(record.data["predicted"][-1])
    behind = _language.shortfall(scores, recorded, chosen_now)
    yield Comparison("log-probability of the choices", 0, behind, _language.ROUNDING[unit.dtype])


verify_sample = _language.one_record_a_model

_COLUMNS = (
    *("model", "block", "arm", "split", "side", "pattern"),
    *("stable_rank", "frobenius_norm", "closest_distance"),
    *("accuracy", "n_prompts", "n_wrong", "n_wrong_to_majority", "n_closest_confused"),
    *("classes", "counts", "dtype"),
)


def table(records: Sequence[Record[Unit, Words]]) -> pd.DataFrame:
    """One row a model, block, split, side and pattern. Majority labels are never queried."""
    rows = [row for record in records for row in _rows(record)]
    return pd.DataFrame(rows, columns=_COLUMNS)


def _rows(record: Record[Unit, Words]) -> Iterator[dict[str, object]]:
    unit = record.unit
    gram = np.array(record.data["gram"])
    sets = np.array(record.data["sets"])
    stable_ranks, norms = geometry.subset_geometry(gram, sets)
    # In turn t, the class in seat s has the count at place s + t, as in `contexts_of`.
    turns = np.arange(unit.n_classes)[:, None]
    asked_places = np.repeat(unit.queried_places, unit.n_queries)

    for (side, pattern), seats in zip(_cells(unit), record.data["predicted"], strict=True):
        chosen_places = (np.array(seats) + turns) % unit.n_classes
        is_right = chosen_places == asked_places

        closest = geometry.closest_pair(gram, sets[side])
        right_seats = (asked_places - turns) % unit.n_classes
        is_within_pair = np.isin(seats, closest.members) & np.isin(right_seats, closest.members)
        yield dict(unit) | {
            "side": side,
            "pattern": pattern,
            "stable_rank": round(stable_ranks[side], 4),
            "frobenius_norm": round(norms[side], 4),
            "closest_distance": round(closest.distance, 4),
            "accuracy": is_right.mean(),
            "n_prompts": is_right.size,
            "n_wrong": np.sum(~is_right),
            "n_wrong_to_majority": np.sum(chosen_places < unit.queried_places[0]),
            "n_closest_confused": np.sum(is_within_pair & ~is_right),
            "classes": "|".join(record.data["classes"][k] for k in sets[side]),
            "counts": " ".join(map(str, unit.patterns[pattern])),
            "dtype": record.provenance["precision"],
        }


def differences(rows: pd.DataFrame, control: bool = False) -> pd.DataFrame:
    """For each model and block, the high split's results minus the low split's.

    :param rows: the table of the experiment ``paired``.
    :param control: take the second random split less the first instead.
    :returns: ``model``, ``block``, and the change in each of these means over the two sets:
        ``stable_rank``, ``frobenius_norm`` and ``closest_distance``; the accuracy under the first
        pattern (``balanced``) and the last (``imbalanced``); the ``gap`` between those; and the
        share of the last pattern's queries that mistook one of the two closest classes for the
        other (``closest_confused``).

    Give it ``load_results("paired").table``. Here is one block, made by hand:

    >>> import pandas as pd
    >>> from isotropy_icl.experiments import paired
    >>> rows = pd.DataFrame({"arm": ["high", "high", "low", "low"], "pattern": [1, 3, 1, 3]})
    >>> rows = rows.assign(stable_rank=[3, 3, 2, 2], accuracy=[1, 0.75, 1, 0.5])
    >>> rows = rows.assign(model="mine", block=0, split=0, frobenius_norm=1, closest_distance=1)
    >>> rows = rows.assign(n_prompts=4, n_closest_confused=0)
    >>> paired.differences(rows)[["stable_rank", "imbalanced", "gap"]].to_dict("records")
    [{'stable_rank': 1.0, 'imbalanced': 0.25, 'gap': -0.25}]
    """
    keys = ["arm", "split", "model", "block"]
    splits = rows.groupby(keys)[["stable_rank", "frobenius_norm", "closest_distance"]].mean()
    first = rows[rows["pattern"] == rows["pattern"].min()].groupby(keys)
    last = rows[rows["pattern"] == rows["pattern"].max()].groupby(keys)
    splits["balanced"] = first["accuracy"].mean()
    splits["imbalanced"] = last["accuracy"].mean()
    splits["closest_confused"] = last["n_closest_confused"].sum() / last["n_prompts"].sum()
    splits["gap"] = splits["balanced"] - splits["imbalanced"]

    def arm(name: Arm, split: int) -> pd.DataFrame:
        flat = splits.reset_index(["arm", "split"])
        is_chosen = (flat["arm"] == name) & (flat["split"] == split)
        return flat.loc[is_chosen, splits.columns]

    ahead = arm("random", 1) if control else arm("high", 0)
    behind = arm("random", 0) if control else arm("low", 0)
    changes = ahead - behind
    return changes.dropna().reset_index()  # a run in progress may have half a block


def slope(changes: pd.DataFrame, outcome: str) -> Estimate:
    """The change in an outcome for each unit of stable rank, as the paper's slopes are given.

    :param changes: one model's rows of `differences`.
    :param outcome: a column of theirs, such as ``"gap"``.
    :returns: the mean change over the mean rise in stable rank, with its interval over blocks.

    >>> import pandas as pd
    >>> from isotropy_icl.experiments import paired
    >>> changes = pd.DataFrame({"stable_rank": [0.5, 0.4, 0.6], "gap": [-0.05, -0.03, -0.07]})
    >>> f"{paired.slope(changes, 'gap'):.2f}"
    '-0.10 [-0.15, -0.05]'
    """
    return Estimate.mean(ratio_terms(changes[outcome], changes["stable_rank"]))


def summary(records: Sequence[Record[Unit, Words]]) -> str:
    if not records:
        return ""

    lines = ["The high arm less the low arm, with 95% intervals over blocks:"]
    for model, changes in differences(table(records)).groupby("model"):
        lines.append(f"\n{model}, {len(changes)} blocks")
        lines.append(f"  stable rank          {Estimate.mean(changes['stable_rank']):+.3f}")
        lines.append(f"  balanced accuracy    {Estimate.mean(changes['balanced']):+.3f}")
        lines.append(f"  imbalanced accuracy  {Estimate.mean(changes['imbalanced']):+.3f}")
        lines.append(f"  gap                  {Estimate.mean(changes['gap']):+.3f}")
    return "\n".join(lines)
