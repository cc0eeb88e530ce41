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
# This chapter repeats that experiment, and then asks how much an experiment of this kind can show.
# It only observes the geometry that a model has. [Another chapter](planted.ipynb) sets it by hand.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0  # of this page's tests and simulations, and of a study of your own
results: str = None  # a results folder to use alone
settings: dict = None  # any settings of the experiment llm, by name
model: str = None  # your own: a name on Hugging Face, or a folder
words: str = None  # your own: a table of text and label
patterns: list[list[int]] = None  # your own: examples of each class, one list a pattern
template: str = None  # your own: one example, with {text} and {label}
instruction: str = None  # your own: text that opens every prompt
arrow: str = None  # between a word and its label, if there is no template
n_minority: int = None  # how many of the smallest classes are queried; all but 2
n_subsets: int = None  # sets of classes; 500, but fewer in a smoke run
n_prompts: int = None  # for each set and pattern; 200, but fewer in a smoke run
queries_per_context: int = None  # 10, but 1 at the paper profile
chat_template: bool = None  # true sends the examples as a user's turn
dtype: str = None  # float32 or bfloat16

# %%
import re
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import stats

from isotropy_icl import InputError
from isotropy_icl.chapter import Chapter, listed, literal, plots, plural
from isotropy_icl.experiments import load_results
from isotropy_icl.experiments.llm import tables
from isotropy_icl.experiments.llm.experiment import sample_contexts
from isotropy_icl.experiments.llm.settings import PAPER_MODELS, PROFILES, REDUCED
from isotropy_icl.language import control, geometry, trends
from isotropy_icl.stats import Check, Estimate, agrees, at_least, at_most, every, rises

chapter = Chapter(globals())
plt.rcParams["text.parse_math"] = False  # labels may be a user's own text
warnings.filterwarnings("ignore", "IProgress not found")  # transformers, in a kernel

# %% [markdown]
# The answers come from the experiment `llm`. Change a setting, and the page computes that study.

# %%
named = {"models": model, "words": words, "patterns": patterns, "arrow": arrow}
named |= {"template": template, "instruction": instruction, "n_minority": n_minority}
named |= {"n_prompts": n_prompts, "queries_per_context": queries_per_context}
named |= {"chat_template": chat_template, "dtype": dtype}
changed = (settings or {}) | {k: v for k, v in named.items() if v is not None}
overrides = dict(PROFILES[profile]) | changed
overrides |= {} if n_subsets is None else {"n_subsets": n_subsets}
if seed and "seed" not in changed:  # it also picks a study that is yours, or was run
    reseeded = overrides | {"seed": seed}
    if changed or load_results("llm", "recorded", reseeded, device, results).records:
        changed, overrides = changed | {"seed": seed}, reseeded
# The recorded profile computes nothing, so a study of your own only borrows from it.
source = "paper" if changed and profile == "recorded" else profile
run = load_results("llm", source, overrides, device, results)

design, records, centres = run.settings, run.records, tables.centres(run.records)
short = tables.short_names(m for m in run.table["model"].unique() if m in centres)
if not short:
    raise InputError("Nothing is on record. Run `isotropy-icl run llm` first.")
models, last = list(short.values()), len(design.patterns)
table = run.table.assign(model=run.table["model"].map(short)).dropna(subset="model")
table[["model", "subset", "pattern", "stable_rank", "accuracy"]].head(3)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def each(describe, names=models):
    return listed(f"{describe(name)} for {literal(name)}" for name in names)


def told(estimate, spec="+.3f"):
    return f"{estimate:{spec}}" if np.isfinite(estimate.value) else "undefined"


def size_of(name):
    own = table[table["model"] == name]
    sizes = own["subset"].nunique(), *own[["n_prompts", "n_contexts"]].iloc[0]
    return "{} × {} in {}".format(*map(plural, sizes, ["subset", "prompt", "context"]))


added = [literal(short[name]) for name in short if name not in design.models]
absent = [literal(name) for name in design.models if name not in short]
chapter.provenance(
    f"{'Recorded results' if source == 'recorded' else 'Results of the run for these settings'}, "
    f"in {listed(table['dtype'].unique())}, with the study's seed {design.seed}. Each pattern has "
    f"{each(size_of)}."
    + (f" No study with seed {seed} was asked for or is on record." if seed != design.seed else "")
    + (f" **{listed(added)} ran in a reduced design**, to fit one CPU core." if added else "")
    + (f" **Not run:** {listed(absent)}." if absent else "")
    + (f" {len(run.missing):,} units are missing from the run." if run.missing else "")
)
# What imbalance costs needs a balanced first pattern, and another that is not.
uneven = [n for n, counts in enumerate(design.patterns, start=1) if counts[0] > counts[-1]]
comparable = 1 not in uneven and last in uneven

