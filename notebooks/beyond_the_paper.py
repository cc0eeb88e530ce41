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

# %%
import numpy as np
import pandas as pd
from scipy import stats
from scipy.optimize import brentq

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, listed, literal, plots
from isotropy_icl.experiments import load_results
from isotropy_icl.stats import Estimate, at_least, at_most

sizes = {"smoke": 4_000, "recorded": 50_000, "paper": 1_000_000}
chapter = Chapter(globals(), n_tasks=sizes)
counts = sorted(counts, reverse=True)
if len(counts) < 2 or counts[-1] < 1:
    raise icl.InputError(f"counts needs two or more positive entries, not {counts}.")
K = len(counts)
balanced = [round(np.mean(counts))] * K
ONE_POINT = 0.01  # the smallest difference in a rate that counts as one


def simulate(spectrum, counts, dim, n=n_tasks, **options):
    """Linear attention's error with W = I, on fresh tasks."""
    options |= {"seed": chapter.random.integers(2**31), "device": chapter.device}
    return icl.error_rate(spectrum, counts, dim, n_tasks=n, **options)


# %% [markdown]
# ## Same stable rank, different error
#
# Stable rank sees the largest singular value and the total energy $F$, and nothing else. The paper's
# experiments use one family of spectra, the spiked one, in which those two numbers fix all the rest.
# Here it is beside the other two families from [the setting](setting.ipynb). Until we come to
# language models, the model is linear attention with $W = I$, the direction that training approaches.


# %%
def power_law(K, rank, energy):
    def excess(exponent):
        return icl.stable_rank(icl.power_law_spectrum(K, exponent, energy)) - rank

    return icl.power_law_spectrum(K, brentq(excess, 0, 99), energy)


def error(family, rank):
    return simulate(families[family](K, rank, energy), balanced, dim, n_many)


