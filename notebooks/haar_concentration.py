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
# In the paper, a [task](../glossary.md#term-task) has $K$ classes in $d$ dimensions. The examples of
# each class scatter around its [centre](../glossary.md#term-centre), and the $K$ centres are the rows
# of $U \Lambda V^\top$. The diagonal matrix $\Lambda$ holds their singular values, which we call the
# [spectrum](../glossary.md#term-spectrum).
# The orthogonal matrices $U$ and $V$ are drawn afresh for every task, and the model never sees them.
# **How can one fixed matrix of weights, $W$, work for nearly all of them?**
#
# The answer is that in many dimensions, a smooth function of a random rotation is almost a constant.
# The paper's appendix F makes that precise in five lemmas. All five pass our tests, and the last shows
# why the [stable rank](../glossary.md#term-stable-rank) appears in the paper's theorems.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
group_dims: list[int] = [4, 8, 16, 32]  # sizes of whole matrices, for Lemma 16
dims: list[int] = [16, 32, 128, 512]  # input dimensions d, for Lemmas 18 to 20
stable_rank: float = 2.0  # of the spiked spectra in Lemma 20
n_samples: int = None  # draws at each size; by default set by the profile

# %% tags=["hide-input"] jupyter={"source_hidden": true}
from collections import defaultdict

import numpy as np
import torch
from numpy.linalg import norm
from scipy import stats

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, listed, plots
from isotropy_icl.stats import Estimate, agrees, at_most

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
# > measure* is the only probability law on it that stays the same when we multiply by a fixed
# > orthogonal matrix, on either side.
#
# A matrix drawn this way favours no orientation, and we call it *uniform*. Orthogonal matrices come in
# two separate *pieces*: the rotations, with determinant $1$, and the reflections, with determinant
# $-1$. **How far does a function of such a matrix stray from its mean?** We measure matrices by the
# Frobenius norm $\|A\|_F$, the root of the sum of the squared entries.
#
# > **Lemma 16** (from a book by [Meckes](../related-work.md#meckes2019random)). Let $U$ be uniform on one
# > piece, and let a function $f$ obey $|f(U) - f(U')| \le L \|U - U'\|_F$. Then, for a constant $c$
# > and every deviation $t > 0$,
# >
# > $$\mathbb P\big(f(U) \ge \mathbb E f + t\big) \le \exp(-c\, d\, t^2 / L^2).$$
#
# So a function whose slope is at most $L$ strays by only about $L/\sqrt d$, which we call the bound's
# *width*. The same happens on a sphere, where nearly all of the area lies within about $1/\sqrt d$ of
# any equator.
#
# Every experiment on this page draws random matrices, measures something, and counts how often it is
# large. The chance of exceeding a level, as that level rises, is called the *tail*.


