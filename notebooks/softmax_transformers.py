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
# A model is shown a few labelled examples, and must then classify a new point. The paper's theorems are
# about one layer of [linear attention](../glossary.md#term-linear-attention) that does so, with most of its
# weights fixed by hand. That layer does worse when the classes crowd together, and when some labels are
# rare. A real transformer has a softmax, several heads, feed-forward layers and depth, and all of it is
# trained. **Does it have the same two weaknesses? And if so, is the task to blame, or the model?**
#
# The first question is the paper's (appendix J.1), and the answer is yes. The second is this book's.
# [We find](#how-far-is-attention-from-the-best-rule) that the model is mostly to blame: a short formula
# that needs no training avoids most of attention's errors, from the very same prompts.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0  # of the new tasks drawn on this page
results: str = None  # a results folder to use in place of the shipped one
n_classes: list[int] = None  # by default 5 and 10
depth: list[int] = None  # by default 1, 3 and 5 layers
seeds: int = None  # training runs of each model; by default set by the profile
settings: dict = None  # any other settings of the experiment, such as {"steps": 2000}
own_counts: list[int] = None  # a pattern of your own; the query is from its last class

# %% tags=["hide-input"] jupyter={"source_hidden": true}
from functools import partial

import numpy as np
import pandas as pd

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, listed, plots, plural
from isotropy_icl.experiments import load_runs
from isotropy_icl.stats import Estimate, at_least, at_most

chapter = Chapter(globals())

# %% [markdown]
# ## How are the transformers trained and tested?
#
# A [prompt](../glossary.md#term-prompt) holds labelled examples of $K$ classes. Each example is its class's
# [centre](../glossary.md#term-centre) plus noise, and becomes one token: the input, followed by its
# one-hot label. The [query](../glossary.md#term-query) is a last token with a blank label, which the model
# must fill in. There is no positional encoding, so the order of the examples cannot matter. Each
# [task](../glossary.md#term-task) has its own centres, prompt and query.
#
# Training is too slow for a page, so we read the records that `isotropy-icl run` leaves. A *run* is one
# model trained from one random seed. The manual shows [how to train your own](../manual/experiments.md#train-your-own),
# and we list [our choices](../corrections.md#choices-in-the-transformer-experiments) where the paper
# leaves a detail open.

# %%
chosen = {"n_classes": n_classes, "depth": depth, "seeds": seeds}
runs = load_runs(profile, device, results, settings, **chosen)
setup = runs.softmax.settings
units = runs.units  # for each K, its test patterns, stable ranks and energies

# A row for each K, depth, seed, pattern and stable rank, with its accuracy.
tests = runs.softmax_tests
tests = tests.assign(model=[plural(layers, "layer") for layers in tests.depth])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.provenance(f"{runs.describe()} The paper has ten seeds of each model.")

final = [record.data["curve"]["accuracy"][-1] for record in runs.softmax.records]
ending = f"The worst run ends with a training accuracy of {min(final):.1%}." if final else ""
energies = [f"{unit.energies[0]:g} for $K = {K}$" for K, unit in units.items()]
chapter.say(
    f"""
    Each layer has {plural(setup.heads, "head")} and width {setup.width}, and the inputs have
    $d = {setup.dim}$ dimensions. A model trains for {setup.steps:,} steps on prompts with
    {setup.examples_per_class} examples of every class. {ending}

    The tests differ from one another in two ways. The first is the centres'
    [stable rank](../glossary.md#term-stable-rank), which is 1 if they all lie on one line, and $K$
    if they are equally long and at right angles. We lower it as the paper does, with a
    [spiked spectrum](../glossary.md#term-spiked-spectrum): the centres stretch along one direction, and
    shrink equally along the others. Their total squared length, the
    [energy](../glossary.md#term-energy) $F$, stays at {listed(energies)}. The second is how many examples each class has.
    """
)

# %% [markdown]
# ### Table 1
#
# A [pattern](../glossary.md#term-pattern) lists the number of examples of each class. The paper's Table 1
# has five, from the balanced pattern 1 to the most imbalanced pattern 5. In our copy of the paper,
# pattern 2 for $K = 10$ lists only nine counts, and we add a 3 as the tenth.

