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
# In the paper's tasks, each class is a [centre](../glossary.md#term-centre) plus Gaussian noise. The centres
# point in random directions, and the noise is *round*: equally strong in every direction. An *embedding*, the
# vector that stands for a real image or word, obeys neither rule. **How much of the theory carries over?**
#
# On the two data sets here, the paper's tasks give a fair first estimate of how often attention names the wrong
# class. A close estimate also needs the shape of each class's noise.
# As in the paper, a class with many examples takes answers from the others.
# Averaging each class's examples undoes part of that harm, and so does subtracting the mean of the data.
#
# The paper claims nothing about such data, so the claims on this page are the book's own. To add
# [your embeddings](../manual/own-embeddings.md#in-the-book) to every figure, set the parameter `data` to their file.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda; this chapter needs only the CPU
seed: int = 0
data: str = None  # your own .npz file, or table with a label column
label: str = None  # the name of its labels, if that is not a usual one
encoding: str = None  # its encoding, if that is not Unicode
copies: str = None  # keep or drop, if many of its rows repeat
patterns: list[list[int]] = None  # counts, largest first; the last is most imbalanced
n_subsets: int = None  # subsets of each data set's classes; set by the profile
n_tasks: int = None  # prompts for each subset and pattern; set by the profile

# %% tags=["hide-input"] jupyter={"source_hidden": true}
import warnings

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.preprocessing import normalize

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, listed, plots
from isotropy_icl.diagnosis import WORD_VECTORS, read_embeddings
from isotropy_icl.stats import Estimate, at_least, at_most

warnings.filterwarnings("ignore", "There is no prediction")  # the page says so once

usual = [icl.label_pattern(5, number) for number in (1, 3, 5)]
chapter = Chapter(
    globals(),
    patterns=dict.fromkeys(["smoke", "recorded", "paper"], usual),
    n_subsets={"smoke": 3, "recorded": 40, "paper": 500},
    n_tasks={"smoke": 100, "recorded": 600, "paper": 10_000},
)

# %% [markdown]
# ## Can the error be predicted?
#
# We use two data sets. *Digits* are E. Alpaydin's 8 × 8 images of handwriting, from the UCI
# repository. *Words* come from 13 classes of the dictionary WordNet ([Miller, 1995](../related-work.md#miller1995wordnet)), such as
# animals and plants. The sentence encoder `all-MiniLM-L6-v2` has turned each word into 384 numbers.

# %%
datasets = {
    "digits": load_digits(return_X_y=True),
    "words": read_embeddings(WORD_VECTORS),
}
if data:
    datasets["yours"] = read_embeddings(data, label, encoding)

# %% [markdown]
# A [prompt](../glossary.md#term-prompt) holds a few labelled examples of each class. Its *counts* say how many:
# 7, 3, 2, 2, 1 means seven examples of one class, three of another, and so on. A rule must then name the class of
# a new vector $x$, the [query](../glossary.md#term-query). Write $\bar x_k$ for the mean of the $S_k$
# examples of class $k$. Each of our three rules picks the class with the largest score:
#
# | rule | score | in words |
# |---|---|---|
# | `linear_attention` | $S_k\, \bar x_k^\top x$ | the paper's [linear attention](../glossary.md#term-linear-attention), with no trained weights: it adds up the query's [overlaps](../glossary.md#term-overlap) (dot products) with the examples |
# | `count_normalized` | $\bar x_k^\top x$ | the same, but it averages the overlaps |
# | `nearest_mean` | $-\lVert \bar x_k - x \rVert^2$ | the class whose mean is closest |
#
# Each image or word is one *row* of its data set. The book's function `icl.diagnose` splits each class's rows
# into two halves: one to predict the error, and one to measure it. It *centres* all rows, by subtracting the mean
# of the predicting half. Then it makes two predictions:
#
# - The one named `isotropic` is the error on the paper's tasks (its Definition 1). It uses only the overall size
#   of the noise, and the [spectrum](../glossary.md#term-spectrum) of the centres. The spectrum says how far they
#   spread along each of their main directions.
# - The one named `predicted` uses far more. It keeps each centre where it is, and gives each class Gaussian noise
#   with that class's own covariance.
#
# We try both on random subsets of the classes, with queries from the rarer classes of the prompt. A prediction's
# *miss* is its distance from the measured error.

