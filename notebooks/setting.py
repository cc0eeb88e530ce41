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
# A model is shown a [prompt](../glossary.md#term-prompt): a few labelled points, and one unlabelled
# point, the [query](../glossary.md#term-query). It must name the query's class without changing any
# of its weights. This is [in-context learning](../glossary.md#term-in-context-learning).
#
# **What makes one such prompt harder than another?** The paper's answer is the way in which the
# classes are spread out in space. This chapter shows how the paper draws its prompts, how it measures
# that spread, and which model it studies (its section 2, and appendices A and C.1).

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

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, listed, plots
from isotropy_icl.stats import Estimate, agrees

chapter = Chapter(globals(), n_tasks={"smoke": 500, "recorded": 5_000, "paper": 200_000})

# %% [markdown]
# ## A task
#
# Where do the prompts come from? There are $K$ classes of points in $d$ dimensions, with $d \ge K$.
# Each class is a round cloud about its own [centre](../glossary.md#term-centre). A
# [task](../glossary.md#term-task) is one random choice of centres, with a prompt drawn from their
# clouds.
#
# Stack the $K$ centres as the rows of a matrix. Its
# [singular values](../glossary.md#term-singular-value) say how far the centres reach along each of
# their main directions. The list of them is the [spectrum](../glossary.md#term-spectrum). The paper
# fixes the spectrum, and leaves everything else to chance.
#
# > **Definition 1.** Fix $K$ singular values, on the diagonal of a $K \times d$ matrix $D$; a
# > number of examples $S_k$ for each class $k$; and the query's class. Draw orthogonal matrices $U$
# > and $V$ uniformly at random. The class centres $\mu_1, \dots, \mu_K$ are the rows of $U D V^\top$.
# > Every example, and the query, is its class's centre plus noise from $\mathcal N(0, I_d)$.
#
# An orthogonal matrix is a rotation, perhaps with a reflection. Each task gets a new $U$ and a new
# $V$. So "class 2" has no meaning that lasts from one task to the next, and the only way to classify
# the query is to read the examples. The paper writes $\Sigma$ in place of $D$ for the training tasks,
# and $\Lambda$ for the test tasks.
#
# Why uniform rotations? They arise by themselves when every coordinate of every centre is an independent
# standard Gaussian. Such centres also have the form $U D V^\top$, with a uniformly random $U$ and $V$, but
# their spectrum is random too. The paper sets the spectrum by hand, so that it can study the spectrum's
# effect (appendix C.1).
#
# ## What stable rank looks like
#
# How can we say in one number how well the centres are spread out? Write the spectrum as
# $\lambda_1 \ge \dots \ge \lambda_K$. The paper sums it up by its
# [energy](../glossary.md#term-energy) $F$ and its [stable rank](../glossary.md#term-stable-rank) $r$:
#
# $$F = \sum_i \lambda_i^2, \qquad r = \frac{F}{\lambda_1^2}.$$
#
# The energy says how far the centres lie from the origin. Divided by the number of classes, it is a
# centre's average squared length, which we call the [signal](../glossary.md#term-signal) $m = F/K$.
#
# The stable rank says over how many directions the centres spread. It is 1 when they all lie on one
# line. It is $K$ when they are at right angles and equally long, which the paper calls
# [isotropic](../glossary.md#term-isotropy).
#
# With two classes we can draw this. The two centres lie on an ellipse whose half-axes are the two
# singular values. We keep the energy fixed, and change only the stable rank.
#
# In the code, `icl` is the book's library. `chapter.sweep` calls a function at every combination of the
# values that it is given, and collects the results in a table. Sizes such as `counts` and `dim` are
# set in the folded parameters at the top.

# %%
turn = np.radians(32)
U = np.array([[np.cos(turn), np.sin(turn)], [np.sin(turn), -np.cos(turn)]])
n_points = 40
random = np.random.default_rng(chapter.seed("noise"))
noise = random.normal(size=(2, n_points, 2))  # [class, example, coordinate]


def two_classes(stable_rank, k):
    spectrum = icl.spiked_spectrum(2, stable_rank, energy=72)
    centre = U[k] * spectrum  # row k of U D; we take V = I
    x, y = (centre + noise[k]).T
    return {"centre_x": centre[0], "centre_y": centre[1], "x": x, "y": y}


