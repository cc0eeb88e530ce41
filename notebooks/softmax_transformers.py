# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Softmax transformers
#
# The theorems are about one layer of linear attention with most of its weights fixed by hand. A real
# transformer has a softmax, several heads, feed-forward layers and depth, and all of it is trained.
# **Does it too do better at high stable rank, and worse under label imbalance?** This chapter repeats
# the experiment of appendix J.1, and sets two simple classifiers beside it.

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0  # of the tasks drawn on this page
results: str = None  # a results folder to use in place of the shipped one
n_classes: list[int] = None  # by default 5 and 10
depth: list[int] = None  # by default 1, 3 and 5 layers
seeds: int = None  # training runs of each model; by default set by the profile
settings: dict = None  # any other settings of the experiment, such as {"steps": 2000}
own_counts: list[int] = None  # a pattern of your own; the query is from its last class

# %% tags=["hide-input"]
import numpy as np
import pandas as pd
from isotropy_icl.experiments.transformer_report import LINEAR, Runs, no_runs, plural

import isotropy_icl as icl
from isotropy_icl.chapter import Chapter, listed, plots
from isotropy_icl.experiments.training.protocol import frame_of, query_classes
from isotropy_icl.experiments.transformer.checkpoints import TrainedTransformer
from isotropy_icl.experiments.transformer.experiment import EXPERIMENT
from isotropy_icl.stats import Estimate, agrees, at_least, every, falls, rises

chapter = Chapter(globals())
runs = Runs.load(profile, device, results, settings, n_classes=n_classes, depth=depth, seeds=seeds)
setup = runs.transformer.settings
chapter.provenance(runs.account(profile))

# %% [markdown]
# ## The experiment
#
# Each example becomes one token: its input followed by its one-hot label. The query is a last token
# with a blank label. There is no positional encoding, so the order of the examples cannot matter, and
# the prediction is read from the query's token.

# %%
chapter.say(
    f"""
    **Training.** The model has {plural(setup.heads, "head")} a layer, width {setup.width},
    feed-forward width {setup.feedforward} and dropout {setup.dropout:g}. AdamW takes {setup.steps:,}
    steps at learning rate {setup.learning_rate:g}, on batches of {setup.batch_size} tasks in dimension
    {setup.dim}. Every training prompt is balanced, with {setup.examples_per_class} examples a class,
    and has the same spectrum.

    **Testing** changes both. The spectrum is spiked, with its energy $F$ fixed and its stable rank
    varied, and the label counts follow one of the patterns below. Each run meets
    {setup.test_tasks:,} tasks at each point. The paper leaves some details open, such as where the
    normalisation sits; [the manual](../manual/checkpoints.md) lists our choices.
    """
)

# %% tags=["hide-input"]
rows = []
for K in runs.class_counts:
    unit = runs.unit(K)
    for number, counts in enumerate(unit.patterns, 1):
        asked = [counts[k] for k in query_classes(unit, counts)]
        rows.append((K, number, " ".join(map(str, counts)), " ".join(map(str, asked))))
chapter.table(
    pd.DataFrame(
        rows, columns=["K", "pattern", "examples in each class", "in the classes that are queried"]
    ),
    "The label patterns. Queries come from the smaller classes, which is where imbalance should hurt.",
)

# %% [markdown]
# ## Training

# %% tags=["hide-input"]
figure, axes = plots.panels(len(runs.class_counts), height=2.9, sharey=True)
depth_colors = dict(zip([LINEAR, *runs.depths], [plots.GREY, *plots.COLORS * 9], strict=False))
curves = []
for K, panel in zip(runs.class_counts, np.atleast_1d(axes), strict=True):
    for layers, color in depth_colors.items():
        name = plural(layers, "layer") if layers else "linear"
        label = f"{name} ({plural(len(runs.records(K, layers)), 'seed')})"
        for record in runs.records(K, layers):
            curve = frame_of(record, "curve").assign(depth=layers).drop(columns="trace_ratio")
            # The loss is recorded to five decimals.
            panel.plot(
                curve.step, curve.loss.clip(lower=1e-5), color=color, linewidth=0.8, alpha=0.7
            )
            curves.append(curve)
        panel.plot([], [], color=color if runs.records(K, layers) else "none", label=label)
    panel.axhline(np.log(K), color=plots.GREY, linestyle=":", linewidth=1)
    panel.set(title=f"K = {K}", xlabel="step", ylabel="training loss", yscale="log")
    panel.legend(loc="upper right", ncols=2, handlelength=1.2, columnspacing=1, borderaxespad=0)
