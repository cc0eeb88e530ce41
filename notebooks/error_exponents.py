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
# The paper's Theorem 5 promises an error that falls exponentially with the
# [stable rank](../glossary.md#term-stable-rank), which counts the directions that the class centres
# spread over. **Is stable rank the right quantity, and how much of it is enough?** It is the right
# quantity, but the paper asks for more than is needed. To keep the error small with $K$ classes, it
# asks for a stable rank of about $\sqrt K$. A multiple of $\ln K$ will do, given enough signal and
# examples. Theorems D, E and F below are this book's own, and have not been peer reviewed.
#
# A [task](../glossary.md#term-task) has $K$ classes in $d$ dimensions, and its prompt is *balanced*:
# it has $S$ examples of each class. The class centres are the rows of $U \Lambda V^\top$, where $U$
# and $V$ are random orthogonal matrices. The diagonal of $\Lambda$ holds the
# [spectrum](../glossary.md#term-spectrum) $\lambda_1 \ge \dots \ge \lambda_K$. From it come the
# [energy](../glossary.md#term-energy) $F = \sum_i \lambda_i^2$, the stable rank $r = F/\lambda_1^2$,
# and the [signal](../glossary.md#term-signal) $m = F/K$.
#
# Each example is its class's centre plus noise. So is the *query*, the point to be classified.
# [Linear attention](../glossary.md#term-linear-attention) scores each class by the inner product of its
# average example with the query, measured through a matrix $W$.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
n_classes: int = None  # K of the largest trained model; the profile sets this and the next three
dim: int = None  # its dimension d, at least K
n_training_tasks: int = None  # its number of training tasks, B
tolerance: float = None  # half-width of each 95% interval, as a share of the error
signal: float = 600.0  # the signal F/K at 16 classes, where there is noise

# %% tags=["hide-input"] jupyter={"source_hidden": true}
import numpy as np
import pandas as pd
from scipy import optimize, stats

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, listed, plots
from isotropy_icl.stats import Estimate, agrees, at_most, falls

chapter = Chapter(
    globals(),
    n_classes={"smoke": 45, "recorded": 144, "paper": 576},
    dim={"smoke": 45, "recorded": 144, "paper": 576},
    n_training_tasks={"smoke": 45, "recorded": 288, "paper": 1152},
    tolerance={"smoke": 0.3, "recorded": 0.05, "paper": 0.03},
)

