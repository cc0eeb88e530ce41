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
# paper forget about training and study a single matrix. Here we watch it happen, and see how long it
# takes.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0
n_classes: int = 4  # K in the training runs, at least 2
dim: int = 8  # input dimension d, at least K
set_size: int = 30  # training tasks B; halved until they are separable
count: int = 10  # examples in each class
isotropy: float = 0.6  # stable rank of the training spectrum, as a share of K
strength: float = 4.0  # largest squared singular value, as a multiple of d
step_size: float = 1.0  # in units of one over the smoothness constant; below 2
n_steps: int = None  # steps of plain gradient descent; by default set by the profile
adamw_rate: float = 0.0001  # AdamW's learning rate, as in appendix J.1
adamw_decay: float = 0.01  # AdamW's weight decay, which the paper does not give

# %% tags=["hide-input"]
import numpy as np
import pandas as pd
import torch
from scipy.integrate import solve_ivp
from scipy.linalg import orth
from scipy.optimize import minimize, nnls

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Check, Estimate, agrees, at_least, at_most, falls

chapter = Chapter(globals(), n_steps={"smoke": 10_000, "recorded": 100_000, "paper": 3_000_000})
if n_steps < 100 or step_size <= 0:
    raise icl.InputError(
        f"n_steps must be at least 100 and step_size positive, not {n_steps} and {step_size}."
    )
norm = np.linalg.norm
rng = np.random.default_rng(seed)


def fresh_seed():
    return int(rng.integers(2**31))


def spectrum_for(K, d):
    rank = max(1, isotropy * K)
    return icl.spiked_spectrum(K, rank, energy=rank * strength * d)


def draw(K, d, B):
    """Balanced training tasks whose query is of class 0."""
    return icl.sample_tasks(
        spectrum_for(K, d), [count] * K, d, B, seed=fresh_seed(), dtype=torch.float64
    )


# %% [markdown]
# ## It is logistic regression
#
# In task $\tau$, the query's class $k^*$ leads a rival $k$ by the *margin*
#
# $$(\hat\mu_{\tau k^*} - \hat\mu_{\tau k})^\top W x_\tau = w^\top \tilde x_{\tau k}.$$
#
# On the right, $w$ is $W$ written as one long vector, and the *feature* $\tilde x_{\tau k}$ is the
# matrix $(\hat\mu_{\tau k^*} - \hat\mu_{\tau k})\, x_\tau^\top$ written in the same way. So the margin
# is linear in $w$, and the cross-entropy is
#
# $$\mathcal L(w) = \frac1B \sum_\tau \log\Big(1 + \sum_{k \ne k^*} e^{-w^\top \tilde x_{\tau k}}\Big).$$
#
# This is logistic regression in $d^2$ dimensions, whose implicit bias is well understood. Appendix E
# carries that theory over.


# %%
def features(tasks):  # [task, rival, d²], for queries of class 0
    signals = tasks.signal_vectors()
    differences = signals[:, :1] - signals[:, 1:]
    outer = differences[..., None] * tasks.query[:, None, None]
    return outer.flatten(2).numpy()


def margins(w, X):
    return np.einsum("...i,...tki->...tk", w, X)


def loss(w, X):
    return np.log1p(np.exp(-margins(w, X)).sum(-1)).mean(-1)


def gradient(w, X):
    odds = np.exp(-margins(w, X))
    wrong = odds / (1 + odds.sum(-1, keepdims=True))  # each rival's probability
    return -np.einsum("...tk,...tki->...i", wrong, X) / X.shape[-3]


# %% [markdown]
# ## Can any matrix get every task right?
#
# > **Assumption 9.** Some $W_*$ gives every training task a positive margin over every rival.
#
# Such tasks are *separable*. The paper argues that $W_* = I$ will do when there are many classes: a
# query then overlaps its own centre much more than any other. Tasks are independent, so if $I$ errs
# on a share $\varepsilon$ of them, it separates $B$ tasks with probability $(1 - \varepsilon)^B$.
# Where $I$ fails, another matrix may still succeed, and the solver tells us whether one does.


# %%
def separable(tasks):
    try:
        icl.max_margin(tasks, tolerance=1e-4)
    except icl.NotSeparableError:
        return False
    return True


# %% tags=["hide-input"]
class_counts, trial_sizes = [3, 4, 5, 8, 12], np.array([30, 100, 300, 1000, 3000])
n_probes = chapter.size(smoke=200_000, recorded=500_000, paper=10_000_000)
n_draws = chapter.size(smoke=2, recorded=16, paper=200)
errors = [
    icl.error_rate(
        spectrum_for(K, 2 * K),
        [count] * K,
        2 * K,
        n_tasks=n_probes,
        seed=fresh_seed(),
        device=chapter.device,
    )
    for K in class_counts
]


