# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Why random rotations are predictable
#
# Every task is turned by two random orthogonal matrices, and the model never sees them. **How can a
# fixed matrix $W$ work for nearly all of them?** Because in many dimensions, a smooth function of a
# random rotation is almost a constant. Appendix F makes that precise in five lemmas. This chapter
# tests each, and finds the step at which stable rank enters the theorems.
#
# | lemma | what it says | what it is for |
# |---|---|---|
# | 16 | a smooth function of a rotation stays near its mean | the randomness of $U$ |
# | 17 | averaged over rotations, a matrix keeps only its trace | the mean of the margin |
# | 18, 19 | a rotated quadratic or bilinear form stays near that mean | the randomness of $V$ |
# | 20 | so does each of the margin's four terms | Theorems 5 and 6 |

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
group_dims: list[int] = [4, 8, 24, 48]  # sizes of whole matrices, for Lemma 16
dims: list[int] = [16, 32, 128, 512]  # input dimensions d, for Lemmas 18 to 20
stable_rank: float = 2.0  # of the spiked spectrum in Lemma 20
n_samples: int = None  # draws behind each curve; by default set by the profile

# %%
from collections import defaultdict
from functools import partial

import numpy as np
import pandas as pd
import torch
from numpy.linalg import norm
from scipy import stats

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_most, every
from isotropy_icl.tasks.haar import haar_frames
from isotropy_icl.theory.moments import bilinear_variance

chapter = Chapter(
    globals(),
    n_samples={"smoke": 6_000, "recorded": 30_000, "paper": 500_000},
)
group_dims, dims = sorted(set(group_dims)), sorted(set(dims))
generator = torch.Generator(chapter.device).manual_seed(seed)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
for name, sizes in {"group_dims": group_dims, "dims": dims}.items():
    if len(sizes) < 2 or sizes[0] < 3:
        raise icl.InputError(f"{name} needs two or more sizes of at least 3, not {sizes}.")
if n_samples < 100:
    raise icl.InputError(f"n_samples must be at least 100 to show a tail, not {n_samples}.")

# %% [markdown]
# ## Drawing a rotation
#
# > **Definition 15.** $\mathbb O(d)$ is the group of $d \times d$ orthogonal matrices. Its *Haar
# > measure* is the only probability law that does not change when every matrix is multiplied, on the
# > left or on the right, by a fixed orthogonal matrix.
#
# A Gaussian matrix has that symmetry, so it is tempting to orthogonalise one with a QR factorisation
# and stop. But QR is free to flip the sign of any column, and library routines choose the signs by
# looking at the data. One more line undoes their choice.

# %%
Q, R = np.linalg.qr(chapter.random.normal(size=(n_samples, 6, 6)))
signs = np.sign(np.diagonal(R, axis1=1, axis2=2))
draws = {
    "plain QR": Q,
    "QR with signs": Q * signs[:, None, :],
    "this library": haar_frames(n_samples, 6, 6, generator).cpu().numpy(),
    "SciPy": stats.ortho_group.rvs(6, n_samples, random_state=chapter.random),
}
fixed = stats.ortho_group.rvs(6, random_state=chapter.random)


def averages(sampler):  # under the Haar measure, all three are 0
    U = draws[sampler]
    each = {"entry": U[:, 0, 0], "trace": U.trace(0, 1, 2), "det": np.linalg.det(U)}
    return {name: values.mean() for name, values in each.items()}


chapter.sweep(averages, sampler=draws).round(2)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
statistics = {
    "top-left entry": (lambda U: U[:, 0, 0], np.linspace(-1, 1, 31)),
    "trace": (lambda U: U.trace(0, 1, 2), np.linspace(-4, 4, 33)),
}
figure, axes = plots.panels(2, height=2.8)
rows = []
for panel, (statistic, (of, edges)) in zip(axes, statistics.items(), strict=True):
    for sampler, color in zip(("this library", "plain QR", "SciPy"), plots.COLORS, strict=False):
        density, _ = np.histogram(of(draws[sampler]), edges, density=True)
        style = {"color": "black"} if sampler == "SciPy" else {"color": color, "fill": True}
        panel.stairs(density, edges, label=sampler, alpha=0.55, **style)
        rows += [(statistic, sampler, *pair) for pair in zip(edges, density, strict=False)]
    panel.set(xlabel=statistic, ylabel="density")
