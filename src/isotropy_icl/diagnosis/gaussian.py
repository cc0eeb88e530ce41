"""Classes as centres plus Gaussian noise: fitting that model, and drawing episodes from it."""

import numpy as np
from scipy.special import fdtri

from isotropy_icl._checks import Array
from isotropy_icl.diagnosis.rows import Rows, principal_axes
from isotropy_icl.tasks.episodes import Episodes


class GaussianClasses:
    """Written on the pooled noise's principal axes, where its covariance is ``variances``."""

    def __init__(self, classes: list[Rows], *, centred: bool) -> None:
        sizes, dim = np.array([len(rows) for rows in classes]), classes[0].shape[1]
        means = np.stack([rows.mean(axis=0, dtype=np.float64) for rows in classes])
        residuals = np.concatenate([rows - mean for rows, mean in zip(classes, means, strict=True)])
        freedom, (squares, axes) = sizes.sum() - len(sizes), principal_axes(residuals)
        sample = np.pad(squares / freedom, (0, dim - len(squares)))
        trust = _trust(sample.sum(), sample @ sample, dim, freedom)
        self.variances = sample.mean() + trust * (sample - sample.mean())

        # The noise is round where no residual reached, so any axes will do there.
        left, lengths, _ = np.linalg.svd(means - means @ axes.T @ axes, full_matrices=False)
        turned = np.hstack([means @ axes.T, left * lengths, 0 * means])[:, :dim]
        # In this basis each row has the noise of one example, and the first is the common mean.
        weights = np.sqrt(sizes)[:, None]
        basis = np.linalg.qr(weights, mode="complete").Q
        parts = basis.T @ (weights * turned)
        common = basis[:, :1] @ _denoised(parts[:1], sample, freedom) / weights
        spread = basis[:, 1:] @ _denoised(parts[1:], sample, freedom) / weights
        self.centres = common + spread
        # Other rows centred these, so a common part is only the noise in their mean.
        self.signal = spread if centred else self.centres

        self.roots, self.trust = [], []  # each class's covariance is its root.T @ root
        for rows in np.split(residuals, sizes.cumsum()[:-1]):
            root = (np.linalg.qr(rows, "r") if len(rows) > dim else rows) / np.sqrt(len(rows) - 1)
            gram = root @ root.T
            self.roots.append(root.astype(np.float32) @ axes.T.astype(np.float32))
            self.trust.append(_trust(gram.trace(), np.square(gram).sum(), dim, len(rows) - 1))

    def draw(self, episodes: Episodes, rng: np.random.Generator) -> tuple[Array, Array]:
        """Class means ``[task, place, dim]`` and queries, each with its own class's covariance."""
        dealt = episodes.dealt
        asked = dealt[range(len(dealt)), episodes.query_label]
        means, query = self.centres[dealt], self.centres[asked]
        shares = np.sqrt(self.variances / (self.variances.sum() or 1))
        counts = np.broadcast_to(np.maximum(episodes.counts, 1), dealt.shape)
        for k in np.unique(dealt):
            root, trust, here = self.roots[k], self.trust[k], dealt == k
            n_draws = here.sum() + np.sum(asked == k)
            own = rng.standard_normal((n_draws, len(root)), np.float32) @ root
            # Few rows span few directions, which a query and its examples would then all share.
            # So the examples take some of their noise from the pooled covariance.
            noise = rng.standard_normal((here.sum(), len(shares)), np.float32) * shares
            noise *= np.sqrt(1 - trust) * np.linalg.norm(root.astype(float))
            noise[:, : root.shape[1]] += np.sqrt(trust) * own[: here.sum()]
            means[here] += noise / np.sqrt(counts[here])[:, None]
            query[asked == k, : root.shape[1]] += own[here.sum() :]
        return means, query

    def draw_isotropic(self, episodes: Episodes, rng: np.random.Generator) -> tuple[Array, Array]:
        """The same by Definition 1. Its factor V is left out, since no rule can see it."""
        (n_tasks, n_places), spread = episodes.dealt.shape, np.sqrt(self.variances.mean())
        q, r = np.linalg.qr(rng.standard_normal((n_tasks, n_places, n_places)))
        means = q * np.sign(r.diagonal(axis1=1, axis2=2))[:, None] @ self.signal[episodes.dealt]
        query = means[range(n_tasks), episodes.query_label]
        query += spread * rng.standard_normal(query.shape)
        spread_of_means = spread / np.sqrt(np.maximum(episodes.counts, 1))[:, None]
        return means + spread_of_means * rng.standard_normal(means.shape, np.float32), query


def _trust(total: float, second: float, dim: int, freedom: int) -> float:
    """From a sample's tr Σ and tr Σ², the share of its unevenness that leaves tr Σ² unbiased."""
    if freedom < 2 or (seen := second - total**2 / dim) <= 0:
        return 0.0
    unbiased = (second - total**2 / freedom) * freedom**2 / ((freedom - 1) * (freedom + 2))
    return float(np.sqrt(np.clip(1 - (second - unbiased) / seen, 0, 1)))


def _denoised(rows: Array, variances: Array, freedom: int) -> Array:
    """``rows`` less the energy that noise with these variances has added to them."""
    # Chance on one very noisy axis can outweigh all the signal, so such an axis must pass a test.
    positive = np.sort(variances[variances > 0])
    loud = variances > 10 * positive[: (len(positive) + 1) // 2].max(initial=0)
    kept = ~loud | ((rows**2).mean(axis=0) > fdtri(len(rows), freedom, 0.999) * variances)
    left, values, right = np.linalg.svd(rows * kept, full_matrices=False)
    energy = values @ values - len(rows) * variances[kept].sum()
    # All squared singular values are lowered alike, none below 0, until that energy is left.
    level = ((np.cumsum(values**2) - energy) / np.arange(1, len(values) + 1)).max()
    return left * np.sqrt(np.maximum(values**2 - level, 0)) @ right