def separable_sizes(K):
    """Whether the first B tasks of one draw are separable, for each B."""
    tasks, verdicts = draw(K, 2 * K, int(trial_sizes[-1])), np.zeros(len(trial_sizes))
    for index, B in enumerate(trial_sizes):
        if not separable(icl.Tasks(*(part[:B] for part in vars(tasks).values()))):
            break
        verdicts[index] = 1
    return verdicts


figure, (by_identity, by_any) = plots.panels(2, sharey=True)
fine_sizes, rows = np.geomspace(trial_sizes[0], trial_sizes[-1], 30).round(), []
for K, error, color in zip(class_counts, errors, plots.ordered_colors(5), strict=True):
    chance, low, high = ((1 - e) ** fine_sizes for e in (error.value, error.high, error.low))
    by_identity.plot(fine_sizes, chance, color=color)
    by_identity.fill_between(fine_sizes, low, high, color=color, alpha=0.2, linewidth=0)
    rows += [("I", K, *row) for row in zip(fine_sizes, chance, low, high, strict=True)]
    if K <= 5:
        share = Estimate.frequency(sum(separable_sizes(K) for _ in range(n_draws)), n_draws)
        plots.curve(by_any, trial_sizes, share, f"K = {K}", color=color)
        rows += [
            ("any", K, *r) for r in zip(trial_sizes, share.value, *share.interval(), strict=True)
        ]
    label_at = int(np.abs(chance - min((K - 2) * 0.2, 0.75)).argmin())
    by_identity.annotate(
        f"K = {K}",
        (fine_sizes[label_at], chance[label_at]),
        (0, -9 if chance[label_at] > 0.9 else 0),
        textcoords="offset points",
        ha="center",
        va="center",
        bbox={"facecolor": "white", "linewidth": 0, "pad": 1},
    )
for panel, title in [(by_identity, "by W = I"), (by_any, "by some W")]:
    plots.log_x(panel, trial_sizes)
    panel.set(
        xlabel="training tasks B", ylabel="chance of being separated", title=title, xmargin=0.1
    )
by_any.legend(loc="lower left")
chapter.figure(
    figure,
    "separable",
    caption="More tasks make separation harder, and more classes make it much easier. Here $d = 2K$. "
    f"The curves for $W = I$ come from its error on {n_probes:,} tasks; those for some $W$ from "
    f"{n_draws} training sets each. Bands are 95% intervals.",
    alt="The chance of separation falls from 1 to 0 as tasks are added, later for more classes.",
    data=pd.DataFrame(rows, columns=["matrix", "n_classes", "n_tasks", "chance", "low", "high"]),
)
chapter.claim(
    "assumption-9",
    "Assumption 9",
    "With enough classes, $W_* = I$ separates the training tasks with high probability.",
    # Too many errors at the largest K would only show that it is not yet enough.
    check=falls(errors) & Check(at_most(errors[-1:], 0.1 / 1000).passed or None),
    evidence=f"With {class_counts[0]} classes, $I$ errs on {Estimate.of(errors)[0]:.2%} of tasks. "
    f"With {class_counts[-1]}, it errs on {round(errors[-1].value * n_probes):,} of {n_probes:,}, so "
    f"it separates 1,000 tasks with probability at least {(1 - errors[-1].high) ** 1000:.1%} (95% "
    "confidence; the test asks for 90%).",
)

# %% [markdown]
# The noise is Gaussian, so for fixed $K$ and $d$ enough tasks always break the assumption. The paper's
# experiments draw 1,280,000. Are those separable?
#
# Failure has a short proof. Suppose that some weighted average of features, with positive weights,
# is the zero vector. Then the same average of the margins is 0 for every $w$, so they cannot all be
# positive. We draw tasks as appendix J.1 does for ten classes, keep the features on which $I$ does
# worst, and look for such weights.

