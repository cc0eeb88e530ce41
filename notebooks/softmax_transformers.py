# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Softmax transformers
#
# The theorems are about one layer of linear attention with most of its weights fixed by hand. A real
# transformer has a softmax, several heads, feed-forward layers and depth, and all of it is trained.
# **Does it too do better at high stable rank, and worse under label imbalance?** This chapter repeats
# the experiment of appendix J.1, and sets two simple classifiers beside it.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0  # of the tasks drawn on this page
results: str = None  # a results folder to use in place of the shipped one
n_classes: list[int] = None  # by default 5 and 10
depth: list[int] = None  # by default 1, 3 and 5 layers
seeds: int = None  # training runs of each model; by default set by the profile
settings: dict = None  # any other settings of the experiment, such as {"steps": 2000}
own_counts: list[int] = None  # a pattern of your own; the query is from its last class

# %%
import numpy as np
import pandas as pd

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, listed, plots, plural
from isotropy_icl.experiments.transformer.runs import (
    LINEAR,
    RUN,
    SEED,
    Runs,
    depth_name,
    over_seeds,
    trend,
)
from isotropy_icl.stats import Estimate, at_least, at_most

chapter = Chapter(globals())
chosen = {"n_classes": n_classes, "depth": depth, "seeds": seeds}
runs = Runs.load(profile, device, results, settings, **chosen)
setup = runs.transformer.settings
chapter.provenance(runs.provenance())

# %% [markdown]
# ## The experiment
#
# Each example becomes one token: its input followed by its one-hot label. The query is a last token
# with a blank label. There is no positional encoding, so the order of the examples cannot matter, and
# the prediction is read from the query's token.

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.say(
    f"""
    **Training.** The model has {plural(setup.heads, "head")} a layer, width {setup.width},
    feed-forward width {setup.feedforward} and dropout {setup.dropout:g}. AdamW takes {setup.steps:,}
    steps at learning rate {setup.learning_rate:g}, on batches of {setup.batch_size} tasks in dimension
    {setup.dim}. Every training prompt is balanced, with {setup.examples_per_class} examples a class,
    and has the same spectrum.

    **Testing** changes both. The spectrum is spiked, with its energy $F$ fixed and its stable rank
    varied, and the label counts follow one of the patterns below. Each run meets
    {setup.test_tasks:,} tasks at each point. The paper leaves some details open, such as where the
    normalisation sits; [the manual](../manual/checkpoints.md) lists our choices.
    """
)
patterns = [
    (unit.n_classes, number, counts, sorted(counts, reverse=True)[-queried:])
    for unit in map(runs.unit, runs.class_counts)
    for queried in [unit.minority_classes if unit.query == "minority" else unit.n_classes]
    for number, counts in enumerate(map(list, unit.patterns), 1)
]
chapter.table(
    pd.DataFrame(patterns, columns=["K", "pattern", "examples a class", "in the queried classes"]),
    "The label patterns. The paper queries the smaller classes, where imbalance should hurt.",
)

# %% [markdown]
# Training is too slow for a page, so the page reads the records that `isotropy-icl run` leaves. This
# command trains and tests one run in a few minutes of one core, and prints how to show it here:
#
# ```bash
# isotropy-icl run transformer --set n_classes=5 --set depth=1 --set seeds=1 --results mine
# ```
#
# The [last section](#a-pattern-of-your-own) does the testing in the open.
#
# ## Training
#
# Does every run learn its training task? In the tables, depth 0 is linear attention.

# %%
training = runs.table("curve")
training.tail(3)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
colors = dict(zip([LINEAR, *runs.depths], [plots.GREY, *plots.COLORS * 9], strict=False))


def line_for_each_run(table, x, y, **labels):
    figure, _ = plots.panels(len(runs.class_counts), height=3.0, sharey=True)
    for K, panel in zip(runs.class_counts, figure.axes, strict=True):
        for layers, color in colors.items():
            for _, run in table[(table.n_classes == K) & (table.depth == layers)].groupby("seed"):
                panel.plot(run[x], run[y], color=color, linewidth=0.8, alpha=0.7)
            panel.plot([], [], color=color, label=runs.title(K, layers).partition(", ")[2])
        panel.set(title=f"K = {K}", **labels)
        panel.legend(loc="lower left", ncols=2, handlelength=1, columnspacing=0.8)
    return figure


drawn = training.assign(loss=training.loss.clip(lower=1e-5))  # recorded to five decimals
figure = line_for_each_run(drawn, "step", "loss", xlabel="step", ylabel="training loss")
for K, panel in zip(runs.class_counts, figure.axes, strict=True):
    panel.axhline(np.log(K), color=plots.GREY, linestyle=":", linewidth=1)
    panel.set_yscale("log")
