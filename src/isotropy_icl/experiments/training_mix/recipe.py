"""Training tasks whose counts, spectrum or both are drawn anew for each task."""

from dataclasses import dataclass

import torch

from isotropy_icl._checks import seeded_generator
from isotropy_icl.models.recipe import Recipe
from isotropy_icl.tasks.batch import Tasks
from isotropy_icl.tasks.haar import haar_frames


@dataclass(frozen=True)
class MixedRecipe(Recipe):
    """Every mix has the same prompt length, energy, Haar factors, noise and query classes."""

    random_counts: bool = False  # uniform over all ways to give each class at least one example
    stable_ranks: tuple[float, float] | None = None  # of spiked spectra, uniform in this range

    def sample(self, n_tasks: int, seed: int, device: torch.device | str = "cpu") -> Tasks:
        generator = seeded_generator(seed, torch.device(device))
        n_classes = len(self.spectrum)
        n_examples = n_classes * self.examples_per_class

        gaps = torch.rand(n_tasks, n_examples, generator=generator, device=device)
        if self.random_counts:
            # A new class starts at K - 1 of the places after the first.
            gaps[:, 0] = 1
            starts = gaps.topk(n_classes - 1, largest=False).indices
            labels = torch.zeros_like(gaps, dtype=torch.long).scatter_(1, starts, 1).cumsum(dim=1)
        else:
            labels = torch.arange(n_examples, device=device).repeat(n_tasks, 1)
            labels //= self.examples_per_class

        spectra = torch.tensor(self.spectrum, dtype=torch.float32, device=device)
        position = torch.rand(n_tasks, 1, 1, generator=generator, device=device)
        if self.stable_ranks:
            low, high = self.stable_ranks
            rank = low + (high - low) * position
            squares = ((rank - 1) / (n_classes - 1)).repeat(1, 1, n_classes)
            squares[..., 0] = 1
            spectra = spectra.norm() * (squares / rank).sqrt()

        left = haar_frames(n_tasks, n_classes, n_classes, generator, spectra.dtype)
        right = haar_frames(n_tasks, self.dim, n_classes, generator, spectra.dtype)
        centers = (left * spectra) @ right.mT
        query_label = torch.randint(n_classes, (n_tasks, 1), generator=generator, device=device)
        classes = torch.cat([labels, query_label], dim=1)
        points = centers.gather(1, classes[..., None].expand(-1, -1, self.dim))
        points += torch.empty_like(points).normal_(generator=generator)
        return Tasks.unchecked(points[:, :-1], labels, points[:, -1], query_label[:, 0], centers)
