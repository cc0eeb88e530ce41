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
# The paper trains [linear attention](../glossary.md#term-linear-attention) on classes that are well
# spread out, and then tests it on classes of any shape. **How often is the trained model wrong, and can
# more examples always put it right?**
#
# The paper answers with a bound on the error (section 3.2 and appendix H). The bound falls as the classes
# become more evenly spread, or *isotropic*. We test it, and then add two theorems of the book's own,
# which are not peer reviewed. The first says that more examples are not always enough.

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
# What does the paper promise? As in [the setting](setting.ipynb#a-task), a
# [task](../glossary.md#term-task) has $K$ classes in $d$ dimensions, and its
# [prompt](../glossary.md#term-prompt) holds $S$ examples of each class. The class centres have the
# [singular values](../glossary.md#term-singular-value) $\lambda_1 \ge \dots \ge \lambda_K$. Their
# [energy](../glossary.md#term-energy) $F = \sum_i \lambda_i^2$ says how long the centres are. Their
# [stable rank](../glossary.md#term-stable-rank) $r = F/\lambda_1^2$ says over how many directions they
# spread.
#
# The theorem bounds the [pairwise error](../glossary.md#term-pairwise-error): the chance that one
# particular rival class outscores the query's own class. The chance that any rival does so is the
# [K-way error](../glossary.md#term-K-way-error), and it is at most $K-1$ times as large.
#
# Training chooses the model's one matrix, $W$. The theorem needs
# [four assumptions](setting.ipynb#training-and-what-the-theorems-assume) about training.
# The main ones ask for many classes, whose centres are well spread and stand out from the noise. The
# training tasks are random, so training can still go badly. That is the chance $6\delta$ below.
#
# > **Theorem 5.** Suppose that Assumptions 2, 3, 4 and 10 hold, and $0 < \delta < 1/6$. Train on $B$
# > tasks, and let $W$ be the
# > [max-margin solution](../glossary.md#term-max-margin-solution). With probability at least $1 - 6\delta$, the pairwise
# > error of $W$ on such a prompt is at most
# >
# > $$\begin{aligned}
# > & C' \exp\Big(\!-\frac{c\,r}{K} \min\Big\{\frac{d\,r}{\xi^2 K}, \frac{\sqrt d}{\xi}, r\Big\}\Big) \\
# > & + 6 \exp\Big(\!-\frac{c}{\xi K} \min\Big\{\lambda_1 r, \frac{\sqrt S\,F}{\sqrt d}\Big\}\Big),
# > \end{aligned}$$
# >
# > where $c$ and $C'$ are positive constants and $\xi = O\big(\max\{d/B, \log^2(B^2K^2/\delta)\}\big)$.
#
# The bound is strongest when $W$ is a multiple of the identity matrix. The factor $\xi$ says how far the
# trained $W$ may be from that. It is large when there are far fewer training tasks than dimensions.
# The rest of the formula lists three ways for the model to fail.
#
# 1. **Badly placed centres** can mislead the model even without noise. That is the first line, which
#    shrinks as the stable rank grows.
# 2. **Noise in the query** can carry it towards another class. That is $\lambda_1 r = \sqrt{Fr}$ in the
#    second line. More examples do not help here, but longer centres do.
# 3. **Noise in the examples** can hide where the centres are. That is $\sqrt S\,F/\sqrt d$. More examples
#    help here, and more dimensions hurt.
#
# **The idea of the proof.** Take the rival's score minus the right class's score. The rival wins when this is
# positive. Multiplied by $K$, the difference is a sum of four terms. The
# first, $X_1$, holds only the centres. The others hold the query's noise ($X_2$), the examples' noise
# ($X_3$), and both ($X_4$). The rival wins only if one of the four is unusually large.
#
# > **Remark 23.** For any $t > 0$, the chance that $X_1 + X_2 + X_3 + X_4 > 0$ is at most
# > $\Pr(X_1 > -t) + \sum_{i=2}^4 \Pr(|X_i| \ge t/4)$.
#
# The three noise terms average to 0, but $X_1$ averages to $-\operatorname{Tr}(W)\,F/(dK)$. Here the
# *trace* $\operatorname{Tr}(W)$ is the sum of the diagonal of $W$. So the trace gives the right class a
# head start, and the proof takes $t$ to be half of that head start.
# The paper's appendix G shows that [training makes the trace large](inside_max_margin.ipynb). Its
# appendix F shows that [each of the remark's four chances is then small](haar_concentration.ipynb).
#
# ## Stable rank helps
#
# Does the error really fall as the stable rank rises? We train a model as the paper does, but with more
# classes. Then we test it on [spiked spectra](../glossary.md#term-spiked-spectrum), which have one large
# singular value and equal small ones. We raise their stable rank from 1 to $K$ at a fixed energy.
#
# As a [control](../glossary.md#term-control), we also test the same $W$ with its trace removed: we
# subtract the multiple of the identity that makes its diagonal sum to 0. That
# model has no head start, so stable rank should do nothing for it.