points = chapter.sweep(two_classes, stable_rank=[1.03, 1.3, 2], k=[0, 1])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(3, columns=3, height=2.7)
circle = np.linspace(0, 2 * np.pi, 200)
reach = 1.05 * points[["x", "y"]].abs().max(axis=None)
for panel, (rank, rows) in zip(axes, points.groupby("stable_rank"), strict=False):
    ends = rows.groupby("k")[["centre_x", "centre_y"]].first().to_numpy()
    wide, tall = np.linalg.norm(ends, axis=0)
    panel.plot(wide * np.cos(circle), tall * np.sin(circle), color="#aaaaaa", gid="guide")
    across, up = ends[0] - ends[1]
    panel.axline((0, 0), (-up, across), color=plots.GREY, linestyle="--", lw=1, gid="guide")

    for k, cloud in rows.groupby("k"):
        color = plots.COLORS[k]
        panel.scatter(cloud.x, cloud.y, s=6, color=color, alpha=0.6, linewidth=0)
        arrow = {"arrowstyle": "-|>", "color": color}
        panel.annotate("", ends[k], (0, 0), arrowprops=arrow)
    panel.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
    panel.set(xlabel="first direction", ylabel="second direction")
    panel.set_title(f"stable rank {rank:g}")

chapter.figure(
    figure,
    "two-classes",
    caption="At a low stable rank the two centres (the arrows) nearly line up, and their clouds of "
    f"{n_points} examples run together. At stable rank 2 they stand at right angles. The dashed line "
    "is where the paper's model, which we meet below, switches from one answer to the other. At the "
    "lowest stable rank both centres lie on the same side of that line, so they get the same answer.",
    alt="An ellipse for each stable rank, with two arrows and two clouds of points.",
    data=points,
)

# %% [markdown]
# With more classes we cannot draw the centres, so we look at their
# [overlaps](../glossary.md#term-overlap). The overlap of two centres is their inner product
# $\mu_j^\top \mu_k$. To vary the stable rank at a fixed energy, the paper uses a
# [spiked spectrum](../glossary.md#term-spiked-spectrum): one large singular value, and $K-1$ equal
# small ones.

# %%
K = len(counts)
middle_rank = max(1.5, round(0.3 * K, 1))
ranks = sorted(set(stable_ranks or [1.2, middle_rank, K]))


def overlaps_at(stable_rank, n_tasks):
    """[task, class, class]: the overlaps of the centres, divided by the signal."""
    spectrum = icl.spiked_spectrum(K, stable_rank, energy)
    tasks = icl.sample_tasks(spectrum, counts, dim, n_tasks, seed=seed)
    overlaps = tasks.centers @ tasks.centers.mT
    return overlaps.numpy() / (energy / K)


def one_task(stable_rank):
    overlaps = overlaps_at(stable_rank, n_tasks=1)
    return plots.cells(overlaps[0], "overlap")


by_pair = chapter.sweep(one_task, stable_rank=ranks)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, _ = plots.panels(len(ranks), columns=3, height=2.6)
edges = (0.5, K + 0.5, K + 0.5, 0.5)
for panel, (rank, rows) in zip(figure.axes, by_pair.groupby("stable_rank"), strict=True):
    matrix = rows.overlap.to_numpy().reshape(K, K)
    image = panel.imshow(matrix, cmap=plots.DIVERGING, vmin=-2.5, vmax=2.5, extent=edges)
    largest = matrix.argmax(axis=1) + 1
    panel.plot(largest, range(1, K + 1), "k.", markersize=7)
    panel.set(xlabel="class k", ylabel="class j", title=f"stable rank {rank:g}")
    panel.locator_params(integer=True)
    panel.grid(False)
bar = panel.inset_axes([1.05, 0, 0.05, 1])
figure.colorbar(image, cax=bar, label="overlap ÷ signal", extend="both")

chapter.figure(
    figure,
    "overlaps",
    caption=f"The overlaps of {K} centres, in one task for each stable rank. A dot marks the largest "
    "overlap in each row. A dot off the diagonal is a class whose centre overlaps more with another "
    "centre than with itself.",
    alt="A heat map of the inner products between centres, for each stable rank.",
    data=by_pair,
)

