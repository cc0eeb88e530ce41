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
# The theorems are about one layer of linear attention, with most of its weights fixed by hand. A real
# transformer has a softmax, several heads, feed-forward layers and depth, and all of it is trained.
# **Does it too do better at high stable rank, and worse under label imbalance?** This chapter repeats
# the experiment of appendix J.1, and sets two simple classifiers beside it.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0  # of the tasks drawn on this page
results: str = None  # a results folder to use in place of the shipped one
n_classes: list[int] = None  # by default 5 and 10
depth: list[int] = None  # by default 1, 3 and 5 layers
seeds: int = None  # training runs of each model; by default set by the profile
settings: dict = None  # any other settings of the experiment, such as {"steps": 2000}
own_counts: list[int] = None  # a pattern of your own; the query is from its last class

# %% tags=["hide-input"] jupyter={"source_hidden": true}
import numpy as np
import pandas as pd

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, listed, plots, plural
from isotropy_icl.experiments import load_results
from isotropy_icl.stats import Estimate, at_least, every

chapter = Chapter(globals())


def settings_of(experiment, but=()):
    """Those of this page's parameters that the experiment takes."""
    named = {"n_classes": n_classes, "depth": depth, "seeds": seeds}
    chosen = (settings or {}) | {k: v for k, v in named.items() if v is not None}
    if experiment == "transformer":
        return {k: v for k, v in chosen.items() if k not in ("initial_std", *but)}
    return {k: v for k, v in chosen.items() if k in dict(load_results("linear").settings)}


# %% [markdown]
# ## The experiment
#
# A prompt has $K$ classes. Each example becomes one token: its input, followed by its one-hot label.
# The query is a last token with a blank label, and the answer is read from it. There is no positional
# encoding, so the order of the examples cannot matter.
#
# Training is too slow for a page, so we read the records that `isotropy-icl run` leaves. A *run* is
# one model trained from one seed. [The manual](../manual/experiments.md) shows how to train your own,
# and lists our choices where the paper leaves a detail open.

# %%
linear = load_results("linear", profile, settings_of("linear"), device, results)
for_softmax = settings_of("transformer")
softmax = load_results("transformer", profile, for_softmax, device, results)


def at_first_energy(table):
    """The first test energy is the paper's."""
    return table[table.energy == table.groupby("n_classes").energy.transform("first")]


MODEL = ["n_classes", "depth"]
tests = at_first_energy(softmax.table)  # a row for each run, pattern and stable rank
units = {u.n_classes: u for u in [r.unit for r in softmax.records] + softmax.missing}

# %% tags=["hide-input"] jupyter={"source_hidden": true}
setup = softmax.settings
n_seeds = [
    f"{plural(rows.seed.nunique(), 'seed')} at depth {n}" for n, rows in tests.groupby("depth")
]
chapter.provenance(
    f"{softmax.describe()} There are {listed(n_seeds or ['no seeds'])}, where the paper has ten of "
    f"each model. {linear.describe()}"
)
final = [record.data["curve"]["accuracy"][-1] for record in softmax.records]
ending = f"The worst run ends with a training accuracy of {min(final):.1%}." if final else ""
chapter.say(
    f"""
    The model has {plural(setup.heads, "head")} a layer and width {setup.width}. It trains for
    {setup.steps:,} steps in dimension {setup.dim}, on one spectrum and on balanced prompts with
    {setup.examples_per_class} examples a class. {ending}

    Testing changes both the spectrum and the counts. The spectrum is [spiked](setting.ipynb), with
    its stable rank varied and its energy fixed at
    {listed(f"{unit.energies[0]:g} for $K = {K}$" for K, unit in units.items())}.
    The counts follow a pattern, by default from [the paper's Table 1](theorem_6.ipynb).
    """
)
patterns = {
    f"K = {K}": pd.Series([",".join(map(str, counts)) for counts in unit.patterns])
    for K, unit in units.items()
}
chapter.table(
    pd.DataFrame(patterns).rename(lambda row: row + 1).reset_index(names="pattern"),
    "The examples in each class. Queries come from the smallest classes, where imbalance should hurt: "
    f"{listed(f'{unit.minority_classes} of {K}' for K, unit in units.items())}.",
)

