# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Where gradient descent goes
#
# Many matrices $W$ get every training task right, and the loss of each tends to 0 as we scale it up.
# **Which one does training pick?** Nothing in the loss says, so the preference is called an *implicit
# bias*. Section 3.1 and appendix E answer: the one with the widest margin. This lets the rest of the
# paper forget about training and study a single matrix.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
n_classes: int = 4  # K in the training run, at least 2
dim: int = 8  # input dimension d, at least K
set_size: int = 30  # training tasks B; halved until they are separable
count: int = 10  # examples in each class
isotropy: float = 0.6  # stable rank of the training spectrum, as a share of K
strength: float = 4.0  # largest squared singular value, as a multiple of d
step_size: float = 1.0  # in units of one over the smoothness constant; below 2
n_steps: int = None  # steps of gradient descent; by default set by the profile

# %% tags=["hide-input"] jupyter={"source_hidden": true}
import numpy as np
import pandas as pd
import torch
from numpy.linalg import norm
from scipy.integrate import solve_ivp
from scipy.linalg import orth

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Estimate, at_least, at_most, falls

chapter = Chapter(globals(), n_steps={"smoke": 2_000, "recorded": 20_000, "paper": 3_000_000})
if n_steps < 100 or step_size <= 0:
    raise icl.InputError(
        f"n_steps must be at least 100 and step_size positive, not {n_steps} and {step_size}."
    )

# %% [markdown]
# ## Can any matrix get every task right?
#
# In [the model](setting.ipynb), the class $k^*$ of a query $x$ leads a rival class $k$ by the *margin*
# $(\hat\mu_{k^*} - \hat\mu_k)^\top W x$, where $\hat\mu_k$ is the scaled sum of class $k$'s examples.
#
# > **Assumption 9.** Some matrix $W_*$ gives every training task a positive margin over every rival.
#
# Such tasks are called *separable*. The paper argues that the identity will do when there are many
# classes, because a query then overlaps its own centre far more than any other. We count the
# identity's errors as the number of classes $K$ grows, in $d = 2K$ dimensions.

# %%
n_probes = chapter.size(smoke=20_000, recorded=400_000, paper=10_000_000)


def spectrum_for(K, d, rank):
    return icl.spiked_spectrum(K, max(1, rank), energy=max(1, rank) * strength * d)


def error(stable_rank, K, seed):
    rank, n = isotropy * K, n_probes
    if stable_rank == "held still":
        rank, n = isotropy * 3, n_probes // 10
    task = spectrum_for(K, 2 * K, rank), [count] * K, 2 * K
    return icl.error_rate(*task, n_tasks=n, seed=seed, device=chapter.device)


