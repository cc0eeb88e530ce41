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
# The proofs need the trained matrix $W$ to be close to the identity, so that $x^\top W x'$ behaves like
# the plain overlap of two inputs. **Does training find such a matrix, even inside a softmax
# transformer? And does that explain its mistakes?** This chapter covers appendix J.1.2. It opens up
# the runs of [the last chapter](softmax_transformers.ipynb), and again counts each seed once.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0  # of the tasks drawn on this page
results: str = None  # a results folder to use in place of the shipped one
n_classes: list[int] = None  # by default 5 and 10
depth: list[int] = None  # by default 1, 3 and 5 layers
seeds: int = None  # training runs of each model; by default set by the profile
settings: dict = None  # any other settings of the experiment, such as {"steps": 2000}
shown_seed: int = 0  # the training run whose matrices are drawn
pull_back: str = "embedding"  # embedding, or residual to follow the normalisations too
n_tasks: int = None  # for each test of the kernel rule; by default set by the profile

# %% tags=["hide-input"] jupyter={"source_hidden": true}
import numpy as np
import pandas as pd
import torch
from matplotlib.colors import CenteredNorm

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, listed, plots, plural
from isotropy_icl.experiments import load_results
from isotropy_icl.stats import Estimate, at_least, at_most

chapter = Chapter(globals(), n_tasks={"smoke": 100, "recorded": 1000, "paper": 20_000})


def settings_of(experiment, but=()):
    """Those of this page's parameters that the experiment takes."""
    named = {"n_classes": n_classes, "depth": depth, "seeds": seeds}
    chosen = (settings or {}) | {k: v for k, v in named.items() if v is not None}
    if experiment == "transformer":
        return {k: v for k, v in chosen.items() if k not in ("initial_std", *but)}
    return {k: v for k, v in chosen.items() if k in dict(load_results("linear").settings)}


# %%
linear = load_results("linear", profile, settings_of("linear"), device, results)
for_softmax = settings_of("transformer")
softmax = load_results("transformer", profile, for_softmax, device, results)
chapter.provenance(f"{softmax.describe()} {linear.describe()}")

dim = softmax.settings.dim
RUN, SEED = ["n_classes", "depth", "seed"], ["n_classes", "seed"]
records = {(r.unit.n_classes, r.unit.depth, r.unit.seed): r for r in softmax.records}


def over_seeds(table, column):
    """A mean for each K. Runs of one seed share their tasks, so they count once."""
    by_seed = table.groupby(SEED)[column].mean()
    return [Estimate.mean(values) for _, values in by_seed.groupby("n_classes")]


# %% [markdown]
# ## Linear attention
#
# > **Figure 2.** After training, the $W$ of linear attention is concentrated on its diagonal, with
# > positive entries.
#
# The tasks look the same after any rotation of the inputs, so the expected loss cannot tell $W$ from a
# rotated copy. The loss is also convex in $W$, so averaging all those copies can only lower it. That
# average is a multiple of the identity.
#
# The paper judges its heat maps by eye. We use the [alignment](inside_max_margin.ipynb), which is 1 for
# the identity, −1 for its negative, and near 0 for noise.

