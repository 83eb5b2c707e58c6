"""Plots of the expert bank and its geometry (Figure 8). Expert n belongs to task n."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from torch import Tensor

from rf_prompt_peft.adapter.prompts.subspaces import compute_row_basis
from rf_prompt_peft.report import plotting
from rf_prompt_peft.report.reading import BankTensors

_MAX_PCA_POINTS = 1500


def plot_routing(weights: np.ndarray, tasks: Sequence[str]) -> Axes:
    """Plot the mean routing `weights`, of shape (task, expert)."""
    # With many experts all weights are small, and a color scale up to 1 would hide them.
    max_weight = min(1, max(weights.max(), 4 / weights.shape[1]))
    axes = plotting.plot_heatmap(
        weights, tasks, max_value=max_weight, colormap="Blues", xlabel="Mean weight of expert"
    )
    for index in range(min(weights.shape)):
        plotting.outline_cells(axes, index, index)
    return axes


def plot_inheritance_tree(parents: Sequence[int | None], tasks: Sequence[str]) -> Axes:
    root_paths: list[list[int]] = []
    for child, parent in enumerate(parents):
        root_paths.append([child] if parent is None else [*root_paths[parent], child])
    # Depth-first order, so that no edge crosses an unrelated node.
    order = [path[-1] for path in sorted(root_paths)]
    rows, depths = np.argsort(order), [len(path) - 1 for path in root_paths]
    axes = plotting.create_row_axes([tasks[index] for index in order], height=1.2, xlabel="Number of ancestors")
    for row, depth, parent in zip(rows, depths, parents, strict=True):
        if parent is not None:
            axes.plot([depth - 1, depth - 1, depth], [rows[parent], row, row], color=plotting.GRAY, linewidth=1)
        label = "no parent" if parent is None else f"from {parent + 1}"
        axes.annotate(label, (depth, row), xytext=(8, 0), textcoords="offset points", va="center")
    axes.scatter(depths, rows, s=55, color=plotting.get_colors(len(parents)), zorder=3)
    axes.set_xlim(-0.05 * (max(depths) + 1), 1.25 * max(depths) + 0.5)
    axes.set_xticks(range(0, max(depths) + 1, 1 + max(depths) // 8))
    return axes


def plot_pca(points: np.ndarray, variance_ratios: np.ndarray, tasks: Sequence[str]) -> Axes:
    """Plot the projected `points`, of shape (expert, token, 2)."""
    axes = plotting.create_axes(
        3.2, xlabel=f"PC1 ({variance_ratios[0]:.1%})", ylabel=f"PC2 ({variance_ratios[1]:.1%})"
    )
    sample_indices = np.random.default_rng(0).permutation(points.shape[1])[: max(1, _MAX_PCA_POINTS // len(points))]
    colors = plotting.get_colors(len(points))
    for tokens, color in zip(points, colors, strict=True):
        axes.plot(*tokens[sample_indices].T, "o", color=color, alpha=0.45, markeredgewidth=0)
    x, y = points.mean(axis=1).T
    axes.scatter(x, y, s=150, marker="*", color=colors, edgecolor=plotting.DARK_GRAY, linewidth=0.6, zorder=3)
    axes.locator_params(nbins=5)
    # Beyond the palette's size the colors come from a colormap, which the legend samples.
    step = 1 if len(points) <= len(plotting.PALETTE) else len(points) // 5
    handles = [Line2D([], [], color=color, marker="o", linestyle="") for color in colors]
    plotting.add_legend(axes, list(zip(handles, tasks, strict=True))[::step])
    return axes


def plot_overlap(experts: Tensor, tasks: Sequence[str]) -> Axes:
    overlap = compute_pairwise_overlap(experts)
    return plotting.plot_heatmap(overlap, tasks, max_value=1, colormap="Purples", xlabel="Overlap with")


def compute_pairwise_overlap(experts: Tensor) -> np.ndarray:
    """Return the mean over layers of |Q_i Q_jᵀ|² / m, as (expert, expert). Q spans an expert's m tokens."""
    bases = compute_row_basis(experts.flatten(0, 1)).view(*experts.shape[:2], -1, experts.shape[-1])
    products = torch.einsum("ilaw,jlbw->ijlab", bases, bases)
    return (products.square().sum(dim=(3, 4)).mean(dim=2) / experts.shape[2]).numpy()


def compute_pca(bank: BankTensors) -> tuple[np.ndarray, np.ndarray]:
    """Fit one PCA to the L2-normalized tokens of the experts and the residuals.

    Returns:
        The projections, of shape (experts or residuals, expert, token, 2), and the two explained variance ratios.
    """
    tokens = F.normalize(torch.stack([bank.experts, bank.residuals]), dim=-1).flatten(0, -2)
    centered = tokens - tokens.mean(dim=0)
    _, singular_values, components = torch.linalg.svd(centered, full_matrices=False)
    points = centered @ components[:2].T
    # A component's sign is arbitrary. Fixing it gives the same plot on every machine.
    points *= points.gather(0, points.abs().argmax(dim=0, keepdim=True)).sign()
    variance_ratios = singular_values[:2].square() / singular_values.square().sum()
    return points.view(2, len(bank.parents), -1, 2).numpy(), variance_ratios.numpy()