# %%
def over_rotations(measure, d, n_columns):
    """Draw the first columns of n_samples random d × d orthogonal matrices.

    `measure` gets them in batches, and returns samples for each of its cases.
    """
    seed = chapter.seed(f"{measure.__name__} {d}")
    generator = torch.Generator(chapter.device).manual_seed(seed)
    batch_size = max(1, 2**18 // (d * n_columns))

    batches = defaultdict(list)
    for done in range(0, n_samples, batch_size):
        n = min(batch_size, n_samples - done)
        columns = icl.haar_frames(n, d, n_columns, generator, torch.float32)
        for case, samples in measure(columns, generator).items():
            batches[case].append(samples.cpu().numpy())
    return {case: np.concatenate(parts) for case, parts in batches.items()}


def tail(samples, levels):
    """How often the samples reach each level."""
    hits = np.sum(samples[:, None] >= levels, axis=0)
    return Estimate.frequency(hits, len(samples))


# %% [markdown]
# We try three functions whose mean and $L$ are known: one entry of $U$, the trace of $U$, and one
# class's lead over another. For the lead, we take two rows of $U$, and use the first half of each as
# a class's centre. The lead is one centre's squared length, minus its
# [overlap](../glossary.md#term-overlap), or inner product, with the other.


# %%
def deviations(U, generator):
    """|f - E f| in the lemma's unit, L/√d, for each function on each piece."""
    d = U.shape[-1]
    rank = d // 2
    own = U[:, 0, :rank]  # two centres of a flat spectrum
    rival = U[:, 1, :rank]
    lead = ((own - rival) * own).sum(dim=1)
    over_L = {
        "entry": U[:, 0, 0],  # L = 1
        "trace": torch.einsum("nii->n", U) / d**0.5,  # L = √d
        "overlap": (lead - rank / d) / 2**0.5,  # L = √2
    }

    is_rotation = torch.linalg.slogdet(U).sign > 0
    found = {}
    for name, deviation in over_L.items():
        in_units = d**0.5 * deviation.abs()
        found[f"{name} of rotations"] = in_units[is_rotation]
        found[f"{name} of reflections"] = in_units[~is_rotation]
    return found


def entry_tail(d):
    samples = strays[d]["entry of rotations"]
    levels = np.linspace(0, np.quantile(samples, 0.998), 15)
    return {"level": levels, "chance": tail(samples, levels)}


strays = {d: over_rotations(deviations, d, d) for d in sorted(group_dims)}
entry_tails = chapter.sweep(entry_tail, d=strays)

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
    caption=r"The tail of one entry of a random rotation. In units of $L/\sqrt d$, it approaches a "
    "standard Gaussian's tail as $d$ grows. Bands are 95% intervals.",
    alt="Tail probabilities for several sizes, beside the tail of a standard Gaussian.",
    data=smooth,
)

far_out = max(np.quantile(samples, 0.99) for cases in strays.values() for samples in cases.values())
chapter.say(
    f"For all three functions, and every size from {min(strays)} to {max(strays)}, 99% of the draws "
    rf"lie within {far_out:.1f} times $L/\sqrt d$ of the mean."
)

# %% [markdown]
# The lemma does not give its constant $c$, and any one experiment obeys it if $c$ is small enough. The
# real claim is that *one* $c$ serves every size $d$. So each tail bound on this page gets the same
# test.
#
# 1. At the smaller sizes, find the deviation that 10% of the draws exceed. Take the largest $c$ for
#    which the bound allows that.
# 2. Halve that $c$, to leave some room.
# 3. Call a deviation *large* if the bound, with this $c$, gives it a chance of at most 1%.
# 4. At the larger sizes, count how often a large deviation really occurs.
#
# Each test has a [control](../glossary.md#term-control): a wrong bound, which should fail. Here the
# control has the narrower width $L/d$.


# %%
def large_deviations(exponents):
    """Test the bound 2 exp(-c × exponent). Returns a chance for each larger case.

    exponents[d][case] holds that exponent at the deviation of each draw.
    """
    middle = np.median(list(exponents))
    smaller = [d for d in exponents if d < middle]
    larger = [d for d in exponents if d >= middle]

    levels = [np.quantile(case, 0.9) for d in smaller for case in exponents[d].values()]
    fitted_c = np.log(2 / 0.1) / max(levels)
    large = np.log(2 / 0.01) / (fitted_c / 2)

    chances = {}
    for d in larger:
        for case, samples in exponents[d].items():
            chances[f"{case}, d = {d}"] = Estimate.mean(samples >= large)
    return chances


def gaussian_exponents(d, factor):
    return {case: factor * t**2 for case, t in strays[d].items()}


lemma_16 = large_deviations({d: gaussian_exponents(d, 1) for d in strays})
too_narrow = large_deviations({d: gaussian_exponents(d, d) for d in strays})


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def rare(chances):
    what = "the chance of a large deviation"
    return at_most(list(chances.values()), 0.01, what, cases=list(chances))


def highest(chances):
    return max(chance.value for chance in chances.values())


chapter.claim(
    "lemma-16",
    "Lemma 16",
    r"A function of a random rotation whose slope is at most $L$ has Gaussian tails of width $L/\sqrt d$.",
    check=rare(lemma_16),
    evidence=f"We drew {n_samples:,} matrices of each size.",
    control=("a width of $L/d$", rare(too_narrow)),
)

