# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # What attention learns
#
# A model is shown labelled examples, and must classify a new point $x$, the [query](../glossary.md#term-query).
# Attention gives each example $x'$ the score $x'^\top W x$, where $W$ is a trained matrix.
# The paper's proofs need $W$ to be close to a multiple of the identity, so that the
# score is the plain [overlap](../glossary.md#term-overlap), or dot product, of the two inputs. **Does
# training find such a matrix, even inside a softmax transformer? And does that explain the transformer's
# mistakes?**
#
# Training mostly does find such a matrix. For a transformer of one layer, a simple rule built from that matrix
# repeats most of the model's mistakes. For deeper models,
# [no rule that we tried explains the mistakes](#which-rule-does-each-depth-follow). This chapter covers the
# paper's appendix J.1.2.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0  # of the new tasks drawn on this page
results: str = None  # a results folder to use in place of the shipped one
n_classes: list[int] = None  # by default 5 and 10
depth: list[int] = None  # by default 1, 3 and 5 layers
seeds: int = None  # training runs of each model; by default set by the profile
settings: dict = None  # any other settings of the experiment, such as {"steps": 2000}
shown_seed: int = 0  # the training run whose matrices are drawn
pull_back: str = "embedding"  # embedding, or residual to follow the normalisations too
n_tasks: int = None  # for each test of the kernel rule; by default set by the profile

# %% tags=["hide-input"] jupyter={"source_hidden": true}
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.colors import CenteredNorm

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, listed, plots, plural
from isotropy_icl.experiments import load_results, load_runs
from isotropy_icl.stats import Estimate, agrees, at_least, at_most

chapter = Chapter(globals(), n_tasks={"smoke": 100, "recorded": 1000, "paper": 20_000})

# %% [markdown]
# We look at the weights of [the last chapter's runs](softmax_transformers.ipynb#how-are-the-transformers-trained-and-tested).
# A *run* is one model, with $K$ classes and inputs of $d$ dimensions, trained from one random seed. Runs
# with the same seed see the same [tasks](../glossary.md#term-task), so they are not independent. We
# therefore count each seed as one observation.

# %%
chosen = {"n_classes": n_classes, "depth": depth, "seeds": seeds}
runs = load_runs(profile, device, results, settings, **chosen)
chapter.provenance(runs.describe())
setup = runs.softmax.settings

RUN = ["n_classes", "depth", "seed"]
SEED = ["n_classes", "seed"]


def run_of(record):
    unit = record.unit
    return {"n_classes": unit.n_classes, "depth": unit.depth, "seed": unit.seed}


def over_seeds(table, column):
    """For each K, the column's mean, with each seed as one observation."""
    by_seed = table.groupby(SEED)[column].mean()
    return {K: Estimate.mean(values) for K, values in by_seed.groupby("n_classes")}


# %% [markdown]
# ## Does linear attention learn the identity?
#
# > **Figure 2.** After training, the $W$ of linear attention is concentrated on its diagonal, with
# > positive entries.
#
# There is a short reason to expect that. The tasks look the same after any rotation of the inputs, so the
# expected loss cannot tell $W$ from a rotated copy. The loss is also convex in $W$, so averaging all those
# copies can only lower it. That average is a multiple of the identity, so no other $W$ does better.
#
# The paper judges its heat maps by eye. We measure the [alignment](../glossary.md#term-alignment), which is
# the cosine of the angle between $W$ and the identity, with each matrix read as one long vector. It is 1 for
# the identity, −1 for its negative, and near 0 for a random matrix.


# %%
def alignment(trace_ratio):
    """The records hold Tr(W) / ‖W‖, whose value for the identity is √d."""
    return np.asarray(trace_ratio) / np.sqrt(setup.dim)


points = []
for record in runs.linear.records:
    curve = record.data["curve"]
    steps = [0, *curve["step"]]
    ratios = [record.data["initial_trace_ratio"], *curve["trace_ratio"]]
    for step, value in zip(steps, alignment(ratios), strict=True):
        points.append([record.unit.n_classes, record.unit.seed, step, value])

learned = pd.DataFrame(points, columns=[*SEED, "step", "alignment"])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
largest = max(setup.n_classes)
W = np.full((setup.dim, setup.dim), np.nan)
for record in runs.linear.records:
    if (record.unit.n_classes, record.unit.seed) == (largest, shown_seed):
        W = record.data["weight"]

figure, (left, right) = plots.panels(2, height=2.9)
image = left.imshow(W, cmap=plots.DIVERGING, norm=CenteredNorm())
figure.colorbar(image, cax=left.inset_axes([1.03, 0, 0.05, 1]))
left.set(title=f"W for K = {largest}, seed {shown_seed}", xticks=[], yticks=[])
left.set(xlabel="query coordinate", ylabel="example coordinate")

for _, own in learned.groupby(SEED):
    right.plot(own.step, own.alignment, color=plots.COLORS[0], linewidth=0.8)
