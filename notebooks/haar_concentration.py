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

# %% tags=["hide-input"]
from collections import defaultdict

import numpy as np
import pandas as pd
import torch
from scipy import stats

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_least, at_most, every
from isotropy_icl.tasks.haar import haar_frames
from isotropy_icl.theory.moments import bilinear_variance

chapter = Chapter(globals(), n_samples={"smoke": 6_000, "recorded": 30_000, "paper": 500_000})
group_dims, dims = sorted(set(group_dims)), sorted(set(dims))
for name, sizes in {"group_dims": group_dims, "dims": dims}.items():
    if len(sizes) < 2 or sizes[0] < 3:
        raise icl.InputError(f"{name} needs two or more sizes of at least 3, not {sizes}.")
if n_samples < 100:
    raise icl.InputError(f"n_samples must be at least 100 to show a tail, not {n_samples}.")
rng = np.random.default_rng(seed)
generator = torch.Generator(chapter.device).manual_seed(seed)


def measure(function, d, columns):
    """Join what `function` returns, name by name, over batches of Haar columns."""
    batch, parts = max(1, 2**20 // (d * columns)), defaultdict(list)
    for start in range(0, n_samples, batch):
        frames = haar_frames(min(batch, n_samples - start), d, columns, generator, torch.float32)
        for name, values in function(frames).items():
            parts[name].append(values.cpu().numpy().copy())
    return {name: np.concatenate(values) for name, values in parts.items()}


def tail(samples, levels):
    """How often the samples reach each level."""
    below = np.searchsorted(np.sort(samples), levels)
    return Estimate.frequency(len(samples) - below, len(samples))


def rows_of(estimate, **columns):
    low, high = estimate.interval()
    return pd.DataFrame({**columns, "value": estimate.value, "low": low, "high": high})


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
d = 6
Q, R = np.linalg.qr(rng.normal(size=(n_samples, d, d)))
signs = np.sign(np.diagonal(R, axis1=1, axis2=2))

draws = {
    "plain QR": Q,
    "QR with signs": Q * signs[:, None, :],
    "this library": haar_frames(n_samples, d, d, generator).cpu().numpy(),
    "SciPy": stats.ortho_group.rvs(d, size=n_samples, random_state=rng),
}

# %% tags=["hide-input"]
statistics = {
    "top-left entry": (lambda U: U[:, 0, 0], np.linspace(-1, 1, 31)),
    "trace": (lambda U: np.einsum("nii->n", U), np.linspace(-4, 4, 33)),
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
positive = {name: Estimate.mean(np.linalg.det(U) > 0) for name, U in draws.items()}
chapter.figure(
    figure,
    "sampler",
    caption=f"{n_samples:,} orthogonal matrices of size {d} from each sampler. The library's agree "
    "with SciPy's. Plain QR gives perfectly orthogonal matrices with the wrong law: "
    f"{np.mean(Q[:, 0, 0] < 0):.0%} of its top-left entries are negative, and "
    f"{positive['plain QR'].value:.0%} of its determinants are positive. Both should be half.",
    alt="Two pairs of histograms. Those of plain QR are pushed to the left of the correct ones.",
    data=pd.DataFrame(rows, columns=["statistic", "sampler", "bin_start", "density"]),
)


def tails_of(U):
    found = [tail(of(U), edges).value for of, edges in statistics.values()]
    return Estimate.frequency(np.concatenate(found) * len(U), len(U))


ours, fixed = draws["this library"], stats.ortho_group.rvs(d, random_state=rng)
candidates = [ours, fixed @ ours, ours @ fixed, draws["QR with signs"]]
gaps = [tails_of(U) - tails_of(draws["SciPy"]) for U in candidates]
# SciPy uses the same recipe, so the entry's closed-form law is the independent reference.
cuts = np.linspace(-0.9, 0.9, 19)
entry_law = stats.beta.sf((1 + cuts) / 2, (d - 1) / 2, (d - 1) / 2)
entry_tail = tail(ours[:, 0, 0], cuts)
chapter.claim(
    "definition-15",
    "Definition 15",
    "The sampler's law is the Haar measure: a fixed rotation on either side leaves it unchanged.",
    check=every([agrees(gap, 0, within=0.04) for gap in gaps])
    & agrees(entry_tail, entry_law, within=0.04)
    & agrees(positive["this library"], 0.5, within=0.04),
    evidence=f"In {n_samples:,} draws, turned or not, the distribution functions of an entry and of "
    f"the trace are within {max(np.abs(gap.value).max() for gap in gaps):.3f} of SciPy's (plain QR: "
    f"{np.abs((tails_of(Q) - tails_of(draws['SciPy'])).value).max():.2f}). The entry's is within "
    f"{np.abs(entry_tail.value - entry_law).max():.3f} of its closed form, and a share of "
    f"{positive['this library']:.3f} have determinant 1.",
)

# %% [markdown]
# ## Smooth functions barely move
#
# $\mathbb O(d)$ comes in two pieces: the rotations $\mathbb{SO}(d)$, with determinant $1$, and the
# reflections $\mathbb{SO}^-(d)$, with determinant $-1$.
#
# > **Lemma 16** (after Meckes). Let $U$ be uniform on one of the two pieces, and let $f$ be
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
    }


# %% tags=["hide-input"]
PIECES = {"rotations": 1, "reflections": -1}
strays = {}
for d in group_dims:
    found = measure(lambda U: deviations(U) | {"sign": torch.linalg.slogdet(U).sign}, d, d)
    sign = found.pop("sign")
    for function, values in found.items():
        strays |= {(d, function, piece): values[sign == s] for piece, s in PIECES.items()}

figure, axes = plots.panels(2, height=3, sharey=True)
levels, rows = np.linspace(0, 3, 13), []
for panel, piece in zip(axes, PIECES, strict=True):
    panel.set(yscale="log", xlabel="deviation t, in units of L/√d", title=f"the trace of {piece}")
    panel.set(ylabel="chance of exceeding t")
    for d, color in zip(group_dims, plots.ordered_colors(len(group_dims)), strict=True):
        chance = tail(d**0.5 * strays[d, "trace", piece], levels)
        plots.curve(panel, levels, chance, f"d = {d}", color=color, markersize=3)
        rows.append(rows_of(chance, piece=piece, d=d, level=levels))
    panel.plot(levels, stats.norm.sf(levels), "--", color="black", linewidth=1, label="Gaussian")
axes[0].legend()
chapter.figure(
    figure,
    "lipschitz",
    caption="Measured in the lemma's unit, the tails settle on one Gaussian curve as $d$ grows, on "
    f"both pieces. {n_samples:,} matrices a size, split by determinant. Bands are 95% intervals, "
    "and a triangle is the upper limit of a level that no draw reached.",
    alt="Tail probabilities for several sizes, which lie nearly on top of one another.",
    data=pd.concat(rows),
)

# %% [markdown]
# ### Testing a bound whose constant is unknown
#
# Any one experiment obeys the lemma if $c$ is small enough. What the lemma really says is that *one*
# $c$ serves every $d$. So we find the largest $c$ that fits the smaller half of the sizes, halve it to
# leave some room, and ask whether the bound then holds for the larger half. It is compared at the
# deviations where it promises chances of 0.3, 0.1, 0.03 and 0.01. Every tail bound below gets this
# test.

# %% tags=["hide-input"]
CHANCES = np.array([0.3, 0.1, 0.03, 0.01])


def fit_and_test(exponents, prefactor):
    """Test P(s ≥ level) ≤ prefactor·exp(-c·level), for samples s of the bound's exponent.

    Keys start with d. Returns the check, the constant tested, and a sentence of evidence.
    """
    sizes = sorted({key[0] for key in exponents})
    small, large = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
    fitted, held_out = (
        [s for key, s in exponents.items() if key[0] in part] for part in (small, large)
    )
    logs = np.log(prefactor / CHANCES)
    best = [
        1 / max((np.quantile(s, 1 - CHANCES) / logs).max() for s in part)
        for part in (fitted, held_out)
    ]
    c = best[0] / 2
    check = every([at_most(tail(s, logs / c), CHANCES) for s in held_out])
    sentence = (
        f"the largest $c$ that fits is {best[0]:.2f} for $d \\le {small[-1]}$, and {best[1]:.2f} "
        f"for the {len(held_out)} held-out cases, which reach $d = {large[-1]}$"
    )
    return check, c, sentence


exponents = {key: key[0] * np.maximum(t, 0) ** 2 for key, t in strays.items()}
check, _, sentence = fit_and_test(exponents, prefactor=1)
control, _, _ = fit_and_test({key: key[0] * s for key, s in exponents.items()}, prefactor=1)
chapter.claim(
    "lemma-16",
    "Lemma 16",
    r"On either piece of $\mathbb O(d)$, a Lipschitz function has Gaussian tails of width "
    r"$L/\sqrt d$.",
    check=check,
    evidence=f"For three functions on both pieces, with {n_samples:,} matrices a size, {sentence}. "
    "As a control, the same test "
    f"{'rejects' if control.passed is False else 'does not reject'} the false bound that has $d^2$ "
    "in place of $d$.",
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

# %% tags=["hide-input"]
figure, axes = plots.panels(height=3)
checks, worst, rows = defaultdict(list), defaultdict(float), []
for d, color in zip((2, 3, 6), plots.COLORS, strict=False):
    B = np.triu(np.ones((d, d))) / np.sqrt(d * (d + 1) / 2)
    U = haar_frames(n_samples, d, d, generator).cpu().numpy()
    for (piece, s), line in zip(PIECES.items(), ("-", "--"), strict=True):
        part = U[np.linalg.det(U) * s > 0]
        leftover = part @ B @ part.swapaxes(1, 2) - np.trace(B) / d * np.eye(d)
        mean, expected = Estimate.mean(leftover), s * (B - B.T) / 2 * (d == 2)
        checks[d == 2].append(agrees(mean, expected, within=0.03))
        worst[d == 2] = max(worst[d == 2], np.abs(mean.value - expected).max())
        if d == 2:
            survivor = mean[0, 1]
            checks[True].append(at_least(Estimate.mean(s * leftover[:, 0, 1]), 0.03))
        n = np.unique(np.geomspace(1, len(part), 40).round().astype(int))
        distance = np.linalg.norm(leftover.cumsum(axis=0)[n - 1], axis=(1, 2)) / n
        axes.loglog(n, distance, line, color=color, label=f"d = {d}" if s > 0 else None)
        rows.append(pd.DataFrame({"d": d, "piece": piece, "n": n, "distance": distance}))
axes.set(xlabel="matrices averaged, n", ylabel="distance from (Tr B / d) I")
axes.legend()
chapter.figure(
    figure,
    "average",
    caption=r"One running average of $UBU^\top$ over rotations (solid) and one over reflections "
    r"(dashed), for a triangular $B$ of norm 1. From $d = 3$ on, the distance to the lemma's value "
    r"falls like $1/\sqrt n$, as sampling error does. At $d = 2$ it stalls.",
    alt="On logarithmic axes, four jagged lines fall steadily and the two for d = 2 level off.",
    data=pd.concat(rows),
)
chapter.claim(
    "lemma-17",
    "Lemma 17",
    r"For $d \ge 3$, the mean of $UBU^\top$ on either piece is $(\operatorname{Tr} B/d)\,I$.",
    check=every(checks[False]),
    evidence=f"For $d$ = 3 and 6, with {n_samples:,} matrices split between the pieces, no entry of "
    f"the average is off by more than {worst[False]:.4f}.",
)
chapter.claim(
    "lemma-17-plane",
    "Lemma 17, its condition",
    r"The condition $d \ge 3$ is needed: at $d = 2$ the skew part of $B$ survives.",
    check=every(checks[True]),
    evidence=f"Over reflections of the plane an off-diagonal entry averages {survivor:.3f}, where "
    f"the formula would give 0. Adding plus or minus the skew part accounts for every entry on both "
    f"pieces, to within {worst[True]:.4f}.",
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


def centred_form(A, columns, cosine):
    """Lemma 19's variable, when v₁·v₂ is `cosine`."""
    first, across = columns.unbind(dim=2)
    second = cosine * first + (1 - cosine**2) ** 0.5 * across
    return ((first @ A) * second).sum(dim=1) - cosine * A.trace() / len(A)


# %% tags=["hide-input"]
def on_device(named):
    return {
        k: torch.tensor(v, dtype=torch.float32, device=chapter.device) for k, v in named.items()
    }


def hanson_wright(t, d, frobenius, operator):
    return np.minimum((d * t / frobenius) ** 2, d * t / operator)


COSINES = (1.0, 0.6, 0.0)  # the first is Lemma 18
scaled, exponents, variance_ratios = {}, {}, []
for d in dims:
    tensors = on_device(matrices(d))
    found = measure(
        lambda columns, tensors=tensors: {
            (name, cosine): centred_form(A, columns, cosine)
            for name, A in tensors.items()
            for cosine in COSINES
        },
        d,
        columns=2,
    )
    for name, A in matrices(d).items():
        norms = np.linalg.norm(A), np.linalg.norm(A, 2)
        for cosine in COSINES:
            t = np.abs(found[name, cosine])
            scaled[d, name, cosine] = d * t / norms[0]
            exponents[d, name, cosine] = hanson_wright(t, d, *norms)
            variance_ratios.append(t**2 / bilinear_variance(A, 1, cosine**2))

figure, axes = plots.panels(4, height=2.6, sharey=True)
shown = {
    ("rank d/2", 1.0): "Lemma 18, A of rank d/2",
    ("rank 1", 1.0): "Lemma 18, A of rank 1",
    ("rank d/2", 0.0): "Lemma 19, A of rank d/2",
    ("rank 1", 0.0): "Lemma 19, A of rank 1",
}
rows = []
for panel, ((name, cosine), title) in zip(axes, shown.items(), strict=True):
    reach = np.quantile(scaled[dims[-1], name, cosine], 1 - 15 / n_samples)
    levels = np.linspace(0, reach, 15)
    panel.set(yscale="log", title=title, ylabel="chance of exceeding t")
    panel.set(xlabel=r"deviation t, in units of $\|A\|_F\,/\,d$")
    for d, color in zip(dims, plots.ordered_colors(len(dims)), strict=True):
        chance = tail(scaled[d, name, cosine], levels)
        plots.curve(panel, levels, chance, f"d = {d}", color=color, markersize=3)
        rows.append(rows_of(chance, matrix=name, cosine=cosine, d=d, level=levels))
axes[0].set(ylim=(1 / n_samples, 1.5))
axes[0].legend()
chapter.figure(
    figure,
    "regimes",
    caption="On a logarithmic scale a Gaussian tail bends like a parabola (rank $d/2$), and an "
    "exponential tail runs straight (rank 1). Both settle as $d$ grows; at small $d$ they end early, "
    r"since $|v^\top A v| \le \|A\|$. For Lemma 19, $v_1$ and $v_2$ are orthogonal. "
    f"{n_samples:,} draws a curve, with 95% bands; triangles are upper limits.",
    alt="Four panels of tail probabilities. Two bend downwards and two are nearly straight.",
    data=pd.concat(rows),
)

check, _, sentence = fit_and_test({k: s for k, s in exponents.items() if k[2] == 1}, prefactor=2)
chapter.claim(
    "lemma-18",
    "Lemma 18",
    "A quadratic form on the sphere has a Gaussian tail near its mean and an exponential one far "
    "from it.",
    check=check,
    evidence=f"For three matrices, with {n_samples:,} vectors a size, {sentence}.",
)
check, _, sentence = fit_and_test({k: s for k, s in exponents.items() if k[2] < 1}, prefactor=2)
chapter.claim(
    "lemma-19",
    "Lemma 19",
    "A bilinear form in two vectors turned by the same Haar matrix has the same tails.",
    check=check,
    evidence=f"For three matrices and two angles, with $C = 2$ and {n_samples:,} draws a size, "
    f"{sentence}.",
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

# %% tags=["hide-input"]
ratios = Estimate.mean(variance_ratios, axis=1)
chapter.claim(
    "exact-variance",
    "This book",
    "The variance of the form in Lemmas 18 and 19 is given exactly by a formula in $d$, the "
    "symmetric and skew parts of $A$, and the angle between the vectors.",
    check=agrees(ratios, 1, within=0.2),
    evidence=f"Over {len(variance_ratios)} cases of {n_samples:,} draws, measured variance ÷ formula "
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
def four_terms(own, rival, z, z_query, W):
    lead, noise = (rival - own) @ W, z @ W
    pairs = [(lead, own), (lead, z_query), (noise, own), (noise, z_query)]
    return torch.stack([(a * b).sum(dim=1) for a, b in pairs], dim=1)


# %% tags=["hide-input"]
def all_cases(columns, spectra, weights):
    n, d, _ = columns.shape
    z, z_query = torch.randn(2, n, d, generator=generator, device=columns.device)
    for shape, spectrum in spectra.items():
        rows_of_U = haar_frames(n, len(spectrum), 2, generator, torch.float32)
        # Two centres span a plane. QR gives their coordinates in it, and V turns it.
        in_plane = torch.linalg.qr(spectrum[:, None] * rows_of_U).R
        own, rival = (columns @ in_plane).unbind(dim=2)
        for name, W in weights.items():
            yield (shape, name), four_terms(own, rival, z, z_query, W)


exponents = [{}, {}, {}, {}]
for d in dims:
    K = max(3, d // 8)
    spectra = {
        "isotropic": icl.flat_spectrum(K, K, energy=K),
        "spiked": icl.spiked_spectrum(K, min(stable_rank, K), energy=K),
    }
    weights = {
        "identity plus noise": np.eye(d) + rng.normal(size=(d, d)) / d**0.5,
        "rank 1": matrices(d)["rank 1"],
    }
    inputs = on_device(spectra), on_device(weights)
    found = measure(lambda columns, inputs=inputs: dict(all_cases(columns, *inputs)), d, 2)
    for name, W in weights.items():
        frobenius, operator = np.linalg.norm(W), np.linalg.norm(W, 2)
        for shape, spectrum in spectra.items():
            terms, top = found[shape, name].T, spectrum[0]
            t = np.maximum(terms[0] + np.trace(W) / d, 0) / top**2
            # Keeping only the larger of the first line's two terms makes the test stricter.
            from_U = K * (d * t / np.trace(W)) ** 2
            first = np.minimum(hanson_wright(t, d, frobenius, operator), from_U)
            others = np.abs(terms[1:]) / frobenius * [[d**0.5 / top], [d**0.5 / top], [1]]
            for store, s in zip(exponents, [first, *others], strict=True):
                store[d, shape, name] = s.astype(np.float32)

TERMS = ("centres × centre", "centres × query noise", "example noise × centre", "noise × noise")
PREFACTORS = (1, 2, 2, 2)
tests = [fit_and_test(*pair) for pair in zip(exponents, PREFACTORS, strict=True)]

figure, axes = plots.panels(4, height=2.6, sharey=True)
chances, rows = np.geomspace(0.3, CHANCES[-1], 12), []
for i, panel in enumerate(axes):
    for (d, shape, name), s in exponents[i].items():
        levels, color = np.quantile(s, 1 - chances), plots.COLORS[shape == "spiked"]
        first_of_kind = d == dims[0] and name == "rank 1"
        panel.loglog(levels, chances, color=color, lw=1, label=shape if first_of_kind else None)
        rows += [(i + 1, d, shape, name, *pair) for pair in zip(levels, chances, strict=True)]
    bound = np.log(PREFACTORS[i] / chances) / tests[i][1]
    panel.loglog(bound, chances, "--", color="black", label="bound, with our c")
    panel.set(title=f"$X_{i + 1}$: {TERMS[i]}", ylabel="chance of exceeding t")
    panel.set(xlabel="deviation t, on the bound's scale")
    panel.set(xlim=(1e-3 if i == 0 else 0.02, 3 * bound.max()))
axes[3].legend(loc="lower left")
chapter.figure(
    figure,
    "four-terms",
    caption=f"The tails of the four terms for $d$ from {dims[0]} to {dims[-1]}, $K$ from "
    f"{max(3, dims[0] // 8)} to {K}, and two matrices $W$. Each $t$ is shown as the exponent that the "
    "lemma gives it when $c = 1$. A curve to the left of the dashed line "
    "obeys the bound, whose constant is ours and not the paper's. Isotropic spectra keep a fixed distance from it. "
    f"Spiked ones (stable rank {stable_rank:g}) fan out to the left, one curve for each $K$. In $X_4$, which has "
    f"no centre, the two kinds coincide. {n_samples:,} draws a curve; the lowest chance is known to "
    f"±{1.96 / np.sqrt(n_samples * CHANCES[-1]):.0%} of itself (95%).",
    alt="Four panels of falling curves, all to the left of a dashed bound.",
    data=pd.DataFrame(rows, columns=["term", "d", "spectrum", "weight", "exponent", "chance"]),
)

statements = (
    r"$(\mu_k - \mu_{k^*})^\top W \mu_{k^*}$ exceeds its mean by little, on a scale set by "
    r"$\lambda_1^2$.",
    r"$(\mu_k - \mu_{k^*})^\top W z'$ has an exponential tail of scale $\lambda_1 \|W\|_F/\sqrt d$.",
    r"$z^\top W \mu_{k^*}$ has an exponential tail of scale $\lambda_1 \|W\|_F/\sqrt d$.",
    r"$z^\top W z'$ has an exponential tail of scale $\|W\|_F$.",
)
for i, (statement, (check, _, sentence)) in enumerate(zip(statements, tests, strict=True), 1):
    chapter.claim(
        f"lemma-20-{i}",
        f"Lemma 20({i})",
        statement,
        check=check,
        evidence=f"For two spectra and two matrices $W$, with {n_samples:,} draws each, {sentence}.",
    )

# %% [markdown]
# ## Where stable rank comes from
#
# The head start is proportional to $F/K$, a centre's *average* squared length. Lemma 20 measures the
# fluctuations in units of $\lambda_1^2$, the *greatest* squared length that a centre could have. Their
# ratio is
#
# $$\frac{F/K}{\lambda_1^2} = \frac{\operatorname{sr}(\Lambda)}{K}.$$
#
# That is the whole origin of stable rank in [Theorem 5](theorem_5.ipynb). It is also why the spiked
# curves lie so far inside the bound: a typical centre has only a small part of its length along the
# top direction. The bound is safe, but it charges every spectrum for its worst direction.
# [Beyond the paper](beyond_the_paper.ipynb) uses the exact variance instead.
#
# ## Try it
#
# 1. Plain QR gets only the signs of the columns wrong. Would Lemma 17's average notice? Work out
#    what flipping a column of $U$ does to $UBU^\top$, for a diagonal $B$ and for a triangular one.
# 2. In `matrices`, change the rank from 1 to 8. The two exponents of Lemma 18 are equal at
#    $t = \|A\|_F^2 / (d\|A\|)$. Find that point in the figure: does the curve straighten there?
# 3. Set `stable_rank` to 32. Which curves of Lemma 20 move towards the bound, and why do those of
#    $X_4$ stay where they are?
