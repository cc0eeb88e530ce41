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
# The paper's theory is about clouds of random points and one layer of
# [linear attention](../glossary.md#term-linear-attention). **Does its prediction show in a real
# language model that sorts real words?**
#
# The prediction has two parts. Both are about the [stable rank](../glossary.md#term-stable-rank),
# which counts the directions over which the classes are spread.
#
# 1. Sets of classes with a higher stable rank are easier to tell apart.
# 2. Such sets also suffer less when some classes have many more examples than others.
#
# The paper tests both on three language models of 1 to 4 billion parameters, which we could not obtain.
# We use GPT-2 (`gpt2` below), and three sizes of SmolLM2, from 135 million parameters to 1.7 billion.
# We test them first with a sharper design of our own, and then with the paper's. In the recorded results
# of our design, the first part shows, though in GPT-2 it is clear only with balanced prompts. The second
# part shows in no model.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0  # of a study of your own; 0 keeps the experiment's
results: str = None  # a results folder to use alone
paired_settings: dict = None  # any settings of the experiment paired, by name
settings: dict = None  # any settings of the experiment llm, which all those below belong to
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

# %% tags=["hide-input"] jupyter={"source_hidden": true}
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, listed, literal, plots, plural
from isotropy_icl.experiments import load_results, load_study
from isotropy_icl.experiments.llm import PROFILES, prompt_table, short_names, trend_tables
from isotropy_icl.experiments.paired import PAPER_SLOPES, differences, slope
from isotropy_icl.stats import Estimate, at_least, at_most, ratio_terms, rises, shows_effect

chapter = Chapter(globals())
plt.rcParams["text.parse_math"] = False  # a model's name is its owner's text
warnings.filterwarnings("ignore", "IProgress not found")  # transformers, in a kernel


def changed_settings():
    """What this page's parameters change, in each of its two experiments."""
    prompt = ["words", "patterns", "template", "instruction", "arrow", "chat_template"]
    size = ["n_minority", "n_subsets", "n_prompts", "queries_per_context", "dtype"]
    named = {"models": model} | {name: globals()[name] for name in prompt + size}
    given = {name: value for name, value in named.items() if value is not None}
    return {"llm": (settings or {}) | given, "paired": paired_settings or {}}


def load(experiment):
    """If you change or bring only one of the two experiments, the other stays the book's own."""
    changes = changed_settings()
    if changes[experiment] or not any(changes.values()):
        found = load_study(experiment, profile, changes[experiment], seed, device, results)
        if found.records:
            return found
    return load_results(experiment)


# %% [markdown]
# ## What is the model asked?
#
# The model reads a list of words, each with the name of its class, and then one new word. It must
# answer with one of the list's class names. The list is the [context](../glossary.md#term-context),
# and the new word is the [query](../glossary.md#term-query). Here is a prompt that one model read.

# %%
run = load("llm")
design = run.settings

answered = [record for record in run.records if "patterns" in record.data]
if not answered:
    raise icl.InputError("No subset is on record. Run `isotropy-icl run llm` first.")

example = prompt_table(answered[0]).iloc[-1]
lines = example["prompt"].splitlines()
if len(lines) > 11:
    lines = [*lines[:6], "...", *lines[-4:]]
print("\n".join(lines))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.say(
    f"The right label is {literal(example['answer'])}, and the model chose "
    f"{literal(example['predicted'])}. The words are from "
    f"{'your table' if design.words else 'WordNet 3.0 (Princeton University)'}."
)

# %% [markdown]
# In the paper's appendix J.2, a context has 35 examples of 7 classes. How they are shared among the
# classes is a [pattern](../glossary.md#term-pattern):
#
# | pattern | examples of each class |
# |---|---|
# | 1, balanced | 5, 5, 5, 5, 5, 5, 5 |
# | 2 | 9, 8, 6, 5, 4, 2, 1 |
# | 3, the most imbalanced | 12, 9, 6, 4, 2, 1, 1 |
#
# The query always comes from one of the five smallest classes, so imbalance makes the task harder.
# The accuracy that is lost from pattern 1 to pattern 3 is called the [gap](../glossary.md#term-gap).
#
# The geometry comes from the model itself. A model turns each piece of a word into a vector before it
# reads it. A word's vector is the mean of its pieces', and a class's
# [centre](../glossary.md#term-centre) is the mean of its words'. We subtract the mean of the seven
# centres, which leaves at most 6 directions, and compute their stable rank. The paper's two findings are:
#
# > **Table 2.** Accuracy has a weak but significant positive correlation with stable rank,
# > particularly when the labels are imbalanced.
# >
# > **Table 3.** The gap has a weak but significant negative correlation with stable rank.
#
# Each finding is a *slope*: the change in the accuracy, or in the gap, when the stable rank rises
# by 1. These are the paper's own slopes for pattern 3.

