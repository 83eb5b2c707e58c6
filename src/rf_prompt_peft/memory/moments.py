"""The count, mean and low-rank scatter matrix of a set of examples."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Moments:
    """Weighted moments of features, (example, layer, feature). The field names are keys of `method.safetensors`.

    A layer's scatter matrix has the diagonal `scale`², and the other entries of RᵀR, where R = `directions` * `scale`.
    Without compression there is one direction per example, and that is exact up to float16 rounding.
    """

    count: Tensor  # the sum of the weights
    mean: Tensor  # (layer, feature)
    scale: Tensor  # (layer, feature)
    directions: Tensor  # (layer, rank, feature), float16

    @classmethod
    def from_examples(cls, features: Tensor, weights: Tensor) -> Self:
        features, weights = features.double(), weights.double()
        mean = torch.tensordot(weights, features, dims=1) / weights.sum()
        rows = (features - mean).transpose(0, 1) * weights.sqrt()[:, None]
        return cls.from_rows(weights.sum(), mean, rows)

    @classmethod
    def from_rows(cls, count: Tensor, mean: Tensor, rows: Tensor, diagonal: Tensor | None = None) -> Self:
        """Create moments from `rows`, (layer, rank, feature). Without `diagonal`, they give the diagonal too."""
        scale = (rows.square().sum(dim=1) if diagonal is None else diagonal).sqrt()
        directions = rows / scale.clamp(min=1e-30)[:, None]
        return cls(count.double(), mean.float(), scale.float(), directions.half().contiguous())

    @property
    def rank(self) -> int:
        return self.directions.shape[1]

    def compute_rows(self, layer: int | slice = slice(None)) -> Tensor:
        return self.directions[layer].float() * self.scale[layer].unsqueeze(-2)

    def __add__(self, other: Self) -> Self:
        """Return the moments of both sets of examples (Chan's parallel update)."""
        count, difference = self.count + other.count, other.mean - self.mean
        between = difference * float(self.count * other.count / count) ** 0.5
        rows = torch.cat([self.compute_rows(), other.compute_rows(), between[:, None]], dim=1)
        diagonal = self.scale**2 + other.scale**2 + between**2
        return self.from_rows(count, self.mean + difference * float(other.count / count), rows, diagonal)

    def truncate(self, max_rank: int) -> Self:
        """Keep the top principal directions of the standardized features."""
        if self.rank <= max_rank:
            return self
        # In float32, the decomposition can fail to converge when the directions are linearly dependent.
        directions = self.directions.double()
        eigenvectors = torch.linalg.eigh(directions @ directions.mT).eigenvectors
        return replace(self, directions=(eigenvectors[:, :, -max_rank:].mT @ directions).half())

    def sketch(self, max_rank: int) -> Self:
        """Project the directions at random. Unlike `truncate`, this gives any linear score's variance without bias."""
        if self.rank <= max_rank:
            return self
        # The seed changes with each batch, because the powers of one projection grow or decay exponentially.
        generator = torch.Generator().manual_seed(self.rank + round(1000 * float(self.count)))
        gaussian = torch.randn(self.rank, max_rank, generator=generator)
        projection = torch.linalg.qr(gaussian).Q.T * (self.rank / max_rank) ** 0.5
        return replace(self, directions=(projection @ self.directions.float()).half())

    def drop_directions(self) -> Self:
        return replace(self, directions=self.directions[:, :0].clone())
