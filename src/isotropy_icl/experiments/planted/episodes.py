"""The random part of a cell. Context ``i`` has the same draws in every cell and for every model."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from isotropy_icl._checks import Array
from isotropy_icl._torch import torch_defaults
from isotropy_icl.experiments.planted.settings import PlantedUnit
from isotropy_icl.tasks.haar import haar_frames, sample_centers
from isotropy_icl.tasks.spectra import flat_spectrum, spiked_spectrum

Classes = NDArray[np.int64]  # places in the pattern, so 0 is the largest class

_CENTRES, _ISOMETRY, _LETTERS, _ORDER, _EXAMPLES, _QUERIES = range(6)


class Episode(NamedTuple):
    """A task from Definition 1, with its examples shuffled, and with many queries."""

    centres: Array  # [class, dim]
    examples: Array  # [example, dim]
    labels: Classes  # [example]
    queries: Array  # [query, dim]
    answers: Classes  # [query]
    letters: Classes  # [class]: the letter that names it, 0 for A


@torch_defaults()
def draw_episode(unit: PlantedUnit, context: int) -> Episode:
    counts, n_classes = np.array(unit.counts), len(unit.counts)
    energy = n_classes * unit.signal
    if unit.spectrum == "flat":
        spectrum = flat_spectrum(n_classes, int(unit.stable_rank), energy)
    else:
        spectrum = spiked_spectrum(n_classes, unit.stable_rank, energy)
    generator = _generator(unit, context, _CENTRES)
    centres = sample_centers(torch.from_numpy(spectrum), unit.dim, 1, generator)[0].numpy()

    # A class's j-th example has the same noise, and the same neighbours, in every pattern.
    grid = (counts.max(), n_classes)
    used = np.arange(counts.max())[:, None] < counts
    order = _stream(unit, context, _ORDER).random(grid)[used].argsort()
    examples = centres + _stream(unit, context, _EXAMPLES).normal(size=(*grid, unit.dim))

    # The small classes take turns.
    turns = context * unit.queries_per_context + np.arange(unit.queries_per_context)
    answers = n_classes - 1 - turns % unit.n_queried
    noise = _stream(unit, context, _QUERIES).normal(size=(len(answers), unit.dim))
    return Episode(
        centres,
        examples[used][order],
        used.nonzero()[1][order],
        centres[answers] + noise,
        answers,
        _stream(unit, context, _LETTERS).permutation(n_classes),
    )


@torch_defaults()
def draw_embedding(unit: PlantedUnit, context: int, width: int, spread: float) -> Array:
    """``[dim, width]``: an isometry, stretched so that inputs are ``scale * spread`` long."""
    isometry = haar_frames(1, width, unit.dim, _generator(unit, context, _ISOMETRY))[0].numpy()
    return isometry.T * unit.scale * spread / np.sqrt(unit.signal + unit.dim)


def baselines(episode: Episode) -> dict[str, Classes]:
    """The predictions of linear attention with W = I, and of the nearest class mean."""
    members = episode.labels == np.arange(len(episode.letters))[:, None]
    sums = members @ episode.examples
    means = sums / members.sum(axis=1, keepdims=True)
    return {
        "linear_attention": (episode.queries @ sums.T).argmax(axis=1),
        "nearest_mean": np.linalg.norm(episode.queries[:, None] - means, axis=2).argmin(axis=1),
    }


def _stream(unit: PlantedUnit, context: int, part: int) -> np.random.Generator:
    return np.random.default_rng([part, context, unit.seed])


def _generator(unit: PlantedUnit, context: int, part: int) -> torch.Generator:
    return torch.Generator("cpu").manual_seed(int(_stream(unit, context, part).integers(2**32)))
