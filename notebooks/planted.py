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
# Appendix J.2 takes words as they come. When one set of classes is easier than another, the stable
# rank of their centres differs, but so do their meanings, their labels and their spelling. The
# [last chapter](language_models.ipynb) could therefore only look for a correlation.
#
# **Does geometry itself change what a language model learns in context?** To find a cause, change
# one thing. A model reads each word as a vector, and nothing stops us from choosing the vectors. So
# we draw tasks from Definition 1 and hand them to a frozen model in place of words. This experiment
# is the book's own. The theorems are about linear attention, and promise nothing here: we test
# whether their lessons carry over.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0  # picks the context that is shown, and is the seed of a study of your own
results: str = None  # a results folder to use alone
model: str = None  # your own: a name on Hugging Face, or a folder
settings: dict = None  # any settings of the experiment planted, by name
replay: bool = None  # load the first model and ask it one query; by default only in a smoke run

# %%
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

from isotropy_icl import InputError
from isotropy_icl.chapter import Chapter, listed, literal, plots, plural
from isotropy_icl.experiments import load_results
from isotropy_icl.experiments.llm.tables import short_names
from isotropy_icl.experiments.planted.episodes import draw_embedding, draw_episode
from isotropy_icl.experiments.planted.settings import PROFILES
from isotropy_icl.experiments.planted.tables import context_table
from isotropy_icl.stats import Estimate, at_least, at_most, falls, rises

chapter = Chapter(globals(), replay={"smoke": True, "recorded": False, "paper": False})
plt.rcParams["text.parse_math"] = False  # a model's name is its owner's text
warnings.filterwarnings("ignore", "IProgress not found")  # transformers, in a kernel

# %% [markdown]
# The models' answers come from the experiment `planted`. Change a setting, and this page computes
# that study: the [manual](../manual/planted.md) lists them. Each row below is one list of examples,
# a *context*, with the share of its queries that each of three classifiers got right.

# %%
changed = (settings or {}) | ({"models": [model]} if model else {})
if seed and "seed" not in changed:  # it also picks a study that is yours, or was run
    reseeded = dict(PROFILES[profile]) | {"seed": seed}
    earlier = load_results("planted", "recorded", reseeded, device, results)
    if changed or earlier.records:
        changed["seed"] = seed
# The recorded profile computes nothing, so a study of your own only borrows from it.
source = "paper" if changed and profile == "recorded" else profile
overrides = dict(PROFILES[profile]) | changed
run = load_results("planted", source, overrides, device, results)

# A model that cannot be fetched is left out, and the others are still shown.
design, unfinished = run.settings, {unit.model for unit in run.missing}
records = [record for record in run.records if record.unit.model not in unfinished]
if not records:
    raise InputError("No model is finished. Run `isotropy-icl run planted` first.")
contexts = context_table(records)
contexts["model"] = contexts["model"].map(short_names(design.models))
models = list(contexts["model"].unique())
contexts.drop(columns=["scale", "study"]).head(3)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
precisions = {record.unit.model: record.provenance["precision"] for record in records}
n_prompts = design.n_contexts * design.queries_per_context
sample = f"{n_prompts:,} prompts a point, from {plural(design.n_contexts, 'context')}"
chapter.provenance(
    ("Recorded results of " if source == "recorded" else "Results for these settings of ")
    + listed(f"{literal(name)} in {precision}" for name, precision in precisions.items())
    + f". Each cell has {plural(design.n_contexts, 'context')} with {design.queries_per_context} "
    f"queries each, from seed {design.seed}."
    + (f" **Not finished:** {listed(map(literal, sorted(unfinished)))}." if unfinished else "")
)
chapter.say(
    f"There are $K = {len(design.patterns[0])}$ classes in $d = {design.dim}$ dimensions, with "
    f"$\\lVert\\Lambda\\rVert_F^2/K = {design.signal:g}$ for every spectrum. The patterns of "
    f"examples, numbered from 1, are {listed(design.patterns)}. As in appendix J.2, queries come "
    f"from the {records[0].unit.n_queried} smallest classes."
)

