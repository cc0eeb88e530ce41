# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Beyond the paper
#
# The paper shows that low stable rank and uneven labels both hurt. Two questions follow. **Is stable
# rank the best way to summarise a task? And can the bias towards frequent labels be removed?** The
# claims in this chapter are the book's own, not the paper's. It ends with what they mean for someone
# who writes few-shot prompts.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
results: str = None  # a results folder to use alone
counts: list[int] = [9, 6, 4, 3, 2, 2, 1, 1, 1, 1]  # an imbalanced prompt; K is its length
dim: int = 20  # input dimension d, at least K
noisy_dim: int = 2000  # a second d, at which the examples' noise dominates
energy: float = 480.0  # sum of the squared singular values, F
stable_rank: int = 3  # of the spectra that are compared, from 1 to K
n_tasks: int = None  # tasks behind each error; by default set by the profile
model: str = None  # a language model of your own, as given to the run command
words: str = None  # a table of words of your own, as given to the run command

# %% tags=["hide-input"]
import numpy as np
import pandas as pd
from scipy import stats
from scipy.optimize import brentq

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, literal, plots
from isotropy_icl.experiments import load_results
from isotropy_icl.experiments.llm import tables as llm_tables
from isotropy_icl.stats import Estimate, at_least, at_most, every

chapter = Chapter(globals(), n_tasks={"smoke": 10_000, "recorded": 50_000, "paper": 1_000_000})
counts = sorted(counts, reverse=True)
if len(counts) < 2 or counts[-1] < 1:
    raise icl.InputError(f"counts needs two or more classes, each with an example, not {counts}.")
n_classes = len(counts)
balanced = [round(np.mean(counts))] * n_classes
spiked = icl.spiked_spectrum(n_classes, stable_rank, energy)
rng = np.random.default_rng(seed)
ONE_POINT = 0.01  # the smallest difference in a rate that counts as one


def error(spectrum, counts, dim, n=n_tasks, **options):
    """Linear attention's error with W = I, on fresh tasks."""
    fresh = int(rng.integers(2**31))
    return icl.error_rate(
        spectrum, counts, dim, n_tasks=n, seed=fresh, device=chapter.device, **options
    )


def rows_of(measured, **columns):
    estimate = Estimate.of(measured)
    low, high = estimate.interval()
    return pd.DataFrame({**columns, "value": estimate.value, "low": low, "high": high})


def power_law(n_classes, rank, energy):
    def excess(exponent):
        return icl.stable_rank(icl.power_law_spectrum(n_classes, exponent, energy)) - rank

    return icl.power_law_spectrum(n_classes, brentq(excess, 0, 99), energy)


# %% [markdown]
# ## Same stable rank, different error
#
# Stable rank sees the largest singular value and the total energy $F$, and nothing else. The paper's
# experiments use one family of spectra, the spiked one, in which those two numbers fix all the rest.
# Here it is beside the other two families from [the setting](setting.ipynb). Until we come to
# language models, the model is linear attention with $W = I$, the direction that training approaches.

# %% tags=["hide-input"]
families = {"spiked": icl.spiked_spectrum, "power law": power_law, "flat": icl.flat_spectrum}
ranks = sorted({*np.linspace(1, n_classes, 10).round().astype(int).tolist(), stable_rank})
n_many = 6 * n_tasks  # some of these errors are tiny
errors = {
    name: Estimate.of([error(family(n_classes, r, energy), balanced, dim, n_many) for r in ranks])
    for name, family in families.items()
}
figure, axes = plots.panels(height=3)
axes.set(yscale="log", xlabel="stable rank", ylabel="error")
for (name, measured), marker in zip(errors.items(), "osD", strict=True):
    plots.curve(axes, ranks, measured, name, marker=marker)
axes.legend()
chapter.figure(
    figure,
    "families",
    caption="Within each family, more stable rank helps, as the paper says. Between families, it does "
    f"not tell which task is harder. $K = {n_classes}$, $d = {dim}$, $F = {energy:g}$ and "
    f"{balanced[0]} examples a class. {n_many:,} tasks a point, with 95% bands; a triangle is an "
    "upper limit where no error was seen.",
    alt="Three falling curves that meet at both ends. In between, the flat family errs far more.",
    data=pd.concat(rows_of(e, family=name, stable_rank=ranks) for name, e in errors.items()),
)

