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
# [Gradient descent](implicit_bias.ipynb) leads to the max-margin matrix $W_{MM}$, which is fitted to
# $B$ particular tasks. **Why should it work on a new one?** It resembles the identity $I$, which simply
# compares the query with each class, whatever the task. Appendix G measures the resemblance of a
# $d \times d$ matrix $W$ by one number, the *trace ratio*
#
# $$T = \frac{\operatorname{Tr} W}{\|W\|_F}.$$
#
# A new task is [rotated at random](haar_concentration.ipynb), so only the trace of $W$ adds to its mean
# margin, while all of $W$ adds to the noise. The trace ratio is thus a ratio of signal to noise. It is
# at most $\sqrt d$, and the *alignment* $T/\sqrt d$ is the cosine of the angle between $W$ and $I$.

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
import numpy as np
import pandas as pd
import torch

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_least, at_most, rises

chapter = Chapter(globals(), n_sets={"smoke": 2, "recorded": 4, "paper": 20})
if n_sets < 1 or min(tasks_per_dim, default=0) <= 0 or not 0 < delta < 1 / 6:
    raise icl.InputError(
        "n_sets and every entry of tasks_per_dim must be positive, and delta between 0 and 1/6, "
        f"not {n_sets}, {tasks_per_dim} and {delta}."
    )


def averaged(table, by, *names):
    """For each group, the mean of these columns over training sets, with its interval."""
    return pd.DataFrame(
        dict(zip(by, key, strict=True))
        | {k: v for name in names for k, v in Estimate.mean(rows[name]).columns(name).items()}
        for key, rows in table.groupby(by)
    )


# %% [markdown]
# ## Everything is an inner product
#
# A training task has $K$ classes with $S$ examples each. Write $x$ for its query, and $v$ for the
# average example of the query's class minus that of a rival. (The paper divides $v$ by $K$, which
# only rescales $W_{MM}$.) Then $W_{MM}$ is the smallest matrix whose margins $v^\top W x$ are all at
# least 1. It is a sum of one *feature* $v x^\top$ for each task and rival, with weights $\alpha \ge 0$:
#
# $$W_{MM} = \sum \alpha\, v\, x^\top.$$
#
# A feature's trace is $\langle v, x \rangle$, and two features have the inner product
# $\langle v, v' \rangle \langle x, x' \rangle$. So a few kinds of inner product decide the trace ratio.
# Let $m$ be a training centre's mean squared length, $\sigma_1$ the training spectrum's largest
# singular value, and $L = \log(B^2K^2/\delta)$ for a small probability $\delta$.
#
# > **Theorem 21.** For some constant $C$, with probability at least $1 - 6\delta$, every quantity below
# > lies within *offset* $+\; C L \times$ *rate* of its *target*.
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
# Our copy of the paper lacks the 2 in the offset of part 3. That slip changes nothing later, and we
# test the mended form.
#
# Each vector is a signal plus noise, so an inner product has three kinds of term, which are the three
# terms of its rate. Signal meets signal in $d$ random dimensions across tasks, but in only $K$ within
# a task. Signal with noise is of size $\sigma_1$, and noise with noise is of size $\sqrt d$. A noise
# vector that meets *itself* also adds its squared length, which is the offset. The factor $L$ pays for
# asking this of all pairs at once. Concentration holds separately for rotations and for reflections,
# so the proof also needs their means to agree.
#
# > **Remark 22.** Whatever the determinants of two tasks' orthogonal matrices, the inner product of
# > their differences of centres has mean 0.
#
# The theorem does not give $C$, so no single size can refute it. We find the $C$ that each training set
# needs, measured from the exact mean, which is the target plus the offset. That number may rise a
# little as one term of its rate takes over. If the rate were too small, it would grow like a power of
# the size.


# %%
def spectrum_for(K, top):
    """A spiked spectrum whose largest squared singular value is `top`."""
    rank = max(1, isotropy * K)
    return icl.spiked_spectrum(K, rank, energy=rank * top)


def draw(spectrum, S, d, B, seed):
    """B tasks, with their v as [task, rival, d] and their x as [task, d]."""
    K = len(spectrum)
    tasks = icl.sample_tasks(spectrum, [S] * K, d, B, seed=seed, device=chapter.device)
    means = K * tasks.signal_vectors()
    return tasks, means[:, :1] - means[:, 1:], tasks.query  # the query's class is 0


def deviations(v, x, m, S):
    other_task = ~torch.eye(len(v), dtype=bool, device=v.device)
    other_rival = ~torch.eye(v.shape[1], dtype=bool, device=v.device)
    d = x.shape[1]
    return {
        "1": torch.einsum("ski,tli->stkl", v, v)[other_task],
        "2": (v @ v.mT)[:, other_rival] - (m + d / S),
        "3": (v * v).sum(dim=2) - 2 * (m + d / S),
        "4a": (x @ x.T)[other_task],
        "4b": (x * x).sum(dim=1) - (m + d),
        "4c": (v * x[:, None]).sum(dim=2) - m,
    }


