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
# in a real language model that sorts real words?** If it does, then sets of classes whose centres
# have a higher stable rank should be easier, and should suffer less from an imbalanced prompt.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0  # of this page's simulations, and of a study of your own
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

# %% tags=["hide-input"] jupyter={"source_hidden": true}
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import stats

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, listed, literal, plots, plural
from isotropy_icl.experiments import load_results
from isotropy_icl.experiments.llm import PROFILES, prompt_table, short_names
from isotropy_icl.stats import Estimate, at_least, at_most, rises

chapter = Chapter(globals())
plt.rcParams["text.parse_math"] = False  # a model's name is its owner's text
warnings.filterwarnings("ignore", "IProgress not found")  # transformers, in a kernel


def chosen_study():
    """The profile and the settings that this page's parameters ask for."""
    named = {"models": model, "words": words, "patterns": patterns, "arrow": arrow}
    named |= {"template": template, "instruction": instruction, "n_minority": n_minority}
    named |= {"n_subsets": n_subsets, "n_prompts": n_prompts, "dtype": dtype}
    named |= {"queries_per_context": queries_per_context, "chat_template": chat_template}
    changed = (settings or {}) | {k: v for k, v in named.items() if v is not None}
    study = dict(PROFILES[profile]) | {"seed": seed} | changed
    if seed and not changed:  # a new seed alone starts no long run
        earlier = load_results("llm", "recorded", study, device, results)
        study["seed"] = seed if earlier.records else 0
    # The recorded profile computes nothing, so a study of your own only borrows from it.
    return "paper" if changed and profile == "recorded" else profile, study


# %% [markdown]
# ## The task
#
# > **Appendix J.2.** Take the words at most two steps below each of 13 classes in WordNet, and
# > choose a subset of 7 classes. A prompt lists 35 words with their labels, and then a new word. The
# > classes' numbers of examples follow pattern 1, (5, 5, 5, 5, 5, 5, 5); pattern 2,
# > (9, 8, 6, 5, 4, 2, 1); or pattern 3, (12, 9, 6, 4, 2, 1, 1). Which class gets which number is
# > drawn afresh, and the new word comes from one of the five smallest. The model must answer with
# > one of the 7 labels. Measure accuracy on 200 prompts, for each pattern and each of 500 subsets.
#
# The answers come from the experiment `llm`. Name [your own model, words or
# prompt](../manual/own-model-and-words.md), and the notebook computes that study. Below is a prompt
# that the first model read. Its list of examples is a *context*. The paper draws one for each
# query, but our recorded runs let several queries share one.

# %%
source, study = chosen_study()
run = load_results("llm", source, study, device, results)
if run.table.empty:
    raise icl.InputError("Nothing is on record. Run `isotropy-icl run llm` first.")

design, short = run.settings, short_names(run.table["model"].unique())
models, last = list(short.values()), len(design.patterns)
# For each model, a row a subset, and a column for each measure and pattern.
subsets = {
    short[name]: rows.pivot(index="subset", columns="pattern")
    for name, rows in run.table.groupby("model")
}

example = prompt_table(next(r for r in run.records if "patterns" in r.data)).iloc[-1]
lines = example["prompt"].splitlines()
print(*(lines if len(lines) < 12 else [*lines[:6], "...", *lines[-4:]]), sep="\n")


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def size_of(name):
    n, rows = len(subsets[name]), subsets[name][["n_prompts", "n_contexts"]]
    units = "subset", "prompt", "context"
    return "{} × {} in {}".format(*map(plural, (n, *rows.iloc[0, [0, -1]]), units))


chapter.say(
    f"The right label is {literal(example['answer'])}, and the model chose "
    f"{literal(example['predicted'])}. The words are from "
    f"{'your table' if design.words else 'WordNet 3.0 (Princeton University)'}."
)
alike = pd.Series(models).groupby([size_of(name) for name in models], sort=False)
absent = [literal(name) for name in design.models if name not in short]
chapter.provenance(
    f"{'Recorded results' if source == 'recorded' else 'Results for these settings'}, in "
    f"{listed(run.table['dtype'].unique())}, with the study's seed {design.seed}. Each pattern has "
    + "; ".join(f"{size} for {listed(map(literal, names))}" for size, names in alike)
    + "."
    + (f" **Not run:** {listed(absent)}." if absent else "")
    + (f" {len(run.missing):,} units are missing from the run." if run.missing else "")
)
# What imbalance costs needs a balanced first pattern, and a last one that is not.
comparable = len(set(design.patterns[0])) == 1 < len(set(design.patterns[-1]))
sample = f"{plural(len(run.table) // last, 'subset')} in {plural(len(models), 'model')}"


