# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # How many examples are needed?
#
# Theorem 5 says how many examples are enough for linear attention. **Could a cleverer learner manage
# with far fewer?** The paper says no. With $F = \|\Lambda\|_F^2$, appendix H.1 finds that about
#
# $$S \approx \frac{dK^2}{F^2}$$
#
# examples a class suffice, and appendix D argues that any learner needs as many. This chapter
# explains where that scale comes from, measures it for three learners, and finds one corner where it
# can be beaten.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
target: float = 0.1  # the error to reach, below 0.5
n_classes: int = 8  # K, where the sweeps start
dim: int = 4_000_000  # d, where the sweeps start; it costs nothing
energy: float = 3200.0  # F, where the sweeps start
isotropy: float = 0.6  # stable rank divided by K, in the sweeps
pooled_classes: list[int] = None  # K for the pooled learner; by default set by the profile
n_queries: int = None  # queries behind each search for S; by default set by the profile
n_repeats: int = None  # independent searches at each point; by default set by the profile

# %% tags=["hide-input"]
import numpy as np
import pandas as pd
import torch
from scipy.optimize import brentq

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_least, at_most, every
from isotropy_icl.tasks.haar import haar_frames

chapter = Chapter(
    globals(),
    pooled_classes={
        "smoke": [49, 100, 196],
        "recorded": [49, 100, 256, 576],
        "paper": [49, 100, 256, 576, 1024, 2025],
    },
    n_queries={"smoke": 2_000, "recorded": 4_000, "paper": 40_000},
    n_repeats={"smoke": 3, "recorded": 5, "paper": 10},
)
pooled_classes = sorted(set(pooled_classes))
if not 0 < target < 0.5:
    raise icl.InputError(f"target must lie between 0 and 0.5, not {target}.")
if not 0 < isotropy <= 1:
    raise icl.InputError(f"isotropy must be above 0 and at most 1, not {isotropy}.")
if dim < 8 * n_classes:
    raise icl.InputError(f"dim must be at least 8 × n_classes = {8 * n_classes}, not {dim}.")
if min(pooled_classes, default=0) < 4:
    raise icl.InputError(f"pooled_classes must all be at least 4, not {pooled_classes}.")
if min(n_queries, n_repeats) < 2:
    raise icl.InputError(f"n_queries and n_repeats must be 2 or more, not {n_queries, n_repeats}.")
rng = np.random.default_rng(seed)
generator = torch.Generator(chapter.device).manual_seed(seed)


def on_device(array):
    return torch.as_tensor(array, dtype=torch.float32, device=chapter.device)


def normal(*shape):
    return torch.randn(*shape, generator=generator, device=chapter.device)


def draw_centres(spectrum, n_tasks):
    """U Λ. Turning by V would change no distance and no overlap."""
    K = len(spectrum)
    return haar_frames(n_tasks, K, K, generator, torch.float32) * on_device(spectrum)


# %% [markdown]
# ## Where the scale comes from
#
# Take two centres a distance $\Delta$ apart. The average of $S$ examples misses its centre by about
# $1/\sqrt S$ in each of $d$ coordinates, and the query carries noise of size 1 in each. When the two
# are compared, these $d$ products of noise add up to about $\sqrt{d/S}$. The signal that tells the
# classes apart is about $\Delta^2$. So the signal wins when
#
# $$\Delta^2 \gtrsim \sqrt{d/S}, \qquad\text{that is,}\qquad S \gtrsim d/\Delta^4.$$
#
# Appendix D takes this requirement from Giraud and Verzelen's work on Gaussian mixtures. It remains
# to say how large $\Delta$ can be.
#
# > **Lemma 7.** The closest two centres satisfy $\Delta^2 \le \dfrac{2F}{K-1}$.
#
# The smallest squared distance is at most the average one. The average is $2/(K-1)$ times the
# centres' energy about their own mean, and that is at most $F$.


# %%
def share_of_bound(centres):
    K = centres.shape[1]
    i, j = torch.triu_indices(K, K, offset=1)
    closest = torch.cdist(centres, centres)[:, i, j].amin(dim=1) ** 2
    return closest / (2 * (centres**2).sum(dim=(1, 2)) / (K - 1))


