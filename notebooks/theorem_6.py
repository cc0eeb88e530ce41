# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Theorem 6: the majority gets a louder vote
#
# Real prompts rarely hold the same number of examples for each class, and language models lean towards
# the label that they have seen most. **How much does imbalance cost, who pays, and does isotropy
# protect against it?** This chapter covers section 3.3, appendix I and Table 1.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
counts: list[int] = [9, 6, 4, 3, 2, 2, 1, 1, 1, 1]  # an imbalanced prompt; K is its length
stable_rank: float = 3.0  # of the test spectrum in the confusion matrix
dim: int = 20  # input dimension d, at least K
signal: float = 48.0  # a test centre's mean squared length, F/K
n_training_tasks: int = 1000  # B
n_tasks: int = None  # test tasks behind each point; by default set by the profile

# %% tags=["hide-input"]
import numpy as np
import pandas as pd
from scipy import stats
from scipy.optimize import brentq

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_least, at_most, every, falls, rises
from isotropy_icl.tasks.patterns import MINORITY_CLASSES

chapter = Chapter(globals(), n_tasks={"smoke": 2_000, "recorded": 100_000, "paper": 2_000_000})
n_classes = len(counts)
random = np.random.default_rng(seed)


def measure(spectrum, counts, dim, **options):
    """`error_rate`, from fresh random numbers at every call."""
    options = {"n_tasks": n_tasks, "seed": random.integers(2**32), **options}
    return icl.error_rate(spectrum, counts, dim, device=chapter.device, **options)


def spiked(rank, K=n_classes):
    return icl.spiked_spectrum(K, rank, K * signal)


def columns(estimate):
    """An estimate's values and 95% limits, as columns for a figure's data."""
    low, high = estimate.interval()
    return {"value": estimate.value.ravel(), "low": low.ravel(), "high": high.ravel()}


# %% [markdown]
# ## The statement
#
# Let the query's class have $S_{k^*}$ examples and a rival class $S_k$. Their imbalance enters through
# one number,
#
# $$\psi = \frac{S_{k^*}}{\sqrt{S_k^2 + S_{k^*}^2}},$$
#
# which is near 0 when the query is heavily outnumbered, $1/\sqrt2$ in a tie, and near 1 when the query
# belongs to the majority.
#
# > **Theorem 6.** [Theorem 5](theorem_5.ipynb)'s bound holds for any counts, once the stable rank $r$ is
# > replaced by $\psi r$, and $\sqrt S$ by $S_{k^*}/\sqrt{S_k + S_{k^*}}$:
# >
# > $$\begin{aligned} &C' \exp\!\Big(\!-\frac{c\,\psi r}{K} \min\Big\{\frac{d\,\psi r}{\xi^2 K}, \frac{\sqrt d}{\xi}, \psi r\Big\}\Big) \\ &+ 6 \exp\!\Big(\!-\frac{c}{\xi K} \min\Big\{\lambda_1 \psi r, \frac{S_{k^*}}{\sqrt{S_k + S_{k^*}}} \frac{F}{\sqrt d}\Big\}\Big). \end{aligned}$$
#
# This is the form that appendix I proves; section 3.3 prints the last term a little differently, as we
# check at the end.
#
# **The idea of the proof.** A class's score is a sum over its examples. The right class's head start
# therefore grows with $S_{k^*}$. The rival's score averages to zero, but its chance overlap with the
# query is multiplied by $S_k$. The lead fluctuates in proportion to $\sqrt{S_k^2 + S_{k^*}^2}$, and
# $\psi$ is the ratio of head start to fluctuation. So the majority wins not through a higher mean
# score, but through a more widely spread one.
#
# ## Error against $\psi$
#
# We find the max-margin solution of balanced prompts, as the paper does. Then the query's class and one
# rival share 32 examples, from 1 against 31 to 31 against 1.


# %%
def train(spectrum, dim):
    balanced = [10] * len(spectrum)
    tasks = icl.sample_tasks(spectrum, balanced, dim, n_training_tasks, seed=seed)
    return icl.max_margin(tasks).weight


def duel(spectrum, own, rival, dim=dim, **options):
    """How often the rival outscores the query's class. Other classes do not matter."""
    others = [0] * (len(spectrum) - 2)
    return measure(spectrum, [own, rival, *others], dim, **options).pairwise[1]


