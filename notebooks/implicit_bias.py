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
# The paper's model, [linear attention](../glossary.md#term-linear-attention), has one matrix of
# weights, $W$. Many matrices get every training [task](../glossary.md#term-task) right, and the loss
# of each one tends to 0 as we scale it up. **Which of them does training pick?** Nothing in the loss
# says, so the preference is called an [implicit bias](../glossary.md#term-implicit-bias).
#
# The paper's section 3.1 and appendix E give the answer. In each task, the right class's score
# leads the others by some margin. Among matrices of equal norm, training heads for the one whose
# smallest margin is largest. We check the proof in one
# small training run. It holds, but the weights approach that matrix extremely slowly.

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
step_size: float = 1.0  # as a multiple of 1/β, where β bounds the loss's curvature; below 2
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
# A task has $K$ classes in $d$ dimensions. Each class has a [centre](../glossary.md#term-centre), and
# its examples are that centre plus Gaussian noise. The model sees a
# [prompt](../glossary.md#term-prompt) of labelled examples, and then a
# [query](../glossary.md#term-query) $x$ to classify.
#
# The model gives class $k$ the score $\hat\mu_k^\top W x$, where $\hat\mu_k$ is the sum of that class's
# examples, divided by the length of the prompt. So the query's own class $k^*$ leads a rival class $k$
# by the *margin* $(\hat\mu_{k^*} - \hat\mu_k)^\top W x$.
#
# > **Assumption 9.** Some matrix $W_*$ gives every training task a positive margin over every rival.
#
# Such tasks are called *separable*. The paper argues that the identity matrix can serve as $W_*$ when
# there are many classes. A query then has a far larger inner product with its own class's centre than
# with any other centre. That argument needs the centres to spread over more directions as classes are
# added, so their [stable rank](../glossary.md#term-stable-rank) must grow with $K$. This is the
# paper's Assumption 2.
#
# We count the identity's errors in $d = 2K$ dimensions. Our centres have a
# [spiked spectrum](../glossary.md#term-spiked-spectrum): one direction is strong, and the others are
# equally weak. Their stable rank and their length both grow with $K$. As a
# [control](../glossary.md#term-control), we hold both still.


# %%
def training_spectrum(K, d, rank):
    """A spiked spectrum whose largest squared singular value is strength × d."""
    rank = max(1, rank)
    return icl.spiked_spectrum(K, rank, energy=rank * strength * d)


def error(stable_rank, K, seed):
    if stable_rank == "grows with K":
        rank = isotropy * K
        n_tasks = n_probes
    else:
        rank = isotropy * 3
        n_tasks = n_probes // 10  # errors are common here, so fewer tasks will do

    d = 2 * K
    spectrum = training_spectrum(K, d, rank)
    return icl.error_rate(
        spectrum, [count] * K, d, n_tasks=n_tasks, seed=seed, device=chapter.device
    )


n_probes = chapter.size(smoke=20_000, recorded=400_000, paper=10_000_000)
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
    caption="More classes help only if the stable rank grows with them. Bands are 95% intervals. "
    "Where we saw no error, a triangle marks the top of the interval.",
    alt="The identity's error against the number of classes, for a growing and a fixed stable rank.",
    data=errors,
)

