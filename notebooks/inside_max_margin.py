# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Inside the max-margin solution
#
# [Gradient descent](implicit_bias.ipynb#the-direction-converges-very-slowly) leads the model's weights
# to the [max-margin solution](../glossary.md#term-max-margin-solution) $W_{MM}$. That matrix is fitted
# to $B$ particular [tasks](../glossary.md#term-task). **Why should it work on a new one?** Because it
# resembles the identity $I$, which simply compares a point with each class, whatever the task. The
# resemblance becomes close once there are more tasks than dimensions. The paper's bound on the
# resemblance holds, and we sharpen it.
#
# The paper's appendix G measures that resemblance by one number. For a $d \times d$ matrix $W$, the
# [trace ratio](../glossary.md#term-trace-ratio) is
#
# $$T = \frac{\operatorname{Tr} W}{\|W\|_F},$$
#
# where $\|W\|_F$ is the root of the sum of the squared entries. A new task's classes point in random
# directions. So [only the trace](haar_concentration.ipynb#averaging-leaves-only-the-trace) of $W$ adds
# to the right class's mean lead in score, while every entry adds to the noise. The trace ratio
# compares that lead with that noise, and is at most $\sqrt d$. The
# [alignment](../glossary.md#term-alignment) $T/\sqrt d$ is the cosine of the angle between $W$ and
# $I$, so it is 1 for the identity itself.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
n_classes: int = 16  # K of the max-margin problems, at least 2
dims: list[int] = None  # their dimensions, each at least K; by default K times 1, 2, 4, ...
tasks_per_dim: list[float] = [0.0625, 0.25, 1, 4]  # values of B/d
count: int = 10  # examples in each class, S
isotropy: float = 0.6  # stable rank of the training spectrum, as a share of K
strength: float = 4.0  # largest squared singular value, as a multiple of d
delta: float = 0.1  # the chance of an unlucky training set, below 1/6
n_sets: int = None  # training sets behind each max-margin point; by default set by the profile

# %% tags=["hide-input"] jupyter={"source_hidden": true}
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_least, at_most

chapter = Chapter(globals(), n_sets={"smoke": 2, "recorded": 4, "paper": 20})
if n_sets < 1 or min(tasks_per_dim, default=0) <= 0 or not 0 < delta < 1 / 6:
    raise icl.InputError(
        "n_sets and every entry of tasks_per_dim must be positive, and delta between 0 and 1/6, "
        f"not {n_sets}, {tasks_per_dim} and {delta}."
    )


def averaged(table, by, *names):
    """For each group, the mean of these columns over training sets, with its interval."""
    means = []
    for key, rows in table.groupby(by):
        mean = dict(zip(by, key, strict=True))
        for name in names:
            mean |= Estimate.mean(rows[name]).columns(name)
        means.append(mean)
    return pd.DataFrame(means)


