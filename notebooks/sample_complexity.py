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
# Theorem 5 says how many examples are enough for linear attention. **Could a cleverer learner manage with
# far fewer?** The paper says no. That is right when the stable rank is high, but not when it is low.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
target: float = 0.1  # the K-way error to reach, below 0.5
n_classes: int = 8  # K, where the sweeps start
dim: int = 4_000_000  # d, where the sweeps start; it costs nothing
energy: float = 3200.0  # F, where the sweeps start
isotropy: float = 0.6  # stable rank divided by K, in the sweeps
pooled_classes: list[int] = None  # K for the pooled learner; by default set by the profile
n_queries: int = None  # queries behind each search for S; by default set by the profile
n_repeats: int = None  # independent searches at each point; by default set by the profile

# %% tags=["hide-input"] jupyter={"source_hidden": true}
import numpy as np
import pandas as pd
import torch
from scipy.optimize import brentq

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_least, at_most

chapter = Chapter(
    globals(),
    pooled_classes={"smoke": [81, 144], "recorded": [81, 144, 256, 400], "paper": [81, 400, 2025]},
    n_queries={"smoke": 400, "recorded": 1_600, "paper": 20_000},
    n_repeats={"smoke": 2, "recorded": 5, "paper": 10},
)
if not 0 < target < 0.5:
    raise icl.InputError(f"target must lie between 0 and 0.5, not {target}.")
if not 0 < isotropy <= 1:
    raise icl.InputError(f"isotropy must be above 0 and at most 1, not {isotropy}.")
if dim < 8 * n_classes:
    raise icl.InputError(f"dim must be at least 8 × n_classes = {8 * n_classes}, not {dim}.")
if len(set(pooled_classes)) < 2 or min(pooled_classes) < 4:
    raise icl.InputError(f"pooled_classes needs two sizes, each 4 or more, not {pooled_classes}.")
if min(n_queries, n_repeats) < 2:
    raise icl.InputError(f"n_queries and n_repeats must be 2 or more, not {n_queries, n_repeats}.")

# %% [markdown]
# ## Where the scale comes from
#
# Give each of $K$ classes $S$ examples, and take two centres a distance $\Delta$ apart. A class average is off by
# about $1/\sqrt S$ in each of $d$ coordinates, so its overlap with a noisy query is off by about $\sqrt{d/S}$.
# The right class leads by about $\Delta^2$, so it needs $S \gtrsim d/\Delta^4$. Appendix D takes this
# requirement from [Giraud and Verzelen](../related-work.md#giraud2019partial), and then bounds $\Delta$.
#
# > **Lemma 7.** The closest two centres satisfy $\Delta^2 \le 2F/(K-1)$.
#
# The smallest squared distance is at most the average one, which the centres' energy $F$ limits.


# %%
def closest(K, rank, seed):
    """The largest Δ² in many tasks of energy 1."""
    spectrum, (i, j) = icl.flat_spectrum(K, rank, 1), np.triu_indices(K, 1)
    centres = icl.sample_tasks(spectrum, [1] * K, K, n_queries, seed=seed).centers
    return float(torch.cdist(centres, centres)[:, i, j].amin(dim=1).max() ** 2)


gaps = chapter.sweep(closest, K=[3, 4, 8], rank=[1, 2, 3])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
what = "the largest squared distance over its bound"
chapter.claim(
    "lemma-7",
    "Lemma 7",
    "The centres' energy limits how far apart the closest two can be.",
    check=at_most(gaps.closest / (2 / (gaps.K - 1)), 1, what),
    evidence=f"Each case has {n_queries:,} tasks.",
    control=("$K$ for $K - 1$", at_most(gaps.closest / (2 / gaps.K), 1, what)),
)

# %% [markdown]
# Together, the two give *the scale* $dK^2/F^2$, which is $d/m^2$ for the signal $m = F/K$.
#
# > **Proposition 8.** Reaching a constant error requires $S = \Omega(dK^2/F^2)$.
#
# Appendix H.1 finds that linear attention needs no more, up to logarithms, given a strong signal and a
# stable rank $r$ above about $\sqrt K$. It concludes that attention is nearly optimal, so we read the
# proposition as a claim about every learner.
#
# ## Measuring it
#
# The scale exceeds 1 only if $d > m^2$, so we need a huge $d$, and a shortcut. Our learners use only inner
# products with the $K$ class averages. Outside the centres' own $K$ coordinates, these are $K$ vectors of
# pure noise. Choose axes one at a time, each along what is new in the next vector. That vector then has
# standard Gaussian coordinates on the earlier axes, and a $\chi$-distributed length on its own. This is
# *Bartlett's decomposition*, and it lets $2K$ coordinates stand in for $d$ exactly.