panel.set_ylim(bottom=panel.get_ylim()[0] / 5)  # room for the legends
chapter.figure(
    figure,
    "training",
    caption="One line for each run: the cross-entropy on its training batches, with dropout on, "
    f"averaged over {plural(-(-setup.steps // 100), 'step')}. The dotted line is guessing, $\\log K$.",
    alt="Training loss against step for each model, on a logarithmic scale.",
    data=drawn,
)

# %% [markdown]
# ## Accuracy against stable rank
#
# > **Figure 1.** For 5 and 10 classes, and for 1, 3 and 5 layers, accuracy improves as the stable rank
# > increases, and degrades as the label pattern becomes more imbalanced.
#
# Why expect that? At low stable rank the centres crowd onto a line, so they overlap and are easy to
# confuse ([Theorem 5](theorem_5.ipynb)). And attention adds up a vote from every example, so a class
# with more examples gets more votes ([Theorem 6](theorem_6.ipynb)). Neither reason needs the attention
# to be linear. But a trained network could have learned a way around both.


# %%
def at_first_energy(table):
    """The first test energy is the paper's."""
    return table[table.energy == table.groupby("n_classes").energy.transform("first")]


def mean_and_spread(table, *by):
    """The mean accuracy, and its standard deviation between seeds."""
    by_seed = table.groupby([*by, "seed"], sort=False).accuracy.mean()
    groups = by_seed.groupby(list(by), sort=False)
    return groups.agg(n_seeds="size", accuracy="mean", sd="std").reset_index()


grid = runs.table("grid")  # a row for each run, energy, pattern and stable rank
tests = at_first_energy(grid)
transformers = tests[tests.depth != LINEAR]
accuracy = mean_and_spread(transformers, "n_classes", "depth", "pattern", "stable_rank")
accuracy.head()


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def draw_accuracy(table, by, panels, name, **words):
    """`panels` maps each title to the values that its rows have. A curve for each of `by`."""
    table = table.assign(low=table.accuracy - table.sd, high=table.accuracy + table.sd)
    figure, _ = plots.panels(len(panels), height=2.6)
    keys = list(table[by].unique())
    palette = plots.ordered_colors(len(keys)) if by == "pattern" else plots.COLORS * len(keys)
    for panel, (title, where) in zip(figure.axes, panels.items(), strict=True):
        shown = table[(table[list(where)] == pd.Series(where)).all(axis=1)]
        for index, (key, color) in enumerate(zip(keys, palette, strict=False)):
            rows = shown[shown[by] == key].sort_values("stable_rank")
            style = {"marker": "os^Dv"[index % 5], "markersize": 3.5, "color": color}
            style["linestyle"] = "--" if "recorded" in str(key) else "-"
            panel.plot(rows.stable_rank, rows.accuracy, label=key, **style)
            panel.fill_between(rows.stable_rank, rows.low, rows.high, color=color, alpha=0.16, lw=0)
        panel.axhline(1 / where["n_classes"], color=plots.GREY, linestyle=":", linewidth=1)
        panel.set(title=title, xlabel="stable rank", ylabel="accuracy", ylim=(0, 1.02))
    legend = {"title": by, "ncols": 5 if by == "pattern" else 2, "loc": "lower right"}
    legend |= {"columnspacing": 0.7, "handlelength": 1.3, "handletextpad": 0.3, "frameon": True}
    if keys:
        figure.axes[0].legend(**legend, edgecolor="none", borderaxespad=0)
    chapter.figure(figure, name, data=table, **words)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
models = [{"n_classes": K, "depth": layers} for layers in runs.depths for K in runs.class_counts]
energies = listed(f"{runs.unit(K).energies[0]:g} for $K = {K}$" for K in runs.class_counts)
panels = {runs.title(**model): model for model in models}
draw_accuracy(
    accuracy,
    "pattern",
    panels,
    "accuracy",
    caption=f"Our version of the paper's Figure 1, with test energy {energies}. Lines are means over "
    f"seeds, of {setup.test_tasks:,} tasks each. As in the paper, bands are one standard deviation "
    "between seeds, so a single seed has none. The dotted line is guessing.",
    alt="Accuracy against stable rank for each label pattern, one panel for each model.",
)

# %% [markdown]
# A mean can hide runs that behave quite differently from each other. Here is each run by itself.

# %%
each_run = tests.groupby([*RUN, "pattern"], as_index=False)[["accuracy"]].mean()

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure = line_for_each_run(each_run, "pattern", "accuracy", xlabel="pattern", ylabel="accuracy")
for panel in figure.axes:
    panel.locator_params(axis="x", integer=True)
    panel.set_ylim(0, 1.02)
