# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Theorem 5: isotropy lowers the error
#
# We train on well-spread classes, and test on classes of any shape. **How often is the trained
# model wrong, and can more examples always put it right?** This chapter tests the paper's bound
# (section 3.2 and appendix H), and then adds two theorems of the book's own, which are not peer
# reviewed.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
n_classes: int = None  # K; this and the next three are set by the profile by default
dim: int = None  # d, at least K
n_training_tasks: int = None  # B
n_tasks: int = None  # test tasks behind each point
training_count: int = 3  # examples a class in training
count: int = 3  # examples a class in testing, S
signal: float = 48.0  # a test centre's mean squared length, F/K; appendix J.1 has 48

# %% tags=["hide-input"] jupyter={"source_hidden": true}
import numpy as np
import pandas as pd
from scipy.optimize import brentq

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_least, at_most, falls

chapter = Chapter(
    globals(),
    n_classes={"smoke": 16, "recorded": 64, "paper": 128},
    dim={"smoke": 32, "recorded": 128, "paper": 512},
    n_training_tasks={"smoke": 64, "recorded": 256, "paper": 1024},
    n_tasks={"smoke": 2_000, "recorded": 25_000, "paper": 400_000},
)

# %% [markdown]
# ## The statement
#
# As in [the setting](setting.ipynb), there are $K$ classes in $d$ dimensions. The test spectrum
# $\lambda_1 \ge \dots \ge \lambda_K$ has energy $F$ and stable rank $r$, and the prompt holds $S$
# examples of each class. The *pairwise error* is the chance that one particular rival outscores the
# query's class. The *$K$-way error*, that any rival does, is at most $K-1$ times as large.
#
# > **Theorem 5.** Suppose that Assumptions 2, 3, 4 and 10 hold, and $0 < \delta < 1/6$. With
# > probability at least $1 - 6\delta$ over $B$ training tasks, the max-margin solution $W$ has, on a
# > balanced prompt, a pairwise error of at most
# >
# > $$\begin{aligned}
# > & C' \exp\Big(\!-\frac{c\,r}{K} \min\Big\{\frac{d\,r}{\xi^2 K}, \frac{\sqrt d}{\xi}, r\Big\}\Big) \\
# > & + 6 \exp\Big(\!-\frac{c}{\xi K} \min\Big\{\lambda_1 r, \frac{\sqrt S\,F}{\sqrt d}\Big\}\Big),
# > \end{aligned}$$
# >
# > where $c$ and $C'$ are positive constants and $\xi = O\big(\max\{d/B, \log^2(B^2K^2/\delta)\}\big)$.
#
# The two terms are two ways to fail. The centres may be so badly placed that even noiseless data
# misleads the model, or the noise may drown them. The factor $\xi$ is the price of training on only
# $B$ tasks.
#
# **The idea of the proof.** The rival's score minus the right one is a sum of four terms. The first,
# $X_1$, holds only the centres. The others hold the query's noise ($X_2$), the examples' noise
# ($X_3$), and both ($X_4$).
#
# > **Remark 23.** For any $t > 0$, the chance that $X_1 + X_2 + X_3 + X_4 > 0$ is at most
# > $\Pr(X_1 > -t) + \sum_{i=2}^4 \Pr(|X_i| \ge t/4)$.
#
# Only $X_1$ has a nonzero mean, $-\operatorname{Tr}(W)\,F/(dK)$. This is the right class's head
# start, and the proof takes $t$ to be half of it. [Appendix G](inside_max_margin.ipynb) shows that
# training makes the trace large, and [appendix F](haar_concentration.ipynb) shows that each of the
# four events is then rare.
#
# ## Stable rank helps
#
# We compute the max-margin solution on a scaled-up version of the paper's training spectrum. Then
# we raise the stable rank of a spiked test spectrum, at a fixed energy.


# %%
def train(K, d, B):
    spectrum = icl.spiked_spectrum(K, stable_rank=0.6 * K, energy=2.4 * K * d)
    options = {"seed": chapter.seed(f"training {K}"), "device": chapter.device}
    tasks = icl.sample_tasks(spectrum, [training_count] * K, d, B, **options)
    return icl.max_margin(tasks).weight


