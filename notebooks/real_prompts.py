# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Real prompts
#
# Suppose that you sort customers' messages with a language model. Your
# [prompt](../glossary.md#term-prompt) has twelve examples of one kind of message, and a single
# example of another kind. The paper's [Theorem 6](theorem_6.ipynb#where-the-wrong-answers-go) warns
# that linear attention, a simplified transformer, would neglect the rare kind. **Does a language model
# do so on real sentences? What cures it? And can we predict which class will suffer?**
#
# All three models that we recorded do worse on rare classes. Correcting their scores helps the smallest
# model most, but can do harm if the queries are as uneven as the prompt. The geometry of the sentences'
# vectors partly predicts which class suffers.
#
# This study is the book's own. To test your own prompt, run
# [`isotropy-icl audit`](../manual/audit.md).

# %% tags=["parameters"]
profile: str = "recorded"  # recorded, smoke or paper
device: str = "auto"  # auto, cpu or cuda
seed: int = 0  # of the batches, and of the last control's shuffle
results: str = None  # a results folder to use alone
settings: dict = None  # of the experiment real_prompts, which then runs

# %% tags=["hide-input"] jupyter={"source_hidden": true}
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import isotropy_icl as icl
from isotropy_icl.auditing import batch_offsets, contextual_offsets, log_count_offsets
from isotropy_icl.chapter import Chapter, listed, literal, plots, plural
from isotropy_icl.experiments import load_study
from isotropy_icl.experiments.llm import short_names
from isotropy_icl.experiments.real_prompts import ENCODER, NEAREST_MEAN
from isotropy_icl.stats import Estimate, falls, shows_effect

chapter = Chapter(globals())
plt.rcParams["text.parse_math"] = False  # a model's name is its owner's text
warnings.filterwarnings("ignore", "IProgress not found")  # transformers, in a kernel

# %% [markdown]
# ## What is the model asked?
#
# Banking77 (PolyAI; [Casanueva and colleagues](../related-work.md#casanueva2020efficient)) sorts
# questions to a bank into 77 classes, called *intents*. We draw 20 random sets of four intents. A
# prompt holds 12, 4, 2 and 1 examples of the four, shuffled, and ends with a new sentence, the
# [query](../glossary.md#term-query). With made-up sentences, and shortened, it looks like this:
#
# ```text
# Nine days, and still no card in the post. -> card arrival
# Three wrong guesses have locked my PIN. -> pin blocked
# Which day should the new card reach me? -> card arrival
# ...
# The money that I added never showed up. ->
# ```
#
# The model answers with the label that it finds likeliest. The intent with 12 examples is the
# *majority*. Each set gives four prompts, and each intent is the majority in one of them. So a liking
# for one label's name cannot look like a liking for the majority. All four prompts get the same
# queries, equally many from each intent.
#
# The language models are three sizes of SmolLM2. We also run the paper's
# [linear attention](../glossary.md#term-linear-attention) on the same examples and queries. It needs
# each sentence as a vector, or *embedding*. We take those from the small encoder `all-MiniLM-L6-v2`,
# and subtract their mean.

# %%
source = "smoke" if profile == "smoke" else "recorded"  # `paper` has nothing more
run = load_study("real_prompts", source, settings or {}, 0, device, results)
design = run.settings
n_classes = len(design.counts)

LINEAR = "linear attention"
names = short_names(design.models) | {ENCODER: LINEAR, NEAREST_MEAN: "nearest mean"}

unfinished = {names[unit.classifier] for unit in run.missing if not unit.fresh}
models = [names[name] for name in design.models if names[name] not in unfinished]
if not models or not unfinished.isdisjoint([LINEAR, "nearest mean"]):
    raise icl.InputError(f"Too little is on record. {run.describe()}")

rows = run.table.assign(model=run.table["model"].map(names))  # one for each answer
rows["right"] = rows["answer"] == rows["label"]
rows = rows[rows["prompt"] < n_classes]  # the rotations

# Further, fresh sets are kept for the last section.
first_sets = rows[rows["subset"] < design.n_subsets]
fresh_sets = rows[rows["subset"] >= design.n_subsets]

