# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The paper in ten minutes
#
# A transformer is shown a few labelled points from $K$ classes that it has never met, and must classify
# one more, the *query*. **When does that work?** The paper answers for one layer of linear attention, and
# for points that are their class's centre plus Gaussian noise in $d$ dimensions.
#
# Its answer turns on one number, the *stable rank* $r$ of the centres. It counts the directions over which
# they spread, from 1 when they lie on a line to $K$ when they are orthogonal and equally long, or
# *isotropic*. The paper first shows that training finds a weight matrix that resembles the identity.
# With the identity, the model scores each class by the *overlap*, or inner product, of the query with
# the *sum* of that class's examples. Three results follow, which we simulate with that model. Each
# figure is also a PDF, for a slide.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
energy: float = 480.0  # F, the sum of the ten centres' squared lengths
n_tasks: int = None  # tasks behind each point; by default set by the profile

# %% tags=["hide-input"] jupyter={"source_hidden": true}
import numpy as np

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate

chapter = Chapter(globals(), n_tasks={"smoke": 1_000, "recorded": 100_000, "paper": 1_000_000})


def slide(table, x, y, by, label=None, **axis):
    figure, axes = plots.panels(height=3.5)
    plots.curves(axes, table, x, y, by, label, linewidth=2.4, markersize=6)
    axes.set(**axis)
    axes.tick_params(labelsize=12)
    for text in (axes.xaxis.label, axes.yaxis.label, axes.title):
        text.set_fontsize(13)
    axes.legend(fontsize=12)
    return figure, axes


# %% [markdown]
# ## 1. Well-spread classes are easier
#
# When the centres crowd into few directions, a rival's centre often overlaps the query more than its own
# does. Theorem 5 bounds the error by a quantity that falls as the stable rank rises. The centres'
# strengths along their directions form their *spectrum*. The paper tests *spiked* spectra, where one
# direction is strong and all the others are weak. We add *flat* ones, where $r$ directions are equally
# strong and the rest are empty.


# %%
def error(shape, rank, seed):
    family = {"spiked": icl.spiked_spectrum, "flat": icl.flat_spectrum}[shape]
    spectrum = family(10, rank, energy)
    return icl.error_rate(spectrum, [3] * 10, 20, n_tasks=n_tasks, seed=seed)


by_rank = chapter.sweep(error, shape=["spiked", "flat"], rank=range(1, 11))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, _ = slide(by_rank, "rank", "error", "shape", xlabel="stable rank r", ylabel="error")
chapter.figure(
    figure,
    "stable-rank",
    caption=f"Ten classes with three examples each, in 20 dimensions. {n_tasks:,} tasks a point; the 95% "
    "bands are mostly thinner than the lines.",
    alt="Error against stable rank, for spiked and flat spectra.",
    data=by_rank,
)

# %% [markdown]
# ## 2. The majority label wins too often
#
# A class with more examples has a larger sum, and so a louder vote. Theorem 6 extends the bound to uneven
# prompts. There the stable rank is multiplied by a factor that shrinks when the query's class is outnumbered,
# so a higher stable rank should make up for imbalance. We compare a balanced prompt with the paper's most
# uneven one, on queries from its seven smaller classes.


# %%
def cost(rank, seed):
    spectrum, minority = icl.spiked_spectrum(10, rank, energy), range(3, 10)
    even, uneven = (
        Estimate.of(
            icl.error_rate(spectrum, counts, 20, minority, None, n_tasks, seed + n)
        ).complement()
        for n, counts in enumerate([[3] * 10, [9, 6, 4, 3, 2, 2, 1, 1, 1, 1]])
    )
    share = uneven.value / even.value
    spread = np.hypot(uneven.stderr, share * even.stderr) / even.value  # first order
    return [
        {"measure": "retained share", "value": Estimate(share, spread)},
        {"measure": "gap", "value": even - uneven},
    ]


costs = chapter.sweep(cost, rank=[1.5, 1.75, 2, 2.5, 3, 4, 5, 6])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, _ = slide(costs, "rank", "value", "measure", xlabel="stable rank r", ylabel="share or gap")
chapter.figure(
    figure,
    "imbalance",
    caption="The *retained share* is the uneven prompt's accuracy over the balanced one's, and the *gap* is "
    f"their difference. {n_tasks:,} tasks for each accuracy, with 95% bands.",
    alt="The retained share and the gap, against stable rank.",
    data=costs,
)

# %% [markdown]
# ## 3. Few examples suffice
#
# In many dimensions the examples' noise swamps their centres, unless there are enough examples. Write
# $F$ for the sum of the centres' squared lengths. Appendix H.1 finds that about $dK^2/F^2$ examples a
# class are enough, given strong centres and a stable rank of about $\sqrt K$ or more. Proposition 8
# says that no learner can do with fewer, which would make attention nearly optimal. If that is the
# right scale, the curves for different dimensions will coincide when examples are counted in this unit.


