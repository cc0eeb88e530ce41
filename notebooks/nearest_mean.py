# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Why the transformer loses to the nearest mean
#
# Averaging each class's examples and picking the nearest average needs no training. Yet in
# [appendix J.1's experiment](softmax_transformers.ipynb) it beats the recorded transformers.
# **What does a transformer compute instead, and would other training tasks cure it?** The paper
# asks neither question, so every claim here is this book's own.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0  # of the tasks drawn on this page
results: str = None  # a results folder with your own runs of training_mix
settings: dict = None  # your settings of training_mix, such as {"steps": 2000}
pattern: int = 5  # of Table 1, on which the checkpoints are tested
stable_rank: float = 3.0  # of their test tasks, from 1 to 5
n_tasks: int = None  # behind each checkpoint's numbers; by default set by the profile

# %%
import shlex

import numpy as np
import pandas as pd
import torch

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, listed, literal, plots, plural
from isotropy_icl.experiments import load_results
from isotropy_icl.stats import Estimate, agrees, at_least, at_most

chapter = Chapter(globals(), n_tasks={"smoke": 100, "recorded": 4000, "paper": 50_000})

# %% [markdown]
# ## The gap
#
# Six trained transformers ship with the book: seed 0 for 5 and 10 classes, at three depths. We test
# them as appendix J.1 does, with a spiked spectrum and a query from one of the smaller classes.


# %%
def draw(n_classes, pattern):
    energy, smaller = {5: (120, range(2, 5)), 10: (480, range(3, 10))}[n_classes]
    spectrum = icl.spiked_spectrum(n_classes, stable_rank, energy)
    counts = icl.label_pattern(n_classes, pattern)
    return icl.sample_tasks(
        spectrum, counts, 20, n_tasks, smaller, chapter.seed(), shuffle_classes=True
    )


checkpoints = {"n_classes": [5, 10], "depth": [1, 3, 5]}
tests = {K: draw(K, pattern) for K in checkpoints["n_classes"]}
models = {
    (K, depth): icl.load_transformer(K, depth, device=chapter.device)
    for K in checkpoints["n_classes"]
    for depth in checkpoints["depth"]
}
answers = {key: model(tests[key[0]]).argmax(dim=1) for key, model in models.items()}

rivals = {"nearest mean": icl.nearest_mean, "one layer": models[10, 1]}
icl.evaluate(rivals, tests[10]).iloc[:, :5].round(3)

# %% [markdown]
# ## A rule read from one head
#
# A trained head compares inputs through a matrix that is [close to a multiple of the
# identity](what_attention_learns.ipynb), $W \approx \beta I$. The query $x$ then attends to example
# $x_j$ in proportion to $e^{\beta x_j \cdot x}$. Suppose that the rest of the network only reports
# which class got the most attention. That is the *kernel rule*, with the score
#
# $$s_k = \frac1\beta \log \sum_{j \,:\, y_j = k} e^{\beta\, x_j \cdot x}.$$
#
# The factor $1/\beta$ matters only for its sign. A head with $\beta < 0$ attends to what is *unlike*
# the query, so its answer is the class that it attends to least. We allowed for that after finding
# such a checkpoint. Nothing is fitted: $\beta$ is the mean of the diagonal of $W$, in the first-layer
# head where that is largest in size.


# %%
def beta_of(key_query):
    betas = np.diagonal(key_query[0], axis1=1, axis2=2).mean(axis=1)
    return float(betas[np.abs(betas).argmax()])


def kernel_rule(tasks, beta, fix_counts=False, fix_lengths=False):
    likeness = (tasks.inputs * tasks.query[:, None]).sum(dim=2)  # [task, example]
    if fix_lengths:
        likeness = likeness - tasks.inputs.square().sum(dim=2) / 2
    in_class = torch.nn.functional.one_hot(tasks.labels, tasks.n_classes).log()
    scores = (beta * likeness[..., None] + in_class).logsumexp(dim=1)  # [task, class]
    if fix_counts:
        scores = scores - tasks.class_counts().log()
    return scores / beta


betas = {key: beta_of(model.key_query().numpy()) for key, model in models.items()}
pd.Series(betas).rename_axis(list(checkpoints)).unstack().round(3)