def rates(top, S, d, across, within):
    def R(n, S1, S2):  # S1 and S2 examples are averaged in the two vectors
        return top / n**0.5 + (top / min(S1, S2)) ** 0.5 + (d / (S1 * S2)) ** 0.5

    of_v = {"1": R(across, S, S), "2": R(within, S, S), "3": R(within, S, S)}
    return of_v | {"4a": R(across, 1, 1), "4b": R(within, 1, 1), "4c": R(within, S, 1)}


# %%
# A sweep tests only the term that dominates a rate, so there are three.
SWEEPS = {  # K, σ₁², S and d at each of five sizes
    "more classes": [(K, strength * 2 * K, count, 2 * K) for K in (4, 8, 16, 48, 128)],
    "weak signal": [(4, 4.0, 1, d) for d in (16, 64, 256, 2048, 16_384)],
    "strong signal": [(4, d**2, 1, d) for d in (16, 64, 256, 2048, 16_384)],
}


def needed_constants(sweep, step, repeat, seed):
    K, top, S, d = SWEEPS[sweep][step]
    spectrum, L = spectrum_for(K, top), np.log((6 * K) ** 2 / delta)
    _, v, x = draw(spectrum, S, d, B=6, seed=seed)
    right = rates(top, S, d, across=d, within=K)
    wrong = rates(top, S, d, across=d**2, within=d)
    found = deviations(v, x, np.mean(spectrum**2), S)
    worst = {part: float(gaps.abs().max()) / L for part, gaps in found.items()}
    return [
        {"d": d, "part": part, "C": gap / right[part], "wrong_C": gap / wrong[part]}
        for part, gap in worst.items()
    ]


repeats = range(chapter.size(smoke=2, recorded=16, paper=1000))
needed = chapter.sweep(needed_constants, sweep=SWEEPS, step=range(5), repeat=repeats)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
constants = averaged(needed, ["sweep", "d", "part"], "C")
figure, axes = plots.panels(3, columns=3, height=3, sharey=True)
for panel, (sweep, rows) in zip(axes, constants.groupby("sweep"), strict=True):
    panel.set(title=sweep, xlabel="dimension d", ylabel="constant C needed")
    plots.curves(panel, rows, "d", "C", by="part")
    plots.log_x(panel, rows.d.unique()[::2])
