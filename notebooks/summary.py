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
# Show a transformer a few labelled examples, and it can classify a new one, with no change to its
# weights. That is called [in-context learning](../glossary.md#term-in-context-learning). The examples
# form the *prompt*, and the new one is the *query*.
#
# The paper *Transformers Can Learn Multiclass Classification In-Context: Isotropy Governs
# Generalization* asks when this works. Its answer is: when the classes are spread evenly over many
# directions. This book tests that answer by running code. It is independent of the paper's authors.
#
# ## What did the book find?
#
# - **The paper's main theorems hold.** Well-spread classes are easier, and the label with the most
#   examples wins too often (sections 1 to 3).
# - **The number of examples that the best learner needs follows another measure of spread,** the
#   participation ratio (section 4).
# - **Crowded classes defeat attention even where the task is easy.** A simple rule is almost always
#   right where attention is wrong a third of the time (section 5).
# - **In small language models, only part of the prediction shows.** Well-spread classes of real words are
#   a little easier. That is still so with an imbalanced prompt, in three of our four models. But we
#   find no sign that such classes lose less accuracy to the imbalance (section 6).
#
# Each section gives a verdict, which links to the test behind it. The code of this page is folded, and
# each figure is also a PDF, for a slide.
#
# ## What is the setting?
#
# There are $K$ classes. Each has a [centre](../glossary.md#term-centre) in $d$ dimensions, and every
# example is its class's centre plus random noise. Each new task has new centres.
#
# The paper's theorems are about one simplified layer, [linear attention](../glossary.md#term-linear-attention).
# Once it is trained, it does nearly this: it adds up each class's examples, and answers with the class whose
# sum has the largest dot product with the query. That is the model that we simulate here.
#
# The spread of the centres is measured by their [stable rank](../glossary.md#term-stable-rank), $r$. It is 1
# when all centres lie on one line. It is $K$ when they are equally long and at right angles, or *isotropic*.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
energy: float = 480.0  # F, the sum of the ten centres' squared lengths
n_tasks: int = None  # tasks behind each point; by default set by the profile

# %% tags=["hide-input"] jupyter={"source_hidden": true}
import numpy as np
import pandas as pd
from scipy.optimize import brentq

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.experiments import load_results
from isotropy_icl.experiments.llm import short_names
from isotropy_icl.experiments.paired import PAPER_SLOPES, differences
from isotropy_icl.stats import Estimate

chapter = Chapter(globals(), n_tasks={"smoke": 1_000, "recorded": 100_000, "paper": 1_000_000})

# The paper's own test.
N_CLASSES = 10
DIM = 20
BALANCED = [3] * N_CLASSES


def slide(table, x, y, by, label=None, **axis):
    """Curves that can be read from the back of a room."""
    figure, axes = plots.panels(height=3.5)
    plots.curves(axes, table, x, y, by, label, linewidth=2.4, markersize=6)
    axes.set(**axis)
    axes.tick_params(labelsize=12)
    for text in (axes.xaxis.label, axes.yaxis.label):
        text.set_fontsize(13)
    axes.legend(fontsize=11)
    return figure, axes


# %% [markdown]
# ## 1. Well-spread classes are easier
#
# **Verdict: [holds](theorem_5.ipynb#claim-stable-rank-helps).** When the centres crowd into few directions,
# a wrong class's sum often points more nearly at the query than the right class's does. The paper's
# Theorem 5 proves an upper limit on the error, and that limit falls as the stable rank rises.
#
# Centres with the same stable rank can still differ in shape. The paper tests *spiked* ones, where one
# direction is strong and all the others are weak. We add *flat* ones, where $r$ directions are equally strong
# and the rest are empty.


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def error(shape, rank, seed):
    make = {"spiked": icl.spiked_spectrum, "flat": icl.flat_spectrum}[shape]
    spectrum = make(N_CLASSES, rank, energy)
    return icl.error_rate(spectrum, BALANCED, DIM, n_tasks=n_tasks, seed=seed)


by_rank = chapter.sweep(error, shape=["spiked", "flat"], rank=range(1, N_CLASSES + 1))