# %% tags=["hide-input"] jupyter={"source_hidden": true}
columns = {}
for K, unit in units.items():
    written = [", ".join(map(str, pattern)) for pattern in unit.patterns]
    columns[f"K = {K}"] = dict(enumerate(written, start=1))

asked = [f"the smallest {unit.minority_classes} for $K = {K}$" for K, unit in units.items()]
chapter.table(
    pd.DataFrame(columns).reset_index(names="pattern"),
    "The patterns tested on this page. In the paper's test, the query comes from a small class, "
    f"where imbalance should hurt. That class is one of {listed(asked)}.",
)

# %% [markdown]
# ## Does accuracy depend on stable rank and imbalance?
#
# > **Figure 1.** For 5 and 10 classes, and for 1, 3 and 5 layers, accuracy improves as the stable rank
# > increases, and degrades as the label pattern becomes more imbalanced.
#
# The theorems give two reasons to expect that. At low stable rank the centres crowd onto a line, where
# linear attention confuses them ([Theorem 5](theorem_5.ipynb#stable-rank-helps)). And attention adds up a
# vote from every example, so a large class gets more votes
# ([Theorem 6](theorem_6.ipynb#where-the-wrong-answers-go)). But a trained network could have learned a way around both.


# %%
def mean_and_spread(table, *by):
    """The mean accuracy, and one standard deviation between seeds on either side."""
    groups = table.groupby([*by, "stable_rank"], sort=False).accuracy
    mean = groups.mean()
    spread = groups.std().fillna(0)

    summary = pd.DataFrame({"accuracy": mean, "runs": groups.size()})
    summary["accuracy_low"] = mean - spread
    summary["accuracy_high"] = mean + spread
    return summary.reset_index()


accuracy = mean_and_spread(tests, "n_classes", "depth", "pattern")

# %% tags=["hide-input"] jupyter={"source_hidden": true}
shapes = [(K, layers) for layers in sorted(set(setup.depth)) for K in units]
figure, _ = plots.panels(len(shapes), height=2.4)
for (K, layers), panel in zip(shapes, figure.axes, strict=True):
    drawn = accuracy.query(f"n_classes == {K} and depth == {layers}")
    plots.curves(panel, drawn, "stable_rank", "accuracy", by="pattern", markersize=3)
    n_seeds = max(drawn.runs, default=0)
    title = f"K = {K}, {plural(layers, 'layer')}, {plural(n_seeds, 'seed')}"
    panel.set(title=title, xlabel="stable rank", ylabel="accuracy", ylim=(0, 1.02))

if figure.axes[0].lines:
    figure.axes[0].legend(title="pattern", ncols=5, loc="lower right", columnspacing=0.7)
chapter.figure(
    figure,
    "accuracy",
    caption="Our version of the paper's Figure 1. Look for curves that rise to the right, and that lie "
    f"lower for later patterns. Each run meets {setup.test_tasks:,} tasks at each point. As in the "
    "paper, lines are means, and bands are one standard deviation between seeds.",
    alt="Accuracy against stable rank for each label pattern, one panel for each model.",
    data=accuracy,
)

# %% [markdown]
# Where a band is wide, different seeds have trained into different solutions. More test tasks cannot
# narrow it, so we count **each seed as one observation**, and take two numbers from each run:
#
# - its *gain* in accuracy from the lowest stable rank to the highest, averaged over the patterns;
# - its *drop* in accuracy from the first pattern to the last, averaged over the stable ranks.
#
# To pass, the mean gain and the mean drop must each be at least 0.05. Also, accuracy must never clearly move
# the wrong way from one stable rank or pattern to the next. In this book, *clearly* means with 99.9% confidence.
# A test like this needs a [control](../glossary.md#term-control), a wrong model that must fail it. Ours is
# a simulated model that is right as often as the run, but whose accuracy ignores stable rank and pattern.


