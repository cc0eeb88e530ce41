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
# [Theorem 5](theorem_5.ipynb) promises an error that falls exponentially with the stable rank.
# **Is stable rank the right quantity, and how much of it is enough?** The paper chose well, and
# much less is needed than it asks for. The three theorems here are the book's own, and are not peer
# reviewed.
#
# As before, there are $K$ classes in $d$ dimensions, with $S$ examples each. The test spectrum has
# stable rank $r$, energy $F$ and signal $m = F/K$.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
n_classes: int = None  # K of the largest trained model; the profile sets this and the next three
dim: int = None  # its dimension d, at least K
n_training_tasks: int = None  # its B
tolerance: float = None  # half-width of each 95% interval, as a share of the error
signal: float = 600.0  # the signal F/K at 16 classes, where there is noise

# %% tags=["hide-input"] jupyter={"source_hidden": true}
import numpy as np
from scipy import optimize, stats

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, agrees, at_least, at_most, falls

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
# The rows of a random rotation are uniform unit vectors. Their coordinates depend on one another,
# and a Gaussian's do not. For an upper bound, we may use the Gaussian instead.
#
# > **The sphere lemma.** Let $w$ be a uniform unit vector in $n$ dimensions, and $g$ a standard
# > Gaussian vector. For any quadratic form $f$ and convex function $\varphi$,
# > $\mathbb E\,\varphi(f(w)) \le \mathbb E\,\varphi(f(g)/n)$. In particular, for $a_i, t \ge 0$,
# >
# > $$\begin{aligned}
# > \mathbb E \exp\Big(\!-\sum_i a_i w_i^2\Big) &\le \prod_i (1 + 2a_i/n)^{-1/2}, \\
# > \mathbb E \exp(t w_1) &\le \exp\big(t^2/(2n)\big), \\
# > \Pr(w_1 > t) &\le \exp(-n t^2/2).
# > \end{aligned}$$
#
# To see why, write the Gaussian as its length times its direction, $g = Rw$. The two are
# independent, and $R^2/n$ has mean 1. Since $f$ is quadratic, $f(g)/n$ is $f(w)$ times $R^2/n$. Now
# hold $w$ fixed, and average over the length alone. We are applying $\varphi$ to a random number
# whose mean is $f(w)$. Jensen's inequality says that such extra randomness can only raise the mean
# of a convex function, so the result is at least $\varphi(f(w))$. Averaging over $w$ ends the proof.
#
# <details><summary>Proof of the three cases</summary>
#
# The first takes $\varphi(y) = \exp(-y)$, and uses $\mathbb E\exp(-a g_1^2) = (1 + 2a)^{-1/2}$ for each
# coordinate. Since $w_1$ is symmetric, the second's left side is $\mathbb E\cosh(t w_1)$. Take
# $f(w) = w_1^2$ and $\varphi(y) = \cosh(t\sqrt y)$, which is convex for $y \ge 0$ because its power
# series has no negative coefficient. For the third, apply Markov's inequality to $\exp(n t w_1)$, and
# use the second. ∎
#
# </details>
#
# ## Stable rank is the right quantity
#
# The [floor](theorem_5.ipynb) $e_0$ is the pairwise error of $W = I$ without noise. We call
# $-\ln e_0$ its *exponent*.
#
# > **Theorem D (this book).** On balanced prompts, every spectrum has $e_0 \le (2 - 1/K)^{-r/2}$. If
# > $r \le (K-1)/24$, then the exponent lies between $r/3$ and $18r$.
#
# The right class's score is spread over at least $r$ directions, and an error needs bad luck in all
# of them. Conversely, one large coordinate along the top direction can cause an error, and its
# chance is exponential in $r$ too.
#
# <details><summary>Proof</summary>
#
# *The floor is at most this.* Let $u$ and $v$ be the rows of $U$ for the query's class and the
# rival, and let $\Lambda^2$ be diagonal with entries $\lambda_i^2$. An error is $v^\top \Lambda^2 u > u^\top \Lambda^2 u$.
# Given $u$, the row $v$ is a uniform unit vector in the $K-1$ dimensions orthogonal to it, and
# $\|\Lambda^2 u\|^2 \le \lambda_1^2\,u^\top \Lambda^2 u$. The lemma's third line, and then its first, give
#
# $$\begin{aligned}
# e_0 &\le \mathbb E \exp\Big(\!-\frac{K-1}{2\lambda_1^2}\,u^\top \Lambda^2 u\Big) \\
# &\le \prod_i \Big(1 + \frac{K-1}{K}\,\frac{\lambda_i^2}{\lambda_1^2}\Big)^{-1/2}.
# \end{aligned}$$
#
# For $y$ between 0 and 1 we have $1 + ay \ge (1 + a)^y$, and the ratios $\lambda_i^2/\lambda_1^2$ sum
# to $r$. That gives the bound. The condition on $r$ implies $K \ge 25$, and then
# $\frac12\ln(2 - 1/K) > \frac13$.
#
# *The floor is at least this.* By the proof of Theorem A, there is a uniformly random orthonormal
# pair $p$, $q$ such that $q^\top \Lambda^2 q \ge 6\,p^\top \Lambda^2 p$ gives an error. Whatever $q$ is,
# $p^\top \Lambda^2 p$ has a conditional mean of at most $F/(K-1)$. By Markov's inequality, it is below twice
# that with chance at least $\frac12$. Since $q^\top \Lambda^2 q \ge F q_1^2/r$, an error follows if also
# $q_1^2 \ge 12r/(K-1)$.
#
# The angle of the point $(q_1, q_2)$ is uniform and independent of its length, so with chance
# $\frac13$ the first coordinate holds at least $\frac34$ of $q_1^2 + q_2^2$. That sum follows the law
# $\operatorname{Beta}(1, K/2 - 1)$. It exceeds $y = 16r/(K-1)$ with chance $(1 - y)^{K/2 - 1}$, which
# is at least $\exp(-16r)$ because $y \le \frac23$. The three chances multiply to
# $e_0 \ge \exp(-16r)/6$, and $\ln 6 < 2r$. ∎
#
# </details>
#
# So in this range the spectrum's shape changes only a constant in the exponent. Would another
# measure of spread do as well? We try the *participation ratio* $F^2/\sum_i \lambda_i^4$, where the
# $\lambda_i$ are the singular values. It also runs from 1 to $K$, but is nearly $r^2$ on a spiked
# spectrum of low rank, so it should overstate the exponent.