# %% tags=["hide-input"] jupyter={"source_hidden": true}
n_asked = {names[record.unit.classifier]: record.unit.n_queries for record in run.records}
sizes = [f"{literal(name)} ({n_asked[name]} queries per intent)" for name in models]
origin = "Your settings" if settings else "A toy table" if source == "smoke" else "Recorded"
chapter.provenance(
    f"{origin}, on {plural(design.n_subsets, 'set')} of classes, in float32: {listed(sizes)}."
    + (f" **Not finished:** {listed(map(literal, sorted(unfinished)))}." if unfinished else "")
)
sample = f"Each model read {plural(design.n_subsets, 'set')} of {n_classes} prompts."


def for_each_model(table, column, spec, **where):
    """Each model's value with its 95% interval, as part of a sentence."""
    parts = []
    for name in table["model"].unique():
        found = Estimate.read(table, column, model=name, **where)
        parts.append(f"{found:{spec}} for {literal(name)}")
    return listed(parts)


# %% [markdown]
# ## Do rare intents suffer?
#
# An intent's [recall](../glossary.md#term-recall) is the share of its queries that get the right
# answer. We measure it at each number of examples. Answers within one set are related, so our
# intervals treat each set as one sample.


# %%
def recall(model, count):
    own = first_sets[(first_sets["model"] == model) & (first_sets["count"] == count)]
    right = own.groupby("subset")["right"]
    return Estimate.share(right.sum(), right.size())


counts = sorted(set(design.counts))
recalls = chapter.sweep(recall, model=[*models, LINEAR], count=counts)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
recall_of = recalls.set_index(["model", "count"])["recall"]
drops = [
    f"from {recall_of[name, counts[-1]]:.2f} to {recall_of[name, counts[0]]:.2f} for {literal(name)}"
    for name in models
]
chapter.say(
    f"When an intent has {plural(counts[0], 'example')} in place of {counts[-1]}, its recall goes "
    f"{listed(drops)}."
)
figure, axes = plots.panels(height=3.4)
plots.curves(axes, recalls, "count", "recall", by="model")
plots.log_x(axes, counts)
axes.set(xlabel="the intent's examples in the prompt", ylabel="recall", ylim=(0, 1.02))
axes.legend(loc="lower right")
chapter.figure(
    figure,
    "real-recall",
    caption="The same intents and queries at each count, with 95% bands. A curve that falls "
    "towards the left shows worse recall for rare intents.",
    alt="Recall against an intent's number of examples, for each model and for linear attention.",
    data=recalls,
)

# %% [markdown]
# ## Does the majority collect their mistakes?
#
# One example teaches less than twelve, so a lower recall alone is no proof of
# [bias](../glossary.md#term-majority-bias). Bias means that the mistakes go to the majority. We
# measure that in two ways.
#
# - **Among all answers,** a fair model names the majority a quarter of the time, since a quarter of
#   the queries belong to it. We fixed this measure before the run. But an accurate model can hardly
#   exceed its fair share, however biased its few mistakes are.
# - **Among the mistakes** on the other three intents, a fair model names the majority a third of the
#   time. We added this measure later, because it does not depend on the accuracy.
#
# As a [control](../glossary.md#term-control), we repeat both measures for the intent with the second
# fewest examples, which should not be favoured.


# %%
def favour(model, place):
    """How often a model names the intent at this place; place 0 is the majority."""
    own = first_sets[first_sets["model"] == model]
    intents = own.drop_duplicates(["subset", "prompt", "label"])
    by_count = intents.sort_values("count", ascending=False, kind="stable")
    chosen = by_count.groupby(["subset", "prompt"]).nth(place)
    own = own.merge(chosen, on=["subset", "prompt"], suffixes=("", "_chosen"))

    is_named = own["answer"] == own["label_chosen"]
    is_mistake = ~own["right"] & (own["label"] != own["label_chosen"])
    flags = {"named": is_named, "mistakes": is_mistake, "taken": is_named & is_mistake}
    by_set = pd.DataFrame(flags).groupby(own["subset"])
    totals = by_set.sum()
    return {
        "answers": Estimate.mean(by_set["named"].mean()),
        "mistakes": Estimate.share(totals["taken"], totals["mistakes"]),
    }


