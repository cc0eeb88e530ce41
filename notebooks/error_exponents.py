# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # How fast does the error really fall?
#
# [Theorem 5](theorem_5.ipynb) and [Theorem 6](theorem_6.ipynb) promise errors that fall exponentially.
# **Are their exponents the true ones?** Counting mistakes cannot say, because it sees nothing below
# one in a million. Here we derive the exponents where we can, and measure them over twelve decades.
# The paper claims upper bounds only, so a faster fall is no fault of it.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
n_classes: int = None  # K of the trained model; this and the next three are set by the profile
dim: int = None  # its dimension d, at least K
n_training_tasks: int = None  # B
tolerance: float = None  # half-width of each 95% interval, as a share of the error
signal: float = 600.0  # a test centre's mean squared length, F/K, where there is noise

# %%
import numpy as np
from scipy import integrate, optimize, stats

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_most, every, falls

chapter = Chapter(
    globals(),
    n_classes={"smoke": 8, "recorded": 64, "paper": 128},
    dim={"smoke": 16, "recorded": 128, "paper": 256},
    n_training_tasks={"smoke": 32, "recorded": 256, "paper": 512},
    tolerance={"smoke": 0.3, "recorded": 0.1, "paper": 0.03},
)

# %% [markdown]
# Our instrument is `pairwise_error`. It draws tasks from a law that is tilted so that errors are
# common, and weights each by how much likelier the tilt made it. As before, $r$ is the stable rank, $F$
# the energy, and $\psi = S_{k^*}/\sqrt{S_k^2 + S_{k^*}^2}$.


# %%
def rare(spectrum, own=1, rival=1, d=None, W=None, noise=0, tolerance=tolerance):
    """The pairwise error: by default of W = I, with equal counts and no noise."""
    task = (spectrum, own, rival, d or len(spectrum), W, noise)
    value, _, high = icl.pairwise_error(*task, chapter.seed(), tolerance=tolerance)
    return Estimate(value, (high - value) / 1.96)


def train(K, B):
    spectrum = icl.spiked_spectrum(K, stable_rank=0.6 * K, energy=2.4 * K * dim)
    options = {"seed": chapter.seed(), "device": chapter.device}
    return icl.max_margin(icl.sample_tasks(spectrum, [3] * K, dim, B, **options)).weight


# %% [markdown]
# ## An exact formula for flat spectra
#
# Take $W = I$, no noise, and $r$ equal singular values. Let $u$ and $v$ be the rows of $U$ for the
# query's class and the rival, and let $P$ keep the first $r$ coordinates. Up to a common factor, the two
# classes score $S_{k^*}\,u^\top P u$ and $S_k\,v^\top P u$.
#
# 1. Since $u$ is a uniform unit vector, $\beta = u^\top P u$ follows the law
#    $\operatorname{Beta}\big(\tfrac r2, \tfrac{K-r}2\big)$.
# 2. Given $u$, the row $v$ is uniform among unit vectors orthogonal to it. So it sees only the part of
#    $Pu$ that is orthogonal to $u$, whose length is $\sqrt{\beta - \beta^2}$.
# 3. The rival therefore scores $S_k\,w\sqrt{\beta(1-\beta)}$, where $w$ is one coordinate of a uniform
#    unit vector in $K-1$ dimensions, independent of $\beta$.
#
# $$\text{pairwise error} = \Pr\Big(w > \frac{S_{k^*}}{S_k}\sqrt{\frac{\beta}{1-\beta}}\,\Big).$$
#
# As $K$ grows, $w\sqrt K$ becomes a standard Gaussian $g$, and $K\beta$ a $\chi^2_r$ variable. The error
# becomes a tail of Student's $t$ with $r$ degrees of freedom, and $K$ has dropped out. Now use
# $\Pr(g > x) \le \tfrac12 e^{-x^2/2}$ and $\mathbb E\,e^{-t\chi^2_r/2} = (1+t)^{-r/2}$. The limit is at most
#
# $$\tfrac12\big(1 + S_{k^*}^2/S_k^2\big)^{-r/2} = \tfrac12\,(1-\psi^2)^{r/2}.$$
#
# With equal counts, every two units of rank halve it.