axes[0].set_ylim(0, 1.4 * constants.C.max())
axes[0].legend(title="part", ncols=3, loc="upper center", columnspacing=0.8, handlelength=1.2)
chapter.figure(
    figure,
    "rates",
    caption="The constant that each part needs, with 95% bands. The first sweep has $d = 2K$. The "
    r"others have four classes, with $\sigma_1 = d$ or $\sigma_1 = 2$.",
    alt="Three panels of constants against the dimension, with a curve for each part.",
    data=constants,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def one_constant(column):
    C = needed[column].to_numpy().reshape(len(SWEEPS), 5, len(repeats), -1)
    smaller = C[:, :3].mean(axis=2, keepdims=True).max(axis=1, keepdims=True)
    growth = Estimate.mean(C[:, 3:] / smaller, axis=2)
    return at_most(growth, 3, "the constant's growth from smaller to larger sizes")


chapter.claim(
    "theorem-21",
    "Theorem 21",
    "Inner products within and across training tasks stay near their means, at the stated rates.",
    check=one_constant("C"),
    evidence=f"We drew {len(repeats)} sets of six tasks at each size.",
    control=(r"$R(d^2)$ across tasks and $R(d)$ within them", one_constant("wrong_C")),
)

# %% [markdown]
# ## From inner products to the trace ratio
#
# > **Appendix G.2.** Under Assumptions 2 to 4, the trace ratio of $W_{MM}$ is at least a constant
# > times $\sqrt d / \xi$, where $\xi$ is of order $\max(d/B,\, L^2)$.
#
# So $\xi$ is the price of learning $W$ from finitely many tasks: the alignment is at least of order
# $1/\xi$. The proof needs two numbers. One is $\gamma$, the smallest $\langle v, x \rangle$, which is
# the identity's worst margin. For the other, average the sizes of one feature's inner products with all
# the features, and let $h$ be the largest such average. Write $A = \sum \alpha$ for the total weight.
#
# 1. **The total weight is large: $A \ge 1/h$.** The mean margin is at least 1, and a unit of weight on
#    any feature adds at most $h$ to it.
# 2. **So the trace is large: $\operatorname{Tr} W_{MM} \ge \gamma A$.** Every feature has a trace of
#    at least $\gamma$.
# 3. **The norm is small: $\|W_{MM}\|_F \le \sqrt d/\gamma$.** The matrix $I/\gamma$ meets every
#    constraint, and $W_{MM}$ is the smallest that does.
#
# Together they give $T \ge \gamma^2/(h\sqrt d)$. By Theorem 21, $\gamma$ is of order $\sigma_1^2$. Two
# features of one task have an inner product of order $\sigma_1^4$, and across tasks at most
# $L^2/d$ times that. So $h$ is at most of order $\sigma_1^4\,(1/B + L^2/d)$, which is
# $\sigma_1^4\,\xi/d$.
#
# At our sizes $L^2$ is so large that a test that kept it could hardly fail. We put 1 in its place,
# fit the constant at the smallest dimension, and test the larger ones.


# %%
def anatomy(spectrum, d, B, seed):
    """Draw a training set and solve it. One that is not separable gives no row."""
    tasks, v, x = draw(spectrum, count, d, B, seed)
    try:
        W = icl.max_margin(tasks, tolerance=1e-4).weight
    except icl.NotSeparableError:
        return []
    gamma = max(0, float((v * x[:, None]).sum(dim=2).min()))
    flat, overlaps = v.flatten(0, 1), (x @ x.T).abs().repeat_interleave(v.shape[1], 1)
    sums = [(v[task] @ flat.T).abs() @ overlaps[task] for task in range(B)]
    h, T = float(torch.cat(sums).max()) / len(flat), np.trace(W) / np.linalg.norm(W)
    bounds = {"three_steps": gamma**2 / (h * d**0.5), "sharper": gamma / h**0.5}
    return {"B": B, "T": T, "alignment": T / d**0.5} | bounds


def trained(d, share, repeat, seed):
    B = max(1, round(share * d))
    return anatomy(spectrum_for(n_classes, strength * d), d, B, seed)


doublings = range(chapter.size(smoke=2, recorded=3, paper=5))
sizes = sorted(set(dims or [n_classes * 2**i for i in doublings]))
solved = chapter.sweep(trained, d=sizes, share=tasks_per_dim, repeat=range(n_sets))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
alignments = averaged(solved, ["d", "share"], "alignment")
left_out = n_sets * len(sizes) * len(tasks_per_dim) - len(solved)
figure, panel = plots.panels(height=3)
plots.curves(panel, alignments, "share", "alignment", by="d", label="d = {}")
plots.log_x(panel, tasks_per_dim)
panel.set(xlabel="tasks per dimension, B/d", ylabel="alignment T/√d", ylim=(0, 1))
panel.legend()
chapter.figure(
    figure,
    "alignment",
    caption=f"Alignment depends mainly on the tasks per dimension. Points are means of {n_sets} "
    f"training sets with {n_classes} classes, with 95% bands."
    + (f" We left out {left_out} sets that were not separable." if left_out else ""),
    alt="The alignment against the tasks per dimension, with a curve for each dimension.",
    data=alignments,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def grows_like(power):
    multiples = solved["T"] * np.maximum(solved.d / solved.B, 1) / solved.d**power
    ratios = multiples[solved.d > sizes[0]] / multiples[solved.d == sizes[0]].min()
    return at_least(ratios, 0.75, "the trace ratio over the fitted bound")


chapter.claim(
    "trace-ratio",
    "Appendix G.2",
    r"The max-margin solution's trace ratio is at least of order $\sqrt d/\xi$.",
    check=grows_like(0.5),
    evidence=f"We solved {len(solved)} training sets, and did not vary $K$.",
    control=(r"a bound of $d/\xi$", grows_like(1)),
)

# %% [markdown]
# ## The bound can be sharpened
#
# Step 3 is wasteful when tasks are few, because $W_{MM}$ is then far smaller than $I/\gamma$. But its
# norm is known exactly. Only features with a margin of 1 carry weight, so
# $\|W_{MM}\|_F^2 = \sum \alpha\, v^\top W_{MM}\, x = A$. With this in place of step 3,
#
# $$T \ge \gamma \sqrt A \ge \frac{\gamma}{\sqrt h},$$
#
# which is at least of order $\sqrt{d/\xi}$. When $\xi$ is $d/B$, the new bound reads $\sqrt B$, where
# the paper's reads $B/\sqrt d$. We measure that power of $B$.

# %%
wide = max(sizes[-1], 128)


def with_few_tasks(B, repeat, seed):
    return anatomy(spectrum_for(n_classes, strength * wide), wide, B, seed)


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
    caption=rf"The trace ratio at $d = {wide}$, with 95% bands. Both bounds use each set's own "
    r"$\gamma$ and $h$, so no constant is chosen.",
    alt="The measured trace ratio and two lower bounds, against the number of tasks.",
    data=bounds,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def square_root(column):
    rows = few[few[column] > 0]
    power = Estimate.slope(np.log(rows.B), np.log(rows[column]))
    return agrees(power, 0.5, 0.1, "the power of $B$")


shares = pd.concat([solved, few]).eval("sharper / T")
chapter.claim(
    "sharper-bound",
    "This book",
    r"The trace ratio's bound improves to $\sqrt{d/\xi}$: with few tasks it grows like $\sqrt B$.",
    check=square_root("T") & at_most(shares, 1, "the sharper bound over the trace ratio"),
    evidence=f"We fitted {len(few)} training sets, and checked the bound on {len(shares)}.",
    control=("the paper's bound in the trace ratio's place", square_root("three_steps")),
)

# %% [markdown]
# ## Why the proof needs isotropic training
#
# [Assumption 2](setting.ipynb) asks for a training spectrum whose stable rank $r$ is of order $K$. It
# enters through $\gamma$. By part 4c, the identity's margins are $\sigma_1^2/K$ times about
# $r \pm C L \sqrt K$. If $r$ is too low, some of them are negative, and steps 2 and 3 say nothing. To
# see whether $W_{MM}$ suffers as well as the proof, we lower $r$ at a fixed energy.


# %%
def at_rank(r, repeat, seed):
    d = 2 * n_classes
    energy = np.sum(spectrum_for(n_classes, strength * d) ** 2)
    return anatomy(icl.spiked_spectrum(n_classes, r, energy), d, 2 * d, seed)


by_rank = chapter.sweep(at_rank, r=np.geomspace(1, n_classes, 5), repeat=range(n_sets))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
turned = averaged(by_rank, ["r"], "alignment")
figure, panel = plots.panels(height=2.8)
plots.curves(panel, turned, "r", "alignment")
plots.log_x(panel, turned.r.round(1))
panel.set(xlabel="stable rank r of the training spectrum", ylabel="alignment T/√d")
chapter.figure(
    figure,
    "low-rank-training",
    caption=f"Spiked spectra with $d = {2 * n_classes}$ and $B = {4 * n_classes}$, with a 95% band. "
    "Much less than Assumption 2 may be enough.",
    alt="The alignment of the max-margin solution against the stable rank.",
    data=turned,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.claim(
    "assumption-2-needed",
    "Assumption 2",
    "Some isotropy is needed: at low stable rank, the max-margin solution turns from the identity.",
    check=rises(Estimate.read(turned, "alignment"), "the alignment"),
    evidence=f"Of {5 * n_sets} training sets, {len(by_rank)} were separable.",
)

# %% [markdown]
# ## Try it
#
# **Exercise 1.** Every feature of one task ends in the same $x^\top$. Use that to show that
# $T \le \sqrt B$. How many tasks does it take to reach the identity?

# %% tags=["solution"] jupyter={"source_hidden": true}
five, _, _ = draw(spectrum_for(6, strength * 24), count, 24, 5, chapter.seed("five tasks"))
W = icl.max_margin(five).weight
chapter.solution(
    "Sum over rivals first, and $W_{MM}$ is a sum of $B$ matrices of rank one. A trace is at most the "
    "sum of the singular values, and by Cauchy–Schwarz a sum of $B$ of them is at most "
    r"$\sqrt B\,\|W\|_F$. So the sharper bound has the best possible power of $B$, and it takes at "
    "least $d$ tasks to reach the identity. With 5 tasks in 24 dimensions we find rank "
    f"{np.linalg.matrix_rank(W, rtol=1e-6)} and $T = {np.trace(W) / np.linalg.norm(W):.2f}$, "
    rf"against $\sqrt 5 = {5**0.5:.2f}$."
)

# %% [markdown]
# **Exercise 2.** Take only 4 classes, with $d = 8$ and $B = 128$, against Assumption 4. What happens
# to the bounds, and what to the trace ratio?


# %% tags=["solution"] jupyter={"source_hidden": true}
def four_classes(repeat, seed):
    return anatomy(icl.spiked_spectrum(4, 2.4, energy=2.4 * 4 * 8), 8, 128, seed)


small = chapter.sweep(four_classes, repeat=range(2 * n_sets))
chapter.solution(
    f"Of {len(small)} separable sets, {np.sum(small.sharper == 0)} have a task that $I$ gets wrong. "
    "One such task is enough to make both bounds useless. Yet the trace ratio is "
    f"{Estimate.mean(small['T']):.2f}, where the most possible is {8**0.5:.2f}. A proof by the worst "
    "margin gives out before its conclusion does."
)