majority = chapter.sweep(favour, model=models, place=[0])
wrong_intent = chapter.sweep(favour, model=models, place=[max(n_classes - 2, 1)])

FAIR = {"answers": 1 / n_classes, "mistakes": 1 / (n_classes - 1)}
WORTH_FINDING = 0.05  # a test fails if it rules out an excess or a gain of this size

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.say(
    f"Of all answers, the majority gets {for_each_model(majority, 'answers', '.0%')}, where "
    f"{FAIR['answers']:.0%} would be fair. Of the mistakes it gets "
    f"{for_each_model(majority, 'mistakes', '.0%')}, where {FAIR['mistakes']:.0%} would be fair. "
    "The brackets are 95% intervals. The verdicts below use wider, 99.9% intervals. So a verdict "
    "can be inconclusive even where the 95% interval leaves out the fair share."
)


def judge_favour(name, measure, statement):
    def excess(table):
        checks = {}
        for model in models:
            beyond = Estimate.read(table, measure, model=model) - FAIR[measure]
            checks[model] = shows_effect(beyond, WORTH_FINDING, "the excess over a fair share")
        return checks

    control = ("the wrong intent taken for the majority", excess(wrong_intent))
    chapter.claim(
        name, "This book", statement, check=excess(majority), evidence=sample, control=control
    )


judge_favour(
    "real-prompts-favour-majority",
    "answers",
    "On real sentences, a language model names the prompt's majority label more often than it should.",
)
judge_favour(
    "mistakes-go-to-majority",
    "mistakes",
    "On real sentences, the majority label collects more than its share of the other classes' mistakes.",
)

# %% [markdown]
# ### Does the bias shrink as the model grows?
#
# The recorded runs do not settle this. The majority's share of the answers falls, but better accuracy
# alone would do that. Its share of the mistakes must fall too, and that share is too uncertain to tell.

# %% tags=["hide-input"] jupyter={"source_hidden": true}
series = [name for name in ("SmolLM2-135M", "SmolLM2-360M", "SmolLM2-1.7B") if name in models]
shrinking = {}
for measure in FAIR:
    by_size = [Estimate.read(majority, measure, model=name) for name in series]
    shrinking[f"among the {measure}"] = falls(by_size, "the majority's share")
chapter.claim(
    "bias-shrinks-with-size",
    "This book",
    "On real sentences, a larger SmolLM2 has less majority bias.",
    check=shrinking if len(series) > 1 else None,
    evidence=f"We compared {plural(len(series), 'size')}, from the smallest to the largest.",
)

# %% [markdown]
# ## Which cure works?
#
# Three cures leave the prompt alone. They are kinds of
# [calibration](../glossary.md#term-calibration): each adds a number, the *offset*, to each label's
# score. A score is the logarithm of the label's probability.
#
# - **Log count** subtracts the logarithm of the label's number of examples.
# - **Contextual** calibration ([Zhao and colleagues](../related-work.md#zhao2021calibrate)) subtracts
#   what the label scores on queries that say nothing, such as "N/A".
# - **Batch** calibration ([Zhou and colleagues](../related-work.md#zhou2023batch)) subtracts the
#   label's mean score over a batch of queries. It does not need their right answers.
#
# Two more cures change the prompt. **Drop examples** keeps one example of every intent. **Add
# examples** gives every intent five, which needs new examples but hardly lengthens the prompt.
#
# Batch calibration assumes that a label which scores high on average is being favoured. But that label
# may simply be right more often. So we try every cure on two mixes of queries. In the *equal* mix, all
# intents are equally common. In the *skewed* mix, we weight the queries 12:4:2:1, like the prompt.
# We draw each batch at random from the mix, and average over many batches.
#
# In the recorded runs, no cure helps everywhere. With equal queries, calibration and adding examples
# help the smaller models most. With skewed queries, batch calibration and dropping examples do harm.

# %%
batch_seed = chapter.seed("batches")


