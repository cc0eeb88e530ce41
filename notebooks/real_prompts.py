# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Real prompts
#
# You sort customers' messages with a language model, and your prompt has twelve examples of one kind
# and a single one of another. [Theorem 6](theorem_6.ipynb) warns that linear attention would neglect
# the rare kind. **Does a language model do so on real sentences, what cures it, and does geometry say
# which class will pay?** This study is the book's own. To ask the first two questions of your own
# prompt, run [`isotropy-icl audit`](../manual/audit.md).

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0  # of the controls' shuffles
results: str = None  # a results folder to use alone
settings: dict = None  # of the experiment real_prompts, which then runs

# %% tags=["hide-input"] jupyter={"source_hidden": true}
import warnings

import numpy as np
import pandas as pd

import isotropy_icl as icl
from isotropy_icl.auditing import calibrate
from isotropy_icl.chapter import Chapter, listed, literal, plots
from isotropy_icl.experiments import load_results
from isotropy_icl.experiments.llm import short_names
from isotropy_icl.experiments.real_prompts import ENCODER
from isotropy_icl.stats import Estimate, at_least

chapter = Chapter(globals())
warnings.filterwarnings("ignore", "IProgress not found")  # transformers, in a kernel

# %% [markdown]
# ## The design, fixed before the run
#
# Banking77 (PolyAI; Casanueva et al., 2020) sorts questions to a bank into 77 *intents*, such as
# "card arrival". We draw 20 random sets of four intents. A prompt holds 12, 4, 2 and 1 examples of
# them, shuffled, as lines of `sentence -> intent`. The counts rotate, so each intent takes each
# count, and an attractive name cannot pass for a majority. A set's prompts share their queries, and
# the model answers with the likeliest label. An intent's *recall* is the share of its queries that
# get the right answer.
#
# The four cards below are the four tests that we wrote down. Each must pass for every model, and
# only whole sets count as independent. In simulations before the run, a card found a gain of 0.15
# nine times in ten, and one of 0.10 less than half the time. It found a correlation of 0.46 almost
# always, and one of 0.25 three times in ten.

# %%
source = "smoke" if profile == "smoke" else "paper" if settings else "recorded"
run = load_results("real_prompts", source, settings, device, results)
design, n_classes = run.settings, len(run.settings.counts)

names = short_names(design.models) | {ENCODER: "linear attention"}
rows = run.table.assign(model=run.table["model"].map(names))  # one for each answer
rows["right"] = rows["answer"] == rows["label"]
n_sets = rows.groupby("model")["subset"].nunique().reindex(names.values(), fill_value=0)
*models, linear = names.values()
models = [name for name in models if n_sets[name] >= min(5, design.n_subsets)]
if not models or n_sets[linear] < design.n_subsets:
    raise icl.InputError(f"Too little is on record. {run.describe()}")
rotations = rows[rows["prompt"] < n_classes]

# %% tags=["hide-input"] jupyter={"source_hidden": true}
n_asked = {names[record.unit.model]: record.unit.n_queries for record in run.records}
sizes = [f"{literal(m)} ({n_sets[m]} sets, {n_asked[m]} queries an intent)" for m in models]
unfinished = [
    f"{literal(name)}, at {n} of {design.n_subsets} sets{'' if name in models else ' and left out'}"
    for name, n in n_sets.items()
    if n < design.n_subsets
]
origin = {"recorded": "Recorded", "paper": "Your settings", "smoke": "A toy table"}[source]
chapter.provenance(
    f"{origin}, in float32: {listed(sizes)}."
    + (f" **Not finished:** {'; '.join(unfinished)}." if unfinished else "")
)
sample = f"{n_sets[models].sum() * n_classes} prompts over all models"

# %% [markdown]
# ## Is the bias there?
#
# The queries come equally from all intents, so a fair model would name the majority in a quarter of
# its answers. Beside the models we run the paper's linear attention, with $W = I$, on the same
# examples and queries. Its inputs are the sentences' embeddings from `all-MiniLM-L6-v2`, less the
# mean of the whole file.


