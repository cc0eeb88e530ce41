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
# A real [prompt](../glossary.md#term-prompt) rarely holds the same number of examples for each class.
# Given such an [imbalance](../glossary.md#term-imbalance), language models lean towards the label that they
# have seen most. This is called [majority bias](../glossary.md#term-majority-bias), and the paper's model
# has it too. **Which classes pay for imbalance, and do they pay less when the centres are well spread?**
#
# The small classes pay. Well-spread, or *isotropic*, centres help them but do not remove the bias.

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
import pandas as pd
from scipy.optimize import brentq
from scipy.stats import norm

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_least, at_most, falls, rises

chapter = Chapter(globals(), n_tasks={"smoke": 2_000, "recorded": 60_000, "paper": 2_000_000})

# %% [markdown]
# ## Where the wrong answers go
#
# Which queries does the model get wrong, and what does it answer instead?
#
# [Linear attention](setting.ipynb#the-model) scores a class by *adding up* the
# [overlaps](../glossary.md#term-overlap) of its examples with the query, that is, their inner products.
# A *rival* is any class but the query's own. It overlaps the query only by chance, and as often negatively as
# positively. So a large rival scores no higher on average than a small one. But the sum multiplies the chance
# overlap by the rival's number of examples. A large rival's score swings more widely, and it wins on the upswings.
#
# To see this, we train the model's matrix $W$ on *balanced* prompts, in which all classes have the same
# number of examples, as the paper does. Then we give it an
# imbalanced prompt, and ask about a query from each class in turn. As a
# [control](../glossary.md#term-control), we do the same with each class scored by its average in place of its sum.


# %%
def train(K, d, B):
    training_rank = max(0.6 * K, 1.9)
    spectrum = icl.spiked_spectrum(K, training_rank, energy=2.4 * d * K)
    tasks = icl.sample_tasks(spectrum, [10] * K, d, n_tasks=B, seed=seed)
    return icl.max_margin(tasks).weight


def error_of(spectrum, prompt, query, weight, seed, averaged=False, effort=1):
    return icl.error_rate(
        spectrum,
        counts=prompt,
        dim=len(weight),
        query_class=query,
        weight=weight,
        n_tasks=effort * n_tasks,
        seed=seed,
        normalize_counts=averaged,
        device=chapter.device,
    )


def spiked(m):
    """This chapter's spectrum, with a signal of m."""
    K = len(counts)
    return icl.spiked_spectrum(K, stable_rank, energy=K * m)


# %%
W = train(len(counts), dim, n_training_tasks)
classes = range(len(counts))


def answers(query_class, seed, averaged=False):
    """The error, and the share of queries that get each wrong answer."""
    error = error_of(spiked(signal), counts, query_class, W, seed, averaged)
    return {"error": error, "answer": classes, "share": error.mistaken_for}


confusion = chapter.sweep(answers, query_class=classes)
with_averages = chapter.sweep(answers, query_class=classes, averaged=[True])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
order = np.argsort(counts, kind="stable")[::-1]  # the largest class first
sizes = np.array(counts)[order]
total = Estimate.read(confusion, "error", answer=0)[order]
shares = Estimate.read(confusion, "share", "query_class", "answer")[np.ix_(order, order)]

figure, (left, right) = plots.panels(2, height=3.3)
left.bar(classes, total.value, yerr=np.abs(total.interval() - total.value))
left.set_xticks(classes, sizes)
left.set(xlabel="examples of the query's class", ylabel="share of wrong answers")
left.grid(axis="x", visible=False)

wrong_only = np.where(np.eye(len(sizes)), np.nan, shares.value)
image = right.imshow(wrong_only, cmap="Blues", vmin=0)
right.set_xticks(classes, sizes)
right.set_yticks(classes, sizes)
right.set(xlabel="examples of the class answered", ylabel="examples of the query's class")
right.grid(False)
bar = right.inset_axes([1.04, 0, 0.05, 1])
figure.colorbar(image, cax=bar, label="share of queries")