def batch_calibrated(scores, fitted_to, weights, rng, n_batches=20):
    """[batch, query, label]: the scores, with each random batch's offsets."""
    times_drawn = rng.multinomial(len(weights), weights / weights.sum(), n_batches)
    offsets = [batch_offsets(fitted_to, times) for times in times_drawn]
    return scores + np.array(offsets)[:, None]


def cured_scores(record, turn, weights):
    """Each cure's scores, as [query, label], behind one of a set's rotations."""
    rng = np.random.default_rng([batch_seed, record.unit.subset, turn])
    scores = np.array(record.data["scores"])  # [prompt, text, label]
    asked = scores[:, : len(weights)]
    content_free = scores[turn, len(weights) :]
    plain = asked[turn]
    other_prompt = asked[(turn + 1) % n_classes]  # for a control
    return {
        "none": plain,
        "log count": plain + log_count_offsets(record.data["counts"][turn]),
        "contextual": plain + contextual_offsets(content_free),
        "batch": batch_calibrated(plain, plain, weights, rng),
        "drop examples": asked[-2],
        "add examples": asked[-1],
        "wrong offsets": batch_calibrated(plain, other_prompt, weights, rng),
    }


# %%
def accuracies(record, scores_of):
    """A row for each rotation, mix of queries and cure."""
    truth = np.arange(len(record.data["queries"])) % n_classes  # the intents take turns
    for turn in range(n_classes):
        dealt = np.array(record.data["counts"][turn])
        mixes = {"equal": np.ones(len(truth)), "skewed": dealt[truth]}
        for mix, weights in mixes.items():
            for cure, scores in scores_of(record, turn, weights).items():
                is_right = scores.argmax(axis=-1) == truth
                share = np.average(is_right, axis=-1, weights=weights).mean()
                yield mix, cure, record.unit.subset, share


def accuracy_by_set(classifier, scores_of):
    found = []
    for record in run.records:
        if names[record.unit.classifier] == classifier and not record.unit.fresh:
            found += accuracies(record, scores_of)
    table = pd.DataFrame(found, columns=["mix", "cure", "subset", "accuracy"])
    return table.pivot_table("accuracy", ["mix", "subset"], "cure", "mean")


# %%
MIXES = ["equal", "skewed"]
CURES = ["log count", "contextual", "batch", "drop examples", "add examples"]
accuracy = {name: accuracy_by_set(name, cured_scores) for name in models}


def gain(model, mix, cure):
    own = accuracy[model].loc[mix]
    return Estimate.mean(own[cure] - own["none"])


gains = chapter.sweep(gain, model=models, mix=MIXES, cure=CURES)
wrong_gains = chapter.sweep(gain, model=models, mix=MIXES, cure=["wrong offsets"])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
chapter.say(
    "With equal queries, batch calibration changes the accuracy by "
    f"{for_each_model(gains, 'gain', '+.3f', mix='equal', cure='batch')}. With skewed queries, it "
    f"changes the accuracy by {for_each_model(gains, 'gain', '+.3f', mix='skewed', cure='batch')}."
)
figure, panels = plots.panels(2, height=3.6, sharex=True, sharey=True)
for axes, mix in zip(panels, MIXES, strict=True):
    for index, name in enumerate(models):
        found = Estimate.read(gains, "gain", model=name, mix=mix)
        shift = (index + 1) / (len(models) + 1) - 0.5
        places = np.arange(len(CURES)) + 0.8 * shift
        (dots,) = axes.plot(places, found.value, "o", label=name)
        axes.vlines(places, *found.interval(), color=dots.get_color())
    axes.axhline(0, color=plots.GREY, linestyle=":", gid="guide")
    axes.set_xticks(range(len(CURES)), CURES, rotation=25, ha="right")
    axes.set(title=f"{mix} queries", ylabel="gain in accuracy")