# %% [markdown]
# ## One tool: from the sphere to the Gaussian
#
# Only the proofs need this section. Each row of $U$ is a *uniform* unit vector: every direction is
# equally likely. Its coordinates depend on one another, which makes it awkward to compute with. The
# coordinates of a Gaussian vector are independent. **May we use the Gaussian instead?** For the upper
# bounds on this page, we may.
#
# > **The sphere lemma.** Let $w$ be a uniform unit vector in $n$ dimensions, and $g$ a standard
# > Gaussian vector. For any quadratic form $f(w) = w^\top A w$ and any convex function $\varphi$,
# >
# > $$\mathbb E\,\varphi\big(f(w)\big) \le \mathbb E\,\varphi\big(f(g)/n\big).$$
# >
# > In particular, for any numbers $a_i \ge 0$ and $t \ge 0$,
# >
# > $$\begin{aligned}
# > \mathbb E \exp\Big(\!-\sum_i a_i w_i^2\Big) &\le \prod_i (1 + 2a_i/n)^{-1/2}, \\
# > \mathbb E \exp(t w_1) &\le \exp\big(t^2/(2n)\big), \\
# > \Pr(w_1 > t) &\le \exp(-n t^2/2).
# > \end{aligned}$$
#
# A Gaussian vector is a uniform direction with a random length, and extra randomness can only raise
# the mean of a convex function.
#
# <details><summary>Proof</summary>
#
# Write the Gaussian as its length times its direction, $g = Rw$. The two are independent, and
# $R^2/n$ has mean 1. Since $f$ is quadratic, $f(g)/n$ is $f(w)$ times $R^2/n$. Hold $w$ fixed, and
# average over the length alone. We are applying $\varphi$ to a random number whose mean is $f(w)$, so
# by Jensen's inequality the result is at least $\varphi(f(w))$. Averaging over $w$ gives the lemma.
#
# *The first case.* Take $\varphi(y) = \exp(-y)$. The Gaussian side is a product over the
# coordinates, and each factor is of the form $\mathbb E\exp(-a g_1^2) = (1 + 2a)^{-1/2}$.
#
# *The second case.* Since $w_1$ is symmetric about 0, the left side is $\mathbb E\cosh(t w_1)$. Take
# $f(w) = w_1^2$ and $\varphi(y) = \cosh(t\sqrt y)$. This is convex for $y \ge 0$, because its power
# series has no negative coefficient. The Gaussian side is
# $\mathbb E\cosh(t g_1/\sqrt n) = \exp(t^2/(2n))$.
#
# *The third case.* By Markov's inequality, $\Pr(w_1 > t) \le \exp(-nt^2)\,\mathbb E\exp(ntw_1)$. The
# second case bounds that mean by $\exp(nt^2/2)$. ∎
#
# </details>
#
# ## Stable rank is the right quantity
#
# The [pairwise error](../glossary.md#term-pairwise-error) is the chance that one given rival class
# outscores the query's class. Even with no noise this can happen, if the rival's centre is longer and
# points a similar way. For the identity matrix $W = I$, we call the pairwise error without noise the
# [error floor](../glossary.md#term-error-floor) $e_0$. Its *exponent* is
# $-\ln e_0$, so a larger exponent means fewer errors. **Does the stable rank decide that exponent?**
#
# > **Theorem D (this book).** On balanced prompts, every spectrum has $e_0 \le (2 - 1/K)^{-r/2}$. If
# > also $r \le (K-1)/24$, then the exponent lies between $r/3$ and $18r$.
#
# A stable rank is never below 1, so the second part needs at least 25 classes. **No spectrum meets
# its condition at the paper's $K = 5$ and $K = 10$**, and only the first part applies there. Some
# such condition is needed, because the floor is 0 when all $K$ values $\lambda_i$ are nearly equal.
#
# Why should the exponent grow like $r$? The right class collects its score from at least $r$
# directions, and an error needs bad luck in all of them. So the floor falls at least exponentially
# in $r$. It falls no faster than exponentially, because one large coordinate along the strongest
# direction can cause an error, and the chance of that is exponential in $r$ too.
#
# <details><summary>Proof</summary>
#
# Let $u$ and $v$ be the rows of $U$ for the query's class and the rival, and let $\Lambda^2$ be the
# diagonal matrix with entries $\lambda_i^2$. The two scores are $u^\top \Lambda^2 u$ and
# $v^\top \Lambda^2 u$.
#
# *The floor is at most this.* Given $u$, the row $v$ is a uniform unit vector in the $K-1$ dimensions
# orthogonal to $u$. So the rival's score is one coordinate of such a vector, times a length of at most
# $\|\Lambda^2 u\|$. Also $\|\Lambda^2 u\|^2 \le \lambda_1^2\,u^\top \Lambda^2 u$. The sphere lemma's
# third case, and then its first, give
#
# $$\begin{aligned}
# e_0 &\le \mathbb E \exp\Big(\!-\frac{K-1}{2\lambda_1^2}\,u^\top \Lambda^2 u\Big) \\
# &\le \prod_i \Big(1 + \frac{K-1}{K}\,\frac{\lambda_i^2}{\lambda_1^2}\Big)^{-1/2}.
# \end{aligned}$$
#
# For $y$ between 0 and 1, convexity gives $1 + ay \ge (1 + a)^y$. Use this with
# $y = \lambda_i^2/\lambda_1^2$ in each factor. Those ratios sum to $r$, which proves the first part.
# With $K \ge 25$ we have $\frac12\ln(2 - 1/K) > \frac13$, so the exponent is at least $r/3$.
#
# *The floor is at least this.* Turn $u$ and $v$ in their plane by $22.5°$, to get
# $p = u\cos 22.5° - v \sin 22.5°$ and $q = u \sin 22.5° + v\cos 22.5°$. They too are a uniformly
# random orthonormal pair. Multiplying out shows that the rival wins exactly when
#
# $$q^\top \Lambda^2 q > (3 + 2\sqrt 2)\; p^\top \Lambda^2 p.$$
#
# That factor is below 6. We now name three events that together force an error.
#
# 1. Whatever $q$ is, $p^\top \Lambda^2 p$ has a conditional mean of at most $F/(K-1)$. By Markov's
#    inequality, it is below $2F/(K-1)$ with chance at least $\frac12$.
# 2. The sum $q_1^2 + q_2^2$ follows the law $\operatorname{Beta}(1, K/2 - 1)$. So it exceeds
#    $y = 16r/(K-1)$ with chance $(1 - y)^{K/2 - 1}$. The condition on $r$ says that $y \le \frac23$.
#    Then $1 - y \ge \exp(-2y)$, and the chance is at least $\exp(-16r)$.
# 3. The angle of the point $(q_1, q_2)$ is uniform, and independent of its length. So with chance
#    $\frac13$, the term $q_1^2$ is at least $\frac34$ of that sum.
#
# The last two events give $q^\top \Lambda^2 q \ge \lambda_1^2 q_1^2 \ge 12F/(K-1)$, which with the
# first is an error. The three chances multiply to $e_0 \ge \exp(-16r)/6$. Since $\ln 6 < 2r$, the
# exponent is at most $18r$. ∎
#
# </details>
#
# We measure the floor for three shapes of spectrum. A [flat](../glossary.md#term-flat-spectrum) one
# has $r$ equal values, and then zeros. A [spiked](../glossary.md#term-spiked-spectrum) one has one
# large value, and the rest equal. In a power law, which lies between them, $\lambda_i$ falls as a power
# of $i$. With 400 classes, the theorem's
# condition allows stable ranks up to 16.
#
# Our [control](../glossary.md#term-control), which should fail the test, replaces $r$ with the
# [participation ratio](../glossary.md#term-participation-ratio) $F^2/\sum_i \lambda_i^4$. That ratio is
# nearly $r^2$ on a spiked spectrum of low rank, so it should predict too low a floor.


