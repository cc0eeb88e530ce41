"""What `audit` returns."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from isotropy_icl.auditing.classifier import Classifier
from isotropy_icl.auditing.report import report
from isotropy_icl.auditing.trial import GOALS, MEASURES, Trial
from isotropy_icl.language.model import LabelScorer
from isotropy_icl.stats import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Audit:
    """The result of ``audit``, for one model and one prompt. Print it for the report.

    Intervals are at 95%. The held-out queries are those that played no part in choosing a cure.

    :ivar recommended: The cure that is advised, or ``none``.
    :ivar gain: What that cure adds to the goal, on the held-out queries. For ``none`` it is 0.
    :ivar classifier: A `Classifier` with that cure, or with the plain prompt for ``none``.
    :ivar prompt: The text that stands before a query in that classifier.
    :ivar offsets: What that classifier adds to each label's log-probability.
    :ivar gains: Each cure's gains in ``accuracy``, ``mean recall`` and ``majority`` recall, on the
        held-out queries. With an encoder, ``nearest_mean`` stands among the cures.
    :ivar recalls: The table ``cure, label, count, recall, low, high``, from all the queries.
    :ivar excess: The majority's share of the answers, less its share of the queries, if every
        class were asked equally often.
    """

    def __init__(self, trial: Trial, goal: str, classifiers: dict[str, Classifier]) -> None:
        self._trial = trial
        self._measure = GOALS[goal]

        self.recalls = pd.concat(map(trial.recalls, trial.answers), ignore_index=True)
        self.excess = trial.excess()
        self.gains = {
            cure: {measure: trial.gain(cure, measure) for measure in MEASURES}
            for cure in trial.answers
            if cure != "none"
        }

        self.recommended = trial.recommended(self._measure)
        self.gain = Estimate.of(0.0)
        if self.recommended != "none":
            self.gain = self.gains[self.recommended][self._measure]

        self.classifier = classifiers[self.recommended]
        self.offsets = dict(self.classifier.offsets)
        self.prompt = _written_prompt(self.classifier)

    def __repr__(self) -> str:
        return report(self._trial, self._measure)

    def figure(self) -> "Figure":
        """Draw each class's recall under each cure.

        :returns: A Matplotlib figure, which ``savefig`` writes to a file.
        """
        from matplotlib.figure import Figure  # slow to import, and most audits draw nothing

        shown = self.recalls[self.recalls["cure"] == "none"]
        height = min(1.2 + 0.8 * len(shown), 200)  # in inches: an image's size has a limit
        figure = Figure(figsize=(7, height), dpi=150, layout="constrained")
        axes = figure.subplots()

        by_cure = self.recalls.groupby("cure", sort=False)
        places = np.arange(len(shown))
        thickness = 0.85 / by_cure.ngroups
        for index, (cure, own) in enumerate(by_cure):
            shift = thickness * (index - (by_cure.ngroups - 1) / 2)
            reach = [own["recall"] - own["low"], own["high"] - own["recall"]]
            axes.barh(places + shift, own["recall"], thickness, xerr=reach, label=cure)

        names = map("{} ({})".format, shown["label"], shown["count"])
        axes.set_yticks(places, list(names), parse_math=False)
        axes.invert_yaxis()
        axes.set(xlabel="recall, with 95% intervals", ylabel="label (examples)", xlim=(0, 1))
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
        return figure


def _written_prompt(classifier: Classifier) -> str:
    context = classifier.prompt.context()
    if isinstance(context, str):
        return context

    scorer = classifier.scorer
    assert isinstance(scorer, LabelScorer) and scorer.encoder.chat  # no other takes a conversation
    return scorer.encoder.chat.written(context)