# %%
def train(K, d, B):
    """The max-margin W, from centres that are well spread and far above the noise."""
    spectrum = icl.spiked_spectrum(K, stable_rank=0.6 * K, energy=2.4 * K * d)
    tasks = icl.sample_tasks(
        spectrum,
        counts=[training_count] * K,
        dim=d,
        n_tasks=B,
        seed=chapter.seed(f"training {K}"),
        device=chapter.device,
    )
    return icl.max_margin(tasks).weight


def simulate(spectrum, S, d, W, seed, effort=1, noise=1):
    """The errors in effort × n_tasks tasks. W = None is the identity."""
    return icl.error_rate(
        spectrum,
        counts=[S] * len(spectrum),
        dim=d,
        weight=W,
        n_tasks=effort * n_tasks,
        seed=seed,
        noise=noise,
        device=chapter.device,
    )


W = train(n_classes, dim, n_training_tasks)
models = {"trained": W, "traceless": W - np.trace(W) / dim * np.eye(dim)}


# %%
def spiked_error(model, S, r, seed):
    spectrum = icl.spiked_spectrum(n_classes, r, energy=n_classes * signal)
    errors = simulate(spectrum, S, dim, models[model], seed)
    return {"error": errors.pairwise[1]}  # class 1 against the query's class, 0


ranks = np.geomspace(1, n_classes, 7)
lengths = sorted({1, count, 10 * count})
by_rank = chapter.sweep(spiked_error, model=["trained"], S=lengths, r=ranks)
ends = [1, n_classes]
traceless = chapter.sweep(spiked_error, model=["traceless"], S=lengths, r=ends)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels()
axes.set(yscale="log", xlabel="stable rank r", ylabel="pairwise error")
plots.log_x(axes, ranks.round(1))
plots.curves(axes, by_rank, "r", "error", by="S", label="S = {}")
control = traceless.query("S == @count")
plots.curves(axes, control, "r", "error", label="trace removed", color=plots.GREY, ls="--")
axes.legend(loc="lower left")

