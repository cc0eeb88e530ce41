"""Classes as centres plus one Gaussian noise: fitting that model, and predicting errors from it."""

from dataclasses import dataclass

import numpy as np

from isotropy_icl._checks import Array
from isotropy_icl.diagnosis.geometry import blocks, principal_axes
from isotropy_icl.diagnosis.inputs import Rows
from isotropy_icl.diagnosis.rules import IN_CACHE, mistakes
from isotropy_icl.tasks.episodes import Indices, distinct_draws


@dataclass(frozen=True, eq=False)
class GaussianClasses:
    """Written on the noise's principal axes, so that a task costs O(K d) and not O(d²)."""

    centres: Array  # [class, dim]
    variances: Array  # [dim]

    @classmethod
    def fit(cls, x: Rows, members: list[Indices]) -> "GaussianClasses":
        dim, sizes = x.shape[1], np.array([len(rows) for rows in members])
        means = np.stack([x[rows].mean(axis=0, dtype=np.float64) for rows in members])
        rows, owners = np.concatenate(members), np.repeat(np.arange(len(sizes)), sizes)
        residuals = (x[rows[part]] - means[owners[part]] for part in blocks(len(rows), dim))
        squares, axes = principal_axes(residuals, len(rows), dim)
        freedom = len(rows) - len(sizes)
        variances = _even_out(np.pad(squares / freedom, (0, dim - len(squares))), freedom)
        centres = _deflate(means, variances.sum() / sizes)

        # The noise is round where no residual reached, so any axes will do there.
        along = centres @ axes.T
        left, lengths, _ = np.linalg.svd(centres - along @ axes, full_matrices=False)
        rotated = np.concatenate([along, left * lengths], axis=1)[:, :dim]
        return cls(np.pad(rotated, [(0, 0), (0, dim - rotated.shape[1])]), variances)

    @property
    def spectrum(self) -> Array:
        """The centres' singular values, in units of the noise's root mean square if it has any."""
        values = np.linalg.svd(self.centres, compute_uv=False)
        unit = np.sqrt(self.variances.mean()) or 1.0
        return np.pad(values / unit, (0, len(self.centres) - len(values)))

    @property
    def noise_dim(self) -> float:
        total = self.variances.sum()
        return float(1 / np.square(self.variances / total).sum()) if total else 0.0

    def errors(
        self, counts: Indices, query_label: Indices, rng: np.random.Generator, *, paper: bool
    ) -> Array:
        """Each rule's error on simulated episodes, with ``counts`` dealt to classes at random.

        With ``paper``, they follow Definition 1: of an episode's centres only the spectrum is
        kept, and the noise is round. Its factor V is left out, since no rule can see it.
        """
        (n_classes, dim), wrong = self.centres.shape, []
        spread = np.sqrt(self.variances.mean() if paper else self.variances)
        spread_of_means = spread / np.sqrt(np.maximum(counts, 1))[:, None]
        dealt = distinct_draws(np.full(len(query_label), n_classes), len(counts), rng)
        for part in blocks(len(dealt), len(counts) * max(dim, len(counts)), IN_CACHE):
            own, means = query_label[part], self.centres[dealt[part]]
            if paper:
                means = _haar(len(own), len(counts), rng) @ means
            query = means[np.arange(len(own)), own] + spread * rng.standard_normal((len(own), dim))
            means += spread_of_means * rng.standard_normal(means.shape, np.float32)
            wrong.append(mistakes(means, counts, query, own, rng))
        return np.concatenate(wrong).mean(axis=0)


def _haar(n: int, size: int, rng: np.random.Generator) -> Array:
    q, r = np.linalg.qr(rng.standard_normal((n, size, size)))
    return q * np.sign(r.diagonal(axis1=1, axis2=2))[:, None]


def _even_out(variances: Array, freedom: int) -> Array:
    """A sample's variances are too uneven. Pull them together until tr Σ² is unbiased."""
    total, second, average = variances.sum(), variances @ variances, variances.mean()
    unbiased = (second - total**2 / freedom) * freedom**2 / ((freedom - 1) * (freedom + 2))
    wanted, seen = unbiased - total * average, second - total * average
    kept = np.sqrt(np.clip(wanted / seen, 0, 1)) if seen > 0 else 0.0
    return average + kept * (variances - average)


def _deflate(means: Array, excess: Array) -> Array:
    """Noise adds ``excess`` to each mean's squared length. Take that out of their spectrum."""
    left, values, right = np.linalg.svd(means, full_matrices=False)
    energy = values @ values - excess.sum()
    if energy <= 0:
        return np.zeros_like(means)
    squares = values**2 - excess @ left**2
    # Setting negative squares to 0 would add energy back, so all are lowered to make up for it.
    level = ((np.sort(squares)[::-1].cumsum() - energy) / np.arange(1, len(squares) + 1)).max()
    return left * np.sqrt(np.maximum(squares - level, 0)) @ right
