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

# %%
from functools import cache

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
generator = torch.Generator(chapter.device).manual_seed(seed)


def on_device(array):
    return torch.as_tensor(array, dtype=torch.float32, device=chapter.device)


def normal(*shape):
    return torch.randn(*shape, generator=generator, device=chapter.device)


def draw_centres(spectrum, n_tasks):
    """U Λ. Turning by V would change no distance and no overlap."""
    K = len(spectrum)
    return haar_frames(n_tasks, K, K, generator, torch.float32) * on_device(spectrum)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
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
# Appendix D takes this requirement from [Giraud and Verzelen](../related-work.md#giraud2019partial)'s work on Gaussian mixtures. It remains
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


def separation(spectrum, stable_rank):
    values = FAMILIES[spectrum](n_classes, stable_rank, energy)
    shares = share_of_bound(draw_centres(values, n_tasks)).cpu().numpy()
    quantiles = np.quantile(shares, [0.05, 0.5, 0.95, 1])
    return dict(zip(["q05", "median", "q95", "largest"], quantiles, strict=True))


FAMILIES = {"spiked": icl.spiked_spectrum, "flat": icl.flat_spectrum}
n_tasks = max(100, 4 * n_queries // n_classes)
ranks = np.unique(np.linspace(1, n_classes, 12).round().astype(int))
separations = chapter.sweep(separation, spectrum=FAMILIES, stable_rank=ranks)
simplex = float(share_of_bound(on_device(np.eye(n_classes) - 1 / n_classes)[None]))
separations.tail(3)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(height=2.9)
for name, rows in separations.groupby("spectrum", sort=False):
    axes.plot(rows.stable_rank, rows["median"], "o-", label=name)
    axes.fill_between(rows.stable_rank, rows.q05, rows.q95, alpha=0.2, linewidth=0)
axes.axhline(1, color="black", linestyle="--", linewidth=1, label="Lemma 7")
axes.set(xlabel="stable rank", ylabel="Δ² ÷ the lemma's bound")
axes.legend(loc="center")
chapter.figure(
    figure,
    "separation",
    caption=f"The closest two of {n_classes} centres, in {n_tasks:,} tasks a point. Lines are medians, "
    "and bands hold 90% of the tasks. A spiked spectrum has one large singular value; a flat one has "
    "some equal values, then zeros.",
    alt="The separation as a share of the bound, against stable rank, for two kinds of spectrum.",
    data=separations,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
largest = np.array([separations.largest.max(), simplex])
chapter.claim(
    "lemma-7",
    "Lemma 7",
    r"The closest two centres satisfy $\Delta^2 \le 2F/(K-1)$.",
    check=at_most(largest, 1 + 1e-4),
    evidence=rf"In {len(separations) * n_tasks:,} tasks, $\Delta^2$ reaches at most {largest[0]:.3f} of "
    f"the bound. The corners of a regular simplex, the most even arrangement, reach {simplex:.3f}.",
    control=("$K$ in place of $K - 1$", at_most(largest * n_classes / (n_classes - 1), 1 + 1e-4)),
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
    lengths = on_device(chapter.random.chisquare(d - K - np.arange(K), (n, K))).sqrt()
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
# real number. The tasks stay fixed while $S$ changes, so the error is a nearly smooth curve and a root
# finder can follow it. Repeating the search on new tasks shows how uncertain the answer is.


# %%
def examples_needed(learner, tasks, scale, target):
    """The S that reaches the target: 1 if one example does, infinite if none does."""

    @cache  # each look can cost an eigendecomposition
    def excess(log_count):
        error = float(mistakes(learner, tasks, np.exp(log_count)).mean())
        return np.log((error + target / 10) / (1.1 * target))

    low = high = np.log(max(5 * scale, 1))  # widen a bracket around a first guess
    while excess(low) <= 0:
        if low == 0:
            return 1.0
        low, high = max(low - 1.5, 0), low
    while excess(high) > 0:
        if high > np.log(1e5 * max(scale, 1)):
            return np.inf
        low, high = high, high + 1.5
    return np.exp(brentq(excess, low, high, xtol=0.02))


def search(learners, spectrum, d, n=n_queries, target=target):
    """A row for each repeat and learner. A repeat's learners see the same tasks."""
    K, F = len(spectrum), np.sum(spectrum**2)
    scale, rows = d * K**2 / F**2, []
    for _ in range(n_repeats):
        tasks = draw(spectrum, d, n)
        for name, learner in learners.items():
            S = examples_needed(learner, tasks, scale, target)
            rows.append({"learner": name, "S": S, "multiple": S / scale})
    return pd.DataFrame(rows).assign(K=K, d=d, F=F, scale=scale)


# %% [markdown]
# Now we vary $d$, $F$ and $K$, one at a time. On logarithmic axes a power is a slope.

# %%
LEARNERS = {"linear attention": linear_attention, "nearest mean": nearest_mean}


def spiked(K, F):
    return icl.spiked_spectrum(K, max(1, isotropy * K), F)


def vary(varied, factor):
    K = max(2, round(n_classes * factor)) if varied == "K" else n_classes
    d = max(round(dim * factor**2), 2 * K) if varied == "d" else dim
    return search(LEARNERS, spiked(K, energy * factor if varied == "F" else energy), d)


def power(rows, of, unit=1):
    """The slope of log(S / unit). It is unknown unless every search crossed."""
    crossed = rows.S.between(1, np.inf, "neither") & np.isfinite(unit)
    if rows[of].nunique() < 2 or not crossed.all():
        return Estimate(0.0, np.inf)
    return Estimate.slope(np.log(rows[of]), np.log(rows.S / unit))


def powers(learner):
    own = dict(list(sweeps[sweeps.learner == learner].groupby("varied")))
    found = {varied: power(own[varied], varied) for varied in "dFK"}
    return found | {"K, after log K": power(own["K"], "K", np.log(own["K"].K))}


sweeps = chapter.sweep(vary, varied="dFK", factor=[0.5, 1, 2, 4])
exponents = {learner: powers(learner) for learner in LEARNERS}
sweeps[["varied", "factor", "learner", "scale", "S"]].head(4)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
STYLES = {
    "linear attention": {"color": plots.COLORS[0]},
    "nearest mean": {"color": plots.COLORS[1], "marker": "s", "linestyle": "--"},
    "pooled": {"color": plots.COLORS[2], "marker": "D"},
}


def draw_means(panel, table, x, y):
    """Each learner's mean over repeats, leaving out points where some search never got there."""
    points = pd.DataFrame(
        {"learner": name, x: at}
        | (Estimate.mean(rows[y]).columns(y) if np.isfinite(rows[y]).all() else {y: np.inf})
        for (name, at), rows in table.groupby(["learner", x])
    )
    for name, rows in points[np.isfinite(points[y])].groupby("learner"):
        plots.curves(panel, rows, x, y, label=name, **STYLES[name])
    return points


figure, axes = plots.panels(3, columns=3, height=2.9, sharey=True)
drawn = {}
for panel, (varied, rows) in zip(axes, sweeps.groupby("varied", sort=False), strict=True):
    ends = rows.scale.agg(["min", "max"])
    panel.loglog(ends, 5 * ends, ":", color=plots.GREY, label="slope 1", gid="guide")
    drawn[f"varying {varied}"] = draw_means(panel, rows, "scale", "S")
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
    alt="Three logarithmic plots of the examples needed against the paper's scale.",
    data=drawn,
)

# %% [markdown]
# Appendix H.1 sets logarithms aside, and we should expect one: the right class must beat the luckiest
# of $K-1$ rivals, whose luck grows like $\sqrt{\log K}$. So the power of $K$ passes if it lies between
# those of $K^2$ and $K^2 \log K$. We allow every exponent 0.25 either way.


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def shown(estimate):
    return f"{estimate:.2f}" if np.isfinite(estimate.stderr) else "not measurable"


def follows(found, d, F, K):
    in_K = at_least(found["K"], K - 0.25) & at_most(found["K, after log K"], K + 0.25)
    return agrees(found["d"], d, within=0.25) & agrees(found["F"], F, within=0.25) & in_K


def scale_verdict(found):
    in_d, in_F, in_K, after_log = map(shown, found.values())
    return {
        "check": follows(found, 1, -2, 2),
        "evidence": f"For an error of {target:g} at stable rank {isotropy:g} $K$, the scale predicts "
        f"exponents of 1, −2 and 2. That of $d$ is {in_d}, that of $F$ is {in_F}, and that of $K$ is "
        rf"{in_K}, or {after_log} after dividing $S$ by $\log K$.",
        "control": (
            "the scale $dK/F$, at which averages land near their centres",
            follows(found, 1, -1, 1),
        ),
    }


chapter.claim(
    "attention-scale",
    "Appendix H.1",
    "Linear attention (with $W = I$) reaches a small error with $S$ of the order $dK^2/F^2$, up to "
    "logarithms.",
    **scale_verdict(exponents["linear attention"]),
)
chapter.claim(
    "nearest-mean-scale",
    "Proposition 8, for the nearest class mean",
    "The nearest class mean also needs $S$ of the order $dK^2/F^2$.",
    **scale_verdict(exponents["nearest mean"]),
)

# %% [markdown]
# ## What stable rank does to the constant
#
# The scale does not mention stable rank, but the constant in front of it may. As stable rank falls,
# Lemma 7 loosens, so the closest centres are closer. And linear attention has an
# [error floor](theorem_5.ipynb): once that is above the target, no $S$ will do.


# %%
def at_rank(stable_rank):
    return search(LEARNERS, icl.spiked_spectrum(n_classes, stable_rank, energy), dim)


by_rank = chapter.sweep(at_rank, stable_rank=np.geomspace(1.2, n_classes, 10))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(height=2.9)
axes.set(yscale="log", xlabel="stable rank", ylabel="S ÷ (dK²/F²)")
drawn = draw_means(axes, by_rank, "stable_rank", "multiple")
stuck = drawn[np.isinf(drawn.multiple) & (drawn.learner == "linear attention")]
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
    alt="The examples needed by two learners, against stable rank.",
    data=drawn,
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


RANKS = {"K/2": lambda K: K // 2, "2√K": lambda K: round(2 * K**0.5)}
# Strong centres and a huge d isolate the term of Theorem 5 that depends on S.
CENTRE_ENERGY, POOLED_DIM, n_pooled = 500, 10**8, max(1, n_queries // 5)


def compete(growth, K):
    r = RANKS[growth](K)
    learners = {"linear attention": linear_attention, "pooled": pooled(r)}
    spectrum = icl.flat_spectrum(K, r, CENTRE_ENERGY * K)
    return search(learners, spectrum, POOLED_DIM, n_pooled).assign(r=r)


contest = chapter.sweep(compete, growth=RANKS, K=pooled_classes)
contest.pivot_table("multiple", "K", ["growth", "learner"]).round(2)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(2, height=2.9, sharey=True)
drawn = {}
for panel, (growth, rows) in zip(axes, contest.groupby("growth", sort=False), strict=True):
    panel.set(yscale="log", title=f"rank {growth}", xlabel="classes K", ylabel="S ÷ (dK²/F²)")
    plots.log_x(panel, pooled_classes)
    drawn[f"rank {growth}"] = draw_means(panel, rows, "K", "multiple")
    panel.yaxis.set_major_formatter("{x:g}")
    panel.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "25" else "")
axes[0].legend(loc="lower left")
chapter.figure(
    figure,
    "pooled",
    caption="Proposition 8 says that no curve here can fall towards 0. Flat spectra of known rank, "
    f"with $F/K$ = {CENTRE_ENERGY}, $d$ = {POOLED_DIM:,} and a target error of {target:g}. Means of "
    f"{n_repeats} searches on at least {n_pooled:,} queries, with 95% bands.",
    alt="The examples needed by two learners against the number of classes, for two ranks.",
    data=drawn,
)

# %% [markdown]
# Two readings predict different slopes for the pooled learner at rank $2\sqrt K$: at least 0 if the
# proposition covers it, and $-1/2$ if the argument above is right. We draw the line halfway between.
# Both learners also gain a little as the rank grows and their error floor recedes, so the cleanest
# measure of pooling is the gap between the two curves.


# %%
def slopes(growth):  # the power of K that is left in S, in several units
    own = contest[contest.growth == growth]
    plain, best = (rows for _, rows in own.groupby("learner"))
    share = best.r / best.K
    return {
        "attention": power(plain, "K", plain.scale),
        "pooled": power(best, "K", best.scale),
        "in dKr/F²": power(best, "K", best.scale * share),
        "in dr²/F²": power(best, "K", best.scale * share**2),
        "gap": power(plain, "K", best.S.where(best.S > 1).to_numpy()),
    }


half, root = slopes("K/2"), slopes("2√K")


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def level(unit):
    return every(agrees(each[unit], 0, within=0.25) for each in (half, root))


span = f"$K$ from {pooled_classes[0]} to {pooled_classes[-1]}"
chapter.claim(
    "proposition-8",
    "Proposition 8",
    r"For every spectrum and every learner, a constant error requires $S = \Omega(dK^2/F^2)$.",
    check=at_least(half["pooled"], -0.25) & at_least(root["pooled"], -0.25),
    correction=(
        "None of our learners beats that scale when the rank is proportional to $K$. For a flat "
        "spectrum of rank $r$, the best of them needs only about $dKr/F^2$.",
        at_least(half["pooled"], -0.25) & level("in dKr/F²"),
    ),
    evidence=f"This is a simulation, not a proof. For {span}, the pooled learner's $S$ divided by "
    f"$dK^2/F^2$ has an exponent in $K$ of {shown(half['pooled'])} at rank $K/2$, and "
    f"{shown(root['pooled'])} at rank $2\\sqrt K$. Dividing by $dKr/F^2$ instead makes the latter "
    f"{shown(root['in dKr/F²'])}.",
    control=("$dr^2/F^2$ as the mended scale", level("in dr²/F²")),
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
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

# %%
spectrum, d, n_checked = icl.flat_spectrum(16, rank=8, energy=300), 100, 12_000
whole = icl.sample_tasks(spectrum, [1] * 16, d, n_checked, query_class=0, seed=seed)
short = draw(spectrum, d, 4 * n_checked)
checked = LEARNERS | {"pooled": pooled(8)}


def errors(learner):  # with S = 1, each example is its class's average
    answers = checked[learner](whole.inputs, whole.query[:, None]).argmax(dim=2)
    wrong = mistakes(checked[learner], short, S=1).sum(dim=1).cpu().numpy()
    return {
        "whole": Estimate.frequency(int((answers != 0).sum()), n_checked),
        "short": Estimate.share(wrong, 16),  # a task's queries share its examples
    }


both_ways = chapter.sweep(errors, learner=checked)
both_ways[["learner", "whole", "short"]].round(3)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
gaps = Estimate.read(both_ways, "whole") - Estimate.read(both_ways, "short")
chapter.claim(
    "shortcut",
    "This book",
    "Tasks drawn in $2K$ coordinates give the same errors as whole tasks in $d$.",
    check=agrees(gaps, 0, within=0.04),
    evidence=f"With $K = 16$, $d = {d}$, $S = 1$ and rank 8, the three learners' errors on "
    f"{n_checked:,} whole tasks and on {4 * n_checked:,} short queries differ by at most "
    f"{np.abs(gaps.value).max():.3f}.",
)

# %% [markdown]
# ## Try it
#
# **Exercise 1.** Ask for an error of 0.01. Does the power of $d$ change, or only the constant? At which
# stable ranks does linear attention now give up?

# %% tags=["solution"] jupyter={"source_hidden": true}
attention, spectrum = {"attention": linear_attention}, spiked(n_classes, energy)
found = pd.concat(search(attention, spectrum, d, target=0.01) for d in (dim, 4 * dim))
noiseless = {"counts": [1] * n_classes, "dim": n_classes, "n_tasks": 10_000, "noise": 0}
floors = {
    rank: icl.error_rate(icl.spiked_spectrum(n_classes, rank, energy), seed=seed, **noiseless)
    for rank in np.geomspace(1.2, n_classes, 5)
}
chapter.solution(
    f"The power of $d$ is {shown(power(found, 'd'))}, and $S$ is {found.multiple.mean():.3g} times the "
    "scale. The target sets how many standard deviations of noise the signal must beat, which is a "
    "constant. Attention gives up where it errs on more than 1% even with no noise. That floor is "
    + ", ".join(
        f"{Estimate.of(floor):.2%} at stable rank {rank:.2g}" for rank, floor in floors.items()
    )
    + "."
)

# %% [markdown]
# **Exercise 2.** Lower `energy`, until the query's own noise, which no example can remove, matters.
# Which exponent moves away from the prediction, and in which direction?

# %% tags=["solution"] jupyter={"source_hidden": true}
learner, lines = {"nearest mean": nearest_mean}, []
for F in (20 * n_classes, 400 * n_classes):
    in_F = pd.concat(search(learner, spiked(n_classes, f), dim) for f in (F, 2 * F))
    in_d = pd.concat(search(learner, spiked(n_classes, F), d) for d in (dim, 4 * dim))
    lines.append(f"at $F = {F}$ they are {shown(power(in_F, 'F'))} and {shown(power(in_d, 'd'))}")
chapter.solution(
    f"For the nearest mean's powers of $F$ and $d$: {lines[0]}; {lines[1]}. The query's noise adds a "
    r"variance of order $\Delta^2$ beside $d/S$, so we need $d/S \lesssim \Delta^4 - c\Delta^2$. That "
    "keeps $S$ proportional to $d$, but makes it steeper in $F$, and infinite once $F$ is too small."
)

# %% [markdown]
# **Exercise 3.** Make `pooled` keep twice the true rank. Predict its $S$ from the argument above, then
# look.

# %% tags=["solution"] jupyter={"source_hidden": true}
learners = {kept: pooled(kept) for kept in (20, 40)} | {100: linear_attention}
found = search(learners, icl.flat_spectrum(100, 20, CENTRE_ENERGY * 100), POOLED_DIM, n_pooled)
chapter.solution(
    "Twice the directions keep twice the noise, so the argument predicts twice the $S$. With 100 "
    "classes and rank 20, $S$ as a multiple of the scale is "
    + ", ".join(
        f"{Estimate.mean(rows.multiple):.2f} keeping {kept}"
        for kept, rows in found.groupby("learner")
        if np.isfinite(rows.S).all()
    )
    + ". The argument is rough: the directions are chosen by the data, so the spare ones are those "
    "with the most noise, and even the first 20 are found only in part."
)