# %%
def trend(curves, name):
    """`curves` is [seed, step], and should rise."""
    steps = at_least(Estimate.mean(np.diff(curves)), 0, f"one step's {name}")
    if steps.passed is False:
        return steps
    change = curves[:, -1] - curves[:, 0]
    return at_least(Estimate.mean(change), 0.05, f"the {name}")


def trends(table):
    checks = {}
    for (K, model), own in table.groupby(["n_classes", "model"]):
        by_rank = own.pivot_table("accuracy", "seed", "stable_rank").to_numpy()
        by_pattern = own.pivot_table("accuracy", "seed", "pattern").to_numpy()
        checks[f"K = {K}, {model}: stable rank"] = trend(by_rank, "gain")
        checks[f"K = {K}, {model}: imbalance"] = trend(-by_pattern, "drop")
    return checks


RUN = ["n_classes", "model", "seed"]
usual = tests.groupby(RUN).accuracy.transform("mean").to_numpy(float)
random = np.random.default_rng(chapter.seed("indifferent"))
hits = random.binomial(setup.test_tasks, usual)
indifferent = tests.assign(accuracy=hits / setup.test_tasks)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def change_along(column):
    """For each run, the accuracy at the last value of a column minus that at the first."""
    by_run = tests.groupby([*RUN, column]).accuracy.mean().groupby(RUN)
    return by_run.last() - by_run.first()


def span(changes):
    by_model = changes.groupby(["n_classes", "model"]).mean()
    return f"{by_model.min():.2f} to {by_model.max():.2f}"


def first_to_last(own, column):
    means = own.groupby(column).accuracy.mean()
    return f"from {means.iloc[0]:.0%} to {means.iloc[-1]:.0%}"


for K, own in tests.groupby("n_classes"):
    chapter.say(
        f"**With $K = {K}$, raising the stable rank takes the transformers' mean accuracy "
        f"{first_to_last(own, 'stable_rank')}.** Going from balanced prompts to the most imbalanced "
        f"takes it {first_to_last(own, 'pattern')}."
    )

gains = change_along("stable_rank")
drops = -change_along("pattern")
if len(tests):
    chapter.say(
        f"Of {plural(len(gains), 'run')}, {sum(gains > 0)} gain accuracy with stable rank, and "
        f"{sum(drops > 0)} lose it with imbalance. The card below tests each $K$ and depth separately. "
        f"Their mean gains range from {span(gains)}, and their mean drops from {span(drops)}."
    )
chapter.claim(
    "figure-1",
    "Figure 1",
    "Trained softmax transformers gain accuracy with stable rank, and lose it with label imbalance.",
    check=trends(tests) or None,
    evidence=f"The test covers {plural(len(gains), 'run')}.",
    control=("a model whose accuracy depends on neither", trends(indifferent)),
)

# %% [markdown]
# ## How far is attention from the best rule?
#
# Figure 1 does not say whose fault a low accuracy is. Perhaps the prompt does not hold the answer, and
# nothing could do better. To find out, we need the [Bayes rule](../glossary.md#term-Bayes-rule): the rule
# that always names the most probable class, given the prompt. No rule is more accurate.
#
# For the paper's centres we know no formula for the Bayes rule. But there is a formula for centres of the same energy whose
# coordinates are independent Gaussians, each of variance $F/(Kd)$. After seeing the $S_k$ examples of
# class $k$, our best guess at its centre is $m_k$, and the error in each coordinate of that guess has
# variance $v_k$:
#
# $$m_k = v_k \times (\text{the sum of the class's examples}), \qquad v_k = \frac{1}{S_k + Kd/F}.$$
#
# A new point of the class adds noise of variance 1, so it is Gaussian around $m_k$ with variance $1 + v_k$.
# The *Gaussian Bayes rule* names the class under which the query $x$ is most likely, which is the $k$ with
# the largest
#
# $$-\frac{\|x - m_k\|^2}{2(1 + v_k)} - \frac d2 \ln(1 + v_k).$$
#
# The paper's centres are not Gaussian, so on them this need not be the best rule. But we can still put
# the best rule's error between two limits:
#
# - The best rule makes **no more** errors than the Gaussian Bayes rule, as it makes no more than any rule.
# - On balanced prompts, the best rule makes **no fewer** errors than a *cheat*, which is told the true
#   centres and names the one nearest to the query.
#
# We run the Gaussian Bayes rule and the cheat on the very tasks that the trained models were tested on.


