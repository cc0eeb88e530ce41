# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Planted geometry
#
# In the [last chapter](language_models.ipynb#how-can-we-change-the-stable-rank-and-keep-the-classes)
# we changed the [stable rank](../glossary.md#term-stable-rank) of a set of classes: the number of
# directions over which their centres spread. We did so by regrouping real words. But words whose vectors
# are close also tend to be close in meaning. So the model may have responded to meaning, not geometry.
#
# **Does geometry itself change what a language model learns from its prompt?** A model reads each word
# as a vector, and we can choose those vectors. So we draw the paper's random
# [tasks](../glossary.md#term-task), and *plant* their points in a model's input, in place of words. The
# model is not trained further.
#
# In the recorded runs, a higher stable rank makes every model more accurate. But uneven numbers of
# examples cost about as much accuracy at a high stable rank as at a low one. This experiment is the
# book's own, since the paper's theorems promise nothing about language models.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0  # of this page's shuffles, and of a study of your own
results: str = None  # a results folder to use alone
model: str = None  # your own: a name on Hugging Face, or a folder
settings: dict = None  # any settings of the experiment planted, by name

# %% tags=["hide-input"] jupyter={"source_hidden": true}
import warnings
from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, listed, literal, plots, plural
from isotropy_icl.experiments import load_study
from isotropy_icl.experiments.llm import short_names
from isotropy_icl.experiments.planted import context_table
from isotropy_icl.stats import Estimate, at_least, ratio_terms, shows_effect

chapter = Chapter(globals())
plt.rcParams["text.parse_math"] = False  # a model's name is its owner's text
warnings.filterwarnings("ignore", "IProgress not found")  # transformers, in a kernel

# %% [markdown]
# ## What does a prompt with no words look like?
#
# Each line has a vector where a word would be. The rest is ordinary text, with random letters as the
# labels:
#
# ```text
# [vector] -> B
# [vector] -> F
# ...
# [vector] ->
# ```
#
# One such list of examples is a [context](../glossary.md#term-context). The last line is the
# [query](../glossary.md#term-query), and the model's answer is the letter that it finds likeliest to
# come next. We reuse each context for several queries, one at a time.
#
# The vectors must look to the model roughly like those of its real words. A task has $K$ classes in $d$
# dimensions, and its centres have the total squared length $F$, the
# [energy](../glossary.md#term-energy). We turn each point $x$ of the task into the vector
#
# $$e(x) = \bar e + \ell\,\frac{Qx}{\sqrt{F/K + d}}.$$
#
# Here $\bar e$ is the mean of the model's own word vectors, and $\ell$ is their typical distance from
# that mean. The square root is the typical length of $x$. The matrix $Q$ places the $d$ dimensions in
# the model's larger space, in random perpendicular directions, so it keeps every angle and the stable
# rank.
#
# The next cell loads the answers of the experiment `planted`. To run it afresh, set the parameter `model`,
# or give [other settings](../manual/experiments.md#planted-geometry) in `settings`.

# %%
changes = dict(settings or {})
if model:
    changes["models"] = [model]
run = load_study("planted", profile, changes, seed, device, results)
design = run.settings
ranks = design.stable_ranks
last = len(design.patterns)

unfinished = {unit.model for unit in run.missing}
contexts = context_table([r for r in run.records if r.unit.model not in unfinished])
if contexts.empty:
    raise icl.InputError("No model is finished. Run `isotropy-icl run planted` first.")
contexts["model"] = contexts["model"].map(short_names(design.models))
models = list(contexts["model"].unique())

# A column of accuracies for each classifier.
place = ["spectrum", "stable_rank", "pattern", "scale", "context"]
scores = contexts.pivot(index=place, columns="model", values="language_model")
scores["linear attention"] = contexts.groupby(place)["linear_attention"].first()
scores["mean of the models"] = scores[models].mean(axis=1)


def outcomes(classifier, stable_rank, pattern=1, spectrum="spiked", scale=design.scale):
    """The accuracy on each context."""
    return scores.loc[spectrum, stable_rank, pattern, scale][classifier].to_numpy()


# %% tags=["hide-input"] jupyter={"source_hidden": true}
n_prompts = design.n_contexts * design.queries_per_context
sample = f"{n_prompts:,} queries at each point, shared among {plural(design.n_contexts, 'context')}"
is_recorded = profile == "recorded" and not changes
chapter.provenance(
    f"{'Recorded results' if is_recorded else 'Results for these settings'} of "
    f"{listed(map(literal, models))}, computed in {listed(run.table['precision'].unique())} "
    f"with seed {design.seed}."
    + (f" **Not finished:** {listed(map(literal, sorted(unfinished)))}." if unfinished else "")
)
chapter.say(
    f"Here $K = {len(design.patterns[0])}$, $d = {design.dim}$ and $F/K = {design.signal:g}$. A "
    "[pattern](../glossary.md#term-pattern) lists each class's number of examples. Pattern 1 is "
    f"{listed(design.patterns[0])}. Pattern {last} is {listed(design.patterns[-1])}. The queries "
    f"come from the {run.records[0].unit.n_queried} smallest classes."
)
starts_balanced = len(set(design.patterns[0])) == 1
comparable = starts_balanced and len(set(design.patterns[-1])) > 1
span = f"from stable rank {ranks[0]:g} to {ranks[-1]:g}"