low, high = panel.get_ylim()
panel.set_ylim(low, high * (high / low) ** 0.25)  # room for the legends
chapter.figure(
    figure,
    "training",
    caption="One line for each run: the cross-entropy on its training batches, with dropout on, "
    f"averaged over {plural(-(-setup.steps // 100), 'step')}. The dotted line is guessing, $\\log K$.",
    alt="Training loss against step for each model, on a logarithmic scale.",
    data=runs.joined(curves),
)

# %% [markdown]
# ## Accuracy against stable rank
#
# > **Figure 1.** For 5 and 10 classes, and for 1, 3 and 5 layers, accuracy improves as the stable rank
# > increases, and degrades as the label pattern becomes more imbalanced.
#
# Why expect that? At low stable rank the centres crowd onto a line, so they overlap and are easy to
# confuse ([Theorem 5](theorem_5.ipynb)). And attention adds up a vote from every example, so a class
# with more examples gets more votes ([Theorem 6](theorem_6.ipynb)). Neither reason needs the attention
# to be linear. But a trained network could have learned a way around both.


# %% tags=["hide-input"]
def draw_accuracy(panel, K, layers, title, column="accuracy", energy=0):
    unit, values = runs.unit(K), runs.grid(K, layers, column, energy)
    ranks = sorted(unit.stable_ranks)
    panel.set(title=title, xlabel="stable rank", ylabel="accuracy", ylim=(0, 1.02))
    if not len(values):
        no_runs(panel)
        return []
    mean = values.mean(axis=0)
    alone = np.sqrt(mean * (1 - mean) / unit.test_tasks)
    sigma = values.std(axis=0, ddof=1) if len(values) > 1 else alone
    rows = []
    for index, color in enumerate(plots.ordered_colors(len(mean))):
        middle, reach = mean[index], sigma[index]
        panel.plot(
            ranks, middle, marker="os^Dv"[index % 5], markersize=3.5, color=color, label=index + 1
        )
        panel.fill_between(
            ranks, middle - reach, middle + reach, color=color, alpha=0.16, linewidth=0
        )
        row = {"panel": title, "pattern": index + 1, "stable_rank": ranks, "accuracy": middle}
        rows.append(pd.DataFrame(row | {"sigma": reach, "n_seeds": len(values)}))
    panel.axhline(1 / K, color=plots.GREY, linestyle=":", linewidth=1)
    return rows


def accuracy_figure(specs, name, caption, alt):
    """One panel for each tuple of draw_accuracy's arguments."""
    figure, axes = plots.panels(len(specs), height=2.5)
    axes = np.atleast_1d(axes)
    drawn = [draw_accuracy(panel, *spec) for panel, spec in zip(axes, specs, strict=True)]
    for panel, rows in zip(axes, drawn, strict=True):
        if rows:
            style = {"columnspacing": 0.7, "handlelength": 1.1, "handletextpad": 0.3}
            style |= {"frameon": True, "edgecolor": "none", "framealpha": 0.95}
            panel.legend(title="pattern", ncols=5, loc="lower right", borderaxespad=0, **style)
            break
    data = runs.joined([frame for rows in drawn for frame in rows])
    chapter.figure(figure, name, caption=caption, alt=alt, data=data)


energies = listed(f"{runs.unit(K).energies[0]:g} for $K = {K}$" for K in runs.class_counts)
accuracy_figure(
    [(K, layers, runs.title(K, layers)) for layers in runs.depths for K in runs.class_counts],
    "accuracy",
    caption=f"Our version of the paper's Figure 1, with test energy {energies}. Lines are means over "
    f"seeds, of {setup.test_tasks:,} tasks each. Bands are one standard deviation between seeds or, for "
    "a single seed, one standard error of its test tasks. The dotted line is guessing. Look for lines "
    "that climb to the right, and for the balanced pattern 1 on top.",
    alt="Accuracy against stable rank for each label pattern, one panel for each model.",
)

