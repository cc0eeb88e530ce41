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

# %% tags=["hide-input"]
import numpy as np
import pandas as pd
import torch
from scipy import stats
from scipy.optimize import brentq

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_least, at_most
from isotropy_icl.tasks.haar import haar_frames

chapter = Chapter(globals(), n_tasks={"smoke": 2_000, "recorded": 20_000, "paper": 200_000})
n_classes = len(counts)
stable_ranks = stable_ranks or [1.2, max(1.5, round(0.3 * n_classes, 1)), n_classes]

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

# %%
spectrum = icl.power_law_spectrum(n_classes, exponent=0.5, energy=energy)
tasks = icl.sample_tasks(spectrum, counts, dim, n_tasks, query_class=0, seed=seed)
tasks

# %% tags=["hide-input"]
spectrum_error = np.abs(
    np.linalg.svd(tasks.centers[:1000], compute_uv=False) / spectrum[0] - spectrum / spectrum[0]
).max()
query_noise = (tasks.query - tasks.centers[:, 0]).numpy()
noise_variance = Estimate.mean((query_noise**2).mean(axis=1))
centre_energy = Estimate.mean((tasks.centers[:, 0] ** 2).sum(dim=1).numpy() / (energy / n_classes))
chapter.claim(
    "definition-1",
    "Definition 1",
    "Every task has the prescribed spectrum and unit noise, and each class gets an equal share of "
    "the spectrum's energy on average.",
    check=at_most(spectrum_error, 1e-4)
    & agrees(noise_variance, 1, within=0.05)
    & agrees(centre_energy, 1, within=0.05),
    evidence=f"The singular values of {min(n_tasks, 1000):,} tasks are off by at most "
    f"{spectrum_error:.0e} of the largest. Over {n_tasks:,} tasks the noise has variance "
    f"{noise_variance:.3f}, and the first class holds {centre_energy:.3f} times its equal share.",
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
# singular values. With two classes we can draw it.

# %% tags=["hide-input"]
figure, axes = plots.panels(3, columns=3, height=2.7)
turn, circle = np.radians(32), np.linspace(0, 2 * np.pi, 200)
rotation = np.array([[np.cos(turn), np.sin(turn)], [np.sin(turn), -np.cos(turn)]])
clouds = np.random.default_rng(seed).normal(size=(2, 40, 2))
rows = []
for panel, rank in zip(axes, (1.03, 1.3, 2), strict=True):
    half_axes = icl.spiked_spectrum(2, rank, energy=72)
    centers = rotation * half_axes
    panel.plot(half_axes[0] * np.cos(circle), half_axes[1] * np.sin(circle), color="#aaaaaa")
    apart = centers[0] - centers[1]
    panel.axline((0, 0), (-apart[1], apart[0]), color=plots.GREY, linestyle="--", linewidth=1)
    for k, color in enumerate(plots.COLORS[:2]):
        panel.scatter(*(centers[k] + clouds[k]).T, s=6, color=color, alpha=0.6, linewidth=0)
        panel.annotate("", centers[k], (0, 0), arrowprops={"arrowstyle": "-|>", "color": color})
        rows += [(rank, k, *point) for point in centers[k] + clouds[k]]
    panel.set(xlim=(-10, 10), ylim=(-10, 10), aspect="equal", title=f"stable rank {rank:g}")
    panel.set(xlabel="first direction", ylabel="second direction")
chapter.figure(
    figure,
    "two-classes",
    caption="Two classes with the same energy, the same $U$ and 40 examples each. Arrows are the "
    "centres. On the dashed line a point overlaps equally with both, so it is the boundary that "
    "the model below draws. As the ellipse flattens the centres line up, until both classes lie "
    "on one side of it.",
    alt="Three ellipses, from nearly flat to round, each with two arrows and two clouds of points.",
    data=pd.DataFrame(rows, columns=["stable_rank", "class", "first", "second"]),
)

# %% [markdown]
# With more classes, look at the *overlaps* $\mu_j^\top \mu_k$. To vary the stable rank alone, the
# paper keeps $F$ fixed and uses a *spiked* spectrum: one large singular value, and $K-1$ equal small
# ones.

# %% tags=["hide-input"]
figure, _ = plots.panels(len(stable_ranks), columns=3, height=2.6)
rows = []
for panel, rank in zip(figure.axes, stable_ranks, strict=True):
    task = icl.sample_tasks(icl.spiked_spectrum(n_classes, rank, energy), counts, dim, 1, seed=seed)
    overlaps = (task.centers[0] @ task.centers[0].T).numpy() / (energy / n_classes)
    image = panel.imshow(overlaps, cmap=plots.DIVERGING, vmin=-2.5, vmax=2.5)
    panel.plot(overlaps.argmax(axis=1), range(n_classes), "k.", markersize=7)
    panel.set(xlabel="class k", ylabel="class j", title=f"stable rank {rank:g}")
    panel.locator_params(integer=True)
    panel.grid(False)
    rows += [(rank, j, k, value) for (j, k), value in np.ndenumerate(overlaps)]
figure.colorbar(image, cax=panel.inset_axes([1.05, 0, 0.05, 1]), label="overlap ÷ (F/K)")
chapter.figure(
    figure,
    "overlaps",
    caption=f"The overlaps of {n_classes} centres in one task for each stable rank, with a dot on "
    "the largest in each row. A dot off the diagonal is a class that overlaps more with another "
    "centre than with its own.",
    alt="Heat maps of inner products between centres. The diagonal stands out as stable rank grows.",
    data=pd.DataFrame(rows, columns=["stable_rank", "class_j", "class_k", "overlap"]),
)

# %% [markdown]
# Keep the dots in mind. The model below scores classes by overlap, so each dot off the diagonal is a
# mistake that no number of examples will cure.
#
# Stable rank looks only at the largest singular value and the total, so very different spectra can
# share it. The library has three families.

# %% tags=["hide-input"]
rank = max(1, round(0.3 * n_classes))
exponent = brentq(lambda p: icl.stable_rank(icl.power_law_spectrum(n_classes, p, 1)) - rank, 0, 99)
families = {
    "spiked": icl.spiked_spectrum(n_classes, rank, energy),
    "power law": icl.power_law_spectrum(n_classes, exponent, energy),
    "flat": icl.flat_spectrum(n_classes, rank, energy),
}
figure, axes = plots.panels(height=2.6)
index = np.arange(1, n_classes + 1)
for (name, values), marker in zip(families.items(), "os^", strict=True):
    axes.plot(index, values, marker=marker, label=name)
axes.set(xlabel="index i", ylabel="singular value λᵢ")
axes.legend()
chapter.figure(
    figure,
    "families",
    caption=f"Three spectra with the same energy, {energy:g}, and the same stable rank, {rank}. "
    "The paper's bounds cannot tell them apart.",
    alt="Three lists of singular values that start at the same height and fall in different ways.",
    data=pd.DataFrame({"index": index, **families}),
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
# back.

# %%
generator = torch.Generator().manual_seed(seed)
gaussian = torch.randn(n_tasks, n_classes, dim, generator=generator)
singular_values = torch.linalg.svdvals(gaussian)

U = haar_frames(n_tasks, n_classes, n_classes, generator)
V = haar_frames(n_tasks, dim, n_classes, generator)  # only K of its columns meet D
rebuilt = ((U * singular_values[:, None]) @ V.mT).numpy()

# %% tags=["hide-input"]
gaussian_ranks = ((singular_values / singular_values[:, :1]) ** 2).sum(dim=1).numpy()
figure, (left, right) = plots.panels(2, height=2.7)
edges, rank_edges = np.linspace(-4, 4, 41), np.linspace(1, n_classes, 81)
density, _, _ = left.hist(rebuilt[:, 0, 0], edges, density=True, alpha=0.7, label="rebuilt")
left.plot(edges, stats.norm.pdf(edges), color=plots.COLORS[1], label="N(0, 1)")
left.set(xlabel="top-left entry", ylabel="density")
left.legend()
rank_density, _, _ = right.hist(gaussian_ranks, rank_edges, density=True, alpha=0.7, linewidth=0)
right.set(xlabel="stable rank of a Gaussian matrix", ylabel="density")
narrow = np.quantile(gaussian_ranks, [0.025, 0.975])
chapter.figure(
    figure,
    "gaussian",
    caption=f"{n_tasks:,} Gaussian matrices of size {n_classes} × {dim}. With fresh factors, an entry "
    f"is Gaussian again. But 95% of the stable ranks lie between {narrow[0]:.1f} and {narrow[1]:.1f}: "
    "Gaussian centres give no control over the spectrum, and Definition 1 adds exactly that.",
    alt="A histogram that follows the normal curve, and a narrow histogram of stable ranks.",
    data=pd.concat(
        [
            pd.DataFrame({"quantity": "entry", "bin_start": edges[:-1], "density": density}),
            pd.DataFrame(
                {"quantity": "rank", "bin_start": rank_edges[:-1], "density": rank_density}
            ),
        ]
    ),
)

products = [rebuilt[:, 0, 0], rebuilt**4, rebuilt[:, :, 0] ** 2 * rebuilt[:, :, 1] ** 2]
moments = Estimate.mean([p.reshape(n_tasks, -1).mean(axis=1) for p in products], axis=1)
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
# and the answer is the class with the largest entry. Here are both forms on one task, with a random
# $W$.

# %%
W = torch.randn(dim, dim, generator=generator)
inputs, query, M = tasks.inputs[0], tasks.query[0], sum(counts)
one_hot = torch.eye(n_classes)[tasks.labels[0]]

blank = torch.zeros(n_classes)
E = torch.vstack([torch.hstack([inputs, one_hot]), torch.hstack([query, blank])]).T
value = torch.block_diag(torch.zeros(dim, dim), torch.eye(n_classes))
key_query = torch.block_diag(W, torch.zeros(n_classes, n_classes))
mask = torch.diag(torch.tensor([1.0] * M + [0.0]))
as_written = (E + value @ E @ mask @ E.T @ key_query @ E / M)[dim:, -1]

signal_vectors = one_hot.T @ inputs / M
reduced = signal_vectors @ W @ query

# %% tags=["hide-input"]
batch = icl.sample_tasks(spectrum, counts, dim, 200, seed=seed)
literal_logits = icl.linear_attention(batch, W, literal=True)
differences = [
    float((a - b).abs().max() / b.abs().max())
    for a, b in [(as_written, reduced), (literal_logits, icl.linear_attention(batch, W))]
]
chapter.claim(
    "reduced-form",
    "Section 2.1",
    r"Masked linear self-attention on the prompt matrix predicts $\hat\mu_k^\top W x$.",
    check=at_most(differences, 1e-4),
    evidence=f"On the task above and {len(batch)} more, the two forms differ by at most "
    f"{max(differences):.0e} of the largest logit, in single precision.",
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
checks = {
    K: icl.check_assumptions(
        icl.training_spectrum(K),
        dim=20,
        n_tasks=10_000 * 128,
        delta=0.1,
        c_s=0.5,
        c_sigma=1,
        c_log=1,
    )
    for K in (5, 10)
}

# %% tags=["hide-input"]
largest = {n: [checks[K][n].largest_constant for K in checks] for n in (2, 3, 4)}
fewest_classes = next(K for K in range(3, 10_000) if np.log(6 * K**2) ** 2 <= K)
chapter.claim(
    "assumption-2",
    "Assumption 2",
    "The paper's training spectra have a stable rank of about $0.6K$.",
    check=agrees(largest[2], 0.6, within=0.05),
    evidence=f"It is {largest[2][0]:.2f} $K$ for 5 classes and {largest[2][1]:.2f} $K$ for 10.",
)
chapter.claim(
    "assumption-3",
    "Assumption 3",
    r"The paper's training spectra stand out from the noise, taking $c_\sigma = 1$.",
    check=at_least(largest[3], 1),
    evidence=rf"$\sigma_1^2/d$ is {largest[3][0]:.1f} for 5 classes and {largest[3][1]:.1f} for 10.",
)
chapter.claim(
    "assumption-4",
    "Assumption 4",
    "There are enough classes for the theorems to apply.",
    check=None,
    evidence=rf"The constant $C$ is not given. With $\delta = 0.1$, the paper's experiments would need "
    rf"$C \le {largest[4][0]:.4f}$ (5 classes) or $C \le {largest[4][1]:.4f}$ (10). With $C = 1$, "
    rf"even a single training task and $\delta = 1/6$ need {fewest_classes} classes. So experiments of this size, ours "
    "included, probe the theorems' trends and not their guarantee.",
)

# %% [markdown]
# ## Try it
#
# 1. Set `stable_ranks` to `[1, 1.5, 2]`. At which value does the last dot reach the diagonal? The
#    [next chapter](theorem_5.ipynb) finds the stable rank above which that is so in *every* task.
# 2. Set `dim` to 500. Where do the Gaussian matrices' stable ranks move, and why does that make
#    Gaussian centres a poor model of real embeddings?
# 3. In the cell with both forms, replace `mask` by the identity. The prediction does not change.
#    Which entry of $E$ explains that?
