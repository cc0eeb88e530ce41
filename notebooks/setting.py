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
# the shape of the cloud of class centres. This chapter covers section 2 and appendices A and C.1: the
# tasks, their shape, and the model.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
counts: list[int] = [3, 3, 3, 3, 3, 3, 3, 3, 3, 3]  # examples in each class; K is its length
dim: int = 20  # input dimension d, at least K
energy: float = 480.0  # sum of the squared singular values, F
stable_ranks: list[float] = None  # spectra to compare; by default 1.2, 0.3 K and K
n_tasks: int = None  # tasks behind each estimate; by default set by the profile

# %% tags=["hide-input"] jupyter={"source_hidden": true}
import numpy as np
import pandas as pd

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, listed, plots
from isotropy_icl.stats import Estimate

chapter = Chapter(globals(), n_tasks={"smoke": 500, "recorded": 5_000, "paper": 200_000})

# %% [markdown]
# ## A task
#
# There are $K$ classes of points in $d \ge K$ dimensions.
#
# > **Definition 1.** Fix $K$ singular values, on the diagonal of a $K \times d$ matrix $D$; a
# > number of examples $S_k$ for each class; and the query's class. Draw orthogonal matrices $U$
# > and $V$ uniformly at random. The class centres $\mu_1, \dots, \mu_K$ are the rows of $U D V^\top$.
# > Every example, and the query, is its class's centre plus noise from $\mathcal N(0, I_d)$.
#
# Each task gets new $U$ and $V$. So "class 2" has no meaning that lasts from one task to the next,
# and the only way to classify the query is to read the examples. What all tasks share is the
# *spectrum*, the list of singular values. It is called $\Sigma$ in training and $\Lambda$ in testing.
# Appendix C.1 borrows the uniform $U$ and $V$ from matrices with Gaussian entries.
#
# ## What stable rank looks like
#
# Two numbers summarise a spectrum $\lambda_1 \ge \dots \ge \lambda_K$: its *energy* $F$, and its
# *stable rank* $r$,
#
# $$F = \sum_i \lambda_i^2, \qquad r = \frac{F}{\lambda_1^2}.$$
#
# The energy says how far the centres lie from the origin: the *signal* $m = F/K$ is a centre's average
# squared length. The stable rank says over how many directions they spread. It is 1 when all centres
# lie on one line, and $K$ when they are orthogonal and equally long, which the paper calls *isotropic*.
#
# A row of $U$ is a unit vector, so every centre lies on an ellipsoid whose half-axes are the
# singular values. With two classes we can draw it. Watch the centres line up as the ellipse
# flattens.

# %%
turn = np.radians(32)
U = np.array([[np.cos(turn), np.sin(turn)], [np.sin(turn), -np.cos(turn)]])
noise = np.random.default_rng(chapter.seed("noise")).normal(size=(2, 40, 2))


def two_classes(stable_rank, k):
    centre = U[k] * icl.spiked_spectrum(2, stable_rank, energy=72)
    x, y = (centre + noise[k]).T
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
    caption=f"Two classes with the same energy, the same $U$ and {noise.shape[1]} examples each. "
    "Arrows are the centres. On the dashed line a point has the same inner product with both, "
    "so it is the boundary that the model below draws.",
    alt="An ellipse for each stable rank, with two arrows and two clouds of points.",
    data=points,
)

# %% [markdown]
# With more classes, look at the *overlaps* $\mu_j^\top \mu_k$. To vary the stable rank alone, the
# paper keeps $F$ fixed and uses a *spiked* spectrum: one large singular value, and $K-1$ equal small
# ones.

# %%
K = len(counts)
ranks = sorted(set(stable_ranks or [1.2, max(1.5, round(0.3 * K, 1)), K]))


def overlaps_at(stable_rank, n_tasks):
    spectrum = icl.spiked_spectrum(K, stable_rank, energy)
    centres = icl.sample_tasks(spectrum, counts, dim, n_tasks, seed=seed).centers
    return (centres @ centres.mT).numpy() / (energy / K)


def one_task(stable_rank):
    return plots.cells(overlaps_at(stable_rank, 1)[0], "overlap")


by_pair = chapter.sweep(one_task, stable_rank=ranks)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, _ = plots.panels(by_pair.stable_rank.nunique(), columns=3, height=2.6)
for panel, (rank, rows) in zip(figure.axes, by_pair.groupby("stable_rank"), strict=True):
    matrix = rows.overlap.to_numpy().reshape(K, K)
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
# The model below scores classes by overlap, so each dot off the diagonal is a mistake that no number of
# examples will cure.
#
# Stable rank looks only at the largest singular value and the total, so very different spectra can
# share it. The opposite of a spiked spectrum is a *flat* one, with $r$ equal values and zeros after
# them. The paper's bounds cannot tell the two apart, but [the model can](theorem_5.ipynb).
#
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
# The prediction is whatever the layer writes into the blank. Multiplied out, class $k$'s score is
#
# $$\hat y_k = \hat\mu_k^\top W x, \qquad \hat\mu_k = \frac1M \sum_{j \text{ in class } k} x^{(j)},$$
#
# and the answer is the class with the largest score. Here are both forms, with a random $W$.

