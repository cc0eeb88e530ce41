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
# When one set of words is easier than another, the stable rank of its classes differs, but so do
# their meanings, labels and spelling. The [last chapter](language_models.ipynb) could therefore only
# look for a correlation.
#
# **Does geometry itself change what a language model learns in context?** To find a cause, change
# one thing. A model reads each word as a vector, and nothing stops us from choosing the vectors. So
# we draw the [theory's tasks](setting.ipynb), and hand them to a frozen model in place of words. This
# experiment is the book's own: the theorems promise nothing about language models.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0  # of this page's shuffle, and of a study of your own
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
from isotropy_icl.experiments import load_results
from isotropy_icl.experiments.llm import short_names
from isotropy_icl.experiments.planted import PROFILES, context_table
from isotropy_icl.stats import Estimate, at_least

chapter = Chapter(globals())
plt.rcParams["text.parse_math"] = False  # a model's name is its owner's text
warnings.filterwarnings("ignore", "IProgress not found")  # transformers, in a kernel


def chosen_study():
    """The profile and the settings that this page's parameters ask for."""
    changed = (settings or {}) | ({"models": [model]} if model else {})
    study = dict(PROFILES[profile]) | {"seed": seed} | changed
    if seed and not changed:  # a new seed alone starts no long run
        earlier = load_results("planted", "recorded", study, device, results)
        study["seed"] = seed if earlier.records else 0
    # The recorded profile computes nothing, so a study of your own only borrows from it.
    return "paper" if changed and profile == "recorded" else profile, study


# %% [markdown]
# ## A prompt with no words
#
# A task has $K$ classes in $d$ dimensions, with energy $F$. Its input $x$ becomes the embedding
#
# $$e(x) = \bar e + \ell\,\frac{Qx}{\sqrt{F/K + d}}.$$
#
# Here $\bar e$ is the mean of the model's token embeddings, and the length $\ell$ is their typical
# distance from it. The root is $x$'s typical length. The columns of $Q$ are random and orthonormal, so
# angles and the stable rank are kept. The rest is real tokens, with random letters as labels:
#
# ```text
# [vector] -> B
# [vector] -> F
# ...
# [vector] ->
# ```
#
# One such list of examples is a *context*, and serves several queries. The answers come from the
# experiment `planted`. Change one of [its settings](../manual/experiments.md), and the notebook computes
# that study.

# %%
source, study = chosen_study()
run = load_results("planted", source, study, device, results)

design, unfinished = run.settings, {unit.model for unit in run.missing}
contexts = context_table([r for r in run.records if r.unit.model not in unfinished])
if contexts.empty:
    raise icl.InputError("No model is finished. Run `isotropy-icl run planted` first.")
contexts["model"] = contexts["model"].map(short_names(design.models))
models = list(contexts["model"].unique())
ranks, last = design.stable_ranks, len(design.patterns)

cell = ["spectrum", "stable_rank", "pattern", "scale", "context"]
scores = contexts.pivot(index=cell, columns="model", values="language_model")
scores["linear attention"] = contexts.groupby(cell)["linear_attention"].first()


def outcomes(who, stable_rank, pattern=1, spectrum="spiked", scale=design.scale):
    """Accuracy on each context. For a list of classifiers, it is their mean."""
    rows = scores.loc[spectrum, stable_rank, pattern, scale]
    return rows[np.atleast_1d(who)].to_numpy().mean(axis=1)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
n_contexts, n_queries = design.n_contexts, design.queries_per_context
sample = f"{n_contexts * n_queries:,} prompts a point, from {plural(n_contexts, 'context')}"
chapter.provenance(
    f"{'Recorded results' if source == 'recorded' else 'Results for these settings'} of "
    f"{listed(map(literal, models))}, in {listed(run.table['precision'].unique())}, with the "
    f"study's seed {design.seed}."
    + (f" **Not finished:** {listed(map(literal, sorted(unfinished)))}." if unfinished else "")
)
chapter.say(
    f"Here $K = {len(design.patterns[0])}$, $d = {design.dim}$ and $F/K = {design.signal:g}$. The "
    f"classes' numbers of examples are {design.patterns[0]} in pattern 1 and "
    f"{design.patterns[-1]} in pattern {last}. Queries come from the "
    f"{run.records[0].unit.n_queried} smallest classes."
)
even_first, even_last = (len(set(design.patterns[i])) == 1 for i in (0, -1))
span = f"from stable rank {ranks[0]:g} to {ranks[-1]:g}"