# %% [markdown]
# ## Accuracy against stable rank
#
# > **Figure 1.** For 5 and 10 classes, and for 1, 3 and 5 layers, accuracy improves as the stable rank
# > increases, and degrades as the label pattern becomes more imbalanced.
#
# Why expect that? At low stable rank the centres crowd onto a line, where they are easy to confuse
# ([Theorem 5](theorem_5.ipynb)). And attention adds up a vote from every example, so a large class
# gets more votes ([Theorem 6](theorem_6.ipynb)). Neither reason needs the attention to be linear, but
# a trained network could have learned a way around both.


# %%
def mean_and_spread(table, *by):
    """The mean accuracy, and one standard deviation between seeds on either side."""
    groups = table.groupby([*by, "stable_rank"]).accuracy
    mean, sd = groups.mean(), groups.std().fillna(0)
    band = {"accuracy_low": mean - sd, "accuracy_high": mean + sd}
    return pd.DataFrame({"accuracy": mean, **band, "runs": groups.size()}).reset_index()


accuracy = mean_and_spread(tests, *MODEL, "pattern")

# %% tags=["hide-input"] jupyter={"source_hidden": true}
models = [(K, layers) for layers in sorted(set(setup.depth)) for K in units]
figure, _ = plots.panels(len(models), height=2.4)
for (K, layers), panel in zip(models, figure.axes, strict=True):
    drawn = accuracy[(accuracy.n_classes == K) & (accuracy.depth == layers)]
    plots.curves(panel, drawn, "stable_rank", "accuracy", by="pattern", markersize=3)
    title = f"K = {K}, {plural(layers, 'layer')}, {plural(max(drawn.runs, default=0), 'seed')}"
    panel.set(title=title, xlabel="stable rank", ylabel="accuracy", ylim=(0, 1.02))
if figure.axes[0].lines:
    figure.axes[0].legend(title="pattern", ncols=5, loc="lower right", columnspacing=0.7)
chapter.figure(
    figure,
    "accuracy",
    caption=f"Our version of the paper's Figure 1. Each run meets {setup.test_tasks:,} tasks at each "
    "point. As in the paper, lines are means and bands are one standard deviation between seeds.",
    alt="Accuracy against stable rank for each label pattern, one panel for each model.",
    data=accuracy,
)

# %% [markdown]
# Where a band is wide, training has found different solutions from different seeds. More test tasks
# cannot narrow it, so every verdict here counts **each seed as one observation**.
#
# Within each run we measure the *gain* in accuracy from the lowest stable rank to the highest,
# averaged over the patterns. We also measure the *drop* from the first pattern to the last, averaged
# over the stable ranks. A model's trend is *decided* if the mean over its seeds is clearly above zero,
# *fails* if any one step clearly goes the wrong way, and is otherwise *open*. We settled on this test
# after seeing three seeds of the deeper models, and before reading the others. With few seeds a 99.9%
# interval is wide, so an open trend is no evidence against the paper.


# %%
def trends(table, in_order=True):
    rows = []
    for (K, layers), runs in table.groupby(MODEL):
        row = {"K": K, "layers": layers, "seeds": runs.seed.nunique()}
        for name, along, sign in [("gain", "stable_rank", 1), ("drop", "pattern", -1)]:
            curves = sign * runs.pivot_table("accuracy", "seed", along).to_numpy(float)
            what = f"the {name} for K = {K} with {plural(layers, 'layer')}"
            change = Estimate.mean(curves[:, -1] - curves[:, 0])
            steps = at_least(Estimate.mean(np.diff(curves)), 0, f"{what}, in one step,")
            wrong_way = in_order and steps.passed is False
            check = steps if wrong_way else at_least(change, 0, what)
            row |= {name: change.value, f"{name}_check": check}
            row[f"{name}_runs"] = (curves[:, -1] > curves[:, 0]).sum()
        rows.append(row)
    return rows


def figure_1(table, in_order=True):
    rows = trends(table, in_order)
    return every(row[name] for row in rows for name in ("gain_check", "drop_check"))


