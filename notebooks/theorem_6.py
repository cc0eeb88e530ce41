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
# the label that they have seen most. **Who pays for imbalance, and does isotropy protect them?**

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
counts: list[int] = [9, 6, 4, 3, 2, 2, 1, 1, 1, 1]  # an imbalanced prompt; K is its length
stable_rank: float = 3.0  # of that prompt's spiked spectrum
dim: int = 20  # its dimension d, at least K
signal: float = 48.0  # a centre's mean squared length m, which is F/K
n_training_tasks: int = 1000  # B
n_tasks: int = None  # test tasks behind each point; by default set by the profile

# %% tags=["hide-input"] jupyter={"source_hidden": true}
import numpy as np
from scipy.optimize import brentq

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_most, falls, rises

chapter = Chapter(globals(), n_tasks={"smoke": 2_000, "recorded": 60_000, "paper": 2_000_000})

# %% [markdown]
# ## Where the wrong answers go
#
# Linear attention scores a class by *summing* over its examples. A rival's centre overlaps the query only
# by chance, but the sum multiplies that overlap by the rival's count. So the majority wins through a more
# widely spread score, not through a higher mean. To see it, we train $W$ on balanced prompts, as the paper
# does, and query each class of an imbalanced one.


# %%
def train(K, d, B):
    spectrum = icl.spiked_spectrum(K, max(0.6 * K, 1.9), energy=2.4 * d * K)
    return icl.max_margin(icl.sample_tasks(spectrum, [10] * K, d, B, seed=seed)).weight


def error_of(spectrum, prompt, query, weight, seed, **options):
    d, options = len(weight), {"device": chapter.device, **options}
    return icl.error_rate(spectrum, prompt, d, query, weight, n_tasks, seed, **options)


def spiked(m):
    return icl.spiked_spectrum(len(counts), stable_rank, energy=len(counts) * m)


def answers(query_class, seed, normalize_counts=False):
    options = {"normalize_counts": normalize_counts}
    found = error_of(spiked(signal), counts, query_class, W, seed, **options)
    return {"error": found, "answer": range(len(counts)), "share": found.mistaken_for}