# %% tags=["hide-input"]
n_pool = chapter.size(smoke=20_000, recorded=200_000, paper=1_280_000)
n_hardest = chapter.size(smoke=400, recorded=4000, paper=8000)
pool = torch.empty(0, 2, 20, device=chapter.device)
for _ in range(n_pool // 20_000):
    batch = icl.sample_tasks(
        icl.training_spectrum(10), [1] * 10, 20, 20_000, seed=fresh_seed(), device=chapter.device
    )
    # One example with a tenth of the noise variance has the law of a mean of ten.
    means = batch.centers + (batch.inputs - batch.centers) / 10**0.5
    pairs = torch.broadcast_tensors(means[:, :1] - means[:, 1:], batch.query[:, None])
    pairs = torch.nn.functional.normalize(torch.stack(pairs, dim=2).flatten(0, 1), dim=2)
    pool = torch.cat([pool, pairs])
    pool = pool[pool.prod(dim=1).sum(dim=1).topk(n_hardest, largest=False).indices]
pool = pool.cpu().double()
hardest = torch.einsum("ni,nj->nij", pool[:, 0], pool[:, 1]).flatten(1).numpy()

# %%
system = np.vstack([hardest.T, np.ones(len(hardest))])
target = np.append(np.zeros(20 * 20), 1)  # features cancel; weights sum to 1
weights, _ = nnls(system, target)  # least squares with weights of at least 0
miss = norm(system @ weights - target)

# %% tags=["hide-input"]
chapter.claim(
    "experiments-not-separable",
    "This book",
    "The ten-class training tasks of appendix J.1 break Assumption 9, so they have no max-margin "
    "solution.",
    # Finding no proof among some of the features would not show that all of them are separable.
    check=Check(True if miss < 1e-10 else None),
    evidence=f"Among {n_pool:,} tasks, the best weighted average of {np.sum(weights > 0)} features of "
    f"length 1 misses zero by {miss:.0e}. A miss at rounding level (under 1e-10) is a proof; a larger "
    "one decides nothing. The theorems assume far more classes, so they are not contradicted.",
)

# %% [markdown]
# ## The destination
#
# From here on we use one small, separable training set. Its *max-margin solution* $W_{MM}$, or
# $\hat w$ as a vector, is the shortest $w$ whose margins are all at least 1. The optimality (KKT)
# conditions say what it is made of:
#
# $$\hat w = \sum_{\tau, k} \alpha_{\tau k}\, \tilde x_{\tau k}, \qquad \alpha_{\tau k} \ge 0,$$
#
# where only features with a margin of exactly 1 get any weight. These are the *support vectors*. The
# rest could be deleted without changing the answer.

# %% tags=["hide-input"]
n_sets, asked = chapter.size(smoke=8, recorded=8, paper=64), set_size
while True:
    training_sets = [draw(n_classes, dim, set_size) for _ in range(n_sets)]
    if all(map(separable, training_sets)):
        break
    set_size //= 2
if set_size < asked:
    chapter.say(f"Sets of {asked:,} tasks were not all separable, so this run uses {set_size:,}.")
tasks = training_sets[0]

# %%
X = features(tasks)
solution = icl.max_margin(tasks, tolerance=1e-10)
w_hat, alpha = solution.weight.ravel(), solution.dual[:, 1:]
support = alpha > 0

rebuilt = alpha[support] @ X[support]

# %% tags=["hide-input"]
final_margins = margins(w_hat, X)
figure, (duals, picture) = plots.panels(2, height=2.9)
for chosen, label in [(support, "support vectors"), (~support, "the rest")]:
    duals.plot(final_margins[chosen], alpha[chosen], "o", alpha=0.6, label=label)
duals.set(xlabel="margin", ylabel="weight α")
duals.legend()
reach = np.abs(w_hat).max()
image = picture.imshow(solution.weight, cmap=plots.DIVERGING, vmin=-reach, vmax=reach)
picture.set(xlabel="column", ylabel="row", title="$W_{MM}$")
picture.grid(False)
figure.colorbar(image, cax=picture.inset_axes([1.05, 0, 0.05, 1]))
chapter.figure(
    figure,
    "support-vectors",
    caption=f"One training set with $K = {n_classes}$, $d = {dim}$ and $B = {set_size}$. Each dot is a "
    "feature: it has either margin 1 or weight 0. The matrix that they add up to is a noisy multiple "
    "of the identity.",
    alt="Dots in the shape of an L, and a heat map with a strong diagonal.",
    data=pd.DataFrame({"margin": final_margins.ravel(), "alpha": alpha.ravel()}),
)
kkt_errors = [
    norm(rebuilt - w_hat) / norm(w_hat),
    np.abs(final_margins[support] - 1).max(),
    1 - final_margins.min(),
]
chapter.claim(
    "kkt-form",
    "Appendix E",
    "$W_{MM}$ is a positive combination of the features whose margin is exactly 1.",
    check=at_most(kkt_errors, 1e-6),
    evidence=f"{support.sum()} of the {support.size} features have positive weight. Their sum rebuilds "
    f"$W_{{MM}}$ to a relative error of {kkt_errors[0]:.0e}, and their margins are within "
    f"{kkt_errors[1]:.0e} of 1.",
)

# %% [markdown]
# ## Why the weights grow for ever
#
# > **Lemma 12.** Under Assumption 9, $\langle \nabla \mathcal L(W), W_* \rangle < 0$ for every $W$.
# >
# > **Lemma 13.** If $\mathcal L \ge 0$ is $\beta$-smooth and the step size is $\eta < 2/\beta$, then
# > gradient descent has $\sum_t \|\nabla \mathcal L(w(t))\|^2 < \infty$.
#
# Look at `gradient` above: it is minus a positive combination of features, and $W_*$ has a positive
# margin on each. That is Lemma 12, and it means that the gradient is never zero. Yet Lemma 13 says
# that the gradient tends to zero. Both can be true only if $w$ runs off to infinity. So we ask about
# its *direction*.
#
# "$\beta$-smooth" means that the loss's curvature never exceeds $\beta$. A step then lowers the loss
# by at least $\eta(1 - \eta\beta/2)\|\nabla \mathcal L\|^2$, and the loss has only $\log K$ to give
# from $w = 0$. That is Lemma 13. The paper names no $\beta$, but one is easy to compute. The curvature
# along a unit vector is the variance of the $K$ logits' slopes under the softmax, averaged over
# tasks, and a variance is at most half the sum of squares about the plain mean.


# %%
def smoothness(X):
    slopes = np.pad(X, [(0, 0), (1, 0), (0, 0)])  # 0 for the query's class
    centred = slopes - slopes.mean(axis=1, keepdims=True)
    return norm(np.vstack(centred), 2) ** 2 / (2 * len(X))


def descend(X, step, times):
    """Start at 0, and return w after each of `times` steps."""
    w, path = np.zeros_like(X[..., 0, 0, :]), []
    for t in range(1, times[-1] + 1):
        w = w - step(t, w, gradient(w, X))
        if t == times[len(path)]:
            path.append(w)
    return np.array(path)


beta = smoothness(X)
eta = step_size / beta

# %% tags=["hide-input"]
scales = norm(w_hat) / dim * np.geomspace(0.01, 100, 1000)
probes = torch.tensor(scales[:, None, None] * rng.normal(size=(1000, dim, dim)))
probes[::2] += torch.tensor(solution.weight) * torch.linspace(0, 20, 500)[:, None, None]
logits = torch.einsum(
    "tki,nij,tj->ntk", tasks.signal_vectors(), probes.requires_grad_(), tasks.query
)
(logits.logsumexp(dim=2) - logits[..., 0]).mean(dim=1).sum().backward()
slopes = probes.grad.flatten(1).numpy()
cosines = slopes @ w_hat / (norm(slopes, axis=1) * norm(w_hat))
chapter.claim(
    "lemma-12",
    "Lemma 12",
    "Wherever $W$ is, moving it along a separating matrix lowers the loss.",
    check=at_most(cosines, -1e-12),
    evidence=f"At {len(probes):,} random matrices, small and large, half of them shifted towards "
    f"$W_{{MM}}$, the cosine between $W_{{MM}}$ and the gradient (by automatic differentiation) runs "
    f"from {cosines.min():.2f} to {cosines.max():.2g}.",
)

shortfalls, spent = [], []
for rate in np.array([0.5, 1, 1.9]) / beta:
    walk = descend(X, lambda t, w, g, rate=rate: rate * g, range(1, 2001))
    walk = np.vstack([np.zeros(dim**2), walk])
    promised = rate * (1 - rate * beta / 2) * norm(gradient(walk[:-1], X), axis=1) ** 2
    shortfalls.append(np.min(-np.diff(loss(walk, X)) / promised))
    spent.append(promised.sum() / np.log(n_classes))
chapter.claim(
    "lemma-13",
    "Lemma 13",
    r"With $\eta < 2/\beta$, the squared gradients have a finite sum.",
    check=at_least(shortfalls, 1 - 1e-6) & at_most(spent, 1),
    evidence=rf"Here $\beta = {beta:.3g}$. In 2,000 steps each at $\eta\beta$ = 0.5, 1 and 1.9, every "
    f"step lowered the loss by at least {min(shortfalls):.2f} times the promised amount. The sums "
    rf"reached at most {max(spent):.0%} of the limit $\log K / (\eta(1 - \eta\beta/2))$.",
)

# %% [markdown]
# ## The direction converges, very slowly
#
# > **Theorem 11.** Under Assumptions 9 and 10, with a small enough step size, gradient descent
# > converges in direction to the max-margin solution.
#
# Here is why. A feature pulls on $w$ with a force of about $e^{-\text{margin}}$. As $w$ grows, all
# pulls fade, but those with the smallest margin fade slowest. In the end $w$ is built from those
# features alone, with positive weights, and that is the KKT form.
#
# The speed follows too. If $w \approx g(t)\, \hat w$, the support vectors have margin $g$, so
# $g' \propto e^{-g}$ and $g \approx \log t$. Whatever $w$ picked up early on is never removed, only
# outgrown, so the angle to $\hat w$ shrinks like $1/\log t$. To halve it, *square* the number of steps.
#
# No computer can take that many. But late steps are so small that they follow the differential
# equation $dw/dt = -\eta \nabla \mathcal L$, and with $s = \log t$ as the clock, a solver can follow
# it as far as we like.

# %%
times = np.unique(np.geomspace(3, n_steps, 60).round().astype(int))
stepped = descend(X, lambda t, w, g: eta * g, times)


def velocity(s, w):  # dw/ds = -η t ∇L, without ever forming t = e^s
    m = margins(w, X)
    pull = np.exp(s - m) / (1 + np.exp(-m).sum(-1, keepdims=True))
    return eta / set_size * np.tensordot(pull, X)


# %% tags=["hide-input"]
def flow(w, s):
    span = orth(np.vstack(X).T)  # w never leaves the span of the features

    def inside(s, c):
        return velocity(s, span @ c) @ span

    run = solve_ivp(inside, s[[0, -1]], w @ span, "LSODA", s, rtol=1e-11, atol=1e-11)
    return run.y.T @ span.T


later = np.geomspace(np.log(n_steps), 10_000 * np.log(10), 90)  # to t = 10^10000
path = np.vstack([stepped, flow(stepped[-1], later)[1:]])
log_t = np.append(np.log(times), later[1:])


def angle(w, target):
    """In degrees, by a formula that stays accurate near 0."""
    apart = w / norm(w, axis=-1, keepdims=True) - target / norm(target, axis=-1, keepdims=True)
    return np.degrees(2 * np.arcsin(norm(apart, axis=-1) / 2))


def margin_share(w, target, X):
    """The smallest margin at unit length, as a share of the best possible."""
    return margins(w, X).min(axis=(-2, -1)) / norm(w, axis=-1) * norm(target, axis=-1)


digits, last_step = log_t / np.log(10), len(times) - 1


def draw_path(panel, values, color=plots.COLORS[0], labels=("steps", "equation"), every=1):
    panel.plot(digits[: last_step + 1], values[: last_step + 1], color=color, label=labels[0])
    panel.plot(digits[last_step:], values[last_step:], "--", color=color, label=labels[1])
    panel.set_xscale("log")
    powers = [1, 10, 100, 1000, 10_000][::every]
    panel.set_xticks(powers, [f"$10^{{{power}}}$" for power in powers])
    panel.set_xticks([], minor=True)
    panel.set_xlabel("steps t")


angles, shares = angle(path, w_hat), margin_share(path, w_hat, X)
growth = norm(path, axis=1) / (norm(w_hat) * log_t)
figure, axes = plots.panels(3, columns=3, height=2.7)
labels = [
    "angle to $W_{MM}$ (degrees)",
    "margin ÷ best margin",
    r"$\|w\| \div (\|\hat w\| \log t)$",
]
for panel, values, label in zip(axes, [angles, shares, growth], labels, strict=True):
    draw_path(panel, values, every=2)
    panel.set_ylabel(label)
axes[0].set_yscale("log")
axes[0].legend(loc="lower left")
chapter.figure(
    figure,
    "convergence",
    caption="The angle tends to 0, the smallest margin (at unit length) to the best possible, and the "
    rf"length to $\|\hat w\| \log t$. Solid lines are {n_steps:,} real steps on one training set, and "
    "dashed ones continue by the differential equation. Mind the axis: each tick raises $t$ to the "
    "hundredth power.",
    alt="An angle that falls along a straight line on log axes, and two ratios that tend to 1.",
    data=pd.DataFrame(
        {"log10_steps": digits, "angle": angles, "margin_share": shares, "norm_ratio": growth}
    ),
)

handover = int(np.searchsorted(times, n_steps / 10))
drift = norm(flow(stepped[handover], log_t[[handover, last_step]])[-1] - stepped[-1])
drift /= norm(stepped[-1] - stepped[handover])
one_degree = np.argmax(angles < 1)
chapter.say(
    f"After {n_steps:,} steps the training loss is {loss(stepped[-1], X):.0e}, and the angle is still "
    f"{angles[last_step]:.1f}°. "
    + (f"One degree takes about $10^{{{digits[one_degree]:.0f}}}$ steps. " if one_degree else "")
    + f"Can we trust the dashed lines? Started at step {times[handover]:,}, the equation predicts the "
    f"move up to step {n_steps:,} with a relative error of {drift:.0e}."
)

# %% [markdown]
# ## The proof: a residual that stays bounded
#
# The paper makes the argument exact by guessing the whole path, $w(t) \approx \hat w \log t + \tilde w$,
# and showing that the error
#
# $$r(t) = w(t) - \hat w \log t - \tilde w$$
#
# stays bounded. Dividing by $\log t$ then leaves only $\hat w$.
#
# What must the offset $\tilde w$ be? The guess moves by $\hat w / t = \sum \alpha \tilde x / t$ in one
# step. Gradient descent, standing on the guess, moves by about
# $\frac{\eta}{B} \sum e^{-\tilde w^\top \tilde x}\, \tilde x / t$, summed over the support vectors.
# The two agree if the coefficients do.
#
# > **Assumption 10.** Some $\tilde w$ has $\eta \exp(-\tilde w^\top \tilde x_{\tau k}) = \alpha_{\tau k}$
# > for every support vector.
#
# Take logarithms and this is a linear system. It has a solution whenever the support vectors are
# linearly independent, so the assumption is mild. Our derivation has $\eta/B$ where the paper has
# $\eta$, because the loss is a mean. We solve both.


# %%
def offset(rate):
    return np.linalg.lstsq(X[support], np.log(rate / alpha[support]))[0]


w_tilde = offset(eta / set_size)
residual = path - np.outer(log_t, w_hat) - w_tilde
printed_residual = path - np.outer(log_t, w_hat) - offset(eta)

# %% tags=["hide-input"]
lengths = norm(residual, axis=1)
# The α-weighted mean of the residual's margins on the support vectors.
leftover, printed_leftover = (r @ w_hat / alpha.sum() for r in (residual, printed_residual))
figure, (sizes, match) = plots.panels(2, height=2.9)
draw_path(sizes, norm(path, axis=1), plots.GREY, ("weights w(t)", None))
draw_path(sizes, lengths, labels=("residual r(t)", None))
sizes.set(yscale="log", ylabel="length")
draw_path(match, leftover, labels=("with η/B", None))
draw_path(match, printed_leftover, plots.COLORS[1], ("with η, as printed", None))
match.axhline(-np.log(set_size), color=plots.GREY, linestyle=":", label="−log B")
match.set(ylabel="margin of r(t)", title="on the support vectors")
sizes.legend()
match.legend(loc="center right")
chapter.figure(
    figure,
    "residual",
    caption="The same run. The weights grow without limit while the residual levels off. On the "
    r"support vectors (averaged with weights $\alpha$) the guess becomes exact with $\eta/B$, and "
    r"stays off by $\log B$ with $\eta$.",
    alt="A rising line above a level one; and two curves that settle at 0 and at minus log B.",
    data=pd.DataFrame(
        {
            "log10_steps": digits,
            "weight_length": norm(path, axis=1),
            "residual_length": lengths,
            "support_margin": leftover,
            "support_margin_as_printed": printed_leftover,
        }
    ),
)

earlier = digits <= 1000
chapter.claim(
    "theorem-11",
    "Theorem 11",
    r"Gradient descent follows $\hat w \log t$ up to a bounded residual, and so converges in "
    "direction to the max-margin solution.",
    check=at_most(drift, 0.05)
    & at_most(angles[-1], 0.1)
    & agrees([shares[-1], growth[-1]], 1, within=0.01)
    & at_most(lengths[-1], 1.5 * lengths[earlier].max()),
    evidence=f"The angle is {angles[last_step]:.1f}° after {n_steps:,} real steps, and "
    f"{angles[-1]:.1g}° at $t = 10^{{10000}}$ by the differential equation. From $t = 10^{{1000}}$ to "
    f"there, the weights' length grows {norm(path[-1]) / norm(path[earlier][-1]):.0f}-fold, while the "
    f"residual's goes from {lengths[earlier][-1]:.3g} to {lengths[-1]:.3g}.",
)
unsolved = np.abs(eta * np.exp(-X[support] @ offset(eta)) / alpha[support] - 1).max()
chapter.claim(
    "assumption-10",
    "Assumption 10",
    r"The equations for $\tilde w$ have a solution.",
    check=at_most(unsolved, 1e-6),
    evidence=f"The {support.sum()} support vectors have rank {np.linalg.matrix_rank(X[support])} in "
    f"{dim**2} dimensions, and the equations are met to a relative error of {unsolved:.0e}.",
)
chapter.claim(
    "assumption-10-scale",
    "Assumption 10, its role",
    r"The solution of $\eta \exp(-\tilde w^\top \tilde x) = \alpha$ matches the weights that gradient "
    "descent puts on the support vectors.",
    check=agrees(printed_leftover[-1], 0, within=0.05),
    correction=(
        r"Read $\eta/B$ for $\eta$, since the loss is a mean over tasks. The two solutions differ by "
        r"the constant $\hat w \log B$, so Theorem 11 is unaffected.",
        agrees(leftover[-1], 0, within=0.05),
    ),
    evidence=f"The residual's margin on the support vectors ends at {printed_leftover[-1]:.3f} as "
    rf"printed, where $\log B = {np.log(set_size):.3f}$, and at {leftover[-1]:.0e} with $\eta/B$.",
)

# %% [markdown]
# Why does the residual stay bounded? With $\Delta r = r(t+1) - r(t)$, one step adds
# $\|\Delta r\|^2 + 2\, \Delta r^\top r$ to its squared length. It is enough that both terms have a
# finite sum. Lemmas 12 and 13 handle the first. The second is the last lemma.
#
# > **Lemma 14.** Let $\theta > 1$ be the smallest margin of $\hat w$ outside the support vectors. For
# > large $t$, $\;\Delta r^\top r \le C_1 t^{-\theta} + C_2 t^{-2}$.
#
# The support vectors act like springs that pull $r$ back. Only the other features can push it out,
# and one with margin $\theta$ pushes with force $e^{-\theta \log t} = t^{-\theta}$. That has a finite
# sum, but only just if $\theta$ is close to 1.

# %% tags=["hide-input"]
theta = final_margins[~support].min(initial=np.inf)
all_classes = np.pad(final_margins, [(0, 0), (1, 0)])
printed_theta = all_classes[solution.dual == 0].min()

# How far t^(θ-1) has grown, as a logarithm. Past 10,000-fold, rounding would swamp the push.
progress = (min(theta, 2) - 1) * log_t
start = np.searchsorted(times, 100)
fitted = (log_t >= log_t[start]) & (progress <= progress[start] + np.log(10))
tested = ~fitted & (log_t > log_t[start]) & (progress <= np.log(1e4))
inverse_t = np.exp(-np.minimum(log_t, 100))
moves = np.array([velocity(s, w) for s, w in zip(log_t, path, strict=True)])
moves -= np.outer(np.log1p(inverse_t) / inverse_t, w_hat)  # now t Δr
push = np.sum(moves * residual, axis=1) * np.exp(np.minimum(progress, 100))
constant, held_out = np.abs(push[fitted]).max(), push[tested]
chapter.claim(
    "lemma-14",
    "Lemma 14",
    r"With $\theta$ the smallest margin outside the support vectors, over all classes $k$, we have "
    r"$\theta > 1$ and $\Delta r^\top r \le C_1 t^{-\theta} + C_2 t^{-2}$ for large $t$.",
    check=at_least(printed_theta, 1),
    correction=(
        r"Leave out $k = k^*$, whose feature is zero.",
        at_least(theta, 1 + 1e-8) & at_most(held_out, 2 * constant),
    ),
    evidence=rf"Over all classes $\theta = {printed_theta:g}$; over the rivals it is {theta:.4f}. From "
    rf"$t = 100$ to $10^{{{digits[fitted][-1]:.0f}}}$, the size of $t^{{\min(\theta, 2)}} \Delta r^\top r$ is at "
    f"most {constant:.2g}. "
    + (
        f"From there to $10^{{{digits[tested][-1]:.0f}}}$ its largest value is {held_out.max():.2g}, and "
        "the test allows twice the first figure."
        if tested.any()
        else "The run has no later stretch to test this on."
    ),
)

# %% [markdown]
# Two slips of notation could trip a reader of the proof. Neither changes its conclusion.


# %% tags=["hide-input"]
def schatten(w, power=32):
    """A smooth stand-in for the operator norm, with its gradient."""
    left, values, right = np.linalg.svd(w.reshape(dim, dim))
    size = norm(values, power)
    return size, ((left * (values / size) ** (power - 1)) @ right).ravel()


def cost(w, order):
    """The matrix norm, once w is scaled to a smallest margin of 1."""
    return norm(w.reshape(dim, dim), order) / margins(w, X).min()


def objective(w):
    """The stand-in, plus a penalty on margins below those of the unit-length w_hat."""
    size, slope = schatten(w)
    short = np.maximum(1 - margins(w, X) * norm(w_hat), 0)
    return size + np.sum(short**2), slope - 2 * norm(w_hat) * np.tensordot(short, X)


flattest = minimize(objective, 1.5 * w_hat / norm(w_hat), jac=True, method="L-BFGS-B").x
chapter.claim(
    "theorem-11-norm",
    "Theorem 11, the norm",
    r"The limit minimises $\|W\|$, which appendix A defines as the operator norm.",
    check=at_most(cost(path[-1], 2), 1.01 * cost(flattest, 2)),
    correction=(
        r"Read the Frobenius norm $\|W\|_F$, as in section 3.1.",
        agrees(cost(path[-1], "fro") / norm(w_hat), 1, within=0.01),
    ),
    evidence=f"Scaled to margin 1, the limit has operator norm {cost(path[-1], 2):.3g}, and a search "
    f"finds a matrix with the same margin and {cost(flattest, 2):.3g}. Its Frobenius norm is "
    f"{cost(path[-1], 'fro'):.4g}, against the minimum of {norm(w_hat):.4g}.",
)

ticks = np.arange(1, 101)
walk = descend(X, lambda t, w, g: eta * g, ticks)
true_moves = norm(np.diff(walk - np.outer(np.log(ticks), w_hat), axis=0), axis=1)
descent, guess = eta * gradient(walk[:-1], X), np.outer(np.diff(np.log(ticks)), w_hat)
minus, plus = (np.abs(norm(descent + s * guess, axis=1) / true_moves - 1).max() for s in (-1, 1))
chapter.claim(
    "theorem-11-sign",
    "Theorem 11, in the proof",
    r"$\|\Delta r\| = \|\eta \nabla \mathcal L - \hat w \log(1 + 1/t)\|$.",
    check=at_most(minus, 1e-8),
    correction=(
        "The minus is a plus, as the proof's next line already has it.",
        at_most(plus, 1e-8),
    ),
    evidence=f"Over the first {len(ticks)} steps, the largest relative error is {minus:.2g} with the "
    f"minus and {plus:.0e} with the plus.",
)

# %% [markdown]
# ## What about a real training run?
#
# The theorem is about plain gradient descent and infinite time. The paper's experiments take 10,000
# steps of AdamW. So we give three optimisers 10,000 steps on the same loss. *Normalised* descent keeps
# the gradient's direction and ignores its shrinking length. AdamW rescales each entry of the gradient
# separately, which changes the direction too.

# %% tags=["hide-input"]
sets = np.array([features(tasks) for tasks in training_sets])
etas = np.array([[step_size / smoothness(X)] for X in sets])
first_step = etas * norm(gradient(np.zeros(dim**2), sets), axis=1, keepdims=True)
stops = np.unique(np.geomspace(1, 10_000, 25).round().astype(int))

# %%
mean, square = np.zeros((2, n_sets, dim**2))  # one row for each training set


def plain(t, w, g):
    return etas * g


def normalised(t, w, g):
    return first_step / t**0.5 * g / (norm(g, axis=1, keepdims=True) + 1e-100)


def adamw(t, w, g):
    mean[:] = 0.9 * mean + 0.1 * g
    square[:] = 0.999 * square + 0.001 * g**2
    scale = np.sqrt(square / (1 - 0.999**t)) + 1e-8
    return adamw_rate * (mean / (1 - 0.9**t) / scale + adamw_decay * w)


steps = {"plain": plain, "normalised": normalised, "AdamW": adamw}
runs = {name: descend(sets, step, stops) for name, step in steps.items()}

# %% tags=["hide-input"]
targets = np.array([icl.max_margin(tasks).weight.ravel() for tasks in training_sets])
figure, (turning, widening) = plots.panels(2, height=2.9)
frames = []
for name, run in runs.items():
    for panel, quantity, values in [
        (turning, "angle", angle(run, targets)),
        (widening, "margin_share", margin_share(run, targets, sets)),
    ]:
        estimate = Estimate.mean(values, axis=1)
        plots.curve(panel, stops, estimate, name, marker=None)
        columns = {"steps": stops, "mean": estimate.value, "stderr": estimate.stderr}
        frames.append(pd.DataFrame({"optimiser": name, "quantity": quantity, **columns}))
turning.set(xscale="log", xlabel="steps", ylabel=labels[0], ylim=(0, None))
widening.set(xscale="log", xlabel="steps", ylabel=labels[1])
widening.legend()
chapter.figure(
    figure,
    "optimisers",
    caption="Normalised descent does in thousands of steps what plain descent never has time for. "
    f"AdamW, with a learning rate of {adamw_rate:g}, sets off in another direction. Means over {n_sets} training sets, with 95% bands. A negative "
    "margin means that some training task is still wrong.",
    alt="Angle and margin against steps for three optimisers.",
    data=pd.concat(frames),
)


def test_error(w):
    return icl.error_rate(
        spectrum_for(n_classes, dim),
        [count] * n_classes,
        dim,
        weight=w.reshape(dim, dim),
        n_tasks=10_000,
        seed=fresh_seed(),
        device=chapter.device,
    ).value


ends = {name: run[-1] for name, run in runs.items()} | {"max-margin solution": targets}
end_angles = {name: angle(end, targets) for name, end in ends.items()}
ends["identity"] = np.tile(np.eye(dim).ravel(), (n_sets, 1))
chapter.table(
    pd.DataFrame(
        {
            "matrix": name,
            "angle to the identity (degrees)": f"{Estimate.mean(angle(end, ends['identity'])):.0f}",
            "error on new tasks (%)": f"{Estimate.mean([100 * test_error(w) for w in end]):.1f}",
        }
        for name, end in ends.items()
    ),
    f"Where each run ends: means over the {n_sets} training sets of only {set_size} tasks, with 95% "
    "intervals. Each error is "
    "measured on 10,000 new tasks from the training distribution.",
)
gaps = [
    end_angles["plain"] - end_angles["normalised"],
    end_angles["AdamW"] - end_angles["plain"],
]
chapter.claim(
    "optimisers",
    "This book",
    "After 10,000 steps, normalised descent is closer to $W_{MM}$ than plain descent, and AdamW is "
    "further away.",
    check=at_least(Estimate.mean(gaps, axis=1), 0),
    evidence=f"Over {n_sets} training sets the angles in degrees are "
    + ", ".join(f"{Estimate.mean(end_angles[name]):.1f} for {name}" for name in runs)
    + ". This uses a small, fixed training set. Appendix J.1.2 gives AdamW fresh batches, which is "
    "a different problem: see the chapter on what attention learns.",
)

# %% [markdown]
# So $W_{MM}$ is a fair model of what gradient descent learns, but it need not describe a finite run
# of another optimiser. Notice also the table's last row: the plain identity is the matrix to beat. What the
# paper needs from $W_{MM}$ is that it comes close to the identity, and
# [Inside the max-margin solution](inside_max_margin.ipynb) shows when it does.
#
# ## Try it
#
# 1. Set `step_size` to 0.1. Does the final direction change? Predict from Assumption 10 how
#    $\tilde w$ moves.
# 2. Set `set_size` to 200. What happens to $\theta$, to the share of features that are support
#    vectors, and to the error on new tasks?
# 3. Set `adamw_rate` to 0.01. How close does AdamW get now? Its first step is the *sign* of the
#    gradient. Why does that make its path depend on the choice of coordinates?