# %% [markdown]
# ## Averaging leaves only the trace
#
# A function of a random rotation stays near its mean. **What is that mean?** The model multiplies $W$
# on both sides by points that $V$ has turned. Its scores thus depend on $V^\top W V$, the weights
# turned by a random matrix. So we need the mean of a turned matrix.
#
# > **Lemma 17.** For $d \ge 3$, any matrix $A$, and $U$ uniform on either piece,
# >
# > $$\mathbb E\big[U A U^\top\big] = \frac{\operatorname{Tr} A}{d}\, I.$$
#
# The average looks the same after any further rotation. Only multiples of the identity $I$ are like
# that, and turning a matrix keeps its trace. The lemma needs $d \ge 3$ because rotations of the plane
# commute: if $A$ is a quarter turn, they all leave it unchanged. So our control is $d = 2$, where the
# formula should fail.


# %%
def misses(U, generator):
    """U A Uᵀ minus the lemma's formula, for a triangular A of norm 1."""
    d = U.shape[-1]
    A = U.new_ones(d, d).triu()
    A /= A.norm()

    formula = A.trace() / d * torch.eye(d, device=U.device)
    miss = (U @ A @ U.mT - formula).flatten(1)
    is_rotation = U.det() > 0
    return {"Rotations": miss[is_rotation], "Reflections": miss[~is_rotation]}


missed = {d: over_rotations(misses, d, d) for d in [2, 3, 6]}


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def entry_means(piece, sizes):
    return [Estimate.mean(entry) for d in sizes for entry in missed[d][piece].T]


def lemma_17(sizes):
    names = [f"d = {d}" for d in sizes for _ in range(d * d)]
    what = "an entry's average minus the formula"
    return {
        piece: agrees(entry_means(piece, sizes), 0, 0.03, what, cases=names) for piece in missed[3]
    }


def worst_miss(sizes):
    return max(abs(mean.value) for piece in missed[3] for mean in entry_means(piece, sizes))


chapter.say(
    "For a matrix of norm 1, in 3 and 6 dimensions, every entry of the average is within "
    f"{worst_miss([3, 6]):.3f} of the formula. In 2 dimensions, an entry is {worst_miss([2]):.2f} away."
)
chapter.claim(
    "lemma-17",
    "Lemma 17",
    "Averaged over rotations, or over reflections, a matrix keeps only its trace.",
    check=lemma_17([3, 6]),
    evidence=f"We turned a triangular matrix of norm 1 in {n_samples:,} ways, for $d$ = 3 and 6.",
    control=("only two dimensions", lemma_17([2])),
)

# %% [markdown]
# ## How far does one draw stray?
#
# A task has just one rotation. The next two lemmas bound how far one draw is from the average.
# Besides the Frobenius norm, they use $\|A\|$, the largest
# [singular value](../glossary.md#term-singular-value) of $A$.
#
# > **Lemma 18** (the Hanson–Wright inequality). For a uniformly random unit vector $v$, the chance that
# > $v^\top A v$ is at least $t$ away from $\operatorname{Tr} A/d$ is at most
# >
# > $$2 \exp\Big(-c \min\Big(\frac{d^2t^2}{\|A\|_F^2}, \frac{d\,t}{\|A\|}\Big)\Big).$$
#
# > **Lemma 19.** Take fixed unit vectors $v_1, v_2$ and a uniformly random $V$. Then
# > $v_1^\top V^\top A V v_2$ has the mean $\langle v_1, v_2\rangle \operatorname{Tr} A/d$, and its
# > deviations obey the same bound, with some constant $C$ in the place of the 2.
#
# Why does the minimum have two terms? Let $A$ be diagonal, with entries $a_i$. The coordinates of $v$
# are nearly independent Gaussians, so $v^\top A v$ is close to a weighted sum of squared Gaussians. If
# many $a_i$ are of similar size, the central limit theorem gives that sum a *Gaussian* tail, which is
# the first term. If one $a_i$ dominates, the sum has the heavier *exponential* tail of a single square,
# which is the second.
#
# For Lemma 19, split $v_2$ into a part along $v_1$ and a part across it. Lemma 18 covers the first
# part. The second gives a weighted sum of products of Gaussians, with similar tails. We try three
# matrices, and three values of the cosine $\langle v_1, v_2\rangle$. The control keeps only the
# Gaussian term.


