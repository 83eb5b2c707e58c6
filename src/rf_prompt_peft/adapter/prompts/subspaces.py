"""The linear algebra of the expert bank. Tensors are (layer, row, hidden)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rf_prompt_peft.utils.devices import convert_to_float64


def compute_row_basis(rows: Tensor) -> Tensor:
    """Return orthonormal rows with the span of `rows`, padded with zero rows if `rows` is rank-deficient."""
    # It runs once per task, and a GPU decomposes small matrices no faster.
    _, singular_values, directions = torch.linalg.svd(rows.cpu().double(), full_matrices=False)
    is_independent = singular_values > 1e-6 * singular_values[:, :1]
    return (directions * is_independent[..., None]).float().to(rows.device)


def sample_orthonormal_rows(shape: tuple[int, ...], orthogonal_to: Tensor | None = None) -> Tensor:
    """Return random orthonormal rows, orthogonal to `orthogonal_to` if the hidden size can hold both sets of rows."""
    rows = F.normalize(torch.randn(shape), dim=-1)
    if orthogonal_to is not None and orthogonal_to.shape[1] + shape[1] <= shape[2]:
        basis = compute_row_basis(orthogonal_to.cpu())
        rows = rows - rows @ basis.mT @ basis
    return torch.linalg.qr(rows.mT).Q.mT.contiguous()


def compute_overlap(rows: Tensor, basis: Tensor) -> Tensor:
    """Return Eq. 4, |Q Bᵀ|² / (r_t r_h), per layer. Q is an orthonormal basis of `rows`, and B is `basis`.

    It equals tr((D Dᵀ)⁻¹ D Bᵀ B Dᵀ) for rows D. That needs one small solve instead of a QR factorization, and a small
    ridge keeps its gradient finite when rows are linearly dependent or zero.
    """
    row_count = rows.shape[1]
    coefficients, rows = convert_to_float64(rows @ basis.mT), convert_to_float64(rows)
    gram = rows @ rows.mT
    ridge = 1e-9 * gram.detach().amax(dim=(1, 2), keepdim=True) + 1e-12
    solution = torch.linalg.solve_ex(gram + ridge * torch.eye(row_count, device=rows.device), coefficients).result
    rank = basis.square().sum(dim=(1, 2)).round().clamp(min=1)
    return (solution * coefficients).sum(dim=(1, 2)).float().to(basis.device) / (row_count * rank)