# %% tags=["hide-input"] jupyter={"source_hidden": true}
papers = PAPER_SLOPES.reset_index(names="model")
chapter.table(
    papers.rename(columns={"imbalanced": "slope of the accuracy", "gap": "slope of the gap"}),
    "The paper's own figures, from its Tables 2 and 3.",
    number_format="+.4f",
)

# %% [markdown]
# ## How can we change the stable rank and keep the classes?
#
# Some classes are simply easier than others. If we compare two different sets of classes, that
# difference drowns the small effect of their geometry. So we compare the *same* classes, grouped in
# two ways.
#
# Draw a *block* of 14 classes. There are 1,716 ways to split it into two sets of 7. The overall size of a
# set's cloud of centres is its *Frobenius norm*. Keep the splits in which that size is about the same,
# so that only the shape differs. A split's stable rank is the mean of its two sets'. Of the splits kept, run
# the highest and the lowest. Both use the very same words as examples and as queries. The pattern's counts
# rotate among a set's classes, so each class takes its turn as the largest, the smallest and all between.
#
# Regrouping also changes which meanings stand together, so this design cannot show that geometry is
# the *cause*. [The next chapter](planted.ipynb) tests that.
#
# The answers come from the experiment `paired`. Its number of blocks and the two tests below were
# fixed before it was recorded. Here is one model's first block.

# %%
paired = load("paired")

# A model counts only when all the blocks that were planned are there.
unfinished = {unit.model for unit in paired.missing}
sets = paired.table[~paired.table["model"].isin(unfinished)]
if sets.empty:
    raise icl.InputError(f"No model is finished. {paired.describe()}")
sets = sets.assign(model=sets["model"].map(short_names(paired.settings.models)))
paired_models = list(sets["model"].unique())

changes = differences(sets)  # for each block: the high split less the low one
null_changes = differences(sets, control=True)  # one random split less another

# %% tags=["hide-input"] jupyter={"source_hidden": true}
first_block = sets[(sets["model"] == paired_models[0]) & (sets["block"] == 0)]
shown_sets = first_block[first_block["arm"] != "random"].drop_duplicates(["arm", "side"])
chapter.table(
    pd.DataFrame(
        {
            "split": shown_sets["arm"],
            "classes of the set": shown_sets["classes"].str.split("|").map(sorted).map(", ".join),
            "stable rank": shown_sets["stable_rank"],
        }
    ),
    f"The two splits of one block, for {literal(paired_models[0])}.",
    number_format=".2f",
)

n_blocks = changes.groupby("model").size()
n_answers = sets.groupby("model")["n_prompts"].sum()
sizes = [
    f"{literal(name)} ({plural(n_blocks[name], 'block')}, {plural(n_answers[name], 'answer')})"
    for name in paired_models
]
left_out = [literal(name) for name in sorted(unfinished)]
chapter.provenance(
    f"The paired study ran {listed(sizes)}, in {listed(sets['dtype'].unique())}. Each block is "
    f"a random draw from {len(paired.records[0].inputs)} classes, with the seed {paired.settings.seed}."
    + (f" **Not finished, and left out:** {listed(left_out)}." if left_out else "")
)

# %% [markdown]
# ## Does a higher stable rank raise accuracy?
#
# For each block, subtract the low split's result from the high split's. The blocks are drawn
# independently, so the scatter of those differences gives our intervals.
#
# As a [control](../glossary.md#term-control), every fifth block is also split twice at random. Any
# difference between two random splits is luck, so the test must find nothing there.

# %%
OUTCOMES = ["balanced", "imbalanced", "gap"]  # two accuracies, and their difference


def effect(model, outcome):
    own = changes[changes["model"] == model]
    return {"change": Estimate.mean(own[outcome]), "slope": slope(own, outcome)}


def control_effect(outcome):
    """All models together, on the scale of the real slopes."""
    by_block = null_changes.groupby("block")[outcome].mean()
    usual_rise = changes["stable_rank"].mean()
    return {
        "change": Estimate.mean(by_block),
        "slope": Estimate.mean(by_block / usual_rise),
    }