# %% [markdown]
# A trend *holds* if it ends clearly beyond its start and never clearly turns back. The verdicts are
# about the runs on record: they pool those runs' test tasks, so they allow for the luck of the test
# but not for seeds that were never trained. Each also counts the runs that show the trend by themselves.


# %% tags=["hide-input"]
def pooled(values, axes):
    """The share of all test tasks that were answered correctly, over the given axes."""
    n_tasks = setup.test_tasks * int(np.prod([values.shape[axis] for axis in axes]))
    return Estimate.frequency(values.mean(axis=axes) * n_tasks, n_tasks)


for layers in runs.depths:
    found = {K: runs.grid(K, layers) for K in runs.class_counts if runs.records(K, layers)}
    absent = [K for K in runs.class_counts if K not in found]
    gap = f" No run of this depth is on record for $K$ = {listed(absent)}." if absent else ""
    subject = f"With {plural(layers, 'layer')} and $K$ = {listed(found or absent)}"

    climbs = [
        f"For $K = {K}$, mean accuracy goes from {a[..., 0].mean():.3f} at the lowest stable rank to "
        f"{a[..., -1].mean():.3f} at the highest, and every pattern's curve ends above its start in "
        f"{(a[..., -1] > a[..., 0]).all(axis=1).sum()} of {plural(len(a), 'run')}."
        for K, a in found.items()
    ]
    chapter.claim(
        f"stable-rank-depth-{layers}",
        f"Figure 1, stable rank at depth {layers}",
        f"{subject}, the runs' mean accuracy rises with stable rank under every label pattern.",
        check=every([rises(pooled(a, (0,))) for a in found.values()]) if found else None,
        evidence=(" ".join(climbs) + gap).strip(),
    )

    by_pattern = {K: pooled(a, (0, 2)) for K, a in found.items()}
    drops = [
        f"For $K = {K}$, mean accuracy under the patterns in order is "
        f"{listed(f'{value:.3f}' for value in by_pattern[K].value)}, and the first is the best in "
        f"{(a.mean(axis=2).argmax(axis=1) == 0).sum()} of {plural(len(a), 'run')}."
        for K, a in found.items()
    ]
    chapter.claim(
        f"imbalance-depth-{layers}",
        f"Figure 1, imbalance at depth {layers}",
        f"{subject}, the runs' mean accuracy falls as the label pattern grows more imbalanced.",
        check=every([falls(mean) for mean in by_pattern.values()]) if found else None,
        evidence=(" ".join(drops) + gap).strip(),
        correction=(
            "Every imbalanced pattern does worse than the balanced one, but they do not always fall in "
            "the order of Table 1.",
            every([at_least(mean[:1] - mean[1:], 0) for mean in by_pattern.values()]),
        ),
    )

# %% [markdown]
# A mean can hide runs that behave quite differently from each other. Here is each run by itself.

# %% tags=["hide-input"]
figure, axes = plots.panels(len(runs.class_counts), height=2.8, sharey=True)
rows = []
for K, panel in zip(runs.class_counts, np.atleast_1d(axes), strict=True):
    numbers = np.arange(1, len(runs.unit(K).patterns) + 1)
    panel.set(title=f"K = {K}", xlabel="pattern", ylabel="mean accuracy", xticks=numbers)
    for layers in runs.depths:
        style = {"color": depth_colors[layers], "marker": "o", "markersize": 3}
        for record, values in zip(runs.records(K, layers), runs.grid(K, layers), strict=True):
            panel.plot(numbers, values.mean(axis=1), linewidth=0.9, alpha=0.7, **style)
            run = {"n_classes": K, "depth": layers, "seed": record.unit.seed, "pattern": numbers}
            run |= {"accuracy": values.mean(axis=1), "precision": record.provenance["precision"]}
            rows.append(pd.DataFrame(run))
        if n_seeds := len(runs.records(K, layers)):
            panel.plot(
                [], [], label=f"{plural(layers, 'layer')} ({plural(n_seeds, 'seed')})", **style
            )
    if panel.lines:
        panel.legend(loc="lower left")
    else:
        no_runs(panel)