# %% tags=["hide-input"]
K, n_tasks = n_classes, max(100, 4 * n_queries // n_classes)
ranks = np.unique(np.linspace(1, K, 12).round().astype(int))
families = {"spiked": icl.spiked_spectrum, "flat": icl.flat_spectrum}
figure, axes = plots.panels(height=2.9)
largest, rows = 0, []
for name, family in families.items():
    shares = [share_of_bound(draw_centres(family(K, rank, energy), n_tasks)) for rank in ranks]
    shares = torch.stack(shares).cpu().numpy()
    largest = max(largest, shares.max())
    low, middle, high = np.quantile(shares, [0.05, 0.5, 0.95], axis=1)
    axes.plot(ranks, middle, "o-", label=name)
    axes.fill_between(ranks, low, high, alpha=0.2, linewidth=0)
    rows += [(name, *row) for row in zip(ranks, low, middle, high, strict=True)]
axes.axhline(1, color="black", linestyle="--", linewidth=1, label="Lemma 7")
axes.set(xlabel="stable rank", ylabel="Δ² ÷ the lemma's bound", ylim=(0, 1.19))
axes.legend(loc="upper center", ncols=3, columnspacing=1, handlelength=1.5)
chapter.figure(
    figure,
    "separation",
    caption=f"The lemma is nearly exact for isotropic centres, and ever looser as stable rank falls. "
    f"{K} classes and {n_tasks:,} tasks a point. Lines are medians, and bands hold 90% of the tasks. "
    "A spiked spectrum has one large singular value; a flat one has some equal values, then zeros.",
    alt="Two curves rise with stable rank from zero to just under the bound.",
    data=pd.DataFrame(rows, columns=["spectrum", "stable_rank", "q05", "median", "q95"]),
)
simplex = float(share_of_bound(on_device(np.eye(K) - 1 / K)[None]))
chapter.claim(
    "lemma-7",
    "Lemma 7",
    r"The closest two centres satisfy $\Delta^2 \le 2F/(K-1)$.",
    check=at_most([largest, simplex], 1 + 1e-4),
    evidence=f"In {2 * len(ranks) * n_tasks:,} tasks, $\\Delta^2$ reaches at most {largest:.3f} of "
    f"the bound. The corners of a regular simplex reach {simplex:.3f}, so the constant cannot be "
    "improved.",
)

# %% [markdown]
# The slack is on the safe side: centres that are closer than the lemma's bound only need more
# examples. Putting $\Delta^2 \lesssim F/K$ into $S \gtrsim d/\Delta^4$ gives the lower bound, and
# the last term of Theorem 5 gives the upper one.
#
# > **Proposition 8.** Reaching a constant error requires $S = \Omega(dK^2/F^2)$.
#
# > **Appendix H.1.** With enough training tasks, strong enough centres and a stable rank of at least
# > about $\sqrt K$, linear attention reaches a small error with $S$ of the order $dK^2/F^2$, up to
# > logarithms. So it is nearly optimal.
#
# ## Measuring it
#
# The scale says something only when it exceeds 1, which takes $d > (F/K)^2$. In the paper's own
# experiments it is below 0.04. So we need a very large $d$, and a shortcut.
#
# All our learners use only inner products between the class averages and the query. Outside the
# centres' own $K$ coordinates, the averages are $K$ vectors of pure noise, and these span just $K$
# more directions. Bartlett's decomposition gives their coordinates in that span exactly. So $2K$
# coordinates stand in for $d$, however large it is.


# %%
def draw(spectrum, d, n_queries):
    """Centres, noise and one query a class, each as [task, class, 2K]."""
    K = len(spectrum)
    n = int(np.ceil(n_queries / K))
    lengths = on_device(rng.chisquare(d - K - np.arange(K), (n, K))).sqrt()
    outside = normal(n, K, K).tril(-1) + lengths.diag_embed()
    centres = torch.cat([draw_centres(spectrum, n), 0 * outside], dim=2)
    noise = torch.cat([normal(n, K, K), outside], dim=2)
    return centres, noise, centres + normal(n, K, 2 * K)


def mistakes(learner, tasks, S):
    centres, noise, queries = tasks
    answers = learner(centres + noise / S**0.5, queries).argmax(dim=2)
    return (answers != on_device(range(centres.shape[1]))).float()


# %% [markdown]
# A learner turns the class averages and the queries into scores. Linear attention scores by overlap;
# we give it $W = I$, the direction that [training approaches](inside_max_margin.ipynb) when tasks are
# plentiful. Its natural rival picks the nearest class average.


# %%
def linear_attention(averages, queries):
    return queries @ averages.mT


def nearest_mean(averages, queries):
    return queries @ averages.mT - (averages**2).sum(dim=2)[:, None] / 2


# %% [markdown]
# For each learner we search for the $S$ at which the error falls to the target, treating $S$ as a
# real number. Then we vary $d$, $F$ and $K$, one at a time.


# %% tags=["hide-input"]
def scale(K, d, F):
    return d * K**2 / F**2


def examples_needed(learner, tasks, typical):
    """The S that reaches the target: 1 if one example does, and infinite if none does."""
    known = {}

    def excess(log_count):
        if log_count not in known:
            error = float(mistakes(learner, tasks, np.exp(log_count)).mean())
            known[log_count] = np.log((error + target / 10) / (1.1 * target))
        return known[log_count]

    # Widen a bracket around a first guess, since each look can cost an eigendecomposition.
    low = high = np.log(max(5 * typical, 1))
    while excess(low) <= 0:
        if low == 0:
            return 1.0
        low, high = max(low - 1.5, 0), low
    while excess(high) > 0:
        if high > np.log(1e5 * max(typical, 1)):
            return np.inf
        low, high = high, high + 1.5
    return np.exp(brentq(excess, low, high, xtol=0.02))


def search(learners, spectrum, d, n, **labels):
    """One row a learner and repeat. The learners of a repeat see the same tasks."""
    K, F = len(spectrum), np.sum(spectrum**2)
    point = labels | {"K": K, "d": d, "F": F, "scale": scale(K, d, F)}
    rows = []
    for _ in range(n_repeats):
        tasks = draw(spectrum, d, n)
        found = {name: examples_needed(f, tasks, point["scale"]) for name, f in learners.items()}
        rows += [point | {"learner": name, "S": S} for name, S in found.items()]
    return pd.DataFrame(rows)


def exponent(x, y, measured):
    """The slope of log y against log x. Unbounded, unless every search found a crossing."""
    if np.ptp(np.asarray(x)) == 0 or not np.all(np.isfinite(measured) & (measured > 1)):
        return Estimate(0.0, np.inf)
    return Estimate.slope(np.log(x), np.log(y))


def shown(estimate):
    return f"{estimate:.2f}" if np.isfinite(estimate.stderr) else "not measurable"


def draw_curve(panel, found, x, y, label, **style):
    """The mean of `y` over repeats, leaving out points where some search never got there."""
    finite = found.groupby(x)[y].apply(np.array).loc[lambda s: s.map(np.isfinite).map(all)]
    means = Estimate.mean(np.reshape(list(finite), (len(finite), n_repeats)), axis=1)
    plots.curve(panel, finite.index.to_numpy(float), means, label, **style)


LEARNERS = {"linear attention": linear_attention, "nearest mean": nearest_mean}
STYLES = {
    "linear attention": {"color": plots.COLORS[0]},
    "nearest mean": {"color": plots.COLORS[1], "marker": "s", "linestyle": "--"},
    "pooled": {"color": plots.COLORS[2], "marker": "D"},
}
steps = (0.5, 1, 2, 4)
points = {
    "d": [(n_classes, max(round(dim * step**2), 2 * n_classes), energy) for step in steps],
    "F": [(n_classes, dim, energy * step) for step in steps],
    "K": [(K, dim, energy) for K in sorted({max(2, round(n_classes * step)) for step in steps})],
}
sweeps = pd.concat(
    search(LEARNERS, icl.spiked_spectrum(K, max(1, isotropy * K), F), d, n_queries, varied=varied)
    for varied, settings in points.items()
    for K, d, F in settings
)

figure, axes = plots.panels(3, columns=3, height=2.9, sharey=True)
for panel, varied in zip(axes, points, strict=True):
    own = sweeps[sweeps["varied"] == varied]
    ends = np.array([own["scale"].min(), own["scale"].max()])
    panel.loglog(ends, 5 * ends, ":", color=plots.GREY, label="slope 1")
    for name, found in own.groupby("learner"):
        draw_curve(panel, found, "scale", "S", name, **STYLES[name])
    panel.set(title=f"varying {varied}", xlabel="dK²/F²", ylabel="examples a class, S")
axes[0].legend(loc="lower right")
chapter.figure(
    figure,
    "sweeps",
    caption=f"The examples needed for an error of {target:g}, around $K = {n_classes}$, $F$ = "
    f"{energy:,g} and $d$ = {dim:,}, with a spiked spectrum of stable rank {isotropy:g} $K$. Lines "
    f"parallel to the dotted one follow the paper's scale. Each point is the mean of {n_repeats} "
    f"searches on {n_queries:,} queries, with a 95% band. A point is left out if no $S$ reaches the "
    "target.",
    alt="Three logarithmic plots in which the two learners' lines lie on top of each other.",
    data=sweeps,
)

PREDICTED = {"d": 1, "F": -2, "K": 2, "K, after dividing S by log K": 2}
exponents = {}
for (name, varied), found in sweeps.groupby(["learner", "varied"]):
    exponents[name, varied] = exponent(found[varied], found["S"], found["S"])
    if varied == "K":
        reduced = found["S"] / np.log(found["K"])
        exponents[name, list(PREDICTED)[-1]] = exponent(found["K"], reduced, found["S"])
chapter.table(
    pd.DataFrame(
        {"power of": varied, "predicted": power}
        | {name: shown(exponents[name, varied]) for name in LEARNERS}
        for varied, power in PREDICTED.items()
    ),
    "Fitted exponents with 95% intervals. One is not measurable if, somewhere in its sweep, a single "
    "example is enough or no number is.",
)

# %% [markdown]
# The power of $K$ comes out a little above 2. That is the logarithm which appendix H.1 sets aside: the
# right class must beat the luckiest of $K-1$ rivals, whose luck grows like $\sqrt{\log K}$.


# %% tags=["hide-input"]
def follows_scale(name):
    powers = [varied for varied in PREDICTED if varied != "K"]
    check = every([agrees(exponents[name, v], PREDICTED[v], within=0.25) for v in powers])
    in_d, in_F, in_K = (shown(exponents[name, varied]) for varied in powers)
    return {
        "check": check,
        "evidence": f"For an error of {target:g} at stable rank {isotropy:g} $K$, the exponent of $d$ "
        f"is {in_d}, that of $F$ is {in_F}, and that of $K$, after one factor of $\\log K$, is "
        f"{in_K}. The scale predicts 1, −2 and 2; we allow 0.25 either way.",
    }


chapter.claim(
    "attention-scale",
    "Appendix H.1",
    "Linear attention (with $W = I$) reaches a small error with $S$ of the order $dK^2/F^2$, up to "
    "logarithms.",
    **follows_scale("linear attention"),
)
chapter.claim(
    "nearest-mean-scale",
    "Proposition 8, for the nearest class mean",
    "The nearest class mean also needs $S$ of the order $dK^2/F^2$.",
    **follows_scale("nearest mean"),
)

# %% [markdown]
# ## What stable rank does to the constant
#
# The scale does not mention stable rank, but the constant in front of it does. As stable rank falls,
# Lemma 7 loosens and both learners need more. Then they part: below some point, linear attention's
# [error floor](theorem_5.ipynb) is above the target, and no $S$ will do.

# %% tags=["hide-input"]
by_rank = pd.concat(
    search(LEARNERS, icl.spiked_spectrum(n_classes, rank, energy), dim, n_queries, stable_rank=rank)
    for rank in np.geomspace(1.2, n_classes, 10)
).assign(multiple=lambda found: found["S"] / found["scale"])
figure, axes = plots.panels(height=2.9)
axes.set(yscale="log", xlabel="stable rank", ylabel="S ÷ (dK²/F²)")
for name, found in by_rank.groupby("learner"):
    draw_curve(axes, found, "stable_rank", "multiple", name, **STYLES[name])
stuck = by_rank.loc[np.isinf(by_rank["S"]) & (by_rank["learner"] == "linear attention")]
if len(stuck):
    label = "linear attention never gets there"
    axes.axvspan(1, stuck["stable_rank"].max(), color=plots.GREY, alpha=0.15, lw=0, label=label)
axes.legend()
chapter.figure(
    figure,
    "constant",
    caption=f"The examples needed for an error of {target:g}, as a multiple of the paper's scale, for "
    f"spiked spectra with $K = {n_classes}$. Means of {n_repeats} searches on {n_queries:,} queries, "
    "with 95% bands.",
    alt="Two curves agree at high stable rank and climb as it falls. That of attention ends early.",
    data=by_rank,
)

# %% [markdown]
# ## A learner that pools the classes
#
# Both learners so far estimate each centre from its own $S$ examples, and so does the argument for
# $d/\Delta^4$. But suppose that the spectrum is flat with rank $r$, much smaller than $K$. Then the
# centres share an $r$-dimensional subspace, and *all* $KS$ examples help to find it.
#
# So project the class averages onto their top $r$ principal directions before scoring. That keeps the
# signal and only $r/K$ of the noise's variance, which suggests
#
# $$S \approx \frac rK \cdot \frac{dK^2}{F^2}.$$
#
# If $r$ is a fixed share of $K$, this changes only a constant. If $r$ grows like $\sqrt K$, which
# appendix H.1 allows, the saving grows without limit.


# %%
def pooled(rank):
    def learner(averages, queries):
        top = torch.linalg.eigh(averages @ averages.mT).eigenvectors[:, :, -rank:]
        return queries @ (averages.mT @ top) @ top.mT

    return learner


# %% tags=["hide-input"]
RANKS = {"K/2": lambda K: K // 2, "2√K": lambda K: round(2 * K**0.5)}
# Strong centres and a huge d isolate the term of Theorem 5 that depends on S.
CENTRE_ENERGY, POOLED_DIM, n_pooled = 500, 10**8, max(1, n_queries // 5)
contest = pd.concat(
    search(
        {"linear attention": linear_attention, "pooled": pooled(rank_of(K))},
        icl.flat_spectrum(K, rank_of(K), CENTRE_ENERGY * K),
        POOLED_DIM,
        n_pooled,
        growth=growth,
        rank=rank_of(K),
    )
    for growth, rank_of in RANKS.items()
    for K in pooled_classes
).assign(multiple=lambda found: found["S"] / found["scale"])

figure, axes = plots.panels(2, height=2.9, sharey=True)
for panel, growth in zip(axes, RANKS, strict=True):
    panel.set(yscale="log", title=f"rank {growth}", xlabel="classes K", ylabel="S ÷ (dK²/F²)")
    plots.log_x(panel, pooled_classes)
    for name, found in contest[contest["growth"] == growth].groupby("learner"):
        draw_curve(panel, found, "K", "multiple", name, **STYLES[name])
    panel.yaxis.set_major_formatter("{x:g}")
    panel.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "25" else "")
axes[0].legend(loc="lower left")
chapter.figure(
    figure,
    "pooled",
    caption="Proposition 8 says that no curve here can fall towards 0. Compare the pooled learner "
    r"at rank $K/2$ and at rank $2\sqrt K$. Flat spectra of known rank, with $F/K$ = "
    f"{CENTRE_ENERGY}, $d$ = {POOLED_DIM:,} and a target error of {target:g}. Means of {n_repeats} "
    f"searches on at least {n_pooled:,} queries, with 95% bands.",
    alt="At rank K/2 both curves are level. At rank 2√K the pooled learner's falls steadily.",
    data=contest,
)

# %% [markdown]
# Two readings predict different slopes for the pooled learner at rank $2\sqrt K$: at least 0 if the
# proposition covers it, and $-1/2$ if the argument above is right. We draw the line halfway between.
# Both learners also gain a little as the rank grows and their error floor recedes, so the cleanest
# measure of pooling is the gap between the two curves.

# %% tags=["hide-input"]
slopes = {}
for growth, own in contest.groupby("growth"):
    plain, best = (own[own["learner"] == name] for name in ("linear attention", "pooled"))
    both = np.stack([plain["S"], best["S"]])
    with np.errstate(invalid="ignore"):  # neither learner may reach the target
        gap = both[0] / both[1]
    slopes[growth] = {
        "attention": exponent(plain["K"], plain["multiple"], plain["S"]),
        "pooled": exponent(best["K"], best["multiple"], best["S"]),
        "mended": exponent(best["K"], best["multiple"] * best["K"] / best["rank"], best["S"]),
        "gap": exponent(best["K"], gap, both),
    }
half, root = slopes["K/2"], slopes["2√K"]
span = f"$K$ from {pooled_classes[0]} to {pooled_classes[-1]}"
chapter.claim(
    "proposition-8",
    "Proposition 8",
    r"For every spectrum and every learner, a constant error requires $S = \Omega(dK^2/F^2)$.",
    check=at_least(half["pooled"], -0.25) & at_least(root["pooled"], -0.25),
    correction=(
        "None of our learners beats that scale when the rank is proportional to $K$. For a flat "
        "spectrum of rank $r$, the best of them needs only about $dKr/F^2$.",
        at_least(half["pooled"], -0.25)
        & every([agrees(each["mended"], 0, within=0.25) for each in (half, root)]),
    ),
    evidence=f"This is a simulation, not a proof. For {span}, the pooled learner's $S$ divided by "
    f"$dK^2/F^2$ has an exponent in $K$ of {shown(half['pooled'])} at rank $K/2$, and "
    f"{shown(root['pooled'])} at rank $2\\sqrt K$. Dividing by $dKr/F^2$ instead makes the latter "
    f"{shown(root['mended'])}.",
)
chapter.claim(
    "attention-low-rank",
    "Appendix H.1, at low stable rank",
    r"The order $dK^2/F^2$ is still enough for linear attention when the stable rank grows only "
    r"like $\sqrt K$.",
    check=at_most(root["attention"], 0.25),
    evidence=f"At rank $2\\sqrt K$, for {span}, its $S$ divided by $dK^2/F^2$ has an exponent in $K$ "
    f"of {shown(root['attention'])}. We allow 0.25 for logarithms.",
)
chapter.claim(
    "near-optimal",
    "Appendix H.1, near-optimality",
    r"Linear attention needs nearly as few examples as any learner, down to a stable rank of about "
    r"$\sqrt K$.",
    check=at_most(half["gap"], 0.25) & at_most(root["gap"], 0.25),
    correction=(
        "It stays within a constant of the learners that we tried when the stable rank is "
        "proportional to $K$.",
        at_most(half["gap"], 0.25),
    ),
    evidence=f"In simulation, for {span}, attention's $S$ divided by the pooled learner's has an "
    f"exponent in $K$ of {shown(half['gap'])} at rank $K/2$, and {shown(root['gap'])} at rank "
    r"$2\sqrt K$. We allow 0.25 for logarithms.",
)

# %% [markdown]
# A simulation over a finite range of $K$ cannot settle a statement about limits, and it cannot show
# that no better learner exists. This one also favours pooling: the rank is exactly low, the learner
# is told it, and $d$ is huge. What it suggests is a missing condition. The requirement $d/\Delta^4$
# describes centres about which nothing else is known, and a low-rank spectrum is extra knowledge.
# Theorem 5 itself does not rest on the proposition.
#
# Last, a finding like this deserves a check of the shortcut. Here are all three learners on whole
# tasks from Definition 1, at a size where those are affordable.

# %% tags=["hide-input"]
spectrum, S, d, n_checked = icl.flat_spectrum(16, rank=8, energy=300), 1, 100, 12_000
whole = icl.sample_tasks(spectrum, [S] * 16, d, n_checked, query_class=0, seed=seed)
averages = torch.nn.functional.one_hot(whole.labels, 16).float().mT @ whole.inputs / S
short = draw(spectrum, d, 4 * n_checked)
errors = {
    name: (
        Estimate.mean(learner(averages, whole.query[:, None]).argmax(dim=2)[:, 0] != 0),
        Estimate.mean(mistakes(learner, short, S).mean(dim=1).cpu()),
    )
    for name, learner in (LEARNERS | {"pooled": pooled(8)}).items()
}
chapter.claim(
    "shortcut",
    "This book",
    "Tasks drawn in $2K$ coordinates give the same errors as whole tasks in $d$.",
    check=every([agrees(a - b, 0, within=0.04) for a, b in errors.values()]),
    evidence=f"With $K = 16$, $d = {d}$, $S = {S}$ and rank 8, the errors on {n_checked:,} whole tasks "
    f"and {4 * n_checked:,} short queries are: "
    + "; ".join(f"{name}, {a:.3f} and {b:.3f}" for name, (a, b) in errors.items())
    + ".",
)

# %% [markdown]
# ## Try it
#
# 1. Set `target` to 0.01. Do the exponents change, or only the constant? Where does linear attention
#    now give up?
# 2. Set `energy` to 1000. The query's own noise, which no example can remove, now matters. Which
#    exponents move away from the prediction, and in which direction?
# 3. Make `pooled` keep twice the true rank. Predict its $S$ from the argument above, then look.