at_rank = {name: measured[ranks.index(stable_rank)] for name, measured in errors.items()}
lower_rank = 1 + (stable_rank - 1) / 2
lower = Estimate.of(
    error(icl.spiked_spectrum(n_classes, lower_rank, energy), balanced, dim, n_many)
)
chapter.claim(
    "stable-rank-order",
    "This book",
    "At equal energy, stable rank does not order the error: a flat spectrum can be harder than a "
    "spiked one of the same stable rank, and even than one of lower stable rank.",
    check=every(
        [at_least(at_rank["flat"] - other, ONE_POINT) for other in (at_rank["spiked"], lower)]
    )
    if 1 < stable_rank < n_classes
    else None,
    evidence=f"At stable rank {stable_rank}, the flat spectrum errs {at_rank['flat']:.3f} and the "
    f"spiked one {at_rank['spiked']:.3f}. A spiked one of stable rank {lower_rank:g} errs "
    f"{lower:.3f}. Each is from {n_many:,} tasks."
    + ("" if 1 < stable_rank < n_classes else " At this stable rank the families coincide."),
)

# %% [markdown]
# Theorem 5 is an upper bound, so it is untouched: it has to cover the hardest spectrum of each stable
# rank. But the picture shows what it cannot see. A flat spectrum of rank 3 crowds all the centres into
# three dimensions. A spiked one keeps some energy in *every* direction, which is enough to give
# each class a direction of its own.
#
# ## What predicts the error better?
#
# The proof bounds the margin's fluctuations by their worst case, $\lambda_1^2$. We can compute them
# instead. For $W = I$ and $S$ examples a class, the margin $T$ between the right class and one rival
# satisfies, with $m = F/K$,
#
# $$\frac{\operatorname{Var} T}{(\mathbb E T)^2} =
# \underbrace{\frac{3K-2}{(K-1)(K+2)} \Big(\frac{K}{r_4} - 1\Big)}_{\text{shape}}
# + \underbrace{\frac2m + \frac{2}{Sm} + \frac{2d}{Sm^2}}_{\text{noise}}.$$
#
# The shape enters only through the *participation ratio* $r_4 = F^2/\sum_i \lambda_i^4$. Like stable
# rank it runs from 1 to $K$, but every singular value counts. At a fixed energy, it orders spectra
# exactly as the margin's mean ÷ standard deviation does.
#
# We also try the *entropy rank*, $\exp(-\sum_i p_i \log p_i)$ with $p_i = \lambda_i^2/F$, which gives
# small singular values still more weight. We have no derivation for it: it did best among the few
# summaries that we tried.


# %%
def summaries(spectrum):
    margin = icl.margin_moments(spectrum, balanced, dim)
    return {
        "stable rank": icl.stable_rank(spectrum),
        "margin's mean ÷ s.d.": margin.mean / margin.variance**0.5,
        "entropy rank": np.exp(stats.entropy(spectrum**2)),
    }


def random_spectrum():
    evenness = np.exp(rng.uniform(np.log(0.2), np.log(5)))
    shares = rng.dirichlet([evenness] * n_classes)
    return np.sqrt(energy * np.sort(shares)[::-1])


# %% tags=["hide-input"]
n_spectra, n_batches = chapter.size(smoke=160, recorded=400, paper=1000), 20
spectra = [random_spectrum() for _ in range(n_spectra)]
predictors = pd.DataFrame(map(summaries, spectra))
measured = Estimate.of([error(spectrum, balanced, dim) for spectrum in spectra])


def misordered(summary, errors):
    """The share of pairs in which the spectrum that scores higher errs more; a tie is half."""
    i, j = np.triu_indices(len(errors), 1)
    return np.mean(1 + np.sign((summary[i] - summary[j]) * (errors[i] - errors[j]))) / 2


# Pairs share spectra, so intervals come from disjoint batches.
batches = np.array_split(np.arange(n_spectra), n_batches)
wrong = {
    name: np.array([misordered(values.to_numpy()[b], measured.value[b]) for b in batches])
    for name, values in predictors.items()
}
figure, axes = plots.panels(3, columns=3, height=2.8, sharey=True)
seen, ceiling = measured.value > 0, measured.interval()[1]
for panel, (name, values) in zip(axes, predictors.items(), strict=True):
    panel.plot(values[seen], measured.value[seen], "o", markersize=2.5, alpha=0.6)
    panel.plot(values[~seen], ceiling[~seen], "v", markersize=3, color=plots.COLORS[0])
    panel.set(yscale="log", xlabel=name, ylabel="error")
    panel.set(title=f"{wrong[name].mean():.1%} of pairs misordered")
