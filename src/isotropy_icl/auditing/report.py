"""An audit in words."""

import textwrap
from collections import Counter

import numpy as np
from tabulate import tabulate

from isotropy_icl.auditing.trial import CURES, GOALS, MEASURES, NEAREST_MEAN, Trial

_WIDTH = 92
_MOST_NAMED = 8
_HEADINGS = {
    "accuracy": "accuracy at file's mix",
    "mean recall": "mean recall",
    "majority": "majority's recall",
}
# A class is named if the advice halves its recall, or lowers it by this much.
_LARGE_FALL = 0.25


def report(trial: Trial, measure: str) -> str:
    """What was asked, how each class fares, how each cure fares, and what to do."""
    cure = trial.recommended(measure)
    n_held_out = trial.queries.held_out.sum()
    blocks = [
        _paragraph(_scope(trial)),
        _table_of_classes(trial),
        _paragraph(_leanings(trial)),
        f"On the {n_held_out:,} held-out queries, which played no part in choosing a cure:",
        _table_of_cures(trial),
        _paragraph(_no_advice(trial, measure) if cure == "none" else _advice(trial, cure, measure)),
        _paragraph(_rival(trial, cure, measure)),
    ]
    return "\n\n".join(block for block in blocks if block)


def _paragraph(sentences: list[str]) -> str:
    """Each sentence begins a line, so that its numbers stay together."""
    lines = [
        textwrap.fill(sentence, _WIDTH, break_long_words=False, break_on_hyphens=False)
        for sentence in sentences
    ]
    return "\n".join(lines)


def _listed(items: list[str]) -> str:
    named = ", ".join(items[:_MOST_NAMED])
    n_more = len(items) - _MOST_NAMED
    return f"{named} and {n_more:,} more" if n_more > 0 else named


def _scope(trial: Trial) -> list[str]:
    classes = trial.classes
    n_queries = len(trial.queries.texts)
    sentences = [
        (
            f"Asked {n_queries:,} queries, with {classes.counts.sum():,} examples in the prompt. "
            "Brackets are 95% intervals."
        )
    ]

    if classes.n_other_rows:
        n_rows = classes.n_other_rows + classes.n_rows.sum()
        sentences.append(
            f"Left out: {classes.n_other_rows:,} of the file's {n_rows:,} rows "
            f"({classes.n_other_rows / n_rows:.0%}), whose classes you did not name."
        )

    unshown = np.flatnonzero(classes.counts == 0)
    if len(unshown):
        names = _listed([classes.labels[k] for k in unshown])
        sentences += [
            f"The prompt has no example of {names}, so that is never the answer.",
            (
                f"Those rows count as wrong, and accuracy cannot pass "
                f"{classes.weights('accuracy').sum():.2f}."
            ),
        ]
    return sentences


def _table_of_classes(trial: Trial) -> str:
    classes = trial.classes
    recalls = trial.recalls("none")
    mix = classes.mix

    rows = []
    for k in np.flatnonzero(classes.counts):
        answers = trial.answers["none"][trial.queries.truth == k]
        rivals = Counter(answers[answers != k]).most_common(2)
        mistakes = [f"{classes.labels[rival]} {n / len(answers):.0%}" for rival, n in rivals]
        recall = "{recall:.2f} [{low:.2f}, {high:.2f}]".format(**recalls.loc[k])
        rows.append(
            [classes.labels[k], classes.counts[k], f"{mix[k]:.0%}", recall, ", ".join(mistakes)]
        )
    return _table(["label", "examples", "mix", "recall", "mistaken for"], rows)


def _leanings(trial: Trial) -> list[str]:
    classes = trial.classes
    answers = trial.answers["none"]
    wrong = answers[answers != trial.queries.truth]
    if not len(wrong):
        return ["No query got a wrong answer."]

    collector, n_collected = Counter(wrong).most_common(1)[0]
    sentences = [
        (
            f"{classes.labels[collector]} collects the most wrong answers: "
            f"{n_collected:,} of {len(wrong):,}."
        )
    ]

    fair = classes.fair_share
    if fair == 1:
        return [*sentences, "The prompt has no majority."]

    excess = trial.excess()
    return [
        *sentences,
        f"With equal queries from each class, the majority should get {fair:.0%} of the answers.",
        f"It gets {fair + excess.value:.0%}, which is off by {excess:+.0%}.",
    ]


def _table_of_cures(trial: Trial) -> str:
    rows = []
    for cure in trial.answers:
        if cure == "none":
            cells = [f"{trial.level(cure, measure):.2f}" for measure in MEASURES]
        else:
            cells = [f"{trial.gain(cure, measure):+.2f}" for measure in MEASURES]
        rows.append([cure, *cells])
    return _table(["cure", *(_HEADINGS[measure] for measure in MEASURES)], rows)


def _table(headings: list[str], rows: list[list[str]]) -> str:
    return tabulate([headings, *rows], tablefmt="plain", disable_numparse=True)


def _change(trial: Trial, cure: str, measure: str, over: str = "none") -> str:
    before = trial.level(over, measure).value
    after = trial.level(cure, measure).value
    gain = trial.gain(cure, measure, over)
    return f"{measure} from {before:.2f} to {after:.2f}: {gain:+.2f}"


def _advice(trial: Trial, cure: str, measure: str) -> list[str]:
    sentences = [f"Use {cure}. It takes {_change(trial, cure, measure)}."]
    if trial.gain(cure, measure).low <= 0:
        sentences.append("The held-out queries alone leave room for no gain. More would settle it.")

    for other in GOALS.values():
        if trial.gain(cure, other).value < -1e-9:  # beyond rounding
            sentences.append(f"But it lowers {_change(trial, cure, other)}.")

    if falls := _large_falls(trial, cure):
        sentences.append(f"The price in recall: {_listed(falls)}.")
    return sentences


def _large_falls(trial: Trial, cure: str) -> list[str]:
    before = trial.recalls("none")["recall"]
    after = trial.recalls(cure)["recall"]
    fall = before - after

    is_halved = (fall > 0) & (after <= before / 2)
    worst_first = fall[is_halved | (fall >= _LARGE_FALL)].sort_values(ascending=False)
    return [
        f"{trial.classes.labels[k]} falls from {before[k]:.2f} to {after[k]:.2f}"
        for k in worst_first.index
    ]


def _no_advice(trial: Trial, measure: str) -> list[str]:
    sentences = ["Keep the prompt as it is."]
    if not trial.is_biased():
        return [*sentences, "The half of the queries that chooses a cure showed no clear bias."]

    favourite = trial.favourite(measure)
    if favourite == "none":
        sentences.append(f"No cure clearly raised {measure} on the queries that choose one.")
    else:
        sentences.append(f"{favourite} was chosen, but gained nothing on the held-out queries.")

    if any(trial.gain(cure, measure).low > 0 for cure in CURES):
        sentences.append("The held-out queries hint at a gain. More queries would settle it.")
    for goal, other in GOALS.items():
        if other != measure and trial.recommended(other) != "none":
            sentences.append(f"A cure may raise {other}. If that matters, set the goal to {goal}.")
    return sentences


def _rival(trial: Trial, cure: str, measure: str) -> list[str]:
    if NEAREST_MEAN not in trial.answers or trial.gain(NEAREST_MEAN, measure, cure).low <= 0:
        return []
    return [
        "The nearest class mean of sentence embeddings clearly wins, from the same examples.",
        f"It takes {_change(trial, NEAREST_MEAN, measure, over=cure)}. You may not need a prompt.",
    ]