# %% [markdown]
# ## Everything is an inner product
#
# A training task has $K$ classes with $S$ examples each. Write $x$ for its
# [query](../glossary.md#term-query), and $v$ for the average example of the query's class minus that
# of a *rival*, any other class. (The paper divides $v$ by $K$, which only rescales $W_{MM}$.) The
# right class leads that rival by the *margin* $v^\top W x$, and $W_{MM}$ is the smallest matrix whose
# margins are all at least 1. Each task and rival give one matrix $v x^\top$, called a *feature*.
# $W_{MM}$ is a sum of the features, each with its own weight $\alpha \ge 0$:
#
# $$W_{MM} = \sum \alpha\, v\, x^\top.$$
#
# A feature's trace is $\langle v, x \rangle$. With a second feature $v' x'^\top$, it has the inner
# product $\langle v, v' \rangle \langle x, x' \rangle$. So a few kinds of inner product decide the
# trace ratio. **How predictable are they?** Each stays near a fixed value, and the *rate* below sets
# how near.
#
# Let the [signal](../glossary.md#term-signal) $m$ be the mean squared length of a training task's class
# centres. Let $\sigma_1$ be the largest value in their [spectrum](../glossary.md#term-spectrum), and put
# $L = \log(B^2K^2/\delta)$ for a small probability $\delta$.
#
# > **Theorem 21.** For some constant $C$, with probability at least $1 - 6\delta$, every quantity below
# > is near its *target*. The distance is at most the *offset*, if there is one, plus $CL$ times the
# > *rate*.
# >
# > | part | quantity | target | offset | rate |
# > |---|---|---|---|---|
# > | 1 | $\langle v, v' \rangle$, two tasks | $0$ | | $R(d)$ |
# > | 2 | $\langle v, v' \rangle$, one task | $m$ | $d/S$ | $R(K)$ |
# > | 3 | $\lVert v \rVert^2$ | $2m$ | $2d/S$ | $R(K)$ |
# > | 4a | $\langle x, x' \rangle$ | $0$ | | $\sigma_1^2/\sqrt d + \sigma_1 + \sqrt d$ |
# > | 4b | $\lVert x \rVert^2$ | $m$ | $d$ | $\sigma_1^2/\sqrt K + \sigma_1 + \sqrt d$ |
# > | 4c | $\langle v, x \rangle$ | $m$ | | $\sigma_1^2/\sqrt K + \sigma_1 + \sqrt{d/S}$ |
# >
# > Here $R(n) = \sigma_1^2/\sqrt n + \sigma_1/\sqrt S + \sqrt d / S$.
#
# Each vector is a centre plus noise. So an inner product of two has three kinds of term, and these are
# the three terms of its rate.
#
# - **Centre with centre** strays by $\sigma_1^2/\sqrt n$, where $n$ counts the directions open to the
#   two centres: all $d$ between two tasks, and only $K$ within one task.
# - **Centre with noise** is of size $\sigma_1$, and less if the noise is an average of $S$ examples.
# - **Noise with other noise** is of size $\sqrt d$, and again less for averages.
#
# If both vectors contain the *same* noise, its squared length is added, and that is the offset. The
# factor $L$ allows for the unluckiest of the many pairs.
#
# <details><summary>Two details of the paper's proof</summary>
#
# A random orthogonal matrix turns each task's centres. The proof treats rotations and reflections
# separately, so an inner product must have the same mean under both.
#
# > **Remark 22.** Whatever the determinants of two tasks' orthogonal matrices, the inner product of
# > their differences of centres has mean 0.
#
# The paper prints the offset of part 3 as $d/S$. But $v$ carries the noise of two classes, so the offset
# is $2d/S$. This slip changes nothing later, and we test the mended form.
#
# </details>
#
# The code computes the rates, and each quantity minus its target and offset.


# %%
def training_spectrum(K, top):
    """A spiked spectrum whose largest squared singular value is `top`."""
    rank = max(1, isotropy * K)
    return icl.spiked_spectrum(K, rank, energy=rank * top)


def draw(spectrum, S, d, B, seed):
    counts = [S] * len(spectrum)
    return icl.sample_tasks(spectrum, counts, d, B, seed=seed, device=chapter.device)


def differences(tasks):
    """The vectors v, as [task, rival, d]. The query's class is 0."""
    averages = tasks.n_classes * tasks.signal_vectors()
    return averages[:, :1] - averages[:, 1:]


def deviations(tasks, m, S):
    v = differences(tasks)
    x = tasks.query
    B, n_rivals, d = v.shape
    other_task = ~torch.eye(B, dtype=bool, device=v.device)
    other_rival = ~torch.eye(n_rivals, dtype=bool, device=v.device)
    return {
        "1": torch.einsum("ski,tli->stkl", v, v)[other_task],
        "2": (v @ v.mT)[:, other_rival] - (m + d / S),
        "3": (v * v).sum(dim=2) - 2 * (m + d / S),
        "4a": (x @ x.T)[other_task],
        "4b": (x * x).sum(dim=1) - (m + d),
        "4c": (v * x[:, None]).sum(dim=2) - m,
    }


# %%
def rates(top, S, d, across, within):
    """The theorem has d directions across two tasks, and K within one."""

    def R(n, S1, S2):  # the two vectors are averages of S1 and S2 examples
        centres = top / n**0.5
        mixed = (top / min(S1, S2)) ** 0.5
        noises = (d / (S1 * S2)) ** 0.5
        return centres + mixed + noises

    return {
        "1": R(across, S, S),
        "2": R(within, S, S),
        "3": R(within, S, S),
        "4a": R(across, 1, 1),
        "4b": R(within, 1, 1),
        "4c": R(within, S, 1),
    }


