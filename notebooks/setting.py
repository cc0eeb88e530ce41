# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The setting
#
# A model sees a few labelled points and one unlabelled query, and must name the query's class
# without changing a weight. **What makes one such task harder than another?** The paper's answer is
# the shape of the cloud of class centres. This chapter builds the tasks, shows what that shape
# looks like, and reduces the model to a one-line formula. It covers section 2 and appendices A and
# C.1.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
counts: list[int] = [3, 3, 3, 3, 3, 3, 3, 3, 3, 3]  # examples in each class; K is its length
dim: int = 20  # input dimension d, at least K
energy: float = 480.0  # sum of the squared singular values, F
stable_ranks: list[float] = None  # spectra to compare; by default 1.2, 0.3 K and K
n_tasks: int = None  # tasks behind each estimate; by default set by the profile

# %%
import numpy as np
import pandas as pd
import torch
from scipy import stats
from scipy.optimize import brentq

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_least, at_most
from isotropy_icl.tasks.haar import haar_frames

sizes = {"smoke": 2_000, "recorded": 20_000, "paper": 200_000}
chapter = Chapter(globals(), n_tasks=sizes)
K = len(counts)
stable_ranks = stable_ranks or [1.2, max(1.5, round(0.3 * K, 1)), K]

# %% [markdown]
# ## A task
#
# > **Definition 1.** Fix $K \le d$ singular values, on the diagonal of a $K \times d$ matrix $D$; a
# > number of examples $S_k$ for each class; and the query's class $k^*$. Draw orthogonal matrices $U$
# > and $V$ uniformly at random. The class centres $\mu_1, \dots, \mu_K$ are the rows of $U D V^\top$.
# > Every example, and the query, is its class's centre plus noise from $\mathcal N(0, I_d)$.
#
# Each task gets new $U$ and $V$. So "class 2" has no meaning that lasts from one task to the next,
# and the only way to classify the query is to read the examples. What all tasks share is the
# *spectrum*, the list of singular values. It is called $\Sigma$ in training and $\Lambda$ in testing.
#
# Do sampled tasks have that spectrum, and that noise?

# %%
spectrum = icl.power_law_spectrum(K, exponent=0.5, energy=energy)
tasks = icl.sample_tasks(spectrum, counts, dim, n_tasks, query_class=0, seed=seed)

centres = tasks.centers.numpy()  # [task, class, dim]
found = np.linalg.svd(centres, compute_uv=False)
by_task = pd.DataFrame(
    {
        "spectrum_error": np.abs(found - spectrum).max(axis=1) / spectrum[0],
        "noise_variance": np.mean((tasks.query.numpy() - centres[:, 0]) ** 2, axis=1),
        "share_of_energy": np.sum(centres[:, 0] ** 2, axis=1) / (energy / K),
    }
)
by_task.head(3)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
noise, share = Estimate.mean(by_task.noise_variance), Estimate.mean(by_task.share_of_energy)
chapter.claim(
    "definition-1",
    "Definition 1",
    "Every task has the prescribed spectrum and unit noise, and each class gets an equal share of "
    "the spectrum's energy on average.",
    check=at_most(by_task.spectrum_error.max(), 1e-4)
    & agrees(noise, 1, within=0.05)
    & agrees(share, 1, within=0.05),
    evidence=f"In {n_tasks:,} tasks, singular values are off by at most "
    f"{by_task.spectrum_error.max():.0e} of the largest. The noise has variance {noise:.3f}, and "
    f"the first class holds {share:.3f} times its equal share.",
)

# %% [markdown]
# ## What stable rank looks like
#
# Two numbers summarise a spectrum $\lambda_1 \ge \dots \ge \lambda_K$: its *energy* $F$, and its
# *stable rank*,
#
# $$F = \|\Lambda\|_F^2 = \sum_i \lambda_i^2, \qquad \operatorname{sr}(\Lambda) = \frac{F}{\lambda_1^2}.$$
#
# The energy says how far the centres lie from the origin: $F/K$ is a centre's average squared
# length. The stable rank says over how many directions they spread. It is 1 when all centres lie on
# one line, and $K$ when they are orthogonal and equally long, which the paper calls *isotropic*.
#
# A row of $U$ is a unit vector, so every centre lies on an ellipsoid whose half-axes are the
# singular values. With two classes we can draw it. Watch the centres line up as the ellipse
# flattens.