chapter.figure(
    figure,
    "predictors",
    caption=f"The same {n_spectra} random spectra, all of equal energy, against three summaries. A "
    f"perfect summary would put them on one curve. Each error is from {n_tasks:,} tasks; the download "
    "has its 95% interval, and a triangle is an upper limit.",
    alt="Three falling clouds of points. The cloud for stable rank is the widest.",
    data=rows_of(measured, **predictors),
)

K, S, m = n_classes, balanced[0], energy / n_classes
r4 = energy**2 / np.sum(np.array(spectra) ** 4, axis=1)
shape = (3 * K - 2) / ((K - 1) * (K + 2)) * (K / r4 - 1)
noise = 2 / m + 2 / (S * m) + 2 * dim / (S * m**2)
mismatch = np.abs((shape + noise) * predictors["margin's mean ÷ s.d."] ** 2 - 1).max()
chapter.claim(
    "participation-ratio",
    "This book",
    "For $W = I$ and a balanced prompt, the margin's variance depends on the spectrum only through "
    "its energy and its participation ratio.",
    check=at_most(mismatch, 1e-9),
    evidence=f"On {n_spectra} random spectra, the short formula differs from the library's general "
    f"one by at most {mismatch:.0e} of its value.",
)

by_rank, by_margin, by_entropy = wrong.values()
chapter.claim(
    "margin-predicts",
    "This book",
    "The margin's exact mean and variance order spectra by error better than stable rank does.",
    check=at_least(Estimate.mean(by_rank - by_margin), ONE_POINT),
    evidence=f"In {n_batches} batches of {n_spectra // n_batches} random spectra, stable rank puts "
    f"{Estimate.mean(by_rank):.1%} of pairs in the wrong order, and the margin's mean ÷ standard "
    f"deviation {Estimate.mean(by_margin):.1%}. The entropy rank misorders "
    f"{Estimate.mean(by_entropy):.1%}. Guessing would give 50%.",
)

# %% [markdown]
# So stable rank is a fair first guess, and summaries that look at the whole spectrum do better. None
# is exact. The variance describes one rival at a time, while the error depends on the best of $K-1$,
# and on tails that are not Gaussian. These rankings hold for this way of drawing spectra; another
# could give other figures.
#
# ## Removing the majority bias: average, don't sum
#
# Linear attention gives class $k$ the score $\frac1M \sum_{j \in k} x^{(j)} \cdot x$. That is the
# overlap with the class's average, *times* its share $S_k/M$ of the prompt. A class with nine examples
# needs only a ninth of the overlap to tie with a class that has one.
# [Theorem 6](theorem_6.ipynb) measures the damage. The obvious repair is to divide each score by $S_k$.

# %%
sizes = sorted(set(counts))


def error_by_count(d, average):
    """The error when the query's class has each of these sizes."""
    return [
        error(spiked, counts, d, query_class=k, normalize_counts=average)
        for k in map(counts.index, sizes)
    ]


# %% tags=["hide-input"]
figure, axes = plots.panels(2, height=3, sharey=True)
settings, rows = [], []
for panel, d in zip(axes, (dim, noisy_dim), strict=True):
    summed, averaged = (Estimate.of(error_by_count(d, average)) for average in (False, True))
    even = Estimate.of(error(spiked, balanced, d))
    settings.append((summed, averaged, even))
    plots.curve(panel, sizes, summed, "sums, as in the paper", color=plots.COLORS[1])
    plots.curve(panel, sizes, averaged, "averages", color=plots.COLORS[0], marker="s")
    panel.axhline(even.value, color=plots.GREY, linestyle=":", label="a balanced prompt")
    panel.set(title=f"d = {d}", xlabel="examples of the query's class", ylabel="error")
    panel.locator_params(axis="x", integer=True)
    rows += [
        rows_of(summed, d=d, scores="sums", examples=sizes),
        rows_of(averaged, d=d, scores="averages", examples=sizes),
        rows_of(even, d=d, scores="balanced prompt", examples=balanced[:1]),
    ]
axes[0].legend()
chapter.figure(
    figure,
    "averaging",
    caption=f"One imbalanced prompt, {counts}, and a spiked spectrum of stable rank {stable_rank}. "
    "With sums, the error depends steeply on how many examples the query's class has. With averages "
    f"it hardly does. The balanced prompt has {balanced[0]} examples a class. {n_tasks:,} tasks a "
    "point, with 95% bands.",
    alt="In both panels the error of sums falls steeply with the count, and that of averages is level.",
    data=pd.concat(rows),
)