# %% [markdown]
# ## The task
#
# > **Appendix J.2.** Take the words at most two steps below each of 13 classes in WordNet, and
# > choose 7 of the classes. A prompt lists 35 words with their labels, in random order, and then a
# > new word. The number of examples of each class follows pattern 1, (5, 5, 5, 5, 5, 5, 5);
# > pattern 2, (9, 8, 6, 5, 4, 2, 1); or pattern 3, (12, 9, 6, 4, 2, 1, 1). Which class gets which count is
# > drawn afresh, and the new word comes from one of the five smallest. The model may answer only
# > with one of the 7 labels. Measure accuracy on 200 prompts, for each pattern and each of 500 subsets.
#
# Here are the two ends of a prompt that the first model read, under the last pattern.

# %%
example = next(record for record in records if "patterns" in record.data)
vocabulary = example.inputs
own_words = {label: vocabulary[label] for label in example.data["classes"]}
context = sample_contexts(example.unit, own_words, last)[0]
lines = (context.text + context.queries[0]).splitlines()
print(*(lines if len(lines) < 12 else [*lines[:6], "...", *lines[-4:]]), sep="\n")

# %% tags=["hide-input"] jupyter={"source_hidden": true}
labels, sizes = list(own_words), [len(own) for own in vocabulary.values()]
chapter.say(
    f"The right label is {literal(labels[context.answers[0]])}, and the model chose "
    f"{literal(labels[example.data['patterns'][-1]['predicted'][0]])}. "
    f"{'Your table' if design.words else 'Our table, from WordNet 3.0 (Princeton University),'} has "
    f"{sum(sizes):,} words in {len(sizes)} classes, from {min(sizes):,} to {max(sizes):,} a class."
)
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
        slip=True,
    )