precisions = pd.DataFrame(
    [
        (r.unit.n_classes, r.unit.depth, r.unit.seed, r.provenance["precision"])
        for r in runs.transformer.records
    ],
    columns=[*RUN, "precision"],
)
chapter.figure(
    figure,
    "each-run",
    caption="One line for each run: its accuracy under each pattern, averaged over the stable ranks. "
    "The CSV also has the precision that each transformer was trained in.",
    alt="Mean accuracy against label pattern, with one line for each trained model.",
    data={"accuracy": each_run, "precision": precisions},
)

# %% [markdown]
# Where lines of one depth part, training has found different ways to solve balanced prompts. The
# [next chapter](what_attention_learns.ipynb) looks inside them.
#
# So more test tasks cannot settle a claim about transformers: only more seeds can. **The seed is the
# unit** of every verdict here. We take each change within a run, which cancels the run's own level,
# and ask whether its mean over the runs of one depth, with any $K$, is clearly on the paper's side of
# zero. A trend also fails if, for some $K$, it clearly takes a step the wrong way. With few seeds, a
# verdict can stay open although every run agrees.


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def ends(table, along):
    """A sentence on the first and last values of `along`, in all runs and in the least changed."""
    curves = table.groupby([*RUN, along]).accuracy.mean().groupby(RUN)
    first, last = curves.first(), curves.last()
    change = last - first
    return (
        f"From the first {along.replace('_', ' ')} to the last, mean accuracy goes from "
        f"{first.mean():.3f} to {last.mean():.3f}. It rises in {(change > 0).sum()} of "
        f"{plural(len(change), 'run')}, and a run's change lies between {change.min():+.3f} and "
        f"{change.max():+.3f}."
    )


nothing = "No such run is on record."
for layers in runs.depths:
    own = transformers[transformers.depth == layers]
    chapter.claim(
        f"stable-rank-depth-{layers}",
        f"Figure 1, stable rank at depth {layers}",
        f"With {depth_name(layers)}, accuracy rises with stable rank under every label pattern.",
        check=trend(at_least, own, "accuracy", "stable_rank", "pattern") if len(own) else None,
        evidence=ends(own, "stable_rank") if len(own) else nothing,
    )
    chapter.claim(
        f"imbalance-depth-{layers}",
        f"Figure 1, imbalance at depth {layers}",
        f"With {depth_name(layers)}, accuracy falls as the label pattern grows more imbalanced.",
        check=trend(at_most, own, "accuracy", "pattern") if len(own) else None,
        evidence=ends(own, "pattern") if len(own) else nothing,
        correction=(
            "The last pattern does worse than the balanced one, but the patterns do not always fall "
            "in the order of Table 1.",
            trend(at_most, own[own.pattern.isin([1, own.pattern.max()])], "accuracy", "pattern"),
        ),
    )

# %% [markdown]
# ## Beside two simple classifiers
#
# Is a low accuracy the task's fault or the model's? Two references, on the very same test tasks, tell
# those apart. *Linear attention* is the model of the theorems, trained like the transformers. The
# *nearest class mean* is not trained at all: it averages each class's examples and picks the average
# closest to the query. Where it is right and a model is wrong, the prompt did hold the answer.
#
# If you trained with settings of your own and kept the test, the recorded runs appear here too.


# %%
def with_nearest_mean(table, suffix=""):
    """The runs of linear attention also scored the nearest mean on their test tasks."""
    trained = table.assign(model=[depth_name(n) + suffix for n in table.depth])
    linear = table[table.depth == LINEAR]
    nearest = linear.assign(accuracy=linear.nearest_mean_accuracy)
    return [trained, nearest.assign(model="nearest mean" + suffix)]


parts = with_nearest_mean(tests)
parts += with_nearest_mean(at_first_energy(runs.shipped_grid()), ", recorded")
everyone = pd.concat([part for part in parts if len(part)] or parts)
last_pattern = len(runs.unit(runs.class_counts[0]).patterns)
extremes = everyone[everyone.pattern.isin([1, last_pattern])]
compared = mean_and_spread(extremes, "n_classes", "pattern", "model", "stable_rank")

# A seed fixes the test tasks, so each transformer is paired with the references.
references = tests[tests.depth == LINEAR].groupby(SEED).mean()
paired = transformers.groupby(RUN)[["accuracy"]].mean()
leads = pd.DataFrame(
    {
        "nearest_mean": references.nearest_mean_accuracy - paired.accuracy,
        "linear": references.accuracy - paired.accuracy,
    }
)
leads = leads.dropna().reset_index()