# %%
turn = np.radians(32)
U = np.array([[np.cos(turn), np.sin(turn)], [np.sin(turn), -np.cos(turn)]])
scatter = chapter.random.normal(size=(2, 40, 2))  # [class, example, dim]


def two_classes(stable_rank, k):
    centre = U[k] * icl.spiked_spectrum(2, stable_rank, energy=72)
    x, y = (centre + scatter[k]).T
    return {"centre_x": centre[0], "centre_y": centre[1], "x": x, "y": y}


points = chapter.sweep(two_classes, stable_rank=[1.03, 1.3, 2], k=[0, 1])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(3, columns=3, height=2.7)
circle = np.linspace(0, 2 * np.pi, 200)
for panel, (rank, rows) in zip(axes, points.groupby("stable_rank"), strict=False):
    ends = rows.groupby("k")[["centre_x", "centre_y"]].first().to_numpy()
    wide, tall = np.linalg.norm(ends, axis=0)
    panel.plot(wide * np.cos(circle), tall * np.sin(circle), color="#aaaaaa", gid="guide")
    across, up = ends[0] - ends[1]
    panel.axline((0, 0), (-up, across), color=plots.GREY, linestyle="--", lw=1, gid="guide")
    for (k, cloud), color in zip(rows.groupby("k"), plots.COLORS, strict=False):
        panel.scatter(cloud.x, cloud.y, s=6, color=color, alpha=0.6, linewidth=0)
        panel.annotate("", ends[k], (0, 0), arrowprops={"arrowstyle": "-|>", "color": color})
    reach = 1.05 * points[["x", "y"]].abs().max(axis=None)
    panel.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
    panel.set(xlabel="first direction", ylabel="second direction", title=f"stable rank {rank:g}")
chapter.figure(
    figure,
    "two-classes",
    caption=f"Two classes with the same energy, the same $U$ and {scatter.shape[1]} examples each. "
    "Arrows are the centres. On the dashed line a point overlaps equally with both, so it is the "
    "boundary that the model below draws.",
    alt="An ellipse for each stable rank, with two arrows and two clouds of points.",
    data=points,
)

# %% [markdown]
# With more classes, look at the *overlaps* $\mu_j^\top \mu_k$. To vary the stable rank alone, the
# paper keeps $F$ fixed and uses a *spiked* spectrum: one large singular value, and $K-1$ equal small
# ones.


# %%
def overlaps(stable_rank):
    spiked = icl.spiked_spectrum(K, stable_rank, energy)
    mu = icl.sample_tasks(spiked, counts, dim, n_tasks=1, seed=seed).centers[0]
    return plots.cells(mu @ mu.T / (energy / K), "relative_overlap")


by_pair = chapter.sweep(overlaps, stable_rank=dict.fromkeys(stable_ranks))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, _ = plots.panels(by_pair.stable_rank.nunique(), columns=3, height=2.6)
for panel, (rank, rows) in zip(figure.axes, by_pair.groupby("stable_rank"), strict=True):
    matrix = Estimate.read(rows, "relative_overlap", "row", "column").value
    edges = (0.5, K + 0.5, K + 0.5, 0.5)
    image = panel.imshow(matrix, cmap=plots.DIVERGING, vmin=-2.5, vmax=2.5, extent=edges)
    panel.plot(matrix.argmax(axis=1) + 1, range(1, K + 1), "k.", markersize=7)
    panel.set(xlabel="class k", ylabel="class j", title=f"stable rank {rank:g}")
    panel.locator_params(integer=True)
    panel.grid(False)
bar = panel.inset_axes([1.05, 0, 0.05, 1])
figure.colorbar(image, cax=bar, label="overlap ÷ (F/K)", extend="both")
chapter.figure(
    figure,
    "overlaps",
    caption=f"The overlaps of {K} centres in one task for each stable rank, with a dot on the largest "
    "in each row. A dot off the diagonal is a class that overlaps more with another centre than "
    "with its own.",
    alt="A heat map of the inner products between centres, for each stable rank.",
    data=by_pair,
)

# %% [markdown]
# Keep the dots in mind. The model below scores classes by overlap, so each dot off the diagonal is a
# mistake that no number of examples will cure.
#
# Stable rank looks only at the largest singular value and the total, so very different spectra can
# share it. The library has three families, which the paper's bounds cannot tell apart.