# %%
def draw(spectrum, d, seed):
    """Tasks with one query a class, as a function from S to their inner products."""
    K, generator = len(spectrum), torch.Generator(chapter.device).manual_seed(seed)
    n = -(-n_queries // K)

    def normal(columns):
        return torch.randn(n, K, columns, generator=generator, device=chapter.device)

    squares = np.random.default_rng(seed).chisquare(d - K - np.arange(K), (n, K))
    lengths = torch.tensor(squares**0.5, dtype=torch.float32, device=chapter.device)
    values = torch.tensor(spectrum, dtype=torch.float32, device=chapter.device)
    centres = icl.haar_frames(n, K, K, generator, torch.float32) * values
    noise = torch.cat([normal(K), normal(K).tril(-1) + lengths.diag_embed()], dim=2)
    queries = normal(2 * K)
    queries[..., :K] += centres
    mixed = centres @ noise[..., :K].mT
    gram = centres @ centres.mT, mixed + mixed.mT, noise @ noise.mT
    overlaps = queries[..., :K] @ centres.mT, queries @ noise.mT
    # An average is its centre plus noise / √S.
    return lambda S: (
        gram[0] + gram[1] / S**0.5 + gram[2] / S,  # averages with averages
        overlaps[0] + overlaps[1] / S**0.5,  # queries with averages
    )


# %% [markdown]
# Linear attention answers the largest overlap; we give it $W = I$, which
# [the trained matrix resembles](inside_max_margin.ipynb). We search for the $S$ at which its error
# falls to the target, and vary $d$, $F$ and $K$ in turn.


# %%
def attention(gram, overlaps, noise):
    return overlaps


def examples_needed(learner, tasks, d, scale):
    """The real S that reaches the target. It is NaN if none near the scale does."""

    def excess(log_S):
        answers = learner(*tasks(np.exp(log_S)), d / np.exp(log_S)).argmax(dim=2)
        found = np.mean(answers.cpu().numpy() != np.arange(answers.shape[1]))
        return np.log((found + target / 10) / (1.1 * target))

    try:
        return np.exp(brentq(excess, *np.log([scale / 100, scale * 1000]), xtol=0.03))
    except ValueError:  # the error is on one side of the target at both ends
        return np.nan


def vary(varied, factor, repeat, seed):
    K = max(2, round(n_classes * factor)) if varied == "K" else n_classes
    d = dim * factor**2 if varied == "d" else dim
    F = energy / factor if varied == "F" else energy
    tasks = draw(icl.spiked_spectrum(K, max(1, isotropy * K), F), d, seed)
    scale = d * K**2 / F**2
    return {"scale": scale, "S": examples_needed(attention, tasks, d, scale)}


sweeps = chapter.sweep(vary, varied="dFK", factor=[0.5, 1, 2], repeat=range(n_repeats))


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def power(x, y):
    return Estimate.slope(np.log(x), np.log(y))


slopes = [power(rows.scale, rows.S) for _, rows in sweeps.groupby("varied", sort=False)]
in_d, in_F, in_K = (f"{s:.2f}" if np.isfinite(s.value) else "unknown" for s in slopes)
chapter.say(
    f"If the scale is right, $S$ grows as its first power. For an error of {target:g}, the power is {in_d} "
    f"as $d$ varies, {in_F} as $F$ does, and {in_K} as $K$ does, where more rivals should add a logarithm. "
    f"Each is fitted to {3 * n_repeats} searches on {n_queries:,} queries, with a 95% interval."
)

# %% [markdown]
# ## A learner that needs fewer
#
# The argument for $d/\Delta^4$ estimates each centre from its own examples. But if the spectrum is flat with
# rank $r$, the centres share $r$ directions, and *all* the examples help to find them. A *pooled*
# learner reads those directions off the averages' inner products with one another, and discounts the
# query's overlaps in all other directions. The book's own theorems, which follow, are not peer
# reviewed.
#
# > **Theorem G (this book).** Take a flat spectrum and an error $0 < \varepsilon < 1$, and put
# > $L = \ln(K/\varepsilon)$. Let $r \ge 4L$ and $m \ge 16L$.
# >
# > (a) With $S = \lceil 16L\,dKr/F^2 \rceil$, the pooled learner errs at most $\varepsilon$ as $d \to \infty$.
# >
# > (b) For every $W$ and $S$, linear attention's pairwise error is at least $\frac12 - m\sqrt{S/(d-4)}$.
#
# Pooling keeps the signal but only $r/K$ of the noise, so it needs about $r/K$ of the scale. Attention's $W$ is
# fixed before the task is drawn, so it cannot follow.
#
# <details><summary>Proof</summary>
#
# **The learner.** Let the rows of $M$ be the centres and those of $A = M + Z/\sqrt S$ the class averages,
# where $Z$ is standard Gaussian. The query is $x = \mu_* + z$, and $e_k$ is the $k$th coordinate vector.
# Put $s = S/d$, $y = Ax$, $C = AA^\top$ and $\hat\Gamma = C - I/s$. The learner answers the class $k$ with the
# least *cost*, $(y - \hat\Gamma e_k)^\top C^{-1} (y - \hat\Gamma e_k)$.
#
# **(a), step 1: a large dimension.** Fix the centres, and put $\Gamma = MM^\top$ and $C_0 = \Gamma + I/s$. Then
#
# $$\begin{aligned} \hat\Gamma - \Gamma = C - C_0 ={}& (MZ^\top + ZM^\top)/\sqrt S \\ &+ (ZZ^\top - dI)/S. \end{aligned}$$
#
# The vector $g = Zx/\lVert x\rVert$ is standard Gaussian and independent of $z$. So
# $y_0 = \Gamma e_* + Mz + g/\sqrt s$ is Gaussian with mean $\Gamma e_*$ and covariance $C_0$, and
# $y - y_0 = (\lVert x\rVert/\sqrt d - 1)\, g/\sqrt s$.
#
# Now $K$, $s$, $1/s$, $\lVert C_0^{-1}\rVert$ and the mean square of $y_0$ are all below a fixed power of $F$.
# So both differences have a mean square of at most such a power, divided by $d$. Take any positive
# $\eta \le 1$. By Markov's inequality, once $d$ exceeds a fixed power of $F/\eta$, putting
# $(y_0, \Gamma, C_0)$ for $(y, \hat\Gamma, C)$ moves no cost by more than $\eta$, except with chance $\eta$.
#
# **Step 2: one rival.** After that change, rival $k$'s cost minus the right class's is a Gaussian $X$ with
# mean $D$ and variance $4D$, where
#
# $$\begin{aligned} D &= (e_* - e_k)^\top \Gamma C_0^{-1} \Gamma (e_* - e_k) \\ &= \frac{2\lambda^4}{\lambda^2 + 1/s} \sum_{i \le r} w_i^2. \end{aligned}$$
#
# Here $\lambda^2 = F/r$, and $w = U^\top(e_* - e_k)/\sqrt2$ for the centres' random orthogonal factor $U$. The
# rival can win only if $X \le 2\eta$. By Markov's inequality again, that has a chance of at most
# $e^{\eta/2}\,\mathbb E e^{-X/4} = e^{\eta/2} e^{-D/8}$.
#
# **Step 3: the centres.** The vector $w$ is uniform on the unit sphere of $\mathbb R^K$, so the
# [sphere lemma](error_exponents.ipynb) gives
#
# $$\mathbb E e^{-D/8} \le \Big(1 + \frac{\lambda^4}{2K(\lambda^2 + 1/s)}\Big)^{-r/2}.$$
#
# Put $q = 4L/r$, which is at most 1. The condition on $m$ makes $\lambda^2$ at most $\lambda^4/(4Kq)$, and the
# choice of $S$ does the same for $1/s$. So the bracket is at least $1 + q \ge e^{q/2}$, and the mean is at most
# $e^{-qr/4} = \varepsilon/K$. Summed over the rivals, the error is at most $e^{\eta/2}\varepsilon + \eta$.
#
# Letting $\eta$ tend to 0 proves (a). With $\eta = \varepsilon$, the error is at most $3\varepsilon$ once $d$ exceeds a fixed power of
# $F/\varepsilon$. So powers of $\ln d$ cannot make up for the factor $r/K$. With $m = K$, $r$ between
# $\sqrt K$ and $K$, and $d$ training tasks, the example also meets appendix H.1's conditions.
#
# **(b)** This part holds for any spectrum with $m \ge 1$, and $d > 4$. If $W = 0$ the error is ½. Otherwise put
# $b = \mu_* - \mu_k$, and let $v$ be the unit vector along $Wx$. Given the centres and the query, the
# error is $\Phi(-b \cdot v\,\sqrt{S/2})$, where $\Phi$ is the normal distribution function. Its slope is at
# most $1/\sqrt{2\pi}$, so the error is at least $\frac12 - |b \cdot v|\sqrt{S/(4\pi)}$.
#
# Given $x$, every rotation that fixes $x$ keeps the law of $b$. Splitting $v$ along $x$ and across it, the mean
# of $(b \cdot v)^2$ is at most that of $(b \cdot x)^2/\lVert x\rVert^2 + \lVert b\rVert^2/(d-1)$,
# and $\mathbb E\lVert b\rVert^2 = 2m$. Now $\lVert x\rVert^2$ is at least the squared length of $z$ outside a
# plane that holds both centres. That is a $\chi^2$ variable with $d - 2$ degrees of freedom. It is independent
# of $b \cdot x$, and its reciprocal has mean $1/(d-4)$.
#
# Last, $b$ has the law of $\sqrt2\,\mu_*$, and $\mathbb E\lVert\mu_*\rVert^4 \le 3m^2$. So Cauchy and
# Schwarz's inequality gives $\mathbb E(b \cdot x)^2 \le 2m + 6m^2$. Altogether
# $\mathbb E(b \cdot v)^2 \le 10m^2/(d-4)$, and 10 is less than $4\pi$. ∎
#
# </details>
#
# On these spectra, no learner does much better than the pooled one.
#
# > **Theorem H (this book).** For any spectrum and $d > 2K + 1$, every learner with a $K$-way error of at most
# > $\varepsilon$ has
# >
# > $$\begin{aligned} &\frac{(S+1)F^2}{Kr} + F \\ &\quad\ge 2(d - 2K - 1)\big((1-\varepsilon)\ln K - \ln 2\big). \end{aligned}$$
#
# For large $d$, this says $S \gtrsim dKr \ln K/F^2$. The examples reveal only a sliver of each centre, and so
# the query carries little information about its class. Naming one of $K$ classes takes about $\ln K$ nats of it.
#
# <details><summary>Proof</summary>
#
# The query's class is uniform. Write the centres as the rows of $M = U\Lambda V^\top$, and put
# $Q = \sum_i \lambda_i^4$, which is at most $\lambda_1^2 F = F^2/r$.
#
# **Step 1: help the learner.** The examples' deviations from their class averages are independent of all
# else, so only the averages $A$ matter. Let $P$ project on their span. Tell the learner $U$, and each centre's
# projection $P\mu_k$ and length. None of this depends on the query's class.
#
# A rotation that fixes the span changes nothing that was told. So the rest of $\mu_k$ is $t_k u$, where the
# length $t_k \le \lVert\mu_k\rVert$ is known and $u$ is a uniform unit vector in the other $d - K$ dimensions.
#
# **Step 2: the query's information.** A query from class $k$ is $P\mu_k + t_k u$ plus standard noise. Compare
# its law with that of the noise alone. Inside the span, their Kullback–Leibler divergence is $\lVert P\mu_k\rVert^2/2$.
# Outside, the likelihood ratio is $\ell(x) = \mathbb E_u \exp(t_k\, u \cdot x - t_k^2/2)$. By Jensen's inequality and the
# [sphere lemma](error_exponents.ipynb), the divergence there is at most
# $\ln \mathbb E \ell^2 = \ln \mathbb E \exp(t_k^2\, u \cdot u') \le t_k^4/(2(d-K))$,
# where the first mean is over pure noise, and $u'$ is an independent copy of $u$. The mutual information $J$
# between query and class is at most the mean divergence from any one law, so
# $2J \le \mathbb E\lVert P\mu_1\rVert^2 + \mathbb E\lVert\mu_1\rVert^4/(d-K)$.
#
# **Step 3: the two means.** By convexity, $\lVert\mu_1\rVert^4 \le \sum_i U_{1i}^2 \lambda_i^4$, whose mean is
# $Q/K$. By symmetry, $\mathbb E\lVert P\mu_1\rVert^2 = \sum_i \lambda_i^2\, \mathbb E\lVert Pv_i\rVert^2/K$, where
# the $v_i$ are the columns of $V$.
#
# Rotate space so that they are the first axes. The rows of $Y = \sqrt S\, U^\top A$ have the same span as the
# averages, and $Y$ is $\sqrt S\,\Lambda$ plus standard noise. For its column $y_i$,
# $\lVert Pv_i\rVert^2 = y_i^\top (YY^\top)^{-1} y_i$. This only grows if we keep just the last $d - K$ columns in
# $YY^\top$. Those are pure noise, independent of $y_i$, and the inverse of their Wishart matrix has mean
# $I/(d - 2K - 1)$. Since $\mathbb E\lVert y_i\rVert^2 = S\lambda_i^2 + K$,
#
# $$J \le \frac{(S+1)Q/K + F}{2(d - 2K - 1)}.$$
#
# By Fano's inequality, an error of at most $\varepsilon$ needs $J \ge (1-\varepsilon)\ln K - \ln 2$. ∎
#
# </details>
#
# We race the two learners at a high rank and at a low one, to see whether they keep to both theorems.


# %%
def pooled(gram, overlaps, noise):
    """Minus half of Theorem G's cost, up to a term that all classes share."""
    signal = gram - noise * torch.eye(gram.shape[1], device=chapter.device)
    weights = torch.linalg.solve(gram, signal)
    return overlaps @ weights - (signal * weights).sum(dim=1, keepdim=True) / 2


def race(rank, K, repeat, seed, m=500, d=10**10):
    """What each learner needs, and what the theorems say, in units of the scale."""
    r = K // 2 if rank == "K/2" else min(K, round(3 * K**0.5))
    F, scale, L = K * m, d / m**2, np.log(K / target)
    tasks = draw(icl.flat_spectrum(K, r, F), d, seed)
    information = (1 - target) * np.log(K) - np.log(2)
    least = (2 * (d - 2 * K - 1) * information - F) * K * r / F**2 - 1
    return {
        "r": r,
        "attention": examples_needed(attention, tasks, d, scale) / scale,
        "pooled": examples_needed(pooled, tasks, d, scale) / scale,
        "enough": 16 * L * r / K if r >= 4 * L and m >= 16 * L else np.nan,
        "least": least / scale,
    }


def blinkered(K, repeat, seed, m=500, d=10**10):
    """A control: attention that sees 9/√K of the coordinates, and so of the energy."""
    seen, scale = min(1, 9 / K**0.5), d / m**2
    tasks = draw(icl.flat_spectrum(K, K // 2, seen * K * m), seen * d, seed)
    return examples_needed(attention, tasks, seen * d, scale) / scale


grid = {"K": sorted(set(pooled_classes)), "repeat": range(n_repeats)}
races = chapter.sweep(race, rank=["K/2", "3√K"], **grid)
blinkers = chapter.sweep(blinkered, **grid)


# %%
def below_half(S, seed, K=81, m=500, d=10**10):
    """Theorem G(b): how far under ½ attention's error is, over the most allowed."""
    spectrum, prompt = icl.flat_spectrum(K, 27, K * m), [S, S] + [0] * (K - 2)
    found = icl.error_rate(spectrum, prompt, d, n_tasks=50 * n_queries, seed=seed)
    rate, allowed = Estimate.of(found.pairwise[1]), m * np.sqrt(S / (d - 4))
    return Estimate((0.5 - rate.value) / allowed, rate.stderr / allowed)


starved = chapter.sweep(below_half, S=[2500, 5000])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(2, height=3.4, sharey=True)
drawn = {"theorems": races[["rank", "K", "enough", "least"]].drop_duplicates()}
for panel, (rank, rows) in zip(axes, races.groupby("rank", sort=False), strict=True):
    panel.set(yscale="log", title=f"rank {rank}", xlabel="classes K", ylabel="S ÷ (dK²/F²)")
    for name, color, marker in zip(["attention", "pooled"], plots.COLORS, "os", strict=False):
        means = [{"K": K} | Estimate.mean(S).columns(name) for K, S in rows.groupby("K")[name]]
        points = drawn[f"{name} at rank {rank}"] = pd.DataFrame(means)
        plots.curves(panel, points, "K", name, label=name, color=color, marker=marker)
    panel.plot(rows.K, rows.enough, "--", color=plots.COLORS[1], label="enough to pool (G)")
    panel.plot(rows.K, rows.least, ":", color=plots.GREY, label="needed by all (H)")
    plots.log_x(panel, grid["K"])
    panel.yaxis.set_major_formatter("{x:g}")
    panel.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "25" else "")
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
chapter.figure(
    figure,
    "counterexample",
    caption=f"Proposition 8 says that no learner's curve can keep falling. Flat spectra, with $m = 500$, "
    f"$d = 10^{{10}}$ and an error of {target:g}. Bands are 95% intervals from {n_repeats} searches on "
    f"{n_queries:,} queries.",
    alt="The examples needed by two learners against the number of classes, with two bounds.",
    data=drawn,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def over(limit, learners):
    points = races[learners].div(limit, axis=0)[limit > 0].groupby([races["rank"], races.K])
    return [Estimate.mean(rows[name]) for _, rows in points for name in learners]


def enough_for(learner):
    return at_most(over(races.enough, [learner]), 1, "the $S$ needed over what (a) allows")


def needed(limit):
    return at_least(over(limit, ["attention", "pooled"]), 1, "the $S$ needed over the bound")


gain = Estimate.read(starved, "below_half")
chapter.claim(
    "counterexample",
    "Theorem G",
    "At low rank, pooling the classes needs far fewer examples than any linear attention.",
    check=enough_for("pooled") & at_most(gain, 1, "the gain on ½ over what (b) allows"),
    evidence=f"Part (a) uses the figure's searches, and (b) {50 * n_queries:,} tasks with $W = I$.",
    control=("attention as (a)'s learner", enough_for("attention")),
)
chapter.claim(
    "lower-bound",
    "Theorem H",
    r"In high dimension, no learner manages with much fewer than $dKr\ln K/F^2$ examples a class.",
    check=needed(races.least),
    evidence="The searches are the figure's.",
    control=("$K$ for $r$ in the bound", needed(races.least * races.K / races.r)),
)

# %% [markdown]
# ## What remains true
#
# Proposition 8 holds for linear attention itself, because the proof of Theorem G(b) covers any spectrum
# with $m \ge 1$. For large $d$ it holds for every learner when $r$ is proportional to $K$, as the paper
# assumes of its training tasks. So it also holds for the hardest spectrum of each energy. Theorem 5
# does not rest on the proposition, and the counterexample uses an exactly low rank and a dimension far
# beyond the paper's experiments. Each card below divides the measured $S$ by what it should match, and
# fits a power of $K$ to that ratio. A power near 0 is a match.

# %% tags=["hide-input"] jupyter={"source_hidden": true}
high, low = (rows for _, rows in races.groupby("rank", sort=False))


def keeps_to_scale(rows):
    return at_least(power(rows.K, rows.pooled), -0.15, "the power of $K$ in $S$ over the scale")


def follows_rank(learner):
    left = [power(t.K, t[learner] * t.K / t.r / np.log(t.K)) for t in (high, low)]
    return agrees(left, 0, 0.25, "the power of $K$ left over")


chapter.claim(
    "proposition-8",
    "Proposition 8",
    "On every spectrum, every learner needs of the order of $dK^2/F^2$ examples a class.",
    check=keeps_to_scale(high) & keeps_to_scale(low),
    correction=(
        r"For large $d$ it holds when $r$ is proportional to $K$, but flat spectra need only $dKr\ln K/F^2$ or so.",
        keeps_to_scale(high) & follows_rank("pooled"),
    ),
    evidence=f"Each fit has {len(high)} searches.",
    control=("no pooling", follows_rank("attention")),
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def near(best, S):
    return at_most(power(high.K, S.values / best.values), 0.25, "the power of $K$ in the ratio")


chapter.claim(
    "near-optimal",
    "Appendix H.1, near-optimality",
    "Linear attention needs nearly as few examples as any learner.",
    check=near(high.pooled, high.attention) & near(low.pooled, low.attention),
    correction=(
        "It does when the stable rank is proportional to the number of classes, but at low rank a "
        "learner that pools the classes needs far fewer.",
        near(high.least, high.attention),
    ),
    evidence="We divide attention's $S$ by the pooled learner's and, as mended, by Theorem H's.",
    control=("attention that sees ever fewer coordinates", near(high.least, blinkers.blinkered)),
)

# %% [markdown]
# ## Try it
#
# **Exercise 1.** Pooling should divide $S$ by $K/r$. Does it, at the lower rank?

# %% tags=["solution"] jupyter={"source_hidden": true}
saving = Estimate.mean(low.attention / low.pooled / (low.K / low.r))
shown = f"{saving:.2f}" if np.isfinite(saving.value) else "an unknown factor"
chapter.solution(
    f"Over {len(low)} searches, it divides $S$ by {shown} times $K/r$. "
    "The argument counts only the noise. Attention must also beat the chance overlaps between centres "
    "that cause its [error floor](theorem_5.ipynb), while the pooled learner allows for them."
)