# %% [markdown]
# ## Does stable rank raise accuracy?
#
# The error bound of [Theorem 5](theorem_5.ipynb) falls as the stable rank rises. So we raise the
# stable rank of a spiked spectrum, and keep its energy fixed. Linear
# attention with $W = I$ gets the very same tasks.
#
# Each context keeps its rotations, noise, order and letters at every rank, so comparing within a
# context removes much of the luck. We judge the two end ranks and not every step, a choice made after
# seeing the curves. As a control, we shuffle the ranks within each context.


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
gains = chapter.sweep(gain, classifier=models)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(height=3.6)
plots.curves(axes, by_rank, "stable_rank", "accuracy", by="classifier")
axes.axhline(1 / len(design.patterns[0]), color=plots.GREY, linestyle=":", gid="guide")
plots.log_x(axes, ranks)
axes.set(xlabel="planted stable rank", ylabel="accuracy", ylim=(0, 1.02))
axes.legend(loc="lower right", bbox_to_anchor=(1, 0.15))
chapter.figure(
    figure,
    "planted-accuracy",
    caption=f"Accuracy under pattern 1: {sample}, with 95% bands. The dotted line is guessing.",
    alt="Accuracy against the planted stable rank, for each model and for linear attention.",
    data=by_rank,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def gains_are_positive(column):
    return at_least(Estimate.read(gains, column), 0, "the gain in accuracy")


chapter.claim(
    "rank-causes-accuracy",
    "This book",
    "Each language model tried is more accurate at the highest planted stable rank than the lowest.",
    check=gains_are_positive("gain") if even_first else None,
    evidence=f"We went {span}, with {sample}.",
    control=("the ranks shuffled within each context", gains_are_positive("shuffled")),
)
dips = [
    f"{literal(name)} changes by {step:+.3f} from stable rank {low:g} to {high:g}"
    for name in models
    for low, high in pairwise(ranks)
    if (step := Estimate.mean(outcomes(name, high) - outcomes(name, low))).value < 0
]
if dips:
    chapter.say(f"Not every step is a gain. The accuracy of {listed(dips)} (95% interval).")

# %% [markdown]
# ## Is stable rank all that matters?
#
# A flat spectrum can match a spiked one in both stable rank and energy, and yet be
# [harder for linear attention](theorem_5.ipynb). If a language model also tells them apart, then the
# cause is the geometry, and stable rank is only one summary of it.


# %%
def lead(classifier, stable_rank):
    """Accuracy with a spiked spectrum, less that with a flat one."""
    flat = outcomes(classifier, stable_rank, spectrum="flat")
    return Estimate.mean(outcomes(classifier, stable_rank) - flat)


with_flat = list(contexts.loc[contexts["spectrum"] == "flat", "model"].unique())
shared_ranks = sorted(set(ranks) & set(design.flat_ranks))
leads = chapter.sweep(lead, classifier=with_flat, stable_rank=shared_ranks[:1])
by_shape = {
    name: chapter.sweep(accuracy, classifier=with_flat, spectrum=[name], stable_rank=at)
    for name, at in [("spiked", ranks), ("flat", design.flat_ranks)]
}

# %% tags=["hide-input"] jupyter={"source_hidden": true}
if with_flat:
    figure, axes = plots.panels(height=3.4)
    for (shape, rows), line in zip(by_shape.items(), ["-", "--"], strict=True):
        label = f"{{}}, {shape}"
        plots.curves(axes, rows, "stable_rank", "accuracy", "classifier", label, linestyle=line)
    axes.set(xlabel="planted stable rank", ylabel="accuracy", ylim=(0, 1.02))
    axes.legend(loc="lower right", handlelength=3)
    chapter.figure(
        figure,
        "planted-shapes",
        caption=f"Accuracy under pattern 1, with 95% bands. The flat spectra ran on "
        f"{len(with_flat)} of the {plural(len(models), 'model')}.",
        alt="Accuracy against stable rank, for spiked and for flat spectra.",
        data=by_shape,
    )

# %% tags=["hide-input"] jupyter={"source_hidden": true}
check, evidence = None, "This run has no flat spectrum with the stable rank of a spiked one."
if len(leads):
    check = at_least(Estimate.read(leads, "lead"), 0, "the spiked spectrum's lead")
    evidence = f"Both spectra had stable rank {shared_ranks[0]:g}, with {sample}."
chapter.claim(
    "shape-matters-to-models",
    "This book",
    "At equal, low stable rank, the language models tried find flat spectra harder than spiked ones.",
    check=check,
    evidence=evidence,
)
if check is not None and check.passed:
    same_models = gains[gains["classifier"].isin(with_flat)]
    chapter.say(
        f"So **geometry is a cause** of accuracy, and stable rank does not capture all of it. Here "
        f"shape alone moves accuracy by about {leads['lead'].mean():.2f}, where going {span} moves "
        f"the same models by {same_models['gain'].mean():.2f}."
    )

# %% [markdown]
# ## Does stable rank soften imbalance?
#
# [Theorem 6](theorem_6.ipynb) suggests that imbalance hurts the small classes, and that a high stable
# rank is a buffer. As there, we compare the last pattern with the first by the gap, and by the
# retained share, which we chose after seeing the gap. Both are noisy, so we judge the models' mean.

# %%
groups = {name: [name] for name in models} | {"mean of the models": models}


def costs(classifier, stable_rank):
    """Each context's part in the gap and in the retained share."""
    first, final = (outcomes(groups[classifier], stable_rank, n) for n in (1, last))
    whole = first.mean() or np.nan  # a share of nothing is undefined
    share = final.mean() / whole
    # To first order, a ratio of two means is the mean of these.
    return {"gap": first - final, "retained": share + (final - share * first) / whole}


def imbalance(classifier, stable_rank):
    here, lowest = costs(classifier, stable_rank), costs(classifier, ranks[0])
    change = {f"{name}_change": here[name] - lowest[name] for name in here}
    return {name: Estimate.mean(parts) for name, parts in (here | change).items()}


losses = chapter.sweep(imbalance, classifier=groups, stable_rank=ranks)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, panels = plots.panels(2, height=3.6)
drawn = {name: losses[losses["classifier"] == name] for name in groups}
labels = {"gap": "gap in accuracy", "retained": "retained share"}
for axes, (measure, label) in zip(panels, labels.items(), strict=True):
    for name in models:
        axes.plot(ranks, drawn[name][measure], linewidth=0.9, label=name)
    mean = Estimate.read(drawn["mean of the models"], measure)
    plots.curve(axes, ranks, mean, "mean of the models", color="black", linewidth=2.2)
    plots.log_x(axes, ranks)
    axes.set(xlabel="planted stable rank", ylabel=label)
panels[1].legend(loc="lower right")
chapter.figure(
    figure,
    "planted-imbalance",
    caption=f"What pattern {last} costs against pattern 1. The mean, which is judged, has a 95% band.",
    alt="The gap and the retained share against stable rank, for each model and for their mean.",
    data=losses,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
comparable, top = even_first and not even_last, imbalance("mean of the models", ranks[-1])
gaps = [imbalance(name, ranks[-1])["gap"] for name in models]
chapter.claim(
    "imbalance-causes-errors",
    "This book",
    "Even at the highest planted stable rank, imbalance lowers each language model's accuracy on small classes.",
    check=at_least(gaps, 0, "the gap") if comparable else None,
    evidence=f"We used {sample}.",
)
keeping = at_least(top["retained_change"], 0, "the rise in the retained share")
chapter.claim(
    "rank-raises-retained-share",
    "This book",
    "Under imbalance, language models on average retain a larger share of accuracy at high planted rank.",
    check=keeping if comparable else None,
    evidence=f"We followed the mean of {plural(len(models), 'model')} {span}.",
)
if comparable and np.isfinite(top["gap_change"].stderr):
    detectable = (1.96 + 0.84) * top["gap_change"].stderr  # the 5% level, and 80% power
    chapter.say(
        f"Over the same range, the mean gap changes by {top['gap_change']:+.2f}. A test at the 5% "
        f"level would find a true change of {detectable:.2f} four times in five."
    )

# %% [markdown]
# ## What this does not show
#
# Planted vectors tell us what geometry *can* do to a model. They do not tell us how much it explains
# for real words, whose labels mean something. They also lie in a random subspace, unlike a model's
# own features. And the length $\ell$ is our choice, so these results do not rank the models.
#
# ## Exercises
#
# **Exercise 1.** The sets of words in the last chapter have stable ranks of about 2 to 4. How much
# accuracy is that range alone worth here?

# %% tags=["solution"] jupyter={"source_hidden": true}
start, end = (min(ranks, key=lambda rank: abs(rank - wanted)) for wanted in (2, 4))
worth = Estimate.mean(outcomes(models, end) - outcomes(models, start))
whole = Estimate.mean(outcomes(models, ranks[-1]) - outcomes(models, ranks[0]))
chapter.solution(
    f"From stable rank {start:g} to {end:g}, the models' mean accuracy changes by {worth:.3f}. "
    f"The whole range gives {whole:.3f}. Sets of words span only the first range."
)

# %% [markdown]
# **Exercise 2.** A side study multiplies $\ell$ by a `scale`, on fewer contexts. Does the gain from
# stable rank survive?


# %% tags=["solution"] jupyter={"source_hidden": true}
def at_scale(scale):
    n_few = design.n_scale_contexts  # the same contexts at every scale
    low, high = (outcomes(models, rank, scale=scale)[:n_few] for rank in (ranks[0], ranks[-1]))
    return (
        f"- At scale {scale:g}, the models' mean gains {Estimate.mean(high - low):.2f} and reaches "
        f"{Estimate.mean(high):.2f}, over {plural(len(high), 'context')}."
    )


chapter.solution("\n".join(map(at_scale, sorted({design.scale, *design.other_scales}))))