# %%
rank = max(1, round(0.3 * K))


def excess(exponent):
    return icl.stable_rank(icl.power_law_spectrum(K, exponent, energy)) - rank


families = pd.DataFrame(
    {
        "index": range(1, K + 1),
        "spiked": icl.spiked_spectrum(K, rank, energy),
        "power law": icl.power_law_spectrum(K, brentq(excess, 0, 99), energy),
        "flat": icl.flat_spectrum(K, rank, energy),
    }
).melt("index", var_name="family", value_name="singular_value")

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(height=2.6)
plots.curves(axes, families, "index", "singular_value", by="family")
axes.set(xlabel="index i", ylabel="singular value λᵢ")
axes.legend()
chapter.figure(
    figure,
    "families",
    caption=f"Three spectra with the same energy, {energy:g}, and the same stable rank, {rank}.",
    alt="Three lists of singular values, against their index.",
    data=families,
)

# %% [markdown]
# ## Why uniformly random factors?
#
# The obvious way to draw $K$ centres is to fill a $K \times d$ matrix with Gaussian numbers. Appendix
# C.1 observes that this is already a case of Definition 1. A Gaussian matrix looks the same after
# any rotation of its rows or columns, so its factors $U$ and $V$ are uniformly random (they follow
# the *Haar measure*) and tell us nothing about its singular values.
#
# If so, we can throw away a Gaussian matrix's factors, put in fresh ones, and get a Gaussian matrix
# back. We also note the stable ranks, over which Gaussian centres give no control: choosing the spectrum
# is what Definition 1 adds.

# %%
generator = torch.Generator().manual_seed(seed)
gaussian = torch.randn(n_tasks, K, dim, generator=generator)
values = torch.linalg.svdvals(gaussian)

U = haar_frames(n_tasks, K, K, generator)
V = haar_frames(n_tasks, dim, K, generator)  # only K of its columns meet D
rebuilt = ((U * values[:, None]) @ V.mT).numpy()