right.set(title=plural(len(runs.linear.records), "run"), xlabel="step", ylabel="alignment")
chapter.figure(
    figure,
    "linear",
    caption="Our version of the paper's Figure 2: the trained matrix of one run, and the alignment of "
    "every run as it trains.",
    alt="A heat map of the trained matrix, and its alignment against the training step.",
    data={"W": plots.cells(W, "entry"), "training": learned},
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def aligned(table):
    means = over_seeds(table, "alignment")
    return {f"K = {K}": agrees(mean, 1, 0.1, "the alignment") for K, mean in means.items()}


at_start = learned[learned.step == 0]
at_end = learned[learned.step == setup.steps]
if len(at_end):
    chapter.say(
        f"Before training, no run's alignment is above {at_start.alignment.max():.2f}. After "
        f"training, none is below {at_end.alignment.min():.3f}."
    )
chapter.claim(
    "linear-diagonal",
    "Figure 2",
    "Trained linear attention has a $W$ that is concentrated on a positive diagonal.",
    check=aligned(at_end) or None,
    evidence=f"The test covers {plural(len(at_end), 'run')}.",
    control=("the matrices before training", aligned(at_start)),
)

# %% [markdown]
# ## Do the transformer's heads learn it too?
#
# > **Figure 3.** A similar pattern emerges in transformers: in each layer, at least one head has a
# > key-query matrix that is concentrated on its diagonal, with mainly positive entries.
#
# A head's key and query weights act on embedded tokens, and the paper does not say how it turns them into
# a matrix on inputs. The *embedding* is the learned linear map that brings each token to the model's width.
# Let $A$ be the part of that map that multiplies the input, and not the label. We take
#
# $$W = A^\top W_{\text{key}}^\top W_{\text{query}} A \,/\, \sqrt{\text{head size}}.$$
#
# In the first layer, $x'^\top W x$ is then exactly what two inputs add to the head's score. In later layers
# this $W$ leaves out whatever the earlier layers have added to the tokens. We call a head *positive* if its alignment is above one
# half, and *negative* if it is below minus one half.

# %%
if pull_back not in ("embedding", "residual"):
    raise icl.InputError(f"pull_back must be embedding or residual, not {pull_back!r}.")

found = []
for record in runs.softmax.records:
    heads = pd.DataFrame(record.data["heads"])
    for layer, own in heads[heads.pull_back == pull_back].groupby("layer"):
        trained = alignment(own.trace_ratio)
        untrained = alignment(record.data["initial_trace_ratio"][layer - 1])
        extremes = {
            "highest": trained.max(),
            "lowest": trained.min(),
            "untrained": untrained.max(),
        }
        found.append(run_of(record) | {"layer": layer} | extremes)

# A row for each layer of each run, with the alignment of its highest and lowest head.
layers = pd.DataFrame(found, columns=[*RUN, "layer", "highest", "lowest", "untrained"])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
deepest = max(setup.depth)
wanted = {"n_classes": largest, "depth": deepest, "seed": shown_seed}
shown = [each.data["key_query"] for each in runs.softmax.records if run_of(each) == wanted]

figure, (top, bottom) = plots.panels(2, columns=1, height=2.8)
maps = {}
for layer, matrices in enumerate(shown[0] if shown else [], start=1):
    for head, W in enumerate(matrices, start=1):
        place = (layer - 0.45, layer + 0.45, head + 0.45, head - 0.45)
        top.imshow(W, cmap=plots.DIVERGING, norm=CenteredNorm(), extent=place)
        maps[f"layer {layer}, head {head}"] = plots.cells(W, "entry")
top.set(title=f"K = {largest}, seed {shown_seed}", xlabel="layer", ylabel="head", frame_on=False)
top.set(xticks=range(1, deepest + 1), yticks=range(1, setup.heads + 1))
top.set(xlim=(0.5, deepest + 0.5), ylim=(setup.heads + 0.5, 0.5))
top.grid(False)

depths = sorted(set(setup.depth))
room = 0.8 / len(runs.units)
for number, (K, own) in enumerate(layers.groupby("n_classes")):
    start = own.depth.map(depths.index) - 0.4 + number * room
    spread = own.groupby("depth").seed.rank(method="first", pct=True)
    bottom.plot(start + 0.85 * room * spread, own.highest, "o", markersize=3.5, label=f"K = {K}")
bottom.axhline(0.5, color=plots.GREY, linestyle="--", linewidth=1, label="threshold")
bottom.set_xticks(range(len(depths)), [plural(each, "layer") for each in depths])
bottom.set(xlabel="depth of the model", ylabel="highest alignment", ylim=(-1.05, 1.05))
bottom.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), columnspacing=0.8)
chapter.figure(
    figure,
    "heads",
    caption="The heat maps are our version of the paper's Figure 3: red is positive and blue negative, "
    "and each map has its own scale. Each dot is one layer of one run, at the alignment of that layer's "
    "highest head. A layer under the dashed line has no positive head.",
    alt="Heat maps of one run's heads, and the highest alignment in each layer of every run.",
    data=maps | {"layers": layers},
)

