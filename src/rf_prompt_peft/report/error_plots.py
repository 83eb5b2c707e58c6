"""Plots of a detector's error rates, scores and learning curves."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from rf_prompt_peft.labels import FAKE, REAL
from rf_prompt_peft.metrics.detection import compute_error_curve
from rf_prompt_peft.report import plotting
from rf_prompt_peft.report.names import number_names
from rf_prompt_peft.report.plotting import DARK_GRAY, GRAY, PALETTE, add_legend, plot_heatmap
from rf_prompt_peft.report.reading import EEREstimate, Run

# With fewer fake clips, an EER gets a hollow marker.
MIN_RELIABLE_FAKE_COUNT = 10
_CLASS_STYLES = ((REAL, "real", "#0072b2"), (FAKE, "fake", "#d55e00"))
_DET_TICKS = np.array([0.01, 0.1, 1, 5, 10, 20, 40, 60, 80])
_SCORE_LABEL = "Score (log-odds of real)"


def plot_eer_matrix(run: Run, max_eer: float) -> Axes:
    """Plot the paper's Figure 4, extended to the tasks that are not yet learned."""
    matrix, tasks = run.eer_matrix, number_names(run.tasks)
    rows, columns = (["all tasks"], tasks) if run.is_joint else (tasks, None)
    axes = plot_heatmap(matrix, rows, columns, max_value=max_eer, colormap="OrRd", decimals=1, mask=run.unlearned_mask)
    axes.set(xlabel="EER (%) on task", ylabel="After learning")
    plotting.outline_cells(axes, len(matrix) - 1, 0, width=len(tasks))
    return axes