ranks = ["grows with K", "held still"]
errors = chapter.sweep(error, stable_rank=ranks, K=[3, 4, 6, 8, 12])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, panel = plots.panels(height=2.9)
panel.set(yscale="log", xlabel="classes K", ylabel="error of the identity")
plots.curves(panel, errors, "K", "error", by="stable_rank", label="stable rank {}")
panel.legend(loc="lower left")
chapter.figure(
    figure,
    "separable",
    caption="More classes help only if the stable rank grows with them, as Assumption 2 asks. "
    "Bands are 95% intervals, and a triangle is an upper limit.",
    alt="The identity's error against the number of classes, for a growing and a fixed stable rank.",
    data=errors,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def becomes_rare(rates):
    return falls(rates, "the error") & at_most(rates[-1], 1e-4, "the error with 12 classes")


growing, held = Estimate.read(errors, "error", "stable_rank", "K")
chapter.claim(
    "assumption-9",
    "Assumption 9",
    "With enough classes, here 12, the identity gets almost every training task right.",
    check=becomes_rare(growing),
    evidence=f"We drew {n_probes:,} tasks for each $K$.",
    control=("the stable rank held still", becomes_rare(held)),
)

# %% [markdown]
# The noise is Gaussian, so for fixed $K$ and $d$, enough tasks always break the assumption. The paper's
# experiments train on 1,280,000. We draw ten-class tasks as appendix J.1 does, keep the 1% on which the
# identity does worst, and ask a solver whether any matrix separates those.

# %%
n_pool = chapter.size(smoke=10_000, recorded=200_000, paper=1_280_000)


def hardest(batch):
    options = {"seed": chapter.seed(f"batch {batch}"), "device": chapter.device}
    tasks = icl.sample_tasks(icl.training_spectrum(10), [1] * 10, 20, 10_000, **options)
    # One example with a tenth of the noise variance has the law of a mean of ten.
    means = tasks.centers + (tasks.inputs - tasks.centers) / 10**0.5
    differences = means[:, :1] - means[:, 1:]
    leads = torch.cosine_similarity(differences, tasks.query[:, None], dim=2)
    kept = leads.amin(dim=1).argsort()[:100]
    return means[kept], tasks.labels[kept], tasks.query[kept], tasks.query_label[kept]


def separable(tasks):
    try:
        icl.max_margin(tasks, tolerance=0.1)
    except icl.NotSeparableError:  # raised only with a proof
        return False
    return True


batches = zip(*map(hardest, range(n_pool // 10_000)), strict=True)
pool_is_separable = separable(icl.Tasks(*map(torch.cat, batches)))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.say(
    f"Among {n_pool:,} tasks, the hardest {n_pool // 100:,} "
    + (
        "are separable, which leaves the question open for the whole set."
        if pool_is_separable
        else "are not separable. So **tasks drawn as in the paper's own experiments break "
        "Assumption 9**, and have no max-margin solution. Its theorems assume far more classes, and "
        "are not contradicted."
    )
)

# %% [markdown]
# ## Why the weights grow for ever
#
# Write $W$ as one long vector $w$, and the matrix $(\hat\mu_{k^*} - \hat\mu_k)\, x^\top$ as a long
# vector $\tilde x$, which we call a *feature*. A margin is then $w^\top \tilde x$, and the
# cross-entropy of $B$ tasks is that of logistic regression:
#
# $$\mathcal L(w) = \frac1B \sum_{\text{tasks}} \log\Big(1 + \sum_{\text{rivals}} e^{-w^\top \tilde x}\Big).$$
#
# > **Lemma 12.** Under Assumption 9, $\langle \nabla \mathcal L(W), W_* \rangle < 0$ for every $W$.
#
# The gradient is minus a positive combination of features, and $W_*$ has a positive margin on each of
# them. So the gradient is never zero. We test this on one small training set, where $W_*$ is the
# *max-margin solution* $\hat w$: the shortest $w$ whose margins are all at least 1.


# %%
def training_set(B):
    task = spectrum_for(n_classes, dim, isotropy * n_classes), [count] * n_classes, dim
    tasks = icl.sample_tasks(*task, B, seed=chapter.seed("set"), dtype=torch.float64)
    return tasks if separable(tasks) else training_set(B // 2)


training = training_set(set_size)
signals = training.signal_vectors().numpy()
differences = signals[:, :1] - signals[:, 1:]  # every query is of class 0
X = np.einsum("tki,tj->tkij", differences, training.query.numpy())
X = X.reshape(len(training), n_classes - 1, dim**2)  # [task, rival, feature]
solution = icl.max_margin(training, tolerance=1e-10)
w_hat, alpha = solution.weight.ravel(), solution.dual[:, 1:]
support = alpha > 0


def cosines_with_gradient(w_star):
    """At random matrices, small and large. Half are shifted along w_star."""
    noise = np.random.default_rng(chapter.seed("probes")).normal(size=(1000, dim**2))
    noise *= norm(w_hat) / dim * np.geomspace(0.01, 100, 1000)[:, None]
    shifts = np.outer(np.kron(np.linspace(0, 20, 500), [1, 0]), w_star)
    probes = torch.tensor(noise + shifts, requires_grad=True)
    logits = torch.nn.functional.pad(-torch.tensor(X) @ probes.T, (0, 0, 1, 0))
    logits.logsumexp(dim=1).sum().backward()
    slopes = probes.grad.numpy()
    return slopes @ w_star / (norm(slopes, axis=1) * norm(w_star))


flaw = 1.1 * X[support][0] / norm(X[support][0]) ** 2  # takes one margin to -0.1
cosines, flawed_cosines = map(cosines_with_gradient, [w_hat, w_hat - flaw])


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def downhill(values):
    return at_most(values, 0, "the cosine with the gradient")


chapter.claim(
    "lemma-12",
    "Lemma 12",
    "Wherever the weights are, moving them along a separating matrix lowers the loss.",
    check=downhill(cosines),
    evidence=f"We differentiated the loss of {len(X)} tasks at random matrices.",
    control=("a matrix that has one margin of $-0.1$", downhill(flawed_cosines)),
)

# %% [markdown]
# > **Lemma 13.** If the curvature of $\mathcal L$ never exceeds $\beta$, and the step size is
# > $\eta < 2/\beta$, then gradient descent has $\sum_t \|\nabla \mathcal L(w(t))\|^2 < \infty$.
#
# Here $w(t)$ holds the weights after $t$ steps. Each step is promised a drop in the loss of
# $\eta(1 - \eta\beta/2)\|\nabla \mathcal L\|^2$, and the loss cannot fall below 0, so the promises have
# a finite sum. The gradient therefore tends to zero, yet by Lemma 12 it is zero nowhere. Both can be
# true only if $w$ runs off to infinity.

# %%
# The curvature is a variance of the K logits' slopes under the softmax, and a
# variance is at most half the sum of squares about the plain mean.
padded = np.pad(X, [(0, 0), (1, 0), (0, 0)])
centred = padded - padded.mean(axis=1, keepdims=True)
beta = norm(np.vstack(centred), 2) ** 2 / (2 * len(X))


def pull(w, log_factor=0):
    """Minus the gradient, times a factor that may be too large to write down."""
    margins = X @ w
    shares = np.exp(log_factor - margins) / (1 + np.exp(-margins).sum(1, keepdims=True))
    return shares.ravel() @ X.reshape(-1, dim**2) / len(X)


def descend(eta, times):
    """Start at 0, and return w after each of `times` steps."""
    w, path = np.zeros(dim**2), []
    for n in np.diff(times, prepend=0):
        for _ in range(n):
            w = w + eta * pull(w)
        path.append(w)
    return np.array(path)


def drop_over_promise(eta_beta):
    walk = descend(eta_beta / beta, range(1001))
    drop = -np.diff(np.log1p(np.exp(-X @ walk.T).sum(axis=1)).mean(axis=0))
    linear = norm(np.diff(walk, axis=0), axis=1) ** 2 * beta / eta_beta
    return {"stated": drop / linear / (1 - eta_beta / 2), "linear": drop / linear}


drops = chapter.sweep(drop_over_promise, eta_beta=[0.5, 1, 1.9])


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def promise_kept(ratios):
    return at_least(ratios, 1, "the drop over its promise")


chapter.claim(
    "lemma-13",
    "Lemma 13",
    "With a small enough step, the squared gradients have a finite sum.",
    check=promise_kept(drops.stated),
    evidence="We took 1,000 steps at each of three step sizes.",
    control=("a promise that forgets the curvature", promise_kept(drops.linear)),
)

# %% [markdown]
# ## The direction converges, very slowly
#
# The solution is a sum $\hat w = \sum \alpha\, \tilde x$ over the features whose margin is exactly 1,
# each with its own weight $\alpha > 0$. These are the *support vectors*.
#
# > **Assumption 10.** Some vector $\tilde w$ has $\eta \exp(-\tilde w^\top \tilde x) = \alpha$ for every
# > support vector.
#
# In logarithms this is a linear system. It has a solution whenever the support vectors are linearly
# independent, so the assumption is mild. (We solve it with $\eta/B$ for $\eta$, because the loss is a
# mean.)
#
# > **Theorem 11.** Under Assumptions 9 and 10, with a small enough step size, gradient descent
# > converges in direction to the max-margin solution.
#
# A feature pulls on $w$ with a force of about $e^{-\text{margin}}$. As $w$ grows, all pulls fade, but
# those with the smallest margin fade slowest. In the end $w$ is built from those features alone, just
# as $\hat w$ is. Their margin $g$ grows at a rate of about $e^{-g}$, so $g$ is close to $\log t$.
# Whatever $w$ picked up early is never removed, only outgrown, so its angle to $\hat w$ shrinks like
# $1/\log t$. To halve that angle, you must *square* the number of steps.
#
# No computer can take that many. But late steps are so small that they follow the differential
# equation $dw/dt = -\eta \nabla \mathcal L$, which we can solve with $\log t$ as the clock.

# %%
eta = step_size / beta
times = np.unique(np.geomspace(3, n_steps, 50).round().astype(int))
stepped = descend(eta, times)


def flow(w, log_times):
    span = orth(np.vstack(X).T)  # w never leaves the span of the features

    def velocity(log_time, c):
        return eta * pull(span @ c, log_time) @ span

    options = {"t_eval": log_times, "rtol": 1e-11, "atol": 1e-11}
    run = solve_ivp(velocity, log_times[[0, -1]], w @ span, "LSODA", **options)
    return run.y.T @ span.T


def angles_to(target):
    cosine = path @ target / (norm(path, axis=1) * norm(target))
    return np.degrees(np.arccos(cosine.clip(-1, 1)))


later = np.geomspace(np.log(n_steps), 10_000 * np.log(10), 90)  # to t = 10^10000
path = np.vstack([stepped, flow(stepped[-1], later)[1:]])
log_t = np.append(np.log(times), later[1:])
run = pd.DataFrame({"log10_steps": log_t / np.log(10), "angle": angles_to(w_hat)})

# How well does the equation predict the last nine tenths of the real steps?
handover = np.searchsorted(times, n_steps / 10)
predicted = flow(stepped[handover], np.log(times[[handover, -1]]))[-1]
drift = norm(predicted - stepped[-1]) / norm(stepped[-1] - stepped[handover])

# A rival destination: every margin as near to 1 as possible.
least_squares = np.linalg.lstsq(np.vstack(X), np.ones(support.size))[0]


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def draw_path(panel, values, color, labels):
    digits, last = run.log10_steps, len(times) - 1
    panel.loglog(digits[: last + 1], values[: last + 1], color=color, label=labels[0])
    panel.loglog(digits[last:], values[last:], "--", color=color, label=labels[1])
    powers = [1, 10, 100, 1000, 10_000]
    panel.set_xticks(powers, [f"$10^{{{power}}}$" for power in powers])
    panel.set_xticks([], minor=True)
    panel.set_xlabel("steps t")
    panel.legend()


figure, panel = plots.panels(height=2.9)
draw_path(panel, run.angle, plots.COLORS[0], ("real steps", "differential equation"))
panel.set_ylabel("angle to the solution (degrees)")
chapter.figure(
    figure,
    "convergence",
    caption=f"After {n_steps:,} real steps the angle is {run.angle[len(times) - 1]:.1f}°. Mind the "
    "axis: each tick raises $t$ to the tenth power. The equation predicts the last nine tenths of "
    f"the real steps with a relative error of {drift:.1g}.",
    alt="The angle to the max-margin solution against the number of steps.",
    data=run,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def ends_at(target):
    return at_most(angles_to(target)[-1], 0.1, "the last angle in degrees")


chapter.claim(
    "theorem-11",
    "Theorem 11",
    "Gradient descent converges in direction to the max-margin solution.",
    check=ends_at(w_hat) & at_most(drift, 0.05, "the equation's relative error"),
    evidence="We followed one training set to $t = 10^{10000}$.",
    control=("the least-squares solution as the destination", ends_at(least_squares)),
)

# %% [markdown]
# The theorem is about plain gradient descent and unlimited time. It need not describe the paper's
# experiments, which train softmax transformers by 10,000 steps of AdamW.
#
# ## The proof: a residual that stays bounded
#
# The proof guesses the whole path, and shows that the guess's *residual*
#
# $$u(t) = w(t) - \hat w \log t - \tilde w$$
#
# stays bounded. Dividing by $\log t$ then leaves only $\hat w$. A step that changes the residual by
# $\Delta u$ adds $\|\Delta u\|^2 + 2\, \Delta u^\top u$ to its squared length. Lemmas 12 and 13 give
# the first term a finite sum, and the last lemma does so for the second.
#
# > **Lemma 14.** Let $\theta > 1$ be the smallest margin of $\hat w$ outside the support vectors. For
# > some constants $C_1, C_2$ and all large $t$, $\;\Delta u^\top u \le C_1 t^{-\theta} + C_2 t^{-2}$.
#
# The support vectors act like springs that pull the residual back. Only the other features push it
# out, each with a force of at most about $e^{-\theta \log t} = t^{-\theta}$. So the rescaled *push*,
# $t^{\min(\theta, 2)} \Delta u^\top u$, should stay below a constant. The card divides its later values
# by its largest size early on.

# %%
offset = np.linalg.lstsq(X[support], np.log(eta / len(X) / alpha[support]))[0]
theta = (X @ w_hat)[~support].min(initial=2)  # capped at 2, as in the push
growth = (theta - 1) * log_t  # the logarithm of t^(θ-1)
start = np.searchsorted(times, 100)
# Early: until t^(θ-1) has grown tenfold. Late: until rounding would swamp the push.
early = (log_t >= log_t[start]) & (growth <= growth[start] + np.log(10))
late = ~early & (log_t > log_t[start]) & (growth <= np.log(1e4))


def residual(target):
    return path - np.outer(log_t, target) - offset


def late_over_early(target):
    inverse_t = np.exp(-np.minimum(log_t, 100))
    moves = eta * np.array(list(map(pull, path, log_t)))
    moves -= np.outer(np.log1p(inverse_t) / inverse_t, target)  # now t Δu
    push = np.sum(moves * residual(target), axis=1) * np.exp(np.minimum(growth, 100))
    return push[late] / np.abs(push[early]).max()


pushes, slower_pushes = late_over_early(w_hat), late_over_early(0.99 * w_hat)
lengths = run[["log10_steps"]].assign(
    weights=norm(path, axis=1), residual=norm(residual(w_hat), axis=1)
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, panel = plots.panels(height=2.9)
draw_path(panel, lengths.weights, plots.COLORS[1], ("weights w(t)", None))
draw_path(panel, lengths.residual, plots.COLORS[0], ("residual u(t)", None))
panel.set_ylabel("length")
chapter.figure(
    figure,
    "residual",
    caption="The weights grow without limit, while the residual levels off. This is the same run, "
    "dashed where it follows the equation.",
    alt="Two lengths against the number of steps.",
    data=lengths,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def stays_bounded(ratios):
    return at_most(ratios, 2, "the late push over the early")


chapter.claim(
    "lemma-14",
    "Lemma 14",
    "The pushes on the residual fade fast enough to have a finite sum.",
    check=stays_bounded(pushes),
    evidence=rf"In this run, $\min(\theta, 2) = {theta:.3f}$.",
    control=("a guess that grows 1% too slowly", stays_bounded(slower_pushes)),
)

# %% [markdown]
# ## Try it
#
# **Exercise 1.** Make the step size ten times smaller. Does the final direction change? Predict from
# Assumption 10 how $\tilde w$ moves.

# %% tags=["solution"] jupyter={"source_hidden": true}
moved = np.linalg.lstsq(X[support], np.log(eta / 10 / len(X) / alpha[support]))[0] - offset
chapter.solution(
    r"The direction $\hat w$ does not involve $\eta$. The margin of $\tilde w$ on every support vector "
    r"falls by $\log 10$, and $\hat w$ has margin 1 on each, so $\tilde w$ moves by $-\hat w \log 10$. "
    f"(Solving again agrees to {norm(moved + w_hat * np.log(10)):.0e}.) The path becomes "
    r"$\hat w \log(t/10) + \tilde w$: the same one, with a clock that runs ten times slower."
)