# %%
K = len(patterns[0])
rarer = range(K // 2, K)  # the places in the counts that queries come from


def some_classes(dataset, subset):
    """The rows of K classes, chosen at random."""
    x, y = datasets[dataset]
    rng = np.random.default_rng(chapter.seed(f"{dataset} {subset}"))
    chosen = rng.permutation(np.unique(y))[:K]
    rows = np.isin(y, chosen)
    return x[rows], y[rows]


def with_twice_the_noise(spectrum, counts, dim, seed):
    """A wrong prediction for the two attention rules, to show that a test can fail."""
    task = {"query_class": rarer, "n_tasks": n_tasks, "seed": seed, "noise": 2}
    summing = icl.error_rate(spectrum, counts, dim, **task)
    averaging = icl.error_rate(spectrum, counts, dim, **task, normalize_counts=True)
    return {"linear_attention": summing.value, "count_normalized": averaging.value}


def one_subset(dataset, subset, seed):
    x, y = some_classes(dataset, subset)
    dim = max(x.shape[1], K)  # the paper's tasks need a dimension for each class

    tables = []
    for counts in patterns:
        found = icl.diagnose(x, y, counts, rarer, n_tasks, seed, copies=copies)
        wrong = with_twice_the_noise(found.spectrum, counts, dim, seed)
        tables.append(found.assign(counts=str(counts), too_noisy=found.rule.map(wrong)))
    return pd.concat(tables)


subsets = chapter.sweep(one_subset, dataset=datasets, subset=range(n_subsets))


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def dots(panel, names, series):
    """A row for each name. Each series has its own line in the row, so none hides another."""
    rows = np.arange(len(names))
    middle = (len(series) - 1) / 2
    for at, (legend, errors) in enumerate(series.items()):
        heights = rows + 0.27 * (at - middle)
        color = plots.COLORS[at]
        panel.hlines(heights, *errors.interval(), color=color)
        panel.plot(errors.value, heights, "os^"[at], color=color, label=legend)

    panel.set_yticks(rows, names)
    panel.set_yticks(rows + 0.5, minor=True)
    panel.tick_params(axis="y", which="both", length=0)
    panel.grid(False, axis="y")
    panel.grid(True, axis="y", which="minor")
    panel.set_ylim(len(names) - 0.5, -0.5)
    panel.set_xlabel("error")


def legend_above(figure, panel):
    handles, names = panel.get_legend_handles_labels()
    figure.legend(handles, names, loc="outside upper center", ncols=3)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
columns = ["measured", "predicted", "isotropic"]
means = []
for (dataset, rule, counts), own in subsets.groupby(["dataset", "rule", "counts"]):
    row = {"dataset": dataset, "case": f"{rule}\n{counts}"}
    for column in columns:
        row |= Estimate.mean(own[column]).columns(column)
    means.append(row)
means = pd.DataFrame(means)

figure, grid = plots.panels(len(datasets), height=4.2)
for panel, dataset in zip(grid, datasets, strict=True):
    own = means[means.dataset == dataset]
    series = {column: Estimate.read(own, column) for column in columns}
    dots(panel, list(own.case), series)
    panel.set_title(dataset)
legend_above(figure, grid[0])
chapter.figure(
    figure,
    "predicted-against-measured",
    caption=f"""Measured and predicted errors, for each rule and each list of counts. Squares use
    each class's covariance, and triangles use the paper's tasks. Each point averages
    {n_subsets} subsets of the classes, with a 95% interval. The subsets share rows, so the interval
    speaks only of these data sets.""",
    alt="Measured error beside two predictions, for each rule, pattern of counts and data set.",
    data={"means": means, "subsets": subsets},
)

# %% [markdown]
# Would the centres alone do as well, without the covariances? To see that, we keep the real class means, and
# replace the noise around them by round noise of the same total variance. We measure the errors on those rows,
# and treat them as one more prediction.


# %%
def class_means(x, y):
    """For each row, the mean of its class."""
    by_class = pd.DataFrame(x, dtype=float).groupby(y)
    return by_class.transform("mean").to_numpy()


def with_noise(x, y, noise):
    """The real class means, with other noise around them."""
    return class_means(x, y) + noise - class_means(noise, y)


def round_noise(x, y, rng):
    size = np.std(x - class_means(x, y))
    return rng.normal(scale=size, size=x.shape)


def without_covariance(dataset, subset, seed):
    x, y = some_classes(dataset, subset)
    x = with_noise(x, y, round_noise(x, y, np.random.default_rng(seed)))

    tables = []
    for counts in patterns:
        found = icl.diagnose(x, y, counts, rarer, n_tasks, seed)
        found = found.assign(counts=str(counts), centres_only=found.measured)
        tables.append(found[["rule", "counts", "centres_only"]])
    return pd.concat(tables)


n_rounded = max(n_subsets // 4, 2)
rounded = chapter.sweep(without_covariance, dataset=datasets, subset=range(n_rounded))


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def mean_miss(table, prediction):
    """For each data set. The subsets are the independent samples."""
    table = table.dropna(subset=prediction)  # too few rows get no prediction
    table = table.assign(miss=abs(table[prediction] - table.measured))
    found = {}
    for dataset, own in table.groupby("dataset", sort=False):
        found[dataset] = Estimate.mean(own.groupby("subset").miss.mean())
    return found


def by_name(values, spec=".2f"):
    return listed(f"{value:{spec}} on {name}" for name, value in values.items())


def within(bar, misses, names):
    return {name: at_most(misses[name], bar, "the mean miss") for name in names}


# %% tags=["hide-input"] jupyter={"source_hidden": true}
predicted_miss = mean_miss(subsets, "predicted")
centres_miss = mean_miss(subsets.merge(rounded), "centres_only")
largest_miss = abs(subsets.predicted - subsets.measured).max()
chapter.say(
    f"""**On digits and words, the error can be predicted.**
    With each class's covariance, the mean miss is
    {by_name(predicted_miss, ".3f")}; the brackets hold 95% intervals. With the same centres and
    round noise, it is {by_name(centres_miss, ".3f")}. An average is no guarantee: the largest
    single miss with the covariances is {largest_miss:.2f}."""
)
unpredicted = subsets.dataset[subsets.predicted.isna()].unique()
if len(unpredicted):
    chapter.say(
        f"""On {listed(unpredicted)}, some subsets had too few rows to tell the centres from noise.
        They got no prediction, and the cards leave them out."""
    )
chapter.claim(
    "covariance-predicts",
    "This book",
    "On real embeddings, each class's centre and covariance predict the error to within 0.05 on average.",
    check=within(0.05, predicted_miss, predicted_miss),
    control=("round noise around the same centres", within(0.05, centres_miss, predicted_miss)),
    evidence=f"""{n_subsets} subsets ({n_rounded} for the control), each with {n_tasks:,} prompts
    for every list of counts.""",
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
attention = subsets[subsets.rule != "nearest_mean"]
isotropic_miss = mean_miss(attention, "isotropic")
noisy_miss = mean_miss(attention, "too_noisy")
chapter.say(
    f"""The paper's tasks were never meant as a model of real data, yet they give a fair first
    estimate. From the spectrum alone, the mean miss for `linear_attention` and `count_normalized`
    is {by_name(isotropic_miss, ".3f")}. Some of that is luck: the estimate has two faults that
    partly cancel, as the next section shows."""
)
chapter.claim(
    "spectrum-gives-an-estimate",
    "This book",
    "On real embeddings, Definition 1 with the centres' spectrum predicts attention's error to within 0.1 on average.",
    check=within(0.1, isotropic_miss, isotropic_miss),
    control=("Definition 1 with twice the noise", within(0.1, noisy_miss, isotropic_miss)),
    evidence=f"The same {n_subsets} subsets and the same prompts.",
)

# %% [markdown]
# Expect larger misses on other data. We chose `predicted` from about ten candidate formulas, partly on these
# data. We also set the limits in the two claims above, 0.05 and 0.1, after seeing the misses.
#
# The figure above also shows that the [nearest mean](../glossary.md#term-nearest-mean) can be the worst rule for a
# rare class. A mean of few examples keeps more of their noise. In many dimensions, that noise puts the rare
# class's mean far from every query.
#
# ## Which assumption matters most?
#
# The paper's tasks (its Definition 1) make three assumptions:
#
# 1. *Shared noise:* every class has the same kind of noise.
# 2. *Round noise:* that noise is equally strong in every direction.
# 3. *Mixed centres:* each task draws new centres, by mixing the old ones at random. Their
#    lengths and angles change, and only their spectrum stays fixed.
#
# We impose them on the real data, one on top of another, and watch the error of linear attention. Every class
# has equally many examples.
#
# As a [control](../glossary.md#term-control), we also reshape the noise the other way. It keeps its total variance,
# but all of it now lies in the directions along which the classes differ.


# %%
def noise_along_centres(x, y, rng):
    """Random mixtures of the class means, as long on average as the real noise."""
    centres = np.unique(class_means(x, y), axis=0)
    weights = rng.normal(size=(len(x), len(centres)))
    noise = weights @ (centres - centres.mean(axis=0))
    return noise * np.std(x - class_means(x, y)) / np.std(noise)


n_prompts = 6 * n_tasks


def imposed(dataset, seed):
    x, y = datasets[dataset]
    rng = np.random.default_rng(seed)
    real_noise = x - class_means(x, y)
    noises = {
        "control": noise_along_centres(x, y, rng),
        "real noise": real_noise,
        "shared noise": rng.permutation(real_noise),  # dealt out to the rows at random
        "round noise": round_noise(x, y, rng),
    }

    steps = []
    for step, noise in noises.items():
        rows = with_noise(x, y, noise)
        found = icl.diagnose(rows, y, patterns[0], None, n_prompts, seed, copies=copies)
        steps.append({"step": step, "error": found.errors[0]})

    # The last assumption needs a simulation: `isotropic`, on the rows with round noise.
    mixed = Estimate.frequency(found.isotropic[0] * n_prompts, n_prompts)
    return [*steps, {"step": "mixed centres", "error": mixed}]


ladder = chapter.sweep(imposed, dataset=datasets)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
shown = ladder[ladder.step != "control"]
series = {name: Estimate.read(shown, "error", dataset=name) for name in datasets}

figure, panel = plots.panels(height=2.4)
dots(panel, list(shown.step.unique()), series)
panel.set(xlabel="error of linear attention", xlim=(0, None))
legend_above(figure, panel)
chapter.figure(
    figure,
    "assumptions",
    caption=f"""From the real data (top) to Definition 1 (bottom), one assumption at a time. The
    counts are {patterns[0]}, and the bars are 95% intervals.""",
    alt="Error as three assumptions are imposed in turn, for each data set.",
    data=ladder,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def falls_between(before, after):
    """How much lower the error is at a later step, for each data set."""
    found = {}
    for name in datasets:
        first = Estimate.read(ladder, "error", dataset=name, step=before)
        second = Estimate.read(ladder, "error", dataset=name, step=after)
        fall = first - second
        if np.isfinite(fall.value):  # too few rows get no simulation
            found[name] = fall
    return found


def lowers(falls):
    return {name: at_least(fall, 0, "the fall in error") for name, fall in falls.items()}


by_rounding = falls_between("real noise", "round noise")
by_sharing = falls_between("real noise", "shared noise")
by_mixing = falls_between("mixed centres", "round noise")
chapter.say(
    f"""**On digits and words, the assumptions about the noise matter most. They make the task
    easier.** Shared and round noise together lower the error by {by_name(by_rounding)}. Shared
    noise alone lowers it by {by_name(by_sharing)}. Mixing the centres at the end changes the
    error by {by_name(by_mixing, "+.2f")}."""
)
chapter.claim(
    "round-noise-flatters",
    "This book",
    "On real embeddings, making the noise round at equal total variance lowers linear attention's error.",
    check=lowers(by_rounding),
    control=("noise that lies along the centres", lowers(falls_between("real noise", "control"))),
    evidence=f"Each error comes from {n_prompts:,} prompts.",
)

# %% [markdown]
# Why is round noise easier? A query is confused between two classes only by its noise along the line between
# their centres. In $d$ dimensions, round noise has just $1/d$ of its variance there. A real class often varies along
# the very directions that tell the classes apart, so much more of its noise gets in the way.
#
# So round noise makes the prediction `isotropic` too low. Why was it close in the first figure? There a second
# fault pushed it up. We centred each subset of classes by itself, so its centres added up to zero and spanned one
# direction fewer. That loss raises the error on the paper's tasks. In this section we centre all the
# classes together, so that fault is much smaller.
#
# ## Which cure works?
#
# With [imbalanced](../glossary.md#term-imbalance) counts, linear attention favours the *majority*, the class with
# the most examples. We take our most imbalanced counts, leave the embeddings uncentred, and try one cure at a time:
#
# - *twice the examples* doubles every count;
# - *averaging* uses the rule `count_normalized`;
# - *centring* subtracts the mean of all classes;
# - *whitening* centres the data, and then stretches them to vary about equally in every direction;
# - *unit length* scales every vector to length 1. That is a common habit, and it serves as our control.
#
# We measure the error on queries from all classes, and on the majority's queries alone.

# %%
cures = {  # each with its preprocessing
    "none": "raw",
    "twice the examples": "raw",
    "averaging": "raw",
    "centring": "centred",
    "whitening": "whitened",
    "unit length": "raw",
}
query_classes = {"all classes": None, "the majority": 0}


def cured(dataset, queries, cure, seed):
    x, y = datasets[dataset]
    counts = np.array(patterns[-1])
    if cure == "twice the examples":
        counts = 2 * counts
    if cure == "unit length":
        x = normalize(x)
    rule = "count_normalized" if cure == "averaging" else "linear_attention"

    asked = query_classes[queries]
    n = n_prompts if asked is None else n_tasks  # the card below judges all classes
    options = {"preprocess": cures[cure], "copies": copies}
    found = icl.diagnose(x, y, counts, asked, n, seed, **options)
    return {"error": found.errors[list(found.rule).index(rule)]}


tried = chapter.sweep(cured, dataset=datasets, queries=query_classes, cure=cures)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def error_after(cure, dataset, queries="all classes"):
    return Estimate.read(tried, "error", dataset=dataset, queries=queries, cure=cure)


figure, grid = plots.panels(len(datasets), height=3)
for panel, dataset in zip(grid, datasets, strict=True):
    own = tried[tried.dataset == dataset]
    series = {queries: Estimate.read(own, "error", queries=queries) for queries in query_classes}
    dots(panel, list(cures), series)
    panel.set_title(dataset)
legend_above(figure, grid[0])
chapter.figure(
    figure,
    "cures",
    caption=f"""Errors after each cure, with counts {patterns[-1]} and 95% intervals. With no cure,
    the majority is almost never missed, because it is the answer to almost every query.""",
    alt="Error on all classes and on the majority after each cure, for each data set.",
    data=tried,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def errors_after(cure):
    values = {dataset: float(error_after(cure, dataset).value) for dataset in datasets}
    return by_name(values)


def beats_doubling(cure, dataset):
    gain = error_after("twice the examples", dataset) - error_after(cure, dataset)
    return at_least(gain, 0.08, "the error saved")


checks = {}
controls = {}
cost = {}
for dataset in datasets:
    for cure in ["averaging", "centring"]:
        checks[f"{cure}, on {dataset}"] = beats_doubling(cure, dataset)
        controls[f"{cure}, on {dataset}"] = beats_doubling("unit length", dataset)
    before = error_after("none", dataset, "the majority")
    cost[dataset] = error_after("averaging", dataset, "the majority") - before

chapter.say(
    f"""**On digits and words, averaging and centring both work, and more examples do not.**
    With no cure, the error is
    {errors_after("none")}. Twice the examples leave it at {errors_after("twice the examples")}.
    Averaging brings it to {errors_after("averaging")}, and centring to {errors_after("centring")}.
    Whitening brings it to {errors_after("whitening")}. The majority pays for a cure:
    averaging raises its error by {by_name(cost)}."""
)
chapter.claim(
    "averaging-and-centring",
    "This book",
    "On raw, imbalanced embeddings, averaging and centring each leave linear attention's error at least 0.08 lower than doubling the examples does.",
    check=checks,
    control=("scaling to unit length", controls),
    evidence=f"Each error comes from {n_prompts:,} prompts.",
)

# %% [markdown]
# Why do these cures work? The mean of real embeddings is far from zero, so almost every overlap $\bar x_k^\top x$ is
# positive. Multiplying by the count $S_k$ then favours the majority, whatever the query. Centring removes that mean,
# and averaging removes the factor $S_k$. Doubling all the counts leaves their ratios as they were.
#
# ## Exercises
#
# **Exercise 1.** Take the line between two class means. How many times more variance does real noise have along
# that line than round noise would?


# %% tags=["solution"] jupyter={"source_hidden": true}
def crowding(x, y):
    # The lines come from other rows than the noise, or they would share it.
    place_in_class = pd.Series(y).groupby(y).cumcount().to_numpy()
    even = place_in_class % 2 == 0

    centres = pd.DataFrame(x[even]).groupby(y[even]).mean().to_numpy()
    lines = normalize(np.diff(centres, axis=0))  # from each class to the next
    noise = x[~even] - class_means(x[~even], y[~even])

    along_lines = np.var(noise @ lines.T, axis=0)
    return Estimate.mean(along_lines / noise.var())


ratios = {name: crowding(x, y) for name, (x, y) in datasets.items()}
chapter.solution(
    f"The factor is {by_name(ratios, '.1f')}. The 95% intervals are over the pairs of classes."
)
