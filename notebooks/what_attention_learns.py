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
# opens up the models of the [last one](softmax_transformers.ipynb). It covers appendix J.1.2.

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

# %% tags=["hide-input"]
import numpy as np
import pandas as pd
from isotropy_icl.experiments.transformer_report import LINEAR, Runs, model_name, no_runs, plural
from matplotlib.colors import CenteredNorm

from isotropy_icl.chapter import Chapter, listed, plots
from isotropy_icl.errors import unknown_name
from isotropy_icl.experiments.training.protocol import frame_of
from isotropy_icl.stats import Estimate, agrees, at_least, every, falls

chapter = Chapter(globals())
if pull_back not in ("embedding", "residual"):
    raise unknown_name("pull_back", pull_back, ["embedding", "residual"])
runs = Runs.load(profile, device, results, settings, n_classes=n_classes, depth=depth, seeds=seeds)
setup = runs.transformer.settings
dim = setup.dim
n_random = int(np.clip(4e6 / dim**2, 10, 10_000))
chapter.provenance(runs.account(profile))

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


threshold = np.sqrt(dim) / 2
random_matrices = np.random.default_rng(seed).normal(size=(n_random, dim, dim))
noise = trace_ratio(random_matrices)

# %% tags=["hide-input"]
from scipy import stats