chapter.figure(
    figure,
    "confusion",
    caption=f"A prompt with {counts} examples in its classes, at stable rank {stable_rank:g}. The bars "
    f"show how often a query from each class is answered wrongly, in {n_tasks:,} tasks and with 95% "
    "intervals. Each row of the grid shows which wrong answers that class gets.",
    alt="Bars of error for each query class, and a grid of which wrong class was answered.",
    data=confusion,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def favours_majority(table):
    errors = Estimate.read(table, "error", answer=0)[order]
    trend = rises(errors, "the error, from the largest class to the smallest,")
    what = "the smallest class's error minus the largest class's"
    extra = at_least(errors[-1] - errors[0], 0.1, what)

    taken = Estimate.read(table, "share", query_class=order[-1])[order[:-1]]
    what = "from the largest rival to the smallest, the share of the smallest class's queries that the rival wins"
    return {
        "Small classes err more, by at least 0.1": trend if trend.passed is False else extra,
        "Large classes collect": falls(taken, what),
    }


chapter.say(
    f"A query from the largest class is answered wrongly {total.value[0]:.2%} of the time, and one from "
    f"the smallest class {total.value[-1]:.1%} of the time. The model names the largest class for "
    f"{shares.value[-1, 0]:.1%} of the smallest class's queries."
)
has_majority = sizes[0] > sizes[-2]
chapter.claim(
    "majority-collects",
    "Section 3.3",
    "Queries from minority classes err more often, and the majority collects the wrong answers.",
    check=favours_majority(confusion) if has_majority else None,
    evidence=f"We drew {n_tasks:,} tasks for each class. The test also fails if a class errs less than "
    "a larger one, by more than chance explains.",
    control=("averages in place of sums", favours_majority(with_averages)),
)

# %% [markdown]
# ## The imbalance factor
#
# How much does a given imbalance cost? Say that the query's class has $S_*$ examples, and a rival class has
# $S_k$. Call the right class's score minus the rival's score the *lead*. On average the lead grows with $S_*$.
# Chance moves the lead by an amount
# that grows with $\sqrt{S_*^2 + S_k^2}$. The paper takes the ratio of the two:
#
# $$\psi = \frac{S_*}{\sqrt{S_*^2 + S_k^2}}.$$
#
# This is the [imbalance factor](../glossary.md#term-imbalance-factor). It is near 0 when the query's class is
# heavily outnumbered, 0.71 when the two counts are equal, and near 1 when the query's class has far more
# examples than the rival.
#
# Is this the right measure, or would the plain share $S_*/(S_* + S_k)$ do as well? An upper bound on the error,
# such as Theorem 6 below, cannot tell us. But in two simple cases we know the
# [pairwise error](../glossary.md#term-pairwise-error) exactly. That is the chance that the one rival outscores the
# query's class. Both cases have $W = I$.
#
# - If the centres lie on one line and there is no noise, the error is $\arccos(\psi)/\pi$. Exercise 1 shows why.
# - If the centres are at right angles, each of squared length $m$, and the prompt is very long, then only the
#   query's noise matters. The lead is a Gaussian with mean $S_* m$ and variance $(S_*^2 + S_k^2)\,m$. So the error is
#   $\Phi(-\psi\sqrt m)$, where $\Phi$ is the standard Gaussian's distribution function.

# %%
cases = {
    "centres on one line": {"spectrum": [1, 0], "noise": 0},
    "centres at right angles": {"spectrum": [2, 2], "noise": 1},  # so √m = 2
}


def exact_error(case, psi):
    if case == "centres on one line":
        return np.arccos(psi) / np.pi
    return norm.cdf(-2 * psi)


def against_formula(case, times, seed):
    own = 10**6
    rival = round(times * own)
    task = {**cases[case], "counts": [own, rival], "dim": 2}
    error = icl.error_rate(**task, n_tasks=n_tasks, seed=seed)
    return {
        "error": error,
        "from_psi": exact_error(case, icl.psi(own, rival)),
        "from_share": exact_error(case, own / (own + rival)),
    }


by_ratio = chapter.sweep(against_formula, case=cases, times=[0.25, 0.5, 1, 2, 4, 8])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(2, height=2.9, sharey=True)
for panel, (case, rows) in zip(axes, by_ratio.groupby("case", sort=False), strict=True):
    panel.plot(rows.times, rows.from_psi, color=plots.COLORS[1], label="formula with ψ")
    panel.plot(rows.times, rows.from_share, "--", color=plots.GREY, label="with the plain share")
    plots.curves(panel, rows, "times", "error", label="measured", ls="none")
    panel.set(xlabel="rival's examples ÷ query class's", ylabel="pairwise error", title=case)
    plots.log_x(panel, rows.times)
axes[0].legend(loc="lower right")

chapter.figure(
    figure,
    "imbalance-factor",
    caption="The measured error, with its 95% band, beside the exact formula. The dashed line is the same "
    "formula with the plain share in place of $\\psi$. Nothing is fitted.",
    alt="Pairwise error against the ratio of the two counts, beside two formulas, in two cases.",
    data=by_ratio,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def follows(formula):
    checks = {}
    for case, rows in by_ratio.groupby("case", sort=False):
        miss = Estimate.read(rows, "error") - rows[formula].to_numpy()
        names = [f"counts in the ratio 1 to {times:g}" for times in rows.times]
        what = "the error minus the formula"
        checks[case.capitalize()] = agrees(miss, 0, 0.02, what, cases=names)
    return checks


misses = by_ratio[["from_psi", "from_share"]].sub(by_ratio.error, axis=0).abs().max()
on_line = by_ratio.query("case == 'centres on one line'").set_index("times").error
chapter.say(
    f"With centres on one line, the error is {on_line[1]:.0%} at equal counts, and {on_line[8]:.0%} when "
    "the rival has eight times as many examples. "
    rf"With $\psi$, the formulas miss the measured error by at most {misses.from_psi:.3f}. With the plain "
    f"share they miss it by up to {misses.from_share:.3f}."
)
chapter.claim(
    "imbalance-factor",
    "This book",
    "Where the error is known exactly, the paper's imbalance factor ψ sets the cost of imbalance.",
    check=follows("from_psi"),
    evidence=f"We drew {n_tasks:,} tasks at each point.",
    control=("the plain share in place of ψ", follows("from_share")),
)

# %% [markdown]
# ## The bound
#
# What does the paper promise for an imbalanced prompt? It repeats the proof of Theorem 5 with unequal counts.
# As there, $K$ is the number of classes and $d$ the dimension. The centres have
# [stable rank](../glossary.md#term-stable-rank) $r$, [energy](../glossary.md#term-energy) $F$ and largest
# [singular value](../glossary.md#term-singular-value) $\lambda_1$. The factor $\xi$ says how far the trained $W$ may be from a
# multiple of the identity, and $c$ and $C'$ are constants.
#
# > **Theorem 6.** Under Theorem 5's assumptions, and for any counts, the rival wins with chance at most
# >
# > $$\begin{aligned} &C' \exp\!\Big(\!-\frac{c\,\psi r}{K} \min\Big\{\frac{d\,\psi r}{\xi^2 K}, \frac{\sqrt d}{\xi}, \psi r\Big\}\Big) \\ &+ 6 \exp\!\Big(\!-\frac{c}{\xi K} \min\Big\{\lambda_1 \psi r, \frac{S_* F}{\sqrt{d(S_* + S_k)}}\Big\}\Big). \end{aligned}$$
#
# So imbalance acts like a loss of stable rank, from $r$ to $\psi r$.
#
# The last term, with $S_* F$, covers the noise in the examples. The proof in appendix I divides it by $\xi K$, as
# above. But the theorem as printed in our copy of the paper divides it by only $\sqrt{\xi K}$. That looks like a slip
# of the pen, so we test both forms.
#
# The paper does not give the constants, so we set $C' = 1$ and fit $c$. We find the largest $c$ that keeps the
# bound above the errors on *balanced* prompts with 8 classes. We halve it, which raises the bound, to leave room for
# other tasks. Then we test it on imbalanced prompts with many more classes. The query's class always has 32
# examples. All spectra are
# [flat](../glossary.md#term-flat-spectrum), and $m = F/K$ is the [signal](../glossary.md#term-signal).
#
# There are two sets of test tasks.
#
# - **Badly placed centres.** A trained model meets 64 classes with a stable rank of 16 to 48, at an ordinary and at a very
#   strong signal. This tests the first line of the bound.
# - **Noise in the examples.** There are 4,096 classes, with a stable rank of 4,096. This tests the last term, which
#   depends on $m/\sqrt d$, so the dimension runs from below $m^2$ to far above it. We cannot train in millions of
#   dimensions, so these tasks use $W = I$, which the proof also covers.

# %%
B = chapter.size(smoke=50, recorded=300, paper=300)
trained = {K: train(K, 2 * K, B) for K in (8, 64)}
own = 32  # examples of the query's class


def duel(K, d, r, m, rival, weight, seed):
    """How often the rival outscores the query's class."""
    spectrum = icl.flat_spectrum(K, r, energy=K * m)
    return icl.pairwise_error(spectrum, own, rival, d, weight, seed=seed)


def placed_badly(K, r, m, rival, seed):
    weight = trained[K]
    d = len(weight)
    xi = np.sqrt(d) * np.linalg.norm(weight) / np.trace(weight)
    error = duel(K, d, r, m, rival, weight, seed)
    return {"cause": "badly placed centres", "d": d, "xi": xi, "error": error}


def noisy_examples(K, d_over_m2, m, rival, seed):
    d = round(d_over_m2 * m**2)
    error = duel(K, d, K, m, rival, None, seed)
    return {"cause": "noise in the examples", "d": d, "r": K, "xi": 1, "error": error}


widths = [0.3, 1, 3, 10, 100]  # the dimension, divided by m²
to_fit = [
    chapter.sweep(placed_badly, K=[8], r=[2, 4, 6], m=[50, 5000], rival=[own]),
    chapter.sweep(noisy_examples, K=[8], d_over_m2=widths, m=[50], rival=[own]),
]
rivals = [16, 32, 64, 128, 256]
to_test = [
    chapter.sweep(placed_badly, K=[64], r=[16, 32, 48], m=[50, 500_000], rival=rivals),
    chapter.sweep(noisy_examples, K=[4096], d_over_m2=widths, m=[5000], rival=rivals),
]
small = pd.concat(to_fit, ignore_index=True)
large = pd.concat(to_test, ignore_index=True)

# %% [markdown]
# A test with a fitted constant might pass any formula. So each set of tasks also tests a wrong bound, which gets
# its own $c$ from the same fit. The first wrong bound ignores the imbalance. The second has the last term as
# printed, with $\sqrt{\xi K}$.


# %%
def theorem_6(task, c):
    spectrum = icl.flat_spectrum(task.K, task.r, energy=task.K * task.m)
    constants = {"xi": task.xi, "c": c, "c_prime": 1}
    return icl.theorem6_bound(spectrum, own, task.rival, task.d, **constants)


def ignoring_imbalance(task, c):
    return theorem_6(task._replace(rival=own), c)


def as_printed(task, c):
    K, d, xi = task.K, task.d, task.xi
    F = K * task.m
    rank = icl.psi(own, task.rival) * task.r
    centres = rank / K * min(d * rank / (xi**2 * K), np.sqrt(d) / xi, rank)
    query = np.sqrt(F / task.r) * rank / (xi * K)
    examples = own * F / np.sqrt((own + task.rival) * d * xi * K)
    return np.exp(-c * centres) + 6 * np.exp(-c * min(query, examples))


def fit_and_apply(formula, table):
    """The bounds for `table`, with half the largest c that fits balanced prompts."""

    def bounds(tasks, c):
        return np.array([formula(task, c) for task in tasks.itertuples()])

    def least_room(c):
        return min(bounds(small, c) - small.error_high)

    return bounds(table, c=brentq(least_room, 1e-9, 1e3) / 2)


tested = large.assign(bound=fit_and_apply(theorem_6, large))
wrong_bounds = {
    "badly placed centres": ignoring_imbalance,
    "noise in the examples": as_printed,
}
for cause, rows in large.groupby("cause"):
    tested.loc[rows.index, "wrong_bound"] = fit_and_apply(wrong_bounds[cause], rows)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, (left, right) = plots.panels(2, height=3.3)
drawn = [
    (left, "rival", "ignoring the imbalance", tested.query("r == 32 and m == 500_000")),
    (right, "d", "last term as printed", tested.query("K == 4096 and rival == 64")),
]
for panel, column, wrong, rows in drawn:
    panel.set(xscale="log", yscale="log", ylabel="pairwise error", title=rows.cause.iloc[0])
    plots.curves(panel, rows, column, "error", label="measured")
    panel.plot(rows[column], rows.bound, color=plots.COLORS[1], label="Theorem 6")
    panel.plot(rows[column], rows.wrong_bound, "--", color=plots.GREY, label=wrong)
    panel.set_ylim(rows.error.min() / 1000, 30)
    panel.legend(loc="lower right")
plots.log_x(left, rivals)
left.set_xlabel(f"the rival's examples, against the query's {own}")
right.set_xlabel("dimension d")

chapter.figure(
    figure,
    "bound",
    caption="A bound is refuted wherever it lies under the measured error, whose bands are 95% intervals. "
    "The constants in the bounds are our fit, and not the paper's. The panel on centres shows stable "
    "rank 32 at the very strong signal. The panel on noise shows a rival with 64 examples.",
    alt="Measured pairwise error beside Theorem 6 and a wrong bound, against the rival's count and "
    "against the dimension.",
    data={"tested": tested, "fitted on": small},
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def stays_under(column):
    checks = {}
    for cause, rows in tested.groupby("cause"):
        ratio = Estimate.read(rows, "error") / rows[column].to_numpy()
        names = [
            f"a rival of {row.rival}, r = {row.r}, m = {row.m:,}, d = {row.d:,.0f}"
            for row in rows.itertuples()
        ]
        checks[cause.capitalize()] = at_most(
            ratio, 1, "the error divided by the bound", cases=names
        )
    return checks


closest = (tested.error / tested.bound).max()
printed = tested.query("cause == 'noise in the examples'")
chapter.say(
    f"On these {len(tested)} kinds of task, the measured error is never more than {closest:.0%} of the "
    "bound. With the last term as printed, the error reaches "
    f"{(printed.error / printed.wrong_bound).max():.0e} times the bound.\n\n"
    "Assumption 4 asks for more classes than our trained model has, if we take its unknown constant to "
    "be 1. So we have tested the formula on tasks for which the theorem promises nothing."
)
chapter.claim(
    "theorem-6",
    "Theorem 6",
    "The bound holds under imbalance on flat spectra, with its last term read as appendix I proves it.",
    check=stays_under("bound"),
    evidence=f"We fitted $c$ on {len(small)} kinds of balanced task. We tested no other shape of "
    "spectrum, and noise in the examples is tested with $W = I$.",
    control=(
        (
            "a wrong bound: for the centres one that ignores the imbalance, and for the noise one with "
            "the last term as our copy prints it"
        ),
        stays_under("wrong_bound"),
    ),
)

# %% [markdown]
# ## Does isotropy protect the minority?
#
# In the bound, a higher stable rank makes up for a smaller $\psi$. So appendix I.1 suggests that a higher stable
# rank makes the model more robust to imbalance. We try that on the paper's own
# [patterns](../glossary.md#term-pattern) of counts. The answer turns out to depend on how we measure robustness.
#
# > **Table 1.** The paper lists five patterns, with three examples a class on average. For $K = 10$, pattern 1 is
# > balanced, and the imbalance grows up to pattern 5, which is $[9, 6, 4, 3, 2, 2, 1, 1, 1, 1]$. Our copy lists only
# > nine counts for pattern 2, so we add a 3.
#
# ### The gap and the retained share
#
# The appendix does not say how to measure robustness, and there are two natural ways. Say that a model's
# [accuracy](../glossary.md#term-accuracy) is 0.8 on the balanced pattern, and 0.6 on an imbalanced one.
#
# - The [gap](../glossary.md#term-gap) is the difference, 0.2. The paper uses it for language models.
# - The [retained share](../glossary.md#term-retained-share) is the ratio, 0.75.
#
# The two can disagree. A model that is hardly better than guessing has little accuracy to lose, so its gap is small
# even if imbalance takes away half of what it has. We judge the paper's suggestion by the retained share.
# **We chose that measure after we had seen the results for the gap,** so we show both.
#
# We ask about the seven smallest classes, which the paper calls the *minority*. The control is the same $W$ with its
# trace (the sum of its diagonal) removed. That model gives the right class no lead on average, so it only guesses.

# %%
sigma = icl.training_spectrum(10)
training_tasks = icl.sample_tasks(sigma, [10] * 10, 20, n_training_tasks, seed=seed)
W_10 = icl.max_margin(training_tasks).weight
models = {"trained": W_10, "traceless": W_10 - np.trace(W_10) / 20 * np.eye(20)}
minority = range(3, 10)


def minority_error(model, pattern, rank, effort, seed):
    spectrum = icl.spiked_spectrum(10, rank, energy=480)
    prompt = icl.label_pattern(10, pattern)
    error = error_of(spectrum, prompt, minority, models[model], seed, effort=effort)
    return {"error": error}


def against_balanced(model, patterns, ranks, effort=1):
    table = chapter.sweep(
        minority_error, model=[model], pattern=patterns, rank=ranks, effort=[effort]
    )
    accuracy = Estimate.read(table, "error", "pattern", "rank").complement()
    balanced = accuracy[0]
    gap = balanced - accuracy
    retained = accuracy / balanced
    return table.assign(
        **accuracy.columns("accuracy"),
        **gap.columns("gap"),
        **retained.columns("retained"),
    )


ranks = [1, 1.5, 2, 2.5, 3, 4, 6, 10]
by_pattern = against_balanced("trained", [1, 2, 3, 4, 5], ranks)
# A model that guesses is seldom right, so its retained share needs more tasks.
share_control = against_balanced("traceless", [1, 2, 3, 4, 5], [1.5, 6], effort=3)
gap_control = against_balanced("traceless", [1, 5], [1, 2, 3, 10])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(3, columns=3, height=3.1)
labels = {"accuracy": "accuracy", "gap": "gap to pattern 1", "retained": "retained share"}
for panel, (column, label) in zip(axes, labels.items(), strict=True):
    for pattern, color in enumerate(plots.ordered_colors(5), 1):
        if pattern > 1 or column == "accuracy":
            values = Estimate.read(by_pattern, column, pattern=pattern)
            plots.curve(panel, ranks, values, str(pattern), color=color)
    panel.axvspan(1.5, 6, color="#888888", alpha=0.12, linewidth=0)
    panel.set(xlabel="stable rank r", ylabel=label)
    plots.log_x(panel, [1, 1.5, 3, 6, 10])
figure.legend(
    *axes[0].get_legend_handles_labels(),
    loc="outside upper center",
    ncols=5,
    columnspacing=1,
    title="pattern (1 is balanced)",
)

chapter.figure(
    figure,
    "gap",
    caption="Queries from the minority, on spiked spectra at the paper's size: $K = 10$, $d = 20$ and "
    "$F = 480$. A robust model has a low gap and a high retained share. The stable ranks that the paper "
    "tests are shaded, and bands are 95% intervals.",
    alt="Accuracy, gap and retained share against stable rank, for five label patterns.",
    data=by_pattern,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def share_rises(table):
    in_range = table[table["rank"].between(1.5, 6)]
    checks = {}
    for pattern in [2, 3, 4, 5]:
        share = Estimate.read(in_range, "retained", pattern=pattern)
        trend = rises(share, "the retained share")
        gain = at_least(share[-1] - share[0], 0.1, "the gain in the retained share")
        checks[f"Pattern {pattern}"] = trend if trend.passed is False else gain
    return checks


steepest = by_pattern.query("pattern == 5").set_index("rank")
chapter.say(
    f"Under pattern 5, the minority keeps {steepest.retained[1.5]:.0%} of its balanced accuracy at stable "
    f"rank 1.5, and {steepest.retained[6]:.0%} at stable rank 6. These are the ends of the range that the "
    f"paper tests. Below that range the trend need not hold: at stable rank 1, it keeps "
    f"{steepest.retained[1]:.0%}."
)
chapter.claim(
    "robustness",
    "Appendix I.1",
    "Stable rank protects the minority, but this depends on the measure. From stable rank 1.5 to 6 the "
    "retained share rises, although the gap at first gets wider.",
    check=share_rises(by_pattern),
    evidence=f"We drew {n_tasks:,} tasks at each point. The test also fails if any step lowers the "
    "share by more than chance explains.",
    control=("the same $W$ with its trace removed", share_rises(share_control)),
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def gap_turns(table):
    def gap_at(rank):
        return Estimate.read(table, "gap", pattern=5, rank=rank)

    what = "the change in the gap"
    return {
        "From stable rank 1 to 2": at_least(gap_at(2) - gap_at(1), 0.05, what),
        "From stable rank 3 to 10": at_most(gap_at(10) - gap_at(3), -0.05, what),
    }


chapter.say(
    f"Under pattern 5, the gap is {steepest.gap[1.5]:.2f} at stable rank 1.5, and "
    f"{steepest.gap[6]:.2f} at stable rank 6. It is widest at stable rank {steepest.gap.idxmax():g}, where "
    f"it is {steepest.gap.max():.2f}. So by the gap, a higher stable rank helps only beyond that point."
)
chapter.claim(
    "gap-first-grows",
    "This book",
    "The gap in accuracy that imbalance causes first grows with stable rank, and then narrows.",
    check=gap_turns(by_pattern),
    evidence=f"We judge pattern 5, on {n_tasks:,} tasks at each point.",
    control=("the same $W$ with its trace removed", gap_turns(gap_control)),
)

# %% [markdown]
# ## Average, don't sum
#
# Can the majority's advantage be removed altogether? Stable rank cannot do it: in the last figure, a wide gap
# remains even at stable rank 10. A query is its class's centre plus noise, and a rival can overlap either part by
# chance. A high stable rank shrinks the overlap with the centre, but not the overlap with the noise. The sum
# multiplies both overlaps by the rival's number of examples.
#
# The direct cure is averaging: divide each class's score by its number of examples. For $W = I$ this rule is
# `icl.class_mean`. The next theorem is the book's own, and is not peer reviewed.
#
# > **Theorem C (this book).** Fix any $W$, spectrum and dimension, and count a tie as half an error. Scored by
# > averages, the pairwise error equals that of a balanced prompt whose count is the *harmonic mean*,
# > $2S_*S_k/(S_* + S_k)$. Scored by sums, it tends to ½ as $S_k$ grows with $S_*$ fixed, whatever the stable rank.
#
# For example, with averages, 6 examples against 30 are exactly as good as 10 against 10. It does not matter which of
# the two classes has the 30, so the majority has no advantage. With sums, a huge rival's score swamps the
# right class's score. That huge score is as often positive as negative, so the rival wins half the time.
#
# <details><summary>Proof</summary>
#
# Write $x$ for the query, and $\mu_*$ and $\mu_k$ for the two centres. The two classes' averages are
# $a_* = \mu_* + z_*/\sqrt{S_*}$ and $a_k = \mu_k + z_k/\sqrt{S_k}$, where $z_*$ and $z_k$ are standard
# Gaussian vectors, independent of all else.
#
# *Averages.* The right class leads by $(a_* - a_k)^\top W x$. With $z$ another standard Gaussian vector,
# $a_* - a_k$ has the law of
#
# $$\mu_* - \mu_k + \sqrt{1/S_* + 1/S_k}\; z.$$
#
# The counts appear nowhere else. A balanced prompt with $S$ examples a class has $\sqrt{2/S}$ in that
# place. The two roots agree when $S$ is the harmonic mean, read as a real number.
#
# *Sums.* If $W = 0$, every score ties and the error is ½. Otherwise, divide the lead by $S_k$. This gives
# $(S_* a_*/S_k - a_k)^\top W x$, which tends to $-\mu_k^\top W x$. (If the spectrum is all zero, the lead is
# symmetric about 0 and the error is again ½.)
#
# That limit is almost never 0: the direction of $\mu_k$ is uniform, so $W^\top \mu_k \ne 0$, and given the
# centres $x$ has a density. Now negate row $k$ of the random orthogonal matrix $U$ that makes the centres.
# This keeps the law of $U$, negates $\mu_k$, and leaves $x$ alone. So the limit is negative with
# chance ½. ∎
#
# </details>
#
# To test the theorem, we give the query's class 6 examples and let the rival grow. We use a weak signal, $m = 2$, so
# that the number of examples matters. The control predicts the error from the ordinary mean of the two counts, in
# place of the harmonic mean.


# %%
def pairwise(own, rival, seed, averaged=False):
    absent = [0] * (len(counts) - 2)
    prompt = [round(own), round(rival), *absent]
    errors = error_of(spiked(2), prompt, 0, W, seed, averaged)
    return errors.pairwise[1]


def scored(rival, seed):
    harmonic_mean = 2 * 6 * rival / (6 + rival)
    ordinary_mean = (6 + rival) / 2
    return {
        "sums": pairwise(6, rival, seed),
        "averages": pairwise(6, rival, seed + 1, averaged=True),
        "harmonic": pairwise(harmonic_mean, harmonic_mean, seed + 2),
        "arithmetic": pairwise(ordinary_mean, ordinary_mean, seed + 3),
    }


# These rivals have whole harmonic means, the last one very nearly.
scores = chapter.sweep(scored, rival=[2, 6, 12, 30, 66, 2000])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(height=3)
plots.curves(axes, scores, "rival", "sums", label="sums", color=plots.COLORS[1], marker="s")
plots.curves(axes, scores, "rival", "averages", label="averages")
rings = {"markerfacecolor": "none", "markeredgewidth": 1, "markersize": 9, "color": "k"}
axes.plot(scores.rival, scores.harmonic, "o", label="balanced, at the\nharmonic mean", **rings)
axes.axhline(0.5, color=plots.GREY, linestyle=":", linewidth=1)
axes.set(xlabel="the rival's examples, against the query's 6", ylabel="pairwise error")
plots.log_x(axes, scores.rival)
axes.legend(loc="center right")

chapter.figure(
    figure,
    "averaging",
    caption="The error as the rival gets more examples, with 95% bands. Theorem C says that the sums "
    "should rise to the dotted line at ½, and that the averages should pass through the rings. Each "
    "ring is the error of the matching balanced prompt.",
    alt="Pairwise error against the rival's count: sums rise to one half, and averages fall.",
    data=scores,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def as_predicted(for_averages, for_sums):
    what = "the error minus its prediction"
    names = [f"a rival of {rival:,}" for rival in scores.rival]
    averages = Estimate.read(scores, "averages") - for_averages
    sums = Estimate.read(scores, "sums")[-1] - for_sums
    return {
        "Averages": agrees(averages, 0, 0.02, what, cases=names),
        "Sums, against the largest rival": agrees(sums, 0, 0.02, what),
    }


balanced, largest = scores.set_index("rival").loc[[6, 2000]].itertuples()
chapter.say(
    f"Against a rival of its own size, the query's class loses {balanced.sums:.0%} of the time. Against a "
    f"rival with 2,000 examples, it loses {largest.sums:.0%} of the time with sums, and "
    f"{largest.averages:.0%} with averages."
)
arithmetic = Estimate.read(scores, "arithmetic")
chapter.claim(
    "averaging",
    "Theorem C",
    "Averaging each class's examples, in place of summing them, removes majority bias between two classes.",
    check=as_predicted(Estimate.read(scores, "harmonic"), 0.5),
    evidence=f"We drew {n_tasks:,} tasks at each point. The theorem predicts the balanced error for "
    "averages, and ½ for sums.",
    control=(
        "a wrong prediction: the error of a balanced prompt whose count is the ordinary mean of the two counts",
        as_predicted(arithmetic, arithmetic[-1]),
    ),
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
smallest = {"query_class": order[-1], "answer": 0}
before = Estimate.read(confusion, "error", **smallest)
after = Estimate.read(with_averages, "error", **smallest)
chapter.say(
    f"On this chapter's first prompt, averaging takes the smallest class's error from {before:.1%} to "
    f"{after:.1%}; the brackets hold 95% intervals. But the theorem itself covers only two classes at a "
    "time, and only linear attention. It says nothing about transformers with a softmax."
)

# %% [markdown]
# ## Try it
#
# **Exercise 1.** Take $W = I$, centres on one line, and no noise. Show that the pairwise error is
# $\arccos(\psi)/\pi$.

# %% tags=["solution"] jupyter={"source_hidden": true}
formula = np.arccos(icl.psi(3, 4)) / np.pi
measured = icl.error_rate([1, 0], [3, 4], dim=2, n_tasks=n_tasks, seed=seed, noise=0)
chapter.solution(
    r"The two centres are multiples $u_*$ and $u_k$ of one vector. So the lead has the sign of "
    r"$u_*(S_* u_* - S_k u_k)$. The pair $(u_*, u_k)$ points in a uniformly random direction of the plane. "
    r"The product is negative in two wedges, each of angle $\arccos\psi$, out of a full turn of $2\pi$. "
    f"For 3 examples against 4 the formula gives {formula:.3f}, and {n_tasks:,} tasks give {measured:.3f}."
)

# %% [markdown]
# **Exercise 2.** Is averaging free? Take this chapter's first prompt with $W = I$ and $d = 2000$. How often is a query
# from the largest class answered wrongly, with sums and with averages?

# %% tags=["solution"] jupyter={"source_hidden": true}
wide = {"dim": 2000, "query_class": np.argmax(counts), "n_tasks": n_tasks, "seed": seed}
by_sums = icl.error_rate(spiked(signal), counts, **wide)
by_averages = icl.error_rate(spiked(signal), counts, **wide, normalize_counts=True)
chapter.solution(
    f"The error is {by_sums:.1%} with sums, and {by_averages:.1%} with averages. Imbalance does two things. "
    "It makes some votes louder, and dividing by the count undoes that. It also leaves the small classes' "
    "centres poorly estimated, and no division brings back missing examples. Averaging gives those noisy "
    "classes a full vote, so they can win by luck."
)
