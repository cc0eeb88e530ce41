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
# $B$ particular tasks. **Why should it work on a new one?** Because it resembles the identity, and
# $W = I$ just compares the query with each class, whatever the task. Appendix G measures the
# resemblance by one number, the *trace ratio*
#
# $$\frac{\operatorname{Tr} W}{\|W\|_F} = \sqrt d \, \cos \angle(W, I).$$
#
# A new task is rotated at random, so only the trace of $W$ adds to its mean margin, while all of
# $W$ adds to the noise. The ratio is $\sqrt d$ at best. This chapter follows the paper's lower bound on
# it, and then asks how much the bound gives away.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
n_classes: int = 16  # K of the max-margin problems, at least 2
dims: list[int] = None  # their dimensions, each at least K; by default K times 1, 2, 4, ...
tasks_per_dim: list[float] = [0.0625, 0.125, 0.25, 0.5, 1, 2, 4, 8]  # values of B/d
count: int = 10  # examples in each class, S
isotropy: float = 0.6  # stable rank of the training spectrum, as a share of K
strength: float = 4.0  # largest squared singular value, as a multiple of d
delta: float = 0.1  # the chance of an unlucky training set, below 1/6
n_sets: int = None  # training sets behind each max-margin point; by default set by the profile

# %% tags=["hide-input"]
import numpy as np
import pandas as pd
import torch
from matplotlib.ticker import LogLocator

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_least, at_most
from isotropy_icl.tasks.haar import haar_frames

chapter = Chapter(globals(), n_sets={"smoke": 3, "recorded": 5, "paper": 20})
dims = sorted(
    set(dims or [n_classes * 2**i for i in range(chapter.size(smoke=2, recorded=3, paper=5))])
)
if n_sets < 1 or min(tasks_per_dim, default=0) <= 0 or not 0 < delta < 1 / 6:
    raise icl.InputError(
        "n_sets and every entry of tasks_per_dim must be positive, and delta between 0 and 1/6, "
        f"not {n_sets}, {tasks_per_dim} and {delta}."
    )
rng = np.random.default_rng(seed)


def spectrum_for(K, top):
    """A spiked spectrum whose largest squared singular value is `top`."""
    rank = max(1, isotropy * K)
    return icl.spiked_spectrum(K, rank, energy=rank * top)


def draw(spectrum, S, d, B):
    """Balanced training tasks whose query is of class 0."""
    counts, fresh_seed = [S] * len(spectrum), int(rng.integers(2**31))
    return icl.sample_tasks(spectrum, counts, d, B, seed=fresh_seed, device=chapter.device)


# %% [markdown]
# ## Everything is an inner product
#
# Write $x_\tau$ for the query of task $\tau$, and $v_{\tau k} = \hat\mu_{\tau k^*} - \hat\mu_{\tau k}$
# for the difference between the right class's signal vector and a rival's. The max-margin problem
# asks that $v_{\tau k}^\top W x_\tau \ge 1$, and its solution is a sum of one *feature* for each
# constraint:
#
# $$W_{MM} = \sum_{\tau, k} \alpha_{\tau k}\, v_{\tau k}\, x_\tau^\top, \qquad \alpha_{\tau k} \ge 0.$$
#
# A feature's trace is $\langle v, x \rangle$. The inner product of two features is
# $\langle v, v' \rangle \langle x, x' \rangle$. So these few kinds of number decide both the trace and
# the norm of $W_{MM}$. Here are all the features' inner products, the *Gram matrix*, for five tasks.


# %%
def vectors(tasks):  # v as [task, rival, d] and x as [task, d]
    signals = tasks.signal_vectors(torch.float64)
    return signals[:, :1] - signals[:, 1:], tasks.query.double()


v, x = vectors(draw(spectrum_for(6, top=strength * 24), S=count, d=24, B=5))
gram = torch.einsum("ski,tli,sj,tj->sktl", v, v, x, x).reshape(25, 25)