# %% [markdown]
# The theorem does not give $C$, so no single size can refute it. We find the $C$ that each training
# set needs, and watch it as the problem grows. If a rate were too small, that $C$ would grow like a
# power of the size. With a right rate, $C$ can still rise a little. A rate adds the sizes of three
# terms, but their random signs make them partly cancel. That slack is lost once one term dominates.
#
# A large problem tests only the largest term of a rate, so we grow the problem in three ways: with
# more classes, with more dimensions at a strong signal, and with more dimensions at a weak one. The
# [control](../glossary.md#term-control) uses rates that are too small, with $n = d^2$ between two
# tasks and $n = d$ within one.


# %%
class Size(NamedTuple):
    K: int
    top: float  # σ₁²
    S: int
    d: int


class_counts = [4, 8, 16, 48, 128]
dimensions = [16, 64, 256, 2048, 16_384]
sweeps = {
    "more classes": [Size(K, strength * 2 * K, count, 2 * K) for K in class_counts],
    "weak signal": [Size(K=4, top=4, S=1, d=d) for d in dimensions],
    "strong signal": [Size(K=4, top=d**2, S=1, d=d) for d in dimensions],
}


def needed_constants(sweep, step, repeat, seed):
    K, top, S, d = sweeps[sweep][step]
    B = 6
    spectrum = training_spectrum(K, top)
    tasks = draw(spectrum, S, d, B, seed)

    L = np.log((B * K) ** 2 / delta)
    right = rates(top, S, d, across=d, within=K)
    wrong = rates(top, S, d, across=d**2, within=d)
    rows = []
    for part, strays in deviations(tasks, np.mean(spectrum**2), S).items():
        worst = float(strays.abs().max()) / L
        constants = {"C": worst / right[part], "wrong_C": worst / wrong[part]}
        rows.append({"d": d, "part": part, **constants})
    return rows


repeats = range(chapter.size(smoke=2, recorded=16, paper=1000))
needed = chapter.sweep(needed_constants, sweep=sweeps, step=range(5), repeat=repeats)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
constants = averaged(needed, ["sweep", "d", "part"], "C")
figure, panels = plots.panels(3, columns=3, height=3, sharey=True)
for panel, (sweep, rows) in zip(panels, constants.groupby("sweep"), strict=True):
    panel.set(title=sweep, xlabel="dimension d", ylabel="constant C needed")
    plots.curves(panel, rows, "d", "C", by="part")
    plots.log_x(panel, rows.d.unique()[::2])
panels[0].set_ylim(0, 1.4 * constants.C.max())
panels[0].legend(title="part", ncols=3, loc="upper center", columnspacing=0.8, handlelength=1.2)
chapter.figure(
    figure,
    "rates",
    caption="The constant $C$ that each part needs stays small, even as the dimension grows a "
    "thousandfold. In the first panel, $d = 2K$. The other panels have four classes, and "
    r"$\sigma_1$ is $d$ for a strong signal and 2 for a weak one. Bands are 95% intervals.",
    alt="Three panels of constants against the dimension, with a curve for each part.",
    data=constants,
)

