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
# The proofs use one fact about the trained matrix $W$: its trace is large for its size, so that
# $x^\top W x'$ behaves like the plain overlap $x^\top x'$. **Does training really find such a matrix,
# even inside a softmax transformer? And does it explain the bias towards large classes?** This chapter
# covers appendix J.1.2. It opens up the models of the [last one](softmax_transformers.ipynb), which
# says how they were trained. As there, the seed is the unit of every verdict.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0  # of the random matrices drawn on this page
results: str = None  # a results folder to use in place of the shipped one
n_classes: list[int] = None  # by default 5 and 10
depth: list[int] = None  # by default 1, 3 and 5 layers
seeds: int = None  # training runs of each model; by default set by the profile
settings: dict = None  # any other settings of the experiment, such as {"steps": 2000}
shown_seed: int = 0  # the training run whose matrices are drawn
pull_back: str = "embedding"  # embedding or residual, for the trace ratios

# %%
import numpy as np
import pandas as pd
from matplotlib.colors import CenteredNorm

from isotropy_icl.chapter import Chapter, listed, plots, plural
from isotropy_icl.errors import unknown_name
from isotropy_icl.experiments.transformer.runs import (
    LINEAR,
    RUN,
    SEED,
    Runs,
    depth_name,
    over_seeds,
    trend,
)
from isotropy_icl.stats import Estimate, agrees, at_least, at_most, every, falls

chapter = Chapter(globals())
if pull_back not in ("embedding", "residual"):
    raise unknown_name("pull_back", pull_back, ["embedding", "residual"])
experiments = ["transformer", "linear"]
chosen = {"n_classes": n_classes, "depth": depth, "seeds": seeds}
runs = Runs.load(profile, device, results, settings, experiments, **chosen)
setup = runs.transformer.settings
chapter.provenance(runs.provenance())

# %% [markdown]
# ## A number for "looks diagonal"
#
# The paper judges its heat maps by eye. To count, we use the quantity that its proofs need, the
# *trace ratio* $\operatorname{Tr} W / \|W\|_F$. It is $\sqrt d$ for a positive multiple of the identity
# and $-\sqrt d$ for a negative one, and no matrix goes further. A matrix of independent noise scores
# about $\pm 1/\sqrt d$. We call a matrix *positive* if it gets at least halfway to the identity's
# $\sqrt d$, and *negative* if it gets halfway to $-\sqrt d$.


# %%
def trace_ratio(W):
    return np.trace(W, axis1=-2, axis2=-1) / np.linalg.norm(W, axis=(-2, -1))


dim = setup.dim
threshold = np.sqrt(dim) / 2
n_random = int(np.clip(4e6 / dim**2, 10, 10_000))
noise = abs(trace_ratio(chapter.random.normal(size=(n_random, dim, dim)))).max()

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.say(
    f"""
    For $d = {dim}$ that line is at {threshold:.2f}. By comparison, all of {n_random:,} Gaussian matrices
    lie within ±{noise:.2f}, which is the grey band in the figures below.
    """
)

# %% [markdown]
# ## Linear attention
#
# > **Figure 2.** After training, the $W$ of linear attention is concentrated on its diagonal, with
# > positive entries.
#
# There is a short reason to expect this. The tasks look the same after any rotation of the inputs, so
# the expected loss cannot tell $W$ from $R W R^\top$. It is also convex in $W$, so averaging over all
# rotations $R$ can only lower it. That average is a multiple of the identity.

# %%
matrices = runs.matrices()  # (K, depth, seed): [layer, head, dim, dim]
history = runs.trace_ratios()  # of every head during training
linear = history[history.depth == LINEAR]
learned = linear.groupby(RUN).trace_ratio.agg(before="first", after="last")
diagonals = [matrices[run][0, 0].diagonal() for run in learned.index]
learned = learned.assign(least_diagonal=[d.min() for d in diagonals]).reset_index()
learned.head()

