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
# The paper's tasks have class centres in random directions, and Gaussian noise that is *round*: equally
# strong in every direction. Real embeddings have neither. **Does the theory survive real data?**
# The paper claims nothing about this, so the verdicts here are the book's own. To add
# [your embeddings](../manual/own-embeddings.md) to every figure, set `data`.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda; this chapter needs only the CPU
seed: int = 0
data: str = None  # your own .npz file, or table with a label column
label: str = None  # the name of its labels, if that is not a usual one
encoding: str = None  # its encoding, if that is not Unicode
patterns: list[list[int]] = None  # counts, largest first; the last is most imbalanced
n_subsets: int = None  # subsets of each data set's classes; set by the profile
n_tasks: int = None  # episodes for each subset and pattern; set by the profile

# %% tags=["hide-input"] jupyter={"source_hidden": true}
import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, listed, plots
from isotropy_icl.diagnosis import WORD_VECTORS, read_embeddings
from isotropy_icl.stats import Estimate, at_least, at_most, every

usual = [icl.label_pattern(5, number) for number in (1, 3, 5)]
chapter = Chapter(
    globals(),
    patterns=dict.fromkeys(["smoke", "recorded", "paper"], usual),
    n_subsets={"smoke": 3, "recorded": 16, "paper": 500},
    n_tasks={"smoke": 100, "recorded": 800, "paper": 10_000},
)

# %% [markdown]
# ## Can the error be predicted?
#
# We use two data sets. *Digits* are E. Alpaydin's 8 × 8 images of handwriting, from the UCI
# repository. *Words* come from 13 WordNet classes ([Miller, 1995](../related-work.md#miller1995wordnet)), embedded by
# `all-MiniLM-L6-v2`.
#
# `icl.diagnose` splits each class's rows in two. From one half it draws prompts, and counts the
# errors of three rules. With $\bar x_k$ the mean of class $k$'s $S_k$ examples, a rule picks the
# class with the largest score for the query $x$:
#
# | rule | score |
# |---|---|
# | `linear_attention`, with $W = I$ | $S_k\, \bar x_k^\top x$ |
# | `count_normalized` | $\bar x_k^\top x$ |
# | `nearest_mean` | $-\lVert \bar x_k - x \rVert^2$ |
#
# We subtract the other half's mean from every row, which is *centring*, and fit two predictions to that
# half. `isotropic` is Definition 1, with the centres' spectrum and round noise. `predicted` keeps the
# centres as they are, and gives each class Gaussian noise with its own covariance. We try both on random
# subsets of the classes, with queries from the rarer ones. A prediction's *miss* is its distance from the
# measured error. We chose `predicted` among about ten variants, partly on these data, and set the card's bar
# knowing the misses, so expect larger ones elsewhere.

# %%
datasets = {
    "digits": load_digits(return_X_y=True),
    "words": read_embeddings(WORD_VECTORS),
}
if data:
    datasets["yours"] = read_embeddings(data, label, encoding)