wrong_constants = averaged(needed, ["sweep", "d", "part"], "wrong_C")
chapter.say(
    "For every part, and from 8 to 16,384 dimensions, the constant that a training set needs "
    f"averages at most {constants.C.max():.2f}. So one constant serves every size. With the "
    f"control's rates, the constant climbs to {wrong_constants.wrong_C.max():.0f}."
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def one_constant(part, column):
    """In each sweep, the two largest sizes against the highest mean of the three smallest."""
    growths = {}
    for sweep, rows in needed[needed.part == part].groupby("sweep"):
        fitted = rows[rows.step < 3].groupby("step")[column].mean().max()
        for d, larger in rows[rows.step >= 3].groupby("d"):
            growths[f"{sweep}, d = {d:,}"] = Estimate.mean(larger[column] / fitted)
    what = "the factor by which the constant grows"
    return at_most(list(growths.values()), 3, what, cases=list(growths))


def theorem_21(column):
    return {f"Part {part}": one_constant(part, column) for part in needed.part.unique()}


chapter.claim(
    "theorem-21",
    "Theorem 21",
    "Inner products within and across training tasks stay near their means, at the stated rates.",
    check=theorem_21("C"),
    evidence=f"We drew {len(repeats)} sets of six tasks at each size. In each panel, we divide $C$ "
    "at the two largest sizes by the highest $C$ at the three smallest.",
    control=("rates that are too small", theorem_21("wrong_C")),
)

# %% [markdown]
# ## From inner products to the trace ratio
#
# **How close to the identity must $W_{MM}$ be?**
#
# > **Appendix G.2.** Under Assumptions 2 to 4, the trace ratio of $W_{MM}$ is at least a constant
# > times $\sqrt d / \xi$, where $\xi$ is of order $\max(d/B,\, L^2)$.
#
# "Of order" means up to a constant factor. So the alignment is at least of order $B/d$ or $1/L^2$,
# whichever is smaller. The assumptions ask for a strong signal, many classes, and centres that spread
# over many directions (a high [stable rank](../glossary.md#term-stable-rank)).
#
# The proof needs two numbers. The first, $\gamma$, is the identity's worst margin: the smallest
# $\langle v, x \rangle$. The second, $h$, says how much the features overlap. Take one feature, and
# average the absolute values of its inner products with all the features. Then $h$ is the largest such
# average. Write $A = \sum \alpha$ for the total weight.
#
# 1. **The total weight is large: $A \ge 1/h$.** Every margin is at least 1, so the mean margin is too.
#    And a unit of weight on any feature adds at most $h$ to the mean margin.
# 2. **So the trace is large: $\operatorname{Tr} W_{MM} \ge \gamma A$.** Every feature has a trace of
#    at least $\gamma$.
# 3. **The norm is small: $\|W_{MM}\|_F \le \sqrt d/\gamma$.** The matrix $I/\gamma$ has margins of at
#    least 1, and $W_{MM}$ is the smallest matrix that does.
#
# Together these give $T \ge \gamma^2/(h\sqrt d)$. Theorem 21 supplies the two numbers. It says that
# $\gamma$ is of order $\sigma_1^2$. Two features of one task have an inner product of order
# $\sigma_1^4$, and two from different tasks have at most $L^2/d$ times that. So $h$ is at most of order
# $\sigma_1^4\,(1/B + L^2/d)$, which is $\sigma_1^4\,\xi/d$.
#
# We measure the trace ratio on training sets of many sizes.


# %%
def overlap(v, x):
    """The number h. Going task by task keeps the memory small."""
    n_rivals = v.shape[1]
    all_v = v.flatten(0, 1)
    all_x = x.repeat_interleave(n_rivals, dim=0)

    largest = 0
    for task_v, task_x in zip(v, x, strict=True):
        sums = (task_v @ all_v.T).abs() @ (all_x @ task_x).abs()
        largest = max(largest, float(sums.max()))
    return largest / len(all_v)


def anatomy(spectrum, d, B, seed):
    """Draw a training set and solve it. One that no matrix separates gives no row."""
    tasks = draw(spectrum, count, d, B, seed)
    try:
        W = icl.max_margin(tasks, tolerance=1e-4).weight
    except icl.NotSeparableError:
        return []
    T = np.trace(W) / np.linalg.norm(W)

    v = differences(tasks)
    identity_margins = (v * tasks.query[:, None]).sum(dim=2)
    gamma = max(0, float(identity_margins.min()))
    h = overlap(v, tasks.query)
    return {
        "B": B,
        "T": T,
        "alignment": T / d**0.5,
        "three_steps": gamma**2 / (h * d**0.5),
        "sharper": gamma / h**0.5,  # the next section's bound
    }


# %%
def trained(d, share, repeat, seed):
    spectrum = training_spectrum(n_classes, top=strength * d)
    B = max(1, round(share * d))
    return anatomy(spectrum, d, B, seed)


doublings = range(chapter.size(smoke=2, recorded=3, paper=5))
sizes = sorted(set(dims or [n_classes * 2**i for i in doublings]))
solved = chapter.sweep(trained, d=sizes, share=tasks_per_dim, repeat=range(n_sets))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
alignments = averaged(solved, ["d", "share"], "alignment")
left_out = n_sets * len(sizes) * len(tasks_per_dim) - len(solved)
omission = f" We left out {left_out} sets that no matrix separates." if left_out else ""

figure, panel = plots.panels(height=3)
plots.curves(panel, alignments, "share", "alignment", by="d", label="d = {}")
plots.log_x(panel, tasks_per_dim)
panel.set(xlabel="tasks per dimension, B/d", ylabel="alignment T/√d", ylim=(0, 1))
panel.legend()
chapter.figure(
    figure,
    "alignment",
    caption="The alignment depends mainly on the number of tasks per dimension. Points are means of "
    f"{n_sets} training sets with {n_classes} classes, with 95% bands.{omission}",
    alt="The alignment against the tasks per dimension, with a curve for each dimension.",
    data=alignments,
)

by_share = solved.groupby("share").alignment.mean()
chapter.say(
    f"With one task for every {1 / by_share.index[0]:g} dimensions, the alignment averages "
    f"{by_share.iloc[0]:.2f}. With {by_share.index[-1]:g} tasks per dimension, it averages "
    f"{by_share.iloc[-1]:.2f}. So it takes more tasks than dimensions to come close to the identity."
)

# %% [markdown]
# These trace ratios obey the bound, even with 1 in the place of $L^2$. (The true $L^2$ makes the bound
# so low that a test could hardly fail.) The paper gives no constant, so we fit one at the smallest
# dimension. At the larger dimensions, every trace ratio must then reach three quarters of the fitted
# bound. A second test fits on the large training sets, and checks the small ones.


# %%
def share_of_bound(bound, fitted_on):
    """T over the bound in the other sets, once its constant is fitted on these."""
    multiples = solved["T"] / bound
    constant = multiples[fitted_on].min()
    return multiples[~fitted_on] / constant


xi = np.maximum(solved.d / solved.B, 1)
smallest_dim = solved.d == sizes[0]
many_tasks = solved.share >= np.median(tasks_per_dim)

stated = {
    "Larger dimensions": share_of_bound(solved.d**0.5 / xi, smallest_dim),
    "Fewer tasks": share_of_bound(solved.d**0.5 / xi, many_tasks),
}
too_high = {
    "Larger dimensions": share_of_bound(solved.d / xi, smallest_dim),
    "Fewer tasks": share_of_bound(solved.d**0.5, many_tasks),
}


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def bound_is_kept(rows):
    checks = {}
    for name, shares in rows.items():
        sets = solved.loc[shares.index]
        names = [f"d = {each.d}, B = {each.B}" for each in sets.itertuples()]
        what = "the trace ratio divided by the fitted bound"
        checks[name] = at_least(shares, 0.75, what, cases=names)
    return checks


chapter.claim(
    "trace-ratio",
    "Appendix G.2",
    r"The max-margin solution's trace ratio is at least of order $d^{1/2}/\xi$.",
    check=bound_is_kept(stated),
    evidence=f"We solved {len(solved)} training sets, all with {n_classes} classes.",
    control=(
        r"a bound that is too high: $d/\xi$ for larger dimensions, and $\sqrt d$ for fewer tasks",
        bound_is_kept(too_high),
    ),
)

# %% [markdown]
# ## The bound can be sharpened
#
# **Is the paper's bound the best possible?** Not when tasks are few. Step 3 is wasteful then, because
# $W_{MM}$ is far smaller than $I/\gamma$. But the norm of $W_{MM}$ is known exactly. A margin above 1
# does not constrain the solution, so only features with a margin of 1 carry weight. Hence
# $\|W_{MM}\|_F^2 = \sum \alpha\, v^\top W_{MM}\, x = A$. With this in the place of step 3,
#
# $$T \ge \gamma \sqrt A \ge \frac{\gamma}{\sqrt h},$$
#
# which is at least of order $\sqrt{d/\xi}$. With fewer than $d/L^2$ tasks, $\xi$ is $d/B$. The new
# bound then grows like $\sqrt B$, and the paper's is only $B/\sqrt d$.

# %%
wide = max(sizes[-1], 128)


def with_few_tasks(B, repeat, seed):
    spectrum = training_spectrum(n_classes, top=strength * wide)
    return anatomy(spectrum, wide, B, seed)


def power_of_B(column):
    """The slope of this column against B, on logarithmic axes."""
    rows = few[few[column] > 0]
    return Estimate.slope(np.log(rows.B), np.log(rows[column]))


n_few = chapter.size(smoke=2, recorded=12, paper=60)
few = chapter.sweep(with_few_tasks, B=[1, 2, 4, 8], repeat=range(n_few))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
labels = {"T": "measured", "sharper": "sharper bound", "three_steps": "the paper's three steps"}
bounds = averaged(few, ["B"], *labels)
figure, panel = plots.panels(height=3)
panel.set(yscale="log", xlabel="training tasks B", ylabel="trace ratio T")
for (column, label), color in zip(labels.items(), plots.COLORS, strict=False):
    plots.curves(panel, bounds, "B", column, label=label, color=color)
plots.log_x(panel, bounds.B)
panel.yaxis.set_major_formatter("{x:g}")
panel.legend(loc="lower right")
chapter.figure(
    figure,
    "bounds",
    caption=f"The sharper bound stays close to the measured trace ratio, at $d = {wide}$. Both bounds "
    r"use each training set's own $\gamma$ and $h$, so no constant is fitted. Bands are 95% intervals.",
    alt="The measured trace ratio and two lower bounds, against the number of tasks.",
    data=bounds,
)

chapter.say(
    f"The trace ratio grows like $B$ to the power {power_of_B('T').value:.2f}. On average, the sharper "
    f"bound reaches {np.mean(few.sharper / few['T']):.0%} of the measured value, and the paper's "
    f"bound {np.mean(few.three_steps / few['T']):.0%}. The paper's bound grows with the power "
    rf"{power_of_B('three_steps').value:.2f}, not 1, partly because $\gamma$ falls as tasks are added."
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
every_set = pd.concat([solved, few])


def sharper_claim(growing, bound):
    return {
        "The trace ratio grows like √B": agrees(power_of_B(growing), 0.5, 0.1, "the power of $B$"),
        "The sharper bound is never too high": at_most(
            bound / every_set["T"], 1, "the bound divided by the trace ratio"
        ),
    }


chapter.claim(
    "sharper-bound",
    "This book",
    r"The bound on the trace ratio improves to $(d/\xi)^{1/2}$, which with few tasks is $\sqrt B$.",
    check=sharper_claim("T", every_set.sharper),
    evidence=f"We fitted the power to {len(few)} training sets, and checked the bound on "
    f"{len(every_set)}.",
    control=(
        "the paper's bound in place of $T$ in the first row, and twice the sharper bound in the second",
        sharper_claim("three_steps", 2 * every_set.sharper),
    ),
)

# %% [markdown]
# ## Why the proof needs isotropic training
#
# The paper's Assumption 2 asks for training tasks that are nearly
# [isotropic](../glossary.md#term-isotropy): their stable rank $r$ must be of order $K$. The proof
# needs this for $\gamma$. By part 4c of Theorem 21, the identity's margins have the mean
# $m = r\sigma_1^2/K$, and stray from it by up to about $CL\sigma_1^2/\sqrt K$. If $r$ is below about
# $CL\sqrt K$, some margins may be negative, and steps 2 and 3 say nothing.
#
# **Does $W_{MM}$ itself suffer, or only the proof?** We lower $r$ on a
# [spiked spectrum](../glossary.md#term-spiked-spectrum), and keep the signal fixed. That also makes
# $\sigma_1$ larger. To rule out $\sigma_1$ as the cause, the control keeps our largest $\sigma_1$, at
# full stable rank.

# %%
low_rank_dim = 2 * n_classes
energy = np.sum(training_spectrum(n_classes, top=strength * low_rank_dim) ** 2)


def at_rank(r, repeat, seed):
    spectrum = icl.spiked_spectrum(n_classes, r, energy)
    return anatomy(spectrum, low_rank_dim, 2 * low_rank_dim, seed)


def equally_strong(repeat, seed):
    spectrum = np.full(n_classes, energy**0.5)
    return anatomy(spectrum, low_rank_dim, 2 * low_rank_dim, seed)


ranks = np.geomspace(1, n_classes, 5)
by_rank = chapter.sweep(at_rank, r=ranks, repeat=range(n_sets))
strong = chapter.sweep(equally_strong, repeat=range(n_sets))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
turned = averaged(by_rank, ["r"], "alignment")
figure, panel = plots.panels(height=2.8)
plots.curves(panel, turned, "r", "alignment")
plots.log_x(panel, turned.r.round(1))
panel.set(xlabel="stable rank r of the training spectrum", ylabel="alignment T/√d")
chapter.figure(
    figure,
    "low-rank-training",
    caption="Trained at a stable rank of 1, the max-margin solution is far from the identity. Here "
    f"$d = {low_rank_dim}$ and $B = {2 * low_rank_dim}$, and the band is a 95% interval.",
    alt="The alignment of the max-margin solution against the stable rank.",
    data=turned,
)

middle = turned.iloc[len(turned) // 2]
chapter.say(
    f"The alignment is {turned.alignment.iloc[-1]:.2f} at the highest stable rank, and "
    f"{turned.alignment.iloc[0]:.2f} at the lowest. So the solution suffers too. The control "
    rf"reaches {strong.alignment.mean():.2f}, so a large $\sigma_1$ is not the cause. At a stable rank "
    f"of {middle.r:.2g} out of {n_classes}, the alignment is already {middle.alignment:.2f}. So "
    "Assumption 2 may ask for much more isotropy than is needed."
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
by_stable_rank = Estimate.read(turned, "alignment")


def loses_alignment(changed):
    return at_least(by_stable_rank[-1] - changed, 0.25, "the drop in alignment")


chapter.claim(
    "assumption-2-needed",
    "Assumption 2",
    "Some isotropy is needed: trained at the lowest stable rank, the max-margin solution turns away "
    "from the identity.",
    check=loses_alignment(by_stable_rank[0]),
    evidence=f"We drew {n_sets} training sets at each stable rank, and could solve {len(by_rank)} "
    f"of the {n_sets * len(ranks)}.",
    control=(
        r"an equally large $\sigma_1$ at full stable rank",
        loses_alignment(Estimate.mean(strong.alignment)),
    ),
)

# %% [markdown]
# ## Try it
#
# **Exercise 1.** Every feature of one task ends in the same $x^\top$. Use that to show that
# $T \le \sqrt B$. How many tasks does it take to reach the identity?

# %% tags=["solution"] jupyter={"source_hidden": true}
small_spectrum = training_spectrum(6, top=strength * 24)
five_tasks = draw(small_spectrum, count, d=24, B=5, seed=chapter.seed("five tasks"))
W = icl.max_margin(five_tasks).weight
chapter.solution(
    "Sum over the rivals first, and $W_{MM}$ is a sum of $B$ matrices of rank one. So it has at most "
    "$B$ singular values that are not 0. A trace is at most the sum of the singular values, and by "
    r"Cauchy–Schwarz that sum is at most $\sqrt B\,\|W\|_F$. So the sharper bound has the best "
    "possible power of $B$, and it takes at least $d$ tasks to reach the identity. With 5 tasks in 24 "
    f"dimensions we find rank {np.linalg.matrix_rank(W, rtol=1e-6)} and "
    rf"$T = {np.trace(W) / np.linalg.norm(W):.2f}$, against $\sqrt 5 = {5**0.5:.2f}$."
)

# %% [markdown]
# **Exercise 2.** The paper's Assumption 4 asks for many classes. Take only 4, with $d = 8$ and
# $B = 128$. What happens to the two bounds, and what happens to the trace ratio?


# %% tags=["solution"] jupyter={"source_hidden": true}
def four_classes(repeat, seed):
    spectrum = icl.spiked_spectrum(4, stable_rank=2.4, energy=2.4 * 4 * 8)
    return anatomy(spectrum, d=8, B=128, seed=seed)


small = chapter.sweep(four_classes, repeat=range(2 * n_sets))
chapter.solution(
    f"Of the {len(small)} training sets that we could solve, {np.sum(small.sharper == 0)} have a task "
    "that the identity gets wrong. One such task is enough to make both bounds useless. Yet the trace "
    f"ratio averages {Estimate.mean(small['T']):.2f}, where the most possible is {8**0.5:.2f}. So the "
    "solution can resemble the identity even where the proof says nothing."
)