def if_comparable(evidence):
    return evidence if comparable else "It needs a balanced first pattern, and an uneven last one."


# %% [markdown]
# ## Accuracy against stable rank
#
# A word's vector is the mean of its tokens' input embeddings, and a class's centre is the mean of
# its words. A subset's [stable rank](setting.ipynb) is that of its centres, once their own mean is
# subtracted. The centres' size matters too, so the paper keeps only the subsets whose Frobenius
# norm is within one standard deviation of the average.
#
# > **Table 2.** Accuracy has a weak but significant positive correlation with stable rank,
# > particularly when the labels are imbalanced.
#
# A subset's *gap* is its accuracy under the balanced pattern less that under an imbalanced one.
#
# > **Table 3.** The gap has a weak but significant negative correlation with stable rank.
#
# We fit a line to each. We judge only the last pattern, where the paper's trends are strongest, and
# we chose that after seeing our data.

# %%
SIGN = {"accuracy": 1, "gap": -1}  # of each slope, by the theory
PAPER = pd.DataFrame(  # the paper's own slopes under pattern 3, from Tables 2 and 3
    {"accuracy": [0.0285, 0.0651, 0.0409], "gap": [-0.0405, -0.0431, -0.0489]},
    ["Llama-3.2-1B", "Qwen2.5-3B", "Phi-3-mini-4k-instruct"],
)


def fit(model, balanced, imbalanced, outcome):
    """The slope on stable rank, from each subset's two accuracies."""
    rank = subsets[model]["stable_rank"][1]
    if len(rank) < 3 or np.ptp(rank) < 1e-9:
        return Estimate(np.nan, np.nan)
    y = balanced - imbalanced if outcome == "gap" else imbalanced
    return Estimate.slope(rank, y)


def slope(model, outcome):
    accuracy = subsets[model]["accuracy"]
    return fit(model, accuracy[1], accuracy[last], outcome)


slopes = chapter.sweep(slope, model=models, outcome=SIGN)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, _ = plots.panels(len(models), height=2.6, sharey=True)
dots = run.table[run.table["pattern"].isin([1, last])].assign(fitted=np.nan)
for (name, pattern), part in dots.groupby(["model", "pattern"]):
    panel, color = figure.axes[models.index(short[name])], plots.COLORS[int(pattern > 1)]
    x, y = part["stable_rank"], part["accuracy"]
    dx = x - x.mean()
    panel.scatter(x, y, s=7, color=color, alpha=min(1, 7 / len(x) ** 0.5), linewidth=0)
    dots.loc[part.index, "fitted"] = y.mean() + fit(short[name], y, y, "accuracy").value * dx
    panel.plot(x, dots.loc[part.index, "fitted"], color=color, label=f"pattern {pattern}")
    panel.set(xlabel="stable rank", ylabel="accuracy", title=short[name], ylim=(0, 1))