# %% tags=["hide-input"] jupyter={"source_hidden": true}
panels = {
    f"K = {K}, pattern {number}": {"n_classes": K, "pattern": number}
    for number in (1, last_pattern)
    for K in runs.class_counts
}
draw_accuracy(
    compared,
    "model",
    panels,
    "references",
    caption="Every model under the first and the last pattern, drawn like Figure 1. For the nearest "
    "mean, a seed changes only the test tasks.",
    alt="Accuracy against stable rank for the transformers, linear attention and the nearest mean.",
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
lead = {name: Estimate.read(over_seeds(leads, name), name) for name in ("nearest_mean", "linear")}
by_model = over_seeds(leads, "nearest_mean", "n_classes", "depth")
each = [
    f"{r.nearest_mean:.3f} for K = {r.n_classes} with {depth_name(r.depth)}"
    for r in by_model.itertuples()
]
chapter.claim(
    "nearest-mean",
    "This book",
    "Over the whole test grid, the nearest class mean is more accurate than a trained transformer.",
    check=at_least(lead["nearest_mean"], 0) if len(leads) else None,
    evidence=f"Its mean lead in accuracy is {listed(each)}. Its smallest lead over any of the "
    f"{plural(len(leads), 'run')} is {leads.nearest_mean.min():.3f}."
    if len(leads)
    else "It needs a transformer and a run of linear attention with the same seed.",
    control=("linear attention in its place", at_least(lead["linear"], 0)),
)

# %% [markdown]
# ## What the test energy costs
#
# The paper trains its five-class models at energy 240 and tests them at 120, which puts the centres
# closer together against the same noise. How much of their error does that explain? We test them at
# both.

# %%
both = grid[(grid.depth != LINEAR) & grid.pattern.isin([1, last_pattern])]
by_energy = mean_and_spread(both, "n_classes", "depth", "pattern", "energy")
several = by_energy.groupby("n_classes").energy.transform("nunique") > 1
chapter.table(by_energy[several], "Accuracy, averaged over the stable ranks.")

# %% [markdown]
# ## A pattern of your own
#
# The weights of seed 0 are kept, so a trained model can be tried on any prompt in a second or two:
# `icl.load_transformer(n_classes, depth)` returns one. Each point of Figure 1 is a test like the one
# below. Unless `own_counts` says otherwise, we try a pattern that is not in Table 1: one large class,
# and a single example of each of the others.

# %%
K = len(own_counts) if own_counts else runs.class_counts[-1]
if K not in runs.class_counts:
    raise icl.InputError(f"own_counts has {K} classes, but K is in {setup.n_classes}.")
unit = runs.unit(K)
rank = float(np.median(unit.stable_ranks))
spectrum = icl.spiked_spectrum(K, rank, unit.energies[0])
classifiers = runs.trained(K)
classifiers["linear attention, W = I"] = icl.linear_attention
classifiers["nearest mean"] = icl.nearest_mean


def test(counts, n_tasks, names=tuple(classifiers)):
    """Accuracies on the same tasks, with queries from the last class."""
    draw = {"query_class": K - 1, "seed": seed, "shuffle_classes": True}
    tasks = icl.sample_tasks(spectrum, counts, unit.dim, n_tasks, **draw)
    right = {n: classifiers[n](tasks).argmax(dim=1) == tasks.query_label for n in names}
    return {n: Estimate.frequency(right[n].sum().item(), n_tasks) for n in names}


counts = own_counts or [2 * K + 1] + [1] * (K - 1)
scores = test(counts, n_tasks=1000)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.table(
    pd.DataFrame({"model": list(scores), "accuracy": list(scores.values())}),
    f"Counts {counts} at stable rank {rank:g}: 1,000 tasks, with 95% intervals. Each transformer is "
    "the one run of seed 0, if its weights are on record.",
    number_format=".3f",
)

# %% [markdown]
# ## Exercises
#
# **Exercise 1.** Reverse the counts, so that the query comes from the class that was first. Who gains
# from imbalance?

# %% tags=["solution"] jupyter={"source_hidden": true}
turned = test(counts[::-1], n_tasks=300)
chapter.solution(
    "Whoever gives a large class more votes gains most when that class is the answer. With 300 new "
    "tasks, the accuracies move as follows. "
    + "; ".join(f"{n}: {scores[n].value:.2f} to {turned[n].value:.2f}" for n in scores)
    + "."
)

# %% [markdown]
# **Exercise 2.** Give every class 1, 10 and then 30 examples. Do more examples keep helping the first
# classifier of the table?

# %% tags=["solution"] jupyter={"source_hidden": true}
name = next(iter(classifiers))
longer = [f"{test([n] * K, 300, [name])[name]:.2f}" for n in (1, 10, 30)]
chapter.solution(
    f"On 300 tasks, the accuracy ({name}) is {listed(longer)}. More examples average their own noise "
    "away. They do nothing about the query's noise, or about centres that overlap."
)

# %% [markdown]
# Why does a trained transformer not find the nearest mean for itself?
# [A later chapter](nearest_mean.ipynb) takes that up.
