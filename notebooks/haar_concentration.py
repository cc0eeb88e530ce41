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
# Every task is turned by two random orthogonal matrices, $U$ and $V$, which the model never sees.
# **How can one fixed matrix $W$ work for nearly all of them?** In many dimensions, a smooth function
# of a random rotation is almost a constant. Appendix F makes that precise in five lemmas, and the last
# of them shows where stable rank comes from.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
group_dims: list[int] = [4, 8, 16, 32]  # sizes of whole matrices, for Lemma 16
dims: list[int] = [16, 32, 128, 512]  # input dimensions d, for Lemmas 18 to 20
stable_rank: float = 2.0  # of the spiked spectrum in Lemma 20
n_samples: int = None  # draws at each size; by default set by the profile

# %% tags=["hide-input"] jupyter={"source_hidden": true}
from collections import defaultdict

import numpy as np
import torch
from numpy.linalg import norm
from scipy import stats

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_most, every

chapter = Chapter(globals(), n_samples={"smoke": 1_000, "recorded": 20_000, "paper": 500_000})
for name, sizes in {"group_dims": group_dims, "dims": dims}.items():
    if len(set(sizes)) < 2 or min(sizes) < 3:
        raise icl.InputError(f"{name} needs two or more sizes of at least 3, not {sizes}.")
if n_samples < 100:
    raise icl.InputError(f"n_samples must be at least 100 to show a tail, not {n_samples}.")

# %% [markdown]
# ## Smooth functions barely move
#
# > **Definition 15.** $\mathbb O(d)$ is the group of $d \times d$ orthogonal matrices. Its *Haar
# > measure* is the only probability law that multiplying by a fixed orthogonal matrix, on either side,
# > leaves unchanged.
#
# This is what "uniformly random" means. The group comes in two separate pieces: the rotations, with
# determinant $1$, and the reflections, with determinant $-1$.
#
# > **Lemma 16** (after [Meckes](../related-work.md#meckes2019random)). Let $U$ be uniform on one
# > piece, and let a function $f$ obey $|f(U) - f(U')| \le L \|U - U'\|_F$. Then, for a constant $c$
# > and every deviation $t > 0$,
# >
# > $$\mathbb P\big(f(U) \ge \mathbb E f + t\big) \le \exp(-c\, d\, t^2 / L^2).$$
#
# So $f$ strays from its mean by only about $L/\sqrt d$. The same happens on a sphere, where nearly all
# of the area lies within about $1/\sqrt d$ of any equator. We try three functions of $U$ whose mean and
# $L$ are known: an entry, the trace, and the overlap of two class centres.