errors = by_rank.set_index(["shape", "rank"])["error"]
chapter.say(
    f"The figure shows the error falling for both shapes. With spiked centres it is "
    f"{errors['spiked', 1]:.0%} at stable rank 1, and {errors['spiked', 3]:.1%} at stable rank 3. "
    f"But the stable rank is not all that matters: at stable rank 3, flat centres still give "
    f"{errors['flat', 3]:.0%}."
)
figure, _ = slide(by_rank, "rank", "error", "shape", xlabel="stable rank r", ylabel="error")
chapter.figure(
    figure,
    "stable-rank",
    caption=f"Ten classes with three examples each, in 20 dimensions. Each point has {n_tasks:,} "
    "tasks, and the 95% bands are mostly thinner than the lines.",
    alt="Error against stable rank, for spiked and flat spectra.",
    data=by_rank,
)

# %% [markdown]
# ## 2. The majority label wins too often
#
# **Verdict: [holds](theorem_6.ipynb#claim-majority-collects).** A class with more examples has a larger sum,
# and so a louder vote. The paper's Theorem 6 extends its limit on the error to such imbalanced prompts. We
# take the paper's most imbalanced prompt, whose ten classes have from nine examples down to one.


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def class_accuracy(queries, rank, seed):
    spectrum = icl.spiked_spectrum(N_CLASSES, rank, energy)
    imbalanced = icl.label_pattern(N_CLASSES, 5)
    counts, query_class = {
        "class with 9 examples": (imbalanced, 0),
        "any class, balanced prompt": (BALANCED, 0),
        "class with 1 example": (imbalanced, N_CLASSES - 1),
    }[queries]
    wrong = icl.error_rate(spectrum, counts, DIM, query_class, n_tasks=n_tasks, seed=seed)
    return wrong.complement()


QUERIES = ["class with 9 examples", "any class, balanced prompt", "class with 1 example"]
by_class = chapter.sweep(class_accuracy, queries=QUERIES, rank=[1.5, 1.75, 2, 2.5, 3, 4, 5, 6])

at_three = by_class[by_class["rank"] == 3]["class_accuracy"].tolist()
chapter.say(
    f"At stable rank 3, a query from the largest class is answered rightly {at_three[0]:.0%} of the "
    f"time. For a class with one example, it is {at_three[2]:.0%}. With a balanced prompt, that same "
    f"class would get {at_three[1]:.0%}."
)
labels = {"xlabel": "stable rank r", "ylabel": "accuracy", "ylim": (0, 1.03)}
figure, _ = slide(by_class, "rank", "class_accuracy", "queries", **labels)
chapter.figure(
    figure,
    "imbalance",
    caption=f"Accuracy by the class of the query. Each point has {n_tasks:,} tasks, with a 95% band.",
    alt="Accuracy against stable rank for the largest class, the smallest, and a balanced prompt.",
    data=by_class,
)

# %% [markdown]
# The paper adds that a higher stable rank protects the small classes. **That depends on the measure.** The
# small classes keep a growing *share* of their balanced accuracy, so by that measure it
# [holds](theorem_6.ipynb#claim-robustness). But the *gap* between the two accuracies, which the paper itself
# uses for language models, first grows and only then narrows.
#
# The bias has a simple cure. If attention *averaged* each class's examples in place of adding them up, it would
# have no bias between any two classes. That is this book's Theorem C, and it
# [holds](theorem_6.ipynb#claim-averaging).
#
# ## 3. Few examples suffice
#
# **Verdict: [holds with a correction](sample_complexity.ipynb#claim-near-optimal).** In many dimensions, the
# noise in a few examples swamps their centres. Write $F$ for the sum of the centres' squared lengths. The paper
# finds that the number of examples that each class needs grows like $dK^2/F^2$. If that is the right scale, then
# tasks of very different dimension have the same error when we count their examples in that unit.


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def scaled_error(dim, units, seed):
    scale = dim * (N_CLASSES / energy) ** 2
    count = max(1, round(units * scale))
    spectrum = icl.spiked_spectrum(N_CLASSES, 6, energy)
    wrong = icl.error_rate(spectrum, [count] * N_CLASSES, dim, n_tasks=n_tasks, seed=seed)
    return {"examples": count / scale, "error": wrong}


