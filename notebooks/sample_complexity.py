# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # How many examples are needed?
#
# A [prompt](../glossary.md#term-prompt) shows $S$ examples from each of $K$ classes. The paper's Theorem 5
# says how large $S$ must be for [linear attention](../glossary.md#term-linear-attention) to classify a new point.
# **Could a cleverer learner manage with far fewer, and what sets the number?**
#
# The paper says that no learner can. We find that it depends on the [spectrum](../glossary.md#term-spectrum),
# which says how far the classes spread along each direction. The paper is right on the spectra that it tests.
# But if the classes far outnumber the directions that they use, a learner can need far fewer examples.
#
# The paper counts those directions by the [stable rank](../glossary.md#term-stable-rank). In high dimension,
# and with classes far apart, we prove that another count usually sets the number of examples: the
# [participation ratio](../glossary.md#term-participation-ratio). We end with one formula that covers every spectrum.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
target: float = 0.1  # the K-way error to reach, below 0.5
n_classes: int = 8  # K, where the first sweeps start
dim: int = 4_000_000  # d, where the first sweeps start; it costs nothing
energy: float = 3200.0  # F, where the first sweeps start
isotropy: float = 0.6  # stable rank divided by K, in the first sweeps
pooled_classes: list[int] = None  # K in the race; by default set by the profile
n_queries: int = None  # queries behind each search for S; by default set by the profile
n_repeats: int = None  # independent searches at each point; by default set by the profile

# %% tags=["hide-input"] jupyter={"source_hidden": true}
import math

import numpy as np
import torch
from scipy.optimize import brentq
from torch.nn.functional import pad

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_least, at_most

chapter = Chapter(
    globals(),
    pooled_classes={"smoke": [81, 144], "recorded": [81, 196, 400], "paper": [81, 400, 2025]},
    n_queries={"smoke": 200, "recorded": 400, "paper": 20_000},
    n_repeats={"smoke": 2, "recorded": 10, "paper": 10},
)
if not 0 < target < 0.5:
    raise icl.InputError(f"target must lie between 0 and 0.5, not {target}.")
if not 0 < isotropy <= 1:
    raise icl.InputError(f"isotropy must be above 0 and at most 1, not {isotropy}.")
if dim < 8 * n_classes:
    raise icl.InputError(f"dim must be at least 8 × n_classes = {8 * n_classes}, not {dim}.")
if len(set(pooled_classes)) < 2 or min(pooled_classes) < 4:
    raise icl.InputError(f"pooled_classes needs two sizes, each 4 or more, not {pooled_classes}.")
if min(n_queries, n_repeats) < 2:
    raise icl.InputError(f"n_queries and n_repeats must be 2 or more, not {n_queries, n_repeats}.")


def shown(number, spec=".2f"):
    """A search that never reaches the target leaves no number to print."""
    value = Estimate.of(number).value
    return format(number, spec) if np.isfinite(value) else "(not found)"


# %% [markdown]
# ## Why should so many examples be needed?
#
# Each example is its class's [centre](../glossary.md#term-centre) plus standard Gaussian noise, in $d$
# dimensions. So is the [query](../glossary.md#term-query), the point to be classified. Stack the centres
# as the rows of a matrix. Its [singular values](../glossary.md#term-singular-value)
# $\lambda_1 \ge \dots \ge \lambda_K$ are the spectrum. Their
# [energy](../glossary.md#term-energy) is $F = \sum_i \lambda_i^2$, and the
# [signal](../glossary.md#term-signal) $m = F/K$ is the mean squared length of a centre.
#
# The average of a class's $S$ examples misses its centre by about $1/\sqrt S$ in each of the $d$
# coordinates. So its inner product with the query, which we call their
# [overlap](../glossary.md#term-overlap), is off by about $\sqrt{d/S}$. If two centres are a distance
# $\Delta$ apart, the right class's overlap leads by about $\Delta^2$. For the lead to beat the noise, $S$ must
# be at least about $d/\Delta^4$. The paper's appendix D takes this requirement from
# [Giraud and Verzelen](../related-work.md#giraud2019partial), and then shows that $\Delta$ cannot be large.
#
# > **Lemma 7.** The closest two centres satisfy $\Delta^2 \le 2F/(K-1)$.
#
# The smallest squared distance is at most the average one, which the energy limits. We draw many
# [tasks](../glossary.md#term-task), and look for the one that comes nearest to breaking the lemma.


# %%
def lemma_7(K, F):
    return 2 * F / (K - 1)


def closest(K, rank, seed):
    """The largest Δ² in 2,000 tasks of energy 1."""
    spectrum = icl.flat_spectrum(K, rank, energy=1)
    tasks = icl.sample_tasks(spectrum, [1] * K, dim=K, n_tasks=2000, seed=seed)

    first, second = np.triu_indices(K, 1)
    distances = torch.cdist(tasks.centers, tasks.centers)[:, first, second]
    smallest = distances.amin(dim=1)
    return float(smallest.max() ** 2)


gaps = chapter.sweep(closest, K=[3, 4, 8], rank=[1, 2, 3])


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def keeps_to(bound):
    names = [f"K = {row.K}, rank {row.rank}" for row in gaps.itertuples()]
    return at_most(gaps.closest / bound, 1, "the largest Δ² over its bound", cases=names)


nearest = max(gaps.closest / lemma_7(gaps.K, F=1))
chapter.say(f"The nearest task reaches {nearest:.1%} of the bound.")
chapter.claim(
    "lemma-7",
    "Lemma 7",
    "The centres' energy limits how far apart the closest two can be.",
    check=keeps_to(lemma_7(gaps.K, F=1)),
    evidence="Each case has 2,000 tasks.",
    control=("$K$ in place of $K - 1$", keeps_to(lemma_7(gaps.K + 1, F=1))),
)

# %% [markdown]
# Put the lemma's bound into $d/\Delta^4$, and drop the constant. The result is $dK^2/F^2$, or $d/m^2$. We
# call this number of examples *the scale*.
#
# > **Proposition 8.** Reaching a constant error requires $S = \Omega(dK^2/F^2)$.
#
# That is, $S$ must be at least some fixed multiple of the scale. Appendix H.1 finds that linear attention
# needs no more than this, up to logarithms. It asks for a strong signal, and for a stable rank
# $r = F/\lambda_1^2$ of about $\sqrt K$ or more. It concludes that attention is nearly optimal, so we read the
# proposition as a claim about every learner.
#
# ## Does linear attention follow the scale?
#
# Yes, up to a constant factor that we measure below. The scale exceeds one example only if $d > m^2$. So
# the test needs a huge $d$, and a shortcut to afford it. Our
# learners use only inner products with the $K$ class averages. The centres take up $K$ coordinates. In
# all the others the averages are $K$ vectors of pure noise, and so they fit in $K$ more coordinates.
#
# Point the first axis along the first noise vector. Point the second along the part of the second vector that is
# at right angles to the first, and so on.
# Each vector then has standard Gaussian coordinates on the earlier axes, and a $\chi$-distributed length on its
# own axis. This is *Bartlett's decomposition*. It lets $2K$ coordinates stand in for $d$, with no approximation.


# %%
def coordinates(spectrum, d, seed):
    """The centres, the averages' noise, and a query a class. Each is [task, K, 2K]."""
    K = len(spectrum)
    n_tasks = math.ceil(n_queries / K)
    generator = torch.Generator(chapter.device).manual_seed(seed)

    def gaussian(columns):
        size = (n_tasks, K, columns)
        return torch.randn(size, generator=generator, device=chapter.device)

    rotations = icl.haar_frames(n_tasks, K, K, generator, torch.float32)
    singular_values = torch.tensor(spectrum).to(rotations)
    centres = pad(rotations * singular_values, (0, K))

    freedom = d - K - np.arange(K)
    squares = np.random.default_rng(seed).chisquare(freedom, (n_tasks, K))
    lengths = torch.tensor(np.sqrt(squares)).to(rotations)
    outside = gaussian(K).tril(-1) + lengths.diag_embed()
    noise = torch.cat([gaussian(K), outside], dim=2)

    queries = centres + gaussian(2 * K)
    return centres, noise, queries


