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

# %%
import numpy as np
import pandas as pd
import torch

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_least, at_most, falls, rises
from isotropy_icl.tasks.haar import haar_frames

chapter = Chapter(globals(), n_sets={"smoke": 3, "recorded": 5, "paper": 20})
n_dims = chapter.size(smoke=2, recorded=3, paper=5)
dims = sorted(set(dims or [n_classes * 2**i for i in range(n_dims)]))


def spectrum_for(K, top):
    """A spiked spectrum whose largest squared singular value is `top`."""
    rank = max(1, isotropy * K)
    return icl.spiked_spectrum(K, rank, energy=rank * top)


def draw(spectrum, S, d, B):
    """B balanced training tasks whose query is of class 0."""
    options = {"seed": chapter.seed(), "device": chapter.device}
    return icl.sample_tasks(spectrum, [S] * len(spectrum), d, B, **options)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
if n_sets < 1 or min(tasks_per_dim, default=0) <= 0 or not 0 < delta < 1 / 6:
    raise icl.InputError(
        "n_sets and every entry of tasks_per_dim must be positive, and delta between 0 and 1/6, "
        f"not {n_sets}, {tasks_per_dim} and {delta}."
    )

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

# %% tags=["hide-input"] jupyter={"source_hidden": true}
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
    caption="Inner products of the features of five tasks, with $K = 6$ and $d = 24$. A block on the "
    "diagonal holds the five rivals of one task, which share their query and its class.",
    alt="A heat map of 25 by 25 inner products, grouped by task.",
    data=plots.cells(shown, "inner_product"),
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
# We compare the means with the paper's own training tasks: $K = 10$, $d = 20$ and $S = 10$.


# %%
def exact_means(spectrum, S, d):
    K, m = len(spectrum), np.mean(spectrum**2)
    q = (m + d / S) / K**2
    return {"1": 0, "2": q, "3": 2 * q, "4a": 0, "4b": m + d, "4c": m / K}


def one_of_each(v, x):  # independent samples of the six quantities
    first, second = v[:, 0], v[:, 1]
    pairs = [(first[::2], first[1::2]), (first, second), (first, first)]
    pairs += [(x[::2], x[1::2]), (x, x), (first, x)]
    return [(a * b).sum(dim=1).cpu().numpy() for a, b in pairs]