training_rank = max(0.6 * n_classes, 1.9)
W = train(icl.spiked_spectrum(n_classes, training_rank, 2.4 * n_classes * dim), dim)
own = np.array([1, 2, 4, 6, 8, 12, 16, 20, 24, 31])
psi = icl.psi(own, 32 - own)
ranks = np.geomspace(1, n_classes, 5).round(1)
duels = [[duel(spiked(r), S, 32 - S, weight=W) for S in own] for r in ranks]
errors = Estimate.of(duels)

# %% [markdown]
# Two limits of $W = I$ have closed forms, and they depend on the counts through $\psi$ alone. With
# rank one and no noise the pairwise error is $\arccos(\psi)/\pi$. With an isotropic spectrum and very
# long prompts it is $\Phi(-\psi\sqrt{F/K})$, where $\Phi$ is the normal distribution function.

# %% tags=["hide-input"]
on_a_line = Estimate.of([duel(spiked(1), S, 32 - S, noise=0) for S in own])
long_prompts = Estimate.of([duel(spiked(n_classes), S * 10**8, (32 - S) * 10**8) for S in own])
closed_forms = [np.arccos(psi) / np.pi, stats.norm.cdf(-psi * np.sqrt(signal))]

figure, (left, right) = plots.panels(2, height=3.4)
left.set(yscale="log", title="the trained model", ylim=(0.5 / n_tasks, 1))
for row, color in enumerate(plots.ordered_colors(len(ranks))):
    plots.curve(left, psi, errors[row], f"r = {ranks[row]:g}", color=color)
smooth = np.linspace(0, 1, 200)
right.plot(smooth, np.arccos(smooth) / np.pi, color=plots.COLORS[0], linewidth=1)
right.plot(smooth, stats.norm.cdf(-smooth * np.sqrt(signal)), color=plots.COLORS[1], linewidth=1)
plots.curve(right, psi, on_a_line, "rank one, no noise", color=plots.COLORS[0], linestyle="")
plots.curve(right, psi, long_prompts, "isotropic, long", color=plots.COLORS[1], ls="", marker="s")
right.set_title("two exact limits of W = I")
for panel in (left, right):
    panel.axvspan(2**-0.5, 1, color="#888888", alpha=0.12, linewidth=0)
    panel.set(xlim=(0, 1.02), xlabel="ψ (shaded: query in the majority)", ylabel="pairwise error")
left.legend(loc="lower left")
right.legend(loc="center left", bbox_to_anchor=(0.18, 0.25))
chapter.figure(
    figure,
    "psi",
    caption=f"Pairwise error at $K = {n_classes}$, $d = {dim}$ and $F/K = {signal:g}$, on spiked "
    r"spectra. As $\psi \to 0$ every curve climbs towards a coin toss, whatever the stable rank. In "
    f"the exact limits, lines are the formulas and points are simulated. {n_tasks:,} tasks a point, "
    "with 95% bands; triangles are upper limits where no error was seen.",
    alt="Pairwise error falls with the imbalance factor, faster at a higher stable rank.",
    data=pd.concat(
        pd.DataFrame({"curve": name, "own_count": own, "psi": psi, **columns(estimate)})
        for name, estimate in [
            *((f"trained, stable rank {r:g}", errors[row]) for row, r in enumerate(ranks)),
            ("rank one, no noise", on_a_line),
            ("isotropic, long prompts", long_prompts),
        ]
    ),
)

chapter.claim(
    "psi-orders-error",
    "Theorem 6, imbalance",
    r"The smaller $\psi$ is, the more often the rival wins.",
    check=falls(errors),
    evidence=f"At stable rank {ranks[2]:g}, the pairwise error is {errors[2, 2]:.3f} with 4 examples "
    f"against 28, {errors[2, 6]:.4f} with 16 against 16, and {errors[2, 8]:.4f} with 24 against 8. "
    f"The check covers {len(own)} splits at {len(ranks)} stable ranks, {n_tasks:,} tasks each.",
)
chapter.claim(
    "psi-is-exact",
    "This book",
    r"$\psi$ is more than a device of the proof: in two limits the error is an exact function of it.",
    check=agrees(on_a_line, closed_forms[0], 0.02) & agrees(long_prompts, closed_forms[1], 0.02),
    evidence=f"Over {len(own)} splits, simulation and formula differ by at most "
    f"{np.abs(on_a_line.value - closed_forms[0]).max():.4f} for rank one and "
    f"{np.abs(long_prompts.value - closed_forms[1]).max():.4f} for long isotropic prompts.",
)