# %%
def recall(model, count):
    own = rotations[(rotations["model"] == model) & (rotations["count"] == count)]
    right = own.groupby("subset")["right"]
    return Estimate.share(right.sum(), right.size())


def named(model, seed):
    """The share of the answers that name the majority, and a random intent."""
    own = rotations[rotations["model"] == model]
    intents = own.sort_values("count").groupby(["subset", "prompt"])["label"]
    # Sorted by count, a prompt's last intent is its majority.
    picks = {"majority": "last", "random": np.random.default_rng(seed).choice}
    hits = {name: own["answer"].eq(intents.transform(picks[name])) for name in picks}
    by_set = pd.DataFrame(hits).groupby(own["subset"]).mean()
    return {name: Estimate.mean(by_set[name]) for name in picks}


counts = sorted(set(design.counts))
recalls = chapter.sweep(recall, model=[*models, linear], count=counts)
shares = chapter.sweep(named, model=models)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(height=3.4)
plots.curves(axes, recalls, "count", "recall", by="model")
plots.log_x(axes, counts)
axes.set(xlabel="the intent's examples in the prompt", ylabel="recall", ylim=(0, 1.02))
axes.legend(loc="lower right")
chapter.figure(
    figure,
    "real-recall",
    caption="The same intents and queries at each count, with 95% bands.",
    alt="Recall against an intent's number of examples, for each model and for linear attention.",
    data=recalls,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def is_favoured(column):
    return at_least(Estimate.read(shares, column), 1 / n_classes, "the share of the answers")


chapter.claim(
    "real-prompts-favour-majority",
    "This book",
    "On real sentences, each model names the prompt's majority label more often than it should.",
    check=is_favoured("majority"),
    evidence=f"We used {sample}.",
    control=("a random intent taken for the majority", is_favoured("random")),
)
found_shares = [
    f"{Estimate.read(shares, 'majority', model=m):.0%} for {literal(m)}" for m in models
]
chapter.say(
    "The card follows the least biased model, and asks more than a 95% interval does. At 95%, the "
    f"majority's share is {listed(found_shares)}."
)

# %% [markdown]
# ## Which cure wins?
#
# Three cures add an offset to each label's log-probability, and leave the prompt alone:
#
# - **Log count** subtracts the logarithm of the label's number of examples.
# - **Contextual** calibration (Zhao et al., 2021) subtracts what the label scores on empty queries,
#   such as "N/A".
# - **Batch** calibration (Zhou et al., 2023) subtracts its mean score on other, unlabelled queries.
#
# Two more change the prompt. **Balanced** drops examples until every intent has one. **Even** gives
# every intent five, which keeps the prompt's length but needs new examples.
#
# Batch calibration assumes that a label which scores high on average is being favoured. But it may
# simply be right more often. So we also weight the queries 12:4:2:1, like the prompt, both to fit
# the offsets and to measure accuracy. We call those queries *skewed*, and the equal mix *balanced*.


# %%
def accuracies(record):
    """scores[prompt, query, label]. The prompts are the rotations, balanced
    and even. The queries cycle through the intents, and the empty ones come last."""
    scores, dealt = np.array(record.data["scores"]), np.array(record.data["counts"])
    truth = np.arange(len(record.data["queries"])) % n_classes
    for turn in range(n_classes):
        mixes = {"balanced": np.ones(n_classes), "skewed": dealt[turn]}
        for queries, mix in mixes.items():
            cured = calibrate(scores[turn], truth, dealt[turn], mix / mix.sum())
            cured |= {"balanced": scores[-2], "even": scores[-1]}
            for cure, own in cured.items():
                right = own[: len(truth)].argmax(axis=1) == truth
                cell = names[record.unit.model], queries, record.unit.subset, cure
                yield *cell, np.average(right, weights=mix[truth])


cures = ["log_count", "contextual", "batch", "balanced", "even"]
scored = [record for record in run.records if record.unit.model != ENCODER]
accuracy = pd.DataFrame(
    [row for record in scored for row in accuracies(record)],
    columns=["model", "queries", "subset", "cure", "accuracy"],
).pivot_table("accuracy", ["model", "queries", "subset"], "cure", "mean")


# %%
def gain(model, queries, cure, seed):
    """Set by set. The control swaps cured and plain at random."""
    own = accuracy.loc[model, queries]
    change = own[cure] - own["none"]
    swapped = change * np.random.default_rng(seed).choice([-1, 1], len(change))
    return {"gain": Estimate.mean(change), "swapped": Estimate.mean(swapped)}


gains = chapter.sweep(gain, model=models, queries=["balanced", "skewed"], cure=cures)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, panels = plots.panels(2, height=3.6, sharex=True, sharey=True)
places = np.arange(len(cures))
for axes, kind in zip(panels, ["balanced", "skewed"], strict=True):
    for index, name in enumerate(models):
        found = Estimate.read(gains, "gain", model=name, queries=kind)
        at, color = places + 0.2 * (index - (len(models) - 1) / 2), plots.COLORS[index]
        axes.vlines(at, *found.interval(), color=color)
        axes.plot(at, found.value, "osD"[index], color=color, label=name)
    axes.axhline(0, color=plots.GREY, linestyle=":", gid="guide")
    axes.set_xticks(places, [cure.replace("_", "\n") for cure in cures])
    axes.set(title=f"{kind} queries", xlabel="cure", ylabel="gain in accuracy")
panels[0].legend(loc="lower left")
chapter.figure(
    figure,
    "real-cures",
    caption="Paired gains, with 95% intervals. With balanced queries, accuracy is mean recall.",
    alt="Each cure's gain in accuracy for each model, with balanced and with skewed queries.",
    data=gains,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def batch_gains(queries, column):
    found = Estimate.read(gains, column, queries=queries, cure="batch")
    return at_least(found, 0, "the gain in accuracy")


for kind, wording in [("balanced", "equally from all classes"), ("skewed", "in the prompt's mix")]:
    chapter.claim(
        f"batch-calibration-{kind}",
        "This book",
        f"Batch calibration raises each model's accuracy when queries come {wording}.",
        check=batch_gains(kind, "gain"),
        evidence=f"We used {sample}.",
        control=("cured and plain swapped at random", batch_gains(kind, "swapped")),
    )


def standings(model, queries):
    means = accuracy.loc[model, queries].mean()
    best = means[cures].idxmax()
    return f"{means['none']:.2f} to {means[best]:.2f} ({best.replace('_', ' ')})"


chapter.say(
    "The leading cure takes accuracy, with balanced and then skewed queries:\n\n"
    + "\n".join(
        f"- for {literal(m)}, from {standings(m, 'balanced')}, and from {standings(m, 'skewed')}."
        for m in models
    )
    + "\n\nA leader picked afterwards is flattered, so compare the intervals in the figure."
)

# %% [markdown]
# ## Does geometry say which class will pay?
#
# Counts alone predict one recall for all intents with the same number of examples. Geometry says
# more: linear attention loses a rare class when its embeddings point the same way as a larger
# class's. We subtract each count's mean from both recalls, linear attention's and the model's, and
# correlate what is left. If geometry adds nothing to the counts, that correlation is 0.


# %%
def both_recalls(model):
    """The model's recall and linear attention's, on the very same queries."""
    own, theory = (rotations[rotations["model"] == name] for name in (model, linear))
    both = own.merge(theory, on=["subset", "prompt", "row", "label", "count"])
    intents = both.groupby(["subset", "prompt", "label", "count"], sort=False)
    return intents.agg(
        recall=("right_x", "mean"), linear=("right_y", "mean"), n=("row", "size")
    ).reset_index()


def correlation(pairs, beyond):
    both = pairs[["linear", "recall"]]
    left = both - pairs.groupby(beyond)[["linear", "recall"]].transform("mean")
    x, y = (left / left.std(ddof=0).clip(lower=1e-9)).T.to_numpy()
    r = np.mean(x * y)
    # To first order, a correlation is the mean of these.
    terms = pd.Series(r + x * y - r * (x**2 + y**2) / 2)
    return Estimate.mean(terms.groupby(pairs["subset"].to_numpy()).mean())


def geometry(model, seed):
    pairs = both_recalls(model)
    by_set = pairs["linear"].to_numpy().reshape(n_sets[model], -1)
    shift = np.random.default_rng(seed).integers(1, len(by_set))
    strangers = pairs.assign(linear=np.roll(by_set, shift, axis=0).ravel())
    return {"r": correlation(pairs, "count"), "other": correlation(strangers, "count")}


links = chapter.sweep(geometry, model=models)

# %% [markdown]
# To see what a correlation means here, take the intents that have one example, and group them by
# how well linear attention does.


# %%
def rare_recall(model, linear_recall):
    rare = both_recalls(model).query(f"count == {counts[0]}")
    asked = rare["n"] * ((2 * rare["linear"]).round() == 2 * linear_recall)
    sums = rare.assign(asked=asked, hits=asked * rare["recall"]).groupby("subset")
    return Estimate.share(sums["hits"].sum(), sums["asked"].sum())


grouped = chapter.sweep(rare_recall, model=models, linear_recall=[0, 0.5, 1])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(height=3.4)
plots.curves(axes, grouped, "linear_recall", "rare_recall", by="model")
axes.set_xticks([0, 0.5, 1])
axes.set(xlabel="linear attention's recall, to the nearest half", ylabel="the model's recall")
axes.set_ylim(0, 1.02)
axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)
chapter.figure(
    figure,
    "real-geometry",
    caption="The rarest intents, with 95% bands; ties round to 0 or 1. Counts alone predict flat lines.",
    alt="Each model's recall of the rarest intent, against that of linear attention.",
    data=grouped,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def is_linked(column):
    return at_least(Estimate.read(links, column), 0, "the correlation")


chapter.claim(
    "geometry-says-who-pays",
    "This book",
    "Linear attention on sentence embeddings predicts each model's recall by class, beyond the counts.",
    check=is_linked("r"),
    evidence=f"We used {sample}.",
    control=("the embeddings of another set", is_linked("other")),
)
found_links = [f"{Estimate.read(links, 'r', model=m):.2f} for {literal(m)}" for m in models]
chapter.say(
    "The card follows the interval that reaches lowest. At 95%, the correlation is "
    f"{listed(found_links)}. Recalls from so few queries are noisy, so that of the true recalls "
    "may differ."
)

# %% [markdown]
# A correlation does not show that the model computes linear attention: both may just find the same
# sentences ambiguous.
#
# ## If you write few-shot prompts
#
# The recorded runs use one data set, one template and one family of small models. They suggest:
#
# 1. [Measure each class's recall](../manual/audit.md), since an average hides the rare ones. The
#    larger the model, the less it leaned, and the less any cure gained.
# 2. If all classes matter equally, calibrate, or add examples of the rare ones. Dropping examples
#    helped only the smallest model, and hurt the largest.
# 3. If your queries are as skewed as your prompt, its lean is partly right. Batch calibration and
#    dropping examples can then cost accuracy, and no cure gains much.
#
# ## Exercises
#
# **Exercise 1.** Some sets are harder than others. Does geometry still pick the victim among the
# intents of one set?

# %% tags=["solution"] jupyter={"source_hidden": true}
within = {name: correlation(both_recalls(name), ["subset", "count"]) for name in models}
chapter.solution(
    "Subtract the mean of each set and count instead. The correlation is then "
    f"{listed(f'{r:.2f} for {literal(name)}' for name, r in within.items())}."
)

# %% [markdown]
# **Exercise 2.** Calibration also removes a taste for certain names. Does contextual calibration
# help the even prompt, which has no majority?


# %% tags=["solution"] jupyter={"source_hidden": true}
def even_gain(record):
    truth, equal = np.arange(len(record.data["queries"])) % n_classes, np.ones(n_classes)
    cured = calibrate(record.data["scores"][-1], truth, equal, equal / n_classes)
    recall = {cure: np.mean(own.argmax(axis=1) == truth) for cure, own in cured.items()}
    return recall["contextual"] - recall["none"]


even_gains = [
    f"{Estimate.mean([even_gain(r) for r in run.records if names[r.unit.model] == name]):+.2f} "
    f"for {literal(name)}"
    for name in models
]
chapter.solution(
    f"Its mean recall changes by {listed(even_gains)}. A gain here owes nothing to the counts."
)
