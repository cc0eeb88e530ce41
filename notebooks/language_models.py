# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Language models
#
# The theory is about Gaussian clouds and one layer of linear attention. **Does its prediction show
# in a real language model that sorts real words?** Appendix J.2 gives a model a list of words with
# their classes, and asks for the class of a new word. If the theory carries over, then sets of
# classes whose centres have a higher stable rank should be easier, and should suffer less when the
# list is imbalanced.
#
# This chapter repeats that experiment. Then it asks what the paper does not: how sure can one be,
# when every set is cut from the same few classes?

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0  # of the permutation test
results: str = None  # a results folder to use alone
model: str = None  # your own: a name on Hugging Face, or a folder
words: str = None  # your own: a table of text and label
patterns: list[list[int]] = None  # your own: examples of each class, one list a pattern
n_subsets: int = None  # sets of classes; 500, but fewer in a smoke run
n_prompts: int = None  # for each set and pattern; 200, but fewer in a smoke run
queries_per_context: int = None  # 10, but 1 at the paper profile
chat_template: bool = None  # true sends the examples as a user's turn
dtype: str = None  # float32 or bfloat16

# %% tags=["hide-input"]
import io
import re
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import stats

from isotropy_icl import InputError
from isotropy_icl.chapter import Chapter, listed, literal, plots
from isotropy_icl.experiments import load_results
from isotropy_icl.experiments.llm import tables as llm_tables
from isotropy_icl.experiments.llm.experiment import sample_contexts
from isotropy_icl.experiments.llm.settings import PAPER_MODELS, PAPER_PATTERNS, PROFILES
from isotropy_icl.language import geometry, trends
from isotropy_icl.stats import Check, Estimate, agrees, at_least, at_most

chapter = Chapter(globals())
plt.rcParams["text.parse_math"] = False  # labels may be a user's own text
warnings.filterwarnings("ignore", "IProgress not found")  # from importing transformers in a kernel

own = {"models": model, "words": words, "patterns": patterns, "n_prompts": n_prompts}
own |= {"queries_per_context": queries_per_context, "chat_template": chat_template, "dtype": dtype}
own = {name: value for name, value in own.items() if value is not None}
# The recorded profile computes nothing, so a study of your own borrows only its settings.
live = profile != "recorded" or bool(own)
overrides = dict(PROFILES[profile]) | own | ({} if n_subsets is None else {"n_subsets": n_subsets})
run = load_results(
    "llm", "paper" if own and profile == "recorded" else profile, overrides, device, results
)

design, records, table = run.settings, run.records, run.table
grams = llm_tables.centres(records)
models = [name for name in design.models if name in grams and name in set(table["model"])]
if not models:
    raise InputError("No subset is on record for these settings. Run `isotropy-icl run llm` first.")
table = table[table["model"].isin(models)]
gaps, prompts = llm_tables.gap_table(table), llm_tables.prompt_table(records)
short = {name: llm_tables.short_name(name) for name in models}
if len(set(short.values())) < len(models):
    short = {name: name for name in models}
classes, vocabulary = list(grams[models[0]]), records[0].inputs
numbered = dict(enumerate(design.patterns, start=1))
imbalanced = [number for number, counts in numbered.items() if counts[0] > counts[-1]]
n_shown = table.groupby("model")["subset"].nunique()
n_majority = design.n_classes - design.n_queried


def name_of(model):
    return literal(short[model])


shown = listed(f"{n_shown[name]} for {name_of(name)}" for name in models)
absent = [literal(name) for name in design.models if name not in models]
chapter.provenance(
    f"{'Computed where this page was built' if live else 'Recorded results'}, in {design.dtype}. "
    f"Of the {design.n_subsets} subsets in the design, this page shows {shown}, each with "
    f"{len(numbered)} × {design.n_prompts} prompts."
    + (" No more pass the filter." if not run.missing and min(n_shown) < design.n_subsets else "")
    + (f" Nothing is on record for {listed(absent)}." if absent else "")
    + (
        " **The run is not complete.** Subsets are taken in a random order, so these are a fair "
        "sample, with wider intervals. `isotropy-icl run llm` adds the rest."
        if run.missing
        else ""
    )
)

# %% [markdown]
# ## The task
#
# > **Appendix J.2.** Take the words at most two steps below each of 13 classes in WordNet, and
# > choose 7 of the classes. A prompt lists 35 words with their labels, in random order, and then a
# > new word. The number of examples of each class follows pattern 1, (5, 5, 5, 5, 5, 5, 5);
# > pattern 2, (9, 8, 6, 5, 4, 2, 1); or pattern 3, (12, 9, 6, 4, 2, 1, 1). Which class gets which count is
# > drawn afresh, and the new word comes from one of the five smallest. The model may answer only
# > with one of the 7 labels. Measure accuracy on 200 prompts, for each pattern and each of 500 subsets.