imbalanced = len(sizes) > 1
summed, averaged, even = settings[0]
# (sums - averages) - (averages - balanced): what is removed, less what is left.
surplus = Estimate(
    summed[0].value - 2 * averaged[0].value + even.value,
    np.linalg.norm([summed[0].stderr, 2 * averaged[0].stderr, even.stderr]),
)
chapter.claim(
    "averaging-removes-bias",
    "This book",
    "When the classes are easy to tell apart, dividing each score by its class's count removes most "
    "of what imbalance costs the rarest class.",
    check=at_least(surplus, ONE_POINT) if imbalanced else None,
    evidence=f"At $d = {dim}$, the rarest class errs {summed[0]:.3f} with sums and {averaged[0]:.3f} "
    f"with averages, against {even:.3f} in a balanced prompt. The most frequent class goes from "
    f"{summed[-1]:.4f} to {averaged[-1]:.4f}." + ("" if imbalanced else " The counts are equal."),
)
summed, averaged, even = settings[1]
chapter.claim(
    "averaging-has-a-price",
    "This book",
    "When noise dominates, averaging only shares the errors out: the most frequent class loses, and "
    "every class does worse than in a balanced prompt.",
    check=at_least(averaged[-1] - summed[-1], ONE_POINT) & at_least(averaged - even, ONE_POINT)
    if imbalanced
    else None,
    evidence=f"At $d = {noisy_dim}$, the most frequent class goes from an error of {summed[-1]:.3f} to "
    f"{averaged[-1]:.3f}, and the rarest from {summed[0]:.3f} to {averaged[0]:.3f}. A balanced prompt "
    f"gives {even:.3f}." + ("" if imbalanced else " The counts are equal."),
)

# %% [markdown]
# Imbalance does two separate things. It makes some votes louder, and division undoes that. It also
# leaves some centres poorly estimated, and nothing done to the scores brings back missing examples.
# Worse, averaging turns up the volume on exactly those noisy classes, which can then win by luck.
#
# ## The same repair for a language model
#
# A language model has no sum that we can divide. But we can measure which labels a prompt favours. Ask
# it a query with no content, `N/A`, and take the answer as its prior. Then choose the label with the
# largest ratio
#
# $$\frac{P(\text{label} \mid \text{examples},\ \text{query})}{P(\text{label} \mid \text{examples},\ \texttt{N/A})}.$$
#
# This is the *contextual calibration* of Zhao and colleagues ([related work](../related-work.md)). It
# costs one more query a prompt, and needs no labelled data. The runs of the
# [language-model chapter](language_models.ipynb) keep the corrected answer beside the plain one.

# %% tags=["hide-input"]
run = load_results("llm", profile, {"models": model, "words": words}, device, results)
design, table = run.settings, run.table
# For each model, its accuracies as [subset, pattern].
plain, corrected = (
    {
        name: own.pivot(index="subset", columns="pattern", values=column).to_numpy(float)
        for name, own in table.groupby("model", sort=False)
    }
    for column in ("accuracy", "corrected_accuracy")
)
names = {name: literal(llm_tables.short_name(name)) for name in plain}
shown = ", ".join(f"{len(plain[name])} for {names[name]}" for name in plain)
chapter.provenance(
    "Linear attention is computed live. The language-model results are "
    f"{'recorded' if profile == 'recorded' else 'computed where this page was built'}. Of the "
    f"{design.n_subsets} subsets of classes in the design, this page shows "
    + (f"{shown}, each with {design.n_prompts} prompts a pattern." if plain else "none.")
    + (" The run is not complete: `isotropy-icl run llm` adds the rest." if run.missing else "")
)

# %% tags=["hide-input"]
numbers = np.arange(1, len(design.patterns) + 1)
if plain:
    figure, _ = plots.panels(len(plain), columns=3, height=2.9, sharey=True)
    rows = []
    for panel, name in zip(figure.axes, plain, strict=True):
        for label, found, style in [
            ("as decoded", plain, {"color": plots.COLORS[1]}),
            ("corrected", corrected, {"color": plots.COLORS[0], "marker": "s"}),
        ]:
            accuracy = Estimate.mean(found[name])
            plots.curve(panel, numbers, accuracy, label, **style)
            rows.append(rows_of(accuracy, model=name, answers=label, pattern=numbers))
        panel.axhline(1 / design.n_classes, color=plots.GREY, linestyle=":", label="guessing")
        panel.set_xticks(numbers, [f"{max(each)} : {min(each)}" for each in design.patterns])
        panel.set(xlabel="most : fewest examples of a class", ylabel="accuracy")
        panel.set_title(llm_tables.short_name(name), parse_math=False)
    figure.axes[0].set_ylim(bottom=0)
    figure.axes[0].legend(loc="lower left", ncols=3, columnspacing=0.8, handlelength=1.4)
    chapter.figure(
        figure,
        "label-prior",
        caption=f"Accuracy on the {design.n_queried} smallest of {design.n_classes} classes, before "
        "and after dividing by the label prior. Points are means over subsets "
        f"({shown}), and bands are 95% intervals for that mean. They describe these classes and "
        "this prompt format, not others.",
        alt="For each model, two lines of accuracy against the imbalance of the prompt.",
        data=pd.concat(rows),
    )