# %%
class Tasks:
    """Random tasks, for any S. A class average is its centre plus noise / √S."""

    def __init__(self, spectrum, d, seed):
        self.K = len(spectrum)
        self.d = d
        self.scale = d * self.K**2 / np.sum(spectrum**2) ** 2

        centres, noise, queries = coordinates(spectrum, d, seed)
        mixed = centres @ noise.mT
        self.centre_centre = centres @ centres.mT
        self.centre_noise = mixed + mixed.mT
        self.noise_noise = noise @ noise.mT
        self.query_centre = queries @ centres.mT
        self.query_noise = queries @ noise.mT

    def overlaps(self, S):
        """[task, query, class]: each query's inner product with each average."""
        return self.query_centre + self.query_noise / S**0.5

    def gram(self, S):
        """[task, class, class]: the averages' inner products with one another."""
        return self.centre_centre + self.centre_noise / S**0.5 + self.noise_noise / S


# %% [markdown]
# A *learner* gives each class a score, and answers the class with the highest. Linear attention's score
# is the overlap, measured through its trained matrix $W$. We use $W = I$, which
# [the trained matrix resembles](inside_max_margin.ipynb#from-inner-products-to-the-trace-ratio). The
# [K-way error](../glossary.md#term-K-way-error) is the share of wrong answers. One *search* draws tasks, and
# finds the $S$ at which that error falls to the parameter `target`.


# %%
def attention(tasks, S):
    return tasks.overlaps(S)


def error(learner, tasks, S):
    answers = learner(tasks, S).argmax(dim=2).cpu().numpy()
    return np.mean(answers != np.arange(tasks.K))


def examples_needed(learner, tasks):
    """The S that reaches the target, or NaN if no S near the scale does."""

    def excess(log_S):
        found = error(learner, tasks, np.exp(log_S))
        cushion = target / 10  # an error of 0 has no logarithm
        return np.log((found + cushion) / (target + cushion))

    fewest = np.log(tasks.scale / 100)
    most = np.log(tasks.scale * 1000)
    try:
        return np.exp(brentq(excess, fewest, most, xtol=0.03))
    except ValueError:  # the error is on one side of the target at both ends
        return np.nan


# %% [markdown]
# We change $d$, $F$ and $K$ in turn. Each change moves the scale from a quarter of its starting value to four times it.


# %%
def vary(varied, factor, repeat, seed):
    K = max(2, round(n_classes * factor)) if varied == "K" else n_classes
    d = dim * factor**2 if varied == "d" else dim
    F = energy / factor if varied == "F" else energy

    stable_rank = max(1, isotropy * K)
    tasks = Tasks(icl.spiked_spectrum(K, stable_rank, F), d, seed)
    return {"scale": tasks.scale, "S": examples_needed(attention, tasks)}