# For Gaussian entries, the squared ratio over d is one squared coordinate of a uniform unit vector.
chance = float(np.sqrt(dim * stats.beta.isf(1e-3, 0.5, (dim**2 - 1) / 2)))
chapter.say(
    f"""
    For $d = {dim}$ that line is at {threshold:.2f}. By comparison, 99.9% of Gaussian matrices lie within
    ±{chance:.2f}, which is the grey band in the figures below. Of the {len(noise):,} drawn here,
    {(abs(noise) > chance).sum()} fall outside it, and the furthest reaches {abs(noise).max():.2f}.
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


# %% tags=["hide-input"]
def shown(K, layers):
    return next((r for r in runs.records(K, layers) if r.unit.seed == shown_seed), None)


K = runs.class_counts[-1]
figure, (left, right) = plots.panels(2, height=3.0)
frames = []
if record := shown(K, LINEAR):
    W = np.array(record.data["weight"])
    image = left.imshow(W, cmap=plots.DIVERGING, norm=CenteredNorm())
    left.set(title=f"W for K = {K}, seed {shown_seed}", xticks=[], yticks=[])
    left.set(xlabel="query coordinate", ylabel="key coordinate")
    left.spines[:].set_visible(False)
    figure.colorbar(image, cax=left.inset_axes([1.03, 0, 0.05, 1]))
    entries = [("W", i + 1, j + 1, value) for (i, j), value in np.ndenumerate(W)]
    frames.append(pd.DataFrame(entries, columns=["panel", "row", "column", "entry"]))
else:
    no_runs(left, f"W for K = {K}, seed {shown_seed}")
right.set(title=runs.title(K, LINEAR), xlabel="step", ylabel="trace ratio")
right.axhspan(-chance, chance, color=plots.GREY, alpha=0.12, linewidth=0, label="random matrices")
right.axhline(dim**0.5, color=plots.GREY, linestyle=":", linewidth=1, label="identity")
for record in runs.records(K, LINEAR):
    curve = frame_of(record, "curve")[["seed", "step", "trace_ratio"]]
    ratios = [record.data["initial_trace_ratio"], *curve.trace_ratio]
    right.plot([0, *curve.step], ratios, color=plots.COLORS[0], linewidth=0.9)
    frames.append(curve.assign(panel="trace ratio"))
right.legend(loc="center right")
chapter.figure(
    figure,
    "linear",
    caption="Our version of the paper's Figure 2: the trained $W$ of one run, and the trace ratio of "
    "every run with the same $K$ during training. The band holds 99.9% of random matrices.",
    alt="A heat map of the trained matrix, and its trace ratio against the training step.",
    data=runs.joined(frames),
)

weights = np.reshape([record.data["weight"] for record in runs.linear.records], (-1, dim, dim))
diagonals = weights.diagonal(axis1=1, axis2=2)
chapter.claim(
    "linear-diagonal",
    "Figure 2",
    "Trained linear attention has a $W$ that is concentrated on a positive diagonal.",
    check=at_least(trace_ratio(weights), threshold) & at_least(diagonals, 0)
    if len(weights)
    else None,
    evidence=f"In {plural(len(weights), 'run')} the smallest trace ratio is {trace_ratio(weights).min():.3f}, "
    f"of a possible {dim**0.5:.3f}, and {(diagonals > 0).sum():,} of the {diagonals.size:,} diagonal "
    "entries are positive."
    if len(weights)
    else "No run of linear attention is on record.",
)

# %% [markdown]
# ## The transformer's heads
#
# > **Figure 3.** In each layer of a trained transformer, at least one head has a $W^{KQ}$ that is
# > concentrated on its diagonal, with mainly positive entries.
#
# A head compares embedded tokens, not inputs, and the paper does not say how it gets back to input
# space. If $A$ is the part of the embedding that reads the input, we take
#
# $$W = A^\top (W^K)^\top W^Q A \,/\, \sqrt{\text{head size}}.$$
#
# In the first layer, $x^\top W x'$ is then exactly what the two inputs add to the head's score. In later
# layers it is only the part that reaches the head along the residual stream, and it misses whatever the
# layers below have written. So we also measure where the query's attention lands, which needs no
# such choice.


# %% tags=["hide-input"]
def draw_heads(panel, record):
    """The paper's arrangement: a row for each layer, and a column for each head."""
    matrices = np.array(record.data["key_query"])
    n_layers, n_heads = matrices.shape[:2]
    entries = []
    for layer, head in np.ndindex(n_layers, n_heads):
        W, place = matrices[layer, head], (head - 0.45, head + 0.45, layer + 0.45, layer - 0.45)
        panel.imshow(W, cmap=plots.DIVERGING, norm=CenteredNorm(), extent=place)
        ratio = f"{trace_ratio(W):+.1f}".replace("-", "−")
        box = {"facecolor": "white", "edgecolor": "none", "pad": 1.5}
        panel.text(head + 0.45, layer - 0.45, ratio, ha="right", va="top", bbox=box)
        where = (record.unit.n_classes, layer + 1, head + 1)
        entries += [(*where, i + 1, j + 1, value) for (i, j), value in np.ndenumerate(W)]
    panel.set_xticks(range(n_heads), [f"head {head + 1}" for head in range(n_heads)])
    names = [f"layer {layer + 1}" for layer in range(n_layers)]
    panel.set_yticks(range(n_layers), names, rotation=90, va="center")
    panel.set(xlim=(-0.5, n_heads - 0.5), ylim=(n_layers - 0.5, -0.5))
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    panel.grid(False)
    return pd.DataFrame(entries, columns=["n_classes", "layer", "head", "row", "column", "entry"])


for layers in runs.depths:
    if not any(shown(K, layers) for K in runs.class_counts):
        chapter.say(f"Seed {shown_seed} is not on record with {plural(layers, 'layer')}.")
        continue
    figure, _ = plots.panels(len(runs.class_counts), height=0.55 + layers * 2.9 / setup.heads)
    frames = []
    for K, panel in zip(runs.class_counts, figure.axes, strict=True):
        panel.set_title(f"K = {K}, {plural(layers, 'layer')}")
        if record := shown(K, layers):
            frames.append(draw_heads(panel, record))
        else:
            no_runs(panel)
    chapter.figure(
        figure,
        f"heads-depth-{layers}",
        caption=f"Our version of the paper's Figure 3, with {plural(layers, 'layer')}: $W$ of every "
        f"head of seed {shown_seed}, with its trace ratio in the corner. Red is positive and blue "
        "negative, each map on its own scale. Its rows are the key's coordinates, its columns the query's.",
        alt="Heat maps of the key-query matrix of every layer and head.",
        data=runs.joined(frames),
    )

# %% [markdown]
# One run can mislead, so here is the trace ratio of every head of every run.

# %% tags=["hide-input"]
models = [(K, layers) for layers in runs.depths for K in runs.class_counts]
heads = runs.joined(
    [runs.frame("heads", *model) for model in models],
    [
        "n_classes",
        "depth",
        "seed",
        "pull_back",
        "layer",
        "head",
        "trace",
        "trace_ratio",
        "own_class",
    ],
)
first_layer = heads[(heads.pull_back == "embedding") & (heads.layer == 1)]
heads = heads[heads.pull_back == pull_back]

figure, axes = plots.panels(len(models), height=2.1)
for (K, layers), panel in zip(models, np.atleast_1d(axes), strict=True):
    own = heads[(heads.n_classes == K) & (heads.depth == layers)]
    panel.set(title=runs.title(K, layers), xlabel="layer", ylabel="trace ratio")
    if own.empty:
        no_runs(panel)
        continue
    panel.axhspan(-chance, chance, color=plots.GREY, alpha=0.12, linewidth=0)
    levels = np.array([-2, -1, 1, 2]) * threshold
    panel.hlines(levels, 0.5, layers + 0.5, plots.GREY, [":", "--", "--", ":"], linewidth=0.8)
    panel.grid(False)
    place = own.seed.rank(method="dense")
    x = own.layer + 0.7 * ((place - 0.5) / place.max() - 0.5)
    spans = own.groupby(x).trace_ratio.agg(["min", "max"])
    panel.vlines(spans.index, spans["min"], spans["max"], plots.COLORS[0], linewidth=0.6, alpha=0.6)
    panel.scatter(x, own.trace_ratio, s=16, color=plots.COLORS[0], linewidth=0, zorder=3)
    panel.set(
        xticks=range(1, layers + 1),
        xlim=(0.5, layers + 0.5),
        ylim=np.array([-1.15, 1.15]) * dim**0.5,
    )
chapter.figure(
    figure,
    "trace-ratios",
    caption="A dot for each head. Seeds run from left to right within a layer, and a line joins the heads "
    "of one seed. The band holds 99.9% of random matrices, and the dotted lines are "
    "$\\pm$ the identity. Figure 3's claim is that every seed has a dot above the upper dashed line in every layer.",
    alt="The trace ratio of each head, by layer and seed, against a band for random matrices.",
    data=heads,
)

run_keys = ["n_classes", "depth", "seed"]
extremes = (
    heads.assign(size=heads.trace_ratio.abs(), matches=heads.own_class > 1 / heads.n_classes)
    .groupby([*run_keys, "layer"])
    .agg(highest=("trace_ratio", "max"), furthest=("size", "max"), matches=("matches", "any"))
    .reset_index()
)
for name, subject, part, needed in [
    ("first", "the first layer of a trained transformer", extremes[extremes.layer == 1], models),
    ("later", "each later layer", extremes[extremes.layer > 1], [m for m in models if m[1] > 1]),
]:
    counts = [
        f"{(rows.highest > threshold).sum()} of {len(rows)} for {model_name(*model)}"
        for model, rows in part.groupby(["n_classes", "depth"])
    ]
    absent = [model_name(*model) for model in needed if not runs.records(*model)]
    gap = f" No run is on record for {listed(absent)}." if absent else ""
    chapter.claim(
        f"diagonal-head-{name}",
        f"Figure 3, {name} layers",
        f"In {subject}, at least one head is concentrated on a positive diagonal.",
        check=at_least(part.highest.to_numpy(float), threshold) if len(part) else None,
        evidence=f"Of {plural(len(part), 'such layer')} on record, {(part.highest > threshold).sum()} have a "
        f"head with a trace ratio above {threshold:.2f} ({listed(counts)}). Counting either sign, "
        f"{(part.furthest > threshold).sum()} do. With the band of random matrices as the "
        f"bar, {(part.highest > chance).sum()} have a head above it. Going by attention alone, "
        f"{part.matches.sum()} have a head that favours the query's own class.{gap}"
        if len(part)
        else gap.strip() or "These settings have no such layer.",
        correction=(
            "There is a diagonal head, but its diagonal may be negative.",
            at_least(part.furthest.to_numpy(float), threshold),
        ),
    )

# %% [markdown]
# How could a negative diagonal work? Such a head attends to the examples *least* like the query, and
# collects their labels. The query's class is then the one that is missing. In linear attention the sign
# is forced, because $W^V$ is fixed to copy labels. A transformer learns $W^V$ too, and can flip both.

# %% tags=["hide-input"]
diagonal = extremes.assign(found=extremes.furthest > threshold)
if not diagonal.found.all():
    by_run = diagonal.groupby(run_keys).found.any()
    chapter.say(
        f"""
        A layer can also have no diagonal head of either sign, which is true of
        {(~diagonal.found).sum()} of the {plural(len(diagonal), "layer")} on record. Nothing makes
        *every* layer compare inputs: the residual stream carries them past one that does not. Taking
        each run as a whole, some layer has a diagonal head in {by_run.sum()} of
        {plural(len(by_run), "run")}.
        """
    )

# %% [markdown]
# ### Where the query looks

# %% tags=["hide-input"]
kinds = np.select(
    [heads.trace_ratio > threshold, heads.trace_ratio < -threshold],
    ["positive", "negative"],
    "neither",
)
places = np.where(heads.layer == 1, "first", "later")
looks = heads.assign(kind=kinds, place=places).groupby(["n_classes", "place", "kind"]).own_class
looks = looks.agg(["size", "mean", "min", "max"]).reset_index()
looks.insert(3, "even", 1 / looks.n_classes)
looks.columns = ["K", "layer", "head", "even share", "heads", "mean share", "least", "most"]
chapter.table(
    looks[["K", "layer", "head", "heads", "mean share", "least", "most", "even share"]],
    "The share of the query's attention to the examples that lands on its own class, measured on "
    f"{min(setup.test_tasks, 500)} new training tasks a run. A head that matches inputs gets more than "
    "the even share, and one that avoids them gets less.",
    number_format=".3f",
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
# query's own class leads by $\operatorname{Tr}(W)\, F / (dK)$, and the paper measures the counts against
# that lead with an *imbalance factor*:
#
# > **Section J.1.2.** Let $\phi = \log(S_{k^*}/S_k) \cdot dK / (\operatorname{Tr}(W)\, F)$. If
# > $\phi > -1$, the chance that class $k$ outscores $k^*$ is at most the geometry term of
# > [Theorem 5](theorem_5.ipynb), with $(1 + \phi) \operatorname{sr}(\Lambda)$ for the stable rank.
#
# So $\phi = 0$ is a fair contest, and at $\phi = -1$ the rival's extra examples cancel the whole lead.
# (The paper prints $dk$ for $dK$.) We test this in each run's first-layer head of largest trace ratio,
# provided that it is positive, as the argument assumes. A rival's *gap* is its score minus that of the
# query's class, which the formula puts at $\log(S_k/S_{k^*})$ minus the lead.

# %% tags=["hide-input"]
best = first_layer.sort_values("trace_ratio").drop_duplicates(run_keys, keep="last")
scores = [
    f"{score}_{what}" for score in ("model", "head", "predicted") for what in ("gap", "error")
]
pairs = runs.joined(
    [runs.frame("pairs", *model) for model in models],
    [*run_keys, "energy", "stable_rank", "query_count", "rival_count", "n_pairs", *scores],
).merge(best[[*run_keys, "trace", "trace_ratio"]], on=run_keys)
pairs["positive"] = pairs.trace_ratio > threshold

# %%
pairs["log_ratio"] = np.log(pairs.rival_count / pairs.query_count)
pairs["lead"] = pairs.trace * pairs.energy / (dim * pairs.n_classes)
pairs["phi"] = -pairs.log_ratio / pairs.lead


# %% tags=["hide-input"]
def averaged(frame, by, columns):
    """Means over pairs of classes: a row of `frame` stands for n_pairs of them."""
    sums = frame[columns].mul(frame.n_pairs, axis=0).assign(n_pairs=frame.n_pairs)
    sums = sums.groupby([frame[name] for name in by]).sum()
    return sums[columns].div(sums.n_pairs, axis=0).assign(n_pairs=sums.n_pairs).reset_index()


gaps = averaged(pairs, [*run_keys, "positive", "log_ratio"], ["head_gap", "model_gap", "lead"])
gaps["positive"] = gaps.positive.astype(bool)
figure, (left, right) = plots.panels(2, height=3.1)
for _, run in gaps.groupby(run_keys):
    color = plots.COLORS[0 if run.positive.all() else 1]
    if run.positive.all():
        left.plot(
            run.log_ratio, run.head_gap + run.lead, "o", markersize=3.5, color=color, alpha=0.6
        )
    right.plot(run.log_ratio, run.model_gap, "o", markersize=3.5, color=color, alpha=0.6)
n_positive = int((best.trace_ratio > threshold).sum())
left.axline((0, 0), slope=1, color=plots.GREY, linestyle="--", linewidth=1, label="the formula")
left.set(title=f"the head's attention ({plural(n_positive, 'run')})", ylabel="mean gap + lead")
right.set(title=f"the model's output ({plural(len(best), 'run')})", ylabel="mean gap in logits")
for label, color in [
    ("has a positive first-layer head", plots.COLORS[0]),
    ("has none", plots.COLORS[1]),
]:
    right.plot([], [], "o", color=color, label=label)
for panel, n_runs in [(left, n_positive), (right, len(best))]:
    panel.set(xlabel="log(rival's count ÷ query's count)")
    panel.legend(loc="upper left", handletextpad=0.3, frameon=True) if n_runs else no_runs(
        panel, text="No such run"
    )
low, high = right.get_ylim()
right.set_ylim(low, high + 0.2 * (high - low))  # room for the legend
chapter.figure(
    figure,
    "log-count",
    caption="A dot is one run and one ratio of counts, averaged over the test grid. **The head's "
    "attention** should follow the dashed line, which has no fitted parameter. **The model's output** "
    "comes after the other heads and layers: a rising cloud favours large classes, and a falling one "
    "favours small classes.",
    alt="The gap between a rival and the query's class against the logarithm of their ratio of counts.",
    data=gaps,
)


def slopes(rows, column):
    """One for each run that has at least two ratios of counts."""
    by_run = rows.groupby(run_keys)
    return [Estimate.slope(r.log_ratio, r[column]) for _, r in by_run if len(r) > 1]


def spread(fits):
    ordered = sorted(fits, key=lambda fit: fit.value)
    if len(fits) == 1:
        return f"{ordered[0]:.2f} in the one run"
    return f"from {ordered[0]:.2f} to {ordered[-1]:.2f} in {len(fits)} runs"


def all_positive(fits):
    return every([at_least(fit, 0) for fit in fits])


head_slopes = slopes(gaps[gaps.positive], "head_gap")
nothing = "No run on record has a positive first-layer head and a test with unequal counts."
chapter.claim(
    "log-count",
    "Section J.1.2, attention",
    r"In a positive diagonal head, a class's count adds about $\log S_k$ to the logarithm of its attention.",
    check=every([agrees(fit, 1, within=0.25) for fit in head_slopes]) if head_slopes else None,
    evidence=rf"The slope of the gap against $\log(S_k/S_{{k^*}})$ is {spread(head_slopes)}. The formula, "
    "which ignores the noise, gives 1, and we allow 0.25 either way. Brackets are 95% intervals, "
    "from the scatter of a run's dots about its line."
    if head_slopes
    else nothing,
)

# The paper's argument is about a single layer, so deeper models get verdicts of their own.
families = {
    "one-layer": [layers for layers in runs.depths if layers == 1],
    "deeper": [layers for layers in runs.depths if layers > 1],
}
families = {family: depths for family, depths in families.items() if depths}
for family, depths in families.items():
    own = gaps[gaps.depth.isin(depths)]
    with_head, without = (slopes(own[own.positive == has], "model_gap") for has in (True, False))
    groups = {
        "with a positive first-layer head": with_head,
        "with no positive first-layer head": without,
    }
    found = [f"{spread(values)} {name}" for name, values in groups.items() if len(values)]
    chapter.claim(
        f"majority-bias-{family}",
        f"Section J.1.2, {family} models' logits",
        f"The picture carries over to the output of a {family} transformer: more examples of a "
        "class raise its logit.",
        check=all_positive(with_head + without) if found else None,
        evidence=rf"The slope of the output's gap against $\log(S_k/S_{{k^*}})$ is {listed(found)}."
        if found
        else "No such run on record was tested with unequal counts.",
        correction=(
            "It does so in runs that have a positive first-layer head, as the paper's argument "
            "assumes. Others can favour small classes.",
            all_positive(with_head),
        ),
    )

# %% [markdown]
# A mean gap is not yet a mistake. The rival wins when the gap is positive, and how often that happens
# should depend on $\phi$ and on the stable rank.


# %% tags=["hide-input"]
def rival_wins(rates, K):
    # The pairs of one task are not independent, so its K - 1 of them count as one trial.
    n_trials = np.ceil(rates.n_pairs.to_numpy() / (K - 1))
    return Estimate.frequency(rates.head_error.to_numpy() * n_trials, n_trials)


figure, axes = plots.panels(len(runs.class_counts), height=3.1, sharey=True)
frames, trends, reports = [], [], []
for K, panel in zip(runs.class_counts, np.atleast_1d(axes), strict=True):
    own = pairs[pairs.positive & (pairs.n_classes == K)]
    n_runs = own.groupby(run_keys).ngroups
    panel.set(title=f"K = {K} ({plural(n_runs, 'run')})", xlabel="imbalance factor φ")
    panel.set(ylabel="how often the rival wins")
    if own.empty:
        no_runs(panel, text="No run with a positive head")
        continue
    own = own.assign(bin=np.round(own.phi / 0.25))
    binned = averaged(own, ["stable_rank", "bin"], ["phi", "head_error", "predicted_error"])
    ranks = np.unique(own.stable_rank)
    ranks = np.unique(ranks[[0, len(ranks) // 3, -1]])
    for rank, color in zip(ranks, plots.ordered_colors(len(ranks)), strict=True):
        line = binned[binned.stable_rank == rank]
        panel.plot(line.phi, line.head_error, "o", color=color, label=f"{rank:g}")
        panel.vlines(line.phi, *rival_wins(line, K).interval(), color=color, linewidth=1)
        panel.plot(line.phi, line.predicted_error, "--", color=color, linewidth=1.1)
    panel.axvline(-1, color=plots.GREY, linestyle=":", linewidth=1)
    panel.legend(title="stable rank")
    frames.append(binned.assign(n_classes=K))
    covered = own[own.phi > -1]
    by_phi, by_rank = (averaged(covered, [name], ["head_error"]) for name in ("bin", "stable_rank"))
    trends += [falls(rival_wins(rates, K)) for rates in (by_phi, by_rank)]
    reports.append(
        f"For $K = {K}$, the rival wins {by_phi.head_error.iloc[0]:.1%} of contests at the lowest such "
        rf"$\phi$ and {by_phi.head_error.iloc[-1]:.1%} at the highest; {by_rank.head_error.iloc[0]:.1%} "
        f"at the lowest stable rank and {by_rank.head_error.iloc[-1]:.1%} at the highest."
    )
chapter.figure(
    figure,
    "phi",
    caption="Dots are how often the positive head gives a rival more attention than the query's class, "
    "with approximate 95% intervals. Dashed lines are the noiseless formula, on the same tasks and with the same head; the distance between "
    "the two is what it misses by ignoring the noise. Pairs of classes are "
    r"pooled over runs, in bins of $\phi$ of width 0.25; the CSV has their numbers. The paper's bound "
    "covers only the side to the right of the dotted line.",
    alt="The pairwise error of a head against the imbalance factor, for three stable ranks.",
    data=runs.joined(frames),
)
chapter.claim(
    "phi",
    "Section J.1.2, the imbalance factor",
    r"For $\phi > -1$, a positive head prefers a rival to the query's class less often as $\phi$ or the stable rank grows.",
    check=every(trends) if reports else None,
    evidence=f"{' '.join(reports)} The bound's "
    "constants are not given, so only this direction is tested."
    if reports
    else nothing,
)

# %% [markdown]
# ## Does stable rank protect against imbalance?
#
# The appendix ends by concluding that robustness to the majority-label bias increases with stable rank.
# The plainest measure of that bias is the accuracy that is lost between the first pattern and the last.

# %% tags=["hide-input"]
figure, axes = plots.panels(len(runs.class_counts), height=2.9, sharey=True)
frames, costs = [], {}
for K, panel in zip(runs.class_counts, np.atleast_1d(axes), strict=True):
    ranks = np.sort(runs.unit(K).stable_ranks)
    panel.set(title=f"K = {K}", xlabel="stable rank", ylabel="accuracy lost to imbalance")
    for layers, color in zip([LINEAR, *runs.depths], [plots.GREY, *plots.COLORS * 9], strict=False):
        if not len(values := runs.grid(K, layers)):
            continue
        n_tasks = len(values) * setup.test_tasks
        balanced, skewed = (
            Estimate.frequency(values[:, p].mean(axis=0) * n_tasks, n_tasks) for p in (0, -1)
        )
        cost = balanced - skewed
        plots.curve(panel, ranks, cost, runs.title(K, layers).partition(", ")[2], color=color)
        row = {"n_classes": K, "depth": layers, "stable_rank": ranks, "accuracy_lost": cost.value}
        frames.append(pd.DataFrame(row | {"stderr": cost.stderr}))
        costs[K, layers] = cost
    panel.legend() if panel.lines else no_runs(panel)
chapter.figure(
    figure,
    "robustness",
    caption="Accuracy under the first pattern minus accuracy under the last, averaged over seeds. Bands "
    "are 95% intervals for the test tasks of these runs. A falling line is robustness that grows with "
    "stable rank. A small loss need not be good news: a model that is often wrong on balanced prompts "
    "has less to lose.",
    alt="The accuracy lost to label imbalance against stable rank, for each model.",
    data=runs.joined(frames),
)
for family, depths in families.items():
    own = {model: cost for model, cost in costs.items() if model[1] in depths}
    reports = [
        f"For {model_name(K, layers)}, the loss goes from {cost.value[0]:.2f} to {cost.value[-1]:.2f}, "
        f"with a peak of {cost.value.max():.2f} at stable rank "
        f"{sorted(runs.unit(K).stable_ranks)[cost.value.argmax()]:g}."
        for (K, layers), cost in own.items()
    ]
    chapter.claim(
        f"robustness-{family}",
        f"Section J.1.2, {family} models' robustness",
        f"The accuracy that a {family} transformer loses to imbalance shrinks as the stable rank grows.",
        check=every([falls(cost) for cost in own.values()]) if own else None,
        evidence=" ".join(reports) or "No such transformer is on record.",
        correction=(
            "It shrinks over the upper half of the range of stable ranks. Below that it can grow.",
            every([falls(cost[len(cost.value) // 2 :]) for cost in own.values()]),
        ),
    )

# %% [markdown]
# ## Try it
#
# 1. Change `shown_seed`. Which signs do the two heads of a one-layer model take, and can you tell from
#    the [last chapter](softmax_transformers.ipynb)'s plot of each run which seeds are which?
# 2. Set `pull_back` to `"residual"`, which also follows the normalisations between layers. Does any
#    verdict on the later layers change?
# 3. If the bias were exactly $\log S_k$, subtracting that from the logits would remove it. Compare the
#    columns `accuracy` and `corrected_accuracy` of `runs.transformer.table`. Why does some bias stay?
#    The slopes above are a hint.