# %% [markdown]
# ## Does stable rank raise accuracy?
#
# The paper's bound on the error, Theorem 5, falls as the stable rank rises. We give the centres a
# [spiked spectrum](../glossary.md#term-spiked-spectrum): one strong direction, and the rest equally weak.
# Then we raise the stable rank, and keep the energy fixed.
# The paper's [linear attention](../glossary.md#term-linear-attention) gets the very same tasks.
#
# We draw each context once, and show it at every stable rank with the same noise, the same order of
# examples and the same letters. Only the spectrum changes. As a
# [control](../glossary.md#term-control), we shuffle each context's accuracies among the stable ranks.
# That should leave no gain. Even a gain above 0 fails our test, if its interval includes 0 and rules
# out a gain as large as linear attention's.


# %%
def accuracy(classifier, **where):
    size = design.queries_per_context
    return Estimate.share(size * outcomes(classifier, **where), size)


def gain(classifier, seed):
    """From the lowest stable rank to the highest."""
    planted = np.array([outcomes(classifier, rank) for rank in ranks])
    shuffled = np.random.default_rng(seed).permuted(planted, axis=0)
    return {
        "gain": Estimate.mean(planted[-1] - planted[0]),
        "shuffled": Estimate.mean(shuffled[-1] - shuffled[0]),
    }