n_samples = chapter.size(smoke=10_000, recorded=40_000, paper=1_000_000)
spectrum = icl.training_spectrum(10)
exact = exact_means(spectrum, S=10, d=20)
batches = (draw(spectrum, 10, 20, 5000) for _ in range(n_samples // 5000))
found = zip(*(one_of_each(*vectors(tasks)) for tasks in batches), strict=True)
samples = dict(zip(exact, map(np.concatenate, found), strict=True))


def centre(part):
    values = samples[part]
    return {"exact": exact[part], "measured": Estimate.mean(values), "sd": values.std()}


centres = chapter.sweep(centre, part=exact)
centres[["part", "exact", "measured", "measured_se", "sd"]].round(3)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
names = ["⟨v, v′⟩, two tasks", "⟨vₖ, vₗ⟩, two rivals", "‖v‖²"]
names += ["⟨x, x′⟩, two tasks", "‖x‖²", "⟨v, x⟩"]
figure, axes = plots.panels(6, columns=3, height=2.0)
bins = {}
for panel, name, (part, values) in zip(axes, names, samples.items(), strict=True):
    density, edges = np.histogram(values, 60, density=True)
    panel.stairs(density, edges, fill=True, alpha=0.7)
    panel.axvline(exact[part], color=plots.COLORS[1])
    panel.set(title=f"part {part}", xlabel=name, ylabel="density", yticks=[])
    bins[part] = pd.DataFrame({"bin_start": edges[:-1], "density": density, "exact": exact[part]})
chapter.figure(
    figure,
    "centres",
    caption=f"The six quantities in {n_samples:,} of the paper's training tasks, with a line at each "
    "exact mean. Part 4c is the margin of $W = I$ over one rival, and is negative in "
    f"{np.sum(samples['4c'] < 0)} of them.",
    alt="Six histograms, each with a vertical line.",
    data=bins,
)

# %% [markdown]
# ### The rates
#
# The constant $C$ is not given, so no single size can refute the theorem. What it promises is that
# *one* $C$ serves at every size. So we draw a training set, find its worst inner product of each kind,
# and compute the $C$ that it needs. If a rate were too small, that number would keep growing.
#
# As a *control*, we do the same for a rate that is too small, with a wrong first term. Within a task
# it has $\sigma_1^2/\sqrt d$, as if centres of one task were independent. Across tasks it has
# $\sigma_1^2/d$.


# %%
def rates(spectrum, S, d, wrong=False):
    K, top = len(spectrum), spectrum.max()
    across, within = (d**2, d) if wrong else (d, K)

    def R(n, S1, S2):  # S1 and S2 examples are averaged in the two vectors
        return top**2 / n**0.5 + top / min(S1, S2) ** 0.5 + (d / (S1 * S2)) ** 0.5

    of_v = {"1": R(across, S, S), "2": R(within, S, S), "3": R(within, S, S)}
    of_x = {"4a": R(across, 1, 1), "4b": R(within, 1, 1), "4c": R(within, S, 1) / K}
    return {part: rate / K**2 for part, rate in of_v.items()} | of_x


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


# %% [markdown]
# A rate has three terms, and a sweep can test only the one that dominates it. So we use three sweeps.
# Two grow $K$ or $d$ while the signal dominates. The other grows $d$ while the noise does, which
# Theorem 21 allows although Assumption 3 does not.

# %%
SWEEPS = {  # each size's K, σ₁², S and d
    "classes": {K: (K, strength * 2 * K, count, 2 * K) for K in (4, 8, 16, 48, 128)},
    "noise": {d: (4, 4.0, 1, d) for d in (16, 64, 256, 2048, 16_384)},
    "signal": {d: (4, d**2, 1, d) for d in (16, 64, 256, 2048, 16_384)},
}


def needed_constants(K, top, S, d, B=6):
    """The smallest C that serves one training set, for each part."""
    spectrum, L = spectrum_for(K, top), np.log((B * K) ** 2 / delta)
    products = inner_products(*vectors(draw(spectrum, S, d, B)))
    means = exact_means(spectrum, S, d)
    worst = {part: float((products[part] - means[part]).abs().max()) for part in means}
    off = float((products["3"] - 2 * np.mean(spectrum**2) / K**2).abs().max())
    worst["3 as printed"] = max(off - d / (S * K**2), 0)
    right, wrong = (rates(spectrum, S, d, wrong) for wrong in (False, True))
    for part, gap in worst.items():
        row = part.split()[0]
        yield {"part": part, "C": gap / L / right[row], "wrong_C": gap / L / wrong[row]}


def along(repeat, sweep):
    sizes = SWEEPS[sweep].items()
    return [{"size": n, **row} for n, task in sizes for row in needed_constants(*task)]


n_repeats = chapter.size(smoke=6, recorded=16, paper=1000)
needed = chapter.sweep(along, repeat=range(n_repeats), sweep=SWEEPS)
needed.head()


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def averaged(table, by, *names):
    """For each group, the mean of these columns over training sets, with its interval."""
    return pd.DataFrame(
        dict(zip(by, key, strict=True))
        | {k: v for name in names for k, v in Estimate.mean(rows[name]).columns(name).items()}
        for key, rows in table.groupby(by, sort=False)
    )


constants = averaged(needed, ["sweep", "size", "part"], "C", "wrong_C")
titles = {
    "classes": (rf"$d = 2K$, $\sigma_1^2 = {strength:g}d$", "classes K"),
    "noise": (r"$K = 4$, $\sigma_1 = 2$", "dimension d"),
    "signal": (r"$K = 4$, $\sigma_1 = d$", "dimension d"),
}
figure, axes = plots.panels(3, columns=3, height=3.3, sharey=True)
for panel, (sweep, rows) in zip(axes, constants.groupby("sweep", sort=False), strict=False):
    panel.set(yscale="log", ylabel="constant C needed")
    panel.set(title=titles[sweep][0], xlabel=titles[sweep][1])
    printed = rows.part == "3 as printed"
    plots.curves(panel, rows[~printed], "size", "C", by="part")
    plots.curves(panel, rows[printed], "size", "C", by="part", color="black", linestyle="--")
    plots.log_x(panel, list(SWEEPS[sweep])[::2])
axes[0].legend(title="part", ncols=2, loc="upper left", columnspacing=1)
chapter.figure(
    figure,
    "rates",
    caption="The constant that each part needs about its exact mean, and that part 3 needs with its "
    f"printed offset. Means over {n_repeats} training sets of six tasks, with 95% bands. Where $d$ "
    "grows, $S = 1$.",
    alt="Three panels of constants against the size of the problem, with a curve for each part.",
    data=constants.drop(columns=constants.filter(like="wrong").columns),
)

# %% [markdown]
# A part passes if its mean is within a tenth of a standard deviation of the exact one, and the two
# larger sizes of each sweep need at most three times the constant that served the three smaller. (A
# rate that is too small by $\sqrt d$ would need eight times.) For parts 2 and 4b the exact mean is the
# centre plus the offset, so this is a little more than the paper claims.


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def rate_test(part, column="C"):
    """The check, and the most that a larger size needs as a multiple of the smaller ones."""
    step = constants.groupby(["sweep", "part"]).cumcount()
    found = Estimate.read(constants.assign(step=step), column, "sweep", "step", part=part)
    fitted, held_out = found.value[:, :3].max(axis=1, keepdims=True), found[:, 3:]
    return at_most(held_out, 3 * fitted), np.max(held_out.value / np.maximum(fitted, 1e-12))


statements = {
    "1": "Signal differences from different tasks are nearly orthogonal.",
    "2": "Two signal differences of one task have an inner product near $m/K^2$, up to $d/(SK^2)$.",
    "3": "A signal difference has a squared length near $2m/K^2$, up to an offset $dS/N^2 = d/(SK^2)$.",
    "4a": "Queries from different tasks are nearly orthogonal.",
    "4b": "A query has a squared length near $m$, up to $d$.",
    "4c": "A signal difference and its own query have an inner product near $m/K$.",
}

# %% tags=["hide-input"] jupyter={"source_hidden": true}
for row in centres.itertuples():
    part, mean = row.part, Estimate.read(centres, "measured", part=row.part)
    (check, most), (control, wrong_most) = rate_test(part), rate_test(part, "wrong_C")
    check, correction = check & agrees(mean, row.exact, within=0.1 * row.sd), None
    evidence = (
        f"The mean in {n_samples:,} of the paper's training tasks is {mean:.3f}, against an exact "
        f"{row.exact:.3f}. About the exact mean, the worst of the larger sizes needs {most:.2f} times "
        f"the constant of the smaller. The control needs {wrong_most:.1f} times."
    )
    if part == "3":
        mended = (
            "The offset is $2dS/N^2$, since both classes bring noise. Appendix G.2 absorbs the "
        )
        correction = (mended + "factor into a constant, so nothing later changes.", check)
        check, most = rate_test("3 as printed")
        evidence += (
            f" The printed centre and offset add up to {row.exact - 20 / 10**3:.3f}, and with them "
            f"the larger sizes need {most:.1f} times the constant."
        )
    swap = (
        r"$d$ in place of $\sqrt d$" if part in ("1", "4a") else r"$\sqrt d$ in place of $\sqrt K$"
    )
    chapter.claim(
        f"theorem-21-{part}",
        f"Theorem 21({part})",
        statements[part],
        check=check,
        correction=correction,
        evidence=evidence,
        control=(f"{swap} in the rate's first term", control),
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
scaled = pd.Series((overlap / overlap.std()).numpy())
by_case = scaled.groupby(case.numpy()).agg(["mean", "sem"])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.claim(
    "remark-22",
    "Remark 22",
    "The cross-task inner product has mean 0 for each of the 16 choices of determinants.",
    check=agrees(Estimate(*by_case.to_numpy().T), 0, within=0.1),
    evidence=f"In {n_pairs:,} pairs of tasks, the {len(by_case)} means run from "
    f"{by_case['mean'].min():.3f} to {by_case['mean'].max():.3f} standard deviations.",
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
def anatomy(spectrum, d, B):
    """Draw a training set and solve it. One that is not separable gives no row."""
    tasks = draw(spectrum, count, d, B)
    try:
        solution = icl.max_margin(tasks, tolerance=1e-6)
    except icl.NotSeparableError:
        return []
    v, x = vectors(tasks)
    flat, margins = v.flatten(0, 1), (v * x[:, None]).sum(dim=2)  # of W = I
    overlaps = (x @ x.T).abs().repeat_interleave(v.shape[1], dim=1)
    row_sums = [(v[t] @ flat.T).abs() @ overlaps[t] for t in range(B)]
    trace, norm = np.trace(solution.weight), np.linalg.norm(solution.weight)
    return {"trace": trace, "norm": norm, "ratio": trace / norm} | {
        "total": solution.dual.sum(),
        "gamma": max(0, float(margins.min())),
        "rho": float(torch.cat(row_sums).max()) / len(flat),
        "identity_errors": int((margins <= 0).any(dim=1).sum()),
    }


def repeated(spectrum, d, B, n=n_sets):
    return chapter.sweep(lambda repeat: anatomy(spectrum, d, B), repeat=range(n))


def sizes_at(d):
    return sorted({1, *(max(1, round(share * d)) for share in tasks_per_dim)})


def at_dimension(d):
    spectrum = spectrum_for(n_classes, strength * d)
    return chapter.sweep(lambda B: repeated(spectrum, d, B), B=sizes_at(d))


solved = chapter.sweep(at_dimension, d=dims)
solved[["d", "B", "ratio", "total", "gamma", "rho"]].tail(3)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
unit = strength * solved.d / n_classes  # σ₁²/K
labels = {
    "scaled_total": r"total weight  $A\,\sigma_1^4 / (dK^2)$",
    "scaled_trace": r"trace  $\mathrm{Tr}\,W\,\sigma_1^2 / (dK)$",
    "scaled_norm": r"norm  $\|W\|_F\,\sigma_1^2 / (\sqrt{d}K)$",
    "scaled_ratio": r"trace ratio ÷ $\sqrt{d}$",
}
scaled = solved.eval(
    "tasks_per_dim = B / d \n scaled_total = total * @unit**2 / d \n scaled_trace = trace * @unit / d \n"
    "scaled_norm = norm * @unit / d**0.5 \n scaled_ratio = ratio / d**0.5"
)
scalings = averaged(scaled, ["d", "tasks_per_dim"], *labels)


def tasks_axis(panel, ylabel):
    panel.set(xscale="log", yscale="log", xlabel="tasks per dimension, B/d", ylabel=ylabel)
    panel.axvline(1, color=plots.GREY, linestyle=":", linewidth=1)
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter("{x:g}")
    panel.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "25" else "")


figure, axes = plots.panels(4, height=2.6)
for panel, (column, label) in zip(axes, labels.items(), strict=True):
    tasks_axis(panel, label)
    plots.curves(panel, scalings, "tasks_per_dim", column, by="d", label="d = {}")
axes[3].axhline(1, color=plots.GREY, linewidth=1)
axes[0].legend()
left_out = n_sets * sum(len(sizes_at(d)) for d in dims) - len(solved)
chapter.figure(
    figure,
    "scalings",
    caption="Each quantity in the unit that appendix G.2 predicts. The trace ratio's ceiling is reached "
    f"by multiples of $I$. Means over {n_sets} training sets with $K = {n_classes}$, and 95% bands."
    + (f" Left out: {left_out} sets that were not separable." if left_out else ""),
    alt="Four quantities against the tasks per dimension, with a curve for each dimension.",
    data=scalings,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
tightness = {
    "total weight": 1 / (solved.rho * solved.total),
    "trace": solved.gamma * solved.total / solved.trace,
    "norm": solved.gamma * solved.norm / solved.d**0.5,
}
chapter.claim(
    "three-steps",
    "Appendix G.2, the steps",
    r"The total weight is at least $1/\rho$, the trace at least $\gamma$ times that weight, and the "
    r"norm at most $\sqrt d/\gamma$.",
    check=at_most(list(tightness.values()), 1 + 1e-4),
    evidence=f"In {len(solved)} training sets, the smaller side divided by the larger is "
    + ", ".join(f"{t.min():.2f} to {t.max():.2f} for the {name}" for name, t in tightness.items())
    + ".",
)

# At these sizes L² is in the hundreds, and a test that kept it could hardly fail.
multiples = solved.ratio * np.maximum(solved.d / solved.B, 1) / solved.d**0.5
fitted, held_out = multiples[solved.d == dims[0]].min(), multiples[solved.d > dims[0]]
stunted = held_out * (dims[0] / solved.d[held_out.index]) ** 0.5
chapter.claim(
    "trace-ratio",
    "Appendix G.2",
    r"Under Assumptions 2 to 4, the trace ratio of $W_{MM}$ is at least a constant times $\sqrt d/\xi$.",
    check=at_least(held_out.to_numpy(), 0.75 * fitted),
    control=("a ratio that does not grow with $d$", at_least(stunted.to_numpy(), 0.75 * fitted)),
    evidence=r"We test the stronger bound that has 1 in place of $L^2$. "
    rf"At $d = {dims[0]}$ the ratio is at least {fitted:.2f} times $\sqrt d/\max(d/B, 1)$. "
    + (
        f"In {len(held_out)} training sets at larger $d$, the smallest multiple is "
        f"{held_out.min():.2f}, and the test asks for three quarters of the first figure. $K$ is not varied."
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

# %%
solved["sharper"] = solved.gamma / solved.rho**0.5
solved["paper_steps"] = solved.gamma**2 / (solved.rho * solved.d**0.5)
solved["ceiling"] = np.minimum(solved.B, solved.d) ** 0.5

wide = max(dims[-1], 128)  # for the growth with few tasks
spectrum = spectrum_for(n_classes, strength * wide)
few = chapter.sweep(lambda B: repeated(spectrum, wide, B, n=12), B=[1, 2, 4, 8])

largest = solved[solved.d == dims[-1]]
largest.groupby("B")[["paper_steps", "sharper", "ratio", "ceiling"]].mean().round(2)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
labels = {
    "ratio": "measured",
    "sharper": r"sharper bound, $\gamma/\sqrt{\rho}$",
    "paper_steps": r"the paper's steps, $\gamma^2/(\rho\sqrt{d})$",
}
bounds = averaged(largest.eval("tasks_per_dim = B / d"), ["tasks_per_dim", "B", "ceiling"], *labels)
figure, panel = plots.panels(height=3.5)
tasks_axis(panel, "trace ratio")
ceiling = r"ceiling, $\sqrt{\min(B, d)}$"
panel.plot(bounds.tasks_per_dim, bounds.ceiling, "--", color=plots.GREY, label=ceiling)
for (column, label), color in zip(labels.items(), plots.COLORS, strict=False):
    plots.curves(panel, bounds, "tasks_per_dim", column, label=label, color=color)
panel.legend(loc="lower right", frameon=True, framealpha=1, edgecolor="white")
xi = icl.xi(dims[-1], bounds.B.to_numpy(), n_classes, delta, constant=1)
chapter.figure(
    figure,
    "bounds",
    caption=rf"The trace ratio at $d = {dims[-1]}$, with its ceiling and two lower bounds. Both bounds "
    r"use each training set's own $\gamma$ and $\rho$, so no constant is chosen. Means over "
    f"{n_sets} training sets, with 95% bands. Across the figure, "
    rf"$\max(d/B, L^2)$ goes from {xi[0]:.0f} to {xi[-1]:.0f}.",
    alt="The measured trace ratio, its ceiling and two bounds, against the tasks per dimension.",
    data=bounds,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
norm_error = np.abs(solved.norm**2 / solved.total - 1).max()
sharper, stepwise = solved.sharper / solved.ratio, solved.paper_steps / solved.ratio
chapter.claim(
    "sharper-bound",
    "This book",
    r"$\|W_{MM}\|_F^2$ equals the total weight, so the trace ratio is at least $\gamma/\sqrt\rho$. "
    r"With the paper's own estimates, that improves $\sqrt d/\xi$ to $\sqrt{d/\xi}$.",
    check=at_most(norm_error, 1e-4) & at_most(sharper, 1 + 1e-4),
    evidence=f"In {len(solved)} training sets the identity holds to {norm_error:.0e}, and the bound is "
    f"at most {sharper.max():.0%} of the trace ratio. In the median set it is {sharper.median():.0%}, "
    f"against {stepwise.median():.0%} for the paper's steps.",
)
exponent = Estimate.slope(np.log(few.B), np.log(few.ratio.abs()))
chapter.claim(
    "square-root-growth",
    "This book",
    r"With far fewer tasks than dimensions, the trace ratio grows like $\sqrt B$.",
    check=agrees(exponent, 0.5, within=0.1),
    evidence=f"From 1 to 8 tasks at $d = {wide}$, over {len(few)} training sets, the fitted "
    f"exponent is {exponent:.2f}.",
    control=("the exponent 1 of the paper's lower bound", agrees(exponent, 1, within=0.1)),
)

# %% [markdown]
# The ceiling shows that **it takes at least $d$ tasks** to reach the identity: each task teaches $W$
# one direction, and there are $d$ to learn. The two terms of $\xi$ cross earlier, at $B = d/L^2$. Beyond
# that, $\sqrt d/\xi$ even falls as tasks are added, because $L^2$ bounds every entry of the Gram matrix
# by the worst one. The paper's bound is safe, but cautious.
#
# ## What if the training spectrum is not isotropic?
#
# > **Assumption 2.** The training spectrum has a stable rank of at least a constant times $K$.
#
# It enters through $\gamma$. By part 4c, a margin of $W = I$ is $\sigma_1^2/K^2$ times
# $\operatorname{sr}(\Sigma) \pm C L \sqrt K$. With too low a stable rank some margins are negative,
# and steps 2 and 3 say nothing. Is that only the proof's problem, or does $W_{MM}$ get worse too?
#
# We lower the stable rank and hold $\|\Sigma\|_F$ still. Then $\sigma_1$ grows, so Assumption 3 is safe.

# %%
d, B = 2 * n_classes, 8 * n_classes
energy = np.sum(spectrum_for(n_classes, strength * d) ** 2)


def at_rank(stable_rank):
    return repeated(icl.spiked_spectrum(n_classes, stable_rank, energy), d, B)


by_rank = chapter.sweep(at_rank, stable_rank=np.geomspace(1, n_classes, 5))
by_rank["cosine"] = by_rank.ratio / d**0.5
by_rank.groupby("stable_rank")[["identity_errors", "gamma", "cosine"]].mean().round(2)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
groups = by_rank.groupby("stable_rank").identity_errors
identity_error = Estimate.frequency(groups.sum(), B * groups.size())
broken = averaged(by_rank, ["stable_rank"], "cosine").assign(
    n_separable=groups.size().to_numpy(), **identity_error.columns("identity_error")
)
labels = {
    "identity_error": "training tasks that I gets wrong",
    "cosine": r"trace ratio ÷ $\sqrt{d}$",
}
figure, axes = plots.panels(2, height=2.8)
for panel, (column, label) in zip(axes, labels.items(), strict=True):
    plots.curves(panel, broken, "stable_rank", column)
    plots.log_x(panel, broken.stable_rank.round(1))
    panel.set(xlabel="stable rank of the training spectrum", ylabel=label)
chapter.figure(
    figure,
    "low-rank-training",
    caption=f"Spiked spectra of equal energy, with $K = {n_classes}$, $d = {d}$ and $B = {B}$. Of "
    f"{n_sets} training sets a point, {len(by_rank)} of {5 * n_sets} in all were separable and are "
    "averaged here, with 95% bands.",
    alt="The identity's training error and the trace ratio, against the stable rank.",
    data=broken,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def listed(values, spec):
    return ", ".join(format(value, spec) for value in values)


cosine = Estimate.read(broken, "cosine")
positive = by_rank.groupby("stable_rank").gamma.apply(lambda gamma: (gamma > 0).sum())
chapter.claim(
    "assumption-2-needed",
    "Assumption 2",
    "The assumption matters: as the stable rank falls, $W = I$ stops separating the training tasks, "
    "and $W_{MM}$ turns away from the identity.",
    check=falls(identity_error) & rises(cosine),
    evidence=f"At stable ranks {listed(broken.stable_rank, '.3g')}, $I$ gets "
    f"{listed(identity_error.value, '.1%')} of the tasks wrong, and the trace ratio ÷ $\\sqrt d$ is "
    f"{listed(cosine.value, '.2f')}. The proof needs $\\gamma > 0$, which holds in "
    f"{listed(positive, 'd')} of {n_sets} sets. This does not show that the assumption is the "
    "weakest that would do.",
)

# %% [markdown]
# ## Try it
#
# **Exercise 1.** Lower `strength` to 0.5, so that queries are much noisier. Does it take more tasks or
# fewer to get near the ceiling?

# %% tags=["solution"] jupyter={"source_hidden": true}
d, lines = 2 * n_classes, []
for top in (strength, 0.5):
    sets = [repeated(spectrum_for(n_classes, top * d), d, B, n=3) for B in (d // 4, d, 4 * d)]
    shares = [f"{found.ratio.mean() / d**0.5:.2f}" if len(found) else "none" for found in sets]
    lines.append(f"{', '.join(shares)} at a strength of {top:g}")
chapter.solution(
    f"At $d = {d}$ and $B/d$ = 1/4, 1 and 4, the trace ratio's share of $\\sqrt d$ is {lines[0]}, and "
    f"{lines[1]} (means of three sets). Noise turns $x$ away from $v$, so each feature has less trace "
    "for its norm, and more of them must be averaged."
)

# %% [markdown]
# **Exercise 2.** Take only 4 classes, with $d = 8$ and $B = 128$, against Assumption 4. What happens
# to $\gamma$ and the two bounds, and what to the measured ratio?

# %% tags=["solution"] jupyter={"source_hidden": true}
found = repeated(icl.spiked_spectrum(4, 2.4, energy=2.4 * 4 * 8), 8, 128, n=10)
chapter.solution(
    f"Of {len(found)} separable sets, {np.sum(found.gamma == 0)} have a task that $I$ gets wrong. One "
    r"such task is enough: the code then reports $\gamma = 0$, and both bounds are 0. Yet the trace "
    f"ratio is {Estimate.mean(found.ratio):.2f}, where the ceiling is {8**0.5:.2f}. A proof by the worst "
    "margin gives out before its conclusion does."
)

# %% [markdown]
# **Exercise 3.** Every feature of one task ends in the same $x_\tau^\top$. Use that to show that
# $W_{MM}$ has rank at most $B$, and Cauchy–Schwarz to get the ceiling $\sqrt{\min(B, d)}$.

# %% tags=["solution"] jupyter={"source_hidden": true}
W = icl.max_margin(draw(spectrum_for(6, strength * 24), count, 24, B=5)).weight
chapter.solution(
    r"Sum over rivals first: $W_{MM} = \sum_\tau \big(\sum_k \alpha_{\tau k} v_{\tau k}\big) x_\tau^\top$ "
    "has $B$ terms of rank one. A trace is at most the sum of the singular values, and by Cauchy–Schwarz "
    r"a sum of $r$ of them is at most $\sqrt r\,\|W\|_F$. With 5 tasks in 24 dimensions we find rank "
    f"{np.linalg.matrix_rank(W, rtol=1e-6)} and a ratio of {np.trace(W) / np.linalg.norm(W):.2f}, "
    rf"against $\sqrt 5 = {5**0.5:.2f}$."
)