# %% [markdown]
# ## A prompt with no words
#
# An input $x \in \mathbb{R}^d$ becomes the embedding
#
# $$
# e(x) = \bar e + s\,\rho\,\frac{Qx}{\sqrt{\lVert\Lambda\rVert_F^2/K + d}}.
# $$
#
# Here $\bar e$ is the mean of the model's token embeddings, and $\rho$ their root-mean-square
# distance from it. The columns of $Q$ are random and orthonormal, so angles and the stable rank are
# kept. At scale $s = 1$, a planted vector is as far from the mean as a real token. The arrow, the
# labels and the line break are real tokens. Labels are letters, dealt to the classes at random.

# %%
record = records[0]
shown = seed % design.n_contexts
episode = draw_episode(record.unit, shown)
letters = [chr(ord("A") + letter) for letter in episode.letters]
lines = [f"[vector {i + 1}] -> {letters[k]}" for i, k in enumerate(episode.labels)]
print(*lines[:3], "...", lines[-1], "[query] ->", sep="\n")

# %% [markdown]
# This function is the whole method, for one query and a tokeniser like GPT-2's. The experiment
# computes the same logits, but reads each context once for all its queries. Set `replay` to run it.


# %%
@torch.no_grad()
def ask(network, tokenizer, query):
    table = network.get_input_embeddings().weight[: len(tokenizer)]
    mean = table.mean(dim=0)
    spread = (table - mean).square().sum(dim=1).mean().sqrt().item()
    embedding = draw_embedding(record.unit, shown, len(mean), spread)  # [d, width]

    def tokens(text):
        return tokenizer.encode(text, add_special_tokens=False)

    def line(x, text):
        return [mean + mean.new_tensor(x[None] @ embedding), table[tokens(text)]]

    parts = [table[tokens("\n")]]
    for x, k in zip(episode.examples, episode.labels, strict=True):
        parts += line(x, f" -> {letters[k]}\n")
    prompt = torch.cat(parts + line(query, " ->"))
    logits = network(inputs_embeds=prompt[None]).logits[0, -1]
    return max(letters, key=lambda letter: logits[tokens(f" {letter}")[-1]].item())


answer = {
    "right": letters[episode.answers[0]],
    "on record": letters[record.data["predicted"][shown][0]],
}
if replay:
    from isotropy_icl.language.pretrained import load_config, load_model, load_tokenizer

    name = record.unit.model
    network = load_model(name, load_config(name), "float32", chapter.device)
    answer["replayed"] = ask(network, load_tokenizer(name), episode.queries[0])
answer

# %% [markdown]
# ## Does stable rank raise accuracy?
#
# > **Theorem 5**, in short. With balanced prompts, the bound on the error falls as the stable rank
# > $\mathrm{sr}(\Lambda)$ rises.
#
# We use appendix J.1's *spiked* spectrum, one large singular value above equal small ones, and
# change its stable rank at a fixed Frobenius norm. Two simple classifiers get the very same tasks:
# linear attention with $W = I$, which the theorems describe, and the nearest class mean.
#
# Queries behind one context share their luck, so the context is the unit of every interval.

# %%
simple = {"linear_attention": "linear attention", "nearest_mean": "nearest mean"}
everyone = [*models, *simple.values()]
cell = ["spectrum", "stable_rank", "pattern", "scale"]
by_model = contexts.pivot(index=[*cell, "context"], columns="model")["language_model"]
by_rule = contexts.groupby([*cell, "context"])[list(simple)].first()
scores = by_model.join(by_rule.rename(columns=simple))
ranks, patterns = design.stable_ranks, range(1, len(design.patterns) + 1)


def outcomes(who, stable_rank, pattern=1, spectrum="spiked", scale=design.scale):
    """Accuracy on each context. For a list of classifiers, it is their mean."""
    rows = scores.loc[spectrum, stable_rank, pattern, scale]
    return rows[np.atleast_1d(who)].to_numpy().mean(axis=1)