# %% tags=["hide-input"]
sizes = [len(own_words) for own_words in vocabulary.values()]
chapter.say(
    f"{'Your table' if design.words else 'Our table, from WordNet 3.0 (Princeton University),'} has "
    f"{sum(sizes):,} words in {len(classes)} classes, from {min(sizes):,} to {max(sizes):,} a class. "
    f"Here is a context that {name_of(models[0])} really read, under pattern {len(numbered)}, "
    f"{design.patterns[-1]}."
)

# %% tags=["hide-input"]
example = next(r for r in records if r.unit.model == models[0] and "patterns" in r.data)
labels = np.array(example.data["classes"])
context = sample_contexts(example.unit, {k: vocabulary[k] for k in labels}, len(numbered))[0]
print(context.text + context.queries[0])
answered = example.data["patterns"][-1]["predicted"][: len(context.queries)]
examples_of = dict(zip(context.order, design.patterns[-1], strict=True))
chapter.table(
    pd.DataFrame(
        {
            "query": context.queries,
            "right label (examples)": [f"{labels[k]} ({examples_of[k]})" for k in context.answers],
            "model's label (examples)": [f"{labels[k]} ({examples_of[k]})" for k in answered],
        }
    ).head(10),
    "The queries behind that context. Each is asked alone, and sees none of the others.",
)

# %% tags=["hide-input"]
if not design.words:
    chapter.claim(
        "lion",
        "Section J.2, the example",
        "The pair lion → animal is an example of the task.",
        check=at_least(vocabulary["animal"].count("lion"), 1),
        correction=(
            "Two steps below *animal* reach *vertebrate*, but not *lion*. The example illustrates "
            "the idea, and the stated rule leaves it out.",
            at_least(vocabulary["animal"].count("vertebrate"), 1),
        ),
        evidence=f"The rule gives {len(vocabulary['animal'])} words for *animal*, such as "
        f"{listed(vocabulary['animal'][5::20])}.",
    )
not_run = [name for name in PAPER_MODELS if name not in models]
if not_run:
    chapter.claim(
        "paper-models",
        "Section J.2",
        f"The trends of Tables 2 and 3 appear in {listed(map(llm_tables.short_name, not_run))}.",
        check=None,
        evidence=f"**Not run.** This page shows {listed(map(name_of, models))} instead, which can "
        "neither confirm nor refute a result about other models. With a GPU and access to the "
        "paper's three, `isotropy-icl run llm --profile paper` runs them at the paper's settings.",
    )

# %% [markdown]
# ## The geometry of the classes
#
# A word's vector is the mean of its tokens' input embeddings, and a class's centre is the mean of
# its words. For a subset, stack the centres as rows and subtract their mean. That matrix stands in
# for the theory's matrix of centres. Centring costs one direction, so 7 classes have a stable rank
# of at most 6.
#
# The theory says that size matters as well as shape. To hold size roughly fixed, the paper keeps only
# the subsets whose Frobenius norm is within one standard deviation of the mean.

# %%
candidates = geometry.candidate_subsets(len(classes), design.n_classes, design.seed)
shapes = {}
for name in models:
    stable_rank, norm = geometry.subset_geometry(grams[name].to_numpy(), candidates)
    shapes[name] = pd.DataFrame(
        {"stable_rank": stable_rank, "norm": norm, "kept": geometry.typical_norm(norm)}
    )

# %% tags=["hide-input"]
figure, axes = plots.panels(2 * len(models), height=3.3)
for name, (left, right) in zip(models, axes.reshape(-1, 2), strict=True):
    lengths = np.sqrt(np.diag(grams[name]))
    image = left.imshow(
        grams[name] / np.outer(lengths, lengths), cmap=plots.DIVERGING, vmin=-1, vmax=1
    )
    ticks = range(len(classes)) if len(classes) <= 20 else []
    left.set_xticks(ticks, [classes[k][:14] for k in ticks], rotation=90, fontsize=8)
    left.set_yticks(ticks, [classes[k][:14] for k in ticks], fontsize=8)
    left.set(title=f"{short[name]}: centres")
    left.grid(False)
    figure.colorbar(image, left.inset_axes((1.04, 0, 0.05, 1)), label="cosine", ticks=(-1, 0, 1))

    shape, used = shapes[name], table[(table["model"] == name) & (table["pattern"] == 1)]
    mean, spread = shape["norm"].mean(), shape["norm"].std(ddof=0)
    right.axhspan(mean - spread, mean + spread, color=plots.COLORS[0], alpha=0.1, label="kept")
    right.scatter(shape["stable_rank"], shape["norm"], s=4, c="#aaaaaa", linewidth=0, label="all")
    size = 7 if len(used) > 150 else 16
    right.scatter(
        used["stable_rank"], used["frobenius_norm"], s=size, linewidth=0, label="measured"
    )
    right.set(xlabel="stable rank", ylabel="Frobenius norm", title=f"{short[name]}: subsets")
    right.margins(y=0.2)
    right.legend(
        loc="upper center",
        ncols=3,
        markerscale=1.6,
        handlelength=1,
        handletextpad=0.4,
        columnspacing=0.8,
    )