# %% tags=["hide-input"]
shown = (gram / gram.diagonal().mean()).cpu().numpy()
figure, panel = plots.panels(height=3.4)
image = panel.imshow(shown, cmap=plots.DIVERGING, vmin=-shown.max(), vmax=shown.max())
panel.set_xticks(range(2, 25, 5), range(1, 6))
panel.set_yticks(range(2, 25, 5), range(1, 6))
panel.set(xlabel="task", ylabel="task")
panel.grid(False)
figure.colorbar(image, cax=panel.inset_axes([1.05, 0, 0.05, 1]), label="÷ mean of the diagonal")
chapter.figure(
    figure,
    "gram",
    caption="Five tasks with $K = 6$ and $d = 24$, and so five rivals each. There are three levels: a "
    "feature with itself; about half of that for two rivals in one task, which share the right "
    "class; and nearly 0 between tasks.",
    alt="A heat map with five blocks along its diagonal, and almost nothing outside them.",
    data=pd.DataFrame(shown).add_prefix("feature_"),
)

# %% [markdown]
# ## Theorem 21: the picture is typical
#
# The theorem says that nearly every training set looks like this. Let $m = \|\Sigma\|_F^2 / K$ be a centre's
# mean squared length, $S$ the examples in a class, and $L = \log(B^2K^2/\delta)$.
#
# > **Theorem 21.** With probability at least $1 - 6\delta$, every inner product below lies within
# > *offset* $+\; C L \times$ *rate* of its *centre*. A prime marks another task.
# >
# > | part | quantity | centre | offset | rate |
# > |---|---|---|---|---|
# > | 1 | $\langle v, v' \rangle$ | $0$ | | $R(d)/K^2$ |
# > | 2 | $\langle v_k, v_l \rangle$ | $m/K^2$ | $d/(SK^2)$ | $R(K)/K^2$ |
# > | 3 | $\lVert v \rVert^2$ | $2m/K^2$ | $d/(SK^2)$ | $R(K)/K^2$ |
# > | 4a | $\langle x, x' \rangle$ | $0$ | | $\sigma_1^2/\sqrt d + \sigma_1 + \sqrt d$ |
# > | 4b | $\lVert x \rVert^2$ | $m$ | $d$ | $\sigma_1^2/\sqrt K + \sigma_1 + \sqrt d$ |
# > | 4c | $\langle v, x \rangle$ | $m/K$ | | $(\sigma_1^2/\sqrt K + \sigma_1 + \sqrt{d/S})/K$ |
# >
# > Here $R(n) = \sigma_1^2/\sqrt n + \sigma_1/\sqrt S + \sqrt d / S$.
#
# (We have put in the prompt length $N = SK$, and lettered the three lines of part 4.)
#
# All six rows have one proof. Each vector is signal plus noise: $x = \mu_{k^*} + z$, and
# $K\hat\mu_k = \mu_k + z_k/\sqrt S$. Multiplying out gives three kinds of term, which are the three
# terms of each rate.
#
# - **Signal with signal.** Centres of different tasks point in independent directions of
#   $\mathbb R^d$, which gives $\sigma_1^2/\sqrt d$. Within a task only the rotation $U$ of
#   $\mathbb R^K$ matters, which gives the larger $\sigma_1^2/\sqrt K$.
# - **Signal with noise** is Gaussian, of size $\sigma_1$.
# - **Noise with noise** is of size $\sqrt d$. But a noise vector that meets *itself* also adds its
#   squared length, about $d$. That is the offset.
#
# The factor $L$ pays for asking this of all $B^2K^2$ pairs at once.
#
# Counting the noise vectors that meet themselves gives the exact means. In part 2 there is one,
# $z_{k^*}$. In part 3 there are two, $z_{k^*}$ and $z_k$, where the printed offset allows for one.


# %%
def exact_means(spectrum, S, d):
    K, m = len(spectrum), np.mean(spectrum**2)
    q = (m + d / S) / K**2
    return {"1": 0, "2": q, "3": 2 * q, "4a": 0, "4b": m + d, "4c": m / K}