def plot_det_curves(curves: Sequence[tuple[str, pd.DataFrame]], highlight_first: bool = False) -> Axes:
    axes = plotting.create_axes(3.4, xlabel="Fakes accepted (%)", ylabel="Real clips rejected (%)")
    # The axes start below the lowest nonzero rate that the largest class can resolve.
    max_class_size = max(trials["label"].value_counts().max() for _, trials in curves)
    min_percent = float(np.clip(50 / max_class_size, 0.007, 0.7))
    limits = _compute_probit([min_percent / 100, 0.85])
    entries = []
    for index, (name, trials) in enumerate(curves, -highlight_first):
        color, style = PALETTE[index % len(PALETTE)], ("-", "--", ":", "-.")[max(index, 0) // len(PALETTE) % 4]
        width = 2.2 if index < 0 else 1 if highlight_first else 1.4
        x, y = compute_det_points(trials, min_percent / 100).T
        (line,) = axes.plot(x, y, color=color, linestyle=style, linewidth=width, zorder=2 + (index < 0))
        entries.append((line, name))
    axes.plot(limits, limits, color=GRAY, linewidth=0.7, linestyle=":")
    ticks = _DET_TICKS[min_percent <= _DET_TICKS]
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(_compute_probit(ticks / 100), [f"{tick:g}" for tick in ticks])
    axes.set(xlim=limits - [0.05, 0], ylim=limits - [0.05, 0])
    axes.grid()
    add_legend(axes, entries)
    return axes


def compute_det_points(trials: pd.DataFrame, min_rate: float) -> np.ndarray:
    """Return (false alarm, miss) as normal deviates, deduplicated at 0.01. Rates are clipped to `min_rate`."""
    miss, false_alarm, _ = compute_error_curve(trials["score"], trials["label"])
    points = _compute_probit(np.clip(np.stack([false_alarm, miss], axis=1), min_rate, 1 - min_rate)).round(2)
    return points[np.diff(points, axis=0, prepend=np.inf).any(axis=1)]


def plot_score_histogram(run: Run) -> Axes:
    axes = plotting.create_axes(3.1, xlabel=_SCORE_LABEL, ylabel="Fraction of the class (%)")
    # Outliers are counted in the outermost bins; otherwise they would compress all other scores into one bin.
    bounds = np.quantile(run.trials["score"], [0.001, 0.999])
    edges = np.histogram_bin_edges(bounds, int(np.clip(len(run.trials) ** 0.5 * 1.5, 10, 80)))
    entries: list[tuple[Artist, str]] = []
    for label, name, color in _CLASS_STYLES:
        scores = run.trials["score"][run.trials["label"] == label].to_numpy()
        percentages = 100 * np.histogram(scores.clip(*bounds), edges)[0] / len(scores)
        bars = axes.stairs(percentages, edges, fill=True, facecolor=(color, 0.35), edgecolor=color, linewidth=1)
        entries.append((bars, name))
    entries.append((axes.axvline(0, color=DARK_GRAY, linewidth=1), "verdict"))
    entries.append((axes.axvline(run.results["eval"]["eer_threshold"], color=DARK_GRAY, linewidth=1, ls="--"), "EER"))
    add_legend(axes, entries, column_count=4)
    return axes


def plot_scores_by_task(run: Run) -> Axes:
    axes = plotting.create_row_axes(number_names(run.tasks), 0.2, height=2.2, xlabel=_SCORE_LABEL)
    task_trials, levels, entries = run.split_trials_by_task(), [0.05, 0.25, 0.5, 0.75, 0.95], []
    for (label, name, color), offset in zip(_CLASS_STYLES, (-0.16, 0.16), strict=True):
        quantiles = np.array([trials["score"][trials["label"] == label].quantile(levels) for trials in task_trials]).T
        y = np.arange(len(task_trials)) + offset
        axes.hlines(y, quantiles[0], quantiles[4], color=color, linewidth=1)
        entries.append((axes.hlines(y, quantiles[1], quantiles[3], color=color, linewidth=4.5), name))
        axes.plot(quantiles[2], y, "o", color=color, markerfacecolor="white", markersize=5.5)
    axes.axvline(0, color=DARK_GRAY, linewidth=1)
    axes.grid(axis="x")
    add_legend(axes, entries)
    return axes


def plot_eer_intervals(
    rows: Sequence[str], series: Mapping[str, Sequence[EEREstimate | None]], max_eer: float
) -> Axes:
    """Plot one EER with its interval per row and series."""
    limits, entries = (-0.02 * max_eer, 1.03 * max_eer), []
    axes = plotting.create_row_axes(rows, 0.09 + 0.08 * len(series), xlabel="EER (%)", xlim=limits)
    for index, (name, estimates) in enumerate(series.items()):
        offset, color = 0.7 * ((index + 0.5) / len(series) - 0.5), PALETTE[index]
        points = [(row + offset, *estimate) for row, estimate in enumerate(estimates) if estimate]
        y, eer, low, high, fake_count = np.reshape(points, (-1, 5)).T
        axes.hlines(y, low, high, color=color, linewidth=1.2, alpha=0.6)
        is_reliable = fake_count >= MIN_RELIABLE_FAKE_COUNT
        for mask, face_color in ((is_reliable, color), (~is_reliable, "white")):
            axes.plot(eer[mask], y[mask], "o", color=color, markerfacecolor=face_color)
        entries.append((Line2D([], [], color=color, marker="o"), name))
    axes.grid(axis="x")
    if len(series) > 1:
        add_legend(axes, entries)
    return axes


def plot_eer_heatmap(rows: Sequence[str], series: Mapping[str, Sequence[EEREstimate | None]], max_eer: float) -> Axes:
    """Plot the EERs without intervals, for more series than `plot_eer_intervals` can show."""
    eers = np.array([[estimate.eer if estimate else np.nan for estimate in column] for column in series.values()]).T
    axes = plot_heatmap(eers, rows, list(series), max_value=max_eer, colormap="OrRd", decimals=0, mask=np.isnan(eers))
    axes.set_xlabel("EER (%)")
    return axes


def plot_learning_curves(run: Run, metrics: Sequence[str], y_label: str) -> Axes:
    """Plot `metrics` over all tasks' concatenated epochs, and mark each task's best epoch on the last metric."""
    tasks = run.results["training"]
    # A gap of one epoch separates consecutive tasks.
    lengths = [1 + max((entry["epoch"] for entry in task["epochs"]), default=0) for task in tasks]
    starts, x_label = np.cumsum([0, *lengths]), "Epoch" if len(tasks) == 1 else "Epochs of task"
    axes = plotting.create_axes(3, xlabel=x_label, ylabel=y_label, xlim=(0, starts[-1]))
    entries = []
    for metric in metrics:
        name, color = ("dev", DARK_GRAY) if metric.startswith("dev_") else ("training", GRAY)
        points, best_points = [], []
        for start, task in zip(starts, tasks, strict=False):
            values = {entry["epoch"]: entry[metric] for entry in task["epochs"] if metric in entry}
            points += [*((start + epoch, value) for epoch, value in values.items()), (np.nan, np.nan)]
            best_points.append((start + (task["best_epoch"] or 0), values.get(task["best_epoch"], np.nan)))
        marker = "." if len(points) <= 100 or max(lengths) <= 2 else ""
        entries.append((axes.plot(*np.transpose(points), color=color, linewidth=1.1, marker=marker)[0], name))
    (best_markers,) = axes.plot(*np.transpose(best_points), "o", color=plotting.ACCENT, markersize=6, clip_on=False)
    if len(tasks) > 1:
        bands = list(zip(starts[1::2], lengths[1::2], strict=False))
        axes.broken_barh(bands, (0, 1), transform=axes.get_xaxis_transform(), color=plotting.LIGHT_GRAY, zorder=0)
        plotting.set_numbered_ticks(axes, list((starts[1:] + starts[:-1]) / 2))
        axes.tick_params(axis="x", length=0)
    else:
        axes.locator_params(axis="x", integer=True)
    axes.set_ylim(bottom=0)
    axes.grid(axis="y")
    add_legend(axes, [*entries, (best_markers, "kept epoch")], column_count=3)
    return axes


def _compute_probit(rates: ArrayLike) -> np.ndarray:
    return torch.special.ndtri(torch.tensor(np.asarray(rates))).numpy()