precisions = sorted({record.provenance["precision"] for record in runs.transformer.records})
mixed = f", and some in precision ({' or '.join(precisions)}; the CSV says which)"
chapter.figure(
    figure,
    "each-run",
    caption="One line for each run: its accuracy under each pattern, averaged over the stable ranks. "
    f"Lines of one depth differ in their seed{mixed if len(precisions) > 1 else ' alone'}. "
    "Where they part, training has found different ways to solve balanced prompts; the "
    "[next chapter](what_attention_learns.ipynb) looks inside them.",
    alt="Mean accuracy against label pattern, with one line for each trained transformer.",
    data=runs.joined(rows),
)

# %% [markdown]
# ## Beside two simple classifiers
#
# Is a low accuracy the task's fault or the model's? Two references, on the very same test tasks, tell
# those apart. *Linear attention* is the model of the theorems, trained like the transformers. The
# *nearest class mean* is not trained at all: it averages each class's examples and picks the average
# closest to the query. Averages give a large class no extra votes, and distances do not favour a long
# centre.

# %% tags=["hide-input"]
accuracy_figure(
    [(K, LINEAR, runs.title(K, LINEAR)) for K in runs.class_counts]
    + [
        (
            K,
            LINEAR,
            runs.title(K, LINEAR).replace("linear", "nearest mean"),
            "nearest_mean_accuracy",
        )
        for K in runs.class_counts
    ],
    "references",
    caption="The two references, drawn like Figure 1. For the nearest class mean a seed changes only "
    "the test tasks. Where it is right and a model is wrong, the prompt did hold the answer.",
    alt="Accuracy against stable rank for linear attention and for the nearest class mean.",
)

rows, leads = [], {}
for K in runs.class_counts:
    nearest = runs.grid(K, LINEAR, "nearest_mean_accuracy")
    models = {plural(layers, "layer"): runs.grid(K, layers) for layers in runs.depths}
    references = {"linear attention": runs.grid(K, LINEAR), "nearest class mean": nearest}
    for name, values in (models | references).items():
        means = values.mean(axis=2).T
        cells = [
            f"{m.mean():.3f}" + (f" ± {m.std(ddof=1):.3f}" if len(m) > 1 else "")
            for m in means
            if len(m)
        ]
        rows.append({"K": K, "model": name, "seeds": len(values)})
        rows[-1] |= {f"pattern {n}": cells[n - 1] for n in (1, len(cells)) if cells}
        if name in models and len(values) and len(nearest):
            leads[f"$K = {K}$ with {name}"] = pooled(nearest, (0, 1, 2)) - pooled(values, (0, 1, 2))
chapter.table(
    pd.DataFrame(rows),
    "Accuracy averaged over the stable ranks, with its standard deviation between seeds.",
)
chapter.claim(
    "nearest-mean",
    "This book",
    "Over the whole test grid, the nearest class mean is more accurate than the trained transformers.",
    check=every([at_least(lead, 0) for lead in leads.values()]) if leads else None,
    evidence=f"Its lead in accuracy is {listed(f'{lead:.3f} for {name}' for name, lead in leads.items())}."
    if leads
    else "It needs both a transformer and a run of linear attention on record.",
)

# %% tags=["hide-input"]
for K in runs.class_counts:
    unit, layers = runs.unit(K), runs.depths[0]
    if len(unit.energies) > 1:
        chapter.say(
            f"""
            ## The test energy for {K} classes

            The training tasks for $K = {K}$ have energy {sum(s**2 for s in unit.spectrum):g}, and the
            figures above test at {unit.energies[0]:g}. A lower energy puts the centres closer together
            against the same noise. To see how much of the error that explains, every run is also tested
            at {listed(f"{energy:g}" for energy in unit.energies[1:])}.
            """
        )
        accuracy_figure(
            [
                (K, layers, f"{runs.title(K, layers)}, F = {energy:g}", "accuracy", index)
                for index, energy in enumerate(unit.energies)
            ],
            f"energy-{K}",
            caption="The same runs at each test energy, drawn like Figure 1. The difference between the "
            "panels is what the change of energy costs.",
            alt="Accuracy against stable rank for each pattern, one panel for each test energy.",
        )