if not_run := [tables.short_name(name) for name in PAPER_MODELS if name not in short]:
    chapter.claim(
        "paper-models",
        "Section J.2",
        f"The trends of Tables 2 and 3 appear in {listed(not_run)}.",
        check=None,
        evidence=f"**Not run.** This page shows {listed(map(literal, models))} instead, which can "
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
grams = {short[name]: centres[name].to_numpy() for name in short}  # inner products
members = {short[name]: tables.subset_members(records, name) for name in short}
candidates = geometry.candidate_subsets(len(vocabulary), design.n_classes, design.seed)


def shape(model):
    rank, norm = geometry.subset_geometry(grams[model], candidates)
    return {"stable_rank": rank, "norm": norm, "kept": geometry.typical_norm(norm)}


shapes = chapter.sweep(shape, model=models)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
name, classes = models[0], [label[:14] for label in vocabulary]
figure, (left, right) = plots.panels(2, height=3.3)
lengths = np.sqrt(np.diag(grams[name]))
cosines = grams[name] / np.outer(lengths, lengths)
image = left.imshow(cosines, cmap=plots.DIVERGING, vmin=-1, vmax=1)
ticks = range(len(classes)) if len(classes) <= 20 else []
left.set_xticks(ticks, [classes[k] for k in ticks], rotation=90, fontsize=8)
left.set_yticks(ticks, [classes[k] for k in ticks], fontsize=8)
left.set(title="centres")
left.grid(False)
figure.colorbar(image, left.inset_axes((1.04, 0, 0.05, 1)), label="cosine", ticks=(-1, 0, 1))
drawn = shapes[shapes["model"] == name]
colors = np.where(drawn["kept"], plots.COLORS[0], "#aaaaaa")
right.scatter(drawn["stable_rank"], drawn["norm"], s=6, c=colors, linewidth=0)
right.set(xlabel="stable rank", ylabel="Frobenius norm", title="subsets")
chapter.figure(
    figure,
    "centres",
    caption=f"The class centres of {literal(name)}, as cosines about their mean, and the size and "
    f"shape of {len(candidates):,} subsets. The filter keeps the {drawn['kept'].sum():,} in blue. "
    "These values are exact.",
    alt="A heat map of cosines between class centres, and Frobenius norm against stable rank.",
    data={"centres": plots.cells(cosines, "cosine"), "subsets": drawn},
)
used = table[table["pattern"] == 1].groupby("model")
tied = {name: trends.trend(own["stable_rank"], own["frobenius_norm"]).r for name, own in used}
chapter.say(
    "Among the subsets that were run, stable rank still has a correlation with the norm of "
    f"{each(lambda name: told(Estimate(tied[name]), '+.2f'))}."
)

# %% [markdown]
# ## Accuracy against stable rank
#
# > **Table 2.** Accuracy has a weak but significant positive correlation with stable rank,
# > particularly when the labels are imbalanced.
#
# Subtract a subset's accuracy under an imbalanced pattern from its accuracy under the balanced one.
# The classes are the same on both sides, so this *gap* is what imbalance costs.
#
# > **Table 3.** The gap has a weak but significant negative correlation with stable rank.


# %%
def slope(x, y):
    defined = np.isfinite(trends.trend(x, y).slope)  # it needs three different points
    return Estimate.slope(x, y) if defined else Estimate(np.nan, np.nan)


gaps = tables.gap_table(table)
fits = {2: tables.trend_table(table, "accuracy"), 3: tables.trend_table(gaps, "gap")}
printed = tables.printed_tables()  # the paper's own values


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def draw_trends(data, outcome, name, lead):
    figure, _ = plots.panels(len(models), height=2.9, sharey=True)
    colors, lines = plots.ordered_colors(last)[::-1][: data["pattern"].nunique()][::-1], []
    for panel, own in zip(figure.axes, models, strict=True):
        groups = data[data["model"] == own].groupby("pattern", sort=False)
        for (pattern, part), color in zip(groups, colors, strict=True):
            x, y, label = part["stable_rank"], part[outcome], f"pattern {pattern}"
            panel.scatter(x, y, s=7, color=color, alpha=min(1, 6 / len(x) ** 0.5), linewidth=0)
            fit, grid = slope(x, y), np.linspace(x.min(), x.max(), 20)
            reach = fit.stderr * np.sqrt(x.var(ddof=0) + (grid - x.mean()) ** 2)
            line = Estimate(y.mean() + fit.value * (grid - x.mean()), reach, fit.degrees_of_freedom)
            ends = np.clip([line.value, *line.interval()], -1 if outcome == "gap" else 0, 1)
            panel.plot(grid, ends[0], label=label.replace("-", " − "), color=color)
            panel.fill_between(grid, *ends[1:], color=color, alpha=0.2, linewidth=0)
            at = {"model": own, "pattern": pattern, "stable_rank": grid}
            names = [outcome, f"{outcome}_low", f"{outcome}_high"]
            lines.append(pd.DataFrame(at | dict(zip(names, ends, strict=True))))
        panel.set(xlabel="stable rank", ylabel=outcome, title=own)
    figure.axes[0].margins(y=0.14)
    figure.axes[0].legend(loc="upper center", ncols=3, columnspacing=0.8, handlelength=1.2)
    chapter.figure(
        figure,
        name,
        caption=f"{lead} Each dot is one subset. Lines are least-squares fits with 95% bands.",
        alt=f"For each model, {outcome} against stable rank, with a fitted line for each pattern.",
        data={"subsets": data, "fits": pd.concat(lines)},
    )


guessing = f"Accuracy, where guessing gets {1 / design.n_classes:.2f}."
draw_trends(table, "accuracy", "accuracy", f"{guessing} The paper's claim is a line that rises.")
if len(gaps):
    draw_trends(gaps, "gap", "gaps", "The gap. The paper's claim is a line that falls.")


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def with_p(value, p):
    return f"{value:+z.2f} ({p:.2g})" if np.isfinite(value) else None


for number, ours in fits.items():
    theirs = printed[printed["table"] == number]
    rows = [*ours.itertuples(), *theirs.assign(model="paper: " + theirs["model"]).itertuples()]
    cells = [
        (f"{r.model}, {r.pattern}", r.slope, with_p(r.r, r.p_slope), with_p(r.rho, r.p_rho))
        for r in rows
    ]
    chapter.table(
        pd.DataFrame(cells, columns=["model, pattern", "slope", "r (p)", "ρ (p)"]),
        f"Table {number} for the models run here, above the values that the paper prints for its "
        "own. $r$ is Pearson's correlation and $\\rho$ is Spearman's.",
        number_format="+.3f",
    )


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def gather(estimates):
    """Several estimates as one, so that a check allows for their number."""
    parts = [(one.value, one.stderr, one.degrees_of_freedom) for one in estimates]
    return Estimate(*np.array(parts, dtype=float).T)


def judge_trend(number, data, outcome, wanted, compare, statement):
    for index, (full, name) in enumerate(short.items(), start=1):
        own = data[(data["model"] == name) & data["pattern"].isin(wanted)]
        found = {n: slope(part["stable_rank"], part[outcome]) for n, part in own.groupby("pattern")}
        plain = re.findall(r"[A-Za-z0-9]+", tables.short_name(full))
        chapter.claim(
            "-".join([f"table-{number}-{index}", *plain]).lower(),
            f"Table {number}, on {re.sub(r'[^A-Za-z0-9.-]+', ' ', name)}",
            f"In {literal(name)}, among subsets of these classes, {statement}",
            check=compare(gather(found.values()), 0) if found else None,
            evidence=f"Over {plural(own['subset'].nunique(), 'subset')} the slope is "
            f"{listed(f'{told(fit)} for pattern {n}' for n, fit in found.items())}."
            if found
            else "It needs a balanced first pattern, and an imbalanced one.",
        )


rising = "accuracy under imbalanced labels rises with stable rank."
judge_trend(2, table, "accuracy", uneven, at_least, rising)
falling = "the accuracy lost to imbalance falls as stable rank rises."
judge_trend(3, gaps, "gap", [f"1-{n}" for n in uneven if 1 not in uneven], at_most, falling)

# %% [markdown]
# ## Where wrong answers go
#
# The theory blames the gap on a pull towards the labels with many examples. The largest classes
# are never asked about, so every vote for them is wrong, and easy to count. The balanced pattern is
# the control: it also has classes that are never asked about, but they are no larger than the rest.

# %%
prompts = tables.prompt_table(records)  # one row a prompt
prompts["model"] = prompts["model"].map(short)
prompts["right"] = prompts["predicted"] == prompts["answer"]
wrong = prompts[~prompts["right"]]


def wrong_answers(model, pattern):
    own = wrong[(wrong["model"] == model) & (wrong["pattern"] == pattern)]
    votes = np.zeros((table["subset"].max() + 1, design.n_classes))
    np.add.at(votes, (own["subset"], own["predicted_rank"]), 1)
    share = Estimate.share(votes, votes.sum(axis=1, keepdims=True))
    return {"place": np.arange(design.n_classes) + 1, "share": share}


by_place = chapter.sweep(wrong_answers, model=models, pattern=range(1, last + 1))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
n_majority = design.n_classes - design.n_queried
figure, _ = plots.panels(len(models), height=2.6, sharey=True)
for panel, name in zip(figure.axes, models, strict=True):
    panel.axvspan(0.5, n_majority + 0.5, color=plots.GREY, alpha=0.08, linewidth=0)
    own = by_place[by_place["model"] == name]
    plots.curves(panel, own, "place", "share", by="pattern", label="pattern {}")
    panel.set(title=name, ylabel="share of wrong answers", xlim=(0.5, None))
    panel.set(xlabel="label's place, from most examples to fewest")
    panel.xaxis.get_major_locator().set_params(integer=True)
panel.set_ylim(bottom=0)
figure.axes[0].legend()
chapter.figure(
    figure,
    "wrong-answers",
    caption=f"Which label the {len(wrong):,} wrong answers chose. Labels in the shaded places are "
    "never the right answer. Bands are 95% intervals over subsets.",
    alt="For each model and pattern, the share of wrong answers against the label's place.",
    data=by_place,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def to_majority(name, pattern):
    own = table[(table["model"] == name) & (table["pattern"] == pattern)]
    return Estimate.share(own["n_wrong_to_majority"], own["n_wrong"])


pulls = [to_majority(name, last) - to_majority(name, 1) for name in models]
last_gaps = gaps[gaps["pattern"] == f"1-{last}"]
losses = [Estimate.mean(own["gap"]) for _, own in last_gaps.groupby("model")]
chapter.claim(
    "majority-label-bias",
    "This book",
    "In the models run here, imbalance lowers accuracy on the small classes, and draws wrong "
    "answers to the large ones.",
    check=at_least(gather(losses + pulls), 0) if comparable and n_majority else None,
    evidence=f"From pattern 1 to pattern {last}, the share of wrong answers that go to the "
    f"{n_majority} largest classes goes "
    + each(lambda m: "from " + " to ".join(told(to_majority(m, n), ".2f") for n in (1, last)))
    + "."
    if comparable and n_majority
    else "It needs a balanced first pattern, an imbalanced last one, and a class never queried.",
)

# %% [markdown]
# ## Geometry, or easy classes?
#
# The p-values above treat each subset as a fresh piece of evidence. That is right for a statement
# about *these* classes. It is not enough for a statement about stable rank, because the subsets keep
# reusing the same classes, and some classes are simply easier than others.

# %%
balanced = prompts[prompts["pattern"] == 1]
asked = balanced.groupby(["model", "answer", "subset"], observed=True)["right"]
tallies = asked.agg(["sum", "size"]).groupby(["model", "answer"], observed=True)
rows = []
for (name, label), own in tallies:
    share = Estimate.share(own["sum"], own["size"])
    rows.append({"model": name, "class": label, **share.columns("accuracy")})
by_class = pd.DataFrame(rows)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
order = by_class.groupby("class")["accuracy"].mean().sort_values(ascending=False).index
order = order[np.unique(np.linspace(0, len(order) - 1, 20).round().astype(int))]
figure, panel = plots.panels(height=3.6)
width = 0.8 / len(models)
for index, name in enumerate(models):
    own = by_class[(by_class["model"] == name) & by_class["class"].isin(order)]
    places = order.get_indexer(own["class"]) + width * (index + 0.5) - 0.4
    panel.bar(places, own["accuracy"], width, label=name, linewidth=0)
    panel.vlines(places, own["accuracy_low"], own["accuracy_high"], color="#222222", linewidth=0.7)
panel.set_xticks(range(len(order)), [label[:14] for label in order], rotation=45, ha="right")
panel.set(xlabel="the query's class", ylabel="accuracy", yticks=np.linspace(0, 1, 6))
panel.set_ylim(0, 1.03 + 0.1 * -(-len(models) // 2))
panel.grid(False, axis="x")
panel.legend(loc="upper center", ncols=2)
chapter.figure(
    figure,
    "classes",
    caption=f"Accuracy by class under pattern 1, from {len(balanced):,} prompts, with 95% intervals "
    "over the subsets that hold the class.",
    alt="Accuracy for each class and model, from the easiest class to the hardest.",
    data=by_class,
)

# %% [markdown]
# Suppose that one easy class happens to raise the stable rank of any subset that it joins. Then
# accuracy and stable rank correlate, and more subsets make the p-value as small as you like, though
# all they repeat is one coincidence. Beside the paper's **plain** test, two others guard against that.
#
# - **Dealt.** Keep every accuracy, deal the centres to the wrong classes, and recompute the stable
#   ranks. A correlation that such meaningless geometries often match is no evidence.
# - **By class.** Regress on stable rank together with one indicator for each class. The slope then
#   comes only from how classes combine.
#
# From here on, *accuracy* is that under the last pattern, and the *gap* is that pattern's.

# %%
n_deals = chapter.size(smoke=199, recorded=999, paper=1999)
wide = table.pivot(index=["model", "subset"], columns="pattern")
ranks = {name: wide.loc[name, "stable_rank"][1].to_numpy(float) for name in models}
scores = {m: wide.loc[m, "accuracy"][[1, last]].to_numpy(float) for m in models}
deal = trends.permuted_stable_ranks
dealt = {name: deal(grams[name], members[name], n_deals, seed) for name in models}
PREDICTED = {"accuracy": 1, "gap": -1}  # the sign of each slope, by the theory


def outcome_of(accuracies, outcome):
    """From accuracies under the first and last patterns, along the last axis."""
    first, final = np.moveaxis(accuracies, -1, 0)
    return final if outcome == "accuracy" else first - final


def p_values(model, y):
    """Of the three tests on y[subset, study]. A falling trend gets a minus sign."""
    return trends.three_tests(ranks[model], y, members[model], dealt[model])


def measured(model, outcome):
    y, level = outcome_of(scores[model], outcome), scores[model][:, 0].mean()
    fit = {"balanced": level, "slope": slope(ranks[model], y)}
    return fit | p_values(model, y[:, None])


tests = chapter.sweep(measured, model=models, outcome=PREDICTED)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
TESTS = {"plain": "plain", "dealt": "dealt", "by_class": "by class"}
shown = tests[list(TESTS)].map(lambda p: f"{abs(p):.2g} {'↓' if np.signbit(p) else '↑'}", "ignore")
shown.insert(0, "trend", tests["model"] + ", " + tests["outcome"])
chapter.table(
    shown.rename(columns=TESTS),
    f"Two-sided p-values, with {n_deals:,} deals, and the direction of each trend. The theory "
    "predicts ↑ for accuracy and ↓ for the gap. A dash means too few subsets.",
)

# %% [markdown]
# ## A positive control
#
# A test that finds nothing means little until it has found something. So put the theory's own
# classifier in the model's place. Linear attention gets the model's centres, the same subsets and
# the same patterns, with each word replaced by its class's centre plus Gaussian noise. Whatever trend
# it shows comes from geometry alone.
#
# One number is free, the noise. Set it so that balanced accuracy matches the model's own, and then
# some other levels. Sampling the control as sparsely as the model was sampled gives each test's
# **power**: how often it finds a trend that is really there. Read it with the dashed lines below.
# Where a line lies near zero, geometry alone gives no trend on that model's subsets, so a flat
# result in the model itself is what the theory's classifier would show too.

# %%
n_draws, n_studies = chapter.size(smoke=500, recorded=3000, paper=20_000), 400
draws = chapter.seed()


def attention(model, pattern, noise, n_subsets=None):
    counts, subsets = design.patterns[pattern - 1], members[model][:n_subsets]
    return control.attention_accuracy(
        grams[model], subsets, counts, design.n_queried, noise, n_draws, draws
    )


def controlled(model):
    noises = np.geomspace(10, 0.03, 18)
    reached = np.maximum.accumulate([attention(model, 1, s, 50).mean() for s in noises])
    # Prompts that share a context count for fewer independent ones.
    own = table[table["model"] == model]
    spread = (own["accuracy"] * (1 - own["accuracy"])).mean() + 1e-9
    worth = spread / ((own["accuracy_se"] ** 2).mean() + 1e-12)
    n = int(np.ceil(np.fmin(worth, own["n_prompts"].min())))
    rows = []
    for level in ("own", 0.45, 0.6, 0.75):
        target = scores[model][:, 0].mean() if level == "own" else level
        noise = np.exp(np.interp(target, reached, np.log(noises)))
        exact = np.column_stack([attention(model, p, noise) for p in (1, last)])
        studies = chapter.random.binomial(n, exact, (n_studies, *exact.shape)) / n
        for outcome, sign in PREDICTED.items():
            row = {"level": level, "outcome": outcome, "balanced": exact[:, 0].mean()}
            row["slope"] = slope(ranks[model], outcome_of(exact, outcome))
            for test, p in p_values(model, outcome_of(studies, outcome).T).items():
                found = (abs(p) <= 0.05) & (np.copysign(1, p) == sign)
                row[test] = Estimate.frequency(found.sum(), n_studies)
            rows.append(row)
    return rows


controls = chapter.sweep(controlled, model=models)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(2, height=3.7)
theirs = printed[printed["pattern"].isin(["3", "1-3"])]
for panel, outcome, number in zip(axes, PREDICTED, (2, 3), strict=True):
    span = theirs.loc[theirs["table"] == number, "slope"]
    panel.axhspan(span.min(), span.max(), color=plots.GREY, alpha=0.13, linewidth=0)
    panel.axhline(0, color=plots.GREY, linewidth=0.8)
    for name, color in zip(models, plots.COLORS * len(models), strict=False):
        line, dot = (t[(t["model"] == name) & (t["outcome"] == outcome)] for t in (controls, tests))
        line = line.sort_values("balanced")
        panel.plot(line["balanced"], line["slope"], "--", color=color, linewidth=1.2)
        panel.plot(dot["balanced"], dot["slope"], "o", color=color, markersize=6)
        panel.vlines(dot["balanced"], dot["slope_low"], dot["slope_high"], color=color)
        panel.fill([], [], color=color, label=name)
    panel.set(xlabel="accuracy under pattern 1", ylabel=f"slope of {outcome} on stable rank")
    panel.set_title(f"{outcome} (Table {number})")
    panel.margins(y=0.25)
axes[0].legend(loc="upper center", ncols=2, columnspacing=0.8, handlelength=1)
chapter.figure(
    figure,
    "slopes",
    caption="Dots are the language models, with 95% intervals. Dashed lines are linear attention on "
    f"the same centres, from {n_draws:,} prompts a subset. The grey band spans the slopes that the "
    "paper prints for pattern 3 in its three models, whose accuracies its tables do not give.",
    alt="Slopes against balanced accuracy, for each language model and for its control.",
    data={"measured": tests, "control": controls, "paper": theirs[["model", "pattern", "slope"]]},
)
high = (controls["level"] == 0.75) & (controls["model"] == models[0])
power = pd.concat([controls[controls["level"] == "own"], controls[high]])
rows = [f"{r.model} at {r.balanced:.2f}, {r.outcome}" for r in power.itertuples()]
chapter.table(
    power[list(TESTS)].assign(control=rows)[["control", *TESTS]].rename(columns=TESTS),
    f"Power: the share of {n_studies} studies of the control in which a test finds the predicted "
    "trend at the 5% level. These are simulated, and good to about 0.1. A larger effect than the "
    "control's would be found more often, and one among classes of uneven difficulty less often.",
    number_format=".2f",
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
strong = {outcome: controls[high & (controls["outcome"] == outcome)] for outcome in PREDICTED}
rise, fall = (Estimate.read(strong[outcome], "slope")[0] for outcome in PREDICTED)
matched = Estimate.read(controls, "slope", model=models[0], outcome="gap", level="own")


def strong_gap(model):
    return told(Estimate.read(controls, "slope", model=model, outcome="gap", level=0.75))


others = ""
if len(models) > 1:
    others = " Other centres need not do the same. With the noise set for 0.75, the gap's slope is "
    others += f"{each(strong_gap, models[1:])}."
chapter.claim(
    "control-shows-trends",
    "This book",
    f"On the centres of {literal(models[0])}, geometry alone gives the trends of Tables 2 and 3, if "
    "the classifier is accurate enough.",
    check=at_least(rise, 0) & at_most(fall, 0) if comparable else None,
    evidence=f"At a balanced accuracy of {strong['gap']['balanced'].iloc[0]:.2f}, linear attention's "
    f"slopes are {told(rise)} for accuracy and {told(fall)} for the gap. At the model's own "
    f"{scores[models[0]][:, 0].mean():.2f}, the gap's is {told(matched)}, and the model's is "
    f"{told(Estimate.read(tests, 'slope', model=models[0], outcome='gap'))}.{others}",
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
strict = tests[["dealt", "by_class"]]
agreeing = np.copysign(1, strict).mul(tests["outcome"].map(PREDICTED), axis=0) > 0
passes = agreeing & (strict.abs() <= 0.05)
refuted = (~agreeing & (strict.abs() <= 0.05 / strict.size)).any(axis=None)


def passing(test):
    found = [f"{r.outcome} in {literal(r.model)}" for r in tests[passes[test]].itertuples()]
    return f"{len(found)} of the {len(tests)} trends" + (f" ({listed(found)})" if found else "")


outcome = False if refuted else True if passes.all(axis=None) else None
own_power = controls.loc[controls["level"] == "own", ["dealt", "by_class"]].to_numpy()
chapter.claim(
    "geometry-not-classes",
    "Section J.2",
    "In the models run here, the trends come from the stable rank, and not from which classes "
    "happen to be easy.",
    check=Check(outcome) if comparable and strict.notna().any(axis=None) else None,
    evidence=f"The dealt test finds {passing('dealt')}, and the test by class {passing('by_class')}. "
    f"At the models' own accuracy their power is under a half in {np.sum(own_power < 0.5)} of the "
    f"{own_power.size} cases. The claim holds if both find every trend, and fails if one finds the "
    "opposite trend. Finding nothing leaves it undecided.",
)

# %% [markdown]
# ## Do larger models have a higher stable rank?
#
# > **Appendix I.1.** Larger models resist majority-label bias better. They may have class centres of
# > higher stable rank, which would explain it.
#
# The three sizes of SmolLM2 share a tokeniser, and so make a fair series. A model's mean stable rank
# is exact for these classes. To see how much it owes to the choice of classes, leave out each in turn
# (the jackknife). A weak model has little accuracy to lose, so measure what imbalance costs by the
# share of the balanced accuracy that is *retained*.


# %%
def jackknife(model):
    """One pseudo-value a class. Their mean and spread are those of the mean rank."""
    rank, n = shapes.loc[shapes["model"] == model, "stable_rank"], len(vocabulary)
    without = [rank[(candidates != k).all(axis=1)].mean() for k in range(n)]
    return n * rank.mean() - (n - 1) * np.array(without)


def profile_of(model):
    first, final = scores[model].T
    level = max(first.mean(), 1e-9)
    ratio = final.mean() / level
    return {
        "stable_rank": shapes.loc[shapes["model"] == model, "stable_rank"].mean(),
        "balanced": first.mean(),
        "gap": Estimate.mean(first - final),
        "retained": Estimate.mean(ratio + (final - ratio * first) / level),
    }


by_model = chapter.sweep(profile_of, model=models)
sizes = (PROFILES["recorded"].models[0], *REDUCED.models)
series = [short[name] for name in sizes if name in short]
pseudo_values = np.array([jackknife(name) for name in series])
by_model[["model", "stable_rank", "balanced", "gap", "retained"]].round(2)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
higher = robust = None
about_rank = about_loss = "It needs two or more sizes of SmolLM2."
if len(series) > 1:
    ordered = by_model.set_index("model").loc[series]
    steps = Estimate.mean(np.diff(pseudo_values, axis=0), axis=1)
    higher = at_least(steps, 0)
    about_rank = (
        f"It is {each(lambda m: format(ordered.loc[m, 'stable_rank'], '.2f'), series)}. With 95% "
        "intervals for the choice of classes, it moves by "
        f"{listed(told(steps[i], '+.2f') for i in range(len(series) - 1))} from one to the next."
    )
    robust = rises(Estimate.read(ordered, "retained")) if comparable else None
    retained, lost = (
        each(lambda m, key=key: told(Estimate.read(by_model, key, model=m), ".2f"), series)
        for key in ("retained", "gap")
    )
    about_loss = f"The share retained is {retained}. The gap is {lost}."
chapter.claim(
    "larger-higher-rank",
    "Section I.1, stable rank",
    "Among the sizes of SmolLM2, a larger model's class centres have a higher mean stable rank.",
    check=higher,
    evidence=about_rank,
)
chapter.claim(
    "larger-lose-less",
    "Section I.1, imbalance",
    "Among the sizes of SmolLM2, a larger model retains more of its accuracy under imbalance.",
    check=robust,
    evidence=about_loss,
)

# %% [markdown]
# ## What else moves the result?
#
# The theory's labels mean nothing, so its classifier learns each class from the examples alone. A
# language model already knows what *animal* means. To see what that is worth, some subsets are run
# again with the letters A, B, C, … as labels.
#
# Two more repeats check this book's shortcuts. The paper draws a **fresh context** for every query,
# where we let several share one; and **float32** can settle a near tie differently from bfloat16.
# Last, a word of several tokens can be pooled into one vector in other ways than by the mean.

# %%
repeats = tables.check_table(records)
repeats = repeats.assign(model=repeats["model"].map(short)).dropna(subset="model")
pooled = tables.pooled_centres(records)


def repeated(own):
    """Accuracy in the run and in a repeat, with each subset as one sample."""
    sums = own.groupby("subset")[["n_prompts", "n_right", "n_right_again"]].sum()
    n, before, after = sums.to_numpy(float).T
    change = Estimate.mean((after - before) / n)
    return Estimate.share(before, n), Estimate.share(after, n), change


def pooled_fit(model, gram):
    rank = geometry.subset_geometry(gram, members[model])[0]
    fits = {name: slope(rank, outcome_of(scores[model], name)) for name in PREDICTED}
    return {"r": trends.trend(rank, ranks[model]).r, **fits}


by_check = {key: repeated(own) for key, own in repeats.groupby(["check", "model"])}
by_pooling = {
    (short[name], how): pooled_fit(short[name], gram)
    for (name, how), gram in pooled.items()
    if name in short
}

# %% tags=["hide-input"] jupyter={"source_hidden": true}
if by_check:
    rows = [
        (f"{name}, {check.replace('_', ' ')}", before.value, after.value, told(change))
        for (check, name), (before, after, change) in by_check.items()
    ]
    rounded = repeats[repeats["check"] == "float32"].groupby("model")[["n_same", "n_prompts"]].sum()
    same = [f"{r.n_same:,} of {r.n_prompts:,} in {literal(r.Index)}" for r in rounded.itertuples()]
    chapter.table(
        pd.DataFrame(rows, columns=["repeat", "before", "after", "change"]),
        f"Accuracy over all patterns, on {repeats['subset'].nunique()} subsets and a tenth of their "
        "prompts, with 95% intervals."
        + (f" In float32, the answers that stay the same are {listed(same)}." if same else ""),
        number_format=".2f",
    )
if by_pooling:
    rows = [
        (f"{name}, {how}", fit["r"], told(fit["accuracy"]), told(fit["gap"]))
        for (name, how), fit in by_pooling.items()
    ]
    chapter.table(
        pd.DataFrame(rows, columns=["pooling", "r", "accuracy", "gap"]),
        "The same answers against other stable ranks: their correlation $r$ with those used above, "
        "and the two slopes, with 95% intervals. *After a space* is the mean of a word's tokens as "
        "it stands inside a sentence.",
        number_format="+.2f",
    )

lettered = repeats[(repeats["check"] == "letters") & (repeats["pattern"] == 1)]
found = {name: repeated(own) for name, own in lettered.groupby("model")}
chapter.claim(
    "labels-carry-meaning",
    "This book",
    "Part of the accuracy comes from what the labels mean: with letters in their place, it falls.",
    check=every(at_most(change, -1e-9) for *_, change in found.values()) if found else None,
    evidence="Under pattern 1, accuracy goes "
    f"{each(lambda m: f'from {found[m][0]:.2f} to {found[m][1]:.2f}', found)}."
    if found
    else "It is measured for the models in the setting `checked_models`.",
)

# %% [markdown]
# ## The paper's p-values, recomputed
#
# A correlation of $r$ among $n$ subsets has $t = r\sqrt{(n-2)/(1-r^2)}$, and that gives its p-value.
# So the printed tables can be checked against themselves, with no model at all.

# %%
for coefficient, p in (("r", "p_slope"), ("rho", "p_rho")):
    t = printed[coefficient] * np.sqrt(498 / (1 - printed[coefficient] ** 2))
    printed[f"{p}_again"] = 2 * stats.t.sf(abs(t), df=498)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
for number, part in printed.groupby("table"):
    given, again = (part[[f"p_slope{end}", f"p_rho{end}"]].to_numpy() for end in ("", "_again"))
    off = np.abs(again / given - 1) > 0.02  # more than rounding the coefficients can explain
    slips = [
        f"{part['model'].iloc[i]} {part['pattern'].iloc[i]} prints {given[i, j]:.2e} where its "
        f"{('$r$', '$ρ$')[j]} gives {again[i, j]:.2e}"
        for i, j in np.argwhere(off)
    ]
    unchanged = agrees(again < 0.05, given < 0.05, within=0)
    chapter.claim(
        f"table-{number}-p-values",
        f"Table {number}, p-values",
        "The printed p-values follow from the printed correlations and 500 subsets.",
        check=agrees(again / given, 1, within=0.02),
        correction=(f"{'. '.join(slips)}. No conclusion changes.", unchanged),
        evidence=f"{np.sum(~off)} of the {off.size} agree within 2%.",
        slip=True,
    )

# %% [markdown]
# ## Exercises
#
# [Your own model and words](../manual/own-model-and-words.md) shows how to run the study with another
# model, prompt or table, and lists each choice that the paper leaves open.
#
# **Exercise 1.** The filter leaves stable rank correlated with the norm. What is the slope of
# accuracy with the norm held fixed? Take the norm's fitted line out of both, and regress what is left.


# %% tags=["solution"] jupyter={"source_hidden": true}
def with_norm_fixed(name):
    norm = wide.loc[name, "frobenius_norm"][1].to_numpy(float)
    known, both = np.c_[np.ones_like(norm), norm], np.c_[ranks[name], scores[name][:, 1]]
    return told(slope(*(both - known @ np.linalg.lstsq(known, both)[0]).T))


chapter.solution(f"It is {each(with_norm_fixed)}.")

# %% [markdown]
# **Exercise 2.** The plain test expects chance correlations of about $1/\sqrt{n}$. How large are
# those that dealt centres give? How many independent subsets is the study worth?


# %% tags=["solution"] jupyter={"source_hidden": true}
def worth(name):
    chance = trends.permutation_test(ranks[name], scores[name][:, 1], dealt[name])[1]
    return f"{chance.std():.2f}, or {chance.var() ** -1:.0f} subsets," if chance.size else "unknown"


chapter.solution(f"Their standard deviation is {each(worth)}.")

# %% [markdown]
# **Exercise 3.** `table` also has `corrected_accuracy`, for answers that are divided by the
# context's own preference among the labels. Does the trend outlast that?

# %% tags=["solution"] jupyter={"source_hidden": true}
corrected = wide["corrected_accuracy"][last].astype(float)
chapter.solution(f"The slope is {each(lambda m: told(slope(ranks[m], corrected[m])))}.")