# %% [markdown]
# Does the rule give the transformer's answers? Two good classifiers agree often just by both being
# right. So the rule has to predict the transformer better than the nearest mean does.


# %%
def agreement(n_classes, depth):
    tasks, given = tests[n_classes], answers[n_classes, depth]
    rules = {
        "kernel rule": kernel_rule(tasks, betas[n_classes, depth]),
        "nearest mean": icl.nearest_mean(tasks),
        "linear attention": icl.linear_attention(tasks),
    }
    same = {name: 1.0 * (s.argmax(dim=1) == given).numpy() for name, s in rules.items()}
    return [
        {
            "rule": name,
            "agreement": Estimate.frequency(hits.sum(), n_tasks),
            "lead": Estimate.mean(hits - same["nearest mean"]),  # task by task
        }
        for name, hits in same.items()
    ]


agreements = chapter.sweep(agreement, **checkpoints)
agreements.pivot(index=list(checkpoints), columns="rule", values="agreement").round(3)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def by_depth(table, measure, label):
    figure, panels = plots.panels(2, height=3.4, sharey=True)
    for axes, (K, rows) in zip(panels, table.groupby("n_classes"), strict=True):
        plots.curves(axes, rows, "depth", measure, by="rule")
        axes.set(title=f"K = {K}", xlabel="layers", ylabel=label, xticks=checkpoints["depth"])
    panels[0].set_ylim(0, 1.02)
    panels[1].legend(loc="lower right", ncols=2, columnspacing=1)
    return figure