def accuracy(classifier, **where):
    size = design.queries_per_context
    return Estimate.share(size * outcomes(classifier, **where), size)


grid = {"classifier": everyone, "pattern": patterns, "stable_rank": ranks}
by_rank = chapter.sweep(accuracy, **grid)
balanced = by_rank[by_rank["pattern"] == 1]
balanced.pivot(index="classifier", columns="stable_rank", values="accuracy").round(2)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, panels = plots.panels(len(everyone), columns=3, height=2.5, sharey=True)
for axes, (classifier, rows) in zip(panels, by_rank.groupby("classifier", sort=False), strict=True):
    plots.curves(axes, rows, "stable_rank", "accuracy", by="pattern", label="pattern {}")
    axes.axhline(1 / len(letters), color=plots.GREY, linestyle=":", gid="guide")
    plots.log_x(axes, ranks)
    axes.set(title=classifier, xlabel="stable rank", ylabel="accuracy", ylim=(0, 1.02))
panels[-1].legend(loc="center right")
chapter.figure(
    figure,
    "planted-accuracy",
    caption=f"Accuracy on planted tasks with a spiked spectrum: {sample}, with 95% bands. "
    "Every panel has the same tasks. The dotted line is guessing.",
    alt="Accuracy against stable rank for each pattern, in a panel for each classifier.",
    data=by_rank,
)

# %% [markdown]
# Context number $i$ has the same rotations, noise, order and letters in every cell. Subtracting
# context by context therefore removes much of the luck, and leaves the effect of the spectrum.


# %%
def gain(classifier, stable_rank):
    """Balanced accuracy, less that at the lowest stable rank."""
    here, lowest = outcomes(classifier, stable_rank), outcomes(classifier, ranks[0])
    return Estimate.mean(here - lowest)


gains = chapter.sweep(gain, classifier=everyone, stable_rank=ranks)
at_top = gains[gains["stable_rank"] == ranks[-1]].set_index("classifier")
at_top[["gain", "gain_low", "gain_high"]].round(2)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
# The claims need a balanced first pattern and, for imbalance, a last one that is not.
even_first, even_last = (len(set(design.patterns[i])) == 1 for i in (0, -1))
comparable = even_first and not even_last
span = f"from stable rank {ranks[0]:g} to {ranks[-1]:g}"
gained = Estimate.read(gains, "gain", "classifier", "stable_rank")[: len(models)]
chapter.claim(
    "rank-causes-accuracy",
    "Theorem 5, as a cause in language models",
    "With all else fixed, raising the stable rank raises each model's accuracy on balanced prompts.",
    check=rises(gained) if even_first else None,
    evidence=f"The gain {span} is "
    + listed(f"{gained[i, -1]:.2f} for {literal(name)}" for i, name in enumerate(models))
    + ".",
    control=("the rival claim that a larger top singular value helps", falls(gained)),
)

# %% [markdown]
# ## Does stable rank soften imbalance?
#
# > **Theorem 6**, in short. With imbalanced prompts, the stable rank is multiplied by
# > $\psi_{k,k^*} = S_{k^*}/\sqrt{S_k^2 + S_{k^*}^2}$, which is small when the query's class is rare.
#
# So imbalance should hurt, and appendix I.1 expects a high stable rank to act as a buffer. That can
# be measured in two ways, which need not agree. The *gap*, which Table 3 uses, is the accuracy under
# the first pattern less that under the last. The *retained share* is the last over the first. A
# classifier that guesses has no gap and retains everything, so read both beside the accuracy itself.
#
# These effects are differences of differences, and noisier than the last. We show each model, and
# judge their mean.

# %%
groups = {name: [name] for name in everyone} | {"mean of the models": models}