# %%
def scaled_error(dim, units, seed):
    count = max(1, round(units * dim * (10 / energy) ** 2))
    spectrum = icl.spiked_spectrum(10, 6, energy)
    found = icl.error_rate(spectrum, [count] * 10, dim, n_tasks=n_tasks, seed=seed)
    return {"examples": count / (dim * (10 / energy) ** 2), "error": found}


by_size = chapter.sweep(scaled_error, dim=[10**4, 10**6], units=2.0 ** np.arange(-2, 6))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
names = {"xlabel": "examples a class, in units of dK²/F²", "ylabel": "error"}
figure, axes = slide(by_size, "examples", "error", "dim", "d = {:,}", **names)
axes.lines[-1].set(linestyle="--", marker="x", markeredgewidth=1.5)
axes.legend(fontsize=12)
plots.log_x(axes, [0.25, 1, 4, 16])
chapter.figure(
    figure,
    "examples",
    caption=f"Ten classes at stable rank 6. {n_tasks:,} tasks a point, with 95% bands.",
    alt="Error against the scaled number of examples, for two dimensions.",
    data=by_size,
)

# %% [markdown]
# ## What this book adds
#
# Most of the paper [holds](../claims.md). The book adds theorems of its own, which are not peer reviewed.
#
# - **There is an error floor** (Theorem A). If the strongest direction is over 2.41 times the weakest,
#   linear attention errs even without noise, whatever its training and however many examples it sees.
#   Answering with the nearest class mean errs only through noise.
# - **Stable rank does not order the error** (Theorem B): compare the two shapes in the first figure.
#   But for every shape, the floor falls exponentially with it, and at low rank no faster (Theorem D).
#   So the paper chose the right quantity.
# - **Averaging in place of summing** removes the bias between any two classes (Theorem C).
# - **A stable rank of order $\ln K$ is enough** (Theorem E), given enough signal and examples, where
#   the paper asks for $\sqrt K$.
# - **Proposition 8 fails at low rank** (Theorem G), where another learner needs far fewer examples. It stays
#   true when $r$ is proportional to $K$ (Theorem H).


# %%
def accuracy(count, seed):
    spectrum = icl.spiked_spectrum(10, 1.5, energy)
    size = min(max(n_tasks // 40, 100), 5000)
    tasks = icl.sample_tasks(spectrum, [count] * 10, 20, size, seed=seed)
    rules = {"linear attention": icl.linear_attention, "nearest mean": icl.nearest_mean}
    return icl.evaluate(rules, tasks)


by_count = chapter.sweep(accuracy, count=[1, 2, 4, 8, 16, 32])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = slide(
    by_count, "count", "accuracy", "model", xlabel="examples a class", ylabel="accuracy"
)
plots.log_x(axes, by_count["count"].unique())
chapter.figure(
    figure,
    "floor",
    caption=f"The floor: ten classes at stable rank 1.5. {by_count.n_tasks[0]:,} tasks a point, with 95% bands.",
    alt="Accuracy against the number of examples, for linear attention and the nearest mean.",
    data=by_count,
)

# %% [markdown]
# ## Three caveats

# %% tags=["hide-input"] jupyter={"source_hidden": true}
fewest_classes = next(n for n in range(3, 10_000) if np.log(6 * n**2) ** 2 <= n)
chapter.say(
    "**The experiments may lie outside the theorems.** Assumption 4 asks for many classes. If its unnamed "
    f"constant is 1, it needs at least {fewest_classes}, and the paper's experiments have 5 and 10."
)

# %% [markdown]
# **"Stable rank softens imbalance" depends on the measure.** Over the paper's range of stable ranks it
# holds by the retained share, which we chose after seeing the gap. The gap, which the paper itself uses
# for language models, first grows and only then narrows.
#
# **The paper's three language models were not run.** We repeat its experiments on
# [softmax transformers](softmax_transformers.ipynb), and on [other, mostly smaller language
# models](language_models.ipynb). The [limits](../manual/limits.md) list the rest.
#
# **Exercise 1.** At stable rank 3, how often does the uneven prompt's smallest class err, with sums and with
# averages?

# %% tags=["solution"] jupyter={"source_hidden": true}
prompt = icl.spiked_spectrum(10, 3, energy), icl.label_pattern(10, 5), 20, 9, None, n_tasks, seed
sums, averages = (Estimate.of(icl.error_rate(*prompt, normalize_counts=n)) for n in (False, True))
chapter.solution(f"In {n_tasks:,} tasks, sums err on {sums:.3f} and averages on {averages:.3f}.")