# The control: each run's accuracies, dealt out at random to its test points.
random = np.random.default_rng(chapter.seed("shuffle"))
by_run = tests.groupby([*MODEL, "seed"]).accuracy
shuffled = tests.assign(accuracy=by_run.transform(random.permutation))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
state = {True: "decided", None: "open", False: "fails"}
decided = [
    {name: row[name] for name in ("K", "layers", "seeds")}
    | {n: f"{row[n]:.2f}, {state[row[f'{n}_check'].passed]}" for n in ("gain", "drop")}
    for row in trends(tests)
]
agreeing = {n: sum(row[f"{n}_runs"] for row in trends(tests)) for n in ("gain", "drop")}
chapter.table(pd.DataFrame(decided), "The mean changes, and what the seeds decide at 99.9%.")
chapter.claim(
    "figure-1",
    "Figure 1",
    "Trained softmax transformers gain accuracy with stable rank, and lose it with label imbalance.",
    check=figure_1(tests) if len(tests) else None,
    evidence=f"Of {plural(len(softmax.records), 'run')}, {agreeing['gain']} show a gain and "
    f"{agreeing['drop']} a drop.",
    correction=(
        "The trends hold from end to end, but not at every step.",
        figure_1(tests, in_order=False),
    ),
    control=("each run's accuracies shuffled", figure_1(shuffled)),
)

# %% [markdown]
# ## Beside two simple classifiers
#
# Is a low accuracy the fault of the task, or of the model? Two references tell those apart, on the very
# same test tasks. *Linear attention* is the model of the theorems, trained like the transformers. The
# *nearest mean* is not trained at all: it averages each class's examples, and picks the average closest
# to the query. Where it is right and a model is wrong, the prompt did hold the answer.
#
# The paper makes no such comparison. For each seed, we set a reference against the most accurate depth
# on record for that seed. The *lead* is their difference in accuracy, averaged over all patterns and ranks.

# %%
references = at_first_energy(linear.table)  # these runs also scored the nearest mean
SEED = ["n_classes", "seed"]


def leads(table, column):
    """For each K, the mean lead of a reference over the whole test grid."""
    best = table.groupby([*SEED, "depth"]).accuracy.mean().groupby(SEED).max()
    lead = (references.groupby(SEED)[column].mean() - best).dropna()
    return [Estimate.mean(by_seed) for _, by_seed in lead.groupby("n_classes")]


def beats_them(table, column="nearest_mean_accuracy"):
    return at_least(leads(table, column), 0, "the lead in accuracy")


nearest = references.assign(accuracy=references.nearest_mean_accuracy)
everyone = pd.concat(
    [
        tests.assign(model=[plural(layers, "layer") for layers in tests.depth]),
        references.assign(model="linear attention"),
        nearest.assign(model="nearest mean"),
    ]
)
last = everyone.pattern == everyone.groupby("n_classes").pattern.transform("max")
compared = mean_and_spread(everyone[last], "n_classes", "model")

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, _ = plots.panels(len(units), height=3.2)
for K, panel in zip(units, figure.axes, strict=True):
    plots.curves(panel, compared[compared.n_classes == K], "stable_rank", "accuracy", by="model")
    panel.set(title=f"K = {K}", xlabel="stable rank", ylabel="accuracy", ylim=(0, 1.02))
if figure.axes[0].lines:
    figure.axes[0].legend(ncols=2, loc="lower right", columnspacing=1)