def simulate(spectrum, S, d, W, seed, effort=1, noise=1):
    """The errors on balanced prompts. W = None is the identity."""
    options = {"n_tasks": effort * n_tasks, "noise": noise, "device": chapter.device}
    return icl.error_rate(spectrum, [S] * len(spectrum), d, 0, W, seed=seed, **options)


def spiked_error(model, S, r, seed):
    spectrum = icl.spiked_spectrum(n_classes, r, n_classes * signal)
    return {"error": simulate(spectrum, S, dim, models[model], seed).pairwise[1]}


W = train(n_classes, dim, n_training_tasks)
models = {"trained": W, "traceless": W - np.trace(W) / dim * np.eye(dim)}
ranks, lengths = np.geomspace(1, n_classes, 7), sorted({1, count, 10 * count})
by_rank = chapter.sweep(spiked_error, model=["trained"], S=lengths, r=ranks)
traceless = chapter.sweep(spiked_error, model=["traceless"], S=[count], r=ranks[::3])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels()
axes.set(yscale="log", xlabel="stable rank r", ylabel="pairwise error")
plots.log_x(axes, ranks.round(1))
plots.curves(axes, by_rank, "r", "error", by="S", label="S = {}")
plots.curves(axes, traceless, "r", "error", label="trace removed", color=plots.GREY, ls="--")
axes.legend(loc="lower left")
chapter.figure(
    figure,
    "test-task",
    caption=f"More examples help little at a low stable rank. Here $K = {n_classes}$, $d = {dim}$, "
    f"$B = {n_training_tasks}$ and $F/K = {signal:g}$. Throughout, bands are 95% intervals, and a "
    "triangle is an upper limit where no error was seen.",
    alt="Pairwise error against stable rank, for several prompt lengths.",
    data={"trained": by_rank, "traceless": traceless},
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
trends = [Estimate.read(table, "error", "S", "r") for table in (by_rank, traceless)]
chapter.claim(
    "stable-rank-helps",
    "Section 3.2",
    "At fixed energy, the error on spiked spectra falls as the stable rank rises.",
    check=falls(trends[0], "the pairwise error"),
    evidence=f"One trained model met {n_tasks:,} tasks at each point.",
    control=("the trace removed from $W$", falls(trends[1], "the pairwise error")),
)

# %% [markdown]
# ## Putting the bound to the test
#
# The paper gives no values for its constants, so we choose them. We take $C' = 1$, and for $\xi$
# the quantity that it stands for in the proof, $\sqrt d\,\|W\|_F/\operatorname{Tr} W$. We find the
# largest $c$ that keeps the bound above a small model's errors, and keep three quarters of it to
# allow for the coarse grid. That bound must then hold for a model four times the size.
#
# The first term dominates when the signal $m = F/K$ is very strong, so we include such tasks. We
# use flat spectra, which err more than spiked ones. Many errors are then too rare to count, so
# `pairwise_error` uses *importance sampling*: it draws tasks from a law that makes errors common, and
# reweights them to undo that.
#
# A test with a fitted constant might pass anything. So two wrong bounds get the same treatment, each
# with its own $c$. One lacks the first term, and the other has $c\,r^2/K$ for that term's $c\,r/K$.


# %%
def flat_errors(K, W, signals):
    d = len(W)
    xi = np.sqrt(d) * np.linalg.norm(W) / np.trace(W)

    def flat_error(m, r, seed):
        task = (icl.flat_spectrum(K, r, K * m), count, count, d, W)
        error = icl.pairwise_error(*task, seed=seed, tolerance=0.2)
        return {"K": K, "d": d, "xi": xi, "error": error}

    grid = np.unique(np.geomspace(1, K / 2, 6).round().astype(int))
    return chapter.sweep(flat_error, m=signals, r=grid)


quarter = [max(3, size // 4) for size in (n_classes, dim, n_training_tasks)]
small = flat_errors(quarter[0], train(*quarter), [signal, 100 * signal])
large = flat_errors(n_classes, W, [signal, 10_000 * signal])


# %%
def bound(version, c, K, d, xi, m, r):
    if version == "Theorem 5":
        spectrum = icl.flat_spectrum(K, r, K * m)
        return icl.theorem5_bound(spectrum, count, d, xi, c=c, c_prime=1)
    geometry = r / K * min(d * r / (xi**2 * K), np.sqrt(d) / xi, r)
    noise = min(np.sqrt(m * r / K), m * np.sqrt(count / d)) / xi
    first = np.exp(-c * geometry * r) if version == "rank squared" else 0
    return first + 6 * np.exp(-c * noise)


def bounds(version, c, table):
    tasks = table[["K", "d", "xi", "m", "r"]].itertuples(index=False)
    return np.array([max(bound(version, c, *task), 1e-100) for task in tasks])


def fit(version):
    def least_room(c):
        return min(bounds(version, c, small) - small.error_high)

    return brentq(least_room, 1e-9, 1e6)


versions = ["Theorem 5", "no first term", "rank squared"]
constants = {version: 0.75 * fit(version) for version in versions}
tested = large.assign(**{v: bounds(v, c, large) for v, c in constants.items()})

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(2, height=3.4)
for panel, (m, rows) in zip(axes, tested.groupby("m"), strict=True):
    panel.set(yscale="log", xlabel="stable rank r", ylabel="pairwise error", title=f"m = {m:,g}")
    plots.log_x(panel, rows.r)
    plots.curves(panel, rows, "r", "error", label="measured")
    for version, color, dashes in zip(versions, plots.COLORS[1:], ["-", ":", "--"], strict=False):
        panel.plot(rows.r, rows[version], dashes, color=color, label=version)
    panel.set_ylim(rows.error_high.min() ** 1.6 + 1e-100, 20)
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
chapter.figure(
    figure,
    "bounds",
    caption="The large model's error, at an ordinary and a very strong signal. A bound that dips "
    f"below it is refuted. Theorem 5's $c = {constants['Theorem 5']:.2f}$ is our fit, not the "
    "paper's.",
    alt="Measured error against stable rank, beside Theorem 5 and two wrong bounds.",
    data={"tested": tested, "fitted on": small},
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
measured = tested[["error", "error_low", "error_high"]].to_numpy().T
ratios = [Estimate.between(*measured / tested[v].to_numpy()) for v in versions]
# The control passes if either wrong bound does, and otherwise shows the one that comes closer.
ratios[1:] = sorted(ratios[1:], key=lambda ratio: ratio.value.max())
stated, *wrong = (at_most(ratio, 1, "the error over the bound") for ratio in ratios)
closer = max(wrong, key=lambda check: [False, None, True].index(check.passed))
chapter.claim(
    "theorem-5",
    "Theorem 5",
    "The error bound, with its constant fitted on a small model, holds for a larger one.",
    check=stated,
    evidence=f"We fitted {len(small)} points at $K = {quarter[0]}$, and tested at $K = {n_classes}$.",
    control=("whichever of the two wrong bounds fares better", closer),
)

# %% [markdown]
# These sizes are too small for Assumption 4 with its constant set to 1, so this tests the bound's
# form beyond what the theorem promises.
#
# ## The error floor
#
# The bound's first term does not shrink as $S$ grows. Some such term is needed, because linear
# attention can stay wrong however many examples it sees. Call the pairwise error of $W = I$ without
# noise the *floor*, $e_0$.
#
# > **Theorem A (this book).** On balanced prompts, $e_0 > 0$ exactly when
# > $\lambda_1/\lambda_K > 1 + \sqrt2$. With noise, every fixed $W$ has a pairwise error of at least
# > $e_0/4$, whatever $S$, $d$ and $F$ are.
#
# The model compares inner products, so a long centre that points roughly the query's way beats the
# query's own short one. No $W$ can correct for this, because each task is rotated at random.
#
# <details><summary>Proof</summary>
#
# *When the floor exists.* Let $u$ and $v$ be the rows of $U$ for the query's class and the rival,
# and let $\Lambda^2$ be diagonal with entries $\lambda_i^2$. Without noise, $W = I$ gives the right class a
# lead of $u^\top \Lambda^2(u - v)$. Turn the pair in its own plane by $\theta = \pi/8$, to
# $p = u\cos\theta - v\sin\theta$ and $q = u\sin\theta + v\cos\theta$. This is again a uniformly random
# orthonormal pair. Now $u = p\cos\theta + q\sin\theta$ and
# $(u - v)/\sqrt2 = p\cos\theta - q\sin\theta$, so the cross terms cancel, and the lead is
#
# $$\sqrt2\,\big(p^\top \Lambda^2 p\,\cos^2\theta - q^\top \Lambda^2 q\,\sin^2\theta\big).$$
#
# This polynomial is positive when $p$ lies along the first axis, so it is zero with probability 0.
# It is least when $p$ lies along the last axis and $q$ along the first. As $\cot\theta = 1 + \sqrt2$,
# that least value is negative exactly when $\lambda_1 > (1 + \sqrt2)\lambda_K$. The lead is then
# negative nearby too, which has positive probability.
#
# *Every $W$.* Count a tie as half an error. Let $\mu$ be the query's centre, and $x = \mu + z$ the
# query. Write $\mu$ minus the rival's centre as $\kappa\mu + b$, with $b$ orthogonal to $\mu$. Then
# $\kappa < 0$ has chance $e_0$. That needs the two centres to have a positive inner product, so
# $e_0 \le \frac12$. With $\nu$ for the examples' noise, the lead is a positive multiple of
#
# $$\kappa\,\mu^\top W x + (b + \nu)^\top W x.$$
#
# 1. The number $\kappa$ depends only on $U$, and the direction of $\mu$ is independent of $U$. So
#    whichever sign $\mu^\top W\mu$ has, $\kappa\,\mu^\top W\mu \le 0$ with chance at least $e_0$.
# 2. Given the centres, $\kappa\,\mu^\top W z$ is symmetric about 0. So the first term is at most 0
#    with chance at least $e_0/2$.
# 3. Given $U$, $\mu$ and $z$, the first term is fixed and the second is symmetric about 0: reflect
#    the centres in the line through $\mu$, and negate $\nu$. So at least half of those cases are
#    errors. ∎
#
# For unequal counts, take $\cos 2\theta = \psi$, the imbalance factor of [Theorem 6](theorem_6.ipynb).
# The same steps give the threshold $\cot\theta = \sqrt{(1 + \psi)/(1 - \psi)}$, and again $e_0/4$.
#
# </details>
#
# So the *condition number* $\lambda_1/\lambda_K$, not the stable rank, decides whether a floor
# exists. Stable rank governs [how low it is](error_exponents.ipynb).
#
# We test both halves. First, at the size of the paper's experiments, we give ever longer prompts to
# three choices of $W$, and to a learner that picks the nearest class mean. Then we count noiseless
# errors on four classes, as the condition number passes the threshold. Errors should begin between 2.41
# and 2.61, whether one singular value is large or three are.

# %%
low_rank = icl.spiked_spectrum(n_classes=10, stable_rank=1.5, energy=480)
e_0 = simulate(low_rank, 1, 20, None, chapter.seed("floor"), 40, noise=0).pairwise[1]
matrices = {"W = I": None, "trained W": train(10, 20, 40)}
matrices["W of rank 3"] = np.diag([1.0] * 3 + [0.0] * 17)
tasks = icl.sample_tasks(low_rank, [1] * 10, 20, 20_000, seed=chapter.seed("centres"))


def long_prompt(learner, S, seed):
    if learner in matrices:
        return {"error": simulate(low_rank, S, 20, matrices[learner], seed).pairwise[1]}
    centers, query = tasks.centers[:, :2].numpy(), tasks.query[:, None].numpy()
    means = centers + np.random.default_rng(seed).normal(size=centers.shape) / S**0.5
    own, rival = np.linalg.norm(means - query, axis=2).T
    return {"error": Estimate.mean(rival < own)}


def noiseless(n_large, condition, seed):
    spectrum = [condition] * n_large + [1] * (4 - n_large)
    return {"error": simulate(spectrum, 1, 4, None, seed, 8, noise=0).pairwise[1]}


learners = [*matrices, "nearest class mean"]
by_length = chapter.sweep(long_prompt, learner=learners, S=10 ** np.arange(5))
conditions = [2, 2.2, 2.4, 2.5, 2.7, 3, 3.5, 4]
by_condition = chapter.sweep(noiseless, n_large=[1, 3], condition=conditions)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, (left, right) = plots.panels(2, height=3.4)
left.set(xscale="log", yscale="log", xlabel="examples a class S", ylabel="pairwise error")
left.set(title="spiked, r = 1.5, K = 10, d = 20, F = 480", ylim=(1e-6, 0.5))
plots.curves(left, by_length, "S", "error", by="learner", marker="o")
left.axhline(e_0.value / 4, color=plots.GREY, ls="--", label="e₀/4")
left.legend(loc="lower left", ncols=2, columnspacing=0.8)
right.set(yscale="log", xlabel="condition number", ylabel="floor e₀", title="K = 4")
plots.curves(right, by_condition, "condition", "error", by="n_large", label="{} large")
right.axvline(1 + np.sqrt(2), color=plots.GREY, ls="--", label="1 + √2")
right.legend(loc="lower right", title="singular values")
chapter.figure(
    figure,
    "floor",
    caption="Linear attention levels off above $e_0/4$, while the nearest class mean errs only through "
    "noise. In the second panel, both spectra begin to err at the threshold, although their stable "
    "ranks there are 1.5 and 3.2.",
    alt="Error against prompt length for four learners, and the floor against the condition number.",
    data={
        "long prompts": by_length,
        "their floor": pd.DataFrame([Estimate.of(e_0).columns("error")]),
        "noiseless": by_condition,
    },
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
shares = by_length[["error", "error_low", "error_high"]] / [e_0.value, e_0.high, e_0.low]
linear, nearest = (
    at_least(Estimate.between(*shares[rows].to_numpy().T), 0.25, "the error over the floor")
    for rows in (by_length.learner.isin(matrices), ~by_length.learner.isin(matrices))
)
onset = by_condition.condition.where(by_condition.error > 0).groupby(by_condition.n_large).min()
begins = agrees(onset, 1.1 + np.sqrt(2), 0.1, "the least condition number with an error")
chapter.claim(
    "error-floor",
    "Theorem A",
    "Past a condition number of 2.41, no number of examples removes linear attention's error.",
    check=linear & begins,
    evidence=f"Each point has {n_tasks:,} tasks, or {8 * n_tasks:,} without noise.",
    control=("the nearest class mean, on 20,000 tasks", nearest),
)

# %% [markdown]
# ## Flat is harder than spiked
#
# A flat spectrum of rank below $K$ crowds the centres into $r$ dimensions. Its $\lambda_K$ is 0, so
# it always has a floor. A spiked spectrum keeps some energy in every direction, which gives each
# class a direction of its own. Its floor vanishes once $r$ reaches
# $r_0 = 1 + (K-1)/(1 + \sqrt2)^2$, which is 2.54 for ten classes.
#
# > **Theorem B (this book).** Take $W = I$ and $K \ge 3$, and fix $d$ and $S$. At a large enough
# > common energy, a spiked spectrum with $r > r_0$ errs less than every flat spectrum of rank below
# > $K$, even one of higher stable rank.
#
# Energy removes the errors that come from noise. Only the flat spectrum has others.
#
# <details><summary>Proof</summary>
#
# A spiked spectrum has $\lambda_1^2/\lambda_K^2 = (K-1)/(r-1)$, which is below $(1 + \sqrt2)^2$ when
# $r > r_0$. By the proof of Theorem A, its noiseless lead over every rival is then at least a fixed
# positive multiple of $F$. Noise moves a lead by an amount of order $\sqrt F$, so the pairwise and
# $K$-way errors tend to 0 as $F$ grows. For each flat spectrum both stay above $e_0/4 > 0$, which
# does not depend on $F$. Finally $r_0 < K - 1$, so the flat one can have the higher stable rank. ∎
#
# </details>


# %%
def family_errors(F, family, seed):
    make = {"spiked": icl.spiked_spectrum, "flat": icl.flat_spectrum}[family]
    grid = [1, 1.5, 2, 3, 4, 6, 8] if family == "spiked" else [1, 2, 3, 4, 6, 8, 9]
    return [
        {"r": r, "error": simulate(make(10, r, F), 3, 20, None, seed + i, effort=4)}
        for i, r in enumerate(grid)
    ]


by_family = chapter.sweep(family_errors, F=[480, 48_000], family=["spiked", "flat"])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(2, height=2.9, sharey=True)
for panel, (F, rows) in zip(axes, by_family.groupby("F"), strict=True):
    panel.set(yscale="log", xlabel="stable rank r", ylabel="K-way error", title=f"F = {F:,}")
    plots.curves(panel, rows, "r", "error", by="family")
    panel.axvline(1 + 9 / (1 + np.sqrt(2)) ** 2, color=plots.GREY, ls="--", label="r₀")
axes[0].legend(loc="upper right")
chapter.figure(
    figure,
    "families",
    caption="Equal stable rank can mean very different errors, at the paper's energy and at a "
    "hundred times more. Here $W = I$, $K = 10$, $d = 20$ and $S = 3$.",
    alt="Error against stable rank for spiked and flat spectra, at two energies.",
    data=by_family,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
flat = Estimate.read(by_family, "error", family="flat", r=6)
past, short = (
    at_least(flat - spiked, 0, "the flat spectrum's extra error")
    for spiked in (Estimate.read(by_family, "error", family="spiked", r=r) for r in (3, 1.5))
)
chapter.claim(
    "stable-rank-order",
    "Theorem B",
    "A flat spectrum can err more than a spiked one of half its stable rank.",
    check=past,
    evidence=f"We set flat $r = 6$ against spiked $r = 3$, on {4 * n_tasks:,} tasks at each energy.",
    control=("the spiked spectrum at $r = 1.5$, below $r_0$", short),
)

# %% [markdown]
# Theorem 5 is untouched, because an upper bound has to cover the hardest spectrum of each stable
# rank. But "a higher stable rank means a lower error" is safe only within a family of spectra.
#
# ## Try it
#
# **Exercise 1.** Appendix H.1 asks for about as many training tasks as dimensions. Train on an
# eighth of $d$. What happens to the error on an isotropic spectrum?

# %% tags=["solution"] jupyter={"source_hidden": true}
isotropic = icl.flat_spectrum(n_classes, n_classes, n_classes * signal)
before, after = (
    Estimate.of(simulate(isotropic, count, dim, each, chapter.seed("few tasks")).pairwise[1])
    for each in (W, train(n_classes, dim, max(1, dim // 8)))
)
chapter.solution(
    f"The pairwise error goes from {before:.4f} to {after:.4f}. Each task adds at most one to the "
    "rank of $W$, so the model ignores most directions of a new task."
)

# %% [markdown]
# **Exercise 2.** The nearest class mean maximises $\mu_k^\top x - \|\mu_k\|^2/2$ over the centres
# $\mu_k$, for a query $x$. Which part can linear attention not express? Why is that harmless at
# stable rank $K$?

# %% tags=["solution"] jupyter={"source_hidden": true}
even = icl.sample_tasks(icl.flat_spectrum(10, 10, 480), [1] * 10, 20, 1000, seed=seed)
spreads = [each.centers.square().sum(dim=2).std() for each in (even, tasks)]
chapter.solution(
    "It lacks the second part, which penalises long centres. At stable rank $K$ they are all equally "
    f"long: their squared lengths have a standard deviation of {spreads[0]:.1f}, against "
    f"{spreads[1]:.1f} at stable rank 1.5."
)