def one_subset(dataset, subset, seed):
    x, y = datasets[dataset]
    K = len(patterns[0])
    rows = np.isin(y, np.random.default_rng(seed).permutation(np.unique(y))[:K])
    tables = []
    for counts in patterns:
        found = icl.diagnose(x[rows], y[rows], counts, range(K // 2, K), n_tasks, seed)
        tables.append(found.assign(counts=",".join(map(str, counts))))
    return pd.concat(tables)


subsets = chapter.sweep(one_subset, dataset=datasets, subset=range(n_subsets))


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def dots(panel, names, series):
    """A row for each name. Each series has its own line in the row, so none hides another."""
    for at, (legend, errors) in enumerate(series.items()):
        places = np.arange(len(names)) + 0.27 * (at - (len(series) - 1) / 2)
        panel.hlines(places, *errors.interval(), color=plots.COLORS[at])
        panel.plot(errors.value, places, "os^"[at], color=plots.COLORS[at], label=legend)
    panel.set_yticks(range(len(names)), names)
    panel.set_yticks(np.arange(len(names)) + 0.5, minor=True)
    panel.tick_params(axis="y", which="both", length=0)
    panel.grid(False, axis="y")
    panel.grid(True, axis="y", which="minor")
    panel.set(ylim=(len(names) - 0.5, -0.5), xlabel="error")


columns = ["measured", "predicted", "isotropic"]
cases = pd.DataFrame(
    {"dataset": dataset, "case": f"{rule}\n{counts}"}
    | {k: v for name in columns for k, v in Estimate.mean(own[name]).columns(name).items()}
    for (dataset, rule, counts), own in subsets.groupby(["dataset", "rule", "counts"])
)
figure, grid = plots.panels(len(datasets), height=4.2)
for panel, dataset in zip(grid, datasets, strict=True):
    own = cases[cases.dataset == dataset]
    dots(panel, list(own.case), {name: Estimate.read(own, name) for name in columns})
    panel.set_title(dataset)
figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
chapter.figure(
    figure,
    "predicted-against-measured",
    caption=f"""Measured and predicted errors, by rule and counts. Each point averages {n_subsets}
    subsets, with a 95% interval. The subsets share rows, so it speaks only of these data.""",
    alt="Measured error beside two predictions, for each rule, pattern of counts and data set.",
    data={"means": cases, "subsets": subsets},
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
misses = subsets[["predicted", "isotropic"]].sub(subsets.measured, axis=0).abs()
by_subset = misses.groupby([subsets.dataset, subsets.subset], sort=False).mean()
ours, papers = (
    Estimate.mean(by_subset[column].unstack().loc[list(datasets)], axis=1) for column in misses
)
chapter.claim(
    "covariance-predicts",
    "This book",
    "On real embeddings, each class's centre and covariance predict the error to within 0.05 on average.",
    check=at_most(ours, 0.05, "the mean miss"),
    control=("Definition 1", at_most(papers, 0.05, "the mean miss")),
    evidence=f"Each subset and pattern had {n_tasks:,} prompts.",
)


def by_name(values, spec=".2f"):
    return listed(f"{values[at]:{spec}} on {name}" for at, name in enumerate(datasets))


by_case = misses.groupby([subsets.dataset, subsets.rule, subsets.counts]).mean()
lost = (by_case.isotropic < by_case.predicted).groupby("dataset").sum()[list(datasets)]
chapter.say(
    f"""The mean miss is {by_name(ours, ".3f")}. For Definition 1 it is
    {by_name(papers, ".3f")}. An average is no guarantee: of the figure's {cases.case.nunique()} rows,
    Definition 1 misses by less in {by_name(lost.tolist(), "d")}, and our largest single miss is
    {misses.predicted.max():.2f}."""
)

# %% [markdown]
# In many dimensions, the nearest mean can be the worst rule for a rare class. A mean of few examples
# keeps more noise, and so lies farther from every query.
#
# ## Which assumption breaks?
#
# Definition 1 gives every class the same noise, makes that noise round, and mixes the centres at
# random. We impose these assumptions one on top of another. For the first two, we keep the real
# class means and replace each row's difference from its mean.


# %%
def imposed(dataset, seed):
    x, y = datasets[dataset]
    rng = np.random.default_rng(seed)
    means = pd.DataFrame(x).astype(float).groupby(y).transform("mean").to_numpy()
    noises = {
        "real noise": x - means,
        "shared noise": rng.permutation(x - means),  # dealt out at random
        "round noise": rng.normal(size=x.shape) * (x - means).std(),
    }
    n, errors = 5 * n_tasks, {}
    for step, noise in noises.items():
        noise = noise - pd.DataFrame(noise).groupby(y).transform("mean").to_numpy()
        found = icl.diagnose(means + noise, y, patterns[0], None, n, seed)
        errors[step] = found.errors[0]
    errors["random centres"] = Estimate.frequency(found.isotropic[0] * n, n)
    return [{"step": step, "error": error} for step, error in errors.items()]


ladder = chapter.sweep(imposed, dataset=datasets)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
rungs = Estimate.read(ladder, "error", "dataset", "step")
figure, panel = plots.panels(height=2.4)
dots(panel, list(ladder.step.unique()), {name: rungs[at] for at, name in enumerate(datasets)})
panel.set(xlabel="error of linear attention", xlim=(0, None))
figure.legend(loc="outside upper center", ncols=3)
chapter.figure(
    figure,
    "assumptions",
    caption=f"""From the real data to Definition 1, with counts {patterns[0]} and 95%
    intervals. The last step is simulated from the fitted spectrum.""",
    alt="Error as three assumptions are imposed in turn, for each data set.",
    data=ladder,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.claim(
    "round-noise-flatters",
    "This book",
    "On real embeddings, making the noise round at equal total variance lowers linear attention's error.",
    check=at_least(rungs[:, 0] - rungs[:, 2], 0, "the fall in error"),
    evidence=f"Each point had {5 * n_tasks:,} prompts.",
)
chapter.say(
    f"""Mixing the centres then changes the error by {by_name(rungs[:, 3] - rungs[:, 2], "+.2f")}.
    Here all the classes are centred together. In the first figure each subset was centred alone, which
    sets one singular value to zero, so Definition 1 can predict more errors there."""
)

# %% [markdown]
# A query is confused only by the part of its noise that lies along the difference of two centres.
# In $d$ dimensions, round noise puts one part in $d$ there. A real class may vary along the very
# directions that tell the classes apart, and then much more of its noise gets in the way.
#
# ## Which cure works?
#
# Start from linear attention on raw embeddings, with the most imbalanced counts, and try one cure
# at a time. Averaging means `count_normalized`. Whitening centres the data and evens out their
# covariance. We also ask about the majority class alone, to see what each cure costs it.

# %%
cures = {  # the multiple of the counts, the preprocessing, and the rule's row
    "none": (1, "raw", 0),
    "twice the examples": (2, "raw", 0),
    "averaging": (1, "raw", 1),
    "centring": (1, "centred", 0),
    "whitening": (1, "whitened", 0),
}


def cured(dataset, queries, cure, seed):
    times, how, rule = cures[cure]
    counts, asked = times * np.array(patterns[-1]), None if queries == "all" else 0
    x, y = datasets[dataset]
    found = icl.diagnose(x, y, counts, asked, n_tasks, seed, preprocess=how)
    return {"error": found.errors[rule]}


tried = chapter.sweep(cured, dataset=datasets, queries=["all", "majority"], cure=cures)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
errors = Estimate.read(tried, "error", "dataset", "queries", "cure")
figure, grid = plots.panels(len(datasets), height=2.8)
for at, (panel, dataset) in enumerate(zip(grid, datasets, strict=True)):
    dots(panel, list(cures), {"all classes": errors[at, 0], "the majority": errors[at, 1]})
    panel.set_title(dataset)
figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
chapter.figure(
    figure,
    "cures",
    caption=f"Errors with counts {patterns[-1]} after each cure, with 95% intervals.",
    alt="Error on all classes and on the majority after each cure, for each data set.",
    data=tried,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
gains = [errors[:, 0, before] - errors[:, 0, after] for before in (0, 1) for after in (2, 3)]
chapter.claim(
    "averaging-and-centring",
    "This book",
    "On raw, imbalanced embeddings, averaging and centring each help linear attention more than doubling the examples.",
    check=every(at_least(gain, 0, "the fall in error") for gain in gains),
    evidence=f"Each point had {n_tasks:,} prompts.",
)
chapter.say(
    f"Averaging raises the majority's error by {by_name(errors[:, 1, 2] - errors[:, 1, 0])}."
)

# %% [markdown]
# When embeddings share a large common vector, every $\bar x_k^\top x$ is positive, and multiplying by
# $S_k$ favours the largest class whatever the query. Centring removes that vector, and averaging
# removes that factor. Doubling all the counts leaves their ratios as they were.
#
# ## Exercises
#
# **Exercise 1.** Along the difference of two class means, how many times larger is the variance of real noise than
# that of round noise?


# %% tags=["solution"] jupyter={"source_hidden": true}
def crowding(x, y):
    # The directions come from other rows than the noise, or they would share it.
    first = pd.Series(y).groupby(y).cumcount().to_numpy() % 2 == 0
    means = pd.DataFrame(x[first]).groupby(y[first]).mean().to_numpy()
    rest = pd.DataFrame(x[~first].astype(float))
    noise = (rest - rest.groupby(y[~first]).transform("mean")).to_numpy()
    deltas = means[1:] - means[:-1]
    deltas /= np.linalg.norm(deltas, axis=1, keepdims=True)
    return Estimate.mean((noise @ deltas.T).var(axis=0) / noise.var())


ratios = [crowding(x, y) for x, y in datasets.values()]
chapter.solution(f"It is {by_name(ratios, '.1f')}, with 95% intervals over successive class pairs.")
