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

# %% tags=["hide-input"]
from functools import cache

import numpy as np
import pandas as pd
import torch
from scipy.optimize import brentq

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_least, at_most, every, falls, rises
from isotropy_icl.tasks.haar import haar_frames

chapter = Chapter(
    globals(),
    n_classes={"smoke": 16, "recorded": 64, "paper": 128},
    dim={"smoke": 32, "recorded": 256, "paper": 512},
    n_training_tasks={"smoke": 64, "recorded": 512, "paper": 1024},
    n_tasks={"smoke": 2_000, "recorded": 25_000, "paper": 400_000},
)
random = np.random.default_rng(seed)
BLUE, ORANGE, GREEN, *_ = plots.COLORS


def new_seed():
    return int(random.integers(2**32))


def measure(spectrum, count, dim, weight, **options):
    """The error of a balanced prompt, from fresh random numbers at every call."""
    options = {"n_tasks": n_tasks, "seed": new_seed(), "device": chapter.device, **options}
    return icl.error_rate(spectrum, [count] * len(spectrum), dim, weight=weight, **options)


def pairwise(errors):
    return Estimate.of([error.pairwise[1] for error in errors])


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
# the model; only the stable rank helps with that. Or the *noise* may drown them; more examples and a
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
@cache
def train(K, d, B, draw=0):
    spectrum = icl.spiked_spectrum(K, stable_rank=0.6 * K, energy=2.4 * K * d)
    counts, device = [training_count] * K, chapter.device
    tasks = icl.sample_tasks(spectrum, counts, d, B, seed=new_seed(), device=device)
    return icl.max_margin(tasks)


def alignment(W):
    return np.trace(W) / (np.sqrt(len(W)) * np.linalg.norm(W))


solution = train(n_classes, dim, n_training_tasks)
W = solution.weight

# %% tags=["hide-input"]
chapter.say(
    f"With $K = {n_classes}$, $d = {dim}$ and $B = {n_training_tasks}$ there are "
    f"{n_training_tasks * (n_classes - 1):,} constraints, of which {(solution.dual > 0).sum():,} are "
    f"tight. The solution is exact to a relative duality gap of {solution.gap / np.sum(W**2):.0e}, "
    f"and its alignment with the identity is {alignment(W):.2f}."
)

# %% [markdown]
# ## What the error depends on
#
# First vary the test task, one quantity at a time. The identity matrix, which has alignment 1, shows
# what perfect training would give.

# %% tags=["hide-input"]
AXES = {"rank": "stable rank r", "count": "examples a class S", "signal": "signal F/K"}


def sweep(K, d, weight):
    """One row for each test task that differs from the base task in one quantity."""
    base = {"rank": K / 2, "count": count, "signal": signal}
    grids = {
        "rank": np.geomspace(1, K, 7),
        "count": [1, 2, 4, 8, 16, 32],
        "signal": signal * 2.0 ** np.arange(-4, 2),
    }
    rows = []
    for varied, grid in grids.items():
        for value in grid:
            task = base | {varied: value}
            spectrum = icl.spiked_spectrum(K, task["rank"], K * task["signal"])
            error = measure(spectrum, task["count"], d, weight)
            rows.append(
                {"varied": varied, "x": value, **task, "spectrum": spectrum, "error": error}
            )
    return pd.DataFrame(rows)


def tidy(frame):
    """The rows' plain columns, with the pairwise error and its interval."""
    low, high = pairwise(frame.error).interval()
    plain = frame.drop(columns=["error", "spectrum"], errors="ignore")
    k_way = [error.value for error in frame.error]
    return plain.assign(pairwise=pairwise(frame.error).value, low=low, high=high, k_way=k_way)


trained, ideal = sweep(n_classes, dim, W), sweep(n_classes, dim, None)
part = dict(list(trained.groupby("varied")))
figure, axes = plots.panels(3, columns=3, height=2.9, sharey=True)
for panel, (varied, label) in zip(axes, AXES.items(), strict=True):
    rows = part[varied]
    panel.set(yscale="log", xlabel=label, ylabel="error", ylim=(0.5 / n_tasks, 1.5))
    plots.log_x(panel, rows.x.round(1)[::2])
    plots.curve(panel, rows.x, list(rows.error), "K-way, trained", color=ORANGE, marker="s")
    plots.curve(panel, rows.x, pairwise(rows.error), "pairwise, trained", color=BLUE)
    best = pairwise(ideal.error[rows.index])
    plots.curve(
        panel, rows.x, best, "pairwise, W = I", color=plots.GREY, linestyle="--", marker="."
    )
