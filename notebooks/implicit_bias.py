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

# %%
import numpy as np
import pandas as pd
import torch
from numpy.linalg import norm
from scipy.integrate import solve_ivp
from scipy.linalg import orth
from scipy.optimize import minimize, nnls

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, plots
from isotropy_icl.stats import Check, Estimate, agrees, at_least, at_most, falls

chapter = Chapter(
    globals(),
    n_steps={"smoke": 10_000, "recorded": 100_000, "paper": 3_000_000},
)


def spectrum_for(K, d):
    rank = max(1, isotropy * K)
    return icl.spiked_spectrum(K, rank, energy=rank * strength * d)


def draw(K, d, B):
    """B balanced training tasks whose query is of class 0."""
    options = {"seed": chapter.seed(), "dtype": torch.float64}
    return icl.sample_tasks(spectrum_for(K, d), [count] * K, d, B, **options)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
if n_steps < 100 or step_size <= 0:
    raise icl.InputError(
        f"n_steps must be at least 100 and step_size positive, not {n_steps} and {step_size}."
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
# We take $d = 2K$. As a control, we also hold the stable rank still while $K$ grows.

# %%
n_probes = chapter.size(smoke=200_000, recorded=500_000, paper=10_000_000)
n_draws = chapter.size(smoke=2, recorded=16, paper=200)
class_counts, sizes = [3, 4, 5, 8, 12], np.array([30, 100, 300, 1000, 3000])


def identity_errors(K, seed):
    rank = max(1, isotropy * 3)
    held = icl.spiked_spectrum(K, rank, energy=rank * strength * 2 * K)
    task = {"counts": [count] * K, "dim": 2 * K, "seed": seed, "device": chapter.device}
    return {
        "error": icl.error_rate(spectrum_for(K, 2 * K), n_tasks=n_probes, **task),
        "error_if_held": icl.error_rate(held, n_tasks=n_probes // 10, **task),
    }


def separable(tasks, B=None):  # the first B tasks, or all
    first = icl.Tasks(*(part[:B] for part in vars(tasks).values()))
    try:
        icl.max_margin(first, tolerance=1e-4)
    except icl.NotSeparableError:
        return False
    return True


def separable_share(K):
    hits = np.zeros(len(sizes))
    for _ in range(n_draws):
        tasks = draw(K, 2 * K, sizes[-1])
        hits += sizes < next((B for B in sizes if not separable(tasks, B)), np.inf)
    return {"B": sizes, "chance": Estimate.frequency(hits, n_draws)}


errors = chapter.sweep(identity_errors, K=class_counts)
by_any = chapter.sweep(separable_share, K=class_counts[:3])
errors[["K", "error", "error_if_held"]]

# %% tags=["hide-input"] jupyter={"source_hidden": true}
fine = pd.DataFrame({"B": np.geomspace(sizes[0], sizes[-1], 30).round()})
by_identity = errors.merge(fine, how="cross").eval(
    "chance = (1 - error)**B \n chance_low = (1 - error_high)**B \n chance_high = (1 - error_low)**B"
)[["K", "B", "chance", "chance_low", "chance_high"]]
figure, axes = plots.panels(2, sharey=True)
parts = {"by W = I": by_identity, "by some W": by_any}
for panel, (title, table) in zip(axes, parts.items(), strict=True):
    for (K, rows), color in zip(table.groupby("K"), plots.ordered_colors(5), strict=False):
        panel.plot(rows.B, rows.chance, color=color, label=f"K = {K}")
        panel.fill_between(rows.B, rows.chance_low, rows.chance_high, color=color, alpha=0.2, lw=0)
    plots.log_x(panel, sizes)
    panel.set(xlabel="training tasks B", ylabel="chance of being separated", title=title)
    panel.set_ylim(-0.03, 1.3)
    panel.legend(loc="upper center", ncols=3, columnspacing=1, borderaxespad=0)
    panel.set_yticks([0, 0.5, 1])
chapter.figure(
    figure,
    "separable",
    caption=f"The curves for $W = I$ come from its error on {n_probes:,} tasks, and those for some "
    f"$W$ from {n_draws} training sets each. Bands are 95% intervals.",
    alt="The chance of separation against the number of tasks, for several numbers of classes.",
    data=parts,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def enough_classes(error):
    small = at_most(error[-1], 0.1 / 1000)
    return falls(error) & Check(small.passed or None, small.why, small.room)


error, held = (Estimate.read(errors, name) for name in ("error", "error_if_held"))
chapter.claim(
    "assumption-9",
    "Assumption 9",
    "With enough classes, $W_* = I$ separates the training tasks with high probability.",
    check=enough_classes(error),
    evidence=f"With 3 classes, $I$ errs on {error[0]:.2%} of tasks. With 12, it errs on "
    f"{round(error.value[-1] * n_probes):,} of {n_probes:,}, so it separates 1,000 tasks with "
    f"probability at least {(1 - error.interval()[1][-1]) ** 1000:.1%} (95% confidence). The claim "
    "fails if the error rises with $K$. We also ask for 90% at 12 classes, but that half cannot "
    "fail: a miss would only show that 12 is not yet enough.",
    control=(
        f"the stable rank held still, against Assumption 2 (error {held[-1]:.0%} at 12 classes)",
        enough_classes(held),
    ),
)

# %% [markdown]
# The noise is Gaussian, so for fixed $K$ and $d$ enough tasks always break the assumption. The paper's
# experiments draw 1,280,000. Are those separable?
#
# Failure has a short proof. Suppose that some weighted average of features, with positive weights,
# is the zero vector. Then the same average of the margins is 0 for every $w$, so they cannot all be
# positive. We draw tasks as appendix J.1 does for ten classes, keep the features on which $I$ does
# worst, and look for such weights.

# %%
n_pool = chapter.size(smoke=20_000, recorded=200_000, paper=1_280_000)
n_hardest = chapter.size(smoke=400, recorded=4000, paper=8000)
spectrum, pool = icl.training_spectrum(10), torch.empty(0, 2, 20, device=chapter.device)
for _ in range(n_pool // 20_000):
    options = {"seed": chapter.seed(), "device": chapter.device}
    batch = icl.sample_tasks(spectrum, [1] * 10, 20, 20_000, **options)
    # One example with a tenth of the noise variance has the law of a mean of ten.
    means = batch.centers + (batch.inputs - batch.centers) / 10**0.5
    pairs = torch.broadcast_tensors(means[:, :1] - means[:, 1:], batch.query[:, None])
    pairs = torch.stack(pairs, dim=2).flatten(0, 1)  # each feature as its two vectors
    pool = torch.cat([pool, pairs / pairs.norm(dim=2, keepdim=True)])
    pool = pool[pool.prod(dim=1).sum(dim=1).topk(n_hardest, largest=False).indices]
hardest = np.einsum("ni,nj->nij", *pool.cpu().double().numpy().swapaxes(0, 1))


def miss(chosen):
    """How nearly these features cancel, with weights of at least 0 that sum to 1."""
    system = np.vstack([chosen.reshape(-1, 400).T, np.ones(len(chosen))])
    target = np.append(np.zeros(400), 1)
    return norm(system @ nnls(system, target)[0] - target)


easier = hardest[hardest.trace(axis1=1, axis2=2) > 0]  # separable, since I does it
misses = pd.Series({"hardest": miss(hardest), "easier": miss(easier)})
misses

# %% tags=["hide-input"] jupyter={"source_hidden": true}
proof, no_proof = (at_most(value, 1e-10) for value in misses)
chapter.claim(
    "experiments-not-separable",
    "This book",
    "The ten-class training tasks of appendix J.1 break Assumption 9, so they have no max-margin "
    "solution.",
    check=Check(proof.passed or None, proof.why),
    evidence=f"Among {n_pool:,} tasks, the best weighted average of the {n_hardest:,} hardest "
    f"features, each of length 1, misses zero by {misses.hardest:.0e}. A miss at rounding level is a "
    "proof. This check can pass but not fail: finding no proof among some features would not show "
    "that all are separable. The theorems assume far more classes, so they are not contradicted.",
    control=(f"only those that $I$ gets right (a miss of {misses.easier:.0e})", no_proof),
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

# %%
n_sets = chapter.size(smoke=8, recorded=8, paper=64)  # the last section uses them all
training_sets = [draw(n_classes, dim, set_size) for _ in range(n_sets)]
while not all(map(separable, training_sets)):
    set_size //= 2
    training_sets = [draw(n_classes, dim, set_size) for _ in range(n_sets)]

X = features(training_sets[0])
solution = icl.max_margin(training_sets[0], tolerance=1e-10)
w_hat, alpha = solution.weight.ravel(), solution.dual[:, 1:]
support = alpha > 0
duals = pd.DataFrame({"margin": margins(w_hat, X).ravel(), "alpha": alpha.ravel()})
duals.head()

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, (dots, picture) = plots.panels(2, height=2.9)
for chosen, label in [(duals.alpha > 0, "support vectors"), (duals.alpha == 0, "the rest")]:
    dots.plot("margin", "alpha", "o", data=duals[chosen], alpha=0.6, label=label)
dots.set(xlabel="margin", ylabel="weight α")
dots.legend()
reach, edges = np.abs(w_hat).max(), (0.5, dim + 0.5, dim + 0.5, 0.5)
image = picture.imshow(solution.weight, plots.DIVERGING, vmin=-reach, vmax=reach, extent=edges)
picture.set(xlabel="column", ylabel="row", title="$W_{MM}$")
picture.grid(False)
figure.colorbar(image, cax=picture.inset_axes([1.05, 0, 0.05, 1]))
chapter.figure(
    figure,
    "support-vectors",
    caption=f"One training set with $K = {n_classes}$, $d = {dim}$ and $B = {set_size}$. Each dot is a "
    "feature, and the heat map is their weighted sum.",
    alt="Each feature's weight against its margin, and a heat map of the max-margin matrix.",
    data={"features": duals, "matrix": plots.cells(solution.weight, "entry")},
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
rebuilt = norm(alpha[support] @ X[support] - w_hat) / norm(w_hat)
off_margin = np.abs(duals.margin[duals.alpha > 0] - 1).max()
chapter.claim(
    "kkt-form",
    "Appendix E",
    "$W_{MM}$ is a positive combination of the features whose margin is exactly 1.",
    check=at_most([rebuilt, off_margin, 1 - duals.margin.min()], 1e-6),
    evidence=f"{support.sum()} of the {support.size} features have positive weight. Their sum rebuilds "
    f"$W_{{MM}}$ to a relative error of {rebuilt:.0e}, and their margins are within "
    f"{off_margin:.0e} of 1.",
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
# To test Lemma 12 without trusting `gradient`, we let torch differentiate the loss at 1,000 random
# matrices, small and large. Half of them are shifted along $W_*$, where a flaw in it would show. The
# control is a matrix that just fails to separate: $\hat w$, with one margin pushed down to $-0.1$.

# %%
scales = norm(w_hat) / dim * np.geomspace(0.01, 100, 1000)[:, None]
noise = scales * chapter.random.normal(size=(1000, dim**2))
shifts = np.kron(np.linspace(0, 20, 500), [1, 0])


def cosines_with_gradient(w_star):
    probes = torch.tensor(noise + np.outer(shifts, w_star), requires_grad=True)
    logits = torch.nn.functional.pad(-torch.tensor(X) @ probes.T, (0, 0, 1, 0))
    logits.logsumexp(dim=1).mean(dim=0).sum().backward()
    slopes = probes.grad.numpy()
    return slopes @ w_star / (norm(slopes, axis=1) * norm(w_star))


feature = X[support][0]
stars = {"separating": w_hat, "nearly": w_hat - 1.1 * feature / norm(feature) ** 2}
cosines = pd.DataFrame({name: cosines_with_gradient(w) for name, w in stars.items()})
cosines.agg(["min", "max"])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.claim(
    "lemma-12",
    "Lemma 12",
    "Wherever $W$ is, moving it along a separating matrix lowers the loss.",
    check=at_most(cosines.separating, -1e-12),
    evidence=f"At {len(cosines):,} random matrices, the cosine between $W_{{MM}}$ and the gradient "
    f"runs from {cosines.separating.min():.2f} to {cosines.separating.max():.2g}.",
    control=("a matrix that has one margin of $-0.1$", at_most(cosines.nearly, -1e-12)),
)

# %% [markdown]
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


def descent_test(eta_beta):
    rate = eta_beta / beta
    walk = descend(X, lambda t, w, g: rate * g, range(1, 2001))
    walk = np.vstack([np.zeros(dim**2), walk])
    linear = rate * norm(gradient(walk[:-1], X), axis=1) ** 2  # if nothing curved
    drop, promised = -np.diff(loss(walk, X)), linear * (1 - eta_beta / 2)
    return {
        "drop_to_promised": np.min(drop / promised),  # in the worst step
        "drop_to_linear": np.min(drop / linear),
        "share_of_log_K": promised.sum() / np.log(n_classes),
    }


beta = smoothness(X)
descents = chapter.sweep(descent_test, eta_beta=[0.5, 1, 1.9])
descents.round(2)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.claim(
    "lemma-13",
    "Lemma 13",
    r"With $\eta < 2/\beta$, the squared gradients have a finite sum.",
    check=at_least(descents.drop_to_promised, 1 - 1e-6) & at_most(descents.share_of_log_K, 1),
    evidence=rf"Here $\beta = {beta:.3g}$. In 2,000 steps at each of three step sizes, every step "
    f"lowered the loss by at least {descents.drop_to_promised.min():.2f} times the promised amount. "
    rf"The promises add up to at most {descents.share_of_log_K.max():.0%} of the $\log K$ available.",
    control=(
        r"a promise of $\eta\|\nabla \mathcal L\|^2$, which forgets the curvature",
        at_least(descents.drop_to_linear, 1 - 1e-6),
    ),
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
eta = step_size / beta
times = np.unique(np.geomspace(3, n_steps, 60).round().astype(int))
stepped = descend(X, lambda t, w, g: eta * g, times)


def velocity(s, w):  # dw/ds = -η t ∇L, without ever forming t = e^s
    m = margins(w, X)
    pull = np.exp(s - m) / (1 + np.exp(-m).sum(-1, keepdims=True))
    return eta / set_size * np.tensordot(pull, X)


def flow(w, s):
    span = orth(np.vstack(X).T)  # w never leaves the span of the features

    def inside(s, c):
        return velocity(s, span @ c) @ span

    run = solve_ivp(inside, s[[0, -1]], w @ span, "LSODA", s, rtol=1e-11, atol=1e-11)
    return run.y.T @ span.T


later = np.geomspace(np.log(n_steps), 10_000 * np.log(10), 90)  # to t = 10^10000
path = np.vstack([stepped, flow(stepped[-1], later)[1:]])
log_t = np.append(np.log(times), later[1:])

# How well does the equation predict the last nine tenths of the real steps?
handover, last_step = np.searchsorted(times, n_steps / 10), len(times) - 1
predicted = flow(stepped[handover], log_t[[handover, last_step]])[-1]
drift = norm(predicted - stepped[-1]) / norm(stepped[-1] - stepped[handover])

# %% [markdown]
# Three numbers compare the path with its supposed destination. The theorem says that they tend to 0,
# 1 and 1.


# %%
def angle(w, target):
    """In degrees, by a formula that stays accurate near 0."""
    w, target = (v / norm(v, axis=-1, keepdims=True) for v in (w, target))
    return np.degrees(2 * np.arcsin(norm(w - target, axis=-1) / 2))


def margin_share(w, target, X):
    """The smallest margin at unit length, as a share of the best possible."""
    return margins(w, X).min(axis=(-2, -1)) / norm(w, axis=-1) * norm(target, axis=-1)


def approach(target):
    return pd.DataFrame({"log10_steps": log_t / np.log(10)}).assign(
        angle=angle(path, target),
        margin_share=margin_share(path, target, X),
        norm_ratio=norm(path, axis=1) / (norm(target) * log_t),
    )


convergence = approach(w_hat)
convergence.iloc[[0, last_step, -1]].round(3)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
digits = convergence.log10_steps.to_numpy()


def draw_path(panel, values, color=plots.COLORS[0], labels=("steps", "equation"), every=1):
    panel.plot(digits[: last_step + 1], values[: last_step + 1], color=color, label=labels[0])
    panel.plot(digits[last_step:], values[last_step:], "--", color=color, label=labels[1])
    panel.set_xscale("log")
    powers = [1, 10, 100, 1000, 10_000][::every]
    panel.set_xticks(powers, [f"$10^{{{power}}}$" for power in powers])
    panel.set_xticks([], minor=True)
    panel.set_xlabel("steps t")


labels = {
    "angle": "angle to $W_{MM}$ (degrees)",
    "margin_share": "margin ÷ best margin",
    "norm_ratio": r"$\|w\| \div (\|\hat w\| \log t)$",
}
figure, axes = plots.panels(3, columns=3, height=2.7)
for panel, (column, label) in zip(axes, labels.items(), strict=True):
    draw_path(panel, convergence[column], every=2)
    panel.set_ylabel(label)
axes[0].set_yscale("log")
axes[0].legend(loc="lower left")
chapter.figure(
    figure,
    "convergence",
    caption=f"Solid lines are {n_steps:,} real steps on one training set, and dashed ones continue by "
    "the differential equation. Mind the axis: each tick raises $t$ to the hundredth power.",
    alt="The angle, the margin and the length of the weights, against the number of steps.",
    data=convergence,
)
one_degree = np.argmax(convergence.angle < 1)
chapter.say(
    f"After {n_steps:,} steps the training loss is {loss(stepped[-1], X):.0e}, and the angle is "
    f"{convergence.angle[last_step]:.1f}°. "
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


def residual(target, rate=eta / set_size):
    return path - np.outer(log_t, target) - offset(rate)


residuals = convergence[["log10_steps"]].assign(
    weight_length=norm(path, axis=1),
    residual_length=norm(residual(w_hat), axis=1),
    # The residual's margin on the support vectors, averaged with weights α.
    support_margin=residual(w_hat) @ w_hat / alpha.sum(),
    as_printed=residual(w_hat, rate=eta) @ w_hat / alpha.sum(),
)
# A rival destination, for a control: every margin as near to 1 as possible.
least_squares = np.linalg.lstsq(np.vstack(X), np.ones(support.size))[0]
residuals.iloc[[0, last_step, -1]].round(3)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, (lengths, match) = plots.panels(2, height=2.9)
draw_path(lengths, residuals.weight_length, plots.GREY, ("weights w(t)", None))
draw_path(lengths, residuals.residual_length, labels=("residual r(t)", None))
lengths.set(yscale="log", ylabel="length")
draw_path(match, residuals.support_margin, labels=("with η/B", None))
draw_path(match, residuals.as_printed, plots.COLORS[1], ("with η, as printed", None))
match.axhline(-np.log(set_size), color=plots.GREY, linestyle=":", label="−log B")
match.set(ylabel="margin of r(t)", title="on the support vectors")
lengths.legend()
match.legend(loc="center right")
chapter.figure(
    figure,
    "residual",
    caption="The same run: the lengths of the weights and of the residual, and the residual's margin "
    "on the support vectors. That margin is 0 where the guess is exact.",
    alt="Two lengths and two margins against the number of steps.",
    data=residuals,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def follows(target):
    end, length = approach(target).iloc[-1], norm(residual(target), axis=1)
    return (
        at_most(drift, 0.05)
        & at_most(end.angle, 0.1)
        & agrees([end.margin_share, end.norm_ratio], 1, within=0.01)
        & at_most(length[-1], 1.5 * length[digits <= 1000].max())
    )


before, end = residuals[digits <= 1000].iloc[-1], residuals.iloc[-1]
chapter.claim(
    "theorem-11",
    "Theorem 11",
    r"Gradient descent follows $\hat w \log t$ up to a bounded residual, and so converges in "
    "direction to the max-margin solution.",
    check=follows(w_hat),
    evidence=f"The angle is {convergence.angle[last_step]:.1f}° after {n_steps:,} real steps, and "
    f"{angle(path[-1], w_hat):.1g}° at $t = 10^{{10000}}$ by the differential equation. From "
    f"$t = 10^{{1000}}$ to there, the weights' length grows {end.weight_length / before.weight_length:.0f}"
    f"-fold, while the residual's goes from {before.residual_length:.3g} to {end.residual_length:.3g}.",
    control=(
        rf"the least-squares solution, {angle(least_squares, w_hat):.0f}° away, in place of $\hat w$",
        follows(least_squares),
    ),
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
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
    check=agrees(end.as_printed, 0, within=0.05),
    correction=(
        r"Read $\eta/B$ for $\eta$, since the loss is a mean over tasks. The two solutions differ by "
        r"the constant $\hat w \log B$, so Theorem 11 is unaffected.",
        agrees(end.support_margin, 0, within=0.05),
    ),
    evidence=f"The residual's margin on the support vectors ends at {end.as_printed:.3f} as printed, "
    rf"where $\log B = {np.log(set_size):.3f}$, and at {end.support_margin:.0e} with $\eta/B$.",
    slip=True,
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
#
# So $t^{\min(\theta, 2)} \Delta r^\top r$, the *push*, should stay below a constant. We fit the constant
# from step 100 until $t^{\theta - 1}$ has grown tenfold, and allow twice as much afterwards. We stop
# when $t^{\theta - 1}$ reaches 10,000, before rounding swamps the push.

# %%
theta = margins(w_hat, X)[~support].min(initial=np.inf)
growth = (min(theta, 2) - 1) * log_t  # the logarithm of t^(θ-1)
start = np.searchsorted(times, 100)
fitted = (log_t >= log_t[start]) & (growth <= growth[start] + np.log(10))
tested = ~fitted & (log_t > log_t[start]) & (growth <= np.log(1e4))


def push(target):
    inverse_t = np.exp(-np.minimum(log_t, 100))
    moves = np.array([velocity(s, w) for s, w in zip(log_t, path, strict=True)])
    moves -= np.outer(np.log1p(inverse_t) / inverse_t, target)  # now t Δr
    return np.sum(moves * residual(target), axis=1) * np.exp(np.minimum(growth, 100))


pushes = pd.DataFrame({"stated": push(w_hat), "slower_guess": push(0.99 * w_hat)})
constants, later_pushes = pushes[fitted].abs().max(), pushes[tested]

# %% tags=["hide-input"] jupyter={"source_hidden": true}
bounded = {name: at_most(later_pushes[name], 2 * constants[name]) for name in pushes}
chapter.claim(
    "lemma-14-bound",
    "Lemma 14",
    r"For large $t$, $\Delta r^\top r \le C_1 t^{-\theta} + C_2 t^{-2}$.",
    check=bounded["stated"],
    evidence=rf"Here $\theta = {theta:.4f}$. From $t = 100$ to $10^{{{digits[fitted][-1]:.0f}}}$, the "
    f"size of the push is at most {constants.stated:.2g}. "
    + (
        f"From there to $10^{{{digits[tested][-1]:.0f}}}$ its largest value is "
        f"{later_pushes.stated.max():.2g}."
        if tested.any()
        else "The run has no later stretch to test this on."
    ),
    control=(
        r"a guess that grows 1% too slowly, as $0.99\,\hat w \log t$",
        bounded["slower_guess"],
    ),
)

# %% [markdown]
# ### Three slips of the pen
#
# These could trip a reader of the proof, and none changes its conclusion. Lemma 14 takes $\theta$ over
# every class. One line has the wrong sign in $\Delta r$. And Theorem 11 writes $\|W\|$, which appendix A
# defines as the operator norm. To see that this norm is not meant, we search for a matrix with the
# same margin as the limit and a smaller operator norm.

# %%
theta_all = np.pad(margins(w_hat, X), [(0, 0), (1, 0)])[solution.dual == 0].min()

ticks = np.arange(1, 101)
walk = descend(X, lambda t, w, g: eta * g, ticks)
true_moves = norm(np.diff(walk - np.outer(np.log(ticks), w_hat), axis=0), axis=1)
step, guess = eta * gradient(walk[:-1], X), np.outer(np.diff(np.log(ticks)), w_hat)
minus, plus = (norm(step + sign * guess, axis=1) / true_moves for sign in (-1, 1))


def objective(w):
    """A smooth stand-in for the operator norm, plus a penalty on small margins."""
    left, values, right = np.linalg.svd(w.reshape(dim, dim))
    size, short = norm(values, 32), np.maximum(1 - margins(w, X) * norm(w_hat), 0)
    slope = ((left * (values / size) ** 31) @ right).ravel()
    return size + np.sum(short**2), slope - 2 * norm(w_hat) * np.tensordot(short, X)


def cost(w, order):  # the matrix norm, once w is scaled to a smallest margin of 1
    return norm(w.reshape(dim, dim), order) / margins(w, X).min()


found = minimize(objective, 1.5 * w_hat / norm(w_hat), jac=True, method="L-BFGS-B").x

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.claim(
    "lemma-14",
    "Lemma 14, the margin θ",
    r"The smallest margin outside the support vectors, over all classes $k$, is $\theta > 1$.",
    check=at_least(theta_all, 1),
    correction=(r"Leave out $k = k^*$, whose feature is zero.", at_least(theta, 1 + 1e-8)),
    evidence=rf"Over all classes $\theta = {theta_all:g}$; over the rivals it is {theta:.4f}.",
    slip=True,
)
minus_error, plus_error = np.abs(minus - 1).max(), np.abs(plus - 1).max()
chapter.claim(
    "theorem-11-sign",
    "Theorem 11, in the proof",
    r"$\|\Delta r\| = \|\eta \nabla \mathcal L - \hat w \log(1 + 1/t)\|$.",
    check=at_most(minus_error, 1e-8),
    correction=("The minus is a plus, as in the proof's next line.", at_most(plus_error, 1e-8)),
    evidence=f"Over the first {len(ticks)} steps, the largest relative error is {minus_error:.2g} with "
    f"the minus and {plus_error:.0e} with the plus.",
    slip=True,
)
chapter.claim(
    "theorem-11-norm",
    "Theorem 11, the norm",
    r"The limit minimises $\|W\|$, which appendix A defines as the operator norm.",
    check=at_most(cost(path[-1], 2), 1.01 * cost(found, 2)),
    correction=(
        r"Read the Frobenius norm $\|W\|_F$, as in section 3.1.",
        agrees(cost(path[-1], "fro") / norm(w_hat), 1, within=0.01),
    ),
    evidence=f"Scaled to margin 1, the limit has operator norm {cost(path[-1], 2):.3g}, and a search "
    f"finds a matrix with the same margin and {cost(found, 2):.3g}. The limit's Frobenius norm is "
    f"{cost(path[-1], 'fro'):.4g}, against the minimum of {norm(w_hat):.4g}.",
    slip=True,
)

# %% [markdown]
# ## What about a real training run?
#
# The theorem is about plain gradient descent and infinite time. The paper's experiments take 10,000
# steps of AdamW. So we give three optimisers 10,000 steps on the same loss. *Normalised* descent keeps
# the gradient's direction and ignores its shrinking length. AdamW rescales each entry of the gradient
# separately, which changes the direction too.

# %%
sets = np.array([features(tasks) for tasks in training_sets])  # all train at once
targets = np.array([icl.max_margin(tasks).weight.ravel() for tasks in training_sets])
etas = np.array([[step_size / smoothness(one)] for one in sets])
first_step = etas * norm(gradient(np.zeros(dim**2), sets), axis=1, keepdims=True)


def plain(t, w, g):
    return etas * g


def normalised(t, w, g):
    return first_step / t**0.5 * g / (norm(g, axis=1, keepdims=True) + 1e-100)


def adamw(rate):
    mean, square = np.zeros((2, n_sets, dim**2))

    def step(t, w, g):
        mean[:] = 0.9 * mean + 0.1 * g
        square[:] = 0.999 * square + 0.001 * g**2
        scale = np.sqrt(square / (1 - 0.999**t)) + 1e-8
        return rate * (mean / (1 - 0.9**t) / scale + adamw_decay * w)

    return step


def progress(optimiser):
    angles = Estimate.mean(angle(runs[optimiser], targets), axis=1)
    shares = Estimate.mean(margin_share(runs[optimiser], targets, sets), axis=1)
    return {"steps": stops, "angle": angles, "margin_share": shares}


stops = np.unique(np.geomspace(1, 10_000, 25).round().astype(int))
steps = {"plain": plain, "normalised": normalised, "AdamW": adamw(adamw_rate)}
runs = {name: descend(sets, step, stops) for name, step in steps.items()}
race = chapter.sweep(progress, optimiser=runs)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, axes = plots.panels(2, height=2.9)
for panel, column in zip(axes, ["angle", "margin_share"], strict=True):
    plots.curves(panel, race, "steps", column, by="optimiser", marker=None)
    panel.set(xscale="log", xlabel="steps", ylabel=labels[column])
axes[1].legend()
chapter.figure(
    figure,
    "optimisers",
    caption=f"Means over {n_sets} training sets, with 95% bands. AdamW's learning rate is "
    f"{adamw_rate:g}. A negative margin means that some training task is still wrong.",
    alt="Angle and margin against steps for three optimisers.",
    data=race,
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
plain_end, normalised_end, adamw_end = (angle(run[-1], targets) for run in runs.values())
chapter.claim(
    "optimisers",
    "This book",
    "After 10,000 steps, normalised descent is closer to $W_{MM}$ than plain descent, and AdamW is "
    "further away.",
    check=at_least(Estimate.mean([plain_end - normalised_end, adamw_end - plain_end], axis=1), 0),
    evidence=f"Over {n_sets} training sets the angles in degrees are "
    + ", ".join(f"{Estimate.mean(angle(run[-1], targets)):.1f} for {n}" for n, run in runs.items())
    + ". This uses a small, fixed training set. Appendix J.1.2 gives AdamW fresh batches, which is "
    "a different problem: see the chapter on what attention learns.",
)

# %% [markdown]
# So the theorem need not describe a finite run of another optimiser. How do the matrices that the
# runs end on do on new tasks?


# %%
def test_error(w):
    task = spectrum_for(n_classes, dim), [count] * n_classes, dim
    options = {"n_tasks": 10_000, "seed": chapter.seed(), "device": chapter.device}
    return icl.error_rate(*task, weight=w.reshape(dim, dim), **options).value


def on_new_tasks(matrix):
    hits = [10_000 * test_error(w) for w in ends[matrix]]
    degrees = Estimate.mean(angle(ends[matrix], ends["identity"]))
    return {"angle_to_I": degrees, "error": Estimate.share(hits, 10_000)}


ends = {name: run[-1] for name, run in runs.items()} | {"max-margin": targets}
ends["identity"] = np.tile(np.eye(dim).ravel(), (n_sets, 1))
outcomes = chapter.sweep(on_new_tasks, matrix=ends)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
shown = {"matrix": list(ends)}
for column, title, spec in [("angle_to_I", "degrees from I", ".0f"), ("error", "error", ".1%")]:
    shown[title] = [format(Estimate.read(outcomes, column, matrix=m), spec) for m in ends]
chapter.table(
    pd.DataFrame(shown),
    f"Means over the {n_sets} training sets of only {set_size} tasks, with 95% intervals. Each error "
    "is measured on 10,000 new tasks from the training distribution.",
)

# %% [markdown]
# Compare each row with the last. What the paper needs from $W_{MM}$ is that it comes close to the
# identity, and [Inside the max-margin solution](inside_max_margin.ipynb) shows when it does.
#
# ## Try it
#
# **Exercise 1.** Make the step size ten times smaller. Does the final direction change? Predict from
# Assumption 10 how $\tilde w$ moves.

# %% tags=["solution"] jupyter={"source_hidden": true}
moved = offset(eta / 10 / set_size) - offset(eta / set_size)
chapter.solution(
    r"The direction $\hat w$ does not involve $\eta$. Every support margin of $\tilde w$ falls by "
    r"$\log 10$, and $\hat w$ has margin 1 on each, so $\tilde w$ moves by $-\hat w \log 10$. (Solving "
    f"again agrees to {norm(moved + w_hat * np.log(10)):.0e}.) The path becomes "
    r"$\hat w \log(t/10) + \tilde w$: the same one, with a clock ten times slower."
)

# %% [markdown]
# **Exercise 2.** Train on four times as many tasks. What happens to $\theta$, to the share of features
# that are support vectors, and to the error on new tasks?

# %% tags=["solution"] jupyter={"source_hidden": true}
lines = []
for B in (set_size, 4 * set_size):
    rows = []
    for tasks in filter(separable, [draw(n_classes, dim, B) for _ in range(12)]):
        fit = icl.max_margin(tasks)
        w, rest = fit.weight.ravel(), fit.dual[:, 1:] == 0
        nearest = margins(w, features(tasks))[rest].min(initial=np.inf)
        rows.append([nearest, 1 - rest.mean(), test_error(w)])
    lines.append(f"With {B} tasks, {len(rows)} of 12 sets are separable.")
    if rows:
        medians = r"Their medians are $\theta = {:.3f}$, a share of {:.0%} and an error of {:.1%}."
        lines.append(medians.format(*np.median(rows, axis=0)))
chapter.solution(
    " ".join(lines) + r" At most $d^2$ features can be independent support vectors, so their share "
    r"must fall in the end. The closer $\theta$ is to 1, the longer the residual takes to settle."
)

# %% [markdown]
# **Exercise 3.** Give AdamW a learning rate of 0.01. How close does it get now? Its first step is the
# *sign* of the gradient. Why does that make its path depend on the choice of coordinates?

# %% tags=["solution"] jupyter={"source_hidden": true}
faster = Estimate.mean(angle(descend(sets, adamw(0.01), [10_000])[-1], targets))
chapter.solution(
    f"After 10,000 steps its angle to $W_{{MM}}$ is {faster:.1f} degrees. Rotating the inputs rotates "
    "the gradient, and with it plain descent and $W_{MM}$. But the sign of a rotated vector is not "
    "the rotated sign. AdamW favours entries of equal size in whichever basis it is given, and the "
    "max-margin problem knows no basis."
)
