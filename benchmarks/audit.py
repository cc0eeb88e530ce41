"""CPU time of `audit` on 4 classes and 200 queries, beside one plain forward pass a prompt."""

import sys
import time

import numpy as np
import pandas as pd
import torch
import transformers
from timing import print_table

import isotropy_icl as icl
from isotropy_icl.experiments.real_prompts import TICKETS

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNTS = {"billing": 12, "delivery": 4, "login": 2, "returns": 1}
N_PLAIN = 6  # prompts of each kind on which the plain pass is timed


class Timed(icl.LabelScorer):
    def score(self, context, queries, labels):
        start = time.process_time()
        scores = super().score(context, queries, labels)
        calls.append((context, queries, time.process_time() - start))
        return scores


@torch.inference_mode()
def plain_seconds(prompts):
    """For all the prompts, from a sample. Only the last position's logits are computed."""
    start = time.process_time()
    for index in np.linspace(0, len(prompts) - 1, N_PLAIN, dtype=int):
        model(**tokenizer(prompts[index], return_tensors="pt"), logits_to_keep=1, use_cache=False)
    return (time.process_time() - start) * len(prompts) / N_PLAIN


tickets = pd.read_csv(TICKETS)
table = pd.concat(tickets.assign(text=f"Order {n}: " + tickets["text"]) for n in range(9))
examples = pd.concat(table[table["label"] == name].head(n) for name, n in COUNTS.items())
scorer, tokenizer = Timed(MODEL), transformers.AutoTokenizer.from_pretrained(MODEL)
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
plain_seconds(["A first pass is slower."])

rows = []
for name, given in {"examples": examples, "counts": COUNTS}.items():
    calls, start = [], time.process_time()
    icl.audit(table, scorer, **{name: given})
    whole = time.process_time() - start
    full, balanced = (
        [call for call in calls if call[0].count("\n") == n_lines]
        for n_lines in (sum(COUNTS.values()), len(COUNTS))
    )
    slow, slow_balanced = (
        plain_seconds([context + query for context, queries, _ in part for query in queries])
        for part in (full, balanced)
    )
    for what, ours, plain in [
        ("the pass that the offsets share", sum(call[2] for call in full), slow),
        ("all, with the balanced prompt", whole, slow + slow_balanced),
    ]:
        rows += [[f"`--{name}`: {what}", f"{ours:.0f} s", f"{plain:.0f} s", f"{plain / ours:.1f}×"]]
print_table([MODEL, "`audit`", "one plain pass a prompt", "speed-up"], rows)