# %%
W = np.random.default_rng(chapter.seed("W")).normal(size=(dim, dim))
task = icl.sample_tasks(icl.spiked_spectrum(K, K, energy), counts, dim, 1, seed=seed)


def as_written(mask_query=True):
    M, inputs, query = sum(counts), task.inputs[0].numpy(), task.query[0].numpy()
    one_hot = np.eye(K)[task.labels[0]]
    E = np.block([[inputs, one_hot], [query, np.zeros(K)]]).T
    value = np.diag([0] * dim + [1] * K)
    mask = np.diag([1] * M + [0 if mask_query else 1])
    key_query = np.pad(W, (0, K))
    return (E + value @ E @ mask @ E.T @ key_query @ E / M)[dim:, -1]


reduced = icl.linear_attention(task, W)[0]
pd.DataFrame({"as_written": as_written(), "reduced": reduced}).head(3)

# %% [markdown]
# Two features of this formula drive the rest of the book.
#
# 1. The score is an **overlap, not a distance**. A long centre that points roughly the right way
#    beats the query's own short one. Theorem 5 bounds how often.
# 2. The vector $\hat\mu_k$ is a **sum, not an average**: it is divided by the prompt's
#    length, not by the class's own count. A class with more examples gets a louder vote.
#    Theorem 6 covers that.
#
# ## Training, and what the theorems assume
#
# Training minimises the cross-entropy on $B$ balanced tasks with spectrum $\Sigma$. Run for long
# enough, [gradient descent](implicit_bias.ipynb) turns $W$ towards the *max-margin solution*: the matrix of
# smallest Frobenius norm that gives the right class a lead, or *margin*, of at least 1 in every
# training task.
#
# The theorems are about this matrix. They put three conditions on the training tasks, a technical one
# on gradient descent (Assumption 10), and none on the test spectrum. Here $\sigma_1$ is the largest
# singular value of $\Sigma$, and $6\delta$ bounds the chance of an unlucky training set.
#
# > **Assumption 2.** The training centres are nearly isotropic: their stable rank is at least $c_s K$.
# >
# > **Assumption 3.** They stand out from the noise: $\sigma_1^2 \ge c_\sigma d$.
# >
# > **Assumption 4.** There are many classes: $K \ge 3$, and $K \ge C \ln^2(B^2K^2/\delta)$.
#
# The paper does not give the constants. We find the largest that its experiments allow: appendix J.1
# has $d = 20$, and 10,000 batches of 128 tasks.


# %%
def largest_constants(K):
    trial = {"c_s": 0.5, "c_sigma": 1, "c_log": 1}
    sigma = icl.training_spectrum(K)
    checks = icl.check_assumptions(sigma, 20, 10_000 * 128, delta=0.1, **trial)
    largest = (check.largest_constant for check in checks.values())
    return dict(zip(["c_s", "c_sigma", "C"], largest, strict=True))


fewest_classes = next(n for n in range(3, 10_000) if np.log(6 * n**2) ** 2 <= n)
chapter.sweep(largest_constants, K=[5, 10])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.say(
    rf"The first two are ordinary constants, but $C$ would have to be tiny. With $C = 1$, even a single "
    rf"training task and $\delta = 1/6$ need {fewest_classes} classes. So experiments with 5 or 10 classes "
    "probe the theorems' trends, and not their guarantee."
)

# %% [markdown]
# ## Try it
#
# **Exercise 1.** Over many tasks, what share of the dots lie off the diagonal at each stable rank?


# %% tags=["solution"] jupyter={"source_hidden": true}
def off_diagonal(stable_rank):
    wrong = overlaps_at(stable_rank, n_tasks)[:, 0].argmax(axis=1) != 0
    return f"{Estimate.mean(wrong):.1%} at stable rank {stable_rank:g}"


shares = listed(off_diagonal(rank) for rank in sorted({1, 1.5, 2, (K + 2) / 2}))
chapter.solution(f"All rows are alike, so we look at the first, in {n_tasks:,} tasks: {shares}.")

# %% [markdown]
# **Exercise 2.** Let the query attend to itself, with `mask_query=False`. Does the prediction change?

# %% tags=["solution"] jupyter={"source_hidden": true}
change = np.abs(as_written(mask_query=False) - as_written()).max()
chapter.solution(
    f"The scores change by {change:.1g}. The layer copies labels, and the query's label is blank: "
    "however much it attends to itself, it copies zeros."
)