W, classes = train(len(counts), dim, n_training_tasks), range(len(counts))
confusion = chapter.sweep(answers, query_class=classes)
# The control: each class is scored by its average, not its sum.
averaged = chapter.sweep(answers, query_class=classes, normalize_counts=[True])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
order = np.argsort(counts, kind="stable")[::-1]
sizes, places = np.array(counts)[order], range(len(counts))
total = Estimate.read(confusion, "error", answer=0)[order]
shares = Estimate.read(confusion, "share", "query_class", "answer")[np.ix_(order, order)]
figure, (left, right) = plots.panels(2, height=3.3)
left.bar(places, total.value, yerr=np.abs(total.interval() - total.value))
left.set_xticks(places, sizes)
left.set(xlabel="examples of the query's class", ylabel="K-way error")
left.grid(axis="x", visible=False)
image = right.imshow(np.where(np.eye(len(sizes)), np.nan, shares.value), cmap="Blues", vmin=0)
right.set_xticks(places, sizes)
right.set_yticks(places, sizes)
right.set(xlabel="examples of the class answered", ylabel="examples of the query's class")
right.grid(False)
figure.colorbar(image, cax=right.inset_axes([1.04, 0, 0.05, 1]), label="share of queries")
chapter.figure(
    figure,
    "confusion",
    caption=f"A prompt with counts {counts} at stable rank {stable_rank:g}. The bars are each class's "
    f"error in {n_tasks:,} tasks, with 95% intervals. The grid shows the wrong answers.",
    alt="Bars of error for each query class, and a grid of which wrong class was answered.",
    data=confusion,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def favours_majority(table):
    errors = Estimate.read(table, "error", answer=0)[order]
    named = Estimate.read(table, "share", query_class=order[-1])[order[:-1]]
    return rises(errors, "the error, from largest class to smallest,") & falls(
        named, "the share of minority queries that a rival takes, from largest rival to smallest,"
    )


chapter.claim(
    "majority-collects",
    "Section 3.3",
    "Queries from minority classes err more often, and the majority collects the wrong answers.",
    check=favours_majority(confusion) if sizes[0] > sizes[-2] else None,
    evidence=f"We drew {n_tasks:,} tasks a class.",
    control=("averages in place of sums", favours_majority(averaged)),
)

# %% [markdown]
# ## The bound
#
# Let the query's class have $S_*$ examples and a rival $S_k$. The right class's head start grows with
# $S_*$, while its lead fluctuates in proportion to $\sqrt{S_*^2 + S_k^2}$. The proof is
# [Theorem 5](theorem_5.ipynb)'s, and the counts enter it through this ratio:
#
# $$\psi = \frac{S_*}{\sqrt{S_*^2 + S_k^2}}.$$
#
# This *imbalance factor* is near 0 for a heavily outnumbered query, $1/\sqrt2$ in a tie, and near 1 for
# the majority.
#
# > **Theorem 6.** Under Theorem 5's assumptions, for any counts, the rival wins with chance at most
# >
# > $$\begin{aligned} &C' \exp\!\Big(\!-\frac{c\,\psi r}{K} \min\Big\{\frac{d\,\psi r}{\xi^2 K}, \frac{\sqrt d}{\xi}, \psi r\Big\}\Big) \\ &+ 6 \exp\!\Big(\!-\frac{c}{\xi K} \min\Big\{\lambda_1 \psi r, \frac{S_* F}{\sqrt{d(S_* + S_k)}}\Big\}\Big). \end{aligned}$$
#
# As before, $r$ is the stable rank, $F$ the energy, $\lambda_1$ the largest singular value, and $\xi$ the price
# of imperfect training. Imbalance acts like a loss of stable rank, from $r$ to $\psi r$. We give the
# last term in the form that appendix I proves; our copy of the theorem has $\xi K$ under the root.
#
# The constants are unnamed, so we set $C' = 1$, find the largest $c$ that fits balanced prompts with 8
# classes, and halve it to leave some room. Then we test on 64 classes, also at a signal $m = F/K$ so
# strong that only the first term is left. Three wrong bounds get the same fit and test: one has no
# first term, one has $(\psi r)^2/K$ for that term's $\psi r/K$, and one ignores the imbalance.


# %%
def duel(K, rank, m, rival, seed):
    """How often a rival outscores a query's class that has 32 examples."""
    spectrum = icl.flat_spectrum(K, rank, K * m)
    error = icl.pairwise_error(spectrum, 32, rival, 2 * K, trained[K], seed=seed)
    return {"psi": icl.psi(32, rival), "error": error}


def bound(row, form, c):
    K, d, weight = row.K, 2 * row.K, trained[row.K]
    xi = np.sqrt(d) * np.linalg.norm(weight) / np.trace(weight)
    spectrum = icl.flat_spectrum(K, row.rank, K * row.m)
    rival = 32 if form == "without ψ" else row.rival
    # A tiny C′ deletes the first term.
    c_prime = 1e-300 if form in ("no first term", "rank squared") else 1
    value = icl.theorem6_bound(spectrum, 32, rival, d, xi, c=c, c_prime=c_prime)
    if form == "rank squared":
        rank = row.psi * row.rank
        value += np.exp(-c * rank**2 / K * min(d * rank / xi**2 / K, d**0.5 / xi, rank))
    return float(value)


def fit_and_test(form):
    def bounds(table, c):
        return np.array([bound(row, form, c) for row in table.itertuples()])

    c = brentq(lambda c: min(bounds(small, c) - small.error_high), 1e-9, 1e3) / 2
    return large.assign(c=c, bound=bounds(large, c))


B = chapter.size(smoke=50, recorded=300, paper=300)
trained = {K: train(K, 2 * K, B) for K in (8, 64)}
small = chapter.sweep(duel, K=[8], rank=[2, 4, 6], m=[50, 5000], rival=[32])
rivals = [16, 32, 48, 72, 128]
large = chapter.sweep(duel, K=[64], rank=[16, 32, 48], m=[50, 500_000], rival=rivals)
forms = ["Theorem 6", "no first term", "rank squared", "without ψ"]
tested = chapter.sweep(fit_and_test, form=forms)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(2, height=3.3, sharey=True)
drawn = tested[tested["rank"] == 32]
for panel, (m, rows) in zip(axes, drawn.groupby("m"), strict=True):
    panel.set(yscale="log", xlabel="ψ", ylabel="pairwise error", title=f"signal m = {m:,}")
    plots.curves(panel, rows[rows.form == forms[0]], "psi", "error", label="measured", color="k")
    for form, color, dashes in zip(forms, plots.COLORS, ["-", ":", "--", "-."], strict=False):
        line = rows[rows.form == form]
        panel.plot(line.psi, line.bound, dashes, color=color, label=form)
    panel.set_ylim(drawn.error.min() / 100, 30)
axes[0].legend(loc="lower left")
chapter.figure(
    figure,
    "bound",
    caption="The error, with 95% bands, on a flat spectrum of rank 32 with $K = 64$ and $d = 128$. The "
    "bounds' constants are **our fit**. A bound is refuted where it dips under the error.",
    alt="Measured pairwise error against the imbalance factor, with Theorem 6 and three wrong bounds.",
    data=tested,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
checks, excess = {}, {}
for form, rows in tested.groupby("form"):
    ratio = [rows[name] / rows.bound for name in ("error", "error_low", "error_high")]
    checks[form] = at_most(Estimate.between(*ratio), 1, "the error over the bound")
    excess[form] = ratio[0].max()
best = min(forms[1:], key=lambda form: (not checks[form].passed, excess[form]))
chapter.claim(
    "theorem-6",
    "Theorem 6",
    "The bound on the pairwise error holds under imbalance, with ψ times the stable rank.",
    check=checks["Theorem 6"],
    evidence="Each error is importance-sampled to about 10%. Assumption 4 with $C = 1$ needs more classes.",
    control=(f"the best of the three wrong bounds ({best})", checks[best]),
)

# %% [markdown]
# ## Does isotropy protect the minority?
#
# > **Table 1.** Five patterns of counts, with three examples a class on average. For $K = 10$ they run from
# > the balanced pattern 1 to pattern 5, which is $[9, 6, 4, 3, 2, 2, 1, 1, 1, 1]$. Our copy's pattern 2 is
# > one count short, and we complete it with a 3.
#
# Appendix I.1 suggests that robustness to imbalance improves with the stable rank, but names no measure.
# There are two natural ones. The *gap* is pattern 1's accuracy minus another pattern's; the paper uses it
# for language models. The *retained share* is the other pattern's accuracy divided by pattern 1's.
#
# The two can disagree, because the gap must be small where there is little accuracy to lose. We query
# the seven smallest classes, the paper's *minority*. We judge the suggestion by the share, over the
# stable ranks that the paper tests; below them it can fall. **We chose the share after seeing the
# gap,** so both are shown.


# %%
def pattern_error(pattern, rank, seed, trace=True):
    # The control has no trace, so it cannot tell that two inputs are alike.
    weight = W_10 if trace else W_10 - np.trace(W_10) / 20 * np.eye(20)
    spectrum, minority = icl.spiked_spectrum(10, rank, 480), range(3, 10)
    return error_of(spectrum, icl.label_pattern(10, pattern), minority, weight, seed)


def against_balanced(table):
    accuracy = Estimate.read(table, "pattern_error", "pattern", "rank").complement()
    share = accuracy.value / accuracy.value[0]
    # The standard error of a ratio, to first order.
    stderr = np.hypot(accuracy.stderr, share * accuracy.stderr[0]) / accuracy.value[0]
    return table.assign(
        **accuracy.columns("accuracy"),
        **(accuracy[0] - accuracy).columns("gap"),
        **Estimate(share, stderr).columns("retained"),
    )


training = icl.training_spectrum(10)
tasks = icl.sample_tasks(training, [10] * 10, 20, n_training_tasks, seed=seed)
W_10 = icl.max_margin(tasks).weight
ranks = [1, 1.5, 2, 2.5, 3, 4, 6, 10]
errors = chapter.sweep(pattern_error, pattern=range(1, 6), rank=ranks)
controls = chapter.sweep(pattern_error, pattern=[1, 5], rank=ranks, trace=[False])
patterns, traceless = against_balanced(errors), against_balanced(controls)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(3, columns=3, height=3.1)
labels = {"accuracy": "accuracy", "gap": "gap to pattern 1", "retained": "retained share"}
for panel, (column, label) in zip(axes, labels.items(), strict=True):
    for pattern, color in enumerate(plots.ordered_colors(5), 1):
        if pattern > 1 or column == "accuracy":
            values = Estimate.read(patterns, column, pattern=pattern)
            plots.curve(panel, ranks, values, str(pattern), color=color)
    panel.axvspan(1.5, 6, color="#888888", alpha=0.12, linewidth=0)
    panel.set(xlabel="stable rank r", ylabel=label)
    plots.log_x(panel, [1, 1.5, 3, 6, 10])
entries = axes[0].get_legend_handles_labels()
figure.legend(*entries, loc="outside upper center", ncols=5, title="pattern (1 is balanced)")
chapter.figure(
    figure,
    "gap",
    caption="Minority queries on spiked spectra at the paper's size: $K = 10$, $d = 20$, $F = 480$. The "
    "stable ranks that it tests are shaded. Bands are 95% intervals.",
    alt="Accuracy, gap and retained share against stable rank, for five label patterns.",
    data=patterns,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def share_rises(table):
    rows = table[(table.pattern > 1) & table["rank"].between(1.5, 6)]
    return rises(Estimate.read(rows, "retained", "pattern", "rank"), "the retained share")


def gap_turns(table):
    gap, rank = Estimate.read(table, "gap", pattern=5), np.array(ranks)
    return rises(gap[rank <= 2], "the gap, up to stable rank 2,") & falls(
        gap[rank >= 3], "the gap, past stable rank 3,"
    )


chapter.claim(
    "robustness",
    "Appendix I.1",
    "Minority queries retain more of their accuracy as stable rank rises from 1.5 to 6.",
    check=share_rises(patterns),
    evidence=f"We drew {n_tasks:,} tasks a point.",
    control=("the trace removed from $W$", share_rises(traceless)),
)
chapter.claim(
    "gap-first-grows",
    "This book",
    "The gap in accuracy that imbalance causes first grows with stable rank, and then narrows.",
    check=gap_turns(patterns),
    evidence="We judge pattern 5, whose gap must also rise up to stable rank 2.",
    control=("the trace removed from $W$", gap_turns(traceless)),
)

# %% [markdown]
# ## Average, don't sum
#
# Even at the highest stable rank a gap remains. Stable rank shrinks a rival's chance overlap with the
# query's centre, but not with the query's noise, and the sum multiplies both. The direct cure is to divide
# each score by its count. The book's own theorems, like this one, are not peer reviewed.
#
# > **Theorem C (this book).** Fix any $W$, spectrum and dimension. Scored by averages, the pairwise error
# > equals that of a balanced prompt with the harmonic mean count, $2S_*S_k/(S_* + S_k)$. Scored by sums, it
# > tends to ½ as $S_k$ grows with $S_*$ fixed, whatever the stable rank.
#
# With averages, the counts set only the noise in the difference of two averages, and they do so
# symmetrically. With sums, a huge rival's chance overlap decides alone, and its sign is a coin toss.
#
# <details><summary>Proof</summary>
#
# Write $x$ for the query, and $\mu_*$ and $\mu_k$ for the two centres. The two classes' averages are
# $a_* = \mu_* + z_*/\sqrt{S_*}$ and $a_k = \mu_k + z_k/\sqrt{S_k}$, where $z_*$ and $z_k$ are standard
# Gaussian vectors, independent of all else. A tie counts as half an error.
#
# *Averages.* The right class leads by $(a_* - a_k)^\top W x$. With $z$ another standard Gaussian vector,
# $a_* - a_k$ has the law of
#
# $$\mu_* - \mu_k + \sqrt{1/S_* + 1/S_k}\; z.$$
#
# The counts appear nowhere else. A balanced prompt with $S$ examples a class has $\sqrt{2/S}$ in that
# place, and the two roots agree when $S$ is the harmonic mean, read as a real number.
#
# *Sums.* If $W = 0$, every score ties and the error is ½. Otherwise, divide the lead by $S_k$. This gives
# $(S_* a_*/S_k - a_k)^\top W x$, which tends to $-\mu_k^\top W x$.
#
# That limit is almost never 0: the direction of $\mu_k$ is uniform, so $W^\top \mu_k \ne 0$, and given the
# centres $x$ has a density. Now negate row $k$ of the random orthogonal matrix $U$ that makes the centres.
# This keeps the law of $U$, negates $\mu_k$, and leaves $x$ alone. So the limit is negative with
# chance ½. ∎
#
# </details>
#
# To test it, we give the query's class 6 examples, and a signal so weak that the counts matter. The
# card compares averages with the balanced prompt, and sums at the largest count with ½.


# %%
def scored(rival, seed):
    def pairwise(own, other, offset, **options):
        prompt = [round(own), round(other)] + [0] * (len(counts) - 2)
        return error_of(spiked(2), prompt, 0, W, seed + offset, **options).pairwise[1]

    harmonic, arithmetic = 2 * 6 * rival / (6 + rival), (6 + rival) / 2
    return {
        "sums": pairwise(6, rival, 0),
        "averages": pairwise(6, rival, 1, normalize_counts=True),
        "harmonic": pairwise(harmonic, harmonic, 2),
        "arithmetic": pairwise(arithmetic, arithmetic, 3),
    }


# These rivals have whole harmonic means, the last one very nearly.
scores = chapter.sweep(scored, rival=[2, 6, 12, 30, 66, 2000])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(height=3)
plots.curves(axes, scores, "rival", "sums", label="sums", color=plots.COLORS[1], marker="s")
plots.curves(axes, scores, "rival", "averages", label="averages")
rings = {"markerfacecolor": "none", "markeredgewidth": 1, "markersize": 9, "color": "k"}
axes.plot(scores.rival, scores.harmonic, "o", label="balanced, at the harmonic mean", **rings)
axes.axhline(0.5, color=plots.GREY, linestyle=":", linewidth=1)
axes.set(xlabel="the rival's examples, against the query's 6", ylabel="pairwise error")
plots.log_x(axes, scores.rival)
axes.legend(loc="center right")
chapter.figure(
    figure,
    "averaging",
    caption="More examples for the rival hurt sums, but help averages. The signal is $m = 2$, and bands "
    "are 95% intervals.",
    alt="Pairwise error against the rival's count: sums rise to one half, and averages fall.",
    data=scores,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def as_predicted(mean):
    with_averages = Estimate.read(scores, "averages") - Estimate.read(scores, mean)
    with_sums = Estimate.read(scores, "sums")[-1] - 0.5
    what = "the error minus its prediction"
    return agrees(with_averages, 0, 0.02, what) & agrees(with_sums, 0, 0.02, what)


chapter.claim(
    "averaging",
    "Theorem C",
    "Averaging each class's examples, in place of summing them, removes pairwise majority bias.",
    check=as_predicted("harmonic"),
    evidence=f"We drew {n_tasks:,} tasks a point.",
    control=("the arithmetic mean count", as_predicted("arithmetic")),
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
before, after = (Estimate.read(t, "error", answer=0)[order[-1]] for t in (confusion, averaged))
chapter.say(
    f"In this chapter's first prompt, averaging takes the smallest class's error from {before:.3f} to "
    f"{after:.3f}. But the theorem is about two classes at a time, and does not cover softmax transformers."
)

# %% [markdown]
# ## Try it
#
# **Exercise 1.** Take $W = I$, rank one and no noise. Write the pairwise error as a function of $\psi$.

# %% tags=["solution"] jupyter={"source_hidden": true}
exact = icl.error_rate([1, 0], [3, 4], 2, n_tasks=n_tasks, seed=seed, noise=0)
chapter.solution(
    r"The centres are multiples $u_*$ and $u_k$ of one vector, so the lead has the sign of "
    r"$u_*(S_* u_* - S_k u_k)$. The pair $(u_*, u_k)$ points in a uniform direction of the plane, and "
    r"the product is negative in two wedges, each of angle $\arccos\psi$. So the error is "
    rf"$\arccos(\psi)/\pi$. For 3 examples against 4 that is {np.arccos(0.6) / np.pi:.3f}, and "
    f"{n_tasks:,} tasks give {Estimate.of(exact):.3f}."
)

# %% [markdown]
# **Exercise 2.** Is averaging free? Find the largest class's $K$-way error for $W = I$ and $d = 2000$.

# %% tags=["solution"] jupyter={"source_hidden": true}
setting = {"dim": 2000, "query_class": np.argmax(counts), "n_tasks": n_tasks, "seed": seed}
with_sums, with_averages = (
    Estimate.of(icl.error_rate(spiked(signal), counts, **setting, normalize_counts=choice))
    for choice in (False, True)
)
chapter.solution(
    f"It is {with_sums:.3f} with sums and {with_averages:.3f} with averages. Imbalance does "
    "two things. It makes some votes louder, and division undoes that. It also leaves some centres poorly "
    "estimated, and no rescaling brings back missing examples. Averaging turns up exactly those noisy "
    "classes, which can then win by luck."
)