panels[1].legend(loc="upper right", frameon=True)
chapter.figure(
    figure,
    "real-cures",
    caption="What each cure adds to the accuracy, with 95% intervals. Below the dotted line, it "
    "does harm.",
    alt="Each cure's gain in accuracy for each model, with equal and with skewed queries.",
    data=gains,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def is_gain(table, **where):
    found = Estimate.read(table, "gain", **where)
    return shows_effect(found, WORTH_FINDING, "the gain in accuracy")


WRONG = "offsets that were fitted to another prompt"
most_biased = majority.set_index("model")["answers"].idxmax()
chapter.claim(
    "offsets-help-a-biased-model",
    "This book",
    "In the most biased model, each kind of calibration raises the accuracy when queries come equally from all classes.",
    check={cure: is_gain(gains, model=most_biased, mix="equal", cure=cure) for cure in CURES[:3]},
    evidence=f"That model is {literal(most_biased)}. {sample}",
    control=(WRONG, is_gain(wrong_gains, model=most_biased, mix="equal")),
)
for card, mix, wording in [
    ("batch-calibration-balanced", "equal", "equally from all classes"),
    ("batch-calibration-skewed", "skewed", "in the prompt's mix"),
]:
    chapter.claim(
        card,
        "This book",
        f"Batch calibration raises every model's accuracy when queries come {wording}.",
        check={name: is_gain(gains, model=name, mix=mix, cure="batch") for name in models},
        evidence=sample,
        control=(WRONG, {name: is_gain(wrong_gains, model=name, mix=mix) for name in models}),
    )

# %% [markdown]
# ## Does the theory's own cure do better?
#
# Linear attention is biased because it *adds up* each class's examples, so that twelve examples
# outvote one. [Theorem C](theorem_6.ipynb#average-dont-sum) says that *averaging* them removes the bias
# between any two classes. That cure needs no language model at all. Embed the prompt's examples, and take
# each intent's mean. The rule *class mean* picks the mean that has the largest dot product with the
# query. The rule [nearest mean](../glossary.md#term-nearest-mean) picks the closest mean.


# %%
def embedding_scores(record, turn, weights):
    """For linear attention, a score is the query's dot product with a class's sum."""
    scores = np.array(record.data["scores"][turn])
    if record.unit.rule == "nearest_mean":
        return {"nearest mean": scores}

    dealt = np.array(record.data["counts"][turn])
    return {
        "class sum": scores,
        "class mean": scores / dealt,
        "wrong counts": scores / np.roll(dealt, 1),  # a control
    }


embedded = accuracy_by_set(LINEAR, embedding_scores)
embedded = embedded.join(accuracy_by_set("nearest mean", embedding_scores))

contenders = {}
for name in models:
    contenders[name] = accuracy[name]["none"]
    contenders[f"{name}, batch calibration"] = accuracy[name]["batch"]
for rule in ["class sum", "class mean", "nearest mean"]:
    contenders[f"embeddings, {rule}"] = embedded[rule]


def standing(classifier, mix):
    by_set = contenders[classifier].loc[mix]
    n_answers = n_classes**2 * design.n_queries  # in a set
    return Estimate.share(n_answers * by_set, n_answers)


standings = chapter.sweep(standing, classifier=contenders, mix=MIXES)

# %% tags=["hide-input"] jupyter={"source_hidden": true}
on_equal = standings[standings["mix"] == "equal"].set_index("classifier")["standing"]
calibrated = [f"{on_equal[f'{m}, batch calibration']:.2f} for {literal(m)}" for m in models]
chapter.say(
    f"With equal queries, linear attention (the *class sum*) has an accuracy of "
    f"{on_equal['embeddings, class sum']:.2f}. The class mean has "
    f"{on_equal['embeddings, class mean']:.2f}, and the nearest mean has "
    f"{on_equal['embeddings, nearest mean']:.2f}. With batch calibration, the language models "
    f"reach {listed(calibrated)}."
)
figure, panels = plots.panels(2, height=0.9 + 0.3 * len(contenders), sharex=True, sharey=True)
standings_drawn = standings.assign(row=-pd.factorize(standings["classifier"])[0])
for axes, mix in zip(panels, MIXES, strict=True):
    part = standings_drawn[standings_drawn["mix"] == mix]
    colors = [plots.COLORS[int(name.startswith("embeddings,"))] for name in part["classifier"]]
    axes.hlines(part["row"], part["standing_low"], part["standing_high"], colors=colors)
    axes.scatter(part["standing"], part["row"], c=colors, s=24)
    axes.set_yticks(part["row"], [name.replace(" calibration", "") for name in part["classifier"]])
    axes.set(title=f"{mix} queries", xlabel="accuracy")
chapter.figure(
    figure,
    "real-embeddings-cure",
    caption="Language models, plain and with batch calibration, beside three rules on sentence "
    "embeddings. All get the same examples. The lines are 95% intervals.",
    alt="The accuracy of each language model and of three rules on embeddings.",
    data=standings_drawn,
)


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def beats_the_sum(rule):
    lead = embedded.loc["equal", rule] - embedded.loc["equal", "class sum"]
    return shows_effect(Estimate.mean(lead), WORTH_FINDING, "the gain over the sum")


chapter.claim(
    "averaging-on-real-sentences",
    "This book",
    "On real sentences' embeddings, averaging each class's examples beats adding them up.",
    check={rule: beats_the_sum(rule) for rule in ["class mean", "nearest mean"]},
    evidence=f"We used equal queries, with the prompts of {plural(design.n_subsets, 'set')}.",
    control=("each sum divided by another class's count", beats_the_sum("wrong counts")),
)

# %% [markdown]
# ## Does geometry say which class will pay?
#
# Counts alone predict the same recall for all intents with the same number of examples. The directions of
# the embeddings say more. Linear attention fails on a rare intent whose embeddings point the same way
# as a larger intent's. Does a language model fail on the same intents?
#
# For each intent of each prompt we have two recalls, linear attention's and the model's. From both we
# subtract the mean recall at that count, and then we correlate what is left. If geometry adds nothing
# to the counts, the correlation is 0.
#
# The twenty sets above are too few for this test. So we drew a larger number of *fresh* sets for the two
# smaller models, and test on those alone. They are enough to detect a true correlation of 0.25 at least
# nine times in ten. Even a correlation above 0 fails, if its interval includes 0 and rules out 0.25.


# %%
def both_recalls(model):
    """The model's recall and linear attention's, on the very same queries."""
    own = fresh_sets[fresh_sets["model"] == model]
    theory = fresh_sets[fresh_sets["model"] == LINEAR]
    both = own.merge(theory, on=["subset", "prompt", "row", "label", "count"])
    intents = both.groupby(["subset", "prompt", "label", "count"], sort=False)
    return intents.agg(
        recall=("right_x", "mean"), linear=("right_y", "mean"), n=("row", "size")
    ).reset_index()


def correlation(pairs, beyond):
    """Of the two recalls, once their means over the columns `beyond` are gone."""
    columns = ["linear", "recall"]
    left = pairs[columns] - pairs.groupby(beyond)[columns].transform("mean")
    scaled = left / left.std(ddof=0).clip(lower=1e-9)
    products = scaled["linear"] * scaled["recall"]
    r = products.mean()

    # To first order, a correlation is the mean of these terms.
    terms = r + products - r * (scaled**2).mean(axis=1)
    return Estimate.mean(terms.groupby(pairs["subset"]).mean())


def geometry(model, seed):
    pairs = both_recalls(model)

    # The control gives each set the embeddings' recalls of another set.
    by_set = pairs["linear"].to_numpy().reshape(design.n_fresh_subsets, -1)
    shift = np.random.default_rng(seed).integers(1, max(len(by_set), 2))
    strangers = pairs.assign(linear=np.roll(by_set, shift, axis=0).ravel())
    return {"r": correlation(pairs, "count"), "other": correlation(strangers, "count")}


n_fresh = fresh_sets.groupby("model")["subset"].nunique()
complete = n_fresh.index[n_fresh == design.n_fresh_subsets]
fresh_models = [name for name in models if name in complete and LINEAR in complete]
links = chapter.sweep(geometry, model=fresh_models)

# %% [markdown]
# To see what such a correlation means, take the intents that have the fewest examples, and group them
# by how well linear attention does on them.


# %%
def rare_recall(model, linear_recall):
    pairs = both_recalls(model)
    rare = pairs[pairs["count"] == counts[0]]
    nearest_half = (2 * rare["linear"]).round() / 2
    n_queries = rare["n"].where(nearest_half == linear_recall, 0)
    n_right = n_queries * rare["recall"]
    sets = rare["subset"]
    return Estimate.share(n_right.groupby(sets).sum(), n_queries.groupby(sets).sum())


grouped = chapter.sweep(rare_recall, model=fresh_models, linear_recall=[0, 0.5, 1])

# %% tags=["hide-input"] jupyter={"source_hidden": true}
if fresh_models:
    chapter.say(f"The two recalls have a correlation of {for_each_model(links, 'r', '.2f')}.")
    figure, axes = plots.panels(height=3.4)
    plots.curves(axes, grouped, "linear_recall", "rare_recall", by="model")
    axes.set(xlabel="linear attention's recall, to the nearest half", xticks=[0, 0.5, 1])
    axes.set(ylabel="the model's recall", ylim=(0, 1.02))
    axes.legend(loc="lower right")
    chapter.figure(
        figure,
        "real-geometry",
        caption="The rarest intents of the fresh sets, with 95% bands. Counts alone predict flat "
        "lines. A rising line means that the model and linear attention fail on the same intents.",
        alt="Each model's recall of the rarest intent, against that of linear attention.",
        data=grouped,
    )


# %% tags=["hide-input"] jupyter={"source_hidden": true}
def is_linked(column):
    found = {name: Estimate.read(links, column, model=name) for name in fresh_models}
    return {name: shows_effect(r, 0.25, "the correlation") for name, r in found.items()}


evidence = "No model has all its fresh sets. The setting `fresh_models` says which get them."
if fresh_models:
    evidence = f"Each model read {plural(design.n_fresh_subsets, 'fresh set')}."
chapter.claim(
    "geometry-says-who-pays",
    "This book",
    "Linear attention on sentence embeddings predicts which classes a language model will fail on, beyond what their counts predict.",
    check=is_linked("r") or None,
    evidence=evidence,
    control=("the embeddings of another set", is_linked("other")),
)

# %% [markdown]
# So in the recorded runs, geometry predicts a modest part of the failures. That does not show that the
# model computes linear attention. Both may just find the same sentences ambiguous.
#
# ## What should you do with your own prompt?
#
# The recorded runs use one data set, one way of writing the examples, and one family of small models.
# Within those limits, they suggest four things.
#
# 1. **Try the class mean of sentence embeddings first.** From the same examples, a small encoder did
#    about as well as the largest language model, and far better than the smallest.
# 2. **[Measure each class's recall](../manual/audit.md),** since an average hides the rare classes.
# 3. **If all classes matter equally, calibrate, or add examples of the rare ones.** The more biased
#    the model, the more that helped. Dropping examples helped only the smallest model.
# 4. **If your queries are as skewed as your prompt, the model's leaning is partly right.** Batch
#    calibration and dropping examples can then cost accuracy. With a milder skew, calibration may still
#    help, so audit your own mix.
#
# ## Exercises
#
# **Exercise 1.** Some sets are harder than others, for every classifier. Within one set, does geometry
# still predict which intent suffers?

# %% tags=["solution"] jupyter={"source_hidden": true}
within_sets = [
    f"{correlation(both_recalls(name), ['subset', 'count']):.2f} for {literal(name)}"
    for name in fresh_models
]
chapter.solution(
    "Subtract the mean recall at each count within each set. The correlation is then "
    f"{listed(within_sets or ['unknown, as there are no fresh sets'])}."
)

# %% [markdown]
# **Exercise 2.** Calibration also removes a model's taste for certain names. Does contextual
# calibration help the prompt with added examples, which has no majority?


# %% tags=["solution"] jupyter={"source_hidden": true}
def even_scores(record, turn, weights):
    plain, content_free = np.split(np.array(record.data["scores"][-1]), [len(weights)])
    return {"none": plain, "contextual": plain + contextual_offsets(content_free)}


def even_gain(name):
    own = accuracy_by_set(name, even_scores).loc["equal"]
    return f"{Estimate.mean(own['contextual'] - own['none']):+.2f} for {literal(name)}"


chapter.solution(
    f"The accuracy on equal queries changes by {listed(map(even_gain, models))}. A gain here owes "
    "nothing to the counts."
)