# %% [markdown]
# The paper's model scores each class by its overlap with the query. So a dot off the diagonal is
# trouble. Even a query that lies exactly on that class's centre overlaps more with another class, and
# more examples cannot change that.
#
# Stable rank looks only at the largest singular value and at the total, so very different spectra can
# share it. The opposite of a spiked spectrum is a [flat spectrum](../glossary.md#term-flat-spectrum),
# which has $r$ equal values and then zeros. The paper's theorems treat the two alike, but
# [the model finds the flat one harder](theorem_5.ipynb#flat-is-harder-than-spiked).
#
# ## The model
#
# What does the paper's model compute? It is one layer of
# [linear attention](../glossary.md#term-linear-attention), which is a transformer's attention
# without the softmax. Its only trained part is a $d \times d$ matrix $W$. For a query $x$ and a prompt
# of $M$ examples $x^{(1)}, \dots, x^{(M)}$, it gives class $k$ the score
#
# $$\hat y_k = \hat\mu_k^\top W x, \qquad \hat\mu_k = \frac1M \sum_{j \text{ in class } k} x^{(j)},$$
#
# and it answers with the class whose score is largest. When $W$ is the identity matrix $I$, a class's
# score just adds up the overlaps of its examples with the query.
#
# To see why this is attention, write the prompt as a matrix $E$. Each column holds an example above
# its label, and the label is written as a 1 among zeros. The last column holds the query above a
# blank label. The layer changes $E$ to
#
# $$E + \tfrac1M\, W^V E\, M_\star\, E^\top W^{KQ} E.$$
#
# The value matrix $W^V$ is fixed, and copies labels. The key-query matrix $W^{KQ}$ compares inputs
# through $W$. The mask $M_\star$ is an identity matrix with its last 1 set to 0, which stops the query
# from attending to itself. The scores are whatever the layer writes into the blank. They should equal
# the scores $\hat y_k$ of the short formula above. We check that on one task, with a random $W$.

# %%
W = np.random.default_rng(chapter.seed("W")).normal(size=(dim, dim))
isotropic = icl.spiked_spectrum(K, K, energy)
task = icl.sample_tasks(isotropic, counts, dim, n_tasks=1, seed=seed)


def attention_layer(mask_query=True):
    M = sum(counts)
    examples = task.inputs[0].numpy()
    labels = np.eye(K)[task.labels[0]]
    query = task.query[0].numpy()
    blank = np.zeros(K)
    E = np.block([[examples, labels], [query, blank]]).T

    value = np.diag([0] * dim + [1] * K)
    key_query = np.pad(W, (0, K))
    mask = np.eye(M + 1)
    if mask_query:
        mask[-1, -1] = 0

    updated = E + value @ E @ mask @ E.T @ key_query @ E / M
    return updated[dim:, -1]  # the query's label


from_layer = attention_layer()
from_formula = icl.linear_attention(task, W)[0].numpy()

# %% tags=["hide-input"] jupyter={"source_hidden": true}
apart = np.abs(from_layer - from_formula).max()
chapter.say(
    f"The layer gives the first class a score of {from_layer[0]:.2f}, and the short formula gives "
    f"{from_formula[0]:.2f}. Over all {K} classes, the two differ by at most {apart:.0e}."
)

# %% [markdown]
# Two features of the formula drive the rest of the book.
#
# 1. The score is an **overlap, and not a distance**. So a long centre that points roughly the right
#    way can beat the query's own short centre. Theorem 5 bounds how often that happens.
# 2. The vector $\hat\mu_k$ is a **sum, and not an average**. It is divided by the length of the whole
#    prompt, and not by the class's own count. So a class with more examples gets a louder vote.
#    Theorem 6 covers that.
#
# ## Training, and what the theorems assume
#
# Which $W$ do the theorems describe? The model is trained on $B$ tasks with the spectrum $\Sigma$.
# Their prompts are *balanced*: every class has the same number of examples. Training minimises the
# usual cross-entropy loss by gradient descent.
#
# Run for long enough, [gradient descent](implicit_bias.ipynb) makes $W$ ever closer to a multiple of the
# [max-margin solution](../glossary.md#term-max-margin-solution). This is the smallest matrix, by the
# sum of its squared entries, that puts the right class ahead by at least 1 in every training task.
# When this book says "a trained $W$", it means this matrix.
#
# The theorems put three conditions on the training tasks, and a technical one on gradient descent
# (Assumption 10). They put none on the test spectrum. Below, $\sigma_1$ is the largest singular value
# of $\Sigma$, and $\delta$ is a small number that limits the chance of an unlucky training set. The
# paper does not say how large the constants $c_s$, $c_\sigma$ and $C$ are.
#
# > **Assumption 2.** The training centres are nearly isotropic: their stable rank is at least $c_s K$.
# >
# > **Assumption 3.** The training centres stand out from the noise: $\sigma_1^2 \ge c_\sigma d$.
# >
# > **Assumption 4.** There are many classes: $K \ge 3$, and $K \ge C \ln^2(B^2K^2/\delta)$.
#
# Do the paper's own experiments meet these conditions? A larger constant makes its condition harder to
# meet. So we find the largest constants that the experiments allow. Appendix J.1 has 5 or 10 classes in
# 20 dimensions, and trains on 10,000 batches of 128 tasks. We take $\delta = 0.1$.


