"""What a record keeps about a trained transformer, since most runs keep no weights."""

from typing import Any

import pandas as pd
import torch
from torch.nn import functional as F

from isotropy_icl.experiments.training.protocol import (
    Row,
    accuracy_of,
    logits_of,
    rounded,
    token_blocks,
)
from isotropy_icl.models.inspection import (
    PULL_BACKS,
    class_log_mass,
    key_query,
    query_scores,
    trace_ratio,
)
from isotropy_icl.models.transformer import Transformer
from isotropy_icl.tasks.sampling import Tasks


def input_weights(model: Transformer) -> torch.Tensor:
    """``[layer, head, dim, dim]``: the block of each Wᴷᵠ that compares inputs with inputs."""
    dim = model.architecture.dim
    return key_query(model)[..., :dim, :dim].cpu()


def head_table(model: Transformer, tasks: Tasks) -> dict[str, Any]:
    """A row for each pull-back, layer and head, as lists by column. Layers and heads count from 1.

    ``own_class`` is the share of the query's attention over the examples of ``tasks`` that lands
    on its own class. It needs no pull-back.
    """
    shape = model.architecture
    blocks = [torch.stack(list(query_scores(model, part))) for part in token_blocks(model, tasks)]
    attention = torch.cat(blocks, dim=1).cpu().softmax(dim=-1)
    own = (tasks.labels == tasks.query_label[:, None])[:, None]
    own_class = (attention * own).sum(dim=-1).mean(dim=1)
    layer, head = torch.meshgrid(
        torch.arange(shape.depth), torch.arange(shape.heads), indexing="ij"
    )
    table: dict[str, list[Any]] = {}
    for pull_back in PULL_BACKS:
        whole = key_query(model, pull_back)
        block = whole if pull_back == "none" else whole[..., : shape.dim, : shape.dim]
        diagonal = block.diagonal(dim1=-2, dim2=-1)
        measures = {
            "trace": diagonal.sum(dim=-1),
            "norm": torch.linalg.matrix_norm(block),
            "diagonal_norm": diagonal.norm(dim=-1),
            "trace_ratio": trace_ratio(block),
            "positive_share": (diagonal > 0).float().mean(dim=-1),
            "own_class": own_class,
        }
        columns = {
            "pull_back": [pull_back] * layer.numel(),
            "layer": (layer + 1).flatten().tolist(),
            "head": (head + 1).flatten().tolist(),
            **{name: rounded(values.flatten()) for name, values in measures.items()},
        }
        for name, values in columns.items():
            table.setdefault(name, []).extend(values)
    return table


def point_rows(model: Transformer, tasks: Tasks) -> tuple[Row, list[Row]]:
    """A point's accuracies, and its pairs of query class and rival class, grouped by their counts.

    A pair's ``gap`` is the mean of the rival's score minus the query class's, and its ``error`` is
    how often that is positive. There are three scores:

    - ``model``: the output logit;
    - ``head``: the log of a class's attention from the first layer's head of largest trace ratio;
    - ``predicted``: appendix J.1.2's noiseless μₖᵀ W μₖ* + log Sₖ, with that head's W.
    """
    weights = input_weights(model)[0]
    head = int(trace_ratio(weights).argmax())
    parts = [next(query_scores(model, part))[:, head] for part in token_blocks(model, tasks)]
    counts = tasks.class_counts()
    own = F.one_hot(tasks.query_label, tasks.n_classes).bool()
    assert tasks.centers is not None
    overlaps = (tasks.centers @ weights[head] @ tasks.centers[own][..., None])[..., 0]
    scores = {
        "model": logits_of(model, tasks),
        "head": class_log_mass(torch.cat(parts).cpu(), tasks.labels, tasks.n_classes),
        "predicted": overlaps + counts.log(),
    }
    accuracies = {
        "accuracy": accuracy_of(scores["model"], tasks),
        "corrected_accuracy": accuracy_of(scores["model"] - counts.log(), tasks),
        "head_accuracy": accuracy_of(scores["head"], tasks),
        "predicted_accuracy": accuracy_of(scores["predicted"], tasks),
    }
    columns = {
        "query_count": counts[own][:, None].expand_as(counts)[~own],
        "rival_count": counts[~own],
    }
    for name, score in scores.items():
        gap = (score - score[own][:, None])[~own].double()
        columns |= {f"{name}_gap": gap, f"{name}_error": gap > 0}
    groups = pd.DataFrame({name: values.numpy() for name, values in columns.items()}).groupby(
        ["query_count", "rival_count"]
    )
    pairs = groups.mean().round(4).assign(n_pairs=groups.size()).reset_index()
    return accuracies, pairs.to_dict("records")