# %% tags=["hide-input"] jupyter={"source_hidden": true}
K = max(runs.class_counts)
figure, (left, right) = plots.panels(2, height=3.0)
W = matrices.get((K, LINEAR, shown_seed), np.full((1, 1, dim, dim), np.nan))[0, 0]
image = left.imshow(W, cmap=plots.DIVERGING, norm=CenteredNorm())
figure.colorbar(image, cax=left.inset_axes([1.03, 0, 0.05, 1]))
left.set(title=f"W for K = {K}, seed {shown_seed}", xticks=[], yticks=[])
left.set(xlabel="query coordinate", ylabel="key coordinate")
right.set(title=runs.title(K, LINEAR), xlabel="step", ylabel="trace ratio")
right.axhspan(-noise, noise, color=plots.GREY, alpha=0.12, linewidth=0, label="random matrices")
right.axhline(dim**0.5, color=plots.GREY, linestyle=":", linewidth=1, label="identity")
for _, run in linear[linear.n_classes == K].groupby("seed"):
    right.plot(run.step, run.trace_ratio, color=plots.COLORS[0], linewidth=0.9)
right.legend(loc="center right")
chapter.figure(
    figure,
    "linear",
    caption="Our version of the paper's Figure 2: the trained $W$ of one run, blank if it is not on "
    "record, and the trace ratio of every run with the same $K$ during training.",
    alt="A heat map of the trained matrix, and its trace ratio against the training step.",
    data={"W": plots.cells(W, "entry"), "training": linear[linear.n_classes == K]},
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def seed_mean(table, column):
    return Estimate.read(over_seeds(table, column), column)


def claim(name, reference, statement, table, evidence, **checks):
    """`evidence` is called only if `table` has runs to judge."""
    if table.empty:
        checks, evidence = {"check": None}, lambda: "No run that could test it is on record."
    chapter.claim(name, reference, statement, evidence=evidence(), **checks)


claim(
    "linear-diagonal",
    "Figure 2",
    "Trained linear attention has a $W$ that is concentrated on a positive diagonal.",
    learned,
    lambda: (
        f"In {plural(len(learned), 'run')}, the smallest trace ratio is {learned.after.min():.3f} of "
        f"a possible {dim**0.5:.3f}, and the smallest diagonal entry is {learned.least_diagonal.min():.3f}."
    ),
    check=at_least(seed_mean(learned, "after"), threshold) & at_least(learned.least_diagonal, 0),
    control=("the matrices before training", at_least(seed_mean(learned, "before"), threshold)),
)

# %% [markdown]
# ## The transformer's heads
#
# > **Figure 3.** A similar pattern emerges in transformers: in each layer, at least one head has a
# > $W^{KQ}$ that is concentrated on its diagonal, with mainly positive entries.
#
# A head compares embedded tokens, not inputs, and the paper does not say how it gets back to input
# space. If $A$ is the part of the embedding that reads the input, we take
#
# $$W = A^\top (W^K)^\top W^Q A \,/\, \sqrt{\text{head size}}.$$
#
# In the first layer, $x^\top W x'$ is then exactly what the two inputs add to the head's score. In later
# layers it is only the part that reaches the head along the residual stream, and it misses whatever the
# layers below have written.

# %% tags=["hide-input"] jupyter={"source_hidden": true}
for layers in runs.depths:
    figure, _ = plots.panels(len(runs.class_counts), height=0.55 + layers * 2.9 / setup.heads)
    maps = {}
    for K, panel in zip(runs.class_counts, figure.axes, strict=True):
        for layer, row in enumerate(matrices.get((K, layers, shown_seed), []), 1):
            for head, W in enumerate(row, 1):
                place = (head - 0.45, head + 0.45, layer + 0.45, layer - 0.45)
                panel.imshow(W, cmap=plots.DIVERGING, norm=CenteredNorm(), extent=place)
                box = {"facecolor": "white", "edgecolor": "none", "pad": 1.5}
                panel.text(*place[1::2], f"{trace_ratio(W):+.1f}", ha="right", va="top", bbox=box)
                maps[f"K = {K}, layer {layer}, head {head}"] = plots.cells(W, "entry")
        panel.set(title=f"K = {K}, {depth_name(layers)}", xlabel="head", ylabel="layer")
        panel.set(xticks=range(1, setup.heads + 1), yticks=range(1, layers + 1))
        panel.set(xlim=(0.5, setup.heads + 0.5), ylim=(layers + 0.5, 0.5), frame_on=False)
        panel.grid(False)
    chapter.figure(
        figure,
        f"heads-depth-{layers}",
        caption=f"Our version of the paper's Figure 3: $W$ of every head of seed {shown_seed}, where it "
        "is on record, with its trace ratio in the corner. Red is positive and blue negative, each map "
        "on its own scale. Its rows are the key's coordinates, and its columns the query's.",
        alt="Heat maps of the key-query matrix of every layer and head.",
        data=maps or pd.DataFrame(columns=["entry"]),
    )

# %% [markdown]
# One run can mislead. How often does a run look like the paper's, with a positive head in every layer?


# %%
def like_figure_3(heads, bar=threshold):
    """For each run, whether every layer has a head above the bar."""
    highest = heads.groupby([*RUN, "layer"]).trace_ratio.max()
    return (highest > bar).groupby(RUN).all().rename("matches").reset_index()


def share_of(table, column):
    """The runs of one seed share their tasks, so they are not independent."""
    by_seed = table.groupby(SEED)[column]
    return Estimate.share(by_seed.sum(), by_seed.size())


all_heads = runs.table("heads")
heads = all_heads[all_heads.pull_back == pull_back]
outcomes = like_figure_3(heads)
untrained = like_figure_3(history[(history.depth != LINEAR) & (history.step == 0)])
outcomes.groupby(["n_classes", "depth"]).matches.agg(runs="size", like_figure_3="sum")

# %% tags=["hide-input"] jupyter={"source_hidden": true}
models = [(K, layers) for layers in runs.depths for K in runs.class_counts]
figure, _ = plots.panels(len(models), height=2.1)
for (K, layers), panel in zip(models, figure.axes, strict=True):
    own = heads[(heads.n_classes == K) & (heads.depth == layers)]
    panel.axhspan(-noise, noise, color=plots.GREY, alpha=0.12, linewidth=0)
    for level, dashes in zip((-2, -1, 1, 2), (":", "--", "--", ":"), strict=True):
        panel.axhline(level * threshold, color=plots.GREY, linestyle=dashes, linewidth=0.8)
    place = own.seed.rank(method="dense")
    for x, pair in own.groupby(own.layer + 0.7 * ((place - 0.5) / place.max() - 0.5)):
        panel.plot([x] * len(pair), pair.trace_ratio, "o-", color=plots.COLORS[0], linewidth=0.5)
    panel.set(title=runs.title(K, layers), xlabel="layer", ylabel="trace ratio")
    panel.set(xticks=range(1, layers + 1), xlim=(0.5, layers + 0.5))
    panel.grid(False)
chapter.figure(
    figure,
    "trace-ratios",
    caption="A dot for each head. Seeds run from left to right within a layer, and a line joins the heads "
    "of one seed. Positive heads lie above the upper dashed line. The dotted lines are $\\pm$ the identity.",
    alt="The trace ratio of each head, by layer and seed, against a band for random matrices.",
    data=heads,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
keys = [*RUN, "layer"]
extremes = heads.assign(size=heads.trace_ratio.abs()).groupby(keys)[["trace_ratio", "size"]].max()
is_first = extremes.index.get_level_values("layer") == 1
for name, part in {"first": extremes[is_first], "later": extremes[~is_first]}.items():
    claim(
        f"diagonal-head-{name}",
        f"Figure 3, {name} layers",
        f"In the {name} layers, at least one head is concentrated on a positive diagonal.",
        part,
        lambda part=part: f"{(part.trace_ratio > threshold).sum()} of {len(part)} layers have one.",
        check=at_least(part.trace_ratio, threshold),
        correction=("Its diagonal may be negative.", at_least(part["size"], threshold)),
    )

# %% [markdown]
# ### What sets a head's sign?
#
# How could a negative diagonal work? Such a head attends to the examples *least* like the query, and
# collects their labels. The query's class is then the one that is missing. Where the query's attention
# lands can be measured with no choice of pull-back, on new training tasks:

# %%
sign = np.sign(heads.trace_ratio) * (heads.trace_ratio.abs() > threshold)
kind = sign.map({1: "positive", 0: "neither", -1: "negative"}).rename("head")
place = (heads.layer == 1).map({True: "first", False: "later"})
looks = heads.groupby(["n_classes", place, kind]).own_class
looks = looks.agg(heads="size", least="min", mean="mean", most="max").reset_index()
chapter.table(looks, "The share of attention on the query's own class. Even is $1/K$.")

# %% [markdown]
# ## Imbalance under a softmax
#
# Suppose that a head scores with $W$ and that the noise is negligible. All $S_k$ examples of class $k$
# then sit at $\mu_k$, and the attention that the class receives is proportional to
#
# $$S_k \exp(\mu_k^\top W \mu_{k^*}) = \exp(\mu_k^\top W \mu_{k^*} + \log S_k).$$
#
# In linear attention a count *multiplies* the score. Here it *adds its logarithm*. On average the
# query's own class leads by $\operatorname{Tr}(W)\, F / (dK)$. So a rival's *gap*, its score minus that
# of the query's class, should average $\log(S_k/S_{k^*})$ minus that lead. Does it? We take each run's
# first-layer head of largest trace ratio. The argument assumes that it is positive.

# %%
first = all_heads[(all_heads.pull_back == "embedding") & (all_heads.layer == 1)]
best = first.sort_values("trace_ratio").drop_duplicates(RUN, keep="last")
pairs = runs.table("pairs").merge(best[[*RUN, "trace", "trace_ratio"]], on=RUN)
pairs["positive"] = pairs.trace_ratio > threshold
pairs["log_ratio"] = np.log(pairs.rival_count / pairs.query_count)
pairs["lead"] = pairs.trace * pairs.energy / (dim * pairs.n_classes)


def averaged(table, by, columns):
    """Means over contests with a rival: a row of `table` stands for n_pairs of them."""
    weighted = table[columns].mul(table.n_pairs, axis=0).join(table[[*by, "n_pairs"]])
    sums = weighted.groupby(by).sum()
    return sums[columns].div(sums.n_pairs, axis=0).join(sums.n_pairs).reset_index()


measures = ["head_gap", "model_gap", "lead"]
gaps = averaged(pairs, [*RUN, "positive", "log_ratio"], measures)
gaps["head_gap_plus_lead"] = gaps.head_gap + gaps.lead
slopes = pd.DataFrame(
    [
        (*key, *np.polyfit(run.log_ratio, run[["head_gap", "model_gap"]], 1)[0])
        for key, run in gaps.groupby([*RUN, "positive"])
        if len(run) > 1
    ],
    columns=[*RUN, "positive", "head_slope", "model_slope"],
).astype({"positive": bool})
slopes.head()

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, (left, right) = plots.panels(2, height=3.1)
dots = {"marker": "o", "linestyle": "", "markersize": 3.5, "alpha": 0.6}
left.plot("log_ratio", "head_gap_plus_lead", data=gaps[gaps.positive], label="", **dots)
left.axline((0, 0), slope=1, color=plots.GREY, ls="--", lw=1, label="the formula", gid="guide")
for label, rows in {"positive head": gaps.positive, "none": ~gaps.positive}.items():
    right.plot("log_ratio", "model_gap", data=gaps[rows], label=label, **dots)
left.set(title="a positive head's attention", ylabel="mean gap + lead")
right.set(title="the model's output", ylabel="mean gap in logits")
for panel in (left, right):
    panel.set(xlabel="log(rival's count ÷ query's count)")
    panel.legend(handletextpad=0.3, frameon=True)
chapter.figure(
    figure,
    "log-count",
    caption="A dot is one run and one ratio of counts, averaged over the test grid. The dashed line has "
    "no fitted parameter. The model's output comes after the other heads and layers: a rising cloud "
    "favours large classes, and a falling one small classes.",
    alt="The gap between a rival and the query's class against the logarithm of their ratio of counts.",
    data=gaps,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def spread(values):
    found = f"from {values.min():.2f} to {values.max():.2f} in {plural(len(values), 'run')}"
    return found if len(values) else "not measured in any run"


own = slopes[slopes.positive]
claim(
    "log-count",
    "Section J.1.2, attention",
    r"In a positive diagonal head, a class's count adds about $\log S_k$ to the logarithm of its attention.",
    own,
    lambda: (
        rf"The slope of the gap against $\log(S_k/S_{{k^*}})$ is {spread(own.head_slope)}. The "
        "formula, which ignores the noise, gives 1, and we allow 0.25 either way."
    ),
    check=agrees(seed_mean(own, "head_slope"), 1, within=0.25),
    control=(r"$\sqrt{S_k}$ for $S_k$", agrees(seed_mean(own, "head_slope"), 0.5, within=0.25)),
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
# The paper's argument is about a single layer, so deeper models get verdicts of their own.
families = {
    "one-layer": [n for n in runs.depths if n == 1],
    "deeper": [n for n in runs.depths if n > 1],
}
families = {family: depths for family, depths in families.items() if depths}
for family, depths in families.items():
    own = gaps[gaps.depth.isin(depths)]
    fits = [
        (run.positive.all(), at_least(Estimate.slope(run.log_ratio, run.model_gap), 0))
        for _, run in own.groupby(RUN)
    ]
    claim(
        f"majority-bias-{family}",
        f"Section J.1.2, {family} models' logits",
        f"In a {family} transformer, more examples of a class raise its logit.",
        own,
        lambda depths=depths: (
            f"The slope is {spread(slopes[slopes.depth.isin(depths)].model_slope)}."
        ),
        check=every(check for _, check in fits),
        correction=("It needs a positive head.", every(check for has, check in fits if has)),
    )

# %% [markdown]
# ### How often the rival wins
#
# A mean gap is not yet a mistake. The paper measures the counts against the lead:
#
# > **Section J.1.2.** Let $\phi = \log(S_{k^*}/S_k) \cdot dK / (\operatorname{Tr}(W)\, F)$, and
# > $t = (1 + \phi) \operatorname{sr}(\Lambda)$. If $\phi > -1$ and the noise is negligible, the chance
# > that class $k$ outscores $k^*$ is at most
# >
# > $$C \exp\Big(-c \min\Big(\frac{\rho^2 t}{K},\ \rho,\ t\Big) \frac{t}{K}\Big).$$
#
# Here $\rho$ is the trace ratio, which the paper bounds by $\sqrt d/\xi$. (It prints $dk$ for $dK$.) So
# $\phi = 0$ is a fair contest, and at $\phi = -1$ the rival's extra examples cancel the whole lead.
#
# The constants are not given. We set $C = 1$, and give each run the largest $c$ that covers its contests
# with $\phi \ge 0$. Does that bound then cover the contests that it has not seen, where the query is
# outnumbered? We try it on the noiseless scores that it is about, and on the real head. A failure
# would speak against these constants, and not against every choice of them.

# %%
pairs["phi"] = -pairs.log_ratio / pairs.lead
contests = averaged(
    pairs[pairs.positive & (pairs.phi > -1)],
    [*RUN, "trace_ratio", "stable_rank", "phi"],
    ["predicted_error", "head_error"],  # without the noise, and with it
)
contests["phi_bin"] = np.round(contests.phi / 0.25) * 0.25


def held_out(error, t):
    """Fit c where phi >= 0, and return the other contests with their bound."""
    rho, K = contests.trace_ratio, contests.n_classes
    exponent = np.minimum.reduce([rho**2 * t / K, rho, t]) * t / K
    seen = contests[error].where((contests.phi >= 0) & (contests[error] > 0))
    fits = contests.assign(error=contests[error], c=-np.log(seen) / exponent)
    fits["c"] = fits.groupby(RUN).c.transform("min")
    fits["bound"] = np.exp(-fits.c * exponent)
    return fits.assign(excess=fits.error - fits.bound)[fits.phi < 0].dropna()


t = (1 + contests.phi) * contests.stable_rank
bounds = {
    "noiseless": held_out("predicted_error", t),
    "noiseless, bound without φ": held_out("predicted_error", contests.stable_rank),
    "real head": held_out("head_error", t),
}

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, _ = plots.panels(len(bounds), columns=3, height=2.8, sharey=True)
for (title, rows), panel in zip(bounds.items(), figure.axes, strict=True):
    panel.axline((0, 0), slope=1, color=plots.GREY, linestyle="--", linewidth=1, gid="guide")
    for K in runs.class_counts:
        own = rows[rows.n_classes == K]
        panel.plot(own.bound, own.error, "o", markersize=2.5, alpha=0.5, label=f"K = {K}")
    panel.set(title=title, xlabel="fitted bound", ylabel="how often the rival wins")
figure.axes[0].legend(loc="upper left", markerscale=2)
chapter.figure(
    figure,
    "phi",
    caption="Contests in which the query is outnumbered. A dot is one run, stable rank and ratio of "
    "counts; the CSV has the number of contests behind it. Dots above the dashed line break the bound.",
    alt="The pairwise error against the fitted bound, with and without noise and the imbalance factor.",
    data=bounds,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
by_phi, by_rank = (contests.groupby(name).head_error.mean() for name in ("phi_bin", "stable_rank"))
claim(
    "phi",
    "Section J.1.2, the imbalance factor",
    r"For $\phi > -1$, a positive head prefers a rival less often as $\phi$ or the stable rank grows.",
    contests,
    lambda: (
        rf"The rival wins {by_phi.iloc[0]:.1%} of contests at the lowest $\phi$ and "
        f"{by_phi.iloc[-1]:.1%} at the highest; {by_rank.iloc[0]:.1%} at the lowest stable rank and "
        f"{by_rank.iloc[-1]:.1%} at the highest."
    ),
    check=trend(at_most, contests, "head_error", "phi_bin")
    & trend(at_most, contests, "head_error", "stable_rank"),
)

# %% [markdown]
# ## Does stable rank protect against imbalance?
#
# > **Section J.1.2.** Robustness to majority-label bias increases with stable rank.
#
# The paper names no measure here, and there are two natural ones. The *gap* is the accuracy under the
# first pattern minus that under the last. The *retained share* is the last over the first. A model
# that is often wrong on balanced prompts has little to lose, which keeps its gap small without making
# it robust. So we draw both, and judge by the gap.

# %%
grid = runs.table("grid")
tests = grid[grid.energy == grid.groupby("n_classes").energy.transform("first")]
accuracy = tests.sort_values("pattern").groupby([*RUN, "stable_rank"]).accuracy
costs = accuracy.agg(balanced="first", skewed="last").reset_index()
costs["gap"] = costs.balanced - costs.skewed
costs["retained"] = costs.skewed / costs.balanced.where(costs.balanced > 0)
costs.head()

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, _ = plots.panels(2 * len(runs.class_counts), len(runs.class_counts), height=2.6)
labels, means, panels = {"gap": "gap", "retained": "retained share"}, {}, iter(figure.axes)
for column, label in labels.items():
    for K, panel in zip(runs.class_counts, panels, strict=False):
        for layers, color in zip(
            [LINEAR, *runs.depths], [plots.GREY, *plots.COLORS * 9], strict=False
        ):
            own = costs[(costs.n_classes == K) & (costs.depth == layers)]
            mean = means[f"{label}, {runs.title(K, layers)}"] = over_seeds(
                own, column, "stable_rank"
            )
            plots.curves(panel, mean, "stable_rank", column, label=depth_name(layers), color=color)
        panel.set(title=f"K = {K}", xlabel="stable rank", ylabel=label)
figure.axes[0].legend(ncols=2, columnspacing=1)
chapter.figure(
    figure,
    "robustness",
    caption="Two measures of what the last pattern costs. Lines are means over seeds, and bands 95% "
    "intervals for them. Robustness that grows is a falling gap, or a rising retained share.",
    alt="The gap and the retained share against stable rank, for each model.",
    data=means,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def course(rows):
    curve = rows.groupby("stable_rank")[["retained", "gap"]].mean()
    (share, gap), (last_share, last_gap) = curve.iloc[0], curve.iloc[-1]
    return (
        f"For $K = {rows.n_classes.iloc[0]}$, the retained share goes from {share:.2f} to "
        f"{last_share:.2f}. The gap goes from {gap:.2f} to {last_gap:.2f}, and peaks at "
        f"{curve.gap.max():.2f}."
    )


for family, depths in families.items():
    own, lost = costs[costs.depth.isin(depths)], []
    for _, rows in own.groupby(["n_classes", "depth"]):
        n, mean = rows.seed.nunique() * setup.test_tasks, rows.groupby("stable_rank").mean()
        lost.append(
            Estimate.frequency(mean.balanced * n, n) - Estimate.frequency(mean.skewed * n, n)
        )
    claim(
        f"robustness-{family}",
        f"Section J.1.2, {family} models' robustness",
        f"The accuracy that a {family} transformer loses to imbalance shrinks as the stable rank grows.",
        own,
        lambda own=own: " ".join(course(rows) for _, rows in own.groupby("n_classes")),
        check=every(map(falls, lost)),
        correction=(
            "It shrinks over the upper half.",
            every(falls(c[len(c.value) // 2 :]) for c in lost),
        ),
    )

# %% [markdown]
# ## Exercises
#
# **Exercise 1.** Do the runs with no positive first-layer head lose more to imbalance than the others,
# or less?

# %% tags=["solution"] jupyter={"source_hidden": true}
joined = costs.merge(slopes, on=RUN).groupby(["n_classes", "positive"]).retained.mean()
shares = [
    f"for $K = {K}$ {'with' if has else 'without'} one, {x:.2f}" for (K, has), x in joined.items()
]
chapter.solution(
    "A negative head looks for the class that is missing from what it collects, so it can favour small "
    f"classes. The mean retained shares are: {'; '.join(shares) or 'not on record'}."
)

# %% [markdown]
# **Exercise 2.** The pull-back `"residual"` also follows the normalisations between layers. Does it
# change how many runs look like Figure 3?

# %% tags=["solution"] jupyter={"source_hidden": true}
counts = [
    f"{like_figure_3(all_heads[all_heads.pull_back == name]).matches.sum()} with `{name}`"
    for name in ("embedding", "residual")
]
chapter.solution(f"Of {plural(len(outcomes), 'run')}, the number is {listed(counts)}.")

# %% [markdown]
# **Exercise 3.** If the bias of the output were exactly $\log S_k$, subtracting that from the logits
# would remove it. The column `corrected_accuracy` of `tests` does so. How much does it recover?

# %% tags=["solution"] jupyter={"source_hidden": true}
last = tests[(tests.depth != LINEAR) & (tests.pattern == tests.pattern.max())]
moves = [
    f" For $K = {K}$ it takes the last pattern's accuracy from {rows.accuracy.mean():.2f} to "
    f"{rows.corrected_accuracy.mean():.2f}."
    for K, rows in last.groupby("n_classes")
]
chapter.solution(
    "It suits only a model whose output has a slope of 1 above, and the layers after the head may "
    f"stretch that slope or reverse it.{''.join(moves)}"
)

# %% [markdown]
# [The next chapter](nearest_mean.ipynb) makes the correction inside the head, and asks what else
# separates a transformer from the nearest mean.