axes[0].legend(loc="lower left")
chapter.figure(
    figure,
    "test-task",
    caption=f"Error at $K = {n_classes}$ and $d = {dim}$, around a spiked spectrum with "
    f"$r = {n_classes / 2:g}$, $S = {count}$ and $F/K = {signal:g}$. The gain from stable rank comes "
    f"early, and then the noise takes over. Each point is {n_tasks:,} tasks, with a 95% band; a "
    "triangle is the upper limit where no error was seen.",
    alt="Three panels of error against stable rank, examples a class and signal strength.",
    data=pd.concat([tidy(trained).assign(weight="trained"), tidy(ideal).assign(weight="identity")]),
)

by_rank, by_count, by_signal = (pairwise(part[varied].error) for varied in AXES)
chapter.claim(
    "stable-rank-helps",
    "Theorem 5, stable rank",
    "At fixed energy, the error on spiked spectra falls as the stable rank rises.",
    check=falls(by_rank),
    evidence=f"The pairwise error is {by_rank[0]:.3f} at stable rank 1 and {by_rank[-1]:.4f} at "
    f"{n_classes}, with {n_tasks:,} tasks at each of 7 values.",
)
chapter.claim(
    "examples-and-signal-help",
    "Theorem 5, examples and signal",
    "The error falls with more examples, and with a stronger signal.",
    check=falls(by_count) & falls(by_signal),
    evidence=f"The pairwise error goes from {by_count[0]:.3f} at $S = 1$ to {by_count[-1]:.4f} at "
    f"$S = 32$, and from {by_signal[0]:.3f} to {by_signal[-1]:.4f} as the signal grows 32-fold.",
)

# %% [markdown]
# Now vary the training. Each point needs a new solution, so we use fewer classes, and we repeat it
# with several training sets.