chapter.figure(
    figure,
    "test-task",
    caption="The trained model's error against the stable rank, with $S$ examples a class. Here "
    f"$K = {n_classes}$, $d = {dim}$, $B = {n_training_tasks}$ and $F/K = {signal:g}$. In every figure "
    "of this chapter, a band is a 95% interval.",
    alt="Pairwise error against stable rank, for several prompt lengths.",
    data={"trained": by_rank, "traceless": traceless},
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def error_halves(table):
    checks = {}
    for S in lengths:
        errors = Estimate.read(table, "error", S=S)
        trend = falls(errors, "the pairwise error")
        what = "the error at stable rank $K$, divided by that at stable rank 1,"
        size = at_most(errors[-1] / errors[0], 0.5, what)
        checks[f"$S = {S}$"] = trend if trend.passed is False else size
    return checks


usual = by_rank.query("S == @count").error.tolist()
longest = by_rank.query("S == @lengths[-1]").error.tolist()
chapter.say(
    f"With {count} examples a class, the error goes from {usual[0]:.1%} at stable rank 1 to "
    f"{usual[-1]:.1%} at stable rank {n_classes}. With ten times as many examples, it goes from "
    f"{longest[0]:.1%} to {longest[-1]:.2%}."
)
chapter.claim(
    "stable-rank-helps",
    "Section 3.2",
    "At fixed energy, the error on spiked spectra falls as the stable rank rises, and ends at most half as large.",
    check=error_halves(by_rank),
    evidence=f"One trained model met {n_tasks:,} tasks at each point. The test also fails if any step "
    "raises the error by more than chance explains.",
    control=("the same $W$ with its trace removed", error_halves(traceless)),
)

# %% [markdown]
# ## Putting the bound to the test
#
# Does the error stay under the bound? The paper gives no values for its constants, so we must choose
# them. We take $C' = 1$. For $\xi$ we take the quantity that it stands for in the proof,
# $\sqrt d\,\|W\|_F/\operatorname{Tr} W$, where $\|W\|_F^2$ is the sum of the squared entries of $W$.
#
# That leaves $c$. We fit it on a small model, with a quarter of the classes, dimensions and training
# tasks of the model above. Then we test it on the large model. A larger $c$ lowers the bound, so we find
# the largest $c$ that keeps the bound above all of the small model's errors. We keep three quarters of
# that value, to leave room for tasks that we did not measure.
#
# Each of the three ways to fail gets its own test tasks, so that no part of the bound goes untested.
# Below, $m = F/K$ is the [signal](../glossary.md#term-signal), a centre's average squared length.
#
# | way to fail | tasks that bring it out | what we vary |
# |---|---|---|
# | badly placed centres | [flat spectra](../glossary.md#term-flat-spectrum) ($r$ equal singular values, then zeros), at an ordinary and at a very strong signal | the stable rank $r$ |
# | noise in the query | stable rank $K$, and a million examples a class | the signal $m$ |
# | noise in the examples | stable rank $K$, and very many dimensions | the dimension $d$ |
#
# To make the test harder, we also use much stronger signals in the test than in the fit.
#
# The examples' term in the bound is $m\sqrt{S/d}$ times a constant. So their noise begins to matter when $d$
# reaches about $S m^2$. At a strong signal that means millions of dimensions, which is too many to train in.
# So the tasks in the table's last row use the identity, $W = I$, for which $\xi = 1$. The paper's proof
# covers this matrix too, because it needs only a $W$ with a small $\xi$.
#
# Many of the errors are too rare to count, so we measure them with
# [`pairwise_error`](setting.ipynb#can-we-trust-the-fast-samplers).

# %%
small_K = max(3, n_classes // 4)
small_d = max(3, dim // 4)
small_B = max(3, n_training_tasks // 4)
weights = {"small": train(small_K, small_d, small_B), "large": W, "identity": None}


def xi_of(weight):
    if weight is None:
        return 1.0
    return np.sqrt(len(weight)) * np.linalg.norm(weight) / np.trace(weight)


def flat_error(model, K, d, r, m, S, seed):
    spectrum = icl.flat_spectrum(K, r, energy=K * m)
    weight = weights[model]
    error = icl.pairwise_error(spectrum, S, S, d, weight, seed=seed, tolerance=0.2)
    return {"xi": xi_of(weight), "error": error}


# %%
def three_ways_to_fail(model, K, d, boost):
    """`boost` multiplies the strong signals."""
    trained = {"model": [model], "K": [K], "d": [d]}
    low_ranks = np.unique(np.geomspace(1, K / 2, 6).round().astype(int))
    signals = [signal, 100 * boost * signal]
    centres = chapter.sweep(flat_error, **trained, r=low_ranks, m=signals, S=[count])

    weak_signals = [1, 4, 16, 64]
    query = chapter.sweep(flat_error, **trained, r=[K], m=weak_signals, S=[10**6])

    m = 50 * boost
    dims = K + np.round(count * m**2 * np.geomspace(0.04, 40, 6))
    identity = {"model": ["identity"], "K": [K], "d": dims}
    examples = chapter.sweep(flat_error, **identity, r=[K], m=[m], S=[count])

    parts = [
        centres.assign(cause="badly placed centres"),
        query.assign(cause="noise in the query"),
        examples.assign(cause="noise in the examples"),
    ]
    return pd.concat(parts, ignore_index=True)


small = three_ways_to_fail("small", small_K, small_d, boost=1)
large = three_ways_to_fail("large", n_classes, dim, boost=100)

# %% [markdown]
# A test with a fitted constant might pass any formula. So for each way to fail, we also try a wrong bound
# that leaves that one way out. Each wrong bound gets its own $c$, from the same fit.


# %%
def bound(task, c, left_out):
    K, d, r, m, S, xi = task[["K", "d", "r", "m", "S", "xi"]]
    if left_out is None:
        spectrum = icl.flat_spectrum(K, r, energy=K * m)
        return icl.theorem5_bound(spectrum, S, d, xi, c=c, c_prime=1)

    exponents = {
        "badly placed centres": r / K * min(d * r / (xi**2 * K), d**0.5 / xi, r),
        "noise in the query": np.sqrt(m * r / K) / xi,
        "noise in the examples": m * np.sqrt(S / d) / xi,
    }
    exponents[left_out] = np.inf
    centres, query, examples = exponents.values()
    return np.exp(-c * centres) + 6 * np.exp(-c * min(query, examples))


def bounds(table, c, left_out=None):
    values = [bound(task, c, left_out) for _, task in table.iterrows()]
    return np.maximum(values, 1e-100)  # so that we can divide by it


def fit(left_out=None):
    """Three quarters of the largest c that keeps the bound above every error."""

    def least_room(c):
        return min(bounds(small, c, left_out) - small.error_high)

    return 0.75 * brentq(least_room, 1e-9, 1e6)


fitted_c = fit()
tested = large.assign(bound=bounds(large, fitted_c))
for cause, rows in large.groupby("cause"):
    tested.loc[rows.index, "wrong_bound"] = bounds(rows, fit(cause), left_out=cause)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(3, columns=3, height=3.2)
varied = {"r": "stable rank r", "m": "signal m", "d": "dimension d"}
by_cause = tested.groupby("cause", sort=False)
for panel, column, (cause, rows) in zip(axes, varied, by_cause, strict=True):
    drawn = rows[rows.m == rows.m.max()] if column == "r" else rows
    panel.set(xscale="log", yscale="log", title=cause)
    panel.set(xlabel=varied[column], ylabel="pairwise error")
    if column != "d":
        plots.log_x(panel, drawn[column])
    plots.curves(panel, drawn, column, "error", label="measured")
    panel.plot(drawn[column], drawn.bound, color=plots.COLORS[1], label="Theorem 5")
    panel.plot(drawn[column], drawn.wrong_bound, "--", color=plots.GREY, label="wrong bound")
    lowest = max(drawn.wrong_bound.min() / 10, 1e-12)
    panel.set_ylim(min(lowest, drawn.error_high.min() / 100), 20)
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)

chapter.figure(
    figure,
    "bounds",
    caption="The error on the test tasks, for each way to fail. A bound is refuted wherever it lies "
    "under the measured error, and says nothing where it lies above 1. Each wrong bound leaves out the "
    "part that its panel tests, and may lie below "
    f"the edge of the panel. The constant $c = {fitted_c:.2f}$ in Theorem 5 is our fit, and not the "
    "paper's. The panel on centres shows the very strong signal.",
    alt="Measured error beside Theorem 5 and a wrong bound, against stable rank, signal and dimension.",
    data={"tested": tested, "fitted on": small},
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def stays_under(column):
    checks = {}
    for cause, rows in tested.groupby("cause", sort=False):
        ratio = Estimate.read(rows, "error") / rows[column].to_numpy()
        cases = [f"r = {row.r:g}, m = {row.m:,g}, d = {row.d:,.0f}" for row in rows.itertuples()]
        what = "the error divided by the bound"
        checks[cause.capitalize()] = at_most(ratio, 1, what, cases=cases)
    return checks


closest = (tested.error / tested.bound).max()
chapter.say(
    f"On these {len(tested)} kinds of task, the measured error is never more than {closest:.0%} of the "
    "bound. But Assumption 4 asks for more classes than our models have, if we take its unknown constant "
    "to be 1. So we have tested the formula on tasks for which the theorem promises nothing."
)
chapter.claim(
    "theorem-5",
    "Theorem 5",
    "The error bound, with its constant fitted on a small model, holds for a larger one.",
    check=stays_under("bound"),
    evidence=f"We fitted $c$ on {len(small)} kinds of task with {small_K} classes, and tested it with "
    f"{n_classes} classes. All spectra are flat, and noise in the examples is tested with $W = I$.",
    control=("a bound that leaves out that way to fail", stays_under("wrong_bound")),
)

# %% [markdown]
# ## The error floor
#
# Can more examples always put the model right? The bound's first line does not shrink as $S$ grows, and
# that is no weakness of the proof. Linear attention can stay wrong however many examples it sees.
#
# Take $W = I$, and remove all the noise. We call the pairwise error that remains the
# [error floor](../glossary.md#term-error-floor), $e_0$. Whether there is a floor depends on the
# [condition number](../glossary.md#term-condition-number) $\lambda_1/\lambda_K$, the largest singular
# value divided by the smallest.
#
# > **Theorem A (this book).** Take the same number of examples in each class, and a spectrum that is not
# > all zero. Count a tie as half an error. Then $e_0 > 0$ exactly when $\lambda_1 > (1 + \sqrt2)\,\lambda_K$. With noise, every
# > fixed $W$ has a pairwise error of at least $e_0/4$, whatever $S$, $d$ and $F$ are.
#
# Why is there a floor? The model compares inner products, so a long centre that points roughly the query's
# way beats the query's own short centre. No $W$ can correct for this, because each task is rotated at random.
#
# The rule on ties is there for $W = 0$. That matrix gives every class the same score, so it would otherwise
# count as never wrong.
#
# The threshold $1 + \sqrt2 \approx 2.41$ is not new. It is a case of *Wielandt's inequality*, a classical
# result on how far a matrix of a given condition number can change the angle between two vectors.
#
# <details><summary>Proof</summary>
#
# *When the floor exists.* Recall that the centres are the rows of $UDV^\top$. Let $u$ and $v$ be the rows
# of $U$ for the query's class and for the rival, and let $\Lambda$ be diagonal with entries $\lambda_i$.
# Without noise, $W = I$ puts the right class ahead by a positive multiple of $u^\top \Lambda^2(u - v)$.
# We call this the *lead*.
#
# The vectors $u$ and $u - v$ are $45^\circ$ apart. So the lead is negative just when $\Lambda$ opens that
# angle to more than $90^\circ$, and Wielandt's inequality says which matrices can. Here is the short
# argument for our case.
#
# Turn the pair in its own plane by $\theta = \pi/8$, to $p = u\cos\theta - v\sin\theta$ and
# $q = u\sin\theta + v\cos\theta$. This is again a uniformly random orthonormal pair. Now
# $u = p\cos\theta + q\sin\theta$ and $(u - v)/\sqrt2 = p\cos\theta - q\sin\theta$. So the cross terms
# cancel, and the lead is
#
# $$\sqrt2\,\big(p^\top \Lambda^2 p\,\cos^2\theta - q^\top \Lambda^2 q\,\sin^2\theta\big).$$
#
# This polynomial is positive when $p$ lies along the first axis. So it is not always zero, and a tie has
# probability 0. The lead is least when $p$ lies along the last axis and $q$ along the first. As
# $\cot\theta = 1 + \sqrt2$, that least value is negative exactly when
# $\lambda_1 > (1 + \sqrt2)\lambda_K$. The lead is then negative nearby too, which has positive probability.
#
# *Every $W$.* Let $\mu$ be the centre of the query's class, and $x = \mu + z$ the query. Write $\mu$ minus
# the rival's centre as $\kappa\mu + b$, with $b$ orthogonal to $\mu$. The noiseless lead of $W = I$ is
# $\kappa\|\mu\|^2$, so $\kappa < 0$ has chance $e_0$. That needs the two centres to have a positive inner
# product, so $e_0 \le \frac12$. With $\nu$ for the examples' noise, the lead of $W$ is a positive multiple of
#
# $$\kappa\,\mu^\top W x + (b + \nu)^\top W x.$$
#
# 1. The number $\kappa$ depends only on $U$, and the direction of $\mu$ is independent of $U$. Each sign
#    of $\kappa$ has chance at least $e_0$. So whichever sign $\mu^\top W\mu$ has,
#    $\kappa\,\mu^\top W\mu \le 0$ with chance at least $e_0$.
# 2. Given the centres, $\kappa\,\mu^\top W z$ is symmetric about 0. So the first term,
#    $\kappa\,\mu^\top W x$, is at most 0 with chance at least $e_0/2$.
# 3. Given $U$, $\mu$ and $z$, the first term is fixed. The second is symmetric about 0: to negate it,
#    reflect the centres in the line through $\mu$, and negate $\nu$. So, with a tie as half an error, at
#    least half of those cases are errors. That makes $e_0/4$. ∎
#
# For unequal counts, take $\cos 2\theta = \psi$, the imbalance factor of Theorem 6. The same steps give the
# threshold $\cot\theta = \sqrt{(1 + \psi)/(1 - \psi)}$, and again $e_0/4$.
#
# </details>
#
# So the condition number, and not the stable rank, decides whether there is a floor. A high stable rank
# does [keep the floor low](error_exponents.ipynb).
#
# We test the theorem's two parts in turn. First we give ever longer prompts to the identity, a trained $W$,
# and a $W$ that reads only three coordinates. The tasks have ten classes and stable rank 1.5. The control
# picks the class with the [nearest mean](../glossary.md#term-nearest-mean). It compares distances in place
# of inner products, so the floor does not apply to it.

# %%
low_rank = icl.spiked_spectrum(n_classes=10, stable_rank=1.5, energy=480)
noiseless_errors = simulate(
    low_rank, S=1, d=20, W=None, seed=chapter.seed("floor"), effort=40, noise=0
)
floor = noiseless_errors.pairwise[1]

matrices = {
    "W = I": None,
    "trained W": train(K=10, d=20, B=40),
    "W of rank 3": np.diag([1.0] * 3 + [0.0] * 17),
}
tasks = icl.sample_tasks(low_rank, [1] * 10, 20, n_tasks=20_000, seed=seed)


def long_prompt(learner, S, seed):
    if learner in matrices:
        errors = simulate(low_rank, S, 20, matrices[learner], seed)
        return {"error": errors.pairwise[1]}

    # One point a class stands for the mean of its S examples.
    noise = np.random.default_rng(seed).normal(size=tasks.centers.shape)
    means = tasks.centers.numpy() + noise / np.sqrt(S)
    prompts = icl.Tasks(means, tasks.labels, tasks.query, tasks.query_label)
    scores = icl.nearest_mean(prompts)
    return {"error": Estimate.mean(scores[:, 1] > scores[:, 0])}


learners = [*matrices, "nearest mean"]
by_length = chapter.sweep(long_prompt, learner=learners, S=[1, 10, 100, 1000, 10_000])

# %% [markdown]
# Then we look for the threshold. We take four classes without noise, raise the condition number in small
# steps, and count the errors. We try two shapes of spectrum, with one large singular value and with three.
# At the threshold their stable ranks are 1.5 and 3.2, yet both should begin to err there.


# %%
def noiseless(n_large, condition, seed):
    spectrum = [condition] * n_large + [1] * (4 - n_large)
    errors = simulate(spectrum, S=1, d=4, W=None, seed=seed, effort=8, noise=0)
    return {"error": errors.pairwise[1]}


threshold = 1 + np.sqrt(2)
conditions = [2, 2.2, 2.4, 2.5, 2.7, 3, 3.5, 4]
by_condition = chapter.sweep(noiseless, n_large=[1, 3], condition=conditions)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, (left, right) = plots.panels(2, height=3.4)
left.set(xscale="log", yscale="log", ylim=(1e-6, 0.5), title="longer prompts")
left.set(xlabel="examples a class S", ylabel="pairwise error")
plots.curves(left, by_length, "S", "error", by="learner")
left.axhline(floor.value / 4, color=plots.GREY, ls="--", label="e₀/4")
left.legend(loc="lower left", ncols=2, columnspacing=0.8)

right.set(yscale="log", xlabel="condition number", ylabel="floor e₀", title="no noise")
plots.curves(right, by_condition, "condition", "error", by="n_large", label="{} large")
right.axvline(threshold, color=plots.GREY, ls="--", label="1 + √2")
right.legend(loc="lower right", title="singular values")

chapter.figure(
    figure,
    "floor",
    caption="In the first panel, Theorem A says that every $W$ stays above the dashed line $e_0/4$. "
    "There $K = 10$, $d = 20$ and $F = 480$. In the second panel, it says that errors begin at the dashed "
    "line $1 + \\sqrt2$. Here and below, a downward triangle means that no mistake was seen. It marks the top "
    "of the interval.",
    alt="Error against prompt length for four learners, and the floor against the condition number.",
    data={
        "long prompts": by_length,
        "their floor": pd.DataFrame([floor.columns("error")]),
        "noiseless": by_condition,
    },
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def stays_above_floor(learner):
    rows = by_length[by_length.learner == learner]
    ratio = Estimate.read(rows, "error") / floor
    cases = [f"S = {S:,}" for S in rows.S]
    return at_least(ratio, 0.25, "the error divided by the floor", cases=cases)


at_longest = by_length.groupby("learner").error.last()
chapter.say(
    f"On the ten-class tasks the floor is {floor.value:.1%}. Every $W$ should have an error of at least "
    f"a quarter of that, or {floor.value / 4:.1%}. With {by_length.S.max():,} examples a class, the "
    f"best of the three matrices still errs {at_longest[list(matrices)].min():.1%} of the time. The "
    f"nearest mean errs {at_longest['nearest mean']:.2%} of the time."
)
chapter.claim(
    "error-floor",
    "Theorem A",
    "Past a condition number of 2.41, no number of examples removes linear attention's error.",
    check={name: stays_above_floor(name) for name in matrices},
    evidence=f"The condition number is {low_rank.max() / low_rank.min():.1f}, and each point has "
    f"{n_tasks:,} tasks.",
    control=(f"the nearest mean, on {len(tasks):,} tasks", stays_above_floor("nearest mean")),
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def begins_at(predicted):
    what = "the first condition number with an error, minus the threshold,"
    return {shape: agrees(onset - predicted, 0, 0.1, what) for shape, onset in onsets.items()}


erring = by_condition.condition.where(by_condition.error > 0, np.inf)
onsets = erring.groupby(by_condition.n_large).min()
onsets.index = ["One large singular value", "Three large singular values"]
below = by_condition[by_condition.condition < threshold]
n_errors = round(below.error @ below.error_n)
chapter.say(
    f"Below the threshold we see {n_errors:,} errors in {below.error_n.sum():,.0f} noiseless tasks. The "
    f"first errors appear at a condition number of {onsets.iloc[0]:g} with one large singular value, and "
    f"at {onsets.iloc[1]:g} with three."
)
chapter.claim(
    "floor-threshold",
    "Theorem A",
    "Without noise, errors begin at a condition number of 2.41, whatever the stable rank.",
    check=begins_at(threshold),
    evidence=f"Each condition number has {8 * n_tasks:,} tasks. Near the threshold, the numbers that "
    "we try are 0.1 apart, so we allow a miss of 0.1.",
    control=("a wrong threshold of 2", begins_at(2)),
)

# %% [markdown]
# ## Flat is harder than spiked
#
# Does a higher stable rank always mean a lower error? Not if the spectra differ in shape.
#
# A flat spectrum of rank $r < K$ crowds all the centres into $r$ dimensions. Its smallest singular value
# is 0, so it always has a floor. A spiked spectrum keeps some energy in every direction, which gives each
# class a direction of its own. Its floor vanishes once its stable rank reaches
# $r_0 = 1 + (K-1)/(1 + \sqrt2)^2$, which is 2.54 for ten classes.
#
# > **Theorem B (this book).** Take $W = I$ and $K \ge 3$, and fix $d$ and $S$. At a large enough
# > common energy, a spiked spectrum with $r > r_0$ errs less than every flat spectrum of rank below
# > $K$, even one of higher stable rank.
#
# The reason is that energy removes the errors that come from noise. The spiked spectrum has no other
# errors, but the flat one still has its floor.
#
# <details><summary>Proof</summary>
#
# A spiked spectrum has $\lambda_1^2/\lambda_K^2 = (K-1)/(r-1)$, which is below $(1 + \sqrt2)^2$ when
# $r > r_0$. By the proof of Theorem A, its noiseless lead over every rival is then at least a fixed
# positive multiple of $F$. Noise moves a lead by an amount of order $\sqrt F$. So the pairwise and
# $K$-way errors tend to 0 as $F$ grows.
#
# For each flat spectrum, both errors stay at least $e_0/4 > 0$, which does not depend on $F$. Finally
# $r_0 < K - 1$, so the flat spectrum can have the higher stable rank. ∎
#
# </details>
#
# We compare the two shapes on ten classes, at the paper's energy of 480 and at a hundred times that
# energy. Here we measure the $K$-way error, which counts every wrong answer.

# %%
shapes = {"spiked": icl.spiked_spectrum, "flat": icl.flat_spectrum}
grids = {"spiked": [1, 1.5, 2, 3, 4, 6, 8], "flat": [1, 2, 3, 4, 6, 8, 9]}


def shape_error(F, family, r, seed):
    spectrum = shapes[family](10, r, energy=F)
    return {"error": simulate(spectrum, S=3, d=20, W=None, seed=seed, effort=4)}


energies = [480, 48_000]
by_family = pd.concat(
    chapter.sweep(shape_error, F=energies, family=[family], r=grid)
    for family, grid in grids.items()
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(2, height=2.9, sharey=True)
floor_ends = 1 + 9 / threshold**2
for panel, (F, rows) in zip(axes, by_family.groupby("F"), strict=True):
    panel.set(yscale="log", title=f"energy F = {F:,}")
    panel.set(xlabel="stable rank r", ylabel="K-way error")
    plots.curves(panel, rows, "r", "error", by="family")
    panel.axvline(floor_ends, color=plots.GREY, ls="--", label="r₀")
axes[0].legend(loc="upper right", ncols=3, columnspacing=0.8)
axes[0].set_ylim(top=5)

chapter.figure(
    figure,
    "families",
    caption="The same stable rank can mean very different errors. To the right of the dashed line a "
    "spiked spectrum has no floor, so more energy removes its errors. Here $W = I$, $K = 10$, $d = 20$ "
    "and $S = 3$.",
    alt="Error against stable rank for spiked and flat spectra, at two energies.",
    data=by_family,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def error_at(F, family, r):
    return Estimate.read(by_family, "error", F=F, family=family, r=r)


def flat_errs_more(spiked_rank):
    checks = {}
    for F in energies:
        extra = error_at(F, "flat", 6) - error_at(F, "spiked", spiked_rank)
        what = "the flat spectrum's error minus the spiked one's"
        checks[f"Energy {F:,}"] = at_least(extra, 0, what)
    return checks


flat = error_at(energies[0], "flat", 6)
spiked = error_at(energies[0], "spiked", 3)
chapter.say(
    f"At the paper's energy, the flat spectrum of stable rank 6 errs {flat.value:.1%} of the time. The "
    f"spiked spectrum of stable rank 3 errs {spiked.value:.1%} of the time."
)
chapter.claim(
    "stable-rank-order",
    "Theorem B",
    "A flat spectrum can err more than a spiked one of half its stable rank.",
    check=flat_errs_more(3),
    evidence=f"We compare stable ranks 6 and 3, on {4 * n_tasks:,} tasks each.",
    control=("a spiked spectrum of stable rank 1.5, which is below $r_0$", flat_errs_more(1.5)),
)

# %% [markdown]
# This does not contradict Theorem 5, because an upper bound has to cover the hardest spectrum of each
# stable rank. But "a higher stable rank means a lower error" is safe only among spectra of one shape.
#
# ## Try it
#
# **Exercise 1.** Appendix H.1 asks for about as many training tasks as dimensions. Train on only $d/8$
# tasks. What happens to the error at stable rank $K$?

# %% tags=["solution"] jupyter={"source_hidden": true}
isotropic = icl.flat_spectrum(n_classes, n_classes, energy=n_classes * signal)
undertrained = train(n_classes, dim, B=max(1, dim // 8))
before = simulate(isotropic, count, dim, W, seed).pairwise[1]
after = simulate(isotropic, count, dim, undertrained, seed).pairwise[1]
chapter.solution(
    f"The pairwise error goes from {before:.1%} to {after:.1%}; the brackets hold 95% intervals. A "
    "trained $W$ responds only to the directions of its training queries, one for each task. So with few "
    "tasks, the model ignores most directions of a new query."
)

# %% [markdown]
# **Exercise 2.** For a query $x$, the nearest mean picks the centre $\mu_k$ with the largest
# $\mu_k^\top x - \|\mu_k\|^2/2$. Which part of this can linear attention not express? Why is that harmless
# at stable rank $K$?

# %% tags=["solution"] jupyter={"source_hidden": true}
spreads = {}
for rank in (10, 1.5):
    spectrum = icl.spiked_spectrum(10, rank, energy=480)
    centres = icl.sample_tasks(spectrum, [1] * 10, 20, n_tasks=1000, seed=seed).centers
    spreads[rank] = centres.square().sum(dim=2).std()
chapter.solution(
    "It lacks the second part, which holds long centres back. At stable rank $K$ all centres are equally "
    "long, so that part changes nothing. In 1,000 tasks with ten classes, the standard deviation of the "
    f"centres' squared lengths is {spreads[10]:.1f} at stable rank 10, against {spreads[1.5]:.1f} at "
    "stable rank 1.5."
)