growing, held = Estimate.read(errors, "error", "stable_rank", "K")
chapter.say(
    f"With 3 classes, the identity gets {growing.value[0]:.1%} of the tasks wrong. With 12 classes and "
    f"a stable rank that grows with $K$, it gets {growing.value[-1] * n_probes:,.0f} of "
    f"{n_probes:,} wrong. If the stable rank is held still, the error at 12 classes is "
    f"{held.value[-1]:.0%}."
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def becomes_rare(rates):
    return {
        "Errors get rarer as classes are added": falls(rates, "the error"),
        "They are very rare with 12 classes": at_most(rates[-1], 1e-4, "the error"),
    }


chapter.claim(
    "assumption-9",
    "Assumption 9",
    "With enough classes, the identity gets almost every training task right.",
    check=becomes_rare(growing),
    evidence=f"We drew {n_probes:,} tasks for each $K$, and a tenth as many for the control.",
    control=("the stable rank held still", becomes_rare(held)),
)

# %% [markdown]
# But Assumption 9 needs *every* task to be right. Gaussian noise is sometimes huge, so for fixed $K$
# and $d$, a large enough training set is never separable. The paper's own experiments train on
# 1,280,000 tasks. **Are those separable?** We draw tasks with ten classes as its appendix J.1 does,
# and keep the 1% on which the identity does worst. If no matrix separates these hardest tasks, then
# none separates the whole set.


# %%
def class_averages(n_tasks, seed):
    """Appendix J.1's tasks, with each class's ten examples already averaged."""
    spectrum = icl.training_spectrum(10)
    tasks = icl.sample_tasks(
        spectrum, [1] * 10, dim=20, n_tasks=n_tasks, seed=seed, device=chapter.device
    )
    noise = tasks.inputs - tasks.centers
    averages = tasks.centers + noise / 10**0.5  # a tenth of one example's variance
    return icl.Tasks(averages, tasks.labels, tasks.query, tasks.query_label)


def hardest(batch):
    """The 100 of 10,000 tasks on which the identity has the worst margins."""
    tasks = class_averages(10_000, chapter.seed(f"batch {batch}"))
    differences = tasks.inputs[:, :1] - tasks.inputs[:, 1:]  # the query's class is 0
    leads = torch.cosine_similarity(differences, tasks.query[:, None], dim=2)
    kept = leads.amin(dim=1).argsort()[:100]
    parts = [tasks.inputs, tasks.labels, tasks.query, tasks.query_label]
    return [part[kept] for part in parts]


def separable(tasks):
    try:
        icl.max_margin(tasks, tolerance=0.1)
    except icl.NotSeparableError:  # the solver raises this only with a proof
        return False
    return True


n_pool = chapter.size(smoke=10_000, recorded=200_000, paper=1_280_000)
batches = [hardest(batch) for batch in range(n_pool // 10_000)]
joined = [torch.cat(parts) for parts in zip(*batches, strict=True)]
pool_is_separable = separable(icl.Tasks(*joined))

# %% tags=["hide-input"] jupyter={"source_hidden": true}
outcome = (
    "are separable, which leaves the question open for the whole set."
    if pool_is_separable
    else "are not separable. So **tasks drawn as in the paper's own experiments break Assumption 9**. "
    "This does not contradict its theorems, which assume far more than ten classes."
)
chapter.say(f"Among {n_pool:,} tasks, the hardest {n_pool // 100:,} {outcome}")

# %% [markdown]
# ## Why the weights grow for ever
#
# **Does training ever come to rest?** On separable tasks it does not, and two lemmas show why.
#
# Write $W$ as one long vector $w$. Write the matrix $(\hat\mu_{k^*} - \hat\mu_k)\, x^\top$ as a long
# vector $\tilde x$ too, and call it a *feature*. There is one feature for each task and rival, and its
# margin is $w^\top \tilde x$. The training loss over $B$ tasks, called the cross-entropy, is small
# when all margins are large:
#
# $$\mathcal L(w) = \frac1B \sum_{\text{tasks}} \log\Big(1 + \sum_{\text{rivals}} e^{-w^\top \tilde x}\Big).$$
#
# Here is one small training set, with its loss and gradient. We also solve for its
# [max-margin solution](../glossary.md#term-max-margin-solution) $\hat w$, which is the shortest $w$
# whose margins are all at least 1.


# %%
def training_set(B):
    spectrum = training_spectrum(n_classes, dim, rank=isotropy * n_classes)
    counts = [count] * n_classes
    seed = chapter.seed("set")
    tasks = icl.sample_tasks(spectrum, counts, dim, B, seed=seed, dtype=torch.float64)
    return tasks if separable(tasks) else training_set(B // 2)


training = training_set(set_size)
B = len(training)
signals = training.signal_vectors().numpy()  # the μ̂, as [task, class, d]
differences = signals[:, :1] - signals[:, 1:]  # the query's class is 0
matrices = np.einsum("tki,tj->tkij", differences, training.query.numpy())
features = matrices.reshape(B, n_classes - 1, dim**2)  # [task, rival, d²]
feature_rows = features.reshape(-1, dim**2)

solution = icl.max_margin(training, tolerance=1e-10)
w_hat = solution.weight.ravel()


def task_losses(margins):
    """log(1 + Σ exp(-margin)) for each task, with no overflow."""
    return np.logaddexp.reduce(-margins, axis=1, initial=0, keepdims=True)


def loss(w):
    return task_losses(features @ w).mean()


def gradient(w, log_factor=0):
    """The gradient times exp(log_factor), which may be too large to write down."""
    margins = features @ w
    rival_chances = np.exp(log_factor - margins - task_losses(margins))
    return -rival_chances.ravel() @ feature_rows / B


# %% [markdown]
# > **Lemma 12.** Under Assumption 9, $\langle \nabla \mathcal L(W), W_* \rangle < 0$ for every $W$.
#
# In words, a small step along $W_*$ always lowers the loss, so the gradient is never zero. The reason
# is that the gradient is minus a sum of positive multiples of features, and $W_*$ has a positive
# margin on each. We test this with $\hat w$ as $W_*$, at 1,000 random matrices. The control is
# $\hat w$, altered so that one of its margins is negative.


# %%
def cosines_with_gradient(w_star):
    """At random weights of many lengths. Half of them are moved along w_star."""
    random = np.random.default_rng(chapter.seed("probes"))
    cosines = []
    for shift in [0, 20]:
        for length in np.geomspace(0.01, 100, 500) * norm(w_hat):
            noise = random.normal(size=dim**2) * length / dim
            slope = gradient(noise + shift * w_star)
            cosines.append(slope @ w_star / (norm(slope) * norm(w_star)))
    return np.array(cosines)


tightest = feature_rows[np.argmin(feature_rows @ w_hat)]  # its margin is 1
spoilt = w_hat - 1.1 * tightest / norm(tightest) ** 2  # and now it is -0.1
cosines = cosines_with_gradient(w_hat)
spoilt_cosines = cosines_with_gradient(spoilt)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def downhill(values):
    return at_most(values, 0, "the cosine between that matrix and the gradient")


chapter.say(
    rf"The cosine of the angle between the gradient and $\hat w$ runs from {cosines.min():.2f} to "
    rf"{cosines.max():.2f}. A negative cosine means that a step along $\hat w$ lowers the loss."
)
chapter.claim(
    "lemma-12",
    "Lemma 12",
    "Wherever the weights are, moving them along a separating matrix lowers the loss.",
    check=downhill(cosines),
    evidence=f"We took the gradient of the loss of {B} tasks at {len(cosines):,} random matrices.",
    control=("a matrix that has one margin of $-0.1$", downhill(spoilt_cosines)),
)

# %% [markdown]
# Gradient descent takes the steps $w(t+1) = w(t) - \eta \nabla \mathcal L(w(t))$, where $\eta$ is the
# step size. The loss's *curvature* is its second derivative along a line.
#
# > **Lemma 13.** If the curvature of $\mathcal L$ never exceeds $\beta$, and $\eta < 2/\beta$, then
# > $\sum_t \|\nabla \mathcal L(w(t))\|^2$ is finite.
#
# By Taylor's theorem, each step lowers the loss by at least
# $\eta(1 - \eta\beta/2)\|\nabla \mathcal L\|^2$. Call that the *promised* drop. The loss cannot fall
# below 0, so the promised drops have a finite sum, and the gradient must tend to zero. Yet by Lemma 12
# the gradient is zero nowhere. Both can be true only if $w$ runs off to infinity.
#
# We compare each real drop with the promised one. The control promises
# $\eta\|\nabla \mathcal L\|^2$, as if the loss had no curvature.

# %%
# Along any direction, the curvature is a variance of the K scores' slopes, under
# the model's softmax. Such a variance is at most half the sum of squares about the
# plain mean. The query's own class has the feature 0.
all_classes = np.pad(features, [(0, 0), (1, 0), (0, 0)])
centred = all_classes - all_classes.mean(axis=1, keepdims=True)
beta = norm(np.vstack(centred), 2) ** 2 / (2 * B)


def descend(eta, times):
    """Start at 0, and return w after each of these numbers of steps."""
    w = np.zeros(dim**2)
    path = []
    for steps_to_next in np.diff(times, prepend=0):
        for _ in range(steps_to_next):
            w = w - eta * gradient(w)
        path.append(w)
    return np.array(path)


def drop_in_loss(eta_beta):
    eta = eta_beta / beta
    walk = descend(eta, range(1001))
    losses = np.array([loss(w) for w in walk])
    slopes = np.array([norm(gradient(w)) for w in walk[:-1]])
    return {
        "real": -np.diff(losses),
        "promised": eta * (1 - eta * beta / 2) * slopes**2,
        "no_curvature": eta * slopes**2,
    }


drops = chapter.sweep(drop_in_loss, eta_beta=[0.5, 1, 1.9])


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def promise_kept(promise):
    sizes = [f"ηβ = {each:g}" for each in drops.eta_beta]
    return at_least(
        drops.real / promise, 1, "the real drop divided by the promised drop", cases=sizes
    )


chapter.say(
    f"All {len(drops):,} steps keep the promise: the real drop is at least "
    f"{np.min(drops.real / drops.promised):.2f} times the promised drop."
)
chapter.claim(
    "lemma-13",
    "Lemma 13",
    "With a small enough step size, each step lowers the loss as promised, so the squared gradients "
    "have a finite sum.",
    check=promise_kept(drops.promised),
    evidence="We took 1,000 steps at each of three step sizes.",
    control=("a promise that forgets the curvature", promise_kept(drops.no_curvature)),
)

# %% [markdown]
# ## The direction converges, very slowly
#
# The weights grow without limit, but only their direction matters for the model's answers. **Where
# does the direction end up, and how soon?**
#
# The features on which $\hat w$ has a margin of exactly 1 are its *support vectors*. The max-margin
# solution is a sum $\hat w = \sum \alpha\, \tilde x$ over those alone, each with its own coefficient
# $\alpha > 0$.
#
# > **Assumption 10.** Some vector $\tilde w$ has $\eta \exp(-\tilde w^\top \tilde x) = \alpha$ for every
# > support vector.
#
# The proof will use $\tilde w$ as a fixed offset in the path of $w$. Take logarithms, and the
# assumption is a system of linear equations for $\tilde w$. The system has a solution whenever the
# support vectors are linearly independent, so the assumption is mild.
#
# > **Theorem 11.** Under Assumptions 9 and 10, with a small enough step size, gradient descent
# > converges in direction to the max-margin solution.
#
# Each step adds every feature to $w$, in proportion to about $e^{-\text{margin}}$. As $w$ grows, these
# amounts fade, and they fade slowest for the features with the smallest margin. In the end $w$ is
# built from those features alone, just as $\hat w$ is. Each step raises their margin $g$ by about
# $e^{-g}$, so after $t$ steps $g$ is close to $\log t$. The early steps leave a fixed error in $w$,
# while its length grows like $\log t$. So the angle between $w$ and $\hat w$ shrinks like $1/\log t$:
# to halve it, you must *square* the number of steps.
#
# No computer can take enough steps to see the limit. But late steps are so small that they follow the
# differential equation $dw/dt = -\eta \nabla \mathcal L$. We take real steps first, and then solve
# that equation in the variable $\log t$.

# %%
eta = step_size / beta
times = np.unique(np.geomspace(3, n_steps, 50).round().astype(int))
stepped = descend(eta, times)


def flow(w, log_times, eta):
    """Follow the differential equation from w, and return w at each log t."""
    basis = orth(feature_rows.T)  # w never leaves the span of the features

    def velocity(log_time, coordinates):
        return -eta * gradient(basis @ coordinates, log_factor=log_time) @ basis

    ends = log_times[[0, -1]]
    precision = {"rtol": 1e-11, "atol": 1e-11}
    solved = solve_ivp(velocity, ends, w @ basis, "LSODA", log_times, **precision)
    return solved.y.T @ basis.T


later = np.geomspace(np.log(n_steps), 10_000 * np.log(10), 90)  # to t = 10^10000
flowed = flow(stepped[-1], later, eta)
path = np.vstack([stepped, flowed[1:]])  # [time, d²]
log_t = np.append(np.log(times), later[1:])


def angles_to(target):
    cosine = path @ target / (norm(path, axis=1) * norm(target))
    return np.degrees(np.arccos(cosine.clip(-1, 1)))


run = pd.DataFrame({"log10_steps": log_t / np.log(10), "angle": angles_to(w_hat)})

# %% [markdown]
# To check the equation, we let it predict the last nine tenths of the real steps. Its *miss* is the
# distance from the predicted weights to the real ones, as a share of the distance that those steps
# covered.
#
# As a control, we also measure the angle to a wrong destination: the least-squares solution, which
# brings every margin as near to 1 as it can.


# %%
def equation_miss(eta):
    handover = np.searchsorted(times, n_steps / 10)
    log_times = np.log(times[[handover, -1]])
    predicted = flow(stepped[handover], log_times, eta)[-1]
    covered = stepped[-1] - stepped[handover]
    return norm(predicted - stepped[-1]) / norm(covered)


miss = equation_miss(eta)
miss_with_double_step = equation_miss(2 * eta)
least_squares = np.linalg.lstsq(feature_rows, np.ones(len(feature_rows)))[0]


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def draw_path(panel, values, color, label, dashed_label=None):
    last = len(times) - 1
    digits = run.log10_steps
    panel.loglog(digits[: last + 1], values[: last + 1], color=color, label=label)
    panel.loglog(digits[last:], values[last:], "--", color=color, label=dashed_label)

    powers = [1, 10, 100, 1000, 10_000]
    panel.set_xticks(powers, [f"$10^{{{power}}}$" for power in powers])
    panel.set_xticks([], minor=True)
    panel.set_xlabel("steps t")
    panel.legend()


figure, panel = plots.panels(height=2.9)
draw_path(panel, run.angle, plots.COLORS[0], "real steps", "differential equation")
panel.set_ylabel("angle to the solution (degrees)")
chapter.figure(
    figure,
    "convergence",
    caption="The angle between the weights and the max-margin solution falls towards 0. Mind the "
    "axis: each tick raises the number of steps to the tenth power.",
    alt="The angle to the max-margin solution against the number of steps.",
    data=run,
)

at_a_googol = np.interp(100, run.log10_steps, run.angle)
chapter.say(
    f"After {n_steps:,} real steps, the weights are still {run.angle[len(times) - 1]:.1f}° from the "
    f"max-margin solution. After $10^{{100}}$ steps they would be {at_a_googol:.2g}° away, and after "
    f"$10^{{10000}}$ steps {run.angle.iloc[-1]:.2g}°. So the angle does tend to 0, but far too slowly for "
    f"any real run. These forecasts rest on the equation, whose miss is only {miss:.4%}."
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def theorem_11(destination, share_missed):
    last_angle = angles_to(destination)[-1]
    return {
        "The path reaches its destination": at_most(last_angle, 0.1, "the last angle in degrees"),
        "The equation follows the real steps": at_most(share_missed, 0.05, "the equation's miss"),
    }


chapter.claim(
    "theorem-11",
    "Theorem 11",
    "Gradient descent converges in direction to the max-margin solution.",
    check=theorem_11(w_hat, miss),
    evidence="We followed one training set to $t = 10^{10000}$.",
    control=(
        "a wrong guess: least squares as the destination, and twice the step size in the equation",
        theorem_11(least_squares, miss_with_double_step),
    ),
)

# %% [markdown]
# The theorem is about plain gradient descent and unlimited time. It need not describe the paper's
# experiments, which train a different model (a softmax transformer) with a different optimiser
# (AdamW), for only 10,000 steps.
#
# ## The proof: a residual that stays bounded
#
# **How does one prove a limit that no run can reach?** The paper guesses the whole path:
# $w(t) \approx \hat w \log t + \tilde w$. It then shows that the guess's error, the *residual*
#
# $$u(t) = w(t) - \hat w \log t - \tilde w,$$
#
# stays bounded. Divide $w(t)$ by $\log t$, and in the limit only $\hat w$ is left.
#
# A step that changes the residual by $\Delta u$ adds $\|\Delta u\|^2 + 2\, \Delta u^\top u$ to its
# squared length. The first term has a finite sum over all steps. That is because the squared gradients
# have a finite sum, by Lemma 13, and the guess moves by only about $\hat w/t$ in a step. We call
# $\Delta u^\top u$ the outward *push* on the residual, and the last lemma bounds it.
#
# > **Lemma 14.** Let $\theta > 1$ be the smallest margin of $\hat w$ outside the support vectors. For
# > some constants $C_1, C_2$ and all large $t$, $\;\Delta u^\top u \le C_1 t^{-\theta} + C_2 t^{-2}$.
#
# If a support vector's margin runs ahead of the guess, the steps add less of it, and if it lags they
# add more. So the support vectors pull the residual back. Only the other features push it out, each by
# at most about $e^{-\theta \log t} = t^{-\theta}$. Since $\theta > 1$, these bounds have a finite sum
# over all steps too. So the residual stays bounded, which proves Theorem 11.
#
# First we solve Assumption 10 for $\tilde w$. We put $\eta/B$ for $\eta$, because our loss divides
# by $B$.

# %%
alpha = solution.dual[:, 1:]  # [task, rival]
support = alpha > 0


def offset_for(eta):
    """The w̃ of Assumption 10."""
    wanted_margins = np.log(eta / B / alpha[support])
    return np.linalg.lstsq(features[support], wanted_margins)[0]


def residual(direction):
    return path - np.outer(log_t, direction) - offset_for(eta)


lengths = run[["log10_steps"]].assign(
    weights=norm(path, axis=1),
    residual=norm(residual(w_hat), axis=1),
)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
figure, panel = plots.panels(height=2.9)
draw_path(panel, lengths.weights, plots.COLORS[1], "weights w(t)")
draw_path(panel, lengths.residual, plots.COLORS[0], "residual u(t)")
panel.set_ylabel("length")
chapter.figure(
    figure,
    "residual",
    caption="The weights grow without limit, while the residual levels off. This is the same run, "
    "dashed where it follows the equation.",
    alt="Two lengths against the number of steps.",
    data=lengths,
)
chapter.say(
    f"After $10^{{10000}}$ steps the weights have a length of {lengths.weights.iloc[-1]:,.0f}. The "
    f"residual's length never exceeds {lengths.residual.max():.2g}."
)

# %% [markdown]
# Multiply each push by $t^{\min(\theta, 2)}$. Lemma 14 says that these *rescaled* pushes stay below
# some constant. It does not give the constant, so we use ten times the largest rescaled push from
# early in the run. No later one may exceed that. The control is a guess that grows 1% too slowly.

# %%
theta = np.min(features[~support] @ w_hat, initial=2)  # or 2, if that is less
log_gain = (theta - 1) * log_t  # the logarithm of t^(θ-1)

# Early is from step 100 until t^(θ-1) has grown tenfold. Late is from then until
# t^(θ-1) is so large that it would magnify rounding errors.
start = np.searchsorted(times, 100)
has_started = log_t >= log_t[start]
early = has_started & (log_gain <= log_gain[start] + np.log(10))
late = has_started & ~early & (log_gain <= np.log(1e4))


def rescaled_pushes(direction, when):
    """t^θ Δuᵀu at the chosen times. We compute t Δu, since t itself overflows."""
    pushes = []
    for i in np.flatnonzero(when):
        weights_move = -eta * gradient(path[i], log_factor=log_t[i])
        inverse_t = np.exp(-min(log_t[i], 100))
        guess_moves = direction * np.log1p(inverse_t) / inverse_t
        push = (weights_move - guess_moves) @ residual(direction)[i]
        pushes.append(push * np.exp(log_gain[i]))
    return np.array(pushes)


def late_over_early(direction):
    largest_early = np.abs(rescaled_pushes(direction, early)).max()
    return rescaled_pushes(direction, late) / largest_early


pushes = late_over_early(w_hat)
slower_pushes = late_over_early(0.99 * w_hat)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def stays_bounded(ratios):
    return at_most(ratios, 10, "the late push divided by the largest early push")


if late.any():
    chapter.say(
        f"No late rescaled push is more than {pushes.max():.2g} times the largest early one. So the "
        f"pushes fade at least as fast as the lemma says, which in this run is $t^{{-{theta:.3f}}}$."
    )
chapter.claim(
    "lemma-14",
    "Lemma 14",
    "The steps that push the weights off their predicted path fade fast enough to have a finite sum.",
    check=stays_bounded(pushes),
    evidence=f"We compared {late.sum()} late times with {early.sum()} early ones, in one run.",
    control=("a guess that grows 1% too slowly", stays_bounded(slower_pushes)),
)

# %% [markdown]
# ## Try it
#
# **Exercise 1.** Make the step size ten times smaller. Does the final direction change? Predict from
# Assumption 10 how $\tilde w$ moves.

# %% tags=["solution"] jupyter={"source_hidden": true}
moved = offset_for(eta / 10) - offset_for(eta)
disagreement = norm(moved + w_hat * np.log(10))
chapter.solution(
    r"The direction stays, because $\hat w$ does not involve $\eta$. The margin of $\tilde w$ on every "
    r"support vector must fall by $\log 10$. Since $\hat w$ has a margin of 1 on each of them, "
    r"$\tilde w$ moves by $-\hat w \log 10$. Solving for it again agrees with that, to within "
    rf"{disagreement:.0e}. The path becomes $\hat w \log(t/10) + \tilde w$, which is the old path with "
    "a clock that runs ten times slower."
)