# %%
def told_the_centres(tasks):
    offsets = tasks.centers - tasks.query[:, None]  # [task, class, dim]
    return -offsets.square().sum(dim=2)


def score_rules(K, test_seed, pattern, stable_rank):
    tasks = runs.test_tasks(K, test_seed, pattern, stable_rank)
    logits = {
        "told the centres": told_the_centres(tasks),
        "Gaussian Bayes": icl.gaussian_bayes(tasks, units[K].energies[0]),
        "class mean": icl.class_mean(tasks),  # the card's control
    }

    rows = []
    for name, scores in logits.items():
        right = scores.argmax(dim=1) == tasks.query_label
        rows.append({"model": name, "accuracy": right.double().mean().item()})
    return rows


def score_rules_for(K):
    return chapter.sweep(
        partial(score_rules, K),
        test_seed=range(setup.seeds),
        pattern=sorted({1, len(units[K].patterns)}),
        stable_rank=units[K].stable_ranks,
    ).assign(n_classes=K)


rules = pd.concat(map(score_rules_for, units)).rename(columns={"test_seed": "seed"})

# %% [markdown]
# The records hold two more classifiers to compare with. *Linear attention* is the model of the theorems, trained like the
# transformers. The [nearest mean](../glossary.md#term-nearest-mean) is not trained at all: it averages each
# class's examples, and names the average that is closest to the query.

# %%
linear = runs.linear_tests.assign(model="linear attention")
nearest = linear.assign(model="nearest mean", accuracy=linear.nearest_mean_accuracy)
trained = pd.concat([tests.sort_values("depth", kind="stable"), linear])

everyone = pd.concat([rules, nearest, trained])
compared = mean_and_spread(everyone, "n_classes", "pattern", "model")

# %% tags=["hide-input"] jupyter={"source_hidden": true}
styles = {
    "told the centres": {"color": plots.GREY, "linestyle": ":", "marker": ""},
    "Gaussian Bayes": {"color": "black", "marker": "o", "markersize": 2.5, "zorder": 3},
    "nearest mean": {"color": plots.COLORS[3], "marker": "s", "markersize": 5.5},
    "linear attention": {"color": plots.COLORS[1], "marker": "^"},
}
depths = sorted(set(setup.depth))
for layers, color in zip(depths, plots.ordered_colors(len(depths)), strict=True):
    styles[plural(layers, "layer")] = {"color": color, "marker": "D"}

ends = rules[["pattern", "n_classes"]].drop_duplicates().sort_values(["pattern", "n_classes"])
shown = compared.merge(ends).query("model != 'class mean'")
figure, _ = plots.panels(len(ends), height=2.9)
for (pattern, K), panel in zip(ends.to_numpy(), figure.axes, strict=True):
    in_panel = shown.query(f"n_classes == {K} and pattern == {pattern}")
    for model, drawn in in_panel.groupby("model", sort=False):
        style = {"markersize": 3.5, "label": model} | styles[model]
        plots.curves(panel, drawn, "stable_rank", "accuracy", **style)
    panel.set(title=f"K = {K}, pattern {pattern}", xlabel="stable rank")
    panel.set(ylabel="accuracy", ylim=(0, 1.02))

figure.axes[0].legend(ncols=2, loc="lower right", columnspacing=1)
chapter.figure(
    figure,
    "references",
    caption="Figure 1's models beside the Gaussian Bayes rule, on the first pattern and the last. Where a "
    "model's curve lies under that rule's, the prompt holds answers that the model misses. On balanced "
    "prompts the best rule lies between the Gaussian Bayes rule and the cheat that is told the centres. "
    "Bands are one standard deviation between seeds.",
    alt="Accuracy against stable rank for the transformers, linear attention, the nearest mean, the "
    "Gaussian Bayes rule and a rule that is told the centres.",
    data=shown,
)

