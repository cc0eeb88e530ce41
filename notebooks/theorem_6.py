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

# %%
import numpy as np
import pandas as pd
from scipy import stats
from scipy.optimize import brentq

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_most, falls, rises

chapter = Chapter(
    globals(),
    n_tasks={"smoke": 2_000, "recorded": 100_000, "paper": 2_000_000},
)
n_classes = len(counts)
sampling = {"n_tasks": n_tasks, "device": chapter.device}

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
# rival share 32 examples, from 1 against 31 to 31 against 1. How often does the rival win?


# %%
def train(spectrum, dim):
    balanced = [10] * len(spectrum)
    tasks = icl.sample_tasks(spectrum, balanced, dim, n_training_tasks, seed=seed)
    return icl.max_margin(tasks).weight


def spiked(rank, signal=signal):
    return icl.spiked_spectrum(n_classes, rank, n_classes * signal)


def duel(spectrum, own, rival, seed, **options):
    """How often the rival outscores the query's class. Other classes do not matter."""
    prompt = [own, rival] + [0] * (n_classes - 2)
    error = icl.error_rate(spectrum, prompt, dim, seed=seed, **sampling, **options)
    return {"psi": icl.psi(own, rival), "pairwise": error.pairwise[1]}


training = spiked(max(0.6 * n_classes, 1.9), signal=2.4 * dim)
W = train(training, dim)
ranks = np.geomspace(1, n_classes, 5).round(1)
splits = [1, 2, 4, 6, 8, 12, 16, 20, 24, 31]
duels = chapter.sweep(
    lambda rank, own, seed: duel(spiked(rank), own, 32 - own, seed, weight=W),
    rank=ranks,
    own=splits,
)
duels[["rank", "own", "psi", "pairwise", "pairwise_low", "pairwise_high"]].head()

# %% [markdown]
# Two limits of $W = I$ have closed forms, and they depend on the counts through $\psi$ alone. With
# rank one and no noise the pairwise error is $\arccos(\psi)/\pi$. With an isotropic spectrum and very
# long prompts it is $\Phi(-\psi\sqrt{F/K})$, where $\Phi$ is the normal distribution function.


# %%
def in_the_limit(limit, own, seed):
    if limit == "rank one, no noise":
        found = duel(spiked(1), own, 32 - own, seed, noise=0)
        return found | {"formula": np.arccos(found["psi"]) / np.pi}
    found = duel(spiked(n_classes), own * 10**8, (32 - own) * 10**8, seed)
    return found | {"formula": stats.norm.cdf(-found["psi"] * np.sqrt(signal))}


names = ["rank one, no noise", "isotropic, long"]
limits = chapter.sweep(in_the_limit, limit=names, own=splits)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, (left, right) = plots.panels(2, height=3.4)
left.set(yscale="log", title="the trained model")
right.set(title="two exact limits of W = I")
plots.curves(left, duels, "psi", "pairwise", by="rank", label="r = {:g}")
plots.curves(right, limits, "psi", "pairwise", by="limit", linestyle="")
plots.curves(right, limits, "psi", "formula", by="limit", label="_", marker="", linewidth=1)
for panel in (left, right):
    panel.axvspan(2**-0.5, 1, color="#888888", alpha=0.12, linewidth=0)
    panel.set(xlabel="ψ (shaded: query in the majority)", ylabel="pairwise error")
    panel.legend()