# %%
def largest_constants(K):
    checks = icl.check_assumptions(
        icl.training_spectrum(K),
        dim=20,
        n_tasks=10_000 * 128,
        delta=0.1,
        c_s=1,
        c_sigma=1,
        c_log=1,  # the C of Assumption 4
    )
    return {
        "c_s": checks[2].largest_constant,
        "c_sigma": checks[3].largest_constant,
        "C": checks[4].largest_constant,
    }


constants = chapter.sweep(largest_constants, K=[5, 10])

# Assumption 4 at its easiest, with C = 1: one training task, and δ = 1/6.
fewest_classes = 3
while fewest_classes < np.log(6 * fewest_classes**2) ** 2:
    fewest_classes += 1

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.table(
    constants, "The largest constants for which the paper's experiments meet each assumption."
)
chapter.say(
    "The experiments meet Assumptions 2 and 3 with constants not far from 1. But Assumption 4 needs "
    rf"$C$ to be {constants.C.max():.2g} or less. With $C = 1$ it asks for at least {fewest_classes} "
    r"classes, even with one training task and $\delta$ at the theorems' limit of $1/6$. So unless $C$ "
    "is tiny, the theorems guarantee nothing for 5 or 10 classes. Such experiments can still test the "
    "trends that the theorems predict."
)

# %% [markdown]
# ## Can we trust the fast samplers?
#
# The next chapters measure errors on millions of tasks, and building each task as Definition 1 says
# would take too long. So they use two shortcuts, the *fast samplers*.
#
# - `error_rate` draws the model's scores directly, without building the task. It gives the
#   [K-way error](../glossary.md#term-K-way-error): how often the answer is wrong.
# - `pairwise_error` gives the [pairwise error](../glossary.md#term-pairwise-error): how often one
#   particular rival class outscores the query's class. It draws tasks on which mistakes are common, and
#   weights each task to undo that bias. This is *importance sampling*, and it can measure an error of
#   one in a trillion.
#
# A fault in either shortcut would mislead the whole book. So we compare both with *plain counting*: we
# build whole tasks with `sample_tasks`, and count the mistakes of $W = I$ and of a trained $W$.
#
# We choose three problems with five classes, on which mistakes are common enough to count. One has a
# weak signal, and one has a low stable rank. In the third, the query's class is outnumbered by its
# rival, with 2 examples against 6.

# %%
problems = {
    "weak signal": (icl.spiked_spectrum(5, 3, energy=40), [3, 3, 3, 3, 3]),
    "low stable rank": (icl.flat_spectrum(5, 2, energy=120), [3, 3, 3, 3, 3]),
    "outnumbered query": (icl.spiked_spectrum(5, 3, energy=120), [2, 6, 3, 2, 2]),
}
sigma = icl.training_spectrum(5)
training_tasks = icl.sample_tasks(sigma, [10] * 5, dim=20, n_tasks=40, seed=seed)
weights = {"W = I": None, "trained W": icl.max_margin(training_tasks).weight}
n_plain = chapter.size(smoke=4_000, recorded=60_000, paper=300_000)


def count_mistakes(tasks, weight):
    """The query belongs to class 0, and the rival is class 1."""
    scores = icl.linear_attention(tasks, weight).numpy()
    return {
        "error_rate": Estimate.mean(scores.argmax(axis=1) != 0),
        "pairwise_error": Estimate.mean(scores[:, 1] > scores[:, 0]),
    }


def take_shortcuts(spectrum, prompt, weight, seed):
    own, rival = prompt[:2]
    return {
        "error_rate": icl.error_rate(
            spectrum, prompt, dim=20, weight=weight, n_tasks=n_plain, seed=seed
        ),
        "pairwise_error": icl.pairwise_error(
            spectrum, own, rival, dim=20, weight=weight, seed=seed, tolerance=0.01
        ),
    }