# %% [markdown]
# To see what stable rank does by itself, take the first pattern, which is balanced, at the lowest stable
# rank. For each seed we divide the Gaussian Bayes rule's errors by a trained model's. If that ratio is
# under one half, most of the model's errors were avoidable.

# %%
balanced = everyone[everyone.pattern == 1]
lowest = balanced.groupby("n_classes").stable_rank.transform("min")
crowded = balanced[balanced.stable_rank == lowest]

# A row for each K and seed, and a column for each model.
errors = 1 - crowded.pivot_table("accuracy", ["n_classes", "seed"], "model")


def error_ratios(rule):
    checks = {}
    for (K, model), _ in trained.groupby(["n_classes", "model"]):
        pair = errors.loc[K, [rule, model]].dropna()
        at_least_one = pair[model].clip(lower=1 / setup.test_tasks)
        ratio = Estimate.mean(pair[rule] / at_least_one)
        checks[f"K = {K}, {model}"] = at_most(ratio, 0.5, "the ratio of errors")
    return checks


# %% tags=["hide-input"] jupyter={"source_hidden": true}
for K, unit in units.items():
    mean_error = errors.loc[K].mean().dropna()
    of_models = mean_error[mean_error.index.isin(trained.model)]
    each = [f"{error:.1%} ({model})" for model, error in of_models.items()]
    attention = f"The trained models get {listed(each)} wrong." if each else ""
    chapter.say(
        f"**With $K = {K}$, at stable rank {min(unit.stable_ranks):g}, the Gaussian Bayes rule gets "
        f"{mean_error['Gaussian Bayes']:.1%} of the queries wrong.** {attention} The cheat gets "
        f"{mean_error['told the centres']:.1%} wrong, so the best rule's error lies between "
        f"{mean_error['told the centres']:.1%} and {mean_error['Gaussian Bayes']:.1%}."
    )

chapter.claim(
    "bayes-rule",
    "This book",
    "On the paper's balanced test at the lowest stable rank, most of attention's errors are avoidable: "
    "the Gaussian Bayes rule makes under half as many errors as each trained model.",
    check=error_ratios("Gaussian Bayes") or None,
    evidence=f"Each seed gives one ratio, from {setup.test_tasks:,} tasks. The errors above are "
    f"means over {plural(trained.seed.nunique(), 'seed')}.",
    control=(
        "a rule that compares the query with each class's mean by dot product, and not by distance",
        error_ratios("class mean"),
    ),
)

# %% [markdown]
# The paper's theorems are about attention and not about the task, so a better rule does not contradict them.
# Other transformers might also do better, since ours were trained only on balanced prompts of high stable
# rank. And we have compared the rules only on spiked spectra. Exercise 3 tries another shape.
#
# ### Does it take the best rule to beat them?
#
# No, the nearest mean beats the transformers too. Unlike the Gaussian Bayes rule, it needs to know neither
# the energy nor the size of the noise.
#
# We average each classifier's accuracy over all of Figure 1's patterns and stable ranks. For each seed, we
# take the transformer of whichever depth does best. The nearest mean's *lead* is its own average accuracy
# minus that transformer's.

# %%
SEED = ["n_classes", "seed"]
best_depth = tests.groupby(RUN).accuracy.mean().groupby(SEED).max()


def leads(reference):
    """For each K, the reference's lead over the best transformer."""
    lead = reference.groupby(SEED).accuracy.mean() - best_depth
    by_class_count = lead.dropna().groupby("n_classes")
    return {f"K = {K}": Estimate.mean(by_seed) for K, by_seed in by_class_count}


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def beats_them(reference):
    return {row: at_least(lead, 0.05, "the lead") for row, lead in leads(reference).items()}


by_how_much = [f"{lead.value:.2f} for ${row}$" for row, lead in leads(nearest).items()]
if by_how_much:
    chapter.say(
        f"In accuracy, the nearest mean leads the best transformer by {listed(by_how_much)}."
    )
chapter.claim(
    "nearest-mean",
    "This book",
    "Averaged over appendix J.1's tests, the untrained nearest mean beats the trained softmax transformers.",
    check=beats_them(nearest) or None,
    evidence="Each seed gives one lead.",
    control=("linear attention in the nearest mean's place", beats_them(linear)),
)