def costs(classifier, stable_rank):
    """Each context's part in the gap and in the retained share."""
    first = outcomes(groups[classifier], stable_rank, patterns[0])
    last = outcomes(groups[classifier], stable_rank, patterns[-1])
    whole = first.mean() or np.nan  # a share of nothing is undefined
    share = last.mean() / whole
    # To first order, a ratio of two means is the mean of these.
    return {"gap": first - last, "retained": share + (last - share * first) / whole}


def imbalance(classifier, stable_rank):
    here, lowest = costs(classifier, stable_rank), costs(classifier, ranks[0])
    change = {f"{name}_change": here[name] - lowest[name] for name in here}
    return {name: Estimate.mean(parts) for name, parts in (here | change).items()}


losses = chapter.sweep(imbalance, classifier=groups, stable_rank=ranks)
at_top = losses[losses["stable_rank"] == ranks[-1]].set_index("classifier")
at_top[["gap", "gap_change", "retained", "retained_change"]].round(2)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, panels = plots.panels(2, height=4.2)
drawn = losses[losses["classifier"].isin(everyone)]
for axes, measure, label in zip(
    panels, ["gap", "retained"], ["gap in accuracy", "retained share"], strict=True
):
    plots.curves(axes, drawn, "stable_rank", measure, by="classifier")
    plots.log_x(axes, ranks)
    axes.set(xlabel="stable rank", ylabel=label)