families = {"spiked": icl.spiked_spectrum, "power law": power_law}
families["flat"] = icl.flat_spectrum
n_many = 6 * n_tasks  # some of these errors are tiny
ranks = sorted({*np.linspace(1, K, 10).round().astype(int).tolist(), stable_rank})
by_family = chapter.sweep(error, family=families, rank=ranks)
lower_rank = 1 + (stable_rank - 1) / 2
lower = Estimate.of(error("spiked", lower_rank))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(height=3)
axes.set(yscale="log", xlabel="stable rank", ylabel="error")
plots.curves(axes, by_family, "rank", "error", by="family")
axes.legend()
chapter.figure(
    figure,
    "families",
    caption=f"The error of three families of spectra, at $K = {K}$, $d = {dim}$, $F = {energy:g}$ and "
    f"{balanced[0]} examples a class. {n_many:,} tasks a point, with 95% bands; a triangle is an "
    "upper limit where no error was seen.",
    alt="Error against stable rank, with a curve for each family of spectra.",
    data=by_family.rename(columns=lambda name: name.replace("rank", "stable_rank")),
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
flat, spike = (
    Estimate.read(by_family, "error", family=f, rank=stable_rank) for f in ("flat", "spiked")
)
differ = 1 < stable_rank < K
chapter.claim(
    "stable-rank-order",
    "This book",
    "At equal energy, stable rank does not order the error: a flat spectrum can be harder than a "
    "spiked one of the same stable rank, and even than one of lower stable rank.",
    check=at_least(flat - spike, ONE_POINT) & at_least(flat - lower, ONE_POINT) if differ else None,
    evidence=f"At stable rank {stable_rank}, the flat spectrum errs {flat:.3f} and the spiked one "
    f"{spike:.3f}. A spiked one of stable rank {lower_rank:g} errs {lower:.3f}. Each is from "
    f"{n_many:,} tasks." + ("" if differ else " At this stable rank the families coincide."),
)

# %% [markdown]
# Theorem 5 is an upper bound, so it is untouched: it has to cover the hardest spectrum of each stable
# rank. What it cannot see is that a flat spectrum of rank 3 crowds all the centres into
# three dimensions, while a spiked one keeps some energy in *every* direction, which is enough to give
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
# summaries that we tried. A perfect summary would put all spectra on one curve.


# %%
def random_spectrum():
    evenness = np.exp(chapter.random.uniform(np.log(0.2), np.log(5)))
    return np.sqrt(energy * np.sort(chapter.random.dirichlet([evenness] * K))[::-1])


def summaries(number):
    spectrum = spectra[number]
    margin = icl.margin_moments(spectrum, balanced, dim)
    return {
        "stable_rank": icl.stable_rank(spectrum),
        "margin_ratio": margin.mean / margin.variance**0.5,
        "entropy_rank": np.exp(stats.entropy(spectrum**2)),
        "participation_ratio": energy**2 / np.sum(spectrum**4),
        "error": simulate(spectrum, balanced, dim),
    }


n_spectra = chapter.size(smoke=160, recorded=400, paper=1000)
spectra = [random_spectrum() for _ in range(n_spectra)]
by_spectrum = chapter.sweep(summaries, number=range(n_spectra))

# %% [markdown]
# To score a summary, count the pairs of spectra that it puts in the wrong order; a tie counts half.
# Pairs share spectra, so the intervals come from 20 disjoint batches.


# %%
def misordered(summary, batch):
    rows = by_spectrum[by_spectrum.number * 20 // n_spectra == batch]
    score, errors = rows[summary].to_numpy(), rows.error.to_numpy()
    i, j = np.triu_indices(len(rows), 1)
    return np.mean(1 + np.sign((score[i] - score[j]) * (errors[i] - errors[j]))) / 2


names = ["stable_rank", "margin_ratio", "entropy_rank"]
by_batch = chapter.sweep(misordered, summary=names, batch=range(20))
by_batch.groupby("summary", sort=False)[["misordered"]].mean()

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(3, columns=3, height=2.8, sharey=True)
seen, unseen = by_spectrum.query("error > 0"), by_spectrum.query("error == 0")
titles = ["stable rank", "margin's mean ÷ s.d.", "entropy rank"]
for panel, name, title in zip(axes, names, titles, strict=True):
    panel.plot(seen[name], seen.error, "o", markersize=2.5, alpha=0.6)
    panel.plot(unseen[name], unseen.error_high, "v", markersize=3, color=plots.COLORS[0])
    panel.set(yscale="log", xlabel=title, ylabel="error")
chapter.figure(
    figure,
    "predictors",
    caption=f"The same {n_spectra} random spectra, all of equal energy, against three summaries. Each "
    f"error is from {n_tasks:,} tasks; the data have its 95% interval, and a triangle is an upper limit.",
    alt="Three clouds of points: the error against each summary.",
    data=by_spectrum,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
S, m = balanced[0], energy / K
shape = (3 * K - 2) / ((K - 1) * (K + 2)) * (K / by_spectrum.participation_ratio - 1)
noise = 2 / m + 2 / (S * m) + 2 * dim / (S * m**2)
mismatch = ((shape + noise) * by_spectrum.margin_ratio**2 - 1).abs().max()
chapter.claim(
    "participation-ratio",
    "This book",
    "For $W = I$ and a balanced prompt, the margin's variance depends on the spectrum only through "
    "its energy and its participation ratio.",
    check=at_most(mismatch, 1e-9),
    evidence=f"On {n_spectra} random spectra, the short formula differs from the library's general "
    f"one by at most {mismatch:.0e} of its value.",
)

wrong = Estimate.read(by_batch, "misordered", "summary", "batch").value
n_pairs = n_spectra // 20 * (n_spectra // 20 - 1) / 2
shares = Estimate.share(wrong * n_pairs, n_pairs, axis=1)
chapter.claim(
    "margin-predicts",
    "This book",
    "The margin's exact mean and variance order spectra by error better than stable rank does.",
    check=at_least(Estimate.mean(wrong[0] - wrong[1]), ONE_POINT),
    evidence=f"In 20 batches of {n_spectra // 20} random spectra, stable rank puts {shares[0]:.1%} of "
    f"pairs in the wrong order, the margin's mean ÷ standard deviation {shares[1]:.1%}, and the "
    f"entropy rank {shares[2]:.1%}. Guessing would give 50%.",
)

# %% [markdown]
# No summary can be exact. The variance describes one rival at a time, while the error depends on the best of $K-1$,
# and on tails that are not Gaussian. These rankings hold for this way of drawing spectra; another
# could give other figures.
#
# ## Removing the majority bias: average, don't sum
#
# Linear attention gives class $k$ the score $\frac1M \sum_{j \in k} x^{(j)} \cdot x$. That is the
# overlap with the class's average, *times* its share $S_k/M$ of the prompt. A class with nine examples
# needs only a ninth of the overlap to tie with a class that has one.
# [Theorem 6](theorem_6.ipynb) measures the damage. The obvious repair is to divide each score by $S_k$.
# We try it at two dimensions: at the larger one, the examples' noise dominates.

# %%
spiked = icl.spiked_spectrum(K, stable_rank, energy)


def error(d, scores, examples):
    if scores == "balanced":
        return simulate(spiked, balanced, d)
    k, averaged = counts.index(examples), scores == "averages"
    return simulate(spiked, counts, d, query_class=k, normalize_counts=averaged)


def compare(d):
    own = sorted(set(counts))
    uneven = chapter.sweep(error, d=[d], scores=["sums", "averages"], examples=own)
    even = chapter.sweep(error, d=[d], scores=["balanced"], examples=balanced[:1])
    return pd.concat([uneven, even])


by_count = chapter.sweep(compare, d=dict.fromkeys([dim, noisy_dim]))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, _ = plots.panels(by_count.d.nunique(), height=3, sharey=True)
for panel, (d, rows) in zip(figure.axes, by_count.groupby("d", sort=False), strict=True):
    plots.curves(panel, rows, "examples", "error", by="scores")
    panel.set(title=f"d = {d}", xlabel="examples of the query's class", ylabel="error")
    panel.locator_params(axis="x", integer=True)
figure.axes[0].legend()
chapter.figure(
    figure,
    "averaging",
    caption=f"One imbalanced prompt, {counts}, scored by sums as in the paper and by averages, on a "
    f"spiked spectrum of stable rank {stable_rank}. The single point is a balanced prompt. "
    f"{n_tasks:,} tasks a point, with 95% bands.",
    alt="Error against the count of the query's class, for sums and for averages, at two dimensions.",
    data=by_count,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
kinds = ("sums", "averages", "balanced")
sums, means, even = (Estimate.read(by_count, "error", "examples", d=dim, scores=s) for s in kinds)
uneven = counts[0] > counts[-1]
aside = "" if uneven else " The counts are equal."
# (sums - averages) - (averages - balanced): what is removed, less what is left.
surplus = (
    sums[0]
    - Estimate(2 * means[0].value, 2 * means[0].stderr)
    - Estimate(-even[0].value, even[0].stderr)
)
chapter.claim(
    "averaging-removes-bias",
    "This book",
    "When the classes are easy to tell apart, dividing each score by its class's count removes most "
    "of what imbalance costs the rarest class.",
    check=at_least(surplus, ONE_POINT) if uneven else None,
    evidence=f"At $d = {dim}$, the rarest class errs {sums[0]:.3f} with sums and {means[0]:.3f} with "
    f"averages, against {even[0]:.3f} in a balanced prompt. The most frequent class goes from "
    f"{sums[-1]:.4f} to {means[-1]:.4f}.{aside}",
)
sums, means, even = (
    Estimate.read(by_count, "error", "examples", d=noisy_dim, scores=s) for s in kinds
)
price = at_least(means[-1] - sums[-1], ONE_POINT) & at_least(means - even, ONE_POINT)
chapter.claim(
    "averaging-has-a-price",
    "This book",
    "When noise dominates, averaging only shares the errors out: the most frequent class loses, and "
    "every class does worse than in a balanced prompt.",
    check=price if uneven else None,
    evidence=f"At $d = {noisy_dim}$, the most frequent class goes from an error of {sums[-1]:.3f} to "
    f"{means[-1]:.3f}, and the rarest from {sums[0]:.3f} to {means[0]:.3f}. A balanced prompt gives "
    f"{even[0]:.3f}.{aside}",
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
# This is the *contextual calibration* of [Zhao and colleagues](../related-work.md#zhao2021calibrate). It
# costs one more query a prompt, and needs no labelled data. The runs of the
# [language-model chapter](language_models.ipynb) keep the corrected answer beside the plain one.

# %%
run = load_results("llm", profile, {"models": model, "words": words}, device, results)
if not len(run.table):
    raise icl.InputError("These settings have no record: `isotropy-icl run llm` first.")
columns = {"as decoded": "accuracy", "corrected": "corrected_accuracy"}


def correct(model, answers, pattern):
    """The number of right answers in each subset of classes, and of prompts."""
    rows = run.table[(run.table.model == model) & (run.table.pattern == pattern)]
    n_prompts = rows.n_prompts.to_numpy()
    return rows[columns[answers]].to_numpy() * n_prompts, n_prompts


def accuracy(model, answers, pattern):
    return Estimate.share(*correct(model, answers, pattern))


models = [name for name in run.settings.models if name in set(run.table.model)]
patterns = sorted(run.table.pattern.unique())
by_model = chapter.sweep(accuracy, model=models, answers=columns, pattern=patterns)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
short = {name: name.rstrip("/").split("/")[-1] for name in models}
design = run.table.groupby("model").agg(n=("subset", "nunique"), prompts=("n_prompts", "max"))
shown = listed(
    f"{design.n[m]} subsets of {design.prompts[m]} prompts for {literal(short[m])}" for m in models
)
origin = "recorded" if profile == "recorded" else "computed where this page was built"
chapter.provenance(f"Linear attention is computed live. The language models are {origin}: {shown}.")

figure, _ = plots.panels(len(models), height=2.5, sharey=True)
ratios = [f"{max(each)} : {min(each)}" for each in run.settings.patterns]
for panel, name in zip(figure.axes, models, strict=True):
    plots.curves(panel, by_model[by_model.model == name], "pattern", "accuracy", by="answers")
    panel.axhline(1 / run.settings.n_classes, color=plots.GREY, linestyle=":")
    panel.set_xticks(patterns, ratios)
    panel.set(xlabel="most : fewest examples of a class", ylabel="accuracy", ylim=(0, 1))
    panel.set_title(short[name], parse_math=False)
figure.axes[0].legend(loc="upper right")
chapter.figure(
    figure,
    "label-prior",
    caption="Accuracy on the smaller classes, before and after dividing by the label prior. Points are "
    "means over subsets of classes, with 95% bands, and the dotted line is guessing. They describe "
    "these classes and this prompt format, not others.",
    alt="For each model, two lines of accuracy against the imbalance of the prompt.",
    data=by_model,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def lead(first, second):
    """In percentage points, paired by subset, for each model."""
    gaps = [
        100 * (np.divide(*correct(m, *first)) - np.divide(*correct(m, *second))) for m in models
    ]
    table = pd.DataFrame(Estimate.mean(gap).columns("lead") for gap in gaps)
    points = Estimate.read(table, "lead")
    return points, listed(f"{points[i]:+.1f} for {literal(short[m])}" for i, m in enumerate(models))


even, skewed = patterns[0], patterns[-1]
gain, gain_text = lead(("corrected", skewed), ("as decoded", skewed))
chapter.claim(
    "prior-correction-helps",
    "This book",
    "Dividing by the content-free prior raises each language model's accuracy on the small classes "
    "of the most imbalanced prompts, by a percentage point or more.",
    check=at_least(gain, 100 * ONE_POINT),
    evidence=f"On those prompts the accuracy changes, in points, by {gain_text}. On balanced ones it "
    f"changes by {lead(('corrected', even), ('as decoded', even))[1]}.",
)
left, left_text = lead(("corrected", even), ("corrected", skewed))
chapter.claim(
    "prior-correction-is-partial",
    "This book",
    "Even after the correction, small classes do better in a balanced prompt than in the most "
    "imbalanced one, by a percentage point or more.",
    check=at_least(left, 100 * ONE_POINT),
    evidence=f"Before the correction, balanced prompts lead, in points, by "
    f"{lead(('as decoded', even), ('as decoded', skewed))[1]}. After it they lead by {left_text}.",
)

# %% [markdown]
# One caution applies to any such result. As in the paper, queries come only from the small classes, so
# *any* push away from the frequent labels looks good. What the correction costs the frequent classes
# is not measured, and in linear attention such a cost can be large. Only the balanced
# pattern treats all classes alike.
#
# ## If you write few-shot prompts
#
# The evidence is a linear model on Gaussian data, and small language models sorting single words.
# Take these as things to try first, and check them on your own task.
#
# 1. **Give each label about the same number of examples,** if all labels matter equally. Repairing the
#    scores cannot replace a rare class's missing examples (averaging, above).
# 2. **If you cannot balance, try dividing by the answer to a content-free query.** The two cards above
#    show what that did for each model. It needs the labels' probabilities, and it may cost accuracy on
#    the frequent classes and on balanced prompts.
# 3. **Report accuracy for each class.** A test set that is as imbalanced as the prompt hides
#    [who pays](theorem_6.ipynb).
# 4. **If more examples stop helping, look at the classes themselves.** Centres that share a few
#    directions can leave an [error floor](theorem_5.ipynb).
# 5. **Do not choose labels by stable rank alone:** see the first two sections.
#
# ## Try it
#
# **Exercise 1.** Divide the energy by 8, so that the noise outweighs the shape in the margin's variance.
# Do a flat and a spiked spectrum still differ?

# %% tags=["solution"] jupyter={"source_hidden": true}
faint = {
    name: simulate(families[name](K, stable_rank, energy / 8), balanced, dim) for name in families
}
chapter.solution(
    f"The errors are {listed(f'{Estimate.of(e):.3f} ({name})' for name, e in faint.items())}. The "
    "noise term is the same for every spectrum, so the larger it is, the less the shape can matter."
)

# %% [markdown]
# **Exercise 2.** At which dimension does averaging stop being nearly free for the most frequent class?
# Compare the last term of the variance, $2d/(Sm^2)$, at $S = 1$.

# %% tags=["solution"] jupyter={"source_hidden": true}
by_dim = chapter.sweep(error, d=dim * 4 ** np.arange(4), scores=["averages"], examples=counts[:1])
steps = listed(
    f"{row.error:.3f} at $d = {row.d}$ (the term is {2 * row.d / (energy / K) ** 2:.2f})"
    for row in by_dim.itertuples()
)
chapter.solution(
    f"With averages it errs {steps}, in {n_tasks:,} tasks each. A rival's mean is its one example, "
    "whose noise is no longer turned down, and it starts to win once that term nears the others."
)

# %% [markdown]
# **Exercise 3.** For linear attention, the natural content-free query is $x = 0$. What prior does it
# give? Why can no correction that is *added* to the scores undo a factor of $S_k$ for every query?

# %% tags=["solution"] jupyter={"source_hidden": true}
tasks = icl.sample_tasks(spiked, counts, dim, n_tasks=100, seed=seed)
silent = icl.Tasks(tasks.inputs, tasks.labels, 0 * tasks.query, tasks.query_label, tasks.centers)
chapter.solution(
    f"The largest score is {icl.linear_attention(silent).abs().max():g}, so the prior is uniform and "
    "corrects nothing. The bias is a factor on an overlap that is positive for some queries and "
    "negative for others, while a fixed addition pushes all queries the same way."
)