chapter.figure(
    figure,
    "psi",
    caption=f"Pairwise error at $K = {n_classes}$, $d = {dim}$ and $F/K = {signal:g}$, on spiked "
    f"spectra. In the exact limits, lines join the formulas' values and points are simulated. "
    f"{n_tasks:,} tasks a point, with 95% bands; triangles are upper limits where no error was seen.",
    alt="Pairwise error against the imbalance factor, for five stable ranks and in two limits.",
    data={"trained": duels, "limits": limits},
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
errors = Estimate.read(duels, "pairwise", "rank", "own")
by_evenness = np.argsort(np.minimum(splits, 32 - np.array(splits)), kind="stable")
chapter.claim(
    "psi-orders-error",
    "Theorem 6, imbalance",
    r"The smaller $\psi$ is, the more often the rival wins.",
    check=falls(errors),
    evidence=f"At stable rank {ranks[2]:g}, the pairwise error is {errors[2, 2]:.3f} with 4 examples "
    f"against 28, {errors[2, 6]:.4f} with 16 against 16, and {errors[2, 8]:.4f} with 24 against 8.",
    control=(
        "the smaller count in place of ψ, as if any imbalance hurt",
        falls(errors[:, by_evenness]),
    ),
)
simulated = Estimate.read(limits, "pairwise")
chapter.claim(
    "psi-is-exact",
    "This book",
    r"$\psi$ is more than a device of the proof: in two limits the error is an exact function of it.",
    check=agrees(simulated, limits.formula, within=0.02),
    evidence=f"Over {len(splits)} splits in each limit, simulation and formula differ by at most "
    f"{(limits.pairwise - limits.formula).abs().max():.4f}.",
)

# %% [markdown]
# ## Where the wrong answers go
#
# Now take a whole imbalanced prompt, and ask about a query from each class in turn. Who pays, and who
# collects?


# %%
def answers(query_class, seed):
    spectrum = spiked(stable_rank)
    error = icl.error_rate(spectrum, counts, dim, query_class, W, seed=seed, **sampling)
    return {"error": error, "answer": range(n_classes), "share": error.mistaken_for}


confusion = chapter.sweep(answers, query_class=range(n_classes))
confusion[["query_class", "error", "answer", "share"]].tail()

# %% tags=["hide-input"] jupyter={"source_hidden": true}
order = np.argsort(counts, kind="stable")[::-1]
sizes = np.array(counts)[order]
total = Estimate.read(confusion, "error", answer=0)[order]
shares = Estimate.read(confusion, "share", "query_class", "answer")[np.ix_(order, order)]
figure, (left, right) = plots.panels(2, height=3.3)
left.bar(range(n_classes), total.value, yerr=np.abs(total.interval() - total.value))
left.set_xticks(range(n_classes), sizes)
left.set(xlabel="examples of the query's class", ylabel="K-way error")
left.grid(axis="x", visible=False)
image = right.imshow(np.where(np.eye(n_classes), np.nan, shares.value), cmap="Blues", vmin=0)
right.set_xticks(range(n_classes), sizes)
right.set_yticks(range(n_classes), sizes)
right.set(xlabel="examples of the class answered", ylabel="examples of the query's class")
right.grid(False)
figure.colorbar(image, cax=right.inset_axes([1.04, 0, 0.05, 1]), label="share of queries")
chapter.figure(
    figure,
    "confusion",
    caption=f"A prompt with counts {counts} at stable rank {stable_rank:g}. The bars are each class's "
    f"error, with 95% intervals, and the grid shows the wrong answers. {n_tasks:,} tasks a query class.",
    alt="Bars of error for each query class, and a grid of which wrong class was answered.",
    data=confusion,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.claim(
    "minority-pays",
    "Section 3.3, who pays",
    "Queries from majority classes are easier, and queries from minority classes are harder.",
    check=rises(total) if sizes[0] > sizes[-1] else None,
    evidence=f"The K-way error is {total[0]:.4f} for the class with {sizes[0]} examples and "
    f"{total[-1]:.3f} for one with {sizes[-1]}, from {n_tasks:,} tasks each.",
)
wrong = shares.value[-1] * n_tasks
chapter.claim(
    "majority-collects",
    "Appendix I.1, majority bias",
    "Wrong answers go mostly to the classes with more examples.",
    check=falls(shares[-1, :-1]) if sizes[0] > sizes[-2] else None,
    evidence=f"Of {wrong.sum():,.0f} wrong answers to queries from the smallest class, {wrong[0]:,.0f} "
    f"name the class with {sizes[0]} examples, and {wrong[-2]:,.0f} name one with {sizes[-2]}.",
)

# %% [markdown]
# ## Does isotropy protect the minority?
#
# > **Table 1.** Five patterns of counts, from balanced to very uneven, each with three examples a class
# > on average.
#
# The paper's experiments use these, and draw the query from the smaller classes. One entry of the printed
# table is a number short.

# %% tags=["hide-input"] jupyter={"source_hidden": true}
table_1 = {K: [icl.label_pattern(K, p) for p in range(1, 6)] for K in (5, 10)}
chapter.table(
    pd.DataFrame({"pattern": range(1, 6), "K = 5": table_1[5], "K = 10": table_1[10]}),
    "Examples in each class. These are the paper's, except for pattern 2 at $K = 10$.",
)
printed = [4, 4, 4, 3, 3, 3, 2, 2, 2]
excess = [(len(row) - K, sum(row) - 3 * K) for K, rows in table_1.items() for row in rows]
chapter.claim(
    "table-1",
    "Table 1",
    "Each pattern gives a count to each of the $K$ classes, and all have the same length $3K$.",
    check=agrees([len(printed), sum(printed)], [10, 30], within=0),
    evidence=f"For $K = 10$, the printed pattern 2 has {len(printed)} entries that sum to {sum(printed)}.",
    correction=(f"Use {table_1[10][1]} for it.", agrees(excess, 0, within=0)),
    slip=True,
)

# %% [markdown]
# Appendix I.1 suggests that robustness to imbalance improves with the stable rank, and names no
# measure. There are two natural ones. The *retained share* is a pattern's accuracy over that of the
# balanced pattern 1. The *gap* is their difference, and is bound to be small where there is little
# accuracy to lose. So we judge the suggestion by the share, over the stable ranks that the paper tests.
# For language models (Table 3) the paper uses the gap, so we show that too.

# %%
W_10 = train(icl.training_spectrum(10), dim=20)


def pattern_error(pattern, rank, seed, W=W_10):
    spectrum = icl.spiked_spectrum(10, rank, 480)
    prompt, minority = icl.label_pattern(10, pattern), range(3, 10)
    return icl.error_rate(spectrum, prompt, 20, minority, W, seed=seed, **sampling)


pattern_ranks = np.array([1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10])
by_pattern = chapter.sweep(pattern_error, pattern=range(1, 6), rank=pattern_ranks)

accuracy = Estimate.read(by_pattern, "pattern_error", "pattern", "rank").complement()
gap = accuracy[0] - accuracy
share = accuracy.value / accuracy.value[0]
spread = np.hypot(accuracy.stderr, share * accuracy.stderr[0]) / accuracy.value[0]
retained = Estimate(share, spread)  # the standard error of a ratio, to first order
by_pattern = by_pattern.assign(
    **accuracy.columns("accuracy"), **retained.columns("retained"), **gap.columns("gap")
)
by_pattern[["pattern", "rank", "accuracy", "retained", "gap"]].tail()

# %% [markdown]
# As a control we ask the same of $W$ with its trace removed, which should gain nothing from isotropy.

# %%
traceless = W_10 - np.trace(W_10) / 20 * np.eye(20)
broken = chapter.sweep(
    lambda rank, seed: {"error": pattern_error(5, rank, seed, traceless)},
    rank=[2, 4, 10],
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(3, columns=3, height=2.9)
labels = {"accuracy": "accuracy", "retained": "retained share", "gap": "gap to pattern 1"}
for panel, (column, label) in zip(axes, labels.items(), strict=True):
    for pattern, color in enumerate(plots.ordered_colors(5), 1):
        if pattern > 1 or column == "accuracy":
            values = Estimate.read(by_pattern, column, pattern=pattern)
            plots.curve(panel, pattern_ranks, values, f"pattern {pattern}", color=color)
    panel.axvspan(1.5, 6, color="#888888", alpha=0.12, linewidth=0)
    panel.set(xlabel="stable rank r", ylabel=label)
    plots.log_x(panel, [1, 1.5, 3, 6, 10])
axes[0].legend()
chapter.figure(
    figure,
    "gap",
    caption=f"Minority queries to the max-margin solution of {n_training_tasks:,} tasks, at the paper's "
    "size: $K = 10$, $d = 20$, $F = 480$. The stable ranks that the paper tests are shaded. "
    f"{n_tasks:,} tasks a point, with 95% bands.",
    alt="Accuracy, retained share and gap against stable rank, for five label patterns.",
    data=by_pattern,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.claim(
    "rank-helps-every-pattern",
    "Theorem 6, stable rank",
    "Under imbalance too, the accuracy on spiked spectra rises with the stable rank.",
    check=rises(accuracy),
    evidence=f"For pattern 5 it is {accuracy[4, 0]:.3f} at stable rank 1, and {accuracy[4, -1]:.3f} at "
    f"10, where pattern 1 has {accuracy[0, -1]:.3f}.",
    control=("the trace removed from $W$", rises(Estimate.read(broken, "error").complement())),
)
tested = retained[1:, (pattern_ranks >= 1.5) & (pattern_ranks <= 6)]
chapter.claim(
    "robustness",
    "Appendix I.1, robustness",
    "Robustness to imbalance improves as the stable rank rises. We measure it by the retained share, "
    "over the paper's stable ranks of 1.5 to 6.",
    check=rises(tested),
    evidence=f"Pattern 5 retains {tested[-1, 0]:.3f} of the balanced accuracy at stable rank 1.5, and "
    f"{tested[-1, -1]:.3f} at 6. Outside that range it retains {retained[4, 0]:.3f} at 1, and "
    f"{retained[4, -1]:.3f} at 10.",
)
widest = gap.value[4].argmax()
chapter.claim(
    "gap-closes",
    "This book",
    "The gap tells another story: it opens from stable rank 1 to 2, and narrows from 3 on.",
    check=rises(gap[4, pattern_ranks <= 2]) & falls(gap[4, pattern_ranks >= 3]),
    evidence=f"The gap between patterns 1 and 5 is {gap[4, 0]:.3f} at stable rank 1, {gap[4, widest]:.3f} "
    f"at its largest ({pattern_ranks[widest]:g}), and {gap[4, -1]:.3f} at 10.",
)

# %% [markdown]
# Stable rank only shrinks the rival's chance overlap with the query's *centre*. Its overlap with the
# query's *noise* stays, as does the overlap that an imperfect $W$ creates, and a sum over examples
# multiplies both by $S_k$. A more direct cure is to average each class instead, which
# [a later chapter](beyond_the_paper.ipynb) tries. [The chapter after this one](error_exponents.ipynb) asks how much stable
# rank makes up for a given imbalance.
#
# ## The bound itself
#
# As in the last chapter we take $C' = 1$, and one over the alignment for $\xi$. We fit $c$ on
# *balanced* prompts only, from weak signals to strong, and keep three quarters of it. Then we test the
# bound in the case that it is about, an outnumbered query. There it drops below 1 only if the stable rank
# and the signal are high, so we also try 16 and 256 times the signal. Is $\psi$ needed? For comparison we
# draw the bound as if the prompt were balanced.

# %%
xi = np.sqrt(dim) * np.linalg.norm(W) / np.trace(W)


def contest(rank, level, rival, seed):
    return duel(spiked(rank, level), 32, rival, seed, weight=W)


def bound(table, c):
    sizes = {"dim": dim, "xi": xi, "c": c, "c_prime": 1}
    return [
        float(icl.theorem6_bound(spiked(row.rank, row.level), 32, row.rival, **sizes))
        for row in table.itertuples()
    ]


levels = signal * np.array([1 / 16, 1 / 4, 1, 16, 256])
even = chapter.sweep(contest, rank=ranks[::2], level=levels, rival=[32])
c = 0.75 * brentq(lambda c: min(bound(even, c) - even.pairwise_high), 1e-6, 1e6)

rivals = [48, 64, 128, 256]
outnumbered = chapter.sweep(contest, rank=ranks[2:], level=levels[2:], rival=rivals)
outnumbered["bound"] = bound(outnumbered, c)
outnumbered["without_psi"] = bound(outnumbered.assign(rival=32), c)
outnumbered[["rank", "level", "psi", "pairwise", "bound", "without_psi"]].tail(4)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
top = outnumbered[outnumbered["rank"] == ranks[-1]]
figure, axes = plots.panels(3, columns=3, height=2.9, sharey=True)
for panel, (level, rows) in zip(axes, top.groupby("level"), strict=True):
    panel.set(yscale="log", xlabel="ψ", ylabel="pairwise error", title=f"F/K = {level:,g}")
    panel.axhline(1, color=plots.GREY, linewidth=0.8)
    panel.plot(rows.psi, rows.bound, "--", color=plots.COLORS[1], label="Theorem 6, our c")
    panel.plot(rows.psi, rows.without_psi, ":", color=plots.GREY, label="without ψ")
    plots.curves(panel, rows, "psi", "pairwise", label="measured")
axes[0].legend(loc="lower left")
chapter.figure(
    figure,
    "bound",
    caption=f"A query with 32 examples against {rivals[0]} to {rivals[-1]}, at stable rank {ranks[-1]:g}. The constant "
    f"$c = {c:.2f}$ is **our fit**, not the paper's. A bound says nothing above the line at 1. "
    f"{n_tasks:,} tasks a point, with 95% bands; triangles are upper limits where no error was seen.",
    alt="Measured pairwise error, and the bound with and without the imbalance factor, at three signals.",
    data=outnumbered,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
tested, naive = (outnumbered[outnumbered[name] < 1] for name in ("bound", "without_psi"))
fourth = icl.check_assumptions(training, dim, n_training_tasks, 0.1, c_s=1, c_sigma=1, c_log=1)[4]
chapter.claim(
    "theorem-6",
    "Theorem 6",
    "Constants that bound the error of balanced prompts also bound that of an outnumbered query.",
    check=at_most(Estimate.read(tested, "pairwise"), tested.bound),
    evidence=f"With $c = {c:.2f}$, the bound is below 1 at {len(tested)} of {len(outnumbered)} points, and "
    f"below ½ at {(tested.bound < 0.5).sum()}. The error is at most "
    rf"{(outnumbered.pairwise / outnumbered.bound).max():.2f} of it. Without $\psi$, the bound is below "
    f"the error at {(naive.without_psi < naive.pairwise_low).sum()} points. These sizes meet Assumption 4, "
    rf"at $\delta = 0.1$, only if its unnamed constant is at most {fourth.largest_constant:.2g}.",
    control=("a bound without ψ", at_most(Estimate.read(naive, "pairwise"), naive.without_psi)),
)

# %% [markdown]
# ### Back to Theorem 5
#
# With equal counts $\psi = 1/\sqrt2$, so Theorem 6 should be Theorem 5 with a smaller constant. That
# is a check on the last term. Appendix I divides it by $\sqrt d\,\xi K$, but section 3.3 prints
# $\sqrt{d\,\xi K}$. Here is each form over Theorem 5's term, in which $S$ and $F$ cancel.


# %%
def last_term(K):
    d, xi = 2 * K, K / 5
    fifth = 1 / (np.sqrt(d) * xi * K)
    printed, proved = 1 / np.sqrt(2 * d * xi * K), 1 / (np.sqrt(2 * d) * xi * K)
    return {"d": d, "xi": xi, "printed": printed / fifth, "proved": proved / fifth}


ratios = chapter.sweep(last_term, K=[10, 100, 1000])
ratios

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.claim(
    "reduction",
    "Theorem 6, last term",
    r"With $\sqrt{d\,\xi K}$ as its last denominator, Theorem 6 reduces to Theorem 5 for equal counts, "
    "up to a constant.",
    check=agrees(ratios.printed, ratios.printed[0], within=1e-9),
    evidence=f"From $K = 10$ to 1000, the ratio of the two theorems' last terms goes from "
    f"{ratios.printed[0]:.1f} to {ratios.printed[2]:.0f} as printed.",
    correction=(
        r"The denominator is $\sqrt d\,\xi K$, as in appendix I.",
        agrees(ratios.proved, ratios.proved[0], within=1e-9),
    ),
    slip=True,
)

# %% [markdown]
# ## Try it
#
# **Exercise 1.** Let one class have 1,000 examples and the query's class one. The large class never
# wins much more than half of the time. Why?

# %% tags=["solution"] jupyter={"source_hidden": true}
swamped = Estimate.of(duel(spiked(stable_rank), 1, 1000, seed, weight=W)["pairwise"])
chapter.solution(
    "Its centre points against the query as often as along it. More examples enlarge its score, but "
    f"leave its sign a coin toss. It outscores the query's class in {swamped:.3f} of tasks."
)

# %% [markdown]
# **Exercise 2.** At the highest stable rank, does a tenfold signal rescue 2 examples against 30?

# %% tags=["solution"] jupyter={"source_hidden": true}
weak, strong = (
    Estimate.of(duel(spiked(n_classes, level), 2, 30, seed, weight=W)["pairwise"])
    for level in (signal, 10 * signal)
)
chapter.solution(
    f"The pairwise error goes from {weak:.3f} to {strong:.3f}. A strong signal overcomes the noise, but "
    "not the overlap that an imperfect $W$ creates between the centres, which grows with it."
)

# %% [markdown]
# **Exercise 3.** Give the last class no examples, so that it always scores exactly 0. When is it the
# answer?

# %% tags=["solution"] jupyter={"source_hidden": true}
prompt = [1] * (n_classes - 1) + [0]
empty = icl.error_rate(spiked(1), prompt, dim, 0, W, seed=seed, **sampling).mistaken_for[-1]
chapter.solution(
    "Only when every other score is negative, the right class's included. Even at stable rank 1, with "
    f"one example in each other class, that happens in {Estimate.of(empty):.2g} of tasks."
)