chapter.figure(
    figure,
    "centres",
    caption=f"The {len(classes)} class centres, as cosines about their mean, and the size and shape "
    f"of {len(candidates):,} subsets of {design.n_classes}. The filter keeps those in the band: "
    + listed(f"{shapes[name]['kept'].sum():,} for {name_of(name)}" for name in models)
    + ". These values are exact.",
    alt="For each model, a heat map of cosines between class centres, and a scatter of Frobenius "
    "norm against stable rank with a horizontal band.",
    data=pd.concat(shapes, names=["model", "candidate"]).reset_index(),
)

# %% [markdown]
# ## Accuracy against stable rank
#
# > **Table 2.** Accuracy has a weak but significant positive correlation with stable rank,
# > particularly when the labels are imbalanced.


# %% tags=["hide-input"]
def draw_trends(data, outcome, ylabel, name, lead):
    groups = data["pattern"].unique()
    figure, axes = plots.panels(
        len(models) * len(groups), columns=min(len(groups), 3), height=2.6, sharey=True
    )
    cells = [(model, pattern) for model in models for pattern in groups]
    for panel, (model, pattern) in zip(np.atleast_1d(axes), cells, strict=True):
        part = data[(data["model"] == model) & (data["pattern"] == pattern)]
        x, y, color = part["stable_rank"], part[outcome], plots.COLORS[models.index(model) % 6]
        many = len(part) > 150
        panel.scatter(
            x, y, s=7 if many else 14, color=color, alpha=0.3 if many else 0.55, linewidth=0
        )
        if x.nunique() >= 3:
            grid, slope = np.linspace(x.min(), x.max()), Estimate.slope(x, y)
            reach = slope.stderr * np.sqrt(x.var(ddof=0) + (grid - x.mean()) ** 2)
            line = Estimate(y.mean() + slope.value * (grid - x.mean()), reach, len(x) - 2)
            plots.curve(panel, grid, line, color=color, marker="")
        if x.nunique() >= 16:
            bins = part.groupby(pd.qcut(x, min(8, len(x) // 8), duplicates="drop"))
            at, means, spreads = (
                bins["stable_rank"].mean(),
                bins[outcome].mean(),
                bins[outcome].std(),
            )
            panel.errorbar(at, means, spreads, fmt="o", color="#222222", linewidth=1, markersize=4)
        title = f"{short[model]}\npattern {pattern}".replace("pattern 1-", "pattern 1 − pattern ")
        panel.set(xlabel="stable rank", ylabel=ylabel, title=title)
    chapter.figure(
        figure,
        name,
        caption=f"{lead} Each small dot is one subset ({shown}). The line is the least-squares fit "
        "with its 95% band. Where there are enough subsets, bars show the mean and one standard "
        "deviation of equally filled bins.",
        alt=f"Scatter plots of {ylabel} against stable rank with fitted lines, by model and pattern.",
        data=data,
    )


typical_error = table["accuracy_se"].median()
draw_trends(
    table,
    "accuracy",
    "accuracy",
    "accuracy",
    f"Accuracy on {design.n_prompts} prompts, where guessing gets {1 / design.n_classes:.2f}. The "
    "paper's claim is a line that rises."
    + (
        f" A dot's own standard error, computed by context, is about {typical_error:.3f}."
        if design.n_contexts > 1
        else ""
    ),
)

# %% tags=["hide-input"]
# The values that the paper prints in its Tables 2 and 3, each from 500 subsets.
printed = pd.read_csv(
    io.StringIO("""table model pattern slope r p_slope rho p_rho
    2 Llama 1 -0.0120 -0.0556 2.14e-1 -0.0628 1.61e-1
    2 Llama 2 0.0130 0.0644 1.51e-1 0.0351 4.33e-1
    2 Llama 3 0.0285 0.1468 9.98e-4 0.1213 6.61e-3
    2 Qwen 1 0.0220 0.1150 1.01e-2 0.0898 4.48e-2
    2 Qwen 2 0.0590 0.3033 4.22e-12 0.2566 5.84e-9
    2 Qwen 3 0.0651 0.3114 1.06e-12 0.2790 2.15e-10
    2 Phi-3 1 -0.0080 -0.0350 4.34e-1 -0.0624 1.64e-1
    2 Phi-3 2 0.0300 0.1340 2.68e-3 0.0800 7.39e-2
    2 Phi-3 3 0.0409 0.1708 1.24e-4 0.1123 1.19e-2
    3 Llama 1-2 -0.0250 -0.1409 1.59e-3 -0.1515 6.77e-4
    3 Llama 1-3 -0.0405 -0.2224 5.04e-7 -0.2143 1.32e-6
    3 Qwen 1-2 -0.0370 -0.2205 6.34e-7 -0.1967 9.43e-6
    3 Qwen 1-3 -0.0431 -0.2440 1.08e-8 -0.2331 2.36e-7
    3 Phi-3 1-2 -0.0380 -0.1965 9.63e-6 -0.1848 3.21e-5
    3 Phi-3 1-3 -0.0489 -0.2339 1.22e-7 -0.2188 7.79e-7"""),
    sep=r"\s+",
).assign(n_subsets=500)
fits = {2: llm_tables.trend_table(table, "accuracy"), 3: llm_tables.trend_table(gaps, "gap")}


def show_beside_paper(number):
    theirs = printed[printed["table"] == number]
    both = pd.concat(
        [
            fits[number].assign(model=fits[number]["model"].map(short)),
            theirs.assign(model=theirs["model"] + " (paper)"),
        ]
    )
    for column, spec in {"slope": "+.3f", "r": "+.2f", "rho": "+.2f"}.items():
        both[column] = both[column].map(f"{{:{spec}}}".format, na_action="ignore")
    names = {"n_subsets": "subsets", "p_slope": "p (slope)", "rho": "ρ", "p_rho": "p (ρ)"}
    columns = ["model", "pattern", "n_subsets", "slope", "r", "p_slope", "rho", "p_rho"]
    chapter.table(
        both[columns].rename(columns=names),
        f"Table {number} for the models run here, above the values that the paper prints for its "
        "own. $r$ is Pearson's correlation and $\\rho$ is Spearman's.",
        number_format=".2g",
    )


def gather(estimates):
    """Several estimates as one, so that a check allows for their number."""
    freedom = min(each.degrees_of_freedom for each in estimates)
    return Estimate(*np.array([(each.value, each.stderr) for each in estimates]).T, freedom)


def against_paper(number, slopes):
    """An interval that holds zero may still rule out an effect of the paper's size."""
    if design.patterns != PAPER_PATTERNS:
        return ""
    ours = pd.DataFrame(
        [(str(pattern), *map(float, slope.interval())) for pattern, slope in slopes.items()],
        columns=["pattern", "low", "high"],
    )
    theirs = printed[printed["table"] == number].merge(ours)
    outside = ~theirs["slope"].between(theirs["low"], theirs["high"])
    return (
        f" The paper's {len(theirs)} slopes for these patterns, in its own models, run from "
        f"{theirs['slope'].min():+.3f} to {theirs['slope'].max():+.3f}. These intervals exclude "
        f"{outside.sum()} of them."
    )


def claim_trend(number, data, outcome, compare, statement):
    for index, name in enumerate(models, start=1):
        parts = dict(list(data[data["model"] == name].groupby("pattern", sort=False)))
        slopes = {
            pattern: Estimate.slope(part["stable_rank"], part[outcome])
            for pattern, part in parts.items()
            if part["stable_rank"].nunique() >= 3 and part[outcome].nunique() > 1
        }
        check = compare(gather(slopes.values()), 0) if slopes else None
        measured = [f"{slope:+.3f} for pattern {pattern}" for pattern, slope in slopes.items()]
        reading = {
            True: " Whether geometry is the cause is a separate claim.",
            False: " This model shows the opposite of the paper's trend.",
            None: " A verdict uses wider intervals, and those show neither the paper's trend in this "
            "model nor its opposite.",
        }
        chapter.claim(
            "-".join([f"table-{number}-{index}", *re.findall("[a-z0-9]+", short[name].lower())]),
            f"Table {number}, on {re.sub(r'[^A-Za-z0-9.-]+', ' ', short[name])}",
            f"In {name_of(name)}, among subsets of these classes, {statement}",
            check=check,
            evidence=f"Over {n_shown[name]} subsets the slope is {listed(measured)}, with 95% "
            f"intervals.{reading[check.passed]}{'' if check.passed else against_paper(number, slopes)}"
            if slopes
            else "A slope needs an imbalanced pattern, and three subsets that differ in stable rank.",
        )


show_beside_paper(2)
claim_trend(
    2,
    table[table["pattern"].isin(imbalanced)],
    "accuracy",
    at_least,
    "accuracy under imbalanced labels rises with stable rank.",
)

# %% [markdown]
# ## The cost of imbalance
#
# Subtract a subset's accuracy under an imbalanced pattern from its accuracy under the balanced one.
# The classes are the same on both sides, so the difference is what imbalance costs.
#
# > **Table 3.** That cost has a weak but significant negative correlation with stable rank.

# %% tags=["hide-input"]
if len(gaps):
    draw_trends(
        gaps,
        "gap",
        "accuracy lost",
        "gaps",
        "Accuracy under pattern 1 less that under another. The paper's claim is a line that falls.",
    )
show_beside_paper(3)
from_balanced = [f"1-{number}" for number in imbalanced if 1 not in imbalanced]
claim_trend(
    3,
    gaps[gaps["pattern"].isin(from_balanced)],
    "gap",
    at_most,
    "the accuracy lost to imbalance falls as stable rank rises.",
)

# %% [markdown]
# ## Where wrong answers go
#
# The theory blames the cost on a pull towards the labels with many examples. The largest classes
# are never asked about, so every vote for them is wrong, and easy to count. The balanced pattern is
# the control: it also has classes that are never asked about, but they are no larger than the rest.

# %% tags=["hide-input"]
wrong = prompts[prompts["predicted"] != prompts["answer"]]
figure, axes = plots.panels(len(models), sharey=True)
rows = []
for panel, name in zip(np.atleast_1d(axes), models, strict=True):
    panel.axvspan(0.5, n_majority + 0.5, color=plots.GREY, alpha=0.08, linewidth=0)
    for number, color in zip(numbered, plots.ordered_colors(len(numbered)), strict=True):
        part = wrong[(wrong["model"] == name) & (wrong["pattern"] == number)]
        if len(part):
            counts = part.groupby(["subset", "predicted_rank"]).size().unstack(fill_value=0)
            counts = counts.reindex(columns=range(design.n_classes), fill_value=0)
            share = Estimate.mean(counts.div(counts.sum(axis=1), axis=0))
            places = np.arange(1, design.n_classes + 1)
            plots.curve(panel, places, share, f"pattern {number}", color=color)
            rows += [(name, number, *row) for row in zip(places, share.value, strict=True)]
    panel.set(title=short[name], ylabel="share of wrong answers", ylim=(0, None), xlim=(0.5, None))
    panel.set(xlabel="label's place, from most examples to fewest")
    panel.xaxis.get_major_locator().set_params(integer=True)
    panel.legend()
shares = pd.DataFrame(rows, columns=["model", "pattern", "place", "share"])
panel.set_ylim(0, 1.15 * max(shares["share"], default=1))
chapter.figure(
    figure,
    "wrong-answers",
    caption=f"Which label the {len(wrong):,} wrong answers chose. Labels in the shaded places are "
    "never the right answer. Bands are 95% intervals over subsets.",
    alt="For each model and pattern, the share of wrong answers against the label's place in the pattern.",
    data=shares,
)

# %% tags=["hide-input"]
by_subset = table.assign(to_majority=table["n_wrong_to_majority"] / table["n_wrong"].clip(lower=1))
wide = by_subset.pivot(index=["model", "subset"], columns="pattern")
testable = bool(from_balanced) and n_majority > 0
if testable:
    last, pulls, losses, sentences = imbalanced[-1], [], [], []
    for name in models:
        accuracy, majority = (wide.loc[name, column] for column in ("accuracy", "to_majority"))
        losses.append(Estimate.mean(accuracy[1] - accuracy[last]))
        pulls.append(Estimate.mean(majority[last] - majority[1]))
        sentences.append(
            f"In {name_of(name)}, accuracy is {Estimate.mean(accuracy[1]):.3f} under pattern 1 and "
            f"{Estimate.mean(accuracy[last]):.3f} under pattern {last}; the {n_majority} largest "
            f"classes take {Estimate.mean(majority[1]):.2f} and {Estimate.mean(majority[last]):.2f} "
            "of the wrong answers."
        )
chapter.claim(
    "majority-label-bias",
    "This book",
    "In the models run here, imbalance lowers accuracy on the small classes, and draws wrong answers to the large ones.",
    check=at_least(gather(losses + pulls), 0) if testable else None,
    evidence=" ".join(sentences)
    if testable
    else "It needs a balanced first pattern, an imbalanced one, and a class that is never queried.",
)

# %% [markdown]
# ## How strong is the evidence?
#
# The p-values above treat each subset as a fresh piece of evidence. That is right for a statement
# about *these* classes. It is not enough for a statement about stable rank, because the subsets keep
# reusing the same classes, and some classes are simply easier than others.

# %% tags=["hide-input"]
balanced = prompts[prompts["pattern"] == 1]
by_class = (
    balanced.assign(right=balanced["predicted"] == balanced["answer"])
    .groupby(["model", "answer", "subset"], observed=True)["right"]
    .mean()
    .reset_index()
    .astype({"model": str, "answer": str})
)
order = by_class.groupby("answer")["right"].mean().sort_values(ascending=False).index
order = order[np.unique(np.linspace(0, len(order) - 1, 20).round().astype(int))]
figure, panel = plots.panels(height=3.4)
rows = []
for index, name in enumerate(models):
    groups = by_class[by_class["model"] == name].groupby("answer")["right"]
    found = {label: Estimate.mean(part) for label, part in groups if label in order}
    means = [each.value for each in found.values()]
    reach = [min(each.interval()[1] - each.value, 1) for each in found.values()]
    places = order.get_indexer(list(found)) + 0.22 * (index - (len(models) - 1) / 2)
    panel.errorbar(places, means, reach, fmt="o", linewidth=1, label=short[name])
    rows += [(name, *row) for row in zip(found, means, reach, strict=True)]
panel.set_xticks(range(len(order)), [label[:14] for label in order], rotation=45, ha="right")
panel.set(xlabel="the query's class", ylabel="accuracy", ylim=(0, 1))
panel.legend()
chapter.figure(
    figure,
    "classes",
    caption=f"Accuracy by class under pattern 1, from {len(balanced):,} prompts, with 95% intervals "
    "over the subsets that hold the class.",
    alt="Accuracy for each class and model, from the easiest class to the hardest.",
    data=pd.DataFrame(rows, columns=["model", "class", "accuracy", "half_interval"]),
)

# %% [markdown]
# Suppose that one easy class happens to raise the stable rank of any subset that it joins. Then
# accuracy and stable rank correlate, and more subsets make the p-value as small as you like, though
# all they repeat is one coincidence. Two tests guard against that.
#
# 1. **Deal the centres to the wrong classes.** Keep every accuracy, shuffle which centre belongs to
#    which class, and recompute the stable ranks. A correlation that such meaningless geometries
#    often match is no evidence. The subsets stay the same: the Frobenius filter is not applied again.
# 2. **Give each class its own effect.** Regress accuracy on stable rank together with one indicator
#    for each class. The slope then comes only from how classes combine.

# %%
n_deals = chapter.size(smoke=199, recorded=999, paper=1999)
rows, chance = [], {}
for name in models:
    subsets = llm_tables.subset_members(records, name)
    dealt = trends.permuted_stable_ranks(grams[name].to_numpy(), subsets, n_deals, seed)
    for data, outcome in ((table, "accuracy"), (gaps, "gap")):
        for pattern, part in data[data["model"] == name].groupby("pattern", sort=False):
            x, y = part["stable_rank"], part[outcome]
            p_dealt, chance[name, pattern] = trends.permutation_test(x, y, dealt)
            adjusted = Estimate(*trends.adjusted_slope(x, y, subsets))
            rows.append((name, pattern, p_dealt, adjusted))

# %% tags=["hide-input"]
tests = pd.concat([fit.assign(table=number) for number, fit in fits.items() if len(fit)]).merge(
    pd.DataFrame(rows, columns=["model", "pattern", "p_dealt", "adjusted"])
)
tests["estimable"] = [np.isfinite(each.value) for each in tests["adjusted"]]
figure, axes = plots.panels(len(models), height=2.6, sharex=True)
for panel, name in zip(np.atleast_1d(axes), models, strict=True):
    row = tests[(tests["model"] == name) & (tests["pattern"] == len(numbered))].iloc[0]
    if np.isfinite(row["r"]):
        r, n = np.linspace(-0.99, 0.99, 397), row["n_subsets"]
        edges = np.linspace(-1, 1, 41)
        panel.hist(
            chance[name, len(numbered)], edges, density=True, alpha=0.5, label="centres dealt"
        )
        independent = stats.beta.pdf(r, n / 2 - 1, n / 2 - 1, loc=-1, scale=2)
        panel.plot(r, independent, color=plots.GREY, linewidth=1.2, label="if independent")
        panel.axvline(row["r"], color=plots.COLORS[1], label="measured")
        panel.margins(y=0.3)
        panel.legend(loc="upper left", handlelength=1)
    panel.set(xlabel="correlation r", ylabel="density", title=short[name], xlim=(-1, 1))
    panel.set_xticks([-1, -0.5, 0, 0.5, 1])
chapter.figure(
    figure,
    "chance-correlations",
    caption=f"How large a correlation chance gives, under pattern {len(numbered)}. The curve is what "
    f"the paper's test assumes. The histogram is from {n_deals:,} deals of the centres. More subsets "
    "narrow the curve without limit, but not the histogram.",
    alt="For each model, a histogram of chance correlations, a bell curve and a line at the measured value.",
    data=pd.concat(
        pd.DataFrame({"model": name, "r": chance[name, len(numbered)]}) for name in models
    ),
)
chapter.table(
    pd.DataFrame(
        {
            "model": tests["model"].map(short),
            "pattern": tests["pattern"],
            "p, if independent": tests["p_slope"],
            "p, centres dealt": tests["p_dealt"],
            "slope, class by class": [
                f"{each:+.3f}" if np.isfinite(each.value) else None for each in tests["adjusted"]
            ],
        }
    ),
    "The paper's test beside the two that allow for shared classes. A dash means too few subsets.",
    number_format=".2g",
)

# %% [markdown]
# The paper prints no intervals, but its numbers imply them: a slope's standard error is the slope
# divided by $t = r\sqrt{(n-2)/(1-r^2)}$. So its models and ours can share one figure.


# %%
def t_statistic(r, n=500):
    return r * np.sqrt((n - 2) / (1 - r**2))


printed["stderr"] = printed["slope"] / t_statistic(printed["r"])

# %% tags=["hide-input"]
figure, axes = plots.panels(2, height=0.9 + 0.24 * (9 + len(fits[2])))
rows = []
for panel, number in zip(axes, (2, 3), strict=True):
    slopes = []
    for row in tests[tests["table"] == number].itertuples():
        label = f"{short[row.model][:12]}, {row.pattern}"
        slopes.append((label, "measured here", row.slope, row.low, row.high))
        slopes.append((label, "class by class", row.adjusted.value, *row.adjusted.interval()))
    for row in printed[printed["table"] == number].itertuples():
        interval = Estimate(row.slope, row.stderr, 498).interval()
        slopes.append((f"{row.model}, {row.pattern}", "the paper's", row.slope, *interval))
    slopes = pd.DataFrame(slopes, columns=["row", "kind", "slope", "low", "high"])
    slopes = slopes.astype(dict.fromkeys(["slope", "low", "high"], float))
    places, names = slopes["row"].factorize()
    styles = {"measured here": (-0.16, "o"), "class by class": (0.16, "s"), "the paper's": (0, "D")}
    colors = (*plots.COLORS[2:4], plots.GREY)
    for (kind, (shift, marker)), color in zip(styles.items(), colors, strict=True):
        part = slopes[slopes["kind"] == kind]
        at, reach = places[part.index] + shift, part["high"] - part["slope"]
        panel.errorbar(
            part["slope"],
            at,
            xerr=reach,
            fmt=marker,
            color=color,
            linewidth=1,
            markersize=3.5,
            label=kind,
        )
    panel.axvline(0, color=plots.GREY, linewidth=0.8)
    panel.set_yticks(range(len(names)), names)
    panel.locator_params(axis="x", nbins=4)
    panel.set(
        ylim=(len(names) - 0.4, -0.8 - 0.18 * len(names)),
        xlabel="slope, for one unit of stable rank",
    )
    panel.set(title="accuracy (Table 2)" if number == 2 else "accuracy lost (Table 3)")
    panel.legend(loc="upper left", frameon=True, edgecolor="none", framealpha=1, labelspacing=0.2)
    rows.append(slopes.assign(table=number))
chapter.figure(
    figure,
    "slopes",
    caption="Slopes by model and pattern, with 95% intervals. The theory predicts positive slopes "
    "for accuracy, and negative ones for the accuracy lost. Diamonds are the paper's own values, "
    "not measured here.",
    alt="Two interval plots of slopes, for this book's models and the paper's.",
    data=pd.concat(rows),
)

# %% tags=["hide-input"]
judged = tests[tests["pattern"].isin([*imbalanced, *from_balanced]) & tests["estimable"]]
check = None
if len(judged):
    predicted_sign = np.where(judged["table"] == 2, 1, -1)
    adjusted = gather(judged["adjusted"])
    signed = Estimate(predicted_sign * adjusted.value, adjusted.stderr, adjusted.degrees_of_freedom)
    unusual = (judged["p_dealt"] <= 0.05) & (predicted_sign * judged["r"] > 0)
    check = at_least(signed, 0) & Check(True if unusual.all() else None)
    low, high = signed.interval()
chapter.claim(
    "geometry-not-classes",
    "Section J.2",
    "In the models run here, the trends come from the stable rank, and not from which classes "
    "happen to be easy.",
    check=check,
    evidence=f"Under imbalance, the trend has the predicted sign and beats dealt centres at the 5% "
    f"level in {unusual.sum()} of {len(judged)} cases. With an effect for each class, its 95% interval "
    f"lies wholly on the predicted side in {np.sum(low > 0)}, and on the other in {np.sum(high < 0)}."
    if len(judged)
    else "It needs an imbalanced pattern, and clearly more subsets than classes.",
)

# %% [markdown]
# ## The paper's p-values, recomputed
#
# The same $t$ turns a correlation into its p-value, so the printed tables can be checked against
# themselves, with no model at all.

# %%
for coefficient, p in (("r", "p_slope"), ("rho", "p_rho")):
    t = t_statistic(printed[coefficient])
    printed[f"{p}_again"] = 2 * stats.t.sf(abs(t), df=498)

# %% tags=["hide-input"]
for number, part in printed.groupby("table"):
    given, again = (
        part[["p_slope", "p_rho"]].to_numpy(),
        part[["p_slope_again", "p_rho_again"]].to_numpy(),
    )
    off = np.abs(again / given - 1) > 0.02  # more than rounding the coefficients can explain
    slips = [
        f"{part['model'].iloc[i]} {part['pattern'].iloc[i]} prints {given[i, j]:.2e} where its "
        f"{('$r$', '$ρ$')[j]} gives {again[i, j]:.2e}"
        for i, j in np.argwhere(off)
    ]
    chapter.claim(
        f"table-{number}-p-values",
        f"Table {number}, p-values",
        "The printed p-values follow from the printed correlations and 500 subsets.",
        check=agrees(again / given, 1, within=0.02),
        correction=(
            f"{'. '.join(slips)}. No conclusion changes.",
            agrees(again < 0.05, given < 0.05, within=0),
        )
        if slips
        else None,
        evidence=f"{np.sum(~off)} of the {off.size} agree within 2%.",
    )

# %% [markdown]
# ## Two shortcuts, checked
#
# The paper draws a new context for every query. To fit a CPU, the recorded runs let ten queries
# share one, and compute in bfloat16. Sharing cannot bias accuracy, since each prompt on its own is
# drawn just as before. It only makes prompts dependent, so no interval here counts them as
# independent. Rounding can change an answer that was nearly a tie. On some subsets the run is
# repeated without each shortcut.

# %% tags=["hide-input"]
cell = ["model", "subset", "pattern"]
fresh = llm_tables.accuracy_table(records, "fresh_context").merge(
    table, on=cell, suffixes=("", "_shared")
)
if len(fresh):
    change = Estimate.mean(fresh["accuracy_shared"] - fresh["accuracy"])
    chapter.claim(
        "shared-contexts",
        "This book",
        f"Accuracy with {design.queries_per_context} queries a context is within 0.05 of that with one.",
        check=agrees(change, 0, within=0.05),
        evidence=f"On {fresh['n_prompts'].sum():,} prompts with a context each, accuracy is "
        f"{fresh['accuracy'].mean():.3f}. With shared contexts, the same subsets and patterns give "
        f"{fresh['accuracy_shared'].mean():.3f}, a difference of {change:+.3f}.",
    )
elif design.queries_per_context > 1:
    chapter.say("The check of shared contexts is not on record for this run.")
else:
    chapter.say("This run draws a new context for every query, as the paper does.")

exact = llm_tables.prompt_table(records, "float32")
if len(exact) and len(
    pairs := exact.merge(prompts, on=[*cell, "prompt"], suffixes=("", "_rounded"))
):
    predicted, rounded, answer = (
        pairs[k].astype(str) for k in ("predicted", "predicted_rounded", "answer")
    )
    pairs = pairs.assign(
        same=predicted == rounded, change=1.0 * (rounded == answer) - (predicted == answer)
    )
    change = Estimate.mean(pairs.groupby(cell, observed=True)["change"].mean())
    agreement = [
        f"{part['same'].sum():,} of {len(part):,} in {name_of(name)}"
        for name, part in pairs.groupby("model", observed=True)
        if name in short
    ]
    chapter.claim(
        "bfloat16",
        "This book",
        "Accuracy in bfloat16 is within 0.02 of that in float32.",
        check=agrees(change, 0, within=0.02),
        evidence="On prompts run at both precisions, the answers are the same for "
        f"{listed(agreement)}. Accuracy differs by {change:+.3f}.",
    )
elif design.dtype != "float32":
    chapter.say("The check of bfloat16 is not on record for this run.")
else:
    chapter.say("This run computes in float32.")

# %% [markdown]
# ## Things to try
#
# 1. Set `model` to a larger model, or to one of the paper's. Do the slopes move towards the paper's,
#    and do they survive the dealt centres?
# 2. Set `words` to a table with many more classes. The subsets then overlap less. What happens to the
#    histogram of chance correlations?
# 3. Input embeddings know nothing of context. Would centres taken from a middle layer predict
#    accuracy better? `trends.trend` takes any two columns.
#
# [Your own model and words](../manual/own-model-and-words.md) has the commands, and lists each choice
# that the paper leaves open.
