"""What a run trains on. Each step's tasks come from the seed and the step's number alone."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from isotropy_icl.models.linear_attention import prompt_matrix
from isotropy_icl.tasks.sampling import Tasks, sample_tasks

# It decides which random numbers a step sees, so recorded runs depend on it.
TASKS_A_DRAW = 2048

_STREAMS = ("weights", "training", "dropout", "test", "probe")


@dataclass(frozen=True)
class Recipe:
    spectrum: tuple[float, ...]
    dim: int = 20
    examples_per_class: int = 10
    batch_size: int = 128
    learning_rate: float = 1e-4
    weight_decay: float = 0.01
    distinct_batches: int | None = None  # cycle through this many; None never repeats one
    seed: int = 0

    def stream(self, name: str, *index: int) -> int:
        """The seed of one random stream. Models that differ only in shape see the same tasks."""
        entropy = [self.seed, len(self.spectrum), _STREAMS.index(name), *index]
        return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0] >> 1)

    def sample(self, n_tasks: int, seed: int, device: torch.device | str = "cpu") -> Tasks:
        counts = [self.examples_per_class] * len(self.spectrum)
        return sample_tasks(self.spectrum, counts, self.dim, n_tasks, None, seed, device=device)


def as_tokens(tasks: Tasks) -> Tensor:
    """``[task, example + 1, dim + class]``: the columns of the prompt matrix E."""
    return prompt_matrix(tasks).mT


class Batches:
    """Draws the tasks of many steps at once, which is quicker."""

    def __init__(self, recipe: Recipe, device: torch.device, dtype: torch.dtype) -> None:
        self.recipe, self.device, self.dtype = recipe, device, dtype
        self._drawn: tuple[int, Tensor, Tensor] | None = None

    def __call__(self, index: int) -> tuple[Tensor, Tensor]:
        """The tokens and the queries' classes of step ``index``."""
        recipe = self.recipe
        if recipe.distinct_batches:
            index %= recipe.distinct_batches
        batches = max(1, TASKS_A_DRAW // recipe.batch_size)
        draw, position = divmod(index, batches)
        if self._drawn is None or self._drawn[0] != draw:
            seed = recipe.stream("training", draw)
            tasks = recipe.sample(batches * recipe.batch_size, seed, self.device)
            self._drawn = draw, as_tokens(tasks).to(self.dtype), tasks.query_label
        rows = slice(position * recipe.batch_size, (position + 1) * recipe.batch_size)
        return self._drawn[1][rows], self._drawn[2][rows]