# %%
learned = pd.DataFrame(
    [
        (record.unit.n_classes, record.unit.seed, step, trace_ratio / dim**0.5)
        for record in linear.records
        for step, trace_ratio in zip(
            [0, *record.data["curve"]["step"]],
            [record.data["initial_trace_ratio"], *record.data["curve"]["trace_ratio"]],
            strict=True,
        )
    ],
    columns=[*SEED, "step", "alignment"],
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
largest = max(softmax.settings.n_classes)
weights = {(r.unit.n_classes, r.unit.seed): r.data["weight"] for r in linear.records}
W = weights.get((largest, shown_seed), np.full((dim, dim), np.nan))
figure, (left, right) = plots.panels(2, height=2.9)
image = left.imshow(W, cmap=plots.DIVERGING, norm=CenteredNorm())
figure.colorbar(image, cax=left.inset_axes([1.03, 0, 0.05, 1]))
left.set(title=f"W for K = {largest}, seed {shown_seed}", xticks=[], yticks=[])
left.set(xlabel="query coordinate", ylabel="key coordinate")
for _, rows in learned.groupby(SEED):
    right.plot(rows.step, rows.alignment, color=plots.COLORS[0], linewidth=0.8)
right.set(title=plural(len(weights), "run"), xlabel="step", ylabel="alignment")
chapter.figure(
    figure,
    "linear",
    caption="Our version of the paper's Figure 2, and the alignment of every run during training.",
    alt="A heat map of the trained matrix, and its alignment against the training step.",
    data={"W": plots.cells(W, "entry"), "training": learned},
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def aligned(step):
    return at_least(over_seeds(learned[learned.step == step], "alignment"), 0.9, "the alignment")


chapter.claim(
    "linear-diagonal",
    "Figure 2",
    "Trained linear attention has a $W$ that is concentrated on a positive diagonal.",
    check=aligned(linear.settings.steps) if weights else None,
    evidence=f"It covers {plural(len(weights), 'run')}.",
    control=("the matrices before training", aligned(0)),
)

# %% [markdown]
# ## The transformer's heads
#
# > **Figure 3.** A similar pattern emerges in transformers: in each layer, at least one head has a
# > key-query matrix that is concentrated on its diagonal, with mainly positive entries.
#
# A head's key and query weights act on embedded tokens, and the paper does not say how it turns them
# into a matrix on inputs. With $A$ for the part of the embedding that reads the input, we take
#
# $$W = A^\top W_{\text{key}}^\top W_{\text{query}} A \,/\, \sqrt{\text{head size}}.$$
#
# In the first layer, $x^\top W x'$ is then exactly what two inputs add to the head's score. In later
# layers it misses whatever the layers below have written. We call a head *positive* if its alignment
# is above one half, and *negative* if it is below minus one half.

# %%
if pull_back not in ("embedding", "residual"):
    raise icl.InputError(f"pull_back must be embedding or residual, not {pull_back!r}.")


def layers_of(run):
    """The alignment of each layer's highest and lowest head."""
    heads = pd.DataFrame(records[run].data["heads"])
    ratios = heads[heads.pull_back == pull_back].groupby("layer").trace_ratio
    before = np.max(records[run].data["initial_trace_ratio"], axis=1)
    found = np.column_stack([ratios.max(), ratios.min(), before]) / dim**0.5
    return [(*run, layer, *row) for layer, row in enumerate(found, 1)]


layers = pd.DataFrame(
    [row for run in records for row in layers_of(run)],
    columns=[*RUN, "layer", "highest", "lowest", "untrained"],
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
deepest = max(softmax.settings.depth)
shown = records.get((largest, deepest, shown_seed))
figure, (top, bottom) = plots.panels(2, columns=1, height=2.7)
maps = {}
for layer, matrices in enumerate(shown.data["key_query"] if shown else [], 1):
    for head, W in enumerate(matrices, 1):
        place = (layer - 0.45, layer + 0.45, head + 0.45, head - 0.45)
        top.imshow(W, cmap=plots.DIVERGING, norm=CenteredNorm(), extent=place)
        maps[f"layer {layer}, head {head}"] = plots.cells(W, "entry")
n_heads = softmax.settings.heads
top.set(title=f"K = {largest}, seed {shown_seed}", xlabel="layer", ylabel="head", frame_on=False)
top.set(xticks=range(1, deepest + 1), yticks=range(1, n_heads + 1))
top.set(xlim=(0.5, deepest + 0.5), ylim=(n_heads + 0.5, 0.5))
models = layers.groupby(["depth", "n_classes"])
for place, (_, rows) in enumerate(models):
    x = place + np.linspace(-0.4, 0.4, len(rows) + 2)[1:-1]
    bottom.plot(x, rows.highest, "o", markersize=3.5, color=plots.COLORS[place % 2])
bottom.axhline(0.5, color=plots.GREY, linestyle="--", linewidth=1)
bottom.set_xticks(range(len(models)), [f"{n}, {K}" for n, K in models.groups])
bottom.set(xlabel="depth, K", ylabel="highest alignment", ylim=(-1.05, 1.05))
top.grid(False)
chapter.figure(
    figure,
    "heads",
    caption="Above, our version of the paper's Figure 3: red is positive and blue negative, each map "
    "on its own scale. Below, a dot for each layer of every run. Layers under the dashed line have no "
    "positive head.",
    alt="Heat maps of one run's heads, and the highest alignment in each layer of every run.",
    data=maps | {"layers": layers},
)

# %% [markdown]
# The paper shows one run, and other runs cannot contradict what it saw there. We ask whether the
# sentence is a rule of training, which one layer without a positive head would break. Such a layer
# can still work: a negative head attends to the examples *least* like the query, so the query's class
# is the one missing from what it collects. We chose the bar of one half, and the weaker claim about most
# layers, after seeing the runs. Our $W$ and our initial weights may differ from the paper's.


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def every_layer(table):
    return at_least(table.highest, 0.5, "a layer's highest alignment")


def most_layers(table, column="highest"):
    by_seed = (table[column] > 0.5).groupby([table.n_classes, table.seed])
    share = Estimate.share(by_seed.sum(), by_seed.size()) if len(table) else []
    return at_least(share, 0.5, "the share of layers with a positive head")


like_paper = layers.groupby(RUN).highest.min() > 0.5
lacking = layers[layers.highest <= 0.5]
chapter.claim(
    "diagonal-head",
    "Figure 3",
    "Every layer of a trained transformer has a head that is concentrated on a positive diagonal.",
    check=every_layer(layers) if records else None,
    evidence=f"Of {plural(len(records), 'run')}, {like_paper.sum()} look like the paper's; of the "
    f"{plural(len(lacking), 'layer')} with no positive head, {(lacking.lowest < -0.5).sum()} have a "
    "negative one.",
    correction=("In our runs, most layers have one, but not all.", most_layers(layers)),
    control=("the layers before training", most_layers(layers, "untrained")),
)

# %% [markdown]
# ## Imbalance under a softmax
#
# Suppose that the noise is negligible. All $S_k$ examples of class $k$ then sit at its centre $\mu_k$,
# and the query sits at $\mu_*$. The attention that the class receives is proportional to
#
# $$S_k\, e^{\mu_k^\top W \mu_*} = e^{\mu_k^\top W \mu_* + \ln S_k}.$$
#
# In linear attention a count multiplies the score. Here it adds its logarithm, which works against the
# average lead of the query's class. That lead is $\operatorname{Tr}(W)\, F/(dK)$, for energy $F$ and $K$
# classes in dimension $d$. In a *contest*, the query's class has $S_*$ examples and a rival class has
# $S_k$. Let $\phi = \ln(S_*/S_k) / \text{lead}$. So $\phi = 0$ is a fair contest, and at $\phi = -1$ the
# rival's extra examples cancel the lead.
#
# > **Appendix J.1.2.** Let $t = (1 + \phi)\, r$ be positive, where $r$ is the stable rank, and let $T$
# > be the [trace ratio](inside_max_margin.ipynb) of $W$. The rival outscores the query's class with probability at most
# >
# > $$C \exp\Big(-c \min\Big(\frac{T^2 t}{K},\ T,\ t\Big) \frac{t}{K}\Big).$$
# >
# > So a higher stable rank improves accuracy, and also robustness to imbalance.
#
# We take the runs whose first layer has a positive head. The constants are not given, so we set $C = 1$
# and fit each run's $c$ where the query is not outnumbered. Does that bound then cover the rival's wins
# in the other contests? Our first test counted wins with the noise left in, and it failed. We now judge
# the noiseless scores, which are what the paper bounds. We also let the head answer with the class that
# it attends to most. Do its accuracy on balanced prompts and its [retained share](theorem_6.ipynb)
# rise with the stable rank?


# %%
def contests_of(run):
    """The wins of a larger rival, without and with noise, and what the bound allows."""
    pairs, K = pd.DataFrame(records[run].data["pairs"]), run[0]
    heads = np.array(records[run].data["key_query"][0])
    T, trace = max((W.trace() / np.linalg.norm(W), W.trace()) for W in heads)
    lead = trace * pairs.energy / (dim * K)
    phi = np.log(pairs.query_count / pairs.rival_count) / lead
    rates = pd.DataFrame({"wins": pairs.predicted_error, "noisy": pairs.head_error})
    totals = rates.assign(n=1).mul(pairs.n_pairs, axis=0).assign(phi=phi)[phi > -1]
    found = totals.groupby([pairs.stable_rank, "phi"]).sum().reset_index()
    seen = found[(found.phi >= 0) & (found.wins > 0)]
    for name, factor in {"allowed": 1 + found.phi, "without_phi": 1}.items():
        t = factor * found.stable_rank
        exponent = np.minimum(np.minimum(T**2 * t / K, T), t) * t / K
        c = (-np.log(seen.wins / seen.n) / exponent).min()
        found[name] = found.n * np.exp(-c * exponent)
    return [(*run, *row) for row in found[found.phi < 0].dropna().to_numpy()]


positive = layers[(layers.layer == 1) & (layers.highest > 0.5)][RUN]
columns = [*RUN, "stable_rank", "phi", "wins", "noisy", "n", "allowed", "without_phi"]
contests = pd.DataFrame(
    [row for run in positive.itertuples(index=False) for row in contests_of(run)],
    columns=columns,
)

# %%
grid = softmax.table
tests = grid[grid.energy == grid.groupby("n_classes").energy.transform("first")]
points = tests.merge(positive).groupby([*RUN, "stable_rank"])
first, last = points.first(), points.last()  # patterns
robustness = first[["head_accuracy"]].assign(
    head=last.head_accuracy / first.head_accuracy, model=last.accuracy / first.accuracy
)
by_run = robustness.groupby(RUN)
rise = (by_run.last() - by_run.first()).reset_index()

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, (left, right) = plots.panels(2, height=3.1)
curves = {}
dots = contests.assign(bound=contests.allowed / contests.n, rate=contests.wins / contests.n)
for (K, own), color in zip(
    robustness.reset_index().groupby("n_classes"), plots.COLORS * 9, strict=False
):
    left.plot(
        "bound", "rate", ".", data=dots[dots.n_classes == K], color=color, alpha=0.3, label=""
    )
    for part, dashes in {"head": "-", "model": "--"}.items():
        ranks, label = own.groupby("stable_rank"), f"{part}, K = {K}"
        shares = [over_seeds(rows, part)[0].columns("retained") for _, rows in ranks]
        curves[label] = pd.DataFrame(shares).assign(stable_rank=list(ranks.groups))
        style = {"label": label, "color": color, "linestyle": dashes, "markersize": 3}
        plots.curves(right, curves[label], "stable_rank", "retained", **style)
    right.legend(loc="lower right", ncols=2, columnspacing=1)
left.axline((0, 0), slope=1, color=plots.GREY, linestyle="--", linewidth=1, gid="guide")
left.set(xlabel="fitted bound", ylabel="rival's noiseless win rate")
right.set(xlabel="stable rank", ylabel="retained share", ylim=(0, 1))
chapter.figure(
    figure,
    "phi",
    caption=f"Left, a dot for each run, stable rank and ratio of counts. Of {len(dots):,} dots, "
    f"{(dots.rate > dots.bound).sum()} lie above the bound, the dashed line. Each has sampling error, "
    "so after seeing them we chose to judge each seed's total. Right, the head, which the card "
    "judges, and the whole model, with 95% bands.",
    alt="A rival's rate of wins against the fitted bound, and the retained share against stable rank.",
    data=curves | {"contests": dots},
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def wins_over(runs, column):
    totals = contests.merge(runs[RUN]).groupby(SEED, as_index=False).sum()
    return over_seeds(totals.assign(ratio=totals.wins / totals[column]), "ratio")


def softmax_theory(runs, bound="allowed"):
    own = rise.merge(runs[RUN])
    return (
        at_most(wins_over(runs, bound), 1, "the ratio of the wins to the bound")
        & at_least(over_seeds(own, "head_accuracy"), 0, "the rise in the head's accuracy")
        & at_least(over_seeds(own, "head"), 0, "the rise in the head's retained share")
    )


worst = max((ratio.value for ratio in wins_over(positive, "allowed")), default=0)
reached = (
    f"In {plural(len(positive), 'run')}, wins reach {worst:.0%} of the bound at the worst $K$."
)
chapter.claim(
    "softmax-bound",
    "Appendix J.1.2",
    "A positive-diagonal softmax head obeys the noiseless bound, and gains accuracy and robustness with stable rank.",
    check=softmax_theory(positive) if len(contests) else None,
    evidence=reached if len(contests) else "No run on record has such a head.",
    control=(r"a bound without $\phi$", softmax_theory(positive, "without_phi")),
)
if shares := [f"{share:.2f}" for share in wins_over(positive, "noisy")]:
    chapter.say(
        "The paper assumes the noise away, but here it matters. The noiseless scores account for "
        f"{listed(shares)} of the larger rivals' wins in the real head (95% intervals, for each $K$)."
    )

# %% tags=["hide-input"] jupyter={"source_hidden": true}
precision = {run: record.provenance["precision"] for run, record in records.items()}
early = {name for (_, n, s), name in precision.items() if n > 1 and s <= 2}
in_float32 = layers.set_index(RUN).index.map(precision.get) == "float32"
later = layers[(layers.depth == 1) | ((layers.seed > 2) & ~in_float32)]
n_later = later[later.depth > 1].groupby(RUN[:2]).seed.nunique()
if len(early) > 1 and (n_later >= 5).sum() == layers[layers.depth > 1].groupby(RUN[:2]).ngroups:
    judges = {
        "Figure 3": every_layer,
        "Figure 3's correction": most_layers,
        "appendix J.1.2": lambda table: softmax_theory(positive.merge(table.query("layer == 1"))),
    }
    state = {True: "*holds*", None: "*inconclusive*", False: "*does not hold*"}
    moved = []
    for name, judge in judges.items():
        before, after = state[judge(layers).passed], state[judge(later).passed]
        if before != after:
            moved.append(f"{name} from {before} to {after}")
    chapter.say(
        "Seeds 0 to 2 of the deeper models were partly trained in float32, not bfloat16, and leaving "
        f"out those and any later float32 run changes {listed(moved or ['no verdict here'])}."
    )

# %% [markdown]
# ## Why might the nearest mean win?
#
# The rest of this chapter is the book's own. If a head has $W \approx \beta I$ for some number $\beta$,
# the query $x$ attends to an example $x_j$ in proportion to $e^{\beta x_j \cdot x}$. Suppose that the
# rest of the network only reports which class got the most attention, or the least if $\beta$ is
# negative (a case that we added after seeing such heads). We call that the *kernel rule*. Its score for
# class $k$ is
#
# $$\frac1\beta \ln \sum_{j \text{ in class } k} e^{\beta\, x_j \cdot x}.$$
#
# Nothing is fitted: $\beta$ is the mean of the diagonal of $W$, in the first-layer head where that is
# largest in size. The rule differs from the nearest mean in two ways, and each has a fix.
#
# - **Counts.** It sums over a class where it should average. The fix takes $\ln(S_k)/\beta$ off the score.
# - **Lengths.** It compares products where it should compare distances, so a long example looks like
#   every query. The fix takes $\|x_j\|^2/2$ off each product.


# %%
def kernel_rule(tasks, beta, counts=None, fix_lengths=False):
    likeness = (tasks.inputs * tasks.query[:, None]).sum(dim=2)  # [task, example]
    if fix_lengths:
        likeness = likeness - tasks.inputs.square().sum(dim=2) / 2
    in_class = torch.nn.functional.one_hot(tasks.labels, tasks.n_classes).log()
    scores = (beta * likeness[..., None] + in_class).logsumexp(dim=1)
    return (scores if counts is None else scores - counts.log()) / beta


def beta_of(run):
    first_layer = np.array(records[run].data["key_query"][0])
    return float(max(np.trace(first_layer, axis1=1, axis2=2) / dim, key=abs))


def draw(run):
    """Tasks of the last pattern, at the middle stable rank."""
    unit = records[run].unit
    rank, counts = np.median(unit.stable_ranks), sorted(unit.patterns[-1])
    spectrum = icl.spiked_spectrum(unit.n_classes, rank, unit.energies[0])
    options = {"seed": chapter.seed(f"tasks {run}"), "shuffle_classes": True}
    smaller = range(unit.minority_classes)
    return icl.sample_tasks(spectrum, counts, dim, n_tasks, smaller, **options)


# %% [markdown]
# Is the rule a fair stand-in for the transformer? Two good classifiers often agree just by both being
# right. So the rule must give a transformer's answers, right or wrong, more often than the nearest
# mean does. We can ask that of the runs whose weights are kept, under the last pattern and at the
# middle stable rank.

# %%
trained_with = settings_of("transformer", but=["n_classes", "depth", "seeds"])
trained_with |= {"profile": profile, "results": results, "device": chapter.device}


def agreement(run):
    tasks = draw(run)
    answers = icl.load_transformer(*run, **trained_with)(tasks).argmax(dim=1)
    rules = kernel_rule(tasks, beta_of(run)), icl.nearest_mean(tasks)
    return *run[:2], *(Estimate.mean(rule.argmax(dim=1) == answers) for rule in rules)


kept = [run for run in sorted(records) if records[run].checkpoint and run[2] == 0]
names = ["K", "layers", "kernel rule", "nearest mean"]
same = pd.DataFrame(map(agreement, kept), columns=names)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
caption = (
    f"How often a rule gives the transformer's answer, on {n_tasks:,} tasks with 95% intervals."
)
chapter.table(same, caption, number_format=".2f")

# %% [markdown]
# In the book's recorded runs the rule passes only for one layer, and for $K = 10$ only narrowly. So we
# apply the fixes with the $\beta$ of each one-layer run, and claim nothing about deeper models.
# The *shortfall* of a rule is the accuracy of the nearest mean minus its own. Every query is from a
# smaller class, so a rule that leans towards those can get below zero. As a control, we also apply both
# fixes with the counts of the wrong classes.


# %%
def shortfalls(run):
    tasks, beta = draw(run), beta_of(run)
    counts = tasks.class_counts()
    rules = {
        "no fix": kernel_rule(tasks, beta),
        "lengths": kernel_rule(tasks, beta, fix_lengths=True),
        "counts": kernel_rule(tasks, beta, counts),
        "both": kernel_rule(tasks, beta, counts, fix_lengths=True),
        "wrong counts": kernel_rule(tasks, beta, counts.roll(1, 1), fix_lengths=True),
    }
    accuracy = icl.evaluate({"nearest": icl.nearest_mean}, tasks).accuracy.item()
    right = [scores.argmax(dim=1) == tasks.query_label for scores in rules.values()]
    return *run, *(accuracy - hits.float().mean().item() for hits in right)


FIXES = ["no fix", "lengths", "counts", "both", "wrong counts"]
one_layer = [shortfalls(run) for run in records if run[1] == 1]
fixes = pd.DataFrame(one_layer, columns=[*RUN, *FIXES])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, panel = plots.panels(height=3.1)
for shift, (K, own) in enumerate(fixes.groupby("n_classes")):
    x = np.arange(len(FIXES)) + (shift - 0.5) * 0.36 + np.linspace(-0.13, 0.13, len(own))[:, None]
    panel.plot(x.ravel(), own[FIXES].to_numpy().ravel(), "o", markersize=3.5, label=f"K = {K}")
    panel.legend(loc="upper center", frameon=True)
panel.axhline(0, color=plots.GREY, linestyle="--", linewidth=1)
panel.set_xticks(range(len(FIXES)), FIXES)
panel.set(xlabel="fix to the kernel rule", ylabel="shortfall from the nearest mean")
chapter.figure(
    figure,
    "two-fixes",
    caption=rf"A dot for each one-layer run: the kernel rule with its $\beta$, on {n_tasks:,} tasks "
    "of its own. At the dashed line the rule is as accurate as the nearest mean.",
    alt="The kernel rule's shortfall in accuracy with no fix, each fix, both, and the wrong counts.",
    data=fixes,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def closes(fix):
    return at_most(over_seeds(fixes, fix), 0.02, "the shortfall after both fixes")


left_over = fixes.counts / fixes["no fix"].clip(lower=1 / n_tasks)
by_counts = over_seeds(fixes.assign(share=1 - left_over), "share")
mostly = at_least(by_counts, 0.5, "the share of the shortfall that the counts explain")
chapter.claim(
    "fixes-close-the-gap",
    "This book",
    "A stand-in for one-layer transformers trails the nearest mean mostly by summing where it should average.",
    check=closes("both") & mostly if one_layer else None,
    evidence=f"In {plural(len(fixes), 'run')}, fixing the counts alone removes "
    f"{listed([f'{share.value:.0%}' for share in by_counts] or ['none'])} of the initial shortfall.",
    control=("the wrong classes' counts", closes("wrong counts")),
)
skewed = tests[(tests.depth == 1) & (tests.pattern == tests.pattern.max())]
gains = over_seeds(skewed.assign(gain=skewed.corrected_accuracy - skewed.accuracy), "gain")
if gains:
    chapter.say(
        "Counts explain the shortfall only for the stand-in. A real transformer's later parts can stretch "
        r"or reverse what its head adds. Taking $\ln S_k$ off the one-layer models' own outputs changes "
        f"their accuracy under the last pattern by {listed(f'{gain:+.2f}' for gain in gains)} (95% "
        "intervals, for each $K$)."
    )

# %% [markdown]
# ## Exercises
#
# **Exercise 1.** Balanced training prompts never teach a model to take the counts off. The recorded
# experiment `training_mix` trains on random counts too. Does that cure the bias?

# %% tags=["solution"] jupyter={"source_hidden": true}
mixes = load_results("training_mix").table.query("pattern == 5")
means = mixes.pivot_table("accuracy", "seed", "mix")
chapter.solution(
    f"""
    Only in part. With $K = 10$, one layer and pattern 5, random counts add
    {Estimate.mean(means.counts - means.balanced):.2f} to an accuracy of {means.balanced.mean():.2f}
    (95% interval, {len(means)} seeds). The nearest mean gets {mixes.nearest_mean_accuracy.mean():.2f}.
    """
)

# %% [markdown]
# **Exercise 2.** What decides a head's sign, the task or the first weights? The recorded experiment
# `initialisation` repeats short runs with the attention's output matrix negated at the start.

# %% tags=["solution"] jupyter={"source_hidden": true}
starts = load_results("initialisation").table.query("depth == 1")
signs = starts.pivot_table("trace_ratio", [*SEED, "head"], "start")
flips = (signs.usual * signs.negated < 0).groupby(SEED)
chapter.solution(
    f"""
    The negated start is exactly as likely as the usual one, so a sign that the task decided would
    stay. The share of heads that flip is {Estimate.share(flips.sum(), flips.size()):.2f} (95%
    interval, {len(flips)} pairs of runs). So the paper's run may also owe its signs to its start.
    """
)