everyone = [*models, "linear attention"]
by_rank = chapter.sweep(accuracy, classifier=everyone, stable_rank=ranks)
gains = chapter.sweep(gain, classifier=[*everyone, "mean of the models"])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
ends = by_rank.groupby("classifier")["accuracy"].agg(["first", "last"])
moves = [
    f"from {ends['first'][name]:.2f} to {ends['last'][name]:.2f} for {literal(name)}"
    for name in models
]
n_rising = (ends["last"] > ends["first"])[models].sum()
chapter.say(
    f"The accuracy rises in {n_rising} of {plural(len(models), 'model')}. As we go {span}, it goes "
    f"{listed(moves)}."
)
figure, axes = plots.panels(height=3.6)
plots.curves(axes, by_rank, "stable_rank", "accuracy", by="classifier")
axes.axhline(1 / len(design.patterns[0]), color=plots.GREY, linestyle=":", gid="guide")
plots.log_x(axes, ranks)
axes.set(xlabel="planted stable rank", ylabel="accuracy", ylim=(0, 1.02))
axes.legend(loc="lower right", bbox_to_anchor=(1, 0.15))
chapter.figure(
    figure,
    "planted-accuracy",
    caption=f"Accuracy under pattern 1, with 95% bands, from {sample}. The dotted line is guessing.",
    alt="Accuracy against the planted stable rank, for each model and for linear attention.",
    data=by_rank,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def is_gain(column, classifier):
    """It fails once it rules out a gain as large as linear attention's."""
    theory = Estimate.read(gains, "gain", classifier="linear attention").value
    found = Estimate.read(gains, column, classifier=classifier)
    return shows_effect(found, max(theory, 0.01), "the gain in accuracy")


chapter.claim(
    "rank-causes-accuracy",
    "This book",
    "A language model is more accurate at the highest planted stable rank than at the lowest.",
    check={name: is_gain("gain", name) for name in models} if starts_balanced else None,
    evidence=f"We went {span}, with {sample}.",
    control=("the ranks shuffled", {name: is_gain("shuffled", name) for name in models}),
)

dips = []
for name in models:
    for low, high in pairwise(ranks):
        step = Estimate.mean(outcomes(name, high) - outcomes(name, low))
        if step.value < 0:
            where = f"from stable rank {low:g} to {high:g}"
            dips.append(f"{literal(name)} changes by {step:+.3f} {where}")
if dips:
    chapter.say(
        f"Not every step in stable rank is a gain. The accuracy of {listed(dips)}. Brackets hold 95% "
        "intervals."
    )

# %% [markdown]
# ## Is stable rank all that matters?
#
# A [flat spectrum](../glossary.md#term-flat-spectrum) crowds the centres into a few equally strong
# directions. It can have the same stable rank and energy as a spiked one, and yet be
# [harder for linear attention](theorem_5.ipynb#flat-is-harder-than-spiked). The two language
# models that we recorded on it find it harder too, so the stable rank is not all that matters.


# %%
def lead(classifier, stable_rank):
    """The accuracy with a spiked spectrum, less that with a flat one."""
    flat = outcomes(classifier, stable_rank, spectrum="flat")
    return Estimate.mean(outcomes(classifier, stable_rank) - flat)


with_flat = list(contexts.loc[contexts["spectrum"] == "flat", "model"].unique())
shared_ranks = sorted(set(ranks) & set(design.flat_ranks))
leads = chapter.sweep(lead, classifier=with_flat, stable_rank=shared_ranks[:1])

by_shape = {}
for spectrum, its_ranks in {"spiked": ranks, "flat": design.flat_ranks}.items():
    by_shape[spectrum] = chapter.sweep(
        accuracy, classifier=with_flat, spectrum=[spectrum], stable_rank=its_ranks
    )

# %% tags=["hide-input"] jupyter={"source_hidden": true}
if len(leads):
    same_models = gains[gains["classifier"].isin(with_flat)]
    chapter.say(
        f"At stable rank {shared_ranks[0]:g}, changing a flat spectrum to a spiked one adds "
        f"{leads['lead'].mean():.2f} to the accuracy, on average over the "
        f"{plural(len(with_flat), 'model')} tested on both. For comparison, going {span} adds "
        f"{same_models['gain'].mean():.2f} for the same models."
    )
if with_flat:
    figure, axes = plots.panels(height=3.4)
    for shape, line in {"spiked": "-", "flat": "--"}.items():
        label = f"{{}}, {shape}"
        plots.curves(
            axes, by_shape[shape], "stable_rank", "accuracy", "classifier", label, linestyle=line
        )
    axes.set(xlabel="planted stable rank", ylabel="accuracy", ylim=(0, 1.02))
    axes.legend(loc="lower right", handlelength=3)
    chapter.figure(
        figure,
        "planted-shapes",
        caption="Accuracy under pattern 1, with 95% bands. If stable rank were all that mattered, "
        "each dashed curve would lie on its solid one. The flat spectra ran on "
        f"{len(with_flat)} of the {plural(len(models), 'model')}.",
        alt="Accuracy against stable rank, for spiked and for flat spectra.",
        data=by_shape,
    )

# %% tags=["hide-input"] jupyter={"source_hidden": true}
spiked_leads = None
evidence = "This run has no flat spectrum with the stable rank of a spiked one."
if len(leads):
    spiked_leads = {
        name: at_least(lead(name, shared_ranks[0]), 0, "the spiked spectrum's lead")
        for name in with_flat
    }
    evidence = f"Both spectra had stable rank {shared_ranks[0]:g}, with {sample}."
chapter.claim(
    "shape-matters-to-models",
    "This book",
    "At an equal, low stable rank, a language model finds a flat spectrum harder than a spiked one.",
    check=spiked_leads,
    evidence=evidence,
)

# %% [markdown]
# ## Does stable rank soften imbalance?
#
# The paper's Theorem 6 suggests that [imbalance](../glossary.md#term-imbalance) hurts the small classes,
# and that a high stable rank protects them. There are two ways to measure the harm.
#
# - The [gap](../glossary.md#term-gap) is the accuracy under the balanced pattern, *minus* the accuracy
#   under the most imbalanced one. This is the paper's measure. Protection would make the gap fall.
# - The [retained share](../glossary.md#term-retained-share) is the accuracy under that imbalanced pattern,
#   *divided by* the balanced accuracy. Protection would make it rise.
#
# The two can disagree. If both accuracies rise by the same amount, the gap stays as it is, and yet the
# retained share rises. Both measures are noisy, so we judge the mean of the models.


# %%
def costs(classifier, stable_rank):
    """A number for each context. Their means are the gap and the retained share."""
    balanced = outcomes(classifier, stable_rank, pattern=1)
    imbalanced = outcomes(classifier, stable_rank, pattern=last)
    return {"gap": balanced - imbalanced, "retained": ratio_terms(imbalanced, balanced)}


def imbalance(classifier, stable_rank):
    """Each measure, and its change since the lowest stable rank."""
    here = costs(classifier, stable_rank)
    lowest = costs(classifier, ranks[0])
    found = {}
    for measure in here:
        found[measure] = Estimate.mean(here[measure])
        found[f"{measure}_change"] = Estimate.mean(here[measure] - lowest[measure])
    return found


judged = [*models, "mean of the models"]
losses = chapter.sweep(imbalance, classifier=judged, stable_rank=ranks)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
mean_losses = losses[losses["classifier"] == "mean of the models"]
bottom = mean_losses.iloc[0]
top = mean_losses.iloc[-1]
top_accuracy = outcomes("mean of the models", ranks[-1]).mean()
if np.isfinite([bottom["retained"], top["retained"]]).all():
    chapter.say(
        f"As we go {span}, the gap goes from {bottom['gap']:.3f} to {top['gap']:.3f}. The retained "
        f"share goes from {bottom['retained']:.2f} to {top['retained']:.2f}. Even with an "
        f"unchanged gap, the change in accuracy would have taken the retained share to "
        f"{1 - bottom['gap'] / top_accuracy:.2f}."
    )

figure, panels = plots.panels(2, height=3.6)
labels = {"gap": "gap (lower is better)", "retained": "retained share (higher is better)"}
for axes, measure in zip(panels, labels, strict=True):
    for name in models:
        own = losses[losses["classifier"] == name]
        axes.plot(ranks, own[measure], linewidth=0.9, label=name)
    mean = Estimate.read(mean_losses, measure)
    plots.curve(axes, ranks, mean, "mean of the models", color="black", linewidth=2.2)
    plots.log_x(axes, ranks)
    axes.set(xlabel="planted stable rank", ylabel=labels[measure])
panels[1].legend(loc="lower right")
chapter.figure(
    figure,
    "planted-imbalance",
    caption=f"What pattern {last} costs, against pattern 1. The mean of the models has a 95% band.",
    alt="The gap and the retained share against stable rank, for each model and for their mean.",
    data=losses,
)

# %% [markdown]
# So in the recorded runs, the gap hardly moves. The retained share rises mostly because accuracy does.
#
# Could we have missed a fall as large as the paper's? In the paper's experiments on real words, the gap
# falls by 0.044 for each unit of stable rank, on average over its three models. Real sets of words span
# about two units, which makes a fall of 0.088. So the second claim below fails if its interval includes
# 0 and rules out a fall of 0.088.

# %% tags=["hide-input"] jupyter={"source_hidden": true}
highest = {name: imbalance(name, ranks[-1]) for name in judged}
gaps = {name: at_least(highest[name]["gap"], 0, "the gap") for name in models}
chapter.claim(
    "imbalance-causes-errors",
    "This book",
    "Even at the highest planted stable rank, imbalance lowers a language model's accuracy on small classes.",
    check=gaps if comparable else None,
    evidence=f"We used {sample}.",
)

overall = highest["mean of the models"]
followed = f"We followed the mean of {plural(len(models), 'model')} {span}."
narrowing = shows_effect(overall["gap_change"], -0.088, "the change in the gap")
chapter.claim(
    "rank-narrows-gap",
    "This book",
    "A high planted stable rank narrows the gap, which is the paper's measure.",
    check=narrowing if comparable else None,
    evidence=followed,
)
keeping = at_least(overall["retained_change"], 0, "the rise in the retained share")
chapter.claim(
    "rank-raises-retained-share",
    "This book",
    "At a high planted stable rank, language models retain a larger share of their accuracy under imbalance.",
    check=keeping if comparable else None,
    evidence=followed,
)

# %% [markdown]
# ## What does this not show?
#
# Planted vectors tell us what geometry *can* do to a model. They do not tell us how much it explains for
# real words, whose labels mean something. They also point in random directions, unlike a model's own
# vectors. And accuracy depends on the vectors' length, which we chose (see Exercise 2). So these results
# do not say which model is better.
#
# ## Exercises
#
# **Exercise 1.** The sets of words in the last chapter have stable ranks of about 2 to 4. How much
# accuracy is that range alone worth here?


# %% tags=["solution"] jupyter={"source_hidden": true}
def mean_gain(start, end):
    before = outcomes("mean of the models", start)
    after = outcomes("mean of the models", end)
    return Estimate.mean(after - before)


near_2 = min(ranks, key=lambda rank: abs(rank - 2))
near_4 = min(ranks, key=lambda rank: abs(rank - 4))
chapter.solution(
    f"From stable rank {near_2:g} to {near_4:g}, the models' mean accuracy changes by "
    f"{mean_gain(near_2, near_4):.3f}. The whole range gives {mean_gain(ranks[0], ranks[-1]):.3f}."
)

# %% [markdown]
# **Exercise 2.** A side study, on fewer contexts, multiplies the length $\ell$ by a `scale`. Does the
# gain from stable rank survive?


# %% tags=["solution"] jupyter={"source_hidden": true}
def at_scale(scale):
    n_few = design.n_scale_contexts  # the same contexts at every scale
    before = outcomes("mean of the models", ranks[0], scale=scale)[:n_few]
    after = outcomes("mean of the models", ranks[-1], scale=scale)[:n_few]
    return (
        f"- At scale {scale:g}, it gains {Estimate.mean(after - before):.2f} and "
        f"reaches {Estimate.mean(after):.2f}, over {plural(len(after), 'context')}."
    )


scales = sorted({design.scale, *design.other_scales})
chapter.solution(
    f"We follow the models' mean accuracy {span}. The gain survives at each scale where its "
    "interval lies above 0.\n\n" + "\n".join(map(at_scale, scales))
)