# %%
def over_rotations(function, d, n_columns):
    """Apply `function` to batches of Haar columns, and join its results by key."""
    start = chapter.seed(f"{function.__name__} {d}")
    generator = torch.Generator(chapter.device).manual_seed(start)
    batch, parts = max(1, 2**21 // (d * n_columns)), defaultdict(list)
    for done in range(0, n_samples, batch):
        n = min(batch, n_samples - done)
        frames = icl.haar_frames(n, d, n_columns, generator, torch.float32)
        for key, values in function(frames, generator):
            parts[d, *key].append(values.cpu().numpy())
    return {key: np.concatenate(values) for key, values in parts.items()}


def tail(samples, levels):
    """How often the samples reach each level."""
    return Estimate.frequency(np.sum(samples[:, None] >= levels, axis=0), len(samples))


def deviations(U, _):
    """|f - E f| in the lemma's unit, L/√d, on each piece."""
    d, sign = U.shape[-1], torch.linalg.slogdet(U).sign
    own, rival = U[:, 0, : d // 2], U[:, 1, : d // 2]  # centres of a flat spectrum
    overlap = ((rival - own) * own).sum(dim=1) + (d // 2) / d
    trace = torch.einsum("nii->n", U)
    found = {"entry": U[:, 0, 0], "trace": trace / d**0.5, "overlap": overlap / 2**0.5}
    for name, t in found.items():
        yield (name, "rotations"), d**0.5 * t[sign > 0].abs()
        yield (name, "reflections"), d**0.5 * t[sign < 0].abs()


def entry_tail(d):
    samples = strays[d, "entry", "rotations"]
    levels = np.linspace(0, np.quantile(samples, 0.998), 15)
    return {"level": levels, "chance": tail(samples, levels)}


strays = {k: t for d in group_dims for k, t in over_rotations(deviations, d, d).items()}
entry_tails = chapter.sweep(entry_tail, d=sorted(set(group_dims)))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
smooth = entry_tails.assign(gaussian=2 * stats.norm.sf(entry_tails.level))
figure, panel = plots.panels(height=3)
panel.set(yscale="log", xlabel="deviation t, in units of L/√d", ylabel="chance of exceeding t")
plots.curves(panel, smooth, "level", "chance", by="d", label="d = {}", markersize=3)
panel.plot("level", "gaussian", "k--", data=smooth.sort_values("level"), lw=1, label="Gaussian")
panel.legend(loc="lower left")
chapter.figure(
    figure,
    "lipschitz",
    caption="In the lemma's unit, the tail of a rotation's entry approaches a Gaussian's as $d$ "
    "grows. Bands are 95% intervals.",
    alt="Tail probabilities for several sizes, beside the tail of a standard Gaussian.",
    data=smooth,
)

# %% [markdown]
# Any one experiment obeys the lemma if $c$ is small enough. The real claim is that *one* $c$ serves
# every size and every deviation, so each tail bound here gets the same test. We find the largest $c$
# that fits the smaller sizes at a chance of 0.1, and halve it to leave some room. At the larger sizes,
# we call a deviation *large* if the bound gives it a chance of 0.01, and count how often one occurs.


# %%
def held_out(exponents):
    """Test P(s ≥ ℓ) ≤ 2 exp(-c ℓ) on samples of s, whose keys start with d."""
    middle = np.median(list({key[0] for key in exponents}))
    fitted = max(np.quantile(s, 0.9) for key, s in exponents.items() if key[0] < middle)
    c = np.log(2 / 0.1) / fitted / 2
    larger = [s for key, s in exponents.items() if key[0] >= middle]
    return Estimate.of([tail(s, np.log(2 / 0.01) / c) for s in larger])


lemma_16 = held_out({key: t**2 for key, t in strays.items()})
too_narrow = held_out({key: key[0] * t**2 for key, t in strays.items()})


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def rare(chances):
    return at_most(chances, 0.01, "the chance of a large deviation")


chapter.claim(
    "lemma-16",
    "Lemma 16",
    r"A smooth function of a random rotation has Gaussian tails of width $L/\sqrt d$.",
    check=rare(lemma_16),
    evidence=f"We drew {n_samples:,} matrices of each size.",
    control=("a width of $L/d$", rare(too_narrow)),
)

# %% [markdown]
# ## Averaging leaves only the trace
#
# > **Lemma 17.** For $d \ge 3$, any matrix $A$, and $U$ uniform on either piece,
# >
# > $$\mathbb E\big[U A U^\top\big] = \frac{\operatorname{Tr} A}{d}\, I.$$
#
# The average looks the same after any further rotation, so it can prefer no direction and no plane.
# Only multiples of the identity $I$ are like that, and rotation preserves the trace. The lemma needs
# $d \ge 3$ because rotations of the plane commute: if $A$ is a quarter turn, they all leave it
# unchanged.


# %%
def leftovers(U, _):
    d = U.shape[-1]
    A = U.new_ones(d, d).triu() / (d * (d + 1) / 2) ** 0.5
    left = U @ A @ U.mT - A.trace() / d * torch.eye(d, device=U.device)
    yield ("rotations",), left[U.det() > 0]
    yield ("reflections",), left[U.det() < 0]


def misses(d):
    return [Estimate.mean(left) for left in over_rotations(leftovers, d, d).values()]


in_space, in_plane = misses(3) + misses(6), misses(2)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def vanishes(means):
    return every(agrees(mean, 0, 0.03, "the formula's miss in an entry") for mean in means)


chapter.claim(
    "lemma-17",
    "Lemma 17",
    "Averaged over rotations, a matrix keeps only its trace.",
    check=vanishes(in_space),
    evidence=f"We turned a triangular matrix of norm 1 in {n_samples:,} ways, for $d$ = 3 and 6.",
    control=("only two dimensions", vanishes(in_plane)),
)

# %% [markdown]
# ## How far does one draw stray?
#
# The next two lemmas bound the distance from that average. They use the Frobenius norm $\|A\|_F$ and
# the largest singular value $\|A\|$.
#
# > **Lemma 18** (Hanson–Wright on the sphere). For a uniformly random unit vector $v$, the chance that
# > $v^\top A v$ is at least $t$ away from $\operatorname{Tr} A/d$ is at most
# >
# > $$2 \exp\Big(-c \min\Big(\frac{d^2t^2}{\|A\|_F^2}, \frac{d\,t}{\|A\|}\Big)\Big).$$
#
# > **Lemma 19.** For fixed unit vectors $v_1, v_2$ and a uniformly random $V$, the same bound, with
# > some constant $C$ for the 2, holds for $v_1^\top V^\top A V v_2$ about its mean
# > $\langle v_1, v_2\rangle \operatorname{Tr} A/d$.
#
# To see why there are two terms, let $A$ be diagonal, with entries $a_i$. The coordinates of $v$ are
# nearly independent Gaussians, so $v^\top A v$ is close to a weighted sum of squared Gaussians. If
# many $a_i$ are of similar size, the central limit theorem gives that sum a **Gaussian** tail. If one
# $a_i$ dominates, the sum has the **exponential** tail of a single square. For Lemma 19, split $v_2$
# into a part along $v_1$, which is Lemma 18, and a part across it, which gives a sum of the same kind.


# %%
def matrices(d):
    return {
        "rank d/2": np.diag(np.arange(d) < d // 2).astype(float),
        "rank 1": np.diag(np.arange(d) < 1).astype(float),
        "triangular": np.triu(np.ones((d, d))),  # not symmetric
    }


def forms(columns, _):
    """Lemma 19's deviation for each A and ⟨v₁, v₂⟩. A cosine of 1 is Lemma 18."""
    first, across = columns.unbind(dim=2)
    for name, A in matrices(first.shape[1]).items():
        turned = first @ first.new_tensor(A)
        along = (turned * first).sum(dim=1) - np.trace(A) / len(A)
        aside = (turned * across).sum(dim=1)
        for cosine in (1.0, 0.6, 0.0):
            t = cosine * along + (1 - cosine**2) ** 0.5 * aside
            yield (name, cosine), t.abs()


def form_tail(matrix):
    samples = widths[max(dims), matrix, 1.0]
    levels = np.linspace(0, np.quantile(samples, 0.999), 15)
    return {"level": levels, "chance": tail(samples, levels)}


widths, both_terms = {}, {}  # deviations in units of ‖A‖_F / d, and their exponents
for d in dims:
    norms = {name: (norm(A), norm(A, 2)) for name, A in matrices(d).items()}
    for key, t in over_rotations(forms, d, 2).items():
        widths[key], exponential = (d * t / size for size in norms[key[1]])
        both_terms[key] = np.minimum(widths[key] ** 2, exponential)

cases = {18: [k for k in widths if k[2] == 1], 19: [k for k in widths if k[2] < 1]}
stated = {n: held_out({k: both_terms[k] for k in keys}) for n, keys in cases.items()}
one_term = {n: held_out({k: widths[k] ** 2 for k in keys}) for n, keys in cases.items()}
regimes = chapter.sweep(form_tail, matrix=["rank d/2", "rank 1"])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, panel = plots.panels(height=3)
panel.set(yscale="log", ylabel="chance of exceeding t")
panel.set(xlabel=r"deviation t, in units of $\|A\|_F\,/\,d$")
plots.curves(panel, regimes, "level", "chance", by="matrix", label="A of {}")
panel.legend()
chapter.figure(
    figure,
    "regimes",
    caption=f"Lemma 18 for two projections at $d = {max(dims)}$, with 95% bands. On this scale a "
    "Gaussian tail bends, and an exponential tail runs straight.",
    alt="Two tails on a logarithmic scale, for matrices of high and of low rank.",
    data=regimes,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
statements = {
    18: "A quadratic form on the sphere has a Gaussian tail that turns exponential far out.",
    19: "A bilinear form in two vectors, turned by one random matrix, has the same tails.",
}
for n, statement in statements.items():
    chapter.claim(
        f"lemma-{n}",
        f"Lemma {n}",
        statement,
        check=rare(stated[n]),
        evidence=f"We tried three matrices, with {n_samples:,} draws at each size.",
        control=("the Gaussian term alone", rare(one_term[n])),
    )

# %% [markdown]
# ## The four terms of the margin
#
# A query is its class's centre $\mu_*$ plus noise $z'$. The average of a class's $S$ examples is also
# its centre plus noise. Multiplying out, a rival with centre $\mu_k$ leads by a multiple of
# $X_1 + X_2 + \sqrt{2/S}\,(X_3 + X_4)$, where
#
# $$\begin{aligned}
# X_1 &= (\mu_k - \mu_*)^\top W \mu_*, & X_3 &= z^\top W \mu_*, \\
# X_2 &= (\mu_k - \mu_*)^\top W z', & X_4 &= z^\top W z',
# \end{aligned}$$
#
# and $z$ and $z'$ are independent standard Gaussian vectors. By Lemma 17, $X_1$ has mean
# $-m \operatorname{Tr} W/d$, where the signal $m$ is a centre's mean squared length. That is the right
# class's *head start*. The other three have mean 0, so a mistake needs some term to stray by a fair
# share of the head start.
#
# > **Lemma 20.** With $K$ classes, and $\lambda_1$ the spectrum's largest singular value,
# >
# > $$\begin{aligned}
# > \mathbb P(X_1 - \mathbb E X_1 \ge t) &\le C e^{-c \min\left(\frac{d^2t^2}{\lambda_1^4\|W\|_F^2},\, \frac{d\,t}{\lambda_1^2\|W\|}\right)} \\
# > &\quad + e^{-c\, d^2 K t^2 / (\lambda_1^2 \operatorname{Tr} W)^2}, \\
# > \mathbb P(|X_2| \ge t) &\le 2 e^{-c\, t \sqrt d / (\lambda_1 \|W\|_F)}, \\
# > \mathbb P(|X_4| \ge t) &\le 2 e^{-c\, t / \|W\|_F},
# > \end{aligned}$$
# >
# > and $X_3$ obeys the same bound as $X_2$.
#
# The bound on $X_1$ is Lemma 19 for the randomness of $V$, plus Lemma 16 for that of $U$. The others
# are tails of an inner product of two nearly Gaussian vectors. We test all four with $K = d/8$, and
# each gets its own constant.


# %%
def settings(d):  # every spectrum has m = 1
    K = max(3, d // 8)
    noise = np.random.default_rng(chapter.seed(f"W {d}")).normal(size=(d, d)) / d**0.5
    spectra = [icl.spiked_spectrum(K, r, energy=K) for r in (K, min(stable_rank, K))]
    return spectra, [np.eye(d) + noise, matrices(d)["rank 1"]]


def four_terms(columns, generator):
    n, d, _ = columns.shape
    spectra, weights = settings(d)
    z, z_query = torch.randn(2, n, d, generator=generator, device=columns.device)
    rows_of_U = icl.haar_frames(n, len(spectra[0]), 2, generator, torch.float32)
    for i, spectrum in enumerate(map(z.new_tensor, spectra)):
        # Two centres span a plane. QR gives their coordinates in it, and V turns it.
        in_plane = torch.linalg.qr(spectrum[:, None] * rows_of_U, mode="r").R
        own, rival = (in_plane.mT @ columns.mT).unbind(dim=1)
        for j, W in enumerate(map(z.new_tensor, weights)):
            lead, noise = (rival - own) @ W, z @ W
            pairs = [(lead, own), (lead, z_query), (noise, own), (noise, z_query)]
            yield (i, j), torch.stack([(a * b).sum(dim=1) for a, b in pairs], dim=1)


def term_exponents(terms, W, K, top):
    d, frobenius = len(W), norm(W)
    dt = d * np.maximum(terms[:, 0] + np.trace(W) / d, 0) / top**2
    # Keeping only the largest term of X₁'s bound makes the test stricter.
    first = [(dt / frobenius) ** 2, dt / norm(W, 2), K * (dt / np.trace(W)) ** 2]
    scales = frobenius * np.array([top / d**0.5, top / d**0.5, 1])
    return np.vstack([np.min(first, axis=0), (np.abs(terms[:, 1:]) / scales).T])


by_top, by_mean = {}, {}
for d in dims:
    spectra, weights = settings(d)
    for key, terms in over_rotations(four_terms, d, 2).items():
        spectrum, W = spectra[key[1]], weights[key[2]]
        by_top[key] = term_exponents(terms, W, len(spectrum), top=spectrum[0])
        by_mean[key] = term_exponents(terms, W, len(spectrum), top=1)
lemma_20 = [held_out({k: s[i] for k, s in by_top.items()}) for i in range(4)]
shortcut = [held_out({k: s[i] for k, s in by_mean.items()}) for i in range(4)]

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.claim(
    "lemma-20",
    "Lemma 20",
    "Each of the margin's four terms stays near its mean.",
    check=rare(lemma_20),
    evidence=f"We tried two spectra and two matrices, with {n_samples:,} draws at each size.",
    control=(r"$m$ in place of $\lambda_1^2$", rare(shortcut)),
)

# %% [markdown]
# ## Where stable rank comes from
#
# The head start is proportional to $m$, a centre's *average* squared length. But Lemma 20 measures the
# fluctuations of $X_1$ in units of $\lambda_1^2$, the *greatest* squared length that a centre could
# have. With energy $F = Km$, the [stable rank](setting.ipynb) is $r = F/\lambda_1^2$, so the ratio of
# the two is
#
# $$\frac{m}{\lambda_1^2} = \frac rK.$$
#
# Set $t$ to the head start in the last term of the bound on $X_1$, and that term becomes
# $e^{-c\, r^2/K}$. This is how stable rank enters [Theorem 5](theorem_5.ipynb): **it is the head start
# measured against the worst fluctuation.** We watch that fluctuation for $W = I$.


# %%
def overlaps(rows_of_U, _):
    own, rival = rows_of_U.unbind(dim=2)
    shapes = {"spiked": icl.spiked_spectrum, "flat": icl.flat_spectrum}
    for shape, make in shapes.items():
        for r in ranks:
            squares = own.new_tensor(make(32, r, energy=32) ** 2)  # a head start of 1
            yield (shape, r), ((rival - own) * own) @ squares


def spread(spectrum, r):
    return Estimate.mean(np.abs(first_terms[32, spectrum, r] + 1))


ranks = [1, 2, 4, 8, 16]
first_terms = over_rotations(overlaps, 32, 2)
spreads = chapter.sweep(spread, spectrum=["spiked", "flat"], r=ranks)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
drawn = spreads.assign(unit=32**0.5 / spreads.r)
figure, panel = plots.panels(height=3)
panel.set(yscale="log", xlabel="stable rank r", ylabel="mean deviation of $X_1$ ÷ head start")
plots.curves(panel, drawn, "r", "spread", by="spectrum", label="{} spectrum")
panel.plot("r", "unit", "k--", data=drawn.sort_values("r"), lw=1, label="the lemma's width, √K / r")
plots.log_x(panel, ranks)
panel.yaxis.set_major_formatter("{x:g}")
panel.legend(loc="lower left")
chapter.figure(
    figure,
    "stable-rank",
    caption="At equal energy, a higher stable rank steadies the head start. Lemma 20's width "
    "is an overestimate, because it treats every direction as the strongest. There are 32 classes and "
    f"{n_samples:,} draws; the 95% bands are thin.",
    alt="The relative fluctuation of the first term against stable rank, for two kinds of spectrum.",
    data=drawn,
)

# %% [markdown]
# ## Try it
#
# **Exercise 1.** Why does Lemma 16 take one piece at a time? Try the determinant as $f$.

# %% tags=["solution"] jupyter={"source_hidden": true}
chapter.solution(
    r"A rotation and a reflection are at least 2 apart in the Frobenius norm, so the determinant has "
    r"$L = 1$ on all of $\mathbb O(d)$. Yet it is a coin toss between $1$ and $-1$ for every $d$. A "
    "proof must therefore treat each piece alone, and then show that both have the same mean. That is "
    "why Lemma 17 is stated for either piece."
)

# %% [markdown]
# **Exercise 2.** What becomes of $X_1$ at the largest stable rank, $r = K$, when $W = I$?

# %% tags=["solution"] jupyter={"source_hidden": true}
centres = icl.sample_tasks([1] * 8, [1] * 8, 16, 1000, seed=chapter.seed("isotropic")).centers
isotropic = ((centres[:, 1] - centres[:, 0]) * centres[:, 0]).sum(dim=1)
chapter.solution(
    "The centres are then orthogonal and equally long, so $X_1 = -m$ in every task. In 1,000 tasks "
    f"with $m = 1$, it is never further than {(isotropic + 1).abs().max():.0e} from $-1$. Only the "
    "three noise terms can still cause a mistake."
)