# %% [markdown]
# The paper shows one run, with a positive head in every layer. We ask whether *every* run ends that way,
# so a single layer without a positive head is enough to say no. That would not contradict the paper's own
# run. The paper may also define $W$ differently, or start from other weights.
#
# A layer without a positive head can still work. A negative head attends to the examples *least* like the
# query, so the model can answer with the class that gets the least attention.


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def most_layers(column):
    by_seed = (layers[column] > 0.5).groupby([layers.n_classes, layers.seed])
    share = Estimate.share(by_seed.sum(), by_seed.size()) if len(layers) else []
    return at_least(share, 0.5, "the share of layers with a positive head")


like_paper = layers.groupby(RUN).highest.min() > 0.5
lacking = layers[layers.highest <= 0.5]
by_depth = (layers.highest > 0.5).groupby(layers.depth).mean()
if len(layers):
    shares = [f"{share:.0%} at depth {n_layers}" for n_layers, share in by_depth.items()]
    chapter.say(
        f"Of {plural(len(like_paper), 'run')}, {like_paper.sum()} have a positive head in every layer, "
        f"like the paper's. The share of layers that have one is {listed(shares)}. Of the "
        f"{plural(len(lacking), 'layer')} without one, {sum(lacking.lowest < -0.5)} have a negative head. "
        f"In the worst layer, no head's alignment is above {layers.highest.min():.3f}."
    )

every_layer = at_least(layers.highest, 0.5, "the alignment of a layer's best head")
chapter.claim(
    "diagonal-head",
    "Figure 3",
    "Every layer of a trained transformer has a head that is concentrated on a positive diagonal.",
    check=every_layer if len(layers) else None,
    evidence=f"The test pools {plural(len(layers), 'layer')}.",
    correction=(
        "Over all our runs together, most layers have one, but not all.",
        most_layers("highest"),
    ),
    control=("the layers before training", most_layers("untrained")),
)

# %% [markdown]
# ## Which rule does each depth follow?
#
# The paper does not ask this. Suppose that a head has $W = \beta I$, for some number $\beta$. Its softmax then
# attends to each example $x_j$ in proportion to $e^{\beta\, x_j \cdot x}$. Suppose too that the rest of the
# network only reports which class got the most attention, or the least if $\beta$ is negative. That is the
# [kernel rule](../glossary.md#term-kernel-rule), and its score for class $k$ is
#
# $$\frac1\beta \ln \sum_{j \text{ in class } k} e^{\beta\, x_j \cdot x}.$$
#
# We fit nothing. We read $\beta$ from the transformer's first layer, as the mean of the diagonal of $W$, in
# the head where that mean is furthest from 0. We compare the kernel rule with
# [the last chapter's four rules](softmax_transformers.ipynb#where-does-attention-lose-its-accuracy): linear
# attention, the class mean, the nearest mean and the Gaussian Bayes rule.
#
# Two good classifiers agree simply by both being right, so we look at the transformer's mistakes. To get
# many mistakes, we use the hardest test. It has the last [pattern](../glossary.md#term-pattern), whose
# classes are the most unequal in size. It also has the lowest [stable rank](../glossary.md#term-stable-rank),
# where the classes crowd near one line. A rule *explains* a transformer if it gives the very same wrong
# answer in at least three quarters of those mistakes.


# %%
def first_layer_betas(record):
    """For each head, the mean of the diagonal of its W."""
    matrices = np.array(record.data["key_query"][0])  # [head, dim, dim]
    return np.trace(matrices, axis1=1, axis2=2) / setup.dim


def beta_of(record):
    return float(max(first_layer_betas(record), key=abs))


def draw(unit, stable_rank, size, query_class):
    """New tasks of the last pattern. `query_class` counts from the smallest class."""
    return icl.sample_tasks(
        icl.spiked_spectrum(unit.n_classes, stable_rank, unit.energies[0]),
        counts=sorted(unit.patterns[-1]),
        dim=setup.dim,
        n_tasks=size,
        query_class=query_class,
        seed=chapter.seed(f"tasks {unit.n_classes} {unit.seed} {stable_rank}"),
        shuffle_classes=True,
    )


# %%
def compare(record):
    """How often each rule gives this transformer's answer."""
    unit = record.unit
    tasks = draw(unit, min(unit.stable_ranks), 3 * n_tasks, query_class=None)
    answers = runs.model(record)(tasks).argmax(dim=1)
    is_mistake = answers != tasks.query_label

    rules = {
        "kernel rule": icl.kernel_rule(tasks, beta_of(record)),
        "linear attention": icl.linear_attention(tasks),
        "class mean": icl.class_mean(tasks),
        "nearest mean": icl.nearest_mean(tasks),
        "Gaussian Bayes": icl.gaussian_bayes(tasks, unit.energies[0]),
    }
    name = f"K = {unit.n_classes}, {plural(unit.depth, 'layer')}"
    for rule, logits in rules.items():
        same = logits.argmax(dim=1) == answers
        row = run_of(record) | {"model": name, "rule": rule}
        row |= Estimate.mean(~is_mistake).columns("accuracy")
        row |= Estimate.mean(same).columns("answers")
        row |= Estimate.mean(same[is_mistake]).columns("mistakes")
        yield row