# %% tags=["hide-input"]
small_classes = max(3, n_classes // 4)
small_dim = max(small_classes, dim // 4)
n_draws = chapter.size(smoke=2, recorded=8, paper=20)
task_counts = [max(1, round(small_dim * ratio)) for ratio in (1 / 8, 1 / 4, 1 / 2, 1, 2, 4)]
dims = sorted({max(small_classes, round(small_dim * ratio)) for ratio in (1 / 4, 1 / 2, 1, 2)})
small_test = icl.spiked_spectrum(small_classes, small_classes / 2, small_classes * signal / 2)


def across_training_sets(d, B):
    weights = [train(small_classes, d, B, draw).weight for draw in range(n_draws)]
    errors = [measure(small_test, count, d, w, n_tasks=n_tasks // 2) for w in weights]
    return pairwise(errors).value


by_tasks = Estimate.mean([across_training_sets(small_dim, B) for B in task_counts], axis=1)
by_dim = Estimate.mean([across_training_sets(d, small_dim) for d in dims], axis=1)
ideal_by_dim = pairwise([measure(small_test, count, d, None, n_tasks=4 * n_tasks) for d in dims])

figure, (left, right) = plots.panels(2, height=2.9, sharey=True)
left.set(yscale="log", xlabel="training tasks B", ylabel="pairwise error", title=f"d = {small_dim}")
plots.log_x(left, task_counts)
plots.curve(left, task_counts, by_tasks, "trained")
left.axhline(ideal_by_dim.value[dims.index(small_dim)], color=plots.GREY, ls="--", label="W = I")
right.set(yscale="log", xlabel="dimension d", ylabel="pairwise error", title=f"B = {small_dim}")
plots.log_x(right, dims)
plots.curve(right, dims, by_dim, "trained")
plots.curve(right, dims, ideal_by_dim, "W = I", color=plots.GREY, linestyle="--", marker=".")
left.legend()
chapter.figure(
    figure,
    "training",
    caption=f"Error at $K = {small_classes}$, $r = {small_classes / 2:g}$, $S = {count}$ and "
    f"$F/K = {signal / 2:g}$. Dimension hurts twice: it adds noise, which even $W = I$ feels, and it "
    f"makes $B$ tasks go less far. Points are means over {n_draws} training sets, each tested on "
    f"{n_tasks // 2:,} tasks, with 95% bands.",
    alt="Two panels: error against the number of training tasks, and against the dimension.",
    data=pd.DataFrame(
        {
            "training_tasks": task_counts + [small_dim] * len(dims),
            "dim": [small_dim] * len(task_counts) + dims,
            "pairwise": [*by_tasks.value, *by_dim.value],
            "standard_error": [*by_tasks.stderr, *by_dim.stderr],
        }
    ),
)
chapter.claim(
    "tasks-help-dimension-hurts",
    "Theorem 5, training tasks and dimension",
    "The error falls with more training tasks, and rises with the dimension.",
    check=falls(by_tasks) & rises(by_dim),
    evidence=f"Over {n_draws} training sets, the pairwise error goes from {by_tasks[0]:.3f} at "
    f"$B = {task_counts[0]}$ to {by_tasks[-1]:.3f} at $B = {task_counts[-1]}$, and from "
    f"{by_dim[0]:.3f} at $d = {dims[0]}$ to {by_dim[-1]:.3f} at $d = {dims[-1]}$.",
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
# start. Remark 23 says that an error needs $X_1$ to lose half of it, or another term, with its factor, to
# reach $h/8$: otherwise the sum is below $-h/2 + 3h/8 < 0$. The proof adds up the chances of those four
# events.

# %%
generator = torch.Generator().manual_seed(new_seed())
n_pairs = min(n_tasks // 4, 20_000)


def four_terms(spectrum):
    # Two rows of U fix the two centres' lengths and angle. V then turns them at random.
    rows = haar_frames(n_pairs, n_classes, 2, generator)
    rows = rows * torch.tensor(spectrum)[:, None]
    centers = haar_frames(n_pairs, dim, 2, generator) @ torch.linalg.qr(rows).R
    own, rival = centers.permute(2, 0, 1).numpy()
    z, z_query = random.normal(size=(2, n_pairs, dim))
    lefts = [(rival - own) @ W, np.sqrt(2 / count) * z @ W]
    return np.array([(a * b).sum(axis=1) for a in lefts for b in (own, z_query)])


ranks = part["rank"].x.to_numpy()
head_start = np.trace(W) / dim * signal
terms = np.array([four_terms(each) for each in part["rank"].spectrum]) / head_start

# %% tags=["hide-input"]
names = ["X₁ geometry", "X₂ query noise", "X₃ example noise", "X₄ both"]
events = np.concatenate([terms[:, :1] >= -1 / 2, np.abs(terms[:, 1:]) >= 1 / 8], axis=1)
wrong = terms.sum(axis=1) > 0
chances = Estimate.frequency(events.sum(axis=2), n_pairs)
squares = Estimate.mean((terms - np.array([-1, 0, 0, 0])[:, None]) ** 2, axis=2)
sizes = Estimate(np.sqrt(squares.value), squares.stderr / (2 * np.sqrt(squares.value)))

figure, (left, right) = plots.panels(2)
left.set(yscale="log", xlabel="stable rank r", ylabel="standard deviation ÷ h")
right.set(yscale="log", xlabel="stable rank r", ylabel="chance of the term's bad event")
for term, (name, marker) in enumerate(zip(names, "os^D", strict=True)):
    plots.curve(left, ranks, sizes[:, term], name, marker=marker)
    plots.curve(right, ranks, chances[:, term], marker=marker)
plots.curve(
    right, ranks, by_rank, "actual pairwise error", color="black", linestyle=":", marker="."
)
for panel in (left, right):
    plots.log_x(panel, ranks.round(1)[::2])
left.legend(loc="upper right")
right.legend(loc="lower right", bbox_to_anchor=(1, 0.15))
chapter.figure(
    figure,
    "four-terms",
    caption="The geometry term is the only one that the stable rank shrinks. The noise terms pass the "
    "proof's strict threshold of $h/8$ far more often than they cause an error, which is where "
    f"much of the bound's slack comes from. {n_pairs:,} tasks a point, with 95% bands.",
    alt="The size of four terms, and the chance that each passes its threshold, against stable rank.",
    data=pd.DataFrame(
        {
            "stable_rank": np.repeat(ranks, 4),
            "term": names * len(ranks),
            "relative_sd": sizes.value.ravel(),
            "chance": chances.value.ravel(),
        }
    ),
)

lead = Estimate.mean(-terms[:, 0].ravel())
from_terms = Estimate.frequency(wrong.sum(axis=1), n_pairs)
chapter.claim(
    "head-start",
    "Appendix H",
    r"The right class's mean head start is $h = \operatorname{Tr}(W)\,F/(dK)$, for any spectrum.",
    check=agrees(lead, 1, within=0.05),
    evidence=rf"Over {wrong.size:,} tasks at 7 stable ranks it is {lead:.3f} times $h$.",
)
chapter.claim(
    "remark-23",
    "Remark 23",
    "The four terms make up the error, which is at most the sum of the chances of their bad events.",
    check=agrees(from_terms - by_rank, 0, within=0.05)
    & at_most(by_rank, chances.value.sum(axis=1)),
    evidence=f"Their sum is positive as often as the separate sampler errs, to within "
    f"{np.abs(from_terms.value - by_rank.value).max():.3f} at 7 stable ranks. At "
    f"stable rank {n_classes} the four chances sum to {chances.value[-1].sum():.2f}, against an error "
    f"of {by_rank[-1]:.4f}.",
)

# %% [markdown]
# ## One number for the prompt's length
#
# The last term of the bound holds $S$, $F$, $d$ and $K$ only in the combination $S F^2/(dK^2)$. If that
# is the right scale, curves for different sizes should fall on top of each other when drawn against
# it. We try isotropic test spectra, and models trained on twice as many tasks as dimensions.

# %% tags=["hide-input"]
middle_dim = max(small_classes, dim // 2)
models = [
    (small_classes, small_dim, train(small_classes, small_dim, 2 * small_dim).weight),
    (small_classes, middle_dim, train(small_classes, middle_dim, 2 * middle_dim).weight),
    (n_classes, dim, W),
]
# Each signal makes S a whole number at every point of the grid.
cases = [(*models[0], 1), (*models[1], 4), (*models[2], 1), (*models[2], 16)]
scaled_counts = 2 ** np.arange(7)
rows = []
for K, d, weight, unit in cases:
    level = np.sqrt(d / unit)
    for scaled in scaled_counts:
        error = measure(icl.flat_spectrum(K, K, K * level), unit * scaled, d, weight)
        case = f"K = {K}, d = {d}, F/K = {level:.2g}"
        rows.append({"case": case, "count": unit * scaled, "scaled_count": scaled, "error": error})
collapse = pd.DataFrame(rows)

figure, (left, right) = plots.panels(2, sharey=True)
for (case, rows), marker in zip(collapse.groupby("case", sort=False), "os^D", strict=False):
    plots.curve(left, rows["count"], pairwise(rows.error), marker=marker)
    plots.curve(right, rows.scaled_count, pairwise(rows.error), case, marker=marker)
left.set(xlabel="examples a class S", ylabel="pairwise error", ylim=(0, None))
right.set(xlabel="S F² / (d K²)", ylabel="pairwise error", ylim=(0, 0.4))
plots.log_x(left, [1, 4, 16, 64, 256, 1024])
plots.log_x(right, scaled_counts)
right.legend()
chapter.figure(
    figure,
    "collapse",
    caption="Rescaling brings the curves together while examples are scarce. Once they are "
    "plentiful, the query's own noise remains, and each curve levels off at a height set by $F/K$: "
    f"that is the bound's other noise term. {n_tasks:,} tasks a point, with 95% bands.",
    alt="Four error curves against the number of examples, and the same curves after rescaling.",
    data=tidy(collapse),
)

early = [pairwise(collapse[collapse.scaled_count == scaled].error) for scaled in (1, 2, 4)]
scarce = early[0]
plentiful = pairwise(collapse[collapse.scaled_count == scaled_counts[-1]].error)
same_count = pairwise(collapse[collapse["count"] == 16].error)
chapter.claim(
    "collapse",
    "Theorem 5, the scale of S",
    "While the examples' noise dominates, the error depends on $S$, $F$, $d$ and $K$ through "
    "$S F^2/(dK^2)$. We ask for agreement within 0.05 where that is 1, 2 and 4.",
    check=every([agrees(errors, errors.value.mean(), within=0.05) for errors in early]),
    evidence=f"At $S F^2/(dK^2) = 1$ the four errors span {scarce.value.min():.3f} to "
    f"{scarce.value.max():.3f}; at a common $S = 16$ they span {same_count.value.min():.3f} to "
    f"{same_count.value.max():.3f}. The collapse does not last: at {scaled_counts[-1]} they span "
    f"{plentiful.value.min():.3f} to {plentiful.value.max():.3f}. Each is from {n_tasks:,} tasks.",
)

# %% [markdown]
# ## How much stable rank is enough?
#
# With enough training tasks, the geometry term is about $\exp(-c\,r^2/K)$. So appendix H.1 concludes
# that $r \gtrsim \sqrt K$ suffices. To see that term alone we switch the noise off, and we use flat
# spectra, which at a given stable rank put the centres in the fewest dimensions.

# %% tags=["hide-input"]
class_counts = chapter.size(smoke=[16, 64], recorded=[16, 64, 256], paper=[16, 64, 256, 1024])
flat_ranks = [1, 2, 4, 8, 16]


def noiseless(K, d, rank, weight=None):
    spectrum = icl.flat_spectrum(K, rank, energy=K)
    return measure(spectrum, 1, d, weight, noise=0, n_tasks=3 * n_tasks)


geometry = pd.DataFrame(
    {"K": K, "weight": "identity", "rank": rank, "error": noiseless(K, K, rank)}
    for K in class_counts
    for rank in sorted({*flat_ranks, round(np.sqrt(K))})
)
geometry_trained = pd.DataFrame(
    {"K": n_classes, "weight": "trained", "rank": rank, "error": noiseless(n_classes, dim, rank, W)}
    for rank in flat_ranks
    if rank <= n_classes
)
at_threshold = geometry[geometry["rank"] ** 2 == geometry.K]

figure, axes = plots.panels(2)
for panel, kind, of in zip(axes, ["pairwise", "K-way"], [pairwise, list], strict=True):
    panel.set(yscale="log", xlabel="stable rank r", ylabel=f"{kind} error without noise")
    plots.log_x(panel, flat_ranks)
    for K, color in zip(class_counts, plots.ordered_colors(len(class_counts)), strict=True):
        rows = geometry[geometry.K == K]
        plots.curve(panel, rows["rank"], of(rows.error), f"K = {K}, W = I", color=color)
    label, rows = f"K = {n_classes}, trained", geometry_trained
    plots.curve(
        panel, rows["rank"], of(rows.error), label, color=ORANGE, linestyle="--", marker="."
    )
    marked = Estimate.of(of(at_threshold.error)).value
    ring = {"s": 110, "facecolors": "none", "edgecolors": "black", "label": "r = √K"}
    panel.scatter(at_threshold["rank"][marked > 0], marked[marked > 0], **ring)
axes[0].legend(loc="lower left")
chapter.figure(
    figure,
    "threshold",
    caption=r"Rings mark $r = \sqrt K$. If that were a true threshold they would lie level; a fall "
    "means that it is more than enough. For large $K$, the pairwise curves approach one curve that "
    f"depends on $r$ alone. {3 * n_tasks:,} tasks a point, with 95% bands; triangles are upper limits.",
    alt="Noiseless pairwise and K-way error against stable rank, for several numbers of classes.",
    data=tidy(pd.concat([geometry, geometry_trained])),
)

along_root = pairwise(at_threshold.error)
at_four = pairwise(geometry[geometry["rank"] == 4].error)
k_way_at_four = Estimate.of(list(geometry[geometry["rank"] == 4].error))
chapter.claim(
    "root-k-suffices",
    "Appendix H.1, stable rank",
    r"A stable rank of $\sqrt K$ is enough to control the geometry term as $K$ grows.",
    check=falls(along_root),
    evidence=rf"Along $r = \sqrt K$, the noiseless pairwise error of $W = I$ is {along_root[0]:.4f} at "
    f"$K = {class_counts[0]}$ and {along_root[-1]:.4f} at $K = {class_counts[-1]}$.",
)
chapter.claim(
    "root-k-not-needed",
    "This book",
    r"For the pairwise error, $\sqrt K$ is not necessary: at a fixed stable rank it hardly changes with "
    "$K$ (by under 0.02).",
    check=agrees(at_four[1:] - at_four[:-1], 0, within=0.02),
    evidence=f"At $r = 4$ it is {at_four[0]:.3f} for $K = {class_counts[0]}$ and {at_four[-1]:.3f} for "
    f"$K = {class_counts[-1]}$, while the bound's exponent $r^2/K$ shrinks "
    f"{class_counts[-1] // class_counts[0]}-fold. The K-way error, with more rivals, does grow: from "
    f"{k_way_at_four[0]:.3f} to {k_way_at_four[-1]:.3f}.",
)

# %% [markdown]
# The reason is that the proof treats every direction as if it were as strong as the strongest. In a
# flat spectrum of rank $r$ the head start is a sum of $r$ similar parts, so it fluctuates by about
# $1/\sqrt r$ of its size, however many classes there are.
#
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
def theorem_5(rows, W, c):
    xi = 1 / alignment(W)
    tasks = zip(rows.spectrum, rows["count"], strict=True)
    bounds = [icl.theorem5_bound(*task, len(W), xi, c=c, c_prime=1) for task in tasks]
    return np.array(bounds)


small_W = models[0][2]
fitting = sweep(small_classes, small_dim, small_W)
ceiling = pairwise(fitting.error).interval()[1]
c = 0.75 * brentq(lambda c: np.min(theorem_5(fitting, small_W, c) - ceiling), 1e-6, 1e6)

trained["fitted_bound"] = theorem_5(trained, W, c)
trained["cantelli_bound"] = [
    icl.margin_moments(spectrum, [S] * n_classes, dim, weight=W).error_bound
    for spectrum, S in zip(trained.spectrum, trained["count"], strict=True)
]

# %% tags=["hide-input"]
figure, axes = plots.panels(3, columns=3, height=2.9, sharey=True)
for panel, (varied, label) in zip(axes, AXES.items(), strict=True):
    rows = trained[trained.varied == varied]
    panel.set(yscale="log", xlabel=label, ylabel="pairwise error")
    plots.log_x(panel, rows.x.round(1)[::2])
    panel.axhline(1, color=plots.GREY, linewidth=0.8)
    panel.plot(rows.x, rows.fitted_bound, "--", color=ORANGE, label="Theorem 5, our c")
    panel.plot(rows.x, rows.cantelli_bound, "-.", color=GREEN, label="Cantelli")
    plots.curve(panel, rows.x, pairwise(rows.error), "measured", color=BLUE)
axes[0].legend(loc="lower left")
chapter.figure(
    figure,
    "bounds",
    caption=f"The measured error of the trained model beside two upper bounds. The constant "
    f"$c = {c:.2f}$ is **our fit** at $K = {small_classes}$, $d = {small_dim}$, not the paper's. A "
    f"bound says nothing above the line at 1. {n_tasks:,} tasks a point, with 95% bands.",
    alt="Measured error and two bounds against stable rank, examples a class and signal strength.",
    data=tidy(trained),
)

errors = pairwise(trained.error)
informative = (trained.fitted_bound < 1).to_numpy()
chapter.claim(
    "theorem-5",
    "Theorem 5",
    "One choice of constants bounds the pairwise error on spiked spectra, across sizes, stable ranks, signals and prompt lengths.",
    check=at_most(errors[informative], trained.fitted_bound[informative].to_numpy()),
    evidence=f"With $c = {c:.2f}$ fitted at $K = {small_classes}$, the bound at $K = {n_classes}$ is "
    f"below 1 at {informative.sum()} of {len(trained)} test points. The measured error is at most "
    f"{np.max(errors.value / trained.fitted_bound):.2f} of it. These sizes may lie outside "
    "Assumption 4.",
)
chapter.claim(
    "cantelli",
    "This book",
    "The margin's exact mean and variance bound the pairwise error with no unknown constant.",
    check=at_most(errors, trained.cantelli_bound.to_numpy()),
    evidence=f"At all {len(trained)} test points the error is at most "
    f"{np.max(errors.value / trained.cantelli_bound):.2f} of Cantelli's bound, which is lower than "
    f"the fitted Theorem 5 at {(trained.cantelli_bound < trained.fitted_bound).sum()} of them.",
)

# %% [markdown]
# ## The error floor
#
# The geometry term holds no $S$. That is not a weakness of the proof: at a low stable rank, linear
# attention stays wrong however many examples it sees. The task is not to blame, because a learner
# that picks the *nearest* class mean solves it. Here are both at the size of the paper's experiments.

# %%
spectrum = icl.spiked_spectrum(n_classes=10, stable_rank=1.5, energy=480)
tasks = icl.sample_tasks(spectrum, [1] * 10, 20, min(n_tasks, 100_000), seed=new_seed())
centers, query = tasks.centers.numpy(), tasks.query.numpy()


def nearest_mean_errors(S):
    means = centers + random.normal(size=centers.shape) / np.sqrt(S)
    return np.sum(np.linalg.norm(means - query[:, None], axis=2).argmin(axis=1) != 0)


long_counts = [1, 3, 10, 100, 10_000, 1_000_000]
nearest = Estimate.frequency([nearest_mean_errors(S) for S in long_counts], len(tasks))
W_10 = train(10, 20, 1000).weight
attention = Estimate.of([measure(spectrum, S, 20, W_10) for S in long_counts])

# %% [markdown]
# For a spiked spectrum and $W = I$ we can say exactly when the floor exists. Let $a$ and $b$ be the
# large and the small squared singular value, and $u$, $u'$ the two classes' entries in the first column
# of $U$. Without noise the right class leads by $b + (a - b)\,u\,(u - u')$. Since $u^2 + u'^2 \le 1$,
# the product $u\,(u - u')$ can be as low as $(1 - \sqrt2)/2$ and no lower. So errors are possible
# exactly when $a/b > 3 + 2\sqrt2$, that is, when
#
# $$r < 1 + \frac{K - 1}{3 + 2\sqrt 2}.$$

# %% tags=["hide-input"]
edge = 1 + 9 / (3 + 2 * np.sqrt(2))
floor_ranks = 1 + (edge - 1) * np.array([0, 0.2, 0.4, 0.6, 0.7, 0.8, 0.9, 1, 1.2])
floor = Estimate.of(
    [
        measure(icl.spiked_spectrum(10, rank, 480), 1, 20, None, noise=0, n_tasks=10 * n_tasks)
        for rank in floor_ranks
    ]
)
figure, (left, right) = plots.panels(2)
left.set(xscale="log", yscale="log", xlabel="examples a class S", ylabel="K-way error")
left.set_title("stable rank 1.5")
plots.curve(left, long_counts, attention, "linear attention, trained")
plots.curve(left, long_counts, nearest, "nearest class mean", marker="s")
right.set(yscale="log", xlabel="stable rank r", ylabel="K-way error", title="no noise, W = I")
plots.curve(right, floor_ranks, floor)
right.axvline(edge, color=plots.GREY, linestyle="--", label="predicted end")
left.legend(loc="center right")
right.legend(loc="lower left", bbox_to_anchor=(0, 0.1))
chapter.figure(
    figure,
    "floor",
    caption=f"$K = 10$, $d = 20$, $F = 480$. More examples do not lift linear attention off its floor "
    f"({n_tasks:,} tasks a point); more stable rank does ({10 * n_tasks:,}). Bands are 95% intervals, "
    "and triangles are upper limits where no error was seen.",
    alt="Error against prompt length for two learners, and noiseless error against stable rank.",
    data=pd.concat(
        [
            pd.DataFrame(
                {"count": long_counts, "attention": attention.value, "nearest_mean": nearest.value}
            ),
            pd.DataFrame({"stable_rank": floor_ranks, "noiseless": floor.value}),
        ]
    ),
)
chapter.claim(
    "error-floor",
    "This book",
    "At a low stable rank, linear attention keeps an error above 10% that the nearest class mean "
    "brings below 1%.",
    check=at_least(attention[-1], 0.1) & at_most(nearest[-1], 0.01),
    evidence=f"At stable rank 1.5 with a million examples a class, the trained model errs "
    f"{attention[-1]:.3f} of the time and the nearest class mean {nearest[-1]:.4f}.",
)
chapter.claim(
    "floor-threshold",
    "This book",
    r"For spiked spectra and $W = I$, the noiseless floor ends at $r = 1 + (K-1)/(3 + 2\sqrt2)$.",
    check=at_least(floor.value[:6], 1 / (10 * n_tasks)) & at_most(floor.value[7:], 0),
    evidence=f"For $K = 10$ that is {edge:.2f}. In {10 * n_tasks:,} tasks there were "
    f"{floor.value[5] * 10 * n_tasks:.0f} errors at $r = {floor_ranks[5]:.2f}$, and "
    f"{floor.value[7] * 10 * n_tasks:.0f} at $r = {edge:.2f}$.",
)

# %% [markdown]
# ## Try it
#
# 1. Set `n_training_tasks` to 32. How do the alignment and the gap to $W = I$ change?
# 2. Set `signal` to 1000. Which of the four terms is left, and where does the first figure flatten?
# 3. The nearest class mean maximises $\mu_k^\top x - \|\mu_k\|^2/2$. Which part can
#    $\hat\mu_k^\top W x$ not express? Why does that part stop mattering at stable rank $K$?