# %%
def formula(K, r):
    """The error for equal counts, by quadrature over β."""
    beta = np.geomspace(1e-16, 0.5, 2000)
    w = stats.beta((K - 2) / 2, (K - 2) / 2, loc=-1, scale=2)
    density = stats.beta.pdf(beta, r / 2, (K - r) / 2)
    chance = w.sf(np.sqrt(beta / (1 - beta)))
    return integrate.trapezoid(chance * density * beta, np.log(beta))


def flat_ranks(K):
    return [
        {"r": r, "formula": formula(K, r), "error": rare(icl.flat_spectrum(K, r, 1))}
        for r in [1, 4, 8, 12, 16, 24, 32, 40, 48, 56, 64, 72]
        if r <= 0.75 * K
    ]


flat = chapter.sweep(flat_ranks, K=[16, 64, 256, 1024])
flat[["K", "r", "formula", "error", "error_low", "error_high"]].tail()

# %% [markdown]
# From the theorem's $e^{-c\,r^2/K}$, appendix H.1 finds that $r \gtrsim \sqrt K$ suffices, up to
# logarithms. By our rate,
# $r = 3\log_2 K$ should do. It should even hold the sum of all $K-1$ rivals' errors, and so the $K$-way
# error, below $1/\sqrt K$.


# %%
def all_rivals(multiple, K):
    return (K - 1) * formula(K, multiple * np.log2(K))


union = chapter.sweep(all_rivals, multiple=[1, 3], K=[2**6, 2**10, 2**14, 2**18])
union.pivot_table("all_rivals", "multiple", "K")