gains = {name: Estimate.mean(100 * (corrected[name] - plain[name])) for name in plain}
left = {
    name: Estimate.mean(100 * (found[:, 0] - found[:, -1])) for name, found in corrected.items()
}
lost = {name: Estimate.mean(100 * (found[:, 0] - found[:, -1])) for name, found in plain.items()}
helps = every([at_least(gain[-1], 100 * ONE_POINT) for gain in gains.values()])
gap_remains = every([at_least(gap, 100 * ONE_POINT) for gap in left.values()])
NO_RUNS = "No language-model run is on record for these settings."
chapter.claim(
    "prior-correction-helps",
    "This book",
    "Dividing by the content-free prior raises each language model's accuracy on the small classes "
    "of the most imbalanced prompts, by a percentage point or more.",
    check=helps if plain else None,
    evidence=" ".join(
        f"Over {len(plain[name])} subsets, the accuracy of {names[name]} changes by "
        f"{gain[-1]:+.1f} points on those prompts, and by {gain[0]:+.1f} on balanced ones."
        for name, gain in gains.items()
    )
    or NO_RUNS,
)
chapter.claim(
    "prior-correction-is-partial",
    "This book",
    "Even after the correction, small classes do better in a balanced prompt than in the most "
    "imbalanced one, by a percentage point or more.",
    check=gap_remains if plain else None,
    evidence=" ".join(
        f"For {names[name]}, balanced prompts lead by {lost[name]:+.1f} points before the correction, "
        f"and by {left[name]:+.1f} after it."
        for name in plain
    )
    or NO_RUNS,
)

# %% [markdown]
# One caution applies to any such result. As in the paper, queries come only from the small classes, so
# *any* push away from the frequent labels looks good. What the correction costs the frequent classes
# is not measured, and linear attention showed that such a cost can be large. Only the balanced
# pattern treats all classes alike.
#
# ## If you write few-shot prompts
#
# The evidence is a linear model on Gaussian data, and small language models sorting single words.
# Take these as things to try first, and check them on your own task.

# %% tags=["hide-input"]
balance_leads = " and ".join(
    f"{Estimate.mean(100 * (plain[name][:, 0] - corrected[name][:, -1])):+.1f} points for {names[name]}"
    for name in plain
)
chapter.say(
    "1. **Give each label about the same number of examples,** if all labels matter equally. In the "
    "linear model a rare class is outvoted, and repairing the scores cannot replace its missing "
    "examples. "
    + (
        "Among the language models, a plain balanced prompt leads the most imbalanced one, corrected, "
        f"by {balance_leads}."
        if plain
        else NO_RUNS
    )
    + "\n2. **If you cannot balance, try dividing by the answer to a content-free query.** "
    + (
        "On the most imbalanced prompts it helped the small classes for every model on this page."
        if helps.passed
        else "This page does not show that it helps every model, so measure before you rely on it."
    )
    + " It needs the labels' probabilities, and it may cost accuracy on the frequent classes and on "
    "balanced prompts.\n"
    "3. **Report accuracy for each class.** In the linear model, the same prompt can be nearly perfect "
    "for its most frequent label and mostly wrong for its rarest. A test set that is as imbalanced as "
    "the prompt hides this.\n"
    "4. **If more examples stop helping, look at the classes themselves.** In the linear model, "
    "centres that share a few directions leave an [error floor](theorem_5.ipynb) that no number of "
    "examples removes. We did not test this on language models.\n"
    "5. **Do not choose labels by stable rank alone.** It misorders some tasks even in the model for "
    "which it was derived. The [language-model chapter](language_models.ipynb) shows how much it "
    "says about real ones."
)

# %% [markdown]
# ## Try it
#
# 1. Set `energy` to 60. The noise now outweighs the shape in the margin's variance. Do the three
#    families still differ, and does the choice of summary still matter?
# 2. Lower `noisy_dim` step by step. Where does averaging stop being nearly free? Compare the last term
#    of the variance, $2d/(Sm^2)$, at $S = 1$.
# 3. For linear attention, the natural content-free query is $x = 0$. What prior does it give? Why can
#    no correction that is *added* to the scores undo a factor of $S_k$ for every query?