by_matrix = pd.DataFrame(
    {
        "first_entry": rebuilt[:, 0, 0],
        "fourth_moment": np.mean(rebuilt**4, axis=(1, 2)),
        "product_of_squares": np.mean(rebuilt[..., 0] ** 2 * rebuilt[..., 1] ** 2, 1),
        "stable_rank": ((values / values[:, :1]) ** 2).sum(dim=1).numpy(),
    }
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, (left, right) = plots.panels(2, height=2.7)
bars = {}
for panel, name, edges in [
    (left, "first_entry", np.linspace(-4, 4, 41)),
    (right, "stable_rank", np.linspace(1, K, 81)),
]:
    density, _, _ = panel.hist(by_matrix[name], edges, density=True, alpha=0.7, linewidth=0)
    bars[name] = pd.DataFrame({"bin_start": edges[:-1], "bin_end": edges[1:], "density": density})
normal = pd.DataFrame({"x": np.linspace(-4, 4, 81)}).assign(density=lambda t: stats.norm.pdf(t.x))
left.plot(normal.x, normal.density, color=plots.COLORS[1], label="N(0, 1)")
left.set(xlabel="top-left entry, rebuilt", ylabel="density")
left.legend()
right.set(xlabel="stable rank of a Gaussian matrix", ylabel="density")
low, high = by_matrix.stable_rank.quantile([0.025, 0.975])
chapter.figure(
    figure,
    "gaussian",
    caption=f"{n_tasks:,} Gaussian matrices of size {K} × {dim}: one entry after the factors are "
    f"replaced, and the stable rank, of which 95% lie between {low:.1f} and {high:.1f}.",
    alt="A histogram of entries under the normal curve, and a histogram of stable ranks.",
    data=bars | {"normal": normal},
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
moments = Estimate.mean(by_matrix[["first_entry", "fourth_moment", "product_of_squares"]])
chapter.claim(
    "gaussian-factors",
    "Appendix C.1",
    "A Gaussian matrix is its singular values between independent, uniformly random factors.",
    check=agrees(moments, [0, 3, 1], within=0.06),
    evidence=f"In {n_tasks:,} rebuilt matrices, the top-left entry has mean {moments[0]:.3f}, entries "
    f"have fourth moment {moments[1]:.3f}, and two squared entries of a row have a mean product of "
    f"{moments[2]:.3f}. Independent Gaussians give 0, 3 and 1.",
)

# %% [markdown]
# ## The model
#
# A prompt of $M$ examples becomes a matrix $E$. Each column holds an input above its one-hot label,
# and the last holds the query $x$ above a blank. One layer of *linear* self-attention, which is
# attention without the softmax, updates it:
#
# $$E \;\mapsto\; E + \tfrac1M\, W^V E\, M_\star\, E^\top W^{KQ} E.$$
#
# The mask $M_\star$ stops the query from attending to itself. The paper fixes $W^V$ to copy labels,
# and lets $W^{KQ}$ compare inputs through a $d \times d$ matrix $W$, the only thing that is trained.
# The prediction is whatever the layer writes into the blank. Multiplied out, its $k$-th entry is
#
# $$\hat y_k = \hat\mu_k^\top W x, \qquad \hat\mu_k = \frac1M \sum_{\text{examples } j \text{ of class } k} x^{(j)},$$
#
# and the answer is the class with the largest entry. Here are both forms, with a random $W$.

# %%
W = torch.randn(dim, dim, generator=generator)
M = sum(counts)
value = torch.block_diag(torch.zeros(dim, dim), torch.eye(K))
key_query = torch.block_diag(W, torch.zeros(K, K))


def both_forms(task, mask_query=True):
    inputs, query = tasks.inputs[task], tasks.query[task]
    one_hot, blank = torch.eye(K)[tasks.labels[task]], torch.zeros(K)
    E = torch.vstack([torch.hstack([inputs, one_hot]), torch.hstack([query, blank])]).T
    mask = torch.diag(torch.tensor([1.0] * M + [0.0 if mask_query else 1.0]))
    updated = E + value @ E @ mask @ E.T @ key_query @ E / M

    signal_vectors = one_hot.T @ inputs / M
    reduced = signal_vectors @ W @ query
    return {"k": range(K), "as_written": updated[dim:, -1], "reduced": reduced}


logits = chapter.sweep(both_forms, task=range(min(n_tasks, 200)))
logits.head(3)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
difference = (logits.as_written - logits.reduced).abs().max() / logits.reduced.abs().max()
chapter.claim(
    "reduced-form",
    "Section 2.1",
    r"Masked linear self-attention on the prompt matrix predicts $\hat\mu_k^\top W x$.",
    check=at_most(difference, 1e-4),
    evidence=f"On {logits.task.nunique()} tasks, the two forms differ by at most {difference:.0e} of "
    "the largest logit, in single precision.",
)

# %% [markdown]
# Two features of this formula drive the rest of the book.
#
# 1. The score is an **overlap, not a distance**. A long centre that points roughly the right way
#    beats the query's own short one. [Theorem 5](theorem_5.ipynb) is about that.
# 2. The *signal vector* $\hat\mu_k$ is a **sum, not an average**: it is divided by the prompt's
#    length, not by the class's own count. A class with more examples gets a louder vote.
#    [Theorem 6](theorem_6.ipynb) is about that.
#
# ## Training, and what the theorems assume
#
# Training minimises the cross-entropy on $B$ balanced tasks with spectrum $\Sigma$. Run for long
# enough, gradient descent turns $W$ towards the *max-margin solution*: the smallest matrix that gives
# the right class a lead of at least 1 in every training task,
#
# $$W_{MM} = \arg\min \|W\|_F^2 \quad \text{subject to} \quad (\hat\mu_{k^*} - \hat\mu_k)^\top W x \ge 1.$$
#
# The theorems are about this matrix. They put three conditions on the training tasks, a technical one
# on gradient descent ([Assumption 10](implicit_bias.ipynb)), and none on the test spectrum. Here
# $\sigma_1$ is the largest singular value of $\Sigma$, and $6\delta$ bounds the chance of an unlucky
# training set.
#
# > **Assumption 2.** The training centres are nearly isotropic: $\operatorname{sr}(\Sigma) \ge c_s K$.
# >
# > **Assumption 3.** They stand out from the noise: $\sigma_1^2 \ge c_\sigma d$.
# >
# > **Assumption 4.** There are many classes: $d \ge K \ge \max(3,\, C \log^2(B^2K^2/\delta))$.
#
# The paper does not give the constants. So we ask which constants its own experiments (appendix J.1:
# $d = 20$, and 10,000 batches of 128 tasks) would allow.


# %%
def largest_constants(K):
    trial = {"c_s": 0.5, "c_sigma": 1, "c_log": 1}
    sigma = icl.training_spectrum(K)
    checks = icl.check_assumptions(sigma, 20, 10_000 * 128, delta=0.1, **trial)
    largest = (check.largest_constant for check in checks.values())
    return dict(zip(["c_s", "c_sigma", "C"], largest, strict=True))


allowed = chapter.sweep(largest_constants, K=[5, 10])
allowed

# %% tags=["hide-input"] jupyter={"source_hidden": true}
c_s, c_sigma, C = allowed.c_s, allowed.c_sigma, allowed.C
fewest_classes = next(n for n in range(3, 10_000) if np.log(6 * n**2) ** 2 <= n)
chapter.claim(
    "assumption-2",
    "Assumption 2",
    "The paper's training spectra have a stable rank of about $0.6K$.",
    check=agrees(c_s, 0.6, within=0.05),
    evidence=f"It is {c_s[0]:.2f} $K$ for 5 classes and {c_s[1]:.2f} $K$ for 10.",
)
chapter.claim(
    "assumption-3",
    "Assumption 3",
    r"The paper's training spectra stand out from the noise, taking $c_\sigma = 1$.",
    check=at_least(c_sigma, 1),
    evidence=rf"$\sigma_1^2/d$ is {c_sigma[0]:.1f} for 5 classes and {c_sigma[1]:.1f} for 10.",
)
chapter.claim(
    "assumption-4",
    "Assumption 4",
    "There are enough classes for the theorems to apply.",
    check=None,
    evidence=rf"The constant $C$ is not given. With $\delta = 0.1$, the paper's experiments would need "
    rf"$C \le {C[0]:.4f}$ (5 classes) or $C \le {C[1]:.4f}$ (10). With $C = 1$, "
    rf"even a single training task and $\delta = 1/6$ need {fewest_classes} classes. So experiments of this size, ours "
    "included, probe the theorems' trends and not their guarantee.",
)

# %% [markdown]
# ## Try it
#
# **Exercise 1.** One task can be lucky. Over many tasks, what share of the dots lie off the diagonal at
# each stable rank? The [next chapter](theorem_5.ipynb) finds the stable rank above which none ever does.


# %% tags=["solution"] jupyter={"source_hidden": true}
def off_diagonal(stable_rank):
    mu = icl.sample_tasks(
        icl.spiked_spectrum(K, stable_rank, energy), counts, dim, seed=seed
    ).centers
    wrong = (mu @ mu[:, 0, :, None]).argmax(dim=1) != 0
    return f"{Estimate.frequency(int(wrong.sum()), len(wrong)):.1%} at stable rank {stable_rank:g}"


shares = "; ".join(off_diagonal(rank) for rank in sorted({1, 1.5, 2, (K + 2) / 2}))
chapter.solution(f"All rows are alike, so we look at the first, in 1,000 tasks: {shares}.")

# %% [markdown]
# **Exercise 2.** Make the dimension 25 times as large. Where do the Gaussian matrices' stable ranks
# move, and why does that make Gaussian centres a poor model of real embeddings?

# %% tags=["solution"] jupyter={"source_hidden": true}
wide = Estimate.mean(
    [icl.stable_rank(chapter.random.normal(size=(K, 25 * dim))) for _ in range(100)]
)
chapter.solution(
    f"The mean goes from {by_matrix.stable_rank.mean():.2f} to {wide:.2f} (100 matrices), of a "
    f"possible {K}. In many dimensions independent Gaussian vectors are nearly orthogonal and equally "
    "long, whereas real class centres share directions."
)

# %% [markdown]
# **Exercise 3.** Let the query attend to itself, with `mask_query=False`. Does the prediction change?
# Which entries of $E$ explain that?

# %% tags=["solution"] jupyter={"source_hidden": true}
change = (both_forms(0, mask_query=False)["as_written"] - both_forms(0)["as_written"]).abs().max()
chapter.solution(
    f"The logits of the first task change by {change:.1g}. The layer copies labels, and the query's "
    "label is blank: however much it attends to itself, it copies zeros."
)