# %%
def compare(problem, seed):
    spectrum, prompt = problems[problem]
    tasks = icl.sample_tasks(spectrum, prompt, dim=20, n_tasks=n_plain, seed=seed)
    # The control is a sampler with a fault: it forgets the noise in the query.
    clean_query = tasks.centers[:, 0]
    faulty_tasks = icl.Tasks(tasks.inputs, tasks.labels, clean_query, tasks.query_label)

    results = []
    for model, weight in weights.items():
        plain = count_mistakes(tasks, weight)
        faulty = count_mistakes(faulty_tasks, weight)
        fast = take_shortcuts(spectrum, prompt, weight, seed + 1)
        for sampler in fast:
            result = {
                "sampler": sampler,
                "model": model,
                "plain": plain[sampler],
                "fast": fast[sampler],
                "faulty": faulty[sampler],
            }
            results.append(result)
    return results


compared = chapter.sweep(compare, problem=problems)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(2, height=3.1)
for panel, (sampler, rows) in zip(axes, compared.groupby("sampler"), strict=True):
    panel.axline((0, 0), slope=1, color=plots.GREY, ls="--", lw=1, gid="guide")
    for (model, part), marker in zip(rows.groupby("model"), "os", strict=True):
        fast = Estimate.read(part, "fast")
        panel.errorbar(
            part.plain,
            fast.value,
            yerr=np.abs(fast.interval() - fast.value),
            fmt=marker,
            markersize=6,
            label=model,
        )
    panel.scatter(rows.plain, rows.faulty, marker="x", color=plots.GREY, label="faulty sampler")
    panel.set(xlabel="error by plain counting", ylabel="error by the shortcut", title=sampler)
axes[0].legend(loc="upper left", frameon=True)

chapter.figure(
    figure,
    "samplers",
    caption="Each point is one problem and one model. A sampler is right if its points lie on the "
    "dashed diagonal. The crosses come from a sampler that forgets the noise in the query. The 95% "
    "intervals are drawn, but may be hidden behind the points.",
    alt="The errors from the two fast samplers against those from plain counting, with a diagonal.",
    data=compared,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def match_plain_counting(column):
    checks = {}
    for (sampler, model), rows in compared.groupby(["sampler", "model"]):
        ratio = Estimate.read(rows, column) / Estimate.read(rows, "plain")
        what = "the sampler's error divided by the counted error"
        checks[f"`{sampler}`, {model}"] = agrees(ratio, 1, 0.15, what, cases=rows.problem)
    return checks


def furthest(column):
    return (compared[column] / compared.plain - 1).abs().max()


chapter.say(
    f"In these {len(compared)} comparisons, a shortcut never misses the counted error by more than "
    f"{furthest('fast'):.1%} of that error. A real fault would show: a sampler that forgets the noise in "
    f"the query misses by up to {furthest('faulty'):.0%}.\n\n"
    "The box below is a [card](../glossary.md#term-card). It states a claim, and its verdict is "
    "computed from the run. Its [control](../glossary.md#term-control) is a case made wrong on purpose, "
    "here the faulty sampler. The control must fail the same test, or the test would show nothing."
)
chapter.claim(
    "fast-samplers",
    "This book",
    "The book's two fast samplers give the same errors as tasks drawn plainly from Definition 1.",
    check=match_plain_counting("fast"),
    evidence=f"We counted mistakes on {n_plain:,} plain tasks for each of three problems.",
    control=("a sampler that forgets the noise in the query", match_plain_counting("faulty")),
)

# %% [markdown]
# ## Try it
#
# **Exercise 1.** The heat maps of overlaps show one task each. Over many tasks, what share of the dots
# lie off the diagonal at each stable rank?


# %% tags=["solution"] jupyter={"source_hidden": true}
def off_diagonal(stable_rank):
    first_row = overlaps_at(stable_rank, n_tasks)[:, 0]
    share = Estimate.mean(first_row.argmax(axis=1) != 0)
    return f"{share:.1%} at stable rank {stable_rank:g}"


tried = sorted({1, 1.5, 2, (K + 2) / 2})
shares = listed(off_diagonal(rank) for rank in tried)
chapter.solution(
    f"No class is special, so we look at the first class's dot in each of {n_tasks:,} tasks. With 95% "
    f"intervals in brackets, the share is {shares}."
)

# %% [markdown]
# **Exercise 2.** Let the query attend to itself, by calling `attention_layer(mask_query=False)`. Do
# the scores change?

# %% tags=["solution"] jupyter={"source_hidden": true}
unmasked = attention_layer(mask_query=False)
change = np.abs(unmasked - from_layer).max()
chapter.solution(
    f"The scores change by {change:.1g}. The layer copies labels, and the query's label is blank. So "
    "however much the query attends to itself, it copies only zeros."
)