sweeps = chapter.sweep(
    vary,
    varied=["d", "F", "K"],
    factor=[0.5, 1, 2],
    repeat=range(n_repeats),
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def power(x, y):
    """The exponent with which y grows with x."""
    return Estimate.slope(np.log(x), np.log(y))


def power_when(varied):
    rows = sweeps[sweeps.varied == varied]
    return shown(power(rows.scale, rows.S))


multiple = np.median(sweeps.S / sweeps.scale)
chapter.say(
    f"""To reach an error of {target:g}, attention typically needs {shown(multiple, ".0f")} times the scale.
    We also fit $S$ to a power of the scale, where 1 means that the two are in proportion. The power is
    {power_when("d")} when $d$ changes, and {power_when("F")} when $F$ does. When $K$ changes it is
    {power_when("K")}. There we expect a little over 1, since more wrong classes must be beaten.
    Each power comes from {3 * n_repeats} searches on {n_queries:,} queries, and the brackets hold its 95%
    interval."""
)

# %% [markdown]
# ## Can a cleverer learner need fewer?
#
# Yes, on some spectra. The argument for the scale estimates each centre from its own examples. But take a
# [flat spectrum](../glossary.md#term-flat-spectrum), with $r$ equal singular values and the rest zero. Then
# all $K$ centres lie in the same $r$ directions, and the examples of *every* class help to find those.
#
# The *pooled learner* makes use of this. From the averages' inner products with one another, it works out
# which $K$ overlaps a query from each class should have. It answers the class whose expected overlaps are
# closest to the query's. It is told neither the spectrum nor the rank.


# %%
def pooled(tasks, S):
    gram = tasks.gram(S)

    # Noise adds d/S to an average's inner product with itself, and not with a query.
    identity = torch.eye(tasks.K, device=chapter.device)
    expected = gram - tasks.d / S * identity

    # The overlaps vary together, and gram is their covariance. The score is minus half
    # the squared distance that allows for this, less a term that all classes share.
    weights = torch.linalg.solve(gram, expected)
    offsets = (expected * weights).sum(dim=1, keepdim=True) / 2
    return tasks.overlaps(S) @ weights - offsets


# %% [markdown]
# A query's $K$ overlaps have noise in all $K$ directions, but their expected values use only $r$ of those.
# The pooled learner almost ignores the other directions. So it keeps the whole signal, and only the share $r/K$ of
# the noise. It should need about $r/K$ times the scale.
#
# Attention cannot do the same, because its $W$ is fixed before the task's directions
# are drawn. Theorem G makes both statements exact. The lettered theorems are this book's own, and are
# not peer reviewed. In all of them the prompt is balanced, with $S$ examples from every class. Where
# $d \to \infty$, the spectrum and the ratio $S/d$ stay fixed, so $S$ grows too.
#
# > **Theorem G (this book).** Take a flat spectrum of rank $r$ and an error $0 < \varepsilon < 1$, and put
# > $L = \ln(K/\varepsilon)$. Let $r \ge 4L$ and $m \ge 16L$.
# >
# > (a) With $S$ at least $16L\,r/K$ times the scale, the pooled learner's $K$-way error is at most $\varepsilon$ as
# > $d \to \infty$ with $S/d$ fixed.
# >
# > (b) For every $W$ that is fixed before the task is drawn, and $d > 4$, linear attention prefers a given wrong
# > class to the right one with a chance of at least $\frac12 - m\sqrt{S/(d-4)}$. A tie counts as half.
#
# The chance in (b) is the [pairwise error](../glossary.md#term-pairwise-error). While $S$ is well below the
# scale $d/m^2$, it stays near ½, which is no better than a guess.
#
# <details><summary>Proof of (a)</summary>
#
# Steps 1 to 3 hold for any spectrum. They end in a product formula, which Theorems I and J use again.
#
# **The learner.** Let the rows of $M = U\Lambda V^\top$ be the centres $\mu_k$. Here $\Lambda$ holds the
# singular values, and $U$ and $V$ are uniformly random, with orthonormal columns. The class averages are the rows of
# $A = M + Z/\sqrt S$, where $Z$ is standard Gaussian. A star marks the query's class, the query is
# $x = \mu_* + z$, and $e_k$ is the $k$th coordinate vector.
#
# Put $s = S/d$, $y = Ax$, $C = AA^\top$ and $\hat\Gamma = C - I/s$. The learner answers the class $k$ with the
# least *cost*, $(y - \hat\Gamma e_k)^\top C^{-1} (y - \hat\Gamma e_k)$.
#
# **Step 1: in high dimension, the learner as good as knows the centres' inner products.** Fix the
# centres, and put $\Gamma = MM^\top$ and $C_0 = \Gamma + I/s$. The vector $g = Zx/\lVert x\rVert$ is standard
# Gaussian whatever $x$ is, so it is independent of $z$. Therefore
#
# $$y_0 = \Gamma e_* + Mz + g/\sqrt s$$
#
# is Gaussian, with mean $\Gamma e_*$ and covariance $C_0$. We show that the costs barely move when
# $(y_0, \Gamma, C_0)$ takes the place of $(y, \hat\Gamma, C)$. One number bounds every size on the way:
# $N = K + F + s + 1/s$, which is at least 4.
#
# *The matrices differ little.* Both $\hat\Gamma - \Gamma$ and $C - C_0$ equal
#
# $$E = \frac{MZ^\top + ZM^\top}{\sqrt S} + \frac{ZZ^\top - dI}{S}.$$
#
# The squared entries of $MZ^\top$ sum to $KF$ on average. The entries of $ZZ^\top - dI$ have mean 0, and
# variance $2d$ on the diagonal and $d$ off it. Since $(a + b)^2 \le 2a^2 + 2b^2$,
#
# $$\mathbb E\lVert E\rVert_F^2 \le \frac{8KF}{sd} + \frac{2K(K+1)}{s^2 d} \le \frac{4N^4}{d}.$$
#
# *The overlaps differ little.* Their difference is $\delta = y - y_0 = (\lVert x\rVert/\sqrt d - 1)\,g/\sqrt s$.
# Now $|\sqrt t - 1| \le |t - 1|$, and $\lVert x\rVert^2 - d$ has mean $\lVert\mu_*\rVert^2 \le F$ and variance
# at most $2d + 4F$. So
#
# $$\mathbb E\lVert\delta\rVert^2 \le \frac Ks \cdot \frac{2d + 4F + F^2}{d^2} \le \frac{N^4}{d}.$$
#
# *Two likely events.* Take any $0 < \eta \le 1$, and put $\rho^2 = 20N^4/(\eta d)$. By Markov's inequality,
# $\lVert E\rVert_F^2 + \lVert\delta\rVert^2 \le \rho^2/2$ except with chance $\eta/2$. Then
# $\lVert E\rVert + \lVert\delta\rVert \le \rho$.
#
# Next put $v_k = y_0 - \Gamma e_k$. The mean of $\lVert v_*\rVert^2$ is the trace of $C_0$, which is at most
# $N^2$. So $\lVert v_*\rVert^2 \le 2N^2/\eta$, again except with chance $\eta/2$. Every $v_k$ lies within $2F$
# of $v_*$, so then none is longer than $R = 4N/\sqrt\eta$.
#
# *The costs differ little.* Let both events hold, and let $d \ge 50{,}000\,N^{12}/\eta^5$, which makes
# $\rho \le \eta^2/(48N^4)$. No eigenvalue of $C_0$ is below $1/N$, so none of $C$ is below $1/(2N)$. Hence
# $\lVert C^{-1}\rVert \le 2N$, and $C_0^{-1} - C^{-1} = C^{-1}EC_0^{-1}$ has norm at most $2N^2\rho$.
#
# The learner's own vector $\hat v_k = y - \hat\Gamma e_k$ is within $\rho$ of $v_k$. Its cost exceeds the
# ideal one, $v_k^\top C_0^{-1} v_k$, by
#
# $$\begin{aligned} &(\hat v_k - v_k)^\top C^{-1}(\hat v_k + v_k) \\ &\quad + v_k^\top(C^{-1} - C_0^{-1})\,v_k. \end{aligned}$$
#
# In size that is at most $6NR\rho + 2N^2R^2\rho \le 3N^2R^2\rho \le \eta$. So except with chance $\eta$, no
# cost moves by more than $\eta$.
#
# **Step 2: one rival.** Put $b = \Gamma(e_* - e_k)$, so that $v_k = v_* + b$. Rival $k$'s ideal cost minus the
# right class's is $X = D + 2b^\top C_0^{-1}v_*$, where $D = b^\top C_0^{-1} b$. So $X$ is Gaussian, with mean
# $D$ and variance $4D$. The rival can win or tie only if $X \le 2\eta$. By Markov's inequality, that has a
# chance of at most $e^{\eta/2}\,\mathbb E e^{-X/4} = e^{\eta/2} e^{-D/8}$.
#
# **Step 3: the centres.** The columns of $U$ are eigenvectors of both $\Gamma$ and $C_0$. So with
# $w = U^\top(e_* - e_k)/\sqrt2$,
#
# $$D = 2K\sum_i a_i w_i^2, \quad a_i = \frac{\lambda_i^4}{K(\lambda_i^2 + d/S)}.$$
#
# The vector $w$ is uniform on the unit sphere of $\mathbb R^K$, so the
# [sphere lemma](error_exponents.ipynb#one-tool-from-the-sphere-to-the-gaussian) bounds the mean of $e^{-D/8}$. Summing over the rivals, the error is
# at most $e^{\eta/2}\beta + \eta$, where
#
# $$\beta = (K-1)\prod_i (1 + a_i/2)^{-1/2}.$$
#
# This is *the product formula*. As $d \to \infty$ with $S/d$ fixed, $\eta$ may tend to 0, and the bound tends
# to $\beta$.
#
# **Step 4: a flat spectrum.** Here $r$ of the $\lambda_i^2$ equal $\lambda^2 = F/r$. Put $q = 4L/r$, which is
# at most 1. The condition on $m$ makes $\lambda^2$ at most $\lambda^4/(4Kq)$, and the choice of $S$ does the same
# for $d/S$. So $r$ of the brackets are at least $1 + q \ge e^{q/2}$, and $\beta \le Ke^{-qr/4} = \varepsilon$. ∎
#
# **Logarithmic factors cannot rescue Proposition 8.** Take $\eta = \varepsilon$, and the least $S$ that (a) allows. The error is
# then at most $3\varepsilon$ once $d$ exceeds a fixed power of $F/\varepsilon$. Now take $m = K$ and
# $r = K^{3/4}$. Then $\ln d$ need only be of order $\ln K$, while $r/K$ falls as a power of $K$. So powers of $\ln d$
# cannot make up for that factor. With $d$ training tasks and large $K$, this example also
# meets the conditions of appendix H.1.
#
# </details>
#
# <details><summary>Proof of (b)</summary>
#
# This part holds for any spectrum with $m \ge 1$. A tie counts as half an error, so if $W = 0$ the error is ½.
#
# **Step 1: the examples' noise.** Put $b = \mu_* - \mu_k$, and let $v$ be the unit vector along $Wx$. The right
# class leads by a positive multiple of $b \cdot v$ plus Gaussian noise of variance $2/S$. So given the centres
# and the query, the error is $\Phi(-b \cdot v\,\sqrt{S/2})$, where $\Phi$ is the normal distribution function.
# Its slope is at most $1/\sqrt{2\pi}$, so the error is at least $\frac12 - |b \cdot v|\sqrt{S/(4\pi)}$.
#
# **Step 2: $W$ cannot aim at $b$.** Given $x$, the part of $b$ at right angles to $x$ points in a uniformly random
# direction, while $v$ is fixed. Split $v$ along $x$ and across it. Then
#
# $$\mathbb E(b \cdot v)^2 \le \mathbb E\frac{(b \cdot x)^2}{\lVert x\rVert^2} + \frac{\mathbb E\lVert b\rVert^2}{d-1},$$
#
# and $\mathbb E\lVert b\rVert^2 = 2m$. Now $\lVert x\rVert^2$ is at least the squared length of $z$ outside a
# plane that holds both centres. That is a $\chi^2$ variable with $d - 2$ degrees of freedom. It is independent
# of $b \cdot x$, and its reciprocal has mean $1/(d-4)$.
#
# **Step 3: a centre's fourth moment.** We have $\lVert\mu_*\rVert^2 = \sum_i \lambda_i^2 u_i^2$, where $u$, a row
# of $U$, is a uniform unit vector. By the sphere lemma, the mean of its square can only grow if $g/\sqrt K$
# replaces $u$, for a standard Gaussian $g$. The sum $\sum_i \lambda_i^2 g_i^2$ has mean $F$, and variance
# $2\sum_i \lambda_i^4 \le 2F^2$. So $\mathbb E\lVert\mu_*\rVert^4 \le 3F^2/K^2 = 3m^2$.
#
# **Step 4: together.** The vector $b/\sqrt2$ comes from a uniform unit vector just as $\mu_*$ does, so
# $\mathbb E\lVert b\rVert^4 \le 12m^2$. By Cauchy and Schwarz's inequality,
# $\mathbb E(b \cdot \mu_*)^2 \le \sqrt{12m^2 \cdot 3m^2} = 6m^2$. The query's noise adds $2m$ to
# $\mathbb E(b \cdot x)^2$. So
#
# $$\mathbb E(b \cdot v)^2 \le \frac{6m^2 + 4m}{d-4} \le \frac{10m^2}{d-4}.$$
#
# The mean of $|b \cdot v|$ is at most the root of this. Put that into step 1, and note that $10 < 4\pi$. ∎
#
# </details>
#
# ## How few could any learner need?
#
# The limit for all learners depends on the sum of the singular values' *fourth* powers,
# $Q = \sum_i \lambda_i^4$.
#
# > **Theorem H (this book).** Take any spectrum, and $d > 2K + 1$. Let the prompt be balanced, and draw the
# > query's class uniformly from all $K$. Then every learner with a $K$-way error of at most $\varepsilon$ has
# >
# > $$\begin{aligned} &\frac{(S+1)\,Q}{K} + F \\ &\quad\ge 2(d - 2K - 1)\big((1-\varepsilon)\ln K - \ln 2\big). \end{aligned}$$
#
# The idea is to count information, in *nats*, which are bits with the natural logarithm. Naming one of $K$
# classes takes about $\ln K$ nats. But the examples reveal only a sliver of each centre, and so the query
# carries at most about $SQ/(2dK)$ nats about its class.
#
# The number $p = F^2/Q$ is the *participation ratio*. Like the stable rank, it counts the directions that share
# the energy, and on a flat spectrum both equal the rank. In high dimension, and for a small error, Theorem H says that **every learner
# needs at least about $(p/K) \ln K$ times the scale.**
#
# <details><summary>Proof</summary>
#
# We keep the notation of Theorem G's proof, and put $n = d - 2K - 1$.
#
# **Step 1: help the learner.** The examples' deviations from their class averages are independent of all
# else, so only the averages $A$ matter. Let $P$ project on their span. Besides $A$, tell the learner $U$, and each
# centre's projection $P\mu_k$ and length. Call all this $T$. Extra knowledge cannot hurt the best learner, and
# none of it depends on the query's class.
#
# Let $J$ be the mutual information between the query and its class, *given $T$*. Given $T$ alone, the class is
# still uniform. So by Fano's inequality, an error of at most $\varepsilon$ needs
#
# $$J \ge (1-\varepsilon)\ln K - \ln 2.$$
#
# **Step 2: split the query.** A rotation that fixes the span changes nothing in $T$. So given $T$, the rest of
# $\mu_k$ is $t_k u$. Its length $t_k \le \lVert\mu_k\rVert$ is known, and $u$ is a uniform unit vector in the other
# $d - K$ dimensions. A query from class $k$ thus has two independent parts. Inside the span it is $P\mu_k$ plus noise,
# and outside it is $t_k u$ plus noise.
#
# Mutual information is at most the mean, over the classes, of the Kullback–Leibler divergence of the query's law
# from any one law. We choose a law with two independent Gaussian parts, so the two divergences add.
#
# **Step 3: outside the span.** Compare with pure noise. The likelihood ratio is
# $\ell(x) = \mathbb E_u \exp(t_k\, u \cdot x - t_k^2/2)$. By Jensen's inequality, the divergence is at most
# $\ln \mathbb E \ell^2$, with the mean taken over pure noise. That equals $\ln \mathbb E \exp(t_k^2\, u \cdot u')$,
# where $u'$ is an independent copy of $u$. By the [sphere lemma](error_exponents.ipynb#one-tool-from-the-sphere-to-the-gaussian), it is at most
# $t_k^4/(2(d-K))$.
#
# By convexity, $\lVert\mu_k\rVert^4 \le \sum_i U_{ki}^2 \lambda_i^4$, whose mean is $Q/K$. So this part gives at
# most $Q/(2Kn)$.
#
# **Step 4: inside the span.** Compare with the centred Gaussian of covariance $\Sigma = I + PM^\top MP/K$, which is the
# query's own second moment there. In the formula for the divergence between Gaussians, the traces then cancel on
# average over the classes. What is left is
#
# $$\tfrac12 \ln\det\Sigma = \tfrac12 \ln\det(I + \Lambda V^\top P V\Lambda/K).$$
#
# By Hadamard's inequality, this determinant is at most the product of its diagonal entries. They are
# $1 + \lambda_i^2\lVert Pv_i\rVert^2/K$, where $v_i$ is the $i$th column of $V$.
#
# **Step 5: how much of a direction the averages catch.** Rotate space so that the $v_i$ are the first axes. The rows of
# $Y = \sqrt S\, U^\top A$ have the same span as the averages, and $Y$ is $\sqrt S\,\Lambda$ plus standard
# noise. With $y_i$ for its $i$th column, $\lVert Pv_i\rVert^2 = y_i^\top (YY^\top)^{-1} y_i$.
#
# This only grows if we drop columns from $YY^\top$. Keep $y_i$, and the last $d - K$ columns, which form a matrix
# $Z_0$ of pure noise. By Sherman and Morrison's formula, the result is $\tau/(1 + \tau)$, where
# $\tau = y_i^\top(Z_0Z_0^\top)^{-1}y_i$. The inverse of the Wishart matrix $Z_0Z_0^\top$ has mean $I/n$, and is
# independent of $y_i$. So $\tau$ has mean $\tau_i = (S\lambda_i^2 + K)/n$.
#
# **Step 6: together.** Both $\tau/(1 + \tau)$ and the logarithm are concave. So Jensen's inequality gives *the
# information bound*,
#
# $$J \le \frac12\sum_i \ln\Big(1 + \frac{\lambda_i^2}{K}\,\frac{\tau_i}{1 + \tau_i}\Big) + \frac{Q}{2Kn}.$$
#
# Each logarithm is at most $\lambda_i^2\tau_i/K$. So $2nJ \le (S+1)\,Q/K + F$, and step 1 ends the proof. ∎
#
# **A simpler form.** Let $K \ge 3$ and $\varepsilon \le 0.1$, and let $d$ be at least $8F$ and $4K + 2$. The right
# side of the theorem is then at least $\frac14 d\ln K$, and $F$ is at most half of that. Since $S + 1 \le 2S$, it
# follows that $S \ge dK\ln K/(16Q)$. That is $(p/K)\ln K/16$ times the scale.
#
# </details>
#
# ## So is Proposition 8 true?
#
# That depends on the shape of the spectrum. The paper tests on [spiked spectra](../glossary.md#term-spiked-spectrum),
# which have one large singular value above $K - 1$ equal small ones. For these,
#
# $$\frac{Q}{F^2} = \frac1{r^2} + \frac{(1 - 1/r)^2}{K-1}.$$
#
# In the paper's range, $r \ge \sqrt K$, each term is at most $1/K$. So $p \ge K/2$, and **Theorem H proves the
# proposition on the paper's own spectra** in that range, in high dimension, with a factor $\ln K$ to spare. But a flat
# spectrum has $p = r$. There Theorem G beats the proposition, if the signal is strong and $r$ is far below $K/\ln K$.
# The rank must still be at least $4\ln(K/\varepsilon)$, because very few directions cannot tell many classes apart.
#
# We race the two learners on both shapes, with the same stable rank $3\sqrt K$. The code first works out how many
# examples Theorem G calls enough, and how many Theorem H demands. Both numbers are divided by the scale.

# %%
signal = 500  # m, from here on
huge_dim = 10**10  # d, from here on


def enough_by_g(K, r):
    L = np.log(K / target)
    return 16 * L * r / K


def least_by_h(spectrum, d):
    K = len(spectrum)
    F = np.sum(spectrum**2)
    Q = np.sum(spectrum**4)

    nats = (1 - target) * np.log(K) - np.log(2)
    right_side = 2 * (d - 2 * K - 1) * nats
    S = (right_side - F) * K / Q - 1
    return S / (d * K**2 / F**2)


# %%
def needs(spectrum, seed):
    """What each learner needs, and what Theorem H demands, divided by the scale."""
    tasks = Tasks(spectrum, huge_dim, seed)
    return {
        "r": icl.stable_rank(spectrum),
        "p": icl.participation_ratio(spectrum),
        "scale": tasks.scale,
        "attention": examples_needed(attention, tasks) / tasks.scale,
        "pooled": examples_needed(pooled, tasks) / tasks.scale,
        "least": least_by_h(spectrum, huge_dim),
    }


def race(form, K, repeat, seed):
    make = icl.flat_spectrum if form == "flat" else icl.spiked_spectrum
    stable_rank = min(K, round(3 * K**0.5))
    return needs(make(K, stable_rank, energy=K * signal), seed)


races = chapter.sweep(
    race,
    form=["spiked", "flat"],
    K=sorted(set(pooled_classes)),
    repeat=range(n_repeats),
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def means(table, column, by):
    """A column's mean over the repeats, for each value of another."""
    if table.empty:
        return []
    groups = table.groupby(by, sort=False)[column]
    repeats = np.array([values for _, values in groups])
    return Estimate.mean(repeats, axis=1)


def sizes_in(rows):
    return [f"K = {K}" for K in rows.K.unique()]


def theorem_g_applies(rows):
    L = np.log(rows.K / target)
    return (rows.r >= 4 * L) & (signal >= 16 * L)


spiked_races = races[races.form == "spiked"]
flat_races = races[races.form == "flat"]


def race_summary(form):
    rows = races[races.form == form]
    summary = rows.groupby("K", as_index=False)[["r", "p", "least"]].first()
    for learner in ("attention", "pooled"):
        summary = summary.assign(**means(rows, learner, "K").columns(learner))
    if form == "flat":
        enough = enough_by_g(summary.K, summary.r)
        summary["enough"] = enough.where(theorem_g_applies(summary))
    return summary


summaries = {form: race_summary(form) for form in races.form.unique()}


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def draw_race(panel, form):
    summary = summaries[form]
    blue, orange = plots.COLORS[:2]
    panel.set(yscale="log", title=f"{form} spectrum")
    panel.set(xlabel="classes K", ylabel="examples needed ÷ scale")

    plots.curves(panel, summary, "K", "attention", label="linear attention", color=blue)
    plots.curves(panel, summary, "K", "pooled", label="pooled learner", color=orange, marker="s")
    panel.plot(summary.K, summary.least, ":", color=plots.GREY, label="needed by all (Theorem H)")
    if "enough" in summary:
        panel.plot(summary.K, summary.enough, "--", color=orange, label="enough (Theorem G)")

    plots.log_x(panel, summary.K)
    panel.yaxis.set_major_formatter("{x:g}")
    panel.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "25" else "")


figure, axes = plots.panels(2, height=3.4, sharey=True)
draw_race(axes[0], "spiked")
draw_race(axes[1], "flat")
figure.legend(*axes[1].get_legend_handles_labels(), loc="outside upper center", ncols=2)
chapter.figure(
    figure,
    "counterexample",
    caption=f"""On the flat spectrum, the pooled learner's curve falls as $K$ grows. Proposition 8 says that
    no curve can keep falling. By Theorem H, no learner can go below the dotted line. Both spectra
    have stable rank $3\\sqrt K$, and the error to reach is {target:g}. Bands are
    95% intervals from {n_repeats} searches, each on at least {n_queries:,} queries.""",
    alt="The examples that two learners need against the number of classes, on a spiked and a flat spectrum.",
    data=summaries,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def first_and_last(form, learner):
    first, last = summaries[form][learner].iloc[[0, -1]]
    return f"from {shown(first, '.1f')} to {shown(last, '.1f')}"


chapter.say(
    f"""Let $K$ grow from {races.K.min()} to {races.K.max()}. On the spiked spectrum, the examples that
    attention needs go {first_and_last("spiked", "attention")} times the scale, and the pooled learner's
    go {first_and_last("spiked", "pooled")}. On the flat spectrum, attention's go
    {first_and_last("flat", "attention")}, and the pooled learner's {first_and_last("flat", "pooled")}."""
)

# %% [markdown]
# Proposition 8 says that every learner needs of the order of dK²/F² examples a class. In high dimension
# that is true on the paper's own spiked spectra with a stable rank of at least √K, and there linear attention
# is nearly optimal, as the paper says. It is not true of every spectrum: on a flat spectrum of low rank, a
# learner that pools the classes needs far fewer.
#
# Theorem 5 does not rest on the proposition, and the counterexample uses a dimension far beyond the paper's
# experiments. The proposition also stays true of linear attention itself, since Theorem G(b) holds for any
# spectrum with $m \ge 1$.
#
# The next two [cards](../glossary.md#term-card) divide the measured $S$ by the $S$ that a claim predicts. They
# fit that ratio to a power of $K$. A power near 0 means that the prediction keeps pace as $K$ grows.


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def keeps_to_scale(rows, extra_power=0):
    found = power(rows.K, rows.pooled / rows.K**extra_power)
    return at_least(found, -0.15, "the power of $K$ in the pooled learner's $S$ over the scale")


def follows_p(rows, extra_power=0):
    predicted = rows.p / rows.K * np.log(rows.K) * rows.K**extra_power
    found = power(rows.K, rows.pooled / predicted)
    return agrees(found, 0, 0.25, "the power of $K$ in its $S$ divided by the corrected formula")


chapter.claim(
    "proposition-8",
    "Proposition 8",
    "Every learner needs of the order of $dK^2/F^2$ examples a class.",
    check={"spiked": keeps_to_scale(spiked_races), "flat": keeps_to_scale(flat_races)},
    correction=(
        r"""In high dimension that is true on the paper's spiked spectra with $r \ge \sqrt K$. A flat spectrum
        of low rank $r$ needs only about $(r/K)\ln K$ times as many, if $r$ and the signal are at least large
        multiples of $\ln K$.""",
        {"flat": follows_p(flat_races)},
    ),
    evidence=f"Each row has {len(flat_races)} searches.",
    control=(
        r"a formula that is $\sqrt K$ times larger",
        {"spiked": keeps_to_scale(spiked_races, 0.5), "flat": follows_p(flat_races, 0.5)},
    ),
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def within_factor_of_2(ratios, what, cases):
    return agrees(ratios, 1.25, 0.75, what, cases=cases)  # from 0.5 to 2


def lag(rows, wasted_power):
    return rows.attention * rows.K**wasted_power / rows.pooled


def keeps_up(rows, wasted_power=0):
    found = power(rows.K, lag(rows, wasted_power))
    return at_most(found, 0.25, "the power of $K$ in attention's $S$ over the pooled learner's")


def lags_by_rank(rows, wasted_power=0):
    predicted = rows.K / rows.r
    ratios = rows.assign(ratio=lag(rows, wasted_power) / predicted)
    what = "the measured gain from pooling, divided by $K/r$,"
    return within_factor_of_2(means(ratios, "ratio", "K"), what, sizes_in(rows))


chapter.claim(
    "near-optimal",
    "Appendix H.1, near-optimality",
    "Linear attention needs nearly as few examples as any learner.",
    check={"spiked": keeps_up(spiked_races), "flat": keeps_up(flat_races)},
    correction=(
        r"""In high dimension that is true on the paper's spiked spectra with $r \ge \sqrt K$. On a flat spectrum
        of low rank $r$, attention needs about $K/r$ times as many as a learner that pools the classes, if $r$ and
        the signal are at least large multiples of $\ln K$.""",
        {"flat": lags_by_rank(flat_races)},
    ),
    evidence=f"Each row has {len(flat_races)} searches. The pooled learner stands for the best one.",
    control=(
        r"attention that reads only one example in $\sqrt K$",
        {"spiked": keeps_up(spiked_races, 0.5), "flat": lags_by_rank(flat_races, 0.5)},
    ),
)

# %% [markdown]
# The race also tests Theorems G(a) and H. Theorem G(b) is about very short prompts, so it needs a trial of its
# own: we give both learners a hundredth of the scale, on a flat spectrum of rank 2.


# %%
def starve(repeat, seed, K=200):
    """How far below ½ each pairwise error is, over the most that G(b) allows."""
    tasks = Tasks(icl.flat_spectrum(K, 2, K * signal), huge_dim, seed)
    S = tasks.scale / 100
    allowed = signal * np.sqrt(S / (huge_dim - 4))

    gains = {}
    for learner in (attention, pooled):
        scores = learner(tasks, S)
        right = scores.diagonal(dim1=1, dim2=2).unsqueeze(2)
        rivals_ahead = (scores > right).sum(dim=2)
        pairwise = float(rivals_ahead.float().mean()) / (K - 1)
        gains[learner.__name__] = (0.5 - pairwise) / allowed
    return gains


starved = chapter.sweep(starve, repeat=range(n_repeats))


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def theorem_g(pooling, fixed):
    """The checks, given which learner is to play each part."""
    flat = flat_races.assign(used=flat_races[pooling] / enough_by_g(flat_races.K, flat_races.r))
    covered = flat[theorem_g_applies(flat)]
    used = means(covered, "used", "K")
    left_over = power(flat.r / flat.K, flat.used)
    gain = Estimate.mean(starved[fixed])
    return {
        "(a) is enough": at_most(
            used, 1, "the $S$ needed, divided by the $S$ of part (a),", cases=sizes_in(covered)
        ),
        "(a) follows r/K": agrees(left_over, 0, 0.25, "the power of $r/K$ in that ratio"),
        "(b)": at_most(gain, 1, "the lead over guessing, divided by the limit of part (b),"),
    }


used_by_pooled = np.max(flat_races.pooled / enough_by_g(flat_races.K, flat_races.r))
chapter.say(
    f"""The pooled learner never takes more than {shown(used_by_pooled, ".0%")} of the examples that
    Theorem G(a) calls enough. Part (b) limits how far attention's pairwise error can drop below ½. With a
    hundredth of the scale, the drop is {starved.attention.mean():.0%} of that limit. The limit does not apply
    to the pooled learner, whose drop is {starved.pooled.mean():.0%} of it."""
)
chapter.claim(
    "counterexample",
    "Theorem G",
    "On a flat spectrum of low rank, a learner that studies all classes' examples together needs far fewer of them than any linear attention.",
    check=theorem_g(pooling="pooled", fixed="attention"),
    evidence=f"Part (a) uses the race's searches, and (b) {n_repeats} runs on {n_queries:,} queries, with $W = I$.",
    control=("the two learners swapped", theorem_g(pooling="attention", fixed="pooled")),
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def theorem_h(bound):
    best = races[["attention", "pooled"]].min(axis=1)
    judged = races.assign(ratio=best / bound)[bound > 0]
    checks = {}
    for form, rows in judged.groupby("form", sort=False):
        what = "the better learner's $S$ over the bound"
        checks[form] = at_least(means(rows, "ratio", "K"), 1, what, cases=sizes_in(rows))
    return checks


above_least = races.pooled / races.least
chapter.say(
    f"""In every search, the pooled learner takes between {shown(above_least.min(), ".1f")} and
    {shown(above_least.max(), ".1f")} times the examples that Theorem H demands. So no learner can beat
    the pooled one by more than that factor."""
)
chapter.claim(
    "lower-bound",
    "Theorem H",
    r"""In high dimension, with a balanced prompt and a query from any class alike, no learner manages with much
    fewer than $dK\ln K/Q$ examples a class. Here $Q$ sums the fourth powers of the singular values.""",
    check=theorem_h(races.least),
    evidence="We reuse the searches from the race between the two learners.",
    control=("only the largest term of $Q$", theorem_h(races.least * races.r**2 / races.p)),
)

# %% [markdown]
# ## What sets the number of examples?
#
# Usually the participation ratio $p$ does. The stable rank $r$ cannot: the race's two spectra had the same $r$,
# and yet different needs. Theorem H points to $p$, but it gives only a lower limit. So we measure nine spectra.
# Some pairs share $r$ and differ in $p$, and others have nearly the same $p$ and differ in $r$. One of the nine,
# the spiked spectrum with $r = 5$, needs far more examples than $p$ suggests. We call it *the exception*.

# %%
many = 400  # K, from here on
total = many * signal  # F


def two_level(n_large, ratio):
    """n_large squared singular values that are each ratio times the others."""
    squares = np.ones(many)
    squares[:n_large] = ratio
    return np.sqrt(total * squares / squares.sum())


spectra = {
    "flat, rank 400": icl.flat_spectrum(many, 400, total),
    "flat, rank 60": icl.flat_spectrum(many, 60, total),
    "flat, rank 20": icl.flat_spectrum(many, 20, total),
    "spiked, r = 60": icl.spiked_spectrum(many, 60, total),
    "spiked, r = 20": icl.spiked_spectrum(many, 20, total),
    "power law, 1/4": icl.power_law_spectrum(many, 1 / 4, total),
    "power law, 3/8": icl.power_law_spectrum(many, 3 / 8, total),
    "two levels": two_level(n_large=20, ratio=20),
    "spiked, r = 5": icl.spiked_spectrum(many, 5, total),
}
exception = "spiked, r = 5"  # one direction holds nearly all of its Q


def search(name, repeat, seed):
    return needs(spectra[name], seed)


searches = chapter.sweep(search, name=spectra, repeat=range(n_repeats))

# %% [markdown]
# We also follow the pooled learner's whole error curve on each spectrum, on new tasks. Beside each $S$ we note
# a quantity that we call the [information](../glossary.md#term-information), in nats:
#
# $$\mathcal I = \frac12 \sum_i \ln\Big(1 + \frac{\lambda_i^4}{K(\lambda_i^2 + d/S)}\Big).$$
#
# It has a term for each direction. Along direction $i$, the overlaps that the classes should have are spread out with a
# variance of $\lambda_i^4/K$. The query's noise blurs them with a variance of $\lambda_i^2$, and the examples' noise
# with $d/S$. So each term is Shannon's formula for what a noisy channel can carry,
# $\frac12\ln(1 + \text{spread}/\text{blur})$. [Cover and Thomas](../related-work.md#cover2006elements) explain it.


# %%
def information(spectrum, d, S):
    spread = spectrum**4 / len(spectrum)
    blur = spectrum**2 + d / S
    return np.sum(np.log1p(spread / blur)) / 2


def error_curve(name, seed):
    """The error from far below the S that the searches found, to a little above."""
    spectrum = spectra[name]
    found = searches[searches.name == name]
    centre = np.median(found.pooled * found.scale)
    if np.isnan(centre):
        return []

    sizes = centre * np.array([0.05, 0.15, 0.3, 0.55, 1, 1.6])
    errors = []
    for repeat in range(min(n_repeats, 4)):
        tasks = Tasks(spectrum, huge_dim, seed + repeat)
        errors.append([error(pooled, tasks, S) for S in sizes])

    return {
        "multiple": sizes / tasks.scale,
        "nats": [information(spectrum, huge_dim, S) for S in sizes],
        "error": Estimate.mean(errors),
    }


curves = chapter.sweep(error_curve, name=spectra)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def nats_at(row):
    return information(spectra[row.name], huge_dim, row.pooled * row.scale)


# One unit is (r/K) ln K, or (p/K) ln K, times the scale.
log_share = np.log(many) / many
measured = searches.assign(
    by_r=searches.pooled / (searches.r * log_share),
    by_p=searches.pooled / (searches.p * log_share),
    nats=[nats_at(row) for row in searches.itertuples()],
    lag=searches.attention / searches.pooled,
)
typical = measured.groupby("name", sort=False).mean()
ordinary = typical.drop(index=exception)

drawn = curves.join(typical[["r", "p"]], on="name")
drawn["by_r"] = drawn.multiple / (drawn.r * log_share)
drawn["by_p"] = drawn.multiple / (drawn.p * log_share)

units = {
    "multiple": ("by the paper's scale", "S ÷ scale"),
    "by_r": ("by the stable rank r", "S ÷ (scale × (r/K) ln K)"),
    "by_p": ("by the participation ratio p", "S ÷ (scale × (p/K) ln K)"),
    "nats": ("by the information", "information (nats)"),
}


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def draw_curves(panel, unit):
    title, label = units[unit]
    panel.set(title=title, xlabel=label, ylabel="K-way error", xscale="log")
    panel.xaxis.set_major_formatter("{x:g}")

    family_colors = {}
    for place, (name, rows) in enumerate(drawn.groupby("name", sort=False)):
        family = name.partition(",")[0]
        spare_color = plots.COLORS[len(family_colors) % len(plots.COLORS)]
        style = {"color": family_colors.setdefault(family, spare_color), "marker": "os^"[place % 3]}
        if name == exception:
            style = {"color": "black", "marker": "D", "linestyle": "--"}
        plots.curves(panel, rows, unit, "error", label=name, linewidth=1.1, markersize=4, **style)

    # The same width in every panel, so that the spreads can be compared by eye.
    middle = np.sqrt(drawn[unit].min() * drawn[unit].max())
    panel.set_xlim(middle / 70, middle * 70)


figure, axes = plots.panels(4, height=2.9, sharey=True)
for panel, unit in zip(axes, units, strict=True):
    draw_curves(panel, unit)
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
chapter.figure(
    figure,
    "participation-ratio",
    caption=f"""The pooled learner's error, with the examples counted in four ways. A good way of counting makes
    the curves coincide. The participation ratio brings them close, but for the dashed exception. The
    information brings all of them close. There are
    {many} classes, and each band is a 95% interval from {min(n_repeats, 4)} runs on at least
    {max(many, n_queries):,} queries.""",
    alt="""Error against the number of examples for each spectrum, in four panels that count the examples by the
    paper's scale, the stable rank, the participation ratio and the information.""",
    data=drawn,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def spread(values):
    return shown(values.max() / values.min(), ".1f")


def widest_interval(column):
    mean = means(measured, column, "name")
    _, high = mean.interval()
    return np.nanmax(high / mean.value - 1)


chapter.say(
    f"""To count by the stable rank, we divide $S$ by $(r/K)\\ln K$ times the scale, and likewise for $p$.
    Leave the exception aside. Counted by the stable rank, the examples needed for an error of
    {target:g} differ between the other {len(ordinary)} spectra by a factor of {spread(ordinary.by_r)}.
    Counted by the participation ratio, they differ by a factor of {spread(ordinary.by_p)}."""
)
headings = {
    "r": "stable rank r",
    "p": "participation ratio p",
    "by_r": "S, counted by r",
    "by_p": "S, counted by p",
    "nats": "information (nats)",
    "lag": "attention's S ÷ pooled S",
}
overview = typical[list(headings)].rename(columns=headings)
chapter.table(
    overview.reset_index(names="spectrum"),
    f"""What the pooled learner needs for an error of {target:g}, in the figure's units. Each number is the mean of
    {n_repeats} searches. The 95% intervals are at most ±{shown(widest_interval("pooled"), ".0%")} for $S$, and
    ±{shown(widest_interval("lag"), ".0%")} for the last column. A power law has $\\lambda_i \\propto i^{{-a}}$, with $a$ as named.""",
    number_format=".1f",
)

# %% [markdown]
# The last column shows that pooling gains little on the spiked spectra. On the flat spectrum of rank 20, it gains far
# more than $K/r = 20$. With so few directions, two centres often point a similar way by chance. That misleads
# attention, while the pooled learner allows for it.
#
# Why is the spiked spectrum with $r = 5$ an exception? One direction supplies nearly all of $Q$. But one direction cannot
# tell hundreds of classes apart, however strong it is. So the next theorem caps the strongest directions.
#
# > **Theorem I (this book).** Take any spectrum and an error $0 < \varepsilon < 1$. Put $L = \ln(K/\varepsilon)$ and
# > $n = \lceil 4L\rceil$, and let $\lambda_n > 0$. Lower the $n$ largest singular values to $\lambda_n$, and let $Q'$ be
# > the sum of fourth powers after that. Let the signal be strong: $Q' \ge 16LK\lambda_n^2$.
# >
# > Then with $S \ge 16L\,dK/Q'$, the pooled learner's $K$-way error is at most $\varepsilon$ as $d \to \infty$ with
# > $S/d$ fixed.
#
# Suppose that $Q'$ is at least a fixed share of $Q$, say a half. Then Theorems H and I differ only by a constant
# factor, for a fixed $\varepsilon \le 0.1$. So in high dimension and with a strong signal, **the best learner needs of the order of $(p/K)\ln K$ times the scale,
# unless a few directions hold nearly all of $Q$.** A flat spectrum of rank at least $n$ keeps all of $Q$, which gives
# Theorem G(a) again. A spiked one with $r \ge \sqrt K$ keeps at least about half.
#
# <details><summary>Proof</summary>
#
# Start from the product formula in Theorem G's proof, which bounds the error as $d \to \infty$:
#
# $$\begin{aligned} \beta &= (K-1)\prod_i (1 + a_i/2)^{-1/2}, \\ a_i &= \frac{\lambda_i^4}{K(\lambda_i^2 + d/S)}. \end{aligned}$$
#
# Each $a_i$ grows with $\lambda_i$ and with $S$. So $\beta$ can only grow if we use the lowered values $\lambda_i'$,
# and the least $S$ allowed. Then $d/S = Q'/(16LK)$. By the condition on the signal, this is at least $\lambda_n^2$, and so at
# least every $\lambda_i'^2$. Therefore
#
# $$\frac{a_i}{2} \ge \frac{\lambda_i'^4}{4K\,d/S} = \frac{4L\lambda_i'^4}{Q'}.$$
#
# Call the right side $q_i$. The $q_i$ sum to $4L$. The $n$ largest are equal, and $n \ge 4L$, so none exceeds 1. For
# such numbers $1 + q_i \ge e^{q_i/2}$. So $\beta \le K\exp(-\sum_i q_i/4) = Ke^{-L} = \varepsilon$. ∎
#
# </details>


# %%
def enough_by_i(spectrum, d):
    """Theorem I's number of examples, or NaN where its conditions fail."""
    K = len(spectrum)
    L = np.log(K / target)
    n = math.ceil(4 * L)
    cap = np.sort(spectrum)[-n] if n <= K else 0

    lowered_Q = np.sum(np.minimum(spectrum, cap) ** 4)
    if cap == 0 or lowered_Q < 16 * L * K * cap**2:
        return np.nan
    return 16 * L * d * K / lowered_Q


allowed_by_i = {name: enough_by_i(each, huge_dim) for name, each in spectra.items()}


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def is_enough(learner):
    used = measured[learner] * measured.scale / measured.name.map(allowed_by_i)
    rows = measured.assign(used=used)[measured.name.isin(within_theorem_i)]
    found = means(rows, "used", "name")
    return at_most(found, 1, "the $S$ needed over what the theorem allows", cases=within_theorem_i)


def predicts(unit):
    """One constant is fitted to all the spectra but the exception."""
    rows = measured[measured.name != exception]
    constant = np.exp(np.log(rows[unit]).mean())
    found = means(rows.assign(ratio=rows[unit] / constant), "ratio", "name")
    return within_factor_of_2(found, "the $S$ needed over the prediction", ordinary.index)


within_theorem_i = [name for name, S in allowed_by_i.items() if np.isfinite(S)]
with_all_of_q = enough_by_g(many, typical.p) * typical.scale
kept_share = with_all_of_q / typical.index.map(allowed_by_i)
chapter.say(
    f"""The theorem is cautious at this size. Its conditions hold for {len(within_theorem_i)} of the {len(typical)} spectra, but
    $Q'$ is a third or more of $Q$ in only {sum(kept_share >= 1 / 3)} of them. For the others, only the
    measurements show how well the participation ratio predicts."""
)
chapter.claim(
    "participation-ratio",
    "Theorem I",
    """In high dimension and with a strong signal, the participation ratio, and not the stable rank, sets how many
    examples the best learner needs, unless a few directions hold nearly all of $Q$.""",
    check={"the bound": is_enough("pooled"), "within a factor of 2": predicts("by_p")},
    evidence=f"""The first test uses the {len(within_theorem_i)} spectra that meet the theorem's conditions. The second
    uses all but the exception, and its prediction is $p$ times one fitted constant. Each spectrum has {n_repeats}
    searches.""",
    control=(
        "attention as the first test's learner, and the stable rank as the second's prediction",
        {"the bound": is_enough("attention"), "within a factor of 2": predicts("by_r")},
    ),
)

# %% [markdown]
# ## Is there one formula for every spectrum?
#
# Yes: the information $\mathcal I$, from the figure's fourth panel. Every learner needs a certain amount of it.
# With many classes, about twice that amount is enough for the pooled learner.
#
# > **Theorem J (this book).** Take any spectrum, a balanced prompt, and a query from a uniformly drawn class. Fix
# > $S/d$, and let $d \to \infty$.
# >
# > (a) Every learner with a $K$-way error of at most $\varepsilon$ needs $\mathcal I \ge (1-\varepsilon)\ln K - \ln 2$.
# >
# > (b) The pooled learner's error is at most $\varepsilon$ if $\mathcal I \ge 2\ln(K/\varepsilon)$.
#
# So with many classes and a small fixed error, learning becomes possible between about $\ln K$ and $2\ln K$ nats, whatever the spectrum
# and however strong the signal. But $\mathcal I$ never exceeds $m/2$, so with a weak signal no number of examples is enough.
#
# This explains why the participation ratio usually works, and when it fails. With a strong signal, few examples are needed, and their noise $d/S$
# is far above each $\lambda_i^2$. Suppose also that no term of $\mathcal I$ is large.
# Then $\ln(1 + a) \approx a$, and $\mathcal I \approx SQ/(2dK)$, so only $Q$ matters. But the logarithm holds back a
# direction that is very strong. That direction adds much to $Q$, and little to the information.
#
# <details><summary>Proof</summary>
#
# Write $\mathcal I = \frac12\sum_i\ln(1 + a_i)$, with the $a_i$ of the product formula in Theorem G's proof.
#
# (a) Take the information bound in step 6 of Theorem H's proof. As $d \to \infty$, its last term vanishes, and
# $\tau_i$ tends to $\lambda_i^2 S/d$. So $(\lambda_i^2/K)\,\tau_i/(1 + \tau_i)$ tends to $a_i$, and the bound tends to
# $\mathcal I$. If $\mathcal I$ is below Fano's requirement, then so is the bound for all large $d$.
#
# (b) We have $(1 + a_i/2)^2 \ge 1 + a_i$. So the product formula is at most $Ke^{-\mathcal I/2}$, which is at most
# $\varepsilon$. ∎
#
# </details>

# %% tags=["hide-input"] jupyter={"source_hidden": true}
fewest_nats = (1 - target) * np.log(many) - np.log(2)
most_nats = 2 * np.log(many / target)

odd_one = typical.by_p[exception] / ordinary.by_p.median()
chapter.say(
    f"""For {many} classes and an error of {target:g}, the theorem's limits are {fewest_nats:.1f} and {most_nats:.1f}
    nats. On all {len(typical)} spectra, the pooled learner reaches that error at between
    {shown(typical.nats.min(), ".1f")} and {shown(typical.nats.max(), ".1f")} nats. That includes the exception, which needs
    {shown(odd_one, ".0f")} times the examples that its participation ratio suggests."""
)


def theorem_j(nats):
    rows = measured.assign(nats=nats, relative=nats / np.median(nats))
    middle = (fewest_nats + most_nats) / 2
    found = means(rows, "nats", "name")
    relative = means(rows, "relative", "name")
    names = typical.index
    between = agrees(found, middle, most_nats - middle, "the information needed", cases=names)
    alike = agrees(relative, 1, 0.25, "the information needed over its median", cases=names)
    return {"between the limits": between, "alike on these spectra": alike}


# With a in place of ln(1 + a), and a strong signal, the information is SQ/(2dK).
nats_by_q = measured.by_p * np.log(many) / 2
chapter.claim(
    "information",
    "Theorem J",
    r"""In high dimension, on every spectrum, the information $\mathcal I$ that the best learner needs for a small error
    lies between about $\ln K$ and $2\ln K$ nats.""",
    check=theorem_j(measured.nats),
    evidence=f"Each of the {len(typical)} spectra has {n_repeats} searches, and the exception is among them.",
    control=("$SQ/(2dK)$ as the information", theorem_j(nats_by_q)),
)

# %% [markdown]
# Even for huge $K$, a factor of 2 separates the two limits.
# We *conjecture* that the lower one is the truth: that as $K$ grows, any
# fixed error is reached at $\mathcal I = (1 + o(1))\ln K$, as in Shannon's coding theorem. We have not proved
# this, and a few hundred classes are too few to test it.
#
# All of this is about balanced prompts in very high dimension. It also leaves the paper's main point standing: the
# stable rank still sets how fast linear attention's [error floor](../glossary.md#term-error-floor), its error
# without noise, falls.
#
# ## Try it
#
# **Exercise 1.** Pooling should divide $S$ by $K/r$ on a flat spectrum. Does it, in the race?

# %% tags=["solution"] jupyter={"source_hidden": true}
saving = flat_races.attention / flat_races.pooled
saving_over_expected = Estimate.mean(saving * flat_races.r / flat_races.K)
chapter.solution(
    f"""Over {len(flat_races)} searches, it divides $S$ by {shown(saving_over_expected)} times $K/r$. Our
    argument counted only the noise. Attention must also beat the chance overlaps between the centres, which cause
    its error floor, while the pooled learner allows for them."""
)

# %% [markdown]
# **Exercise 2.** Take a spectrum that this chapter has not tried: flat, with rank 6. Predict the examples that it needs,
# once from its participation ratio and once from the information. Then measure.

# %% tags=["solution"] jupyter={"source_hidden": true}
untried = icl.flat_spectrum(many, 6, total)
from_p = ordinary.by_p.median() * icl.participation_ratio(untried) * log_share

untried_tasks = [Tasks(untried, huge_dim, chapter.seed()) for _ in range(min(n_repeats, 5))]
untried_scale = untried_tasks[0].scale
needed = [examples_needed(pooled, tasks) / untried_scale for tasks in untried_tasks]

multiples = np.geomspace(0.01, 100, 1000)
carried = [information(untried, huge_dim, S) for S in multiples * untried_scale]
from_nats = np.interp(typical.nats.median(), carried, multiples)

chapter.solution(
    f"""With the table's typical constants, the participation ratio predicts {shown(from_p)} times the scale, and
    the information predicts {shown(from_nats)}. The mean of {len(needed)} searches is
    {shown(Estimate.mean(needed))}. Six directions are too few for Theorem I, which asks for $4L$ of them. Theorem J still
    applies. But with so few directions the information grows only as the logarithm of $S$, so a small change in the
    nats needed is a large change in the examples."""
)