where = f"{n_tasks:,} tasks with pattern {pattern} and stable rank {stable_rank:g}"
chapter.figure(
    by_depth(agreements, "agreement", "share of the same answers"),
    "same-answers",
    caption=f"How often each rule gives a checkpoint's own answer, right or wrong, on {where}. "
    "Linear attention has $W = I$. The 95% bands are over tasks: each point is one trained model.",
    alt="Agreement with the transformer against depth, for three rules and two numbers of classes.",
    data=agreements,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
same = Estimate.read(agreements, "agreement", "rule", "n_classes", "depth").value
lead = Estimate.read(agreements, "lead", "rule", "n_classes", "depth")
chapter.claim(
    "kernel-one-layer",
    "This book",
    "The kernel rule predicts the answers of both one-layer checkpoints better than the nearest "
    "mean does.",
    check=at_least(lead[0, :, 0], 0),
    evidence=f"It gives {same[0, 0, 0]:.0%} of the answers for $K = 5$ and {same[0, 1, 0]:.0%} for "
    f"$K = 10$. The nearest mean gives {same[1, 0, 0]:.0%} and {same[1, 1, 0]:.0%}.",
    control=("linear attention in the rule's place", at_least(lead[2, :, 0], 0)),
)
chapter.claim(
    "kernel-deep",
    "This book",
    "The kernel rule predicts the answers of the four deeper checkpoints better than the nearest "
    "mean does.",
    check=at_least(lead[0, :, 1:], 0),
    evidence=f"The rule gives from {same[0, :, 1:].min():.0%} to {same[0, :, 1:].max():.0%} of their "
    f"answers, and the nearest mean from {same[1, :, 1:].min():.0%} to {same[1, :, 1:].max():.0%}.",
)

# %% [markdown]
# ## Two things that the rule leaves out
#
# The nearest mean *averages* a class, and it compares *distances*. The kernel rule does neither.
#
# - **Counts.** A sum over $S_k$ examples is $S_k$ times their average, which adds
#   $\log(S_k)/\beta$ to the score. The fix is to take that off.
# - **Lengths.** Since $x_j \cdot x = \tfrac12(\|x_j\|^2 + \|x\|^2 - \|x_j - x\|^2)$, a long example
#   looks like every query. The fix is to take $\|x_j\|^2/2$ off each product. Centres differ most
#   in length when the stable rank is low.
#
# With both fixes and $\beta > 0$, the rule is a Gaussian kernel density classifier. How much of the
# gap does each fix close? Bear in mind that every query is from a smaller class, so a rule that
# leans towards those can even beat the nearest mean.


# %%
def accuracies(n_classes, depth):
    tasks, beta = tests[n_classes], betas[n_classes, depth]
    rules = {
        "nearest mean": icl.nearest_mean(tasks),
        "kernel rule": kernel_rule(tasks, beta),
        "counts fixed": kernel_rule(tasks, beta, fix_counts=True),
        "lengths fixed": kernel_rule(tasks, beta, fix_lengths=True),
        "both fixed": kernel_rule(tasks, beta, fix_counts=True, fix_lengths=True),
    }
    given = {name: scores.argmax(dim=1) for name, scores in rules.items()}
    given["transformer"] = answers[n_classes, depth]
    right = {name: 1.0 * (k == tasks.query_label).numpy() for name, k in given.items()}
    return [
        {
            "rule": name,
            "accuracy": Estimate.frequency(hits.sum(), n_tasks),
            "gap": Estimate.mean(right["nearest mean"] - hits),
            "gain": Estimate.mean(hits - right["kernel rule"]),
        }
        for name, hits in right.items()
    ]


fixes = chapter.sweep(accuracies, **checkpoints)
fixes.pivot(index="rule", columns=list(checkpoints), values="accuracy").round(2)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
order = ["kernel rule", "nearest mean", "counts fixed", "lengths fixed", "both fixed"]
chapter.figure(
    by_depth(
        fixes.set_index("rule").loc[[*order, "transformer"]].reset_index(), "accuracy", "accuracy"
    ),
    "two-fixes",
    caption=rf"Each checkpoint, and the kernel rule with its $\beta$, on the same {where}. "
    "The 95% bands are over tasks.",
    alt="Accuracy against depth for the transformer, the nearest mean and four kernel rules.",
    data=fixes,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def span(measure, rule):
    values = fixes[measure][fixes.rule == rule]
    return f"{values.min():z.2f} to {values.max():z.2f}"


chapter.claim(
    "fixes-close-the-gap",
    "This book",
    r"With both fixes, the kernel rule trails the nearest mean by at most 0.02, for the $\beta$ of "
    "every checkpoint.",
    check=at_most(Estimate.read(fixes, "gap", rule="both fixed"), 0.02),
    evidence=f"The transformers trail by {span('gap', 'transformer')}, the rule by "
    f"{span('gap', 'kernel rule')}, and the fixed rule by {span('gap', 'both fixed')}. Fixing the "
    f"counts alone gains {span('gain', 'counts fixed')}, and the lengths alone "
    f"{span('gain', 'lengths fixed')}.",
    control=("neither fix", at_most(Estimate.read(fixes, "gap", rule="kernel rule"), 0.02)),
)

# %% [markdown]
# ## Can training cure it?
#
# Appendix J.1 trains on balanced prompts with one spectrum. There $\log S_k$ is the same for every
# class, so nothing teaches the model to take it off. The experiment `training_mix` changes the
# training tasks, and keeps the model and the test tasks:
#
# - **balanced**: equal counts and one spectrum, as in the paper;
# - **counts**: each task has random counts, with at least one example a class;
# - **spectra**: each task has a spiked spectrum, with a random stable rank in the tested range;
# - **both**.
#
# All four have the same prompt length, and the four runs of a seed share their first weights and
# their noise. The query comes from every class alike, so a large class is no likelier to be right.
# [The manual](../manual/checkpoints.md#other-training-tasks) has the details. Beside them stand
# the recorded runs of **appendix J.1** itself, which are balanced too, but longer.

# %%
studies = {"recorded": load_results("training_mix")}
if settings or results or profile != "recorded":
    studies["yours"] = load_results("training_mix", profile, settings, device, results)


def tidy(source, study):
    """A row for each seed, test point and classifier."""
    table = study.table
    table = table[table.energy == table.groupby("n_classes").energy.transform("first")]
    sizes = zip(table.n_classes, table.depth, strict=True)
    table = table.assign(runs=[f"{source}: K = {K}, depth {n}" for K, n in sizes])
    baseline = table.assign(mix="nearest mean", accuracy=table.nearest_mean_accuracy)
    point = ["runs", "mix", "seed", "pattern", "stable_rank"]
    return pd.concat([table, baseline]).drop_duplicates(point)


scores = pd.concat(tidy(*item) for item in studies.items() if item[1].records)
longer = load_results("transformer", overrides={"n_classes": 10, "depth": 1})
reference = longer.table.assign(runs=scores.runs.iloc[0], mix="appendix J.1")
scores = pd.concat([scores, reference])
last = scores[scores.pattern == scores.groupby("runs").pattern.transform("max")]
by_seed = last.pivot_table("accuracy", ["runs", "seed"], "mix", sort=False)
by_seed.groupby("runs").mean().round(3)  # at the last pattern, over all stable ranks

# %% tags=["hide-input"] jupyter={"source_hidden": true}
notes = ["The six checkpoints are the shipped ones, and are tested here."]
for source, study in studies.items():
    setup, n_runs = study.settings, len(study.records)
    notes.append(
        f"{'Recorded' if source == 'recorded' else 'With your settings'}: {n_runs} of "
        f"{plural(n_runs + len(study.missing), 'run')} of `training_mix`, each of {setup.steps:,} "
        f"steps at learning rate {setup.learning_rate:g}, with {setup.examples_per_class} examples "
        "a class on average."
    )
if "yours" in studies and studies["yours"].missing:
    command = [
        "isotropy-icl",
        "run",
        "training_mix",
        *([f"--results={results}"] if results else []),
    ]
    command += [f"--set={name}={value}" for name, value in (settings or {}).items()]
    notes.append(f"Train the rest with {literal(shlex.join(command))}.")
notes.append("The runs of appendix J.1 take 10,000 steps at 0.0001, with 10 examples a class.")
chapter.provenance(" ".join(notes))


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def over_seeds(table, x):
    table = table.assign(hits=table.accuracy * table.n_tasks)
    totals = table.groupby(["runs", "mix", x, "seed"], sort=False)[["hits", "n_tasks"]].sum()
    rows = {
        key: Estimate.share(seeds.hits, seeds.n_tasks).columns("accuracy")
        for key, seeds in totals.groupby(["runs", "mix", x], sort=False)
    }
    return pd.DataFrame(rows).T.rename_axis(["runs", "mix", x]).reset_index()


views = {"pattern": over_seeds(scores, "pattern"), "stable_rank": over_seeds(last, "stable_rank")}
names = ["balanced", "counts", "spectra", "both", "appendix J.1"]
colors = dict(zip(names, plots.COLORS, strict=False))
figure, panels = plots.panels(2 * scores.runs.nunique(), height=3.3, sharey=True)
for runs, pair in zip(scores.runs.unique(), panels.reshape(-1, 2), strict=True):
    for axes, (x, view) in zip(pair, views.items(), strict=True):
        for mix, rows in view[view.runs == runs].groupby("mix", sort=False):
            color = colors.get(mix, plots.GREY)
            plots.curves(axes, rows.sort_values(x), x, "accuracy", label=mix, color=color)
        axes.set(title=runs, ylabel="accuracy")
    pair[0].set(xlabel="pattern (mean over stable ranks)", xticks=scores.pattern.unique())
    pair[1].set(xlabel="stable rank (last pattern)")
    pair[0].legend(loc="lower left", ncols=2)
chapter.figure(
    figure,
    "training-mixes",
    caption="Test accuracy after training on each mix, beside the nearest mean on the same tasks. "
    f"Bands are 95% intervals over seeds: {studies['recorded'].table.seed.nunique()} recorded, each "
    f"with {studies['recorded'].settings.test_tasks:,} tasks a point.",
    alt="Accuracy against pattern and against stable rank, for four training mixes.",
    data=views,
)

# %% [markdown]
# Each seed gives one difference between two mixes. The claims below judge your runs if there are
# any, and otherwise the recorded ones.

# %%
pairs = [
    ("counts", "balanced"),
    ("spectra", "balanced"),
    ("both", "counts"),
    ("nearest mean", "counts"),
    ("nearest mean", "both"),
]
rows = []
for runs, seeds in by_seed.groupby("runs"):
    for mix, other in pairs:
        paired = seeds.reindex(columns=[mix, other]).dropna()
        if len(paired):
            gain = Estimate.mean(paired[mix] - paired[other]).columns("gain")
            rows.append({"runs": runs, "mix": mix, "over": other, **gain})
columns = ["runs", "mix", "over", *Estimate(0).columns("gain")]
gains = pd.DataFrame(rows, columns=columns)
gains.iloc[:, :6].round(3)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
source = "yours" if scores.runs.str.startswith("yours").any() else "recorded"
judged = gains[gains.runs.str.startswith(source)]


def judge(name, statement, rows, check, **more):
    found = [
        f"{row.mix} over {row.over}, {Estimate(row.gain, row.gain_se, row.gain_df):.3f} ({row.runs})"
        for row in rows.itertuples()
    ]
    evidence = f"The gains are: {'; '.join(found)}." if found else "These mixes were not trained."
    verdict = check(Estimate.read(rows, "gain")) if found else None
    chapter.claim(name, "This book", statement, check=verdict, evidence=evidence, **more)


counts_gain = judged[judged.mix == "counts"]
judge(
    "random-counts-help",
    "Training on random counts raises accuracy on the most imbalanced pattern by at least 0.05.",
    counts_gain,
    lambda gain: at_least(gain, 0.05),
)
judge(
    "random-spectra-do-little",
    "Training on random spectra moves it by less than 0.02, with or without random counts.",
    judged[judged.mix.isin(["spectra", "both"])],
    lambda gain: agrees(gain, 0, 0.02),
    control=("random counts in their place", agrees(Estimate.read(counts_gain, "gain"), 0, 0.02)),
)
judge(
    "training-closes-the-gap",
    "Training on random counts brings the transformer within 0.02 of the nearest mean there.",
    judged[judged.mix == "nearest mean"],
    lambda gain: at_most(gain, 0.02),
)

# %% [markdown]
# ## Exercises
#
# **Exercise 1.** On a balanced prompt, fixing the counts changes no answer. How much does fixing the
# lengths gain there, for one layer and $K = 10$?

# %% tags=["solution"] jupyter={"source_hidden": true}
even = draw(10, pattern=1)
plain, fixed = (kernel_rule(even, betas[10, 1], fix_lengths=fix) for fix in (False, True))
row = icl.evaluate({"plain": lambda _: plain, "fixed": lambda _: fixed}, even).iloc[1]
chapter.solution(
    f"""
    The fix gains {row.difference:.3f} [{row.difference_low:.3f}, {row.difference_high:.3f}], which
    gives an accuracy of {row.accuracy:.3f}.
    """
)

# %% [markdown]
# **Exercise 2.** The checkpoints are all seed 0, but every record keeps its heads' matrices in
# `record.data["key_query"]`. In how many of the one-layer runs is $\beta$ negative?

# %% tags=["solution"] jupyter={"source_hidden": true}
found = {5: [], 10: []}
for record in load_results("transformer", overrides={"depth": 1}).records:
    found[record.unit.n_classes].append(beta_of(np.array(record.data["key_query"])))
tallies = [f"{sum(b < 0 for b in found[K])} of {len(found[K])} for $K = {K}$" for K in found]
chapter.solution(
    rf"""
    In {listed(tallies)}. With $\beta < 0$ the term $\log(S_k)/\beta$ changes sign, so the rule
    favours *small* classes.
    """
)

# %% [markdown]
# **Exercise 3.** Must a model be trained afresh? Fine-tune the one-layer checkpoint for $K = 10$ on
# imbalanced prompts with `icl.train`, and compare it with what it was.

# %% tags=["solution"] jupyter={"source_hidden": true}
spectrum, counts = icl.training_spectrum(10), icl.label_pattern(10, 5)
tuned = icl.load_transformer(10, 1, device=chapter.device)
steps = chapter.size(smoke=5, recorded=300, paper=3000)
icl.train(
    tuned,
    lambda seed: icl.sample_tasks(spectrum, counts, 20, 128, None, seed, shuffle_classes=True),
    steps,
    seed=chapter.seed(),
    progress=False,
)
row = icl.evaluate({"before": models[10, 1], "after": tuned}, tests[10]).iloc[1]
chapter.solution(
    f"""
    {steps} steps on pattern 5 change its accuracy by {row.difference:+.3f}
    [{row.difference_low:+.3f}, {row.difference_high:+.3f}], to {row.accuracy:.3f}. That is one run,
    and the interval is over test tasks. [Your own models and tasks](../manual/own-models.md) has more.
    """
)