# Only seed 0 of each transformer keeps its weights.
compared = [row for record in runs.kept for row in compare(record)]
agreement = pd.DataFrame(compared or {"model": [], "depth": [], "rule": []})

# %% tags=["hide-input"] jupyter={"source_hidden": true}
if compared:
    in_order = agreement.sort_values(["depth", "n_classes"], kind="stable")
    titles = {"answers": "all its answers", "mistakes": "its mistakes alone"}
    figure, _ = plots.panels(2, height=3.5)
    for (column, title), panel in zip(titles.items(), figure.axes, strict=True):
        grid = in_order.pivot_table(column, "model", "rule", sort=False)
        panel.imshow(grid, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for (row, place), share in np.ndenumerate(grid):
            color = "white" if share > 0.6 else "black"
            panel.text(place, row, f"{share:.2f}", ha="center", va="center", color=color)
        panel.set_xticks(range(grid.shape[1]), grid.columns, rotation=35, ha="right")
        panel.set_yticks(range(grid.shape[0]), grid.index)
        panel.set(title=title, xlabel="rule", ylabel="transformer")
        panel.grid(False)

    reach = (agreement.mistakes_high - agreement.mistakes_low).max() / 2
    chapter.figure(
        figure,
        "agreement",
        caption=f"How often a rule gives a transformer's answer, on {3 * n_tasks:,} tasks with queries "
        "from all classes. A rule that explains a transformer is near 1 in both panels. Each row is one "
        f"run, and no 95% interval is wider than ±{reach:.2f}.",
        alt="Two tables of shaded numbers: the agreement of five rules with each transformer, on all "
        "answers and on its mistakes.",
        data=agreement,
    )


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def repeated_by(rule, table):
    checks = {}
    for model in table.model.unique():
        share = Estimate.read(table, "mistakes", model=model, rule=rule)
        checks[model] = at_least(share, 0.75, "the share of mistakes repeated")
    return checks


one_layer = agreement[agreement.depth == 1]
if len(one_layer):
    by_kernel = one_layer[one_layer.rule == "kernel rule"]
    kernel_shares = [
        f"{row.mistakes:.0%} for $K = {row.n_classes}$" for row in by_kernel.itertuples()
    ]
    chapter.say(
        f"**One layer.** The share of its mistakes that the kernel rule repeats is {listed(kernel_shares)}."
    )
for kept in runs.kept:
    if kept.unit.depth == 1 and beta_of(kept) < 0:
        chapter.say(
            rf"The one-layer run for $K = {kept.unit.n_classes}$ has a negative $\beta$: it favours "
            "the class that gets the least attention. So this run leans toward small classes, unlike "
            "linear attention, which leans toward large ones."
        )
chapter.claim(
    "one-layer-kernel",
    "This book",
    "The kernel rule, with nothing fitted, explains the mistakes of a one-layer transformer.",
    check=repeated_by("kernel rule", one_layer) or None,
    evidence=f"Each row is one run, on {3 * n_tasks:,} tasks.",
    control=(
        "linear attention in the kernel rule's place",
        repeated_by("linear attention", one_layer),
    ),
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def no_rule_explains(own):
    shares = Estimate.read(own, "mistakes")
    return at_most(shares, 0.75, "the share of mistakes repeated", cases=list(own.rule))


unexplained, controls, closest = {}, {}, []
for model, own in agreement[agreement.depth > 1].groupby("model", sort=False):
    best = own.loc[own.mistakes.idxmax()]
    closest.append(f"- {model}: {best.rule}, which repeats {best.mistakes:.0%} of them.")
    unexplained[model] = no_rule_explains(own)
    if best.n_classes in set(one_layer.n_classes):
        controls[model] = no_rule_explains(one_layer[one_layer.n_classes == best.n_classes])

if closest:
    by_bayes = agreement.query("depth > 1 and rule == 'Gaussian Bayes'")
    chapter.say(
        f"**More layers.** The Gaussian Bayes rule gives up to {by_bayes.answers.max():.0%} of a deep "
        "model's answers, but mostly because both are right: it repeats at most "
        f"{by_bayes.mistakes.max():.0%} of the mistakes. These rules come closest to the mistakes:"
    )
    chapter.say("\n".join(closest))
chapter.claim(
    "deep-unexplained",
    "This book",
    "None of the five simple rules that we try explains the mistakes of a deeper transformer.",
    check=unexplained or None,
    evidence=f"Each row is one run, on {3 * n_tasks:,} tasks.",
    control=("the one-layer transformer, which a rule does explain", controls)
    if controls
    else None,
)

# %% [markdown]
# So we do not know what the deep models compute. To try a rule of your own on them,
# [`evaluate` counts how often two models agree](../manual/own-models.md#see-how-often-two-models-agree).
#
# ## Why does one layer trail the nearest mean?
#
# The [nearest mean](../glossary.md#term-nearest-mean) names the class whose average example is closest to
# the query. We use the kernel rule as a stand-in for one layer. It differs from the nearest mean in two
# ways, and each has a fix. The first fix turns out to matter most.
#
# - **Counts.** It adds up the attention of a class's $S_k$ examples, where it should average. The fix
#   takes $\ln(S_k)/\beta$ off the class's score.
# - **Lengths.** It compares overlaps where it should compare distances, so a long example can draw more
#   attention than one that is closer to the query. The fix puts $-\|x_j - x\|^2/2$ in place of $x_j \cdot x$.
#
# A rule's *shortfall* is the accuracy of the nearest mean minus its own. We measure it on the paper's test
# of the last pattern, at the middle stable rank, with the $\beta$ of each one-layer run. Every query in that
# test is from a small class. A shortfall below zero means that the rule beats the nearest mean there. As a
# [control](../glossary.md#term-control), we also apply both fixes with the wrong counts, by giving each
# class the count of another.


# %%
def accuracy_of(logits, tasks):
    return (logits.argmax(dim=1) == tasks.query_label).double().mean().item()


def shortfalls(record):
    unit = record.unit
    small_classes = range(unit.minority_classes)
    tasks = draw(unit, np.median(unit.stable_ranks), n_tasks, small_classes)

    beta = beta_of(record)
    by_overlap = icl.kernel_rule(tasks, beta)
    by_distance = icl.kernel_rule(tasks, beta, by_distance=True)
    head_start = tasks.class_counts().log() / beta  # [task, class]
    rules = {
        "no fix": by_overlap,
        "lengths": by_distance,
        "counts": by_overlap - head_start,
        "both": by_distance - head_start,
        "wrong counts": by_distance - head_start.roll(1, dims=1),
    }

    target = accuracy_of(icl.nearest_mean(tasks), tasks)
    return {fix: target - accuracy_of(logits, tasks) for fix, logits in rules.items()}


FIXES = ["no fix", "lengths", "counts", "both", "wrong counts"]
shallow = [record for record in runs.softmax.records if record.unit.depth == 1]
measured = [run_of(record) | shortfalls(record) for record in shallow]
fixes = pd.DataFrame(measured, columns=[*RUN, *FIXES])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, panel = plots.panels(height=3.1)
for number, (K, own) in enumerate(fixes.groupby("n_classes")):
    middles = np.arange(len(FIXES)) + (number - 0.5) * 0.36
    places = middles + np.linspace(-0.13, 0.13, len(own))[:, None]
    panel.plot(places.ravel(), own[FIXES].to_numpy().ravel(), "o", markersize=3.5, label=f"K = {K}")
    panel.legend(loc="upper center", frameon=True)

panel.axhline(0, color=plots.GREY, linestyle="--", linewidth=1)
panel.set_xticks(range(len(FIXES)), FIXES)
panel.set(xlabel="fix to the kernel rule", ylabel="shortfall from the nearest mean")
chapter.figure(
    figure,
    "two-fixes",
    caption=rf"A dot for each one-layer run: the kernel rule with that run's $\beta$, on {n_tasks:,} "
    "tasks. At the dashed line the rule is as accurate as the nearest mean.",
    alt="The kernel rule's shortfall in accuracy with no fix, each fix, both, and the wrong counts.",
    data=fixes,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def closes(by_counts, by_both):
    at_first = fixes["no fix"].clip(lower=1 / n_tasks)
    removed = over_seeds(fixes.assign(share=1 - fixes[by_counts] / at_first), "share")

    checks = {}
    for K, remaining in over_seeds(fixes, by_both).items():
        share = at_least(removed[K], 0.5, "the share of the shortfall removed")
        checks[f"K = {K}, the counts alone"] = share
        checks[f"K = {K}, both fixes"] = at_most(remaining, 0.02, "the remaining shortfall")
    return checks


for K, own in fixes.groupby("n_classes"):
    mean = own[FIXES].mean().round(2) + 0.0  # no minus sign before a zero
    chapter.say(
        f"For $K = {K}$, the kernel rule's mean shortfall is {mean['no fix']:.2f}. It becomes "
        f"{mean['counts']:.2f} if we fix the counts, {mean['lengths']:.2f} if we fix the lengths, and "
        f"{mean['both']:.2f} if we fix both."
    )
chapter.claim(
    "fixes-close-the-gap",
    "This book",
    "At the middle stable rank, a formula that imitates one-layer transformers trails the nearest mean mostly "
    "because it adds up where it should average.",
    check=closes("counts", "both") or None,
    evidence=f"The test covers {plural(len(fixes), 'run')}.",
    control=("the wrong classes' counts", closes("wrong counts", "wrong counts")),
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
recorded = runs.softmax_tests
skewed = recorded[(recorded.depth == 1) & (recorded.pattern == recorded.pattern.max())]
gains = over_seeds(skewed.assign(gain=skewed.corrected_accuracy - skewed.accuracy), "gain")
if gains:
    changes = [f"{gain:+.2f} for $K = {K}$" for K, gain in gains.items()]
    chapter.say(
        "Those fixes repair the stand-in. A real transformer is harder to repair, because the weights "
        r"after the head can rescale its output, or flip its sign. We tried taking $\ln S_k$ off the "
        "one-layer transformers' own score for each class. "
        f"That changes their accuracy on the last pattern by {listed(changes)} (95% intervals)."
    )

# %% [markdown]
# ## Does the paper's bound for a softmax hold?
#
# Appendix J.1.2 supposes that the noise is negligible. All $S_k$ examples of class $k$ then sit at its
# [centre](../glossary.md#term-centre) $\mu_k$, and the query sits at its own class's centre $\mu_*$. The
# attention that class $k$ receives is proportional to
#
# $$S_k\, e^{\mu_k^\top W \mu_*} = e^{\mu_k^\top W \mu_* + \ln S_k}.$$
#
# So a count, which multiplies the score in linear attention, here adds its logarithm. Consider a *contest*
# between the query's class, with $S_*$ examples, and a rival with $S_k$. Counts aside, the query's class
# *leads* on average by $\operatorname{Tr}(W)\, F/(dK)$, where $F$ is the centres'
# [energy](../glossary.md#term-energy). The paper measures the imbalance in units of that lead:
#
# $$\phi = \frac{\ln(S_*/S_k)}{\text{lead}}.$$
#
# With the counts, the query's class is then ahead by a mean *margin* of $(1 + \phi) \times \text{lead}$. At
# $\phi = 0$ the contest is fair, and at $\phi = -1$ the rival's extra examples cancel the whole lead.
#
# > **Appendix J.1.2.** Let $r$ be the stable rank, and $t = (1 + \phi)\, r > 0$. Let $T$ be the
# > [trace ratio](../glossary.md#term-trace-ratio) of $W$, which is $\sqrt d$ times its alignment. The rival
# > outscores the query's class with probability at most
# >
# > $$C \exp\Big(-c \min\Big(\frac{T^2 t}{K},\ T,\ t\Big) \frac{t}{K}\Big).$$
#
# Here $C$ and $c$ are constants that the paper does not give. In words, the rival wins less often when the
# stable rank is high, and imbalance acts like a lower stable rank.
#
# We take each run whose first layer has a positive head, and compute that head's scores without noise. We
# set $C = 1$. We fit $c$ on the contests in which the rival has no more examples than the query's class, by
# taking the largest $c$ for which the bound holds there. We then test the bound, and the formula for the
# mean margin, on the contests in which the rival has more examples.


# %%
def exponent(t, T, K):
    least = np.minimum(T**2 * t / K, np.minimum(T, t))
    return least * t / K


def totals_of(record, W):
    """The recorded contests, added up for each stable rank and phi."""
    pairs = pd.DataFrame(record.data["pairs"])
    lead = W.trace() * pairs.energy / (setup.dim * record.unit.n_classes)
    phi = np.log(pairs.query_count / pairs.rival_count) / lead

    means = {
        "wins": pairs.predicted_error,  # the rival's, without noise
        "noisy_wins": pairs.head_error,
        "margin": -pairs.predicted_gap,
        "lead": lead,
        "lead_with_phi": (1 + phi) * lead,
    }
    sums = pd.DataFrame(means).mul(pairs.n_pairs, axis=0)
    sums = sums.assign(n_pairs=pairs.n_pairs, stable_rank=pairs.stable_rank, phi=phi)
    return sums[phi > -1].groupby(["stable_rank", "phi"], as_index=False).sum()


# %%
def contests_of(record):
    """The contests with a larger rival, and how many wins the bound allows it."""
    matrices = np.array(record.data["key_query"][0])
    W = max(matrices, key=lambda head: head.trace() / np.linalg.norm(head))
    T = W.trace() / np.linalg.norm(W)

    totals = totals_of(record, W)
    for_fitting = totals[(totals.phi >= 0) & (totals.wins > 0)]
    rarity = -np.log(for_fitting.wins / for_fitting.n_pairs)

    for name, factor in {"allowed": 1 + totals.phi, "without_phi": 1}.items():
        power = exponent(factor * totals.stable_rank, T, record.unit.n_classes)
        c = (rarity / power).min()
        totals[name] = totals.n_pairs * np.exp(-c * power)
    return totals[totals.phi < 0].dropna().assign(**run_of(record))


positive = layers[(layers.layer == 1) & (layers.highest > 0.5)][RUN]
wanted_runs = positive.to_dict("records")
with_head = [each for each in runs.softmax.records if run_of(each) in wanted_runs]

COUNTED = ["n_pairs", "wins", "noisy_wins", "allowed", "without_phi"]
COUNTED += ["margin", "lead", "lead_with_phi"]
contests = pd.DataFrame(columns=[*RUN, *COUNTED])
if with_head:
    contests = pd.concat(map(contests_of, with_head))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
dots = contests.assign(
    bound=contests.allowed / contests.n_pairs, rate=contests.wins / contests.n_pairs
)
figure, panel = plots.panels(height=3.1)
for K, own in dots.groupby("n_classes"):
    panel.plot(own.bound, own.rate, ".", alpha=0.4, label=f"K = {K}")
    panel.legend(loc="upper left", markerscale=2)
panel.axline((0, 0), slope=1, color=plots.GREY, linestyle="--", linewidth=1, gid="guide")
panel.set(xlabel="the fitted bound", ylabel="how often a larger rival wins")
chapter.figure(
    figure,
    "phi",
    caption="A dot for each run, stable rank and ratio of counts. The bound says that the dots lie under "
    f"the dashed line, and {sum(dots.rate > dots.bound)} of {len(dots):,} lie above it. Each dot has "
    "sampling error, so the test below adds up the wins of each seed.",
    alt="A larger rival's rate of wins against the fitted bound.",
    data=dots,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def ratio_of(measured, predicted):
    totals = contests.groupby(SEED, as_index=False)[COUNTED].sum()
    return over_seeds(totals.assign(ratio=totals[measured] / totals[predicted]), "ratio")


def obeys(bound, margin):
    checks = {}
    for K, ratio in ratio_of("wins", bound).items():
        checks[f"K = {K}, the bound"] = at_most(ratio, 1, "the ratio of the wins to the bound")
    for K, ratio in ratio_of("margin", margin).items():
        what = "the ratio of the mean margin to the formula"
        checks[f"K = {K}, the margin"] = agrees(ratio, 1, 0.1, what)
    return checks


def percentages(ratios):
    return listed(f"{ratio.value:.0%} for $K = {K}$" for K, ratio in ratios.items())


if len(contests):
    chapter.say(
        "The bound holds if larger rivals get at most 100% of the wins that it allows them. Without "
        f"noise, they get {percentages(ratio_of('wins', 'allowed'))}. But the noise that the paper "
        "leaves out does matter. Removing it cuts the rivals' wins to a fraction of their real "
        f"number: {percentages(ratio_of('wins', 'noisy_wins'))}."
    )
chapter.claim(
    "softmax-bound",
    "Appendix J.1.2",
    "Without noise, a softmax head whose $W$ has a positive diagonal has the paper's mean margin, and obeys its bound once the constant is fitted.",
    check=obeys("allowed", "lead_with_phi") or None,
    evidence=f"The test covers the {plural(len(positive), 'run')} with such a head.",
    control=(r"formulas without $\phi$", obeys("without_phi", "lead")),
)

# %% [markdown]
# ## Does stable rank help a softmax head?
#
# > **Appendix J.1.2.** A higher stable rank improves accuracy, and also robustness to imbalance.
#
# Now we leave the noise in, and let each positive head answer with the class that it attends to most. Its
# *accuracy* is measured on the balanced first pattern. For robustness we use its
# [retained share](../glossary.md#term-retained-share): its accuracy on the last pattern, divided by that on
# the first. Does each rise from the lowest stable rank to the highest?
#
# Each test has a control: a wrong head that should show no rise. For accuracy, the control is a kernel rule
# that multiplies each coordinate of an example by the wrong coordinate of the query. For robustness, it is a
# kernel rule that leans hard toward the rarest class, with $-10 \ln S_k$ where the paper has $+\ln S_k$.


# %%
def wrong_heads(K, test_seed, beta):
    unit = runs.units[K]
    for rank in (min(unit.stable_ranks), max(unit.stable_ranks)):
        first = runs.test_tasks(K, test_seed, 1, rank)
        shifted = replace(first, query=first.query.roll(1, dims=1))
        off_diagonal = accuracy_of(icl.kernel_rule(shifted, beta), first)

        last = runs.test_tasks(K, test_seed, len(unit.patterns), rank)
        head_start = last.class_counts().log() / beta
        leaning = icl.kernel_rule(last, beta) - 11 * head_start
        balanced = accuracy_of(icl.kernel_rule(first, beta), first)
        yield [K, test_seed, rank, off_diagonal, accuracy_of(leaning, last) / balanced]


betas = positive.assign(beta=[first_layer_betas(each).max() for each in with_head])
tried = []
for (K, test_seed), beta in betas.groupby(SEED).beta.mean().items():
    tried += wrong_heads(int(K), int(test_seed), beta)
wrong = pd.DataFrame(tried, columns=[*SEED, "stable_rank", "accuracy", "retained"])

tests = runs.softmax_tests.merge(positive).sort_values("pattern")
by_point = tests.groupby([*RUN, "stable_rank"])
on_first = by_point.first()
on_last = by_point.last()
real = pd.DataFrame(
    {
        "accuracy": on_first.head_accuracy,
        "retained": on_last.head_accuracy / on_first.head_accuracy,
        "whole_model": on_last.accuracy / on_first.accuracy,
    }
).reset_index()

# %% tags=["hide-input"] jupyter={"source_hidden": true}
means = []
for (K, stable_rank), own in real.groupby(["n_classes", "stable_rank"]):
    row = {"n_classes": K, "stable_rank": stable_rank}
    for column in ("accuracy", "retained", "whole_model"):
        row |= over_seeds(own, column)[K].columns(column)
    means.append(row)
curves = pd.DataFrame(means or {"n_classes": []})

figure, (left, right) = plots.panels(2, height=3.1)
for number, (K, own) in enumerate(curves.groupby("n_classes")):
    style = {"color": plots.COLORS[number % len(plots.COLORS)], "markersize": 3}
    plots.curves(left, own, "stable_rank", "accuracy", label=f"head, K = {K}", **style)
    plots.curves(right, own, "stable_rank", "retained", label=f"head, K = {K}", **style)
    style["linestyle"] = "--"
    plots.curves(right, own, "stable_rank", "whole_model", label=f"model, K = {K}", **style)
    left.legend(loc="lower right")
    right.legend(loc="lower right", ncols=2, columnspacing=1)
left.set(xlabel="stable rank", ylabel="accuracy on the first pattern", ylim=(0, 1.02))
right.set(xlabel="stable rank", ylabel="retained share", ylim=(0, 1.02))
chapter.figure(
    figure,
    "robustness",
    caption="The positive head's accuracy and retained share, with 95% bands over seeds. The dashed "
    "curves show the whole transformer, for comparison only.",
    alt="A head's accuracy and its retained share, each against stable rank.",
    data=curves,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def rise_in(table, column):
    by_seed = table.groupby([*SEED, "stable_rank"])[column].mean().groupby(SEED)
    rise = by_seed.last() - by_seed.first()
    return over_seeds(rise.reset_index(), column)


def improves(table):
    checks = {}
    for K, rise in rise_in(table, "accuracy").items():
        checks[f"K = {K}, accuracy"] = at_least(rise, 0.05, "the rise in accuracy")
    for K, rise in rise_in(table, "retained").items():
        checks[f"K = {K}, robustness"] = at_least(rise, 0, "the rise in the retained share")
    return checks


for K, in_accuracy in rise_in(real, "accuracy").items():
    in_share = rise_in(real, "retained")[K]
    chapter.say(
        f"For $K = {K}$, from the lowest stable rank to the highest, the head's accuracy changes by "
        f"{in_accuracy.value:+.2f}, and its retained share by {in_share.value:+.2f}."
    )
chapter.claim(
    "softmax-robustness",
    "Appendix J.1.2, robustness",
    "A softmax head whose $W$ has a positive diagonal gains accuracy with stable rank, and keeps more of it under imbalance.",
    check=improves(real) or None,
    evidence=f"The test covers the {plural(len(positive), 'run')} with such a head.",
    control=("a wrong head", improves(wrong)),
)

# %% [markdown]
# ## Exercises
#
# **Exercise 1.** Balanced training prompts never teach a model to correct for uneven counts. The recorded
# experiment `training_mix` also trains on random counts. Does that cure the bias toward large classes?

# %% tags=["solution"] jupyter={"source_hidden": true}
mixes = load_results("training_mix").table.query("pattern == 5")
by_mix = mixes.pivot_table("accuracy", "seed", "mix")
cure = Estimate.mean(by_mix.counts - by_mix.balanced)
chapter.solution(
    f"""
    Only in part. With $K = 10$, one layer and pattern 5, balanced training gives an accuracy of
    {by_mix.balanced.mean():.2f}. Training on random counts adds {cure:.2f} (95% interval,
    {len(by_mix)} seeds). The nearest mean gets {mixes.nearest_mean_accuracy.mean():.2f}.
    """
)

# %% [markdown]
# **Exercise 2.** What decides whether a head is positive or negative: the task, or the initial weights? The
# recorded experiment `initialisation` trains short runs in pairs. The two start from the same weights,
# except that one has the attention's output matrix negated.

# %% tags=["solution"] jupyter={"source_hidden": true}
starts = load_results("initialisation").table.query("depth == 1")
signs = starts.pivot_table("trace_ratio", [*SEED, "head"], "start")
flips = (signs.usual * signs.negated < 0).groupby(SEED)
chapter.solution(
    f"""
    Not the task. Both runs of a pair have an ordinary start, since a random matrix is as likely as its
    negative. If the task decided a head's sign, both would end with the same sign. But the share of heads
    that change sign is
    {Estimate.share(flips.sum(), flips.size()):.2f} (95% interval, {len(flips)} pairs of runs). So the
    paper's run may also owe its signs to its initial weights.
    """
)

# %% [markdown]
# **Exercise 3.** Perhaps the deep models do follow the kernel rule, and we only read the wrong $\beta$. Try
# other values on the deepest model, with overlaps and with distances.

# %% tags=["solution"] jupyter={"source_hidden": true}
answer = "No run on this page has kept its weights."
if runs.kept:
    deep = runs.kept[-1]
    probes = draw(deep.unit, min(deep.unit.stable_ranks), n_tasks, query_class=None)
    given = runs.model(deep)(probes).argmax(dim=1)
    is_wrong = given != probes.query_label

    repeats = []
    for beta in (-0.3, -0.1, -0.03, 0.01, 0.03, 0.1, 0.3, 1, 3):
        for by_distance in (False, True):
            guessed = icl.kernel_rule(probes, beta, by_distance=by_distance).argmax(dim=1)
            repeats.append(Estimate.mean((guessed == given)[is_wrong]))
    most = max(repeats, key=lambda share: share.value)
    answer = (
        f"For $K = {deep.unit.n_classes}$ and {plural(deep.unit.depth, 'layer')}, the best of "
        f"{len(repeats)} kernel rules repeats a share {most:.2f} of the mistakes (95% interval, "
        f"{n_tasks:,} tasks). A rule needs a share of 0.75 to explain the model."
    )
chapter.solution(answer)