low, high = panels[0].get_ylim()
panels[0].set_ylim(low, high + 0.45 * (high - low))
panels[0].legend(loc="upper right")
chapter.figure(
    figure,
    "planted-imbalance",
    caption=f"What pattern {patterns[-1]} costs against pattern 1: {sample}, with paired 95% bands.",
    alt="The gap and the retained share against stable rank, with a curve for each classifier.",
    data=drawn,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def across_ranks(measure, classifier="mean of the models"):
    return Estimate.read(losses, measure, "stable_rank", classifier=classifier)


def quoted(estimate):
    return f"{estimate:.2f}" if np.isfinite(estimate.value) else "undefined"


def changes(measure):
    return listed(f"{quoted(across_ranks(measure, x)[-1])} for {literal(x)}" for x in everyone)


top_gaps = Estimate.read(losses, "gap", "classifier", "stable_rank")[: len(models), -1]
chapter.claim(
    "imbalance-causes-errors",
    "Theorem 6, as a cause in language models",
    "With all else fixed, an imbalanced prompt lowers each model's accuracy on the small classes, "
    "even at the highest stable rank.",
    check=at_least(top_gaps, 0) if comparable else None,
    evidence=f"At stable rank {ranks[-1]:g} the gap is {changes('gap')}.",
    control=("the rival claim that counts do no harm", at_most(top_gaps, 0)),
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
narrowing, keeping = across_ranks("gap_change"), across_ranks("retained_change")
chapter.claim(
    "rank-narrows-gap",
    "Theorem 6, the buffer as a gap",
    "Raising the stable rank narrows the models' mean gap between balanced and imbalanced prompts.",
    check=falls(narrowing) if comparable else None,
    evidence=f"The mean gap changes by {quoted(narrowing[-1])} {span}. The change is "
    f"{changes('gap_change')}.",
    control=("the rival claim that the gap widens", rises(narrowing)),
)
chapter.claim(
    "rank-raises-retained-share",
    "Theorem 6, the buffer as a share",
    "Raising the stable rank raises the share of their accuracy that the models keep under imbalance.",
    check=rises(keeping) if comparable else None,
    evidence=f"The retained share changes by {quoted(keeping[-1])} {span}. The change is "
    f"{changes('retained_change')}.",
    control=("the rival claim that the share falls", falls(keeping)),
)

# %% [markdown]
# ## Is stable rank all that matters?
#
# A *flat* spectrum has $r$ equal singular values and then zeros, so its stable rank is $r$. It can
# match a spiked spectrum in both stable rank and Frobenius norm. But its centres lie in only $r$
# dimensions, where two of them can fall close together. Does a model tell the two spectra apart?

# %%
with_flat = list(contexts.loc[contexts["spectrum"] == "flat", "model"].unique())
shared_ranks = sorted(set(ranks) & set(design.flat_ranks))
by_shape = balanced.assign(spectrum="spiked")
if with_flat:
    flat = chapter.sweep(
        accuracy,
        classifier=[*with_flat, *simple.values()],
        spectrum=["flat"],
        stable_rank=design.flat_ranks,
    )
    spiked = by_shape[by_shape["classifier"].isin(flat["classifier"])]
    by_shape = pd.concat([spiked, flat])


def lead(classifier, stable_rank):
    """Balanced accuracy with a spiked spectrum, less that with a flat one."""
    on_flat = outcomes(classifier, stable_rank, spectrum="flat")
    return Estimate.mean(outcomes(classifier, stable_rank) - on_flat)


leads = chapter.sweep(lead, classifier=with_flat, stable_rank=shared_ranks)
leads.iloc[:, :5].round(2)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
shapes = by_shape.groupby("classifier", sort=False)
figure, panels = plots.panels(len(shapes), height=2.5, sharey=True)
for axes, (classifier, rows) in zip(panels, shapes, strict=True):
    plots.curves(axes, rows, "stable_rank", "accuracy", by="spectrum")
    axes.set(title=classifier, xlabel="stable rank", ylabel="accuracy", ylim=(0, 1.02))
panels[-1].legend(loc="lower right")
chapter.figure(
    figure,
    "planted-shapes",
    caption=f"Balanced prompts, by the shape of the spectrum: {sample}, with 95% bands.",
    alt="Accuracy against stable rank for each shape, in a panel for each classifier.",
    data=by_shape.drop(columns="pattern"),
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
check, evidence = None, "This run has no flat spectrum with the stable rank of a spiked one."
if len(leads):
    ahead = Estimate.read(leads, "lead", "classifier", "stable_rank")[:, 0]
    check = at_least(ahead, 1e-9)
    evidence = (
        f"At stable rank {shared_ranks[0]:g}, the spiked spectrum leads by "
        + listed(f"{ahead[i]:.2f} for {literal(name)}" for i, name in enumerate(with_flat))
        + ". The theorems are upper bounds, and allow this."
    )
chapter.claim(
    "shape-matters-to-models",
    "This book",
    "At the same low stable rank, language models find a flat spectrum harder than a spiked one.",
    check=check,
    evidence=evidence,
)

# %% [markdown]
# ## How much does the scale matter?
#
# The scale $s$ is our choice, and no model was trained on such vectors. A model that does badly
# here may only want them louder or softer. So a side study changes $s$, on balanced prompts at the
# two extreme stable ranks. It has fewer contexts. The simple classifiers ignore the scale.

# %%
scales = sorted({design.scale, *design.other_scales})
n_few = min(design.n_scale_contexts, design.n_contexts)


def at_scale(classifier, scale):
    low = outcomes(groups[classifier], ranks[0], scale=scale)[:n_few]
    high = outcomes(groups[classifier], ranks[-1], scale=scale)[:n_few]
    size = design.queries_per_context * len(groups[classifier])
    return {
        "accuracy": Estimate.share(size * high, size),
        "gain": Estimate.mean(high - low),
    }


judged = [*models, "mean of the models"]
by_scale = chapter.sweep(at_scale, classifier=judged, scale=scales)
by_scale.pivot(index="classifier", columns="scale", values="accuracy").round(2)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, panels = plots.panels(2, height=3.4)
drawn = by_scale[by_scale["classifier"].isin(models)]
labels = {"accuracy": f"accuracy at stable rank {ranks[-1]:g}", "gain": f"gain {span}"}
for axes, (measure, label) in zip(panels, labels.items(), strict=True):
    plots.curves(axes, drawn, "scale", measure, by="classifier")
    plots.log_x(axes, scales)
    axes.set(xlabel="scale s", ylabel=label)
panels[0].set_ylim(0, 1.02)
panels[0].legend()
panels[1].axhline(0, color=plots.GREY, linestyle=":", gid="guide")
chapter.figure(
    figure,
    "planted-scale",
    caption=f"The side study: balanced prompts, {n_few * design.queries_per_context:,} a point "
    f"from {plural(n_few, 'context')}, with 95% bands.",
    alt="Accuracy, and its gain from stable rank, against the scale, with a curve for each model.",
    data=drawn,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
extremes = by_scale.groupby("classifier")["accuracy"].agg(["min", "max"]).loc[models]
chapter.say(
    f"Across these scales, accuracy at stable rank {ranks[-1]:g} runs "
    + listed(f"from {a:.2f} to {b:.2f} for {literal(name)}" for name, a, b in extremes.to_records())
    + "."
)
mean_gain = Estimate.read(by_scale, "gain", "scale", classifier="mean of the models")
chapter.claim(
    "gain-at-every-scale",
    "This book",
    f"The models' mean gain {span} is positive at every scale that was tried.",
    check=at_least(mean_gain, 1e-9) if len(ranks) > 1 else None,
    evidence="It is "
    + listed(f"{mean_gain[i]:.2f} at scale {scale:g}" for i, scale in enumerate(scales))
    + ".",
)

# %% [markdown]
# ## What this does not show
#
# Planted vectors tell us what geometry *can* do to a model. They do not tell us how much it explains
# for real words, whose stable ranks span a narrower range, and whose labels mean something. They lie
# in a random subspace, where a model's own features do not. And a ranking of the models holds only at
# the scale at which it was measured.
#
# ## Exercises
#
# **Exercise 1.** The sets of words in the last chapter have stable ranks of about 2 to 4. How much
# accuracy would that range alone be worth here, on balanced prompts?

# %% tags=["solution"] jupyter={"source_hidden": true}
start, end = (min(ranks, key=lambda rank: abs(rank - wanted)) for wanted in (2, 4))
worth = Estimate.mean(outcomes(models, end) - outcomes(models, start))
chapter.solution(
    f"From stable rank {start:g} to {end:g}, the models' mean accuracy changes by {worth:.3f}. "
    f"The whole range gives {gain(models, ranks[-1]):.3f}. A study of words sees only the former."
)

# %% [markdown]
# **Exercise 2.** Where do the wrong answers go under the last pattern? `run.table` counts those
# that name a class too large to be queried. Compare with the first pattern.

# %% tags=["solution"] jupyter={"source_hidden": true}
main = run.table.query("study == 'main' and spectrum == 'spiked' and model not in @unfinished")
totals = main.groupby("pattern")[["n_wrong_to_majority", "n_wrong"]].sum()
chapter.solution(
    "Over all models and stable ranks, those classes get "
    + listed(
        f"{to:,} of {of:,} wrong answers under pattern {p}" for p, to, of in totals.to_records()
    )
    + ". Theorem 6 expects errors to drift towards the classes with many examples."
)

# %% [markdown]
# **Exercise 3.** Linear attention sums each class's examples, which favours large classes. Let it
# average them instead, on the same contexts, at the highest stable rank and under the last pattern.

# %% tags=["solution"] jupyter={"source_hidden": true}
last_cell = {"stable_rank": ranks[-1], "pattern": patterns[-1]}
counts = sorted(design.patterns[-1], reverse=True)
unit = record.unit.model_copy(update=last_cell | {"counts": counts})
right = []
for task in (draw_episode(unit, index) for index in range(design.n_contexts)):
    means = np.array([task.examples[task.labels == k].mean(axis=0) for k in range(len(counts))])
    right.append(np.sum((task.queries @ means.T).argmax(axis=1) == task.answers))
chapter.solution(
    f"Averaging scores {Estimate.share(right, design.queries_per_context):.2f}, and summing "
    f"{accuracy('linear attention', **last_cell):.2f}. On the same prompts the models score "
    + listed(f"{accuracy(name, **last_cell).value:.2f}" for name in models)
    + "."
)