# %% [markdown]
# ## Where does attention lose its accuracy?
#
# Three small changes turn linear attention into the Gaussian Bayes rule. We make them one at a time.
#
# 1. **Linear attention**, with the identity for its trained matrix, *adds up* the query's
#    [overlaps](../glossary.md#term-overlap) (dot products) with the examples of each class.
# 2. The **class mean** *averages* those overlaps, so a large class gets no extra votes.
# 3. The **nearest mean** uses *distances* in place of overlaps. On a line, the largest overlap always
#    belongs to the centre that lies furthest out on the query's side, even when another is closer.
# 4. The **Gaussian Bayes** rule also allows for *doubt*: the mean of one example is a poor guess at a
#    centre, so a query may lie further from it.
#
# We score all four rules on new tasks, whose queries come from all classes alike, as the Gaussian Bayes rule assumes.

# %%
largest = units[max(units)]
energy = largest.energies[0]
n_tasks = chapter.size(smoke=200, recorded=4000, paper=40_000)
ladder = {
    "linear attention": icl.linear_attention,
    "class mean": icl.class_mean,
    "nearest mean": icl.nearest_mean,
    "Gaussian Bayes": partial(icl.gaussian_bayes, energy=energy),
}


def climb(stable_rank, pattern, seed):
    spectrum = icl.spiked_spectrum(largest.n_classes, stable_rank, energy)
    tasks = icl.sample_tasks(
        spectrum,
        counts=largest.patterns[pattern - 1],
        dim=setup.dim,
        n_tasks=n_tasks,
        query_class=None,
        seed=seed,
    )
    return icl.evaluate(ladder, tasks)