figure.axes[0].legend(loc="upper left", ncols=2)
chapter.figure(
    figure,
    "accuracy",
    caption=f"Each dot is one subset, and guessing gets {1 / design.n_classes:.2f}. Table 2 expects "
    "lines that rise, and Table 3 lines that draw together. The next figure gives the slopes' "
    "intervals.",
    alt="For each model, accuracy against stable rank under the first and last patterns.",
    data=dots[["model", "subset", "pattern", "stable_rank", "accuracy", "fitted"]],
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
task = {"words", "patterns", "n_minority"}
same_task = design.model_dump(include=task) == PROFILES["paper"].model_dump(include=task)
theirs = [short[name] for name in PROFILES["paper"].models if name in short and same_task]


def judge_table(number, outcome, compare, statement):
    check, evidence = None, f"The paper's {listed(PAPER.index)} were not run on its task here."
    if theirs:
        # Their mean, since the paper's own weakest slope would not pass alone at 99.9%.
        each = Estimate.of([slope(name, outcome) for name in theirs])
        error = np.linalg.norm(each.stderr) / len(theirs)
        mean = Estimate(each.value.mean(), error, each.degrees_of_freedom.min())
        check = compare(mean, 0, f"the models' mean slope of the {outcome}")
        evidence = f"We ran {listed(f'{literal(name)} on {size_of(name)}' for name in theirs)}."
    chapter.claim(f"table-{number}", f"Table {number}", statement, check=check, evidence=evidence)


judge_table(2, "accuracy", at_least, "In the paper's models, accuracy rises with stable rank.")
judge_table(3, "gap", at_most, "In the paper's models, the gap falls as stable rank rises.")

# %% [markdown]
# With a GPU and access to those models, `isotropy-icl run llm --profile paper` runs them, and the
# `paper` profile judges both cards. Other models can neither confirm nor refute the paper's tables.
#
# ## How steep a trend should we expect?
#
# Finding no trend means little unless the test could have found one. So we add a *positive
# control*: the theory's own classifier, linear attention with $W = I$, in the model's place. It gets
# the model's centres, subsets and patterns, and each word becomes its class's centre plus Gaussian
# noise. Any trend that it shows comes from geometry alone. We set the noise so that its balanced
# accuracy matches the model's.

# %%
n_draws = chapter.size(smoke=5_000, recorded=400_000, paper=1_000_000)  # a pattern
grams = {r.unit.model: r.data for r in run.records if "gram" in r.data}
asked = [r for r in run.records if "patterns" in r.data]
answered = {(r.unit.check, r.unit.model, r.unit.subset): r for r in asked}


def centres_of(name):
    """[subset, class, axis], rebuilt from the recorded inner products."""
    gram, classes = np.array(grams[name]["gram"]), grams[name]["classes"]
    chosen = [answered[None, name, n].data for n in subsets[short[name]].index]
    at = np.array([list(map(classes.index, each["classes"])) for each in chosen])
    centring = np.eye(design.n_classes) - 1 / design.n_classes
    blocks = centring @ gram[at[:, :, None], at[:, None]] @ centring
    squares, axes = np.linalg.eigh(blocks / gram.diagonal().mean())
    return axes * np.sqrt(squares.clip(min=0))[:, None]


def attention(centres, pattern, noise, n_draws, seed):
    """Linear attention's accuracy on each subset."""
    rng, (n, K, _) = np.random.default_rng(seed), centres.shape
    shape = (n, -(-n_draws // n), K)  # subset, prompt, class
    place = rng.permuted(np.broadcast_to(np.arange(K), shape), axis=2)
    counts = np.array(design.patterns[pattern - 1], dtype=float)[place]
    queried = rng.integers(K - design.n_queried, K, (*shape[:2], 1))
    answer = (place == queried).argmax(axis=2)
    query = centres[np.arange(n)[:, None], answer] + noise * rng.normal(size=shape)
    # Of the noise in a class's summed examples, only that along the query matters.
    spread = noise * np.sqrt(counts) * np.linalg.norm(query, axis=2, keepdims=True)
    logits = counts * (query @ centres.swapaxes(1, 2)) + spread * rng.normal(size=shape)
    return (logits.argmax(axis=2) == answer).mean(axis=1)


# %% [markdown]
# The paper's test asks whether a slope differs from zero, at the 5% level. Its *power* is its chance of
# finding a slope that is really there. We compute that from the scatter in each model's own results.


# %%
def control(name, seed):
    centres, noises = centres_of(name), np.geomspace(10, 0.03, 18)
    reached = [attention(centres, 1, s, n_draws // 50, seed).mean() for s in noises]
    target = subsets[short[name]]["accuracy"][1].mean()
    noise = np.exp(np.interp(target, np.maximum.accumulate(reached), np.log(noises)))
    both = [attention(centres, p, noise, n_draws, seed) for p in (1, last)]
    found = [fit(short[name], *both, outcome) for outcome in SIGN]
    return {"model": short[name], "outcome": list(SIGN), "slope": found}


def power(true_slopes):
    """The chance of a significant slope of the predicted sign, by row of `slopes`."""
    z = slopes["outcome"].map(SIGN) * true_slopes / slopes["slope_se"]
    return stats.norm.cdf(z - stats.norm.ppf(0.975))


controls = chapter.sweep(control, name=[name for name in short if name in grams])
expected = slopes[["model", "outcome"]].merge(controls, how="left")["slope"]
powers = slopes[["model", "outcome"]].assign(
    control=power(expected), paper=power(slopes["outcome"].map(PAPER.mean()))
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, panels = plots.panels(2, height=3.3)
marks = [(slopes, "language model", "o", -0.1), (controls, "linear attention", "s", 0.1)]
for panel, outcome, number in zip(panels, SIGN, (2, 3), strict=True):
    panel.axhspan(PAPER[outcome].min(), PAPER[outcome].max(), color="#dddddd", linewidth=0)
    panel.axhline(0, color=plots.GREY, linewidth=0.8)
    for (found, label, marker, shift), color in zip(marks, plots.COLORS, strict=False):
        part = found[found["outcome"] == outcome]
        x = part["model"].map(models.index) + shift
        panel.plot(x, part["slope"], marker, color=color, label=label, markersize=6)
        panel.vlines(x, part["slope_low"], part["slope_high"], color=color)
    panel.set_xticks(range(len(models)), models, rotation=20, ha="right")
    panel.set(ylabel=f"slope of the {outcome}", title=f"{outcome} (Table {number})")
    panel.margins(x=0.1, y=0.2)
panels[0].legend(loc="upper center", ncols=2, columnspacing=0.8, handletextpad=0.2)
chapter.figure(
    figure,
    "slopes",
    caption="Slopes on stable rank, with 95% intervals. Linear attention, the control, has "
    f"{n_draws:,} prompts for each model and pattern. The grey band spans the slopes that the paper "
    "reports for its own three models.",
    alt="The slopes of accuracy and of the gap, for each language model and for its control.",
    data={"measured": slopes, "control": controls, "paper": PAPER.reset_index(names="model")},
)
cells = powers.pivot(index="model", columns="outcome").loc[models]
cells.columns = [f"{outcome} ({whose})" for whose, outcome in cells]
chapter.table(
    cells.sort_index(axis=1).reset_index(),
    "The power to find the control's slope (uncertain by about 0.2), or the paper's mean slope. "
    "Where it is low, finding nothing says little.",
    number_format=".2f",
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def judge_trend(name, outcome, compare, statement):
    def finding(found, sign):
        part = found[found["outcome"] == outcome]
        clear = part["slope_low"] > 0 if sign * SIGN[outcome] > 0 else part["slope_high"] < 0
        return listed(list(map(literal, part["model"][clear])) or ["no model"])

    measured = Estimate.read(slopes, "slope", outcome=outcome)
    check = compare(measured, 0, f"the slope of the {outcome}") if comparable else None
    evidence = (
        f"Over {sample}, the paper's test finds this trend in {finding(slopes, 1)}, and its opposite "
        f"in {finding(slopes, -1)}. The control has the trend for {finding(controls, 1)}."
    )
    chapter.claim(name, "This book", statement, check=check, evidence=if_comparable(evidence))


rising = "In each language model run here, accuracy under imbalance rises with stable rank."
judge_trend("accuracy-rises", "accuracy", at_least, rising)
falling = "In each language model run here, the gap falls as stable rank rises."
judge_trend("gap-falls", "gap", at_most, falling)

# %% [markdown]
# The paper's 500 subsets, like ours, all share the same 13 classes, so the intervals and p-values
# speak only of those classes. One easy class that happens to raise the stable rank could make a
# trend by itself. To find a cause, the [next chapter](planted.ipynb) sets the geometry by hand.
#
# ## Where wrong answers go
#
# The theory blames the gap on a [pull towards the labels with many examples](theorem_6.ipynb). The
# largest classes are never asked about, so every vote for them is wrong, and easy to count. The
# balanced pattern is the baseline: it also has classes that are never asked about, but they are no
# larger than the rest.


# %%
def to_majority(model, pattern):
    own = subsets[model]
    return Estimate.share(own["n_wrong_to_majority"][pattern], own["n_wrong"][pattern])


votes = chapter.sweep(to_majority, model=models, pattern=range(1, last + 1))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
ticks = [f"{n}: {counts[0]} to {counts[-1]}" for n, counts in enumerate(design.patterns, start=1)]
along_patterns = {"xticks": range(1, last + 1), "xticklabels": ticks}
along_patterns["xlabel"] = "pattern: most to fewest examples of a class"
figure, panel = plots.panels()
plots.curves(panel, votes, "pattern", "to_majority", by="model")
panel.set(ylabel="share of wrong answers", ylim=(0, 1), **along_patterns)
panel.legend(loc="upper left", ncols=2)
chapter.figure(
    figure,
    "wrong-answers",
    caption=f"Of {run.table['n_wrong'].sum():,} wrong answers, the share that name a class that is "
    "never asked about, with 95% bands over subsets.",
    alt="For each model, the share of wrong answers that go to the largest classes, by pattern.",
    data=votes,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
pulls = [to_majority(name, last) - to_majority(name, 1) for name in models]
n_large = design.n_classes - design.n_queried
pulled = at_least(pulls, 0, "the rise in their share of wrong answers")
chapter.claim(
    "majority-label-bias",
    "This book",
    "In each language model run here, imbalance draws wrong answers to the largest classes.",
    check=pulled if comparable and n_large else None,
    evidence=if_comparable(f"We counted votes for {plural(n_large, 'label')}, over {sample}."),
)

# %% [markdown]
# ## Can the pull be divided out?
#
# Linear attention is repaired by [averaging](theorem_6.ipynb), but a language model has no sum that
# we can divide. We can, however, measure which labels a context favours. Ask it a query with no
# content, `N/A`, and call the labels' probabilities its *prior*. Then choose the label with the largest ratio
#
# $$\frac{P(\text{label} \mid \text{context},\ \text{query})}{P(\text{label} \mid \text{context},\ \texttt{N/A})}.$$
#
# This is the *contextual calibration* of [Zhao and colleagues](../related-work.md#zhao2021calibrate).
# It needs no labelled data.


# %%
def calibration(model, pattern):
    """Changes in accuracy, paired by subset."""
    plain, corrected = subsets[model]["accuracy"], subsets[model]["corrected_accuracy"]
    return {
        "gain": Estimate.mean(corrected[pattern] - plain[pattern]),
        "shortfall": Estimate.mean(plain[1] - corrected[pattern]),
    }


calibrated = chapter.sweep(calibration, model=models, pattern=range(1, last + 1))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, panel = plots.panels()
panel.axhline(0, color=plots.GREY, linewidth=0.8)
plots.curves(panel, calibrated, "pattern", "gain", by="model")
panel.set(ylabel="accuracy gained by calibration", **along_patterns)
panel.legend()
chapter.figure(
    figure,
    "label-prior",
    caption="What dividing by the prior adds to accuracy, with 95% bands over subsets. Below zero, "
    "it does harm.",
    alt="For each model, the change in accuracy from calibration, by pattern.",
    data=calibrated,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
gained, harmed = (Estimate.read(calibrated, "gain", pattern=n) for n in (last, 1))
helps = at_least(gained, 0, f"the gain under pattern {last}")
chapter.claim(
    "prior-correction",
    "This book",
    "On single words, contextual calibration helps small classes under strong imbalance, but harms balanced prompts.",
    check=helps & at_most(harmed, 0, "the gain under pattern 1") if comparable else None,
    evidence=if_comparable(f"We compared the same prompts with and without it, over {sample}."),
)
if comparable:
    shortfalls = calibrated[calibrated["pattern"] == last]
    chapter.say(
        f"At the 5% level, calibrating pattern {last} is still worse than a plain balanced prompt "
        f"in {(shortfalls['shortfall_low'] > 0).sum()} of {plural(len(models), 'model')}, and "
        f"better in {(shortfalls['shortfall_high'] < 0).sum()}."
    )

# %% [markdown]
# Only small classes are asked about, so *any* push away from the frequent labels looks good here.
# We added the harm to the card after seeing it. [Real prompts](real_prompts.ipynb) measures what
# calibration costs the large classes, and ends with advice for your own prompt.
#
# ## Do larger models lose less?
#
# > **Appendix I.1.** Earlier work finds that larger models resist majority-label bias better. Their
# > class centres may have a higher stable rank, which is a possible explanation.
#
# The three sizes of SmolLM2 share a tokeniser, and so make a fair series. A weak model has little
# accuracy to lose, so we compare the [retained share](theorem_6.ipynb) under the last pattern.


# %%
def robustness(model):
    first, final = (subsets[model]["accuracy"][n] for n in (1, last))
    whole = first.mean() or np.nan  # a share of nothing is undefined
    share = final.mean() / whole
    return {
        "stable_rank": Estimate.mean(subsets[model]["stable_rank"][1]),
        # To first order, a ratio of two means is the mean of these.
        "retained": Estimate.mean(share + (final - share * first) / whole),
    }


series = [m for m in ("SmolLM2-135M", "SmolLM2-360M", "SmolLM2-1.7B") if m in models]
by_size = chapter.sweep(robustness, model=series)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
if series:
    shown = [(name, *robustness(name).values()) for name in series]
    chapter.table(
        pd.DataFrame(shown, columns=["model", "mean stable rank", "retained share"]),
        "The 95% intervals are over subsets, so other classes could give another order. If stable "
        "rank alone explained the effect of size, both columns would rise at every step.",
        number_format=".2f",
    )
ordered, n_all = comparable and len(series) > 1, len(run.records[0].inputs)
chapter.claim(
    "larger-lose-less",
    "This book",
    "On one pool of classes, a larger SmolLM2 retains more of its accuracy under imbalance.",
    check=rises(Estimate.read(by_size, "retained"), "the retained share") if ordered else None,
    evidence=if_comparable(f"{plural(len(series), 'size')} ran, all on the same {n_all} classes."),
)

# %% [markdown]
# ## Exercises
#
# **Exercise 1.** Some classes are simply easier than others. Give each class its own effect on
# accuracy, by adding an indicator for it to the regression. What slope on stable rank is left?


# %% tags=["solution"] jupyter={"source_hidden": true}
def within_classes(name):
    present = subsets[name]["classes"][1].str.get_dummies("|").to_numpy(float)
    both = np.c_[subsets[name]["stable_rank"][1], subsets[name]["accuracy"][last]]
    effects, _, n_effects, _ = np.linalg.lstsq(present, both)
    x, y = (both - present @ effects).T
    freedom = len(x) - n_effects - 1
    if freedom < 1 or np.ptp(x) < 1e-9:
        return "undefined"
    left = x @ y / (x @ x)
    error = np.linalg.norm(y - left * x) / np.sqrt(freedom * x @ x)
    return f"{Estimate(left, error, freedom):+.3f}"


chapter.solution(
    f"It is {listed(f'{within_classes(name)} for {literal(name)}' for name in models)}, with 95% "
    "intervals. This slope comes only from how classes combine. It also discards the part of the "
    "geometry that belongs to single classes, so a small value does not refute the theory."
)

# %% [markdown]
# **Exercise 2.** The theory's labels mean nothing, but a language model knows what *animal* means.
# Some subsets were run again with letters as labels. Two more repeats test our shortcuts: one gives
# each query a fresh context, as the paper does, and one uses float32. A record's `unit.check` names
# its repeat. How much does each change the accuracy?


# %% tags=["solution"] jupyter={"source_hidden": true}
def accuracy_of(record, n):
    each = record.data["patterns"]
    return np.mean([np.equal(p["predicted"][:n], p["answer"][:n]) for p in each])


changes = {}
for (check, name, subset), again in answered.items():
    if check and (first := answered.get((None, name, subset))):
        n = again.unit.n_prompts
        key = f"{literal(short[name])}, {check.replace('_', ' ')}"
        changes.setdefault(key, []).append(accuracy_of(again, n) - accuracy_of(first, n))
chapter.solution(
    "\n".join(
        f"- {key}: {Estimate.mean(each):+.3f}, over {plural(len(each), 'subset')}."
        for key, each in sorted(changes.items())
    )
    or "Repeats are run only for the models in the setting `checked_models`."
)