# %% [markdown]
# ## Where the wrong answers go
#
# Now take a whole imbalanced prompt, and ask about a query from each class in turn.

# %%
by_query = [
    measure(spiked(stable_rank), counts, dim, query_class=k, weight=W)  # a row each
    for k in range(n_classes)
]
total = Estimate.of(by_query)
confusion = Estimate.of([error.mistaken_for for error in by_query])  # [truth, answer]

# %% tags=["hide-input"]
order = np.argsort(counts, kind="stable")[::-1]
sorted_counts, largest, smallest = np.array(counts)[order], order[0], order[-1]
figure, (left, right) = plots.panels(2, height=3.3)
low, high = total[order].interval()
reach = [total.value[order] - low, high - total.value[order]]
left.bar(range(n_classes), total.value[order], yerr=reach)
left.set_xticks(range(n_classes), sorted_counts)
left.set(xlabel="examples of the query's class", ylabel="K-way error")
left.grid(axis="x", visible=False)
shown = np.where(np.eye(n_classes), np.nan, confusion.value[np.ix_(order, order)])
image = right.imshow(shown, cmap="Blues", vmin=0)
right.set_xticks(range(n_classes), sorted_counts)
right.set_yticks(range(n_classes), sorted_counts)
right.set(xlabel="examples of the class answered", ylabel="examples of the query's class")
right.grid(False)
figure.colorbar(image, cax=right.inset_axes([1.04, 0, 0.05, 1]), label="share of queries")
chapter.figure(
    figure,
    "confusion",
    caption=f"A prompt with counts {counts} at stable rank {stable_rank:g}. The bars show who pays for "
    "imbalance, and the grid of wrong answers shows who collects. "
    f"{n_tasks:,} tasks for each query class; the 95% intervals are the marks on the bars.",
    alt="Bars of error for each query class, and a grid of which wrong class was answered.",
    data=pd.DataFrame(
        {
            "query_class": np.repeat(range(n_classes), n_classes),
            "answer": np.tile(range(n_classes), n_classes),
            **columns(confusion),
        }
    ),
)

imbalanced = max(counts) > min(counts)
wrong_answers = np.rint(confusion.value[smallest] * n_tasks)
chapter.claim(
    "minority-pays",
    "Section 3.3, who pays",
    "Queries from majority classes are easier, and queries from minority classes are harder.",
    check=rises(total[order]) if imbalanced else None,
    evidence=f"The K-way error is {total[largest]:.4f} for the class with {max(counts)} examples and "
    f"{total[smallest]:.3f} for one with {min(counts)}, from {n_tasks:,} tasks each.",
)
chapter.claim(
    "majority-collects",
    "Appendix I.1, majority bias",
    "Wrong answers go mostly to the classes with more examples.",
    check=falls(confusion[smallest, order[:-1]]) if len(set(sorted_counts[:-1])) > 1 else None,
    evidence=f"Of {wrong_answers.sum():,.0f} wrong answers to queries from the smallest class, "
    f"{wrong_answers[largest]:,.0f} name the class with {max(counts)} examples, and "
    f"{wrong_answers[order[-2]]:,.0f} name one with {sorted_counts[-2]}.",
)

# %% [markdown]
# ## Stable rank as a buffer
#
# In the bound's geometry term, $\psi$ and $r$ only appear as a product. Taken at its word, twice the
# stable rank makes up for half the $\psi$. We test that term alone, with many classes and no noise.