effects = chapter.sweep(effect, model=paired_models, outcome=OUTCOMES)
controls = chapter.sweep(control_effect, outcome=OUTCOMES)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def each_model(table, column, **where):
    """One estimate for each model, as the column of a table to show."""
    return [Estimate.read(table, column, model=name, **where) for name in paired_models]


TITLES = {
    "balanced": "accuracy, balanced",
    "imbalanced": "accuracy, imbalanced",
    "gap": "gap between them",
}
norm_mismatch = changes["frobenius_norm"].mean() / sets["frobenius_norm"].mean()
chapter.say(
    f"The high split's stable rank is {changes['stable_rank'].mean():.2f} above the low split's, on "
    f"average, while the Frobenius norm differs by only {norm_mismatch:+.2%}. The table shows what "
    "that does to each model."
)
shown_changes = pd.DataFrame({"model": paired_models})
for outcome, title in TITLES.items():
    shown_changes[title] = each_model(effects, "change", outcome=outcome)
chapter.table(
    shown_changes,
    "The high split's result less the low split's. The brackets are 95% intervals over blocks.",
    number_format="+.3f",
)

by_luck = Estimate.read(controls, "change", outcome="imbalanced")
remark = ""
if by_luck.low > 0 or by_luck.high < 0:
    remark = (
        " That interval leaves out zero, although the two splits are drawn alike. A 95% interval does "
        "so by luck one time in twenty, which is why a card asks for 99.9%."
    )
