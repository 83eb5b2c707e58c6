"""The AASIST head in its form for self-supervised features (Tak et al., 2022)."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class AASIST(nn.Module):
    """Maps frames, (batch, frame, hidden), to the logits of real and fake."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.projection = nn.Linear(hidden_size, 128)
        self.input_norm = nn.BatchNorm2d(1)
        self.blocks = nn.Sequential(*(ResidualBlock(*pair) for pair in pairwise((1, 32, 32, 64, 64, 64, 64))))
        self.output_norm = nn.BatchNorm2d(64)
        self.attention = nn.Sequential(nn.Conv2d(64, 128, 1), nn.SELU(), nn.BatchNorm2d(128), nn.Conv2d(128, 64, 1))
        self.spectral_positions = nn.Parameter(torch.randn(1, 42, 64))
        self.spectral_graph = nn.Sequential(GraphAttention(64, 64, temperature=2), GraphPool(64))
        self.temporal_graph = nn.Sequential(GraphAttention(64, 64, temperature=2), GraphPool(64))
        self.branches = nn.ModuleList([Branch(), Branch()])
        self.dropout = nn.Dropout(0.5)
        self.classifier = nn.Linear(160, 2)

    def forward(self, frames: Tensor) -> Tensor:
        dtype = self.classifier.weight.dtype
        image = F.max_pool2d(self.projection(frames.to(dtype)).mT[:, None], 3)
        image = F.selu(self.input_norm(image))
        image = F.selu(self.output_norm(self.blocks(image)))
        weights = self.attention(image)
        # The convolutions may run in half precision, but the graph layers would produce tied scores in it.
        with torch.autocast(frames.device.type, enabled=False):
            image, weights = image.to(dtype), weights.to(dtype)
            spectral = self.spectral_graph((image * weights.softmax(dim=3)).sum(dim=3).mT + self.spectral_positions)
            temporal = self.temporal_graph((image * weights.softmax(dim=2)).sum(dim=2).mT)
            branch_nodes = [branch(temporal, spectral) for branch in self.branches]
            temporal, spectral, master = map(torch.maximum, *branch_nodes)
            readout = [pooled for nodes in (temporal, spectral) for pooled in (nodes.abs().amax(1), nodes.mean(1))]
            return self.classifier(self.dropout(torch.cat([*readout, master[:, 0]], dim=1)))


class ResidualBlock(nn.Module):
    def __init__(self, in_size: int, out_size: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_size, out_size, (2, 3), padding=(1, 1))
        self.norm = nn.BatchNorm2d(out_size)
        self.conv2 = nn.Conv2d(out_size, out_size, (2, 3), padding=(0, 1))
        self.shortcut = nn.Identity() if in_size == out_size else nn.Conv2d(in_size, out_size, (1, 3), padding=(0, 1))

    def forward(self, image: Tensor) -> Tensor:
        return self.conv2(F.selu(self.norm(self.conv1(image)))) + self.shortcut(image)


class NodeAttention(nn.Module):
    """Updates each target by attention over the nodes. Each edge type has its own column of `score`."""

    def __init__(self, in_size: int, out_size: int, temperature: float, edge_type_count: int = 1) -> None:
        super().__init__()
        self.temperature = temperature
        self.pair = nn.Linear(in_size, out_size)
        self.score = nn.Parameter(torch.randn(out_size, edge_type_count) * (2 / (out_size + 1)) ** 0.5)  # Xavier
        self.neighbours = nn.Linear(in_size, out_size)
        self.own = nn.Linear(in_size, out_size)

    def forward(self, targets: Tensor, nodes: Tensor, edge_types: Tensor | None = None) -> Tensor:
        scores = self.pair(targets[:, :, None] * nodes[:, None]).tanh() @ self.score
        scores = scores if edge_types is None else scores.gather(3, edge_types.expand(scores.shape[:3])[..., None])
        return self.neighbours((scores[..., 0] / self.temperature).softmax(dim=2) @ nodes) + self.own(targets)


class NodeNorm(nn.BatchNorm1d):
    """BatchNorm over all nodes of the batch, then SELU."""

    def forward(self, nodes: Tensor) -> Tensor:
        return F.selu(super().forward(nodes.flatten(0, 1)).view_as(nodes))


class GraphAttention(nn.Module):
    def __init__(self, in_size: int, out_size: int, temperature: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(0.2)
        self.nodes = NodeAttention(in_size, out_size, temperature)
        self.norm = NodeNorm(out_size)

    def forward(self, nodes: Tensor) -> Tensor:
        nodes = self.dropout(nodes)
        return self.norm(self.nodes(nodes, nodes))


class GraphPool(nn.Module):
    """Keeps the half of the nodes with the highest gates, in descending order."""

    def __init__(self, in_size: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(0.3)
        self.gate = nn.Linear(in_size, 1)

    def forward(self, nodes: Tensor) -> Tensor:
        gates = self.gate(self.dropout(nodes)).sigmoid()
        top_indices = gates.topk(max(1, nodes.shape[1] // 2), dim=1).indices
        # `take_along_dim` would specialize an export to one batch size.
        return (nodes * gates).gather(1, top_indices.expand(-1, -1, nodes.shape[2]))


class HeterogeneousAttention(nn.Module):
    """Attention over the temporal and spectral nodes together, and from a master node to all of them."""

    def __init__(self, in_size: int, out_size: int) -> None:
        super().__init__()
        self.temporal = nn.Linear(in_size, in_size)
        self.spectral = nn.Linear(in_size, in_size)
        self.dropout = nn.Dropout(0.2)
        self.nodes = NodeAttention(in_size, out_size, temperature=100, edge_type_count=3)
        self.master = NodeAttention(in_size, out_size, temperature=100)
        self.norm = NodeNorm(out_size)

    def forward(self, temporal: Tensor, spectral: Tensor, master: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        temporal_count = temporal.shape[1]
        nodes = self.dropout(torch.cat([self.temporal(temporal), self.spectral(spectral)], dim=1))
        is_spectral = (torch.arange(nodes.shape[1], device=nodes.device) >= temporal_count).long()
        updated = self.norm(self.nodes(nodes, nodes, edge_types=is_spectral[:, None] + is_spectral))
        return updated[:, :temporal_count], updated[:, temporal_count:], self.master(master, nodes)


class Branch(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.master = nn.Parameter(torch.randn(1, 1, 64))
        self.first = HeterogeneousAttention(64, 32)
        self.temporal_pool = GraphPool(32)
        self.spectral_pool = GraphPool(32)
        self.second = HeterogeneousAttention(32, 32)
        self.dropout = nn.Dropout(0.2)

    def forward(self, temporal: Tensor, spectral: Tensor) -> list[Tensor]:
        temporal, spectral, master = self.first(temporal, spectral, self.master)
        pooled = self.temporal_pool(temporal), self.spectral_pool(spectral), master
        return [self.dropout(nodes + update) for nodes, update in zip(pooled, self.second(*pooled), strict=True)]