# %%
def matrices(d):
    place = np.arange(d)
    return {
        "rank d/2": np.diag(place < d // 2).astype(float),
        "rank 1": np.diag(place < 1).astype(float),
        "triangular": np.triu(np.ones((d, d))),  # not symmetric
    }


def forms(columns, generator):
    """Lemma 19's deviation, for each A and cosine. A cosine of 1 is Lemma 18."""
    first, across = columns.unbind(dim=2)  # V v₁, and a unit vector across it
    d = first.shape[1]

    found = {}
    for name, A in tried[d].items():
        turned = first @ first.new_tensor(A)
        along_part = (turned * first).sum(dim=1) - np.trace(A) / d
        across_part = (turned * across).sum(dim=1)
        for cosine in [1, 0.6, 0]:
            sine = (1 - cosine**2) ** 0.5
            found[name, cosine] = (cosine * along_part + sine * across_part).abs()
    return found


tried = {d: matrices(d) for d in dims}
form_strays = {d: over_rotations(forms, d, 2) for d in dims}

# %%
largest_values = {(d, name): norm(A, 2) for d in dims for name, A in tried[d].items()}


def form_exponents(d, cosines, both_terms=True):
    found = {}
    for name, A in tried[d].items():
        frobenius = norm(A)
        largest = largest_values[d, name]
        for cosine in cosines:
            t = form_strays[d][name, cosine]
            exponent = (d * t / frobenius) ** 2
            if both_terms:
                exponent = np.minimum(exponent, d * t / largest)
            found[f"{name}, cosine {cosine}"] = exponent
    return found


def form_test(cosines, both_terms=True):
    return large_deviations({d: form_exponents(d, cosines, both_terms) for d in dims})


def form_tail(matrix):
    d = max(dims)
    samples = form_strays[d][matrix, 1] * d / norm(tried[d][matrix])
    levels = np.linspace(0, np.quantile(samples, 0.999), 15)
    return {"level": levels, "chance": tail(samples, levels)}


lemma_18 = form_test([1])
lemma_19 = form_test([0.6, 0])
gaussian_18 = form_test([1], both_terms=False)
gaussian_19 = form_test([0.6, 0], both_terms=False)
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
    caption=f"The two kinds of tail in Lemma 18, at $d = {max(dims)}$, with 95% bands. On this scale "
    "the Gaussian tail (high rank) bends down, and the exponential tail (rank 1) runs straight.",
    alt="Two tails on a logarithmic scale, for matrices of high and of low rank.",
    data=regimes,
)