chapter.say(
    f"In the control's {plural(null_changes['block'].nunique(), 'block')}, the two random splits differ "
    f"in the imbalanced accuracy by {by_luck:+.3f}, in the mean over the models.{remark}"
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
drawn = pd.concat([effects, controls.assign(model="random splits")])
drawn["row"] = -pd.factorize(drawn["model"])[0]
figure, panels = plots.panels(3, columns=3, height=2.7, sharex=True, sharey=True)
for panel, outcome in zip(panels, OUTCOMES, strict=True):
    part = drawn[drawn["outcome"] == outcome]
    heights = part["row"]
    colors = [plots.COLORS[0]] * len(paired_models) + [plots.GREY]
    if outcome in PAPER_SLOPES:
        panel.axvspan(*PAPER_SLOPES[outcome].agg(["min", "max"]), color="#f3dfb8", linewidth=0)
    panel.axvline(0, color=plots.GREY, linewidth=0.8, gid="guide")
    panel.hlines(heights, part["slope_low"], part["slope_high"], colors=colors)
    panel.scatter(part["slope"], heights, c=colors, s=24, zorder=3)
    panel.set_yticks(heights, part["model"])
    panel.set(title=TITLES[outcome], xlabel="slope on stable rank")
    panel.margins(y=0.15)
chapter.figure(
    figure,
    "paired-slopes",
    caption="The change for each unit of stable rank, with 95% intervals over blocks. The shaded "
    "bands span the slopes that the paper reports for its own three models. The paper expects the "
    "imbalanced accuracy's slope above zero, and the gap's below. The random splits are the "
    "control, and their intervals should include zero.",
    alt="Each model's slope of the balanced accuracy, the imbalanced accuracy and the gap.",
    data={"measured": drawn, "paper": papers},
)

# %% [markdown]
# Each model is judged by a 99.9% interval of its slope, which is wider than the figure's 95% interval.
#
# - The paper's trend *holds* if the whole interval is on the paper's side of zero.
# - If not, it *does not hold* if the interval also rules out the mean of the paper's three slopes. Then
#   there is no effect as large as the paper's.
# - Otherwise the test is [inconclusive](../glossary.md#term-inconclusive).
#
# The card as a whole takes the worst of its models' verdicts.


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def answers(checks):
    """The answer to the section's question, for each model."""
    words = {True: "yes", False: "that any effect is smaller than the paper's", None: "still open"}
    parts = []
    for passed, answer in words.items():
        group = [literal(name) for name, check in checks.items() if check.passed is passed]
        if group:
            parts.append(f"For {listed(group)}, the answer is **{answer}**.")
    return " ".join(parts)


def judge_trend(name, statement, outcome, what):
    def test(table, **where):
        found = Estimate.read(table, "slope", outcome=outcome, **where)
        return shows_effect(found, PAPER_SLOPES[outcome].mean(), what)

    checks = {each: test(effects, model=each) for each in paired_models}
    chapter.say(answers(checks))
    chapter.claim(
        name,
        "This book",
        statement,
        check=checks,
        evidence=f"We compared two splits in each of up to {plural(n_blocks.max(), 'block')} a model.",
        control=("two random splits in place of the high and the low one", test(controls)),
    )


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def against_the_paper(outcome):
    """Where each model's 95% interval lies, beside the range of the paper's slopes."""
    lowest, highest = PAPER_SLOPES[outcome].agg(["min", "max"])
    groups = {}
    for row in effects[effects["outcome"] == outcome].itertuples():
        place = "overlaps that range"
        if row.slope_high < lowest:
            place = "lies wholly below that range"
        if row.slope_low > highest:
            place = "lies wholly above that range"
        groups.setdefault(place, []).append(literal(row.model))

    places = [f"{place} for {listed(names)}" for place, names in groups.items()]
    return (
        f"The paper's slopes run from {lowest:+.3f} to {highest:+.3f}. Our 95% interval "
        f"{', and '.join(places)}."
    )


chapter.say(against_the_paper("imbalanced"))
rising = "For the same classes of real words, a higher stable rank raises every model's accuracy under imbalance."
judge_trend("accuracy-rises", rising, "imbalanced", "the slope of the accuracy")

# %% [markdown]
# ## Does a higher stable rank protect against imbalance?
#
# If it does, then the imbalanced prompts gain more from the high split than the balanced prompts do,
# and the gap falls. The table and the figure above both show the gap beside the two accuracies.

# %% tags=["hide-input"] jupyter={"source_hidden": true}
mean_changes = effects.groupby("outcome")["change"].mean()
largest_error = effects.loc[effects["outcome"] == "gap", "change_se"].max()
chapter.say(
    f"In the mean over the models, the imbalanced prompts gain {mean_changes['imbalanced']:+.3f}, and "
    f"the balanced prompts gain {mean_changes['balanced']:+.3f}. Each model's change in the gap has "
    f"a standard error of at most {largest_error:.4f}. {against_the_paper('gap')}"
)
falling = "For the same classes of real words, a higher stable rank narrows the gap."
judge_trend("gap-falls", falling, "gap", "the slope of the gap")

# %% [markdown]
# ## Is it the stable rank, or just the two closest classes?
#
# A split tends to have a low stable rank when it puts similar classes together, such as *herb* and
# *shrub*. Perhaps the model only confuses the two closest classes of a set, and the rest of the
# geometry does not matter. This section is **exploratory**: we chose its methods after the design
# was fixed, so it has no verdict.
#
# We look in two ways. First we count the mistakes between a set's two closest classes, and ask how
# much gain is left without them. Then we fit the gain to the rise in stable rank and to the rise in
# the distance between those two classes, both at once.


# %%
def rival_explanation(model):
    own = changes[changes["model"] == model]
    other_gain = own["imbalanced"] + own["closest_confused"]

    # Least squares through zero, since two equal splits would differ in nothing.
    causes = own[["stable_rank", "closest_distance"]].to_numpy()
    weights = np.linalg.pinv(causes)  # [cause, block]
    fitted = weights @ own["imbalanced"].to_numpy()
    residuals = own["imbalanced"].to_numpy() - causes @ fitted
    errors = np.linalg.norm(weights * residuals, axis=1)

    usual_rise = causes.mean(axis=0)
    credits = Estimate(fitted * usual_rise, errors * abs(usual_rise), len(own) - 2)
    return {
        "gain": Estimate.mean(own["imbalanced"]),
        "other_gain": Estimate.mean(other_gain),
        "from_rank": credits[0],
        "from_distance": credits[1],
    }


explanations = chapter.sweep(rival_explanation, model=paired_models)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
HEADINGS = {
    "gain": "whole gain",
    "other_gain": "gain without that pair's mistakes",
    "from_rank": "fitted to stable rank",
    "from_distance": "fitted to that pair's distance",
}
explained = pd.DataFrame({"model": paired_models})
for column, heading in HEADINGS.items():
    explained[heading] = each_model(explanations, column)

means = explanations[list(HEADINGS)].mean()
chapter.say(
    f"The models' mean gain is {means['gain']:+.3f}. Without the mistakes between the two closest "
    f"classes, {means['other_gain']:+.3f} is left. The fit gives {means['from_rank']:+.3f} to the "
    f"stable rank, and {means['from_distance']:+.3f} to the distance."
)
beyond_the_pair = explanations[(explanations[["other_gain_low", "from_rank_low"]] > 0).all(axis=1)]
clear = [literal(name) for name in beyond_the_pair["model"]]
chapter.say(
    f"By both methods, at 95%, more than the closest pair matters in {listed(clear or ['no model'])}."
    + (" For the rest we cannot tell." if 0 < len(clear) < len(paired_models) else "")
)
chapter.table(
    explained,
    "The high split's gain in accuracy under the imbalanced pattern, with 95% intervals over "
    "blocks. If only the closest pair mattered, no gain would be left without its mistakes, and "
    "none would be fitted to stable rank.",
    number_format="+.3f",
)

# %% [markdown]
# ## What does the paper's own design find?
#
# The paper takes 13 classes, and draws 500 *subsets* of 7 from them. It keeps only the subsets whose
# Frobenius norm is within one standard deviation of the average. For each subset and pattern it
# measures the accuracy on 200 prompts, and then it fits a line through the subsets. The experiment
# `llm` follows that design, at the sizes given below. It also runs on [your own model, words or
# prompt](../manual/own-model-and-words.md).

# %%
names = short_names(run.table["model"])
rows = run.table.assign(model=run.table["model"].map(names))
models = list(rows["model"].unique())
last = len(design.patterns)

table_2, table_3 = trend_tables(rows)

# For each model: a row for each subset, and a column for each measure and pattern.
subsets = {}
for name, own in rows.groupby("model"):
    subsets[name] = own.pivot(index="subset", columns="pattern")

# %% tags=["hide-input"] jupyter={"source_hidden": true}
designs = [
    f"{literal(row.model)} ({plural(len(subsets[row.model]), 'subset')}, each with "
    f"{row.n_prompts:,} queries and {plural(row.n_contexts, 'context')} for each pattern)"
    for row in rows.drop_duplicates("model").itertuples()
]
absent = [literal(name) for name in design.models if name not in set(run.table["model"])]
chapter.provenance(
    f"The paper's design ran {listed(designs)}, in {listed(rows['dtype'].unique())}, with the "
    f"seed {design.seed}."
    + (f" **Not run:** {listed(absent)}." if absent else "")
    + (f" {len(run.missing):,} units are missing from the run." if run.missing else "")
)

# What imbalance costs needs a balanced first pattern, and a last one that is not.
comparable = len(set(design.patterns[0])) == 1 and len(set(design.patterns[-1])) > 1
evidence = "It needs a balanced first pattern, and an uneven last one."
if comparable:
    evidence = f"We used {plural(len(rows) // last, 'subset')}, over all models."

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, _ = plots.panels(len(models), height=2.6, sharey=True)
dots = rows[rows["pattern"].isin([1, last])].merge(table_2, on=["model", "pattern"])
mean_ranks = dots.groupby("model")["stable_rank"].transform("mean")
dots["fitted"] = dots["mean"] + dots["slope"] * (dots["stable_rank"] - mean_ranks)
for (name, pattern), part in dots.groupby(["model", "pattern"]):
    panel = figure.axes[models.index(name)]
    color = plots.COLORS[int(pattern > 1)]
    opacity = min(1, 7 / len(part) ** 0.5)
    panel.scatter(part["stable_rank"], part["accuracy"], 7, color, alpha=opacity, linewidth=0)
    panel.plot(part["stable_rank"], part["fitted"], color=color, label=f"pattern {pattern}")
    panel.set(xlabel="stable rank", ylabel="accuracy", title=name, ylim=(0, 1))
figure.axes[0].legend(loc="upper left", ncols=2)
chapter.figure(
    figure,
    "accuracy",
    caption=f"Each dot is one subset, and guessing gets {1 / design.n_classes:.2f}. The paper "
    "expects lines that rise, and that draw together towards the right. The tables below give "
    "their slopes.",
    alt="For each model, accuracy against stable rank under the first and last patterns.",
    data=dots[["model", "subset", "pattern", "stable_rank", "accuracy", "fitted"]],
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def in_the_papers_form(trends):
    def shown(column, spec):
        return trends[column].map(lambda value: format(value, spec), na_action="ignore")

    return pd.DataFrame(
        {
            "model": trends["model"],
            "pattern": trends["pattern"].astype(str).str.replace("-", " minus "),
            "slope": shown("slope", "+z.3f"),
            "95% interval": shown("low", "+z.3f") + " to " + shown("high", "+z.3f"),
            "Pearson's r": shown("r", "+z.2f"),
            "p (slope)": trends["p_slope"],
            "Spearman's ρ": shown("rho", "+z.2f"),
            "p (ρ)": trends["p_rho"],
        }
    )


def n_trends(trends, sign):
    """How many of the last pattern's slopes are significant, and have this sign, as text."""
    final = trends.groupby("model").tail(1)
    signs = np.sign(final.loc[final["p_slope"] < 0.05, "slope"])
    n_found = (signs == sign).sum()
    return str(n_found) if n_found else "none"


# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.say(
    f"Under pattern {last}, and by the paper's own test (p < 0.05), accuracy rises with stable rank in "
    f"{n_trends(table_2, 1)} of {plural(len(models), 'model')}, and falls in {n_trends(table_2, -1)}."
)
chapter.table(
    in_the_papers_form(table_2),
    "Our version of Table 2: accuracy against stable rank. The columns r and ρ are two measures of "
    "correlation. Each p is the chance of so strong a trend by luck alone.",
    number_format=".1g",
)
if len(table_3):
    chapter.say(
        f"By the same test, the gap falls with stable rank in {n_trends(table_3, -1)} of them, and "
        f"rises in {n_trends(table_3, 1)}."
    )
    chapter.table(
        in_the_papers_form(table_3),
        "Our version of Table 3: the gap between two patterns' accuracies, against stable rank.",
        number_format=".1g",
    )

# %% [markdown]
# ### Why this design cannot decide
#
# All the subsets are cut from the same few classes. One easy class that happens to raise the stable
# rank would make a trend by itself, and so would one hard class that lowers it. More subsets do not
# help, since they hold the same classes again. To see how much that matters, we predict each subset's
# accuracy and stable rank from nothing but the list of its classes.


# %%
def explained_by_classes(model):
    """The share of the variance that one number for each class explains."""
    own = subsets[model]
    present = own["classes"][1].str.get_dummies("|").to_numpy(float)  # [subset, class]
    shares = {}
    for measure in ["accuracy", "stable_rank"]:
        values = own[measure][last].to_numpy()
        class_effects = np.linalg.lstsq(present, values)[0]
        shares[measure] = 1 - np.var(values - present @ class_effects) / np.var(values)
    return shares


n_pooled = len(run.records[0].inputs)
with_many = [name for name in models if len(subsets[name]) > 2 * n_pooled]
by_classes = chapter.sweep(explained_by_classes, model=with_many)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
if with_many:
    least = by_classes.min(numeric_only=True)
    most = by_classes.max(numeric_only=True)
    chapter.say(
        f"Depending on the model, the list of classes explains {least['accuracy']:.0%} to "
        f"{most['accuracy']:.0%} of the variance in accuracy, and {least['stable_rank']:.0%} to "
        f"{most['stable_rank']:.0%} of the variance in stable rank. So a trend across subsets is "
        f"in part an accident of which {n_pooled} classes were chosen. The p-values above take the subsets to be "
        "independent, as the paper's do, and so they overstate the evidence."
    )
else:
    chapter.say("This run has too few subsets for that prediction.")

# %% [markdown]
# The paper's two tables are statements about its own three models, so other models can neither confirm
# nor refute them. With a GPU and access to those models, `isotropy-icl build --profile paper` runs
# them in both designs, and judges these two cards.

# %% tags=["hide-input"] jupyter={"source_hidden": true}
task = {"words", "patterns", "n_minority"}
same_task = design.model_dump(include=task) == PROFILES["paper"].model_dump(include=task)
is_theirs = run.table["model"].isin(PROFILES["paper"].models) & same_task
theirs = list(rows.loc[is_theirs, "model"].unique())


def judge_table(number, statement, trends, compare, what):
    check = None
    ran = f"The paper's {listed(PAPER_SLOPES.index)} were not run on its task here."
    if theirs:
        final = trends[trends["model"].isin(theirs)].groupby("model").tail(1)
        each = Estimate.between(final["slope"], final["low"], final["high"])
        # Their mean, since the paper's own weakest slope would not pass alone at 99.9%.
        error = np.linalg.norm(each.stderr) / len(theirs)
        mean = Estimate(each.value.mean(), error, each.degrees_of_freedom)
        check = compare(mean, 0, f"the models' mean slope of the {what}")
        ran = f"We ran {listed(map(literal, theirs))}."
    chapter.claim(f"table-{number}", f"Table {number}", statement, check=check, evidence=ran)


judge_table(
    2, "In the paper's models, accuracy rises with stable rank.", table_2, at_least, "accuracy"
)
judge_table(
    3, "In the paper's models, the gap falls as stable rank rises.", table_3, at_most, "gap"
)

# %% [markdown]
# ## Where do the wrong answers go?
#
# The theory blames the gap on [majority bias](../glossary.md#term-majority-bias): a pull towards the
# labels with many examples. The largest classes are never asked about, so every vote for them is
# wrong, and easy to count. The balanced pattern gives us the baseline. It also has classes that are
# never asked about, but they are no larger than the rest.


# %%
def to_majority(model, pattern):
    """Of the wrong answers, the share that name a class that is never asked about."""
    own = subsets[model]
    return Estimate.share(own["n_wrong_to_majority"][pattern], own["n_wrong"][pattern])


votes = chapter.sweep(to_majority, model=models, pattern=range(1, last + 1))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
mean_votes = votes.groupby("pattern")["to_majority"].mean()
chapter.say(
    f"Under pattern 1, those classes get {mean_votes[1]:.0%} of the wrong answers, in the mean over "
    f"the models. Under pattern {last} they get {mean_votes[last]:.0%}."
)
ticks = [f"{n}: {counts[0]} to {counts[-1]}" for n, counts in enumerate(design.patterns, start=1)]
along_patterns = {
    "xticks": range(1, last + 1),
    "xticklabels": ticks,
    "xlabel": "pattern: most to fewest examples of a class",
}
figure, panel = plots.panels()
plots.curves(panel, votes, "pattern", "to_majority", by="model")
panel.set(ylabel="share of wrong answers", ylim=(0, 1), **along_patterns)
panel.legend(loc="upper left", ncols=2)
chapter.figure(
    figure,
    "wrong-answers",
    caption=f"Of {rows['n_wrong'].sum():,} wrong answers, the share that name a class that is "
    "never asked about, with 95% bands over subsets.",
    alt="For each model, the share of wrong answers that go to the largest classes, by pattern.",
    data=votes,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
pulls = {}
for name in models:
    pull = to_majority(name, last) - to_majority(name, 1)
    pulls[name] = at_least(pull, 0, "the rise in their share of wrong answers")
chapter.claim(
    "majority-label-bias",
    "This book",
    "In a language model, imbalance draws wrong answers to the largest classes.",
    check=pulls if comparable and design.n_queried < design.n_classes else None,
    evidence=evidence,
)

# %% [markdown]
# ## Can the pull be divided out?
#
# We can measure which labels a context favours. Ask it a query with no content, `N/A`, and see what
# probability each label gets. Then divide by that probability, and choose the label with the largest
# ratio:
#
# $$\frac{P(\text{label} \mid \text{context},\ \text{query})}{P(\text{label} \mid \text{context},\ \texttt{N/A})}.$$
#
# This is the *contextual [calibration](../glossary.md#term-calibration)* of
# [Zhao and colleagues](../related-work.md#zhao2021calibrate). It needs no labelled data.


# %%
def calibration_gain(model, pattern):
    own = subsets[model]
    return Estimate.mean(own["corrected_accuracy"][pattern] - own["accuracy"][pattern])


gains = chapter.sweep(calibration_gain, model=models, pattern=range(1, last + 1))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
mean_gains = gains.groupby("pattern")["calibration_gain"].mean()
chapter.say(
    f"In the mean over the models, calibration changes the accuracy by {mean_gains[last]:+.2f} "
    f"under pattern {last}, and by {mean_gains[1]:+.2f} under pattern 1."
)
figure, panel = plots.panels()
panel.axhline(0, color=plots.GREY, linewidth=0.8)
plots.curves(panel, gains, "pattern", "calibration_gain", by="model")
panel.set(ylabel="accuracy gained by calibration", **along_patterns)
panel.legend()
chapter.figure(
    figure,
    "label-prior",
    caption="What calibration adds to the accuracy, with 95% bands over subsets. Below zero, it "
    "does harm.",
    alt="For each model, the change in accuracy from calibration, by pattern.",
    data=gains,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
helps_and_harms = {}
for name in models:
    helps_and_harms[f"{name}, imbalanced"] = at_least(calibration_gain(name, last), 0, "the gain")
    helps_and_harms[f"{name}, balanced"] = at_most(calibration_gain(name, 1), 0, "the gain")
chapter.claim(
    "prior-correction",
    "This book",
    "On single words, contextual calibration helps small classes under strong imbalance, but harms balanced prompts.",
    check=helps_and_harms if comparable else None,
    evidence=evidence,
)

# %% [markdown]
# Only small classes are asked about here, so *any* push away from the frequent labels looks good.
# [Real prompts](real_prompts.ipynb#which-cure-works) also counts what a cure costs the large classes.
#
# ## Do larger models lose less?
#
# > **Appendix I.1.** Earlier work finds that larger models resist majority-label bias better. Their
# > class centres may have a higher stable rank, which is a possible explanation.
#
# The three sizes of SmolLM2 cut words into the same pieces, so they make a fair series. A weak model
# has little accuracy to lose. So in place of the gap we compare the
# [retained share](../glossary.md#term-retained-share): the accuracy under the last pattern, divided
# by the accuracy under the first.


# %%
def robustness(model):
    own = subsets[model]
    shares = ratio_terms(own["accuracy"][last], own["accuracy"][1])
    return {
        "stable_rank": Estimate.mean(own["stable_rank"][1]),
        "retained": Estimate.mean(shares),
    }


SERIES = ["SmolLM2-135M", "SmolLM2-360M", "SmolLM2-1.7B"]
series = [name for name in SERIES if name in models]
by_size = chapter.sweep(robustness, model=series)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
growth = None
if comparable and len(series) > 1:
    growth = rises(Estimate.read(by_size, "retained"), "the retained share")
    ranks_follow = by_size["stable_rank"].is_monotonic_increasing
    chapter.say(
        f"From the smallest model to the largest, the retained share is "
        f"{listed(by_size['retained'].map('{:.2f}'.format))}. The mean stable rank is "
        f"{listed(by_size['stable_rank'].map('{:.2f}'.format))}. "
        + (
            "It rises at every step, as the paper's explanation needs."
            if ranks_follow
            else "It does not rise at every step, so stable rank alone cannot explain the effect of size."
        )
    )
    chapter.table(
        pd.DataFrame(
            [(name, *robustness(name).values()) for name in series],
            columns=["model", "mean stable rank", "retained share"],
        ),
        "The 95% intervals are over subsets, so other classes could give another order.",
        number_format=".2f",
    )
chapter.claim(
    "larger-lose-less",
    "This book",
    "On one pool of classes, a larger SmolLM2 retains more of its accuracy under imbalance.",
    check=growth,
    evidence=f"We ran {plural(len(series), 'size')}, all on the same {n_pooled} classes.",
)

# %% [markdown]
# ## Exercises
#
# **Exercise 1.** How much did the pairing help? Compute the uncertainty of the gain in accuracy as
# if the high and the low splits had come from different blocks.


# %% tags=["solution"] jupyter={"source_hidden": true}
def price_of_not_pairing(name):
    """How many times as many blocks would give the same standard error."""
    own = sets[(sets["model"] == name) & (sets["pattern"] == sets["pattern"].max())]
    accuracy = own.pivot_table("accuracy", "block", "arm")
    unpaired_variance = accuracy["high"].var() + accuracy["low"].var()
    paired_variance = (accuracy["high"] - accuracy["low"]).var()
    if not paired_variance > 0:
        return f"an unknown factor for {literal(name)}"
    return f"{unpaired_variance / paired_variance:.1f} for {literal(name)}"


chapter.solution(
    "Add the variances of the two splits' accuracies, in place of taking the variance of their "
    "difference. For the same interval, the number of blocks would have to be multiplied by "
    f"{listed(map(price_of_not_pairing, paired_models))}."
)

# %% [markdown]
# **Exercise 2.** The theory's labels mean nothing, but a language model knows what *animal* means. So
# some subsets of the paper's design were run again, with letters as labels. Two more repeats test our
# shortcuts. One gives each query a context of its own, as the paper does, and one computes with more
# digits (float32). In each of `run.records`, `unit.check` says which repeat it is. How much does each
# repeat change the accuracy?


# %% tags=["solution"] jupyter={"source_hidden": true}
def accuracy_of(record, n):
    """On the first n prompts of each pattern."""
    outcomes = record.data["patterns"]
    return np.mean([np.equal(each["predicted"][:n], each["answer"][:n]) for each in outcomes])


originals = {(r.unit.model, r.unit.subset): r for r in answered if not r.unit.check}
shifts = {}
for repeat in answered:
    unit = repeat.unit
    original = originals.get((unit.model, unit.subset))
    if unit.check and original:
        kind = f"{literal(names[unit.model])}, {unit.check.replace('_', ' ')}"
        shift = accuracy_of(repeat, unit.n_prompts) - accuracy_of(original, unit.n_prompts)
        shifts.setdefault(kind, []).append(shift)

bullets = [
    f"- {kind}: {Estimate.mean(each):+.3f}, over {plural(len(each), 'subset')}."
    for kind, each in sorted(shifts.items())
]
chapter.solution("\n".join(bullets) or "Repeats are run only for the setting `checked_models`.")