by_size = chapter.sweep(scaled_error, dim=[10**4, 10**6], units=2.0 ** np.arange(-2, 6))

at_units = by_size.groupby("units")["error"]
apart = (at_units.max() - at_units.min()).max()
chapter.say(
    f"The figure's two curves, for ten thousand dimensions and a million, never differ by more than "
    f"{apart:.2f}. The unit is a scale, and not a number that is enough: the error is "
    f"{at_units.mean()[1]:.0%} at one unit, and {at_units.mean()[16]:.0%} at sixteen."
)
labels = {"xlabel": "examples a class, in units of dK²/F²", "ylabel": "error"}
figure, axes = slide(by_size, "examples", "error", "dim", "d = {:,}", **labels)
axes.lines[-1].set(linestyle="--", marker="x", markeredgewidth=1.5)
axes.legend(fontsize=11)
plots.log_x(axes, [0.25, 1, 4, 16])
chapter.figure(
    figure,
    "examples",
    caption=f"Ten classes at stable rank 6. Each point has {n_tasks:,} tasks, with a 95% band.",
    alt="Error against the scaled number of examples, for two dimensions.",
    data=by_size,
)

# %% [markdown]
# The correction is about the paper's further claim that no learner could do better. First, two terms. A
# *spectrum* is the shape of the centres, such as spiked or flat. A learner *pools* the classes if it finds the
# centres' few directions from all the classes' examples together.
#
# Proposition 8 says that every learner needs of the order of dK²/F² examples a class. In high dimension
# that is true on the paper's own spiked spectra with a stable rank of at least √K, and there linear attention
# is nearly optimal, as the paper says. It is not true of every spectrum: on a flat spectrum of low rank, a
# learner that pools the classes needs far fewer.
#
# ## 4. The participation ratio sets the number of examples
#
# **Verdict: [holds](sample_complexity.ipynb#claim-participation-ratio).** This result is the book's own. The
# stable rank looks only at the strongest direction. The [participation ratio](../glossary.md#term-participation-ratio)
# is another count of the directions, which weighs them all. The book's Theorems H and I prove that, in high
# dimension and with a strong signal, this count sets how many examples the best learner needs. The exception is when a few directions are
# far stronger than all the rest. Theorem J gives one formula for every spectrum, and we draw it here. Beside
# spiked and flat centres we take a third shape, a *power law*, whose directions get gradually weaker.


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def fewest_examples(spectrum, target=0.1):
    """Theorem J's limit for every learner, in units of dK²/F²."""
    n_classes = len(spectrum)
    squares = np.asarray(spectrum) ** 2
    needed = (1 - target) * np.log(n_classes) - np.log(2)

    def spare_information(units):
        noise = squares.mean() ** 2 / units
        return np.log1p(squares**2 / (n_classes * (squares + noise))).sum() / 2 - needed

    return brentq(spare_information, 1e-6, 1e6)