last_levels = regimes.groupby("matrix")["level"].max()
chapter.say(
    rf"One draw in a thousand strays by {last_levels['rank d/2']:.1f} times $\|A\|_F/d$ if $A$ has "
    f"high rank, and by {last_levels['rank 1']:.1f} times if it has rank 1. The bound needs both "
    f"its terms. With both, at most {highest(lemma_18 | lemma_19):.1%} of the draws count as large "
    "deviations, where 1% is allowed. With the Gaussian term alone, the share reaches "
    f"{highest(gaussian_18 | gaussian_19):.1%}."
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.claim(
    "lemma-18",
    "Lemma 18",
    r"For a random unit vector $v$, the number $v^\top A v$ has a Gaussian tail that turns exponential "
    "far out.",
    check=rare(lemma_18),
    evidence=f"We tried three matrices, with {n_samples:,} draws at each size.",
    control=("the Gaussian term alone", rare(gaussian_18)),
)
chapter.claim(
    "lemma-19",
    "Lemma 19",
    "Lemma 18's bound also holds for two different vectors, turned by one random matrix.",
    check=rare(lemma_19),
    evidence=f"We tried three matrices and two cosines, with {n_samples:,} draws at each size.",
    control=("the Gaussian term alone", rare(gaussian_19)),
)

# %% [markdown]
# ## The four terms of the margin
#
# The *margin* is the right class's lead in score over a rival class. **What can make it negative?**
#
# The [query](../glossary.md#term-query) $x$, the point to be classified, is its class's centre $\mu_*$
# plus noise $z'$. The model gives each class a score in proportion to $a^\top W x$, where $a$ is the
# average of that class's $S$ examples. This average is also a centre plus noise. Multiplying out, a
# rival with centre $\mu_k$ leads the query's class by a multiple of
# $X_1 + X_2 + \sqrt{2/S}\,(X_3 + X_4)$, where
#
# $$\begin{aligned}
# X_1 &= (\mu_k - \mu_*)^\top W \mu_*, & X_3 &= z^\top W \mu_*, \\
# X_2 &= (\mu_k - \mu_*)^\top W z', & X_4 &= z^\top W z'.
# \end{aligned}$$
#
# Here $z$ stands for the examples' noise, and $z$ and $z'$ are independent standard Gaussian vectors.
# So $X_1$ is the rival's lead without noise. $X_2$ comes from the query's noise, $X_3$ from the
# examples' noise, and $X_4$ from both.
#
# By Lemma 17, $X_1$ has mean $-m \operatorname{Tr} W/d$, where the
# [signal](../glossary.md#term-signal) $m$ is a centre's mean squared length. So on average the rival
# is behind, by an amount that we call the right class's *head start*. The other three terms have mean
# 0. So a mistake needs some term to stray by a fair share of the head start, and the last lemma says
# how rare that is.
#
# > **Lemma 20.** With $K$ classes, and $\lambda_1$ the spectrum's largest value,
# >
# > $$\begin{aligned}
# > \mathbb P(X_1 - \mathbb E X_1 \ge t) &\le C \exp\Big(-c \min\Big(\frac{d^2t^2}{\lambda_1^4\|W\|_F^2}, \frac{d\,t}{\lambda_1^2\|W\|}\Big)\Big) \\
# > &\quad + \exp\big(-c\, d^2 K t^2 / (\lambda_1^2 \operatorname{Tr} W)^2\big), \\
# > \mathbb P(|X_2| \ge t) &\le 2 \exp\big(-c\, t \sqrt d / (\lambda_1 \|W\|_F)\big), \\
# > \mathbb P(|X_4| \ge t) &\le 2 \exp\big(-c\, t / \|W\|_F\big),
# > \end{aligned}$$
# >
# > and $X_3$ obeys the same bound as $X_2$.
#
# In words, a term rarely strays far unless $\lambda_1$ or $W$ is large. The bound on $X_1$ has two
# parts. The first is Lemma 19, for the randomness of $V$, and the second is Lemma 16, for that of $U$.
# The other terms are inner products of two nearly Gaussian vectors.
#
# We try three spectra and three matrices $W$, so that each part of that bound is needed somewhere. Our
# matrices are diagonal. Since $V$ is random, any symmetric matrix with the same eigenvalues would
# behave alike.


# %%
def spectra(d):
    """Each has the signal m = 1."""
    K = max(3, d // 8)
    return {
        "isotropic": icl.flat_spectrum(K, K, energy=K),
        "spiked": icl.spiked_spectrum(K, min(stable_rank, K), energy=K),
        "three classes": icl.spiked_spectrum(3, min(stable_rank, 3), energy=3),
    }


def diagonals(d):
    place = np.arange(d)
    return {
        "identity": np.ones(d),
        "rank 1": np.where(place == 0, 1.0, 0.0),
        "mixed signs": np.where(place <= d / 2, 1.0, -1.0),  # a trace near 0
    }


def four_terms(columns, generator):
    """X₁ to X₄ as [draw, term], for each spectrum and W."""
    n, d, _ = columns.shape
    z, z_query = torch.randn(2, n, d, generator=generator, device=columns.device)

    found = {}
    for shape, spectrum in spectra(d).items():
        rows_of_U = icl.haar_frames(n, len(spectrum), 2, generator, torch.float32)
        unturned = z.new_tensor(spectrum)[:, None] * rows_of_U
        # Two centres span a plane. QR gives their coordinates in it, and V turns it.
        in_plane = torch.linalg.qr(unturned, mode="r").R
        own, rival = (in_plane.mT @ columns.mT).unbind(dim=1)

        step = rival - own
        products = torch.stack([step * own, step * z_query, z * own, z * z_query], 1)
        for name, diagonal in diagonals(d).items():
            found[shape, name] = products @ z.new_tensor(diagonal)
    return found


terms = {d: over_rotations(four_terms, d, 2) for d in dims}

# %% [markdown]
# We count deviations on both sides, also for $X_1$. Each term gets its own constant $c$, and its own
# control. For $X_1$, the control uses the signal $m$ in the place of $\lambda_1^2$. For the others, it
# uses $\|W\|$ in the place of $\|W\|_F$.


# %%
def term_exponent(term, samples, spectrum, diagonal, wrong):
    """Lemma 20's exponent at each draw of X₁, X₂, X₃ or X₄."""
    d = len(diagonal)
    trace = diagonal.sum()
    frobenius = norm(diagonal)
    largest = np.abs(diagonal).max()

    if term == 1:
        top = 1 if wrong else spectrum[0]
        t = np.abs(samples + trace / d)
        scaled = d * t / top**2
        from_V = np.minimum((scaled / frobenius) ** 2, scaled / largest)
        from_U = len(spectrum) * (scaled / trace) ** 2
        return np.minimum(from_V, from_U)  # the larger of the bound's two parts

    size_of_W = largest if wrong else frobenius
    if term == 4:
        return np.abs(samples) / size_of_W
    return np.abs(samples) * d**0.5 / (spectrum[0] * size_of_W)


def term_exponents(term, d, wrong=False):
    found = {}
    for (shape, name), draws in terms[d].items():
        samples = draws[:, term - 1]
        found[f"{shape}, {name}"] = term_exponent(
            term, samples, spectra(d)[shape], diagonals(d)[name], wrong
        )
    return found


def term_test(term, wrong=False):
    return large_deviations({d: term_exponents(term, d, wrong) for d in dims})


lemma_20 = {term: term_test(term) for term in [1, 2, 3, 4]}
wrong_scale = {term: term_test(term, wrong=True) for term in [1, 2, 3, 4]}

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.say(
    "Our test allows a large deviation in 1% of the draws. For the four terms, we see at most "
    f"{listed(f'{highest(chances):.2%}' for chances in lemma_20.values())}."
)
chapter.claim(
    "lemma-20",
    "Lemma 20",
    "Each of the margin's four terms stays near its mean.",
    check={f"Term {term}": rare(chances) for term, chances in lemma_20.items()},
    evidence=f"We tried three spectra and three matrices, with {n_samples:,} draws at each size.",
    control=(
        (
            r"a scale that is too small: $m$ for $\lambda_1^2$ in term 1, and $\|W\|$ for $\|W\|_F$ in "
            "the others"
        ),
        {f"Term {term}": rare(chances) for term, chances in wrong_scale.items()},
    ),
)

# %% [markdown]
# ## Where stable rank comes from
#
# **Why does the stable rank decide the paper's bounds, and not some other feature of the spectrum?**
# The head start is proportional to $m$, a centre's *average* squared length. But Lemma 20 measures the
# fluctuations of $X_1$ in units of $\lambda_1^2$, the *greatest* squared length that a centre could
# have. The stable rank is defined as $r = Km/\lambda_1^2$, so the ratio of the two is
#
# $$\frac{m}{\lambda_1^2} = \frac rK.$$
#
# Set $t$ to the head start in the second part of the bound on $X_1$, and that part becomes
# $e^{-c\, r^2/K}$. This is how stable rank enters Theorem 5, the paper's bound on the error: $r$
# compares the head start with the worst fluctuation. That part of the bound lets $X_1$ stray by about
# $\sqrt K/r$ times the head start, so this is its width.
#
# We watch that fluctuation for $W = I$, 32 classes and a head start of 1. A
# [flat](../glossary.md#term-flat-spectrum) spectrum has $r$ equal values, then zeros. A
# [spiked](../glossary.md#term-spiked-spectrum) one has one large value, then equal small ones.

# %%
shapes = {"spiked": icl.spiked_spectrum, "flat": icl.flat_spectrum}
ranks = [1, 2, 4, 8, 16]


def first_term(rows_of_U, generator):
    own, rival = rows_of_U.unbind(dim=2)
    products = (rival - own) * own

    found = {}
    for shape, make in shapes.items():
        for r in ranks:
            squares = make(32, r, energy=32) ** 2
            found[shape, r] = products @ own.new_tensor(squares)
    return found


def spread(spectrum, r):
    """How far X₁ is from its mean of -1, on average."""
    return Estimate.mean(np.abs(first_terms[spectrum, r] + 1))


first_terms = over_rotations(first_term, 32, 2)
spreads = chapter.sweep(spread, spectrum=shapes, r=ranks)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
drawn = spreads.assign(unit=32**0.5 / spreads.r)
figure, panel = plots.panels(height=3)
panel.set(yscale="log", xlabel="stable rank r", ylabel="mean deviation of $X_1$ ÷ head start")
plots.curves(panel, drawn, "r", "spread", by="spectrum", label="{} spectrum")
panel.plot("r", "unit", "k--", data=drawn.sort_values("r"), lw=1, label="Lemma 20's width, √K / r")
plots.log_x(panel, ranks)
panel.yaxis.set_major_formatter("{x:g}")
panel.legend(loc="lower left")
chapter.figure(
    figure,
    "stable-rank",
    caption="At equal signal, a higher stable rank keeps $X_1$ closer to its mean. Each point is the mean of "
    f"{n_samples:,} draws, and the 95% bands are too thin to see.",
    alt="The relative fluctuation of the first term against stable rank, for two kinds of spectrum.",
    data=drawn,
)

flat = spreads[spreads.spectrum == "flat"].spread
spiked = spreads[spreads.spectrum == "spiked"].spread
chapter.say(
    f"At stable rank {ranks[0]}, the term $X_1$ strays on average by {flat.iloc[0]:.0%} of the head "
    f"start. At stable rank {ranks[-1]}, it strays by {flat.iloc[-1]:.0%} on a flat spectrum, and by "
    f"{spiked.iloc[-1]:.1%} on a spiked one. Lemma 20's width is too large, because the lemma treats "
    "every singular value as if it were the largest. This book's "
    "[Theorem E](error_exponents.ipynb#how-much-stable-rank-is-enough) improves $e^{-c r^2/K}$ to "
    "$e^{-c r}$."
)

# %% [markdown]
# ## Try it
#
# **Exercise 1.** Why does Lemma 16 treat rotations and reflections separately? Try the determinant as
# $f$.

# %% tags=["solution"] jupyter={"source_hidden": true}
chapter.solution(
    r"A rotation and a reflection are at least 2 apart in the Frobenius norm, so the determinant has "
    r"$L = 1$ on all of $\mathbb O(d)$. Yet it is a coin toss between $1$ and $-1$, however large $d$ "
    "is. A proof must therefore treat each piece alone, and then show that both have the same mean. "
    "That is why Lemma 17 is stated for either piece."
)

# %% [markdown]
# **Exercise 2.** What becomes of $X_1$ at the largest stable rank, $r = K$, when $W = I$?

# %% tags=["solution"] jupyter={"source_hidden": true}
tasks = icl.sample_tasks([1] * 8, [1] * 8, dim=16, n_tasks=1000, seed=chapter.seed("isotropic"))
own_centres = tasks.centers[:, 0]
rival_centres = tasks.centers[:, 1]
isotropic_terms = ((rival_centres - own_centres) * own_centres).sum(dim=1)
chapter.solution(
    "The centres are then orthogonal and equally long, so $X_1 = -m$ in every task. In 1,000 tasks "
    f"with $m = 1$, it is never further than {(isotropic_terms + 1).abs().max():.0e} from $-1$. Only "
    "the three noise terms can still cause a mistake."
)