# %% tags=["hide-input"]
many_classes, buffer_ranks, products = 128, [4, 8, 16], np.array([0.25, 0.5, 1, 2, 3])
n_buffer = max(n_tasks // 4, 1)
# A thousand examples against this many gives the ψ that each product needs.
rivals = np.rint(1000 * np.sqrt((np.array(buffer_ranks)[:, None] / products) ** 2 - 1))
buffered = Estimate.of(
    [
        [
            duel(spiked(r, many_classes), 1000, S, many_classes, noise=0, n_tasks=n_buffer)
            for S in row
        ]
        for r, row in zip(buffer_ranks, rivals, strict=True)
    ]
)
figure, (left, right) = plots.panels(2, height=2.9, sharey=True)
for row, color in enumerate(plots.ordered_colors(len(buffer_ranks))):
    plots.curve(left, icl.psi(1000, rivals[row]), buffered[row], color=color)
    plots.curve(right, products, buffered[row], f"r = {buffer_ranks[row]}", color=color)
left.set(xlabel="ψ", ylabel="pairwise error without noise", ylim=(0, None))
right.set(xlabel="ψ r", ylabel="pairwise error without noise")
plots.log_x(left, [0.02, 0.05, 0.1, 0.2, 0.5])
plots.log_x(right, products)
right.legend()
chapter.figure(
    figure,
    "product",
    caption=f"Spiked spectra with $K = {many_classes}$ and $W = I$. Drawn against the product "
    rf"$\psi r$, the three curves move close together. {n_buffer:,} tasks a point, with 95% bands.",
    alt="Three error curves against the imbalance factor, and against its product with stable rank.",
    data=pd.DataFrame(
        {
            "stable_rank": np.repeat(buffer_ranks, len(products)),
            "psi": icl.psi(1000, rivals).ravel(),
            **columns(buffered),
        }
    ),
)
chapter.claim(
    "product",
    "Appendix I.1, the product",
    r"Stable rank offsets imbalance: on spiked spectra without noise, the error follows $\psi r$ (to "
    "within 0.05).",
    check=agrees(buffered, buffered.value.mean(axis=0), within=0.05),
    evidence=rf"At $\psi r = 1$ the pairwise error is {buffered[0, 2]:.3f} for $r = 4$ and "
    rf"{buffered[2, 2]:.3f} for $r = 16$. At a common $\psi = 1/8$ it is {buffered[0, 1]:.3f} and "
    f"{buffered[2, 3]:.3f}.",
)

# %% [markdown]
# ### Where the buffer ends
#
# The paper's experiments use the five patterns of its Table 1, each with three examples a class on
# average, and draw the query from the smaller classes. One entry of that table is a number short.

# %% tags=["hide-input"]
chapter.table(
    pd.DataFrame(
        {"pattern": p, "K = 5": icl.label_pattern(5, p), "K = 10": icl.label_pattern(10, p)}
        for p in range(1, 6)
    ),
    "Examples in each class. These are the paper's, except for pattern 2 at $K = 10$.",
)
printed = [4, 4, 4, 3, 3, 3, 2, 2, 2]
shapes = [
    (len(c) - K, sum(c) - 3 * K)
    for K in (5, 10)
    for c in (icl.label_pattern(K, p) for p in range(1, 6))
]
chapter.claim(
    "table-1",
    "Table 1",
    "Each pattern gives a count to each of the $K$ classes, and all have the same length $3K$.",
    check=agrees([len(printed), sum(printed)], [10, 30], within=0),
    evidence=f"For $K = 10$, the printed pattern 2 has {len(printed)} entries that sum to {sum(printed)}.",
    correction=(f"Use {icl.label_pattern(10, 2)} for it.", agrees(shapes, 0, within=0)),
)

# %% [markdown]
# With these patterns, and with noise, we can ask what the paper asks of language models: does the
# *gap* in accuracy between a balanced and an imbalanced prompt close as the stable rank grows?

# %%
W_10 = train(icl.training_spectrum(10), dim=20)
grid = np.array([1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10])


def pattern_error(pattern, rank):
    spectrum = icl.spiked_spectrum(10, rank, 480)
    counts = icl.label_pattern(10, pattern)
    return measure(spectrum, counts, 20, query_class=MINORITY_CLASSES[10], weight=W_10)


by_pattern = Estimate.of([[pattern_error(p, r) for r in grid] for p in range(1, 6)])
gap = by_pattern[4] - by_pattern[0]

# %% tags=["hide-input"]
floor_ends = 1 + 9 / (3 + 2 * np.sqrt(2))
accuracy = Estimate.frequency((1 - by_pattern.value) * n_tasks, n_tasks)
figure, (left, right) = plots.panels(2)
for row, color in enumerate(plots.ordered_colors(5)):
    plots.curve(left, grid, accuracy[row], f"pattern {row + 1}", color=color)
    if row:
        plots.curve(right, grid, by_pattern[row] - by_pattern[0], color=color)
right.axvline(floor_ends, color=plots.GREY, linestyle="--", label="end of the error floor")
left.set(xlabel="stable rank r", ylabel="accuracy on minority queries", ylim=(0, 1.03))
right.set(xlabel="stable rank r", ylabel="accuracy lost against pattern 1", ylim=(0, None))
left.legend(loc="lower right")
right.legend(loc="upper right")
chapter.figure(
    figure,
    "gap",
    caption=f"The max-margin solution of {n_training_tasks:,} tasks, at the paper's size: $K = 10$, "
    "$d = 20$, $F = 480$. Every pattern gains "
    "from stable rank, but the balanced one gains first, so the gap opens before it closes. It does "
    f"not close fully: a large class also amplifies the noise. {n_tasks:,} tasks a point, with 95% bands.",
    alt="Accuracy against stable rank for five label patterns, and each one's gap to the balanced one.",
    data=pd.DataFrame(
        {
            "pattern": np.repeat(range(1, 6), len(grid)),
            "stable_rank": np.tile(grid, 5),
            **columns(accuracy),
        }
    ),
)
widest = int(gap.value.argmax())
chapter.claim(
    "rank-helps-every-pattern",
    "Theorem 6, stable rank",
    "Under imbalance too, the error on spiked spectra falls as the stable rank rises.",
    check=falls(by_pattern),
    evidence=f"For pattern 5 the K-way error is {by_pattern[4, 0]:.3f} at stable rank 1, and "
    f"{by_pattern[4, -1]:.3f} at 10, where pattern 1 has {by_pattern[0, -1]:.4f}.",
)
chapter.claim(
    "gap-closes",
    "Appendix I.1, robustness",
    "Robustness to imbalance, measured as in appendix J.2 by the gap to a balanced prompt, improves as "
    "the stable rank rises.",
    check=falls(gap),
    evidence=f"The gap between patterns 1 and 5 is {gap[0]:.3f} at stable rank 1, {gap[widest]:.3f} at "
    f"its widest ({grid[widest]:g}), and {gap[-1]:.3f} at 10.",
    correction=(
        "It improves once the stable rank is high enough for a balanced prompt to be off its error "
        f"floor, here from {floor_ends:.2f}.",
        falls(gap[grid >= floor_ends]),
    ),
)

# %% [markdown]
# Stable rank only shrinks the rival's chance overlap with the query's *centre*. Its overlap with the
# query's *noise* stays, as does the overlap that an imperfect $W$ creates, and both are still
# multiplied by $S_k$. A more direct cure is to average each class instead of summing it, which
# [a later chapter](beyond_the_paper.ipynb) tries.
#
# ## The bound itself
#
# As in the last chapter we take $C' = 1$, and one over the alignment for $\xi$. We fit $c$ on
# *balanced* prompts only, keep three quarters of it, and test the bound on the imbalanced splits of the
# first figure.

# %%
xi = np.sqrt(dim) * np.linalg.norm(W) / np.trace(W)


def bound(own, rival, c):
    spectra, rest = map(spiked, ranks), (own, rival, dim, xi)
    return np.array([icl.theorem6_bound(s, *rest, c=c, c_prime=1) for s in spectra])


even = np.array([1, 4, 16, 64])
balanced = Estimate.of([[duel(spiked(r), S, S, weight=W) for S in even] for r in ranks])
ceiling = balanced.interval()[1]
c = 0.75 * brentq(lambda c: np.min(bound(even, even, c) - ceiling), 1e-6, 1e6)
fitted = bound(own, 32 - own, c)

# %% tags=["hide-input"]
tested = (fitted < 1) & (own != 16)
top = spiked(ranks[-1])
cantelli = [
    icl.margin_moments(top, [S, 32 - S] + [0] * (n_classes - 2), dim, weight=W).error_bound
    for S in own
]
figure, axes = plots.panels(height=3)
axes.set(yscale="log", xlabel="ψ", ylabel="pairwise error", ylim=(0.5 / n_tasks, 8))
axes.axhline(1, color=plots.GREY, linewidth=0.8)
axes.plot(psi, fitted[-1], "--", color=plots.COLORS[1], label="Theorem 6, our c")
axes.plot(psi, cantelli, "-.", color=plots.COLORS[2], label="Cantelli")
plots.curve(axes, psi, errors[-1], "measured", color=plots.COLORS[0])
axes.legend(loc="lower left")
chapter.figure(
    figure,
    "bound",
    caption=f"Two upper bounds at stable rank {ranks[-1]:g}. The constant $c = {c:.2f}$ is **our fit**, "
    "not the paper's. For a heavily outnumbered query the fitted bound passes 1 and says nothing, while "
    f"Cantelli's stays below it. {n_tasks:,} tasks a point, with a 95% band.",
    alt="Measured pairwise error and two upper bounds against the imbalance factor.",
    data=pd.DataFrame(
        {"psi": psi, **columns(errors[-1]), "fitted_bound": fitted[-1], "cantelli_bound": cantelli}
    ),
)
chapter.claim(
    "theorem-6",
    "Theorem 6",
    "Constants that bound the error of balanced prompts also bound that of imbalanced ones.",
    check=at_most(errors[tested], fitted[tested]),
    evidence=f"With $c = {c:.2f}$, the bound is below 1 at {tested.sum()} of {len(ranks) * (len(own) - 1)} "
    f"imbalanced points. The measured error is at most {np.max(errors.value / fitted):.2f} of it.",
)

# %% [markdown]
# ### Back to Theorem 5
#
# With equal counts $\psi = 1/\sqrt2$, so Theorem 6 should be Theorem 5 with a smaller constant. That
# is a check on the last term. Appendix I divides it by $\sqrt d\,\xi K$, but section 3.3 prints
# $\sqrt{d\,\xi K}$. We compare each with Theorem 5's term, in which $F$ cancels.

# %%
sizes = pd.DataFrame({"K": [10, 100, 1000]})
sizes = sizes.assign(d=2 * sizes.K, xi=sizes.K / 5, S=3)
K, d, penalty, S = sizes.to_numpy().T

theorem_5_term = np.sqrt(S / (d * penalty**2 * K**2))
sizes["as printed"] = S / np.sqrt(2 * S) / np.sqrt(d * penalty * K) / theorem_5_term
sizes["as proved"] = S / np.sqrt(2 * S) / (np.sqrt(d) * penalty * K) / theorem_5_term

# %% tags=["hide-input"]
chapter.table(
    sizes.rename(columns={"xi": "ξ"}), "Theorem 6's last term over Theorem 5's, for equal counts."
)
between = []
for rank in ranks:
    sixth = icl.theorem6_bound(spiked(rank), even, even, dim, xi, c=1, c_prime=1)
    tight, loose = (
        icl.theorem5_bound(spiked(rank), even, dim, xi, c=k, c_prime=1) for k in (1, 0.49)
    )
    between += [at_least(sixth, tight), at_most(sixth, loose)]
printed_ratio, proved_ratio = sizes["as printed"].to_numpy(), sizes["as proved"].to_numpy()
chapter.claim(
    "reduction",
    "Theorem 6, last term",
    r"With $\sqrt{d\,\xi K}$ as its last denominator, Theorem 6 reduces to Theorem 5 for equal counts, "
    "up to a constant.",
    check=agrees(printed_ratio, printed_ratio[0], within=1e-9),
    evidence=f"From $K = 10$ to 1000, the ratio of the two theorems' last terms goes from "
    f"{printed_ratio[0]:.1f} to {printed_ratio[-1]:.0f} as printed, and from {proved_ratio[0]:.3f} to "
    f"{proved_ratio[-1]:.3f} as proved.",
    correction=(
        r"The denominator is $\sqrt d\,\xi K$, as in appendix I.",
        agrees(proved_ratio, proved_ratio[0], within=1e-9) & every(between),
    ),
)

# %% [markdown]
# ## Try it
#
# 1. Set `counts` to `[20, 1, 1, 1, 1]`. The large class takes most wrong answers, yet it never wins
#    much more than half of the time. Why? Think about the sign of its score.
# 2. Set `signal` to 500. Does the curve for the highest stable rank still climb as steeply?
# 3. Put a 0 in `counts`. That class always scores exactly 0. When is it the answer?