# %% [markdown]
# ## A pattern of your own
#
# The weights of seed 0 are kept, so a trained model can be tried on any prompt in a second or two:
# `icl.load_transformer(n_classes, depth)` returns one. Unless `own_counts` says otherwise, we try a
# pattern that is not in Table 1: one large class, and a single example of each of the others.

# %% tags=["hide-input"]
K = len(own_counts) if own_counts else runs.class_counts[-1]
if K not in runs.class_counts:
    raise icl.InputError(
        f"own_counts has {K} classes, but the models have {listed(runs.class_counts)}."
    )
unit = runs.unit(K)
kept = [record for record in runs.transformer.records if record.checkpoint and not record.unit.seed]
loaded = {
    (record.unit.n_classes, record.unit.depth): TrainedTransformer(EXPERIMENT.trained_model(record))
    for record in kept
}
models = {plural(layers, "layer"): model for (k, layers), model in loaded.items() if k == K}
rank, n_tasks = float(np.median(unit.stable_ranks)), 1000

# %%
counts = own_counts or [2 * K + 1] + [1] * (K - 1)
spectrum = icl.spiked_spectrum(K, rank, unit.energies[0])
tasks = icl.sample_tasks(
    spectrum,
    counts,
    unit.dim,
    n_tasks,
    query_class=K - 1,
    seed=seed,
    shuffle_classes=True,
)

logits = {name: model(tasks) for name, model in models.items()}
logits["linear attention, W = I"] = icl.linear_attention(tasks)

# %% tags=["hide-input"]
correct = {name: int((z.argmax(dim=1) == tasks.query_label).sum()) for name, z in logits.items()}
chapter.table(
    pd.DataFrame(
        [(name, f"{Estimate.frequency(hits, n_tasks):.3f}") for name, hits in correct.items()],
        columns=["model", "accuracy"],
    ),
    f"Counts {counts}, stable rank {rank:g}, and a query from the last class: {n_tasks:,} tasks, with "
    "95% intervals. Each transformer is the one run of seed 0."
    + ("" if models else f" No transformer for $K = {K}$ has its weights on record."),
)

surprises = []
for record in kept:
    run, point = record.unit, frame_of(record, "grid").iloc[-1]
    pattern = run.patterns[-1]
    fresh = icl.sample_tasks(
        icl.spiked_spectrum(run.n_classes, point.stable_rank, point.energy),
        pattern,
        run.dim,
        n_tasks,
        query_classes(run, pattern),
        seed,
        shuffle_classes=run.shuffle_classes,
    )
    hits = int((loaded[run.n_classes, run.depth](fresh).argmax(dim=1) == fresh.query_label).sum())
    then = Estimate.frequency(point.accuracy * run.test_tasks, run.test_tasks)
    surprises.append(Estimate.frequency(hits, n_tasks) - then)
chapter.claim(
    "checkpoints",
    "This book",
    "On new tasks, the kept models score within 0.15 of their records.",
    check=every([agrees(change, 0, within=0.15) for change in surprises]) if kept else None,
    evidence=f"{plural(len(kept), 'checkpoint')}, tested while this page was built on {n_tasks:,} new tasks "
    f"at the last point of the grid, moved by at most {max(abs(c.value) for c in surprises):.3f}."
    if kept
    else "No checkpoint is on record for these settings.",
)

# %% [markdown]
# ## Try it
#
# 1. Set `own_counts` to `[1, 1, 1, 1, 1, 1, 1, 1, 1, 21]`, so that the query comes from the large class.
#    Who gains from imbalance?
# 2. Set `own_counts` to `[3, 3, 3, 3, 3]`, then `[10, 10, 10, 10, 10]`, then `[50, 50, 50, 50, 50]`. Do
#    more examples keep helping?
# 3. Train a variant, which takes a few minutes on a CPU: set `profile` to `"paper"`, `n_classes` to 5,
#    `depth` to 1, `seeds` to 2 and `settings` to `{"norm": "pre"}`. Do the verdicts survive?