# %%
def power_law(K, r, energy):
    def excess(exponent):
        return icl.stable_rank(icl.power_law_spectrum(K, exponent, 1)) - r

    return icl.power_law_spectrum(K, optimize.brentq(excess, 0, 50), energy)


shapes = {"flat": icl.flat_spectrum, "power law": power_law}
shapes["spiked"] = icl.spiked_spectrum


def exponent(shape, r, seed):
    spectrum = shapes[shape](400, r, 1)
    task = {"own": 1, "rival": 1, "dim": 400, "noise": 0, "seed": seed}
    error = icl.pairwise_error(spectrum, **task, tolerance=4 * tolerance)
    exponents = -np.log([error.value, error.high, error.low])
    return {
        "exponent": Estimate.between(*exponents),
        "per_rank": Estimate.between(*exponents / r),
        "per_participation": Estimate.between(*exponents * np.sum(spectrum**4)),
    }


floors = chapter.sweep(exponent, shape=shapes, r=[2, 4, 8, 16])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
ends = floors[["r"]].drop_duplicates().eval("least = r / 3").eval("most = 18 * r")
figure, axes = plots.panels()
axes.set(yscale="log", xlabel="stable rank r", ylabel="the floor's exponent")
plots.log_x(axes, ends.r)
plots.curves(axes, floors, "r", "exponent", by="shape")
axes.plot(ends.r, ends[["least", "most"]], "--", color=plots.GREY, label=["r/3 and 18r", "_"])
figure.legend(loc="outside upper center", ncols=4)
chapter.figure(
    figure,
    "spectra",
    caption="Three shapes of spectrum at $K = 400$, between the theorem's limits, with 95% bands.",
    alt="The floor's exponent against stable rank, for three shapes of spectrum.",
    data={"measured": floors, "limits": ends},
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
per_rank, per_other = (Estimate.read(floors, name) for name in ("per_rank", "per_participation"))
stable, other = (
    at_least(each, 1 / 3, "the exponent over the rank")
    & at_most(each, 18, "the exponent over the rank")
    for each in (per_rank, per_other)
)
chapter.claim(
    "floor-exponent",
    "Theorem D",
    "Stable rank, the paper's choice, fixes the floor's exponent up to a constant factor.",
    check=stable,
    evidence=f"We measured {len(floors)} floors, down to {np.exp(-floors.exponent.max()):.0e}.",
    control=("the participation ratio as the rank", other),
)

# %% [markdown]
# ## How much stable rank is enough?
#
# The exponent in Theorem 5's first term is at most of order $r^2/K$. From that, appendix H.1
# concludes that a stable rank of order $\sqrt K$ suffices, up to logarithms. Theorem D's exponent is
# of order $r$, so $\ln K$ should be enough to beat all $K-1$ rivals. This survives noise and
# training.
#
# > **Theorem E (this book).** Let $W$ have a positive [trace ratio](inside_max_margin.ipynb) $T$.
# > With absolute constants $C$ and $c$, its pairwise error on balanced prompts is at most
# >
# > $$C \exp\Big(\!-c \min\Big\{r,\ T,\ T\sqrt{\frac md},\ \frac{T m\sqrt S}{d}\Big\}\Big).$$
# >
# > In Theorem 5's setting, let $B \ge d$, with $B$ and $1/\delta$ polynomial in $K$. Then for large
# > $K$, the trained model's $K$-way error is small once
# > $r \gtrsim \ln K$, $m \gtrsim \xi^2\ln^2 K$ and $S \gtrsim \xi^2 \ln^2 K \cdot d/m^2$.
#
# The paper bounds a centre's squared length by its worst case, $\lambda_1^2$. Typically it is only
# $m$, and [its own Lemmas 18 and 19](haar_concentration.ipynb) show that the exceptions are
# exponentially rare in $r$.
#
# <details><summary>Proof</summary>
#
# Let $\mu$ be the query's centre, and $b$ be $\mu$ minus the rival's centre. With independent standard
# Gaussian vectors $z$ for the examples and $z'$ for the query, the right class's lead is a positive
# multiple of
#
# $$b^\top W \mu + b^\top W z' + \sqrt{2/S}\;z^\top W(\mu + z').$$
#
# *The draw of $U$.* The numbers $b^\top\mu$, $\|\mu\|^2$ and $\|b\|^2/2$ are forms in the rows of $U$,
# each with mean $m$. Their matrix $\Lambda^2$ is diagonal with entries $\lambda_i^2$, so $\|\Lambda^2\| = F/r$ and
# $\|\Lambda^2\|_F^2 \le F^2/r$. Apply Lemma 19 to the first and Lemma 18 to the others, in dimension $K$.
# Except with chance $C\exp(-cr)$, we get $b^\top\mu \ge m/2$, $\|\mu\|^2 \le 2m$ and
# $\|b\|^2 \le 4m$. Fix such a $U$.
#
# *The draw of $V$.* The mean of $b^\top W\mu$ is now at least $h = m \operatorname{Tr}(W)/(2d)$. By
# Lemma 19 in dimension $d$, with $\|W\| \le \|W\|_F$, it falls below $3h/4$ with chance at most
# $C\exp(-c\min\{T^2, T\})$. A larger $C$ lets us drop the $T^2$.
#
# *The noise.* Let $s_i$ be the singular values of $W$, and $\tau = 1/(2\|W\|_F)$. Averaging over
# $z'$, and then over $z$, gives
#
# $$\begin{aligned}
# \mathbb E\exp(-\tau z^\top W z') &= \mathbb E\exp\big(\tau^2\|W^\top z\|^2/2\big) \\
# &= \prod_i (1 - \tau^2 s_i^2)^{-1/2} \le 2.
# \end{aligned}$$
#
# So $z^\top W z' \le -t$ has chance at most $2\exp(-\tau t)$. The middle expression is a convex function
# of a quadratic form. By the sphere lemma, the bound therefore still holds when either Gaussian is
# replaced by a uniform vector of length $\sqrt d$. Given $U$, both $b$ and $\mu$ point in uniform
# directions, and their lengths are at most $2\sqrt m$. So the two terms with one noise vector each
# fall below $-h/5$ with an exponent of order at least $T\sqrt{m/d}$. The term with both does so with
# an exponent of order $Tm\sqrt S/d$. Outside all these events, the lead is at least
# $3h/4 - 3h/5 > 0$.
#
# *The trained model.* By appendix G.2, all but a share $6\delta$ of training sets give
# $T \gtrsim \sqrt d/\xi$. Here $\xi = O(\ln^2 K)$ and $d \ge K$, so $T$ outgrows $\ln K$. The three
# conditions make the other entries of the minimum a large multiple of $\ln K$. Now sum over the
# $K-1$ rivals. ∎
#
# With unequal counts, the same steps turn the entry $r$ into $\min\{\psi r, \psi^2F^2/\sum_i\lambda_i^4\}$,
# where $\psi$ is the imbalance factor of [Theorem 6](theorem_6.ipynb). The other entries shrink with
# $\psi$ too.
#
# </details>
#
# We let the stable rank of a flat spectrum grow with $K$ by three rules, and sum the pairwise errors
# over the rivals. That sum bounds the $K$-way error, and can exceed 1. The signal grows like $\ln^2 K$,
# as the theorem asks. We train three models, with $d$ and $B$ in proportion to $K$. Only with $W = I$
# can we afford sizes at which $3\log_2 K$ is below $\sqrt K$. The control, $\log_2 K$, is also of order
# $\ln K$, but too small a multiple.


# %%
def train(share):
    K, d, B = (max(3, round(share * n)) for n in (n_classes, dim, n_training_tasks))
    spectrum = icl.spiked_spectrum(K, stable_rank=0.6 * K, energy=2.4 * K * d)
    options = {"seed": chapter.seed(f"training {K}"), "device": chapter.device}
    tasks = icl.sample_tasks(spectrum, [3] * K, d, B, **options)
    return K, icl.max_margin(tasks).weight


rules = {"log₂K": np.log2, "√K": np.sqrt, "3 log₂K": lambda K: 3 * np.log2(K)}
weights = dict(train(share) for share in (1 / 9, 4 / 9, 1))


def all_rivals(model, rule, K, seed):
    W = weights[K] if model == "trained" else None
    r, d = min(round(rules[rule](K)), K), K if W is None else len(W)
    spectrum = icl.flat_spectrum(K, r, K * signal * (np.log2(K) / 4) ** 2)
    error = icl.pairwise_error(spectrum, 3, 3, d, W, seed=seed, tolerance=tolerance)
    return {"r": r, "summed": Estimate.between(*(K - 1) * np.array(error))}


trained = chapter.sweep(all_rivals, model=["trained"], rule=rules, K=weights)
ideal = chapter.sweep(all_rivals, model=["I"], rule=rules, K=[64, 256, 1024, 4096])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(2, height=3.3)
for panel, table, title in zip(axes, [trained, ideal], ["trained W", "W = I"], strict=True):
    panel.set(yscale="log", xlabel="classes K", ylabel="error, summed over the rivals", title=title)
    plots.log_x(panel, table.K.unique())
    plots.curves(panel, table, "K", "summed", by="rule", label="r = {}")
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
chapter.figure(
    figure,
    "flat",
    caption="A curve falls if the stable rank grows fast enough. Here $S = 3$, and bands are 95% "
    "intervals.",
    alt="The summed error against the number of classes, for three rules for the stable rank.",
    data={"trained": trained, "identity": ideal},
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
enough = {
    rule: falls(Estimate.read(trained, "summed", rule=rule), "the summed error")
    & falls(Estimate.read(ideal, "summed", rule=rule), "the summed error")
    for rule in rules
}
chapter.claim(
    "root-k-suffices",
    "Appendix H.1, stable rank",
    r"A stable rank of $\sqrt K$ keeps the error falling as classes are added.",
    check=enough["√K"],
    evidence="Each trained model has one training set.",
    control=(r"$r = \log_2 K$", enough["log₂K"]),
)
chapter.claim(
    "log-k-suffices",
    "Theorem E",
    r"A stable rank of order $\ln K$ is already enough, also for the trained model.",
    check=enough["3 log₂K"],
    evidence=rf"We took $r = 3\log_2 K$, up to $K = {max(weights)}$ trained and 4,096 with $W = I$.",
    control=("a third of that rank", enough["log₂K"]),
)

# %% [markdown]
# ## The exact threshold for flat spectra
#
# A multiple of $\ln K$ is enough, but not every multiple. For flat spectra we can say which. It follows
# that no smaller order than $\ln K$ can serve every spectrum.
#
# > **Theorem F (this book).** Take $W = I$, no noise, balanced prompts, and a flat spectrum whose
# > $r/\ln K$ tends to $\gamma > 0$ as $K$ grows. The $K$-way error tends to 1 if $\gamma < 2$, and to
# > 0 if $\gamma > 2$.
#
# On a common scale, the right class scores about $\sqrt r$, and each rival scores a standard
# Gaussian. The largest of $K-1$ such Gaussians is close to $\sqrt{2\ln K}$.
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
# Write $y/(1-y)$ as a ratio of independent $\chi^2$ variables with $r$ and $K - r$ degrees of freedom,
# and $w$ as a Gaussian vector over its length. By the law of large numbers, $Ky/(1-y)$ over $r$ tends
# to 1 in probability. So does $K\max_k w_k^2$ over $2\ln K$, as for the largest of $K-1$ Gaussians.
# The event therefore comes down to $2\ln K > r$. ∎
#
# </details>
#
# The limit is approached far too slowly to simulate. So we compute the chance that the largest of
# those Gaussians beats the length of a Gaussian vector in $r$ dimensions, and check that formula by
# simulation. At $K = 10^{100}$, its turn from 0.9 to 0.1 should lie within 0.25 of $\gamma = 2$. The
# control sums over the rivals instead. That is too crude, because many win at once when the right class
# scores low.


# %%
def formula(K, r):
    own = stats.chi.ppf((np.arange(500) + 0.5) / 500, r)
    return 1 - np.mean(np.exp((K - 1) * stats.norm.logcdf(own)))


def summed_over_rivals(K, r):
    return (K - 1) * stats.t.sf(np.sqrt(r), r)


def turning_points(error, K=1e100):
    """The values of r / ln K at which the error passes 0.9 and 0.1."""
    first = optimize.brentq(lambda r: error(K, r) - 0.9, 1, 1000)
    last = optimize.brentq(lambda r: error(K, r) - 0.1, 1, 1000)
    return np.array([first, last]) / np.log(K)


def simulated(r, seed):
    options = {"seed": seed, "noise": 0, "device": chapter.device}
    spectrum = icl.flat_spectrum(1000, r, 1)
    error = icl.error_rate(spectrum, [1] * 1000, 1000, n_tasks=n_tasks, **options)
    return {"gamma": r / np.log(1000), "error": error, "formula": formula(1000, r)}


def predicted(digits, gamma):
    return formula(10.0**digits, gamma * digits * np.log(10))


n_tasks = chapter.size(smoke=500, recorded=10_000, paper=100_000)
counted = chapter.sweep(simulated, r=[4, 8, 12, 16, 20, 24])
limits = chapter.sweep(predicted, digits=[3, 12, 100], gamma=np.linspace(0.5, 3.5, 61))
turns, summed_turns = turning_points(formula), turning_points(summed_over_rivals)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels()
axes.set(xlabel="r / ln K", ylabel="K-way error")
plots.curves(axes, limits, "gamma", "predicted", by="digits", label="$K = 10^{{{}}}$", marker="")
bars = np.abs(counted[["error_low", "error_high"]].to_numpy().T - counted.error.to_numpy())
axes.errorbar(counted.gamma, counted.error, bars, fmt="ko", ms=3, label="simulated, K = 1000")
axes.axvline(2, color=plots.GREY, ls="--")
axes.legend(loc="upper right")
chapter.figure(
    figure,
    "threshold",
    caption="The formula's curves steepen into a step at 2. Bars are 95% intervals.",
    alt="K-way error against the ratio of rank to ln K, for three numbers of classes.",
    data={"formula": limits, "simulated": counted},
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
fits = agrees(Estimate.read(counted, "error"), counted.formula, 0.05, "the simulated error")
sharp, blunt = (agrees(each, 2, 0.25, "the turning point") for each in (turns, summed_turns))
chapter.claim(
    "flat-threshold",
    "Theorem F",
    r"Without noise, flat spectra turn from hard to easy at a rank of $2\ln K$.",
    check=fits & sharp,
    evidence=f"Each simulation has {n_tasks:,} tasks; at $K = 10^{{100}}$ the formula turns between "
    f"{turns[0]:.2f} and {turns[1]:.2f}.",
    control=("the sum over the rivals as the formula", blunt),
)

# %% [markdown]
# ## Try it
#
# **Exercise 1.** [Theorem 6](theorem_6.ipynb) suggests that twice the stable rank makes up for half
# the imbalance factor $\psi$. Hold $\psi r = 2$, and raise $r$ from 16 to 256. Does the floor stay
# level?


# %% tags=["solution"] jupyter={"source_hidden": true}
def imbalanced(shape, r):
    rival = round(1000 * np.sqrt((r / 2) ** 2 - 1))
    task = (shapes[shape](4096, r, 1), 1000, rival, 4096)
    return Estimate.of(icl.pairwise_error(*task, noise=0, seed=chapter.seed(f"{shape} {r}")))


chapter.solution(
    f"For a spiked spectrum it goes from {imbalanced('spiked', 16):.3f} to "
    f"{imbalanced('spiked', 256):.3f}, and for a flat one from {imbalanced('flat', 16):.3f} to "
    rf"{imbalanced('flat', 256):.3f}. A flat spectrum's exponent is about $\psi^2 r/2$, so it needs "
    r"four times the rank. Theorem 6 allows this, since its exponent $(\psi r)^2/K$ is tiny here."
)

# %% [markdown]
# **Exercise 2.** Theorem E's exponent for the query's noise grows like $\sqrt m$. Is that the true
# rate? Double the signal of an isotropic spectrum, with a very long prompt.

# %% tags=["solution"] jupyter={"source_hidden": true}
weak, strong = (
    Estimate.of(icl.pairwise_error([m**0.5] * 10, 10**6, 10**6, 10, seed=chapter.seed(f"m = {m}")))
    for m in (50, 100)
)
chapter.solution(
    f"From $m = 50$ to 100, the error goes from {weak:.2g} to {strong:.2g}, so its exponent grows by a "
    f"factor of {np.log(strong.value) / np.log(weak.value):.1f}. The lead is Gaussian here, and the "
    "true exponent is about $m/4$. Both our theorem and the paper's have the right scale at which the "
    "error starts to fall, but too slow a fall from there."
)
