# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Real embeddings
#
# The paper's tasks are clean: class centres in random directions, and round Gaussian noise. Real
# embeddings are neither. **Does the theory survive real data?** This chapter draws few-shot episodes
# from images and from words, and sets the errors that it measures beside those that the theory
# predicts. The paper claims nothing about these data, so every verdict here is on the book's own
# statements.
#
# To add your own embeddings to every figure, set `data` to
# [a file of vectors and labels](../manual/own-embeddings.md).

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda; this chapter needs only the CPU
seed: int = 0
data: str = None  # your own .npz file, or table with a label column
label: str = None  # the name of its labels, if that is not a usual one
encoding: str = None  # its encoding, if that is not Unicode
patterns: list[list[int]] = None  # counts, largest first; the last pattern is the most imbalanced
n_subsets: int = None  # subsets of each data set's classes; by default set by the profile
n_tasks: int = None  # episodes for each subset and pattern; by default set by the profile

# %%
import numpy as np
import pandas as pd
from scipy import stats
from sklearn.datasets import load_digits

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, listed, plots
from isotropy_icl.diagnosis import WORD_VECTORS, read_embeddings
from isotropy_icl.stats import Estimate, at_least, at_most, every

chapter = Chapter(
    globals(),
    n_subsets={"smoke": 4, "recorded": 24, "paper": 500},
    n_tasks={"smoke": 100, "recorded": 1000, "paper": 10_000},
)
patterns = patterns or [icl.label_pattern(5, number) for number in (1, 3, 5)]
K = len(patterns[0])
minority = list(range(K // 2, K))  # as in appendix J.1, queries come from these

# %% [markdown]
# ## The data
#
# - **Digits** are 8 × 8 images of handwritten digits, as plain pixels. They are the test set of
#   E. Alpaydin's *Optical Recognition of Handwritten Digits*, from the UCI Machine Learning
#   Repository, as scikit-learn ships it.
# - **Words** are up to 200 from each of the WordNet classes {cite:p}`miller1995wordnet` of the
#   [language-model chapter](language_models.ipynb), embedded by the sentence encoder
#   `sentence-transformers/all-MiniLM-L6-v2` and rounded to one byte a number.
#
# `icl.diagnose` centres the data, and splits each class's rows in two. From one half it draws
# episodes, and counts the errors of three rules. With $\bar x_k$ the mean of class $k$'s $S_k$
# examples, each rule picks the class with the largest score for the query $x$:
#
# | rule | score |
# |---|---|
# | `linear_attention`, with $W = I$ | $S_k\, \bar x_k^\top x$ |
# | `count_normalized` | $\bar x_k^\top x$ |
# | `nearest_mean` | $-\lVert \bar x_k - x \rVert^2$ |
#
# From the other half it makes two predictions. `isotropic` is the paper's Definition 1, with the
# centres' spectrum and round noise of the right total variance. `predicted` keeps the centres as they
# are, and gives the noise the covariance $\Sigma$ that the classes have on average.

# %%
datasets = {
    "digits": load_digits(return_X_y=True),
    "words": read_embeddings(WORD_VECTORS),
}
if data:
    datasets["yours"] = read_embeddings(data, label, encoding)

x, y = datasets["digits"]
icl.diagnose(x, y, patterns[-1], minority, n_tasks, chapter.seed()).round(3)

# %% [markdown]
# Two numbers sum up a data set's shape. The stable rank counts the directions in which the centres
# spread. The *noise dimension* $(\operatorname{tr}\Sigma)^2 / \operatorname{tr}\Sigma^2$ does the same
# for the noise. In the paper it equals $d$.


# %%
def shape(dataset, seed):
    x, y = datasets[dataset]
    found = icl.diagnose(x, y, patterns[0], n_tasks=1, seed=seed)
    sizes = {"rows": len(x), "classes": len(found.spectrum), "d": x.shape[1]}
    return sizes | {"stable_rank": found.stable_rank, "noise_dim": found.noise_dim}


chapter.sweep(shape, dataset=datasets).round(1)

# %% [markdown]
# ## Can the error be predicted?
#
# Take $K$ classes at random, and treat them as a data set of their own. Repeat for many subsets, and
# for balanced and imbalanced counts.


# %%
def one_subset(dataset, subset, seed):
    x, y = datasets[dataset]
    classes = np.random.default_rng(seed).permutation(np.unique(y))[:K]
    rows = np.isin(y, classes)
    tables = []
    for counts in patterns:
        found = icl.diagnose(x[rows], y[rows], counts, minority, n_tasks, seed)
        tables.append(found.assign(counts=str(counts), stable_rank=found.stable_rank))
    return pd.concat(tables)


subsets = chapter.sweep(one_subset, dataset=datasets, subset=range(n_subsets))

models = ["isotropic", "predicted"]
misses = subsets[models].sub(subsets.measured, axis=0)
by_subset = misses.abs().groupby([subsets.dataset, subsets.subset]).mean()
by_subset.groupby("dataset").mean().round(3)  # mean absolute error of each model

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, grid = plots.panels(2 * len(datasets))
for pair, (name, part) in zip(
    grid.reshape(-1, 2), subsets.groupby("dataset", sort=False), strict=True
):
    for axes, model in zip(pair, models, strict=True):
        axes.plot([0, 1], [0, 1], color=plots.GREY, linewidth=0.8, gid="guide")
        for (rule, points), marker in zip(part.groupby("rule", sort=False), "os^", strict=True):
            axes.plot(points[model], points.measured, marker, markersize=3.5, alpha=0.6, label=rule)
        noise = "the paper's model" if model == "isotropic" else "pooled covariance"
        axes.set(title=f"{name}: {noise}", xlabel=f"{model} error", ylabel="measured error")
grid[0].legend(loc="lower right")
chapter.figure(
    figure,
    "predicted-against-measured",
    caption=f"""Measured against predicted error. Each point is one rule, on one of {n_subsets}
    subsets of {K} classes, with the counts {listed(patterns)}, from {n_tasks:,} episodes. Above the
    line, the prediction is too hopeful. The data file has each point's 95% interval.""",
    alt="Scatter plots of measured against predicted error, for each data set and each model.",
    data=subsets,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def across_subsets(values):
    """For each data set, the mean over its subsets."""
    means = values.groupby([subsets.dataset, subsets.subset]).mean().unstack()
    return Estimate.mean(means.loc[list(datasets)], axis=1)


def by_name(estimate, spec=".3f"):
    return listed(f"{estimate[at]:{spec}} on {name}" for at, name in enumerate(datasets))


ours, paper = misses.predicted.abs(), misses.isotropic.abs()
chapter.claim(
    "covariance-predicts",
    "This book",
    "Gaussian noise with the pooled covariance predicts real errors better than the paper's model.",
    check=at_least(across_subsets(paper - ours), 0),
    evidence=f"""Its mean absolute error is {by_name(across_subsets(ours))}. That of the paper's
    model is {by_name(across_subsets(paper))}.""",
)
chapter.say(
    f"""With its sign, our prediction less the measured error averages
    {by_name(across_subsets(misses.predicted), "+.3f")}. The largest single miss is {ours.max():.2f}.
    Some of each miss is chance, since the two halves of a class are small samples. The subsets share
    their rows, so these intervals speak of these data sets, and not of digits or words at large."""
)

# %% [markdown]
# ## How much does stable rank explain?
#
# The paper sums up the centres in their stable rank. In the same subsets, what share of the variance
# in linear attention's error does a straight line in the stable rank explain? For comparison, ask the
# same of the full prediction, which also knows how far apart the centres are.

# %%
attention = subsets[subsets.rule == "linear_attention"]


def correlation(dataset, counts, by):
    rows = attention[(attention.dataset == dataset) & (attention.counts == counts)]
    fit = stats.pearsonr(rows[by], rows.measured)
    low, high = fit.confidence_interval()
    return {"r": fit.statistic, "low": low, "high": high, "explained": fit.statistic**2}


extremes = list(dict.fromkeys([str(patterns[0]), str(patterns[-1])]))
predictors = ["stable_rank", "predicted"]
# With exactly K classes, every subset is the same one.
varied = [name for name, (_, y) in datasets.items() if len(np.unique(y)) > K]
names = varied or datasets
fits = chapter.sweep(correlation, dataset=names, counts=extremes, by=predictors)
fits.round(2)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
drawn = attention[attention.counts.isin(extremes)]
figure, grid = plots.panels(len(datasets))
for axes, (name, part) in zip(grid, drawn.groupby("dataset", sort=False), strict=True):
    for (counts, points), color in zip(
        part.groupby("counts", sort=False), plots.COLORS, strict=False
    ):
        axes.vlines(points.stable_rank, points.low, points.high, color=color, alpha=0.3)
        axes.plot(points.stable_rank, points.measured, "o", color=color, label=counts)
    axes.set(title=name, xlabel="stable rank of the subset", ylabel="error of linear attention")
    axes.set_ylim(0, 1)
grid[0].legend(title="counts", frameon=True)
chapter.figure(
    figure,
    "real-stable-rank",
    caption=f"""The error of linear attention against stable rank, in {n_subsets} subsets of {K}
    classes, from {n_tasks:,} episodes a point, with 95% intervals.""",
    alt="Scatter plots of error against stable rank, for balanced and imbalanced counts.",
    data=drawn,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
shares = fits.groupby("by").explained.agg(["min", "max"])
spans = {by: "from {:.0%} to {:.0%}".format(*shares.loc[by]) for by in predictors}
chapter.say(
    f"""Over the data sets and counts in the table, stable rank explains {spans["stable_rank"]} of the
    variance between {n_subsets} subsets. The full prediction explains {spans["predicted"]}. These are
    the squares of the table's correlations, whose 95% intervals show how rough they are."""
)

# %% [markdown]
# The subsets differ in more than stable rank, and it can only run from 1 to $K - 1$ here. So a weak
# correlation would limit stable rank as a summary, and would not contradict the theorems, which hold
# the centres' energy fixed.
#
# ## Which assumption breaks?
#
# Definition 1 assumes four things that real data need not satisfy: every class has the same noise,
# that noise is Gaussian, it is round, and the centres are a random mixture of their singular directions. Impose them one after
# another. Keep the real class means, replace what is left of each row, and measure again.


# %%
def with_noise(x, y, kind, rng):
    def less_class_means(rows):
        return rows - pd.DataFrame(rows).groupby(y).transform("mean").to_numpy()

    real = less_class_means(x.astype(float))
    if kind == "real":
        return x
    if kind == "shared":  # deal the real noise to the classes at random
        noise = rng.permutation(real)
    elif kind == "Gaussian":  # the same covariance, and nothing else
        _, root = np.linalg.qr(real)
        noise = np.linalg.qr(rng.normal(size=(len(x), len(root)))).Q @ root
    else:  # round: the same total variance, spread evenly
        noise = rng.normal(size=x.shape) * real.std()
    return x - real + less_class_means(noise)


def imposed(dataset, seed):
    x, y = datasets[dataset]
    rows, n = [], 3 * n_tasks
    for kind in ["real", "shared", "Gaussian", "round"]:
        altered = with_noise(x, y, kind, np.random.default_rng(seed))
        found = icl.diagnose(altered, y, patterns[0], None, n, seed)
        rows.append({"noise": kind, "error": found.errors[0]})
    rate = found.isotropic[0]  # simulated, so its episodes are independent
    turned = Estimate(rate, np.sqrt(rate * (1 - rate) / n), n - 1, n_trials=n)
    return [*rows, {"noise": "turned", "error": turned}]


ladder = chapter.sweep(imposed, dataset=datasets)
ladder.pivot_table("error", "dataset", "noise", sort=False).round(3)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels()
plots.curves(axes, ladder, "noise", "error", by="dataset")
axes.set_xticks(
    range(5), ["real", "shared\nnoise", "Gaussian\nnoise", "round\nnoise", "random\ncentres"]
)
axes.set(xlabel="assumptions imposed, each on top of the last", ylabel="error of linear attention")
axes.set_ylim(bottom=0)
axes.legend()
chapter.figure(
    figure,
    "assumptions",
    caption=f"""From the real data to the paper's model, with counts {patterns[0]} dealt among all
    classes. Each point is {3 * n_tasks:,} episodes, with a 95% band. The last is simulated.""",
    alt="Error as four assumptions are imposed in turn, for each data set.",
    data=ladder,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
rungs = Estimate.read(ladder, "error", "dataset", "noise")
drops = rungs[:, :-1] - rungs[:, 1:]
chapter.claim(
    "round-noise-flatters",
    "This book",
    "Making the noise round, at the same total variance, lowers the error of linear attention.",
    check=at_least(drops[:, 2], 0),
    evidence=f"""It lowers the error by {by_name(drops[:, 2])}. Sharing the noise lowers it by
    {by_name(drops[:, 0])}, and making it Gaussian by {by_name(drops[:, 1])}.""",
)

# %% [markdown]
# Why should the noise's shape matter? A query is confused by the part of its noise that lies along
# the difference $\delta$ of two centres, whose variance is $\delta^\top \Sigma\, \delta$. Round noise
# puts only one part in $d$ there. If a class varies along the same directions that tell the classes
# apart, much more of it gets in the way. Exercise 1 measures how much.
#
# ## Which cure works?
#
# Take the most imbalanced counts. Try each rule on the raw, centred and whitened data, and with twice
# the examples. This time queries come from every class, so that a cure is charged for what it costs
# the majority. Whitening uses the covariance of all the rows, and no labels.


# %%
def cure(dataset, times, preprocess, seed):
    x, y = datasets[dataset]
    counts = times * np.array(patterns[-1])
    found = icl.diagnose(x, y, counts, None, 2 * n_tasks, seed, preprocess=preprocess)
    return {"rule": found.rule, "error": found.errors}


choices = ["raw", "centred", "whitened"]
cures = chapter.sweep(cure, dataset=datasets, times=[1, 2], preprocess=choices)
as_given = cures[cures.times == 1]
as_given.pivot_table("error", ["dataset", "preprocess"], "rule", sort=False).round(2)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, grid = plots.panels(len(datasets))
for axes, (name, part) in zip(grid, cures.groupby("dataset", sort=False), strict=True):
    for at, (rule, rows) in enumerate(part.groupby("rule", sort=False)):
        for times, points in rows.groupby("times"):
            places = np.arange(len(choices)) + 0.26 * (at - 1) + 0.09 * (times - 1.5)
            color = plots.COLORS[at]
            fill = (
                {"markerfacecolor": "white", "markeredgewidth": 1} if times > 1 else {"label": rule}
            )
            axes.vlines(places, points.error_low, points.error_high, color=color)
            axes.plot(places, points.error, "os^"[at], color=color, markersize=5, **fill)
    axes.set_xticks(range(len(choices)), choices)
    axes.set(title=name, xlabel="preprocessing", ylabel="error", ylim=(0, 1))
grid[-1].legend()
chapter.figure(
    figure,
    "cures",
    caption=f"""Errors with counts {patterns[-1]} (filled marks) and with twice as many (hollow
    marks), from {2 * n_tasks:,} episodes each, with 95% intervals.""",
    alt="The error of three rules under three kinds of preprocessing, for each data set.",
    data=cures,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def error_of(rule, preprocess, times=1):
    return Estimate.read(cures, "error", rule=rule, preprocess=preprocess, times=times)


start, averaged = error_of("linear_attention", "raw"), error_of("count_normalized", "raw")
centred, doubled = error_of("linear_attention", "centred"), error_of("linear_attention", "raw", 2)
chapter.claim(
    "averaging-and-centring",
    "This book",
    """Under imbalance, averaging and centring each lower the error of linear attention on raw
    embeddings, and by more than twice the examples do.""",
    check=every(
        at_most(mended - other, 0) for mended in (averaged, centred) for other in (start, doubled)
    ),
    evidence=f"""It starts at {by_name(start, ".2f")}. Averaging gives {by_name(averaged, ".2f")};
    centring {by_name(centred, ".2f")}; and twice the examples {by_name(doubled, ".2f")}.""",
)
both, whitened = error_of("count_normalized", "centred"), error_of("count_normalized", "whitened")
chapter.say(
    f"""Averaging and centring together give {by_name(both, ".2f")}. Whitening as well changes that by
    {by_name(whitened - both, "+.2f")}."""
)

# %% [markdown]
# If raw embeddings share a large common vector, every $\bar x_k^\top x$ is positive, and multiplying by
# $S_k$ favours the largest class whatever the query. Doubling all the counts leaves their ratios as
# they were. Whitening cuts both ways: it evens out the centres' spectrum, but it also magnifies the
# directions that hold nothing but noise. And the nearest mean has a bias of its own, since noise adds
# $\operatorname{tr}\Sigma / S_k$ to the squared distance from class $k$'s mean.
#
# ## Exercises
#
# **Exercise 1.** Along the difference of two class means, how many times larger is the noise's
# variance than it would be if the noise were round?

# %% tags=["solution"] jupyter={"source_hidden": true}
ratios = []
for name, (x, y) in datasets.items():
    # The directions come from other rows than the noise, or they would share it.
    means = pd.DataFrame(x[::2]).groupby(y[::2]).mean().to_numpy()
    rest = pd.DataFrame(x[1::2].astype(float))
    noise = (rest - rest.groupby(y[1::2]).transform("mean")).to_numpy()
    deltas = means[1:] - means[:-1]
    deltas /= np.linalg.norm(deltas, axis=1, keepdims=True)
    ratios.append(f"{(noise @ deltas.T).var() / noise.var():.1f} times on {name}")
chapter.solution(f"Averaged over successive pairs of classes, it is {listed(ratios)}.")

# %% [markdown]
# **Exercise 2.** Mend the nearest mean: take $\operatorname{tr}\Sigma / S_k$ off each squared distance.
# `found.tasks()` gives the episodes, and their own examples can estimate $\operatorname{tr}\Sigma$.

# %% tags=["solution"] jupyter={"source_hidden": true}
import torch

counts = patterns[-1]
found = icl.diagnose(*datasets["words"], counts, None, min(n_tasks, 2000), chapter.seed())
tasks = found.tasks()
trace = tasks.inputs[:, : counts[0]].var(dim=1).sum(dim=1).mean()  # from the largest class
logits = icl.nearest_mean(tasks) + trace / torch.tensor(counts).clamp(min=1)
wrong = Estimate.frequency(int((logits.argmax(dim=1) != tasks.query_label).sum()), len(tasks))
chapter.solution(
    f"""On {len(tasks):,} episodes of words with counts {counts}, the error goes from
    {found.errors[2]:.2f} to {wrong:.2f}. `count_normalized` errs {found.errors[1]:.2f}."""
)