chapter.figure(
    figure,
    "references",
    caption="Every model under the last pattern. Bands are again one standard deviation between "
    "seeds. For the nearest mean, a seed changes only the test tasks.",
    alt="Accuracy against stable rank for the transformers, linear attention and the nearest mean.",
    data=compared,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
n_pairs = len(tests[SEED].drop_duplicates().merge(references[SEED].drop_duplicates()))
chapter.claim(
    "nearest-mean",
    "This book",
    "Averaged over appendix J.1's tests, the untrained nearest mean beats the trained softmax transformers.",
    check=beats_them(tests) if n_pairs else None,
    evidence=f"There is one comparison for each $K$ and seed, {n_pairs} in all.",
    control=("linear attention in the nearest mean's place", beats_them(tests, "accuracy")),
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
deep = [record for record in softmax.records if record.unit.depth > 1]
precision = {(r.unit.n_classes, r.unit.depth, r.unit.seed): r.provenance["precision"] for r in deep}
in_float32 = tests.set_index([*MODEL, "seed"]).index.map(precision.get) == "float32"
later = tests[(tests.depth == 1) | ((tests.seed > 2) & ~in_float32)]
n_later = later[later.depth > 1].groupby(MODEL).seed.nunique()
mixed = len({record.provenance["precision"] for record in deep if record.unit.seed <= 2}) > 1
if mixed and (n_later >= 5).sum() == tests[tests.depth > 1].groupby(MODEL).ngroups:
    moved = []
    for name, test in {"Figure 1": figure_1, "the nearest mean": beats_them}.items():
        before, after = state[test(tests).passed], state[test(later).passed]
        if before != after:
            moved.append(f"the verdict on {name} from {before} to {after}")
    chapter.say(
        "Seeds 0 to 2 of the deeper models were partly trained in float32, not bfloat16, and leaving "
        f"out those and any later float32 run changes {listed(moved or ['no verdict here'])}."
    )

# %% [markdown]
# [The next chapter](what_attention_learns.ipynb) asks what a transformer computes instead.
#
# ## A pattern of your own
#
# The weights of seed 0 are kept, so a trained model can be tried on any prompt. Each point of Figure 1
# is a test like the one below. Unless `own_counts` says otherwise, we try one large class and a single
# example of each of the others, with the query from the last class.

# %%
n_own = len(own_counts) if own_counts else max(units)
if n_own not in units:
    raise icl.InputError(f"own_counts has {n_own} classes, but K is in {list(units)}.")
rank = float(np.median(units[n_own].stable_ranks))
spectrum = icl.spiked_spectrum(n_own, rank, units[n_own].energies[0])
trained_with = settings_of("transformer", but=["n_classes", "depth", "seeds"])
trained_with |= {"profile": profile, "results": results, "device": chapter.device}
classifiers = {
    plural(unit.depth, "layer"): icl.load_transformer(n_own, unit.depth, **trained_with)
    for unit in (record.unit for record in softmax.records if record.checkpoint)
    if (unit.n_classes, unit.seed) == (n_own, 0)
}
classifiers["linear attention, W = I"] = icl.linear_attention
classifiers["nearest mean"] = icl.nearest_mean


def try_pattern(counts, n_tasks):
    draw = {"query_class": n_own - 1, "seed": seed, "shuffle_classes": True}
    tasks = icl.sample_tasks(spectrum, counts, units[n_own].dim, n_tasks, **draw)
    return {
        name: Estimate.mean(classify(tasks).argmax(dim=1) == tasks.query_label)
        for name, classify in classifiers.items()
    }


counts = own_counts or [2 * n_own + 1] + [1] * (n_own - 1)
scores = try_pattern(counts, 500)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.table(
    pd.DataFrame({"model": list(scores), "accuracy": list(scores.values())}),
    f"Counts {','.join(map(str, counts))} at stable rank {rank:g}. Brackets are 95% intervals over "
    "500 tasks, for one run of each transformer.",
    number_format=".2f",
)

# %% [markdown]
# ## Exercises
#
# **Exercise 1.** Reverse the counts, so that the query comes from the class that was first. Who gains
# from imbalance?

# %% tags=["solution"] jupyter={"source_hidden": true}
turned = try_pattern(counts[::-1], 200)
chapter.solution(
    "Whoever gives a large class more votes gains most when that class is the answer. On 200 new "
    "tasks, the accuracies move as follows. "
    + "; ".join(f"{name}: {scores[name].value:.2f} to {turned[name]:.2f}" for name in scores)
    + "."
)

# %% [markdown]
# **Exercise 2.** The paper trains its five-class models at energy 240, but tests them at 120.
# `softmax.table` has both. How much accuracy does the lower energy cost?

# %% tags=["solution"] jupyter={"source_hidden": true}
costs = []
for K, tested in softmax.table.groupby("n_classes"):
    by_energy = tested.pivot_table("accuracy", "seed", "energy", sort=False)
    costs += [
        f"For $K = {K}$, energy {energy:g} in place of {by_energy.columns[0]:g} changes the mean "
        f"accuracy by {Estimate.mean(by_energy[energy] - by_energy.iloc[:, 0]):+.3f} (95% interval, "
        f"{plural(len(by_energy), 'seed')})."
        for energy in by_energy.columns[1:]
    ]
chapter.solution(
    "A lower energy puts the centres closer together against the same noise. "
    + (" ".join(costs) or "No run on this page was tested at two energies.")
)
