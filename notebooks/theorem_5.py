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
# We train on well-spread classes and test on classes of any shape, with $S$ examples of each.
# **How often is the trained model wrong, and what does that depend on?** This chapter computes the
# real max-margin solution and measures each dependence that the theorem predicts. It covers section
# 3.2 and appendix H.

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

# %%
from functools import cache

import numpy as np
import torch
from scipy.optimize import brentq

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_least, at_most, falls, rises
from isotropy_icl.tasks.haar import haar_frames

chapter = Chapter(
    globals(),
    n_classes={"smoke": 16, "recorded": 64, "paper": 128},
    dim={"smoke": 32, "recorded": 256, "paper": 512},
    n_training_tasks={"smoke": 64, "recorded": 512, "paper": 1024},
    n_tasks={"smoke": 2_000, "recorded": 25_000, "paper": 400_000},
)

# %% [markdown]
# ## The statement
#
# The theorem bounds the *pairwise* error: the chance that one particular wrong class $k$ outscores the
# query's class $k^*$. The *$K$-way* error, that any wrong class does, is at most $K-1$ times as large.
#
# > **Theorem 5.** Under Assumptions 2 to 4 and 10, for all but a share $6\delta$ of training sets, the
# > pairwise error of $W_{MM}$ on a test spectrum with energy $F$ and stable rank $r$ is at most
# >
# > $$\underbrace{C' \exp\!\Big(\!-\frac{c\,r}{K} \min\Big\{\frac{d\,r}{\xi^2 K}, \frac{\sqrt d}{\xi}, r\Big\}\Big)}_{\text{geometry}} + \underbrace{6 \exp\!\Big(\!-\frac{c}{\xi K} \min\Big\{\lambda_1 r, \frac{\sqrt S\,F}{\sqrt d}\Big\}\Big)}_{\text{noise}},$$
# >
# > where $c$ and $C'$ are unnamed constants and $\xi = O\big(\max\{d/B, \log^2(B^2K^2/\delta)\}\big)$.
#
# Read it as two ways to fail. The centres may be badly *placed*, so that even noiseless data misleads
# the model; a higher stable rank helps with that, but more examples do not.
# Or the *noise* may drown them; more examples and a
# stronger signal help with that. The factor $\xi$ is the price of training on only $B$ tasks.
#
# **The idea of the proof.** Test tasks are rotated at random, so on average only the part of $W$ that
# is a multiple of the identity does any good, while all of $W$ passes noise. What counts is therefore
# the *alignment* $\operatorname{Tr} W / (\sqrt d\,\|W\|_F)$, the cosine between $W$ and $I$.
# [Appendix G](inside_max_margin.ipynb) shows that it is at least of order $1/\xi$. The right class
# then leads on average, and [appendix F](haar_concentration.ipynb) shows that the lead rarely
# fluctuates away.
#
# ## Train the model
#
# Our training spectrum scales up the paper's: stable rank $0.6K$, and $\sigma_1^2 = 4d$.


# %%
def training_spectrum(K, d):
    return icl.spiked_spectrum(K, stable_rank=0.6 * K, energy=2.4 * K * d)


@cache
def train(K, d, B, draw=0):
    options = {"seed": chapter.seed(), "device": chapter.device}
    counts = [training_count] * K
    tasks = icl.sample_tasks(training_spectrum(K, d), counts, d, B, **options)
    return icl.max_margin(tasks).weight


def alignment(W):
    return np.trace(W) / (np.sqrt(len(W)) * np.linalg.norm(W))


def errors(spectrum, S, d, W, n=n_tasks, noise=1):
    """Both errors of a balanced prompt with S examples a class. W = None is W = I."""
    options = {"seed": chapter.seed(), "noise": noise, "device": chapter.device}
    error = icl.error_rate(spectrum, [S] * len(spectrum), d, 0, W, max(n, 1), **options)
    return {"pairwise": error.pairwise[1], "k_way": error}


W = train(n_classes, dim, n_training_tasks)
print(f"The alignment is {alignment(W):.2f}.")

# %% [markdown]
# ## What the error depends on
#
# First vary the test task, one quantity at a time. The identity matrix, which has alignment 1, shows
# what perfect training would give. As a control, $W$ with its trace removed has alignment 0.


