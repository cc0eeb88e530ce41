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
from isotropy_icl.stats import Estimate, agrees, at_least, at_most

chapter = Chapter(globals())
if pull_back not in ("embedding", "residual"):
    raise unknown_name("pull_back", pull_back, ["embedding", "residual"])
experiments = ["transformer", "linear", "initialisation"]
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

# %% [markdown]
# The paper reports this as something that it saw, in a section on $K = 10$, and not as a law of every
# run. So we ask what one asks of any observation: would it be a surprise, at the usual level of one in
# twenty, among our runs? That is a low bar, and we set it knowing the counts above. The card gives the
# frequencies, which say more than the verdict.

# %% tags=["hide-input"] jupyter={"source_hidden": true}
K = max(runs.class_counts)
ours, before = (table[table.n_classes == K] for table in (outcomes, untrained))
frequencies = [
    f"{rows.matches.sum()} of {plural(len(rows), 'run')} for $K = {k}$, a share of "
    f"{share_of(rows, 'matches'):.2f}"
    for k, rows in outcomes.groupby("n_classes")
]
either = like_figure_3(heads.assign(trace_ratio=heads.trace_ratio.abs()))
claim(
    "diagonal-head",
    "Figure 3",
    f"With $K = {K}$, training gives transformers in which every layer has a head that is concentrated "
    "on a positive diagonal: at least one run in twenty is like that.",
    ours,
    lambda: (
        f"It happens in {'; and in '.join(frequencies)} (95% intervals, over seeds). Counting "
        f"negative heads too, it happens in {either.matches.sum()} of all {len(either)}."
    ),
    check=at_least(share_of(ours, "matches"), 0.05),
    control=("the same models before training", at_least(share_of(before, "matches"), 0.05)),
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
# In linear attention the sign is forced, because $W^V$ is fixed to copy labels. A transformer learns
# its values and its output matrix $W^O$ too. If they happen to start by *subtracting* the labels that a
# head collects, the quickest way down is to collect the wrong ones. That suggests two tests.
#
# - **Negate $W^O$ at the start.** That draw is exactly as likely, and nothing else changes. If the task
#   sets the signs, they stay. If the start does, many flip.
# - **Start the layers as clones.** PyTorch's `nn.TransformerEncoder` copies one layer, while ours are
#   drawn one by one. Clones should agree in sign, and then one good draw serves every layer. The paper
#   does not say which it used.
#
# `isotropy-icl run initialisation` trains each seed from its usual start and from one of these:
# negated for one layer, and clones for more. The recorded runs try clones only with $K = 5$ and three
# layers. All stop early, so we first ask the full runs how soon a head shows the sign that it ends with.

# %%
HEAD = [*RUN, "layer", "head"]
trained = history[history.depth != LINEAR]
final = trained.groupby(HEAD).trace_ratio.transform("last")
settled = (trained.trace_ratio * final > 0)[final.abs() > threshold]
settling = settled.groupby(trained.step).agg(share="mean", heads="size").reset_index()

short = runs.found["initialisation"]
early = short.table.astype({"trace_ratio": float})
usual, opposite = early[early.start == "usual"], early[early.start == "negated"]
negated = usual.merge(opposite, on=HEAD, suffixes=("", "_negated"))
negated["flipped"] = negated.trace_ratio * negated.trace_ratio_negated < 0

# Each head of a later layer, beside the same head of the first layer.
same_head = [*RUN, "start", "head"]
stacked = early[early.layer > 1].merge(
    early[early.layer == 1], on=same_head, suffixes=("", "_first")
)
stacked["agrees"] = stacked.trace_ratio * stacked.trace_ratio_first > 0
agreement = stacked.groupby([*RUN, "start"]).agrees.mean().unstack()
agreement = agreement.reindex(columns=["usual", "clones"]).dropna().reset_index()
agreement["gain"] = agreement.clones - agreement.usual

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, (left, right) = plots.panels(2, height=3.2)
for panel, table, by, x, y in [
    (left, negated, "n_classes", "trace_ratio", "trace_ratio_negated"),
    (right, stacked, "start", "trace_ratio_first", "trace_ratio"),
]:
    for key, rows in table.groupby(by):
        panel.plot(rows[x], rows[y], "o", alpha=0.7, label=key if by == "start" else f"K = {key}")
        panel.legend(frameon=True, handletextpad=0.2)
    panel.axhline(0, color=plots.GREY, linewidth=0.8)
    panel.axvline(0, color=plots.GREY, linewidth=0.8)
left.set(title="negating the output matrix", xlabel="from the usual start", ylabel="negated")
right.set(title="layers of one model", xlabel="in the first layer", ylabel="in a later layer")
chapter.figure(
    figure,
    "starts",
    caption=f"Trace ratios after {plural(short.settings.steps, 'step')}. A dot is one head, from two "
    "starts or in two layers. Its sign is the same in both where its coordinates have the same sign.",
    alt="Scatter plots of a head's trace ratio under two starts, and in two layers.",
    data={"negated": negated, "layers": stacked},
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
for moment in settling[settling.step <= short.settings.steps].tail(1).itertuples():
    chapter.say(
        f"Of the {moment.heads} heads that end their full runs positive or negative, "
        f"{moment.share:.0%} have that sign at step {moment.step}. No short run was trained to the end."
    )
leaning = [
    (*key, len(found), found.matches.sum(), Estimate.frequency(found.matches.sum(), len(found)))
    for key, rows in early.groupby(["n_classes", "depth", "start"])
    for found in [like_figure_3(rows, bar=0)]
]
chapter.table(
    pd.DataFrame(leaning, columns=["K", "depth", "start", "seeds", "on course", "share"]),
    "Short runs that are on course for Figure 3: every layer has a head with a trace above zero. "
    "Brackets are 95% intervals.",
    number_format=".2f",
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
flips = [
    f"{share_of(rows, 'flipped'):.2f} for $K = {K}$" for K, rows in negated.groupby("n_classes")
]
both = like_figure_3(negated, bar=0).merge(
    like_figure_3(negated.assign(trace_ratio=negated.trace_ratio_negated), bar=0), on=RUN
)
without, others = both[~both.matches_x], both[both.matches_x]
claim(
    "sign-negated",
    "This book",
    "A head's sign depends on the start: negating $W^O$ flips at least a quarter of the heads.",
    negated,
    lambda: (
        f"The share that flips is {listed(flips)}. Of the {plural(len(without), 'run')} not on "
        f"course for Figure 3, negation puts {without.matches_y.sum()} on course. Of the other "
        f"{len(others)}, it takes {(~others.matches_y).sum()} off."
    ),
    check=at_least(share_of(negated, "flipped"), 0.25),
)
claim(
    "sign-clones",
    "This book",
    "Layers that start as clones agree in their heads' signs more often than layers drawn one by one.",
    agreement,
    lambda: (
        f"A later head has the sign of the first layer's in {agreement.clones.mean():.0%} of cases "
        f"with clones, and {agreement.usual.mean():.0%} without. Clones raise that share in "
        f"{(agreement.gain > 0).sum()} of {plural(len(agreement), 'pair')} of runs, and lower it in "
        f"{(agreement.gain < 0).sum()}."
    ),
    check=at_least(seed_mean(agreement, "gain"), 0),
)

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
).astype(dict.fromkeys(RUN, int) | {"positive": bool})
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
        "formula, which ignores the noise, gives 1, and we allow 0.25 either way. Any softmax head, "
        "even $W = 0$, has this slope; the lead of the right class is compared only in the figure."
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
    own, others = (
        slopes[slopes.depth.isin(depths) & (slopes.positive == p)] for p in (True, False)
    )
    claim(
        f"majority-bias-{family}",
        f"Section J.1.2, {family} models' logits",
        f"In a {family} transformer with a positive first-layer head, more examples of a class raise "
        "its logit.",
        own,
        lambda own=own, others=others: (
            "The slope of the output's gap is "
            f"{spread(own.model_slope)}. With no such head it is {spread(others.model_slope)}."
        ),
        check=at_least(seed_mean(own, "model_slope"), 0),
        control=("the runs that have no such head", at_least(seed_mean(others, "model_slope"), 0)),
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
def covered(rows):
    """We allow 5% of the points to lie above the bound, since each is a noisy frequency."""
    return at_most(seed_mean(rows.assign(above=rows.excess > 0), "above"), 0.05)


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
noiseless, without_phi, real = bounds.values()
claim(
    "softmax-bound",
    "Section J.1.2, the softmax bound",
    "With constants fitted where the query is not outnumbered, the bound covers 95% of the noiseless "
    "points where it is.",
    noiseless,
    lambda: (
        f"Of {len(noiseless):,} points, {(noiseless.excess > 0).sum()} lie above it; the largest "
        f"error minus bound is {noiseless.excess.max():+.3f}. The bound is below one half at "
        f"{(noiseless.bound < 0.5).sum():,} of them, and $c$ is from {noiseless.c.min():.1f} to "
        f"{noiseless.c.max():.1f}. For the real head, {(real.excess > 0).sum()} of {len(real):,} lie above."
    ),
    check=covered(noiseless),
    control=(r"a bound without $\phi$", covered(without_phi)),
)

# %% [markdown]
# ## Does stable rank protect against imbalance?
#
# > **Section J.1.2.** Robustness to majority-label bias increases with stable rank.
#
# The paper names no measure here, and there are two natural ones. The *gap* is the accuracy under the
# first pattern minus that under the last. The *retained share* is the last over the first. A model
# that is often wrong on balanced prompts has little to lose, which keeps its gap small without making
# it robust. So we judge by the retained share, and also draw the gap, which the paper uses for
# language models (Table 3).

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
    own = costs[costs.depth.isin(depths)]
    claim(
        f"robustness-{family}",
        f"Section J.1.2, {family} models' robustness",
        f"The share of its accuracy that a {family} transformer retains under imbalance rises with the "
        "stable rank.",
        own,
        lambda own=own: " ".join(course(rows) for _, rows in own.groupby("n_classes")),
        check=trend(at_least, own, "retained", "stable_rank"),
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
