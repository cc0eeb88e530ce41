"""What an audit found, as tables, as a screen of text and as a figure."""

from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from isotropy_icl._checks import Array
from isotropy_icl.auditing.cures import Scored
from isotropy_icl.stats import Estimate


class Audit:
    """The result of `audit`. Intervals are at 95%, and allow for prompts as well as queries.

    :ivar recalls: The table ``cure, label, count, recall, low, high``.
    :ivar gains: Each cure's gains in ``mean recall``, ``accuracy`` and ``majority`` recall.
    :ivar excess: The majority's share of the answers, less its share of the queries.
    :ivar recommended: The cure that clearly gains most mean recall, or ``none``. One that clearly
        loses accuracy is a last resort.
    :ivar prompt: What stands before a query under that cure. Of drawn prompts, it is the first.
    :ivar offsets: What that cure adds to each label's log-probability, behind that prompt.
    """

    def __init__(
        self,
        scored: list[Scored],
        balanced: list[Array],  # each prompt's scores, once it is cut to the smallest count
        mix: pd.Series,  # each label's share of the file
        texts: list[str],  # the first prompt, whole and cut
        call: tuple[str, str, list[str]],  # code for the scorer and for a query, and the labels
    ) -> None:
        choices = [
            each.choices(mix.to_numpy()) | {"balanced": other[: len(each.answers)].argmax(axis=1)}
            for each, other in zip(scored, balanced, strict=True)
        ]
        chosen = pd.concat(map(pd.DataFrame, choices), keys=range(len(scored)))
        self._answers = answers = np.concatenate([each.answers for each in scored])
        # Only whole prompts are independent. Behind the user's own prompt, each query is.
        self._groups = chosen.index.codes[0 if len(scored) > 1 else 1].astype(np.int64)
        self._n_prompts, self._call, counts = len(scored), call, scored[0].counts
        right, members = chosen.eq(answers, axis=0).astype(float), np.eye(len(mix))[answers]
        self._confusion = members.T @ np.eye(len(mix))[chosen["none"]]

        asked, parts = pd.DataFrame(members), []
        for cure in right:
            hits = asked.mul(right[cure].to_numpy(), axis=0).groupby(self._groups).sum()
            recall = Estimate.share(hits, asked.groupby(self._groups).sum())
            low, high = recall.interval()
            part = {"cure": cure, "label": mix.index, "count": counts, "recall": recall.value}
            parts.append(pd.DataFrame(part).assign(low=low, high=high))
        self.recalls = pd.concat(parts, ignore_index=True)

        self._largest = largest = counts == counts.max()
        self.excess = self._mean(1.0 * largest[chosen["none"]] - largest[answers], members.sum(0))
        mixes = {"mean recall": np.ones(len(mix)), "accuracy": mix.to_numpy(), "majority": largest}
        self._plain = {name: self._mean(right["none"], each).value for name, each in mixes.items()}
        self.gains = {
            cure: {name: self._mean(right[cure] - right["none"], m) for name, m in mixes.items()}
            for cure in right.columns[1:]
        }
        level = 1 - 0.05 / len(self.gains)  # Bonferroni's allowance for choosing among them
        gains = {cure: own["mean recall"] for cure, own in self.gains.items()}
        clear = [cure for cure, gain in gains.items() if gain.interval(level)[0] > 0]
        safe = [cure for cure in clear if self.gains[cure]["accuracy"].interval()[1] > 0]
        self.recommended = max(safe or clear, key=lambda cure: gains[cure].value, default="none")
        self.prompt = texts[self.recommended == "balanced"]
        offsets = scored[0].offsets(mix.to_numpy()).get(self.recommended, np.zeros(len(mix)))
        self.offsets = dict(
            zip(mix.index, (offsets - offsets.min()).round(3).tolist(), strict=True)
        )

    def _mean(self, values: Any, mix: Any) -> Estimate:
        """The mean of each query's value, were the classes in the proportions ``mix``."""
        values, sizes = np.asarray(values), np.bincount(self._answers)
        weights = (mix / mix.sum() / sizes)[self._answers]
        residuals = values - (np.bincount(self._answers, values) / sizes)[self._answers]
        totals = np.bincount(self._groups, weights * residuals)
        # One more changed answer is allowed for, since a few that agree show no spread.
        variance = len(totals) * totals.var(ddof=1) + weights.max() ** 2
        return Estimate(weights @ values, np.sqrt(variance), len(totals) - 1)

    def __repr__(self) -> str:
        plain, n = self.recalls.query("cure == 'none'"), len(self._answers)
        classes = [["label", "examples", "recall", "mistaken for"]]
        for k, (_, label, count, recall, low, high) in enumerate(plain.to_numpy()):
            shares = pd.Series(self._confusion[k] / self._confusion[k].sum(), plain["label"])
            rivals = [f"{to} {p:.0%}" for to, p in shares.drop(label).nlargest(2).items() if p]
            classes += [[label, count, f"{recall:.2f} [{low:.2f}, {high:.2f}]", ", ".join(rivals)]]
        cures = [["cure", "mean recall", "accuracy at file's mix", "majority's recall"]]
        cures += [["none", *(f"{value:.2f}" for value in self._plain.values())]]
        cures += [[cure, *(f"{g:+.2f}" for g in own.values())] for cure, own in self.gains.items()]
        fair = self._largest[self._answers].mean()
        bias = f"The majority is {fair:.0%} of the queries and {fair + self.excess.value:.0%} of "
        bias += f"the answers: {self.excess:+.0%}."
        source = f"{self._n_prompts} drawn prompts" if self._n_prompts > 1 else "your prompt"
        parts = [f"{n:,} queries behind {source}, with 95% intervals.", _aligned(classes)]
        parts += ["The prompt has no majority." if fair == 1 else bias, _aligned(cures)]
        return "\n\n".join([*parts, self._advice()])

    def _advice(self) -> str:
        if self.recommended == "none":
            return "No cure clearly raises mean recall, once the choice among four is allowed for."
        scorer, query, labels = self._call
        costly = self.gains[self.recommended]["accuracy"].value < 0
        advice = f"Use {self.recommended}: its gain is clear, even as one of four tried. "
        advice += "But it may cost accuracy at your file's mix. " * bool(costly)
        advice += "To label `text`, with the `prompt` that --save-prompt writes:"
        return (
            f"{fill(advice, 88)}\n\n  scorer = {scorer}\n"
            f"  labels, offsets = {labels}, {list(self.offsets.values())}\n"
            f"  label = labels[(scorer.score(prompt, [{query}], labels) + offsets).argmax()]"
        )

    def figure(self) -> Figure:
        """Each class's recall under each cure."""
        first = self.recalls.query("cure == 'none'")
        figure = Figure(figsize=(7, 1.2 + 0.8 * len(first)), dpi=150, layout="constrained")
        axes, places = figure.subplots(), np.arange(len(first))
        for index, (cure, own) in enumerate(self.recalls.groupby("cure", sort=False)):
            reach = abs(own[["low", "high"]].to_numpy().T - own["recall"].to_numpy())
            axes.barh(places + 0.17 * (index - 2), own["recall"], 0.17, xerr=reach, label=cure)
        names = first["label"] + " (" + first["count"].astype(str) + ")"
        axes.set_yticks(places, names, parse_math=False)
        axes.set(xlabel="recall, with 95% intervals", ylabel="label (examples)", xlim=(0, 1))
        axes.invert_yaxis()
        figure.legend(loc="outside upper center", ncols=5, frameon=False)
        return figure


def _aligned(rows: list[list[Any]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)