axes[0].legend()
chapter.figure(
    figure,
    "sampler",
    caption=f"Two statistics of {n_samples:,} orthogonal matrices of size 6 from each sampler.",
    alt="Histograms of an entry and of the trace, for three samplers.",
    data=pd.DataFrame(rows, columns=["statistic", "sampler", "bin_start", "density"]),
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def tails_of(U):
    hits = [(of(U)[:, None] >= edges).sum(axis=0) for of, edges in statistics.values()]
    return Estimate.frequency(np.concatenate(hits), len(U))


def haar_test(U):
    gaps = [tails_of(V) - tails_of(draws["SciPy"]) for V in (U, fixed @ U, U @ fixed)]
    # SciPy uses the same recipe, so the entry's closed-form law is the independent reference.
    law = stats.beta.sf((1 + statistics["top-left entry"][1]) / 2, 2.5, 2.5)
    gaps += [tails_of(U)[: len(law)] - Estimate(law), Estimate.mean((np.linalg.det(U) > 0) - 0.5)]
    return every(agrees(g, 0, within=0.04) for g in gaps), max(np.abs(g.value).max() for g in gaps)


tests = {sampler: haar_test(draws[sampler]) for sampler in draws if sampler != "SciPy"}
chapter.claim(
    "definition-15",
    "Definition 15",
    "The sampler's law is the Haar measure: a fixed rotation on either side leaves it unchanged.",
    check=tests["this library"][0] & tests["QR with signs"][0],
    evidence=f"In {n_samples:,} draws, turned or not, we compare the laws of an entry and of the "
    "trace with SciPy's, and those of an entry and of the determinant with their closed forms. The "
    "largest gap in probability is "
    + ", ".join(f"{gap:.3f} for {sampler}" for sampler, (_, gap) in tests.items())
    + ".",
    control=("plain QR", tests["plain QR"][0]),
)

# %% [markdown]
# ## Smooth functions barely move
#
# $\mathbb O(d)$ comes in two pieces: the rotations $\mathbb{SO}(d)$, with determinant $1$, and the
# reflections $\mathbb{SO}^-(d)$, with determinant $-1$.
#
# > **Lemma 16** (after [Meckes](../related-work.md#meckes2019random)). Let $U$ be uniform on one of the two pieces, and let $f$ be
# > $L$-Lipschitz: $|f(U) - f(U')| \le L \|U - U'\|_F$. Then
# >
# > $$\mathbb P\big(f(U) \ge \mathbb E f + t\big) \le \exp(-c\, d\, t^2 / L^2).$$
#
# So $f$ strays from its mean by about $L/\sqrt d$. The same happens on a sphere, where nearly all of
# the area lies within $1/\sqrt d$ of any equator.
#
# Why one piece at a time? The pieces are a distance 2 apart, so the determinant itself is
# 1-Lipschitz on $\mathbb O(d)$. Yet it is a coin toss between $1$ and $-1$ for every $d$. The proof
# must treat each piece alone, and then show that both have the same mean.
#
# We try three functions whose means and Lipschitz constants are known. The last is the one that the
# proof needs: how much more a centre overlaps with a rival than with itself.


# %%
def over_rotations(function, d, n_columns):
    """Apply `function` to batches of Haar columns, and join its results by name."""
    batch, parts = max(1, 2**20 // (d * n_columns)), defaultdict(list)
    for start in range(0, n_samples, batch):
        n = min(batch, n_samples - start)
        frames = haar_frames(n, d, n_columns, generator, torch.float32)
        for name, values in function(frames).items():
            parts[name].append(values.cpu().numpy().copy())
    return {name: np.concatenate(values) for name, values in parts.items()}


def tail(samples, levels):
    """How often the samples reach each level."""
    return Estimate.frequency((samples[:, None] >= levels).sum(axis=0), len(samples))


# %%
def deviations(U):
    """(f - E f) / L for three functions of a batch of d × d matrices."""
    d = U.shape[-1]
    # Two centres, when half of the singular values are 1 and half are 0.
    own, rival = U[:, 0, : d // 2], U[:, 1, : d // 2]
    overlap = ((rival - own) * own).sum(dim=1)
    return {
        "entry": U[:, 0, 0],
        "trace": torch.einsum("nii->n", U) / d**0.5,
        "overlap": (overlap + (d // 2) / d) / 2**0.5,
        "determinant": torch.linalg.slogdet(U).sign,  # only to tell the pieces apart
    }


PIECES, strays = {"rotations": 1, "reflections": -1}, {}
for d in group_dims:
    found = over_rotations(deviations, d, n_columns=d)
    determinant = found.pop("determinant")
    for function, t in found.items():
        for piece, sign in PIECES.items():
            strays[d, function, piece] = d**0.5 * t[determinant == sign]


def trace_tail(piece, d):
    levels = np.linspace(0, 3, 13)  # in the lemma's unit, L/√d
    return {"level": levels, "chance": tail(strays[d, "trace", piece], levels)}


lipschitz = chapter.sweep(trace_tail, piece=PIECES, d=group_dims)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
lipschitz["gaussian"] = stats.norm.sf(lipschitz.level)
figure, axes = plots.panels(2, height=3, sharey=True)
for panel, (piece, rows) in zip(axes, lipschitz.groupby("piece", sort=False), strict=True):
    panel.set(yscale="log", title=f"the trace of {piece}", ylabel="chance of exceeding t")
    panel.set(xlabel="deviation t, in units of L/√d")
    plots.curves(panel, rows, "level", "chance", by="d", label="d = {}", markersize=3)
    panel.plot("level", "gaussian", "k--", data=rows.sort_values("level"), lw=1, label="Gaussian")
axes[0].legend()
chapter.figure(
    figure,
    "lipschitz",
    caption=f"Tails of the trace in the lemma's unit, from {n_samples:,} matrices a size, split by "
    "determinant. Bands are 95% intervals, and a triangle is the upper limit of a level that no "
    "draw reached.",
    alt="Tail probabilities for several sizes, beside the tail of a standard Gaussian.",
    data=lipschitz,
)

# %% [markdown]
# ### Testing a bound whose constant is unknown
#
# Any one experiment obeys the lemma if $c$ is small enough. What the lemma really says is that *one*
# $c$ serves every $d$. Every tail bound in this chapter gets the same test of that.
#
# 1. Turn each draw's deviation $t$ into the *exponent* $s$ that the bound gives it, here
#    $s = d\,t^2/L^2$. The bound now reads $\mathbb P(s \ge \ell) \le C e^{-c\ell}$.
# 2. Find the largest $c$ that fits the smaller half of the sizes, and halve it to leave some room.
# 3. On the larger half, count how often $s$ passes the levels $\ell$ at which the bound promises
#    chances of 0.3, 0.1, 0.03 and 0.01.
#
# A test that anything passes is worthless, so we also give it a wrong bound, as a *control*.


# %%
def held_out(exponents, prefactor=2, fit_down_to=0.01):
    """`exponents` holds samples of s for several cases, whose keys start with d."""
    sizes = sorted({key[0] for key in exponents})
    small = sizes[: len(sizes) // 2]
    promised = np.array([0.3, 0.1, 0.03, 0.01])
    fitted = promised[promised >= fit_down_to]
    largest_c = 1 / max(
        np.max(np.quantile(s, 1 - fitted) / np.log(prefactor / fitted))
        for key, s in exponents.items()
        if key[0] in small
    )
    c = largest_c / 2

    def test(case):
        chance = tail(exponents[case], np.log(prefactor / promised) / c)
        return {"d": case[0], "c": c, "promised": promised, "chance": chance}

    return chapter.sweep(test, case=[key for key in exponents if key[0] not in small])


exponents = {key: np.maximum(t, 0) ** 2 for key, t in strays.items()}
lemma_16 = held_out(exponents, prefactor=1)
with_d_squared = held_out({key: key[0] * s for key, s in exponents.items()}, 1)
lemma_16[["case", "c", "promised", "chance"]].head(4)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def tail_verdict(table, cases, wrong, wrong_table):
    """A claim's check, evidence and control, from two tables of `held_out`."""
    check, control = (at_most(Estimate.read(t, "chance"), t.promised) for t in (table, wrong_table))
    worst, broken = (t.chance[t.promised == 0.01].max() for t in (table, wrong_table))
    evidence = (
        f"For {cases}, with {n_samples:,} draws a size, the test takes $c = {table.c[0]:.2f}$ to "
        f"{table.case.nunique()} held-out cases, up to $d = {table.d.max()}$. Where a chance of 0.01 "
        f"is promised, the worst is {worst:.2g}, and the control's worst is {broken:.2g}."
    )
    return {"check": check, "evidence": evidence, "control": (wrong, control)}


chapter.claim(
    "lemma-16",
    "Lemma 16",
    r"On either piece of $\mathbb O(d)$, a Lipschitz function has Gaussian tails of width "
    r"$L/\sqrt d$.",
    **tail_verdict(lemma_16, "three functions on both pieces", "a width of $L/d$", with_d_squared),
)

# %% [markdown]
# ## Averaging leaves only the trace
#
# > **Lemma 17.** For $d \ge 3$, any matrix $B$, and $U$ uniform on either piece,
# >
# > $$\mathbb E\big[U B U^\top\big] = \frac{\operatorname{Tr} B}{d}\, I.$$
#
# The average looks the same after any further rotation, so it can prefer no direction and no plane.
# Only multiples of $I$ are like that, and rotation preserves the trace. This is why the theorems care
# about $\operatorname{Tr} W$: to a randomly turned task, the rest of $W$ is noise.
#
# In two dimensions there is only one plane. Rotations of it commute, so the skew part
# $(B - B^\top)/2$, itself a multiple of a quarter turn, survives every one of them. A reflection
# reverses its sign.
#
# We average what is left after taking away the lemma's value, for a triangular $B$ of norm 1.

# %%
leftovers, skews = {}, {}
for d in (2, 3, 6):
    B = np.triu(np.ones((d, d))) / np.sqrt(d * (d + 1) / 2)
    U = haar_frames(n_samples, d, d, generator).cpu().numpy()
    for piece, sign in PIECES.items():
        part = U[np.linalg.det(U) * sign > 0]
        leftovers[d, piece] = part @ B @ part.mT - np.trace(B) / d * np.eye(d)
    skews[d] = (B - B.T) / 2


def running_average(d, piece):
    sums = leftovers[d, piece].cumsum(axis=0)
    n = np.unique(np.geomspace(1, len(sums), 40).round().astype(int))
    return {"n": n, "distance": np.linalg.norm(sums[n - 1], axis=(1, 2)) / n}


running = chapter.sweep(running_average, d=skews, piece=PIECES)
running.groupby(["d", "piece"]).last().round(3)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(height=3)
axes.set(xscale="log", yscale="log", xlabel="matrices averaged, n")
axes.set(ylabel="distance from (Tr B / d) I")
for piece, line, label in [("rotations", "-", "d = {}"), ("reflections", "--", "_")]:
    rows = running[running.piece == piece]
    plots.curves(axes, rows, "n", "distance", by="d", label=label, marker=None, linestyle=line)
axes.legend()
chapter.figure(
    figure,
    "average",
    caption=r"The distance from the lemma's value of one running average of $UBU^\top$ over "
    r"rotations (solid), and one over reflections (dashed). Sampling error falls like $1/\sqrt n$.",
    alt="Six jagged lines of distance against the number of matrices, on logarithmic axes.",
    data=running,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def mean_test(sizes, skew_signs=(0, 0)):
    """Whether, on each piece, the mean leftover is this multiple of B's skew part."""
    gaps = [
        Estimate.mean(leftovers[d, piece] - sign * skews[d])
        for d in sizes
        for piece, sign in zip(PIECES, skew_signs, strict=True)
    ]
    return every(agrees(g, 0, within=0.03) for g in gaps), max(np.abs(g.value).max() for g in gaps)


(holds, gap), (in_plane, plane_gap) = mean_test([3, 6]), mean_test([2])
chapter.claim(
    "lemma-17",
    "Lemma 17",
    r"For $d \ge 3$, the mean of $UBU^\top$ on either piece is $(\operatorname{Tr} B/d)\,I$.",
    check=holds,
    evidence=f"For $d$ = 3 and 6, with {n_samples:,} matrices split between the pieces, no entry of "
    f"the average is off by more than {gap:.4f}.",
    control=("$d = 2$", in_plane),
)
holds, gap = mean_test([2], skew_signs=(1, -1))
chapter.claim(
    "lemma-17-plane",
    "Lemma 17, its condition",
    r"The condition $d \ge 3$ is needed: at $d = 2$ the skew part of $B$ survives.",
    check=holds,
    evidence=f"In the plane the lemma's formula is off by {plane_gap:.3f}. Adding the skew part for "
    f"rotations, and subtracting it for reflections, leaves at most {gap:.4f} in any entry.",
    control=("the skew part added on both pieces", mean_test([2], skew_signs=(1, 1))[0]),
)

# %% [markdown]
# ## How far from the average?
#
# Lemma 17 gives the mean. The next two say how far a single draw strays from it. Here are their
# statements for unit vectors; longer vectors only rescale $t$.
#
# > **Lemma 18** (Hanson–Wright on the sphere). For a uniformly random unit vector $v$,
# >
# > $$\mathbb P\Big(\big|v^\top A v - \tfrac{\operatorname{Tr} A}{d}\big| \ge t\Big) \le 2 \exp\Big(-c \min\Big(\frac{d^2t^2}{\|A\|_F^2}, \frac{d\,t}{\|A\|}\Big)\Big).$$
#
# > **Lemma 19.** For fixed unit vectors $v_1, v_2$ and a Haar matrix $V$, the same bound, with some
# > constant $C$ for the 2, holds for
# > $v_1^\top V^\top A V v_2 - \frac{\operatorname{Tr} A}{d}\langle v_1, v_2\rangle$.
#
# To see why there are two terms, take $A$ diagonal. The coordinates of $v$ are nearly independent
# Gaussians $g_i/\sqrt d$, so $v^\top A v \approx \frac1d \sum_i a_i g_i^2$.
#
# - If many $a_i$ are of similar size, the sum obeys the central limit theorem. Its tail is
#   **Gaussian**, with width about $\|A\|_F/d$.
# - If one $a_i$ dominates, the cheapest way to stray is for that one $g_i^2$ to be large. The tail of
#   a squared Gaussian is **exponential**, with scale $\|A\|/d$.
#
# For Lemma 19, split $v_2$ into a part along $v_1$, which is Lemma 18, and a part across it. The
# second gives $\frac1d \sum_i a_i g_i g_i'$, a sum of the same kind. Only two columns of $V$ matter.


# %%
def matrices(d):
    return {
        "rank 1": np.diag(np.arange(d) < 1).astype(float),
        "rank d/2": np.diag(np.arange(d) < d // 2).astype(float),
        "triangular": np.triu(np.ones((d, d))),  # not symmetric
    }


def on_device(named):
    options = {"dtype": torch.float32, "device": chapter.device}
    return {name: torch.tensor(array, **options) for name, array in named.items()}


def centred_forms(columns, named):
    """Lemma 19's variable for each A and v₁·v₂. A cosine of 1 is Lemma 18."""
    first, across = columns.unbind(dim=2)
    found = {}
    for name, A in named.items():
        turned = first @ A
        along = (turned * first).sum(dim=1) - A.trace() / len(A)
        aside = (turned * across).sum(dim=1)
        for cosine in (1.0, 0.6, 0.0):
            found[name, cosine] = cosine * along + (1 - cosine**2) ** 0.5 * aside
    return found


widths, exponents = {}, {}  # each deviation in units of ‖A‖_F / d, and its exponent
for d in dims:
    named = matrices(d)
    norms = {name: (norm(A), norm(A, 2)) for name, A in named.items()}
    found = over_rotations(partial(centred_forms, named=on_device(named)), d, 2)
    for (name, cosine), t in found.items():
        gaussian, exponential = (d * np.abs(t) / size for size in norms[name])
        widths[d, name, cosine] = gaussian
        exponents[d, name, cosine] = np.minimum(gaussian**2, exponential)

# %% [markdown]
# These lemmas are about the *shape* of a tail, and a constant fitted on the whole of it would hide
# a wrong shape. So we fit $c$ only down to a chance of 0.1, and the test must reach further out as
# well as to larger $d$. The control keeps the Gaussian term alone.


# %%
def shape_test(cosines):
    cases = [key for key in exponents if key[2] in cosines]
    stated = held_out({key: exponents[key] for key in cases}, fit_down_to=0.1)
    gaussian = held_out({key: widths[key] ** 2 for key in cases}, fit_down_to=0.1)
    return stated, gaussian


lemma_18, gaussian_18 = shape_test([1.0])
lemma_19, gaussian_19 = shape_test([0.6, 0.0])


def form_tail(cosine, matrix, d):
    reach = np.quantile(widths[dims[-1], matrix, cosine], 1 - 15 / n_samples)
    levels = np.linspace(0, reach, 15)
    return {"level": levels, "chance": tail(widths[d, matrix, cosine], levels)}


regimes = chapter.sweep(form_tail, cosine=[1, 0], matrix=["rank d/2", "rank 1"], d=dims)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(4, height=2.6, sharey=True)
cases = regimes.groupby(["cosine", "matrix"], sort=False)
for panel, ((cosine, matrix), rows) in zip(axes, cases, strict=True):
    panel.set(yscale="log", title=f"Lemma {18 if cosine else 19}, A of {matrix}")
    panel.set(xlabel=r"deviation t, in units of $\|A\|_F\,/\,d$", ylabel="chance of exceeding t")
    plots.curves(panel, rows, "level", "chance", by="d", label="d = {}", markersize=3)
axes[0].legend()
chapter.figure(
    figure,
    "regimes",
    caption="On a logarithmic scale a Gaussian tail bends like a parabola, and an exponential tail "
    r"runs straight. At small $d$ a tail must end early, since $|v^\top A v| \le \|A\|$. For Lemma 19, "
    f"$v_1$ and $v_2$ are orthogonal. {n_samples:,} draws a curve, with 95% bands; triangles are "
    "upper limits.",
    alt="Four panels of tail probabilities, each with a curve for every dimension.",
    data=regimes,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.claim(
    "lemma-18",
    "Lemma 18",
    "A quadratic form on the sphere has a Gaussian tail near its mean and an exponential one far "
    "from it.",
    **tail_verdict(lemma_18, "three matrices", "the Gaussian term alone", gaussian_18),
)
chapter.claim(
    "lemma-19",
    "Lemma 19",
    "A bilinear form in two vectors turned by the same Haar matrix has the same tails (with $C = 2$).",
    **tail_verdict(
        lemma_19, "three matrices at two angles", "the Gaussian term alone", gaussian_19
    ),
)

# %% [markdown]
# The width of these tails needs no unknown constant. Split $A$ into its average
# $\frac{\operatorname{Tr} A}{d} I$, the rest of its symmetric part $A_s$, and its skew part $A_a$.
# With $\rho = \langle v_1, v_2\rangle$, the fourth moments of a Haar matrix give the variance exactly:
#
# $$\|A_s\|_F^2\, \frac{d + (d-2)\rho^2}{d(d-1)(d+2)} + \|A_a\|_F^2\, \frac{1 - \rho^2}{d(d-1)}.$$
#
# That is at most of order $\|A\|_F^2/d^2$, as the lemmas say. It also shows what they give away: the
# average does not fluctuate at all, so a $W$ close to a multiple of $I$ is far steadier than
# $\|W\|_F$ suggests.


# %%
def ratio(case):  # measured variance ÷ the formula
    d, name, cosine = case
    A = matrices(d)[name]
    t = widths[case] * norm(A) / d
    return Estimate.mean(t**2 / bilinear_variance(A, 1, cosine**2))


variances = chapter.sweep(ratio, case=widths)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
ratios = Estimate.read(variances, "ratio")
chapter.claim(
    "exact-variance",
    "This book",
    "The variance of the form in Lemmas 18 and 19 is given exactly by a formula in $d$, the "
    "symmetric and skew parts of $A$, and the angle between the vectors.",
    check=agrees(ratios, 1, within=0.2),
    evidence=f"Over {len(variances)} cases of {n_samples:,} draws, measured variance ÷ formula "
    f"runs from {ratios[ratios.value.argmin()]:.3f} to {ratios[ratios.value.argmax()]:.3f}.",
)

# %% [markdown]
# ## Lemma 20: the four terms of the margin
#
# Now put the pieces together. The query is $\mu_{k^*} + z'$, and the average of a class's $S$ examples
# is its centre plus noise. Multiplying out, a rival class $k$ leads the right one by a multiple of
#
# $$\underbrace{(\mu_k - \mu_{k^*})^\top W \mu_{k^*}}_{X_1}
# + \underbrace{(\mu_k - \mu_{k^*})^\top W z'}_{X_2}
# + \sqrt{\tfrac2S}\, \underbrace{z^\top W \mu_{k^*}}_{X_3}
# + \sqrt{\tfrac2S}\, \underbrace{z^\top W z'}_{X_4},$$
#
# where $z$ and $z'$ are standard Gaussian vectors. By Lemma 17, $X_1$ has mean
# $-\frac{\operatorname{Tr} W}{d} \frac FK$, with $F = \|\Lambda\|_F^2$. That is the right class's
# head start. The other three have mean 0. A mistake needs one of the four to stray by a fair share of
# the head start.
#
# > **Lemma 20.** With $\lambda_1$ the largest singular value,
# >
# > $$\mathbb P(X_1 - \mathbb E X_1 \ge t) \le C e^{-c \min\left(\frac{d^2t^2}{\lambda_1^4\|W\|_F^2},\, \frac{d\,t}{\lambda_1^2\|W\|}\right)} + e^{-\frac{c\, d^2 K t^2}{\lambda_1^4 (\operatorname{Tr} W)^2}},$$
# >
# > $$\mathbb P(|X_2| \ge t),\ \mathbb P(|X_3| \ge t) \le 2 e^{-c\, t \sqrt d / (\lambda_1 \|W\|_F)},$$
# >
# > $$\mathbb P(|X_4| \ge t) \le 2 e^{-c\, t / \|W\|_F}.$$
#
# The first line is Lemma 19 for the randomness of $V$, plus Lemma 16 for that of $U$. The others are
# tails of a product of two nearly Gaussian vectors. All we need from a task is two of its centres.


# %%
def four_terms(columns, spectra, weights):
    """X₁ to X₄ as [draw, term], for each spectrum and each W."""
    n, d, _ = columns.shape
    z, z_query = torch.randn(2, n, d, generator=generator, device=columns.device)
    found = {}
    for shape, spectrum in spectra.items():
        rows_of_U = haar_frames(n, len(spectrum), 2, generator, torch.float32)
        # Two centres span a plane. QR gives their coordinates in it, and V turns it.
        in_plane = torch.linalg.qr(spectrum[:, None] * rows_of_U, mode="r").R
        own, rival = (columns @ in_plane).unbind(dim=2)
        for name, W in weights.items():
            lead, noise = (rival - own) @ W, z @ W
            pairs = [(lead, own), (lead, z_query), (noise, own), (noise, z_query)]
            found[shape, name] = torch.stack([(a * b).sum(1) for a, b in pairs], dim=1)
    return found


def term_exponents(terms, W, K, top):
    """The lemma's exponents as [term, draw], where λ₁ = top and F = K."""
    d, frobenius = len(W), norm(W)
    dt = d * np.maximum(terms[:, 0] + np.trace(W) / d, 0) / top**2
    # Keeping only the largest of the first line's terms makes the test stricter.
    first = [(dt / frobenius) ** 2, dt / norm(W, 2), K * (dt / np.trace(W)) ** 2]
    scales = frobenius * np.array([top / d**0.5, top / d**0.5, 1])
    return np.vstack([np.min(first, axis=0), (np.abs(terms[:, 1:]) / scales).T])


# %% [markdown]
# We take $K = d/8$ classes with $F = K$, two spectra and two matrices $W$. Each control is a
# tempting shortcut. For $X_1$ it puts a centre's mean squared length, 1, in place of $\lambda_1^2$.
# For the others it puts the operator norm of $W$ in place of the Frobenius norm.

# %%
stated, tempting = {}, {}
for d in dims:
    K = max(3, d // 8)
    spectra = {
        "isotropic": icl.flat_spectrum(K, K, energy=K),
        "spiked": icl.spiked_spectrum(K, min(stable_rank, K), energy=K),
    }
    noise = chapter.random.normal(size=(d, d)) / d**0.5
    weights = {"I + noise": np.eye(d) + noise, "rank 1": matrices(d)["rank 1"]}
    draw = partial(four_terms, spectra=on_device(spectra), weights=on_device(weights))
    for (shape, name), terms in over_rotations(draw, d, 2).items():
        W, case = weights[name], (d, shape, name)
        stated[case] = term_exponents(terms, W, K, top=spectra[shape][0])
        tempting[case] = stated[case] * norm(W) / norm(W, 2)
        tempting[case][0] = term_exponents(terms, W, K, top=1)[0]

PREFACTORS = {1: 1, 2: 2, 3: 2, 4: 2}


def term_test(term, exponents):
    return held_out({k: s[term - 1] for k, s in exponents.items()}, PREFACTORS[term])


def term_tail(term, case):
    chance = np.geomspace(0.3, 0.01, 12)
    exponent = np.quantile(stated[case][term - 1], 1 - chance)
    bound = np.log(PREFACTORS[term] / chance) / lemma_20[term].c[0]
    return {"chance": chance, "exponent": exponent, "bound": bound}


lemma_20 = {term: term_test(term, stated) for term in PREFACTORS}
shortcuts = {term: term_test(term, tempting) for term in PREFACTORS}
term_tails = chapter.sweep(term_tail, term=PREFACTORS, case=stated)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
TERMS = ("centres × centre", "centres × query noise", "example noise × centre", "noise × noise")
term_tails[["d", "spectrum", "weight"]] = pd.DataFrame(term_tails.case.tolist())
figure, axes = plots.panels(4, height=2.6, sharey=True)
for panel, (term, own) in zip(axes, term_tails.groupby("term"), strict=True):
    for (d, shape, name), rows in own.groupby("case"):
        label = shape if (d, name) == (dims[0], "rank 1") else None
        color = plots.COLORS[shape == "spiked"]
        panel.loglog(rows.exponent, rows.chance, color=color, lw=1, label=label)
    panel.loglog(rows.bound, rows.chance, "k--", label="bound, with our c")
    panel.set(title=f"$X_{term}$: {TERMS[term - 1]}", ylabel="chance of exceeding t")
    panel.set(xlabel="deviation t, as the lemma's exponent")
    panel.xaxis.set_major_formatter("{x:g}")
    panel.xaxis.set_minor_formatter(
        lambda x, _, term=term: f"{x:g}" * (term > 1 and f"{x:e}"[0] in "25")
    )
axes[3].legend(loc="lower left")
chapter.figure(
    figure,
    "four-terms",
    caption=f"The tails of the four terms, with a curve for each $d$ from {dims[0]} to {dims[-1]}, "
    f"each $W$ and each spectrum (the spiked one has stable rank {stable_rank:g}). A curve to the "
    "left of the dashed line obeys the bound, whose constant is ours and not the paper's. "
    "$X_4$ holds no centre, so there the two spectra coincide. "
    f"{n_samples:,} draws a curve; the lowest chance is known to "
    f"±{1.96 / np.sqrt(n_samples * 0.01):.0%} of itself (95%).",
    alt="Four panels of falling curves, each with a dashed bound.",
    data=term_tails.drop(columns="case"),
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
statements = (
    r"$(\mu_k - \mu_{k^*})^\top W \mu_{k^*}$ exceeds its mean by little, on a scale set by "
    r"$\lambda_1^2$.",
    r"$(\mu_k - \mu_{k^*})^\top W z'$ has an exponential tail of scale $\lambda_1 \|W\|_F/\sqrt d$.",
    r"$z^\top W \mu_{k^*}$ has an exponential tail of scale $\lambda_1 \|W\|_F/\sqrt d$.",
    r"$z^\top W z'$ has an exponential tail of scale $\|W\|_F$.",
)
for term, statement in enumerate(statements, 1):
    wrong = r"$F/K$ in place of $\lambda_1^2$" if term == 1 else r"$\|W\|$ in place of $\|W\|_F$"
    verdict = tail_verdict(lemma_20[term], "two spectra and two matrices", wrong, shortcuts[term])
    chapter.claim(f"lemma-20-{term}", f"Lemma 20({term})", statement, **verdict)

# %% [markdown]
# ## Where stable rank comes from
#
# The head start is proportional to $F/K$, a centre's *average* squared length. Lemma 20 measures the
# fluctuations in units of $\lambda_1^2$, the *greatest* squared length that a centre could have. Their
# ratio is
#
# $$\frac{F/K}{\lambda_1^2} = \frac{\operatorname{sr}(\Lambda)}{K}.$$
#
# That is the whole origin of stable rank in [Theorem 5](theorem_5.ipynb). It also leaves room
# between a spiked spectrum and the bound: a typical centre has only a small part of its length along
# the top direction. The bound is safe, but it charges every spectrum for its worst direction.
# [Beyond the paper](beyond_the_paper.ipynb) uses the exact variance instead.
#
# ## Try it
#
# **Exercise 1.** Plain QR gets only the signs of the columns wrong. Would Lemma 17's average notice?
# Work out what flipping a column of $U$ does to $UBU^\top$, for a diagonal $B$ and a triangular one.

# %% tags=["solution"] jupyter={"source_hidden": true}
Q, found = draws["plain QR"], []
for B in (np.diag(np.arange(6.0)), np.triu(np.ones((6, 6)))):
    average = (Q @ B @ Q.mT).mean(axis=0)
    found.append(norm(average - np.trace(B) / 6 * np.eye(6)) / norm(B))
chapter.solution(
    "Flipping column $i$ negates the off-diagonal entries in row and column $i$ of $B$. So a "
    "diagonal $B$ cannot notice, and would make a poor test of a sampler. With plain QR the average "
    f"misses by {found[0]:.3f} of $\\|B\\|_F$ for a diagonal $B$, and by {found[1]:.3f} for a "
    f"triangular one. Sampling error alone is up to {n_samples**-0.5:.3f}."
)

# %% [markdown]
# **Exercise 2.** Let $A$ project on 8 of 512 coordinates. At which $t$ are the two exponents of
# Lemma 18 equal? Does the tail straighten there? (You need no sampling: $v^\top A v$ has a beta law.)

# %% tags=["solution"] jupyter={"source_hidden": true}
law, unit = stats.beta(8 / 2, (512 - 8) / 2), 8**0.5 / 512
levels = np.array([0.5, 1, 8**0.5, 6, 12])
points = law.mean() + unit * levels
slopes = unit * law.pdf(points) / law.sf(points)
chapter.solution(
    r"They meet at $t = \|A\|_F^2/(d\|A\|)$, which is $\sqrt 8$ in the figure's unit, $\|A\|_F/d$. "
    "On a logarithmic scale, the upper tail falls with slope "
    + ", ".join(f"{slope:.2f} at {level:.2g}" for slope, level in zip(slopes, levels, strict=True))
    + ". A Gaussian's slope would keep growing in step with $t$. This one levels off, but gradually: "
    "the minimum of the two exponents marks a bend, not a corner."
)

# %% [markdown]
# **Exercise 3.** At $K = d = 32$, raise the stable rank from 2 to 32. Which terms of Lemma 20 move
# towards their bound, and which cannot?

# %% tags=["solution"] jupyter={"source_hidden": true}
spectra, W = {rank: icl.spiked_spectrum(32, rank, energy=32) for rank in (2, 32)}, np.eye(32)
draw = partial(four_terms, spectra=on_device(spectra), weights=on_device({"I": W}))
low, high = (
    np.quantile(term_exponents(terms, W, 32, spectra[rank][0]), 0.99, axis=1)
    for (rank, _), terms in over_rotations(draw, 32, 2).items()
)
chapter.solution(
    "With $W = I$, the exponent that one draw in a hundred reaches goes "
    + ", ".join(f"from {low[i]:.2f} to {high[i]:.2f} for $X_{i + 1}$" for i in range(4))
    + r". $X_2$ and $X_3$ keep their size while their unit $\lambda_1$ shrinks, so they move towards "
    "the bound. $X_4$ holds no centre, and cannot move. $X_1$ vanishes: isotropic centres are "
    "orthogonal and equally long, so it fluctuates only if $W$ is not a multiple of $I$."
)