# %%
def power_law(K, r, energy):
    """The power-law spectrum whose stable rank is r."""

    def excess_rank(power):
        return icl.stable_rank(icl.power_law_spectrum(K, power, energy)) - r

    power = optimize.brentq(excess_rank, 0, 50)
    return icl.power_law_spectrum(K, power, energy)


shapes = {
    "flat": icl.flat_spectrum,
    "power law": power_law,
    "spiked": icl.spiked_spectrum,
}


def floor(K, shape, r, seed):
    spectrum = shapes[shape](K, r, energy=1)
    error = icl.pairwise_error(
        spectrum, own=1, rival=1, dim=K, noise=0, seed=seed, tolerance=4 * tolerance
    )
    return {"floor": error, "participation": icl.participation_ratio(spectrum)}


def highest_floor(K, r):
    """The first part of Theorem D."""
    return (2 - 1 / K) ** (-r / 2)


many_classes = chapter.sweep(floor, K=[400], shape=shapes, r=[2, 4, 8, 16])
few_classes = chapter.sweep(floor, K=[5, 10], shape=shapes, r=[2, 3, 4])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
# The higher end of a floor's interval is the lower end of its exponent's.
exponents = many_classes[["shape", "r", "participation"]].assign(
    exponent=-np.log(many_classes.floor),
    exponent_low=-np.log(many_classes.floor_high),
    exponent_high=-np.log(many_classes.floor_low),
)
limits = many_classes[["r"]].drop_duplicates()
limits = limits.assign(least=limits.r / 3, most=18 * limits.r)

figure, panel = plots.panels()
panel.set(yscale="log", xlabel="stable rank r", ylabel="the floor's exponent")
plots.log_x(panel, limits.r)
plots.curves(panel, exponents, "r", "exponent", by="shape")
panel.plot(limits.r, limits.least, "--", color=plots.GREY, label="r/3 and 18r")
panel.plot(limits.r, limits.most, "--", color=plots.GREY)
figure.legend(loc="outside upper center", ncols=2)
chapter.figure(
    figure,
    "spectra",
    caption="For each shape of spectrum, the exponent grows roughly in proportion to the stable rank, "
    "between the limits of Theorem D. There are 400 classes, and bands are 95% intervals.",
    alt="The floor's exponent against stable rank, for three shapes of spectrum.",
    data={"measured": exponents, "limits": limits},
)