MANY = 400  # classes
STRONG = 500.0 * MANY  # their energy
families = {
    "flat": [icl.flat_spectrum(MANY, rank, STRONG) for rank in (20, 40, 80, 160, 400)],
    "spiked": [icl.spiked_spectrum(MANY, rank, STRONG) for rank in (20, 40, 80, 160)],
    "power law": [icl.power_law_spectrum(MANY, power, STRONG) for power in (0.33, 0.25, 0.17, 0.1)],
}
needs = pd.DataFrame(
    [
        (shape, icl.stable_rank(each), icl.participation_ratio(each), fewest_examples(each))
        for shape, spectra in families.items()
        for each in spectra
    ],
    columns=["shape", "stable rank", "participation ratio", "examples"],
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, panels = plots.panels(2, height=3.3, sharey=True)
spreads = {}
for axes, count in zip(panels, ["stable rank", "participation ratio"], strict=True):
    for shape, own in needs.groupby("shape", sort=False):
        axes.plot(own[count], own["examples"], "o-", label=shape)
    plots.log_x(axes, [20, 50, 100, 200, 400])
    axes.set(xlabel=count, yscale="log")
    per_direction = needs["examples"] / needs[count]
    spreads[count] = per_direction.max() / per_direction.min()
panels[0].set_ylabel("fewest examples, in units of dK²/F²")
panels[1].legend()
chapter.say(
    "Against the stable rank, the three shapes of centres lie far apart. Divide each point's examples "
    f"by its stable rank, and the largest result is {spreads['stable rank']:.0f} times the smallest. Against the participation ratio "
    f"they fall on nearly one line, and that factor is {spreads['participation ratio']:.1f}."
)
chapter.figure(
    figure,
    "examples-by-shape",
    caption="With fewer examples of each class than this, no learner can reach 10% error on 400 classes. "
    "These points come from Theorem J's formula, and have no sampling error. "
    "[A real learner](sample_complexity.ipynb#figure-participation-ratio) shows the same pattern.",
    alt="The fewest examples needed, against the stable rank and against the participation ratio.",
    data=needs,
)

# %% [markdown]
# ## 5. Crowded classes defeat attention even where the task is easy
#
# **Verdict: [holds](softmax_transformers.ipynb#claim-bayes-rule).** This result is the book's own too. A low
# stable rank might make the task itself hard, or it might only defeat attention's way of solving it. To find out,
# we give the same tasks to the [Bayes rule](../glossary.md#term-Bayes-rule) for Gaussian centres. That is a short
# formula which needs no training. It compares the query's *distance* from each class's mean.


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def accuracies(rank, seed):
    spectrum = icl.spiked_spectrum(N_CLASSES, rank, energy)
    tasks = icl.sample_tasks(spectrum, BALANCED, DIM, n_compared, query_class=None, seed=seed)
    return icl.evaluate(classifiers, tasks)


n_compared = int(np.clip(n_tasks // 40, 100, 5000))
classifiers = {
    "Gaussian Bayes rule": lambda tasks: icl.gaussian_bayes(tasks, energy),
    "one-layer transformer": icl.load_transformer(n_classes=N_CLASSES, depth=1),
    "linear attention": icl.linear_attention,
}
compared = chapter.sweep(accuracies, rank=[1.5, 1.75, 2, 2.5, 3])

crowded = compared[compared["rank"] == 1.5].set_index("model")["accuracy"]
chapter.say(
    f"At stable rank 1.5, the Bayes rule is right on {crowded['Gaussian Bayes rule']:.0%} of the "
    f"queries. Linear attention is right on {crowded['linear attention']:.0%}, and an ordinary "
    f"transformer of one layer on {crowded['one-layer transformer']:.0%}."
)
labels = {"xlabel": "stable rank r", "ylabel": "accuracy"}
figure, _ = slide(compared, "rank", "accuracy", "model", **labels)
chapter.figure(
    figure,
    "best-rule",
    caption=f"Balanced prompts with spiked centres. Each point has {n_compared:,} tasks, with a 95% band.",
    alt="Accuracy against stable rank, for the Bayes rule, a transformer and linear attention.",
    data=compared,
)

# %% [markdown]
# More examples would not remove all of linear attention's mistakes. If the centres reach over 2.41 times as far in their strongest direction
# as in their weakest, linear attention makes mistakes even when there is no noise at all. This *error floor* is the
# book's Theorem A, and it [holds](theorem_5.ipynb#claim-error-floor).
#
# ## 6. In language models, only part of the prediction shows
#
# The paper also asks language models to sort words into classes, such as *animal* and *food*. It reports that sets of
# classes with a higher stable rank are easier, and that they lose less when the prompt is imbalanced. We could not
# obtain its three models. On four others, we grouped the *same* classes in two ways, once for a high stable rank and
# once for a low one.
#
# - Does a higher stable rank raise the accuracy on an imbalanced prompt? **Yes, in three of four models.**
#   All three sizes of SmolLM2 gain, by an amount near the low end of what the paper reports. One of them,
#   SmolLM2-360M, only just passes our test. GPT-2's gain is smaller, and too small to be sure of. So as a
#   claim about *every* model, it [does not hold](language_models.ipynb#claim-accuracy-rises).
# - Does it narrow the gap between balanced and imbalanced prompts?
#   **Verdict: [does not hold](language_models.ipynb#claim-gap-falls).** We can rule out a narrowing as large as the
#   paper's, though not a much smaller one.


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def gain(model, prompt):
    return Estimate.mean(changes.loc[changes["model"] == model, prompt])


paired = load_results("paired")
changes = differences(paired.table)
names = short_names(paired.settings.models)
changes["model"] = changes["model"].map(names)
models = list(names.values())
gains = chapter.sweep(gain, model=models, prompt=["balanced", "imbalanced"])

# A block is one draw of classes. All models read the same blocks, so their results are not
# independent. We average over the models first, and take the interval over the blocks.
gap_by_block = changes.groupby("block")["gap"].mean()
expected = PAPER_SLOPES["gap"].mean() * changes["stable_rank"].mean()
chapter.say(
    "Over all the models together, the high grouping changes the gap by "
    f"{Estimate.mean(gap_by_block):+.3f}, with its 95% interval. The paper's models would have it "
    f"change by about {expected:+.3f}. The gap would narrow if imbalanced prompts gained more than "
    "balanced ones, and the figure compares the two."
)
figure, axes = plots.panels(height=3.4)
for shift, (prompt, own) in zip([-0.18, 0.18], gains.groupby("prompt"), strict=True):
    places = np.arange(len(models)) + shift
    axes.bar(places, own["gain"], 0.34, label=f"{prompt} prompt")
    axes.vlines(places, own["gain_low"], own["gain_high"], color="black")
axes.set_xticks(range(len(models)), models)
axes.set_ylabel("gain in accuracy")
axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
n_blocks = changes.groupby("model").size()
chapter.figure(
    figure,
    "language-models",
    caption=f"Recorded results. Each model has {n_blocks.min()} to {n_blocks.max()} random draws of 14 "
    "classes. The lines are 95% intervals.",
    alt="Each language model's gain in accuracy at the higher stable rank, for both kinds of prompt.",
    data=gains,
)

# %% [markdown]
# ## What should you keep in mind?

# %% tags=["hide-input"] jupyter={"source_hidden": true}
fewest_classes = next(n for n in range(3, 10_000) if np.log(6 * n**2) ** 2 <= n)
chapter.say(
    "**The experiments may lie outside the theorems.** The paper's theorems assume that there are many "
    "classes. Its Assumption 4 says how many, but only up to a constant that it does not name. If that "
    f"constant is 1, there must be at least {fewest_classes} classes. The paper's experiments have 5 and 10."
)

# %% [markdown]
# **The paper's three language models were not run.** Other models can neither confirm nor refute a result about
# those three.
#
# **The book's own theorems are not peer reviewed.** They have letters, where the paper's have numbers, and each has a
# full proof in its chapter.
#
# The page of [claims](../claims.md) lists every verdict, and the [limits](../manual/limits.md) list all that was not run.
# To go deeper, begin with [the setting](setting.ipynb).
#
# **Exercise 1.** Take section 2's imbalanced prompt at stable rank 3. How often is its smallest class answered wrongly
# when attention adds up the examples, and how often when it averages them?


# %% tags=["solution"] jupyter={"source_hidden": true}
def smallest_class_error(averaging):
    return icl.error_rate(
        icl.spiked_spectrum(N_CLASSES, 3, energy),
        icl.label_pattern(N_CLASSES, 5),
        DIM,
        query_class=N_CLASSES - 1,
        n_tasks=n_tasks,
        seed=seed,
        normalize_counts=averaging,
    )


chapter.solution(
    f"In {n_tasks:,} tasks, the error is {smallest_class_error(False):.3f} with sums, and "
    f"{smallest_class_error(True):.3f} with averages. The brackets are 95% intervals."
)