# %% tags=["hide-input"] jupyter={"source_hidden": true}
drawn = flat.assign(limit=0.5 * 0.5 ** (flat.r / 2))
widest, at_root = drawn[drawn["K"] == drawn.K.max()], drawn[drawn.r**2 == drawn.K]
figure, axes = plots.panels(height=3.6)
axes.set(yscale="log", xlabel="stable rank r", ylabel="pairwise error without noise")
plots.curves(axes, drawn, "r", "error", by="K", label="K = {}", linestyle="")
plots.curves(axes, drawn, "r", "formula", by="K", label="_", marker="", linewidth=1)
axes.plot(widest.r, widest.limit, "--", color=plots.GREY, label="½ (1 − ψ²)^(r/2)")
axes.scatter(at_root.r, at_root.error, 110, facecolors="none", edgecolors="black", label="r = √K")
axes.legend()
chapter.figure(
    figure,
    "flat",
    caption="Flat spectra, equal counts and $W = I$. Solid lines join the formula's values. Points are "
    f"from `pairwise_error`, with 95% bands of about ±{tolerance:.0%}.",
    alt="Pairwise error on a logarithmic scale against stable rank, for four numbers of classes.",
    data=drawn,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
ratio = Estimate(flat.error / flat.formula, flat.error_se / flat.formula)
chapter.claim(
    "flat-formula",
    "This book",
    "The formula gives the noiseless error of flat spectra. We ask for agreement within 50%.",
    check=agrees(ratio, 1, within=0.5),
    evidence=f"At {len(flat)} points, down to an error of {flat.formula.min():.0e}, the sampled error is "
    f"{ratio.value.min():.2f} to {ratio.value.max():.2f} times the formula's.",
)
along_root = Estimate.read(at_root, "error")
chapter.claim(
    "root-k-suffices",
    "Appendix H.1, stable rank",
    r"A stable rank of $\sqrt K$ is enough to control the geometry term as $K$ grows.",
    check=falls(along_root),
    evidence=rf"Along $r = \sqrt K$, the noiseless pairwise error of $W = I$ is {along_root[0]:.2g} at "
    f"$K = {at_root.K.min()}$ and {along_root[-1]:.2g} at $K = {at_root.K.max()}$.",
    control=("the stable rank held at 4", falls(Estimate.read(flat, "error", r=4))),
)
small, large = (union.all_rivals * np.sqrt(union.K)).to_numpy().reshape(2, -1)
chapter.claim(
    "root-k-not-needed",
    "This book",
    r"For $W = I$ and flat spectra, $\sqrt K$ is not necessary: $r = 3\log_2 K$ keeps the noiseless "
    r"$K$-way error below $1/\sqrt K$.",
    check=at_most(large, 1),
    evidence=f"From $K = {union.K.min()}$ to {union.K.max():,}, the formula's errors sum over the rivals "
    f"to at most {large.max():.3f} of that.",
    control=(r"$r = \log_2 K$", at_most(small, 1)),
)

# %% [markdown]
# ## Any spectrum
#
# Nearly the same bound holds for every spectrum and every $K$, still with $W = I$ and no noise:
#
# $$\text{pairwise error} \le \Big(1 + \frac{K-1}{K}\,\frac{S_{k^*}^2}{S_k^2}\Big)^{-r/2}.$$
#
# *Proof.* Put $A = \Lambda^2/\lambda_1^2$ in the place of $P$. Its entries $a_i$ lie between 0 and 1 and
# sum to $r$. With $\beta = u^\top A u$ we have $\|Au\|^2 \le \beta$, so an error needs
# $w > (S_{k^*}/S_k)\sqrt\beta$. A cap of the sphere has $\Pr(w > x) \le e^{-(K-1)x^2/2}$. So the error is
# at most $\mathbb E\,e^{-tK\beta/2}$, where $1 + t$ is the bracket above. Stretch $u$ to a Gaussian vector,
# whose squared length has mean $K$. By Jensen's inequality that can only raise the expectation, and it
# becomes $\prod_i (1 + t a_i)^{-1/2}$. Finally, $1 + t a \ge (1 + t)^a$ for $a$ between 0 and 1. ∎
#
# So the exponent is at least of order $\psi^2 r$, where Theorem 6 has at best $\psi^2 r^2/K$. The two can
# meet only when $r$ is of order $K$, and otherwise the theorem gives away at least a factor of $K/r$.
# How far below the bound do particular spectra lie? And what do noise and a trained $W$ change?


# %%
def power_law(K, r, energy):
    def excess(exponent):
        return icl.stable_rank(icl.power_law_spectrum(K, exponent, 1)) - r

    return icl.power_law_spectrum(K, optimize.brentq(excess, 0, 50), energy)


shapes = {"flat": icl.flat_spectrum, "power law": power_law}
shapes["spiked"] = icl.spiked_spectrum


def descend(shape, n_ranks, **options):
    """Raise the stable rank until the error is below 1e-12."""
    rows = []
    for r in np.unique(np.geomspace(1, n_classes, n_ranks).round()):
        error = rare(shapes[shape](n_classes, r, n_classes * signal), **options)
        rows.append({"r": r, "error": error})
        if error.value < 1e-12:
            break
    return rows


ideal = chapter.sweep(lambda shape: descend(shape, 25), shape=shapes)
ideal["bound"] = (2 - 1 / n_classes) ** (-ideal.r / 2)

W = train(n_classes, n_training_tasks)
noisy = {"own": 3, "rival": 3, "d": dim, "W": W, "noise": 1, "tolerance": 2 * tolerance}
trained = chapter.sweep(lambda shape: descend(shape, 7, **noisy), shape=shapes)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, (left, right) = plots.panels(2, height=3.6, sharey=True)
left.set(yscale="log", title="W = I, no noise")
right.set(title="trained W, with noise")
for panel, table in [(left, ideal), (right, trained)]:
    plots.curves(panel, table[table.error_high > 0], "r", "error", by="shape")
    panel.set(xlabel="stable rank r", ylabel="pairwise error")
longest = ideal.sort_values("r")
left.plot(longest.r, longest.bound, "--", color=plots.GREY, label="our bound")
left.legend()
chapter.figure(
    figure,
    "spectra",
    caption=f"Three shapes of spectrum at $K = {n_classes}$, with equal counts. A curve ends once it is "
    f"below $10^{{-12}}$, or exactly 0. The trained model has $d = {dim}$, one training set of "
    f"$B = {n_training_tasks}$, $S = 3$ and $F/K = {signal:g}$. Bands are 95% intervals.",
    alt="Pairwise error against stable rank for three shapes of spectrum, without and with noise.",
    data={"ideal": ideal, "trained": trained},
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
errors = Estimate.read(ideal, "error")
chapter.claim(
    "any-spectrum",
    "This book",
    "Without noise, the error of $W = I$ falls at least exponentially in the stable rank, by the bound above.",
    check=at_most(errors, ideal.bound),
    evidence=f"At {len(ideal)} points the error is at most {(ideal.error / ideal.bound).max():.2f} of it.",
    control=("twice the exponent", at_most(errors, ideal.bound**2)),
)
middle = trained[trained.r.between(2, max(n_classes / 4, 2))]
middle = middle[middle.groupby("r").error.transform("size") == len(shapes)]
by_shape = Estimate.read(middle, "error", "r", "shape")
chapter.claim(
    "shape-matters",
    "This book",
    "With noise and a trained $W$, spectra of one stable rank and one energy still differ: flat ones err "
    "more than spiked ones, and power laws are not clearly outside the two.",
    check=falls(by_shape),
    evidence=f"We compare stable ranks from 2 to $K/4$. The errors at one stable rank differ by a "
    f"factor of up to {np.max(by_shape.value.max(axis=1) / by_shape.value.min(axis=1)):.1g}.",
)

# %% [markdown]
# ## How much rank makes up for imbalance?
#
# Theorem 6's geometry term holds $\psi$ and $r$ only as the product $\psi r$, as if twice the rank made
# up for half the $\psi$. But a flat spectrum's exponent is about $\psi^2 r/2$, which asks for four times the rank.
#
# A spiked spectrum differs again. For large $K$, its many small singular values give the right class a
# steady lead of $\psi(r-1)$, and the large one adds the product of two Gaussians with correlation $\psi$.
# That product falls below $-x$ with a chance of about $e^{-x/(1-\psi)}$. So we expect the exponent
# $\psi(r-1)/(1-\psi)$, which is near $\psi r$. To test both, raise $r$ while one product is held fixed.


# %%
def held_fixed(shape, power, product, r):
    psi = (product / r) ** (1 / power)
    rival = round(1000 * np.sqrt(1 / psi**2 - 1))  # against 1000 of the query's class
    error = rare(shapes[shape](4096, r, 1), 1000, rival, tolerance=tolerance / 4)
    return {"psi": psi, "error": error}


offset = chapter.sweep(
    held_fixed,
    shape=["spiked", "flat"],
    power=[1, 2],
    product=[0.25, 1, 2],
    r=[4, 16, 64, 256],
)
offset[["shape", "power", "product", "r", "psi", "error"]].head(4)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(2, sharey=True)
for panel, (shape, rows) in zip(axes, offset.groupby("shape", sort=False), strict=True):
    for (power, product), curve in rows.groupby(["power", "product"]):
        style = {
            "color": plots.COLORS[power - 1],
            "linestyle": {0.25: ":", 1: "-", 2: "--"}[product],
        }
        label = f"{['ψ', 'ψ²'][power - 1]} r = {product:g}"
        plots.curves(panel, curve, "r", "error", label=label, **style)
    panel.set(title=shape, xlabel="stable rank r", ylabel="pairwise error without noise")
    plots.log_x(panel, rows.r.unique())
axes[0].legend(ncols=2, loc="upper left")
chapter.figure(
    figure,
    "product",
    caption=r"$K = 4096$ and $W = I$. Along each curve $\psi$ shrinks as $r$ grows, so a level curve "
    "means that the two cancel. Bands are 95% intervals.",
    alt="Error against stable rank, with either of two products held fixed, for two shapes.",
    data=offset,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
grid = Estimate.read(offset, "error", "shape", "power", "product", "r")


def level(curves):
    return agrees(curves, curves.value.mean(axis=1, keepdims=True), within=0.05)


chapter.claim(
    "product",
    "This book",
    r"On spiked spectra without noise, the error follows $\psi r$ (to within 0.05).",
    check=level(grid[0, 0]),
    evidence=rf"At $\psi r = 1$ it is {grid[0, 0, 1, 0]:.3f} for $r = 4$ and {grid[0, 0, 1, -1]:.3f} for 256.",
    control=(r"$\psi^2 r$", level(grid[0, 1])),
)
chapter.claim(
    "flat-product",
    "This book",
    r"That does not carry over to flat spectra, where the error follows $\psi^2 r$ (to within 0.05).",
    check=level(grid[1, 1]),
    evidence=rf"From $r = 4$ to 256 it goes from {grid[1, 0, 2, 0]:.2f} to {grid[1, 0, 2, -1]:.2f} at "
    rf"$\psi r = 2$, and from {grid[1, 1, 1, 0]:.2f} to {grid[1, 1, 1, -1]:.2f} at $\psi^2 r = 1$. "
    r"Theorem 6 allows this, since its exponent $(\psi r)^2/K$ is tiny here.",
    control=(r"$\psi r$", level(grid[1, 0])),
)

# %% [markdown]
# ## The bound, term by term
#
# Theorem 5 has one exponent for each way to fail. We switch off all ways but one, and turn the knob that
# belongs to it. To read off an exponent, write the error as a Gaussian tail $\Phi(-z)$ and take $z^2/2$.
# That is $-\ln(\text{error})$ without its slowly changing prefactor, and $10^{-12}$ gives about 25.
#
# | way to fail | setting | knob | the theorem's exponent | we expect |
# |---|---|---|---|---|
# | geometry | flat, no noise, $d \ge r^2$ | $r$ | $r^2/K$ | $r \ln(2)/2$ |
# | query noise | isotropic, huge $S$ | $F/K$ | $\sqrt{F/K}$ | $F/(4K)$ |
# | example noise | isotropic, huge $d$ | $S$ | $\sqrt{S F^2/(dK^2)}$ | $S F^2/(4dK^2)$ |
#
# The last two come from treating the lead as Gaussian. Lemma 20, which we meet later, bounds the noise
# by tails of the form $e^{-t}$, where a Gaussian has $e^{-t^2}$.


# %%
def exponent(error):
    """z²/2, with the error's uncertainty carried over to first order."""
    z = stats.norm.isf(max(error.value, 1e-300))
    return Estimate(z**2 / 2, abs(z) * error.stderr / stats.norm.pdf(z))


def one_term(term, knob):
    if term == "geometry":
        error = rare(icl.flat_spectrum(4096, knob, 1), d=10**4)
        theorem = knob**2 / 4096
    elif term == "query noise":
        error, theorem = rare([knob**0.5] * 10, 10**6, 10**6, noise=1), knob**0.5
    else:  # F/K = 10,000 and d = (F/K)², so that S is the scaled count
        error, theorem = rare([100] * 10, knob, knob, d=10**8, noise=1), knob**0.5
    return {"error": error, "exponent": exponent(error), "theorem": theorem}


terms = chapter.sweep(
    one_term,
    term=["geometry", "query noise", "example noise"],
    knob=[8, 12, 18, 28, 42, 64, 100],
)
terms[terms.knob == 100][["term", "knob", "error", "exponent", "theorem"]]

# %% [markdown]
# The last way to fail is an imperfect $W$. Appendices H and I use $W$ only through its *trace ratio*
# $T = \operatorname{Tr} W/\|W\|_F$, which is $\sqrt d$ times its alignment. For that they put in
# $\sqrt d/\xi$, and [a later chapter](inside_max_margin.ipynb) sharpens it to $\sqrt{d/\xi}$. So, with no other change to the proofs:
#
# > **Theorems 5 and 6, sharpened.** Both hold with $\sqrt\xi$ in place of $\xi$.
#
# This matters when tasks are few. As appendix H.1 does, we set logarithms aside and take $\xi = d/B$ for
# $B \le d$; at our sizes the $\log^2$ term is really the larger. The examples needed become $\xi\,dK^2/F^2$, where
# the paper has $\xi^2 dK^2/F^2$. And on an isotropic, noiseless task, the exponent $\min\{T^2, T, K\}$
# grows from $\min\{B^2/d,\ B/\sqrt d\}$ to $\sqrt B$, as long as $K$ is not the least.
#
# We expect the truth to be of order $B$. If $W$ were a projection of rank $B$, the first section's
# formula would apply, with $B$ for $r$ and $d$ for $K$. The proof has $T$ beside $T^2$ only because
# it bounds $\|W\|$ by $\|W\|_F$. So the paper's $B/\sqrt d$ would have the right power of $B$ but lose a
# factor of $\sqrt d$, and the sharpened form would lose $\sqrt B$.


# %%
def few_tasks(B, draw):
    K = max(3, n_classes // 4)
    W, isotropic = train(K, B), [1] * K
    error = rare(isotropic, d=dim, W=W, tolerance=3 * tolerance)
    lead = icl.margin_moments(isotropic, [1] * K, dim, weight=W)
    return {
        "error": error,
        "exponent": exponent(error),
        "theorem": min(B**2 / dim, B / dim**0.5),
        "sharpened": B**0.5,
        "examples": lead.variance / lead.mean**2,  # ∝ the S that is needed
    }


task_counts = sorted({max(1, dim // part) for part in (16, 8, 4, 2, 1)})
training = chapter.sweep(few_tasks, B=task_counts, draw=range(2))
training[["B", "error", "exponent", "theorem", "sharpened", "examples"]][::2]

# %% tags=["hide-input"] jupyter={"source_hidden": true}
knobs = ["stable rank r", "signal F/K", "examples a class S", "training tasks B"]
parts = dict(list(terms.groupby("term", sort=False))) | {
    "training": training.assign(knob=training.B)
}
figure, axes = plots.panels(4, height=2.6)
for panel, (term, rows), knob in zip(axes, parts.items(), knobs, strict=True):
    panel.set(title=term, xlabel=knob, ylabel="exponent")
    panel.set_yscale("log", base=2)
    panel.yaxis.set_major_formatter("{x:.2g}")
    plots.log_x(panel, rows.knob.unique()[::2])
    plots.curves(panel, rows, "knob", "exponent", label="measured")
    panel.plot(rows.knob, rows.theorem, "--", color=plots.COLORS[1], label="Theorem 5")
axes[3].plot(training.B, training.sharpened, "-.", color=plots.COLORS[2], label="sharpened")
axes[3].legend()
chapter.figure(
    figure,
    "terms",
    caption="Measured exponents, with 95% bands, beside the theorem's with its unknown constant and its "
    "logarithms set to 1. Another constant would shift a dashed line, but not tilt it. The training panel has two training "
    f"sets at each $B$, with $d = {dim}$.",
    alt="Four panels of measured and guaranteed exponents, on logarithmic axes.",
    data=parts,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
power = {term: Estimate.slope(np.log(x.knob), np.log(x.exponent)) for term, x in parts.items()}
noises = [power["query noise"], power["example noise"]]
chapter.claim(
    "geometry-exponent",
    "This book",
    "On flat spectra the exponent grows like $r$, not $r^2/K$: its power is within 0.2 of 1.",
    check=agrees(power["geometry"], 1, within=0.2),
    evidence=f"The power is {power['geometry']:.2f}, down to an error of {parts['geometry'].error.min():.0e}.",
    control=("the theorem's power, 2", agrees(power["geometry"], 2, within=0.2)),
)
chapter.claim(
    "noise-exponents",
    "This book",
    "Both noise exponents are the squares of the theorem's: their powers are within 0.2 of 1. So the "
    "theorem has the right scale at which the error starts to fall, but too slow a fall from there.",
    check=every(agrees(each, 1, within=0.2) for each in noises),
    evidence=f"The power is {noises[0]:.2f} in $F/K$, and {noises[1]:.2f} in $S$.",
    control=("the theorem's power, ½", every(agrees(each, 0.5, within=0.2) for each in noises)),
)
chapter.claim(
    "training-exponent",
    "This book",
    "Up to $B = d$, the noiseless exponent grows like $B$: its power is within 0.35 of 1.",
    check=agrees(power["training"], 1, within=0.35),
    evidence=f"Over {len(training)} training sets the power is {power['training']:.2f}, down to an error "
    f"of {training.error.min():.0e}.",
    control=("the sharpened theorem's power, ½", agrees(power["training"], 0.5, within=0.35)),
)
needed = Estimate.slope(np.log(dim / training.B), np.log(training.examples))
chapter.claim(
    "sharpened-examples",
    "This book",
    r"The examples needed grow like $\xi = d/B$, as the sharpened theorem has it: within 0.35 in the power.",
    check=agrees(needed, 1, within=0.35),
    evidence="We take a weak signal's variance ÷ squared mean lead at $S = 1$, computed from $W$. The "
    "examples' noise dominates it, so the $S$ needed is proportional to it. Over "
    f"{len(training)} training sets its power is {needed:.2f}.",
    control=(r"the power 2, of the paper's $\xi^2$", agrees(needed, 2, within=0.35)),
)

# %% [markdown]
# ## What is proved, and what is only measured
#
# | statement | standing |
# |---|---|
# | The flat formula, and the bound for any spectrum | proved, for $W = I$ without noise |
# | $r$ of order $\log K$ is enough | proved for $W = I$ without noise; open for $W_{MM}$ |
# | Theorems 5 and 6 with $\sqrt\xi$ for $\xi$ | proved, given the paper's lemmas and assumptions |
# | The spiked exponent, and with it the product $\psi r$ | argued for large $K$, and measured; not a law for other spectra |
# | Noise exponents that are the squares of the theorem's | argued, and measured for $W = I$ on isotropic spectra |
# | An exponent of order $B$ | measured, at one $K$ and one $d$ |
#
# ## Try it
#
# **Exercise 1.** For large $K$ and equal counts, by what factor should one more unit of stable rank cut
# a spiked spectrum's error? Measure it from $r = 10$ to 11.

# %% tags=["solution"] jupyter={"source_hidden": true}
tenth, eleventh = (rare(icl.spiked_spectrum(100_000, r, 1), tolerance=0.03) for r in (10, 11))
chapter.solution(
    rf"By $e^{{\psi/(1-\psi)}}$, which is {np.exp(1 + np.sqrt(2)):.1f}, against $\sqrt2$ for a flat "
    f"spectrum. The error goes from {tenth:.2g} to {eleventh:.2g}, a factor of "
    f"{tenth.value / eleventh.value:.1f}."
)

# %% [markdown]
# **Exercise 2.** Does the scaled count alone set the exponent? Keep $S = 1$ and
# $S F^2/(dK^2) = 100$, and lower $d$ from $10^8$ to 100. What happens to the exponent, and why?

# %% tags=["solution"] jupyter={"source_hidden": true}
wide, narrow = (exponent(rare([(100 * d) ** 0.25] * 10, d=d, noise=1)) for d in (10**8, 100))
chapter.solution(
    f"It goes from {wide:.1f} to {narrow:.1f}. The signal $F/K$ is then only 100, so the noise terms that "
    "it multiplies count as well. The expected exponents hold where one way to fail dominates."
)