per_rank = exponents.exponent / exponents.r
chapter.say(
    f"With 400 classes, the floors run from {many_classes.floor.max():.2g} down to "
    f"{many_classes.floor.min():.0e}. Yet the exponent is always between {per_rank.min():.1f} and "
    f"{per_rank.max():.1f} times the stable rank. So the stable rank sets the exponent, and the shape "
    "changes it only by a constant factor. With 5 or 10 classes, "
    f"{np.sum(few_classes.floor_high == 0)} of our {len(few_classes)} spectra have a floor of 0."
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def divided(table, column, divisor):
    ratios = table[[column, f"{column}_low", f"{column}_high"]].div(divisor, axis=0)
    return Estimate.between(*ratios.to_numpy().T)


def theorem_d(rank):
    """Both parts of the theorem, with this column in the place of r."""
    floors = pd.concat([few_classes, many_classes], ignore_index=True)
    floor_names = [f"{row.shape}, K = {row.K}, r = {row.r}" for row in floors.itertuples()]
    shares = divided(floors, "floor", highest_floor(floors.K, floors[rank]))

    exponent_names = [f"{row.shape}, r = {row.r}" for row in exponents.itertuples()]
    multiples = divided(exponents, "exponent", exponents[rank])
    middle = (18 + 1 / 3) / 2
    return {
        "The bound, at 5, 10 and 400 classes": at_most(
            shares, 1, "the floor divided by its bound", cases=floor_names
        ),
        "The exponent, at 400 classes": agrees(
            multiples, middle, 18 - middle, "the exponent divided by the rank", cases=exponent_names
        ),
    }


chapter.claim(
    "floor-exponent",
    "Theorem D",
    r"The error floor falls exponentially with the stable rank $r$. If $r \le (K-1)/24$, then $r$ fixes the "
    "floor's exponent up to a constant factor. No $r$ meets that condition at the paper's $K = 5$ "
    "and 10.",
    check=theorem_d("r"),
    evidence=f"We measured the floors of {len(few_classes) + len(many_classes)} spectra.",
    control=("the participation ratio in the place of $r$", theorem_d("participation")),
)

# %% [markdown]
# ## How much stable rank is enough?
#
# The model must beat all $K-1$ rivals at once. Its chance of failing to is the
# [$K$-way error](../glossary.md#term-K-way-error). **How fast must the stable rank grow with $K$, to
# keep that error small?**
#
# Theorem 5's exponent is at most about $r^2/K$, which passes 1 at $r = \sqrt K$. So the paper's
# appendix H.1 asks for a stable rank of order $\sqrt K$, up to logarithms. But Theorem D's exponent is of
# order $r$, and $K$ errors of size $e^{-r/3}$ add up to little once $r$ is well past $3\ln K$. Theorem E
# shows that order $\ln K$ is still enough with noise and a trained $W$.
#
# The theorem describes $W$ by its [trace ratio](../glossary.md#term-trace-ratio)
# $T = \operatorname{Tr} W/\|W\|_F$, where $\|W\|_F$ is the root of the sum of the squared entries.
# The identity has the largest trace ratio, $\sqrt d$. The paper shows that training on $B$ tasks
# gives a trace ratio of order $\sqrt d/\xi$ or more, where
#
# $$\xi = \max\big\{d/B,\ \ln^2(B^2K^2/\delta)\big\}.$$
#
# This may fail on an unlucky training set, with a chance of at most $6\delta$.
#
# > **Theorem E (this book).** (a) There are absolute constants $C$ and $c$ such that, on balanced
# > prompts, every fixed $W$ with $T > 0$ has a pairwise error of at most
# >
# > $$C \exp\Big(\!-c \min\Big\{r,\ T,\ T\sqrt{\frac md},\ \frac{T m\sqrt S}{d}\Big\}\Big).$$
# >
# > (b) Let $W$ be the [max-margin solution](../glossary.md#term-max-margin-solution) of $B$ training
# > tasks, under the assumptions of Theorem 5. Let $0 < \varepsilon < 1$ and $0 < \delta < 1/6$, and
# > put $\ell = \ln(K/\varepsilon)$. Suppose that
# >
# > $$\begin{aligned}
# > r &\ge C'\ell, & d &\ge C'\xi^2\ell^2, \\
# > m &\ge C'\xi^2\ell^2, & S &\ge C'\xi^2\ell^2\,d/m^2,
# > \end{aligned}$$
# >
# > where $C'$ depends only on the constants in those assumptions. Then, with chance at least
# > $1 - 6\delta$ over the training set, the $K$-way error is at most $\varepsilon$.
#
# What does (b) ask for as $K$ grows? Take $B \ge d$, and let $B$, $1/\delta$ and $1/\varepsilon$ grow
# no faster than a power of $K$. Then $\ell$ is of order $\ln K$, and $\xi$ is of order $\ln^2 K$. So
# $\xi^2\ell^2$ is of order $\ln^6 K$. The identity is not trained, so part (a) gives it the
# same conditions with $\xi = 1$. A large enough multiple of each entry in this table will do.
#
# | model | stable rank $r$ | signal $m$ | examples a class, $S$ |
# |---|---|---|---|
# | trained | $\ln K$ | $\ln^6 K$ | $(d/m^2)\,\ln^6 K$ |
# | identity | $\ln K$ | $\ln^2 K$ | $(d/m^2)\,\ln^2 K$ |
#
# The condition on $d$ takes care of itself for large $K$, because $d \ge K$.
#
# Where does the gain over Theorem 5 come from? The paper bounds a centre's squared length by its worst
# case, $\lambda_1^2$. A typical centre's is only $m$, and the paper's own
# [Lemmas 18 and 19](haar_concentration.ipynb#how-far-does-one-draw-stray) show that the exceptions are
# exponentially rare in $r$.
#
# <details><summary>Proof</summary>
#
# We write $\|A\|$ for the largest singular value of a matrix $A$. The constants $C$ and $c$ may change
# from line to line.
#
# **Step 1: the lead has four terms.** Let $\mu$ be the centre of the query's class, and let $b$ be
# $\mu$ minus the rival's centre. The query is $\mu + z'$, with a standard Gaussian vector $z'$. Each
# class's average example carries noise of variance $1/S$ in each coordinate. So the two averages
# differ by $b + \sqrt{2/S}\,z$, where $z$ is another standard Gaussian vector. The right class's lead
# is a positive multiple of $(b + \sqrt{2/S}\,z)^\top W (\mu + z')$, which is the sum of
#
# $$\begin{aligned}
# Y_1 &= b^\top W \mu, & Y_3 &= \sqrt{2/S}\;z^\top W\mu, \\
# Y_2 &= b^\top W z', & Y_4 &= \sqrt{2/S}\;z^\top W z'.
# \end{aligned}$$
#
# Put $h = m \operatorname{Tr}(W)/(2d)$. We show that $Y_1$ is rarely below $3h/4$, and that each of
# the others is rarely below $-h/5$. If none of that happens, the lead is at least
# $3h/4 - 3h/5 > 0$, and the rival loses.
#
# **Step 2: the draw of $U$ gives typical lengths.** Let $u$ and $v$ be the two classes' rows of $U$,
# and let $\Lambda^2$ be diagonal with entries $\lambda_i^2$. The vector $w = (u - v)/\sqrt 2$ is a
# uniform unit vector too, and
#
# $$\begin{aligned}
# b^\top\mu &= \sqrt 2\; w^\top\Lambda^2 u, \\
# \|\mu\|^2 &= u^\top \Lambda^2 u, \\
# \|b\|^2/2 &= w^\top \Lambda^2 w.
# \end{aligned}$$
#
# Each of these has mean $m$. We use Lemmas 18 and 19 in dimension $K$, with $A = \Lambda^2$. Its norms
# are $\|A\| = F/r$ and $\|A\|_F^2 = \sum_i \lambda_i^4 \le F^2/r$. For a deviation $t = \theta m$ with
# $0 < \theta \le 1$, we have $Kt = \theta F$, so the lemmas' exponent is
#
# $$\min\Big\{\frac{K^2t^2}{\|A\|_F^2},\ \frac{Kt}{\|A\|}\Big\} \ge \theta^2 r.$$
#
# Take $\theta = 1/\sqrt 8$ in Lemma 19, and $\theta = 1$ twice in Lemma 18. Except with chance
# $C\exp(-cr)$, we get
#
# $$b^\top\mu \ge m/2, \quad \|\mu\|^2 \le 2m, \quad \|b\|^2 \le 4m.$$
#
# From here on, fix such a $U$.
#
# **Step 3: the draw of $V$ keeps $Y_1$ large.** Now $b$ and $\mu$ are two fixed vectors, turned by the
# random matrix $V$. By Lemma 19 in dimension $d$, the mean of $Y_1$ is
# $b^\top\mu\,\operatorname{Tr}(W)/d$, which is at least $h$. To fall below $3h/4$, it must stray by
# $h/4$. The lemma is about unit vectors, and $\|b\|\,\|\mu\| \le 3m$. So its deviation is at least
# $t = h/(12m)$, and $dt/\|W\|_F = T/24$. Since $\|W\| \le \|W\|_F$,
#
# $$\Pr(Y_1 < 3h/4) \le C\exp\big(\!-c\min\{y^2, y\}\big),$$
#
# with $y = T/24$. Every $y$ has $y^2 \ge y - \frac14$, so with new constants this is at most
# $C\exp(-cT)$.
#
# **Step 4: one tail bound for noise.** Let $g$ and $g'$ be independent standard Gaussian vectors, let
# $s_i$ be the singular values of $W$, and put $\tau = 1/(2\|W\|_F)$. Given $g$, the number
# $g^\top W g'$ is Gaussian with variance $\|W^\top g\|^2$. So averaging over $g'$, and then over $g$,
# gives
#
# $$\begin{aligned}
# \mathbb E\exp(-\tau g^\top W g') &= \mathbb E\exp\big(\tau^2\|W^\top g\|^2/2\big) \\
# &= \prod_i (1 - \tau^2 s_i^2)^{-1/2}.
# \end{aligned}$$
#
# The numbers $\tau^2 s_i^2$ sum to $\frac14$, so $\prod_i(1 - \tau^2s_i^2) \ge \frac34$, and the mean
# is below 2. By Markov's inequality, every $t \ge 0$ has
#
# $$\Pr(g^\top W g' \le -t) \le 2\exp\Big(\!-\frac{t}{2\|W\|_F}\Big).$$
#
# The expression $\exp(\tau^2\|W^\top g\|^2/2)$ is a convex function of a quadratic form in $g$. So by
# the sphere lemma, the bound still holds if $g$ is replaced by a uniform vector of length $\sqrt d$.
# The same goes for $g'$ in place of $g$, because $W^\top$ has the same singular values.
#
# **Step 5: the three noise terms.** Because of $V$, the vector $b$ points in a uniform direction. So
# $Y_2$ is $\|b\|/\sqrt d$ times a product of step 4's kind, and $\|b\| \le 2\sqrt m$. For $Y_2$ to fall
# to $-h/5$, that product must fall to $-t$ with $t = h\sqrt d/(10\sqrt m)$. For $Y_3$, the same
# argument with $\|\mu\| \le \sqrt{2m}$ gives $t = h\sqrt{dS}/(10\sqrt m)$. For $Y_4$, both vectors are
# Gaussian already, and $t = h\sqrt S/(5\sqrt 2)$. Putting in $h$, and rounding $20\sqrt2$ up to 30,
#
# $$\begin{aligned}
# \Pr(Y_2 \le -h/5) &\le 2\exp\Big(\!-\frac{T}{40}\sqrt{\frac md}\,\Big), \\
# \Pr(Y_3 \le -h/5) &\le 2\exp\Big(\!-\frac{T}{40}\sqrt{\frac{mS}{d}}\,\Big), \\
# \Pr(Y_4 \le -h/5) &\le 2\exp\Big(\!-\frac{T m\sqrt S}{30\,d}\Big).
# \end{aligned}$$
#
# Since $S \ge 1$, the second bound is no larger than the first. Adding the chances from steps 2, 3
# and 5 proves part (a).
#
# **Step 6: the trained model.** By the paper's
# [appendix G.2](inside_max_margin.ipynb#from-inner-products-to-the-trace-ratio), with chance at least
# $1 - 6\delta$ the training set gives $T \ge c\sqrt d/\xi$. The four entries of the minimum are then at
# least a constant times
#
# $$r, \quad \frac{\sqrt d}{\xi}, \quad \frac{\sqrt m}{\xi}, \quad \frac{m\sqrt S}{\xi\sqrt d}.$$
#
# The four conditions make each of these at least $\sqrt{C'}\,\ell$, if $C' \ge 1$. Since
# $\ell \ge \ln 2$, a large enough $C'$ brings the pairwise error down to
# $\exp(-\ell) = \varepsilon/K$. A $K$-way error needs one of the $K - 1$ rivals to win, so its chance
# is at most $\varepsilon$. ∎
#
# *Unequal counts.* The same steps turn the entry $r$ into
# $\min\{\psi r,\ \psi^2F^2/\sum_i\lambda_i^4\}$, where $\psi$ is the
# [imbalance factor](../glossary.md#term-imbalance-factor). The other entries shrink with $\psi$ too.
#
# </details>
#
# To test Theorem E, we add classes, and let the stable rank of a flat spectrum grow by one of three rules.
# The rule $\sqrt K$ is the paper's, and $3\log_2 K$ is ours. The control, $\log_2 K$, is also of order
# $\ln K$, but with too small a constant. We measure the pairwise error and multiply it by $K-1$. This
# *summed error* is an upper limit on the $K$-way error, and can exceed 1.
#
# We train models of three sizes, with $d$ and $B$ in proportion to $K$. The smallest varies much from
# one training set to the next, so we average its error over several sets. The identity needs no
# training, so we can follow it to far more classes. In both cases the signal grows like $\ln^2 K$. That
# is what the theorem asks of the identity, and less than the $\ln^6 K$ that it asks of a trained model.


# %%
def train(K, d, B, repeat):
    """The max-margin matrix of one training set."""
    spectrum = icl.spiked_spectrum(K, stable_rank=0.6 * K, energy=2.4 * K * d)
    seed = chapter.seed(f"training {K} {repeat}")
    tasks = icl.sample_tasks(spectrum, [3] * K, d, B, seed=seed, device=chapter.device)
    return icl.max_margin(tasks, tolerance=0.01).weight


def models(share, n_sets):
    """K, and a matrix for each training set, at this share of the largest size."""
    K = max(3, round(share * n_classes))
    d = max(3, round(share * dim))
    B = max(3, round(share * n_training_tasks))
    return K, [train(K, d, B, repeat) for repeat in range(n_sets)]


n_small_sets = chapter.size(smoke=2, recorded=8, paper=8)
weights = dict([models(1 / 9, n_small_sets), models(4 / 9, 1), models(1, 1)])

# %%
rules = {
    "log₂K": np.log2,
    "√K": np.sqrt,
    "3 log₂K": lambda K: 3 * np.log2(K),
}


def signal_at(K):
    return signal * (np.log(K) / np.log(16)) ** 2


def all_rivals(model, rule, K, seed):
    matrices = weights[K] if model == "trained" else [None]  # None is the identity
    r = min(round(rules[rule](K)), K)
    spectrum = icl.flat_spectrum(K, r, energy=K * signal_at(K))

    errors = []
    for repeat, W in enumerate(matrices):
        d = K if W is None else len(W)
        options = {"weight": W, "seed": seed + repeat, "tolerance": tolerance}
        error = icl.pairwise_error(spectrum, own=3, rival=3, dim=d, **options)
        errors.append([error.value, error.low, error.high])
    summed = (K - 1) * np.mean(errors, axis=0)
    return {"r": r, "summed": Estimate.between(*summed)}


trained = chapter.sweep(all_rivals, model=["trained"], rule=rules, K=weights)
identity = chapter.sweep(all_rivals, model=["I"], rule=rules, K=[64, 256, 1024, 4096])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
by_model = {"Trained models": trained, "The identity": identity}
figure, panels = plots.panels(2, height=3.3)
for panel, (title, table) in zip(panels, by_model.items(), strict=True):
    panel.set(yscale="log", xlabel="classes K", ylabel="error, summed over the rivals", title=title)
    plots.log_x(panel, table.K.unique())
    plots.curves(panel, table, "K", "summed", by="rule", label="r = {}")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
chapter.figure(
    figure,
    "flat",
    caption=r"As classes are added, the summed error falls with a stable rank of $\sqrt K$ or "
    r"$3\log_2 K$, and rises with $\log_2 K$. Each class has 3 examples, and bands are 95% intervals.",
    alt="The summed error against the number of classes, for three rules for the stable rank.",
    data={"trained": trained, "identity": identity},
)


def course(table, rule):
    errors = table.summed[table.rule == rule]
    return f"from {errors.iloc[0]:.2g} to {errors.iloc[-1]:.2g}"


def alignment(W):
    return np.trace(W) / np.linalg.norm(W) / len(W) ** 0.5


lowest_alignment = min(alignment(W) for matrices in weights.values() for W in matrices)
chapter.say(
    rf"With $r = 3\log_2 K$, the identity's summed error goes {course(identity, '3 log₂K')} as the "
    "classes grow from 64 to 4,096. At 4,096 the rule gives a stable rank of 36, where "
    r"$\sqrt K$ is 64. With only $r = \log_2 K$, the summed error goes "
    f"{course(identity, 'log₂K')}.\n\n"
    rf"For the trained models, $r = 3\log_2 K$ takes it {course(trained, '3 log₂K')}. Their trace "
    f"ratios are all at least {lowest_alignment:.0%} of the identity's, so training "
    r"loses far less than the factor $\xi$ that the theorem allows for. But our rule asks for less "
    rf"than $\sqrt K$ only beyond about 850 classes, and the trained models stop at {max(weights)}."
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def keeps_falling(rule, sizes=slice(None)):
    checks = {}
    for model, table in by_model.items():
        summed = Estimate.read(table, "summed", rule=rule)
        checks[model] = falls(summed[sizes], "the summed error")
    return checks


# Theorem E is about large K, and allows the curve to begin with a slight rise.
ends = [0, -1]
sizes_tried = (
    f"The trained models have {listed(weights)} classes. The smallest size has {n_small_sets} training "
    "sets, and the others have one each. The intervals leave out the variation between training "
    "sets. The identity has 64 to 4,096 classes."
)
chapter.claim(
    "root-k-suffices",
    "Appendix H.1, stable rank",
    r"A stable rank of $\sqrt K$ keeps the error falling as classes are added.",
    check=keeps_falling("√K"),
    evidence=sizes_tried,
    control=(r"a stable rank of $\log_2 K$", keeps_falling("log₂K")),
)
chapter.claim(
    "log-k-suffices",
    "Theorem E",
    r"Given enough signal and examples, a stable rank of order $\ln K$ is enough for a small error.",
    check=keeps_falling("3 log₂K", ends),
    evidence=r"We took $r = 3\log_2 K$, and compared the largest size with the smallest. "
    + sizes_tried,
    control=("a third of that rank", keeps_falling("log₂K", ends)),
)

# %% [markdown]
# ## The exact threshold for flat spectra
#
# A large multiple of $\ln K$ is enough, and a small one is not. **Where is the line?** For the
# identity on flat spectra without noise, it approaches $2\ln K$ as $K$ grows.
#
# > **Theorem F (this book).** Take $W = I$, no noise, balanced prompts and a flat spectrum. Let
# > $r/\ln K$ tend to a number $\gamma \ge 0$ as $K$ grows. Then the $K$-way error tends to 1 if
# > $\gamma < 2$, and to 0 if $\gamma > 2$.
#
# A stable rank that grows more slowly than $\ln K$ is the case $\gamma = 0$. So for $W = I$, no smaller
# order than Theorem E's can serve every spectrum. Theorem F says nothing about any other $W$, and a
# spectrum of another shape may need less.
#
# The idea is a race. On a common scale, the right class scores about $\sqrt r$, and each rival's score
# is a standard Gaussian. The largest of $K-1$ such Gaussians is close to $\sqrt{2\ln K}$.
#
# <details><summary>Proof</summary>
#
# Up to a common factor, the scores are one column of a uniformly random projection of rank $r$. The
# right class has the diagonal entry $y$, whose law is $\operatorname{Beta}(r/2, (K-r)/2)$. A column of
# a projection has squared length $y$, so the other $K-1$ entries have squared length $y(1 - y)$.
# Rotating the rivals' coordinates leaves the projection's law unchanged. So the direction $w$ of
# those entries is uniform and independent of $y$, and the $K$-way error is
#
# $$\Pr\Big(\max_k w_k > \sqrt{y/(1-y)}\Big).$$
#
# Write $w = g/\|g\|$ with a standard Gaussian vector $g$. The Beta law lets us write $y/(1-y) = a/b$,
# where $a$ and $b$ are independent $\chi^2$ variables with $r$ and $K - r$ degrees of freedom. An error
# is then the event
#
# $$\frac{\max_k g_k}{\sqrt{\ln K}} \cdot \frac{\sqrt b}{\|g\|} > \sqrt{\frac{a}{\ln K}}.$$
#
# Each of the three ratios has a limit in probability. The first tends to $\sqrt 2$, as the largest of
# $K - 1$ Gaussians does. The second tends to 1, by the law of large numbers. In the third, $a/\ln K$
# has mean $r/\ln K$ and variance $2r/\ln^2 K$. The mean tends to $\gamma$ and the variance to 0, also
# when $\gamma = 0$. So in the limit, an error is the event $\sqrt 2 > \sqrt\gamma$. ∎
#
# </details>
#
# A sharp step needs far more classes than we can simulate. So we use a formula: the chance that the
# largest of $K-1$ Gaussians beats the length of a Gaussian vector in $r$ dimensions. We check that
# formula against simulated tasks with 1,000 classes, and then follow it to $K = 10^{100}$.
#
# The control uses the last section's summed error as the formula. That sum should miss the threshold,
# because it counts one mistake many times when many rivals win at once.


# %%
def race_error(K, r):
    """The chance that the best of K - 1 Gaussians beats the right class's score."""
    quantiles = (np.arange(500) + 0.5) / 500
    own_scores = stats.chi.ppf(quantiles, r)
    beats_all = np.exp((K - 1) * stats.norm.logcdf(own_scores))
    return 1 - beats_all.mean()


def summed_error(K, r):
    """K - 1 times the chance that one given Gaussian does so."""
    return (K - 1) * stats.t.sf(np.sqrt(r), df=r)


def simulated(r, seed):
    K = 1000
    spectrum = icl.flat_spectrum(K, r, energy=1)
    error = icl.error_rate(
        spectrum, [1] * K, K, n_tasks=n_tasks, seed=seed, noise=0, device=chapter.device
    )
    return {"gamma": r / np.log(K), "error": error}


n_tasks = chapter.size(smoke=500, recorded=10_000, paper=100_000)
counted = chapter.sweep(simulated, r=[4, 8, 12, 16, 20, 24])


# %%
def predicted(digits, gamma):
    K = 10.0**digits
    return race_error(K, r=gamma * np.log(K))


def gamma_at(level, formula, K=1e100):
    """The value of r / ln K at which the formula's error passes this level."""
    r = optimize.brentq(lambda r: formula(K, r) - level, 1, 1000)
    return r / np.log(K)


gammas = np.linspace(0.5, 3.5, 61)
predictions = chapter.sweep(predicted, digits=[3, 12, 100], gamma=gammas)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, panel = plots.panels()
panel.set(xlabel="r / ln K", ylabel="K-way error")
plots.curves(
    panel, predictions, "gamma", "predicted", by="digits", label="$K = 10^{{{}}}$", marker=""
)
bars = [counted.error - counted.error_low, counted.error_high - counted.error]
panel.errorbar(counted.gamma, counted.error, bars, fmt="ko", ms=3, label="simulated, K = 1000")
panel.axvline(2, color=plots.GREY, ls="--")
panel.legend(loc="upper right")
chapter.figure(
    figure,
    "threshold",
    caption="As classes are added, the formula's curves steepen into a step at 2. The points are "
    "simulated, and their bars are 95% intervals.",
    alt="K-way error against the ratio of rank to ln K, for three numbers of classes.",
    data={"formula": predictions, "simulated": counted},
)

chapter.say(
    rf"With $10^{{100}}$ classes, the error is 90% at $r = {gamma_at(0.9, race_error):.2f}\ln K$, and "
    rf"10% at $r = {gamma_at(0.1, race_error):.2f}\ln K$. With 1,000 classes the turn is far gentler: "
    rf"the error is 90% at ${gamma_at(0.9, race_error, 1000):.1f}\ln K$, and 10% at "
    rf"${gamma_at(0.1, race_error, 1000):.1f}\ln K$."
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def theorem_f(formula):
    misses = Estimate.read(counted, "error") - [formula(1000, r) for r in counted.r]
    ranks = [f"r = {r}" for r in counted.r]
    turn = [gamma_at(0.9, formula), gamma_at(0.1, formula)]
    return {
        "The formula fits simulated tasks": agrees(
            misses, 0, 0.05, "the simulated error minus the formula's", cases=ranks
        ),
        "The formula turns at 2": agrees(
            turn, 2, 0.25, r"the ratio $r/\ln K$", cases=["90% error", "10% error"]
        ),
    }


chapter.claim(
    "flat-threshold",
    "Theorem F",
    r"For $W = I$ without noise, flat spectra turn from hard to easy at a rank of $2\ln K$.",
    check=theorem_f(race_error),
    evidence=f"We simulated {n_tasks:,} tasks at each rank with 1,000 classes, and found the turn "
    "with $10^{100}$ classes.",
    control=("the summed error as the formula", theorem_f(summed_error)),
)

# %% [markdown]
# ## Try it
#
# **Exercise 1.** When a rival has many more examples than the query's class, the
# [imbalance factor](../glossary.md#term-imbalance-factor) $\psi$ is small. The paper's Theorem 6 suggests that
# twice the stable rank makes up for half the $\psi$. Hold $\psi r = 2$, and raise $r$ from 16 to 256.
# Does the floor stay level?


# %% tags=["solution"] jupyter={"source_hidden": true}
def imbalanced(shape, r):
    psi = 2 / r
    own = 1000
    rival = round(own * np.sqrt(1 / psi**2 - 1))

    spectrum = shapes[shape](4096, r, energy=1)
    seed = chapter.seed(f"{shape} {r}")
    return Estimate.of(icl.pairwise_error(spectrum, own, rival, dim=4096, noise=0, seed=seed))


chapter.solution(
    "It stays level for a spiked spectrum, and not for a flat one. With 4,096 classes, the spiked "
    f"floor goes from {imbalanced('spiked', 16):.3f} to {imbalanced('spiked', 256):.3f}, and the flat "
    f"floor from {imbalanced('flat', 16):.3f} to {imbalanced('flat', 256):.3f}. The brackets are 95% "
    r"intervals. A flat spectrum's exponent is about $\psi^2 r/2$, so half the $\psi$ takes four times "
    r"the rank. This does not contradict Theorem 6, whose exponent $(\psi r)^2/K$ is tiny here."
)

# %% [markdown]
# **Exercise 2.** In Theorem E, the entry $T\sqrt{m/d}$ pays for the query's noise, and grows like
# $\sqrt m$. Is that the true rate? Take a spectrum of equal values and a very long prompt, so that
# only the query's noise is left. Then double the signal.


# %% tags=["solution"] jupyter={"source_hidden": true}
def with_signal(m):
    spectrum = icl.flat_spectrum(10, 10, energy=10 * m)
    seed = chapter.seed(f"m = {m}")
    return Estimate.of(icl.pairwise_error(spectrum, own=10**6, rival=10**6, dim=10, seed=seed))


weak = with_signal(50)
strong = with_signal(100)
growth = np.log(strong.value) / np.log(weak.value)
chapter.solution(
    f"From $m = 50$ to 100, the error goes from {weak:.2g} to {strong:.2g}. So its exponent grows by a "
    rf"factor of {growth:.1f}, where $\sqrt m$ would give 1.4. The lead is Gaussian here, and the true "
    "exponent is about $m/4$. Theorems 5 and E both find the signal at which the error starts to "
    "fall, but from there it falls faster than either promises."
)