# %% tags=["hide-input"]
names = {
    "1": "⟨v, v′⟩, two tasks",
    "2": "⟨vₖ, vₗ⟩, two rivals",
    "3": "‖v‖²",
    "4a": "⟨x, x′⟩, two tasks",
    "4b": "‖x‖²",
    "4c": "⟨v, x⟩",
}
n_samples = chapter.size(smoke=20_000, recorded=40_000, paper=1_000_000)
paper_spectrum, batches = icl.training_spectrum(10), []
for _ in range(n_samples // 5000):
    v, x = vectors(draw(paper_spectrum, 10, 20, 5000))
    first, second = v[:, 0], v[:, 1]
    pairs = [(first[::2], first[1::2]), (first, second), (first, first)]
    pairs += [(x[::2], x[1::2]), (x, x), (first, x)]
    batches.append([(a * b).sum(dim=1).cpu().numpy() for a, b in pairs])
samples = dict(zip(names, map(np.concatenate, zip(*batches, strict=True)), strict=True))
centres = exact_means(paper_spectrum, 10, 20)
measured = {part: Estimate.mean(values) for part, values in samples.items()}

figure, axes = plots.panels(6, columns=3, height=2.0)
frames = []
for panel, (part, values) in zip(axes, samples.items(), strict=True):
    span = np.quantile(values, [0.0005, 0.9995])
    density, edges = np.histogram(values, 50, span, density=True)
    panel.stairs(density, edges, fill=True, alpha=0.7)
    panel.axvline(centres[part], color=plots.COLORS[1])
    panel.set(title=f"part {part}", xlabel=names[part], ylabel="density", yticks=[])
    frames.append(pd.DataFrame({"part": part, "bin_start": edges[:-1], "density": density}))
chapter.figure(
    figure,
    "centres",
    caption=f"The six quantities in {n_samples:,} of the paper's own training tasks ($K = 10$, "
    "$d = 20$, $S = 10$), with a line at each exact mean. With so few classes the spread is wide: "
    f"part 4c, the margin of $W = I$ over one rival, is negative in {np.sum(samples['4c'] < 0)} of them.",
    alt="Six histograms, each with a vertical line through its middle.",
    data=pd.concat(frames),
)

# %% [markdown]
# ### The rates
#
# The constant $C$ is not given, so no single size can refute the theorem. What it promises is that
# *one* $C$ serves at every size. So we draw a training set, find its worst inner product of each kind,
# and compute the $C$ that it needs. If a rate were too small, that number would keep growing.


# %% tags=["hide-input"]
def rates(spectrum, S, d):
    K, top = len(spectrum), spectrum.max()

    def R(n, S1, S2):  # S1 and S2 examples are averaged in the two vectors
        return top**2 / n**0.5 + top / min(S1, S2) ** 0.5 + (d / (S1 * S2)) ** 0.5

    of_signals = {"1": R(d, S, S), "2": R(K, S, S), "3": R(K, S, S)}
    of_queries = {"4a": R(d, 1, 1), "4b": R(K, 1, 1), "4c": R(K, S, 1) / K}
    return {part: rate / K**2 for part, rate in of_signals.items()} | of_queries


def inner_products(v, x):
    other_task = ~torch.eye(len(v), dtype=bool, device=v.device)
    other_rival = ~torch.eye(v.shape[1], dtype=bool, device=v.device)
    return {
        "1": torch.einsum("ski,tli->stkl", v, v)[other_task],
        "2": (v @ v.mT)[:, other_rival],
        "3": (v * v).sum(dim=2),
        "4a": (x @ x.T)[other_task],
        "4b": (x * x).sum(dim=1),
        "4c": (v * x[:, None]).sum(dim=2),
    }


def needed_constants(K, top, S, d, B=6):
    """The smallest C for each part about its exact mean, then for part 3 as printed."""
    spectrum = spectrum_for(K, top)
    products = inner_products(*vectors(draw(spectrum, S, d, B)))
    means, rate = exact_means(spectrum, S, d), rates(spectrum, S, d)
    needed = [float((products[p] - means[p]).abs().max()) / rate[p] for p in names]
    printed = (products["3"] - 2 * np.mean(spectrum**2) / K**2).abs().max() - d / (S * K**2)
    return np.array([*needed, max(float(printed), 0) / rate["3"]]) / np.log((B * K) ** 2 / delta)


n_repeats = chapter.size(smoke=10, recorded=24, paper=1000)
sweeps = {
    "classes K": {K: (K, strength * 2 * K, count, 2 * K) for K in (4, 8, 16, 48, 128)},
    "dimension d": {d: (4, 4.0, 1, d) for d in (16, 64, 256, 2048, 16_384)},
}
needed = np.array(
    [
        [[needed_constants(*setting) for setting in sweep.values()] for sweep in sweeps.values()]
        for _ in range(n_repeats)
    ]
)
constants = Estimate.mean(needed)  # [sweep, size, part]
small, large = np.s_[:3], np.s_[3:]

figure, axes = plots.panels(2, height=3.3, sharey=True)
series, frames = [*names, "3 as printed"], []
for index, (panel, (label, sweep)) in enumerate(zip(axes, sweeps.items(), strict=True)):
    panel.set(yscale="log", xlabel=label, ylabel="constant C needed")
    for column, part in enumerate(series):
        style = {"color": "black", "linestyle": "--"} if part not in names else {}
        estimate = constants[index, :, column]
        plots.curve(panel, list(sweep), estimate, part, **style)
        columns = {"size": list(sweep), "constant": estimate.value, "stderr": estimate.stderr}
        frames.append(pd.DataFrame({"sweep": label, "part": part, **columns}))
    plots.log_x(panel, list(sweep))
axes[0].set_title("signal dominates")
axes[1].set_title("noise dominates")
axes[0].legend(title="part", ncols=3, loc="upper left", columnspacing=1)
chapter.figure(
    figure,
    "rates",
    caption="Measured about the exact means, the constants change little over the whole range of $d$. "
    r"That of part 3 with its printed offset grows like $\sqrt d$. Where signal dominates, $d = 2K$ and "
    rf"$\sigma_1^2 = {strength:g}d$. Where noise dominates, $K = 4$, $\sigma_1 = 2$ and $S = 1$, which Theorem 21 allows but Assumption 3 does not. Means "
    f"over {n_repeats} training sets of six tasks, with 95% bands.",
    alt="Six curves that stay level or fall, and one dashed curve that climbs with the dimension.",
    data=pd.concat(frames),
)


def rate_test(part):
    """Fit C on the three smaller sizes of each sweep; the two larger may need up to twice that."""
    column = series.index(part)
    fitted, held_out = (
        constants.value[:, small, column].max(axis=1, keepdims=True),
        constants[:, large, column],
    )
    text = f"the larger sizes need up to {np.max(held_out.value / np.maximum(fitted, 1e-12)):.2f}"
    return at_most(held_out, 2 * fitted), text + " times the constant of the smaller"


def part_test(part):
    one_constant, text = rate_test(part)
    centred = agrees(measured[part], centres[part], within=0.1 * samples[part].std())
    return centred & one_constant, (
        f"The mean in {n_samples:,} of the paper's training tasks is {measured[part].value:.3f}, against "
        f"an exact {centres[part]:.3f}: off by "
        f"{abs(measured[part].value - centres[part]) / samples[part].std():.3f} standard deviations, "
        f"where we allow 0.1. About the exact mean, {text}."
    )


chapter.say(
    "A part passes if its mean is within a tenth of a standard deviation of the exact one, and the two "
    "larger sizes of each sweep need at most twice the constant that served the three smaller. For "
    "parts 2 and 4b the exact mean is the centre plus the offset, so this is a little more than the "
    "paper claims."
)
statements = {
    "1": "Signal differences from different tasks are nearly orthogonal.",
    "2": "Two signal differences of one task have an inner product near $m/K^2$, up to $d/(SK^2)$.",
    "3": "A signal difference has a squared length near $2m/K^2$, up to an offset $dS/N^2 = d/(SK^2)$.",
    "4a": "Queries from different tasks are nearly orthogonal.",
    "4b": "A query has a squared length near $m$, up to $d$.",
    "4c": "A signal difference and its own query have an inner product near $m/K$.",
}
for part, statement in statements.items():
    (check, evidence), correction = part_test(part), None
    if part == "3":
        correction = (
            r"The offset is $2dS/N^2$, since both classes bring noise. Appendix G.2 absorbs the "
            "factor into a constant, so nothing later changes.",
            check,
        )
        check, text = rate_test("3 as printed")
        printed_mean = (2 * np.mean(paper_spectrum**2) + 20 / 10) / 10**2
        evidence += (
            f" The printed centre and offset add up to {printed_mean:.3f}, and with them {text}."
        )
    chapter.claim(
        f"theorem-21-{part}",
        f"Theorem 21({part})",
        statement,
        check=check,
        correction=correction,
        evidence=evidence,
    )

# %% [markdown]
# ### A detail: rotations and reflections
#
# Orthogonal matrices come in two separate pieces, with determinant $+1$ and $-1$.
# [Concentration](haar_concentration.ipynb) holds on each piece, about that piece's own mean. So the
# proof of part 1 has to check that the means agree.
#
# > **Remark 22.** Whichever piece each of $U, V, U', V'$ is drawn from, the inner product of centre
# > differences from two tasks has mean 0.
#
# The reason is that turning $U$ by a fixed rotation keeps it in its piece. Its mean is therefore
# unchanged by every rotation, and only the zero matrix is like that. We try all 16 cases with
# $K = d = 3$, where a determinant says the most about a matrix.

# %%
generator = torch.Generator().manual_seed(seed)
n_pairs = 160_000
factors = haar_frames(4 * n_pairs, 3, 3, generator).reshape(2, 2, n_pairs, 3, 3)
U, V = factors  # each holds both tasks of every pair

centers = (U * torch.tensor(spectrum_for(3, top=1.0))) @ V.mT
overlap = (centers[:, :, 0] - centers[:, :, 1]).prod(dim=0).sum(dim=1)
case = torch.tensor([8, 4, 2, 1]) @ (factors.det() > 0).flatten(0, 1).long()

# %% tags=["hide-input"]
by_case = pd.Series((overlap / overlap.std()).numpy()).groupby(case.numpy())
case_means = Estimate(by_case.mean().to_numpy(), by_case.sem().to_numpy())
chapter.claim(
    "remark-22",
    "Remark 22",
    "The cross-task inner product has mean 0 for each of the 16 choices of determinants.",
    check=agrees(case_means, 0, within=0.1),
    evidence=f"In {n_pairs:,} pairs of tasks, the {by_case.ngroups} means run from "
    f"{case_means.value.min():.3f} to {case_means.value.max():.3f} standard deviations, each with a "
    f"standard error of {case_means.stderr.max():.3f}.",
)

# %% [markdown]
# ## From inner products to the trace ratio
#
# > **Appendix G.2.** $\operatorname{Tr} W_{MM} / \|W_{MM}\|_F = \Omega(\sqrt d / \xi)$, where
# > $\xi = O(\max(d/B,\, L^2))$.
#
# The proof needs just two numbers from the training set. One is $\gamma$, the smallest
# $\langle v, x \rangle$, which is the smallest margin of $W = I$. The other is $\rho$, the largest
# row mean of the Gram matrix's absolute values. Write $A = \sum \alpha_{\tau k}$ for the total weight.
#
# 1. **The total weight is large: $A \ge 1/\rho$.** Every margin is at least 1, so their mean is too.
#    A unit of weight on any one feature adds at most $\rho$ to that mean.
# 2. **So the trace is large: $\operatorname{Tr} W_{MM} \ge \gamma A$.** Every feature has a trace of
#    at least $\gamma$.
# 3. **The norm is small: $\|W_{MM}\|_F \le \sqrt d/\gamma$.** The matrix $I/\gamma$ meets every
#    constraint, and $W_{MM}$ is the smallest that does.
#
# Together they put the ratio above $\gamma^2/(\rho\sqrt d)$. Theorem 21 supplies the sizes, under
# Assumptions 2 to 4. Part 4c gives $\gamma \gtrsim \sigma_1^2/K$. A row of the Gram matrix has one
# task's worth of large entries, of order $\sigma_1^4/K^2$, and $B - 1$ tasks' worth that are smaller by
# $L^2/d$. So
#
# $$\rho \lesssim \frac{\sigma_1^4}{K^2}\Big(\frac1B + \frac{L^2}{d}\Big) \approx \frac{\sigma_1^4}{K^2} \cdot \frac{\xi}{d},$$
#
# and the ratio is at least of order $\sqrt d/\xi$. This is where $\xi$ comes from: $d/B$ is the blocks
# of the first figure, and $L^2$ is everything outside them.
#
# The three steps have no unknown constant, so we can test them exactly on each training set.


# %%
def anatomy(tasks):
    solution = icl.max_margin(tasks, tolerance=1e-6)
    v, x = vectors(tasks)
    flat = v.flatten(0, 1)
    overlaps = (x @ x.T).abs().repeat_interleave(v.shape[1], dim=1)
    row_sums = [(v[t] @ flat.T).abs() @ overlaps[t] for t in range(len(v))]
    return {
        "trace": np.trace(solution.weight),
        "norm": np.linalg.norm(solution.weight),
        "total": solution.dual.sum(),
        "gamma": max(0, float((v * x[:, None]).sum(dim=2).min())),
        "rho": float(torch.cat(row_sums).max()) / len(flat),
    }


# %% tags=["hide-input"]
records, n_drawn = [], 0
for d in dims:
    spectrum = spectrum_for(n_classes, strength * d)
    for B in sorted({1, *(max(1, round(share * d)) for share in tasks_per_dim)}):
        for _ in range(n_sets):
            n_drawn += 1
            try:
                records.append({"d": d, "B": B, **anatomy(draw(spectrum, count, d, B))})
            except icl.NotSeparableError:
                continue
found = pd.DataFrame(records).rename(columns={"norm": "length"})
found["ratio"] = found.trace / found.length
found["xi"] = icl.xi(found.d.to_numpy(), found.B.to_numpy(), n_classes, delta, constant=1)
unit = strength * found.d / n_classes  # σ₁²/K
scaled = {
    r"total weight  $A\,\sigma_1^4 / (dK^2)$": found.total * unit**2 / found.d,
    r"trace  $\mathrm{Tr}\,W\,\sigma_1^2 / (dK)$": found.trace * unit / found.d,
    r"norm  $\|W\|_F\,\sigma_1^2 / (\sqrt{d}K)$": found.length * unit / found.d**0.5,
    r"trace ratio ÷ $\sqrt{d}$": found.ratio / found.d**0.5,
}


def against_tasks(values, d):
    """Each B/d at this dimension, and the mean of the values there."""
    groups = values[found.d == d].groupby(found.B)
    errors, freedom = groups.sem().fillna(np.inf).to_numpy(), max(groups.size().min() - 1, 1)
    return groups.mean().index / d, Estimate(groups.mean().to_numpy(), errors, freedom)


def tasks_axis(panel):
    panel.set(xlabel="tasks per dimension, B/d", yscale="log")
    panel.set_xscale("log")
    panel.axvline(1, color=plots.GREY, linestyle=":", linewidth=1)
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")


figure, axes = plots.panels(4, height=2.6)
for panel, (label, values) in zip(axes, scaled.items(), strict=True):
    tasks_axis(panel)
    for d, color in zip(dims, plots.ordered_colors(len(dims)), strict=True):
        plots.curve(panel, *against_tasks(values, d), f"d = {d}", color=color)
    panel.set_ylabel(label)
for panel in axes[2:]:
    panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
axes[3].axhline(1, color=plots.GREY, linewidth=1)
axes[0].legend()
left_out = n_drawn - len(found)
chapter.figure(
    figure,
    "scalings",
    caption="In the units that appendix G.2 predicts, each quantity depends on $B$ and $d$ mainly through "
    "$B/d$. The trace ratio climbs while $B < d$, then bends towards its ceiling, where $W$ is a "
    f"multiple of $I$. Means over {n_sets} training sets with $K = {n_classes}$, and 95% bands."
    + (f" Left out: {left_out} sets that were not separable." if left_out else ""),
    alt="Four panels, in each of which the curves for several dimensions lie on top of each other.",
    data=found,
)

tightness = {
    "total weight": 1 / (found.rho * found.total),
    "trace": found.gamma * found.total / found.trace,
    "norm": found.gamma * found.length / found.d**0.5,
}
chapter.claim(
    "three-steps",
    "Appendix G.2, the steps",
    r"The total weight is at least $1/\rho$, the trace at least $\gamma$ times that weight, and the "
    r"norm at most $\sqrt d/\gamma$.",
    check=at_most(np.array(list(tightness.values())), 1 + 1e-4),
    evidence=f"In {len(found)} training sets, the smaller side divided by the larger is "
    + ", ".join(f"{t.min():.2f} to {t.max():.2f} for the {name}" for name, t in tightness.items())
    + ".",
)

# At these sizes L² is in the hundreds, and a test that kept it could hardly fail.
multiples = found.ratio * np.maximum(found.d / found.B, 1) / found.d**0.5
fitted, held_out = multiples[found.d == dims[0]].min(), multiples[found.d > dims[0]]
chapter.claim(
    "trace-ratio",
    "Appendix G.2",
    r"The trace ratio of $W_{MM}$ is at least a constant times $\sqrt d/\xi$.",
    check=at_least(held_out.to_numpy(), fitted / 2),
    evidence=r"We test the stronger bound that has 1 in place of $L^2$. "
    rf"At $d = {dims[0]}$ the ratio is at least {fitted:.2f} times $\sqrt d/\max(d/B, 1)$. "
    + (
        f"In {len(held_out)} training sets at larger $d$, the smallest multiple is "
        f"{held_out.min():.2f}, and the test asks for half the first figure. $K$ is not varied."
        if len(held_out)
        else "There is no larger dimension to test this on."
    ),
)

# %% [markdown]
# ## How much does the bound give away?
#
# Step 3 compares $W_{MM}$ with the identity. With few tasks that is wasteful, since $W_{MM}$ has rank at
# most $B$ and is far smaller. But the norm is known exactly. Only features with margin 1 have weight,
# so
#
# $$\|W_{MM}\|_F^2 = \sum \alpha_{\tau k}\, v_{\tau k}^\top W_{MM}\, x_\tau = A.$$
#
# Use this in place of step 3, and the same proof gives
#
# $$\frac{\operatorname{Tr} W_{MM}}{\|W_{MM}\|_F} \ge \gamma \sqrt A \ge \frac{\gamma}{\sqrt\rho} \gtrsim \sqrt{\frac d\xi},$$
#
# which is better by a factor of $\sqrt\xi$. When $\xi \approx d/B$ it reads $\sqrt B$, where the
# paper's bound reads $B/\sqrt d$. And $\sqrt B$ cannot be beaten, because a matrix of rank $B$ has a
# trace ratio of at most $\sqrt B$.

# %% tags=["hide-input"]
d = dims[-1]
bounds = {
    "measured": found.ratio,
    r"sharper bound, $\gamma/\sqrt{\rho}$": found.gamma / found.rho**0.5,
    r"the paper's steps, $\gamma^2/(\rho\sqrt{d})$": found.gamma**2 / (found.rho * found.d**0.5),
}
_, sharper, stepwise = bounds.values()
figure, panel = plots.panels(height=3.5)
tasks_axis(panel)
shares = against_tasks(found.ratio, d)[0]
fine = np.union1d(shares, np.clip(1, shares[0], shares[-1]))
panel.plot(
    fine,
    np.minimum(fine * d, d) ** 0.5,
    "--",
    color=plots.GREY,
    label=r"ceiling, $\sqrt{\min(B, d)}$",
)
for label, values in bounds.items():
    plots.curve(panel, *against_tasks(values, d), label)
panel.set_ylabel("trace ratio")
panel.legend(loc="lower right", frameon=True, framealpha=1, edgecolor="white")
chapter.figure(
    figure,
    "bounds",
    caption=rf"The trace ratio at $d = {d}$, between its ceiling and two lower bounds. Both bounds use each "
    r"training set's own $\gamma$ and $\rho$, so no constant is chosen. Means over "
    f"{n_sets} training sets, with 95% bands.",
    alt="The measured ratio runs just under its ceiling. The sharper bound lies below it, and the "
    "paper's far below that.",
    data=found[["d", "B", "ratio"]].assign(sharper=sharper, paper_steps=stepwise)[found.d == d],
)

summary = found.assign(sharper=sharper, stepwise=stepwise)[found.d == d].groupby("B").mean()
summary = summary.iloc[np.unique(np.linspace(0, len(summary) - 1, 4).round().astype(int))]
chapter.table(
    pd.DataFrame(
        {
            "tasks B": summary.index,
            "measured": summary.ratio,
            "sharper bound": summary.sharper,
            "the paper's steps": summary.stepwise,
            "√d/ξ": d**0.5 / summary.xi,
            "ξ": summary.xi,
        }
    ),
    r"The same means in numbers. The last two columns take $\xi = \max(d/B, L^2)$. The paper gives no "
    r"constant for it, so their level means little. Where $L^2$ is the larger term it grows with $B$, "
    r"and $\sqrt d/\xi$ falls: the bound stays safe, but does not show the gain from more tasks.",
)

norm_error = np.abs(found.length**2 / found.total - 1).max()
chapter.claim(
    "sharper-bound",
    "This book",
    r"$\|W_{MM}\|_F^2$ equals the total weight, so the trace ratio is at least $\gamma/\sqrt\rho$. "
    r"With the paper's own estimates, that improves $\sqrt d/\xi$ to $\sqrt{d/\xi}$.",
    check=at_most(norm_error, 1e-4) & at_most((sharper / found.ratio).to_numpy(), 1 + 1e-4),
    evidence=f"In {len(found)} training sets the identity holds to {norm_error:.0e}. The median set's "
    f"bound is {np.median(sharper / found.ratio):.0%} of its trace ratio, against "
    f"{np.median(stepwise / found.ratio):.0%} for the paper's steps.",
)

few_sizes, wide = np.repeat([1, 2, 4, 8], 12), max(d, 128)
few_ratios = [
    (parts := anatomy(draw(spectrum_for(n_classes, strength * wide), count, wide, int(B))))["trace"]
    / parts["norm"]
    for B in few_sizes
]
exponent = Estimate.slope(np.log(few_sizes), np.log(np.abs(few_ratios)))
chapter.claim(
    "square-root-growth",
    "This book",
    r"With far fewer tasks than dimensions, the trace ratio grows like $\sqrt B$.",
    check=agrees(exponent, 0.5, within=0.1),
    evidence=f"From 1 to 8 tasks at $d = {wide}$, over {len(few_sizes)} training sets, the fitted "
    f"exponent is {exponent:.2f}. The rate $d/B$ in the paper's bound would give 1.",
)

# %% [markdown]
# Two things are worth keeping. First, **it takes about $d$ tasks** to get near the ceiling: each task
# teaches $W$ one direction, and there are $d$ to learn. In the formula
# for $\xi$ the two terms cross earlier, at $B = d/L^2$, but $L^2$ comes from bounding every entry of
# the Gram matrix by the worst one. Second, the paper's bound is safe but cautious. $W_{MM}$ is closer
# to the identity than [Theorem 5](theorem_5.ipynb) gives it credit for.
#
# ## Try it
#
# 1. Set `strength` to 0.5, so that queries are mostly noise. Does the bend in the trace ratio move to
#    more tasks or to fewer?
# 2. Set `n_classes` to 4 and `dims` to `[16, 32]`. Some training sets now have $\gamma \le 0$, which
#    the code reports as 0. What happens to the two bounds, and what to the measured ratio?
# 3. Every feature of one task ends in the same $x_\tau^\top$. Use that to show that $W_{MM}$ has rank at
#    most $B$, and Cauchy–Schwarz to get the ceiling $\sqrt{\min(B, d)}$.