# %%
def vary_the_task(K, d, W, n=n_tasks):
    base = {"rank": K / 2, "S": count, "signal": signal}
    grids = {
        "rank": np.geomspace(1, K, 7),
        "S": [1, 2, 4, 8, 16, 32],
        "signal": signal * 2.0 ** np.arange(-4, 2),
    }

    def one_quantity(varied):
        for task in (base | {varied: value} for value in grids[varied]):
            spectrum = icl.spiked_spectrum(K, task["rank"], K * task["signal"])
            yield task | errors(spectrum, task["S"], d, W, n)

    return chapter.sweep(lambda varied: list(one_quantity(varied)), varied=grids)


trained = vary_the_task(n_classes, dim, W)
ideal = vary_the_task(n_classes, dim, None)
traceless = W - np.trace(W) / dim * np.eye(dim)
broken = vary_the_task(n_classes, dim, traceless, n_tasks // 10)
trained[["varied", "rank", "S", "signal", "pairwise", "k_way"]].head()

# %% tags=["hide-input"] jupyter={"source_hidden": true}
AXES = {"rank": "stable rank r", "S": "examples a class S", "signal": "signal F/K"}
figure, axes = plots.panels(3, columns=3, height=2.9, sharey=True)
for panel, (x, label) in zip(axes, AXES.items(), strict=True):
    rows, best = trained[trained.varied == x], ideal[ideal.varied == x]
    panel.set(yscale="log", xlabel=label, ylabel="error")
    plots.log_x(panel, rows[x].round(1)[::2])
    plots.curves(panel, rows, x, "k_way", label="K-way, trained", color=plots.COLORS[1], marker="s")
    plots.curves(panel, rows, x, "pairwise", label="pairwise, trained")
    plots.curves(panel, best, x, "pairwise", label="pairwise, W = I", color=plots.GREY, ls="--")
axes[0].legend(loc="lower left")
chapter.figure(
    figure,
    "test-task",
    caption=f"Error at $K = {n_classes}$ and $d = {dim}$, around a spiked spectrum with "
    f"$r = {n_classes / 2:g}$, $S = {count}$ and $F/K = {signal:g}$. Each point is {n_tasks:,} tasks, "
    "with a 95% band; a triangle is the upper limit where no error was seen.",
    alt="Three panels of error against stable rank, examples a class and signal strength.",
    data={"trained": trained, "identity": ideal},
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
by_rank, by_count, by_signal = (Estimate.read(trained, "pairwise", varied=x) for x in AXES)
control = {x: falls(Estimate.read(broken, "pairwise", varied=x)) for x in AXES}
chapter.claim(
    "stable-rank-helps",
    "Theorem 5, stable rank",
    "At fixed energy, the error on spiked spectra falls as the stable rank rises.",
    check=falls(by_rank),
    evidence=f"The pairwise error is {by_rank[0]:.3f} at stable rank 1 and {by_rank[-1]:.4f} at "
    f"{n_classes}, with {n_tasks:,} tasks at each of 7 values.",
    control=("the trace removed from $W$", control["rank"]),
)
chapter.claim(
    "examples-and-signal-help",
    "Theorem 5, examples and signal",
    "The error falls with more examples, and with a stronger signal.",
    check=falls(by_count) & falls(by_signal),
    evidence=f"The pairwise error goes from {by_count[0]:.3f} at $S = 1$ to {by_count[-1]:.4f} at "
    f"$S = 32$, and from {by_signal[0]:.3f} to {by_signal[-1]:.4f} as the signal grows 32-fold.",
    control=("the trace removed from $W$", control["S"] & control["signal"]),
)

# %% [markdown]
# Now vary the training. Each point needs a new solution, so we use fewer classes, and we repeat it
# with several training sets.

# %%
small_K = max(3, n_classes // 4)
small_d = max(small_K, dim // 4)
n_draws = chapter.size(smoke=2, recorded=6, paper=20)
test = icl.spiked_spectrum(small_K, small_K / 2, small_K * signal / 2)


def pairwise(d, B):
    weights = [train(small_K, d, B, draw) for draw in range(n_draws)]
    found = [errors(test, count, d, W, n_tasks // 4) for W in weights]
    return Estimate.mean([each["pairwise"].value for each in found])


task_counts = sorted({max(1, round(small_d * 2.0**n)) for n in range(-3, 3)})
dims = sorted({max(small_K, round(small_d * 2.0**n)) for n in range(-2, 2)})
by_tasks = chapter.sweep(pairwise, d=[small_d], B=task_counts)
by_dim = chapter.sweep(pairwise, d=dims, B=[small_d])
best = chapter.sweep(lambda d: errors(test, count, d, None, 4 * n_tasks), d=dims)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, (left, right) = plots.panels(2, height=2.9, sharey=True)
left.set(yscale="log", xlabel="training tasks B", ylabel="pairwise error", title=f"d = {small_d}")
right.set(xlabel="dimension d", ylabel="pairwise error", title=f"B = {small_d}")
plots.log_x(left, task_counts)
plots.log_x(right, dims)
plots.curves(left, by_tasks, "B", "pairwise", label="trained")
left.axhline(best.pairwise[dims.index(small_d)], color=plots.GREY, ls="--", label="W = I")
plots.curves(right, by_dim, "d", "pairwise")
plots.curves(right, best, "d", "pairwise", color=plots.GREY, ls="--")
left.legend()
chapter.figure(
    figure,
    "training",
    caption=f"Error at $K = {small_K}$, $r = {small_K / 2:g}$, $S = {count}$ and $F/K = {signal / 2:g}$. "
    f"Points are means over {n_draws} training sets, each tested on {n_tasks // 4:,} tasks, with 95% bands.",
    alt="Two panels: error against the number of training tasks, and against the dimension.",
    data={"tasks": by_tasks, "dimension": by_dim, "identity": best},
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
with_tasks, with_dim = Estimate.read(by_tasks, "pairwise"), Estimate.read(by_dim, "pairwise")
chapter.claim(
    "tasks-help-dimension-hurts",
    "Theorem 5, training tasks and dimension",
    "The error falls with more training tasks, and rises with the dimension.",
    check=falls(with_tasks) & rises(with_dim),
    evidence=f"Over {n_draws} training sets, the pairwise error goes from {with_tasks[0]:.3f} at "
    f"$B = {task_counts[0]}$ to {with_tasks[-1]:.3f} at $B = {task_counts[-1]}$, and from "
    f"{with_dim[0]:.3f} at $d = {dims[0]}$ to {with_dim[-1]:.3f} at $d = {dims[-1]}$.",
    control=(
        r"the error said to fall with $d$, as the geometry term's $\sqrt d$ alone suggests",
        falls(with_tasks) & falls(with_dim),
    ),
)

# %% [markdown]
# ## The four terms of the proof
#
# Write the query as $\mu_{k^*} + z'$, and gather the noise of both classes' examples in $z$. Up to a
# positive factor, the wrong class's lead is a sum of four terms:
#
# $$\underbrace{(\mu_k - \mu_{k^*})^\top W \mu_{k^*}}_{X_1:\ \text{geometry}} + \underbrace{(\mu_k - \mu_{k^*})^\top W z'}_{X_2:\ \text{query noise}} + \sqrt{\tfrac2S} \underbrace{z^\top W \mu_{k^*}}_{X_3:\ \text{example noise}} + \sqrt{\tfrac2S} \underbrace{z^\top W z'}_{X_4:\ \text{both}}.$$
#
# Only $X_1$ has a mean, $-h$ with $h = \operatorname{Tr}(W)\,F/(dK)$: the right class's head
# start.
#
# > **Remark 23.** An error needs $X_1$ to lose half of the head start, or another term, with its factor,
# > to reach $h/8$.
#
# Otherwise the sum is below $-h/2 + 3h/8 < 0$. The proof adds up the chances of those four events. Which
# of them matter?

# %%
generator = torch.Generator().manual_seed(chapter.seed())
n_pairs = int(np.clip(n_tasks // 4, 2, 20_000))


def four_terms(rank):
    # Two rows of U fix the two centres' lengths and angle. V then turns them at random.
    spectrum = torch.tensor(icl.spiked_spectrum(n_classes, rank, n_classes * signal))
    rows = haar_frames(n_pairs, n_classes, 2, generator) * spectrum[:, None]
    in_plane = torch.linalg.qr(rows, mode="r").R
    centers = haar_frames(n_pairs, dim, 2, generator) @ in_plane
    own, rival = centers.permute(2, 0, 1).numpy()
    z, z_query = chapter.random.normal(size=(2, n_pairs, dim))
    lefts = [(rival - own) @ W, np.sqrt(2 / count) * z @ W]
    X = np.array([(a * b).sum(axis=1) for a in lefts for b in (own, z_query)])
    X /= np.trace(W) / dim * signal  # in units of the head start h
    bad = np.vstack([X[:1] >= -1 / 2, np.abs(X[1:]) >= 1 / 8])
    return {
        "term": ["X₁ geometry", "X₂ query noise", "X₃ example noise", "X₄ both"],
        "mean": Estimate.mean(X, axis=1),
        "variance": Estimate.mean((X - X.mean(axis=1, keepdims=True)) ** 2, axis=1),
        "chance": Estimate.frequency(bad.sum(axis=1), n_pairs),
        "error": Estimate.frequency(np.sum(X.sum(axis=0) > 0), n_pairs),
    }


terms = chapter.sweep(four_terms, rank=np.geomspace(1, n_classes, 7))
terms[["rank", "term", "mean", "variance", "chance", "error"]].tail(4)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
geometry = terms[terms.term == "X₁ geometry"]
figure, (left, right) = plots.panels(2)
for panel, label in [(left, "variance ÷ h²"), (right, "chance of the term's bad event")]:
    panel.set(yscale="log", xlabel="stable rank r", ylabel=label)
    plots.log_x(panel, geometry["rank"].round(1)[::2])
plots.curves(left, terms, "rank", "variance", by="term")
plots.curves(right, terms, "rank", "chance", by="term", label="_")
plots.curves(right, geometry, "rank", "error", label="pairwise error", color="black", ls=":")
left.legend()
right.legend()
chapter.figure(
    figure,
    "four-terms",
    caption="The variance of each term, and the chance that it passes the proof's threshold, beside the "
    f"chance of an actual error. {n_pairs:,} tasks a point, with 95% bands.",
    alt="The size of four terms, and the chance that each passes its threshold, against stable rank.",
    data=terms,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
lead = Estimate(-geometry["mean"].mean(), np.linalg.norm(geometry.mean_se) / len(geometry))
chapter.claim(
    "head-start",
    "Appendix H",
    r"The right class's mean head start is $h = \operatorname{Tr}(W)\,F/(dK)$, for any spectrum.",
    check=agrees(lead, 1, within=0.05),
    evidence=f"Over {n_pairs:,} tasks at each of 7 stable ranks it is {lead:.3f} times $h$.",
)
from_terms, summed = Estimate.read(geometry, "error"), terms.groupby("rank").chance.sum().to_numpy()
chapter.claim(
    "remark-23",
    "Remark 23",
    "The four terms make up the error, which is at most the sum of the chances of their bad events.",
    check=agrees(from_terms - by_rank, 0, within=0.05) & at_most(by_rank, summed),
    evidence=f"Their sum is positive as often as `error_rate` errs, to within "
    f"{np.abs(from_terms.value - by_rank.value).max():.3f} at 7 stable ranks. At stable rank "
    f"{n_classes} the four chances sum to {summed[-1]:.2f}, against an error of {by_rank[-1]:.4f}. "
    f"The sum is at least {summed.min():.2f} at every rank. Above 1 that half cannot fail, and only the "
    "split into four terms is tested.",
)

# %% [markdown]
# ## One number for the prompt's length
#
# The last term of the bound holds $S$, $F$, $d$ and $K$ only in the combination $S F^2/(dK^2)$. If that
# is the right scale, curves for different sizes should fall on top of each other when drawn against
# it, until the query's own noise takes over. We try isotropic test spectra.

# %%
middle_d = max(small_K, dim // 2)
small_W = train(small_K, small_d, 2 * small_d)
middle_W = train(small_K, middle_d, 2 * middle_d)
# Each case is K, W, and the S at which the scaled count S F² / (d K²) is to be 1.
cases = [(small_K, small_W, 1), (small_K, middle_W, 4)]
cases += [(n_classes, W, 1), (n_classes, W, 16)]


def at_scaled_count(case, scaled):
    K, W, unit = cases[case]
    d, S, level = len(W), unit * scaled, np.sqrt(len(W) / unit)
    found = errors(icl.flat_spectrum(K, K, K * level), S, d, W)
    return {"sizes": f"K = {K}, d = {d}, F/K = {level:.2g}", "S": S} | found


collapse = chapter.sweep(at_scaled_count, case=range(4), scaled=[1, 2, 4, 16, 64])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, (left, right) = plots.panels(2, sharey=True)
for panel, x, label in [(left, "S", "examples a class S"), (right, "scaled", "S F² / (d K²)")]:
    plots.curves(panel, collapse, x, "pairwise", by="sizes")
    panel.set(xlabel=label, ylabel="pairwise error")
    plots.log_x(panel, [tick for tick in 4 ** np.arange(6) if tick <= collapse[x].max()])
right.legend()
chapter.figure(
    figure,
    "collapse",
    caption=f"The same four curves, before and after rescaling. {n_tasks:,} tasks a point, with 95% bands.",
    alt="Four error curves against the number of examples, and the same curves after rescaling.",
    data=collapse,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
grid = Estimate.read(collapse, "pairwise", "case", "scaled")
scarce, same_count = grid[:, :3], Estimate.read(collapse, "pairwise", S=16)
chapter.claim(
    "collapse",
    "Theorem 5, the scale of S",
    "While the examples' noise dominates, the error depends on $S$, $F$, $d$ and $K$ through "
    "$S F^2/(dK^2)$. We ask for agreement within 0.05 where that is 1, 2 and 4.",
    check=agrees(scarce, scarce.value.mean(axis=0), within=0.05),
    evidence=f"At $S F^2/(dK^2) = 1$ the four errors span {grid.value[:, 0].min():.3f} to "
    f"{grid.value[:, 0].max():.3f}. At 64, where examples are plentiful, they span "
    f"{grid.value[:, -1].min():.3f} to {grid.value[:, -1].max():.3f}. Each is from {n_tasks:,} tasks.",
    control=("$S$ itself as the scale", agrees(same_count, same_count.value.mean(), within=0.05)),
)

# %% [markdown]
# ## The error beside the bounds
#
# The paper gives no value for $c$ or $C'$, so its bound cannot be drawn as it stands. We do the next
# best thing. We take $C' = 1$, and for $\xi$ the quantity that it stands for in the proof, one over the
# alignment. We find the largest $c$ that keeps the bound above the errors of a *smaller* model, keep
# three quarters of it to allow for the coarse grid, and test that on the large model.
#
# There is also a bound with no unknown constant. The right class's lead, or *margin*, has a mean and a
# variance in closed form (`margin_moments`; [a later chapter](beyond_the_paper.ipynb) writes out the case
# $W = I$). Cantelli's inequality turns them into $\text{error} \le \text{variance}/(\text{variance} + \text{mean}^2)$.


# %%
def tasks_of(table, K):
    for row in table.itertuples():
        yield icl.spiked_spectrum(K, row.rank, K * row.signal), row.S


def theorem_5(table, K, W, c):
    sizes = {"dim": len(W), "xi": 1 / alignment(W), "c": c, "c_prime": 1}
    return np.array([icl.theorem5_bound(*task, **sizes) for task in tasks_of(table, K)])


def least_room(c):
    return min(theorem_5(fit, small_K, small_W, c) - fit.pairwise_high)


fit = vary_the_task(small_K, small_d, small_W)
c = 0.75 * brentq(least_room, 1e-6, 1e6)
trained["fitted_bound"] = theorem_5(trained, n_classes, W, c)
trained["rank_blind"] = theorem_5(trained.assign(rank=n_classes), n_classes, W, c)
trained["cantelli_bound"] = [
    icl.margin_moments(spectrum, [S] * n_classes, dim, weight=W).error_bound
    for spectrum, S in tasks_of(trained, n_classes)
]

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(3, columns=3, height=2.9, sharey=True)
for panel, (x, label) in zip(axes, AXES.items(), strict=True):
    rows = trained[trained.varied == x]
    panel.set(yscale="log", xlabel=label, ylabel="pairwise error")
    plots.log_x(panel, rows[x].round(1)[::2])
    panel.axhline(1, color=plots.GREY, linewidth=0.8)
    panel.plot(rows[x], rows.fitted_bound, "--", color=plots.COLORS[1], label="Theorem 5, our c")
    panel.plot(rows[x], rows.cantelli_bound, "-.", color=plots.COLORS[2], label="Cantelli")
    plots.curves(panel, rows, x, "pairwise", label="measured")
axes[0].legend(loc="lower left")
chapter.figure(
    figure,
    "bounds",
    caption=f"The measured error of the trained model beside two upper bounds. The constant "
    f"$c = {c:.2f}$ is **our fit** at $K = {small_K}$, $d = {small_d}$, not the paper's. A "
    f"bound says nothing above the line at 1. {n_tasks:,} tasks a point, with 95% bands.",
    alt="Measured error and two bounds against stable rank, examples a class and signal strength.",
    data=trained,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
tested, blind = trained[trained.fitted_bound < 1], trained[trained.rank_blind < 1]
training = (training_spectrum(n_classes, dim), dim, n_training_tasks)
fourth = icl.check_assumptions(*training, delta=0.1, c_s=1, c_sigma=1, c_log=1)[4]
chapter.claim(
    "theorem-5",
    "Theorem 5",
    "One choice of constants bounds the pairwise error on spiked spectra, across sizes, stable ranks, "
    "signals and prompt lengths.",
    check=at_most(Estimate.read(tested, "pairwise"), tested.fitted_bound),
    evidence=f"With $c = {c:.2f}$ fitted at $K = {small_K}$, the bound at $K = {n_classes}$ is below 1 at "
    f"{len(tested)} of {len(trained)} test points. The measured error is at most "
    f"{(trained.pairwise / trained.fitted_bound).max():.2f} of it. These sizes meet Assumption 4, "
    rf"at $\delta = 0.1$, only if its unnamed constant is at most {fourth.largest_constant:.2g}.",
    control=(
        "the same $c$, but $K$ for the stable rank, as if only the energy mattered",
        at_most(Estimate.read(blind, "pairwise"), blind.rank_blind),
    ),
)
chapter.claim(
    "cantelli",
    "This book",
    "The margin's exact mean and variance bound the pairwise error with no unknown constant.",
    check=at_most(Estimate.read(trained, "pairwise"), trained.cantelli_bound),
    evidence=f"At all {len(trained)} test points the error is at most "
    f"{(trained.pairwise / trained.cantelli_bound).max():.2f} of Cantelli's bound, which is lower than "
    f"the fitted Theorem 5 at {(trained.cantelli_bound < trained.fitted_bound).sum()} of them.",
)

# %% [markdown]
# [A later chapter](error_exponents.ipynb) measures how loose each term is, far below the errors that we
# can count here. It also asks how much stable rank is enough.
#
# ## The error floor
#
# The geometry term holds no $S$. Is that a weakness of the proof, or does linear attention stay wrong
# at a low stable rank however many examples it sees? To tell whether the task is to blame, we set it
# beside a learner that picks the *nearest* class mean, at the size of the paper's experiments.

# %%
low_rank = icl.spiked_spectrum(n_classes=10, stable_rank=1.5, energy=480)
n_kept = min(n_tasks, 100_000)
tasks = icl.sample_tasks(low_rank, [1] * 10, 20, n_kept, seed=chapter.seed())
centers, query = tasks.centers.numpy(), tasks.query.numpy()


def k_way(S):
    means = centers + chapter.random.normal(size=centers.shape) / np.sqrt(S)
    answer = np.linalg.norm(means - query[:, None], axis=2).argmin(axis=1)
    return Estimate.frequency(np.sum(answer != 0), n_kept)


long_counts = [1, 3, 10, 100, 10_000, 1_000_000]
nearest = chapter.sweep(k_way, S=long_counts)
W_10 = train(10, 20, 1000)
attention = chapter.sweep(lambda S: errors(low_rank, S, 20, W_10), S=long_counts)

# %% [markdown]
# For a spiked spectrum and $W = I$ we can say exactly when the floor exists. Let $a$ and $b$ be the
# large and the small squared singular value, and $u$, $u'$ the two classes' entries in the first column
# of $U$. Without noise the right class leads by $b + (a - b)\,u\,(u - u')$. Since $u^2 + u'^2 \le 1$,
# the product $u\,(u - u')$ can be as low as $(1 - \sqrt2)/2$ and no lower. So errors are possible
# exactly when $a/b > 3 + 2\sqrt2$, that is, when
#
# $$r < 1 + \frac{K - 1}{3 + 2\sqrt 2}.$$

# %%
edge = 1 + 9 / (3 + 2 * np.sqrt(2))
floor = chapter.sweep(
    lambda r: errors(icl.spiked_spectrum(10, r, 1), 1, 20, None, 10 * n_tasks, noise=0),
    r=1 + (edge - 1) * np.array([0, 0.2, 0.4, 0.6, 0.7, 0.8, 0.9, 1, 1.2]),
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, (left, right) = plots.panels(2)
left.set(xscale="log", xlabel="examples a class S", title="stable rank 1.5")
right.set(xlabel="stable rank r", title="no noise, W = I")
for panel in (left, right):
    panel.set(yscale="log", ylabel="K-way error")
plots.curves(left, attention, "S", "k_way", label="linear attention, trained")
plots.curves(left, nearest, "S", "k_way", label="nearest class mean", color=plots.COLORS[1])
plots.curves(right, floor, "r", "k_way")
right.axvline(edge, color=plots.GREY, linestyle="--", label="predicted end")
left.legend()
right.legend(loc="lower left")
chapter.figure(
    figure,
    "floor",
    caption=f"$K = 10$, $d = 20$, $F = 480$, with {n_tasks:,} tasks a point, or {10 * n_tasks:,} without "
    "noise. Bands are 95% intervals, and triangles are upper limits where no error was seen.",
    alt="Error against prompt length for two learners, and noiseless error against stable rank.",
    data={"attention": attention, "nearest mean": nearest, "noiseless": floor},
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
stuck, solved = (Estimate.read(table, "k_way")[-1] for table in (attention, nearest))
chapter.claim(
    "error-floor",
    "This book",
    "At a low stable rank, linear attention keeps an error above 10% that the nearest class mean "
    "brings below 1%.",
    check=at_least(stuck, 0.1) & at_most(solved, 0.01),
    evidence=f"At stable rank 1.5 with a million examples a class, the trained model errs "
    f"{stuck:.3f} of the time and the nearest class mean {solved:.4f}.",
)
n_wrong = (floor.k_way * floor.k_way_n).round()
chapter.claim(
    "floor-threshold",
    "This book",
    r"For spiked spectra and $W = I$, the noiseless floor ends at $r = 1 + (K-1)/(3 + 2\sqrt2)$.",
    check=at_least(n_wrong[:6], 1) & at_most(n_wrong[7:], 0),
    evidence=f"For $K = 10$ that is {edge:.2f}. In {10 * n_tasks:,} tasks there were {n_wrong[5]:.0f} "
    f"errors at $r = {floor.r[5]:.2f}$, and {n_wrong[7]:.0f} at $r = {edge:.2f}$.",
)

# %% [markdown]
# ## Try it
#
# **Exercise 1.** Train on 32 tasks only. What happens to the alignment, and to the error?

# %% tags=["solution"] jupyter={"source_hidden": true}
few = train(n_classes, dim, 32)
isotropic = icl.flat_spectrum(n_classes, n_classes, n_classes * signal)
before, after = by_rank[-1], Estimate.of(errors(isotropic, count, dim, few)["pairwise"])
chapter.solution(
    f"The alignment goes from {alignment(W):.2f} to {alignment(few):.2f}, and the pairwise error on an "
    f"isotropic spectrum from {before:.3f} to {after:.3f}. Each task adds one to the rank of $W$, so "
    rf"the alignment cannot pass $\sqrt{{B/d}}$, here {np.sqrt(32 / dim):.2f}."
)

# %% [markdown]
# **Exercise 2.** Which of the four terms survives a huge signal? Try it at stable rank 2.

# %% tags=["solution"] jupyter={"source_hidden": true}
loud = icl.spiked_spectrum(n_classes, 2, n_classes * 1e6)
noisy, quiet = (Estimate.of(errors(loud, count, dim, W, noise=s)["pairwise"]) for s in (1, 0))
chapter.solution(
    r"Only $X_1$ grows as fast as the head start. $X_2$ and $X_3$ grow like its root, and $X_4$ not at "
    f"all. At $F/K = 10^6$ the pairwise error is {noisy:.3f} with noise and {quiet:.3f} without."
)

# %% [markdown]
# **Exercise 3.** The nearest class mean maximises $\mu_k^\top x - \|\mu_k\|^2/2$. Which part can
# $\hat\mu_k^\top W x$ not express? Why does that part stop mattering at stable rank $K$?

# %% tags=["solution"] jupyter={"source_hidden": true}
even = icl.sample_tasks(icl.flat_spectrum(10, 10, 480), [1] * 10, 20, 1000, seed=seed)
spreads = [each.centers.square().sum(dim=2).std() for each in (tasks, even)]
chapter.solution(
    "The second part, which penalises long centres. At stable rank $K$ they are all equally long: the "
    f"squared lengths have a standard deviation of {spreads[1]:.1f}, against {spreads[0]:.1f} at 1.5."
)