low_rank = min(largest.stable_ranks)
high_rank = max(largest.stable_ranks)
last_pattern = len(largest.patterns)
rungs = chapter.sweep(
    climb,
    stable_rank=sorted({low_rank, high_rank}),
    pattern=sorted({1, last_pattern}),
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
rows = []
for (stable_rank, pattern), own in rungs.groupby(["stable_rank", "pattern"]):
    cells = {model: Estimate.read(own, "accuracy", model=model) for model in ladder}
    rows.append({"stable rank": f"{stable_rank:g}", "pattern": pattern, **cells})
chapter.table(
    pd.DataFrame(rows),
    f"Accuracy with $K = {largest.n_classes}$, on {n_tasks:,} tasks a row. Brackets are 95% intervals.",
    number_format=".3f",
)

scored = rungs.set_index(["stable_rank", "pattern", "model"]).accuracy.sort_index()
imbalanced = scored[high_rank, last_pattern]
low = scored[low_rank, 1]
both = scored[low_rank, last_pattern]
chapter.say(
    f"""
    Each trouble has its own cure. **Imbalance hurts because attention adds:** at stable rank
    {high_rank:g} and pattern {last_pattern}, averaging takes the accuracy from
    {imbalanced["linear attention"]:.2f} to {imbalanced["class mean"]:.2f}. **Low stable rank hurts
    because attention uses overlaps:** at stable rank {low_rank:g} and pattern 1, distances take the accuracy from
    {low["class mean"]:.2f} to {low["nearest mean"]:.2f}. Allowing for doubt matters most when both
    troubles meet: at stable rank {low_rank:g} and pattern {last_pattern}, it takes the accuracy
    from {both["nearest mean"]:.2f} to {both["Gaussian Bayes"]:.2f}.
    """
)

# %% [markdown]
# The next chapter asks [which of these rules a transformer follows](what_attention_learns.ipynb#which-rule-does-each-depth-follow).
#
# ## What happens on a pattern of your own?
#
# The weights of seed 0 are kept, so you can try a trained model on any prompt. Set `own_counts` at the top
# of the notebook, for example to `[8, 4, 1, 1, 1]`. The query comes from the last class, at the middle
# stable rank. By default we try one large class and a single example of each other class. A model that
# gives the large class more votes will then often be wrong.

# %%
n_own = len(own_counts) if own_counts else max(units)
if n_own not in units:
    raise icl.InputError(f"own_counts has {n_own} classes, but K is in {list(units)}.")
own_energy = units[n_own].energies[0]
own_rank = float(np.median(units[n_own].stable_ranks))

classifiers = {}
for record in runs.kept:
    if record.unit.n_classes == n_own:
        classifiers[plural(record.unit.depth, "layer")] = runs.model(record)
classifiers["linear attention, W = I"] = icl.linear_attention
classifiers["nearest mean"] = icl.nearest_mean
classifiers["Gaussian Bayes"] = partial(icl.gaussian_bayes, energy=own_energy)


def try_pattern(counts, n_tasks):
    tasks = icl.sample_tasks(
        icl.spiked_spectrum(n_own, own_rank, own_energy),
        counts,
        setup.dim,
        n_tasks,
        query_class=n_own - 1,
        seed=seed,
        shuffle_classes=True,
    )
    return icl.evaluate(classifiers, tasks)


counts = own_counts or [2 * n_own + 1] + [1] * (n_own - 1)
scores = try_pattern(counts, n_tasks=500)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
found = [Estimate.read(scores, "accuracy", model=model) for model in classifiers]
chapter.table(
    pd.DataFrame({"model": list(classifiers), "accuracy": found}),
    f"Counts {', '.join(map(str, counts))} at stable rank {own_rank:g}. Brackets are 95% intervals "
    "over 500 tasks, for one run of each transformer.",
    number_format=".2f",
)

# %% [markdown]
# ## Exercises
#
# **Exercise 1.** Reverse your counts, so that the query comes from the class that was first. Who gains
# from imbalance?

# %% tags=["solution"] jupyter={"source_hidden": true}
turned = try_pattern(counts[::-1], n_tasks=200)
moves = []
for model, before, after in zip(classifiers, scores.accuracy, turned.accuracy, strict=True):
    moves.append(f"{model}, from {before:.2f} to {after:.2f}")
chapter.solution(
    "A model that gives a large class more votes gains most when that class is the answer. On 200 new "
    f"tasks, the accuracies move as follows: {'; '.join(moves)}."
)

# %% [markdown]
# **Exercise 2.** The paper trains its five-class models at energy 240, but tests them at 120.
# `runs.softmax.table` has both. How much more accurate are the models at the higher energy?

# %% tags=["solution"] jupyter={"source_hidden": true}
costs = []
for K, tested in runs.softmax.table.groupby("n_classes"):
    by_energy = tested.pivot_table("accuracy", "seed", "energy", sort=False)
    papers, *others = by_energy.columns
    for other in others:
        change = Estimate.mean(by_energy[other] - by_energy[papers])
        costs.append(
            f"For $K = {K}$, energy {other:g} in place of {papers:g} changes the mean accuracy by "
            f"{change:+.3f} (95% interval, {plural(len(by_energy), 'seed')})."
        )
chapter.solution(
    "A higher energy puts the centres further apart, while the noise stays the same. "
    + (" ".join(costs) or "No run on this page was tested at two energies.")
)

# %% [markdown]
# **Exercise 3.** Can a low stable rank make the task itself hard? Put all the centres on one line, with
# `icl.flat_spectrum(K, 1, energy)`, and try the cheat that is told the centres.

# %% tags=["solution"] jupyter={"source_hidden": true}
on_a_line = icl.flat_spectrum(largest.n_classes, 1, energy)
hard = icl.sample_tasks(
    on_a_line, largest.patterns[0], setup.dim, n_tasks, query_class=None, seed=seed
)
limits = icl.evaluate({"cheat": told_the_centres}, hard)
chapter.solution(
    f"""
    Yes. Even the cheat now reaches an accuracy of only
    {Estimate.read(limits, "accuracy", model="cheat"):.2f} (95% interval, {n_tasks:,} tasks), and no rule
    can do better. A spiked spectrum of stable rank {low_rank:g} is easier than one line. It
    leaves {1 - 1 / low_rank:.0%} of the energy in the other directions, and those tell the classes apart.
    """
)
