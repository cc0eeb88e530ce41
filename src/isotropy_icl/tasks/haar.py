"""Uniformly random orthogonal matrices."""

import torch
from torch.nn import functional as F

from isotropy_icl._checks import whole_number


def haar_frames(
    n: int, rows: int, columns: int, generator: torch.Generator, dtype: torch.dtype = torch.float64
) -> torch.Tensor:
    """``[n, rows, columns]``: the leading columns of ``n`` uniformly random orthogonal matrices.

    They are on the ``generator``'s device.
    """
    n, rows = whole_number("n", n), whole_number("rows", rows)
    columns = whole_number("columns", columns, 1, rows)
    gaussian = torch.randn(
        n, rows, columns, generator=generator, device=generator.device, dtype=dtype
    )
    # On a GPU, QR costs a solver call for each matrix, and reflections a few kernels a column.
    if generator.device.type != "cpu" and n > 2 * columns:
        return frames_by_reflection(gaussian)
    q, r = torch.linalg.qr(gaussian)
    # QR picks each column's sign by a convention that depends on the data, which biases Q.
    return torch.where(r.diagonal(dim1=-2, dim2=-1).unsqueeze(-2) < 0, -q, q)


def frames_by_reflection(gaussian: torch.Tensor) -> torch.Tensor:
    """Haar frames as products of Householder reflections (Stewart, 1980), a whole batch at once.

    QR would reflect what is left of column j onto axis j. That remainder is a fresh Gaussian
    vector, so the column itself, from row j down, can stand in for it. Nothing is divided by a
    pivot, so the frames are orthonormal however ill-conditioned the draw is.
    """
    normals = gaussian.tril()
    pivots = normals.diagonal(dim1=1, dim2=2)
    signs = torch.ones_like(pivots).copysign(pivots)
    pivots += signs * torch.linalg.vector_norm(normals, dim=1)
    normals = F.normalize(normals, dim=1, eps=torch.finfo(normals.dtype).tiny)
    frames = torch.zeros_like(gaussian)
    frames.diagonal(dim1=1, dim2=2).sub_(signs)
    for j in reversed(range(pivots.shape[1])):
        normal, block = normals[:, j:, j, None], frames[:, j:, j:]
        # No matrix product, which TF32 or autocast would round.
        block.addcmul_(normal, (normal * block).sum(dim=1, keepdim=True), value=-2)
    return frames


def sample_centers(
    spectrum: torch.Tensor, dim: int, n_tasks: int, generator: torch.Generator
) -> torch.Tensor:
    """``[task, class, dim]``: U D Vᵀ. Only K columns of V meet D, so only those are drawn."""
    n_classes = len(spectrum)
    left = haar_frames(n_tasks, n_classes, n_classes, generator, spectrum.dtype)
    right = haar_frames(n_tasks, dim, n_classes, generator, spectrum.dtype)
    return (left * spectrum) @ right.mT
